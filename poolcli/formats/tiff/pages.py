"""Where each page's voxels lie, and reading them. tifffile interprets and decodes one page of each kind.

The chain of pages and their tables of strips or tiles are read here, since tifffile ends a broken chain
quietly, holds 45 bytes for every strip of a series, and takes three times as long to open a slice.
"""

from __future__ import annotations

import contextlib
import logging
import math
import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import tifffile
from tifffile import TIFF

from poolcli.errors import InputError, damaged, damaged_on, one_line
from poolcli.formats.base import MAX_METADATA_BYTES, Source
from poolcli.formats.raw import RawSource, read_region, truncated
from poolcli.formats.slices import StackSource, slice_numbers
from poolcli.formats.tiff.header import CODECS, DIRECTORY_FORMS, RGB, YCBCR
from poolcli.model.access import Access
from poolcli.model.grid import chunks_in
from poolcli.model.volume import Region, Shape, Volume, region_shape
from poolcli.storage.local import read_at

Tags = dict[int, tuple[int, int, int, bytes]]
"""By code: a tag's code, type and count, and its value or that value's offset."""

_SINGLE_TAGS = (254, 256, 257, 259, 262, 266, 274, 277, 278, 284, 292, 317, 322, 323, 32997, 32998)
_PER_SAMPLE_TAGS = (258, 338, 339)
CODING_TAGS = _SINGLE_TAGS + _PER_SAMPLE_TAGS
"""The tags that say how a page's bytes become voxels."""
_DESCRIPTION, _JPEG_TABLES = 270, 347
_STRIP_TABLES, _TILE_TABLES = (273, 279), (324, 325)
_NEEDED_PRIVATE_TAGS = (33629, 34412, 50838, 50839)  # The shapes of STK and LSM, and ImageJ's metadata.
_WIDTHS = {kind: struct.calcsize("<" + form) for kind, form in TIFF.DATA_FORMATS.items()}
_MAX_TAGS = 4096
_USUAL_DIRECTORY_BYTES = 512
_BYTES_PER_PARSED_NUMBER = 40
_BYTES_PER_PAGE = 200
_SEGMENT_COPIES = 3  # The compressed bytes, the decoded ones, and a swapped or unpacked copy.
_JPEG_CODECS = (6, 7, 33007, 34892)
# Fax codecs and PNG are lossless too, but few programs read them in a stack, so deflate stands in.
_LOSSLESS = {code: name for name, code in CODECS.items()} | {34926: "zstd"}
_LOSSLESS |= dict.fromkeys((2, 3, 4, 32946, 34933), "gzip")
# The most that one byte can decode to. Image codecs have no such bound, so theirs is a generous guess.
_MAX_RATIO = {1: 1, 5: 4096, 8: 1040, 32946: 1040, 32773: 128}
_MAX_OTHER_RATIO = 2**16
_HARMLESS_SEGMENT_BYTES = 2**25
# tifffile checks few values, so a corrupt one surfaces as whatever it trips.
_PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError)
# By Orientation, the axes of a stored page that run backwards. From 5 on, rows and columns are then swapped.
_FLIPS = {2: (3,), 3: (2, 3), 4: (2,), 6: (2,), 7: (2, 3), 8: (3,)}

log = logging.getLogger(__name__)
_complaints: ContextVar[list[logging.LogRecord] | None] = ContextVar("tifffile_complaints", default=None)


def _divert(record: logging.LogRecord) -> bool:
    """Take the records of this thread's own file, and leave other users of tifffile theirs."""
    complaints = _complaints.get()
    if complaints is not None:
        complaints.append(record)
        log.info("tifffile: %s", record.getMessage())
    return complaints is None


tifffile.logger().addFilter(_divert)


@contextlib.contextmanager
def _diverted() -> Iterator[list[logging.LogRecord]]:
    complaints: list[logging.LogRecord] = []
    token = _complaints.set(complaints)
    try:
        yield complaints
    finally:
        _complaints.reset(token)


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[list[logging.LogRecord]]:
    """Round a call of tifffile: its errors mean damage, and what it logs is collected."""
    with _diverted() as complaints, damaged_on(path, *_PARSE_ERRORS, AssertionError, struct.error, OSError):
        yield complaints


