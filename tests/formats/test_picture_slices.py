"""Folders of PNG and JPEG slices, and which folders of a tree are one volume."""

import os

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps
from pydicom import uid

from poolcli.errors import InputError
from poolcli.formats import listing, registry
from tests.command import invoke, report
from tests.formats.harness import read
from tests.formats.slice_files import dataset, save, write_enhanced, write_pictures, write_series


def noise(*shape, dtype="u1", high=256):
    return np.random.default_rng(1).integers(0, high, shape or (4, 6, 7)).astype(dtype)


def indexed(plane, palette):
    image = Image.fromarray(plane)
    image.putpalette(np.uint8(palette).tobytes())
    return image


@pytest.mark.parametrize("samples", [2, 3, 4])
def test_sixteen_bit_colour_keeps_its_low_byte(tmp_path, samples):
    array = noise(3, 6, 7, samples, dtype="u2", high=2**16)
    for z, plane in enumerate(array):
        (tmp_path / f"{z}.PNG").write_bytes(imagecodecs.png_encode(plane))
    source, values = read(tmp_path)
    np.testing.assert_array_equal(values, array, strict=True)
    assert (source.volume.axes, source.volume.colour) == ("zyxc", samples > 2)


def test_a_shared_palette_of_colours_declares_labels(tmp_path):
    array, palette = noise(high=3), [(0, 0, 0), (255, 0, 0), (0, 90, 255)]
    array[0] = 0
    write_pictures(tmp_path, [indexed(plane, palette[: plane.max() + 1]) for plane in array], transparency=0)
    source, values = read(tmp_path)
    np.testing.assert_array_equal(values, array)
    assert source.volume.labels


def test_a_ramp_only_colours_the_display(tmp_path):
    write_pictures(tmp_path, [indexed(plane, np.outer(range(256), (0, 1, 0))) for plane in noise()])
    source, values = read(tmp_path)
    np.testing.assert_array_equal(values, noise())
    assert not source.volume.labels


@pytest.mark.parametrize("tint", [(1, 1, 1), (1, 2, 0)])
def test_palettes_that_differ_give_their_colours(tmp_path, tint):
    palettes = [np.outer((z, 50, 90 + z), tint) for z in range(4)]
    write_pictures(tmp_path, map(indexed, noise(high=3), palettes))
    source, values = read(tmp_path)
    expected = np.array([palette[plane] for plane, palette in zip(noise(high=3), palettes, strict=True)])
    np.testing.assert_array_equal(values, expected if source.volume.colour else expected[..., 0])
    assert (source.volume.labels, source.volume.colour) == (False, tint != (1, 1, 1))


def test_a_slice_that_an_optimiser_stored_in_one_bit(tmp_path):
    array = noise()
    array[0] = 255 * (array[0] > 99)
    write_pictures(tmp_path, [array[0] > 0, *array[1:]])
    np.testing.assert_array_equal(read(tmp_path)[1], array, strict=True)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_pictures_are_turned_as_a_viewer_turns_them(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    write_pictures(tmp_path, noise(2, 6, 7, 3), ".jpg", exif=exif)
    expected = [ImageOps.exif_transpose(Image.open(tmp_path / f"slice_{z}.jpg")) for z in (8, 9)]
    np.testing.assert_array_equal(read(tmp_path)[1], np.array(expected))


@pytest.mark.parametrize("odd", [noise(7, 6), noise(6, 7, 3), noise(6, 7, dtype="u2"), b"", b"GIF89a"])
def test_an_odd_slice_is_refused_by_name(tmp_path, odd):
    path = write_pictures(tmp_path, noise()) / "slice_9.png"
    path.write_bytes(odd if isinstance(odd, bytes) else imagecodecs.png_encode(odd))
    with pytest.raises(InputError, match=r"slice_9\.png: "):
        read(tmp_path)


def test_printing_inks_are_not_taken_for_colours_and_alpha(tmp_path):
    write_pictures(tmp_path, [Image.new("CMYK", (7, 6))] * 2, ".jpg")
    with pytest.raises(InputError, match=r"slice_8\.jpg: it is CMYK"):
        read(tmp_path)


def test_stray_files(tmp_path):
    write_pictures(tmp_path, noise())
    touch(tmp_path, "._slice_8.png", "Thumbs.db", "scan.log", "overview.jpg")
    np.testing.assert_array_equal(read(tmp_path)[1], noise())
    Image.fromarray(noise()[0]).save(tmp_path / "overview.png")
    with pytest.raises(InputError, match=r"overview\.png"):
        read(tmp_path)


def test_no_changed_byte_of_a_png_goes_unseen(tmp_path):
    path = write_pictures(tmp_path, noise(2, 3, 3)) / "slice_9.png"
    content = path.read_bytes()
    for place in range(len(content) - 12):
        path.write_bytes(content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :])
        with pytest.raises(InputError):
            read(tmp_path)


