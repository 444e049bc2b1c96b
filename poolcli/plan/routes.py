"""Chooses a step's route: straight between its files, or with some of them through a spool.

A gzip stream whose planes exceed the memory, or chunks that cut across a file written in order, cannot be
served in bounded memory directly. Copying that end to a raw temporary file first always can.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from poolcli.errors import TooLittleMemory
from poolcli.kernels.devices import make_step
from poolcli.model.operation import Copy, Encoding
from poolcli.model.step import Step
from poolcli.model.units import format_bytes
from poolcli.model.volume import Shape
from poolcli.plan.blocks import BlockPlanner, Budget, Schedule
from poolcli.plan.ports import CODED_BYTE_COST, Port

# Per byte, on top of the copy itself: a spool may reach the disk, and it takes room there.
SPOOL_COST = 2.0
# A route that could save less than this is not worth the time that planning it takes.
PLANNING_COST = 10_000_000


class Leg(NamedTuple):
    sources: tuple[Port, ...]
    sinks: tuple[Port, ...]
    schedule: Schedule


class Route(NamedTuple):
    unpacking: tuple[Leg | None, ...]
    """For each source, its copy into a spool, if it needs one."""
    main: Leg
    packing: tuple[Leg | None, ...]
    """For each sink, its copy out of a spool."""

    @property
    def cost(self) -> float:
        copies = filter(None, (*self.unpacking, *self.packing))
        return self.main.schedule.cost + sum(
            leg.schedule.cost + leg.sinks[0].nbytes * SPOOL_COST for leg in copies
        )


def verbatim(shape: Shape, dtype: np.dtype) -> Copy:
    return Copy(shape, Encoding(dtype), dtype)


_Ends = tuple[Step, tuple[Port, ...], tuple[Port, ...]]


def _legs(
    step: Step, sources: Sequence[Port], sinks: Sequence[Port], spooled: Sequence[bool]
) -> list[_Ends | None]:
    """The ends of each source's copy, of the step itself, and of each sink's copy."""

    def copy(source: Port, sink: Port, raw: Port, dtype: np.dtype) -> _Ends | None:
        if source is sink:
            return None
        return make_step(verbatim(raw.shape, dtype), "cpu"), (source.whole(),), (sink.whole(),)

    types = [
        *(np.dtype((np.void, port.itemsize)) for port in sources),
        *(each.dtype for each in step.results),
    ]
    inner = [
        port.unpacked(dtype.itemsize) if spool else port
        for port, dtype, spool in zip([*sources, *sinks], types, spooled, strict=True)
    ]
    count = len(sources)
    return [
        *(copy(port, raw, raw, dtype) for port, raw, dtype in zip(sources, inner, types, strict=False)),
        (step, tuple(inner[:count]), tuple(inner[count:])),
        *(
            copy(raw, port, raw, dtype)
            for port, raw, dtype in zip(sinks, inner[count:], types[count:], strict=True)
        ),
    ]


def _choices(sources: Sequence[Port], sinks: Sequence[Port]) -> list[tuple[bool, ...]]:
    """Which ends to spool, the plain route first. Sinks are finished in order, so only the last ones may wait."""
    last_sinks = dict.fromkeys(
        tuple(port.is_constrained and at >= first for at, port in enumerate(sinks))
        for first in reversed(range(len(sinks) + 1))
    )
    any_sources = itertools.product(*[(False, True)[: 1 + port.is_constrained] for port in sources])
    return [(*first, *last) for first, last in itertools.product(any_sources, last_sinks)]


@functools.lru_cache(maxsize=64)  # The files of a batch and the images of a plate mostly have one shape.
def choose_route(step: Step, sources: tuple[Port, ...], sinks: tuple[Port, ...], budget: Budget) -> Route:
    ports = [*sources, *sinks]
    coded = sum(port.nbytes for port in ports if port.is_constrained) * CODED_BYTE_COST / budget.threads
    local = replace(budget, on_cluster=False)
    best: Route | None = None
    planners_by_route = []
    for spooled in _choices(sources, sinks):
        spool_bytes = sum(port.nbytes for port, spool in zip(ports, spooled, strict=True) if spool)
        least_cost = coded + spool_bytes * SPOOL_COST + PLANNING_COST
        if best and (spool_bytes > budget.spool_room or least_cost >= best.cost):
            continue
        if best and budget.on_cluster and not any(sink.access.ordered for sink in sinks):
            break  # A spool is copied by the client alone, so it is a last resort.
        ends = _legs(step, sources, sinks, spooled)
        planners = [
            end and BlockPlanner(*end, budget if at == len(sources) else local) for at, end in enumerate(ends)
        ]
        planners_by_route.append([planner for planner in planners if planner])
        schedules = [planner.best() if planner else None for planner in planners]
        legs = [
            Leg(*end[1:], schedule) if end and schedule else None
            for end, schedule in zip(ends, schedules, strict=True)
        ]
        main = legs[len(sources)]
        if main and all(leg or not end for leg, end in zip(legs, ends, strict=True)):
            route = Route(tuple(legs[: len(sources)]), main, tuple(legs[len(sources) + 1 :]))
            best = route if best is None or route.cost < best.cost else best
    if best is None:
        needed = min(max(planner.least_memory() for planner in planners) for planners in planners_by_route)
        raise TooLittleMemory(
            f"one step needs {format_bytes(needed)}, which is more than --memory allows. "
            f"Give --memory {-(-needed // 2**20)}M or more."
        )
    return best
