"""Outputs and gradients recorded from brainstate, MatConvNet, PyTorch and ONNX Runtime."""

import json

import numpy as np
import pytest

import poolcli
from poolcli import compat
from tests.command import invoke
from tests.conftest import TEST_DATA

pytestmark = pytest.mark.slow

LISTING = TEST_DATA / "reference" / "cases.json"
CASES = [
    case
    for case in (json.loads(LISTING.read_text()) if LISTING.is_file() else [])
    # The others follow rules for uneven windows and for norms that poolcli does not offer.
    if case.get("adaptive_rule") != "array_split" and case.get("lp_rule", "sum_abs") == "sum_abs"
]
NATIVE_NAMES = {
    **dict.fromkeys(("kernel_size", "POOL", "kernel_shape"), "kernel"),
    **dict.fromkeys(("stride", "Stride", "strides"), "stride"),
    **dict.fromkeys(("padding", "Pad", "pads", "auto_pad"), "padding"),
    **dict.fromkeys(("dilation", "dilations"), "dilation"),
    **dict.fromkeys(("norm_type", "p"), "power"),
    "output_size": "size",
    "channel_axis": "channel-axis",
}


def cases(*sources, having="x"):
    chosen = [
        case for case in CASES if (case["source"] in sources or not sources) and having in case["arrays"]
    ]
    return pytest.mark.parametrize("case", chosen, ids=[case["id"] for case in chosen])


@pytest.fixture(scope="module")
def recorded(reference):
    with np.load(reference / "arrays.npz") as arrays:
        yield arrays


@pytest.fixture
def arrays(recorded, case):
    return {name: recorded[f"{case['id']}/{name}"] for name in case["arrays"]}


def check(case, result, expected):
    np.testing.assert_allclose(result, expected, rtol=case["rtol"], atol=case["atol"], strict=True)


def native_arguments(case):
    return {name: value for name, value in case["native"]["args"].items() if name != "return_indices"}


def test_no_case_is_left_out(reference):
    assert len(CASES) == 106


def pool_options(case, arrays):
    spatial = iter("zyx"[-len(case["axes"]) :])
    return {
        "axes": "".join(next(spatial) if axis in case["axes"] else "n" for axis in range(arrays["x"].ndim)),
        "size": case.get("output_size"),
        "weights": "equal",
        "padding": case.get("pad"),
        "power": case.get("p"),
        "ceil": case["ceil_mode"],
        "tie_order": case.get("tie_order"),
        **{name: case.get(name) for name in ("kernel", "stride", "dilation", "count_pad")},
    }


@cases()
def test_pool_and_pool_backward(case, arrays):
    options = pool_options(case, arrays)
    check(case, poolcli.pool(arrays["x"], case["method"], **options), arrays["y"])
    if "dx" in arrays:
        check(case, poolcli.pool_backward(arrays["x"], arrays["dy"], case["method"], **options), arrays["dx"])


@cases("brainstate")
def test_brainstate_layers(case, arrays):
    layer = getattr(compat, case["native"]["op"].rpartition(".")[2])(**native_arguments(case))
    check(case, layer(arrays["x"]), arrays["y"])


@cases("torch", having="indices")
def test_pytorchs_indices(case, arrays):
    y, indices = poolcli.pool(arrays["x"], "max", return_indices=True, **pool_options(case, arrays))
    check(case, y, arrays["y"])
    np.testing.assert_array_equal(indices, arrays["indices"], strict=True)


@cases("brainstate", having="indices")
def test_brainstates_indices(case, arrays):
    y, indices = getattr(compat, case["native"]["op"].rpartition(".")[2])(**case["native"]["args"])(
        arrays["x"]
    )
    check(case, y, arrays["y"])
    np.testing.assert_array_equal(indices, arrays["indices"], strict=True)


@cases("matconvnet")
def test_vl_nnpool(case, arrays):
    options = {name.lower(): value for name, value in native_arguments(case).items()}
    check(case, compat.vl_nnpool(arrays["x"], **options), arrays["y"])
    check(case, compat.vl_nnpool(arrays["x"], dzdy=arrays["dy"], **options), arrays["dx"])


def preset_flags(case):
    """Only what the framework's own call said, so that the preset has to supply the rest."""
    count = len(case["axes"])
    flags = ["--method", case["method"], "--preset", case["source"]]
    if case["source"] in ("brainstate", "torch"):
        flags += ["--dims", count]  # These have it in the function's name.
    for name, value in native_arguments(case).items():
        if name == "ceil_mode":
            flags.append("--ceil" if value else "--no-ceil")
        elif name == "count_include_pad":
            flags.append("--count-pad" if value else "--no-count-pad")
        elif name != "Method":
            if name == "pads":
                value = np.reshape(value, (2, count)).T
            elif np.ndim(value) == 2:
                value = np.broadcast_to(value, (count, 2))
            flags += [f"--{NATIVE_NAMES[name]}", *np.ravel(value).tolist()]
    return flags


@cases()
def test_the_command_with_a_preset(case, arrays, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", arrays["x"])
    invoke("pool", *preset_flags(case), "x.npy", "y.npy")
    check(case, np.load("y.npy"), arrays["y"])
    if "dx" in arrays:
        np.save("dy.npy", arrays["dy"])
        invoke("backward", *preset_flags(case), "x.npy", "dy.npy", "dx.npy")
        check(case, np.load("dx.npy"), arrays["dx"])
