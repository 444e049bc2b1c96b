"""--dtype: round once, half to even, and report a value that does not fit. It mirrors planning.conversion."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from poolcli.kernels.cuda.jit.tools import Helper, Job, from_half, helper, rounded
from poolcli.kernels.cuda.jit.voxels import encoder, reading
from poolcli.kernels.cuda.specs import ConvertJob, Reader
from poolcli.model.methods import integer_range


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
    def visit(state: Any, context: Any, at: int, beside: int, inside: bool) -> Any:
        return state

    @helper
    def finish(state: Any, context: Any, spot: Any) -> None:
        stored, fits = convert(state)
        context.target[spot.target] = stored
        if to_complex:
            context.target[spot.target + 1] = 0
        if not fits:
            # Zero fits every type, so the value is its own flag. Any thread's value will do.
            context.trouble[unfit_slot] = context.source[spot.source]

    return Job(begin, visit, finish, job.dtype, job.result, trouble=job.dtype)
