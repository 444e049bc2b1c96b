"""Kernels that visit one window at a time, for work that is rare or does not vectorise."""

from __future__ import annotations

import math
from typing import Any

from numba import types

from poolcli.kernels.arithmetic import HEADROOM, add_compensated
from poolcli.kernels.cpu.jit.rows import leading_arguments, list_rows, list_slots
from poolcli.kernels.cpu.jit.tools import Built, Helper, Pointer, helper, scalar, shifted
from poolcli.kernels.cpu.jit.voxels import Reading, encoder, reading, storage
from poolcli.kernels.cpu.specs import WindowSpec
from poolcli.kernels.specs import Reader, extremes

float64 = types.float64


def _counted(reader: Reader, read: Reading) -> Helper:
    value, ignored, omits_nan = read.value, read.ignored, reader.omits_nan

    @helper
    def counted(raw: Any, settings: Any) -> bool:
        voxel = value(raw, settings)
        return not (ignored(raw, settings) or (omits_nan and voxel != voxel))

    return counted


def _gather(spec: WindowSpec, read: Reading) -> Helper:
    """Copy the values to a row of `extra`, for sorting. The target gets their count, or a code for none."""
    value, ignored, omits_nan = read.value, read.ignored, spec.reader.omits_nan
    filler = extremes(spec.reader.value_type)[1]

    @helper
    def visit(source: Pointer, window: Any, target: Pointer, at: int, extra: Pointer, settings: Any) -> None:
        offsets, row_count, first, taps, step, room = window[:6]
        values, count, saw_ignored, saw_nan = shifted(extra, at * room), 0, False, False
        for row in range(row_count):
            for tap in range(taps):
                raw = source[offsets[row] + first + tap * step]
                voxel = value(raw, settings)
                is_ignored, is_nan = ignored(raw, settings), voxel != voxel
                values[count] = voxel
                count += not (is_ignored | is_nan)
                saw_ignored |= is_ignored
                saw_nan |= is_nan
        for slot in range(count, room):
            values[slot] = filler
        gives_nan = (saw_nan and not omits_nan) or (count == 0 and not saw_ignored)
        target[at] = -1 if gives_nan else count

    return visit


def _vote(spec: WindowSpec, read: Reading) -> Helper:
    """After `_gather` and a sort: put the mode at the start of the window's row."""
    value, counted = read.value, _counted(spec.reader, read)
    first_wins, later_wins = spec.job == "first mode", spec.job == "largest mode"

    @helper
    def occurs(values: Pointer, count: int, voxel: Any, times: int) -> bool:
        low, high = 0, count
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if values[middle] < voxel else (low, middle)
        return low + times <= count and values[low + times - 1] == voxel

    @helper
    def visit(source: Pointer, window: Any, target: Pointer, at: int, extra: Pointer, settings: Any) -> None:
        offsets, row_count, first, taps, step, room, _, tap_slots = window
        values, count = shifted(extra, at * room), target[at]
        leader, longest, is_tied = values[0], 1, False
        for place in range(1, count):
            if values[place] == values[place - longest]:
                leader, longest, is_tied = values[place], longest + 1, False
            elif values[place] == values[place - longest + 1]:
                leader, is_tied = values[place] if later_wins else leader, True
        earliest = room
        for row in range(row_count if first_wins and is_tied else 0):
            for tap in range(taps):
                slot, raw = (
                    offsets[row_count + row] + tap * tap_slots,
                    source[offsets[row] + first + tap * step],
                )
                if slot >= earliest:
                    break
                if counted(raw, settings) and occurs(values, count, value(raw, settings), longest):
                    leader, earliest = value(raw, settings), slot
        values[0] = leader

    return visit


def _scaled_norm(spec: WindowSpec, read: Reading) -> Helper:
    """A window's largest magnitude, and the sum of the powers relative to it, which cannot overflow."""
    value, counted = read.value, _counted(spec.reader, read)

    @helper
    def scaled_norm(source: Pointer, window: Any, settings: Any) -> tuple[float, float]:
        offsets, row_count, first, taps, step = window[:5]
        largest, total, lost, power = -1.0, 0.0, 0.0, settings[0].power
        for row in range(row_count):
            for tap in range(taps):
                raw = source[offsets[row] + first + tap * step]
                size = abs(float64(value(raw, settings)))
                if counted(raw, settings) and (size > largest or size != size):
                    largest = size
        if not 0 < largest < math.inf:
            return largest, 1.0
        for row in range(row_count):
            for tap in range(taps):
                raw = source[offsets[row] + first + tap * step]
                if counted(raw, settings):
                    ratio = abs(float64(value(raw, settings))) / largest
                    term = (ratio * ratio if power == 2 else ratio**power) - lost
                    lost = ((total + term) - total) - term
                    total += term
        return largest, total

    return scaled_norm


