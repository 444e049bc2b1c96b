"""Writing one variable as a MAT-file of version 5."""

from __future__ import annotations

import contextlib
import math
import shutil
import struct
import tempfile
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from isal import isal_zlib

from poolcli.formats.base import Sink
from poolcli.formats.mat import v5_source as v5
from poolcli.formats.mat.variables import HEADER_BYTES, V5, class_of, file_header
from poolcli.formats.raw import RawSink, byte_view
from poolcli.model.volume import Region, Volume

# MATLAB loads no variable of 2 GiB, header included, from this version.
MAX_BYTES = 2**31 - 1024

_LEVEL = 1
_ZLIB_START = b"\x78\x01"
_LAST_EMPTY_BLOCK = b"\x03\x00"
_ADLER_MODULUS = 65521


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
        flags, stored = v5.CLASSES.index("uint8") | v5.LOGICAL_FLAG, "u1"
    else:
        flags, stored = v5.CLASSES.index(matlab_class), np.dtype(matlab_class).str[1:]
    if part_count == 2:
        flags |= v5.COMPLEX_FLAG
    fields = (
        _field(v5.UINT32, struct.pack("<II", flags, 0))
        + _field(v5.INT32, struct.pack(f"<{volume.ndim}i", *volume.shape))
        + _field(v5.INT8, name.encode("ascii"))
    )
    part_bytes = math.prod(volume.shape) * np.dtype(stored).itemsize
    padding = bytes(-part_bytes % 8)
    kind = next(kind for kind, code in v5.ELEMENT_TYPES.items() if code == stored)
    length = len(fields) + part_count * (8 + part_bytes + len(padding))
    start = struct.pack("<II", v5.MATRIX, length) + fields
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


class _Deflated(NamedTuple):
    """A run of a zlib stream that ends on a byte edge, so that runs can be made apart and joined."""

    pieces: list[bytes]
    checksum: int
    length: int


def _deflate(data: bytes | memoryview) -> _Deflated:
    if not data:
        return _Deflated([], 1, 0)
    deflater = isal_zlib.compressobj(_LEVEL, wbits=-15)
    pieces = [deflater.compress(data), deflater.flush(isal_zlib.Z_SYNC_FLUSH)]
    return _Deflated(pieces, isal_zlib.adler32(data), len(data))


class _Stream:
    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.checksum = 1
        self.length = 0

    def append(self, run: _Deflated) -> None:
        self.file.writelines(run.pieces)
        # Adler-32 is a sum of the bytes and a sum of those sums, so two of them combine.
        carried = (self.checksum & 0xFFFF) - 1
        low = (carried + (run.checksum & 0xFFFF)) % _ADLER_MODULUS
        high = ((self.checksum >> 16) + (run.checksum >> 16) + run.length * carried) % _ADLER_MODULUS
        self.checksum = high << 16 | low
        self.length += run.length


class CompressedSink(Sink):
    """Imaginary values follow all the real ones, so they wait, already deflated, in a nameless file."""

    def __init__(self, path: Path, name: str, volume: Volume) -> None:
        self._framing = _frame(name, volume)
        self._streams = [_Stream(path.open("wb"))]
        self._streams[0].file.write(file_header(V5) + bytes(8) + _ZLIB_START)
        self._streams[0].append(_deflate(self._framing.start))
        if volume.dtype.kind == "c":
            self._streams.append(_Stream(tempfile.TemporaryFile(dir=path.parent)))  # noqa: SIM115
        self.store([_deflate(self._framing.tag)] * len(self._streams))

    def encode(self, region: Region, block: np.ndarray) -> list[_Deflated]:
        return [_deflate(byte_view(part)) for part in _parts(block)]

    def store(self, encoded: list[_Deflated]) -> None:
        for stream, run in zip(self._streams, encoded, strict=True):
            stream.append(run)

    def finish(self) -> None:
        self.store([_deflate(self._framing.padding)] * len(self._streams))
        main = self._streams[0]
        for imaginary in self._streams[1:]:
            imaginary.file.seek(0)
            shutil.copyfileobj(imaginary.file, main.file)
            main.append(_Deflated([], imaginary.checksum, imaginary.length))
        main.file.write(_LAST_EMPTY_BLOCK + main.checksum.to_bytes(4, "big"))
        length = main.file.tell() - HEADER_BYTES - 8
        main.file.seek(HEADER_BYTES)
        main.file.write(struct.pack("<II", v5.COMPRESSED, length))
        main.file.close()

    def close(self) -> None:
        for stream in self._streams:
            with contextlib.suppress(OSError):
                stream.file.close()
