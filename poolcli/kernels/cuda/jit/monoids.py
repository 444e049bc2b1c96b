"""Each fold as a state, a way to merge two states, and a way to finish one. A state is a tuple."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from poolcli.kernels import arithmetic
from poolcli.kernels.arithmetic import HEADROOM
from poolcli.kernels.cuda.jit.machine import helper, product, rounded
from poolcli.kernels.cuda.jit.tools import Helper, scalar
from poolcli.kernels.cuda.jit.voxels import encoder
from poolcli.kernels.cuda.specs import Reduction
from poolcli.kernels.specs import extremes

_add_pairs, _add_compensated = helper(arithmetic.add_pairs), helper(arithmetic.add_compensated)
_halves, _carried = helper(arithmetic.halves), helper(arithmetic.carried)
_whole_quotient, _float_quotient = helper(arithmetic.whole_quotient), helper(arithmetic.float_quotient)


class Monoid(NamedTuple):
    identity: tuple[Any, ...]
    lift: Helper
    """(value, rank) -> state"""
    merge: Helper
    idempotent: bool = False
    """Meeting a voxel twice does no harm."""


@functools.cache
def raising(power: float) -> Helper:
    """Magnitude -> that to the power, with no call to pow for the common ones."""
    is_zero, is_one, is_square, is_root, is_inverse_root = (power == each for each in (0, 1, 2, 0.5, -0.5))

    @helper
    def raised(size: float) -> float:
        if is_zero:
            return size if size != size else np.float64(1)
        if is_one:
            return size
        if is_square:
            return size * size
        if is_root:
            return np.float64(math.sqrt(size))
        if is_inverse_root:
            return 1 / np.float64(math.sqrt(size))
        return size**power

    return raised


def _extreme(reduction: Reduction) -> Monoid:
    largest, has_nan = reduction.largest, "float" in reduction.number and not reduction.reader.omits_nan

    @helper
    def lift(value: Any, rank: int) -> Any:
        return (value,)

    @helper
    def merge(left: Any, right: Any) -> Any:
        stays = left[0] > right[0] if largest else left[0] < right[0]
        if has_nan:
            stays |= left[0] != left[0]
        return left if stays else right

    return Monoid((extremes(np.dtype(reduction.number))[0 if largest else 1],), lift, merge, True)


@functools.cache
def leader_value(reduction: Reduction) -> Helper:
    """The first number of a winner's state -> the value that it stands for."""
    number, kind = scalar(reduction.number), reduction.reader.value_type.kind
    is_float, same_size = kind == "f", scalar(f"{kind}{np.dtype(reduction.number).itemsize}")

    @helper
    def value(bits: int) -> Any:
        if is_float:
            return number(bits).view(same_size)
        return same_size(bits)

    return value


def _winner(reduction: Reduction) -> Monoid:
    """The bits of the best value so far, and that voxel's rank. A NaN beats every number."""
    number, values, largest = scalar(reduction.number), reduction.reader.value_type, reduction.largest
    same_size = scalar(f"{values.kind}{np.dtype(number).itemsize}")
    is_float, value_of = values.kind == "f", leader_value(reduction)

    @helper
    def lift(value: Any, rank: int) -> Any:
        if is_float:
            return same_size(value).view(number), number(rank)
        return number(value), number(rank)

    @helper
    def beats(one: Any, other: Any) -> bool:
        return (not (one <= other if largest else one >= other)) & (other == other)

    @helper
    def merge(left: Any, right: Any) -> Any:
        one, other = value_of(left[0]), value_of(right[0])
        return left if beats(one, other) | ((left[1] < right[1]) & (not beats(other, one))) else right

    worst = extremes(np.dtype(same_size))[0 if largest else 1].view(number)
    return Monoid((worst, extremes(np.dtype(number))[1]), lift, merge, True)


def _integer_sum(reduction: Reduction) -> Monoid:
    number, counts = scalar(reduction.number), reduction.kind == "count"

    @helper
    def lift(value: Any, rank: int) -> Any:
        return (number(1) if counts else number(value),)

    @helper
    def merge(left: Any, right: Any) -> Any:
        return (number(left[0] + right[0]),)

    return Monoid((number(0),), lift, merge)


