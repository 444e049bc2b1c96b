"""Voxels that lie uncompressed and unbroken in a file, read and written in place from any thread."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from poolcli.errors import InputError
from poolcli.formats.base import Sink, Source
from poolcli.model.volume import Region, Shape, Volume
from poolcli.storage.local import read_into, write_at


def byte_view(block: np.ndarray) -> memoryview:
    """The bytes of a C-contiguous array, without a copy."""
    return block.reshape(-1).view(np.uint8).data


def runs(shape: Shape, region: Region, itemsize: int) -> tuple[Iterator[int], int]:
    """The byte offsets of the unbroken runs that make up a region, and the bytes in each."""
    split = len(shape) - 1
    while split > 0 and region[split].stop - region[split].start == shape[split]:
        split -= 1
    pitches = [math.prod(shape[axis + 1 :]) * itemsize for axis in range(split + 1)]
    steps = [
        range(part.start * pitch, part.stop * pitch, pitch)
        for part, pitch in zip(region[:split], pitches, strict=False)
    ]
    first = region[split].start * pitches[split]
    length = (region[split].stop - region[split].start) * pitches[split]
    return (first + sum(parts) for parts in itertools.product(*steps)), length


def truncated(path: Path, detail: str) -> InputError:
    return InputError(path, f"the file is truncated: {detail}. Copy or export it again.")


def too_long(path: Path, spare: int, volume: Volume) -> InputError:
    return InputError(
        path,
        f"it holds {volume.nbytes + spare:,} bytes of voxels, but its header describes {volume.nbytes:,}, "
        "so the shape or type there may be wrong. Correct the header, or export it again.",
    )


def read_region(
    descriptor: int, offset: int, shape: Shape, region: Region, out: np.ndarray, path: Path
) -> None:
    """Fill `out` from the C-ordered array of `shape` that starts at `offset` in an open file."""
    starts, length = runs(shape, region, out.itemsize)
    view = byte_view(out)
    for position, start in zip(range(0, len(view), length), starts, strict=True):
        if read_into(descriptor, view[position : position + length], offset + start) < length:
            raise truncated(path, "it ends inside the voxel data")


class RawSource(Source):
    def __init__(self, path: Path, offset: int, volume: Volume) -> None:
        size = path.stat().st_size
        if offset < 0 or size < offset + volume.nbytes:
            raise truncated(path, f"its header promises {offset + volume.nbytes:,} bytes but it has {size:,}")
        self.volume = volume
        self.files = (path,)
        self._path = path
        self._offset = offset
        self._shape = volume.storage_shape
        self._file = path.open("rb", buffering=0)

    def read(self, region: Region, out: np.ndarray) -> None:
        read_region(self._file.fileno(), self._offset, self._shape, region, out, self._path)

    def close(self) -> None:
        self._file.close()


class RawSink(Sink):
    """Writes `header`, the voxels and `footer`. With `offset`, it fills a gap in an existing file instead."""

    def __init__(
        self, path: Path, volume: Volume, header: bytes = b"", footer: bytes = b"", offset: int | None = None
    ) -> None:
        self._shape = volume.storage_shape
        self._offset = len(header) if offset is None else offset
        self._edges = ((header, 0), (footer, self._offset + volume.nbytes))
        self._file = path.open("wb" if offset is None else "r+b", buffering=0)

    def encode(self, region: Region, block: np.ndarray) -> None:
        starts, length = runs(self._shape, region, block.itemsize)
        view = byte_view(block)
        descriptor = self._file.fileno()
        for position, start in zip(range(0, len(view), length), starts, strict=True):
            write_at(descriptor, view[position : position + length], self._offset + start)

    def finish(self) -> None:
        for data, offset in self._edges:
            write_at(self._file.fileno(), data, offset)
        # Network file systems report a failed write only here.
        self._file.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
