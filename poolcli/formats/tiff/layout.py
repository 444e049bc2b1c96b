"""Fitting a volume to TIFF: the order of its axes, the convention that describes it, and its segments."""

from __future__ import annotations

import itertools
import math
import re
from dataclasses import replace
from functools import partial
from typing import Any

from poolcli.errors import OutputError
from poolcli.formats.base import Layout, Target
from poolcli.formats.fitting import (
    MovedFrom,
    arrange_by_letter,
    choose_compression,
    move_axes,
    widen_type,
    without_orientation,
)
from poolcli.formats.tiff import descriptions
from poolcli.formats.tiff.descriptions import OME_TYPES
from poolcli.formats.tiff.header import MEASURED_RANGES, Tag, TiffHeader, axis_letters
from poolcli.formats.tiff.storage import Ranges, Storage
from poolcli.model.metadata import Fact
from poolcli.model.volume import Channel, Volume

_IMAGEJ_TYPES = ("uint8", "uint16", "int16", "float32")
_DESCENDING = {"x": (1, 0, 0), "y": (0, 1, 0), "z": (0, 0, -1)}
_MAX_SAMPLES = 2**16 - 1
_MAX_SIDE = 2**32 - 1
_BIG_BYTES = 2**32 - 2**25
_CODED_STRIP_BYTES = 2**17
_VERBATIM_STRIP_BYTES = 2**24
_TILED_PLANE_BYTES = 2**26
_USUAL_TILE = 256
_TILE_MULTIPLE = 16


def plan_output(volume: Volume, target: Target) -> Layout:
    if target.suffix in (".lsm", ".svs"):
        raise OutputError(
            target.path, f"{target.suffix} files are read but not written. End the name in .tif or .ome.tif."
        )
    header = header_of(volume)
    warnings: list[str] = []
    must_be_ome = target.suffix.startswith(".ome.")
    if must_be_ome:
        volume = widen_type(volume, target, list(OME_TYPES))
    volume, moved_from = _arranged(volume, target, must_be_ome)
    axes = tiff_axes(volume, moved_from, header)

    convention = "ome" if must_be_ome else _convention(straightened(volume)[0], axes, header)
    if convention == "ome" and not _fits_ome(axes):
        if relabelled := _unnamed_as_free_axes(volume, axes):
            warnings.append(f"OME-TIFF has no letter for the axis n, so {axes} is recorded as {relabelled}.")
            axes, volume = relabelled, replace(volume, axes=axis_letters(relabelled)[0])
        elif must_be_ome:
            volume, moved_again = _by_letter(volume, target)
            moved_from = tuple(None if axis is None else moved_from[axis] for axis in moved_again)
            axes = tiff_axes(volume, moved_from, TiffHeader())
        else:
            convention = "json"
    volume, kept = straightened(volume, may_descend=convention == "ome")
    volume = with_held_scaling(volume, header, convention)
    if convention == "ome" and any(each.origin and not each.spacing for each in map(volume.placement, "xyz")):
        kept -= {Fact.POSITION}

    notes = descriptions.calibration_notes(volume)
    if convention == "json" and (not volume.axes_assumed or _needs_letters(volume, axes)):
        notes |= {"axes": axes, "batch": "Q" in axes and not volume.axes_assumed}
    tags, described = descriptions.describe(volume, axes, header, convention, notes)
    storage = replace(plan_storage(volume, axes, moved_from, target, header, warnings), tags=tags)
    if convention == "imagej" and _needs_ranges(volume, header):
        storage = replace(storage, tags_for_ranges=partial(_imagej_tags, volume, axes, header, notes))
        described.add(Fact.DISPLAY_RANGE)
    files, compressed = (target.path.name,), storage.codec is not None
    return Layout(
        volume, moved_from, files, storage.access, compressed, tuple(warnings), storage, kept | described
    )


def _needs_ranges(volume: Volume, header: TiffHeader) -> bool:
    """Without ranges ImageJ shows bytes as they are, and scales other types by their first plane."""
    ranges = [channel.display_range for channel in volume.channels]
    if volume.colour or (ranges and all(ranges)):
        return False
    if any(ranges):
        return True
    if volume.labels or (header.colormap is not None and volume.dtype.itemsize == 1):
        return False  # A range would give each value another of the table's colours.
    return bool(ranges) or (volume.dtype.itemsize > 1 and math.prod(volume.shape[:-2]) > 1)


def _imagej_tags(
    volume: Volume, axes: str, header: TiffHeader, notes: dict[str, Any], measured: Ranges
) -> tuple[Tag, ...]:
    """The tags of an ImageJ file in which each channel that has no display range has the measured one."""
    slope, intercept = volume.scaling or (1, 0)
    channels = tuple(
        channel._replace(
            display_range=channel.display_range or (low * slope + intercept, high * slope + intercept)
        )
        for channel, (low, high) in zip(
            volume.channels or itertools.repeat(Channel()), measured, strict=False
        )
    )
    notes = notes if volume.channels else notes | {MEASURED_RANGES: True}
    return descriptions.describe(replace(volume, channels=channels), axes, header, "imagej", notes)[0]


