"""Turns levels into stages: a step runs straight between its files, or some go through a spool.

A gzip stream whose planes exceed the memory, or chunks that cut across a file written in order, cannot be
served in bounded memory directly. Copying that end to a raw temporary file first always can.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from poolcli.errors import DataError, TooLittleMemory
from poolcli.kernels.devices import make_step
from poolcli.model.access import Access
from poolcli.model.operation import Copy, Encoding, Operation
from poolcli.model.step import Step
from poolcli.model.units import format_bytes
from poolcli.model.volume import Shape, Volume
from poolcli.model.window import Covering, Reach, Sliding
from poolcli.plan.blocks import BlockPlanner, Budget, Schedule
from poolcli.plan.plan import Input, Output, Plan, Spool, Stage
from poolcli.plan.ports import CODED_BYTE_COST, Port

# Per byte, on top of the copy itself: a spool may reach the disk, and it takes room there.
_SPOOL_COST = 2.0
# A route that could save less than this is not worth the time that planning it takes.
_PLANNING_COST = 10_000_000


class _Leg(NamedTuple):
    sources: tuple[Port, ...]
    sink: Port
    schedule: Schedule


class _Route(NamedTuple):
    unpacking: tuple[_Leg | None, ...]
    """For each source, its copy into a spool, if it needs one."""
    main: _Leg
    packing: _Leg | None

    @property
    def cost(self) -> float:
        copies = [leg for leg in (*self.unpacking, self.packing) if leg]
        return self.main.schedule.cost + sum(
            leg.schedule.cost + leg.sink.nbytes * _SPOOL_COST for leg in copies
        )


def plan_stages(plan: Plan, budget: Budget) -> tuple[Stage, ...]:
    stages: list[Stage] = []
    inputs = [plan.inputs[0].within(plan.levels[0].crop), *plan.inputs[1:]]
    for level in range(len(plan.levels)):
        stages += _level_stages(plan, level, stages[-1].sinks if level else inputs, budget)
    return tuple(stages)


def _level_stages(
    plan: Plan, number: int, given: Sequence[Input | Spool | Output], budget: Budget
) -> Iterator[Stage]:
    """The stage that computes a level, and a copy for each end that has to be spooled."""
    level, method = plan.levels[number], plan.options.method
    step, order = make_step(level.operation, plan.options.device), level.order
    if math.prod(step.shape) >= 2**63:
        raise DataError(f"an output of the shape {level.output.shape} is too large for any file.")
    counts_output = bool(method and method.votes) and isinstance(level.operation, Operation)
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
    sink = plan.outputs[number] if plan.outputs else Spool(Path(), "", level.output)
    sink_axes = level.input_axes(sink.layout.moved_from if isinstance(sink, Output) else range(len(order)))
    sink_port = _port(sink, [*map(Sliding.identity, step.shape)], order, sink_axes)
    route = _route(step, tuple(ports), replace(sink_port, converts=sink.volume.dtype != step.dtype), budget)

    def copy(leg: _Leg, source: Input | Spool | Output, target: Spool | Output) -> Stage:
        operation = _verbatim(leg.schedule.grid.shape, source.volume.dtype)
        return Stage(operation, (source,), leg.sources, (target,), (leg.sink,), leg.schedule)

    for at, leg in enumerate(route.unpacking):
        if leg:
            spool = Spool(
                sink.path, f"input{number}-{at}.raw", Volume.plain(leg.sink.shape, sources[at].volume.dtype)
            )
            yield copy(leg, sources[at], spool)
            sources[at] = spool
    result = (
        Spool(sink.path, f"output{number}.raw", Volume.plain(step.shape, step.dtype))
        if route.packing
        else sink
    )
    yield Stage(
        level.operation,
        tuple(sources),
        route.main.sources,
        (result,),
        (route.main.sink,),
        route.main.schedule,
        plan.options.device,
        number,
        counts_input,
        counts_output,
    )
    if route.packing:
        yield copy(route.packing, result, sink)


def _port(
    file: Input | Spool | Output,
    reaches: Sequence[Reach],
    order: Sequence[int],
    axes: Sequence[int | None] | None,
) -> Port:
    if isinstance(file, Output):
        return Port.of(file.volume, file.layout.access, reaches, order, axes or file.layout.moved_from)
    return Port.of(file.volume, file.access if isinstance(file, Input) else Access(), reaches, order, axes)


def _verbatim(shape: Shape, dtype: np.dtype) -> Copy:
    return Copy(shape, Encoding(dtype), dtype)


def _legs(
    step: Step, ports: Sequence[Port], spooled: Sequence[bool]
) -> list[tuple[Step, tuple[Port, ...], Port] | None]:
    """The ends of each source's copy, of the step itself, and of the sink's copy."""
    *sources, sink = ports
    sizes = [*(port.itemsize for port in sources), step.dtype.itemsize]
    inner = [
        port.unpacked(size) if spool else port
        for port, size, spool in zip(ports, sizes, spooled, strict=True)
    ]
    unpacking = [
        (
            make_step(_verbatim(raw.shape, np.dtype((np.void, raw.itemsize))), "cpu"),
            (port.whole(),),
            raw.whole(),
        )
        if spool
        else None
        for port, raw, spool in zip(sources, inner, spooled, strict=False)
    ]
    packing = (
        (make_step(_verbatim(step.shape, step.dtype), "cpu"), (inner[-1],), sink) if spooled[-1] else None
    )
    return [*unpacking, (step, tuple(inner[:-1]), inner[-1]), packing]


@functools.lru_cache(maxsize=8)  # The files of a batch mostly have one shape.
def _route(step: Step, sources: tuple[Port, ...], sink: Port, budget: Budget) -> _Route:
    ports = [*sources, sink]
    coded = sum(port.nbytes for port in ports if port.is_constrained) * CODED_BYTE_COST / budget.threads
    local = replace(budget, on_cluster=False)
    best: _Route | None = None
    planners_by_route = []
    for spooled in itertools.product(*[(False, True)[: 1 + port.is_constrained] for port in ports]):
        spool_bytes = sum(port.nbytes for port, spool in zip(ports, spooled, strict=True) if spool)
        least_cost = coded + spool_bytes * _SPOOL_COST + _PLANNING_COST
        if best and (spool_bytes > budget.spool_room or least_cost >= best.cost):
            continue
        if best and budget.on_cluster and not sink.access.ordered:
            break  # A spool is copied by the client alone, so it is a last resort.
        ends = _legs(step, ports, spooled)
        planners = [
            end and BlockPlanner(*end[:2], end[2:], budget if end[0] is step else local) for end in ends
        ]
        planners_by_route.append([planner for planner in planners if planner])
        schedules = [planner.best() if planner else None for planner in planners]
        legs = [
            _Leg(*end[1:], schedule) if end and schedule else None
            for end, schedule in zip(ends, schedules, strict=True)
        ]
        *unpacking, main, packing = legs
        if main and all(leg or not end for leg, end in zip(legs, ends, strict=True)):
            route = _Route(tuple(unpacking), main, packing)
            best = route if best is None or route.cost < best.cost else best
    if best is None:
        needed = min(max(planner.least_memory() for planner in planners) for planners in planners_by_route)
        raise TooLittleMemory(
            f"one step needs {format_bytes(needed)}, which is more than --memory allows. "
            f"Give --memory {-(-needed // 2**20)}M or more."
        )
    return best
