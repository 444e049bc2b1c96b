"""HDF5 metadata: which dataset is meant, and its axes and calibration."""

import json
from dataclasses import replace

import h5py
import numpy as np
import pytest

from poolcli.errors import InputError
from poolcli.formats import hdf5, registry
from poolcli.formats.base import Target
from poolcli.model.geometry import Geometry, IndexMap, Placement
from tests.formats.harness import describe, read, write

VALUES = np.arange(4 * 6 * 8, dtype="u2").reshape(4, 6, 8)


def save(path, values=VALUES, **attributes):
    with h5py.File(path, "w") as file:
        file["data"] = values
        file["data"].attrs.update(attributes)
    return path


def spacings(volume):
    return [placement.spacing for placement in volume.geometry.placements]


def origins(volume):
    return [placement.origin for placement in volume.geometry.placements]


def halve(path, letters, name=None):
    """Write every other voxel of `path` beside it, as the engine would describe them."""
    source, values = read(path)
    halved = values[tuple(slice(None, None, 2 if letter in "xyz" else 1) for letter in letters)]
    moves = [IndexMap(2, 0.5) if letter in "xyz" else IndexMap() for letter in letters]
    volume = replace(source.volume, axes=letters, axes_assumed=not source.volume.axes)
    target = Target(path.with_name("out.h5"), ".h5", name or source.name)
    layout = hdf5.plan_output(volume.resampled(halved.shape, moves), target)
    sink = hdf5.create_sink(layout, target.path)
    encoded = sink.encode(tuple(slice(0, length) for length in halved.shape), np.ascontiguousarray(halved))
    if encoded is not None:
        sink.store(encoded)
    sink.finish()
    sink.close()
    return layout


@pytest.mark.parametrize(
    ("name", "pick", "axes"),
    [
        ("sample_ovule.h5", "raw", ""),
        ("multi-resolution-mri-stack.h5", None, "zyx"),
        ("imaris_linked/image.ims", None, "zyx"),
        ("tooth.h5", None, "nyx"),
        ("chopper.nxs", None, ""),
        ("probabilities-from-ilastik.h5", None, "yxc"),
        ("hdf_v14_test1.hdf5", "/dset2", ""),
        ("blosc.h5", None, ""),
    ],
)
def test_public_files(corpus, name, pick, axes):
    path = corpus / "hdf5" / name
    manifest = json.loads((corpus / "manifest.json").read_text())
    entry = next(entry for entry in manifest if entry["path"] == f"hdf5/{name}")
    source, values = read(path, pick)
    assert (source.name, source.volume.axes) == (entry["dataset"], axes)
    with h5py.File(path) as file:
        np.testing.assert_array_equal(values, file[entry["dataset"]])
    assert spacings(source.volume) == entry.get("voxel_size", [None] * values.ndim)
    assert source.volume.geometry.unit == ("um" if "unit" in entry else None)
    assert {path, *(corpus / other for other in entry.get("companions", [])[:1])} == set(source.files)


def test_public_files_that_are_refused(corpus):
    with pytest.raises(InputError, match=r"/label \(32x128x128\), /raw \(32x128x128\).*--dataset"):
        read(corpus / "hdf5/sample_ovule.h5")
    for pick in (None, "/2d_contiguous_compound"):
        with pytest.raises(InputError, match="compound"):
            read(corpus / "hdf5/compound_datasets_earliest.hdf5", pick)
    assert len(registry.list_arrays(corpus / "hdf5/imaris_linked/image.ims")) == 12


def test_the_array_with_most_axes_is_taken(tmp_path):
    with h5py.File(save(tmp_path / "in.h5"), "a") as file:
        file["plane"], file["count"], file["alias"] = VALUES[0], 3, file["data"]
        file["words"] = np.full((2, 2, 2, 2), b"a")
    assert read(tmp_path / "in.h5")[1].shape == VALUES.shape
    for pick, message in [
        ("no", r"no dataset /no.*/plane \(6x8\)"),
        ("count", "single"),
        ("words", "numeric"),
    ]:
        with pytest.raises(InputError, match=message):
            read(tmp_path / "in.h5", pick)


@pytest.mark.parametrize(
    ("attributes", "axes", "assumed"),
    [
        ({"DIMENSION_LABELS": ["Time", "y", "x"]}, "tyx", False),
        ({"DIMENSION_LABELS": np.array([b"x", b"y", b"channel"])}, "xyc", False),
        ({"DIMENSION_LABELS": ["", "y", "x"]}, "zyx", True),
        ({"axes": "CYX"}, "cyx", False),
        ({"axes": "angle:.:."}, "nyx", True),
        ({"axes": "time,row,column"}, "tyx", True),
        ({"axes": "x:y:x"}, "xyn", False),
        ({"axes": "yx"}, "", False),
        ({"axes": [0, 1, 2], "axistags": "{"}, "", False),
        ({"axistags": json.dumps({"axes": [{"key": key} for key in "txy"]})}, "txy", False),
    ],
)
def test_axis_names(tmp_path, attributes, axes, assumed):
    volume = read(save(tmp_path / "in.h5", **attributes))[0].volume
    assert (volume.axes, volume.axes_assumed) == (axes, assumed)


