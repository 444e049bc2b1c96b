"""Pyramidal OME-TIFF, as tifffile and libvips see it."""

import itertools
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import pyvips
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from poolcli.formats import tiff
from poolcli.formats.base import Target
from poolcli.formats.tiff import pyramid
from poolcli.formats.tiff.descriptions import OME_TYPES
from tests.command import invoke, report
from tests.formats.harness import describe, read, regions
from tests.run.loopback import Loopback

RNG = np.random.default_rng(13)
STACK = RNG.integers(0, 60000, (2, 3, 2, 70, 90), "u2")


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pooled(values, factor, reduce=np.max, rows=-2):
    """Over rows and the columns after them, with short windows at the edges."""
    values = np.moveaxis(values, (rows, rows + 1), (0, 1))
    tops, lefts = (range(0, length, factor) for length in values.shape[:2])
    found = [[reduce(values[y : y + factor, x : x + factor], axis=(0, 1)) for x in lefts] for y in tops]
    return np.moveaxis(np.array(found), (0, 1), (rows, rows + 1))


def assert_levels(path, expected):
    with tifffile.TiffFile(path) as file:
        (series,) = file.series
        assert series.kind == "ome"
        for level, values in zip(series.levels, expected, strict=True):
            assert level.dtype == values.dtype
            np.testing.assert_array_equal(level.asarray().reshape(values.shape), values)


def assert_libvips_reads(path, expected, page_axes=2):
    for subifd, values in enumerate(expected, -1):
        planes = values.reshape(-1, *values.shape[-page_axes:])
        for page, plane in enumerate(planes):
            image = pyvips.Image.tiffload(
                str(path), page=page, subifd=subifd, fail_on="warning", revalidate=True
            )
            assert image.get("n-pages") == len(planes)
            np.testing.assert_array_equal(image.numpy().reshape(plane.shape), plane)


