"""Reading a series as a volume."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from poolcli.formats.base import ArrayEntry, Source
from poolcli.formats.raw import RawSource
from poolcli.formats.tiff import tags
from poolcli.formats.tiff.contents import Contents
from poolcli.formats.tiff.directories import Directories, damaged
from poolcli.formats.tiff.library import Coding, Codings
from poolcli.formats.tiff.metadata import describe
from poolcli.formats.tiff.pages import Page, PageList, Run, read_box
from poolcli.formats.tiff.series import Series, choose
from poolcli.formats.tiff.storage import page_numbers
from poolcli.model.access import Access
from poolcli.model.volume import Region, Shape, Volume, region_shape

# Fax codecs and PNG are lossless too, but few programs read them in a stack, so deflate stands in.
_LOSSLESS = {code: name for name, code in tags.CODECS.items()} | {34926: "zstd"}
_LOSSLESS |= dict.fromkeys((2, 3, 4, 32946, 34933), "gzip")
_SEGMENT_COPIES = 3  # The compressed bytes, the decoded ones, and a swapped or unpacked copy.
_MOST_USUAL_CHANNELS = 8


def list_series(path: Path) -> list[ArrayEntry]:
    with Directories(path) as file:
        found = Contents(file, Codings()).series
    return [ArrayEntry(str(number), tuple(each.shape), each.type_name) for number, each in enumerate(found)]


def open_file(path: Path, pick: str | None) -> Source:
    with Directories(path) as file:
        contents = Contents(file, Codings())
        number = choose(path, contents.series, pick)
        series = contents.series[number]
        source = _open_series(contents, series)
    volume = source.volume
    warnings = contents.warnings
    if len(contents.series) > 1:
        source.name = str(number)
    if pick is None and (real := sum(not each.minor for each in contents.series)) > 1:
        warnings.append(f"{path} holds {real} series; number {number} is read. Pick another with --series.")
    unnamed_channels = series.axes == "CYX" and not volume.channel_names
    if unnamed_channels and volume.shape[0] > _MOST_USUAL_CHANNELS and series.kind in ("imagej", "ome"):
        warnings.append(
            f"{path} calls its {volume.shape[0]} planes channels. If they are slices, give --axes zyx."
        )
    source.warnings = tuple(warnings)
    return source


def _open_series(contents: Contents, series: Series) -> Source:
    path, found = contents.file.path, series.pages()
    if isinstance(found, Run) and found.first.coding.bits > 1:
        return RawSource(path, found.first.start, describe(contents, series, found.first.coding))
    pages = PageList()
    add_pages(path, series.shape, found, pages)
    return open_pages(pages, describe(contents, series, pages.codings[0]), (path, *series.companions))


def add_pages(path: Path, shape: Shape, found: Iterable[Page], pages: PageList) -> None:
    """Append the pages found, which must be alike and make up `shape` exactly."""
    before = len(pages)
    for page in found:
        pages.append(page)
        first = pages.codings[before]
        if page.coding is not first and page.coding.content != first.content:
            raise damaged(
                page.path,
                f"plane {len(pages) - before - 1} is {page.coding.shape} {page.coding.type_name}, "
                f"but the first is {first.shape} {first.type_name}",
            )
    count = len(pages) - before
    if not count or count * math.prod(pages.codings[before].shape) != math.prod(shape):
        raise damaged(path, f"its {count:,} pages do not make up the shape {tuple(shape)} that it states")


def open_pages(pages: PageList, volume: Volume, files: Iterable[Path]) -> Source:
    coding = pages.codings[0]
    codings = set(pages.codings)
    paths = dict.fromkeys(pages.paths)
    # Decoders deliver native byte order, and only pages that need none stay as they are stored.
    in_place = all(each.verbatim and each.dtype == coding.dtype for each in codings)
    if not in_place:
        volume = replace(volume, dtype=volume.dtype.newbyteorder("="))
    starts = np.frombuffer(pages.starts, np.int64)
    source: Source
    if (
        in_place
        and coding.bits > 1
        and len(paths) == 1
        and starts[0]
        and (np.diff(starts) == coding.page_bytes).all()
    ):
        source = RawSource(pages.paths[0], pages.starts[0], volume)
    else:
        source = PageSource(pages, volume, keep_open=len(paths) == 1)
    source.files = tuple(dict.fromkeys((*files, *paths)))
    source.compression = _LOSSLESS.get(coding.compression)
    return source


class PageSource(Source):
    """Pages that are compressed, scattered, or in several files. No lock is held at any point."""

    def __init__(self, pages: PageList, volume: Volume, *, keep_open: bool) -> None:
        self.volume = volume
        self._pages = pages
        self._page_axes = _page_axes(pages.paths[0], volume.shape, pages.codings[0].extent)
        in_page = [axis for axis in self._page_axes if axis is not None]
        self._stack = volume.shape[: min(in_page, default=volume.ndim)]
        self.access = self._find_access(set(pages.codings))
        self._file = Directories(pages.paths[0]) if keep_open else None

    def read(self, region: Region, out: np.ndarray) -> None:
        box = tuple(slice(0, 1) if axis is None else region[axis] for axis in self._page_axes)
        planes = out.reshape(-1, *region_shape(box))
        for number, plane in zip(page_numbers(self._stack, region), planes, strict=True):
            page = self._pages[number]
            if self._file is not None:
                read_box(self._file, page, box, plane)
            else:
                with Directories(page.path) as file:
                    read_box(file, page, box, plane)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _find_access(self, codings: set[Coding]) -> Access:
        coded = [coding for coding in codings if not coding.verbatim]
        unpacking = 1.25 if self.volume.dtype.kind == "b" else 0.0
        if not coded:
            return Access(block_copies=unpacking, held_bytes=self._pages.nbytes)
        segment = max((coding.segment for coding in coded), key=math.prod)
        chunks = [1] * self.volume.ndim
        for axis, length in zip(self._page_axes, segment, strict=True):
            if axis is not None:
                chunks[axis] = min(length, self.volume.shape[axis])
        call_bytes = _SEGMENT_COPIES * math.prod(segment) * self.volume.dtype.itemsize
        return Access(
            tuple(chunks), call_bytes=call_bytes, block_copies=unpacking, held_bytes=self._pages.nbytes
        )


def _page_axes(path: Path, shape: Shape, extent: Shape) -> tuple[int | None, ...]:
    """The volume's axis for each of a page's five; None for those of length 1."""
    long_axes = [axis for axis, length in enumerate(shape) if length > 1]
    found: list[int | None] = []
    for length in reversed(extent):
        if length > 1 and (not long_axes or shape[long_axes[-1]] != length):
            raise damaged(path, f"its pages do not fit the shape {shape} that it states")
        found.append(long_axes.pop() if length > 1 else None)
    return tuple(reversed(found))
