"""Label images beside an image: added with --labels, and carried along from Zarr to Zarr."""

import shutil

import nibabel
import numpy as np
import pytest
import tifffile
import yaozarrs
from hypothesis import given, settings
from hypothesis import strategies as st

import poolcli
from tests import oracle
from tests.command import invoke, report
from tests.stores import (
    COLOURS,
    PROPERTIES,
    assert_overlay,
    assert_pooled,
    attributes,
    noise,
    read_levels,
    segments,
    write_image,
    write_label,
)

pytestmark = pytest.mark.filterwarnings("ignore::poolcli.PoolWarning")
IMAGE, CELLS = noise((2, 5, 11, 14)), segments((5, 11, 14))
PLACED = {"scale": [1, 2, 0.5, 0.5], "shift": [0, 10, 20, 30]}


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def labelled(folder, version="0.5"):
    image = write_image(folder / "in.zarr", IMAGE, "czyx", version, **PLACED)
    write_label(image, "cells", CELLS, "zyx", version, unit=None)
    return image


@pytest.mark.parametrize(
    ("version", "ngff"), [("0.4", "0.4"), ("0.5", "0.5"), ("0.4", "0.5"), ("0.5", "0.4")]
)
def test_labels_go_along_with_their_colours_and_properties(tmp_path, version, ngff):
    made = report(
        "avg", "--factor", 2, "--ngff", ngff, labelled(tmp_path, version), out := tmp_path / "out.zarr"
    )
    yaozarrs.validate_zarr_store(str(out))
    assert_pooled(read_levels(out)[0].values, IMAGE, (1, 2, 2, 2), "avg")
    assert_pooled(read_levels(out / "labels/cells")[0].values, CELLS, (2, 2, 2), "mode")
    assert_overlay(out, out / "labels/cells")
    assert attributes(out / "labels")["labels"] == ["cells"]
    label = attributes(out / "labels/cells")["image-label"]
    assert (label["colors"], label["properties"], label["source"]) == (
        COLOURS,
        PROPERTIES,
        {"image": "../../"},
    )
    assert made["metadata_dropped"] == []
    assert [(each["name"], each["method"]) for each in made["images"]] == [
        ("", "avg"),
        ("labels/cells", "mode"),
    ]


@pytest.mark.parametrize(
    ("command", "window"),
    [
        ("max --kernel 3 2 2 --stride 2 --padding same", None),
        ("sum --factor c=2,y=3 --region z=1:4,c=0:2", "--factor y=3 --region z=1:4"),
        ("avg --voxel-size 1.3 --size 9 --fill 7 --dtype float32", "--voxel-size 1.3 --size 9"),
        ("avg --factor 1.5 --filter gaussian --ignore 2", "--factor 1.5"),
        ("resample --size 3 4 20 --region c=1", "--size 3 4 20"),
        ("nearest --factor 2", None),
        ("median --kernel 2 --dims 2 --ceil --stride 3", None),
        ("avg --spacing 4 1 1 --voxel-size 4", None),
    ],
)
def test_labels_get_the_image_s_windows(tmp_path, command, window):
    image = labelled(tmp_path)
    write_image(tmp_path / "alone.zarr", CELLS, "zyx", scale=PLACED["scale"][1:], shift=PLACED["shift"][1:])
    invoke(*command.split(), image, "out.zarr")
    invoke("mode", *(window.split() if window else command.split()[1:]), "alone.zarr", "expected.zarr")
    ours, expected = (read_levels(tmp_path / name)[0] for name in ("out.zarr/labels/cells", "expected.zarr"))
    np.testing.assert_array_equal(ours.values, expected.values, strict=True)
    assert (ours.scale, ours.shift) == (expected.scale, expected.shift)


