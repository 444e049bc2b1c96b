"""--resume: runs that are killed, refused or carried on from a damaged journal."""

import collections
import json
import os
import random
import shutil
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import tifffile
import zarr

import poolcli
from poolcli.formats.zarr.writing import ZarrSink
from poolcli.run import journal
from poolcli.storage import disk
from poolcli.storage.local import change_time
from poolcli.storage.transaction import Transaction
from tests import oracle
from tests.command import invoke, report, skip_if_tensorstore_cannot_raise
from tests.readers import snapshot

pytestmark = pytest.mark.slow

VALUES = np.random.default_rng(6).integers(1, 60000, (45, 124, 130), "u2")
SMALL_BLOCKS = ["--memory", "200K", "--chunks", "8,16,16"]
POOL = ["avg", "--factor", 2, *SMALL_BLOCKS]
PYRAMID = ["pyramid", "--levels", 3, *SMALL_BLOCKS]

# The command, killed when a block is written but not yet recorded. Other threads are wherever they happen to be.
DOOMED = """
import itertools, os, sys
from poolcli.__main__ import main
from poolcli.run.journal import DiskJournal
calls, last, write = itertools.count(), int(sys.argv.pop(1)), DiskJournal._write
def doomed(self, line):
    return os._exit(9) if line[0].isdigit() and next(calls) == last else write(self, line)
DiskJournal._write = doomed
main()
"""


def halved(values, times=1):
    return oracle.fast_pool(values, oracle.by_factor(values.shape, [2**times] * 3), "avg")


POOLED = halved(VALUES)
LEVELS = {"avg": [POOLED], "pyramid": [VALUES, POOLED, halved(VALUES, 2)]}


class Run:
    """One command's files, and the ways in which it can end."""

    def __init__(self, folder, command=POOL, name="in.npy"):
        self.source, self.output = folder / name, folder / "out.zarr"
        self.workspace = folder / ".out.zarr.poolcli-resume"
        self.log, self.head = self.workspace / "journal.log", self.workspace / "journal.json"
        self.store = self.workspace / "new" / "out.zarr"
        self.arguments = [*command, self.source, self.output]
        if name.endswith(".npy"):
            np.save(self.source, VALUES)
        elif name.endswith(".zarr"):
            np.save(folder / "in.npy", VALUES)
            invoke("pyramid", "--chunks", "8,32,32", folder / "in.npy", self.source)
        else:
            nibabel.save(nibabel.Nifti1Image(VALUES.T, np.eye(4)), self.source)

    def kill(self, after, *more):
        arguments = map(str, [after, *self.arguments, "--resume", *more])
        ended = subprocess.run([sys.executable, "-c", DOOMED, *arguments], capture_output=True, timeout=120)
        assert ended.returncode == 9, ended.stderr
        assert not self.output.exists()

    def resume(self, *more, fail_after=None):
        """The (stage, block) pairs that it finished. With `fail_after`, the disk fills after that many."""
        finished, write = [], journal.DiskJournal._write

        def counting(self, line):
            stage, block, *_ = *line.split(), ""
            if stage.isdigit() and (block.isdigit() or block == "end"):
                if len(finished) == fail_after:
                    raise OSError(28, os.strerror(28))
                finished.append((int(stage), int(block) if block.isdigit() else None))
            write(self, line)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(journal.DiskJournal, "_write", counting)
            invoke(*self.arguments, "--resume", *more, status=int(fail_after is not None))
        return finished

    def refusal(self, *more):
        log = self.log.read_bytes()
        message = " ".join(invoke(*self.arguments, "--resume", *more, status=1).stderr.split())
        assert f"{self.workspace} to start again" in message
        assert self.log.read_bytes() == log
        assert not self.output.exists()
        return message

    def recorded(self):
        lines = [line.split() for line in self.log.read_text().splitlines() if line[0].isdigit()]
        return [(int(stage), int(block) if block.isdigit() else None) for stage, block, *_ in lines]

    def check(self, levels=None):
        group = zarr.open_group(self.output, mode="r")
        levels = levels or LEVELS[self.arguments[0]]
        assert len(list(group.arrays())) == len(levels)
        for index, expected in enumerate(levels):
            np.testing.assert_array_equal(group[str(index)][...], expected)
        assert not list(self.output.parent.glob(".*poolcli*"))
        assert not list(self.output.rglob("*lock*"))


