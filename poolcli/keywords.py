"""The keywords of the Python functions, for type checkers. They are parsed in planning and the engine."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import TypedDict

from numpy.typing import DTypeLike

PathLike = str | os.PathLike[str]
Counts = int | str | Sequence[int] | Mapping[str, int]
Sides = int | Sequence[int]


class _ValueOptions(TypedDict, total=False):
    factor: Counts | None
    axes: str | None
    channel_axis: int | str | None
    dims: int | None
    spacing: float | str | Sequence[float] | Mapping[str, float] | None
    unit: str | None
    dtype: DTypeLike | None
    nan: str | None
    ignore: float | Fraction | str | None
    memory: int | str | None
    threads: int | None
    device: str | None


class ArrayOptions(_ValueOptions, total=False):
    kernel: Counts | None
    stride: Counts | None
    padding: int | str | Sequence[Sides] | Mapping[str, Sides] | None
    pad: int | str | Sequence[Sides] | Mapping[str, Sides] | None
    dilation: Counts | None
    size: Counts | None
    ceil: bool | None
    count_pad: bool | None
    power: float | None
    percent: float | Fraction | str | None
    tie_order: str | None
    preset: str | None


class _StorageOptions(TypedDict, total=False):
    dataset: str | None
    series: int | str | None
    compress: str | None
    chunks: Counts | None
    shards: Counts | None
    ngff: str | None
    force: bool
    skip_existing: bool
    resume: bool
    scheduler: PathLike | None
    preview: PathLike | None


class FileOptions(ArrayOptions, _StorageOptions, total=False):
    pass


class PyramidOptions(_ValueOptions, _StorageOptions, total=False):
    levels: int | None
