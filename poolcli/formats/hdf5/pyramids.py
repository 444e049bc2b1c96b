"""BigDataViewer and Imaris: one z,y,x dataset, a view, for each resolution level, time point and channel."""

from __future__ import annotations

import itertools
import logging
import math
import re
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from poolcli.errors import InputError, damaged, damaged_on
from poolcli.formats.base import MAX_METADATA_BYTES, ArrayEntry, Source
from poolcli.formats.choice import SeveralArrays, sole_array
from poolcli.formats.hdf5 import filters, tree
from poolcli.formats.hdf5.metadata import Header, positive
from poolcli.formats.hdf5.source import DatasetSource
from poolcli.model.geometry import Geometry, IndexMap, Placement
from poolcli.model.metadata import Entry
from poolcli.model.units import length_unit
from poolcli.model.volume import Channel, Region, Volume

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

log = logging.getLogger(__name__)

Views = list[list[str]]
"""The datasets' names, by time point and then by channel."""

_IMARIS_PICK = re.compile(
    r"/DataSet(\d*)(?:/ResolutionLevel (\d+)(?:/TimePoint (\d+)(?:/Channel (\d+)(?:/Data)?)?)?)?"
)
_IMARIS_HOUSEKEEPING = re.compile(
    r"/(DataSet\w*|Thumbnail\d*)|/(DataSetDirectoryName|DataSetInfoDirectoryName|ThumbnailDirectoryName)"
    r"|/(ImarisDataSet|ImarisVersion|NumberOfDataSets)|(Imaris|ImarisDataSet|Log)/.*"
    r"|Image/([XYZ]\d*|Ext(Min|Max)\d|Unit|Noc|Description|ResolutionLevels|ResampleDimension[XYZ])"
    r"|Channel/(Name|Color(Mode|Range|Opacity)?|Min|Max)|TimeInfo/(TimePoint\d+|(DataSet|Dataset|File)TimePoints)"
)
_IMARIS_UNSET = re.compile(r"|\(\w+ not specified\)")
_BDV_PICK = re.compile(r"(?:/t(\d+))?(?:/s(\d+)(?:/(\d+)(?:/cells)?)?)?")
_BDV_DEFAULT_NAME = re.compile(r"((channel|setup) ?)?\d{0,2}", re.IGNORECASE)
_BDV_VIEW_KINDS = ("tile", "angle", "illumination")
_MOST_XML_FILES = 64
_MAX_XML_BYTES = MAX_METADATA_BYTES // 16  # A parsed tree is many times the size of its text.


def open_pyramid(path: Path, file: h5py.File, name: str | None) -> Source | None:
    """The views at or under `name` as one volume; None if this is no pyramid, or `name` no part of it."""
    keys = tree.members(file)
    if (match := _IMARIS_PICK.fullmatch(name or "/DataSet")) and f"DataSetInfo{match[1]}" in keys:
        return _open_imaris(path, file, name, match)
    setups = _numbered(file, "s")
    is_bdv = setups and "resolutions" in tree.members(tree.find(file, min(setups.values())))
    if is_bdv and (match := _BDV_PICK.fullmatch(name or "")):
        return _open_bdv(path, file, name, match)
    return None


class _Stack(Source):
    """Views as t,c,z,y,x, less a t or c of length 1. Each is open only while it is read, as there may be thousands."""

    def __init__(self, path: Path, file: h5py.File, views: Views, volume: Volume, files: list[Path]) -> None:
        self._path, self._file, self._views = path, file, views
        self._view = Volume.plain(volume.shape[-3:], volume.dtype)
        accesses = []
        for name in itertools.chain(*views):
            with DatasetSource(path, None, name, tree.find(file, name, files), self._view) as source:
                files += map(Path, source.files)
                accesses.append(source.access)
                self.compression = source.compression
        access = max(accesses, key=lambda access: access.call_bytes)
        ones = (1,) * (volume.ndim - 3)
        first = tree.find(file, views[0][0])
        header = Header(chunks=first.chunks and ones + first.chunks, pipeline=filters.pipeline_of(first))
        self.volume = replace(volume, native=header)
        self.access = replace(access, chunks=access.chunks and ones + access.chunks)
        self.files = tuple(dict.fromkeys([path, *files]))
        self.name = None if ones else views[0][0]

    def read(self, region: Region, out: np.ndarray) -> None:
        parts = dict(zip(self.volume.axes, region, strict=True))
        rows = self._views[parts.get("t", slice(1))]
        names = [name for row in rows for name in row[parts.get("c", slice(1))]]
        for name, block in zip(names, out.reshape(-1, *out.shape[-3:]), strict=True):
            with tree.parsing(self._path):
                source = DatasetSource(self._path, None, name, tree.find(self._file, name), self._view)
            with source:
                source.read(region[-3:], block)

    def close(self) -> None:
        self._file.close()


