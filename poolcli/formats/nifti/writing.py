"""Writing NIfTI: the input's own header moved to the new grid, or a new one for another format's volume."""

from __future__ import annotations

import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header

from poolcli.errors import OutputError
from poolcli.formats.base import Layout, Sink, Target
from poolcli.formats.fitting import (
    MovedFrom,
    arrange_by_letter,
    gzip_by_suffix,
    move_axes,
    unchunked_warnings,
    widen_type,
)
from poolcli.formats.nifti.header import (
    ALIGNED,
    COLOUR_TYPES,
    LABEL_INTENTS,
    LENGTH_CODES,
    SCANNER,
    TIME_BITS,
    TIME_CODES,
    Extension,
    Native,
    qform,
    sform,
    stated_step,
    voxel_sizes,
)
from poolcli.formats.nifti.pairs import half_name, half_named
from poolcli.formats.nifti.reading import stated_scaling
from poolcli.formats.streams import GZIP_WRITING, create_voxels
from poolcli.model.access import Access
from poolcli.model.geometry import IndexMap
from poolcli.model.units import convert_length, convert_time
from poolcli.model.volume import Volume

_TYPES = (
    *("uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float32", "float64", "complex64", "complex128"),
)
_NEAREST_UNIT = {"cm": "mm", "nm": "um", "angstrom": "um"}
_NEAREST_TIME_UNIT = {"h": "s", "min": "s", "ns": "us"}
_STRUCTURAL_FIELDS = ("sizeof_hdr", "magic", "eol_check", "vox_offset", "dim", "glmin", "glmax")
_MAX_NIFTI1_LENGTH = 32767
_MAX_AXES = 7
_DESCRIPTION_BYTES = 79
_VECTOR_INTENT = 1007


def plan_output(volume: Volume, target: Target) -> Layout:
    gzipped = gzip_by_suffix(target, target.suffix.endswith(".gz"))
    native = volume.native if isinstance(volume.native, Native) else None
    given = widen_type(volume, target, _TYPES)
    given = given.in_unit(_NEAREST_UNIT.get(given.geometry.unit or "", given.geometry.unit or ""))
    packed = _packs_colour(given, native)
    stored, moved_from = _keep_axes(given, native, packed) if native else _move_axes(given, target, packed)
    grid = stored.shape[:-1] if packed else stored.shape
    if len(grid) > _MAX_AXES:
        raise OutputError(target.path, f"NIfTI holds {_MAX_AXES} axes, not {len(grid)}. Write .npy or .h5.")
    if packed:
        stored = replace(stored, order=(*reversed(range(len(grid))), len(grid)))

    second_version = max(grid) > _MAX_NIFTI1_LENGTH or (native and isinstance(native.header, Nifti2Header))
    header = Nifti2Header() if second_version else Nifti1Header()
    warnings = unchunked_warnings(target)
    with np.errstate(all="ignore"):
        if native:
            _inherit(header, native, given, volume.geometry.unit)
        else:
            warnings += _fill(header, stored, packed)
        header["dim"] = (len(grid), *grid, *[1] * (_MAX_AXES - len(grid)))
        header.set_data_dtype(COLOUR_TYPES[stored.shape[-1]] if packed else stored.dtype)
        header["scl_slope"], header["scl_inter"] = stored.scaling or (1, 0)

    name = target.path.name
    paired = half_named(name) is not None
    return Layout(
        stored,
        moved_from,
        files=(half_name(name, "img"), half_name(name, "hdr")) if paired else (name,),
        access=GZIP_WRITING if gzipped else Access(),
        compressed=gzipped,
        warnings=warnings,
        details=_serialise(header, native.extensions if native else (), paired),
    )


def create_sink(layout: Layout, path: Path) -> Sink:
    header: bytes = layout.details
    if len(layout.files) == 1:
        return create_voxels(path, layout.volume, header, gzipped=layout.compressed)
    voxel_name, header_name = layout.files
    if layout.compressed:
        from isal import igzip

        header = igzip.compress(header, mtime=0)
    path.with_name(header_name).write_bytes(header)
    return create_voxels(path.with_name(voxel_name), layout.volume, b"", gzipped=layout.compressed)


