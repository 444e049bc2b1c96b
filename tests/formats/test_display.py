"""Channel colours and display ranges between OME-TIFF, ImageJ and OME-Zarr, as other libraries write and read them."""

import itertools
import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile
import zarr

from tests.command import invoke, report

VALUES = np.random.default_rng(3).integers(100, 900, (4, 2, 10, 12), "u2") * np.array([[[1]], [[10]]], "u2")
VALUES[0] = 120  # ImageJ would scale the stack by this plane.
MEASURED = [(VALUES[:, at].min(), VALUES[:, at].max()) for at in range(2)]
COLOURS = ["00FFFF", "FF8000"]
RANGES = [(50, 700), (1000, 8000)]
NAMES = ["imagej.tif", "ome.ome.tif", "store.zarr"]


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_imagej(name, values=VALUES, **fields):
    tifffile.imwrite(name, values, imagej=True, metadata={"axes": "ZCYX", "mode": "composite", **fields})


def save_zarr(name, values, axes, channels):
    group = zarr.create_group(name, zarr_format=2)
    group.create_array("0", data=values)
    kinds = {"t": "time", "c": "channel"}
    dataset = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1] * len(axes)}]}
    axes = [{"name": letter, "type": kinds.get(letter, "space")} for letter in axes]
    group.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": [dataset]}]
    group.attrs["omero"] = {"channels": channels}


