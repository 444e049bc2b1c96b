"""MetaImage, with SimpleITK as the judge."""

import gzip
import os
import zlib
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from tests.command import invoke, report
from tests.formats.harness import (
    OBLIQUE,
    assert_itk_overlays,
    assert_survives_mutation,
    ramp,
    read,
    save_nifti,
)
from tests.readers import snapshot

pytestmark = pytest.mark.slow

VALUES = ramp(4, 6, 8)
VOXELS = VALUES.astype("<i2").tobytes()
TURN = "0.6 0.8 0 -0.8 0.6 0 0 0 -1"
HALVE = ("max", "--factor", 2)


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name="v.mha", data=VOXELS, newline="\n", data_file="LOCAL", **fields):
    fields = {
        "NDims": 3,
        "DimSize": "8 6 4",
        "ElementType": "MET_SHORT",
        **fields,
        "ElementDataFile": data_file,
    }
    text = "".join(f"{key} = {value}{newline}" for key, value in fields.items())
    Path(name).write_bytes(text.encode() + data * (data_file == "LOCAL"))
    if data and data_file != "LOCAL":
        (Path(name).parent / data_file).write_bytes(data)
    return Path(name)


def header_of(name):
    head = Path(name).read_bytes().partition(b"ElementDataFile")[0].decode()
    return dict(line.split(" = ", 1) for line in head.splitlines())


def assert_read_as_by_itk(path):
    image, (source, values) = sitk.ReadImage(path), read(path)
    stored = values.transpose(source.volume.order)
    np.testing.assert_array_equal(stored, sitk.GetArrayFromImage(image))
    assert stored.dtype.name == sitk.GetArrayFromImage(image).dtype.name
    affine, count = source.volume.geometry.ras_affine(source.volume.xyz), image.GetDimension()
    for index in np.eye(4)[:, :count]:
        point = image.TransformContinuousIndexToPhysicalPoint(index.tolist())[:3]
        found = nib.affines.apply_affine(affine, np.pad(index, (0, 3))[:3]) * (-1, -1, 1)
        np.testing.assert_allclose(found[: len(point)], point, atol=1e-9)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"newline": "\r\n", "ElementSpacing": "1 2 3"},
        {"TransformMatrix": TURN, "Offset": "1 -2 3", "ElementSpacing": "0.5 2 3"},
        {"Rotation": TURN, "Position": "1 -2 3", "ElementSize": "0.5 2 3"},
        {"Orientation": TURN, "Origin": "1 -2 3", "ElementSize": "9 9 9", "ElementSpacing": "1 2 3"},
        {"Origin": "1 2 3", "Offset": "4 5 6", "TransformMatrix": TURN, "Rotation": "1 0 0 0 1 0 0 0 1"},
        {"ImagePosition": "1 2 3", "Offset": "4 5 6"},
        {"ElementSpacing": "1 -2 3", "Offset": "4 5 6", "AnatomicalOrientation": "???"},
        {"TransformMatrix": "1 0 0 0 1 0 0 0.6 0.8", "ElementSpacing": "1 2 3"},
        {"AnatomicalOrientation": "LPS", "ElementSpacing": "1 2 3"},
        {"BinaryDataByteOrderMSB": "True"},
        {"ElementByteOrderMSB": "true"},
        {"ElementByteOrderMSB": "True", "BinaryDataByteOrderMSB": "False"},
        {"ElementType": "MET_ULONG", "DimSize": "4 6 4"},
        {"ElementType": "MET_UCHAR_ARRAY", "ElementNumberOfChannels": 2},
        {"NDims": 2, "DimSize": "8 24", "TransformMatrix": "0 1 -1 0", "Offset": "3 4"},
        {"NDims": 4, "DimSize": "8 6 2 2", "ElementSpacing": "1 2 3 4", "Offset": "5 6 7 8"},
        {"BinaryData": "False", "data": " ".join(map(str, VALUES.ravel())).encode() + b"\n"},
        {"HeaderSize": -1, "data": b"rubbish" + VOXELS},
        {"name": "v.mhd", "data_file": "my data.raw"},
        {"name": "v.mhd", "data_file": "v.raw", "data": b"\x1f\x8b\x08" + VOXELS[3:]},
        {"name": "v.mhd", "data_file": "v.raw", "HeaderSize": -1, "data": b"rubbish" + VOXELS},
        {"name": "v.mhd", "data_file": "v.img", "HeaderSize": 7, "data": b"rubbish" + VOXELS * 2},
        {"name": "v.mhd", "data_file": "v.zraw", "CompressedData": "True", "data": zlib.compress(VOXELS)},
        {"name": "v.mhd", "data_file": "v.raw.gz", "CompressedData": "True", "data": gzip.compress(VOXELS)},
    ],
    ids=lambda fields: " ".join(fields),
)
def test_headers_are_read_as_by_itk_and_the_output_overlays(fields):
    assert_read_as_by_itk(path := save(**fields))
    invoke(*HALVE, path, "out.mha")
    assert_read_as_by_itk(Path("out.mha"))
    if fields.get("NDims") != 2:
        assert_itk_overlays(path, "out.mha")


