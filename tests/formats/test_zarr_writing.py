"""Outputs, as validators and other readers see them."""

import errno
import json
import pickle
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import ngff_zarr
import numpy as np
import pytest
import tensorstore
import yaozarrs
import zarr

from poolcli.errors import InputError, OutputError
from poolcli.formats import zarr as ome_zarr
from poolcli.formats.base import Target
from poolcli.model.geometry import Geometry, IndexMap, Placement
from poolcli.model.metadata import Fact
from poolcli.model.volume import Volume, whole
from tests.command import invoke, report, skip_if_tensorstore_cannot_raise
from tests.formats.harness import as_laid_out, describe, read, regions, write

VALUES = np.random.default_rng(4).integers(1, 5000, (9, 10, 12), "u2")
ZYX = describe(VALUES, "zyx", (2.0, 0.5, 0.25), "um")
both_versions = pytest.mark.parametrize("ngff", ["0.4", "0.5"])


def checked(path, *levels):
    """The store's OME metadata, once the validator and three readers agree that it holds `levels`."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yaozarrs.validate_zarr_store(str(path))
    group = zarr.open_group(path, mode="r")
    images = ngff_zarr.from_ngff_zarr(str(path)).images
    assert len(images) == len(levels)
    for index, expected in enumerate(levels):
        spec = {
            "driver": "zarr3" if group.metadata.zarr_format == 3 else "zarr",
            "kvstore": {"driver": "file", "path": f"{path}/{index}/"},
        }
        for array in (group[str(index)][...], images[index].data, tensorstore.open(spec).result()):
            np.testing.assert_array_equal(np.asarray(array), expected, strict=True)
    return group.attrs.get("ome", group.attrs.asdict())


def plan(volume=ZYX, **fields):
    return ome_zarr.plan_output(volume, Target(Path("a.zarr"), ".zarr", **fields))


def halved(volume):
    maps = [
        IndexMap(2, 0.5) if letter in "xyz" and length > 1 else IndexMap()
        for letter, length in zip(volume.axes, volume.shape, strict=True)
    ]
    shape = tuple(int(-(-length // moved.step)) for length, moved in zip(volume.shape, maps, strict=True))
    return volume.resampled(shape, maps)


def rewrite(source_path, folder, change=halved, pick=None, **fields):
    """Write a Zarr input to b.zarr as the engine would, with ones for voxels. Returns the layout too."""
    source, _ = read(source_path, pick)
    volume = change(source.volume)
    values = np.ones(volume.shape, volume.dtype)
    layout = write(
        folder, "b.zarr", values, volume, same_format=True, inherited_compression=source.compression, **fields
    )
    return checked(folder / "b.zarr", as_laid_out(values, layout)), layout


def edit_attributes(path, change):
    group = zarr.open_group(path, mode="r+")
    attributes = group.attrs.asdict()
    change(attributes)
    group.attrs.put(attributes)


@both_versions
@pytest.mark.parametrize(
    ("dtype", "compress"), [("?", None), ("i8", "gzip"), ("f2", "zstd"), ("c8", "none"), ("f8", None)]
)
def test_types_and_codecs(tmp_path, ngff, dtype, compress):
    values = (VALUES % 7).astype(dtype)
    write(tmp_path, "a.zarr", values, describe(values, "zyx"), ngff=ngff, compress=compress, chunks=(4, 4, 8))
    checked(tmp_path / "a.zarr", values)
    assert read(tmp_path / "a.zarr")[0].compression == {None: "blosc", "none": None}.get(compress, compress)


@pytest.mark.parametrize("compress", [None, "gzip", "zstd"])
def test_one_changed_bit_in_a_chunk_is_noticed(tmp_path, compress):
    skip_if_tensorstore_cannot_raise()
    write(tmp_path, "a.zarr", VALUES, ZYX, compress=compress)
    chunk = tmp_path / "a.zarr/0/c/0/0/0"
    content = bytearray(chunk.read_bytes())
    content[len(content) // 2] ^= 1
    chunk.write_bytes(content)
    with pytest.raises(InputError, match="a chunk is damaged"):
        read(tmp_path / "a.zarr")


@both_versions
def test_negative_zero_is_not_taken_for_the_fill_value(tmp_path, ngff):
    values = np.full((4, 4), -0.0, "f4")
    write(tmp_path, "a.zarr", values, describe(values, "yx"), ngff=ngff)
    assert np.signbit(zarr.open_array(tmp_path / "a.zarr/0", mode="r")[...]).all()


@both_versions
def test_axes_move_by_letter_with_their_units_and_names(tmp_path, ngff):
    values = np.arange(720, dtype="i2").reshape(6, 5, 4, 3, 2)
    placements = (Placement(0.5, 10), Placement(0.25, -3), Placement(), Placement(40), Placement())
    geometry = Geometry(placements, "nm", "ms")
    volume = describe(values, "xyztc", geometry=geometry, channel_names=("DAPI", "GFP"), description="Cells")
    write(tmp_path, "a.zarr", values, volume, ngff=ngff, chunks=(3, None, 2, None, None))
    ome = checked(tmp_path / "a.zarr", values.transpose(3, 4, 2, 1, 0))
    image = ngff_zarr.from_ngff_zarr(str(tmp_path / "a.zarr")).images[0]
    assert image.scale == {"t": 40, "c": 1, "z": 1, "y": 0.25, "x": 0.5}
    assert image.translation == {"t": 0, "c": 0, "z": 0, "y": -3, "x": 10}
    units = [axis.get("unit") for axis in ome["multiscales"][0]["axes"]]
    assert units == ["millisecond", None, None, "nanometer", "nanometer"]
    assert [channel["label"] for channel in ome["omero"]["channels"]] == ["DAPI", "GFP"]
    source, _ = read(tmp_path / "a.zarr")
    assert source.access.chunks[2:] == (2, 5, 3)
    assert (source.volume.channel_names, source.volume.description) == (("DAPI", "GFP"), "Cells")
    assert (source.volume.placement("z").spacing, source.volume.geometry.time_unit) == (None, "ms")


@pytest.mark.parametrize(
    ("axes", "same_format", "stored"),
    [
        ("xyz", True, "xyz"),
        ("xyz", False, "zyx"),
        ("yxc", True, "cyx"),
        ("nyx", True, "tyx"),
        ("tcx", True, "tcyx"),
    ],
)
def test_axis_order_is_kept_only_where_it_is_valid(tmp_path, axes, same_format, stored):
    layout = write(tmp_path, "a.zarr", VALUES, describe(VALUES, axes), same_format=same_format)
    ome = checked(tmp_path / "a.zarr", as_laid_out(VALUES, layout))
    assert "".join(axis["name"] for axis in ome["multiscales"][0]["axes"]) == stored


def test_a_custom_axis_is_kept(tmp_path):
    write(tmp_path, "a.zarr", VALUES, describe(VALUES, "cyx"))
    angle = {"name": "angle", "type": "rotation", "unit": "degree"}
    edit_attributes(
        tmp_path / "a.zarr", lambda old: old["ome"]["multiscales"][0]["axes"].__setitem__(0, angle)
    )
    ome, layout = rewrite(tmp_path / "a.zarr", tmp_path)
    assert (layout.volume.axes, ome["multiscales"][0]["axes"][0]) == ("nyx", angle)


@both_versions
def test_corpus_stores_are_rewritten_validly(corpus, tmp_path, ngff):
    for path in sorted((corpus / "ome-zarr").iterdir()):
        folder = tmp_path / path.stem
        folder.mkdir()
        _, layout = rewrite(path, folder, ngff=ngff)
        old, new = read(path)[0].volume, read(folder / "b.zarr")[0].volume
        assert (new.axes, new.channel_names, new.native.codec.name) == (
            old.axes,
            old.channel_names,
            old.native.codec.name,
        )
        assert new.native.chunking.chunks == tuple(map(min, old.native.chunking.chunks, new.shape))
        beside = {"labels/", "OME/METADATA.ome.xml"}
        assert set(old.metadata) - layout.kept == {name for name in beside if (path / name).exists()}
        x = old.placement("x")
        assert new.placement("x").start == pytest.approx(x.start + x.spacing / 2)


@pytest.fixture
def stained(tmp_path):
    values = np.stack([VALUES, VALUES])
    write(tmp_path, "a.zarr", values, describe(values, "czyx"))
    window = {"min": 0, "max": 9000, "start": 5, "end": 4000}
    channels = [{"label": name, "color": "00AAFF", "window": window} for name in ("a", "b")]

    def add(attributes):
        attributes["ome"]["omero"] = {"channels": channels, "rdefs": {"defaultZ": 8, "model": "color"}}
        attributes.update(specimen="mouse", max=7)

    edit_attributes(tmp_path / "a.zarr", add)
    return channels


def test_display_settings_and_attributes_are_kept(tmp_path, stained):
    ome, _ = rewrite(tmp_path / "a.zarr", tmp_path)
    assert ome["omero"] == {"channels": stained, "rdefs": {"defaultZ": 4, "model": "color"}}
    assert set(zarr.open_group(tmp_path / "b.zarr", mode="r").attrs) == {"ome", "specimen"}


@pytest.mark.parametrize(
    ("change", "end"),
    [(lambda volume: replace(volume, dtype=np.dtype("f4")), 4000), (Volume.as_other_quantity, 1)],
)
def test_only_another_quantity_resets_the_display_range(tmp_path, stained, change, end):
    ome, _ = rewrite(tmp_path / "a.zarr", tmp_path, change)
    assert ome["omero"]["channels"][0]["window"]["end"] == end


def test_mixed_channels_lose_their_settings(tmp_path, stained):
    maps = [IndexMap(1, 0.5), *[IndexMap()] * 3]
    ome, _ = rewrite(tmp_path / "a.zarr", tmp_path, lambda volume: volume.resampled(volume.shape, maps))
    assert [channel.keys() for channel in ome["omero"]["channels"]] == [{"active", "color", "window"}] * 2


@both_versions
def test_labels_stay_a_label_image(tmp_path, ngff):
    write(tmp_path, "a.zarr", VALUES, replace(ZYX, labels=True))
    colours = [{"label-value": 1, "rgba": [255, 0, 0, 255]}]
    properties = [{"label-value": 1, "class": "neuron", "area (pixels)": 80}]
    old = {"colors": colours, "properties": properties, "source": {"image": "../../"}}
    edit_attributes(tmp_path / "a.zarr", lambda attributes: attributes["ome"]["image-label"].update(old))
    ome, _ = rewrite(tmp_path / "a.zarr", tmp_path, ngff=ngff)
    expected = {"version": ngff, "colors": colours, "properties": [{"label-value": 1, "class": "neuron"}]}
    assert ome["image-label"] == expected
    assert read(tmp_path / "b.zarr")[0].volume.labels


def test_a_label_image_holds_integers():
    assert plan(replace(ZYX, labels=True, dtype=np.dtype("?"))).volume.dtype == "u1"
    floats = plan(replace(ZYX, labels=True, dtype=np.dtype("f4")))
    assert Fact.LABELS not in floats.kept and not floats.volume.labels


@pytest.mark.parametrize(
    ("shape", "axes", "fields", "chunks", "shards"),
    [
        ((5, 2, 900, 900, 900), "tczyx", {}, (1, 1, 64, 64, 128), None),
        ((5000, 5000), "yx", {}, (512, 1024), None),
        ((10**6, 4, 4), "tyx", {}, (2048, 4, 4), None),
        ((20, 900, 900), "zyx", {"chunks": (32,) * 3, "shards": (64,) * 3}, (20, 32, 32), (20, 64, 64)),
        ((900, 900, 900), "zyx", {"shards": (100, 256, None)}, (50, 64, 128), (100, 256, 128)),
    ],
)
def test_chunks_and_shards(shape, axes, fields, chunks, shards):
    layout = plan(replace(Volume.plain(shape, np.dtype("u2")), axes=axes), **fields)
    assert layout.details.chunking == (chunks, shards)
    assert layout.access.chunks == (shards or chunks)


@both_versions
def test_the_inputs_codec_and_shards_are_kept(tmp_path, ngff):
    codec = zarr.codecs.BloscCodec(cname="zstd", clevel=2, shuffle="bitshuffle")
    options = {"chunks": (2, 2, 4), "shards": (4, 8, 16), "compressors": codec, "dimension_names": "zyx"}
    zarr.create_array(tmp_path / "a.zarr", data=VALUES, **options)
    rewrite(tmp_path / "a.zarr", tmp_path, ngff=ngff)
    array = zarr.open_array(tmp_path / "b.zarr/0", mode="r")
    assert (array.chunks, array.shards) == ((2, 2, 4), (4, 6, 8) if ngff == "0.5" else None)
    assert (
        read(tmp_path / "b.zarr")[0].volume.native.codec == read(tmp_path / "a.zarr")[0].volume.native.codec
    )


def test_inherited_shards_stay_small_enough_to_stream(tmp_path):
    options = {"chunks": (64,) * 3, "shards": (2048,) * 3, "dimension_names": "zyx"}
    zarr.create_array(tmp_path / "a.zarr", shape=(9000,) * 3, dtype="u2", **options)
    volume = ome_zarr.open_source(tmp_path / "a.zarr", None).volume
    assert plan(volume, same_format=True).details.chunking == ((64,) * 3, (256,) * 3)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"shards": (4, 4, 4), "ngff": "0.4"}, "no shards"),
        ({"shards": (4, 4, 6), "chunks": (4, 4, 4)}, "axis x.*multiple"),
        ({"chunks": (0, 4, 4)}, "1 or more"),
        ({"compress": "lzw"}, "lzw"),
    ],
)
def test_impossible_options_are_refused(fields, cause):
    with pytest.raises(OutputError, match=cause):
        plan(**fields)


def test_force_replaces_only_a_store(tmp_path):
    layout = write(tmp_path, "a.zarr", VALUES, ZYX)
    ome_zarr.check_replaceable(tmp_path / "a.zarr", layout)
    (tmp_path / "folder.zarr").mkdir()
    (tmp_path / "file.zarr").touch()
    for name in ("folder.zarr", "file.zarr"):
        with pytest.raises(OutputError, match="not a Zarr store"):
            ome_zarr.check_replaceable(tmp_path / name, layout)


@pytest.mark.parametrize("fields", [{"ngff": "0.4"}, {"shards": (8, 4, 4)}])
def test_a_pyramids_voxels_hold_their_own_position_at_every_level(tmp_path, fields):
    steps, starts = np.array([0.25, 0.5, 2.0]), np.array([10.0, -20.0, 30.0])
    ramp = np.tensordot([1, 100, 10**4], np.indices((16, 8, 4)) * steps[:, None, None, None], 1)
    levels = [ramp + np.dot([1, 100, 10**4], starts)]
    volumes = [describe(ramp, "xyz", geometry=Geometry(tuple(map(Placement, steps, starts)), "um"))]
    for _ in range(2):
        x, y, z = levels[-1].shape
        levels.append(levels[-1].reshape(x // 2, 2, y // 2, 2, z // 2, 2).mean((1, 3, 5)))
        volumes.append(halved(volumes[-1]))
    path = tmp_path / "a.zarr"
    layouts = ome_zarr.plan_levels(volumes, Target(path, ".zarr", chunks=(4, 4, 2), **fields), "avg")
    for layout, level in zip(layouts, levels, strict=True):
        assert not {"zarr.json", ".zgroup", ".zattrs"} & {entry.name for entry in path.glob("*")}
        sink = ome_zarr.create_sink(layout, path)
        for region in regions(level.T.shape, layout.access, writing=True):
            assert sink.encode(region, level.T[region].copy()) is None
        with ome_zarr.open_level(layout, path) as source:
            back = np.empty(layout.volume.shape)
            source.read(whole(back.shape), back)
            assert source.volume == layout.volume
            np.testing.assert_array_equal(back, level.T)
        sink.finish()
    assert checked(path, *(level.T for level in levels))["multiscales"][0]["type"] == "avg"
    for image in ngff_zarr.from_ngff_zarr(str(path)).images:
        indices = dict(zip(image.dims, np.indices(image.data.shape), strict=True))
        x, y, z = (indices[name] * image.scale[name] + image.translation[name] for name in "xyz")
        np.testing.assert_allclose(image.data, x + 100 * y + 10**4 * z)


def test_blocks_may_be_reused_and_regions_written_again(tmp_path):
    layout = plan(chunks=(4, 10, 12), compress="none")
    path = tmp_path / "a.zarr"
    sink = ome_zarr.create_sink(layout, path)
    source = ome_zarr.open_level(layout, path)
    region, block, back = whole((4, 10, 12)), np.empty((4, 10, 12), "u2"), np.empty((4, 10, 12), "u2")
    for value in (5, 0, 6):
        block[...] = value
        sink.encode(region, block)
        block[...] = 99
        source.read(region, back)
        assert (back == value).all()


WRITER = """
import itertools, pickle, sys
from poolcli.formats.zarr import join_sink
layout, path, region, block = pickle.load(sys.stdin.buffer)
sink = join_sink(layout, path)
for count in itertools.count():
    sink.encode(region, block)
    if count == 3:
        print("written", flush=True)
