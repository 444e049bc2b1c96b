"""Chooses the block shape: the cheapest one that the files allow and that fits the memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from poolcli.model.grid import Grid
from poolcli.model.step import Step
from poolcli.model.volume import Shape
from poolcli.plan.ports import BYTE_COST, Port

_BLOCK_COST = 600_000
_CLUSTER_BLOCK_COST = 10_000_000
_CACHED_BYTES = 2**20
_FRESH_BYTE_COST = 0.3
_SMALL_BYTES = 2**20
_ROUND_TRIP_COST = 50_000_000
_WAITING_BLOCKS = 16


@dataclass(frozen=True)
class Budget:
    memory: int
    threads: int
    allowance: int = 16 * 2**20
    """Scratch and codec memory that counts towards the process' fixed 250 MiB rather than `memory`."""
    on_cluster: bool = False
    spool_room: int = 2**63
    """Disk that temporary files may take. A route that needs more is chosen only if there is no other."""
    reads_back: bool = False
    """A pyramid's level 0 has a stage of its own, as it has in the saved work of a version 1 journal."""


class Schedule(NamedTuple):
    grid: Grid
    in_flight: int
    """Blocks that are worked on at once: one a thread and more that wait for a server, as memory allows."""
    memory: int
    cost: float


class BlockPlanner:
    def __init__(self, step: Step, sources: Sequence[Port], sinks: Sequence[Port], budget: Budget) -> None:
        self._step = step
        self._sources = sources
        self._sinks = sinks
        self._results = step.results
        self._ports = [*sources, *sinks]
        self._budget = budget
        self._ordered = [port for port in self._ports if port.access.ordered]
        self._round_trips = sum(port.access.is_remote for port in self._ports)
        ndim = len(step.shape)
        self._unit = tuple(
            length
            if axis >= ndim - step.whole_axes
            else min(math.lcm(*(sink.unit(axis) for sink in sinks)), length)
            for axis, length in enumerate(step.shape)
        )

    def best(self) -> Schedule | None:
        if self._budget.on_cluster and any(port.access.ordered for port in self._sources):
            return None
        is_small = sum(port.nbytes for port in self._ports) <= _SMALL_BYTES
        if is_small and (whole := self.schedule(self._step.shape)):
            return whole
        found = map(self.schedule, self._slabs()) if self._ordered else self._grown()
        return min(filter(None, found), key=lambda schedule: schedule.cost, default=None)

    def least_memory(self) -> int:
        blocks = (
            [block for block in self._slabs() if self._traversal(block)] if self._ordered else [self._unit]
        )
        return min(self.memory(block, 1) for block in blocks)

    def memory(self, block: Shape, in_flight: int) -> int:
        return self._memory(*self._block_bytes(block), in_flight)

    def _memory(self, buffers: int, overhead: int, in_flight: int) -> int:
        held = sum(port.access.held_bytes for port in self._ports)
        return buffers * in_flight + max(0, overhead * in_flight + held - self._budget.allowance)

    def _block_bytes(self, block: Shape) -> tuple[int, int]:
        """One block's buffers, and its scratch."""
        buffers = sum(port.block_bytes(block) for port in self._sources)
        for result, sink in zip(self._results, self._sinks, strict=True):
            voxels = math.prod(sink.extents(block))
            is_moved = sink.transposes or sink.converts or (result.is_input and self._sources[0].transposes)
            buffers += voxels * (result.dtype.itemsize * (not result.is_input) + sink.itemsize * is_moved)
        buffers += sum(math.ceil(port.block_bytes(block) * port.access.block_copies) for port in self._ports)
        return buffers, self._step.scratch_bytes(block) + sum(port.access.call_bytes for port in self._ports)

    def _traversal(self, block: Shape) -> tuple[int, ...] | None:
        """An order of the axes that serves every ordered file, if there is one."""
        if not all(port.streams(block) for port in self._ordered):
            return None
        split = [axis for axis, length in enumerate(self._step.shape) if block[axis] < length]
        orders = {tuple(axis for axis in port.long_axes if axis in split) for port in self._ordered} or {
            tuple(split)
        }
        return (
            (*orders.pop(), *(axis for axis in range(len(block)) if axis not in split))
            if len(orders) == 1
            else None
        )

    def allows(self, block: Shape) -> bool:
        """Whether the files can be served in such blocks, memory aside."""
        lengths = zip(block, self._unit, self._step.shape, strict=False)
        fits = all(
            0 < size <= length and (size == length or not size % unit) for size, unit, length in lengths
        )
        return len(block) == len(self._unit) and fits and self._traversal(block) is not None

    def schedule(self, block: Shape) -> Schedule | None:
        order = self._traversal(block)
        if order is None:
            return None
        grid, budget = Grid(self._step.shape, block, order), self._budget
        blocks, (buffers, overhead) = grid.count, self._block_bytes(block)
        waiting = _WAITING_BLOCKS if self._round_trips and not budget.on_cluster else 0
        in_flight = min(budget.threads + waiting, blocks, budget.memory // max(buffers, 1))
        while in_flight and self._memory(buffers, overhead, in_flight) > budget.memory:
            in_flight -= 1
        if not in_flight:
            return None
        read = sum(port.block_bytes(block) for port in self._sources)
        uncached = 1 + math.log2(max(read / _CACHED_BYTES, 1)) / 8
        work = sum(port.cost(block, blocks) for port in self._ports) + blocks * read * BYTE_COST * uncached
        # The interpreter's share of a block does not run in parallel, and the last block runs alone.
        busy = min(in_flight, budget.threads)
        serial = blocks * (_CLUSTER_BLOCK_COST if budget.on_cluster else _BLOCK_COST) / min(busy, 2)
        cost = serial + work / busy + work / blocks + buffers * _FRESH_BYTE_COST * in_flight / busy
        cost += blocks * self._round_trips * _ROUND_TRIP_COST / in_flight
        return Schedule(grid, in_flight, self._memory(buffers, overhead, in_flight), cost)

    def _aligned(self, axis: int) -> int:
        """The least block length whose edges fall on those of the sources' chunks too."""
        size = self._unit[axis]
        for port in self._sources:
            size = math.lcm(size, port.unit(axis))
        return min(size, self._step.shape[axis])

    def _ladder(self, axis: int) -> list[int]:
        length = self._step.shape[axis]
        starts = {self._unit[axis], self._aligned(axis)}
        return sorted(
            {
                min(start << doubling, length)
                for start in starts
                for doubling in range(length.bit_length() + 1)
            }
        )

    def _slabs(self) -> Iterator[Shape]:
        """Blocks that are thin along an ordered file's slow axes and whole along its fast ones."""
        axes = self._ordered[0].long_axes
        yield self._step.shape
        for place, split in enumerate(axes):
            for size in self._ladder(split):
                sizes = {**{axis: self._unit[axis] for axis in axes[:place]}, split: size}
                yield tuple(sizes.get(axis, length) for axis, length in enumerate(self._step.shape))

    def _grown(self) -> Iterator[Schedule]:
        """From the smallest blocks, grow whichever axis helps most, until growing has stopped helping."""
        ladders = [self._ladder(axis) for axis in range(len(self._unit))]
        for start in {self._unit, tuple(map(self._aligned, range(len(ladders))))}:
            current, lowest = self.schedule(start), math.inf
            while current and current.cost < 1.2 * lowest:
                yield current
                lowest, block = min(lowest, current.cost), current.grid.block
                larger = [
                    (*block[:axis], size, *block[axis + 1 :])
                    for axis, ladder in enumerate(ladders)
                    for size in ladder
                    if block[axis] < size <= 2 * block[axis]
                ]
                current = min(
                    filter(None, map(self.schedule, larger)), key=lambda each: each.cost, default=None
                )
