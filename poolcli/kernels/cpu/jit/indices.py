"""The kernel for max and min with indices. A voxel's rank is its place in tie order: it settles ties, and names it.

A window's rows are merged into one line of leaders and their ranks, and that line is then merged along itself.
Both merges are written as vector instructions, since LLVM leaves much of such a loop to branches.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from poolcli.kernels.cpu.jit.rows import CACHE_LINE, leading_arguments, list_rows
from poolcli.kernels.cpu.jit.tools import Built, Pointer, emit_prefetch, record, scalar, shifted
from poolcli.kernels.cpu.jit.vectors import emit_load, emit_repeat, emit_shuffle, emit_store
from poolcli.kernels.cpu.jit.voxels import reading
from poolcli.kernels.cpu.specs import Entry, Header, IndicesSpec
from poolcli.kernels.specs import extremes
from poolcli.model.numbering import NO_INDEX

_INT64 = ir.IntType(64)


class _Leaders(NamedTuple):
    values: Any
    ranks: Any


def _padding(spec: IndicesSpec) -> _Leaders:
    """It loses to every voxel. An omitted NaN is the same, and an ignored voxel has the rank before."""
    worst = extremes(spec.reader.value_type)[0 if spec.largest else 1]
    return _Leaders(worst, extremes(np.dtype(spec.rank))[1])


def _constant(like: Any, number: Any) -> Any:
    return like.type([np.asarray(number).item()] * like.type.count)


class _Contest:
    """Writes the instructions that compare vectors of voxels."""

    def __init__(self, builder: Any, spec: IndicesSpec) -> None:
        self._builder, self._better, kind = builder, ">" if spec.largest else "<", spec.reader.value_type.kind
        self._is_float = kind == "f"
        self.compare = {"f": builder.fcmp_ordered, "i": builder.icmp_signed, "u": builder.icmp_unsigned}[kind]

    def beats(self, one: Any, other: Any) -> Any:
        """A NaN beats every number."""
        builder = self._builder
        if not self._is_float:
            return self.compare(self._better, one, other)
        is_number = builder.fcmp_ordered("ord", other, other)
        return builder.and_(builder.fcmp_unordered(self._better, one, other), is_number)

    def either(self, condition: Any, chosen: _Leaders, otherwise: _Leaders) -> _Leaders:
        return _Leaders(
            *(self._builder.select(condition, *pair) for pair in zip(chosen, otherwise, strict=True))
        )

    def winners(self, entrant: Callable[[Any], _Leaders], count: Any, *, in_order: bool) -> _Leaders:
        """The best of `count` entrants. If they come `in_order` of rank, no ranks need be compared."""
        builder = self._builder
        slots = [cgutils.alloca_once_value(builder, each) for each in entrant(_INT64(0))]
        with cgutils.for_range(builder, count, start=_INT64(1)) as loop:
            held, other = _Leaders(*map(builder.load, slots)), entrant(loop.index)
            wins = self.beats(other.values, held.values)
            if not in_order:
                is_level = builder.not_(self.beats(held.values, other.values))
                wins = builder.or_(
                    wins, builder.and_(is_level, builder.icmp_signed("<", other.ranks, held.ranks))
                )
            for slot, each in zip(slots, self.either(wins, other, held), strict=True):
                builder.store(each, slot)
        return _Leaders(*map(builder.load, slots))


def _row_merger(spec: IndicesSpec) -> Any:
    """Leaves the leaders of `spec.lanes` columns in `best` and `ranks`."""
    lanes, (worst, nobody) = spec.lanes, _padding(spec)
    prefetches = range(0, lanes, CACHE_LINE // spec.reader.value_type.itemsize)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        best, ranks, source, offsets, row_ranks, rows, column_ranks, lookahead, ignored = arguments
        contest, columns = _Contest(builder, spec), emit_load(builder, column_ranks, lanes)

        def entrant(row: Any) -> _Leaders:
            offset, rank = (builder.load(builder.gep(table, [row])) for table in (offsets, row_ranks))
            voxels = builder.gep(source, [offset])
            for step in prefetches:
                emit_prefetch(builder, builder.gep(voxels, [builder.add(lookahead, _INT64(step))]))
            values = emit_load(builder, voxels, lanes)
            found = _Leaders(values, emit_repeat(builder, builder.trunc(rank, ranks.type.pointee), lanes))
            if not spec.reader.skips:
                return found
            found = _Leaders(values, builder.add(found.ranks, columns))
            if spec.reader.omits_nan:
                absent = _Leaders(_constant(values, worst), _constant(columns, nobody))
                found = contest.either(builder.fcmp_unordered("uno", values, values), absent, found)
            if spec.reader.ignores:
                absent = _Leaders(_constant(values, worst), _constant(columns, nobody - 1))
                is_ignored = contest.compare("==", values, emit_repeat(builder, ignored, lanes))
                found = contest.either(is_ignored, absent, found)
            return found

        found = contest.winners(entrant, rows, in_order=spec.in_order)
        emit_store(builder, found.values, best)
        emit_store(builder, found.ranks if spec.reader.skips else builder.add(found.ranks, columns), ranks)
        return context.get_dummy_value()

    @intrinsic
    def merge_rows(
        context: Any, best: Any, ranks: Any, source: Any, offsets: Any, row_ranks: Any, rows: Any,
        column_ranks: Any, lookahead: Any, ignored: Any,
    ) -> Any:  # fmt: skip
        given = best, ranks, source, offsets, row_ranks, types.int64, column_ranks, lookahead, ignored
        return types.none(*given), generate

    return merge_rows


def _line_merger(spec: IndicesSpec) -> Any:
    """Writes the results and indices of `spec.outputs` windows."""
    channels, pace = spec.line.channels, spec.line.stride * spec.line.channels
    places = [output * pace + channel for output in range(spec.outputs) for channel in range(channels)]
    span, nobody = spec.outputs * pace if spec.outputs > 1 else channels, _padding(spec).ranks

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, winners, best, ranks, taps, step, origin, ignored = arguments

        def entrant(tap: Any) -> _Leaders:
            runs = (
                emit_load(builder, builder.gep(line, [builder.mul(tap, step)]), span)
                for line in (best, ranks)
            )
            return _Leaders(*(emit_shuffle(builder, run, run, places) for run in runs))

        values, won = _Contest(builder, spec).winners(entrant, taps, in_order=False)
        origins = emit_repeat(builder, origin, len(places))
        indices = builder.add(builder.sext(won, origins.type), origins)
        if spec.reader.value_type.kind == "f":
            is_nan = builder.fcmp_unordered("uno", values, values)
            values = builder.select(is_nan, _constant(values, math.nan), values)
        if spec.reader.omits_nan:
            is_omitted = builder.icmp_signed("==", won, _constant(won, nobody))
            values = builder.select(is_omitted, _constant(values, math.nan), values)
        if spec.reader.skips:
            is_ignored = builder.icmp_signed("==", won, _constant(won, nobody - 1))
            values = builder.select(is_ignored, emit_repeat(builder, ignored, len(places)), values)
            is_empty = builder.icmp_signed(">=", won, _constant(won, nobody - 1))
            indices = builder.select(is_empty, _constant(indices, NO_INDEX), indices)
        emit_store(builder, values, target)
        emit_store(builder, indices, winners)
        return context.get_dummy_value()

    @intrinsic
    def merge_line(
        context: Any, target: Any, winners: Any, best: Any, ranks: Any, taps: Any, step: Any, origin: Any,
        ignored: Any,
    ) -> Any:  # fmt: skip
        return types.none(target, winners, best, ranks, *[types.int64] * 3, ignored), generate

    return merge_line


def build(spec: IndicesSpec) -> Built:
    merge_rows, merge_line, (worst, nobody) = _row_merger(spec), _line_merger(spec), _padding(spec)
    (kernel, stride, _, channels), lanes, outputs = spec.line, spec.lanes, spec.outputs
    listed, extent = kernel == 0, spec.line.extent

    def pool(
        source: Pointer, target: Pointer, numbers: Pointer, ignored: Pointer,
        header: Pointer, planes: Pointer, rows: Pointer, columns: Pointer,
        rank_header: Pointer, rank_planes: Pointer, rank_rows: Pointer, column_ranks: Pointer,
        origin: Pointer, winners: Pointer,
        offsets: Pointer, row_ranks: Pointer, best: Pointer, ranks: Pointer,
    ) -> int:  # fmt: skip
        """The second tables give ranks where the first give offsets. `winners` is laid out like `target`."""
        head, rank_head, skipped = header[0], rank_header[0], ignored[0]
        width, lead, step = head.length * channels, head.low * channels, head.dilation * channels
        for at in range(0 if listed else ((head.outputs - 1) * stride + extent) * channels):
            best[at], ranks[at] = worst, nobody
        for plane in range(head.planes):
            for row in range(head.rows):
                count, place, _, _ = list_rows(offsets, head, planes, plane, rows, row)
                list_rows(row_ranks, rank_head, rank_planes, plane, rank_rows, row)
                voxels, first_index = shifted(source, rows[row].first), origin[0] + rank_rows[row].first
                # In both loops, the last vector overlaps the one before it.
                for start in range(0, width, lanes):
                    at = min(start, width - lanes)
                    merge_rows(
                        shifted(best, lead + at), shifted(ranks, lead + at), shifted(voxels, at),
                        offsets, row_ranks, count, shifted(column_ranks, at), head.lookahead, skipped,
                    )  # fmt: skip
                for start in range(0, head.outputs, outputs):
                    output = min(start, head.outputs - outputs)
                    first = (columns[output].first if listed else output * stride) * channels
                    at, taps = place + output * channels, columns[output].taps if listed else kernel
                    merge_line(
                        shifted(target, at), shifted(winners, at), shifted(best, first), shifted(ranks, first),
                        taps, step, first_index, skipped,
                    )  # fmt: skip
        return 0

    values, rank = scalar(spec.reader.value_type), scalar(spec.rank)
    return pool, [
        *leading_arguments(values, values, reading(spec.reader)),
        *(record(Header), types.int64, record(Entry), rank, types.int64, types.int64),
        *(types.int64, types.int64, values, rank),
    ]
