"""Several levels of a pyramid as one operation, each what one pooling of level 0 gives."""

from __future__ import annotations

import math
from dataclasses import dataclass

from poolcli.model.operation import Copy, Operation
from poolcli.model.volume import Shape
from poolcli.model.window import Sliding

_MOST_DIRECT_VOXELS = 2**12


@dataclass(frozen=True)
class Cascade:
    """It writes the levels from `first` up to `stop`, and then the totals of level `stop`, if there is one.

    Totals are what a level is made of before it is rounded.
    """

    poolings: tuple[Operation, ...]
    """For each level after 0, its pooling of the one before. All have one axis order."""
    first: int
    stop: int
    copy: Copy | None = None
    """If `first` is 0: what makes that level from the input."""
    reads_totals: bool = False
    """Its inputs are the totals of level `first`. Otherwise that is 0 or 1, and the input holds level 0."""

    @property
    def levels(self) -> int:
        return len(self.poolings) + 1

    @property
    def first_totals(self) -> int:
        """The finest level that has totals. A mean is quicker without them, so level 1 has none if it can."""
        pooling = self.poolings[0]
        is_direct = (
            self.levels < 3 or math.prod(each.kernel for each in self.windows(0, 2)) <= _MOST_DIRECT_VOXELS
        )
        return 2 if pooling.method.divides and is_direct else 1

    def shape(self, level: int) -> Shape:
        return self.poolings[level - 1].pooled_shape if level else self.poolings[0].input_shape

    def windows(self, fine: int, coarse: int) -> tuple[Sliding, ...]:
        """Those of one pooling from level `fine` to level `coarse`."""
        windows = []
        for axis, (length, count) in enumerate(zip(self.shape(fine), self.shape(coarse), strict=True)):
            factor = math.prod(int(each.windows[axis].pace) for each in self.poolings[fine:coarse])
            windows.append(Sliding(length, count, factor, factor))
        return tuple(windows)
