"""What a pyramid hands from level to level, so that each is rounded once: sums and counts, or extremes.

Totals are a few arrays of a level's shape. A device makes the first from level 0, and NumPy the few after that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from poolcli.kernels.arithmetic import HEADROOM
from poolcli.model.cascade import Cascade
from poolcli.model.grid import chunk_batches
from poolcli.model.methods import METHODS
from poolcli.model.operation import Encoding, Operation, part_type
from poolcli.model.step import Step
from poolcli.model.volume import Region, Shape, region_shape
from poolcli.model.window import Sliding, input_region, parts

Totals = Sequence[np.ndarray]

_FLOAT64, _INT64, _BOOL = np.dtype("float64"), np.dtype("int64"), np.dtype("bool")
_TILE_VOXELS = 2**18
# With so many bits in a sum, its float64 quotient is on the right side of every half.
_EXACT_BITS = 51


class Extremes:
    """The extreme of extremes is exact, so a level's totals are its values."""

    def __init__(self, cascade: Cascade, make_step: Callable[[Operation], Step]) -> None:
        self._steps = [*map(make_step, cascade.poolings)]
        self.types: tuple[np.dtype, ...] = (self._steps[0].dtype,)
        self.whole_axes = max(step.whole_axes for step in self._steps)
        self.working_bytes = 2 * self.types[0].itemsize

    def scratch_bytes(self, block: Shape) -> int:
        return self._steps[0].scratch_bytes(block)

    def of(self, voxels: np.ndarray, region: Region) -> Totals:
        return self.merged([voxels], 1, region)

    def merged(self, finer: Totals, level: int, region: Region) -> Totals:
        self._steps[level - 1].compute(finer, out := np.empty(region_shape(region), self.types[0]), region)
        return [out]

    def finish(self, totals: Totals, level: int, region: Region, out: np.ndarray) -> None:
        out[...] = totals[0]


class _Floats:
    """Values whose sum float64 holds: exactly for integers, and with digits to spare for narrow floats."""

    total_type = _FLOAT64

    def __init__(self, dtype: np.dtype) -> None:
        self.types = [dtype]

    def terms(self, values: np.ndarray) -> list[np.ndarray]:
        return [values]

    def mean(self, sums: Totals, counts: np.ndarray) -> np.ndarray:
        return sums[0] / counts


class _Doubles:
    """A sum of float64 may overflow, so a scaled one goes along."""

    total_type, types = _FLOAT64, (_FLOAT64, _FLOAT64)

    def terms(self, values: np.ndarray) -> list[np.ndarray]:
        return [values, values * HEADROOM]

    def mean(self, sums: Totals, counts: np.ndarray) -> np.ndarray:
        plain, scaled = sums
        rescued = np.where(np.isfinite(scaled), np.nan_to_num(scaled / counts / HEADROOM), scaled)
        return np.where(np.isfinite(plain), plain / counts, rescued)


class _Digits:
    """Integers as digits of so few bits that their sums fit in int64, the highest first."""

    total_type = _INT64

    def __init__(self, dtype: np.dtype, most_voxels: int) -> None:
        self._bits = min(62 - most_voxels.bit_length(), 32)
        self._shifts = range(0, 8 * dtype.itemsize, self._bits)[::-1]
        self._dtype = dtype
        self.types = [_INT64] * len(self._shifts)

    def terms(self, values: np.ndarray) -> list[np.ndarray]:
        highest, *lower = ((values >> shift).astype(_INT64) for shift in self._shifts)
        return [highest, *(digit & (2**self._bits - 1) for digit in lower)]

    def mean(self, sums: Totals, counts: np.ndarray) -> np.ndarray:
        """Long division. The quotient may wrap on its way, as uint64 does in int64, and still ends right."""
        divisor = np.maximum(counts, 1).astype(_INT64)
        quotient, rest = np.divmod(sums[0], divisor)
        for total in sums[1:]:
            digit, rest = np.divmod((rest << self._bits) + total, divisor)
            quotient = (quotient << self._bits) + digit
        return (quotient + (2 * rest + (quotient & 1) > divisor)).astype(self._dtype)


def _summation(dtype: np.dtype, most_voxels: int) -> _Floats | _Doubles | _Digits:
    if dtype.kind in "iu" and 8 * dtype.itemsize + most_voxels.bit_length() > _EXACT_BITS:
        return _Digits(dtype, most_voxels)
    return _Doubles() if dtype == _FLOAT64 else _Floats(dtype)


def _components(array: np.ndarray) -> tuple[np.ndarray, ...]:
    return (array.real, array.imag) if array.dtype.kind == "c" else (array,)


