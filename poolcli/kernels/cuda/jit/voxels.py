"""From a stored voxel to a value, and from a result to what is stored."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from poolcli.kernels.cuda.jit.machine import either, from_half, helper, product, rounded, to_half
from poolcli.kernels.cuda.jit.tools import Helper, Job, pass_by, scalar
from poolcli.kernels.cuda.specs import ConvertJob, FillJob
from poolcli.kernels.specs import Reader, storage_type
from poolcli.model.conversion import integer_range


@functools.cache
def reading(reader: Reader) -> Helper:
    """(pointer, offset, numbers) -> the value, whether it is skipped, and whether that is for `ignore`."""
    is_half, is_bool, is_float = reader.dtype == "float16", reader.dtype == "bool", "float" in reader.dtype
    _, scaled, omits_nan, ignores, _, is_complex = reader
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


@functools.cache
def encoder(dtype: str) -> Helper:
    """Every NaN becomes the same one, since which of two a sum passes on is the compiler's choice."""
    cast = to_half if dtype == "float16" else scalar(storage_type(dtype))
    nan = np.array(math.nan, dtype).view(storage_type(dtype))[()] if "float" in dtype else None

    @helper
    def encode(value: Any) -> Any:
        return either(value != value, nan, cast(value))

    return cast if nan is None else encode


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


def _converting(values: np.dtype, result: str) -> Helper:
    """Value -> what is stored, and whether it fits."""
    encode, is_half = encoder(result), result == "float16"

    @helper
    def to_float(value: Any) -> Any:
        stored = encode(value)
        overflowed = math.isinf(from_half(stored) if is_half else stored)
        return stored, not overflowed or math.isinf(np.float64(value))

    if "float" in result:
        return to_float
    lowest, highest = integer_range(np.dtype(result))
    floor, ceiling = float(lowest), float(highest + 1)

    @helper
    def from_float(value: Any) -> Any:
        whole = rounded(np.float64(value))
        fits = floor <= whole < ceiling
        return encode(whole if fits else np.float64(0)), fits

    if values.kind == "f":
        return from_float
    own_lowest, own_highest = integer_range(values)
    least, most = values.type(max(lowest, own_lowest)), values.type(min(highest, own_highest))

    @helper
    def from_integer(value: Any) -> Any:
        return encode(value), least <= value <= most

    return from_integer


def convert_job(job: ConvertJob) -> Job:
    reader, to_complex = Reader(job.dtype), job.to_complex
    read, convert = reading(reader), _converting(reader.value_type, job.result)
    unfit_slot = 8 // np.dtype(job.dtype).itemsize

    @helper
    def begin(context: Any, spot: Any) -> Any:
        return read(context.source, spot.source, context.numbers)[0]

    @helper
    def finish(state: Any, context: Any, spot: Any) -> None:
        stored, fits = convert(state)
        context.target[spot.target] = stored
        if to_complex:
            context.target[spot.target + 1] = 0
        if not fits:
            # Zero fits every type, so the value is its own flag. Any thread's value will do.
            context.trouble[unfit_slot] = context.source[spot.source]

    return Job(begin, pass_by, finish, job.dtype, job.result, trouble=job.dtype)


def fill_job(job: FillJob) -> Job:
    word = scalar(job.dtype)

    @helper
    def begin(context: Any, spot: Any) -> Any:
        return word(context.numbers.ignored_integer)

    @helper
    def finish(state: Any, context: Any, spot: Any) -> None:
        context.target[spot.target] = state

    return Job(begin, pass_by, finish, job.dtype, job.dtype)
