"""Makes the plan: the levels that the command asks for, their layouts in the output, and the stages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from poolcli.errors import DataError, writing
from poolcli.formats.base import Layout, Place, Target
from poolcli.model.arguments import PerAxis
from poolcli.model.volume import Regridded, Volume
from poolcli.options import Options
from poolcli.plan.axes import check_names, values_by_axis
from poolcli.plan.blocks import Budget
from poolcli.plan.gradient import plan_gradient
from poolcli.plan.levels import plan_copy, plan_pooling
from poolcli.plan.plan import Destination, Input, Level, Output, Plan
from poolcli.plan.pyramid import Shrinking, describe_levels, plan_base, plan_coarser, plan_following
from poolcli.plan.stages import plan_stages
from poolcli.plan.windows import Given

Planned = tuple[list[Level], list[Layout]]
"""Each level, and its layout if there is a destination."""


class Role(NamedTuple):
    """An image's part in an output of several."""

    number: int = 0
    place: Place = Place()
    windows: Given | None = None
    steps: Sequence[Shrinking] | None = None
    """A pooling's windows and a pyramid's steps, where another image has settled them."""


def make_plan(
    options: Options,
    inputs: Sequence[Input],
    destination: Destination | None = None,
    budget: Budget | None = None,
    role: Role = Role(),  # noqa: B008
) -> Plan:
    """Without a budget the inputs are in memory, and there are no stages."""
    if not (inputs[0].format and inputs[0].format.always_fortran):
        check_names(inputs[0].volume, options)
    levels, layouts = _Planner(options, inputs, destination, role).planned()
    inside = role.place.inside
    outputs = (
        [Output(destination.path, destination.format, each, inside) for each in layouts]
        if destination
        else []
    )
    plan = Plan(options, tuple(inputs), tuple(levels), destination, tuple(outputs), (), budget, role.place)
    if budget is None or role.place.is_kept:
        return plan
    return replace(plan, stages=tuple(plan_stages(plan, budget, role.number)))


@dataclass(frozen=True)
class _Planner:
    options: Options
    inputs: Sequence[Input]
    destination: Destination | None
    role: Role

    def planned(self) -> Planned:
        if (existing := self.role.place.existing) and existing.kept and self.destination:
            levels, target = describe_levels(existing.kept), self._target(existing.kept[0], self.destination)
            return levels, self.destination.format.pyramid.plan_levels(
                [each.output for each in levels], target, ""
            )
        planners = {"backward": self._gradient, "pyramid": self._pyramid}
        return planners.get(self.options.command, self._pooling)()

    def _pooling(self) -> Planned:
        given, destination = self.inputs[0], self.destination
        keeps = given.format is None or given.format.keeps_scaling
        level = self._level(
            keep_scaling=keeps and (destination is None or destination.format is given.format)
        )
        layouts = self._lay_out(level)
        if level.output.scaling and layouts and not layouts[0].volume.scaling:
            level = self._level(keep_scaling=False)
            layouts = self._lay_out(level)
        return [level], layouts

    def _level(self, *, keep_scaling: bool) -> Level:
        volume, options = self.inputs[0].volume, self.options
        if options.command == "convert":
            return plan_copy(volume, options, keep_scaling=keep_scaling)
        return plan_pooling(volume, options, keep_scaling=keep_scaling, follows=self.role.windows)

    def _gradient(self) -> Planned:
        x, dzdy = self.inputs
        level = plan_gradient(x.volume, dzdy.volume, self.options, same_format=x.format is dzdy.format)
        return [level], self._lay_out(level)

    def _pyramid(self) -> Planned:
        options, destination, given = self.options, self.destination, self.inputs[0].volume
        base = plan_base(given, options)
        if destination is None:
            return [base, *self._coarser(base.output, base.pooled, "")], []
        # Later levels are read back from the store, so they are planned in its order and type.
        (layout,) = self._lay_out(base)
        is_verbatim = layout.volume.dtype == given.dtype.newbyteorder("=") and not given.scaling
        if options.in_place and not is_verbatim:
            raise DataError(
                f"its new levels would hold {'scaled values' if given.scaling else layout.volume.dtype}, "
                "unlike its level 0. Write a new store without --in-place."
            )
        kept = [axis for axis in layout.volume.to_storage(layout.moved_from) if axis is not None]
        order = (*(axis for axis in range(base.output.ndim) if axis not in kept), *kept)
        stored = replace(base.output, order=order, dtype=layout.volume.dtype)
        levels = [base, *self._coarser(stored, base.pooled, destination.format.level_axes)]
        assert options.method
        return levels, destination.format.pyramid.plan_levels(
            [each.output for each in levels], self._target(base.output, destination), options.method.name
        )

    def _coarser(self, base: Volume, pooled: tuple[int, ...], level_axes: str) -> list[Level]:
        if self.role.steps is None:
            return plan_coarser(base, pooled, self.options, level_axes)
        return plan_following(base, self.role.steps, self.options)

    def _lay_out(self, level: Level) -> list[Layout]:
        if (destination := self.destination) is None:
            return []
        with writing(destination.path):
            return [
                destination.format.module.plan_output(level.output, self._target(level.output, destination))
            ]

    def _target(self, volume: Volume, destination: Destination) -> Target:
        given, options = self.inputs[0], self.options
        same_format = given.format is destination.format
        return Target(
            destination.path,
            destination.suffix,
            name=destination.location.pick
            or (given.name if given.format and given.format.names_output else None),
            same_format=same_format and not isinstance(volume.native, Regridded),
            compress=options.compress,
            inherited_compression=given.compression if same_format else None,
            chunks=chunk_lengths(options.chunks, volume),
            shards=chunk_lengths(options.shards, volume),
            ngff=options.ngff,
            place=self.role.place,
        )


def chunk_lengths(given: PerAxis[int] | None, volume: Volume) -> tuple[int | None, ...] | None:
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
