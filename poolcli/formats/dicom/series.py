"""Sorts the frames of some files into series, and tells volumes from the localisers and screenshots beside them."""

from __future__ import annotations

import filecmp
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pydicom import uid

from poolcli.formats.base import ArrayEntry
from poolcli.formats.dicom.headers import Fields, Header
from poolcli.formats.dicom.pixels import Coding
from poolcli.model.geometry import Vector
from poolcli.model.volume import Scaling

SAME_POSITION = 0.002
"""In millimetres."""
_SAME_DIRECTION = 5e-4
_NEARLY_PARALLEL = math.cos(math.radians(30))
_MAX_LOCALISER_SLICES = 20
_NO_SLICES = {"LOCALIZER", "SCREEN SAVE", "PROJECTION IMAGE"}
_MOSAICS = {"MOSAIC", "VFRAME"}
_CONTRASTS = ("EchoTime", "EffectiveEchoTime", "ImageType", "FrameType", "ComplexImageComponent", "StackID")


class Frame(NamedTuple):
    header: Header
    coding: Coding
    number: int
    """Counted within its file."""
    fields: Fields

    def numbers(self, keyword: str, count: int) -> Vector | None:
        values = self.fields.get(keyword, ())
        return values if len(values) == count and not math.isnan(sum(values)) else None

    @property
    def position(self) -> Vector | None:
        return self.numbers("ImagePositionPatient", 3)

    @property
    def orientation(self) -> Vector | None:
        """The directions of a row and of a column."""
        return self.numbers("ImageOrientationPatient", 6)

    @property
    def series_uid(self) -> tuple[str, ...]:
        return self.fields.get("SeriesInstanceUID", ())

    @property
    def is_placed(self) -> bool:
        return bool(self.position and self.orientation)

    @property
    def is_slice(self) -> bool:
        return self.is_mosaic or (self.is_placed and _NO_SLICES.isdisjoint(self.fields.get("ImageType", ())))

    @property
    def is_mosaic(self) -> bool:
        return not _MOSAICS.isdisjoint(self.fields.get("ImageType", ()))

    @property
    def scaling(self) -> Scaling:
        slope = self.fields.get("RescaleSlope") or self.fields.get("DoseGridScaling", (1.0,))
        return Scaling(slope[0], self.fields.get("RescaleIntercept", (0.0,))[0])

    def __str__(self) -> str:
        if self.coding.frame_count > 1:
            return f"frame {self.number + 1}"
        instance = self.numbers("InstanceNumber", 1)
        return f"image {instance[0]:.0f}" if instance else str(self.header.member)

    def difference(self, other: Frame) -> str | None:
        """What keeps two frames from being slices of one volume, if anything."""
        if self.coding.shape != other.coding.shape:
            return "size"
        if self.is_placed != other.is_placed:
            return "position"
        for keyword, name in (("PixelSpacing", "pixel spacing"), ("ImageOrientationPatient", "orientation")):
            ours, theirs = self.fields.get(keyword, ()), other.fields.get(keyword, ())
            if ours != theirs and (
                len(ours) != len(theirs) or math.dist(ours, theirs) > _SAME_DIRECTION * math.hypot(*ours)
            ):
                return name
        return None


@dataclass(eq=False)
class Series:
    frames: list[Frame]
    is_localiser: bool = False
    name: str = ""

    @property
    def is_screenshot(self) -> bool:
        """Some scanners give their dose reports a position, which is then the same for all."""
        fields = self.frames[0].fields
        is_captured = uid.SecondaryCaptureImageStorage in fields.get("SOPClassUID", ())
        is_flat = len({frame.position for frame in self.frames}) == 1
        return "SCREEN SAVE" in fields.get("ImageType", ()) or (is_captured and is_flat)

    @property
    def is_volume(self) -> bool:
        return self.frames[0].is_slice and not self.is_screenshot

    @property
    def is_minor(self) -> bool:
        """It is read only if it is picked, or there is nothing else."""
        is_lone = len(self.frames) == 1 and not self.frames[0].is_mosaic
        return self.is_localiser or is_lone or not self.is_volume

    @property
    def dtype(self) -> np.dtype:
        """Stored values, if all slices are scaled alike; otherwise a type for the scaled ones."""
        stored = np.result_type(*{frame.coding.dtype for frame in self.frames})
        return stored if self.scaling else np.promote_types(stored, "float32")

    @property
    def scaling(self) -> Scaling | None:
        first, *others = {frame.scaling for frame in self.frames}
        return None if others else first

    @property
    def entry(self) -> ArrayEntry:
        positions = len(by_position(self.frames))
        repeats, left_over = divmod(len(self.frames), positions)
        stack = (repeats, positions) if repeats > 1 and not left_over else (len(self.frames),)
        return ArrayEntry(self.name, (*stack, *self.frames[0].coding.shape), self.dtype.name)


def find_series(headers: Iterable[Header]) -> list[Series]:
    """In order of their numbers, which are their names. Volumes that share one are `4-1`, `4-2` and so on."""
    frames = [frame for header in _without_copies(headers) for frame in frames_of(header)]
    found = [series for group in _grouped(frames, lambda frame: frame.series_uid) for series in _split(group)]
    found.sort(key=lambda series: (_series_number(series), min(map(_rank, series.frames))))
    return [series for namesakes in _grouped(found, _series_number) for series in _named(namesakes)]