def _redo_norm(spec: WindowSpec, read: Reading) -> Helper:
    scaled_norm, encode = _scaled_norm(spec, read), encoder(spec.result)

    @helper
    def visit(source: Pointer, window: Any, target: Pointer, at: int, extra: Pointer, settings: Any) -> None:
        if target[at] == math.inf:
            largest, total = scaled_norm(source, window, settings)
            if largest >= 0:
                target[at] = encode(largest * total ** (1 / settings[0].power))

    return visit


def _redo_sum(spec: WindowSpec, read: Reading) -> Helper:
    """Where the result is not finite, sum again with headroom: only a partial sum may have overflowed."""
    value, counted, encode = read.value, _counted(spec.reader, read), encoder(spec.result)
    divides, add = spec.job == "redo mean", helper(add_compensated)

    @helper
    def visit(source: Pointer, window: Any, target: Pointer, at: int, extra: Pointer, settings: Any) -> None:
        if abs(target[at]) < math.inf:
            return
        offsets, row_count, first, taps, step, _, padding = window[:7]
        total, error, count = 0.0, 0.0, 0
        for row in range(row_count):
            for tap in range(taps):
                raw = source[offsets[row] + first + tap * step]
                if counted(raw, settings):
                    term = float64(value(raw, settings)) * HEADROOM
                    if term != term:
                        return
                    total, error = add((total, error), (term, 0.0))
                    count += 1
        if count:
            total += error if abs(total) < math.inf else 0.0
            target[at] = encode((total / (count + padding) if divides else total) / HEADROOM)

    return visit


def _norm_gradient(spec: WindowSpec, read: Reading) -> Helper:
    """The target holds DZDY, and `extra`, laid out like the source, gathers DZDX."""
    value, counted, scaled_norm = read.value, _counted(spec.reader, read), _scaled_norm(spec, read)
    encode = encoder("float64")

    @helper
    def visit(source: Pointer, window: Any, target: Pointer, at: int, extra: Pointer, settings: Any) -> None:
        offsets, row_count, first, taps, step = window[:5]
        largest, total = scaled_norm(source, window, settings)
        if largest <= 0:
            return
        power = settings[0].power
        share = target[at] * (1 / math.sqrt(total) if power == 2 else total ** (1 / power - 1))
        for row in range(row_count):
            for tap in range(taps):
                place = offsets[row] + first + tap * step
                ratio = float64(value(source[place], settings)) / largest
                if counted(source[place], settings) and ratio != 0:
                    linear = power == 2 or ratio != ratio
                    slope = ratio if linear else math.copysign(abs(ratio) ** (power - 1), ratio)
                    extra[place] = encode(extra[place] + share * slope)

    return visit


_JOBS = {
    "gather": _gather,
    "first mode": _vote,
    "smallest mode": _vote,
    "largest mode": _vote,
    "redo mean": _redo_sum,
    "redo sum": _redo_sum,
    "redo norm": _redo_norm,
    "norm gradient": _norm_gradient,
}


def build(spec: WindowSpec) -> Built:
    read = reading(spec.reader)
    decode, visit = read.decode, _JOBS[spec.job](spec, read)
    needs_slots = spec.job == "first mode"

    def each_window(
        source: Pointer, target: Pointer, numbers: Pointer, ignored: Pointer,
        header: Pointer, planes: Pointer, rows: Pointer, columns: Pointer,
        room: Pointer, extra: Pointer, offsets: Pointer,
    ) -> int:  # fmt: skip
        head, settings = header[0], (numbers[0], decode(ignored[0]))
        for plane in range(head.planes):
            for row in range(head.rows):
                row_count, start, real, weight = list_rows(offsets, head, planes, plane, rows, row)
                if needs_slots:
                    list_slots(shifted(offsets, row_count), row_count, head, planes, plane, rows, row)
                for output in range(head.outputs):
                    column, step = columns[output], head.dilation * head.channels
                    padding = weight * column.weight - real * column.real
                    for channel in range(head.channels):
                        first = rows[row].first + column.first * head.channels + channel
                        window = (
                            offsets,
                            row_count,
                            first,
                            column.taps,
                            step,
                            room[0],
                            padding,
                            head.tap_slots,
                        )
                        visit(
                            source, window, target, start + output * head.channels + channel, extra, settings
                        )
        return 0

    extra_type = (
        scalar(spec.reader.value_type) if spec.job == "gather" or spec.job.endswith("mode") else float64
    )
    arguments = leading_arguments(read.stored, storage(spec.result), read)
    return each_window, [*arguments, types.int64, extra_type, types.int64]
