"""Voxels kept in other files. The library reads a missing one as fill values, so they are checked here."""

from __future__ import annotations

import math
import os
import resource
from pathlib import Path
from typing import NamedTuple

import h5py

from poolcli.errors import InputError
from poolcli.formats.hdf5 import filters, tree
from poolcli.formats.raw import truncated
from poolcli.model.volume import Shape

_MAX_NESTING = 8
_SPARE_DESCRIPTORS = 64


class Segment(NamedTuple):
    """A run of an externally stored dataset's bytes."""

    path: Path
    offset: int
    length: int


class VirtualSources(NamedTuple):
    files: tuple[Path, ...]
    chunks: Shape | None
    """The largest chunks among the sources."""


def external_segments(path: Path, name: str, dataset: h5py.Dataset) -> list[Segment]:
    segments = []
    remaining = dataset.nbytes
    for stated, offset, length in dataset.external or ():
        length = min(length, remaining)
        if length:
            found = _locate(path, name, dataset, os.fsdecode(stated), "HDF5_EXTFILE_PREFIX")
            if found.stat().st_size < offset + length:
                raise truncated(found, f"{path.name} expects {offset + length:,} bytes in it")
            segments.append(Segment(found, offset, length))
            remaining -= length
    if remaining:
        raise truncated(path, f"the external storage of {name} is smaller than its shape")
    return segments


def virtual_sources(path: Path, name: str, dataset: h5py.Dataset, depth: int = 0) -> VirtualSources:
    if depth > _MAX_NESTING:
        raise InputError(path, f"the virtual dataset {name} is built from itself. Export it again.")
    properties = dataset.id.get_create_plist()
    files: dict[Path, None] = {}
    chunks: list[Shape] = []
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
        with tree.open_file(found) as file:
            source = (tree.trail(found, file, source_name) or [None])[-1]
            if not isinstance(source, h5py.Dataset) or not _covers(source, properties, index):
                raise InputError(
                    path,
                    f"{name} takes voxels from {source_name} in {found}, which is missing or too small. "
                    "Restore that dataset.",
                )
            filters.require_filters(found, source_name, filters.pipeline_of(source))
            files.update(dict.fromkeys([found, tree.file_of(source)]))
            source_chunks = source.chunks
            if source.is_virtual:
                nested, source_chunks = virtual_sources(found, source_name, source, depth + 1)
                files.update(dict.fromkeys(nested))
            elif source.external:
                files.update(
                    dict.fromkeys(part.path for part in external_segments(found, source_name, source))
                )
            if source_chunks:
                chunks.append(source_chunks)
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < limit < len(files) + _SPARE_DESCRIPTORS:
        raise InputError(
            path,
            f"{name} is built from {len(files)} files, more than may be open at once. "
            "Raise the limit with ulimit -n.",
        )
    return VirtualSources(tuple(files), max(chunks, key=math.prod, default=None))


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
    """The file that a dataset names, looked for in the library's order for virtual sources."""
    holder = tree.file_of(dataset)
    named = Path(stated)
    relative = Path(named.name) if named.is_absolute() else named
    prefixes = os.environ.get(prefix_variable, "").replace("${ORIGIN}", str(holder.parent)).split(os.pathsep)
    folders = [*map(Path, filter(None, prefixes)), holder.parent, Path(), holder.resolve().parent]
    for candidate in [named] * named.is_absolute() + [folder / relative for folder in folders]:
        if candidate.is_file():
            return candidate
    raise InputError(
        path, f"{name} takes its voxels from {stated}, which is missing. Put that file beside this one."
    )