def _numbered(group: Any, prefix: str, wanted: str | None = None) -> dict[int, str]:
    """A group's members that are `prefix` and a number, in order; only the `wanted` number if there is one."""
    keys = [key for key in tree.members(group) if re.fullmatch(rf"{prefix}[0-9]+", key)]
    found = sorted((int(key[len(prefix) :]), key) for key in keys)
    return {number: key for number, key in found if wanted is None or number == int(wanted)}


def _view(path: Path, file: h5py.File, name: str, instead: str) -> Volume:
    """One view as it is stored. `instead` is what to pick if it is missing."""
    dataset = tree.find(file, name)
    if not tree.is_numeric(dataset) or dataset.ndim != 3:
        advice = (
            "Export it again" if name == instead else f"Pick one that is there, as with --dataset '{instead}'"
        )
        raise SeveralArrays(path, f"its view {name} is missing, or is no 3-D array. {advice}.")
    return Volume.plain(dataset.shape, np.dtype(dataset.dtype.str))


def _stacked(path: Path, views: Views, volumes: list[Volume]) -> Volume:
    """The volume that the views make up, which must be alike."""
    names = list(itertools.chain(*views))
    first = volumes[0]
    for name, volume in zip(names, volumes, strict=True):
        if (volume.shape, volume.dtype) != (first.shape, first.dtype):
            raise SeveralArrays(
                path,
                f"its views differ: {names[0]} is {first.dtype.name} {first.shape}, and {name} is "
                f"{volume.dtype.name} {volume.shape}. Pick one, as with --dataset '{names[0]}'.",
            )
    counts = {letter: count for letter, count in (("t", len(views)), ("c", len(views[0]))) if count > 1}
    return replace(Volume.plain((*counts.values(), *first.shape), first.dtype), axes="".join(counts) + "zyx")


def _open_imaris(path: Path, file: h5py.File, pick: str | None, match: re.Match[str]) -> Source | None:
    image, level, time, channel = match.groups()
    others = [key for key in _numbered(file, "DataSet").values() if tree.members(tree.find(file, key))]
    if pick is None and others:
        names = ", ".join(f"/{key}" for key in ["DataSet", *others])
        raise SeveralArrays(path, f"it holds several images: {names}. Pick one, as with --dataset /DataSet.")
    top = f"/DataSet{image}/ResolutionLevel {level or 0}"
    times = _numbered(tree.find(file, top), "TimePoint ", time)
    found = [_numbered(tree.find(file, f"{top}/{key}"), "Channel ", channel) for key in times.values()]
    channels = dict(sorted(item for each in found for item in each.items()))
    if not channels:
        return None
    views = [[f"{top}/{time}/{key}/Data" for key in channels.values()] for time in times.values()]
    present = next(
        f"{top}/{time}/{key}/Data"
        for time, each in zip(times.values(), found, strict=True)
        for key in each.values()
    )
    volume = _stacked(path, views, [_imaris_view(path, file, name, present) for row in views for name in row])
    files: list[Path] = []
    group = tree.find(file, f"DataSetInfo{image}", files)
    info = {key: _imaris_texts(path, tree.find(group, key, files)) for key in tree.members(group)}
    geometry = _imaris_geometry(info.get("Image", {}), volume)

    seen = [f"/{key}" for key in [*tree.members(file), *tree.read_attributes(path, file)]]
    for key, texts in info.items():
        family = re.sub(r" \d+$", "", key)
        seen += [
            f"{family}/{name}" for name in texts if name != "GammaCorrection" or _floats(texts[name]) != [1]
        ]
    lost = [name for name in seen if not _IMARIS_HOUSEKEEPING.fullmatch(name)]
    if len(times) > 1:
        stamps = [info.get("TimeInfo", {}).get(f"TimePoint{number + 1}", "") for number in times]
        step, is_exact = _time_step(stamps)
        geometry = replace(geometry.with_placement(0, Placement(step)), time_unit="s" if step else None)
        lost += ["TimeInfo/TimePoint*"] * (not is_exact)
    described = tuple(
        _imaris_channel(info.get(key, {}), alone=len(channels) == 1) for key in channels.values()
    )
    volume = replace(
        volume,
        geometry=geometry,
        channels=described if any(map(any, described)) else (),
        description=info.get("Image", {}).get("Description", ""),
        entries=tuple(map(Entry, dict.fromkeys(lost))),
    )
    return _Stack(path, file, views, volume, files)


