"""Writing NRRD: the input's own header moved to the new grid, or a new one for another format's volume."""

from __future__ import annotations

import copy
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from poolcli.errors import OutputError
from poolcli.formats.base import Layout, Sink, Target
from poolcli.formats.fitting import (
    RGB,
    MovedFrom,
    arrange_by_letter,
    choose_compression,
    move_axes,
    unchunked_warnings,
    widen_type,
)
from poolcli.formats.itk import label_pairs, true_pairs
from poolcli.formats.nrrd.header import (
    COLOUR_KINDS,
    LPS,
    TYPE_NAMES,
    Header,
)
from poolcli.formats.raw import RawSink
from poolcli.formats.streams import GZIP_WRITING, GzipSink
from poolcli.formats.vectors import TurnedSink, with_room_to_negate
from poolcli.model.access import Access
from poolcli.model.geometry import FRAME_SIGNS
from poolcli.model.metadata import Fact
from poolcli.model.volume import Volume

_GRID_KINDS = ("domain", "space", "time")
_KINDS_OF_ANY_LENGTH = (*_GRID_KINDS, "list", "vector", "???", "none")
_ALWAYS_KEPT = (
    *(Fact.AXIS_NAMES, Fact.VOXEL_SIZE, Fact.POSITION, Fact.ORIENTATION),
    *(Fact.TIME_STEP, Fact.LABELS, Fact.VECTOR_FRAME, Fact.DESCRIPTION),
)
_MAX_CONTENT = 4096


def plan_output(volume: Volume, target: Target) -> Layout:
    gzipped = choose_compression(target, ("gzip",)) is not None
    stored = replace(widen_type(volume, target, list(TYPE_NAMES)), scaling=None)
    moved_from: MovedFrom = tuple(range(volume.ndim))
    kept: set[str] = set(_ALWAYS_KEPT)
    with np.errstate(all="ignore"):
        if isinstance(volume.native, Header):
            header = _inherit(volume.native, stored)
            kept |= {entry.name for entry in volume.entries}
            kept -= {name for name in ("old min", "old max") if name not in header.fields}
        else:
            # ITK and Slicer take all lengths as mm, and all vectors as LPS.
            stored, moved_from = _arrange(stored.in_unit("mm"), target)
            if stored.vector_frame == "RAS":
                stored = replace(with_room_to_negate(stored, target), vector_frame="LPS")
            header = _new_header(stored)
            kept |= {RGB} if header.fields["kinds"][0] in COLOUR_KINDS.values() else set()
            kept -= {Fact.DESCRIPTION} if len(volume.description) > _MAX_CONTENT else set()
    turns = stored.vector_frame != volume.vector_frame
    access = GZIP_WRITING if gzipped else Access()
    header.pairs.update(label_pairs(header.pairs, volume))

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
        access=replace(access, block_copies=access.block_copies + turns),
        compressed=gzipped,
        warnings=unchunked_warnings(target),
        details=(header.text(), turns),
        kept=frozenset(kept),
    )


def create_sink(layout: Layout, path: Path) -> Sink:
    header, turns = layout.details
    if len(layout.files) > 1:
        path.write_bytes(header)
        path, header = path.with_name(layout.files[0]), b""
    sink = GzipSink(path, prefix=header) if layout.compressed else RawSink(path, layout.volume, header)
    return TurnedSink(sink, layout.volume) if turns else sink


def check_replaceable(path: Path, layout: Layout) -> None:
    if not path.is_file():
        raise OutputError(path, "it exists, and is not a file. Remove it yourself, or choose another name.")
    if path.suffix == ".raw" and (owner := path.with_suffix(".mhd")).exists():
        raise OutputError(path, f"it may hold the voxels of {owner.name}. Choose another name.")


def _arrange(volume: Volume, target: Target) -> tuple[Volume, MovedFrom]:
    """ITK wants colour samples first, as many spatial axes as the space has, and no idle axis beside `c`."""
    slots = "cxyzt" if volume.colour else "xyztc"
    lengths = dict(zip(volume.axes, volume.shape, strict=True))
    affine = volume.geometry.affine(volume.xyz)
    in_plane = {"x", "y"} <= set(lengths) and not affine[2, [0, 1, 3]].any()
    required = "xyz" if volume.geometry.oriented and not in_plane else ""
    stored, moved_from = arrange_by_letter(volume, target, slots, fortran=True, required=required)
    idle = ("tz" if in_plane and volume.vector_frame else "t") if "c" in lengths else ""
    places = [axis for axis, letter in enumerate(stored.axes) if letter not in idle or stored.shape[axis] > 1]
    moved_from = tuple(moved_from[axis] for axis in places)
    letters = "".join(stored.axes[axis] for axis in places)
    return move_axes(volume, moved_from, letters, fortran=True), moved_from


