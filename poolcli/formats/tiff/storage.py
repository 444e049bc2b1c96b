"""An output's pages: their strips or tiles, in any order and compressed on many threads, and their directories.

tifffile's writer pulls whole pages in order. Even for the directories alone, it doubles the time for a folder
of slices, and its import adds a tenth to a small job.
"""

from __future__ import annotations

import itertools
import math
import os
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from poolcli.formats.slices import slice_numbers
from poolcli.formats.tiff.header import CODECS, DIRECTORY_FORMS, GDAL_NODATA, LONG, LONG8, SHORT, Tag
from poolcli.model.access import Access
from poolcli.model.volume import Region, Shape, region_shape

Coded = list[tuple[int, bytes]]
"""Strips or tiles, each with its number in the file."""
Ranges = Sequence[tuple[float, float]]
"""The least and greatest stored value of each channel."""

CLASSIC_LIMIT = 2**32 - 2**20
FIRST_DIRECTORY = 16
_SAMPLE_FORMATS = {"b": 1, "u": 1, "i": 2, "f": 3, "c": 6}
# Those for storage, resolution and colour. The rest describe the file as a whole.
_ON_EVERY_PAGE = {254, *range(256, 263), *range(277, 297), *range(317, 340), 530, 532, GDAL_NODATA}


