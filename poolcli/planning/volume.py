"""A volume apart from its voxels.

Two axis orders appear throughout. The *shown* order is the one that the format's usual library shows,
and the one users type. The *storage* order runs from the slowest axis on disk to the fastest; regions,
chunks and blocks of voxels are always in storage order, so no volume is ever copied to reorder it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np

from poolcli.planning.geometry import Geometry, IndexMap, Placement

SPATIAL = "xyz"
MAX_AXES = 16

Shape = tuple[int, ...]
Region = tuple[slice, ...]
"""One slice per storage axis, each with a start and a stop inside the volume, and no step."""

T = TypeVar("T")


class Scaling(NamedTuple):
    """A stored value `v` stands for `v * slope + intercept`."""

    slope: float
    intercept: float


@dataclass(frozen=True)
class Volume:
    shape: Shape
    dtype: np.dtype
    """The type of the blocks that are read or written, in their byte order."""
    order: tuple[int, ...]
    """The shown axes in storage order."""
    geometry: Geometry
    axes: str = ""
    """One of `xyztcn` per shown axis (only `n` may repeat); empty where the file names none."""
    axes_assumed: bool = False
    """The letters are a guess, which a sink should not record as a fact unless its format needs them."""
    scaling: Scaling | None = None
    labels: bool = False
    """The file says that its values are label ids or palette indices."""
    same_quantity: bool = True
    """False for sums, norms and gradients: the input's display range and statistical meaning do not apply."""
    colour: bool = False
    """The `c` axis holds the RGB or RGBA samples of one pixel."""
    channel_names: tuple[str, ...] = ()
    description: str = ""
    native: object = field(default=None, compare=False)
    """The source format's own picklable header, from which a sink of that format keeps what is still true."""

    @classmethod
    def strided(cls, shape: Sequence[int], dtype: np.dtype, strides: Sequence[int]) -> Volume:
        """An array in memory, whose storage order is that of its strides."""
        long_axes = [axis for axis, length in enumerate(shape) if length > 1]
        by_stride = sorted(long_axes, key=lambda axis: -abs(strides[axis]))
        plain = cls.plain(shape, dtype, fortran=len(long_axes) > 1 and by_stride == long_axes[::-1])
        ranked = iter(by_stride)
        return replace(
            plain, order=tuple(next(ranked) if axis in long_axes else axis for axis in plain.order)
        )

    @classmethod
    def plain(cls, shape: Sequence[int], dtype: np.dtype, *, fortran: bool = False) -> Volume:
        """An array with no metadata."""
        ndim = len(shape)
        order = tuple(reversed(range(ndim))) if fortran else tuple(range(ndim))
        return cls(tuple(int(length) for length in shape), np.dtype(dtype), order, Geometry.unknown(ndim))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def storage_shape(self) -> Shape:
        return self.to_storage(self.shape)

    @property
    def xyz(self) -> tuple[int | None, ...]:
        """The shown axes of x, y and z, as Geometry.affine and Geometry.aligned take them."""
        return tuple(self.axis(letter) for letter in SPATIAL)

    @property
    def spatial_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, letter in enumerate(self.axes) if letter in SPATIAL)

    @property
    def defect(self) -> str | None:
        """Why this cannot be pooled at all, if so."""
        if not 1 <= self.ndim <= MAX_AXES:
            return f"it has {self.ndim} axes, and poolcli takes 1 to {MAX_AXES}."
        if min(self.shape) < 1:
            return f"its shape is {self.shape}, so it holds no voxels."
        if self.dtype.char not in "?bBhHiIlLqQefdFD":
            return f"its type is {self.dtype}. Use bool, integers, float16 to float64 or complex."
        return None

    def axis(self, letter: str) -> int | None:
        return self.axes.index(letter) if letter in self.axes else None

    def placement(self, letter: str) -> Placement:
        """The named axis' geometry; all unknown if there is no such axis."""
        axis = self.axis(letter)
        return Placement() if axis is None else self.geometry.placements[axis]

    def to_storage(self, per_axis: Sequence[T]) -> tuple[T, ...]:
        return tuple(per_axis[axis] for axis in self.order)

    def in_unit(self, unit: str) -> Volume:
        return replace(self, geometry=self.geometry.in_unit(unit, self.spatial_axes))

    def resampled(self, shape: Shape, index_maps: Sequence[IndexMap]) -> Volume:
        """The volume on a new grid. Channels that were mixed lose their names."""
        channel = self.axis("c")
        mixed = channel is not None and (
            index_maps[channel] != IndexMap() or shape[channel] != self.shape[channel]
        )
        return replace(
            self,
            shape=shape,
            geometry=self.geometry.resampled(index_maps),
            colour=self.colour and not mixed,
            channel_names=() if mixed else self.channel_names,
        )


def region_shape(region: Region) -> Shape:
    return tuple(part.stop - part.start for part in region)


def whole(shape: Shape) -> Region:
    return tuple(slice(0, length) for length in shape)