@pytest.mark.parametrize(
    ("shape", "labels", "expected"),
    [
        ((4, 6, 8), "xyz", [0.15, 2, 3]),
        ((6, 8), "", [2, 0.15]),
        ((2, 4, 6, 8), "", [None, 3, 2, 0.15]),
        ((4, 6, 8, 2), "", [3, 2, 0.15, None]),
        ((6, 8, 2), "yxc", [2, 0.15, None]),
    ],
)
def test_element_size_is_in_zyx_order(tmp_path, shape, labels, expected):
    path = save(tmp_path / "in.h5", np.zeros(shape), element_size_um=np.float32([3, 2, 0.15]), axes=labels)
    assert spacings(read(path)[0].volume) == expected


@pytest.mark.parametrize("legacy", [False, True])
def test_nexus_signal_and_coordinates(tmp_path, legacy):
    with h5py.File(tmp_path / "in.nxs", "w") as file:
        group = file.create_group("entry/plot")
        file["entry"].attrs["NX_class"], group.attrs["NX_class"] = "NXentry", "NXdata"
        group["counts"], group["errors"] = VALUES, VALUES + 1
        group["z"], group["y"], group["x"] = [0, 1, 5, 6], np.arange(7) * 2.0, np.arange(8) * 500.0
        group["y"].attrs["units"], group["x"].attrs["units"] = "mm", "um"
        if legacy:
            group["counts"].attrs.update(signal=1, axes="z:y:x")
        else:
            group.attrs.update(signal="counts", axes=["z", "y", "x"], x_indices=2)
    source, _ = read(tmp_path / "in.nxs")
    assert (source.name, source.volume.axes, source.volume.geometry.unit) == (
        "/entry/plot/counts",
        "zyx",
        "mm",
    )
    assert (spacings(source.volume), origins(source.volume)) == ([None, 2, 0.5], [None, 1, 0])
    halve(tmp_path / "in.nxs", "zyx")
    with h5py.File(tmp_path / "out.h5") as file:
        assert dict(file["entry/plot"].attrs) == {"NX_class": "NXdata", "signal": "counts"}
        assert "axes" not in file["entry/plot/counts"].attrs
    assert origins(read(tmp_path / "out.h5")[0].volume) == [None, 2, 0.25]


def test_bigdataviewer_levels_and_unsigned_values(tmp_path):
    values = VALUES + 40000
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["s00/resolutions"] = [[1.0, 1, 1], [2, 2, 1]]
        file["t00003/s00/0/cells"], file["t00003/s00/1/cells"] = (
            values.view("i2"),
            values[:, ::2, ::2].view("i2"),
        )
    source, found = read(tmp_path / "in.h5")
    np.testing.assert_array_equal(found, values)
    assert "XML" in source.warnings[0]
    (tmp_path / "dataset.xml").write_text(
        "<SpimData><ImageLoader><hdf5>in.h5</hdf5></ImageLoader><ViewSetup><id>0</id><voxelSize><unit>µm</unit>"
        "<size>0.5 0.5 2</size></voxelSize></ViewSetup>"
        "<ViewRegistration timepoint='3' setup='0'><ViewTransform>"
        "<affine>1 0 0 20 0 1 0 0 0 0 4 0</affine></ViewTransform></ViewRegistration></SpimData>"
    )
    coarse = read(tmp_path / "in.h5", "t00003/s00/1/cells")[0].volume
    assert (spacings(coarse), origins(coarse), coarse.geometry.unit) == ([2, 1, 1], [0, 0.25, 10.25], "um")
    halve(tmp_path / "in.h5", "zyx")
    source, found = read(tmp_path / "out.h5")
    np.testing.assert_array_equal(found, values[::2, ::2, ::2])
    assert spacings(source.volume) == [4, 1, 1]
    with h5py.File(tmp_path / "in.h5", "a") as file:
        file["s00"].attrs["dataType"] = "int16"
    assert read(tmp_path / "in.h5")[1].dtype == "i2"


