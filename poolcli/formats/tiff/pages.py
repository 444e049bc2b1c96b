"""Where each page's voxels lie, and reading a box out of one page."""

from __future__ import annotations

import itertools
import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from poolcli.errors import InputError
from poolcli.formats.raw import read_region, truncated
from poolcli.formats.tiff import tags
from poolcli.formats.tiff.directories import Directories, Entries, damaged
from poolcli.formats.tiff.library import Coding, Codings
from poolcli.model.volume import Region, region_shape

# The most that one byte can decode to. Image codecs have no such bound, so theirs is a generous guess.
_MAX_RATIO = {tags.UNCOMPRESSED: 1, 5: 4096, 8: 1040, 32946: 1040, 32773: 128}
_MAX_OTHER_RATIO = 2**16
_HARMLESS_SEGMENT_BYTES = 2**25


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
    directory: int = 0
    """Otherwise the offset of the directory that lists its segments."""
    segments: Segments | None = None
    """Or the segments themselves, in vendors' files whose directories tifffile corrects."""


@dataclass(frozen=True)
class Run:
    """Verbatim pages that follow one another without a gap, so that none needs listing."""

    first: Page
    count: int

    def __iter__(self) -> Iterator[Page]:
        path, coding, start = self.first[:3]
        return (Page(path, coding, start + number * coding.page_bytes) for number in range(self.count))


class PageList:
    """A list of pages at 40 bytes each. Segments are looked up in the file when they are read."""

    def __init__(self) -> None:
        self.paths: list[Path] = []
        self.codings: list[Coding] = []
        self.starts = array("q")
        self._directories = array("q")
        self._segments: list[Segments | None] = []

    def append(self, page: Page) -> None:
        self.paths.append(page.path)
        self.codings.append(page.coding)
        self.starts.append(page.start)
        self._directories.append(page.directory)
        self._segments.append(page.segments)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, at: int) -> Page:
        return Page(
            self.paths[at], self.codings[at], self.starts[at], self._directories[at], self._segments[at]
        )

    @property
    def nbytes(self) -> int:
        return 40 * len(self) + sum(16 * len(segments.offsets) for segments in self._segments if segments)


def locate(file: Directories, offset: int, codings: Codings) -> Page:
    """The page whose directory is at `offset`, once all of its segments are known to lie in the file."""
    entries = file.entries(offset)
    coding = codings.find(file, offset, entries)
    segments = _listed_segments(file, entries, coding, 0, math.prod(coding.grid))
    return Page(file.path, coding, check_segments(file.path, file.size, coding, segments), offset)


def check_segments(path: Path, file_size: int, coding: Coding, segments: Segments) -> int:
    """Refuse a page that cannot be read in full. Returns its Page.start."""
    if coding.dtype is None or coding.decode is None:
        problem = (
            f"{coding.bits}-bit sample format" if coding.dtype is None else f"codec {coding.compression}"
        )
        raise InputError(path, f"its {problem} is not supported. Export it as an ordinary TIFF.")
    offsets, sizes, _ = segments
    if not len(offsets) == len(sizes) == math.prod(coding.grid):
        raise damaged(
            path, f"a page lists {len(offsets):,} of its {math.prod(coding.grid):,} strips or tiles"
        )
    if coding.verbatim and coding.page_bytes > file_size:
        raise truncated(path, f"one page needs {coding.page_bytes:,} bytes but it has {file_size:,}")
    if coding.verbatim and len(offsets) == 1:
        # The commonest page of all, so it avoids NumPy's overhead. Some writers leave its size at 0.
        start, size = int(offsets[0]), int(sizes[0])
        if start > 0 and not 0 < size < coding.page_bytes and start + coding.page_bytes <= file_size:
            return start
    if min(offsets.min(), sizes.min()) < 1:
        raise InputError(path, "some of its strips or tiles were never written. Export it again.")
    if coding.verbatim:
        if (sizes < coding.strip_bytes).any():
            raise damaged(path, "a strip is too short for its rows")
        sizes = coding.strip_bytes
    if (sizes > file_size - offsets).any():
        raise truncated(path, "it ends inside the voxel data")
    if coding.verbatim:
        return int(offsets[0]) if (offsets[1:] == (offsets + sizes)[:-1]).all() else 0
    promised = math.prod(coding.segment[:3]) * coding.row_bytes
    possible = int(sizes.max()) * _MAX_RATIO.get(coding.compression, _MAX_OTHER_RATIO)
    if promised > max(possible, _HARMLESS_SEGMENT_BYTES):
        raise damaged(path, f"a strip or tile of {sizes.max():,} bytes cannot hold the {promised:,} promised")
    return 0


