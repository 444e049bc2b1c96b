"""A header as it lies in a file, checked and brought to one form for all three versions."""

from __future__ import annotations

import functools
import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from nibabel.nifti1 import Nifti1Header, extension_codes
from nibabel.nifti2 import Nifti2Header
from nibabel.spatialimages import HeaderDataError
from nibabel.spm2analyze import Spm2AnalyzeHeader

from poolcli.errors import InputError, damaged
from poolcli.formats.base import MAX_METADATA_BYTES
from poolcli.formats.raw import truncated
from poolcli.model.volume import Scaling

LENGTH_CODES = {"m": 1, "mm": 2, "um": 3}
TIME_CODES = {"s": 8, "ms": 16, "us": 24}
LENGTH_BITS, TIME_BITS = 0x07, 0x38
LABEL_INTENTS = (1002, 1003)
DISPLACEMENT_INTENT, VECTOR_INTENT = 1006, 1007
"""ITK takes the components of the first as RAS, and leaves those of the second in its own LPS."""
FIELD_GROUPS = {
    "intent_code": ("intent_code", "intent_p1", "intent_p2", "intent_p3"),
    "intent_name": ("intent_name",),
    "slice timing": ("slice_code", "slice_duration", "slice_start", "slice_end"),
}
"""The fields that pooling can make false, by the name of their entry."""
COLOUR_TYPES = {3: 128, 4: 2304}
"""The datatype code for each number of samples in a colour voxel."""
SCANNER, ALIGNED = 1, 2

_CLASSES = {348: Nifti1Header, 540: Nifti2Header}
_FORM_CODES = range(1, 6)
_MAX_EXTENSIONS = 2**16
_ANALYZE_FIELDS = ("dim", "datatype", "pixdim", "vox_offset", "cal_min", "cal_max", "descrip", "aux_file")
_ANALYZE_NOTES = ("orient", "cal_units", "generated", "scannum", "patient_id", "exp_date", "exp_time")


class Extension(NamedTuple):
    code: int
    content: bytes

    @property
    def name(self) -> str:
        label = extension_codes.label.get(self.code) if self.code else None
        return f"{label} extension" if label else f"extension {self.code}"


@dataclass(frozen=True)
class Native:
    """What a NIfTI input leaves in Volume.native."""

    header: Nifti1Header
    extensions: tuple[Extension, ...]
    is_analyze: bool = False
    analyze_notes: tuple[str, ...] = ()
    """The Analyze fields that are set and that NIfTI has no place for."""

    @property
    def samples(self) -> int:
        """The samples in a colour voxel; 0 for any other type."""
        return next((count for count, code in COLOUR_TYPES.items() if code == self.header["datatype"]), 0)


def read_header(file: BinaryIO, path: Path, *, paired: bool) -> tuple[Native, int, list[str]]:
    """The header, the offset of the voxels, and warnings. Only a pair may be Analyze."""
    warnings: list[str] = []
    header = _read_fixed_part(file, path)
    size = len(header.binaryblock)
    offset = float(header["vox_offset"])
    if not 0 <= offset < 2**62:
        raise damaged(path, f"its voxels cannot start at byte {offset:g}")
    if not paired:
        offset = max(offset, size + 4)  # The standard gives any smaller offset this meaning.
    if not 1 <= header["dim"][0] <= 7:
        raise damaged(path, f"it claims {header['dim'][0]} axes")
    if header["magic"].item() in (header.single_magic, header.pair_magic):
        room = None if paired else int(offset) - size - 4
        native = Native(header, _read_extensions(file, path, header.endianness, room, warnings))
    elif paired and size == 348:
        analyze = Spm2AnalyzeHeader(header.binaryblock, header.endianness, check=False)
        notes = tuple(name for name in _ANALYZE_NOTES if analyze[name].tobytes().strip(b"\0 0"))
        native = Native(_from_analyze(analyze), (), is_analyze=True, analyze_notes=notes)
    else:
        raise damaged(path, "it lacks the NIfTI signature")
    drop_broken_forms(native.header, warnings)
    return native, int(offset), warnings


def _read_fixed_part(file: BinaryIO, path: Path) -> Nifti1Header:
    start = file.read(4)
    for mark, byte_order in (("<", "little"), (">", "big")):
        size = int.from_bytes(start, byte_order)  # type: ignore[arg-type]
        if size in _CLASSES:
            block = start + file.read(size - len(start))
            if len(block) < size:
                raise truncated(path, "it ends inside the header")
            # nibabel's own checks log to standard error.
            return _CLASSES[size](block, mark, check=False)
    raise InputError(path, "it does not start with a NIfTI or Analyze header. Check what kind of file it is.")


