"""nibabel's images, against where nibabel places their voxels, and against the command's files."""

import warnings

import nibabel
import numpy as np
import pytest
from nibabel.affines import apply_affine

import poolcli

TURN = nibabel.eulerangles.euler2mat(0.3, 0.1, -0.2)
AFFINE = nibabel.affines.from_matvec(TURN @ np.diag([-1, 1.5, 2]), [20, -8, 3])
CLASSES = ["Nifti1Image", "Nifti1Pair", "Nifti2Image", "MGHImage", "Spm2AnalyzeImage"]


def ramp(shape, affine):
    """A linear function of the position in the world."""
    return (apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1)) @ [1, -2, 3]).astype("f4")


@pytest.fixture
def image():
    return nibabel.Nifti1Image(ramp((12, 8, 6), AFFINE), AFFINE)


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize(
    "options",
    [{"factor": 2}, {"voxel_size": (3, 3, 2)}, {"kernel": 3, "stride": 2, "region": "x=2:"}],
    ids=str,
)
def test_every_voxel_stays_in_its_place(tmp_path, name, options):
    kind = getattr(nibabel, name)
    y = poolcli.pool(kind(ramp((12, 8, 6), AFFINE), AFFINE), "avg", **options)
    assert type(y) is kind
    y.to_filename(path := tmp_path / f"y{kind.files_types[0][1]}")
    for each in (y, nibabel.load(path)):
        np.testing.assert_allclose(each.get_fdata(), ramp(each.shape, each.affine), atol=1e-4)
        np.testing.assert_allclose(each.header.get_zooms(), nibabel.affines.voxel_sizes(y.affine), rtol=1e-5)


def test_like_takes_an_image_or_a_path(tmp_path, image):
    target = poolcli.pool(image, "avg", factor=2).as_reoriented([[2, -1], [0, 1], [1, -1]])
    target.to_filename(tmp_path / "target.nii")
    for like in (target, tmp_path / "target.nii"):
        y = poolcli.pool(image, "avg", like=like)
        np.testing.assert_allclose(y.affine, target.affine, atol=1e-5)
        np.testing.assert_allclose(y.get_fdata(), target.get_fdata(), atol=1e-4)
        gradient = poolcli.pool_backward(image, y, "avg", like=like)
        np.testing.assert_allclose(gradient.affine, AFFINE, atol=1e-5)
        np.testing.assert_allclose(
            poolcli.pool(gradient, "sum", like=like).get_fdata(), y.get_fdata(), atol=1e-4
        )


@pytest.mark.parametrize(
    "name",
    [
        *(
            "nifti/anatomical.nii",
            "nifti/functional.nii",
            "nifti/example4d.nii.gz",
            "nifti/example_nifti2.nii.gz",
        ),
        *(
            "nifti/complex.nii.gz",
            "nifti/ras.hdr",
            "nifti/shear.nii.gz",
            "nifti/warp_t22mt1.nii.gz",
            "mgh/brain.mgz",
        ),
    ],
)
def test_an_image_is_pooled_as_its_file_is(corpus, tmp_path, name):
    path = tmp_path / name.partition("/")[2]
    with warnings.catch_warnings(action="ignore", category=poolcli.PoolWarning):
        poolcli.pool_file(corpus / name, path, "avg", factor=2)
        ours, theirs = poolcli.pool(nibabel.load(corpus / name), "avg", factor=2), nibabel.load(path)
    np.testing.assert_array_equal(ours.dataobj, theirs.dataobj)
    np.testing.assert_allclose(ours.affine, theirs.affine, atol=1e-4)
    np.testing.assert_allclose(ours.header.get_zooms(), theirs.header.get_zooms(), rtol=1e-6)


