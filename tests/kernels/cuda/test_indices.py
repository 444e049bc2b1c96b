"""Winners' indices, the gradient from them and unpooling, on the host's arrays and the GPU's."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import poolcli
from poolcli.kernels.cuda import steps
from poolcli.run.calls import Call
from poolcli.run.device_arrays import run_on_device_arrays
from tests import oracle
from tests.kernels.cuda.test_device_arrays import VIEWS, Mirrored, mirrored  # noqa: F401
from tests.kernels.cuda.test_oracle import LONG_WINDOWS, MOST_WORK, fewer
from tests.kernels.guarded import assert_same_bits
from tests.kernels.test_indices import GRIDS, check_indices, unpooled
from tests.strategies import Case, cases, rules, voxels

pytestmark = [pytest.mark.filterwarnings("ignore::poolcli.PoolWarning"), pytest.mark.usefixtures("mirrored")]


@pytest.mark.parametrize("method", ["max", "min"])
@fewer
@given(data=st.data())
def test_indices_equal_the_oracle(method, data):
    case = data.draw(cases(most_work=MOST_WORK))
    assume(case.x.size <= MOST_WORK)
    rule = data.draw(rules(method)) | {"tie_order": data.draw(st.sampled_from("cf"))}
    check_indices(case, method, rule, device="cuda")


@pytest.mark.parametrize("name", LONG_WINDOWS)
def test_indices_of_long_windows(name):
    shape, window, windows = LONG_WINDOWS[name]
    case = Case(voxels(shape, "f4", 3, "ties"), window | {"axes": "zyx"[-len(shape) :]}, windows)
    check_indices(case, "min", {"ignore": 1, "tie_order": "f"}, device="cuda")


@pytest.mark.parametrize("kernel", [(3, 3, 3), (1, 6, 6), (6, 1, 6)])
def test_indices_in_pieces(kernel, monkeypatch):
    monkeypatch.setattr(steps, "PIECE_BYTES", 2048)
    monkeypatch.setattr(steps, "_LEAST_WINDOWS", 1)
    x = voxels((7, 8, 9), "i2", 0, "ties")
    windows = [oracle.sliding(length, size) for length, size in zip(x.shape, kernel, strict=True)]
    check_indices(Case(x, {"kernel": kernel, "axes": "zyx"}, windows), "max", {}, device="cuda")


@pytest.mark.parametrize("name", ["transposed", "strided"])
@pytest.mark.parametrize("options", GRIDS)
def test_indices_on_the_gpu_on_any_grid(name, options):
    view, x, options = VIEWS[name], voxels((4, 7, 7, 5), "f4", 0, "ties"), options | {"axes": "czyx"}
    expected = poolcli.pool(view(x), "max", return_indices=True, device="cpu", **options)
    y, indices = poolcli.pool(Mirrored(x, view), "max", return_indices=True, **options)
    assert_same_bits(y.get(), expected[0])
    assert_same_bits(indices.get(), expected[1])
    dzdy, options = voxels(expected[0].shape, "f4", 1, "tame"), options | {"dtype": None}
    call = Call("saved backward", "max", options, view(x).shape)
    (dzdx,) = run_on_device_arrays(call, [indices, Mirrored(dzdy)]).results
    assert_same_bits(dzdx.get(), poolcli.pool_backward(view(x), dzdy, "max", device="cpu", **options))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize(("dtype", "axes"), [("f4", "zyx"), ("?", "ycx"), ("c16", "yxc"), ("f2", "nnx")])
def test_of_equal_indices_the_last_counts(view, dtype, axes):
    pooled = [axis for axis, letter in enumerate(axes) if letter in "xyz"]
    y = voxels((3, 4, 7), "f4", 0, "tame").astype(dtype)
    indices = np.random.default_rng(0).integers(-1, 3 ** len(pooled), y.shape, "i4")
    shape = tuple(3 if axis in pooled else length for axis, length in enumerate(view(y).shape))
    result = poolcli.unpool(Mirrored(view(y).copy()), Mirrored(indices, view), shape, axes=axes, kernel=1)
    assert_same_bits(result.get(), unpooled(view(y), view(indices), shape, pooled))


@pytest.mark.parametrize("index", [6, -2, -(2**63)])
def test_bad_indices_are_refused(index):
    with pytest.raises(poolcli.DataError, match=f"index {index} lies outside the 6 voxels"):
        poolcli.unpool(Mirrored(np.ones(2)), Mirrored(np.int64([0, index])), 6)
