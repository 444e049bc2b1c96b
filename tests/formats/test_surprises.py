"""What would otherwise go wrong in silence is said."""

import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile

import poolcli
from poolcli.plan.levels import plan_pooling
from tests.command import EXECUTABLE, invoke, posix_only, report, spawn
from tests.formats.harness import describe, ramp, save_nifti
from tests.planning import parsed

HALVE = ("max", "--factor", 2)


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("in.npy", ramp(6, 8, 10))


def save_slices(pattern, **options):
    os.mkdir("slices")
    for number, plane in enumerate(ramp(4, 8, 10)):
        tifffile.imwrite(f"slices/{pattern.format(number)}", plane, **options)


def test_the_process_ends_cleanly_after_a_virtual_dataset():
    with h5py.File("source.h5", "w") as source, h5py.File("virtual.h5", "w") as file:
        layout = h5py.VirtualLayout((6, 8, 10), "i2")
        layout[:] = h5py.VirtualSource(source.create_dataset("data", data=ramp(6, 8, 10)))
        file.create_virtual_dataset("data", layout)
    assert "6 x 8 x 10" in spawn("info", "virtual.h5").stdout
    os.remove("source.h5")
    assert "source.h5" in spawn(*HALVE, "virtual.h5", "out.npy", status=1).stderr


@pytest.mark.parametrize("output", ["o.nii", "o.nrrd", "o.mrc", "o.mgz", "o.h5", "o.zarr"])
def test_a_voxel_size_that_must_be_made_up(output):
    save_slices("{}.tif", resolution=(40000, 20000), resolutionunit="centimeter")
    assert "along z is unknown" in invoke(*HALVE, "slices", output).stderr
    assert not report(*HALVE, "-f", "--spacing", "z=2", "--unit", "um", "slices", output)["warnings"]


@pytest.mark.parametrize(
    ("pattern", "axes"), [("a_z01_ch0{}.tif", "cyx"), ("a_t{}.tif", "tyx"), ("cut{}.tif", "zyx")]
)
def test_slices_that_are_numbered_as_channels_or_times(pattern, axes):
    save_slices(pattern)
    done = report(*HALVE, "slices", "out.h5")
    assert (done["input"]["axes"], done["warnings"]) == (axes, [])
    assert done["output"]["shape"] == [2 if axes == "zyx" else 4, 4, 5]


def test_an_output_may_not_join_its_input_s_slices():
    save_slices("{}.tif")
    assert "become a slice" in invoke(*HALVE, "slices", "slices/out.tif", status=1).stderr
    assert len(os.listdir("slices")) == 4


def test_memory_with_no_unit():
    assert "512M" in invoke(*HALVE, "--memory", 512, "in.npy", "out.npy").stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs a full device")
def test_a_report_that_cannot_be_written():
    with open("/dev/full", "w") as full:
        command = [*EXECUTABLE, *map(str, HALVE), "in.npy", "out.npy"]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr.count("the report cannot be written")) == (1, 1)


@posix_only
def test_a_replaced_file_stays_private():
    Path("out.npy").touch(0o600)
    invoke(*HALVE, "-f", "in.npy", "out.npy")
    assert os.stat("out.npy").st_mode & 0o777 == 0o600


def test_a_store_s_name_that_is_not_utf8():
    assert "UTF-8" in invoke(*HALVE, "in.npy", "\udce9.zarr", status=1).stderr


def test_hdf5_attributes_that_state_sizes_follow_the_pooling():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("data", data=ramp(6, 8, 10)).attrs.update(
            PixelSizeUm=0.5, dx=0.5, z_step=2, SizeX=10
        )
    invoke(*HALVE, "in.h5", "out.h5")
    with h5py.File("out.h5") as file:
        assert [file["data"].attrs.get(key) for key in ("PixelSizeUm", "dx", "z_step", "SizeX")] == [
            1,
            1,
            4,
            None,
        ]


def test_mean_is_not_taken_for_median():
    assert "'avg'" in invoke("mean", "--factor", 2, "in.npy", "out.npy", status=2).stderr


def test_a_preset_that_passes_over_spatial_axes():
    save_nifti("in.nii", ramp(6, 8, 10))
    assert "pools the axes z of" in invoke("max", "--preset", "torch", "-k", 2, "in.nii", "out.nii").stderr


@pytest.mark.parametrize(
    ("function", "arguments", "advice"),
    [
        ("pool", ["in.npy"], "pool_file"),
        ("pool", [[[1, 2], [3]]], "no array"),
        ("pool_file", [np.ones(4), "out.npy"], "use pool"),
        ("explain", [np.ones((4, 4))], ".shape"),
    ],
)
def test_the_wrong_kind_of_argument(function, arguments, advice):
    with pytest.raises(poolcli.PoolError, match=advice):
        getattr(poolcli, function)(*arguments, factor=2)


@pytest.mark.parametrize(("kernel", "names"), [("c=3", ()), ("c=1,x=3", ("a", "b", "c"))])
def test_channels_that_are_mixed_in_place_lose_their_names(kernel, names):
    volume = describe(ramp(3, 8, 10), "cyx", channel_names=("a", "b", "c"))
    output = plan_pooling(volume, parsed("avg", kernel=kernel, padding="same")).output
    assert (output.shape, output.channel_names) == (volume.shape, names)