def _new_header(volume: Volume) -> Header:
    # Time is a list with a label, since ITK refuses a file with more domain axes than its space has.
    kinds = {"t": "list", "c": "vector"}
    if volume.colour and volume.axes[0] == "c":
        kinds["c"] = COLOUR_KINDS.get(volume.shape[0], "vector")
    fields: dict[str, Any] = {"kinds": [kinds.get(letter, "domain") for letter in volume.axes]}
    if volume.axes != "xyz"[: volume.ndim]:
        fields["labels"] = list(volume.axes)
    if volume.description.strip():
        fields["content"] = " ".join(volume.description.split())[:_MAX_CONTENT]

    geometry, spatial = volume.geometry, list(volume.spatial_axes)
    placements = [geometry.placements[axis] for axis in spatial]
    if geometry.oriented or any(each.spacing or each.pooled or each.start for each in placements):
        count = len(spatial)
        directions = fields["space directions"] = np.full((volume.ndim, count), np.nan)
        if geometry.oriented:
            # A grid that is merely turned keeps its own numbers, as one without directions does.
            signs = FRAME_SIGNS["LPS" if geometry.anatomical else geometry.frame]
            columns = (geometry.affine(volume.xyz)[:3].T * signs)[:, :count]
            directions[spatial], fields["space origin"] = columns[:count], columns[3]
        else:
            directions[spatial] = np.diag([placement.step for placement in placements])
            fields["space origin"] = [placement.start for placement in placements]
        in_body = geometry.oriented and geometry.anatomical and count == 3
        fields.update({"space": LPS} if in_body else {"space dimension": count})
        if geometry.unit:
            fields["space units"] = [geometry.unit] * count

    if (time := volume.placement("t")).spacing:
        for name, value, elsewhere in (
            ("spacings", time.spacing, np.nan),
            ("axis mins", time.start, np.nan),
            ("centerings", "node", "???"),
            ("units", geometry.time_unit or "", ""),
        ):
            fields[name] = [value if letter == "t" else elsewhere for letter in volume.axes]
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
    directed = old.directed()
    if "space directions" in fields:
        _move_space(fields, volume, directed)
    elif "space" in fields or "space dimension" in fields:
        directed = _add_directions(fields, old, volume)
    _move_axes(fields, old, volume, directed)
    if "thicknesses" in fields:
        fields["thicknesses"] = np.where(pooled, np.nan, fields["thicknesses"])
    if "kinds" in fields:
        fields["kinds"] = [
            "list" if changed and kind.lower() not in _KINDS_OF_ANY_LENGTH else kind
            for kind, changed in zip(fields["kinds"], pooled, strict=True)
        ]
    return Header(fields, true_pairs(old.pairs, volume, bool(pooled.any())), old.comments)


def _add_directions(fields: dict[str, Any], old: Header, volume: Volume) -> np.ndarray:
    """Move a file that has a space and no directions. ITK refuses spacings there."""
    spatial = list(volume.spatial_axes)
    has_time = fields.get("space", "").lower().endswith(("st", "time"))
    count = fields.get("space dimension", 3 + has_time)
    directed = np.zeros(volume.ndim, bool)
    if len(spatial) <= count <= 4 and len(fields.get("space origin", range(count))) == count:
        directed[spatial] = True
        steps = old.steps_in_space(spatial)
        fields["space directions"] = np.full((volume.ndim, count), np.nan)
        fields["space directions"][spatial] = np.eye(len(spatial), count) * steps[:, None]
        fields.setdefault("space origin", np.nan_to_num(old.starts()[spatial]) @ np.eye(len(spatial), count))
        _move_space(fields, volume, directed)
    return directed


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
    if not directed.any() and (np.any(steps != 1) or shifts.any()):
        # ITK counts a missing spacing as 1, and uses the minima only if every axis of the grid has one.
        in_grid = np.isin([kind.lower() for kind in old.words("kinds")], _GRID_KINDS)
        in_grid[list(volume.spatial_axes)] = True
        spacings[in_grid & np.isnan(spacings)] = 1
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
