"""A thread's work, whatever the job: find its outputs, walk their windows, write the results."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from poolcli.kernels.cuda.jit.machine import helper
from poolcli.kernels.cuda.jit.tools import Helper, Job, scalar, unrolled
from poolcli.kernels.cuda.specs import MOST_UNROLLED_TAPS, AxisSpec, KernelSpec, Pattern


class Spot(NamedTuple):
    """One output: its offsets, and its window's real voxels and divisor."""

    source: int
    beside: int
    own: int
    target: int
    real: int
    weight: Any
    exists: bool
    twins: Any
    """For each paired axis, from 1 on: the steps in own and target to the next output, and whether it exists."""


class Walk(NamedTuple):
    """One output's way along one axis."""

    taps: int
    step: int
    step_beside: int
    first: int
    output: int
    extent: Any


@functools.cache
def _locating(axes: tuple[AxisSpec, ...], count_pad: bool, index_type: str) -> Helper:
    """(arguments, thread, member of its run) -> the spot, and a walk for each axis from 1 on.

    The last axis varies fastest, so neighbouring threads have neighbouring addresses.
    """
    index = scalar(index_type)
    zero, one = index(0), index(1)

    @helper
    def origin(arguments: Any, thread: int, member: int) -> Any:
        spot = Spot(zero, zero, index(arguments.own_origin), zero, one, one, True, ((zero, zero, False),))
        return spot, (zero,)

    if not axes:
        return origin
    place, outer = len(axes) - 1, _locating(axes[:-1], count_pad, index_type)
    walked, weighed, dense, run = axes[-1]
    span, weigh, step = spanning(walked, index_type), spanning(weighed, index_type), step_of(walked)
    is_outermost, is_narrow, is_run = place == 0, index_type == "int32", run > 1
    is_paired, spacing = walked.paired, 1 + walked.paired
    is_weighted, divisor = (
        weighed.weighted,
        np.float64 if any(each.weighed.weighted for each in axes) else index,
    )

    @helper
    def locate(arguments: Any, thread: int, member: int) -> Any:
        axis = arguments.axes[place]
        if is_outermost:
            rest = zero
        elif is_narrow:
            scaled = np.uint64(np.uint32(thread)) * np.uint64(np.uint32(axis.multiplier))
            rest = index(scaled >> np.uint64(axis.shift))
        else:
            rest = index(np.uint64(thread) // np.uint64(axis.threads))
        output, exists = index((thread - rest * axis.threads) * spacing), True
        if is_run:
            wanted = index(output * run + member * spacing)
            output, exists = min(wanted, index(axis.outputs - 1)), wanted < index(axis.outputs)
        first, taps, _ = span(arguments.walked[place], output)
        start, real, padded = weigh(arguments.weighed[place], output)
        if is_weighted:
            weight = _overlap(arguments.weighed[place], output, start, real)
        else:
            weight = padded if count_pad else real
        source, target = (one, one) if dense else (index(axis.source), index(axis.target))
        spot, walks = outer(arguments, rest, member)
        if is_paired:
            twins = spot.twins + ((index(axis.own), target, index(output + 1) < index(axis.outputs)),)  # noqa: RUF005
        else:
            twins = spot.twins
        inner = Spot(
            index(spot.source + first * source),
            index(spot.beside + first * axis.beside),
            index(spot.own + output * axis.own),
            index(spot.target + output * target),
            index(spot.real * real),
            divisor(spot.weight * weight),
            spot.exists & exists,
            twins,
        )
        step_source, step_beside = index(step * np.int64(source)), index(step * axis.beside)
        walk = Walk(taps, step_source, step_beside, first, output, arguments.walked[place])
        return inner, walks + (walk,)  # noqa: RUF005

    return locate


def _walking(inner: Helper, place: int, pattern: Pattern, unrolls: bool, index: Any) -> Helper:
    """Adds one axis around `inner`, which is (state, (context, walks, offset, beside, inside, weight)) -> state.

    An unrolled walk has no branch. Past a window's edge it reads the first voxel again, and says so.
    """
    always_inside = pattern.full or not unrolls
    is_weighted, is_transposed, lanes = pattern.weighted, pattern.transposed, pattern.lanes

    @helper
    def take(state: Any, position: Any, tap: int) -> Any:
        context, walks, at, beside, inside, weight = position
        taps, step, step_beside, first, output, extent = walks[place]
        within = always_inside or index(tap) < taps
        moved = index(tap if within else 0)
        here, here_beside = index(at + moved * step), index(beside + moved * step_beside)
        if is_weighted:
            if is_transposed:
                weight = weight * _overlap(extent, first + tap, output, 1)
            else:
                weight = weight * _overlap(extent, output // lanes, first + tap * lanes, 1)
        return inner(state, (context, walks, here, here_beside, inside & within, weight))

    take_all = unrolled(take, pattern.taps if unrolls else 1)

    @helper
    def walk(state: Any, position: Any) -> Any:
        if unrolls:
            return take_all(state, position, 0)
        for tap in range(position[1][place].taps):
            state = take(state, position, tap)
        return state

    return walk


def _running(rest: Helper | None, locate: Helper, walk: Helper, job: Job) -> Helper:
    """One output, then the rest of the run. All loads come before any store, so that they can overlap."""
    begin, finish, has_rest = job.begin, job.finish, rest is not None
    others = rest or finish

    @helper
    def run(context: Any, arguments: Any, thread: int, member: int) -> None:
        spot, walks = locate(arguments, thread, member)
        state = walk(begin(context, spot), (context, walks, spot.source, spot.beside, True, 1.0))
        if has_rest:
            others(context, arguments, thread, member + 1)
        if spot.exists:
            finish(state, context, spot)

    return run


def thread_work(spec: KernelSpec, job: Job) -> Helper:
    """(context, arguments, thread, 0)"""
    visit = job.visit

    @helper
    def visit_voxel(state: Any, position: Any) -> Any:
        return visit(state, position[0], position[2], position[3], position[4], position[5])

    walk = visit_voxel
    for place in reversed(range(len(spec.axes))):
        pattern = spec.axes[place].walked
        if pattern.taps > 1 or not pattern.full:
            unrolls = math.prod(axis.walked.taps for axis in spec.axes[place:]) <= MOST_UNROLLED_TAPS
            walk = _walking(walk, place + 1, pattern, unrolls, scalar(spec.index_type))
    locate = _locating(spec.axes, spec.count_pad, spec.index_type)
    work = _running(None, locate, walk, job)
    for _ in range(max(axis.run for axis in spec.axes) - 1):
        work = _running(work, locate, walk, job)
    return work


def step_of(pattern: Pattern) -> int:
    """Voxels from one tap to the next."""
    if pattern.transposed:
        return pattern.dilation // math.gcd(pattern.stride, pattern.dilation)
    return pattern.dilation * pattern.lanes


@functools.cache
def spanning(pattern: Pattern, index_type: str) -> Helper:
    """(extent, output) -> the first voxel, the taps, and the taps with the padding.

    The first voxel exists even where there is no tap, so that it may be read regardless.
    """
    index = scalar(index_type)
    if pattern.lanes > 1:
        return _lane(pattern, index, spanning(pattern._replace(lanes=1), index_type))
    if pattern.kind == "boxes":
        return _box_holders(index) if pattern.transposed else _boxes(index)
    if pattern.transposed:
        return _sliding_holders(pattern, index)
    return _full(pattern, index) if pattern.full else _sliding(pattern, index)


def _full(pattern: Pattern, index: Any) -> Helper:
    stride, taps = pattern.stride, pattern.taps

    @helper
    def span(extent: Any, output: int) -> Any:
        return index(output * stride), index(taps), index(taps)

    return span


def _sliding(pattern: Pattern, index: Any) -> Helper:
    kernel, stride, dilation = index(pattern.kernel), pattern.stride, pattern.dilation

    @helper
    def taps_within(distance: int) -> int:
        return min(index(index(distance + dilation - 1) // dilation), kernel)

    @helper
    def span(extent: Any, output: int) -> Any:
        start = index(output * stride - extent.low)
        skipped = taps_within(max(index(-start), index(0)))
        taps = index(taps_within(extent.length - start) - skipped)
        return index(start + skipped * dilation), taps, taps_within(extent.length + extent.high - start)

    return span


def _sliding_holders(pattern: Pattern, index: Any) -> Helper:
    stride, reach, full = pattern.stride, pattern.dilation * (pattern.kernel - 1) + 1, pattern.full
    common, step = math.gcd(stride, pattern.dilation), step_of(pattern)
    inverse = pow(stride // common, -1, step)
    unsigned = np.uint32 if index is np.int32 else np.uint64
    divisor, further = unsigned(stride), int(pattern.paired)

    @helper
    def span(extent: Any, voxel: int) -> Any:
        padded, final = index(voxel + extent.low), index(extent.length - 1)
        # Clamped first, because dividing unsigned numbers is cheaper than rounding signed ones down.
        if full:
            return index(unsigned(padded) // divisor), index(1), index(1)
        first = index(unsigned(max(index(padded - reach + stride), index(0))) // divisor)
        last = min(index(unsigned(max(index(padded + further), index(0))) // divisor), final)
        # Window i holds the voxel where i * stride = padded (mod dilation).
        first = index(first + (np.int64(padded // common % step) * inverse - first) % step)
        is_held = (padded >= -further) & (padded % common == 0)
        taps = max(index(index(last - first) // step + 1), index(0)) if is_held else index(0)
        return min(first, final), taps, taps

    return span


@helper
def _quotient(dividend: int, divisor: int) -> Any:
    """For numbers that are not negative."""
    return np.int64(np.uint64(dividend) // np.uint64(divisor))


@helper
def _box(extent: Any, window: int) -> Any:
    return min(max(np.int64(window) * extent.step - extent.low, extent.least), extent.most)


@helper
def _overlap(extent: Any, window: int, first: int, voxels: int) -> Any:
    """The weight that a box gives to so many voxels from `first` on."""
    box, edge = _box(extent, window), np.int64(first) * extent.unit
    overlap = min(box + extent.width, edge + np.int64(voxels) * extent.unit) - max(box, edge)
    return np.float64(overlap) * extent.scale


def _boxes(index: Any) -> Helper:
    @helper
    def span(extent: Any, output: int) -> Any:
        box = _box(extent, output)
        first = _quotient(max(box, 0), extent.unit)
        taps = index(min(_quotient(box + extent.width - 1, extent.unit) + 1, extent.length) - first)
        return index(first), taps, taps

    return span


@helper
def _boxes_before(extent: Any, position: int) -> Any:
    """How many boxes start before a position."""
    if position <= extent.least:
        return np.int64(0)
    if position > extent.most:
        return extent.length
    return min(_quotient(max(position + extent.low + extent.step - 1, 0), extent.step), extent.length)


def _box_holders(index: Any) -> Helper:
    @helper
    def span(extent: Any, voxel: int) -> Any:
        edge = np.int64(voxel) * extent.unit
        first = _boxes_before(extent, edge - extent.width + 1)
        taps = index(_boxes_before(extent, edge + extent.unit) - first)
        return index(min(first, extent.length - 1)), taps, taps

    return span


def _lane(pattern: Pattern, index: Any, whole_span: Helper) -> Helper:
    lanes, dilation = pattern.lanes, pattern.dilation

    @helper
    def span(extent: Any, output: int) -> Any:
        window = index(output // lanes)
        lane = index(output - window * lanes)
        first, all_taps, _ = whole_span(extent, window)
        taps = index(index(all_taps - lane + lanes - 1) // lanes)
        return index(first + (lane * dilation if taps > 0 else 0)), taps, taps

    return span
