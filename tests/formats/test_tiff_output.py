"""Written TIFF files, checked with tifffile and SimpleITK."""

import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK
import tifffile

from poolcli.errors import OutputError
from poolcli.formats.base import Target
from poolcli.formats.tiff import create_sink, plan_output, sink
from poolcli.model.geometry import Geometry, IndexMap, Placement
from poolcli.model.volume import Volume
from tests.formats.harness import as_laid_out, describe, read, write
from tests.formats.test_tiff_input import KINDS, make, noise, spacings

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def tifffile_has_no_complaint(caplog):
    yield
    assert not caplog.get_records("call")


def first_series(path):
    with tifffile.TiffFile(path) as tiff:
        (series,) = tiff.series
        return series.kind, series.axes, series.asarray()


def rewrite(path, halve="", dtype=None, **options):
    """Copy a file as the engine would, taking every other voxel along the named axes."""
    source, values = read(path, "0")
    steps = [2 if letter in halve else 1 for letter in source.volume.axes]
    values = values[tuple(slice(None, None, step) for step in steps)].astype(dtype or values.dtype)
    volume = source.volume.resampled(values.shape, [IndexMap(step, (step - 1) / 2) for step in steps])
    options |= {"same_format": True, "inherited_compression": source.compression}
    write(path.parent, "out.tif", values, replace(volume, dtype=values.dtype), **options)
    return path.parent / "out.tif", values


@pytest.mark.parametrize("name", ["v.tif", "v.ome.tif", "v.btf"])
@pytest.mark.parametrize("compress", [None, "gzip", "zstd", "lzw"])
@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "f4"])
def test_tifffile_and_simpleitk_read_the_values(tmp_path, monkeypatch, name, compress, dtype):
    monkeypatch.setattr("poolcli.formats.tiff.layout._CODED_STRIP_BYTES", 400)
    monkeypatch.setattr("poolcli.formats.tiff.layout._VERBATIM_STRIP_BYTES", 400)
    array = noise((3, 37, 45), dtype)
    write(tmp_path, name, array, describe(array, "zyx", (2, 0.5, 0.25), "mm"), compress=compress)
    assert first_series(tmp_path / name)[1] == "ZYX"
    np.testing.assert_array_equal(tifffile.imread(tmp_path / name), array, strict=True)
    if compress != "zstd":  # SimpleITK is built without it.
        image = SimpleITK.ReadImage(tmp_path / name, imageIO="TIFFImageIO")
        np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(image), array)
        if name == "v.ome.tif":
            assert image.GetSpacing()[:2] == pytest.approx((0.25, 0.5))


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_is_written_back_as_it_was_shown(tmp_path, kind):
    path = make(tmp_path, kind)
    out, values = rewrite(path)
    old_kind, old_axes, _ = first_series(path)
    new_kind, new_axes, written = first_series(out)
    np.testing.assert_array_equal(written, values)
    if kind not in ("ome angles", "trailing 1"):
        assert read(out)[0].volume.axes == KINDS[kind][2]
    if old_kind in ("imagej", "ome") and kind != "ome angles":
        assert (new_kind, new_axes) == (old_kind, old_axes)


@pytest.mark.parametrize(
    "shape",
    [(6, 5, 3), (6, 5, 4), (3, 6, 5), (4, 6, 5), (6, 5, 1), (6, 1, 5), (1, 6, 5), (6, 1, 1), (1, 1, 1)],
)
@pytest.mark.parametrize("spacing", [None, (1, 1, 1)])
@pytest.mark.parametrize(("name", "compress"), [("v.tif", None), ("v.tif", "gzip"), ("v.ome.tif", None)])
def test_short_axes_are_neither_colour_nor_lost(tmp_path, shape, spacing, name, compress):
    array = noise(shape, "u1")
    write(tmp_path, name, array, describe(array, "zyx", spacing, "um"), compress=compress)
    with tifffile.TiffFile(tmp_path / name) as tiff:
        assert [(page.shape, page.photometric) for page in tiff.pages] == [(shape[1:], 1)] * shape[0]
        np.testing.assert_array_equal(tiff.asarray().reshape(shape), array)
    np.testing.assert_array_equal(read(tmp_path / name)[1], tifffile.imread(tmp_path / name))


