"""Planning and writing one multiscale image, level by level, from any number of threads or processes."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from poolcli.errors import InputError, OutputError
from poolcli.formats.attributes import attributes_for, grid_attributes
from poolcli.formats.base import Layout, Sink, Source, Target
from poolcli.formats.fitting import RGB, MovedFrom, arrange_by_letter, choose_compression, move_axes
from poolcli.formats.zarr import arrays
from poolcli.formats.zarr.arrays import Codec, ZarrSource
from poolcli.formats.zarr.chunking import Chunking, choose_chunking
from poolcli.formats.zarr.chunks import ChunkFiles
from poolcli.formats.zarr.display import image_label_for, omero_for, with_windows
from poolcli.formats.zarr.geometry import describe_grid
from poolcli.formats.zarr.multiscales import on_image, with_levels
from poolcli.formats.zarr.reading import ZarrHeader
from poolcli.formats.zarr.store import OWN_KEY, TEMPORARY_SUFFIX, Json, as_object, write_json
from poolcli.model.metadata import Fact
from poolcli.model.volume import Region, Regridded, Shape, Volume
from poolcli.storage.remote import AnyPath, Url, versions

log = logging.getLogger(__name__)

_ZARR_FORMATS = {"0.4": 2, "0.5": 3}
# Several times as fast as zstd both ways. Blosc has no checksum of its own.
_DEFAULT_CODEC = Codec("blosc", level=5, crc=True)
# A user's attribute of such a name would be taken for OME-Zarr's or poolcli's own.
_IMAGE_KEYS = {"ome", "multiscales", "omero", "image-label", OWN_KEY}
_RESERVED = {"0.4": {*_IMAGE_KEYS, "plate", "well", "labels"}, "0.5": _IMAGE_KEYS}


@dataclass(frozen=True)
class ImagePlan:
    """The metadata of the image's group."""

    version: str
    ome: Json
    attributes: Json
    finest: Layout | None
    """The first level, unless it is the only one."""
    exists: bool = False
    """The group is there, and is amended once its levels are."""


@dataclass(frozen=True)
class LevelPlan:
    name: str
    chunking: Chunking
    files: dict[str, Json]
    """The metadata files in the level's folder. The array's own is last."""
    image: ImagePlan | None = None
    """Only the last level has it, so that an unfinished store is no image."""

    @property
    def metadata(self) -> Json:
        return list(self.files.values())[-1]


def plan_output(volume: Volume, target: Target) -> Layout:
    return plan_levels([volume], target, "")[0]


def plan_levels(volumes: Sequence[Volume], target: Target, method: str) -> list[Layout]:
    """One layout per level of an image, finest first. `method` names how each came from the one before."""
    if problem := arrays.path_problem(target.path.parent.resolve() / target.path.name):
        raise OutputError(target.path, f"{problem}. Choose another name or folder.")
    version, warnings = _choose_version(volumes[0], target)
    target = replace(target, ngff=version)
    zarr_format, given = _ZARR_FORMATS[version], volumes[0]
    native = given.native
    header = native if isinstance(native, ZarrHeader) and len(native.chunking.chunks) == given.ndim else None
    letters, moved_from = _arrangement(given, target, header)
    levels = [_as_stored(volume, letters, moved_from, target) for volume in volumes]
    chunking = choose_chunking(levels[0], moved_from, target, header.chunking if header else None)
    codec = _choose_codec(target, header.codec if header else None)

    old_axes = (
        [{} if axis is None else header.axes[axis] for axis in moved_from] if header and header.axes else []
    )
    grid, notes, kept = describe_grid(levels, old_axes)
    place = target.place
    name = (header and header.name) or place.label or place.inside or target.path.name[: -len(target.suffix)]
    if place.existing:
        grid = (
            place.existing.multiscales[0]
            if place.keeps_levels
            else with_levels(place.existing, levels, method)
        )
        notes = as_object(place.existing.attributes.get(OWN_KEY))
    elif place.has_its_grid and place.beside and set(letters) <= set(place.beside.volume.axes):
        image: ImagePlan = place.beside.details.image
        grid = on_image(
            image.ome["multiscales"][0], [*map(place.beside.volume.axes.index, letters)], len(levels)
        )
        notes = {key: value for key, value in image.attributes.get(OWN_KEY, {}).items() if key != "rgb"}
    named = {"name": name or "image", **grid, **({"type": method} if method else {})}
    ome: Json = {"multiscales": [grid if place.existing else named]}
    if Fact.ORIENTATION not in kept:
        levels = [replace(level, geometry=level.geometry.aligned(level.xyz)[0]) for level in levels]
    omero, names = omero_for(levels[0], header.omero if header else {})
    ome |= {"omero": omero} if omero else {}
    kept |= names
    if levels[0].labels:
        label, names = image_label_for(levels[0], header.label if header else {})
        source = {"source": {"image": "../" * (place.label.count("/") + 2)}} if place.label else {}
        ome["image-label"] = {"version": version, **label, **source}
        kept |= names
    free, free_names = attributes_for(levels[0], base64_fill=zarr_format == 3)
    free.pop("_FillValue", None)
    reserved = _IMAGE_KEYS if header and header.version == version else _RESERVED[version]
    attributes = {key: value for key, value in free.items() if key not in reserved}
    kept |= free_names - reserved
    if levels[0].colour and "c" in letters:
        notes = notes | {"rgb": True}
        kept.add(RGB)
    attributes |= {OWN_KEY: notes} if notes else {}

    layouts: list[Layout] = []
    for number, level in enumerate(levels):
        clipped = chunking.clipped(level.shape)
        dimension_names = [axis["name"] for axis in grid["axes"]]
        # xarray and funlib look for these on the array.
        fill = attributes_for(level, base64_fill=zarr_format == 3)[0].get("_FillValue")
        own = ({} if fill is None else {"_FillValue": fill}) | grid_attributes(level)
        files = arrays.new_metadata(zarr_format, level, clipped, codec, dimension_names, own)
        if chunk_files := ChunkFiles.of(target.path, [*files.values()][-1]):
            access = chunk_files.access(level.shape)
        else:
            access = arrays.coding_access(clipped.per_file, clipped, level.dtype.itemsize, target.path)
        own_image = ImagePlan(version, ome, attributes, layouts[0] if layouts else None, bool(place.existing))
        path = str(number) if place.keeps_levels else grid["datasets"][number]["path"]
        layouts.append(
            Layout(
                level,
                moved_from,
                files=(target.path.name,),
                access=access,
                compressed=codec is not None,
                warnings=warnings,
                details=LevelPlan(path, clipped, files, own_image if level is levels[-1] else None),
                kept=frozenset(kept),
            )
        )
    return layouts


