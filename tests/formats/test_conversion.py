"""Values, positions and meaning survive the way from any format to any other."""

import h5py
import mrcfile
import nibabel as nib
import nrrd
import numpy as np
import pytest
import tifffile

from tests import oracle
from tests.command import invoke, report
from tests.formats.harness import OBLIQUE, SHEARED, ramp, save_nifti
from tests.readers import index_map, load

ORIENTED = ["v.nii", "v.nii.gz", "v.hdr", "v.nrrd", "v.nhdr", "v.mgz", "v.h5"]
PLACED = [*ORIENTED, "v.tif", "v.ome.tif", "v/", "v.mrc"]
EVERY = [*PLACED, "v.npy", "v.mat"]
MILLIMETRES = {"mm": 1, "um": 1e-3, "angstrom": 1e-7}
WEIGHTS = np.array([1, 10, 100])
SHAPE = (9, 8, 6)
STRAIGHT = index_map([0.5, 0.75, 2], [10, -20, 30])


def world_code(affine, shape):
    """Each voxel's world position as one number. Being linear, it is also the mean of a window round it."""
    return (nib.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1)) @ WEIGHTS).astype("f4")


def placed_volume(folder, name, affine):
    seed = save_nifti(folder / "seed.nii", world_code(affine, SHAPE), affine, affine, xyzt_units=2)
    (folder / "in").mkdir()
    invoke("avg", "--factor", 1, seed, f"{folder}/in/{name}")
    return f"{folder}/in/{name}"


def as_xyz(loaded, axes):
    return loaded.values.transpose([(loaded.axes or axes).index(letter) for letter in "xyz"])


@pytest.mark.parametrize(
    ("source", "outputs", "affine"),
    [*((name, EVERY, STRAIGHT) for name in EVERY), *((name, ORIENTED, OBLIQUE) for name in ORIENTED)],
)
def test_voxels_still_hold_their_own_world_position(tmp_path, source, outputs, affine):
    spelled = placed_volume(tmp_path, source, affine)
    pooled_affine = affine @ index_map([2, 2, 2], [1, 0.5, 0.5])
    for name in outputs:
        named = ["--axes", "xyz"] * (source == "v.npy")  # It is in Fortran order.
        result = report("avg", "-k", "x=3,y=2,z=2", "-s", 2, *named, spelled, f"{tmp_path}/{name}")
        loaded = load(tmp_path / name)
        if name in ("v.npy", "v.h5", "v.mat"):
            assert result["output"]["axes"] == result["input"]["axes"]
        values = as_xyz(loaded, result["output"]["axes"])
        np.testing.assert_allclose(values, world_code(pooled_affine, (4, 4, 3)), atol=2e-3, err_msg=name)
        if source in PLACED and name in PLACED:
            found = loaded.affine[:3] * MILLIMETRES[result["output"]["unit"]]
            np.testing.assert_allclose(found, pooled_affine[:3], atol=1e-4, err_msg=name)


@pytest.mark.parametrize("name", ["v.tif", "v.ome.tif", "v/", "v.mrc", "v.npy", "v.mat"])
def test_an_orientation_that_is_lost_is_a_warning(tmp_path, name):
    result = invoke("avg", "--factor", 2, placed_volume(tmp_path, "v.nii", OBLIQUE), f"{tmp_path}/{name}")
    assert result.stderr.startswith("Warning:")


@pytest.mark.parametrize("name", ORIENTED)
def test_an_sform_that_is_scaled_against_the_voxel_size_comes_back(tmp_path, name):
    invoke(
        "avg", "--factor", 1, save_nifti(tmp_path / "in.nii", ramp(*SHAPE), None, OBLIQUE), tmp_path / name
    )
    invoke("avg", "--factor", 1, tmp_path / name, tmp_path / "back.nii")
    np.testing.assert_allclose(nib.load(tmp_path / "back.nii").affine, OBLIQUE, atol=1e-4)


def test_each_form_is_moved_on_its_own(tmp_path):
    for form, affine in (("qform", OBLIQUE), ("sform", SHEARED)):
        source = save_nifti(tmp_path / f"{form}.nii", world_code(affine, SHAPE))
        invoke("avg", "-k", 3, 2, 2, "-s", 2, source, tmp_path / "out.nii", "--force")
        image = nib.load(tmp_path / "out.nii")
        expected = world_code(getattr(image, f"get_{form}")(), image.shape)
        np.testing.assert_allclose(image.get_fdata(), expected, atol=2e-3)


