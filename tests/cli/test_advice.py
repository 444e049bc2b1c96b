"""The step that an error suggests works, and is put in the caller's own terms."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import scipy.io
import tifffile
import zarr

import poolcli
from poolcli.formats import npy
from poolcli.options import TABLE, as_keywords, flag_of
from tests.command import invoke, report, spawn

VALUES = np.random.default_rng(0).integers(0, 3000, (6, 20, 22)).astype("i2")
SWITCHES = {flag_of(name) for name, option in TABLE.items() if option.is_switch}


def make_files():
    np.save("in.npy", VALUES)
    np.save("first.npy", VALUES.reshape(2, 3, 20, 22))
    np.save("rgb.npy", VALUES.T[:, :, :3].copy())
    np.save("fortran.npy", VALUES.T)
    np.save("mask.npy", VALUES % 2)
    np.save("a_mask.npy", VALUES % 2)
    np.save("wide.npy", VALUES.astype("i8"))
    tifffile.imwrite("timed.tif", VALUES, imagej=True, metadata={"axes": "TYX"})
    with h5py.File("two.h5", "w") as file:
        file["raw data"] = file["other"] = VALUES
    scipy.io.savemat("two.mat", {"a": VALUES, "b": VALUES})
    group = zarr.create_group("two.zarr")
    for name in "ab":
        group.create_array(name, data=VALUES)
    for pages in (VALUES, VALUES[:, :8]):
        tifffile.imwrite("two.tif", pages, append=True)
    os.mkdir("sub")
    Path("sub/a.nhdr").write_text(
        "NRRD0004\ntype: uint8\ndimension: 2\nsizes: 4 4\nencoding: raw\ndata file: ../half.img\n"
    )
    Path("half.img").write_bytes(bytes(16))
    Path("old.npy").touch()


def suggestions(message):
    """Each flag after the cause, with its value, and the flag that it is to replace."""
    advice = re.split(r"\. (?=[A-Z])", message, maxsplit=1)[-1]
    replaced = re.findall(r"in place of (--[a-z-]+)", advice)
    words = [word.rstrip(".,") for word in shlex.split(re.sub(r"in place of \S+|(?<=\w)'s", "", advice))]
    found = [
        words[at : at + 1 + (word not in SWITCHES)] for at, word in enumerate(words) if word.startswith("--")
    ]
    return found, replaced


@pytest.mark.parametrize(
    ("command", "count"),
    [
        ("avg --factor 2 first.npy o.npy", 2),
        ("avg --factor 2 rgb.npy o.npy", 2),
        ("avg --factor 2 2 in.npy o.npy", 2),
        ("avg --factor x=2 fortran.npy o.npy", 2),
        ("avg --factor x=2 --channel-axis 0 fortran.npy o.npy", 2),
        ("avg --factor 2 --channel-axis none timed.tif o.npy", 1),
        ("avg --factor 2 --preset matconvnet timed.tif o.npy", 1),
        ("avg --factor 2 a_mask.npy o.npy", 1),
        ("pyramid mask.npy o.zarr", 2),
        ("resample --factor 2.5 mask.npy o.npy", 2),
        ("pyramid --levels 9 in.npy o.zarr", 1),
        ("avg --size 1 --memory 1K in.npy o.npy", 1),
        ("fractions --factor 2 --region 0,0,0 --ignore 1 mask.npy o.npy", 1),
        ("avg --factor 2 two.h5 o.npy", 1),
        ("convert two.h5 o.npy", 1),
        ("avg --factor 2 --dataset absent two.h5 o.npy", 1),
        ("avg --factor 2 two.mat o.npy", 1),
        ("avg --factor 2 two.zarr o.npy", 1),
        ("avg --factor 2 two.tif o.npy", 1),
        ("avg --factor 2 sub/a.nhdr o.npy", 1),
        ("avg --factor 2 wide.npy o.mrc", 1),
        ("avg --factor 2 wide.npy o.mgz", 1),
        ("avg --factor 2 --compress lzw in.npy o.h5", 2),
        ("avg --factor 2 --compress zstd in.npy o.nii", 1),
        ("avg --factor 2 in.npy old.npy", 2),
        ("avg --factor 2 in.npy half.hdr", 1),
        ("avg --factor 2 --skip-existing in.npy half.hdr", 1),
        *((f"avg --factor 2 in.npy {name}", 0) for name in ("two.h5", "two.mat", "two.zarr")),
        ("avg --factor 2 --skip-existing in.npy two.h5:/s1", 0),
    ],
)
def test_every_flag_that_an_error_suggests_works(tmp_path, monkeypatch, command, count):
    monkeypatch.chdir(tmp_path)
    make_files()
    found, replaced = suggestions(report(*command.split(), status=1)["error"])
    assert len(found) == count
    for flag in replaced:
        command = re.sub(flag + r" \S+" * (flag not in SWITCHES), "", command)
    for number, flags in enumerate(found):
        invoke(*command.replace(" o.", f" o{number}.").split(), *flags)


@pytest.mark.parametrize(
    ("message", "reworded"),
    [
        ("Give --axes nyx, or --axes yxc.", 'Give axes="nyx", or axes="yxc".'),
        (
            "Name them with --axes if so (see --channel-axis).",
            "Name them with axes= if so (see channel_axis=).",
        ),
        ("Give --force in place of --skip-existing.", "Give force=True in place of skip_existing=True."),
        ("Give --levels 6 or --memory 4M or --method avg.", 'Give levels=6 or memory="4M" or method="avg".'),
        ("as with --dataset '/raw data'.", "as with dataset='/raw data'."),
        ("a--axes.npy, --axes.npy and wb_command --other", "a--axes.npy, --axes.npy and wb_command --other"),
    ],
)
def test_flags_become_keywords(message, reworded):
    assert as_keywords(message) == reworded


def test_python_callers_hear_of_keywords(tmp_path):
    np.save(source := tmp_path / "in.npy", VALUES)
    (tmp_path / "old.npy").touch()
    with pytest.raises(poolcli.OutputError, match="force=True") as caught:
        poolcli.pool_file(source, tmp_path / "old.npy", factor=2)
    assert "--" not in str(caught.value)
    with pytest.raises(poolcli.UsageError, match=r"^kernel= takes whole"):
        poolcli.pool(VALUES, kernel=2.5)
    assert "no stride=" in poolcli.explain(source, kernel=2)["warnings"][0]


@pytest.mark.parametrize("bug", [ValueError, KeyError, ImportError, AttributeError])
def test_a_bug_in_a_reader_is_called_one(tmp_path, monkeypatch, bug):
    def broken(*_):
        raise bug("a slip")

    np.save(source := tmp_path / "in.npy", VALUES)
    monkeypatch.setattr(npy, "open_source", broken)
    for command in (["info"], ["avg", "--factor", 2, "--explain"]):
        message = invoke(*command, source, status=1, bugs=True).stderr
        assert "internal error" in message and "a slip" in message and "damaged" not in message


@pytest.mark.slow
def test_verbose_logs_the_plan_and_a_fallback(tmp_path):
    nibabel.save(nibabel.Nifti1Image(VALUES.T, np.eye(4)), source := tmp_path / "in.nii.gz")
    call = ["avg", "--factor", 2, "--memory", 300, "-f", source, tmp_path / "out.nii"]
    assert "temporary file" in spawn(*call, "--verbose").stderr
    assert "temporary file" not in spawn(*call).stderr


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["avg", "--help"]])
def test_help_imports_no_numpy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "poolcli", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "poolcli" in result.stdout and "poolcli.options" in result.stderr and "numpy" not in result.stderr
