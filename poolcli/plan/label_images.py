"""Plans a label image so that it stays on its image: the same region, windows and levels, by mode."""

from __future__ import annotations

import itertools
from dataclasses import replace
from math import ceil, floor
from typing import Any, NamedTuple

import numpy as np

from poolcli.errors import DataError
from poolcli.model.arguments import PerAxis, Span
from poolcli.model.boxes import FORGIVEN
from poolcli.model.geometry import IndexMap, Placement
from poolcli.model.metadata import Entry
from poolcli.model.methods import METHODS
from poolcli.model.volume import Volume
from poolcli.model.window import Sliding
from poolcli.options import Options
from poolcli.plan.axes import values_by_axis
from poolcli.plan.plan import Plan
from poolcli.plan.planner import chunk_lengths
from poolcli.plan.windows import Given

Behind = tuple[int | None, ...]
"""For each axis of a label image, the image's axis that it runs along."""

_MOST_DRIFT = 0.1
"""In voxels: how far apart two headers may put the same corner."""


class Fitted(NamedTuple):
    volume: Volume
    """With the image's letters, and placed in its world."""
    behind: Behind
    maps: dict[int, IndexMap]
    """From its indices to the image's, by axis. Empty if it has the image's grid."""


def fit_carried(label: Volume, image: Plan) -> Fitted | None:
    """One of the image's own store. None if nothing tells where on the image it lies."""
    own = image.inputs[0].volume
    behind = _by_letter(label, own) if label.axes and own.axes else _by_position(label, own)
    if behind is None:
        return None
    if _has_grid(label, own, behind):
        return _placed(label, image, behind, {})
    maps = _index_maps(label, own, behind)
    return None if maps is None else _placed(label, image, behind, maps)


def fit_added(label: Volume, image: Plan) -> Fitted:
    """One of --labels, which must have the image's grid."""
    stated = image.levels[0].input
    lettered = _by_letter(label, stated) if label.axes else None
    ways = (_by_position(label, stated), lettered)[:: 1 if label.axes_assumed or not label.axes else -1]
    behind = next((each for each in ways if each and _covers(label, stated, each)), None)
    remedy = "Bring it to the image's grid first, with poolcli mode --like."
    if label.colour or label.dtype.kind == "c":
        raise DataError(
            f"it holds {'colours' if label.colour else 'complex values'}, and labels are whole numbers."
        )
    if behind is None:
        raise DataError(
            f"its shape {label.shape} is not the image's, {stated.shape} as {stated.axes}. {remedy}"
        )
    if _lies_elsewhere(label, image.inputs[0].volume, behind):
        raise DataError(f"its header places it otherwise than the image's does. {remedy}")
    return _placed(label, image, behind, {})


def _by_letter(label: Volume, image: Volume) -> Behind | None:
    behind = tuple(
        image.axes.index(letter) if image.axes.count(letter) == 1 else None for letter in label.axes
    )
    is_whole = all(
        other is not None or length == 1 for other, length in zip(behind, label.shape, strict=True)
    )
    return behind if is_whole else None


def _by_position(label: Volume, image: Volume) -> Behind | None:
    """The long axes in turn. The label image may lack the image's channels, and its time too."""
    long_axes = [axis for axis, length in enumerate(label.shape) if length > 1]
    letters = image.axes or "n" * image.ndim
    for left_out in ("", "c", "ct", "ctn"):
        others = [
            axis for axis, length in enumerate(image.shape) if length > 1 and letters[axis] not in left_out
        ]
        if [label.shape[axis] for axis in long_axes] == [image.shape[axis] for axis in others]:
            return tuple(map(dict(zip(long_axes, others, strict=True)).get, range(label.ndim)))
    return None


def _pairs(behind: Behind) -> list[tuple[int, int]]:
    return [(axis, other) for axis, other in enumerate(behind) if other is not None]


def _has_grid(label: Volume, image: Volume, behind: Behind) -> bool:
    """One plane stands for all of the image's, unless it says that it is a later one."""

    def suits(axis: int, other: int) -> bool:
        start = label.geometry.placements[axis].start
        is_first = other not in image.spatial_axes or start in (0, image.geometry.placements[other].start)
        return label.shape[axis] == image.shape[other] or (label.shape[axis] == 1 and is_first)

    return all(itertools.starmap(suits, _pairs(behind)))


def _covers(label: Volume, image: Volume, behind: Behind) -> bool:
    lengths = {other: label.shape[axis] for axis, other in _pairs(behind)}
    return all(
        lengths.get(axis, 1) == length or (lengths.get(axis, 1) == 1 and axis not in image.spatial_axes)
        for axis, length in enumerate(image.shape)
    )


def _lies_elsewhere(label: Volume, image: Volume, behind: Behind) -> bool:
    """Only an orientation is evidence, and the identity is what a header holds when nobody gave it one."""
    if not (label.geometry.oriented and image.geometry.oriented) or label.geometry.nominal:
        return False
    if np.array_equal(label.geometry.affine(label.xyz), np.eye(4)):
        return False
    label = label.in_unit(image.geometry.unit) if image.geometry.unit else label
    along = {other: axis for axis, other in _pairs(behind)}
    own = label.geometry.affine([None if other is None else along.get(other) for other in image.xyz])
    wanted = image.geometry.affine(image.xyz)
    ends = [(0, 0 if other is None else image.shape[other] - 1) for other in image.xyz]
    corners = np.array([*itertools.product(*ends, [1])]).T
    least = np.linalg.norm(wanted[:3, :3], axis=0).min()
    return bool(abs((own - wanted) @ corners).max() > _MOST_DRIFT * least)


