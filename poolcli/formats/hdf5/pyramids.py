"""BigDataViewer and Imaris: one z,y,x dataset for each resolution level, time point and channel."""

from __future__ import annotations

import itertools
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import h5py
import numpy as np

from poolcli.errors import InputError
from poolcli.formats.base import MAX_METADATA_BYTES
from poolcli.formats.hdf5 import tree
from poolcli.formats.hdf5.axes import positive
from poolcli.model.geometry import Geometry, IndexMap, Placement
from poolcli.model.units import length_unit
from poolcli.model.volume import Volume

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

_BDV_NAME = re.compile(r"/t(\d+)/(s\d+)/(\d+)/cells")
_IMARIS_NAME = re.compile(r"/DataSet(\d*)/ResolutionLevel \d+/TimePoint \d+/Channel \d+/Data")
_MOST_XML_FILES = 64
_MAX_XML_BYTES = MAX_METADATA_BYTES // 16  # A parsed tree is many times the size of its text.


class Level(NamedTuple):
    volume: Volume
    files: tuple[Path, ...] = ()
    warnings: tuple[str, ...] = ()


def finest_levels(path: Path, file: h5py.File) -> list[str]:
    """Level 0 of each time point and channel, in order; empty if the file is no pyramid."""
    if "DataSetInfo" in file and "DataSet" in file:
        return [
            f"{channel}/Data"
            for time in _numbered(path, file, "/DataSet/ResolutionLevel 0", "TimePoint ")
            for channel in _numbered(path, file, time, "Channel ")
        ]
    if not any(
        tree.trail(path, file, f"{setup}/resolutions") for setup in _numbered(path, file, "", "s")[:1]
    ):
        return []
    times = _numbered(path, file, "", "t")
    return [f"{setup}/0/cells" for time in times for setup in _numbered(path, file, time, "s")]


def _numbered(path: Path, file: h5py.File, name: str, prefix: str) -> list[str]:
    group = (tree.trail(path, file, name) or [None])[-1]
    keys = list(group) if isinstance(group, h5py.Group) else []
    matching = [key for key in keys if isinstance(key, str) and re.fullmatch(rf"{prefix}\d+", key)]
    return [f"{name}/{key}" for key in sorted(matching, key=lambda key: int(key[len(prefix) :]))]


def describe_level(path: Path, file: h5py.File, name: str, volume: Volume) -> Level | None:
    """The dataset as its own software reads it; None if it is no level of a pyramid."""
    if volume.ndim != 3:
        return None
    volume = replace(volume, axes="zyx")
    if (match := _IMARIS_NAME.fullmatch(name)) and f"DataSetInfo{match[1]}/Image" in file:
        image = tree.read_attributes(path, file[f"DataSetInfo{match[1]}/Image"])
        return Level(
            _imaris_level(path, volume, image, tree.read_attributes(path, file[name.rpartition("/")[0]]))
        )
    if (match := _BDV_NAME.fullmatch(name)) and f"{match[2]}/resolutions" in file:
        return _bdv_level(path, volume, file[match[2]], int(match[1]), int(match[2][1:]), int(match[3]))
    return None


def _imaris_level(path: Path, volume: Volume, image: tree.Attributes, channel: tree.Attributes) -> Volume:
    # The arrays are padded to whole chunks.
    sizes = [_imaris_number(channel, f"ImageSize{letter}") for letter in "ZYX"]
    shape = tuple(
        full if math.isnan(size) else int(size) for size, full in zip(sizes, volume.shape, strict=True)
    )
    if not all(0 < length <= full for length, full in zip(shape, volume.shape, strict=True)):
        raise InputError(
            path, f"its image size {shape} does not fit its array of {volume.shape}. Export it again."
        )
    placements = []
    for index, length in zip("210", shape, strict=True):
        # Every level spans the same extent, which runs between the outer faces of the voxels.
        low, high = _imaris_number(image, f"ExtMin{index}"), _imaris_number(image, f"ExtMax{index}")
        spacing = positive(abs(high - low) / length)
        placements.append(Placement(spacing, low + spacing / 2 if spacing and high > low else None))
    unit = length_unit(tree.text(image.get("Unit")) or "um")
    description = tree.text(image.get("Description"))
    return replace(volume, shape=shape, geometry=Geometry(tuple(placements), unit), description=description)


