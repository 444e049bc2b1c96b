"""The list of formats. A format's library is imported only when it is used."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from poolcli.errors import (
    is_command,
    missing_extra,
    reading,
)
from poolcli.formats.base import FormatModule, PyramidModule, StackModule, StoreModule

FOLDER = "/"
SNIFF_BYTES = 4096
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_SERIAL_NAME = re.compile(r"[^.]*[0-9][^.]*|.*\.[0-9]+")
_importing = threading.RLock()


@dataclass(frozen=True)
class Format:
    """What is known of a format without importing it: how to recognise it, and what it can do."""

    name: str
    module_name: str
    suffixes: tuple[str, ...]
    magic: tuple[tuple[int, bytes], ...] = ()
    """Pairs of an offset and the bytes there, any of which marks the content as this format."""
    markers: tuple[str, ...] = ()
    """Files, any of which marks a folder as this format. All that is in such a folder belongs to it."""
    slice_suffixes: tuple[str, ...] = ()
    """It is a folder of files with these endings."""
    self_placing: bool = False
    """Each slice says where it lies, so its name means nothing, and may lack a suffix."""
    written_as: str | None = None
    """It can only be read, and this is the suffix that its outputs in a batch get."""
    read_only: tuple[tuple[str, str], ...] = ()
    """Suffixes that can only be read, each with the one that its outputs in a batch get."""
    pair: tuple[str, str] | None = None
    """The extensions of bare voxels and of the header beside them, if either name stands for both."""
    picked_by: str | None = None
    """The option that chooses among several arrays in one file."""
    names_output: bool = False
    """An output's array has a name, which is the input's if that has one."""
    pyramid_suffixes: tuple[str, ...] = ()
    """The names under which it holds a pyramid, the usual one first. It needs a PyramidModule."""
    level_axes: str = ""
    """The axes that its levels shrink, all by the same factor; empty if they may shrink any."""
    shares_writing: bool = False
    """Many processes may write it at once, a later run may carry on, and it holds images side by side.

    It needs a StoreModule.
    """
    keeps_scaling: bool = False
    """An output of the input's format may keep its stored type and scaling."""
    needs_every_size: bool = False
    """It cannot give some axes a voxel size and leave another's unknown."""
    always_fortran: bool = False
    """Fortran order is the format's own, and not an accident of how one array was saved."""
    extra: str | None = None
    needless: tuple[str, ...] = ()
    """Packages that its library imports if they are installed, and that only slow the command's start."""

    @property
    def is_folder(self) -> bool:
        return bool(self.markers or self.slice_suffixes)

    def claims(self, name: str) -> bool:
        """Whether a file of this name, in a folder of this format, is taken for part of the volume."""
        if self.markers:
            return True
        is_bare = self.self_placing and _SERIAL_NAME.fullmatch(name)
        return not name.startswith(".") and bool(is_bare or name.lower().endswith(self.slice_suffixes))

    def marks(self, start: bytes) -> bool:
        """Whether a file that starts with these bytes has this format's magic."""
        return any(start.startswith(mark, at) for at, mark in self.magic)

    def marks_file(self, path: Path) -> bool:
        """A file that cannot be read, such as a link to data that was never fetched, goes by its suffix."""
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            return path.name.lower().endswith(self.suffixes)
        with reading(path), path.open("rb") as file:
            return self.marks(file.read(SNIFF_BYTES))

    @property
    def module(self) -> FormatModule:
        try:
            with _hiding(self.needless):
                return cast(FormatModule, importlib.import_module(f"poolcli.formats.{self.module_name}"))
        except ModuleNotFoundError as error:
            if self.extra is None:
                raise
            raise missing_extra(f"The {self.name} format", self.extra) from error

    @property
    def pyramid(self) -> PyramidModule:
        assert self.pyramid_suffixes
        return cast(PyramidModule, self.module)

    @property
    def store(self) -> StoreModule:
        assert self.shares_writing
        return cast(StoreModule, self.module)

    @property
    def stack(self) -> StackModule:
        assert self.slice_suffixes
        return cast(StackModule, self.module)


