"""The kernel for max and min with indices. A voxel's rank is its place in tie order, which settles ties and names it.

A window's rows are merged into one line of leaders and their ranks, and that line is then merged along itself.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types

from poolcli.kernels.cpu.jit.rows import leading_arguments, list_rows, prefetcher
from poolcli.kernels.cpu.jit.tools import Built, Pointer, either, helper, record, restrict, scalar, shifted
from poolcli.kernels.cpu.jit.voxels import encoder, reading, storage
from poolcli.kernels.cpu.jit.winner import beating
from poolcli.kernels.cpu.specs import Entry, Header, IndicesSpec
from poolcli.kernels.specs import extremes
from poolcli.model.numbering import NO_INDEX


def build(spec: IndicesSpec) -> Built:
    read, (kernel, stride, dilation, channels) = reading(spec.reader), spec.line
    decode, value, is_ignored, empty = read.decode, read.value, read.ignored, read.empty
    beats, encode, values = beating(spec.largest), encoder(spec.result), scalar(spec.reader.value_type)
    omits_nan, skips, group, in_order = spec.reader.omits_nan, spec.reader.skips, spec.group, spec.in_order
    worst, listed = extremes(spec.reader.value_type)[0 if spec.largest else 1], kernel == 0
    # What is skipped loses every tie, and an ignored voxel still outranks a NaN or padding.
    nobody = extremes(np.dtype(spec.rank))[1]
    rank_of, ignored_rank = scalar(spec.rank), nobody - 1
    prefetch_run = prefetcher(np.dtype(spec.reader.dtype).itemsize)

    @helper
    def better(held: Any, other: Any) -> Any:
        wins = beats(other[0], held[0]) | ((other[1] < held[1]) & ~beats(held[0], other[0]))
        return either(wins, other[0], held[0]), either(wins, other[1], held[1])

    @helper
    def entrant(raw: Any, rank: Any, settings: Any) -> Any:
        voxel = value(raw, settings)
        if skips:
            ignored, omitted = is_ignored(raw, settings), omits_nan and voxel != voxel
            rank = either(ignored, ignored_rank, either(omitted, nobody, rank))
            voxel = either(ignored | omitted, worst, voxel)
        return voxel, rank

    @helper
    def merge_rows(
        best: Pointer, ranks: Pointer, source: Pointer, offsets: Pointer, row_ranks: Pointer,
        column_ranks: Pointer, count: int, is_first: bool, settings: Any,
    ) -> None:  # fmt: skip
        restrict()
        for at in range(count):
            leader, rank = entrant(source[offsets[0] + at], rank_of(row_ranks[0]), settings)
            for row in range(1, group):
                voxel, own = entrant(source[offsets[row] + at], rank_of(row_ranks[row]), settings)
                if in_order:
                    wins = beats(voxel, leader)
                    leader, rank = either(wins, voxel, leader), either(wins, own, rank)
                else:
                    leader, rank = better((leader, rank), (voxel, own))
            rank = either(skips and rank >= ignored_rank, rank, rank_of(rank + column_ranks[at]))
            if not is_first:
                leader, rank = better((best[at], ranks[at]), (leader, rank))
            best[at], ranks[at] = leader, rank

    @helper
    def finish(
        target: Pointer, winners: Pointer, at: int, best: Pointer, ranks: Pointer,
        start: int, taps: int, step: int, origin: int, settings: Any,
    ) -> None:  # fmt: skip
        restrict()
        held = best[start], ranks[start]
        for tap in range(1, taps):
            held = better(held, (best[start + tap * step], ranks[start + tap * step]))
        result, winner = held[0], held[1] + origin
        if skips:
            is_empty = held[1] >= ignored_rank
            result = either(is_empty, values(empty(held[1] == ignored_rank, settings)), result)
            winner = either(is_empty, types.int64(NO_INDEX), winner)
        target[at], winners[at] = encode(result), winner

    @helper
    def merge_line(
        target: Pointer, winners: Pointer, best: Pointer, ranks: Pointer,
        columns: Pointer, count: int, step: int, origin: int, settings: Any,
    ) -> None:  # fmt: skip
        restrict()
        for output in range(count):
            first, taps = (
                (columns[output].first, columns[output].taps) if listed else (output * stride, kernel)
            )
            for channel in range(channels):
                finish(
                    target, winners, output * channels + channel, best, ranks, first * channels + channel,
                    taps, (step if listed else dilation) * channels, origin, settings,
                )  # fmt: skip

    def pool(
        source: Pointer, target: Pointer, numbers: Pointer, ignored: Pointer,
        header: Pointer, planes: Pointer, rows: Pointer, columns: Pointer,
        rank_header: Pointer, rank_planes: Pointer, rank_rows: Pointer, column_ranks: Pointer,
        origin: Pointer, winners: Pointer,
        offsets: Pointer, row_ranks: Pointer, best: Pointer, ranks: Pointer,
    ) -> int:  # fmt: skip
        """The second tables give ranks where the first give offsets. `winners` is laid out like `target`."""
        head, rank_head, settings = header[0], rank_header[0], (numbers[0], decode(ignored[0]))
        count, lead = head.length * channels, head.low * channels
        for at in range(
            ((head.outputs - 1) * stride + dilation * (kernel - 1) + 1) * channels * (not listed)
        ):
            best[at], ranks[at] = worst, nobody
        for plane in range(head.planes):
            for row in range(head.rows):
                row_count, place, _, _ = list_rows(offsets, head, planes, plane, rows, row)
                list_rows(row_ranks, rank_head, rank_planes, plane, rank_rows, row)
                for spare in range(row_count, -(-row_count // group) * group):
                    offsets[spare], row_ranks[spare] = offsets[row_count - 1], row_ranks[row_count - 1]
                voxels = shifted(source, rows[row].first)
                for number in range(row_count):
                    prefetch_run(shifted(voxels, offsets[number] + head.lookahead), min(count, 256))
                for number in range(0, row_count, group):
                    merge_rows(
                        shifted(best, lead), shifted(ranks, lead), voxels, shifted(offsets, number),
                        shifted(row_ranks, number), column_ranks, count, number == 0, settings,
                    )  # fmt: skip
                merge_line(
                    shifted(target, place), shifted(winners, place), best, ranks,
                    columns, head.outputs, head.dilation, origin[0] + rank_rows[row].first, settings,
                )  # fmt: skip
        return 0

    return pool, [
        *leading_arguments(read.stored, storage(spec.result), read),
        *(record(Header), types.int64, record(Entry), rank_of, types.int64, types.int64),
        *(types.int64, types.int64, values, rank_of),
    ]
