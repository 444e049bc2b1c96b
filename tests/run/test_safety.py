"""No file is lost: not an input, not an earlier output, whatever stops a run."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io

import poolcli
from poolcli.errors import OutputError
from poolcli.storage import disk, local, transaction
from poolcli.storage.transaction import Transaction
from tests.command import EXECUTABLE, invoke, needs_symlinks, posix_only, report, spawn
from tests.readers import load, snapshot
from tests.storage.support import visible

VALUES = np.random.default_rng(2).integers(0, 30000, (8, 20, 24)).astype("i2")
OUTPUTS = [
    "o.nii",
    "o.nii.gz",
    "o.hdr",
    "o.tif",
    "o.h5",
    "o.npy",
    "o.mrc",
    "o.nhdr",
    "o.mgz",
    "o.mat",
    "o.zarr",
]
HALVE, COPY = ("avg", "--factor", "2"), ("avg", "--factor", "1")

KILL = 9

# The command, which sends itself a signal, or dies on the spot, just before its Nth call of a function.
SIGNALLING = """
import importlib, itertools, os, signal, sys
from poolcli.__main__ import main
number, module, name, nth = sys.argv[1:5]
del sys.argv[1:5]
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs inherit none.
module, calls = importlib.import_module(module), itertools.count(1)
real = getattr(module, name)
def signalling(*arguments, **keywords):
    if next(calls) == int(nth):
        os._exit(9) if number == "9" else signal.raise_signal(int(number))
    return real(*arguments, **keywords)
setattr(module, name, signalling)
main()
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(transaction, "_LONGEST_TURN_SECONDS", 0.05)
    np.save("in.npy", VALUES)
    return tmp_path


def assert_refused(cause, *arguments):
    before = snapshot(Path())
    assert cause in invoke(*HALVE, *arguments, status=1).stderr
    assert snapshot(Path()) == before


def signalled(number, function, nth, *arguments):
    command = [sys.executable, "-c", SIGNALLING, str(int(number)), *function.rsplit(".", 1), str(nth)]
    result = subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=120)
    assert result.returncode == (KILL if number == KILL else 130), result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("name", OUTPUTS)
def test_an_existing_output_is_refused_skipped_or_replaced(here, name):
    invoke(*COPY, "in.npy", name)
    before = snapshot(here)
    assert_refused("--force", "in.npy", name)
    assert report(*HALVE, "in.npy", name, "--skip-existing")["status"] == "skipped"
    assert snapshot(here) == before
    invoke(*HALVE, "in.npy", name, "--force")
    assert np.prod(report("info", name)["shape"]) == VALUES.size // 8
    assert not list(here.glob(".*"))


@pytest.mark.parametrize("flag", ["--force", "--skip-existing"])
def test_an_input_is_never_the_output_by_any_spelling(here, flag):
    os.mkdir("sub")
    os.link("in.npy", "hard.npy")
    names = ["in.npy", "./in.npy", "sub/../in.npy", here / "in.npy", "hard.npy"]
    for name in names + ["IN.npy"] * os.path.exists("IN.npy"):
        assert_refused("is the input", "in.npy", name, flag)
        assert_refused("is the input", name, "in.npy", flag)


@needs_symlinks
@pytest.mark.parametrize("flag", ["--force", "--skip-existing"])
def test_an_input_is_never_the_output_by_a_symbolic_link(here, flag):
    os.symlink("in.npy", "soft.npy")
    os.symlink(here, "again")
    for name in ("soft.npy", "again/in.npy"):
        assert_refused("is the input", "in.npy", name, flag)
        assert_refused("is the input", name, "in.npy", flag)


