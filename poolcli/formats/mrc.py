"""MRC and CCP4 maps. The header's layout is mrcfile's; the voxels are streamed here.

Three kinds of reader place a map differently: ChimeraX by `origin`, or else by the start indices; CCP4
programs by the start indices alone; IMOD by `origin` alone, with a sign that depends on the version.
So an output keeps those of its input's conventions on which they differ.
Triples are in x, y, z order unless they say otherwise.
"""

from __future__ import annotations

import math
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from mrcfile.dtypes import HEADER_DTYPE, get_ext_header_dtype
from mrcfile.utils import dtype_from_mode, machine_stamp_from_byte_order, mode_from_dtype

from poolcli.errors import InputError, OutputError, damaged
from poolcli.formats.base import MAX_METADATA_BYTES, Layout, Sink, Source, Target
from poolcli.formats.fitting import (
    MovedFrom,
    arrange_by_letter,
    gzip_by_suffix,
    unchunked_warnings,
    widen_type,
    without_orientation,
)
from poolcli.formats.raw import RawSink, read_region, truncated
from poolcli.formats.streams import BZIP2_WRITING, GZIP_WRITING, Bzip2Sink, create_voxels, open_content
from poolcli.formats.trailing import open_last_voxels
from poolcli.model.access import Access
from poolcli.model.geometry import Geometry, IndexMap, Placement
from poolcli.model.metadata import Entry, Fact
from poolcli.model.volume import Shape, Volume
from poolcli.storage.local import write_at

_TYPES = ("int8", "int16", "uint16", "float16", "float32", "complex64")
_FIRST_VERSION, _VERSION = 20140, 20141
_IMAGE_STACK, _SINGLE_VOLUME, _VOLUME_STACK = 0, 1, 401  # Space groups that say what the sections are.
_MAX_LENGTH = 2**31 - 1
_LABEL_BYTES = 80
_MEASURED_VOXELS = 2**16

# A second view of the header: mrcfile's triples as arrays, and what IMOD keeps in the spare bytes.
# `lengths`, `starts` and `order` run over columns, rows and sections.
_FIELDS = np.dtype(
    {
        "names": ["lengths", "starts", "sampling", "order", "nint", "nreal", "stamp", "flags", "old_origin"],
        "formats": ["3i4", "3i4", "3i4", "3i4", "i2", "i2", "i4", "i4", "3f4"],
        "offsets": [0, 16, 28, 64, 128, 130, 152, 156, 208],
        "itemsize": HEADER_DTYPE.itemsize,
    }
)
_SPARE_BYTES = np.r_[96:104, 112:128, 132:152, 160:196]
_IMOD_STAMP = 1146047817
_SIGNED_BYTES, _MODERN_ORIGIN, _PACKED_BYTES = 1, 4, 16  # IMOD's flags.
_TILT_ANGLE, _PIECE_COORDINATES = 1, 2  # SerialEM's flags, in `nreal`.
_SERIALEM_ITEM_BYTES = (2, 6, 4, 2, 2, 4, 2, 4, 2, 4, 2)
_OLD_FEI_REALS, _OLD_FEI_PIXEL_SIZE = 32, 11

_SYMMETRY_KINDS = (b"CCP4", b"MRCO")
_FEI_KINDS = (b"FEI1", b"FEI2")
_SECTION_KINDS = (b"SERI", b"AGAR", *_FEI_KINDS)
_WRITER_LABEL = re.compile(rb"Created by mrcfile|written by GEMMI|Relion\s|EMAN\s|ChimeraX? \d")
_LABELS, _SPACE_GROUP, _SYMMETRY = "header labels", "space group", "symmetry records"
_SPARE, _TOP_DOWN = "extra header fields", "mapr"


