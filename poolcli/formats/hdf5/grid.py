"""How a region falls on a grid of chunks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from poolcli.model.volume import Region, Shape

_CHUNKS_PER_CALL = 512


def pieces(region: Region, chunks: Shape) -> Iterator[tuple[Shape, Region, Region]]:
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


def batches(region: Region, chunks: Shape) -> Iterator[tuple[Region, Region]]:
    """Parts of a region, as placed in the dataset and in the region, to give the library one at a time.

    It spends kilobytes on each chunk of a selection, however small the chunks are.
    """
    batch = list(chunks)
    room = _CHUNKS_PER_CALL
    for axis in reversed(range(len(chunks))):
        count = min(room, math.ceil(region[axis].stop / chunks[axis]))
        batch[axis] *= count
        room //= count
    for corner, in_batch, in_region in pieces(region, tuple(batch)):
        placed = (slice(at + part.start, at + part.stop) for at, part in zip(corner, in_batch, strict=True))
        yield tuple(placed), in_region