def _imaris_number(attributes: tree.Attributes, key: str) -> float:
    value = attributes.get(key)
    try:
        return float(tree.text(value) or tree.numbers(value)[0])
    except (ValueError, IndexError):
        return math.nan


def _bdv_level(path: Path, volume: Volume, setup: h5py.Group, time: int, setup_id: int, level: int) -> Level:
    # Java has no unsigned types. Newer files say when they mean signed ones.
    stated_type = tree.text(tree.read_attributes(path, setup).get("dataType")) or "uint16"
    if volume.dtype.kind == "i" and stated_type == f"u{volume.dtype.name}":
        volume = replace(volume, dtype=np.dtype(volume.dtype.str.replace("i", "u")))
    sidecar, root = _bdv_sidecar(path)
    files = () if sidecar is None else (sidecar,)
    voxel = None if root is None else root.find(f".//ViewSetup[id='{setup_id}']/voxelSize")
    sizes = [] if voxel is None else [positive(float(size)) for size in voxel.findtext("size", "").split()]
    if root is None or voxel is None or len(sizes) != 3 or None in sizes:
        return Level(volume, files, ("No BigDataViewer XML beside the input gives its voxel size.",))
    registration = np.eye(4)
    for affine in root.iterfind(f".//ViewRegistration[@timepoint='{time}'][@setup='{setup_id}']//affine"):
        rows = np.array((affine.text or "").split(), float).reshape(3, 4)
        registration = registration @ np.vstack([rows, [0, 0, 0, 1]])
    # A registration is often the calibration in units of the x spacing, so only proportions count.
    scales = np.diag(registration)[:3] / np.array(sizes)
    straight = not np.any(registration[:3, :3] - np.diag(np.diag(registration)[:3]))
    shifted = straight and scales[0] > 0 and np.allclose(scales, scales[0], rtol=1e-3)
    origins = registration[:3, 3] / scales[0] if shifted else np.zeros(3)
    factors = setup["resolutions"][level][:3].tolist()
    if not all(map(positive, factors)):
        raise InputError(path, f"the factors of level {level} are {factors}. Export it again.")
    placements = tuple(
        replace(Placement(size, origin).resampled(IndexMap(factor, (factor - 1) / 2)), index_map=IndexMap())
        for size, origin, factor in zip(sizes, origins.tolist(), factors, strict=True)
    )
    geometry = Geometry(placements[::-1], length_unit(voxel.findtext("unit")))
    lost = not shifted and not np.array_equal(registration, np.eye(4))
    warnings = ("The input's BigDataViewer registration is not kept, only its voxel size.",) * lost
    return Level(replace(volume, geometry=geometry), files, warnings)


def _bdv_sidecar(path: Path) -> tuple[Path | None, Element | None]:
    """The XML of the same name, else one in the same folder that names this file."""
    from xml.etree import ElementTree

    namesake = path.with_suffix(".xml")
    if namesake.is_file():
        if namesake.stat().st_size > _MAX_XML_BYTES:
            raise InputError(namesake, "it is too large to be read. Move it away and give --spacing.")
        try:
            return namesake, ElementTree.parse(namesake).getroot()
        except ElementTree.ParseError as error:
            raise InputError(namesake, f"its XML is damaged ({error}). Copy or export it again.") from error
    for other in sorted(itertools.islice(path.parent.glob("*.xml"), _MOST_XML_FILES)):
        try:
            if other.is_file() and other.stat().st_size <= _MAX_XML_BYTES:
                root = ElementTree.parse(other).getroot()
                if Path(root.findtext(".//ImageLoader/hdf5", "").strip()).name == path.name:
                    return other, root
        except (ElementTree.ParseError, OSError):
            continue
    return None, None
