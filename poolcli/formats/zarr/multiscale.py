"""The `multiscales` entry of an output: its axes, and where each level lies."""

from __future__ import annotations

from collections.abc import Sequence

from poolcli.formats.fitting import MovedFrom
from poolcli.formats.zarr.header import ZarrHeader
from poolcli.formats.zarr.nodes import Json
from poolcli.model.geometry import Placement
from poolcli.model.volume import Volume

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
_AXIS_TYPES = {"t": "time", "c": "channel", "z": "space", "y": "space", "x": "space"}


def axes_entry(volume: Volume, moved_from: MovedFrom, header: ZarrHeader | None) -> list[Json]:
    geometry = volume.geometry
    axes = []
    for letter, placement, old in zip(volume.axes, geometry.placements, moved_from, strict=True):
        if letter == "n":
            assert header and old is not None  # Only an OME-Zarr input's own custom axis stays an `n`.
            axes.append(header.axes[old])
            continue
        axis = {"name": letter, "type": _AXIS_TYPES[letter]}
        unit = {"t": geometry.time_unit, "c": None}.get(letter, geometry.unit)
        # A unit would turn the stand-in for an unknown size into a measurement.
        if unit in _UNIT_NAMES and placement.spacing is not None:
            axis["unit"] = _UNIT_NAMES[unit]
        axes.append(axis)
    return axes


def multiscale(levels: Sequence[Volume], axes: list[Json], name: str, method: str | None) -> Json:
    datasets = [
        {"path": str(index), "coordinateTransformations": _transforms(level)}
        for index, level in enumerate(levels)
    ]
    return {"name": name, "axes": axes, "datasets": datasets, **({"type": method} if method else {})}


def _transforms(volume: Volume) -> list[Json]:
    placements = [
        Placement() if letter == "c" else placement
        for letter, placement in zip(volume.axes, volume.geometry.placements, strict=True)
    ]
    return [
        {"type": "scale", "scale": [float(placement.step) for placement in placements]},
        {"type": "translation", "translation": [float(placement.start) for placement in placements]},
    ]
