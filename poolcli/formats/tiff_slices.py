"""A folder of TIFF files, one for each slice of a stack."""

from __future__ import annotations

import contextlib
import html
import itertools
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from poolcli.errors import InputError, OutputError
from poolcli.formats.base import Layout, Sink, Source, Target
from poolcli.formats.fitting import move_axes
from poolcli.formats.raw import RawSink
from poolcli.formats.slices import check_numbering, list_slices, odd_slice
from poolcli.formats.tiff import descriptions
from poolcli.formats.tiff import layout as tiff_layout
from poolcli.formats.tiff.header import imagej_entry
from poolcli.formats.tiff.metadata import describe
from poolcli.formats.tiff.pages import Codings, Directories, Page, locate, open_pages
from poolcli.formats.tiff.series import Contents, Series
from poolcli.formats.tiff.sink import Coded, SegmentFile, Storage, create_verbatim
from poolcli.model.metadata import Fact
from poolcli.model.volume import Region, Volume

_MIN_DIGITS = 4
_STK_PLANES = 33629
_STACKED = re.compile(rb'images=(?!1\n)|"truncated"')
_VALUE_CALIBRATION = re.compile(rb"\nc[f0-4]=.*")


def open_source(path: Path, pick: str | None) -> Source:
    names = list_slices(path, (".tif", ".tiff", ".btf", ".tf8"))
    if not names:
        raise InputError(path, "the folder holds no TIFF slices and is not a Zarr store. Name a file in it.")
    paths = [path / name for name in names]
    codings: Codings = {}
    with Directories(paths[0]) as file:
        contents = Contents(file, codings, len(paths))
        first = _only_series(contents)
        pages = first.checked_pages(file.path)
        # The files of one OME-TIFF say themselves how they fit together.
        if len(linked := {page.path for page in pages}) > 1:
            if strays := set(paths) - linked:
                raise InputError(
                    min(strays), f"it is not part of the OME-TIFF {names[0]}. Name that file instead."
                )
            volume = describe(contents, first, pages[0].coding)
        else:
            axis, warnings = check_numbering(path, names)
            contents.warnings += warnings
            curve = _VALUE_CALIBRATION.findall(file.description(file.first))
            for number, other in enumerate(paths[1:], 1):
                with Directories(other) as further:
                    pages += _slice_pages(further, first, codings, curve, len(paths))
                    if first.ome_image is not None and "Z" not in first.axes:
                        _add_plane(first.ome_image, further, {f"The{(axis or 'z').upper()}": str(number)})
            volume = describe(contents, first, pages[0].coding, len(paths), axis)
    source = open_pages(pages, volume, (path, *first.companions))
    source.warnings = tuple(contents.warnings)
    return source


