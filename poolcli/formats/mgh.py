"""FreeSurfer's MGH and MGZ: a header, big-endian voxels, then a footer of scan parameters and tags."""

from __future__ import annotations

import contextlib
import io
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from nibabel.freesurfer.mghformat import DATA_OFFSET, MGHHeader, data_type_codes, header_dtype

from poolcli.errors import OutputError, damaged
from poolcli.formats.base import MAX_METADATA_BYTES, Layout, Sink, Source, Target
from poolcli.formats.fitting import (
    MovedFrom,
    arrange_by_letter,
    gzip_by_suffix,
    move_axes,
    unchunked_warnings,
    widen_type,
)
from poolcli.formats.raw import too_long, truncated
from poolcli.formats.streams import GZIP_WRITING, create_voxels, open_content, open_voxels
from poolcli.formats.trailing import MOST_PADDING, check_rest
from poolcli.model.access import Access
from poolcli.model.geometry import Geometry, Placement
from poolcli.model.metadata import Entry, Fact
from poolcli.model.units import convert_time
from poolcli.model.volume import Shape, Volume

_TYPES = ("uint8", "int16", "uint16", "int32", "float32")
_LABEL_INTENT = 1
_CORONAL = np.array([[-1, 0, 0], [0, 0, 1], [0, -1, 0]])
"""The directions that FreeSurfer assumes, as columns, for a file that states none."""
_PARAMETERS = struct.Struct(">5f")  # TR in ms, flip angle, TE, TI, field of view.
_MAX_TAGS = 2**16
_COLOUR_TABLE_TAG, _OLD_TRANSFORM_TAG = 1, 30
_BARE_TAGS = (2, 20)
_TAG_ENTRIES = {
    _COLOUR_TABLE_TAG: Entry("colour table", of_quantity=True),
    3: Entry("command history"),
    **dict.fromkeys((10, 11, 12, 13, 14), Entry("warp tags", (0, 1, 2))),
    **dict.fromkeys((_OLD_TRANSFORM_TAG, 31), Entry("Talairach transform")),
    33: Entry("auto-align matrix"),
    41: Entry("phase encoding direction"),
    42: Entry("frame records", (3,)),
    43: Entry("field strength"),
    44: Entry("original RAS-to-voxel matrix", (0, 1, 2)),
}


@dataclass(frozen=True)
class _Native:
    shape: Shape
    dof: int
    parameters: tuple[float, ...]
    tags: tuple[tuple[str, bytes], ...]
    """Each tag's bytes, with the name of its entry."""


def open_source(path: Path, pick: str | None) -> Source:
    with open_content(path) as file:
        start = file.read(DATA_OFFSET)
    if len(start) < DATA_OFFSET:
        raise truncated(path, "it ends inside the header")
    header = np.frombuffer(start, header_dtype, 1)[0]
    # FreeSurfer 7.4 and later keep an intent in the version's upper bytes.
    intent, version = divmod(int(header["version"]), 256)
    shape = tuple(header["dims"][: 3 if header["dims"][3] == 1 else 4].tolist())
    if version != 1 or min(shape) < 1 or int(header["type"]) not in data_type_codes.value_set():
        raise damaged(path, f"its MGH header has version {version}, type {header['type']}, shape {shape}")
    volume = Volume.plain(shape, data_type_codes.numpy_dtype[int(header["type"])], fortran=True)
    volume = replace(volume, axes="xyzt"[: len(shape)], geometry=_geometry(header, shape, path))
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(open_voxels(path, DATA_OFFSET, volume))
        source.volume = _with_footer(volume, path, int(header["dof"]), intent)
        stack.pop_all()
    return source


def _geometry(header: np.void, shape: Shape, path: Path) -> Geometry:
    with np.errstate(all="ignore"):
        sizes = header["delta"].astype(float)
        affine = _centred(header["Mdc"].T * sizes, header["Pxyz_c"], shape)
    if header["goodRASFlag"] <= 0 or not affine[:3, :3].any(axis=0).all():
        return replace(Geometry.unknown(len(shape)), unit="mm")
    if not np.isfinite(affine).all():
        raise damaged(path, "its MGH geometry is not finite")
    geometry = Geometry.from_affine(affine, (0, 1, 2), len(shape), "mm")
    for axis, size in enumerate(sizes.tolist()):
        geometry = geometry.with_placement(axis, replace(geometry.placements[axis], spacing=abs(size)))
    return geometry


