"""Winners' indices: leaving them beside the results, and putting values back by them.

These jobs' constants are a number of their own, and then a length and a pitch for each digit of an index.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from poolcli.kernels.cuda.jit.machine import helper, raise_to
from poolcli.kernels.cuda.jit.monoids import leader_value
from poolcli.kernels.cuda.jit.tools import Helper, Job, pass_by, scalar
from poolcli.kernels.cuda.jit.voxels import emptiness, encoder
from poolcli.kernels.cuda.specs import ClaimJob, FoldJob, UnpoolJob
from poolcli.kernels.specs import extremes
from poolcli.model.numbering import NO_INDEX


@helper
def _respelled(number: int, constants: Any) -> int:
    """The sum of the number's digits times their pitches."""
    total, rest = np.int64(0), np.int64(number)
    for place in range(1, len(constants) - 2, 2):
        total += rest % constants[place] * constants[place + 1]
        rest //= constants[place]
    return total + rest * constants[len(constants) - 1]


def leave_indices(job: FoldJob) -> Helper:
    """The first constant is the rank of the piece's corner. The index goes to `own`."""
    reduction = job.reduction
    value_of, encode, empty = (
        leader_value(reduction),
        encoder(job.result),
        emptiness(reduction.reader, job.result),
    )
    ignored_rank, skips = extremes(np.dtype(reduction.number))[1] - 1, reduction.reader.skips

    @helper
    def finish(state: Any, context: Any, spot: Any) -> None:
        result = encode(value_of(state[0]))
        index = _respelled(context.constants[0] + state[1], context.constants)
        if skips:  # noqa: SIM102  (Numba prunes only a lone constant.)
            if state[1] >= ignored_rank:
                result, index = empty(state[1] == ignored_rank, context.numbers), np.int64(NO_INDEX)
        context.target[spot.target], context.own[spot.own] = result, index

    return finish


def claim_job(job: ClaimJob) -> Job:
    """The first constant is the number of voxels that an index can name. A value's place is its offset beside."""
    place = scalar(job.place)

    @helper
    def begin(context: Any, spot: Any) -> Any:
        return np.int64(context.source[spot.source])

    @helper
    def finish(index: int, context: Any, spot: Any) -> None:
        if 0 <= index < context.constants[0]:
            raise_to(context.target, spot.target + _respelled(index, context.constants), place(spot.beside))
        elif index != NO_INDEX:
            context.trouble[1] = index

    return Job(begin, pass_by, finish, job.index_type, job.place)


def unpool_job(job: UnpoolJob) -> Job:
    """The claims lie beside."""
    words, zero = job.words, scalar(job.word)(0)

    @helper
    def begin(context: Any, spot: Any) -> Any:
        return context.beside[spot.beside]

    @helper
    def finish(place: int, context: Any, spot: Any) -> None:
        at = spot.source + _respelled(max(place, 0), context.constants)
        for word in range(words):
            context.target[spot.target + word] = context.source[at + word] if place >= 0 else zero

    return Job(begin, pass_by, finish, job.word, job.word, beside=job.place)