def _index_maps(label: Volume, image: Volume, behind: Behind) -> dict[int, IndexMap] | None:
    label = label.in_unit(image.geometry.unit) if image.geometry.unit else label
    pairs = [(axis, other) for axis, other in _pairs(behind) if other in image.spatial_axes]
    own, wanted = (
        volume.geometry.affine([*axes, None, None, None][:3])
        for volume, axes in zip((label, image), zip(*pairs, strict=True), strict=True)
    )
    mapping = np.linalg.solve(wanted, own)
    maps = {axis: IndexMap(mapping[at, at], mapping[at, 3]) for at, (axis, _) in enumerate(pairs)}
    states_no_size = (
        all(label.geometry.placements[axis].step == 1 for axis in maps) and not label.geometry.unit
    )
    is_aligned = np.allclose(mapping[:3, :3], np.diag(abs(mapping.diagonal()[:3])))
    others = (
        label.shape[axis] in (1, image.shape[other]) for axis, other in _pairs(behind) if axis not in maps
    )
    is_comparable = label.geometry.oriented == image.geometry.oriented and not (
        states_no_size and image.geometry.unit
    )
    if not (is_aligned and is_comparable and all(others)):
        return None
    return {axis: IndexMap(*map(float, each)) for axis, each in maps.items()}


def _placed(label: Volume, image: Plan, behind: Behind, maps: dict[int, IndexMap]) -> Fitted:
    stated = image.levels[0].input
    moves = {other: maps[axis] for axis, other in _pairs(behind) if axis in maps}
    world = stated.geometry.resampled([moves.get(axis, IndexMap()) for axis in range(stated.ndim)])
    for axis in () if world.oriented else moves:  # Without origins, the two grids would share their corner.
        world = world.with_placement(
            axis, replace(world.placements[axis], origin=world.placements[axis].start)
        )
    placements = tuple(Placement() if other is None else world.placements[other] for other in behind)
    spare = [letter if letter not in stated.axes else "n" for letter in label.axes or "n" * label.ndim]
    letters = "".join(
        spare[axis] if other is None else stated.axes[other] for axis, other in enumerate(behind)
    )
    geometry = replace(world, placements=placements)
    volume = replace(label, axes=letters, axes_assumed=False, geometry=geometry, labels=True)
    lost = (Entry(name) for name in label.metadata if name not in volume.metadata)
    return Fitted(replace(volume, entries=(*volume.entries, *lost)), behind, maps)


def following(label: Fitted, image: Plan, options: Options) -> tuple[Options, Given | None]:
    """The label image's options, and its windows unless it is only copied or becomes a pyramid.

    `options` has its type, and says whether it is amended in place.
    """
    volume, level, asked = label.volume, image.levels[0], image.options
    # One plane, time point or channel stands for all of the image's.
    shared = {
        axis: other
        for axis, other in _pairs(label.behind)
        if axis in label.maps or volume.shape[axis] == level.input.shape[other]
    }

    def by_letter(flag: str, values: dict[int, Any]) -> PerAxis[Any] | None:
        own = {
            volume.axes[axis]: values[other]
            for axis, other in shared.items()
            if values.get(other) is not None
        }
        return PerAxis(flag, tuple(own.values()), "".join(own)) if own else None

    def lengths(flag: str, given: PerAxis[int] | None) -> PerAxis[int] | None:
        asked = dict(zip(level.output.axes, chunk_lengths(given, level.output) or (), strict=False))
        return by_letter(flag, {other: asked.get(letter) for other, letter in enumerate(level.input.axes)})

    is_copy = asked.command in ("convert", "backward")
    own = Options(
        "pyramid" if asked.command == "pyramid" else "convert" if is_copy else "pool",
        None if is_copy else METHODS["mode"],
        **{
            name: getattr(asked, name)
            for name in ("ties", "tie_order", "weights", "compress", "memory", "device")
        },
        resume=asked.resume,
        dtype=options.dtype,
        in_place=options.in_place,
        chunks=lengths("--chunks", asked.chunks),
        shards=lengths("--shards", asked.shards),
    )
    spans = {}
    for axis, other in shared.items() if level.region and asked.command != "backward" else ():
        span = (level.region or ())[level.input.order.index(other)]
        if span.stop - span.start < level.input.shape[other]:
            spans[other] = _span(span, label.maps.get(axis, IndexMap()), volume.shape[axis])
    own = replace(own, region=by_letter("--region", spans))
    if own.command != "pool":
        return own, None
    theirs = {at: each for at, each in enumerate(level.windows) if isinstance(each, Sliding)} | dict(
        level.grids
    )
    windows = {axis: theirs[other] for axis, other in shared.items() if axis not in label.maps}
    if label.maps:
        return replace(own, like_volume=level.output), windows
    sizes = values_by_axis(asked.voxel_size, level.input, level.pooled)
    return replace(own, like_volume=asked.like_volume, voxel_size=by_letter("--voxel-size", sizes)), windows


def _span(span: slice, index_map: IndexMap, length: int) -> Span:
    """The label image's voxels that touch these of the image: one at least."""
    low, high = ((edge - 0.5 - index_map.shift) / index_map.step + 0.5 for edge in (span.start, span.stop))
    start = min(max(floor(low + FORGIVEN), 0), length - 1)
    return Span(start, min(max(ceil(high - FORGIVEN), start + 1), length))
