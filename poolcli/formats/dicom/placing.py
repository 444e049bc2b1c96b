"""Puts the frames of a series on a grid, or says why they lie on none."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np
from pydicom import uid

from poolcli.errors import InputError
from poolcli.formats.dicom.series import SAME_POSITION, Frame, Series, by_position, normal
from poolcli.model.geometry import FRAME_SIGNS

_RIGHT_ANGLE = 2e-3
# A slice may lie a share of the step off the grid, or a larger share if rounding explains it.
_JITTER, _MAX_ROUNDED_JITTER = 0.01, 0.1
_ROUNDING, _COARSE_ROUNDING = 0.015, 0.1
_NEGLIGIBLE_PIXELS = 0.1
_TIME_KEYS = (
    *("TemporalPositionIndex", "TemporalPositionIdentifier", "AcquisitionNumber"),
    *("DimensionIndexValues", "TriggerTime", "InstanceNumber"),
)


class _Unplaced(Exception):
    """The cause, as it follows the series' name."""


def lay_out(series: Series) -> tuple[list[list[Frame]], np.ndarray]:
    """The frames of each time point in order of position, and the matrix from x, y and z to RAS."""
    first = series.frames[0]
    try:
        _check_kind(series)
        groups = by_position(series.frames)
        slices = [frames[0] for frames in groups]
        affine = np.eye(4)
        affine[:3, :3] = _squared(np.column_stack([_in_plane(first), _step(slices)]), slices)
        affine[:3, 3] = slices[0].position
        return _by_time(groups), np.diag([*FRAME_SIGNS["LPS"], 1]) @ affine + 0.0
    except _Unplaced as error:
        raise InputError(first.header.member.given, f"series {series.name} {error}") from None


def shear(affine: np.ndarray) -> float:
    """By how many degrees two of the grid's axes at most miss a right angle."""
    directions = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    return float(np.degrees(np.arcsin(np.abs(np.triu(directions.T @ directions, 1)).max())))


def _check_kind(series: Series) -> None:
    frames = series.frames
    if series.is_screenshot:
        raise _Unplaced("is a screenshot, and no volume. Give another series.")
    for frame in frames:
        if frame.is_mosaic:
            raise _Unplaced("is a mosaic, with many slices in each image. Convert it with dcm2niix.")
        if uid.SegmentationStorage in frame.fields.get("SOPClassUID", ()):
            raise _Unplaced(
                "is a segmentation object. Convert it with dcmqi's segimage2itkimage or dcm2niix."
            )
        if "YES" in frame.fields.get("BurnedInAnnotation", ()):
            raise _Unplaced(
                "has burned-in text, which can identify the patient. If you accept that, convert it with dcm2niix."
            )
        if not frame.is_placed:
            raise _Unplaced(f"gives no position or orientation for {frame}. Convert it with dcm2niix.")
        is_stray = frame.series_uid != frames[0].series_uid
        if difference := "series UID" if is_stray else frames[0].difference(frame):
            raise _Unplaced(
                f"is not one stack: {frame} differs in {difference} from {frames[0]}. "
                "Move it out of the folder, or convert the series with dcm2niix."
            )


def _in_plane(frame: Frame) -> np.ndarray:
    """The steps along a row and down a column."""
    directions, spacing = np.reshape(frame.orientation or (), (2, 3)), frame.numbers("PixelSpacing", 2)
    if not spacing or min(spacing) <= 0:
        raise _Unplaced("gives no pixel spacing. Convert it with dcm2niix.")
    if np.abs(directions @ directions.T - np.eye(2)).max() > _RIGHT_ANGLE:
        raise _Unplaced(
            "has an orientation that is not two directions at right angles. Convert it with dcm2niix."
        )
    # PixelSpacing gives the distance between rows first.
    return directions.T / np.linalg.norm(directions, axis=1) * spacing[::-1]


