"""The gradient kernel for max and min: find each window's winner, a window a lane, and credit it."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types

from poolcli.kernels.cpu.jit.rows import (
    leading_arguments,
    line_walker,
    list_rows,
    list_slots,
    outputs_per_prefetch,
    prefetcher,
)
from poolcli.kernels.cpu.jit.tools import Built, Pointer, either, helper, restrict, scalar, shifted
from poolcli.kernels.cpu.jit.voxels import encoder, reading
from poolcli.kernels.cpu.specs import WinnerSpec


def build(spec: WinnerSpec) -> Built:
    read, (kernel, stride, dilation, channels) = reading(spec.reader), spec.line
    decode, value, is_ignored = read.decode, read.value, read.ignored
    largest, omits_nan, skips, index = (
        spec.largest,
        spec.reader.omits_nan,
        spec.reader.skips,
        scalar(spec.index_type),
    )
    prefetch_run, pace = prefetcher(np.dtype(spec.reader.dtype).itemsize), stride * channels
    chunk, encode = outputs_per_prefetch(spec.line), encoder(spec.total)
    inner_range, real_taps = line_walker(spec.line)

    @helper
    def beats(voxel: Any, leader: Any) -> bool:
        return (voxel > leader if largest else voxel < leader) | ((voxel != voxel) & (leader == leader))

    @helper
    def counts(raw: Any, settings: Any) -> bool:
        return not (is_ignored(raw, settings) | (omits_nan and value(raw, settings) != value(raw, settings)))

    @helper
    def first_best(row: Pointer, start: int, taps: int, step: int, settings: Any) -> tuple[Any, Any]:
        """The best of one row's taps, and its number; -1 if none counts."""
        leader, number = (
            value(row[start], settings),
            either(counts(row[start], settings), index(0), index(-1)),
        )
        for tap in range(1, taps):
            raw = row[start + tap * step]
            wins = beats(value(raw, settings), leader)
            if skips:
                wins = counts(raw, settings) & (wins | (number < 0))
            leader, number = either(wins, value(raw, settings), leader), either(wins, index(tap), number)
        return leader, number

    @helper
    def challenge(
        best: Pointer, ranks: Pointer, places: Pointer, lane: int, voxel: Any, rank: Any, place: Any
    ) -> None:
        """A rank under 0 means no voxel. Of equal voxels, the lower rank wins.

        A place leaves out the lane's own offset, and so is cheap to work out for a whole vector.
        """
        restrict()
        leader, held = best[lane], ranks[lane]
        wins = (rank >= 0) & ((held < 0) | beats(voxel, leader) | ((rank < held) & ~beats(leader, voxel)))
        best[lane] = either(wins, voxel, leader)
        ranks[lane] = either(wins, rank, held)
        places[lane] = either(wins, place, places[lane])

    @helper
    def take_inner(
        best: Pointer, ranks: Pointer, places: Pointer, voxels: Pointer, start: Any, count: int,
        row_rank: Any, tap_rank: Any, settings: Any,
    ) -> None:  # fmt: skip
        restrict()
        for output in range(count):
            for channel in range(channels):
                at = output * stride * channels + channel
                voxel, tap = first_best(voxels, at, kernel, dilation * channels, settings)
                rank = either(tap < 0, tap, index(row_rank + tap * tap_rank))
                place = index(start + tap * dilation * channels)
                challenge(best, ranks, places, output * channels + channel, voxel, rank, place)

    def credit(
        source: Pointer, gradient: Pointer, numbers: Pointer, ignored: Pointer,
        header: Pointer, planes: Pointer, rows: Pointer, columns: Pointer,
        totals: Pointer,
        offsets: Pointer, row_ranks: Pointer, best: Pointer, ranks: Pointer, places: Pointer,
    ) -> int:  # fmt: skip
        """`totals` is laid out like `source`. A voxel's rank is its slot."""
        head, settings = header[0], (numbers[0], decode(ignored[0]))
        tap_rank, step = head.tap_slots, head.dilation * channels
        for plane in range(head.planes):
            for row in range(head.rows):
                row_count, target, _, _ = list_rows(offsets, head, planes, plane, rows, row)
                list_slots(row_ranks, row_count, head, planes, plane, rows, row)
                for strip in range(-(-head.outputs // head.strip)):
                    first = strip * head.strip
                    count = min(head.strip, head.outputs - first)
                    begin, end = inner_range(head, first, count)
                    for lane in range(count * channels):
                        ranks[lane] = -1
                    for number in range(row_count):
                        row_start, row_rank = rows[row].first + offsets[number], row_ranks[number]
                        origin = row_start + (first * stride - head.low) * channels
                        for done in range(begin, end, chunk):
                            voxels, skipped = shifted(source, origin + done * pace), done * channels
                            prefetch_run(shifted(voxels, head.lookahead), min(chunk, end - done) * pace)
                            take_inner(
                                shifted(best, skipped), shifted(ranks, skipped), shifted(places, skipped),
                                voxels, index(origin), min(chunk, end - done),
                                index(row_rank), index(tap_rank), settings,
                            )  # fmt: skip
                        for edge in range(count - (end - begin)):
                            output = edge if edge < begin else edge + end - begin
                            start, taps = real_taps(head, columns, first + output)
                            for channel in range(channels):
                                at = row_start + start * channels + channel
                                voxel, tap = first_best(source, at, taps, step, settings)
                                rank = either(tap < 0, tap, index(row_rank + tap * tap_rank))
                                place = index(at + tap * step - output * pace - channel)
                                challenge(
                                    best, ranks, places, output * channels + channel, voxel, rank, place
                                )
                    shares = shifted(gradient, target + first * channels)
                    for output in range(count):
                        for channel in range(channels):
                            lane = output * channels + channel
                            if ranks[lane] >= 0:
                                at = places[lane] + output * pace + channel
                                totals[at] = encode(totals[at] + shares[lane])
        return 0

    return credit, [
        *leading_arguments(read.stored, scalar(spec.gradient), read),
        *(scalar(spec.total), types.int64, types.int64, scalar(spec.reader.value_type), index, index),
    ]
