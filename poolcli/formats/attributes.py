"""The free attributes of HDF5 and Zarr arrays: what they mean, and which are still true after pooling.

Values are JSON-like: numbers, text, lists and dicts.
"""

from __future__ import annotations

import base64
import json
import math
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from poolcli.model.geometry import Placement
from poolcli.model.metadata import Entry, Fact
from poolcli.model.units import convert_length, length_unit
from poolcli.model.volume import SPATIAL, Scaling, Volume

# Each pattern must match a whole name, in lower case. A name that none matches is the user's own.
_STATISTIC = re.compile(
    r"((data|global|image|intensity)_?)?(min|max|minimum|maximum|mean|median|std|sum|range)(_?val(ue)?)?"
    r"|(max|next)_?(id|label)|actual_range|histogram|image_minmaxrange|checksum|md5|sha\d+"
    r"|shape|dtype|chunks|dimensions|size|width|height|(n|size_?)[xyz]"
)
_VOXEL_SIZE = re.compile(
    r"([xyz]_?)?(resolution|spacing|(voxel|pixel|element)_?(size|spacing|resolution)s?)"
    r"(_?[xyz]|_xy|_zyx|_xyz)?(_?([nuµmc]?m|microns?))?|d[xyz]|[xyz]_?step(_[nuµmc]?m)?"
)
_GRID = re.compile(
    r"([xyz]_?)?(offset|origin)(_[xyz])?(_[nuµmc]?m)?|voxel_offset|translat(e|ion)|scales?|(geo)?transform"
    r"|affine|[qs]form|pixdim|downsampling_?factors|bounding_?box|bbox|bounds|extent|roi|axes|axis_names"
)
_QUANTITY = re.compile(
    r"units?|standard_name|(scl_|rescale_?)inter(cept)?|threshold|contrast_?limits|drange|clim|v(min|max)"
    r"|window_?(cent(er|re)|level|width)"
)
_STORED_VALUES = re.compile(r"valid_(range|min|max)|fill_?value|no_?data(_?value)?")
# These name other arrays, which the output lacks, or are conventions that could not be used.
_NEVER_KEPT = re.compile(
    r"coordinates|grid_mapping|ancillary_variables|scale_factor|add_offset|_fillvalue|missing_value"
)

_FACTS = frozenset(map(str, Fact))
_NOT_A_FACT = " (attribute)"
"""It keeps a user's `orientation` apart in the ledger from the volume's own."""

_GRID_CONVENTIONS = ("element_size_um", "transform", "resolution", "voxel_size", "pixelResolution")
_UNIT_NAMES = ("resolution_unit", "resolution_units", "voxel_size_unit", "voxel_size_units", "unit", "units")
_NO_UNIT = ("", "pixel", "pixels", "px", "voxel", "voxels")
_LETTERS = {
    **{letter: letter for letter in "xyztcn"},
    "w": "x",
    "width": "x",
    "h": "y",
    "height": "y",
    "d": "z",
    "depth": "z",
    "time": "t",
    "channel": "c",
    "channels": "c",
    "batch": "n",
}


@dataclass(frozen=True)
class _Size(Entry):
    """A voxel size whose unit or axis order is unknown. It is scaled if all axes shrink alike."""

    value: Any = field(default=None, compare=False)


@dataclass(frozen=True)
class _Stored(Entry):
    """It counts in stored values, so it holds only as long as the scaling does."""

    value: Any = field(default=None, compare=False)


@dataclass(frozen=True)
class _Convention(Entry):
    """The attributes that gave the voxel size. It is named as that fact, since nothing else is at stake."""

    key: str = ""
    unit: str | None = None
    stated: Mapping[str, Any] = field(default_factory=dict, compare=False)


class _Grid(NamedTuple):
    """What one convention says of the spatial axes, in the array's order."""

    sizes: list[float]
    unit: str | None
    keys: Sequence[str]
    centres: Sequence[float] = ()
    names: Sequence[Any] = ()


def with_attributes(volume: Volume, attributes: Mapping[str, Any]) -> Volume:
    """The volume with what the conventions say filled in, and an entry for each other attribute.

    Axis letters and geometry that the volume already has are never overruled. A value of None stands for
    one that cannot be copied.
    """
    rest = dict(attributes)
    volume = _with_scaling_and_fill(volume, rest)
    for key in _GRID_CONVENTIONS:
        if key in rest and (grid := _stated_grid(key, rest, volume)):
            volume = _with_grid(volume, key, grid, rest)
    if isinstance(rest.get("description"), str) and volume.description in ("", rest["description"]):
        volume = replace(volume, description=rest.pop("description"))
    entries = tuple(
        attribute_entry(volume, name + _NOT_A_FACT * (name in _FACTS), value) for name, value in rest.items()
    )
    return replace(volume, entries=volume.entries + entries)