@pytest.fixture
def stopped(tmp_path):
    run = Run(tmp_path)
    run.resume("--threads", 1, fail_after=6)
    return run


@pytest.mark.parametrize(
    ("command", "name", "has_stages"),
    [
        (["avg", "--factor", 2, "--memory", "200K", "--chunks", "x=65,y=62,z=1"], "in.nii.gz", False),
        ([*PYRAMID, "--shards", "8,32,32"], "in.zarr", True),
        (PYRAMID, "in.nii.gz", True),
    ],
)
def test_killed_runs_redo_only_what_was_in_flight(tmp_path, command, name, has_stages):
    run = Run(tmp_path, command, name)
    unbroken = run.resume("--threads", 2)
    shutil.rmtree(run.output)
    first, second = sorted(random.Random(f"{command}{name}").sample(range(1, len(unbroken) - 1), 2))
    run.kill(first, "--threads", 2)
    assert len(run.recorded()) == first
    assert (len(json.loads(run.head.read_text())["grids"]) > 1) == has_stages
    run.kill(second - first, "--threads", 5)
    before = run.recorded()
    assert len(before) == second
    assert collections.Counter(before + run.resume("--threads", 1)) == collections.Counter(unbroken)
    run.check()


def test_a_run_carries_on_from_inside_every_stage(tmp_path):
    run = Run(tmp_path, PYRAMID, "in.nii.gz")
    unbroken = run.resume("--threads", 1)
    shutil.rmtree(run.output)
    ends = [at for at, (_, block) in enumerate(unbroken) if block is None]
    finished = []
    for point in sorted({1, *(end + step for end in ends for step in (-1, 0, 1))} - {len(unbroken)}):
        finished += run.resume("--threads", 1, fail_after=point - len(finished))
    assert finished + run.resume() == unbroken
    run.check()


@pytest.mark.parametrize(
    "change",
    [
        *(["--factor", "z=1,y=2,x=2"], ["--ignore", 0], ["--dtype", "float32"], ["--axes", "xyz"]),
        *(["--spacing", 2], ["--chunks", 8], ["--compress", "zstd"], ["--ngff", "0.4"]),
    ],
    ids=lambda change: change[0],
)
def test_a_changed_option_is_refused_by_name(stopped, change):
    assert change[0] in stopped.refusal(*change).partition("other options")[2].partition(")")[0]


def test_a_refusal_loses_nothing(stopped):
    stopped.arguments[0] = "max"
    assert "--method" in stopped.refusal()
    stopped.arguments[0] = "avg"
    assert stopped.resume("--threads", 1)[0] == (0, 6)
    stopped.check()


def rewrite(path, run):
    """Write the same bytes again, so that only the time of the last change gives it away."""
    status = path.stat()
    while change_time(path, path.stat()) <= run.head.stat().st_mtime_ns:
        path.write_bytes(path.read_bytes())
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_changed_file_is_refused(stopped):
    rewrite(stopped.source, stopped)
    assert "input has changed" in stopped.refusal()


@pytest.mark.parametrize(
    ("part", "removed"), [("0/c/5/3/4", False), ("0/c/0/0/0", True), ("zarr.json", False)]
)
def test_a_changed_store_is_refused(tmp_path, part, removed):
    run = Run(tmp_path, name="in.zarr")
    run.resume(fail_after=2)
    rewrite(run.source / part, run)
    if removed:
        (run.source / part).unlink()
    assert "input has changed" in run.refusal()


