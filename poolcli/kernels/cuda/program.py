"""The launches that compute one piece of an output. A program holds no address, so it can be run again.

Patterns come from the whole operation's windows and extents from a piece's. Passes follow the patterns
alone, so every piece adds in the same order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np

from poolcli.kernels.cuda.specs import (
    MOST_UNROLLED_TAPS,
    Arguments,
    Axis,
    AxisSpec,
    Extent,
    FoldJob,
    JobSpec,
    KernelSpec,
    Numbers,
    Pattern,
    SelectJob,
)
from poolcli.kernels.tiling import dense_pitches
from poolcli.model.boxes import Boxes
from poolcli.model.conversion import convert_into, sum_overflow
from poolcli.model.numbering import Numbering
from poolcli.model.volume import Shape
from poolcli.model.window import PoolingWindow, Sliding

# Up to here, reading voxels again from the cache is cheaper than a trip through memory between passes.
_MOST_OVERLAPPING_TAPS = 32
_LITTLE_OVERLAP = 2.5
# Along the last axis, neighbouring threads are a window's lanes. Along others, many lanes only add traffic.
_TAPS_PER_LANE, _TAPS_PER_OUTER_LANE = 16, 64
_MOST_WINDOWS_PER_VOXEL = 9


class Along(NamedTuple):
    """One axis of one pass."""

    length: int
    outputs: int
    pattern: Pattern = Pattern()
    extent: Extent = Extent()
    overlap: float = 1.0

    @classmethod
    def identity(cls, length: int) -> Along:
        return cls(length, length)

    @property
    def is_identity(self) -> bool:
        return self.pattern.kind == "identity"

    @property
    def reach(self) -> int:
        """No coordinate that a kernel works out is larger."""
        pattern, extent = self.pattern, self.extent
        if pattern.kind != "sliding":
            return max(self.length, self.outputs) + pattern.lanes
        margins = abs(extent.low) + extent.high + pattern.dilation * (pattern.kernel + pattern.lanes)
        return self.length + self.outputs + margins + 2 * pattern.stride


def pooling(whole: PoolingWindow, part: PoolingWindow, divides: bool = False) -> Along:
    if whole.is_identity:
        return Along.identity(part.length)
    if isinstance(part, Boxes):
        pattern = Pattern("boxes", whole.most_taps, full=False, weighted=whole.is_weighted)
        # Any scale cancels in a mean, and a power of two keeps its weights exact.
        scale = 1 / (2 ** part.unit.bit_length() if divides else part.unit)
        extent = Extent(
            part.length, -part.start, 0, part.step, part.width, part.unit, part.least, part.most, scale
        )
    else:
        assert isinstance(whole, Sliding) and isinstance(part, Sliding)
        full = whole.low == 0 and _last_end(whole) <= whole.length
        pattern = Pattern("sliding", whole.most_taps, whole.kernel, whole.stride, whole.dilation, full)
        extent = Extent(part.length, part.low, part.high)
    return Along(part.length, part.count, pattern, extent, whole.overlap if whole.count > 1 else 1.0)


def holding(whole: PoolingWindow, part: PoolingWindow, skipped: int, count: int, divides: bool) -> Along:
    """The windows of `part` that hold each of `count` voxels, from its voxel number `skipped` on."""
    if whole.is_identity:
        return Along.identity(count)
    _, _, pattern, extent, _ = pooling(whole, part, divides)
    if isinstance(whole, Sliding):
        taps = -(-whole.extent // (whole.stride * whole.holder_step))
        full = whole.kernel == whole.stride and whole.dilation == 1 and not whole.dropped
        extent = extent._replace(low=extent.low + skipped)
    else:
        assert isinstance(whole, Boxes)
        # The boxes that start within reach of a voxel, and those that are held at either end.
        last, shift = whole.start + (whole.count - 1) * whole.step, skipped * whole.unit
        ranges = whole.unit + whole.width - 1, whole.least - whole.start, last - whole.most
        taps, full = sum(-(-max(each, 0) // whole.step) for each in ranges), False
        extent = extent._replace(low=extent.low + shift, least=extent.least - shift, most=extent.most - shift)
    pattern = pattern._replace(taps=min(taps, whole.count), full=full, transposed=True)
    return Along(part.count, count, pattern, extent._replace(length=part.count), math.inf)


def paired(holders: Along) -> Along:
    """Two neighbouring voxels look at their windows together, if that takes no more taps than one needs."""
    pattern = holders.pattern
    gains = pattern.kind == "sliding" and pattern.dilation == 1 and pattern.kernel % pattern.stride
    return holders._replace(pattern=pattern._replace(paired=True)) if gains and pattern.taps > 1 else holders


def gather_at_once(holders: Sequence[Along]) -> bool:
    """Whether a voxel finds the windows that it won sooner in one pass than in several."""
    patterns = [paired(along).pattern for along in holders]
    taps, voxels = math.prod(each.taps for each in patterns), 2 ** sum(each.paired for each in patterns)
    is_few = taps <= min(_MOST_WINDOWS_PER_VOXEL * voxels, _MOST_OVERLAPPING_TAPS)
    return is_few or taps == max(each.taps for each in patterns)


def fixed_weight(whole: PoolingWindow, count_pad: bool) -> int | None:
    """What each window adds to a mean's divisor, if that is the same for all."""
    if not isinstance(whole, Sliding):
        return None
    low, high = (whole.low, whole.high) if count_pad else (0, 0)
    return whole.kernel if whole.low == low and _last_end(whole) <= whole.length + high else None


