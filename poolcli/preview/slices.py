"""Chooses the slices that show a run, and samples them from its input and its output."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from poolcli.errors import reading
from poolcli.formats import registry
from poolcli.formats.base import Layout, Source
from poolcli.formats.fitting import move_axes
from poolcli.formats.sampling import read_samples
from poolcli.model.volume import Volume, whole
from poolcli.plan.plan import Plan

_MOST_CHANNELS = 8
_STRIP_SHARE = 9  # A volume with only one axis to draw is this many times as long as it is high.


class View(NamedTuple):
    """A slice, by the input's shown axes. `down` is None for a line, and `through` for a flat image."""

    across: int
    down: int | None
    through: int | None


class Side(NamedTuple):
    """The input or the output, with its axes in the input's order."""

    volume: Volume
    steps: Sequence[float]
    middle: Sequence[int]
    labels: bool
    channel_axis: int | None
    channels: range
    """Those that are drawn together; without a `channel_axis`, just 0."""
    own_scale: bool = False
    """Its values are of another size than the input's, so one scale would leave either side black."""


class Slice(NamedTuple):
    values: np.ndarray
    """The scaled values of the voxels that are seen, by row, column and channel."""
    pixels: tuple[np.ndarray, ...]
    """The index into rows and columns that gives the picture."""


