"""The distinct values of a block, at about the speed of memory for a segmentation."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from poolcli.kernels.cpu.loading import kernel_for
from poolcli.kernels.cpu.specs import SEEN_SLOTS, DistinctSpec, Sweep
from poolcli.kernels.scratch import address_of, scratch
from poolcli.model.grid import tiles

_COPY_BYTES = 2**19
_FIRST_STRETCH = 2**16
_LONGEST_ROW = 2**14


def distinct(block: np.ndarray, most: int) -> np.ndarray | None:
    """The sorted values in native byte order, with NaN once and -0.0 as 0.0; None if there are over `most`.

    Any thread may call. Beside a few times the result, it needs at most 2 MiB.
    """
    found = np.empty(0, block.dtype.newbyteorder("="))
    if block.size == 0:
        return found
    bits = np.dtype(f"u{block.itemsize}")
    kernel = kernel_for(DistinctSpec(bits.name))
    seen, fresh = (scratch.array(name, (SEEN_SLOTS,), bits) for name in ("seen values", "fresh values"))
    fresh[:1] = block[(slice(0, 1),) * block.ndim + (...,)].reshape(1).view(bits)
    seen[...] = low = int(fresh[0])
    found, width, stretch = _joined(found, fresh[:1].view(block.dtype)), 0, _FIRST_STRETCH
    for run, row in _runs(block):
        done = 0
        while done < len(run):
            sweep = np.array(Sweep(done, min(done + stretch, len(run)), row, low, width), np.uint64)
            count = kernel(*map(address_of, (run, sweep, seen, fresh)))
            done, stretch = int(sweep[0]), min(4 * stretch, 2**40)
            if count:
                found = _joined(found, fresh[:count].view(block.dtype))
                if len(found) > most:
                    return None
                if block.dtype.kind in "iu" and block.dtype.isnative:
                    low, width = _longest_range(found)
    return found if len(found) <= most else None


def _runs(block: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    """The voxels in memory order, as contiguous runs, each with the length of its rows."""
    block = np.atleast_1d(block.squeeze())
    block = block[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in block.strides)]
    block = block.transpose(sorted(range(block.ndim), key=lambda axis: -block.strides[axis]))
    is_dense, tile = block.flags.c_contiguous and block.flags.aligned, list(block.shape)
    room = block.size if is_dense else _COPY_BYTES // block.itemsize
    for axis in reversed(range(block.ndim)):
        tile[axis] = min(tile[axis], room)
        room //= tile[axis]
    for region in tiles(tuple(slice(0, length) for length in block.shape), tuple(tile)):
        part = block if is_dense else scratch.copy("dense values", block[region])
        yield part.reshape(-1), part.shape[-1] if 2 <= part.shape[-1] <= _LONGEST_ROW else 2


def _joined(found: np.ndarray, fresh: np.ndarray) -> np.ndarray:
    """Sorting is several times faster than np.union1d, which hashes."""
    if fresh.dtype.kind == "b":
        fresh = fresh.view(np.uint8) != 0
    values = np.concatenate([found, fresh])
    if values.dtype.kind == "f":
        values[values == 0] = 0
        values[np.isnan(values)] = np.nan
    values.sort()
    is_first = np.ones(len(values), bool)
    is_first[1:] = (values[1:] != values[:-1]) & (values[:-1] == values[:-1])
    return values[is_first]


def _longest_range(found: np.ndarray) -> tuple[int, int]:
    """The bits of the first of the most integers in a row, and how many follow it. Noise mostly lies there."""
    ends = np.concatenate([[-1], np.flatnonzero(np.diff(found) != 1), [len(found) - 1]])
    longest = np.diff(ends).argmax()
    first, last = int(found[ends[longest] + 1]), int(found[ends[longest + 1]])
    return first % 256**found.itemsize, last - first
