"""The images that a file holds, numbered as tifffile numbers them, and which of them is meant.

tifffile finds the series of its own, ImageJ's and vendors' files. Plain pages are grouped here, since it
compares only a sample of them and takes ten times as long over a file written plane by plane. So are
OME's, since it fills missing planes with zeros, ignores companion files and allocates for any size claimed.
"""

from __future__ import annotations

import itertools
import logging
import math
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from tifffile import TIFF

from poolcli.errors import InputError, damaged, damaged_on
from poolcli.formats.base import MAX_METADATA_BYTES, ArrayEntry
from poolcli.formats.choice import SeveralArrays, no_such_array, sole_array
from poolcli.formats.raw import truncated
from poolcli.formats.tiff.pages import (
    Coding,
    Codings,
    Directories,
    Page,
    Segments,
    check_segments,
    coding_at,
    locate,
    parsing,
    singly,
)
from poolcli.model.volume import Shape

# In these, the first series is the image and the rest are its thumbnails, labels and overviews.
_FIRST_SERIES_KINDS = ("lsm", "svs", "qpi", "ndpi", "philips", "eer", "avs")
_VENDOR_KINDS = (*_FIRST_SERIES_KINDS, "ndtiff", "fluoview", "stk", "sis", "scn", "bif", "mdgel", "scanimage")
_POSITION_AXES = {"mmstack": "R", "ndtiff": "R", "ome": "R", "lsm": "MP"}
_STATED_SHAPE = re.compile(rb'(?:^shape=\(|"shape": ?\[)([\d, ]*)')
_MAX_PLANES = 2**23
_MOST_LISTED = 12

log = logging.getLogger(__name__)


@dataclass
class Series:
    kind: str
    shape: Shape
    axes: str
    """In tifffile's letters."""
    coding: Coding
    pages: Callable[[], Iterable[Page]]
    """Finds every page. Only the series that is picked pays for that."""
    key: int
    """The offset of the directory, in the opened file, whose tags describe the series."""
    title: str = ""
    minor: bool = False
    """A thumbnail, label or mask, which is read only when it is asked for."""
    ome_image: Element | None = None
    companions: tuple[Path, ...] = ()
    name: str = ""
    """Its number, by which it is picked. A stack of several series has none."""

    @property
    def entry(self) -> ArrayEntry:
        return ArrayEntry(
            self.name, self.coding.upright(self.shape, self.axes.find("Y")), self.coding.type_name
        )

    def is_thumbnail_of(self, image: Series) -> bool:
        """Whether this is one page, with at most half the pixels of the image's."""
        area, whole = (math.prod(each.coding.extent[2:4]) for each in (self, image))
        return math.prod(self.shape) == math.prod(self.coding.shape) and 2 * area <= whole

    def checked_pages(self, path: Path) -> list[Page]:
        """The pages, which must be alike and make up the shape exactly."""
        pages = list(self.pages())
        for number, page in enumerate(pages):
            if page.coding.content != pages[0].coding.content:
                raise damaged(
                    page.path, f"plane {number} differs from the first in shape, type or orientation"
                )
        count = sum(page.repeats for page in pages)
        if not count or count * math.prod(pages[0].coding.shape) != math.prod(self.shape):
            raise damaged(path, f"its {count:,} pages do not make up the shape {self.shape} that it states")
        return pages


