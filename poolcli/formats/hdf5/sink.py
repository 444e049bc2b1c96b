"""Writing one dataset into a new file."""

from __future__ import annotations

import contextlib
import io
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from poolcli.errors import OutputError
from poolcli.formats.base import Sink, Target
from poolcli.formats.hdf5 import filters
from poolcli.formats.hdf5.tree import Attributes
from poolcli.formats.raw import RawSink
from poolcli.model.access import Access
from poolcli.model.grid import chunk_batches, chunks_in
from poolcli.model.volume import Region, Shape, Volume
from poolcli.storage.local import write_at

_DEFAULT_CHUNK_BYTES = 2**19
_MOST_INHERITED_BYTES = 2**24
_MAX_CHUNK_BYTES = 2**31
_BYTES_PER_PENDING_CHUNK = 300


@dataclass(frozen=True)
class DatasetPlan:
    name: str
    shape: Shape
    dtype: np.dtype
    """The stored type, which blocks are viewed as."""
    chunks: Shape | None
    pipeline: filters.Pipeline
    attributes: Attributes
    group_attributes: dict[str, Attributes] = field(default_factory=dict)
    user_block: bytes = b""
    oldest_library: str = "v108"
    """From 1.8 on, headers have checksums and attributes may be of any size."""

    @property
    def access(self) -> Access:
        if self.chunks is None:
            return Access()
        chunk_bytes = math.prod(self.chunks) * self.dtype.itemsize
        copies = 1.1 + _BYTES_PER_PENDING_CHUNK / chunk_bytes
        return Access(chunks=self.chunks, call_bytes=4 * chunk_bytes, block_copies=copies)


def choose_chunks(volume: Volume, target: Target, inherited: Shape | None, *, needed: bool) -> Shape | None:
    """Chunks in storage order: the user's, else the input's, else small ones if filters need some."""
    shape = volume.storage_shape
    if inherited and math.prod(map(min, inherited, shape)) * volume.dtype.itemsize > _MOST_INHERITED_BYTES:
        inherited = None  # A chunk is written whole, so keeping it could break the memory bound.
    if target.chunks is None and inherited is None and not needed:
        return None
    asked = volume.to_storage(target.chunks or (None,) * volume.ndim)
    chunks = [
        min(own or other, length) for own, other, length in zip(asked, inherited or shape, shape, strict=True)
    ]
    free = [axis for axis, length in enumerate(asked) if length is None and inherited is None]
    letters = volume.to_storage(volume.axes)
    while math.prod(chunks) * volume.dtype.itemsize > _DEFAULT_CHUNK_BYTES:
        splittable = [axis for axis in free if chunks[axis] > 1]
        if not splittable:
            break
        # Thin along the slow axes, so that few planes of a streamed input complete a layer of chunks.
        axis = max(
            splittable,
            key=lambda axis: (
                letters[axis] not in "xyz" and axis < len(shape) - 1,
                chunks[axis] * (16 if axis < len(shape) - 2 else 1),
            ),
        )
        chunks[axis] = 1 << (chunks[axis] - 1).bit_length() - 1
    if math.prod(chunks) * volume.dtype.itemsize > _MAX_CHUNK_BYTES:
        raise OutputError(target.path, "a chunk would take more than 2 GiB. Give smaller --chunks.")
    return tuple(chunks)


def create_dataset_sink(plan: DatasetPlan, path: Path) -> Sink:
    if plan.chunks is not None:
        return _DirectSink(plan, path) if filters.is_own(plan.pipeline) else _LibrarySink(plan, path)
    with contextlib.closing(_LibrarySink(plan, path)) as sink:
        offset = sink.dataset.id.get_offset()
        sink.finish()
    return RawSink(path, Volume.plain(plan.shape, plan.dtype), offset=offset)


class _Shield(io.FileIO):
    """A file that keeps failed writes from the library, which cannot close a file safely after one."""

    failure: BaseException | None = None

    def write(self, data: Any) -> int:
        start = self.tell()
        if self.failure is None:
            try:
                write_at(self.fileno(), data, start)
            except BaseException as error:
                # Its traceback would keep a view of the library's buffer alive.
                self.failure = error.with_traceback(None)
        self.seek(start + len(data))
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        try:
            super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
        return size or 0