def choose_sides(plan: Plan) -> tuple[Side, Side]:
    """The input, cut through the middle of its region, and the output, cut where the input is."""
    first, last = plan.levels[0], plan.levels[-1]
    volume, pooled = first.input, last.output
    if last.output_axes:
        places = tuple(map(last.output_axes.index, range(pooled.ndim)))
        pooled = move_axes(pooled, places, "".join(pooled.axes[axis] for axis in places), fortran=False)
    region = first.region or whole(volume.storage_shape)
    spans = [region[volume.order.index(axis)] for axis in range(volume.ndim)]
    steps, middle = _steps(volume), [(span.start + span.stop) // 2 for span in spans]
    new_steps, new_middle = [1.0] * pooled.ndim, [0] * pooled.ndim
    for axis in range(volume.ndim):
        old, new = (each.geometry.placements[axis].index_map for each in (volume, pooled))
        new_steps[axis] = abs(steps[axis] * new.step / old.step)
        nearest = round((old.step * middle[axis] + old.shift - new.shift) / new.step)
        new_middle[axis] = min(max(nearest, 0), pooled.shape[axis] - 1)

    method = plan.options.method
    votes, drawn = bool(method and method.votes), _drawn_axes(choose_views(volume))
    were_labels = not volume.colour and (volume.labels or votes or bool(plan.options.values))
    are_labels = not pooled.colour and (pooled.labels or votes)
    channels = _channels(pooled, whole(pooled.shape), drawn)
    own_scale = bool(method and method.grows) or plan.options.command == "backward"
    return (
        Side(volume, steps, middle, were_labels, *_channels(volume, spans, drawn)),
        Side(pooled, new_steps, new_middle, are_labels, *channels, own_scale),
    )


def _channels(volume: Volume, spans: Sequence[slice], drawn: set[int]) -> tuple[int | None, range]:
    axis = volume.axis("c")
    if axis is None or axis in drawn:
        return None, range(1)
    return axis, range(3 if volume.colour else volume.shape[axis])[spans[axis]][:_MOST_CHANNELS] or range(1)


def _drawn_axes(views: Sequence[View]) -> set[int]:
    return {axis for view in views for axis in (view.across, view.down) if axis is not None}


def read_slices(plan: Plan, sides: Sequence[Side], views: Sequence[View], pixels: int) -> list[list[Slice]]:
    """Each view of each side, at the one magnification that makes the longest edge `pixels` long."""
    longest = max(side.volume.shape[axis] * side.steps[axis] for side in sides for axis in _drawn_axes(views))
    output, memory = plan.outputs[-1], plan.budget.memory if plan.budget else plan.options.memory
    with reading(plan.inputs[0].path), plan.inputs[0].open() as source:
        before = _sample(source, source.volume.order, sides[0], views, pixels / longest, memory)
    with reading(output.path), _reopen(plan) as source:
        stored_axes = plan.levels[-1].input_axes(_stored_axes(output.layout, source.volume))
        after = _sample(source, stored_axes, sides[1], views, pixels / longest, memory)
    return [before, after]


def _reopen(plan: Plan) -> Source:
    output = plan.outputs[-1]
    if output.is_shared or plan.options.command == "pyramid":
        return output.format.pyramid.open_level(output.layout, output.path / output.inside)
    return registry.open_input(output.path)[1]


def _stored_axes(layout: Layout, reopened: Volume) -> list[int | None]:
    """For each storage axis of the output, the input's. Readers differ in the axes of length 1 they show."""
    long_axes = (layout.moved_from[axis] for axis in layout.volume.order if layout.volume.shape[axis] > 1)
    return [next(long_axes) if length > 1 else None for length in reopened.storage_shape]


def choose_views(volume: Volume) -> list[View]:
    axes = [axis for axis in volume.xyz if axis is not None and volume.shape[axis] > 1]
    if not axes:
        axes = sorted(range(volume.ndim), key=lambda axis: -volume.shape[axis])[:2]
    if all(volume.geometry.placements[axis].direction for axis in axes):
        axes.sort(key=lambda axis: _heading(volume, axis)[0])  # A head stands upright however it is stored.
    if len(axes) < 3:
        return [View(axes[0], axes[1] if axes[1:] else None, None)]
    x, y, z = axes
    return [View(x, y, z), View(x, z, y), View(y, z, x)]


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


def _sample(
    source: Source,
    stored_axes: Sequence[int | None],
    side: Side,
    views: Sequence[View],
    magnification: float,
    memory: int,
) -> list[Slice]:
    volume = side.volume
    lattices, spreads = [], []
    for view in views:
        wanted = {axis: np.array([index]) for axis, index in enumerate(side.middle)}
        if side.channel_axis is not None:
            wanted[side.channel_axis] = np.array(side.channels)
        spread = {}
        for axis, forwards in ((view.across, 1), (view.down, -1)):
            if axis is not None:
                length = volume.shape[axis]
                count = max(round(magnification * length * side.steps[axis]), 1)
                under = ((np.arange(count) + 0.5) * length / count).astype(np.int64)
                flipped = _heading(volume, axis)[1] * forwards < 0
                wanted[axis], spread[axis] = np.unique(under[::-1] if flipped else under, return_inverse=True)
        lattices.append([np.array([0]) if axis is None else wanted[axis] for axis in stored_axes])
        spreads.append(spread)
    samples = read_samples(source, lattices, memory)
    return [
        _as_slice(_values(each, source.volume), stored_axes, view, spread)
        for each, view, spread in zip(samples, views, spreads, strict=True)
    ]


def _values(samples: np.ndarray, volume: Volume) -> np.ndarray:
    if samples.dtype.kind in "iu" and not volume.scaling:
        return samples  # A float would merge large labels.
    with np.errstate(all="ignore"):
        values = samples.astype(np.promote_types(samples.dtype, "float64"))
        if volume.scaling:
            values = values * volume.scaling.slope + volume.scaling.intercept
        return np.abs(values) if values.dtype.kind == "c" else values


def _as_slice(
    values: np.ndarray, stored_axes: Sequence[int | None], view: View, spread: dict[int, np.ndarray]
) -> Slice:
    # A drawn axis of length 1 may be absent from the file, so two spare ones stand by.
    places = [
        stored_axes.index(axis) if axis in spread and axis in stored_axes else spare
        for axis, spare in ((view.down, -2), (view.across, -1))
    ]
    values = np.moveaxis(values[..., None, None], places, (0, 1))
    columns = spread[view.across]
    rows = np.zeros(len(columns) // _STRIP_SHARE + 1, int) if view.down is None else spread[view.down]
    return Slice(values.reshape(*values.shape[:2], -1), np.ix_(rows, columns))
