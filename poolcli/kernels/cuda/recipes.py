"""Which kernels compute an operation, in what arithmetic, and in what pieces."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from poolcli.errors import DataError
from poolcli.kernels import tiling
from poolcli.kernels.cuda.program import (
    Along,
    Buffer,
    Operands,
    Program,
    View,
    aligned,
    digits,
    fixed_weight,
    gather_at_once,
    holding,
    paired,
    pooling,
)
from poolcli.kernels.cuda.specs import (
    MOST_UNROLLED_TAPS,
    ConvertJob,
    FoldJob,
    NormGradientJob,
    Numbers,
    Pattern,
    Reduction,
    SelectJob,
    SlabWinningsJob,
    WinningsJob,
)
from poolcli.kernels.specs import Reader, pick_of
from poolcli.kernels.tiling import dense_pitches
from poolcli.model.boxes import Boxes
from poolcli.model.conversion import integer_range, kernel_result_type
from poolcli.model.numbering import INDEX_TYPE, Numbering
from poolcli.model.operation import Encoding, Gradient, Indices, Operation, SavedGradient, part_type
from poolcli.model.transposed import Surroundings, transposed
from poolcli.model.volume import Region, Shape, region_shape
from poolcli.model.window import input_region, parts

# Up to this power, no float32 or integer overflows or underflows float64.
_HIGHEST_SAFE_POWER = 6
# So many float64 additions stay within the promised 1e-14 with no compensation.
_MOST_PLAIN_ADDITIONS = 64


class Recipe:
    """Writes the program for any region of an operation's output."""

    def __init__(self, operation: Operation) -> None:
        self.dtype = operation.result_type
        self.output_types = [self.dtype, *[INDEX_TYPE] * isinstance(operation, Indices)]
        self.input_types = [dtype.newbyteorder("=") for dtype in operation.input_types]
        self.shape = operation.shape
        self.reaches = operation.reaches
        self._is_complex = operation.encoding.dtype.kind == "c"
        self._operation = operation = operation.as_pairs() if self._is_complex else operation
        self._reader = _reader(operation.encoding)._replace(is_complex=self._is_complex)
        self._numbers = _numbers(operation.encoding)
        self._exact = kernel_result_type(operation)
        if operation.is_weighted and operation.method.grows and operation.must_fit:
            self._exact = np.dtype("float64")
        _refuse_unsupported(operation)

    def program(self, region: Region, inputs: Sequence[View], out: View) -> Program:
        """`inputs` are X and, for a gradient, DZDY. Each starts at the corner of its reach.

        Any indices are laid out like `out`, in their own buffer.
        """
        operation = self._operation
        program, wanted = Program(operation.count_pad), operation.result_type
        if self._is_complex:
            region, inputs, out = (*region, slice(0, 2)), [_paired(inputs[0])], _paired(out)
        shape = region_shape(region)
        target = out if self._exact == wanted else program.temporary(shape, self._exact.name)
        if isinstance(operation, Gradient):
            self._gradient(program, region, inputs[0], inputs[1], target)
        elif isinstance(operation, Indices):
            indices = View(out.pitches, Buffer.INDICES, out.start // wanted.itemsize * INDEX_TYPE.itemsize)
            self._indices(program, operation, region, Operands(inputs[0], target, self._numbers, own=indices))
        else:
            self._pooling(program, region, Operands(inputs[0], target, self._numbers))
        if target is not out:
            program.conversion = (self._exact, wanted)
            if to_complex := wanted.kind == "c":
                wanted, out = part_type(wanted), out._replace(pitches=_paired(out).pitches[:-1])
            job = ConvertJob(self._exact.name, wanted.name, to_complex)
            program.add(job, [Along.identity(length) for length in shape], Operands(target, out))
        return program

    def geometry(self, region: Region) -> Hashable:
        """Regions for which this is equal have the same program, given the same views."""
        if isinstance(self._operation, Gradient | Indices):
            return tuple((part.start, part.stop) for part in region)
        return parts(self._operation.windows[: len(region)], region)

    def _parts(self, outputs: Region) -> list[Any]:
        return [window.part(part) for window, part in zip(self._operation.windows, outputs, strict=True)]

    def _axes(self, outputs: Region) -> list[Along]:
        along = functools.partial(pooling, divides=self._operation.method.divides)
        return list(map(along, self._operation.windows, self._parts(outputs)))

    def _weighed(self, axes: Sequence[Along]) -> list[Along]:
        """A divisor that does not vary is compiled in."""
        operation, weighed = self._operation, []
        for window, along in zip(operation.windows, axes, strict=True):
            weight = None if self._reader.skips else fixed_weight(window, operation.count_pad)
            is_fixed = weight is not None and weight > 1
            weighed.append(along._replace(pattern=Pattern("sliding", weight or 1)) if is_fixed else along)
        return weighed

    def _pooling(self, program: Program, region: Region, operands: Operands) -> None:
        operation, axes, result = self._operation, self._axes(region), self._exact.name
        if operation.method.family == "select":
            program.add(_selection(operation, self._reader, result), axes, operands)
            return
        reduction = _reduction(operation, self._reader, self._exact)
        if operation.method.divides:
            program.fold(FoldJob(reduction, "mean", result), axes, operands, self._weighed(axes))
        else:
            program.may_overflow = reduction.kind == "wide sum" and self._exact.kind != "f"
            program.fold(FoldJob(reduction, "value", result), axes, operands)

    def _indices(self, program: Program, operation: Indices, region: Region, operands: Operands) -> None:
        ranking = operation.numbering.in_order(operation.tie_order)
        origin = ranking.index_of([part.start for part in input_region(operation.windows, region)])
        operands = operands._replace(
            beside=View(ranking.pitches), constants=(origin, *digits(ranking, operation.numbering.pitches))
        )
        job = FoldJob(self._contest(_rank_type(ranking)), "indices", self._exact.name)
        program.fold(job, self._axes(region), operands)

    def _gradient(self, program: Program, region: Region, x: View, dzdy: View, target: View) -> None:
        """First each window works out what it hands down; then each voxel gathers from its windows."""
        operation = self._operation
        assert isinstance(operation, Gradient)
        outputs = input_region([transposed(window) for window in operation.windows], region)
        held = input_region(operation.windows, outputs)
        around = input_region([Surroundings(window) for window in operation.windows], region)
        skipped = _corner(region, held)
        axes = self._axes(outputs)
        along = functools.partial(holding, divides=operation.method.divides)
        holders = list(map(along, operation.windows, self._parts(outputs), skipped, region_shape(region)))
        windows_x, own_x = (
            x.moved(_corner(inner, around), operation.encoding.dtype.itemsize) for inner in (held, region)
        )
        gathered = Operands(dzdy, target, _numbers(operation.upstream), own=own_x, own_numbers=self._numbers)
        if isinstance(operation, SavedGradient):
            gathered, corner = gathered._replace(beside=x), [part.start for part in region]
            self._gather_winnings(program, holders, gathered, operation.numbering, corner, INDEX_TYPE.name)
        elif operation.method.gradient == "winner":
            self._winnings(program, axes, windows_x, holders, gathered, skipped)
        elif operation.method.gradient == "norm":
            self._norm_gradient(program, axes, windows_x, holders, gathered)
        else:
            self._spread(program, axes, windows_x, holders, gathered)

    @property
    def _upstream(self) -> Reader:
        assert isinstance(self._operation, Gradient)
        return _reader(self._operation.upstream)

    def _shares(
        self, program: Program, job: FoldJob, axes: Sequence[Along], x: View | None, gathered: Operands
    ) -> Operands:
        """Puts what each window hands down in place of DZDY."""
        width = 2 if job.reduction.kind == "scaled norm" else 1
        shares = program.temporary(tuple(along.outputs for along in axes), "float64", width)
        operands = Operands(x, shares, self._numbers, own=gathered.source, own_numbers=gathered.numbers)
        walked = axes if x else [Along.identity(along.outputs) for along in axes]
        program.fold(job, walked, operands, self._weighed(axes) if job.ending == "mean share" else ())
        return gathered._replace(source=shares, numbers=Numbers())

    def _spread(
        self, program: Program, axes: Sequence[Along], x: View, holders: Sequence[Along], gathered: Operands
    ) -> None:
        operation, reader, skips = self._operation, self._upstream, self._reader.skips
        weighted = operation.is_weighted
        if operation.method.divides:
            weights = [fixed_weight(window, operation.count_pad) for window in operation.windows]
            if skips or None in weights:
                count = Reduction(
                    "count", self._reader, "float64" if weighted else "int64", weighted=weighted
                )
                job = FoldJob(count, "mean share", "float64", own=reader)
                gathered = self._shares(program, job, axes, x if skips else None, gathered)
                reader = Reader("float64")
            else:
                weight, numbers = math.prod(filter(None, weights)), gathered.numbers
                reader = reader._replace(scaled=True)
                gathered = gathered._replace(
                    numbers=Numbers(numbers.slope / weight, numbers.intercept / weight)
                )
        job = FoldJob(
            Reduction("float sum", reader, "float64", weighted=weighted), "gradient", self._exact.name
        )
        if skips:
            program.fold(job._replace(own=self._reader), holders, gathered)
        else:
            program.fold(job, holders, gathered._replace(own=None))

    def _norm_gradient(
        self, program: Program, axes: Sequence[Along], x: View, holders: Sequence[Along], gathered: Operands
    ) -> None:
        power, result = self._operation.power, self._exact.name
        if _powers_are_safe(self._reader, power):
            reduction = Reduction("float sum", self._reader, "float64", power=power)
        else:
            reduction = Reduction("scaled norm", self._reader, "float64", power=power)
        job = FoldJob(reduction, "norm share", "float64", own=self._upstream)
        gathered = self._shares(program, job, axes, x, gathered)
        if reduction.kind == "scaled norm":
            program.add(NormGradientJob(self._reader, power, result), holders, gathered)
        else:
            adding = Reduction("float sum", Reader("float64"), "float64")
            program.fold(
                FoldJob(adding, "gradient", result, own=self._reader, power=power), holders, gathered
            )

    def _winnings(
        self,
        program: Program,
        axes: Sequence[Along],
        x: View,
        holders: Sequence[Along],
        gathered: Operands,
        skipped: Sequence[int],
    ) -> None:
        """A voxel's rank is its place in tie order. It settles ties, and names the winner."""
        # With one to spare, so that a voxel just outside the windows shares no rank with one inside.
        ranking = Numbering(
            tuple(axis for axis in self._operation.tie_order if not axes[axis].is_identity),
            tuple(along.length + 1 for along in axes),
            (0,) * len(axes),
        )
        rank = _rank_type(ranking)
        winners = program.temporary(tuple(along.outputs for along in axes), rank)
        job = FoldJob(self._contest(rank), "rank", rank)
        program.fold(job, axes, Operands(x, winners, self._numbers, beside=View(ranking.pitches)))
        self._gather_winnings(program, holders, gathered._replace(beside=winners), ranking, skipped, rank)

    def _contest(self, rank: str) -> Reduction:
        number = rank if self._reader.value_type.itemsize <= 4 else "int64"
        return Reduction("winner", self._reader, number, self._operation.takes_largest)

    def _gather_winnings(
        self,
        program: Program,
        holders: Sequence[Along],
        gathered: Operands,
        ranking: Numbering,
        corner: Sequence[int],
        rank: str,
    ) -> None:
        """The winners' ranks lie beside DZDY. `corner` is the first voxel, as `ranking` places it."""
        reader, holders = self._upstream, list(holders)
        while not gather_at_once(holders):
            axis = next(axis for axis in ranking.axes if not holders[axis].is_identity)
            stage = [
                along if at == axis else Along.identity(along.length) for at, along in enumerate(holders)
            ]
            shape = tuple(along.outputs for along in stage)
            totals, winners = program.temporary(shape, "float64"), program.temporary(shape, rank)
            within = ranking._replace(axes=ranking.axes[ranking.axes.index(axis) + 1 :])
            operands = gathered._replace(
                target=totals,
                own=winners._replace(pitches=tuple(map(operator.sub, ranking.pitches, within.pitches))),
                own_origin=ranking.index_of(corner) - within.index_of(corner),
                constants=(within.voxels,),
            )
            program.add(SlabWinningsJob(reader, rank), stage, operands)
            gathered = gathered._replace(source=totals, beside=winners, numbers=Numbers())
            reader, holders[axis], ranking = Reader("float64"), Along.identity(shape[axis]), within
        holders = list(map(paired, holders))
        last = WinningsJob(reader, rank, self._exact.name, sum(along.pattern.paired for along in holders))
        program.add(
            last, holders, gathered._replace(own=View(ranking.pitches), own_origin=ranking.index_of(corner))
        )


def _rank_type(ranking: Numbering) -> str:
    """The two highest ranks are for voxels that are skipped."""
    return "int32" if ranking.voxels < 2**31 - 2 else "int64"


def _refuse_unsupported(operation: Operation) -> None:
    """The GPU supports every operation but these."""
    name, voxels = operation.method.name, operation.most_voxels
    advice = "Use --device cpu, with any array on the host."
    if any(
        isinstance(each, Boxes) and each.weighing not in ("equal", "overlap") for each in operation.windows
    ):
        raise DataError(f"on cuda, {name} has no --filter. {advice}")
    if operation.method.family == "select" and voxels > MOST_UNROLLED_TAPS:
        raise DataError(
            f"on cuda, {name} takes windows of up to {MOST_UNROLLED_TAPS} voxels, and these have {voxels}. {advice}"
        )
    is_wide = operation.encoding.value_type.kind in "iu" and operation.encoding.dtype.itemsize >= 4
    if operation.fold_kind in ("mean", "sum") and operation.largest_divisor >= (2**31 if is_wide else 2**62):
        raise DataError(
            f"on cuda, {name} cannot add {operation.largest_divisor} voxels of this type exactly. {advice}"
        )


def _corner(inner: Region, outer: Region) -> list[int]:
    return [part.start - base.start for part, base in zip(inner, outer, strict=True)]


def _paired(view: View) -> View:
    return view._replace(pitches=(*(2 * pitch for pitch in view.pitches), 1))


def _reader(voxels: Encoding) -> Reader:
    return Reader.of(voxels)._replace(swapped=False)  # Bytes are put in order on their way to the GPU.


def _numbers(voxels: Encoding) -> Numbers:
    slope, intercept = (voxels.scaling.slope, voxels.scaling.intercept) if voxels.scaling else (1, 0)
    ignored = voxels.ignore or 0
    as_int64 = 0 if voxels.dtype.kind == "f" else (int(ignored) + 2**63) % 2**64 - 2**63
    return Numbers(float(slope), float(intercept), float(voxels.fill), float(ignored), as_int64)


def _selection(operation: Operation, reader: Reader, result: str) -> SelectJob:
    ranks = tuple(operation.rank(count) for count in range(1, operation.most_voxels + 1))
    taps, order = (
        [window.most_taps for window in operation.windows],
        operation.tie_order or range(len(operation.windows)),
    )
    slots = np.arange(len(ranks)).reshape([taps[axis] for axis in order]).transpose(np.argsort(order))
    return SelectJob(
        reader, result, pick_of(operation), ranks, tuple(slots.ravel().tolist()), operation.is_weighted
    )


def _powers_are_safe(reader: Reader, power: float) -> bool:
    return reader.value_type != np.float64 and power <= _HIGHEST_SAFE_POWER


def _reduction(operation: Operation, reader: Reader, result: np.dtype) -> Reduction:
    values, method = reader.value_type, operation.method
    compensated = result == np.float64 and operation.most_voxels > _MOST_PLAIN_ADDITIONS
    if not method.mixes_values:
        return Reduction("extreme", reader, values.name, operation.takes_largest)
    if method.parameter == "power":
        # With a power of 1 or less, the sum overflows only if the norm does.
        if operation.power <= 1 or _powers_are_safe(reader, operation.power):
            return Reduction("float sum", reader, "float64", power=operation.power, compensated=compensated)
        return Reduction("scaled norm", reader, "float64", power=operation.power)
    if operation.is_weighted:
        is_precise = 8 in (values.itemsize, result.itemsize)
        return Reduction(
            "float sum",
            reader,
            "float64",
            compensated=result.itemsize == 8,
            headroom=values == np.float64,
            weighted=True,
            bounded=is_precise and method.divides,
            halved=is_precise and result.kind in "iu",
        )
    if values.kind == "f":
        return Reduction(
            "float sum", reader, "float64", compensated=compensated, headroom=values == np.float64
        )
    largest = (integer_range(values)[1] + 1) * operation.largest_divisor
    if largest >= 2**63:
        return Reduction("wide sum", reader, "int64", narrows=operation.narrows)
    return Reduction(
        "integer sum", reader, "int32" if largest < 2**31 else "int64", narrows=operation.narrows
    )


_SHORT_ROW = 256


def transfer_bytes(recipe: Recipe, piece: Shape) -> int:
    """The most that the inputs and the output of such a piece take."""
    inputs = (
        math.prod(reach.span(size) for reach, size in zip(reaches, piece, strict=True)) * dtype.itemsize
        for reaches, dtype in zip(recipe.reaches, recipe.input_types, strict=True)
        if reaches
    )
    outputs = (math.prod(piece) * dtype.itemsize for dtype in recipe.output_types)
    return sum(map(aligned, (*inputs, *outputs)))


def dense_program(recipe: Recipe, region: Region) -> Program:
    """For inputs and an output that hold just this region, with no gaps."""
    inputs = [
        View(
            dense_pitches(region_shape(input_region(reaches, region) if reaches else region)), Buffer(number)
        )
        for number, reaches in enumerate(recipe.reaches)
    ]
    return recipe.program(region, inputs, View(dense_pitches(region_shape(region)), Buffer.OUT))


def workspace_bytes(recipe: Recipe, piece: Shape) -> int:
    """That of a piece in the middle, where windows reach furthest."""
    starts = [(length - size) // 2 for length, size in zip(recipe.shape, piece, strict=True)]
    region = tuple(slice(start, start + size) for start, size in zip(starts, piece, strict=True))
    return dense_program(recipe, region).workspace_bytes


def largest_piece(recipe: Recipe, block: Shape, fits: Callable[[Shape], bool]) -> Shape:
    """`block`, halved until it fits or is one voxel."""
    while max(block) > 1 and not fits(block):
        block = halved(recipe, block)
    return block


def halved(recipe: Recipe, piece: Shape) -> Shape:
    """Cut where that repeats the least input and keeps rows long."""

    def reach(axis: int, outputs: int) -> int:
        return max(reaches[axis].span(outputs) for reaches in recipe.reaches if reaches)

    penalties = [(math.prod(piece[axis:]) < 2 * _SHORT_ROW) / 2 + axis / 20 for axis in range(len(piece))]
    return tiling.halved(piece, reach, penalties) or piece
