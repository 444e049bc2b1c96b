"""The job of one pass of a fold: it takes voxels or states, and leaves states or results."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from poolcli.kernels.arithmetic import TRACE
from poolcli.kernels.cuda.jit import gradients, indices
from poolcli.kernels.cuda.jit.machine import helper
from poolcli.kernels.cuda.jit.monoids import Monoid, finishing, monoid, weighing
from poolcli.kernels.cuda.jit.tools import Helper, Job, scalar
from poolcli.kernels.cuda.jit.voxels import emptiness, reading
from poolcli.kernels.cuda.specs import FoldJob, Reduction


@functools.cache
def _over_voxels(reduction: Reduction) -> Monoid:
    """The monoid with its tally, if it has one. Its `lift` takes (context, offset, rank)."""
    identity, lift_value, merge_values, idempotent = monoid(reduction)
    read, number = reading(reduction.reader), scalar(reduction.number)
    tallies, weighted, width = reduction.tallies, reduction.weighted, len(identity)
    zero, one, trace = number(0), number(1), number(TRACE if reduction.reader.omits_nan else 0)
    # Among winners, an ignored voxel outranks an omitted one, which tells what an empty window gives.
    unwanted = (identity[0], number(identity[1] - 1)) if reduction.kind == "winner" else identity

    @helper
    def lift(context: Any, at: int, rank: int) -> Any:
        value, skipped, ignored = read(context.source, at, context.numbers)
        state = unwanted if ignored else identity if skipped else lift_value(value, rank)
        if tallies:
            if weighted:
                return state + (zero if skipped else one, one if ignored else zero)  # noqa: RUF005
            return state + (trace if ignored else zero if skipped else one,)  # noqa: RUF005
        return state

    @helper
    def merge(left: Any, right: Any) -> Any:
        # An extreme's tally has the voxels' own type, where adding could wrap; it only needs "any".
        tally = max(left[width], right[width]) if idempotent else number(left[width] + right[width])
        state = merge_values(left[:width], right[:width]) + (tally,)  # noqa: RUF005
        if weighted:
            return state + (left[width + 1] + right[width + 1],)  # noqa: RUF005
        return state

    if tallies:
        return Monoid(identity + (zero,) * (1 + weighted), lift, merge, idempotent)
    return Monoid(identity, lift, merge_values, idempotent)


@functools.cache
def _loading(width: int) -> Helper:
    """(context, offset, rank) -> the state that an earlier pass left there."""
    last = width - 1

    @helper
    def load_one(context: Any, at: int, rank: int) -> Any:
        return (context.source[at + last],)

    if width == 1:
        return load_one
    earlier = _loading(last)

    @helper
    def load(context: Any, at: int, rank: int) -> Any:
        return earlier(context, at, rank) + load_one(context, at, rank)

    return load


def _leave_state(job: FoldJob) -> Helper:
    width = job.reduction.width

    @helper
    def finish(state: Any, context: Any, spot: Any) -> None:
        for place in range(width):
            context.target[spot.target + place] = state[place]

    return finish


def _leave_result(job: FoldJob) -> Helper:
    reduction, divides = job.reduction, job.ending == "mean"
    result_of, empty = finishing(reduction, job.result, divides), emptiness(reduction.reader, job.result)
    tallies, weighted, last = reduction.tallies, reduction.weighted, reduction.width - 1
    tally = last - weighted

    @helper
    def finish(state: Any, context: Any, spot: Any) -> None:
        if tallies:
            if weighted:
                divisor, has_values = state[tally], state[tally] > 0
            else:
                divisor, has_values = np.int64(state[tally]) + (spot.weight - spot.real), state[tally] >= 1
            if has_values:
                context.target[spot.target] = result_of(state, divisor if divides else 1, context.trouble)
            else:
                context.target[spot.target] = empty(state[last] > 0, context.numbers)
        else:
            context.target[spot.target] = result_of(state, spot.weight, context.trouble)

    return finish


_ENDINGS = {
    "states": _leave_state,
    "value": _leave_result,
    "mean": _leave_result,
    "rank": gradients.leave_rank,
    "indices": indices.leave_indices,
    "mean share": gradients.leave_mean_share,
    "norm share": gradients.leave_norm_share,
    "gradient": gradients.leave_gradient,
}


def fold_job(job: FoldJob) -> Job:
    reduction = job.reduction
    identity, lift, merge, idempotent = _over_voxels(reduction)
    take = _loading(reduction.width) if job.takes_states else lift
    # With nothing to skip, a window's size follows from its place.
    reads = reduction.kind != "count" or reduction.reader.skips
    weighted, weigh = reduction.weighted, weighing(reduction)

    @helper
    def begin(context: Any, spot: Any) -> Any:
        return identity

    @helper
    def visit(state: Any, context: Any, at: int, beside: int, inside: bool, weight: float) -> Any:
        if reads:
            taken = take(context, at, beside)
            merged = merge(state, weigh(taken, weight) if weighted else taken)
            return merged if idempotent or inside else state
        return state

    source = reduction.number if job.takes_states else reduction.reader.dtype
    own = job.own.dtype if job.own else "int64" if job.ending == "indices" else "uint8"
    return Job(begin, visit, _ENDINGS[job.ending](job), source, job.result, own=own)
