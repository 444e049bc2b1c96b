"""DataArrays, against xarray's own coarsen and rolling."""

import numpy as np
import pytest

import poolcli
from poolcli import compat
from tests.adapters.test_dask import unreadable

xr = pytest.importorskip("xarray")


@pytest.fixture
def x():
    coordinates = {
        "time": np.arange("2020-01-01", "2020-01-05", dtype="M8[D]").astype("M8[ns]"),
        "channel": ["red", "green"],
        "y": ("y", np.arange(6) * -0.5 + 10, {"units": "mm"}),
        "x": ("x", np.arange(8) * 0.25, {"units": "mm"}),
        "height": (("y", "x"), np.add.outer(np.arange(6.0), 3 * np.arange(8))),
        "station": "north",
    }
    values = np.random.default_rng(0).random((4, 2, 6, 8), "f4")
    return xr.DataArray(values, coordinates, ("time", "channel", "y", "x"), "signal", {"operator": "Ada"})


@pytest.mark.parametrize("chunks", [None, {"time": 1, "x": 3}], ids=["eager", "lazy"])
@pytest.mark.parametrize(
    ("factor", "windows"),
    [
        (2, {"y": 2, "x": 2}),
        ((3, 4), {"y": 3, "x": 4}),
        ({"time": 2}, {"time": 2}),
        ("time=4,x=2", {"time": 4, "x": 2}),
    ],
    ids=str,
)
def test_it_is_coarsen(x, factor, windows, chunks):
    y = poolcli.pool(x.chunk(chunks) if chunks else x, "avg", factor=factor)
    assert (y.chunks is None) == (chunks is None)
    xr.testing.assert_allclose(y, x.coarsen(windows).mean())
    assert (y.name, y.attrs, y.x.attrs, y.dtype) == ("signal", {"operator": "Ada"}, {"units": "mm"}, "f4")


def test_names_count_and_not_places(x):
    turned = x.transpose("x", "channel", "time", "y")
    xr.testing.assert_identical(
        poolcli.pool(turned, factor=2), poolcli.pool(x, factor=2).transpose(*turned.dims)
    )
    odd = xr.DataArray(np.zeros((4, 4, 4, 4)), dims=("well", "row", "column", "layer"))
    assert poolcli.pool(odd, factor={"row": 2, "layer": 4}).shape == (4, 2, 4, 1)
    with pytest.raises(poolcli.DataError, match=r"Name them, as in factor=\{'layer': 2\}"):
        poolcli.pool(odd, factor=2)
    with pytest.raises(poolcli.DataError, match="names 'depth', but the dimensions are"):
        poolcli.pool(x, factor={"depth": 2})


def test_a_window_lies_at_its_centre(x):
    y = poolcli.pool(x, "max", kernel={"x": 3}, padding="same")
    xr.testing.assert_equal(y, x.rolling(x=3, center=True, min_periods=1).max())
    part = poolcli.pool(x, "avg", factor=2, region={"x": slice(2, 6), "channel": 1})
    xr.testing.assert_allclose(part, x.isel(x=slice(2, 6), channel=[1]).coarsen(y=2, x=2).mean())


@pytest.mark.parametrize(
    "options", [{"voxel_size": "100um"}, {"size": (13, 19)}, {"factor": (1, 0.4)}], ids=str
)
def test_a_ramp_of_the_coordinates_stays_one(x, options):
    y = poolcli.pool(x.y + 100 * x.x, "avg", **options)
    np.testing.assert_allclose(y[2:-2, 2:-2], (y.y + 100 * y.x)[2:-2, 2:-2])
    if "voxel_size" in options:
        np.testing.assert_allclose([y.y.diff("y").mean(), y.x.diff("x").mean()], [-0.1, 0.1])


def test_uneven_coordinates_give_no_voxel_size():
    x = xr.DataArray(np.zeros(4), {"x": [0, 1, 3, 7]})
    assert poolcli.pool(x, factor=2).x.values.tolist() == [0.5, 5]
    with pytest.raises(poolcli.DataError, match="spacing="):
        poolcli.pool(x, voxel_size=2)


def test_no_longitude_is_made_up_at_the_date_line():
    with pytest.warns(poolcli.PoolWarning, match="lon"):
        assert not poolcli.pool(xr.DataArray([1.0, 2, 3], {"lon": [179, -179, -177]}), factor=2).coords


@pytest.mark.parametrize("chunks", [None, 1])
def test_a_layer_goes_by_place_whatever_the_names(chunks):
    x = xr.DataArray(np.float32([[1, 8], [3, 2], [7, 0], [5, 4]]), dims=("time", "feature"))
    y, indices = compat.MaxPool1d(2, return_indices=True)(x.chunk(chunks) if chunks else x)
    assert (y.values.tolist(), indices.values.tolist()) == ([[3, 8], [7, 4]], [[2, 1], [4, 7]])


def test_what_would_be_false_is_dropped_aloud(x):
    x = x.assign_attrs(actual_range=[0, 1], pixel_size=0.5).assign_coords(well=("x", list("abcdefgh")))
    with pytest.warns(poolcli.PoolWarning, match="actual_range, well"):
        y = poolcli.pool(x, factor=2)
    assert y.attrs == {"operator": "Ada", "pixel_size": 1}
    assert x.attrs["pixel_size"] == 0.5


