"""What a TIFF says of its values, axes and position, judged by other readers after a command."""

import json
import struct

import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
from PIL import Image

from poolcli.errors import InputError
from poolcli.formats import registry
from poolcli.model.volume import Channel
from tests.command import invoke, report
from tests.formats.harness import describe, read, write
from tests.formats.test_tiff_input import GREY, noise, patch, spacings

RAMP = np.arange(256, dtype="u2") * 257
FIRE = np.stack([RAMP, np.roll(RAMP, 90), RAMP[::-1]])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "in.tif"


def pooled(path, name, *options, method="avg"):
    """The output of halving the input, and the metadata that it lacks."""
    out = path.parent / name
    return out, report(method, "--force", *(options or ("--factor", 2)), path, out)["metadata_dropped"]


def imagej(path, array, axes="ZYX", **fields):
    options = {key: fields.pop(key) for key in ("resolution", "colormap") if key in fields}
    tifffile.imwrite(path, array, imagej=True, metadata={"axes": axes, **fields}, **options)


def ome_pixels(path):
    return tifffile.xml2dict(tifffile.tiffcomment(path))["OME"]["Image"]["Pixels"]


@pytest.mark.parametrize(
    ("colormap", "is_imagej", "labels"),
    [
        (np.stack([RAMP] * 3), False, False),
        (np.stack([RAMP[::-1]] * 3), False, False),
        (np.stack([0 * RAMP, RAMP, 0 * RAMP]), False, False),
        (FIRE, True, False),
        (FIRE, False, True),
        (np.pad([[0, 65535], [0, 0], [0, 0]], [(0, 0), (0, 254)]).astype("u2"), False, True),
    ],
)
def test_only_a_palette_of_colours_declares_labels(path, colormap, is_imagej, labels):
    tifffile.imwrite(path, noise((8, 8), "u1"), colormap=colormap, imagej=is_imagej)
    assert read(path)[0].volume.labels == labels
    out, dropped = pooled(path, "out.tif", method="mode")
    with tifffile.TiffFile(out) as tiff:
        np.testing.assert_array_equal(tiff.pages[0].colormap, colormap)
    assert not dropped
    for written in (out, pooled(path, "out.ome.tif", method="mode")[0]):
        assert read(written)[0].volume.labels == labels


@pytest.mark.parametrize(
    ("name", "dtype"), [("v.tif", "u2"), ("v.ome.tif", "u2"), ("v.tif", "i8"), ("v/", "u2")]
)
def test_labels_and_fill_stay_declared(tmp_path, name, dtype):
    array = noise((2, 6, 5), dtype)
    write(tmp_path, name, array, describe(array, "zyx", (2, 1, 1), "um", labels=True, fill=7))
    volume = read(tmp_path / name)[0].volume
    assert (volume.labels, volume.fill, volume.entries) == (True, 7, ())


def test_gdals_nodata_is_the_fill_value_and_its_grid_is_reported(path):
    extra = [(42113, "s", 0, "-9999", True), (33550, "d", 3, (1, 1, 0), True), (65123, "s", 0, "x", True)]
    tifffile.imwrite(path, noise((4, 4), "i2"), extratags=[*extra, (315, "s", 0, "Ada", True)])
    out, dropped = pooled(path, "out.tif")
    assert sorted(dropped) == ["65123", "ModelPixelScaleTag"]
    with tifffile.TiffFile(out) as tiff:
        assert (tiff.pages[0].nodata, tiff.pages[0].tags["Artist"].value) == (-9999, "Ada")


def test_stage_positions_are_series(corpus):
    path = corpus / "tiff" / "181003_multi_pos_time_course_1_MMStack.ome.tif"
    assert [entry.shape for entry in registry.list_arrays(path)] == [(10, 256, 256)] * 2
    with tifffile.TiffFile(path) as tiff:
        expected = tiff.asarray().take(1, tiff.series[0].axes.index("R"))
    np.testing.assert_array_equal(read(path, "1")[1], expected)


@pytest.mark.parametrize("metadata", [{}, None])
@pytest.mark.parametrize("pages", [[(9, None), (7, None), (9, None)], [(9, None), (9, "zlib"), (9, None)]])
def test_series_are_numbered_as_tifffile_numbers_them(path, metadata, pages):
    with tifffile.TiffWriter(path) as writer:
        for number, (height, codec) in enumerate(pages):
            writer.write(noise((height, 8)) + number, compression=codec, metadata=metadata)
    with tifffile.TiffFile(path) as tiff:
        for number, series in enumerate(tiff.series):
            np.testing.assert_array_equal(read(path, str(number))[1], series.asarray())


