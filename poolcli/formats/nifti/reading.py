"""Opening a NIfTI or Analyze file."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from nibabel.nifti1 import Nifti1Header, data_type_codes

from poolcli.errors import InputError
from poolcli.formats.base import Source
from poolcli.formats.nifti.header import (
    LABEL_INTENTS,
    LENGTH_BITS,
    LENGTH_CODES,
    TIME_BITS,
    TIME_CODES,
    Native,
    damaged,
    qform,
    read_header,
    sform,
    stated_step,
    text,
)
from poolcli.formats.nifti.pairs import find_half, half_name, half_named
from poolcli.formats.raw import RawSource
from poolcli.formats.streams import open_content, open_voxels
from poolcli.model.geometry import Geometry, Placement
from poolcli.model.volume import Scaling, Volume

_CIFTI_INTENTS = range(3000, 3100)
_CIFTI_EXTENSION = 32


def open_source(path: Path, pick: str | None) -> Source:
    header_path, voxel_path = _locate(path)
    paired = header_path != voxel_path
    with open_content(header_path) as file, np.errstate(all="ignore"):
        native, offset, warnings = read_header(file, header_path, paired=paired)
        volume = _describe(native, header_path)
        if paired:
            file.read(2**20)  # Reaching the end of a gzipped header checks its checksum.
    # Bare voxels may happen to start as a gzip stream does.
    bare = voxel_path.suffix.lower() == ".img" and voxel_path.stat().st_size == offset + volume.nbytes
    source = (RawSource if paired and bare else open_voxels)(voxel_path, offset, volume)
    if paired:
        source.files = (header_path, voxel_path)
        if not volume.geometry.oriented and voxel_path.with_suffix(".mat").is_file():
            warnings.append("The orientation in SPM's .mat file beside this pair is not read.")
    source.warnings = tuple(warnings)
    return source


def _locate(path: Path) -> tuple[Path, Path]:
    """The files that hold the header and the voxels."""
    half = half_named(path.name)
    if half is None:
        return path, path
    wanted = "img" if half == "hdr" else "hdr"
    if other := find_half(path, wanted):
        return (path, other) if half == "hdr" else (other, path)
    with open_content(path) as file:
        start = file.read(348)
    if start[344:] == b"n+1\0" or start[4:8] == b"n+2\0":
        return path, path
    raise InputError(
        path,
        f"the other half of the pair, {half_name(path.name, wanted)}, is missing. Put it beside this file.",
    )


def _describe(native: Native, path: Path) -> Volume:
    header = native.header
    intent = int(header["intent_code"])
    if intent in _CIFTI_INTENTS or any(code == _CIFTI_EXTENSION for code, _ in native.extensions):
        raise InputError(
            path,
            "it is a CIFTI file, which holds a matrix and no voxel grid. "
            "Extract a volume with wb_command -cifti-separate.",
        )
    if not 1 <= header["dim"][0] <= 7:
        raise damaged(path, f"it claims {header['dim'][0]} axes")
    shape = tuple(int(length) for length in header.get_data_shape())
    if min(shape) < 1:
        raise damaged(path, f"its shape is {shape}")
    order = tuple(reversed(range(len(shape))))
    axes = "xyztcnn"[: len(shape)]
    if native.samples:
        shape, order, axes = (*shape, native.samples), (*order, len(shape)), axes.replace("c", "n") + "c"
    return Volume(
        shape,
        np.dtype("u1") if native.samples else _voxel_type(header, path),
        order,
        _geometry(header, axes),
        axes,
        scaling=None if native.samples else stated_scaling(header),
        labels=intent in LABEL_INTENTS,
        colour=bool(native.samples),
        description=text(header["descrip"]),
        native=native,
    )


def _voxel_type(header: Nifti1Header, path: Path) -> np.dtype:
    code = int(header["datatype"])
    if code not in data_type_codes.value_set():
        raise damaged(path, f"{code} is not the code of a type")
    dtype = header.get_data_dtype()
    if dtype.char not in "bBhHiIlLqQfdFD":
        raise InputError(
            path,
            f"its type, {data_type_codes.label[code]}, is not supported. "
            "Save it as integers, float32 or float64.",
        )
    return dtype


def stated_scaling(header: Nifti1Header) -> Scaling | None:
    slope, intercept = float(header["scl_slope"]), float(header["scl_inter"])
    if slope == 0 or not math.isfinite(slope):
        return None
    scaling = Scaling(slope, intercept if math.isfinite(intercept) else 0.0)
    return None if scaling == (1, 0) else scaling


def _geometry(header: Nifti1Header, axes: str) -> Geometry:
    xyz = [axis if letter in axes else None for axis, letter in enumerate("xyz")]
    geometry = Geometry.unknown(len(axes))
    if header["sform_code"] or header["qform_code"]:
        geometry = Geometry.from_affine((sform if header["sform_code"] else qform)(header), xyz, len(axes))
    for axis in xyz:
        if axis is not None and (step := stated_step(header, axis)):
            geometry = geometry.with_placement(axis, replace(geometry.placements[axis], spacing=step))
    if "t" in axes and (step := stated_step(header, 3)):
        start = float(header["toffset"])
        geometry = geometry.with_placement(3, Placement(step, start if math.isfinite(start) else None))
    units = int(header["xyzt_units"])
    return replace(
        geometry,
        unit=next((unit for unit, code in LENGTH_CODES.items() if code == units & LENGTH_BITS), None),
        time_unit=next((unit for unit, code in TIME_CODES.items() if code == units & TIME_BITS), None),
    )
