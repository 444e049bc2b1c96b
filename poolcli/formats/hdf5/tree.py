"""Finding things in an HDF5 file: objects behind links, and attributes as plain values."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from poolcli.errors import InputError
from poolcli.formats.base import MAX_METADATA_BYTES, ArrayEntry
from poolcli.formats.hdf5 import heap
from poolcli.formats.streams import refuse_compressed

Attributes = dict[str, Any]

_MOST_LISTED = 12


def open_file(path: Path) -> h5py.File:
    refuse_compressed(path, "an HDF5 file")
    try:
        # Blocks follow the chunks, so a chunk cache would only hold memory.
        return h5py.File(path, "r", rdcc_nbytes=0)
    except BlockingIOError as error:
        raise InputError(path, "another program is writing it. Close it there and try again.") from error


def file_of(item: h5py.HLObject) -> Path:
    """The file that really holds an object, which may be at the end of an external link."""
    return Path(os.fsdecode(h5py.h5f.get_name(item.id)))


def trail(path: Path, file: h5py.File, name: str) -> list[h5py.HLObject] | None:
    """The root and each object on the way to `name`. None if there is none; an error if a link is broken."""
    items = [file["/"]]
    parts = [part for part in name.split("/") if part]
    for depth, part in enumerate(parts, 1):
        group = items[-1]
        if not isinstance(group, h5py.Group) or not group.id.links.exists(_encoded(part)):
            return None
        item = _follow(group, _encoded(part))
        if isinstance(item, str):
            raise broken_link(path, "/" + "/".join(parts[:depth]), item)
        items.append(item)
    return items


def broken_link(path: Path, name: str, target: str) -> InputError:
    return InputError(
        path,
        f"{name} is a link to {target}, which is missing or unreadable. "
        "Restore it, or choose another array with --dataset.",
    )


def walk(file: h5py.File, *, follow_links: bool = True) -> Iterator[tuple[str, h5py.Dataset | str]]:
    """Each dataset once, by a name without links if it has one. A link not followed gives its target."""
    seen = {_identity(file["/"])}
    pending = deque(("", file["/"], key) for key in file["/"].id)
    links: deque[tuple[str, h5py.Group, bytes]] = deque()
    while pending or links:
        deferred = not pending
        prefix, group, key = (pending or links).popleft()
        if not deferred and group.id.links.get_info(key).type != h5py.h5l.TYPE_HARD:
            links.append((prefix, group, key))
            continue
        name = f"{prefix}/{os.fsdecode(key)}"
        item = _link_target(group, key) if deferred and not follow_links else _follow(group, key)
        if isinstance(item, str):
            yield name, item
        elif (identity := _identity(item)) not in seen:
            seen.add(identity)
            if isinstance(item, h5py.Dataset):
                yield name, item
            elif isinstance(item, h5py.Group):
                pending.extendleft((name, item, key) for key in reversed(list(item.id)))


def _encoded(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def _follow(group: h5py.Group, key: bytes) -> h5py.HLObject | str:
    try:
        return group[key]
    except (KeyError, OSError, RuntimeError):
        if group.id.links.get_info(key).type == h5py.h5l.TYPE_HARD:
            raise
        return _link_target(group, key)


def _link_target(group: h5py.Group, key: bytes) -> str:
    target = group.id.links.get_val(key)
    return ":".join(map(os.fsdecode, target if isinstance(target, tuple) else [target]))


def _identity(item: h5py.HLObject) -> tuple[int, int, object]:
    # The library's own file number changes each time that it reopens a linked file.
    status = file_of(item).stat()
    return status.st_dev, status.st_ino, h5py.h5g.get_objinfo(item.id).objno


def dtype_of(dataset: h5py.Dataset) -> np.dtype:
    """The dataset's type; opaque bytes if NumPy has none like it."""
    try:
        return np.dtype(dataset.dtype)
    except (TypeError, ValueError):
        return np.dtype("V")


def is_numeric(dataset: h5py.Dataset) -> bool:
    return dtype_of(dataset).kind in "biufc" and bool(dataset.shape) and min(dataset.shape) > 0


def listing(entries: list[ArrayEntry]) -> str:
    shown = [f"{entry.name} ({'x'.join(map(str, entry.shape))})" for entry in entries[:_MOST_LISTED]]
    more = len(entries) - len(shown)
    return ", ".join(shown) + (f" and {more} more (see poolcli info)" if more else "")


def read_attributes(path: Path, item: h5py.HLObject) -> Attributes:
    """The attributes that mean the same in another file: all but references and opaque values."""
    found = {}
    strings = []
    total = 0
    for name in item.attrs:
        attribute = item.attrs.get_id(name)
        try:
            dtype = attribute.dtype
        except (TypeError, ValueError):
            continue
        is_plain = not dtype.hasobject and (dtype.kind != "V" or dtype.names)
        if not isinstance(name, str) or not (is_plain or h5py.check_string_dtype(dtype)):
            continue
        total += attribute.get_space().get_simple_extent_npoints() * dtype.itemsize
        if total > MAX_METADATA_BYTES:
            raise InputError(path, "its attributes take more than 256 MiB. Save the array without them.")
        if is_plain:
            found[name] = item.attrs[name]
        else:
            strings.append(name)
    if strings:
        found |= heap.read_strings(file_of(item), item, strings)
    return found


def texts(value: Any) -> list[str]:
    """The strings in an attribute, however they are stored; empty if it holds anything else."""
    items = [] if value is None else np.asarray(value, dtype=object).reshape(-1).tolist()
    if not all(isinstance(item, str | bytes) for item in items):
        return []
    return [_decoded(item if isinstance(item, bytes) else _encoded(item)) for item in items]


def text(value: Any) -> str:
    """An attribute as one string. Imaris stores a string as an array of single bytes."""
    if isinstance(value, np.ndarray) and value.dtype == "S1":
        value = value.tobytes()
    return "".join(texts(value)).strip("\0 ")


def _decoded(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")


def numbers(value: Any) -> np.ndarray:
    """An attribute as a flat array of floats; empty if it holds anything else."""
    array = np.asarray(value).reshape(-1)
    if array.dtype.kind not in "iuf":
        return np.empty(0)
    # Through the shortest decimal, a float32 0.15 stays 0.15.
    return (array.astype(str) if array.dtype.itemsize == 4 and array.size <= 16 else array).astype(float)


def other_arrays(path: Path, name: str) -> list[str]:
    """What an existing file would lose besides the dataset `name`."""
    if not h5py.is_hdf5(path):
        return []
    with open_file(path) as file:
        return [
            found
            for found, item in walk(file, follow_links=False)
            if found.strip("/") != name.strip("/") and not (isinstance(item, str) and item == name)
        ]