@pytest.mark.slow
def test_the_command(tmp_path):
    folder = write_pictures(tmp_path / "scan", noise(4, 6, 8), dpi=(300, 300))
    done = report("max", "--factor", 2, folder, "--out-dir", tmp_path / "out")
    expected = noise(4, 6, 8).reshape(2, 2, 3, 2, 4, 2).max((1, 3, 5))
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out/scan.tif"), expected)
    assert done["metadata_dropped"] == ["print resolution"]
    arguments = ("max", "--factor", 2, folder, tmp_path / "v.tif", "--preview", folder / "check.png")
    assert "would become a slice" in invoke(*arguments, status=1).stderr
    assert "give its folder" in invoke("info", folder / "slice_8.png", status=1).stderr
    (folder / "slice_10.png").unlink()
    assert "Restore slice_10.png" in invoke("info", folder, status=1).stderr


def tiffs(folder, array, name="z{}.tif"):
    for number, each in enumerate(array):
        tifffile.imwrite(folder / name.format(number), each, photometric="minisblack")


def touch(folder, *names):
    for name in names:
        (folder / name).write_text("{}")


def enhanced(folder):
    for number in range(3):
        write_enhanced(folder / f"IM{number}", noise(), range(4), series=number)
    save(folder / "XX1", dataset(uid.BasicTextSRStorage))


FOLDERS = {
    "a store": ("ome-zarr", [lambda at: touch(at, "zarr.json")]),
    "TIFF slices with a preview": (
        "tiff-slices",
        [lambda at: tiffs(at, noise()), lambda at: touch(at, "a.png")],
    ),
    "slices with a gap": (
        "tiff-slices",
        [lambda at: tiffs(at, noise(6, 2, 2)), lambda at: (at / "z3.tif").unlink()],
    ),
    "TIFF stacks": (None, [lambda at: tiffs(at, noise(4, 5, 6, 7))]),
    "stage positions": (None, [lambda at: tiffs(at, noise(), "pos{}.tif")]),
    "PNG slices": ("png-slices", [lambda at: write_pictures(at, noise())]),
    "JPEG slices": ("jpeg-slices", [lambda at: write_pictures(at, noise(), ".JPG")]),
    "many slices beside a volume": (
        "png-slices",
        [lambda at: write_pictures(at, noise(12, 2, 2)), lambda at: touch(at, "v.nii")],
    ),
    "a few pictures beside a volume": (
        None,
        [lambda at: write_pictures(at, noise()), lambda at: touch(at, "v.nii")],
    ),
    "figures": (None, [lambda at: write_pictures(at, noise(), name="fig{}")]),
    "plots of subjects": (None, [lambda at: write_pictures(at, noise(), name="sub-{}_T1w")]),
    "screenshots": (None, [lambda at: write_pictures(at, noise(4, 6, 7, 4))]),
    "DICOM with exported pictures": (
        "dicom",
        [lambda at: write_series(at, noise()), lambda at: write_pictures(at, noise(9, 2, 2), ".jpg")],
    ),
    "enhanced files": (None, [enhanced]),
    "enhanced files and a series": (
        "dicom",
        [enhanced, lambda at: write_series(at, noise(), series=7, name="Z{}")],
    ),
    "localisers": (
        None,
        [lambda at: write_series(at, noise(), ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])],
    ),
    "numbered logs": (None, [lambda at: touch(at, "run1", "run2", "log.1")]),
    "nothing": (None, []),
}


@pytest.mark.parametrize("case", FOLDERS)
def test_which_folders_are_one_volume(tmp_path, case):
    expected, steps = FOLDERS[case]
    for step in steps:
        step(tmp_path)
    entry = listing.folder_format(tmp_path, os.listdir(tmp_path))
    assert (entry and entry.name) == expected
    assert entry is None or registry.input_format(tmp_path) is entry


def test_which_files_are_volumes(tmp_path):
    enhanced(tmp_path)
    touch(tmp_path, "v.nii", "log1", "a.png", "broken.dcm")
    save(tmp_path / "report.dcm", dataset(uid.BasicTextSRStorage))
    volumes = {*listing.sort_files(str(tmp_path), os.listdir(tmp_path))[0]}
    assert volumes == {"IM0", "IM1", "IM2", "v.nii", "broken.dcm"}


def test_slices_in_two_formats_are_refused_but_previews_are_not(tmp_path):
    for number in range(7):
        Image.new("L", (4, 4)).save(tmp_path / f"s{number}.jpg")
    for name in ("s3.png", "overview.png"):
        Image.new("L", (4, 4)).save(tmp_path / name)
    assert read(tmp_path)[1].shape == (7, 4, 4)
    Image.new("L", (4, 4)).save(tmp_path / "s7.png")
    with pytest.raises(InputError, match=r"s6\.jpg and s7\.png .* differ in format"):
        read(tmp_path)
