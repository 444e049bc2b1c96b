"""Gives every axis its letter, and decides which axes are pooled."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, TypeVar

from poolcli.errors import DataError
from poolcli.model.arguments import PerAxis, Span
from poolcli.model.geometry import Placement
from poolcli.model.volume import SPATIAL, Region, Volume
from poolcli.options import PRESETS, Options

T = TypeVar("T")
_LONGEST_THUMBNAIL = 16


class Axes(NamedTuple):
    volume: Volume
    """With letters, and with --spacing and --unit applied."""
    pooled: tuple[int, ...]
    warnings: tuple[str, ...]
    selected: Volume
    """The part of it in --region."""
    region: Region | None


def resolve_axes(volume: Volume, options: Options) -> Axes:
    by_place = None if options.axes else _letters_by_place(volume, options)
    if options.axes:
        volume = _relabelled(volume, options.axes)
    elif by_place and (not volume.axes or volume.axes_assumed):
        volume = _relabelled(volume, by_place)
    elif not volume.axes:
        volume = assume_letters(volume, options.dims)
        _check_assumption(volume, options)
    sizes = options.sizes
    named = options.stride.letters if sizes.is_single and options.stride else sizes.letters
    warnings: tuple[str, ...] = ()
    if named:
        pooled = tuple(sorted(named_axis(volume, letter, sizes.option) for letter in named))
    else:
        pooled = _spatial(by_place or volume.axes, options.dims)
        warnings = _check_places(volume, pooled, options) if by_place else ()
    volume = _restated(volume, options)
    if options.region is None:
        return Axes(volume, pooled, warnings, volume, None)
    spans = _spans(volume, options.region)
    return Axes(volume, pooled, warnings, volume.selected(spans), volume.to_storage(spans))


def _spans(volume: Volume, region: PerAxis[Span]) -> list[slice]:
    """One for each shown axis. Without names they are for the first axes, as in NumPy."""
    if len(region.values) > volume.ndim:
        raise DataError(
            f"--region has {len(region.values)} parts for the {volume.ndim} axes {volume.axes}. "
            "Name them, as in z=10:50."
        )
    axes = [named_axis(volume, letter, region.option) for letter in region.letters] or range(volume.ndim)
    spans = [slice(0, length) for length in volume.shape]
    for axis, span in zip(axes, region.values, strict=False):
        length = volume.shape[axis]
        chosen = range(length)[span.start : ((span.start or 0) + 1 or None) if span.is_index else span.stop]
        if not chosen:
            raise DataError(
                f"--region takes {span} along {volume.axes[axis]}, which has {length} voxels, and leaves none. "
                f"Count from 0 to {length - 1}."
            )
        spans[axis] = slice(chosen.start, chosen.stop)
    return spans


def check_names(volume: Volume, options: Options) -> None:
    """Refuse values by name where only the order in memory would say which axis has the name."""
    long_axes = [axis for axis in volume.order if volume.shape[axis] > 1]
    if volume.axes or options.axes or long_axes == sorted(long_axes):
        return
    if options.channel_axis is None and options.preset and PRESETS[options.preset].axes != "channel last":
        return
    given = (
        options.sizes,
        options.stride,
        options.dilation,
        options.padding,
        options.spacing,
        options.size,
        options.region,
    )
    if named := next(
        (each for each in given if isinstance(each, PerAxis) and set(each.letters) & set(SPATIAL)), None
    ):
        one, other = (
            _letters_by_place(each, options) or assume_letters(each, options.dims).axes
            for each in (volume, Volume.plain(volume.shape, volume.dtype))
        )
        raise DataError(
            f"{named.option} names axes, but this array has no names and is not in C order, so x could be at "
            f"either end. Give --axes {one} or --axes {other}{_instead(options)}."
        )


def _instead(options: Options) -> str:
    return "" if options.channel_axis is None else " in place of --channel-axis"


def _check_assumption(volume: Volume, options: Options) -> None:
    """Refuse assumed letters if the shape suggests the other usual order."""
    shape, letters = volume.shape, volume.axes
    if volume.ndim == 3 and "c" not in letters and shape[2] in (3, 4) and min(shape[:2]) > _LONGEST_THUMBNAIL:
        fewer = " (with one or two values for the window)" * (options.dims == 3)
        raise DataError(
            f"its axes have no names, and the last of {shape} could be colour. "
            f"Give --axes yxc{fewer} if it is, or --axes {letters} if it is space."
        )
    before_space = volume.ndim - len(volume.spatial_axes) - 1
    if volume.ndim >= 4 and shape[-1] > shape[before_space]:
        raise DataError(
            f"its axes have no names, and its shape {shape} does not look channel-last. "
            f"Give --axes {_around_channel(volume, before_space, len(volume.spatial_axes))} if the channels "
            f"come first, or --axes {letters} if they come last."
        )


def _check_places(volume: Volume, pooled: tuple[int, ...], options: Options) -> tuple[str, ...]:
    """Compare the axes that were chosen by their place with the file's own letters. Returns warnings."""
    letters = "".join(volume.axes[axis] for axis in pooled)
    chooser = f"--preset {options.preset}" if options.channel_axis is None else "--channel-axis"
    said = f"{chooser} pools the axes {letters} of a file whose axes are {volume.axes}"
    if set(letters) & set("tc"):
        raise DataError(
            f"{said}, which would mix time points or channels. Give --axes {volume.axes}{_instead(options)} "
            "to pool only space, with a value for each spatial axis, or other letters if the file is wrong."
        )
    passes_over_space = options.preset and not options.dims and set(pooled) < set(volume.spatial_axes)
    if passes_over_space or "n" in letters:
        return (f"{said}. Name them with --axes{_instead(options)} if that is not what you mean.",)
    return ()