@dataclass(frozen=True)
class _Native:
    header: np.ndarray
    """In this machine's byte order, with a valid axis order and cell angles, and MRC2014's sign of origin."""
    kind: bytes
    """The extended header's type."""
    extended: bytes
    shape: Shape
    xyz: tuple[int | None, ...]
    """The shown axes that run along the cell's edges, even if one only counts the images of a stack."""


def _fields(header: np.ndarray) -> np.ndarray:
    return header.view(_FIELDS)


def _edge_order(header: np.ndarray) -> np.ndarray:
    """The cell edge that columns, rows and sections each run along."""
    return np.abs(_fields(header)["order"]) - 1


def _imod_flags(header: np.ndarray) -> int | None:
    return int(_fields(header)["flags"]) if _fields(header)["stamp"] == _IMOD_STAMP else None


def _is_mrc2014(header: np.ndarray) -> bool:
    return _FIRST_VERSION <= int(header["nversion"]) < 21000


def _is_volume_stack(header: np.ndarray) -> bool:
    return _VOLUME_STACK <= int(header["ispg"]) <= 630


def _space_group(header: np.ndarray) -> int:
    return int(header["ispg"]) - (_VOLUME_STACK - 1) * _is_volume_stack(header)


def _is_top_down(header: np.ndarray) -> bool:
    return bool(header["mapr"] == -2)


def _voxel_sizes(header: np.ndarray) -> list[float | None]:
    pairs = zip(header["cella"].item(), _fields(header)["sampling"].tolist(), strict=True)
    return [length / count if 0 < length < np.inf and count > 0 else None for length, count in pairs]


def _cell_edges(header: np.ndarray) -> np.ndarray:
    """The cell's unit edge vectors as columns: the first along x, the second in the xy plane."""
    angles = header["cellb"].item()
    if angles == (90, 90, 90):
        return np.eye(3)
    cos_alpha, cos_beta, cos_gamma = np.cos(np.radians(angles))
    sin_gamma = np.sin(np.radians(angles[2]))
    lean = (cos_alpha - cos_beta * cos_gamma) / sin_gamma
    return np.array(
        [[1, cos_gamma, cos_beta], [0, sin_gamma, lean], [0, 0, np.sqrt(1 - cos_beta**2 - lean**2)]]
    )


def _start_indices(header: np.ndarray) -> np.ndarray:
    return _fields(header)["starts"][np.argsort(_edge_order(header))]


def _first_voxel(header: np.ndarray) -> np.ndarray:
    """Where the first voxel's centre lies, in angstroms."""
    origin = np.array(header["origin"].item())
    if origin.any():
        return origin
    return _cell_edges(header) @ (_start_indices(header) * [size or 1.0 for size in _voxel_sizes(header)])


def _labels(header: np.ndarray) -> list[bytes]:
    used = header["label"][: max(int(header["nlabl"]), 0)].tolist()
    return [text for label in used if (text := label.split(b"\0")[0].rstrip())]


