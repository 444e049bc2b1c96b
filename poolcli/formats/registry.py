"""The list of formats, and how a path finds its own. A format's library is imported only when used."""

from __future__ import annotations

import importlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from poolcli.errors import InputError, UsageError, missing_extra, reading
from poolcli.formats.base import ArrayEntry, FormatModule, Source, StoreModule
from poolcli.formats.streams import open_content

FOLDER = "/"
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")
_SNIFF_BYTES = 4096


@dataclass(frozen=True)
class Format:
    name: str
    module_name: str
    suffixes: tuple[str, ...]
    magic: tuple[tuple[int, bytes], ...] = ()
    """Pairs of an offset and the bytes there, any of which marks the content as this format."""
    picked_by: str | None = None
    """The option that chooses among several arrays in one file."""
    names_output: bool = False
    """An output's array has a name, which is the input's if that has one."""
    is_store: bool = False
    """Its module is a StoreModule."""
    keeps_scaling: bool = False
    needs_every_size: bool = False
    """It cannot give some axes a voxel size and leave another's unknown."""
    extra: str | None = None

    @property
    def module(self) -> FormatModule:
        try:
            return cast(FormatModule, importlib.import_module(f"poolcli.formats.{self.module_name}"))
        except ModuleNotFoundError as error:
            if self.extra is None:
                raise
            raise missing_extra(f"The {self.name} format", self.extra) from error

    @property
    def store(self) -> StoreModule:
        assert self.is_store
        return cast(StoreModule, self.module)


# MATLAB precedes HDF5, since a v7.3 file is both. Magic at offset 0 precedes magic that data could imitate.
FORMATS = (
    Format("npy", "npy", (".npy", ".npy.gz"), ((0, b"\x93NUMPY"),)),
    Format(
        "tiff",
        "tiff",
        (".tif", ".tiff", ".ome.tif", ".ome.tiff", ".btf", ".ome.btf", ".tf8", ".lsm", ".svs"),
        tuple((0, start) for start in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")),
        picked_by="series",
        keeps_scaling=True,
    ),
    Format("nrrd", "nrrd", (".nrrd", ".nhdr"), ((0, b"NRRD000"),), needs_every_size=True),
    Format(
        "mat",
        "mat",
        (".mat",),
        ((0, b"MATLAB 5.0"), (0, b"MATLAB 7.3")),
        picked_by="dataset",
        names_output=True,
    ),
    Format(
        "hdf5",
        "hdf5",
        (".h5", ".hdf5", ".hdf", ".he5", ".nxs", ".nx5", ".ims"),
        tuple((offset, _HDF5_MAGIC) for offset in (0, 512, 1024, 2048)),
        needs_every_size=True,
        picked_by="dataset",
        names_output=True,
        keeps_scaling=True,
    ),
    Format(
        "nifti",
        "nifti",
        (".nii", ".nii.gz", ".hdr", ".img", ".hdr.gz", ".img.gz"),
        ((344, b"n+1\0"), (344, b"ni1\0"), (4, b"n+2\0"), (4, b"ni2\0")),
        keeps_scaling=True,
        needs_every_size=True,
    ),
    Format(
        "mrc",
        "mrc",
        (
            ".mrc",
            ".map",
            ".ccp4",
            ".mrcs",
            ".rec",
            ".st",
            ".ali",
            ".mrc.gz",
            ".map.gz",
            ".mrc.bz2",
            ".map.bz2",
        ),
        ((208, b"MAP "),),
        needs_every_size=True,
    ),
    Format("mgh", "mgh", (".mgh", ".mgz", ".mgh.gz"), needs_every_size=True),
    Format("tiff-slices", "tiff_slices", (FOLDER,)),
    Format(
        "ome-zarr",
        "zarr",
        (".zarr", ".ome.zarr"),
        picked_by="dataset",
        is_store=True,
        needs_every_size=True,
        extra="zarr",
    ),
)
BY_NAME = {entry.name: entry for entry in FORMATS}
_BY_SUFFIX = {suffix: entry for entry in FORMATS for suffix in entry.suffixes}


def known_suffix(name: str) -> str:
    """The longest format suffix that a file name ends in, in lower case; empty if there is none."""
    return max((suffix for suffix in _BY_SUFFIX if name.lower().endswith(suffix)), key=len, default="")


def split_dataset(spelled: str | os.PathLike[str]) -> tuple[str, str | None]:
    """Split `file.h5:/group/name` into path and dataset. A file that really has such a name wins."""
    text = os.fspath(spelled)
    if not os.path.lexists(text):
        for index in (index for index, letter in enumerate(text) if letter == ":"):
            entry = _BY_SUFFIX.get(known_suffix(text[:index]))
            if (entry and entry.picked_by) or os.path.isfile(text[:index]):
                return text[:index], text[index + 1 :] or None
    return text, None


def output_format(spelled: str) -> tuple[Format, str]:
    """The format that an output's name asks for, and the suffix that says so."""
    suffix = known_suffix(spelled.rstrip(FOLDER))
    if spelled.endswith(FOLDER) and not suffix.endswith(".zarr"):
        suffix = FOLDER
    if not suffix:
        usual = ".nii, .nii.gz, .tif, .ome.tif, .h5, .npy, .zarr, .mrc, .nrrd, .mgz or .mat"
        raise UsageError(f"{spelled}: the name gives no format. End it in {usual}, or in / for TIFF slices.")
    return _BY_SUFFIX[suffix], suffix


def is_zarr_store(path: Path) -> bool:
    return any((path / marker).is_file() for marker in _ZARR_MARKERS)


def input_format(path: Path) -> Format:
    """The format of an input: the one its suffix names, unless the content is plainly another."""
    named = _BY_SUFFIX.get(known_suffix(path.name))
    if path.is_dir():
        zarr = BY_NAME["ome-zarr"]
        return zarr if named is zarr or is_zarr_store(path) else BY_NAME["tiff-slices"]
    if not path.is_file():
        problem = "it is not a regular file" if path.exists() else "no such file"
        raise InputError(path, f"{problem}. Check the path.")
    if path.name.lower().endswith((".img", ".img.gz")) and named:
        return named  # Bare voxels, which could imitate anything.
    with open_content(path) as file:
        start = file.read(_SNIFF_BYTES)
    if not start:
        raise InputError(path, "the file is empty. Copy or export it again.")
    found = [entry for entry in FORMATS if any(start.startswith(mark, at) for at, mark in entry.magic)]
    if named and (named in found or not found):
        return named
    if not found:
        raise InputError(path, f"its format is not one of {', '.join(BY_NAME)}. Convert it first.")
    return found[0]


def open_input(path: Path, pick: str | None = None) -> tuple[Format, Source]:
    with reading(path):
        entry = input_format(path)
        if pick is not None and entry.picked_by is None:
            raise InputError(
                path, f"a {entry.name} file holds one array, so {pick!r} cannot be picked from it."
            )
        source = entry.module.open_source(path, pick)
    if problem := source.volume.defect:
        source.close()
        raise InputError(path, problem)
    return entry, source


def list_arrays(path: Path) -> list[ArrayEntry]:
    """The datasets or series in a file; empty for a format that holds one array."""
    with reading(path):
        lister = getattr(input_format(path).module, "list_arrays", None)
        return lister(path) if lister else []