@pytest.mark.parametrize(("last", "is_thumbnail"), [((5, 5), True), ((12, 12), False)])
def test_a_further_series_draws_a_warning_unless_it_is_a_thumbnail(path, last, is_thumbnail):
    with tifffile.TiffWriter(path) as writer:
        for shape in [(9, 8)] * 3 + [last]:
            writer.write(noise(shape))
    source, values = read(path)
    assert values.shape == (3, 9, 8)
    assert ["4 series" in warning for warning in source.warnings] == ([] if is_thumbnail else [True])


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("width", [2**26, 9])
def test_a_first_page_with_a_wrong_width_is_not_passed_over(path, compression, width):
    tifffile.imwrite(path, noise((5, 6, 8)), metadata=None, compression=compression, **GREY)
    patch(path, 0, "ImageWidth", width)
    with pytest.raises(InputError):
        read(path)


@pytest.mark.parametrize(("mark", "axes"), [("_t00", "tyx"), ("_c", "cyx"), ("_ch0", "cyx"), ("_cat", "zyx")])
def test_the_names_of_slices_give_their_axis(tmp_path, mark, axes):
    for number in range(3):
        tifffile.imwrite(tmp_path / f"img2{mark}{number}.tif", noise((4, 4)))
    source = read(tmp_path)[0]
    assert (source.volume.axes, source.warnings) == (axes, ())


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "stored"), [("u2", 31768), ("i2", -1000)])
def test_imagejs_linear_calibration(path, dtype, stored):
    imagej(path, np.full((2, 2, 2), stored, dtype), cf=0, c0=-32768, c1=1, vunit="Gray Value")
    for method, expected in (("avg", -1000), ("sum", -8000)):
        out, dropped = pooled(path, "out.nii", method=method)
        assert (nibabel.load(out).get_fdata().item(), dropped) == (expected, [])
    assert tifffile.imread(pooled(path, "out.ome.tif")[0]).item() == -1000
    with tifffile.TiffFile(pooled(path, "out.tif")[0]) as tiff:
        assert (tiff.asarray().item(), tiff.asarray().dtype) == (stored, dtype)
        assert tiff.imagej_metadata.get("c0") == (-32768 if dtype == "u2" else None)


def test_a_calibration_curve_is_not_passed_off_as_a_line(path):
    imagej(path, noise((2, 4, 4)), cf=1, c0=0, c1=1, c2=0.5)
    result = report("avg", "--factor", 2, path, path.with_suffix(".nii"))
    assert "ImageJ cf" in result["metadata_dropped"]
    assert any("not a straight line" in warning for warning in result["warnings"])
    with tifffile.TiffFile(pooled(path, "out.tif")[0]) as tiff:
        assert (tiff.imagej_metadata["cf"], tiff.imagej_metadata["c2"]) == (1, 0.5)


def test_slices_that_are_calibrated_differently_are_refused(tmp_path):
    for number in range(2):
        imagej(tmp_path / f"{number}.tif", noise((4, 4)), "YX", cf=0, c0=number, c1=2)
    with pytest.raises(InputError, match="calibrated unlike"):
        read(tmp_path)


def test_cielab_is_refused(path):
    tifffile.imwrite(path, noise((4, 4, 3), "u1"), photometric="cielab")
    assert "CIELab" in invoke("avg", "--factor", 2, path, path.with_suffix(".npy"), status=1).stderr


@pytest.mark.parametrize(
    ("photometric", "samples"), [("miniswhite", ()), ("separated", (4,)), ("ycbcr", (3,)), ("icclab", (3,))]
)
def test_other_colour_models_are_kept_or_reported(path, photometric, samples):
    tifffile.imwrite(path, noise((6, 6, *samples), "u1"), photometric=photometric)
    out, dropped = pooled(path, "out.tif")
    with tifffile.TiffFile(out) as tiff:
        assert (tiff.pages[0].photometric.name.lower(), dropped) == (photometric, [])
    assert "PhotometricInterpretation" in pooled(path, "out.npy")[1]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("options", [{}, {"compression": "zlib", "tile": (16, 16)}])
