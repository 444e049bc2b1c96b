"""Reading MAT-files of version 5, which MATLAB's -v6 and -v7 both write. No array is ever read whole."""

from __future__ import annotations

import math
import os
import struct
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from isal import igzip_lib

from poolcli.errors import InputError
from poolcli.formats.base import Source
from poolcli.formats.gzip_stream import MAX_DEFLATE_RATIO
from poolcli.formats.mat.variables import HEADER_BYTES, V5, Header, Variable
from poolcli.formats.raw import byte_view, read_region, runs, truncated
from poolcli.model.access import Access
from poolcli.model.volume import Region, Volume

INT8, INT32, UINT32, MATRIX, COMPRESSED = 1, 5, 6, 14, 15
COMPLEX_FLAG, LOGICAL_FLAG = 0x800, 0x200
ELEMENT_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
CLASSES = (
    *("", "cell", "struct", "object", "char", "sparse", "double", "single", "int8", "uint8"),
    *("int16", "uint16", "int32", "uint32", "int64", "uint64", "function_handle", "opaque", "object"),
)
_STEP_BYTES = 2**18
_MAX_FIELD_BYTES = 4096
_MAX_VARIABLES = 2**17


class Element(NamedTuple):
    """Where a variable lies. Offsets into it count its inflated bytes, from its miMATRIX tag."""

    start: int
    stop: int
    compressed: bool
    values_at: int = 0
    length: int = 0


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(path, f"it is damaged ({cause}). Copy or export it again.")


class _Cursor:
    """Moves forward through one element, inflating it if need be."""

    def __init__(self, path: Path, descriptor: int, element: Element, order: str) -> None:
        self.position = 0
        self._path = path
        self._descriptor = descriptor
        self._element = element
        self._order = order
        self._next_input = element.start
        self._inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB) if element.compressed else None

    def _some(self, most: int) -> bytes:
        """Up to `most` bytes; none at the element's end."""
        inflater = self._inflater
        if inflater is None:
            at = self._element.start + self.position
            return os.pread(self._descriptor, max(0, min(most, self._element.stop - at)), at)
        while not inflater.eof:
            coded = b""
            if inflater.needs_input:
                count = min(max(most, 1024), self._element.stop - self._next_input)
                coded = os.pread(self._descriptor, count, self._next_input)
                self._next_input += len(coded)
            starved = inflater.needs_input and not coded
            try:
                data = inflater.decompress(coded, most)
            except igzip_lib.IsalError as error:
                raise _damaged(self._path, f"its compressed data is wrong: {error}") from error
            if data:
                return bytes(data)
            if starved and not inflater.eof:
                raise truncated(self._path, "a compressed variable ends early")
        return b""

    def fill(self, view: memoryview) -> None:
        while view:
            data = self._some(min(len(view), _STEP_BYTES))
            if not data:
                raise truncated(self._path, "a variable ends early")
            view[: len(data)] = data
            view = view[len(data) :]
            self.position += len(data)

    def take(self, count: int) -> bytes:
        data = bytearray(count)
        self.fill(memoryview(data))
        return bytes(data)

    def skip_to(self, position: int) -> None:
        if position < self.position:
            raise ValueError("a compressed variable is read forward only")
        if self._inflater is None:
            self.position = position
        while self.position < position:
            self.take(min(position - self.position, _STEP_BYTES))

    def drain(self) -> None:
        """Reach the end, where the checksum is compared."""
        while data := self._some(_STEP_BYTES):
            self.position += len(data)

    def tag(self) -> tuple[int, int, int]:
        """The next field's type and length, and where the one after it starts."""
        (first,) = struct.unpack(f"{self._order}I", self.take(4))
        if first >> 16:  # Up to four bytes of data share the tag's eight.
            if first >> 16 > 4:
                raise _damaged(self._path, "a short field is too long")
            return first & 0xFFFF, first >> 16, self.position + 4
        (length,) = struct.unpack(f"{self._order}I", self.take(4))
        return first, length, self.position + length + -length % 8

    def field(self) -> bytes:
        _, length, following = self.tag()
        if length > _MAX_FIELD_BYTES:
            raise _damaged(self._path, f"a variable's header claims {length:,} bytes")
        data = self.take(length)
        self.skip_to(following)
        return data


def scan(path: Path, order: str) -> dict[Variable, Element]:
    """Every variable, from its header alone."""
    found: dict[str, tuple[Variable, Element]] = {}
    size = path.stat().st_size
    position = HEADER_BYTES
    with path.open("rb", buffering=0) as file:
        while position < size:
            tag = os.pread(file.fileno(), 8, position).ljust(8, b"\0")
            kind, length = struct.unpack(f"{order}II", tag)
            stop = position + 8 + length
            if stop > size:
                raise truncated(path, f"a variable ends at byte {stop:,} but the file has {size:,}")
            if kind not in (MATRIX, COMPRESSED):
                raise _damaged(path, f"no variable starts at byte {position:,}")
            if len(found) >= _MAX_VARIABLES:
                raise InputError(path, "it holds too many variables. Save the array in a file of its own.")
            element = Element(position + 8 * (kind == COMPRESSED), stop, kind == COMPRESSED)
            if length:
                variable, element = _read_header(
                    path, _Cursor(path, file.fileno(), element, order), element, order
                )
                # The one without a name is MATLAB's own workspace. As in MATLAB, a later namesake wins.
                if variable.name:
                    found[variable.name] = variable, element
            position = stop
    return dict(found.values())


