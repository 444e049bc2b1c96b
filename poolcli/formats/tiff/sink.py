"""The sinks of TIFF outputs, and the order of the parts of a file that is no pyramid."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from poolcli.formats.base import Layout, Sink, Source
from poolcli.formats.ranges import channel_count, measure_ranges
from poolcli.formats.raw import RawSink, RawSource
from poolcli.formats.tiff.pyramid import LevelPlan, LevelWriter
from poolcli.formats.tiff.storage import (
    CLASSIC_LIMIT,
    FIRST_DIRECTORY,
    Coded,
    SegmentWriter,
    Storage,
    file_header,
)
from poolcli.model.volume import Region, Volume

_DISK_PAGE_BYTES = 4096
_RANGE_BYTES = 256
"""What display ranges add to the first directory, besides two numbers for each channel."""


class SegmentFile(SegmentWriter):
    """A file in ImageJ's layout: the first directory, all the voxels, then the other directories."""

    def __init__(self, path: Path, storage: Storage) -> None:
        # The room suits BigTIFF, so that the choice can wait for the compressed size.
        room = FIRST_DIRECTORY + storage.directory_bytes(storage.page_tags(0))
        if storage.tags_for_ranges:
            room += _RANGE_BYTES + 16 * math.prod(storage.stack[-1:])  # Channels come last.
        super().__init__(
            path, storage, room + -room % (_DISK_PAGE_BYTES if storage.plain_bytes > 2**20 else 16)
        )
        path.write_bytes(b"")

    def write_directories(self) -> None:
        pages, at, big = self._plan_directories()
        self._write_first_directory()
        with self._path.open("r+b") as file:
            file.seek(at)
            for page in range(1, pages):
                following = None if page + 1 < pages else 0
                at += file.write(self._directory(page, self.storage.page_tags(page), at, following, big))

    def measure_ranges(self, volume: Volume) -> None:
        """Give a complete file the display ranges that it is to take from its data, if any."""
        if not self.storage.tags_for_ranges:
            return
        if self.storage.verbatim:
            source: Source = RawSource(self._path, self.start, volume)
        else:
            from poolcli.formats.tiff.pages import open_written

            source = open_written(self._path, volume)
        with source:
            ranges = measure_ranges([source], channel_count(volume))
        self.storage = replace(self.storage, tags=self.storage.tags_for_ranges(ranges))
        self._write_first_directory()

    def _plan_directories(self) -> tuple[int, int, bool]:
        """The number of pages, the offset of the second one's directory, and whether the file is a BigTIFF."""
        storage, at = self.storage, self._end + self._end % 2
        pages = math.prod(storage.stack)
        most = at + (pages - 1) * storage.directory_bytes(storage.page_tags(1))
        return pages, at, storage.always_big or most > CLASSIC_LIMIT

    def _write_first_directory(self) -> None:
        pages, second, big = self._plan_directories()
        first = self._directory(0, self.storage.page_tags(0), FIRST_DIRECTORY, second * (pages > 1), big)
        assert FIRST_DIRECTORY + len(first) <= self.start
        with self._path.open("r+b") as file:
            file.write((file_header(big) + first).ljust(self.start, b"\0"))


def create_sink(layout: Layout, path: Path) -> Sink:
    if isinstance(layout.details, LevelPlan):
        return _SegmentSink(LevelWriter(path, layout.details), layout.volume)
    file = SegmentFile(path, layout.details)
    return (
        _VerbatimSink(file, path, layout.volume)
        if file.storage.verbatim
        else _SegmentSink(file, layout.volume)
    )


def create_verbatim(path: Path, storage: Storage) -> int:
    """Write a file but for its voxels, and return where they start."""
    file = SegmentFile(path, storage)
    file.write_directories()
    return file.start


class _VerbatimSink(RawSink):
    def __init__(self, pages: SegmentFile, path: Path, volume: Volume) -> None:
        pages.write_directories()
        super().__init__(path, volume, offset=pages.start)
        self._pages, self._volume = pages, volume

    def finish(self) -> None:
        super().finish()
        self._pages.measure_ranges(self._volume)


class _SegmentSink(Sink):
    def __init__(self, file: SegmentWriter, volume: Volume) -> None:
        self._file, self._volume = file, volume

    def encode(self, region: Region, block: np.ndarray) -> Coded:
        return list(self._file.storage.encode(region, block))

    def store(self, encoded: Coded) -> None:
        self._file.write(encoded)

    def finish(self) -> None:
        self._file.write_directories()
        if isinstance(self._file, SegmentFile):
            self._file.measure_ranges(self._volume)
