"""The fold kernel: merge a window's rows into one line, fold along that line, and finish.

Each of the three is a plain loop over a strip of a buffer in the first-level cache, so each vectorises.
Padding along the line is the monoid's identity, so edge windows take the same path as the rest.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types

from poolcli.kernels.cpu.jit.monoids import Monoid, monoid, unchanged
from poolcli.kernels.cpu.jit.rows import leading_arguments, list_prefetches, list_rows, prefetcher
from poolcli.kernels.cpu.jit.tools import Built, Helper, Pointer, byte_pair, copy, helper, restrict, shifted
from poolcli.kernels.cpu.jit.voxels import reading, storage
from poolcli.kernels.cpu.specs import LONGEST_DIRECT_WINDOW, SPLIT_TAPS, FoldSpec, Line

# Of each row, between one batch of prefetches and the next. Spread out so, they keep the memory busy.
_CHUNK_BYTES = 128


def _chunk(spec: FoldSpec) -> int:
    return max(_CHUNK_BYTES // spec.reduction.source_bytes(spec.takes_states), 32)


def _row_merger(rule: Monoid, spec: FoldSpec) -> Helper:
    merge, identity, group, step = rule.merge, rule.identity, spec.group, spec.source_step
    lift = unchanged if spec.takes_states else rule.lift
    element_bytes = spec.reduction.source_bytes(spec.takes_states)
    chunk, prefetch_run = _chunk(spec), prefetcher(element_bytes)
    prefetched = chunk * (step == 1)

    @helper
    def merge_group(
        line: Pointer, source: Pointer, offsets: Pointer, rows: int, turns: int, width: int,
        is_first: bool, settings: Any,
    ) -> None:  # fmt: skip
        restrict()
        for number in range((width + chunk - 1) // chunk):
            start = number * chunk
            for row in range(group):
                prefetch_run(shifted(source, offsets[rows + row] + start * turns), prefetched)
            states, voxels = shifted(line, start), shifted(source, start * step)
            for at in range(min(chunk, width - start)):
                state = lift(voxels[offsets[0] + at * step], settings)
                for row in range(1, group):
                    state = merge(state, lift(voxels[offsets[row] + at * step], settings))
                states[at] = state if is_first else merge(states[at], state)

    @helper
    def merge_rows(
        line: Pointer, source: Pointer, offsets: Pointer, rows: int, turns: int, width: int, settings: Any
    ) -> None:
        restrict()
        done = 0  # Below, a bare True or False would make Numba compile merge_group once for each.
        if rows < group:
            for at in range(width):
                line[at] = identity
        else:
            merge_group(line, source, offsets, rows, turns, width, np.bool_(True), settings)
            done = group
        while rows - done >= group:
            merge_group(line, source, shifted(offsets, done), rows, turns, width, np.bool_(False), settings)
            done += group
        for row in range(done, rows):
            for at in range(width):
                line[at] = merge(line[at], lift(source[offsets[row] + at * step], settings))

    return merge_rows


def _finisher(rule: Monoid, spec: FoldSpec) -> Helper:
    finish, finish_full, troubled = rule.finish, rule.finish_full, rule.troubled
    step, full_weight = spec.target_step, 2**spec.shift
    has_full, keeps_states = finish_full is not None, spec.result is None

    @helper
    def finish_line(
        target: Pointer, folded: Pointer, width: int, real: int, weight: int, settings: Any
    ) -> bool:
        restrict()
        trouble = False
        if keeps_states:
            for at in range(width):
                target[at * step] = folded[at]
            return trouble
        if has_full:  # noqa: SIM102 (Numba prunes a branch only on a lone constant.)
            if weight == full_weight:
                for at in range(width):
                    target[at * step] = finish_full(folded[at])  # type: ignore[misc]
                    trouble |= troubled(folded[at])
                return trouble
        for at in range(width):
            target[at * step] = finish(folded[at], real, weight, settings)
            trouble |= troubled(folded[at])
        return trouble

    return finish_line


def _halver(rule: Monoid, spec: FoldSpec) -> Helper | None:
    """All three steps in one loop, for full windows of bytes two wide, whose buffers would cost more than memory."""
    lift, merge, finish_full, group, chunk = rule.lift, rule.merge, rule.finish_full, spec.group, _chunk(spec)
    is_plain = spec.line == Line(2, 2, 1, 1) and spec.source_step == spec.target_step == 1
    is_whole_job = spec.result and not spec.takes_states and 2 * group == 2**spec.shift
    if not (is_plain and is_whole_job and finish_full and spec.reduction.source_bytes(False) == 1):
        return None
    prefetch_run, outputs, identity = prefetcher(1), chunk // 2, rule.identity

    @helper
    def halve(
        target: Pointer, source: Pointer, offsets: Pointer, turns: int, count: int, settings: Any
    ) -> None:
        """`count` is a chunk's outputs or more. The last chunk overlaps the one before it."""
        restrict()
        for number in range((count + outputs - 1) // outputs):
            for row in range(group):
                prefetch_run(shifted(source, offsets[group + row] + number * chunk * turns), chunk)
            start = min(number * outputs, count - outputs)
            out, voxels = shifted(target, start), shifted(source, 2 * start)
            for at in range(outputs):
                state = identity
                for row in range(group):
                    one, other = byte_pair(shifted(voxels, offsets[row] + 2 * at))
                    state = merge(state, merge(lift(one, settings), lift(other, settings)))
                out[at] = finish_full(state)

    return halve


def build(spec: FoldSpec) -> Built:
    read = reading(spec.reduction.reader)
    rule = monoid(spec.reduction, read, spec.result, spec.shift)
    decode, merge, identity, finish = read.decode, rule.merge, rule.identity, rule.finish
    troubled, keeps_states = rule.troubled, spec.result is None
    merge_rows = _row_merger(rule, spec)
    fold_line, finish_line = _line_fold(merge, spec.line), _finisher(rule, spec)
    kernel, stride, _, channels = spec.line
    extent, group, chunk = spec.line.extent, np.int64(spec.group), np.int64(_chunk(spec))
    source_step, target_step = spec.source_step * channels, spec.target_step * channels
    halve = _halver(rule, spec)
    halves = halve is not None
    pools_line = (kernel, stride) != (1, 1)
    weighs_edges = not keeps_states and (spec.reduction.kind == "mean")

    def regular(
        source: Pointer, target: Pointer, numbers: Pointer, ignored: Pointer,
        header: Pointer, planes: Pointer, rows: Pointer, columns: Pointer,
        offsets: Pointer, line: Pointer, folded: Pointer, spare: Pointer,
    ) -> int:  # fmt: skip
        head, settings, trouble = header[0], (numbers[0], decode(ignored[0])), False
        results = folded if pools_line else line
        for plane in range(head.planes):
            for row in range(head.rows):
                row_count, start, real, weight = list_rows(offsets, head, planes, plane, rows, row)
                turns = list_prefetches(offsets, row_count, head, rows, row, group, chunk)
                first = edge = 0
                while first < head.outputs:
                    count = min(head.strip, head.outputs - first)
                    begin = first * stride - head.low
                    span = (count - 1) * stride + extent
                    before, inside = max(-begin, 0), min(span, head.length - begin)
                    if halves:  # noqa: SIM102 (Numba prunes a branch only on a lone constant.)
                        if row_count == weight == group and inside - before == span >= chunk:
                            voxels = shifted(source, rows[row].first + begin)
                            halve(shifted(target, start + first), voxels, offsets, turns, count, settings)  # type: ignore[misc]
                            first += count
                            continue
                    for at in range(before * channels):
                        line[at] = identity
                    for at in range(inside * channels, span * channels):
                        line[at] = identity
                    voxels = shifted(source, rows[row].first + (begin + before) * source_step)
                    width = (inside - before) * channels
                    merge_rows(
                        shifted(line, before * channels), voxels, offsets, row_count, turns, width, settings
                    )
                    if pools_line:
                        fold_line(folded, line, spare, count)
                    out = shifted(target, start + first * target_step)
                    along = head.line_voxels
                    trouble |= finish_line(
                        out, results, count * channels, real * along, weight * along, settings
                    )
                    while weighs_edges and edge < head.columns and columns[edge].output < first + count:
                        column = columns[edge]
                        for channel in range(channels):
                            if weighs_edges:
                                out[(column.output - first) * target_step + channel] = finish(
                                    results[(column.output - first) * channels + channel],
                                    real * column.real, weight * column.weight, settings,
                                )  # fmt: skip
                        edge += 1
                    first += count
        return trouble

    def listed(
        source: Pointer, target: Pointer, numbers: Pointer, ignored: Pointer,
        header: Pointer, planes: Pointer, rows: Pointer, columns: Pointer,
        offsets: Pointer, line: Pointer, folded: Pointer, spare: Pointer,
    ) -> int:  # fmt: skip
        head, settings, trouble = header[0], (numbers[0], decode(ignored[0])), False
        for plane in range(head.planes):
            for row in range(head.rows):
                row_count, start, real, weight = list_rows(offsets, head, planes, plane, rows, row)
                turns = list_prefetches(offsets, row_count, head, rows, row, group, chunk)
                voxels = shifted(source, rows[row].first)
                merge_rows(line, voxels, offsets, row_count, turns, head.length * channels, settings)
                for output in range(head.outputs):
                    column = columns[output]
                    for channel in range(channels):
                        state = identity
                        for tap in range(column.taps):
                            state = merge(
                                state, line[(column.first + tap * head.dilation) * channels + channel]
                            )
                        at = start + output * target_step + channel
                        if keeps_states:
                            target[at] = state
                        else:
                            target[at] = finish(state, real * column.real, weight * column.weight, settings)
                            trouble |= troubled(state)
        return trouble

    source_type = rule.state if spec.takes_states else read.stored
    target_type = rule.state if spec.result is None else storage(spec.result)
    arguments = [*leading_arguments(source_type, target_type, read), types.int64, *[rule.state] * 3]
    return (regular if kernel else listed), arguments


def _direct(merge: Helper, line: Line, *, adds: bool = False) -> Helper:
    kernel, stride, dilation, channels = line

    @helper
    def fold(folded: Pointer, states: Pointer, spare: Pointer, count: int) -> None:
        restrict()
        for output in range(count):
            for channel in range(channels):
                first = output * stride * channels + channel
                state = states[first]
                for tap in range(1, kernel):
                    state = merge(state, states[first + tap * dilation * channels])
                at = output * channels + channel
                folded[at] = merge(folded[at], state) if adds else state

    return fold


def _sliding(merge: Helper, kernel: int, step: int) -> Helper:
    """Windows at every element, with taps `step` apart, at a cost that grows with the log of their length."""
    if kernel <= LONGEST_DIRECT_WINDOW:
        return _direct(merge, Line(kernel, 1, step, 1))
    pieces, rest = divmod(kernel, SPLIT_TAPS)
    fold_pieces = _direct(merge, Line(SPLIT_TAPS, 1, step, 1))
    join_pieces = _sliding(merge, pieces, SPLIT_TAPS * step)
    add_rest, has_rest = _direct(merge, Line(rest, 1, step, 1), adds=True), rest > 0

    @helper
    def fold(folded: Pointer, states: Pointer, spare: Pointer, count: int) -> None:
        restrict()
        needed = count + (pieces - 1) * SPLIT_TAPS * step
        deeper = shifted(spare, needed)
        fold_pieces(spare, states, deeper, needed)
        join_pieces(folded, spare, deeper, count)
        if has_rest:
            add_rest(folded, shifted(states, pieces * SPLIT_TAPS * step), deeper, count)

    return fold


def _everywhere(merge: Helper, line: Line) -> Helper:
    """Fold at every voxel, and keep the windows that the stride lands on."""
    kernel, stride, dilation, channels = line
    slide, is_strided = _sliding(merge, kernel, dilation * channels), stride > 1

    @helper
    def fold(folded: Pointer, states: Pointer, spare: Pointer, count: int) -> None:
        restrict()
        if is_strided:
            needed = ((count - 1) * stride + 1) * channels
            slide(spare, states, shifted(spare, needed), needed)
            for output in range(count):
                copy(shifted(folded, output * channels), shifted(spare, output * stride * channels), channels)
        else:
            slide(folded, states, spare, count * channels)

    return fold


def _by_cells(merge: Helper, line: Line) -> Helper:
    """A window as whole cells of one stride, and the start of one more.

    LLVM shuffles a strided load only if the loop takes each element of a cell once; otherwise it gathers.
    """
    kernel, stride, _, channels = line
    cells, rest = divmod(kernel, stride)
    join_cells, has_cells, has_rest = _sliding(merge, cells, channels), cells > 0, rest > 0

    @helper
    def fold_cells(wholes: Pointer, starts: Pointer, states: Pointer, count: int) -> None:
        restrict()
        for cell in range(count):
            for channel in range(channels):
                state = start = states[cell * stride * channels + channel]
                for tap in range(1, stride):
                    state = merge(state, states[(cell * stride + tap) * channels + channel])
                    if tap < rest:
                        start = state
                wholes[cell * channels + channel] = state
                if has_rest:
                    starts[cell * channels + channel] = start

    @helper
    def fold(folded: Pointer, states: Pointer, spare: Pointer, count: int) -> None:
        restrict()
        size = (count + cells) * channels
        starts = shifted(spare, size) if has_cells else folded
        fold_cells(spare, starts, states, count + cells - (not has_rest))
        if has_cells:
            join_cells(folded, spare, shifted(spare, 2 * size), count * channels)
            for at in range(count * channels * has_rest):
                folded[at] = merge(folded[at], starts[cells * channels + at])

    return fold


def _line_fold(merge: Helper, line: Line) -> Helper:
    """`fold(folded, states, spare, count)`, in whichever form the window lets LLVM vectorise."""
    return {"direct": _direct, "cells": _by_cells, "everywhere": _everywhere}[line.form](merge, line)