def save_stack(path="in.ome.tif", values=STACK, **more):
    metadata = {"axes": "TZCYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 0.25}
    metadata["Channel"] = {"Name": ["DAPI", "GFP"]}
    tifffile.imwrite(path, values, photometric="minisblack", metadata=metadata, **more)


def write_levels(path, levels, axes, colour=False, **fields):
    """Through the format alone, with the tiles of all levels mixed."""
    volumes = [describe(values, axes, colour=colour) for values in levels]
    layouts = tiff.plan_levels(volumes, Target(path, ".ome.tif", **fields), "max")
    sinks = [tiff.create_sink(layout, path) for layout in reversed(layouts)][::-1]
    blocks = [
        (sink, region, np.ascontiguousarray(values[region]))
        for sink, layout, values in zip(sinks, layouts, levels, strict=True)
        for region in regions(values.shape, layout.access, writing=True)
    ]
    for at in RNG.permutation(len(blocks)):
        sink, region, block = blocks[at]
        sink.store(sink.encode(region, block))
    for sink, layout, values in zip(sinks, layouts, levels, strict=True):
        sink.finish()
        sink.close()
        with tiff.open_level(layout, path) as source:
            source.read(tuple(slice(0, length) for length in values.shape), back := np.empty_like(values))
        np.testing.assert_array_equal(back, values)


def test_the_file_is_laid_out_as_the_specification_says():
    save_stack()
    told = report(
        "pyramid", "--method", "max", "--levels", 3, "--chunks", "32,48", "in.ome.tif", "out.ome.tif"
    )
    assert told["warnings"] == []
    expected = [STACK, pooled(STACK, 2), pooled(STACK, 4)]
    assert [tuple(level["shape"]) for level in told["levels"]] == [each.shape for each in expected]
    assert_levels("out.ome.tif", expected)
    assert_libvips_reads("out.ome.tif", expected)
    with tifffile.TiffFile("out.ome.tif") as file:
        assert not file.is_bigtiff
        assert len(file.pages) == 12
        for page in map(tifffile.TiffPage.aspage, file.pages):
            assert (page.subfiletype, page.tile, page.compression, page.predictor) == (0, (32, 48), 8, 1)
            coarser = [(each.subfiletype, each.is_tiled, each.get_resolution()) for each in page.pages]
            assert coarser == [(1, True, (10000, 10000)), (1, True, (5000, 5000))]
        (pixels,) = ElementTree.fromstring(file.ome_metadata).iterfind(".//{*}Pixels")
    assert [pixels.get(f"Size{letter}") for letter in "TZCYX"] == list(map(str, STACK.shape))
    assert pixels.get("PhysicalSizeX") == "0.5"
    assert [channel.get("Name") for channel in pixels.iterfind("{*}Channel")] == ["DAPI", "GFP"]


def test_reading_a_pyramid_gives_its_finest_level(tmp_path):
    write_levels(tmp_path / "a.ome.tif", [STACK, pooled(STACK, 2)], "tzcyx")
    source, values = read(tmp_path / "a.ome.tif")
    assert (source.volume.axes, source.warnings, source.volume.entries) == ("tzcyx", (), ())
    np.testing.assert_array_equal(values, STACK)


@pytest.mark.parametrize("dtype", OME_TYPES)
def test_every_type_of_ome(tmp_path, dtype):
    values = RNG.integers(-3, 3, (2, 37, 41)).astype(dtype)
    levels = [values, values[:, ::2, ::2]]
    write_levels(tmp_path / "a.ome.tif", levels, "zyx", chunks=(None, 16, 32))
    assert_levels("a.ome.tif", levels)
    if dtype not in (
        "bool",
        "float64",
        "complex64",
        "complex128",
    ):  # libvips reads none of these as they are.
        assert_libvips_reads("a.ome.tif", levels)


@settings(max_examples=25)
@given(
    stack=st.lists(st.integers(2, 3), max_size=3),
    page=st.tuples(st.integers(9, 70), st.integers(9, 70)),
    samples=st.sampled_from([(), (3,), (4,)]),
    count=st.integers(1, 4),
    compress=st.sampled_from([None, "none", "lzw", "zstd"]),
    big=st.booleans(),
)
def test_levels_written_together(tmp_path_factory, stack, page, samples, count, compress, big):
    path = tmp_path_factory.mktemp("levels") / "a.ome.tif"
    stack = stack[: 2 if samples else 3]
    values = RNG.integers(0, 256, (*stack, *page, *samples), "u1")
    axes = "tzc"[: len(stack)] + "yx" + "c" * len(samples)
    levels = [values[(*[slice(None)] * len(stack), *[slice(None, None, 2**at)] * 2)] for at in range(count)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pyramid, "CLASSIC_LIMIT", 0 if big else pyramid.CLASSIC_LIMIT)
        write_levels(path, levels, axes, bool(samples), compress=compress, chunks=(16,) * values.ndim)
    assert path.read_bytes()[2] == (43 if big else 42)
    assert_levels(path, levels)
    if compress != "zstd":  # libvips' wheels lack it.
        assert_libvips_reads(path, levels, 2 + len(samples))


@pytest.mark.parametrize(("side", "big"), [(30_000, False), (60_000, True)])
def test_a_file_that_could_pass_4_gib_is_a_bigtiff(tmp_path, side, big):
    volumes = [replace(describe(np.empty((1, 1), "u1"), "yx"), shape=(side >> at,) * 2) for at in range(3)]
    layouts = tiff.plan_levels(volumes, Target(tmp_path / "a.ome.tif", ".ome.tif"), "avg")
    assert [layout.details.big for layout in layouts] == [big] * 3


@pytest.mark.parametrize("planar", [False, True])
def test_rgb(planar):
    values = RNG.integers(0, 256, (3, 300, 520) if planar else (300, 520, 3), "u1")
    tifffile.imwrite("in.tif", values, photometric="rgb", planarconfig="separate" if planar else "contig")
    invoke("pyramid", "--method", "max", "in.tif", "out.ome.tiff")
    expected = [values, *(pooled(values, factor, rows=int(planar)) for factor in (2, 4))]
    assert_levels("out.ome.tiff", expected)
    if not planar:  # libvips takes no tiles of separate samples.
        assert_libvips_reads("out.ome.tiff", expected, 3)
    with tifffile.TiffFile("out.ome.tiff") as file:
        assert {level.keyframe.photometric for level in file.series[0].levels} == {2}
        assert file.pages.first.tile == (256, 256)


@pytest.mark.parametrize("method", ["median", "mode"])
def test_methods_that_go_level_by_level(method):
    values = RNG.integers(0, 9, (2, 10, 12), "u1").repeat(4, 1).repeat(4, 2)
    np.save("in.npy", values)
    invoke("pyramid", "--method", method, "--levels", 3, "--chunks", "16,16", "in.npy", "out.ome.tif")
    assert_levels("out.ome.tif", [values, values[:, ::2, ::2], values[:, ::4, ::4]])


@pytest.mark.slow
def test_means_do_not_depend_on_memory_or_threads():
    save_stack()
    expected = [np.rint(pooled(STACK, factor, np.mean)).astype("u2") for factor in (1, 2, 4, 8)]
    for memory, threads in itertools.product(["40K", "64M"], [1, 3]):
        options = ["--levels", 4, "--chunks", "16,16", "--memory", memory, "--threads", threads, "--force"]
        invoke("pyramid", *options, "in.ome.tif", "out.ome.tif")
        assert_levels("out.ome.tif", expected)


@pytest.mark.slow
def test_a_cluster_gives_the_same_levels(tmp_path_factory):
    save_stack()
    with Loopback(tmp_path_factory.mktemp("dask")) as loopback:
        address = loopback.staff(2).address
        for method in ("avg", "median"):
            command = f"pyramid --method {method} --levels 3 --chunks 32,32 --memory 100K -f".split()
            invoke(*command, "in.ome.tif", "here.ome.tif")
            invoke(*command, "--scheduler", address, "in.ome.tif", "there.ome.tif")
            assert_levels("there.ome.tif", [tifffile.imread("here.ome.tif", level=at) for at in range(3)])


@pytest.mark.parametrize("factor", [["4"], ["1,4,4"], ["y=4,x=4"]])
def test_a_factor_applies_to_x_and_y(factor):
    save_stack()
    told = report("pyramid", "--explain", "--levels", 2, "--factor", *factor, "in.ome.tif", "out.ome.tif")
    assert told["levels"][1]["shape"] == [2, 3, 2, 18, 23]


def test_x_and_y_are_halved_together_whatever_their_spacing():
    np.save("in.npy", np.zeros((600, 40, 600), "u1"))
    told = report("pyramid", "--explain", "--method", "avg", "--spacing", "1,8,1", "in.npy", "out.ome.tif")
    assert [level["shape"] for level in told["levels"]] == [[600, 40, 600], [600, 20, 300], [600, 10, 150]]


@pytest.mark.parametrize(
    ("options", "output", "advice"),
    [
        (["--factor", "2,2,2"], "out.ome.tif", "--factor 2, or end the output's name in .ome.zarr"),
        (["--factor", "z=2"], "out.ome.tif", "only x and y"),
        (["--factor", "y=2,x=4"], "out.ome.tif", "by the same factor"),
        ([], "out.tif", "ends in .ome.tif, not"),
        ([], "out.nii", "ends in .ome.zarr or .ome.tif"),
        (["--resume"], "out.ome.tif", "--resume needs"),
    ],
)
def test_refusals(tmp_path, options, output, advice):
    save_stack()
    result = invoke("pyramid", *options, "in.ome.tif", output, status=1 if "--factor" in options else 2)
    assert advice in " ".join(result.stderr.split())
    assert [path.name for path in tmp_path.iterdir()] == ["in.ome.tif"]


@pytest.mark.parametrize(("given", "written"), [(None, 8), ("lzw", 5), ("zstd", 50000), ("packbits", 8)])
def test_a_codec_is_inherited_if_it_suits_viewers(given, written):
    save_stack(compression=given)
    invoke("pyramid", "--method", "max", "--levels", 2, "in.ome.tif", "out.ome.tif")
    with tifffile.TiffFile("out.ome.tif") as file:
        assert {level.keyframe.compression for level in file.series[0].levels} == {written}


def test_the_preview_shows_the_coarsest_level():
    save_stack()
    invoke("pyramid", "--method", "max", "--levels", 3, "--preview", "a.png", "in.ome.tif", "out.ome.tif")
    invoke(
        "pyramid",
        "--method",
        "max",
        "--levels",
        3,
        "--preview",
        "b.png",
        "--factor",
        "1,2,2",
        "in.ome.tif",
        "out.ome.zarr",
    )
    with Image.open("a.png") as ours, Image.open("b.png") as theirs:
        assert ours.size == theirs.size
        assert np.mean(np.asarray(ours) != np.asarray(theirs)) < 0.005  # Only the title differs.
