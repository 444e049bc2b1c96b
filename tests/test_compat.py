"""The Python interface, and the defaults, argument forms and refusals of poolcli.compat."""

import numpy as np
import pytest

import poolcli
from poolcli import compat
from tests.command import report

X = np.arange(2 * 4 * 6 * 3, dtype=np.float32).reshape(2, 4, 6, 3)
IMAGE = X[0, :, :, 0]


def test_a_layer_knows_its_output_size():
    layer = compat.AvgPool3d((3, 2, 2), stride=(2, 1, 2), name="pool", in_size=(50, 44, 31, 16))
    assert (layer.name, layer.in_size, layer.out_size) == ("pool", (50, 44, 31, 16), (24, 43, 15, 16))
    assert compat.MaxPool2d(2, channel_axis=1, in_size=(3, 8, 9)).out_size == (3, 4, 4)
    assert compat.MaxPool1d(2).out_size is None


def test_a_layer_pools_a_batch_of_volumes():
    y = compat.AvgPool3d((3, 2, 2), stride=(2, 1, 2))(np.broadcast_to(np.float32(3), (20, 50, 44, 31, 16)))
    assert y.shape == (20, 24, 43, 15, 16)
    assert (y == 3).all()


def test_the_stride_defaults_to_1_for_avg_and_to_the_kernel_for_max():
    np.testing.assert_array_equal(compat.AvgPool1d(2)(X), (X[:, :, 1:] + X[:, :, :-1]) / 2)
    np.testing.assert_array_equal(compat.MaxPool2d(2).update(X), X[:, 1::2, 1::2])


@pytest.mark.parametrize("padding", ["SAME", 1, (1, 1), [(1, 1), (1, 1)], [(1, 1)]])
def test_every_form_of_padding(padding):
    y = compat.MaxPool2d(3, 1, padding)(-X)
    np.testing.assert_array_equal(y, -X[:, [0, 0, 1, 2]][:, :, [0, 0, 1, 2, 3, 4]])


def test_a_layer_s_indices_count_in_the_whole_input():
    y, indices = compat.MaxPool1d(2, channel_axis=1, return_indices=True)(np.asfortranarray(X))
    np.testing.assert_array_equal(indices, y.astype("int32"), strict=True)
    with pytest.raises(TypeError, match="return_indices=True"):
        compat.MaxPool1d(2, None, "VALID", -1, True)


def test_the_frameworks_never_round_a_mean():
    assert compat.AvgPool1d(2, channel_axis=None)(np.uint8([0, 1, 2])).tolist() == [0.5, 1.5]
    assert compat.vl_nnpool(np.uint8([[0, 1]]), [1, 2], method="avg").tolist() == [[0.5]]


@pytest.mark.parametrize(
    ("arguments", "kind", "named"),
    [
        ({"kernel_size": (2, 2)}, ValueError, "kernel_size takes 3"),
        ({"kernel_size": 2.0}, TypeError, "kernel_size"),
        ({"kernel_size": 0}, ValueError, "kernel_size"),
        ({"stride": (1,)}, ValueError, "stride takes 3"),
        ({"padding": "same"}, ValueError, "SAME"),
        ({"padding": (0, 1)}, ValueError, "padding takes 3"),
        ({"padding": [(0, 1), (0, 1)]}, ValueError, "one .* pair or 3"),
        ({"padding": [(0, 1, 1)]}, ValueError, "pair takes 2"),
        ({"padding": -1}, ValueError, "padding"),
        ({"channel_axis": "last"}, TypeError, "channel_axis"),
        ({"in_size": (1, 8, 8, 3)}, ValueError, "does not fit"),
    ],
)
def test_a_layer_refuses_wrong_arguments(arguments, kind, named):
    with pytest.raises(kind, match=named) as caught:
        compat.AvgPool3d(**{"kernel_size": 2} | arguments)
    assert isinstance(caught.value, poolcli.PoolError)


@pytest.mark.parametrize(
    ("layer", "x", "named"),
    [
        (compat.AvgPool3d(2), X[0], "4 axes or more"),
        (compat.AvgPool2d(2, channel_axis=4), X, "out of range"),
        (compat.MaxPool1d(1, padding=1), X, "padding of 1 is too much"),
    ],
)
def test_a_layer_refuses_a_wrong_input(layer, x, named):
    with pytest.raises(poolcli.DataError, match=named):
        layer(x)


