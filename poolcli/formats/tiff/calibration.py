"""Voxel size, origin and time step, from wherever each kind of TIFF keeps them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from poolcli.formats.tiff import tags
from poolcli.model.geometry import Geometry, Placement
from poolcli.model.units import convert_length, length_unit, time_unit

_TAG_UNITS = {tags.CENTIMETRE: "cm", 4: "mm", 5: "um"}
_PRINTER_DPI = (72, 75, 96, 100, 120, 144, 150, 180, 200, 240, 300, 350, 360, 400, 600, 720, 1200, 2400, 4800)
_MAX_WHOLE_DPI = 2400
_OTHER_LENGTHS = {"pm": (0.01, "angstrom"), "dm": (10.0, "cm"), "km": (1e3, "m"), "in": (25.4, "mm")}


class Resolution(NamedTuple):
    """The resolution tags, as the size of a pixel in their unit."""

    x: float | None
    y: float | None
    unit: int


@dataclass
class Calibration:
    """By axis letter. Lengths are converted to the first unit that is given."""

    spacing: dict[str, float] = field(default_factory=dict)
    origin: dict[str, float] = field(default_factory=dict)
    unit: str | None = None
    time_unit: str | None = None

    def set_spacing(self, letter: str, value: object, unit: object) -> None:
        if length := self._length(value, unit):
            self.spacing.setdefault(letter, abs(length))

    def set_origin(self, letter: str, value: object, unit: object) -> None:
        if (length := self._length(value, unit)) is not None:
            self.origin[letter] = length

    def set_time_step(self, value: object, unit: object) -> None:
        if (step := number(value)) and step > 0 and "t" not in self.spacing:
            self.spacing["t"], self.time_unit = step, time_unit(str(unit))

    def geometry(self, letters: str) -> Geometry:
        placements = tuple(Placement(self.spacing.get(letter), self.origin.get(letter)) for letter in letters)
        sized = any(letter in self.spacing for letter in letters if letter != "t")
        return Geometry(placements, self.unit if sized else None, self.time_unit if "t" in letters else None)

    def _length(self, value: object, unit: object) -> float | None:
        length = number(value)
        if not length:
            return length
        factor, known = _OTHER_LENGTHS.get(str(unit), (1.0, length_unit(str(unit))))
        self.unit = self.unit or known
        return convert_length(length * factor, known, self.unit) if known and self.unit else length


def number(value: Any) -> float | None:
    try:
        parsed = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return parsed if math.isfinite(parsed) else None


def read_resolution(page: Any) -> Resolution:
    def pixel_size(code: int) -> float | None:
        value = page.tags.valueof(code)
        usable = isinstance(value, tuple) and len(value) == 2 and min(value) > 0
        return value[1] / value[0] if usable else None

    unit = page.tags.valueof(tags.RESOLUTION_UNIT)
    unit = int(unit) if isinstance(unit, int) else tags.INCH
    return Resolution(pixel_size(tags.X_RESOLUTION), pixel_size(tags.Y_RESOLUTION), unit)


def add_resolution(found: Calibration, resolution: Resolution) -> None:
    """Take the tags as a voxel size unless they are a default, or meant for a printer or screen."""
    x, y, tag_unit = resolution
    if x is None or y is None or (x, y) == (1, 1) or "x" in found.spacing:
        return
    if tag_unit == tags.INCH:
        dpi = 1 / x
        if _is_printers(dpi) or (dpi <= _MAX_WHOLE_DPI and abs(dpi - round(dpi)) < 1e-6):
            return
    elif tag_unit not in _TAG_UNITS or (tag_unit == tags.CENTIMETRE and _is_printers(2.54 / x)):
        return
    for letter, size in (("x", x), ("y", y)):
        found.set_spacing(letter, size, _TAG_UNITS.get(tag_unit, "in"))


def _is_printers(dpi: float) -> bool:
    # Converters round dots per centimetre to two decimals, or fewer.
    return any(abs(dpi - usual) < 0.002 * min(usual, 300) for usual in _PRINTER_DPI)


def add_notes(found: Calibration, notes: dict[str, Any], resolution: Resolution, *, imagej: bool) -> None:
    """ImageJ's fields, which tifffile's users also put in its JSON description."""
    unit = str(notes.get("unit", ""))
    in_inches = unit.startswith("inch")
    unit = "in" if in_inches else unit
    units = {letter: notes.get(f"{letter}unit", unit) for letter in "xyz"}
    for letter in "xy":
        found.set_spacing(letter, notes.get(f"{letter}spacing"), units[letter])
    if in_inches:
        add_resolution(found, resolution._replace(unit=tags.INCH))
    elif length_unit(unit) and (imagej or resolution.unit not in _TAG_UNITS):
        # Outside ImageJ, 1 by 1 is what tifffile writes when it is told no resolution.
        if imagej or resolution[:2] != (1, 1):
            found.set_spacing("x", resolution.x, units["x"])
            found.set_spacing("y", resolution.y, units["y"])
    elif imagej and resolution.unit == tags.NO_UNIT and resolution[:2] != (1, 1):
        found.set_spacing("x", resolution.x, None)
        found.set_spacing("y", resolution.y, None)
    else:
        add_resolution(found, resolution)
    uncalibrated = not found.spacing and (in_inches or (notes.get("spacing") == 1 and not length_unit(unit)))
    if not uncalibrated:
        found.set_spacing("z", notes.get("spacing"), units["z"])
    for letter in "xyz":
        # ImageJ gives the index at which the coordinate is 0.
        if (index := number(notes.get(f"{letter}origin"))) is not None:
            found.origin[letter] = 0.0 - index * found.spacing.get(letter, 1.0)
    found.set_time_step(notes.get("finterval"), notes.get("tunit", "s"))


def add_ome(found: Calibration, image: Element) -> None:
    for pixels in image.iterfind("{*}Pixels"):
        for axis in "XYZ":
            size = f"PhysicalSize{axis}"
            found.set_spacing(axis.lower(), pixels.get(size), pixels.get(f"{size}Unit", "um"))
        found.set_time_step(pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s"))
        planes = pixels.iterfind("{*}Plane")
        first = next(
            (plane for plane in planes if all(plane.get(f"The{a}", "0") == "0" for a in "ZCT")), None
        )
        for axis in "XYZ":
            # A stage position places nothing unless the voxel size is known too.
            if first is not None and axis.lower() in found.spacing:
                position = f"Position{axis}"
                found.set_origin(axis.lower(), first.get(position), first.get(f"{position}Unit", "um"))


def add_micromanager(found: Calibration, summary: dict[str, Any]) -> None:
    for letter, key in (("x", "PixelSize_um"), ("y", "PixelSize_um"), ("z", "z-step_um")):
        found.set_spacing(letter, summary.get(key), "um")
    found.set_time_step(summary.get("Interval_ms"), "ms")


def add_lsm(found: Calibration, info: dict[str, Any]) -> None:
    for axis in "XYZ":
        if metres := number(info.get(f"VoxelSize{axis}")):
            found.set_spacing(axis.lower(), convert_length(metres, "m", "um"), "um")
    found.set_time_step(info.get("TimeIntervall"), "s")
