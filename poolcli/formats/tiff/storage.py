"""How an output's pages are stored: their tags, their strips or tiles, and their codec."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from poolcli.formats.tiff import tags
from poolcli.model.volume import Region, Shape, region_shape

START_BYTES = 16
"""Room for the start of either kind of file, so that the choice of BigTIFF can wait."""

_STRUCT_CODES = {tags.SHORT: "H", tags.LONG: "I", tags.RATIONAL: "I", tags.LONG8: "Q"}
_SAMPLE_FORMATS = {"b": 1, "u": 1, "i": 2, "f": 3, "c": 6}
_CLASSIC_LIMIT = 2**32 - 2**20
_BYTES_PER_DIRECTORY = 160


class Tag(NamedTuple):
    code: int
    kind: int
    content: bytes

    @classmethod
    def numbers(cls, code: int, kind: int, *values: int) -> Tag:
        return cls(code, kind, struct.pack(f"<{len(values)}{_STRUCT_CODES[kind]}", *values))

    @classmethod
    def text(cls, code: int, text: str) -> Tag:
        return cls(code, tags.ASCII, text.encode("ascii", "backslashreplace") + b"\0")


@dataclass(frozen=True)
class Storage:
    shape: Shape
    dtype: np.dtype
    page_axes: tuple[int | None, ...]
    """The volume's axis, if any, for a page's planar samples, rows, columns and interleaved samples."""
    segment: tuple[int, int]
    """The rows and columns of a strip or tile."""
    tiled: bool = False
    codec: str | None = None
    predictor: int = tags.NO_PREDICTOR
    always_big: bool = False
    page_tags: tuple[Tag, ...] = ()
    """Further tags for every page."""
    first_tags: tuple[Tag, ...] = ()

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
        return self.codec is None and not self.tiled and self.dtype.kind != "b"

    @property
    def chunks(self) -> Shape:
        lengths = dict(zip(self.page_axes, (1, *self.segment, self.extent[3]), strict=True))
        return tuple(min(lengths.get(axis, 1), length) for axis, length in enumerate(self.shape))

    @property
    def segment_count(self) -> int:
        return math.prod(self.stack) * math.prod(self.grid)

    @property
    def bits(self) -> int:
        return 1 if self.dtype.kind == "b" else 8 * self.dtype.itemsize

    @cached_property
    def plain_sizes(self) -> np.ndarray:
        """The bytes in each of a page's segments before compression."""
        rows, columns = self.segment
        heights = np.full(self.grid, rows, np.int64)
        if not self.tiled:
            heights[:, -1] -= -self.extent[1] % rows
        return heights.reshape(-1) * -(-columns * self.extent[3] * self.bits // 8)

    def needs_big(self, data_bytes: int) -> bool:
        per_page = _BYTES_PER_DIRECTORY + sum(len(tag.content) + 12 for tag in self._common_tags)
        metadata = sum(len(tag.content) for tag in self.first_tags) + math.prod(self.stack) * per_page
        return self.always_big or data_bytes + metadata + 8 * self.segment_count > _CLASSIC_LIMIT

    def directory(
        self,
        at: int,
        offsets: np.ndarray,
        sizes: np.ndarray,
        *,
        big: bool,
        first: bool,
        following: int | None,
    ) -> bytes:
        """A page's directory and the values after it, to lie at `at`.

        `following` is the offset of the next: 0 if there is none, None if it comes right after these bytes.
        """
        kind, dtype = (tags.LONG8, "<u8") if big else (tags.LONG, "<u4")
        codes = (tags.TILE_OFFSETS, tags.TILE_BYTES) if self.tiled else (tags.STRIP_OFFSETS, tags.STRIP_BYTES)
        tables = [
            Tag(code, kind, table.astype(dtype).tobytes())
            for code, table in zip(codes, (offsets, sizes), strict=True)
        ]
        listed = sorted((*self._common_tags, *tables, *(self.first_tags if first else ())))
        count, entry, offset = map(struct.Struct, ("<Q", "<HHQ8s", "<Q") if big else ("<H", "<HHI4s", "<I"))
        end = at + count.size + len(listed) * entry.size + offset.size
        entries, values = [count.pack(len(listed))], []
        for code, kind, content in listed:
            field = content
            if len(content) > offset.size:
                field = offset.pack(end)
                values.append(content + bytes(len(content) % 2))
                end += len(values[-1])
            entries.append(entry.pack(code, kind, len(content) // tags.TYPE_BYTES[kind], field))
        return b"".join((*entries, offset.pack(end if following is None else following), *values))

    def encode(self, region: Region, block: np.ndarray) -> Iterator[tuple[int, bytes]]:
        """Each segment in a block of whole segments, with its number in the file."""
        box = tuple(slice(0, 1) if axis is None else region[axis] for axis in self.page_axes)
        rows, columns = self.segment
        planes, down, across = self.grid
        blocks = block.reshape(-1, *region_shape(box))
        for page, samples in zip(page_numbers(self.stack, region), blocks, strict=True):
            for sample, plane in enumerate(samples, page * planes + box[0].start):
                for top, left in itertools.product(
                    range(0, len(plane), rows), range(0, plane.shape[1], columns)
                ):
                    row, column = (box[1].start + top) // rows, (box[2].start + left) // columns
                    coded = self._encode_segment(plane[top : top + rows, left : left + columns])
                    yield (sample * down + row) * across + column, coded

    def _encode_segment(self, values: np.ndarray) -> bytes:
        if self.tiled and values.shape[:2] != self.segment:
            padded = np.zeros((*self.segment, values.shape[2]), values.dtype)
            padded[: len(values), : values.shape[1]] = values
            values = padded
        if self.dtype.kind == "b":
            values = np.packbits(values.reshape(len(values), -1), axis=-1)
        values = np.ascontiguousarray(values)
        if self.predictor == tags.INTEGER_PREDICTOR:
            differences = np.empty_like(values)
            differences[:, 0] = values[:, 0]
            np.subtract(values[:, 1:], values[:, :-1], out=differences[:, 1:])
            values = differences
        elif self.predictor == tags.FLOAT_PREDICTOR:
            import imagecodecs

            values = imagecodecs.floatpred_encode(values, axis=-2)
        return _compress(self.codec, values.reshape(len(values), -1).view(np.uint8))

    @cached_property
    def _common_tags(self) -> tuple[Tag, ...]:
        planes, height, width, interleaved = self.extent
        samples = planes * interleaved
        longs = {tags.WIDTH: width, tags.HEIGHT: height}
        if self.tiled:
            longs |= {tags.TILE_HEIGHT: self.segment[0], tags.TILE_WIDTH: self.segment[1]}
        else:
            longs[tags.ROWS_PER_STRIP] = self.segment[0]
        shorts: dict[int, Sequence[int]] = {
            tags.BITS_PER_SAMPLE: [self.bits] * samples,
            tags.COMPRESSION: [tags.CODECS[self.codec] if self.codec else tags.UNCOMPRESSED],
            tags.SAMPLES_PER_PIXEL: [samples],
        }
        if samples > 1:
            shorts[tags.PLANAR_CONFIGURATION] = [2 if planes > 1 else 1]
        if self.predictor != tags.NO_PREDICTOR:
            shorts[tags.PREDICTOR] = [self.predictor]
        if self.dtype.kind not in "bu":
            shorts[tags.SAMPLE_FORMAT] = [_SAMPLE_FORMATS[self.dtype.kind]] * samples
        return (
            *(Tag.numbers(code, tags.LONG, value) for code, value in longs.items()),
            *(Tag.numbers(code, tags.SHORT, *values) for code, values in shorts.items()),
            *self.page_tags,
        )


def file_start(first_directory: int, *, big: bool) -> bytes:
    if big:
        return struct.pack("<2sHHHQ", b"II", 43, 8, 0, first_directory)
    return struct.pack("<2sHI8x", b"II", 42, first_directory)


def page_numbers(stack: Shape, region: Region) -> Iterator[int]:
    """The pages that a region touches, where `stack` is the shape of the axes in front of a page's."""
    pitches = [math.prod(stack[axis + 1 :]) for axis in range(len(stack))]
    steps = [
        range(part.start * pitch, part.stop * pitch, pitch)
        for part, pitch in zip(region, pitches, strict=False)
    ]
    return map(sum, itertools.product(*steps))


def _compress(codec: str | None, rows: np.ndarray) -> bytes:
    if codec is None:
        return rows.tobytes()
    if codec == "gzip":
        from isal import isal_zlib

        return isal_zlib.compress(rows, 1)
    import imagecodecs

    if codec == "packbits":
        # No run may cross the end of a row.
        return imagecodecs.packbits_encode(rows, axis=-1)
    return getattr(imagecodecs, f"{codec}_encode")(rows.reshape(-1))