def test_vl_nnpool_takes_matlab_numbers_and_shapes():
    np.testing.assert_array_equal(compat.vl_nnpool(IMAGE, 2), IMAGE[1:, 1:])
    y = compat.vl_nnpool(IMAGE, np.array([[2.0, 3.0]]), stride=[2.0, 3.0], method="MAX", device="cpu")
    np.testing.assert_array_equal(y, IMAGE[1::2, 2::3])
    dzdx = compat.vl_nnpool(np.float32([[0, 1], [1, 0]]).reshape(2, 2, 1, 1), 2, np.float32([[1]]))
    assert dzdx.tolist() == [[[[0]], [[0]]], [[[1]], [[0]]]]


def test_vl_nnpool_passes_over_nan_in_a_maximum():
    assert compat.vl_nnpool(np.float32([[np.nan, 1], [2, np.nan]]), 2).tolist() == [[2]]


def test_vl_nnpool_hands_on_a_gpu_array_untouched(monkeypatch):
    class OnGpu:
        @property
        def __cuda_array_interface__(self):
            return {"shape": (4, 4), "typestr": "<f4"}

    monkeypatch.setattr(compat.api, "pool_backward", lambda x, dzdy, method, device, **_: (x, dzdy, device))
    x, dzdy = OnGpu(), OnGpu()
    assert compat.vl_nnpool(x, 1, dzdy, device="cuda") == (x, dzdy, "cuda")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"pool": [2, 2, 2]}, "pool takes 1 or 2"),
        ({"pool": 2.5}, "whole numbers"),
        ({"pool": 5}, "does not fit"),
        ({"stride": 0}, "stride"),
        ({"pad": [1, 1]}, "pad takes 1 or 4"),
        ({"pad": -1}, "pad"),
        ({"pool": [1, 2], "pad": 1}, "padding of 1 is too much"),
        ({"method": "min"}, "max, avg"),
        ({"dzdy": np.ones((2, 2), np.float32)}, r"\(3, 5\)"),
        ({"x": X[None]}, "2 to 4 axes"),
    ],
)
def test_vl_nnpool_refuses_what_matconvnet_does(arguments, named):
    with pytest.raises(poolcli.PoolError, match=named):
        compat.vl_nnpool(**{"x": IMAGE, "pool": 2} | arguments)


@pytest.mark.parametrize("kernel", [(2, 3), np.array([2, 3]), "2x3", {"x": 3, "y": 2}])
def test_pool_takes_per_axis_values_in_any_form(kernel):
    np.testing.assert_array_equal(poolcli.pool(IMAGE, kernel=kernel, stride=kernel), IMAGE[1::2, 2::3])


def test_pool_file_and_explain_give_the_commands_report(tmp_path):
    source, output = tmp_path / "x.npy", tmp_path / "y.npy"
    np.save(source, IMAGE)
    planned = report("max", "--factor", 2, "--explain", source, output)
    assert poolcli.explain(source, factor=2, output=output) == planned
    assert poolcli.pool_file(source, output, factor=2, explain=True) == planned
    assert poolcli.pool_file(source, output, factor=2) == planned | {"status": "written"}
    np.testing.assert_array_equal(np.load(output), IMAGE[1::2, 1::2])
    assert poolcli.explain((4, 6), factor=2)["output"]["shape"] == [2, 3]


def test_errors_and_warnings_are_poolclis_own(tmp_path):
    with pytest.raises(poolcli.UsageError, match="no keyword kernel_size"):
        poolcli.pool(IMAGE, kernel_size=2)
    with pytest.raises(poolcli.InputError, match=r"absent\.npy"):
        poolcli.pool_file(tmp_path / "absent.npy", tmp_path / "y.npy", factor=2)
    with pytest.raises(poolcli.DataError, match="mask"):
        poolcli.pool(np.ma.masked_less(IMAGE, 5), factor=2)
    with pytest.warns(poolcli.PoolWarning, match="ignore= skips nothing") as caught:
        poolcli.pool(np.ones((4, 4), "u1"), factor=2, ignore=-1)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("channel_axis", [-4, 0])
def test_a_layer_s_channel_axis_may_be_the_first(channel_axis):
    x = np.arange(3 * 4 * 4 * 4, dtype="f4").reshape(3, 4, 4, 4)
    pooled = poolcli.compat.AvgPool3d(2, stride=2, channel_axis=channel_axis)(x)
    np.testing.assert_array_equal(pooled, x.reshape(3, 2, 2, 2, 2, 2, 2).mean((2, 4, 6)))