@pytest.mark.parametrize("flags", [[], ["--force"], ["--skip-existing"]])
def test_saved_work_is_never_deleted(stopped, flags):
    before = snapshot(stopped.output.parent)
    message = invoke(*stopped.arguments, *flags, status=1).stderr
    assert "--resume" in message and str(stopped.workspace) in message
    assert "--resume" in report(*stopped.arguments, *flags, "--explain")["warnings"][-1]
    assert snapshot(stopped.output.parent) == before
    assert report(*stopped.arguments, *flags, "--resume")["blocks_reused"] == 6
    stopped.check()


def test_removing_the_folder_starts_again(stopped):
    stopped.refusal("--dtype", "uint16")
    shutil.rmtree(stopped.workspace)
    assert report(*stopped.arguments, "--resume", "--dtype", "uint16")["blocks_reused"] == 0
    stopped.check()


@pytest.mark.parametrize("layout", [[], ["--chunks", 8, "--shards", "8,16,16"], ["--ngff", "0.4"]])
@pytest.mark.parametrize("loss", [os.remove, lambda path: os.truncate(path, 9)], ids=["removed", "cut"])
def test_a_block_whose_chunk_is_gone_is_done_again(tmp_path, layout, loss):
    run = Run(tmp_path, [*POOL, *layout])
    run.resume("--threads", 1, fail_after=3)
    loss(min(path for path in run.store.glob("0/**/0/0/0") if path.is_file()))
    assert run.resume("--threads", 1)[:2] == [(0, 0), (0, 3)]
    run.check()


@pytest.mark.parametrize("lost", ["0/c/0/0/0", "0/zarr.json", "0", "."])
def test_a_purge_of_an_earlier_level_is_made_good(tmp_path, lost):
    run = Run(tmp_path, PYRAMID)
    unbroken = run.resume("--threads", 1)
    shutil.rmtree(run.output)
    run.resume("--threads", 1, fail_after=len(unbroken) - 1)
    (shutil.rmtree if (run.store / lost).is_dir() else os.remove)(run.store / lost)
    run.resume()
    run.check()


def test_a_purge_of_the_totals_is_made_good(tmp_path):
    run = Run(tmp_path, ["pyramid", "--levels", 4, "--memory", "600K", "--chunks", "4,8,8"])
    run.resume("--threads", 1, fail_after=3)
    (totals,) = run.workspace.glob("totals*")
    shutil.rmtree(totals / "c")
    run.resume()
    run.check([halved(VALUES, times) for times in range(4)])


def test_a_purge_during_the_run_is_an_error_and_then_made_good(tmp_path, monkeypatch):
    run, finish = Run(tmp_path, PYRAMID), ZarrSink.finish
    with monkeypatch.context() as patch:
        patch.setattr(ZarrSink, "finish", lambda self: (finish(self), (run.store / "0/c/1/1/1").unlink(True)))
        assert "removed meanwhile" in invoke(*run.arguments, "--resume", status=1).stderr
    run.resume()
    run.check()


def test_blocks_of_zeros_are_reused(tmp_path):
    run = Run(tmp_path)
    np.save(run.source, VALUES * 0)
    run.resume("--threads", 1, fail_after=6)
    assert report(*run.arguments, "--resume")["blocks_reused"] == 6
    run.check([POOLED * 0])


def test_the_memory_may_change_while_the_blocks_fit(stopped):
    assert "--memory 1M" in invoke(*stopped.arguments, "--resume", "--memory", "1K", status=1).stderr
    assert report(*stopped.arguments, "--resume", "--memory", "1M")["blocks_reused"] == 6
    stopped.check()


def test_lost_labels_are_remembered(tmp_path):
    run, labels = Run(tmp_path, ["mode", *POOL[1:]]), np.zeros_like(VALUES)
    labels[1, 1, 1], labels[:2, 2:4, 2:4], labels[-2, -1, -1] = 9, 4, 5
    np.save(run.source, labels)
    run.resume("--threads", 1, fail_after=6)
    done = report(*run.arguments, "--resume")
    assert (done["blocks_reused"], done["labels_lost"]) == (6, [5, 9])


def test_a_run_that_finished_nothing_keeps_nothing(tmp_path):
    Run(tmp_path).resume(fail_after=0)
    assert os.listdir(tmp_path) == ["in.npy"]


