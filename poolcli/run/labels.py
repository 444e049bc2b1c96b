"""Labels in the data: whether a volume looks like a segmentation, and which labels a run has lost."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from poolcli.errors import DataError, reading
from poolcli.formats.sampling import spread_blocks
from poolcli.model.arguments import PerAxis
from poolcli.model.methods import METHODS
from poolcli.model.operation import Operation
from poolcli.model.volume import Scaling, Volume, whole
from poolcli.options import Options
from poolcli.plan.axes import resolve_axes
from poolcli.plan.levels import check_values
from poolcli.plan.plan import Input, Plan
from poolcli.report import Lost

log = logging.getLogger(__name__)

MOST_LABELS = 10**6
_MOST_FRACTIONS = 256
_FEW_VALUES = 8
_FLAT_SHARE = 0.6
_VOXELS_A_BLOCK = 2**14
_LEAST_BLOCKS, _MOST_BLOCKS = 8, 64
"""Of blocks with more than one value in them: how many must show an image, and how many a segmentation."""
_ENOUGH_BYTES = 2**30
"""Once so much has been read, any variety will do."""


_Sample = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Some values; how many voxels with a next neighbour each stands for; and how many of those equal it."""


def with_method(options: Options, given: Input) -> Options:
    """The options with a method: unless they name one, mode for declared labels and avg for an image."""
    if options.method or options.command == "convert":
        return options
    if given.location and not given.volume.labels and given.volume.dtype.kind != "c":
        axes = resolve_axes(given.volume, options)
        with reading(given.path):
            sign = _sign_of_labels(given.within(axes.region), axes.selected, options.memory)
        if sign:
            raise DataError(
                f"it may be a segmentation, since {sign}, but does not say so. "
                "Give --method mode for labels, or --method avg for an image."
            )
    if given.location and given.volume.labels and given.volume.dtype.kind == "f":
        with reading(given.path):
            if _has_fractions(given, options.memory):
                raise DataError(
                    "it is declared to hold labels, but has fractional values, as a soft mask does. "
                    "Give --method mode for labels, or --method avg --dtype float32 for a soft mask."
                )
    return replace(options, method=METHODS["mode" if given.volume.labels else "avg"])


def _has_fractions(given: Input, memory: int) -> bool:
    with given.open() as source, np.errstate(invalid="ignore"):
        blocks = itertools.islice(spread_blocks(source, memory), _MOST_BLOCKS)
        return any((block % 1 > 0).any() for block in blocks)


def whole_type(given: Input, memory: int) -> np.dtype | None:
    """For labels that are stored as floats or scaled: the integer type that holds them all."""
    volume = given.volume
    if volume.dtype.kind != "f" and not volume.scaling:
        return None
    (slope, intercept), largest = volume.scaling or (1, 0), 0.0
    with reading(given.path), given.open() as source, np.errstate(invalid="ignore"):
        for block in spread_blocks(source, memory):
            values = block * np.float64(slope) + intercept
            if (values % 1 != 0).any():
                raise DataError(
                    "it has values that are not whole numbers, so it holds no labels. Threshold it first."
                )
            largest = max(largest, abs(values).max())
    return np.dtype("int32" if largest < 2**31 else "int64")


def with_values(options: Options, given: Input, array: np.ndarray | None = None) -> Options:
    """For fractions: the options with labels, which unless they name some are all of the input's but 0."""
    if options.command != "fractions" or options.values:
        return options
    check_values(given.volume, options)
    if given.location is None and array is None:
        raise DataError("a shape has no labels. Name them, as with --values 1,2.")
    volume, region, found = given.volume, resolve_axes(given.volume, options).region, set()
    slope, intercept = volume.scaling or (1, 0)
    with contextlib.ExitStack() as stack, reading(given.path):
        if array is None:
            blocks = spread_blocks(stack.enter_context(given.within(region).open()), options.memory)
        else:
            blocks = iter([array.transpose(volume.order)[region or ...]])
        for block in blocks:
            stored = values_in(block, None)
            values = (
                each * slope + intercept
                for each in ([] if stored is None else stored.tolist())
                if each != volume.fill
            )
            found |= {value for value in values if math.isfinite(value) and value not in (0, options.ignore)}
            if stored is None or len(found) > _MOST_FRACTIONS:
                raise DataError(
                    f"it has over {_MOST_FRACTIONS} labels. Name those that you want with --values."
                )
    if not found:
        raise DataError("it has no label but 0. Name those that you expect, as with --values 1.")
    return replace(options, values=PerAxis("--values", tuple(map(Fraction, sorted(found)))))


