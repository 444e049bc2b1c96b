""".npz, with NumPy as the judge."""

import io
import os
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

from poolcli.formats import registry
from tests.command import invoke, report
from tests.formats.harness import ramp

VALUES = ramp(4, 6, 8)
HALVE = ("max", "--factor", 2)
both_kinds = pytest.mark.parametrize("save", [np.savez, np.savez_compressed])


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@both_kinds
@pytest.mark.parametrize("values", [VALUES, np.asfortranarray(VALUES), VALUES.astype(">i2")])
def test_a_batch_keeps_the_format_the_name_and_the_compression(save, values):
    save("in.npz", image=values)
    assert report(*HALVE, "in.npz", "--out-dir", "out")["warnings"] == []
    with np.load("out/in.npz") as after, np.load("in.npz") as before:
        assert list(after) == ["image"]
        np.testing.assert_array_equal(after["image"], VALUES[1::2, 1::2, 1::2])
        assert after.zip.infolist()[0].compress_type == before.zip.infolist()[0].compress_type


def test_arrays_are_picked_as_in_hdf5():
    np.savez("in.npz", data=VALUES, seg=-VALUES, spacing=[1.0, 2, 3], name="text")
    assert [each["name"] for each in report("info", "in.npz")["arrays"]] == ["data", "seg", "spacing"]
    assert "--dataset data" in invoke("convert", "in.npz", "out.npy", status=1).stderr
    assert "It holds data" in invoke("convert", "in.npz:mask", "out.npy", status=1).stderr
    for given in (["in.npz:seg"], ["in.npz:/seg"], ["--dataset", "seg", "in.npz"]):
        invoke("convert", "--force", *given, "out.npz:mask")
        with np.load("out.npz") as arrays:
            np.testing.assert_array_equal(arrays["mask"], -VALUES)


def test_objects_are_never_unpickled():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("unpickled",)

    np.savez("in.npz", image=VALUES, notes=np.array([Trap()]))
    assert report("convert", "in.npz", "out.npy")["metadata_dropped"] == ["notes"]
    assert "never unpickled" in invoke("convert", "in.npz:notes", "other.npy", status=1).stderr
    assert not os.path.exists("unpickled")


def test_the_crc_is_checked_even_for_a_region():
    np.savez("in.npz", np.zeros((30, 200, 200), "u1"))
    content = bytearray(Path("in.npz").read_bytes())
    content[-1000] = 1
    Path("in.npz").write_bytes(content)
    assert "CRC" in invoke("convert", "--region", "z=1", "in.npz", "out.npy", status=1).stderr
    assert os.listdir() == ["in.npz"]


def test_other_packing_is_refused():
    np.save(content := io.BytesIO(), VALUES)
    with zipfile.ZipFile("in.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("data.npy", content.getvalue())
    assert "Unzip it" in invoke("info", "in.npz", status=1).stderr


@both_kinds
def test_memory_is_bounded(save):
    save("in.npz", np.zeros((32, 1024, 1024), "u1"))
    tracemalloc.start()
    try:
        with registry.open_input(Path("in.npz"))[1] as source:
            source.read((slice(20, 21), slice(0, 1024), slice(0, 1024)), np.empty((1, 1024, 1024), "u1"))
            source.verify()
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()


def test_force_never_removes_other_arrays():
    np.save("in.npy", VALUES)
    np.savez("out.npz", data=VALUES, seg=VALUES)
    assert "other arrays (seg)" in invoke(*HALVE, "--force", "in.npy", "out.npz", status=1).stderr