def test_only_zarr_resumes(tmp_path):
    assert ".zarr" in invoke(*POOL[:3], "--resume", "in.npy", tmp_path / "out.nii", status=2).stderr


@pytest.mark.parametrize(
    ("damage", "first"),
    [
        (lambda log: log + b"0 1", 6),
        (lambda log: log + b"\0" * 40 + b"0 6\n0 end\n", 6),
        (lambda log: log.replace(b"\n0 3 ", b"\n0 \xff ") + b"0 end\n", 3),
        (lambda log: b"", 0),
    ],
    ids=["torn", "zeros", "garbled", "empty"],
)
def test_a_damaged_log_is_trusted_up_to_the_damage(stopped, damage, first):
    stopped.log.write_bytes(damage(stopped.log.read_bytes()))
    assert stopped.resume("--threads", 1, fail_after=1) == [(0, first)]
    assert stopped.resume("--threads", 1)[0] == (0, first + 1)
    stopped.check()


def test_a_damaged_head_is_refused(stopped):
    head = json.loads(stopped.head.read_text())
    for text, cause in [
        (json.dumps(head)[:50], "damaged"),
        ("[]", "damaged"),
        (json.dumps(head | {"planned_for": {}}), "damaged"),
        (json.dumps(head | {"planned_for": head["planned_for"] | {"threads": "2"}}), "damaged"),
        (json.dumps(head | {"grids": []}), "damaged"),
        (json.dumps(head | {"version": 3}), "version 3"),
    ]:
        stopped.head.write_text(text)
        assert cause in stopped.refusal()


