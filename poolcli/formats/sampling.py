"""Reads samples from a source of any size, in bounded memory."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from poolcli.formats.base import Source
from poolcli.model.grid import Grid, chunk_batches
from poolcli.model.volume import Region, Shape, region_shape

Lattice = Sequence[np.ndarray]
"""For each storage axis, the wanted indices in rising order."""

_BLOCK_BYTES = 2**20
_SPREAD_BLOCKS = 64


def read_samples(source: Source, lattices: Sequence[Lattice], memory: int) -> list[np.ndarray]:
    """The voxels of each lattice. Blocks are read in storage order, and only those that hold some."""
    shape, dtype = source.volume.storage_shape, source.volume.dtype
    block = _block_shape(source, memory)
    samples = [np.empty([len(indices) for indices in lattice], dtype) for lattice in lattices]
    touched = [
        itertools.product(*(np.unique(at // size).tolist() for at, size in zip(lattice, block, strict=True)))
        for lattice in lattices
    ]
    for place, _ in itertools.groupby(heapq.merge(*touched)):
        region = tuple(
            slice(number * size, min((number + 1) * size, length))
            for number, size, length in zip(place, block, shape, strict=True)
        )
        voxels = np.empty(region_shape(region), dtype)
        source.read(region, voxels)
        for lattice, sample in zip(lattices, samples, strict=True):
            pairs = list(zip(lattice, region, strict=True))
            held = [slice(*at.searchsorted((part.start, part.stop))) for at, part in pairs]
            inside = [at[span] - part.start for (at, part), span in zip(pairs, held, strict=True)]
            sample[tuple(held)] = voxels[np.ix_(*inside)]
    return samples


def spread_blocks(source: Source, memory: int, whole_axis: int | None = None) -> Iterator[np.ndarray]:
    """Blocks until all that is stored has been seen. The first few lie all over; a stream's come in order."""
    volume, block_shape = source.volume, _block_shape(source, memory)
    if whole_axis is not None:
        block_shape = (
            *block_shape[:whole_axis],
            volume.storage_shape[whole_axis],
            *block_shape[whole_axis + 1 :],
        )
    grid = Grid(volume.storage_shape, block_shape, tuple(range(volume.ndim)))
    count, first, step = grid.count, 0, 1
    if not source.access.ordered:
        golden = itertools.count(round(count * 0.618))
        first, step = count // 2, next(each for each in golden if math.gcd(each, count) == 1)
    regions: Iterator[Region] = (grid.region((first + turn * step) % count) for turn in range(count))
    if count > _SPREAD_BLOCKS and (stored := source.stored_regions()) is not None:
        parts = (part for region in stored for part, _ in chunk_batches(region, block_shape, 1))
        regions = itertools.chain(itertools.islice(regions, _SPREAD_BLOCKS), parts)
    for region in regions:
        source.read(region, block := np.empty(region_shape(region), volume.dtype))
        yield block


def _block_shape(source: Source, memory: int) -> Shape:
    """Whole chunks where memory allows, joined along the fastest axes. Without chunks, an unbroken run."""
    shape, access, itemsize = source.volume.storage_shape, source.access, source.volume.dtype.itemsize
    chunks = access.chunks if access.chunks and not access.ordered else (1,) * len(shape)
    block = list(map(min, chunks, shape))
    most = max(int(memory / (2 + access.block_copies)), _BLOCK_BYTES) // itemsize
    for axis in range(len(block)):
        block[axis] = max(min(block[axis], most * block[axis] // math.prod(block)), 1)
    for axis in reversed(range(len(block))):
        times = max(_BLOCK_BYTES // (itemsize * math.prod(block)), 1)
        block[axis] = min(block[axis] * times, shape[axis])
        if block[axis] < shape[axis]:
            break
    return tuple(block)