def scaled_scan(folder, slope):
    stored = np.random.default_rng(3).integers(-3, 9, (6, 4, 4)).astype("i2")
    image = nib.Nifti1Image(stored, np.eye(4))
    image.header.set_slope_inter(slope, -100)
    nib.save(image, folder / "in.nii")
    return folder / "in.nii", stored, stored * slope - 100


@pytest.mark.parametrize("slope", [2.5, -2.5])
@pytest.mark.parametrize("method", ["avg", "max", "min"])
def test_nifti_keeps_its_stored_type_and_scaling(tmp_path, slope, method):
    source, _, values = scaled_scan(tmp_path, slope)
    invoke(method, "--factor", 2, source, tmp_path / "out.nii")
    image = nib.load(tmp_path / "out.nii")
    assert (image.get_data_dtype(), image.dataobj.slope, image.dataobj.inter) == ("i2", slope, -100)
    expected = oracle.fast_pool(values, oracle.by_factor(values.shape, [2] * 3), method)
    np.testing.assert_allclose(image.get_fdata(), expected, rtol=0, atol=1.25 if method == "avg" else 0)


@pytest.mark.parametrize("slope", [2.5, -2.5])
@pytest.mark.parametrize(
    ("method", "flags", "name"),
    [
        ("sum", [], "out.nii"),
        ("avg", ["--count-pad"], "out.nii"),
        ("avg", [], "out.h5"),
        ("max", [], "out.npy"),
    ],
)
def test_scaled_values_otherwise_become_float32(tmp_path, slope, method, flags, name):
    source, _, values = scaled_scan(tmp_path, slope)
    result = report(method, "-k", 2, "-s", 2, "-p", 1, *flags, source, tmp_path / name)
    assert result["output"]["dtype"] == "float32"
    windows = [oracle.sliding(length, 2, 2, padding=(1, 1)) for length in values.shape]
    expected = oracle.pool(values, windows, method, count_pad=bool(flags))
    oracle.assert_matches(load(tmp_path / name).values, expected)


@pytest.mark.parametrize(("slope", "name"), [(-2.5, "out.nii"), (2.5, "out.npy")])
def test_the_ignored_value_is_a_scaled_one(tmp_path, slope, name):
    source, _, values = scaled_scan(tmp_path, slope)
    invoke("max", "--factor", 2, 1, 1, "--ignore", values.max(), source, tmp_path / name)
    exact, _ = oracle.pool(values, oracle.by_factor(values.shape, [2, 1, 1]), "max", ignore=values.max())
    assert load(tmp_path / name).values.tolist() == exact.tolist()


@pytest.mark.parametrize("name", PLACED)
def test_spacing_and_unit_correct_a_labelled_file(tmp_path, name):
    source = placed_volume(tmp_path, name, STRAIGHT)
    flags = ["--spacing", "x=3,y=4,z=5", "--unit", "um"]
    result = report("avg", "--factor", 2, *flags, source, f"{tmp_path}/{name}")
    unit = report("info", tmp_path / name)["unit"]
    assert unit == result["output"]["unit"]
    sizes = np.linalg.norm(load(tmp_path / name).affine[:3, :3], axis=0) * MILLIMETRES[unit]
    assert sizes == pytest.approx([6e-3, 8e-3, 10e-3])


@pytest.mark.parametrize("name", PLACED)
def test_axes_overrule_a_labelled_file(tmp_path, name):
    source = placed_volume(tmp_path, name, STRAIGHT)
    before = load(tmp_path / "in" / name)
    invoke("avg", "--factor", 2, "--axes", before.axes.replace("z", "t"), source, f"{tmp_path}/{name}")
    factors = [1 if letter == "z" else 2 for letter in before.axes]
    expected = oracle.fast_pool(before.values, oracle.by_factor(before.values.shape, factors), "avg")
    np.testing.assert_allclose(load(tmp_path / name).values, expected, rtol=1e-6)