def test_labels_follow_like_through_a_flip_and_a_swap(tmp_path):
    affine = np.diag([1.0, 1, 1, 1])
    nibabel.save(nibabel.Nifti1Image(noise((6, 8, 10)), affine * [2, 2, 2, 1]), "t1.nii")
    nibabel.save(nibabel.Nifti1Image(segments((6, 8, 10)), affine * [2, 2, 2, 1]), "seg.nii")
    turned = np.array([[0, 4, 0, 1], [-4, 0, 0, 13], [0, 0, 4, 1], [0, 0, 0, 1.0]])
    nibabel.save(nibabel.Nifti1Image(noise((4, 3, 5)), turned), "like.nii")
    invoke("pyramid", "--labels", "seg=seg.nii", "t1.nii", "in.zarr")
    invoke("avg", "--like", "like.nii", "in.zarr", "out.zarr")
    invoke("mode", "--like", "like.nii", "in.zarr/labels/seg", "expected.zarr")
    ours, expected = (read_levels(tmp_path / name)[0] for name in ("out.zarr/labels/seg", "expected.zarr"))
    np.testing.assert_array_equal(ours.values, expected.values)
    assert_overlay(tmp_path / "out.zarr", tmp_path / "out.zarr/labels/seg")


def test_a_copy_a_gradient_and_fractions_keep_the_labels(tmp_path):
    image = labelled(tmp_path)
    invoke("convert", "--region", "y=2:9", "--dtype", "float32", image, "part.zarr")
    np.testing.assert_array_equal(read_levels("part.zarr/labels/cells")[0].values, CELLS[:, 2:9], strict=True)
    assert_overlay("part.zarr", "part.zarr/labels/cells")
    np.save("dzdy.npy", np.ones((2, 3, 6, 7), "f4"))
    invoke("backward", "--factor", 2, image, "dzdy.npy", "dzdx.zarr")
    np.testing.assert_array_equal(read_levels("dzdx.zarr/labels/cells")[0].values, CELLS)
    invoke("fractions", "--factor", 2, "--values", "1,2", "--region", "c=0", image, "shares.zarr")
    assert_pooled(read_levels("shares.zarr/labels/cells")[0].values, CELLS, (2, 2, 2), "mode")


def test_a_coarser_level_takes_the_labels_level_of_its_size_and_its_folder_takes_none(tmp_path):
    image = write_image(tmp_path / "in.zarr", [noise((8, 12)), noise((4, 6))], "yx")
    write_label(image, "cells", [segments((8, 12)), small := segments((4, 6), seed=5)], "yx")
    invoke("convert", "--dataset", 1, image, "picked.zarr")
    np.testing.assert_array_equal(read_levels("picked.zarr/labels/cells")[0].values, small)
    assert report("convert", image / "1", "folder.zarr")["metadata_dropped"] == ["labels/"]
    assert report("convert", image, "out.tif")["metadata_dropped"] == ["labels/"]


def test_labels_on_a_coarser_grid_stay_in_their_place(tmp_path):
    image = write_image(tmp_path / "in.zarr", noise((16, 24)), "yx", scale=[0.5, 0.5], shift=[7, 9])
    write_label(image, "cells", coarse := segments((8, 12)), "yx", scale=[1, 1], shift=[7.25, 9.25])
    invoke("avg", "--factor", 4, image, "pooled.zarr")
    assert_pooled(read_levels("pooled.zarr/labels/cells")[0].values, coarse, (2, 2), "mode")
    assert_overlay("pooled.zarr", "pooled.zarr/labels/cells")
    invoke("pyramid", "--levels", 2, "--region", "y=4:12", image, "levels.zarr")
    finest, coarser = read_levels("levels.zarr/labels/cells")
    np.testing.assert_array_equal(finest.values, coarse[2:6])
    assert (finest.scale, finest.shift) == ({"y": 1, "x": 1}, {"y": 9.25, "x": 9.25})
    assert_pooled(coarser.values, coarse[2:6], (2, 2), "mode")


