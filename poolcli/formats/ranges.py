"""The display range of each channel, from a sample of an output that has just been written."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from poolcli.formats.base import Source, codec_threads
from poolcli.model.grid import Grid
from poolcli.model.volume import Region, Volume, region_shape

_SAMPLE_BYTES = 16 * 2**20
_BLOCK_BYTES = 2**20
_FEWEST_BLOCKS = 4
_BYTES_AT_ONCE = 8 * 2**20
_REMOTE_READERS = 8  # Each read waits for a round trip.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def channel_count(volume: Volume) -> int:
    axis = volume.axis("c")
    return 1 if axis is None else volume.shape[axis]


def measure_ranges(levels: Iterable[Source], count: int) -> list[tuple[float, float]]:
    """The least and greatest stored value of each of `count` channels, widened where those are the same."""
    lows, highs = np.full(count, np.inf), np.full(count, -np.inf)
    for source in levels:
        for channels, low, high in _sampled_ranges(source):
            lows[channels], highs[channels] = np.fmin(lows[channels], low), np.fmax(highs[channels], high)
        if source.volume.colour:
            lows[:], highs[:] = lows.min(), highs.max()  # Separate ranges would change the hues.
    return [
        (low, high) if low < high else (min(low, 0.0), max(high, 0.0) or 1.0)
        for low, high in zip(lows.tolist(), highs.tolist(), strict=True)
    ]


def _sampled_ranges(source: Source) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    regions = list(_regions(source))
    block_bytes = math.prod(region_shape(regions[0])) * source.volume.dtype.itemsize
    readers = _REMOTE_READERS if source.access.is_remote else codec_threads.get() or 1
    readers = min(_BYTES_AT_ONCE // block_bytes, readers, len(regions))
    if readers < 2:
        yield from map(partial(_range_in, source), regions)
        return
    with ThreadPoolExecutor(readers) as pool:
        yield from pool.map(partial(_range_in, source), regions)


def _regions(source: Source) -> Iterator[Region]:
    """Whole chunks from all over a volume in C order, or all of a small one, in every channel."""
    volume, axis, count = source.volume, source.volume.axis("c"), channel_count(source.volume)
    block = list(source.access.chunks or (1,) * volume.ndim)
    for each in reversed(range(volume.ndim)):
        times = max(_BLOCK_BYTES // (math.prod(block) * volume.dtype.itemsize), 1)
        block[each] = min(block[each] * times, volume.shape[each])
    step = 1 if axis is None else block[axis]
    one_channel = tuple(1 if each == axis else length for each, length in enumerate(volume.shape))
    grid = Grid(one_channel, tuple(block), volume.order)
    wanted = max(grid.count * _SAMPLE_BYTES // volume.nbytes, _FEWEST_BLOCKS)
    # Even steps could fall in line with the grid, and meet only its dark edge.
    spread = (int((0.5 + index * _GOLDEN_RATIO) % 1 * grid.count) for index in range(wanted))
    for number in range(grid.count) if wanted >= grid.count else spread:
        for first in range(0, count, step):
            channels = slice(first, min(first + step, count))
            yield tuple(channels if each == axis else part for each, part in enumerate(grid.region(number)))


def _range_in(source: Source, region: Region) -> tuple[slice, np.ndarray, np.ndarray]:
    """The region's channels, and the least and greatest value of each; NaN where all are missing."""
    volume, axis = source.volume, source.volume.axis("c")
    values = np.empty(region_shape(region), volume.dtype)
    source.read(region, values)
    if values.dtype.kind in "bc":
        values = abs(values).astype("f4")
    if volume.fill is not None:
        values = np.where(values == volume.fill, np.nan, values)
    if values.dtype.kind == "f":
        values[np.isinf(values)] = np.nan
    channels = slice(0, 1) if axis is None else region[axis]
    rows = np.moveaxis(values, axis or 0, 0).reshape(channels.stop - channels.start, -1)
    return channels, np.fmin.reduce(rows, axis=1), np.fmax.reduce(rows, axis=1)
