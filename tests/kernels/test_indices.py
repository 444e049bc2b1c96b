"""Winners' indices, the gradient from them and unpooling, against the oracle and PyTorch."""

import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import poolcli
from poolcli.model.grid import tiles
from poolcli.model.volume import region_shape, whole
from poolcli.model.window import input_region
from poolcli.run.arrays import prepare, run_on_arrays
from poolcli.run.calls import Call
from tests import oracle
from tests.kernels.guarded import assert_same_bits, guarded_memory, tuned_kernels
from tests.kernels.test_tuned import draws, volumes
from tests.strategies import cases, laid_out, rules, voxels

pytestmark = pytest.mark.filterwarnings("ignore::poolcli.PoolWarning")

GRIDS = [
    {"factor": 1.5, "region": "z=1:4,x=2:5"},
    {"kernel": 3, "region": "c=1,y=1:"},
    {"spacing": 2, "voxel_size": (3, 2, 1), "size": (7, 2, 3), "fill": -7, "region": "y=1:"},
    {"factor": {"y": 2, "x": 3}, "dtype": "uint8", "tie_order": "f"},
]


def from_indices(indices, dzdy, shape, method, **options):
    return run_on_arrays(Call("saved backward", method, options, shape), [indices, dzdy]).results[0]


def unpooled(y, indices, shape, pooled):
    x = np.zeros(shape, y.dtype.newbyteorder("="))
    for output in np.ndindex(y.shape):
        if indices[output] != -1:
            place = np.array(output)
            place[pooled] = np.unravel_index(indices[output], [shape[axis] for axis in pooled])
            x[tuple(place)] = y[output]
    return x


def in_blocks(task, arrays, method, options, most, shape=None):
    """A task's results, computed in guarded blocks no longer than `most` a side."""
    job = prepare(
        Call(task, method, options, shape), *[(each.shape, each.dtype, each.strides) for each in arrays]
    )
    step, results = job.step, [np.empty(job.step.shape, dtype) for dtype in job.types]
    divisible = len(step.shape) - step.whole_axes
    for region in tiles(whole(step.shape), (most,) * divisible + step.shape[divisible:]):
        with guarded_memory() as guarded:
            inputs = []
            for array, reaches in zip(job.moved(arrays), step.reaches, strict=True):
                part = array[input_region(reaches, region)]
                inputs.append(guarded(part.shape, part.dtype))
                inputs[-1][...] = part
            outs = [guarded(region_shape(region), dtype) for dtype in job.types]
            step.fill(inputs, outs, region)
        for result, out in zip(results, outs, strict=True):
            result[region] = out
    return [result.transpose(job.shown) for result in results]


def check_indices(case, method, rule, block=None, device=None):
    x, options = case.x, case.options | rule | {"device": device}
    pooled = [axis for axis, letter in enumerate(options["axes"]) if letter in "xyz"]
    y, indices = poolcli.pool(x, method, return_indices=True, **options)
    assert y.dtype == x.dtype.newbyteorder("=")
    oracle.assert_matches(y, oracle.pool(x, case.windows, method, **rule))
    np.testing.assert_array_equal(
        indices, oracle.winners(x, case.windows, method, pooled, **rule), strict=True
    )
    dzdy = voxels(y.shape, "f8", 1, "tame")
    dzdx = from_indices(indices, dzdy, x.shape, method, **options)
    np.testing.assert_allclose(dzdx, oracle.backward(x, dzdy, case.windows, method, **rule), atol=1e-10)
    axes = {"axes": options["axes"], "kernel": 1}
    restored = poolcli.unpool(dzdy, indices, x.shape, **axes)
    assert_same_bits(restored, unpooled(dzdy, indices, x.shape, pooled))
    if block:
        results = [
            *in_blocks("indices", [x], method, options, block),
            *in_blocks("saved backward", [indices, dzdy], method, options, block, x.shape),
            *in_blocks("unpool", [indices, dzdy], method, axes, block, x.shape),
        ]
        for result, expected in zip(results, (y, indices, dzdx, restored), strict=True):
            assert_same_bits(result, expected)


@pytest.mark.parametrize(("method", "dtype"), [("max", "f4"), ("min", ">i2")])
@given(data=st.data())
@pytest.mark.slow
def test_every_window_equals_the_oracle(method, dtype, data):
    case = data.draw(cases(dtypes=[dtype], most_work=2000))
    rule = data.draw(rules(method)) | {"tie_order": data.draw(st.sampled_from("cf"))}
    check_indices(case, method, rule, data.draw(st.sampled_from([3, 7, 1000])))


