"""A region cut into equal blocks. Blocks are numbered, never listed, so a grid of any size is free."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from poolcli.model.volume import Region, Shape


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


def chunks_in(region: Region, chunks: Shape) -> Iterator[tuple[Shape, Region, Region]]:
    """For each chunk that a region touches: its corner, and their overlap in the chunk and in the region."""
    corners, in_chunk, in_region = [], [], []
    for part, length in zip(region, chunks, strict=True):
        starts = range(part.start - part.start % length, part.stop, length)
        spans = [(start, max(start, part.start), min(start + length, part.stop)) for start in starts]
        corners.append(starts)
        in_chunk.append([slice(low - start, high - start) for start, low, high in spans])
        in_region.append([slice(low - part.start, high - part.start) for _, low, high in spans])
    product = itertools.product
    return zip(product(*corners), product(*in_chunk), product(*in_region), strict=True)


def chunk_batches(region: Region, chunks: Shape, most: int) -> Iterator[tuple[Region, Region]]:
    """Parts of a region that touch at most `most` chunks each, as placed in the volume and in the region."""
    cuts: list[list[slice]] = []
    for part, size in zip(region[::-1], chunks[::-1], strict=True):
        starts = range(part.start - part.start % size, part.stop, size)
        count = max(min(len(starts), most), 1)
        most //= count
        cuts.append([slice(max(at, part.start), min(at + count * size, part.stop)) for at in starts[::count]])
    return ((batch, relative(batch, region)) for batch in itertools.product(*cuts[::-1]))
