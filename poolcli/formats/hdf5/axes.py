"""Axis letters and geometry from a dataset's own attributes."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from poolcli.formats.hdf5.tree import Attributes, numbers, text, texts
from poolcli.model.geometry import Geometry, Placement
from poolcli.model.units import convert_length, length_unit, time_unit
from poolcli.model.volume import SPATIAL, Volume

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
_UNNAMED = ("", ".", "?")

Calibration = tuple[Placement, str]
"""An axis' placement, and its unit as the file spells it."""


def split_names(value: Any, ndim: int) -> tuple[str, ...]:
    """Axis names from a list, from "theta:y:x" or from "zyx"; empty unless there is one for each axis."""
    names = texts(value)
    if len(names) == 1 and ndim > 1:
        names = re.split(r"\s*[:,]\s*|\s+", names[0].strip("[]() "))
        if len(names) == 1 and {"x", "y"} & set(names[0].lower()):
            names = list(names[0])
    names = [name.strip("'\" ") for name in names]
    return tuple(names) if len(names) == ndim and set(names).difference(_UNNAMED) else ()


def axis_tags(attributes: Attributes, ndim: int) -> list[dict[str, Any]]:
    """VIGRA's and ilastik's description of each axis; empty if there is no usable one."""
    tags = _json_object(attributes.get("axistags")).get("axes")
    usable = isinstance(tags, list) and len(tags) == ndim and all(isinstance(tag, dict) for tag in tags)
    return list(tags or ()) if usable else []


def _json_object(value: Any) -> dict[str, Any]:
    try:
        parsed = json.loads(text(value))
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}


def axis_names(attributes: Attributes, ndim: int) -> tuple[str, ...]:
    keys = [str(tag.get("key", "")) for tag in axis_tags(attributes, ndim)]
    stated = (attributes.get("DIMENSION_LABELS"), keys, attributes.get("axes"))
    return next(filter(None, (split_names(value, ndim) for value in stated)), ())


def letter_of(name: str) -> str:
    return _LETTERS.get(name.lower(), "n")


def with_letters(volume: Volume, names: Sequence[str]) -> Volume:
    """Letters for the axis names. Unnamed axes, or all unknown ones if none is spatial, are guessed."""
    letters = [letter_of(name) for name in names]
    letters = ["n" if letter in letters[:axis] else letter for axis, letter in enumerate(letters)]
    spatial = [axis for axis, letter in enumerate(letters) if letter in SPATIAL]
    open_axes = [axis for axis, name in enumerate(names[: min(spatial, default=None)]) if name in _UNNAMED]
    if not spatial and not open_axes:
        open_axes = [axis for axis, name in enumerate(names) if name.lower() not in _LETTERS]
    if len(open_axes) == len(names):
        return volume
    free = [letter for letter in SPATIAL if letter not in letters]
    for axis, letter in zip(reversed(open_axes), free, strict=False):
        letters[axis] = letter
    return replace(volume, axes="".join(letters), axes_assumed=bool(open_axes and free))


def with_geometry(volume: Volume, attributes: Attributes, coordinates: dict[int, Calibration]) -> Volume:
    """The geometry from the most exact statement of it: ours, element_size_um, coordinates or axistags."""
    if numbers(attributes.get("axis_spacing")).size == volume.ndim:
        volume = _with_own_geometry(volume, attributes)
    else:
        volume = _calibrated(volume, {**_tagged_resolutions(attributes, volume.ndim), **coordinates})
        volume = _with_element_size(volume, numbers(attributes.get("element_size_um")))
    return volume if text(attributes.get("affine_space")) == "aligned" else _with_affine(volume, attributes)