def _last_end(window: Sliding) -> int:
    return (window.count - 1) * window.stride - window.low + window.extent


def passes(axes: Sequence[Along]) -> list[list[Along]]:
    """Each pass folds some axes and leaves the rest. Outer axes go first, since their reads coalesce best."""
    pooled = [axis for axis, along in enumerate(axes) if not along.is_identity]
    steps = [
        (axis, step)
        for axis in pooled
        for step in _split(axes[axis], _TAPS_PER_LANE if axis == pooled[-1] else _TAPS_PER_OUTER_LANE)
    ]
    # An axis with one tap only drops voxels or, transposed, repeats them: best done first, or last.
    steps.sort(key=lambda pair: 0 if pair[1].pattern.taps > 1 else 1 if pair[1].pattern.transposed else -1)
    groups: list[dict[int, Along]] = [{}]
    for axis, step in steps:
        if axis in groups[-1] or not _fit_one_pass([*groups[-1].values(), step]):
            groups.append({})
        groups[-1][axis] = step
    found, lengths = [], [along.length for along in axes]
    for group in groups:
        found.append([group.get(axis) or Along.identity(length) for axis, length in enumerate(lengths)])
        lengths = [along.outputs for along in found[-1]]
    return found


def _fit_one_pass(steps: Sequence[Along]) -> bool:
    taps = math.prod(step.pattern.taps for step in steps)
    if taps <= _MOST_OVERLAPPING_TAPS or taps == max(step.pattern.taps for step in steps):
        return True
    return taps <= MOST_UNROLLED_TAPS and math.prod(step.overlap for step in steps) <= _LITTLE_OVERLAP