def header_of(volume: Volume) -> TiffHeader:
    return volume.native if isinstance(volume.native, TiffHeader) else TiffHeader()


def straightened(volume: Volume, *, may_descend: bool = False) -> tuple[Volume, frozenset[str]]:
    """The volume with little-endian values and no orientation, and the facts that survive that.

    With `may_descend`, slices that only run against z stay as they are.
    """
    volume = replace(volume, dtype=volume.dtype.newbyteorder("<"))
    plain, kept = without_orientation(volume)
    geometry = plain.geometry
    axis, z = volume.axis("z"), volume.placement("z")
    if may_descend and axis is not None and z.direction and Fact.POSITION not in kept:
        turned = volume.geometry.with_placement(
            axis, replace(z, direction=tuple(-part for part in z.direction))
        )
        plain, if_turned = without_orientation(replace(volume, geometry=turned))
        if Fact.POSITION in if_turned:
            straight = plain.geometry
            placements = tuple(
                replace(old, origin=None, direction=tuple(old.step * each for each in _DESCENDING[letter]))
                if letter in _DESCENDING
                else old
                for letter, old in zip(volume.axes, straight.placements, strict=True)
            )
            position = tuple(straight.affine(volume.xyz)[:3, 3].tolist())
            geometry, kept = (
                replace(straight, placements=placements, position=position, anatomical=False),
                if_turned,
            )
    return replace(volume, geometry=geometry), kept


def with_held_scaling(volume: Volume, header: TiffHeader, convention: str) -> Volume:
    """Only ImageJ applies its calibration, so values stay as stored only for a file that was ImageJ's."""
    held = header.kind == convention == "imagej" and volume.dtype.kind in "iu"
    return volume if held else replace(volume, scaling=None)


def _by_letter(volume: Volume, target: Target) -> tuple[Volume, MovedFrom]:
    return arrange_by_letter(
        volume, target, "tzyxc" if volume.colour else "tzcyx", fortran=False, required="yx"
    )


def _arranged(volume: Volume, target: Target, must_be_ome: bool) -> tuple[Volume, MovedFrom]:
    moved_from: MovedFrom = tuple(range(volume.ndim))
    if target.same_format:
        return move_axes(volume, moved_from, volume.axes, fortran=False), moved_from
    try:
        return _by_letter(volume, target)
    except OutputError:
        if must_be_ome:
            raise
    # tifffile's own description holds any number of axes.
    slots = [slot for slot in ("tzyxc" if volume.colour else "tzcyx") if slot in volume.axes + "yx"]
    batches = [axis for axis, letter in enumerate(volume.axes) if letter == "n"]
    moved_from = (*batches, *(volume.axis(slot) for slot in slots))
    return move_axes(volume, moved_from, "n" * len(batches) + "".join(slots), fortran=False), moved_from


def tiff_axes(volume: Volume, moved_from: MovedFrom, header: TiffHeader) -> str:
    """tifffile's letters for the output. S, the samples of a pixel, comes last or just before Y and X."""
    codes = []
    for axis, (letter, old) in enumerate(zip(volume.axes, moved_from, strict=True)):
        old_code = header.axes[old] if old is not None and old < len(header.axes) else "Q"
        last = axis == volume.ndim - 1 and volume.axes[-3:-1] == "yx"
        planar = axis == volume.ndim - 3 and (
            volume.colour or (old_code == "S" and old == header.sample_axis)
        )
        if letter == "c" and (last or planar) and volume.shape[axis] <= _MAX_SAMPLES:
            codes.append("S")
        elif letter != "n":
            codes.append(letter.upper())
        elif old_code == "C" and "S" in header.axes:
            codes.append("C")
        else:
            codes.append(old_code if old_code not in "XYZTCSIN" else "Q")
    return "".join(codes)


def fits_imagej(volume: Volume, axes: str) -> bool:
    rgb = volume.colour and volume.dtype.name == "uint8" and volume.shape[-1] == 3
    # With a unit, ImageJ takes an absent spacing for 1.
    unknown_step = (
        "Z" in axes and "unit" in descriptions.calibration_notes(volume) and not volume.placement("z").spacing
    )
    return (
        volume.dtype.name in _IMAGEJ_TYPES
        and not unknown_step
        and re.fullmatch("T?Z?C?YXS" if rgb else "T?Z?C?YX", axes) is not None
        and descriptions.resolution(volume, imagej=True) is not None
    )


def _fits_ome(axes: str) -> bool:
    return re.fullmatch("[TZC]*(YX|SYX|YXS)", axes) is not None and len(set(axes)) == len(axes)


