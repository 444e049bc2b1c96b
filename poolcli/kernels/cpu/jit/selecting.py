"""The selection kernel for small windows. Each window is a lane, and each of its voxels a slot, in tie order.

A rank comes from a sorting network, whose compare-and-swap is a vector minimum and maximum. A mode comes from
counting equal voxels. A gap, which is a slot with no value, holds the type's highest, and so sorts last.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from poolcli.kernels.cpu.jit.rows import (
    leading_arguments,
    line_walker,
    list_prefetches,
    list_rows,
    list_slots,
    outputs_per_prefetch,
    prefetcher,
)
from poolcli.kernels.cpu.jit.tools import Built, Helper, Pointer, either, helper, restrict, scalar, shifted
from poolcli.kernels.cpu.jit.voxels import Reading, encoder, reading, storage
from poolcli.kernels.cpu.specs import IGNORED_SEEN, NAN_SEEN, SelectSpec, sorting_network
from poolcli.kernels.specs import extremes

TALLY = types.int32
_ROWS_AHEAD = 4
_SLOTS_PER_SWEEP = 8
_MOST_TINY_SLOTS = 9
_GAP, _COUNTED = 1, 2
# A round that counts fewer voxels than this in an average lane costs more than their pairs would.
_LEAST_PER_ROUND = 3


def _row_loader(spec: SelectSpec, read: Reading, filler: Any) -> Helper:
    """Loads what one input row gives to neighbouring windows: a slot for each tap, and a lane for each window."""
    (kernel, stride, dilation, channels), pitch = spec.line, spec.pitch
    inner_range, real_taps = line_walker(spec.line)
    value, ignored = read.value, read.ignored
    prefetch_run, pace = prefetcher(np.dtype(spec.reader.dtype).itemsize), stride * channels
    chunk, tap_pitch = outputs_per_prefetch(spec.line), spec.tap_slots * pitch
    votes, is_regular = spec.pick != "rank", kernel > 0
    marks_inner = votes and spec.reader.skips
    sifts = spec.reader.skips or spec.reader.value_type.kind == "f"

    @helper
    def sift(raw: Any, settings: Any) -> tuple[Any, Any]:
        voxel, is_ignored = value(raw, settings), ignored(raw, settings)
        tally = either(voxel != voxel, TALLY(NAN_SEEN), either(is_ignored, TALLY(IGNORED_SEEN), TALLY(1)))
        return either((voxel != voxel) | is_ignored, filler, voxel), tally

    @helper
    def load_inner(
        slots: Pointer, gaps: Pointer, tallies: Pointer, voxels: Pointer, count: int, settings: Any
    ) -> None:
        restrict()
        for output in range(count):
            for channel in range(channels):
                lane = output * channels + channel
                total = tallies[lane]
                for tap in range(kernel):
                    voxel, tally = sift(
                        voxels[(output * stride + tap * dilation) * channels + channel], settings
                    )
                    slots[tap * tap_pitch + lane] = voxel
                    if marks_inner:
                        gaps[tap * tap_pitch + lane] = tally != 1
                    total = TALLY(total + tally)
                if sifts:
                    tallies[lane] = total

    @helper
    def load_row(
        slots: Pointer, gaps: Pointer, tallies: Pointer, row: Pointer, ahead: Pointer, head: Any,
        columns: Pointer, first: int, count: int, rows: int, settings: Any,
    ) -> None:  # fmt: skip
        """`rows` is the windows' number of rows with the first of them, and 0 with the others."""
        restrict()
        begin, end = inner_range(head, first, count)
        if is_regular:
            for lane in range(begin * channels, end * channels if rows and not sifts else 0):
                tallies[lane] = rows * kernel
            for done in range(begin, end, chunk):
                prefetch_run(shifted(ahead, done * pace), min(chunk, end - done) * pace)
                voxels, skipped = (
                    shifted(row, ((first + done) * stride - head.low) * channels),
                    done * channels,
                )
                load_inner(
                    shifted(slots, skipped), shifted(gaps, skipped), shifted(tallies, skipped),
                    voxels, min(chunk, end - done), settings,
                )  # fmt: skip
        for edge in range(count - (end - begin)):
            output = edge if edge < begin else edge + end - begin
            start, taps = real_taps(head, columns, first + output)
            for channel in range(channels):
                lane = output * channels + channel
                for tap in range(head.line_taps):
                    voxel, tally = filler, TALLY(0)
                    if tap < taps:
                        voxel, tally = sift(row[(start + tap * head.dilation) * channels + channel], settings)
                    slots[tap * head.tap_slots * pitch + lane] = voxel
                    if votes:
                        gaps[tap * head.tap_slots * pitch + lane] = tally != 1
                    tallies[lane] += tally

    return load_row