def _step(frames: Sequence[Frame]) -> np.ndarray:
    """From one slice to the next. With a tilted gantry it is not along the normal."""
    direction = normal(frames[0]) / np.linalg.norm(normal(frames[0]))
    if len(frames) == 1:
        stated = (frames[0].numbers(keyword, 1) for keyword in ("SpacingBetweenSlices", "SliceThickness"))
        return direction * next((abs(each[0]) for each in stated if each and each[0]), 1)
    positions = np.array([frame.position for frame in frames])
    gaps = np.diff(positions @ direction)
    if gaps.min() < SAME_POSITION:
        raise _Unplaced("has images side by side in one plane. Convert it with dcm2niix.")
    step = (positions[-1] - positions[0]) / len(gaps)
    tolerance = _tolerance(positions, step)
    strays = positions - positions[0] - np.outer(range(len(frames)), step)
    if np.abs(strays).max() <= tolerance:
        return step
    if np.abs(strays @ direction).max() <= tolerance:
        raise _Unplaced("has slices that are shifted sideways against each other. Convert it with dcm2niix.")
    multiples = np.rint(gaps / gaps.min())
    usual, widest = gaps.sum() / multiples.sum(), int(gaps.argmax())
    between = f"between {frames[widest]} and {frames[widest + 1]}"
    # A run of wide gaps is a change of thickness.
    is_run = any(min(pair) > 1 for pair in itertools.pairwise(multiples))
    if multiples.max() > 1 and not is_run and np.abs(gaps - multiples * usual).max() <= 2 * tolerance:
        missing = int(multiples.sum()) - len(gaps)
        raise _Unplaced(
            f"is missing {'a slice' if missing == 1 else f'{missing} slices'}: there are {gaps[widest]:.4g} mm "
            f"{between}, not {usual:.4g}. Copy the whole series again, or convert it with dcm2niix."
        )
    raise _Unplaced(
        f"has uneven slice spacing, from {gaps.min():.4g} mm to {gaps.max():.4g} mm {between}. "
        "Convert it with dcm2niix, which can resample it."
    )


def _tolerance(positions: np.ndarray, step: np.ndarray) -> float:
    """How far a coordinate may be off. Most scanners give two decimals or more, but older ones count in tenths."""
    steps, length = np.diff(positions, axis=0), float(np.linalg.norm(step))
    rounding = _COARSE_ROUNDING if np.allclose(steps, steps.round(1), rtol=0, atol=1e-3) else _ROUNDING
    return max(_JITTER * length, min(rounding, _MAX_ROUNDED_JITTER * length))


def _squared(steps: np.ndarray, slices: Sequence[Frame]) -> np.ndarray:
    """Without the slight shear that rounded headers cause, for which ITK would refuse a NIfTI output."""
    square = steps.copy()
    for earlier, later in itertools.combinations(square.T, 2):
        later -= earlier * (earlier @ later) / (earlier @ earlier)
    rows, columns = slices[0].coding.shape[:2]
    furthest = (np.abs(square - steps) @ (columns - 1, rows - 1, len(slices) - 1)).max()
    allowed = _NEGLIGIBLE_PIXELS * np.linalg.norm(steps, axis=0).min()
    return square if furthest <= allowed else steps


def _by_time(groups: list[list[Frame]]) -> list[list[Frame]]:
    """Frames at one position are time points, if some element counts them alike at every position."""
    usual = Counter(map(len, groups)).most_common(1)[0][0]
    if odd := next((frames for frames in groups if len(frames) != usual), None):
        cause = "missing" if len(odd) < usual else "repeated"
        raise _Unplaced(
            f"has a {cause} slice: the position of {odd[0]} has {len(odd)}, and others have {usual}. "
            "Copy the series again, or convert it with dcm2niix."
        )
    if usual == 1:
        return [[frames[0] for frames in groups]]
    for keyword in _TIME_KEYS:
        ordered = [sorted(frames, key=lambda frame: _time(frame, keyword)) for frames in groups]
        times = [[_time(frame, keyword) for frame in frames] for frames in ordered]
        if len({len(time) for row in times for time in row}) == 1 and len(set(times[0])) == usual:
            since_first = np.subtract(times, np.array(times)[:, :1])
            if np.allclose(since_first, since_first[0], rtol=0, atol=1e-3):
                return [list(frames) for frames in zip(*ordered, strict=True)]
    raise _Unplaced(f"has {usual} images at each position, in no clear order. Convert it with dcm2niix.")


def _time(frame: Frame, keyword: str) -> tuple[float, ...]:
    values = frame.fields.get(keyword, ())
    return (*values, frame.number) if keyword == "InstanceNumber" else values
