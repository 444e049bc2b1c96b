"""The keywords of the Python functions, for type checkers. docs/generate.py writes this from options.py."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Protocol, TypedDict

from numpy.typing import DTypeLike


class _TensorType(Protocol):
    def to_real(self) -> object: ...


class _Power(TypedDict, total=False):
    power: float | None
    preset: str | None
    kernel: int | str | Sequence[int] | Mapping[str, int] | None
    stride: int | str | Sequence[int] | Mapping[str, int] | None
    padding: int | str | Sequence[int | Sequence[int]] | Mapping[str, int | Sequence[int]] | None
    dilation: int | str | Sequence[int] | Mapping[str, int] | None
    count_pad: bool | None
    pad: int | str | Sequence[int | Sequence[int]] | Mapping[str, int | Sequence[int]] | None


class _Percent(TypedDict, total=False):
    percent: float | Fraction | str | None


class _Ties(TypedDict, total=False):
    ties: str | None


class _TieOrder(TypedDict, total=False):
    tie_order: str | None
    filter: str | None


class _Weights(TypedDict, total=False):
    weights: str | None
    voxel_size: float | str | Sequence[float | str] | Mapping[str, float | str] | None
    size: int | str | Sequence[int] | Mapping[str, int] | None
    fill: float | Fraction | str | None
    ceil: bool | None


class _Values(TypedDict, total=False):
    values: float | str | Sequence[float] | None


class _Factor(TypedDict, total=False):
    factor: float | Fraction | str | Sequence[float | Fraction] | Mapping[str, float | Fraction] | None
    nan: str | None
    ignore: float | Fraction | str | None


class _Like(TypedDict, total=False):
    like: str | os.PathLike[str] | None


class _Levels(TypedDict, total=False):
    levels: int | None
    labels: str | Sequence[str] | Mapping[str, str | os.PathLike[str]] | None
    in_place: bool | None


class _Axes(TypedDict, total=False):
    axes: str | None
    channel_axis: int | str | None
    dims: int | None
    spacing: float | str | Sequence[float] | Mapping[str, float] | None
    region: str | Sequence[int | slice] | Mapping[str, int | slice | str] | None
    unit: str | None
    dtype: DTypeLike | _TensorType | None
    memory: int | str | None
    threads: int | None
    device: str | None


class _Dataset(TypedDict, total=False):
    dataset: str | None
    series: int | str | None
    follow_links: bool | None
    force: bool | None
    skip_existing: bool | None
    compress: str | None
    chunks: int | str | Sequence[int] | Mapping[str, int] | None
    shards: int | str | Sequence[int] | Mapping[str, int] | None
    ngff: str | None
    scheduler: str | os.PathLike[str] | None
    resume: bool | None
    explain: bool | None
    preview: str | os.PathLike[str] | None


class ArrayOptions(_Power, _Percent, _Ties, _TieOrder, _Weights, _Factor, _Axes):
    pass


class ArrayFractionsOptions(_Weights, _Values, _Factor, _Axes):
    pass


class BackwardOptions(_Power, _TieOrder, _Weights, _Factor, _Axes):
    pass


class FileOptions(_Power, _Percent, _Ties, _TieOrder, _Weights, _Factor, _Like, _Axes, _Dataset):
    pass


class PyramidOptions(_Ties, _TieOrder, _Factor, _Levels, _Axes, _Dataset):
    pass


class ResampleOptions(_Ties, _TieOrder, _Weights, _Factor, _Like, _Axes, _Dataset):
    pass


class FractionsOptions(_Weights, _Values, _Factor, _Like, _Axes, _Dataset):
    pass


class ConvertOptions(_Axes, _Dataset):
    pass


class UnpoolOptions(TypedDict, total=False):
    kernel: int | str | Sequence[int] | Mapping[str, int] | None
    factor: float | Fraction | str | Sequence[float | Fraction] | Mapping[str, float | Fraction] | None
    size: int | str | Sequence[int] | Mapping[str, int] | None
    stride: int | str | Sequence[int] | Mapping[str, int] | None
    padding: int | str | Sequence[int | Sequence[int]] | Mapping[str, int | Sequence[int]] | None
    dilation: int | str | Sequence[int] | Mapping[str, int] | None
    ceil: str | None
    axes: str | None
    channel_axis: int | str | None
    dims: int | None
    preset: str | None
    threads: int | None
