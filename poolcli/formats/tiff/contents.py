"""Finding a file's series: by its own convention where it has one, else by grouping equal pages."""

from __future__ import annotations

import logging
import math
import re
from array import array
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from poolcli.errors import InputError
from poolcli.formats.raw import truncated
from poolcli.formats.tiff import ome_input, tags
from poolcli.formats.tiff.directories import Directories, damaged
from poolcli.formats.tiff.library import Coding, Codings, opened
from poolcli.formats.tiff.pages import Page, Run, Segments, check_segments, locate
from poolcli.formats.tiff.series import Series, pages_at

# In these, the first series is the image and the rest are its thumbnails, labels and overviews.
_FIRST_SERIES_KINDS = ("lsm", "svs", "qpi", "ndpi", "philips", "eer", "avs")
_VENDOR_KINDS = (*_FIRST_SERIES_KINDS, "ndtiff", "fluoview", "stk", "sis", "scn", "bif", "mdgel")
_STATED_SHAPE = re.compile(rb'(?:^shape=\(|"shape": ?\[)([\d, ]*)')


class Contents:
    """An open file's series, with the metadata that belongs to the file as a whole."""

    def __init__(self, file: Directories, codings: Codings, folder_size: int = 0) -> None:
        self.file = file
        self._folder_size = folder_size
        self.warnings: list[str] = []
        self.ome_xml: str | None = None
        self.imagej: dict[str, Any] = {}
        self.micromanager: dict[str, Any] = {}
        self.lsm: dict[str, Any] = {}
        self._codings = codings
        self._chain = file.chain()
        # tifffile guesses the pages of a classic ScanImage file from its size, and can miss the last.
        flags = {} if file.big else {"is_scanimage": False}
        with opened(file.path, **flags) as (tiff, complaints):
            self._first = codings.learn(file, tiff.pages.first)
            self.series = self._find(tiff, complaints)

    def _find(self, tiff: Any, complaints: list[logging.LogRecord]) -> list[Series]:
        first = tiff.pages.first
        self.imagej = tiff.imagej_metadata or {}
        if self._is_split_off():
            return self._grouped()
        if first.is_shaped:
            return self._shaped(tiff)
        self.ome_xml = tiff.ome_metadata
        if tiff.is_mmstack and (found := self._micromanager(tiff)):
            return found
        if self.ome_xml is not None:
            if found := ome_input.find_series(self.file, self._chain, self._codings, self.ome_xml):
                return found
            self.warnings.append(
                f"The OME metadata of {self.file.path} does not fit its pages and is ignored."
            )
            return self._grouped()
        if self.imagej:
            return self._imagej(tiff)
        hidden_image = first.is_reduced and first.subifds
        if hidden_image or tiff.is_scanimage or any(getattr(tiff, f"is_{kind}") for kind in _VENDOR_KINDS):
            self.lsm = tiff.lsm_metadata or {}
            return self._vendor(tiff, complaints)
        return self._grouped()

    def _is_split_off(self) -> bool:
        """Whether this is one slice of a folder that still has the description of the whole stack."""
        count = self._folder_size
        if count < 2 or len(self._chain) > 1:
            return False
        holds_stack = self._first.verbatim and self.file.size > count * self._first.page_bytes
        return not holds_stack and count in (self.imagej.get("images"), self._stated_pages(self._chain[0]))

    def _grouped(self, *, guess_pyramids: bool = True) -> list[Series]:
        """One series for each shape and type of page."""
        groups: dict[object, tuple[Coding, array[int]]] = {}
        interrupted, last = set(), None
        for offset in self._chain:
            coding = self._codings.find(self.file, offset)
            key = (coding.content, coding.minor)
            if not coding.minor:
                if key != last and key in groups:
                    interrupted.add(key)
                last = key
            groups.setdefault(key, (coding, array("q")))[1].append(offset)
        found: list[Series] = []
        finer: tuple[Coding, int] | None = None
        for group, (coding, offsets) in groups.items():
            is_level = finer and finer[1] == len(offsets) and _is_next_level(finer[0], coding)
            finer = (coding, len(offsets))
            if is_level and (guess_pyramids or coding.minor):
                found[-1].interrupted = False
                continue
            stack = (len(offsets),) if len(offsets) > 1 else ()
            pages = partial(pages_at, self.file, offsets, self._codings)
            shape, axes = stack + coding.shape, "I" * len(stack) + coding.axes
            found.append(
                Series("plain", shape, axes, coding.type_name, pages, offsets[0], minor=coding.minor)
            )
            found[-1].interrupted = group in interrupted
        return found

    def _shaped(self, tiff: Any) -> list[Series]:
        """tifffile's own files, whose JSON description gives the shape."""
        if len(self._chain) > 1 and all(self._stated_pages(offset) == 1 for offset in self._chain):
            return self._grouped(guess_pyramids=False)
        if all(series.kind == "shaped" and self._is_as_stated(series) for series in tiff.series):
            return [self._consecutive(series) for series in tiff.series if not series.keyframe.is_subifd]
        stated = (self._stated_pages(offset) for offset in self._chain)
        for index, pages in enumerate(stated):
            self._require_pages(index, math.ceil(pages))
        return self._grouped()

    def _is_as_stated(self, series: Any) -> bool:
        """If pages are lost, tifffile only logs it, and shows the first as the whole."""
        key = series.keyframe
        return key.is_subifd or self._stated_pages(key.offset) <= series.size / key.size

    def _stated_pages(self, offset: int) -> float:
        entries = self.file.entries(offset)
        description = entries.get(tags.DESCRIPTION)
        stated = description and _STATED_SHAPE.search(self.file.content(description))
        if not stated:
            return 0
        voxels = math.prod(int(length) for length in re.findall(rb"\d+", stated[1]))
        return voxels / math.prod(self._codings.find(self.file, offset, entries).shape)

    def _imagej(self, tiff: Any) -> list[Series]:
        series = tiff.series[0]
        stated = self.imagej.get("images", 1)
        if series.kind != "imagej":
            raise truncated(self.file.path, f"it lacks some of the {stated} images that ImageJ recorded")
        planes = math.prod(series.shape) // math.prod(self._first.shape)
        if planes == 1 and isinstance(stated, int) and stated > math.prod(self._first.extent[::4]):
            # With `images` alone ImageJ shows a stack, where tifffile shows its first slice.
            return [self._consecutive(series, stack=stated)]
        if planes < len(self._chain):
            self.warnings.append(
                f"{self.file.path} has {len(self._chain)} pages, but its ImageJ description covers "
                f"{planes}, so the pages are read as a plain stack."
            )
            return self._grouped()
        return [self._consecutive(series)]

    def _consecutive(self, series: Any, stack: int = 0) -> Series:
        """A series whose pages follow one another, and may have no directories after the first."""
        shape, axes = ((stack, *series.shape), "I" + series.axes) if stack else (series.shape, series.axes)
        key = series.keyframe
        coding = self._codings.learn(self.file, key)
        count = math.prod(shape) // math.prod(coding.shape)
        # tifffile also calls a series truncated when its directories were lost, so the file has to say so.
        headless = len(self._chain) == 1 or '"truncated": true' in key.description
        pages = partial(self._consecutive_pages, key.index, count, headless)
        return Series(
            series.kind, shape, axes, coding.type_name, pages, key.offset, series.name, coding.minor
        )

    def _consecutive_pages(self, index: int, count: int, headless: bool) -> Iterable[Page]:
        first = locate(self.file, self._chain[index], self._codings)
        step = first.coding.page_bytes
        offsets = self._chain[index : index + count]
        if first.start and headless:
            needed = first.start + count * step
            if needed > self.file.size:
                raise truncated(
                    self.file.path, f"its header promises {needed:,} bytes but it has {self.file.size:,}"
                )
            return Run(first, count)
        self._require_pages(index, count)
        # Where no directory lies among the voxels and both ends agree, the pages between need no parsing.
        if first.start and count > 3 and offsets[1] >= first.start + count * step:
            ends = [(number, locate(self.file, offsets[number], self._codings)) for number in (1, count - 1)]
            if all(page[1:3] == (first.coding, first.start + number * step) for number, page in ends):
                return self._consecutive_pages(index, count, headless=True)
        return pages_at(self.file, offsets, self._codings)

    def _require_pages(self, index: int, count: int) -> None:
        if index + count > len(self._chain):
            raise truncated(self.file.path, f"it has {len(self._chain) - index:,} of {count:,} pages")

    def _micromanager(self, tiff: Any) -> list[Series]:
        """One series over all positions. Empty where the OME metadata must say what was acquired."""
        settings = tiff.micromanager_metadata or {}
        summary, index = settings.get("Summary"), settings.get("IndexMap")
        if not isinstance(summary, dict) or index is None or not len(index):
            return []
        self.micromanager = summary
        planned = [int(summary.get(name, 1)) for name in ("Channels", "Slices", "Frames", "Positions")]
        indexed = (index[:, :4].max(axis=0).astype(np.int64) + 1).tolist()
        if math.prod(map(max, planned, indexed)) > ome_input.MAX_PLANES:
            return []
        series = tiff.series[0]
        if series.kind != "mmstack":
            return []
        lacking = any(page is None or not page.offset for page in series)
        if lacking or math.prod(series.shape) < math.prod(planned) * math.prod(self._first.shape):
            if self.ome_xml is None:
                raise InputError(
                    self.file.path, "planes of this acquisition are missing. Put all its files in one folder."
                )
            return []
        places = [(self._path_of(page), page.offset) for page in series]
        pages = partial(ome_input.scattered_pages, places, self._codings)
        return [Series("mmstack", series.shape, series.axes, self._first.type_name, pages, self.file.first)]

    def _path_of(self, page: Any) -> Path:
        handle = page.parent.filehandle
        return self.file.path if page.parent.filename == self.file.path.name else Path(handle.path)

    def _vendor(self, tiff: Any, complaints: list[logging.LogRecord]) -> list[Series]:
        found = []
        for number, series in enumerate(tiff.series):
            if series.transform is not None:
                raise InputError(
                    self.file.path, "its values are stored scaled. Export it as an ordinary TIFF."
                )
            coding = Coding.of(series.keyframe)
            pages = partial(self._vendor_pages, series, coding)
            minor = number > 0 if series.kind in _FIRST_SERIES_KINDS else coding.minor
            key = series.keyframe.offset if series.keyframe.parent is tiff else self.file.first
            found.append(
                Series(
                    series.kind, series.shape, series.axes, coding.type_name, pages, key, series.name, minor
                )
            )
        for record in complaints:
            message = re.sub(r"<[^>]*> ?", "", record.getMessage())
            if "zeroed" in message or (record.levelno >= logging.ERROR and "series" in message):
                raise damaged(self.file.path, message.partition(". ")[0])
        return found

    def _vendor_pages(self, series: Any, coding: Coding) -> Iterable[Page]:
        if series.is_truncated:
            count = math.prod(series.shape) // math.prod(coding.shape)
            return self._consecutive_pages(series.keyframe.index, count, headless=True)
        return self._corrected_pages(series, coding)

    def _corrected_pages(self, series: Any, coding: Coding) -> Iterator[Page]:
        for page in series:
            if page is None:
                raise truncated(self.file.path, "some of its planes are missing")
            tables = (np.array(table, np.int64) for table in (page.dataoffsets, page.databytecounts))
            segments = Segments(next(tables), next(tables), page.jpegtables or series.keyframe.jpegtables)
            path = self._path_of(page)
            start = check_segments(path, page.parent.filehandle.size, coding, segments)
            yield Page(path, coding, start, segments=None if start else segments)


def _is_next_level(finer: Coding, coarser: Coding) -> bool:
    alike = finer.type_name == coarser.type_name and finer.extent[::4] == coarser.extent[::4]
    sides = list(zip(finer.extent[2:4], coarser.extent[2:4], strict=True))
    shrunk = any(all(abs(long / factor - short) < 1 for long, short in sides) for factor in (2, 3, 4))
    return alike and shrunk