def _section_records(header: np.ndarray, kind: bytes, content: bytes | bytearray) -> np.ndarray | None:
    """A view of the extended header with one record, or one row of numbers, for each section."""
    integers, reals = int(_fields(header)["nint"]), int(_fields(header)["nreal"])
    record = None
    if kind in _FEI_KINDS:
        record = get_ext_header_dtype(kind)
    elif kind == b"SERI" and integers > 1 and integers % 2 == 0:
        record = np.dtype(("i2", (integers // 2,)))
    elif kind == b"AGAR" and integers >= 0 and reals > 0:
        record = np.dtype(("f4", (integers + reals,)))
    if record is None or len(content) < record.itemsize * int(header["nz"]):
        return None
    records = np.frombuffer(content, record, int(header["nz"]))
    if kind in _FEI_KINDS:
        return records if (records["Metadata size"] == record.itemsize).all() else None
    return records[:, integers:] if kind == b"AGAR" else records


def open_source(path: Path, pick: str | None) -> Source:
    with open_content(path) as file, np.errstate(all="ignore"):
        header, byte_order = _parse(file.read(HEADER_DTYPE.itemsize), path)
        swapped = (byte_order == ">") != (sys.byteorder == "big")
        kind, extended = _extended_header(header, file.read(int(header["nsymbt"])), swapped)
        shape, axes = _shape(header, path)
        xyz = tuple(axes.index(letter) if letter in axes else None for letter in "xyz")
        native = _Native(header, kind, extended, shape, xyz)
        if len(shape) == 3 and _is_image_stack(native, path):
            axes = "n" + axes[1:]
        dtype, warnings = _voxel_type(header, path)
        notes = [label for label in _labels(header) if not _WRITER_LABEL.match(label)]
        volume = replace(
            Volume.plain(shape, dtype.newbyteorder(byte_order)),
            axes=axes,
            geometry=_geometry(header, shape, axes),
            description=b"".join(notes[:1]).decode(errors="replace"),
            entries=(Entry(_LABELS),) * (len(notes) > 1) + _entries(native),
            native=native,
        )
    # The spare fields' types are unknown, and CCP4's skew matrix lies across MRC2014's own fields.
    if swapped or header["extra1"].tobytes()[:4] == np.int32(1).tobytes():
        header.reshape(1).view("u1")[_SPARE_BYTES] = 0
    source = open_last_voxels(path, HEADER_DTYPE.itemsize + int(header["nsymbt"]), volume)
    source.warnings += warnings
    return source


def _parse(block: bytes, path: Path) -> tuple[np.ndarray, Literal["<", ">"]]:
    """The header and the file's byte order. Some machine stamps are missing or wrong, so one breaks a tie."""
    if len(block) < HEADER_DTYPE.itemsize:
        raise truncated(path, "it ends inside the header")
    orders: tuple[Literal["<", ">"], ...] = (">", "<") if block[212] == 0x11 else ("<", ">")
    for byte_order in orders:
        header = np.frombuffer(block, HEADER_DTYPE.newbyteorder(byte_order)).reshape(()).astype(HEADER_DTYPE)
        stated = np.frombuffer(block, _FIELDS.newbyteorder(byte_order))[0]
        order = sorted(abs(axis) for axis in stated["order"].tolist())
        if 0 <= header["mode"] < 256 and stated["lengths"].min() > 0 and order in ([1, 2, 3], [0, 0, 0]):
            break
    else:
        raise damaged(path, "its MRC header has an impossible shape, mode or axis order")
    if not 0 <= header["nsymbt"] <= MAX_METADATA_BYTES:
        raise damaged(path, f"it claims an extended header of {header['nsymbt']:,} bytes")
    fields = _fields(header)
    for name in ("nint", "nreal", "stamp", "flags"):
        fields[name] = stated[name]
    if stated["order"].tolist() != [1, -2, 3] or _imod_flags(header) is not None:
        fields["order"] = np.abs(stated["order"]) if any(order) else (1, 2, 3)
    if not (all(0 < angle < 180 for angle in header["cellb"].item()) and _cell_edges(header)[2, 2] > 0):
        header["cellb"] = (90, 90, 90)
    if not block[208:].startswith(b"MAP"):
        # Before the signature was introduced, its place held the origin as z, x, y, negated.
        old_style = not _is_mrc2014(header) and block[212:214] not in (b"DD", b"DA", b"\x11\x11")
        header["origin"] = tuple(-stated["old_origin"][[1, 2, 0]] * old_style)
    elif (flags := _imod_flags(header)) is not None and not (flags & _MODERN_ORIGIN or _is_mrc2014(header)):
        header["origin"] = tuple(-np.array(header["origin"].item()))  # As older IMOD stored it.
    if not np.isfinite(header["origin"].item()).all():
        header["origin"] = (0, 0, 0)
    return header, byte_order


def _extended_header(header: np.ndarray, content: bytes, swapped: bool) -> tuple[bytes, bytes]:
    """Its type, which files from before MRC2014 leave blank, and its content in this machine's byte order."""
    fields, kind = _fields(header), header["exttyp"].item()
    if (fields["nint"], fields["nreal"]) == (128, _OLD_FEI_REALS):
        fields["nint"] = 0  # Old FEI software put the record's size there.
    if not content.strip(b"\0"):
        return b"", b""
    if kind not in (*_SYMMETRY_KINDS, *_SECTION_KINDS, b"HDF5"):
        integers, reals = int(fields["nint"]), int(fields["nreal"])
        flagged = sum(size for bit, size in enumerate(_SERIALEM_ITEM_BYTES) if reals >> bit & 1)
        if len(content) % _LABEL_BYTES == 0 and content.isascii() and content.decode().isprintable():
            kind = b"CCP4"
        else:
            kind = b"" if reals <= 0 else b"SERI" if integers == flagged else b"AGAR"
    if swapped and (size := {b"SERI": 2, b"AGAR": 4}.get(kind)):
        content = np.frombuffer(content, f"u{size}", len(content) // size).byteswap().tobytes()
    return kind, content


def _shape(header: np.ndarray, path: Path) -> tuple[Shape, str]:
    """The shape that mrcfile shows, and its letters."""
    columns, rows, sections = _fields(header)["lengths"].tolist()
    axes = "".join("xyz"[edge] for edge in _edge_order(header)[::-1])
    if _is_volume_stack(header):
        depth = int(header["mz"])
        if depth < 1 or sections % depth:
            raise damaged(path, f"its {sections} sections do not make whole volumes of {depth}")
        return (sections // depth, depth, rows, columns), "n" + axes
    if header["ispg"] == _IMAGE_STACK and sections == 1:
        return (rows, columns), axes[1:]
    return (sections, rows, columns), axes


def _is_image_stack(native: _Native, path: Path) -> bool:
    """Space group 0 does not settle it, since many tomograms and maps have it too."""
    header, kind = native.header, native.kind
    name = path.name.lower().removesuffix(".gz").removesuffix(".bz2")
    if header["ispg"] == _IMAGE_STACK and (header["mz"] == 1 or name.endswith((".mrcs", ".st", ".ali"))):
        return True
    if name.endswith(".rec"):  # A reconstruction may still carry the records of its tilt series.
        return False
    if header["ispg"] == _IMAGE_STACK and kind in (b"SERI", *_FEI_KINDS):
        return True
    records = _section_records(header, kind, native.extended)
    if records is None or (kind == b"SERI" and not _fields(header)["nreal"] & _TILT_ANGLE):
        return False
    angles = records["Alpha tilt"] if kind in _FEI_KINDS else records[:, 0] / (100 if kind == b"SERI" else 1)
    return bool(np.ptp(angles) >= 1 and np.abs(angles).max() <= 180)


def _voxel_type(header: np.ndarray, path: Path) -> tuple[np.dtype, tuple[str, ...]]:
    """The type, and any doubt about it: mode 0 was signed in some programs and unsigned in others."""
    mode, flags = int(header["mode"]), _imod_flags(header)
    packed = mode == 0 and ((flags or 0) & _PACKED_BYTES or b"4 bits packed" in header["label"][0])
    if packed or mode not in (0, 1, 2, 4, 6, 12):
        what = "4-bit data" if packed else f"mode {mode}"
        raise InputError(path, f"MRC {what} is not supported. Save it in mode 1, 2, 4, 6 or 12.")
    if mode:
        return dtype_from_mode(mode), ()
    lowest, highest = float(header["dmin"]), float(header["dmax"])
    if flags is not None:
        signed = bool(flags & _SIGNED_BYTES)
    elif -128 <= lowest <= highest <= 255 and (lowest or highest):
        signed = highest < 128 or -lowest > highest - 128
    elif not header["map"].item().startswith(b"MAP") or _is_mrc2014(header):
        signed = _is_mrc2014(header)
    else:
        return np.dtype("i1"), (
            "The header does not say whether its bytes are signed, so they are read as signed, as in "
            "MRC2014. If they are not, set dmin to 0 and dmax to 255 there.",
        )
    return np.dtype("i1" if signed else "u1"), ()


def _geometry(header: np.ndarray, shape: Shape, axes: str) -> Geometry:
    xyz = tuple(axes.index(letter) if letter in axes else None for letter in "xyz")
    sizes, position = _voxel_sizes(header), _first_voxel(header)
    sized = all(size or axis is None for size, axis in zip(sizes, xyz, strict=True))
    if sized and (header["cellb"].item() != (90, 90, 90) or _is_top_down(header)):
        affine = np.eye(4)
        affine[:3] = np.column_stack([_cell_edges(header) * [size or 1.0 for size in sizes], position])
        if _is_top_down(header):
            affine[:3, 3] += affine[:3, 1] * (shape[-2] - 1)
            affine[:3, 1] *= -1
        return replace(Geometry.from_affine(affine, xyz, len(shape), "angstrom"), anatomical=False)
    geometry = Geometry.unknown(len(shape))
    for axis, size, start in zip(xyz, sizes, position.tolist(), strict=True):
        if (size or start) and axis is not None:
            geometry = replace(geometry.with_placement(axis, Placement(size, start)), unit="angstrom")
    return geometry


def _extended_name(kind: bytes) -> str:
    return f"{kind.decode()} extended header".lstrip()


def _entries(native: _Native) -> tuple[Entry, ...]:
    header, kind = native.header, native.kind
    present = {
        _SPACE_GROUP: _space_group(header) > _SINGLE_VOLUME,
        _SYMMETRY: kind in _SYMMETRY_KINDS and len(native.extended.strip()) > _LABEL_BYTES,
        _SPARE: header.reshape(1).view("u1")[_SPARE_BYTES].any(),
        _TOP_DOWN: _is_top_down(header) and not all(_voxel_sizes(header)[:2]),
    }
    entries = tuple(Entry(name) for name, is_present in present.items() if is_present)
    if not native.extended or kind in _SYMMETRY_KINDS:
        return entries
    # A montage's coordinates count in the input's pixels, and so may anything unknown.
    montage = kind == b"SERI" and _fields(header)["nreal"] & _PIECE_COORDINATES
    of_sections = kind in _SECTION_KINDS and not montage
    return (*entries, Entry(_extended_name(kind), axes=tuple(range(len(native.shape) - 2 * of_sections))))


def plan_output(volume: Volume, target: Target) -> Layout:
    bzipped = target.suffix.endswith(".bz2")
    if bzipped and target.compress:
        raise OutputError(target.path, "its name asks for bzip2. Leave --compress out.")
    gzipped = gzip_by_suffix(target, target.suffix.endswith(".gz"))
    if volume.scaling:
        volume = replace(volume, scaling=None, dtype=np.dtype("f4"))
    if volume.dtype == np.uint8:
        volume = replace(volume, dtype=np.dtype("u2"))  # As mrcfile does: mode 0 is signed.
    volume = widen_type(volume, target, _TYPES).in_unit("angstrom")
    warnings = unchunked_warnings(target)
    moved_from: MovedFrom = tuple(range(volume.ndim))
    with np.errstate(all="ignore"):
        if isinstance(volume.native, _Native):
            header, extended, kept = _inherited_header(volume.native, volume)
        else:
            volume, placed = without_orientation(volume)
            volume = replace(volume, axes=volume.axes.replace("c", "n"))
            volume, moved_from = arrange_by_letter(volume, target, "tzyx", fortran=False, required="yx")
            volume = replace(volume, axes=volume.axes.replace("t", "n"))
            header, described = _new_header(volume, target)
            extended, kept = b"", {*placed, *described}
    lengths = [volume.shape[-1], volume.shape[-2], math.prod(volume.shape[:-2])]
    if max(lengths) > _MAX_LENGTH:
        raise OutputError(target.path, "an MRC axis holds under 2^31 voxels. Write .npy or .h5.")
    if volume.geometry.unit is None and any(volume.placement(letter).spacing for letter in "xyz"):
        warnings += ("The voxel size has no unit, so MRC takes it as angstroms; --unit states another.",)
    _fields(header)["lengths"] = lengths
    header["mode"], header["nsymbt"] = mode_from_dtype(volume.dtype), len(extended)
    header["map"], header["machst"] = b"MAP ", machine_stamp_from_byte_order("=")
    header["dmin"], header["dmax"], header["dmean"], header["rms"] = 0, -1, -2, -1  # Undetermined.
    return Layout(
        volume,
        moved_from,
        files=(target.path.name,),
        access=BZIP2_WRITING if bzipped else GZIP_WRITING if gzipped else Access(),
        compressed=gzipped or bzipped,
        warnings=warnings,
        details=(header, extended, bzipped),
        kept=frozenset(kept),
    )


def _new_header(volume: Volume, target: Target) -> tuple[np.ndarray, set[str]]:
    """The header for a volume in z, y, x order, and the description if it fits."""
    header = np.zeros((), HEADER_DTYPE)
    fields = _fields(header)
    fields["order"], header["cellb"], header["nversion"] = (1, 2, 3), (90, 90, 90), _VERSION
    if "z" in volume.axes:
        header["ispg"] = _VOLUME_STACK if volume.ndim == 4 else _SINGLE_VOLUME
    elif volume.shape[:-2] == (1,):
        header["ispg"] = _SINGLE_VOLUME  # A stack of one would be read as a plain image.
    sampling = [1 if axis is None else volume.shape[axis] for axis in volume.xyz]
    fields["sampling"] = np.minimum(sampling, _MAX_LENGTH)
    placements = [volume.placement(letter) for letter in "xyz"]
    # ChimeraX ignores every voxel size if one of the three is missing.
    if any(placement.spacing or placement.origin for placement in placements):
        steps = np.array([placement.step for placement in placements])
        if "z" not in volume.axes:
            steps[2] = steps[0]
        origin = [placement.start for placement in placements]
        header["cella"], header["origin"] = tuple(steps * sampling), tuple(origin)
        if target.suffix.startswith((".map", ".ccp4")):
            _set_start_indices(header, origin / steps)
    text = " ".join(volume.description.split())
    coded = text.encode("ascii", "replace")
    _set_labels(header, [coded[start : start + _LABEL_BYTES] for start in range(0, 800, _LABEL_BYTES)])
    return header, {Fact.DESCRIPTION} if text.isascii() and len(text) <= 800 else set()


def _set_start_indices(header: np.ndarray, starts: np.ndarray) -> None:
    nearest = np.clip(np.nan_to_num(starts).round(), -_MAX_LENGTH, _MAX_LENGTH)
    _fields(header)["starts"] = nearest[_edge_order(header)]


def _set_labels(header: np.ndarray, labels: list[bytes]) -> None:
    labels = [label for label in labels if label.strip()]
    header["label"] = b""
    header["label"][: len(labels)] = labels
    header["nlabl"] = len(labels)


def _inherited_header(native: _Native, volume: Volume) -> tuple[np.ndarray, bytes, set[str]]:
    """The input's header and extended header on the new grid, and what they keep."""
    old, kind, header = native.header, native.kind, native.header.copy()
    kept = {Fact.VOXEL_SIZE, Fact.POSITION, Fact.ORIENTATION, Fact.DESCRIPTION, _LABELS, _TOP_DOWN}
    kept |= {_SPARE} if old.reshape(1).view("u1")[_SPARE_BYTES].any() else set()
    _set_labels(header, _labels(old))

    # By the version, IMOD turns FEI's images over, and negates an origin that other programs take as it is.
    turned = old["exttyp"].item() in _FEI_KINDS and old["nversion"] == _FIRST_VERSION
    negated = not _is_mrc2014(old) and old["map"].item().startswith(b"MAP") and any(old["origin"].item())
    if _imod_flags(old) is not None:
        _fields(header)["flags"] |= _SIGNED_BYTES | _MODERN_ORIGIN
    if _imod_flags(old) is not None or not (turned or negated):
        header["nversion"] = _VERSION
    same_cell = _resample_cell(header, native, volume)
    _place(header, native, volume)

    if same_cell:
        kept |= {_SPACE_GROUP, _SYMMETRY}
    if volume.ndim == 3 and volume.axes[0] not in "xyz" and volume.shape[0] > 1:
        header["ispg"] = _IMAGE_STACK
        kept.discard(_SPACE_GROUP)
    elif _space_group(old) != _IMAGE_STACK and not (same_cell and old["ispg"] > 0):
        header["ispg"] = _VOLUME_STACK if volume.ndim == 4 else _SINGLE_VOLUME
    elif volume.ndim == 3 and old["ispg"] == _IMAGE_STACK and header["mz"] == 1:
        header["ispg"] = _SINGLE_VOLUME  # It would be read as an image or a stack.

    extended = native.extended if kind in _SYMMETRY_KINDS and same_cell else b""
    if kind in _SECTION_KINDS and volume.has(_extended_name(kind)):
        extended = _resample_records(native, volume)
        kept |= {_extended_name(kind)} if extended else set()
    if not turned:
        header["exttyp"] = kind if extended else b""
    if not extended:
        _fields(header)["nint"] = _fields(header)["nreal"] = 0
    return header, extended, kept


def _resample_cell(header: np.ndarray, native: _Native, volume: Volume) -> bool:
    """Set the cell and its sampling to give the new voxel size. Return whether the cell is as it was."""
    placements = volume.geometry.placements
    # Viewers take a missing size for 1, so a coarser grid has to state one.
    unknown = float(any(each.spacing or each.index_map.step != 1 for each in placements))
    sampling = np.maximum(_fields(header)["sampling"], 1)
    sizes = np.array([size or unknown for size in _voxel_sizes(header)])
    old_cell = sizes * sampling
    for edge, axis in enumerate(native.xyz):
        if axis is not None:
            step = placements[axis].index_map.step
            sizes[edge] = placements[axis].spacing or sizes[edge] * step
            if axis == 0 and volume.ndim == 3 and volume.axes[0] not in "xyz":
                sampling[edge] = 1  # It marks a stack of images, whatever the output's suffix.
            elif sampling[edge] == native.shape[axis] or (sampling[edge] == 1 and axis == volume.ndim - 3):
                sampling[edge] = min(volume.shape[axis], _MAX_LENGTH)
            else:
                sampling[edge] = min(max(round(sampling[edge] / step), 1), _MAX_LENGTH)
    if volume.ndim == 4:
        sampling[2] = volume.shape[1]
    _fields(header)["sampling"], header["cella"] = sampling, tuple(sizes * sampling)
    return bool(np.allclose(sizes * sampling, old_cell, rtol=1e-6, atol=0))


def _place(header: np.ndarray, native: _Native, volume: Volume) -> None:
    """Set the start indices to the nearest whole ones, and the origin if they are not the exact position."""
    old, geometry = native.header, volume.geometry
    maps = [IndexMap() if axis is None else geometry.placements[axis].index_map for axis in native.xyz]
    steps, shifts = np.array(maps).T
    starts = (_start_indices(old) + shifts) / steps
    _set_start_indices(header, starts)
    # IMOD ignores start indices, so in its own files an origin that stood in for them would move the map.
    by_imod = _imod_flags(old) is not None and _start_indices(old).any()
    enough = by_imod or (starts == _start_indices(header)).all()
    if enough and not (any(old["origin"].item()) or geometry.restated or _is_top_down(old)):
        return
    affine = geometry.affine(native.xyz)
    origin = _first_voxel(old) + shifts * [size or 1.0 for size in _voxel_sizes(old)]
    for edge, axis in enumerate(native.xyz):
        if geometry.oriented or (axis is not None and geometry.placements[axis].origin is not None):
            origin[edge] = affine[edge, 3]
    if geometry.oriented and _is_top_down(old):
        origin += affine[:3, 1] * (volume.shape[-2] - 1)
    header["origin"] = tuple(origin)
    if not origin.any():  # An origin of zero counts as unset, and the start indices would take over.
        _fields(header)["starts"] = 0


def _resample_records(native: _Native, volume: Volume) -> bytes:
    """The sections' records, with the pixel size that FEI's state brought up to date."""
    content = bytearray(native.extended)
    records = _section_records(native.header, native.kind, content)
    rows, columns = (each.index_map.step for each in volume.geometry.placements[-2:])
    if native.kind in _FEI_KINDS:
        if records is None:
            return b""
        records["Pixel size X"] *= columns
        records["Pixel size Y"] *= rows
    elif native.kind == b"AGAR" and records is not None and records.shape[1] == _OLD_FEI_REALS:
        records[:, _OLD_FEI_PIXEL_SIZE] *= columns
    return bytes(content)


def create_sink(layout: Layout, path: Path) -> Sink:
    header, extended, bzipped = layout.details
    if bzipped:
        return Bzip2Sink(path, header.tobytes() + extended)
    if layout.compressed or layout.volume.dtype.kind == "c":
        return create_voxels(path, layout.volume, header.tobytes() + extended, gzipped=layout.compressed)
    return _MeasuringSink(path, layout.volume, header, extended)


class _MeasuringSink(RawSink):
    """Fills in the minimum, maximum, mean and RMS deviation, from which viewers set their contrast.

    It measures the finished file in fixed pieces, so the result does not depend on how blocks were cut.
    """

    def __init__(self, path: Path, volume: Volume, header: np.ndarray, extended: bytes) -> None:
        super().__init__(path, volume, header.tobytes() + extended)
        self._path = path
        self._volume = volume
        self._header = header.copy()
        self._start = header.nbytes + len(extended)

    def finish(self) -> None:
        super().finish()
        with self._path.open("r+b", buffering=0) as file, np.errstate(all="ignore"):
            self._measure(file.fileno())
            write_at(file.fileno(), self._header.tobytes(), 0)

    def _measure(self, descriptor: int) -> None:
        total = math.prod(self._volume.shape)
        stored = np.empty(_MEASURED_VOXELS, self._volume.dtype)
        wide = np.empty(_MEASURED_VOXELS)
        low, high, mean, squares = math.inf, -math.inf, 0.0, 0.0
        for done in range(0, total, _MEASURED_VOXELS):
            count = min(_MEASURED_VOXELS, total - done)
            piece, values = stored[:count], wide[:count]
            read_region(descriptor, self._start, (total,), (slice(done, done + count),), piece, self._path)
            values[:] = piece
            piece_mean = float(values.mean())
            if not math.isfinite(piece_mean):
                return
            low, high = min(low, float(piece.min())), max(high, float(piece.max()))
            values -= piece_mean
            gap = piece_mean - mean
            squares += float(np.einsum("i,i", values, values)) + gap**2 * done * count / (done + count)
            mean += gap * count / (done + count)
        header = self._header
        header["dmin"], header["dmax"], header["dmean"] = low, high, mean
        # mrcfile checks the deviation in the data's own type, and fails a true one that this cannot resolve.
        rms = math.sqrt(squares / total)
        resolved = rms >= 1e-4 * abs(mean) and squares < 1e37 and stored.dtype != np.float16
        if resolved or stored.dtype.kind in "iu":
            header["rms"] = rms