def named_axis(volume: Volume, letter: str, option: str) -> int:
    if volume.axes.count(letter) != 1:
        how_many = "several axes" if letter in volume.axes else "no axis"
        raise DataError(
            f"{option} names {letter}, but the axes are {volume.axes}, with {how_many} of that name. "
            "Name them with --axes."
        )
    return volume.axes.index(letter)


def values_by_axis(given: PerAxis[T] | None, volume: Volume, axes: tuple[int, ...]) -> dict[int, T]:
    """The option's value for each of `axes` that it covers."""
    if given is None:
        return {}
    letters = "".join(volume.axes[axis] for axis in axes)
    if given.letters:
        named = [named_axis(volume, letter, given.option) for letter in given.letters]
        if not set(named) <= set(axes):
            raise DataError(
                f"{given.option} names {given.letters}, but it applies to the axes {letters} only."
            )
        return dict(zip(named, given.values, strict=True))
    if len(given.values) not in (1, len(axes)):
        raise DataError(
            f"{given.option} has {len(given.values)} values for the {len(axes)} axes {letters}. "
            "Give one value, or one for each."
        )
    return dict(zip(axes, given.values * len(axes), strict=False))


def assume_letters(volume: Volume, dims: int | None = None) -> Volume:
    """An unlabelled array with the usual letters: batch axes first, then space, then a channel."""
    ndim = volume.ndim
    spatial = dims or min(ndim, 3)
    if spatial > ndim:
        raise DataError(f"{spatial} values were given for an array with {ndim} axes. Give one for each.")
    if ndim == spatial + 1 and spatial < 3:
        plane = "yx"[-spatial:]
        raise DataError(
            f"its {ndim} axes have no names, so it is not clear which {spatial} to pool. "
            f"Give --axes n{plane} for a stack, or --axes {plane}c if the last axis is a channel."
        )
    letters = _around_channel(volume, ndim - 1 if ndim > spatial else None, spatial)
    return replace(volume, axes=letters, axes_assumed=True)


