"""The distinct values of a block, against np.unique."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from poolcli.kernels.cpu.distinct import distinct
from tests.kernels.guarded import guarded_memory
from tests.strategies import TYPES, laid_out, voxels


def check(x):
    found = distinct(x, x.size)
    np.testing.assert_array_equal(found, np.unique(x.astype(found.dtype)), strict=True)
    assert distinct(x, len(found) - 1) is None


@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_and_layout(dtype):
    for seed, layout in enumerate(["C", "F", "strided", "reversed", "rolled"]):
        for shape in [(1,), (3, 1), (200,), (9, 13, 70), (50, 30, 3)]:
            check(laid_out(voxels(shape, dtype, seed, ["mixed", "ties", "tame"][seed % 3]), layout))


@pytest.mark.parametrize("dtype", ["i1", "i2", "u4", "i8", "f4"])
def test_more_values_than_one_sweep_holds(dtype):
    x = np.random.default_rng(0).integers(-90_000, 90_000, (30, 100, 200)).astype(dtype)
    check(x)
    check(x[:, ::2, 1:])


def test_a_lone_voxel_is_found_wherever_it_lies():
    for at in range(3 * 70):
        with guarded_memory() as guarded:
            x = guarded((3, 70), np.dtype("u2"))
            x[...], x.flat[at] = 7, 2**16 - 1
            assert distinct(x, 9).tolist() == [7, 2**16 - 1]


def test_nans_and_zeros_are_one_value_each():
    x = np.concatenate(
        [np.arange(0xFFC00000, 0xFFC00099, dtype="u4").view("f4"), np.float32([-0.0, 0, np.nan])]
    )
    assert distinct(x, 2).tobytes() == np.float32([0, np.nan]).tobytes()


def test_blocks_with_no_voxel_or_no_axis():
    assert distinct(np.zeros((0, 3)), 0).size == 0
    assert distinct(np.array(5, ">i2"), 1).tolist() == [5]


def test_threads_keep_apart():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, [voxels((99, 999), "u4", seed) for seed in range(8)]))
