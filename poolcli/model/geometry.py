"""Where voxels lie. Everything is held per array axis, so it follows an axis that moves or is renamed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from poolcli.model.metadata import Fact
from poolcli.model.units import convert_length

Vector = tuple[float, ...]
Frame = Literal["RAS", "LPS"]
FRAME_SIGNS: dict[Frame, Vector] = {"RAS": (1, 1, 1), "LPS": (-1, -1, 1)}
"""What turns coordinates in a frame into RAS ones, and back."""


class IndexMap(NamedTuple):
    """Index `i` of a resampled axis lies at index `step * i + shift` of the original."""

    step: float = 1.0
    shift: float = 0.0

    def then(self, later: IndexMap) -> IndexMap:
        return IndexMap(self.step * later.step, self.step * later.shift + self.shift)


@dataclass(frozen=True)
class Placement:
    """One axis' geometry. Lengths are in the volume's unit, and a time axis is in its time unit."""

    spacing: float | None = None
    """The positive distance between voxel centres, if the file states one."""
    origin: float | None = None
    """The coordinate of the first voxel's centre on this axis, in formats that have no orientation."""
    direction: Vector | None = None
    """One voxel's step in RAS world space, in formats that have an orientation."""
    index_map: IndexMap = IndexMap()
    """From this axis to the file that it was read from. Sinks move a native header with it."""

    pooled: bool = False
    """Voxels along this axis were merged, even if the grid is the same as before."""

    @property
    def step(self) -> float:
        """The spacing, for formats that must hold one: an unknown size counts in the input's voxels."""
        return self.index_map.step if self.spacing is None else self.spacing

    @property
    def start(self) -> float:
        """The origin, taking an unknown one to mean that the input's first voxel lies at 0."""
        if self.origin is not None:
            return self.origin
        return self.index_map.shift * self.step / self.index_map.step

    def resampled(self, index_map: IndexMap) -> Placement:
        return Placement(
            spacing=None if self.spacing is None else self.spacing * abs(index_map.step),
            origin=None if self.origin is None else self.origin + self.step * index_map.shift,
            direction=_times(self.direction, index_map.step),
            index_map=self.index_map.then(index_map),
            pooled=self.pooled,
        )


