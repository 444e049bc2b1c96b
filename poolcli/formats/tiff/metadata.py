"""A series' metadata, gathered into a Volume: what its values mean, its channels, and the ledger of the rest."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from poolcli.errors import InputError
from poolcli.formats.tiff.calibration import Calibration
from poolcli.formats.tiff.header import (
    ASCII,
    BYTE,
    GDAL_NODATA,
    IMAGEJ_CURVE,
    ITK,
    MEASURED_RANGES,
    MIN_IS_BLACK,
    OME_NOTES,
    PALETTE,
    PRINT_RESOLUTION,
    RGB,
    UNDEFINED,
    Tag,
    TiffHeader,
    as_list,
    axis_letters,
    imagej_entry,
    imagej_line,
    number,
)
from poolcli.formats.tiff.pages import CODING_TAGS, Coding, parsing
from poolcli.formats.tiff.series import Contents, Series, notes_on
from poolcli.model.metadata import Entry
from poolcli.model.units import length_unit
from poolcli.model.volume import Channel, Scaling, Shape, Volume

_UNPOOLABLE = {8: "CIELab", 10: "ITULab", 32803: "a Bayer mosaic", 32844: "LogL", 32845: "LogLuv"}
# Layout, resolution, the writer's stamps, page numbers, statistics and the settings of codecs.
_UNREMARKABLE_TAGS = {
    *CODING_TAGS, 255, 263, 269, 270, 273, 279, 280, 281, 282, 283, 293, 296, 297, 305, 306, 316, 318, 319, 320,
    324, 325, 326, 327, 328, 330, 340, 341, 347, *range(512, 522), 529, 530, 531, 532, 32995, 32996, 50674, 50838,
    50839,
}  # fmt: skip
_PORTABLE_TAGS = ("Make", "Model", "Artist", "Copyright", "InterColorProfile")
_GEOMETRY_NOTES = {"unit", "spacing", "finterval", "tunit", "xspacing", "yspacing", "stackaxis"}
_GEOMETRY_NOTES |= {letter + word for letter in "xyz" for word in ("unit", "origin")}
_JSON_NOTES = {"shape", "axes", "truncated", "batch", "description"}
_OWN_NOTES = {"channel_names", "channel_colours", "display_ranges"}
_IMAGEJ_NOTES = {"images", "channels", "slices", "frames", "hyperstack", "order"}
_IMAGEJ_NOTES |= {"ImageJ", "SCIFIO", "mode", "loop", "labels", "world_frame"}
# ImageJ saves no LUTs while the channels of a composite have these.
_IMAGEJ_COLOURS = ("FF0000", "00FF00", "0000FF", "FFFFFF", "00FFFF", "FF00FF", "FFFF00")
_OME_STRUCTURE = {"Pixels", "Description", "AnnotationRef", "InstrumentRef"}
_OME_STAMPS = {"AcquisitionDate", "AcquiredDate"}


def describe(
    contents: Contents, series: Series, coding: Coding, slices: int = 0, axis: str | None = None
) -> Volume:
    """The series as a volume or, with `slices`, a stack of that many like it along `axis`."""
    path, image = contents.file.path, series.ome_image
    if coding.photometric in _UNPOOLABLE:
        problem = f"its pixels are {_UNPOOLABLE[coding.photometric]}, which pooling would spoil"
        raise InputError(path, f"{problem}. Convert it to RGB or grey first, as ImageJ or ImageMagick can.")
    imagej = bool(contents.imagej) and image is None
    found = Calibration()
    with contents.file.parsed(series.key) as page:
        notes = _json_fields(page.shaped_description) if page.is_shaped else contents.imagej
        if image is not None and (pixels := image.find("{*}Pixels")) is not None:
            found.add_ome(pixels)
        found.add_vendors(page, contents.micromanager, path)
        found.add_notes(
            notes, page, imagej=imagej, stacked=bool(set(series.axes) & set("ZI")) or "slices" in notes
        )
        if coding.transposed:
            found.turn()

        shape, axes = series.entry.shape, series.axes.upper()
        if slices:
            stated = str(notes.get("stackaxis", axis)).upper()
            shape, axes = (slices, *shape), (stated if stated in ("Z", "T", "C", "N") else "I") + axes
        kind = "imagej" if imagej and slices else series.kind
        with parsing(path):
            header = _header(page, coding, shape)
            tags = {tag.code: tag.name for tag in page.tags if tag.code not in _UNREMARKABLE_TAGS}
            nodata = page.tags.valueof(GDAL_NODATA)
            lsm = (page.parent.lsm_metadata or {}).get("ChannelColors") or {}
        known = (page.shaped_description, page.imagej_description, page.is_ome and page.description)
        text = next((each for each in (page.description, page.description1) if each not in known), "")
        # A vendor's description states the old grid, so only free text is passed on.
        if text and (series.kind not in ("plain", "shaped") or page.is_svs or text.startswith("<")):
            tags[270], text = "ImageDescription", ""

    header = replace(header, kind=kind, axes=axes, notes=notes, title=series.title, dpi=found.dpi)
    volume = _bare_volume(shape, coding, header)
    if (fill := _fill(nodata, coding.dtype)) is not None:
        del tags[GDAL_NODATA]
    volume = replace(
        _noting(volume, *map(Entry, [*tags.values(), *[PRINT_RESOLUTION] * bool(found.dpi)])),
        geometry=found.geometry(volume.axes),
        fill=fill,
        labels=notes.get("labels") is True or (not contents.imagej and _holds_indices(header)),
        description=text or str(notes.get("description", "")),
    )
    if header.by_itk or notes.get("world_frame") == "LPS":
        volume = _in_lps(volume)
    if image is not None and contents.ome is not None:
        volume = _with_ome(volume, header, contents.ome, image, found.placed)
    if notes:
        volume = _with_json(volume, notes) if "shape" in notes else _with_imagej(volume, notes, is_own=imagej)
    volume = _with_vendors_channels(volume, contents.micromanager, lsm)
    if header.colormap is not None:
        volume = _with_tables(volume, "ColorMap", [header.colormap])
    contents.warnings += _doubts(volume, found, f"{path}")
    return _without_default_channels(volume)


def _header(page: Any, coding: Coding, shape: Shape) -> TiffHeader:
    """What one page's tags say."""
    samples, table = math.prod(coding.extent[::4]), page.colormap
    sample_axis = len(shape) - (1 if coding.extent[4] > 1 else len(coding.shape))
    is_table = isinstance(table, np.ndarray) and table.ndim == 2 and len(table) == 3 and table.size > 3
    portable = (
        tag for tag in page.tags if tag.name in _PORTABLE_TAGS and tag.dtype in (BYTE, ASCII, UNDEFINED)
    )
    return TiffHeader(
        sample_axis=sample_axis
        if samples > 1 and sample_axis >= 0 and shape[sample_axis] == samples
        else None,
        dtype=coding.type_name,
        photometric=coding.photometric,
        extra_samples=tuple(map(int, page.extrasamples)),
        colormap=table if is_table else None,
        by_itk=page.software == ITK,
        predictor=coding.predictor != 1,
        tile=coding.upright(coding.segment)[2:4] if coding.tiled else None,
        tags={
            tag.name: Tag.of(tag.code, int(tag.dtype), tag.value)
            for tag in portable
            if isinstance(tag.value, str | bytes)
        },
    )


