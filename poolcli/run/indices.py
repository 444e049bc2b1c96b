"""Winners' indices on arrays: finding them, the gradient from them, and unpooling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from poolcli.errors import ArgumentError
from poolcli.kernels.devices import make_step
from poolcli.model.arguments import parse_shape
from poolcli.model.volume import Shape
from poolcli.options import Options, parse_options
from poolcli.plan.indices import plan_indices, plan_saved_gradient, plan_unpooling
from poolcli.plan.plan import Level
from poolcli.run.arrays import host_array, run_step

Planner = Callable[..., Level]
"""From the options, and a Volume for each array."""

_UNPOOL_KEYWORDS = ("axes", "channel_axis", "dims", "preset", "threads")


def pool_with_indices(x: Any, method: str, given: dict[str, Any]) -> tuple[tuple[Any, Any], tuple[str, ...]]:
    """The output and the indices, both in the memory order of `x`; and any warnings."""
    (y, indices), warnings = _run(plan_indices, parse_options("pool", method, given, "arrays"), [x])
    return (y, indices), warnings


def backward_from_indices(dzdy: Any, indices: Any, shape: Shape, method: str, given: dict[str, Any]) -> Any:
    """What pool_backward gives for an X of this shape, in the memory order of `indices`.

    Those must come from `pool_with_indices` with the same options. Others may be passed over, but do no harm.
    """
    options = replace(parse_options("backward", method, given, "arrays"), shape=tuple(shape))
    return _run(plan_saved_gradient, options, [indices, dzdy])[0][0]


def unpool(y: Any, indices: Any, shape: Sequence[int], given: dict[str, Any]) -> Any:
    """The result has the memory order of `indices`."""
    for keyword in given.keys() - _UNPOOL_KEYWORDS:
        raise ArgumentError(f"This call has no keyword {keyword}. See its help() for those it has.")
    options = parse_options("pool", "max", given | {"kernel": 1, "device": "cpu"}, "arrays")
    return _run(plan_unpooling, replace(options, shape=parse_shape(shape, "shape")), [indices, y])[0][0]


def _run(planner: Planner, options: Options, given: Sequence[Any]) -> tuple[list[Any], tuple[str, ...]]:
    arrays, volumes = zip(*map(host_array, given), strict=True)
    level = planner(options, *volumes)
    first, *others = (array.transpose(level.order) for array in arrays)
    step = make_step(level.operation, options.device)
    outs = run_step(step, [first[level.crop or ...], *others], options.threads)
    return [out.transpose(np.argsort(level.order)) for out in outs], level.warnings