class Sums:
    """The sums of each component of the values. Where voxels are skipped, counts follow them."""

    def __init__(self, cascade: Cascade, make_step: Callable[[Operation], Step]) -> None:
        self._cascade, self._encoding = cascade, (encoding := cascade.poolings[0].encoding)
        is_complex = encoding.dtype.kind == "c"
        most_voxels = math.prod(each.most_taps for each in cascade.windows(0, cascade.levels - 1))
        self._summation = _summation(part_type(encoding.dtype) if is_complex else encoding.dtype, most_voxels)
        terms = [(dtype, self._summation.total_type) for dtype in self._summation.types] * (1 + is_complex)
        self._sums = len(terms)
        # A window with nothing to count is the ignored value if it met that, and else NaN.
        self._tells_apart = encoding.omit_nan and encoding.ignore is not None
        terms += [(_BOOL, _FLOAT64)] * (encoding.skips + self._tells_apart)
        self._windows = cascade.windows(0, min(cascade.first_totals, cascade.levels - 1))
        self._steps = [
            make_step(Operation(METHODS["sum"], self._windows, Encoding(dtype), total))
            for dtype, total in terms
        ]
        self.types = tuple(total for _, total in terms)
        self.whole_axes = max(step.whole_axes for step in self._steps)
        self.working_bytes = 8 * (2 * len(terms) + 2 * len(self._summation.types))
        self._is_plain = len(terms) == 1 and isinstance(self._summation, _Floats)
        self._window_voxels = math.prod(window.most_taps for window in self._windows)

    def scratch_bytes(self, block: Shape) -> int:
        tile = min(max(_TILE_VOXELS, self._window_voxels), math.prod(block) * self._window_voxels)
        return self._steps[0].scratch_bytes(block) + (
            0 if self._is_plain else 8 * (len(self.types) + 1) * tile
        )

    def of(self, voxels: np.ndarray, region: Region) -> Totals:
        shape = region_shape(region)
        totals = [np.empty(shape, dtype) for dtype in self.types]
        if self._is_plain:
            self._steps[0].compute([voxels], totals[0], region)
            return totals
        unit = [length if axis >= len(shape) - self.whole_axes else 1 for axis, length in enumerate(shape)]
        most = max(_TILE_VOXELS // self._window_voxels // math.prod(unit), 1)
        windows = parts(self._windows, region)
        for tile, inside in chunk_batches(region, tuple(unit), most):
            terms = self._terms(voxels[input_region(windows, inside)])
            for step, term, total in zip(self._steps, terms, totals, strict=True):
                step.compute([term], total[inside], tile)
        return totals

    def _terms(self, voxels: np.ndarray) -> list[np.ndarray]:
        encoding, counts = self._encoding, []
        if encoding.skips:
            ignored = np.zeros(voxels.shape, bool)
            for value in {encoding.ignore, encoding.also_ignore} - {None}:
                ignored |= voxels == voxels.dtype.type(value)
            counted = ~(ignored | np.isnan(voxels) if encoding.omit_nan else ignored)
            voxels = np.where(counted, voxels, voxels.dtype.type(0))
            counts = [counted, ignored] if self._tells_apart else [counted]
        with np.errstate(all="ignore"):
            return [term for part in _components(voxels) for term in self._summation.terms(part)] + counts

    def merged(self, finer: Totals, level: int, region: Region) -> Totals:
        with np.errstate(all="ignore"):
            return [_added_up(total, self._cascade.windows(level - 1, level)) for total in finer]

    def finish(self, totals: Totals, level: int, region: Region, out: np.ndarray) -> None:
        encoding, width = self._encoding, len(self._summation.types)
        counts = totals[self._sums] if encoding.skips else _voxels_in(self._cascade.windows(0, level), region)
        with np.errstate(all="ignore"):
            for at, part in enumerate(_components(out)):
                mean = self._summation.mean(totals[at * width : (at + 1) * width], counts)
                if part.dtype.kind == "f":
                    mean[np.isnan(mean)] = np.nan  # The sign of a NaN depends on how it arose.
                elif mean.dtype.kind == "f":
                    np.rint(mean, out=mean)
                part[...] = mean
        if encoding.ignore is not None:
            out[(counts == 0) & (totals[-1] > 0 if self._tells_apart else True)] = encoding.ignore


def _added_up(total: np.ndarray, windows: Sequence[Sliding]) -> np.ndarray:
    """The sum of each window of a block that starts on a window's edge."""
    for axis, window in enumerate(windows):
        if window.most_taps > 1:
            along = np.moveaxis(total, axis, 0)
            added = along[:: window.stride].copy(order="K")
            for offset in range(1, min(window.stride, len(along))):
                rest = along[offset :: window.stride]
                added[: len(rest)] += rest
            total = np.moveaxis(added, 0, axis)
    return total


def _voxels_in(windows: Sequence[Sliding], region: Region) -> np.ndarray:
    """For each window of the region, broadcast along the axes where all are alike."""
    counts = np.ones([1] * len(windows))
    for axis, window in enumerate(parts(windows, region)):
        assert isinstance(window, Sliding)
        real = window.taps().real
        counts = counts * np.expand_dims(
            real[:1] if real[0] == real[-1] else real, (*range(1, len(windows) - axis),)
        )
    return counts
