"""Runs a fold over a tile: picks its accumulators, and the passes that make it cheapest."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from poolcli.errors import DataError
from poolcli.kernels.cpu.launch import Launcher, Visitor
from poolcli.kernels.cpu.specs import (
    LONGEST_DIRECT_WINDOW,
    SPLIT_TAPS,
    FoldSpec,
    Line,
    Reduction,
    ScanHeader,
    ScanSpec,
    WindowSpec,
)
from poolcli.kernels.cpu.tables import SHORTEST_GOOD_ROW, Arrangement, entries, is_small, pitches, tables_for
from poolcli.kernels.scratch import address_of, scratch
from poolcli.kernels.specs import Reader
from poolcli.kernels.tiling import is_dense_from
from poolcli.model.conversion import integer_range, sum_overflow
from poolcli.model.operation import Encoding, FoldKind
from poolcli.model.volume import Region, Shape
from poolcli.model.window import Sliding, Window, parts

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


# Merging each input row this often straight from the source still beats a pass of its own.
_MOST_DIRECT_OVERLAP = 9
# So many float64 roundings stay within 1e-14; a deeper sum carries its error along.
_MOST_ROUNDINGS = 85
_LARGEST_PLAIN_POWER = 4
_SHORTEST_ROW_BYTES = 64


def _integer_reduction(reader: Reader, kind: FoldKind, voxels: int, narrows: bool) -> Reduction:
    lowest, highest = integer_range(np.dtype(reader.dtype))
    paired = highest >= 2**32
    # One step of slack leaves room for the half that rounding adds.
    bound = (min(highest, 2**32 - 1) + 1) * voxels
    if bound >= 2**63:
        raise DataError(f"a window of {voxels:,} {reader.dtype} voxels is too large to sum exactly.")
    lanes = ("int16" if lowest else "uint16", "int32", "int64")
    lane = next(name for name in lanes if bound <= np.iinfo(name).max)
    # Under these bounds, a rounded quotient is a half only if the exact one is.
    quotient = "float32" if bound <= 2**23 else "float64" if bound <= 2**52 and voxels < 2**28 else "int64"
    return Reduction(
        reader, kind, lane, paired, quotient, narrows=narrows and (paired or quotient == "int64")
    )


def _reduction(reader: Reader, kind: FoldKind, voxels: int, power: float, narrows: bool) -> Reduction:
    if kind in ("largest", "smallest"):
        return Reduction(reader, kind, reader.value_type.name)
    if kind == "norm":
        is_plain = power == int(power) and power <= _LARGEST_PLAIN_POWER
        return Reduction(reader, kind, "float64", power=int(power) if is_plain else 0)
    if reader.value_type.kind == "f":
        return Reduction(reader, kind, "float64")
    return _integer_reduction(reader, kind, voxels, narrows)


def _stages(windows: tuple[Window, ...], itemsize: int) -> tuple[list[set[int]], int | None]:
    """The axes that each pass folds, and the last pass' line if that is not the usual one."""
    arrangement = Arrangement.of(windows)
    line = arrangement.axis
    pooled = {axis for axis, window in enumerate(windows) if not window.is_identity}
    if is_small(windows):
        return [pooled], None
    outer = pooled - {line}
    stages: list[set[int]] = []
    while (
        len(outer) > 0 and math.prod(max(windows[axis].overlap, 1) for axis in outer) > _MOST_DIRECT_OVERLAP
    ):
        axis = max(sorted(outer), key=lambda axis: windows[axis].overlap)
        stages.append({axis})
        outer.remove(axis)

    row = windows[line].length * arrangement.line.channels
    long_axes = [axis for axis in range(line) if windows[axis].count > 1]
    if row * itemsize < _SHORTEST_ROW_BYTES and long_axes and windows[long_axes[-1]].count >= 2 * row:
        # Rows are too short to vectorise: pool the other axes with them as channels, then go across them.
        return [*stages, *filter(None, [outer]), pooled & {line}], long_axes[-1]
    stays_the_line = windows[line].count * arrangement.line.channels >= SHORTEST_GOOD_ROW
    if windows[line].pace < 1 and outer and stays_the_line:
        return [{line}, *stages, outer], None  # A growing line is cheapest while there are few rows.
    return [*stages, outer | (pooled & {line})], None


