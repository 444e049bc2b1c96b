"""A dataset's voxels, by the fastest route that its storage allows."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from poolcli.errors import InputError, damaged
from poolcli.formats.base import Source
from poolcli.formats.hdf5 import filters, tree
from poolcli.formats.raw import RawSource, byte_view, runs, truncated
from poolcli.model.access import Access
from poolcli.model.grid import chunk_batches, chunks_in
from poolcli.model.units import format_bytes
from poolcli.model.volume import Region, Shape, Volume

# The library copies small unfiltered chunks faster than Python does.
_LEAST_UNFILTERED_BYTES = 4096
_MOST_UNFILTERED_BYTES = 8 * 2**20
_HOLLOW_BYTES = 10**12
_HOLLOW_RATIO = 10**5
_MAX_NESTING = 8
_SPARE_DESCRIPTORS = 64


class _Segment(NamedTuple):
    """A run of an externally stored dataset's bytes."""

    path: Path
    offset: int
    length: int


class DatasetSource(Source):
    """Reads `dataset` as `volume`, whose type has the same size and whose shape may leave padding out.

    It closes `file` when it is closed. The values `also_missing` are read as the volume's fill.
    """

    def __init__(
        self,
        path: Path,
        file: h5py.File | None,
        name: str,
        dataset: h5py.Dataset,
        volume: Volume,
        also_missing: Sequence[float] = (),
    ) -> None:
        self.volume = volume
        self.name = name
        self._path = path
        self._also_missing = also_missing
        self._file = file
        self._dataset = dataset
        self._shape: Shape = dataset.shape
        self._dtype: np.dtype = dataset.dtype
        self._chunks: Shape = dataset.chunks or dataset.shape
        self._pipeline = filters.pipeline_of(dataset)
        self._raw: RawSource | None = None
        self._read = self._read_through_library
        self._hollow = False
        self.compression = filters.codec_name(self._pipeline)
        holder = tree.file_of(dataset)
        self.files = tuple(dict.fromkeys([path, holder]))
        # Packed integers and unusual floats need the library's conversion.
        as_stored = dataset.id.get_type() == h5py.h5t.py_create(self._dtype, logical=True)
        if dataset.is_virtual:
            self._open_virtual(name)
        elif dataset.external:
            self._open_external(name, as_stored)
        else:
            self._hollow = dataset.nbytes >= max(_HOLLOW_BYTES, holder.stat().st_size * _HOLLOW_RATIO)
            if dataset.chunks:
                self._open_chunked(name, as_stored)
            else:
                self._open_contiguous(holder, as_stored)

    def _open_virtual(self, name: str) -> None:
        files, chunks = _virtual_sources(self._path, name, self._dataset)
        self.files = tuple(dict.fromkeys([*self.files, *files]))
        if hasattr(os, "sysconf") and 0 < os.sysconf("SC_OPEN_MAX") < len(self.files) + _SPARE_DESCRIPTORS:
            raise InputError(
                self._path,
                f"{name} is built from {len(self.files)} files, more than may be open at once. "
                "Raise the limit with ulimit -n.",
            )
        if chunks:
            ndim = len(self._shape)
            self._chunks = tuple(map(min, ((1,) * ndim + chunks)[-ndim:], self._shape))
            self.access = Access(chunks=self._chunks, call_bytes=3 * math.prod(chunks) * self._dtype.itemsize)

    def _open_external(self, name: str, as_stored: bool) -> None:
        if not as_stored:
            raise InputError(
                self._path, f"{name} has a packed type in external files. Copy it with h5repack."
            )
        self._segments = _external_segments(self._path, name, self._dataset)
        self.files = tuple(dict.fromkeys([*self.files, *(segment.path for segment in self._segments)]))
        self._read = self._read_external

    def _open_chunked(self, name: str, as_stored: bool) -> None:
        chunk_bytes = math.prod(self._chunks) * self._dtype.itemsize
        if not self._pipeline:
            first = self._dataset.id.chunk_iter(lambda chunk: chunk)
            if as_stored and first is not None and first.size != chunk_bytes:
                raise self._damaged(first.chunk_offset, f"it holds {first.size:,} bytes, not {chunk_bytes:,}")
            if chunk_bytes > _MOST_UNFILTERED_BYTES:
                return  # The library reads any part of such a chunk in place.
        pays = bool(self._pipeline) or chunk_bytes >= _LEAST_UNFILTERED_BYTES
        if as_stored and filters.is_own(self._pipeline) and pays:
            self._read = self._read_chunks
        else:
            filters.require_filters(self._path, name, self._pipeline)
        self.access = Access(chunks=self._chunks, call_bytes=(2 + len(self._pipeline[:2])) * chunk_bytes)

    def _open_contiguous(self, holder: Path, as_stored: bool) -> None:
        identifier = self._dataset.id
        stored = identifier.get_storage_size()
        if stored and stored != math.prod(self._shape) * identifier.get_type().get_size():
            raise InputError(
                self._path,
                f"the shape of {self.name}, {self._shape}, does not match its {stored:,} stored bytes. "
                "Copy or export the file again.",
            )
        if stored and as_stored and (offset := identifier.get_offset()) is not None:
            self._raw = RawSource(holder, offset, Volume.plain(self._shape, self._dtype))
            self._read = self._raw.read

    def read(self, region: Region, out: np.ndarray) -> None:
        # Refused here and not on opening, since such a file is valid and a dry run can describe it.
        if self._hollow:
            raise InputError(
                self._path,
                f"{self.name} claims {format_bytes(self.volume.nbytes)}, but the file stores almost none of "
                "it. Check that it was written completely.",
            )
        with tree.parsing(self._path):
            self._read(region, out.view(self._dtype))
        for value in self._also_missing:
            out[out == value] = self.volume.fill

    def close(self) -> None:
        if self._raw is not None:
            self._raw.close()
        self._dataset.id.close()
        if self._file is not None:
            self._file.close()

    @functools.cached_property
    def _fill(self) -> np.ndarray:
        value = np.zeros(1, self._dtype)
        properties = self._dataset.id.get_create_plist()
        if properties.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED:
            properties.get_fill_value(value)
        return value

    @functools.cached_property
    def _every_chunk_is_stored(self) -> bool:
        counts = (-(-length // step) for length, step in zip(self._shape, self._chunks, strict=True))
        return bool(self._dataset.id.get_num_chunks() >= math.prod(counts))

    def _read_through_library(self, region: Region, out: np.ndarray) -> None:
        # The library leaves unwritten voxels untouched if the file says never to fill.
        out[...] = self._fill[0]
        for in_dataset, in_out in chunk_batches(region, self._chunks, filters.CHUNKS_PER_CALL):
            self._dataset.read_direct(out, in_dataset, in_out)

    def _read_external(self, region: Region, out: np.ndarray) -> None:
        starts, length = runs(self._shape, region, out.itemsize)
        wanted = list(starts)
        view = byte_view(out)
        stop = 0
        for segment in self._segments:
            first, stop = stop, stop + segment.length
            if stop <= wanted[0] or first >= wanted[-1] + length:
                continue
            with segment.path.open("rb") as file:
                for index, start in enumerate(wanted):
                    low, high = max(start, first), min(start + length, stop)
                    if low < high:
                        file.seek(segment.offset + low - first)
                        at = index * length + low - start
                        if file.readinto(view[at : at + high - low]) < high - low:
                            raise truncated(segment.path, "it ends inside the voxel data")

    def _read_chunks(self, region: Region, out: np.ndarray) -> None:
        # A region that is one whole chunk is decoded in place.
        in_place = out.shape == self._chunks and not any(
            part.start % length for part, length in zip(region, self._chunks, strict=True)
        )
        chunk = out if in_place else np.empty(self._chunks, self._dtype)
        chunk_bytes = chunk.reshape(-1).view(np.uint8)
        stored = np.empty(filters.most_stored_bytes(chunk.nbytes), np.uint8)
        for corner, in_chunk, in_out in chunks_in(region, self._chunks):
            decoded = self._decode(corner, stored, chunk_bytes)
            if decoded is None:
                out[in_out] = self._read_unusual_chunk(corner, in_chunk)
            elif decoded is not chunk_bytes:
                out[in_out] = decoded.view(self._dtype).reshape(self._chunks)[in_chunk]
            elif not in_place:
                out[in_out] = chunk[in_chunk]

    def _decode(self, corner: Shape, stored: np.ndarray, out: np.ndarray) -> np.ndarray | None:
        """A chunk's bytes, or None if the library must read it."""
        try:
            # Asking first whether the chunk exists would scan the whole index each time.
            skipped, data = self._dataset.id.read_direct_chunk(corner, out=stored)
        except (OSError, RuntimeError, ValueError, MemoryError, OverflowError):
            if self._every_chunk_is_stored:
                raise self._damaged(corner, "the index does not lead to it") from None
            return None
        if len(data) == out.size and self._pipeline and self._overhangs(corner):
            return None  # A writer may leave edge chunks unfiltered, and the mask does not say so.
        try:
            return filters.decode(stored[: len(data)], self._pipeline, skipped, out)
        except filters.BadChunk as error:
            raise self._damaged(corner, str(error)) from error

    def _overhangs(self, corner: Shape) -> bool:
        return any(
            at + step > length for at, step, length in zip(corner, self._chunks, self._shape, strict=True)
        )

    def _read_unusual_chunk(self, corner: Shape, in_chunk: Region) -> np.ndarray:
        filters.require_filters(self._path, str(self.name), self._pipeline)
        region = tuple(
            slice(at + part.start, at + part.stop) for at, part in zip(corner, in_chunk, strict=True)
        )
        values = np.empty([part.stop - part.start for part in region], self._dtype)
        self._read_through_library(region, values)
        return values

    def _damaged(self, corner: Shape, cause: str) -> InputError:
        return InputError(
            self._path, f"the chunk of {self.name} at {corner} is damaged ({cause}). Copy or export it again."
        )


def _external_segments(path: Path, name: str, dataset: h5py.Dataset) -> list[_Segment]:
    segments = []
    remaining = dataset.nbytes
    for stated, offset, length in dataset.external or ():
        length = min(length, remaining)
        if length:
            found = _locate(path, name, dataset, os.fsdecode(stated), "HDF5_EXTFILE_PREFIX")
            if offset < 0:
                raise damaged(path, f"{name} starts at byte {offset} of {found}")
            if found.stat().st_size < offset + length:
                raise truncated(found, f"{path.name} expects {offset + length:,} bytes in it")
            segments.append(_Segment(found, offset, length))
            remaining -= length
    if remaining:
        raise truncated(path, f"the external storage of {name} is smaller than its shape")
    return segments


def _virtual_sources(
    path: Path, name: str, dataset: h5py.Dataset, depth: int = 0
) -> tuple[list[Path], Shape | None]:
    """The files of a virtual dataset, and their largest chunks.

    The library reads a missing source as fill values, so each is checked here.
    """
    if depth > _MAX_NESTING:
        raise InputError(path, f"the virtual dataset {name} is built from itself. Export it again.")
    properties = dataset.id.get_create_plist()
    files: list[Path] = []
    chunks: list[Shape | None] = []
    for index in range(properties.get_virtual_count()):
        stated, source_name = properties.get_virtual_filename(index), properties.get_virtual_dsetname(index)
        if "%b" in (stated + source_name).replace("%%", ""):
            raise InputError(
                path,
                f"{name} finds its sources by a pattern, so a missing one cannot be noticed. "
                "Copy it to a plain dataset with h5repack.",
            )
        stated, source_name = stated.replace("%%", "%"), source_name.replace("%%", "%")
        found = (
            tree.file_of(dataset)
            if stated == "."
            else _locate(path, name, dataset, stated, "HDF5_VDS_PREFIX")
        )
        files.append(found)
        with tree.open_file(found) as file:
            source = tree.find(file, source_name, files)
            if not isinstance(source, h5py.Dataset) or not _covers(source, properties, index):
                raise InputError(
                    path,
                    f"{name} takes voxels from {source_name} in {found}, which is missing or too small. "
                    "Restore that dataset.",
                )
            filters.require_filters(found, source_name, filters.pipeline_of(source))
            chunks.append(source.chunks)
            if source.is_virtual:
                nested, chunks[-1] = _virtual_sources(found, source_name, source, depth + 1)
                files += nested
            elif source.external:
                files += [part.path for part in _external_segments(found, source_name, source)]
                # The library reads these itself, and looks for them in the working folder.
                files += filter(Path.is_file, (Path(os.fsdecode(part[0])) for part in source.external))
    return files, max(filter(None, chunks), key=math.prod, default=None)


def _covers(source: h5py.Dataset, properties: h5py.h5p.PropDCID, index: int) -> bool:
    wanted = properties.get_virtual_srcspace(index)
    kind = wanted.get_select_type()
    if kind == h5py.h5s.SEL_ALL:
        return bool(source.size == properties.get_virtual_vspace(index).get_select_npoints())
    if kind == h5py.h5s.SEL_NONE:
        return True
    if wanted.is_regular_hyperslab() and any(
        h5py.h5s.UNLIMITED in counts for counts in wanted.get_regular_hyperslab()
    ):
        return True
    _, last = wanted.get_select_bounds()
    return len(last) == source.ndim and all(
        at < length for at, length in zip(last, source.shape, strict=True)
    )


def _locate(path: Path, name: str, dataset: h5py.Dataset, stated: str, prefix_variable: str) -> Path:
    if found := tree.locate(tree.file_of(dataset), stated, prefix_variable):
        return found
    raise InputError(
        path, f"{name} takes its voxels from {stated}, which is missing. Put that file beside this one."
    )
