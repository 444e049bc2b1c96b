"""Writing TIFF files. tifffile writes every directory and tag, with the voxels left out.

They are filled in here, in any order and compressed on many threads: tifffile's writer would pull whole
pages in order, and its deflate takes over three times as long.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from poolcli.formats.base import Layout, Sink
from poolcli.formats.raw import RawSink
from poolcli.formats.slices import slice_numbers
from poolcli.formats.tiff.header import CODECS
from poolcli.formats.tiff.pages import Directories
from poolcli.model.access import Access
from poolcli.model.volume import Region, Shape, region_shape
from poolcli.storage.local import write_at

Coded = list[tuple[int, bytes]]
"""Strips or tiles, each with its number in the file."""

_CLASSIC_LIMIT = 2**32 - 2**25
_BYTES_PER_DIRECTORY = 512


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
    tags: dict[str, Any] = field(default_factory=dict)
    """What describes the volume, as keywords of tifffile's writer."""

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
        return (
            not self.codec and self.dtype.kind != "b" and (not self.tiled or self.segment == self.extent[1:3])
        )

    @property
    def segment_count(self) -> int:
        return math.prod(self.stack) * math.prod(self.grid)

    @property
    def segment_bytes(self) -> int:
        return math.prod(self.segment) * self.extent[3] * self.dtype.itemsize

    @property
    def most_bytes(self) -> float:
        """Tiles at the edge are padded, and LZW can make noise half as large again."""
        plain = (
            self.segment_count * self.segment_bytes
            if self.tiled
            else math.prod(self.shape) * self.dtype.itemsize
        )
        return plain * (1.5 if self.codec == "lzw" else 1.1 if self.codec else 1)

    @property
    def access(self) -> Access:
        if self.verbatim:
            return Access()
        lengths = dict(zip(self.page_axes, (1, *self.segment, self.extent[3]), strict=True))
        return Access(
            tuple(min(lengths.get(axis, 1), length) for axis, length in enumerate(self.shape)),
            call_bytes=4 * self.segment_bytes,
            block_copies=self.most_bytes / (math.prod(self.shape) * self.dtype.itemsize),
            held_bytes=16 * self.segment_count,
        )

    def create(self, path: Path) -> int:
        """Write the file but for its voxels. Returns where they start: at its end, unless they are verbatim."""
        pages, (planes, height, width, samples) = math.prod(self.stack), self.extent
        per_page = _BYTES_PER_DIRECTORY + sum(
            2 * tag[2] for tag in self.tags.get("extratags", ()) if not tag[4]
        )
        per_page += 2 * np.size(self.tags.get("colormap", ()))
        most = self.most_bytes + pages * per_page + 24 * self.segment_count
        big = self.always_big or most > _CLASSIC_LIMIT
        with tifffile.TiffWriter(path, bigtiff=big, byteorder="<", ome=False) as writer:
            placed = writer.write(
                None if self.verbatim else (b"\0" for _ in range(self.segment_count)),
                shape=(pages, *[planes] * (planes > 1), height, width, *[samples] * (samples > 1)),
                dtype=self.dtype,
                planarconfig="separate" if planes > 1 else "contig" if samples > 1 else None,
                tile=self.segment if self.tiled else None,
                rowsperstrip=self.segment[0],
                compression=CODECS[self.codec] if self.codec else None,
                predictor=self.predictor or None,
                align=4096 if self.verbatim and most > 2**20 else 16,
                software="poolcli",
                metadata=None,
                returnoffset=True,
                **self.tags,
            )
        return placed[0] if placed else path.stat().st_size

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
            values = tifffile.TIFF.PREDICTORS[3 if self.dtype.kind == "f" else 2](values, axis=-2)
        rows = values.reshape(len(values), -1).view(np.uint8)
        if self.codec is None:
            return rows.tobytes()
        if self.codec == "gzip":
            from isal import isal_zlib

            return isal_zlib.compress(rows, 1)
        compress = tifffile.TIFF.COMPRESSORS[CODECS[self.codec]]
        # No run of PackBits may cross the end of a row.
        return compress(rows, axis=-1) if self.codec == "packbits" else compress(rows.reshape(-1))


class SegmentFile:
    """A file whose strips or tiles come in any order. It is open only while it is written to."""

    def __init__(self, path: Path, storage: Storage) -> None:
        self._path, self._storage = path, storage
        self._end = storage.create(path)
        self.missing = storage.segment_count
        self._offsets, self._sizes = np.zeros((2, self.missing), np.int64)
        if storage.codec is None:
            # Readers take uncompressed pages to lie in order, so each has its place from the start.
            rows, columns = storage.segment
            heights = np.full((math.prod(storage.stack), *storage.grid), rows, np.int64)
            heights[:, :, -1] -= 0 if storage.tiled else -storage.extent[1] % rows
            bits = 1 if storage.dtype.kind == "b" else 8 * storage.dtype.itemsize
            self._sizes = heights.reshape(-1) * -(-columns * storage.extent[3] * bits // 8)
            self._offsets = self._end + np.cumsum(self._sizes) - self._sizes

    def write(self, coded: Iterable[tuple[int, bytes]]) -> None:
        with self._path.open("r+b", buffering=0) as file:
            for number, data in coded:
                if self._storage.codec is not None:
                    self._offsets[number], self._sizes[number] = self._end, len(data)
                    self._end += len(data)
                write_at(file.fileno(), data, int(self._offsets[number]))
                self.missing -= 1

    def finish(self) -> None:
        assert self._sizes.all(), "some strips or tiles were never written"
        with Directories(self._path, "r+b") as file:
            chain = file.chain()
            for page in zip(
                chain, self._offsets.reshape(len(chain), -1), self._sizes.reshape(len(chain), -1), strict=True
            ):
                file.overwrite_segments(*page)


def create_sink(layout: Layout, path: Path) -> Sink:
    storage: Storage = layout.details
    if storage.verbatim:
        return RawSink(path, layout.volume, offset=storage.create(path))
    return _SegmentSink(path, storage)


class _SegmentSink(Sink):
    def __init__(self, path: Path, storage: Storage) -> None:
        self._storage, self._file = storage, SegmentFile(path, storage)

    def encode(self, region: Region, block: np.ndarray) -> Coded:
        return list(self._storage.encode(region, block))

    def store(self, encoded: Coded) -> None:
        self._file.write(encoded)

    def finish(self) -> None:
        self._file.finish()
