"""Writing MetaImage, for ITK and 3D Slicer."""

from __future__ import annotations

import contextlib
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from poolcli.errors import InputError, OutputError
from poolcli.formats.base import Layout, Sink, Target
from poolcli.formats.fitting import (
    MovedFrom,
    arrange_by_letter,
    choose_compression,
    move_axes,
    unchunked_warnings,
    widen_type,
)
from poolcli.formats.itk import label_pairs, true_pairs
from poolcli.formats.metaimage.header import (
    INTERCEPT,
    SLOPE,
    TIME_UNIT,
    TYPES,
    Header,
    orientation_code,
    read_header,
)
from poolcli.formats.raw import RawSink, byte_view
from poolcli.formats.streams import GZIP_WRITING, ZLIB_START, Deflated, ZlibRuns, deflate
from poolcli.formats.vectors import TurnedSink, with_room_to_negate
from poolcli.model.access import Access
from poolcli.model.geometry import FRAME_SIGNS, Placement
from poolcli.model.metadata import Fact
from poolcli.model.units import convert_time
from poolcli.model.volume import Region, Volume

_ALWAYS_KEPT = (
    *(Fact.AXIS_NAMES, Fact.VOXEL_SIZE, Fact.POSITION, Fact.ORIENTATION),
    *(Fact.TIME_STEP, Fact.LABELS, Fact.VECTOR_FRAME),
)
_UNITS = ("um", "mm", "cm")
_MAX_COMMENT_BYTES = 254  # MetaIO copies it to a buffer of this size, unchecked.
_SIZE_FIELD = "CompressedDataSize = {:<20}"
_MISREAD_NAME = re.compile(r"^([\s=:]|LIST)|[\r\n%]")


def plan_output(volume: Volume, target: Target) -> Layout:
    compressed = choose_compression(target, ("gzip",)) is not None
    stored = widen_type(volume, target, list(TYPES.values()))
    kept: set[str] = set(_ALWAYS_KEPT)
    pairs: dict[str, str] = {}
    if isinstance(old := volume.native, Header):  # Axes go by their place, whatever the user has named them.
        moved_from: MovedFrom = tuple(range(volume.ndim))
        count = volume.ndim - (old.channels > 1)
        pairs = true_pairs(old.pairs, stored, any(each.pooled for each in volume.geometry.placements))
        kept |= {entry.name for entry in volume.entries} - {"ElementSize", "AnatomicalOrientation"}
        stored = stored if stored.geometry.unit in _UNITS else stored.in_unit("mm")
    else:  # ITK takes all lengths as mm, and all vectors as LPS.
        stored, moved_from = _arrange(replace(stored.in_unit("mm"), scaling=None), target)
        count = len(stored.axes.removesuffix("c"))
        if stored.vector_frame == "RAS":
            stored = replace(with_room_to_negate(stored, target), vector_frame="LPS")
    comment = " ".join(volume.description.split()).encode(errors="replace")
    if comment and len(comment) <= _MAX_COMMENT_BYTES:
        pairs["Comment"] = comment.decode()
        kept.add(Fact.DESCRIPTION)
    files = _file_names(target, compressed)
    data_name = files[0] if files[1:] else "LOCAL"
    header = _header(stored, count, pairs | label_pairs(pairs, volume), compressed, data_name)
    turns, access = stored.vector_frame != volume.vector_frame, GZIP_WRITING if compressed else Access()
    return Layout(
        stored,
        moved_from,
        files,
        access=replace(access, block_copies=access.block_copies + turns),
        compressed=compressed,
        warnings=unchunked_warnings(target),
        details=(header, turns),
        kept=frozenset(kept),
    )


def _arrange(volume: Volume, target: Target) -> tuple[Volume, MovedFrom]:
    """Axes are known by their place, and the channels of a voxel lie together."""
    arranged, moved_from = arrange_by_letter(volume, target, "xyztc", fortran=True)
    found = {letter: axis for letter, axis in zip(arranged.axes, moved_from, strict=True) if axis is not None}
    has_channels = "c" in found and volume.shape[found["c"]] > 1
    if has_channels and "t" in found and volume.shape[found["t"]] == 1:
        del found["t"]  # NIfTI needs it before its vectors, which ITK shows as three-dimensional.
    count = max(("xyzt".find(letter) + 1 for letter in found), default=0)
    affine = volume.geometry.affine(volume.xyz)
    if volume.geometry.oriented and (count < 2 or affine[2, [0, 1, 3]].any()):
        count = max(count, 3)
    grid = "xyzt"[: max(count, 1)]
    letters = grid + "c" * has_channels
    moved_from = tuple(map(found.get, letters))
    moved = move_axes(volume, moved_from, letters, fortran=True)
    order = (*reversed(range(len(grid))), *range(len(grid), len(letters)))
    return replace(moved, order=order), moved_from


def _file_names(target: Target, compressed: bool) -> tuple[str, ...]:
    name = target.path.name
    if target.suffix == ".mha":
        return (name,)
    data_name = name[: -len(target.suffix)] + (".zraw" if compressed else ".raw")
    if _MISREAD_NAME.search(data_name):
        raise OutputError(
            target.path, "a MetaImage header cannot refer to a data file of this name. Write .mha."
        )
    return data_name, name


