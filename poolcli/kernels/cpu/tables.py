"""Describes windows over any number of axes as the three small tables that row kernels walk.

One axis is the *line*, along which kernels vectorise; unpooled axes after it are its *channels*. The last
of the other axes gives the *rows*, and all the rest, multiplied out, the *planes*.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from poolcli.kernels.cpu.specs import PLANE_FIELDS, Entry, Header, Line
from poolcli.kernels.scratch import address_of
from poolcli.kernels.tiling import dense_pitches
from poolcli.model.volume import Shape
from poolcli.model.window import Sliding, Window

SHORTEST_GOOD_ROW = 64
"""Elements in a row below which the work for each row outweighs the work for its voxels."""

LEAST_TUNED_WORK = 2**18
"""Below so many voxel visits, one general kernel serves every window: tuning could not repay its compiling."""

_LOOKAHEAD = 512
_LONG_ROW = 2048
_NOTHING = Sliding.identity(1)
_ENTRY_BYTES = 8 * len(Entry._fields)


def is_small(windows: Sequence[Window]) -> bool:
    return math.prod(max(each.count * each.most_taps, each.length) for each in windows) < LEAST_TUNED_WORK


class Arrangement(NamedTuple):
    """Which axes play which part. It depends on the volume alone, since it fixes the order of float sums."""

    axis: int
    channel_axes: int
    line: Line

    @classmethod
    def of(cls, windows: Sequence[Window], *, listed: bool = False) -> Arrangement:
        axis, channels = len(windows) - 1, 1
        if is_small(windows):
            return cls.along(windows, axis, 0, listed=True)
        while axis > 0 and windows[axis].is_identity and channels * windows[axis].length < SHORTEST_GOOD_ROW:
            channels *= windows[axis].length
            axis -= 1
        return cls.along(windows, axis, len(windows) - 1 - axis, listed=listed)

    @classmethod
    def along(
        cls, windows: Sequence[Window], axis: int, channel_axes: int, *, listed: bool = False
    ) -> Arrangement:
        window = windows[axis]
        channels = math.prod(each.length for each in windows[len(windows) - channel_axes :])
        if window.is_identity and not listed:
            return cls(axis, channel_axes, Line(1, 1, 1, channels))
        # Regular windows are padded in a buffer, which a window far longer than its axis would bloat.
        if (
            not listed
            and isinstance(window, Sliding)
            and window.extent <= 2 * window.length + SHORTEST_GOOD_ROW
        ):
            stride = window.stride if window.count > 1 else window.extent
            return cls(axis, channel_axes, Line(window.kernel, stride, window.dilation, channels))
        return cls(axis, channel_axes, Line(0, 1, 1, channels))

    def outer_axes(self, ndim: int) -> list[int]:
        return [axis for axis in range(ndim - self.channel_axes) if axis != self.axis]

    def window_shape(self, windows: Sequence[Window]) -> Shape:
        """The most taps along each axis, with those that a regular line has in its padding."""
        return tuple(
            self.line.kernel or window.most_taps if axis == self.axis else window.most_taps
            for axis, window in enumerate(windows)
        )

    def table_bytes(self, windows: Sequence[Window], tile: Shape) -> int:
        """About how large the tables and the list of rows are for a tile of outputs."""
        *plane_axes, row_axis = self.outer_axes(len(tile)) or [self.axis]
        plane_size = PLANE_FIELDS + math.prod(windows[axis].most_taps for axis in plane_axes)
        planes = math.prod(tile[axis] for axis in plane_axes)
        entries = (tile[row_axis] if row_axis != self.axis else 0) + (
            0 if self.line.kernel else tile[self.axis]
        )
        return 8 * plane_size * planes + _ENTRY_BYTES * entries


@dataclass(frozen=True)
class Tables:
    header: Header
    list_bytes: int
    """The room that a kernel needs to list one output row's input rows."""
    source_shape: Shape
    target_shape: Shape
    arrays: tuple[np.ndarray, ...]
    addresses: tuple[int, ...]
    """Of the header, the planes, the rows and the columns."""


