"""NRRD, attached and detached. pynrrd parses the header's fields; the voxels are streamed here."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from poolcli.errors import InputError, damaged
from poolcli.formats.base import Source
from poolcli.formats.itk import custom_entries, declares_labels, readable
from poolcli.formats.nrrd.header import (
    COLOUR_KINDS,
    SIGNS_TO_RAS,
    TYPE_NAMES,
    Header,
    read_header,
)
from poolcli.formats.nrrd.writing import check_replaceable, create_sink, plan_output
from poolcli.formats.raw import RawSource, too_long, truncated
from poolcli.formats.streams import Codec, Stream, StreamSource, refuse_compressed
from poolcli.formats.vectors import may_be_vectors
from poolcli.model.geometry import FRAME_SIGNS, Frame, Geometry, Placement
from poolcli.model.metadata import Entry
from poolcli.model.units import convert_length, length_unit, time_unit
from poolcli.model.volume import Volume

__all__ = ["check_replaceable", "create_sink", "open_source", "plan_output"]

_CODECS: dict[str, Codec] = {
    **dict.fromkeys(("gzip", "gz"), "gzip"),
    **dict.fromkeys(("bzip2", "bz2"), "bzip2"),
    **dict.fromkeys(("ascii", "text", "txt"), "text"),
}
_VECTOR_KINDS = ("vector", "covariant-vector", "normal", "2-vector", "3-vector", "3-gradient", "3-normal")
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
    # A header that skips into another format's file may describe just a part of it.
    exact = data_path == path or byte_skip <= 0
    source = _open_voxels(data_path, start, byte_skip, fields["encoding"].lower(), volume, exact=exact)
    source.files = tuple(dict.fromkeys((path, data_path)))
    return source


def _open_voxels(
    path: Path, start: int, byte_skip: int, encoding: str, volume: Volume, *, exact: bool
) -> Source:
    """The data begins at `start`. A `byte_skip` counts decompressed bytes; -1 puts the voxels last."""
    if encoding == "raw":
        spare = path.stat().st_size - start - volume.nbytes
        byte_skip = max(spare, 0) if byte_skip < 0 else byte_skip
        if exact and spare > byte_skip:
            with path.open("rb") as file:
                file.seek(start + byte_skip + volume.nbytes)
                if file.read(3) not in (b"\n", b"\r\n"):
                    raise too_long(path, spare - byte_skip, volume)
        return RawSource(path, start + byte_skip, volume)
    codec = _CODECS.get(encoding)
    if codec is None or (codec == "text" and byte_skip < 0):
        form = f"{encoding!r}" + (" with a byte skip of -1" if codec else "")
        raise InputError(path, f"the NRRD encoding {form} is not supported. Save it as raw or gzip.")
    if codec == "text":
        start, byte_skip = start + byte_skip, 0
    elif byte_skip < 0:
        with Stream(path, codec, start) as stream:
            byte_skip = max(stream.seek(0, io.SEEK_END) - volume.nbytes, 0)
    return StreamSource(path, byte_skip, volume, codec, start=start, exact=exact)


def _skip_lines(file: BinaryIO, count: int, path: Path) -> int:
    while count:
        if not (piece := file.readline(2**16)):
            raise truncated(path, "it ends inside the lines that its header skips")
        count -= piece.endswith(b"\n")
    return file.tell()


def _describe(header: Header, path: Path) -> Volume:
    shape = header.fields["sizes"].tolist()
    axes = _letters(header)
    kind = header.words("kinds")[axes.index("c")].lower() if "c" in axes else ""
    volume = replace(
        Volume.plain(shape, _voxel_type(header, path), fortran=True),
        axes=axes,
        geometry=_geometry(header, axes),
        labels=declares_labels(header.pairs),
        colour=kind == COLOUR_KINDS.get(shape[axes.find("c")], "-").lower(),
        description=readable(header.fields.get("content", "")),
        native=header,
    )
    if kind in _VECTOR_KINDS and may_be_vectors(volume):
        volume = replace(volume, vector_frame=_vector_frame(header))
    return replace(volume, entries=(*_field_entries(header, volume), *custom_entries(header.pairs, volume)))


def _vector_frame(header: Header) -> Frame | None:
    """The measurement frame if it is RAS or LPS. Without one it is LPS, to ITK, whatever the space is."""
    if "measurement frame" not in header.fields:
        return "LPS"
    basis = np.asarray(header.fields["measurement frame"], float)
    if basis.shape not in ((2, 2), (3, 3)):
        return None
    in_ras = basis * header.signs_to_ras()[: len(basis)]
    matches = (
        name for name, signs in FRAME_SIGNS.items() if np.allclose(in_ras, np.diag(signs[: len(basis)]))
    )
    return next(matches, None)


def _field_entries(header: Header, volume: Volume) -> Iterator[Entry]:
    fields = header.fields
    plain = (*_DOMAIN_KINDS, *_NO_KIND, *_BATCH_KINDS, "time", "vector")
    special = tuple(
        axis
        for axis, kind in enumerate(header.words("kinds"))
        if kind.lower() not in plain
        and not (axis == volume.axis("c") and (volume.colour or volume.vector_frame))
    )
    if special:
        yield Entry("kinds", special)
    if thick := tuple(np.flatnonzero(np.isfinite(header.numbers("thicknesses"))).tolist()):
        yield Entry("thicknesses", thick)
    yield from (Entry(name, of_quantity=True) for name in ("old min", "old max") if name in fields)
    units = [*header.words("units"), *fields.get("space units", [])]
    notable = {
        "space": header.space() not in ("", *SIGNS_TO_RAS),
        "measurement frame": "measurement frame" in fields and not volume.vector_frame,
        "labels": {label.lower() for label in header.words("labels")} - {"", *"xyz", *_LETTERS_BY_LABEL},
        "units": any(
            unit not in ("", "pixel") and not (length_unit(unit) or time_unit(unit)) for unit in units
        ),
        "sample units": "sample units" in fields,
        "comments": header.comments,
    }
    yield from (Entry(name) for name, is_set in notable.items() if is_set)


def _voxel_type(header: Header, path: Path) -> np.dtype:
    spelled = header.fields["type"].lower()
    name = next((name for name, others in TYPE_NAMES.items() if spelled in (name, *others)), None)
    if name is None:
        raise InputError(path, f"the NRRD type {spelled!r} is not supported. Save it as integers or floats.")
    dtype = np.dtype(name)
    if dtype.itemsize == 1 or _CODECS.get(header.fields["encoding"].lower()) == "text":
        return dtype
    endian = header.fields.get("endian", "").lower()
    if endian not in ("little", "big"):
        raise damaged(path, "its header gives no byte order")
    return dtype.newbyteorder("<" if endian == "little" else ">")


def _letters(header: Header) -> str:
    """Axes that are part of the grid are x, y, z and t in turn. Empty if nothing tells them from the rest."""
    kinds = [kind.lower() for kind in header.words("kinds")]
    labels = [label.lower() for label in header.words("labels")]
    if "space directions" in header.fields:
        in_grid = header.directed().tolist()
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
    steps, starts = header.spacings(), header.starts()
    placements = tuple(
        Placement(abs(step), start if step > 0 and math.isfinite(start) else None)
        if math.isfinite(step)
        else Placement()
        for step, start in zip(steps.tolist(), starts.tolist(), strict=True)
    )
    units = header.words("units")
    geometry = Geometry(
        placements,
        time_unit=time_unit(units[axes.index("t")]) if "t" in axes else None,
        frame="RAS" if (header.signs_to_ras() > 0).all() else "LPS",
    )
    if "space directions" in header.fields:
        return _in_space(geometry, header, axes)
    spatial = [axis for axis, letter in enumerate(axes or "xyz") if letter in "xyz"]
    found = {axis: length_unit(units[axis]) for axis in spatial}
    unit = next(filter(None, found.values()), None)
    ratios = np.array([convert_length(1, own, unit) if own and unit else 1 for own in found.values()])
    for axis, own_unit in found.items():
        if unit and own_unit:
            geometry = replace(geometry, unit=own_unit).in_unit(unit, [axis])
    if not ((steps[spatial] < 0).any() or (spatial and header.space() in SIGNS_TO_RAS)):
        return geometry
    # A negative spacing is a flip, which only an orientation can hold.
    affine = np.eye(4)
    count = len(spatial)
    affine[:count, :count] = np.diag(header.steps_in_space(spatial) * ratios)
    affine[:count, 3] = _origin(header, starts[spatial] * ratios)[:count]
    return _oriented(geometry, affine, header, [*spatial, None, None][:3])


def _origin(header: Header, default: np.ndarray) -> np.ndarray:
    """Padded with zeros to at least three coordinates."""
    origin = np.nan_to_num(header.fields.get("space origin", default), posinf=0, neginf=0)
    return np.concatenate([origin, np.zeros(3)])


def _oriented(geometry: Geometry, affine: np.ndarray, header: Header, xyz: list[int | None]) -> Geometry:
    """The geometry with the spatial axes placed by an affine in the header's space."""
    in_ras = np.diag([*header.signs_to_ras(), 1]) @ affine
    oriented = Geometry.from_affine(in_ras, xyz, len(geometry.placements))
    for axis in xyz:
        if axis is not None:
            geometry = geometry.with_placement(axis, oriented.placements[axis])
    return replace(geometry, position=oriented.position, anatomical=header.space() in SIGNS_TO_RAS)


def _in_space(geometry: Geometry, header: Header, axes: str) -> Geometry:
    directions = header.fields["space directions"]
    origin = _origin(header, np.zeros(directions.shape[1]))
    space_units = header.fields.get("space units", [])
    time = axes.find("t")
    if time >= 0 and directions.shape[1] > 3 and 0 < directions[time, 3] < math.inf:
        geometry = geometry.with_placement(time, Placement(float(directions[time, 3]), float(origin[3])))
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
    own = directions[present, :count]
    if header.space() not in SIGNS_TO_RAS and np.array_equal(np.sign(own), np.eye(count)[: len(own)]):
        # Plain axes in a space with no anatomical meaning: a voxel size and an origin say it all.
        for edge, axis in enumerate(present):
            geometry = geometry.with_placement(axis, Placement(float(own[edge, edge]), float(origin[edge])))
        return geometry
    return _oriented(geometry, affine, header, xyz)