def _unnamed_as_free_axes(volume: Volume, axes: str) -> str | None:
    """`axes` with each n as an unused T or C, if OME can hold that."""
    free = iter(letter.upper() for letter in "tc" if letter not in volume.axes)
    relabelled = "".join(code if code in "XYZTCS" else next(free, code) for code in axes)
    return relabelled if _fits_ome(relabelled) else None


def _convention(volume: Volume, axes: str, header: TiffHeader) -> str:
    """ome, imagej or json: the input's where that can be, else the most widely read that loses nothing."""
    ome_type = volume.dtype.name in OME_TYPES
    if header.kind in ("ome", "mmstack") and ome_type:
        return "ome"
    imagej = fits_imagej(volume, axes)
    if header.kind == "imagej" and imagej:
        return "imagej"
    sized = any(placement.spacing or placement.origin for placement in volume.geometry.placements)
    stack = [length for code, length in zip(axes, volume.shape, strict=True) if code not in "YXS"]
    # Readers of ImageJ and OME files drop axes of length 1.
    labelled = bool(stack) and min(stack) > 1 and (not volume.axes_assumed or _needs_letters(volume, axes))
    has_notes = header.kind == "shaped" and any(volume.has(name) for name in header.notes)
    shown = descriptions.has_display_settings(volume) and (
        min(stack, default=2) > 1 or header.kind != "shaped"
    )
    if has_notes or not (sized or labelled or shown):
        return "json"
    # ITK reads no pixel size from an ImageJ file.
    if imagej and volume.nbytes < _BIG_BYTES and not header.by_itk:
        return "imagej"
    unitless_time = volume.placement("t").spacing and not volume.geometry.time_unit
    return "ome" if ome_type and _fits_ome(axes) and not unitless_time else "json"


def _needs_letters(volume: Volume, axes: str) -> bool:
    """Whether the axes, left unlabelled, would be read back as others."""
    page = next((page for page in ("SYX", "YXS", "YX") if axes.endswith(page)), None)
    if page is None or ("S" in axes and volume.shape[axes.index("S")] == 1):
        return True
    return axis_letters("Q" * (len(axes) - len(page)) + page)[0] != volume.axes


def plan_storage(
    volume: Volume, axes: str, moved_from: MovedFrom, target: Target, header: TiffHeader, warnings: list[str]
) -> Storage:
    sample = axes.index("S") if "S" in axes else None
    interleaved = sample == volume.ndim - 1
    row, column = (None, *(axis for axis in range(volume.ndim) if axis != sample))[-2:]
    assert column is not None
    page_axes = (None if interleaved else sample, row, column, sample if interleaved else None)
    height, width = 1 if row is None else volume.shape[row], volume.shape[column]
    if max(height, width) > _MAX_SIDE:
        raise OutputError(target.path, f"a TIFF page cannot be {height} by {width}. Write .npy or .h5.")
    codec = choose_compression(target, ("gzip", "zstd", "lzw"))
    row_bytes = width * volume.dtype.itemsize * (volume.shape[-1] if interleaved else 1)

    tile = None
    if target.chunks is not None:
        asked = [None if axis is None else target.chunks[axis] for axis in moved_from]
        wanted = (None if row is None else asked[row], asked[column])
        tile = (_tile_side(wanted[0], height), _tile_side(wanted[1], width))
        in_page = [axis for axis in page_axes if axis is not None]
        stacked = any(length not in (None, 1) for axis, length in enumerate(asked) if axis not in in_page)
        if stacked or any(length and length % _TILE_MULTIPLE for length in wanted):
            warnings.append(
                f"A TIFF tile lies in one plane and its sides are multiples of {_TILE_MULTIPLE}, "
                f"so the tiles are {tile[0]} by {tile[1]}."
            )
    elif codec and header.tile and height * row_bytes > _TILED_PLANE_BYTES:
        # More programs read strips, so tiles are inherited only where a viewer needs them.
        tile = (_tile_side(header.tile[0], height), _tile_side(header.tile[1], width))
    if target.shards is not None:
        warnings.append("TIFF has no shards, so --shards has no effect.")

    coded = codec is not None or volume.dtype.kind == "b"
    rows = max(1, (_CODED_STRIP_BYTES if coded else _VERBATIM_STRIP_BYTES) // row_bytes)
    # Strips of a power of two rows line up with the blocks that pooling delivers.
    strip = (height if rows >= height else 1 << rows.bit_length() - 1, width)
    predictor = header.predictor and volume.dtype.kind in "iuf" and codec not in (None, "packbits")
    always_big = target.suffix.endswith((".btf", ".tf8"))
    return Storage(
        volume.shape, volume.dtype, page_axes, tile or strip, tile is not None, codec, predictor, always_big
    )


def _tile_side(wanted: int | None, length: int) -> int:
    return -(-min(wanted or _USUAL_TILE, length) // _TILE_MULTIPLE) * _TILE_MULTIPLE
