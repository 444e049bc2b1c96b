"""Writes one multiscale image, level by level, from any number of threads or processes."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from poolcli.errors import InputError, OutputError
from poolcli.formats.base import Layout, Sink, Source
from poolcli.formats.zarr import arrays
from poolcli.formats.zarr.arrays import ZarrSource
from poolcli.formats.zarr.chunks import ChunkFiles, ChunkSource
from poolcli.formats.zarr.display import with_windows
from poolcli.formats.zarr.layouts import LevelPlan, group_files
from poolcli.formats.zarr.store import TEMPORARY_SUFFIX, write_json
from poolcli.model.volume import Region
from poolcli.storage.remote import AnyPath, Url, versions

log = logging.getLogger(__name__)


def create_sink(layout: Layout, path: AnyPath) -> Sink:
    """Add this level's array to the store at `path`. Doing so again keeps the chunks that are there."""
    plan: LevelPlan = layout.details
    (path / plan.name).mkdir(parents=True, exist_ok=True)
    write_json(path / plan.name, plan.files)
    return ZarrSink(layout, path)


def join_sink(layout: Layout, path: AnyPath) -> Sink:
    """A further writer to the array that `create_sink` made, in any process."""
    return ZarrSink(layout, path, _open_planned(layout.details, path))


def open_level(layout: Layout, path: AnyPath) -> Source:
    """Read a level back, whether or not the store is finished. A chunk not yet written reads as zeros."""
    plan: LevelPlan = layout.details
    if files := ChunkFiles.of(path / plan.name, plan.metadata):
        return ChunkSource(Path(path, plan.name), files, layout.volume)
    return ZarrSource(path / plan.name, _open_planned(plan, path), layout.volume, plan.chunking)


def stored_bytes(layout: Layout, path: AnyPath, region: Region) -> int:
    files: Iterator[Any] = _chunk_files(layout.details, path, region)
    if isinstance(path, Url):  # tensorstore tells no sizes, but a chunk there is whole or absent.
        return sum(version is not None for version in versions(files))
    total = 0
    for file in files:
        with contextlib.suppress(FileNotFoundError):  # A chunk of zeros is not stored.
            total += file.stat().st_size
    return total


def _chunk_files(plan: LevelPlan, path: AnyPath, region: Region) -> Iterator[AnyPath]:
    folder = path / plan.name / ("c" if plan.metadata["zarr_format"] == 3 else "")
    spans = zip(region, plan.chunking.per_file, strict=True)
    keys = itertools.product(*(range(part.start // size, -(-part.stop // size)) for part, size in spans))
    return (folder.joinpath(*map(str, key)) for key in keys)


def _open_planned(plan: LevelPlan, path: AnyPath) -> Any:
    try:
        with arrays.file_errors(path, "its metadata is damaged"):
            # A remote level's metadata has just been written, and reading it again would take a round trip.
            return arrays.open_array(path / plan.name, plan.metadata, assume_metadata=isinstance(path, Url))
    except (ValueError, InputError, FileNotFoundError) as error:
        if type(error) is ValueError and not str(error).startswith(("NOT_FOUND", "FAILED_PRECONDITION")):
            raise
        raise OutputError(
            path,
            f"level {plan.name} of the unfinished store is missing or is not the one planned. "
            "Delete the unfinished store, and run again.",
        ) from error


def _remove_temporaries(store: AnyPath) -> None:
    """Remove the half-written chunks of writers that were killed."""
    for folder, _, names in () if isinstance(store, Url) else os.walk(store):
        for name in names:
            if name.endswith(TEMPORARY_SUFFIX):
                Path(folder, name).unlink(missing_ok=True)


class ZarrSink(Sink):
    def __init__(self, layout: Layout, path: AnyPath, array: Any = None) -> None:
        self._layout = layout
        self._plan: LevelPlan = layout.details
        self._path = path
        self._chunk_files = ChunkFiles.of(path / self._plan.name, self._plan.metadata)
        self._array = _open_planned(self._plan, path) if array is None and not self._chunk_files else array

    def encode(self, region: Region, block: np.ndarray) -> None:
        if self._chunk_files:
            self._chunk_files.write(region, block)
            return
        for batch, part in arrays.batches(region, self._plan.chunking.per_file, block):
            try:
                self._write(batch, part)
            except InputError as error:
                # tensorstore reads a chunk at the edge before replacing it, and a crash may have torn it.
                log.info("Replacing the chunks of an earlier run: %s", error)
                for file in _chunk_files(self._plan, self._path, batch):
                    file.unlink(missing_ok=True)
                self._write(batch, part)

    def _write(self, region: Region, block: np.ndarray) -> None:
        with arrays.file_errors(self._path, "a chunk is damaged"):
            arrays.write_chunks(self._array[region], block)

    def finish(self) -> None:
        if not (image := self._plan.image):
            return
        _remove_temporaries(self._path)
        if image.exists:
            return
        ome = dict(image.ome)
        if "omero" in ome:
            # The finest level has the peaks, and the coarsest covers what a sample of that misses.
            levels = (open_level(each, self._path) for each in (image.finest, self._layout) if each)
            ome["omero"] = with_windows(ome["omero"], levels)
        if image.version == "0.4":
            ome["multiscales"] = [{"version": image.version, **each} for each in ome["multiscales"]]
        write_json(self._path, group_files(image.version, ome, image.attributes))
