"""Plans the levels of a pyramid, each what --factor gives on the one before."""

from __future__ import annotations

from dataclasses import replace

from poolcli.errors import DataError
from poolcli.model.arguments import PerAxis
from poolcli.model.operation import Copy, Encoding
from poolcli.model.volume import Volume
from poolcli.model.window import Sliding
from poolcli.options import Options
from poolcli.plan.axes import resolve_axes, values_by_axis
from poolcli.plan.levels import check_values, output_fill, plan_pooling, scaled_type, with_fill
from poolcli.plan.plan import Level

_LONGEST_TOP = 256
# Headers hold float32, in which twice 0.1 and 0.2 need not agree.
_TWICE = 2 * (1 - 1e-6)


def plan_base(volume: Volume, options: Options) -> Level:
    """Level 0: the input's values, in the type that the other levels will have."""
    method = options.method
    assert method
    check_values(volume, options)
    volume, pooled, warnings = resolve_axes(volume, options)
    natural = volume.dtype.newbyteorder("=")
    if volume.scaling or (natural.kind == "b" and method.divides):
        natural = scaled_type(volume)
    dtype = natural if options.dtype is None else options.dtype
    encoding = with_fill(Encoding(volume.dtype, volume.scaling), volume, dtype)
    output = replace(
        volume.without_labels() if method.mixes_values else volume,
        dtype=dtype,
        scaling=None,
        fill=output_fill(volume, encoding, dtype),
    )
    if method.votes and dtype.kind in "biu" and not volume.colour:
        output = replace(output, labels=True)
    windows = tuple(map(Sliding.identity, volume.shape))
    return Level(volume, output, pooled, windows, Copy(volume.storage_shape, encoding, dtype), warnings)


def plan_coarser(base: Volume, pooled: tuple[int, ...], options: Options) -> list[Level]:
    """Levels 1 and on. `base` is level 0 as stored."""
    given = values_by_axis(options.factor, base, pooled)
    candidates = [axis for axis, factor in given.items() if factor > 1] if given else pooled
    options = replace(options, axes=None, channel_axis=None, dims=None, spacing=None, unit=None, dtype=None)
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
        factors = {axis: given[axis] for axis in shrinkable} if given else _halvings(volume, shrinkable)
        factor = PerAxis("--factor", tuple(factors.values()), "".join(volume.axes[axis] for axis in factors))
        levels.append(plan_pooling(volume, replace(options, factor=factor)))
        volume = levels[-1].output
    return levels


def _halvings(volume: Volume, axes: list[int]) -> dict[int, int]:
    spacings = {axis: volume.geometry.placements[axis].spacing for axis in axes}
    shortest = min(filter(None, spacings.values()), default=1.0)
    return {axis: 2 for axis, spacing in spacings.items() if (spacing or shortest) < _TWICE * shortest}