@pytest.mark.filterwarnings("error")
def test_undecoded_values_mean_the_same():
    attributes = {"scale_factor": -0.5, "add_offset": 3.0, "_FillValue": -1}
    x = xr.DataArray(np.int16([2, -1, 4, 8, -1, -1]), dims="x", name="v", attrs=attributes)

    def decoded(array):
        return xr.decode_cf(array.to_dataset()).v

    for method, theirs in [("avg", "mean"), ("max", "max"), ("sum", "sum")]:
        expected = getattr(decoded(x).coarsen(x=2), theirs)()
        expected[-1] = np.nan
        xr.testing.assert_allclose(decoded(poolcli.pool(x, method, factor=2)), expected)
    with pytest.raises(poolcli.DataError, match="decoded"):
        poolcli.pool(x, factor=2, return_indices=True)


def test_lazy_data_and_coordinates_stay_lazy():
    lazy = unreadable((8, 8), 4)
    x = xr.DataArray(lazy, {"x": np.arange(8), "latitude": (("y", "x"), lazy)}, ("y", "x"))
    y = poolcli.pool(x, "avg", factor=2)
    assert y.chunks == y.latitude.chunks == ((2, 2), (2, 2))
    assert y.x.values.tolist() == [0.5, 2.5, 4.5, 6.5]


def test_the_other_calls(x):
    y, indices = poolcli.pool(x, factor={"time": 2, "x": 2}, return_indices=True)
    plain = poolcli.pool(x.values, factor=2, axes="ynnx", return_indices=True)
    np.testing.assert_array_equal([y, indices], plain)
    back = poolcli.unpool(y, indices, x.sizes)
    np.testing.assert_array_equal(back, poolcli.unpool(*plain, x.shape, axes="ynnx"))
    assert (back.dims, set(back.coords)) == (x.dims, {"channel", "y", "station"})

    xr.testing.assert_identical(poolcli.unpool(y, indices, x), x.copy(data=back.values))

    gradient = poolcli.pool_backward(x, y.T, factor={"time": 2, "x": 2})
    xr.testing.assert_equal(gradient, x.copy(data=back.values))

    shares = poolcli.fractions(xr.DataArray([3, 3, 7, 0], dims="x"), factor=2)
    assert shares.sel(label=7).values.tolist() == [0, 0.5]
    xr.testing.assert_equal(compat.MaxPool2d(2, channel_axis=1)(x), poolcli.pool(x, factor=2))


def test_a_dataset_is_refused_with_the_way_to_pool_it(x):
    with pytest.raises(poolcli.DataError, match=r"\.map\("):
        poolcli.pool(x.to_dataset(), factor=2)
    xr.testing.assert_equal(x.to_dataset().map(poolcli.pool, factor=2).signal, poolcli.pool(x, factor=2))


@pytest.mark.parametrize("chunks", [None, 2], ids=["eager", "lazy"])
def test_unpool_follows_a_transposition(x, chunks):
    window = {"factor": {"time": 2, "x": 2}}
    y, indices = poolcli.pool(x.chunk(chunks) if chunks else x, return_indices=True, **window)
    peaks = x.coarsen(window["factor"]).max().values.repeat(2, 0).repeat(2, 3)
    expected = x.where(x == peaks, 0)
    for given in [(y.T, indices.T, x), (y.T, indices, x.T)]:
        xr.testing.assert_equal(poolcli.unpool(*given), expected.T)
    xr.testing.assert_equal(poolcli.unpool(y, indices.T, x, **window), expected)
    xr.testing.assert_equal(poolcli.unpool(y.T, indices.T.drop_attrs(), x, **window), expected.T)
    np.testing.assert_array_equal(poolcli.unpool(y.T, indices.T, x.sizes), expected.T)
    with pytest.raises(poolcli.DataError, match="its sizes"):
        poolcli.unpool(y.T, indices.T, x.shape)
    with pytest.raises(poolcli.DataError, match="renamed"):
        poolcli.unpool(y.rename(x="u"), indices.rename(x="u"), x.shape)


@pytest.mark.parametrize("chunks", [None, 2], ids=["eager", "lazy"])
@pytest.mark.parametrize(
    ("name", "units", "old", "new"),
    [
        ("nav_lon", "", [170, 174, 179, -177], [172, -179]),
        ("lon", "", [-170, -174, -179, 177], [-172, 179]),
        ("xc", "degrees_east", [350, 354, 359, 3], [352, 1]),
        ("distance", "", [170, 174, 179, -177], [172, 1]),
    ],
)
def test_longitudes_beside_the_index_move_the_short_way_round(name, units, old, new, chunks):
    x = xr.DataArray(np.ones((2, 4), "f4"), {name: (("y", "x"), [old, old], {"units": units})}, ("y", "x"))
    x[name] = x[name].astype(float)
    assert poolcli.pool(x.chunk(chunks) if chunks else x, factor=2)[name].values.tolist() == [new]


def test_no_id_is_made_up():
    ids = {"id": [1, 1, 1, 7, 7, 7], "pair": [1, 1, 9, 9, 4, 4], "column": [0, 2, 4, 6, 8, 10]}
    x = xr.DataArray(np.ones(6, "f4"), {name: ("x", each) for name, each in ids.items()}, "x")
    with pytest.warns(poolcli.PoolWarning, match=": id"):
        y = poolcli.pool(x, factor=2)
    assert {name: y[name].values.tolist() for name in y.coords} == {"pair": [1, 9, 4], "column": [1, 5, 9]}
    with pytest.warns(poolcli.PoolWarning, match=": x"):
        assert not poolcli.pool(xr.DataArray(x.values, {"x": ids["id"]}), factor=2).coords


def test_a_layer_pools_time_if_that_is_in_its_place():
    x = xr.DataArray(np.arange(24, dtype="f4").reshape(2, 4, 3), dims=("batch", "time", "channel"))
    for each in (x, x.assign_coords(time=np.arange(4).astype("M8[s]"), channel=list("rgb"))):
        np.testing.assert_array_equal(compat.AvgPool1d(2)(each), (x.values[:, 1:] + x.values[:, :-1]) / 2)
