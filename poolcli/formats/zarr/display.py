"""How an image is shown: `omero`'s channels, and `image-label`'s colours and properties."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from poolcli.formats.base import Source
from poolcli.formats.ranges import channel_count, measure_ranges
from poolcli.formats.zarr.geometry import is_number
from poolcli.formats.zarr.store import Json, as_object, objects
from poolcli.model.metadata import Entry, Fact
from poolcli.model.volume import Channel, Scaling, Volume

_COLOURS = ("FF0000", "00FF00", "0000FF", "FFFFFF", "FF00FF", "00FFFF", "FFFF00")
_CHANNEL_DEFAULTS = {"active": True, "coefficient": 1, "family": "linear", "inverted": False}
_MEASURED = "poolcli_measured"
"""In the `omero` of an image whose input said nothing of its channels: the windows that came from the data."""
_OMERO_KEYS = ("channels", "rdefs", "version", "id", "name", _MEASURED)
# A label's property is counted on the grid if it speaks of voxels, or has only these words in its name.
_VOXEL_WORDS = {"pixel", "pixels", "px", "voxel", "voxels", "bbox", "centroid"}
_MEASURE_WORDS = {"area", "volume", "count", "size", "perimeter", "bounding", "box", "num", "n"}


def with_omero(volume: Volume, omero: object) -> Volume:
    """The volume with its channels, and an entry for each further setting that is not the default."""
    stated = objects(as_object(omero).get("channels"))
    if _is_as_measured(stated, objects(as_object(omero).get(_MEASURED))):
        return volume
    if len(stated) != channel_count(volume):
        return replace(volume, entries=(*volume.entries, Entry("omero"))) if stated else volume
    slope, intercept = volume.scaling or Scaling(1, 0)
    channels = []
    for channel in stated:
        colour = _colour(channel)
        if len(stated) == 1 and colour in ("FFFFFF", "808080"):
            colour = None  # Grey is how any single channel is shown.
        ends = [as_object(channel.get("window")).get(key) for key in ("start", "end")]
        shown = sorted(end * slope + intercept for end in ends if end is not None and is_number(end))
        label = channel.get("label")
        channels.append(
            Channel("" if label is None else str(label), colour, (shown[0], shown[1]) if shown[1:] else None)
        )
    entries = tuple(map(Entry, _omero_settings(as_object(omero))))
    return replace(volume, channels=tuple(channels), entries=volume.entries + entries)


def _is_as_measured(channels: list[Json], windows: list[Json]) -> bool:
    """Whether the channels are still just those that poolcli made up, so that they are nothing to keep."""
    return channels == [
        {"window": window, "active": True, "color": _usual_colour(index, len(windows))}
        for index, window in enumerate(windows)
    ]


def _usual_colour(index: int, count: int) -> str:
    return "FFFFFF" if count == 1 else _COLOURS[index % len(_COLOURS)]


def as_rgb(volume: Volume) -> Volume:
    """The volume with its channels as a pixel's samples, less the settings that only show them as such."""
    if channel_count(volume) not in (3, 4):
        return volume
    channels = tuple(
        Channel(name, None if colour == usual else colour, None if shown == (0, 255) else shown)
        for (name, colour, shown), usual in zip(volume.channels, _COLOURS, strict=False)
    )
    return replace(volume, colour=True, channels=channels)


def _omero_settings(omero: Json) -> list[str]:
    names = [f"omero.{key}" for key in omero if key not in _OMERO_KEYS]
    names += [
        f"omero.channels.{key}"
        for channel in objects(omero.get("channels"))
        for key, value in channel.items()
        if key not in ("label", "color", "window") and value != _CHANNEL_DEFAULTS.get(key)
    ]
    return list(dict.fromkeys(names))


def _colour(channel: Json) -> str | None:
    found = re.fullmatch("#?([0-9A-F]{6})", str(channel.get("color")).upper())
    return found[1] if found else None