@helper
def _all_full(tallies: Pointer, size: int, lanes: int) -> bool:
    missing = TALLY(0)
    for lane in range(lanes):
        missing = TALLY(missing | (tallies[lane] ^ TALLY(size)))
    return missing == 0


def _places(builder: Any, lane: Any, slots: int, pitch: int) -> list[Any]:
    return [builder.gep(lane, [ir.IntType(64)(slot * pitch)]) for slot in range(slots)]


def _sorter(spec: SelectSpec) -> Helper:
    lanes, pitch, size, value_type = spec.lanes, spec.pitch, spec.unrolled, scalar(spec.reader.value_type)

    @intrinsic
    def sort_in_registers(context: Any, lane: Any) -> Any:
        # Numba cannot unroll a loop over a table, so the network is written out as instructions.
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            less = context.get_function(operator.lt, types.boolean(value_type, value_type))
            places = _places(builder, arguments[0], size, pitch)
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
        restrict()
        for lane in range(lanes):
            left, right = lower[lane], upper[lane]
            lower[lane] = either(right < left, right, left)
            upper[lane] = either(right < left, left, right)

    @helper
    def sort_by_table(slots: Pointer, network: Pointer) -> None:
        for swap in range(1, network[1] + 1):
            order(shifted(slots, network[2 * swap] * pitch), shifted(slots, network[2 * swap + 1] * pitch))

    return sort_unrolled if size else sort_by_table


def _counter(spec: SelectSpec) -> Any:
    """The type that counts a lane's voxels. As wide as they are, it needs no shuffles."""
    return scalar(f"u{spec.reader.value_type.itemsize}")


def _better(spec: SelectSpec) -> Helper:
    """Of the leader and a value that comes later in the window, the one that leads; and its votes."""
    smaller_wins, larger_wins = spec.pick == "smallest mode", spec.pick == "largest mode"

    @helper
    def better(leader: Any, most: Any, voxel: Any, votes: Any) -> Any:
        wins = votes > most
        if smaller_wins:
            wins |= (votes == most) & (voxel < leader)
        if larger_wins:
            wins |= (votes == most) & (voxel > leader)
        return either(wins, voxel, leader), max(votes, most)

    return better


def _pair_voter(spec: SelectSpec, filler: Any) -> Helper:
    """Counts, for each slot, the later ones that equal it. A value's first slot thus has its whole count."""
    lanes, pitch, unrolled, counter = spec.lanes, spec.pitch, spec.unrolled, _counter(spec)
    value_type, better, zero = scalar(spec.reader.value_type), _better(spec), np.dtype(counter.name).type(0)

    @helper
    def challenge(standing: Any, voxel: Any, equals: Any, gap: Any) -> Any:
        """`standing` is the leader, its votes, and the gaps to come, which a voxel like the filler counted too."""
        leader, most, gaps = standing
        votes = either(gap != 0, zero, counter(equals - either(voxel == filler, gaps, zero)))
        leader, most = better(leader, most, voxel, votes)
        return leader, most, counter(gaps - gap)

    @helper
    def challenge_in_full(standing: Any, voxel: Any, equals: Any, gap: Any) -> Any:
        leader, most = better(standing[0], standing[1], voxel, equals)
        return leader, most, zero

    # Among so few pairs, minding gaps would be half the work.
    is_tiny = unrolled <= _MOST_TINY_SLOTS

    @intrinsic
    def vote_in_registers(context: Any, challenger: Any, standing: Any, slots: Any, gaps: Any) -> Any:
        step = challenger.get_call_type(context, (standing, value_type, counter, counter), {})

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            equal = context.get_function(operator.eq, types.boolean(value_type, value_type))
            call, number = context.get_function(challenger, step), ir.IntType(counter.bitwidth)
            _, state, *lane = arguments
            values, flags = ([*map(builder.load, _places(builder, each, unrolled, pitch))] for each in lane)
            for slot, value in enumerate(values):
                equals = number(1)
                for later in values[slot + 1 :]:
                    equals = builder.add(equals, builder.zext(equal(builder, (value, later)), number))
                state = call(builder, (state, value, equals, flags[slot]))
            return state

        return standing(challenger, standing, slots, gaps), generate

    @helper
    def vote_unrolled(
        best: Pointer, slots: Pointer, gaps: Pointer, size: int, tallies: Pointer, _: Pointer
    ) -> None:
        restrict()
        if is_tiny:  # noqa: SIM102 (Numba prunes a branch only on a lone constant.)
            if _all_full(tallies, size, lanes):
                for lane in range(lanes):
                    own = shifted(slots, lane)
                    best[lane] = vote_in_registers(challenge_in_full, (filler, zero, zero), own, gaps)[0]
                return
        for lane in range(lanes):
            standing = (filler, zero, counter(size - (tallies[lane] & (NAN_SEEN - 1))))
            best[lane] = vote_in_registers(challenge, standing, shifted(slots, lane), shifted(gaps, lane))[0]

    def sweeper(length: int) -> Helper:
        @helper
        def sweep(equals: Pointer, own: Pointer, later: Pointer) -> None:
            restrict()
            for lane in range(lanes):
                count = equals[lane]
                for slot in range(length):
                    count = counter(count + (later[slot * pitch + lane] == own[lane]))
                equals[lane] = count

        return sweep

    long, short, is_tuned = 2 * _SLOTS_PER_SWEEP, _SLOTS_PER_SWEEP // 2, spec.is_tuned
    sweep_long, sweep_short, sweep_one = sweeper(long), sweeper(short), sweeper(1)

    @helper
    def vote_in_sweeps(
        best: Pointer, slots: Pointer, gaps: Pointer, size: int, tallies: Pointer, counts: Pointer
    ) -> None:
        restrict()
        most, missing, equals = counts, shifted(counts, lanes), shifted(counts, 2 * lanes)
        for lane in range(lanes):
            best[lane], most[lane], missing[lane] = filler, 0, size - (tallies[lane] & (NAN_SEEN - 1))
        for slot in range(size):
            own, later = shifted(slots, slot * pitch), slot + 1
            for lane in range(lanes):
                equals[lane] = 1
            if is_tuned:
                while later + long <= size:
                    sweep_long(equals, own, shifted(slots, later * pitch))
                    later += long
                while later + short <= size:
                    sweep_short(equals, own, shifted(slots, later * pitch))
                    later += short
            for rest in range(later, size):
                sweep_one(equals, own, shifted(slots, rest * pitch))
            for lane in range(lanes):
                standing = best[lane], most[lane], missing[lane]
                best[lane], most[lane], missing[lane] = challenge(
                    standing, own[lane], equals[lane], counter(gaps[slot * pitch + lane] & _GAP)
                )

    return vote_unrolled if unrolled else vote_in_sweeps