def _bare_volume(shape: Shape, coding: Coding, header: TiffHeader) -> Volume:
    """The volume with its axes and colour model, and a blank record for each channel."""
    is_batch, sample = header.notes.get("batch") is True, header.sample_axis
    letters, assumed = axis_letters(header.axes.replace("Q", "N") if is_batch else header.axes)
    volume = replace(Volume.plain(shape, coding.dtype), axes=letters, axes_assumed=assumed, native=header)
    if (
        coding.photometric == RGB
        and sample is not None
        and letters[sample] == "c"
        and shape[sample] in (3, 4)
    ):
        return replace(volume, colour=True)
    if coding.photometric not in (MIN_IS_BLACK, RGB, PALETTE):
        volume = _noting(volume, Entry("PhotometricInterpretation", () if sample is None else (sample,)))
    return replace(volume, channels=(Channel(),) * _length(volume, "c"))


def _in_lps(volume: Volume) -> Volume:
    """The volume with its origins counted as ITK counts them."""
    geometry = volume.geometry
    return volume if geometry.oriented else replace(volume, geometry=replace(geometry, frame="LPS"))


def _without_default_channels(volume: Volume) -> Volume:
    channels = volume.channels
    if all(channel.colour == "FFFFFF" for channel in channels):
        channels = tuple(channel._replace(colour=None) for channel in channels)
    return replace(volume, channels=channels if any(map(any, channels)) else ())


