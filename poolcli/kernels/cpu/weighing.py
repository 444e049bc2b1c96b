"""The steps for weighted windows: means, sums and their gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from poolcli.kernels.cpu.launch import Launcher
from poolcli.kernels.cpu.specs import WeighSpec
from poolcli.kernels.cpu.tables import is_small, pitches
from poolcli.kernels.cpu.weights import (
    Lines,
    WeightTables,
    weighed_axis,
    weight_tables,
)
from poolcli.kernels.scratch import scratch
from poolcli.kernels.tiling import TiledStep
from poolcli.model.boxes import unsigned
from poolcli.model.conversion import integer_range
from poolcli.model.grid import relative
from poolcli.model.operation import Encoding, Gradient, Operation
from poolcli.model.transposed import Spread, Surroundings, transposed
from poolcli.model.volume import Region, Shape
from poolcli.model.window import Sliding, Window, input_region, parts

_FLOAT64 = np.dtype("float64")
_KERNEL_TYPES = {np.dtype(code).name for code in "bBhHiIfd"}
_MOST_PLAIN_TAPS = 24
"""So many float64 additions along each axis stay within the promised 1e-14 with no compensation."""
_MOST_DIRECT_OVERLAP = 2
_NUMPY_TILE_BYTES = 2**22
_CACHED_BYTES = 5 * 2**20
_FEWEST_ROWS = 24
_PADDING = 16
_LEAST_UNCANCELLED, _LANCZOS_SIZES = 0.2, 1.35
"""The least ratio of a sum of weights to that of their sizes; and its usual inverse for one whole axis."""


_Pass = tuple[bool, ...]
"""For each axis, whether this pass weighs it."""


@functools.lru_cache(maxsize=64)
def _pass_tables(
    windows: tuple[Window, ...],
    divides: bool,
    passes: tuple[_Pass, ...],
    number: int,
    each_pass_divides: bool,
    pitches: tuple[Shape, Shape],
    column_pitch: int,
) -> WeightTables:
    axes, lengths = [], []
    for axis, window in enumerate(windows):
        is_done = any(earlier[axis] for earlier in passes[:number])
        lengths.append(window.count if is_done else window.length)
        own = weighed_axis(window if passes[number][axis] else Sliding.identity(lengths[-1]), divides)
        if not each_pass_divides:
            own = own._replace(
                divisors=weighed_axis(window, divides).divisors if number == len(passes) - 1 else own.divisors
            )
        axes.append(own)
    return weight_tables(axes, tuple(lengths), *pitches, column_pitch)


class Weigher:
    """Weighted sums or means of an array. `precise` is for float64 results; the rest only need a few digits."""

    def __init__(self, windows: Sequence[Window], *, divides: bool, precise: bool) -> None:
        self._windows, self._divides = tuple(windows), divides
        self._lines = Lines(windows)
        self.whole_axes = self._lines.moved
        *leading, line = arranged = self._lines.arranged(windows)
        # An axis that grows is weighed last, so that the others have fewer voxels to weigh.
        late = (*(window.pace < 1 for window in leading), False)
        early = tuple(
            not (window.is_identity or is_late) for window, is_late in zip(arranged, late, strict=True)
        )
        self._passes = tuple(each for each in (early, late) if any(each))
        self._keeps_constants = precise and divides and not any(isinstance(each, Spread) for each in windows)
        self._compensates = (
            precise
            and max(math.prod(each.most_taps for each in leading[:-1]), leading[-1].most_taps, line.most_taps)
            > _MOST_PLAIN_TAPS
        )
        self._is_tuned = not is_small(windows)
        # A ring converts each voxel once, however many rows weigh it.
        self._has_ring = not self._is_tuned or leading[-1].overlap > _MOST_DIRECT_OVERLAP
        lanes = 2 if self._is_tuned and line.most_taps <= 2 else 4
        self._lanes = 0 if self._keeps_constants or self._compensates else lanes
        self._column_pitch = -(-line.most_taps // max(self._lanes, 1)) * max(self._lanes, 1)

    def table_bytes(self, tile: Shape) -> int:
        return self._lines.table_bytes(self._windows, tile)

    def scratch_bytes(self, tile: Shape, itemsize: int) -> int:
        spans = [Sliding(window.span(size), size) for window, size in zip(self._windows, tile, strict=True)]
        sizes, rows = self._lines.arranged(spans), self._lines.arranged(self._windows)[-2].most_taps
        total = 8 * (2 * rows + 2) * (max(sizes[-1].length, sizes[-1].count) + self._column_pitch + _PADDING)
        if len(self._passes) > 1:
            total += 8 * math.prod(
                each.count if early else each.length
                for each, early in zip(sizes, self._passes[0], strict=True)
            )
        if self._lines.moved:
            total += itemsize * math.prod(each.length for each in sizes) + 8 * math.prod(tile)
        return total + 16 * self.table_bytes(tile)

    def run(
        self, values: np.ndarray, out: np.ndarray, region: Region, launch: Launcher | None = None
    ) -> None:
        """Both arrays have one of the kernel's types. With `launch`, the results get its scaling."""
        windows = self._lines.arranged(parts(self._windows, region))
        source, target = self._lines.source(values), self._lines.target(out)
        for number, weighed in enumerate(self._passes):
            is_last = number == len(self._passes) - 1
            shape = tuple(
                window.count if is_now else length
                for window, is_now, length in zip(windows, weighed, source.shape, strict=True)
            )
            result = target if is_last else scratch.array("weighed", shape, _FLOAT64)
            gathers = weighed[-1]
            column_pitch, lanes = (self._column_pitch, self._lanes) if gathers else (1, 0)
            layout = pitches(source), pitches(result)
            tables = _pass_tables(
                windows, self._divides, self._passes, number, self._keeps_constants, layout, column_pitch
            )
            spec = WeighSpec(
                source.dtype.name,
                not source.dtype.isnative,
                result.dtype.name,
                has_planes=any(weighed[:-2]) or self._has_ring,
                gathers=gathers,
                gather_lanes=lanes,
                gather_groups=int(self._is_tuned and column_pitch == lanes),
                divides=is_last and not self._keeps_constants,
                scaled=is_last and launch is not None,
                keeps_constants=self._keeps_constants,
                compensates=self._compensates,
            )
            head = tables.header
            ring_bytes = 8 * ((head.ring + 1) * head.ring_pitch + head.outputs + _PADDING)
            list_bytes = 8 * (max(head.row_pitch, head.column_pitch) + 1)
            (launch or _UNSCALED)(
                spec,
                tables,
                source,
                result,
                item_bytes=(source.itemsize, result.itemsize),
                dense_from=source.ndim - 1,
                buffers=(ring_bytes, list_bytes, list_bytes),
            )
            source = result
        self._lines.deliver(target, out)

    def floats(self, name: str, values: np.ndarray, shape: Shape, region: Region) -> np.ndarray:
        """The results as float64, in this thread's buffer of that name."""
        if values.dtype.kind == "b":
            values = values.view(np.uint8)
        elif values.dtype.name not in _KERNEL_TYPES:
            values = scratch.copy("kernel values", values, _FLOAT64)
        self.run(values, results := scratch.array(name, shape, _FLOAT64), region)
        return results


