"""The step for max and min with each winner's index."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from poolcli.kernels.cpu.launch import Launcher
from poolcli.kernels.cpu.specs import IndicesSpec
from poolcli.kernels.cpu.tables import Arrangement, is_small, pitches, tables_for
from poolcli.kernels.scratch import scratch
from poolcli.kernels.tiling import TiledStep, contiguous, is_dense_from, tile_inputs
from poolcli.model.grid import relative, tiles
from poolcli.model.numbering import INDEX_TYPE, NO_INDEX, Numbering
from poolcli.model.operation import Indices
from poolcli.model.step import Result
from poolcli.model.volume import Region, Shape, region_shape
from poolcli.model.window import input_region, parts

_MOST_ROWS = 9  # In one sweep. Each takes a register for its rank.


class IndicesStep(TiledStep):
    def __init__(self, operation: Indices) -> None:
        super().__init__(operation)
        self._windows, self._numbering = windows, numbering = operation.windows, operation.numbering
        self._ranking = numbering.in_order(operation.tie_order)
        self._launch = Launcher(operation.encoding)
        self._arrangement = arrangement = Arrangement.of(windows)
        self.whole_axes, self.dense_from = arrangement.channel_axes, arrangement.axis
        across = [axis for axis in arrangement.outer_axes(len(windows)) if windows[axis].most_taps > 1]
        rows = math.prod(windows[axis].most_taps for axis in across)
        is_tuned = not is_small(windows)
        in_order = across == sorted(across, key=operation.tie_order.index) and not operation.encoding.skips
        self._spec = IndicesSpec(
            self._launch.reader,
            self.kernel_type.name,
            arrangement.line,
            operation.takes_largest,
            rank="int32" if numbering.count < 2**31 - 2 else "int64",
            group=-(-rows // -(-rows // _MOST_ROWS)) if is_tuned else 1,
            in_order=in_order and is_tuned,
        )

    @property
    def results(self) -> tuple[Result, ...]:
        (values,) = super().results
        return values, values._replace(dtype=INDEX_TYPE)

    def working_bytes(self, tile: Shape) -> int:
        return math.prod(tile) * (INDEX_TYPE.itemsize + self.kernel_type.itemsize)

    def table_bytes(self, tile: Shape) -> int:
        axis, _, line = self._arrangement
        lines = 8 * self._windows[axis].span(tile[axis]) * line.channels if tile[axis] > 1 else 0
        return lines + self._arrangement.table_bytes(self._windows, tile)

    def fill(self, inputs: Sequence[np.ndarray], outs: Sequence[np.ndarray], region: Region) -> None:
        copied_bytes = 0 if is_dense_from(inputs[0], self.dense_from) else inputs[0].itemsize
        for tile in tiles(region, self.tile_for(region_shape(region), copied_bytes)):
            values, indices = (out[relative(tile, region)] for out in outs)
            with contiguous(indices, INDEX_TYPE, "winners") as winners:
                self._find(tile_inputs(self, inputs, region, tile)[0], values, winners, tile)

    def compute_tile(self, inputs: Sequence[np.ndarray], target: np.ndarray, region: Region) -> None:
        self._find(inputs[0], target, scratch.array("winners", target.shape, INDEX_TYPE), region)

    def _find(self, source: np.ndarray, values: np.ndarray, winners: np.ndarray, region: Region) -> None:
        arrangement, spec, windows = self._arrangement, self._spec, parts(self._windows, region)
        axis, rank_pitches = arrangement.axis, self._ranking.pitches
        if not is_dense_from(source, axis):
            source = scratch.copy("dense source", source)
        tables, ranks = (
            tables_for(arrangement, windows, windows, False, each, pitches(winners), 1)
            for each in (pitches(source), rank_pitches)
        )
        origin = self._ranking.index([part.start for part in input_region(self._windows, region)])
        head, line = tables.header, arrangement.line
        padded = max(head.low + head.length, (head.outputs - 1) * line.stride + line.extent) * line.channels
        columns = _column_ranks(source.shape[axis:], rank_pitches[axis:], spec.rank)
        with contiguous(values, self.kernel_type, "values") as target:
            self._launch(
                spec,
                tables,
                source,
                target,
                item_bytes=(np.dtype(spec.reader.dtype).itemsize, self.kernel_type.itemsize),
                dense_from=axis,
                extras=(*ranks.arrays[:3], columns, np.array([origin], INDEX_TYPE), winners),
                buffers=(*[tables.list_bytes + 8 * spec.group] * 2, 8 * padded, 8 * padded),
            )
        if self._ranking != self._numbering:
            _renumber(winners, self._ranking, self._numbering)


@functools.lru_cache(maxsize=8)
def _column_ranks(shape: Shape, rank_pitches: Shape, dtype: str) -> np.ndarray:
    """For each element of a row, what its place in the row adds to its rank."""
    places = np.indices(shape, sparse=True)
    return np.sum([*np.broadcast_arrays(*map(np.multiply, places, rank_pitches))], axis=0).astype(dtype)


def _renumber(winners: np.ndarray, old: Numbering, new: Numbering) -> None:
    indices = sum(winners // old.pitches[axis] % old.lengths[axis] * new.pitches[axis] for axis in old.axes)
    np.copyto(winners, indices, where=winners != NO_INDEX)