def _sign_of_labels(given: Input, volume: Volume, memory: int) -> str | None:
    """Sample until there is enough to judge by, which for a small mask in a large volume may take long."""
    samples: list[_Sample] = []
    flat_values: dict[Any, int] = {}
    sampled_bytes = 0
    # A stream can only be sampled from its start, which is less like the rest.
    least = _LEAST_BLOCKS * (2 if given.access.ordered else 1)
    with given.open() as source:
        for block in spread_blocks(source, memory):
            sampled_bytes += block.nbytes
            values, weights, _ = sample = _sample(_rows(block, volume), volume.fill)
            if values.size == 1:
                flat_values[values[0]] = flat_values.get(values[0], 0) + weights[0]
            elif values.size:
                samples.append(sample)
                if len(samples) == _MOST_BLOCKS or (
                    len(samples) == least and not _judge(samples, flat_values)
                ):
                    break
            if sampled_bytes > _ENOUGH_BYTES and (samples or len(flat_values) > 1):
                break
    return _judge(samples, flat_values)


def _rows(block: np.ndarray, volume: Volume) -> np.ndarray:
    """A block as rows along its fastest spatial axis. A colour becomes one number."""
    stored = volume.to_storage(volume.axes)
    if volume.colour:
        samples = np.moveaxis(block, channel := stored.index("c"), -1)
        block = np.expand_dims(samples @ 65537.0 ** np.arange(samples.shape[-1]), channel)
    long_axes = [axis for axis, length in enumerate(block.shape) if length > 1] or [0]
    along = max(long_axes, key=lambda axis: (stored[axis] in "xyz", axis))
    return np.moveaxis(block, along, -1).reshape(-1, block.shape[along])


