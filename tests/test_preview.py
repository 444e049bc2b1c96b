"""--preview, judged by the pixels of its picture."""

import os
import tracemalloc
import unicodedata
from pathlib import Path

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
from poolcli.preview import Row, text, write_sheet
from tests.command import invoke


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def panels(*arguments):
    """The input's slices and the output's, each from the top: the solid rectangles that are not paper."""
    invoke(*arguments, "--preview", "look.png")
    return panels_of(picture())


def picture(name="look.png"):
    with Image.open(name) as image:
        return np.asarray(image)


def panels_of(pixels):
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
        "o.mha",
        "o.npz:image",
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


@pytest.mark.parametrize("huge", [np.inf, np.finfo("f4").max])
def test_nan_is_marked_and_infinity_does_not_spoil_the_scale(huge):
    np.save("in.npy", np.float32([[np.nan, huge, -huge], [1, 2, 3]]))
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


def test_a_sum_has_a_scale_of_its_own():
    np.save("in.npy", VOLUME)
    for side in panels("sum", "--factor", 2, "in.npy", "o.npy"):
        assert greys(side[0], 4, 5) == BLOCKS[1].tolist()


@pytest.mark.parametrize(("dtype", "first"), [("u1", 1), ("f4", 1), ("u8", 2**63)])
def test_each_label_has_one_colour_of_its_own(dtype, first):
    labels = np.array([[0, *range(first, first + 19)]], dtype)
    np.save("in.npy", labels.repeat(2, 0).repeat(2, 1))
    before, after = (colours(each, 1, 20)[0] for (each,) in panels("mode", "--factor", 2, "in.npy", "o.npy"))
    assert before == after
    assert before[0] == [0, 0, 0]
    assert len({*map(tuple, before)}) == 20
    assert all(max(colour) - min(colour) > 50 for colour in before[1:])


@pytest.mark.parametrize("output", ["o.ome.tif", "o.nii", "o.mha"])
def test_channels_are_added_in_their_colours_each_on_its_own_scale(output):
    values = np.uint16([[[0, 9, 0, 9]] * 2, [[5, 5, 4000, 4000]] * 2])
    metadata = {"axes": "CYX", "Channel": {"Color": [0x0000FFFF, 0x00FF00FF]}}
    tifffile.imwrite("in.ome.tif", values, photometric="minisblack", metadata=metadata)
    for (panel,) in panels("max", "--factor", "y=2", "in.ome.tif", output):
        assert colours(panel, 1, 4) == [[[0, 0, 0], [0, 0, 255], [0, 255, 0], [0, 255, 255]]]


def save_cohort(count):
    """Each image is white up to the column that has its number."""
    names = [f"{number:02}.npy" for number in range(count)]
    for number, name in enumerate(names):
        np.save(name, np.float32([np.arange(count + 1) <= number] * count))
    return names


@pytest.mark.parametrize("count", [3, pytest.param(40, marks=pytest.mark.slow)])
def test_a_batch_has_a_row_for_each_file_in_order(count):
    call = ("max", "--factor", "y=2", "--threads", 2, *save_cohort(count), "--out-dir", "out")
    for side in panels(*call):
        assert [greys(panel, 1, count + 1)[0].count(255) for panel in side] == [*range(1, count + 1)]


def test_a_failed_file_has_a_red_row_and_a_later_run_keeps_the_sheet():
    names = save_cohort(3)
    Path(names[1]).write_text("no array")
    call = ("max", "--factor", "y=2", *names, "--out-dir", "out", "--preview", "out/look.png")
    invoke(*call, status=1)
    first = picture("out/look.png")
    red, green, _ = first[:, 0].T.astype(int)
    ((rows,),) = ndimage.find_objects(ndimage.label(red > green)[0])
    assert rows.start == pytest.approx(len(first) - rows.stop, abs=1)  # Between the other two.
    assert "--force" in invoke(*call, status=1).stderr
    save_cohort(3)
    assert "it is kept" in invoke(*call, "--skip-existing").stderr
    np.testing.assert_array_equal(picture("out/look.png"), first)


def test_a_long_sheet_runs_across_and_then_down():
    write_sheet(
        [Row.of(Image.new("RGB", (20, 100), (number, 0, 0))) for number in range(1, 201)], Path("a.png")
    )
    cells = picture("a.png")[50::100, 10::20, 0]
    assert cells.shape == (67, 3)
    assert cells.ravel()[:200].tolist() == [*range(1, 201)]


def lettered(name, width=300):
    text.write(image := Image.new("RGB", (300, 24)), (0, 0), name, 15, width)
    return np.asarray(image)


def test_names_are_told_apart_in_any_script():
    letters = [*"eéèëłñőßЖжΩ細胞", "\udce9", "\uffff"]
    assert len({lettered(letter).tobytes() for letter in letters}) == len(letters)
    assert not lettered("é")[:, 10:].any()  # One letter, and not its code.
    np.testing.assert_array_equal(lettered(unicodedata.normalize("NFD", "Zoë")), lettered("Zoë"))


def test_a_long_name_loses_its_middle():
    one, other = (lettered(f"{'folder/' * 30}scan{number}.nii", 200) for number in (1, 2))
    assert (one != other).any()
    assert not one[:, 201:].any()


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
