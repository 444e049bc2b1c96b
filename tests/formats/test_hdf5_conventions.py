"""HDF5 metadata: which dataset is meant, and its axes and calibration."""

import json
from dataclasses import replace
from pathlib import Path

import h5py
import nibabel as nib
import numpy as np
import pytest

from poolcli.errors import InputError
from poolcli.formats import hdf5, registry
from poolcli.formats.base import Target
from poolcli.model.geometry import Geometry, IndexMap, Placement
from poolcli.model.volume import Channel
from tests.command import invoke, report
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
        ("sample_ovule.h5", "raw", "zyx"),
        ("multi-resolution-mri-stack.h5", None, "zyx"),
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
    with pytest.raises(InputError, match=r"/label .*, /raw .*--dataset"):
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
        ("no", r"no array '/no'.*/plane"),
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
        ({"axes": "depth,lon,lat"}, "zxy", False),
        ({"axes": "depth,nj,ni"}, "zyx", True),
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


def test_true_attributes_are_kept_and_stale_ones_are_not(tmp_path):
    tags = {"axes": [{"key": key, "resolution": 3, "description": key} for key in "zyx"]}
    kept = {"stain": "DAPI µ", "gain": np.float32(2), "tags": ["a", "b"], "fixed": np.bytes_(b"\xb5m")}
    stale = {"max": 191, "origin": [1, 2, 3], "spacing": [40, 4, 4]}
    path = save(tmp_path / "in.h5", axistags=json.dumps(tags), **kept, **stale)
    with h5py.File(path, "a", libver="v108") as file:
        file.attrs.update(lab="B", pointer=file["data"].ref, nothing=h5py.Empty("f4"))
        file["data"].attrs.create("latin", b"\xb5m", dtype=h5py.string_dtype("ascii"))
    layout = halve(path, "zyx", "/other/name")
    assert "pointer" not in layout.kept
    with h5py.File(tmp_path / "out.h5") as file:
        attributes = file["other/name"].attrs
        assert dict(file.attrs) == {"lab": "B", "nothing": h5py.Empty("f4")}
        for key, value in kept.items():
            np.testing.assert_array_equal(attributes[key], value)
        assert not {"max", "origin"} & set(attributes)
        assert attributes["spacing"].tolist() == [80, 8, 8]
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
    halve(save(tmp_path / "in.h5", affine=affine, voxel_size=[3, 2, 4]), "zyx")
    halving = np.array([[2, 0, 0, 0.5], [0, 2, 0, 0.5], [0, 0, 2, 0.5], [0, 0, 0, 1]])
    with h5py.File(tmp_path / "out.h5") as file:
        np.testing.assert_allclose(file["data"].attrs["affine"], affine @ halving)
        assert "element_size_um" not in file["data"].attrs


HALVE = ("avg", "--factor", 2)


def test_cf_scaling_and_fill(tmp_path):
    packed = {
        "_FillValue": np.int16(-9999),
        "scale_factor": np.float32(0.01),
        "valid_range": np.int16([0, 500]),
    }
    path = save(tmp_path / "in.h5", np.int16([[100, 100], [100, -9999]]), **packed)
    invoke(*HALVE, path, tmp_path / "out.nii")
    assert nib.load(tmp_path / "out.nii").get_fdata().item() == pytest.approx(1.0)
    assert not report(*HALVE, path, tmp_path / "out.h5")["warnings"]
    assert (
        "valid_range" in report(*HALVE, "--dtype", "float32", path, tmp_path / "float.h5")["metadata_dropped"]
    )
    with h5py.File(tmp_path / "out.h5") as file, h5py.File(tmp_path / "float.h5") as floats:
        assert (file["data"].dtype, file["data"][0, 0], floats["data"][0, 0]) == ("i2", 100, 1)
        for key, value in packed.items():
            assert repr(file["data"].attrs[key]) == repr(value)
        assert "scale_factor" not in floats["data"].attrs


@pytest.mark.parametrize(
    ("values", "attributes", "mean"),
    [
        (np.int16([[4, 8], [-1, -2]]), {"_FillValue": -1, "missing_value": -2}, 6),
        (np.float32([[4, 8], [1e20, 1e20]]), {"missing_value": 1e20}, 6),
        (np.int8([[126, -126], [-1, -1]]), {"_Unsigned": "true", "_FillValue": np.int8(-1)}, 128),
    ],
)
def test_every_missing_value_is_skipped(tmp_path, values, attributes, mean):
    invoke(*HALVE, save(tmp_path / "in.h5", values, **attributes), tmp_path / "out.npy")
    assert np.load(tmp_path / "out.npy").item() == mean


def test_volume_em_attributes(tmp_path):
    path = save(tmp_path / "in.h5", resolution=[40, 4, 4], offset=[400, 40, 80])
    for source, name in ((path, "once.h5"), (tmp_path / "once.h5", "twice.h5")):
        assert not report("avg", "--factor", "z=1,y=2,x=2", source, tmp_path / name)["metadata_dropped"]
    with h5py.File(tmp_path / "twice.h5") as file:
        assert file["data"].attrs["resolution"].tolist() == [40, 16, 16]
        assert file["data"].attrs["offset"].tolist() == [400, 40, 80]
        assert file["data"].attrs["axis_origin"].tolist() == [420, 48, 88]
        assert file["data"].attrs["element_size_um"].tolist() == [0.04, 0.016, 0.016]


