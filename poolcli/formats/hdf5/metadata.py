"""A dataset's axes, geometry and attributes, in and out: ours, ilastik's, NeXus's and netCDF's."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from poolcli.formats.attributes import (
    UNNAMED,
    attribute_entry,
    attributes_for,
    axis_letters,
    grid_attributes,
    json_object,
    missing_values,
    with_attributes,
    with_axis_names,
)
from poolcli.formats.fitting import RGB
from poolcli.formats.hdf5 import filters, tree
from poolcli.formats.hdf5.tree import Attributes, numbers, text, texts
from poolcli.model.geometry import FRAME_SIGNS, Frame, Geometry, Placement
from poolcli.model.metadata import Entry, Fact
from poolcli.model.units import convert_length, length_unit, time_unit
from poolcli.model.volume import SPATIAL, Channel, Shape, Volume

_MAX_COORDINATES = 2**20
_OWN_GEOMETRY = (
    *("axis_spacing", "axis_origin", "time_unit", "world_frame", "element_size_um"),
    *("affine", "affine_axes", "affine_space", "affine_unit"),
)
# These say what kind of object it is. They are of no note, and only HDF5 keeps them.
_MARKS = re.compile(
    r"NX_class|NeXus_version|CLASS|IMAGE_(VERSION|SUBCLASS|WHITE_IS_ZERO)|INTERLACE_MODE|display_mode"
)
_HOUSEKEEPING = re.compile(
    r"DIMENSION_(LABELS|LIST)|REFERENCE_LIST|_NCProperties|_nc3_strict|_Netcdf4\w+|_Unsigned|MATLAB_\w+"
    r"|HDF5_Version|h5py_version|PYTABLES_FORMAT_VERSION|VERSION|FLAVOR|EXTDIM"
)
_NEXUS_HOUSEKEEPING = re.compile(
    r"signal|default|axes|target|\w+_indices|auxiliary_signals|uncertainties|file_(name|time|update_time)"
)


class _Original(NamedTuple):
    """An attribute as the input has it."""

    holder: str
    key: str
    value: Any


@dataclass(frozen=True)
class Header:
    """What an HDF5 output may keep of an HDF5 input."""

    name: str = ""
    chunks: Shape | None = None
    pipeline: filters.Pipeline = ()
    attributes: dict[str, Attributes] = field(default_factory=dict)
    """Those of the root, of each group from there on, and of the dataset, by the object's name."""
    originals: dict[str, _Original] = field(default_factory=dict)
    """By the name of their entry."""
    axis_names: tuple[str, ...] = ()
    letters: str = ""


