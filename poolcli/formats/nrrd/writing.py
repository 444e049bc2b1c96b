"""Writing NRRD: the input's own header moved to the new grid, or a new one for another format's volume."""

from __future__ import annotations

import copy
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

from poolcli.errors import OutputError
from poolcli.formats.base import Layout, Sink, Target
from poolcli.formats.fitting import (
    MovedFrom,
    arrange_by_letter,
    choose_compression,
    unchunked_warnings,
    widen_type,
)
from poolcli.formats.nrrd.header import COLOUR_KINDS, LPS, TYPE_NAMES, Header
from poolcli.formats.nrrd.reading import SEGMENTATION_KEY
from poolcli.formats.raw import RawSink
from poolcli.formats.streams import GZIP_WRITING, GzipSink
from poolcli.model.access import Access
from poolcli.model.volume import Volume

_KINDS_OF_ANY_LENGTH = ("domain", "space", "time", "list", "vector", "???", "none")
_PER_VOLUME_KEY = re.compile(r"DWMRI_|MultiVolume\.|axis \d+ index ")
_RAS_TO_LPS = np.array([-1, -1, 1])


def plan_output(volume: Volume, target: Target) -> Layout:
    gzipped = choose_compression(target, ("gzip",)) is not None
    stored = widen_type(volume, target, list(TYPE_NAMES))
    warnings = unchunked_warnings(target)
    moved_from: MovedFrom = tuple(range(volume.ndim))
    with np.errstate(all="ignore"):
        if isinstance(volume.native, Header):
            header = _inherit(volume.native, stored)
        else:
            # ITK wants as many spatial axes as the space has, and colour samples first.
            slots = "cxyzt" if volume.colour else "xyztc"
            required = "xyz" if volume.geometry.oriented else ""
            stored, moved_from = arrange_by_letter(stored, target, slots, fortran=True, required=required)
            header = _new_header(stored)
            if volume.channel_names:
                warnings += ("A NRRD file cannot hold channel names; write .ome.tif or .zarr to keep them.",)

    fields = header.fields
    fields["type"] = TYPE_NAMES[stored.dtype.name][0] if stored.dtype.kind == "f" else stored.dtype.name
    fields.update(dimension=stored.ndim, sizes=stored.shape, endian=sys.byteorder)
    fields["encoding"] = "gzip" if gzipped else "raw"
    files: tuple[str, ...] = (target.path.name,)
    if target.suffix == ".nhdr":
        data_name = target.path.name[: -len(target.suffix)] + (".raw.gz" if gzipped else ".raw")
        if re.search(r"^\s|[\r\n]|%\d*d", data_name):
            raise OutputError(
                target.path, "a NRRD header cannot refer to a data file of this name. Write .nrrd."
            )
        fields["data file"] = data_name
        files = (data_name, *files)
    return Layout(
        stored,
        moved_from,
        files,
        access=GZIP_WRITING if gzipped else Access(),
        compressed=gzipped,
        warnings=warnings,
        details=header.text(),
    )


def create_sink(layout: Layout, path: Path) -> Sink:
    header: bytes = layout.details
    if len(layout.files) > 1:
        path.write_bytes(header)
        path, header = path.with_name(layout.files[0]), b""
    return GzipSink(path, prefix=header) if layout.compressed else RawSink(path, layout.volume, header)


def _new_header(volume: Volume) -> Header:
    # Time is a list with a label, since ITK refuses a file with more domain axes than its space has.
    kinds = {"t": "list", "c": "vector"}
    if volume.colour and volume.axes[0] == "c":
        kinds["c"] = COLOUR_KINDS.get(volume.shape[0], "vector")
    fields: dict[str, Any] = {"kinds": [kinds.get(letter, "domain") for letter in volume.axes]}
    if volume.axes != "xyz"[: volume.ndim]:
        fields["labels"] = list(volume.axes)
    if volume.description.strip():
        fields["content"] = " ".join(volume.description.split())[:4096]

    geometry, spatial = volume.geometry, list(volume.spatial_axes)
    placements = [geometry.placements[axis] for axis in spatial]
    if geometry.oriented or any(placement.spacing for placement in placements):
        directions = fields["space directions"] = np.full((volume.ndim, len(spatial)), np.nan)
        if geometry.oriented:
            columns = geometry.affine(volume.xyz)[:3].T * _RAS_TO_LPS
            fields["space"], directions[spatial], fields["space origin"] = LPS, columns[:3], columns[3]
        else:
            fields["space dimension"] = len(spatial)
            directions[spatial] = np.diag([placement.step for placement in placements])
            fields["space origin"] = [placement.start for placement in placements]
        if geometry.unit:
            fields["space units"] = [geometry.unit] * len(spatial)

    time = volume.placement("t")
    if time.spacing:

        def on_time_axis(value: object, other: object) -> list[object]:
            return [value if letter == "t" else other for letter in volume.axes]

        fields["spacings"] = on_time_axis(time.spacing, np.nan)
        fields["axis mins"] = on_time_axis(time.start, np.nan)
        fields["centerings"] = on_time_axis("node", "???")
        fields["units"] = on_time_axis(geometry.time_unit or "", "")
    return Header(fields, {})


