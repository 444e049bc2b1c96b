"""Orientation, attributes, display settings and --force, through the command and other readers."""

import itertools
import json

import ngff_zarr
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import yaozarrs
import zarr

from poolcli.formats import ranges
from poolcli.model.volume import Channel
from tests.command import invoke, report
from tests.formats.harness import OBLIQUE, describe, read, write
from tests.formats.test_zarr_reading import VALUES, ZYX, both_formats, edit, group, image, save

HALVE = ("avg", "--factor", 2)
SWAPPED = np.array([[0, 0, -3, 10], [2, 0, 0, -20], [0, -1, 0, 30], [0, 0, 0, 1.0]])
ALIGNED = [
    SWAPPED,
    *(
        nib.affines.from_matvec(np.diag(signs) * [2, 1, 3], [10, -20, 30])
        for signs in [(-1, -1, 1), (-1, 1, -1)]
    ),
]


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def dropped(*arguments):
    return sorted(report(*arguments)["metadata_dropped"])


def ome(path):
    yaozarrs.validate_zarr_store(str(path))
    attributes = zarr.open_group(path, mode="r").attrs.asdict()
    return attributes.get("ome", attributes)


def transforms(path, level=0):
    scale, translation = ome(path)["multiscales"][0]["datasets"][level]["coordinateTransformations"]
    return scale["scale"], translation["translation"]


def itk_points(path, indices):
    """Where ITK puts voxels of a store's finest level, by way of ngff-zarr."""
    seen = ngff_zarr.ngff_image_to_itk_image(ngff_zarr.from_ngff_zarr(str(path)).images[0])
    return seen.origin + (np.array(indices) * seen.spacing) @ np.array(seen.direction).T


def oriented(*names):
    pairs = zip(ZYX, names, strict=True)
    return [axis | {"orientation": {"type": "anatomical", "value": name}} for axis, name in pairs]


@pytest.mark.parametrize(("affine", "ngff"), list(zip(ALIGNED, itertools.cycle(["0.5", "0.4"]))))
def test_position_and_orientation_survive_as_itk_sees_them(affine, ngff):
    nib.save(nib.Nifti1Image(VALUES, affine), "a.nii")
    assert not {"position", "orientation"} & set(dropped(*HALVE, "--ngff", ngff, "a.nii", "b.zarr"))
    assert dropped(*HALVE, "b.zarr", "c.zarr") == []
    invoke("max", "--factor", 1, "c.zarr", "d.nii")
    before, after = sitk.ReadImage("a.nii"), sitk.ReadImage("d.nii")
    for index in np.vstack([np.zeros(3), np.eye(3)]):
        for name, factor in (("b.zarr", 2), ("c.zarr", 4)):
            expected = before.TransformContinuousIndexToPhysicalPoint(index * factor + (factor - 1) / 2)
            np.testing.assert_allclose(itk_points(name, index), expected)
        np.testing.assert_allclose(after.TransformContinuousIndexToPhysicalPoint(index), expected)
    assert all("orientation" in axis for axis in ome("c.zarr")["multiscales"][0]["axes"])


def test_a_grid_along_ras_has_its_own_numbers_and_names_no_orientation():
    nib.save(nib.Nifti1Image(VALUES, nib.affines.from_matvec(np.diag([2, 1, 3]), [10, -20, 30])), "a.nii")
    assert not {"position", "orientation"} & set(dropped(*HALVE, "a.nii", "b.zarr"))
    assert transforms("b.zarr") == ([6, 2, 4], [31.5, -19.5, 11])
    assert "orientation" not in json.dumps(ome("b.zarr"))


def test_an_input_that_names_ras_still_does(tmp_path):
    axes = oriented("inferior-to-superior", "posterior-to-anterior", "left-to-right")
    image(tmp_path / "a.zarr", axes=axes)
    assert dropped(*HALVE, "a.zarr", "b.zarr") == []
    assert ome("b.zarr")["multiscales"][0]["axes"] == axes


def test_a_flipped_pyramids_levels_overlay_in_a_viewer_and_in_the_world():
    nib.save(nib.Nifti1Image(VALUES, SWAPPED), "a.nii")
    invoke("pyramid", "--method", "avg", "--factor", 2, "--levels", 2, "a.nii", "p.zarr")
    (scale, fine), (_, coarse) = transforms("p.zarr", 0), transforms("p.zarr", 1)
    np.testing.assert_allclose(coarse, np.add(fine, np.divide(scale, 2)))
    invoke("max", "--factor", 1, "--dataset", 1, "p.zarr", "b.nii")
    halving = nib.affines.from_matvec(2 * np.eye(3), [0.5] * 3)
    np.testing.assert_allclose(nib.load("b.nii").affine, SWAPPED @ halving)