def test_the_image_is_the_same_way_up_as_its_orientation_says(path, orientation, options):
    extra = [(274, "H", 1, orientation, False)]
    options = {"resolution": (2e4, 4e4), "resolutionunit": "centimeter", "extratags": extra, **options}
    tifffile.imwrite(path, noise((20, 34, 3), "u1"), photometric="rgb", **options)
    with Image.open(path) as image:
        shown = np.asarray(image)
    with registry.open_input(path)[1] as source:
        part = np.empty((16, 11, 3), "u1")
        source.read(np.s_[3:19, 7:18, 0:3], part)
    np.testing.assert_array_equal(part, shown[3:19, 7:18])
    assert spacings(source.volume)[:2] == [2.5e-5, 5e-5][:: 1 if orientation < 5 else -1]
    with Image.open(pooled(path, "out.tif", method="max")[0]) as image:
        np.testing.assert_array_equal(image, shown.reshape(len(shown) // 2, 2, -1, 2, 3).max((1, 3)))


def test_imagej_leaves_out_a_spacing_of_1(path):
    imagej(path, noise((4, 4, 4)), unit="um", resolution=(4, 4))
    assert spacings(read(path)[0].volume) == [1, 0.25, 0.25]


def test_itks_254_dpi_is_a_voxel_size(path):
    image = SimpleITK.GetImageFromArray(noise((4, 4)))
    image.SetSpacing((0.1, 0.1))
    SimpleITK.WriteImage(image, path)
    for name in ("out.nii", "out.tif"):
        out, dropped = pooled(path, name)
        assert (SimpleITK.ReadImage(out).GetSpacing()[:2], dropped) == (pytest.approx((0.2, 0.2)), [])


METASERIES = (
    '<MetaData><PlaneInfo><prop id="spatial-calibration-state" type="bool" value="on"/>'
    '<prop id="spatial-calibration-x" type="float" value="0.5"/>'
    '<prop id="spatial-calibration-y" type="float" value="0.5"/>'
    '<prop id="spatial-calibration-units" type="string" value="um"/></PlaneInfo></MetaData>'
)


@pytest.mark.parametrize(
    "options",
    [
        {"description": "Aperio Image Library|MPP = 0.5", "tile": (16, 16)},
        {"description": METASERIES, "software": "MetaSeries"},
        {"extratags": [(34682, "s", 0, "[Scan]\r\nPixelWidth=5e-7\r\nPixelHeight=5e-7\r\n", True)]},
        {"extratags": [(34118, "s", 0, "AP_PIXEL_SIZE\r\nPixel Size = 0.5 um\r\n", True)]},
    ],
)
def test_vendors_voxel_sizes(path, options):
    tifffile.imwrite(path, noise((16, 16), "u1"), metadata=None, **options)
    volume = read(path)[0].volume
    assert (spacings(volume), volume.geometry.unit) == (pytest.approx([0.5, 0.5]), "um")
    assert volume.entries


def ome_stack(path, positions, **planes):
    metadata = {"axes": "ZYX", **{f"PhysicalSize{axis}": 1.0 for axis in "XYZ"}}
    metadata["Plane"] = {"PositionZ": positions, "PositionZUnit": ["µm"] * 4, **planes}
    tifffile.imwrite(path, noise((4, 4, 4)), ome=True, metadata=metadata, **GREY)


def test_descending_planes(path):
    ome_stack(path, [10.0, 9.0, 8.0, 7.0], DeltaT=[0.0, 1.0, 2.0, 3.0])
    out, dropped = pooled(path, "out.ome.tif")
    planes = ome_pixels(out)["Plane"]
    assert [(plane["PositionX"], plane["PositionZ"]) for plane in planes] == [(0.5, 9.5), (0.5, 7.5)]
    assert dropped == ["DeltaT"]
    assert not read(out)[0].volume.geometry.anatomical
    image = nibabel.load(pooled(path, "out.nii")[0])
    scale = {"mm": 1e3, "micron": 1}[image.header.get_xyzt_units()[0]]
    assert image.affine[2, 2:] * scale == pytest.approx([-2, 9.5])


@pytest.mark.parametrize("step", [1, -1])
def test_a_folder_of_ome_slices_runs_as_their_positions_do(tmp_path, step):
    (tmp_path / "in").mkdir()
    for z in range(4):
        metadata = {"PhysicalSizeX": 1.0, "PhysicalSizeY": 1.0, "Plane": {"PositionZ": 10.0 + step * z}}
        tifffile.imwrite(tmp_path / "in" / f"{z}.ome.tif", noise((4, 4)), metadata=metadata)
    planes = ome_pixels(pooled(tmp_path / "in", "out.ome.tif")[0])["Plane"]
    assert [plane["PositionZ"] for plane in planes] == [10 + 0.5 * step, 10 + 2.5 * step]


def test_a_folder_of_calibrated_slices_stays_calibrated(tmp_path):
    (tmp_path / "in").mkdir()
    for z in range(2):
        imagej(tmp_path / "in" / f"{z}.tif", np.full((2, 2), 7, "u2"), "YX", cf=0, c0=-4, c1=2)
    invoke("avg", "--factor", 2, tmp_path / "in", f"{tmp_path}/out/")
    with tifffile.TiffFile(tmp_path / "out" / "slice_0000.tif") as tiff:
        assert (tiff.asarray().item(), tiff.imagej_metadata["c0"], tiff.imagej_metadata["c1"]) == (7, -4, 2)


def test_uneven_planes_claim_no_position(path):
    ome_stack(path, [0.0, 1.0, 5.0, 6.0])
    out, dropped = pooled(path, "out.ome.tif")
    assert "PositionZ" in dropped
    assert "PositionZ" not in tifffile.tiffcomment(out)
    assert "PhysicalSizeZ" not in ome_pixels(out)


def test_regions_and_annotations_are_reported(path):
    imagej(path, noise((2, 4, 4)), ROI=b"Iout" + bytes(60), Labels=["a", "b"])
    assert sorted(pooled(path, "out.tif")[1]) == ["ImageJ Labels", "ImageJ ROI"]
    ome_stack(path, [0.0, 1.0, 2.0, 3.0])
    more = '<StructuredAnnotations><TagAnnotation ID="a"/></StructuredAnnotations><ROI ID="ROI:0"/></OME>'
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace("</OME>", more).encode())
    assert sorted(pooled(path, "out.tif")[1]) == ["ROI", "StructuredAnnotations"]


def test_a_users_json_fields_are_judged_by_their_whole_name(path):
    tifffile.imwrite(path, noise((4, 6, 6)), metadata={"max": 9, "sample_size": 3}, **GREY)
    out, dropped = pooled(path, "out.tif")
    assert (json.loads(tifffile.tiffcomment(out)), dropped) == (
        {"shape": [2, 3, 3], "sample_size": 3},
        ["max"],
    )


def test_channels_pass_between_imagej_and_ome(path):
    blue, red = (np.outer(colour, np.arange(256)).astype("u1") for colour in ((0, 0, 1), (1, 0, 0)))
    fields = {"LUTs": [blue, red], "Ranges": (0, 90, 5, 1650), "Labels": ["DAPI", "mCherry"]}
    imagej(path, noise((2, 4, 4)), "CYX", mode="composite", **fields)
    out, dropped = pooled(path, "out.ome.tif")
    colours = [struct.pack(">i", channel["Color"]).hex() for channel in ome_pixels(out)["Channel"]]
    assert (colours, dropped) == (["0000ffff", "ff0000ff"], [])
    source, values = read(out)
    assert source.volume.channels == (
        Channel("DAPI", "0000FF", (0, 90)),
        Channel("mCherry", "FF0000", (5, 1650)),
    )
    write(path.parent, "back.tif", values, describe(values, "cyx", channels=source.volume.channels))
    with tifffile.TiffFile(path.parent / "back.tif") as tiff:
        for key, value in fields.items():
            np.testing.assert_array_equal(tiff.imagej_metadata[key], value)


@pytest.mark.parametrize(("options", "planes"), [((), 10), (("--axes", "zyx"), 5)])
def test_channels_are_channels_unless_they_are_renamed(path, options, planes):
    tifffile.imwrite(path, noise((10, 4, 4)), imagej=True)
    result = report("avg", "--factor", 2, *options, path, path.parent / "out.tif")
    assert (tifffile.imread(path.parent / "out.tif").shape, result["warnings"]) == ((planes, 2, 2), [])


def test_a_users_text_and_fields_beside_tifffiles_own(path):
    fields = {"spacing": [2, 1], "unit": "counts", "labels": ["a", "b"]}
    tifffile.imwrite(path, noise((4, 4)), description="my notes", metadata=fields)
    out, dropped = pooled(path, "out.tif")
    assert (json.loads(tifffile.tiffcomment(out))["description"], dropped) == ("my notes", sorted(fields))


def test_imagejs_own_fields_are_kept(path):
    fields = {"Properties": {"stain": "\u00b5"}, "Labels": ["a", "b"], "Info": "lens", "vunit": "HU"}
    imagej(path, noise((2, 4, 4)), **fields)
    out, dropped = pooled(path, "out.tif", "--factor", "y=2,x=2")
    with tifffile.TiffFile(out) as tiff:
        assert ({key: tiff.imagej_metadata[key] for key in fields}, dropped) == (fields, [])


@pytest.mark.parametrize(
    "options", [{}, {"metadata": None}, {"imagej": True}, {"ome": True}, {"compression": 8}]
)
def test_an_ordinary_file_draws_no_warning(path, options):
    tifffile.imwrite(path, noise((2, 2, 6, 6)), **GREY, **options)
    result = report("avg", "--factor", "y=2,x=2", path, path.parent / "out.tif")
    assert (result["metadata_dropped"], result["warnings"]) == ([], [])


def test_a_fax_is_read(path):
    array = noise((20, 40), "?")
    Image.fromarray(array).save(path, compression="group4")
    np.testing.assert_array_equal(read(path)[1], array)


@pytest.mark.parametrize("suffix", [".svs", ".lsm"])
def test_vendors_names_are_not_written(path, suffix):
    tifffile.imwrite(path, noise((4, 4)))
    assert ".tif" in invoke("avg", "--factor", 2, path, path.with_suffix(suffix), status=1).stderr