def test_a_data_file_that_was_gzipped_afterwards():
    path = save("v.mhd", b"", data_file="v.raw")
    Path("v.raw.gz").write_bytes(gzip.compress(VOXELS))
    assert_read_as_by_itk(path)


def test_a_real_file_with_a_flipped_axis(samples):
    assert_read_as_by_itk(path := samples / "flipped.mha")
    found = report("avg", "--voxel-size", "6.875mm", "6.875mm", "7.6mm", path, "out.mhd")
    assert (found["warnings"], found["output"]["orientation"]) == ([], "LAS")
    assert sorted(os.listdir()) == ["out.mhd", "out.zraw"]
    assert header_of("out.mhd")["AnatomicalOrientation"] == "RPI"
    assert int(header_of("out.mhd")["CompressedDataSize"]) == os.path.getsize("out.zraw")
    assert_itk_overlays(path, "out.mhd")


@pytest.mark.parametrize("name", ["out.mha", "out.mhd"])
def test_itk_reads_a_stream_made_of_many_blocks(name):
    np.save("in.npy", values := np.random.default_rng(0).integers(0, 999, (40, 100, 100), "i2"))
    invoke("convert", "--compress", "gzip", "--memory", "600K", "in.npy", name)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(sitk.ReadImage(name)), values)
    assert report("info", name)["affine"] is None


def test_what_itk_copies_from_nifti_draws_no_warning_and_keeps_its_labels():
    save_nifti("in.nii", VALUES, OBLIQUE, None, intent_code=1002)
    sitk.WriteImage(sitk.ReadImage("in.nii"), "in.mha")
    assert "labels" in invoke("avg", "--factor", 2, "in.mha", "out.mha", status=1).stderr
    assert report(*HALVE, "in.mha", "out.mha")["warnings"] == []
    assert "srow_x" not in header_of("out.mha")
    assert report("info", "out.mha")["labels"]


def test_other_keys_are_kept_while_they_are_true():
    save(Comment="Zoë's scan", Modality="MET_MOD_CT", note="a = b", ElementMax=9, **{"0028|0010": 6})
    assert report(*HALVE, "v.mha", "out.mha")["metadata_dropped"] == ["0028|0010"]
    header = header_of("out.mha")
    assert (header["Comment"], header["Modality"], header["note"]) == ("Zoë's scan", "MET_MOD_CT", "a = b")
    assert not {"ElementMax", "0028|0010"} & set(header)
    assert report("convert", "v.mha", "out.nii")["metadata_dropped"] == ["0028|0010", "Modality", "note"]


