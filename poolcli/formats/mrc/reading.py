"""Opening an MRC or CCP4 file."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from mrcfile.utils import dtype_from_mode

from poolcli.errors import InputError
from poolcli.formats.base import MAX_METADATA_BYTES, Source
from poolcli.formats.mrc import header as fields
from poolcli.formats.raw import truncated
from poolcli.formats.streams import open_content, open_voxels
from poolcli.model.geometry import Geometry, Placement
from poolcli.model.volume import Shape, Volume

_STACK_SUFFIXES = (".mrcs", ".st", ".ali")
_BIG_ENDIAN_STAMP = 0x11


def open_source(path: Path, pick: str | None) -> Source:
    with open_content(path) as file, np.errstate(all="ignore"):
        block = file.read(fields.HEADER_BYTES)
        if len(block) < fields.HEADER_BYTES:
            raise truncated(path, "it ends inside the header")
        header, byte_order = _parse(block, path)
        if not 0 <= header["nsymbt"] <= MAX_METADATA_BYTES:
            raise _damaged(path, f"it claims an extended header of {header['nsymbt']:,} bytes")
        extended = file.read(int(header["nsymbt"]))
        shape, axes = _shape(header, path)
        xyz = tuple(axes.index(letter) if letter in axes else None for letter in "xyz")
        swapped = (byte_order == ">") != (sys.byteorder == "big")
        volume = replace(
            Volume.plain(shape, _voxel_type(header, path).newbyteorder(byte_order)),
            axes=axes,
            geometry=_geometry(header, xyz, len(shape)),
            description=b"".join(fields.labels(header)[:1]).decode(errors="replace"),
            native=fields.Native(header, extended, swapped, shape, xyz),
        )
    offset = fields.HEADER_BYTES + int(header["nsymbt"])
    source = open_voxels(path, offset, volume)
    if source.compression is None and (spare := path.stat().st_size - offset - volume.nbytes):
        source.warnings = (f"The file is {spare:,} bytes longer than its MRC header says.",)
    return source


def _damaged(path: Path, detail: str) -> InputError:
    return InputError(path, f"its MRC header is damaged: {detail}. Copy or export it again.")


def _parse(block: bytes, path: Path) -> tuple[np.ndarray, fields.ByteOrder]:
    """Old files have no machine stamp and some have a wrong one, so it only breaks a tie."""
    orders: tuple[fields.ByteOrder, ...] = (">", "<") if block[212] == _BIG_ENDIAN_STAMP else ("<", ">")
    for byte_order in orders:
        header = fields.parse(block, byte_order)
        axes = [abs(axis) for axis in fields.integers(header, fields.AXIS_FIELDS)]
        lengths = fields.integers(header, fields.LENGTH_FIELDS)
        if 0 <= header["mode"] < 256 and min(lengths) > 0 and sorted(axes) in ([1, 2, 3], [0, 0, 0]):
            fields.set_fields(header, fields.AXIS_FIELDS, axes if any(axes) else [1, 2, 3])
            angles = header["cellb"].item()
            if not (all(0 < angle < 180 for angle in angles) and fields.cell_edges(header)[2, 2] > 0):
                header["cellb"] = (90, 90, 90)
            return header, byte_order
    raise _damaged(path, "its shape, mode or axis order is impossible")


def _voxel_type(header: np.ndarray, path: Path) -> np.dtype:
    mode = int(header["mode"])
    if (
        mode == 0
        and fields.from_imod(header)
        and not fields.imod_fields(header)["flags"] & fields.IMOD_SIGNED_BYTES
    ):
        return np.dtype("u1")
    try:
        return dtype_from_mode(mode)
    except ValueError:
        raise InputError(
            path, f"MRC mode {mode} is not supported. Save it in mode 0, 1, 2, 4, 6 or 12."
        ) from None


def _shape(header: np.ndarray, path: Path) -> tuple[Shape, str]:
    """The shape that mrcfile shows, and its letters."""
    columns, rows, sections = fields.integers(header, fields.LENGTH_FIELDS)
    axes = "".join("xyz"[axis - 1] for axis in reversed(fields.integers(header, fields.AXIS_FIELDS)))
    depth = int(header["mz"])
    if fields.is_volume_stack(header):
        if depth < 1 or sections % depth:
            raise _damaged(path, f"its {sections} sections do not make whole volumes of {depth}")
        return (sections // depth, depth, rows, columns), "n" + axes
    if header["ispg"] == fields.IMAGE_STACK:
        if sections == 1:
            return (rows, columns), axes[1:]
        # Many tomograms have this space group too, but they sample z once for each section.
        if depth == 1 or path.name.lower().removesuffix(".gz").removesuffix(".bz2").endswith(_STACK_SUFFIXES):
            axes = "n" + axes[1:]
    return (sections, rows, columns), axes


def _geometry(header: np.ndarray, xyz: tuple[int | None, ...], ndim: int) -> Geometry:
    sizes = fields.voxel_sizes(header)
    position = fields.first_voxel(header)
    known = [
        (axis, size, start)
        for axis, size, start in zip(xyz, sizes, position.tolist(), strict=True)
        if size and axis is not None
    ]
    if header["cellb"].item() != (90, 90, 90) and all(sizes):
        affine = np.eye(4)
        affine[:3] = np.column_stack([fields.cell_edges(header) * np.array(sizes), position])
        return Geometry.from_affine(affine, xyz, ndim, "angstrom")
    geometry = replace(Geometry.unknown(ndim), unit="angstrom" if known else None)
    for axis, size, start in known:
        geometry = geometry.with_placement(axis, Placement(size, start))
    return geometry
