"""How a path finds its format, by name or by content, and is opened."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from poolcli.errors import (
    InputError,
    UsageError,
    reading,
    without_secrets,
)
from poolcli.formats import folders
from poolcli.formats.base import ArrayEntry, Source
from poolcli.formats.fitting import RGB
from poolcli.formats.streams import open_content
from poolcli.formats.table import FOLDER, FORMATS, SNIFF_BYTES, Format
from poolcli.model.metadata import Entry
from poolcli.storage.location import Location, lies_within
from poolcli.storage.remote import AnyPath, Url, is_url

_SERIES_NAME = re.compile(r"[0-9]+(-[0-9]+)?")
_BIDS_LABEL_ENDINGS = ("_dseg", "_mask")


_UNREAD = (
    ("MINC1 or classic netCDF", 0, b"CDF", "nib-convert (MINC) or nccopy -k nc4 (netCDF)"),
    ("a Zeiss CZI file", 0, b"ZISRAW", "bioformats2raw"),
    ("a Nikon ND2 file", 0, b"\xda\xce\xbe\x0a", "bioformats2raw"),
)
"""Formats that are refused by name: each with an offset, the bytes there, and a tool that converts it."""
PYRAMID_SUFFIX = ".ome.zarr"
_BY_SUFFIX = {suffix: entry for entry in FORMATS for suffix in entry.suffixes}
REMOTE = _BY_SUFFIX[PYRAMID_SUFFIX]
"""The one format that is read from servers, and written to buckets."""
_ENDING = re.compile(rf"({'|'.join(map(re.escape, _BY_SUFFIX))})\Z")


def known_suffix(name: str) -> str:
    """The longest format suffix that a file name ends in, in lower case; empty if there is none."""
    found = _ENDING.search(name.lower())
    return found[0] if found else ""


def named_format(name: str) -> Format | None:
    return _BY_SUFFIX.get(known_suffix(name))


def stem_of(name: str) -> str:
    """A name without its format's suffix, if it has one."""
    return name[: len(name) - len(known_suffix(name))]


def split_name(path: AnyPath) -> tuple[str, str]:
    """A file's or folder's stem, and the suffix that gives another its format, or one that can be written."""
    if suffix := known_suffix(path.name):
        entry = _BY_SUFFIX[suffix]
        written = dict(entry.read_only).get(suffix, entry.written_as)
        return path.name[: -len(suffix)], written or path.name[-len(suffix) :]
    if isinstance(path, Url):
        return path.name, REMOTE.suffixes[0]
    is_folder = os.path.isdir(path)
    try:
        with reading(path):
            entry = input_format(path)
    except InputError:  # It is reported when it is opened.
        return (path.name, FOLDER) if is_folder else (path.stem, path.suffix)
    if is_folder or entry.written_as:
        return path.name, entry.written_as or entry.suffixes[0]
    return path.stem, path.suffix


def locate(spelled: str, pick: str | None = None) -> Location:
    """Split `file.h5:/group/name` into path and dataset. A file that really has such a name wins."""
    if is_url(spelled):
        return _locate_remote(spelled, pick)
    colons = (at for at in range(len(os.path.splitdrive(spelled)[0]), len(spelled)) if spelled[at] == ":")
    for at in () if os.path.lexists(spelled) else colons:
        entry, inline = named_format(spelled[:at]), spelled[at + 1 :]
        is_series = _SERIES_NAME.fullmatch(inline) and os.path.isdir(spelled[:at])
        if (entry and entry.picked_by) or os.path.isfile(spelled[:at]) or is_series:
            if inline and pick:
                raise UsageError(f"{spelled} names its array already, so leave out --dataset and --series.")
            return Location(spelled, Path(spelled[:at]), inline or pick)
    return Location(spelled, Path(spelled), pick)


def _locate_remote(spelled: str, pick: str | None) -> Location:
    """The array's name comes before any query."""
    _ = REMOTE.module  # Its library makes the requests too, so say now if that is missing.
    address, mark, query = spelled.partition("?")
    for colon in re.finditer(":", address):
        if known_suffix(address[: colon.start()]) in REMOTE.suffixes:
            address, inline = address[: colon.start()], address[colon.end() :]
            if inline and pick:
                raise UsageError(f"{spelled} names its array already, so leave out --dataset and --series.")
            pick = inline or pick
            break
    return Location(without_secrets(spelled), Url.parse(address + mark + query), pick)


