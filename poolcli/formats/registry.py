"""The list of formats, and how a path finds its own. A format's library is imported only when used."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from poolcli.errors import (
    InputError,
    ResourceError,
    UsageError,
    is_command,
    missing_extra,
    reading,
    without_secrets,
)
from poolcli.formats.base import ArrayEntry, FormatModule, PyramidModule, Source, StackModule, StoreModule
from poolcli.formats.fitting import RGB
from poolcli.formats.slices import is_numbered_stack
from poolcli.formats.streams import open_content
from poolcli.model.metadata import Entry
from poolcli.storage.location import Location, lies_within
from poolcli.storage.remote import AnyPath, Url, is_url

FOLDER = "/"
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_SNIFF_BYTES = 4096
_importing = threading.RLock()
_SERIES_NAME = re.compile(r"[0-9]+(-[0-9]+)?")
_SERIAL_NAME = re.compile(r"[^.]*[0-9][^.]*|.*\.[0-9]+")
_BIDS_LABEL_ENDINGS = ("_dseg", "_mask")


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


def stem_of(name: str) -> str:
    """A name without its format's suffix, if it has one."""
    return name[: len(name) - len(known_suffix(name))]


def split_name(path: AnyPath) -> tuple[str, str]:
    """A file's or folder's stem, and the suffix that gives another its format, or one that can be written."""
    if suffix := known_suffix(path.name):
        return path.name[: -len(suffix)], _BY_SUFFIX[suffix].written_as or path.name[-len(suffix) :]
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
        entry, inline = _BY_SUFFIX.get(known_suffix(spelled[:at])), spelled[at + 1 :]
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


def could_be_slice(path: Path) -> bool:
    """Whether a file of this name would be read as a slice of its folder."""
    entry = _format_of_slices(path.parent, _file_names(path.parent))
    return bool(entry and not entry.self_placing and entry.claims(path.name))


def is_named_as_labels(path: AnyPath) -> bool:
    return split_name(path)[0].endswith(_BIDS_LABEL_ENDINGS)


def marked_format(folder: Path) -> Format | None:
    """The format of a store: a folder that has a marker in it."""
    return next(
        (each for each in FORMATS if any(os.path.isfile(folder / name) for name in each.markers)), None
    )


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
    named = _BY_SUFFIX.get(known_suffix(path.name))
    if path.is_dir():
        return _format_of_folder(path, named)
    if not path.is_file():
        raise (
            InputError(path, "it is not a regular file. Check the path.") if path.exists() else missing(path)
        )
    if named and last_file(path) != path:
        return named  # Bare voxels could imitate anything.
    with open_content(path) as file:
        start = file.read(_SNIFF_BYTES)
    if not start:
        raise InputError(path, "the file is empty. Copy or export it again.")
    found = [entry for entry in FORMATS if entry.marks(start)]
    if named and (named in found or not found):
        return named
    if not found:
        raise _unknown(path, start)
    return found[0]


def _format_of_folder(folder: Path, named: Format | None) -> Format:
    if entry := marked_format(folder) or (named if named and named.markers else None):
        return entry
    names = _file_names(folder)
    if entry := _format_of_slices(folder, names):
        return entry
    if any(_has_magic(folder / name, DICOM) for name in names):
        return DICOM
    raise InputError(
        folder,
        "it holds no TIFF, PNG, JPEG or DICOM slices and is not a Zarr store. "
        "Name the files in it instead, or give --recursive with --out-dir.",
    )


def _file_names(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        return [entry.name for entry in entries if not entry.is_dir()]


def _format_of_slices(folder: Path, names: Sequence[str]) -> Format | None:
    """The kind that the folder has most files of. Pictures beside other slices are only their previews."""
    counts = {}
    for entry in FORMATS:
        own = sorted(filter(entry.claims, names)) if entry.slice_suffixes else []
        probed = dict.fromkeys([*own[len(own) // 2 :][:1], *own[-1:], *own[:1]])
        if own and (not entry.self_placing or any(_has_magic(folder / name, entry) for name in probed)):
            counts[entry] = len(own)
    return max(
        counts, key=lambda entry: (counts[entry] > 1 and bool(entry.suffixes), counts[entry]), default=None
    )


def _has_magic(path: Path, entry: Format) -> bool:
    """A file that cannot be read, such as a link to data that was never fetched, goes by its suffix."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return known_suffix(path.name) in entry.suffixes
    with reading(path), path.open("rb") as file:
        return entry.marks(file.read(_SNIFF_BYTES))


def folder_format(folder: Path, names: Sequence[str]) -> Format | None:
    """The format of a folder that is one volume in a tree, given the names of its files. It reads few of them.

    Files that the format does not claim may be volumes of their own. A damaged stack still counts, so that
    opening it reports the damage.
    """
    if store := next((each for each in FORMATS if any(name in names for name in each.markers)), None):
        return store
    entry = _format_of_slices(folder, names)
    if entry is None:
        return None
    own = list(filter(entry.claims, names))
    beside_volumes = any(known_suffix(name) and not entry.claims(name) for name in names)
    if not (entry.self_placing or is_numbered_stack(own, beside_volumes)):
        return None
    try:
        with reading(folder):
            return entry if entry.stack.is_stack(folder, sorted(own)) else None
    except (InputError, ResourceError):
        return entry


def is_volume_file(path: Path) -> bool:
    """Whether a file in a tree, which its folder's format does not claim, is a volume by itself."""
    named = _BY_SUFFIX.get(known_suffix(path.name))
    if named is not DICOM and (named or not (DICOM.claims(path.name) and _has_magic(path, DICOM))):
        return named is not None
    try:
        return bool(list_arrays(path))
    except (InputError, ResourceError):
        return True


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
