"""How `mode` settles ties, and its vote on whole colours. The CUDA tests run these on their device too."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import poolcli
from poolcli.kernels.devices import make_step
from poolcli.model.grid import tiles
from poolcli.model.methods import METHODS
from poolcli.model.operation import Encoding, Operation
from poolcli.model.volume import Scaling, whole
from poolcli.model.window import Sliding, input_region
from tests import oracle
from tests.kernels.guarded import tuned_kernels
from tests.kernels.test_properties import check_forward
from tests.strategies import Case, laid_out

RULES = [{}, {"tie_order": "f"}, {"ties": "smallest"}]


@pytest.fixture
def device():
    return "cpu"


def test_renaming_the_labels_only_renames_the_result(device):
    mask = np.random.default_rng(0).integers(0, 2, (5, 6, 7), "u1")
    one, other = (poolcli.pool(each, "mode", factor=2, device=device) for each in (mask, 1 - mask))
    np.testing.assert_array_equal(one, 1 - other)


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("factor", [2, 4, 7])
@pytest.mark.parametrize("ignore", [{}, {"ignore": 1}])
def test_ties_among_few_labels_and_many(rules, factor, ignore, device):
    """255 is also what stands for padding and skipped voxels in a kernel."""
    if device == "cuda" and factor > 4:
        pytest.skip("too large a window for the GPU")
    rng, shape = np.random.default_rng(factor), (factor + 1, factor + 2, 3 * factor - 1)
    for layout, labels in [("C", 2), ("F", 3), ("rolled", 9), ("C", 200), ("F", 200)]:
        x = laid_out(np.array([255, *range(labels)], "u1")[rng.integers(0, labels, shape)], layout)
        case = Case(x, {"factor": factor, "axes": "zyx"}, oracle.by_factor(shape, [factor] * 3))
        check_forward(case, "mode", rules | ignore, device == "cpu" and 2, device)


@pytest.mark.parametrize(("factor", "rules"), [(2, {}), (4, {"tie_order": "f"})])
def test_ties_in_the_tuned_kernels(factor, rules):
    rng, shape = np.random.default_rng(factor), (factor + 1, 2 * factor, 70 * factor + 1)
    for labels in (2, 5, 99):
        x = 2**32 - 1 - rng.integers(0, labels, shape, "u4")
        with tuned_kernels():
            check_forward(
                Case(x, {"factor": factor}, oracle.by_factor(shape, [factor] * 3)), "mode", rules, 50
            )


def pool_colours(pixels, axis, device, most=99, first=True, **reading):
    """The 2x2 mode of (y, x, sample), stored with its samples at `axis`, in blocks of `most` a side."""
    x = np.moveaxis(pixels, -1, axis).copy()
    windows = [Sliding(length, -(-length // 2), 2, 2) for length in pixels.shape[:2]]
    windows.insert(axis, Sliding.identity(pixels.shape[2]))
    encoding = Encoding(x.dtype, **reading)
    operation = Operation(METHODS["mode"], tuple(windows), encoding, encoding.value_type, colour_axis=axis)
    step = make_step(replace(operation, tie_order=(0, 1, 2) * first), device)
    out = np.empty(step.shape, step.dtype)
    block = tuple(most if at < 3 - step.whole_axes else length for at, length in enumerate(step.shape))
    for region in tiles(whole(step.shape), block):
        step.compute([x[input_region(step.reaches[0], region)]], out[region], region)
    return np.moveaxis(out, axis, -1)


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    ("dtype", "samples"), [("u1", 3), ("i1", 4), (">i2", 4), ("u4", 3), ("f4", 3), ("?", 3)]
)
def test_whole_colours_vote(dtype, samples, first, device):
    rng = np.random.default_rng(0)
    palette = np.concatenate([rng.integers(-2, 3, (4, samples)), np.ones((2, samples), int)]).astype(dtype)
    pixels = palette[rng.integers(0, 6, (7, 9))]
    expected = np.ones((4, 5, samples), pixels.dtype)
    for y, x in np.ndindex(4, 5):
        window = pixels[2 * y : 2 * y + 2, 2 * x : 2 * x + 2].reshape(-1, samples).tolist()
        if votes := Counter(tuple(colour) for colour in window if set(colour) != {1}):
            expected[y, x] = max(votes if first else sorted(votes), key=votes.get)
    for axis, most in [(0, 2), (1, 99), (2, 3)]:
        np.testing.assert_array_equal(pool_colours(pixels, axis, device, most, first, ignore=1), expected)


def test_a_colour_with_a_nan_is_one_nan(device):
    pixels = np.array([[[1, np.nan, 3], [4, 5, 6]]], "f4")
    assert np.isnan(pool_colours(pixels, 2, device)).all()
    assert pool_colours(pixels, 2, device, omit_nan=True).tolist() == [[[4, 5, 6]]]


def test_colours_are_compared_and_given_as_scaled(device):
    pixels = np.array([[[1, 2, 3], [2, 0, 0], [9, 9, 9]]], "u1")
    result = pool_colours(pixels, 2, device, first=False, scaling=Scaling(-2.0, 1.0), ignore=9, fill=np.nan)
    np.testing.assert_array_equal(result, [[[-3, 1, 1], [np.nan] * 3]])
