"""Axis letters and geometry, from OME-Zarr's axes and transforms or a plain array's dimension names."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from poolcli.errors import InputError
from poolcli.formats.zarr.nodes import Json, Level, Node
from poolcli.model.geometry import Geometry, IndexMap, Placement
from poolcli.model.units import convert_length, length_unit, time_unit
from poolcli.model.volume import SPATIAL

_LETTERS_BY_NAME = {
    **{letter: letter for letter in "xyztc"},
    "width": "x",
    "height": "y",
    "depth": "z",
    "time": "t",
    "channel": "c",
    "channels": "c",
    "c^": "c",
}
_LETTERS_BY_TYPE = {"time": "t", "channel": "c"}
# OME-Zarr's further units, as multiples of one that poolcli has.
_OTHER_LENGTHS = {
    "femtometer": ("nm", 1e-6),
    "picometer": ("nm", 1e-3),
    "decimeter": ("cm", 10.0),
    "hectometer": ("m", 100.0),
    "kilometer": ("m", 1000.0),
    "inch": ("mm", 25.4),
    "foot": ("m", 0.3048),
    "yard": ("m", 0.9144),
    "mile": ("m", 1609.344),
}
_OTHER_TIMES = {
    "femtosecond": ("ns", 1e-6),
    "picosecond": ("ns", 1e-3),
    "centisecond": ("ms", 10.0),
    "decisecond": ("ms", 100.0),
    "kilosecond": ("s", 1000.0),
    "day": ("h", 24.0),
}


def plain_letters(array: Node, ndim: int) -> str:
    """Letters from dimension names. Names such as dim_0, of which none is spatial, say nothing."""
    names = array.array.get("dimension_names") or array.attributes.get("_ARRAY_DIMENSIONS")
    if not isinstance(names, list) or len(names) != ndim:
        return ""
    letters = _unrepeated([_LETTERS_BY_NAME.get(str(name).lower(), "n") for name in names])
    return letters if set(letters) & set(SPATIAL) else ""


def image_axes(level: Level, ndim: int) -> tuple[Json, ...]:
    """The image's axes; empty if it lists none."""
    axes = level.multiscale.get("axes")
    if axes is None:
        if ndim != 5 or level.multiscale.get("version") not in ("0.1", "0.2"):
            return ()
        axes = list("tczyx")
    if len(axes) != ndim:
        raise InputError(
            level.image.path,
            f"its metadata names {len(axes)} axes, but level {level.dataset['path']!r} has {ndim}. "
            "Export it again.",
        )
    # Version 0.3 lists bare names.
    return tuple({"name": axis} if isinstance(axis, str) else axis for axis in axes)


def image_letters(axes: Sequence[Json]) -> str:
    """An axis' type decides its letter. Its name tells x, y and z apart, and stands in for a missing type."""
    letters = []
    for axis in axes:
        named, kind = _LETTERS_BY_NAME.get(axis["name"].lower(), "n"), axis.get("type")
        if kind == "space":
            letters.append(named if named in SPATIAL else "?")
        else:
            letters.append(_LETTERS_BY_TYPE.get(kind, "n") if kind else named)
    free = [letter for letter in SPATIAL if letter not in letters]
    for index in reversed(range(len(letters))):
        if letters[index] == "?":
            letters[index] = free.pop(0) if free else "n"
    return _unrepeated(letters)


def _unrepeated(letters: list[str]) -> str:
    return "".join("n" if letter in letters[index + 1 :] else letter for index, letter in enumerate(letters))


def image_geometry(level: Level, axes: Sequence[Json], letters: str) -> tuple[Geometry, tuple[str, ...]]:
    """The level's geometry in one unit of length, and warnings about units that are not known."""
    scales, starts = _transform(level, len(axes))
    units = [_unit(axis.get("unit"), letter) for axis, letter in zip(axes, letters, strict=True)]
    xyz = [letters.index(letter) if letter in letters else None for letter in SPATIAL]
    length = next((units[axis][0] for axis in xyz if axis is not None and units[axis][0]), None)
    placements, warnings = [], []
    for index, (letter, (unit, ratio)) in enumerate(zip(letters, units, strict=True)):
        if letter in SPATIAL and unit and length:
            ratio = convert_length(ratio, unit, length)
        scale = scales[index] = scales[index] * ratio
        start = starts[index] = starts[index] * ratio
        if letter == "c" or scale == 0:
            placements.append(Placement())
        elif unit or (length is None if letter in SPATIAL else scale != 1):
            placements.append(Placement(spacing=abs(scale), origin=start or None))
        else:
            # With no unit of its own the scale is no size: it counts voxels of some earlier grid.
            placements.append(Placement(index_map=IndexMap(abs(scale), start)))
        spelled = axes[index].get("unit")
        if letter in "txyz" and not unit and spelled and spelled not in ("pixel", "pixels"):
            warnings.append(f"The unit {spelled!r} of axis {letter} is not known, so it is left out.")
    geometry = Geometry(tuple(placements), length, units[letters.index("t")][0] if "t" in letters else None)
    if any(axis is not None and scales[axis] < 0 for axis in xyz):
        geometry = _with_directions(geometry, xyz, scales, starts)
    return geometry, tuple(warnings)


def _with_directions(
    geometry: Geometry, xyz: Sequence[int | None], scales: Sequence[float], starts: Sequence[float]
) -> Geometry:
    """A negative scale is a flip, which only a direction can express."""
    for column, axis in enumerate(xyz):
        if axis is not None:
            direction = tuple((np.eye(3)[column] * (scales[axis] or 1)).tolist())
            geometry = geometry.with_placement(axis, Placement(abs(scales[axis]) or None, None, direction))
    return replace(geometry, position=tuple(0.0 if axis is None else starts[axis] for axis in xyz))


def _unit(spelled: str | None, letter: str) -> tuple[str | None, float]:
    """The unit that an axis is measured in, and how many of it make one of the store's."""
    if not isinstance(spelled, str) or letter not in "txyz":
        return None, 1.0
    parse, others = (time_unit, _OTHER_TIMES) if letter == "t" else (length_unit, _OTHER_LENGTHS)
    return others.get(spelled.lower(), (parse(spelled), 1.0))


def _transform(level: Level, ndim: int) -> tuple[list[float], list[float]]:
    """Scale and translation of the level's own transforms, followed by those of the whole image."""
    scales, starts = [1.0] * ndim, [0.0] * ndim
    for owner in (level.dataset, level.multiscale):
        for step in owner.get("coordinateTransformations") or ():
            kind = step.get("type")
            if kind == "identity":
                continue
            values = step.get(kind) if kind in ("scale", "translation") else None
            if not isinstance(values, list) or len(values) != ndim or not all(map(is_number, values)):
                raise InputError(
                    level.image.path,
                    f"its {kind!r} transform is not a scale or translation of {ndim} numbers. "
                    "Correct the metadata, or export it again.",
                )
            for axis, value in enumerate(values):
                if kind == "scale":
                    scales[axis] *= value
                    starts[axis] *= value
                else:
                    starts[axis] += value
    return scales, starts


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
