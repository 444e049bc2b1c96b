"""HDF5: one array of a file, with the axes and calibration that its community's convention gives it."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import h5py

from poolcli.errors import InputError, OutputError
from poolcli.formats.base import ArrayEntry, Layout, Sink, Source, Target
from poolcli.formats.choice import SeveralArrays, no_such_array, sole_array
from poolcli.formats.fitting import choose_compression
from poolcli.formats.hdf5 import filters, metadata, pyramids, tree
from poolcli.formats.hdf5.sink import DatasetPlan, choose_chunks, create_dataset_sink
from poolcli.formats.hdf5.source import DatasetSource
from poolcli.model.volume import Volume

_HDF4_MAGIC = b"\x0e\x03\x13\x01"
_NEXUS_GROUPS = ("NXentry", "NXsubentry", "NXdata")
_MAX_NEXUS_DEPTH = 4
# Formats whose axes or positions lie where they are not read, by the objects that mark them.
_OTHER_FORMATS = {
    ("ITKImage", "ITKVersion"): ("an ITK image", "SimpleITK, to .nrrd"),
    ("VTKHDF",): ("a VTKHDF file", "ParaView"),
    ("Data/Image", "Version", "Info"): ("a Velox EMD file", "RosettaSciIO"),
    ("Experiments", "@file_format"): ("a HyperSpy file", "HyperSpy"),
}


def list_arrays(path: Path) -> list[ArrayEntry]:
    with tree.parsing(path), _open(path) as file:
        return _survey(file)[0]


def open_source(path: Path, pick: str | None) -> Source:
    with tree.parsing(path), contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(_open(path))
        name = None if pick is None else _absolute(pick)
        source = pyramids.open_pyramid(path, file, name) or _open_dataset(
            path, file, name or _choose(path, file)
        )
        on_failure.pop_all()
    return source


def _open(path: Path) -> h5py.File:
    if _start_of(path).startswith(_HDF4_MAGIC):
        raise InputError(
            path, "it is an HDF4 file, which poolcli cannot read. Convert it with h4toh5convert."
        )
    file = tree.open_file(path)
    if "minc-2.0" in file:
        file.close()
        raise InputError(
            path,
            "it is a MINC2 file, whose slices are each scaled in a way that poolcli does not read. "
            "Convert it to .nii with mnc2nii, or with nibabel's nib-convert.",
        )
    return file


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(16)


def _absolute(name: str) -> str:
    return "/" + "/".join(part for part in name.split("/") if part not in ("", "."))


def _survey(file: h5py.File) -> tuple[list[ArrayEntry], list[InputError]]:
    """The numeric arrays, and the links that lead nowhere."""
    entries, broken = [], []
    for name, item in tree.walk(file):
        if isinstance(item, InputError):
            broken.append(item)
        elif tree.is_numeric(item):
            entries.append(ArrayEntry(name, item.shape, item.dtype.name))
    return entries, broken


def _choose(path: Path, file: h5py.File) -> str:
    signals = list(_signals(path, file, "")) or ["/exchange/data"]
    found = {name: tree.find(file, name) for name in signals}
    entries = [
        ArrayEntry(name, item.shape, item.dtype.name) for name, item in found.items() if tree.is_numeric(item)
    ]
    if not entries:
        entries, broken = _survey(file)
        if broken:
            raise broken[0]  # It may have led to the very array that is wanted.
    if not entries:
        raise InputError(
            path, "it holds no numeric array; compound and text types cannot be pooled. Save a plain array."
        )
    for marks, (kind, tool) in _OTHER_FORMATS.items():
        if all(
            mark[1:] in file.attrs if mark[0] == "@" else tree.find(file, mark) is not None for mark in marks
        ):
            largest = max(entries, key=lambda entry: len(entry.shape))
            raise SeveralArrays(
                path,
                f"it is {kind}, whose axes and positions poolcli does not read. Convert it with {tool}, "
                f"or pool its bare array with --dataset {shlex.quote(largest.name)}.",
            )
    return sole_array(path, entries).name


def _signals(path: Path, group: h5py.Group, name: str) -> Iterator[str]:
    """The datasets that NeXus offers as the main one, at or under the group called `name`."""
    if not isinstance(group, h5py.Group) or name.count("/") > _MAX_NEXUS_DEPTH:
        return
    attributes = tree.read_attributes(path, group)
    kind, signal, default = (tree.text(attributes.get(key)) for key in ("NX_class", "signal", "default"))
    keys = tree.members(group)
    if signal in keys:
        yield f"{name}/{signal}"
    elif default in keys and kind != "NXdata":
        yield from _signals(path, tree.find(group, default), f"{name}/{default}")
    elif not name or kind in _NEXUS_GROUPS:
        for key in keys:
            with contextlib.suppress(tree.BrokenLink):
                child = tree.find(group, key)
                if kind == "NXdata" and isinstance(child, h5py.Dataset):
                    # Before 2014 the dataset itself was marked.
                    mark = tree.read_attributes(path, child).get("signal")
                    if tree.text(mark) == "1" or tree.numbers(mark).tolist() == [1]:
                        yield f"{name}/{key}"
                elif isinstance(child, h5py.Group) and (
                    tree.text(tree.read_attributes(path, child).get("NX_class")) in _NEXUS_GROUPS
                ):
                    yield from _signals(path, child, f"{name}/{key}")


def _open_dataset(path: Path, file: h5py.File, name: str) -> Source:
    files: list[Path] = []
    dataset = tree.find(file, name, files)
    if not isinstance(dataset, h5py.Dataset):
        raise no_such_array(path, name, _survey(file)[0])
    dtype = tree.dtype_of(dataset)
    if dtype.kind not in "biufc":
        kind = "a compound type" if dtype.names else "a type that is not numeric"
        raise InputError(
            path, f"{name} has {kind}, which cannot be pooled. Save it as a plain numeric array."
        )
    if not tree.is_numeric(dataset):
        raise InputError(path, f"{name} is empty or a single value. Choose an array with --dataset.")
    volume, also_missing = metadata.describe(path, file, name, dataset, files)
    source = DatasetSource(path, file, name, dataset, volume, also_missing)
    source.files = tuple(dict.fromkeys([*source.files, *files]))
    return source


def plan_output(volume: Volume, target: Target) -> Layout:
    if target.suffix == ".ims":
        raise OutputError(
            target.path,
            "poolcli does not write Imaris files. Name the output .ome.tif or .h5; "
            "Imaris File Converter turns an .ome.tif into an .ims.",
        )
    header = volume.native if isinstance(volume.native, metadata.Header) else metadata.Header()
    shown = tuple(range(volume.ndim))
    volume = replace(volume, order=shown, dtype=volume.dtype.newbyteorder("="), native=None)
    name = _absolute(target.name or "data")
    if name == "/":
        raise OutputError(
            target.path, f"{target.name!r} is no name for a dataset. Try {target.path.name}:/data."
        )
    codec = choose_compression(target, ("gzip", "zstd"))
    pipeline = filters.output_pipeline(codec, header.pipeline, volume.dtype.itemsize, shuffle=True)
    attributes, kept = metadata.output_attributes(volume, header, name)
    chunks = choose_chunks(volume, target, header.chunks, needed=bool(pipeline))
    plan = DatasetPlan(name, volume.shape, volume.dtype, chunks, pipeline, attributes.pop(name), attributes)
    warnings = ("An HDF5 file has no shards, so --shards has no effect.",) * (target.shards is not None)
    return Layout(volume, shown, (target.path.name,), plan.access, codec is not None, warnings, plan, kept)


def create_sink(layout: Layout, path: Path) -> Sink:
    return create_dataset_sink(layout.details, path)


def check_replaceable(path: Path, layout: Layout) -> None:
    if path.is_dir():
        raise OutputError(path, "it exists, and is a folder. Choose another name.")
    if not path.is_file():
        return
    try:
        is_mat_file = _start_of(path).startswith(b"MATLAB 5.0")
        others = ["those of a MAT-file"] if is_mat_file else tree.other_arrays(path, layout.details.name)
    except (InputError, OSError) as error:
        raise OutputError(
            path,
            "it exists, and is damaged or in use, so it may hold other arrays. "
            "Remove it yourself, or choose another name.",
        ) from error
    if others:
        listing = ", ".join(others[:5]) + (f" and {len(others) - 5} more" if len(others) > 5 else "")
        raise OutputError(
            path,
            f"it exists, and holds other arrays ({listing}). Remove it yourself, or choose another name.",
        )
