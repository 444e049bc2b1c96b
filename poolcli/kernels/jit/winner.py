"""The gradient kernel for max and min: find each window's winner, a window a lane, and credit it."""

from __future__ import annotations

from typing import Any

from numba import types

from poolcli.kernels.jit.rows import TALLY, leading_arguments, list_rows, tap_loader
from poolcli.kernels.jit.tools import Built, Pointer, either, helper, record, scalar, shifted
from poolcli.kernels.jit.voxels import reading
from poolcli.kernels.specs import Entry, Header, WinnerSpec


def build(spec: WinnerSpec) -> Built:
    reader, largest, channels, stride = spec.reader, spec.largest, spec.line.channels, spec.line.stride
    read = reading(reader)
    decode, index, listed = read.decode, scalar(spec.index_type), spec.line.kernel == 0
    load_tap = tap_loader(reader, read, spec.line, reader.value_type.type(0), keeps_nan=not reader.omits_nan)

    @helper
    def challenge(
        best: Pointer, ranks: Pointer, places: Pointer, values: Pointer, tallies: Pointer,
        rank: Any, place: Any, width: int,
    ) -> None:  # fmt: skip
        for lane in range(width):
            voxel, leader = values[lane], best[lane]
            is_nan, leader_is_nan = voxel != voxel, leader != leader
            beats = (voxel > leader if largest else voxel < leader) | (is_nan > leader_is_nan)
            ties = (voxel == leader) | (is_nan & leader_is_nan)
            wins = (tallies[lane] == 1) & (beats | (ranks[lane] < 0) | (ties & (rank < ranks[lane])))
            best[lane] = either(wins, voxel, leader)
            ranks[lane] = either(wins, rank, ranks[lane])
            places[lane] = either(wins, place, places[lane])
            tallies[lane] = 0

    def credit(
        source: Pointer, gradient: Pointer, numbers: Pointer, ignored: Pointer,
        header: Pointer, planes: Pointer, rows: Pointer, columns: Pointer,
        rank_header: Pointer, rank_planes: Pointer, rank_rows: Pointer, tap_rank: Pointer, totals: Pointer,
        offsets: Pointer, row_ranks: Pointer, values: Pointer, best: Pointer, tallies: Pointer,
        ranks: Pointer, places: Pointer,
    ) -> int:  # fmt: skip
        """`totals` is laid out like `source`. The rank tables give offsets in the order that breaks ties."""
        head, rank_head, settings = header[0], rank_header[0], (numbers[0], decode(ignored[0]))
        for lane in range(head.strip * channels):
            tallies[lane] = 0
        for plane in range(head.planes):
            for row in range(head.rows):
                row_count, start, _, _ = list_rows(offsets, head, planes, plane, rows[row])
                list_rows(row_ranks, rank_head, rank_planes, plane, rank_rows[row])
                for strip in range(-(-head.outputs // head.strip)):
                    first = strip * head.strip
                    count = min(head.strip, head.outputs - first)
                    for lane in range(count * channels):
                        ranks[lane] = -1
                    for number in range(row_count):
                        voxels = shifted(source, offsets[number])
                        for tap in range(head.line_taps):
                            load_tap(values, tallies, voxels, head, columns, tap, first, count, settings)
                            rank = index(row_ranks[number] + tap * tap_rank[0])
                            place = index(offsets[number] + tap * head.dilation * channels)
                            challenge(best, ranks, places, values, tallies, rank, place, count * channels)
                    for output in range(first, first + count):
                        origin = columns[output].first if listed else output * stride - head.low
                        for channel in range(channels):
                            lane = (output - first) * channels + channel
                            if ranks[lane] >= 0:
                                share = gradient[start + output * channels + channel]
                                totals[places[lane] + origin * channels + channel] += share
        return 0

    value_type = scalar(reader.value_type)
    return credit, [
        *leading_arguments(read.stored, scalar(spec.gradient), read),
        *(record(Header), types.int64, record(Entry), types.int64, scalar(spec.total)),
        *(types.int64, types.int64, value_type, value_type, TALLY, index, index),
    ]