@pytest.mark.parametrize("chunks", [None, (4, 8, 16)])
def test_imaris_padding_is_cut_off(tmp_path, chunks):
    def characters(**values):
        return {key: np.frombuffer(str(value).encode(), "S1") for key, value in values.items()}

    with h5py.File(tmp_path / "in.ims", "w") as file:
        for level, time, values in [(0, 10, VALUES + 1), (0, 2, VALUES), (1, 2, VALUES[:, ::2, ::2])]:
            group = file.create_group(f"DataSet/ResolutionLevel {level}/TimePoint {time}/Channel 0")
            group.create_dataset("Data", data=np.pad(values, (0, 12)), chunks=chunks)
            depth, height, width = values.shape
            group.attrs.update(characters(ImageSizeX=width, ImageSizeY=height, ImageSizeZ=depth))
        extents = characters(ExtMin0=10, ExtMax0=14, ExtMin1=0, ExtMax1=3, ExtMin2=-8, ExtMax2=0, Unit="nm")
        file.create_group("DataSetInfo/Image").attrs.update(extents)
    source, values = read(tmp_path / "in.ims")
    np.testing.assert_array_equal(values, VALUES)
    assert "2 time points or channels" in source.warnings[0]
    assert (spacings(source.volume), origins(source.volume)) == ([2, 0.5, 0.5], [-7, 0.25, 10.25])
    coarse = read(tmp_path / "in.ims", "DataSet/ResolutionLevel 1/TimePoint 2/Channel 0/Data")[0].volume
    assert (spacings(coarse), origins(coarse), coarse.geometry.unit) == ([2, 1, 1], [-7, 0.5, 10.5], "nm")


def test_true_attributes_are_kept_and_stale_ones_are_not(tmp_path):
    tags = {"axes": [{"key": key, "resolution": 3, "description": key} for key in "zyx"]}
    kept = {"stain": "DAPI µ", "gain": np.float32(2), "tags": ["a", "b"], "fixed": np.bytes_(b"\xb5m")}
    stale = {"max": 191, "drange": [0, 191], "offset": [1, 2, 3], "resolution": [40, 4, 4]}
    path = save(tmp_path / "in.h5", axistags=json.dumps(tags), **kept, **stale)
    with h5py.File(path, "a", libver="v108") as file:
        file.attrs.update(lab="B", pointer=file["data"].ref, nothing=h5py.Empty("f4"))
        file["data"].attrs.create("latin", b"\xb5m", dtype=h5py.string_dtype("ascii"))
    layout = halve(path, "zyx", "/other/name")
    assert "offset" in layout.warnings[0]
    with h5py.File(tmp_path / "out.h5") as file:
        attributes = file["other/name"].attrs
        assert dict(file.attrs) == {"lab": "B", "nothing": h5py.Empty("f4")}
        for key, value in kept.items():
            np.testing.assert_array_equal(attributes[key], value)
        assert not {"max", "drange", "offset"} & set(attributes)
        assert attributes["resolution"].tolist() == [80, 8, 8]
        assert [tag["resolution"] for tag in json.loads(attributes["axistags"])["axes"]] == [6, 6, 6]


def test_guessed_letters_and_unknown_sizes_are_not_recorded(tmp_path):
    halve(save(tmp_path / "in.h5"), "zyx")
    with h5py.File(tmp_path / "out.h5") as file:
        assert not file["data"].attrs


def test_geometry_is_where_other_programs_look_and_reads_back(tmp_path):
    values = np.zeros((2, 3, 4, 5, 2), "u1")
    placements = (Placement(2.5, 10), Placement(3, -1), Placement(2, 5), Placement(0.5, 7), Placement())
    fields = {"channel_names": ("a", "β"), "labels": True, "description": "note"}
    volume = describe(values, "tzyxc", geometry=Geometry(placements, "mm", "ms"), **fields)
    write(tmp_path, "out.h5", values, volume)
    with h5py.File(tmp_path / "out.h5") as file:
        assert [dimension.label for dimension in file["data"].dims] == list("tzyxc")
        assert file["data"].attrs["element_size_um"].tolist() == [3000, 2000, 500]
        assert (file["data"].attrs["affine"] @ [1, 1, 2, 1]).tolist() == [8, 7, 2, 1]
    assert read(tmp_path / "out.h5")[0].volume == volume


def test_a_bare_affine_follows_the_array_order(tmp_path):
    affine = np.array([[0, -2, 0, 10], [3, 0, 0, 20], [0, 0, 4, 30], [0, 0, 0, 1.0]])
    halve(save(tmp_path / "in.h5", affine=affine), "zyx")
    halving = np.array([[2, 0, 0, 0.5], [0, 2, 0, 0.5], [0, 0, 2, 0.5], [0, 0, 0, 1]])
    with h5py.File(tmp_path / "out.h5") as file:
        np.testing.assert_allclose(file["data"].attrs["affine"], affine @ halving)
        assert "element_size_um" not in file["data"].attrs