def test_an_oblique_grid_claims_no_position():
    nib.save(nib.Nifti1Image(VALUES, OBLIQUE), "a.nii")
    assert {"position", "orientation"} <= set(dropped(*HALVE, "a.nii", "b.zarr"))
    assert "orientation" not in json.dumps(ome("b.zarr"))
    np.testing.assert_allclose(transforms("b.zarr"), [[6, 4, 2], [1.5, 1, 0.5]], rtol=1e-6)


def test_a_plane_keeps_its_place():
    plane = sitk.GetImageFromArray(VALUES[0])
    plane.SetOrigin((10, 20))
    plane.SetDirection((0, -1, 1, 0))
    sitk.WriteImage(plane, "a.nii")
    invoke(*HALVE, "a.nii", "b.zarr")
    expected = plane.TransformContinuousIndexToPhysicalPoint((2.5, 4.5))
    np.testing.assert_allclose(itk_points("b.zarr", [1, 2]), expected)


def test_an_orientation_with_no_place_in_the_world_is_kept_or_reported(tmp_path):
    axes = oriented("rostral-to-caudal", "dorsal-to-ventral", "left-to-right")
    image(tmp_path / "a.zarr", axes=axes)
    assert dropped(*HALVE, "a.zarr", "b.zarr") == []
    assert ome("b.zarr")["multiscales"][0]["axes"] == axes
    assert dropped(*HALVE, "a.zarr", "b.nii") == ["axes.orientation"]


def test_a_negative_scale_stays_one_and_claims_no_anatomy(tmp_path):
    image(tmp_path / "a.zarr", fine=(2, -0.5, 0.25))
    assert dropped(*HALVE, "a.zarr", "b.zarr") == []
    assert transforms("b.zarr") == ([4, -1, 0.5], [1, -0.25, 0.125])
    assert ome("b.zarr")["multiscales"][0]["axes"] == ZYX
    assert dropped(*HALVE, "a.zarr", "c.h5") == []
    assert dropped(*HALVE, "c.h5", "d.zarr") == ["orientation", "position"]
    assert ome("d.zarr")["multiscales"][0]["axes"] == ZYX


@both_formats
def test_attributes_are_judged_by_their_whole_name(tmp_path, zarr_format):
    mine = {"max_laser_power_mW": 5, "camera_offset": 100, "mineralization_stage": "late", "well": "B3"}
    image(tmp_path / "a.zarr", zarr_format)
    zarr.open_group("a.zarr").attrs.update(mine | {"max": 4999})
    zarr.open_array("a.zarr/0").attrs["stain"] = "DAPI"
    assert dropped(*HALVE, "a.zarr", "b.zarr") == ["max"]
    attributes = zarr.open_group("b.zarr").attrs.asdict()
    own = {key: attributes[key] for key in (["ome"] if zarr_format == 3 else ["multiscales", "omero"])}
    assert attributes == mine | {"stain": "DAPI"} | own
    assert {"stain", *mine} <= set(dropped(*HALVE, "a.zarr", "b.npy"))


def test_volume_em_attributes_place_a_plain_array():
    save("a.zarr", attributes={"resolution": [40, 4, 4], "offset": [80, 8, 0]})
    assert dropped(*HALVE, "a.zarr", "b.zarr") == []
    assert transforms("b.zarr") == ([80, 8, 8], [120, 12, 4])
    assert ome("b.zarr")["multiscales"][0]["axes"][0]["unit"] == "nanometer"
    assert zarr.open_array("b.zarr/0").attrs.asdict() == {"resolution": [80, 8, 8], "offset": [80, 8, 0]}
    invoke("pyramid", "--method", "avg", "--factor", 2, "--levels", 2, "b.zarr", "c.zarr")
    assert zarr.open_array("c.zarr/1").attrs.asdict() == {"resolution": [160, 16, 16], "offset": [80, 8, 0]}
    assert dropped(*HALVE, "c.zarr/1", "d.zarr") == []


def test_attributes_do_not_move_an_image(tmp_path):
    image(tmp_path / "a.zarr", fine=(2, 1, 1))
    zarr.open_array("a.zarr/0").attrs.update(resolution=[2000, 1000, 1000], offset=[0, 0, 0])
    assert dropped(*HALVE, "a.zarr", "b.zarr") == ["offset"]
    assert transforms("b.zarr") == ([4, 2, 2], [1, 0.5, 0.5])