def _label_voter(spec: SelectSpec, filler: Any) -> Helper:
    """For larger windows, whose pairs are many and labels few: each round counts every lane's next label."""
    lanes, pitch, counter, better = spec.lanes, spec.pitch, _counter(spec), _better(spec)
    vote_by_pairs, later_may_win = _pair_voter(spec, filler), spec.pick != "first mode"

    def sweeper(length: int) -> Helper:
        @helper
        def sweep(votes: Pointer, following: Pointer, labels: Pointer, slots: Pointer, gaps: Pointer) -> None:
            """Backwards, so that `following` ends as the first voxel that is still to be counted."""
            restrict()
            for lane in range(lanes):
                count, uncounted = votes[lane], following[lane]
                for slot in range(length - 1, -1, -1):
                    voxel, flags = slots[slot * pitch + lane], gaps[slot * pitch + lane]
                    matches = (voxel == labels[lane]) & (flags == 0)
                    gaps[slot * pitch + lane] = flags = counter(flags | matches * _COUNTED)
                    count, uncounted = counter(count + matches), either(flags == 0, voxel, uncounted)
                votes[lane], following[lane] = count, uncounted

        return sweep

    sweep_many, sweep_one = sweeper(_SLOTS_PER_SWEEP), sweeper(1)

    @helper
    def vote(
        best: Pointer, slots: Pointer, gaps: Pointer, size: int, tallies: Pointer, counts: Pointer
    ) -> None:
        restrict()
        most, left, votes = counts, shifted(counts, lanes), shifted(counts, 2 * lanes)
        labels, following = shifted(best, lanes), shifted(best, 2 * lanes)
        starts_with_gap, counted, rounds = False, 0, 0
        for lane in range(lanes):
            following[lane], best[lane], most[lane], left[lane] = (
                slots[lane],
                filler,
                0,
                tallies[lane] & (NAN_SEEN - 1),
            )
            starts_with_gap |= gaps[lane] != 0
        for slot in range(size - 1 if starts_with_gap else -1, -1, -1):
            for lane in range(lanes):
                at = slot * pitch + lane
                following[lane] = either(gaps[at] == 0, slots[at], following[lane])
        while counted >= _LEAST_PER_ROUND * rounds * lanes:
            for lane in range(lanes):
                labels[lane], votes[lane] = following[lane], 0
            slot, is_open = size, False
            while slot >= _SLOTS_PER_SWEEP:
                slot -= _SLOTS_PER_SWEEP
                sweep_many(
                    votes, following, labels, shifted(slots, slot * pitch), shifted(gaps, slot * pitch)
                )
            for rest in range(slot - 1, -1, -1):
                sweep_one(votes, following, labels, shifted(slots, rest * pitch), shifted(gaps, rest * pitch))
            for lane in range(lanes):
                best[lane], most[lane] = better(best[lane], most[lane], labels[lane], votes[lane])
                left[lane] -= votes[lane]
                is_open |= (left[lane] > 0) & (
                    left[lane] >= most[lane] if later_may_win else left[lane] > most[lane]
                )
                counted += types.int64(votes[lane])
            if not is_open:
                return
            rounds += 1
        vote_by_pairs(best, slots, gaps, size, tallies, counts)

    return vote


