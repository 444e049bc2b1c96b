"""Finding things in an HDF5 file: objects behind links, and attributes as plain values."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import traceback
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from poolcli.errors import InputError, damaged, one_line
from poolcli.formats.base import MAX_METADATA_BYTES
from poolcli.formats.choice import SeveralArrays
from poolcli.formats.streams import refuse_compressed

log = logging.getLogger(__name__)

Attributes = dict[str, Any]

_LIBRARY_ERRORS = (OSError, RuntimeError, LookupError, ValueError, TypeError, OverflowError, MemoryError)
_MOST_LINKS = 16
_MOST_ATTRIBUTE_VALUES = 2**20


class BrokenLink(SeveralArrays):
    """A soft or external link leads nowhere. Another array may still be picked."""


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Call the file damaged if h5py rejects it.

    h5py parses on every access and raises built-in types, so its errors are told from ours by their origin.
    """
    try:
        yield
    except _LIBRARY_ERRORS as error:
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        if not any(name.startswith("h5py.") for name in modules) or getattr(error, "errno", None):
            raise
        raise damaged(path, one_line(str(error)) or type(error).__name__) from error


def open_file(path: Path) -> h5py.File:
    refuse_compressed(path, "an HDF5 file")
    try:
        with parsing(path):
            # Blocks follow the chunks, so a chunk cache would only hold memory.
            return h5py.File(path, "r", rdcc_nbytes=0)
    except BlockingIOError as error:
        raise InputError(path, "another program is writing it. Close it there and try again.") from error


def file_of(item: h5py.HLObject) -> Path:
    """The file that really holds an object, which may be at the end of an external link."""
    return Path(os.fsdecode(h5py.h5f.get_name(item.id)))


def locate(holder: Path, stated: str, prefix_variable: str) -> Path | None:
    """The file that `holder` names, looked for in the library's order."""
    named = Path(stated)
    relative = Path(named.name) if named.is_absolute() else named
    prefixes = os.environ.get(prefix_variable, "").replace("${ORIGIN}", str(holder.parent)).split(os.pathsep)
    folders = [*map(Path, filter(None, prefixes)), holder.parent, Path(), holder.resolve().parent]
    candidates = [named] * named.is_absolute() + [folder / relative for folder in folders]
    return next(filter(os.path.isfile, candidates), None)


def find(start: h5py.Group, name: str, files: list[Path] | None = None, hops: int = 0) -> Any:
    """The object called `name`, or None. `files` gains each file that a link on the way leads through."""
    item = start["/"] if name.startswith("/") else start
    for part in name.split("/"):
        if part not in ("", "."):
            key = _encoded(part)
            if not isinstance(item, h5py.Group) or not item.id.links.exists(key):
                return None
            item = _follow(item, key, [] if files is None else files, hops)
    return item


def _follow(group: h5py.Group, key: bytes, files: list[Path], hops: int) -> h5py.HLObject:
    """Links are followed here, since the library does not tell which files it opens on the way."""
    kind = group.id.links.get_info(key).type
    if kind == h5py.h5l.TYPE_HARD:
        return group[key]
    item = None
    if hops < _MOST_LINKS and kind == h5py.h5l.TYPE_SOFT:
        item = find(group, _name(group.id.links.get_val(key)), files, hops + 1)
    elif hops < _MOST_LINKS:
        stated, inner = group.id.links.get_val(key)
        other = locate(file_of(group), os.fsdecode(stated), "HDF5_EXT_PREFIX")
        if other:
            files.append(other)
            try:
                item = find(open_file(other), _name(inner), files, hops + 1)
            except (InputError, PermissionError) as error:
                log.info("A link cannot be followed: %s", error)
    if item is None:
        raise BrokenLink(
            file_of(group),
            f"{_name(key)} is a link to {_link_target(group, key)}, which is missing or unreadable. "
            "Restore it, or choose another array with --dataset.",
        )
    return item


def members(group: Any) -> list[str]:
    """The names in a group, with no link followed; empty for anything else."""
    return [_name(key) for key in group.id] if isinstance(group, h5py.Group) else []


def walk(file: h5py.File, *, follow_links: bool = True) -> Iterator[tuple[str, Any]]:
    """Each dataset once, by a name without links if it has one.

    A link that is not followed gives its target as text, and one that cannot be gives a BrokenLink.
    """
    seen = {_identity(file["/"])}
    pending = deque(("", file["/"], key) for key in file["/"].id)
    links: deque[tuple[str, h5py.Group, bytes]] = deque()
    while pending or links:
        deferred = not pending
        prefix, group, key = (pending or links).popleft()
        if not deferred and group.id.links.get_info(key).type != h5py.h5l.TYPE_HARD:
            links.append((prefix, group, key))
            continue
        name = f"{prefix}/{_name(key)}"
        if deferred and not follow_links:
            yield name, _link_target(group, key)
            continue
        try:
            item = _follow(group, key, [], 0)
        except BrokenLink as error:
            yield name, error
            continue
        if (identity := _identity(item)) not in seen:
            seen.add(identity)
            if isinstance(item, h5py.Dataset):
                yield name, item
            elif isinstance(item, h5py.Group):
                pending.extendleft((name, item, key) for key in reversed(list(item.id)))


def other_arrays(path: Path, name: str) -> list[str]:
    """What an existing file would lose besides the dataset `name`."""
    with parsing(path):
        if not h5py.is_hdf5(path):
            return []
        with open_file(path) as file:
            return [
                found
                for found, item in walk(file, follow_links=False)
                if found.strip("/") != name.strip("/") and not (isinstance(item, str) and item == name)
            ]