def _split(along: Along, taps_per_lane: int) -> list[Along]:
    """Long windows are few, so each is shared among many threads, and their results are folded in turn."""
    pattern = along.pattern
    if pattern.taps <= max(MOST_UNROLLED_TAPS, taps_per_lane) or along.overlap > _LITTLE_OVERLAP:
        return [along]
    lanes = -(-pattern.taps // taps_per_lane)
    shared = pattern._replace(taps=-(-pattern.taps // lanes), full=False, lanes=lanes)
    gathering = Sliding(along.outputs * lanes, along.outputs, lanes, lanes)
    return [
        along._replace(outputs=gathering.length, pattern=shared),
        *_split(pooling(gathering, gathering), taps_per_lane),
    ]


TROUBLE_BYTES = 16
"""The workspace starts with a flag for an overflowed sum, then a bad index or a value that does not fit."""
_ALIGNMENT = 256
_NARROW = 2**31 - 2**12
_WARP = 32


class Buffer(IntEnum):
    X = 0
    """Or the indices, if those are an input."""
    DZDY = 1
    OUT = 2
    INDICES = 3
    WORKSPACE = 4


class View(NamedTuple):
    pitches: tuple[int, ...]
    """In elements."""
    buffer: Buffer = Buffer.WORKSPACE
    start: int = 0
    """In bytes."""

    def moved(self, corner: Sequence[int], itemsize: int) -> View:
        elements = sum(at * pitch for at, pitch in zip(corner, self.pitches, strict=True))
        return self._replace(start=self.start + elements * itemsize)


class Launch(NamedTuple):
    spec: KernelSpec
    pointers: tuple[tuple[Buffer, int], ...]
    arguments: Arguments


class Operands(NamedTuple):
    """What a job reads and writes. One that it does not use is None."""

    source: View | None
    target: View
    numbers: Numbers = Numbers()
    beside: View | None = None
    own: View | None = None
    own_numbers: Numbers = Numbers()
    own_origin: int = 0
    constants: tuple[int, ...] = (0,)
    """Their meaning is the job's own."""


class _Dimension(NamedTuple):
    walked: Along
    weighed: Along
    pitches: tuple[int, ...]
    """Source, beside, own and target."""

    @property
    def is_plain(self) -> bool:
        return self.walked.is_identity and self.weighed.is_identity


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def digits(numbering: Numbering, pitches: Sequence[int]) -> list[int]:
    """A length and a pitch for each digit of an index, from the fastest on. Each but the last costs a division."""
    found: list[int] = []
    for axis in reversed(numbering.axes):
        if found and pitches[axis] == found[-2] * found[-1]:
            found[-2] *= numbering.lengths[axis]
        else:
            found += numbering.lengths[axis], pitches[axis]
    return found


class Program:
    def __init__(self, count_pad: bool) -> None:
        self.launches: list[Launch] = []
        self.may_overflow = False
        self.conversion: tuple[np.dtype, np.dtype] | None = None
        """The exact type and the wanted one, if a result may not fit."""
        self.numbering: Numbering | None = None
        """That of the indices, if they are checked."""
        self._temporary_bytes = 0
        self._count_pad = count_pad

    @property
    def can_fail(self) -> bool:
        return self.may_overflow or self.conversion is not None or self.numbering is not None

    @property
    def workspace_bytes(self) -> int:
        return aligned(TROUBLE_BYTES) + self._temporary_bytes if self._temporary_bytes or self.can_fail else 0

    def raise_trouble(self, trouble: np.ndarray) -> None:
        """`trouble` is the start of the workspace after a run, as bytes."""
        if trouble[:8].any():
            raise sum_overflow()
        if self.numbering and trouble[8:].any():
            raise self.numbering.refusal(trouble[8:].view(np.int64)[0])
        if self.conversion and trouble[8:].any():
            exact, wanted = self.conversion
            convert_into(np.empty(1, wanted), trouble[8:].view(exact)[:1])

    def temporary(self, shape: Shape, dtype: str, width: int = 1) -> View:
        """Room for `width` numbers at each place."""
        start = aligned(TROUBLE_BYTES) + self._temporary_bytes
        self._temporary_bytes += aligned(math.prod(shape) * width * np.dtype(dtype).itemsize)
        return View(tuple(pitch * width for pitch in dense_pitches(shape)), Buffer.WORKSPACE, start)

    def fold(
        self, job: FoldJob, axes: Sequence[Along], operands: Operands, weighed: Sequence[Along] = ()
    ) -> None:
        """`job` in as many passes as its windows call for."""
        *earlier, last = passes(axes)
        reduction = job.reduction
        for stage in earlier:
            states = self.temporary(
                tuple(along.outputs for along in stage), reduction.number, reduction.width
            )
            partial = FoldJob(reduction, "states", reduction.number, job.takes_states)
            self.add(partial, stage, operands._replace(target=states, own=None, constants=(0,)))
            job, operands = job._replace(takes_states=True), operands._replace(source=states, beside=None)
        self.add(job, last, operands, weighed)

    def add(
        self, job: JobSpec, axes: Sequence[Along], operands: Operands, weighed: Sequence[Along] = ()
    ) -> None:
        unused = View((0,) * len(axes))
        views = [view or unused for view in (operands.source, operands.beside, operands.own, operands.target)]
        dimensions = _merged(
            [
                _Dimension(
                    along, weighed[axis] if weighed else Along(1, 1), tuple(v.pitches[axis] for v in views)
                )
                for axis, along in enumerate(axes)
            ]
        )
        runs = _runs(dimensions, job)
        records = tuple(_record(dimension, run) for dimension, run in zip(dimensions, runs, strict=True))
        specs = tuple(
            AxisSpec(walked.pattern, weighing.pattern, pitches[0] == pitches[3] == 1, run)
            for (walked, weighing, pitches), run in zip(dimensions, runs, strict=True)
        )
        arguments = Arguments(
            math.prod(record.threads for record in records),
            operands.own_origin,
            operands.constants,
            operands.numbers,
            operands.own_numbers,
            records,
            tuple(dimension.walked.extent for dimension in dimensions),
            tuple(dimension.weighed.extent for dimension in dimensions),
        )
        is_narrow = _largest_index(dimensions) + abs(operands.own_origin) < _NARROW
        index_type: Literal["int32", "int64"] = "int32" if is_narrow else "int64"
        spec = KernelSpec(job, specs, self._count_pad and bool(weighed), index_type, len(operands.constants))
        pointers = tuple((view.buffer, view.start) for view in (*views, unused))
        self.launches.append(Launch(spec, pointers, arguments))


def _merged(dimensions: Sequence[_Dimension]) -> list[_Dimension]:
    """Axes that are not pooled become one where they are contiguous, since each axis costs a division."""
    merged: list[_Dimension] = []
    for inner in dimensions:
        count = inner.walked.outputs
        if inner.is_plain and count == 1:
            continue
        if inner.is_plain and merged and merged[-1].is_plain:
            outer = merged[-1]
            if outer.pitches == tuple(pitch * count for pitch in inner.pitches):
                merged[-1] = inner._replace(walked=Along.identity(outer.walked.outputs * count))
                continue
        merged.append(inner)
    return merged or [dimensions[0]]


def _runs(dimensions: Sequence[_Dimension], job: JobSpec) -> list[int]:
    """Small windows are too little work for a thread, so it takes several, along an axis outside its warp."""
    runs, counts = [1] * len(dimensions), [dimension.walked.outputs for dimension in dimensions]
    taps = math.prod(walked.pattern.taps << walked.pattern.paired for walked, _, _ in dimensions)
    run = 1 if isinstance(job, SelectJob) else 8 if taps == 1 else 4 if taps <= 9 else 1
    for axis in reversed(range(len(dimensions))):
        if math.prod(counts[axis + 1 :]) >= _WARP and (counts[axis] % run == 0 or counts[axis] > 4 * run):
            runs[axis] = run
            break
    return runs


def _record(dimension: _Dimension, run: int) -> Axis:
    outputs = dimension.walked.outputs
    threads = -(-outputs // (run << dimension.walked.pattern.paired))
    shift = 31 + (threads - 1).bit_length()
    return Axis(outputs, threads, -(-(1 << shift) // threads), shift, *dimension.pitches)


def _largest_index(dimensions: Sequence[_Dimension]) -> int:
    lengths = [(walked.length, walked.length, walked.outputs, walked.outputs) for walked, _, _ in dimensions]
    offsets = (
        sum(length[view] * abs(each.pitches[view]) for length, each in zip(lengths, dimensions, strict=True))
        for view in range(4)
    )
    return max(
        *offsets,
        *(max(walked.reach, weighed.reach) for walked, weighed, _ in dimensions),
        math.prod(max(weighed.pattern.kernel, weighed.pattern.taps) for _, weighed, _ in dimensions),
    )