def _imaris_geometry(stated: dict[str, str], volume: Volume) -> Geometry:
    """Every level spans the same extent, which runs between the outer faces of the voxels."""
    placements = [Placement()] * (volume.ndim - 3)
    for index, length in zip("210", volume.shape[-3:], strict=True):
        low, high = (next(iter(_floats(stated.get(f"Ext{end}{index}"))), math.nan) for end in ("Min", "Max"))
        spacing = positive(abs(high - low) / length)
        placements.append(Placement(spacing, low + spacing / 2 if spacing and high > low else None))
    return Geometry(tuple(placements), length_unit(stated.get("Unit", "um")))


def _imaris_texts(path: Path, item: h5py.HLObject | None) -> dict[str, str]:
    """The attributes that are set. Imaris writes all as text, but some other programs write numbers."""
    attributes = tree.read_attributes(path, item)
    texts = {
        key: tree.text(value) or " ".join(map(str, tree.numbers(value))) for key, value in attributes.items()
    }
    return {key: value for key, value in texts.items() if not _IMARIS_UNSET.fullmatch(value)}


def _floats(text: str | None) -> list[float]:
    """The finite numbers that a text consists of; empty if it holds anything else."""
    try:
        values = [float(word) for word in (text or "").split()]
    except ValueError:
        return []
    return values if all(abs(value) < 1e100 for value in values) else []


def _imaris_view(path: Path, file: h5py.File, name: str, instead: str) -> Volume:
    """A view without the padding to whole chunks."""
    volume = _view(path, file, name, instead)
    stated = _imaris_texts(path, tree.find(file, name.removesuffix("/Data")))
    shape = tuple(
        int(next(iter(_floats(stated.get(f"ImageSize{letter}"))), full))
        for letter, full in zip("ZYX", volume.shape, strict=True)
    )
    if not all(0 < length <= full for length, full in zip(shape, volume.shape, strict=True)):
        raise damaged(path, f"its image size {shape} does not fit its array of {volume.shape}")
    return replace(volume, shape=shape)


def _imaris_channel(stated: dict[str, str], *, alone: bool) -> Channel:
    parts, limits = _floats(stated.get("Color")), _floats(stated.get("ColorRange"))
    colour = "".join(f"{round(255 * part):02X}" for part in parts if 0 <= part <= 1)
    is_coloured = len(parts) == 3 and len(colour) == 6 and stated.get("ColorMode") != "TableColor"
    return Channel(
        stated.get("Name", ""),
        colour if is_coloured and not (alone and colour == "FFFFFF") else None,
        (limits[0], limits[1]) if len(limits) == 2 and limits[0] < limits[1] else None,
    )


def _time_step(stamps: list[str]) -> tuple[float | None, bool]:
    """The seconds between time stamps that are about evenly spaced, and whether that is all that they say."""
    try:
        times = [datetime.fromisoformat(stamp).replace(tzinfo=None) for stamp in stamps]
    except ValueError:
        return None, not any(stamps)
    steps = [(later - earlier).total_seconds() for earlier, later in itertools.pairwise(times)]
    step = (times[-1] - times[0]).total_seconds() / len(steps)
    jitter = max(abs(each - step) for each in steps)
    return step if jitter < 0.1 * step else None, jitter <= 0.001


