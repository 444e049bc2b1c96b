"""Any grid, against dense matrices of exact weights."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import poolcli
from poolcli.kernels.devices import make_step
from poolcli.model.grid import tiles
from poolcli.model.volume import Volume, whole
from poolcli.model.window import input_region
from poolcli.plan.levels import plan_pooling
from tests import oracle
from tests.kernels.guarded import assert_same_bits, in_blocks, tuned_kernels
from tests.planning import parsed

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::poolcli.PoolWarning")]

STEPS = [Fraction(text) for text in ("1", "2", "3", "0.4", "0.5", "1.25", "1.5", "2.27", "4.75", "11")]


@st.composite
def grids(draw, most_voxels=500):
    """A shape, the options for a grid, and each axis' length, count, start and step."""
    axes = draw(st.sampled_from(["x", "yx", "zyx", "zyx", "yxc", "tzyx", "xyn"]))
    shape = [draw(st.integers(1, 3 if letter not in "xyz" else 6)) for letter in axes]
    longest = axes.index(draw(st.sampled_from([letter for letter in axes if letter in "xyz"])))
    shape[longest] = draw(st.integers(1, max(min(most_voxels * shape[longest] // math.prod(shape), 45), 1)))
    form = draw(st.sampled_from(["factor", "size", "voxel_size", "both"]))
    steps, sizes, grid = {}, {}, []
    for letter, length in zip(axes, shape, strict=True):
        if letter not in "xyz":
            grid.append((length, length, 0, 1))
            continue
        step, size = draw(st.sampled_from(STEPS)), draw(st.integers(1, length + 3))
        steps[letter], sizes[letter] = step, size
        if form == "size":
            grid.append((length, size, 0, Fraction(length, size)))
        elif form == "both":
            grid.append((length, size, (length - size * step) / 2, step))
        else:
            grid.append((length, math.ceil(length / step), 0, step))
    options = {"factor": steps} if form == "factor" else {"size": sizes} if form == "size" else {}
    if not options:
        options = {
            "voxel_size": {letter: float(step * 100) for letter, step in steps.items()},
            "spacing": 100,
        }
        options |= {"size": sizes} if form == "both" else {}
    return tuple(shape), options | {"axes": axes}, grid


def matrices(grid, method, **rule):
    return [oracle.grid_matrix(*axis, method, **rule) for axis in grid]


def by_size(shape, size, method, **rule):
    return matrices([(*pair, 0, Fraction(*pair)) for pair in zip(shape, size, strict=True)], method, **rule)


def noise(shape, dtype, seed, specials=()):
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "f":
        values = random.normal(0, 100, shape)
    else:
        limits = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        values = random.integers(*limits, shape, "u8" if dtype.kind == "u" else "i8", endpoint=True)
    for special in specials:
        values[random.random(shape) < 0.15] = special
    return values.astype(dtype)


def assert_within_bound(result, expected):
    """An integer is a value within the bound, held to its type's range and rounded."""
    if result.dtype.kind == "f":
        return oracle.assert_matches(result, expected)
    limits = np.iinfo(result.dtype)
    for got, exact, magnitude in zip(
        result.ravel().tolist(), *(each.ravel() for each in expected), strict=True
    ):
        assert abs(got - min(max(exact, limits.min), limits.max)) <= 0.5 + 1e-14 * magnitude
    return None


@pytest.mark.parametrize(
    ("values", "method", "options", "result"),
    [
        ([10, 20, 30, 40, 50], "avg", {"size": 2}, [18, 42]),
        ([10.0, 20, 30, 40, 50], "avg", {"size": 2}, [18, 42]),
        ([10, 20, 30, 40, 50], "sum", {"size": 2}, [45, 105]),
        ([10, 20, 30, 40, 50], "avg", {"size": 2, "weights": "equal"}, [20, 40]),
        ([10, 20, 30, 40, 50], "avg", {"size": 2, "preset": "torch"}, [20, 40]),
        ([0.0, 40], "avg", {"size": 4}, [0, 10, 30, 40]),
        ([1, 2, 3, 4, 5], "nearest", {"factor": 2}, [1, 3, 5]),
        ([1, 2, 3, 4, 5], "nearest", {"factor": 3}, [2, 5]),
        ([1, 2, 3, 4, 5], "nearest", {"kernel": 3, "stride": 2, "padding": 1}, [1, 3, 5]),
        ([7, 0, 0, 7], "mode", {"factor": 2}, [7, 0]),
        (
            [1, 2, 3, 4],
            "max",
            {"spacing": 1, "voxel_size": 1, "size": 8, "fill": 9},
            [9, 9, 1, 2, 3, 4, 9, 9],
        ),
    ],
)
def test_small_cases(values, method, options, result):
    assert poolcli.pool(np.array(values), method, **options).tolist() == result


@settings(max_examples=settings().max_examples * 2)
@given(
    grid=grids(),
    dtype=st.sampled_from(["f4", "f4", "i2", "f8", "i8", "u8", "?"]),
    method=st.sampled_from(
        [("avg", None), ("avg", None), ("sum", None), ("avg", "gaussian"), ("avg", "lanczos")]
    ),
    skipping=st.sampled_from([{}, {}, {"ignore": 1}, {"nan": "omit"}, {"nan": "omit", "ignore": 1}]),
    seed=st.integers(0, 9),
)
def test_means_and_sums(grid, dtype, method, skipping, seed):
    (shape, options, axes), (method, filter) = grid, method
    filter = "gaussian" if filter and skipping else filter  # Lanczos' weights may cancel, and then give way.
    specials = [np.nan, np.inf][: seed % 3] if dtype[0] == "f" else []
    x = noise(shape, dtype, seed, [*specials, *[1] * ("ignore" in skipping)])
    if method == "sum" and x.itemsize == 8 and dtype != "f8":
        x //= 2**20
    result = poolcli.pool(x, method, filter=filter, **options, **skipping)
    exact, magnitudes = oracle.resample(x, matrices(axes, method, filter=filter), method, **skipping)
    # The oracle's filters have float weights too.
    assert_within_bound(result, (exact, magnitudes * (1000 if filter and x.itemsize == 8 else 1)))


def test_lanczos_divides_by_the_weights_that_are_left():
    x = np.random.default_rng(0).random((12, 20), "f4")
    x[3, 4] = x[9, 11] = np.nan
    axes = [(12, 5, 0, Fraction(12, 5)), (20, 9, 0, Fraction(20, 9))]
    expected = oracle.resample(x, matrices(axes, "avg", filter="lanczos"), "avg", nan="omit")
    assert_within_bound(poolcli.pool(x, "avg", size=(5, 9), filter="lanczos", nan="omit"), expected)


@pytest.mark.parametrize("dtype", ["u1", "i1", ">u2", "u4", "i4", "f2", ">f4"])
def test_the_other_types(dtype):
    x = noise((5, 6, 37), dtype, 0)
    result = poolcli.pool(x, "avg", size=(3, 4, 17), filter="lanczos")
    assert result.dtype == x.dtype.newbyteorder("=")
    assert_within_bound(
        result, oracle.resample(x, by_size(x.shape, (3, 4, 17), "avg", filter="lanczos"), "avg")
    )


@settings(max_examples=settings().max_examples * 2)
@given(
    grid=grids(),
    dtype=st.sampled_from(["u2", "f4"]),
    method=st.sampled_from(["mode", "mode", "mode", "nearest", "max", "median", "lp"]),
    rule=st.sampled_from([{}, {"tie_order": "f"}, {"ties": "smallest"}, {"ignore": 1}, {"weights": "equal"}]),
    seed=st.integers(0, 9),
)
def test_the_methods_that_do_not_weigh_and_the_mode(grid, dtype, method, rule, seed):
    shape, options, axes = grid
    x = (
        np.random.default_rng(seed)
        .choice([0, 1, 2, 3, 700], shape, p=[[0.2] * 5, [0.05] * 4 + [0.8]][seed % 2])
        .astype(dtype)
    )
    if dtype == "f4" and seed > 5:
        x.flat[seed % x.size] = np.nan
    rule = {name: value for name, value in rule.items() if method == "mode" or name != "ties"}
    weights = matrices(axes, method, weights=rule.get("weights"))
    result = poolcli.pool(np.asarray(x, order="CF"[seed % 3 == 0]), method, fill=5, **options, **rule)
    oracle.assert_matches(result, oracle.resample(x, weights, method, fill=5, **rule))


@pytest.mark.parametrize("taps", range(1, 11))
def test_any_number_of_rows_in_a_window_and_any_length_of_line(taps):
    for length in (15, 16, 17, 32, 45):
        shape = (2 * taps - 1 + (taps == 1), 3, length)
        x, size = noise(shape, "f4", length), (2, 2, 11)
        x[0, 0, 5] = np.inf  # Beside a window too, where its weight is 0.
        expected = oracle.resample(x, by_size(shape, size, "avg"), "avg")
        assert_within_bound(poolcli.pool(x, "avg", size=size), expected)


@pytest.mark.parametrize("size", [(3, 9, 17), (3, 2, 17), (3, 21, 17), (7, 9, 17), (2, 9, 50)])
def test_the_sums_that_large_volumes_get(size):
    x = noise((3, 21, 37), "f4", 0)
    x[1, 4, 20], x[2, 9, 3] = np.nan, -np.inf
    with tuned_kernels():
        result = poolcli.pool(x, "avg", size=size)
        assert_same_bits(in_blocks([x], "avg", {"size": size}, 8), result)
    assert_within_bound(result, oracle.resample(x, by_size(x.shape, size, "avg"), "avg"))


@pytest.mark.parametrize(
    ("dtype", "rule"), [("u2", {}), ("u2", {"ignore": 1}), ("f4", {}), (">f4", {"ties": "smallest"})]
)
def test_the_mode_of_segments_that_meet_in_a_window(dtype, rule):
    random = np.random.default_rng(0)
    for size in ((4, 5, 18), (6, 8, 16), (2, 3, 7)):
        x = np.kron(random.integers(0, 5, (5, 6, 14)), np.ones((2, 2, 3)))[:9, :, :40].astype(dtype)
        if x.dtype.kind == "f":
            x[(x == 0) & (random.random(x.shape) < 0.5)] = -0.0  # One label, stored in two ways.
            x[3, 3, 3] = np.nan
        with tuned_kernels():
            result = poolcli.pool(x, "mode", size=size, **rule)
            assert_same_bits(in_blocks([x], "mode", {"size": size, **rule}, 5), result)
        oracle.assert_matches(result, oracle.resample(x, by_size(x.shape, size, "mode"), "mode", **rule))


@pytest.mark.parametrize("filter", [None, "gaussian", "lanczos"])
@pytest.mark.parametrize(
    "value",
    [np.float32(0.1), np.float64(0.1), np.float64(1.7e308), np.int64(2**62 + 1), np.uint64(2**64 - 1)],
)
def test_a_constant_stays_constant(value, filter):
    result = poolcli.pool(np.full((7, 61, 35), value), "avg", factor=(0.37, 19.3, 2.27), filter=filter)
    assert result.dtype == value.dtype and (result == value).all()


def test_a_sum_keeps_the_total_in_a_float():
    for dtype, result in (("u1", "f4"), ("i2", "f4"), ("f4", "f4"), ("i4", "f8"), ("u8", "f8"), ("c8", "c8")):
        x = np.arange(9 * 10 * 2).reshape(9, 10, 2).astype(dtype)
        pooled = poolcli.pool(x, "sum", factor=(2.27, 0.7, 1.5))
        assert pooled.dtype == result and pooled.sum(dtype="c16") == pytest.approx(x.sum(), rel=1e-6)


def test_a_long_window_stays_within_the_bound():
    x = np.random.default_rng(0).random(300_001) + 1
    exact = (math.fsum(x[:150_000]) + x[150_000] / 2) / 150_000.5
    for shape, size in (((-1,), 2), ((-1, 1), (2, 1)), ((-1, 1, 1), (2, 1, 1))):
        assert poolcli.pool(x.reshape(shape), "avg", size=size).flat[0] == pytest.approx(exact, rel=1e-15)


@pytest.mark.parametrize("method", ["avg", "sum", "mode", "max"])
def test_whole_voxels_run_on_the_kernels_of_a_factor(method):
    volume = Volume.plain((9, 10, 11), np.dtype("f4"))
    by_voxel_size = plan_pooling(volume, parsed(method, spacing=float(np.float32(0.1)), voxel_size=0.2))
    assert by_voxel_size.operation == plan_pooling(volume, parsed(method, factor=2)).operation


@given(
    grid=grids(most_voxels=3000),
    dtype=st.sampled_from(["f4", "f8"]),
    method=st.sampled_from([("avg", None), ("sum", None), ("mode", None), ("avg", "lanczos")]),
    tile=st.lists(st.integers(1, 20), min_size=4, max_size=4),
)
def test_any_blocks_give_the_same_bits(grid, dtype, method, tile):
    (shape, options, _), (method, filter) = grid, method
    x = noise(shape, dtype, 1)
    level = plan_pooling(Volume.plain(shape, x.dtype), parsed(method, filter=filter, **options))
    step, cropped = make_step(level.operation, "cpu"), x[level.crop or ...]
    out, free = np.empty(step.shape, step.dtype), len(shape) - step.whole_axes
    for region in tiles(whole(step.shape), (*tile[:free], *step.shape[free:])):
        needed = input_region(step.reaches[0], region)
        assert all(
            part.stop - part.start <= reach.span(size)
            for part, reach, size in zip(needed, step.reaches[0], out[region].shape, strict=True)
        )
        step.compute([cropped[needed].copy()], out[region], region)
    assert_same_bits(out, poolcli.pool(x, method, filter=filter, **options))


@given(
    grid=grids(),
    method=st.sampled_from([("avg", None), ("sum", None), ("nearest", None), ("avg", "gaussian")]),
    skipping=st.sampled_from([{}, {"nan": "omit"}]),
)
def test_the_gradient_is_the_transpose(grid, method, skipping):
    (shape, options, axes), (method, filter) = grid, method
    x, dzdy = noise(shape, "f8", 2, [np.nan]), noise([axis[1] for axis in axes], "f8", 3)
    result = poolcli.pool_backward(x, dzdy, method, filter=filter, fill=4, **options, **skipping)
    expected = oracle.resample_backward(x, dzdy, matrices(axes, method, filter=filter), method, **skipping)
    np.testing.assert_allclose(result, expected, rtol=1e-11, atol=1e-11)


@given(grid=grids(most_voxels=200))
def test_fractions_are_each_label_s_share(grid):
    shape, options, axes = grid
    options["axes"] = options["axes"].replace("c", "n")
    x = np.random.default_rng(0).choice([0, 2, 9], shape).astype("i2")
    result = poolcli.fractions(x, values=[9, 4, 2], **options)
    for channel, label in enumerate([9, 4, 2]):
        oracle.assert_matches(
            result[..., channel], oracle.resample((x == label) * 1, matrices(axes, "fractions"), "avg")
        )
