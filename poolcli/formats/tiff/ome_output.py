"""The OME-XML of an output."""

from __future__ import annotations

import itertools
import math
import re
from xml.etree.ElementTree import Element, SubElement, tostring

from poolcli.formats.tiff import tags
from poolcli.formats.tiff.header import TiffHeader
from poolcli.formats.tiff.storage import Tag
from poolcli.model.volume import Volume

OME_TYPES = {
    "bool": "bit",
    **{name: name for name in ("uint8", "int8", "uint16", "int16", "uint32", "int32")},
    "float32": "float",
    "float64": "double",
    "complex64": "complex",
    "complex128": "double-complex",
}

_NAMESPACE = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
_UNITS = {"um": "\u00b5m", "angstrom": "\u00c5", "us": "\u00b5s", None: "pixel"}
_MAX_LISTED_PLANES = 10_000
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def ome_tags(volume: Volume, axes: str, header: TiffHeader) -> list[Tag]:
    """`axes` are tifffile's letters: any order of Z, C and T, then those of a page."""
    sizes = dict.fromkeys("ZCTS", 1) | dict(zip(axes, volume.shape, strict=True))
    stack = [letter for letter in "TZC" if letter not in axes] + [
        letter for letter in axes if letter in "TZC"
    ]
    root = Element("OME", xmlns=_NAMESPACE, Creator="poolcli")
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
    unit = _UNITS.get(volume.geometry.unit, str(volume.geometry.unit))
    for letter in "XYZ":
        if spacing := volume.placement(letter.lower()).spacing:
            pixels.attrib |= {f"PhysicalSize{letter}": str(float(spacing)), f"PhysicalSize{letter}Unit": unit}
    if (step := volume.placement("t").spacing) and (time_unit := volume.geometry.time_unit):
        pixels.attrib |= {
            "TimeIncrement": str(float(step)),
            "TimeIncrementUnit": _UNITS.get(time_unit, time_unit),
        }
    mixed = "C" in axes and volume.geometry.placements[axes.index("C")].pooled
    for channel in range(sizes["C"]):
        kept = dict(header.channels[channel]) if len(header.channels) == sizes["C"] and not mixed else {}
        if len(volume.channel_names) == sizes["C"] and volume.channel_names[channel]:
            kept["Name"] = volume.channel_names[channel]
        SubElement(pixels, "Channel", kept, ID=f"Channel:0:{channel}", SamplesPerPixel=str(sizes["S"]))
    planes = math.prod(sizes[letter] for letter in stack)
    SubElement(pixels, "TiffData", IFD="0", PlaneCount=str(planes))
    _add_positions(pixels, volume, {letter: sizes[letter] for letter in stack}, unit)
    xml = _NOT_XML.sub(" ", tostring(root, encoding="unicode")).encode("ascii", "xmlcharrefreplace").decode()
    return [Tag.text(tags.DESCRIPTION, f'<?xml version="1.0" encoding="UTF-8"?>{xml}')]


def _add_positions(pixels: Element, volume: Volume, stack: dict[str, int], unit: str) -> None:
    placed = {letter: volume.placement(letter.lower()) for letter in "XYZ"}
    placed = {letter: placement for letter, placement in placed.items() if placement.spacing}
    if not any(placement.start for placement in placed.values()):
        return
    # The first plane fixes the origin, so a very long stack need not list the others.
    listed = None if math.prod(stack.values()) <= _MAX_LISTED_PLANES else 1
    for indices in itertools.islice(itertools.product(*map(range, stack.values())), listed):
        index = dict(zip(stack, indices, strict=True))
        plane = SubElement(pixels, "Plane", {f"The{letter}": str(index[letter]) for letter in "ZCT"})
        for letter, placement in placed.items():
            position = float(placement.start + index.get(letter, 0) * placement.step)
            plane.attrib |= {f"Position{letter}": str(position), f"Position{letter}Unit": unit}
