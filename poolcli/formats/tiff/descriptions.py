"""The tags that describe an output, in ImageJ's, OME's or tifffile's convention, and what each of them keeps."""

from __future__ import annotations

import itertools
import json
import math
import re
import struct
from fractions import Fraction
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from poolcli.formats import fitting
from poolcli.formats.tiff.header import (
    ASCII,
    BYTE,
    CMYK,
    GDAL_NODATA,
    ICC_LAB,
    IMAGEJ_CURVE,
    LONG,
    MIN_IS_BLACK,
    MIN_IS_WHITE,
    OME_NOTES,
    PALETTE,
    PRINT_RESOLUTION,
    RATIONAL,
    RGB,
    SHORT,
    SOFTWARE,
    YCBCR,
    Tag,
    TiffHeader,
    as_list,
    imagej_entry,
    imagej_line,
    number,
)
from poolcli.model.metadata import Fact
from poolcli.model.units import convert_length
from poolcli.model.volume import Volume

OME_TYPES = {
    "bool": "bit",
    **{name: name for name in ("uint8", "int8", "uint16", "int16", "uint32", "int32")},
    "float32": "float",
    "float64": "double",
    "complex64": "complex",
    "complex128": "double-complex",
}
_OME_NAMESPACE = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
_OME_UNITS = {"um": "\u00b5m", "angstrom": "\u00c5", "us": "\u00b5s", None: "pixel"}
_MAX_LISTED_PLANES = 10_000
_NOT_XML = "[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]"
_IMAGEJ_UNITS = {"um": "micron", "angstrom": "\\u00C5", "m": "meter", "s": "sec"}
_MAX_LONG = 2**32 - 1
_CHANNEL_FACTS = {Fact.CHANNEL_NAMES, Fact.CHANNEL_COLOURS, Fact.DISPLAY_RANGE}
_SAMPLES_NEEDED = {MIN_IS_WHITE: 1, CMYK: 4, YCBCR: 3, ICC_LAB: 3}
_NO_UNIT, _INCH, _CENTIMETRE = 1, 2, 3
_NO_RESOLUTION = ((1, 1), (1, 1), _NO_UNIT)
_UNASSOCIATED_ALPHA = 2


def describe(
    volume: Volume, axes: str, header: TiffHeader, convention: str, calibration: dict[str, Any]
) -> tuple[tuple[Tag, ...], set[str]]:
    """The tags that say what the volume is, and the metadata that they keep besides its geometry."""
    imagej = convention == "imagej"
    kept: set[str] = {Fact.AXIS_NAMES, Fact.LABELS, Fact.DESCRIPTION, Fact.FILL_VALUE, *_CHANNEL_FACTS}
    tags = _colour_tags(volume, axes, header, kept, imagej=imagej)
    across, down, unit = resolution(volume, imagej=imagej) or _NO_RESOLUTION
    if "unit" not in calibration and (dots := _print_resolution(volume, axes, header)):
        (across, down), unit = dots, _INCH
        kept.add(PRINT_RESOLUTION)
    tags += [Tag.of(282, RATIONAL, across), Tag.of(283, RATIONAL, down), Tag.of(296, SHORT, unit)]
    if imagej:
        text = _imagej(volume, axes, header, calibration, kept)
        tags += _imagej_tags(volume, header, kept)
    else:
        text = _ome(volume, axes, header, kept) if convention == "ome" else _json(volume, calibration, kept)
    tags += [Tag.of(270, ASCII, text.encode("ascii", "backslashreplace")), Tag.of(305, ASCII, SOFTWARE)]
    if convention != "ome" or volume.geometry.time_unit:
        kept.add(Fact.TIME_STEP)
    if volume.fill is not None:
        fill = float(volume.fill) if volume.dtype.kind == "f" else int(volume.fill)
        tags.append(Tag.of(GDAL_NODATA, ASCII, str(fill)))
    portable = {name: tag for name, tag in header.tags.items() if volume.has(name)}
    return (*tags, *portable.values()), kept | portable.keys()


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