def test_the_other_files_of_an_input_are_guarded_too():
    for name in ("a.hdr", "a.nhdr", "a.h5", "a.zarr", "slices/"):
        invoke(*COPY, "in.npy", name)
    os.rename("a.nhdr", "renamed.nhdr")
    with h5py.File("linked.h5", "w") as file:
        file["data"] = h5py.ExternalLink("a.h5", "/data")
    for source, output in [
        ("a.hdr", "a.img"),
        ("a.img", "a.hdr"),
        ("renamed.nhdr", "a.nhdr"),
        ("a.h5:/data", "a.h5:/half"),
        ("linked.h5", "a.h5"),
        ("slices", "slices/"),
        ("slices", "slices/slice_0003.tif"),
        ("slices/slice_0003.tif", "slices/"),
        ("a.zarr/0", "a.zarr"),
        ("a.zarr", "a.zarr/inner.zarr"),
    ]:
        assert_refused("the input", source, output, "--force")


def test_force_removes_no_folder_and_no_other_array():
    for name in ("f.zarr", "f.nii", "f.img", "f.h5", "f.mat", "f"):
        os.mkdir(name)
        Path(name, "thesis.txt").write_text("mine")
        assert_refused("--force", "in.npy", name + "/" * (name == "f"), "--force")
    with h5py.File("two.h5", "w") as file:
        file["data"] = file["notes/other"] = VALUES
    scipy.io.savemat("two.mat", {"data": VALUES, "other": 1})
    for name in ("two.h5", "two.mat"):
        assert_refused("other arrays", "in.npy", name, "--force")


@pytest.mark.parametrize("name", ["slices/", "o.zarr"])
def test_an_empty_folder_is_no_output_yet(file_system, name):
    os.mkdir(name)
    assert report(*HALVE, "in.npy", name, "--skip-existing")["status"] == "written"
    assert report("info", name)["shape"] == [4, 10, 12]


@pytest.mark.parametrize("name", ["o.hdr", "o.img"])
def test_half_a_pair_is_neither_finished_nor_overwritten(name):
    Path("o.img").write_text("a disk image")
    assert_refused("o.img: it exists", "in.npy", name)
    assert_refused("o.img: it exists", "in.npy", name, "--skip-existing")


@needs_symlinks
def test_force_replaces_a_link_and_not_its_target():
    Path("target").write_text("mine")
    os.symlink("target", "o.npy")
    invoke(*HALVE, "in.npy", "o.npy", "--force")
    assert (Path("target").read_text(), np.load("o.npy").shape) == ("mine", (4, 10, 12))


def test_impossible_names_are_plain_errors():
    names = ["absent/o.npy", "in.npy/o.npy", "x" * 300 + ".npy", "x" * 300 + "/o.npy"]
    for name in names + ["o?.npy", "a|b.tif", "<o>.h5", "o*.zarr"] * (sys.platform == "win32"):
        assert_refused(str(Path(name)), name, "o.npy")
        for flags in ([], ["--skip-existing"]):
            assert_refused(str(Path(name)), "in.npy", name, *flags)


@needs_symlinks
def test_a_link_to_itself_is_a_plain_error():
    os.symlink("loop.npy", "loop.npy")
    assert_refused("loop.npy", "loop.npy", "o.npy")
    for flags in ([], ["--skip-existing"]):
        assert_refused("loop.npy", "in.npy", "loop.npy/o.npy", *flags)


@posix_only
def test_the_longest_name_serves():
    assert report(*HALVE, "in.npy", "x" * 251 + ".npy")["status"] == "written"


def test_limits_are_refused_before_any_work(monkeypatch):
    np.save("axes.npy", np.zeros((1,) * 17))
    assert_refused("17 axes", "axes.npy", "o.npy")
    np.save("objects.npy", np.array([{}, {}]))
    assert_refused("objects", "objects.npy", "o.npy")
    monkeypatch.setattr(disk, "free_bytes", lambda _: 900)
    assert_refused("of disk", "in.npy", "o.npy")
    invoke(*HALVE, "in.npy", "o.nii.gz")


