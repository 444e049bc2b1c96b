"""What every kernel is made of: its job, a thread's context, and a way to unroll loops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from poolcli.kernels.cuda.jit.machine import helper

Helper = Callable[..., Any]


class Context(NamedTuple):
    source: Any
    beside: Any
    own: Any
    target: Any
    trouble: Any
    numbers: Any
    own_numbers: Any
    constants: Any
    slots: Any
    """The thread's own array, for sorting."""
    weights: Any
    """Another, with a float64 for each slot."""


class Job(NamedTuple):
    """What a kernel does with each window."""

    begin: Helper
    """(context, spot) -> state"""
    visit: Helper
    """(state, context, offset, offset beside, whether the voxel is in the window, its weight) -> state"""
    finish: Helper
    """(state, context, spot)"""
    source: str
    target: str
    beside: str = "uint8"
    own: str = "uint8"
    trouble: str = "int64"
    slots: int = 1
    slot_type: str = "int32"


@helper
def pass_by(state: Any, context: Any, at: int, beside: int, inside: bool, weight: float) -> Any:
    """The visit of a job that has no window."""
    return state


def scalar(dtype: str | np.dtype) -> Any:
    return np.dtype(dtype).type


def unrolled(step: Helper, times: int) -> Helper:
    """(state, fixed, first) -> the state after step(state, fixed, n) for `times` values of n from `first` on.

    The compiler declines to unroll long loops, and only unrolled ones keep many loads in flight.
    """
    if times == 1:
        return step
    half, is_odd = times // 2, times % 2 == 1
    halves = unrolled(step, half)

    @helper
    def steps(state: Any, fixed: Any, first: int) -> Any:
        state = halves(halves(state, fixed, first), fixed, first + half)
        if is_odd:
            return step(state, fixed, first + 2 * half)
        return state

    return steps
