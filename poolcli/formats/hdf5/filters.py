"""HDF5's filter pipeline, run outside the library so that many threads can code chunks at once."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import h5py
import imagecodecs
import numpy as np

from poolcli.errors import InputError

DEFLATE, SHUFFLE, FLETCHER32, ZSTD = 1, 2, 3, 32015
_SZIP, _BITSHUFFLE, _BLOSC2 = 4, 32008, 32026
_OWN = (DEFLATE, SHUFFLE, FLETCHER32, ZSTD)
_CODEC_NAMES = {
    DEFLATE: "gzip",
    ZSTD: "zstd",
    307: "bzip2",
    32000: "lzf",
    32001: "blosc",
    32004: "lz4",
    _BITSHUFFLE: "bitshuffle",
    # Lossless, but their settings depend on the chunks' type and shape.
    _SZIP: "gzip",
    _BLOSC2: "zstd",
}
_ISAL_LEVEL = 1
_ZSTD_LEVEL = 3
CHUNKS_PER_CALL = 512
"""The library spends kilobytes on each chunk of a selection, however small the chunks are."""


class BadChunk(Exception):
    """A chunk's stored bytes cannot be decoded."""


class Filter(NamedTuple):
    id: int
    values: tuple[int, ...] = ()


Pipeline = tuple[Filter, ...]


def pipeline_of(dataset: h5py.Dataset) -> Pipeline:
    properties = dataset.id.get_create_plist()
    found = (properties.get_filter(index) for index in range(properties.get_nfilters()))
    return tuple(Filter(code, tuple(values)) for code, _, values, _ in found)


def is_own(pipeline: Pipeline) -> bool:
    return all(step.id in _OWN for step in pipeline)


def missing_filters(pipeline: Pipeline) -> list[int]:
    """Make the library ready to run a pipeline, and return the filters that it still lacks."""
    if all(h5py.h5z.filter_avail(step.id) for step in pipeline):
        return []
    import hdf5plugin  # noqa: F401

    return [step.id for step in pipeline if not h5py.h5z.filter_avail(step.id)]


def require_filters(path: Path, name: str, pipeline: Pipeline) -> None:
    if missing := missing_filters(pipeline):
        raise InputError(
            path,
            f"{name} needs HDF5 filter {missing[0]}, which is not installed. "
            "Point HDF5_PLUGIN_PATH at its plug-in, or save the array with gzip.",
        )


def codec_name(pipeline: Pipeline) -> str | None:
    """The lossless codec that an output should use to be compressed alike."""
    return next((_CODEC_NAMES[step.id] for step in reversed(pipeline) if step.id in _CODEC_NAMES), None)


def output_pipeline(codec: str | None, inherited: Pipeline, itemsize: int, *, shuffle: bool) -> Pipeline:
    """The filters for `codec`, with the input's settings and checksum. `shuffle` is for a new codec."""
    old = {step.id: step for step in inherited}
    steps = []
    if codec is not None:
        code = next(code for code, name in _CODEC_NAMES.items() if name == codec)
        if SHUFFLE in old or (shuffle and code not in old and itemsize > 1):
            steps.append(Filter(SHUFFLE, (itemsize,)))
        values = old[code].values if code in old else {DEFLATE: (4,), ZSTD: (_ZSTD_LEVEL,)}.get(code, ())
        # Bitshuffle puts three values of its own before those that it is given.
        steps.append(Filter(code, values[3:] if code == _BITSHUFFLE else values))
    if FLETCHER32 in old:
        steps.append(Filter(FLETCHER32))
    return tuple(steps)


def most_stored_bytes(chunk_bytes: int) -> int:
    """A bound on a chunk's size at any stage of a pipeline, which can make noise a little larger."""
    return chunk_bytes + chunk_bytes // 4 + 1024


def decode(data: np.ndarray, pipeline: Pipeline, skipped: int, out: np.ndarray) -> np.ndarray:
    """Undo the filters that the mask `skipped` does not name. All arrays are bytes.

    The result has the length of `out`, and is `out` itself if the last step could write there.
    """
    steps = [step for index, step in enumerate(pipeline) if not skipped >> index & 1]
    while steps:
        step = steps.pop()
        if step.id == FLETCHER32:
            data = _without_checksum(data)
            continue
        room = np.empty(most_stored_bytes(out.size), np.uint8) if steps else out
        if step.id == SHUFFLE:
            if data.size > room.size or not (step.values and step.values[0]):
                raise BadChunk("it cannot be unshuffled")
            data = _unshuffle(data, step.values[0], room[: data.size])
        else:
            inflate = imagecodecs.deflate_decode if step.id == DEFLATE else imagecodecs.zstd_decode
            try:
                data = room[: len(inflate(data, out=room))]
            except (RuntimeError, ValueError) as error:
                raise BadChunk(str(error)) from error
        if room is out and data.size == out.size:
            return out
    if data.size != out.size:
        raise BadChunk(f"it holds {data.size:,} bytes, not {out.size:,}")
    return data


def encode(data: np.ndarray, pipeline: Pipeline) -> bytes:
    """One chunk's bytes as they are stored."""
    coded: np.ndarray | bytes = data
    for step in pipeline:
        if step.id == SHUFFLE:
            coded = _shuffle(np.frombuffer(coded, np.uint8), step.values[0])
        elif step.id == DEFLATE:
            from isal import isal_zlib

            coded = isal_zlib.compress(coded, _ISAL_LEVEL)
        elif step.id == ZSTD:
            coded = imagecodecs.zstd_encode(coded, level=_ZSTD_LEVEL)
        else:
            coded = bytes(coded) + imagecodecs.h5checksum_fletcher32(coded).to_bytes(4, "little")
    return bytes(coded)


def _without_checksum(data: np.ndarray) -> np.ndarray:
    stated = data[-4:].tobytes()
    found = imagecodecs.h5checksum_fletcher32(data[:-4]).to_bytes(4, "little") if data.size > 4 else b"    "
    # Before 1.6.3 the library swapped the bytes of each half.
    if stated not in (found, bytes((found[1], found[0], found[3], found[2]))):
        raise BadChunk("its checksum is wrong")
    return data[:-4]


def _shuffle(data: np.ndarray, itemsize: int) -> np.ndarray:
    planes = np.empty((itemsize, data.size // itemsize), np.uint8)
    if itemsize == 2:
        # Narrowing casts are vectorised, and strided copies are not.
        words = data.view("<u2")
        planes[0] = words
        planes[1] = words >> 8
    else:
        planes[...] = data.reshape(-1, itemsize).T
    return planes.reshape(-1)


def _unshuffle(data: np.ndarray, itemsize: int, out: np.ndarray) -> np.ndarray:
    length = data.size - data.size % itemsize
    planes = data[:length].reshape(itemsize, -1)
    if itemsize == 2:
        words = out[:length].view("<u2")
        words[...] = planes[1]
        words <<= 8
        words |= planes[0]
    else:
        for index, plane in enumerate(planes):
            out[index:length:itemsize] = plane
    out[length:] = data[length:]
    return out
