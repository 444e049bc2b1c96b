"""A NRRD header as text and as values."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import nrrd
import numpy as np

from poolcli.errors import InputError, damaged, damaged_on
from poolcli.formats.itk import MAX_LINES, read_line
from poolcli.model.geometry import FRAME_SIGNS

TYPE_NAMES = {
    "uint8": ("uchar", "unsigned char", "uint8_t"),
    "int8": ("signed char", "int8_t"),
    "int16": ("short", "short int", "signed short", "signed short int", "int16_t"),
    "uint16": ("ushort", "unsigned short", "unsigned short int", "uint16_t"),
    "int32": ("int", "signed int", "int32_t"),
    "uint32": ("uint", "unsigned int", "uint32_t"),
    "int64": (
        "longlong",
        "long long",
        "long long int",
        "signed long long",
        "signed long long int",
        "int64_t",
    ),
    "uint64": ("ulonglong", "unsigned long long", "unsigned long long int", "uint64_t"),
    "float32": ("float",),
    "float64": ("double",),
}
"""Each type's spellings. An integer type may also go by NumPy's name."""

LPS = "left-posterior-superior"
SIGNS_TO_RAS = {
    **dict.fromkeys(("right-anterior-superior", "ras", "rast"), FRAME_SIGNS["RAS"]),
    **dict.fromkeys(("left-anterior-superior", "las", "last"), (-1, 1, 1)),
    **dict.fromkeys((LPS, "lps", "lpst"), FRAME_SIGNS["LPS"]),
}
COLOUR_KINDS = {3: "RGB-color", 4: "RGBA-color"}
NUMBER_LISTS = ("spacings", "thicknesses", "axis mins", "axis maxs")
WORD_LISTS = ("kinds", "centerings")
QUOTED_LISTS = ("labels", "units", "space units")

_WRITERS_COMMENT = re.compile(
    r"#\s*($|Complete NRRD file format|http://teem|This NRRD file was generated|on \d{4}-|Created by )"
)
_SEVERAL_FILES = re.compile(r"LIST(\s+\d)?|.*%\d*d.*(\s+-?\d+){3,4}")
_MAX_FIELD_BYTES = 2**16
_KNOWN_FIELDS = (
    *("type", "dimension", "space", "space dimension", "sizes", "space directions"),
    *NUMBER_LISTS,
    *WORD_LISTS,
    *QUOTED_LISTS,
    *("space origin", "measurement frame", "content", "sample units", "old min", "old max"),
    *("endian", "encoding", "line skip", "byte skip", "data file"),
)
"""In an order that Teem accepts: it needs the dimension and the space before what depends on them."""
_FIELD_NAMES = {name.replace(" ", ""): name for name in _KNOWN_FIELDS} | {"centers": "centerings"}


@dataclass(frozen=True)
class Header:
    """It is what a NRRD input leaves in Volume.native."""

    fields: dict[str, Any]
    """The format's own fields, under one spelling each, with pynrrd's values."""
    pairs: dict[str, str]
    """The custom `key:=value` lines."""
    comments: list[str] = field(default_factory=list)

    def words(self, name: str) -> list[str]:
        return list(self.fields.get(name, [""] * self.fields["dimension"]))

    def numbers(self, name: str) -> np.ndarray:
        """One number an axis, NaN where there is none."""
        return np.array(self.fields.get(name, [np.nan] * self.fields["dimension"]), float)

    def cell_centred(self) -> np.ndarray:
        """Whether each axis' minimum is its first voxel's edge, as ITK assumes, rather than its centre."""
        return np.array([word.lower() != "node" for word in self.words("centerings")])

    def space(self) -> str:
        return str(self.fields.get("space", "")).lower().replace(" ", "-").removesuffix("-time")

    def signs_to_ras(self) -> np.ndarray:
        """ITK takes any space without an anatomical name for LPS."""
        return np.array(SIGNS_TO_RAS.get(self.space(), FRAME_SIGNS["LPS"]))

    def directed(self) -> np.ndarray:
        """Whether each axis has a space direction."""
        if "space directions" not in self.fields:
            return np.zeros(self.fields["dimension"], bool)
        return np.isfinite(self.fields["space directions"]).all(axis=1)

    def spacings(self) -> np.ndarray:
        """The signed step of each axis that has no direction, NaN where there is none."""
        spans = self.numbers("axis maxs") - self.numbers("axis mins")
        stated = self.numbers("spacings")
        steps = np.where(np.isnan(stated), spans / (self.fields["sizes"] - 1 + self.cell_centred()), stated)
        return np.where(np.isfinite(steps) & (steps != 0), steps, np.nan)

    def steps_in_space(self, axes: list[int]) -> np.ndarray:
        """The spacings of the spatial axes. For ITK, one that has none runs along LPS in steps of 1."""
        steps = self.spacings()[axes]
        return np.where(np.isnan(steps), (self.signs_to_ras() * FRAME_SIGNS["LPS"])[: len(axes)], steps)

    def starts(self) -> np.ndarray:
        """The first voxel's centre on each axis that has a spacing and a minimum, else NaN."""
        return self.numbers("axis mins") + self.spacings() / 2 * self.cell_centred()

    def text(self) -> bytes:
        known = [name for name in _KNOWN_FIELDS if name in self.fields]
        lines = ["NRRD0005" if "measurement frame" in known else "NRRD0004"]
        lines += self.comments
        lines += [f"{name}: {_format(name, self.fields[name])}" for name in known]
        lines += [f"{key}:={value}" for key, value in self.pairs.items()]
        return "\n".join([*lines, "", ""]).encode(errors="surrogateescape")


