"""poolcli and the dense-matrix oracle, each against another library's resampling."""

import itertools
from fractions import Fraction

import cv2
import numpy as np
import pytest
import scipy.ndimage
import SimpleITK as sitk
from PIL import Image

import poolcli
from tests import oracle
from tests.command import invoke

SHRINKING = [((23, 31), (10, 13)), ((17, 40), (16, 3)), ((12, 18), (4, 9)), ((9, 14), (9, 5))]
GROWING = [((5, 7), (12, 9)), ((4, 3), (8, 12)), ((6, 1), (7, 4)), ((3, 5, 4), (7, 5, 9))]


def noise(shape, dtype="f4"):
    return np.random.default_rng(0).uniform(0, 255, shape).astype(dtype)


def both(x, size, method="avg", **rule):
    """The results of the oracle and of poolcli."""
    matrices = [
        oracle.grid_matrix(length, count, 0, Fraction(length, count), method, **rule)
        for length, count in zip(x.shape, size, strict=True)
    ]
    exact, _ = oracle.resample(x, matrices, method)
    return exact.astype(float), poolcli.pool(x, method, size=size, axes="zyx"[-x.ndim :], **rule)


def assert_close(results, theirs, tolerance=1e-4):
    for result in results:
        np.testing.assert_allclose(result, theirs, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("shape", "size"), SHRINKING)
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-4), ("u1", 1)])
def test_a_mean_that_shrinks_is_opencv_s_area(shape, size, dtype, tolerance):
    x = noise(shape, dtype)
    assert_close(both(x, size), cv2.resize(x, size[::-1], interpolation=cv2.INTER_AREA), tolerance)


@pytest.mark.parametrize(("shape", "size"), GROWING)
def test_a_mean_that_grows_is_scipy_s_linear_zoom(shape, size):
    x = noise(shape, "f8")
    theirs = scipy.ndimage.zoom(x, np.divide(size, shape), order=1, grid_mode=True, mode="nearest")
    assert_close(both(x, size), theirs, 1e-11)


@pytest.mark.parametrize(("shape", "size"), GROWING)
def test_a_mean_that_grows_is_pytorch_s_linear_interpolation(shape, size):
    torch = pytest.importorskip("torch")
    x, mode = noise(shape, "f8"), {2: "bilinear", 3: "trilinear"}[len(shape)]
    theirs = torch.nn.functional.interpolate(torch.from_numpy(x)[None, None], size, mode=mode)
    assert_close(both(x, size), theirs[0, 0].numpy(), 1e-11)


@pytest.mark.parametrize(("shape", "size"), SHRINKING + GROWING[:2])
def test_equal_weights_are_pytorch_s_adaptive_pooling(shape, size):
    torch = pytest.importorskip("torch")
    x = noise(shape, "f8")
    theirs = torch.nn.functional.adaptive_avg_pool2d(torch.from_numpy(x)[None], size)
    assert_close(both(x, size, weights="equal"), theirs[0].numpy(), 1e-11)


@pytest.mark.parametrize(("shape", "size"), [*SHRINKING, ((7, 9), (12, 20)), ((6, 20), (25, 7))])
def test_lanczos_is_pillow_s(shape, size):
    x = noise(shape)
    theirs = np.asarray(Image.fromarray(x).resize(size[::-1], Image.Resampling.LANCZOS))
    # Pillow extrapolates to centres beyond the outermost voxel's, where poolcli stops at that voxel.
    centres = [(np.arange(count) + 0.5) * length / count for length, count in zip(shape, size, strict=True)]
    inner = np.ix_(
        *(abs(at - length / 2) <= (length - 1) / 2 for at, length in zip(centres, shape, strict=True))
    )
    assert_close([result[inner] for result in both(x, size, filter="lanczos")], theirs[inner])


@pytest.mark.parametrize(
    ("method", "interpolator", "spacing"),
    [("avg", sitk.sitkLinear, (0.7, 0.9, 1.1)), ("nearest", sitk.sitkNearestNeighbor, (2.27, 0.93, 4.1))],
)
def test_like_is_simpleitk_s_resampling_to_a_reference(tmp_path, method, interpolator, spacing):
    image = sitk.GetImageFromArray(noise((16, 14, 22)))
    image.SetSpacing((1, 1.5, 2))
    image.SetOrigin((-7, 11, 3))
    image.SetDirection(sitk.Euler3DTransform((0, 0, 0), 0.2, -0.1, 0.3).GetMatrix())
    reference = sitk.Image((8, 9, 6), sitk.sitkUInt8)
    reference.SetSpacing(spacing)
    reference.SetOrigin(image.TransformContinuousIndexToPhysicalPoint((1.21, 2.07, 0.61)))
    reference.SetDirection(image.GetDirection())
    source, like, target = (tmp_path / f"{name}.nrrd" for name in ("in", "like", "out"))
    sitk.WriteImage(image, source)
    for flips, order in itertools.product([(False,) * 3, (True, False, True)], [(0, 1, 2), (2, 0, 1)]):
        grid = sitk.PermuteAxes(sitk.Flip(reference, flips), order)
        sitk.WriteImage(grid, like)
        invoke(method, "--like", like, "--force", source, target)
        ours, theirs = sitk.ReadImage(target), sitk.Resample(image, grid, interpolator=interpolator)
        assert ours.IsSameImageGeometryAs(theirs)
        assert_close([sitk.GetArrayFromImage(ours)], sitk.GetArrayFromImage(theirs))
