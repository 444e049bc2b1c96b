"""Planning and writing one multiscale image, level by level, from any number of threads or processes."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from poolcli.errors import OutputError
from poolcli.formats.base import Layout, Sink, Source, Target
from poolcli.formats.fitting import MovedFrom, arrange_by_letter, move_axes
from poolcli.formats.registry import marked_format
from poolcli.formats.zarr import kept
from poolcli.formats.zarr.arrays import (
    TEMPORARY_SUFFIX,
    ZarrSource,
    batches,
    cause_of,
    coding_access,
    open_array,
    raise_os_error,
)
from poolcli.formats.zarr.chunking import Grid, choose_grid
from poolcli.formats.zarr.codecs import Codec, choose_codec
from poolcli.formats.zarr.header import ZarrHeader
from poolcli.formats.zarr.multiscale import axes_entry, multiscale
from poolcli.formats.zarr.nodes import Json, read_json
from poolcli.model.volume import Region, Volume

_ZARR_FORMATS = {"0.4": 2, "0.5": 3}
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}


@dataclass(frozen=True)
class LevelPlan:
    name: str
    zarr_format: int
    grid: Grid
    array_files: dict[str, Json]
    """The metadata files in the level's folder, in the order to write them."""
    group_files: dict[str, Json]
    """Likewise for the store's root. Only the last level has any."""


def plan_output(volume: Volume, target: Target) -> Layout:
    return plan_levels([volume], target, "")[0]


def plan_levels(volumes: Sequence[Volume], target: Target, method: str) -> list[Layout]:
    """One layout per level of an image, finest first. `method` names how each came from the one before."""
    if any("\ud800" <= letter <= "\udfff" for letter in str(target.path.absolute())):
        raise OutputError(target.path, "the path of a Zarr store must be valid UTF-8. Choose another.")
    if target.ngff not in _ZARR_FORMATS:
        raise OutputError(target.path, f"OME-Zarr {target.ngff} cannot be written. Use --ngff 0.5 or 0.4.")
    zarr_format = _ZARR_FORMATS[target.ngff]
    given = volumes[0]
    native = given.native
    header = native if isinstance(native, ZarrHeader) and len(native.shape) == given.ndim else None
    letters, moved_from = _arrangement(given, target, header)
    levels = [_as_stored(volume, letters, moved_from) for volume in volumes]
    grid = choose_grid(levels[0], moved_from, target, header)
    codec = choose_codec(target, header.codec if header else None)

    axes = axes_entry(levels[0], moved_from, header)
    name = (header and header.name) or target.path.name[: -len(target.suffix)] or "image"
    ome: Json = {"multiscales": [multiscale(levels, axes, name, method)]}
    if omero := kept.omero(given, levels[0], header):
        ome["omero"] = omero
    if levels[0].labels:
        ome["image-label"] = {"version": target.ngff, **kept.image_label(given, header)}
    group_files = _group_files(ome, kept.user_attributes(given, header), target.ngff)

    layouts = []
    for index, level in enumerate(levels):
        chunks, shards = clipped = grid.clipped(level.shape)
        describe = _v3_array if zarr_format == 3 else _v2_array
        array_files = describe(level, clipped, codec, [axis["name"] for axis in axes])
        is_last = index == len(levels) - 1
        layouts.append(
            Layout(
                level,
                moved_from,
                files=(target.path.name,),
                access=coding_access(shards or chunks, chunks, shards, level.dtype.itemsize),
                compressed=codec is not None,
                warnings=() if index else _warnings(given, level, header),
                details=LevelPlan(
                    str(index), zarr_format, clipped, array_files, group_files if is_last else {}
                ),
            )
        )
    return layouts


def _arrangement(volume: Volume, target: Target, header: ZarrHeader | None) -> tuple[str, MovedFrom]:
    """The output's letters, and where each axis comes from."""
    # Between time and space there is room for one axis: a channel, or an input's own custom axis.
    middle = "[cn]" if header and header.axes and header.letters == volume.axes else "c"
    if target.same_format and re.fullmatch(f"t?{middle}?[xyz]{{2,3}}", volume.axes):
        return volume.axes, tuple(range(volume.ndim))
    arranged, moved_from = arrange_by_letter(volume, target, "tczyx", fortran=False, required="yx")
    return arranged.axes, moved_from


def _as_stored(volume: Volume, letters: str, moved_from: MovedFrom) -> Volume:
    # A label image must hold integers.
    dtype = np.dtype("u1") if volume.labels and volume.dtype.kind == "b" else volume.dtype.newbyteorder("=")
    geometry, _ = volume.geometry.aligned(volume.xyz)
    volume = replace(volume, dtype=dtype, geometry=geometry, labels=volume.labels and dtype.kind in "iu")
    return move_axes(volume, moved_from, letters, fortran=False)


def _warnings(given: Volume, stored: Volume, header: ZarrHeader | None) -> tuple[str, ...]:
    warnings = []
    if "position" not in given.geometry.aligned(given.xyz)[1]:
        warnings.append(
            "OME-Zarr cannot hold an oblique or flipped affine, so the output keeps the voxel size but not "
            "the orientation or world position. Write .nii or .nrrd to keep them."
        )
    if given.labels and not stored.labels:
        warnings.append(
            f"An OME-Zarr label image must hold integers, so this {stored.dtype.name} output is not marked "
            "as one. Choose an integer type with --dtype."
        )
    if header and header.has_label_images:
        warnings.append(
            "The input's label images are not in the output. Pool each with mode and --dataset labels/NAME."
        )
    return tuple(warnings)


