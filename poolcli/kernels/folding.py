"""Runs a fold over a tile: picks its accumulators, and the passes that make it cheapest."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from poolcli.errors import DataError
from poolcli.kernels.launch import Launcher, is_dense_from
from poolcli.kernels.passes import FoldPass, ScanPass
from poolcli.kernels.scratch import scratch
from poolcli.kernels.specs import Reader, Reduction, WindowSpec
from poolcli.kernels.tables import SHORTEST_GOOD_ROW, Arrangement, is_small
from poolcli.kernels.visiting import Visitor
from poolcli.model.methods import integer_range
from poolcli.model.operation import Encoding
from poolcli.model.volume import Region, Shape
from poolcli.model.window import Sliding, Window, parts

Kind = Literal["largest", "smallest", "mean", "sum", "norm"]

# Merging each input row this often straight from the source still beats a pass of its own.
_MOST_DIRECT_OVERLAP = 9
# So many float64 roundings stay within 1e-14; a deeper sum carries its error along.
_MOST_ROUNDINGS = 85
_LARGEST_PLAIN_POWER = 4
_SHORTEST_ROW_BYTES = 64


def _integer_reduction(reader: Reader, kind: Kind, voxels: int) -> Reduction:
    lowest, highest = integer_range(np.dtype(reader.dtype))
    paired = highest >= 2**32
    # One step of slack leaves room for the half that rounding adds.
    bound = (min(highest, 2**32 - 1) + 1) * voxels
    if bound >= 2**63:
        raise DataError(f"a window of {voxels:,} {reader.dtype} voxels is too large to sum exactly.")
    lanes = ("int16" if lowest else "uint16", "int32", "int64")
    lane = next(name for name in lanes if bound <= np.iinfo(name).max)
    # Under these bounds, a rounded quotient is a half only if the exact one is.
    quotient = "float32" if bound <= 2**23 else "float64" if bound <= 2**52 else "int64"
    return Reduction(reader, kind, lane, paired, quotient)


def _reduction(reader: Reader, kind: Kind, voxels: int, power: float) -> Reduction:
    if kind in ("largest", "smallest"):
        return Reduction(reader, kind, reader.value_type.name)
    if kind == "norm":
        is_plain = power == int(power) and power <= _LARGEST_PLAIN_POWER
        return Reduction(reader, kind, "float64", power=int(power) if is_plain else 0)
    if reader.value_type.kind == "f":
        return Reduction(reader, kind, "float64")
    return _integer_reduction(reader, kind, voxels)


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


class Folder:
    """`result` is a type that the kernel can write without losing or wrapping a value."""

    def __init__(
        self,
        windows: tuple[Window, ...],
        voxels: Encoding,
        kind: Kind,
        result: np.dtype,
        *,
        largest_divisor: int | None = None,
        count_pad: bool = False,
        power: float = 1.0,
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
        self._reduction = _reduction(self._launch.reader, kind, max(full, 2**18 * is_small(windows)), power)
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
                raise DataError("a sum overflows 64 bits. Use --dtype float64, or avg.")
            self._redo.run(source, target, region)


def _suits_scan(windows: tuple[Window, ...], axis: int) -> bool:
    window = windows[axis]
    return (
        isinstance(window, Sliding)
        and window.dilation == 1
        and window.overlap > 3
        and axis < len(windows) - 1
    )
