"""The corners of the arithmetic: rounding, overflow, long windows, conversions and skipped voxels."""

import math
from fractions import Fraction

import numba
import numpy as np
import pytest

import poolcli
from poolcli.kernels.cpu.jit.voxels import from_half
from poolcli.kernels.cpu.specs import sorting_network
from tests import oracle
from tests.kernels.guarded import assert_same_bits, in_blocks, tuned_kernels
from tests.strategies import voxels

pytestmark = pytest.mark.filterwarnings("error")
LARGEST = np.finfo("f8").max


@pytest.mark.slow
def test_float16_is_decoded_on_processors_that_cannot():
    decode_all = numba.njit(lambda bits: [from_half(each) for each in bits])
    bits = np.arange(2**16, dtype="u2")
    np.testing.assert_array_equal(decode_all(bits), bits.view("f2"))


def test_every_float16_is_read_and_rounded_as_numpy_does():
    halves = np.arange(2**16, dtype="u2").view("f2")
    np.testing.assert_array_equal(poolcli.pool(halves, "max", factor=1), halves)
    pairs = np.stack([halves[:-1], halves[1:]], axis=1)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(
            poolcli.pool(halves, "avg", kernel=2), pairs.astype("f8").mean(1).astype("f2")
        )


@pytest.mark.parametrize(
    ("dtype", "factor"), [("u1", 2), ("i1", 6), ("i2", 4), ("u4", 3), ("i8", 4), ("u8", 3)]
)
def test_integer_means_round_half_to_even_at_the_type_s_limits(dtype, factor):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    steps = rng.integers(0, 4, (2, 603)).astype(dtype)
    x = np.stack([limits.min + steps[0], limits.max - steps[1]])
    with tuned_kernels():
        result = poolcli.pool(x, "avg", factor=(1, factor))
    oracle.assert_matches(result, oracle.pool(x, oracle.by_factor(x.shape, (1, factor)), "avg"))


def test_a_float64_mean_is_exact_in_a_long_window():
    x = np.full((40, 50, 300), 0.1) + np.random.default_rng(0).random((40, 50, 300)) * 1e-9
    assert abs(poolcli.pool(x, "avg", size=1).item() - math.fsum(x.flat) / x.size) < 1e-15 * 0.1


def test_partial_sums_that_overflow_do_not_reach_the_result():
    x = np.array(
        [
            LARGEST,
            LARGEST,
            -LARGEST,
            -LARGEST,
            LARGEST,
            LARGEST,
            LARGEST,
            LARGEST,
            5e-324,
            5e-324,
            5e-324,
            5e-324,
        ]
    )
    assert poolcli.pool(x, "avg", factor=4).tolist() == [0, LARGEST, 5e-324]
    assert poolcli.pool(x, "sum", factor=4).tolist() == [0, math.inf, 2e-323]
    norms = poolcli.pool(np.array([3e200, 4e200, 3e-200, 4e-200, 0, 0]), "lp", factor=2)
    np.testing.assert_allclose(norms, [5e200, 5e-200, 0], rtol=1e-15)


@pytest.mark.parametrize(("method", "dtype"), [("avg", "f4"), ("max", "u1"), ("avg", "f8")])
def test_long_overlapping_windows_keep_a_nan_to_its_own_and_ignore_block_edges(method, dtype):
    x = voxels((45, 41, 70), dtype, 0, "tame")
    x[20, 20, 33] = np.nan if dtype != "u1" else 255
    options = {"kernel": (13, 11, 31), "stride": (1, 2, 1), "padding": (6, 0, 15)}
    windows = [
        oracle.sliding(n, k, s, 1, (p, p)) for n, k, s, p in zip(x.shape, *options.values(), strict=True)
    ]
    result = poolcli.pool(x, method, **options)
    np.testing.assert_allclose(result, oracle.fast_pool(x, windows, method), rtol=1e-6, atol=1e-7)
    assert_same_bits(in_blocks([x], method, options, 17), result)


@pytest.mark.parametrize("shape", [(40, 700, 5), (60, 500, 4, 3), (2, 2, 90_001)])
def test_thin_and_wide_volumes(shape):
    x = voxels(shape, "u1", 0)
    result = poolcli.pool(x, "avg", factor=2)
    counts = np.ones(shape, np.int64)
    totals = x.astype(np.int64)
    for axis in range(3):
        totals, counts = (
            np.add.reduceat(each, np.arange(0, shape[axis], 2), axis) for each in (totals, counts)
        )
    np.testing.assert_array_equal(result, np.rint(totals / counts))
    assert_same_bits(in_blocks([x], "avg", {"factor": 2}, 77 if shape[2] < 99 else 7001), result)


@pytest.mark.parametrize(
    ("method", "options"), [("median", {}), ("mode", {}), ("percentile", {"percent": 29})]
)
@pytest.mark.parametrize("rules", [{}, {"nan": "omit", "ignore": 1}])
def test_windows_too_large_for_a_sorting_network(method, options, rules):
    x = voxels((14, 14, 22), "f4", 0, "ties")
    x[:7, :7, :7], x[7:, :7, :7], x[0, 8, 8], x[9, 9, 9] = 1, np.nan, np.nan, np.inf
    expected = oracle.pool(x, oracle.by_factor(x.shape, [7] * 3), method, **options, **rules)
    oracle.assert_matches(in_blocks([x], method, {"factor": 7, **options, **rules}, 2), expected)


def test_sorting_networks_sort():
    for size in (*range(1, 40), 125, 255):
        rows = np.random.default_rng(size).random((size, 300))
        expected = np.sort(rows, axis=0)
        for lower, upper in sorting_network(size):
            rows[[lower, upper]] = np.sort(rows[[lower, upper]], axis=0)
        np.testing.assert_array_equal(rows, expected)


