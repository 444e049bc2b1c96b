"""Runs the kernels that visit one window at a time."""

from __future__ import annotations

import math

import numpy as np

from poolcli.kernels.launch import Launcher
from poolcli.kernels.specs import WindowSpec
from poolcli.kernels.tables import Arrangement, pitches, tables_for
from poolcli.model.grid import relative, tiles
from poolcli.model.volume import Region, Shape, region_shape
from poolcli.model.window import Window, input_region, parts

_MOST_COLUMNS = 2**13
_NO_EXTRA = np.empty(0)


class Visitor:
    def __init__(
        self, windows: tuple[Window, ...], spec: WindowSpec, launch: Launcher, count_pad: bool = False
    ) -> None:
        self._windows = windows
        self._spec = spec
        self._launch = launch
        self._count_pad = count_pad
        self.arrangement = Arrangement.of(windows, listed=True)
        self.room = math.prod(window.most_taps for window in windows)

    def table_bytes(self, tile: Shape) -> int:
        return self.arrangement.table_bytes(self._windows, tile)

    def run(self, source: np.ndarray, target: np.ndarray, region: Region) -> None:
        """For jobs with no extra array. A long line is taken in pieces, since every column gets listed."""
        piece_shape = list(region_shape(region))
        piece_shape[self.arrangement.axis] = _MOST_COLUMNS
        reach = input_region(self._windows, region)
        for piece in tiles(region, tuple(piece_shape)):
            inputs = source[relative(input_region(self._windows, piece), reach)]
            self.run_with(inputs, target[relative(piece, region)], piece)

    def run_with(
        self,
        source: np.ndarray,
        target: np.ndarray,
        region: Region,
        rows: np.ndarray = _NO_EXTRA,
        twin: np.ndarray | None = None,
    ) -> None:
        """`rows` has room for each window's values. `twin` is laid out like the source."""
        assert rows is _NO_EXTRA or rows.shape == (target.size, self.room)
        windows = parts(self._windows, region)
        tables = tables_for(
            self.arrangement, windows, windows, self._count_pad, pitches(source), pitches(target), 1
        )
        self._launch(
            self._spec,
            tables,
            source,
            target,
            item_bytes=(np.dtype(self._spec.reader.dtype).itemsize, np.dtype(self._spec.result).itemsize),
            dense_from=self.arrangement.axis,
            extras=(np.array([self.room]), *([rows] if twin is None else [])),
            twin=twin,
            buffers=(tables.list_bytes,),
        )
