"""The usual chunks of a local array, coded by the thread that holds the block, while they are in its cache.

That takes about two thirds of tensorstore's time. Shards, tiny chunks and rarer codecs are left to tensorstore.
"""

from __future__ import annotations

import itertools
import math
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from poolcli.errors import InputError, missing_extra
from poolcli.formats.base import Source
from poolcli.formats.zarr.store import TEMPORARY_SUFFIX, Json
from poolcli.model.access import Access
from poolcli.model.volume import Region, Shape, Volume
from poolcli.storage.local import patiently

try:
    import google_crc32c
except ImportError as error:
    raise missing_extra("The ome-zarr format", "zarr") from error

SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")

# The interpreter's share of a smaller chunk would hold other threads up.
_CHUNK_BYTES = range(2**16, 2**26 + 1)
_CRC_OF_CHECKED = 0x48674BC7  # That of any bytes which end in their own.
_BLOSC_SIZES = struct.Struct("<4xI4xI")
_SPARSE_STEP = 4099


class Undecodable(Exception):
    """A chunk is damaged or cannot be read."""


@dataclass(frozen=True)
class ChunkFiles:
    """An array in C order and this machine's byte order, with a file for each chunk."""

    prefix: str
    separator: str
    chunks: Shape
    dtype: np.dtype
    codec: str | None
    settings: Json
    has_crc: bool

    @classmethod
    def of(cls, folder: object, metadata: Json) -> ChunkFiles | None:
        """None unless the array is of this kind. `metadata` is spelled as tensorstore spells it."""
        if not (isinstance(folder, Path) and np.little_endian):
            return None
        if metadata["zarr_format"] == 2:
            dtype, chunks = np.dtype(metadata["dtype"]), metadata["chunks"]
            is_plain = metadata["order"] == "C" and dtype.isnative
            steps = {step["id"]: step for step in [metadata["compressor"]] if step}
            start, separator = "", metadata["dimension_separator"]
        else:
            dtype = np.dtype(metadata["data_type"])
            chunks = metadata["chunk_grid"]["configuration"]["chunk_shape"]
            steps = {step["name"]: step.get("configuration", {}) for step in metadata["codecs"]}
            is_plain = len(steps) == len(metadata["codecs"]) and next(iter(steps), "") == "bytes"
            is_plain = is_plain and steps.pop("bytes").get("endian") != "big"
            keys = metadata["chunk_key_encoding"]
            is_default = keys["name"] == "default"
            separator = keys.get("configuration", {}).get("separator", "/" if is_default else ".")
            start = f"c{separator}" * is_default
        has_crc = list(steps)[-1:] == ["crc32c"]
        codec, *others = list(steps)[: len(steps) - has_crc] or [None]
        is_plain = is_plain and not others and codec in (None, "blosc", "zstd", "gzip") and dtype.kind != "b"
        if not is_plain or math.prod(chunks) * dtype.itemsize not in _CHUNK_BYTES:
            return None
        prefix = os.path.join(folder.absolute(), start)
        return cls(prefix, separator, tuple(chunks), dtype, codec, steps.get(codec, {}), has_crc)

    def access(self, shape: Shape) -> Access:
        """One chunk at a time is in memory: plain, coded, and coded with its checksum."""
        call_bytes = 3 * math.prod(self.chunks) * self.dtype.itemsize
        return Access(chunks=tuple(map(min, self.chunks, shape)), call_bytes=call_bytes)

    def read(self, region: Region, out: np.ndarray, fill: object) -> None:
        chunk = np.empty(self.chunks, self.dtype)
        plain = chunk.reshape(-1).view(np.uint8)
        for path, in_chunk, in_block in self._pieces(region):
            try:
                with open(path, "rb", buffering=0) as file:
                    if os.fstat(file.fileno()).st_size > 2 * len(plain):
                        raise Undecodable
                    coded = file.readall()
            except FileNotFoundError:
                out[in_block] = fill
            except OSError as error:
                raise Undecodable from error
            else:
                self._decode(coded, plain)
                _copy(out[in_block], chunk[in_chunk])

    def write(self, region: Region, block: np.ndarray) -> None:
        """`region` has whole chunks, but for those at the array's end. The fill value is zero."""
        chunk = np.empty(self.chunks, self.dtype)
        plain = chunk.reshape(-1).view(np.uint8)
        room = np.empty(len(plain) + len(plain) // 64, np.uint8)  # Noise grows a little.
        for path, in_chunk, in_block in self._pieces(region):
            if (part := block[in_block]).shape != self.chunks:
                plain[:] = 0
            _copy(chunk[in_chunk], part)
            if plain[::_SPARSE_STEP].max() or plain.max():
                _replace(path, self._encode(plain, room))
            else:
                Path(path).unlink(missing_ok=True)

    def _pieces(self, region: Region) -> Iterator[tuple[str, Region, Region]]:
        """For each chunk that the region meets: its file, and where they overlap in it and in the region."""
        for piece in itertools.product(*map(_cut, region, self.chunks)):
            names, in_chunk, in_block = zip(*piece, strict=True)
            yield self.prefix + self.separator.join(names), in_chunk, in_block

    def _encode(self, plain: np.ndarray, room: np.ndarray) -> np.ndarray:
        """The file's content, which may lie in `room`."""
        import imagecodecs

        settings = self.settings
        if self.codec == "blosc":
            shuffle = settings["shuffle"]
            coded = imagecodecs.blosc_encode(
                plain,
                settings["clevel"],
                compressor=settings["cname"],
                shuffle=SHUFFLES.index(shuffle) if shuffle in SHUFFLES else shuffle,
                typesize=self.dtype.itemsize,
                numthreads=1,
                out=room,
            )
        elif self.codec == "zstd":
            import zstandard  # imagecodecs writes no checksum.

            checksum = settings.get("checksum", False)
            coded = zstandard.ZstdCompressor(settings["level"], write_checksum=checksum).compress(plain.data)
            coded = np.frombuffer(coded, np.uint8)
        else:
            coded = imagecodecs.gzip_encode(plain, settings["level"], out=room) if self.codec else plain
        if not self.has_crc:
            return coded
        room[: len(coded)] = coded  # Nothing moves if it is there already.
        room[len(coded) :][:4] = np.array([google_crc32c.value(coded)], "<u4").view(np.uint8)
        return room[: len(coded) + 4]

    def _decode(self, content: bytes, plain: np.ndarray) -> None:
        import imagecodecs

        if self.has_crc and google_crc32c.value(content) != _CRC_OF_CHECKED:
            raise Undecodable
        coded = memoryview(content)[: -4 if self.has_crc else None]
        try:
            if self.codec == "blosc":
                # Blosc reads as many bytes as its header claims.
                if _BLOSC_SIZES.unpack_from(coded) != (len(plain), len(coded)):
                    raise Undecodable
                size = len(imagecodecs.blosc_decode(coded, numthreads=1, out=plain.data))
            elif self.codec:
                decode = imagecodecs.zstd_decode if self.codec == "zstd" else imagecodecs.gzip_decode
                size = len(decode(coded, out=plain.data))
            else:
                plain.data[:], size = coded, len(coded)
        except (RuntimeError, ValueError, IndexError, struct.error) as error:
            raise Undecodable from error
        if size != len(plain):
            raise Undecodable


class ChunkSource(Source):
    """An array of poolcli's own, which is read back without loading tensorstore."""

    def __init__(self, path: Path, files: ChunkFiles, volume: Volume) -> None:
        self._files, self.files, self.volume, self.access = files, (path,), volume, files.access(volume.shape)

    def read(self, region: Region, out: np.ndarray) -> None:
        try:
            self._files.read(region, out, 0)
        except Undecodable as error:
            problem = "a chunk of the unfinished store cannot be read back. Delete that store, and run again."
            raise InputError(self.files[0], problem) from error


def _cut(span: slice, size: int) -> Iterator[tuple[str, slice, slice]]:
    for edge in range(span.start // size * size, span.stop, size):
        start, stop = max(edge, span.start), min(edge + size, span.stop)
        yield (
            str(edge // size),
            slice(start - edge, stop - edge),
            slice(start - span.start, stop - span.start),
        )


def _copy(target: np.ndarray, source: np.ndarray) -> None:
    """NumPy copies short rows faster if each is one item."""
    if target.dtype == source.dtype and target.strides[-1] == source.strides[-1] == source.itemsize:
        row = f"V{source.shape[-1] * source.itemsize}"
        target, source = target.view(row), source.view(row)
    target[...] = source


def _replace(path: str, content: np.ndarray) -> None:
    """The temporary name is the writer's own, since a cluster may run one block twice."""
    temporary = f"{path}.{os.urandom(8).hex()}{TEMPORARY_SUFFIX}"
    try:
        Path(temporary).write_bytes(content.data)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        Path(temporary).write_bytes(content.data)
    patiently(os.replace, temporary, path)
