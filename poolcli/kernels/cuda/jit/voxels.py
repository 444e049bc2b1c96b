"""From a stored voxel to a value, and from a result to what is stored."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from poolcli.kernels.cuda.jit.tools import Helper, from_half, helper, product, scalar, to_half
from poolcli.kernels.cuda.specs import Reader, storage_type


@functools.cache
def reading(reader: Reader) -> Helper:
    """(pointer, offset, numbers) -> the value, whether it is skipped, and whether that is for `ignore`."""
    is_half, is_bool, is_float = reader.dtype == "float16", reader.dtype == "bool", "float" in reader.dtype
    _, scaled, omits_nan, ignores, is_complex = reader
    unscaled = scalar(Reader(reader.dtype).value_type)

    # Numba prunes branches on captured constants before it infers types, so the arms may differ in type.
    @helper
    def read(pointer: Any, at: int, numbers: Any) -> Any:
        if is_half:
            voxel = from_half(pointer[at])
        elif is_bool:
            voxel = np.uint8(pointer[at] != 0)
        else:
            voxel = pointer[at]
        ignored = False
        if ignores:
            wanted = unscaled(numbers.ignored_float) if is_float else unscaled(numbers.ignored_integer)
            ignored = voxel == wanted
        if scaled:
            is_imaginary = is_complex and at & 1 == 1
            value = product(np.float64(voxel), numbers.slope) + (0.0 if is_imaginary else numbers.intercept)
        else:
            value = voxel
        skipped = ignored
        if omits_nan:
            skipped |= value != value
            if is_complex:
                skipped |= math.isnan(pointer[at ^ 1])
        return value, skipped, ignored

    return read


def encoder(dtype: str) -> Helper:
    return to_half if dtype == "float16" else scalar(storage_type(dtype))


@functools.cache
def emptiness(reader: Reader, result: str) -> Helper:
    """(whether it held an ignored voxel, numbers) -> what is stored for a window with no value."""
    encode, values = encoder(result), scalar(reader.value_type)
    scaled, omits_nan, is_float = reader.scaled, reader.omits_nan, reader.value_type.kind == "f"

    @helper
    def empty(saw_ignored: bool, numbers: Any) -> Any:
        if is_float:
            fill = numbers.fill if scaled else numbers.ignored_float
            return encode(math.nan if omits_nan and not saw_ignored else fill)
        return encode(values(numbers.ignored_integer))

    return empty


class Extremes(NamedTuple):
    lowest: Any
    highest: Any


def extremes(dtype: np.dtype) -> Extremes:
    if dtype.kind == "f":
        return Extremes(dtype.type(-math.inf), dtype.type(math.inf))
    return Extremes(dtype.type(np.iinfo(dtype).min), dtype.type(np.iinfo(dtype).max))
