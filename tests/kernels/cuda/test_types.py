"""Complex voxels, scaling and --dtype."""

from dataclasses import replace

import numpy as np
import pytest

import poolcli
from poolcli.model.volume import Scaling, Volume
from poolcli.plan.levels import plan_pooling
from poolcli.run.arrays import Job
from tests import oracle
from tests.planning import parsed
from tests.strategies import voxels


def pool(x, method, **options):
    return poolcli.pool(x, method, factor=2, device="cuda", **options)


def pool_scaled(x, scaling, method, *, keep_scaling=False, **options):
    volume = replace(Volume.strided(x.shape, x.dtype, x.strides), scaling=scaling)
    level = plan_pooling(volume, parsed(method, factor=2, **options), keep_scaling=keep_scaling)
    return Job(level, parsed(factor=1, device="cuda", threads=1)).run([x]).results[0]


@pytest.mark.parametrize("dtype", ["c8", ">c16"])
def test_complex_voxels_are_omitted_whole(dtype):
    x = np.array([1 + 2j, 3 - 4j, complex(5, np.nan), 7 + 1j], dtype)
    assert pool(x, "avg", nan="omit").tolist() == [2 - 1j, 7 + 1j]
    assert pool(x[:2], "sum", dtype="complex128").tolist() == [4 - 2j]
    assert pool_scaled(x[:2], Scaling(2.0, 10.0), "avg").tolist() == [14 - 2j]


@pytest.mark.parametrize("method", ["avg", "max", "median", "lp"])
def test_results_are_those_of_the_scaled_values(method):
    x = voxels((5, 6), ">i2", 0, "ties")
    expected = oracle.pool(x * -0.5 + 3, oracle.by_factor(x.shape, (2, 2)), method, ignore=2.5)
    oracle.assert_matches(pool_scaled(x, Scaling(-0.5, 3.0), method, ignore=2.5), expected)


@pytest.mark.parametrize("method", ["min", "median", "mode"])
def test_a_negative_slope_that_is_kept_reverses_the_order(method):
    x = voxels((6, 6), "i2", 0, "ties")
    stored = pool_scaled(x, Scaling(-1.0, 0.0), method, keep_scaling=True)
    oracle.assert_matches(-stored, oracle.pool(-x, oracle.by_factor(x.shape, (2, 2)), method))


@pytest.mark.parametrize(
    ("values", "stored", "method", "dtype", "expected"),
    [
        ([2, 3, 3, 4], "f4", "avg", "uint8", [2, 4]),
        ([1, 2, 0, 0], "u1", "avg", "float16", [1.5, 0]),
        ([2**62, 2**62 + 1], "i8", "max", "uint64", [2**62 + 1]),
        ([2**63, 2**63], "u8", "sum", "float64", [2.0**64]),
        ([1, 0, 0, 0], "f2", "max", "bool", [True, False]),
        ([1, 2], "i2", "avg", "complex64", [1.5 + 0j]),
        ([np.inf, 1], "f8", "max", "float32", [np.inf]),
    ],
)
def test_dtype_rounds_the_exact_result_once(values, stored, method, dtype, expected):
    result = pool(np.array(values, stored), method, dtype=dtype)
    assert (result.dtype, result.tolist()) == (dtype, expected)


@pytest.mark.parametrize(
    ("value", "stored", "dtype"),
    [
        (255.5, "f4", "uint8"),
        (-1, "i1", "uint64"),
        (np.nan, "f2", "int32"),
        (70000, "u4", "float16"),
        (2.0**63, "f8", "int64"),
    ],
)
def test_a_result_that_does_not_fit_is_refused(value, stored, dtype):
    with pytest.raises(poolcli.DataError, match=f"does not fit {dtype}"):
        pool(np.array([0, 0, value, value], stored), "max", dtype=dtype)
    assert pool(np.zeros(4, stored), "max", dtype=dtype).tolist() == [0, 0]


def test_a_sum_that_overflows_is_refused():
    with pytest.raises(poolcli.DataError, match="overflows 64 bits"):
        pool(np.array([2**63, 2**63], "u8"), "sum")
