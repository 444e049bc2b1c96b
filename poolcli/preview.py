"""Draws the middle slices of a run's input and output side by side."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from poolcli.errors import reading, writing
from poolcli.formats import registry
from poolcli.formats.base import Layout, Source
from poolcli.formats.fitting import move_axes
from poolcli.formats.sampling import read_samples
from poolcli.model.volume import Volume, whole
from poolcli.plan.plan import Plan
from poolcli.storage.transaction import Transaction

_PANEL = 420  # Pixels along the longest side of any slice.
_STRIP = 48  # The height of a volume that has only one axis to draw.
_MARGIN, _LINE = 16, 20
_PAPER, _INK, _NAN = (48, 48, 48), (230, 230, 230), (150, 30, 60)
_GOLDEN_RATIO = 0.618034
_CLIPPED_PERCENT = 0.05  # So that a few hot voxels do not turn the rest black.


class _View(NamedTuple):
    """A slice, by the input's shown axes. `down` is None for a line, and `through` for a flat image."""

    across: int
    down: int | None
    through: int | None


class _Side(NamedTuple):
    """The input or the output, with its axes in the input's order."""

    title: str
    volume: Volume
    steps: Sequence[float]
    middle: Sequence[int]


def write_preview(plan: Plan, path: Path) -> None:
    last, output = plan.levels[-1], plan.outputs[-1]
    volume, pooled = plan.levels[0].input, last.output
    if last.output_axes:
        places = tuple(map(last.output_axes.index, range(pooled.ndim)))
        pooled = move_axes(pooled, places, "".join(pooled.axes[axis] for axis in places), fortran=False)
    views, steps, memory = _views(volume), _steps(volume), plan.options.memory
    made = plan.options.method.name if plan.options.method else "output"
    made += f", level {len(plan.levels) - 1}" * (plan.options.command == "pyramid")
    spans = plan.levels[0].region or whole(volume.storage_shape)
    middle = [(span.start + span.stop) // 2 for _, span in sorted(zip(volume.order, spans, strict=True))]
    given = _Side(f"input: {plan.inputs[0].path.name}", volume, steps, middle)
    sides = (given, _resampled(given, f"{made}: {output.path.name}", pooled))
    drawn = {axis for view in views for axis in (view.across, view.down) if axis is not None}
    longest = max(side.volume.shape[axis] * side.steps[axis] for side in sides for axis in drawn)
    with reading(plan.inputs[0].path), plan.inputs[0].open() as source:
        before = _slices(source, source.volume.order, sides[0], views, longest, memory)
    with reading(output.path), _reopen(plan) as source:
        stored_axes = last.input_axes(_stored_axes(output.layout, source.volume))
        after = _slices(source, stored_axes, sides[1], views, longest, memory)
    votes = plan.options.method and plan.options.method.votes
    are_labels = not volume.colour and last.output.dtype.kind in "iu" and bool(last.output.labels or votes)
    picture = _compose(sides, views, (before, after), are_labels)
    with writing(path), Transaction(path, [path.name]) as transaction:
        picture.save(transaction.pending, "PNG")
        transaction.commit(replace=plan.options.force)


def _resampled(given: _Side, title: str, pooled: Volume) -> _Side:
    """The output, cut where the input is."""
    steps, middle = [], []
    for axis, length in enumerate(pooled.shape[: given.volume.ndim]):
        old, new = (each.geometry.placements[axis].index_map for each in (given.volume, pooled))
        steps.append(abs(given.steps[axis] * new.step / old.step))
        nearest = round((old.step * given.middle[axis] + old.shift - new.shift) / new.step)
        middle.append(min(max(nearest, 0), length - 1))
    added = pooled.ndim - given.volume.ndim
    return _Side(title, pooled, steps + [1] * added, middle + [0] * added)


def _reopen(plan: Plan) -> Source:
    output = plan.outputs[-1]
    if output.is_shared:
        return output.format.pyramid.open_level(output.layout, output.path)
    return registry.open_input(output.path)[1]


def _stored_axes(layout: Layout, reopened: Volume) -> list[int | None]:
    """For each storage axis of the output, the input's. Readers differ in the axes of length 1 they show."""
    long_axes = (layout.moved_from[axis] for axis in layout.volume.order if layout.volume.shape[axis] > 1)
    return [next(long_axes) if length > 1 else None for length in reopened.storage_shape]


def _views(volume: Volume) -> list[_View]:
    axes = [axis for axis in volume.xyz if axis is not None and volume.shape[axis] > 1]
    if not axes:
        axes = sorted(range(volume.ndim), key=lambda axis: -volume.shape[axis])[:2]
    if all(volume.geometry.placements[axis].direction for axis in axes):
        axes.sort(key=lambda axis: _heading(volume, axis)[0])  # A head stands upright however it is stored.
    if len(axes) < 3:
        return [_View(axes[0], axes[1] if axes[1:] else None, None)]
    x, y, z = axes
    return [_View(x, y, z), _View(x, z, y), _View(y, z, x)]


def _heading(volume: Volume, axis: int) -> tuple[int, float]:
    """The world axis that an array axis mostly follows, and its step along it; 0 with no orientation."""
    direction = volume.geometry.placements[axis].direction or (0.0,)
    return max(enumerate(direction), key=lambda pair: abs(pair[1]))


def _steps(volume: Volume) -> list[float]:
    """Each axis' voxel length, relative to the longest known one. An unknown one counts as the shortest."""
    sizes = {axis: volume.geometry.placements[axis].spacing for axis in volume.spatial_axes}
    known = {axis: size for axis, size in sizes.items() if size and math.isfinite(size)}
    shortest, longest = min(known.values(), default=1), max(known.values(), default=1)
    return [known.get(axis, shortest) / longest for axis in range(volume.ndim)]


def _slices(
    source: Source,
    stored_axes: Sequence[int | None],
    side: _Side,
    views: Sequence[_View],
    longest: float,
    memory: int,
) -> list[np.ndarray]:
    """For each view, the scaled value at each pixel."""
    volume = side.volume
    lattices, pixels = [], []
    for view in views:
        wanted = {axis: np.array([index]) for axis, index in enumerate(side.middle)}
        if volume.colour and (channel := volume.axis("c")) is not None:
            wanted[channel] = np.arange(min(volume.shape[channel], 3))
        spread = {}
        for axis, forwards in ((view.across, 1), (view.down, -1)):
            if axis is not None:
                length = volume.shape[axis]
                count = max(round(_PANEL * length * side.steps[axis] / longest), 1)
                under = ((np.arange(count) + 0.5) * length / count).astype(np.int64)
                flipped = _heading(volume, axis)[1] * forwards < 0
                wanted[axis], spread[axis] = np.unique(under[::-1] if flipped else under, return_inverse=True)
        lattices.append([np.array([0]) if axis is None else wanted[axis] for axis in stored_axes])
        pixels.append(spread)
    samples = read_samples(source, lattices, memory)
    return [
        _as_picture(_values(each, source.volume), stored_axes, view, spread)
        for each, view, spread in zip(samples, views, pixels, strict=True)
    ]


def _values(samples: np.ndarray, volume: Volume) -> np.ndarray:
    with np.errstate(all="ignore"):
        values = samples.astype(np.promote_types(samples.dtype, "float64"))
        if volume.scaling:
            values = values * volume.scaling.slope + volume.scaling.intercept
        return np.abs(values) if values.dtype.kind == "c" else values


def _as_picture(
    values: np.ndarray, stored_axes: Sequence[int | None], view: _View, spread: dict[int, np.ndarray]
) -> np.ndarray:
    # A drawn axis of length 1 may be absent from the file, so two spare ones stand by.
    places = [
        stored_axes.index(axis) if axis in spread and axis in stored_axes else spare
        for axis, spare in ((view.down, -2), (view.across, -1))
    ]
    values = np.moveaxis(values[..., None, None], places, (0, 1))
    with np.errstate(all="ignore"):
        plane = values.reshape(*values.shape[:2], -1).mean(axis=2)  # Of red, green and blue, if any.
    rows = np.zeros(_STRIP, np.int64) if view.down is None else spread[view.down]
    return plane[np.ix_(rows, spread[view.across])]


def _grey_range(slices: Sequence[np.ndarray]) -> tuple[float, float]:
    finite = np.concatenate([each[np.isfinite(each)] for each in slices])
    if not finite.size:
        return 0.0, 1.0
    low, high = np.percentile(finite, (_CLIPPED_PERCENT, 100 - _CLIPPED_PERCENT), method="nearest")
    return (float(low), float(high)) if low < high else (float(finite.min()), float(finite.max()))


def _label_panel(values: np.ndarray, labels: np.ndarray) -> Image.Image:
    """Each label has a hue, far from those of the labels next to it in number. 0 is black."""
    hues = (labels.searchsorted(values) * _GOLDEN_RATIO % 1 * 255).astype(np.uint8)
    bands = [hues, np.full_like(hues, 160), np.where(values == 0, 0, 240).astype(np.uint8)]
    return Image.merge("HSV", [Image.fromarray(band) for band in bands]).convert("RGB")


def _panel(values: np.ndarray, low: float, high: float) -> Image.Image:
    with np.errstate(all="ignore"):
        # Halved, so that the range of float64 cannot overflow.
        shares = (values / 2 - low / 2) / ((high / 2 - low / 2) or 1)
    greys = np.rint(np.nan_to_num(shares).clip(0, 1) * 255).astype(np.uint8)
    pixels = np.stack([greys] * 3, axis=-1)
    pixels[np.isnan(values)] = _NAN
    return Image.fromarray(pixels)


def _caption(side: _Side, view: _View) -> str:
    volume = side.volume
    shown = [axis for axis in (view.across, view.down) if axis is not None]
    mixed = volume.axis("c") if volume.colour else None
    at = [
        f"{letter} = {side.middle[axis]}"
        for axis, (letter, length) in enumerate(zip(volume.axes, volume.shape, strict=True))
        if axis not in (*shown, mixed) and (length > 1 or axis == view.through)
    ]
    plane = " by ".join(volume.axes[axis] for axis in shown)
    return f"{plane} at {', '.join(at)}" if at else plane


def _summary(volume: Volume) -> str:
    sizes = [volume.geometry.placements[axis].spacing for axis in volume.spatial_axes]
    shape = f"{' x '.join(map(str, volume.shape))} ({volume.axes})"
    if not any(sizes):
        return shape
    voxel = " x ".join(f"{size:.3g}" if size else "?" for size in sizes)
    return f"{shape}, voxel {voxel} {volume.geometry.unit or ''}"


def _compose(
    sides: Sequence[_Side], views: Sequence[_View], columns: Sequence[Sequence[np.ndarray]], are_labels: bool
) -> Image.Image:
    slices = [each for column in columns for each in column]
    low, high = _grey_range(slices)
    labels = np.unique(np.concatenate([each.ravel() for each in slices]))
    heights = [_LINE + max(len(each) for each in row) + _MARGIN for row in zip(*columns, strict=True)]
    size = (2 * _PANEL + 3 * _MARGIN, 3 * _LINE + 3 * _MARGIN + sum(heights))
    picture = Image.new("RGB", size, _PAPER)
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(14)

    def write(left: int, top: int, text: str) -> None:
        text = "".join(letter if letter.isprintable() else "?" for letter in text)
        while pen.textlength(text, font) > _PANEL:
            text = f"{text[:-4]}..."
        pen.text((left, top), text, _INK, font)

    for number, (side, column) in enumerate(zip(sides, columns, strict=True)):
        left, top = _MARGIN + number * (_PANEL + _MARGIN), 2 * _MARGIN + 2 * _LINE
        write(left, _MARGIN, side.title)
        write(left, _MARGIN + _LINE, _summary(side.volume))
        for view, values, height in zip(views, column, heights, strict=True):
            write(left, top, _caption(side, view))
            panel = _label_panel(values, labels) if are_labels else _panel(values, low, high)
            picture.paste(panel, (left, top + _LINE))
            top += height
    has_nan = any(np.isnan(each).any() for each in slices)
    scale = f"black {low:.6g}, white {high:.6g}" + ", red NaN" * has_nan
    write(_MARGIN, top, "a colour for each label, black 0" if are_labels else scale)
    return picture
