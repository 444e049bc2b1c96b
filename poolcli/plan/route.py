"""Decides whether a step can run straight from its files, or some must go through a raw temporary one.

A gzip stream whose planes exceed the memory, or chunks that cut across a file written in order, cannot be
served in bounded memory directly. Spooling that end to disk first always can.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from poolcli.errors import TooLittleMemory
from poolcli.model.step import Copy, Step
from poolcli.model.units import format_bytes
from poolcli.plan.blocks import BlockPlanner, Budget, Schedule
from poolcli.plan.ports import CODED_BYTE_COST, Port

# Per byte, on top of the copy itself: a spool may reach the disk, and it takes room there.
_SPOOL_COST = 2.0
# A route that could save less than this is not worth the time that planning it takes.
_PLANNING_COST = 10_000_000


class Leg(NamedTuple):
    sources: tuple[Port, ...]
    sink: Port
    schedule: Schedule


class Route(NamedTuple):
    unpacking: tuple[Leg | None, ...]
    """For each source, its copy into a spool, if it needs one."""
    main: Leg
    packing: Leg | None

    @property
    def cost(self) -> float:
        copies = [leg for leg in (*self.unpacking, self.packing) if leg]
        return self.main.schedule.cost + sum(
            leg.schedule.cost + leg.sink.nbytes * _SPOOL_COST for leg in copies
        )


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
        (Copy(raw.shape, np.dtype((np.void, raw.itemsize))), (port.whole(),), raw.whole()) if spool else None
        for port, raw, spool in zip(sources, inner, spooled, strict=False)
    ]
    packing = (Copy(step.shape, step.dtype), (inner[-1],), sink) if spooled[-1] else None
    return [*unpacking, (step, tuple(inner[:-1]), inner[-1]), packing]


@functools.lru_cache(maxsize=8)  # The files of a batch mostly have one shape.
def plan_route(step: Step, sources: tuple[Port, ...], sink: Port, budget: Budget) -> Route:
    ports = [*sources, sink]
    coded = sum(port.nbytes for port in ports if port.is_constrained) * CODED_BYTE_COST / budget.threads
    local = replace(budget, on_cluster=False)
    best: Route | None = None
    planners_by_route = []
    for spooled in itertools.product(*[(False, True)[: 1 + port.is_constrained] for port in ports]):
        spool_bytes = sum(port.nbytes for port, spool in zip(ports, spooled, strict=True) if spool)
        least_cost = coded + spool_bytes * _SPOOL_COST + _PLANNING_COST
        if best and (spool_bytes > budget.spool_room or least_cost >= best.cost):
            continue
        if best and budget.on_cluster and not sink.access.ordered:
            break  # A spool is copied by the client alone, so it is a last resort.
        ends = _legs(step, ports, spooled)
        planners = [end and BlockPlanner(*end, budget if end[0] is step else local) for end in ends]
        planners_by_route.append([planner for planner in planners if planner])
        schedules = [planner.best() if planner else None for planner in planners]
        legs = [
            Leg(*end[1:], schedule) if end and schedule else None
            for end, schedule in zip(ends, schedules, strict=True)
        ]
        *unpacking, main, packing = legs
        if main and all(leg or not end for leg, end in zip(legs, ends, strict=True)):
            route = Route(tuple(unpacking), main, packing)
            best = route if best is None or route.cost < best.cost else best
    if best is None:
        needed = min(max(planner.least_memory() for planner in planners) for planners in planners_by_route)
        raise TooLittleMemory(
            f"one step needs {format_bytes(needed)}, which is more than --memory allows. "
            f"Give --memory {-(-needed // 2**20)}M or more."
        )
    return best
