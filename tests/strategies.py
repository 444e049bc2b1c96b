"""Random arrays and windows, as keywords for poolcli beside the same windows for the oracle."""

import math
from typing import NamedTuple

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from tests import oracle

INTEGERS = ["u1", "i1", "u2", ">i2", "u4", "i4", "u8", ">i8"]
FLOATS = ["f2", "f4", ">f4", "f8"]
TYPES = ["?", *INTEGERS, *FLOATS]


class Case(NamedTuple):
    x: np.ndarray
    options: dict
    windows: list


def voxels(shape, dtype, seed, flavour="mixed"):
    """`tame`: small and distinct. `ties`: few values. `mixed`: the whole range, with every special value."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(seed)
    native = dtype.newbyteorder("=")
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if flavour == "ties":
        return rng.integers(0, 3, shape).astype(dtype)
    if flavour == "tame":
        return (rng.normal(size=shape) * 9 if dtype.kind == "f" else rng.integers(0, 99, shape)).astype(dtype)
    if dtype.kind == "f":
        limits = np.finfo(native)
        specials = [
            np.nan,
            np.inf,
            -np.inf,
            *[limits.max, limits.min] * 3,
            limits.smallest_subnormal,
            -0.0,
            1,
            1,
        ]
        values = (rng.normal(size=shape) * 100).astype(native)
    else:
        limits = np.iinfo(native)
        specials = [limits.min, limits.max, limits.max, limits.max - 1, 0, 1]
        values = rng.integers(limits.min, limits.max, shape, native, endpoint=True)
    special = rng.random(shape) < rng.choice([0.02, 0.3, 1])
    chosen = rng.choice(np.array(specials, native), rng.integers(1, 5))
    return np.where(special, rng.choice(chosen, shape), values).astype(dtype)


def laid_out(x, layout):
    """The same values in another memory layout."""
    if layout == "strided":
        return np.repeat(x, 2, axis=-1)[..., ::2]
    if layout == "reversed":
        return np.flip(np.flip(x, 0).copy(), 0)
    if layout == "rolled":
        return np.moveaxis(np.moveaxis(x, 0, -1).copy(), -1, 0)
    return np.asarray(x, order=layout)


@st.composite
def _sliding_axis(draw, length, ceil, longest):
    kernel, stride = draw(st.integers(1, longest)), draw(st.sampled_from([1, 1, 2, 2, 3, 5]))
    dilation = draw(st.sampled_from([1, 1, 1, 2, 3]))
    extent = dilation * (kernel - 1) + 1
    low = draw(st.integers(0, extent - 1))
    high = draw(st.integers(min(max(extent - length - low, 0), extent - 1), extent - 1))
    windows = oracle.sliding(length, kernel, stride, dilation, (low, high), ceil)
    assume(windows and all(real for real, _ in windows))
    return kernel, stride, dilation, (low, high), windows


@st.composite
def cases(draw, dtypes=TYPES, flavours=("mixed", "ties", "tame"), most_work=20_000):
    axes = draw(st.sampled_from(["x", "yx", "zyx", "zyx", "nx", "xc", "yxc", "zcyx", "nzyxc", "xyzt", "yxn"]))
    longest = {1: 40, 2: 24, 3: 9}.get(len(axes), 5)
    shape = [draw(st.integers(1, longest)) for _ in axes]
    if len(axes) < 4 and draw(st.integers(0, 3)) == 0:
        shape[draw(st.integers(0, len(axes) - 1))] = draw(st.integers(64, 90))
    pooled = [axis for axis, letter in enumerate(axes) if letter in "xyz"]
    windows = [oracle.sliding(length, 1) for length in shape]
    options = {"axes": axes}
    if draw(st.integers(0, 4)) == 0:
        options["weights"] = "equal"
        options["size"] = [draw(st.integers(1, shape[axis] + 3)) for axis in pooled]
        options["weights"] = "equal"
        for axis, size in zip(pooled, options["size"], strict=True):
            windows[axis] = oracle.adaptive(shape[axis], size)
    else:
        options["ceil"] = draw(st.booleans())
        most = draw(st.sampled_from([2, 3, 4, {1: 30, 2: 13, 3: 7}[len(pooled)]]))
        drawn = [draw(_sliding_axis(shape[axis], options["ceil"], most)) for axis in pooled]
        *columns, drawn_windows = zip(*drawn, strict=True)
        options |= dict(zip(("kernel", "stride", "dilation", "padding"), map(list, columns), strict=True))
        for axis, along in zip(pooled, drawn_windows, strict=True):
            windows[axis] = along
    assume(math.prod(sum(len(real) for real, _ in along) for along in windows) <= most_work)
    x = voxels(
        shape, draw(st.sampled_from(dtypes)), draw(st.integers(0, 999)), draw(st.sampled_from(flavours))
    )
    layout = draw(st.sampled_from(["C", "C", "F", "strided", "reversed", "rolled"]))
    return Case(laid_out(x, layout), options, windows)


@st.composite
def rules(draw, method, skipping=True):
    """The options that say which voxels count, and the method's own."""
    skips = [{}, {"nan": "omit"}, {"ignore": 1}, {"nan": "omit", "ignore": 1}] if skipping else []
    options = draw(st.sampled_from([{}, *skips]))
    if method == "avg":
        return options | {"count_pad": draw(st.booleans())}
    if method == "lp":
        return options | {"power": draw(st.sampled_from([1, 2, 2, 3, 0.5, 1.5, 40]))}
    if method == "mode":
        return options | draw(st.sampled_from([{}, {"tie_order": "f"}, {"ties": "smallest"}]))
    if method == "percentile":
        return options | {"percent": draw(st.sampled_from([0, 10, 29, 33.3, 75, 100]))}
    return options