def _packs_colour(volume: Volume, native: Native | None) -> bool:
    """Whether the `c` axis can be the samples of an RGB24 or RGBA32 voxel."""
    channel = volume.axis("c")
    if channel is None or not volume.colour or volume.dtype != np.uint8 or volume.scaling or volume.ndim == 1:
        return False
    return volume.shape[channel] in COLOUR_TYPES and (native is None or channel == volume.ndim - 1)


def _keep_axes(volume: Volume, native: Native, packed: bool) -> tuple[Volume, MovedFrom]:
    moved_from: list[int | None] = list(range(volume.ndim))
    letters = volume.axes
    if native.samples and not packed:
        # Samples that no longer make a colour voxel go to the fifth axis, where NIfTI keeps vectors.
        added = "".join("n" if letter in letters else letter for letter in "xyzt"[volume.ndim - 1 :])
        moved_from[-1:-1] = [None] * len(added)
        letters = letters[:-1] + added + letters[-1]
    return move_axes(volume, tuple(moved_from), letters, fortran=True), tuple(moved_from)


def _move_axes(volume: Volume, target: Target, packed: bool) -> tuple[Volume, MovedFrom]:
    stored, moved_from = arrange_by_letter(volume, target, "xyztc", fortran=True, positional=True)
    if not packed:
        return stored, moved_from
    count = 1 + max(slot for slot, axis in enumerate(moved_from[:-1]) if axis is not None)
    moved_from = (*moved_from[:count], moved_from[-1])
    return move_axes(volume, moved_from, "xyzt"[:count] + "c", fortran=True), moved_from


def _inherit(header: Nifti1Header, native: Native, volume: Volume, stated_unit: str | None) -> None:
    """Copy the input's header and correct it. Axes go by their place, whatever the user has named them."""
    old = native.header
    for name in set(header.keys()).intersection(old.keys()).difference(_STRUCTURAL_FIELDS):
        header[name] = old[name]
    old_shape = old.get_data_shape()
    maps = [placement.index_map for placement in volume.geometry.placements[: len(old_shape)]]
    pooled = {
        axis
        for axis, length in enumerate(old_shape)
        if volume.geometry.placements[axis].pooled or volume.shape[axis] != length
    }
    maps += [IndexMap()] * (_MAX_AXES - len(maps))

    _move_forms(header, old, volume, maps[:3], stated_unit)
    for axis in range(3, len(old_shape)):
        header["pixdim"][axis + 1] = float(old["pixdim"][axis + 1]) * maps[axis].step
        if volume.geometry.restated and volume.geometry.placements[axis].spacing:
            header["pixdim"][axis + 1] = volume.geometry.placements[axis].spacing
    header["toffset"] = float(old["toffset"]) + maps[3].shift * (stated_step(old, 3) or 0)

    slice_axis = (int(old["dim_info"]) >> 4 & 3 or 3) - 1
    if slice_axis in pooled:
        _clear(header, "slice_code", "slice_start", "slice_end", "slice_duration")
    was_labels = old["intent_code"] in LABEL_INTENTS
    # Any other intent that comes with a fifth axis gives each place on it a meaning.
    if not volume.same_quantity or ((not volume.labels) if was_labels else 4 in pooled):
        _clear(header, "intent_code", "intent_p1", "intent_p2", "intent_p3")
        header["intent_name"] = b""
    old_type = np.dtype("u1") if native.samples else old.get_data_dtype().newbyteorder("=")
    if not volume.same_quantity or volume.dtype != old_type or volume.scaling != stated_scaling(old):
        _clear(header, "cal_min", "cal_max")


def _clear(header: Nifti1Header, *names: str) -> None:
    for name in names:
        header[name] = 0