def test_a_tracked_sequence_loses_its_frames_times_when_pooled():
    save(ElementSpacing="1 1 1", **{f"Seq_Frame000{frame}_Timestamp": frame for frame in range(4)})
    assert report("convert", "v.mha", "copy.mha")["metadata_dropped"] == []
    assert header_of("copy.mha")["Seq_Frame0003_Timestamp"] == "3"
    assert report(*HALVE, "v.mha", "out.mha")["metadata_dropped"] == ["Seq_Frame*"]
    assert "Seq_Frame0000_Timestamp" not in header_of("out.mha")
    invoke(*HALVE, "--axes", "xyt", "v.mha", "frames.mha")
    image = sitk.ReadImage("frames.mha")
    assert (image.GetSize(), image.GetSpacing(), image.GetOrigin()) == ((4, 3, 4), (2, 2, 1), (0.5, 0.5, 0))


def test_the_intensity_function_is_a_scaling():
    save(ElementToIntensityFunctionSlope=-0.5, ElementToIntensityFunctionOffset=3)
    invoke(*HALVE, "v.mha", "out.mha")
    invoke("convert", "out.mha", "out.npy")
    assert sitk.ReadImage("out.mha").GetPixelID() == sitk.sitkInt16
    np.testing.assert_array_equal(np.load("out.npy"), VALUES.T[::2, ::2, ::2] * -0.5 + 3)


def test_its_own_unit_stays_so_that_itk_overlays_it():
    save(DistanceUnits="um", ElementSpacing="1 2 3")
    assert report(*HALVE, "v.mha", "out.mha")["output"]["unit"] == report("info", "out.mha")["unit"] == "um"
    assert_itk_overlays("v.mha", "out.mha")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"data_file": "LIST", "data": b""}, "several files"),
        ({"data_file": "slice%03d.raw 1 4 1", "data": b""}, "several files"),
        ({"data_file": "gone.raw", "data": b""}, "'gone.raw', is missing"),
        ({"ObjectType": "Tube"}, "'Tube', not an image"),
        ({"ElementType": "MET_STRING"}, "'MET_STRING' is not supported"),
        ({"ElementType": "MET_UCHAR"}, "shape or type there may be wrong"),
        ({"DimSize": "8 6"}, "DimSize"),
        ({"DimSize": "8 6 40000000000"}, "truncated"),
        ({"ElementSpacing": "0,5 1 1"}, "0,5"),
        ({"TransformMatrix": "1 0 0 1 0 0 0 0 1"}, "singular"),
        ({"CompressedData": "True"}, "zlib"),
    ],
)
def test_refusals(fields, message):
    assert message in invoke(*HALVE, save(**fields), "out.npy", status=1).stderr


def test_a_data_file_outside_the_folder_needs_follow_links():
    os.mkdir("in")
    save("in/v.mhd", data_file="../v.raw")
    assert "--follow-links" in invoke(*HALVE, "in/v.mhd", "out.npy", status=1).stderr
    invoke(*HALVE, "--follow-links", "in/v.mhd", "out.npy")


def test_force_replaces_only_the_data_file_of_the_header_that_it_replaces():
    save("v.mhd", data_file="shared.raw")
    Path("photo.raw").write_text("a stranger's")
    invoke(*HALVE, "v.mhd", "a.nhdr")
    invoke(*HALVE, "v.mhd", "b.mhd")
    before = snapshot(Path())
    for output, cause in {
        "shared.mhd": "is the input",
        "photo.mhd": "not the data file of an earlier photo.mhd",
        "a.mhd": "not the data file",
        "b.nhdr": "voxels of b.mhd",
        "100%.mhd": "Write .mha",
    }.items():
        assert cause in invoke(*HALVE, "--force", "v.mhd", output, status=1).stderr
    assert snapshot(Path()) == before
    invoke("convert", "--force", "v.mhd", "b.mhd")
    assert Path("b.raw").read_bytes() == VALUES.tobytes()


def test_a_changed_header_is_refused_or_works(tmp_path):
    path = tmp_path / save(TransformMatrix=TURN, Offset="1 2 3", ElementSpacing="1 2 3", Comment="text")
    assert_survives_mutation(path, path.stat().st_size - len(VOXELS), "out.mha")