def test_one_plane_stands_for_all_unless_it_says_where_it_lies(tmp_path):
    image = write_image(tmp_path / "in.zarr", noise((8, 4, 4)), "zyx")
    write_label(image, "projected", plane := segments((1, 4, 4)), "zyx")
    write_label(image, "fifth", plane, "zyx", shift=[5, 0, 0])
    invoke("pyramid", "--levels", 2, image, "levels.zarr")
    assert [level.shift["z"] for level in read_levels("levels.zarr/labels/fifth")] == [5, 5]
    invoke("avg", "--factor", "y=2,x=2", image, "out.zarr")
    assert_pooled(projected := read_levels("out.zarr/labels/projected")[0].values, plane, (1, 2, 2), "mode")
    expected = np.pad(projected, [(5, 2), (0, 0), (0, 0)])
    np.testing.assert_array_equal(read_levels("out.zarr/labels/fifth")[0].values, expected)


def test_labels_that_lie_nowhere_are_left_out_aloud(tmp_path):
    image = labelled(tmp_path)
    write_label(image, "lost", segments((2, 3, 4)), "zyx", unit=None)
    (image / "labels/notes.txt").write_text("by hand")
    made = report("avg", "--factor", 2, image, "out.zarr")
    assert made["metadata_dropped"] == ["labels/lost/", "labels/notes.txt"]
    assert attributes("out.zarr/labels")["labels"] == ["cells"]


def test_a_public_store_s_labels_go_along(corpus):
    source = corpus / "ome-zarr/zarr-java_v0.5.ome.zarr"
    made = report("pyramid", "--levels", 2, "--method", "avg", source, "out.zarr")
    assert "labels/" not in made["metadata_dropped"]
    for name in attributes(source / "labels")["labels"]:
        finest = read_levels(f"out.zarr/labels/{name}")[0].values
        np.testing.assert_array_equal(finest, finest_level(source / "labels" / name))


def finest_level(image):
    import zarr

    return zarr.open_array(image / attributes(image)["multiscales"][0]["datasets"][0]["path"], mode="r")[...]


def test_lost_labels_are_reported_for_the_label_image(tmp_path):
    image = write_image(tmp_path / "in.zarr", noise((4, 4)), "yx")
    write_label(image, "cells", np.diag([0, 0, 0, 9]).astype("u1"), "yx")
    made = report("avg", "--factor", 4, image, "out.zarr")
    assert (made["labels_lost"], made["images"][1]["labels_lost"]) == (None, [9])
    assert made["warnings"] == ["labels/cells has lost 1 of the input's labels: 9."]


@pytest.mark.parametrize("ngff", ["0.4", "0.5"])
def test_outsiders_find_added_labels_on_the_image_s_levels(tmp_path, ngff):
    import ngff_zarr
    from ome_zarr.io import parse_url
    from ome_zarr.reader import Reader

    described = {"axes": "CZYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 1.0}
    tifffile.imwrite(
        "stack.ome.tif", IMAGE, metadata=described | {"Channel": {"Color": [-16776961, 16711935]}}
    )
    tifffile.imwrite("cells.tif", CELLS.astype("f4"))
    np.save("mask.npy", CELLS > 1)
    out = tmp_path / "out.zarr"
    labels = ["--labels", "cells=cells.tif", "--labels", "mask=mask.npy"]
    invoke("pyramid", "--levels", 3, "--ngff", ngff, *labels, "stack.ome.tif", out)
    yaozarrs.validate_zarr_store(str(out))
    for name, values in (("cells", CELLS.astype("i4")), ("mask", (CELLS > 1).astype("u1"))):
        levels = [level.values for level in read_levels(out / "labels" / name)]
        np.testing.assert_array_equal(levels[0], values[None], strict=True)
        assert_pooled(levels[1], levels[0], (1, 1, 2, 2), "mode")
        assert_pooled(levels[2], levels[1], (1, 2, 2, 2), "mode")
        assert_overlay(out, out / "labels" / name)
        theirs = ngff_zarr.from_ngff_zarr(str(out / "labels" / name)).images
        assert [each.data.shape for each in theirs] == [level.shape for level in levels]
    invoke("max", "--factor", 2, labelled(tmp_path, ngff), carried := tmp_path / "carried.zarr")
    image, _, *found = Reader(parse_url(str(out)))()
    assert image.metadata["colormap"] == [[[0, 0, 0], [1, 0, 0]], [[0, 0, 0], [0, 1, 0]]]
    assert [(node.metadata["name"], len(node.data)) for node in found] == [("cells", 3), ("mask", 3)]
    *_, cells = Reader(parse_url(str(carried)))()
    assert cells.metadata["color"] == {1: [1, 0, 0, 1], 2: [0, 1, 0, 1]}


def test_added_labels_go_by_their_axes_names_or_else_by_position(tmp_path):
    affine = np.diag([-2.0, 2, 3, 1])
    nibabel.save(nibabel.Nifti1Image(noise((6, 6, 6)), affine), "t1.nii")
    values = segments((6, 6, 6))
    nibabel.save(nibabel.Nifti1Image(values, affine), "a.nii")
    nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), "b.nii")
    np.save("c.npy", values)
    tifffile.imwrite("d.ome.tif", values.T, metadata={"axes": "ZYX"})
    files = {"a": "a.nii", "b": "b.nii", "c": "c.npy", "d": "d.ome.tif"}
    poolcli.pyramid("t1.nii", out := tmp_path / "out.zarr", levels=2, labels=files)
    for name in files:
        np.testing.assert_array_equal(read_levels(out / "labels" / name)[0].values, values.T)
        assert_overlay(out, out / "labels" / name)
        assert (
            attributes(out / "labels" / name)["multiscales"][0]["axes"]
            == attributes(out)["multiscales"][0]["axes"]
        )


