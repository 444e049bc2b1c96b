"""The metadata beside `multiscales`: channel display, label colours and the user's own attributes."""

from __future__ import annotations

import re

import numpy as np

from poolcli.formats.zarr.axes import is_number
from poolcli.formats.zarr.header import ZarrHeader
from poolcli.formats.zarr.nodes import Json
from poolcli.model.geometry import IndexMap
from poolcli.model.volume import Volume

_CHANNEL_COLOURS = ("FF0000", "00FF00", "0000FF", "FFFFFF", "FF00FF", "00FFFF", "FFFF00")
_WINDOW_KEYS = ("min", "max", "start", "end")
# These describe the input store itself, or are written anew.
_STRUCTURAL = {
    *("ome", "version", "multiscales", "omero", "image-label", "labels", "plate", "well", "series"),
    *("bioformats2raw.layout", "_creator", "_ARRAY_DIMENSIONS", "_FillValue", "coordinates", "description"),
}
# What other conventions record of the grid or the values, which pooling makes false.
_OF_THE_GRID = re.compile(
    r"resolution|spacing|voxel|pixel|offset|origin(?!al)|translat|transform|affine|scale|shape|dimension|"
    r"axes|axis|^units?$|downsampl|element_size|bounding|bbox|nifti|^min|^max|^mean|checksum",
    re.IGNORECASE,
)
_MEASURED = re.compile(r"area|volume|pixel|voxel|count|size|centroid|bbox|bounding|perimeter", re.IGNORECASE)


def omero_channels(attributes: Json) -> list[Json]:
    omero = attributes.get("omero")
    return _objects(omero.get("channels")) if isinstance(omero, dict) else []


def _objects(entries: object) -> list[Json]:
    return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []


def omero(given: Volume, stored: Volume, header: ZarrHeader | None) -> Json | None:
    """Channel names and display settings. `given` has the input's axis order, and `stored` the output's."""
    axis = stored.axis("c")
    count = 1 if axis is None else stored.shape[axis]
    names = stored.channel_names if len(stored.channel_names) == count else ()
    old = omero_channels(header.attributes) if header and _has_same_channels(given, header) else []
    if len(old) != count:
        old = []
    if not (old or names or stored.colour):
        return None
    channels = []
    for index in range(count):
        channel: Json = dict(old[index]) if old else {"active": True}
        if names and names[index]:
            channel["label"] = names[index]
        colour = str(channel.get("color")).removeprefix("#")
        if not re.fullmatch("[0-9A-Fa-f]{6}", colour):
            colour = "FFFFFF" if count == 1 else _CHANNEL_COLOURS[index % len(_CHANNEL_COLOURS)]
        window = channel.get("window") if given.same_quantity else None
        channels.append(channel | {"color": colour, "window": _window(window, stored.dtype)})
    if not (header and old):
        return {"channels": channels, "rdefs": {"model": "color" if count > 1 else "greyscale"}}
    settings = {key: value for key, value in header.attributes["omero"].items() if key != "version"}
    return settings | {"channels": channels, "rdefs": _rendering(settings.get("rdefs"), given, header)}


def _has_same_channels(volume: Volume, header: ZarrHeader) -> bool:
    axis = volume.axis("c")
    if axis is None:
        return "c" not in header.letters
    return header.letters.find("c") == axis and volume.placement("c").index_map == IndexMap()


def _window(old: object, dtype: np.dtype) -> Json:
    """The old display range, completed, since the schema wants all four numbers."""
    known = (
        {key: old[key] for key in _WINDOW_KEYS if is_number(old.get(key))} if isinstance(old, dict) else {}
    )
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)
    low, high = known.get("min", known.get("start", low)), known.get("max", known.get("end", high))
    return {"min": low, "max": high, "start": low, "end": high} | known


def _rendering(old: object, volume: Volume, header: ZarrHeader) -> Json:
    """The plane that a viewer opens at moves with its axis."""
    settings = dict(old) if isinstance(old, dict) else {}
    for key, letter in (("defaultZ", "z"), ("defaultT", "t")):
        plane, axis = settings.pop(key, None), volume.axis(letter)
        if isinstance(plane, int) and axis is not None and header.letters.find(letter) == axis:
            length = volume.shape[axis]
            settings[key] = min(max(plane, 0) * length // header.shape[axis], length - 1)
    return settings


def image_label(given: Volume, header: ZarrHeader | None) -> Json:
    """Label colours and properties. The link to the source image would lead nowhere, so it is left out."""
    old = header.attributes.get("image-label") if header else None
    if not (header and isinstance(old, dict)):
        return {}
    properties = _objects(old.get("properties"))
    if _is_resampled(given, header):
        properties = [
            {key: value for key, value in entry.items() if not (_MEASURED.search(key) and _is_numeric(value))}
            for entry in properties
        ]
    lists = {"colors": _objects(old.get("colors")), "properties": properties}
    return {key: entries for key, entries in lists.items() if entries}


def _is_numeric(value: object) -> bool:
    return all(map(is_number, value)) if isinstance(value, list) else is_number(value)


def _is_resampled(volume: Volume, header: ZarrHeader) -> bool:
    return volume.shape != header.shape or volume.geometry.restated


def user_attributes(given: Volume, header: ZarrHeader | None) -> Json:
    old = header.attributes if header else {}
    kept = {key: value for key, value in old.items() if not (key in _STRUCTURAL or _OF_THE_GRID.search(key))}
    return kept | ({"description": given.description} if given.description else {})
