"""The contract between a run and the kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from poolcli.model.volume import Region, Shape
from poolcli.model.window import Reach, Sliding


class Result(NamedTuple):
    """One output of a step."""

    dtype: np.dtype
    reaches: tuple[Reach, ...]
    """Along each axis, the part of this output that belongs to a range of the step's shape."""
    is_input: bool = False
    """It is the first input as it stands, so the block that was read can be handed on."""


class Step(ABC):
    """Computes any region of its outputs from the matching regions of its inputs.

    Making one is cheap and compiles nothing. Its values never depend on how its shape is divided.
    """

    shape: Shape
    dtype: np.dtype
    reaches: tuple[tuple[Reach, ...] | None, ...]
    """For each input, its reach along each axis; None if the input's voxels are not needed."""
    whole_axes: int = 0
    """So many of the last axes must not be divided."""

    @property
    def results(self) -> tuple[Result, ...]:
        """Most steps have one output, of their own shape and type."""
        return (Result(self.dtype, tuple(map(Sliding.identity, self.shape))),)

    def fill(self, inputs: Sequence[np.ndarray], outs: Sequence[np.ndarray], region: Region) -> None:
        """Like `compute`, with an array for each of `results`. One that is the input is filled already."""
        self.compute(inputs, outs[0], region)

    @abstractmethod
    def compute(self, inputs: Sequence[np.ndarray], out: np.ndarray, region: Region) -> None:
        """Fill `out` with `region`. `inputs` are the needed ones, cut to their reach. Any thread may call."""

    def scratch_bytes(self, block: Shape) -> int:
        """The most working memory that one thread needs for a block of this shape."""
        return 0

    def share(self, threads: int) -> Shape:
        """The block shape in which to hand out the whole output, when all the input is in memory."""
        return self.shape
