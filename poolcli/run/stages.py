"""A stage is one pass over a grid of blocks: read, compute, write. A run is a list of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from poolcli.kernels.devices import make_step
from poolcli.model.operation import Operation
from poolcli.model.step import Copy, Step
from poolcli.model.volume import Volume
from poolcli.plan.blocks import Budget, Schedule
from poolcli.plan.ports import Port
from poolcli.plan.route import Leg, plan_route
from poolcli.run.endpoints import Readable, Spool, Writable


@dataclass(frozen=True)
class Stage:
    sources: tuple[Readable, ...]
    source_ports: tuple[Port, ...]
    sink: Writable
    sink_port: Port
    schedule: Schedule
    operation: Operation | None = None
    """None: a copy."""
    device: str = "cpu"
    may_leave: bool = False
    """A cluster, if there is one, may run its blocks."""

    def step(self) -> Step:
        if self.operation is None:
            return Copy(self.schedule.grid.shape, self.sink.volume.dtype)
        return make_step(self.operation, self.device)


def plan_stages(
    step: Step,
    operation: Operation | None,
    device: str,
    sources: Sequence[tuple[Readable, Port, np.dtype]],
    sink: tuple[Writable, Port],
    budget: Budget,
    label: str = "",
) -> list[Stage]:
    """The stages that run `step`: itself, and a copy for each end that has to be spooled."""
    target, target_port = sink
    route = plan_route(step, tuple(port for _, port, _ in sources), target_port, budget)

    def copy(leg: Leg, source: Readable, destination: Writable) -> Stage:
        return Stage((source,), leg.sources, destination, leg.sink, leg.schedule)

    stages, inputs = [], []
    for number, ((source, _, dtype), leg) in enumerate(zip(sources, route.unpacking, strict=True)):
        if leg:
            spool = Spool(target.path, f"input{label}-{number}.raw", Volume.plain(leg.sink.shape, dtype))
            stages.append(copy(leg, source, spool))
        inputs.append(stages[-1].sink if leg else source)
    result = (
        Spool(target.path, f"output{label}.raw", Volume.plain(step.shape, step.dtype))
        if route.packing
        else target
    )
    main = route.main
    stages.append(
        Stage(tuple(inputs), main.sources, result, main.sink, main.schedule, operation, device, True)
    )
    if route.packing:
        stages.append(copy(route.packing, result, target))
    return stages
