"""Median, percentile and mode: a thread holds its window. All indices are constants, so it stays in registers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from poolcli.kernels.cuda.jit.machine import either, helper
from poolcli.kernels.cuda.jit.tools import Helper, Job, unrolled
from poolcli.kernels.cuda.jit.voxels import emptiness, encoder, reading
from poolcli.kernels.cuda.specs import SelectJob
from poolcli.kernels.specs import extremes

_TIE = 1e-9
"""Weights that differ by no more, in voxels, are tied."""


def _sorting(size: int) -> Helper:
    """Odd-even transposition: every round is the same, so the code stays small."""

    @helper
    def exchange(offset: int, slots: Any, pair: int) -> int:
        at = 2 * pair + offset
        if at + 1 < size:
            low, high = slots[at], slots[at + 1]
            slots[at], slots[at + 1] = min(low, high), max(low, high)
        return offset

    exchange_all, rounds = unrolled(exchange, max(size // 2, 1)), (size + 1) // 2

    @helper
    def sort(slots: Any) -> None:
        for _ in range(rounds):
            exchange_all(0, slots, 0)
            exchange_all(1, slots, 0)

    return sort


def _ranked(job: SelectJob) -> Helper:
    ranks, sort = job.ranks, _sorting(len(job.ranks))

    @helper
    def consider(found: Any, fixed: Any, at: int) -> Any:
        slots, rank = fixed
        return slots[at] if at == rank else found

    consider_all = unrolled(consider, len(ranks))

    @helper
    def pick(slots: Any, weights: Any, count: int, present: int) -> Any:
        sort(slots)
        return consider_all(slots[0], (slots, np.int32(ranks[count - 1])), 0)

    return pick


def _commonest(job: SelectJob) -> Helper:
    """Counts, for each slot, the later ones that equal it. A value's first slot thus has its whole count."""
    smaller_wins, larger_wins = job.pick == "smallest mode", job.pick == "largest mode"

    @helper
    def match(votes: int, fixed: Any, other: int) -> Any:
        slots, present, at = fixed
        return np.int32(votes + ((other >= at) & (present >> other & 1 == 1) & (slots[other] == slots[at])))

    match_all = unrolled(match, len(job.slots))

    @helper
    def consider(state: Any, fixed: Any, at: int) -> Any:
        (leader, most), (slots, present) = state, fixed
        value, votes = slots[at], match_all(np.int32(0), (slots, present, at), 0)
        wins = votes > most
        if smaller_wins:
            wins |= (votes == most) & (value < leader)
        if larger_wins:
            wins |= (votes == most) & (value > leader)
        wins &= present >> at & 1 == 1
        return either(wins, value, leader), either(wins, votes, most)

    consider_all = unrolled(consider, len(job.slots))

    @helper
    def pick(slots: Any, weights: Any, count: int, present: int) -> Any:
        return consider_all((slots[0], np.int32(0)), (slots, present), 0)[0]

    return pick


def _heaviest(job: SelectJob) -> Helper:
    """As `_commonest`, with weights for counts. Ties are not exact, so the heaviest has to be known first."""
    smaller_wins, larger_wins = job.pick == "smallest mode", job.pick == "largest mode"

    @helper
    def match(total: float, fixed: Any, other: int) -> Any:
        slots, weights, at = fixed
        return either((other > at) & (slots[other] == slots[at]), total + weights[other], total)

    match_all = unrolled(match, len(job.slots))

    @helper
    def add_up(most: float, fixed: Any, at: int) -> Any:
        slots, weights = fixed
        weights[at] = match_all(weights[at], (slots, weights, at), 0)
        return max(most, weights[at])

    @helper
    def consider(state: Any, fixed: Any, at: int) -> Any:
        (leader, found), (slots, weights, present, enough) = state, fixed
        wins = not found
        if smaller_wins:
            wins |= slots[at] < leader
        if larger_wins:
            wins |= slots[at] > leader
        wins &= (weights[at] >= enough) & (present >> at & 1 == 1)
        return either(wins, slots[at], leader), found | wins

    add_all, consider_all = unrolled(add_up, len(job.slots)), unrolled(consider, len(job.slots))

    @helper
    def pick(slots: Any, weights: Any, count: int, present: int) -> Any:
        enough = add_all(np.float64(0), (slots, weights), 0) - _TIE
        return consider_all((slots[0], False), (slots, weights, present, enough), 0)[0]

    return pick


def select_job(job: SelectJob) -> Job:
    read, encode, empty = reading(job.reader), encoder(job.result), emptiness(job.reader, job.result)
    values, size = job.reader.value_type, len(job.ranks)
    filler, is_float = extremes(values)[1], values.kind == "f"
    places, weighted = job.slots, job.weighted
    pick = (_ranked if job.pick == "rank" else _heaviest if weighted else _commonest)(job)

    @helper
    def begin(context: Any, spot: Any) -> Any:
        return 0, np.int32(0), np.int64(0), False, False

    @helper
    def visit(state: Any, context: Any, at: int, beside: int, inside: bool, weight: float) -> Any:
        slot, count, present, saw_ignored, saw_nan = state
        value, skipped, ignored = read(context.source, at, context.numbers)
        counts = inside & (not skipped)
        context.slots[places[slot]] = value if counts else filler
        if weighted:
            context.weights[places[slot]] = weight if counts else 0.0
        return (
            slot + 1,
            np.int32(count + counts),
            present | np.int64(counts) << places[slot],
            saw_ignored | ignored,
            saw_nan | (counts & (value != value)),
        )

    @helper
    def finish(state: Any, context: Any, spot: Any) -> None:
        _, count, present, saw_ignored, saw_nan = state
        if count > 0:
            result = encode(pick(context.slots, context.weights, count, present))
        else:
            result = empty(saw_ignored, context.numbers)
        if is_float:
            result = encode(math.nan) if saw_nan else result
        context.target[spot.target] = result

    return Job(begin, visit, finish, job.reader.dtype, job.result, slots=size, slot_type=values.name)