def _header(volume: Volume, count: int, pairs: dict[str, str], compressed: bool, data_name: str) -> bytes:
    """`count` axes are the grid's, and any other holds the channels."""
    fields = {
        "ObjectType": "Image",
        "NDims": count,
        "BinaryData": True,
        "BinaryDataByteOrderMSB": sys.byteorder == "big",
        "CompressedData": compressed,
    }
    lines = [f"{key} = {value}" for key, value in fields.items()] + [_SIZE_FIELD.format(0)] * compressed
    fields = {**_grid_fields(volume, count), **pairs, "DimSize": " ".join(map(str, volume.shape[:count]))}
    if volume.ndim > count:
        fields["ElementNumberOfChannels"] = volume.shape[count]
    if volume.scaling:
        fields[SLOPE], fields[INTERCEPT] = map(float, volume.scaling)
    fields["ElementType"] = next(name for name, dtype in TYPES.items() if dtype == volume.dtype.name)
    fields["ElementDataFile"] = data_name
    lines += [f"{key} = {value}" for key, value in fields.items()]
    return "\n".join([*lines, ""]).encode(errors="surrogateescape")


def _grid_fields(volume: Volume, count: int) -> dict[str, str]:
    geometry, space = volume.geometry, min(count, 3)
    placements = list(geometry.placements[:count])
    fields = {}
    if count > 3 and (unit := geometry.time_unit) and (time := placements[3]).spacing:
        placements[3] = Placement(convert_time(time.step, unit, "s"), convert_time(time.start, unit, "s"))
        fields[TIME_UNIT] = "s"
    steps, origin = np.array([(each.step, each.start) for each in placements], float).T
    code = "?" * count
    if geometry.oriented:
        # A grid that is merely turned keeps its own numbers, as one without directions does.
        signs = FRAME_SIGNS["LPS" if geometry.anatomical else geometry.frame]
        columns = (geometry.affine([0, 1, 2][:space] + [None] * (3 - space))[:3].T * signs)[:, :space]
        cosines = np.eye(count)
        cosines[:space, :space], origin[:space] = columns[:space] / steps[:space, None], columns[3]
        fields["TransformMatrix"] = _numbers(cosines)
        code = orientation_code(cosines) if count == 3 and geometry.anatomical else code
    fields["AnatomicalOrientation"] = code
    if geometry.oriented or any(each.spacing or each.pooled or each.start for each in placements):
        fields.update(Offset=_numbers(origin), ElementSpacing=_numbers(steps))
        if geometry.unit != "mm":
            fields["DistanceUnits"] = geometry.unit or "?"
    return fields


def _numbers(values: np.ndarray) -> str:
    return " ".join(repr(value + 0.0).removesuffix(".0") for value in values.ravel().tolist())


def create_sink(layout: Layout, path: Path) -> Sink:
    header, turns = layout.details
    data_path = path.with_name(layout.files[0])
    if data_path != path:
        path.write_bytes(header)
    prefix = header if data_path == path else b""
    sink = (
        _ZlibSink(data_path, prefix, path, header)
        if layout.compressed
        else RawSink(data_path, layout.volume, prefix)
    )
    return TurnedSink(sink, layout.volume) if turns else sink


class _ZlibSink(Sink):
    """Writes `prefix` and one zlib stream, and then puts the stream's length in the header, as ITK needs."""

    def __init__(self, path: Path, prefix: bytes, header_path: Path, header: bytes) -> None:
        self._header_path, self._size_at = header_path, header.index(_SIZE_FIELD.format(0).encode())
        self._start = len(prefix)
        self._runs = ZlibRuns(path.open("wb"))
        self._runs.file.write(prefix + ZLIB_START)

    def encode(self, region: Region, block: np.ndarray) -> Deflated:
        return deflate(byte_view(block), "zlib")

    def store(self, encoded: Deflated) -> None:
        self._runs.append(encoded)

    def finish(self) -> None:
        with self._runs.file as file:
            file.write(self._runs.ending())
            size = file.tell() - self._start
        with self._header_path.open("r+b") as file:
            file.seek(self._size_at)
            file.write(_SIZE_FIELD.format(size).encode())

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._runs.file.close()


def check_replaceable(path: Path, layout: Layout) -> None:
    """Many programs write .raw files, so one is replaced only along with the header that names it."""
    advice = "Remove it yourself, or choose another name."
    if not path.is_file():
        raise OutputError(path, f"it exists, and is not a file. {advice}")
    header_path = path.with_name(layout.files[-1])
    if path != header_path and not _is_data_of(header_path, path):
        raise OutputError(
            path, f"it exists, and is not the data file of an earlier {header_path.name}. {advice}"
        )


def _is_data_of(header_path: Path, path: Path) -> bool:
    if header_path.is_file():
        with contextlib.suppress(InputError), header_path.open("rb") as file:
            return read_header(file, header_path).data_path == path
    return False