def _centred(directions: np.ndarray, centre: np.ndarray, shape: Shape) -> np.ndarray:
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = directions, centre - directions @ shape[:3] / 2
    return affine


def _read_footer(path: Path, volume: Volume) -> bytes:
    footer = bytearray()
    with open_content(path) as file:
        file.seek(DATA_OFFSET + volume.nbytes)
        while piece := file.read(2**16):
            footer += piece
            if len(footer) > MAX_METADATA_BYTES:
                raise damaged(path, "over 256 MiB follow its voxels")
    return bytes(footer)


def _with_footer(volume: Volume, path: Path, dof: int, intent: int) -> Volume:
    footer = _read_footer(path, volume)
    found = list(_tags(footer))
    rest = footer[_PARAMETERS.size + sum(len(content) for _, content in found) :]
    # Voxels that a wrong shape leaves over are followed by the true footer, so they need not be whole planes.
    if not found and check_rest(io.BytesIO(rest), path, volume) > MOST_PADDING and rest.strip(b"\0"):
        raise too_long(path, len(rest), volume)
    parameters = _PARAMETERS.unpack(footer[: _PARAMETERS.size].ljust(_PARAMETERS.size, b"\0"))
    notable = dict(zip(("TR", "flip angle", "TE", "TI"), parameters, strict=False), dof=dof > 1)
    if volume.ndim == 4 and 0 < parameters[0] < math.inf:
        geometry = volume.geometry.with_placement(3, Placement(notable.pop("TR")))
        volume = replace(volume, geometry=replace(geometry, time_unit="ms"))
    entries = [Entry(name) for name, value in notable.items() if value]
    if intent > _LABEL_INTENT:
        entries.append(Entry("intent"))
    if rest.strip(b"\0"):
        entries.append(Entry("unreadable tags"))

    labels = intent == _LABEL_INTENT
    tags = []
    for tag, content in found:
        entry = _TAG_ENTRIES.get(tag, Entry(f"tag {tag}"))
        if tag == _COLOUR_TABLE_TAG and (labels or volume.dtype.kind in "iu"):
            labels, entry = True, replace(entry, of_labels=True)
        # FreeSurfer writes these tags whether or not it knows a value.
        if tag not in (41, 42, 43) or content[12:].strip(b"\0") not in (b"", b"UNKNOWN"):
            entries.append(entry)
            tags.append((entry.name, content))
    native = _Native(volume.shape, dof, parameters, tuple(tags))
    return replace(volume, labels=labels, entries=tuple(dict.fromkeys(entries)), native=native)


def plan_output(volume: Volume, target: Target) -> Layout:
    gzipped = gzip_by_suffix(target, target.suffix != ".mgh")
    native = volume.native if isinstance(volume.native, _Native) else None
    given = replace(widen_type(volume, target, _TYPES), scaling=None).in_unit("mm")
    stored = given
    moved_from: MovedFrom = tuple(range(volume.ndim))
    if not native:
        frames = replace(given, axes=given.axes.replace("c", "n"))  # MGH has one axis for time and channels.
        stored, moved_from = arrange_by_letter(frames, target, "xyzt", fortran=True, required="xyz")
    if stored.shape[3:] == (1,):
        moved_from = moved_from[:3]
    if max(stored.shape) >= 2**31:
        raise OutputError(target.path, "an MGH axis holds under 2^31 voxels. Write .nii or .h5.")
    stored = move_axes(given, moved_from, stored.axes[: len(moved_from)], fortran=True)
    stored = replace(
        stored, dtype=stored.dtype.newbyteorder(">"), geometry=replace(stored.geometry, unit="mm")
    )

    warnings = unchunked_warnings(target)
    geometry = volume.geometry
    if not (geometry.unit or geometry.oriented) and Fact.VOXEL_SIZE in volume.metadata:
        warnings += ("The voxel size has no unit, so MGH takes it as millimetres; --unit states another.",)
    with np.errstate(all="ignore"):
        details = _header(stored, native), _footer(stored, native)
    return Layout(
        stored,
        moved_from,
        files=(target.path.name,),
        access=GZIP_WRITING if gzipped else Access(),
        compressed=gzipped,
        warnings=warnings,
        details=details,
        kept=frozenset(_kept(volume, native)),
    )