_UNSCALED = Launcher(Encoding(_FLOAT64))


def _scaled(stored: np.ndarray, encoding: Encoding) -> np.ndarray:
    if encoding.scaling is None:
        return stored != 0 if stored.dtype.kind == "b" else stored
    values = scratch.copy("scaled", stored, _FLOAT64)
    values *= encoding.scaling.slope
    values += encoding.scaling.intercept
    return values


def _ignored(stored: np.ndarray, encoding: Encoding) -> np.ndarray:
    return stored == stored.dtype.type(encoding.ignore)


def _counted(stored: np.ndarray, encoding: Encoding) -> np.ndarray:
    if encoding.ignore is None:
        return stored == stored
    return (
        ~_ignored(stored, encoding) & (stored == stored) if encoding.omit_nan else ~_ignored(stored, encoding)
    )


class _Presence:
    """How much of each window's weight lies on voxels that count.

    Lanczos weights that are left may all but cancel. Such a window falls back on their sizes.
    """

    def __init__(self, operation: Operation, weigher: Weigher, precise: bool) -> None:
        self._weigher = weigher
        self._least = _LEAST_UNCANCELLED * _LANCZOS_SIZES ** sum(
            each.overshoots for each in operation.windows
        )
        self.fallback = (
            Weigher(unsigned(operation.windows), divides=True, precise=precise)
            if operation.overshoots and operation.encoding.skips
            else None
        )

    def of(self, counted: np.ndarray, shape: Shape, region: Region) -> tuple[np.ndarray, np.ndarray | None]:
        """Each window's share; and the windows that fall back, if any may."""
        present = self._weigher.floats("present", counted, shape, region)
        if not self.fallback:
            return present, None
        sizes = self.fallback.floats("fallback", counted, shape, region)
        cancels = present < sizes * self._least
        np.copyto(present, sizes, where=cancels)
        return present, cancels


