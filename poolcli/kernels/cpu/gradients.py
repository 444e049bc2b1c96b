"""The steps that compute DZDX. Each voxel gathers from its windows in one fixed order, whatever the block."""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from poolcli.kernels.cpu.folding import Fold
from poolcli.kernels.cpu.launch import Launcher, Visitor
from poolcli.kernels.cpu.specs import WindowSpec, WinnerSpec
from poolcli.kernels.cpu.tables import Arrangement, pitches, slot_pitches, tables_for
from poolcli.kernels.scratch import scratch
from poolcli.kernels.tiling import TiledStep, is_dense_from
from poolcli.model.grid import relative
from poolcli.model.operation import Encoding, Gradient
from poolcli.model.transposed import Surroundings, transposed
from poolcli.model.volume import Region, Shape
from poolcli.model.window import Reach, Sliding, Window, input_region, parts

_FLOAT64 = np.dtype("float64")
_WINNER_LANES = 512


def _spans(reaches: Sequence[Reach], tile: Shape) -> Shape:
    return tuple(reach.span(size) for reach, size in zip(reaches, tile, strict=True))


class _GradientStep(TiledStep):
    """Its inputs are X, unless that is not needed, and DZDY."""

    def __init__(self, operation: Gradient) -> None:
        super().__init__(operation)
        self._operation = operation
        self._upstream = operation.upstream
        self._holders = tuple(transposed(window) for window in operation.windows)
        self._surroundings = tuple(Surroundings(window) for window in operation.windows)
        if self.kernel_type == np.float16:
            self.kernel_type = _FLOAT64  # Shares are added up first, and rounded once.

    def _reach(self, axis: int, outputs: int) -> int:
        # Even tiles mostly end where windows do, so the worst case of Surroundings would mislead the tiling.
        window = self._operation.windows[axis]
        pace = math.ceil(window.pace)
        return min(-(-outputs // pace) * pace + 2 * max(window.span(1) - pace, 0), window.length)

    def _gradient(self, stored: np.ndarray, dtype: np.dtype) -> np.ndarray:
        gradient = scratch.copy("gradient", stored, dtype)
        if scaling := self._upstream.scaling:
            gradient *= scaling.slope
            gradient += scaling.intercept
        return gradient

    def _regions(self, region: Region) -> tuple[Region, Region, Region]:
        """The windows that meet `region`; then their voxels, and `region`, as indices into X's tile."""
        windows, around = input_region(self._holders, region), input_region(self._surroundings, region)
        return (
            windows,
            relative(input_region(self._operation.windows, windows), around),
            relative(region, around),
        )


class SpreadStep(_GradientStep):
    """For avg and sum: the gradient is itself a sum, over the transposed windows."""

    def __init__(self, operation: Gradient) -> None:
        super().__init__(operation)
        self._line = Arrangement.of(operation.windows).axis
        self._spreading = self._holders
        window = operation.windows[self._line]
        if isinstance(window, Sliding) and 1 < window.stride <= window.length:
            # With zeros between its values, DZDY spreads along the line by a sliding window, which vectorises.
            low = window.extent - 1 - window.low
            stuffed = Sliding(
                window.length + window.low, window.length, window.kernel, 1, window.dilation, low
            )
            self._spreading = (*self._holders[: self._line], stuffed, *self._holders[self._line + 1 :])
        self._spread = Fold(self._spreading, Encoding(_FLOAT64), "sum", self.kernel_type)
        self._count = Fold(operation.windows, Encoding(np.dtype(bool)), "sum", _FLOAT64)
        self.whole_axes = max(self._spread.whole_axes, self._count.whole_axes * operation.encoding.skips)
        self.dense_from = self._spread.dense_from

    def working_bytes(self, tile: Shape) -> int:
        windows = _spans(self._holders, tile)
        working = (
            self._spread.scratch_bytes(tile)
            + 24 * math.prod(windows)
            + 8 * math.prod(_spans(self._spreading, tile))
        )
        if self._operation.encoding.skips:
            working += 3 * math.prod(_spans(self._surroundings, tile)) + self._count.scratch_bytes(windows)
        return working

    def table_bytes(self, tile: Shape) -> int:
        return self._spread.table_bytes(tile)

    def compute_tile(self, inputs: Sequence[np.ndarray], target: np.ndarray, region: Region) -> None:
        operation = self._operation
        windows, held, own = self._regions(region)
        gradient = self._gradient(inputs[-1], _FLOAT64)
        counted = self._counted(inputs[0]) if operation.encoding.skips else None
        if operation.method.divides:
            real, weight = _window_sizes(parts(operation.windows, windows), operation.count_pad)
            if counted is not None:
                present = scratch.array("present", gradient.shape, _FLOAT64)
                self._count.run(counted[held], present, windows)
                weight = np.maximum(present + (weight - real), 1)
            gradient /= weight
        if self._spreading is not self._holders:
            gradient = self._stuffed(gradient, windows[self._line].start, region[self._line])
        self._spread.run(gradient, target, region)
        if counted is not None:
            np.copyto(target, 0, where=~counted[own])

    def _stuffed(self, gradient: np.ndarray, first_window: int, voxels: slice) -> np.ndarray:
        """`gradient` with each window's value where that window starts along the padded line."""
        axis, stride = self._line, int(self._operation.windows[self._line].pace)
        places = self._spreading[axis].inputs(voxels)
        shape = (*gradient.shape[:axis], places.stop - places.start, *gradient.shape[axis + 1 :])
        stuffed = scratch.array("stuffed", shape, _FLOAT64)
        stuffed.fill(0)
        first = -(-places.start // stride)
        starts = stuffed.swapaxes(0, axis)[first * stride - places.start :: stride]
        values = gradient.swapaxes(0, axis)[first - first_window :][: len(starts)]
        starts[: len(values)] = values
        return stuffed

    def _counted(self, stored: np.ndarray) -> np.ndarray:
        voxels = self._operation.encoding
        counted = stored == stored if voxels.omit_nan else np.ones(stored.shape, bool)
        return counted if voxels.ignore is None else counted & (stored != stored.dtype.type(voxels.ignore))


@functools.lru_cache(maxsize=4)
def _window_sizes(windows: tuple[Window, ...], count_pad: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each window's real voxels and divisor, with length 1 along the axes where they do not vary."""
    real = weight = np.ones([1] * len(windows))
    for axis, window in enumerate(windows):
        if not window.is_identity:
            taps = window.taps()
            shape = [-1 if other == axis else 1 for other in range(len(windows))]
            own_real, own_weight = (
                (sizes[:1] if (sizes == sizes[0]).all() else sizes).reshape(shape)
                for sizes in (taps.real, taps.padded if count_pad else taps.real)
            )
            real, weight = real * own_real, weight * own_weight
    return real, weight


class _ScatterStep(_GradientStep):
    """Visits the windows that meet a tile in storage order, and adds their shares into a copy of its surroundings."""

    _gradient_type: np.dtype = _FLOAT64
    _total_type: np.dtype = _FLOAT64

    def __init__(self, operation: Gradient, arrangement: Arrangement) -> None:
        super().__init__(operation)
        self._launch = Launcher(operation.encoding, operation.power)
        self._arrangement = arrangement
        self.whole_axes = arrangement.channel_axes
        self.dense_from = len(self.shape)

    @abstractmethod
    def _scatter(
        self, source: np.ndarray, gradient: np.ndarray, totals: np.ndarray, windows: Region
    ) -> None: ...

    def working_bytes(self, tile: Shape) -> int:
        voxel_bytes = self._total_type.itemsize + self._operation.encoding.dtype.itemsize
        gradient_bytes = math.prod(_spans(self._holders, tile)) * self._gradient_type.itemsize
        return math.prod(_spans(self._surroundings, tile)) * voxel_bytes + gradient_bytes

    def table_bytes(self, tile: Shape) -> int:
        return self._arrangement.table_bytes(self._operation.windows, _spans(self._holders, tile))

    def _share_offsets(self, source: np.ndarray, target: np.ndarray) -> bool:
        """Whether one offset of 32 bits finds a voxel in both."""
        is_near = (
            sum(abs(pitch) * length for pitch, length in zip(pitches(source), source.shape, strict=True))
            < 2**31
        )
        are_dense = all(is_dense_from(array, self._arrangement.axis) for array in (source, target))
        return is_near and are_dense and pitches(source) == pitches(target)

    def compute_tile(self, inputs: Sequence[np.ndarray], target: np.ndarray, region: Region) -> None:
        windows, held, own = self._regions(region)
        source = inputs[0][held]
        in_place = held == own and target.dtype == self._total_type and self._share_offsets(source, target)
        if not in_place and not is_dense_from(source, 0):
            source = scratch.copy("dense source", source)
        totals = target if in_place else scratch.array("totals", source.shape, self._total_type)
        totals.fill(0)
        self._scatter(source, self._gradient(inputs[1], self._gradient_type), totals, windows)
        if in_place:
            return
        shared = tuple(
            slice(max(one.start, other.start), max(one.start, other.start, min(one.stop, other.stop)))
            for one, other in zip(held, own, strict=True)
        )
        if shared != own:
            target.fill(0)
        with np.errstate(over="ignore"):
            target[relative(shared, own)] = totals[relative(shared, held)]


class WinnerStep(_ScatterStep):
    def __init__(self, operation: Gradient) -> None:
        super().__init__(operation, Arrangement.of(operation.windows))
        if self._upstream.value_type == np.float32:
            self._gradient_type = np.dtype("float32")
        if not any(window.shares_voxels for window in operation.windows):
            self._total_type = self.kernel_type  # One share at most, so there is nothing to round twice.
        self._slots = slot_pitches(operation.windows, self._arrangement, operation.tie_order)
        largest_tile = max(
            math.prod(_spans(self._surroundings, (1,) * len(self.shape))) * 64, self.tile_bytes
        )
        self._index = np.dtype("int32" if largest_tile < 2**29 else "int64")
        self._spec = WinnerSpec(
            self._launch.reader,
            self._arrangement.line,
            operation.takes_largest,
            self._gradient_type.name,
            self._total_type.name,
            self._index.name,
        )

    def _scatter(self, source: np.ndarray, gradient: np.ndarray, totals: np.ndarray, windows: Region) -> None:
        arrangement, own = self._arrangement, parts(self._operation.windows, windows)
        strip = max(_WINNER_LANES // arrangement.line.channels, 1)
        tables = tables_for(
            arrangement, own, own, False, pitches(source), pitches(gradient), strip, self._slots
        )
        lanes = tables.header.strip * arrangement.line.channels
        value_bytes, index_bytes = (
            lanes * each.itemsize for each in (self._spec.reader.value_type, self._index)
        )
        self._launch(
            self._spec,
            tables,
            source,
            gradient,
            item_bytes=(self._operation.encoding.dtype.itemsize, self._gradient_type.itemsize),
            dense_from=arrangement.axis,
            twin=totals,
            buffers=(*[tables.list_bytes] * 2, value_bytes, index_bytes, index_bytes),
        )


class NormStep(_ScatterStep):
    def __init__(self, operation: Gradient) -> None:
        super().__init__(operation, Arrangement.of(operation.windows, listed=True))
        spec = WindowSpec(self._launch.reader, "norm gradient", _FLOAT64.name)
        self._visitor = Visitor(operation.windows, spec, self._launch)

    def _scatter(self, source: np.ndarray, gradient: np.ndarray, totals: np.ndarray, windows: Region) -> None:
        self._visitor.run_with(source, gradient, windows, twin=totals)
