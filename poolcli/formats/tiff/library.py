"""tifffile, kept quiet, and what it makes of one page's tags."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from poolcli.formats.tiff import tags
from poolcli.formats.tiff.directories import Directories, Entries, damaged
from poolcli.model.volume import Shape

_JPEG_CODECS = (6, 7, 33007, 34892)
_STREAM_CODECS = (*tags.CODECS.values(), 32946)
_THUMBNAIL_OR_MASK = 0b101

Decoder = Callable[[bytes, int, bytes | None], np.ndarray]
"""From a segment's bytes, its number and any JPEG tables to its layers, rows, columns and samples."""

_complaints: ContextVar[list[logging.LogRecord] | None] = ContextVar("tifffile_complaints", default=None)


def _divert(record: logging.LogRecord) -> bool:
    """Take the records of this thread's own file, and leave other users of tifffile theirs."""
    complaints = _complaints.get()
    if complaints is not None:
        complaints.append(record)
    return complaints is None


logging.getLogger("tifffile").addFilter(_divert)


@contextlib.contextmanager
def _diverted() -> Iterator[list[logging.LogRecord]]:
    complaints: list[logging.LogRecord] = []
    token = _complaints.set(complaints)
    try:
        yield complaints
    finally:
        _complaints.reset(token)


@contextlib.contextmanager
def opened(path: Path, **flags: bool) -> Iterator[tuple[Any, list[logging.LogRecord]]]:
    """A TiffFile, and what tifffile has logged about it so far."""
    with _diverted() as complaints, tifffile.TiffFile(path, **flags) as tiff:
        yield tiff, complaints


