"""Each fold as a state, a way to merge two states, and a way to finish one.

Merging is associative, so a window may be folded in any grouping, an axis at a time.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from poolcli.kernels import arithmetic
from poolcli.kernels.cpu.jit.tools import Helper, either, helper, rounded, scalar
from poolcli.kernels.cpu.jit.voxels import Reading, encoder
from poolcli.kernels.cpu.specs import Reduction
from poolcli.kernels.specs import extremes

float64, int64, uint64 = types.float64, types.int64, types.uint64

# Below this, a power has lost digits to underflow.
_SMALLEST_SAFE_POWER = 1e-280

_add_pairs, _add_compensated = helper(arithmetic.add_pairs), helper(arithmetic.add_compensated)
_halves, _carried = helper(arithmetic.halves), helper(arithmetic.carried)
_whole_quotient, _float_quotient = helper(arithmetic.whole_quotient), helper(arithmetic.float_quotient)


class Monoid(NamedTuple):
    state: Any
    identity: Any
    lift: Helper
    """(stored voxel, settings) -> state"""
    merge: Helper
    finish: Helper
    """(state, real voxels, weight, settings) -> result"""
    troubled: Helper
    """state -> whether it overflowed, so that the caller must redo or refuse the window"""
    finish_full: Helper | None = None
    """state -> result, for a mean of 2**shift voxels"""


@helper
def _never(state: Any) -> bool:
    return False


def _extreme(reduction: Reduction, read: Reading, result: str) -> Monoid:
    value, encode, largest = read.value, encoder(result), reduction.kind == "largest"
    lane = np.dtype(reduction.lane)
    has_nan = lane.kind == "f" and not reduction.reader.omits_nan
    nan = lane.type(math.nan if has_nan else 0)  # A constant, or LLVM would not use its max instruction.

    @helper
    def merge(left: Any, right: Any) -> Any:
        best = either(left > right if largest else left < right, left, right)
        return either(left != left, nan, best) if has_nan else best

    @helper
    def finish(state: Any, real: int, weight: int, settings: Any) -> Any:
        return encode(state)

    return Monoid(scalar(lane), extremes(lane)[0 if largest else 1], value, merge, finish, _never)


def _integer_sum(reduction: Reduction, read: Reading, result: str, shift: int) -> Monoid:
    value, encode, lane = read.value, encoder(result), scalar(reduction.lane)
    divides, to_float = reduction.kind == "mean", np.dtype(result).kind == "f"
    quotient, by_float = scalar(reduction.quotient), reduction.quotient != "int64"
    narrows = reduction.narrows
    is_long = to_float and not by_float
    under_half = 2**shift // 2 - 1

    @helper
    def lift(raw: Any, settings: Any) -> Any:
        return lane(value(raw, settings))

    @helper
    def merge(left: Any, right: Any) -> Any:
        return lane(left + right)

    @helper
    def finish(state: Any, real: int, weight: Any, settings: Any) -> Any:
        if is_long:
            return encode(_float_quotient(_halves(int64(state)), int64(weight if divides else 1), narrows))
        if not divides:
            return encode(state)
        if to_float:
            return encode(float64(state) / float64(weight))
        if by_float:
            return encode(rounded(quotient(state) / quotient(weight)))
        whole, rest = divmod(int64(state), int64(weight))
        return encode(whole + (2 * rest + (whole & 1) > weight))

    @helper
    def finish_full(state: Any) -> Any:
        return encode(lane(state + under_half + ((state >> shift) & 1)) >> shift)

    full = finish_full if shift and not to_float else None
    return Monoid(lane, np.dtype(reduction.lane).type(0), lift, merge, finish, _never, full)


def _wide_integer_sum(reduction: Reduction, read: Reading, result: str, shift: int) -> Monoid:
    """64-bit integers, as the sums of their upper and lower 32 bits."""
    value, encode = read.value, encoder(result)
    divides, to_float = reduction.kind == "mean", np.dtype(result).kind == "f"
    lowest, limit = (0, 2**32) if np.dtype(result).kind == "u" else (-(2**31), 2**31)
    rounding_mask, narrows = 2**shift - 1, reduction.narrows

    @helper
    def lift(raw: Any, settings: Any) -> Any:
        return _halves(value(raw, settings))

    @helper
    def finish(state: Any, real: int, weight: int, settings: Any) -> Any:
        wide = _carried(state)
        if to_float:
            return encode(_float_quotient(wide, int64(weight if divides else 1), narrows))
        return encode(_whole_quotient(wide, weight) if divides else (wide[0] << 32) + wide[1])

    @helper
    def finish_full(state: Any) -> Any:
        whole = (state[0] << (32 - shift)) + (state[1] >> shift)
        return encode(whole + (2 * (state[1] & rounding_mask) + (whole & 1) > rounding_mask + 1))

    @helper
    def overflowed(state: Any) -> bool:
        high = _carried(state)[0]
        return (high < lowest) | (high >= limit)

    troubled = _never if divides or to_float else overflowed
    full = finish_full if shift and not to_float else None
    return Monoid(types.UniTuple(int64, 2), (0, 0), lift, _add_pairs, finish, troubled, full)


def _float_sum(reduction: Reduction, read: Reading, result: str, shift: int) -> Monoid:
    """Sums, means and norms in float64, which only float64 values and high powers can overflow."""
    value, encode, paired, power = read.value, encoder(result), reduction.paired, reduction.power
    divides, is_norm = reduction.kind == "mean", reduction.kind == "norm"
    risky = reduction.reader.value_type == np.float64 or (is_norm and power == 0)
    any_power, is_square, is_plain = power == 0, power == 2, power == 1
    reciprocal = 2.0**-shift

    @helper
    def lift(raw: Any, settings: Any) -> Any:
        term = float64(value(raw, settings))
        if is_norm:
            size = abs(term)
            term = size ** settings[0].power if any_power else size**power
            if risky:
                term = either((term < _SMALLEST_SAFE_POWER) & (size > 0), float64(math.inf), term)
        return (term, 0.0) if paired else term

    @helper
    def add(left: float, right: float) -> float:
        return left + right

    @helper
    def total(state: Any) -> float:
        if paired:
            return either(abs(state[0]) < math.inf, state[0] + state[1], state[0])
        return state

    @helper
    def finish(state: Any, real: int, weight: Any, settings: Any) -> Any:
        if divides:
            return encode(total(state) / float64(weight))
        if is_plain or not is_norm:
            return encode(total(state))
        return encode(math.sqrt(total(state)) if is_square else total(state) ** (1 / settings[0].power))

    @helper
    def finish_full(state: Any) -> Any:
        return encode(total(state) * reciprocal)

    @helper
    def not_finite(state: Any) -> bool:
        return total(state) == math.inf if is_norm else not abs(total(state)) < math.inf

    return Monoid(
        types.UniTuple(float64, 2) if paired else float64,
        (0.0, 0.0) if paired else 0.0,
        lift,
        _add_compensated if paired else add,
        finish,
        not_finite if risky else _never,
        finish_full if shift else None,
    )


def _skipping(inner: Monoid, reduction: Reduction, read: Reading, result: str) -> Monoid:
    """`inner` over the voxels that are neither omitted nor ignored, with a count of them beside its state."""
    lane_type = np.dtype(reduction.lane)
    lane, encode, omits_nan = scalar(lane_type), encoder(result), reduction.reader.omits_nan
    value, ignored, empty = read.value, read.ignored, read.empty
    inner_identity, inner_lift, inner_merge = inner.identity, inner.lift, inner.merge
    inner_finish, inner_troubled = inner.finish, inner.troubled
    zero, one = lane_type.type(0), lane_type.type(1)
    trace = lane_type.type(arithmetic.TRACE if omits_nan else 0)
    # An extreme's count has the voxels' own type, where adding could wrap; it only needs "any".
    any_only = lane_type.kind != "f" and reduction.kind in ("largest", "smallest")

    @helper
    def lift(raw: Any, settings: Any) -> Any:
        is_ignored, voxel = ignored(raw, settings), value(raw, settings)
        skipped = is_ignored | (omits_nan and voxel != voxel)
        count = either(skipped, either(is_ignored, trace, zero), one)
        return (inner_identity if skipped else inner_lift(raw, settings)), count

    @helper
    def merge(left: Any, right: Any) -> Any:
        return inner_merge(left[0], right[0]), lane(left[1] | right[1] if any_only else left[1] + right[1])

    @helper
    def finish(state: Any, real: int, weight: int, settings: Any) -> Any:
        divisor = lane(max(state[1], one) + lane(weight - real))
        found = inner_finish(state[0], real, divisor, settings)
        return either(state[1] >= one, found, encode(empty(state[1] > zero, settings)))

    @helper
    def troubled(state: Any) -> bool:
        return inner_troubled(state[0])

    return Monoid(types.Tuple((inner.state, lane)), (inner.identity, zero), lift, merge, finish, troubled)


def monoid(reduction: Reduction, read: Reading, result: str | None = None, shift: int = 0) -> Monoid:
    result = result or reduction.lane
    if reduction.kind in ("largest", "smallest"):
        plain = _extreme(reduction, read, result)
    elif reduction.lane == "float64":
        plain = _float_sum(reduction, read, result, shift)
    elif reduction.paired:
        plain = _wide_integer_sum(reduction, read, result, shift)
    else:
        plain = _integer_sum(reduction, read, result, shift)
    return _skipping(plain, reduction, read, result) if reduction.reader.skips else plain


@helper
def unchanged(state: Any, settings: Any) -> Any:
    """Stands in for `lift` where the source already holds states."""
    return state
