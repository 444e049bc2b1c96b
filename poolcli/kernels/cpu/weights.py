"""The tables from which kernels read weighted windows, and the order of axes that they expect."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from poolcli.kernels.cpu.specs import WeighedHeader
from poolcli.kernels.scratch import address_of, scratch
from poolcli.kernels.tiling import is_dense_from
from poolcli.model.transposed import Spread
from poolcli.model.volume import Shape
from poolcli.model.window import Sliding, Window

_SHORTEST_LINE = 32


class WeighedAxis(NamedTuple):
    """For each output along an axis: its first input, how many it has, their weights, and their divisor."""

    first: np.ndarray
    counts: np.ndarray
    weights: np.ndarray
    divisors: np.ndarray


@functools.lru_cache(maxsize=64)
def weighed_axis(window: Window, divides: bool) -> WeighedAxis:
    if isinstance(window, Spread):
        return _transposed_axis(window, divides)
    first, counts, weights, unit = window.weights()
    # Unlike sum, cumsum adds in one order however many zeros follow.
    divisors = weights.cumsum(axis=1)[:, -1] if divides else np.full(window.count, float(unit))
    # Scaling by a power of two keeps whole weights exact, and a mean of finite values finite.
    exponents = np.frexp(np.nextafter(divisors, 0))[1]
    return WeighedAxis(first, counts, np.ldexp(weights, -exponents[:, None]), np.ldexp(divisors, -exponents))


def _transposed_axis(spread: Spread, divides: bool) -> WeighedAxis:
    forward, (first, counts, _) = weighed_axis(spread.window, divides), spread.taps()
    tap = np.arange(max(counts.max(), 1))
    is_held = tap < counts[:, None]
    outputs = np.where(is_held, first[:, None] + tap, 0)
    taps = np.where(is_held, (np.arange(spread.count) + spread.skipped)[:, None] - forward.first[outputs], 0)
    weights = np.where(is_held, forward.weights[outputs, taps] / forward.divisors[outputs], 0)
    return WeighedAxis(first, counts, weights, np.ones(spread.count))


class WeightTables(NamedTuple):
    header: WeighedHeader
    source_shape: Shape
    target_shape: Shape
    arrays: tuple[np.ndarray, ...]
    addresses: tuple[int, ...]


def planes_of(
    axes: Sequence[WeighedAxis], source_pitches: Shape, target_pitches: Shape
) -> tuple[WeighedAxis, np.ndarray]:
    """The product of some axes as one, whose `first` has every tap's offset; and each output's offset."""
    offsets: np.ndarray = np.zeros((1, 1), np.int64)
    weights: np.ndarray = np.ones((1, 1))
    divisors, targets = np.ones(1), np.zeros(1, np.int64)
    for axis, source_pitch, target_pitch in zip(axes, source_pitches, target_pitches, strict=False):
        shape = len(offsets) * len(axis.first), -1
        own = (axis.first[:, None] + np.arange(axis.weights.shape[1])) * source_pitch
        offsets = (offsets[:, None, :, None] + own[None, :, None, :]).reshape(shape)
        weights = (weights[:, None, :, None] * axis.weights[None, :, None, :]).reshape(shape)
        divisors = np.outer(divisors, axis.divisors).ravel()
        targets = (targets[:, None] + np.arange(len(axis.first)) * target_pitch).ravel()
    order = np.argsort(weights == 0, axis=1, kind="stable")
    offsets, weights = (np.take_along_axis(each, order, axis=1) for each in (offsets, weights))
    return WeighedAxis(offsets, np.count_nonzero(weights, axis=1), weights, divisors), targets


def weight_tables(
    axes: Sequence[WeighedAxis],
    source_shape: Shape,
    source_pitches: Shape,
    target_pitches: Shape,
    column_pitch: int,
) -> WeightTables:
    for axis, length in zip(axes, source_shape, strict=True):
        if (
            axis.first.min() < 0
            or (axis.first + axis.counts).max() > length
            or (np.diff(axis.first[axis.counts > 0]) < 0).any()
        ):
            raise AssertionError(f"weights reach outside an axis of {length}")
    *leading, rows, columns = axes
    planes, plane_targets = planes_of(leading, source_pitches, target_pitches)
    # The gather takes four outputs at a time.
    outputs, taps = columns.weights.shape
    firsts, weights = np.zeros(outputs + 3, np.int64), np.zeros((outputs + 3, column_pitch))
    firsts[:outputs], weights[:outputs, :taps] = columns.first, columns.weights
    ring = 2 ** (rows.weights.shape[1] - 1).bit_length()
    header = WeighedHeader(
        planes=len(plane_targets),
        plane_pitch=planes.weights.shape[1],
        rows=len(rows.first),
        row_pitch=rows.weights.shape[1],
        source_pitch=source_pitches[-2],
        target_pitch=target_pitches[-2],
        length=source_shape[-1],
        outputs=outputs,
        column_pitch=column_pitch,
        ring=ring,
        ring_mask=ring - 1,
        # Whole cache lines, and no power of two, which would put all rows in the same cache sets.
        ring_pitch=(source_shape[-1] + column_pitch + 7) // 16 * 16 + 8,
    )
    arrays = (*planes, *rows, firsts, columns.counts, weights, columns.divisors, plane_targets)
    return with_arrays(
        WeightTables(header, source_shape, tuple(len(axis.first) for axis in axes), (), ()), header, arrays
    )


def with_arrays(tables: WeightTables, header: WeighedHeader, arrays: Sequence[np.ndarray]) -> WeightTables:
    held = tuple(map(np.ascontiguousarray, (np.array(header, np.int64), *arrays)))
    return tables._replace(header=header, arrays=held, addresses=tuple(map(address_of, held)))


class Lines:
    """Shows arrays to a kernel with two axes at least, and with short unpooled axes moved from last to first."""

    def __init__(self, windows: Sequence[Window]) -> None:
        line = len(windows) - 1
        while line and windows[line].is_identity and windows[line].length < _SHORTEST_LINE:
            line -= 1
        self._order = (*range(line + 1, len(windows)), *range(line + 1))
        self.moved = len(windows) - 1 - line

    def arranged(self, windows: Sequence[Window]) -> tuple[Window, ...]:
        return (Sliding.identity(1),) * (len(windows) == 1) + tuple(windows[axis] for axis in self._order)

    def axis(self, given: int) -> int:
        return self._order.index(given) + (len(self._order) == 1)

    def view(self, array: np.ndarray) -> np.ndarray:
        return np.atleast_2d(array.transpose(self._order))

    def source(self, array: np.ndarray) -> np.ndarray:
        view = self.view(array)
        return view if is_dense_from(view, view.ndim - 1) else scratch.copy("lines", view)

    def target(self, array: np.ndarray) -> np.ndarray:
        view = self.view(array)
        return (
            view
            if is_dense_from(view, view.ndim - 1)
            else scratch.array("weighed lines", view.shape, view.dtype)
        )

    def deliver(self, target: np.ndarray, array: np.ndarray) -> None:
        if not np.may_share_memory(target, array):
            self.view(array)[...] = target

    def table_bytes(self, windows: Sequence[Window], tile: Shape) -> int:
        sizes = [(1, 1)] + [(tile[axis], windows[axis].most_taps) for axis in self._order]
        planes = math.prod(size * taps for size, taps in sizes[:-2])
        # They may be large beside those of plain windows, since each weight serves a whole row or plane.
        return 2 * (2 * planes + sum(size * (taps + 4) for size, taps in sizes[-2:]))
