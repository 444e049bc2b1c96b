"""Every method against the oracle, over shapes, types, windows and memory layouts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import poolcli
from tests import oracle
from tests.strategies import cases, rules, voxels

METHODS = ["avg", "max", "min", "sum", "median", "mode", "percentile", "lp"]
GRADIENTS = ["avg", "sum", "max", "min", "lp"]


def check_forward(case, method, options, **settings):
    expected = oracle.pool(case.x, case.windows, method, **options)
    limits = np.iinfo(np.int64 if case.x.dtype.kind == "i" else np.uint64)
    is_integer_sum = method == "sum" and case.x.dtype.kind != "f"
    if is_integer_sum and not all(limits.min <= value <= limits.max for value in expected[0].ravel()):
        with pytest.raises(poolcli.PoolError, match="overflows 64 bits"):
            poolcli.pool(case.x, method, **case.options, **options, **settings)
        return
    oracle.assert_matches(poolcli.pool(case.x, method, **case.options, **options, **settings), expected)


def check_backward(case, method, options, **settings):
    dzdy = voxels([len(along) for along in case.windows], "f8", 1, "tame")
    dzdx = poolcli.pool_backward(case.x, dzdy, method, **case.options, **options, **settings)
    expected = oracle.backward(case.x, dzdy, case.windows, method, **options)
    np.testing.assert_allclose(dzdx, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("method", METHODS)
@given(data=st.data())
def test_pooling_equals_the_oracle(method, data):
    case = data.draw(cases(most_work=3000 if method == "lp" else 20_000))
    check_forward(case, method, data.draw(rules(method)))


@pytest.mark.parametrize("method", GRADIENTS)
@given(data=st.data())
def test_gradients_equal_the_oracle(method, data):
    case = data.draw(cases(flavours=("ties", "tame")) if method == "lp" else cases())
    options = data.draw(rules(method)) | {"tie_order": data.draw(st.sampled_from("cf"))}
    check_backward(case, method, options)
