"""The step for max and min with each winner's index."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from poolcli.kernels.cpu.launch import Launcher
from poolcli.kernels.cpu.specs import IndicesSpec
from poolcli.kernels.cpu.tables import Arrangement, is_small, pitches, tables_for
from poolcli.kernels.scratch import scratch
from poolcli.kernels.specs import Reader
from poolcli.kernels.tiling import TiledStep, contiguous, is_dense_from, tile_inputs
from poolcli.model.grid import relative, tiles
from poolcli.model.numbering import INDEX_TYPE, NO_INDEX, Numbering
from poolcli.model.operation import Indices
from poolcli.model.step import Result
from poolcli.model.volume import Region, Shape, region_shape
from poolcli.model.window import input_region, parts

_LANES = (32, 8, 4, 1)
_WIDEST_PICK = 64  # The most elements from which one vector of windows picks its taps.


class IndicesStep(TiledStep):
    def __init__(self, operation: Indices) -> None:
        super().__init__(operation)
        self._windows, self._numbering = windows, numbering = operation.windows, operation.numbering
        self._ranking = numbering.in_order(operation.tie_order)
        self._values = Reader.of(operation.encoding).value_type
        self._launch = Launcher(replace(operation.encoding, dtype=self._values))
        self._arrangement = arrangement = Arrangement.of(windows)
        self.whole_axes, self.dense_from = arrangement.channel_axes, arrangement.axis
        across = [axis for axis in arrangement.outer_axes(len(windows)) if windows[axis].most_taps > 1]
        in_order = across == sorted(across, key=operation.tie_order.index) and not operation.encoding.skips
        self._is_tuned = not is_small(windows)
        self._spec = IndicesSpec(
            self._launch.reader,
            arrangement.line,
            operation.takes_largest,
            rank="int32" if numbering.voxels < 2**31 - 2 else "int64",
            lanes=1,
            outputs=1,
            in_order=in_order and self._is_tuned,
        )

    @property
    def results(self) -> tuple[Result, ...]:
        (values,) = super().results
        return values, values._replace(dtype=INDEX_TYPE)

    def working_bytes(self, tile: Shape) -> int:
        return math.prod(tile) * (INDEX_TYPE.itemsize + 3 * self._values.itemsize)

    def table_bytes(self, tile: Shape) -> int:
        axis, _, line = self._arrangement
        lines = 8 * self._windows[axis].span(tile[axis]) * line.channels if tile[axis] > 1 else 0
        return lines + self._arrangement.table_bytes(self._windows, tile)

    def fill(self, inputs: Sequence[np.ndarray], outs: Sequence[np.ndarray], region: Region) -> None:
        copied_bytes = 0 if self._is_walkable(inputs[0]) else self._values.itemsize
        for tile in tiles(region, self.tile_for(region_shape(region), copied_bytes)):
            values, indices = (out[relative(tile, region)] for out in outs)
            with contiguous(indices, INDEX_TYPE, "winners") as winners:
                self._find(tile_inputs(self, inputs, region, tile)[0], values, winners, tile)

    def compute_tile(self, inputs: Sequence[np.ndarray], target: np.ndarray, region: Region) -> None:
        self._find(inputs[0], target, scratch.array("winners", target.shape, INDEX_TYPE), region)

    def _is_walkable(self, source: np.ndarray) -> bool:
        return source.dtype == self._values and is_dense_from(source, self.dense_from)

    def _spec_for(self, length: int, outputs: int) -> IndicesSpec:
        """With the widest vectors that a tile's line fills."""
        if not self._is_tuned:
            return self._spec
        kernel, stride, _, channels = self._spec.line
        most = min(outputs, 16 // channels, _WIDEST_PICK // (stride * channels)) if kernel else 1
        return self._spec._replace(
            lanes=next(lanes for lanes in _LANES if lanes <= length * channels),
            outputs=1 << max(most.bit_length() - 1, 0),
        )

    def _find(self, source: np.ndarray, values: np.ndarray, winners: np.ndarray, region: Region) -> None:
        arrangement, windows = self._arrangement, parts(self._windows, region)
        axis, rank_pitches = arrangement.axis, self._ranking.pitches
        spec = self._spec_for(windows[axis].length, windows[axis].count)
        if not self._is_walkable(source):
            source = scratch.copy("dense source", source, self._values)
        tables, ranks = (
            tables_for(arrangement, windows, windows, False, each, pitches(winners), 1)
            for each in (pitches(source), rank_pitches)
        )
        origin = self._ranking.index_of([part.start for part in input_region(self._windows, region)])
        head, line = tables.header, arrangement.line
        padded = max(head.low + head.length, (head.outputs - 1) * line.stride + line.extent)
        line_bytes = 8 * (padded * line.channels + _WIDEST_PICK)
        columns = _column_ranks(source.shape[axis:], rank_pitches[axis:], spec.rank)
        with contiguous(values, self._values, "values") as target:
            self._launch(
                spec,
                tables,
                source,
                target,
                item_bytes=(self._values.itemsize,) * 2,
                dense_from=axis,
                extras=(*ranks.arrays[:3], columns, np.array([origin], INDEX_TYPE), winners),
                buffers=(tables.list_bytes, tables.list_bytes, line_bytes, line_bytes),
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
