"""The one place where arrays become bare pointers. Kernels check no bounds, so every extent is checked here."""

from __future__ import annotations

import math
from typing import Protocol

import numpy as np

from poolcli.kernels.cpu.loading import kernel_for
from poolcli.kernels.cpu.specs import Numbers, Spec, WindowSpec
from poolcli.kernels.cpu.tables import Arrangement, pitches, slot_pitches, tables_for
from poolcli.kernels.scratch import address_of, scratch
from poolcli.kernels.specs import Reader
from poolcli.kernels.tiling import is_dense_from
from poolcli.model.grid import relative, tiles
from poolcli.model.operation import Encoding
from poolcli.model.volume import Region, Shape, region_shape
from poolcli.model.window import Window, input_region, parts


class Described(Protocol):
    """Tables, with the shapes that their offsets were checked against."""

    @property
    def source_shape(self) -> Shape: ...
    @property
    def target_shape(self) -> Shape: ...
    @property
    def addresses(self) -> tuple[int, ...]: ...


def _same_layout(one: np.ndarray, other: np.ndarray) -> bool:
    steps = zip(one.shape, one.strides, other.strides, strict=True)
    return one.shape == other.shape and all(
        length == 1 or own * other.itemsize == others * one.itemsize for length, own, others in steps
    )


class Launcher:
    """Calls kernels with one set of reading rules."""

    def __init__(self, voxels: Encoding, power: float = 1.0) -> None:
        self.reader = Reader.of(voxels)
        slope, intercept = voxels.scaling or (1.0, 0.0)
        self._numbers = np.array(Numbers(slope, intercept, voxels.fill, power))
        self._ignored = np.array([voxels.ignore or 0], voxels.dtype)
        self._settings = address_of(self._numbers), address_of(self._ignored)

    def __call__(
        self,
        spec: Spec,
        tables: Described,
        source: np.ndarray,
        target: np.ndarray,
        *,
        item_bytes: tuple[int, int],
        dense_from: int,
        extras: tuple[np.ndarray, ...] = (),
        twin: np.ndarray | None = None,
        buffers: tuple[int, ...] = (),
    ) -> bool:
        """Run a kernel; True if it met an overflow.

        After the tables it gets `extras`, then `twin`, which it indexes with the source's offsets, then
        working memory of the sizes in `buffers`.
        """
        fits = (
            (source.shape, target.shape) == (tables.source_shape, tables.target_shape)
            and (source.itemsize, target.itemsize) == item_bytes
            and is_dense_from(source, dense_from)
            and is_dense_from(target, dense_from)
            and all(extra.flags.c_contiguous for extra in extras)
            and (twin is None or _same_layout(twin, source))
        )
        if not fits:
            raise AssertionError(f"arrays of {source.shape} and {target.shape} do not match {spec}")
        return bool(
            kernel_for(spec)(
                address_of(source),
                address_of(target),
                *self._settings,
                *tables.addresses,
                *map(address_of, extras if twin is None else (*extras, twin)),
                *(scratch.address(f"buffer {number}", size) for number, size in enumerate(buffers)),
            )
        )


_MOST_COLUMNS = 2**13
_NO_EXTRA = np.empty(0)


class Visitor:
    """Runs a kernel that visits one window at a time."""

    def __init__(
        self,
        windows: tuple[Window, ...],
        spec: WindowSpec,
        launch: Launcher,
        count_pad: bool = False,
        tie_order: Shape = (),
    ) -> None:
        self._windows = windows
        self._spec = spec
        self._launch = launch
        self._count_pad = count_pad
        self.arrangement = Arrangement.of(windows, listed=True)
        self._slots = slot_pitches(windows, self.arrangement, tie_order) if tie_order else ()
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
            self.arrangement,
            windows,
            windows,
            self._count_pad,
            pitches(source),
            pitches(target),
            1,
            self._slots,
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
