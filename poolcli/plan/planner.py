"""Makes the plan: the levels that the command asks for, their layouts in the output, and the stages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from poolcli.errors import writing
from poolcli.formats.base import Layout, Target
from poolcli.model.arguments import PerAxis
from poolcli.model.volume import Regridded, Volume
from poolcli.options import Options
from poolcli.plan.axes import check_names, values_by_axis
from poolcli.plan.blocks import Budget
from poolcli.plan.gradient import plan_gradient
from poolcli.plan.levels import plan_copy, plan_pooling
from poolcli.plan.plan import Destination, Input, Level, Output, Plan
from poolcli.plan.pyramid import plan_base, plan_coarser
from poolcli.plan.stages import plan_stages

Planned = tuple[list[Level], list[Layout]]
"""Each level, and its layout if there is a destination."""


def make_plan(
    options: Options,
    inputs: Sequence[Input],
    destination: Destination | None = None,
    budget: Budget | None = None,
) -> Plan:
    """Without a budget the inputs are in memory, and there are no stages."""
    if not (inputs[0].format and inputs[0].format.always_fortran):
        check_names(inputs[0].volume, options)
    levels, layouts = _PLANNERS[options.command](options, inputs, destination)
    outputs = [Output(destination.path, destination.format, each) for each in layouts] if destination else []
    plan = Plan(options, tuple(inputs), tuple(levels), destination, tuple(outputs))
    return replace(plan, stages=tuple(plan_stages(plan, budget)), budget=budget) if budget else plan


def _pooling(options: Options, inputs: Sequence[Input], destination: Destination | None) -> Planned:
    given = inputs[0]
    keeps = given.format is None or given.format.keeps_scaling
    keeps = keeps and (destination is None or destination.format is given.format)
    plan_level = plan_copy if options.command == "convert" else plan_pooling
    level = plan_level(given.volume, options, keep_scaling=keeps)
    layouts = _lay_out(level, options, given, destination)
    if level.output.scaling and layouts and not layouts[0].volume.scaling:
        level = plan_level(given.volume, options)
        layouts = _lay_out(level, options, given, destination)
    return [level], layouts


def _gradient(options: Options, inputs: Sequence[Input], destination: Destination | None) -> Planned:
    x, dzdy = inputs
    level = plan_gradient(x.volume, dzdy.volume, options, same_format=x.format is dzdy.format)
    return [level], _lay_out(level, options, x, destination)


def _pyramid(options: Options, inputs: Sequence[Input], destination: Destination | None) -> Planned:
    base = plan_base(inputs[0].volume, options)
    if destination is None:
        return [base, *plan_coarser(base.output, base.pooled, options)], []
    # Later levels are read back from the store, so they are planned in its order and type.
    (layout,) = _lay_out(base, options, inputs[0], destination)
    kept = [axis for axis in layout.volume.to_storage(layout.moved_from) if axis is not None]
    order = (*(axis for axis in range(base.output.ndim) if axis not in kept), *kept)
    stored = replace(base.output, order=order, dtype=layout.volume.dtype)
    levels = [base, *plan_coarser(stored, base.pooled, options, destination.format.level_axes)]
    assert options.method
    target = _target(base.output, options, inputs[0], destination)
    return levels, destination.format.pyramid.plan_levels(
        [each.output for each in levels], target, options.method.name
    )


_PLANNERS: dict[str, Callable[[Options, Sequence[Input], Destination | None], Planned]] = {
    **dict.fromkeys(("pool", "resample", "fractions", "convert"), _pooling),
    "backward": _gradient,
    "pyramid": _pyramid,
}


def _lay_out(level: Level, options: Options, given: Input, destination: Destination | None) -> list[Layout]:
    if destination is None:
        return []
    with writing(destination.path):
        return [
            destination.format.module.plan_output(
                level.output, _target(level.output, options, given, destination)
            )
        ]


def _target(volume: Volume, options: Options, given: Input, destination: Destination) -> Target:
    same_format = given.format is destination.format
    return Target(
        destination.path,
        destination.suffix,
        name=destination.location.pick
        or (given.name if given.format and given.format.names_output else None),
        same_format=same_format and not isinstance(volume.native, Regridded),
        compress=options.compress,
        inherited_compression=given.compression if same_format else None,
        chunks=_chunk_lengths(options.chunks, volume),
        shards=_chunk_lengths(options.shards, volume),
        ngff=options.ngff,
    )


def _chunk_lengths(given: PerAxis[int] | None, volume: Volume) -> tuple[int | None, ...] | None:
    """From one value, one for each spatial axis, one for every axis, or named ones."""
    if given is None:
        return None
    everywhere = bool(given.letters) or (len(given.values) == volume.ndim > 1)
    planar = tuple(sorted(axis for axis in volume.xyz[:2] if axis is not None))
    axes = (
        tuple(range(volume.ndim)) if everywhere else planar if len(given.values) == 2 else volume.spatial_axes
    )
    lengths = values_by_axis(given, volume, axes)
    return tuple(lengths.get(axis) for axis in range(volume.ndim))
