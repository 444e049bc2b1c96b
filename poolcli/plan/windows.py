"""Turns the window options into one window per axis, and refuses the impossible ones."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from poolcli.errors import DataError, UsageError
from poolcli.model.arguments import PerAxis
from poolcli.model.boxes import FORGIVEN, Boxes, Footprint
from poolcli.model.geometry import IndexMap
from poolcli.model.placing import Part
from poolcli.model.volume import Volume
from poolcli.model.window import PoolingWindow, Sliding
from poolcli.options import Options
from poolcli.plan.axes import values_by_axis
from poolcli.plan.grids import AxisGrid, make_grids
from poolcli.plan.like import match_like

_LONGEST_EXTENT = 2**48


class PaddingError(UsageError, DataError):
    """Padding that no data could make right, though it takes the data to name the axis."""


class Windows(NamedTuple):
    """Each has an entry for every shown axis."""

    windows: tuple[PoolingWindow, ...]
    index_maps: tuple[IndexMap, ...]
    inputs: tuple[Part, ...]
    outputs: tuple[Part, ...]
    grids: dict[int, AxisGrid]
    """For the axes whose windows come from a grid."""


Given = Mapping[int, Sliding | AxisGrid]
"""By shown axis: the windows or grids of another volume, to be taken as they are."""


def make_windows(
    volume: Volume, pooled: tuple[int, ...], options: Options, given: Given | None = None
) -> Windows:
    assert options.method
    slides = _sliding_windows(volume, pooled, options) if options.slides else {}
    if options.like_volume:
        grids = {axis: grid for axis, (_, grid) in match_like(volume, options.like_volume).items()}
    else:
        grids = {} if options.slides or given is not None else make_grids(volume, pooled, options)
    slides |= {axis: each for axis, each in (given or {}).items() if isinstance(each, Sliding)}
    grids |= {axis: each for axis, each in (given or {}).items() if isinstance(each, AxisGrid)}
    for axis, each in grids.items():
        if each.defect:
            flag = "--like" if options.like_volume else options.sizes.option
            raise DataError(f"along {volume.axes[axis]}, {each.defect}. Check {flag}.")
    if options.method.footprint == "centre":
        grids, slides = grids | {axis: _grid_of(window) for axis, window in slides.items()}, {}
    per_axis = []
    for axis, length in enumerate(volume.shape):
        if grid := grids.get(axis):
            window, inputs, outputs = _fill_grid(grid, options)
            per_axis.append((window, grid.index_map, inputs, outputs))
        else:
            window = slides.get(axis, Sliding.identity(length))
            per_axis.append(
                (window, window.index_map, Part(0, length, length), Part(0, window.count, window.count))
            )
    windows, index_maps, seen, filled = zip(*per_axis, strict=True)
    return Windows(windows, index_maps, seen, filled, grids)


def _fill_grid(grid: AxisGrid, options: Options) -> tuple[PoolingWindow, Part, Part]:
    """The windows of the outputs that touch the input, and the parts of the input and output that they cover."""
    length, step = grid.length, grid.step
    slack = FORGIVEN * min(step, Fraction(1)) * grid.from_header
    before, count = 0, grid.count
    if not options.kernel:  # Whose windows all hold a voxel, wherever their centres lie.
        before = max(math.floor((slack - grid.start) / step), 0)
        count = min(math.ceil((length - slack - grid.start) / step), grid.count) - before
    if count < 1:  # A window is still needed, and its one output lies past the end.
        return Sliding.identity(1), Part(0, 1, length), Part(grid.count, 1, grid.count)
    start, outputs = grid.start + before * step, Part(before, count, grid.count, grid.flipped)
    footprint = _footprint(step, options)
    is_whole = step.denominator == start.denominator == 1 and -step < start <= length - 1 - (count - 1) * step
    if is_whole and (step == 1 or footprint in ("touch", "area", "interpolation")):
        first, stop = max(int(start), 0), min(int(start + count * step), length)
        window = Sliding(stop - first, count, int(step), int(step), low=first - int(start))
        return window, Part(first, stop - first, length), outputs
    boxes, first = Boxes.over(length, count, start, step, footprint, forgives=grid.from_header).trimmed()
    return boxes, Part(first, boxes.length, length), outputs


def _footprint(step: Fraction, options: Options) -> Footprint:
    assert options.method
    footprint = options.method.footprint
    if options.filter and options.method.filters:
        return options.filter
    if footprint != "centre" and options.weights == "equal":
        return "touch"
    return "centre" if options.method.votes and step <= 1 else footprint


def _grid_of(window: Sliding) -> AxisGrid:
    """With the same centres."""
    start = Fraction(window.extent - window.stride, 2) - window.low
    return AxisGrid(window.length, window.count, start, Fraction(window.stride))


def _sliding_windows(volume: Volume, pooled: tuple[int, ...], options: Options) -> dict[int, Sliding]:
    sizes = values_by_axis(options.sizes, volume, pooled)
    if not options.kernel and options.sizes.is_single:
        sizes = {axis: size if volume.shape[axis] > 1 else 1 for axis, size in sizes.items()}
    strides = values_by_axis(options.stride, volume, pooled)
    dilations = values_by_axis(options.dilation, volume, pooled)
    paddings = {} if isinstance(options.padding, str) else _sides(options.padding, volume, sizes)
    windows = {}
    for axis in pooled:
        stride = strides.get(axis, sizes[axis] if options.stride_is_kernel else 1)
        low, high = paddings.get(axis, (0, 0))
        window = Sliding(volume.shape[axis], 0, sizes[axis], stride, dilations.get(axis, 1), low, high)
        windows[axis] = window = counted(window, options)
        if problem := _problem(window):
            name = f"axis {axis} ({volume.axes[axis]})"
            if max(low, high) >= window.extent:
                raise PaddingError(f"Along {name}, {problem}")
            raise DataError(f"{name} has {window.length} voxels, and {problem}")
    return windows


def _sides(
    padding: PerAxis[int | tuple[int, int]], volume: Volume, kernels: dict[int, int]
) -> dict[int, tuple[int, int]]:
    pooled = tuple(sorted(kernels))
    plain = [value for value in padding.values if isinstance(value, int)]
    if not padding.letters and len(plain) == len(padding.values) == 2 * len(pooled):
        return dict(zip(pooled, zip(plain[::2], plain[1::2], strict=True), strict=True))
    if not padding.letters and len(padding.values) not in (1, len(pooled)):
        raise DataError(
            f"--padding has {len(padding.values)} values for {len(pooled)} pooled axes. "
            f"Give 1, {len(pooled)} (one per axis) or {2 * len(pooled)} (a low and a high per axis)."
        )
    is_one_number = padding.is_single and bool(plain)
    return {
        axis: (value, value) if isinstance(value, int) else value
        for axis, value in values_by_axis(padding, volume, pooled).items()
        if kernels[axis] > 1 or not is_one_number
    }


def counted(window: Sliding, options: Options) -> Sliding:
    """The window with its count, and the padding that a word asks for. Its length may be symbolic."""
    length, stride = window.length, window.stride
    if options.padding in ("same", "same-lower"):
        count = -(-length // stride)
        total = max((count - 1) * stride + window.extent - length, 0)
        low = total // 2 if options.padding == "same" else total - total // 2
        return replace(window, count=count, low=low, high=total - low)
    room = length + window.low + window.high - window.extent
    if not options.ceil:
        return replace(window, count=room // stride + 1)
    count = -(-room // stride) + 1
    return replace(window, count=count - 1 if (count - 1) * stride >= length + window.low else count)


def _problem(window: Sliding) -> str | None:
    extent = window.extent
    described = f"a window of {window.kernel}"
    if window.dilation > 1:
        described += f" with dilation {window.dilation} (extent {extent})"
    if extent > _LONGEST_EXTENT:
        return f"{described} is too long. Use a smaller kernel or dilation."
    if max(window.low, window.high) >= extent:
        return (
            f"padding of {max(window.low, window.high)} is too much for {described}. Keep it under {extent}."
        )
    if window.count < 1:
        return f"{described} does not fit, so the output would have size 0. Use a smaller kernel, or padding."
    # Only a window that starts in the padding can step over the axis. Its phases repeat within length + 1.
    for output in range(min(window.count, window.length + 1) if window.dilation > window.length else 0):
        start = output * window.stride - window.low
        if start < 0 and start % window.dilation >= window.length:
            return f"window {output} holds only padding, given {described}. Use less dilation or padding."
    return None
