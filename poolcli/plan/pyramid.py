"""Plans the levels of a pyramid, each what --factor gives on the one before."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from poolcli.errors import DataError
from poolcli.formats.registry import PYRAMID_SUFFIX
from poolcli.model.arguments import PerAxis
from poolcli.model.volume import Volume
from poolcli.model.window import Sliding
from poolcli.options import Options
from poolcli.plan.axes import values_by_axis
from poolcli.plan.levels import check_values, plan_copy, plan_pooling, scaled_type
from poolcli.plan.plan import Level

_LONGEST_TOP = 256
# Headers hold float32, in which twice 0.1 and 0.2 need not agree.
_TWICE = 2 * (1 - 1e-6)


class Shrinking(NamedTuple):
    """From one level to the next."""

    factors: dict[str, int]
    ceil: bool


def shrinkings(levels: Sequence[Volume]) -> list[Shrinking] | None:
    """What leads to each coarser level. None if one is no whole fraction of the level before."""
    steps = []
    for finer, coarser in itertools.pairwise(levels):
        if coarser.axes != finer.axes:
            return None
        axes = [axis for axis in range(finer.ndim) if finer.shape[axis] != coarser.shape[axis]]
        stated = [
            coarser.geometry.placements[axis].step / finer.geometry.placements[axis].step for axis in axes
        ]
        counted = [finer.shape[axis] / coarser.shape[axis] for axis in axes]
        for ratios, ceil in itertools.product((stated, counted), (True, False)):
            factors = {axis: max(round(ratio), 1) for axis, ratio in zip(axes, ratios, strict=True)}
            if all(
                (finer.shape[axis] + (factor - 1) * ceil) // factor == coarser.shape[axis]
                for axis, factor in factors.items()
            ):
                steps.append(Shrinking({finer.axes[axis]: factor for axis, factor in factors.items()}, ceil))
                break
        else:
            return None
    return steps


def describe_levels(volumes: Sequence[Volume]) -> list[Level]:
    """Levels that exist, for the report. Each has the factors that its voxel sizes suggest."""
    levels = []
    for finer, volume in zip((volumes[0], *volumes), volumes, strict=False):
        if volume.axes != finer.axes:
            break
        pairs = zip(volume.geometry.placements, finer.geometry.placements, strict=True)
        factors = [max(round(own.step / other.step), 1) for own, other in pairs]
        windows = tuple(map(Sliding, finer.shape, volume.shape, factors, factors))
        levels.append(replace(plan_copy(volume, Options("convert", None)), windows=windows))
    return levels


def plan_following(base: Volume, steps: Sequence[Shrinking], options: Options) -> list[Level]:
    """Levels 1 and on, by another pyramid's steps."""
    levels: list[Level] = []
    volume = base
    for factors, ceil in steps:
        lengths = dict(zip(volume.axes, volume.shape, strict=True))
        # A whole window must fit, unless the last may be partial.
        own = {
            letter: each
            for letter, each in factors.items()
            if lengths.get(letter, 0) >= (2 if ceil else each)
        }
        own = own or {volume.axes[volume.spatial_axes[0]]: 1}
        factor: PerAxis[Any] = PerAxis("--factor", tuple(own.values()), "".join(own))
        levels.append(plan_pooling(volume, replace(_for_stored(options), factor=factor, ceil=ceil)))
        volume = levels[-1].output
    return levels


def _for_stored(options: Options) -> Options:
    """Less what level 0 has had applied."""
    return replace(
        options, axes=None, channel_axis=None, dims=None, spacing=None, unit=None, dtype=None, region=None
    )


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


def plan_coarser(
    base: Volume, pooled: tuple[int, ...], options: Options, level_axes: str = ""
) -> list[Level]:
    """Levels 1 and on. `base` is level 0 as stored, and `level_axes` are those of the output's format."""
    given = values_by_axis(options.factor, base, pooled)
    if level_axes:
        given = _one_factor(base, given, options.factor, level_axes)
    candidates = [axis for axis, factor in given.items() if factor > 1] if given else pooled
    options = _for_stored(options)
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


def _one_factor(
    base: Volume, given: Mapping[int, Any], factor: PerAxis[Any] | None, letters: str
) -> dict[int, Any]:
    """The factors for a format whose levels shrink just these axes, and all alike."""
    axes = [axis for axis, letter in enumerate(base.axes) if letter in letters]
    if factor is None or factor.is_single:
        return dict.fromkeys(axes, factor.values[0] if factor else 2)
    factors = {axis: given.get(axis, 1) for axis in axes}
    if len(set(factors.values())) > 1 or any(given[axis] > 1 for axis in given.keys() - factors.keys()):
        raise DataError(
            f"the levels of this output shrink only {' and '.join(sorted(letters))}, and by the same factor. "
            f"Give one number, as in --factor 2, or end the output's name in {PYRAMID_SUFFIX}."
        )
    return factors


def _halvings(volume: Volume, axes: list[int]) -> dict[int, int]:
    spacings = {axis: volume.geometry.placements[axis].spacing for axis in axes}
    shortest = min(filter(None, spacings.values()), default=1.0)
    return {axis: 2 for axis, spacing in spacings.items() if (spacing or shortest) < _TWICE * shortest}
