"""A region of a source, as a source of its own."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from poolcli.formats.base import Source
from poolcli.model.access import Access
from poolcli.model.grid import chunk_batches, relative
from poolcli.model.volume import Region, Volume, region_shape

_RUN_BYTES = 2**20


def access_within(access: Access, region: Region) -> Access:
    if access.ordered:
        return replace(access, call_bytes=access.call_bytes + _RUN_BYTES)
    return replace(access, origin=tuple(part.start for part in region))


class Selection(Source):
    """`volume` describes the voxels of `source` in `region`. Closing this closes that."""

    def __init__(self, source: Source, region: Region, volume: Volume) -> None:
        self._source, self._region = source, region
        self.volume, self.access, self.files = volume, access_within(source.access, region), source.files

    def read(self, region: Region, out: np.ndarray) -> None:
        wanted = tuple(
            slice(part.start + whole.start, part.stop + whole.start)
            for part, whole in zip(region, self._region, strict=True)
        )
        if self.access.ordered:
            self._read_runs(wanted, out)
        else:
            self._source.read(wanted, out)

    def _read_runs(self, wanted: Region, out: np.ndarray) -> None:
        """A stream gives only unbroken runs, so take its fast axes whole, a little at a time, and cut them."""
        shape, most = self._source.volume.storage_shape, _RUN_BYTES // out.itemsize
        # Only an axis whose selected voxels are all wanted now can be passed over to its end.
        whole = len(shape)
        while (
            whole > 1
            and region_shape(wanted)[whole - 1] == self.volume.storage_shape[whole - 1]
            and math.prod(shape[whole - 1 :]) <= most
        ):
            whole -= 1
        lengths = (*[1] * (whole - 1), max(most // math.prod(shape[whole:]), 1))
        for batch, _ in chunk_batches(wanted[:whole], lengths, 1):
            run = (*batch, *(slice(0, length) for length in shape[whole:]))
            self._source.read(run, voxels := np.empty(region_shape(run), out.dtype))
            kept = (*batch, *wanted[whole:])
            out[relative(kept, wanted)] = voxels[relative(kept, run)]

    def close(self) -> None:
        self._source.close()
