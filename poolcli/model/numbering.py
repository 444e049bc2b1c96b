"""How a flat index counts voxels over the pooled axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from poolcli.errors import DataError
from poolcli.model.volume import Shape

INDEX_TYPE = np.dtype("int64")
NO_INDEX = -1
"""That of a window with no winner."""


class Numbering(NamedTuple):
    axes: tuple[int, ...]
    """The storage axes that it counts over, from the slowest to the fastest."""
    lengths: Shape
    """For each storage axis, its length in the whole array."""
    starts: Shape
    """For each, where the part that is pooled starts."""

    @property
    def voxels(self) -> int:
        return math.prod(self.lengths[axis] for axis in self.axes)

    @property
    def pitches(self) -> Shape:
        """For each storage axis, how much a step along it adds to the index."""
        counted = [self.lengths[axis] for axis in self.axes]
        pitches = {axis: math.prod(counted[at + 1 :]) for at, axis in enumerate(self.axes)}
        return tuple(pitches.get(axis, 0) for axis in range(len(self.lengths)))

    def index_of(self, corner: Sequence[int]) -> int:
        """That of a voxel of the pooled part."""
        steps = zip(self.starts, corner, self.pitches, strict=True)
        return sum((start + at) * pitch for start, at, pitch in steps)

    def in_order(self, order: Sequence[int]) -> Numbering:
        """The same voxels, counted in another order of the axes."""
        return self._replace(axes=tuple(axis for axis in order if axis in self.axes))

    def refusal(self, index: int) -> DataError:
        lengths = tuple(self.lengths[axis] for axis in self.axes)
        return DataError(
            f"The index {index} lies outside the {self.voxels} voxels of the pooled axes {lengths}. "
            "Give the shape and the axes of the array that was pooled."
        )
