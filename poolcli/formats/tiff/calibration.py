"""Voxel size, origin and time step, from wherever each kind of TIFF keeps them."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
from tifffile import RESUNIT

from poolcli.errors import InputError
from poolcli.formats.tiff.header import ITK, SOFTWARE, number
from poolcli.formats.tiff.pages import parsing
from poolcli.model.geometry import Geometry, Placement
from poolcli.model.units import convert_length, length_unit, time_unit

_TAG_UNITS = {RESUNIT.CENTIMETER: "cm", RESUNIT.MILLIMETER: "mm", RESUNIT.MICROMETER: "um"}
_PER_INCH: dict[int, float] = {RESUNIT.INCH: 1, RESUNIT.CENTIMETER: 2.54}
_PRINTER_DPI = (72, 75, 96, 100, 120, 144, 150, 180, 200, 240, 300, 350, 360, 400, 600, 720, 1200, 2400, 4800)
_DEFAULT_DPI = (72, 96)
_MAX_WHOLE_DPI = 2400
_OTHER_LENGTHS = {"pm": (0.01, "angstrom"), "dm": (10.0, "cm"), "km": (1e3, "m"), "in": (25.4, "mm")}
_STAGE_JITTER = 0.25  # Of a voxel.

log = logging.getLogger(__name__)


@dataclass
class Calibration:
    """By axis letter. The first value given for an axis counts, and so does the first unit of length."""

    spacing: dict[str, float] = field(default_factory=dict)
    origin: dict[str, float] = field(default_factory=dict)
    unit: str | None = None
    time_unit: str | None = None
    descending: bool = False
    """Slices run against the z axis."""
    uneven: bool = False
    """Slices lie at no one distance from each other, whatever else the file says."""
    dpi: tuple[float, float] | None = None
    """Across and down, if the resolution is a printer's and not a default."""
    placed: set[str] = field(default_factory=set)
    """The attributes of OME planes that the geometry accounts for."""

    def set_spacing(self, letter: str, value: object, unit: object) -> None:
        if letter == "t":
            if (step := number(value)) and step > 0 and "t" not in self.spacing:
                self.spacing["t"], self.time_unit = step, time_unit(str(unit))
        elif not (letter == "z" and self.uneven) and (length := self._length(value, unit)):
            self.spacing.setdefault(letter, abs(length))

    def geometry(self, letters: str) -> Geometry:
        sized = any(letter in self.spacing for letter in letters if letter != "t")
        units = (self.unit if sized else None, self.time_unit if "t" in letters else None)
        if not (self.descending and "z" in letters):
            return Geometry(
                tuple(Placement(self.spacing.get(a), self.origin.get(a)) for a in letters), *units
            )
        steps = np.diag([self.spacing.get("x", 1.0), self.spacing.get("y", 1.0), -self.spacing["z"]])
        directions = dict(zip("xyz", map(tuple, steps.tolist()), strict=True))
        placements = tuple(Placement(self.spacing.get(a), direction=directions.get(a)) for a in letters)
        position = tuple(self.origin.get(letter, 0.0) for letter in "xyz")
        return Geometry(placements, *units, position=position, anatomical=False)

    def turn(self) -> None:
        """Swap x and y, for a page whose rows are the image's columns."""
        swapped = {"x": "y", "y": "x"}
        self.dpi = self.dpi and self.dpi[::-1]
        self.spacing = {swapped.get(letter, letter): step for letter, step in self.spacing.items()}
        self.origin = {swapped.get(letter, letter): start for letter, start in self.origin.items()}

    def add_vendors(self, page: Any, micromanager: dict[str, Any], path: Path) -> None:
        try:
            with parsing(path):
                sizes = list(_vendor_sizes(page, micromanager))
        except InputError as error:
            log.info("Going on without the vendor's voxel size: %s", error)
            return
        for letters, step, unit in sizes:
            for letter in letters:
                self.set_spacing(letter, step, unit)

    def add_ome(self, pixels: Element) -> None:
        for axis in "XYZ":
            size = f"PhysicalSize{axis}"
            self.set_spacing(axis.lower(), pixels.get(size), pixels.get(f"{size}Unit", "um"))
        self.set_spacing("t", pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s"))
        planes = pixels.findall("{*}Plane")
        self.placed = {f"Position{axis}" for axis in "XYZ" if self._add_positions(planes, axis)}

    def _add_positions(self, planes: list[Element], axis: str) -> bool:
        """Take the origin, and the step of z, from the first stack. Returns whether all planes lie on that grid."""
        letter, listed = axis.lower(), []
        for plane in planes:
            position = self._length(plane.get(f"Position{axis}"), plane.get(f"Position{axis}Unit", "um"))
            if position is not None:
                listed.append([*(number(plane.get(f"The{each}")) or 0 for each in "TCZ"), position])
        if not listed:
            return True
        table = np.array(sorted(listed))
        slices, positions = table[:, 2] * (axis == "Z"), table[:, 3]
        in_first = ~table[:, :2].any(axis=1)
        first, at, step = positions[in_first], slices[in_first], 0.0
        if len(first) and np.ptp(at) and np.ptp(first):
            step = float((first[-1] - first[0]) / np.ptp(at))
            if np.abs(first - first[0] - step * (at - at[0])).max() > _STAGE_JITTER * abs(step):
                self.uneven = True
                self.spacing.pop("z", None)
                return False
            self.descending = step < 0
            step = math.copysign(self.spacing.setdefault("z", abs(step)), step)
        # A stage position places nothing unless the voxel size is known too.
        if not len(first) or letter not in self.spacing:
            return not positions.any()
        self.origin[letter] = origin = float(first[0] - step * at[0])
        return bool(np.abs(positions - origin - step * slices).max() <= _STAGE_JITTER * self.spacing[letter])

    def add_notes(self, notes: dict[str, Any], page: Any, *, imagej: bool, stacked: bool) -> None:
        """The resolution tags and ImageJ's fields, which tifffile's users also put in its JSON description."""
        unit = str(notes.get("unit", ""))
        in_inches = unit.startswith("inch")
        unit = "in" if in_inches else unit
        units = {letter: notes.get(f"{letter}unit", unit) for letter in "xyz"}
        for letter in "xy":
            self.set_spacing(letter, notes.get(f"{letter}spacing"), units[letter])
        sizes = [_pixel_size(page.tags.valueof(f"{axis}Resolution")) for axis in "XY"]
        tag_unit = RESUNIT.INCH if in_inches else page.tags.valueof("ResolutionUnit", RESUNIT.INCH)
        tag_unit = tag_unit if isinstance(tag_unit, int) else RESUNIT.NONE
        is_length = bool(length_unit(unit)) or unit == "pm"
        if is_length and (imagej or tag_unit not in _TAG_UNITS):
            # Outside ImageJ, 1 by 1 is what tifffile writes when it is told no resolution.
            usable = imagej or sizes != [1, 1]
        elif imagej and tag_unit == RESUNIT.NONE:
            usable = sizes != [1, 1]
        else:
            units |= dict.fromkeys("xy", _TAG_UNITS.get(tag_unit, "in"))
            # ITK always writes its voxel size, and 0.1 mm is 254 dpi.
            measured = page.software == ITK or not _is_nominal(sizes, tag_unit)
            # poolcli writes inches only for a printer, and pooling may leave a fraction of a dot.
            measured &= (page.software, tag_unit) != (SOFTWARE, RESUNIT.INCH)
            usable = measured and "x" not in self.spacing
            if not measured and "x" not in self.spacing:
                self.dpi = _chosen_dpi(sizes, tag_unit)
        for letter, size in zip("xy", sizes if usable else (), strict=False):
            self.set_spacing(letter, size, units[letter])
        if self.spacing or not (in_inches or (notes.get("spacing") == 1 and not is_length)):
            # ImageJ leaves out a spacing of 1.
            implied = 1 if imagej and stacked and (is_length or in_inches) else None
            self.set_spacing("z", notes.get("spacing", implied), units["z"])
        for letter in "xyz":
            # ImageJ gives the index at which the coordinate is 0.
            if (index := number(notes.get(f"{letter}origin"))) is not None:
                self.origin[letter] = 0.0 - index * self.spacing.get(letter, 1.0)
        self.set_spacing("t", notes.get("finterval"), notes.get("tunit", "s"))

    def _length(self, value: object, unit: object) -> float | None:
        length = number(value)
        if not length:
            return length
        factor, known = _OTHER_LENGTHS.get(str(unit), (1.0, length_unit(str(unit))))
        self.unit = self.unit or known
        return convert_length(length * factor, known, self.unit) if known and self.unit else length


def _pixel_size(resolution: object) -> float | None:
    match resolution:
        case (int(pixels), int(length)) if min(pixels, length) > 0:
            return length / pixels
    return None


def _chosen_dpi(sizes: list[float | None], tag_unit: int) -> tuple[float, float] | None:
    """The dots per inch of a nominal resolution, unless it is what programs write when they know none."""
    x, y = sizes
    if not x or not y or x == y == 1 or tag_unit not in _PER_INCH:
        return None
    dpi = _PER_INCH[tag_unit] / x, _PER_INCH[tag_unit] / y
    return None if round(dpi[0]) == round(dpi[1]) in _DEFAULT_DPI else dpi


def _is_nominal(sizes: list[float | None], tag_unit: int) -> bool:
    """Whether the resolution tags are a default, or meant for a printer or screen."""
    x, y = sizes
    if not x or not y or x == y == 1 or tag_unit not in (RESUNIT.INCH, *_TAG_UNITS):
        return True
    dpi = _PER_INCH.get(tag_unit, 0) / x
    whole = tag_unit == RESUNIT.INCH and dpi <= _MAX_WHOLE_DPI and abs(dpi - round(dpi)) < 1e-6
    # Converters round dots per centimetre to two decimals, or fewer.
    return whole or any(abs(dpi - usual) < 0.002 * min(usual, 300) for usual in _PRINTER_DPI)


def _vendor_sizes(page: Any, micromanager: dict[str, Any]) -> Iterator[tuple[str, object, object]]:
    """The letters of some axes, their step and its unit, for each one that a vendor's metadata states."""
    tiff = page.parent
    yield "xy", micromanager.get("PixelSize_um"), "um"
    yield "z", micromanager.get("z-step_um"), "um"
    yield "t", micromanager.get("Interval_ms"), "ms"
    # These state metres, which would make the sizes hard to read.
    lsm, fei, sis = tiff.lsm_metadata or {}, tiff.fei_metadata or {}, tiff.sis_metadata or {}
    for letters, stated, keys in (
        ("xyz", lsm, ("VoxelSizeX", "VoxelSizeY", "VoxelSizeZ")),
        ("xy", fei.get("Scan", {}), ("PixelWidth", "PixelHeight")),
        ("xy", sis, ("pixelsizex", "pixelsizey")),
    ):
        for letter, key in zip(letters, keys, strict=True):
            yield letter, convert_length(number(stated.get(key)) or 0, "m", "um"), "um"
    yield "t", lsm.get("TimeIntervall"), "s"
    if page.is_svs and (stated := re.search(r"\|\s*MPP\s*=([^|]+)", page.description)):
        yield "xy", stated[1], "um"
    sem = tiff.sem_metadata or {}
    if len(size := sem.get("ap_image_pixel_size") or sem.get("ap_pixel_size", ())) == 3:
        yield "xy", size[1], size[2]
    for name, _, _, step, unit in (tiff.fluoview_metadata or {}).get("Dimensions", ()):
        if name.lower() in ("x", "y", "z", "t") and (length_unit(unit) or time_unit(unit)):
            yield name.lower(), step, unit
    if (stk := tiff.stk_metadata or {}).get("SpatialCalibration"):
        for axis in "XY":
            yield axis.lower(), stk.get(f"{axis}Calibration"), stk.get("CalibrationUnits")
        yield "z", np.median(stk.get("ZDistance", 0)), stk.get("CalibrationUnits")
    if (plane := (tiff.metaseries_metadata or {}).get("PlaneInfo", {})).get("spatial-calibration-state"):
        for letter in "xy":
            yield letter, plane.get(f"spatial-calibration-{letter}"), plane.get("spatial-calibration-units")
    if page.is_bif and (scan := re.search(rb'ScanRes="([\d.]+)"', page.tags.valueof("XMP", b""))):
        yield "xy", scan[1], "um"