@pytest.mark.parametrize(("dtype", "kind"), [("u2", "imagej"), ("f8", "ome"), ("i8", "shaped")])
def test_geometry_and_channels_are_kept_in_each_convention(tmp_path, dtype, kind):
    array = noise((8, 9, 4, 2, 3), dtype)
    placements = (Placement(0.1, 5), Placement(1 / 3, -7), Placement(2, 1), Placement(40), Placement())
    names = ("DAPI", "GFP \u00b5 <&>", "c")
    volume = describe(array, "xyztc", geometry=Geometry(placements, "nm", "ms"), channel_names=names)
    layout = write(tmp_path, "v.tif", array, volume)
    assert first_series(tmp_path / "v.tif")[:2] == (kind, "TZCYX")
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "v.tif"), array.transpose(3, 2, 4, 1, 0))
    stored = read(tmp_path / "v.tif")[0].volume
    assert spacings(stored) == pytest.approx([40, 2, None, 1 / 3, 0.1])
    assert [stored.placement(letter).origin for letter in "xyz"] == pytest.approx([5, -7, 1])
    assert (stored.geometry.unit, stored.geometry.time_unit, stored.channel_names) == ("nm", "ms", names)
    assert not layout.warnings


@pytest.mark.parametrize(
    ("spacing", "unit"),
    [
        ((2, 0.5, 0.25), None),
        ((2, None, None), "um"),
        ((None, 1, 1), "um"),
        ((1e-10,) * 3, "m"),
        ((1, 1, 1), None),
    ],
)
def test_partial_and_extreme_voxel_sizes(tmp_path, spacing, unit):
    array = noise((2, 6, 5))
    write(tmp_path, "v.tif", array, describe(array, "zyx", spacing, unit))
    stored = read(tmp_path / "v.tif")[0].volume
    assert (tuple(spacings(stored)), stored.geometry.unit) == (spacing, unit)


def test_imagej_metadata_follows_the_pooling(tmp_path):
    luts = [noise((3, 256), "u1"), noise((3, 256), "u1")[::-1].copy()]
    metadata = {"axes": "ZCYX", "unit": "um", "spacing": 2, "mode": "composite", "LUTs": luts, "Info": "lens"}
    metadata |= {"Labels": list("abcdefgh"), "Ranges": (0, 9, 0, 99)}
    tifffile.imwrite(
        tmp_path / "v.tif", noise((4, 2, 8, 8)), imagej=True, resolution=(4, 4), metadata=metadata
    )
    with tifffile.TiffFile(rewrite(tmp_path / "v.tif", halve="zyx")[0]) as tiff:
        kept = tiff.imagej_metadata
        assert tiff.pages[0].resolution == (2, 2)
    assert (kept["spacing"], kept["unit"], kept["xorigin"], kept["zorigin"]) == (4, "micron", -0.25, -0.25)
    assert (kept["mode"], kept["Info"], kept["Ranges"]) == ("composite", "lens", (0, 9, 0, 99))
    np.testing.assert_array_equal(kept["LUTs"], luts)
    assert "Labels" not in kept


def test_ome_metadata_follows_the_pooling(tmp_path):
    metadata = {"axes": "CZYX", "PhysicalSizeX": 0.5, "PhysicalSizeZ": 3, "Name": "well"}
    metadata["Channel"] = {"Name": ["a", "b"], "Color": [255, 65280]}
    tifffile.imwrite(tmp_path / "v.tif", noise((2, 6, 8, 8)), ome=True, metadata=metadata)
    out, _ = rewrite(tmp_path / "v.tif", halve="zyx")
    image = tifffile.xml2dict(tifffile.tiffcomment(out))["OME"]["Image"]
    pixels = image["Pixels"]
    assert (image["Name"], pixels["PhysicalSizeX"], pixels["PhysicalSizeZ"]) == ("well", 1, 6)
    assert "PhysicalSizeY" not in pixels
    assert [(channel["Name"], channel["Color"]) for channel in pixels["Channel"]] == [
        ("a", 255),
        ("b", 65280),
    ]
    assert [plane["PositionZ"] for plane in pixels["Plane"][:3]] == [1.5, 7.5, 13.5]


def test_a_palette_is_kept_while_the_values_are_indices(tmp_path):
    colormap = noise((3, 256)) * 257
    tifffile.imwrite(tmp_path / "v.tif", noise((2, 8, 8), "u1"), photometric="palette", colormap=colormap)
    with tifffile.TiffFile(rewrite(tmp_path / "v.tif", halve="yx")[0]) as tiff:
        assert tiff.pages[1].photometric == 3
        np.testing.assert_array_equal(tiff.pages[1].colormap, colormap)
    with tifffile.TiffFile(rewrite(tmp_path / "v.tif", dtype="f4")[0]) as tiff:
        assert (tiff.pages[0].photometric, tiff.pages[0].colormap) == (1, None)


@pytest.mark.parametrize(
    ("kind", "dtype", "expected"),
    [("lzw", None, (5, 2)), ("lzw", "f4", (5, 3)), ("packbits", None, (32773, 1)), ("jpeg", None, (1, 1))],
)
def test_a_lossless_codec_and_its_predictor_are_inherited(tmp_path, kind, dtype, expected):
    out, values = rewrite(make(tmp_path, kind), dtype=dtype)
    with tifffile.TiffFile(out) as tiff:
        assert (tiff.pages[0].compression, tiff.pages[0].predictor) == expected
    np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(out)), values)


