"""The contract between a run and the kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from poolcli.model.volume import Region, Shape
from poolcli.model.window import Reach


class Step(ABC):
    """Computes any region of an output from the matching regions of its inputs.

    Making one is cheap and compiles nothing. Its values never depend on how the output is divided.
    """

    shape: Shape
    dtype: np.dtype
    reaches: tuple[tuple[Reach, ...] | None, ...]
    """For each input, its reach along each axis; None if the input's voxels are not needed."""
    whole_axes: int = 0
    """So many of the last axes must not be divided."""
    needs_output: bool = True
    """False if the output is the input, so that the block which was read can be handed on."""

    @abstractmethod
    def compute(self, inputs: Sequence[np.ndarray], out: np.ndarray, region: Region) -> None:
        """Fill `out` with `region`. `inputs` are the needed ones, cut to their reach. Any thread may call."""

    def scratch_bytes(self, block: Shape) -> int:
        """The most working memory that one thread needs for a block of this shape."""
        return 0

    def share(self, threads: int) -> Shape:
        """The block shape in which to hand out the whole output, when all the input is in memory."""
        return self.shape
