"""NIfTI-1, NIfTI-2 and Analyze. nibabel interprets the header; the voxels are streamed here."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from nibabel.nifti1 import Nifti1Header, data_type_codes
from nibabel.spatialimages import HeaderDataError

from poolcli.errors import InputError, damaged, damaged_on
from poolcli.formats.base import Source
from poolcli.formats.nifti.header import (
    ALIGNED,
    DISPLACEMENT_INTENT,
    LABEL_INTENTS,
    LENGTH_BITS,
    LENGTH_CODES,
    TIME_BITS,
    TIME_CODES,
    VECTOR_INTENT,
    Extension,
    Native,
    drop_broken_forms,
    qform,
    read_header,
    sform,
    spacings,
    stated_scaling,
    stated_step,
    text,
)
from poolcli.formats.nifti.pairs import find_half, find_mat, half_name, half_named, spm_affines
from poolcli.formats.nifti.writing import create_sink, plan_output
from poolcli.formats.raw import RawSource
from poolcli.formats.streams import open_content
from poolcli.formats.trailing import open_last_voxels
from poolcli.formats.vectors import may_be_vectors
from poolcli.model.geometry import Frame, Geometry, Placement
from poolcli.model.metadata import Entry
from poolcli.model.volume import Channel, Volume

__all__ = ["create_sink", "describe", "open_source", "plan_output"]

_CIFTI_INTENTS = range(3000, 3100)
_AFNI, _COMMENT, _CARET, _CIFTI = 4, 6, 30, 32
_PER_VOLUME_EXTENSIONS = (18, 20, 22, 24, 26, 34, 44)  # Diffusion, frame timing and spectroscopy.
_MAY_DESCRIBE_GRID = re.compile(
    rb"(?i)shape|dim|affine|matrix|slice|voxel|pixel|spacing|origin|position|size|[\x00-\x08]"
)


def open_source(path: Path, pick: str | None) -> Source:
    header_path, voxel_path = _locate(path)
    paired = header_path != voxel_path
    files = list(dict.fromkeys((header_path, voxel_path)))
    with open_content(header_path) as file, np.errstate(all="ignore"):
        native, offset, warnings = read_header(file, header_path, paired=paired)
        if paired:
            file.read(2**20)  # Reaching the end of a gzipped header checks its checksum.
        if native.is_analyze and (mat_path := find_mat(voxel_path)):
            native = _placed_by_spm(native, spm_affines(mat_path), warnings)
            files.append(mat_path)
        volume = describe(native, header_path)
    if volume.has("pixdim"):
        warnings.append(
            "The NIfTI sform and pixdim give different voxel sizes. The sform's are used; "
            "--spacing gives others."
        )
    # Bare voxels may happen to start as a gzip stream does.
    bare = voxel_path.suffix.lower() == ".img" and voxel_path.stat().st_size == offset + volume.nbytes
    source = (RawSource if paired and bare else open_last_voxels)(voxel_path, offset, volume)
    source.files, source.warnings = tuple(files), (*warnings, *source.warnings)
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


def _placed_by_spm(native: Native, affines: np.ndarray, warnings: list[str]) -> Native:
    if not len(affines):
        return native
    header = native.header
    header.set_sform(affines[0], ALIGNED)
    header["pixdim"][1:4] = np.linalg.norm(affines[0, :3, :3], axis=0)
    drop_broken_forms(header, warnings)
    if np.allclose(affines, affines[0]):
        return native
    return replace(native, analyze_notes=(*native.analyze_notes, "mat of later volumes"))


def describe(native: Native, path: Path) -> Volume:
    header = native.header
    intent = int(header["intent_code"])
    if intent in _CIFTI_INTENTS or any(code == _CIFTI for code, _ in native.extensions):
        raise InputError(
            path,
            "it is a CIFTI file, which holds a matrix and no voxel grid. "
            "Extract a volume with wb_command -cifti-separate.",
        )
    with damaged_on(path, HeaderDataError):
        shape = tuple(int(length) for length in header.get_data_shape())
    if min(shape) < 1:
        raise damaged(path, f"its shape is {shape}")
    order = tuple(reversed(range(len(shape))))
    axes = "xyztcnn"[: len(shape)]
    if native.samples:
        shape, order, axes = (*shape, native.samples), (*order, len(shape)), axes.replace("c", "n") + "c"
    volume = Volume(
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
    volume = replace(volume, vector_frame=_vector_frame(volume, intent), channels=_channels(header, volume))
    return replace(volume, entries=tuple(_entries(native, volume)))


def _vector_frame(volume: Volume, intent: int) -> Frame | None:
    if intent == DISPLACEMENT_INTENT and volume.shape[4:5] in ((2,), (3,)) and not volume.colour:
        return "RAS"
    return "LPS" if intent == VECTOR_INTENT and may_be_vectors(volume) else None


def _channels(header: Nifti1Header, volume: Volume) -> tuple[Channel, ...]:
    low, high = float(header["cal_min"]), float(header["cal_max"])
    count = volume.shape[volume.axes.index("c")] if "c" in volume.axes else 1
    if not -math.inf < low < high < math.inf or volume.colour or count > 2**15:
        return ()
    return (Channel(display_range=(low, high)),) * count


def _entries(native: Native, volume: Volume) -> Iterator[Entry]:
    header = native.header
    intent = int(header["intent_code"])
    # An intent that comes with a fifth axis gives each place on it a meaning.
    meaning = Entry("", (4,), of_quantity=not volume.vector_frame, of_labels=volume.labels)
    if intent not in (0, VECTOR_INTENT) and not (volume.labels or volume.vector_frame):
        yield replace(meaning, name="intent_code")
    if text(header["intent_name"]):
        yield replace(meaning, name="intent_name")
    if header["slice_code"] or header["slice_duration"]:
        yield Entry("slice timing", ((int(header["dim_info"]) >> 4 & 3 or 3) - 1,))
    in_space = range(min(3, int(header["dim"][0])))
    notable = {
        "dim_info": header["dim_info"],
        "aux_file": text(header["aux_file"]),
        "xyzt_units": int(header["xyzt_units"]) & TIME_BITS > max(TIME_CODES.values()),
        # Higher codes name a template, such as MNI 152.
        "qform_code": header["qform_code"] > ALIGNED,
        "sform_code": header["sform_code"] > ALIGNED,
        "qform": header["qform_code"]
        and header["sform_code"]
        and not np.allclose(qform(header), sform(header), rtol=1e-3, atol=1e-2),
        "pixdim": any(
            (stated := stated_step(header, axis))
            and not math.isclose(stated, spacings(header)[axis] or 0, rel_tol=1e-3)
            for axis in in_space
        ),
    }
    yield from (Entry(name) for name, is_set in notable.items() if is_set)
    yield from map(Entry, native.analyze_notes)
    # Extensions of one code stand or fall together.
    found = [_extension_entry(extension, volume.ndim) for extension in native.extensions]
    yield from {entry.name: entry for entry in sorted(found, key=lambda entry: len(entry.axes))}.values()


def _extension_entry(extension: Extension, ndim: int) -> Entry:
    """An extension is never edited, so it is kept only where it cannot describe what was pooled."""
    code, content = extension
    if code in _PER_VOLUME_EXTENSIONS:
        return Entry(extension.name, tuple(range(3, ndim)))
    if code in (_COMMENT, _CARET) or (code != _AFNI and not _MAY_DESCRIBE_GRID.search(content.strip(b"\0"))):
        return Entry(extension.name, of_quantity=code == _CARET)
    return Entry(extension.name, tuple(range(ndim)), of_quantity=True)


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


def _geometry(header: Nifti1Header, axes: str) -> Geometry:
    xyz = [axis if letter in axes else None for axis, letter in enumerate("xyz")]
    geometry = replace(Geometry.unknown(len(axes)), frame="LPS")  # Where ITK puts a file with no form.
    if header["sform_code"] or header["qform_code"]:
        affine = (sform if header["sform_code"] else qform)(header)
        is_default = (header["sform_code"] or header["qform_code"]) == ALIGNED and (
            np.sign(affine[:3, :3]) == np.eye(3)
        ).all()
        geometry = replace(Geometry.from_affine(affine, xyz, len(axes)), nominal=bool(is_default))
    for axis, step in zip(xyz, spacings(header), strict=True):
        if axis is not None and step:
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
