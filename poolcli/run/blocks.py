"""Makes one block of a stage: reads its inputs, runs the step, and lays the result out for the sink."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from poolcli.errors import reading
from poolcli.formats.base import Source
from poolcli.kernels.scratch import aligned_bytes
from poolcli.model.grid import relative
from poolcli.model.operation import Operation
from poolcli.model.volume import Region, Shape, region_shape
from poolcli.model.window import input_region
from poolcli.plan.plan import Stage
from poolcli.plan.ports import Port
from poolcli.run.labels import values_in

_TRANSPOSED_RUN = 32


class Buffers:
    """One thread's block buffers, reused from block to block."""

    def __init__(self) -> None:
        self._held: dict[object, np.ndarray] = {}

    def take(self, name: object, shape: Shape, dtype: np.dtype, most_bytes: int) -> np.ndarray:
        if name not in self._held:
            self._held[name] = aligned_bytes(most_bytes)
        return np.ndarray(shape, dtype, self._held[name])


class Cores:
    """Lets only so many threads work at once. More may wait for a server."""

    def __init__(self, count: int) -> None:
        self.working = threading.Semaphore(count)

    def using(self, port: Port) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if port.access.is_remote else self.working


class Made(NamedTuple):
    blocks: Sequence[np.ndarray | None]
    """One for each sink; None if it has been written already."""
    values: dict[str, np.ndarray | None]
    """Under "in" and "out", if the stage counts them: its distinct values, or None for too many."""


Claim = tuple[int, Callable[[], Made]]
"""A block's number, and a function that makes it."""


class Supplier(Protocol):
    def claim(self, buffers: Buffers) -> Claim | None:
        """The next block. It is called by one thread at a time."""

    def stop(self) -> None:
        """Make calls that are waiting for a block give up."""


