"""Which voxels an output visits along one axis: planning's windows again, as device arithmetic."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from poolcli.kernels.cuda.jit.tools import Helper, helper, scalar
from poolcli.kernels.cuda.specs import Pattern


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
    if pattern.kind == "adaptive":
        return _adaptive_holders(index) if pattern.transposed else _adaptive(index)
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


def _adaptive(index: Any) -> Helper:
    @helper
    def span(extent: Any, output: int) -> Any:
        edge = np.int64(output) * extent.voxels + extent.low
        first = _quotient(edge, extent.outputs)
        taps = index(_quotient(edge + extent.voxels + extent.outputs - 1, extent.outputs) - first)
        return index(first), taps, taps

    return span


def _adaptive_holders(index: Any) -> Helper:
    @helper
    def span(extent: Any, voxel: int) -> Any:
        edge = np.int64(voxel) * extent.outputs - extent.low
        first = _quotient(max(edge, 0), extent.voxels)
        taps = index(min(_quotient(edge + extent.outputs - 1, extent.voxels) + 1, extent.length) - first)
        return index(first), taps, taps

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
