"""DICOM: a series in a folder, or a multi-frame file. Only pixels and geometry are taken from it."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydicom import uid

from poolcli.errors import InputError
from poolcli.formats.base import ArrayEntry, Source
from poolcli.formats.choice import no_such_array, several_arrays
from poolcli.formats.dicom.headers import Header, Member, is_multi_frame, read_header
from poolcli.formats.dicom.pixels import Decoder, check_pixels
from poolcli.formats.dicom.placing import lay_out, shear
from poolcli.formats.dicom.series import Frame, Series, find_series, frames_of
from poolcli.formats.slices import DecodedStack
from poolcli.formats.streams import codec_of
from poolcli.formats.table import DICOM, SNIFF_BYTES
from poolcli.model.geometry import Geometry
from poolcli.model.metadata import Entry
from poolcli.model.volume import Scaling, Volume
from poolcli.storage.location import stamp

_BYTES_PER_FRAME = 2048
_MOST_NAMED = 10
_SLIGHTEST_SHEAR = 0.005
"""In degrees. ITK reads a NIfTI file with less."""
_ENTRIES = {
    "MRDiffusionSequence": "diffusion gradients",
    "ModalityLUTSequence": "modality LUT",
    "RealWorldValueMappingSequence": "real-world value mapping",
}
_PHOTOMETRIC_ENTRIES = {"MONOCHROME1": "inverted display (MONOCHROME1)", "PALETTE COLOR": "palette"}


def open_source(path: Path, pick: str | None) -> Source:
    found = _series_in(path)
    if not found:
        raise InputError(
            path, "it holds no DICOM images, only reports or the like. Give the folder of a series."
        )
    series = _choose(path, found, pick)
    source = _SeriesSource(series)
    source.files = tuple(dict.fromkeys((path, *(frame.header.member.path for frame in series.frames))))
    source.name = series.name if len(found) > 1 else None
    if series is (volumes := _volumes(found) or [series])[0] and (pick is None or len(volumes) > 1):
        source.warnings += _passed_over([each.name for each in found if each not in volumes])
    if len(series.frames) == 1 and not path.is_dir():
        source.warnings += (f"{path} is a single slice. For its whole series, give its folder.",)
    if "ModalityLUTSequence" in series.frames[0].fields:
        source.warnings += (
            f"{path} is calibrated by a table, which is not applied: its stored values are pooled.",
        )
    return source


def list_arrays(path: Path) -> list[ArrayEntry]:
    return [series.entry for series in _volumes(_series_in(path))]


def is_stack(folder: Path, names: Sequence[str]) -> bool:
    """Whether two of the files are slices. The search starts in the middle, where that is likeliest."""
    middle, slices = len(names) // 2, []
    for number in (*range(middle, len(names)), *range(middle)):
        file = Member(folder, folder / names[number], number + 1)
        if _is_dicom(file) and not is_multi_frame(file) and (header := read_header(file)):
            slices += [frame for frame in frames_of(header) if frame.is_slice]
            if len(slices) > 1 and Series([slices[-1], slices[0]]).is_volume:
                return True
    return False


def _volumes(found: Sequence[Series]) -> list[Series]:
    return [each for each in found if not each.is_minor] or [each for each in found if each.is_volume]


def _passed_over(names: Sequence[str]) -> tuple[str, ...]:
    """Told with the first volume only, so that a batch tells it once."""
    if not names:
        return ()
    listed = ", ".join(names[:_MOST_NAMED]) + " and more" * (len(names) > _MOST_NAMED)
    return (
        f"The input also holds series {listed}, passed over as localisers, screenshots or single images. "
        "If one is a volume, pick it with --series.",
    )


def _choose(path: Path, found: Sequence[Series], pick: str | None) -> Series:
    volumes = _volumes(found) or [each for each in found if each.frames[0].is_placed] or found[:1]
    if pick is None:
        if len(volumes) > 1:
            raise several_arrays(path, [series.entry for series in volumes], "--series")
        return volumes[0]
    for series in found:
        if series.name == pick:
            return series
    raise no_such_array(path, pick, [series.entry for series in volumes], "--series")


def _series_in(path: Path) -> list[Series]:
    if not path.is_dir():
        return _scan(path, (path,), stamp([path]))
    with os.scandir(path) as entries:
        names = sorted(each.name for each in entries if not (each.name.startswith(".") or each.is_dir()))
    files = tuple(path / name for name in names if name.upper() != "DICOMDIR")
    return _scan(path, files, stamp(files))


@functools.lru_cache(maxsize=1)
def _scan(given: Path, files: tuple[Path, ...], state: int) -> list[Series]:
    """An input is listed, then opened for each of its series. While `state` holds, it is parsed only once."""
    members = [Member(given, file, number) for number, file in enumerate(files, 1)]
    return find_series(_headers(members))


def _headers(members: Sequence[Member]) -> Iterator[Header]:
    """A file that is named like the DICOM files and is none may be a slice whose copying failed."""
    is_dicom = {each: _is_dicom(each) for each in members}
    patterns = {_pattern(each) for each in members if is_dicom[each]}
    for each in members:
        if is_dicom[each]:
            if header := read_header(each):
                yield header
        elif each.path == each.given and codec_of(each.path):
            raise InputError(each.path, "it is a compressed archive of a DICOM file. Unpack it first.")
        elif each.path.suffix.lower() in DICOM.suffixes or _pattern(each) in patterns or _is_lost(each):
            if not each.path.exists():
                raise InputError(
                    each.given, f"{each} links to a file that is not there. Fetch or restore it."
                )
            raise each.damaged("it does not start as a DICOM file does")


def _pattern(file: Member) -> str:
    """Its name without its numbers, which may be hexadecimal."""
    return re.sub("[0-9a-fA-F]+", "0", file.path.name)


def _is_lost(file: Member) -> bool:
    """Whether it has a slice's kind of name, and no content."""
    return DICOM.claims(file.path.name) and not (file.path.exists() and file.path.stat().st_size)