def save(name, ranges=RANGES):
    """The stack with its colours. OME-XML has no place for the ranges."""
    if name.endswith(".zarr"):
        windows = [{"window": {"min": 0, "max": 65535, "start": low, "end": high}} for low, high in ranges]
        channels = [
            {"color": colour} | window
            for colour, window in itertools.zip_longest(COLOURS, windows, fillvalue={})
        ]
        save_zarr(name, VALUES.swapaxes(0, 1)[None], "tczyx", channels)
    elif name.endswith(".ome.tif"):
        rgba = [int.from_bytes(bytes.fromhex(f"{colour}FF"), signed=True) for colour in COLOURS]
        tifffile.imwrite(name, VALUES, metadata={"axes": "ZCYX", "Channel": {"Color": rgba}})
    else:
        luts = [(np.outer(list(bytes.fromhex(colour)), range(256)) // 255).astype("u1") for colour in COLOURS]
        save_imagej(name, LUTs=luts, **({"Ranges": np.ravel(ranges).tolist()} if ranges else {}))


def shown(name):
    """The colours and the ranges in a file."""
    if name.endswith(".zarr"):
        attributes = zarr.open_group(name, mode="r").attrs
        channels = attributes.get("ome", attributes)["omero"]["channels"]
        windows = [channel["window"] for channel in channels]
        assert all(each["min"] <= each["start"] < each["end"] <= each["max"] for each in windows)
        return [each["color"] for each in channels], [(each["start"], each["end"]) for each in windows]
    with tifffile.TiffFile(name) as file:
        if name.endswith(".ome.tif"):
            root = ElementTree.fromstring(file.ome_metadata)
            colours = [
                f"{int(each.get('Color')) >> 8 & 0xFFFFFF:06X}" for each in root.iterfind(".//{*}Channel")
            ]
            notes = json.loads(root.findtext(".//{*}CommentAnnotation/{*}Value") or "{}")
            return colours, list(map(tuple, notes.get("display_ranges", [])))
        fields = file.imagej_metadata
        tables = fields.get("LUTs") or ([] if (table := file.pages.first.colormap) is None else [table >> 8])
    ends = fields.get("Ranges") or [fields[key] for key in ("min", "max") if key in fields]
    colours = [bytes(table[:, -1].astype("u1")).hex().upper() for table in tables]
    return colours, list(zip(ends[::2], ends[1::2], strict=True))


@pytest.mark.parametrize("output", NAMES)
@pytest.mark.parametrize("given", ["imagej.tif", "store.zarr"])
@pytest.mark.parametrize(
    "command", [["convert"], ["max", "--factor", 2], ["pyramid", "--method", "max", "--levels", 2]]
)
def test_colours_and_ranges_carry_over(command, given, output):
    if command[0] == "pyramid" and output == "imagej.tif":
        command = ["resample", "--method", "nearest", "--factor", 2]
    save(given)
    assert report(*command, given, f"out-{output}")["warnings"] == []
    assert shown(f"out-{output}") == (COLOURS, RANGES)
    invoke("convert", f"out-{output}", "again.zarr")
    invoke("convert", "again.zarr", "again.tif")
    assert shown("again.zarr") == shown("again.tif") == (COLOURS, RANGES)


@pytest.mark.parametrize("output", NAMES)
def test_one_channel_keeps_its_own(output):
    save("imagej.tif")
    assert report("convert", "--region", "c=1", "imagej.tif", f"out-{output}")["warnings"] == []
    invoke("convert", f"out-{output}", "again.zarr")
    assert shown(f"out-{output}") == shown("again.zarr") == (COLOURS[1:], RANGES[1:])


@pytest.mark.parametrize("options", [[], ["--compress", "gzip"], ["--chunks", 16]])
@pytest.mark.parametrize(
    ("given", "output"),
    [("imagej.tif", "a.tif"), ("store.zarr", "a.tif"), *((name, "a.zarr") for name in NAMES)],
)
def test_a_missing_range_comes_from_the_data(given, output, options):
    save(given, ranges=[])
    invoke("convert", *options, given, f"out-{output}")
    assert shown(f"out-{output}") == (COLOURS, MEASURED)


def test_only_the_channel_without_a_range_is_measured():
    save("store.zarr", RANGES[:1])
    assert report("convert", "store.zarr", "out.tif")["warnings"] == []
    assert shown("out.tif") == (COLOURS, [RANGES[0], MEASURED[1]])
    np.testing.assert_array_equal(tifffile.imread("out.tif"), VALUES)


@pytest.mark.parametrize("output", ["out.tif", "out.zarr"])
def test_sums_are_shown_by_their_own_range(output):
    save("imagej.tif")
    invoke("sum", "--kernel", "z=4", "--dtype", "float32", "imagej.tif", output)
    assert shown(output) == (COLOURS, [(each.min(), each.max()) for each in VALUES.sum(0)])


def test_a_measured_range_is_in_imagejs_raw_values():
    values = VALUES[:, 0].astype("i2") - 500
    tifffile.imwrite(
        "in.tif", values, imagej=True, metadata={"axes": "ZYX", "cf": 0, "c0": -65536.0, "c1": 2.0}
    )
    invoke("convert", "in.tif", "out.tif")
    assert shown("out.tif")[1] == [(int(values.min()) + 32768, int(values.max()) + 32768)]


@pytest.mark.parametrize("output", ["out.tif", "out.zarr"])
def test_a_bare_stack_gets_a_range_that_is_nothing_to_lose(output):
    np.save("in.npy", VALUES[:, 1])
    invoke("convert", "--spacing", 2, "--unit", "um", "in.npy", output)
    assert shown(output)[1] == MEASURED[1:]
    assert "display range" not in report("convert", output, "back.npy")["metadata_dropped"]
    assert report("convert", "--region", "z=1", output, "part.zarr")["warnings"] == []
    assert shown("part.zarr")[1] == [(VALUES[1, 1].min(), VALUES[1, 1].max())]


def test_a_measured_window_that_the_user_has_changed_is_kept():
    np.save("in.npy", VALUES[:, 1])
    invoke("convert", "in.npy", "in.zarr")
    root = json.loads(Path("in.zarr/zarr.json").read_text("utf-8"))
    root["attributes"]["ome"]["omero"]["channels"][0]["window"]["end"] = 5000
    Path("in.zarr/zarr.json").write_text(json.dumps(root), "utf-8")
    assert report("convert", "in.zarr", "out.zarr")["warnings"] == []
    invoke("convert", "out.zarr", "out.tif")
    assert shown("out.tif")[1] == [(MEASURED[1][0], 5000)]


def test_bare_bytes_and_labels_are_shown_as_they_are():
    np.save("in.npy", (VALUES[:, 0] // 8).astype("u1"))
    invoke("convert", "--spacing", 2, "--unit", "um", "in.npy", "out.tif")
    assert shown("out.tif") == ([], [])
    np.save("in_dseg.npy", VALUES[:, 0])
    invoke("convert", "in_dseg.npy", "out.zarr")
    assert "omero" not in zarr.open_group("out.zarr").attrs["ome"]


@pytest.mark.parametrize("output", NAMES)
def test_a_composite_without_luts_has_imagejs_colours(output):
    save_imagej("in.tif", np.ones((2, 5, 4, 4), "u2"))
    invoke("convert", "in.tif", output)
    assert shown(output)[0] == ["FF0000", "00FF00", "0000FF", "FFFFFF", "00FFFF"]
