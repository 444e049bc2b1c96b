"""A series' metadata, gathered into a Volume."""

from __future__ import annotations

import contextlib
import json
import math
from dataclasses import replace
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from poolcli.errors import InputError
from poolcli.formats.tiff import calibration, ome_input, tags
from poolcli.formats.tiff.contents import Contents
from poolcli.formats.tiff.header import TiffHeader, axis_letters
from poolcli.formats.tiff.library import Coding, page_at
from poolcli.formats.tiff.series import Series
from poolcli.model.volume import Channel, Volume


def describe(contents: Contents, series: Series, coding: Coding, slices: int = 0) -> Volume:
    """The series as a volume or, with `slices`, a stack of that many like it."""
    with page_at(contents.file, series.key) as page:
        resolution = calibration.read_resolution(page)
        colormap = page.colormap if isinstance(page.colormap, np.ndarray) else None
        extra_samples = tuple(int(meaning) for meaning in page.extrasamples)
        text = page.description if series.kind == "plain" and not contents.imagej and not page.is_ome else ""
        notes = contents.imagej
        if page.is_shaped:
            text, notes = "", _json_notes(page.shaped_description)

    image = series.ome_image if series.kind != "mmstack" else _first_ome_image(contents)
    found = calibration.Calibration()
    if image is not None:
        calibration.add_ome(found, image)
        text = image.findtext("{*}Description") or ""
    calibration.add_micromanager(found, contents.micromanager)
    calibration.add_lsm(found, contents.lsm)
    calibration.add_notes(found, notes, resolution, imagej=bool(contents.imagej) and image is None)

    shape, tiff_axes = tuple(int(length) for length in series.shape), series.axes.upper()
    if slices:
        stated = str(notes.get("stackaxis", "")).upper()
        shape, tiff_axes = (slices, *shape), (stated if stated in ("Z", "T", "C", "N") else "I") + tiff_axes
    letters, assumed = axis_letters(tiff_axes.replace("Q", "N") if notes.get("batch") is True else tiff_axes)
    samples = math.prod(coding.extent[::4])
    sample_axis = None if samples == 1 else len(shape) - (1 if coding.extent[4] > 1 else len(coding.shape))
    if sample_axis is not None and (sample_axis < 0 or shape[sample_axis] != samples):
        sample_axis = None
    channels = () if image is None else tuple(dict(each.attrib) for each in image.iterfind(".//{*}Channel"))
    assert coding.dtype is not None
    header = TiffHeader(
        kind=series.kind,
        axes=tiff_axes,
        sample_axis=sample_axis,
        dtype=coding.type_name,
        photometric=coding.photometric,
        extra_samples=extra_samples,
        colormap=colormap,
        predictor=coding.predictor != tags.NO_PREDICTOR,
        tile=(coding.segment[2], coding.segment[3]) if coding.tiled else None,
        notes=notes,
        title=series.title,
        channels=channels,
    )
    holds_colour = coding.photometric == tags.RGB and samples in (3, 4)
    volume = replace(
        Volume.plain(shape, coding.dtype),
        geometry=found.geometry(letters),
        axes=letters,
        axes_assumed=assumed,
        labels=_holds_indices(header) or notes.get("labels") is True,
        colour=holds_colour and sample_axis is not None and letters[sample_axis] == "c",
        description=text or str(notes.get("description", "")),
        native=header,
    )
    return replace(
        volume, channels=tuple(map(Channel, _channel_names(volume, header, contents.micromanager)))
    )


def _json_notes(description: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        return dict(json.loads(description))
    return {}


def _first_ome_image(contents: Contents) -> Element | None:
    # Micro-Manager's own index has found the planes, so broken XML costs only what its summary repeats.
    with contextlib.suppress(InputError):
        return ome_input.parse(contents.file.path, contents.ome_xml or "").find("{*}Image")
    return None


def _holds_indices(header: TiffHeader) -> bool:
    if header.photometric != tags.PALETTE:
        return False
    if header.kind != "imagej" or header.colormap is None:
        return True
    # ImageJ also saves a palette for intensities that are merely shown in green, say.
    steps = np.diff(header.colormap.astype(np.int32), axis=-1)
    return not ((steps >= 0).all() or (steps <= 0).all())


def _channel_names(volume: Volume, header: TiffHeader, micromanager: dict[str, Any]) -> tuple[str, ...]:
    axis = volume.axis("c")
    if axis is None or volume.colour:
        return ()
    count = volume.shape[axis]
    labels = header.notes.get("Labels")
    repeating = isinstance(labels, list) and labels == labels[:count] * (len(labels) // count)
    for names in (
        [channel.get("Name", "") for channel in header.channels],
        micromanager.get("ChNames"),
        header.notes.get("channel_names"),
        labels[:count] if labels and repeating else None,
    ):
        if isinstance(names, list) and len(names) == count and any(names):
            return tuple(str(name) for name in names)
    return ()
