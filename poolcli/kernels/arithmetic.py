"""Arithmetic that every device compiles as it stands. No function here may call another.

A wide sum is that of integers' upper 32 bits and that of their lower 32, so neither can overflow.
"""

from __future__ import annotations

from typing import Any

import numpy as np

HEADROOM = 2.0**-64
"""Scaled by this, the sum of any window of finite float64 values is finite."""
TRACE = 2.0**-120
"""What an ignored voxel adds to a float count: visible beside 0, and lost to rounding beside a whole number."""


def add_pairs(left: Any, right: Any) -> Any:
    return left[0] + right[0], left[1] + right[1]


def add_compensated(left: Any, right: Any) -> Any:
    """For pairs of a float sum and its rounding error."""
    total = left[0] + right[0]
    part = total - left[0]
    return total, left[1] + right[1] + ((left[0] - (total - part)) + (right[0] - part))


def halves(value: Any) -> Any:
    """An integer as a wide sum."""
    return np.int64(value >> 16 >> 16), np.int64(value) & 0xFFFFFFFF


def carried(wide: Any) -> Any:
    """The same wide sum, with its lower half under 2**32."""
    return wide[0] + (wide[1] >> 32), wide[1] & 0xFFFFFFFF


def whole_quotient(wide: Any, divisor: Any) -> Any:
    """A carried wide sum over a divisor under 2**31, rounded half to even."""
    upper = wide[0] // divisor
    rest = ((wide[0] - upper * divisor) << 32) + wide[1]
    lower = rest // divisor
    return (upper << 32) + lower + np.int64(2 * (rest - lower * divisor) + (lower & 1) > divisor)


def float_quotient(wide: Any, divisor: Any, narrows: bool) -> Any:
    """A carried wide sum over a divisor, as the nearest float64.

    With `narrows` it is rounded to odd instead, so that rounding it again to a narrower float gives the one
    nearest to the exact quotient.
    """
    high, low = wide[0], wide[1]
    # Such a quotient is too far from any midpoint of narrower floats to be rounded onto one.
    if (abs(high) < 2**21 and divisor < 2**28) or (high | low) == 0:
        return np.float64((high << 32) + low) / np.float64(divisor)
    scale = 2.0**32
    if high < 0:
        high, low, scale = -high - np.int64(low > 0), -low & 0xFFFFFFFF, -scale
    digits = high // divisor
    rest = high - digits * divisor
    if (digits | divisor) < 2**31:
        rest = (rest << 32) + low
        lower = rest // divisor
        digits, rest, low, scale = (
            (digits << 32) + lower,
            rest - lower * divisor,
            np.int64(0),
            scale / 2.0**32,
        )
    while digits < 2**55:
        rest, low = 2 * rest + (low >> 31), (low << 1) & 0xFFFFFFFF
        bit = np.int64(rest >= divisor)
        digits, rest, scale = 2 * digits + bit, rest - bit * divisor, scale / 2
    digits |= np.int64((rest | low) != 0)
    while narrows and digits >= 2**53:
        digits, scale = (digits >> 1) | (digits & 1), scale * 2
    return np.float64(digits) * scale
