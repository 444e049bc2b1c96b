"""The selection kernel for small windows: sort many windows at once with a sorting network.

Each window is a lane, and each of its voxels a slot, so a compare-and-swap is a vector minimum and maximum
with no branch. What is no value is filled with the type's highest, and so sorts past the lane's count.
"""

from __future__ import annotations

import math
from typing import Any

from numba import types

from poolcli.kernels.jit.rows import TALLY, leading_arguments, list_rows, tap_loader
from poolcli.kernels.jit.tools import Built, Pointer, either, helper, scalar, shifted
from poolcli.kernels.jit.voxels import encoder, extremes, reading, storage
from poolcli.kernels.specs import IGNORED_SEEN, NAN_SEEN, NetworkSpec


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
    load_tap = tap_loader(reader, read, spec.line, filler, keeps_nan=False)
    skips, propagates = reader.skips, reader.value_type.kind == "f" and not reader.omits_nan
    by_rank, later_wins = spec.pick == "rank", spec.pick == "largest mode"

    @helper
    def order(lower: Pointer, upper: Pointer) -> None:
        for lane in range(lanes):
            left, right = lower[lane], upper[lane]
            lower[lane] = either(right < left, right, left)
            upper[lane] = either(right < left, left, right)

    @helper
    def all_uniform(slots: Pointer, size: int) -> bool:
        for slot in range(1, size):
            differs = False
            for lane in range(lanes):
                differs |= slots[slot * lanes + lane] != slots[lane]
            if differs:
                return False
        return True

    @helper
    def pick_modes(best: Pointer, slots: Pointer, size: int, tallies: Pointer, runs: Pointer) -> None:
        for lane in range(lanes):
            best[lane] = slots[lane]
            runs[lane] = runs[lanes + lane] = 1
        for slot in range(1, size):
            for lane in range(lanes):
                voxel, longest = slots[slot * lanes + lane], runs[lanes + lane]
                run = either(voxel == slots[(slot - 1) * lanes + lane], TALLY(runs[lane] + 1), TALLY(1))
                wins = (run >= longest if later_wins else run > longest) & (
                    TALLY(slot) < TALLY(tallies[lane] & (NAN_SEEN - 1))
                )
                runs[lane] = run
                runs[lanes + lane] = either(wins, run, longest)
                best[lane] = either(wins, voxel, best[lane])

    @helper
    def pick_ranks(best: Pointer, slots: Pointer, tallies: Pointer, ranks: Pointer) -> None:
        for lane in range(lanes):
            best[lane] = slots[ranks[tallies[lane] & (NAN_SEEN - 1)] * lanes + lane]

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
                row_count = list_rows(offsets, head, planes, plane, rows[row])[0]
                first = 0
                while first < head.outputs:
                    if used == 0:
                        for lane in range(lanes):
                            tallies[lane] = 0
                    count = min(head.outputs - first, (lanes - used) // channels)
                    slot = 0
                    for index in range(row_count):
                        voxels = shifted(source, offsets[index])
                        for tap in range(head.line_taps):
                            values, counts = shifted(slots, slot * lanes + used), shifted(tallies, used)
                            load_tap(values, counts, voxels, head, columns, tap, first, count, settings)
                            slot += 1
                    for unfilled in range(slot, size):
                        for lane in range(used, used + count * channels):
                            slots[unfilled * lanes + lane] = filler
                    first += count
                    used += count * channels
                    if used + channels <= lanes and used < remaining:
                        continue
                    picked = slots
                    if not all_uniform(slots, size):  # Labels are mostly uniform.
                        for swap in range(1, network[1] + 1):
                            lower, upper = network[2 * swap] * lanes, network[2 * swap + 1] * lanes
                            order(shifted(slots, lower), shifted(slots, upper))
                        picked = best
                        if by_rank:
                            pick_ranks(best, slots, tallies, ranks)
                        else:
                            pick_modes(best, slots, size, tallies, runs)
                    write(target, picked, tallies, used, settings)
                    target = shifted(target, used)
                    remaining -= used
                    used = 0
        return 0

    arguments = leading_arguments(read.stored, storage(spec.result), read)
    return select, [*arguments, types.int64, types.int64, types.int64, value_type, value_type, TALLY, TALLY]