def _wide_sum(reduction: Reduction) -> Monoid:
    @helper
    def lift(value: Any, rank: int) -> Any:
        return _halves(value)

    return Monoid((np.int64(0), np.int64(0)), lift, _add_pairs)


def _float_sum(reduction: Reduction) -> Monoid:
    compensated, headroom, is_norm = reduction.compensated, reduction.headroom, reduction.power is not None
    raised, zero = raising(reduction.power or 1), np.float64(0)

    @helper
    def lift(value: Any, rank: int) -> Any:
        term = raised(abs(np.float64(value))) if is_norm else np.float64(value)
        if compensated:
            return (term, zero, term * HEADROOM, zero) if headroom else (term, zero)
        return (term, term * HEADROOM) if headroom else (term,)

    @helper
    def merge(left: Any, right: Any) -> Any:
        if compensated:
            if headroom:
                return _add_compensated(left[:2], right[:2]) + _add_compensated(left[2:], right[2:])
            return _add_compensated(left, right)
        return (left[0] + right[0], left[1] + right[1]) if headroom else (left[0] + right[0],)

    return Monoid((zero,) * reduction.sum_width, lift, merge)


def _scaled_norm(reduction: Reduction) -> Monoid:
    """The sum of the powers relative to the largest magnitude, its rounding error, and that magnitude."""
    raised, zero, one = raising(reduction.power or 1), np.float64(0), np.float64(1)

    @helper
    def lift(value: Any, rank: int) -> Any:
        return one, zero, abs(np.float64(value))

    @helper
    def merge(left: Any, right: Any) -> Any:
        large, small = (left, right) if (left[2] >= right[2]) | (left[2] != left[2]) else (right, left)
        scale = raised(small[2] / large[2]) if 0 < large[2] < math.inf else zero
        total, error = _add_compensated(large, (small[0] * scale, small[1] * scale))
        return total, error, large[2]

    return Monoid((zero, zero, zero), lift, merge)


def _both(first: Monoid, second: Monoid) -> Monoid:
    (_, lift_first, merge_first, _), (_, lift_second, merge_second, _) = first, second
    width = len(first.identity)

    @helper
    def lift(value: Any, rank: int) -> Any:
        return lift_first(value, rank) + lift_second(value, rank)

    @helper
    def merge(left: Any, right: Any) -> Any:
        return merge_first(left[:width], right[:width]) + merge_second(left[width:], right[width:])

    return Monoid(first.identity + second.identity, lift, merge)


def _bounded_sum(reduction: Reduction) -> Monoid:
    """The sum, the least value and the largest; of halves, first for the upper ones."""
    least, largest = (_extreme(reduction._replace(largest=each)) for each in (False, True))
    part = _both(_float_sum(reduction), _both(least, largest))
    lift_part, halved, whole = part.lift, reduction.halved, _both(part, part) if reduction.halved else part

    @helper
    def lift(value: Any, rank: int) -> Any:
        if halved:
            # With a signed lower half, small values have no upper one, and lose no digit to it.
            lower = np.int32(value)
            upper = _halves(value)[0] + np.int64(lower < 0)
            return lift_part(np.float64(upper), rank) + lift_part(np.float64(lower), rank)
        return lift_part(np.float64(value), rank)

    return whole._replace(lift=lift)


_MONOIDS = {
    "extreme": _extreme,
    "winner": _winner,
    "count": _integer_sum,
    "integer sum": _integer_sum,
    "wide sum": _wide_sum,
    "float sum": _float_sum,
    "scaled norm": _scaled_norm,
}


@functools.cache
def monoid(reduction: Reduction) -> Monoid:
    return _bounded_sum(reduction) if reduction.bounded else _MONOIDS[reduction.kind](reduction)


@functools.cache
def weighing(reduction: Reduction, first: int = 0) -> Helper:
    """(state, weight) -> the state from `first` on, with its sums and tallies times the weight."""
    part = reduction.sum_width + 2 * reduction.bounded
    is_bound = first < part * (1 + reduction.halved) and first % part >= reduction.sum_width

    @helper
    def weigh_one(state: Any, weight: float) -> Any:
        return (state[first] if is_bound else product(state[first], weight),)

    if first == reduction.width - 1:
        return weigh_one
    rest = weighing(reduction, first + 1)

    @helper
    def weigh(state: Any, weight: float) -> Any:
        return weigh_one(state, weight) + rest(state, weight)

    return weigh


