"""Axes, units, orientation and transforms: from OME-Zarr's metadata into a volume, and back.

Where the axes have an anatomical orientation (RFC 4), the finest level's translation is the first voxel's
position in LPS, as ngff-zarr exchanges it with ITK. Other levels are offset from it along their own axes,
as viewers place them and as ngff-zarr writes them. Without one, translations are in no named world, unless
poolcli's own attribute names it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from poolcli.errors import InputError, damaged
from poolcli.formats.attributes import axis_letters
from poolcli.formats.zarr.store import OWN_KEY, Json, Level, Node, as_object, objects
from poolcli.model.geometry import FRAME_SIGNS, Geometry, IndexMap, Placement
from poolcli.model.metadata import Entry, Fact
from poolcli.model.units import convert_length, length_unit, time_unit
from poolcli.model.volume import SPATIAL, Volume

_OTHER_ORIENTATION = "axes.orientation"
_AXIS_TYPES = {"t": "time", "c": "channel", "z": "space", "y": "space", "x": "space"}
_UNIT_NAMES = {
    "m": "meter",
    "cm": "centimeter",
    "mm": "millimeter",
    "um": "micrometer",
    "nm": "nanometer",
    "angstrom": "angstrom",
    "h": "hour",
    "min": "minute",
    "s": "second",
    "ms": "millisecond",
    "us": "microsecond",
    "ns": "nanosecond",
}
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
# The orientations that place an axis in the world, as directions in RAS.
_DIRECTIONS = {
    "left-to-right": (1, 0, 0),
    "right-to-left": (-1, 0, 0),
    "posterior-to-anterior": (0, 1, 0),
    "anterior-to-posterior": (0, -1, 0),
    "inferior-to-superior": (0, 0, 1),
    "superior-to-inferior": (0, 0, -1),
}


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e100


def image_axes(level: Level, ndim: int) -> tuple[Json, ...]:
    """The image's axes; empty if it lists none."""
    axes = level.multiscale.get("axes")
    if axes is None:
        if ndim != 5 or level.multiscale.get("version") not in ("0.1", "0.2"):
            return ()
        axes = list("tczyx")
    if not isinstance(axes, list) or len(axes) != ndim:
        raise damaged(level.image.path, f"its metadata does not name the {ndim} axes of its array")
    # Version 0.3 lists bare names.
    named = tuple({"name": axis} if isinstance(axis, str) else as_object(axis) for axis in axes)
    if not all(isinstance(axis.get("name"), str) for axis in named):
        raise damaged(level.image.path, "one of its axes has no name")
    return named


def _image_letters(axes: Sequence[Json]) -> str:
    """An axis' type decides its letter. Its name tells x, y and z apart, and stands in for a missing type."""
    letters = ""
    for axis in reversed(axes):
        letter, kind = axis_letters([axis["name"]]), axis.get("type")
        if kind == "space":
            letter = letter if letter in SPATIAL else "?"
        elif kind:
            letter = "t" if kind == "time" else "c" if kind == "channel" else "n"
        letters = ("n" if letter in letters and letter != "?" else letter) + letters
    for letter in SPATIAL:
        # Each nameless axis of space, from the last, takes the first letter that is free.
        letters = letters if letter in letters else letter.join(letters.rsplit("?", 1))
    return letters.replace("?", "n")


