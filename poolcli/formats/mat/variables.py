"""What both kinds of MAT-file share: the first 128 bytes, classes, and the choice of a variable."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from poolcli.errors import InputError
from poolcli.formats.base import ArrayEntry
from poolcli.formats.choice import no_such_array, sole_array
from poolcli.model.volume import Shape

HEADER_BYTES = 128
V5, V73 = 0x0100, 0x0200
CLASS_TYPES = {
    "logical": np.dtype(bool),
    **{name: np.dtype(name) for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
    "single": np.dtype("float32"),
    "double": np.dtype("float64"),
}


@dataclass(frozen=True)
class Header:
    """What a .mat output keeps of a .mat input."""

    version: int
    chunks: Shape | None = None


class Variable(NamedTuple):
    name: str
    matlab_class: str
    shape: Shape = ()
    is_complex: bool = False

    @property
    def problem(self) -> str | None:
        """Why it is no volume."""
        if self.matlab_class not in CLASS_TYPES:
            return f"of class {self.matlab_class}"
        if not self.shape or min(self.shape) < 1:
            return "empty"
        if self.is_complex and self.matlab_class.endswith("int64"):
            return f"complex {self.matlab_class}"
        return None

    @property
    def dtype(self) -> np.dtype:
        real = CLASS_TYPES[self.matlab_class]
        return np.result_type(real, np.complex64) if self.is_complex else real


def class_of(dtype: np.dtype) -> str:
    real = np.empty(0, dtype).real.dtype
    return next(name for name, held in CLASS_TYPES.items() if held == real)


def file_header(version: int) -> bytes:
    text = "MATLAB 5.0 MAT-file, written by poolcli"
    if version == V73:
        text = "MATLAB 7.3 MAT-file, written by poolcli, HDF5 schema 1.00 ."
    return text.encode().ljust(116) + bytes(8) + version.to_bytes(2, "little") + b"IM"


def read_version(path: Path) -> tuple[int | None, str]:
    """The file's version, None if it is no MAT-file that has one, and its byte order."""
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
    mark = header[126:]
    version = int.from_bytes(header[124:126], "little" if mark == b"IM" else "big")
    known = mark in (b"IM", b"MI") and version in (V5, V73)
    return version if known else None, "<" if mark == b"IM" else ">"


def is_version_4(path: Path) -> bool:
    """That version has no signature, only a plausible first header."""
    with path.open("rb") as file:
        start = file.read(20).ljust(20, b"\0")
    headers = (struct.unpack(f"{order}5I", start) for order in "<>")
    return any(kind < 5000 and imaginary < 2 and 0 < name < 256 for kind, _, _, imaginary, name in headers)


def entries(variables: list[Variable]) -> list[ArrayEntry]:
    return [ArrayEntry(each.name, each.shape, each.dtype.name) for each in variables if not each.problem]


def choose(path: Path, variables: list[Variable], pick: str | None) -> Variable:
    usable = entries(variables)
    if pick is None:
        if not usable:
            raise InputError(path, "none of its variables is a numeric array. Save the volume as one.")
        # MATLAB gives scalars and vectors two axes, but they should not rival an image.
        most = min(max(map(_long_axes, usable)), 2)
        pick = sole_array(path, [each for each in usable if _long_axes(each) >= most]).name
    picked = next((each for each in variables if each.name == pick.strip("/")), None)
    if picked is None:
        raise no_such_array(path, pick, sorted(usable, key=_long_axes, reverse=True))
    if picked.problem:
        advice = "Save its values as a full numeric array, or pick one that poolcli info lists."
        raise InputError(path, f"{picked.name} is {picked.problem}, so it cannot be pooled. {advice}")
    return picked


def _long_axes(entry: ArrayEntry) -> int:
    return sum(length > 1 for length in entry.shape)