def _read_header(path: Path, cursor: _Cursor, element: Element, order: str) -> tuple[Variable, Element]:
    kind, length, _ = cursor.tag()
    flag_bytes = cursor.field()
    (flags,) = struct.unpack(f"{order}I", flag_bytes[:4].ljust(4, b"\0"))
    if kind != MATRIX or not 0 < flags & 0xFF < len(CLASSES):
        raise _damaged(path, "a variable has no known class")
    matlab_class = CLASSES[flags & 0xFF]
    shape = () if matlab_class == "opaque" else tuple(np.frombuffer(cursor.field(), f"{order}i4").tolist())
    name = cursor.field().decode("utf-8", "replace")
    if flags & LOGICAL_FLAG and matlab_class in CLASSES[6:16]:
        matlab_class = "logical"
    variable = Variable(name, matlab_class, shape, bool(flags & COMPLEX_FLAG))
    return variable, element._replace(values_at=cursor.position, length=8 + length)


class _Part(NamedTuple):
    """The real or the imaginary values, in the type that they are stored in."""

    cursor: _Cursor
    offset: int
    dtype: np.dtype
    following: int


class V5Source(Source):
    def __init__(self, path: Path, order: str, variable: Variable, element: Element) -> None:
        self.files = (path,)
        self.name = variable.name
        self.compression = "gzip" if element.compressed else None
        self._path = path
        self._order = order
        self._variable = variable
        self._element = element
        self._file = path.open("rb", buffering=0)
        try:
            if element.length > (element.stop - element.start) * (
                MAX_DEFLATE_RATIO if element.compressed else 1
            ):
                raise truncated(path, f"{variable.name} promises more bytes than the file can hold")
            self._parts = [self._open_part(element.values_at)]
            if not element.compressed:
                self._open_imaginary()
        except BaseException:
            self._file.close()
            raise
        stored = self._parts[0].dtype
        self._converts = stored.newbyteorder("=") != variable.dtype
        dtype = variable.dtype if self._converts else stored
        self.volume = replace(Volume.plain(variable.shape, dtype, fortran=True), native=Header(V5))
        self.access = Access(
            ordered=element.compressed,
            call_bytes=6 * _STEP_BYTES * element.compressed,
            block_copies=(stored.itemsize + 1) / dtype.itemsize * self._converts,
        )

    def _open_part(self, position: int) -> _Part:
        cursor = _Cursor(self._path, self._file.fileno(), self._element, self._order)
        cursor.skip_to(position)
        kind, length, following = cursor.tag()
        if kind not in ELEMENT_TYPES:
            raise _damaged(self._path, f"the values of {self.name} have no known type")
        dtype = np.dtype(self._order + ELEMENT_TYPES[kind])
        shape = self._variable.shape
        if length != math.prod(shape) * dtype.itemsize or cursor.position + length > self._element.length:
            raise _damaged(self._path, f"the shape of {self.name}, {shape}, does not match its stored bytes")
        if not self._variable.is_complex and following < self._element.length:
            raise _damaged(self._path, f"{self.name} holds more than its values")
        return _Part(cursor, cursor.position, dtype, following)

    def _open_imaginary(self) -> None:
        if self._variable.is_complex and len(self._parts) == 1:
            self._parts.append(self._open_part(self._parts[0].following))

    def read(self, region: Region, out: np.ndarray) -> None:
        if not self._converts:
            self._read_part(self._parts[0], region, out)
            return
        # In a compressed variable the imaginary part lies behind all the real one, so it is found late.
        self._open_imaginary()
        for part, target in zip(
            self._parts, (out.real, out.imag) if len(self._parts) == 2 else (out,), strict=True
        ):
            stored = np.empty(out.shape, part.dtype)
            self._read_part(part, region, stored)
            with np.errstate(all="ignore"):
                target[...] = stored
            exact = target.dtype == bool or np.can_cast(part.dtype, target.dtype)
            if not exact and not np.array_equal(target, stored, equal_nan=True):
                raise _damaged(self._path, f"the values of {self.name} do not fit its class")

    def _read_part(self, part: _Part, region: Region, out: np.ndarray) -> None:
        shape = self.volume.storage_shape
        if self._element.compressed:
            (start,), _ = runs(shape, region, out.itemsize)
            part.cursor.skip_to(part.offset + start)
            part.cursor.fill(byte_view(out))
        else:
            read_region(
                self._file.fileno(), self._element.start + part.offset, shape, region, out, self._path
            )

    def verify(self) -> None:
        if self._element.compressed:
            cursor = self._parts[-1].cursor
            cursor.drain()
            # Some writers leave out the last padding.
            if cursor.position <= self._element.length - 8:
                raise truncated(self._path, f"{self.name} ends early")

    def close(self) -> None:
        self._file.close()