def is_stack(folder: Path, names: Sequence[str]) -> bool:
    shapes = set()
    for name in names[len(names) // 2 - 1 :][:2]:
        with Directories(folder / name) as file:
            series, *others = Contents(file, {}, len(names)).major
            if len({page.path for page in series.checked_pages(file.path)}) > 1:
                return True
        long_axes = {axis for axis, length in zip(series.axes, series.shape, strict=True) if length > 1}
        if others or long_axes - set("YXSC"):
            return False
        shapes.add(series.shape)
    return len(shapes) == 1


def _slice_pages(
    file: Directories, first: Series, codings: Codings, curve: list[bytes], count: int
) -> list[Page]:
    """The pages of a further slice, which must be like the first."""
    description = file.description(file.first)
    if _VALUE_CALIBRATION.findall(description) != curve:
        raise odd_slice(file.path, "its values are calibrated unlike those of the first slice")
    # A lone page like the first needs no second opinion from tifffile.
    lone = (
        len(file.chain()) == 1
        and not _STACKED.search(description)
        and _STK_PLANES not in file.tags(file.first)
    )
    if lone and first.shape == first.coding.shape:
        page = locate(file, file.first, codings)
        if page.coding.content == first.coding.content:
            return [page]
    series = _only_series(Contents(file, codings, count))
    if (series.shape, series.coding.content) != (first.shape, first.coding.content):
        ours, theirs = (f"{each.shape} {each.coding.type_name}" for each in (series, first))
        problem = (
            "its pages are laid out unlike the first slice's"
            if ours == theirs
            else f"it is {ours}, but the first slice is {theirs}"
        )
        raise odd_slice(file.path, problem)
    return series.checked_pages(file.path)


def _add_plane(image: Element, file: Directories, index: dict[str, str]) -> None:
    """Give the first slice's OME image the position of a further one, which shows how the stack runs."""
    if plane := re.search("<Plane [^>]*", file.description(file.first).decode(errors="replace")):
        position = dict(re.findall(r'(Position\w+)="([^"]*)"', html.unescape(plane[0])))
        SubElement(image.findall("{*}Pixels")[0], "Plane", position | index)


def _only_series(contents: Contents) -> Series:
    if len(contents.major) > 1:
        problem = "it holds several images, so it is not one slice. Name the file itself, with --series."
        raise InputError(contents.file.path, problem)
    return contents.major[0]


@dataclass(frozen=True)
class _Slices:
    """What all the files of a folder share."""

    volume: Volume
    """One slice."""
    axes: str
    storage: Storage
    convention: str
    calibration: dict[str, Any]

    def described(self, number: int) -> tuple[Storage, set[str]]:
        """Each slice records its own place, so any run of them still lies where it did."""
        notes = dict(self.calibration)
        if "spacing" in notes or "zorigin" in notes:
            notes["zorigin"] = notes.get("zorigin", 0.0) - number
        # The first slice alone is read for metadata, and a description can be larger than a slice.
        volume = replace(self.volume, description="") if number else self.volume
        header = tiff_layout.header_of(volume)
        tags, kept = descriptions.describe(volume, self.axes, header, self.convention, notes)
        return replace(self.storage, tags=tags), kept


def plan_output(volume: Volume, target: Target) -> Layout:
    warnings: list[str] = []
    volume, kept = tiff_layout.straightened(volume)
    header = tiff_layout.header_of(volume)
    samples = volume.colour or (header.sample_axis is not None and header.sample_axis == volume.axis("c"))
    page = "yxc" if samples else "yx"
    if target.same_format and samples and volume.axes.endswith("cyx"):
        page = "cyx"
    others = [axis for axis, letter in enumerate(volume.axes) if letter not in page]
    stacked = [axis for axis in others if volume.shape[axis] > 1]
    if len(stacked) > 1:
        lengths = " and ".join(f"{volume.axes[axis]} ({volume.shape[axis]})" for axis in stacked)
        raise OutputError(
            target.path,
            f"a folder of slices has one axis besides y, x and colour, so it cannot hold {lengths}. "
            "Write .tif or .ome.tif.",
        )
    across = stacked[0] if stacked else volume.axis("z")
    letter = "z" if across is None else volume.axes[across]
    moved_from = (across, *(volume.axis(slot) for slot in page))
    volume = move_axes(volume, moved_from, letter + page, fortran=False)

    one = move_axes(volume, tuple(range(1, volume.ndim)), page, fortran=False)
    of_stack = {imagej_entry(key) for key in ("Labels", *["LUTs"] * (letter == "c"))}
    entries = tuple(entry for entry in one.entries if entry.name not in of_stack)
    one = replace(one, channels=() if letter == "c" else one.channels, entries=entries)
    axes = page.upper().replace("C", "S")
    calibration = descriptions.calibration_notes(volume)
    sized = one.placement("x").spacing is not None
    imagej = bool(calibration or sized or header.kind == "imagej") and tiff_layout.fits_imagej(one, axes)
    convention = "imagej" if imagej and ("unit" not in calibration or sized) else "json"
    volume, one = (tiff_layout.with_held_scaling(each, header, convention) for each in (volume, one))
    if not volume.axes_assumed or letter != "z":
        calibration["stackaxis"] = letter
    if convention == "json":
        calibration["axes"] = axes
    storage = tiff_layout.plan_storage(one, axes, moved_from[1:], target, header, warnings)
    access = storage.access
    if access.chunks is not None:
        # At worst every slice is begun before any is finished.
        held = volume.shape[0] * (access.held_bytes + 1024) if storage.segment_count > 1 else 0
        access = replace(access, chunks=(1, *access.chunks), held_bytes=held)
    slices = _Slices(one, axes, storage, convention, calibration)
    kept |= slices.described(0)[1]
    if letter == "c" and volume.shape[0] > 1:
        kept -= {Fact.CHANNEL_NAMES, Fact.CHANNEL_COLOURS, Fact.DISPLAY_RANGE}
    compressed = storage.codec is not None
    return Layout(volume, moved_from, (target.path.name,), access, compressed, tuple(warnings), slices, kept)


def create_sink(layout: Layout, path: Path) -> Sink:
    path.mkdir()
    return _SliceSink(path, layout.volume.shape[0], layout.details)


class _SliceSink(Sink):
    """A file is open only while it is written to, so a folder may have any number."""

    def __init__(self, folder: Path, count: int, slices: _Slices) -> None:
        self._folder = folder
        self._digits = max(_MIN_DIGITS, len(str(count - 1)))
        self._slices = slices
        self._unfinished: dict[int, SegmentFile] = {}
        self._starts: dict[int, int] = {}
        self._creating = threading.Lock()

    def encode(self, region: Region, block: np.ndarray) -> list[tuple[int, Coded]] | None:
        storage = self._slices.storage
        planes = zip(itertools.count(region[0].start), block)
        if not storage.verbatim:
            return [(number, list(storage.encode(region[1:], plane))) for number, plane in planes]
        for number, plane in planes:
            with self._creating:
                if number not in self._starts:
                    self._starts[number] = create_verbatim(
                        self._path(number), self._slices.described(number)[0]
                    )
            with contextlib.closing(
                RawSink(self._path(number), self._slices.volume, offset=self._starts[number])
            ) as sink:
                sink.encode(region[1:], plane)
                sink.finish()
        return None

    def store(self, encoded: list[tuple[int, Coded]]) -> None:
        for number, coded in encoded:
            file = self._unfinished.pop(number, None) or SegmentFile(
                self._path(number), self._slices.described(number)[0]
            )
            file.write(coded)
            if file.missing:
                self._unfinished[number] = file
            else:
                file.write_directories()

    def _path(self, number: int) -> Path:
        return self._folder / f"slice_{number:0{self._digits}d}.tif"
