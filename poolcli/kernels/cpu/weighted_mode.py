"""The step for the mode of weighted windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from poolcli.kernels.cpu.launch import Launcher
from poolcli.kernels.cpu.specs import WeightedModeSpec
from poolcli.kernels.cpu.tables import is_small, pitches
from poolcli.kernels.cpu.weights import (
    Lines,
    WeighedAxis,
    WeightTables,
    planes_of,
    weight_tables,
    with_arrays,
)
from poolcli.kernels.specs import pick_of
from poolcli.kernels.tiling import TiledStep, dense_pitches
from poolcli.model.operation import Operation
from poolcli.model.volume import Region, Shape
from poolcli.model.window import Window, parts

_SLIVER = 0.01


@functools.lru_cache(maxsize=64)
def _mode_tables(
    windows: tuple[Window, ...], pitches: tuple[Shape, Shape], slots: Shape, most_values: int
) -> WeightTables:
    """Weights count in voxels here, since ties are judged in those."""
    axes = []
    for window in windows:
        first, counts, weights, unit = window.weights()
        axes.append(WeighedAxis(first, counts, weights / unit, weights.cumsum(axis=1)[:, -1] / unit))
    columns = axes[-1]
    tables = weight_tables(
        axes, tuple(window.length for window in windows), *pitches, columns.weights.shape[1]
    )
    from_zero = [axis._replace(first=axis.first * 0) for axis in axes[:-2]]
    plane_slots = planes_of(from_zero, slots, slots)[0].first
    # Vectors take four taps and four outputs at a time, and must not read past the end of a row.
    (outputs, taps), length = columns.weights.shape, windows[-1].length
    pitch = -(-taps // 4) * 4
    starts = np.minimum(columns.first, max(length - pitch, 0))
    shares = np.zeros((outputs + 3, 2 * pitch))
    # Shares cannot tell a tie in a window that is a mere sliver.
    scales = (columns.divisors > _SLIVER) / np.maximum(columns.divisors, _SLIVER)
    places = (columns.first - starts)[:, None] + np.arange(taps)
    np.put_along_axis(shares[:outputs], places, columns.weights * scales[:, None], axis=1)
    middles = columns.first + (2 * columns.weights.cumsum(axis=1) < columns.divisors[:, None]).sum(axis=1)
    hash_bits = most_values.bit_length() + 1
    header = tables.header._replace(
        share_pitch=pitch,
        row_slots=slots[-2],
        column_slots=slots[-1],
        hash_shift=64 - hash_bits,
        hash_mask=2**hash_bits - 1,
    )
    extras = plane_slots, np.pad(middles, (0, 3)), np.pad(starts, (0, 3)), shares[:, :pitch]
    return with_arrays(tables, header, (*tables.arrays[1:], *extras))


class WeightedModeStep(TiledStep):
    def __init__(self, operation: Operation) -> None:
        super().__init__(operation)
        self._windows, self._lines = operation.windows, Lines(operation.windows)
        self._launch = Launcher(operation.encoding)
        self._itemsize = operation.encoding.dtype.itemsize
        self._most_values = min(operation.most_voxels, 256**self._itemsize)
        arranged = self._lines.arranged(self._windows)
        self._groups = -(-arranged[-1].most_taps // 4)
        is_short = self._groups == 1 and not is_small(self._windows)
        self._spec = WeightedModeSpec(
            self._launch.reader, self.kernel_type.name, pick_of(operation), is_short
        )
        self._rows = math.prod(window.most_taps for window in arranged[:-1]) + 2
        slots = [0] * len(arranged)
        in_order = dense_pitches([self._windows[axis].most_taps for axis in operation.tie_order])
        for axis, pitch in zip(operation.tie_order, in_order, strict=True):
            slots[self._lines.axis(axis)] = pitch
        self._slots = tuple(slots)
        self.dense_from = len(self.shape) - 1

    def working_bytes(self, tile: Shape) -> int:
        longest = max(window.span(size) for window, size in zip(self._windows, tile, strict=True))
        copied = (self._input_voxels(tile) * self._itemsize + 8 * math.prod(tile)) * bool(self._lines.moved)
        return (
            (28 + 8 * self._groups) * self._rows
            + 64 * self._most_values
            + 4 * longest
            + 16 * max(tile)
            + copied
            + 16 * self.table_bytes(tile)
        )

    def table_bytes(self, tile: Shape) -> int:
        return self._lines.table_bytes(self._windows, tile)

    def compute_tile(self, inputs: Sequence[np.ndarray], target: np.ndarray, region: Region) -> None:
        source, lines = self._lines.source(inputs[0]), self._lines.target(target)
        windows = self._lines.arranged(parts(self._windows, region))
        tables = _mode_tables(windows, (pitches(source), pitches(lines)), self._slots, self._most_values)
        head, rows, values = tables.header, 8 * self._rows, 8 * self._most_values
        self._launch(
            self._spec,
            tables,
            source,
            lines,
            item_bytes=(self._itemsize, self.kernel_type.itemsize),
            dense_from=source.ndim - 1,
            buffers=(
                *[rows] * 4,
                4 * head.length,
                8 * head.outputs + 8,
                8 * head.outputs + 24,
                rows * self._groups,
                8 * head.hash_mask + 8,
                values,
                values,
                2 * values,
            ),
        )
        if lines.dtype.kind == "f":
            lines += 0  # Which of two zeros stands for both depends on the stage that settled a window.
        self._lines.deliver(lines, target)
