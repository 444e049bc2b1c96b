"""Turns an image's levels into stages: one for each level, or one for as many as a block can make together."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from poolcli.errors import DataError, TooLittleMemory
from poolcli.kernels.devices import make_step
from poolcli.model.access import Access
from poolcli.model.cascade import Cascade
from poolcli.model.operation import Copy, Operation
from poolcli.model.volume import Volume
from poolcli.model.window import Covering, Reach
from poolcli.plan.blocks import Budget
from poolcli.plan.plan import Input, Output, Plan, Spool, Stage
from poolcli.plan.ports import CODED_BYTE_COST, Port
from poolcli.plan.routes import PLANNING_COST, SPOOL_COST, Leg, choose_route, verbatim

End = Input | Spool | Output

# A spool lies on one machine: a cluster's workers wait while it is copied, and a resumed run may not have it.
_PRIVATE_COST = 1000


def plan_stages(plan: Plan, budget: Budget, image: int = 0) -> list[Stage]:
    """`image` is the plan's number among those of one output."""
    return _StagePlanner(plan, budget, image).stages()


@dataclass(frozen=True)
class _StagePlanner:
    plan: Plan
    budget: Budget
    image: int

    def stages(self) -> list[Stage]:
        plan, method = self.plan, self.plan.options.method
        given: Sequence[End] = [plan.inputs[0].within(plan.levels[0].crop), *plan.inputs[1:]]
        first = int(plan.options.in_place)
        if len(plan.levels) > 1 and method and method.composes and not plan.options.filter:
            return self._cascades(given, 1) if first else self._exact_pyramid(given)
        stages: list[Stage] = []
        for level in range(first, len(plan.levels)):
            stages += self._level(level, stages[-1].sinks if stages else given)
        return stages

    def _exact_pyramid(self, given: Sequence[End]) -> list[Stage]:
        """Level 0 is read back only if its blocks would otherwise be too large, or be decoded over and over."""
        base, coarser = self.plan.levels[:2]
        choices = []
        if base.output.dtype == coarser.input.dtype and not self.budget.reads_back:
            with contextlib.suppress(TooLittleMemory):
                choices.append(self._cascades(given, 0))
        copying = self._level(0, given)
        if not choices or self._cost(choices[0]) > self._cost(copying) + self._coding_cost(0):
            choices.append(copying + self._cascades(copying[-1].sinks, 1))
        return min(choices, key=self._cost)

    def _cost(self, stages: Sequence[Stage]) -> float:
        spools = (sink for stage in stages for sink in stage.sinks if isinstance(sink, Spool) and sink.name)
        copying = _PRIVATE_COST if self.budget.on_cluster or self.plan.options.resume else 1
        work = sum(stage.schedule.cost * (copying if stage.level is None else 1) for stage in stages)
        return work + sum(spool.volume.nbytes for spool in spools) * SPOOL_COST

    def _coding_cost(self, first: int) -> float:
        """The least that it takes to read or write the levels from `first` on."""
        return (
            sum(level.output.nbytes for level in self.plan.levels[first:])
            * CODED_BYTE_COST
            / self.budget.threads
        )

    def _cascades(self, given: Sequence[End], first: int) -> list[Stage]:
        """The levels from `first` on. Each stage makes as many as pays, and leaves totals for the next."""
        poolings = tuple(
            each.operation for each in self.plan.levels[1:] if isinstance(each.operation, Operation)
        )
        copy = self.plan.levels[0].operation
        assert isinstance(copy, Copy)
        cascade = Cascade(poolings, first, 0, None if first else replace(copy, shape=poolings[0].input_shape))
        stages: list[Stage] = []
        while cascade.first < cascade.levels:
            best: list[Stage] = []
            lowest = math.inf
            for stop in range(
                cascade.first + 1 if cascade.reads_totals else cascade.first_totals, cascade.levels + 1
            ):
                try:
                    found = self._cascade(replace(cascade, stop=stop), given)
                except TooLittleMemory:
                    if not best:
                        raise
                    break
                cost = self._cost(found) + self._coding_cost(stop) + PLANNING_COST * (cascade.levels - stop)
                if cost >= lowest:
                    break
                best, lowest, reached = found, cost, stop
            main = next(stage for stage in best if stage.level is not None)
            stages += [self._with_scratch(stage) if stage is main else stage for stage in best]
            given = stages[best.index(main) - len(best)].sinks[reached - cascade.first :]
            cascade = Cascade(poolings, reached, 0, reads_totals=True)
        return stages

    def _cascade(self, cascade: Cascade, given: Sequence[End]) -> list[Stage]:
        step, order = make_step(cascade, self.plan.options.device), self.plan.levels[1].order
        sinks = [*map(self._sink, range(cascade.first, cascade.stop))]
        ports = [
            _port(sink, result.reaches, order) for sink, result in zip(sinks, step.results, strict=False)
        ]
        plain = range(len(order))
        for at, result in enumerate(step.results[len(sinks) :]):
            sinks.append(self._spool(f"totals{cascade.stop}-{at}", Volume.plain(step.shape, result.dtype)))
            ports.append(_port(sinks[-1], result.reaches, plain))
        source_ports = [
            _port(source, reaches or (), plain if cascade.reads_totals else order)
            for source, reaches in zip(given, step.reaches, strict=True)
        ]
        return self._routed(cascade, cascade.first, given, source_ports, sinks, ports)

    def _with_scratch(self, stage: Stage) -> Stage:
        """Totals go to arrays like the output's where it is shared, since workers and later runs reach those."""
        cascade = stage.operation
        assert isinstance(cascade, Cascade)
        if not (self.plan.outputs and (output := self.plan.outputs[-1]).is_shared):
            return stage
        sinks, ports = list(stage.sinks), list(stage.sink_ports)
        for at in range(cascade.stop - cascade.first, len(sinks)):
            spool = sinks[at]
            assert isinstance(spool, Spool)
            layout = output.format.store.plan_scratch(
                spool.volume, stage.schedule.grid.block, Path(spool.name).stem
            )
            sinks[at] = replace(output, layout=layout, is_scratch=True)
            ports[at] = replace(ports[at], access=layout.access)
        return replace(stage, sinks=tuple(sinks), sink_ports=tuple(ports)).within(self.budget)

    def _level(self, number: int, given: Sequence[End]) -> list[Stage]:
        plan, level = self.plan, self.plan.levels[number]
        assert isinstance(level.operation, Operation | Copy)
        step, order = make_step(level.operation, plan.options.device), level.order
        if math.prod(step.shape) >= 2**63:
            raise DataError(f"an output of the shape {level.output.shape} is too large for any file.")
        counts_output = isinstance(level.operation, Operation) and level.operation.method.votes
        counts_input = counts_output and not any(
            isinstance(each.operation, Operation) for each in plan.levels[:number]
        )
        sources, ports = [], []
        for source, reaches, axes in zip(given, step.reaches, (None, level.dzdy_axes), strict=False):
            if reaches:
                sources.append(source)
                ports.append(
                    _port(source, [*map(Covering.of, reaches)] if counts_input else reaches, order, axes)
                )
        sink = self._sink(number)
        sink_axes = level.input_axes(
            sink.layout.moved_from if isinstance(sink, Output) else range(len(order))
        )
        stages = self._routed(
            level.operation,
            number,
            sources,
            ports,
            [sink],
            [_port(sink, step.results[0].reaches, order, sink_axes)],
        )
        return [
            stage
            if stage.level is None
            else replace(stage, counts_input=counts_input, counts_output=counts_output)
            for stage in stages
        ]

    def _sink(self, level: int) -> Spool | Output:
        """A dry run may have no output."""
        return (
            self.plan.outputs[level]
            if self.plan.outputs
            else Spool(Path(), "", self.plan.levels[level].output)
        )

    def _spool(self, name: str, volume: Volume) -> Spool:
        return Spool(self._sink(0).path, f"{self.image or ''}{name}.raw", volume)

    def _routed(
        self,
        operation: Operation | Copy | Cascade,
        level: int,
        sources: Sequence[End],
        source_ports: Sequence[Port],
        sinks: Sequence[Spool | Output],
        sink_ports: Sequence[Port],
    ) -> list[Stage]:
        """The stage of an operation, and a copy for each end that has to be spooled."""
        device = self.plan.options.device
        step = make_step(operation, device)
        sink_ports = [
            replace(port, converts=sink.volume.dtype != result.dtype)
            for sink, port, result in zip(sinks, sink_ports, step.results, strict=True)
        ]
        route = choose_route(step, tuple(source_ports), tuple(sink_ports), self.budget)

        def copy(leg: Leg, source: End, target: Spool | Output) -> Stage:
            operation = verbatim(leg.schedule.grid.shape, source.volume.dtype)
            return Stage(
                operation, (source,), leg.sources, (target,), leg.sinks, leg.schedule, image=self.image
            )

        before, after, sources, sinks = [], [], list(sources), list(sinks)
        for at, leg in enumerate(route.unpacking):
            if leg:
                spool = self._spool(
                    f"input{level}-{at}", Volume.plain(leg.sinks[0].shape, sources[at].volume.dtype)
                )
                before.append(copy(leg, sources[at], spool))
                sources[at] = spool
        for at, leg in enumerate(route.packing):
            if leg:
                spool = self._spool(
                    f"output{level + at}", Volume.plain(leg.sources[0].shape, step.results[at].dtype)
                )
                after.append(copy(leg, spool, sinks[at]))
                sinks[at] = spool
        main = route.main
        stage = Stage(
            operation,
            tuple(sources),
            main.sources,
            tuple(sinks),
            main.sinks,
            main.schedule,
            device,
            level,
            self.image,
        )
        return [*before, stage, *after]


def _port(
    file: End, reaches: Sequence[Reach], order: Sequence[int], axes: Sequence[int | None] | None = None
) -> Port:
    if isinstance(file, Output):
        return Port.of(file.volume, file.layout.access, reaches, order, axes or file.layout.moved_from)
    return Port.of(file.volume, file.access if isinstance(file, Input) else Access(), reaches, order, axes)
