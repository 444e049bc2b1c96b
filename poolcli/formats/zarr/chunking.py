"""The chunks and shards of an output: the user's, else the input's, else cubes of about a mebibyte."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from poolcli.errors import OutputError
from poolcli.formats.base import Target
from poolcli.formats.fitting import MovedFrom
from poolcli.model.units import format_bytes
from poolcli.model.volume import Shape, Volume

_DEFAULT_BYTES = 2**20
_SMALL_BYTES = 2**16
# A chunk or shard is written from memory in one piece, so one that nobody asked for stays modest.
_MAX_INHERITED_BYTES = 32 * 2**20
_MAX_CHUNK_BYTES = 2**31 - 32  # Blosc's limit.
_MAX_CHUNKS_PER_SHARD = 2**20
_INDEX_ENTRY_BYTES = 16

Lengths = list[int | None]
"""One for each axis; None leaves it free."""


class Chunking(NamedTuple):
    chunks: Shape
    shards: Shape | None

    @property
    def per_file(self) -> Shape:
        return self.shards or self.chunks

    @property
    def index_bytes(self) -> int:
        return math.prod(self.shards) // math.prod(self.chunks) * _INDEX_ENTRY_BYTES if self.shards else 0

    def clipped(self, shape: Shape) -> Chunking:
        """No chunk longer than the volume, and no shard with more chunks than cover it."""
        chunks = tuple(map(min, self.chunks, shape))
        if self.shards is None:
            return Chunking(chunks, None)
        per_axis = zip(self.shards, self.chunks, chunks, shape, strict=True)
        return Chunking(
            chunks, tuple(min(shard // old, -(-length // new)) * new for shard, old, new, length in per_axis)
        )


def choose_chunking(volume: Volume, moved_from: MovedFrom, target: Target, old: Chunking | None) -> Chunking:
    """The chunking for `volume`, whose axes are already moved. `old` is a Zarr input's."""

    def moved(per_axis: Sequence[int | None] | None) -> Lengths:
        return [None if per_axis is None or axis is None else per_axis[axis] for axis in moved_from]

    asked_chunks, asked_shards = moved(target.chunks), moved(target.shards)
    _check_options(volume, target, asked_chunks, asked_shards)
    itemsize = volume.dtype.itemsize
    if old:
        inherited = zip(moved(old.chunks), volume.shape, strict=True)
        usual = _halved([min(chunk or 1, length) for chunk, length in inherited], itemsize)
    else:
        usual = _default_chunks(volume)
    chunks = tuple(
        asked or (_divisor_near(shard, chunk) if shard else chunk)
        for asked, shard, chunk in zip(asked_chunks, asked_shards, usual, strict=True)
    )
    chunking = Chunking(chunks, None)
    if target.shards is not None:
        chunking = Chunking(
            chunks, tuple(shard or chunk for shard, chunk in zip(asked_shards, chunks, strict=True))
        )
    elif old and old.shards and target.ngff != "0.4":
        chunks = chunking.clipped(volume.shape).chunks
        spans = zip(moved(old.shards), volume.shape, chunks, strict=True)
        counts = [-(-min(shard or 1, length) // chunk) for shard, length, chunk in spans]
        counts = _halved(counts, math.prod(chunks) * itemsize)
        chunking = Chunking(chunks, tuple(count * chunk for count, chunk in zip(counts, chunks, strict=True)))
    _check_sizes(chunking.clipped(volume.shape), itemsize, target)
    return chunking


def _check_options(volume: Volume, target: Target, chunks: Lengths, shards: Lengths) -> None:
    if target.shards is not None and target.ngff == "0.4":
        raise OutputError(target.path, "OME-Zarr 0.4 has no shards. Leave out --shards or --ngff 0.4.")
    for letter, chunk, shard in zip(volume.axes, chunks, shards, strict=True):
        if any(length is not None and length < 1 for length in (chunk, shard)):
            raise OutputError(target.path, f"--chunks and --shards must be 1 or more on axis {letter}.")
        if chunk and shard and shard % chunk:
            raise OutputError(
                target.path,
                f"on axis {letter}, a shard of {shard} does not hold whole chunks of {chunk}. "
                "Make --shards a multiple of --chunks.",
            )


def _check_sizes(chunking: Chunking, itemsize: int, target: Target) -> None:
    voxels = math.prod(chunking.chunks)
    if voxels * itemsize > _MAX_CHUNK_BYTES:
        raise OutputError(
            target.path,
            f"a chunk of {chunking.chunks} takes {format_bytes(voxels * itemsize)}. Keep --chunks under 2 GiB.",
        )
    if chunking.shards and math.prod(chunking.shards) // voxels > _MAX_CHUNKS_PER_SHARD:
        raise OutputError(
            target.path,
            f"a shard of {chunking.shards} holds over {_MAX_CHUNKS_PER_SHARD} chunks of {chunking.chunks}. "
            "Use larger --chunks or smaller --shards.",
        )


def _default_chunks(volume: Volume) -> list[int]:
    """Viewers fetch one time point and channel at a time, so only a tiny volume's chunks span several."""
    chunks = [1] * volume.ndim
    for axes, limit in ((volume.spatial_axes, _DEFAULT_BYTES), (range(volume.ndim), _SMALL_BYTES)):
        while 2 * math.prod(chunks) * volume.dtype.itemsize <= limit:
            growing = [axis for axis in reversed(axes) if chunks[axis] < volume.shape[axis]]
            if not growing:
                break
            axis = min(growing, key=chunks.__getitem__)
            chunks[axis] = min(2 * chunks[axis], volume.shape[axis])
    return chunks


def _halved(lengths: list[int], unit_bytes: int) -> list[int]:
    while math.prod(lengths) * unit_bytes > _MAX_INHERITED_BYTES and max(lengths) > 1:
        longest = lengths.index(max(lengths))
        lengths[longest] = -(-lengths[longest] // 2)
    return lengths


def _divisor_near(shard: int, chunk: int) -> int:
    """The chunk length closest to `chunk`, by ratio, that divides `shard`."""
    low = [length for length in range(1, min(math.isqrt(shard), 2**16) + 1) if shard % length == 0]
    return min(low + [shard // length for length in low], key=lambda length: abs(math.log(length / chunk)))
