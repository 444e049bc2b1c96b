"""Many files in one command."""

import json
import os
import sys
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest

from poolcli.run.batch import running
from tests import oracle
from tests.command import invoke, posix_only
from tests.formats.harness import ramp, save_nifti
from tests.readers import load, snapshot

HALVE = ("avg", "--factor", "2")
ODD_NAMES = [
    "a b.nii",
    "ünï 脳.nii.gz",
    "[bold]x[1].nii",
    "UPPER.NII.GZ",
    "{stem}.nii",
    "a:b.nii",
    "100%s.nii",
]
if sys.platform == "win32":  # No name there can hold these.
    ODD_NAMES = [name for name in ODD_NAMES if not {*name} & {*':*?"<>|\\'}]


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scans(*names, shape=(4, 6, 8)):
    for number, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        save_nifti(name, ramp(*shape) + np.int16(number))
    return names


def assert_halved(source, output):
    values = load(Path(source)).values
    expected = oracle.fast_pool(values, oracle.by_factor(values.shape, [2] * 3), "avg")
    np.testing.assert_array_equal(load(Path(output)).values, expected)


def run(*arguments, **settings):
    return [json.loads(line) for line in invoke(*HALVE, *arguments, "--json", **settings).stdout.splitlines()]


def statuses(reports):
    return [each["status"] for each in reports]


@pytest.mark.parametrize("threads", [1, 3])
def test_each_input_gets_its_own_output_and_line_in_order(threads):
    reports = run(*scans(*ODD_NAMES), "--out-dir", "new/out", "--threads", threads)
    assert [each["input"]["path"] for each in reports] == ODD_NAMES
    assert sorted(os.listdir("new/out")) == sorted(ODD_NAMES)
    for each in reports:
        assert_halved(each["input"]["path"], each["output"]["path"])


def test_names_are_printed_as_they_are_with_a_summary():
    lines = invoke(*HALVE, *scans(*ODD_NAMES), "--out-dir", "out").stdout.splitlines()
    assert all(line.startswith(name) for line, name in zip(lines, ODD_NAMES, strict=False))
    assert lines[len(ODD_NAMES) :] == [f"{len(ODD_NAMES)} files: {len(ODD_NAMES)} written."]


@pytest.mark.parametrize(
    ("source", "pattern", "expected"),
    [
        ("s1/a.b.nii.gz", "{stem}_half{suffix}", "a.b_half.nii.gz"),
        ("s1/a.OME.TIF", "{parent}_{stem}.h5", "s1_a.h5"),
        ("s1/a.h5:/data", "{parent}/{stem}{suffix}", "s1/a.h5"),
        ("s1/a.npy", "{stem}.h5:/half", "a.h5:/half"),
        ("s1/a.npy", "{stem}/", "a/"),
        ("s1/stack.v2/", "{stem}{suffix}", "stack.v2/"),
        ("s1/stack/", "{stem}.tif", "stack.tif"),
        ("s1/a.ome.zarr/", "{stem}_2{suffix}", "a_2.ome.zarr"),
    ],
)
def test_out_name(source, pattern, expected):
    os.mkdir("s1")
    invoke("avg", "--factor", 1, *scans("seed.nii"), source)
    assert statuses(run(source, "--out-dir", "out", "--out-name", pattern)) == ["written"]
    assert sorted(json.loads(invoke("info", f"out/{expected}", "--json").stdout)["shape"]) == [2, 3, 4]


@pytest.mark.parametrize("pattern", ["{name}.nii", "{}.nii", "{stem.nii", "{stem}", "{stem.upper}.nii"])
def test_a_bad_pattern_is_a_usage_error(pattern):
    invoke(*HALVE, *scans("a.nii"), "--out-dir", "out", "--out-name", pattern, status=2)
    assert os.listdir() == ["a.nii"]


@pytest.mark.parametrize(
    "content",
    [
        "a b.nii\nü.nii".encode(),
        "\r\na b.nii\r\n \r\nü.nii\r\n\r\n".encode("utf-8-sig"),
        "a b.nii\r\nü.nii\r\n".encode("utf-16"),
        '"a b.nii"\r  ü.nii \t\r'.encode(),
        "a b.nii\0ü.nii\0".encode(),
    ],
)
def test_path_lists_as_editors_and_programs_write_them(content):
    names = ["first.nii", "a b.nii", "ü.nii"]
    scans(*names)
    Path("list.txt").write_bytes(content)
    for given, stdin in (("list.txt", None), ("-", content)):
        reports = run("first.nii", "--from-list", given, "--out-dir", "out", "-f", stdin=stdin)
        assert [each["input"]["path"] for each in reports] == names


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a name must be text")
def test_a_listed_name_need_not_be_text():
    os.rename(*scans("a.nii"), b"caf\xe9.nii")
    run("--from-list", "-", "--out-dir", "out", stdin=b"caf\xe9.nii\n")
    assert os.listdir(b"out") == [b"caf\xe9.nii"]


def test_an_empty_list_is_no_work_and_a_missing_one_an_error():
    assert run("--from-list", "-", "--out-dir", "out", stdin=b"\n") == []
    assert "absent.txt" in invoke(*HALVE, "--from-list", "absent.txt", "--out-dir", "out", status=1).stderr


