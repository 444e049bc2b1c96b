"""MAT-files of version 5, which MATLAB's -v6 and -v7 both write. No array is ever held whole."""

from __future__ import annotations

import contextlib
import math
import shutil
import struct
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from poolcli.errors import InputError, damaged
from poolcli.formats.base import Sink, Source
from poolcli.formats.mat.variables import HEADER_BYTES, V5, Header, Variable, class_of, file_header
from poolcli.formats.raw import RawSink, RawSource, byte_view, truncated
from poolcli.formats.streams import ZLIB_START, Deflated, Stream, StreamSource, ZlibRuns, deflate
from poolcli.model.volume import Region, Volume

INT8, INT32, UINT32, MATRIX, COMPRESSED = 1, 5, 6, 14, 15
COMPLEX_FLAG, LOGICAL_FLAG = 0x800, 0x200
ELEMENT_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
CLASSES = (
    *("", "cell", "struct", "object", "char", "sparse", "double", "single", "int8", "uint8"),
    *("int16", "uint16", "int32", "uint32", "int64", "uint64", "function_handle", "opaque", "object"),
)
# MATLAB loads no variable of 2 GiB, header included, from this version.
MAX_BYTES = 2**31 - 1024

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


class _Framing(NamedTuple):
    """The bytes around the values: start, tag, real values, padding[, tag, imaginary values, padding]."""

    start: bytes
    tag: bytes
    padding: bytes
    part_bytes: int


def _field(kind: int, data: bytes) -> bytes:
    return struct.pack("<II", kind, len(data)) + data + bytes(-len(data) % 8)


def _frame(name: str, volume: Volume) -> _Framing:
    matlab_class = class_of(volume.dtype)
    part_count = 2 if volume.dtype.kind == "c" else 1
    if matlab_class == "logical":
        flags, stored = CLASSES.index("uint8") | LOGICAL_FLAG, "u1"
    else:
        flags, stored = CLASSES.index(matlab_class), np.dtype(matlab_class).str[1:]
    if part_count == 2:
        flags |= COMPLEX_FLAG
    fields = (
        _field(UINT32, struct.pack("<II", flags, 0))
        + _field(INT32, struct.pack(f"<{volume.ndim}i", *volume.shape))
        + _field(INT8, name.encode("ascii"))
    )
    part_bytes = math.prod(volume.shape) * np.dtype(stored).itemsize
    padding = bytes(-part_bytes % 8)
    kind = next(kind for kind, code in ELEMENT_TYPES.items() if code == stored)
    length = len(fields) + part_count * (8 + part_bytes + len(padding))
    start = struct.pack("<II", MATRIX, length) + fields
    return _Framing(start, struct.pack("<II", kind, part_bytes), padding, part_bytes)


def _parts(block: np.ndarray) -> list[np.ndarray]:
    parts = [block.real, block.imag] if block.dtype.kind == "c" else [block]
    return [np.ascontiguousarray(part, part.dtype.newbyteorder("<")) for part in parts]


class PlainSink(Sink):
    def __init__(self, path: Path, name: str, volume: Volume) -> None:
        framing = _frame(name, volume)
        part = Volume.plain(volume.storage_shape, np.empty(0, volume.dtype).real.dtype)
        header = file_header(V5) + framing.start + framing.tag
        between = framing.padding + framing.tag * (volume.dtype.kind == "c")
        self._sinks = [RawSink(path, part, header, between)]
        if volume.dtype.kind == "c":
            offset = len(header) + framing.part_bytes + len(between)
            self._sinks.append(RawSink(path, part, footer=framing.padding, offset=offset))

    def encode(self, region: Region, block: np.ndarray) -> None:
        for sink, part in zip(self._sinks, _parts(block), strict=True):
            sink.encode(region, part)

    def finish(self) -> None:
        for sink in self._sinks:
            sink.finish()

    def close(self) -> None:
        for sink in self._sinks:
            sink.close()


class CompressedSink(Sink):
    """Imaginary values follow all the real ones, so they wait, already deflated, in a nameless file."""

    def __init__(self, path: Path, name: str, volume: Volume) -> None:
        self._framing = _frame(name, volume)
        self._streams = [ZlibRuns(path.open("wb"))]
        self._streams[0].file.write(file_header(V5) + bytes(8) + ZLIB_START)
        self._streams[0].append(deflate(self._framing.start, "zlib"))
        if volume.dtype.kind == "c":
            self._streams.append(ZlibRuns(tempfile.TemporaryFile(dir=path.parent)))  # noqa: SIM115
        self.store([deflate(self._framing.tag, "zlib")] * len(self._streams))

    def encode(self, region: Region, block: np.ndarray) -> list[Deflated]:
        return [deflate(byte_view(part), "zlib") for part in _parts(block)]

    def store(self, encoded: list[Deflated]) -> None:
        for stream, run in zip(self._streams, encoded, strict=True):
            stream.append(run)

    def finish(self) -> None:
        self.store([deflate(self._framing.padding, "zlib")] * len(self._streams))
        main = self._streams[0]
        for imaginary in self._streams[1:]:
            imaginary.file.seek(0)
            shutil.copyfileobj(imaginary.file, main.file)
            main.append(Deflated([], imaginary.checksum, imaginary.length))
        main.file.write(main.ending())
        length = main.file.tell() - HEADER_BYTES - 8
        main.file.seek(HEADER_BYTES)
        main.file.write(struct.pack("<II", COMPRESSED, length))
        main.file.close()

    def close(self) -> None:
        for stream in self._streams:
            with contextlib.suppress(OSError):
                stream.file.close()
