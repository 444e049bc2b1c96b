"""Imaris and BigDataViewer files, read whole."""

import h5py
import nibabel as nib
import numpy as np
import pytest

from poolcli.errors import InputError
from poolcli.model.volume import Channel
from tests.command import invoke, report
from tests.formats.harness import HALVING, read

VALUES = (np.arange(3 * 2 * 4 * 6 * 8) + 40000).astype("u2").reshape(3, 2, 4, 6, 8)
HALVE = ("avg", "--factor", 2)
CALIBRATION = "1 0 0 20 0 1 0 0 0 0 4 0"


def placed(volume):
    return [(each.spacing, each.origin) for each in volume.geometry.placements[-3:]]


def characters(**values):
    return {key: np.frombuffer(str(value).encode(), "S1") for key, value in values.items()}


def save_imaris(path, chunks=None, seconds=(0, 2.5, 5)):
    with h5py.File(path, "w") as file:
        for level, time, channel in np.ndindex(2, 3, 2):
            values = VALUES[time, channel, :, :: level + 1, :: level + 1]
            group = file.create_group(f"DataSet/ResolutionLevel {level}/TimePoint {time}/Channel {channel}")
            group.create_dataset("Data", data=np.pad(values, (0, 12)), chunks=chunks)
            depth, height, width = values.shape
            group.attrs.update(characters(ImageSizeX=width, ImageSizeY=height, ImageSizeZ=depth))
        info = {
            "Image": characters(
                ExtMin0=10, ExtMax0=14, ExtMin1=0, ExtMax1=3, ExtMin2=-8, ExtMax2=0, Unit="nm"
            ),
            "Channel 0": characters(
                Name="DAPI", Color="0 0 1", ColorRange="5 1650", LSMEmissionWavelength=461
            ),
            "Channel 1": characters(Name="(name not specified)", Color="1 0.5 0", GammaCorrection="1.000"),
            "TimeInfo": characters(
                **{
                    f"TimePoint{at}": f"2020-01-01 10:00:{second:06.3f}"
                    for at, second in enumerate(seconds, 1)
                }
            ),
        }
        for name, attributes in info.items():
            file.create_group(f"DataSetInfo/{name}").attrs.update(attributes)
    return path


def save_bdv(folder, kind="channel", affine=lambda time, setup: CALIBRATION):
    with h5py.File(folder / "in.h5", "w") as file:
        for time, setup in np.ndindex(3, 2):
            values = VALUES[time, setup].view("i2")
            file[f"t{time:05}/s{setup:02}/0/cells"] = values
            file[f"t{time:05}/s{setup:02}/1/cells"] = values[:, ::2, ::2]
        file["s00/resolutions"] = file["s01/resolutions"] = [[1.0, 1, 1], [2, 2, 1]]
    setups = "".join(
        f"<ViewSetup><id>{setup}</id><name>channel {setup}</name><attributes><{kind}>{setup}</{kind}></attributes>"
        "<voxelSize><unit>µm</unit><size>0.5 0.5 2</size></voxelSize></ViewSetup>"
        for setup in range(2)
    )
    registrations = "".join(
        f"<ViewRegistration timepoint='{time}' setup='{setup}'><ViewTransform>"
        f"<affine>{affine(time, setup)}</affine></ViewTransform></ViewRegistration>"
        for time, setup in np.ndindex(3, 2)
    )
    (folder / "dataset.xml").write_text(
        f"<SpimData><SequenceDescription><ImageLoader><hdf5>in.h5</hdf5></ImageLoader><ViewSetups>{setups}"
        "<Attributes name='channel'><Channel><id>1</id><name>GFP</name></Channel></Attributes></ViewSetups>"
        f"</SequenceDescription><ViewRegistrations>{registrations}</ViewRegistrations></SpimData>",
        encoding="utf-8",
    )
    return folder / "in.h5"