@pytest.mark.parametrize(("method", "dtype", "seed"), draws(["max", "min"], 7))
@pytest.mark.slow
def test_tuned_kernels(method, dtype, seed):
    with tuned_kernels():
        for case, rule, block in volumes(method, dtype, seed, ["mixed", "ties"]):
            check_indices(case, method, rule | {"tie_order": "cf"[seed % 3 == 1]}, max(block, 17))


@pytest.mark.parametrize("layout", ["C", "F", "rolled"])
@pytest.mark.parametrize("options", GRIDS)
@pytest.mark.slow
def test_indices_count_in_the_whole_input_on_any_grid(options, layout):
    options = options | {"axes": "czyx"}
    x = laid_out(np.random.default_rng(0).permutation(2 * 4 * 5 * 6).reshape(2, 4, 5, 6).astype("f4"), layout)
    y, indices = poolcli.pool(x, "max", return_indices=True, **options)
    assert_same_bits(y, poolcli.pool(x, "max", **options))
    assert np.array_equal(indices == -1, y == -7)
    count = 5 * 6 if isinstance(options.get("factor"), dict) else 4 * 5 * 6
    assert np.array_equal(indices[y != -7], np.argsort(x, axis=None)[y[y != -7].astype(int)] % count)
    dzdy, options = voxels(y.shape, "f4", 1, "tame"), options | {"dtype": None}
    assert_same_bits(
        from_indices(indices, dzdy, x.shape, "max", **options),
        poolcli.pool_backward(x, dzdy, "max", **options),
    )


@pytest.mark.parametrize("shape", [(1, 1, 90, 80, 130), (3, 5, 40, 41, 42)])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.slow
def test_pytorch_agrees_on_any_threads(shape, channels_last):
    torch = pytest.importorskip("torch")
    x = voxels(shape, "f4", 0, "tame").round()
    x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if channels_last else x
    leaf = torch.tensor(x).contiguous().requires_grad_()
    their_y, their_indices = torch.nn.functional.max_pool3d(
        leaf, 3, 2, 1, ceil_mode=True, return_indices=True
    )
    dzdy = voxels(their_y.shape, "f4", 1, "tame")
    their_y.backward(torch.tensor(dzdy))
    restored = torch.nn.functional.max_unpool3d(their_y.detach(), their_indices, 3, 2, 1, shape[2:])
    options = {"preset": "torch", "kernel": 3, "stride": 2, "padding": 1, "ceil": True}
    expected = poolcli.pool_backward(x, dzdy, "max", **options)
    np.testing.assert_allclose(expected, leaf.grad, atol=1e-4)
    for threads in (1, 5):
        y, indices = poolcli.pool(x, "max", return_indices=True, threads=threads, **options)
        assert_same_bits(y, their_y.detach().numpy())
        assert_same_bits(indices, their_indices.numpy())
        assert_same_bits(from_indices(indices, dzdy, shape, "max", threads=threads, **options), expected)
        assert_same_bits(
            poolcli.unpool(y, indices, shape[2:], preset="torch", threads=threads), restored.numpy()
        )


@pytest.mark.slow
def test_a_window_with_no_voxel_that_counts_has_no_index():
    x = np.float32([np.nan, np.nan, 1, np.nan, -np.inf, 1, 4, np.nan])
    y, indices = poolcli.pool(x, "max", factor=2, nan="omit", ignore=1, return_indices=True)
    np.testing.assert_array_equal(y, [np.nan, 1, -np.inf, 4])
    assert indices.tolist() == [-1, -1, 4, 6]
    assert poolcli.unpool(y, indices, x.shape).tolist() == [0, 0, 0, 0, -np.inf, 0, 4, 0]


@pytest.mark.parametrize("dtype", ["?", ">i2", "f2", "u8", "c16"])
@pytest.mark.slow
def test_any_type_is_unpooled(dtype):
    y, indices = np.array([[1, 0], [1, 1]], dtype), np.int16([[2, 0], [1, -1]])
    assert_same_bits(poolcli.unpool(y, indices, 3, axes="nx"), unpooled(y, indices, (2, 3), [1]))


