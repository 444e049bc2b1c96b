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

_SIZE_UNIT_KEYS = ("resolution_unit", "resolution_units", "voxel_size_unit", "voxel_size_units")
_FEW_CHANNELS = 16
UNNAMED = ("", ".", "?")
_NO_UNIT = ("", "pixel", "pixels", "px", "voxel", "voxels")
_LETTERS = {
    **{letter: letter for letter in "xyztcn"},
    "w": "x",
    "width": "x",
    "lon": "x",
    "longitude": "x",
    "h": "y",
    "height": "y",
    "lat": "y",
    "latitude": "y",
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
    """What one convention says of the spatial axes, in the array's order. `keys` start with its own."""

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
    is_placed = any(volume.geometry.placements[axis].spacing for axis in volume.spatial_axes)
    used: set[str] = set()
    for key, parse in _GRID_CONVENTIONS.items():
        grid = parse(key, rest, volume) if key in rest else None
        if grid and (placed := _with_grid(volume, grid, is_placed=is_placed)):
            entry = _Convention(
                Fact.VOXEL_SIZE, key=key, unit=grid.unit, stated={each: rest[each] for each in grid.keys}
            )
            volume = replace(placed, entries=(*volume.entries, entry))
            used.update(grid.keys)
    if isinstance(rest.get("description"), str) and volume.description in ("", rest["description"]):
        volume = replace(volume, description=rest.pop("description"))
    entries = tuple(
        attribute_entry(volume, name + _NOT_A_FACT * (name in _FACTS), value)
        for name, value in rest.items()
        if name not in used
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

    Those of the grid come from `grid_attributes`. `_FillValue` may be NaN. With `base64_fill`, that of a
    float array is spelled as xarray does in Zarr v3.
    """
    attributes: dict[str, Any] = {}
    kept: set[str] = set()
    for entry in volume.entries:
        if (value := value_now(volume, entry)) is not None:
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


def grid_attributes(volume: Volume) -> dict[str, Any]:
    """The input's conventions for the voxel size and position, on the grid that the volume has now."""
    conventions = (entry for entry in volume.entries if isinstance(entry, _Convention))
    return {key: value for entry in conventions for key, value in _restated_grid(volume, entry).items()}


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


def with_axis_names(volume: Volume, names: Sequence[str]) -> Volume:
    """Letters for the axis names. Axes with no name, or unknown ones if none is x or y, are taken for space."""
    letters = list(axis_letters(names))
    open_axes = [axis for axis, name in enumerate(names) if name in UNNAMED]
    if "x" in letters or "y" in letters:
        open_axes = [axis for axis in open_axes if not set(letters[:axis]) & set(SPATIAL)]
    elif not open_axes:
        unknown = (axis for axis, letter in enumerate(letters) if letter == "n")
        open_axes = [axis for axis in unknown if names[axis].lower() not in ("n", "batch")]
    if len(open_axes) == len(names):
        return volume
    free = [letter for letter in SPATIAL if letter not in letters]
    for axis, letter in zip(reversed(open_axes), free, strict=False):
        letters[axis] = letter
    return replace(volume, axes="".join(letters), axes_assumed=bool(open_axes and free))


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


def _element_size(key: str, rest: Mapping[str, Any], volume: Volume) -> _Grid | None:
    """It is z,y,x even for a plane."""
    sizes = _numbers(rest[key])
    if len(sizes) == 3 and volume.axes:
        sizes = [sizes["zyx".index(volume.axes[axis])] for axis in volume.spatial_axes]
    return _checked(sizes[-volume.ndim :], "um", [key])


def _cosem_transform(key: str, rest: Mapping[str, Any], volume: Volume) -> _Grid | None:
    """Its translation is the first voxel's centre."""
    stated = json_object(rest[key])
    step = -1 if stated.get("order", stated.get("ordering")) == "F" else 1
    sizes, centres, units, names = (
        each[::step] if isinstance(each := stated.get(part), list) else []
        for part in ("scale", "translate", "units", "axes")
    )
    return _checked(_numbers(sizes), units or "nm", [key], _numbers(centres), names)


def _n5_resolution(key: str, rest: Mapping[str, Any], volume: Volume) -> _Grid | None:
    """N5 lists x first, and states the size at full resolution beside each level's factors."""
    stated = json_object(rest[key]) or {"dimensions": rest[key]}
    sizes, factors = _numbers(stated.get("dimensions"))[::-1], _numbers(rest.get("downsamplingFactors"))
    unit = str(stated.get("unit", "nm"))
    if len(factors) != len(sizes):
        return _checked(sizes, unit, [key])
    level = np.multiply(sizes, factors[::-1])
    return _checked(level.tolist(), unit, [key, "downsamplingFactors"], ((level - sizes) / 2).tolist())


def _em_resolution(key: str, rest: Mapping[str, Any], volume: Volume) -> _Grid | None:
    """The sizes of funlib, daisy, gunpowder and CREMI, whose `offset` is the first voxel's corner."""
    sizes, corners = _numbers(rest[key]), _numbers(rest.get("offset"))
    if len(sizes) < 2 or (sorted(sizes) == sorted(volume.shape) and min(sizes) > 64) or "affine" in rest:
        return None  # A scalar may be any resolution, [1920, 1080] counts pixels, and an affine says more.
    unit_keys = [name for name in _SIZE_UNIT_KEYS if name in rest]
    unit_keys += [name for name in ("unit", "units") if _is_grid_unit(rest.get(name))]
    if unit_keys and not _is_grid_unit(rest[unit_keys[0]]):
        return None  # Dots per inch, say.
    lists = [name for name in ("axis_names", "types") if isinstance(rest.get(name), list)]
    keys = [key, *unit_keys[:1], *(name for name in lists if len(rest[name]) == volume.ndim)]
    names = rest["axis_names"] if "axis_names" in keys else []
    if len(corners) == len(sizes):
        keys.append("offset")
    elif key == "resolution" and "offset" not in rest:
        corners = [0.0] * len(sizes)  # CREMI's raw data has none, and must overlay labels that do.
    else:
        corners = []
    centres = [corner + size / 2 for corner, size in zip(corners, sizes, strict=False)]
    return _checked(sizes, rest[unit_keys[0]] if unit_keys else "nm", keys, centres, names)


_GRID_CONVENTIONS = {
    "element_size_um": _element_size,
    "transform": _cosem_transform,
    "resolution": _em_resolution,
    "voxel_size": _em_resolution,
    "pixelResolution": _n5_resolution,
}


def _is_grid_unit(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and _is_grid_unit(value[-1])
    return isinstance(value, str) and bool(length_unit(value) or value.lower() in _NO_UNIT)


def _checked(
    sizes: list[float], units: Any, keys: list[str], centres: Sequence[float] = (), names: Sequence[Any] = ()
) -> _Grid | None:
    """The grid in the unit of its last axis; None unless it has sizes. One of 0 is unknown."""
    if not any(sizes) or min(sizes) < 0:
        return None
    spelled = units if isinstance(units, list) else [units]
    known = [length_unit(str(each)) for each in (spelled[:1] * len(sizes) + spelled)[-len(sizes) :]]
    unit = known[-1]
    ratios = [convert_length(1, each, unit) if each and unit else 1 for each in known]
    centres = np.multiply(centres, ratios).tolist() if len(centres) == len(sizes) else []
    return _Grid(np.multiply(sizes, ratios).tolist(), unit, keys, centres, names)


def _with_grid(volume: Volume, grid: _Grid, *, is_placed: bool) -> Volume | None:
    """The volume on a convention's grid; None if that contradicts what is known.

    `is_placed` says that the format's own metadata gave the voxel size, and so the position too.
    """
    volume = volume if volume.axes else _with_letters(volume, grid)
    axes, geometry = volume.spatial_axes, volume.geometry
    if len(grid.sizes) not in (len(axes), volume.ndim) or not axes:
        return None
    unit = geometry.unit or grid.unit
    ratio = convert_length(1, grid.unit, unit) if grid.unit and unit else 1
    for index, axis in enumerate(axes):
        at = axis if len(grid.sizes) == volume.ndim else index
        old, size = geometry.placements[axis], grid.sizes[at] * ratio
        centre = grid.centres[at] * ratio if grid.centres else None
        if old.spacing and not math.isclose(old.spacing, size, rel_tol=1e-5):
            return None
        is_elsewhere = centre is not None and (geometry.oriented or abs(old.start - centre) > size * 1e-3)
        if is_elsewhere and (is_placed or old.origin is not None):
            return None
        if not is_placed:
            origin = centre if old.origin is None else old.origin
            geometry = geometry.with_placement(axis, Placement(old.spacing or size or None, origin))
    time = volume.axis("t")
    if time is not None and len(grid.sizes) == volume.ndim and not geometry.placements[time].spacing:
        start = grid.centres[time] if grid.centres else None
        geometry = geometry.with_placement(time, Placement(grid.sizes[time] or None, start))
    return replace(volume, geometry=replace(geometry, unit=unit))


def _with_letters(volume: Volume, grid: _Grid) -> Volume:
    """Letters from the convention's names, else from its sizes where they leave no doubt."""
    letters, count = axis_letters(grid.names), len(grid.sizes)
    if len(letters) == volume.ndim and set(letters) & set(SPATIAL):
        return replace(volume, axes=letters)
    letters = "tzyx"[-count:] if count <= 4 else "tczyx"
    if count < volume.ndim and count <= 4:
        first, last = volume.shape[-count - 1], volume.shape[-1]
        if "offset" in grid.keys:
            # funlib puts channels first, however many they are, so only a few samples can be last.
            is_first, is_last = first < last or last > 4, True
        elif "element_size_um" in grid.keys:
            is_first, is_last = first < last, True
        else:
            # Two sizes may as well be those of each plane in a stack.
            is_first = count > 2 and first < last and first <= _FEW_CHANNELS
            is_last = last <= (first if count > 2 else 4)
        if not (is_first or is_last):
            return volume
        letters = "c" + letters if is_first else letters + "c"
    return (
        volume
        if count > volume.ndim
        else replace(volume, axes=letters.rjust(volume.ndim, "n"), axes_assumed=True)
    )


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
    corners = [
        0 if math.isclose(each.start, each.step / 2) else _tidy(each.start - each.step / 2)
        for each in placements
    ]
    types = ["time" if letter == "t" else "space" for letter in volume.axes]
    restated = {
        key: sizes,
        "offset": corners,
        "axis_names": [letter + "^" * (axis not in axes) for axis, letter in enumerate(volume.axes)],
        "types": [kind if axis in axes else "channel" for axis, kind in enumerate(types)],
    }
    # The one other attribute is the unit.
    attributes = {
        name: restated.get(name, units if isinstance(old, list) else old) for name, old in stated.items()
    }
    return attributes | ({"offset": corners} if key == "resolution" and any(corners) else {})


def _tidy(number: float) -> int | float:
    """Whole numbers as integers, which daisy and gunpowder need."""
    return round(number) if math.isclose(number, round(number), rel_tol=1e-12) else number