def _inherit(old: Header, volume: Volume) -> Header:
    """Copy the input's header and correct it. Axes go by their place, whatever the user has named them."""
    fields = copy.deepcopy(old.fields)
    for name in ("data file", "line skip", "byte skip"):
        fields.pop(name, None)
    same_type = old.fields["type"].lower() in (volume.dtype.name, *TYPE_NAMES[volume.dtype.name])
    if not (same_type and volume.same_quantity):
        fields.pop("old min", None)
        fields.pop("old max", None)
    pooled = np.array([placement.pooled for placement in volume.geometry.placements])
    pooled |= old.fields["sizes"] != volume.shape
    directed = np.zeros(volume.ndim, bool)
    if "space directions" in fields:
        directed = np.isfinite(fields["space directions"]).all(axis=1)
        _move_space(fields, volume, directed)
    _move_axes(fields, old, volume, directed)
    if "thicknesses" in fields:
        fields["thicknesses"] = np.where(pooled, np.nan, fields["thicknesses"])
    if "kinds" in fields:
        fields["kinds"] = [
            "list" if changed and kind.lower() not in _KINDS_OF_ANY_LENGTH else kind
            for kind, changed in zip(fields["kinds"], pooled, strict=True)
        ]
    return Header(fields, _true_pairs(old.pairs, volume, pooled, directed))


def _move_space(fields: dict[str, Any], volume: Volume, directed: np.ndarray) -> None:
    geometry, directions = volume.geometry, fields["space directions"]
    origin = np.nan_to_num(fields.get("space origin", np.zeros(directions.shape[1])))
    for axis in np.flatnonzero(directed):
        placement = geometry.placements[axis]
        step, shift = placement.index_map
        if geometry.restated and placement.spacing and (length := np.linalg.norm(directions[axis])):
            directions[axis] *= placement.spacing / step / length
        origin = origin + directions[axis] * shift
        directions[axis] *= step
    fields["space origin"] = origin
    if geometry.restated and geometry.unit:
        others = fields.get("space units", [""] * len(origin))[3:]
        fields["space units"] = [geometry.unit] * min(len(origin), 3) + others


def _move_axes(fields: dict[str, Any], old: Header, volume: Volume, directed: np.ndarray) -> None:
    """Move the axes that have a spacing instead of a direction. A minimum carries the window's shift."""
    geometry = volume.geometry
    steps, shifts = np.array([placement.index_map for placement in geometry.placements]).T
    spacings, starts = old.spacings(), old.starts()
    if geometry.restated:
        units = old.words("units")
        for axis in volume.spatial_axes:
            if not directed[axis] and (spacing := geometry.placements[axis].spacing):
                spacings[axis] = spacing / steps[axis] * (-1 if spacings[axis] < 0 else 1)
                units[axis] = geometry.unit or ""
        if any(units):
            fields["units"] = units
    spacings[directed] = np.nan
    starts = np.where(np.isfinite(starts), starts, 0) + spacings * shifts
    spacings *= steps
    mins = starts - spacings / 2 * old.cell_centred()
    for name in ("spacings", "axis mins", "axis maxs"):
        fields.pop(name, None)
    if np.isfinite(spacings).any():
        fields["spacings"], fields["axis mins"] = spacings, mins
        if "axis maxs" in old.fields:
            fields["axis maxs"] = mins + spacings * (np.array(volume.shape) - 1 + old.cell_centred())


def _true_pairs(
    pairs: dict[str, str], volume: Volume, pooled: np.ndarray, directed: np.ndarray
) -> dict[str, str]:
    """The custom fields, without those of 3D Slicer's that pooling makes false."""
    whole_extent = " ".join(f"0 {length - 1}" for length in np.array(volume.shape)[directed])
    volumes_mixed = directed.any() and (pooled & ~directed).any()
    kept = {}
    for key, value in pairs.items():
        if SEGMENTATION_KEY.match(key):
            if not volume.labels:
                continue
            if pooled.any() and key.endswith("_Extent"):
                value = whole_extent
            elif pooled.any() and key.endswith("_ReferenceImageExtentOffset"):
                value = "0 0 0"
        if not (volumes_mixed and _PER_VOLUME_KEY.match(key)):
            kept[key] = value
    return kept