@pytest.mark.parametrize(
    ("options", "missing", "mean"),
    [
        ({"attributes": {"_FillValue": -9999, "scale_factor": 0.01}}, -9999, 1.0),
        ({"zarr_format": 2, "fill_value": -100, "attributes": {"_ARRAY_DIMENSIONS": ["y", "x"]}}, -100, 100),
        ({"zarr_format": 2, "fill_value": 0, "attributes": {"_ARRAY_DIMENSIONS": ["y", "x"]}}, 0, 75),
        ({"zarr_format": 2, "fill_value": -100}, -100, 50),
        ({"fill_value": -100, "dimension_names": "yx"}, -100, 50),
    ],
)
def test_only_a_declared_missing_value_is_skipped(options, missing, mean):
    save("a.zarr", np.array([[100, 100], [100, missing]], "i2"), chunks=(2, 2), **options)
    invoke(*HALVE, "a.zarr", "b.zarr")
    assert zarr.open_array("b.zarr/0")[0, 0] == pytest.approx(mean)
    assert "scale_factor" not in zarr.open_group("b.zarr").attrs


@pytest.mark.parametrize("ngff", ["0.4", "0.5"])
def test_a_fill_value_is_declared_on_the_array(tmp_path, ngff):
    values = VALUES.astype("f4")
    write(tmp_path, "a.zarr", values, describe(values, "zyx", fill=-1.0), ngff=ngff)
    assert zarr.open_array("a.zarr/0").attrs["_FillValue"] == (-1 if ngff == "0.4" else "AAAAAAAA8L8=")
    assert read(tmp_path / "a.zarr")[0].volume.fill == -1


@both_formats
def test_all_that_lies_beside_the_image_is_reported(tmp_path, zarr_format):
    path = tmp_path / "a.zarr"
    group(path, zarr_format, plate={"wells": [{"path": "A/1"}]})
    group(path / "A/1", zarr_format, well={"images": [{"path": "0"}]})
    image(path / "A/1/0", zarr_format, mine=1)
    assert dropped(*HALVE, path / "A/1/0", "b.zarr") == ["multiscales.mine"]
    for folder in ("A/1/0/tables", "A/1/0/labels", "OME"):
        group(path / folder, zarr_format)
    (path / "OME/METADATA.ome.xml").touch()
    (path / "notes.txt").touch()
    in_image = ["labels/", "multiscales.mine", "tables/"]
    assert dropped(*HALVE, "a.zarr", "plate.zarr") == sorted([*in_image, "OME/METADATA.ome.xml", "notes.txt"])
    assert dropped(*HALVE, "--dataset", "A/1/0", "a.zarr", "c.zarr") == sorted(
        [*in_image, "OME/METADATA.ome.xml", "notes.txt", "plate", "well"]
    )


def test_coordinate_arrays_are_reported_but_not_arrays_that_the_user_passed_over():
    zarr.create_group("a.zarr", attributes={"title": "Survey"})
    for name in ("raw", "mask"):
        save(f"a.zarr/{name}", dimension_names="zyx")
    save("a.zarr/x", np.arange(12), chunks=(12,), dimension_names="x")
    assert dropped(*HALVE, "--dataset", "raw", "a.zarr", "b.zarr") == ["x/"]
    assert zarr.open_group("b.zarr").attrs["title"] == "Survey"


def test_a_labels_properties_are_judged_one_by_one(tmp_path):
    properties = {"label-value": 1, "brain_area": 3, "county": 7}
    label = {"properties": [properties | {"voxelCount": 80, "area": 9}], "source": {"image": "../../"}}
    image(tmp_path / "a.zarr", 2)
    zarr.open_group("a.zarr").attrs["image-label"] = label
    lost = dropped("mode", "--factor", 2, "a.zarr", "b.zarr")
    assert lost == ["image-label.properties.area", "image-label.properties.voxelCount"]
    assert ome("b.zarr")["image-label"]["properties"] == [properties]


def windows(path):
    return [(each["window"]["start"], each["window"]["end"]) for each in ome(path)["omero"]["channels"]]