class _LibrarySink(Sink):
    """A new file with its dataset and attributes in place. The library runs the filters, a chunk at a time."""

    def __init__(self, plan: DatasetPlan, path: Path) -> None:
        self._plan = plan
        self._chunks = plan.chunks or plan.shape
        self._file: h5py.File | None = None
        self._shield = _Shield(path, "w+")
        try:
            self._file = h5py.File(
                self._shield,
                "w",
                libver=(plan.oldest_library, "v110"),
                userblock_size=len(plan.user_block),
                rdcc_nbytes=0,
            )
            self.dataset = _create_dataset(self._file, plan)
            self.check()
        except BaseException:
            self.close()
            raise

    def encode(self, region: Region, block: np.ndarray) -> Any:
        return region, block.view(self._plan.dtype)

    def store(self, encoded: Any) -> None:
        region, block = encoded
        for in_dataset, in_block in chunk_batches(region, self._chunks, filters.CHUNKS_PER_CALL):
            self.dataset.write_direct(block, in_block, in_dataset)
            self.check()

    def check(self) -> None:
        if self._shield.failure is not None:
            raise self._shield.failure

    def finish(self) -> None:
        self._close_library()
        self.check()
        write_at(self._shield.fileno(), self._plan.user_block, 0)
        self._shield.close()

    def close(self) -> None:
        with contextlib.suppress(OSError, RuntimeError, ValueError):
            self._close_library()
        with contextlib.suppress(OSError):
            self._shield.close()

    def _close_library(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None


def _create_dataset(file: h5py.File, plan: DatasetPlan) -> h5py.Dataset:
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    if plan.chunks is None:
        properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    else:
        properties.set_chunk(plan.chunks)
    if not filters.is_own(plan.pipeline):
        filters.missing_filters(plan.pipeline)
    for step in plan.pipeline:
        flags = h5py.h5z.FLAG_MANDATORY if step.id == filters.FLETCHER32 else h5py.h5z.FLAG_OPTIONAL
        properties.set_filter(step.id, flags, step.values)
    dataset = file.create_dataset(
        plan.name,
        plan.shape,
        plan.dtype,
        dcpl=properties,
        fill_time="ifset" if plan.chunks else "never",
        track_times=False,
    )
    for name, attributes in {**plan.group_attributes, plan.name: plan.attributes}.items():
        for key, value in attributes.items():
            file[name].attrs[key] = _storable(value)
    return dataset


def _storable(value: Any) -> Any:
    """Strings as bytes, since h5py reads some that it refuses to write: those that are not UTF-8."""
    is_array = isinstance(value, np.ndarray) and value.dtype.hasobject
    if not (is_array or isinstance(value, str)):
        return value
    strings = np.asarray(value, dtype=object)
    encoded = [item.replace("\0", "").encode("utf-8", "surrogateescape") for item in strings.flat]
    return np.array(encoded, h5py.string_dtype()).reshape(strings.shape)


class _DirectSink(_LibrarySink):
    """Codes chunks on the calling threads, and leaves the library only to place them."""

    def encode(self, region: Region, block: np.ndarray) -> list[tuple[Shape, bytes]]:
        chunk = np.empty(self._chunks, block.dtype)
        chunk_bytes = chunk.reshape(-1).view(np.uint8)
        encoded = []
        for corner, in_chunk, in_block in chunks_in(region, self._chunks):
            part = block[in_block]
            if part.shape != self._chunks:
                chunk_bytes.fill(0)
            chunk[in_chunk] = part
            encoded.append((corner, filters.encode(chunk_bytes, self._plan.pipeline)))
        return encoded

    def store(self, encoded: list[tuple[Shape, bytes]]) -> None:
        write = self.dataset.id.write_direct_chunk
        for corner, data in encoded:
            write(corner, data)
            self.check()
