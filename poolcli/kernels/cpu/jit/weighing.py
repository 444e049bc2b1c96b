"""The kernels for weighted windows.

The weighted sum weighs planes into a ring of rows, weighs those rows into one line, and gathers along it.
Only the gather cannot read its inputs side by side, and by then few are left.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import types

from poolcli.kernels.cpu.jit.rows import CACHE_LINE
from poolcli.kernels.cpu.jit.tools import (
    Built,
    Helper,
    Pointer,
    either,
    helper,
    lowest_bit,
    prefetch,
    record,
    reinterpreted,
    restrict,
    scalar,
    shifted,
)
from poolcli.kernels.cpu.jit.vectors import (
    add,
    divide,
    if_equal,
    keep,
    lane_sum,
    loader,
    multiply,
    repeater,
    store,
    subtract,
    sweeper,
    totals,
    unequal_bits,
    where_equal,
)
from poolcli.kernels.cpu.jit.voxels import NUMBERS, encoder, reading, storage
from poolcli.kernels.cpu.specs import WEIGHED_LANES, WeighedHeader, WeighSpec, WeightedModeSpec

float32, float64, int64, uint64 = types.float32, types.float64, types.int64, types.uint64

_MOST_BYTES_AHEAD = 2048
_TIE = 1e-9
_SURE_MAJORITY = np.float32(0.501)
_SURE_LEAD = 0.002
_LEAST_SURE_WEIGHT = 1e-3  # In a lighter window, so large a share may still be a tie.
_LEAST_POLLED_SHARE = 0.125  # Less is a sign of noise, whose labels are too many to count one by one.
_MOST_ROUNDS = 6
_MOST_SCREENED_TAPS = 4096  # So many float32 additions err by less than the margin above.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# The header; then for planes, rows and columns in turn: their places, counts, weights and divisors.
_TABLES = [record(WeighedHeader), *[int64, int64, float64, float64] * 3]


def _summer(spec: WeighSpec, lanes: int, swapped: bool) -> Helper:
    """`total(source, offsets, weights, taps, divisor)`: the weighted sum of so many lanes from each offset."""
    load, repeat = loader(lanes, swapped), repeater(lanes)
    compensates, keeps_constants = spec.compensates, spec.keeps_constants

    @helper
    def total(source: Pointer, offsets: Pointer, weights: Pointer, taps: int, divisor: float) -> Any:
        result = error = zero = repeat(0.0)
        constant = load(shifted(source, offsets[0]))
        for tap in range(taps):
            values = load(shifted(source, offsets[tap]))
            term = multiply(values, repeat(weights[tap]))
            before, result = result, add(result, term)
            if compensates:
                part = subtract(result, before)
                error = add(error, add(subtract(before, subtract(result, part)), subtract(term, part)))
            if keeps_constants:
                constant = if_equal(values, constant, constant, repeat(math.nan))
        if compensates:
            result = if_equal(subtract(result, result), zero, add(result, error), result)
        if keeps_constants:
            return if_equal(constant, constant, constant, divide(result, repeat(divisor)))
        return result

    return total


def _row_weigher(spec: WeighSpec, swapped: bool, prefetches: range = range(0)) -> Helper:
    """`weigh(line, source, offsets, weights, taps, divisor, length, ahead)`, where `ahead` leads to the next rows."""
    wide, single = _summer(spec, WEIGHED_LANES, swapped), _summer(spec, 1, swapped)
    one, two, three, four = (sweeper(WEIGHED_LANES, taps, swapped, prefetches) for taps in (1, 2, 3, 4))
    add_four = sweeper(WEIGHED_LANES, 4, swapped, prefetches, adds=True)
    is_plain, prefetches_any = not (spec.compensates or spec.keeps_constants), bool(prefetches)

    @helper
    def in_sweeps(
        line: Pointer, source: Pointer, offsets: Pointer, weights: Pointer, taps: int, length: int, ahead: int
    ) -> None:
        """Planes are often a power of two apart, so more than four at once would evict each other's lines."""
        done = (taps - 1) % 4 + 1
        later, later_offsets = shifted(source, ahead * (done == taps)), shifted(offsets, 4 * (done < taps))
        if done == 1:
            one(line, source, offsets, weights, length, later, later_offsets)
        elif done == 2:
            two(line, source, offsets, weights, length, later, later_offsets)
        elif done == 3:
            three(line, source, offsets, weights, length, later, later_offsets)
        else:
            four(line, source, offsets, weights, length, later, later_offsets)
        while done < taps:
            own_offsets, own_weights, done = shifted(offsets, done), shifted(weights, done), done + 4
            later, later_offsets = (
                shifted(source, ahead * (done == taps)),
                shifted(offsets, done * (done < taps)),
            )
            add_four(line, source, own_offsets, own_weights, length, later, later_offsets)

    @helper
    def weigh(
        line: Pointer, source: Pointer, offsets: Pointer, weights: Pointer, taps: int, divisor: float,
        length: int, ahead: int,
    ) -> None:  # fmt: skip
        if length < WEIGHED_LANES or not taps:
            for at in range(length):
                keep(shifted(line, at), single(shifted(source, at), offsets, weights, taps, divisor))
        elif is_plain:
            in_sweeps(line, source, offsets, weights, taps, length, ahead)
        else:
            for number in range((length + WEIGHED_LANES - 1) // WEIGHED_LANES):
                at = min(number * WEIGHED_LANES, length - WEIGHED_LANES)
                for tap in range(taps if prefetches_any else 0):
                    prefetch(shifted(source, offsets[tap] + at + ahead))
                keep(shifted(line, at), wide(shifted(source, at), offsets, weights, taps, divisor))

    return weigh


def _gatherer(spec: WeighSpec) -> Helper:
    """Weighs along a line. It may write up to three results too many."""
    lanes = spec.gather_lanes
    load, repeat, single = loader(max(lanes, 1)), repeater(max(lanes, 1)), _summer(spec, 1, False)
    may_be_infinite, groups = np.dtype(spec.source).kind == "f", spec.gather_groups
    repeat_four = repeater(4)

    @helper
    def one_by_one(
        results: Pointer, line: Pointer, head: Any, firsts: Pointer, counts: Pointer, weights: Pointer,
        divisors: Pointer, offsets: Pointer, picked: Pointer,
    ) -> None:  # fmt: skip
        for output in range(head.outputs):
            taps = offsets[0] = 0
            for tap in range(counts[output]):
                offsets[taps], picked[taps] = tap, weights[output * head.column_pitch + tap]
                taps += picked[taps] != 0
            keep(
                shifted(results, output),
                single(shifted(line, firsts[output]), offsets, picked, taps, divisors[output]),
            )

    def gathering(masks: bool) -> Helper:
        @helper
        def terms(values: Pointer, weights: Pointer) -> Any:
            own = load(weights)
            products = multiply(load(values), own)
            if masks:
                return if_equal(own, repeat(0.0), repeat(0.0), products)
            return products

        @helper
        def gather(results: Pointer, line: Pointer, head: Any, firsts: Pointer, weights: Pointer) -> bool:
            """True if no result is NaN."""
            pitch, everything = groups * lanes if groups else head.column_pitch, repeat_four(0.0)
            for at in range(0, head.outputs, 4):
                a, b = shifted(line, firsts[at]), shifted(line, firsts[at + 1])
                c, d = shifted(line, firsts[at + 2]), shifted(line, firsts[at + 3])
                own = shifted(weights, at * pitch)
                first, second = terms(a, own), terms(b, shifted(own, pitch))
                third, fourth = terms(c, shifted(own, 2 * pitch)), terms(d, shifted(own, 3 * pitch))
                for tap in range(lanes, pitch, lanes):
                    first = add(first, terms(shifted(a, tap), shifted(own, tap)))
                    second = add(second, terms(shifted(b, tap), shifted(own, pitch + tap)))
                    third = add(third, terms(shifted(c, tap), shifted(own, 2 * pitch + tap)))
                    fourth = add(fourth, terms(shifted(d, tap), shifted(own, 3 * pitch + tap)))
                sums = totals(first, second, third, fourth)
                if may_be_infinite:
                    # The sign of a zero must not depend on what lies beside the window.
                    sums = add(sums, repeat_four(0.0))
                    everything = add(everything, sums)
                keep(shifted(results, at), sums)
            return lane_sum(everything) == lane_sum(everything)

        return gather

    plain, masked = gathering(False), gathering(True)

    @helper
    def four_by_four(
        results: Pointer, line: Pointer, head: Any, firsts: Pointer, counts: Pointer, weights: Pointer,
        divisors: Pointer, offsets: Pointer, picked: Pointer,
    ) -> None:  # fmt: skip
        is_clean = plain(results, line, head, firsts, weights)
        if may_be_infinite:  # noqa: SIM102 (Numba prunes a branch only on a lone constant.)
            if not is_clean:  # Perhaps from a voxel of weight 0.
                masked(results, line, head, firsts, weights)

    return four_by_four if lanes else one_by_one


def _finisher(spec: WeighSpec) -> Helper:
    def finishing(lanes: int) -> Helper:
        load, repeat, divides, scaled = loader(lanes), repeater(lanes), spec.divides, spec.scaled

        @helper
        def finish(target: Pointer, sums: Pointer, divisors: Pointer, divisor: float, numbers: Any) -> None:
            results = load(sums)
            if divides:
                results = divide(results, multiply(load(divisors), repeat(divisor)))
            if scaled:
                results = add(multiply(results, repeat(numbers.slope)), repeat(numbers.intercept))
            store(target, results)

        return finish

    wide, single = finishing(WEIGHED_LANES), finishing(1)

    @helper
    def finish_line(
        target: Pointer, sums: Pointer, divisors: Pointer, divisor: float, count: int, numbers: Any
    ) -> None:
        if count < WEIGHED_LANES:
            for at in range(count):
                single(shifted(target, at), shifted(sums, at), shifted(divisors, at), divisor, numbers)
            return
        for number in range((count + WEIGHED_LANES - 1) // WEIGHED_LANES):
            at = min(number * WEIGHED_LANES, count - WEIGHED_LANES)
            wide(shifted(target, at), shifted(sums, at), shifted(divisors, at), divisor, numbers)

    return finish_line


def build(spec: WeighSpec) -> Built:
    itemsize = np.dtype(spec.source).itemsize
    weigh_source = _row_weigher(spec, spec.swapped, range(0, WEIGHED_LANES, CACHE_LINE // itemsize))
    weigh_rows, gather, finish_line = _row_weigher(spec, False), _gatherer(spec), _finisher(spec)
    gathers, has_planes, most_ahead = spec.gathers, spec.has_planes, _MOST_BYTES_AHEAD // itemsize

    def weighted_sum(
        source: Pointer, target: Pointer, numbers: Pointer, ignored: Pointer, header: Pointer,
        plane_offsets: Pointer, plane_counts: Pointer, plane_weights: Pointer, plane_divisors: Pointer,
        row_firsts: Pointer, row_counts: Pointer, row_weights: Pointer, row_divisors: Pointer,
        firsts: Pointer, counts: Pointer, weights: Pointer, divisors: Pointer, plane_targets: Pointer,
        ring: Pointer, offsets: Pointer, picked: Pointer,
    ) -> int:  # fmt: skip
        head = header[0]
        line, results = (
            shifted(ring, head.ring * head.ring_pitch),
            shifted(ring, (head.ring + 1) * head.ring_pitch),
        )
        ahead = min(head.source_pitch, most_ahead)
        for number in range(head.ring + 1):  # The gather reads a little past the end of a line.
            for at in range(head.length, head.ring_pitch):
                ring[number * head.ring_pitch + at] = 0
        for plane in range(head.planes):
            own_offsets = shifted(plane_offsets, plane * head.plane_pitch)
            own_weights, weighed = shifted(plane_weights, plane * head.plane_pitch), 0
            for row in range(head.rows):
                first, taps = row_firsts[row], 0
                offsets[0] = 0
                if has_planes:
                    for each in range(max(first, weighed), first + row_counts[row]):
                        slot, weighed = shifted(ring, (each & head.ring_mask) * head.ring_pitch), each + 1
                        weigh_source(
                            slot, shifted(source, each * head.source_pitch), own_offsets, own_weights,
                            plane_counts[plane], plane_divisors[plane], head.length, ahead,
                        )  # fmt: skip
                for each in range(first, first + row_counts[row]):
                    offsets[taps] = (
                        (each & head.ring_mask) * head.ring_pitch
                        if has_planes
                        else own_offsets[0] + each * head.source_pitch
                    )
                    picked[taps] = row_weights[row * head.row_pitch + each - first]
                    taps += picked[taps] != 0
                sums, divisor = line, row_divisors[row]
                if not has_planes:
                    weigh_source(line, source, offsets, picked, taps, divisor, head.length, ahead * taps)
                elif taps != 1 or picked[0] != 1:
                    weigh_rows(line, ring, offsets, picked, taps, divisor, head.length, 0)
                else:
                    sums = shifted(ring, offsets[0])
                if gathers:
                    gather(results, sums, head, firsts, counts, weights, divisors, offsets, picked)
                    sums = results
                out = shifted(target, plane_targets[plane] + row * head.target_pitch)
                finish_line(out, sums, divisors, plane_divisors[plane] * divisor, head.outputs, numbers[0])
        return 0

    stored = scalar(spec.source)
    return weighted_sum, [
        stored,
        scalar(spec.result),
        NUMBERS,
        stored,
        *_TABLES,
        int64,
        float64,
        int64,
        float64,
    ]


@helper
def _central(weights: Pointer, taps: int, total: float) -> int:
    """The tap that holds a window's centre."""
    tap, passed = 0, 0.0
    for each in range(taps - 1):
        passed += weights[each]
        tap += 2 * passed < total
    return tap


def build_mode(spec: WeightedModeSpec) -> Built:
    """Most windows have a majority, and it is that of their middle voxel. Vectors find those.

    Most others have few labels, which vectors count one at a time. Only near ties and noise are tallied.
    """
    read, encode = reading(spec.reader), encoder(spec.result)
    decode, value, ignored, empty = read.decode, read.value, read.ignored, read.empty
    value_type, omits_nan = scalar(spec.reader.value_type), spec.reader.omits_nan
    has_nan = spec.reader.value_type.kind == "f"
    takes_first, takes_largest = spec.pick == "first mode", spec.pick == "largest mode"
    load, repeat, reader, is_short = loader(4), repeater(4), spec.reader, spec.is_short
    # Otherwise, voxels that are stored differently may have one value, and only a majority is sure.
    is_plain = not reader.scaled and (
        np.dtype(reader.dtype).kind in "iu" or (reader.value_type == reader.dtype and not reader.swapped)
    )

    @helper
    def agreement(raw: Any, middle: Any, weight: float) -> float:
        voxel = decode(raw)
        share = either(voxel == decode(middle), weight, float32(0))
        if has_nan:
            return either(voxel != voxel, float32(math.nan), share)
        return share

    @helper
    def screen(
        shares: Pointer,
        source: Pointer,
        middle: Pointer,
        offsets: Pointer,
        weights: Pointer,
        rows: int,
        length: int,
    ) -> None:
        """For each column: the share of its rows that agree with the middle one."""
        restrict()
        for at in range(length):
            shares[at] = 0
        for group in range(0, rows, 3):
            one, two, three = offsets[group], offsets[group + 1], offsets[group + 2]
            first, second, third = weights[group], weights[group + 1], weights[group + 2]
            for at in range(length):
                own = middle[at]
                shares[at] += (
                    agreement(source[one + at], own, first)
                    + agreement(source[two + at], own, second)
                    + agreement(source[three + at], own, third)
                )

    @helper
    def support(
        middle: Pointer, shares: Pointer, head: Any, starts: Pointer, middles: Pointer, weights: Pointer, output: int
    ) -> Any:  # fmt: skip
        """In four parts: a share that a window's middle voxel has at least."""
        candidate, start, total = middle[middles[output]], starts[output], repeat(0.0)
        for tap in range(0, 4 if is_short else head.share_pitch, 4):
            own = load(shifted(weights, output * head.share_pitch + tap))
            agreeing = where_equal(shifted(middle, start + tap), candidate, own)
            total = add(total, multiply(agreeing, load(shifted(shares, start + tap))))
        return total

    @helper
    def poll(
        source: Pointer, head: Any, offsets: Pointer, row_shares: Pointer, rows: int, weights: Pointer,
        candidate: Any, uncounted: Pointer, settings: Any,
    ) -> tuple[bool, Any]:  # fmt: skip
        """Whether a label surely wins, and which. `uncounted` gets a bit for each voxel."""
        best, most, second, left = candidate, 0.0, 0.0, 1.0
        for number in range(_MOST_ROUNDS):
            total, at, following, following_bits = repeat(0.0), 0, 0, 0
            for tap in range(0, 4 if is_short else head.share_pitch, 4):
                real, agreeing = unequal_bits(shifted(weights, tap), 0.0), repeat(0.0)
                for row in range(rows):
                    voxels = shifted(source, offsets[row] + tap)
                    agreeing = add(agreeing, where_equal(voxels, candidate, repeat(row_shares[row])))
                    bits = (uncounted[at] if number else real) & unequal_bits(voxels, candidate)
                    uncounted[at], at = bits, at + 1
                    following = either(bits != 0, offsets[row] + tap, following)
                    following_bits = either(bits != 0, bits, following_bits)
                total = add(total, multiply(agreeing, load(shifted(weights, tap))))
            share = lane_sum(total)
            left -= share
            if not ignored(candidate, settings):
                best, second = either(share > most, candidate, best), max(second, min(share, most))
                most = max(most, share)
            if most > (max(second, left) if is_plain else 1 - most) + _SURE_LEAD:
                return True, best
            if not following_bits:
                break
            candidate = source[following + lowest_bit(following_bits)]
        return False, best

    @helper
    def key(voxel: Any) -> int:
        if has_nan:
            return reinterpreted(float64(voxel) + 0.0, uint64)
        return uint64(voxel)

    @helper
    def tally(
        source: Pointer, head: Any, offsets: Pointer, row_weights: Pointer, row_slots: Pointer, rows: int,
        weights: Pointer, taps: int, table: Pointer, values: Pointer, sums: Pointer, marks: Pointer, settings: Any,
    ) -> Any:  # fmt: skip
        """`marks` holds two numbers for each value: its first slot in tie order, and its place in `table`."""
        found = entry = 0
        saw_nan = saw_ignored = False
        for row in range(rows):
            for tap in range(taps):
                raw = source[offsets[row] + tap]
                voxel = value_type(value(raw, settings))
                if ignored(raw, settings) or voxel != voxel:
                    saw_ignored |= voxel == voxel
                    saw_nan |= voxel != voxel
                    continue
                slot = row_slots[row] + tap * head.column_slots
                if not found or values[entry] != voxel:
                    place = int64((key(voxel) * _GOLDEN) >> uint64(head.hash_shift))
                    while table[place] and values[table[place] - 1] != voxel:
                        place = (place + 1) & head.hash_mask
                    if not table[place]:
                        values[found], sums[found], marks[2 * found], marks[2 * found + 1] = (
                            voxel,
                            0,
                            slot,
                            place,
                        )
                        found = table[place] = found + 1
                    entry = table[place] - 1
                sums[entry] += row_weights[row] * weights[tap]
                marks[2 * entry] = min(marks[2 * entry], slot)
        heaviest, best = 0.0, -1
        for entry in range(found):
            table[marks[2 * entry + 1]] = 0
            heaviest = max(heaviest, sums[entry])
        for entry in range(found):
            if sums[entry] >= heaviest - _TIE and (
                best < 0
                or (
                    marks[2 * entry] < marks[2 * best]
                    if takes_first
                    else (values[entry] > values[best]) == takes_largest
                )
            ):
                best = entry
        if has_nan:  # noqa: SIM102 (Numba prunes a branch only on a lone constant.)
            if saw_nan and not omits_nan:
                return value_type(math.nan)
        return values[best] if found else value_type(empty(saw_ignored, settings))

    def weighted_mode(
        source: Pointer, target: Pointer, numbers: Pointer, skipped: Pointer, header: Pointer,
        plane_offsets: Pointer, plane_counts: Pointer, plane_weights: Pointer, plane_divisors: Pointer,
        row_firsts: Pointer, row_counts: Pointer, row_weights: Pointer, row_divisors: Pointer,
        firsts: Pointer, counts: Pointer, weights: Pointer, divisors: Pointer, plane_targets: Pointer,
        plane_slots: Pointer, middles: Pointer, starts: Pointer, column_shares: Pointer,
        offsets: Pointer, picked: Pointer, slots: Pointer, row_shares: Pointer, shares: Pointer, doubtful: Pointer,
        supports: Pointer, uncounted: Pointer,
        table: Pointer, values: Pointer, sums: Pointer, marks: Pointer,
    ) -> int:  # fmt: skip
        head, settings = header[0], (numbers[0], decode(skipped[0]))
        for place in range(head.hash_mask + 1):
            table[place] = 0
        for plane in range(head.planes):
            own = plane * head.plane_pitch
            for row in range(head.rows):
                rows, taps, layers = 0, row_counts[row], plane_counts[plane]
                weight = plane_divisors[plane] * row_divisors[row]
                for layer in range(own, own + layers):
                    for tap in range(taps):
                        offsets[rows] = plane_offsets[layer] + (row_firsts[row] + tap) * head.source_pitch
                        picked[rows] = plane_weights[layer] * row_weights[row * head.row_pitch + tap]
                        slots[rows], row_shares[rows] = (
                            plane_slots[layer] + tap * head.row_slots,
                            picked[rows] / weight,
                        )
                        rows += 1
                for spare in range(rows, rows + 2):
                    offsets[spare], row_shares[spare] = offsets[0], 0
                layer = _central(shifted(plane_weights, own), layers, plane_divisors[plane])
                tap = _central(shifted(row_weights, row * head.row_pitch), taps, row_divisors[row])
                middle = shifted(source, offsets[layer * taps + tap])
                out = shifted(target, plane_targets[plane] + row * head.target_pitch)
                is_screened = (
                    rows + head.column_pitch <= _MOST_SCREENED_TAPS
                    and head.share_pitch <= head.length
                    and weight > _LEAST_SURE_WEIGHT
                )
                if is_screened:
                    screen(shares, source, middle, offsets, row_shares, rows, head.length)
                    # The next rows arrive while these are worked on.
                    step = row_firsts[min(row + 1, head.rows - 1)] - row_firsts[row]
                    later = shifted(source, step * head.source_pitch)
                    for at in range(0, head.outputs, 4):
                        for each in range(rows):
                            prefetch(shifted(later, offsets[each] + starts[at]))
                        found = totals(
                            support(middle, shares, head, starts, middles, column_shares, at),
                            support(middle, shares, head, starts, middles, column_shares, at + 1),
                            support(middle, shares, head, starts, middles, column_shares, at + 2),
                            support(middle, shares, head, starts, middles, column_shares, at + 3),
                        )
                        keep(shifted(supports, at), found)
                else:
                    for at in range(head.outputs):
                        supports[at] = 0
                doubts = 0
                for output in range(head.outputs):
                    candidate = middle[middles[output]]
                    out[output], doubtful[doubts] = encode(value(candidate, settings)), output
                    doubts += (not supports[output] > _SURE_MAJORITY) | ignored(candidate, settings)
                for doubt in range(doubts):
                    output = doubtful[doubt]
                    if supports[output] > _LEAST_POLLED_SHARE:
                        is_sure, winner = poll(
                            shifted(source, starts[output]), head, offsets, row_shares, rows,
                            shifted(column_shares, output * head.share_pitch), middle[middles[output]], uncounted,
                            settings,
                        )  # fmt: skip
                        if is_sure:
                            out[output] = encode(value(winner, settings))
                            continue
                    column = shifted(weights, output * head.column_pitch)
                    out[output] = encode(
                        tally(
                            shifted(source, firsts[output]), head, offsets, picked, slots, rows, column, counts[output],
                            table, values, sums, marks, settings,
                        )
                    )  # fmt: skip
        return 0

    extras = [int64, int64, int64, int64, float64]
    buffers = [
        int64,
        float64,
        int64,
        float32,
        float32,
        int64,
        float64,
        int64,
        int64,
        value_type,
        float64,
        int64,
    ]
    return weighted_mode, [
        read.stored,
        storage(spec.result),
        NUMBERS,
        read.stored,
        *_TABLES,
        *extras,
        *buffers,
    ]
