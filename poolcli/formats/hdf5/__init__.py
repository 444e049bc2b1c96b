"""HDF5: one dataset of a file, with the axes and calibration that its community's convention gives it."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from poolcli.errors import InputError, OutputError
from poolcli.formats.base import ArrayEntry, Layout, Sink, Source, Target
from poolcli.formats.fitting import choose_compression
from poolcli.formats.hdf5 import attributes, axes, filters, nexus, pyramids, tree
from poolcli.formats.hdf5.attributes import Header
from poolcli.formats.hdf5.sink import DatasetPlan, choose_chunks, create_dataset_sink
from poolcli.formats.hdf5.source import DatasetSource
from poolcli.model.volume import Channel, Volume


def list_arrays(path: Path) -> list[ArrayEntry]:
    with tree.open_file(path) as file:
        return _survey(path, file)[0]


def open_source(path: Path, pick: str | None) -> Source:
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(tree.open_file(path))
        name, warnings = _choose(path, file) if pick is None else (_absolute(pick), ())
        *groups, dataset = _find(path, file, name)
        header = Header(name, dataset.chunks, filters.pipeline_of(dataset))
        volume = Volume.plain(dataset.shape, np.dtype(dataset.dtype.str))
        level = pyramids.describe_level(path, file, name, volume)
        if level is None:
            level = pyramids.Level(_describe(path, groups, dataset, volume, header))
        else:
            level = level._replace(volume=replace(level.volume, native=header))
        source = DatasetSource(path, file, name, dataset, level.volume)
        source.files = tuple(dict.fromkeys([*source.files, *map(tree.file_of, groups), *level.files]))
        source.warnings = warnings + level.warnings
        on_failure.pop_all()
    return source


def _absolute(name: str) -> str:
    return "/" + "/".join(part for part in name.split("/") if part not in ("", "."))


def _survey(path: Path, file: h5py.File) -> tuple[list[ArrayEntry], list[InputError]]:
    """The numeric arrays, and the links that lead nowhere."""
    entries, broken = [], []
    for name, item in tree.walk(file):
        if isinstance(item, str):
            broken.append(tree.broken_link(path, name, item))
        elif tree.is_numeric(item):
            entries.append(ArrayEntry(name, item.shape, item.dtype.name))
    return entries, broken


def _choose(path: Path, file: h5py.File) -> tuple[str, tuple[str, ...]]:
    if levels := pyramids.finest_levels(path, file):
        warning = (
            f"The input has {len(levels)} time points or channels, and only {levels[0]} is read. "
            "Choose another with --dataset."
        )
        return levels[0], (warning,) * (len(levels) > 1)
    signals = nexus.signals(path, file)
    if len(signals) == 1:
        return signals[0], ()
    offered = [(name, (tree.trail(path, file, name) or [None])[-1]) for name in signals]
    entries = [
        ArrayEntry(name, item.shape, item.dtype.name)
        for name, item in offered
        if isinstance(item, h5py.Dataset) and tree.is_numeric(item)
    ]
    if not entries:
        entries, broken = _survey(path, file)
        if broken:
            raise broken[0]  # It may have led to the very array that is wanted.
    if not entries:
        raise InputError(
            path, "it holds no numeric array; compound and text types cannot be pooled. Save a plain array."
        )
    entries.sort(key=lambda entry: -len(entry.shape))
    if len(entries) > 1 and len(entries[0].shape) == len(entries[1].shape):
        raise InputError(
            path, f"it holds several arrays: {tree.listing(entries)}. Choose one with --dataset."
        )
    return entries[0].name, ()


def _find(path: Path, file: h5py.File, name: str) -> list[h5py.HLObject]:
    items = tree.trail(path, file, name)
    if items is None or not isinstance(items[-1], h5py.Dataset):
        entries = _survey(path, file)[0]
        advice = f"Choose one of {tree.listing(entries)}." if entries else "It holds no numeric array."
        raise InputError(path, f"it has no dataset {name}. {advice}")
    dtype = tree.dtype_of(items[-1])
    if dtype.kind not in "biufc":
        kind = "a compound type" if dtype.names else "a type that is not numeric"
        raise InputError(
            path, f"{name} has {kind}, which cannot be pooled. Save it as a plain numeric array."
        )
    if not tree.is_numeric(items[-1]):
        raise InputError(path, f"{name} is empty or a single value. Choose an array with --dataset.")
    return items


def _describe(
    path: Path, groups: list[h5py.Group], dataset: h5py.Dataset, volume: Volume, header: Header
) -> Volume:
    own = tree.read_attributes(path, dataset)
    inherited = tuple(tree.read_attributes(path, group) for group in groups)
    leaf = header.name.rpartition("/")[2]
    referenced = nexus.group_axis_names(inherited[-1], leaf, volume.ndim)
    names = axes.axis_names(own, volume.ndim) or referenced
    volume = axes.with_letters(volume, names)
    is_colour_image = tree.text(own.get("IMAGE_SUBCLASS")) == "IMAGE_TRUECOLOR" and volume.ndim == 3
    if is_colour_image and not names:
        volume = replace(
            volume, axes="cyx" if tree.text(own.get("INTERLACE_MODE")) == "INTERLACE_PLANE" else "yxc"
        )
    volume = axes.with_geometry(
        volume, own, nexus.coordinates(path, groups[-1], referenced or names, volume.shape)
    )
    channel = volume.axis("c")
    channels = 0 if channel is None else volume.shape[channel]
    channel_names = tuple(tree.texts(own.get("channel_names")))
    return replace(
        volume,
        labels="holds_labels" in own
        or h5py.check_enum_dtype(dataset.dtype) is not None
        or tree.text(own.get("IMAGE_SUBCLASS")) == "IMAGE_INDEXED",
        colour=channels in (3, 4) and (is_colour_image or "rgb" in own),
        channels=tuple(map(Channel, channel_names)) if len(channel_names) == channels else (),
        description=tree.text(own.get("description")),
        native=replace(
            header, attributes=own, group_attributes=inherited, axis_names=names, letters=volume.axes
        ),
    )


def plan_output(volume: Volume, target: Target) -> Layout:
    header = volume.native if isinstance(volume.native, Header) else None
    shown = tuple(range(volume.ndim))
    volume = replace(volume, order=shown, dtype=volume.dtype.newbyteorder("="), native=None)
    name = _absolute(target.name or "data")
    if name == "/":
        raise OutputError(
            target.path, f"{target.name!r} is no name for a dataset. Try {target.path.name}:/data."
        )
    codec = choose_compression(target, ("gzip", "zstd"))
    inherited = header.pipeline if header else ()
    pipeline = filters.output_pipeline(codec, inherited, volume.dtype.itemsize, shuffle=True)
    dropped: list[str] = []
    plan = DatasetPlan(
        name,
        volume.shape,
        volume.dtype,
        choose_chunks(volume, target, header.chunks if header else None, needed=bool(pipeline)),
        pipeline,
        attributes.dataset_attributes(volume, header, dropped),
        attributes.group_attributes(volume, header, name, dropped),
    )
    warnings = []
    if dropped:
        warnings.append(f"These attributes describe the input's grid and are left out: {', '.join(dropped)}.")
    if target.shards is not None:
        warnings.append("An HDF5 file has no shards, so --shards has no effect.")
    return Layout(volume, shown, (target.path.name,), plan.access, codec is not None, tuple(warnings), plan)


def create_sink(layout: Layout, path: Path) -> Sink:
    return create_dataset_sink(layout.details, path)


def check_replaceable(path: Path, layout: Layout) -> None:
    # Whatever its name, the old file may be either HDF5 or MATLAB, and that module knows both.
    from poolcli.formats.mat import refuse_other_arrays

    refuse_other_arrays(path, layout.details.name)
