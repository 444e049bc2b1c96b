"""--preview, judged by the pixels of its picture."""

import os
import tracemalloc

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

from poolcli.formats.base import Source
from poolcli.formats.sampling import read_samples
from poolcli.model.access import Access
from poolcli.model.volume import Volume
from poolcli.preview import Row
from tests.command import invoke


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def panels(*arguments):
    """The input's slices and the output's, each from the top: the solid rectangles that are not paper."""
    invoke(*arguments, "--preview", "look.png")
    with Image.open("look.png") as image:
        pixels = np.asarray(image)
    drawn = ndimage.minimum_filter((pixels != pixels[0, 0]).any(axis=2), 9)
    boxes = ndimage.find_objects(ndimage.label(ndimage.maximum_filter(drawn, 9))[0])
    half = pixels.shape[1] // 2
    return [[pixels[box] for box in boxes if (box[1].start > half) == right] for right in (False, True)]


def colours(panel, rows, columns):
    """The colour at the centre of each of so many cells."""
    at = [
        ((np.arange(count) + 0.5) * size / count).astype(int)
        for count, size in zip((rows, columns), panel.shape, strict=False)
    ]
    return panel[np.ix_(*at)].tolist()


def greys(panel, rows, columns):
    return np.array(colours(panel, rows, columns))[..., 0].tolist()


# Constant over blocks of 2, and with 0 and 255 in a middle slice, so that every grey equals its value.
BLOCKS = np.random.default_rng(0).integers(60, 250, (3, 4, 5)).astype(np.float32)
BLOCKS[1, 0, :2] = 0, 255
VOLUME = BLOCKS.repeat(2, 0).repeat(2, 1).repeat(2, 2)


@pytest.mark.parametrize(
    "output",
    [
        "o.npy",
        "o.nii.gz",
        "o.tif",
        "o.ome.tif",
        "o.h5:/a/b",
        "o.mat",
        "o.mrc",
        "o.nrrd",
        "o.mgz",
        "o.zarr",
        "o/",
    ],
)
def test_the_middle_slices_in_true_proportions_whatever_the_format(output):
    np.save("in.npy", VOLUME)
    for side in panels("max", "--factor", 2, "--spacing", 2, 1, 1, "in.npy", output):
        assert [panel.shape[:2] for panel in side] == [(280, 350), (420, 350), (420, 280)]
        for panel, expected in zip(side, (BLOCKS[1], BLOCKS[:, 2], BLOCKS[:, :, 2]), strict=True):
            assert greys(panel, *expected.shape) == expected.tolist()


@pytest.mark.parametrize("output", ["o.nii", "o.tif", "o.h5", "o.mat", "o.zarr"])
def test_axes_that_shrink_to_one_voxel(output):
    np.save("in.npy", VOLUME)
    _, after = panels("max", "--factor", 6, 8, 2, "in.npy", output)
    expected = BLOCKS.max(axis=(0, 1)).tolist()
    assert [greys(after[0], 1, 5), greys(after[1], 1, 5), greys(after[2], 1, 1)] == [
        [expected],
        [expected],
        [[expected[2]]],
    ]


def test_a_pyramid_shows_its_last_level():
    np.save("in.npy", VOLUME.repeat(2, 0).repeat(2, 1).repeat(2, 2)[4:8, :8, :8])
    _, after = panels("pyramid", "--method", "max", "--factor", 2, "--levels", 4, "in.npy", "o.zarr")
    assert [np.unique(panel).tolist() for panel in after] == [[255]] * 3


def test_scaled_values_share_one_grey_scale_and_the_head_is_up():
    image = nibabel.Nifti1Image(np.int16([[[0, 1]] * 2] * 2), np.eye(4))
    image.header.set_slope_inter(-10, 100)
    image.to_filename("in.nii")
    before, after = panels("avg", "--factor", 2, "in.nii", "o.npy")
    assert (greys(before[1], 2, 1), greys(after[1], 1, 1)) == ([[0], [255]], [[128]])


def test_nan_is_marked_and_infinity_does_not_spoil_the_scale():
    np.save("in.npy", np.float32([[np.nan, np.inf, -np.inf], [1, 2, 3]]))
    (before,), _ = panels("max", "--factor", 1, "in.npy", "o.npy")
    assert greys(before, 2, 3) == [[150, 255, 0], [0, 128, 255]]
    assert before[0, 0].tolist() == [150, 30, 60]


def test_a_complex_line_is_a_strip_of_magnitudes():
    np.save("in.npy", np.complex64([0, 0, 3 + 4j, 3 + 4j]))
    assert [greys(strip, 1, 2) for (strip,) in panels("avg", "--factor", 2, "in.npy", "o.npy")] == [
        [[0, 255]]
    ] * 2


@pytest.mark.parametrize("output", ["o.tif", "o.nii"])
def test_rgb_keeps_its_colours(output):
    tifffile.imwrite("in.tif", np.uint8([[[0, 0, 0], [255, 0, 0], [255, 255, 255]]] * 2), photometric="rgb")
    for (panel,) in panels("avg", "--factor", "y=2", "in.tif", output):
        assert colours(panel, 1, 3) == [[[0, 0, 0], [255, 0, 0], [255, 255, 255]]]


def test_an_existing_picture_needs_force_and_survives_a_failed_write(monkeypatch, tmp_path):
    np.save("in.npy", VOLUME)
    (tmp_path / "look.png").write_text("earlier")
    call = ("max", "--factor", 2, "in.npy", "o.npy", "--preview", "look.png")
    assert "--force" in invoke(*call, status=1).stderr

    def fill_the_disk(row):
        raise OSError(28, "full")

    monkeypatch.setattr(Row, "pixels", fill_the_disk)
    assert "look.png: cannot write it" in invoke(*call, "--force", status=1).stderr
    assert (tmp_path / "look.png").read_text() == "earlier"
    assert sorted(os.listdir()) == ["in.npy", "look.png", "o.npy"]


class Counting(Source):
    """A volume that no memory could hold, each voxel of which is its own place in storage order."""

    def __init__(self, access):
        self.volume, self.access = Volume.plain((10**4, 10**4, 10**4), np.dtype("int64")), access
        self.next_voxel = 0

    def read(self, region, out):
        out[...] = np.ravel_multi_index(np.ogrid[region], self.volume.shape)
        if self.access.ordered:
            assert self.next_voxel <= out.flat[0] == out.flat[-1] + 1 - out.size
            self.next_voxel = out.flat[-1] + 1


@pytest.mark.parametrize(
    "access", [Access(), Access(ordered=True), Access(chunks=(7, 64, 50)), Access(chunks=(1, 10**4, 10**4))]
)
def test_samples_are_read_in_order_and_in_bounded_memory(access):
    some, middle = np.array([0, 5000, 5001, 9999]), np.array([5000])
    lattices = [(middle, some, some), (some, middle, some), (some, some, middle)]
    source = Counting(access)
    tracemalloc.start()
    try:
        samples = read_samples(source, lattices, 2**20)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * 2**20
    for lattice, sample in zip(lattices, samples, strict=True):
        np.testing.assert_array_equal(sample, np.ravel_multi_index(np.ix_(*lattice), source.volume.shape))
