"""A volume ends up the same whichever format it passes through, or the report says what it lost."""

import h5py
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
import zarr

from tests.command import invoke, report
from tests.formats.harness import ramp

ALONG_RAS = nib.affines.from_matvec(np.diag([0.5, 0.75, 2]), [-42, -57.5, -30])
RED, GREEN, BLUE = (np.eye(3, dtype="u1") * 255).tolist()


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(source, output, *flags, factor=1):
    """What the conversion lists as dropped."""
    return report("max", "--factor", factor, source, output, *flags)["metadata_dropped"]


def corners(path):
    """Where ITK puts the first and the last voxel."""
    image = sitk.ReadImage(path)
    last = [length - 1 for length in image.GetSize()]
    return [image.GetOrigin(), image.TransformIndexToPhysicalPoint(last)]


def save_scan(code=1):
    image = nib.Nifti1Image(ramp(4, 6, 8), ALONG_RAS)
    image.set_qform(ALONG_RAS, code)
    image.set_sform(ALONG_RAS, code)
    image.header.set_xyzt_units("mm")
    nib.save(image, "scan.nii")


def save_with_itk(path, shape=(6, 8), direction=None):
    image = sitk.GetImageFromArray(ramp(*shape).astype("u2"))
    image.SetSpacing([0.1, 0.25, 1][: len(shape)])
    image.SetOrigin([10, 20, 30][: len(shape)])
    image.SetDirection(direction or image.GetDirection())
    sitk.WriteImage(image, path)


def save_rgb():
    """Each 2x2 window has two red pixels, a yellow and a cyan one, so that channels alone vote for yellow."""
    window = np.array([[[255, 255, 0], [0, 255, 255]], [RED, RED]], "u1")
    tifffile.imwrite("rgb.tif", np.tile(window, (3, 4, 1)), photometric="rgb")


@pytest.mark.parametrize("ngff", ["0.4", "0.5"])
@pytest.mark.parametrize("output", ["out.nrrd", "out.nii"])
def test_a_scan_along_ras_keeps_its_place_through_zarr(ngff, output):
    save_scan()
    assert convert("scan.nii", "a.zarr", "--ngff", ngff) == []
    assert convert("a.zarr", "b.zarr") == convert("b.zarr", output) == []
    np.testing.assert_allclose(corners(output), corners("scan.nii"))
    attributes = zarr.open_group("b.zarr", mode="r").attrs
    (image,) = (attributes["ome"] if ngff == "0.5" else attributes)["multiscales"]
    scale, translation = image["datasets"][0]["coordinateTransformations"]
    assert (scale["scale"], translation["translation"]) == ([2, 0.75, 0.5], [-30, -57.5, -42])
    assert not any("orientation" in axis for axis in image["axes"])


def test_each_level_of_a_pyramid_is_in_the_scans_world():
    save_scan()
    invoke("pyramid", "--method", "max", "--levels", 2, "scan.nii", "p.zarr")
    level = zarr.open_array("p.zarr/1", mode="r").shape[::-1]
    convert("scan.nii", "direct.nrrd", factor=f"x={4 // level[0]},y={6 // level[1]},z={8 // level[2]}")
    convert("p.zarr/1", "level.nrrd")
    np.testing.assert_allclose(corners("level.nrrd"), corners("direct.nrrd"))


@pytest.mark.parametrize("output", ["out.tif", "out.ome.tif", "out/", "out.mrc"])
@pytest.mark.parametrize("code", [0, 1, 2])
def test_a_format_with_no_world_lists_the_orientation(output, code):
    save_scan(code)
    assert convert("scan.nii", output) == ["orientation"] * (code == 1)


@pytest.mark.parametrize("between", ["b.zarr", "b.h5", "b.tif", "b.ome.tif"])
@pytest.mark.parametrize("source", ["in.nrrd", "in.tif"])
@pytest.mark.parametrize("output", ["out.nii", "out.nrrd"])
def test_a_plane_from_itk_overlays_its_input_by_any_route(source, between, output):
    save_with_itk(source)
    convert(source, "direct" + output)
    assert convert(source, between) == convert(between, output) == []
    for path in (output, "direct" + output):
        np.testing.assert_allclose(corners(path), corners(source), atol=1e-5)


@pytest.mark.parametrize("between", ["b.zarr", "b.tif", "b.ome.tif", "b/"])
def test_a_scan_along_lps_returns_to_its_place(between):
    save_with_itk("in.nrrd", (4, 6, 8))
    convert("in.nrrd", between)
    convert(between, "out.nii")
    np.testing.assert_allclose(corners("out.nii"), corners("in.nrrd"), atol=1e-5)