def read_header(file: BinaryIO, path: Path) -> Header:
    """Read up to the header's end. pynrrd alone would turn µm into m, and take custom keys for fields."""
    if not re.fullmatch(rb"NRRD000[1-5]\s*", file.readline(16)):
        raise InputError(path, "it does not start as a NRRD file does. Check what kind of file it is.")
    lines, pairs, comments = ["NRRD0005"], {}, []
    for _ in range(MAX_LINES):
        content = read_line(file, path)
        if not content.strip():
            break
        line = content.decode(errors="surrogateescape").rstrip("\r\n")
        if line.startswith("#"):
            comments += [] if _WRITERS_COMMENT.match(line) else [line]
            continue
        key, colon, value = line.partition(":")
        name = _FIELD_NAMES.get(key.lower().replace(" ", ""))
        if not colon:
            raise damaged(path, f"the line {line[:40]!r} is not a field")
        if ":=" in line and (name is None or value.startswith("=")):
            key, _, value = line.partition(":=")
            pairs[key] = value
        elif name == "data file" and _SEVERAL_FILES.fullmatch(value.strip()[:4096]):
            raise InputError(
                path, "its voxels are spread over several files. Join them with: unu save -f nrrd."
            )
        elif name is not None and len(value) > _MAX_FIELD_BYTES:
            raise damaged(path, f"its {name} field is over 64 KiB long")
        elif name in ("space directions", "space origin", "measurement frame"):
            lines.append(f"{name}: {','.join(part.strip() for part in value.split(','))}")
        elif name is not None:
            lines.append(f"{name}: {value}")
        elif key.lower().replace(" ", "") not in ("min", "max", "number", "blocksize"):
            # It may be a misspelt skip or endian, without which the voxels would be wrong.
            raise damaged(path, f"{key[:40]!r} is not a NRRD field")
    else:
        raise damaged(path, f"its header has over {MAX_LINES:,} lines")
    with damaged_on(path, nrrd.NRRDError, ValueError, IndexError, OverflowError):
        header = Header(dict(nrrd.read_header(lines)), pairs, comments)
    _check(header.fields, path)
    return header


def _check(fields: dict[str, Any], path: Path) -> None:
    for name in ("type", "dimension", "sizes", "encoding"):
        if name not in fields:
            raise damaged(path, f"its header has no {name} field")
    for name in ("sizes", "space directions", "labels", "units", *NUMBER_LISTS, *WORD_LISTS):
        if name in fields and len(fields[name]) != fields["dimension"]:
            raise damaged(path, f"its {name} field does not have {fields['dimension']} entries")
    if fields["dimension"] < 1 or min(fields["sizes"]) < 1:
        raise damaged(path, "it has an empty axis")
    if "space directions" in fields:
        directions = np.asarray(fields["space directions"], float)
        if directions.ndim != 2 or np.isnan(directions).all():
            del fields["space directions"]
        elif len(fields.get("space origin", directions[0])) != directions.shape[1]:
            raise damaged(path, "its space origin and directions differ in length")


def _format(name: str, value: Any) -> str:
    if name in ("space directions", "measurement frame"):
        return " ".join("none" if np.isnan(row).any() else _vector(row) for row in value)
    if name == "space origin":
        return _vector(value)
    if name in NUMBER_LISTS:
        return " ".join(repr(float(number)) for number in value)
    if name in QUOTED_LISTS:
        return " ".join('"' + word.replace('"', '\\"') + '"' for word in value)
    return " ".join(map(str, value)) if name in ("sizes", *WORD_LISTS) else str(value)


def _vector(values: np.ndarray) -> str:
    return "(" + ",".join(repr(float(value) + 0.0) for value in values) + ")"
