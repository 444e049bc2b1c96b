"""Names, code pages and keys as each system's shell gives them, above all that of Windows."""

import json
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.command import EXECUTABLE, invoke, report, spawn, windows_only

pytestmark = pytest.mark.slow

VALUES = np.arange(4 * 6 * 8, dtype="u2").reshape(4, 6, 8)
HALVE = ("max", "--factor", "2")
SUFFIXES = [
    ".nii",
    ".nii.gz",
    ".hdr",
    ".tif",
    ".h5",
    ".mrc",
    ".nrrd",
    ".nhdr",
    ".mhd",
    ".npz",
    ".mgz",
    ".mat",
    ".zarr",
    os.sep,
]

# It has a console of its own, so that no other process feels it, and presses Ctrl-C in the middle of a run.
PRESSING = """
import ctypes, sys, time
from poolcli.__main__ import main
from poolcli.formats import raw
kernel32 = ctypes.windll.kernel32
kernel32.SetConsoleCtrlHandler(None, False)  # A parent may have switched Ctrl-C off.
def pressing(*arguments):
    assert kernel32.GenerateConsoleCtrlEvent(0, 0)
    for _ in range(3000):
        time.sleep(0.01)
raw.write_at = pressing
main()
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("in.npy", VALUES)
    return tmp_path


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_format_takes_accents_spaces_and_a_whole_path(here, suffix):
    (folder := here / "Größe [1] 細胞").mkdir()
    name = f"{folder / 'tête 脳'}{suffix}"
    invoke("max", "--factor", 1, "in.npy", name)
    invoke(*HALVE, name, "back.npy")
    assert sorted(np.load("back.npy").flat) == sorted(VALUES[1::2, 1::2, 1::2].flat)
    assert all(each.startswith("tête 脳") for each in os.listdir(folder))


def test_a_dataset_follows_a_path_with_a_drive(here):
    with h5py.File("in.h5", "w") as file:
        file["a/raw"], file["other"] = VALUES, VALUES[:2]
    sources = [here / "in.h5", (here / "in.h5").as_posix(), f"{here.drive}in.h5"]
    for source in sources + [rf"\\?\{here}\in.h5"] * (sys.platform == "win32"):
        invoke(*HALVE, "-f", f"{source}:/a/raw", f"{here / 'out.h5'}:/b/half")
        with h5py.File("out.h5") as file:
            np.testing.assert_array_equal(file["b/half"], VALUES[1::2, 1::2, 1::2])


def test_a_report_in_a_legacy_code_page_loses_no_name():
    os.rename("in.npy", "é脳.npy")
    legacy = {"env": os.environ | {"PYTHONIOENCODING": "cp1252"}, "encoding": "cp1252"}
    assert "é\\u8133.npy" in spawn("info", "é脳.npy", **legacy).stdout
    assert "é\\u8133.nii: no such file" in spawn("info", "é脳.nii", status=1, **legacy).stderr
    assert json.loads(spawn("info", "--json", "é脳.npy", **legacy).stdout)["path"] == "é脳.npy"


@windows_only
@pytest.mark.parametrize("encoding", ["oem", "mbcs", "utf-8-sig", "utf-16"])
def test_a_list_may_come_from_any_of_its_tools(encoding):
    os.rename("in.npy", "tête.npy")
    Path("list.txt").write_text("tête.npy\n", encoding)
    invoke(*HALVE, "--from-list", "list.txt", "--out-dir", "out")
    assert os.listdir("out") == ["tête.npy"]


@windows_only
def test_wildcards_and_the_home_folder_are_expanded(here):
    os.mkdir("scans [1]")
    for name in ("a1", "a2", "b1", "b22"):
        np.save(f"scans [1]/{name}", VALUES)
    environment = os.environ | {"USERPROFILE": str(here)}
    spawn(*HALVE, r"scans [1]\a*.npy", r"~\*\b?.npy", "--out-dir", "out", env=environment)
    assert sorted(os.listdir("out")) == ["a1.npy", "a2.npy", "b1.npy"]
    assert "*.nii: no such file" in spawn("info", "*.nii", status=1).stderr


@windows_only
def test_a_quoted_folder_may_end_in_a_backslash():
    line = subprocess.list2cmdline([*EXECUTABLE, *HALVE, "in.npy"]) + r' "my slices\"'
    assert subprocess.run(line, capture_output=True, timeout=120).returncode == 0
    assert report("info", "my slices\\")["shape"] == [2, 3, 4]


@windows_only
def test_a_batch_knows_that_case_does_not_tell_names_apart():
    os.mkdir("sub")
    np.save("sub/IN.npy", VALUES)
    assert "both be written" in invoke(*HALVE, "in.npy", "sub/IN.npy", "--out-dir", "out", status=2).stderr


@windows_only
def test_ctrl_c_in_a_console_stops_the_run_and_leaves_nothing():
    command = [sys.executable, "-c", PRESSING, *HALVE, "in.npy", "out.npy"]
    result = subprocess.run(
        command, capture_output=True, timeout=120, creationflags=subprocess.CREATE_NO_WINDOW
    )
    assert (result.returncode, result.stderr.strip(), os.listdir()) == (130, b"Interrupted.", ["in.npy"])
