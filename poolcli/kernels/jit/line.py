"""Folding a buffer of states along the line, in whichever form the window lets LLVM vectorise.

Each folder is `fold(folded, states, spare, count)`. specs.Line says which form a window gets.
"""

from __future__ import annotations

from poolcli.kernels.jit.tools import Helper, Pointer, copy, helper, shifted
from poolcli.kernels.specs import LONGEST_DIRECT_WINDOW, SPLIT_TAPS, Line


def _direct(merge: Helper, line: Line, *, adds: bool = False) -> Helper:
    kernel, stride, dilation, channels = line

    @helper
    def fold(folded: Pointer, states: Pointer, spare: Pointer, count: int) -> None:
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
        size = (count + cells) * channels
        starts = shifted(spare, size) if has_cells else folded
        fold_cells(spare, starts, states, count + cells - (not has_rest))
        if has_cells:
            join_cells(folded, spare, shifted(spare, 2 * size), count * channels)
            for at in range(count * channels * has_rest):
                folded[at] = merge(folded[at], starts[cells * channels + at])

    return fold


def line_folder(merge: Helper, line: Line) -> Helper:
    return {"direct": _direct, "cells": _by_cells, "everywhere": _everywhere}[line.form](merge, line)
