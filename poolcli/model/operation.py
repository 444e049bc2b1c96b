"""What a device is asked to compute, in storage order and free of any file or option."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from fractions import Fraction
from typing import Any, Literal, Self

import numpy as np

from poolcli.model.methods import Method
from poolcli.model.numbering import INDEX_TYPE, Numbering
from poolcli.model.placing import Placing
from poolcli.model.transposed import Surroundings, transposed
from poolcli.model.volume import Scaling, Shape
from poolcli.model.window import PoolingWindow, Reach, Sliding, WholeAxis

FoldKind = Literal["largest", "smallest", "mean", "sum", "norm"]


@dataclass(frozen=True)
class Encoding:
    """How stored voxels become the values that are pooled."""

    dtype: np.dtype
    """As stored, in either byte order."""
    scaling: Scaling | None = None
    """To apply on reading, in float64."""
    omit_nan: bool = False
    ignore: int | float | None = None
    """The stored value to skip."""
    fill: float = 0.0
    """With `scaling`: what a window of only ignored voxels gives, which may be NaN. Without, `ignore`."""
    also_ignore: int | float | None = None
    """A second stored value to skip, which counts as `ignore`."""

    @property
    def skips(self) -> bool:
        return self.omit_nan or self.ignore is not None

    @property
    def value_type(self) -> np.dtype:
        """The type of the values, once scaled."""
        if self.scaling:
            return np.promote_types(self.dtype, "float64")
        return self.dtype.newbyteorder("=")


@dataclass(frozen=True)
class Copy:
    """The input's values, in another type if asked. A value that does not fit is an error."""

    shape: Shape
    encoding: Encoding
    result_type: np.dtype


@dataclass(frozen=True)
class Operation:
    """A pooling. Its subclasses ask for something else of the same windows."""

    method: Method
    windows: tuple[PoolingWindow, ...]
    encoding: Encoding
    result_type: np.dtype
    must_fit: bool = False
    """`result_type` is the user's choice, so a value that it cannot hold is an error."""
    descending: bool = False
    """Larger stored values stand for smaller ones (a negative slope that the output keeps)."""
    count_pad: bool = False
    power: float = 2.0
    percent: Fraction = Fraction(50)
    tie_order: tuple[int, ...] = ()
    """The storage axes, from the one that decides a tie first to the last.

    It finds the winner of a gradient, and of a `mode`, which without it takes the smallest of tied values.
    """
    colour_axis: int | None = None
    """For `mode`: the storage axis whose samples are one colour, and vote together."""
    placing: Placing | None = None
    """If the windows cover only part of the input or output, or run the other way."""
    labels: tuple[int | float | None, ...] = ()
    """For fractions: the stored value behind each place of the output's added last axis; None if there is none."""

    @classmethod
    def of(cls, pooling: Operation, **changes: Any) -> Self:
        return cls(**{field.name: getattr(pooling, field.name) for field in fields(pooling)} | changes)

    @property
    def shape(self) -> Shape:
        """That of the result."""
        return self.pooled_shape

    @property
    def input_shape(self) -> Shape:
        return tuple(window.length for window in self.windows)

    @property
    def pooled_shape(self) -> Shape:
        return tuple(window.count for window in self.windows)

    @property
    def most_voxels(self) -> int:
        """The most real voxels in one window."""
        return math.prod(window.most_taps for window in self.windows)

    @property
    def is_weighted(self) -> bool:
        return any(window.is_weighted for window in self.windows)

    @property
    def overshoots(self) -> bool:
        return any(window.overshoots for window in self.windows)

    @property
    def largest_divisor(self) -> int:
        return nominal_voxels(self.windows) if self.count_pad else self.most_voxels

    @property
    def takes_largest(self) -> bool:
        """For max and min: whether the largest stored value wins."""
        return self.method.largest != self.descending

    @property
    def fold_kind(self) -> FoldKind:
        if not self.method.mixes_values:
            return "largest" if self.takes_largest else "smallest"
        return "norm" if self.method.parameter == "power" else "mean" if self.method.divides else "sum"

    @property
    def narrows(self) -> bool:
        """Whether the result is a float with fewer digits than float64."""
        return self.result_type.kind in "fc" and np.finfo(self.result_type).bits < 64

    @property
    def reaches(self) -> tuple[tuple[Reach, ...] | None, ...]:
        """Those of a Step."""
        return (self.windows,)

    @property
    def input_types(self) -> tuple[np.dtype, ...]:
        return (self.encoding.dtype,)

    def as_pairs(self) -> Operation:
        """The same on complex voxels that are seen as two channels of floats."""
        return replace(
            self,
            windows=(*self.windows, Sliding.identity(2)),
            encoding=replace(self.encoding, dtype=part_type(self.encoding.dtype)),
            result_type=part_type(self.result_type),
        )

    def rank(self, voxels: int) -> int:
        """For median and percentile: the result's place among so many stored values, sorted upwards."""
        place = self.percent * (voxels - 1) // 100
        return voxels - 1 - place if self.descending else place


@dataclass(frozen=True, kw_only=True)
class Gradient(Operation):
    """DZDX, of the type `result_type`, from X and DZDY."""

    upstream: Encoding
    """DZDY's voxels."""

    @property
    def shape(self) -> Shape:
        return self.input_shape

    @property
    def reaches(self) -> tuple[tuple[Reach, ...] | None, ...]:
        needs_input = self.method.gradient != "spread" or self.encoding.skips
        around = tuple(map(Surroundings, self.windows)) if needs_input else None
        return around, tuple(map(transposed, self.windows))

    @property
    def input_types(self) -> tuple[np.dtype, ...]:
        return self.encoding.dtype, self.upstream.dtype


@dataclass(frozen=True, kw_only=True)
class Indices(Operation):
    """The results of a max or min, and then the index of each window's winner."""

    numbering: Numbering


@dataclass(frozen=True, kw_only=True)
class SavedGradient(Gradient):
    """DZDX from the winners' indices and DZDY."""

    numbering: Numbering

    @property
    def reaches(self) -> tuple[tuple[Reach, ...], ...]:
        return (tuple(map(transposed, self.windows)),) * 2

    @property
    def input_types(self) -> tuple[np.dtype, ...]:
        return INDEX_TYPE, self.upstream.dtype


@dataclass(frozen=True)
class Unpooling:
    """Zeros with each value at its index, from the indices and the values. Of equal indices, the last counts."""

    pooled_shape: Shape
    index_type: np.dtype
    result_type: np.dtype
    numbering: Numbering

    @property
    def shape(self) -> Shape:
        return self.numbering.lengths

    @property
    def reaches(self) -> tuple[tuple[Reach, ...], ...]:
        along = tuple(
            WholeAxis(length, count) if axis in self.numbering.axes else Sliding.identity(length)
            for axis, (length, count) in enumerate(zip(self.pooled_shape, self.shape, strict=True))
        )
        return along, along


def part_type(dtype: np.dtype) -> np.dtype:
    """The type of a complex number's two parts."""
    return np.dtype(f"f{dtype.itemsize // 2}").newbyteorder(dtype.byteorder)


def nominal_voxels(windows: tuple[PoolingWindow, ...]) -> int:
    """The size of a window as asked for, however little of it lies inside the volume."""
    return math.prod(window.kernel if isinstance(window, Sliding) else window.most_taps for window in windows)
