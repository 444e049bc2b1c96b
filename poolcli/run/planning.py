"""From a call and its arrays' descriptions to a level."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from poolcli.errors import DataError
from poolcli.model.volume import Shape, Volume
from poolcli.options import Options
from poolcli.plan.indices import plan_indices, plan_saved_gradient
from poolcli.plan.plan import Input, Level
from poolcli.plan.planner import make_plan
from poolcli.plan.unpooling import Candidates, counted_axes, find_candidates, plan_unpooling
from poolcli.run.calls import MOST_PREPARED, Call

Form = tuple[Shape, np.dtype, Shape]
"""An array's shape, type and strides."""


def volume_of(shape: Shape, dtype: np.dtype, strides: Shape | None = None) -> Volume:
    """Without strides, it is in C order."""
    volume = Volume.plain(shape, dtype) if strides is None else Volume.strided(shape, dtype, strides)
    if volume.defect:
        raise DataError(f"The array cannot be pooled: {volume.defect}")
    return volume


def plan_call(call: Call, volumes: Sequence[Volume], options: Options | None = None) -> Level:
    """`options` replace the call's, once the labels that `fractions` found have been added to them."""
    options = options or call.options
    if call.task == "indices":
        return plan_indices(options, *volumes)
    if call.task == "saved backward":
        return plan_saved_gradient(options, *volumes)
    if call.task == "unpool":
        candidates = find_candidates(options, *volumes, has_window=call.has_window)
        return plan_unpooling(candidates, call.pooled or counted_axes(candidates, None), *volumes)
    return make_plan(options, [*map(Input, volumes)]).levels[0]


@functools.lru_cache(MOST_PREPARED)
def candidates_of(call: Call, *forms: Form) -> Candidates:
    return find_candidates(call.options, *(volume_of(*form) for form in forms), has_window=call.has_window)


def settled(call: Call, forms: Sequence[Form], read_indices: Callable[[], np.ndarray]) -> Call:
    """An unpooling that knows its axes. The indices are read only if the shapes and keywords leave doubt."""
    candidates = candidates_of(call, *forms)
    return call.over(counted_axes(candidates, read_indices())) if candidates.doubtful else call