def output_format(spelled: str) -> tuple[Format, str]:
    """The format that an output's name asks for, and the suffix that says so."""
    name = spelled.rstrip(FOLDER + os.sep)
    suffix = known_suffix(name)
    if name != spelled and not (suffix and _BY_SUFFIX[suffix].is_folder):
        suffix = FOLDER
    if not suffix:
        usual = ".nii, .nii.gz, .tif, .ome.tif, .h5, .npy, .npz, .zarr, .mrc, .nrrd, .mha, .mgz or .mat"
        raise UsageError(f"{spelled}: the name gives no format. End it in {usual}, or in / for TIFF slices.")
    if (entry := _BY_SUFFIX[suffix]).written_as:
        raise UsageError(
            f"{spelled}: the {entry.name} format can only be read. End the name in {entry.written_as}, say."
        )
    return entry, suffix


def last_file(path: AnyPath) -> AnyPath:
    """The file whose presence shows that a volume is whole: its header, if `path` names bare voxels."""
    entry = _BY_SUFFIX.get(suffix := known_suffix(path.name))
    if isinstance(path, Url) or not (entry and entry.pair and entry.pair[0] in suffix):
        return path
    voxels, header = entry.pair
    ending = re.sub(
        voxels,
        lambda old: header.upper() if old[0].isupper() else header,
        path.name[-len(suffix) :],
        flags=re.I,
    )
    return path.with_name(path.name[: -len(suffix)] + ending)


def is_named_as_labels(path: AnyPath) -> bool:
    return split_name(path)[0].endswith(_BIDS_LABEL_ENDINGS)


def missing(path: Path) -> InputError:
    if path.is_symlink():
        return InputError(
            path, "it links to a file that is not there. In a DataLad dataset, run: datalad get"
        )
    return InputError(path, "no such file. Check the path.")


def input_format(path: AnyPath) -> Format:
    """The format of an input: the one its suffix names, unless the content is plainly another."""
    if isinstance(path, Url):
        return REMOTE
    named = named_format(path.name)
    if path.is_dir():
        return folders.input_format(path, named)
    if not path.is_file():
        raise (
            InputError(path, "it is not a regular file. Check the path.") if path.exists() else missing(path)
        )
    if named and last_file(path) != path:
        return named  # Bare voxels could imitate anything.
    with open_content(path) as file:
        start = file.read(SNIFF_BYTES)
    if not start:
        raise InputError(path, "the file is empty. Copy or export it again.")
    found = [entry for entry in FORMATS if entry.marks(start)]
    if named and (named in found or not found):
        return named
    if not found:
        raise _unknown(path, start)
    return found[0]


def _unknown(path: Path, start: bytes) -> InputError:
    for name, at, magic, tool in _UNREAD:
        if start.startswith(magic, at):
            return InputError(path, f"it is {name}, which poolcli cannot read. Convert it with {tool}.")
    if any(entry.claims(path.name) for entry in FORMATS if entry.slice_suffixes and not entry.suffixes):
        return InputError(path, f"it is one picture. If it is a slice, give its folder, {path.parent}.")
    if b"<SpimData" in start:
        stated = re.search(rb"<hdf5\b[^>]*>([^<]+)<", start)
        voxels = stated and path.parent / stated[1].decode(errors="replace").strip()
        step = f"Give {voxels} instead" if voxels else "Export it as XML/HDF5 in Fiji, and give the .h5"
        return InputError(path, f"it is BigDataViewer's XML, which holds no voxels. {step}.")
    names = ", ".join(entry.name for entry in FORMATS)
    return InputError(path, f"its format is not one of {names}. Convert it first.")


def open_input(
    path: AnyPath, pick: str | None = None, *, follow_links: bool = False
) -> tuple[Format, Source]:
    with reading(path):
        entry = input_format(path)
        if pick is not None and entry.picked_by is None:
            raise InputError(
                path,
                f"a {entry.name} file holds one array, so {pick!r} cannot be picked. Give its name alone.",
            )
        source = entry.module.open_source(path, pick)
    if problem := source.volume.defect or (not follow_links and _stray_file(path, source)):
        source.close()
        raise InputError(path, problem)
    if (volume := source.volume).colour and "c" in volume.axes:
        source.volume = replace(volume, entries=(*volume.entries, Entry(RGB, (volume.axes.index("c"),))))
    source.read_otherwise_in_version_1 |= volume.fill is not None or bool(
        volume.scaling and entry.name != "nifti"
    )
    if is_named_as_labels(path):
        source.volume = replace(source.volume, labels=True)
    return entry, source


def _stray_file(path: AnyPath, source: Source) -> str | None:
    if isinstance(path, Url):
        return None
    folder = Path(os.path.abspath(path)).parent
    for file in {file.parent: file for file in source.files if not file.is_dir()}.values():
        if not lies_within(Path(file), folder):
            return f"it draws on {file}, outside its own folder. If you trust it, give --follow-links."
    return None


def list_arrays(path: AnyPath) -> list[ArrayEntry]:
    """The datasets or series in a file; empty for a format that holds one array."""
    with reading(path):
        lister = getattr(input_format(path).module, "list_arrays", None)
        return lister(path) if lister else []
