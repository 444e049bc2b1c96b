"""The files of a .hdr/.img pair, and the .mat file in which SPM places an Analyze pair."""

from __future__ import annotations

import math
import os
import re
import struct
from pathlib import Path

import numpy as np

from poolcli.errors import InputError
from poolcli.model.volume import whole

_MAT4_TYPES = ("f8", "f4", "i4", "i2", "u2", "u1")
_MAX_MAT_BYTES = 2**24
_HALF = re.compile(r"(.*)\.(hdr|img)(\.gz)?", re.IGNORECASE | re.DOTALL)


def half_named(name: str) -> str | None:
    """Which half of a pair a file name is: "hdr", "img" or neither."""
    match = _HALF.fullmatch(name)
    return match[2].lower() if match else None


def half_name(name: str, half: str) -> str:
    """The name of one half, spelled like `name`, which is either."""
    match = _HALF.fullmatch(name)
    if match is None or match[2].lower() == half:
        return name
    return f"{match[1]}.{half.upper() if match[2].isupper() else half}{match[3] or ''}"


def find_half(path: Path, half: str) -> Path | None:
    """The existing half beside `path`. Its letter case, and whether it is gzipped, may differ."""
    alike = path.with_name(half_name(path.name, half))
    if alike.is_file():
        return alike
    stem = _HALF.sub(r"\1", path.name)
    names = sorted(name for name in os.listdir(path.parent) if name.startswith(stem))
    found = (
        path.with_name(name) for name in names if name[len(stem) :].lower() in (f".{half}", f".{half}.gz")
    )
    return next((other for other in found if other.is_file()), None)


def find_mat(path: Path) -> Path | None:
    """The .mat file beside either half. SPM leaves an empty one where it has nothing to say."""
    names = (path.with_name(_HALF.sub(r"\1", path.name) + suffix) for suffix in (".mat", ".MAT"))
    return next((name for name in names if name.is_file() and name.stat().st_size), None)


def spm_affines(path: Path) -> np.ndarray:
    """The voxel-to-RAS matrices in SPM's .mat file: one, one for each volume, or none if it is not SPM's."""
    with path.open("rb") as file:
        start = file.read(4)
    # Version 4 has no signature. FSL's .mat files are text, and do not place an image.
    matrices = {}
    if start == b"MATL":
        matrices = _later_matrices(path)
    elif b"\0" in start:
        matrices = _version_4_matrices(path)
    if not matrices:
        return np.empty((0, 4, 4))
    matrix = matrices["mat" if "mat" in matrices else "M"].real.astype(float)
    if matrix.shape[:2] != (4, 4) or not matrix.size or not np.isfinite(matrix).all():
        raise _bad_mat(path)
    affines = np.moveaxis(matrix.reshape(4, 4, -1), 2, 0)
    if "mat" not in matrices:
        affines[:, 0] *= -1  # M leaves out Analyze's flip of x.
    affines[:, :3, 3] += affines[:, :3, :3].sum(axis=2)  # MATLAB counts from 1.
    return affines


def _bad_mat(path: Path) -> InputError:
    return InputError(
        path, "SPM's 4x4 matrix in it is damaged. Copy it again, or move it away to use the header alone."
    )


def _version_4_matrices(path: Path) -> dict[str, np.ndarray]:
    matrices = {}
    size = path.stat().st_size
    with path.open("rb") as file:
        while len(start := file.read(20)) == 20:
            order = "<" if int.from_bytes(start[:4], "little") < 1000 else ">"
            kind, rows, columns, imaginary, name_length = struct.unpack(f"{order}5I", start)
            if kind >= 2000 or (code := kind // 10 % 100) >= len(_MAT4_TYPES) or name_length > 256:
                raise _bad_mat(path)
            name = file.read(name_length).rstrip(b"\0")
            dtype = np.dtype(order + _MAT4_TYPES[code])
            end = file.tell() + rows * columns * dtype.itemsize * (2 if imaginary else 1)
            if end > size or (name in (b"M", b"mat") and (rows, columns) != (4, 4)):
                raise _bad_mat(path)
            if name in (b"M", b"mat"):
                matrices[name.decode()] = np.frombuffer(file.read(16 * dtype.itemsize), dtype).reshape(4, 4).T
            file.seek(end)
        if start:
            raise _bad_mat(path)
    return matrices


def _later_matrices(path: Path) -> dict[str, np.ndarray]:
    from poolcli.formats import mat

    matrices = {}
    for name, shape, _ in mat.list_arrays(path):
        if name in ("M", "mat"):
            if math.prod(shape) * 8 > _MAX_MAT_BYTES:
                raise _bad_mat(path)
            with mat.open_source(path, name) as source:
                stored = np.empty(source.volume.storage_shape, source.volume.dtype)
                source.read(whole(stored.shape), stored)
            matrices[name] = stored.transpose(np.argsort(source.volume.order))
    return matrices
