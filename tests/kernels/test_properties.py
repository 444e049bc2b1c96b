"""Every method against the oracle, over shapes, types, windows and memory layouts.

These volumes are small, and so share the general kernels. test_tuned.py covers the others.
"""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import poolcli
from tests import oracle
from tests.kernels.guarded import assert_same_bits, in_blocks
from tests.strategies import cases, rules, voxels

METHODS = ["avg", "max", "min", "sum", "median", "mode", "percentile", "lp"]
GRADIENTS = ["avg", "sum", "max", "min", "lp"]
BLOCKS = st.sampled_from([2, 3, 7, 1000])

pytestmark = pytest.mark.filterwarnings("ignore::poolcli.PoolWarning", "ignore::RuntimeWarning")


def check_forward(case, method, options, block=None, device=None):
    expected = oracle.pool(case.x, case.windows, method, **options)
    limits = np.iinfo(np.int64 if case.x.dtype.kind == "i" else np.uint64)
    is_integer_sum = method == "sum" and case.x.dtype.kind != "f"
    if is_integer_sum and not all(limits.min <= value <= limits.max for value in expected[0].ravel()):
        with pytest.raises(poolcli.PoolError, match="overflows 64 bits"):
            poolcli.pool(case.x, method, device=device, **case.options, **options)
        return
    result = poolcli.pool(case.x, method, device=device, **case.options, **options)
    oracle.assert_matches(result, expected)
    if block:
        assert_same_bits(in_blocks([case.x], method, case.options | options, block), result)


def check_backward(case, method, options, block=None, device=None):
    dzdy = voxels([len(along) for along in case.windows], "f8", 1, "tame")
    dzdx = poolcli.pool_backward(case.x, dzdy, method, device=device, **case.options, **options)
    expected = oracle.backward(case.x, dzdy, case.windows, method, **options)
    np.testing.assert_allclose(dzdx, expected, rtol=1e-10, atol=1e-10)
    if block:
        assert_same_bits(in_blocks([case.x, dzdy], method, case.options | options, block), dzdx)


@pytest.mark.parametrize("method", METHODS)
@given(case=cases(dtypes=["f4", "i2"], most_work=2000), block=BLOCKS, data=st.data())
@pytest.mark.slow
def test_every_window_equals_the_oracle(method, case, block, data):
    check_forward(case, method, data.draw(rules(method, skipping=False)), block)


@pytest.mark.parametrize("method", GRADIENTS)
@given(data=st.data())
@pytest.mark.slow
def test_every_window_s_gradient_equals_the_oracle(method, data):
    flavours = ("ties", "tame") if method == "lp" else ("mixed", "ties", "tame")
    case = data.draw(cases(dtypes=["f4"], flavours=flavours, most_work=2000))
    options = data.draw(rules(method, skipping=False)) | {"tie_order": data.draw(st.sampled_from("cf"))}
    check_backward(case, method, options, data.draw(BLOCKS))


@pytest.mark.parametrize("method", ["avg", "sum"])
@given(case=cases(dtypes=["f8"], flavours=["tame"]), count_pad=st.booleans())
def test_the_gradient_of_a_linear_method_is_its_transpose(method, case, count_pad):
    y = poolcli.pool(case.x, method, count_pad=count_pad, **case.options)
    dzdy = voxels(y.shape, "f8", 2, "tame")
    dzdx = poolcli.pool_backward(case.x, dzdy, method, count_pad=count_pad, **case.options)
    assert np.sum(y * dzdy) == pytest.approx(np.sum(case.x * dzdx), abs=1e-7)


@pytest.mark.parametrize(
    ("method", "options"), [("max", {}), ("min", {}), ("lp", {}), ("lp", {"power": 3.5})]
)
@given(case=cases(dtypes=["f8"], flavours=["tame"], most_work=2000))
@pytest.mark.slow
def test_gradients_match_finite_differences(method, options, case):
    options = options | case.options
    dzdy = voxels([len(along) for along in case.windows], "f8", 2, "tame")
    direction, step = voxels(case.x.shape, "f8", 3, "tame"), 1e-8
    ahead, behind = (poolcli.pool(case.x + sign * step * direction, method, **options) for sign in (1, -1))
    slope = np.sum(poolcli.pool_backward(case.x, dzdy, method, **options) * direction)
    assert np.sum((ahead - behind) * dzdy) / (2 * step) == pytest.approx(slope, rel=1e-4, abs=1e-3)


@pytest.mark.parametrize("method", ["mean", "min", "max", "median", "mode"])
@pytest.mark.parametrize("dtype", ["i2", "u8"])
@given(
    shape=st.lists(st.integers(0, 9).map(lambda n: 2 * n + 1), min_size=3, max_size=3),
    factors=st.lists(st.integers(1, 7), min_size=3, max_size=3),
    flavour=st.sampled_from(["mixed", "ties"]),
)
def test_factor_equals_tensorstore(method, dtype, shape, factors, flavour):
    import tensorstore

    x = voxels(shape, dtype, 4, flavour)
    expected = tensorstore.downsample(tensorstore.array(x), factors, method).read().result()
    ties = {"ties": "smallest"} if method == "mode" else {}
    result = poolcli.pool(x, method.replace("mean", "avg"), factor=factors, axes="zyx", **ties)
    assert_same_bits(result, expected)
