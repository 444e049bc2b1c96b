"""What the kernels of every device are specialised for: how voxels are read, and how ties are settled."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from poolcli.model.operation import Encoding, Operation

Pick = Literal["rank", "first mode", "smallest mode", "largest mode"]
"""What a selection takes from its window."""


def pick_of(operation: Operation) -> Pick:
    if not operation.method.votes:
        return "rank"
    return (
        "first mode" if operation.tie_order else "largest mode" if operation.descending else "smallest mode"
    )


class Reader(NamedTuple):
    dtype: str
    scaled: bool = False
    omits_nan: bool = False
    ignores: bool = False
    swapped: bool = False
    is_complex: bool = False
    """Even elements are real parts, and odd ones imaginary."""

    @classmethod
    def of(cls, voxels: Encoding) -> Reader:
        dtype = voxels.dtype
        return cls(
            dtype.name, bool(voxels.scaling), voxels.omit_nan, voxels.ignore is not None, not dtype.isnative
        )

    @property
    def skips(self) -> bool:
        return self.omits_nan or self.ignores

    @property
    def value_type(self) -> np.dtype:
        """The type that kernels compute with: there is no arithmetic on bool or float16."""
        if self.scaled:
            return np.dtype("float64")
        return np.dtype({"bool": "uint8", "float16": "float32"}.get(self.dtype, self.dtype))


def storage_type(dtype: str) -> np.dtype:
    """The type behind a pointer to such voxels."""
    return np.dtype({"bool": "uint8", "float16": "uint16"}.get(dtype, dtype))


def extremes(dtype: np.dtype) -> tuple[Any, Any]:
    """The lowest and the highest value of a type."""
    if dtype.kind == "f":
        return dtype.type(-math.inf), dtype.type(math.inf)
    return dtype.type(np.iinfo(dtype).min), dtype.type(np.iinfo(dtype).max)