def read_box(file: Directories, page: Page, box: Region, out: np.ndarray) -> None:
    """Fill `out` with a box in the five axes of Coding.extent, touching only the segments that it needs."""
    coding = page.coding
    if page.start:
        _read_verbatim(file, coding, page.start, coding.extent, box, out)
        return
    samples, layers, rows, columns = (
        _cuts(part, step) for part, step in zip(box[:4], coding.segment, strict=False)
    )
    _, depth, height, width, _ = coding.grid

    def number(cuts: Sequence[_Cut]) -> int:
        return ((cuts[0].segment * depth + cuts[1].segment) * height + cuts[2].segment) * width + cuts[
            3
        ].segment

    touched = list(itertools.product(samples, layers, rows, columns))
    first = number(touched[0])
    offsets, sizes, jpeg_tables = _segments(file, page, first, number(touched[-1]) + 1)
    assert coding.decode is not None
    for cuts in touched:
        index = number(cuts)
        offset = int(offsets[index - first])
        inside = (cuts[0].inside, cuts[1].inside, cuts[2].inside, cuts[3].inside, box[4])
        part = out[cuts[0].outside, cuts[1].outside, cuts[2].outside, cuts[3].outside]
        if coding.verbatim:
            _read_verbatim(file, coding, offset, coding.segment, inside, part)
            continue
        data = file.read(offset, int(sizes[index - first]), "the end of the voxel data")
        try:
            decoded = coding.decode(data, index, jpeg_tables)
            part[0] = decoded[inside[1:]].reshape(part.shape[1:])
        except (RuntimeError, ValueError, IndexError) as error:
            cause = " ".join(str(error).split())[:120]
            raise damaged(
                file.path, f"the strip or tile at byte {offset:,} does not decode ({cause})"
            ) from error


class _Cut(NamedTuple):
    """Along one axis: a segment's number, the part of it that is wanted, and where that goes."""

    segment: int
    inside: slice
    outside: slice


def _cuts(part: slice, step: int) -> list[_Cut]:
    cuts = []
    for edge in range(part.start - part.start % step, part.stop, step):
        low, high = max(part.start, edge), min(part.stop, edge + step)
        cuts.append(
            _Cut(edge // step, slice(low - edge, high - edge), slice(low - part.start, high - part.start))
        )
    return cuts


def _segments(file: Directories, page: Page, start: int, stop: int) -> Segments:
    if page.segments is None:
        return _listed_segments(file, file.entries(page.directory), page.coding, start, stop)
    offsets, sizes, jpeg_tables = page.segments
    return Segments(offsets[start:stop], sizes[start:stop], jpeg_tables)


def _listed_segments(file: Directories, entries: Entries, coding: Coding, start: int, stop: int) -> Segments:
    offsets = entries.get(tags.TILE_OFFSETS) or entries.get(tags.STRIP_OFFSETS)
    sizes = entries.get(tags.TILE_BYTES) or entries.get(tags.STRIP_BYTES)
    if offsets is None or (sizes is None and not coding.verbatim):
        raise damaged(file.path, "a page does not say where its voxels are")
    found = file.integers(offsets, start, stop)
    tables = entries.get(tags.JPEG_TABLES)
    return Segments(
        found,
        file.integers(sizes, start, stop) if sizes else np.full(len(found), file.size),
        file.content(tables) if tables else None,
    )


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
