"""MATLAB's .mat, versions 5 and 7.3, in MATLAB's own axis order and class. Only 7.3 imports h5py."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from poolcli.errors import InputError, OutputError
from poolcli.formats.base import ArrayEntry, Layout, Sink, Source, Target
from poolcli.formats.fitting import MovedFrom, choose_compression, move_axes, unchunked_warnings, widen_type
from poolcli.formats.mat import v5, variables
from poolcli.formats.mat.variables import CLASS_TYPES, V5, V73, Header
from poolcli.formats.streams import refuse_compressed
from poolcli.model.access import Access
from poolcli.model.volume import Volume

_HELD_TYPES = (*(dtype.name for dtype in CLASS_TYPES.values()), "complex64", "complex128")
_MAX_NAME_LENGTH = 63
_KEYWORDS = (
    *("break", "case", "catch", "classdef", "continue", "else", "elseif", "end", "for", "function"),
    *("global", "if", "otherwise", "parfor", "persistent", "return", "spmd", "switch", "try", "while"),
)


class _V5Plan(NamedTuple):
    name: str


def _version(path: Path) -> tuple[int, str]:
    version, order = variables.read_version(path)
    if version is None:
        refuse_compressed(path, "a MAT-file")
        raise InputError(
            path, "it is damaged, or not a MAT-file of version 5 to 7.3. Save it again with save -v7."
        )
    return version, order


def list_arrays(path: Path) -> list[ArrayEntry]:
    version, order = _version(path)
    if version == V5:
        return variables.entries(list(v5.scan(path, order)))
    from poolcli.formats.mat import v73

    return variables.entries(v73.scan(path))


def open_source(path: Path, pick: str | None) -> Source:
    version, order = _version(path)
    if version == V5:
        elements = v5.scan(path, order)
        variable = variables.choose(path, list(elements), pick)
        return v5.V5Source(path, order, variable, elements[variable])
    from poolcli.formats.mat import v73

    return v73.open_source(path, pick)


def plan_output(volume: Volume, target: Target) -> Layout:
    header = volume.native if isinstance(volume.native, Header) else Header(V5)
    # MATLAB has no array of one axis, so that becomes a column.
    moved_from: MovedFrom = (0, None) if volume.ndim == 1 else tuple(range(volume.ndim))
    volume = move_axes(volume, moved_from, volume.axes.ljust(2, "n"), fortran=True)
    volume = widen_type(replace(volume, scaling=None), target, _HELD_TYPES)
    codec = choose_compression(target, ("gzip",))
    asked = (target.name or "").strip("/") or "data"
    name = stored_name(asked)
    warnings: tuple[str, ...] = ()
    if name != asked:
        warnings += (f"MATLAB does not allow the name {asked}, so the variable is called {name}.",)
    files = (target.path.name,)
    if header.version == V5 and volume.nbytes <= v5.MAX_BYTES:
        copies = (volume.dtype.kind == "c") + (2.1 if codec else 0)
        access = Access(ordered=codec is not None, block_copies=copies)
        warnings += unchunked_warnings(target)
        return Layout(volume, moved_from, files, access, bool(codec), warnings, _V5Plan(name))
    from poolcli.formats.mat import v73

    if target.chunks is not None:
        target = replace(target, chunks=(*target.chunks, None)[: volume.ndim])
    if target.shards is not None:
        warnings += ("A .mat file has no shards, so --shards has no effect.",)
    plan = v73.plan_dataset(name, volume, target, header.chunks, codec)
    return Layout(volume, moved_from, files, plan.access, bool(codec), warnings, plan)


def stored_name(asked: str) -> str:
    """The nearest name that MATLAB allows."""
    name = re.sub(r"[^A-Za-z0-9_]", "_", asked.strip("/").rpartition("/")[2]) or "data"
    if not name[0].isalpha() or name in _KEYWORDS:
        name = f"x{name}"
    return name[:_MAX_NAME_LENGTH]


def create_sink(layout: Layout, path: Path) -> Sink:
    if isinstance(layout.details, _V5Plan):
        sink_type = v5.CompressedSink if layout.compressed else v5.PlainSink
        return sink_type(path, layout.details.name, layout.volume)
    from poolcli.formats.hdf5.sink import create_dataset_sink

    return create_dataset_sink(layout.details, path)


def check_replaceable(path: Path, layout: Layout) -> None:
    advice = "Choose another name, or remove the file yourself."
    version, order = variables.read_version(path) if path.is_file() else (V73, "")
    if version == V5:
        try:
            others = [each.name for each in v5.scan(path, order) if each.name != layout.details.name]
        except InputError as error:
            raise OutputError(path, f"it is damaged, and may hold other arrays. {advice}") from error
    elif version is None and variables.is_version_4(path):
        others = ["those of a version 4 MAT-file"]
    else:
        from poolcli.formats import hdf5

        hdf5.check_replaceable(path, layout)
        return
    if others:
        listing = ", ".join(others[:5]) + (f" and {len(others) - 5} more" if len(others) > 5 else "")
        raise OutputError(path, f"it holds other arrays ({listing}). {advice}")