class Fold:
    """`result` is a type that the kernel can write without losing or wrapping a value."""

    def __init__(
        self,
        windows: tuple[Window, ...],
        voxels: Encoding,
        kind: FoldKind,
        result: np.dtype,
        *,
        largest_divisor: int | None = None,
        count_pad: bool = False,
        power: float = 1.0,
        narrows: bool = False,
    ) -> None:
        self._windows = windows
        self._launch = Launcher(voxels, power)
        self._count_pad = count_pad
        self._result = result
        full = largest_divisor or math.prod(window.most_taps for window in windows)
        shifts = kind == "mean" and full.bit_count() == 1 and full < 2**31 and not is_small(windows)
        self._shift = full.bit_length() - 1 if shifts else 0
        self._stages, self._line_axis = _stages(windows, voxels.dtype.itemsize)
        # Small volumes share the accumulators of one generous window, and so their kernel.
        self._reduction = _reduction(
            self._launch.reader, kind, max(full, 2**18 * is_small(windows)), power, narrows
        )
        self.passes = self._make_passes()
        is_float_sum = self._reduction.lane == "float64" and kind not in ("largest", "smallest")
        if (
            is_float_sum
            and result == np.float64
            and sum(each.depth for each in self.passes) > _MOST_ROUNDINGS
        ):
            self._reduction = self._reduction._replace(paired=True)
            self.passes = self._make_passes()
        self._state_type = np.dtype((np.void, self._reduction.state_bytes))
        self._redo = None
        if is_float_sum:
            spec = WindowSpec(self._launch.reader, f"redo {kind}", result.name)  # type: ignore[arg-type]
            self._redo = Visitor(windows, spec, self._launch, count_pad)
        first_whole = min(each.arrangement.axis for each in self.passes if isinstance(each, FoldPass)) + 1
        self.whole_axes = len(windows) - first_whole
        self.dense_from = first_whole - 1

    def _stage_windows(self, windows: tuple[Window, ...], stage: int) -> tuple[Window, ...]:
        done = set().union(*self._stages[:stage])
        return tuple(
            window
            if axis in self._stages[stage]
            else Sliding.identity(window.count if axis in done else window.length)
            for axis, window in enumerate(windows)
        )

    def _make_passes(self) -> list[FoldPass | ScanPass]:
        passes: list[FoldPass | ScanPass] = []
        for stage, axes in enumerate(self._stages):
            windows, takes_states = self._stage_windows(self._windows, stage), stage > 0
            if stage == len(self._stages) - 1:
                passes.append(
                    FoldPass(
                        windows,
                        self._reduction,
                        takes_states=takes_states,
                        result=self._result,
                        shift=self._shift,
                        line_axis=self._line_axis,
                    )
                )
            elif len(axes) == 1 and _suits_scan(windows, min(axes)):
                passes.append(ScanPass(windows, min(axes), self._reduction, takes_states=takes_states))
            else:
                passes.append(FoldPass(windows, self._reduction, takes_states=takes_states, result=None))
        return passes

    def _stage_shapes(self, tile: Shape) -> list[Shape]:
        """The shape of what each pass leaves, at most."""
        shape, shapes = [window.span(size) for window, size in zip(self._windows, tile, strict=True)], []
        for axes in self._stages:
            shape = [tile[axis] if axis in axes else size for axis, size in enumerate(shape)]
            shapes.append(tuple(shape))
        return shapes

    def scratch_bytes(self, tile: Shape) -> int:
        shapes = self._stage_shapes(tile)
        states = sorted(math.prod(shape) for shape in shapes[:-1])[-2:]
        buffers = max(each.scratch_bytes(shape) for each, shape in zip(self.passes, shapes, strict=True))
        return sum(states) * self._state_type.itemsize + buffers

    def table_bytes(self, tile: Shape) -> int:
        return sum(
            each.arrangement.table_bytes(each.windows, shape)
            for each, shape in zip(self.passes, self._stage_shapes(tile), strict=True)
            if isinstance(each, FoldPass)
        )

    def run(self, source: np.ndarray, target: np.ndarray, region: Region) -> None:
        """`source` is the reach of `region`, and `target` is dense from `dense_from` on."""
        if not is_dense_from(source, self.dense_from):
            source = scratch.copy("dense source", source)
        windows = parts(self._windows, region)
        current = source
        for stage, each in enumerate(self.passes[:-1]):
            own = self._stage_windows(windows, stage)
            states = scratch.array(
                f"states {stage % 2}", tuple(window.count for window in own), self._state_type
            )
            if isinstance(each, ScanPass):
                origin = self._windows[each.axis].inputs(region[each.axis]).start
                each.run(self._launch, current, states, own[each.axis], origin)
            else:
                each.run(self._launch, current, states, own, own, False)
            current = states
        last = self.passes[-1]
        assert isinstance(last, FoldPass)
        own = self._stage_windows(windows, len(self.passes) - 1) if len(self.passes) > 1 else windows
        if last.run(self._launch, current, target, own, windows, self._count_pad):
            if self._redo is None:
                raise sum_overflow()
            self._redo.run(source, target, region)


def _suits_scan(windows: tuple[Window, ...], axis: int) -> bool:
    window = windows[axis]
    return (
        isinstance(window, Sliding)
        and window.dilation == 1
        and window.overlap > 3
        and axis < len(windows) - 1
    )