@pytest.mark.parametrize(
    ("values", "affine", "cause"),
    [
        (segments((6, 8, 9)), [2, 2, 2], "its shape (6, 8, 9) is not the image's"),
        (segments((6, 8, 10)), [-2, 2, 2], "places it otherwise"),
        (segments((6, 8, 10)) / 2, [2, 2, 2], "not whole numbers"),
    ],
)
def test_labels_that_do_not_fit_are_refused_by_name(tmp_path, values, affine, cause):
    nibabel.save(nibabel.Nifti1Image(noise((6, 8, 10)), np.diag([2.0, 2, 2, 1])), "t1.nii")
    nibabel.save(nibabel.Nifti1Image(values, np.diag([*affine, 1.0])), "seg.nii")
    error = invoke("pyramid", "--labels", "seg=seg.nii", "t1.nii", "out.zarr", status=1).stderr
    assert error.startswith("Error: seg.nii: ")
    assert cause in error
    assert sorted(path.name for path in tmp_path.iterdir()) == ["seg.nii", "t1.nii"]


def test_labels_need_a_store_and_a_free_name(tmp_path):
    np.save("cells.npy", CELLS)
    arguments = ["pyramid", "--labels", "Cells=cells.npy", labelled(tmp_path)]
    assert "has a label image Cells already" in invoke(*arguments, "out.zarr", status=1).stderr
    assert "ends in .ome.zarr" in invoke(*arguments, "out.ome.tif", status=2).stderr


@pytest.mark.slow
@settings(max_examples=20)
@given(st.data())
def test_any_sliding_window_is_the_labels_too(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("windows")
    kernel, stride = (data.draw(st.tuples(*[st.integers(1, 3)] * 3)) for _ in range(2))
    padding, ceil = [data.draw(st.integers(0, each - 1)) for each in kernel], data.draw(st.booleans())
    options = {"kernel": kernel, "stride": stride, "padding": padding, "ceil": ceil, "memory": "300K"}
    poolcli.pool_file(labelled(folder), folder / "out.zarr", "max", **options)
    windows = [
        oracle.sliding(length, size, step, padding=(pad, pad), ceil=ceil)
        for length, size, step, pad in zip(CELLS.shape, kernel, stride, padding, strict=True)
    ]
    oracle.assert_matches(
        read_levels(folder / "out.zarr/labels/cells")[0].values, oracle.pool(CELLS, windows, "mode")
    )
    shutil.rmtree(folder)
