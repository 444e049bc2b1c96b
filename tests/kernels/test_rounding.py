"""Results are rounded once, and have the same bits however the work is shared. The CUDA tests run these too."""

from fractions import Fraction

import numpy as np
import pytest

import poolcli
from poolcli.kernels import arithmetic
from poolcli.kernels.devices import make_step
from poolcli.model.methods import METHODS
from poolcli.model.operation import Encoding, Operation
from poolcli.model.volume import Scaling
from poolcli.model.window import Sliding


@pytest.fixture
def device():
    return "cpu"


def nearest(exact, dtype):
    """Half to even."""
    if exact == 0:
        return 0
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, np.finfo(dtype).minexp) - np.finfo(dtype).nmant)
    return round(exact / unit) * unit


def test_a_mean_just_over_a_midpoint_rounds_up(device):
    x = np.full(2, 2**60 + 2**36 + 1)
    assert poolcli.pool(x, "avg", factor=2, dtype="float32", device=device).item() == 2**60 + 2**37


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8"])
@pytest.mark.parametrize(("method", "stored"), [("avg", "i8"), ("sum", "u8"), ("max", "u8")])
def test_64_bit_integers_are_rounded_once(method, stored, dtype, device):
    rng, digits = np.random.default_rng(0), np.finfo(dtype).nmant
    midpoints = (2 * rng.integers(2**digits, 2 ** (digits + 1), (99, 1)) + 1) << rng.integers(
        0, 61 - digits, (99, 1)
    )
    x = (
        midpoints * ([1, 0, 0] if method == "sum" else 1)
        + rng.integers(0, 2, (99, 3))
        - (method != "sum") * np.eye(1, 3, dtype=int)
    )
    x = (x * rng.choice([1, -1 if stored == "i8" else 1], (99, 1))).astype(stored)
    exact = [
        Fraction(max(row) if method == "max" else sum(row), 3 if method == "avg" else 1) for row in x.tolist()
    ]
    result = poolcli.pool(x.ravel(), method, factor=3, dtype=dtype, device=device)
    assert result.real.tolist() == [nearest(each, dtype) for each in exact]


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_quotients_by_large_divisors_are_rounded_once(dtype):
    rng, digits = np.random.default_rng(1), np.finfo(dtype).nmant
    for _ in range(600):
        divisor = int(rng.integers(1, 2 ** int(rng.integers(1, 62)) + 1))
        midpoint = Fraction(
            2 * int(rng.integers(2**digits, 2 ** (digits + 1))) + 1, 2 ** (digits + int(rng.integers(-9, 30)))
        )
        total = (round(midpoint * divisor) + int(rng.integers(-1, 2))) * int(rng.choice([-1, 1]))
        wide = np.int64(total >> 32), np.int64(total % 2**32)
        quotient = arithmetic.float_quotient(wide, np.int64(divisor), dtype != "f8")
        assert quotient.astype(dtype).item() == nearest(Fraction(total, divisor), dtype)


@pytest.mark.parametrize(("method", "dtype"), [("avg", "f4"), ("avg", "f2"), ("sum", "f8"), ("max", "f4")])
def test_every_nan_is_the_same_one(method, dtype, device):
    values = np.array([1, np.nan, -np.nan, np.inf, -np.inf], dtype)
    x = np.asfortranarray(np.random.default_rng(0).choice(values, (100_003 if device == "cpu" else 33, 9)))
    one, two = (poolcli.pool(x, method, factor=(2, 4), axes="yx", threads=n, device=device) for n in (1, 2))
    assert one.tobytes() == two.tobytes()
    assert {each.tobytes() for each in np.unique(one[np.isnan(one)].view(f"u{one.itemsize}"))} == {
        values[1].tobytes()
    }


@pytest.mark.parametrize("method", ["avg", "max", "mode"])
def test_an_empty_window_may_be_filled_with_nan(method, device):
    x, out = np.array([7, 7, 7, 2], "i2"), np.empty(2, "f4")
    encoding = Encoding(x.dtype, Scaling(2.0, 1.0), ignore=7, fill=np.nan)
    step = make_step(Operation(METHODS[method], (Sliding(4, 2, 2, 2),), encoding, out.dtype), device)
    step.compute([x], out, (slice(0, 2),))
    np.testing.assert_array_equal(out, [np.nan, 5])
