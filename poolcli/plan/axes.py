"""Gives every axis its letter, and decides which axes are pooled."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, TypeVar

from poolcli.errors import DataError
from poolcli.model.geometry import Placement
from poolcli.model.volume import SPATIAL, Volume
from poolcli.plan.request import Request
from poolcli.plan.values import PerAxis

T = TypeVar("T")


class Axes(NamedTuple):
    volume: Volume
    """With letters, and with --spacing and --unit applied."""
    pooled: tuple[int, ...]
    warnings: tuple[str, ...]


def resolve_axes(volume: Volume, request: Request) -> Axes:
    warnings: list[str] = []
    by_place = None if request.axes else _letters_by_place(volume, request)
    if request.axes:
        volume = _relabelled(volume, request.axes)
    elif by_place and (not volume.axes or volume.axes_assumed):
        volume = _relabelled(volume, by_place)
    elif not volume.axes:
        volume = assume_letters(volume, request.dims)
        warnings += _doubts(volume)

    named = request.sizes.letters
    if request.sizes.is_single and request.stride:
        named = request.stride.letters
    if named:
        pooled = tuple(sorted(named_axis(volume, letter, request.sizes.option) for letter in named))
    else:
        pooled = _spatial(by_place or volume.axes, request.dims)
        passes_over_space = request.preset and not request.dims and set(pooled) < set(volume.spatial_axes)
        if passes_over_space or not set(pooled) <= set(volume.spatial_axes):
            chooser = "--channel-axis" if request.channel_axis is not None else f"--preset {request.preset}"
            warnings.append(
                f"{chooser} pools the axes {''.join(volume.axes[axis] for axis in pooled)} of a file "
                f"whose axes are {volume.axes}. Give --axes if that is not what you mean."
            )
    return Axes(_restated(volume, request), pooled, tuple(warnings))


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


def _letters_by_place(volume: Volume, request: Request) -> str | None:
    """The letters that --channel-axis or a preset gives, which go by position alone."""
    ndim, channel = volume.ndim, request.channel_axis
    if channel is None and request.preset == "brainstate":
        channel = -1
    if channel == "none":
        return _around_channel(volume, None, request.dims)
    if channel is not None:
        if not -ndim <= channel < ndim:
            raise DataError(f"--channel-axis {channel} is out of range for the shape {volume.shape}.")
        return _around_channel(volume, channel % ndim, request.dims)
    if request.preset is None:
        return None
    if request.preset == "matconvnet":
        letters = "yxcn"[:ndim] if 2 <= ndim <= 4 else ""
    else:
        spatial = (request.dims or max(ndim - 2, 1)) if request.preset == "torch" else ndim - 2
        leading = ("n" * ndim + "c")[spatial + 1 :]
        letters = leading + "zyx"[-spatial:] if 1 <= spatial <= min(3, ndim) else ""
    if not letters:
        raise DataError(f"--preset {request.preset} does not fit the shape {volume.shape}. Give --axes.")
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


def _doubts(volume: Volume) -> list[str]:
    last = volume.shape[-1]
    if volume.ndim == 3 and last in (3, 4) and "c" not in volume.axes:
        return [f"The last axis has length {last} and is taken for space. If it is colour, give --axes yxc."]
    if "c" in volume.axes and last > max(volume.shape[axis] for axis in volume.spatial_axes):
        return [
            f"The last axis is taken for a channel and is not pooled, though it is the longest ({last}). "
            "If it is x, name the axes with --axes, or give --channel-axis."
        ]
    return []


def _spatial(letters: str, dims: int | None) -> tuple[int, ...]:
    present = [letter for letter in SPATIAL if letter in letters]
    if not present or (dims or 0) > len(present):
        raise DataError(
            f"its axes are {letters}, of which {len(present)} are spatial, not {dims or '1 or more'}. "
            "Name the axes to pool, as in y=2,x=2, or correct them with --axes."
        )
    return tuple(sorted(letters.index(letter) for letter in present[:dims]))


def _restated(volume: Volume, request: Request) -> Volume:
    if request.spacing is None and request.unit is None:
        return volume
    geometry = volume.geometry
    spacings = values_by_axis(request.spacing, volume, volume.spatial_axes)
    if request.unit and 0 < len(spacings) < len(volume.spatial_axes):
        geometry = volume.in_unit(request.unit).geometry  # The sizes that stay keep their meaning.
    for axis, spacing in spacings.items():
        old = geometry.placements[axis]
        ratio = spacing / old.step
        direction = old.direction and tuple(value * ratio for value in old.direction)
        geometry = geometry.with_placement(axis, replace(old, spacing=spacing, direction=direction))
    volume = volume.without_entries_on(volume.spatial_axes)
    return replace(volume, geometry=replace(geometry, unit=request.unit or geometry.unit, restated=True))