def omero_for(volume: Volume, old: Json) -> tuple[Json, set[str]]:
    """The `omero` to write, if any, and the ledger's names that it keeps. `old` is a Zarr input's.

    A channel with no display range has no window yet: see `with_windows`.
    """
    count = channel_count(volume)
    known = volume.channels if len(volume.channels) == count else ()
    is_made_up = not (known or volume.colour)
    if is_made_up and (volume.labels or count > len(_COLOURS)):
        return {}, set()
    if len(objects(old.get("channels"))) != len(known):
        old = {}
    channels = []
    for index, settings in enumerate(objects(old.get("channels")) or [{"active": True}] * count):
        name, colour, shown = known[index] if known else Channel()
        if volume.colour and volume.dtype == np.uint8 and volume.same_quantity:
            shown = shown or (0, 255)
        usual = _usual_colour(index, count)
        channel = {key: value for key, value in settings.items() if key not in ("label", "window")}
        channel |= {"color": colour or _colour(settings) or usual} | ({"label": name} if name else {})
        if shown and all(map(math.isfinite, shown)):
            channel["window"] = _window(
                float(shown[0]), float(shown[1]), as_object(settings.get("window")), volume.dtype
            )
        channels.append(channel)
    is_grey = [channel["color"] for channel in channels] == ["FFFFFF"]  # That model hides any colour.
    rendering = _rendering(volume, old) if old else {"model": "greyscale" if is_grey else "color"}
    omero = {key: value for key, value in old.items() if key not in ("version", _MEASURED)}
    omero |= {_MEASURED: []} if is_made_up else {}
    kept = {Fact.CHANNEL_NAMES, Fact.CHANNEL_COLOURS, Fact.DISPLAY_RANGE, *_omero_settings(old)}
    return omero | {"channels": channels, "rdefs": rendering}, kept


def _window(start: float, end: float, old: Json, dtype: np.dtype) -> Json:
    """The schema also wants the limits of the viewer's slider. Those of a short integer type are of use there."""
    low, high = (
        (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if dtype.kind in "iu" and dtype.itemsize <= 2
        else (start, end)
    )
    is_same = (old.get("start"), old.get("end")) == (start, end)
    limits = {key: old[key] for key in ("min", "max") if is_same and is_number(old.get(key))}
    return {"min": min(low, start), "max": max(high, end), "start": start, "end": end} | limits


def _rendering(volume: Volume, old: Json) -> Json:
    """The plane that a viewer opens at moves with its axis."""
    settings = dict(as_object(old.get("rdefs")))
    for key, letter in (("defaultZ", "z"), ("defaultT", "t")):
        plane, axis = settings.pop(key, None), volume.axis(letter)
        if isinstance(plane, int) and is_number(plane) and axis is not None:
            step, shift = volume.placement(letter).index_map
            settings[key] = min(max(round((plane - shift) / step), 0), volume.shape[axis] - 1)
    return settings


def with_windows(omero: Json, levels: Iterable[Source]) -> Json:
    """`omero` with a window that shows the data of `levels` for each channel that has none."""
    channels = omero["channels"]
    if all("window" in channel for channel in channels):
        return omero
    ranges = measure_ranges(levels, len(channels))
    windows = [{"min": low, "max": high, "start": low, "end": high} for low, high in ranges]
    channels = [{"window": window} | channel for channel, window in zip(channels, windows, strict=True)]
    return omero | {"channels": channels} | ({_MEASURED: windows} if _MEASURED in omero else {})


def label_entries(volume: Volume, label: Json) -> list[Entry]:
    """The entries for an `image-label`. Its link to the source image only says where it is stored."""
    names = [key for key, value in label.items() if value and key not in ("version", "source", "properties")]
    entries = {f"image-label.{name}": False for name in names}
    for properties in objects(label.get("properties")):
        for key, value in properties.items():
            name = f"image-label.properties.{key}"
            if key != "label-value":
                entries[name] = entries.get(name) or _is_measurement(key, value)
    every_axis = tuple(range(volume.ndim))
    return [Entry(name, every_axis * is_measured, of_labels=True) for name, is_measured in entries.items()]


def _is_measurement(name: str, value: object) -> bool:
    words = {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)}
    is_numeric = all(map(is_number, value if isinstance(value, list) else [value]))
    return is_numeric and bool(words & _VOXEL_WORDS or words <= _MEASURE_WORDS)


def image_label_for(volume: Volume, old: Json) -> tuple[Json, set[str]]:
    """What is still true of a Zarr input's `image-label`, and the ledger's names that this keeps."""
    kept = {entry.name for entry in volume.entries} & {entry.name for entry in label_entries(volume, old)}
    label = {key: value for key, value in old.items() if f"image-label.{key}" in kept}
    properties = [
        {
            key: value
            for key, value in each.items()
            if key == "label-value" or f"image-label.properties.{key}" in kept
        }
        for each in objects(old.get("properties"))
    ]
    return label | ({"properties": properties} if properties else {}), {Fact.LABELS, *kept}