def _doubts(volume: Volume, found: Calibration, name: str) -> Iterator[str]:
    if found.uneven:
        yield f"The slices of {name} are unevenly spaced, so their spacing is unknown. Give one with --spacing."
    if volume.has(imagej_entry("cf")) and volume.dtype.kind != "f":  # ImageJ applies none to floats.
        yield f"{name} has a calibration curve that is not a straight line, so its raw values are pooled."


def _json_fields(text: str | None) -> dict[str, Any]:
    # A plain stack needs only this of the attributes module, whose import takes as long as opening the file.
    try:
        fields = json.loads(text or "")
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def _fill(nodata: object, dtype: np.dtype) -> int | float | None:
    if nodata is None:
        return None
    from poolcli.formats.attributes import missing_values

    return next(iter(missing_values({"_FillValue": nodata}, dtype)), None)


def _with_json(volume: Volume, notes: dict[str, Any]) -> Volume:
    volume = _with_own_notes(volume, notes)
    # Users give these names to other things too: a list of spacings, the unit of the values, label names.
    used = {name for name in notes.keys() & _GEOMETRY_NOTES if isinstance(notes[name], int | float | str)}
    used -= set() if length_unit(str(notes.get("unit"))) or volume.geometry.unit else {"unit"}
    used |= {"labels"} if isinstance(notes.get("labels"), bool) else set()
    used |= {"world_frame"} if notes.get("world_frame") == "LPS" else set()
    if rest := sorted(notes.keys() - _JSON_NOTES - _OWN_NOTES - used):
        from poolcli.formats.attributes import attribute_entry

        return _noting(volume, *(attribute_entry(volume, name, notes[name]) for name in rest))
    return volume


def _with_vendors_channels(volume: Volume, micromanager: dict[str, Any], lsm: dict[str, Any]) -> Volume:
    volume = _with_channels(volume, "name", micromanager.get("ChNames") or lsm.get("ColorNames"))
    colours = [_hex(int(number(each) or 0)) for each in as_list(micromanager.get("ChColors"))]
    colours = colours or [bytes(rgba[:3]).hex().upper() for rgba in lsm.get("Colors", ())]
    return _with_channels(volume, "colour", colours)


def _noting(volume: Volume, *entries: Entry) -> Volume:
    return replace(volume, entries=volume.entries + entries)


def _axes(volume: Volume, letters: str) -> tuple[int, ...]:
    return tuple(axis for axis, letter in enumerate(volume.axes) if letter in letters)


def _length(volume: Volume, letters: str) -> int:
    return math.prod(volume.shape[axis] for axis in _axes(volume, letters))


def _hex(rgb: int) -> str:
    return f"{rgb & 0xFFFFFF:06X}"