def has_display_settings(volume: Volume) -> bool:
    return any(channel.colour or channel.display_range for channel in volume.channels)


def _own_notes(volume: Volume) -> dict[str, Any]:
    """Labels, the world and channels, for descriptions that have no field for them."""
    names, colours, ranges = zip(*volume.channels, strict=True) if volume.channels else ((), (), ())
    ranges = tuple(each and tuple(map(float, each)) for each in ranges)
    notes = {"channel_names": names, "channel_colours": colours, "display_ranges": ranges}
    return {key: value for key, value in notes.items() if any(value)} | _marks(volume)


def _marks(volume: Volume) -> dict[str, Any]:
    """What no kind of description has a field for."""
    geometry = volume.geometry
    is_placed = any(each.spacing or each.origin for each in map(volume.placement, "xyz"))
    in_lps = is_placed and geometry.frame == "LPS" and not geometry.oriented
    return ({"labels": True} if volume.labels else {}) | ({"world_frame": "LPS"} if in_lps else {})


def _json(volume: Volume, calibration: dict[str, Any], kept: set[str]) -> str:
    notes: dict[str, Any] = {"shape": list(volume.shape)}
    notes |= {f"{letter}spacing": volume.placement(letter).spacing for letter in "xy"} | calibration
    notes |= _own_notes(volume) | {"description": volume.description}
    notes = {key: value for key, value in notes.items() if value}
    for entry in volume.entries:
        from poolcli.formats.attributes import value_now  # It is slow to import, and seldom needed.

        # These would be read back as the description's own fields.
        reserved = entry.name in notes or entry.name in ("axes", "truncated", "unit", "spacing", "labels")
        if not reserved and (value := value_now(volume, entry)) is not None:
            notes[entry.name] = value
            kept.add(entry.name)
    return json.dumps(notes)


def _ramp(colour: str | None) -> np.ndarray:
    return np.outer(list(bytes.fromhex(colour or "FFFFFF")), np.linspace(0, 1, 256)).round().astype(np.uint8)


def _imagej(
    volume: Volume, axes: str, header: TiffHeader, calibration: dict[str, Any], kept: set[str]
) -> str:
    lengths = {letter: length for letter, length in zip(axes, volume.shape, strict=True) if length > 1}
    names = {"C": "channels", "Z": "slices", "T": "frames"}
    counts = {name: lengths[letter] for letter, name in names.items() if letter in lengths}
    old = header.notes if header.kind in ("imagej", "mmstack") else {}
    notes: dict[str, Any] = {"ImageJ": "1.11a", "images": math.prod(counts.values()), **counts}
    if "channels" in counts or len(counts) > 1:
        notes["hyperstack"] = True
    if "channels" in counts:
        coloured = any(channel.colour for channel in volume.channels)
        notes["mode"] = old.get("mode", "composite" if coloured else "grayscale")
    still_true = _still_true(volume, header, ("fps", "vunit"))
    notes |= still_true | ({"loop": old["loop"]} if "loop" in old else {})
    kept.update(map(imagej_entry, still_true))
    if volume.scaling:
        line = imagej_line(volume.dtype, volume.scaling)
        notes |= {"cf": 0, "c0": float(line.intercept), "c1": float(line.slope)}
    elif volume.has(imagej_entry("cf")) and volume.dtype.name == header.dtype:
        notes |= {key: old[key] for key in IMAGEJ_CURVE if key in old}
        kept.add(imagej_entry("cf"))
    if "cf" in notes:
        notes.setdefault("vunit", "Gray Value")
    notes |= {
        key: _IMAGEJ_UNITS.get(value, value) if "unit" in key else value for key, value in calibration.items()
    }
    notes |= _marks(volume)
    if ends := _imagej_ranges(volume):
        notes["min"], notes["max"] = ends[:2]
    else:
        kept.discard(Fact.DISPLAY_RANGE)
    return "".join(
        f"{key}={str(value).lower() if isinstance(value, bool) else value}\n" for key, value in notes.items()
    )