def _move_forms(
    header: Nifti1Header, old: Nifti1Header, volume: Volume, maps: list[IndexMap], stated_unit: str | None
) -> None:
    """Move each form on its own. The quaternion is left as it is, since no rotation changes."""
    geometry = volume.geometry
    sizes = voxel_sizes(old)
    forms = {name: form(old) for name, form in (("q", qform), ("s", sform)) if old[f"{name}form_code"]}
    if geometry.restated:
        ratio = convert_length(1, stated_unit, geometry.unit) if stated_unit and geometry.unit else 1
        sizes *= ratio
        for matrix in forms.values():
            matrix[:3] *= ratio
        for axis, placement in enumerate(geometry.placements[: min(3, int(old["dim"][0]))]):
            if placement.spacing and not np.isclose(
                size := placement.spacing / maps[axis].step, sizes[axis], atol=0
            ):
                sizes[axis] = size
                for matrix in forms.values():
                    matrix[:3, axis] *= size / np.linalg.norm(matrix[:3, axis])
        header["xyzt_units"] = int(old["xyzt_units"]) & TIME_BITS | LENGTH_CODES.get(geometry.unit or "", 0)

    steps, shifts = np.array(maps).T
    to_input = np.diag([*steps, 1])
    to_input[:3, 3] = shifts
    header["pixdim"][1:4] = sizes * steps
    if "q" in forms:
        header["qoffset_x"], header["qoffset_y"], header["qoffset_z"] = (forms["q"] @ to_input)[:3, 3]
    if "s" in forms:
        header["srow_x"], header["srow_y"], header["srow_z"] = (forms["s"] @ to_input)[:3]


def _fill(header: Nifti1Header, volume: Volume, packed: bool) -> tuple[str, ...]:
    """Describe a volume from another format, and return warnings."""
    geometry = volume.geometry
    affine = geometry.affine(volume.xyz)
    sizes = np.linalg.norm(affine[:3, :3], axis=0)
    code = SCANNER if geometry.oriented else ALIGNED
    header.set_sform(affine, code)
    header["pixdim"][1:4] = sizes
    cosines = affine[:3, :3] / sizes
    if np.allclose(cosines.T @ cosines, np.eye(3), rtol=0, atol=1e-4):  # A qform cannot hold shear.
        header.set_qform(affine, code)

    time, time_unit = volume.placement("t"), geometry.time_unit
    step, start = time.step, time.start
    if time_unit in _NEAREST_TIME_UNIT:
        step, start = (
            convert_time(value, time_unit, _NEAREST_TIME_UNIT[time_unit]) for value in (step, start)
        )
        time_unit = _NEAREST_TIME_UNIT[time_unit]
    header["pixdim"][4], header["toffset"] = step, start
    time_code = TIME_CODES.get(time_unit or "", 0) if time.spacing else 0
    header["xyzt_units"] = LENGTH_CODES.get(geometry.unit or "", 0) | time_code

    if volume.labels:
        header["intent_code"] = LABEL_INTENTS[0]
    elif not packed and volume.ndim == 5 and volume.shape[4] > 1:
        header["intent_code"] = _VECTOR_INTENT  # Without it, ITK takes the channels for a fifth dimension.
    description = volume.description.encode(errors="replace")
    header["descrip"] = description[:_DESCRIPTION_BYTES].decode(errors="ignore").encode()
    warnings = []
    if len(description) > _DESCRIPTION_BYTES:
        warnings.append(f"The description is cut to the {_DESCRIPTION_BYTES} bytes that NIfTI holds.")
    if volume.channel_names:
        warnings.append("A NIfTI file cannot hold channel names; write .ome.tif or .zarr to keep them.")
    return tuple(warnings)


def _serialise(header: Nifti1Header, extensions: tuple[Extension, ...], paired: bool) -> bytes:
    parts = [b"\1\0\0\0" if extensions else bytes(4)]
    for code, content in extensions:
        padding = bytes(-(len(content) + 8) % 16)
        parts += [
            struct.pack(f"{header.endianness}ii", 8 + len(content) + len(padding), code),
            content,
            padding,
        ]
    header["magic"] = header.pair_magic if paired else header.single_magic
    header["vox_offset"] = 0 if paired else len(header.binaryblock) + sum(map(len, parts))
    return b"".join([header.binaryblock, *parts])
