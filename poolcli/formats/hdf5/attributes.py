"""The attributes of an output: its own geometry, and those of the input that are still true."""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass, field

import numpy as np

from poolcli.formats.hdf5 import axes, filters
from poolcli.formats.hdf5.tree import Attributes, numbers, text
from poolcli.model.geometry import IndexMap
from poolcli.model.units import convert_length
from poolcli.model.volume import SPATIAL, Shape, Volume

_REWRITTEN = re.compile(
    r"DIMENSION_LABELS|axistags|axes|element_size_um|affine(_axes|_space|_unit)?|axis_(spacing|origin|units)"
    r"|time_unit|channel_names|holds_labels|rgb"
)
# Statistics, sizes, and references to objects that the output lacks.
_STALE = re.compile(
    r"(.*[_ ])?(min|max|minimum|maximum|mean|median|std|sum|range|shape|dtype|chunks|checksum|md5|sha\d+)"
    r"|(min|max)_?val(ue)?|max_?(id|label)|drange|histogram.*|image_minmaxrange|dimensions|size|width|height"
    r"|(n|size_?)[xyz]|.*_indices|auxiliary_signals|uncertainties|target|coordinates|default|signal"
    r"|_nc.*|_netcdf4.*|matlab_.*|file_(name|time|update_time)|hdf5_version|h5py_version",
    re.IGNORECASE,
)
# What a given value means or looks like, which a sum, norm or gradient does not share with its input.
_VALUE_MEANING = re.compile(
    r"add_offset|(scl_|rescale_?)inter(cept)?|_?fill_?value|missing_value|no_?data(_value)?|threshold"
    r"|contrast_?limits|clim|v(min|max)|window_?(cent(er|re)|level|width)",
    re.IGNORECASE,
)
_VOXEL_SIZE = re.compile(
    r"([xyz]_?)?(resolution|spacing|(voxel|pixel|element)_?(size|spacing|resolution)s?)(_?[xyz]|_[a-z]+|[nuµm]m)?"
    r"|d[xyz]|[xyz]_?step(_[a-z]+)?",
    re.IGNORECASE,
)
_POSITION = re.compile(
    r"offset|origin|translat(e|ion)|scales?|transform|[qs]form|pixdim|downsampling_?factors", re.IGNORECASE
)


@dataclass(frozen=True)
class Header:
    """What an HDF5 output may keep of an HDF5 input."""

    name: str
    chunks: Shape | None
    pipeline: filters.Pipeline
    attributes: Attributes = field(default_factory=dict)
    group_attributes: tuple[Attributes, ...] = ()
    """Those of the root, and of each group from there to the dataset."""
    axis_names: tuple[str, ...] = ()
    letters: str = ""


def dataset_attributes(volume: Volume, header: Header | None, dropped: list[str]) -> Attributes:
    """`dropped` gains the names of geometry attributes that could not be updated."""
    kept = {} if header is None else _still_true(header.attributes, volume, dropped)
    geometry = _geometry(volume)
    names = _axis_names(volume, header, needed=bool(geometry))
    attributes = {**kept, **geometry}
    if names:
        attributes["DIMENSION_LABELS"] = np.array(names, object)
    if header is not None:
        attributes |= _restated_axes(volume, header, names)
    if volume.description:
        attributes.setdefault("description", volume.description)
    if volume.channel_names:
        attributes["channel_names"] = np.array(volume.channel_names, object)
    if volume.labels:
        attributes["holds_labels"] = np.uint8(1)
    if volume.colour:
        attributes["rgb"] = np.uint8(1)
    return attributes


def group_attributes(
    volume: Volume, header: Header | None, name: str, dropped: list[str]
) -> dict[str, Attributes]:
    """The root's attributes, and those of the dataset's groups if it keeps its place."""
    if header is None:
        return {}
    parts = name.strip("/").split("/")
    in_place = name.rpartition("/")[0] == header.name.rpartition("/")[0]
    found = {}
    for depth, old in enumerate(header.group_attributes[: None if in_place else 1]):
        kept = _still_true(old, volume, dropped)
        if in_place and depth < len(parts) - 1 and "default" in old:
            kept["default"] = parts[depth]
        if (
            in_place
            and depth == len(parts) - 1
            and ("signal" in old or text(old.get("NX_class")) == "NXdata")
        ):
            kept["signal"] = parts[depth]
        found["/" + "/".join(parts[:depth])] = kept
    return found