def _open_bdv(path: Path, file: h5py.File, pick: str | None, match: re.Match[str]) -> Source | None:
    time, setup, level = match.groups()
    times = _numbered(file, "t", time)
    found = {number: _numbered(tree.find(file, key), "s", setup) for number, key in times.items()}
    times = {number: key for number, key in times.items() if found[number]}
    setups = dict(sorted(item for each in found.values() for item in each.items()))
    views = [[f"/{time}/{key}/{level or 0}/cells" for key in setups.values()] for time in times.values()]
    if not views or (level and tree.find(file, views[0][0]) is None):
        return None
    sidecar, root = _bdv_sidecar(path)
    files = [sidecar] if sidecar else []
    described = {number: root.find(f".//ViewSetup[id='{number}']") for number in setups}
    registrations = _bdv_registrations(sidecar or path, root, list(times), list(setups))
    firsts = [
        _bdv_view(path, file, name, name)
        for number, key in setups.items()
        for name in [next(f"/{times[at]}/{key}/{level or 0}/cells" for at in times if number in found[at])]
    ]
    is_everywhere = all(len(found[number]) == len(setups) for number in times)
    if not (is_everywhere and _are_channels(firsts, list(described.values()), registrations[0])):
        choices = [
            ArrayEntry(f"{pick or ''}/{key}", volume.shape, volume.dtype.name)
            for key, volume in zip(setups.values(), firsts, strict=True)
        ]
        try:
            sole_array(path, choices)
        except SeveralArrays as error:
            cause = "its BigDataViewer setups are tiles, angles or unlike stacks, not channels of one image"
            raise SeveralArrays(path, f"{cause}, so {error.problem}") from None
    volume = _stacked(
        path, views, [_bdv_view(path, file, name, views[0][0]) for row in views for name in row]
    )

    number, key = next(iter(setups.items()))
    factors = _bdv_factors(path, tree.find(file, f"{key}/resolutions", files), int(level or 0))
    sizes = _floats(root.findtext(f".//ViewSetup[id='{number}']/voxelSize/size"))
    is_sized = len(sizes) == 3 and min(sizes) > 0
    lost = _bdv_unused(root)
    registration = registrations[0, 0]
    if not np.allclose(registrations, registration) or not abs(np.linalg.det(registration)) > 0:
        registration = None
        lost.append("ViewRegistrations")
    if is_sized or not (registration is None or np.array_equal(registration, np.eye(4))):
        geometry = _bdv_geometry(volume, sizes if is_sized else [1.0] * 3, registration, factors)
        unit = length_unit(root.findtext(f".//ViewSetup[id='{number}']/voxelSize/unit"))
        volume = replace(volume, geometry=replace(geometry, unit=unit if is_sized else None))
    channels = tuple(Channel(_bdv_channel_name(root, each)) for each in described.values())
    volume = replace(
        volume, channels=channels if any(map(any, channels)) else (), entries=tuple(map(Entry, lost))
    )
    source = _Stack(path, file, views, volume, files)
    if not is_sized:
        source.warnings = ("No BigDataViewer XML beside the input gives its voxel size.",)
    return source


def _bdv_unused(root: Element) -> list[str]:
    """Sections such as interest points, and kinds of view that are not known."""
    names = [each.tag for each in root if len(each)]
    names += [each.get("name", "") for each in root.iterfind(".//ViewSetups/Attributes")]
    known = ("SequenceDescription", "ViewRegistrations", "channel", *_BDV_VIEW_KINDS)
    return [name for name in names if name not in known]


def _bdv_view(path: Path, file: h5py.File, name: str, instead: str) -> Volume:
    """Java has no unsigned types. Newer files say when they mean signed ones."""
    volume = _view(path, file, name, instead)
    stated = tree.text(tree.read_attributes(path, tree.find(file, name.split("/")[2])).get("dataType"))
    is_unsigned = volume.dtype.kind == "i" and (stated or "uint16") == f"u{volume.dtype.name}"
    return replace(volume, dtype=np.dtype(volume.dtype.str.replace("i", "u"))) if is_unsigned else volume


def _are_channels(volumes: list[Volume], setups: list[Element | None], registrations: np.ndarray) -> bool:
    def distinct(where: str) -> int:
        return len({None if setup is None else tuple(_floats(setup.findtext(where))) for setup in setups})

    shared = ["voxelSize/size", *(f"attributes/{kind}" for kind in _BDV_VIEW_KINDS)]
    return (
        len({(volume.shape, volume.dtype) for volume in volumes}) == 1
        and all(distinct(where) == 1 for where in shared)
        and (distinct("attributes/channel") == len(setups) or np.allclose(registrations, registrations[0]))
    )


