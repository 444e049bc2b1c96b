"""The voxels behind a NRRD header, in each encoding."""

from __future__ import annotations

import io
import math
from abc import abstractmethod
from pathlib import Path
from typing import BinaryIO

import numpy as np

from poolcli.errors import InputError
from poolcli.formats.base import Source
from poolcli.formats.gzip_stream import GzipSource
from poolcli.formats.raw import RawSource, byte_view, runs, truncated
from poolcli.model.access import Access
from poolcli.model.volume import Region, Volume

TEXT_ENCODINGS = ("ascii", "text", "txt")
_PIECE_BYTES = 2**16
_MAX_BZIP2_RATIO = 2_000_000


def open_encoded(path: Path, start: int, byte_skip: int, encoding: str, volume: Volume) -> Source:
    """The data begins at `start`. A `byte_skip` counts decompressed bytes; -1 puts the voxels last."""
    size = path.stat().st_size
    if encoding == "raw":
        return RawSource(
            path, max(size - volume.nbytes, start) if byte_skip < 0 else start + byte_skip, volume
        )
    if encoding in ("gzip", "gz"):
        if byte_skip < 0:
            byte_skip = max(_inflated_size(path, start) - volume.nbytes, 0)
        return GzipSource(path, byte_skip, volume, start)
    if byte_skip >= 0 and encoding in ("bzip2", "bz2"):
        if byte_skip + volume.nbytes > (size - start) * _MAX_BZIP2_RATIO:
            raise truncated(path, f"its header promises {volume.nbytes:,} bytes, more than it can hold")
        return _Bzip2Source(path, start, volume, byte_skip)
    if byte_skip >= 0 and encoding in TEXT_ENCODINGS:
        if 2 * math.prod(volume.shape) - 1 > size - start - byte_skip:
            raise truncated(path, "its header promises more numbers than it can hold")
        return _TextSource(path, start + byte_skip, volume)
    form = f"{encoding!r}" + (" with a byte skip of -1" if byte_skip < 0 else "")
    raise InputError(path, f"the NRRD encoding {form} is not supported. Save it as raw or gzip.")


def _inflated_size(path: Path, start: int) -> int:
    from isal import igzip

    with path.open("rb") as file:
        file.seek(start)
        with igzip.open(file) as inflated:
            return sum(map(len, iter(lambda: inflated.read(_PIECE_BYTES), b"")))


class _ForwardSource(Source):
    """Voxels that can only be decoded one after another."""

    access = Access(ordered=True, call_bytes=8 * 2**20)

    def __init__(self, path: Path, start: int, volume: Volume) -> None:
        self.volume = volume
        self.files = (path,)
        self._path = path
        self._position = 0
        self._file: BinaryIO = path.open("rb")
        self._file.seek(start)

    @abstractmethod
    def _decode(self, out: np.ndarray) -> int:
        """Put the next voxels, as many as are at hand, in a flat array, and count them. 0 is the end."""

    def read(self, region: Region, out: np.ndarray) -> None:
        (start,), _ = runs(self.volume.storage_shape, region, 1)
        self._skip_to(start)
        self._fill(out.reshape(-1))

    def verify(self) -> None:
        self._skip_to(math.prod(self.volume.shape))
        spare = np.empty(_PIECE_BYTES, self.volume.dtype)
        while self._decode(spare):
            pass

    def close(self) -> None:
        self._file.close()

    def _skip_to(self, position: int) -> None:
        while self._position < position:
            self._fill(np.empty(min(position - self._position, _PIECE_BYTES), self.volume.dtype))

    def _fill(self, out: np.ndarray) -> None:
        while out.size:
            count = self._decode(out)
            if not count:
                raise truncated(self._path, "it ends inside the voxel data")
            self._position += count
            out = out[count:]


class _Bzip2Source(_ForwardSource):
    compression = "gzip"  # An output stays compressed, with the codec that every NRRD reader has.

    def __init__(self, path: Path, start: int, volume: Volume, byte_skip: int) -> None:
        import bz2

        super().__init__(path, start, volume)
        self._stream = bz2.BZ2File(self._file)
        self._byte_skip = byte_skip

    def _decode(self, out: np.ndarray) -> int:
        while self._byte_skip and (skipped := self._stream.read(min(self._byte_skip, _PIECE_BYTES))):
            self._byte_skip -= len(skipped)
        return self._stream.readinto(byte_view(out[:_PIECE_BYTES])) // out.itemsize


class _TextSource(_ForwardSource):
    def __init__(self, path: Path, start: int, volume: Volume) -> None:
        super().__init__(path, start, volume)
        self._parsed = np.empty(0, volume.dtype)

    def _decode(self, out: np.ndarray) -> int:
        while not self._parsed.size and (text := self._file.read(_PIECE_BYTES)):
            words = text.replace(b",", b" ").split()
            if len(text) == _PIECE_BYTES and words and text.endswith(words[-1]) and words[-1] != text:
                self._file.seek(-len(words.pop()), io.SEEK_CUR)  # It may go on in the next piece.
            number = float if out.dtype.kind == "f" else int
            with np.errstate(over="raise"):
                self._parsed = np.array([number(word) for word in words], out.dtype)
        count = min(out.size, self._parsed.size)
        out[:count], self._parsed = self._parsed[:count], self._parsed[count:]
        return count