def _still_true(attributes: Attributes, volume: Volume, dropped: list[str]) -> Attributes:
    moves = [placement.index_map for placement in volume.geometry.placements]
    unmoved = not volume.geometry.restated and set(moves) == {IndexMap()}
    spatial_steps = {moves[axis].step for axis in volume.spatial_axes}
    kept = {}
    for key, value in attributes.items():
        if _REWRITTEN.fullmatch(key) or _STALE.fullmatch(key):
            continue
        if not volume.same_quantity and _VALUE_MEANING.fullmatch(key):
            continue
        is_size = _VOXEL_SIZE.fullmatch(key)
        if unmoved or not (is_size or _POSITION.fullmatch(key)):
            kept[key] = value
        # Writers disagree on the order of the axes, so only one factor for them all is safe.
        elif (
            is_size
            and len(spatial_steps) == 1
            and not volume.geometry.restated
            and numbers(value).size in (1, len(volume.spatial_axes))
        ):
            kept[key] = numbers(value).reshape(np.shape(value)) * min(spatial_steps)
        else:
            dropped.append(key)
    return kept


def _axis_names(volume: Volume, header: Header | None, *, needed: bool) -> tuple[str, ...]:
    old = () if header is None else header.axis_names
    if volume.axes_assumed and not needed:
        return tuple("" if name == "." else name for name in old)
    return tuple(
        name if name.strip(".?") and axes.letter_of(name) == letter else letter
        for name, letter in zip(old or volume.axes, volume.axes, strict=True)
    )


def _restated_axes(volume: Volume, header: Header, names: tuple[str, ...]) -> Attributes:
    """The input's other ways of naming its axes, unless the user renamed them."""
    if names != header.axis_names and volume.axes != header.letters:
        return {}
    restated = {}
    is_nexus = any("NX_class" in group for group in header.group_attributes)
    if "axes" in header.attributes and not is_nexus:
        restated["axes"] = header.attributes["axes"]
    if tags := axes.axis_tags(header.attributes, volume.ndim):
        for tag, placement in zip(tags, volume.geometry.placements, strict=True):
            tag["resolution"] = (axes.positive(tag.get("resolution")) and placement.spacing) or 0
        restated["axistags"] = json.dumps({"axes": tags}, indent=2)
        if "axis_units" in header.attributes:
            units = {**dict.fromkeys(SPATIAL, volume.geometry.unit), "t": volume.geometry.time_unit}
            restated["axis_units"] = json.dumps({letter: units.get(letter) or "" for letter in volume.axes})
    return restated


def _geometry(volume: Volume) -> Attributes:
    geometry = volume.geometry
    placements = geometry.placements
    if not geometry.oriented and all(each.spacing is None and each.origin is None for each in placements):
        return {}
    attributes: Attributes = {
        "axis_spacing": np.array([each.spacing or math.nan for each in placements]),
        "axis_origin": np.array(
            [
                each.start if each.origin is not None or (each.spacing and not each.direction) else math.nan
                for each in placements
            ]
        ),
    }
    if geometry.time_unit:
        attributes["time_unit"] = geometry.time_unit
    if geometry.unit:
        attributes["affine_unit"] = geometry.unit
    if not any(placements[axis].spacing for axis in volume.spatial_axes):
        return attributes
    present = [volume.axes[axis] for axis in volume.spatial_axes]
    columns = present + [letter for letter in SPATIAL if letter not in present]
    attributes["affine"] = geometry.affine(volume.xyz)[:, [*map(SPATIAL.index, columns), 3]]
    attributes["affine_axes"] = "".join(columns)
    attributes["affine_space"] = "RAS" if geometry.oriented else "aligned"
    if geometry.unit:
        sizes = [volume.placement(letter).spacing for letter in "zyx"]
        attributes["element_size_um"] = np.array(
            [1.0 if size is None else convert_length(size, geometry.unit, "um") for size in sizes]
        )
    return attributes
