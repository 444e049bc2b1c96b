"""Voxels inside one gzip stream: inflated forward only, and deflated on many threads."""

from __future__ import annotations

import contextlib
import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from poolcli.errors import InputError
from poolcli.formats.base import Sink, Source
from poolcli.formats.raw import RawSink, RawSource, byte_view, runs, truncated
from poolcli.model.access import Access
from poolcli.model.volume import Region, Volume

GZIP_MAGIC = b"\x1f\x8b"
MAX_DEFLATE_RATIO = 1032
GZIP_WRITING = Access(ordered=True, block_copies=2.1)

_READ_BYTES = 2**18
_HEADER_READ_BYTES = 2**12
_LEVEL = 1
_HEADER = GZIP_MAGIC + b"\x08\x00\x00\x00\x00\x00\x00\xff"  # No name or time, so outputs repeat.
_LAST_EMPTY_BLOCK = b"\x03\x00"


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == GZIP_MAGIC


@contextlib.contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    from isal import igzip, isal_zlib

    try:
        yield
    except EOFError as error:
        raise truncated(path, "its gzip stream ends early") from error
    except (igzip.BadGzipFile, isal_zlib.error) as error:
        raise InputError(path, f"its gzip data is damaged ({error}). Copy or export it again.") from error


def _inflating(file: BinaryIO, read_bytes: int = _READ_BYTES) -> BinaryIO:
    # The unbuffered reader inflates straight into the caller's array, with the GIL released.
    from isal.igzip import _GzipReader

    return _GzipReader(file, read_bytes)


@contextlib.contextmanager
def open_content(path: Path) -> Iterator[BinaryIO]:
    """The file's bytes, inflated if it is gzipped. For reading headers."""
    if not is_gzipped(path):
        with path.open("rb") as file:
            yield file
        return
    with _reporting_damage(path), path.open("rb", buffering=0) as file:
        yield io.BufferedReader(_inflating(file, _HEADER_READ_BYTES), _HEADER_READ_BYTES)  # type: ignore[type-var]


class GzipSource(Source):
    """The stream starts `stream_start` bytes into the file, and the voxels `offset` bytes into the stream."""

    access = Access(ordered=True, call_bytes=_READ_BYTES)
    compression = "gzip"

    def __init__(self, path: Path, offset: int, volume: Volume, stream_start: int = 0) -> None:
        size = path.stat().st_size - stream_start
        if offset < 0 or offset + volume.nbytes > size * MAX_DEFLATE_RATIO:
            raise truncated(
                path,
                f"its header promises {volume.nbytes:,} bytes, more than {size:,} gzipped bytes can hold",
            )
        self.volume = volume
        self.files = (path,)
        self._path = path
        self._offset = offset
        self._position = 0
        self._file = path.open("rb", buffering=0)
        self._file.seek(stream_start)
        self._stream = _inflating(self._file)

    def read(self, region: Region, out: np.ndarray) -> None:
        starts, _ = runs(self.volume.storage_shape, region, out.itemsize)
        (start,) = starts
        with _reporting_damage(self._path):
            self._skip_to(self._offset + start)
            self._fill(byte_view(out))

    def verify(self) -> None:
        with _reporting_damage(self._path):
            self._skip_to(max(self._position, self._offset + self.volume.nbytes))
            # The checksum is compared only once the stream's end is reached.
            while self._stream.read(_READ_BYTES):
                pass

    def close(self) -> None:
        self._file.close()

    def _skip_to(self, position: int) -> None:
        if position < self._position:
            raise ValueError("a gzip stream is read forward only")
        while self._position < position:
            self._fill(memoryview(bytearray(min(position - self._position, _READ_BYTES))))

    def _fill(self, view: memoryview) -> None:
        while view:
            count = self._stream.readinto(view)  # type: ignore[attr-defined]
            if not count:
                raise truncated(self._path, "it ends inside the voxel data")
            self._position += count
            view = view[count:]


class GzipSink(Sink):
    """Writes `prefix` as it is, then `header`, the voxels and `footer` as one gzip member.

    Blocks are deflated apart and joined on byte edges, since some readers stop after a first member.
    """

    def __init__(self, path: Path, header: bytes = b"", footer: bytes = b"", prefix: bytes = b"") -> None:
        self._footer = footer
        self._checksum = 0
        self._length = 0
        self._file = path.open("wb")
        self._file.write(prefix + _HEADER)
        self.store(_deflate(header))

    def encode(self, region: Region, block: np.ndarray) -> tuple[list[bytes], int, int]:
        return _deflate(byte_view(block))

    def store(self, encoded: tuple[list[bytes], int, int]) -> None:
        from isal import isal_zlib

        pieces, checksum, length = encoded
        self._file.writelines(pieces)
        self._checksum = isal_zlib.crc32_combine(self._checksum, checksum, length)
        self._length += length

    def finish(self) -> None:
        self.store(_deflate(self._footer))
        self._file.write(_LAST_EMPTY_BLOCK + struct.pack("<II", self._checksum, self._length % 2**32))
        self._file.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()


def _deflate(data: bytes | memoryview) -> tuple[list[bytes], int, int]:
    from isal import isal_zlib

    if not data:
        return [], 0, 0
    deflater = isal_zlib.compressobj(_LEVEL, wbits=-15)
    return [deflater.compress(data), deflater.flush(isal_zlib.Z_SYNC_FLUSH)], isal_zlib.crc32(data), len(data)


def open_voxels(path: Path, offset: int, volume: Volume) -> Source:
    """The voxels that start `offset` bytes into a file's content, whether or not the file is gzipped."""
    return GzipSource(path, offset, volume) if is_gzipped(path) else RawSource(path, offset, volume)


def create_voxels(path: Path, volume: Volume, header: bytes, footer: bytes = b"", *, gzipped: bool) -> Sink:
    return GzipSink(path, header, footer) if gzipped else RawSink(path, volume, header, footer)
