"""Tells a folder's format from the files in it."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from poolcli.errors import InputError
from poolcli.formats.slices import refuse_mixed
from poolcli.formats.table import DICOM, FORMATS, Format


def input_format(folder: Path, named: Format | None) -> Format:
    """For a folder that is given as one volume. `named` is the format of its suffix."""
    if entry := store_format(folder) or (named if named and named.markers else None):
        return entry
    names = _file_names(folder)
    if entry := slice_format(folder, names):
        if not entry.self_placing:
            kinds = [each for each in FORMATS if each.slice_suffixes and not each.self_placing]
            others = [name for each in kinds if each is not entry for name in filter(each.claims, names)]
            refuse_mixed(folder, [*filter(entry.claims, names)], others)
        return entry
    if any(DICOM.marks_file(folder / name) for name in names):
        return DICOM
    raise InputError(
        folder,
        "it holds no TIFF, PNG, JPEG or DICOM slices and is not a Zarr store. "
        "Name the files in it instead, or give --recursive with --out-dir.",
    )


def store_format(folder: Path) -> Format | None:
    """The format of a folder that has a marker in it."""
    return marked_format(lambda name: os.path.isfile(folder / name))


def marked_format(has_file: Callable[[str], bool]) -> Format | None:
    return next((each for each in FORMATS if any(map(has_file, each.markers))), None)


def slice_format(folder: Path, names: Sequence[str]) -> Format | None:
    """The kind that the folder has most files of. Pictures beside other slices are only their previews."""
    counts = {}
    for entry in FORMATS:
        own = sorted(filter(entry.claims, names)) if entry.slice_suffixes else []
        probed = dict.fromkeys([*own[len(own) // 2 :][:1], *own[-1:], *own[:1]])
        if own and (not entry.self_placing or any(entry.marks_file(folder / name) for name in probed)):
            counts[entry] = len(own)
    return max(
        counts, key=lambda entry: (counts[entry] > 1 and bool(entry.suffixes), counts[entry]), default=None
    )


def could_be_slice(path: Path) -> bool:
    """Whether a file of this name would be read as a slice of its folder."""
    entry = slice_format(path.parent, _file_names(path.parent))
    return bool(entry and not entry.self_placing and entry.claims(path.name))


def _file_names(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        return [entry.name for entry in entries if not entry.is_dir()]
