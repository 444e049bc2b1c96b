"""A volume apart from its voxels.

Two axis orders appear throughout. The *shown* order is the one that the format's usual library shows,
and the one users type. The *storage* order runs from the slowest axis on disk to the fastest; regions,
chunks and blocks of voxels are always in storage order, so no volume is ever copied to reorder it.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np

from poolcli.model.geometry import Frame, Geometry, IndexMap, Placement
from poolcli.model.metadata import Entry, Fact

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


class Channel(NamedTuple):
    name: str = ""
    colour: str | None = None
    """As RRGGBB, in capitals."""
    display_range: tuple[float, float] | None = None
    """In scaled values."""


class Regridded(NamedTuple):
    """A native header whose axes are no longer the volume's. What it says of the values and world still holds."""

    native: object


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
    fill: int | float | None = None
    """The stored value that marks a missing voxel; it may be NaN. Pooling skips it."""
    value_range: tuple[int, int] | None = None
    """Bounds on integer values that are tighter than their type's, so that another type may hold them."""
    labels: bool = False
    """The file declares that its values are label ids or indices into a palette of colours."""
    vector_frame: Frame | None = None
    """The `c` axis holds the components of vectors, along the world axes of this frame."""
    same_quantity: bool = True
    """False for sums, norms and gradients: the input's display range and statistical meaning do not apply."""
    colour: bool = False
    """The `c` axis holds the RGB or RGBA samples of one pixel."""
    channels: tuple[Channel, ...] = ()
    """Empty, or one for each place on the `c` axis. A volume without that axis may have one."""
    description: str = ""
    entries: tuple[Entry, ...] = ()
    """All else of note that the file holds, whether or not any writer can keep it."""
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

    @property
    def channel_names(self) -> tuple[str, ...]:
        """Empty unless some channel has a name."""
        names = tuple(channel.name for channel in self.channels)
        return names if any(names) else ()

    @property
    def metadata(self) -> tuple[str, ...]:
        """The names of all that is known besides the voxels: the facts that are set, then the entries."""
        geometry = self.geometry
        long_axes = {letter for axis, letter in enumerate(self.axes) if self.shape[axis] > 1}
        space = [geometry.placements[axis] for axis in self.spatial_axes]
        stacks = long_axes & set("t" if self.colour else "tc")
        facts = {
            Fact.AXIS_NAMES: stacks and not self.axes_assumed,
            Fact.VOXEL_SIZE: any(placement.spacing for placement in space),
            Fact.POSITION: any(geometry.position or [placement.origin for placement in space]),
            Fact.ORIENTATION: geometry.oriented,
            Fact.TIME_STEP: "t" in stacks and self.placement("t").spacing,
            Fact.FILL_VALUE: self.fill is not None and not math.isnan(self.fill),
            Fact.LABELS: self.labels,
            Fact.VECTOR_FRAME: self.vector_frame,
            Fact.CHANNEL_NAMES: self.channel_names,
            Fact.CHANNEL_COLOURS: any(channel.colour for channel in self.channels),
            Fact.DISPLAY_RANGE: any(channel.display_range for channel in self.channels),
            Fact.DESCRIPTION: self.description.strip(),
        }
        names = [fact.value for fact, is_set in facts.items() if is_set]
        return tuple(dict.fromkeys(names + [entry.name for entry in self.entries]))

    def has(self, name: str) -> bool:
        """Whether the entry of this name is there, and so still true."""
        return any(entry.name == name for entry in self.entries)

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

    def resampled(self, shape: Shape, index_maps: Sequence[IndexMap], merged: Collection[int] = ()) -> Volume:
        """The volume on a new grid, less what that makes false.

        `merged` are axes whose voxels were merged even though their grid may be the same.
        """
        geometry = self.geometry.resampled(index_maps)
        pooled = {
            axis
            for axis, index_map in enumerate(index_maps)
            if axis in merged or index_map != IndexMap() or shape[axis] != self.shape[axis]
        }
        for axis in pooled:
            geometry = geometry.with_placement(axis, replace(geometry.placements[axis], pooled=True))
        volume = replace(self, shape=shape, geometry=geometry).without_entries_on(pooled)
        return volume.without_channels() if self.axis("c") in pooled else volume

    def selected(self, spans: Sequence[slice]) -> Volume:
        """A part of the volume, given for each shown axis."""
        part = self.resampled(region_shape(tuple(spans)), [IndexMap(1, span.start) for span in spans])
        channel = self.axis("c")
        return part if channel is None else replace(part, channels=self.channels[spans[channel]])

    def without_entries_on(self, axes: Collection[int]) -> Volume:
        return replace(self, entries=tuple(each for each in self.entries if not set(each.axes) & set(axes)))

    def without_channels(self) -> Volume:
        """The volume once the places on its `c` axis have lost their meaning."""
        return replace(self, colour=False, vector_frame=None, channels=())

    def without_labels(self) -> Volume:
        return replace(self, labels=False, entries=tuple(each for each in self.entries if not each.of_labels))

    def as_other_quantity(self) -> Volume:
        """The volume once it holds sums, norms or gradients."""
        return replace(
            self.without_labels(),
            same_quantity=False,
            channels=tuple(channel._replace(display_range=None) for channel in self.channels),
            entries=tuple(each for each in self.entries if not (each.of_quantity or each.of_labels)),
        )


def region_shape(region: Region) -> Shape:
    return tuple(part.stop - part.start for part in region)


def whole(shape: Shape) -> Region:
    return tuple(slice(0, length) for length in shape)
