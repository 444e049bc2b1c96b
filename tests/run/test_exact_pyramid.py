"""Each level of an avg, max or min pyramid is one pooling of level 0, however the work is staged."""

import gzip
import logging
import tempfile
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import poolcli
from poolcli.formats.raw import RawSource
from poolcli.formats.zarr.arrays import ZarrSource
from poolcli.formats.zarr.chunks import ChunkSource
from poolcli.kernels.totals import _Digits
from tests import oracle
from tests.command import invoke

pytestmark = pytest.mark.filterwarnings("ignore::poolcli.PoolWarning")


def build(values, method="avg", name="in.npy", **options):
    with tempfile.TemporaryDirectory() as folder:
        with (gzip.open if name.endswith(".gz") else open)(source := Path(folder, name), "wb") as file:
            np.save(file, values)
        made = poolcli.pyramid(source, store := Path(folder, "out.zarr"), method, axes="zyx", **options)
        assert sorted(path.name for path in store.iterdir()) == [
            *map(str, range(len(made["levels"]))),
            "zarr.json",
        ]
        return [zarr.open_array(store / str(at), mode="r")[...] for at in range(len(made["levels"]))]


def assert_exact(levels, values, factors, method="avg", **skipping):
    np.testing.assert_array_equal(levels[0], values, strict=True)
    for number, level in enumerate(levels[1:], 1):
        windows = oracle.by_factor(values.shape, [factor**number for factor in factors])
        assert level.dtype == values.dtype
        oracle.assert_matches(level, oracle.pool(values, windows, method, **skipping))


def test_integer_means_are_rounded_once():
    levels = build(np.array([[[0, 1, 1, 1]]], "u2"), levels=3)
    assert [level.ravel().tolist() for level in levels] == [[0, 1, 1, 1], [0, 1], [1]]


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.sampled_from(["u1", "i2", "u4", "i8", "u8", "f2", "f4", "f8"]),
    st.sampled_from(["avg", "avg", "avg", "max", "min"]),
    st.tuples(st.integers(1, 9), st.integers(1, 14), st.integers(17, 23)),
    st.sampled_from([(2, 2, 2), (1, 2, 2), (3, 1, 2)]),
    st.sampled_from([{}, {"ignore": 0}, {"nan": "omit"}, {"ignore": 0, "nan": "omit"}]),
    st.integers(0, 1000),
)
def test_any_levels_are_exact_and_the_same_in_any_memory(dtype, method, shape, factors, skipping, seed):
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "f":
        values = (random.uniform(-1, 1, shape) * float(np.finfo(dtype).max)).astype(dtype)
        values[random.random(shape) < 0.002] = np.inf
        values[:4, :4, 8:16] = np.nan
    else:
        values = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    values[:, :8, :8][random.random(shape)[:, :8, :8] < 0.98] = 0
    options = {"factor": factors, "levels": 5, "chunks": 2, **skipping}
    levels = build(values, method, **options)
    assert_exact(levels, values, factors, method, **skipping)
    for whole, staged in zip(
        levels, build(values, method, memory=700 * dtype.itemsize, **options), strict=True
    ):
        assert whole.tobytes() == staged.tobytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "factors", "memory"),
    [("in.npy.gz", (2, 2, 2), "40K"), ("in.npy.gz", (2, 2, 2), "8K"), ("in.npy", (3, 5, 5), "8K")],
)
def test_levels_whose_chunks_do_not_fit_a_block(name, factors, memory):
    values = np.random.default_rng(1).integers(0, 60000, (11, 30, 37), "u2")
    assert_exact(build(values, name=name, factor=factors, levels=4, chunks=4, memory=memory), values, factors)


@pytest.mark.slow
def test_complex_means():
    values = np.random.default_rng(2).integers(-99, 99, (3, 5, 18, 2)).astype("f4").view("c8")[..., 0]
    values[0, 0, 0] = complex(1, np.nan)
    for number, level in enumerate(build(values, factor=2, levels=4, nan="omit")[1:], 1):
        windows = oracle.by_factor(values.shape, [2**number] * 3)
        for part in (np.real, np.imag):
            expected = np.where(np.isnan(values), np.nan, part(values))
            oracle.assert_matches(part(level), oracle.pool(expected, windows, "avg", nan="omit"))


@pytest.mark.parametrize("dtype", ["u2", "i4", "i8", "u8"])
def test_means_of_more_voxels_than_a_test_can_hold(dtype):
    limits, counts = np.iinfo(dtype), [2**44 + 1, 2**44 - 3]
    digits = _Digits(np.dtype(dtype), sum(counts))
    for pair in ([limits.max] * 2, [limits.min] * 2, [limits.min, limits.max], [limits.max - 1, limits.max]):
        sums = [np.array([term @ counts]) for term in digits.terms(np.array(pair, dtype))]
        exact = Fraction(pair[0] * counts[0] + pair[1] * counts[1], sum(counts))
        assert digits.mean(sums, np.array([float(sum(counts))])).tolist() == [round(exact)]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["avg", "max"])
def test_the_input_is_read_once_and_no_level_is_read_back(tmp_path, monkeypatch, caplog, method):
    values = np.random.default_rng(3).integers(0, 60000, (40, 130, 150), "u2")
    np.save(tmp_path / "in.npy", values)
    voxels = {}
    for source in (RawSource, ZarrSource, ChunkSource):

        def read(self, region, out, plain=source.read):
            voxels[self.volume.shape] = voxels.get(self.volume.shape, 0) + out.size
            plain(self, region, out)

        monkeypatch.setattr(source, "read", read)
    monkeypatch.setattr("poolcli.formats.zarr.writing.with_windows", lambda omero, levels: omero)
    with caplog.at_level(logging.INFO, "poolcli"):
        options = ["--method", method, "--levels", 6, "--chunks", 16, "--memory", "2M", "--threads", 1]
        invoke("pyramid", *options, tmp_path / "in.npy", tmp_path / "out.zarr")
    assert "Stage 1 " in caplog.text
    assert voxels.pop(values.shape) == values.size
    assert sum(voxels.values()) < values.size / 7  # Only totals.
