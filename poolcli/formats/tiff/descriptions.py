"""The tags that describe an output: ImageJ's description, tifffile's JSON, colours and resolution."""

from __future__ import annotations

import json
import math
from fractions import Fraction
from typing import Any

from poolcli.formats.tiff import tags
from poolcli.formats.tiff.header import TiffHeader
from poolcli.formats.tiff.storage import Tag
from poolcli.model.units import convert_length
from poolcli.model.volume import Volume

_MAX_LONG = 2**32 - 1
_IMAGEJ_UNITS = {"um": "micron", "angstrom": "\\u00C5", "m": "meter", "s": "sec"}
_IMAGEJ_DISPLAY = ("mode", "loop", "fps")
_IMAGEJ_VALUE_SCALE = ("min", "max", "cf", "c0", "c1", "c2", "c3", "c4", "vunit")
_REWRITTEN_NOTES = {
    *("shape", "axes", "truncated", "batch", "labels", "description", "channel_names", "stackaxis"),
    *("unit", "xunit", "yunit", "zunit", "spacing", "xspacing", "yspacing", "finterval", "tunit"),
    *("xorigin", "yorigin", "zorigin"),
    *("min", "max", "mean", "median", "std", "sum", "range"),
}
_SIZE_WORDS = ("size", "spacing", "resolution", "scale", "increment", "position", "origin")


def own_notes(header: TiffHeader) -> dict[str, Any]:
    """The fields of an input's JSON description, less those that pooling may make false."""
    notes = header.notes if "shape" in header.notes else {}
    return {
        key: value
        for key, value in notes.items()
        if key not in _REWRITTEN_NOTES and not any(word in key.lower() for word in _SIZE_WORDS)
    }


def calibration_notes(volume: Volume) -> dict[str, Any]:
    """The geometry in ImageJ's fields. The size of a pixel is left to the resolution tags."""
    notes: dict[str, Any] = {}
    geometry = volume.geometry
    if geometry.unit and any(volume.placement(letter).spacing for letter in "xyz"):
        notes["unit"] = geometry.unit
    if spacing := volume.placement("z").spacing:
        notes["spacing"] = float(spacing)
    for letter in "xyz":
        placement = volume.placement(letter)
        if (placement.spacing or placement.origin is not None) and placement.start:
            notes[f"{letter}origin"] = float(-placement.start / placement.step)
    if step := volume.placement("t").spacing:
        notes |= {"finterval": float(step), "tunit": geometry.time_unit or "unit"}
    return notes


def json_tags(volume: Volume, axes: str | None, header: TiffHeader, calibration: dict[str, Any]) -> list[Tag]:
    notes: dict[str, Any] = {"shape": list(volume.shape)}
    if axes:
        notes["axes"] = axes
    if axes and "Q" in axes and not volume.axes_assumed:
        notes["batch"] = True
    notes |= {f"{letter}spacing": volume.placement(letter).spacing for letter in "xy"} | calibration
    notes |= {"channel_names": list(volume.channel_names), "description": volume.description}
    notes["labels"] = volume.labels
    stated = {key: value for key, value in notes.items() if value}
    return [Tag.text(tags.DESCRIPTION, json.dumps(stated | own_notes(header)))]