@pytest.mark.parametrize("layout", [[], ["--shards", "8,32,32"], ["--ngff", "0.4"]])
def test_a_reboot_trusts_only_flushed_blocks(tmp_path, monkeypatch, layout):
    skip_if_tensorstore_cannot_raise()
    run = Run(tmp_path, [*POOL, *layout])
    total = len(run.resume("--threads", 1))
    shutil.rmtree(run.output)
    with monkeypatch.context() as patch:
        patch.setattr(journal.DiskJournal, "flush", lambda self: None)
        run.resume("--threads", 1, fail_after=2)
        flushed = set(run.store.rglob("*"))
        run.log.write_text(run.log.read_text() + "flushed\n")
        run.resume("--threads", 1, fail_after=total - 3)
    lost = [path for path in set(run.store.rglob("*")) - flushed if path.is_file()]
    assert lost
    for path in lost:
        os.truncate(path, path.stat().st_size // 2)
    monkeypatch.setattr(disk, "boot_name", lambda: "another")
    assert run.resume("--threads", 1)[0] == (0, 2)
    run.check()


def test_a_spool_that_was_removed_before_a_reboot_is_made_again(tmp_path, monkeypatch):
    run = Run(tmp_path, [*PYRAMID, "--method", "nearest"], "in.nii.gz")
    unbroken = run.resume("--threads", 1)
    levels = [zarr.open_array(run.output / name, mode="r")[...] for name in "012"]
    shutil.rmtree(run.output)
    run.resume("--threads", 1, fail_after=unbroken.index((2, 0)))
    assert not list(run.workspace.glob("*.raw"))
    run.log.write_text(run.log.read_text().replace("flushed\n", "").replace("\n1 1 ", "\nflushed\n1 1 "))
    monkeypatch.setattr(disk, "boot_name", lambda: "another")
    assert run.resume("--threads", 1) == [pair for pair in unbroken if pair != (1, 0)]
    run.check(levels)


@pytest.mark.parametrize("replaces", [False, True])
def test_a_kill_just_after_the_output_appears_is_harmless(tmp_path, monkeypatch, replaces):
    run = Run(tmp_path)
    if replaces:
        zarr.create_group(run.output).create_array("0", data=POOLED * 0)
    with monkeypatch.context() as patch:
        patch.setattr(Transaction, "__exit__", lambda self, *error: self._lock.close())
        run.resume("--force")
    assert run.head.exists()
    run.resume("--force")
    run.check()


JOURNAL_1 = """{
 "version": 1,
 "options": {"--ceil": "on", "--device": "cpu", "--chunks": "2,4,4", "--ngff": "0.5",
             "--method": "avg", "--factor": "2", "--padding": "valid", "--memory": "400"},
 "inputs": [[%s, 1152, %d]],
 "grids": [[[8, 4, 4], [2, 4, 4], [0, 1, 2]]],
 "planned_for": {"threads": 1, "spool_room": 1000000000, "allowance": 16777216}
}"""


def test_a_journal_of_version_1_opens(tmp_path, monkeypatch):
    run = Run(tmp_path, ["avg", "--factor", 2, "--chunks", "2,4,4", "--memory", "400"])
    values = VALUES[:16, :8, :8].astype("u1")
    np.save(run.source, values)
    with monkeypatch.context() as patch:
        # Blocks hold a mark in place of their values, to show which of them are kept.
        encode = ZarrSink.encode
        patch.setattr(ZarrSink, "encode", lambda self, region, block: encode(self, region, block * 0 + 7))
        run.resume("--threads", 1, fail_after=4)
    run.head.write_text(JOURNAL_1 % (json.dumps(str(run.source.resolve())), run.source.stat().st_mtime_ns))
    run.log.write_text("boot 0b0e7a52-0000-4000-8000-000000000000\n0 2\n0 0\nflushed\n0 1\n", newline="")
    assert sorted(run.resume()[:-1]) == [(0, 1), (0, 3)]
    expected = halved(values)
    expected[0:2] = expected[4:6] = 7
    run.check([expected])


def test_version_1_work_is_checked_and_finished_to_today_s_values(tmp_path):
    """Its ties went to the smallest label, and it recorded no sizes."""
    values = VALUES[:16, :8, :8].astype("u1") % 3
    for method, lost, reused in (("avg", "0/c/1/0/0", 2), ("mode", None, 0)):
        (folder := tmp_path / method).mkdir()
        run = Run(folder, [method, "--factor", 2, "--chunks", "2,4,4", "--memory", "400"])
        np.save(run.source, values)
        run.resume("--threads", 1, *["--ties", "smallest"] * (method == "mode"), fail_after=3)
        head = JOURNAL_1.replace("avg", method)
        run.head.write_text(head % (json.dumps(str(run.source.resolve())), run.source.stat().st_mtime_ns))
        run.log.write_text("boot another\n0 0\n0 1\n0 2\nflushed\n", newline="")
        assert "--factor 2" in run.refusal("--factor", 4)
        if lost:
            os.remove(run.store / lost)
        assert report(*run.arguments, "--resume")["blocks_reused"] == reused
        run.check([poolcli.pool(values, method, factor=2)])


def test_a_version_1_pyramid_keeps_level_0_and_gets_today_s_levels(tmp_path):
    """It made each level from the rounded one before."""
    values = VALUES[:16, :8, :8].astype("u1")
    run = Run(tmp_path, ["pyramid", "--method", "avg", "--levels", 3, "--chunks", "2,4,4", "--memory", "4M"])
    np.save(run.source, values)
    poolcli.pyramid(run.source, tmp_path / "old.zarr", "avg", levels=3, chunks=(2, 4, 4))
    zarr.open_array(tmp_path / "old.zarr/2")[...] = halved(halved(values))
    assert (halved(halved(values)) != halved(values, 2)).any()
    shutil.copytree(tmp_path / "old.zarr", run.store)
    (run.store / "zarr.json").unlink()
    head = json.loads(JOURNAL_1 % (json.dumps(str(run.source.resolve())), run.source.stat().st_mtime_ns))
    head["options"] |= {"--levels": "3", "--memory": str(4 * 2**20), "--factor": "automatic"}
    head["grids"] = [[[16 >> at, 8 >> at, 8 >> at], [2, 8 >> at, 8 >> at], [0, 1, 2]] for at in range(3)]
    run.head.write_text(json.dumps(head))
    blocks = [f"{at} {block}\n" for at in range(3) for block in [*range(8 >> at), "end"]]
    run.log.write_text("".join(["boot another\n", *blocks, "flushed\n"]), newline="")
    run.resume("--threads", 1, fail_after=0)
    assert report(*run.arguments, "--resume")["blocks_reused"] == 8
    run.check([values, halved(values), halved(values, 2)])


def test_version_1_work_on_ome_zarr_0_4_is_finished_as_0_5(tmp_path):
    values = VALUES[:16, :8, :8].astype("u1")
    run = Run(tmp_path, ["avg", "--factor", 2, "--chunks", "2,4,4", "--memory", "4M"])
    np.save(run.source, values)
    invoke("convert", "--ngff", "0.4", run.source, tmp_path / "in.zarr")
    run.source = run.arguments[-2] = tmp_path / "in.zarr"
    run.resume("--threads", 1, "--ngff", "0.5", fail_after=1)
    head = json.loads(run.head.read_text()) | {"version": 1, "inputs": [[str(run.source.resolve())]]}
    head["options"]["--memory"] = str(4 * 2**20)
    run.head.write_text(json.dumps(head))
    run.log.write_text("boot another\n0 0\nflushed\n", newline="")
    run.resume("--threads", 1, fail_after=0)
    assert report(*run.arguments, "--resume")["blocks_reused"] == 1
    assert (run.output / "zarr.json").exists()
    run.check([halved(values)])


def test_version_1_work_on_a_tiff_that_is_now_turned_is_done_again(tmp_path):
    values = VALUES[:16, :8, :8].astype("u1")
    run = Run(tmp_path, ["avg", "--factor", 2, "--chunks", "2,4,4", "--memory", "400K"])
    run.source = run.arguments[-2] = tmp_path / "in.tif"
    tifffile.imwrite(run.source, values, photometric="minisblack", extratags=[(274, "H", 1, 3, False)])
    run.resume("--threads", 1, fail_after=1)
    head, status = json.loads(run.head.read_text()), run.source.stat()
    head |= {"version": 1, "inputs": [[str(run.source.resolve()), status.st_size, status.st_mtime_ns]]}
    head["options"]["--memory"] = "409600"
    run.head.write_text(json.dumps(head))
    run.log.write_text("boot another\n0 0\nflushed\n", newline="")
    assert report(*run.arguments, "--resume")["blocks_reused"] == 0
    run.check([halved(values[:, ::-1, ::-1])])


def test_a_dry_run_foresees_that_saved_work_does_not_suit(stopped):
    arguments = [*stopped.arguments, "--resume", "--explain"]
    assert report(*arguments)["warnings"] == []
    assert "other options" in report(*arguments, "--ceil", "--dtype", "float32")["warnings"][0]


def test_a_mode_of_only_nan_has_no_labels_to_record(tmp_path):
    run = Run(tmp_path, ["mode", "--factor", 2])
    np.save(run.source, np.full((4, 4, 4), np.nan, "f4"))
    assert report(*run.arguments, "--resume")["labels_lost"] == []


def test_a_run_like_another_file_resumes_unless_that_has_changed(tmp_path):
    like = nibabel.Nifti1Image(np.zeros((50, 50, 20), "u1"), np.diag([2.5, 2.5, 2.5, 1]))
    nibabel.save(like, tmp_path / "like.nii")
    run = Run(tmp_path, ["avg", "--like", tmp_path / "like.nii", *SMALL_BLOCKS], "in.nii")
    invoke(*run.arguments[:-1], tmp_path / "whole.zarr")
    run.resume("--threads", 1, fail_after=3)
    assert report(*run.arguments, "--resume")["blocks_reused"] == 3
    run.check([zarr.open_array(tmp_path / "whole.zarr" / "0")[...]])
    shutil.rmtree(run.output)
    run.resume("--threads", 1, fail_after=3)
    nibabel.save(like.slicer[::-1], tmp_path / "like.nii")
    assert "changed" in run.refusal()