def test_scaled_values_mean_the_same(tmp_path):
    stored = nibabel.Nifti1Image(np.arange(64, dtype="i2").reshape(4, 4, 4) * 8, np.eye(4))
    stored.header.set_slope_inter(-0.5, 7)
    stored.to_filename(tmp_path / "x.nii")
    image = nibabel.load(tmp_path / "x.nii")
    windows = np.asarray(image.dataobj).reshape(2, 2, 2, 2, 2, 2)
    for method, reduce in [("max", np.max), ("avg", np.mean), ("sum", np.sum)]:
        poolcli.pool(image, method, factor=2).to_filename(tmp_path / "y.nii")
        expected = reduce(windows, (1, 3, 5))
        np.testing.assert_array_equal(poolcli.pool(image, method, factor=2).get_fdata(), expected)
        np.testing.assert_array_equal(nibabel.load(tmp_path / "y.nii").get_fdata(), expected)
    y, indices = poolcli.pool(image, factor=2, return_indices=True)
    np.testing.assert_array_equal(image.get_fdata().ravel()[indices], y.get_fdata())


def test_the_input_is_left_as_it_was(image):
    before = image.header.binaryblock, image.affine.tolist(), image.get_fdata().tolist()
    poolcli.pool(image, factor=1).dataobj[:] = 0
    assert before == (image.header.binaryblock, image.affine.tolist(), np.asarray(image.dataobj).tolist())


def test_labels_are_not_averaged():
    labels = nibabel.Nifti1Image(np.uint8([1, 1, 2, 0]).reshape(4, 1, 1), np.eye(4))
    labels.header.set_intent("label")
    with pytest.raises(poolcli.DataError, match="mode"):
        poolcli.pool(labels, "avg", factor=2)
    assert poolcli.pool(labels, "mode", factor=2).header.get_intent()[0] == "label"
    assert poolcli.fractions(labels, factor=2).get_fdata().squeeze().tolist() == [[1, 0], [0, 0.5]]


def test_unpool_puts_an_image_back_on_the_original_grid(image):
    y, indices = poolcli.pool(image, factor=2, return_indices=True)
    with pytest.raises(poolcli.UsageError, match="give the image that was pooled"):
        poolcli.unpool(y, indices, image.shape)
    back, voxels = poolcli.unpool(y, indices, image), image.get_fdata()
    np.testing.assert_array_equal(back.affine, image.affine)
    np.testing.assert_array_equal(back.dataobj, voxels * (voxels == np.kron(y.dataobj, np.ones((2, 2, 2)))))


def test_bad_images_are_refused(corpus, tmp_path, image):
    with pytest.raises(poolcli.DataError, match="Cifti2Image"):
        poolcli.pool(nibabel.load(corpus / "nifti/row_major.dconn.nii"), factor=2)
    path = tmp_path / "short.nii"
    path.write_bytes(image.to_bytes()[:-100])
    with pytest.raises(poolcli.InputError, match=r"short\.nii"):
        poolcli.pool(nibabel.load(path), factor=2)


@pytest.mark.parametrize(("region", "corner"), [(None, [0.5, 0.5, 0.5]), ("x=2:", [2.5, 0.5, 0.5])])
def test_an_image_without_a_position_keeps_the_one_that_nibabel_gave_it(region, corner):
    x = nibabel.Nifti1Image.from_bytes(nibabel.Nifti1Image(np.ones((9, 9, 9), "f4"), None).to_bytes())
    y = poolcli.pool(x, "avg", factor=2, region=region)
    for each in (y, nibabel.Nifti1Image.from_bytes(y.to_bytes())):
        np.testing.assert_allclose(apply_affine(each.affine, [0, 0, 0]), apply_affine(x.affine, corner))


def test_an_image_that_was_pooled_slice_by_slice_is_unpooled_so():
    voxels = np.random.default_rng(0).random((4, 4, 4), "f4")
    x = nibabel.Nifti1Image(voxels, AFFINE)
    y, indices = poolcli.pool(x, factor={"x": 2, "y": 2}, return_indices=True)
    expected = voxels * (voxels == np.kron(y.dataobj, np.ones((2, 2, 1))))
    np.testing.assert_array_equal(poolcli.unpool(y, indices, x).dataobj, expected)
