"""Voxels in and out of one Zarr array, through tensorstore."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from poolcli.errors import InputError, missing_extra
from poolcli.formats.base import Source
from poolcli.formats.zarr.nodes import Json
from poolcli.model.access import Access
from poolcli.model.volume import Region, Shape, Volume

try:
    import tensorstore
except ImportError as error:
    raise missing_extra("The ome-zarr format", "zarr") from error

TEMPORARY_SUFFIX = ".__lock"

_CONTEXT = {
    "cache_pool": {"total_bytes_limit": 0},
    "file_io_sync": False,
    # Each write still goes to a file of its own and is then renamed. Locks would add nothing, since writers
    # own whole chunks, and many cluster file systems lack them.
    "file_io_locking": {"mode": "none"},
}
_MIN_BATCH_BYTES = 2**20
_CHUNK_OVERHEAD_BYTES = 2**12
_INDEX_ENTRY_BYTES = 16


def open_array(path: Path, zarr_format: int, *, write: bool = False, metadata: Json | None = None) -> Any:
    """The array in a local folder. `metadata` overrules what is stored there."""
    spec = {
        "driver": "zarr3" if zarr_format == 3 else "zarr",
        # Naming the driver keeps any path from being taken for a URL.
        "kvstore": {"driver": "file", "path": os.path.join(path.resolve(), "")},
        **({"metadata": metadata} if metadata else {}),
    }
    context = tensorstore.Context(_CONTEXT)
    return tensorstore.open(
        spec, open=True, assume_metadata=bool(metadata), read=True, write=write, context=context
    ).result()


def cause_of(error: Exception) -> str:
    """tensorstore's message without its status code and the debugging notes that follow it."""
    text = re.split(r" \[(?:source locations|tensorstore_spec|os_error_code)", str(error))[0]
    return " ".join(re.sub(r"^[A-Z_]+: ", "", text).split())[:400]


def raise_os_error(error: Exception, path: Path) -> None:
    """If the system caused a tensorstore error, raise it as the OSError that it was."""
    if code := re.search(r"os_error_code='(\d+)'|OS error (\d+)", str(error)):
        number = int(code[1] or code[2])
        raise OSError(number, os.strerror(number), os.fspath(path)) from error


def index_bytes(chunks: Shape, shards: Shape | None) -> int:
    return 0 if shards is None else math.prod(shards) // math.prod(chunks) * _INDEX_ENTRY_BYTES


def coding_access(unit: Shape, chunks: Shape, shards: Shape | None, itemsize: int) -> Access:
    """Each chunk of a batch is in memory twice, coded and plain, and a batch is no larger than its block."""
    chunk_bytes = math.prod(chunks) * itemsize
    return Access(chunks=unit, call_bytes=2 * (chunk_bytes + index_bytes(chunks, shards)), block_copies=2.0)


def batches(region: Region, unit: Shape, block: np.ndarray) -> Iterator[tuple[Region, np.ndarray]]:
    """Parts of a region, cut on edges of `unit`, each with its part of `block`.

    tensorstore loads all the chunks of a call at once, and a thin region touches many times its own size.
    """
    counts = [
        (part.stop - 1) // size - part.start // size + 1 for part, size in zip(region, unit, strict=True)
    ]
    unit_bytes = max(math.prod(unit) * block.itemsize, _CHUNK_OVERHEAD_BYTES)
    room = max(max(block.nbytes, _MIN_BATCH_BYTES) // unit_bytes, 1)
    if math.prod(counts) <= room:
        yield region, block
        return
    cuts: list[list[slice]] = []
    for part, size, count in reversed(list(zip(region, unit, counts, strict=True))):
        taken = min(count, room)
        room //= taken
        edges = range(part.start // size * size, part.stop, taken * size)
        cuts.insert(0, [slice(max(edge, part.start), min(edge + taken * size, part.stop)) for edge in edges])
    for batch in itertools.product(*cuts):
        pairs = zip(batch, region, strict=True)
        yield batch, block[tuple(slice(cut.start - part.start, cut.stop - part.start) for cut, part in pairs)]


class ZarrSource(Source):
    def __init__(self, path: Path, array: Any, volume: Volume, chunks: Shape, shards: Shape | None) -> None:
        """`array`, `chunks` and `shards` are in shown order."""
        self.volume = volume
        self.files = (path,)
        self._path = path
        self._array = array.transpose(list(volume.order))
        self._chunks = volume.to_storage(chunks)
        clipped = tuple(map(min, self._chunks, volume.storage_shape))
        self.access = coding_access(clipped, chunks, shards, volume.dtype.itemsize)

    def read(self, region: Region, out: np.ndarray) -> None:
        try:
            for batch, part in batches(region, self._chunks, out):
                # Unlike read(), this decodes into the caller's buffer.
                destination = tensorstore.array(part, copy=False, write=True)
                destination.write(self._array[batch]).result()
        except ValueError as error:
            raise_os_error(error, self._path)
            raise InputError(
                self._path, f"a chunk is damaged or cut short ({cause_of(error)}). Copy or export it again."
            ) from error
