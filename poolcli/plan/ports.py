"""A file as one end of a step: how its axes line up with the step's, and what a block costs there."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from poolcli.model.access import Access
from poolcli.model.volume import Region, Shape, Volume
from poolcli.model.window import Reach, Sliding

# Rough costs in nanoseconds. They only rank block shapes, so their ratios matter and their sizes do not.
RUN_COST = 3_000
CHUNK_COST = 30_000
BYTE_COST = 0.2
CODED_BYTE_COST = 1.5


@dataclass(frozen=True)
class Port:
    shape: Shape
    """In the file's storage order."""
    itemsize: int
    access: Access
    axes: tuple[int | None, ...]
    """For each storage axis of the file, the step's axis; None for one of length 1 that the step lacks."""
    reaches: tuple[Reach, ...]
    """For each axis of the step."""
    converts: bool = False
    """The file's type is not the step's."""

    @classmethod
    def of(
        cls,
        volume: Volume,
        access: Access,
        reaches: Sequence[Reach],
        step_order: Sequence[int],
        moved_from: Sequence[int | None] | None = None,
    ) -> Port:
        """`moved_from` gives each shown axis of `volume` its shown axis in the step; by default, the same."""
        shown = volume.to_storage(range(volume.ndim) if moved_from is None else moved_from)
        axes = tuple(None if axis is None else step_order.index(axis) for axis in shown)
        return cls(volume.storage_shape, volume.dtype.itemsize, access, axes, tuple(reaches))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def is_constrained(self) -> bool:
        return self.access.ordered or self.access.chunks is not None

    @functools.cached_property
    def long_axes(self) -> tuple[int, ...]:
        """The step's axes that are longer than 1, in the file's order."""
        known = [axis for axis in self.axes if axis is not None]
        return tuple(axis for axis in known if self.reaches[axis].length * self.reaches[axis].count > 1)

    @functools.cached_property
    def transposes(self) -> bool:
        return list(self.long_axes) != sorted(self.long_axes)

    def unpacked(self, itemsize: int | None = None) -> Port:
        """A raw file of the same voxels, in the step's order."""
        shape = tuple(reach.length for reach in self.reaches)
        return Port(shape, itemsize or self.itemsize, Access(), tuple(range(len(shape))), self.reaches)

    def whole(self) -> Port:
        """The same file, as one end of a plain copy."""
        return replace(self, reaches=tuple(Sliding.identity(reach.length) for reach in self.reaches))

    def region(self, outputs: Region) -> Region:
        return tuple(
            slice(0, 1) if axis is None else self.reaches[axis].inputs(outputs[axis]) for axis in self.axes
        )

    def extents(self, block: Shape) -> Shape:
        return tuple(1 if axis is None else self.reaches[axis].span(block[axis]) for axis in self.axes)

    def block_bytes(self, block: Shape) -> int:
        return math.prod(self.extents(block)) * self.itemsize

    def chunk_along(self, axis: int) -> int:
        if self.access.chunks is None or axis not in self.axes:
            return 1
        return self.access.chunks[self.axes.index(axis)]

    def unit(self, axis: int) -> int:
        """The least block length that takes whole chunks along one of the step's axes, or about that."""
        pace, chunk = self.reaches[axis].pace, self.chunk_along(axis)
        return chunk // math.gcd(chunk, int(pace)) if pace == int(pace) else math.ceil(chunk / pace)

    def streams(self, block: Shape) -> bool:
        """Whether such blocks are unbroken runs of the file that follow one another."""
        axes = list(self.long_axes)
        while axes and block[axes[-1]] >= self.reaches[axes[-1]].count:
            axes.pop()
        runs_forward = not any(self.reaches[axis].runs_backwards for axis in axes)
        return runs_forward and all(block[axis] == 1 and self.reaches[axis].is_single for axis in axes[:-1])

    def cost(self, block: Shape, blocks: int) -> float:
        """Of moving all `blocks` of this shape."""
        extents = self.extents(block)
        if self.access.chunks is None:
            if self.access.ordered:
                return self.nbytes * CODED_BYTE_COST
            split = max((at for at, size in enumerate(extents) if size < self.shape[at]), default=0)
            return blocks * (
                math.prod(extents[:split]) * RUN_COST + math.prod(extents) * self.itemsize * BYTE_COST
            )
        chunks = math.prod(self._chunks_touched(at, block) for at in range(len(extents)))
        return chunks * (CHUNK_COST + math.prod(self.access.chunks) * self.itemsize * CODED_BYTE_COST)

    def _chunks_touched(self, at: int, block: Shape) -> float:
        """Along one axis, by all the blocks along it together."""
        axis = self.axes[at]
        if axis is None:
            return 1
        reach, chunk, size = self.reaches[axis], self.chunk_along(axis), block[axis]
        least, blocks = -(-reach.length // chunk), -(-reach.count // size)
        # The first blocks show how their edges fall on the chunks'.
        sample = [
            reach.inputs(slice(n * size, min((n + 1) * size, reach.count))) for n in range(min(blocks, 6))
        ]
        origin = self.access.origin[at] if self.access.origin else 0
        touched = sum(
            (origin + part.stop - 1) // chunk - (origin + part.start) // chunk + 1 for part in sample
        )
        return max(least, touched * blocks / len(sample))
