"""The kernels for weighted windows.

The weighted sum weighs planes into a ring of rows, weighs those rows into one line, and gathers along it.
Only the gather cannot read its inputs side by side, and by then few are left.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import types

from poolcli.kernels.cpu.jit.tools import (
    Built,
    Helper,
    Pointer,
    either,
    helper,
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
    loader,
    multiply,
    repeater,
    store,
    subtract,
    totals,
)
from poolcli.kernels.cpu.jit.voxels import NUMBERS, encoder, reading, storage
from poolcli.kernels.cpu.specs import WEIGHED_LANES, WeighedHeader, WeighSpec, WeightedModeSpec

float32, float64, int64, uint64 = types.float32, types.float64, types.int64, types.uint64

_BYTES_AHEAD = 1024
_TIE = 1e-9
_SURE_MAJORITY = np.float32(0.501)
_MOST_SCREENED_TAPS = 4096  # So many float32 additions err by less than the margin above.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# The header; then for planes, rows and columns in turn: their places, counts, weights and divisors.
_TABLES = [record(WeighedHeader), *[int64, int64, float64, float64] * 3]


def _summer(spec: WeighSpec, lanes: int, swapped: bool, ahead: int = 0) -> Helper:
    """`total(source, offsets, weights, taps, divisor)`: the weighted sum of so many lanes from each offset."""
    load, repeat = loader(lanes, swapped), repeater(lanes)
    compensates, keeps_constants = spec.compensates, spec.keeps_constants

    @helper
    def total(source: Pointer, offsets: Pointer, weights: Pointer, taps: int, divisor: float) -> Any:
        result = error = zero = repeat(0.0)
        constant = load(shifted(source, offsets[0]))
        for tap in range(taps):
            if ahead:
                prefetch(shifted(source, offsets[tap] + ahead))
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


def _row_weigher(spec: WeighSpec, swapped: bool, ahead: int = 0) -> Helper:
    wide, single = _summer(spec, WEIGHED_LANES, swapped, ahead), _summer(spec, 1, swapped)

    @helper
    def weigh(
        line: Pointer,
        source: Pointer,
        offsets: Pointer,
        weights: Pointer,
        taps: int,
        divisor: float,
        length: int,
    ) -> None:
        if length < WEIGHED_LANES:
            for at in range(length):
                keep(shifted(line, at), single(shifted(source, at), offsets, weights, taps, divisor))
            return
        for number in range((length + WEIGHED_LANES - 1) // WEIGHED_LANES):
            at = min(number * WEIGHED_LANES, length - WEIGHED_LANES)
            keep(shifted(line, at), wide(shifted(source, at), offsets, weights, taps, divisor))

    return weigh


def _gatherer(spec: WeighSpec) -> Helper:
    """Weighs along a line. It may write up to three results too many."""
    lanes = spec.gather_lanes
    load, repeat, single = loader(max(lanes, 1)), repeater(max(lanes, 1)), _summer(spec, 1, False)
    may_be_infinite, groups = np.dtype(spec.source).kind == "f", spec.gather_groups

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

    @helper
    def terms(values: Pointer, weights: Pointer) -> Any:
        own = load(weights)
        products = multiply(load(values), own)
        if may_be_infinite:
            return if_equal(own, repeat(0.0), repeat(0.0), products)
        return products

    @helper
    def window(line: Pointer, head: Any, firsts: Pointer, weights: Pointer, output: int) -> Any:
        pitch = groups * lanes if groups else head.column_pitch
        values, own = shifted(line, firsts[output]), shifted(weights, output * pitch)
        result = terms(values, own)
        for group in range(1, pitch // lanes):
            result = add(result, terms(shifted(values, group * lanes), shifted(own, group * lanes)))
        return result

    @helper
    def four_by_four(
        results: Pointer, line: Pointer, head: Any, firsts: Pointer, counts: Pointer, weights: Pointer,
        divisors: Pointer, offsets: Pointer, picked: Pointer,
    ) -> None:  # fmt: skip
        for at in range(0, head.outputs, 4):
            sums = totals(
                window(line, head, firsts, weights, at),
                window(line, head, firsts, weights, at + 1),
                window(line, head, firsts, weights, at + 2),
                window(line, head, firsts, weights, at + 3),
            )
            keep(shifted(results, at), sums)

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
    weigh_planes = _row_weigher(spec, spec.swapped, _BYTES_AHEAD // np.dtype(spec.source).itemsize)
    weigh_rows, gather, finish_line = _row_weigher(spec, False), _gatherer(spec), _finisher(spec)
    gathers = spec.gathers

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
        for slot in range(head.ring + 1):  # The gather reads a little past the end of a line.
            for at in range(head.length, head.ring_pitch):
                ring[slot * head.ring_pitch + at] = 0
        for plane in range(head.planes):
            own_offsets = shifted(plane_offsets, plane * head.plane_pitch)
            own_weights, weighed = shifted(plane_weights, plane * head.plane_pitch), 0
            for row in range(head.rows):
                first, taps = row_firsts[row], 0
                offsets[0] = head.ring * head.ring_pitch
                for each in range(first, first + row_counts[row]):
                    offsets[taps] = (each & head.ring_mask) * head.ring_pitch
                    if each >= weighed:
                        voxels = shifted(source, each * head.source_pitch)
                        slot = shifted(ring, offsets[taps])
                        weigh_planes(
                            slot,
                            voxels,
                            own_offsets,
                            own_weights,
                            plane_counts[plane],
                            plane_divisors[plane],
                            head.length,
                        )
                        weighed = each + 1
                    picked[taps] = row_weights[row * head.row_pitch + each - first]
                    taps += picked[taps] != 0
                sums = shifted(ring, offsets[0])
                if taps != 1 or picked[0] != 1:
                    weigh_rows(line, ring, offsets, picked, taps, row_divisors[row], head.length)
                    sums = line
                if gathers:
                    gather(results, sums, head, firsts, counts, weights, divisors, offsets, picked)
                    sums = results
                out = shifted(target, plane_targets[plane] + row * head.target_pitch)
                finish_line(
                    out, sums, divisors, plane_divisors[plane] * row_divisors[row], head.outputs, numbers[0]
                )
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


def build_mode(spec: WeightedModeSpec) -> Built:
    """Most windows have a majority, and it is that of their middle voxel. Vectors find those; the rest are tallied."""
    read, encode = reading(spec.reader), encoder(spec.result)
    decode, value, ignored, empty = read.decode, read.value, read.ignored, read.empty
    value_type, omits_nan = scalar(spec.reader.value_type), spec.reader.omits_nan
    has_nan = spec.reader.value_type.kind == "f"
    takes_first, takes_largest = spec.pick == "first mode", spec.pick == "largest mode"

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
        plane_slots: Pointer, middles: Pointer, column_shares: Pointer,
        offsets: Pointer, picked: Pointer, slots: Pointer, row_shares: Pointer, shares: Pointer, doubtful: Pointer,
        table: Pointer, values: Pointer, sums: Pointer, marks: Pointer,
    ) -> int:  # fmt: skip
        head, settings = header[0], (numbers[0], decode(skipped[0]))
        for place in range(head.hash_mask + 1):
            table[place] = 0
        for plane in range(head.planes):
            own = plane * head.plane_pitch
            for row in range(head.rows):
                rows, taps, layers = 0, row_counts[row], plane_counts[plane]
                scale = 1 / (plane_divisors[plane] * row_divisors[row])
                for layer in range(own, own + layers):
                    for tap in range(taps):
                        offsets[rows] = plane_offsets[layer] + (row_firsts[row] + tap) * head.source_pitch
                        picked[rows] = plane_weights[layer] * row_weights[row * head.row_pitch + tap]
                        slots[rows], row_shares[rows] = (
                            plane_slots[layer] + tap * head.row_slots,
                            picked[rows] * scale,
                        )
                        rows += 1
                for spare in range(rows, rows + 2):
                    offsets[spare], row_shares[spare] = offsets[0], 0
                middle = shifted(source, offsets[(layers - 1) // 2 * taps + (taps - 1) // 2])
                screen(shares, source, middle, offsets, row_shares, rows, head.length)
                out = shifted(target, plane_targets[plane] + row * head.target_pitch)
                is_screened, doubts = rows + head.column_pitch <= _MOST_SCREENED_TAPS, 0
                for output in range(head.outputs):
                    first, candidate, share = firsts[output], middle[middles[output]], float32(0)
                    for tap in range(counts[output]):
                        part = agreement(
                            middle[first + tap], candidate, column_shares[output * head.column_pitch + tap]
                        )
                        share += part * shares[first + tap]
                    out[output] = encode(value(candidate, settings))
                    doubtful[doubts] = output
                    doubts += (not ((share > _SURE_MAJORITY) & is_screened)) | ignored(candidate, settings)
                for doubt in range(doubts):
                    output = doubtful[doubt]
                    column = shifted(weights, output * head.column_pitch)
                    out[output] = encode(
                        tally(
                            shifted(source, firsts[output]), head, offsets, picked, slots, rows, column, counts[output],
                            table, values, sums, marks, settings,
                        )
                    )  # fmt: skip
        return 0

    extras = [int64, int64, int64, float32]
    buffers = [int64, float64, int64, float32, float32, int64, int64, value_type, float64, int64]
    return weighted_mode, [
        read.stored,
        storage(spec.result),
        NUMBERS,
        read.stored,
        *_TABLES,
        *extras,
        *buffers,
    ]