def finishing(reduction: Reduction, result: str, divides: bool) -> Helper:
    """(state, divisor, trouble) -> what is stored. The divisor is 1 unless it `divides`."""
    encode, to_float = encoder(result), "float" in result
    if reduction.weighted:
        return _weighted_finish(reduction, result)
    if reduction.kind == "wide sum":
        return _wide_finish(result, divides, reduction.narrows)
    if reduction.kind in ("float sum", "scaled norm"):
        return _float_finish(reduction, encode)
    is_quotient, number = divides and reduction.kind == "integer sum", scalar(reduction.number)
    is_long, narrows = to_float and reduction.kind == "integer sum", reduction.narrows

    @helper
    def finish(state: Any, divisor: int, trouble: Any) -> Any:
        if is_long:
            return encode(_float_quotient(_halves(np.int64(state[0])), np.int64(divisor), narrows))
        if not is_quotient:
            return encode(state[0])
        whole = number(state[0] // divisor)
        rest = number(state[0] - whole * divisor)
        return encode(whole + number(number(rest + (whole & 1)) > number(divisor - rest)))

    return finish


def _weighted_finish(reduction: Reduction, result: str) -> Helper:
    quotient, encode = _float_finish(reduction, np.float64), encoder(result)
    bounded, halved, to_float, least = (
        reduction.bounded,
        reduction.halved,
        "float" in result,
        reduction.sum_width,
    )
    lowest, highest = (0, 2**32 - 1) if result.startswith("u") else (-(2**31), 2**31 - 1)
    lower_part = least + 2

    @helper
    def value(state: Any, divisor: float, trouble: Any) -> Any:
        found = quotient(state, divisor, trouble)
        if bounded:  # Not by min and max, which would lose a NaN.
            found = state[least] if found < state[least] else found
            found = state[least + 1] if found > state[least + 1] else found
        return found

    @helper
    def finish(state: Any, divisor: float, trouble: Any) -> Any:
        found = value(state, divisor, trouble)
        if halved:
            whole = rounded(found)
            rest = rounded((found - whole) * 2.0**32 + value(state[lower_part:], divisor, trouble))
            high, low = _carried((np.int64(whole), np.int64(rest)))
            low = 0 if high < lowest else 0xFFFFFFFF if high > highest else low
            return encode((np.int64(min(max(high, lowest), highest)) << 32) + low)
        return encode(found if to_float else rounded(found))

    return finish


def _wide_finish(result: str, divides: bool, narrows: bool) -> Helper:
    encode, to_float = encoder(result), "float" in result
    lowest, limit = (0, 2**32) if result.startswith("u") else (-(2**31), 2**31)

    @helper
    def finish(state: Any, divisor: int, trouble: Any) -> Any:
        wide = _carried(state)
        if to_float:
            return encode(_float_quotient(wide, np.int64(divisor), narrows))
        if divides:
            return encode(_whole_quotient(wide, np.int64(divisor)))
        if (wide[0] < lowest) | (wide[0] >= limit):
            trouble[0] = 1
        return encode((wide[0] << 32) + wide[1])

    return finish


def _float_finish(reduction: Reduction, encode: Helper) -> Helper:
    is_scaled, is_norm, headroom = reduction.kind == "scaled norm", bool(reduction.power), reduction.headroom
    compensated, root = reduction.compensated or is_scaled, raising(1 / (reduction.power or 1))
    twin = 1 + compensated

    @helper
    def total(state: Any) -> float:
        if compensated:
            return state[0] + state[1] if abs(state[0]) < math.inf else state[0]
        return state[0]

    @helper
    def finish(state: Any, divisor: int, trouble: Any) -> Any:
        if is_scaled:
            return encode(state[2] * root(total(state)))
        if is_norm:
            return encode(root(total(state)))
        if headroom:  # noqa: SIM102  (Numba prunes only a lone constant.)
            if not abs(total(state)) < math.inf:
                return encode(total(state[twin:]) / np.float64(divisor) / HEADROOM)
        return encode(total(state) / np.float64(divisor))

    return finish
