"""A MetaImage header as text and as values, read as ITK's MetaIO reads it."""

from __future__ import annotations

import codecs
import re
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from poolcli.errors import InputError, damaged, damaged_on
from poolcli.formats.itk import MAX_LINES, read_line

TYPES = {
    "MET_UCHAR": "uint8",
    "MET_CHAR": "int8",
    "MET_SHORT": "int16",
    "MET_USHORT": "uint16",
    "MET_INT": "int32",
    "MET_UINT": "uint32",
    "MET_LONG_LONG": "int64",
    "MET_ULONG_LONG": "uint64",
    "MET_FLOAT": "float32",
    "MET_DOUBLE": "float64",
}
SLOPE, INTERCEPT = "ElementToIntensityFunctionSlope", "ElementToIntensityFunctionOffset"
TIME_UNIT = "TimeUnits"
"""A key of our own, since the format has none."""

# Where a header has several synonyms, the earlier here wins.
_SYNONYMS = {
    "Offset": ("ImagePosition", "Origin", "Position", "Offset"),
    "TransformMatrix": ("TransformMatrix", "Rotation", "Orientation"),
    "ElementSpacing": ("ElementSpacing", "ElementSize"),
    "BinaryDataByteOrderMSB": ("BinaryDataByteOrderMSB", "ElementByteOrderMSB"),
}
_IN_VERSION_1 = {"Offset": "ElementOrigin", "TransformMatrix": "ElementDirection"}
_FIELDS = {
    *(name for names in _SYNONYMS.values() for name in names),
    *_IN_VERSION_1.values(),
    *("ObjectType", "FileFormatVersion", "NDims", "DimSize", "ElementType", "ElementNumberOfChannels"),
    *("BinaryData", "CompressedData", "CompressedDataSize", "HeaderSize", "ElementDataFile"),
    *("AnatomicalOrientation", "DistanceUnits", "Comment", "ElementMin", "ElementMax"),
    *(SLOPE, INTERCEPT, TIME_UNIT),
}
_LINE = re.compile(r"([^=:]*)[=:][=:\s]*(.*)", re.DOTALL)


@dataclass(frozen=True)
class Header:
    """It is what a MetaImage input leaves in Volume.native."""

    path: Path
    fields: dict[str, str]
    """Those that describe the voxels and their grid, each under its usual name too."""
    pairs: dict[str, str]
    """All others."""

    def flag(self, name: str, default: bool = False) -> bool:
        return self.fields[name].startswith(("T", "t", "1")) if name in self.fields else default

    def numbers(self, name: str, default: np.ndarray) -> np.ndarray:
        """As many as `default` has. Further ones are ignored, as by ITK."""
        if name not in self.fields:
            return default
        words = self.fields[name].split()[: default.size]
        with damaged_on(self.path, ValueError):
            values = np.array([float(word) for word in words])
        if len(values) < default.size or not np.isfinite(values).all():
            raise damaged(self.path, f"its {name} does not have {default.size} finite numbers")
        return values.reshape(default.shape)

    def integers(self, name: str, count: int = 1, default: int = 0) -> list[int]:
        values = self.numbers(name, np.full(count, default))
        if (values % 1).any():
            raise damaged(self.path, f"its {name} is not in whole numbers")
        return [int(value) for value in values]

    @property
    def channels(self) -> int:
        return self.integers("ElementNumberOfChannels", default=1)[0]

    @property
    def data_path(self) -> Path:
        name = self.fields["ElementDataFile"]
        return self.path if name in ("LOCAL", "Local", "local") else self.path.parent / name


def read_header(file: BinaryIO, path: Path) -> Header:
    """Read up to ElementDataFile, which is the last line."""
    found: dict[str, str] = {}
    for _ in range(MAX_LINES):
        content = read_line(file, path).removeprefix(codecs.BOM_UTF8)
        if match := _LINE.fullmatch(content.strip().decode(errors="surrogateescape")):
            found[match[1].strip()] = match[2]
        if found.get("ObjectType", "Image") != "Image":
            kind = found["ObjectType"][:40]
            raise InputError(path, f"it holds a MetaIO {kind!r}, not an image. Give a volume's file.")
        if not content or "ElementDataFile" in found:
            break
    for name in ("NDims", "DimSize", "ElementType", "ElementDataFile"):
        if not found.get(name):
            raise damaged(path, f"its header has no {name}")
    fields = {key: value for key, value in found.items() if key in _FIELDS}
    for usual, names in _SYNONYMS.items():
        newer = _IN_VERSION_1.get(usual) if found.get("FileFormatVersion", "0") != "0" else None
        if given := next((name for name in (newer, *names) if name in found), None):
            fields[usual] = found[given]
    return Header(path, fields, {key: value for key, value in found.items() if key not in _FIELDS})


def orientation_code(cosines: np.ndarray) -> str:
    """AnatomicalOrientation for a row of LPS cosines an axis. It names the side that each axis comes from."""
    return "".join(
        ("RAI" if row[world] > 0 else "LPS")[world] for row in cosines for world in [abs(row).argmax()]
    )
