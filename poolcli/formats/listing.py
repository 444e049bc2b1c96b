"""Which of a folder's files are volumes, which are parts of one, and which only have a volume's suffix."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from poolcli.errors import InputError, PoolError, ResourceError, reading
from poolcli.formats import folders, registry
from poolcli.formats.slices import is_numbered_stack
from poolcli.formats.table import DICOM, Format
from poolcli.storage.location import identity

Series = Sequence[str | None]
"""The volumes in a file or folder, by the names that pick them. None stands for the only one."""
_WHOLE = (None,)

_HEADERS = (".hdr", ".hdr.gz", ".nhdr", ".mhd")
_PARTS = (".img", ".img.gz", ".raw", ".raw.gz", ".zraw")
_CIFTI_KINDS = ("dconn", "dlabel", "dscalar", "dtseries", "pconn", "plabel", "pscalar", "ptseries")
_LOOKALIKES = ("_xfm.h5", "_xfm.mat", "_photo.tif", *(f".{kind}.nii" for kind in _CIFTI_KINDS))
"""BIDS transforms and photographs, and CIFTI's matrices."""
_MATRIX_SIDE = 4


def folder_format(folder: Path, names: Sequence[str]) -> Format | None:
    """The format of a folder that is one volume in a tree, given the names of its files. It reads few of them.

    Files that the format does not claim may be volumes of their own. A damaged stack still counts, so that
    opening it reports the damage.
    """
    if store := folders.marked_format(names.__contains__):
        return store
    entry = folders.slice_format(folder, names)
    if entry is None:
        return None
    own = list(filter(entry.claims, names))
    beside_volumes = any(registry.known_suffix(name) and not entry.claims(name) for name in names)
    if not (entry.self_placing or is_numbered_stack(own, beside_volumes)):
        return None
    try:
        with reading(folder):
            return entry if entry.stack.is_stack(folder, sorted(own)) else None
    except (InputError, ResourceError):
        return entry


def sort_files(folder: str, names: Sequence[str]) -> tuple[dict[str, Series], list[str]]:
    """The volumes among these files, a pair by its header; and those that are no part of any."""
    headers = [name.lower() for name in names if name.lower().endswith(_HEADERS)]
    parts = {registry.stem_of(header) + suffix for header in headers for suffix in _PARTS}
    parts |= {header.removesuffix(".hdr") + ".mat" for header in headers}  # SPM's position of a pair.
    parts |= _linked_parts(folder, names)
    volumes: dict[str, Series] = {}
    others: list[str] = []
    for name in names:
        if name.lower() in parts:
            continue
        if series := _volumes_in(Path(folder, name)):
            volumes[name] = series
        else:
            others.append(name)
    return volumes, others


def format_of(path: Path) -> Format | None:
    """By its suffix if it has one, which is quick. None for an input that will fail when it is opened."""
    try:
        with reading(path):
            return registry.named_format(path.name) or registry.input_format(path)
    except InputError:
        return None


def series_in(path: Path) -> Series:
    """Those of a DICOM file or folder. What cannot be listed is reported when it is opened."""
    try:
        names = [each.name for each in registry.list_arrays(path)]
    except PoolError:
        return _WHOLE
    return _WHOLE if len(names) == 1 else names


def _volumes_in(path: Path) -> Series:
    name = path.name.lower()
    if name.startswith(".") or name.endswith(_LOOKALIKES) or (name.endswith(".mat") and _is_no_image(path)):
        return ()
    named = registry.named_format(name)
    if named is DICOM or (not named and DICOM.claims(name) and DICOM.marks_file(path)):
        return series_in(path)
    return _WHOLE if named else ()


def _linked_parts(folder: str, names: Sequence[str]) -> set[str]:
    """The files beside an Imaris file that hold its voxels, in lower case."""
    linkers = [name for name in names if name.lower().endswith(".ims")]
    candidates = [name for name in names if name.lower().endswith(".h5")] if linkers else []
    linked = set()
    for name in linkers if candidates else ():
        with (
            contextlib.suppress(PoolError),
            registry.open_input(Path(folder, name), follow_links=True)[1] as source,
        ):
            linked |= {identity(file) for file in source.files} - {None}
    return {name.lower() for name in candidates if identity(Path(folder, name)) in linked}


def _is_no_image(path: Path) -> bool:
    """FSL, ANTs and SPM keep matrices and models in .mat files. A damaged one is left to be reported."""
    try:
        with path.open("rb") as file:
            if file.read(6) != b"MATLAB":
                return True
        shapes = [entry.shape for entry in registry.list_arrays(path)]
    except (OSError, PoolError):
        return False
    return not any(sum(length > _MATRIX_SIDE for length in shape) > 1 or len(shape) > 2 for shape in shapes)


def stands_alone(name: str) -> bool:
    """Whether a file of this name never draws on another, so that there is no need to open it and see."""
    return name.lower().endswith((".nii", ".nii.gz", ".npy", ".mgz", ".mrc")) and os.path.isfile(name)