def imagej_tags(volume: Volume, axes: str, header: TiffHeader, calibration: dict[str, Any]) -> list[Tag]:
    lengths = {letter: length for letter, length in zip(axes, volume.shape, strict=True) if length > 1}
    counts = {
        name: lengths[letter]
        for name, letter in (("channels", "C"), ("slices", "Z"), ("frames", "T"))
        if letter in lengths
    }
    images = math.prod(counts.values())
    old = header.notes if header.kind in ("imagej", "mmstack") else {}
    same_values = volume.same_quantity and volume.dtype.name == header.dtype
    notes: dict[str, Any] = {"ImageJ": "1.11a", "images": images, **counts}
    if "channels" in counts or len(counts) > 1:
        notes["hyperstack"] = True
    if "channels" in counts:
        notes["mode"] = "grayscale"
    notes |= {key: old[key] for key in _IMAGEJ_DISPLAY + _IMAGEJ_VALUE_SCALE * same_values if key in old}
    notes |= {
        key: _IMAGEJ_UNITS.get(value, value) if "unit" in key else value for key, value in calibration.items()
    }
    if old and "unit" in notes and "slices" in counts and volume.placement("z").step != 1:
        # ImageJ shows an absent spacing as 1, so it must grow for the stacks to overlay there.
        notes.setdefault("spacing", float(volume.placement("z").step))
    lines = (
        f"{key}={str(value).lower() if isinstance(value, bool) else value}\n" for key, value in notes.items()
    )

    unmoved = [
        not placement.pooled
        for letter, placement in zip(axes, volume.geometry.placements, strict=True)
        if letter in "TZC"
    ]
    channels = counts.get("channels", 1)
    extras = {"Info": old.get("Info") or volume.description}
    if volume.channel_names and channels > 1:
        extras["Labels"] = list(volume.channel_names) * (images // channels)
    elif all(unmoved) and len(labels := _as_list(old.get("Labels"))) == images:
        extras["Labels"] = labels
    if len(luts := _as_list(old.get("LUTs"))) == channels:
        extras["LUTs"] = luts
    if same_values and len(old.get("Ranges", ())) == 2 * channels:
        extras["Ranges"] = old["Ranges"]
    return [Tag.text(tags.DESCRIPTION, "".join(lines)), *_imagej_extra_tags(extras)]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _imagej_extra_tags(extras: dict[str, Any]) -> list[Tag]:
    stated = {key: value for key, value in extras.items() if value}
    if not stated:
        return []
    import tifffile

    values = {entry[0]: entry[3] for entry in tifffile.imagej_metadata_tag(stated, "<")}
    return [
        Tag(tags.IMAGEJ_METADATA, tags.BYTE, values[tags.IMAGEJ_METADATA]),
        Tag(tags.IMAGEJ_BYTE_COUNTS, tags.LONG, values[tags.IMAGEJ_BYTE_COUNTS]),
    ]


def colour_tags(volume: Volume, samples: int, header: TiffHeader, *, rgb: bool, imagej: bool) -> list[Tag]:
    same_values = volume.same_quantity and volume.dtype.name == header.dtype
    photometric, base, found = tags.BLACK_IS_ZERO, 1, []
    if rgb:
        photometric, base = tags.RGB, 3
    elif header.photometric == tags.CMYK and samples >= 4:
        photometric, base = tags.CMYK, 4
    elif header.photometric == tags.WHITE_IS_ZERO:
        photometric = tags.WHITE_IS_ZERO
    if header.colormap is not None and same_values and samples == 1:
        bits = 1 if volume.dtype.kind == "b" else 8 * volume.dtype.itemsize
        colours = header.colormap.reshape(3, -1).tolist() if header.colormap.size % 3 == 0 else [[]]
        if header.photometric == tags.PALETTE and bits <= 16:
            # Indices of fewer bits are written as bytes, which need a longer table.
            photometric, colours = tags.PALETTE, [(row + [0] * 2**bits)[: 2**bits] for row in colours]
        if len(colours) == 3 and (photometric == tags.PALETTE or imagej):
            found.append(
                Tag.numbers(tags.COLORMAP, tags.SHORT, *(value & 0xFFFF for row in colours for value in row))
            )
    if extra := samples - base:
        unassociated_alpha = 2
        usual = [unassociated_alpha if rgb else 0] * extra
        meanings = header.extra_samples if len(header.extra_samples) == extra else usual
        found.append(Tag.numbers(tags.EXTRA_SAMPLES, tags.SHORT, *meanings))
    return [*found, Tag.numbers(tags.PHOTOMETRIC, tags.SHORT, photometric)]


def resolution_tags(volume: Volume, *, imagej: bool) -> list[Tag] | None:
    """Pixels per unit for ImageJ, per centimetre for others. None: the tags cannot hold the pixel size."""
    unit = volume.geometry.unit
    sizes = [volume.placement(letter).spacing for letter in "xy"]
    tag_unit = tags.CENTIMETRE if unit == "cm" or (unit and not imagej) else tags.NO_UNIT
    if not all(sizes) or not (imagej or unit):
        if imagej and (any(sizes) or "unit" in calibration_notes(volume)):
            return None
        return unknown_resolution()
    if unit is None and sizes == [1, 1]:
        return None  # To ImageJ this means uncalibrated.
    in_tag_unit = [
        convert_length(size, unit, "cm") if unit and not imagej else size for size in sizes if size
    ]
    x, y = (_pixels_per_unit(size) for size in in_tag_unit)
    return _resolution(x, y, tag_unit) if x and y else None


def unknown_resolution() -> list[Tag]:
    return _resolution((1, 1), (1, 1), tags.NO_UNIT)


def _resolution(x: tuple[int, int], y: tuple[int, int], unit: int) -> list[Tag]:
    return [
        Tag.numbers(tags.X_RESOLUTION, tags.RATIONAL, *x),
        Tag.numbers(tags.Y_RESOLUTION, tags.RATIONAL, *y),
        Tag.numbers(tags.RESOLUTION_UNIT, tags.SHORT, unit),
    ]


def _pixels_per_unit(size: float) -> tuple[int, int] | None:
    if not 1 / _MAX_LONG < size < _MAX_LONG:
        return None
    exact = Fraction(float(size))
    near = min(exact, 1 / exact).limit_denominator(_MAX_LONG)
    return (near.denominator, near.numerator) if exact < 1 else (near.numerator, near.denominator)