def _named(namesakes: list[Series]) -> list[Series]:
    """Those of one number. Minor ones come last, and do not change the names of the others."""
    major = [series for series in namesakes if not series.is_minor]
    minor = []
    for series in (each for each in namesakes if each.is_minor):
        is_slice = len(series.frames) == 1 and series.is_volume
        owners = [each for each in major if is_slice and _is_stray(series.frames[0], each.frames[0])]
        for owner in owners:
            owner.frames += series.frames  # To be refused, as in `_split`.
        if not owners:
            minor.append(series)
    for count, series in enumerate(named := major + minor, 1):
        is_only = count == 1 and len(major or minor) == 1
        series.name = f"{_series_number(series)}" + f"-{count}" * (not is_only)
    return named


def _is_stray(lone: Frame, other: Frame) -> bool:
    """Whether nothing but its UID keeps an image out of a series."""
    return lone.series_uid != other.series_uid and _are_alike(lone, other)


def by_position(frames: Sequence[Frame]) -> list[list[Frame]]:
    """The frames at each position, in order along the normal of their plane."""
    if not all(frame.is_placed for frame in frames):
        return [[frame] for frame in frames]
    direction = normal(frames[0]).tolist()
    groups: list[list[Frame]] = []
    for frame in sorted(frames, key=lambda frame: float(np.dot(frame.position or (), direction))):
        if groups and math.dist(groups[-1][0].position or (), frame.position or ()) < SAME_POSITION:
            groups[-1].append(frame)
        else:
            groups.append([frame])
    return groups


def normal(frame: Frame) -> np.ndarray:
    return np.cross(*np.reshape(frame.orientation or (), (2, 3)))


def _without_copies(headers: Iterable[Header]) -> Iterator[Header]:
    """Exports and downloads repeat files. A repeated UID alone proves nothing, since anonymisers make those."""
    seen: dict[Hashable, Header] = {}
    for header in headers:
        key = tuple(map(header.fields.get, ("SOPInstanceUID", "InstanceNumber", "ImagePositionPatient")))
        first = seen.setdefault(key, header)
        if first is header or not filecmp.cmp(first.member.path, header.member.path, shallow=False):
            yield header


def frames_of(header: Header) -> Iterator[Frame]:
    coding = Coding.of(header)
    first = Frame(header, coding, 0, header.fields)
    if header.frames:
        if len(header.frames) != coding.frame_count:
            raise header.member.damaged(
                f"it describes {len(header.frames)} of its {coding.frame_count} frames"
            )
        yield from (Frame(header, coding, at, header.fields | own) for at, own in enumerate(header.frames))
    elif coding.frame_count == 1:
        yield first
    elif first.is_placed and (offsets := first.numbers("GridFrameOffsetVector", coding.frame_count)):
        for at, position in enumerate(
            first.position + np.outer(np.subtract(offsets, offsets[0]), normal(first))
        ):
            yield Frame(
                header, coding, at, header.fields | {"ImagePositionPatient": tuple(position.tolist())}
            )
    else:  # Only the first frame has a position, if any has.
        fields = header.fields | {"ImagePositionPatient": ()}
        held = max(len(header.fragments), header.length // max(coding.frame_bytes, 1), 1)
        yield from (Frame(header, coding, at, fields) for at in range(min(coding.frame_count, held)))


def _split(frames: list[Frame]) -> Iterator[Series]:
    """The volumes within one DICOM series: it may hold several planes, echoes, or magnitude and phase."""
    planes: list[list[Frame]] = []
    for frame in frames:
        plane = next((each for each in reversed(planes) if _are_alike(each[0], frame)), None)
        if plane is None:
            planes.append(plane := [])
        plane.append(frame)
    largest, *others = sorted(planes, key=len, reverse=True)
    planes = [largest]
    for plane in others:
        if len(plane) == 1 < len(largest) and _may_belong(plane[0], largest[0]):
            largest += plane  # To be refused, since leaving it out could shorten the volume unseen.
        else:
            planes.append(plane)
    is_crossed = _are_crossed(planes)
    for plane in planes:
        contrasts = _grouped(plane, lambda frame: tuple(map(frame.fields.get, _CONTRASTS)))
        is_several = min(map(len, contrasts)) > 1 and len(by_position(plane)) < len(plane)
        for group in contrasts if is_several else [plane]:
            yield Series(group, is_localiser=is_crossed and len(plane) <= _MAX_LOCALISER_SLICES)


def _are_alike(first: Frame, second: Frame) -> bool:
    return first.is_slice == second.is_slice and not first.difference(second)


def _are_crossed(planes: Sequence[Sequence[Frame]]) -> bool:
    """Whether they face three ways, as MR localisers do, which seldom say what they are."""
    ways = {int(np.abs(normal(plane[0])).argmax()) for plane in planes if plane[0].is_placed}
    return len(ways) == 3


def _may_belong(lone: Frame, other: Frame) -> bool:
    """Whether an odd image could be a slice, rather than the reference image that reformats often begin with."""
    if not (lone.is_placed and other.is_placed):
        return all(lone.fields.get(key) == other.fields.get(key) for key in ("ImageType", "SOPClassUID"))
    return lone.is_slice and bool(abs(normal(lone) @ normal(other)) > _NEARLY_PARALLEL)


def _series_number(series: Series) -> int:
    return int((series.frames[0].numbers("SeriesNumber", 1) or (0,))[0])


def _rank(frame: Frame) -> tuple[Any, ...]:
    """Orders volumes of one number by what they hold, so that their names do not depend on those of files."""
    echo = frame.numbers("EchoTime", 1) or frame.numbers("EffectiveEchoTime", 1) or ()
    return (
        echo,
        frame.numbers("InstanceNumber", 1) or (),
        frame.number,
        frame.series_uid,
    )


def _grouped(items: Iterable[Any], key: Callable[[Any], Hashable]) -> list[list[Any]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
