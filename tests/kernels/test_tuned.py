"""The kernels that large volumes get, at random but seeded, against the oracle.

A specialisation costs a compile, so each draw of a method, type and window serves many volumes, whose shapes,
padding, values, layouts and blocks vary. HYPOTHESIS_PROFILE=thorough gives every method every type.
"""

import itertools
import os
import random

import pytest

from tests import oracle
from tests.kernels.guarded import tuned_kernels
from tests.kernels.test_properties import GRADIENTS, METHODS, check_backward, check_forward
from tests.strategies import TYPES, Case, laid_out, voxels

pytestmark = pytest.mark.filterwarnings("ignore::poolcli.PoolWarning", "ignore::RuntimeWarning")

LAYOUTS = ["C", "F", "strided", "reversed", "rolled"]
# Kernel, stride and dilation: each form of a line fold, a scan, and selections in and out of registers.
WINDOWS = [(2, 2, 1), (3, 2, 1), (3, 1, 1), (4, 4, 1), (2, 3, 2), (3, 3, 1), (5, 1, 1)]
RULES = {
    "avg": [{}, {"count_pad": True}],
    "lp": [{"power": power} for power in (1, 2, 3, 1.5)],
    "mode": [{}, {"tie_order": "f"}, {"ties": "smallest"}],
    "percentile": [{"percent": percent} for percent in (0, 29, 75)],
}


def draws(methods, count):
    """Every method and as many types as `count` allows, each with a seed."""
    if os.environ.get("HYPOTHESIS_PROFILE") == "thorough":
        return [(*pair, seed) for seed, pair in enumerate(itertools.product(methods, TYPES))]
    return [(methods[seed % len(methods)], TYPES[5 * seed % len(TYPES)], seed) for seed in range(count)]


def volumes(method, dtype, seed, flavours):
    rng = random.Random(seed)
    kernel, stride, dilation = WINDOWS[seed % len(WINDOWS)]
    pooled = 2 if kernel > 2 * stride else rng.choice([2, 3, 3])
    axes = "zyx"[-pooled:] + rng.choice(["", "", "c"])
    rules = rng.choice(RULES.get(method, [{}])) | rng.choice(
        [{}, {}, {"ignore": 1}, {"nan": "omit", "ignore": 1}]
    )
    extent = dilation * (kernel - 1) + 1
    # A channel axis that moved would need another kernel.
    for layout in ["C", "strided", "reversed"] * 2 if "c" in axes else LAYOUTS:
        shape = [extent + stride + rng.randrange(3) for _ in range(pooled)] + [3] * ("c" in axes)
        shape[{"F": 0, "rolled": 0}.get(layout, pooled - 1)] = rng.randrange(30, 50) * stride
        padding = [
            (rng.randrange(kernel) // dilation, rng.randrange(kernel) // dilation) for _ in range(pooled)
        ]
        ceil = dilation == 1 and rng.random() < 0.5
        windows = [
            oracle.sliding(shape[at], kernel, stride, dilation, padding[at], ceil) for at in range(pooled)
        ]
        x = laid_out(voxels(shape, dtype, rng.randrange(999), rng.choice(flavours)), layout)
        options = {"axes": axes, "kernel": kernel, "stride": stride, "dilation": dilation, "padding": padding}
        case = Case(x, options | {"ceil": ceil}, windows + [oracle.sliding(3, 1)] * ("c" in axes))
        yield case, rules, rng.choice([3, 17, 1000])


@pytest.mark.parametrize(("method", "dtype", "seed"), draws(METHODS, 16))
def test_pooling(method, dtype, seed):
    with tuned_kernels():
        for case, rules, block in volumes(method, dtype, seed, ["mixed", "ties", "tame"]):
            check_forward(case, method, rules, block)


@pytest.mark.parametrize(("method", "dtype"), [("mode", "u4"), ("median", "i2")])
@pytest.mark.slow
def test_batches_of_tiny_windows_with_and_without_gaps(method, dtype):
    shape = (3, 4, 301)  # The last plane's windows have gaps, and so has each row's last.
    windows = [oracle.sliding(length, 2, 2, 1, (0, 0), True) for length in shape]
    case = Case(voxels(shape, dtype, 0, "ties"), {"kernel": 2, "stride": 2, "ceil": True}, windows)
    with tuned_kernels():
        check_forward(case, method, {}, 1000)


@pytest.mark.parametrize(("dtype", "depth"), [("u1", 1), ("i1", 2)])
@pytest.mark.slow
def test_bytes_are_halved_in_one_loop_unless_a_window_is_cut(dtype, depth):
    for width, count_pad in itertools.product((126, 128, 202, 203), (False, True)):
        shape, kernel, padding = (2, 5, width), (depth, 2, 2), [(0, 0), (0, 1), (0, width % 2)]
        windows = [oracle.sliding(shape[at], kernel[at], kernel[at], 1, padding[at]) for at in range(3)]
        options = {"kernel": kernel, "stride": kernel, "padding": padding}
        with tuned_kernels():
            case = Case(voxels(shape, dtype, width, "mixed"), options, windows)
            check_forward(case, "avg", {"count_pad": count_pad}, 1000)


@pytest.mark.parametrize(("method", "dtype", "seed"), draws(GRADIENTS, 5))
@pytest.mark.slow
def test_gradients(method, dtype, seed):
    with tuned_kernels():
        for case, rules, block in volumes(method, dtype, seed, ["ties", "tame"]):
            check_backward(case, method, rules | {"tie_order": "cf"[block % 2]}, block)