def _decoder(page: Any, segment: Shape) -> Decoder:
    """Newer tifffile pads a short segment with zeros and only logs it, which must be an error here."""
    decode = partial(page.decode, jpegheader=page.jpegheader)

    def decode_any(data: bytes, index: int, jpeg_tables: bytes | None) -> np.ndarray:
        with _diverted() as complaints:
            values = decode(data, index, jpegtables=jpeg_tables)[0]
        if any(record.levelno >= logging.ERROR for record in complaints):
            raise ValueError("it is too short")
        return values

    whole_bytes = page.dtype is not None and page.bitspersample == 8 * page.dtype.itemsize
    predictors = (tags.NO_PREDICTOR, tags.INTEGER_PREDICTOR, tags.FLOAT_PREDICTOR)
    usual = page.compression in _STREAM_CODECS and page.predictor in predictors and page.fillorder == 1
    if not (whole_bytes and usual) or page.is_subsampled or segment[1] > 1:
        return decode_any

    # The usual codecs are checked directly, so that silencing tifffile's logger cannot hide damage.
    decompress = tifffile.TIFF.DECOMPRESSORS[page.compression]
    unpredict = None if page.predictor == tags.NO_PREDICTOR else tifffile.TIFF.UNPREDICTORS[page.predictor]
    native = page.dtype.newbyteorder("=")
    stored = native if page.predictor == tags.FLOAT_PREDICTOR else native.newbyteorder(page.parent.byteorder)
    (rows, columns, samples), (height, width) = segment[2:], page.shaped[2:4]
    down, across = -(-height // rows), -(-width // columns)
    pixel_bytes = samples * native.itemsize

    def decode_stream(data: bytes, index: int, jpeg_tables: bytes | None) -> np.ndarray:
        plain = decompress(data, out=rows * columns * pixel_bytes)
        used_rows = min(rows, height - index // across % down * rows)
        used_columns = min(columns, width - index % across * columns)
        # Some writers leave the padding out of the tiles at the edge.
        length = used_columns if len(plain) == used_rows * used_columns * pixel_bytes else columns
        if len(plain) < used_rows * length * pixel_bytes:
            raise ValueError("it is too short")
        values = np.frombuffer(plain, stored, used_rows * length * samples).reshape(
            1, used_rows, length, samples
        )
        return values if unpredict is None else unpredict(values.astype(native, copy=False), axis=-2)

    return decode_stream


@contextlib.contextmanager
def page_at(file: Directories, offset: int) -> Iterator[Any]:
    for checked in {file.first, offset}:
        file.check_values(file.entries(checked))
    with opened(file.path, is_scanimage=False) as (tiff, _):
        if offset == file.first:
            yield tiff.pages.first
        else:
            tiff.filehandle.seek(offset)
            yield tifffile.TiffPage(tiff, index=1)


@dataclass(frozen=True, eq=False)
class Coding:
    """How a page's voxels are stored. Most stacks have one for all their pages."""

    shape: Shape
    axes: str
    extent: Shape
    """Planar samples, depth, height, width and interleaved samples. Every page is read in these five axes."""
    segment: Shape
    """The extent of a strip or tile."""
    dtype: np.dtype | None
    """In the file's byte order. None: tifffile has no type for it."""
    bits: int
    tiled: bool
    verbatim: bool
    """The page is in strips that hold rows as they are in memory, or one bit to a voxel."""
    compression: int
    predictor: int
    photometric: int
    minor: bool
    """A thumbnail, a pyramid's coarser level or a mask."""
    decode: Decoder | None

    @classmethod
    def of(cls, page: Any) -> Coding:
        extent = tuple(int(length) for length in page.shaped)
        tiled = bool(page.is_tiled)
        inner = (
            (page.tiledepth, page.tilelength, page.tilewidth) if tiled else (1, page.rowsperstrip, extent[3])
        )
        segment = (1, *(int(length) for length in inner), extent[4])
        if min(*extent, *segment) < 1:
            raise damaged(Path(page.parent.filehandle.path), "a page has no size")
        dtype = None if page.dtype is None else page.dtype.newbyteorder(page.parent.byteorder)
        bits = page.bitspersample if isinstance(page.bitspersample, int) else min(page.bitspersample)
        verbatim = (
            dtype is not None
            and (page.compression, page.predictor, page.fillorder)
            == (tags.UNCOMPRESSED, tags.NO_PREDICTOR, 1)
            and page.bitspersample == (1 if dtype.kind == "b" else 8 * dtype.itemsize)
            and not (tiled or page.is_subsampled)
        )
        decode = None
        if verbatim or page.compression in tifffile.TIFF.DECOMPRESSORS:
            decode = _decoder(page, segment)
        decoded_to_rgb = page.photometric == tags.YCBCR and page.compression in _JPEG_CODECS
        return cls(
            shape=tuple(int(length) for length in page.shape),
            axes=page.axes,
            extent=extent,
            segment=segment,
            dtype=dtype,
            bits=bits,
            tiled=tiled,
            verbatim=verbatim,
            compression=int(page.compression),
            predictor=int(page.predictor),
            photometric=tags.RGB if decoded_to_rgb else int(page.photometric),
            minor=bool(page.subfiletype & _THUMBNAIL_OR_MASK),
            decode=decode,
        )

    @cached_property
    def grid(self) -> Shape:
        """The number of segments along each axis of the extent."""
        return tuple(-(-length // step) for length, step in zip(self.extent, self.segment, strict=True))

    @cached_property
    def row_bytes(self) -> int:
        """The size of one row of a segment in the file, before compression."""
        return -(-self.segment[3] * self.segment[4] * self.bits // 8)

    @cached_property
    def page_bytes(self) -> int:
        return math.prod(self.extent[:3]) * self.row_bytes

    @cached_property
    def strip_bytes(self) -> np.ndarray:
        """The size of each strip, before compression."""
        height, step = self.extent[2], self.segment[2]
        rows = np.minimum(step, height - np.arange(0, height, step))
        return np.tile(rows * self.row_bytes, self.extent[0] * self.extent[1])

    @cached_property
    def type_name(self) -> str:
        return f"{self.bits}-bit" if self.dtype is None else self.dtype.name

    @cached_property
    def content(self) -> tuple[Shape, str]:
        """Equal for pages that can be stacked."""
        return self.extent, self.type_name


class Codings:
    """Asks tifffile once for each kind of page, however many pages and files share it."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], Coding] = {}

    def find(self, file: Directories, offset: int, entries: Entries | None = None) -> Coding:
        signature = file.signature(entries or file.entries(offset))
        if signature not in self._known:
            with page_at(file, offset) as page:
                self._known[signature] = Coding.of(page)
        return self._known[signature]

    def learn(self, file: Directories, page: Any) -> Coding:
        """The coding of a page that tifffile has parsed already."""
        signature = file.signature(file.entries(page.offset))
        if signature not in self._known:
            self._known[signature] = Coding.of(page)
        return self._known[signature]
