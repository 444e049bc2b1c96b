"""One Zarr array: its metadata and codecs in versions 2 and 3, and its voxels through tensorstore."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from poolcli.errors import InputError, damaged, missing_extra, one_line, without_secrets
from poolcli.formats.base import MAX_METADATA_BYTES, Source, codec_threads
from poolcli.formats.zarr.chunking import Chunking
from poolcli.formats.zarr.chunks import SHUFFLES, ChunkFiles, Undecodable
from poolcli.formats.zarr.store import METADATA_FILES, Json, Node, array_files, as_object, read_file
from poolcli.model.access import Access
from poolcli.model.grid import chunk_batches
from poolcli.model.units import format_bytes
from poolcli.model.volume import Region, Shape, Volume
from poolcli.storage.remote import AnyPath, Url, versions

NUMERIC_TYPES = {np.dtype(code).name for code in "?bBhHiIqQefdFD"}

_CONTEXT = {
    "cache_pool": {"total_bytes_limit": 0},
    "file_io_sync": False,
    # Each write still goes to a file of its own and is then renamed. Locks would add nothing, since writers
    # own whole chunks, and many cluster file systems lack them.
    "file_io_locking": {"mode": "none"},
}
_MIN_BATCH_BYTES = 2**20
_CHUNK_OVERHEAD_BYTES = 2**12
_MAX_CHUNK_BYTES = 16 * 2**30
_PEEKED_ENTRIES = 16
_WATCHED_CHUNKS = 32
_MOST_PROBED_CHUNKS = 4096

_V2_KEYS = ("zarr_format", "shape", "chunks", "dtype", "compressor", "fill_value", "order")
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_COMPRESSORS = {2: ("blosc", "zstd", "gzip", "zlib", "bz2"), 3: ("blosc", "zstd", "gzip")}
_LEVELS = {"zstd": range(-131072, 23), "bz2": range(1, 10)}
_BLOSC_NAMES = ("blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd")


@dataclass(frozen=True)
class Codec:
    name: str
    level: int = 1
    blosc_name: str = "lz4"
    shuffle: str = "shuffle"
    crc: bool = False
    """A checksum follows each chunk, which only version 3 allows."""

    @classmethod
    def stated(cls, name: str, settings: Json, crc: bool = False) -> Codec:
        """A store's compressor, with the usual value for each setting that could not be written with."""
        level = settings.get("clevel", 5) if name == "blosc" else settings.get("level", 1)
        if type(level) is not int or level not in _LEVELS.get(name, range(10)):
            level = 6  # It is what zlib means by -1.
        blosc_name, shuffle = settings.get("cname"), settings.get("shuffle")
        if shuffle not in SHUFFLES:
            shuffle = SHUFFLES[shuffle] if type(shuffle) is int and 0 <= shuffle <= 2 else "shuffle"
        return cls(name, level, blosc_name if blosc_name in _BLOSC_NAMES else "lz4", shuffle, crc)

    def as_v2(self) -> Json:
        if self.name != "blosc":
            return {"id": self.name, "level": self.level}
        return {"id": "blosc", **self._blosc_settings(), "shuffle": SHUFFLES.index(self.shuffle)}

    def as_v3(self, itemsize: int) -> Json:
        if self.name == "blosc":
            settings = {**self._blosc_settings(), "shuffle": self.shuffle, "typesize": itemsize}
            return {"name": "blosc", "configuration": settings}
        if self.name == "zstd":
            return {"name": "zstd", "configuration": {"level": self.level, "checksum": True}}
        # Version 3 has neither zlib nor bz2.
        return {"name": "gzip", "configuration": {"level": self.level}}

    def _blosc_settings(self) -> Json:
        return {"cname": self.blosc_name, "clevel": self.level, "blocksize": 0}