def test_a_plane_turned_by_half_keeps_its_place_through_zarr():
    save_with_itk("in.nrrd", direction=(-1, 0, 0, -1))
    assert convert("in.nrrd", "b.zarr") == convert("b.zarr", "out.nrrd") == []
    np.testing.assert_allclose(corners("out.nrrd"), corners("in.nrrd"))


@pytest.mark.parametrize("between", ["b.zarr", "b.h5", "b.nii", "b.nrrd", "b.ome.tif"])
def test_rgb_stays_rgb(between):
    save_rgb()
    assert convert("rgb.tif", between) == []
    assert convert(between, "out.tif") == []
    with tifffile.TiffFile("out.tif") as file:
        assert file.pages[0].photometric == tifffile.PHOTOMETRIC.RGB
        np.testing.assert_array_equal(file.asarray(), tifffile.imread("rgb.tif"))
    invoke("mode", "--factor", 2, between, "mode.tif")
    np.testing.assert_array_equal(tifffile.imread("mode.tif"), np.tile(RED, (3, 4, 1)))


@pytest.mark.parametrize(
    "arguments", [["o.npy"], ["o.mrc"], ["o.mgz"], ["o.mat"], ["o.nii", "--dtype", "float32"]], ids=str
)
def test_an_output_that_cannot_hold_rgb_lists_it(arguments):
    save_rgb()
    assert report("avg", "--factor", 2, "rgb.tif", *arguments)["metadata_dropped"] == ["RGB colour"]


def test_red_green_and_blue_channels_are_not_rgb():
    ramps = [np.outer(colour, np.arange(256) / 255).round().astype("u1") for colour in (RED, GREEN, BLUE)]
    notes = {"axes": "CYX", "LUTs": ramps, "Ranges": (0, 255) * 3}
    tifffile.imwrite("in.tif", ramp(3, 6, 8).astype("u1"), imagej=True, metadata=notes)
    convert("in.tif", "b.zarr")
    channels = zarr.open_group("b.zarr", mode="r").attrs["ome"]["omero"]["channels"]
    assert [channel["color"] for channel in channels] == ["FF0000", "00FF00", "0000FF"]
    convert("b.zarr", "out.tif")
    with tifffile.TiffFile("out.tif") as file:
        assert file.series[0].axes == "CYX"


@pytest.mark.parametrize(("unit", "dots"), [("inch", 600), ("centimeter", 600 / 2.54)])
def test_a_print_resolution_is_scaled_or_listed(unit, dots):
    tifffile.imwrite("in.tif", ramp(14, 14), resolution=(dots, dots), resolutionunit=unit)
    assert convert("in.tif", "out.tif", factor="y=2,x=7") == []
    with tifffile.TiffFile("out.tif") as file:
        assert file.pages[0].resolutionunit == tifffile.RESUNIT.INCH
        assert file.pages[0].resolution == pytest.approx((600 / 7, 300))
    assert convert("out.tif", "out.npy") == convert("in.tif", "out.h5") == ["print resolution"]


@pytest.mark.parametrize("dots", [1, 72, 96])
def test_a_default_resolution_is_of_no_note(dots):
    tifffile.imwrite("in.tif", ramp(4, 4), resolution=(dots, dots), resolutionunit="inch")
    assert convert("in.tif", "out.npy") == []


def test_bigdataviewers_xml_leads_to_its_voxels(tmp_path):
    with h5py.File("voxels.h5", "w") as file:
        file["s00/resolutions"], file["t00000/s00/0/cells"] = [[1.0, 1, 1]], ramp(4, 6, 8)
    loader = '<ImageLoader format="bdv.hdf5"><hdf5 type="relative">voxels.h5</hdf5></ImageLoader>'
    (tmp_path / "set.xml").write_text(f"<SpimData>{loader}</SpimData>", encoding="utf-8")
    assert "Give voxels.h5 instead" in invoke("max", "--factor", 2, "set.xml", "o.npy", status=1).stderr
    convert("voxels.h5", "o.npy")
    np.testing.assert_array_equal(np.load("o.npy"), ramp(4, 6, 8))


@pytest.mark.parametrize("compression", [None, "zlib", "lzw"])
@pytest.mark.parametrize(("count", "page"), [(5, 0), (5, 2), (5, 4), (2, 0)])
def test_a_page_of_an_impossible_width_is_damage(compression, count, page):
    tifffile.imwrite(
        "in.tif", ramp(count, 8, 8), metadata=None, photometric="minisblack", compression=compression
    )
    with tifffile.TiffFile("in.tif", mode="r+") as file:
        file.pages[page].tags["ImageWidth"].overwrite(2**26 + 8)
    message = invoke("max", "--factor", 2, "in.tif", "out.npy", status=1).stderr
    assert "--series" not in message
    assert "damaged" in message or "truncated" in message