"""


def test_a_killed_writer_leaves_whole_shards_and_no_trace(tmp_path):
    layout = plan(chunks=(2, 2, 2), shards=(4, 4, 4))
    path = tmp_path / "a.zarr"
    ome_zarr.create_sink(layout, path).close()
    first, rest = (slice(0, 4), *whole((10, 12))), (slice(4, 9), *whole((10, 12)))
    with subprocess.Popen(
        [sys.executable, "-c", WRITER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as writer:
        try:
            writer.stdin.write(pickle.dumps((layout, path, first, VALUES[first])))
            writer.stdin.flush()
            assert writer.stdout.readline() == b"written\n"
        finally:
            writer.kill()
    # The kill may have fallen between two writes.
    (path / "0/c/0/0/0_0123456789abcdef.__lock").write_bytes(b"half")
    sink = ome_zarr.join_sink(layout, path)
    sink.encode(rest, VALUES[rest])
    sink.finish()
    checked(path, VALUES)
    assert all(entry.name.isdigit() for entry in (path / "0/c").rglob("*"))


def test_only_the_planned_array_can_be_joined(tmp_path):
    path = tmp_path / "a.zarr"
    with pytest.raises(OutputError, match="missing"):
        ome_zarr.join_sink(plan(), path)
    ome_zarr.create_sink(plan(), path)
    with pytest.raises(OutputError, match="not the one planned"):
        ome_zarr.join_sink(plan(chunks=(2, 2, 2)), path)
    assert json.loads((path / "0/zarr.json").read_text())["shape"] == [9, 10, 12]


def test_metadata_that_means_the_same_can_be_joined(tmp_path):
    ome_zarr.create_sink(plan(), tmp_path / "a.zarr")
    file = tmp_path / "a.zarr/0/zarr.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"chunk_key_encoding": {"name": "default"}}))
    sink = ome_zarr.join_sink(plan(), tmp_path / "a.zarr")
    sink.encode(whole(VALUES.shape), VALUES)
    sink.finish()
    checked(tmp_path / "a.zarr", VALUES)


def test_a_failed_write_leaves_no_other_still_going(tmp_path):
    values = np.ones((200, 32, 64), "u2")
    sink = ome_zarr.create_sink(plan(describe(values, "zyx"), chunks=(1, 32, 64)), tmp_path / "a.zarr")
    chunks = tmp_path / "a.zarr/0/c"
    chunks.mkdir()
    for blocked in ("0", "100", "199"):
        (chunks / blocked).touch()
    with pytest.raises(OSError):
        sink.encode(whole(values.shape), values)
    assert len(list(chunks.iterdir())) == 200
    assert len(list(chunks.glob("*/0/0"))) == 197


def test_a_failed_write_raises_the_systems_error(tmp_path):
    sink = ome_zarr.create_sink(plan(), tmp_path / "a.zarr")
    (tmp_path / "a.zarr/0/c").touch()
    with pytest.raises(OSError) as caught:
        sink.encode(whole(VALUES.shape), VALUES)
    assert caught.value.errno == errno.ENOTDIR or sys.platform == "win32"


@pytest.mark.parametrize(
    ("given", "options", "written"),
    [
        ("0.4", [], "0.4"),
        ("0.5", [], "0.5"),
        ("0.4", ["--ngff", "0.5"], "0.5"),
        ("0.5", ["--ngff", "0.4"], "0.4"),
        ("0.4", ["--shards", 8], "0.5"),
    ],
)
def test_an_output_has_the_inputs_version(tmp_path, given, options, written):
    write(tmp_path, "a.zarr", VALUES, ZYX, ngff=given)
    told = report("convert", *options, tmp_path / "a.zarr", tmp_path / "b.zarr")
    attributes = zarr.open_group(tmp_path / "b.zarr").attrs
    assert (attributes.get("ome") or attributes["multiscales"][0])["version"] == written
    assert bool(told["warnings"]) == ("--shards" in options)


def test_a_plain_array_of_zarr_2_has_no_version_to_keep(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=VALUES, zarr_format=2)
    invoke("convert", tmp_path / "a.zarr", tmp_path / "b.zarr")
    assert zarr.open_group(tmp_path / "b.zarr").attrs["ome"]["version"] == "0.5"