def new_metadata(
    zarr_format: int,
    volume: Volume,
    chunking: Chunking,
    codec: Codec | None,
    names: list[str],
    attributes: Json,
) -> dict[str, Json]:
    """The metadata files of an array to write. The array's own comes last."""
    dtype = volume.dtype
    common = {
        "zarr_format": zarr_format,
        "shape": [int(length) for length in volume.shape],
        "fill_value": {"b": False, "f": 0.0, "c": [0.0, 0.0]}.get(dtype.kind, 0),
    }
    chunks, file_shape = ([int(length) for length in each] for each in (chunking.chunks, chunking.per_file))
    if zarr_format == 2:
        metadata: Json = {
            "chunks": chunks,
            "dtype": dtype.newbyteorder("<").str,
            "compressor": codec.as_v2() if codec else None,
            "order": "C",
            "filters": None,
            "dimension_separator": "/",
        }
        return {".zattrs": {"_ARRAY_DIMENSIONS": names, **attributes}, ".zarray": common | metadata}
    codecs: list[Json] = [_LITTLE_ENDIAN]
    if codec:
        codecs += [codec.as_v3(dtype.itemsize), *([{"name": "crc32c"}] if codec.crc else [])]
    if chunking.shards:
        sharding = {
            "chunk_shape": chunks,
            "codecs": codecs,
            "index_codecs": [_LITTLE_ENDIAN, {"name": "crc32c"}],
            "index_location": "end",
        }
        codecs = [{"name": "sharding_indexed", "configuration": sharding}]
    metadata = {
        "node_type": "array",
        "data_type": dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": file_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "codecs": codecs,
        "dimension_names": names,
    }
    return {"zarr.json": common | metadata | ({"attributes": attributes} if attributes else {})}


def type_name(node: Node) -> str:
    if node.zarr_format == 3:
        return _extension(node.array.get("data_type"))[0]
    spelled = node.array.get("dtype")
    try:
        return np.dtype(spelled).name if isinstance(spelled, str) else "structured"
    except (TypeError, ValueError, SyntaxError):
        return str(spelled)


def open_stored(node: Node) -> tuple[Any, Chunking, Codec | None]:
    """An input's tensorstore array, and how it is stored."""
    if problem := path_problem(node.path):
        raise InputError(node.path, f"{problem}. Rename or move the store.")
    if (name := type_name(node)) not in NUMERIC_TYPES:
        raise InputError(
            node.path, f"its type is {name}. Save it as bool, integers, float16 to float64 or complex."
        )
    metadata, codec = _strict_v3(node) if node.zarr_format == 3 else _strict_v2(node)
    fill = metadata.get("fill_value")
    if isinstance(fill, int | float) and np.dtype(name).kind in "bc":
        metadata["fill_value"] = bool(fill) if name == "bool" else [fill, 0]
    try:
        array = open_array(node.path, metadata, assume_metadata=True)
    except ValueError as error:
        raise InputError(
            node.path, f"its metadata is damaged or unsupported ({_cause(error)}). Copy or export it again."
        ) from error
    chunks, outer = (
        tuple(each.shape or ()) for each in (array.chunk_layout.read_chunk, array.chunk_layout.write_chunk)
    )
    chunking = Chunking(chunks, None if outer == chunks else outer)
    if (size := math.prod(chunks) * np.dtype(name).itemsize) > _MAX_CHUNK_BYTES:
        raise InputError(
            node.path, f"each of its chunks takes {format_bytes(size)}. Save it with smaller chunks."
        )
    if (size := chunking.index_bytes) > MAX_METADATA_BYTES:
        raise InputError(
            node.path, f"each shard's index takes {format_bytes(size)}. Save it with smaller shards."
        )
    return array, chunking, codec


def _strict_v2(node: Node) -> tuple[Json, Codec | None]:
    """The metadata in the one spelling that tensorstore takes, and the compressor."""
    if missing := [key for key in _V2_KEYS if key not in node.array]:
        raise damaged(node.path, f".zarray has no {missing[0]}")
    filters = node.array.get("filters")
    steps = [*(filters if isinstance(filters, list) else [filters]), node.array["compressor"]]
    steps = [as_object(step) for step in steps if step]
    names = [str(step.get("id")) for step in steps]
    if len(names) > 1 or (names and names[0] not in _COMPRESSORS[2]):
        raise _unreadable(node, " and ".join(names))
    codec = Codec.stated(names[0], steps[0]) if steps else None
    return {key: node.array[key] for key in _V2_KEYS} | {
        "zarr_format": 2,
        "compressor": codec.as_v2() if codec else None,
        "filters": None,
        "dimension_separator": node.array.get("dimension_separator") or _separator_in_use(node),
    }, codec