def _sample(rows: np.ndarray, fill: float | None) -> _Sample:
    is_flat = (rows == rows[:, :1]).all(axis=1)
    flat, counts = np.unique(rows[is_flat, 0], return_counts=True)
    counts = counts * (rows.shape[1] - 1)
    varied = np.flatnonzero(~is_flat)
    step = max(varied.size * rows.shape[1] // _VOXELS_A_BLOCK, 1)
    some = rows[varied[step // 2 :: step] if varied.size > step else varied[:1]]
    weights, equal = np.full(some.shape, step), np.zeros(some.shape, np.int64)
    weights[:, -1] = 0
    equal[:, :-1] = (some[:, :-1] == some[:, 1:]) * step
    values = np.append(flat, some)
    is_data = (values == values) & (values != fill)
    return values[is_data], np.append(counts, weights)[is_data], np.append(counts, equal)[is_data]


def _judge(samples: list[_Sample], flat_values: dict[Any, int]) -> str | None:
    """`flat_values` counts the voxels of blocks that have only one value."""
    flat = [(np.array([value]), np.array([count]), np.array([count])) for value, count in flat_values.items()]
    if not (samples or flat):
        return None
    values, weights, equal = map(np.concatenate, zip(*samples, *flat, strict=True))
    distinct, places = np.unique(values, return_inverse=True)
    if distinct.size <= _FEW_VALUES:
        return f"it has only {distinct.size} values" if distinct.size > 1 else None
    others = places != np.bincount(places, weights).argmax()
    share = equal[others].sum() / max(weights[others].sum(), 1)
    log.info("The sample has %d values, and %.0f%% equal their neighbour.", distinct.size, 100 * share)
    return f"{share:.0%} of its voxels equal their neighbour" if share >= _FLAT_SHARE else None


def values_in(block: np.ndarray, colour_axis: int | None) -> np.ndarray | None:
    """The distinct values of a block, or None if they are too many. A colour is the bytes of its samples."""
    from poolcli.kernels.cpu.distinct import distinct

    if colour_axis is None:
        return distinct(block, MOST_LABELS)
    samples = np.moveaxis(block, colour_axis, -1)
    dtype, count = block.dtype.newbyteorder("="), samples.shape[-1]
    key = _key_type(dtype, count)
    padded = np.zeros((*samples.shape[:-1], key.itemsize // dtype.itemsize), dtype)
    for sample in range(count):
        padded[..., sample] = samples[..., sample]
    return distinct(padded.view(key), MOST_LABELS) if key.kind == "u" else np.unique(padded.view(key))


def _key_type(dtype: np.dtype, samples: int) -> np.dtype:
    size = dtype.itemsize * samples
    return np.dtype("u4" if size <= 4 else "u8" if size <= 8 else f"V{size}")


class Census:
    """The distinct values that each stage of a `mode` run has read and written."""

    def __init__(self) -> None:
        self._values: dict[tuple[int, str], np.ndarray | None] = {}
        self._is_full = False

    def add(self, stage: int, side: str, values: np.ndarray | None) -> np.ndarray | None:
        """Returns those of the sorted `values` that are new, or None when they have just become too many."""
        known = self._values.setdefault((stage, side), None if values is None else values[:0])
        if known is None and values is not None:
            return values[:0]
        if known is not None and values is not None:
            places = known.searchsorted(values)
            is_new = known.take(places, mode="clip") != values if known.size else np.ones(values.size, bool)
            is_new &= values == values
            if known.size + is_new.sum() <= MOST_LABELS:
                if is_new.any():
                    self._values[stage, side] = np.insert(known, places[is_new], values[is_new])
                return values[is_new]
        self._values[stage, side], self._is_full = None, True
        return None

    def has_room(self) -> bool:
        """False once there are too many values, so that counting is of no further use."""
        return not self._is_full

    def forget(self, stage: int) -> None:
        for side in ("in", "out"):
            self._values.pop((stage, side), None)
        self._is_full = any(values is None for values in self._values.values())

    def lost(self, plan: Plan) -> list[Lost]:
        """For each image."""
        voting = [
            bool(each.options.method and each.options.method.votes and not self._is_full)
            for each in plan.images
        ]
        lost: list[Lost] = [
            [[] if votes else None for _ in each.levels]
            for each, votes in zip(plan.images, voting, strict=True)
        ]
        levels = [each.levels for each in plan.images]
        for index, stage in enumerate(plan.stages):
            if stage.counts_input:
                before, first = self._values.get((index, "in")), stage.operation
            if stage.counts_output and voting[stage.image] and stage.level is not None and before is not None:
                assert isinstance(first, Operation)
                after, kept = (
                    self._values.get((index, "out")),
                    levels[stage.image][stage.level].output.scaling,
                )
                lost[stage.image][stage.level] = _missing(before, after, first, kept)
        return lost


def count_cropped(plan: Plan, census: Census) -> None:
    """Add the values of the inputs that lie outside the outputs' grids, where no stage reads."""
    images = plan.images
    for number, stage in enumerate(plan.stages):
        if stage.counts_input and isinstance(stage.operation, Operation):
            _count_cropped(images[stage.image], number, stage.operation, census)


def _count_cropped(plan: Plan, number: int, operation: Operation, census: Census) -> None:
    if not (crop := plan.levels[0].crop):
        return
    given = plan.inputs[0]
    rest, slabs = list(plan.levels[0].region or whole(given.volume.storage_shape)), []
    selected = tuple(rest)
    for axis, (span, read) in enumerate(zip(selected, crop, strict=True)):
        rest[axis] = read
        ends = slice(span.start, read.start), slice(read.stop, span.stop)
        slabs += [(*rest[:axis], end, *rest[axis + 1 :]) for end in ends if end.start < end.stop]
    for slab in [selected] if slabs and given.access.ordered else slabs:
        with reading(given.path), given.within(slab).open() as source:
            for block in spread_blocks(source, plan.options.memory, operation.colour_axis):
                if not census.has_room():
                    return
                census.add(number, "in", values_in(block, operation.colour_axis))


def _missing(
    before: np.ndarray, after: np.ndarray | None, operation: Operation, kept: Scaling | None
) -> list[Any]:
    """The values of `before`, as the user knows them, whose stored form is not in `after`."""
    encoding, result = operation.encoding, operation.result_type
    before, after = before[:, None], np.empty((0, 1), result) if after is None else after[:, None]
    if (axis := operation.colour_axis) is not None:
        count = operation.input_shape[axis]
        before, after = (
            before.view(encoding.dtype.newbyteorder("="))[:, :count],
            after.view(result)[:, :count] if after.size else np.empty((0, count), result),
        )
    skipped = [each for each in (encoding.ignore, encoding.also_ignore) if each is not None]
    before = before[np.isfinite(before).all(axis=1) & ~np.isin(before, skipped).all(axis=1)]
    scaling = encoding.scaling or kept
    values = before.astype(float) * scaling.slope + scaling.intercept if scaling else before
    stored = values if encoding.scaling else before
    with np.errstate(over="ignore", invalid="ignore"):
        stored = np.rint(stored) if stored.dtype.kind == "f" and result.kind != "f" else stored
        converted = stored.astype(result)
    key = result if axis is None else np.dtype(f"V{result.itemsize * before.shape[1]}")
    wanted, held = (np.ascontiguousarray(each).view(key)[:, 0] for each in (converted, after))
    is_held = np.isin(wanted, held)
    if result.kind != "f":
        is_held &= (converted == stored).all(axis=1)
    lost = values[~is_held]
    return np.sort(lost[:, 0]).tolist() if axis is None else sorted(lost.tolist())