def positive(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and 0 < value < math.inf else None


def _with_own_geometry(volume: Volume, attributes: Attributes) -> Volume:
    origins = numbers(attributes.get("axis_origin"))
    if origins.size != volume.ndim:
        origins = np.full(volume.ndim, np.nan)
    placements = tuple(
        Placement(positive(spacing), float(origin) if math.isfinite(origin) else None)
        for spacing, origin in zip(numbers(attributes["axis_spacing"]), origins, strict=True)
    )
    unit = length_unit(text(attributes.get("affine_unit")))
    return replace(volume, geometry=Geometry(placements, unit, time_unit(text(attributes.get("time_unit")))))


def _tagged_resolutions(attributes: Attributes, ndim: int) -> dict[int, Calibration]:
    units = _json_object(attributes.get("axis_units"))
    return {
        axis: (Placement(spacing), str(units.get(str(tag.get("key")), "")))
        for axis, tag in enumerate(axis_tags(attributes, ndim))
        if (spacing := positive(tag.get("resolution")))
    }


def _calibrated(volume: Volume, calibrations: dict[int, Calibration]) -> Volume:
    geometry = volume.geometry
    for axis, (placement, spelled) in calibrations.items():
        unit = length_unit(spelled)
        if axis == volume.axis("t"):
            geometry = replace(geometry.with_placement(axis, placement), time_unit=time_unit(spelled))
        elif axis in volume.spatial_axes and not volume.axes_assumed and not (unit or geometry.unit):
            geometry = geometry.with_placement(axis, placement)
        elif unit and (axis in volume.spatial_axes or not volume.axes):
            ratio = convert_length(1, unit, geometry.unit or unit)
            spacing, origin = (
                None if at is None else at * ratio for at in (placement.spacing, placement.origin)
            )
            geometry = replace(
                geometry.with_placement(axis, Placement(spacing, origin)), unit=geometry.unit or unit
            )
    return replace(volume, geometry=geometry)


def _with_element_size(volume: Volume, sizes: np.ndarray) -> Volume:
    if not 1 <= sizes.size <= max(3, volume.ndim) or not any(map(positive, sizes)):
        return volume
    if not volume.axes and volume.ndim > min(3, sizes.size):
        volume = _with_guessed_letters(volume, min(3, sizes.size))
    pairs: zip[tuple[int | None, float]]
    if sizes.size > 3:
        pairs = zip(volume.spatial_axes, sizes[list(volume.spatial_axes)], strict=True)
    else:
        pairs = zip(volume.xyz if volume.axes else reversed(range(volume.ndim)), sizes[::-1], strict=False)
    geometry = replace(volume.in_unit("um").geometry, unit="um")
    for axis, size in pairs:
        if axis is not None:
            geometry = geometry.with_placement(
                axis, replace(geometry.placements[axis], spacing=positive(size))
            )
    return replace(volume, geometry=geometry)


def _with_guessed_letters(volume: Volume, spatial_count: int) -> Volume:
    """Sizes belong to some of the axes only. Channels lie next to those, at the shorter end."""
    spatial = "zyx"[-spatial_count:]
    channel_first = volume.shape[-spatial_count - 1] < volume.shape[-1]
    letters = "c" + spatial if channel_first else spatial + "c"
    return replace(volume, axes=letters.rjust(volume.ndim, "n"), axes_assumed=True)


def _with_affine(volume: Volume, attributes: Attributes) -> Volume:
    """An `affine` takes the spatial indices, in the array's order as in nibabel, to RAS."""
    values = numbers(attributes.get("affine"))
    if values.size != 16 or not (np.abs(values) < 1e100).all() or values[12:].tolist() != [0, 0, 0, 1]:
        return volume
    spatial = volume.spatial_axes if volume.axes else tuple(range(min(3, volume.ndim)))
    oriented = Geometry.from_affine(values.reshape(4, 4), spatial, volume.ndim)
    geometry = volume.geometry
    spacings = [(geometry.placements[axis].spacing, oriented.placements[axis].spacing) for axis in spatial]
    if not spatial or not all(new for _, new in spacings):
        return volume
    # Ours holds even so: a NIfTI's sform may be scaled against its voxel size, as after a registration.
    is_ours = "axis_spacing" in attributes and text(attributes.get("affine_space")) == "RAS"
    if not (
        is_ours or all(old is None or math.isclose(old, new or 0, rel_tol=1e-4) for old, new in spacings)
    ):
        return volume  # It is in some other unit, or was not updated with the voxel size.
    for axis in spatial:
        geometry = geometry.with_placement(axis, oriented.placements[axis])
    unit = geometry.unit or length_unit(text(attributes.get("affine_unit")))
    return replace(volume, geometry=replace(geometry, position=oriented.position, unit=unit))
