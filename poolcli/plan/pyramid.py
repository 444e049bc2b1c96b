"""Plans the levels of a pyramid, each what --factor gives on the one before."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from poolcli.errors import DataError
from poolcli.model.arguments import PerAxis
from poolcli.model.volume import Volume
from poolcli.options import Options
from poolcli.plan.axes import values_by_axis
from poolcli.plan.levels import check_values, plan_copy, plan_pooling, scaled_type
from poolcli.plan.plan import Level

_LONGEST_TOP = 256
# Headers hold float32, in which twice 0.1 and 0.2 need not agree.
_TWICE = 2 * (1 - 1e-6)


def plan_base(volume: Volume, options: Options) -> Level:
    """Level 0: the input's values, in the type that the other levels will have."""
    method = options.method
    assert method
    check_values(volume, options)
    if options.dtype is None and volume.dtype.kind == "b" and method.divides:
        options = replace(options, dtype=scaled_type(volume))
    level = plan_copy(volume, options)
    output = level.output.without_labels() if method.mixes_values else level.output
    is_label_image = method.votes and output.dtype.kind in "biu" and not output.colour
    return replace(level, output=replace(output, labels=output.labels or is_label_image))


def plan_coarser(base: Volume, pooled: tuple[int, ...], options: Options) -> list[Level]:
    """Levels 1 and on. `base` is level 0 as stored."""
    given = values_by_axis(options.factor, base, pooled)
    candidates = [axis for axis, factor in given.items() if factor > 1] if given else pooled
    options = replace(
        options, axes=None, channel_axis=None, dims=None, spacing=None, unit=None, dtype=None, region=None
    )
    levels: list[Level] = []
    volume = base
    while (
        len(levels) + 1 < options.levels
        if options.levels
        else any(volume.shape[axis] > _LONGEST_TOP for axis in candidates)
    ):
        shrinkable = [axis for axis in candidates if volume.shape[axis] > 1]
        if not shrinkable:
            raise DataError(
                f"level {len(levels)} has the shape {volume.shape} and cannot shrink. "
                f"Give --levels {len(levels) + 1} or fewer."
            )
        factors = {axis: int(given[axis]) for axis in shrinkable} if given else _halvings(volume, shrinkable)
        factor: PerAxis[Any] = PerAxis(
            "--factor", tuple(factors.values()), "".join(volume.axes[axis] for axis in factors)
        )
        levels.append(plan_pooling(volume, replace(options, factor=factor)))
        volume = levels[-1].output
    return levels


def _halvings(volume: Volume, axes: list[int]) -> dict[int, int]:
    spacings = {axis: volume.geometry.placements[axis].spacing for axis in axes}
    shortest = min(filter(None, spacings.values()), default=1.0)
    return {axis: 2 for axis, spacing in spacings.items() if (spacing or shortest) < _TWICE * shortest}