def pitches(array: np.ndarray) -> Shape:
    return tuple(stride // array.itemsize for stride in array.strides)


def slot_pitches(windows: Sequence[Window], arrangement: Arrangement, tie_order: Sequence[int]) -> Shape:
    """For each axis, the slots from one of a window's voxels to the next. With no tie order, storage's is used."""
    order = list(tie_order or range(len(windows)))
    taps = arrangement.window_shape(windows)
    in_order = dense_pitches([taps[axis] for axis in order])
    return tuple(in_order[order.index(axis)] for axis in range(len(windows)))


def entries(window: Window, counted: Window, count_pad: bool) -> np.ndarray:
    """One Entry per output, checked to lie inside the axis. `counted` says how many voxels each stands for."""
    first, taps, padded = window.taps()
    last = first + (taps - 1) * window.dilation
    if (
        np.any((taps > 0) & ((first < 0) | (last >= window.length)))
        or not 0 <= taps.max() <= window.most_taps
    ):
        raise AssertionError(f"{window} reaches outside its axis")
    real = taps
    if counted != window:
        _, real, padded = counted.taps()
    return np.stack([np.arange(window.count), first, taps, real, padded if count_pad else real], axis=1)


def _edge_columns(counted: Window, count_pad: bool) -> tuple[np.ndarray, int]:
    """The outputs whose window is not full, and the size of a full one, without listing a long line."""
    ends = [slice(0, counted.count)]
    full = counted.most_taps
    if isinstance(counted, Sliding):
        full = counted.kernel
        left = min(-(-counted.low // counted.stride), counted.count)
        right = max((counted.length + counted.low - counted.extent) // counted.stride + 1, left)
        ends = [end for end in (slice(0, left), slice(right, counted.count)) if end.start < end.stop]
    found = [np.empty((0, len(Entry._fields)), np.int64)]
    for end in ends:
        part = counted.part(end)
        listed = entries(part, part, count_pad)
        listed[:, 0] += end.start
        found.append(listed[listed[:, 3] != full])
    return np.concatenate(found), full


def _planes(axes: list[tuple[np.ndarray, int, int, int]]) -> np.ndarray:
    """The product of some axes, each given as its entries, dilation, source pitch and target pitch."""
    fields = np.array([[0, 1, 1, 1]])
    offsets, present = np.zeros((1, 1), np.int64), np.ones((1, 1), bool)
    for listed, dilation, source_pitch, target_pitch in axes:
        output, first, taps, real, weight = listed.T
        tap = np.arange(max(taps.max(), 1))
        shape = (len(fields) * len(listed), -1)
        own = (first[:, None] + tap * dilation) * source_pitch
        offsets = (offsets[:, None, :, None] + own[None, :, None, :]).reshape(shape)
        present = (present[:, None, :, None] & (tap < taps[:, None])[None, :, None, :]).reshape(shape)
        targets = fields[:, :1] + output * target_pitch
        products = [fields[:, field, None] * factor for field, factor in enumerate((real, weight, taps), 1)]
        fields = np.stack([targets, *products], axis=-1).reshape(shape)
    packed = np.take_along_axis(offsets, np.argsort(~present, axis=1, kind="stable"), axis=1)
    return np.concatenate([fields, packed], axis=1)


def _lookahead(rows: np.ndarray, row_elements: int) -> int:
    """Some way further along a long row, else the same place some output rows later."""
    if row_elements > _LONG_ROW or len(rows) < 2:
        return _LOOKAHEAD
    middle = (len(rows) - 1) // 2
    return int(rows[middle + 1, 1] - rows[middle, 1]) * -(-_LOOKAHEAD // row_elements)


@functools.lru_cache(maxsize=64)
def tables_for(
    arrangement: Arrangement,
    windows: tuple[Window, ...],
    counted: tuple[Window, ...],
    count_pad: bool,
    source_pitches: Shape,
    target_pitches: Shape,
    strip: int,
    slots: Shape = (),
) -> Tables:
    """With `slots`, as slot_pitches gives them, the tables also say which slot each voxel has."""

    def axis_record(axis: int) -> tuple[np.ndarray, int, int, int]:
        listed = entries(windows[axis], counted[axis], count_pad)
        return listed, windows[axis].dilation, source_pitches[axis], target_pitches[axis]

    if not all(window.is_identity for window in counted[len(counted) - arrangement.channel_axes :]):
        raise AssertionError(f"the voxels along a channel axis of {counted} would not be counted")
    outer = [axis_record(axis) for axis in arrangement.outer_axes(len(windows))]
    rows, row_dilation, row_pitch, target_pitch = (
        outer.pop() if outer else (entries(_NOTHING, _NOTHING, False), 1, 0, 0)
    )
    rows[:, 1] *= row_pitch
    planes = _planes(outer)
    plane_slots, row_slots = planes.shape[1], 0
    if slots and (axes := arrangement.outer_axes(len(windows))):
        from_zero = [
            (each[0] * [1, 0, 1, 1, 1], 1, slots[axis], 0)
            for each, axis in zip(outer, axes[:-1], strict=True)
        ]
        planes, row_slots = np.hstack([planes, _planes(from_zero)[:, PLANE_FIELDS:]]), slots[axes[-1]]
    elif slots:
        planes = np.pad(planes, [(0, 0), (0, 1)])
    along, line = windows[arrangement.axis], arrangement.line
    if line.kernel:
        columns, line_voxels = _edge_columns(counted[arrangement.axis], count_pad)
        low = along.low if isinstance(along, Sliding) else 0
        if not low < along.length + low > (along.count - 1) * line.stride:
            raise AssertionError(f"{along} starts past its axis")
    else:
        columns, line_voxels, low = entries(along, counted[arrangement.axis], count_pad), 0, 0
    row_elements = along.length * line.channels
    header = Header(
        planes=len(planes),
        plane_size=planes.shape[1],
        rows=len(rows),
        row_pitch=row_pitch * row_dilation,
        lookahead=_lookahead(rows, row_elements),
        rows_adjoin=int(row_pitch * row_dilation == row_elements <= _LONG_ROW and along.count <= strip),
        target_pitch=target_pitch,
        length=along.length,
        outputs=along.count,
        low=low,
        line_voxels=line_voxels,
        line_taps=line.kernel or int(columns[:, 2].max()),
        dilation=along.dilation,
        channels=line.channels,
        columns=len(columns),
        strip=min(strip, along.count),
        plane_slots=plane_slots,
        row_slots=row_slots,
        tap_slots=slots[arrangement.axis] if slots else 0,
    )
    arrays = tuple(np.ascontiguousarray(table, np.int64) for table in (header, planes, rows, columns))
    return Tables(
        header,
        list_bytes=16 * (plane_slots - PLANE_FIELDS) * max(int(rows[:, 2].max()), 1),
        source_shape=tuple(window.length for window in windows),
        target_shape=tuple(window.count for window in windows),
        arrays=arrays,
        addresses=tuple(map(address_of, arrays)),
    )