@pytest.mark.parametrize("ngff", ["0.4", "0.5"])
def test_channels_keep_their_colours_and_show_their_data(tmp_path, ngff):
    values = np.stack([VALUES % 1000 + 100, VALUES, VALUES * 0])
    values[0, 3, 4, 5] = 1650
    channels = (Channel("DAPI", "0000FF"), Channel("mCherry", "FF0000", (5, 900)), Channel("empty"))
    write(
        tmp_path,
        "a.zarr",
        values,
        describe(values, "czyx", channels=channels),
        ngff=ngff,
        chunks=(2, 4, 4, 4),
    )
    assert [each["color"] for each in ome("a.zarr")["omero"]["channels"]][:2] == ["0000FF", "FF0000"]
    assert windows("a.zarr") == [(values[0].min(), 1650), (5, 900), (0, 1)]
    assert read(tmp_path / "a.zarr")[0].volume.channels[1] == channels[1]
    invoke("sum", "--factor", 2, "a.zarr", "b.zarr")
    assert windows("b.zarr")[1][1] == zarr.open_array("b.zarr/0")[1].max()


def test_a_pyramids_range_is_that_of_its_finest_level(tmp_path):
    values = VALUES.astype("f4")
    values[0, 0, :3] = np.nan, np.inf, 9000
    write(tmp_path, "a.zarr", values, describe(values, "zyx", channels=(Channel("GFP"),)))
    edit(
        tmp_path / "a.zarr/zarr.json",
        lambda old: old["attributes"]["ome"]["omero"]["channels"][0].pop("window"),
    )
    invoke("pyramid", "--method", "avg", "--levels", 2, "a.zarr", "p.zarr")
    assert windows("p.zarr") == [(np.nanmin(values), 9000)]


def test_a_large_stores_range_comes_from_a_bounded_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "_SAMPLE_BYTES", 2**10)
    monkeypatch.setattr(ranges, "_BLOCK_BYTES", 1)
    values = np.broadcast_to(np.arange(64, dtype="u2")[:, None, None], (64, 8, 8))
    write(tmp_path, "a.zarr", values, describe(values, "zyx", channels=(Channel("a"),)), chunks=(1, 8, 8))
    [(start, end)] = windows("a.zarr")
    assert 0 < start < 10 and 50 < end < 63


def test_colour_samples_share_one_range(tmp_path):
    values = VALUES[:3]
    write(tmp_path, "a.zarr", values, describe(values, "cyx", colour=True))
    assert windows("a.zarr") == [(values.min(), values.max())] * 3


@both_formats
def test_force_replaces_one_image_or_array(tmp_path, zarr_format):
    np.save("in.npy", VALUES)
    image(tmp_path / "image.zarr", zarr_format)
    save("array.zarr", zarr_format=zarr_format)
    group("wrapped.zarr", zarr_format)
    image(tmp_path / "wrapped.zarr/0", zarr_format)
    for name in ("image.zarr", "array.zarr", "wrapped.zarr", "image.zarr"):
        invoke(*HALVE, "--force", "in.npy", name)
        assert zarr.open_array(f"{name}/0", mode="r").shape == (3, 5, 6)


@pytest.mark.parametrize("ngff", ["0.4", "0.5"])
def test_force_replaces_an_image_of_ngff_zarrs(ngff):
    np.save("in.npy", VALUES)
    levels = ngff_zarr.to_multiscales(ngff_zarr.to_ngff_image(VALUES, dims=list("zyx")), scale_factors=[])
    ngff_zarr.to_ngff_zarr("a.zarr", levels, version=ngff)
    invoke(*HALVE, "--force", "in.npy", "a.zarr")
    assert zarr.open_array("a.zarr/0", mode="r").shape == (3, 5, 6)


@pytest.mark.parametrize(
    ("add", "named"),
    [
        (lambda path: group(path / "labels", 3, labels=[]), "labels/"),
        (lambda path: save(path / "mask"), "mask/"),
        (lambda path: image(path / "2"), "2/"),
        (lambda path: (path / "notes.txt").touch(), "notes.txt"),
        (lambda path: (path / "0/c/0/0/notes.txt").touch(), "0/c/0/0/notes.txt"),
        (lambda path: (path / "1/2024").touch(), "1/2024"),
        (lambda path: zarr.open_group(path).attrs.put({"ome": {"plate": {"wells": []}}}), "a plate"),
        (lambda path: zarr.open_group(path).attrs.put({}), "1/"),
        (lambda path: (path / "zarr.json").write_text("{"), "cannot be read"),
    ],
)
def test_force_deletes_nothing_else(tmp_path, add, named):
    np.save("in.npy", VALUES)
    add(image(tmp_path / "a.zarr"))
    before = set((tmp_path / "a.zarr").rglob("*"))
    assert named in invoke(*HALVE, "--force", "in.npy", "a.zarr", status=1).stderr
    assert set((tmp_path / "a.zarr").rglob("*")) == before
