"""Folders of TIFF slices."""

import os

import numpy as np
import pytest
import SimpleITK
import tifffile

from poolcli.errors import InputError, OutputError
from poolcli.model.geometry import Geometry, Placement
from tests.formats.harness import describe, read, write
from tests.formats.test_tiff_input import noise, spacings


def fill(folder, names, shape=(6, 5)):
    array = noise((len(names), *shape), "u2")
    for name, plane in zip(names, array, strict=True):
        tifffile.imwrite(folder / name, plane, photometric="minisblack")
    return array


@pytest.mark.parametrize(
    "names",
    [
        [f"run2_z{number}_ch0.tif" for number in range(8, 13)],
        ["1_17h03.tif", "2_17h09.TIFF", "3_17h30.tif"],
        ["a.tif", "B.tif", "c.tif"],
        ["only7.tif"],
    ],
)
def test_slices_come_in_natural_order_and_other_files_are_passed_over(tmp_path, names):
    array = fill(tmp_path, names)
    for name in ("._z9.tif", "notes.txt"):
        (tmp_path / name).write_text("no image")
    (tmp_path / "old.tif").mkdir()
    source, values = read(tmp_path)
    np.testing.assert_array_equal(values, array)
    assert (source.volume.axes, source.volume.axes_assumed) == ("zyx", True)
    assert {tmp_path, *(tmp_path / name for name in names)} == set(source.files)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["z08.tif", "z09.tif", "z11.tif"], r"between z09\.tif and z11\.tif\. Restore z10\.tif"),
        (["z0.tif", "z2.tif", "z4.tif", "z6.tif"], "slice 1 is missing"),
        (["z01.tif", "z1.tif", "z2.tif"], r"z1\.tif does not count on from z01\.tif"),
        (["z1_c0.tif", "z1_c1.tif", "z2_c0.tif", "z2_c1.tif"], "folder of its own"),
        (["overview.tif", "z1.tif", "z2.tif"], r"overview\.tif and z1\.tif"),
        ([], "no TIFF"),
    ],
)
def test_names_that_are_not_one_unbroken_stack(tmp_path, names, message):
    fill(tmp_path, names)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


def test_slices_named_by_stage_position_are_read_with_a_warning(tmp_path):
    array = fill(tmp_path, [f"{position:06}.tif" for position in range(0, 100, 20)])
    source, values = read(tmp_path)
    np.testing.assert_array_equal(values, array)
    assert "steps of 20" in source.warnings[0]


@pytest.mark.parametrize("odd", [noise((5, 6)), noise((6, 5), "i2"), noise((2, 6, 5)), None])
def test_an_odd_slice_is_refused_by_name(tmp_path, odd):
    fill(tmp_path, ["z1.tif", "z2.tif", "z3.tif"])
    if odd is None:
        (tmp_path / "z2.tif").write_bytes(b"")
    else:
        tifffile.imwrite(tmp_path / "z2.tif", odd, photometric="minisblack")
    with pytest.raises(InputError, match=r"z2\.tif: "):
        read(tmp_path)


def test_slices_may_differ_in_byte_order_and_codec(tmp_path):
    array = noise((3, 40, 40))
    for z, options in enumerate([{"byteorder": ">"}, {}, {"compression": "lzw", "tile": (16, 16)}]):
        tifffile.imwrite(tmp_path / f"{z}.tif", array[z], **options)
    np.testing.assert_array_equal(read(tmp_path)[1], array)


def test_slices_that_kept_the_description_of_their_stack(tmp_path):
    array = noise((3, 40, 40))
    description = "ImageJ=1.54\nimages=3\nslices=3\nunit=um\nspacing=2\n"
    for z, plane in enumerate(array):
        tifffile.imwrite(tmp_path / f"{z}.tif", plane, description=description, metadata=None)
    source, values = read(tmp_path)
    np.testing.assert_array_equal(values, array)
    assert source.volume.placement("z").spacing == 2


def test_slices_with_channels(tmp_path):
    array = noise((3, 2, 6, 5))
    for z, planes in enumerate(array):
        tifffile.imwrite(tmp_path / f"{z}.tif", planes, imagej=True, metadata={"axes": "CYX"})
    source, values = read(tmp_path)
    np.testing.assert_array_equal(values, array)
    assert source.volume.axes == "zcyx"


@pytest.mark.parametrize("compress", [None, "gzip"])
def test_more_slices_than_descriptors(tmp_path, compress):
    array = noise((150, 6, 5))
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 40, limits[1]))
    try:
        write(tmp_path, "out/", array, describe(array, "zyx"), compress=compress)
        values = read(tmp_path / "out")[1]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    np.testing.assert_array_equal(values, array)


@pytest.mark.parametrize("dtype", ["u2", "f8"])
@pytest.mark.parametrize("options", [{}, {"compress": "lzw", "chunks": (16, 16, 1)}])
def test_written_slices_keep_values_and_geometry(tmp_path, dtype, options):
    array = noise((40, 35, 12), dtype)
    geometry = Geometry((Placement(0.5, 1), Placement(0.25, 2), Placement(3, 30)), "um")
    write(tmp_path, "out/", array, describe(array, "xyz", geometry=geometry), **options)
    paths = sorted((tmp_path / "out").iterdir())
    assert [path.name for path in paths] == [f"slice_{z:04}.tif" for z in range(12)]
    np.testing.assert_array_equal(tifffile.imread(paths), array.T)
    if not options and dtype == "u2":
        np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(paths)), array.T)
    paths[0].unlink()
    stored = read(tmp_path / "out")[0].volume
    assert (spacings(stored), stored.geometry.unit, stored.axes_assumed) == ([3, 0.25, 0.5], "um", False)
    assert [stored.placement(letter).origin for letter in "xyz"] == [1, 2, 33]


def test_colour_frames_in_time(tmp_path):
    array = noise((4, 6, 5, 3), "u1")
    geometry = Geometry((Placement(2.0), *[Placement()] * 3), time_unit="min")
    write(tmp_path, "out/", array, describe(array, "tyxc", geometry=geometry, colour=True))
    source, values = read(tmp_path / "out")
    np.testing.assert_array_equal(values, array)
    assert (source.volume.axes, source.volume.colour, source.volume.geometry) == ("tyxc", True, geometry)


@pytest.mark.parametrize("axes", ["tzyx", "zcyx"])
def test_two_stack_axes_are_refused(tmp_path, axes):
    array = noise((2, 3, 6, 5))
    with pytest.raises(OutputError, match="cannot hold"):
        write(tmp_path, "out/", array, describe(array, axes))
