"""What the command prints, where, and with what exit status."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile

import poolcli
from poolcli.cli.commands import poolcli as commands
from tests.command import invoke, posix_only, report, spawn

SAMPLES = Path(__file__).parents[2] / "sample_data"
CALL = ("avg", "-k", 3, 2, 2, "-s", 2, "in.nii", "out.nii")


@pytest.fixture(autouse=True)
def _scan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image = nibabel.Nifti1Image(np.ones((33, 41, 25), np.int16), np.diag([2.0, 2, 2, 1]))
    image.header.set_xyzt_units("mm")
    image.to_filename("in.nii")


def described(path, shape, size, origin=(0, 0, 0)):
    return {
        "path": path,
        "format": "nifti",
        "shape": shape,
        "dtype": "int16",
        "axes": "xyz",
        "axes_assumed": False,
        "voxel_size": [size] * 3,
        "unit": "mm",
        "bytes": 2 * int(np.prod(shape)),
        "affine": nibabel.affines.from_matvec(np.eye(3) * size, origin).tolist(),
        "orientation": "RAS",
        "time_step": None,
        "channels": None,
        "labels": False,
    }


@pytest.mark.parametrize("seed", range(5))
def test_info_places_an_oblique_series_as_nibabel_does(seed):
    affine = nibabel.affines.from_matvec(np.random.default_rng(seed).normal(size=(3, 3)), (1, -2, 3))
    image = nibabel.Nifti1Image(np.zeros((2, 2, 2, 3), "u1"), affine)
    image.header.set_xyzt_units("micron", "msec")
    image.header["pixdim"][4] = 750
    image.header.set_intent("label")
    image.to_filename("series.nii")
    found, codes = report("info", "series.nii"), "".join(nibabel.aff2axcodes(affine))
    np.testing.assert_allclose(found["affine"], affine, atol=1e-6)
    assert [found[key] for key in ("unit", "orientation", "time_step", "labels")] == ["um", codes, 0.75, True]
    shown = " ".join(invoke("info", "series.nii").stdout.split())
    assert f"orientation {codes} time step 0.75 s labels declared" in shown


def test_an_output_is_described_by_what_its_format_keeps():
    metadata = {"axes": "CYX", "Channel": {"Name": ["DAPI", "GFP"]}}
    tifffile.imwrite("in.ome.tif", np.zeros((2, 6, 6), "u1"), metadata=metadata)
    found = report("max", "--factor", 2, "in.ome.tif", "out.npy")
    assert (found["input"]["channels"], found["output"]["channels"]) == (["DAPI", "GFP"], None)
    assert "DAPI, GFP" in invoke("info", "in.ome.tif").stdout
    assert report("max", "--factor", 2, "in.nii", "bare.npy")["output"]["affine"] is None


def test_the_json_report_of_a_dry_run_is_that_of_the_run():
    planned = report(*CALL, "--explain")
    assert os.listdir() == ["in.nii"]
    written = report(*CALL)
    assert planned == written | {"status": "planned"}
    assert 0 < written.pop("memory_bytes") < 512 * 2**20
    assert written == {
        "method": "avg",
        "kernel": [3, 2, 2],
        "stride": [2, 2, 2],
        "dilation": [1, 1, 1],
        "padding": [[0, 0]] * 3,
        "step": None,
        "start": None,
        "pooled_axes": [0, 1, 2],
        "dropped": [0, 1, 1],
        "region": None,
        "input": described("in.nii", [33, 41, 25], 2),
        "output": described("out.nii", [16, 20, 12], 4, (2, 1, 1)),
        "device": "cpu",
        "metadata_dropped": [],
        "labels_lost": None,
        "blocks_reused": None,
        "warnings": [],
        "status": "written",
    }


@pytest.mark.parametrize(
    "command",
    [
        "avg -k 2",
        "nearest --factor 2",
        "resample --voxel-size 3",
        "fractions --size 4",
        "convert --region z=3",
    ],
)
def test_skipped_and_failed_reports_have_every_key(command):
    call = [*command.split(), "in.nii", "out.nii"]
    written, skipped, failed = report(*call), report(*call, "--skip-existing"), report(*call, status=1)
    assert (skipped["status"], failed["status"]) == ("skipped", "failed")
    assert "--force" in failed.pop("error")
    assert written.pop("values", None) == ([1] if "fractions" in command else None)
    for each in (skipped, failed):
        assert (each.keys(), each["output"].keys()) == (written.keys(), written["output"].keys())


def test_what_is_unknown_is_null():
    planned = report("avg", "--size", 2, "--explain", "--shape", 8, 8, 8, 2)
    assert [planned[key] for key in ("kernel", "stride", "dilation", "padding")] == [None] * 4
    unknown = {"path": None, "format": None, "unit": None, "voxel_size": [None] * 4}
    assert planned["input"].items() >= (unknown | {"dtype": "float32", "axes_assumed": True}).items()


def test_the_report_for_people():
    result = invoke(*CALL)
    for words in (
        *("33 x 41 x 25", "16 x 20 x 12", "int16", "xyz", "2 x 2 x 2 mm", "4 x 4 x 4 mm", "66.1 KiB"),
        *("floor((41 + 0 + 0 - 2) / 2) + 1 = 20", "1 voxel dropped", "of memory"),
    ):
        assert words in result.stdout
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("-k 3 -s 2 -p same", "ceil(9 / 2) = 5, with padding 1 and 1"),
        ("-k 3 -s 1 --dilation 2", "floor((9 + 0 + 0 - (2 * (3 - 1) + 1)) / 1) + 1 = 5"),
        ("-k 2 -s 2 -p 1 --ceil", "+ 1 = 6, less a last window with no voxel in it = 5"),
        ("--size 4", "4 steps of 9 / 4 = 2.25"),
        ("--factor 2.5", "ceil(9 / 2.5) = 4"),
        ("--spacing 1 --voxel-size 2 --size 3", "3 steps of 2 from (9 - 3 * 2) / 2 = 1.5"),
        ("--factor 2 --region x=2:7", "Region: x=2:7"),
        ("-k 2", "does not downsample; --factor does"),
        ("--factor 2", "x (assumed)"),
    ],
)
def test_the_report_explains_itself(flags, said):
    assert said in invoke("avg", *flags.split(), "--explain", "--shape", 9).stdout


def test_quiet_leaves_warnings_and_json():
    call = ("avg", "-q", "--factor", 2, "--explain", SAMPLES / "head.nii", "out.npy")
    result = invoke(*call)
    assert result.stdout == ""
    assert "voxel size" in result.stderr
    assert "voxel size" in report(*call)["warnings"][0]


def test_a_failure_is_one_line_unless_debug_is_given():
    result = invoke("avg", "--factor", 2, "absent.nii", "out.nii", status=1)
    assert (result.stdout, result.stderr) == ("", "Error: absent.nii: no such file. Check the path.\n")
    with pytest.raises(poolcli.InputError):
        invoke("avg", "--factor", 2, "absent.nii", "out.nii", "--debug")


@pytest.mark.parametrize(
    "line",
    [
        *("avg -k 2", "avg -k 2 in.nii", "avg -k 2 in.nii a.nii b.nii", "avg -k 2 in.nii out.docx"),
        *("avg -k 2 --shape 8", "avg -k 2 --out-name x in.nii out.nii", "avg -k 2 --wrong in.nii out.nii"),
        *("backward -k 2 in.nii out.nii", "backward --method mode -k 2 in.nii in.nii out.nii"),
        *("info", "info --dataset a --series 0 in.nii", "blur in.nii out.nii"),
    ],
)
def test_a_wrong_command_line_exits_2(line):
    result = invoke(*line.split(), status=2)
    assert (result.stdout, os.listdir()) == ("", ["in.nii"])
    assert "Error:" in result.stderr


def test_info_describes_each_file_and_goes_on_after_a_bad_one():
    foam = SAMPLES / "foam.h5"
    result = invoke("info", "--json", "absent.nii", "in.nii", foam, f"{foam}:/raw", status=1)
    absent, scan, several, one = map(json.loads, result.stdout.splitlines())
    assert (absent["status"], several["shape"]) == ("failed", None)
    assert scan == described("in.nii", [33, 41, 25], 2) | {"arrays": []}
    assert several["arrays"] == [
        {"name": "/pores", "shape": [48, 80, 80], "dtype": "uint16"},
        {"name": "/raw", "shape": [48, 80, 80], "dtype": "uint8"},
    ]
    assert (one["axes"], one["voxel_size"], one["unit"]) == ("zyx", [4, 2, 2], "um")
    assert "/pores  48 x 80 x 80  uint16" in invoke("info", foam).stdout


@pytest.mark.parametrize("name", commands.commands)
def test_help_has_examples(name):
    assert f"Examples:\n    poolcli {name} " in invoke(name, "--help").stdout
    assert name in invoke("-h").stdout


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--help"], "Commands:"),
        (["--version"], f"poolcli {poolcli.__version__}"),
        ([*CALL, "--explain"], "Dry run"),
    ],
)
def test_no_compiler_is_imported_unless_something_is_pooled(arguments, said):
    result = spawn(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert said in result.stdout
    assert imported & {"click", "numba", "llvmlite"} == {"click"}


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("poolcli me", "median"),
        ("poolcli avg -k 3 2 2 --fa", "--factor"),
        ("poolcli max --preset t", "torch"),
    ],
)
def test_shell_completion(words, offered):
    asked = {"_POOLCLI_COMPLETE": "bash_complete", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    assert spawn(env=os.environ | asked).stdout.split() == [f"plain,{offered}"]


def run_with_an_eager_bar(*arguments, on_terminal):
    """All that the command prints, if the bar does not wait for the run to be long."""
    script = "from poolcli.cli import progress; progress._DELAY_SECONDS = 0; from poolcli.__main__ import *; main()"
    reader, writer = os.openpty() if on_terminal else os.pipe()
    environment = {
        name: value for name, value in os.environ.items() if "COLOR" not in name and "TTY" not in name
    }
    with subprocess.Popen(
        [sys.executable, "-c", script, *map(str, arguments)],
        stdout=writer,
        stderr=writer,
        env=environment | {"TERM": "xterm", "COLUMNS": "120"},
    ) as process:
        os.close(writer)
        shown = b""
        with contextlib.suppress(OSError):  # A terminal signals its end with an error.
            while data := os.read(reader, 65536):
                shown += data
    os.close(reader)
    assert process.returncode == 0, shown
    return shown.decode()


@posix_only
def test_a_terminal_gets_a_progress_bar_and_names_as_plain_text():
    shutil.copy("in.nii", "[red]:smile:\x1b[5m.nii")
    shown = run_with_an_eager_bar(*CALL[:-2], "[red]:smile:\x1b[5m.nii", "out.nii", on_terminal=True)
    assert all(words in shown for words in ("Pooling", "100%", "B/s", "left", r"[red]:smile:\x1b[5m.nii")), (
        shown
    )
    assert "\x1b[5m" not in shown


def test_a_pipe_gets_no_progress_bar():
    piped = run_with_an_eager_bar(*CALL, on_terminal=False)
    assert "Written" in piped and "Pooling" not in piped and "\x1b" not in piped


@posix_only
def test_quiet_gets_no_progress_bar():
    assert run_with_an_eager_bar(*CALL, "-qf", on_terminal=True) == ""