def _separator_in_use(node: Node) -> str:
    """Early OME-Zarr nests its chunks without saying so. Read as flat, they would all seem absent."""
    if isinstance(node.path, Url):
        return _remote_separator(node, node.path)
    with os.scandir(node.path) as entries:
        first = itertools.islice(entries, _PEEKED_ENTRIES)
        return "/" if any(entry.name.isdigit() and entry.is_dir() for entry in first) else "."


def _remote_separator(node: Node, folder: Url) -> str:
    """Look for chunks under both spellings, until one is found."""
    try:
        spans = [
            range(-(-length // size)) for length, size in zip(node.shape, node.array["chunks"], strict=True)
        ]
    except (TypeError, ValueError, ZeroDivisionError):
        raise damaged(folder, "its chunks do not suit its shape") from None
    places = itertools.islice(_spread(spans), _MOST_PROBED_CHUNKS)
    while group := list(itertools.islice(places, _PEEKED_ENTRIES)):
        keys = [separator.join(map(str, place)) for place in group for separator in "./"]
        for key, version in zip(keys, versions(map(folder.joinpath, keys), unless_refused=True), strict=True):
            if version is not None:
                return "/" if "/" in key else "."
    if folder.server.is_bucket:
        return "/" if any(each.is_dir() for each in folder.iterdir()) else "."
    if math.prod(map(len, spans)) > _MOST_PROBED_CHUNKS:
        raise InputError(
            folder,
            "its .zarray has no dimension_separator, and no chunk shows it. Add it, or download the store.",
        )
    return "."


def _spread(spans: Sequence[range]) -> Iterator[Shape]:
    """Every place in a grid once, the first few from all over it."""
    count = math.prod(map(len, spans))
    step = next(each for each in itertools.count(round(count * 0.618)) if math.gcd(each, count) == 1)
    for turn in range(count):
        rest, place = turn * step % count, []
        for span in spans:
            rest, at = divmod(rest, len(span))
            place.append(span[at])
        yield tuple(place)


def _strict_v3(node: Node) -> tuple[Json, Codec | None]:
    """Like `_strict_v2`."""
    steps: dict[str, Json] = {}

    def strict(codecs: object) -> Iterator[Json]:
        for spelled in codecs if isinstance(codecs, list) else [codecs]:
            name, settings = _extension(spelled)
            name = "bytes" if name == "endian" else name.removeprefix("numcodecs.")
            steps[name] = settings
            if name in _COMPRESSORS[3]:
                settings = Codec.stated(name, settings).as_v3(itemsize=1)["configuration"]
            elif name == "sharding_indexed":
                inner = {key: list(strict(settings.get(key))) for key in ("index_codecs", "codecs")}
                settings = settings | inner
            elif name not in ("bytes", "transpose", "crc32c"):
                raise _unreadable(node, _extension(spelled)[0])
            yield {"name": name, "configuration": settings}

    metadata = {
        key: value
        for key, value in node.array.items()
        if key != "dimension_names"
        and not (key == "storage_transformers" and not value)
        and as_object(value).get("must_understand") is not False
    }
    for key in ("chunk_grid", "chunk_key_encoding"):
        metadata[key] = dict(zip(("name", "configuration"), _extension(node.array.get(key)), strict=True))
    metadata |= {
        "zarr_format": 3,
        "data_type": type_name(node),
        "codecs": list(strict(metadata.get("codecs"))),
    }
    # A shard's index has a checksum of its own, which says nothing of the chunks.
    chain = metadata["codecs"]
    while inner := [step for step in chain if step["name"] == "sharding_indexed"]:
        chain = inner[0]["configuration"]["codecs"]
    crc = any(step["name"] == "crc32c" for step in chain)
    return metadata, next(
        (Codec.stated(name, steps[name], crc) for name in steps if name in _COMPRESSORS[3]), None
    )


def _extension(spelled: object) -> tuple[str, Json]:
    """The name and configuration of a codec, grid, key encoding or type, which may be a bare name."""
    if isinstance(spelled, dict):
        return str(spelled.get("name")), as_object(spelled.get("configuration"))
    return str(spelled), {}


def _unreadable(node: Node, codecs: str) -> InputError:
    return InputError(
        node.path,
        f"its chunks are coded with {codecs}, which poolcli cannot read. "
        f"Save it with one of {', '.join(_COMPRESSORS[node.zarr_format])} and no filter.",
    )


def path_problem(path: AnyPath) -> str | None:
    """Why tensorstore cannot reach a folder, if so."""
    if isinstance(path, Url):
        return None
    spelled = path.resolve().as_posix() + "/"
    if re.search("[\ud800-\udfff]", spelled):
        return "the path of a Zarr store must be valid UTF-8"
    if found := re.search(r"\\\.{0,2}[\\/]|/\.{0,2}\\|\.__lock[\\/]", spelled):
        return f"the path of a Zarr store cannot contain {found[0]}"
    return None


def _tensorstore() -> Any:
    """It takes 25 MiB and a tenth of a second, which a run that only writes the usual chunks is spared."""
    try:
        import tensorstore
    except ImportError as error:
        raise missing_extra("The ome-zarr format", "zarr") from error
    return tensorstore


@functools.lru_cache(maxsize=64)
def _context(threads: int | None, opener: int) -> Any:
    """The arrays of a run share their codecs' threads. Runs that go side by side, on a thread each, do not."""
    return _tensorstore().Context(_CONTEXT | {"data_copy_concurrency": {"limit": threads or "shared"}})


def open_array(folder: AnyPath, metadata: Json, **options: bool) -> Any:
    """The array in a folder. What is stored there must mean the same as `metadata`."""
    context = _context(codec_threads.get(), threading.get_ident())
    if isinstance(folder, Url):
        files = folder.store()
    else:
        files = _tensorstore().KvStore.open({"driver": "file"}, context=context).result()
        # A path given in the spec would have its backslashes turned into slashes.
        files.path = folder.resolve().as_posix() + "/"
    metadata = {key: value for key, value in metadata.items() if key != "attributes"}
    spec = {"driver": "zarr3" if metadata["zarr_format"] == 3 else "zarr", "metadata": metadata}
    return _tensorstore().open(spec, kvstore=files, open=True, context=context, **options).result()


def _cause(error: Exception) -> str:
    """tensorstore's message without its status code and the debugging notes that follow it."""
    text = re.split(r" \[(?:source locations|tensorstore_spec|os_error_code)", without_secrets(str(error)))[0]
    return one_line(re.sub(r'^[A-Z_]+: |(?<=local file ")[^"]*(?=[^"]{60}")', "", text))


@contextlib.contextmanager
def file_errors(path: AnyPath, problem: str) -> Iterator[None]:
    """Raise tensorstore's errors as OSError or RemoteError, or as InputError where the content is at fault."""
    try:
        with path.server.asking(path) if isinstance(path, Url) else contextlib.nullcontext():
            yield
    except ValueError as error:
        if isinstance(path, Url):
            raise InputError(path, f"{problem} ({_cause(error)}). Copy or export it again.") from None
        if code := re.search(r"os_error_code='(\d+)'|OS error (\d+)", str(error)):
            number = int(code[1] or code[2])
            raise OSError(number, os.strerror(number), os.fspath(path)) from error
        if "local file" not in str(error):
            raise
        raise InputError(path, f"{problem} ({_cause(error)}). Copy or export it again.") from error


def coding_access(unit: Shape, chunking: Chunking, itemsize: int, path: AnyPath | None = None) -> Access:
    """Each chunk of a batch is in memory twice, coded and plain, and a batch is no larger than its block."""
    call_bytes = 2 * (math.prod(chunking.chunks) * itemsize + chunking.index_bytes)
    return Access(chunks=unit, call_bytes=call_bytes, block_copies=2.0, is_remote=isinstance(path, Url))


def batches(region: Region, unit: Shape, block: np.ndarray) -> Iterator[tuple[Region, np.ndarray]]:
    """Parts of a region, cut on edges of `unit`, each with its part of `block`.

    tensorstore loads all the chunks of a call at once, and a thin region touches many times its own size.
    """
    unit_bytes = max(math.prod(unit) * block.itemsize, _CHUNK_OVERHEAD_BYTES)
    most = max(max(block.nbytes, _MIN_BATCH_BYTES) // unit_bytes, 1)
    return ((batch, block[inside]) for batch, inside in chunk_batches(region, unit, most))


def write_chunks(array: Any, block: np.ndarray) -> None:
    """Write `block`. Nothing is still being written when this returns or raises."""
    # A plain write fails at its first error, while its other chunks go on. A transaction waits for them all.
    transaction = _tensorstore().Transaction()
    # This spares a copy. With the cache off, nothing reads the block once the write is done.
    array.with_transaction(transaction).write(block, can_reference_source_data_indefinitely=True).result()
    try:
        transaction.commit_sync()
    except KeyboardInterrupt:
        transaction.commit_async().exception()
        raise


class ZarrSource(Source):
    def __init__(self, path: AnyPath, array: Any, volume: Volume, chunking: Chunking) -> None:
        """`array` and `chunking` are in shown order."""
        self.volume = volume
        self.files = (path,)
        self.metadata_folders = [path]
        self._path = path
        self._array = array.transpose(list(volume.order))
        self._chunks = volume.to_storage(chunking.chunks)
        self._per_file = chunking.per_file
        clipped = tuple(map(min, self._chunks, volume.storage_shape))
        self.access = coding_access(clipped, chunking, volume.dtype.itemsize, path)
        self._chunk_files = ChunkFiles.of(path, array.spec().to_json(include_defaults=True)["metadata"])
        if self._chunk_files:
            self.access = self._chunk_files.access(volume.shape)

    def watched_files(self, region: Region = ()) -> Iterator[AnyPath | str]:
        metadata = (folder / name for folder in self.metadata_folders for name in METADATA_FILES[:-1])
        yield from (path for path in metadata if read_file(path) is not None)
        spans = (span for _, span in sorted(zip(self.volume.order, region, strict=False)))
        within = [
            range(span.start // size, -(-span.stop // size))
            for span, size in zip(spans, self._per_file, strict=False)
        ]
        if isinstance(self._path, Url):
            yield from self._some_chunks(within)
        else:
            yield from (
                path for path, indices in array_files(self._path, self.volume.ndim, within) if indices
            )

    def _some_chunks(self, within: Sequence[range]) -> Iterator[AnyPath]:
        """Each takes a request, so a few stand for all."""
        metadata = self._array.spec().to_json(include_defaults=True)["metadata"]
        name, settings = _extension(metadata.get("chunk_key_encoding", "v2"))
        separator = (
            settings.get("separator") or metadata.get("dimension_separator") or "./"[name == "default"]
        )
        whole = [
            range(-(-length // size)) for length, size in zip(self.volume.shape, self._per_file, strict=True)
        ]
        for place in itertools.islice(_spread(within or whole), _WATCHED_CHUNKS):
            yield self._path / separator.join(["c"] * (name == "default") + [*map(str, place)])

    def stored_regions(self) -> Iterator[Region] | None:
        return None if isinstance(self._path, Url) else self._stored_regions()

    def _stored_regions(self) -> Iterator[Region]:
        for _, indices in array_files(self._path, self.volume.ndim):
            if indices:
                spans = zip(indices, self._per_file, self.volume.shape, strict=True)
                region = [slice(at * size, min((at + 1) * size, length)) for at, size, length in spans]
                # An array that was made smaller may still have chunks past its end.
                if all(part.start < part.stop for part in region):
                    yield self.volume.to_storage(region)

    def read(self, region: Region, out: np.ndarray) -> None:
        if self._chunk_files:
            with contextlib.suppress(Undecodable):  # tensorstore says what is wrong.
                fill = self._array.fill_value
                self._chunk_files.read(region, out, 0 if fill is None else fill)
                return
        with file_errors(self._path, "a chunk is damaged or cut short"):
            for batch, part in batches(region, self._chunks, out):
                # Unlike read(), this decodes into the caller's buffer.
                _tensorstore().array(part, copy=False, write=True).write(self._array[batch]).result()
