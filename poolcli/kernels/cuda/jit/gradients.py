"""The two halves of a gradient: what a window hands down, and what a voxel gathers. Nothing is scattered."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from poolcli.kernels.cuda.jit.monoids import raising
from poolcli.kernels.cuda.jit.tools import Helper, Job, helper, scalar
from poolcli.kernels.cuda.jit.voxels import encoder, extremes, reading
from poolcli.kernels.cuda.specs import FoldJob, NormGradientJob, Reader


def leave_rank(job: FoldJob) -> Helper:
    """A window with no value names a rank that no voxel has."""
    rank = scalar(job.result)
    nobody = scalar(job.reduction.number)(extremes(np.dtype(rank)).highest)

    @helper
    def finish(state: Any, context: Any, spot: Any) -> None:
        context.target[spot.target] = rank(min(state[1], nobody))

    return finish


def leave_mean_share(job: FoldJob) -> Helper:
    assert job.own
    read, skips = reading(job.own), job.reduction.reader.skips

    @helper
    def finish(state: Any, context: Any, spot: Any) -> None:
        divisor = max(state[0] + (spot.weight - spot.real), 1) if skips else spot.weight
        upstream = np.float64(read(context.own, spot.own, context.own_numbers)[0])
        context.target[spot.target] = upstream / np.float64(divisor)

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
    def visit(state: Any, context: Any, at: int, beside: int, inside: bool) -> Any:
        total, value, skipped = state
        share, scale = context.source[at], context.source[at + 1]
        if inside & (scale != 0):
            total += weighted(share, value / scale)
        return total, value, skipped

    @helper
    def finish(state: Any, context: Any, spot: Any) -> None:
        context.target[spot.target] = encode(0.0 if state[2] else state[0])

    return Job(begin, visit, finish, "float64", job.result, own=job.own.dtype)
