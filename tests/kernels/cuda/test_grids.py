"""Grids whose voxels are not made of whole ones, against dense matrices of exact weights."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import poolcli
from poolcli.kernels.cuda import steps
from tests import oracle
from tests.kernels.cuda.test_oracle import MOST_WORK, fewer
from tests.kernels.test_weighted import assert_within_bound, grids, matrices, noise

pytestmark = pytest.mark.filterwarnings("ignore::poolcli.PoolWarning")

SKIPPING = [{}, {"ignore": 1}, {"nan": "omit"}, {"nan": "omit", "ignore": 1}]
small_grids = grids(most_voxels=150).filter(lambda grid: math.prod(axis[1] for axis in grid[2]) < MOST_WORK)


def pool(x, method, **options):
    return poolcli.pool(x, method, device="cuda", **options)


def by_factor(shape, factors, method):
    pairs = zip(shape, (Fraction(str(factor)) for factor in factors), strict=True)
    return matrices([(length, math.ceil(length / step), 0, step) for length, step in pairs], method)


@pytest.mark.parametrize("method", ["avg", "sum"])
@pytest.mark.parametrize("dtypes", [["f4", "i2", "?", ">u4"], ["f8", "i8", "u8"]], ids=["short", "long"])
@fewer
@given(grid=small_grids, data=st.data(), skipping=st.sampled_from(SKIPPING), seed=st.integers(0, 9))
def test_means_and_sums(method, dtypes, grid, data, skipping, seed):
    (shape, options, axes), dtype = grid, data.draw(st.sampled_from(dtypes))
    specials = [np.nan, np.inf][: seed % 3] if dtype[0] == "f" else []
    x = noise(shape, dtype, seed, [*specials, *[1] * ("ignore" in skipping)])
    if method == "sum" and dtype in ("i8", "u8"):
        x //= 2**20
    expected = oracle.resample(x, matrices(axes, method), method, **skipping)
    assert_within_bound(pool(x, method, **options, **skipping), expected)


@pytest.mark.parametrize("methods", [["mode"], ["nearest", "max", "median", "lp"]], ids=["mode", "others"])
@fewer
@given(
    grid=small_grids,
    data=st.data(),
    rule=st.sampled_from([*SKIPPING, {"tie_order": "f"}, {"ties": "smallest"}, {"weights": "equal"}]),
    seed=st.integers(0, 9),
)
def test_the_mode_and_the_methods_that_do_not_weigh(methods, grid, data, rule, seed):
    (shape, options, axes), method = grid, data.draw(st.sampled_from(methods))
    labels = np.array([0, 1, 2, 255], "u1") if seed < 7 else np.array([0, 1, 2, np.inf] * 5 + [np.nan], "f4")
    x = np.asarray(np.random.default_rng(seed).choice(labels, shape), order="CF"[seed % 2])
    rule = {name: value for name, value in rule.items() if method == "mode" or name != "ties"}
    try:
        result = pool(x, method, fill=5, **options, **rule)
    except poolcli.DataError as error:
        assume("up to 64 voxels" not in str(error))
        raise
    weights = matrices(axes, method, weights=rule.get("weights"))
    oracle.assert_matches(result, oracle.resample(x, weights, method, fill=5, **rule))


@pytest.mark.parametrize("method", ["avg", "sum", "nearest"])
@fewer
@given(grid=small_grids, skipping=st.sampled_from(SKIPPING))
def test_the_gradient_is_the_transpose(method, grid, skipping):
    shape, options, axes = grid
    x, dzdy = noise(shape, "f8", 2, [np.nan, 1]), noise([axis[1] for axis in axes], "f8", 3)
    result = poolcli.pool_backward(x, dzdy, method, device="cuda", fill=4, **options, **skipping)
    expected = oracle.resample_backward(x, dzdy, matrices(axes, method), method, **skipping)
    np.testing.assert_allclose(result, expected, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("method", ["avg", "sum"])
@pytest.mark.parametrize("skipping", SKIPPING[::3])
@pytest.mark.parametrize(
    ("shape", "factors"), [((2, 333), (1, 150.3)), ((160, 3), (70.7, 2)), ((2, 3), (0.013, 1.5))]
)
def test_long_windows(shape, factors, skipping, method):
    x = noise(shape, "f8", 0, [np.nan, 1] if skipping else [])
    weights, options = by_factor(shape, factors, method), {"factor": factors, **skipping}
    result = pool(x, method, **options)
    oracle.assert_matches(result, oracle.resample(x, weights, method, **skipping))
    dzdy = noise(result.shape, "f8", 1)
    np.testing.assert_allclose(
        poolcli.pool_backward(x, dzdy, method, device="cuda", **options),
        oracle.resample_backward(x, dzdy, weights, method, **skipping),
        atol=1e-10,
    )


@pytest.mark.parametrize(
    "value",
    [np.float32(0.1), np.float64(0.1), np.float64(1.7e308), np.int64(-(2**62) - 1), np.uint64(2**64 - 1)],
)
def test_a_constant_stays_constant(value):
    result = pool(np.full((2, 23, 7), value), "avg", factor=(0.37, 19.3, 2.27))
    assert result.dtype == value.dtype and (result == value).all()


@pytest.mark.parametrize(
    ("values", "method", "options", "expected"),
    [
        (np.array([0, 0, 6, 3, 3, 3, 9], "i2"), "avg", {"size": 6}, [0, 2, 5, 3, 3, 8]),
        (np.array([0, 2, -4], "i8"), "avg", {"size": 6}, [0, 0, 2, 0, -2, -4]),
        (np.array([1, 3, 1], "u1"), "sum", {"size": 2, "dtype": "uint8"}, [2, 2]),
        (np.array([1, 1, 0], "?"), "avg", {"size": 2, "dtype": "uint8"}, [1, 0]),
        (np.array([3, 6j, complex(1, np.nan)], "c8"), "avg", {"size": 2, "nan": "omit"}, [2 + 2j, 6j]),
        (np.array([1.5e308, 1.5e308, 0]), "avg", {"size": 2}, [1.5e308, 0.5e308]),
        (np.array([1, 2, 3, 4, 5], "c8"), "nearest", {"factor": 3}, [2, 5]),
    ],
)
def test_small_cases(values, method, options, expected):
    assert pool(values, method, **options).tolist() == pytest.approx(expected, rel=1e-15)


@pytest.mark.parametrize(
    ("method", "factors"), [("mode", (2.27, 1.5)), ("nearest", (4.75, 0.4)), ("sum", (0.4, 2.27))]
)
def test_values_do_not_depend_on_the_pieces(monkeypatch, method, factors):
    x = noise((20, 19), "f8", 0, [1, 2, 3])

    def both_ways():
        y = pool(x, method, factor=factors)
        dzdx = y if method == "mode" else poolcli.pool_backward(x, y, method, factor=factors, device="cuda")
        return y.tobytes(), dzdx.tobytes()

    whole = both_ways()
    monkeypatch.setattr(steps, "PIECE_BYTES", 512)
    monkeypatch.setattr(steps, "_LEAST_WINDOWS", 1)
    assert both_ways() == whole


def test_fractions_of_a_host_array():
    shares = poolcli.fractions(np.array([1, 2, 2, 0, 1]), size=2, device="cuda")
    np.testing.assert_allclose(shares, [[0.4, 0.6], [0.4, 0.2]], rtol=1e-6)


@pytest.mark.parametrize("filter", ["gaussian", "lanczos"])
def test_filters_are_left_to_the_cpu(filter):
    with pytest.raises(poolcli.DataError, match=r"has no filter.*cpu"):
        pool(np.zeros(9), "avg", factor=2, filter=filter)