def build(spec: SelectSpec) -> Built:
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
    votes, pitch, sort = spec.pick != "rank", spec.pitch, _sorter(spec)
    marks = spec.is_tuned and not spec.unrolled
    vote = (_label_voter if marks else _pair_voter)(spec, filler)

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
    def empty_lanes(slots: Pointer, gaps: Pointer, size: int, count: int) -> None:
        restrict()
        for slot in range(size):
            for lane in range(count):
                slots[slot * pitch + lane] = filler
                if votes:
                    gaps[slot * pitch + lane] = 1

    @helper
    def pick_ranks(
        best: Pointer, slots: Pointer, size: int, tallies: Pointer, ranks: Pointer, has_gaps: bool
    ) -> None:
        restrict()
        for lane in range(lanes):
            best[lane] = slots[ranks[size] * pitch + lane]
        for lane in range(lanes if has_gaps else 0):
            best[lane] = slots[ranks[tallies[lane] & (NAN_SEEN - 1)] * pitch + lane]

    @helper
    def write(out: Pointer, picked: Pointer, tallies: Pointer, used: int, settings: Any) -> None:
        restrict()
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
        offsets: Pointer, slots: Pointer, gaps: Pointer, best: Pointer, tallies: Pointer, counts: Pointer,
    ) -> int:  # fmt: skip
        """`target` is contiguous, so lanes run on from one row to the next. `network`: size, swaps, pairs."""
        head, settings, size = header[0], (numbers[0], decode(ignored[0])), network[0]
        remaining = head.planes * head.rows * head.outputs * channels
        used, has_gaps, row_slots = 0, True, shifted(offsets, 2 * size)
        for plane in range(head.planes):
            for row in range(head.rows):
                row_count = list_rows(offsets, head, planes, plane, rows, row)[0]
                list_slots(row_slots, row_count, head, planes, plane, rows, row)
                lead = min(row_count, _ROWS_AHEAD)
                turns = list_prefetches(offsets, row_count, head, rows, row, lead, 0)
                first = 0
                while first < head.outputs:
                    if used == 0:
                        for lane in range(lanes):
                            tallies[lane] = 0
                        for at in range(size * pitch if votes and has_gaps else 0):
                            gaps[at] = 0
                    count = min(head.outputs - first, (lanes - used) // channels)
                    if row_count * head.line_taps < size:
                        empty_lanes(shifted(slots, used), shifted(gaps, used), size, count * channels)
                    for index in range(row_count):
                        place = row_slots[index] * pitch + used
                        voxels = shifted(source, rows[row].first + offsets[index])
                        along = (first * turns + (index + lead) % turns * count) * pace
                        ahead = shifted(source, rows[row].first + offsets[row_count + index] + along)
                        if votes and row_count * head.line_taps < size:
                            for tap in range(head.line_taps):
                                for lane in range(count * channels):
                                    gaps[place + tap * head.tap_slots * pitch + lane] = 0
                        load_row(
                            shifted(slots, place), shifted(gaps, place), shifted(tallies, used),
                            voxels, ahead, head, columns, first, count, row_count * (index == 0), settings,
                        )  # fmt: skip
                    first += count
                    used += count * channels
                    if used + channels <= lanes and used < remaining:
                        continue
                    has_gaps, is_mixed = not _all_full(tallies, size, lanes), not all_uniform(slots, size)
                    if votes:
                        if is_mixed:  # Labels are mostly uniform.
                            vote(best, slots, gaps, size, tallies, counts)
                            has_gaps |= marks  # So that they are cleared.
                    else:
                        if is_mixed:
                            sort(slots, network)
                        pick_ranks(best, slots, size, tallies, ranks, has_gaps)
                    write(target, slots if votes and not is_mixed else best, tallies, used, settings)
                    target = shifted(target, used)
                    remaining -= used
                    used = 0
        return 0

    arguments, counter = leading_arguments(read.stored, storage(spec.result), read), _counter(spec)
    return select, [
        *arguments,
        types.int64,
        types.int64,
        types.int64,
        value_type,
        counter,
        value_type,
        TALLY,
        counter,
    ]
