"""Small cases whose results are promised exactly, each through the command."""

import nibabel
import numpy as np
import pytest

from tests.command import invoke, report

TENS = np.float32([10, 20, 30, 40, 50])
ODD_ID = np.full((4, 4), 2**53 + 1, np.uint64)
CORNER = np.pad(np.uint8([[[9]]]), (0, 2), constant_values=1)


def test_the_shape_of_a_batch_of_volumes():
    planned = report(*["avg", "-k", 3, 2, 2, "-s", 2, 1, 2, "--explain", "--shape", 20, 50, 44, 31, 16])
    assert planned["output"]["shape"] == [20, 24, 43, 15, 16]


@pytest.mark.parametrize(
    ("x", "call", "expected"),
    [
        (TENS, "avg -k 2 -s 2", [15, 35]),
        (TENS, "avg --factor 2", [15, 35, 50]),
        (np.float32([9] * 4), "avg -k 3 -p 1", [9, 9, 9, 9]),
        (np.float32([9] * 4), "avg -k 3 -p 1 --count-pad", [6, 9, 9, 6]),
        (np.int16([-1000] * 5), "max --factor 2", [-1000] * 3),
        (np.uint8([0, 1, 1, 2, 2, 3]), "avg --factor 2", [0, 2, 2]),
        (np.int16([0, -1, -1, -2, -2, -3]), "avg --factor 2", [0, -2, -2]),
        (np.full((4, 4, 4), 2_000_000_000, np.int32), "avg --factor 2", [2_000_000_000] * 8),
        (ODD_ID, "avg --factor 2", [2**53 + 1] * 4),
        (ODD_ID, "mode --factor 2", [2**53 + 1] * 4),
        (ODD_ID, "max --factor 2", [2**53 + 1] * 4),
        (np.full((64, 64, 64), 1000.1, np.float32), "avg --factor 64", [float(np.float32(1000.1))]),
        (CORNER, "mode --factor 3", [1]),
        (TENS, "avg --size 2", [18, 42]),
        (TENS, "sum --size 2", [45, 105]),
        (TENS, "avg --size 2 --weights equal", [20, 40]),
        (TENS, "avg --factor 2.5", [18, 42]),
        (TENS, "resample --method avg --size 2", [18, 42]),
        (TENS, "avg --spacing 1 --voxel-size 1 --size 7 --fill -1", [-1, 10, 20, 30, 40, 50, -1]),
        (TENS, "convert --region x=1:-1", [20, 30, 40]),
        (np.float32([0, 40]), "avg --size 4", [0, 10, 30, 40]),
        (np.uint8([1, 2, 3, 4, 5]), "nearest --factor 2", [1, 3, 5]),
        (np.uint8([1, 2, 3, 4, 5]), "nearest --factor 3", [2, 5]),
        (np.uint8([7, 0, 0, 7]), "mode --factor 2", [7, 0]),
        (np.uint8([7, 0, 0, 7]), "mode --factor 2 --ties smallest", [0, 0]),
        (np.float32([1, 1, 2, 0]), "fractions --factor 2", [1, 0, 0, 0.5]),
    ],
)
def test_values(tmp_path, x, call, expected):
    np.save(tmp_path / "x.npy", x)
    invoke(*call.split(), tmp_path / "x.npy", tmp_path / "y.npy")
    y = np.load(tmp_path / "y.npy")
    assert (y.dtype, y.ravel().tolist()) == (x.dtype, expected)


def test_a_dropped_voxel_is_reported(tmp_path):
    np.save(tmp_path / "x.npy", TENS)
    call = ["avg", "-k", 2, "-s", 2, "-f", tmp_path / "x.npy", tmp_path / "y.npy"]
    assert "1 voxel dropped" in invoke(*call).stdout
    assert report(*call)["dropped"] == [1]


@pytest.mark.parametrize(
    ("flags", "expected"), [([], [[0, 1], [0, 0]]), (["--preset", "matconvnet"], [[0, 0], [1, 0]])]
)
def test_a_tie_sends_the_gradient_to_the_first(tmp_path, flags, expected):
    np.save(tmp_path / "x.npy", np.float32([[0, 1], [1, 0]]))
    np.save(tmp_path / "dzdy.npy", np.float32([[1]]))
    invoke("backward", "-k", 2, *flags, *(tmp_path / f"{name}.npy" for name in ("x", "dzdy", "dzdx")))
    assert np.load(tmp_path / "dzdx.npy").tolist() == expected


def world_x(affine, shape):
    return nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))[..., 0]


def test_voxels_keep_their_world_position(tmp_path):
    matrix = nibabel.eulerangles.euler2mat(0.3, -0.2, 0.1) * (-1.5, 2, 3)
    affine = nibabel.affines.from_matvec(matrix, (40, -30, 12))
    image = nibabel.Nifti1Image(world_x(affine, (11, 10, 9)).astype(np.float32), affine)
    image.set_qform(affine, 1)
    image.to_filename(tmp_path / "in.nii")
    invoke("avg", "-k", 3, 2, 2, "-s", 2, tmp_path / "in.nii", tmp_path / "out.nii")
    out = nibabel.load(tmp_path / "out.nii")
    assert out.shape == (5, 5, 4)
    for form in (out.get_qform(), out.get_sform()):
        np.testing.assert_allclose(out.get_fdata(), world_x(form, out.shape), atol=1e-4)