def _read_extensions(
    file: BinaryIO, path: Path, byte_order: str, room: int | None, warnings: list[str]
) -> tuple[Extension, ...]:
    """`room` is the number of bytes before the voxels; a pair's extensions end with its header file."""
    if file.read(4)[:1] in (b"", b"\0"):
        return ()
    extensions: list[Extension] = []
    used = 0
    while (room is None or room - used >= 16) and len(start := file.read(8)) == 8:
        size, code = struct.unpack(f"{byte_order}ii", start)
        if size == 0:
            break  # Padding.
        used += size
        fits = size >= 8 and (room is None or used <= room)
        if fits and (used > MAX_METADATA_BYTES or len(extensions) == _MAX_EXTENSIONS):
            raise InputError(
                path, "its header extensions exceed 256 MiB, or 65,536 in number. Save it without them."
            )
        if not fits or len(content := file.read(size - 8)) < size - 8:
            warnings.append("A damaged NIfTI header extension is left out, with any that follow it.")
            break
        extensions.append(Extension(code, content))
    return tuple(extensions)


def _from_analyze(analyze: Spm2AnalyzeHeader) -> Nifti1Header:
    """Analyze has no orientation, but SPM keeps a scaling and an origin in its spare fields."""
    header = Nifti1Header(endianness=analyze.endianness)
    for name in _ANALYZE_FIELDS:
        header[name] = analyze[name]
    header["pixdim"][:4] = 1, *np.abs(analyze["pixdim"][1:4])
    slope, intercept = analyze.get_slope_inter()
    header["scl_slope"], header["scl_inter"] = slope or 0, intercept or 0
    header["xyzt_units"] = LENGTH_CODES.get(text(analyze["vox_units"]).rstrip("."), 0)
    if analyze["origin"][:3].any():
        analyze["pixdim"][1:4] = voxel_sizes(header)
        header.set_sform(analyze.get_origin_affine(), ALIGNED)
    return header


def drop_broken_forms(header: Nifti1Header, warnings: list[str]) -> None:
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
    spatial = min(int(header["dim"][0]), 3)
    for name, form in (("qform", qform), ("sform", sform)):
        code = int(header[f"{name}_code"])
        try:
            matrix = form(header)
            usable = bool(np.isfinite(matrix).all() and matrix[:3, :spatial].any(axis=0).all())
        except (ValueError, HeaderDataError):
            usable = False
        if code and not (usable and code in _FORM_CODES):
            header[f"{name}_code"] = 0
            warnings.append(f"The NIfTI {name} is not valid, so it is ignored.")


def text(field: np.ndarray) -> str:
    return field.item().split(b"\0")[0].decode(errors="replace").strip()


def stated_step(header: Nifti1Header, axis: int) -> float | None:
    step = abs(float(header["pixdim"][axis + 1]))
    return step if 0 < step < np.inf else None


def stated_scaling(header: Nifti1Header) -> Scaling | None:
    slope, intercept = float(header["scl_slope"]), float(header["scl_inter"])
    if slope == 0 or not math.isfinite(slope):
        return None
    scaling = Scaling(slope, intercept if math.isfinite(intercept) else 0.0)
    return None if scaling == (1, 0) else scaling


def is_square(affine: np.ndarray) -> bool:
    """Whether the grid's axes are at right angles."""
    cosines = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    return bool(np.abs(cosines.T @ cosines - np.eye(3)).max() <= 1e-4)


def spacings(header: Nifti1Header) -> list[float | None]:
    """The voxel sizes: pixdim's, unless an sform without shear puts the voxels another distance apart."""
    return list(_spacings(header.binaryblock, header.endianness))


# This and the qform are asked for several times a file, and were a tenth of the work on a small one.
@functools.lru_cache(maxsize=1)
def _spacings(content: bytes, byte_order: str) -> list[float | None]:
    header = _CLASSES[len(content)](content, byte_order, check=False)
    stated = [stated_step(header, axis) for axis in range(3)]
    if not header["sform_code"] or not is_square(matrix := sform(header)):
        return stated
    lengths = np.linalg.norm(matrix[:3, :3], axis=0).tolist()
    return [
        size if size and math.isclose(size, length, rel_tol=1e-5) else length
        for size, length in zip(stated, lengths, strict=True)
    ]


def voxel_sizes(header: Nifti1Header) -> np.ndarray:
    """The three sizes that scale the qform. Every reader takes 1 for one that is not stated."""
    return np.array([stated_step(header, axis) or 1.0 for axis in range(3)])


def qform(header: Nifti1Header) -> np.ndarray:
    return _qform(header.binaryblock, header.endianness).copy()


@functools.lru_cache(maxsize=1)
def _qform(content: bytes, byte_order: str) -> np.ndarray:
    repaired = _CLASSES[len(content)](content, byte_order, check=False)
    repaired["pixdim"][1:4] = voxel_sizes(repaired)
    return np.array(repaired.get_qform(), float)


def sform(header: Nifti1Header) -> np.ndarray:
    return np.array(header.get_sform(), float)