@pytest.mark.parametrize("chunks", [None, (4, 8, 16)])
def test_imaris_is_read_whole_without_its_padding(tmp_path, chunks):
    path = save_imaris(tmp_path / "in.ims", chunks)
    source, values = read(path)
    volume = source.volume
    np.testing.assert_array_equal(values, VALUES)
    assert (volume.axes, volume.placement("t").spacing, volume.geometry.time_unit) == ("tczyx", 2.5, "s")
    assert volume.channels == (Channel("DAPI", "0000FF", (5, 1650)), Channel("", "FF8000"))
    assert placed(volume) == [(2, -7), (0.5, 0.25), (0.5, 10.25)]
    assert report(*HALVE, path, tmp_path / "out.h5")["metadata_dropped"] == ["Channel/LSMEmissionWavelength"]
    source, values = read(path, "DataSet/ResolutionLevel 1")
    np.testing.assert_array_equal(values, VALUES[..., ::2, ::2])
    assert (placed(source.volume), source.volume.geometry.unit) == ([(2, -7), (1, 0.5), (1, 10.5)], "nm")
    source, values = read(path, "DataSet/ResolutionLevel 0/TimePoint 2/Channel 1/Data")
    np.testing.assert_array_equal(values, VALUES[2, 1])
    assert source.volume.channels == (Channel("", "FF8000"),)


def test_uneven_time_points_give_no_step(tmp_path):
    volume = read(save_imaris(tmp_path / "in.ims", seconds=(0, 1, 9)))[0].volume
    assert volume.placement("t").spacing is None
    assert volume.has("TimeInfo/TimePoint*")


def test_a_public_imaris_movie(corpus, tmp_path):
    path = corpus / "hdf5/imaris_linked/image.ims"
    assert not report("max", "--factor", "z=3,y=2,x=2", path, tmp_path / "out.h5")["warnings"]
    with h5py.File(path) as file, h5py.File(tmp_path / "out.h5") as output:
        frames = np.array(
            [file[f"DataSet/ResolutionLevel 0/TimePoint {at}/Channel 0/Data"] for at in range(3)]
        )
        np.testing.assert_array_equal(output["data"], frames.reshape(3, 9, 3, 113, 2, 93, 2).max((2, 4, 6)))
        assert output["data"].attrs["axis_spacing"].tolist() == [1, 30, 2, 2]
    assert set(read(path)[0].files) == set(path.parent.iterdir())


def test_an_output_named_ims_is_refused(tmp_path):
    path = save_imaris(tmp_path / "in.ims")
    assert "does not write Imaris" in invoke(*HALVE, path, tmp_path / "out.ims", status=1).stderr


def test_bigdataviewer_is_read_whole_and_unsigned(tmp_path):
    path = save_bdv(tmp_path)
    source, values = read(path)
    np.testing.assert_array_equal(values, VALUES)
    assert (source.volume.axes, source.volume.channel_names) == ("tczyx", ("", "GFP"))
    assert source.files == (path, tmp_path / "dataset.xml")
    coarse = read(path, "t00002/s01/1/cells")[0].volume
    assert (placed(coarse), coarse.geometry.unit) == ([(2, 0), (1, 0.25), (1, 10.25)], "um")
    (tmp_path / "dataset.xml").unlink()
    assert "XML" in read(path)[0].warnings[0]
    with h5py.File(path, "a") as file:
        file["s00"].attrs["dataType"] = "int16"
    assert read(path, "s00")[1].dtype == "i2"


def test_a_shared_registration_is_the_orientation(tmp_path):
    path = save_bdv(tmp_path, affine=lambda time, setup: "0 -1 0 20 1 0 0 6 0 0 4 8")
    invoke(*HALVE, path, tmp_path / "out.nii")
    expected = np.array([[0, -0.5, 0, 10], [0.5, 0, 0, 3], [0, 0, 2, 4], [0, 0, 0, 1]]) @ HALVING
    np.testing.assert_allclose(nib.load(tmp_path / "out.nii").affine, expected)


def test_registrations_that_differ_give_no_position(tmp_path):
    path = save_bdv(tmp_path, affine=lambda time, setup: f"1 0 0 {time + 1} 0 1 0 0 0 0 4 0")
    assert placed(read(path)[0].volume) == [(2, None), (0.5, None), (0.5, None)]
    assert report(*HALVE, path, tmp_path / "out.h5")["metadata_dropped"] == ["ViewRegistrations"]


@pytest.mark.parametrize("kind", ["tile", "angle", "shape", "gap"])
def test_setups_that_are_not_channels_are_listed(tmp_path, kind):
    path = save_bdv(tmp_path, kind if kind in ("tile", "angle") else "channel")
    with h5py.File(path, "a") as file:
        if kind in ("shape", "gap"):
            del file["t00000/s01"]
        if kind == "shape":
            file["t00000/s01/0/cells"] = np.zeros((2, 2, 2), "i2")
    with pytest.raises(InputError, match=r"not channels.*/s00 .*/s01 .*--dataset /s00"):
        read(path)
    np.testing.assert_array_equal(read(path, "/s00")[1], VALUES[:, 0])