class Directories:
    """The image file directories (IFDs) of one open file, which any number of threads may read at once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = path.stat().st_size
        self._file = path.open("rb", buffering=0)
        self.descriptor = self._file.fileno()
        start = self._file.read(16)
        if len(start) < 16 or start[:4] not in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
            self.close()
            raise InputError(path, "it does not start as a TIFF file does. Copy or export it again.")
        self.byteorder = "<" if start[:2] == b"II" else ">"
        self.big = b"+" in start[2:4]
        self._count, self._tag, self._offset = DIRECTORY_FORMS[self.byteorder, self.big]
        self.first: int = self._offset.unpack_from(start, self._offset.size)[0]
        self._first_tags: Tags = {}

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def read(self, offset: int, length: int, what: str) -> bytes | bytearray:
        data = read_at(self.descriptor, length, offset) if 0 <= offset <= self.size - length else b""
        if len(data) < length:
            raise truncated(self.path, f"it ends before {what}")
        return data

    def chain(self) -> array[int]:
        """The offset of every page's directory."""
        offsets = array("q")
        offset, landmark = self.first, 0
        while offset:
            if offset == landmark:
                raise damaged(self.path, "its pages form a loop")
            following = self._directory(offset)[1]
            offsets.append(offset)
            # Brent's test for a cycle, which needs no set of the pages seen.
            if len(offsets).bit_count() == 1:
                landmark = offset
            offset = following
        if not offsets:
            raise InputError(self.path, "it has no pages, so its writing never finished. Export it again.")
        self._check_values(offsets[-1])
        return offsets

    def tags(self, offset: int) -> Tags:
        if offset == self.first and self._first_tags:
            return self._first_tags
        # Of a repeated tag the first counts.
        tags = {tag[0]: tag for tag in reversed(list(self._tag.iter_unpack(self._directory(offset)[0])))}
        if offset == self.first:
            self._first_tags = tags  # Each slice of a folder is asked for them several times.
        return tags

    def description(self, offset: int) -> bytes:
        tag = self.tags(offset).get(_DESCRIPTION)
        return self.content(tag).rstrip(b"\0") if tag else b""

    def content(self, tag: tuple[int, int, int, bytes], start: int = 0, stop: int = 2**64) -> bytes:
        """The bytes of a tag's values, or of a range of them."""
        code, kind, count, field = tag
        width, stop = _WIDTHS.get(kind, 0), min(stop, count)
        if count * width <= len(field):
            return field[start * width : stop * width]
        if (stop - start) * width > MAX_METADATA_BYTES:
            raise damaged(self.path, f"tag {code} claims over 256 MiB")
        at = self._offset.unpack(field)[0] + start * width
        return bytes(self.read(at, (stop - start) * width, "a tag's value"))

    def segments(self, tags: Tags, start: int, stop: int) -> Segments:
        """A range of a page's strips or tiles. Some writers leave out the sizes of uncompressed ones."""
        found = []
        for strips, tiles in zip(_STRIP_TABLES, _TILE_TABLES, strict=True):
            if not (tag := tags.get(tiles) or tags.get(strips)) or tag[1] not in _WIDTHS:
                break
            table = np.frombuffer(self.content(tag, start, stop), f"{self.byteorder}u{_WIDTHS[tag[1]]}")
            found.append(table.astype(np.int64))
        if not found:
            raise damaged(self.path, "a page does not say where its voxels are")
        sizes = found[1] if len(found) > 1 else np.full(len(found[0]), self.size)
        return Segments(found[0], sizes, self.content(tags[_JPEG_TABLES]) if _JPEG_TABLES in tags else None)

    @contextlib.contextmanager
    def parsed(self, offset: int) -> Iterator[Any]:
        """tifffile's reading of the page at `offset`."""
        for checked in {self.first, offset}:
            self._check_values(checked)
        # tifffile guesses the pages of a classic ScanImage file from its size, and can miss the last.
        flags = {} if self.big else {"is_scanimage": False}
        with _diverted(), contextlib.ExitStack() as stack:
            with parsing(self.path):
                tiff = stack.enter_context(tifffile.TiffFile(self.path, **flags))
                tiff.filehandle.seek(offset)
                page = tiff.pages.first if offset == self.first else tifffile.TiffPage(tiff, index=1)
            yield page

    def _check_values(self, offset: int) -> None:
        """Refuse what tifffile would skip without raising, or load at any cost."""
        total = 0
        for code, kind, count, field in self.tags(offset).values():
            width = _WIDTHS.get(kind, 0)
            if count * width <= len(field):
                continue
            if self._offset.unpack(field)[0] + count * width <= self.size:
                total += count * (1 if width == 1 else _BYTES_PER_PARSED_NUMBER)
            elif code < 32768 or code in _NEEDED_PRIVATE_TAGS:
                raise truncated(self.path, f"it ends before the value of tag {code}")
        if total > MAX_METADATA_BYTES:
            raise InputError(self.path, "its tags need over 256 MiB. Export it with less metadata.")

    def _directory(self, offset: int) -> tuple[bytes | bytearray, int]:
        """A directory's tags and the offset of the next."""
        data = read_at(self.descriptor, _USUAL_DIRECTORY_BYTES, offset) if offset < self.size else b""
        if len(data) < self._count.size:
            raise truncated(self.path, "it ends before its last page")
        (count,) = self._count.unpack_from(data)
        if count > _MAX_TAGS or offset < 8:
            raise damaged(self.path, f"there is no page at byte {offset:,}")
        end = self._count.size + count * self._tag.size
        if len(data) < end + self._offset.size:
            data = self.read(offset, end + self._offset.size, "its last page")
        return data[self._count.size : end], self._offset.unpack_from(data, end)[0]