def with_image_geometry(volume: Volume, level: Level, axes: Sequence[Json]) -> Volume:
    """The volume with its level's letters and geometry, in one unit of length."""
    letters = _image_letters(axes)
    volume = replace(volume, axes=letters)
    xyz = [axis for axis in volume.xyz if axis is not None]
    stated = [_unit(axis.get("unit"), letter) for axis, letter in zip(axes, letters, strict=True)]
    units = [unit for unit, _ in stated]
    length = next((units[axis] for axis in xyz if units[axis]), None)
    ratios = [
        convert_length(ratio, unit, length) if axis in xyz and unit and length else ratio
        for axis, (unit, ratio) in enumerate(stated)
    ]
    scales, starts = _transform(level, level.number, volume.ndim) * ratios
    placements, unused = [], []
    for axis, letter in enumerate(letters):
        scale, start, spelled = float(scales[axis]), float(starts[axis]), axes[axis].get("unit")
        if letter == "c" or scale == 0:
            placements.append(Placement())
        elif scale < 0 and axis not in xyz:
            placements.append(Placement(spacing=-scale if units[axis] else None))
            unused.append(f"negative scale of {letter}")
        elif units[axis] or (length is None if axis in xyz else scale != 1):
            placements.append(Placement(spacing=abs(scale), origin=start or None))
        else:
            # With no unit of its own the scale is no size: it counts voxels of some earlier grid.
            placements.append(Placement(index_map=IndexMap(abs(scale), start)))
        if letter == "n":
            unused.append(f"axis {axes[axis]['name']}")
        elif letter != "c" and spelled and not units[axis] and spelled not in ("pixel", "pixels"):
            unused.append(f"unit {spelled}")
    geometry = Geometry(tuple(placements), length, units[letters.index("t")] if "t" in letters else None)

    directions = anatomical_directions([axes[axis] for axis in xyz])
    if directions is not None:
        first = (_transform(level, 0, volume.ndim)[1] * ratios)[xyz]
        position = np.zeros(3)
        position[directions.any(axis=0)] = first
        position = position * FRAME_SIGNS["LPS"] + (starts[xyz] - first) @ directions
        geometry = _oriented(replace(geometry, frame="LPS"), xyz, directions, scales, position)
    else:
        unused += [_OTHER_ORIENTATION] * any(axis.get("orientation") for axis in axes)
        own = as_object(level.image.attributes.get(OWN_KEY))
        if own.get("world_frame") == "LPS":
            geometry = replace(geometry, frame="LPS")
        if any(scales[xyz] < 0) or (xyz and own.get("space") in ("RAS", "arbitrary")):
            directions = np.eye(3)[[letter in letters for letter in SPATIAL]]
            geometry = replace(geometry, anatomical=own.get("space") == "RAS")
            geometry = _oriented(geometry, xyz, directions, scales, starts[xyz] @ directions)
    return replace(volume, geometry=geometry, entries=(*volume.entries, *map(Entry, unused)))


def anatomical_directions(axes: Sequence[Json]) -> np.ndarray | None:
    """A row in RAS for each spatial axis, if each has an orientation along another axis of the world."""
    stated = (axis.get("orientation") for axis in axes)
    # RFC 4's first draft has a bare name.
    names = (str(each.get("value") if isinstance(each, dict) else each) for each in stated)
    rows = np.array([_DIRECTIONS.get(name, (0, 0, 0)) for name in names], float).reshape(-1, 3)
    return rows if 0 < len(rows) == rows.any(axis=0).sum() else None


def _oriented(
    geometry: Geometry, xyz: Sequence[int], directions: np.ndarray, scales: np.ndarray, position: np.ndarray
) -> Geometry:
    for axis, direction in zip(xyz, directions, strict=True):
        step = tuple((direction * (scales[axis] or 1) + 0.0).tolist())
        geometry = geometry.with_placement(axis, Placement(abs(float(scales[axis])) or None, None, step))
    return replace(geometry, position=tuple((position + 0.0).tolist()))


def _unit(spelled: object, letter: str) -> tuple[str | None, float]:
    """The unit that an axis is measured in, and how many of it make one of the store's."""
    if not isinstance(spelled, str) or letter not in "txyz":
        return None, 1.0
    parse, others = (time_unit, _OTHER_TIMES) if letter == "t" else (length_unit, _OTHER_LENGTHS)
    return others.get(spelled.lower(), (parse(spelled), 1.0))


def _transform(level: Level, number: int, ndim: int) -> np.ndarray:
    """Rows of scales and translations: from a level's own transforms, then those of the whole image."""
    return composed(level.image, [level.multiscale["datasets"][number], level.multiscale], ndim)


def composed(image: Node, owners: Sequence[Json], ndim: int) -> np.ndarray:
    """Rows of scales and translations, from the transforms of these parts of an image's metadata in turn."""
    transform = np.array([[1.0] * ndim, [0.0] * ndim])
    for owner in owners:
        steps = owner.get("coordinateTransformations") or []
        for step in steps if objects(steps) == steps else [{}]:
            kind = step.get("type")
            if kind == "identity":
                continue
            values = step.get(kind) if kind in ("scale", "translation") else None
            if not isinstance(values, list) or len(values) != ndim or not all(map(is_number, values)):
                raise InputError(
                    image.path,
                    f"its {kind!r} transform is not a scale or translation of {ndim} numbers. "
                    "Correct the metadata, or export it again.",
                )
            if kind == "scale":
                transform *= np.array(values, float)
            else:
                transform[1] += np.array(values, float)
    return transform


