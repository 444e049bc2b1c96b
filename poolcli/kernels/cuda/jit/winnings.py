"""The gradient of max and min: a voxel adds up DZDY over the windows whose winner has its rank."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from poolcli.kernels.cuda.jit.tools import Helper, Job, either, helper, scalar
from poolcli.kernels.cuda.jit.voxels import encoder, extremes, reading
from poolcli.kernels.cuda.specs import SlabWinningsJob, WinningsJob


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
    def visit(state: Any, context: Any, at: int, beside: int, inside: bool) -> Any:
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
    nobody = extremes(np.dtype(rank)).highest

    @helper
    def begin(context: Any, spot: Any) -> Any:
        return np.float64(0), nobody, rank(spot.own)

    @helper
    def visit(state: Any, context: Any, at: int, beside: int, inside: bool) -> Any:
        total, winner, first = state
        share = np.float64(read(context.source, at, context.numbers)[0])
        within = rank(context.beside[beside] - first)
        won = inside & (within >= 0) & (within < rank(context.slab_ranks))
        return either(won, total + share, total), either(won, within, winner), first

    @helper
    def finish(state: Any, context: Any, spot: Any) -> None:
        context.target[spot.target], context.own[spot.target] = state[0], state[1]

    return Job(begin, visit, finish, job.upstream.dtype, "float64", beside=job.rank, own=job.rank)