class Coding:
    """How a page's voxels are stored. Most stacks have one for all their pages.

    Every page is read in five axes: planar samples, depth, rows, columns and interleaved samples.
    """

    def __init__(self, path: Path, page: Any) -> None:
        with parsing(path):
            tile = (page.tiledepth, page.tilelength, page.tilewidth) if page.is_tiled else None
            self.extent: Shape = tuple(map(int, page.shaped))
            self.segment = (1, *map(int, tile or (1, page.rowsperstrip, self.extent[3])), self.extent[4])
            self.bits, self.compression = int(np.min(page.bitspersample)), int(page.compression)
            self.photometric, self.predictor = int(page.photometric), int(page.predictor)
            self.orientation = int(page.tags.valueof("Orientation", 1))
            self.minor = bool(page.is_reduced or page.is_mask)
            self.hash, self.tiled = page.hash, bool(tile)
            plain = page.fillorder == 1 and not page.is_subsampled
            self._decode = page.decode if self.compression in TIFF.DECOMPRESSORS else None
        if min(*self.extent, *self.segment, self.bits) < 1:
            raise damaged(path, "a page has no size")
        self.shape: Shape = tuple(map(int, page.shape))
        self.axes: str = page.axes
        self._jpeg_header = page.jpegheader
        self.transposed = 5 <= self.orientation <= 8
        if self.photometric == YCBCR and self.compression in _JPEG_CODECS and self.extent[0] == 1:
            self.photometric = RGB
        self.readable = page.dtype is not None and self._decode is not None
        self.dtype = np.dtype(page.dtype or "u1").newbyteorder(page.parent.byteorder)
        self.type_name = f"{self.bits}-bit" if page.dtype is None else self.dtype.name
        self.content = (self.extent, self.type_name, self.orientation)
        """Equal for pages that can be stacked."""
        whole_bits = page.bitspersample == (1 if self.dtype.kind == "b" else 8 * self.dtype.itemsize)
        self.verbatim = plain and whole_bits and not tile and self.compression == self.predictor == 1
        """The page is in strips that hold rows as they are in memory, or one bit to a voxel."""
        self.grid = tuple(-(-length // step) for length, step in zip(self.extent, self.segment, strict=True))
        self.row_bytes = -(-self.segment[3] * self.segment[4] * self.bits // 8)
        self.page_bytes = math.prod(self.extent[:3]) * self.row_bytes

    def upright(self, per_axis: Sequence[Any], rows: int = 2) -> tuple[Any, ...]:
        """The values for a page's axes, with rows and columns swapped if its Orientation says so."""
        found = list(per_axis)
        if self.transposed:
            found[rows : rows + 2] = found[rows : rows + 2][::-1]
        return tuple(found)

    def decode(
        self, data: bytes | bytearray, index: int, jpeg_tables: bytes | None, needed: Region
    ) -> np.ndarray:
        """Newer tifffile pads a short segment with zeros and only logs it, which must be an error here."""
        assert self._decode is not None
        if not tifffile.logger().isEnabledFor(logging.ERROR) and self.compression in CODECS.values():
            plain = TIFF.DECOMPRESSORS[self.compression](
                data, out=math.prod(self.segment[:3]) * self.row_bytes
            )
            if 8 * len(plain) < math.prod(part.stop for part in needed) * self.bits:
                raise ValueError("it is too short")
        values = self._decode(data, index, jpegtables=jpeg_tables, jpegheader=self._jpeg_header)[0]
        if any(record.levelno >= logging.ERROR for record in _complaints.get() or ()):
            raise ValueError("it is too short")
        return values[needed[1:]]


Codings = dict[tuple[object, ...], Coding]
"""Those met so far, so that tifffile is asked once for each kind of page."""


def coding_at(file: Directories, offset: int, known: Codings, tags: Tags | None = None) -> Coding:
    tags = tags or file.tags(offset)
    # Only these few have a value for each sample, which may lie outside the directory.
    listed = [code in tags and file.content(tags[code]) for code in _PER_SAMPLE_TAGS]
    key = (file.byteorder, *map(tags.get, _SINGLE_TAGS), *listed)
    if key not in known:
        with file.parsed(offset) as page:
            known[key] = Coding(file.path, page)
    return known[key]


class Segments(NamedTuple):
    """Some or all of a page's strips or tiles."""

    offsets: np.ndarray
    sizes: np.ndarray
    jpeg_tables: bytes | None = None


class Page(NamedTuple):
    path: Path
    coding: Coding
    start: int = 0
    """The offset of its voxels, if they are verbatim and unbroken."""
    table: int | Segments = 0
    """Otherwise the offset of its directory, or the segments themselves where tifffile has corrected them."""
    repeats: int = 1
    """This many verbatim pages follow one another without a gap, so that none needs listing."""


def locate(file: Directories, offset: int, codings: Codings) -> Page:
    """The page whose directory is at `offset`, once all of its segments are known to lie in the file."""
    tags = file.tags(offset)
    coding = coding_at(file, offset, codings, tags)
    segments = file.segments(tags, 0, math.prod(coding.grid))
    return Page(file.path, coding, check_segments(file.path, file.size, coding, segments), offset)


def check_segments(path: Path, file_size: int, coding: Coding, segments: Segments) -> int:
    """Refuse a page that cannot be read in full. Returns its Page.start."""
    if not coding.readable:
        kind = f"{coding.type_name} values in codec {coding.compression}"
        raise InputError(path, f"its {kind} are not supported. Export it as an ordinary TIFF.")
    offsets, sizes, _ = segments
    if not len(offsets) == len(sizes) == math.prod(coding.grid):
        raise damaged(
            path, f"a page lists {len(offsets):,} of its {math.prod(coding.grid):,} strips or tiles"
        )
    if coding.verbatim and coding.page_bytes > file_size:
        raise truncated(path, f"one page needs {coding.page_bytes:,} bytes but it has {file_size:,}")
    if len(offsets) == 1:
        # The commonest page of all, so it avoids NumPy's overhead. Some writers leave a verbatim size at 0.
        start, size = int(offsets[0]), int(sizes[0])
        if (
            coding.verbatim
            and not 0 < size < coding.page_bytes
            and 0 < start <= file_size - coding.page_bytes
        ):
            return start
        harmless = (
            not coding.verbatim
            and math.prod(coding.segment[:3]) * coding.row_bytes <= _HARMLESS_SEGMENT_BYTES
        )
        if harmless and size > 0 and 0 < start <= file_size - size:
            return 0
    if min(offsets.min(), sizes.min()) < 1:
        raise InputError(path, "some of its strips or tiles were never written. Export it again.")
    if coding.verbatim:
        height, step = coding.extent[2], coding.segment[2]
        needed = np.minimum(step, height - np.arange(len(sizes)) % coding.grid[2] * step) * coding.row_bytes
        if (sizes < needed).any():
            raise damaged(path, "a strip is too short for its rows")
        sizes = needed
    if (sizes > file_size - offsets).any():
        raise truncated(path, "it ends inside the voxel data")
    if coding.verbatim:
        return int(offsets[0]) if (offsets[1:] == (offsets + sizes)[:-1]).all() else 0
    promised, most = math.prod(coding.segment[:3]) * coding.row_bytes, int(sizes.max())
    if promised > max(most * _MAX_RATIO.get(coding.compression, _MAX_OTHER_RATIO), _HARMLESS_SEGMENT_BYTES):
        raise damaged(path, f"a strip or tile of {most:,} bytes cannot hold the {promised:,} promised")
    return 0


def singly(pages: Iterable[Page]) -> Iterator[Page]:
    for page in pages:
        if page.repeats == 1:
            yield page
        else:
            step = page.coding.page_bytes
            yield from (Page(page.path, page.coding, page.start + at * step) for at in range(page.repeats))


def open_pages(pages: list[Page], volume: Volume, files: Iterable[Path]) -> Source:
    first, paths = pages[0], dict.fromkeys(page.path for page in pages)
    # Decoders deliver native byte order, and only pages that need none stay as they are stored.
    stored = all(page.coding.verbatim and page.coding.dtype == first.coding.dtype for page in pages)
    is_turned = 1 < first.coding.orientation <= 8
    stored = stored and first.coding.bits > 1 and not is_turned
    step = first.coding.page_bytes
    source: Source
    if (
        stored
        and len(paths) == 1
        and all(0 < page.start == first.start + at * step for at, page in enumerate(pages))
    ):
        source = RawSource(first.path, first.start, volume)
    else:
        volume = volume if stored else replace(volume, dtype=volume.dtype.newbyteorder("="))
        source = PageSource(list(singly(pages)), volume, keep_open=len(paths) == 1)
    source.files = tuple(dict.fromkeys((*files, *paths)))
    source.compression = _LOSSLESS.get(first.coding.compression)
    source.read_otherwise_in_version_1 = is_turned
    return source


def open_written(path: Path, volume: Volume, offsets: Iterable[int] | None = None) -> Source:
    """Read back the pages of an output: those whose directories are at `offsets`, or else its chain."""
    codings: Codings = {}
    with Directories(path) as file:
        pages = [locate(file, offset, codings) for offset in offsets or file.chain()]
    return open_pages(pages, volume, ())


class PageSource(StackSource):
    """Pages that are compressed, scattered, turned or in several files."""

    def __init__(self, pages: list[Page], volume: Volume, *, keep_open: bool) -> None:
        self.volume, self._pages = volume, pages
        path, first = pages[0][:2]
        self._page_axes = first.upright(_page_axes(path, volume.shape, first.upright(first.extent)))
        in_page = [axis for axis in self._page_axes if axis is not None]
        self.stack = volume.shape[: min(in_page, default=volume.ndim)]
        listed = sum(16 * len(page.table.offsets) for page in pages if isinstance(page.table, Segments))
        copies = 1.25 * (volume.dtype.kind == "b") + (first.orientation != 1)
        self.access = Access(block_copies=copies, held_bytes=_BYTES_PER_PAGE * len(pages) + listed)
        if coded := {page.coding.segment for page in pages if not page.coding.verbatim}:
            segment = max(coded, key=math.prod)
            lengths = dict(zip(self._page_axes, segment, strict=True))
            chunks = tuple(min(lengths.get(axis, 1), length) for axis, length in enumerate(volume.shape))
            call_bytes = _SEGMENT_COPIES * math.prod(segment) * volume.dtype.itemsize
            self.access = replace(self.access, chunks=chunks, call_bytes=call_bytes)
        self._file = Directories(path) if keep_open else None

    def read_slice(self, number: int, region: Region, out: np.ndarray) -> None:
        page = self._pages[number]
        coding, flips = page.coding, _FLIPS.get(page.coding.orientation, ())
        box = [slice(0, 1) if axis is None else region[axis] for axis in self._page_axes]
        for axis in flips:
            box[axis] = slice(coding.extent[axis] - box[axis].stop, coding.extent[axis] - box[axis].start)
        shape = region_shape(tuple(box))
        stored = out.reshape(shape) if coding.orientation == 1 else np.empty(shape, out.dtype)
        with (
            _diverted(),
            contextlib.nullcontext(self._file) if self._file else Directories(page.path) as file,
        ):
            _read_box(file, page, tuple(box), stored)
        if coding.orientation != 1:
            out.reshape(coding.upright(shape))[...] = np.flip(stored, flips).transpose(
                coding.upright(range(5))
            )

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _page_axes(path: Path, shape: Shape, extent: Shape) -> tuple[int | None, ...]:
    """The volume's axis for each of a page's five; None for those of length 1."""
    long_axes = [axis for axis, length in enumerate(shape) if length > 1]
    found: list[int | None] = []
    for length in reversed(extent):
        if length > 1 and (not long_axes or shape[long_axes[-1]] != length):
            raise damaged(path, f"its pages do not fit the shape {shape} that it states")
        found.append(long_axes.pop() if length > 1 else None)
    return tuple(reversed(found))


def _read_box(file: Directories, page: Page, box: Region, out: np.ndarray) -> None:
    """Fill `out` with a box in a page's five axes, touching only the segments that it needs."""
    coding = page.coding
    if page.start:
        _read_verbatim(file, coding, page.start, coding.extent, box, out)
        return
    steps = zip(box, coding.segment, strict=True)
    in_grid = tuple(slice(part.start // step, -(-part.stop // step)) for part, step in steps)
    numbers = list(slice_numbers(coding.grid, in_grid))
    if isinstance(page.table, Segments):
        first, (offsets, sizes, jpeg_tables) = 0, page.table
    else:
        first = numbers[0]
        offsets, sizes, jpeg_tables = file.segments(file.tags(page.table), first, numbers[-1] + 1)
    for number, (_, inside, outside) in zip(numbers, chunks_in(box, coding.segment), strict=True):
        offset, part = int(offsets[number - first]), out[outside]
        if coding.verbatim:
            _read_verbatim(file, coding, offset, coding.segment, inside, part)
            continue
        data = file.read(offset, int(sizes[number - first]), "the end of the voxel data")
        try:
            part[0] = coding.decode(data, number, jpeg_tables, inside).reshape(part.shape[1:])
        except _PARSE_ERRORS as error:
            cause = f"the strip or tile at byte {offset:,} does not decode: {one_line(str(error))}"
            raise damaged(file.path, cause) from error


def _read_verbatim(
    file: Directories, coding: Coding, offset: int, extent: tuple[int, ...], box: Region, out: np.ndarray
) -> None:
    if coding.bits > 1:
        read_region(file.descriptor, offset, extent, box, out, file.path)
        if out.dtype != coding.dtype:
            out.byteswap(inplace=True)
        return
    low, high = box[3].start * extent[4], box[3].stop * extent[4]
    packed_box = (*box[:3], slice(low // 8, -(-high // 8)))
    packed = np.empty(region_shape(packed_box), np.uint8)
    read_region(file.descriptor, offset, (*extent[:3], coding.row_bytes), packed_box, packed, file.path)
    bits = np.unpackbits(packed, axis=-1)[..., low % 8 : low % 8 + high - low]
    out[...] = bits.reshape(*out.shape[:4], extent[4])[..., box[4]]