def test_a_percentile_s_place_is_worked_out_exactly():
    assert math.floor(0.29 * 100) == 28  # What float arithmetic would give.
    assert poolcli.pool(np.arange(101, dtype="i2"), "percentile", percent=29, size=1).item() == 29
    assert poolcli.pool(np.arange(1001, dtype="i2"), "percentile", percent=32.3, size=1).item() == 323
    assert poolcli.pool(np.arange(4, dtype="i2"), "percentile", percent=Fraction(100, 3), size=1).item() == 1


@pytest.mark.parametrize(
    ("dtype", "voxels_in_window", "expected"),
    [
        ("?", 255, "u1"),
        ("?", 256, "u2"),
        ("u1", 1, "u1"),
        ("u1", 257, "u2"),
        ("u1", 258, "u4"),
        ("i1", 256, "i2"),
        ("i1", 257, "i4"),
        ("f2", 2, "f4"),
    ],
)
def test_a_sum_takes_the_narrowest_type_that_cannot_overflow(dtype, voxels_in_window, expected):
    extreme = {"?": 1, "u1": 255, "i1": -128, "f2": 65504}[dtype]
    result = poolcli.pool(np.full(voxels_in_window, extreme, dtype), "sum", size=1)
    assert (result.dtype, result.item()) == (np.dtype(expected), extreme * voxels_in_window)


def test_a_64_bit_sum_is_exact_or_an_error():
    assert poolcli.pool(np.array([2**63 - 1, 2**63 - 1, -(2**63)]), "sum", size=1).item() == 2**63 - 2
    with pytest.raises(poolcli.PoolError, match="overflows 64 bits"):
        poolcli.pool(np.array([2**63 - 1, 1]), "sum", size=1)
    assert poolcli.pool(np.array([2**63 - 1, 1]), "sum", size=1, dtype="float64").item() == 2.0**63


def test_dtype_converts_the_exact_result_once():
    x = np.array([0, 1, 1, 2, 2, 3], "i2")
    assert poolcli.pool(x, "avg", factor=2, dtype="float32").tolist() == [0.5, 1.5, 2.5]
    assert poolcli.pool(x.astype("f4"), "avg", factor=2, dtype="uint8").tolist() == [0, 2, 2]
    assert poolcli.pool(np.array([0.5, 0.5 + 2**-24], "f4"), "avg", factor=2, dtype="int8").tolist() == [1]


@pytest.mark.parametrize(
    ("values", "source", "dtype"),
    [
        ([255, 256], "i2", "uint8"),
        ([-1, -1], "i2", "uint64"),
        ([np.nan, 1], "f4", "int32"),
        ([2**63, 2**63], "f4", "int64"),
        ([7e4, 7e4], "f4", "float16"),
    ],
)
@pytest.mark.parametrize("method", ["avg", "max"])
def test_a_value_that_does_not_fit_is_an_error(values, source, dtype, method):
    with pytest.raises(poolcli.PoolError, match=f"does not fit {dtype}"):
        poolcli.pool(np.array(values, source), method, factor=2, dtype=dtype)


def test_complex_values_are_summed_by_parts_and_omitted_whole():
    x = np.array([[1 + 2j, 3 - 4j], [complex(np.nan, 8), 2 + 2j]], ">c8").T
    assert poolcli.pool(x, "avg", factor=2, nan="omit").item() == 2
    assert poolcli.pool(x[:, :1], "sum", factor=2).item() == 4 - 2j
    with pytest.raises(poolcli.PoolError, match="use avg"):
        poolcli.pool(x, "max", factor=2)


def test_ignoring_a_value_that_no_voxel_can_hold_warns():
    with pytest.warns(poolcli.PoolWarning, match="skips nothing"):
        assert poolcli.pool(np.array([255, 1], "u1"), "avg", factor=2, ignore=-1).item() == 128
    ids = np.array([2**53, 2**53, 2**53 + 1, 2**53 + 1, 2**53 + 1], "u8")
    assert poolcli.pool(ids, "mode", size=1, ignore=str(2**53 + 1)).item() == 2**53


@pytest.mark.parametrize("method", ["avg", "max", "lp"])
def test_a_gradient_has_the_type_of_dzdy(method):
    x = np.arange(1, 9, dtype="f4")
    expected = oracle.backward(x, np.arange(4), [oracle.sliding(8, 2, 2)], method)
    for given, wanted in (("f2", "f2"), (">f8", "f8"), ("i4", "f4")):
        dzdx = poolcli.pool_backward(x, np.arange(4).astype(given), method, factor=2)
        assert dzdx.dtype == np.dtype(wanted)
        np.testing.assert_allclose(dzdx, expected, rtol=1e-3)


def test_a_dzdy_of_the_wrong_shape_is_told_the_right_one():
    with pytest.raises(poolcli.PoolError, match=r"gives \(2, 3\)"):
        poolcli.pool_backward(np.zeros((4, 6)), np.zeros((3, 2)), factor=2)


@pytest.mark.parametrize("width", [6, 70])
def test_a_mean_counts_the_voxels_of_an_axis_that_grows(width):
    x = voxels((3, 4, 5), "u1", 0)
    windows = [oracle.adaptive(*sizes) for sizes in zip(x.shape, (3, 2, width), strict=True)]
    with tuned_kernels():
        result = poolcli.pool(x, "avg", size=(3, 2, width), weights="equal")
    oracle.assert_matches(result, oracle.pool(x, windows, "avg"))
