"""Lays another file's grid over the input's, through flips, swapped axes and units."""

from __future__ import annotations

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np

from poolcli.errors import DataError
from poolcli.model.boxes import FORGIVEN
from poolcli.model.metadata import Fact
from poolcli.model.volume import SPATIAL, Regridded, Volume
from poolcli.plan.grids import AxisGrid, known_spacing, snapped, whole_if_nearly

# The cosines in a header are good to about the first, and the second is a drift across the grid, in voxels.
_ROUNDING_RADIANS, _ROUNDING_DRIFT = 1e-4, 0.01


def match_like(volume: Volume, like: Volume) -> dict[int, tuple[int, AxisGrid]]:
    """For each axis of `volume` that one of `like` runs along: that axis, and its grid."""
    for axis in volume.spatial_axes:
        if volume.shape[axis] > 1:
            known_spacing(volume, axis)
    if not like.spatial_axes or any(
        like.shape[axis] > 1 and not like.geometry.placements[axis].spacing for axis in like.spatial_axes
    ):
        raise DataError("the file of --like lacks a voxel size. Give the shape with --size.")
    like = like.in_unit(volume.geometry.unit) if volume.geometry.unit else like
    own, wanted = _affines(volume, like)
    directions = own[:3, :3] / np.linalg.norm(own[:3, :3], axis=0)
    if not abs(np.linalg.det(directions)) > 1e-9:
        raise DataError("its axes lie in one plane, so it has no grid to match. Correct its header.")
    mapping, matched = np.linalg.solve(own, wanted), {}
    cosines = abs(directions.T @ (wanted[:3, :3] / np.linalg.norm(wanted[:3, :3], axis=0)))
    turn = math.degrees(math.acos(min(cosines.max(axis=0).min(), 1.0)))
    for column, other in enumerate(like.xyz):
        if other is None:
            continue
        direction = wanted[:3, column] / np.linalg.norm(wanted[:3, column])
        row, count = int(abs(direction @ directions).argmax()), like.shape[other]
        angle = math.asin(min(float(np.linalg.norm(np.cross(directions[:, row], direction))), 1.0))
        drifts = abs(np.delete(mapping[:3, column], row)).max() * count > _ROUNDING_DRIFT
        if angle > _ROUNDING_RADIANS * (1 if drifts else 20):
            raise DataError(
                f"the grid of --like is turned by {max(turn, math.degrees(angle)):.3g} degrees against its "
                "own, and poolcli does not rotate. Use --voxel-size, or a tool such as antsApplyTransforms."
            )
        if (along := volume.xyz[row]) is None:
            if count > 1:
                raise DataError(
                    f"the file of --like has an axis {like.axes[other]}, which this one lacks. Use --size."
                )
            continue
        step, flipped = Fraction(abs(mapping[row, column])), bool(mapping[row, column] < 0)
        # The stated sizes give the very step of --voxel-size, free of the rounding in the directions.
        sizes = like.geometry.placements[other].step, volume.geometry.placements[along].step
        stated = Fraction(sizes[0]) / Fraction(sizes[1])
        step = whole_if_nearly(stated if math.isclose(stated, step, rel_tol=1e-6) else step)
        centre = Fraction(mapping[row, 3]) + Fraction(1, 2)
        start = snapped(centre + step / 2 - step * count if flipped else centre - step / 2, FORGIVEN)
        matched[along] = other, AxisGrid(volume.shape[along], count, start, step, True, flipped)
    return matched


def _affines(volume: Volume, like: Volume) -> list[np.ndarray]:
    """Both grids in one world."""
    both = volume, like
    oriented = [each for each in both if each.geometry.oriented]
    if len(oriented) == 1 and Fact.POSITION not in oriented[0].geometry.aligned(oriented[0].xyz)[1]:
        raise DataError(
            f"{'the file of --like' if oriented[0] is volume else 'it'} has no orientation, and the other grid is "
            "flipped or turned, so they cannot be laid over each other. Use --voxel-size or --size."
        )
    affines = [(each.geometry.ras_affine if oriented else each.geometry.affine)(each.xyz) for each in both]
    origins = [each.geometry.placements[axis].origin for each in both for axis in each.spatial_axes]
    if not oriented and origins == [None] * len(origins):
        affines[1][:3, 3] = affines[0][:3, 3] + (affines[1] - affines[0]).diagonal()[:3] / 2
    return affines


def arranged_like(like: Volume, volume: Volume, output: Volume) -> tuple[Volume, tuple[int, ...] | None]:
    """The `output` of `volume` with the axes and geometry of `like`; and its old axes, if their order changes."""
    own, wanted, matched = output.geometry, like.geometry, match_like(volume, like)
    slots, by_like = sorted(matched), sorted(matched, key=lambda axis: matched[axis][0])
    is_alike = (own.oriented, own.frame, own.unit or wanted.unit) == (
        wanted.oriented,
        wanted.frame,
        wanted.unit or own.unit,
    )
    if (
        is_alike
        and slots == by_like
        and all(
            like.axes[other] == output.axes[axis] and not grid.flipped
            for axis, (other, grid) in matched.items()
        )
    ):
        return output, None  # The input's own header can be moved there, and so keeps all else.
    behind = dict(zip(slots, by_like, strict=True))
    axes = tuple(behind.get(axis, axis) for axis in range(output.ndim))
    letters, placements = list(output.axes), [own.placements[axis] for axis in axes]
    for slot, axis in behind.items():
        other = wanted.placements[matched[axis][0]]
        letters[slot] = like.axes[matched[axis][0]]
        placements[slot] = replace(
            other,
            origin=None if wanted.oriented else other.start,
            index_map=placements[slot].index_map,
            pooled=True,
        )
    spare = (letter for letter in SPATIAL if letter not in [letters[slot] for slot in slots])
    letters = [
        next(spare) if letter in SPATIAL and axis not in behind else letter
        for axis, letter in enumerate(letters)
    ]
    by_storage = iter(sorted(slots, key=lambda slot: like.order.index(matched[behind[slot]][0])))
    arranged = replace(
        output.without_entries_on(slots),
        shape=tuple(output.shape[axis] for axis in axes),
        order=tuple(next(by_storage) if axis in behind else axis for axis in output.order),
        axes="".join(letters),
        geometry=replace(
            wanted, placements=tuple(placements), unit=wanted.unit or own.unit, time_unit=own.time_unit
        ),
        native=Regridded(output.native),
    )
    return arranged, axes