@posix_only
@pytest.mark.parametrize("name", ["o.hdr", "o.nii.gz", "o.tif", "o.h5", "o.mat", "o.zarr", "slices/"])
def test_a_failed_write_leaves_everything_as_it_was(here, name):
    import resource

    invoke(*COPY, "in.npy", "warm.npy")
    if name != "slices/":
        invoke(*HALVE, "in.npy", name)
    before = snapshot(here)
    limit = (900, 900) if name == "slices/" else (5000, 5000)
    result = spawn(
        *COPY,
        "in.npy",
        name,
        "-f",
        status=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit),
    )
    assert (
        result.stderr.startswith(f"Error: {name.rstrip('/')}: cannot write")
        and result.stderr.count("\n") == 1
    )
    assert snapshot(here) == before


@pytest.mark.parametrize("number", local.stop_signals(), ids=lambda each: each.name)
def test_an_interrupt_leaves_everything_as_it_was(here, number):
    invoke(*COPY, "in.npy", "o.npy")
    before = snapshot(here)
    signalled(number, "poolcli.formats.raw.write_at", 2, *HALVE, "in.npy", "o.npy", "-f")
    assert snapshot(here) == before


def test_what_a_kill_leaves_goes_with_the_next_run_even_if_that_is_skipped(here):
    invoke(*COPY, "in.npy", "o.npy")
    before = snapshot(here)
    signalled(KILL, "poolcli.formats.raw.write_at", 2, *HALVE, "in.npy", "o.npy", "-f")
    assert visible(snapshot(here)) == before != snapshot(here)
    invoke(*HALVE, "in.npy", "o.npy", "--skip-existing")
    assert snapshot(here) == before


@pytest.mark.parametrize("earlier", [False, True])
def test_a_kill_between_the_halves_of_a_pair_is_undone(here, earlier):
    if earlier:
        invoke(*COPY, "in.npy", "o.hdr")
    signalled(KILL, "poolcli.storage.disk.move_unless_taken", 2, *HALVE, "in.npy", "o.hdr", "-f")
    assert not Path("o.hdr").exists()
    assert report(*COPY, "in.npy", "o.img", "--skip-existing")["status"] == (
        "skipped" if earlier else "written"
    )
    np.testing.assert_array_equal(load(here / "o.hdr").values, VALUES.T)
    assert sorted(os.listdir()) == ["in.npy", "o.hdr", "o.img"]


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("name", ["o.npy", "o.hdr", "o.zarr"])
def test_racing_runs_leave_one_whole_output(here, file_system, monkeypatch, name, force):
    monkeypatch.setattr(transaction, "_LONGEST_TURN_SECONDS", 60)
    monkeypatch.setattr(disk, "flush_tree", lambda _: None)
    if force:
        invoke(*COPY, "in.npy", name)
    barrier, commit = threading.Barrier(2, timeout=60), Transaction.commit
    monkeypatch.setattr(Transaction, "commit", lambda *a, **k: (barrier.wait(), commit(*a, **k)))
    with ThreadPoolExecutor(2) as pool:
        runs = {
            factor: pool.submit(poolcli.pool_file, "in.npy", name, method="avg", factor=factor, force=force)
            for factor in (2, 4)
        }
    assert all(isinstance(run.exception(), OutputError | None) for run in runs.values())
    winners = [factor for factor, run in runs.items() if not run.exception()]
    assert len(winners) == 1 + force or name == "o.npy"  # Without links, the later of two whole files stays.
    assert not list(here.glob(".*"))
    monkeypatch.setattr(Transaction, "commit", commit)
    invoke(*COPY, name, "found.nii")
    found = load(here / "found.nii").values.T if name != "o.npy" else np.load(name)
    assert any(np.array_equal(found, poolcli.pool(VALUES, method="avg", factor=each)) for each in winners)


def test_a_closed_pipe_stops_no_work_and_shows_no_traceback():
    np.save("other.npy", VALUES)
    reader, writer = os.pipe()
    os.close(reader)
    command = [*EXECUTABLE, *HALVE, "in.npy", "other.npy", "--out-dir", "out", "--json", "-q"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=120)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")
    assert sorted(os.listdir("out")) == ["in.npy", "other.npy"]