def _still_true(volume: Volume, header: TiffHeader, keys: tuple[str, ...]) -> dict[str, Any]:
    """Those of these fields that an ImageJ input has, and pooling has not made false."""
    old = header.notes if header.kind in ("imagej", "mmstack") else {}
    return {key: old[key] for key in keys if key in old and volume.has(imagej_entry(key))}


def _imagej_ranges(volume: Volume) -> list[float]:
    """Both ends of each channel's display range, in raw values. Empty unless every channel has one."""
    slope, intercept = imagej_line(volume.dtype, volume.scaling)
    ranges = [channel.display_range or () for channel in volume.channels]
    raw = (sorted(float(end - intercept) / slope for end in ends) for ends in ranges)
    return list(itertools.chain(*raw)) if all(ranges) else []


def _imagej_tags(volume: Volume, header: TiffHeader, kept: set[str]) -> list[Tag]:
    """ImageJ's own pair of tags: a list of byte counts, and the records that they count."""
    old = _still_true(volume, header, ("Labels", "LUTs", "Properties"))
    kept.update(map(imagej_entry, old))
    labels, tables, channels = as_list(old.get("Labels")), as_list(old.get("LUTs")), volume.channels
    if volume.channel_names and labels:
        kept.discard(Fact.CHANNEL_NAMES)
    elif volume.channel_names:
        labels = list(volume.channel_names) * (math.prod(volume.shape[: volume.axis("y")]) // len(channels))
    if not tables and len(channels) > 1 and any(channel.colour for channel in channels):
        tables = [_ramp(channel.colour) for channel in channels]
    ends = _imagej_ranges(volume) if len(channels) > 1 else []
    properties = old.get("Properties")
    texts = {
        b"info": as_list(volume.description or None),
        b"labl": labels,
        b"prop": list(itertools.chain(*properties.items())) if isinstance(properties, dict) else [],
    }
    records = {kind: [str(text).encode("utf-16-le", "replace") for text in texts[kind]] for kind in texts}
    records[b"rang"] = [np.array(ends, "<f8").tobytes()] if ends else []
    records[b"luts"] = [np.asarray(table).tobytes() for table in tables]
    # The four letters of a mark are one number, so they are reversed in a little-endian file.
    index = b"".join(kind[::-1] + struct.pack("<I", len(each)) for kind, each in records.items() if each)
    parts = [b"JIJI" + index, *itertools.chain(*records.values())]
    return [Tag.of(50838, LONG, list(map(len, parts))), Tag.of(50839, BYTE, b"".join(parts))] if index else []


def _ome(volume: Volume, axes: str, header: TiffHeader, kept: set[str]) -> str:
    """`axes` are any order of Z, C and T, then those of a page."""
    sizes = dict.fromkeys("ZCTS", 1) | dict(zip(axes, volume.shape, strict=True))
    stack = {letter: sizes[letter] for letter in sorted("TZC", key=axes.find)}
    root = Element("OME", xmlns=_OME_NAMESPACE, Creator="poolcli")
    image = SubElement(root, "Image", ID="Image:0", Name=header.title or "Image0")
    if volume.description:
        SubElement(image, "Description").text = volume.description
    pixels = SubElement(
        image,
        "Pixels",
        {f"Size{letter}": str(sizes[letter] * (sizes["S"] if letter == "C" else 1)) for letter in "XYZCT"},
        ID="Pixels:0",
        DimensionOrder="XY" + "".join(reversed(stack)),
        Type=OME_TYPES[volume.dtype.name],
        BigEndian="false",
        Interleaved=str(axes.endswith("S") and sizes["S"] > 1).lower(),
    )
    unit = _OME_UNITS.get(volume.geometry.unit, str(volume.geometry.unit))
    for letter in "XYZ":
        if spacing := volume.placement(letter.lower()).spacing:
            pixels.attrib |= {f"PhysicalSize{letter}": str(float(spacing)), f"PhysicalSize{letter}Unit": unit}
    if (step := volume.placement("t").spacing) and (time := volume.geometry.time_unit):
        pixels.attrib |= {"TimeIncrement": str(float(step)), "TimeIncrementUnit": _OME_UNITS.get(time, time)}
    notes = _own_notes(volume)
    in_elements = len(volume.channels) == sizes["C"]
    for index in range(sizes["C"]):
        old = header.channels[index] if len(header.channels) == sizes["C"] else {}
        stated = {key: value for key, value in old.items() if volume.has(f"Channel {key}")}
        kept |= {f"Channel {key}" for key in stated}
        name, colour, _ = volume.channels[index] if in_elements else ("", None, None)
        if name:
            stated["Name"] = name
        if colour:
            opacity = int(number(old.get("Color", 255)) or 0) & 255
            stated["Color"] = str(int.from_bytes(bytes.fromhex(f"{colour}{opacity:02X}"), signed=True))
        SubElement(pixels, "Channel", stated, ID=f"Channel:0:{index}", SamplesPerPixel=str(sizes["S"]))
    SubElement(pixels, "TiffData", IFD="0", PlaneCount=str(math.prod(stack.values())))
    _add_positions(pixels, volume, stack, unit)
    if notes := {key: notes[key] for key in notes if not (in_elements and key.startswith("channel"))}:
        SubElement(image, "AnnotationRef", ID="Annotation:0")
        note = SubElement(
            SubElement(root, "StructuredAnnotations"),
            "CommentAnnotation",
            ID="Annotation:0",
            Namespace=OME_NOTES,
        )
        SubElement(note, "Value").text = json.dumps(notes)
    xml = (
        re.sub(_NOT_XML, " ", tostring(root, encoding="unicode"))
        .encode("ascii", "xmlcharrefreplace")
        .decode()
    )
    return f'<?xml version="1.0" encoding="UTF-8"?>{xml}'


def _add_positions(pixels: Element, volume: Volume, stack: dict[str, int], unit: str) -> None:
    affine = volume.geometry.affine(volume.xyz)
    placed = {axis: row for row, axis in enumerate("XYZ") if volume.placement(axis.lower()).spacing}
    if affine[2, 2] > 0 and not affine[list(placed.values()), 3].any():
        return
    # Two slices fix the origin and the direction, so a very long stack need not list the others.
    if math.prod(stack.values()) > _MAX_LISTED_PLANES:
        stack = {"T": 1, "C": 1, "Z": min(stack["Z"], 2)}
    for indices in itertools.product(*map(range, stack.values())):
        index = dict(zip(stack, indices, strict=True))
        plane = SubElement(pixels, "Plane", {f"The{letter}": str(index[letter]) for letter in "ZCT"})
        for axis, row in placed.items():
            position = float(affine[row, 3] + index.get(axis, 0) * affine[row, row])
            plane.attrib |= {f"Position{axis}": str(position), f"Position{axis}Unit": unit}


def _colour_tags(volume: Volume, axes: str, header: TiffHeader, kept: set[str], *, imagej: bool) -> list[Tag]:
    samples = volume.shape[axes.index("S")] if "S" in axes else 1
    photometric, base = (RGB, 3) if volume.colour and samples in (3, 4) else (MIN_IS_BLACK, 1)
    needed = _SAMPLES_NEEDED.get(header.photometric, samples + 1)
    same_type = volume.dtype.name == header.dtype
    if volume.has("PhotometricInterpretation") and samples >= needed and (same_type or needed == 1):
        photometric, base = header.photometric, needed
        kept.add("PhotometricInterpretation")
    if photometric == RGB:
        kept.add(fitting.RGB)
    tags = []
    if samples > base:
        usual = (_UNASSOCIATED_ALPHA if photometric == RGB else 0,) * (samples - base)
        tags.append(
            Tag.of(338, SHORT, header.extra_samples if len(header.extra_samples) == len(usual) else usual)
        )
    if photometric == YCBCR:
        # Without these, the chroma would be taken for subsampled and centred on 0.
        half = 2 ** min(8 * volume.dtype.itemsize - 1, 31)
        ends = [(end, 1) for black in (0, half, half) for end in (black, 2 * half - 1)]
        tags += [Tag.of(530, SHORT, (1, 1)), Tag.of(532, RATIONAL, ends)]

    table = header.colormap if same_type and volume.same_quantity and samples == 1 else None
    is_palette = volume.dtype.name == "uint8" or (
        volume.dtype.name == "uint16" and header.photometric == PALETTE
    )
    if (
        table is not None
        and (imagej or is_palette)
        and (
            # Outside ImageJ a palette of colours declares labels, so it is written there only for them.
            volume.labels or (imagej and volume.has("ColorMap")) or (table == table[0]).all()
        )
    ):
        kept.add("ColorMap")
    elif imagej and len(volume.channels) == 1 and volume.channels[0].colour and not volume.labels:
        table = _ramp(volume.channels[0].colour).astype(np.uint16) * 257
    else:
        return [*tags, Tag.of(262, SHORT, photometric)]
    if is_palette:
        # Indices of fewer bits are written as bytes, which need a longer table.
        length, photometric = 256**volume.dtype.itemsize, PALETTE
        table = np.pad(table[:, :length], [(0, 0), (0, max(0, length - table.shape[1]))])
    return [*tags, Tag.of(262, SHORT, photometric), Tag.of(320, SHORT, table)]


def resolution(volume: Volume, *, imagej: bool) -> tuple[Any, ...] | None:
    """The resolution tags' values: pixels per unit for ImageJ, per centimetre for others, and the unit's code.

    None if they cannot hold the pixel size.
    """
    unit = volume.geometry.unit
    sizes = [size for letter in "xy" if (size := volume.placement(letter).spacing)]
    if len(sizes) < 2 or not (imagej or unit):
        return None if sizes or "unit" in calibration_notes(volume) else _NO_RESOLUTION
    if unit is None and sizes == [1, 1]:
        # To ImageJ this means uncalibrated. That is near enough where only ImageJ would show the colours.
        return _NO_RESOLUTION if has_display_settings(volume) else None
    sizes = [convert_length(size, unit, "cm") if unit and not imagej else size for size in sizes]
    ratios = _pixels_per_unit(sizes)
    return ratios and (*ratios, _CENTIMETRE if unit == "cm" or not imagej else _NO_UNIT)


def _print_resolution(volume: Volume, axes: str, header: TiffHeader) -> tuple[Any, ...] | None:
    """The dots per inch at which a page with no pixel size prints as large as the input's."""
    page = [each for code, each in zip(axes, volume.geometry.placements, strict=True) if code != "S"][:-3:-1]
    if not header.dpi or len(page) < 2 or any(each.spacing for each in page):
        return None
    return _pixels_per_unit([each.step / dpi for each, dpi in zip(page, header.dpi, strict=True)])


def _pixels_per_unit(sizes: list[float]) -> tuple[Any, ...] | None:
    """The inverse of each size as a rational, if there is one."""
    if not all(1 / _MAX_LONG < size < _MAX_LONG for size in sizes):
        return None
    ratios = []
    for exact in (Fraction(float(size)) for size in sizes):
        near = min(exact, 1 / exact).limit_denominator(_MAX_LONG).as_integer_ratio()
        ratios.append(near[::-1] if exact < 1 else near)
    return tuple(ratios)