@dataclass(frozen=True)
class Geometry:
    placements: tuple[Placement, ...]
    unit: str | None = None
    time_unit: str | None = None
    position: Vector | None = None
    """The first voxel's centre in RAS world space. It is set exactly when some axis has a direction."""
    frame: Frame = "RAS"
    """The world in which the input's usual reader counts. Origins are in it; directions are always RAS."""
    anatomical: bool = True
    """The directions are a body's. Otherwise they only turn or flip the grid, as a stage that moves down does."""
    nominal: bool = False
    """The axes are the world's own only because the format must name some, so there is no orientation to lose."""
    restated: bool = False
    """The user gave the spacing or unit, so these values overrule those in a native header."""

    @classmethod
    def unknown(cls, ndim: int) -> Geometry:
        return cls((Placement(),) * ndim)

    @classmethod
    def from_affine(
        cls, affine: np.ndarray, axes: Sequence[int | None], ndim: int, unit: str | None = None
    ) -> Geometry:
        """From a 4x4 voxel-to-RAS matrix whose column `j` belongs to array axis `axes[j]`."""
        placements = [Placement()] * ndim
        for column, axis in enumerate(axes):
            if axis is not None:
                direction = tuple(float(value) for value in affine[:3, column])
                length = float(np.linalg.norm(direction))
                placements[axis] = Placement(spacing=length or None, direction=direction)
        return cls(tuple(placements), unit, position=tuple(float(value) for value in affine[:3, 3]))

    @property
    def oriented(self) -> bool:
        return self.position is not None

    def with_placement(self, axis: int, placement: Placement) -> Geometry:
        return replace(self, placements=(*self.placements[:axis], placement, *self.placements[axis + 1 :]))

    def resampled(self, index_maps: Sequence[IndexMap]) -> Geometry:
        pairs = list(zip(self.placements, index_maps, strict=True))
        position = self.position
        if position is not None:
            shifts = [np.multiply(old.direction, moved.shift) for old, moved in pairs if old.direction]
            position = tuple(float(value) for value in sum(shifts, np.array(position)))
        return replace(
            self, placements=tuple(old.resampled(moved) for old, moved in pairs), position=position
        )

    def in_unit(self, unit: str, spatial_axes: Sequence[int]) -> Geometry:
        """The same geometry in another unit of length. An unknown unit stays unknown."""
        old_unit = self.unit
        if old_unit is None or old_unit == unit:
            return self

        def convert(value: float | None) -> float | None:
            return None if value is None else convert_length(value, old_unit, unit)

        ratio = convert_length(1.0, old_unit, unit)
        placements = tuple(
            replace(
                old,
                spacing=convert(old.spacing),
                origin=convert(old.origin),
                direction=_times(old.direction, ratio),
            )
            if axis in spatial_axes
            else old
            for axis, old in enumerate(self.placements)
        )
        return replace(self, placements=placements, unit=unit, position=_times(self.position, ratio))

    def affine(self, axes: Sequence[int | None]) -> np.ndarray:
        """The 4x4 voxel-to-world matrix with array axis `axes[j]` as column `j` (None: an absent axis).

        The world is RAS. Without an orientation the matrix is diagonal, from each axis' step and start.
        """
        matrix = np.eye(4)
        undirected = []
        for column, axis in enumerate(axes):
            placement = Placement() if axis is None else self.placements[axis]
            if placement.direction is None:
                matrix[column, column] = placement.step
                matrix[column, 3] = placement.start
                undirected.append(column)
            else:
                matrix[:3, column] = placement.direction
        if self.position is not None:
            matrix[:3, 3] = self.position
            if len(undirected) == 1:
                _make_normal(matrix, undirected[0])
        return matrix

    def ras_affine(self, axes: Sequence[int | None]) -> np.ndarray:
        """Like `affine`, for a format that must name its world: without an orientation, that is `frame`."""
        matrix = self.affine(axes)
        return matrix if self.oriented else np.diag([*FRAME_SIGNS[self.frame], 1]) @ matrix

    def aligned(self, axes: Sequence[int | None]) -> tuple[Geometry, frozenset[Fact]]:
        """The geometry as spacings and origins alone, and the facts that survive that.

        `axes` are the array axes of x, y and z. The origins count in `frame` or, failing that, in RAS. A grid
        that is flipped, turned or sheared against both claims no position: it overlays the input's own grid.
        """
        kept = frozenset({Fact.VOXEL_SIZE, Fact.POSITION})
        if self.position is None:
            return self, kept
        placements = [replace(old, direction=None) for old in self.placements]
        columns = {axis: column for column, axis in enumerate(axes) if axis is not None}
        frames: tuple[Frame, ...] = (self.frame, "RAS")
        for frame in frames:
            matrix = np.diag([*FRAME_SIGNS[frame], 1]) @ self.affine(axes)
            if all(
                np.allclose(matrix[:3, column] / placements[axis].step, np.eye(3)[column], rtol=0, atol=1e-5)
                for axis, column in columns.items()
            ):
                for axis, column in columns.items():
                    placements[axis] = replace(placements[axis], origin=float(matrix[column, 3]))
                # A grid with no orientation is taken for RAS when it is read again.
                kept |= {Fact.ORIENTATION} if frame == "RAS" else set()
                return replace(self, placements=tuple(placements), position=None, frame=frame), kept
        return replace(self, placements=tuple(placements), position=None), frozenset({Fact.VOXEL_SIZE})


def axis_codes(affine: np.ndarray) -> str:
    """For each column of a voxel-to-RAS matrix, the side of the body that it leads to, as nibabel tells it."""
    columns = affine[:3, :3]
    left, _, right = np.linalg.svd(columns / np.hypot.reduce(columns))
    turned = (left @ right).T.tolist()  # The nearest grid that has no shear.
    codes, free = [""] * 3, [0, 1, 2]
    for column in sorted(range(3), key=lambda column: -max(map(abs, turned[column]))):
        world = max(free, key=lambda world: abs(turned[column][world]))
        codes[column] = ("RAS" if turned[column][world] > 0 else "LPI")[world]
        free.remove(world)
    return "".join(codes)


def _times(vector: Vector | None, factor: float) -> Vector | None:
    return None if vector is None else tuple(value * factor for value in vector)


def _make_normal(matrix: np.ndarray, column: int) -> None:
    """Turn the one column that has no direction at right angles to the others, so the matrix inverts."""
    normal = np.cross(matrix[:3, (column + 1) % 3], matrix[:3, (column + 2) % 3])
    if length := np.linalg.norm(normal):
        matrix[:3, column] = normal / length * matrix[column, column]
