"""Reading stores that zarr-python wrote."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import zarr

from poolcli.errors import InputError
from poolcli.formats import registry
from poolcli.formats.base import Target
from poolcli.formats.zarr.arrays import batches
from poolcli.model.units import length_unit
from tests.command import invoke, needs_symlinks, skip_if_tensorstore_cannot_raise
from tests.formats.harness import read

VALUES = np.random.default_rng(3).integers(1, 5000, (6, 10, 12), "u2")
ZYX = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
both_formats = pytest.mark.parametrize("zarr_format", [2, 3])


def save(path, values=VALUES, **options):
    options = {"chunks": (4, 4, 8), **options}
    array = zarr.create_array(path, shape=values.shape, dtype=values.dtype, **options)
    array[...] = values
    return array


def transforms(scale, translation=None):
    moved = [{"type": "translation", "translation": translation}] if translation else []
    return [{"type": "scale", "scale": scale}, *moved]


def group(path, zarr_format, **ome):
    attributes = {"ome": {"version": "0.5", **ome}} if zarr_format == 3 else ome
    zarr.create_group(path, zarr_format=zarr_format, attributes=attributes)


def image(path, zarr_format=3, values=VALUES, axes=ZYX, fine=(2, 0.5, 0.25), **multiscale):
    datasets = [
        {"path": "0", "coordinateTransformations": transforms(list(fine))},
        {"path": "1", "coordinateTransformations": transforms([4, 1, 0.5], [1, 0.25, 0.125])},
    ]
    group(path, zarr_format, multiscales=[{"axes": axes, "datasets": datasets, **multiscale}])
    save(path / "0", values, zarr_format=zarr_format)
    save(path / "1", values[::2, ::2, ::2], zarr_format=zarr_format)
    return path


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def grid(volume):
    placements = volume.geometry.placements
    return [place.spacing for place in placements], [place.start for place in placements]


def test_corpus(corpus):
    entries = json.loads((corpus / "manifest.json").read_text())
    entries = [entry for entry in entries if entry["format"] == "ome-zarr"]
    assert entries
    for entry in entries:
        path = corpus / entry["path"]
        source, values = read(path)
        volume = source.volume
        np.testing.assert_array_equal(values, zarr.open_array(path / entry["dataset"], mode="r")[...])
        assert (source.name, volume.axes) == (entry["dataset"], entry["axes"])
        assert volume.geometry.unit == length_unit(entry["unit"][-1])
        spacings, starts = grid(volume)
        for axis in volume.spatial_axes:
            assert spacings[axis] == entry["voxel_size"][axis]
            assert starts[axis] == entry.get("translation", [0] * 5)[axis]
        listed = registry.list_arrays(path)
        assert [list(array.shape) for array in listed[: entry["levels"]]] == entry["level_shapes"]
        assert [read(path, array.name)[0].volume.labels for array in listed] == [
            array.name.startswith("labels/") for array in listed
        ]
        assert pickle.loads(pickle.dumps(volume)).native == volume.native


@pytest.mark.parametrize(
    ("options", "order", "compression"),
    [
        ({"zarr_format": 2}, (0, 1, 2), "zstd"),
        ({"zarr_format": 2, "compressors": numcodecs.Zstd(checksum=True)}, (0, 1, 2), "zstd"),
        ({"zarr_format": 2, "order": "F", "compressors": None}, (2, 1, 0), None),
        ({"zarr_format": 2, "compressors": numcodecs.Blosc("zstd", shuffle=-1)}, (0, 1, 2), "blosc"),
        ({"zarr_format": 2, "compressors": numcodecs.Zlib()}, (0, 1, 2), "zlib"),
        ({"zarr_format": 2, "compressors": numcodecs.GZip()}, (0, 1, 2), "gzip"),
        ({"zarr_format": 2, "compressors": numcodecs.BZ2()}, (0, 1, 2), "bz2"),
        ({"filters": [zarr.codecs.TransposeCodec(order=(1, 2, 0))]}, (1, 2, 0), "zstd"),
        ({"serializer": zarr.codecs.BytesCodec(endian="big"), "compressors": None}, (0, 1, 2), None),
        ({"chunk_key_encoding": {"name": "v2", "separator": "."}}, (0, 1, 2), "zstd"),
        ({"shards": (8, 8, 8), "compressors": zarr.codecs.BloscCodec()}, (0, 1, 2), "blosc"),
        ({"shards": (8, 8, 8), "filters": [zarr.codecs.TransposeCodec(order=(2, 0, 1))]}, (2, 0, 1), "zstd"),
    ],
)
def test_plain_arrays(tmp_path, options, order, compression):
    save(tmp_path / "a.zarr", VALUES.astype(">u2" if options.get("zarr_format") else "u2"), **options)
    source, values = read(tmp_path / "a.zarr")
    np.testing.assert_array_equal(values, VALUES)
    assert (source.volume.order, source.volume.axes, source.compression) == (order, "", compression)
    assert source.access.chunks == source.volume.to_storage((4, 4, 8))


@pytest.mark.parametrize(
    ("names", "letters"),
    [
        (["X", "y", "z"], "xyz"),
        (["angle", "y", "x"], "nyx"),
        (["time", "y", "x"], "tyx"),
        (["time", "lat", "lon"], "tyx"),
        (["channel", "row", "col"], "cyx"),
        (["a", "b", "e"], ""),
    ],
)
def test_dimension_names_give_letters(tmp_path, names, letters):
    save(tmp_path / "3.zarr", dimension_names=names)
    save(tmp_path / "2.zarr", zarr_format=2, attributes={"_ARRAY_DIMENSIONS": names})
    assert [read(tmp_path / name)[0].volume.axes for name in ("2.zarr", "3.zarr")] == [letters] * 2


def test_nested_chunks_are_found_where_the_metadata_names_no_separator(tmp_path):
    for name, separator in (("nested.zarr", "/"), ("flat.zarr", ".")):
        save(tmp_path / name, zarr_format=2, chunk_key_encoding={"name": "v2", "separator": separator})
        edit(tmp_path / name / ".zarray", lambda content: content.pop("dimension_separator"))
        np.testing.assert_array_equal(read(tmp_path / name)[1], VALUES)


@both_formats
def test_levels_have_their_own_geometry_however_they_are_named(tmp_path, zarr_format):
    path = image(
        tmp_path / "a.zarr", zarr_format, coordinateTransformations=transforms([10, 1, 1], [5, 0, 0])
    )
    assert grid(read(path)[0].volume) == ([20, 0.5, 0.25], [5, 0, 0])
    for source, values in (read(path, "1"), read(path, "/1/"), read(path / "1")):
        np.testing.assert_array_equal(values, VALUES[::2, ::2, ::2])
        assert grid(source.volume) == ([40, 1, 0.5], [15, 0.25, 0.125])
        assert (source.volume.axes, source.volume.geometry.unit) == ("zyx", "um")
        assert path / ("zarr.json" if zarr_format == 3 else ".zattrs") in source.watched_files()


def test_units_are_brought_to_one(tmp_path):
    units = ["millimeter", "picometer", "nanometer"]
    axes = [{"name": f"dim{index}", "type": "space", "unit": unit} for index, unit in enumerate(units)]
    volume = read(image(tmp_path / "a.zarr", axes=axes))[0].volume
    assert (volume.axes, volume.geometry.unit) == ("zyx", "nm")
    assert grid(volume)[0] == pytest.approx([2e6, 0.0005, 0.25])


def test_an_axis_without_a_known_unit_has_no_size_beside_others(tmp_path):
    source, _ = read(image(tmp_path / "a.zarr", axes=[{**ZYX[0], "unit": "cubit"}, *ZYX[1:]]))
    assert grid(source.volume)[0] == [None, 0.5, 0.25]
    assert source.volume.has("unit cubit")


def test_a_negative_scale_is_a_flip(tmp_path):
    volume = read(image(tmp_path / "a.zarr", fine=(2, -0.5, 0.25)))[0].volume
    np.testing.assert_array_equal(volume.geometry.affine(volume.xyz), np.diag([0.25, -0.5, 2, 1]))


def test_an_image_with_no_axes_is_read_with_a_warning(tmp_path):
    source, values = read(image(tmp_path / "a.zarr", axes=None))
    np.testing.assert_array_equal(values, VALUES)
    assert source.warnings and not source.volume.axes


@both_formats
def test_a_wrapped_image_and_its_labels(tmp_path, zarr_format):
    path = tmp_path / "a.zarr"
    group(path, zarr_format, **{"bioformats2raw.layout": 3})
    image(path / "0", zarr_format)
    group(path / "0/labels", zarr_format, labels=["cells"])
    image(path / "0/labels/cells", zarr_format, VALUES % 5)
    picks = {
        None: "0/0",
        "0": "0/0",
        "1": "0/1",
        "labels/cells": "0/labels/cells/0",
        "0/labels": "0/labels/cells/0",
    }
    for pick, name in picks.items():
        source, values = read(path, pick)
        assert (source.name, source.volume.labels) == (name, "labels" in name)
        np.testing.assert_array_equal(values, zarr.open_array(path / name, mode="r")[...])
    assert registry.list_arrays(path)[-1] == ("0/labels/cells/1", (3, 5, 6), "uint16")
    with pytest.raises(InputError, match=r"no array '7'.*0/1 \(3, 5, 6\)"):
        read(path, "7")


def test_a_plate_lists_its_images(tmp_path):
    path = tmp_path / "plate.zarr"
    group(path, 3, plate={"wells": [{"path": "A/1"}, {"path": "B/2"}]})
    for offset, well in enumerate(("A/1", "B/2")):
        group(path / well, 3, well={"images": [{"path": "0"}]})
        image(path / well / "0", values=VALUES + offset)
    with pytest.raises(InputError, match=r"2 arrays: A/1/0 \(6, 10, 12\), B/2/0 \(6, 10, 12\).*--dataset"):
        read(path)
    np.testing.assert_array_equal(read(path, "B/2")[1], VALUES + 1)


@needs_symlinks
def test_a_link_to_a_level_has_the_level_s_geometry(tmp_path):
    path = image(tmp_path / "a.zarr", 3, coordinateTransformations=transforms([10, 1, 1], [5, 0, 0]))
    (tmp_path / "link").symlink_to(path / "1")
    source = read(tmp_path / "link")[0]
    assert grid(source.volume) == ([40, 1, 0.5], [15, 0.25, 0.125])
    assert path / "zarr.json" in source.watched_files()


@needs_symlinks
def test_a_plain_group_gives_its_one_array_with_the_most_axes(tmp_path):
    path = tmp_path / "a.zarr"
    zarr.create_group(path)
    save(path / "raw")
    save(path / "x", np.arange(12), chunks=(12,))
    (path / "loop").symlink_to(path)
    assert read(path)[0].name == "raw"
    save(path / "mask")
    with pytest.raises(InputError, match=r"2 arrays: mask .*, raw"):
        read(path)


@pytest.mark.parametrize("prefix", ["../", "", "file://"])
def test_metadata_cannot_point_outside_the_store(tmp_path, prefix):
    save(tmp_path / "other")
    outside = prefix + ("other" if prefix == "../" else str(tmp_path / "other"))
    path = image(tmp_path / "a.zarr", datasets=[{"path": outside}])
    with pytest.raises(InputError, match="not a path inside the store"):
        read(path)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such names.")
@pytest.mark.parametrize("folder", ["a|b %20#?é/memory:", "a\\b"])
def test_odd_folder_names_are_only_names(tmp_path, folder):
    save(tmp_path / "a/b/z.zarr", VALUES + 1)
    save(tmp_path / "z.zarr")
    (tmp_path / folder).mkdir(parents=True)
    path = (tmp_path / "z.zarr").rename(tmp_path / folder / "z.zarr")
    invoke("max", "--factor", 1, path, path.with_name("out\\put.zarr"))
    assert os.listdir(tmp_path / "a/b") == ["z.zarr"]
    path.with_name("out\\put.zarr").rename(tmp_path / "out.zarr")
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "out.zarr/0", mode="r")[...], VALUES)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such names.")
@pytest.mark.parametrize("folder", ["a\\", "a\\..\\b", "a.__lock"])
def test_a_folder_that_tensorstore_cannot_reach_is_refused(tmp_path, folder):
    save(tmp_path / "z.zarr")
    (tmp_path / folder).mkdir()
    halve = ("max", "--factor", 2)
    assert (
        "cannot contain" in invoke(*halve, tmp_path / "z.zarr", tmp_path / folder / "o.zarr", status=1).stderr
    )
    path = (tmp_path / "z.zarr").rename(tmp_path / folder / "z.zarr")
    assert "Rename or move" in invoke(*halve, path, tmp_path / "o.npy", status=1).stderr


@pytest.mark.parametrize(
    ("compressor", "settings"),
    [
        (numcodecs.Zlib(), {"level": -1}),
        (numcodecs.GZip(), {"level": -1, "mtime": 0}),
        (numcodecs.BZ2(), {"level": 0}),
        (numcodecs.Zstd(), {"level": 99, "checksum": False}),
        (numcodecs.Blosc(), {"clevel": None, "shuffle": "auto", "nthreads": 4, "blocksize": -1}),
    ],
)
@pytest.mark.parametrize("ngff", ["0.4", "0.5"])
def test_settings_that_only_matter_when_writing_are_passed_over(tmp_path, compressor, settings, ngff):
    save(tmp_path / "a.zarr", zarr_format=2, compressors=compressor)
    edit(tmp_path / "a.zarr/.zarray", lambda content: content["compressor"].update(settings))
    invoke("max", "--factor", 1, "--ngff", ngff, tmp_path / "a.zarr", tmp_path / "b.zarr")
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "b.zarr/0", mode="r")[...], VALUES)


BLOSC = {"name": "numcodecs.blosc", "configuration": {"cname": "lz4", "shuffle": 1}}
LITTLE = {"name": "bytes", "configuration": {"endian": "little"}}
SHARDING = {"chunk_shape": [4, 4, 8], "codecs": [LITTLE, "zstd"], "index_codecs": [LITTLE, "crc32c"]}


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({}, {"chunk_key_encoding": "default", "data_type": {"name": "uint16"}, "dimension_names": None}),
        ({}, {"codecs": [LITTLE | {"must_understand": True}, "zstd"], "mine": {"must_understand": False}}),
        ({"compressors": zarr.codecs.BloscCodec()}, {"codecs": [LITTLE | {"name": "endian"}, BLOSC]}),
        ({"shards": (8, 8, 8)}, {"codecs": [{"name": "sharding_indexed", "configuration": SHARDING}]}),
        ({"shards": {"shape": (8, 8, 8), "index_location": "start"}}, {}),
        (
            {"chunk_key_encoding": {"name": "default", "separator": "."}},
            {"dimension_names": [None, "y", "y"]},
        ),
        ({"zarr_format": 2}, {"filters": [], "fill_value": None, "writer": "mine"}),
        ({"zarr_format": 2}, {"filters": [{"id": "zstd"}], "compressor": None, "fill_value": 0.0}),
    ],
)
def test_other_spellings_of_the_same_array(tmp_path, options, changes):
    save(tmp_path / "a.zarr", **options)
    name = ".zarray" if "zarr_format" in options else "zarr.json"
    edit(tmp_path / "a.zarr" / name, lambda content: content.update(changes))
    source, values = read(tmp_path / "a.zarr")
    np.testing.assert_array_equal(values, VALUES)
    files = {path for path in (tmp_path / "a.zarr").rglob("*") if path.is_file()}
    assert set(map(Path, source.watched_files())) == files


@pytest.mark.parametrize("dtype", ["?", "c8"])
def test_a_fill_value_may_be_a_plain_zero_for_any_type(tmp_path, dtype):
    save(tmp_path / "a.zarr", VALUES.astype(dtype), zarr_format=2)
    edit(tmp_path / "a.zarr/.zarray", lambda content: content.update(fill_value=0))
    np.testing.assert_array_equal(read(tmp_path / "a.zarr")[1], VALUES.astype(dtype))


def test_a_bug_is_not_called_damage(tmp_path):
    skip_if_tensorstore_cannot_raise()
    save(tmp_path / "a.zarr")
    with pytest.raises(ValueError) as caught:
        registry.open_input(tmp_path / "a.zarr")[1].read((slice(0, 3),) * 3, np.empty((2, 2, 2), "u2"))
    assert not isinstance(caught.value, InputError)


def variants(value):
    """Copies of a JSON value, each with one part replaced by something of another kind."""
    yield from (None, "x", -1, [[]], {"a": []})
    if isinstance(value, dict):
        for key in value:
            yield from (value | {key: other} for other in variants(value[key]))
    elif isinstance(value, list) and value:
        yield from ([other, *value[1:]] for other in variants(value[0]))


@pytest.mark.parametrize(
    ("zarr_format", "name"), [(3, "zarr.json"), (3, "0/zarr.json"), (2, ".zattrs"), (2, "0/.zarray")]
)
def test_metadata_of_the_wrong_kind_is_no_internal_error(tmp_path, zarr_format, name):
    axes = [axis | {"orientation": {"value": "left-to-right"}} for axis in ZYX]
    path = image(tmp_path / "a.zarr", zarr_format, axes=axes, name="a")
    channel = {"label": "a", "color": "FF0000", "window": {"start": 0, "end": 1, "min": 0}}
    zarr.open_group(path).attrs.update(
        {
            "omero": {"channels": [channel], "rdefs": {"defaultZ": 1}},
            "image-label": {"properties": [{"a": 1}]},
        }
    )
    refused = 0
    for changed in variants(json.loads((path / name).read_text())):
        (path / name).write_text(json.dumps(changed))
        try:
            entry, source = registry.open_input(path)
            registry.list_arrays(path)
        except InputError:
            refused += 1
            continue
        if source.volume.axes:
            entry.module.plan_output(source.volume, Target(tmp_path / "b.zarr", ".zarr", same_format=True))
    assert refused > 20


@pytest.mark.parametrize("shards", [None, (4, 8, 8)])
def test_an_absent_chunk_is_the_fill_value(tmp_path, shards):
    save(tmp_path / "a.zarr", fill_value=7, shards=shards)
    (tmp_path / "a.zarr/c/0/0/0").unlink()
    expected = VALUES.copy()
    expected[:4, : 8 if shards else 4, :8] = 7
    np.testing.assert_array_equal(read(tmp_path / "a.zarr")[1], expected)


@pytest.mark.parametrize(
    "options",
    [
        {"compressors": None},
        {"compressors": zarr.codecs.GzipCodec()},
        {"compressors": zarr.codecs.BloscCodec()},
        {"compressors": zarr.codecs.ZstdCodec()},
        {"shards": (4, 8, 8)},
        {"zarr_format": 2, "compressors": None},
        {"zarr_format": 2, "compressors": numcodecs.Blosc()},
        {"zarr_format": 2, "compressors": numcodecs.Zlib()},
        {"zarr_format": 2},
    ],
)
def test_a_cut_or_overwritten_chunk_is_an_error(tmp_path, options, capfd):
    save(tmp_path / "a.zarr", **options)
    chunk = tmp_path / "a.zarr" / ("0.0.0" if "zarr_format" in options else "c/0/0/0")
    content = chunk.read_bytes()
    for damaged in (
        b"",
        content[:1],
        content[: len(content) // 2],
        content[:-12],
        b"\xff" * (len(content) + 1),
    ):
        chunk.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged") as caught:
            read(tmp_path / "a.zarr")
        assert "source locations" not in str(caught.value)
    assert capfd.readouterr().err == ""


def test_what_cannot_be_read_is_named(tmp_path):
    save(tmp_path / "delta.zarr", zarr_format=2, filters=[numcodecs.Delta("u2")])
    save(tmp_path / "dates.zarr", VALUES.astype("M8[s]"), zarr_format=2)
    zarr.create_array(tmp_path / "chunk.zarr", shape=(10**5,) * 3, chunks=(10**4,) * 3, dtype="u1")
    (image(tmp_path / "level.zarr") / "0/zarr.json").unlink()
    image(tmp_path / "scale.zarr", fine=(1, 1))
    (tmp_path / "empty.zarr").mkdir()
    causes = {
        "delta": "coded with delta",
        "dates": "datetime64",
        "chunk": "smaller chunks",
        "level": "level '0' is missing",
        "scale": "3 numbers",
        "empty": "not a Zarr store",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            registry.open_input(tmp_path / f"{name}.zarr")


@pytest.mark.parametrize(
    ("zarr_format", "name"), [(3, "zarr.json"), (3, "0/zarr.json"), (2, ".zattrs"), (2, "0/.zarray")]
)
def test_changed_metadata_is_refused_or_read_as_zarr_python_does(tmp_path, zarr_format, name):
    path = image(tmp_path / "a.zarr", zarr_format)
    content = json.dumps(json.loads((path / name).read_text()), separators=(",", ":")).encode()
    rng = np.random.default_rng(11)
    refused = 0
    for _ in range(100):
        changed = bytearray(content)
        changed[rng.integers(len(content))] = rng.choice(list(b'0123456789-.e"{[,x\xff'))
        (path / name).write_bytes(changed)
        try:
            source, values = read(path)
        except InputError:
            refused += 1
            continue
        if not np.array_equal(values, VALUES):
            np.testing.assert_array_equal(values, zarr.open_array(path / source.name, mode="r")[...])
    assert refused > 30


def test_a_100_tb_store_opens_without_listing_its_chunks(tmp_path, monkeypatch):
    path = image(tmp_path / "a.zarr")
    edit(path / "0/zarr.json", lambda content: content.update(shape=[10**4, 10**5, 5 * 10**4]))
    listed = []
    for name, real in (("scandir", os.scandir), ("listdir", os.listdir)):
        monkeypatch.setattr(os, name, lambda folder, real=real: listed.append(str(folder)) or real(folder))
    _, source = registry.open_input(path)
    assert len(registry.list_arrays(path)) == 2
    assert not [folder for folder in listed if folder.startswith(str(path / "0"))]
    assert source.volume.nbytes == 10**14
    corner = np.empty((2, 2, 2), "u2")
    source.read((slice(0, 2),) * 3, corner)
    np.testing.assert_array_equal(corner, VALUES[:2, :2, :2])


@pytest.mark.parametrize(
    "options", [{"zarr_format": 2, "order": "F"}, {"chunks": (2, 2, 4), "shards": (4, 4, 8)}]
)
def test_stored_regions_are_those_of_the_chunk_files(tmp_path, options):
    values = np.zeros_like(VALUES)
    values[5, 5, 0] = 1
    save(tmp_path / "a.zarr", values, **options)
    source, _ = read(tmp_path / "a.zarr")
    assert list(source.stored_regions()) == [source.volume.to_storage(np.s_[4:6, 4:8, 0:8])]


def test_a_thin_region_is_read_a_few_chunks_at_a_time(tmp_path):
    values = np.random.default_rng(0).integers(0, 255, (64, 300, 300), "u1")
    save(tmp_path / "a.zarr", values, chunks=(64, 64, 64), compressors=None)
    region = (slice(3, 5), slice(10, 290), slice(70, 300))
    out = np.zeros_like(values[region])
    registry.open_input(tmp_path / "a.zarr")[1].read(region, out)
    np.testing.assert_array_equal(out, values[region])
    assert len(list(batches(region, (64, 64, 64), out))) == 5


def test_a_missing_library_gives_the_install_command(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", shape=(4,), dtype="u1")
    code = (
        "import sys; sys.modules['tensorstore'] = None\n"
        "from poolcli.formats import registry; registry.open_input(registry.locate('a.zarr').path)"
    )
    last_line = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path
    ).stderr.splitlines()[-1]
    assert "ResourceError" in last_line and "'.[zarr]'" in last_line