def attribute_entry(volume: Volume, name: str, value: Any) -> Entry:
    """The entry for an attribute that no convention explains, with what makes it false."""
    word = name.lower()
    every_axis = tuple(range(volume.ndim))
    if _NEVER_KEPT.fullmatch(word):
        return Entry(name)
    if _STATISTIC.fullmatch(word):
        return Entry(name, every_axis, of_quantity=True, attribute=value)
    if _VOXEL_SIZE.fullmatch(word) and _numbers(value):
        return _Size(name, value=value)
    if _VOXEL_SIZE.fullmatch(word) or _GRID.fullmatch(word):
        return Entry(name, every_axis, attribute=value)
    if _STORED_VALUES.fullmatch(word) and volume.scaling:
        return _Stored(name, of_quantity=True, value=value)
    of_quantity = bool(_QUANTITY.fullmatch(word) or _STORED_VALUES.fullmatch(word))
    return Entry(name, of_quantity=of_quantity, attribute=value)


def attributes_for(volume: Volume, *, base64_fill: bool = False) -> tuple[dict[str, Any], frozenset[str]]:
    """The attributes to write with `volume`, as it will be stored, and the ledger names that they keep.

    `_FillValue` may be NaN. With `base64_fill`, that of a float array is spelled as xarray does in Zarr v3.
    """
    attributes: dict[str, Any] = {}
    kept: set[str] = set()
    for entry in volume.entries:
        if isinstance(entry, _Convention):
            attributes |= _restated_grid(volume, entry)
        elif (value := value_now(volume, entry)) is not None:
            attributes[entry.name.removesuffix(_NOT_A_FACT)] = value
            kept.add(entry.name)
    if volume.description:
        attributes["description"] = volume.description
    if volume.scaling:
        attributes["scale_factor"], attributes["add_offset"] = map(float, volume.scaling)
    fill: Any = _stored_number(volume.fill, volume.dtype)
    if fill is not None:
        kept.add(Fact.FILL_VALUE)
        if base64_fill and isinstance(fill, float):
            fill = base64.b64encode(struct.pack("<d", fill)).decode()
        attributes["_FillValue"] = fill
    return attributes, frozenset({*kept, Fact.DESCRIPTION})


def value_now(volume: Volume, entry: Entry) -> Any:
    """The value to write for an attribute's entry; None if there is no true one."""
    if isinstance(entry, _Stored):
        return entry.value if volume.scaling else None
    if not isinstance(entry, _Size):
        return entry.attribute
    steps = {volume.geometry.placements[axis].index_map.step for axis in volume.spatial_axes}
    if volume.geometry.restated or len(steps) != 1:
        return None
    if steps == {1}:
        return entry.value
    fits = len(_numbers(entry.value)) in (1, len(volume.spatial_axes))
    return np.multiply(entry.value, min(steps)).tolist() if fits else None


def axis_letters(names: Sequence[Any]) -> str:
    """A letter for each axis name; `n` for an unknown or repeated one. funlib marks channels with ^."""
    letters = ""
    for name in map(str, names):
        letter = "c" if name.endswith("^") else _LETTERS.get(name.lower(), "n")
        letters += "n" if letter in letters else letter
    return letters


def json_object(value: Any) -> dict[str, Any]:
    """A dict, which HDF5 holds as JSON text; empty if the value is neither."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def missing_values(attributes: Mapping[str, Any], dtype: np.dtype) -> list[int | float]:
    """Each stored value that CF's attributes declare to be missing. The first is the volume's fill."""
    found: list[int | float] = []
    for key in ("_FillValue", "missing_value"):
        value = attributes.get(key)
        for each in value if isinstance(value, list) else [value]:
            number = _stored_number(each, dtype)
            if number is not None and number not in found:
                found.append(number)
    return [number for number in found if not math.isnan(number)] or found[:1]


def _stored_number(value: Any, dtype: np.dtype) -> int | float | None:
    if isinstance(value, str):
        try:
            is_base64 = len(value) == 12 and value.endswith("=")
            value = struct.unpack("<d", base64.b64decode(value))[0] if is_base64 else float(value)
        except (ValueError, struct.error):
            return None
    if not isinstance(value, int | float | np.integer | np.floating):
        return None
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return float(dtype.type(value))
    if dtype.kind in "iu" and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value == int(value):
        return int(value)
    return None


def _with_scaling_and_fill(volume: Volume, rest: dict[str, Any]) -> Volume:
    """Apply CF's attributes, and take those that were used out of `rest`."""
    pair = _numbers(rest.get("scale_factor", 1)) + _numbers(rest.get("add_offset", 0))
    if len(pair) == 2 and pair[0] and volume.dtype.kind in "iuf" and not volume.scaling:
        volume = replace(volume, scaling=None if pair == [1, 0] else Scaling(*pair))
        rest.pop("scale_factor", None)
        rest.pop("add_offset", None)
    if missing := missing_values(rest, volume.dtype):
        volume = replace(volume, fill=missing[0])
        for key in ("_FillValue", "missing_value"):
            if len(missing) == 1 or missing_values({key: rest.get(key)}, volume.dtype) == missing[:1]:
                rest.pop(key, None)
    return volume