def _choose_version(volume: Volume, target: Target) -> tuple[str, tuple[str, ...]]:
    """The store's version, else the user's, else the input's, else the latest; and any warning about it."""
    header, place = (
        volume.native.native if isinstance(volume.native, Regridded) else volume.native,
        target.place,
    )
    if place.existing:
        if not (
            isinstance(header, ZarrHeader) and _ZARR_FORMATS.get(header.version) == place.existing.zarr_format
        ):
            raise OutputError(
                place.existing.path,
                "only OME-Zarr 0.4 and 0.5 can take levels. Write a new store without --in-place.",
            )
        return header.version, ()
    if place.beside or target.ngff:
        return version_of(place.beside) if place.beside else str(target.ngff), ()
    if not (isinstance(header, ZarrHeader) and header.version == "0.4"):
        return "0.5", ()
    if target.shards is not None:
        return "0.5", ("The input is OME-Zarr 0.4, which has no shards, so the output is 0.5.",)
    return "0.4", ()


def plan_scratch(volume: Volume, chunks: Shape, name: str) -> Layout:
    chunking, axes = Chunking(chunks, None), tuple(range(volume.ndim))
    files = arrays.new_metadata(3, volume, chunking, _DEFAULT_CODEC, [*map(str, axes)], {})
    access = arrays.coding_access(chunks, chunking, volume.dtype.itemsize)
    return Layout(volume, axes, (), access, compressed=True, details=LevelPlan(name, chunking, files))


def version_of(layout: Layout) -> str:
    return "0.4" if layout.details.metadata["zarr_format"] == 2 else "0.5"


def group_files(version: str, ome: Json, others: Json) -> dict[str, Json]:
    """A group's metadata files, from its attributes of OME-Zarr and its others."""
    if version == "0.4":
        return {".zgroup": {"zarr_format": 2}} | ({".zattrs": others | ome} if others or ome else {})
    attributes = others | ({"ome": {"version": version, **ome}} if ome else {})
    return {"zarr.json": {"zarr_format": 3, "node_type": "group", "attributes": attributes}}


def _arrangement(volume: Volume, target: Target, header: ZarrHeader | None) -> tuple[str, MovedFrom]:
    """The output's letters, and where each axis comes from."""
    # Between time and space there is room for one axis: a channel, or an input's own custom axis.
    middle = "[cn]" if header and header.axes and header.letters == volume.axes else "c"
    place, slots, required = target.place, "tczyx", "yx"
    if place.takes_its_axes and place.beside:
        slots = required = place.beside.volume.axes
    elif place.existing or (target.same_format and re.fullmatch(f"t?{middle}?[xyz]{{2,3}}", volume.axes)):
        return volume.axes, tuple(range(volume.ndim))
    arranged, moved_from = arrange_by_letter(volume, target, slots, fortran=False, required=required)
    return arranged.axes, moved_from


def _as_stored(volume: Volume, letters: str, moved_from: MovedFrom, target: Target) -> Volume:
    # A label image must hold integers, and no OME-Zarr reader applies a scaling.
    is_widened = volume.labels and volume.dtype.kind == "b" and not target.place.existing
    dtype = np.dtype("u1") if is_widened else volume.dtype.newbyteorder("=")
    volume = replace(volume, dtype=dtype, scaling=None, labels=volume.labels and dtype.kind in "iu")
    return move_axes(volume, moved_from, letters, fortran=False)


