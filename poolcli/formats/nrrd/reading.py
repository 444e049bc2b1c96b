"""Opening a NRRD file."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from poolcli.errors import InputError
from poolcli.formats.base import Source
from poolcli.formats.nrrd.encodings import TEXT_ENCODINGS, open_encoded
from poolcli.formats.nrrd.header import COLOUR_KINDS, LPS, TYPE_NAMES, Header, damaged, read_header
from poolcli.formats.raw import truncated
from poolcli.formats.streams import refuse_compressed
from poolcli.model.geometry import Geometry, Placement
from poolcli.model.units import length_unit, time_unit
from poolcli.model.volume import Volume

SEGMENTATION_KEY = re.compile(r"Segment(\d+|ation)_")
_SIGNS_TO_RAS = {
    **dict.fromkeys(("right-anterior-superior", "ras", "rast"), (1, 1, 1)),
    **dict.fromkeys(("left-anterior-superior", "las", "last"), (-1, 1, 1)),
    **dict.fromkeys((LPS, "lps", "lpst"), (-1, -1, 1)),
}
_DOMAIN_KINDS = ("domain", "space")
_NO_KIND = ("", "???", "none")
_BATCH_KINDS = ("list", "stub", "scalar")
_LETTERS_BY_LABEL = {"t": "t", "time": "t", "c": "c", "channel": "c", "n": "n"}


def open_source(path: Path, pick: str | None) -> Source:
    refuse_compressed(path, "a NRRD header")
    with path.open("rb") as file, np.errstate(all="ignore"):
        header = read_header(file, path)
        volume = _describe(header, path)
        start = file.tell()
    fields = header.fields
    data_path = path
    if "data file" in fields:
        data_path, start = path.parent / fields["data file"], 0
        if not data_path.is_file():
            raise InputError(
                path, f"its data file, {fields['data file']!r}, is missing. Put it beside the header."
            )
    line_skip, byte_skip = fields.get("line skip", 0), fields.get("byte skip", 0)
    if line_skip < 0 or byte_skip < -1:
        raise damaged(path, "it skips a negative number of lines or bytes")
    if line_skip:
        with data_path.open("rb") as file:
            file.seek(start)
            start = _skip_lines(file, line_skip, data_path)
    source = open_encoded(data_path, start, byte_skip, fields["encoding"].lower(), volume)
    source.files = tuple(dict.fromkeys((path, data_path)))
    return source


def _skip_lines(file: BinaryIO, count: int, path: Path) -> int:
    while count:
        if not (piece := file.readline(2**16)):
            raise truncated(path, "it ends inside the lines that its header skips")
        count -= piece.endswith(b"\n")
    return file.tell()


def _describe(header: Header, path: Path) -> Volume:
    shape = header.fields["sizes"].tolist()
    axes = _letters(header)
    channel = axes.find("c")
    colour_kind = COLOUR_KINDS.get(shape[channel], "-").lower()
    return replace(
        Volume.plain(shape, _voxel_type(header, path), fortran=True),
        axes=axes,
        geometry=_geometry(header, axes),
        labels=any(SEGMENTATION_KEY.match(key) for key in header.pairs),
        colour=channel >= 0 and header.words("kinds")[channel].lower() == colour_kind,
        description=header.fields.get("content", "")
        .encode(errors="surrogateescape")
        .decode(errors="replace"),
        native=header,
    )


def _voxel_type(header: Header, path: Path) -> np.dtype:
    spelled = header.fields["type"].lower()
    name = next((name for name, others in TYPE_NAMES.items() if spelled in (name, *others)), None)
    if name is None:
        raise InputError(path, f"the NRRD type {spelled!r} is not supported. Save it as integers or floats.")
    dtype = np.dtype(name)
    if dtype.itemsize == 1 or header.fields["encoding"].lower() in TEXT_ENCODINGS:
        return dtype
    endian = header.fields.get("endian", "").lower()
    if endian not in ("little", "big"):
        raise damaged(path, "it gives no byte order")
    return dtype.newbyteorder("<" if endian == "little" else ">")


def _letters(header: Header) -> str:
    """Axes that are part of the grid are x, y, z and t in turn. Empty if nothing tells them from the rest."""
    kinds = [kind.lower() for kind in header.words("kinds")]
    labels = [label.lower() for label in header.words("labels")]
    if "space directions" in header.fields:
        in_grid = np.isfinite(header.fields["space directions"]).all(axis=1).tolist()
    else:
        spaced = np.isfinite(header.spacings())
        in_grid = [
            kind in _DOMAIN_KINDS or (kind in _NO_KIND and (has_spacing or not spaced.any()))
            for kind, has_spacing in zip(kinds, spaced, strict=True)
        ]
        if len(kinds) > 3 and all(in_grid) and set(kinds) <= set(_NO_KIND):
            return ""
    letters = ""
    for kind, label, is_domain in zip(kinds, labels, in_grid, strict=True):
        if kind == "time" or label in _LETTERS_BY_LABEL:
            choices = "t" if kind == "time" else _LETTERS_BY_LABEL[label]
        elif is_domain:
            choices = "xyzt"
        else:
            choices = "" if kind in _BATCH_KINDS else "t" if kind in _DOMAIN_KINDS else "c"
        letters += next((letter for letter in choices if letter not in letters), "n")
    named = [label for label, letter in zip(labels, letters, strict=True) if letter in "xyz"]
    if set(named) <= set("xyz") and named == sorted(set(named)):  # A plane such as x, z.
        return "".join(
            label if letter in "xyz" else letter for label, letter in zip(labels, letters, strict=True)
        )
    return letters


def _geometry(header: Header, axes: str) -> Geometry:
    """From the per-axis fields, overruled by the space fields for each axis that has a direction."""
    placements = tuple(
        Placement(abs(step), start if step > 0 and math.isfinite(start) else None)
        if math.isfinite(step)
        else Placement()
        for step, start in zip(header.spacings().tolist(), header.starts().tolist(), strict=True)
    )
    units = header.words("units")
    geometry = Geometry(placements, time_unit=time_unit(units[axes.index("t")]) if "t" in axes else None)
    spatial = [axis for axis, letter in enumerate(axes or "xyz") if letter in "xyz"]
    if "space directions" in header.fields:
        return _in_space(geometry, header, axes)
    found = {axis: length_unit(units[axis]) for axis in spatial}
    unit = next(filter(None, found.values()), None)
    for axis, own_unit in found.items():
        if unit and own_unit:
            geometry = replace(geometry, unit=own_unit).in_unit(unit, [axis])
    return geometry


def _in_space(geometry: Geometry, header: Header, axes: str) -> Geometry:
    directions = header.fields["space directions"]
    origin = np.nan_to_num(
        header.fields.get("space origin", np.zeros(directions.shape[1])), posinf=0, neginf=0
    )
    space_units = header.fields.get("space units", [])
    if (
        "t" in axes
        and directions.shape[1] > 3
        and 0 < (step := float(directions[axes.index("t"), 3])) < math.inf
    ):
        geometry = geometry.with_placement(axes.index("t"), Placement(step, float(origin[3])))
        geometry = replace(geometry, time_unit=time_unit("".join(space_units[3:4])))

    xyz = [axes.index(letter) if letter in axes else None for letter in "xyz"]
    present = [axis for axis in xyz if axis is not None]
    count = min(directions.shape[1], 3)
    affine = np.eye(4)
    affine[:count, 3] = origin[:count]
    for column, axis in enumerate(xyz):
        if axis is not None:
            affine[:3, column] = [*directions[axis, :count], *[0] * (3 - count)]
    lengths = np.linalg.norm(affine[:3, :3], axis=0)
    if not present or not (np.isfinite(lengths) & (lengths > 0)).all():
        return geometry

    geometry = replace(geometry, unit=length_unit("".join(space_units[:1])))
    space = header.fields.get("space", "").lower().replace(" ", "-").removesuffix("-time")
    own = directions[present, :count]
    if space not in _SIGNS_TO_RAS and own.shape[0] <= count and (np.sign(own) == np.eye(*own.shape)).all():
        # Plain axes in a space with no anatomical meaning: a voxel size and an origin say it all.
        for edge, axis in enumerate(present):
            geometry = geometry.with_placement(axis, Placement(float(own[edge, edge]), float(origin[edge])))
        return geometry
    affine[:3] *= np.array(_SIGNS_TO_RAS.get(space, _SIGNS_TO_RAS[LPS]))[:, None]  # ITK assumes LPS too.
    oriented = Geometry.from_affine(affine, xyz, len(axes))
    for axis in present:
        geometry = geometry.with_placement(axis, oriented.placements[axis])
    return replace(geometry, position=oriented.position)
