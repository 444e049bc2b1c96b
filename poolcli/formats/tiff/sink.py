"""Writing one TIFF file. tifffile's writer pulls whole pages in order, on one thread, so it is not used."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from poolcli.formats.base import Layout, Sink
from poolcli.formats.raw import RawSink
from poolcli.formats.tiff.storage import START_BYTES, Storage, file_start
from poolcli.model.volume import Region, Volume
from poolcli.storage.local import write_at

Coded = list[tuple[int, bytes]]
"""Segments, each with its number in the file."""

_DIRECTORY_BATCH_BYTES = 2**20
_DISK_PAGE_BYTES = 4096


def create_sink(layout: Layout, path: Path) -> Sink:
    storage: Storage = layout.details
    return VerbatimSink(path, layout.volume, storage) if storage.verbatim else SegmentSink(path, storage)


class VerbatimSink(RawSink):
    """ImageJ's own layout: the first directory, all the voxels, then the other directories."""

    def __init__(self, path: Path, volume: Volume, storage: Storage) -> None:
        self._storage = storage
        sizes = storage.plain_sizes
        self._big = storage.needs_big(volume.nbytes)
        first = storage.directory(START_BYTES, sizes, sizes, big=self._big, first=True, following=0)
        alignment = _DISK_PAGE_BYTES if volume.nbytes > 2**20 else 16
        self._data_start = -(-(START_BYTES + len(first)) // alignment) * alignment
        self._data_end = self._data_start + volume.nbytes
        super().__init__(path, volume, header=bytes(self._data_start))

    def finish(self) -> None:
        storage, descriptor = self._storage, self._file.fileno()
        sizes = storage.plain_sizes
        offsets, page_bytes = self._data_start + np.cumsum(sizes) - sizes, int(sizes.sum())
        rest = range(1, math.prod(storage.stack))
        at = self._data_end + self._data_end % 2
        _write_directories(
            descriptor, storage, at, rest, lambda page: (offsets + page * page_bytes, sizes), self._big
        )
        first = storage.directory(
            START_BYTES, offsets, sizes, big=self._big, first=True, following=at if rest else 0
        )
        write_at(descriptor, file_start(START_BYTES, big=self._big) + first, 0)
        self._file.close()


class SegmentTable:
    """Where a file's strips or tiles have been put. They may come in any order; the directories come last."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.missing = storage.segment_count
        self._offsets = np.zeros(self.missing, np.int64)
        self._sizes = np.zeros(self.missing, np.int64)
        self._end = START_BYTES
        if storage.codec is None:
            # Readers take uncompressed pages to lie in order, so each has its place from the start.
            self._sizes = np.tile(storage.plain_sizes, math.prod(storage.stack))
            self._offsets = START_BYTES + np.cumsum(self._sizes) - self._sizes
            self._end += int(self._sizes.sum())

    def write(self, descriptor: int, coded: Iterable[tuple[int, bytes]]) -> None:
        for number, data in coded:
            if self._storage.codec is not None:
                self._offsets[number], self._sizes[number] = self._end, len(data)
                self._end += len(data)
            write_at(descriptor, data, int(self._offsets[number]))
            self.missing -= 1

    def finish(self, descriptor: int, storage: Storage) -> None:
        """Write the directories, with the tags of `storage`."""
        assert self._sizes.all(), "some strips or tiles were never written"
        pages = math.prod(storage.stack)
        offsets, sizes = self._offsets.reshape(pages, -1), self._sizes.reshape(pages, -1)
        at = self._end + self._end % 2
        big = storage.needs_big(at)
        _write_directories(
            descriptor, storage, at, range(pages), lambda page: (offsets[page], sizes[page]), big
        )
        write_at(descriptor, file_start(at, big=big), 0)


class SegmentSink(Sink):
    def __init__(self, path: Path, storage: Storage) -> None:
        self._storage = storage
        self._table = SegmentTable(storage)
        self._file = path.open("wb", buffering=0)

    def encode(self, region: Region, block: np.ndarray) -> Coded:
        return list(self._storage.encode(region, block))

    def store(self, encoded: Coded) -> None:
        self._table.write(self._file.fileno(), encoded)

    def finish(self) -> None:
        self._table.finish(self._file.fileno(), self._storage)
        self._file.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()


def _write_directories(
    descriptor: int,
    storage: Storage,
    at: int,
    pages: range,
    segments: Callable[[int], tuple[np.ndarray, np.ndarray]],
    big: bool,
) -> None:
    batch = bytearray()
    for page in pages:
        last = page == pages[-1]
        batch += storage.directory(
            at + len(batch), *segments(page), big=big, first=page == 0, following=0 if last else None
        )
        if last or len(batch) > _DIRECTORY_BATCH_BYTES:
            write_at(descriptor, bytes(batch), at)
            at += len(batch)
            batch.clear()