@dataclass(frozen=True)
class Storage:
    """How an output's pages are stored."""

    shape: Shape
    dtype: np.dtype
    page_axes: tuple[int | None, ...]
    """The volume's axis, if any, for a page's planar samples, rows, columns and interleaved samples."""
    segment: tuple[int, int]
    """The rows and columns of a strip or tile."""
    tiled: bool = False
    codec: str | None = None
    predictor: bool = False
    always_big: bool = False
    tags: tuple[Tag, ...] = ()
    """What describes the volume."""
    tags_for_ranges: Callable[[Ranges], tuple[Tag, ...]] | None = None
    """If display ranges are to come from the data: what then takes the place of `tags`."""

    @cached_property
    def extent(self) -> Shape:
        return tuple(1 if axis is None else self.shape[axis] for axis in self.page_axes)

    @cached_property
    def stack(self) -> Shape:
        return self.shape[: min(axis for axis in self.page_axes if axis is not None)]

    @cached_property
    def grid(self) -> Shape:
        """The number of segments in a page, by sample, row and column."""
        planes, height, width, _ = self.extent
        return planes, -(-height // self.segment[0]), -(-width // self.segment[1])

    @property
    def verbatim(self) -> bool:
        """The file holds the volume's own bytes in one run."""
        return not (self.codec or self.tiled or self.dtype.kind == "b")

    @property
    def segment_count(self) -> int:
        return math.prod(self.stack) * math.prod(self.grid)

    @property
    def bits(self) -> int:
        return 1 if self.dtype.kind == "b" else 8 * self.dtype.itemsize

    @property
    def plain_bytes(self) -> int:
        """Those of all segments before compression."""
        planes, down, across = self.grid
        rows = down * self.segment[0] if self.tiled else self.extent[1]
        return math.prod(self.stack) * planes * across * rows * self._row_bytes

    @property
    def _row_bytes(self) -> int:
        return -(-self.segment[1] * self.extent[3] * self.bits // 8)

    @property
    def worst_ratio(self) -> float:
        """Of compressed to plain bytes. Noise grows, and by half under LZW."""
        return 1.5 if self.codec == "lzw" else 1.1 if self.codec else 1

    @property
    def access(self) -> Access:
        if self.verbatim:
            return Access()
        lengths = dict(zip(self.page_axes, (1, *self.segment, self.extent[3]), strict=True))
        voxels = math.prod(self.segment) * self.extent[3]
        # Tiles at the edge are padded.
        padding = self.segment_count * voxels / math.prod(self.shape) if self.tiled else 1
        return Access(
            tuple(min(lengths.get(axis, 1), length) for axis, length in enumerate(self.shape)),
            call_bytes=4 * voxels * self.dtype.itemsize,
            block_copies=padding * self.worst_ratio,
            held_bytes=16 * self.segment_count,
        )

    def plain_sizes(self) -> np.ndarray:
        """The bytes in each segment before compression."""
        rows = self.segment[0]
        heights = np.full((math.prod(self.stack), *self.grid), rows, np.int64)
        if not self.tiled:
            heights[:, :, -1] -= -self.extent[1] % rows
        return heights.reshape(-1) * self._row_bytes

    def page_tags(self, page: int) -> list[Tag]:
        """All but the two tables of a page's segments."""
        return self._later_tags if page else [*self._coding_tags, *self.tags]

    def directory_bytes(self, tags: Iterable[Tag]) -> int:
        """The most that a directory with these tags and its two tables can take. It is even, as offsets must be."""
        return 56 + sum(22 + len(tag.content) // 2 * 2 for tag in tags) + 16 * math.prod(self.grid)

    @cached_property
    def _later_tags(self) -> list[Tag]:
        return for_every_page(self.page_tags(0))

    @cached_property
    def _coding_tags(self) -> list[Tag]:
        planes, height, width, interleaved = self.extent
        samples, (rows, columns) = planes * interleaved, self.segment
        longs = {256: width, 257: height} | ({322: columns, 323: rows} if self.tiled else {278: rows})
        shorts = {
            258: [self.bits] * samples,  # BitsPerSample
            259: CODECS[self.codec] if self.codec else 1,  # Compression
            277: samples,  # SamplesPerPixel
            284: samples > 1 and (2 if planes > 1 else 1),  # PlanarConfiguration
            317: self.predictor and (3 if self.dtype.kind == "f" else 2),  # Predictor
            339: self.dtype.kind not in "bu" and [_SAMPLE_FORMATS[self.dtype.kind]] * samples,  # SampleFormat
        }
        return [
            *(Tag.of(code, LONG, value) for code, value in longs.items()),
            *(Tag.of(code, SHORT, value) for code, value in shorts.items() if value),
        ]

    def encode(self, region: Region, block: np.ndarray) -> Iterator[tuple[int, bytes]]:
        """Each segment in a block of whole segments, with its number in the file."""
        box = tuple(slice(0, 1) if axis is None else region[axis] for axis in self.page_axes)
        rows, columns = self.segment
        planes, down, across = self.grid
        blocks = block.reshape(-1, *region_shape(box))
        for page, samples in zip(slice_numbers(self.stack, region), blocks, strict=True):
            for sample, plane in enumerate(samples, page * planes + box[0].start):
                for top, left in itertools.product(
                    range(0, len(plane), rows), range(0, plane.shape[1], columns)
                ):
                    row, column = (box[1].start + top) // rows, (box[2].start + left) // columns
                    coded = self._encode_segment(plane[top : top + rows, left : left + columns])
                    yield (sample * down + row) * across + column, coded

    def _encode_segment(self, values: np.ndarray) -> bytes:
        if self.tiled and values.shape[:2] != self.segment:
            values = np.pad(
                values, [(0, self.segment[0] - len(values)), (0, self.segment[1] - values.shape[1]), (0, 0)]
            )
        if self.dtype.kind == "b":
            values = np.packbits(values.reshape(len(values), -1), axis=-1)
        values = np.ascontiguousarray(values)
        if self.predictor:
            import imagecodecs

            predict = imagecodecs.floatpred_encode if self.dtype.kind == "f" else imagecodecs.delta_encode
            values = predict(values, axis=-2)
        return _compress(self.codec, values.reshape(len(values), -1).view(np.uint8))


def _compress(codec: str | None, rows: np.ndarray) -> bytes:
    if codec is None:
        return rows.tobytes()
    if codec == "gzip":
        from isal import isal_zlib

        return isal_zlib.compress(rows, 1)
    import imagecodecs

    if codec == "packbits":
        return imagecodecs.packbits_encode(rows, axis=-1)  # No run may cross the end of a row.
    return getattr(imagecodecs, f"{codec}_encode")(rows.reshape(-1))


def for_every_page(tags: Iterable[Tag]) -> list[Tag]:
    return [tag for tag in tags if tag.code in _ON_EVERY_PAGE]


def file_header(big: bool) -> bytes:
    if big:
        return b"II" + struct.pack("<HHHQ", 43, 8, 0, FIRST_DIRECTORY)
    return b"II" + struct.pack("<HI8x", 42, FIRST_DIRECTORY)


class SegmentWriter(ABC):
    """Writes strips or tiles from `start` on, and records where. The file is open only while it is written to."""

    def __init__(self, path: Path, storage: Storage, start: int) -> None:
        self._path, self.storage, self.start = path, storage, start
        self.missing = 0 if storage.verbatim else storage.segment_count
        self._sizes = storage.plain_sizes()
        # Readers take uncompressed pages to lie in order, so each has its place from the start.
        self._offsets = np.cumsum(self._sizes) - self._sizes + start
        self._end = start + (0 if storage.codec else storage.plain_bytes)

    def write(self, coded: Iterable[tuple[int, bytes]]) -> None:
        with self._path.open("r+b") as file:
            if self.storage.codec:  # Other levels add to the file too.
                self._end = file.seek(max(self.start, file.seek(0, os.SEEK_END)))
            for number, data in coded:
                if self.storage.codec:
                    self._offsets[number], self._sizes[number] = self._end, len(data)
                    self._end += len(data)
                else:
                    file.seek(self._offsets[number])
                file.write(data)
                self.missing -= 1

    @abstractmethod
    def write_directories(self) -> None:
        """Complete the pages, once all their strips or tiles are written."""

    def _directory(self, page: int, tags: Sequence[Tag], at: int, following: int | None, big: bool) -> bytes:
        """A page's directory and its values, to lie at `at`. With no `following`, the next comes right after."""
        assert not self.missing, "some strips or tiles were never written"
        count = math.prod(self.storage.grid)
        codes = (324, 325) if self.storage.tiled else (273, 279)
        tables = [
            Tag.of(code, LONG8 if big else LONG, table[page * count : (page + 1) * count])
            for code, table in zip(codes, (self._offsets, self._sizes), strict=True)
        ]
        tags = sorted([*tables, *tags])
        counter, entry, pointer = DIRECTORY_FORMS["<", big]
        end = at + counter.size + len(tags) * entry.size + pointer.size
        entries, values = [counter.pack(len(tags))], []
        for code, kind, length, content in tags:
            inline = len(content) <= pointer.size
            entries.append(entry.pack(code, kind, length, content if inline else pointer.pack(end)))
            if not inline:
                values.append(content + bytes(len(content) % 2))
                end += len(values[-1])
        return b"".join((*entries, pointer.pack(end if following is None else following), *values))
