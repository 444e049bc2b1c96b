"""Dask arrays: lazy, and the same bits as NumPy arrays give, whatever the chunks."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import poolcli
from poolcli import compat
from tests import oracle, strategies

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

WINDOW = {"kernel": 3, "stride": 2, "padding": 1}
X = strategies.voxels((9, 14, 11), "f4", 0, "tame")
CHUNKS = [(1, 14, 11), 4, ((2, 0, 7), (13, 1), (3, 3, 5)), -1]


def assert_same_bits(lazy, expected):
    assert isinstance(lazy, da.Array)
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    assert lazy.compute(scheduler="synchronous").tobytes() == expected.tobytes()


def unreadable(shape, chunks):
    def refuse(chunk):
        raise AssertionError("A chunk was computed.")

    return da.zeros(shape, chunks=chunks, dtype="f4").map_blocks(
        refuse, meta=np.empty((0,) * len(shape), "f4")
    )


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("avg", {"factor": 2}),
        ("avg", {"kernel": 7, "padding": "same"}),
        ("avg", {"size": (20, 5, 4)}),
        ("avg", {"factor": 2.5, "filter": "lanczos"}),
        ("sum", {"factor": 1.5, "region": np.s_[2:, 3:-2]}),
        ("max", {"kernel": 2, "stride": 5, "dilation": 2}),
        ("median", {"factor": 2}),
        ("nearest", {"spacing": 1, "voxel_size": 2, "size": (12, 3, 9), "fill": 3}),
    ],
    ids=str,
)
def test_any_chunks_give_the_same_bits(method, options):
    y = poolcli.pool(X, method, **options)
    for chunks in CHUNKS:
        x = da.from_array(X, chunks)
        assert_same_bits(poolcli.pool(x, method, **options), y)
        if method != "median" and "fill" not in options:
            expected = poolcli.pool_backward(X, y, method, **options)
            assert_same_bits(poolcli.pool_backward(x, da.from_array(y, 3), method, **options), expected)


@pytest.mark.slow
@given(strategies.cases(["f4"], most_work=2000), st.sampled_from(["avg", "max"]), st.data())
def test_random_windows_and_chunks(case, method, data):
    chunks = [data.draw(st.integers(-(-length // 3), length)) for length in case.x.shape]
    lazy = poolcli.pool(da.from_array(case.x, chunks), method, **case.options)
    oracle.assert_matches(lazy.compute(), oracle.pool(case.x, case.windows, method))
    assert_same_bits(lazy, poolcli.pool(np.ascontiguousarray(case.x), method, **case.options))


@pytest.mark.parametrize("chunks", CHUNKS, ids=str)
def test_indices_unpool_and_fractions(chunks):
    expected = poolcli.pool(X, return_indices=True, axes="nyx", **WINDOW)
    lazy = poolcli.pool(da.from_array(X, chunks), return_indices=True, axes="nyx", **WINDOW)
    for pair in zip(lazy, expected, strict=True):
        assert_same_bits(*pair)
    assert_same_bits(
        poolcli.unpool(*lazy, X.shape[1:], axes="nyx"), poolcli.unpool(*expected, X.shape, axes="nyx")
    )
    labels = (X % 3).astype("u1")
    shares = poolcli.fractions(da.from_array(labels, chunks), factor=2, values=[1, 2])
    assert_same_bits(shares, poolcli.fractions(labels, factor=2))


def test_nothing_is_computed_until_it_is_asked_for():
    x = unreadable((8, 8, 8), 4)
    y, indices = poolcli.pool(x, factor=2, return_indices=True)
    results = [
        *(y, indices, poolcli.unpool(y, indices, x.shape), poolcli.pool_backward(x, y, factor=2)),
        *(compat.AvgPool2d(2)(x), compat.vl_nnpool(x, 2)),
        *compat.MaxPool2d(2, return_indices=True)(x),
    ]
    for result in results:
        with pytest.raises(AssertionError, match="was computed"):
            result.compute()


def test_a_slice_reads_only_its_own_chunks():
    x = da.concatenate([da.ones((4, 4), dtype="f4"), unreadable((4, 4), 4)])
    assert poolcli.pool(x, "sum", factor=2)[:2].compute().tolist() == [[4, 4]] * 2


@pytest.mark.parametrize("options", [WINDOW, {"factor": 2.5}], ids=str)
def test_the_graph_grows_with_the_number_of_chunks_only(options):
    def graph(chunks, chunk_length):
        x = unreadable((chunks * chunk_length, chunk_length), chunk_length)
        y = poolcli.pool(x, "avg", **options)
        own = {key: task for key, task in y.dask.items() if key not in x.dask}
        return len(own), len(pickle.dumps(own))

    (tasks, size), (wide_tasks, wide_size), (more_tasks, more_size) = (
        graph(8, 10),
        graph(8, 10**7),
        graph(80, 10),
    )
    assert (tasks, wide_tasks, more_tasks) == (8, 8, 80)
    assert wide_size < 1.5 * size
    assert more_size < 10 * size


def test_other_options_get_other_keys():
    x = da.from_array(X, 4)
    calls = [("max", {}), ("min", {}), ("max", {"ignore": 1}), ("max", {"dtype": "f8"}), ("max", {})]
    assert len({poolcli.pool(x, method, factor=2, **options).name for method, options in calls}) == 4


def test_what_cannot_be_planned_is_refused_at_once():
    x = da.arange(8, chunks=4)
    with pytest.raises(poolcli.DataError, match="compute_chunk_sizes"):
        poolcli.pool(x[x > 2], factor=2)
    with pytest.raises(poolcli.UsageError, match="values="):
        poolcli.fractions(x, factor=2)
    with pytest.raises(poolcli.DataError, match="kernel"):
        poolcli.pool(x, kernel=9)


def test_a_mask_is_refused_when_it_is_met():
    with pytest.raises(poolcli.DataError, match="mask"):
        poolcli.pool(da.ma.masked_greater(da.arange(8, chunks=4), 5), factor=2).compute()


def test_lazy_indices_are_not_read_to_settle_their_axes():
    lazy = unreadable((4, 2, 2), 2)
    with pytest.raises(poolcli.DataError, match="kernel, factor or size"):
        poolcli.unpool(lazy, lazy.astype(int), (4, 4, 4), axes="zyx")
    assert poolcli.unpool(lazy, lazy.astype(int), (4, 4, 4), factor={"y": 2, "x": 2}).shape == (4, 4, 4)


def test_the_bits_are_those_of_c_order_whatever_the_source():
    x = np.asfortranarray(np.random.default_rng(0).random((6, 6, 6)))
    lazy = poolcli.pool(da.from_array(x, chunks=4), "avg", factor=3)
    np.testing.assert_array_equal(lazy, poolcli.pool(np.ascontiguousarray(x), "avg", factor=3))