def describe_grid(levels: Sequence[Volume], old_axes: Sequence[Json]) -> tuple[Json, Json, set[str]]:
    """A multiscale's axes and datasets, the notes that name their world, and the ledger's names that they keep.

    `old_axes` are an OME-Zarr input's, in the output's order; empty for any other input.
    """
    finest = levels[0]
    axes = [_axis(finest, axis, old_axes[axis] if old_axes else {}) for axis in range(finest.ndim)]
    kept: set[str] = {Fact.AXIS_NAMES, Fact.VOXEL_SIZE, Fact.TIME_STEP}
    kept |= {f"axis {axis['name']}" for axis, letter in zip(axes, finest.axes, strict=True) if letter == "n"}
    scales = np.array([[each.step for each in level.geometry.placements] for level in levels], float)
    starts = np.array([[each.start for each in level.geometry.placements] for level in levels], float)
    if "c" in finest.axes:
        scales[:, finest.axis("c")], starts[:, finest.axis("c")] = 1, 0

    xyz = [axis for axis in finest.xyz if axis is not None]
    if finest.has(_OTHER_ORIENTATION) and old_axes:
        kept.add(_OTHER_ORIENTATION)
        for axis in xyz:
            axes[axis] |= {key: value for key, value in old_axes[axis].items() if key == "orientation"}
    world: Json = {}
    frame = {"world_frame": "LPS"} if finest.geometry.frame == "LPS" else {}
    if not finest.geometry.oriented:
        kept.add(Fact.POSITION)
        world = frame
    elif (directions := _aligned_directions(finest)) is not None:
        positions = np.array([level.geometry.position for level in levels])
        spanned = directions.any(axis=0)
        placed = {Fact.ORIENTATION} if positions[0, ~spanned].any() else {Fact.ORIENTATION, Fact.POSITION}
        is_ras = np.array_equal(directions, np.eye(3)[[letter in finest.axes for letter in SPATIAL]])
        was_named = old_axes and anatomical_directions([old_axes[axis] for axis in xyz]) is not None
        if finest.geometry.anatomical and (was_named or not is_ras):
            kept |= placed
            first = (positions[0] * FRAME_SIGNS["LPS"])[spanned]
            starts[:, xyz] = first + (positions - positions[0]) @ directions.T
            for axis, row in zip(xyz, directions.tolist(), strict=True):
                name = next(name for name, direction in _DIRECTIONS.items() if direction == tuple(row))
                axes[axis]["orientation"] = {"type": "anatomical", "value": name}
        elif is_ras or old_axes:
            # Few viewers take a negative scale, so only an input that had one gets one.
            kept |= placed
            scales[:, xyz] *= directions.sum(axis=1)
            starts[:, xyz] = positions @ abs(directions).T
            if finest.geometry.anatomical:
                world = {"space": "RAS"}
            elif frame:
                world = {"space": "arbitrary", **frame}
    datasets = [
        {
            "path": str(number),
            "coordinateTransformations": [
                {"type": "scale", "scale": scale},
                {"type": "translation", "translation": start},
            ],
        }
        for number, (scale, start) in enumerate(zip(scales.tolist(), (starts + 0.0).tolist(), strict=True))
    ]
    return {"axes": axes, "datasets": datasets}, world, kept


def _axis(volume: Volume, axis: int, old: Json) -> Json:
    letter, geometry = volume.axes[axis], volume.geometry
    if letter == "n":
        return dict(old)  # Only an OME-Zarr input's own custom axis stays an `n`.
    described = {"name": letter, "type": _AXIS_TYPES[letter]}
    unit = {"t": geometry.time_unit, "c": None}.get(letter, geometry.unit)
    # A unit would turn the stand-in for an unknown size into a measurement.
    if unit in _UNIT_NAMES and geometry.placements[axis].spacing is not None:
        described["unit"] = _UNIT_NAMES[unit]
    return described


def _aligned_directions(volume: Volume) -> np.ndarray | None:
    """Like `anatomical_directions`, for those of x, y and z that a volume has. None for an oblique grid."""
    columns = [column for column, axis in enumerate(volume.xyz) if axis is not None]
    steps = volume.geometry.affine(volume.xyz)[:3, columns].T
    exact = steps / np.array([[math.hypot(*step) or 1] for step in steps])
    rows = exact.round()
    is_aligned = np.allclose(exact, rows, rtol=0, atol=1e-5) and len(rows) == rows.any(axis=0).sum()
    return rows if is_aligned else None
