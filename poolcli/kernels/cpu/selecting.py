"""Runs median, percentile and mode over a tile: in vector lanes if windows are small, else by NumPy's sort."""

from __future__ import annotations

import functools
import math

import numpy as np

from poolcli.kernels.cpu.launch import Launcher, Visitor
from poolcli.kernels.cpu.specs import NAN_SEEN, Line, SelectSpec, WindowSpec, sorting_network
from poolcli.kernels.cpu.tables import Arrangement, is_small, pitches, slot_pitches, tables_for
from poolcli.kernels.scratch import scratch
from poolcli.kernels.specs import pick_of
from poolcli.kernels.tiling import is_dense_from
from poolcli.model.operation import Operation
from poolcli.model.volume import Region, Shape
from poolcli.model.window import parts

_SLOT_BYTES = 16 * 2**10
_LIGHT_SLOT_BYTES = 2 * 2**10
_MOST_LIGHT_SLOTS = 8
_FEWEST_LANES = 64
_MOST_UNROLLED_SLOTS = 27
_COUNT = np.dtype("int64")


@functools.cache
def _network_table(size: int) -> np.ndarray:
    swaps = sorting_network(size)
    return np.array([(size, len(swaps)), *swaps], np.int64)


def _lanes(line: Line, slots: int, value_bytes: int) -> int:
    """The windows in a batch. Where memory sets the pace, so few that the next batch arrives during this one."""
    is_light = slots <= _MOST_LIGHT_SLOTS and line.stride == line.kernel and line.channels == 1
    fitting = (_LIGHT_SLOT_BYTES if is_light else _SLOT_BYTES) // (slots * value_bytes)
    return min(max(2 ** (fitting.bit_length() - 1), _FEWEST_LANES), 512)


def selector(operation: Operation, result: np.dtype) -> LaneSelector | SortingSelector:
    slots = math.prod(Arrangement.of(operation.windows).window_shape(operation.windows))
    return LaneSelector(operation, result) if slots < NAN_SEEN else SortingSelector(operation)


class LaneSelector:
    dense_from = 0

    def __init__(self, operation: Operation, result: np.dtype) -> None:
        self._windows = operation.windows
        self._launch = Launcher(operation.encoding)
        self._arrangement = Arrangement.of(operation.windows)
        self.whole_axes = self._arrangement.channel_axes
        slots, reader = math.prod(self._arrangement.window_shape(operation.windows)), self._launch.reader
        value_bytes = reader.value_type.itemsize
        is_tuned = not is_small(operation.windows)
        unrolled = slots if is_tuned and slots <= _MOST_UNROLLED_SLOTS else 0
        axis, _, line = self._arrangement
        lanes = _lanes(line, slots, value_bytes) if is_tuned else _FEWEST_LANES
        self._slot_pitches = slot_pitches(operation.windows, self._arrangement, operation.tie_order)
        tap_slots = self._slot_pitches[axis] if line.kernel > 1 else 1
        self._spec = spec = SelectSpec(
            reader, result.name, line, lanes, unrolled, pick_of(operation), tap_slots, is_tuned
        )
        self._ranks = np.array([0, *(operation.rank(count) for count in range(1, slots + 1))], np.int64)
        self._network = np.array([slots, 0], np.int64) if operation.method.votes else _network_table(slots)
        self._item_bytes = operation.encoding.dtype.itemsize, result.itemsize
        slot_bytes = slots * spec.pitch * value_bytes
        gap_bytes = slot_bytes if operation.method.votes else 0
        self._buffers = (
            24 * slots,
            slot_bytes,
            gap_bytes,
            3 * lanes * value_bytes,
            4 * lanes,
            3 * lanes * value_bytes,
        )

    def scratch_bytes(self, tile: Shape) -> int:
        return sum(self._buffers)

    def table_bytes(self, tile: Shape) -> int:
        return self._arrangement.table_bytes(self._windows, tile)

    def run(self, source: np.ndarray, target: np.ndarray, region: Region) -> None:
        axis = self._arrangement.axis
        if not is_dense_from(source, axis):
            source = scratch.copy("dense source", source)
        assert target.flags.c_contiguous
        windows = parts(self._windows, region)
        outputs = windows[axis].count
        self._launch(
            self._spec,
            tables_for(
                self._arrangement,
                windows,
                windows,
                False,
                pitches(source),
                pitches(target),
                outputs,
                self._slot_pitches,
            ),
            source,
            target,
            item_bytes=self._item_bytes,
            dense_from=axis,
            extras=(self._network, self._ranks),
            buffers=self._buffers,
        )


class SortingSelector:
    dense_from = 0

    def __init__(self, operation: Operation) -> None:
        self._operation = operation
        launch = Launcher(operation.encoding)
        self._value_type = launch.reader.value_type
        self._gather = Visitor(operation.windows, WindowSpec(launch.reader, "gather", _COUNT.name), launch)
        vote = WindowSpec(launch.reader, pick_of(operation), _COUNT.name)
        self._vote = Visitor(operation.windows, vote, launch, tie_order=operation.tie_order)
        self.whole_axes = self._gather.arrangement.channel_axes
        self.table_bytes = self._gather.table_bytes

    def scratch_bytes(self, tile: Shape) -> int:
        return math.prod(tile) * (self._gather.room * self._value_type.itemsize + 48)

    def run(self, source: np.ndarray, target: np.ndarray, region: Region) -> None:
        if not is_dense_from(source, self._gather.arrangement.axis):
            source = scratch.copy("dense source", source)
        values = scratch.array("windows", (target.size, self._gather.room), self._value_type)
        counts = scratch.array("counts", target.shape, _COUNT)
        self._gather.run_with(source, counts, region, values)
        # NumPy's stable sort of bytes is a radix sort; its other one is vectorised for wider types only.
        values.sort(kind="stable" if values.itemsize == 1 else None)
        if self._operation.method.votes:
            self._vote.run_with(source, counts, region, values)
            picked = values[:, 0].reshape(target.shape)
        else:
            picked = values[np.arange(len(values)), self._ranks(np.maximum(counts.ravel(), 1))].reshape(
                target.shape
            )
        voxels = self._operation.encoding
        if voxels.ignore is not None:
            picked[counts == 0] = voxels.fill if voxels.scaling else voxels.ignore
        if picked.dtype.kind == "f":
            picked[counts < 0] = np.nan
        target[...] = picked

    def _ranks(self, counts: np.ndarray) -> np.ndarray:
        distinct, which = np.unique(counts, return_inverse=True)
        return np.array([self._operation.rank(int(count)) for count in distinct])[which]