class ForwardReader:
    """Reads overlapping blocks from a source that cannot go back, by copying the overlap from the last one.

    Only a read changes a block, and reads come one at a time, so the last block is still as it was read.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._last: tuple[Region, np.ndarray] | None = None

    def read(self, region: Region, out: np.ndarray) -> None:
        fresh, rest = region, out
        if self._last and all(
            new.start < old.stop and old.start < new.stop
            for new, old in zip(region, self._last[0], strict=True)
        ):
            before, block = self._last
            axis = next((axis for axis, part in enumerate(region) if part != before[axis]), 0)
            pitch = math.prod(out.shape[axis + 1 :])
            kept = (before[axis].stop - region[axis].start) * pitch
            out.reshape(-1)[:kept] = block.reshape(-1)[block.size - kept :]
            fresh = (*region[:axis], slice(before[axis].stop, region[axis].stop), *region[axis + 1 :])
            rest = out.reshape(-1)[kept:].reshape(region_shape(fresh))
        if rest.size:
            self._source.read(fresh, rest)
        self._last = region, out


def _in_step_order(block: np.ndarray, port: Port) -> np.ndarray:
    known = sorted((axis, at) for at, axis in enumerate(port.axes) if axis is not None)
    added = [at for at, axis in enumerate(port.axes) if axis is None]
    lengths = {axis: block.shape[at] for axis, at in known}
    shape = [lengths.get(axis, 1) for axis in range(len(port.reaches))]
    return block.transpose([at for _, at in known] + added).reshape(shape)


def _copy_across(target: np.ndarray, source: np.ndarray) -> None:
    """Copy between arrays of different memory order, in slices whose cache lines are used up while held."""
    axis = min(range(target.ndim), key=lambda axis: (target.shape[axis] == 1, abs(target.strides[axis])))
    step = _TRANSPOSED_RUN if abs(source.strides[axis]) > source.itemsize * 8 else target.shape[axis]
    for start in range(0, target.shape[axis], step):
        part = (*[slice(None)] * axis, slice(start, start + step))
        target[part] = source[part]


class BlockMaker:
    """Makes blocks in this process. As a Supplier it hands out those of `numbers`.

    `counts` says whether the values in further blocks are still wanted.
    """

    def __init__(
        self,
        stage: Stage,
        sources: Sequence[Source],
        numbers: Iterable[int] = (),
        counts: Callable[[], bool] = lambda: True,
        cores: Cores | None = None,
    ) -> None:
        self._cores = cores or Cores(stage.schedule.in_flight)
        self._stage = stage
        self._step = stage.step
        self._numbers = iter(numbers)
        self._counts = lambda: stage.counts_output and counts()
        self._sources = sources
        self._forward = {
            at: ForwardReader(source) for at, source in enumerate(sources) if source.access.ordered
        }
        block = stage.schedule.grid.block
        self._source_bytes = [port.block_bytes(block) for port in stage.source_ports]
        self._sink_voxels = [math.prod(port.extents(block)) for port in stage.sink_ports]
        self._results = self._step.results

    def _read(self, at: int, region: Region, buffers: Buffers) -> np.ndarray:
        port, source = self._stage.source_ports[at], self._sources[at]
        own = port.region(region)
        block = buffers.take(at, region_shape(own), source.volume.dtype, self._source_bytes[at])
        with reading(self._stage.sources[at].path), self._cores.using(port):
            self._forward.get(at, source).read(own, block)
        return _in_step_order(block, port)

    def claim(self, buffers: Buffers) -> Claim | None:
        if (number := next(self._numbers, None)) is None:
            return None
        region = self._stage.schedule.grid.region(number)
        begun = {at: self._read(at, region, buffers) for at in self._forward}
        return number, lambda: self.make(region, begun, buffers)

    def stop(self) -> None:
        pass

    def make(self, region: Region, begun: dict[int, np.ndarray], buffers: Buffers) -> Made:
        """`begun` holds what was read from the ordered sources, in the grid's order."""
        inputs = [
            begun[at] if at in begun else self._read(at, region, buffers) for at in range(len(self._sources))
        ]
        with self._cores.working:
            return self._computed(region, inputs, buffers)

    def _computed(self, region: Region, inputs: list[np.ndarray], buffers: Buffers) -> Made:
        stage, step, read = self._stage, self._step, inputs[0]
        if stage.counts_input:
            inputs[0], read = self._pooled_and_counted(read, region)
        outs, handed_on = [], {}
        for at, result in enumerate(self._results):
            if result.is_input:
                handed_on[at] = self._laid_out(at, read, region, buffers)
                inputs[0] = _in_step_order(handed_on[at], stage.sink_ports[at])
                outs.append(inputs[0])
            else:
                shape = region_shape(input_region(result.reaches, region))
                outs.append(self._buffer("result", at, shape, result.dtype, buffers))
        if len(handed_on) < len(outs):
            step.fill(inputs, outs, region)
        blocks = [
            handed_on[at] if at in handed_on else self._laid_out(at, out, region, buffers)
            for at, out in enumerate(outs)
        ]
        return Made(blocks, self._values(read, outs[0]))

    def _buffer(self, name: str, at: int, shape: Shape, dtype: np.dtype, buffers: Buffers) -> np.ndarray:
        return buffers.take((name, at), shape, dtype, self._sink_voxels[at] * dtype.itemsize)

    def _pooled_and_counted(self, read: np.ndarray, region: Region) -> tuple[np.ndarray, np.ndarray]:
        """Labels count also between the windows, where they were read for this, but not in what is cropped."""
        operation, held = self._stage.operation, input_region(self._stage.source_ports[0].reaches, region)
        pooled = read[relative(input_region(self._step.reaches[0] or (), region), held)]
        if isinstance(operation, Operation) and operation.placing:
            inside = (
                part.outer(part.inner(span))
                for part, span in zip(operation.placing.inputs, held, strict=True)
            )
            return pooled, read[relative(tuple(inside), held)]
        return pooled, read

    def _values(self, read: np.ndarray, result: np.ndarray) -> dict[str, np.ndarray | None]:
        operation = self._stage.operation
        if not (self._counts() and isinstance(operation, Operation)):
            return {}
        sides = {"in": read, "out": result} if self._stage.counts_input else {"out": result}
        return {side: values_in(block, operation.colour_axis) for side, block in sides.items()}

    def _laid_out(self, at: int, result: np.ndarray, region: Region, buffers: Buffers) -> np.ndarray:
        port, dtype = self._stage.sink_ports[at], self._stage.sinks[at].volume.dtype
        shape = region_shape(port.region(region))
        if result.dtype == dtype and result.flags.c_contiguous and not port.transposes:
            return result.reshape(shape)
        laid_out = self._buffer("laid out", at, shape, dtype, buffers)
        _copy_across(_in_step_order(laid_out, port), result)
        return laid_out