@pytest.mark.parametrize(("method", "kept"), [("avg", True), ("sum", False)])
def test_a_sum_does_not_keep_what_gave_the_values_their_meaning(tmp_path, method, kept):
    values = ramp(4, 2, 6, 6, dtype="f4")
    notes = {"axes": "ZCYX", "min": 3.0, "max": 9.0, "Ranges": (1.0, 2.0, 3.0, 4.0)}
    tifffile.imwrite(tmp_path / "a.tif", values, imagej=True, metadata=notes)
    nrrd.write(str(tmp_path / "a.nrrd"), values[:, 0], {"old min": 1.0, "old max": 2.0})
    save_nifti(tmp_path / "a.nii", values, cal_max=5, intent_code=5)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", data=values[:, 0]).attrs.update(add_offset=3, stain="DAPI")
    out = tmp_path / "out"
    invoke(method, "--factor", 2, *tmp_path.glob("a.*"), "--out-dir", out)
    with tifffile.TiffFile(out / "a.tif") as file:
        measured = [end(file.asarray()[:, channel]) for channel in (0, 1) for end in (np.min, np.max)]
        assert list(file.imagej_metadata["Ranges"]) == ([1, 2, 3, 4] if kept else measured)
    assert ("old min" in nrrd.read_header(str(out / "a.nrrd"))) == kept
    assert [bool(nib.load(out / "a.nii").header[key]) for key in ("cal_max", "intent_code")] == [kept] * 2
    with h5py.File(out / "a.h5") as file:
        assert ("add_offset" in file["data"].attrs, file["data"].attrs["stain"]) == (kept, "DAPI")


@pytest.mark.parametrize(("kernel", "kept"), [("x=3", True), ("z=3", False)])
def test_records_of_slices_go_when_slices_are_merged_on_the_same_grid(tmp_path, kernel, kept):
    values = ramp(4, 6, 6, dtype="f4")
    tifffile.imwrite(
        tmp_path / "a.tif", values, imagej=True, metadata={"axes": "ZYX", "Labels": list("abcd")}
    )
    nrrd.write(str(tmp_path / "a.nrrd"), values, {"thicknesses": [np.nan, np.nan, 2]})
    save_nifti(tmp_path / "a.nii", values, slice_code=1)
    with mrcfile.new(tmp_path / "a.mrc", values) as file:
        file.set_extended_header(np.frombuffer(ramp(4, dtype="f4").tobytes(), "V1"))
        file.header.exttyp = b"AGAR"
    out = tmp_path / "out"
    invoke("avg", "-k", kernel, "-p", "same", *tmp_path.glob("a.*"), "--out-dir", out)
    with tifffile.TiffFile(out / "a.tif") as file:
        assert ("Labels" in file.imagej_metadata) == kept
    assert (nrrd.read_header(str(out / "a.nrrd"))["thicknesses"][2] == 2) == kept
    assert nib.load(out / "a.nii").header["slice_code"] == kept
    with mrcfile.open(out / "a.mrc") as file:
        assert bool(file.header.nsymbt) == kept


def _save_labelled_hdf5(path, x):
    with h5py.File(path, "w") as file:
        for axis, letter in zip(file.create_dataset("x", data=x).dims, "zyx", strict=True):
            axis.label = letter


_SAVERS = {
    "x.npy": np.save,
    "x.h5": _save_labelled_hdf5,
    "x.nii": lambda path, x: save_nifti(path, x, STRAIGHT, STRAIGHT),
    "x.tif": lambda path, x: tifffile.imwrite(path, x, photometric="minisblack"),
}


@pytest.mark.parametrize("axes", [("--axes", "zyx"), ("--axes", "yzx"), ()])
@pytest.mark.parametrize("shape", [(8, 8, 8), (4, 6, 8)])
@pytest.mark.parametrize(
    ("source", "pooled"),
    [
        ("x.npy", "y.nii"),
        ("x.npy", "y.nrrd"),
        ("x.npy", "y.h5"),
        ("x.tif", "y.nii"),
        ("x.tif", "y.tif"),
        ("x.h5", "y.h5"),
        ("x.nii", "y.nii"),
        ("x.nii", "y.tif"),
    ],
)
def test_a_forward_output_in_any_format_serves_as_dzdy(tmp_path, source, pooled, shape, axes):
    x = ramp(*shape, dtype="f4")
    _SAVERS[source](tmp_path / source, x)
    paths, options = [tmp_path / name for name in (source, pooled, "dzdx.npy")], ("--factor", 2, *axes)
    invoke("max", *options, *paths[:2])
    found = report("backward", "--method", "sum", *options, *paths)
    np.testing.assert_array_equal(np.load(paths[2]), np.kron(x[1::2, 1::2, 1::2], np.ones((2, 2, 2))))
    assert found["dzdy"]["path"] == str(paths[1])
    if shape == (8, 8, 8) and (source, pooled) == ("x.npy", "y.nii"):
        assert any("by letter" in text for text in found["warnings"]) == (not axes)
