"""Writing MRC2014: the input's own header moved to the new grid, or a new one for another format's volume."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from mrcfile.dtypes import HEADER_DTYPE, get_ext_header_dtype
from mrcfile.utils import machine_stamp_from_byte_order, mode_from_dtype

from poolcli.errors import OutputError
from poolcli.formats.base import Layout, Sink, Target
from poolcli.formats.fitting import (
    MovedFrom,
    arrange_by_letter,
    gzip_by_suffix,
    unchunked_warnings,
    widen_type,
)
from poolcli.formats.mrc import header as fields
from poolcli.formats.mrc.statistics import MeasuringSink, mark_undetermined
from poolcli.formats.streams import GZIP_WRITING, GzipSink
from poolcli.model.access import Access
from poolcli.model.geometry import IndexMap
from poolcli.model.volume import Volume

_TYPES = ("int8", "int16", "uint16", "float16", "float32", "complex64")
_VERSION = 20141
_MAX_LENGTH = 2**31 - 1
_LABEL_BYTES = 80
_SYMMETRY_RECORDS = (b"CCP4", b"MRCO")
_SECTION_RECORDS = (b"SERI", b"AGAR", b"FEI1", b"FEI2", b"HDF5")
_SERIALEM_PIECE_COORDINATES = 2


def plan_output(volume: Volume, target: Target) -> Layout:
    if target.suffix.endswith(".bz2"):
        raise OutputError(target.path, "bzip2 is read but not written. End the name in .gz instead.")
    gzipped = gzip_by_suffix(target, target.suffix.endswith(".gz"))
    if volume.dtype == np.uint8:
        volume = replace(volume, dtype=np.dtype("u2"))  # As mrcfile does: mode 0 is signed.
    stored = widen_type(volume, target, _TYPES).in_unit("angstrom")
    native = volume.native if isinstance(volume.native, fields.Native) else None
    moved_from: MovedFrom = tuple(range(volume.ndim))
    warnings = list(unchunked_warnings(target))
    if native is None:
        stored, moved_from = _arrange(stored, target, warnings)
    lengths = [stored.shape[-1], stored.shape[-2], math.prod(stored.shape[:-2])]
    if max(lengths) > _MAX_LENGTH:
        raise OutputError(target.path, "an MRC axis holds under 2^31 voxels. Write .npy or .h5.")
    sized = any(stored.geometry.placements[axis].spacing for axis in stored.spatial_axes)
    if sized and stored.geometry.unit is None:
        warnings.append("The voxel size has no unit, so MRC takes it as angstroms; --unit states another.")

    with np.errstate(all="ignore"):
        header, extended = _inherit(native, stored, warnings) if native else (_new_header(stored), b"")
    fields.set_fields(header, fields.LENGTH_FIELDS, lengths)
    header["mode"], header["nsymbt"] = mode_from_dtype(stored.dtype), len(extended)
    header["map"], header["nversion"] = b"MAP ", _VERSION
    header["machst"] = machine_stamp_from_byte_order("=")
    mark_undetermined(header)
    return Layout(
        stored,
        moved_from,
        files=(target.path.name,),
        access=GZIP_WRITING if gzipped else Access(),
        compressed=gzipped,
        warnings=tuple(warnings),
        details=(header, extended),
    )


def create_sink(layout: Layout, path: Path) -> Sink:
    header, extended = layout.details
    if layout.compressed:
        return GzipSink(path, header.tobytes() + extended)
    return MeasuringSink(path, layout.volume, header, extended)


def _arrange(volume: Volume, target: Target, warnings: list[str]) -> tuple[Volume, MovedFrom]:
    """Put the axes in z, y, x order, behind at most one other that makes a stack."""
    if any(letter in "tc" and length > 1 for letter, length in zip(volume.axes, volume.shape, strict=True)):
        warnings.append("MRC has no time or channel axis, so that axis is written as a plain stack.")
    geometry, kept = volume.geometry.aligned(volume.xyz)
    faithful = "position" in kept
    if not faithful:
        warnings.append("MRC cannot hold a rotated, flipped or sheared grid; write .nii or .nrrd to keep it.")
    volume = replace(volume, geometry=geometry, axes=volume.axes.replace("c", "n"))
    stored, moved_from = arrange_by_letter(volume, target, "tzyx", fortran=False, required="yx")
    return replace(stored, axes=stored.axes.replace("t", "n")), moved_from


def _new_header(volume: Volume) -> np.ndarray:
    header = np.zeros((), HEADER_DTYPE)
    fields.set_fields(header, fields.AXIS_FIELDS, [1, 2, 3])
    header["cellb"] = (90, 90, 90)
    if "z" in volume.axes:
        header["ispg"] = fields.VOLUME_STACK if volume.ndim == 4 else fields.SINGLE_VOLUME
    elif volume.shape[:-2] == (1,):
        header["ispg"] = fields.SINGLE_VOLUME  # A stack of one would be read as a plain image.
    sampling = [1 if axis is None else volume.shape[axis] for axis in volume.xyz]
    fields.set_fields(header, fields.SAMPLING_FIELDS, sampling)
    placements = [volume.placement(letter) for letter in "xyz"]
    # ChimeraX ignores every voxel size if one of the three is missing.
    if any(placement.spacing for placement in placements):
        steps = [placement.step for placement in placements]
        if "z" not in volume.axes:
            steps[2] = steps[0]
        header["cella"] = tuple(step * count for step, count in zip(steps, sampling, strict=True))
        header["origin"] = tuple(placement.start for placement in placements)
    text = " ".join(volume.description.split()).encode("ascii", "replace")
    _set_labels(header, [text[start : start + _LABEL_BYTES] for start in range(0, 800, _LABEL_BYTES)])
    return header


def _set_labels(header: np.ndarray, labels: list[bytes]) -> None:
    labels = [label for label in labels if label.strip()]
    header["label"] = b""
    header["label"][: len(labels)] = labels
    header["nlabl"] = len(labels)


def _inherit(native: fields.Native, volume: Volume, warnings: list[str]) -> tuple[np.ndarray, bytes]:
    header = native.header.copy()
    _set_labels(header, fields.labels(header))
    if fields.from_imod(header):
        fields.imod_fields(header)["flags"] |= fields.IMOD_SIGNED_BYTES
    same_cell = _resample_cell(header, native, volume)
    _place(header, native, volume)

    stacked = fields.is_volume_stack(header)
    group = int(header["ispg"]) - (fields.VOLUME_STACK - 1 if stacked else 0)
    lost_symmetry = group > fields.SINGLE_VOLUME and not same_cell
    if lost_symmetry:
        warnings.append("The new grid does not divide the unit cell, so the space group is set to P1.")
    if lost_symmetry or group < 0 or (group == fields.IMAGE_STACK and volume.shape[:-2] == (1,)):
        header["ispg"] = fields.VOLUME_STACK if stacked else fields.SINGLE_VOLUME

    kind = _extended_kind(native)
    extended = b""
    if kind in _SYMMETRY_RECORDS:
        extended = b"" if lost_symmetry else native.extended
    elif kind in _SECTION_RECORDS:
        extended = _section_records(kind, native, volume)
    if not extended and kind not in _SYMMETRY_RECORDS and native.extended.strip(b"\0"):
        warnings.append("The MRC extended header is left out, since it may not describe the new sections.")
    header["exttyp"] = kind if extended else b""
    if not extended:
        fields.imod_fields(header)["nint"] = fields.imod_fields(header)["nreal"] = 0
    return header, extended


def _resample_cell(header: np.ndarray, native: fields.Native, volume: Volume) -> bool:
    """Set the cell and its sampling to give the new voxel size. Return whether the cell is as it was."""
    old_sizes = fields.voxel_sizes(native.header)
    sampling = [max(count, 1) for count in fields.integers(header, fields.SAMPLING_FIELDS)]
    sizes = [size or 0.0 for size in old_sizes]
    old_cell = np.multiply(sizes, sampling)
    for edge, axis in enumerate(native.xyz):
        if axis is not None:
            placement = volume.geometry.placements[axis]
            sizes[edge] = placement.spacing or sizes[edge] * placement.index_map.step
            if sampling[edge] == native.shape[axis]:
                sampling[edge] = volume.shape[axis]
            else:
                sampling[edge] = min(max(round(sampling[edge] / placement.index_map.step), 1), _MAX_LENGTH)
    if fields.is_volume_stack(header):
        sampling[2] = volume.shape[1]
    elif volume.ndim == 3 and native.xyz[2] is None:
        sampling[2] = 1  # It marks a stack of images, whatever the output's suffix.
    cell = np.multiply(sizes, sampling)
    fields.set_fields(header, fields.SAMPLING_FIELDS, sampling)
    header["cella"] = tuple(cell)
    return bool(np.allclose(cell, old_cell, rtol=1e-6, atol=0))


def _place(header: np.ndarray, native: fields.Native, volume: Volume) -> None:
    """Start indices are whole numbers, so a shift of part of a voxel goes in the origin field instead."""
    placements = volume.geometry.placements
    maps = [IndexMap() if axis is None else placements[axis].index_map for axis in native.xyz]
    steps, shifts = np.array(maps).T
    starts = (fields.start_indices(native.header) + shifts) / steps
    by_index = fields.stated_origin(native.header) is None and not volume.geometry.restated
    if by_index and (starts == starts.round()).all() and np.abs(starts).max() < _MAX_LENGTH:
        origin = np.zeros(3)
    else:
        starts = np.zeros(3)
        origin = fields.first_voxel(native.header)
        placed = volume.geometry.affine(native.xyz)[:3, 3]
        for edge, axis in enumerate(native.xyz):
            if volume.geometry.oriented or (axis is not None and placements[axis].spacing):
                origin[edge] = placed[edge]
            elif axis is not None:
                origin[edge] += shifts[edge]
    header["origin"] = tuple(origin)
    order = fields.integers(header, fields.AXIS_FIELDS)
    fields.set_fields(header, fields.START_FIELDS, [int(starts[edge - 1]) for edge in order])


def _extended_kind(native: fields.Native) -> bytes:
    """The extended header's type, which files from before MRC2014 leave blank."""
    stated = native.header["exttyp"].item()
    if stated in _SYMMETRY_RECORDS + _SECTION_RECORDS:
        return stated
    text = native.extended
    if text and len(text) % _LABEL_BYTES == 0 and text.isascii() and text.decode().isprintable():
        return b"CCP4"
    return (
        b"SERI" if fields.from_imod(native.header) and fields.imod_fields(native.header)["nint"] > 0 else b""
    )


def _section_records(kind: bytes, native: fields.Native, volume: Volume) -> bytes:
    """One record a section, such as its tilt angle. They hold only while the sections stay as they are."""
    *sections, rows, columns = volume.geometry.placements
    if native.swapped or volume.shape[:-2] != native.shape[:-2] or any(each.pooled for each in sections):
        return b""
    if kind == b"SERI" and fields.imod_fields(native.header)["nreal"] & _SERIALEM_PIECE_COORDINATES:
        return b""  # A montage's, in the old pixels.
    record = get_ext_header_dtype(kind)
    if record is None:
        return native.extended
    content = bytearray(native.extended)
    count = math.prod(native.shape[:-2])
    if len(content) < count * record.itemsize:
        return b""
    records = np.frombuffer(content, record, count)
    if (records["Metadata size"] != record.itemsize).any():
        return b""
    records["Pixel size X"] *= columns.index_map.step
    records["Pixel size Y"] *= rows.index_map.step
    return bytes(content)
