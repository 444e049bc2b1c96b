"""Host arrays and files go through the GPU in pieces, and the pieces leave no trace in the result."""

import json

import numpy as np
import pytest

import poolcli
from poolcli.kernels.cuda import program, steps
from poolcli.kernels.cuda.gpu import open_gpu
from tests import oracle
from tests.kernels.cuda.support import COMMAND, needs_gpu, python
from tests.strategies import voxels

WINDOWS = [
    {"kernel": (3, 4), "stride": (2, 1), "dilation": (2, 1), "padding": [(3, 1), (1, 2)], "ceil": True},
    {"kernel": (2, 2), "stride": (5, 3)},
    {"kernel": (6, 6), "stride": 2, "padding": 2},
    {"size": (5, 30)},
    {"size": (5, 30), "weights": "equal"},
    {"spacing": 100, "voxel_size": (227, 40), "size": (9, 33)},
    {"kernel": 3, "stride": 2, "padding": 1},
    {"kernel": (7, 5), "stride": (1, 2)},
]


def both_ways(x, method, window, **settings):
    y = poolcli.pool(x, method, device="cuda", **window, **settings)
    dzdy = voxels(y.shape, "f8", 2, "tame")
    return y.tobytes(), poolcli.pool_backward(x, dzdy, method, device="cuda", **window, **settings).tobytes()


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("method", ["avg", "max", "lp"])
def test_values_do_not_depend_on_the_pieces(monkeypatch, method, window):
    x = voxels((17, 19), "f8", 0, "ties" if method == "max" else "tame")
    whole = both_ways(x, method, window, threads=1)
    monkeypatch.setattr(steps, "PIECE_BYTES", 1024)
    monkeypatch.setattr(steps, "_LEAST_WINDOWS", 1)
    assert both_ways(x, method, window, threads=3) == whole


@pytest.mark.parametrize("method", ["avg", "max"])
def test_64_bit_indices_give_the_same_values(monkeypatch, method):
    x = voxels((17, 19), "f4", 0, "tame")
    narrow = both_ways(x, method, WINDOWS[0])
    monkeypatch.setattr(program, "_NARROW", 0)
    assert both_ways(x, method, WINDOWS[0]) == narrow


def test_a_block_that_fits_whole_still_uses_two_streams(monkeypatch):
    x, used, send = voxels((16, 16), "i4", 0, "tame"), [], steps.Channel.send
    monkeypatch.setattr(steps.Channel, "send", lambda *given: used.append(given[0]) or send(*given))
    monkeypatch.setattr(steps, "_LEAST_HALVED_BYTES", x.nbytes)
    result = poolcli.pool(x, "max", factor=2, device="cuda", threads=1)
    np.testing.assert_array_equal(result, x.reshape(8, 2, 8, 2).max((1, 3)))
    assert len(set(used)) == len(used) == 2


def test_pieces_fit_the_free_memory(monkeypatch):
    x, kind = voxels((32, 32), "i4", 0, "tame"), type(open_gpu())
    sent, upload = [], kind.upload
    monkeypatch.setattr(
        kind, "upload", lambda *arguments: sent.append(len(arguments[2])) or upload(*arguments)
    )
    monkeypatch.setattr(kind, "free_bytes", lambda _: 10_000)
    result = poolcli.pool(x, "max", factor=2, device="cuda")
    np.testing.assert_array_equal(result, x.reshape(16, 2, 16, 2).max((1, 3)))
    assert max(sent) < 10_000 / 8
    monkeypatch.setattr(kind, "free_bytes", lambda _: 1000)
    with pytest.raises(poolcli.ResourceError, match="One window needs"):
        poolcli.pool(x, "max", factor=32, device="cuda")


@pytest.mark.parametrize(("flags", "device"), [(["--device", "cuda"], "cpu"), ([], "cuda")])
def test_the_command(tmp_path, flags, device):
    x = voxels((5, 8, 7), ">i2", 0)
    np.save(tmp_path / "in.npy", x)
    arguments = ["avg", "--factor", "2", "--json", *flags, tmp_path / "in.npy", tmp_path / "out.npy"]
    done = python("-m", COMMAND, *arguments, POOLCLI_DEVICE=device)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout)["device"] == "cuda"
    expected = oracle.pool(x, oracle.by_factor(x.shape, (2, 2, 2)), "avg")
    oracle.assert_matches(np.load(tmp_path / "out.npy"), expected)


@pytest.mark.parametrize(
    ("dtype", "method", "skipping"),
    [("u2", "avg", {}), ("i8", "avg", {"ignore": 0}), ("f4", "avg", {"nan": "omit"}), ("u2", "max", {})],
)
def test_a_pyramid_is_exact(tmp_path, dtype, method, skipping):
    tensorstore = pytest.importorskip("tensorstore")
    np.save(source := tmp_path / "in.npy", x := voxels((5, 7, 18), dtype, 0))
    options = {"axes": "zyx", "factor": 2, "levels": 4, "chunks": 2, "memory": "2K", "threads": 1, **skipping}
    assert (
        poolcli.pyramid(source, tmp_path / "out.zarr", method, device="cuda", **options)["device"] == "cuda"
    )
    for level in range(1, 4):
        stored = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{tmp_path}/out.zarr/{level}"})
        expected = oracle.pool(x, oracle.by_factor(x.shape, [2**level] * 3), method, **skipping)
        oracle.assert_matches(stored.result().read().result(), expected)


@needs_gpu
def test_a_volume_of_many_pieces(tmp_path):
    x = voxels((201, 500, 511), "u2", 0)
    windows = [oracle.sliding(length, 3, 2, padding=(1, 1)) for length in x.shape]
    expected, options = oracle.fast_pool(x, windows, "avg"), {"kernel": 3, "stride": 2, "padding": 1}
    np.testing.assert_array_equal(poolcli.pool(x, "avg", device="cuda", **options), expected)
    np.save(tmp_path / "in.npy", x)
    poolcli.pool_file(tmp_path / "in.npy", tmp_path / "out.npy", method="avg", device="cuda", **options)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), expected)
