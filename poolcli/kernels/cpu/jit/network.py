"""The selection kernel for small windows: sort many windows at once with a sorting network.

Each window is a lane, and each of its voxels a slot, so a compare-and-swap is a vector minimum and maximum
with no branch. What is no value is filled with the type's highest, and so sorts past the lane's count.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from poolcli.kernels.cpu.jit.rows import (
    leading_arguments,
    line_walker,
    list_prefetches,
    list_rows,
    outputs_per_prefetch,
    prefetcher,
)
from poolcli.kernels.cpu.jit.tools import Built, Helper, Pointer, either, helper, scalar, shifted
from poolcli.kernels.cpu.jit.voxels import Reading, encoder, reading, storage
from poolcli.kernels.cpu.specs import IGNORED_SEEN, NAN_SEEN, NetworkSpec, sorting_network
from poolcli.kernels.specs import extremes

TALLY = types.int32
_ROWS_AHEAD = 4


def _row_loader(spec: NetworkSpec, read: Reading, filler: Any) -> Helper:
    """Loads what one input row gives to neighbouring windows: a slot for each tap, and a lane for each window."""
    (kernel, stride, dilation, channels), pitch = spec.line, spec.pitch
    inner_range, real_taps = line_walker(spec.line)
    value, ignored = read.value, read.ignored
    prefetch_run, pace = prefetcher(np.dtype(spec.reader.dtype).itemsize), stride * channels
    chunk = outputs_per_prefetch(spec.line)

    @helper
    def sift(raw: Any, settings: Any) -> tuple[Any, Any]:
        voxel, is_ignored = value(raw, settings), ignored(raw, settings)
        tally = either(voxel != voxel, TALLY(NAN_SEEN), either(is_ignored, TALLY(IGNORED_SEEN), TALLY(1)))
        return either((voxel != voxel) | is_ignored, filler, voxel), tally

    @helper
    def load_inner(slots: Pointer, tallies: Pointer, voxels: Pointer, count: int, settings: Any) -> None:
        for output in range(count):
            for channel in range(channels):
                lane = output * channels + channel
                total = tallies[lane]
                for tap in range(kernel):
                    voxel, tally = sift(
                        voxels[(output * stride + tap * dilation) * channels + channel], settings
                    )
                    slots[tap * pitch + lane] = voxel
                    total = TALLY(total + tally)
                tallies[lane] = total

    @helper
    def load_row(
        slots: Pointer, tallies: Pointer, row: Pointer, ahead: Pointer, head: Any, columns: Pointer,
        first: int, count: int, settings: Any,
    ) -> None:  # fmt: skip
        begin, end = inner_range(head, first, count)
        for done in range(begin, end, chunk):
            prefetch_run(shifted(ahead, done * pace), min(chunk, end - done) * pace)
            voxels, skipped = shifted(row, ((first + done) * stride - head.low) * channels), done * channels
            load_inner(
                shifted(slots, skipped), shifted(tallies, skipped), voxels, min(chunk, end - done), settings
            )
        for edge in range(count - (end - begin)):
            output = edge if edge < begin else edge + end - begin
            start, taps = real_taps(head, columns, first + output)
            for channel in range(channels):
                lane = output * channels + channel
                for tap in range(taps):
                    voxel, tally = sift(row[(start + tap * head.dilation) * channels + channel], settings)
                    slots[tap * pitch + lane] = voxel
                    tallies[lane] += tally
                for tap in range(taps, head.line_taps):
                    slots[tap * pitch + lane] = filler

    return load_row


def _sorter(spec: NetworkSpec) -> Helper:
    lanes, pitch, size, value_type = spec.lanes, spec.pitch, spec.unrolled, scalar(spec.reader.value_type)

    @intrinsic
    def sort_in_registers(context: Any, lane: Any) -> Any:
        # Numba cannot unroll a loop over a table, so the network is written out as instructions.
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            less = context.get_function(operator.lt, types.boolean(value_type, value_type))
            places = [
                builder.gep(arguments[0], [context.get_constant(types.int64, slot * pitch)])
                for slot in range(size)
            ]
            values = [builder.load(place) for place in places]
            for lower, upper in sorting_network(size):
                left, right = values[lower], values[upper]
                swaps = less(builder, (right, left))
                values[lower], values[upper] = (
                    builder.select(swaps, right, left),
                    builder.select(swaps, left, right),
                )
            for value, place in zip(values, places, strict=True):
                builder.store(value, place)
            return context.get_dummy_value()

        return types.none(lane), generate

    @helper
    def sort_unrolled(slots: Pointer, network: Pointer) -> None:
        for lane in range(lanes):
            sort_in_registers(shifted(slots, lane))

    @helper
    def order(lower: Pointer, upper: Pointer) -> None:
        for lane in range(lanes):
            left, right = lower[lane], upper[lane]
            lower[lane] = either(right < left, right, left)
            upper[lane] = either(right < left, left, right)

    @helper
    def sort_by_table(slots: Pointer, network: Pointer) -> None:
        for swap in range(1, network[1] + 1):
            order(shifted(slots, network[2 * swap] * pitch), shifted(slots, network[2 * swap + 1] * pitch))

    return sort_unrolled if size else sort_by_table


def _mode_picker(spec: NetworkSpec) -> Helper:
    """Finds the longest run in each sorted lane, looking at `stretch` slots in a sweep."""
    lanes, pitch, later_wins = spec.lanes, spec.pitch, spec.pick == "largest mode"
    stretch = next(length for length in range(13, 0, -1) if (max(spec.unrolled, 2) - 1) % length == 0)

    @helper
    def pick_modes(best: Pointer, slots: Pointer, size: int, tallies: Pointer, runs: Pointer) -> None:
        for lane in range(lanes):
            best[lane] = slots[lane]
            runs[lane] = runs[lanes + lane] = 1
        for sweep in range((size - 1) // stretch):
            earlier = shifted(slots, sweep * stretch * pitch)
            for lane in range(lanes):
                leader, run, longest = best[lane], runs[lane], runs[lanes + lane]
                left = TALLY((tallies[lane] & (NAN_SEEN - 1)) - sweep * stretch)
                for slot in range(1, stretch + 1):
                    voxel = earlier[slot * pitch + lane]
                    run = either(voxel == earlier[(slot - 1) * pitch + lane], TALLY(run + 1), TALLY(1))
                    wins = (run >= longest if later_wins else run > longest) & (TALLY(slot) < left)
                    leader, longest = either(wins, voxel, leader), either(wins, run, longest)
                best[lane], runs[lane], runs[lanes + lane] = leader, run, longest

    return pick_modes


def build(spec: NetworkSpec) -> Built:
    reader, lanes, channels = spec.reader, spec.lanes, spec.line.channels
    read = reading(reader)
    decode, empty, encode, value_type = (
        read.decode,
        read.empty,
        encoder(spec.result),
        scalar(reader.value_type),
    )
    filler = extremes(reader.value_type)[1]
    load_row = _row_loader(spec, read, filler)
    pace = spec.line.stride * channels
    skips, propagates = reader.skips, reader.value_type.kind == "f" and not reader.omits_nan
    by_rank, pitch, sort, pick_modes = spec.pick == "rank", spec.pitch, _sorter(spec), _mode_picker(spec)

    @helper
    def all_uniform(slots: Pointer, size: int) -> bool:
        for slot in range(1, size):
            differs = False
            for lane in range(lanes):
                differs |= slots[slot * pitch + lane] != slots[lane]
            if differs:
                return False
        return True

    @helper
    def pick_ranks(best: Pointer, slots: Pointer, size: int, tallies: Pointer, ranks: Pointer) -> None:
        all_full = True
        for lane in range(lanes):
            best[lane] = slots[ranks[size] * pitch + lane]
            all_full &= tallies[lane] == size
        for lane in range(0 if all_full else lanes):
            best[lane] = slots[ranks[tallies[lane] & (NAN_SEEN - 1)] * pitch + lane]

    @helper
    def write(out: Pointer, picked: Pointer, tallies: Pointer, used: int, settings: Any) -> None:
        for lane in range(used):
            result, tally = picked[lane], tallies[lane]
            if skips:
                result = either(tally & (NAN_SEEN - 1) > 0, result, empty(tally >= IGNORED_SEEN, settings))
            if propagates:
                result = either(tally & (IGNORED_SEEN - NAN_SEEN) > 0, value_type(math.nan), result)
            out[lane] = encode(result)

    def select(
        source: Pointer, target: Pointer, numbers: Pointer, ignored: Pointer,
        header: Pointer, planes: Pointer, rows: Pointer, columns: Pointer, network: Pointer, ranks: Pointer,
        offsets: Pointer, slots: Pointer, best: Pointer, tallies: Pointer, runs: Pointer,
    ) -> int:  # fmt: skip
        """`target` is contiguous, so lanes run on from one row to the next. `network`: size, swaps, pairs."""
        head, settings, size = header[0], (numbers[0], decode(ignored[0])), network[0]
        remaining = head.planes * head.rows * head.outputs * channels
        used = 0
        for plane in range(head.planes):
            for row in range(head.rows):
                row_count = list_rows(offsets, head, planes, plane, rows, row)[0]
                lead = min(row_count, _ROWS_AHEAD)
                turns = list_prefetches(offsets, row_count, head, rows, row, lead, 0)
                first = 0
                while first < head.outputs:
                    if used == 0:
                        for lane in range(lanes):
                            tallies[lane] = 0
                    count = min(head.outputs - first, (lanes - used) // channels)
                    for index in range(row_count):
                        values = shifted(slots, index * head.line_taps * pitch + used)
                        voxels = shifted(source, rows[row].first + offsets[index])
                        along = (first * turns + (index + lead) % turns * count) * pace
                        ahead = shifted(source, rows[row].first + offsets[row_count + index] + along)
                        load_row(
                            values,
                            shifted(tallies, used),
                            voxels,
                            ahead,
                            head,
                            columns,
                            first,
                            count,
                            settings,
                        )
                    for unfilled in range(row_count * head.line_taps, size):
                        for lane in range(used, used + count * channels):
                            slots[unfilled * pitch + lane] = filler
                    first += count
                    used += count * channels
                    if used + channels <= lanes and used < remaining:
                        continue
                    picked = slots
                    if not all_uniform(slots, size):  # Labels are mostly uniform.
                        sort(slots, network)
                        picked = best
                        if by_rank:
                            pick_ranks(best, slots, size, tallies, ranks)
                        else:
                            pick_modes(best, slots, size, tallies, runs)
                    write(target, picked, tallies, used, settings)
                    target = shifted(target, used)
                    remaining -= used
                    used = 0
        return 0

    arguments = leading_arguments(read.stored, storage(spec.result), read)
    return select, [*arguments, types.int64, types.int64, types.int64, value_type, value_type, TALLY, TALLY]