class WeightedStep(TiledStep):
    """A mean or sum. One kernel call serves the usual types; NumPy prepares and finishes the others."""

    def __init__(self, operation: Operation) -> None:
        super().__init__(operation)
        self._windows = operation.windows
        self._encoding = encoding = operation.encoding
        self._divides, self._overshoots = operation.method.divides, operation.overshoots
        values, result = encoding.value_type, operation.result_type
        self._is_wide = (
            values.kind in "iu" and values.itemsize == 8 and result.kind in "biu" and self._divides
        )
        precise = encoding.dtype.itemsize == 8 or result.itemsize > 4
        self._weigher = Weigher(operation.windows, divides=self._divides, precise=precise)
        self._presence = _Presence(operation, self._weigher, precise)
        self._is_direct = (
            encoding.dtype.name in _KERNEL_TYPES
            and not encoding.skips
            and not (encoding.scaling and (precise or not self._divides))
        )
        if not self._is_direct:
            self.tile_bytes = _NUMPY_TILE_BYTES
        fits = not operation.must_fit or (result == np.float32 and values.kind != "f")
        self.kernel_type = result if self._is_direct and fits and result.name in _KERNEL_TYPES else _FLOAT64
        if self._is_wide:
            self.kernel_type = values
        self._launch = Launcher(encoding) if encoding.scaling else None
        self.dense_from, self.whole_axes = len(self.shape) - 1, self._weigher.whole_axes

    def tile_for(self, block: Shape, copied_bytes: int = 0) -> Shape:
        """Several outputs weigh each plane, so a tile has few enough rows for a window's planes to stay cached."""
        if len(block) > 2 and not self.whole_axes and self._windows[-3].overlap > _MOST_DIRECT_OVERLAP:
            *planes, rows, columns = block
            while rows >= 2 * _FEWEST_ROWS and (
                self._input_voxels((*[1] * len(planes), rows, columns)) * self._encoding.dtype.itemsize
                > _CACHED_BYTES
            ):
                rows = -(-rows // 2)
            block = (*planes, rows, columns)
        return super().tile_for(block, copied_bytes)

    def working_bytes(self, tile: Shape) -> int:
        prepared = 0 if self._is_direct else 20 * self._input_voxels(tile) + 60 * math.prod(tile)
        return prepared + self._weigher.scratch_bytes(tile, 8)

    def table_bytes(self, tile: Shape) -> int:
        return self._weigher.table_bytes(tile)

    def compute_tile(self, inputs: Sequence[np.ndarray], target: np.ndarray, region: Region) -> None:
        if self._is_direct:
            self._weigher.run(inputs[0], target, region, self._launch)
        else:
            with np.errstate(all="ignore"):
                self._prepared(inputs[0], target, region)
        if self._overshoots and target.dtype == _FLOAT64 and self.dtype.kind in "biu":
            lowest, highest = integer_range(self.dtype)
            target.clip(lowest, highest if highest < 2**53 else math.nextafter(highest, 0), out=target)

    def _prepared(self, stored: np.ndarray, target: np.ndarray, region: Region) -> None:
        encoding, values = self._encoding, _scaled(stored, self._encoding)
        present = cancels = None
        if encoding.skips:
            counted = _counted(stored, encoding)
            values = np.where(counted, values, values.dtype.type(0))
            present, cancels = self._presence.of(counted, target.shape, region)

        def weighed(name: str, part: np.ndarray) -> np.ndarray:
            results = self._weigher.floats(name, part, target.shape, region)
            if cancels is not None and (fallback := self._presence.fallback) and cancels.any():
                np.copyto(results, fallback.floats("fallback", part, target.shape, region), where=cancels)
            if present is not None and self._divides:
                np.divide(results, present, out=results, where=present != 0)
            return results

        if self._is_wide:
            # With a signed lower half, small values have no upper one, and lose no digit to it.
            lower = values.astype(np.int32)
            upper = weighed("upper", (values >> 32).astype(_FLOAT64) + (lower < 0))
            target[...] = _joined(upper, weighed("lower", lower), target.dtype)
        else:
            target[...] = weighed("means", values)
            if target.dtype.kind == "f":
                target[np.isnan(target)] = np.nan
        if present is not None and (is_empty := present == 0).any():
            if encoding.omit_nan:
                target[is_empty] = np.nan
            if encoding.omit_nan and encoding.ignore is not None:
                is_empty &= (
                    self._weigher.floats("means", _ignored(stored, encoding), target.shape, region) != 0
                )
            if encoding.ignore is not None:
                target[is_empty] = encoding.fill if encoding.scaling else encoding.ignore


def _joined(upper: np.ndarray, lower: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`upper * 2**32 + lower`, rounded half to even and held to the range of a 64-bit type."""
    whole = np.rint(upper)
    rest = np.rint((upper - whole) * 2**32 + lower).astype(np.int64)
    high, (lowest, highest) = whole.astype(np.int64) + (rest >> 32), integer_range(dtype)
    results = ((high << 32) + (rest & 0xFFFFFFFF)).view(dtype)
    results[high < lowest >> 32], results[high > highest >> 32] = lowest, highest
    return results


class WeightedSpreadStep(TiledStep):
    """The gradient of a mean or sum: a weighted sum over the transposed windows."""

    tile_bytes = _NUMPY_TILE_BYTES

    def __init__(self, operation: Gradient) -> None:
        super().__init__(operation)
        self._operation, self._upstream = operation, operation.upstream
        self._holders = tuple(map(transposed, operation.windows))
        self._surroundings = tuple(map(Surroundings, operation.windows))
        divides, precise = operation.method.divides, self.dtype.itemsize > 4
        self._forward = Weigher(operation.windows, divides=divides, precise=precise)
        self._spread = Weigher(self._holders, divides=divides, precise=precise)
        self._presence = _Presence(operation, self._forward, precise)
        self._fallback = Weigher(
            [*map(transposed, unsigned(operation.windows))], divides=divides, precise=precise
        )
        if self.kernel_type == np.float16 or self._presence.fallback:
            self.kernel_type = _FLOAT64
        self.dense_from = len(self.shape) - 1

    def working_bytes(self, tile: Shape) -> int:
        windows = tuple(window.span(size) for window, size in zip(self._holders, tile, strict=True))
        working = self._spread.scratch_bytes(tile, 8) + 24 * math.prod(windows)
        if self._operation.encoding.skips:
            working += (
                3 * self._input_voxels(tile)
                + 8 * math.prod(tile)
                + 26 * math.prod(windows)
                + self._forward.scratch_bytes(windows, 1)
            )
        return working

    def table_bytes(self, tile: Shape) -> int:
        return self._spread.table_bytes(tile)

    def compute_tile(self, inputs: Sequence[np.ndarray], target: np.ndarray, region: Region) -> None:
        operation, gradient = self._operation, _scaled(inputs[-1], self._upstream)
        windows, around = input_region(self._holders, region), input_region(self._surroundings, region)
        counted = _counted(inputs[0], operation.encoding) if operation.encoding.skips else None
        cancels = None
        if counted is not None and operation.method.divides:
            held = relative(input_region(operation.windows, windows), around)
            present, cancels = self._presence.of(counted[held], gradient.shape, windows)
            gradient = np.divide(gradient, present, out=np.zeros(present.shape), where=present != 0)
        if gradient.dtype.name not in _KERNEL_TYPES:
            gradient = scratch.copy("kernel values", gradient, _FLOAT64)
        self._spread.run(gradient if cancels is None else np.where(cancels, 0, gradient), target, region)
        if cancels is not None:
            target += self._fallback.floats("fallback", np.where(cancels, gradient, 0), target.shape, region)
        if counted is not None:
            np.copyto(target, 0, where=~counted[relative(region, around)])
