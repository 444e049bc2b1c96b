"""A DataArray's coordinates and attributes. Attributes are judged as those of HDF5 and Zarr arrays are."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray

from poolcli.formats import attributes
from poolcli.model.geometry import Geometry, IndexMap, Placement
from poolcli.model.units import length_unit
from poolcli.model.volume import Volume
from poolcli.plan.plan import Level

_NAMING_COORDINATES = ("coordinates", "grid_mapping")
"""These attributes name coordinates. A pooled file loses those, but a DataArray keeps them, so the names stay true."""
_LONGITUDE = re.compile(r"(^|_)(geo|[gtux])?lon(g|gitude)?s?($|_)|^degrees?_?e(ast)?$", re.IGNORECASE)


def described(array: Any, volume: Volume) -> Volume:
    """With the voxel size that evenly spaced coordinates show, and what the attributes say."""
    coordinates = [array.coords.variables.get(dim) for dim in array.dims]
    placements = tuple(Placement(_spacing(each)) for each in coordinates)
    space = [coordinates[axis] for axis in volume.spatial_axes if placements[axis].spacing]
    units = {length_unit(str(each.attrs.get("units", each.attrs.get("unit")))) for each in space}
    volume = replace(volume, geometry=Geometry(placements, units.pop() if len(units) == 1 else None))
    return attributes.with_attributes(
        volume, {str(name): _plain(value) for name, value in array.attrs.items()}
    )


def _spacing(coordinate: Any) -> float | None:
    if (
        coordinate is None
        or coordinate.dtype.kind not in "iuf"
        or coordinate.ndim != 1
        or coordinate.size < 2
    ):
        return None
    values = coordinate.to_numpy().astype(float)
    even, step = np.linspace(values[0], values[-1], values.size, retstep=True)
    return abs(float(step)) if abs(values - even).max() < abs(step) / 100 else None


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [*map(_plain, value)]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def true_attributes(old: Mapping[Hashable, Any], output: Volume) -> dict[Hashable, Any]:
    """Those that still hold, as the very objects, and those that were brought up to date."""
    now = attributes.attributes_for(output)[0] | attributes.grid_attributes(output)
    if "_FillValue" in now:
        now.setdefault("missing_value", now["_FillValue"])
    kept = {}
    for name, value in old.items():
        if value is None or name in _NAMING_COORDINATES or (name == "description" and str(value) == ""):
            kept[name] = value
        elif str(name) in now:
            new, plain = now[str(name)], _plain(value)
            kept[name] = value if new is value or repr(new) == repr(plain) or _are_equal(new, plain) else new
    return kept | ({"offset": now["offset"]} if "offset" in now else {})


def _are_equal(new: Any, old: Any) -> bool:
    return isinstance(new, int | float | list) and new == old


def off_the_grid(old: Mapping[Hashable, Any], volume: Volume) -> dict[Hashable, Any]:
    """The attributes that hold on any grid."""
    entries = {
        name: attributes.attribute_entry(volume, str(name), _plain(value)) for name, value in old.items()
    }
    return {
        name: old[name] for name, entry in entries.items() if entry.attribute is not None and not entry.axes
    }


def moved_coordinates(array: Any, level: Level) -> dict[Hashable, Any]:
    """Less those, such as names, that have no value between two voxels."""
    output = level.output
    moved = {
        dim: placement.index_map.step * np.arange(count) + placement.index_map.shift
        for dim, length, count, placement in zip(
            array.dims, array.shape, output.shape, output.geometry.placements, strict=False
        )
        if (count, placement.index_map) != (length, IndexMap())
    }
    merged = {dim for dim, window in zip(array.dims, level.windows, strict=True) if window.most_taps > 1}
    coordinates = {}
    for name, coordinate in array.coords.items():
        variable, turn = coordinate.variable, _full_turn(name, coordinate)
        for dim in coordinate.dims:
            if variable is not None and dim in moved:
                variable = _at(variable, dim, moved[dim], dim in merged, turn)
        if variable is not None:
            coordinates[name] = variable = variable.copy(deep=False)
            if moved.keys() & (variable.dims or array.dims):
                variable.attrs, variable.encoding = off_the_grid(coordinate.attrs, output), {}
    return coordinates


def _full_turn(name: Hashable, coordinate: Any) -> float | None:
    """For longitudes, the difference that is none. An index runs one way, so it has no jump to bridge."""
    units = str(coordinate.attrs.get("units", ""))
    words = str(name), units, str(coordinate.attrs.get("standard_name", ""))
    if (
        name in coordinate.dims
        or coordinate.dtype.kind not in "iuf"
        or not any(map(_LONGITUDE.search, words))
    ):
        return None
    return math.tau if units.startswith("rad") else 360


def _at(variable: Any, dim: Hashable, places: np.ndarray, is_merged: bool, turn: float | None) -> Any:
    """Linear between neighbours, and beyond the ends. None if there is no such value."""
    length, kind = variable.sizes[dim], variable.dtype.kind
    is_number = kind in "iufmM" or (kind == "O" and hasattr(variable.to_numpy().flat[0], "calendar"))
    if not (places % 1).any() and 0 <= places.min() <= places.max() < length and (is_number or not is_merged):
        return variable.isel({dim: places.astype(int)})
    if not is_number or _doubles_back(variable):
        return None
    # Whole numbers beside an index may name things, unless they are evenly spaced.
    may_be_names = kind in "iu" and not (
        isinstance(variable, xarray.IndexVariable) and variable.to_index().is_unique
    )
    variable = variable.to_base_variable()
    if kind in "mM" and variable.dtype.itemsize == 8 and isinstance(variable.dtype, np.dtype):
        variable = variable.astype(np.promote_types(variable.dtype, f"{kind}8[us]"))
    wide = variable.astype(float) if kind in "iuf" else variable
    before = np.clip(np.floor(places), 0, max(length - 2, 0)).astype(int)
    low, high = wide.isel({dim: before}), wide.isel({dim: np.minimum(before + 1, length - 1)})
    share = xarray.Variable([dim], places - before)
    result = low + (high - low) * share
    if turn:
        jump = turn * ((high - low) / turn).round()
        least = -turn / 2 * ((low < 0) | (high < 0))
        result = result.where(jump == 0, (result - jump * share - least) % turn + least)
    elif may_be_names:
        if variable.chunks:
            return None
        if low.equals(high):
            return variable.isel({dim: before})
        if np.diff(wide.values, 2, variable.get_axis_num(dim)).any():
            return None
    return result.astype(variable.dtype) if kind == "f" else result


def _doubles_back(variable: Any) -> bool:
    """As longitudes do at the date line, where the mean of two neighbours is on the far side of the world."""
    if not isinstance(variable, xarray.IndexVariable):
        return False
    index = variable.to_index()
    return not (index.is_monotonic_increasing or index.is_monotonic_decreasing)
