"""The levels of a pyramid, each what --factor gives on the one before."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from poolcli.errors import DataError
from poolcli.model.methods import METHODS
from poolcli.model.volume import Volume
from poolcli.plan.axes import resolve_axes, values_by_axis
from poolcli.plan.plan import Plan, plan_pooling
from poolcli.plan.request import Request
from poolcli.plan.values import PerAxis

PYRAMID_METHODS = ("avg", "max", "min", "median", "mode")
_LONGEST_TOP = 256
# Headers hold float32, in which twice 0.1 and 0.2 need not agree.
_TWICE = 2 * (1 - 1e-6)


def plan_base(volume: Volume, request: Request) -> Plan:
    """Level 0: the input's values, in the type that the other levels will have."""
    dtype = request.dtype
    if dtype is None and volume.dtype.kind == "b" and request.method.divides:
        dtype = np.dtype("float32")
    method = METHODS["sum" if volume.dtype.kind == "c" else "max"]
    sizes = replace(request.sizes, values=(1,) * len(request.sizes.values))
    base = plan_pooling(
        volume, replace(request, method=method, sizes=sizes, dtype=dtype, ignore=None, omit_nan=False)
    )
    return replace(base, output=replace(base.output, labels=volume.labels, same_quantity=True))


def plan_levels(base: Volume, request: Request, levels: int | None, *, automatic: bool) -> list[Plan]:
    """Levels 1 and on. `base` is level 0 as stored; with `automatic`, each step chooses its own factors."""
    request = replace(request, axes=None, channel_axis=None, spacing=None, unit=None, dtype=None)
    given = {} if automatic else values_by_axis(request.sizes, base, resolve_axes(base, request).pooled)
    candidates = base.spatial_axes if automatic else [axis for axis, factor in given.items() if factor > 1]
    plans: list[Plan] = []
    volume = base
    while (
        len(plans) + 1 < levels if levels else any(volume.shape[axis] > _LONGEST_TOP for axis in candidates)
    ):
        shrinkable = [axis for axis in candidates if volume.shape[axis] > 1]
        if not shrinkable:
            raise DataError(
                f"level {len(plans)} has the shape {volume.shape} and cannot shrink. "
                f"Give --levels {len(plans) + 1} or fewer."
            )
        factors = _halvings(volume, shrinkable) if automatic else {axis: given[axis] for axis in shrinkable}
        sizes = PerAxis("--factor", tuple(factors.values()), "".join(volume.axes[axis] for axis in factors))
        plans.append(plan_pooling(volume, replace(request, sizes=sizes, dims=None)))
        volume = plans[-1].output
    return plans


def _halvings(volume: Volume, axes: list[int]) -> dict[int, int]:
    spacings = {axis: volume.geometry.placements[axis].spacing for axis in axes}
    shortest = min(filter(None, spacings.values()), default=1.0)
    return {axis: 2 for axis, spacing in spacings.items() if (spacing or shortest) < _TWICE * shortest}