def _with_channels(volume: Volume, field: str, values: object) -> Volume:
    """Fill in a field of each channel that still lacks it, if there is a value for each."""
    if not isinstance(values, list) or len(values) != len(volume.channels):
        return volume
    values = [str(value or "") for value in values] if field == "name" else values
    pairs: Iterator[tuple[Channel, Any]] = zip(volume.channels, values, strict=True)
    return replace(
        volume, channels=tuple(old._replace(**{field: getattr(old, field) or new}) for old, new in pairs)
    )


def _display_range(ends: object, line: Scaling = Scaling(1, 0)) -> tuple[float, float] | None:  # noqa: B008
    match [number(end) for end in ends] if isinstance(ends, list | tuple) else None:
        case [float(low), float(high)] if low < high:
            low, high = sorted(end * line.slope + line.intercept for end in (low, high))
            return low, high
    return None


def _with_own_notes(volume: Volume, notes: dict[str, Any]) -> Volume:
    """What poolcli writes where a description has no field for it."""
    colours = [re.fullmatch("[0-9A-F]{6}", str(each)) for each in as_list(notes.get("channel_colours"))]
    ranges = [_display_range(ends) for ends in as_list(notes.get("display_ranges"))]
    volume = _with_channels(volume, "colour", [each and each[0] for each in colours])
    volume = _with_channels(volume, "name", notes.get("channel_names"))
    volume = _with_channels(volume, "display_range", ranges)
    volume = _in_lps(volume) if notes.get("world_frame") == "LPS" else volume
    return replace(volume, labels=volume.labels or notes.get("labels") is True)


def _ramp_colour(table: np.ndarray) -> str | None:
    """The colour that a lookup table runs to evenly from black, if it does."""
    levels = table / (257 if table.max() > 255 else 1)
    ramp = np.outer(levels[:, -1], np.linspace(0, 1, table.shape[1]))
    if not levels.any() or np.abs(levels - ramp).max() > 1.5:
        return None
    # ImageJ scales its 8-bit colours by 256, and others by 257.
    return bytes((table[:, -1] >> 8 * int(table.max() > 255)).astype(np.uint8)).hex().upper()


def _holds_indices(header: TiffHeader) -> bool:
    """Whether there is a palette that does more than shade intensities. Unused entries at its end are black."""
    if header.photometric != PALETTE or (table := header.colormap) is None:
        return False
    steps = np.diff(np.trim_zeros(table[0], "b").astype(np.int64))
    is_grey_ramp = (table == table[0]).all() and ((steps >= 0).all() or (steps <= 0).all())
    return not (is_grey_ramp or (table.shape[1] >= 256 and _ramp_colour(table)))


def _with_tables(volume: Volume, name: str, tables: list[Any]) -> Volume:
    """Lookup tables as the channels' colours where they are ramps, and else as an entry."""
    usable = not volume.labels and all(np.ndim(table) == 2 and len(table) == 3 for table in tables)
    colours = [_ramp_colour(table) if usable else None for table in tables]
    volume = _with_channels(volume, "colour", colours)
    if all(colours) and (len(colours) == len(volume.channels) or name == "ColorMap"):
        return volume
    of_channels = _axes(volume, "nc") if len(tables) > 1 else ()
    return _noting(volume, Entry(name, of_channels, of_quantity=name == "ColorMap", of_labels=volume.labels))