def test_the_options_of_the_pooling_tell_unpool_its_axes():
    x, options = voxels((3, 4, 6), "f4", 0, "tame"), {"factor": {"y": 2, "x": 2}, "axes": "zyx"}
    y, indices = poolcli.pool(x, "min", return_indices=True, **options)
    for given_options in (options, {"axes": "nyx"}, {"axes": "zyx", "dims": 2}):
        assert_same_bits(
            poolcli.unpool(y, indices, x.shape, **given_options), unpooled(y, indices, x.shape, [1, 2])
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "pooled"),
    [
        ({"factor": {"y": 2, "x": 2}}, [1, 2]),
        ({"factor": {"z": 2, "y": 2}}, [0, 1]),
        ({"factor": {"y": 2}}, [1]),
        ({"factor": (1, 2, 2)}, [0, 1, 2]),
        ({"factor": (2, 2, 1)}, [0, 1, 2]),
        ({"factor": {"t": 2, "x": 2}, "axes": "tyx"}, [0, 2]),
    ],
    ids=str,
)
def test_the_indices_show_whether_an_axis_that_kept_its_length_was_pooled(options, pooled):
    x, options = np.random.default_rng(0).random((4, 4, 4), "f4"), {"axes": "zyx"} | options
    y, indices = poolcli.pool(x, return_indices=True, **options)
    assert_same_bits(
        poolcli.unpool(y, indices, x.shape, axes=options["axes"]), unpooled(y, indices, x.shape, pooled)
    )


@pytest.mark.slow
def test_indices_that_fit_two_sets_of_axes_need_the_window():
    x = np.float32([[5, 1, 6, 2], [4, 0, 3, 1]])
    for window in ({"factor": {"x": 2}}, {"kernel": (3, 2), "stride": (1, 2), "padding": (1, 0)}):
        y, indices = poolcli.pool(x, return_indices=True, **window)
        assert indices.tolist() == [[0, 2], [0, 2]]
        with pytest.raises(poolcli.DataError, match=r"along y.*kernel=1 if all of yx"):
            poolcli.unpool(y, indices, x.shape, axes="yx")
        second_row = [4, 0, 3, 0] if "factor" in window else [0] * 4
        assert poolcli.unpool(y, indices, x.shape, **window).tolist() == [[5, 0, 6, 0], second_row]


@pytest.mark.slow
def test_unpool_is_right_or_refuses_whichever_axes_were_pooled():
    random, answered = np.random.default_rng(0), 0
    for _ in range(200):
        x = random.integers(0, random.integers(1, 9), random.integers(2, 5, 3)).astype("f4")
        pooled = sorted(random.permutation(3)[: random.integers(1, 4)].tolist())
        steps = {axis: (int(random.integers(1, 6)), int(random.integers(1, 3))) for axis in pooled}
        windows = [
            oracle.sliding(length, size, stride, padding=((size - 1) // 2, size // 2))
            for axis, length in enumerate(x.shape)
            for size, stride in [steps.get(axis, (1, 1))]
        ]
        indices = oracle.winners(x, windows, "max", pooled)
        y = random.random(indices.shape, "f4")
        with contextlib.suppress(poolcli.DataError):
            assert_same_bits(poolcli.unpool(y, indices, x.shape), unpooled(y, indices, x.shape, pooled))
            answered += 1
    assert answered > 100  # So few voxels, with so many ties, often leave doubt.


@pytest.mark.parametrize("index", [6, -2, 2**63 - 1, -(2**63)])
def test_an_index_outside_the_pooled_axes_is_refused(index):
    y, indices = np.ones((2, 2), "f4"), np.int64([[0, index], [1, 4]])
    with guarded_memory(), pytest.raises(poolcli.DataError, match=f"index {index} lies outside the 6 voxels"):
        poolcli.unpool(y, indices, (2, 6), axes="nx")
    with guarded_memory(), pytest.raises(poolcli.DataError, match=f"index {index} lies outside"):
        from_indices(indices, y, (2, 6), "max", factor=3, axes="nx")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"indices": np.zeros((2, 2))}, "float64. Give them as int64"),
        ({"indices": np.zeros(4, int)}, "one for each value"),
        ({"shape": (3, 6)}, "Axis 0 is not among the pooled"),
        ({"shape": (1, 2, 6)}, "more axes than y"),
        ({"shape": (2, 0)}, "shape"),
        ({"dtype": "float64"}, "no keyword dtype"),
        ({"kernel_size": 2}, "Did you mean kernel"),
    ],
)
def test_unpool_refuses_what_does_not_match(arguments, named):
    right = {"y": np.ones((2, 2)), "indices": np.zeros((2, 2), int), "shape": (2, 6), "axes": "nx"}
    with pytest.raises(poolcli.PoolError, match=named):
        poolcli.unpool(**right | arguments)


def test_only_max_and_min_have_indices():
    with pytest.raises(poolcli.UsageError, match="Only max and min"):
        poolcli.pool(np.ones(4), "median", factor=2, return_indices=True)