def _encoded(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def _name(key: bytes) -> str:
    return key.decode("utf-8", "surrogateescape")


def _link_target(group: h5py.Group, key: bytes) -> str:
    target = group.id.links.get_val(key)
    return ":".join(map(_name, target if isinstance(target, tuple) else [target]))


def _identity(item: h5py.HLObject) -> tuple[int, int, object]:
    # The library's own file number changes each time that it reopens a linked file.
    status = file_of(item).stat()
    return status.st_dev, status.st_ino, h5py.h5g.get_objinfo(item.id).objno


def dtype_of(item: h5py.Dataset | h5py.h5a.AttrID) -> np.dtype:
    """The type of a dataset or attribute; opaque bytes if NumPy has none like it."""
    try:
        return np.dtype(item.dtype)
    except (TypeError, ValueError):
        return np.dtype("V")


def is_numeric(item: Any) -> bool:
    """Whether it is a dataset that can be pooled."""
    is_dataset = isinstance(item, h5py.Dataset)
    return is_dataset and dtype_of(item).kind in "biufc" and bool(item.shape) and min(item.shape) > 0


def read_attributes(path: Path, item: h5py.HLObject | None) -> Attributes:
    """Each attribute; None for references and opaque values, which mean nothing in another file."""
    found: Attributes = {}
    if item is None:
        return found
    dtypes = {name: dtype_of(item.attrs.get_id(name)) for name in item.attrs}
    if in_heaps := [
        name
        for name, dtype in dtypes.items()
        if h5py.check_vlen_dtype(dtype) in (str, bytes) or name == "DIMENSION_LIST"
    ]:
        _check_heaps(item, in_heaps)
    total = 0
    for name, dtype in dtypes.items():
        count = item.attrs.get_id(name).get_space().get_simple_extent_npoints()
        is_opaque = dtype.hasobject or (dtype.kind == "V" and not dtype.names)
        if (
            (is_opaque and not h5py.check_string_dtype(dtype))
            or count > _MOST_ATTRIBUTE_VALUES
            or not isinstance(name, str)
        ):
            found[text(name)] = None
            continue
        total += count * dtype.itemsize
        if total > MAX_METADATA_BYTES:
            raise InputError(path, "its attributes take more than 256 MiB. Save the array without them.")
        found[name] = item.attrs[name]
    return found


def _check_heaps(item: h5py.HLObject, names: list[str]) -> None:
    """Raise if a heap that holds these attributes is so damaged that the library would loop for ever.

    Only the library knows where the heaps are, so it reads them from a file object that sees each one first.
    """
    width = h5py.h5i.get_file_id(item.id).get_create_plist().get_sizes()[1]
    with _HeapCheck(file_of(item), width) as stream, h5py.File(stream, "r") as file:
        attributes = file[item.ref].attrs
        for name in names:
            attributes[name]


class _HeapCheck(io.FileIO):
    def __init__(self, path: Path, width: int) -> None:
        """`width` is the size of the file's lengths."""
        super().__init__(path)
        self._path, self._width = path, width

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        count = super().readinto(buffer) or 0
        if bytes(buffer[:5]) == b"GCOL\1":
            self.seek(start)
            size = int.from_bytes(bytes(buffer[8 : 8 + self._width]), "little")
            if size > MAX_METADATA_BYTES or not self._is_sound(self.read(size)):
                raise damaged(self._path, "the text of its attributes cannot be read")
        return count

    def _is_sound(self, heap: bytes) -> bool:
        """Whether its objects follow one another to its end. Object 0, the free space, counts its own header."""
        at = 16
        while at + 16 <= len(heap):
            size = int.from_bytes(heap[at + 8 : at + 8 + self._width], "little")
            step = size if heap[at : at + 2] == b"\0\0" else 16 + size + -size % 8
            if step < 16:
                return False
            at += step
        return at <= len(heap)


def as_json(value: Any) -> Any:
    """An attribute's value as numbers, text and lists."""
    if isinstance(value, np.ndarray | np.generic):
        is_short = value.dtype.kind == "f" and value.dtype.itemsize == 4 and value.size <= 16
        if value.dtype.kind == "f":
            # Through the shortest decimal, a float32 0.15 stays 0.15.
            value = (value.astype(str) if is_short else value).astype(float)
        if value.dtype.kind in "biuf":
            return value.tolist()
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, str | bytes):
        return _decoded(value)
    if isinstance(value, h5py.Empty):
        return ""
    return value if value is None or isinstance(value, int | float) else str(value)


def texts(value: Any) -> list[str]:
    """The strings in an attribute, however they are stored; empty if it holds anything else."""
    items = [] if value is None else np.asarray(value, dtype=object).reshape(-1).tolist()
    return list(map(_decoded, items)) if all(isinstance(item, str | bytes) for item in items) else []


def text(value: Any) -> str:
    """An attribute as one string. Imaris stores a string as an array of single bytes."""
    if isinstance(value, np.ndarray) and value.dtype == "S1":
        value = value.tobytes()
    return "".join(texts(value)).strip("\0 ")


def _decoded(value: str | bytes) -> str:
    data = value if isinstance(value, bytes) else _encoded(value)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")


def numbers(value: Any) -> np.ndarray:
    """An attribute as a flat array of floats; empty if it holds anything else."""
    array = np.asarray(value).reshape(-1)
    return np.array(as_json(array), float) if array.dtype.kind in "iuf" else np.empty(0)