class Contents:
    """An open file's series, with the metadata that belongs to the file as a whole."""

    def __init__(self, file: Directories, codings: Codings, folder_size: int = 0) -> None:
        self.file, self._codings = file, codings
        self.warnings: list[str] = []
        self.stacks: list[Series] = []
        """Equal pages as one stack, where tifffile counts them as several series."""
        self.ome: Element | None = None
        self.micromanager: dict[str, Any] = {}
        self._chain = file.chain()
        self._chains = {file.path: self._chain}
        self._first = coding_at(file, file.first, codings)
        with file.parsed(file.first) as page:
            with parsing(file.path):
                self.imagej: dict[str, Any] = page.parent.imagej_metadata or {}
            found = self._grouped() if self._is_split_off(folder_size) else self._find(page.parent)
        self.series = [each for series in found for each in self._by_position(series)]
        for number, series in enumerate(self.series):
            series.name = str(number)

    def choose(self, pick: str | None) -> Series:
        """The series that `pick` names, or else the only one that can be meant."""
        try:
            return self._sole() if pick is None else self._picked(pick)
        except InputError as error:
            titles = [each.title for each in self.series[:_MOST_LISTED]]
            if "--series" not in error.problem or len(set(titles) - {""}) < len(titles):
                raise
            names = ", ".join(map(repr, titles))
            raise type(error)(error.path, f"{error.problem} Their names work too: {names}.") from None

    def _picked(self, pick: str) -> Series:
        found = [each for each in self.series if each.name == pick] or [
            each for each in self.series if each.title == pick
        ]
        if not found:
            raise no_such_array(self.file.path, pick, [each.entry for each in self.series], "--series")
        return self._best(found)

    def _best(self, candidates: list[Series]) -> Series:
        entries = [series.entry for series in candidates]
        return candidates[entries.index(sole_array(self.file.path, entries, "--series"))]

    def _sole(self) -> Series:
        for series in self.major if len(self.major) > 1 else ():
            if series.kind == "plain":
                next(iter(series.pages()))  # A slice with a damaged size would pass for a series of its own.
        path, chosen = self.file.path, self._best(self.major)
        others = [series for series in self.major if series is not chosen]
        for other in (series for series in others if series.kind == "plain"):
            if self._may_be_slice(other, chosen):
                raise SeveralArrays(
                    path,
                    f"it holds {len(self.series)} series, and that of shape {other.shape} may be a damaged "
                    f"slice. Pick one, as with --series {chosen.name or 0}.",
                )
        if not all(other.is_thumbnail_of(chosen) for other in others):
            self.warnings.append(
                f"{path} holds {len(self.series)} series; the image of shape {chosen.shape} is read. "
                "Pick another with --series."
            )
        return chosen

    @property
    def major(self) -> list[Series]:
        """The images that can be meant when none is picked."""
        return self.stacks or [series for series in self.series if not series.minor] or self.series

    def _may_be_slice(self, other: Series, stack: Series) -> bool:
        """Whether a page of another shape lies among a stack's pages, or has their width or height."""
        sides = zip(other.coding.extent[2:4], stack.coding.extent[2:4], strict=True)
        place = self._chain.index(other.key) - self._chain.index(stack.key)
        return 0 < place < stack.shape[0] or any(ours == theirs for ours, theirs in sides)

    def _find(self, tiff: Any) -> list[Series]:
        first, path = tiff.pages.first, self.file.path
        if first.is_shaped:
            return self._shaped(tiff)
        with parsing(path):
            xml = tiff.ome_metadata
            vendor = any(getattr(tiff, f"is_{kind}") for kind in _VENDOR_KINDS)
        if tiff.is_mmstack and (found := self._micromanager(tiff, xml)):
            return found
        if xml is not None:
            if found := self._ome(xml):
                return found
            self.warnings.append(f"The OME metadata of {path} does not fit its pages and is ignored.")
        elif self.imagej:
            return self._imagej(tiff)
        elif vendor or (self._first.minor and first.subifds):
            return self._vendor(tiff)
        return self._grouped()

    def _is_split_off(self, count: int) -> bool:
        """Whether this is one slice of a folder that still has the description of the whole stack."""
        holds_stack = self._first.verbatim and self.file.size > count * self._first.page_bytes
        if count < 2 or len(self._chain) > 1 or holds_stack:
            return False
        return count in (self.imagej.get("images"), self._stated_pages(self.file.first))

    def _pages_at(self, offsets: Iterable[int]) -> Iterator[Page]:
        return (locate(self.file, offset, self._codings) for offset in offsets)

    def _stacked(self, coding: Coding, offsets: Sequence[int]) -> Series:
        stack = (len(offsets),) if len(offsets) > 1 else ()
        shape, axes = stack + coding.shape, "I" * len(stack) + coding.axes
        return Series(
            "plain", shape, axes, coding, partial(self._pages_at, offsets), offsets[0], minor=coding.minor
        )

    def _grouped(self, *, page_by_page: bool = False) -> list[Series]:
        """One series for each kind of page, or for each page, less the coarser levels of a pyramid."""
        groups: dict[object, tuple[Coding, array[int]]] = {}
        alike: dict[object, tuple[Coding, array[int]]] = {}
        for offset in self._chain:
            coding = coding_at(self.file, offset, self._codings)
            key = offset if page_by_page else (coding.hash, coding.minor)
            groups.setdefault(key, (coding, array("q")))[1].append(offset)
            alike.setdefault(None if coding.minor else coding.content, (coding, array("q")))[1].append(offset)
        found: list[Series] = []
        finer: tuple[Coding, int] | None = None
        for coding, offsets in groups.values():
            may_be_level = finer and finer[1] == len(offsets) and (coding.minor or not page_by_page)
            if not (finer and may_be_level and _is_next_level(finer[0], coding)):
                found.append(self._stacked(coding, offsets))
            finer = (coding, len(offsets))
        alike.pop(None, None)
        deep = sum(len(offsets) > 1 for _, offsets in alike.values())
        if deep == 1 and len(alike) < sum(not series.minor for series in found):
            self.stacks = [self._stacked(*group) for group in alike.values()]
        return found

    def _shaped(self, tiff: Any) -> list[Series]:
        """tifffile's own files, whose JSON description gives the shape."""
        if len(self._chain) > 1 and all(self._stated_pages(offset) == 1 for offset in self._chain):
            return self._grouped(page_by_page=True)
        with parsing(self.file.path):
            found = [
                (each, each.size / each.keyframe.size) for each in tiff.series if not each.keyframe.is_subifd
            ]
        # If pages are lost, tifffile only logs it, and shows the first as the whole.
        if all(each.kind == "shaped" and self._stated_pages(each.keyframe.offset) <= n for each, n in found):
            return [self._consecutive(series) for series, _ in found]
        for index, offset in enumerate(self._chain):
            self._require_pages(index, math.ceil(self._stated_pages(offset)))
        log.info(
            "The shape that %s states does not fit its pages, so they are read as they are.", self.file.path
        )
        return self._grouped()

    def _stated_pages(self, offset: int) -> float:
        if not (stated := _STATED_SHAPE.search(self.file.description(offset))):
            return 0
        voxels = math.prod(int(length) for length in re.findall(rb"\d{1,19}", stated[1])[:16])
        return voxels / math.prod(coding_at(self.file, offset, self._codings).shape)

    def _imagej(self, tiff: Any) -> list[Series]:
        with parsing(self.file.path):
            series = tiff.series[0]
        stated = self.imagej.get("images", 1)
        if series.kind != "imagej":
            raise truncated(self.file.path, f"it lacks some of the {stated} images that ImageJ recorded")
        found = self._consecutive(series)
        planes = math.prod(found.shape) // math.prod(self._first.shape)
        if planes == 1 and isinstance(stated, int) and stated > math.prod(self._first.extent[::4]):
            # With `images` alone ImageJ shows a stack, where tifffile shows its first slice.
            return [self._consecutive(series, stack=(stated,))]
        if planes < len(self._chain):
            self.warnings.append(
                f"{self.file.path} has {len(self._chain)} pages, but its ImageJ description covers "
                f"{planes}, so the pages are read as a plain stack."
            )
            return self._grouped()
        return [found]

    def _consecutive(self, series: Any, stack: Shape = ()) -> Series:
        """A series whose pages follow one another, and may have no directories after the first."""
        key, shape, axes = series.keyframe, (*stack, *map(int, series.shape)), "I" * len(stack) + series.axes
        coding = coding_at(self.file, key.offset, self._codings)
        # tifffile also calls a series truncated when its directories were lost, so the file has to say so.
        headless = len(self._chain) == 1 or '"truncated": true' in key.description
        pages = partial(
            self._consecutive_pages, key.index, math.prod(shape) // math.prod(coding.shape), headless
        )
        return Series(series.kind, shape, axes, coding, pages, key.offset, series.name, coding.minor)

    def _consecutive_pages(self, index: int, count: int, headless: bool) -> Iterable[Page]:
        first = locate(self.file, self._chain[index], self._codings)
        step, offsets = first.coding.page_bytes, self._chain[index : index + count]
        end = first.start + count * step
        if first.start and headless:
            if end > self.file.size:
                raise truncated(
                    self.file.path, f"its header promises {end:,} bytes but it has {self.file.size:,}"
                )
            return [first._replace(repeats=count)]
        self._require_pages(index, count)
        # Where no directory lies among the voxels and both ends agree, the pages between need no parsing.
        if first.start and count > 3 and offsets[1] >= end:
            ends = [page[1:3] for page in self._pages_at((offsets[1], offsets[-1]))]
            if ends == [(first.coding, first.start + step), (first.coding, end - step)]:
                return [first._replace(repeats=count)]
        return self._pages_at(offsets)

    def _require_pages(self, index: int, count: int) -> None:
        if index + count > len(self._chain):
            raise truncated(self.file.path, f"it has {len(self._chain) - index:,} of {count:,} pages")

    def _micromanager(self, tiff: Any, xml: str | None) -> list[Series]:
        """One series over all positions. Empty where the OME metadata must say what was acquired."""
        with parsing(self.file.path):
            settings = tiff.micromanager_metadata or {}
            summary, index = settings.get("Summary"), settings.get("IndexMap")
            if not isinstance(summary, dict) or index is None or not len(index):
                return []
            planned = [int(summary.get(name, 1)) for name in ("Channels", "Slices", "Frames", "Positions")]
            self.micromanager = summary
            indexed = (index[:, :4].max(axis=0).astype(np.int64) + 1).tolist()
            planes = math.prod(map(max, planned, indexed))
            if planes > _MAX_PLANES or (series := tiff.series[0]).kind != "mmstack":
                return []
            places = [
                (self._path_of(page), page.offset) for page in series if page is not None and page.offset
            ]
        if len(places) < max(math.prod(planned), len(series)):
            if xml is None:
                raise InputError(
                    self.file.path, "planes of this acquisition are missing. Put all its files in one folder."
                )
            return []
        try:
            self.ome = ElementTree.fromstring(xml or "<OME/>")
        except ElementTree.ParseError as error:
            log.info("Using Micro-Manager's summary alone, since the OME-XML does not parse: %s.", error)
        image = None if self.ome is None else self.ome.find("{*}Image")
        pages = partial(self._scattered, places)
        return [
            Series("mmstack", series.shape, series.axes, self._first, pages, self.file.first, ome_image=image)
        ]

    def _by_position(self, series: Series) -> Iterator[Series]:
        """Stage positions are images of their own, which tifffile shows along an axis."""
        codes = _POSITION_AXES.get(series.kind, "")
        axis = next((at for at, code in enumerate(series.axes) if code in codes), None)
        if axis is None:
            yield series
            return
        count = series.shape[axis]
        inner = math.prod(series.shape[axis + 1 :]) // math.prod(series.coding.shape)

        def pages(position: int) -> Iterator[Page]:
            return (page for at, page in enumerate(singly(series.pages())) if at // inner % count == position)

        shape = series.shape[:axis] + series.shape[axis + 1 :]
        axes = series.axes[:axis] + series.axes[axis + 1 :]
        images = self.ome.findall("{*}Image") if self.ome is not None and series.kind == "mmstack" else []
        for position in range(min(count, _MAX_PLANES)):
            one = replace(series, shape=shape, axes=axes, pages=partial(pages, position))
            if len(images) == count:
                one = replace(one, ome_image=images[position], title=images[position].get("Name", ""))
            yield from self._by_position(one)

    def _path_of(self, page: Any) -> Path:
        in_set = page.parent.is_mmstack or page.parent.is_ndtiff
        return self.file.path.parent / page.parent.filename if in_set else self.file.path

    def _vendor(self, tiff: Any) -> list[Series]:
        with parsing(self.file.path) as complaints:
            listed = tiff.series
        for record in complaints:
            message = re.sub(r"<[^>]*> ?", "", record.getMessage())
            if "zeroed" in message or (record.levelno >= logging.ERROR and "series" in message):
                raise damaged(self.file.path, message.partition(". ")[0])
        found = []
        for number, series in enumerate(listed):
            if series.transform is not None:
                raise InputError(
                    self.file.path, "its values are stored scaled. Export it as an ordinary TIFF."
                )
            coding = Coding(self.file.path, series.keyframe)
            minor = number > 0 if series.kind in _FIRST_SERIES_KINDS else coding.minor
            key = series.keyframe.offset if series.keyframe.parent is tiff else self.file.first
            pages = partial(self._vendor_pages, series, coding)
            shape = tuple(map(int, series.shape))
            found.append(Series(series.kind, shape, series.axes, coding, pages, key, series.name, minor))
        return found

    def _vendor_pages(self, series: Any, coding: Coding) -> Iterator[Page]:
        if series.is_truncated:
            yield from self._consecutive_pages(
                series.keyframe.index, series.size // series.keyframe.size, True
            )
            return
        for page in series:
            if page is None:
                raise truncated(self.file.path, "some of its planes are missing")
            offsets, sizes = np.array(page.dataoffsets, np.int64), np.array(page.databytecounts, np.int64)
            segments = Segments(offsets, sizes, page.jpegtables or series.keyframe.jpegtables)
            start = check_segments(path := self._path_of(page), page.parent.filehandle.size, coding, segments)
            yield Page(path, coding, start, 0 if start else segments)

    def _scattered(self, places: Iterable[tuple[Path, int]]) -> Iterator[Page]:
        """Pages from any number of files, with one of them open at a time."""
        for path, run in itertools.groupby(places, key=lambda place: place[0]):
            with Directories(path) as file:
                yield from (locate(file, offset, self._codings) for _, offset in run)

    def _ome(self, xml: str) -> list[Series]:
        """Empty if the XML describes other pages than these, as when an editor has copied it unchanged."""
        described_in = self.file.path
        root = _parse(described_in, xml)
        self._own_uuid = root.get("UUID")
        if (pointer := root.find("{*}BinaryOnly")) is not None:
            described_in = _companion(self.file.path, pointer.get("MetadataFile", ""))
            root = _parse(described_in, _read_xml(described_in))
        self._paths = {self.file.path.name: self.file.path}
        names = {uuid.get("FileName", "") for uuid in root.iterfind(".//{*}TiffData/{*}UUID")}
        if len(names) == 1 and described_in == self.file.path:
            # The only file named is this one, whatever it has been renamed to.
            self._paths[names.pop()] = self.file.path
        images = [
            image for image in root.iterfind("{*}Image") if image.find("{*}Pixels/{*}TiffData") is not None
        ]
        found = [self._ome_series(root, image) for image in images]
        if not found or not all(found):
            return []
        self.ome = root
        return [replace(series, companions=(described_in,)) for series in found if series]

    def _ome_series(self, root: Element, image: Element) -> Series | None:
        pixels = image.findall("{*}Pixels")[0]
        order = pixels.get("DimensionOrder", "")[:1:-1]
        sizes = {letter: self._whole(pixels, f"Size{letter}") for letter in "XYZCT"}
        if sorted(order) != ["C", "T", "Z"] or min(sizes.values()) < 1:
            raise damaged(self.file.path, "its OME-XML gives an image no size or no order of axes")
        key, coding = self.file.first, self._first
        try:
            path, offsets = self._run(next(image.iterfind("{*}Pixels/{*}TiffData")))
        except InputError as error:
            log.info("An image lacks its first plane, which matters only if it is picked: %s", error)
            offsets = ()
        if offsets:
            with Directories(path) as file:
                coding = coding_at(file, offsets[0], self._codings)
            key = offsets[0] if path == self.file.path else key
            if coding.extent[1:4] != (1, sizes["Y"], sizes["X"]):
                return None
        sizes["C"] = max(1, sizes["C"] // math.prod(coding.extent[::4]))
        stack = {letter: sizes[letter] for letter in order}
        with damaged_on(self.file.path, ValueError, ArithmeticError):
            folded = _modulo(notes_on(root, image))
        shape, axes = [], ""
        for letter, length in stack.items():
            inner_letter, inner = folded.get(letter, ("", 1))
            inner = inner if inner > 1 and length % inner == 0 else 1
            shape += [length // inner] * (length > inner) + [inner] * (inner > 1)
            axes += letter * (length > inner) + inner_letter * (inner > 1)
        page = tuple(sizes.get(code, length) for code, length in zip(coding.axes, coding.shape, strict=True))
        pages, title = partial(self._ome_pages, pixels, stack), image.get("Name", "")
        return Series("ome", (*shape, *page), axes + coding.axes, coding, pages, key, title, ome_image=image)

    def _whole(self, element: Element, name: str, default: int = 0) -> int:
        with damaged_on(self.file.path, ValueError):
            return int(element.get(name, default))

    def _run(self, data: Element) -> tuple[Path, Sequence[int]]:
        """The file and directories that one TiffData element points to."""
        path, uuid = self.file.path, data.find("{*}UUID")
        if uuid is not None and (self._own_uuid is None or (uuid.text or "").strip() != self._own_uuid):
            name = uuid.get("FileName", "")
            path = self._paths[name] = self._paths.get(name) or _companion(self.file.path, name)
        if path not in self._chains:
            with Directories(path) as file:
                self._chains[path] = file.chain()
        first = max(0, self._whole(data, "IFD"))
        count = self._whole(data, "PlaneCount", self._whole(data, "NumPlanes", "IFD" in data.attrib))
        return path, self._chains[path][first : first + count if count > 0 else None]

    def _ome_pages(self, pixels: Element, stack: dict[str, int]) -> Iterator[Page]:
        planes, runs = math.prod(stack.values()), []
        for data in pixels.iterfind("{*}TiffData"):
            plane, inside = 0, True
            for letter, length in stack.items():
                index = self._whole(data, f"First{letter}")
                plane, inside = plane * length + index, inside and 0 <= index < length
            if inside:
                runs.append((plane, *self._run(data)))
        runs.sort(key=lambda run: run[0])
        stops = [*(run[0] for run in runs[1:]), planes]
        kept = [
            (path, offsets[: stop - start]) for (start, path, offsets), stop in zip(runs, stops, strict=False)
        ]
        if lacking := planes - sum(len(offsets) for _, offsets in kept):
            problem = f"{lacking:,} of the {planes:,} planes in its OME metadata are missing"
            raise InputError(self.file.path, f"{problem}. Copy or export it again.")
        return self._scattered((path, offset) for path, offsets in kept for offset in offsets)


def notes_on(root: Element, image: Element) -> list[Element]:
    wanted = {reference.get("ID") for reference in image.iterfind("{*}AnnotationRef")}
    notes = root.iterfind("{*}StructuredAnnotations/*") if wanted else ()
    return [note for note in notes if note.get("ID") in wanted]


def _modulo(notes: list[Element]) -> dict[str, tuple[str, int]]:
    """The letter and length of each axis that OME folds into Z, C or T: angles, say."""
    folded = {}
    for along in (along for note in notes for along in note.iterfind(".//{*}Modulo/*")):
        length = len(along.findall("{*}Label"))
        if "Start" in along.attrib:
            span = float(along.get("End", 0)) - float(along.attrib["Start"])
            length = round(span / float(along.get("Step", 1))) + 1
        code = TIFF.AXES_CODES.get(along.get("Type", ""), "Q")
        folded[along.tag[-1]] = ("N" if code == "Q" else code, length)
    return folded


def _parse(path: Path, xml: str | bytes) -> Element:
    with damaged_on(path, ElementTree.ParseError, ValueError, LookupError):
        return ElementTree.fromstring(xml)


def _companion(path: Path, name: str) -> Path:
    """The file that `name` means. A copied set may still name the folders that it was acquired in."""
    spelled = PureWindowsPath(name)
    written, beside = path.parent / spelled.as_posix(), path.parent / spelled.name
    for companion in (beside, written) if spelled.anchor else (written, beside):
        if companion.is_file():
            return companion
    raise InputError(path, f"its companion file {name} is missing. Put all its files in one folder.")


def _read_xml(path: Path) -> bytes:
    if path.suffix.lower() not in (".ome", ".xml"):
        with Directories(path) as file:
            return file.description(file.first)
    if path.stat().st_size > MAX_METADATA_BYTES:
        raise InputError(path, "it holds over 256 MiB of metadata. Export it with less.")
    return path.read_bytes()


def _is_next_level(finer: Coding, coarser: Coding) -> bool:
    alike = finer.type_name == coarser.type_name and finer.extent[::4] == coarser.extent[::4]
    sides = list(zip(finer.extent[2:4], coarser.extent[2:4], strict=True))
    shrunk = any(all(abs(long / factor - short) < 1 for long, short in sides) for factor in (2, 3, 4))
    return alike and shrunk
