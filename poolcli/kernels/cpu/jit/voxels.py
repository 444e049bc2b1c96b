"""From the bits of a stored voxel to a value, and from a result to its bits."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from poolcli.kernels.cpu.jit.tools import (
    Helper,
    byte_swapped,
    either,
    helper,
    record,
    reinterpreted,
    rounded,
    scalar,
)
from poolcli.kernels.cpu.specs import Numbers, host_cpu
from poolcli.kernels.specs import Reader, storage_type

NUMBERS = record(Numbers, types.float64)
float32, float64, int64, uint16, uint32 = (
    types.float32,
    types.float64,
    types.int64,
    types.uint16,
    types.uint32,
)


class Reading(NamedTuple):
    """All but `decode` take `settings`: the Numbers, and the decoded voxel to ignore."""

    stored: Any
    """The type behind the source pointer."""
    decode: Helper
    value: Helper
    ignored: Helper
    empty: Helper
    """The result of a window with no value, given whether it held an ignored voxel."""


def storage(dtype: str) -> Any:
    return scalar(storage_type(dtype))


@intrinsic
def _widened_half(context: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fpext(builder.bitcast(arguments[0], ir.HalfType()), ir.FloatType())

    return float32(uint16), generate


def _half_decoder() -> Any:
    """The processor's own conversion. Where there is none, LLVM would call a library that is not loaded."""
    triple, _, features = host_cpu()
    is_native = (
        numba.config.CPU_NAME is None and numba.config.CPU_FEATURES is None and numba.config.ENABLE_AVX
    )
    return (
        _widened_half
        if (is_native and "+f16c" in features) or triple.startswith(("aarch64", "arm64"))
        else from_half
    )


@helper
def from_half(bits: int) -> float:
    magnitude = uint32(bits & 0x7FFF)
    exponent_shift = either(magnitude >= 0x7C00, uint32(224 << 23), uint32(112 << 23))
    normal = reinterpreted(uint32((magnitude << 13) + exponent_shift), float32)
    size = either(magnitude < 0x400, float32(types.int32(magnitude)) * float32(2.0**-24), normal)
    return either(bits >= 0x8000, -size, size)


@helper
def _to_half(value: float) -> int:
    size = abs(float64(value))
    bits = reinterpreted(size, int64)
    # Adding just under half of the last kept bit, plus that bit, rounds half to even.
    normal = min(((bits + (2**41 - 1) + ((bits >> 42) & 1)) >> 42) - (1008 << 10), 0x7C00)
    half = either(size < 2.0**-14, int64(rounded(min(size, 1.0) * 2.0**24)), normal)
    half |= (reinterpreted(float64(value), int64) >> 48) & 0x8000
    return uint16(either(size != size, int64(0x7E00), half))


@functools.cache
def encoder(dtype: str) -> Any:
    """Every NaN becomes the same one: which of two a sum passes on differs between vector and scalar code."""
    if dtype == "float16":
        return _to_half
    stored = storage(dtype)

    @helper
    def encode(value: Any) -> Any:
        result = stored(value)
        return either(result != result, stored(math.nan), result)

    return encode if np.dtype(dtype).kind == "f" else stored


def reading(reader: Reader) -> Reading:
    native = storage(reader.dtype)
    stored = scalar(f"u{np.dtype(reader.dtype).itemsize}") if reader.swapped else native
    swapped, is_half, is_bool = reader.swapped, reader.dtype == "float16", reader.dtype == "bool"
    scaled, omits_nan, ignores = reader.scaled, reader.omits_nan, reader.ignores
    value_type, decode_half = scalar(reader.value_type), _half_decoder()

    # Numba prunes branches on captured constants before it infers types, so the arms may differ in type.
    @helper
    def decode(raw: Any) -> Any:
        voxel = reinterpreted(byte_swapped(raw), native) if swapped else raw
        if is_half:
            return decode_half(voxel)
        if is_bool:
            return native(voxel != 0)
        return voxel

    @helper
    def value(raw: Any, settings: Any) -> Any:
        if scaled:
            return float64(decode(raw)) * settings[0].slope + settings[0].intercept
        return decode(raw)

    @helper
    def ignored(raw: Any, settings: Any) -> bool:
        return ignores and decode(raw) == settings[1]

    @helper
    def empty(saw_ignored: bool, settings: Any) -> Any:
        fill = settings[0].fill if scaled else settings[1]
        if omits_nan:
            return either(saw_ignored, fill, value_type(math.nan))
        return fill

    return Reading(stored, decode, value, ignored, empty)
