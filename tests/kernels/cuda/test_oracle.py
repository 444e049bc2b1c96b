"""Every method against the oracle and the public reference cases, through the Python interface."""

import json
import math

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import poolcli
from tests import oracle
from tests.kernels.cuda.support import IS_SIMULATED
from tests.kernels.test_properties import GRADIENTS, METHODS, check_backward, check_forward
from tests.strategies import Case, cases, rules, voxels

pytestmark = pytest.mark.filterwarnings("ignore::poolcli.PoolWarning")

# The simulator is slow for each voxel, and a GPU for each new kernel.
MOST_WORK = 1500 if IS_SIMULATED else 20_000
fewer = settings(max_examples=settings().max_examples * (3 if IS_SIMULATED else 1) // 4)


@pytest.mark.parametrize("method", METHODS)
@fewer
@given(data=st.data())
def test_pooling_equals_the_oracle(method, data):
    case = data.draw(cases(most_work=MOST_WORK))
    if method in ("median", "mode", "percentile"):
        assume(math.prod(max(len(real) for real, _ in along) for along in case.windows) <= 36)
    try:
        check_forward(case, method, data.draw(rules(method)), device="cuda")
    except poolcli.DataError as error:  # The limit counts taps that padding hides from the oracle.
        assume("up to 64 voxels" not in str(error))
        raise


@pytest.mark.parametrize("method", GRADIENTS)
@fewer
@given(data=st.data())
def test_gradients_equal_the_oracle(method, data):
    flavours = ("ties", "tame") if method == "lp" else ("mixed", "ties", "tame")
    case = data.draw(cases(flavours=flavours, most_work=MOST_WORK))
    assume(case.x.size <= MOST_WORK)
    options = data.draw(rules(method)) | {"tie_order": data.draw(st.sampled_from("cf"))}
    check_backward(case, method, options, device="cuda")


LONG_WINDOWS = {
    "whole": ((2, 1100), {"factor": (2, 1100)}, oracle.by_factor((2, 1100), (2, 1100))),
    "ragged": ((3, 150), {"factor": (1, 70)}, oracle.by_factor((3, 150), (1, 70))),
    "adaptive": (
        (200, 2),
        {"size": (3, 1), "weights": "equal"},
        [oracle.adaptive(200, 3), oracle.adaptive(2, 1)],
    ),
    "overlapping": ((80,), {"kernel": 70, "padding": 5}, [oracle.sliding(80, 70, padding=(5, 5))]),
    "separable": ((7, 8, 8), {"kernel": 6}, [oracle.sliding(length, 6) for length in (7, 8, 8)]),
}


@pytest.mark.parametrize("name", LONG_WINDOWS)
@pytest.mark.parametrize(
    ("method", "dtype", "options"),
    [
        ("avg", "f8", {"nan": "omit"}),
        ("avg", "i8", {}),
        ("min", "f4", {"ignore": 1}),
        ("lp", "f8", {"power": 3}),
    ],
)
def test_long_windows(name, method, dtype, options):
    shape, window, windows = LONG_WINDOWS[name]
    check_forward(Case(voxels(shape, dtype, 3), window, windows), method, options, device="cuda")
    check_backward(Case(voxels(shape, dtype, 3, "ties"), window, windows), method, options, device="cuda")


@pytest.mark.parametrize("tie_order", "cf")
@pytest.mark.parametrize(
    ("shape", "kernel", "stride", "padding"),
    [
        ((6, 7, 8), (3, 3, 3), (2, 2, 2), 1),
        ((7, 6, 4), (3, 5, 3), (2, 3, 2), 0),  # The last voxel of a row is in no window.
        ((7, 6, 7), (4, 4, 4), (1, 1, 1), 1),
        ((8, 5, 8), (6, 2, 5), (1, 3, 2), 0),
    ],
)
def test_winners_of_overlapping_windows(shape, kernel, stride, padding, tie_order):
    """Voxels gather in pairs where the stride allows, and an axis at a time where many windows hold them."""
    windows = [
        oracle.sliding(*sizes, padding=(padding, padding))
        for sizes in zip(shape, kernel, stride, strict=True)
    ]
    case = Case(
        voxels(shape, "f4", 5, "ties"), {"kernel": kernel, "stride": stride, "padding": padding}, windows
    )
    check_backward(case, "max", {"tie_order": tie_order, "ignore": 1}, device="cuda")


@pytest.mark.parametrize("method", ["median", "mode"])
def test_selection_takes_64_voxels_and_no_more(method):
    x = voxels((5, 8, 8), "u2", 0, "tame")
    check_forward(Case(x, {"factor": 4}, oracle.by_factor(x.shape, (4, 4, 4))), method, {}, device="cuda")
    with pytest.raises(poolcli.DataError, match="up to 64 voxels, and these have 80"):
        poolcli.pool(x, method, factor=(5, 4, 4), device="cuda")


def test_a_mean_of_finite_values_is_finite():
    x = np.full(200, np.finfo("f8").max)
    for factor in (4, 100):
        np.testing.assert_allclose(poolcli.pool(x, "avg", factor=factor, device="cuda"), x[0], rtol=1e-14)


def _reference_options(case, ndim):
    letters = "zyx"[-len(case["axes"]) :]
    order = np.argsort(case["axes"])
    pooled, others = iter(letters), iter("nct")
    options = {"axes": "".join(next(pooled if axis in case["axes"] else others) for axis in range(ndim))}
    names = {
        "kernel": "kernel",
        "stride": "stride",
        "dilation": "dilation",
        "pad": "padding",
        "output_size": "size",
    }
    options |= {names[key]: [case[key][at] for at in order] for key in names if key in case}
    if "kernel" in case:
        options["ceil"] = case["ceil_mode"]
    else:
        options["weights"] = "equal"
    if case["method"] == "lp":
        options["power"] = case["p"]
    return options | {"count_pad": case["count_pad"], "tie_order": case.get("tie_order", "c")}


@pytest.mark.parametrize("part", range(12))
def test_reference_cases(reference, part):
    """But for those where the source has its own rule for adaptive windows or for a norm, or a known quirk."""
    chosen = [
        case
        for case in json.loads((reference / "cases.json").read_text())
        if case.get("adaptive_rule", "floor_ceil") == "floor_ceil"
        and case.get("lp_rule", "sum_abs") == "sum_abs"
        and "quirk" not in case
    ]
    with np.load(reference / "arrays.npz") as arrays:
        for case in chosen[part::12]:
            held = {name: arrays[f"{case['id']}/{name}"] for name in case["arrays"]}
            options = _reference_options(case, held["x"].ndim) | {"method": case["method"], "device": "cuda"}
            limits = {"rtol": case["rtol"], "atol": case["atol"], "err_msg": case["id"]}
            np.testing.assert_allclose(poolcli.pool(held["x"], **options), held["y"], **limits)
            if "dx" in held:
                dzdx = poolcli.pool_backward(held["x"], held["dy"], **options)
                np.testing.assert_allclose(dzdx, held["dx"], **limits | {"rtol": 1e-5, "atol": 1e-5})
