"""MetaImage: .mha, and .mhd with its data file. The shape is DimSize, fastest axis first, and then channels."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from poolcli.errors import InputError, damaged
from poolcli.formats.base import Source
from poolcli.formats.itk import custom_entries, declares_labels, readable
from poolcli.formats.metaimage.header import (
    INTERCEPT,
    SLOPE,
    TIME_UNIT,
    TYPES,
    Header,
    orientation_code,
    read_header,
)
from poolcli.formats.metaimage.writing import check_replaceable, create_sink, plan_output
from poolcli.formats.raw import RawSource
from poolcli.formats.streams import StreamSource, refuse_compressed
from poolcli.formats.trailing import open_last_raw
from poolcli.formats.vectors import may_be_vectors
from poolcli.model.geometry import FRAME_SIGNS, Geometry, Placement
from poolcli.model.metadata import Entry
from poolcli.model.units import length_unit, time_unit
from poolcli.model.volume import MAX_AXES, Scaling, Volume

__all__ = ["check_replaceable", "create_sink", "open_source", "plan_output"]

_READ_TYPES = TYPES | {"MET_LONG": "int32", "MET_ULONG": "uint32", "MET_ASCII_CHAR": "int8"}
_SEVERAL_FILES = re.compile(r"LIST(\s.*)?|.*%\d*d.*")
_UNSET = re.compile(
    r"(CenterOfRotation|SequenceID)=[-0. ]*|Modality=MET_MOD_UNKNOWN|(Parent)?ID=-1|Color=1 1 1 1"
)


def open_source(path: Path, pick: str | None) -> Source:
    refuse_compressed(path, "a MetaImage header")
    with path.open("rb") as file, np.errstate(all="ignore"):
        header = read_header(file, path)
        volume, end = _describe(header), file.tell()
    data_path = _find_data(header)
    (skip,) = header.integers("HeaderSize")
    if skip < -1:
        raise damaged(path, f"its HeaderSize is {skip}")
    start = skip if skip > 0 else end if data_path == path else 0
    source = _open_voxels(header, data_path, start, skip, volume)
    source.files = tuple(dict.fromkeys((path, data_path)))
    return source


def _find_data(header: Header) -> Path:
    """ITK also finds a data file that was gzipped afterwards."""
    for path in (header.data_path, Path(f"{header.data_path}.gz")):
        if path.is_file():
            return path
    name = header.fields["ElementDataFile"]
    if _SEVERAL_FILES.fullmatch(name[:4096]):
        raise InputError(
            header.path,
            f"its voxels are spread over several files (ElementDataFile = {name}). "
            "Save it as one .mha with SimpleITK or c3d.",
        )
    raise InputError(header.path, f"its data file, {name!r}, is missing. Put it beside the header.")


def _open_voxels(header: Header, path: Path, start: int, skip: int, volume: Volume) -> Source:
    if path == header.data_path and not header.flag("BinaryData", default=True):
        return StreamSource(path, 0, volume, "text", start=start, exact=True)
    if path != header.data_path or header.flag("CompressedData"):
        with path.open("rb") as file:
            file.seek(min(start, path.stat().st_size))
            is_gzip = file.read(2) == b"\x1f\x8b"
        return StreamSource(path, 0, volume, "gzip" if is_gzip else "zlib", start=start, exact=True)
    if skip < 0:
        return RawSource(path, max(path.stat().st_size - volume.nbytes, start), volume)
    # A header that skips into another format's file may describe just a part of it.
    return (RawSource if skip else open_last_raw)(path, start, volume)


def _describe(header: Header) -> Volume:
    (count,) = header.integers("NDims")
    if not 1 <= count <= MAX_AXES:
        raise damaged(header.path, f"its NDims is {count}")
    shape, order, axes = (
        header.integers("DimSize", count),
        [*range(count)][::-1],
        "xyzt"[:count].ljust(count, "n"),
    )
    if min(*shape, header.channels) < 1:
        raise damaged(header.path, "it has an empty axis")
    geometry = _geometry(header, count)
    if header.channels > 1:
        shape, order, axes = [*shape, header.channels], [*order, count], axes + "c"
        geometry = replace(geometry, placements=(*geometry.placements, Placement()))
    slope, intercept = (
        header.numbers(name, np.array([unset]))[0] for name, unset in ((SLOPE, 1), (INTERCEPT, 0))
    )
    volume = Volume(
        tuple(shape),
        _voxel_type(header),
        tuple(order),
        geometry,
        axes,
        scaling=Scaling(float(slope), float(intercept)) if slope and (slope, intercept) != (1, 0) else None,
        labels=declares_labels(header.pairs),
        description=readable(header.fields.get("Comment", "")),
        native=header,
    )
    volume = replace(volume, vector_frame="LPS" if may_be_vectors(volume) else None)
    pairs = {key: value for key, value in header.pairs.items() if not _UNSET.fullmatch(f"{key}={value}")}
    return replace(volume, entries=(*_unused_fields(header, count), *custom_entries(pairs, volume)))


def _voxel_type(header: Header) -> np.dtype:
    spelled = header.fields["ElementType"]
    if (name := _READ_TYPES.get(spelled.removesuffix("_ARRAY"))) is None:
        raise InputError(
            header.path,
            f"the MetaImage type {spelled[:40]!r} is not supported. Save it as integers or floats.",
        )
    return np.dtype(name).newbyteorder(">" if header.flag("BinaryDataByteOrderMSB") else "<")


def _geometry(header: Header, count: int) -> Geometry:
    fields, space = header.fields, min(count, 3)
    steps = header.numbers("ElementSpacing", np.ones(count))
    origin = header.numbers("Offset", np.zeros(count))
    cosines = header.numbers("TransformMatrix", np.eye(count))  # A row for each axis.
    known = [abs(step) if step and "ElementSpacing" in fields else None for step in steps.tolist()]
    starts = origin.tolist() if "Offset" in fields else [None] * count
    geometry = Geometry(
        tuple(map(Placement, known, starts)),
        length_unit(fields.get("DistanceUnits", "mm")) if any(known[:space]) else None,
        time_unit(fields.get(TIME_UNIT)),
        frame="LPS",
    )
    if not np.allclose(cosines[space:], np.eye(count)[space:]) or cosines[:space, space:].any():
        raise damaged(header.path, "its TransformMatrix turns the axes after the third")
    # Without a matrix the grid lies along LPS, unless the header disowns that or places nothing.
    is_placed = any(known[:space]) or origin[:space].any()
    disowns = fields.get("AnatomicalOrientation", "").startswith("?") and (steps >= 0).all()
    if "TransformMatrix" not in fields and (disowns or not is_placed):
        return geometry

    affine = np.eye(4)
    affine[:space, :space] = cosines[:space, :space].T * np.where(steps, steps, 1)[:space]
    affine[:space, 3] = origin[:space]
    if not 0 < abs(np.linalg.det(affine)) < math.inf:
        raise damaged(header.path, "its TransformMatrix is singular")
    oriented = Geometry.from_affine(np.diag([*FRAME_SIGNS["LPS"], 1]) @ affine, range(space), count)
    for axis, placement in enumerate(oriented.placements[:space]):
        # Rounded cosines must not blur the stated spacing.
        is_unit = math.isclose(math.hypot(*cosines[axis]), 1, rel_tol=1e-4)
        spacing = known[axis] if is_unit else placement.spacing
        geometry = geometry.with_placement(axis, replace(placement, spacing=spacing))
    return replace(geometry, position=oriented.position)


def _unused_fields(header: Header, count: int) -> Iterator[Entry]:
    """Those that say something else than the fields which ITK goes by."""
    steps = header.numbers("ElementSpacing", np.ones(count))
    if not np.allclose(header.numbers("ElementSize", steps), steps, atol=0):
        yield Entry("ElementSize")
    stated = header.fields.get("AnatomicalOrientation", "?")
    cosines = header.numbers("TransformMatrix", np.eye(count))
    if count == 3 and "?" not in stated and not _agrees(stated, cosines):
        yield Entry("AnatomicalOrientation")


def _agrees(stated: str, cosines: np.ndarray) -> bool:
    """Programs differ on how to name a very oblique grid."""
    return stated == orientation_code(cosines) or abs(cosines).max(axis=1).min() < 0.8