def _numbers(value: Any) -> list[float]:
    """A finite number or a list of them, as a list; else empty."""
    items = value if isinstance(value, list) else [value]
    finite = all(type(item) in (int, float) and abs(item) < 1e100 for item in items)
    return [float(item) for item in items] if finite else []


def _stated_grid(key: str, rest: Mapping[str, Any], volume: Volume) -> _Grid | None:
    value = rest[key]
    if key == "element_size_um":
        # It is z,y,x even for a plane.
        count = len(volume.spatial_axes) or volume.ndim
        sizes = _numbers(value)
        if len(sizes) == 3 and volume.axes:
            sizes = [sizes["zyx".index(volume.axes[axis])] for axis in volume.spatial_axes]
        return _checked(sizes if len(sizes) > 3 else sizes[-count:], "um", [key])
    if key == "transform":
        # COSEM's translation is the first voxel's centre.
        stated = json_object(value)
        step = -1 if stated.get("order", stated.get("ordering")) == "F" else 1
        sizes, centres, units, names = (
            each[::step] if isinstance(each := stated.get(part), list) else []
            for part in ("scale", "translate", "units", "axes")
        )
        return _checked(_numbers(sizes), units or "nm", [key], _numbers(centres), names)
    if key == "pixelResolution":
        # N5 lists x first, and states the size at full resolution beside each level's factors.
        stated = json_object(value) or {"dimensions": value}
        sizes, factors = _numbers(stated.get("dimensions"))[::-1], _numbers(rest.get("downsamplingFactors"))
        if len(factors) != len(sizes):
            return _checked(sizes, str(stated.get("unit", "nm")), [key])
        level = np.multiply(sizes, factors[::-1])
        keys, centres = [key, "downsamplingFactors"], ((level - sizes) / 2).tolist()
        return _checked(level.tolist(), str(stated.get("unit", "nm")), keys, centres)
    sizes, corners = _numbers(value), _numbers(rest.get("offset"))
    if len(sizes) < 2 or (sorted(sizes) == sorted(volume.shape) and min(sizes) > 64):
        return None  # A scalar may be any kind of resolution, and [1920, 1080] counts pixels.
    unit_keys = [name for name in _UNIT_NAMES if _is_grid_unit(rest.get(name))][:1]
    names = rest["axis_names"] if isinstance(rest.get("axis_names"), list) else []
    keys = [key, *unit_keys, *(["axis_names"] if len(names) == volume.ndim else [])]
    unit = rest[unit_keys[0]] if unit_keys else "nm"
    if len(corners) != len(sizes):
        return _checked(sizes, unit, keys, names=names)
    # In funlib, daisy and gunpowder the offset is the first voxel's corner.
    centres = [corner + size / 2 for corner, size in zip(corners, sizes, strict=True)]
    return _checked(sizes, unit, [*keys, "offset"], centres, names)


