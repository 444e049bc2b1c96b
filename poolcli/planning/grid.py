"""A region cut into equal blocks. Blocks are numbered, never listed, so a grid of any size is free."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from poolcli.planning.volume import Region, Shape


@dataclass(frozen=True)
class Grid:
    shape: Shape
    block: Shape
    order: tuple[int, ...]
    """The axes, from the one along which blocks advance slowest to the fastest."""

    @property
    def count(self) -> int:
        return math.prod(-(-length // step) for length, step in zip(self.shape, self.block, strict=True))

    def region(self, number: int) -> Region:
        region = [slice(0)] * len(self.shape)
        for axis in reversed(self.order):
            length, step = self.shape[axis], self.block[axis]
            number, index = divmod(number, -(-length // step))
            region[axis] = slice(index * step, min((index + 1) * step, length))
        return tuple(region)


def tiles(region: Region, tile: Shape) -> Iterator[Region]:
    """`region` in pieces of at most `tile`, as even as they can be."""
    cuts = []
    for part, most in zip(region, tile, strict=True):
        length = part.stop - part.start
        step = -(-length // -(-length // most))
        cuts.append([slice(at, min(at + step, part.stop)) for at in range(part.start, part.stop, step)])
    return itertools.product(*cuts)


def relative(region: Region, outer: Region) -> Region:
    """`region` as an index into an array that holds `outer`."""
    return tuple(
        slice(part.start - base.start, part.stop - base.start)
        for part, base in zip(region, outer, strict=True)
    )