def positive(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and 0 < value < math.inf else None


def describe(
    path: Path, file: h5py.File, name: str, dataset: h5py.Dataset, files: list[Path]
) -> tuple[Volume, list[float]]:
    """The volume, and the stored values besides its fill that are missing. `files` gains those consulted."""
    holders = _lineage(name)
    objects = {holder: tree.find(file, holder) for holder in holders}
    attributes = {holder: tree.read_attributes(path, item) for holder, item in objects.items()}
    own, parent = attributes[name], holders[-2]
    is_nexus = _is_nexus(attributes, name)
    rest = _of_note(own, is_nexus)
    volume = _with_sign(Volume.plain(dataset.shape, np.dtype(dataset.dtype.str)), own, rest)

    scales = _dimension_scales(dataset)
    referenced = _nexus_axis_names(attributes[parent], posixpath.basename(name), volume.ndim)
    scale_names = [
        posixpath.basename(text(scales[axis].name)) if axis in scales else "" for axis in range(volume.ndim)
    ]
    names = _stated_axis_names(own, rest, volume.ndim) or referenced or _split_names(scale_names, volume.ndim)
    volume = with_axis_names(volume, names)
    is_colour_image = text(own.get("IMAGE_SUBCLASS")) == "IMAGE_TRUECOLOR" and volume.ndim == 3
    if is_colour_image and not names:
        volume = replace(
            volume, axes="cyx" if text(own.get("INTERLACE_MODE")) == "INTERLACE_PLANE" else "yxc"
        )

    is_ours = numbers(own.get("axis_spacing")).size == volume.ndim
    if is_ours:
        volume = _with_own_geometry(volume, own)
        rest = {key: value for key, value in rest.items() if key not in _OWN_GEOMETRY}

    # Each coordinate, and each object that NeXus or Data Exchange puts beside the way, is an entry unless used.
    unused, used = [], {*holders, "/implements"}
    for key, axis, item in _coordinates(path, objects[parent], parent, scales, referenced or names, files):
        volume, is_whole = _with_coordinate(path, volume, axis, item)
        if is_whole:
            used.add(key)
        unused.append(key)
    described = holders[1:-1] if is_nexus else holders[:-1] if parent == "/exchange" else []
    unused += [posixpath.join(holder, key) for holder in described for key in tree.members(objects[holder])]

    missing = missing_values(rest, volume.dtype)
    if len(missing) > 1:
        rest.pop("missing_value", None)
        rest["_FillValue"] = missing[0]
    volume = _with_meaning(volume, dataset, own, rest, colour=is_colour_image)
    volume = with_attributes(volume, rest)
    if not is_ours:
        volume = _with_tagged_resolutions(volume, own)
    if text(own.get("affine_space")) != "aligned":
        volume = _with_affine(volume, own, is_ours)
    entries = [each for each in volume.entries if each.name != "affine" or not volume.geometry.oriented]
    entries += [Entry(key) for key in unused if key not in used]

    originals = {key: _Original(name, key, value) for key, value in own.items()}
    for holder in reversed(holders[:-1]):
        for key, value in _of_note(attributes[holder], is_nexus).items():
            is_taken = key in originals or key in (*Fact, *_OWN_GEOMETRY)
            label = posixpath.join(holder, key) if is_taken else key
            entries.append(replace(attribute_entry(volume, key, value), name=label))
            originals[label] = _Original(holder, key, attributes[holder][key])
    header = Header(
        name, dataset.chunks, filters.pipeline_of(dataset), attributes, originals, names, volume.axes
    )
    return replace(volume, entries=tuple(entries), native=header), missing[1:]


def _lineage(name: str) -> list[str]:
    """The names of the root, of each group from there on, and of the object."""
    parts = name.strip("/").split("/")
    return ["/" + "/".join(parts[:depth]) for depth in range(len(parts) + 1)]


def _is_nexus(attributes: dict[str, Attributes], name: str) -> bool:
    parent, leaf = posixpath.split(name)
    is_signal = text(attributes.get(parent, {}).get("signal")) == leaf
    return is_signal or any("NX_class" in each for each in attributes.values())


def _of_note(attributes: Attributes, is_nexus: bool) -> dict[str, Any]:
    patterns = [_MARKS, _HOUSEKEEPING, *[_NEXUS_HOUSEKEEPING] * is_nexus]
    return {
        key: tree.as_json(value)
        for key, value in attributes.items()
        # PyTables gives every object an empty title.
        if not any(pattern.fullmatch(key) for pattern in patterns) and (key != "TITLE" or text(value))
    }


def _with_sign(volume: Volume, own: Attributes, rest: dict[str, Any]) -> Volume:
    """Classic netCDF has no unsigned types, so it marks the signed ones that stand for them."""
    if volume.dtype.kind != "i" or text(own.get("_Unsigned")).lower() != "true":
        return volume
    for key in ("_FillValue", "missing_value", "valid_range", "valid_min", "valid_max"):
        if np.asarray(own.get(key)).dtype.kind == "i":
            rest[key] = np.asarray(own[key]).astype(f"u{volume.dtype.itemsize}").tolist()
    return replace(volume, dtype=np.dtype(volume.dtype.str.replace("i", "u")))


def _split_names(value: Any, ndim: int) -> tuple[str, ...]:
    """Axis names from a list, from "theta:y:x" or from "zyx"; empty unless there is one for each axis."""
    names = texts(value)
    if len(names) == 1 and ndim > 1:
        names = re.split(r"\s*[:,]\s*|\s+", names[0].strip("[]() "))
        if len(names) == 1 and {"x", "y"} & set(names[0].lower()):
            names = list(names[0])
    names = [name.strip("'\" ") for name in names]
    return tuple(names) if len(names) == ndim and set(names).difference(UNNAMED) else ()


def _axis_tags(attributes: Attributes, ndim: int) -> list[dict[str, Any]]:
    """VIGRA's and ilastik's description of each axis; empty if there is no usable one."""
    tags = json_object(text(attributes.get("axistags"))).get("axes")
    usable = isinstance(tags, list) and len(tags) == ndim and all(isinstance(tag, dict) for tag in tags)
    return list(tags or ()) if usable else []


def _stated_axis_names(own: Attributes, rest: dict[str, Any], ndim: int) -> tuple[str, ...]:
    """The names in the dataset's own attributes, which are taken out of `rest`."""
    tagged = _split_names([str(tag.get("key", "")) for tag in _axis_tags(own, ndim)], ndim)
    listed = _split_names(own.get("axes"), ndim)
    for key in ["axistags", "axis_units"] * bool(tagged) + ["axes"] * bool(listed):
        rest.pop(key, None)
    return _split_names(own.get("DIMENSION_LABELS"), ndim) or tagged or listed


def _nexus_axis_names(group: Attributes, leaf: str, ndim: int) -> tuple[str, ...]:
    """The names in an NXdata group's `axes`, if they describe its dataset `leaf`."""
    described = [text(group.get("signal")), *texts(group.get("auxiliary_signals"))]
    if leaf not in described and described != [""]:
        return ()
    if names := _split_names(group.get("axes"), ndim):
        return names
    # Some writers list only the axes that have coordinates.
    placed = ["."] * ndim
    for name in texts(group.get("axes")):
        indices = numbers(group.get(f"{name}_indices")).tolist()
        if len(indices) == 1 and indices[0] in range(ndim):
            placed[int(indices[0])] = name
    return _split_names(placed, ndim)


def _dimension_scales(dataset: h5py.Dataset) -> dict[int, h5py.Dataset]:
    """The first scale of each axis that has one. netCDF-4 keeps its coordinates so."""
    if "DIMENSION_LIST" not in dataset.attrs:
        return {}
    lists = np.asarray(dataset.attrs["DIMENSION_LIST"], object).reshape(-1)
    if len(lists) != dataset.ndim:
        return {}
    scales = {}
    for axis, references in enumerate(lists):
        try:
            scale = dataset.file[np.ravel(references)[0]]
        except (LookupError, ValueError, TypeError, OSError):
            continue  # The axis has none, or the dataset was copied here without it.
        if isinstance(scale, h5py.Dataset) and scale.ndim == 1:
            scales[axis] = scale
    return scales


def _coordinates(
    path: Path,
    group: h5py.Group,
    name: str,
    scales: dict[int, h5py.Dataset],
    axis_names: Sequence[str],
    files: list[Path],
) -> Iterator[tuple[str, int, h5py.Dataset]]:
    """The name, axis and dataset of each axis' scale, or else of its namesake in the group called `name`."""
    found = {axis: (text(scale.name), scale) for axis, scale in scales.items()}
    for axis, key in enumerate(axis_names):
        if axis not in found and key not in UNNAMED:
            with contextlib.suppress(tree.BrokenLink):
                found[axis] = posixpath.join(name, key), tree.find(group, key, files)
    for axis, (key, item) in found.items():
        if isinstance(item, h5py.Dataset) and item.ndim == 1:
            purpose = text(tree.read_attributes(path, item).get("NAME"))
            if not purpose.startswith("This is a netCDF dimension but not"):
                yield key, axis, item


def _with_coordinate(path: Path, volume: Volume, axis: int, item: h5py.Dataset) -> tuple[Volume, bool]:
    """Place an axis by evenly spaced centres or edges. Also tells whether that takes in all that they say."""
    length = volume.shape[axis]
    attributes = tree.read_attributes(path, item)
    fits = 1 < length < _MAX_COORDINATES and item.shape in ((length,), (length + 1,))
    if not fits or tree.dtype_of(item).kind not in "iuf" or {"scale_factor", "add_offset"} & set(attributes):
        return volume, False
    with np.errstate(all="ignore"):
        values = item[()].astype(float)
        step = float(values[-1] - values[0]) / (values.size - 1)
        if not np.abs(np.diff(values) - step).max() < 0.01 * abs(step):
            return volume, False
    first = float(values[0]) + step / 2 * (values.size - length)
    unit = text(attributes.get("units"))
    placed = _with_placement(volume, axis, Placement(abs(step), first if step > 0 else None), unit)
    is_unit_known = bool(length_unit(unit) or time_unit(unit) or not unit)
    return placed, placed is not volume and step > 0 and is_unit_known


def _with_tagged_resolutions(volume: Volume, own: Attributes) -> Volume:
    units = json_object(text(own.get("axis_units")))
    for axis, tag in enumerate(_axis_tags(own, volume.ndim)):
        if spacing := positive(tag.get("resolution")):
            volume = _with_placement(
                volume, axis, Placement(spacing), str(units.get(str(tag.get("key")), ""))
            )
    return volume


def _with_placement(volume: Volume, axis: int, placement: Placement, spelled: str) -> Volume:
    """Place an axis that has no spacing yet, if the unit, as the file spells it, suits the axis."""
    geometry, unit = volume.geometry, length_unit(spelled)
    if geometry.placements[axis].spacing:
        return volume
    if axis == volume.axis("t"):
        geometry = replace(geometry, time_unit=time_unit(spelled))
    elif unit and (axis in volume.spatial_axes or not volume.axes):
        geometry = replace(geometry, unit=geometry.unit or unit)
        ratio = convert_length(1, unit, geometry.unit or unit)
        spacing, origin = (None if at is None else at * ratio for at in (placement.spacing, placement.origin))
        placement = Placement(spacing, origin)
    elif axis not in volume.spatial_axes or volume.axes_assumed or geometry.unit:
        return volume
    return replace(volume, geometry=geometry.with_placement(axis, placement))


def _frame(value: Any) -> Frame | None:
    return next((frame for frame in FRAME_SIGNS if frame == text(value)), None)


def _with_own_geometry(volume: Volume, own: Attributes) -> Volume:
    origins = numbers(own.get("axis_origin"))
    if origins.size != volume.ndim:
        origins = np.full(volume.ndim, np.nan)
    placements = tuple(
        Placement(positive(spacing), float(origin) if math.isfinite(origin) else None)
        for spacing, origin in zip(numbers(own["axis_spacing"]), origins, strict=True)
    )
    units = length_unit(text(own.get("affine_unit"))), time_unit(text(own.get("time_unit")))
    return replace(
        volume, geometry=Geometry(placements, *units, frame=_frame(own.get("world_frame")) or "RAS")
    )


def _with_affine(volume: Volume, own: Attributes, is_ours: bool) -> Volume:
    """An `affine` takes the spatial indices, in the array's order as in nibabel, to RAS."""
    values = numbers(own.get("affine"))
    if values.size != 16 or not (np.abs(values) < 1e100).all() or values[12:].tolist() != [0, 0, 0, 1]:
        return volume
    spatial = volume.spatial_axes if volume.axes else tuple(range(min(3, volume.ndim)))
    oriented = Geometry.from_affine(values.reshape(4, 4), spatial, volume.ndim)
    geometry = volume.geometry
    pairs = [(geometry.placements[axis], oriented.placements[axis].spacing or 0) for axis in spatial]
    if not spatial or not all(size for _, size in pairs):
        return volume
    # Ours holds even so: a NIfTI's sform may be scaled against its voxel size, as after a registration.
    if not is_ours and not all(
        old.origin is None and math.isclose(old.spacing or size, size, rel_tol=1e-4) for old, size in pairs
    ):
        return volume  # It is in some other unit, or was not updated with the voxel size.
    for axis in spatial:
        geometry = geometry.with_placement(axis, oriented.placements[axis])
    unit = geometry.unit or length_unit(text(own.get("affine_unit")))
    anatomical = text(own.get("affine_space")) != "arbitrary"
    geometry = replace(geometry, position=oriented.position, unit=unit, anatomical=anatomical)
    return replace(volume, geometry=geometry)


def _with_meaning(
    volume: Volume, dataset: h5py.Dataset, own: Attributes, rest: dict[str, Any], *, colour: bool
) -> Volume:
    """Labels, colour and channels. The attributes that say so are taken out of `rest`."""
    axis = volume.axis("c")
    count = 1 if axis is None else volume.shape[axis]
    names, colours = texts(own.get("channel_names")), texts(own.get("channel_colors"))
    ranges = numbers(own.get("display_ranges"))
    frame = _frame(own.get("vector_frame")) if count > 1 else None
    usable = {
        "channel_names": len(names) == count,
        "channel_colors": len(colours) == count
        and all(re.fullmatch("([0-9A-F]{6})?", each) for each in colours),
        "display_ranges": ranges.size == 2 * count,
        "vector_frame": frame,
        "rgb": count in (3, 4) and numbers(own.get("rgb")).any(),
        "holds_labels": numbers(own.get("holds_labels")).any(),
    }
    for key in filter(usable.get, usable):
        del rest[key]
    channels = tuple(
        Channel(
            names[index] if usable["channel_names"] else "",
            colours[index] or None if usable["channel_colors"] else None,
            (float(ranges[2 * index]), float(ranges[2 * index + 1]))
            if usable["display_ranges"] and np.isfinite(ranges[2 * index : 2 * index + 2]).all()
            else None,
        )
        for index in range(count if names or colours or ranges.size else 0)
    )
    members = h5py.check_enum_dtype(dataset.dtype)
    label_names = {text(key): int(value) for key, value in (members or {}).items()}
    return replace(
        volume,
        labels=bool(usable["holds_labels"] or members) or text(own.get("IMAGE_SUBCLASS")) == "IMAGE_INDEXED",
        colour=bool(usable["rgb"]) or (colour and count in (3, 4)),
        vector_frame=frame,
        channels=channels if any(map(any, channels)) else (),
        entries=(Entry("enum_members", of_labels=True, attribute=label_names),) if members else (),
    )


def output_attributes(
    volume: Volume, header: Header, name: str
) -> tuple[dict[str, Attributes], frozenset[str]]:
    """The attributes of the dataset `name` and of its groups, by object, and the ledger names that they keep."""
    geometry = _geometry_attributes(volume)
    own = geometry | _axis_attributes(volume, header, needed=bool(geometry)) | _meaning_attributes(volume)
    holders = _lineage(name)
    # The input's groups below the root are there only if the dataset keeps its place.
    in_place = posixpath.dirname(name) == posixpath.dirname(header.name)
    moved = {header.name: name} | {holder: holder for holder in (holders[:-1] if in_place else ["/"])}
    written: dict[str, Attributes] = {holder: {} for holder in holders}
    values, kept = attributes_for(volume)
    for label, value in (values | grid_attributes(volume)).items():
        holder, key, old = header.originals.get(label) or (header.name, label, None)
        is_reserved = holder == header.name and (key in own or _HOUSEKEEPING.fullmatch(key))
        if holder not in moved or is_reserved or not (key and key.isprintable()):
            kept -= {label}
        elif key == "_FillValue":
            written[name][key] = volume.dtype.type(value)
        else:
            written[moved[holder]][key] = old if repr(tree.as_json(old)) == repr(value) else _from_json(value)
    for holder, old in header.attributes.items():
        kinds = {text(old.get("CLASS")), text(old.get("IMAGE_SUBCLASS"))}
        # A palette is not copied, and PyTables' classes need more of its attributes.
        if holder in moved and kinds <= {"", "IMAGE", "IMAGE_TRUECOLOR", "IMAGE_GRAYSCALE"}:
            written[moved[holder]] |= {
                key: old[key] for key in old if _MARKS.fullmatch(key) and old[key] is not None
            }
    if in_place and _is_nexus(header.attributes, header.name):
        for holder, child in itertools.pairwise(holders[:-1]):
            if "default" in header.attributes[holder]:
                written[holder]["default"] = posixpath.basename(child)
        parent = header.attributes[holders[-2]]
        if "signal" in parent or text(parent.get("NX_class")) == "NXdata":
            written[holders[-2]]["signal"] = posixpath.basename(name)
    written[name] |= own
    return written, kept | frozenset(Fact).difference([Fact.FILL_VALUE]) | ({RGB} if volume.colour else set())


def _from_json(value: Any) -> Any:
    """A JSON value as an array where it is one, else as its text."""
    items = np.array(value, object)
    kinds = set(map(type, items.flat))
    if kinds == {str}:
        return value if isinstance(value, str) else items
    if kinds == {bool} or (kinds <= {int, float} and not np.array(value).dtype.hasobject):
        return np.array(value)
    return json.dumps(value)


def _axis_attributes(volume: Volume, header: Header, *, needed: bool) -> Attributes:
    """The dimension labels, and the input's other ways of naming its axes unless the user renamed them."""
    old = header.axis_names
    if volume.axes_assumed and not needed:
        names = tuple("" if name == "." else name for name in old)
    else:
        names = tuple(
            name if name.strip(".?") and axis_letters([name]) == letter else letter
            for name, letter in zip(old or volume.axes, volume.axes, strict=True)
        )
    attributes: Attributes = {"DIMENSION_LABELS": np.array(names, object)} if names else {}
    if names != old and volume.axes != header.letters:
        return attributes
    stated = header.attributes.get(header.name, {})
    if _split_names(stated.get("axes"), volume.ndim) and not _is_nexus(header.attributes, header.name):
        attributes["axes"] = stated["axes"]
    if tags := _axis_tags(stated, volume.ndim):
        for tag, placement in zip(tags, volume.geometry.placements, strict=True):
            tag["resolution"] = (positive(tag.get("resolution")) and placement.spacing) or 0
        attributes["axistags"] = json.dumps({"axes": tags}, indent=2)
        if "axis_units" in stated:
            units = {**dict.fromkeys(SPATIAL, volume.geometry.unit), "t": volume.geometry.time_unit}
            attributes["axis_units"] = json.dumps({letter: units.get(letter) or "" for letter in volume.axes})
    return attributes


def _meaning_attributes(volume: Volume) -> Attributes:
    attributes: Attributes = {}
    if volume.channel_names:
        attributes["channel_names"] = np.array(volume.channel_names, object)
    if any(channel.colour for channel in volume.channels):
        attributes["channel_colors"] = np.array([each.colour or "" for each in volume.channels], object)
    if any(channel.display_range for channel in volume.channels):
        ranges = [each.display_range or (math.nan, math.nan) for each in volume.channels]
        attributes["display_ranges"] = np.array(ranges, float)
    if volume.vector_frame:
        attributes["vector_frame"] = volume.vector_frame
    if volume.labels:
        attributes["holds_labels"] = np.uint8(1)
    if volume.colour:
        attributes["rgb"] = np.uint8(1)
    return attributes


def _geometry_attributes(volume: Volume) -> Attributes:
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
    if geometry.frame != "RAS":
        attributes["world_frame"] = geometry.frame
    if not any(placements[axis].spacing for axis in volume.spatial_axes):
        return attributes
    present = [volume.axes[axis] for axis in volume.spatial_axes]
    columns = present + [letter for letter in SPATIAL if letter not in present]
    attributes["affine"] = geometry.affine(volume.xyz)[:, [*map(SPATIAL.index, columns), 3]]
    attributes["affine_axes"] = "".join(columns)
    world = "RAS" if geometry.anatomical else "arbitrary"
    attributes["affine_space"] = world if geometry.oriented else "aligned"
    if geometry.unit:
        sizes = [volume.placement(letter).spacing for letter in "zyx"]
        attributes["element_size_um"] = np.array(
            [1.0 if size is None else convert_length(size, geometry.unit, "um") for size in sizes]
        )
    return attributes