def _with_imagej(volume: Volume, notes: dict[str, Any], *, is_own: bool) -> Volume:
    """`is_own`: the file is ImageJ's, and not an OME-TIFF that has its fields too."""
    rest = {key: notes[key] for key in notes if key not in _IMAGEJ_NOTES | _GEOMETRY_NOTES}
    intercept, slope = number(rest.get("c0")), number(rest.get("c1"))
    linear = rest.get("cf") == 0 and not rest.get("zeroclip") and volume.dtype.kind in "iu"
    if linear and slope and intercept is not None:
        scaling = Scaling(slope, intercept - imagej_line(volume.dtype, Scaling(slope, 0)).intercept)
        volume = replace(volume, scaling=None if scaling == (1, 0) else scaling)
        del rest["cf"]
    # The coefficients go with `cf`, and ImageJ calls any value without a unit a grey value.
    for key in (*IMAGEJ_CURVE[1:], *["vunit"] * (rest.get("vunit") == "Gray Value")):
        rest.pop(key, None)
    ends = [rest.pop("min", None), rest.pop("max", None)]
    ends = list(rest.pop("Ranges")) if isinstance(rest.get("Ranges"), tuple) else ends
    ends = [] if rest.pop(MEASURED_RANGES, False) else ends
    line = imagej_line(volume.dtype, volume.scaling)
    ranges = [_display_range(ends[at : at + 2], line) for at in range(0, len(ends), 2)]
    volume = _with_channels(
        volume, "display_range", ranges * (len(volume.channels) if len(ranges) == 1 else 1)
    )
    if volume.colour and _length(volume, "n") == 1:
        rest.pop("LUTs", None)
    elif tables := as_list(rest.pop("LUTs", None)):
        volume = _with_tables(volume, imagej_entry("LUTs"), tables)
    elif is_own and notes.get("mode") in ("composite", "color") and len(volume.channels) > 1:
        volume = _with_channels(volume, "colour", list(_IMAGEJ_COLOURS[: len(volume.channels)]))
    labels, count = as_list(rest.get("Labels")), len(volume.channels)
    repeating = count and labels == labels[:count] * (len(labels) // count)
    if repeating and len(labels) >= _length(volume, "tzc"):
        volume = _with_channels(volume, "name", labels[:count])
        del rest["Labels"]
    if isinstance(rest.get("Info"), str) and is_own:
        volume = replace(volume, description=rest.pop("Info"))
    depends = {"Labels": _axes(volume, "tzcn"), "fps": _axes(volume, "t")}
    return _noting(
        volume,
        *(Entry(imagej_entry(key), depends.get(key, ()), of_quantity=key in ("cf", "vunit")) for key in rest),
    )


def _with_ome(volume: Volume, header: TiffHeader, root: Element, image: Element, placed: set[str]) -> Volume:
    def name(element: Element) -> str:
        return element.tag.rpartition("}")[2]

    channels = [dict(channel.attrib) for channel in image.iterfind("{*}Pixels/{*}Channel")]
    used = {"ID", "SamplesPerPixel"}
    if len(channels) == len(volume.channels):
        used |= {"Name", "Color"}
        volume = _with_channels(volume, "name", [channel.get("Name") for channel in channels])
        rgba = [number(channel.get("Color")) for channel in channels]
        volume = _with_channels(
            volume, "colour", [None if each is None else _hex(int(each) >> 8) for each in rgba]
        )
    of_channels = tuple(axis for axis, code in enumerate(header.axes) if code == "C")
    entries = [Entry(f"Channel {key}", of_channels) for key in sorted(set().union(*channels) - used)]

    names = {name(each) for each in image} - _OME_STRUCTURE - _OME_STAMPS
    names |= {name(each) for each in root} - {"Image", "StructuredAnnotations"}
    names |= {name(each) for each in image.iterfind("{*}Pixels/{*}Channel/*") if len(each) or each.attrib}
    stated = {
        key.removesuffix("Unit") for plane in image.iterfind("{*}Pixels/{*}Plane") for key in plane.attrib
    }
    names |= stated - placed - {"TheZ", "TheC", "TheT"}
    for note in root.iterfind("{*}StructuredAnnotations/*"):
        if note.get("Namespace") != OME_NOTES and note.find(".//{*}Modulo") is None:
            names.add("StructuredAnnotations")
    for note in notes_on(root, image):
        if note.get("Namespace") == OME_NOTES:
            volume = _with_own_notes(volume, _json_fields(note.findtext("{*}Value")))
    return replace(
        _noting(volume, *entries, *map(Entry, sorted(names))),
        description=image.findtext("{*}Description") or "",
        native=replace(header, channels=tuple(channels)),
    )