@contextlib.contextmanager
def _hiding(packages: Sequence[str]) -> Iterator[None]:
    """Make packages seem absent, but only to the command: a caller in Python may want the libraries whole."""
    with _importing:
        hidden = [name for name in packages if is_command.is_set() and name not in sys.modules]
        sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
        try:
            yield
        finally:
            for name in hidden:
                del sys.modules[name]


DICOM = Format(
    "dicom",
    "dicom",
    (".dcm", ".dicom", ".ima"),
    # A file without the preamble starts with an element of group 8, or with that after the group's length.
    ((128, b"DICM"), *((at, bytes([8, 0, element, 0])) for at in (0, 12) for element in (5, 8, 0x12, 0x16))),
    slice_suffixes=(".dcm", ".dicom", ".ima", ".dic", ".dc3", ".ct", ".mr", ".pt", ".img"),
    self_placing=True,
    written_as=".nii.gz",
    picked_by="series",
    extra="dicom",
    needless=("requests", "tqdm"),
)
# MATLAB precedes HDF5, since a v7.3 file is both. Magic at offset 0 precedes magic that data could imitate.
FORMATS = (
    Format("npy", "npy", (".npy", ".npy.gz"), ((0, b"\x93NUMPY"),)),
    Format("npz", "npz", (".npz",), picked_by="dataset", names_output=True),
    Format(
        "tiff",
        "tiff",
        (".tif", ".tiff", ".ome.tif", ".ome.tiff", ".btf", ".ome.btf", ".tf8", ".lsm", ".svs"),
        tuple((0, start) for start in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")),
        picked_by="series",
        pyramid_suffixes=(".ome.tif", ".ome.tiff", ".ome.btf"),
        level_axes="yx",
        read_only=((".lsm", ".ome.tif"), (".svs", ".ome.tif")),
        keeps_scaling=True,
    ),
    Format(
        "nrrd",
        "nrrd",
        (".nrrd", ".nhdr", ".seg.nrrd"),
        ((0, b"NRRD000"),),
        needs_every_size=True,
        always_fortran=True,
    ),
    Format(
        "metaimage",
        "metaimage",
        (".mha", ".mhd"),
        ((0, b"ObjectType"), (0, b"NDims")),
        keeps_scaling=True,
        needs_every_size=True,
        always_fortran=True,
    ),
    Format(
        "mat",
        "mat",
        (".mat",),
        ((0, b"MATLAB 5.0"), (0, b"MATLAB 7.3")),
        always_fortran=True,
        picked_by="dataset",
        names_output=True,
    ),
    Format(
        "hdf5",
        "hdf5",
        (".h5", ".hdf5", ".hdf", ".he5", ".nxs", ".nx5", ".ims"),
        tuple((offset, _HDF5_MAGIC) for offset in (0, 512, 1024, 2048)),
        read_only=((".ims", ".ome.tif"),),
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
        pair=("img", "hdr"),
        needless=("pydicom",),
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
    Format("mgh", "mgh", (".mgh", ".mgz", ".mgh.gz"), needs_every_size=True, needless=("pydicom",)),
    Format(
        "tiff-slices",
        "tiff_slices",
        (FOLDER,),
        slice_suffixes=(".tif", ".tiff", ".btf", ".tf8"),
        keeps_scaling=True,
    ),
    DICOM,
    Format("png-slices", "pictures.png", (), slice_suffixes=(".png",), written_as=".tif"),
    Format("jpeg-slices", "pictures.jpeg", (), slice_suffixes=(".jpg", ".jpeg"), written_as=".tif"),
    Format(
        "ome-zarr",
        "zarr",
        (".zarr", ".ome.zarr"),
        picked_by="dataset",
        markers=("zarr.json", ".zarray", ".zgroup"),
        pyramid_suffixes=(".ome.zarr", ".zarr"),
        shares_writing=True,
        needs_every_size=True,
        extra="zarr",
    ),
)
