"""The keywords of the Python functions, for type checkers. docs/generate.py writes this from options.py."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import TypedDict

from numpy.typing import DTypeLike


class _ArrayBackwardFile(TypedDict, total=False):
    power: float | None
    preset: str | None
    kernel: int | str | Sequence[int] | Mapping[str, int] | None
    size: int | str | Sequence[int] | Mapping[str, int] | None
    stride: int | str | Sequence[int] | Mapping[str, int] | None
    padding: int | str | Sequence[int | Sequence[int]] | Mapping[str, int | Sequence[int]] | None
    dilation: int | str | Sequence[int] | Mapping[str, int] | None
    ceil: bool | None
    count_pad: bool | None
    pad: int | str | Sequence[int | Sequence[int]] | Mapping[str, int | Sequence[int]] | None


class _ArrayFile(TypedDict, total=False):
    percent: float | Fraction | str | None


class _ArrayFilePyramid(TypedDict, total=False):
    ties: str | None


class _ArrayBackwardFilePyramid(TypedDict, total=False):
    tie_order: str | None
    factor: int | str | Sequence[int] | Mapping[str, int] | None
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


class _Pyramid(TypedDict, total=False):
    levels: int | None


class _FilePyramid(TypedDict, total=False):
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


class ArrayOptions(_ArrayBackwardFile, _ArrayFile, _ArrayFilePyramid, _ArrayBackwardFilePyramid):
    pass


class BackwardOptions(_ArrayBackwardFile, _ArrayBackwardFilePyramid):
    pass


class FileOptions(_ArrayBackwardFile, _ArrayFile, _ArrayFilePyramid, _ArrayBackwardFilePyramid, _FilePyramid):
    pass


class PyramidOptions(_ArrayFilePyramid, _ArrayBackwardFilePyramid, _Pyramid, _FilePyramid):
    pass
