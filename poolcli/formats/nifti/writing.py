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
    RGB,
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
    DISPLACEMENT_INTENT,
    FIELD_GROUPS,
    LABEL_INTENTS,
    LENGTH_CODES,
    SCANNER,
    TIME_BITS,
    TIME_CODES,
    VECTOR_INTENT,
    Extension,
    Native,
    is_square,
    qform,
    sform,
    spacings,
    stated_scaling,
    stated_step,
    voxel_sizes,
)
from poolcli.formats.nifti.pairs import half_name, half_named
from poolcli.formats.streams import GZIP_WRITING, create_voxels
from poolcli.model.access import Access
from poolcli.model.geometry import IndexMap
from poolcli.model.metadata import Fact
from poolcli.model.units import convert_length, convert_time
from poolcli.model.volume import Regridded, Volume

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
_ALWAYS_KEPT = (
    Fact.VOXEL_SIZE,
    Fact.POSITION,
    Fact.ORIENTATION,
    Fact.TIME_STEP,
    Fact.LABELS,
    Fact.VECTOR_FRAME,
)


def plan_output(volume: Volume, target: Target) -> Layout:
    gzipped = gzip_by_suffix(target, target.suffix.endswith(".gz"))
    is_regridded = isinstance(volume.native, Regridded)
    native = volume.native.native if isinstance(volume.native, Regridded) else volume.native
    native = native if isinstance(native, Native) else None
    given = widen_type(volume, target, _TYPES)
    given = given.in_unit(_NEAREST_UNIT.get(given.geometry.unit or "", given.geometry.unit or ""))
    packed = _packs_colour(given, native)
    # Labels' shares follow the spatial axes at once, as in FSL's and SPM's tissue maps.
    if native and (not is_regridded or given.axes == "xyzc"):
        stored, moved_from = _keep_axes(given, native, packed)
    else:
        stored, moved_from = _move_axes(given, target, packed)
    grid = stored.shape[:-1] if packed else stored.shape
    if len(grid) > _MAX_AXES:
        raise OutputError(target.path, f"NIfTI holds {_MAX_AXES} axes, not {len(grid)}. Write .npy or .h5.")
    if packed:
        stored = replace(stored, order=(*reversed(range(len(grid))), len(grid)))

    second_version = max(grid) > _MAX_NIFTI1_LENGTH or (native and isinstance(native.header, Nifti2Header))
    header = Nifti2Header() if second_version else Nifti1Header()
    with np.errstate(all="ignore"):
        unit = volume.geometry.unit
        kept = _inherit(header, native, given, unit) if native else _fill(header, stored, packed)
        if native and is_regridded:
            _place(header, stored, int(native.header["sform_code"] or native.header["qform_code"]))
            header["dim_info"], kept = 0, kept - {"dim_info"}
        header["dim"] = (len(grid), *grid, *[1] * (_MAX_AXES - len(grid)))
        header.set_data_dtype(COLOUR_TYPES[stored.shape[-1]] if packed else stored.dtype)
        header["scl_slope"], header["scl_inter"] = stored.scaling or (1, 0)

    if stored.axis("t") in (None, 3) and (packed or stored.axis("c") in (None, 4)):
        kept.add(Fact.AXIS_NAMES)
    kept = kept | {RGB} if packed else kept - {RGB}
    extensions = tuple(each for each in native.extensions if volume.has(each.name)) if native else ()
    name = target.path.name
    paired = half_named(name) is not None
    return Layout(
        stored,
        moved_from,
        files=(half_name(name, "img"), half_name(name, "hdr")) if paired else (name,),
        access=GZIP_WRITING if gzipped else Access(),
        compressed=gzipped,
        warnings=unchunked_warnings(target),
        details=_serialise(header, extensions, paired),
        kept=frozenset({*_ALWAYS_KEPT, *kept}),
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


def _inherit(header: Nifti1Header, native: Native, volume: Volume, stated_unit: str | None) -> set[str]:
    """Copy the input's header, correct it, and name what it keeps.

    Axes go by their place, whatever the user has named them.
    """
    old = native.header
    for name in set(header.keys()).intersection(old.keys()).difference(_STRUCTURAL_FIELDS):
        header[name] = old[name]
    old_shape = old.get_data_shape()
    maps = [placement.index_map for placement in volume.geometry.placements[: len(old_shape)]]
    maps += [IndexMap()] * (_MAX_AXES - len(maps))

    if not isinstance(volume.native, Regridded):
        _move_forms(header, old, volume, maps[:3], stated_unit)
    for axis in range(3, len(old_shape)):
        header["pixdim"][axis + 1] = float(old["pixdim"][axis + 1]) * maps[axis].step
        if volume.geometry.restated and volume.geometry.placements[axis].spacing:
            header["pixdim"][axis + 1] = volume.geometry.placements[axis].spacing
    header["toffset"] = float(old["toffset"]) + maps[3].shift * (stated_step(old, 3) or 0)

    for entry, names in FIELD_GROUPS.items():
        for name in () if volume.has(entry) else names:
            header[name] = np.zeros_like(header[name])
    intent = int(old["intent_code"])
    has_components = len(old_shape) > 4 and not volume.geometry.placements[4].pooled
    if volume.labels:
        header["intent_code"] = intent if intent in LABEL_INTENTS else LABEL_INTENTS[0]
    elif volume.vector_frame or (intent == VECTOR_INTENT and has_components):
        header["intent_code"] = intent

    kept = {Fact.DESCRIPTION, *(entry.name for entry in volume.entries)} - set(native.analyze_notes)
    old_type = np.dtype("u1") if native.samples else old.get_data_dtype().newbyteorder("=")
    if volume.same_quantity and volume.dtype == old_type and volume.scaling == stated_scaling(old):
        kept.add(Fact.DISPLAY_RANGE)
    else:
        header["cal_min"] = header["cal_max"] = 0
    return kept - {"intent_code"} if volume.labels else kept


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
        as_read = [(size or 1) * ratio for size in spacings(old)]
        for axis, placement in enumerate(geometry.placements[: min(3, int(old["dim"][0]))]):
            size = placement.step / maps[axis].step
            if placement.spacing and not np.allclose(size, [sizes[axis], as_read[axis]], atol=0):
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


def _place(header: Nifti1Header, volume: Volume, code: int = 0) -> None:
    """Write the volume's own geometry. `code` names its world, if that is known."""
    geometry = volume.geometry
    affine = geometry.ras_affine(volume.xyz)
    sizes = np.linalg.norm(affine[:3, :3], axis=0)
    code = code or (SCANNER if geometry.oriented and geometry.anatomical else ALIGNED)
    header.set_sform(affine, code)
    header["pixdim"][1:4] = sizes
    header.set_qform(affine if is_square(affine) else None, code * is_square(affine))  # It cannot hold shear.

    time, given_unit = volume.placement("t"), geometry.time_unit or "s"
    time_unit = _NEAREST_TIME_UNIT.get(given_unit, given_unit)
    header["pixdim"][4] = convert_time(time.step, given_unit, time_unit)
    header["toffset"] = convert_time(time.start, given_unit, time_unit)
    time_code = TIME_CODES[time_unit] if time.spacing and geometry.time_unit else 0
    header["xyzt_units"] = LENGTH_CODES.get(geometry.unit or "", 0) | time_code


def _fill(header: Nifti1Header, volume: Volume, packed: bool) -> set[str]:
    """Describe a volume from another format, and name what is kept."""
    _place(header, volume)
    if volume.labels:
        header["intent_code"] = LABEL_INTENTS[0]
    elif not packed and volume.ndim == 5 and volume.shape[4] > 1:
        # Without an intent, ITK takes the channels for a fifth dimension.
        header["intent_code"] = DISPLACEMENT_INTENT if volume.vector_frame == "RAS" else VECTOR_INTENT

    kept: set[str] = set()
    description = volume.description.encode(errors="replace")
    header["descrip"] = description[:_DESCRIPTION_BYTES].decode(errors="ignore").encode()
    if len(description) <= _DESCRIPTION_BYTES:
        kept.add(Fact.DESCRIPTION)
    ranges = {channel.display_range for channel in volume.channels}
    if len(ranges) == 1 and (shared := ranges.pop()):
        header["cal_min"], header["cal_max"] = shared
        kept.add(Fact.DISPLAY_RANGE)
    return kept


def _serialise(header: Nifti1Header, extensions: tuple[Extension, ...], paired: bool) -> bytes:
    parts = [b"\1\0\0\0" if extensions else bytes(4)]
    for code, content in extensions:
        padding = bytes(-(len(content) + 8) % 16)
        size = 8 + len(content) + len(padding)
        parts += [struct.pack(f"{header.endianness}ii", size, code), content, padding]
    header["magic"] = header.pair_magic if paired else header.single_magic
    header["vox_offset"] = 0 if paired else len(header.binaryblock) + sum(map(len, parts))
    return b"".join([header.binaryblock, *parts])
