"""Voxels that are decoded forward only (gzip, bzip2, zlib or text), and compressed on many threads."""

from __future__ import annotations

import contextlib
import io
import re
import struct
from pathlib import Path
from typing import IO, Any, BinaryIO, Literal, NamedTuple

import numpy as np

from poolcli.errors import InputError, damaged, damaged_on
from poolcli.formats.base import Sink, Source
from poolcli.formats.raw import RawSink, RawSource, byte_view, runs, too_long, truncated
from poolcli.model.access import Access
from poolcli.model.volume import Region, Volume

Codec = Literal["gzip", "bzip2", "zlib", "text"]

GZIP_WRITING = Access(ordered=True, block_copies=2.1)
BZIP2_WRITING = Access(ordered=True, call_bytes=8 * 2**20, block_copies=2.1)
ZLIB_START = b"\x78\x01"

_LAST_EMPTY_BLOCK = b"\x03\x00"
_ADLER_MODULUS = 65521
_MAGIC: dict[Codec, re.Pattern[bytes]] = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
}
_MAX_RATIO = {"gzip": 1032, "zlib": 1032, "bzip2": 2_000_000, "text": 8}
_CODED_BYTES = 2**16
_DECODED_BYTES = 2**18  # Small enough to be copied while it is still in the cache.
_HEADER_BYTES = 2**12
_LEVEL = 1
_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"  # No name or time, so outputs repeat.


def codec_of(path: Path) -> Codec | None:
    """What a file is compressed with as a whole, by its first bytes."""
    with path.open("rb") as file:
        start = file.read(10)
    return next((codec for codec, magic in _MAGIC.items() if magic.match(start)), None)


def refuse_compressed(path: Path, what: str) -> None:
    """For a format that is read only unpacked. `what` is such as "an HDF5 file"."""
    if codec := codec_of(path):
        state, tool = ("gzipped", "gunzip") if codec == "gzip" else ("compressed with bzip2", "bunzip2")
        raise InputError(path, f"{what} cannot be read while it is {state}. Unpack it with {tool}.")


def open_content(path: Path) -> BinaryIO:
    """The file's bytes, decompressed if need be. For reading headers: it may seek forward only."""
    codec = codec_of(path)
    return io.BufferedReader(Stream(path, codec), _HEADER_BYTES) if codec else path.open("rb")


class Stream(io.RawIOBase):
    """The decoded content of a file from byte `start` on. Reading to its end compares the checksums.

    Members that follow each other are one stream, and other bytes after the last are ignored.
    """

    def __init__(self, path: Path, codec: Codec, start: int = 0) -> None:
        self._path = path
        self._codec = codec
        self._position = 0
        self._decoder: Any = None
        self._file = path.open("rb", buffering=0)
        self._file.seek(start)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self._decode(min(len(buffer), _DECODED_BYTES))
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Skip forward. It stops at the stream's end, which is where `io.SEEK_END` leads."""
        target = (offset, self._position + offset, 2**63)[whence]
        if target < self._position:
            raise io.UnsupportedOperation("a stream is read forward only")
        while self._position < target and (
            piece := self._decode(min(target - self._position, _DECODED_BYTES))
        ):
            self._position += len(piece)
        return self._position

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()

    def _decode(self, most: int) -> bytes:
        """Up to `most` bytes; none at the end."""
        while most:
            if self._decoder is None or self._decoder.eof:
                if (coded := self._start_member()) is None:
                    break
                starved = not coded
            else:
                coded = self._file.read(_CODED_BYTES) if self._decoder.needs_input else b""
                starved = self._decoder.needs_input and not coded
            try:
                piece: bytes = self._decoder.decompress(coded, most)
            except self._error as error:
                raise damaged(self._path, f"its {self._codec} data is wrong: {error}") from error
            if piece:
                return piece
            if starved and not self._decoder.eof:
                raise truncated(self._path, f"its {self._codec} stream ends early")
        return b""

    def _start_member(self) -> bytes | None:
        """Make a decoder for the next member and return its first bytes, or None if there is no more."""
        if self._decoder is None:
            coded = self._file.read(_CODED_BYTES)
        elif self._codec in _MAGIC:
            coded = self._decoder.unused_data.lstrip(b"\0")
            # isal needs a member's header in one piece.
            while len(coded) < _HEADER_BYTES and (more := self._file.read(_CODED_BYTES)):
                coded = (coded + more).lstrip(b"\0")
            if not _MAGIC[self._codec].match(coded):
                self._file.seek(0, io.SEEK_END)
                return None
        else:
            return None
        if self._codec == "bzip2":
            import bz2

            self._decoder, self._error = bz2.BZ2Decompressor(), OSError
        else:
            from isal import igzip_lib

            wrapper = igzip_lib.DECOMP_GZIP if self._codec == "gzip" else igzip_lib.DECOMP_ZLIB
            self._decoder, self._error = igzip_lib.IgzipDecompressor(wrapper), igzip_lib.IsalError
        return coded


class _TextStream(Stream):
    """Numbers between spaces or commas, as the bytes of `dtype`."""

    def __init__(self, path: Path, start: int, dtype: np.dtype) -> None:
        super().__init__(path, "text", start)
        self._dtype = dtype
        self._parsed = b""

    def _decode(self, most: int) -> bytes:
        while not self._parsed and (text := self._file.read(_CODED_BYTES)):
            words = text.replace(b",", b" ").split()
            if len(text) == _CODED_BYTES and words and text.endswith(words[-1]) and words[-1] != text:
                self._file.seek(-len(words.pop()), io.SEEK_CUR)  # It may go on in the next piece.
            number = float if self._dtype.kind == "f" else int
            with damaged_on(self._path, ValueError, ArithmeticError), np.errstate(over="raise"):
                self._parsed = np.array([number(word) for word in words], self._dtype).tobytes()
        piece, self._parsed = self._parsed[:most], self._parsed[most:]
        return piece