def _kept(volume: Volume, native: _Native | None) -> Iterator[str]:
    yield from (Fact.VOXEL_SIZE, Fact.POSITION, Fact.ORIENTATION)
    if all(length == 1 or letter != "c" for letter, length in zip(volume.axes, volume.shape, strict=True)):
        yield Fact.AXIS_NAMES
    if volume.geometry.time_unit:
        yield Fact.TIME_STEP
    if native:
        # nibabel refuses a file that states an intent.
        yield from {entry.name for entry in volume.entries} - {"intent", "unreadable tags"}
        if any(entry.of_labels for entry in volume.entries):
            yield Fact.LABELS


def create_sink(layout: Layout, path: Path) -> Sink:
    return create_voxels(path, layout.volume, *layout.details, gzipped=layout.compressed)


def _header(volume: Volume, native: _Native | None) -> bytes:
    geometry = volume.geometry
    affine = geometry.ras_affine((0, 1, 2))
    if native and not geometry.oriented:
        affine = _centred(_CORONAL, np.zeros(3), native.shape) @ affine
    sizes = np.linalg.norm(affine[:3, :3], axis=0)
    header = MGHHeader()
    header.set_data_dtype(volume.dtype)
    header.set_data_shape(volume.shape)
    if native:
        header["dof"] = native.dof
        sizes = np.array([placement.step for placement in geometry.placements[:3]])
    header["delta"] = sizes
    header["Mdc"] = (affine[:3, :3] / sizes).T
    header["Pxyz_c"] = affine[:3, 3] + affine[:3, :3] @ volume.shape[:3] / 2
    return header.binaryblock[: header_dtype.itemsize].ljust(DATA_OFFSET, b"\0")


def _footer(volume: Volume, native: _Native | None) -> bytes:
    parameters = np.array(native.parameters if native else np.zeros(5))
    placements = volume.geometry.placements
    if volume.ndim == 4 and placements[3].spacing and volume.geometry.time_unit:
        parameters[0] = convert_time(placements[3].spacing, volume.geometry.time_unit, "ms")
    parameters[4] = max(volume.shape[axis] * placements[axis].step for axis in range(3))
    tags = [content for name, content in native.tags if volume.has(name)] if native else []
    return b"".join([parameters.astype(">f4").tobytes(), *tags])


def _tags(footer: bytes) -> Iterator[tuple[int, bytes]]:
    """Each whole tag with its bytes, up to the first that makes no sense."""
    file = io.BytesIO(footer)
    file.seek(_PARAMETERS.size)
    for _ in range(_MAX_TAGS):
        start = file.tell()
        try:
            tag = _number(file)
            if tag == _COLOUR_TABLE_TAG:
                _skip_colour_table(file)
            elif tag == _OLD_TRANSFORM_TAG:
                file.seek(_number(file) - 1, io.SEEK_CUR)  # Its length counts a NUL that is never written.
            elif tag not in _BARE_TAGS:
                file.seek(_number(file, 8), io.SEEK_CUR)
        except (EOFError, OverflowError):
            return
        if tag == 0 or file.tell() > len(footer):
            return
        yield tag, footer[start : file.tell()]


def _number(file: BinaryIO, size: int = 4) -> int:
    if len(content := file.read(size)) < size:
        raise EOFError
    return int.from_bytes(content, "big")


def _skip_colour_table(file: BinaryIO) -> None:
    """This tag states no length. It starts with a count of entries, or a negated version if they have ids."""
    count = _number(file)
    with_ids = count >= 2**31
    if with_ids:
        _number(file)
    file.seek(_number(file), io.SEEK_CUR)  # The table's file name.
    for _ in range(_number(file) if with_ids else count):
        file.seek(4 * with_ids, io.SEEK_CUR)
        file.seek(_number(file) + 16, io.SEEK_CUR)  # A name and four colour components.