def _group_files(ome: Json, attributes: Json, version: str) -> dict[str, Json]:
    if version == "0.4":
        ome = ome | {"multiscales": [{"version": version, **entry} for entry in ome["multiscales"]]}
        return {".zgroup": {"zarr_format": 2}, ".zattrs": attributes | ome}
    attributes = attributes | {"ome": {"version": version, **ome}}
    return {"zarr.json": {"zarr_format": 3, "node_type": "group", "attributes": attributes}}


def _zero(dtype: np.dtype) -> object:
    return {"b": False, "f": 0.0, "c": [0.0, 0.0]}.get(dtype.kind, 0)


def _v2_array(volume: Volume, grid: Grid, codec: Codec | None, names: list[str]) -> dict[str, Json]:
    metadata = {
        "zarr_format": 2,
        "shape": [int(length) for length in volume.shape],
        "chunks": [int(length) for length in grid.chunks],
        "dtype": volume.dtype.newbyteorder("<").str,
        "compressor": codec.as_v2() if codec else None,
        "fill_value": _zero(volume.dtype),
        "order": "C",
        "filters": None,
        "dimension_separator": "/",
    }
    return {".zattrs": {"_ARRAY_DIMENSIONS": names}, ".zarray": metadata}


def _v3_array(volume: Volume, grid: Grid, codec: Codec | None, names: list[str]) -> dict[str, Json]:
    codecs = [_LITTLE_ENDIAN, *(codec.as_v3(volume.dtype.itemsize) if codec else [])]
    if grid.shards:
        sharding = {
            "chunk_shape": [int(length) for length in grid.chunks],
            "codecs": codecs,
            "index_codecs": [_LITTLE_ENDIAN, {"name": "crc32c"}],
            "index_location": "end",
        }
        codecs = [{"name": "sharding_indexed", "configuration": sharding}]
    file_shape = [int(length) for length in grid.shards or grid.chunks]
    metadata = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [int(length) for length in volume.shape],
        "data_type": volume.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": file_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": _zero(volume.dtype),
        "codecs": codecs,
        "dimension_names": names,
    }
    return {"zarr.json": metadata}


def check_replaceable(path: Path, layout: Layout) -> None:
    if not marked_format(path):
        raise OutputError(
            path, "it is not a Zarr store, so --force does not replace it. Remove it or choose another name."
        )


def create_sink(layout: Layout, path: Path) -> Sink:
    """Add this level's array to the store at `path`. Doing so again keeps the chunks that are there."""
    plan: LevelPlan = layout.details
    path.mkdir(exist_ok=True)
    (path / plan.name).mkdir(exist_ok=True)
    _write_files(path / plan.name, plan.array_files)
    return ZarrSink(plan, path)


def join_sink(layout: Layout, path: Path) -> Sink:
    """A further writer to the array that `create_sink` made, in any process."""
    _check_created(layout.details, path)
    return ZarrSink(layout.details, path)


def open_level(layout: Layout, path: Path) -> Source:
    """Read a level back, whether or not the store is finished. A chunk not yet written reads as zeros."""
    plan: LevelPlan = layout.details
    _check_created(plan, path)
    folder = path / plan.name
    return ZarrSource(folder, open_array(folder, plan.zarr_format), layout.volume, *plan.grid)


def stored_bytes(layout: Layout, path: Path, region: Region) -> int:
    total = 0
    for file in _chunk_files(layout.details, path, region):
        with contextlib.suppress(FileNotFoundError):  # A chunk of zeros is not stored.
            total += file.stat().st_size
    return total


def _chunk_files(plan: LevelPlan, path: Path, region: Region) -> Iterator[Path]:
    chunks, shards = plan.grid
    folder = path / plan.name / ("c" if plan.zarr_format == 3 else "")
    spans = zip(region, shards or chunks, strict=True)
    keys = itertools.product(*(range(part.start // size, -(-part.stop // size)) for part, size in spans))
    return (folder.joinpath(*map(str, key)) for key in keys)


def _check_created(plan: LevelPlan, path: Path) -> None:
    for name, expected in plan.array_files.items():
        if read_json(path / plan.name / name) != expected:
            raise OutputError(
                path,
                f"level {plan.name} of the unfinished store is missing or is not the one planned. "
                "Start the run afresh.",
            )


def _write_files(folder: Path, files: dict[str, Json]) -> None:
    for name, content in files.items():
        temporary = folder / (name + TEMPORARY_SUFFIX)
        temporary.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")
        temporary.replace(folder / name)


def _remove_temporaries(folder: str | Path) -> None:
    """Remove the half-written chunks of writers that were killed."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                _remove_temporaries(entry.path)
            elif entry.name.endswith(TEMPORARY_SUFFIX):
                Path(entry.path).unlink(missing_ok=True)


class ZarrSink(Sink):
    def __init__(self, plan: LevelPlan, path: Path) -> None:
        self._plan = plan
        self._path = path
        self._array = open_array(path / plan.name, plan.zarr_format, write=True)

    def encode(self, region: Region, block: np.ndarray) -> None:
        chunks, shards = self._plan.grid
        try:
            for batch, part in batches(region, shards or chunks, block):
                try:
                    self._write(batch, part)
                except ValueError as error:
                    raise_os_error(error, self._path)
                    # tensorstore reads a chunk at the edge before replacing it, and a crash may have torn it.
                    for file in _chunk_files(self._plan, self._path, batch):
                        file.unlink(missing_ok=True)
                    self._write(batch, part)
        except ValueError as error:
            raise_os_error(error, self._path)
            raise OSError(cause_of(error)) from error

    def _write(self, region: Region, block: np.ndarray) -> None:
        # This spares a copy. With the cache off, nothing reads the block once the write is done.
        self._array[region].write(block, can_reference_source_data_indefinitely=True).result()

    def finish(self) -> None:
        if self._plan.group_files:
            _remove_temporaries(self._path)
            _write_files(self._path, self._plan.group_files)