def _bdv_channel_name(root: Element, setup: Element | None) -> str:
    if setup is None:
        return ""
    number = setup.findtext("attributes/channel")
    names = [each.findtext("name", "") for each in root.iter("Channel") if each.findtext("id") == number]
    return next(
        (name for name in [*names, setup.findtext("name", "")] if not _BDV_DEFAULT_NAME.fullmatch(name)), ""
    )


def _bdv_registrations(sidecar: Path, root: Element, times: list[int], setups: list[int]) -> np.ndarray:
    """For each time point and setup, the 4x4 matrix from x,y,z in full-size voxels to the world."""
    stated = {(each.get("timepoint"), each.get("setup")): each for each in root.iter("ViewRegistration")}
    matrices = np.tile(np.eye(4), (len(times), len(setups), 1, 1))
    for row, column in np.ndindex(matrices.shape[:2]):
        registration = stated.get((str(times[row]), str(setups[column])))
        for affine in [] if registration is None else registration.iter("affine"):
            if len(values := _floats(affine.text)) != 12:
                raise damaged(sidecar, "an affine transform does not have 12 numbers")
            matrices[row, column] = matrices[row, column] @ np.reshape([*values, 0, 0, 0, 1], (4, 4))
    return matrices


def _bdv_factors(path: Path, table: Any, level: int) -> list[float]:
    is_listed = tree.is_numeric(table) and table.shape[1:] == (3,) and level < len(table)
    factors = table[level].tolist() if is_listed else []
    if not factors or not all(map(positive, factors)):
        raise damaged(path, f"its resolutions give no factors for level {level}")
    return factors


def _bdv_geometry(
    volume: Volume, sizes: list[float], registration: np.ndarray | None, factors: list[float]
) -> Geometry:
    """The geometry in the voxel size's unit. Without a registration, the volume claims no position."""
    affine = np.diag([*sizes, 1.0])
    if registration is not None and np.array_equal(registration[:3, :3], np.eye(3)):
        affine = affine @ registration  # It has no calibration, and so counts in voxels.
    elif registration is not None:
        # The world is in that unit, or in multiples of the finest voxel size, or else scaled at will.
        ratios = np.linalg.norm(registration[:3, :3], axis=0) / sizes
        scale = min(1, 1 / min(sizes), key=lambda usual: abs(math.log(ratios[0] / usual)))
        is_rescaled = np.allclose(ratios, ratios[0], rtol=1e-3) and not math.isclose(
            ratios[0], scale, rel_tol=0.1
        )
        affine[:3] = registration[:3] / (ratios[0] if is_rescaled else scale)
    steps = np.diag(affine)[:3]
    if steps.min() > 0 and np.array_equal(affine[:3, :3], np.diag(steps)):
        origins = [None] * 3 if registration is None else affine[:3, 3].tolist()
        space = [Placement(*each) for each in zip(steps.tolist(), origins, strict=True)]
        geometry = Geometry((*[Placement()] * (volume.ndim - 3), *space[::-1]))
    else:
        geometry = replace(Geometry.from_affine(affine, volume.xyz, volume.ndim), anatomical=False)
    moves = [IndexMap(factor, (factor - 1) / 2) for factor in [1] * (volume.ndim - 3) + factors[::-1]]
    level = geometry.resampled(moves)
    return replace(level, placements=tuple(replace(each, index_map=IndexMap()) for each in level.placements))


def _bdv_sidecar(path: Path) -> tuple[Path | None, Element]:
    """The XML of the same name, else one in the same folder that names this file, else an empty tree."""
    from xml.etree import ElementTree

    namesake = path.with_suffix(".xml")
    if namesake.is_file():
        if namesake.stat().st_size > _MAX_XML_BYTES:
            raise InputError(namesake, "it is too large to be read. Move it away and give --spacing.")
        with damaged_on(namesake, ElementTree.ParseError, LookupError, ValueError):
            return namesake, ElementTree.parse(namesake).getroot()
    for other in sorted(itertools.islice(path.parent.glob("*.xml"), _MOST_XML_FILES)):
        try:
            if other.is_file() and other.stat().st_size <= _MAX_XML_BYTES:
                root = ElementTree.parse(other).getroot()
                if Path(root.findtext(".//ImageLoader/hdf5", "").strip()).name == path.name:
                    return other, root
        except (ElementTree.ParseError, LookupError, ValueError, OSError) as error:
            log.info("%s is no BigDataViewer XML: %s", other, error)
    return None, ElementTree.Element("SpimData")
