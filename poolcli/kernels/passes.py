"""One sweep of a fold over a tile: the fold kernel along some axes, or the scan kernel along one."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from poolcli.kernels.launch import Launcher, is_dense_from
from poolcli.kernels.scratch import address_of
from poolcli.kernels.specs import (
    LONGEST_DIRECT_WINDOW,
    SPLIT_TAPS,
    FoldSpec,
    Line,
    Reduction,
    ScanHeader,
    ScanSpec,
)
from poolcli.kernels.tables import SHORTEST_GOOD_ROW, Arrangement, entries, is_small, pitches, tables_for
from poolcli.model.volume import Shape
from poolcli.model.window import Sliding, Window

_LINE_BYTES = 12 * 2**10
_SCAN_STRIP_BYTES = 4 * 2**10
_SCAN_BYTES = 256 * 2**10
_LARGEST_GROUP = 9


class FoldPass:
    """Folds `windows`, which are the identity on the axes that other passes see to."""

    def __init__(
        self,
        windows: tuple[Window, ...],
        reduction: Reduction,
        *,
        takes_states: bool,
        result: np.dtype | None,
        shift: int = 0,
        line_axis: int | None = None,
    ) -> None:
        """With `line_axis`, the line is that axis, and it steps over the short ones that follow."""
        self.windows = windows
        self.arrangement = (
            Arrangement.of(windows) if line_axis is None else Arrangement.along(windows, line_axis, 0)
        )
        axis, _, line = self.arrangement
        rows = math.prod(windows[outer].most_taps for outer in self.arrangement.outer_axes(len(windows)))
        stepped = windows[axis + 1 :] if line_axis is not None else ()
        self.spec = FoldSpec(
            reduction,
            takes_states,
            None if result is None else result.name,
            line,
            group=1 if is_small(windows) else _group(rows),
            shift=shift,
            source_step=math.prod(window.length for window in stepped),
            target_step=math.prod(window.count for window in stepped),
        )
        self.dense_from = axis
        self._state_bytes = state_bytes = reduction.state_bytes
        self._item_bytes = (
            reduction.source_bytes(takes_states),
            state_bytes if result is None else result.itemsize,
        )
        fitting = _LINE_BYTES // (state_bytes * line.channels * line.stride) // 64 * 64
        self._strip = max(fitting, SHORTEST_GOOD_ROW // line.channels, 2 * line.extent // line.stride, 1)
        self.depth = -(-rows // self.spec.group) + 2 * self.spec.group + _line_depth(line, windows[axis])

    def _buffers(self, length: int, count: int) -> tuple[int, int, int]:
        """The bytes of the line, its folded form and the spare, for a line of so many inputs and outputs."""
        line = self.spec.line
        size = self._state_bytes * line.channels
        if not line.kernel:
            return length * size, 0, 0
        strip = min(self._strip, count)
        span = strip * line.stride + line.extent  # With room for a last cell to be read whole.
        spares = 0 if line.form == "direct" else _splits(line) + 2
        return span * size, strip * size, spares * span * size

    def scratch_bytes(self, tile: Shape) -> int:
        axis = self.arrangement.axis
        rows = math.prod(self.windows[outer].most_taps for outer in self.arrangement.outer_axes(len(tile)))
        return 16 * rows + sum(self._buffers(self.windows[axis].span(tile[axis]), tile[axis]))

    def run(
        self,
        launch: Launcher,
        source: np.ndarray,
        target: np.ndarray,
        windows: tuple[Window, ...],
        counted: tuple[Window, ...],
        count_pad: bool,
    ) -> bool:
        tables = tables_for(
            self.arrangement, windows, counted, count_pad, pitches(source), pitches(target), self._strip
        )
        buffers = (tables.list_bytes, *self._buffers(tables.header.length, tables.header.outputs))
        return launch(
            self.spec,
            tables,
            source,
            target,
            item_bytes=self._item_bytes,
            dense_from=self.dense_from,
            buffers=buffers,
        )


def _group(rows: int) -> int:
    """How many rows to merge in one sweep: all of a few, else a number that leaves the fewest over."""
    return rows if rows <= _LARGEST_GROUP else min(range(8, 3, -1), key=lambda group: rows % group)


def _line_depth(line: Line, window: Window) -> int:
    """The most roundings that folding along the line puts one value through."""
    if not line.kernel or line.form == "direct":
        return window.most_taps
    return 2 * LONGEST_DIRECT_WINDOW + SPLIT_TAPS * _splits(line)


def _splits(line: Line) -> int:
    return math.ceil(math.log(line.kernel, SPLIT_TAPS))


@dataclass(frozen=True)
class _ScanTables:
    source_shape: Shape
    target_shape: Shape
    arrays: tuple[np.ndarray, ...]
    addresses: tuple[int, ...]


@functools.lru_cache(maxsize=64)
def _scan_tables(
    window: Sliding,
    axis: int,
    dense_from: int,
    phase: int,
    strip: int,
    shape: Shape,
    both_pitches: tuple[Shape, Shape],
) -> _ScanTables:
    steps = np.array(both_pitches).T
    slabs = np.zeros((1, 2), np.int64)
    for outer in range(dense_from):
        if outer != axis:
            slabs = (slabs[:, None] + np.arange(shape[outer])[:, None] * steps[outer]).reshape(-1, 2)
    width = math.prod(shape[dense_from:])
    source_pitch, target_pitch = steps[axis]
    header = ScanHeader(
        len(slabs), window.count, window.kernel, phase, source_pitch, target_pitch, width, strip
    )
    arrays = tuple(
        np.ascontiguousarray(table, np.int64) for table in (header, slabs, entries(window, window, False))
    )
    source_shape, target_shape = (
        (*shape[:axis], size, *shape[axis + 1 :]) for size in (window.length, window.count)
    )
    return _ScanTables(source_shape, target_shape, arrays, tuple(map(address_of, arrays)))


class ScanPass:
    """Folds a sliding, undilated window along one axis that is not the last."""

    def __init__(
        self, windows: tuple[Window, ...], axis: int, reduction: Reduction, *, takes_states: bool
    ) -> None:
        self.windows = windows
        self.axis = axis
        self.spec = ScanSpec(reduction, takes_states)
        self.dense_from = len(windows) - 1
        self.depth = self._taps = windows[axis].most_taps
        self._state_bytes = state_bytes = reduction.state_bytes
        self._item_bytes = (
            reduction.source_bytes(takes_states),
            state_bytes,
        )
        strip_bytes = max(min(_SCAN_STRIP_BYTES, _SCAN_BYTES // self._taps), 512)
        self._strip = max(strip_bytes // state_bytes // 64, 1) * 64

    def scratch_bytes(self, tile: Shape) -> int:
        return (self._taps + 2) * self._strip * self._state_bytes

    def run(
        self, launch: Launcher, source: np.ndarray, target: np.ndarray, window: Window, origin: int
    ) -> None:
        """`origin` is where `source` starts along the axis, in the volume."""
        assert isinstance(window, Sliding)
        dense_from = next(axis for axis in range(self.axis + 1, source.ndim) if is_dense_from(source, axis))
        both_pitches = pitches(source), pitches(target)
        phase = origin % window.kernel
        tables = _scan_tables(window, self.axis, dense_from, phase, self._strip, source.shape, both_pitches)
        row_bytes = self._strip * self._state_bytes
        buffers = ((window.most_taps + 1) * row_bytes, row_bytes)
        launch(
            self.spec,
            tables,
            source,
            target,
            item_bytes=self._item_bytes,
            dense_from=dense_from,
            buffers=buffers,
        )