def test_the_ledger_lists_attributes_at_every_level_but_no_other_array(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["scan/data"], file["scan/notes"] = VALUES, [1, 2]
        file.attrs.update(lab="B", description="whole file", stain="all")
        file["scan"].attrs["operator"] = "C"
        file["scan/data"].attrs.update(stain="DAPI", max=191, target="GFP", camera_offset=100)
    names = {"lab", "/description", "/stain", "operator", "stain", "max", "target", "camera_offset"}
    for output, dropped in [("out.npy", names), ("out.h5", {"max"}), ("moved.h5:/a", {"max", "operator"})]:
        assert set(report(*HALVE, tmp_path / "in.h5", tmp_path / output)["metadata_dropped"]) == dropped
    with h5py.File(tmp_path / "out.h5") as file:
        assert dict(file.attrs) == {"lab": "B", "description": "whole file", "stain": "all"}
        assert dict(file["scan/data"].attrs) == {"stain": "DAPI", "target": "GFP", "camera_offset": 100}


def test_nexus_metadata_beside_the_signal_is_listed(corpus, tmp_path):
    dropped = report(*HALVE, corpus / "hdf5/chopper.nxs", tmp_path / "out.nxs")["metadata_dropped"]
    assert {"/entry/instrument", "/entry/title", "/entry/data/polar_angle"} <= set(dropped)
    assert all(name.startswith("/entry/") for name in dropped)
    assert not report(*HALVE, tmp_path / "out.nxs", tmp_path / "again.nxs")["warnings"]


def test_ordinary_files_draw_no_warning(corpus, tmp_path):
    for name in ("probabilities-from-ilastik.h5", "sample_ovule.h5:/raw", "multi-resolution-mri-stack.h5"):
        assert not report(*HALVE, corpus / "hdf5" / name, tmp_path / name.partition(":")[0])["warnings"]


def test_dimension_scales(tmp_path):
    scales = {
        "time": ([0, 5, 10, 15], "s"),
        "y": ([0, 1, 2, 4, 8, 9], "mm"),
        "x": (np.arange(8) / 2 + 3, "mm"),
    }
    with h5py.File(save(tmp_path / "in.h5"), "a") as file:
        for dimension, (name, (values, unit)) in zip(file["data"].dims, scales.items(), strict=True):
            file[name] = values
            file[name].attrs["units"] = unit
            file[name].make_scale(name)
            dimension.attach_scale(file[name])
    assert report(*HALVE, tmp_path / "in.h5", tmp_path / "out.h5")["metadata_dropped"] == ["/y"]
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["data"].shape == (4, 3, 4)
        np.testing.assert_array_equal(file["data"].attrs["axis_spacing"], [5, np.nan, 1])
        np.testing.assert_array_equal(file["data"].attrs["axis_origin"], [0, np.nan, 3.25])


def test_the_whole_model_reads_back(tmp_path):
    channels = (Channel("a", "FF0000", (0, 9)), Channel("b"))
    geometry = Geometry((Placement(2, 1), Placement(3, 4), Placement()), "mm", frame="LPS")
    values = np.zeros((3, 4, 2), "i2")
    volume = describe(values, "yxc", geometry=geometry, channels=channels, vector_frame="LPS", fill=-1)
    assert write(tmp_path, "out.h5", values, volume).kept >= set(volume.metadata)
    assert read(tmp_path / "out.h5")[0].volume == volume


@pytest.mark.parametrize("name", ["small.mnc", "minc2_4d.mnc", "minc2_1_scale.mnc:/minc-2.0/image/0/image"])
def test_minc2_is_refused_by_name(tmp_path, name):
    path = Path(nib.__file__).parent / "tests/data" / name
    assert "MINC2" in invoke(*HALVE, path, tmp_path / "out.nii", status=1).stderr


def test_other_formats_are_refused_by_name(tmp_path):
    with h5py.File(tmp_path / "itk.h5", "w") as file:
        file["ITKVersion"], file["ITKImage/0/VoxelData"], file["ITKImage/0/Spacing"] = "5", VALUES, [1, 2, 3]
    with pytest.raises(InputError, match=r"an ITK image.*--dataset /ITKImage/0/VoxelData"):
        read(tmp_path / "itk.h5")
    np.testing.assert_array_equal(read(tmp_path / "itk.h5", "/ITKImage/0/VoxelData")[1], VALUES)
    (tmp_path / "old.hdf").write_bytes(b"\x0e\x03\x13\x01" + bytes(99))
    with pytest.raises(InputError, match="HDF4"):
        read(tmp_path / "old.hdf")


def test_attributes_carry_over_to_zarr_and_back(tmp_path):
    own = {"stain": "DAPI", "camera_offset": 100, "wavelengths": [405, 488]}
    path = save(tmp_path / "in.h5", resolution=[40, 4, 4], **own)
    for source, output in ((path, "out.zarr"), (tmp_path / "out.zarr", "back.h5:/data")):
        assert not report(*HALVE, source, tmp_path / output)["metadata_dropped"]
    with h5py.File(tmp_path / "back.h5") as file:
        for key, value in (own | {"resolution": [160, 16, 16]}).items():
            np.testing.assert_array_equal(file["data"].attrs[key], value)