def _is_dicom(file: Member) -> bool:
    if not file.path.is_file():
        return False
    with file.opened("it cannot be read") as stream:
        return DICOM.marks(stream.read(SNIFF_BYTES))


class _SeriesSource(DecodedStack):
    def __init__(self, series: Series) -> None:
        times, affine = lay_out(series)
        self._frames = [frame for frames in times for frame in frames]
        files = {frame.header: frame.coding for frame in self._frames}
        for header, coding in files.items():
            check_pixels(header, coding)
        for frame in self._frames:
            if not frame.scaling.slope or math.isnan(sum(frame.scaling)):
                raise frame.header.member.damaged("its rescale slope or intercept is no use")
        self._decoder, self._rescales = Decoder(), series.scaling is None
        super().__init__(_describe(series, (len(times), len(times[0])), affine))
        if (degrees := shear(affine)) > _SLIGHTEST_SHEAR:
            self.warnings += (
                f"Series {series.name} is sheared by {degrees:.3g} degrees, as by a tilted gantry. ITK and its "
                "viewers read that from .nrrd, but not from NIfTI. For a square grid, convert it with dcm2niix.",
            )
        # pydicom inflates a file whole, and it is held twice while its pixels are cut out.
        inflated = [
            3 * header.length
            for header, coding in files.items()
            if header.syntax == uid.DeflatedExplicitVRLittleEndian and coding.frame_count > 1
        ]
        held_bytes = _BYTES_PER_FRAME * len(self._frames) + max(inflated, default=0)
        self.access = replace(self.access, held_bytes=held_bytes)

    def decode(self, number: int) -> np.ndarray:
        frame = self._frames[number]
        values = self._decoder.frame(frame.header, frame.coding, frame.number)
        if self._rescales:
            values = values * np.float64(frame.scaling.slope)
            values += frame.scaling.intercept
        return values


def _describe(series: Series, stack: tuple[int, int], affine: np.ndarray) -> Volume:
    first: Frame = series.frames[0]
    is_timed, is_colour = stack[0] > 1, len(first.coding.shape) == 3
    axes = "t" * is_timed + "zyx" + "c" * is_colour
    geometry = Geometry.from_affine(affine, [axes.index(letter) for letter in "xyz"], len(axes), "mm")
    names = [
        "DICOM header",
        *(name for keyword, name in _ENTRIES.items() if keyword in first.fields),
        *filter(None, [_PHOTOMETRIC_ENTRIES.get(first.coding.photometric)]),
    ]
    return replace(
        Volume.plain((*stack[not is_timed :], *first.coding.shape), series.dtype),
        geometry=replace(geometry, frame="LPS"),
        axes=axes,
        scaling=None if series.scaling == Scaling(1, 0) else series.scaling,
        colour=is_colour,
        labels=first.coding.photometric == "PALETTE COLOR",
        entries=tuple(map(Entry, names)),
    )
