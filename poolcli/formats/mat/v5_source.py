"""Reading MAT-files of version 5, which MATLAB's -v6 and -v7 both write. No array is ever read whole."""

from __future__ import annotations

import struct
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from poolcli.errors import InputError, damaged
from poolcli.formats.base import Source
from poolcli.formats.mat.variables import HEADER_BYTES, V5, Header, Variable
from poolcli.formats.raw import RawSource, truncated
from poolcli.formats.streams import Stream, StreamSource
from poolcli.model.volume import Region, Volume

INT8, INT32, UINT32, MATRIX, COMPRESSED = 1, 5, 6, 14, 15
COMPLEX_FLAG, LOGICAL_FLAG = 0x800, 0x200
ELEMENT_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
CLASSES = (
    *("", "cell", "struct", "object", "char", "sparse", "double", "single", "int8", "uint8"),
    *("int16", "uint16", "int32", "uint32", "int64", "uint64", "function_handle", "opaque", "object"),
)
_MAX_FIELD_BYTES = 4096
_MAX_VARIABLES = 2**17


class Element(NamedTuple):
    """Where a variable lies. Offsets into it count its inflated bytes, from its miMATRIX tag."""

    start: int
    compressed: bool
    values_at: int = 0
    length: int = 0


class _Fields:
    """Walks through the tagged fields of one variable."""

    def __init__(self, path: Path, element: Element, order: str) -> None:
        self._path = path
        self._order = order
        self._start = 0 if element.compressed else element.start
        self.file = Stream(path, "zlib", element.start) if element.compressed else path.open("rb")
        self.position = 0

    def take(self, count: int) -> bytes:
        self.file.seek(self._start + self.position)
        self.position += count
        data = b""
        while len(data) < count:
            if not (piece := self.file.read(count - len(data))):
                raise truncated(self._path, "a variable ends early")
            data += piece
        return data

    def tag(self) -> tuple[int, int, int]:
        """The next field's type and length, and where the one after it starts."""
        (first,) = struct.unpack(f"{self._order}I", self.take(4))
        if first >> 16:  # Up to four bytes of data share the tag's eight.
            if first >> 16 > 4:
                raise damaged(self._path, "a short field is too long")
            return first & 0xFFFF, first >> 16, self.position + 4
        (length,) = struct.unpack(f"{self._order}I", self.take(4))
        return first, length, self.position + length + -length % 8

    def field(self) -> bytes:
        _, length, following = self.tag()
        if length > _MAX_FIELD_BYTES:
            raise damaged(self._path, f"a variable's header claims {length:,} bytes")
        data = self.take(length)
        self.position = following
        return data


def scan(path: Path, order: str) -> dict[Variable, Element]:
    """Every variable, from its header alone."""
    found: dict[str, tuple[Variable, Element]] = {}
    size = path.stat().st_size
    position = HEADER_BYTES
    with path.open("rb") as file:
        while position < size:
            file.seek(position)
            kind, length = struct.unpack(f"{order}II", file.read(8).ljust(8, b"\0"))
            stop = position + 8 + length
            if stop > size:
                raise truncated(path, f"a variable ends at byte {stop:,} but the file has {size:,}")
            if kind not in (MATRIX, COMPRESSED):
                raise damaged(path, f"no variable starts at byte {position:,}")
            if len(found) >= _MAX_VARIABLES:
                raise InputError(path, "it holds too many variables. Save the array in a file of its own.")
            if length:
                element = Element(position + 8 * (kind == COMPRESSED), kind == COMPRESSED)
                variable, element = _read_header(path, element, order)
                # The one without a name is MATLAB's own workspace. As in MATLAB, a later namesake wins.
                if variable.name:
                    found[variable.name] = variable, element
            position = stop
    return dict(found.values())


def _read_header(path: Path, element: Element, order: str) -> tuple[Variable, Element]:
    fields = _Fields(path, element, order)
    with fields.file:
        kind, length, _ = fields.tag()
        (flags,) = struct.unpack(f"{order}I", fields.field()[:4].ljust(4, b"\0"))
        if kind != MATRIX or not 0 < flags & 0xFF < len(CLASSES):
            raise damaged(path, "a variable has no known class")
        matlab_class = CLASSES[flags & 0xFF]
        lengths = b"" if matlab_class == "opaque" else fields.field()
        name = fields.field().decode("utf-8", "replace")
    if len(lengths) % 4:
        raise damaged(path, f"{name} has no whole shape")
    if flags & LOGICAL_FLAG and matlab_class in CLASSES[6:16]:
        matlab_class = "logical"
    shape = struct.unpack(f"{order}{len(lengths) // 4}i", lengths)
    variable = Variable(name, matlab_class, shape, bool(flags & COMPLEX_FLAG))
    return variable, element._replace(values_at=fields.position, length=8 + length)


class V5Source(Source):
    """Its parts are the real and the imaginary values, each in the type that it is stored in."""

    def __init__(self, path: Path, order: str, variable: Variable, element: Element) -> None:
        self.files = (path,)
        self.name = variable.name
        self._path = path
        self._order = order
        self._variable = variable
        self._element = element
        self._parts: list[Source] = []
        self._next_part = element.values_at
        real = self._open_part()
        stored = real.volume.dtype
        self._converts = stored.newbyteorder("=") != variable.dtype
        dtype = variable.dtype if self._converts else stored
        self.volume = replace(real.volume, dtype=dtype, native=Header(V5))
        self.compression = real.compression
        self.access = replace(
            real.access,
            call_bytes=real.access.call_bytes * (1 + variable.is_complex),
            block_copies=(stored.itemsize + 1) / dtype.itemsize * self._converts,
        )
        if variable.is_complex and not element.compressed:
            try:
                self._open_part()
            except InputError:
                self.close()
                raise

    def _open_part(self) -> Source:
        path, element, shape = self._path, self._element, self._variable.shape
        fields = _Fields(path, element, self._order)
        fields.position = self._next_part
        with fields.file:
            kind, length, self._next_part = fields.tag()
        if kind not in ELEMENT_TYPES:
            raise damaged(path, f"the values of {self.name} have no known type")
        volume = Volume.plain(shape, np.dtype(self._order + ELEMENT_TYPES[kind]), fortran=True)
        if length != volume.nbytes or fields.position + length > element.length:
            raise damaged(path, f"the shape of {self.name}, {shape}, does not match its stored bytes")
        if not self._variable.is_complex and self._next_part < element.length:
            raise damaged(path, f"{self.name} holds more than its values")
        self._parts.append(
            StreamSource(path, fields.position, volume, "zlib", start=element.start)
            if element.compressed
            else RawSource(path, element.start + fields.position, volume)
        )
        return self._parts[-1]

    def read(self, region: Region, out: np.ndarray) -> None:
        if not self._converts:
            self._parts[0].read(region, out)
            return
        # In a compressed variable the imaginary part lies behind all the real one, so it is found late.
        if self._variable.is_complex and len(self._parts) == 1:
            self._open_part()
        targets = (out.real, out.imag) if self._variable.is_complex else (out,)
        for part, target in zip(self._parts, targets, strict=True):
            stored = np.empty(out.shape, part.volume.dtype)
            part.read(region, stored)
            with np.errstate(all="ignore"):
                target[...] = stored
            exact = target.dtype == bool or np.can_cast(stored.dtype, target.dtype)
            if not exact and not np.array_equal(target, stored, equal_nan=True):
                raise damaged(self._path, f"the values of {self.name} do not fit its class")

    def verify(self) -> None:
        self._parts[-1].verify()

    def close(self) -> None:
        for part in self._parts:
            part.close()