def _choose_codec(target: Target, inherited: Codec | None) -> Codec | None:
    name = choose_compression(target, ("gzip", "zstd"))
    if name is None:
        return None if target.compress or target.same_format else _DEFAULT_CODEC
    if target.compress is None and inherited and inherited.name == name:
        return inherited
    return _DEFAULT_CODEC if name == "blosc" else Codec(name)


def create_sink(layout: Layout, path: AnyPath) -> Sink:
    """Add this level's array to the store at `path`. Doing so again keeps the chunks that are there."""
    plan: LevelPlan = layout.details
    (path / plan.name).mkdir(parents=True, exist_ok=True)
    write_json(path / plan.name, plan.files)
    return ZarrSink(layout, path)


def join_sink(layout: Layout, path: AnyPath) -> Sink:
    """A further writer to the array that `create_sink` made, in any process."""
    return ZarrSink(layout, path)


def open_level(layout: Layout, path: AnyPath) -> Source:
    """Read a level back, whether or not the store is finished. A chunk not yet written reads as zeros."""
    plan: LevelPlan = layout.details
    return ZarrSource(path / plan.name, _open_planned(plan, path), layout.volume, plan.chunking)


def stored_bytes(layout: Layout, path: AnyPath, region: Region) -> int:
    files: Iterator[Any] = _chunk_files(layout.details, path, region)
    if isinstance(path, Url):  # tensorstore tells no sizes, but a chunk there is whole or absent.
        return sum(version is not None for version in versions(files))
    total = 0
    for file in files:
        with contextlib.suppress(FileNotFoundError):  # A chunk of zeros is not stored.
            total += file.stat().st_size
    return total


def _chunk_files(plan: LevelPlan, path: AnyPath, region: Region) -> Iterator[AnyPath]:
    folder = path / plan.name / ("c" if plan.metadata["zarr_format"] == 3 else "")
    spans = zip(region, plan.chunking.per_file, strict=True)
    keys = itertools.product(*(range(part.start // size, -(-part.stop // size)) for part, size in spans))
    return (folder.joinpath(*map(str, key)) for key in keys)


def _open_planned(plan: LevelPlan, path: AnyPath) -> Any:
    try:
        with arrays.file_errors(path, "its metadata is damaged"):
            # A remote level's metadata has just been written, and reading it again would take a round trip.
            return arrays.open_array(path / plan.name, plan.metadata, assume_metadata=isinstance(path, Url))
    except (ValueError, InputError, FileNotFoundError) as error:
        if type(error) is ValueError and not str(error).startswith(("NOT_FOUND", "FAILED_PRECONDITION")):
            raise
        raise OutputError(
            path,
            f"level {plan.name} of the unfinished store is missing or is not the one planned. "
            "Delete the unfinished store, and run again.",
        ) from error


def _remove_temporaries(store: AnyPath) -> None:
    """Remove the half-written chunks of writers that were killed."""
    for folder, _, names in () if isinstance(store, Url) else os.walk(store):
        for name in names:
            if name.endswith(TEMPORARY_SUFFIX):
                Path(folder, name).unlink(missing_ok=True)


class ZarrSink(Sink):
    def __init__(self, layout: Layout, path: AnyPath) -> None:
        self._layout = layout
        self._plan: LevelPlan = layout.details
        self._path = path
        self._array = _open_planned(self._plan, path)
        self._chunk_files = ChunkFiles.of(path / self._plan.name, self._plan.metadata)

    def encode(self, region: Region, block: np.ndarray) -> None:
        if self._chunk_files:
            self._chunk_files.write(region, block)
            return
        for batch, part in arrays.batches(region, self._plan.chunking.per_file, block):
            try:
                self._write(batch, part)
            except InputError as error:
                # tensorstore reads a chunk at the edge before replacing it, and a crash may have torn it.
                log.info("Replacing the chunks of an earlier run: %s", error)
                for file in _chunk_files(self._plan, self._path, batch):
                    file.unlink(missing_ok=True)
                self._write(batch, part)

    def _write(self, region: Region, block: np.ndarray) -> None:
        with arrays.file_errors(self._path, "a chunk is damaged"):
            arrays.write_chunks(self._array[region], block)

    def finish(self) -> None:
        if not (image := self._plan.image):
            return
        _remove_temporaries(self._path)
        if image.exists:
            return
        ome = dict(image.ome)
        if "omero" in ome:
            # The finest level has the peaks, and the coarsest covers what a sample of that misses.
            levels = (open_level(each, self._path) for each in (image.finest, self._layout) if each)
            ome["omero"] = with_windows(ome["omero"], levels)
        if image.version == "0.4":
            ome["multiscales"] = [{"version": image.version, **each} for each in ome["multiscales"]]
        write_json(self._path, group_files(image.version, ome, image.attributes))
