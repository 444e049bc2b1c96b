"""Labels are not averaged, not shrunk by ties, and not lost in silence."""

import nibabel
import nrrd
import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st

import poolcli
from poolcli.run import labels
from tests.command import invoke, report
from tests.conftest import TEST_DATA

pytestmark = pytest.mark.filterwarnings("ignore::poolcli.PoolWarning")

HALVE = ("mode", "--factor", 2)
RANDOM = np.random.default_rng(3)


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_nifti(name, values, **scaling):
    image = nibabel.Nifti1Image(values, np.eye(4))
    image.header.set_slope_inter(scaling.get("slope"), scaling.get("inter"))
    nibabel.save(image, name)


def regions(shape, count, side=8):
    """Flat blocks with `count` labels."""
    coarse = RANDOM.integers(0, count, [-(-length // side) for length in shape]).astype("u2")
    return np.kron(coarse, np.ones([side] * len(shape), "u2"))[tuple(map(slice, shape))]


@pytest.mark.parametrize(("flags", "result"), [([], [7, 0]), (["--ties", "smallest"], [0, 0])])
def test_a_tie_goes_to_the_first_value(flags, result):
    np.save("in.npy", np.array([7, 0, 0, 7], "u1"))
    invoke(*HALVE, *flags, "in.npy", "out.npy")
    assert np.load("out.npy").tolist() == result


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("tie_order", "winner"), [("c", 1), ("f", 2)])
def test_first_is_by_the_array_as_shown(order, tie_order, winner):
    window = np.array([[0, 1, 1], [2, 2, 3]], order=order)
    assert poolcli.pool(window, "mode", kernel=(2, 3), tie_order=tie_order).item() == winner


@pytest.mark.parametrize("name", ["brain2_label.nrrd", "breast1_label.nrrd"])
def test_a_real_mask_is_the_same_stored_as_1_and_0(name):
    if not (path := TEST_DATA / "samples" / name).exists():
        pytest.skip("no samples folder in POOLCLI_TEST_DATA")
    mask, header = nrrd.read(str(path))
    nrrd.write("inverse.nrrd", 1 - mask, header)
    invoke(*HALVE, path, "a.nrrd")
    invoke(*HALVE, "inverse.nrrd", "b.nrrd")
    np.testing.assert_array_equal(nrrd.read("a.nrrd")[0], 1 - nrrd.read("b.nrrd")[0])


@pytest.mark.parametrize("planar", [False, True])
def test_colours_vote_whole(planar):
    red, green, blue = np.eye(3, dtype="u1") * 255
    window = np.array([blue, green, red, red, green, red, green, blue]).reshape(2, 2, 2, 3)
    stored = np.moveaxis(window, -1, 1) if planar else window
    tifffile.imwrite("in.tif", stored, photometric="rgb", planarconfig="separate" if planar else "contig")
    assert report(*HALVE, "in.tif", "out.npy")["labels_lost"] == [blue.tolist(), red.tolist()]
    assert np.load("out.npy").ravel().tolist() == green.tolist()


def test_a_lost_label_is_reported():
    values = np.zeros((4, 4, 4), "u1")
    values[1, 2, 3] = 9
    np.save("in.npy", values)
    done = report(*HALVE, "in.npy", "out.npy")
    assert (done["labels_lost"], len(done["warnings"])) == ([9], 1) and "9" in done["warnings"][0]
    kept = report(*HALVE, "--ignore", 0, "-f", "in.npy", "out.npy")
    assert (kept["labels_lost"], kept["warnings"]) == ([], [])
    assert report("max", "--factor", 2, "-f", "in.npy", "out.npy")["labels_lost"] is None


@given(
    seed=st.integers(0, 99),
    dtype=st.sampled_from(["u1", ">i2", "u8", "f4"]),
    window=st.sampled_from(
        [
            {"factor": 2},
            {"kernel": 2, "stride": 5},
            {"kernel": 3, "stride": 3},
            {"size": 4},
            {"size": 4, "weights": "equal"},
            {"kernel": 2, "dilation": 3},
        ]
    ),
    name=st.sampled_from(["in.npy", "in.nii.gz"]),
    memory=st.sampled_from(["3K", "1M"]),
)
def test_lost_labels_are_the_input_s_less_the_output_s(tmp_path_factory, seed, dtype, window, name, memory):
    folder = tmp_path_factory.mktemp("lost")
    values = np.random.default_rng(seed).geometric(0.2, (11, 8, 13)).astype(dtype)
    values[-1, -1, -1] = 2**63 + 1 if dtype == "u8" else 200
    image = nibabel.Nifti1Image(values, np.eye(4), dtype=values.dtype)
    np.save(folder / name, values) if name == "in.npy" else nibabel.save(image, folder / name)
    done = poolcli.pool_file(folder / name, folder / "out.npy", "mode", memory=memory, **window)
    np.testing.assert_array_equal(
        pooled := np.load(folder / "out.npy"), poolcli.pool(values, "mode", **window)
    )
    assert done["labels_lost"] == sorted({*values.ravel().tolist()} - {*pooled.ravel().tolist()})


@pytest.mark.parametrize("output", ["out.nii", "out.h5"])
def test_lost_labels_are_scaled_values(output):
    save_nifti("in.nii", np.array([[[1, 1], [1, 3]]], "i2"), slope=0.5, inter=10)
    assert report(*HALVE, "in.nii", output)["labels_lost"] == [11.5]


def test_too_many_values_are_not_listed(monkeypatch):
    monkeypatch.setattr(labels, "MOST_LABELS", 500)
    np.save("in.npy", np.arange(4096, dtype="u4").reshape(16, 16, 16))
    for memory in ("1K", "1M"):
        assert report(*HALVE, "-f", "--memory", memory, "in.npy", "out.npy")["labels_lost"] is None


def test_each_level_reports_what_it_lacks_of_the_input():
    values = np.zeros((8, 8), "i2")
    values[0, 1], values[2:4, 2:4] = 9, 5
    np.save("in.npy", values)
    done = report("pyramid", "--method", "mode", "--levels", 3, "in.npy", "out.zarr")
    assert [level["labels_lost"] for level in done["levels"]] == [[], [9], [5, 9]]
    assert "image-label" in zarr.open_group("out.zarr", mode="r").attrs["ome"]


@pytest.mark.parametrize("name", ["sub-01_dseg.nii.gz", "sub-01_desc-brain_mask.nii"])
def test_declared_labels_are_not_mixed(name):
    save_nifti(name, values := regions((12, 12, 12), 3, side=3) + 5)
    for method in ("avg", "sum", "lp"):
        assert "Use mode" in invoke(method, "--factor", 2, name, "out.nii", status=1).stderr
    invoke("avg", "--factor", 2, "--dtype", "int32", name, "out.nii", status=1)
    invoke("avg", "--factor", 2, "--dtype", "float32", name, "out.nii")
    np.testing.assert_array_equal(nibabel.load("out.nii").dataobj, values.reshape([6, 2] * 3).mean((1, 3, 5)))
    assert report("pyramid", "--levels", 3, name, "out.zarr")["method"] == "mode"
    assert set(np.unique(zarr.open_array("out.zarr/2", mode="r"))) <= {5, 6, 7}


def speck(shape):
    values = np.zeros(shape, "u1")
    values[3, 7:9, 5:9] = 1
    return values


def noise_on_background(shape):
    values = np.zeros(shape, "u2")
    values[2:6, 20:60, 20:60] = RANDOM.integers(1, 900, (4, 40, 40))
    return values


@pytest.mark.parametrize("name", ["in.tif", "in.nii.gz", "in.zarr"])
@pytest.mark.parametrize(
    ("make", "is_asked"),
    [
        (lambda: regions((8, 120, 100), 60), True),
        (lambda: regions((8, 120, 100), 60).astype("f4"), True),
        (lambda: RANDOM.integers(0, 8, (8, 50, 50), "u1"), True),
        (lambda: np.broadcast_to(np.arange(400, dtype="u2")[:, None], (8, 400, 64)).copy(), True),
        (lambda: speck((80, 1024, 1024)), True),
        (lambda: RANDOM.integers(0, 9, (8, 50, 50), "u1"), False),
        (lambda: noise_on_background((40, 256, 256)), False),
        (lambda: np.full((8, 50, 50), 3, "u1"), False),
    ],
    ids=["regions", "float regions", "8 values", "stripes", "speck", "9 values", "background", "constant"],
)
def test_a_pyramid_asks_about_what_looks_like_a_segmentation(name, make, is_asked):
    values = make()
    if name == "in.zarr":
        zarr.create_array(name, data=values, chunks=(4, 512, 512))
    else:
        tifffile.imwrite(name, values) if name == "in.tif" else save_nifti(name, values.T)
    done = report("pyramid", "--explain", name, "out.zarr", status=int(is_asked))
    assert "--method mode" in done["error"] if is_asked else done["method"] == "avg"


def test_one_chunk_of_labels_is_found_in_a_vast_store():
    array = zarr.create_array("in.zarr", shape=(9000, 9000, 9000), dtype="u4", chunks=(64, 64, 64))
    array[700:710, 8000:8010, 100:110] = 17
    assert "--method" in invoke("pyramid", "--explain", "in.zarr", status=1).stderr


def test_a_pyramid_asks_about_a_soft_mask_but_not_about_a_mask_of_floats():
    np.save("soft_mask.npy", RANDOM.random((8, 8, 8), "f4"))
    np.save("hard_mask.npy", RANDOM.random((8, 8, 8), "f4").round())
    assert "soft mask" in " ".join(invoke("pyramid", "soft_mask.npy", "a.zarr", status=1).stderr.split())
    invoke("pyramid", "--method", "avg", "--dtype", "float32", "soft_mask.npy", "a.zarr")
    assert report("pyramid", "--levels", 2, "hard_mask.npy", "b.zarr")["method"] == "mode"