@pytest.mark.parametrize("threads", [1, 2])
def test_bad_files_are_reported_and_the_rest_done_and_later_skipped(threads):
    scans("a.nii", "cut.nii", "z.nii")
    whole = Path("cut.nii").read_bytes()
    Path("cut.nii").write_bytes(whole[:-9])
    Path("notes.txt").write_text("no volume")
    names = ["a.nii", "cut.nii", "absent.nii", "notes.txt", "x" * 300, "z.nii"]
    reports = run(*names, "--out-dir", "out", "--threads", threads, status=1)
    assert statuses(reports) == ["written", *["failed"] * 4, "written"]
    assert all(name in each["error"] for name, each in zip(names[1:-1], reports[1:-1], strict=True))
    assert sorted(os.listdir("out")) == ["a.nii", "z.nii"]
    Path("cut.nii").write_bytes(whole)
    again = run("a.nii", "cut.nii", "z.nii", "--out-dir", "out", "--skip-existing", "--threads", threads)
    assert statuses(again) == ["skipped", "written", "skipped"]
    assert_halved("cut.nii", "out/cut.nii")


@pytest.mark.parametrize(
    ("inputs", "pattern"),
    [
        (["s1/a.nii", "s2/a.nii"], "{stem}{suffix}"),
        (["a.nii", "a.nii.gz"], "{stem}.tif"),
        (["a.nii", "b.nii"], "all.h5:/{stem}"),
        (["s1/a.hdr", "s2/a.img"], "{stem}{suffix}"),
    ],
)
def test_inputs_that_would_share_an_output_are_refused_before_any_work(inputs, pattern):
    error = invoke(*HALVE, *scans(*inputs), "--out-dir", "out", "--out-name", pattern, "-f", status=2).stderr
    assert all(name in error for name in inputs)
    assert not os.path.exists("out")


@pytest.mark.parametrize(
    ("inputs", "folder", "pattern"),
    [
        (["a.nii", "a2.nii"], ".", "{stem}2.nii"),
        (["a.nii", "a2.IMG"], ".", "{stem}2.HDR"),
        (["a.nii", "a.zarr/0"], ".", "{stem}.zarr"),
        (["slice_0001.nii", "stack"], "stack", "{stem}.tif"),
    ],
)
def test_no_job_overwrites_the_input_of_another(inputs, folder, pattern):
    scans("a.nii", "a2.nii", "slice_0001.nii")
    for name in ("a2.IMG", "a.zarr", "stack/"):
        invoke("avg", "--factor", 1, "a.nii", name)
    before = snapshot(Path())
    assert (
        "the input"
        in invoke(*HALVE, *inputs, "--out-dir", folder, "--out-name", pattern, "-f", status=1).stderr
    )
    assert snapshot(Path()) == before


def test_a_dry_run_creates_nothing():
    assert statuses(run(*scans("a.nii", "b.nii"), "--out-dir", "out", "--explain")) == ["planned"] * 2
    assert not os.path.exists("out")


def test_small_files_run_side_by_side_within_one_memory(monkeypatch):
    together, run_files = threading.Barrier(2, timeout=60), running.run
    monkeypatch.setattr(running, "run", lambda *given: (together.wait(), run_files(*given))[1])
    names = scans("a.nii.gz", "b.nii.gz", shape=(64, 64, 48))
    for each in run(*names, "--out-dir", "out", "--threads", 2, "--memory", "16M"):
        assert each["memory_bytes"] <= 8 * 2**20
        assert_halved(each["input"]["path"], each["output"]["path"])


def test_a_file_that_needs_more_than_its_share_runs_alone():
    names = scans("a.nii", "b.nii", shape=(32, 32, 32))
    command = ("avg", "--factor", 32, *names, "--json", "--out-dir", "out")
    alone = json.loads(invoke(*command, "--threads", 1, "--explain").stdout.splitlines()[0])["memory_bytes"]
    invoke(*command, "--threads", 1, "--memory", alone // 2, "--explain", status=1)
    invoke(*command, "--threads", 2, "--memory", alone)
    for name in names:
        assert load(Path("out", name)).values.item() == round(load(Path(name)).values.mean())


def test_force_spares_a_file_that_another_input_links_to():
    os.makedirs("in")
    os.makedirs("out")
    for name in ("in/b.h5", "out/b.h5"):
        with h5py.File(name, "w") as file:
            file["data"] = ramp(8, 8, 8)
    with h5py.File("in/a.h5", "w") as file:
        file["data"] = h5py.ExternalLink(os.path.abspath("out/b.h5"), "data")
    before = Path("out/b.h5").read_bytes()
    result = invoke(*HALVE, "-f", "in/b.h5", "in/a.h5", "--out-dir", "out", status=1)
    assert "part of the input in/a.h5" in result.stderr
    assert Path("out/b.h5").read_bytes() == before


@pytest.mark.parametrize("words", ["-k 2 -p 5", "--factor 2 --resume --out-name {stem}.nii"])
def test_a_command_line_that_suits_no_file_is_one_usage_error(words):
    for name in "ab":
        np.save(name, ramp(8, 8, 8))
    assert (
        invoke("avg", *words.split(), "a.npy", "b.npy", "--out-dir", "out", status=2).stderr.count("Error")
        == 1
    )


@posix_only
def test_a_list_with_nuls_may_hold_a_line_break():
    names = scans("two\nlines.nii", "b.nii")
    invoke("avg", "--factor", 2, "--from-list", "-", "--out-dir", "out", stdin="\0".join(names) + "\0")
    assert sorted(os.listdir("out")) == sorted(names)


@pytest.mark.parametrize(
    "pattern", ["{stem:9999999999}", "{stem!r}.nii", "{stem:{suffix}}", "{stem.real}", "{"]
)
def test_a_pattern_takes_only_plain_fields(pattern):
    refusal = invoke(
        "avg", "--factor", 2, *scans("a.nii"), "--out-dir", "out", "--out-name", pattern, status=2
    )
    assert "--out-name may hold" in refusal.stderr
