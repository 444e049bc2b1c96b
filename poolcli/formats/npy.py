"""NumPy's .npy: one array in C or Fortran order, with no metadata."""

from __future__ import annotations

import io
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from typing import IO

from numpy.lib import format as npy_format

from poolcli.errors import InputError, damaged, damaged_on
from poolcli.formats.base import Layout, Sink, Source, Target
from poolcli.formats.fitting import gzip_by_suffix, unchunked_warnings
from poolcli.formats.streams import GZIP_WRITING, create_voxels, open_content
from poolcli.formats.trailing import open_last_voxels
from poolcli.model.access import Access
from poolcli.model.volume import Volume

_MAX_HEADER_BYTES = 2**20


def open_source(path: Path, pick: str | None) -> Source:
    with open_content(path) as file:
        volume, offset = read_header(file, path)
    refuse_objects(volume, path)
    return open_last_voxels(path, offset, volume)


def read_header(file: IO[bytes], path: Path) -> tuple[Volume, int]:
    """The array, and the length of its header."""
    # NumPy reads as many header bytes as the file claims, so it gets a bounded copy.
    start = io.BytesIO(file.read(_MAX_HEADER_BYTES))
    # The header is a Python literal, so NumPy passes on the errors of Python's own parser.
    with damaged_on(path, ValueError, TypeError, IndexError, SyntaxError, RecursionError, TokenError):
        major, _ = npy_format.read_magic(start)
        read_header = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
        shape, fortran, dtype = read_header(start, max_header_size=_MAX_HEADER_BYTES)
    if major not in (1, 2, 3) or min(shape, default=0) < 0:
        raise damaged(path, f"version {major}, shape {shape}")
    return Volume.plain(shape, dtype, fortran=fortran), start.tell()


def refuse_objects(volume: Volume, path: Path) -> None:
    if volume.dtype.hasobject:
        raise InputError(path, "it holds Python objects, which are never unpickled. Save a numeric array.")


def plan_output(volume: Volume, target: Target) -> Layout:
    gzipped = gzip_by_suffix(target, target.suffix.endswith(".gz"))
    shown = tuple(range(volume.ndim))
    spatial_order = [axis for axis in volume.order if axis in volume.spatial_axes] or list(volume.order)
    fortran = volume.order != shown and spatial_order == sorted(spatial_order, reverse=True)
    return Layout(
        replace(
            volume,
            order=shown[::-1] if fortran else shown,
            dtype=volume.dtype.newbyteorder("="),
            scaling=None,
        ),
        moved_from=shown,
        files=(target.path.name,),
        access=GZIP_WRITING if gzipped else Access(),
        compressed=gzipped,
        warnings=unchunked_warnings(target),
    )


def create_sink(layout: Layout, path: Path) -> Sink:
    return create_voxels(path, layout.volume, header_bytes(layout.volume), gzipped=layout.compressed)


def header_bytes(volume: Volume) -> bytes:
    header = io.BytesIO()
    fields = {
        "descr": npy_format.dtype_to_descr(volume.dtype),
        "fortran_order": volume.order != tuple(range(volume.ndim)),
        "shape": volume.shape,
    }
    npy_format.write_array_header_1_0(header, fields)
    return header.getvalue()