def _is_grid_unit(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and _is_grid_unit(value[-1])
    return isinstance(value, str) and bool(length_unit(value) or value.lower() in _NO_UNIT)


def _checked(
    sizes: list[float], units: Any, keys: list[str], centres: Sequence[float] = (), names: Sequence[Any] = ()
) -> _Grid | None:
    """The grid in the unit of its last axis; None unless all sizes are positive."""
    if not sizes or min(sizes) <= 0:
        return None
    spelled = units if isinstance(units, list) else [units]
    known = [length_unit(str(each)) for each in (spelled[:1] * len(sizes) + spelled)[-len(sizes) :]]
    unit = known[-1]
    ratios = [convert_length(1, each, unit) if each and unit else 1 for each in known]
    centres = np.multiply(centres, ratios).tolist() if len(centres) == len(sizes) else []
    return _Grid(np.multiply(sizes, ratios).tolist(), unit, keys, centres, names)


def _with_grid(volume: Volume, key: str, grid: _Grid, rest: dict[str, Any]) -> Volume:
    """Apply a convention unless it contradicts what is known, and take its attributes out of `rest`."""
    placed = volume if volume.axes else _with_letters(volume, grid)
    axes = placed.spatial_axes
    if len(grid.sizes) not in (len(axes), volume.ndim) or not axes:
        return volume
    geometry = placed.geometry
    has_sizes = any(geometry.placements[axis].spacing for axis in axes)
    unit = geometry.unit or grid.unit
    ratio = convert_length(1, grid.unit, unit) if grid.unit and unit else 1
    keys = list(grid.keys)
    for index, axis in enumerate(axes):
        at = axis if len(grid.sizes) == volume.ndim else index
        old, size = geometry.placements[axis], grid.sizes[at] * ratio
        if old.spacing and not math.isclose(old.spacing, size, rel_tol=1e-5):
            return volume
        new = old if has_sizes else replace(old, spacing=size)
        if grid.centres:
            centre = grid.centres[at] * ratio
            if old.origin is None and not geometry.oriented:
                new = replace(new, origin=centre)
            elif old.origin is None or abs(old.origin - centre) > size * 1e-3:
                if "offset" not in grid.keys:
                    return volume
                keys = [each for each in keys if each != "offset"]
        geometry = geometry.with_placement(axis, new)
    time = placed.axis("t")
    if time is not None and len(grid.sizes) == volume.ndim and not geometry.placements[time].spacing:
        start = grid.centres[time] if grid.centres else None
        geometry = geometry.with_placement(time, Placement(grid.sizes[time], start))
    entry = _Convention(Fact.VOXEL_SIZE, key=key, unit=grid.unit, stated={each: rest[each] for each in keys})
    # `resolution` and `voxel_size` may share their unit and offset.
    for each in [key] if key == "resolution" and rest.get("voxel_size") == rest[key] else keys:
        del rest[each]
    return replace(placed, geometry=replace(geometry, unit=unit), entries=(*volume.entries, entry))


def _with_letters(volume: Volume, grid: _Grid) -> Volume:
    """Letters from the convention's names. Without any, channels lie beside z,y,x at the shorter end."""
    letters = axis_letters(grid.names)
    if len(letters) == volume.ndim and set(letters) & set(SPATIAL):
        return replace(volume, axes=letters)
    count = len(grid.sizes)
    if count > volume.ndim:
        return volume
    letters = "tzyx"[-count:] if count <= 4 else "tczyx"
    if count < volume.ndim and count <= 4:
        letters = "c" + letters if volume.shape[-count - 1] < volume.shape[-1] else letters + "c"
    return replace(volume, axes=letters.rjust(volume.ndim, "n"), axes_assumed=True)


def _restated_grid(volume: Volume, entry: _Convention) -> dict[str, Any]:
    """The convention's attributes for the grid that the volume has now."""
    if entry.unit:
        volume = volume.in_unit(entry.unit)
    key, stated = entry.key, entry.stated
    if key == "element_size_um":
        return {key: [volume.placement(letter).spacing or 1.0 for letter in "zyx"]}
    # The tools of these conventions take the trailing axes, and count time among them.
    first = min(volume.spatial_axes, default=volume.ndim)
    if first and volume.axes[first - 1] == "t" and len(_numbers(stated[key])) > len(volume.spatial_axes):
        first -= 1
    axes = range(volume.ndim) if key == "transform" else sorted({first, *volume.spatial_axes} - {volume.ndim})
    placements = [volume.geometry.placements[axis] for axis in axes]
    sizes = [_tidy(each.step) for each in placements]
    units = [(entry.unit or "") if volume.axes[axis] in SPATIAL else "" for axis in axes]
    if key == "transform":
        centres = [_tidy(each.start) for each in placements]
        return {key: {"axes": list(volume.axes), "scale": sizes, "translate": centres, "units": units}}
    if key == "pixelResolution":
        return {key: {"dimensions": sizes[::-1], "unit": entry.unit or "pixel"}}
    attributes: dict[str, Any] = {key: sizes}
    for name, old in stated.items():
        if name == "offset":
            attributes[name] = [_tidy(each.start - each.step / 2) for each in placements]
        elif name == "axis_names":
            attributes[name] = [letter + "^" * (axis not in axes) for axis, letter in enumerate(volume.axes)]
        elif name != key:
            attributes[name] = units if isinstance(old, list) else old
    return attributes


def _tidy(number: float) -> int | float:
    """Whole numbers as integers, which daisy and gunpowder need."""
    return round(number) if math.isclose(number, round(number), rel_tol=1e-12) else number
