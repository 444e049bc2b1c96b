"""Runs median, percentile and mode over a tile: by sorting network if windows are small, else by NumPy's sort."""

from __future__ import annotations

import functools
import math

import numpy as np

from poolcli.kernels.cpu.launch import Launcher, Visitor, is_dense_from
from poolcli.kernels.cpu.specs import NAN_SEEN, NetworkSpec, WindowSpec, sorting_network
from poolcli.kernels.cpu.tables import Arrangement, is_small, pitches, tables_for
from poolcli.kernels.scratch import scratch
from poolcli.model.operation import Operation
from poolcli.model.volume import Region, Shape
from poolcli.model.window import parts

_SLOT_BYTES = 16 * 2**10
_MOST_UNROLLED_SLOTS = 27
_COUNT = np.dtype("int64")


@functools.cache
def _network_table(size: int) -> np.ndarray:
    swaps = sorting_network(size)
    return np.array([(size, len(swaps)), *swaps], np.int64)


def selector(operation: Operation, result: np.dtype) -> NetworkSelector | SortingSelector:
    slots = _slots(operation, Arrangement.of(operation.windows))
    return NetworkSelector(operation, result) if slots < NAN_SEEN else SortingSelector(operation)


def _slots(operation: Operation, arrangement: Arrangement) -> int:
    taps = [window.most_taps for window in operation.windows]
    taps[arrangement.axis] = arrangement.line.kernel or taps[arrangement.axis]
    return math.prod(taps)


class NetworkSelector:
    dense_from = 0

    def __init__(self, operation: Operation, result: np.dtype) -> None:
        self._windows = operation.windows
        self._launch = Launcher(operation.encoding)
        self._arrangement = Arrangement.of(operation.windows)
        self.whole_axes = self._arrangement.channel_axes
        slots, reader = _slots(operation, self._arrangement), self._launch.reader
        value_bytes = reader.value_type.itemsize
        lanes = min(max(2 ** int(math.log2(_SLOT_BYTES / (slots * value_bytes))), 64), 512)
        unrolled = slots if slots <= _MOST_UNROLLED_SLOTS else 0
        if is_small(operation.windows):
            lanes, unrolled = 64, 0
        spec = NetworkSpec(reader, result.name, self._arrangement.line, lanes, unrolled, "rank")
        if operation.method.name == "mode":
            spec = spec._replace(pick="largest mode" if operation.descending else "smallest mode")
        self._spec = spec
        self._ranks = np.array([0, *(operation.rank(count) for count in range(1, slots + 1))], np.int64)
        self._slots = slots
        self._item_bytes = operation.encoding.dtype.itemsize, result.itemsize
        self._buffers = (
            16 * slots,
            slots * spec.pitch * value_bytes,
            lanes * value_bytes,
            4 * lanes,
            8 * lanes,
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
            tables_for(self._arrangement, windows, windows, False, pitches(source), pitches(target), outputs),
            source,
            target,
            item_bytes=self._item_bytes,
            dense_from=axis,
            extras=(_network_table(self._slots), self._ranks),
            buffers=self._buffers,
        )


class SortingSelector:
    dense_from = 0

    def __init__(self, operation: Operation) -> None:
        self._operation = operation
        launch = Launcher(operation.encoding)
        self._value_type = launch.reader.value_type
        self._gather = Visitor(operation.windows, WindowSpec(launch.reader, "gather", _COUNT.name), launch)
        self.whole_axes = self._gather.arrangement.channel_axes
        self.table_bytes = self._gather.table_bytes

    def scratch_bytes(self, tile: Shape) -> int:
        run_bytes = 18 if self._operation.method.name == "mode" else 0
        return math.prod(tile) * (self._gather.room * (self._value_type.itemsize + run_bytes) + 48)

    def run(self, source: np.ndarray, target: np.ndarray, region: Region) -> None:
        if not is_dense_from(source, self._gather.arrangement.axis):
            source = scratch.copy("dense source", source)
        values = scratch.array("windows", (target.size, self._gather.room), self._value_type)
        counts = scratch.array("counts", target.shape, _COUNT)
        self._gather.run_with(source, counts, region, values)
        counts = counts.reshape(-1)
        # NumPy's stable sort of bytes is a radix sort; its other one is vectorised for wider types only.
        values.sort(kind="stable" if values.itemsize == 1 else None)
        usable = np.maximum(counts, 1)
        places = (
            self._mode_places(values, usable)
            if self._operation.method.name == "mode"
            else self._ranks(usable)
        )
        picked = values[np.arange(len(values)), places]
        voxels = self._operation.encoding
        if voxels.ignore is not None:
            picked[counts == 0] = voxels.fill if voxels.scaling else voxels.ignore
        if picked.dtype.kind == "f":
            picked[counts < 0] = np.nan
        target[...] = picked.reshape(target.shape)

    def _ranks(self, counts: np.ndarray) -> np.ndarray:
        distinct, which = np.unique(counts, return_inverse=True)
        return np.array([self._operation.rank(int(count)) for count in distinct])[which]

    def _mode_places(self, values: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """For each sorted row, a place inside its longest run."""
        room = values.shape[1]
        places = np.arange(room, dtype=np.min_scalar_type(-room))
        starts = np.zeros(values.shape, places.dtype)
        np.multiply(values[:, 1:] != values[:, :-1], places[1:], out=starts[:, 1:])
        np.maximum.accumulate(starts, axis=1, out=starts)
        lengths = np.subtract(places, starts, out=starts)
        if counts.min() < room:
            lengths[places >= counts[:, None]] = -1
        if self._operation.descending:
            return room - 1 - lengths[:, ::-1].argmax(axis=1)
        return lengths.argmax(axis=1)