class StreamSource(Source):
    """The stream starts `start` bytes into the file, and the voxels `offset` bytes into the stream.

    With `exact`, a stream that goes on after the voxels is refused. `stream` replaces the codec's own.
    """

    def __init__(
        self,
        path: Path,
        offset: int,
        volume: Volume,
        codec: Codec,
        *,
        start: int = 0,
        exact: bool = False,
        stream: io.RawIOBase | None = None,
    ) -> None:
        size = path.stat().st_size - start
        if offset < 0 or offset + volume.nbytes > size * _MAX_RATIO[codec]:
            raise truncated(
                path,
                f"its header promises {volume.nbytes:,} bytes, more than {size:,} bytes of {codec} can hold",
            )
        self.volume = volume
        self.files = (path,)
        # An output stays compressed, with the codec that every reader has.
        self.compression = None if codec == "text" else "gzip"
        slow = codec in ("bzip2", "text")
        self.access = Access(ordered=True, call_bytes=8 * 2**20 if slow else _DECODED_BYTES + _CODED_BYTES)
        self.stream = stream or (
            _TextStream(path, start, volume.dtype) if codec == "text" else Stream(path, codec, start)
        )
        self._path = path
        self._offset = offset
        self._exact = exact

    def read(self, region: Region, out: np.ndarray) -> None:
        (start,), _ = runs(self.volume.storage_shape, region, out.itemsize)
        self.stream.seek(self._offset + start)
        view = byte_view(out)
        while view:
            if not (count := self.stream.readinto(view)):
                raise truncated(self._path, "it ends inside the voxel data")
            view = view[count:]

    def verify(self) -> None:
        spare = self.stream.seek(0, io.SEEK_END) - self._offset - self.volume.nbytes
        if spare < 0:
            raise truncated(self._path, "it ends inside the voxel data")
        if self._exact and spare:
            raise too_long(self._path, spare, self.volume)

    def close(self) -> None:
        self.stream.close()


class Deflated(NamedTuple):
    """A run of deflate data that ends on a byte edge, so that runs can be made apart and joined."""

    pieces: list[bytes]
    checksum: int
    length: int


def deflate(data: bytes | memoryview, codec: Codec = "gzip") -> Deflated:
    from isal import isal_zlib

    deflater = isal_zlib.compressobj(_LEVEL, wbits=-15)
    pieces = [deflater.compress(data), deflater.flush(isal_zlib.Z_SYNC_FLUSH)] if data else []
    return Deflated(pieces, (isal_zlib.crc32 if codec == "gzip" else isal_zlib.adler32)(data), len(data))


class ZlibRuns:
    """Joins runs of deflate data in a file, and keeps their checksum."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.checksum = 1
        self.length = 0

    def append(self, run: Deflated) -> None:
        self.file.writelines(run.pieces)
        # Adler-32 is a sum of the bytes and a sum of those sums, so two of them combine.
        carried = (self.checksum & 0xFFFF) - 1
        low = (carried + (run.checksum & 0xFFFF)) % _ADLER_MODULUS
        high = ((self.checksum >> 16) + (run.checksum >> 16) + run.length * carried) % _ADLER_MODULUS
        self.checksum = high << 16 | low
        self.length += run.length

    def ending(self) -> bytes:
        return _LAST_EMPTY_BLOCK + self.checksum.to_bytes(4, "big")


class GzipSink(Sink):
    """Writes `prefix` as it is, then `header`, the voxels and `footer` as one gzip member.

    Blocks are deflated apart and joined, since some readers stop after a first member.
    """

    def __init__(self, path: Path, header: bytes = b"", footer: bytes = b"", prefix: bytes = b"") -> None:
        self._footer = footer
        self._checksum = 0
        self._length = 0
        self._file = path.open("wb")
        self._file.write(prefix + _HEADER)
        self.store(deflate(header))

    def encode(self, region: Region, block: np.ndarray) -> Deflated:
        return deflate(byte_view(block))

    def store(self, encoded: Deflated) -> None:
        from isal import isal_zlib

        self._file.writelines(encoded.pieces)
        self._checksum = isal_zlib.crc32_combine(self._checksum, encoded.checksum, encoded.length)
        self._length += encoded.length

    def finish(self) -> None:
        self.store(deflate(self._footer))
        self._file.write(_LAST_EMPTY_BLOCK + struct.pack("<II", self._checksum, self._length % 2**32))
        self._file.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()


class Bzip2Sink(Sink):
    """Writes `header` and each block as a member of its own, as pbzip2 does."""

    def __init__(self, path: Path, header: bytes) -> None:
        import bz2

        self._compress = bz2.compress
        self._file = path.open("wb")
        self.store(bz2.compress(header))

    def encode(self, region: Region, block: np.ndarray) -> bytes:
        return self._compress(byte_view(block))

    def store(self, encoded: bytes) -> None:
        self._file.write(encoded)

    def finish(self) -> None:
        self._file.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()


def open_voxels(path: Path, offset: int, volume: Volume) -> Source:
    """The voxels that start `offset` bytes into a file's content, whether or not the file is compressed."""
    codec = codec_of(path)
    return StreamSource(path, offset, volume, codec) if codec else RawSource(path, offset, volume)


def create_voxels(path: Path, volume: Volume, header: bytes, footer: bytes = b"", *, gzipped: bool) -> Sink:
    return GzipSink(path, header, footer) if gzipped else RawSink(path, volume, header, footer)