def _around_channel(volume: Volume, channel: int | None, dims: int | None) -> str:
    """Letters that make the last axes but the channel spatial, with x the fastest of them on disk."""
    others = [axis for axis in range(volume.ndim) if axis != channel]
    count = dims or min(len(others), 3)
    if not 0 < count <= len(others):
        raise DataError(
            f"its shape {volume.shape} leaves {len(others)} axes to pool, not {count or 1}. "
            "Check --channel-axis, or name the axes with --axes."
        )
    fastest_first = [axis for axis in reversed(volume.order) if axis in others[-count:]]
    letters = dict(zip(fastest_first, SPATIAL, strict=False))
    return "".join(letters.get(axis, "c" if axis == channel else "n") for axis in range(volume.ndim))


def _letters_by_place(volume: Volume, options: Options) -> str | None:
    """The letters that --channel-axis or a preset gives, which go by position alone."""
    ndim, channel = volume.ndim, options.channel_axis
    order = PRESETS[options.preset].axes if options.preset else None
    if channel is None and order == "channel last":
        channel = -1
    if channel == "none":
        return _around_channel(volume, None, options.dims)
    if channel is not None:
        if not -ndim <= channel < ndim:
            raise DataError(f"--channel-axis {channel} is out of range for the shape {volume.shape}.")
        return _around_channel(volume, channel % ndim, options.dims)
    if order is None:
        return None
    if order == "yxcn":
        letters = order[:ndim] if 2 <= ndim <= 4 else ""
    else:
        spatial = ndim - 2 if order == "channel first" else options.dims or max(ndim - 2, 1)
        leading = ("n" * ndim + "c")[spatial + 1 :]
        letters = leading + "zyx"[-spatial:] if 1 <= spatial <= min(3, ndim) else ""
    if not letters:
        raise DataError(f"--preset {options.preset} does not fit the shape {volume.shape}. Give --axes.")
    return letters


def _relabelled(volume: Volume, letters: str) -> Volume:
    if len(letters) != volume.ndim:
        raise DataError(
            f"--axes {letters} names {len(letters)} axes, but the shape {volume.shape} has {volume.ndim}. "
            "Give one letter for each."
        )
    same_channel = letters.find("c") == volume.axes.find("c")
    geometry = volume.geometry
    for axis, (old, new) in enumerate(zip(volume.axes, letters, strict=False)):
        if "t" in (old, new) and old != new and not geometry.placements[axis].direction:
            geometry = geometry.with_placement(axis, Placement())  # A time step is no length.
    volume = volume if same_channel else volume.without_channels()
    return replace(volume, axes=letters, axes_assumed=False, geometry=geometry)


def _spatial(letters: str, dims: int | None) -> tuple[int, ...]:
    present = [letter for letter in SPATIAL if letter in letters]
    if not present or (dims or 0) > len(present):
        raise DataError(
            f"its axes are {letters}, of which {len(present)} are spatial, not {dims or '1 or more'}. "
            "Name the axes to pool, as in y=2,x=2, or correct them with --axes."
        )
    return tuple(sorted(letters.index(letter) for letter in present[:dims]))


def _restated(volume: Volume, options: Options) -> Volume:
    if options.spacing is None and options.unit is None:
        return volume
    geometry = volume.geometry
    spacings = values_by_axis(options.spacing, volume, volume.spatial_axes)
    if options.unit and 0 < len(spacings) < len(volume.spatial_axes):
        geometry = volume.in_unit(options.unit).geometry  # The sizes that stay keep their meaning.
    for axis, spacing in spacings.items():
        old = geometry.placements[axis]
        ratio = spacing / old.step
        direction = old.direction and tuple(value * ratio for value in old.direction)
        geometry = geometry.with_placement(axis, replace(old, spacing=spacing, direction=direction))
    volume = volume.without_entries_on(volume.spatial_axes)
    return replace(volume, geometry=replace(geometry, unit=options.unit or geometry.unit, restated=True))