def test_64_bit_integers_keep_their_predictor(tmp_path):
    out, values = rewrite(make(tmp_path, "lzw"), dtype="u8")
    with tifffile.TiffFile(out) as tiff:
        assert tiff.pages[0].predictor == 2
        np.testing.assert_array_equal(tiff.asarray(), values, strict=True)


@pytest.mark.slow
def test_writing_does_not_import_tifffile():
    code = "import sys, poolcli.formats.tiff; print('tifffile' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize("compress", [None, "zstd"])
@pytest.mark.parametrize("dtype", ["?", "u1"])
@pytest.mark.parametrize("width", [32, 70])
def test_chunks_give_tiles(tmp_path, compress, dtype, width):
    array = noise((width, 48, 3), dtype)
    layout = write(tmp_path, "v.tif", array, describe(array, "xyz"), compress=compress, chunks=(30, 16, None))
    with tifffile.TiffFile(tmp_path / "v.tif") as tiff:
        assert tiff.pages[0].chunks == (16, 32)
        np.testing.assert_array_equal(tiff.asarray(), array.T)
    assert "16 by 32" in layout.warnings[0]


@pytest.mark.parametrize("compress", [None, "gzip"])
def test_bigtiff_is_chosen_by_size(tmp_path, monkeypatch, compress):
    monkeypatch.setattr(sink, "CLASSIC_LIMIT", 4000)
    for slices, big in ((2, False), (20, True)):
        array = noise((slices, 10, 10))
        write(tmp_path, "v.tif", array, describe(array, "zyx"), compress=compress)
        with tifffile.TiffFile(tmp_path / "v.tif") as tiff:
            assert tiff.is_bigtiff == big
            np.testing.assert_array_equal([page.asarray() for page in tiff.pages], array)


def test_a_huge_plane_is_compressed_in_small_parts(tmp_path):
    volume = replace(Volume.plain((50_000, 50_000), np.dtype("u2")), axes="yx")
    access = plan_output(volume, Target(tmp_path / "v.tif", ".tif", compress="gzip")).access
    assert np.prod(access.chunks) * 2 + access.call_bytes + access.held_bytes < 2**21


def test_guessed_axes_are_not_recorded(tmp_path):
    array = noise((4, 6, 5))
    write(tmp_path, "v.tif", array, describe(array, "zyx", axes_assumed=True))
    assert first_series(tmp_path / "v.tif")[1] == "QYX"


def test_more_axes_than_ome_has(tmp_path):
    array = noise((2, 3, 2, 2, 6, 5))
    volume = describe(array, "nnnzyx")
    layout = write(tmp_path, "v.tif", array, volume)
    source, values = read(tmp_path / "v.tif")
    np.testing.assert_array_equal(values, as_laid_out(array, layout))
    assert (source.volume.axes, source.volume.axes_assumed) == ("nnnzyx", False)
    with pytest.raises(OutputError, match="no place"):
        write(tmp_path, "v.ome.tif", array, volume)


def test_an_ome_name_moves_axes_that_ome_cannot_hold_in_place(tmp_path):
    array = noise((5, 6, 2))
    write(tmp_path, "v.ome.tif", array, describe(array, "xyz"), same_format=True)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "v.ome.tif"), array.T)


def test_corpus_files_keep_their_shape_and_calibration(corpus, tmp_path):
    paths = [path for path in (corpus / "tiff").iterdir() if path.is_file() and ".tif" in path.suffix]
    assert paths
    for path in paths:
        shutil.copy(path, tmp_path)
        out, values = rewrite(tmp_path / path.name, halve="yx")
        np.testing.assert_array_equal(tifffile.imread(out), values, path.name)
        old, new = read(path, "0")[0].volume, read(out)[0].volume
        size = old.placement("x").spacing
        assert new.placement("x").spacing == (size and pytest.approx(2 * size))
        assert (new.geometry.unit, new.colour, new.labels) == (old.geometry.unit, old.colour, old.labels)


def test_voxels_past_4_gib(tmp_path):
    volume = replace(Volume.plain((5, 2**15, 2**15), np.dtype("u1")), axes="zyx")
    output = create_sink(plan_output(volume, Target(tmp_path / "v.tif", ".tif")), tmp_path / "v.tif")
    corner, values = np.s_[4:5, 32760:32768, 32760:32768], noise((1, 8, 8), "u1")
    output.encode(corner, values)  # The rest stays a hole, which takes no disk.
    output.finish()
    np.testing.assert_array_equal(
        tifffile.memmap(tmp_path / "v.tif", page=4, mode="r")[corner[1:]], values[0]
    )
    (tmp_path / "v.tif").unlink()
