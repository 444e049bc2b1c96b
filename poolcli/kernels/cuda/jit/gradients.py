"""The two halves of a gradient: what a window hands down, and what a voxel gathers. Nothing is scattered."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from poolcli.kernels.cuda.jit.machine import either, helper
from poolcli.kernels.cuda.jit.monoids import raising
from poolcli.kernels.cuda.jit.tools import Helper, Job, scalar
from poolcli.kernels.cuda.jit.voxels import encoder, reading
from poolcli.kernels.cuda.specs import FoldJob, NormGradientJob, SlabWinningsJob, WinningsJob
from poolcli.kernels.specs import Reader, extremes


def leave_rank(job: FoldJob) -> Helper:
    """A window with no value names a rank that no voxel has."""
    rank = scalar(job.result)
    nobody = scalar(job.reduction.number)(extremes(np.dtype(rank))[1])

    @helper
    def finish(state: Any, context: Any, spot: Any) -> None:
        context.target[spot.target] = rank(min(state[1], nobody))

    return finish


def leave_mean_share(job: FoldJob) -> Helper:
    assert job.own
    read, skips, weighted = reading(job.own), job.reduction.reader.skips, job.reduction.weighted

    @helper
    def finish(state: Any, context: Any, spot: Any) -> None:
        divisor = spot.weight
        if skips:
            divisor = state[0] if weighted else state[0] + (spot.weight - spot.real)
        upstream = np.float64(read(context.own, spot.own, context.own_numbers)[0])
        context.target[spot.target] = upstream / np.float64(divisor if divisor > 0 else 1)

    return finish


def leave_norm_share(job: FoldJob) -> Helper:
    """DZDY times the derivative of the root. A scaled norm leaves its scale too."""
    assert job.own and job.reduction.power
    read, slope = reading(job.own), raising(1 / job.reduction.power - 1)
    is_scaled = job.reduction.kind == "scaled norm"

    @helper
    def finish(state: Any, context: Any, spot: Any) -> None:
        upstream = np.float64(read(context.own, spot.own, context.own_numbers)[0])
        if is_scaled:
            context.target[spot.target] = upstream * slope(state[0] + state[1])
            context.target[spot.target + 1] = state[2]
        else:
            context.target[spot.target] = 0.0 if state[0] == 0 else upstream * slope(state[0])

    return finish


def _weighting(power: float) -> Helper:
    """(share, value) -> the share times the derivative of |value|**power / power, which is 0 at 0."""
    raised, is_square = raising(power - 1), power == 2

    @helper
    def weighted(share: float, value: float) -> float:
        if is_square:
            return share * value
        return share * (value if value == 0 else math.copysign(raised(abs(value)), value))

    return weighted


def leave_gradient(job: FoldJob) -> Helper:
    encode, reads, is_norm = encoder(job.result), job.own is not None, job.power is not None
    read, weighted = reading(job.own or Reader("uint8")), _weighting(job.power or 1)

    @helper
    def finish(state: Any, context: Any, spot: Any) -> None:
        total = state[0]
        if reads:
            value, skipped, _ = read(context.own, spot.own, context.own_numbers)
            if is_norm:
                total = weighted(total, np.float64(value))
            if skipped:
                total = np.float64(0)
        context.target[spot.target] = encode(total)

    return finish


def norm_gradient_job(job: NormGradientJob) -> Job:
    read, encode, weighted = reading(job.own), encoder(job.result), _weighting(job.power)

    @helper
    def begin(context: Any, spot: Any) -> Any:
        value, skipped, _ = read(context.own, spot.own, context.own_numbers)
        return np.float64(0), np.float64(value), skipped

    @helper
    def visit(state: Any, context: Any, at: int, beside: int, inside: bool, weight: float) -> Any:
        total, value, skipped = state
        share, scale = context.source[at], context.source[at + 1]
        if inside & (scale != 0):
            total += weighted(share, value / scale)
        return total, value, skipped

    @helper
    def finish(state: Any, context: Any, spot: Any) -> None:
        context.target[spot.target] = encode(0.0 if state[2] else state[0])

    return Job(begin, visit, finish, "float64", job.result, own=job.own.dtype)


class _Totals(NamedTuple):
    """What a thread keeps for its voxels: for one, a total and a rank; for more, two halves."""

    begin: Helper
    """(twins, rank) -> state"""
    add: Helper
    """(state, the winner's rank, share) -> state"""
    store: Helper
    """(state, twins, pointer, offset)"""


def _of_one_voxel(job: WinningsJob) -> _Totals:
    encode, rank = encoder(job.result), scalar(job.rank)

    @helper
    def begin(twins: Any, own: int) -> Any:
        return np.float64(0), rank(own)

    @helper
    def add(state: Any, winner: int, share: float) -> Any:
        total, own = state
        return either(winner == own, total + share, total), own

    @helper
    def store(state: Any, twins: Any, target: Any, at: int) -> None:
        target[at] = encode(state[0])

    return _Totals(begin, add, store)


def _doubled(half: _Totals, place: int) -> _Totals:
    begin_half, add_half, store_half = half

    @helper
    def begin(twins: Any, own: int) -> Any:
        return begin_half(twins, own), begin_half(twins, own + twins[place][0])

    @helper
    def add(state: Any, winner: int, share: float) -> Any:
        return add_half(state[0], winner, share), add_half(state[1], winner, share)

    @helper
    def store(state: Any, twins: Any, target: Any, at: int) -> None:
        _, step, exists = twins[place]
        store_half(state[0], twins, target, at)
        if exists:
            store_half(state[1], twins, target, at + step)

    return _Totals(begin, add, store)


def winnings_job(job: WinningsJob) -> Job:
    read, nothing, totals = reading(job.upstream), job.upstream.value_type.type(0), _of_one_voxel(job)
    for place in range(job.paired_axes):
        totals = _doubled(totals, place + 1)
    begin_all, add, store = totals

    @helper
    def begin(context: Any, spot: Any) -> Any:
        return begin_all(spot.twins, spot.own)

    @helper
    def visit(state: Any, context: Any, at: int, beside: int, inside: bool, weight: float) -> Any:
        # Read whether it won or not, so that no load has to wait for another.
        share = either(inside, read(context.source, at, context.numbers)[0], nothing)
        return add(state, context.beside[beside], np.float64(share))

    @helper
    def finish(state: Any, context: Any, spot: Any) -> None:
        store(state, spot.twins, context.target, spot.target)

    return Job(begin, visit, finish, job.upstream.dtype, job.result, beside=job.rank)


def slab_winnings_job(job: SlabWinningsJob) -> Job:
    """The windows that a thread visits differ only along one axis, so they hold the same part of its slab.

    All that were won there thus have one winner. Its rank within the slab is left in `own`, at the target's
    offset, for the next pass.
    """
    read, rank = reading(job.upstream), scalar(job.rank)
    nobody = extremes(np.dtype(rank))[1]

    @helper
    def begin(context: Any, spot: Any) -> Any:
        return np.float64(0), nobody, rank(spot.own)

    @helper
    def visit(state: Any, context: Any, at: int, beside: int, inside: bool, weight: float) -> Any:
        total, winner, first = state
        share = np.float64(read(context.source, at, context.numbers)[0])
        within = rank(context.beside[beside] - first)
        won = inside & (within >= 0) & (within < rank(context.constants[0]))
        return either(won, total + share, total), either(won, within, winner), first

    @helper
    def finish(state: Any, context: Any, spot: Any) -> None:
        context.target[spot.target], context.own[spot.target] = state[0], state[1]

    return Job(begin, visit, finish, job.upstream.dtype, "float64", beside=job.rank, own=job.rank)
