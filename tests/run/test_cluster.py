"""--scheduler, on a real scheduler and two worker processes."""

import asyncio
import gzip
import os
import signal
import socket
import subprocess
import sys
import uuid

import distributed
import nibabel
import numpy as np
import pytest
import zarr

from poolcli.formats.zarr.writing import ZarrSink
from poolcli.run import cluster as client_side
from poolcli.run.journal import Journal
from poolcli.run.stages import Pipeline
from tests import oracle
from tests.command import EXECUTABLE, invoke, posix_only, report, skip_if_tensorstore_cannot_raise
from tests.run.loopback import Loopback, wait_until

pytestmark = pytest.mark.slow

VALUES = np.random.default_rng(7).normal(size=(37, 76, 90)).astype("f4")
POOL = ["avg", "--factor", 2, "--memory", "200K", "--threads", 2]
CHUNKS = ["--chunks", "4,16,16"]


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with Loopback(tmp_path_factory.mktemp("dask")) as loopback:
        yield loopback


@pytest.fixture
def cluster(started):
    return started.staff(2)


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    """Names are relative, and the workers run in another folder."""
    monkeypatch.chdir(tmp_path)
    np.save("in.npy", VALUES)


@pytest.fixture
def submitted(monkeypatch):
    """For each block that is submitted, how many are then unfinished."""
    unfinished, finished = [], []
    submit, start = distributed.Client.submit, Pipeline.__init__

    def counting_submit(self, *arguments, **options):
        unfinished.append(len(unfinished) + 1 - len(finished))
        return submit(self, *arguments, **options)

    def counting_start(self, stage, supplier, sink, report, cores):
        is_remote = isinstance(supplier, client_side.ClusterSupplier)
        start(
            self,
            stage,
            supplier,
            sink,
            lambda number, made: (is_remote and finished.append(number), report(number, made)),
            cores,
        )

    monkeypatch.setattr(distributed.Client, "submit", counting_submit)
    monkeypatch.setattr(Pipeline, "__init__", counting_start)
    return unfinished


def contents(path):
    if path.is_dir():
        return {part.relative_to(path): part.read_bytes() for part in path.rglob("*") if part.is_file()}
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def assert_as_local(folder, arguments, name):
    (folder / "local").mkdir()
    invoke(*arguments, f"local/{name}")
    assert contents(folder / name) == contents(folder / "local" / name)
    assert not list(folder.glob(".*"))


def failure(address, source="in.npy", output="out.zarr"):
    before = sorted(os.listdir())
    arguments = [*POOL[:3], "--scheduler", address, source, output]
    message = " ".join(invoke(*arguments, status=1).stderr.split())
    assert sorted(os.listdir()) == before
    return message


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ([*POOL, *CHUNKS, "in.npy"], "out.zarr"),
        ([*POOL, "in.npy"], "out.npy"),
        ([*POOL, "in.nii.gz"], "out.nii.gz"),
        ([*POOL, "in.nii.gz"], "out.tif"),
        (
            ["pyramid", "--levels", 3, *POOL[1:], *CHUNKS, "--shards", "4,16,32", "in.nii.gz"],
            "out.zarr",
        ),
        (["resample", "--factor", 1.7, "--region", "z=3:30", *POOL[3:], "in.nii.gz"], "out.nii.gz"),
        (["convert", "--region", "y=5:70", *POOL[3:], *CHUNKS, "in.npy"], "out.zarr"),
        (["backward", "--method", *POOL, "--chunks", "8,32,32", "in.npy", "dzdy.npy"], "out.zarr"),
        (["avg", "--like", "like.nii", *POOL[3:], *CHUNKS, "in.nii.gz"], "out.zarr"),
        (["max", "--region", "z=3:", "--factor", 1.5, *POOL[3:], *CHUNKS, "in.npy"], "out.zarr"),
    ],
)
def test_the_output_equals_the_local_one(tmp_path, monkeypatch, cluster, submitted, arguments, name):
    image = nibabel.Nifti1Image(VALUES.T, np.eye(4))
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"a large header " * 8000))
    nibabel.save(image, "in.nii.gz")
    np.save("dzdy.npy", VALUES[::2, ::2, ::2])
    flipped = nibabel.affines.from_matvec(np.diag([-2.2, 1.7, -1.4]), (95, 0, 30))
    nibabel.save(nibabel.Nifti1Image(np.zeros((44, 40, 24), "u1"), flipped), "like.nii")
    with monkeypatch.context() as patch:
        patch.setattr(ZarrSink, "encode", None)  # Only workers write chunks.
        invoke(*arguments, name, "--scheduler", cluster.address)
    assert len(submitted) > 4
    assert_as_local(tmp_path, arguments, name)


@pytest.mark.parametrize("method", ["avg", "max"])
def test_a_pyramid_is_exact_through_totals(tmp_path, cluster, caplog, method):
    np.save("in.npy", values := np.random.default_rng(8).integers(0, 9, VALUES.shape, "u2"))
    arguments = ["pyramid", "--method", method, "--levels", 5, "--ignore", 0, *POOL[1:], *CHUNKS, "in.npy"]
    with caplog.at_level("INFO", "poolcli"):
        invoke(*arguments, "out.zarr", "--scheduler", cluster.address)
    assert "Stage 1 is level" in caplog.text
    for level in (3, 4):
        expected = oracle.pool(values, oracle.by_factor(values.shape, [2**level] * 3), method, ignore=0)
        oracle.assert_matches(zarr.open_array(f"out.zarr/{level}")[...], expected)
    assert_as_local(tmp_path, arguments, "out.zarr")


def test_few_blocks_are_in_flight_and_a_scheduler_file_serves(cluster, submitted):
    invoke(*POOL, *CHUNKS, "--threads", 1, "--scheduler", cluster.file, "in.npy", "out.zarr")
    assert len(submitted) > 12
    assert max(submitted) == 4  # Two for each of the workers' threads.
    expected = oracle.fast_pool(VALUES, oracle.by_factor(VALUES.shape, (2, 2, 2)), "avg")
    np.testing.assert_allclose(zarr.open_array("out.zarr/0", mode="r"), expected, atol=1e-6)
    wait_until(lambda: not cluster.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
    assert not any(
        cluster.client.run(eval, "len(__import__('poolcli.run.worker').run.worker._open)", {}).values()
    )


# Runs on every worker. The first to make its fifth block runs the statement before writing that block.
MEDDLE = """
import contextlib, itertools, os, pathlib, signal, time
from poolcli.run import worker
from poolcli.run.blocks import BlockMaker
calls, make = itertools.count(), BlockMaker.make
def meddling(*arguments):
    block = make(*arguments)
    if next(calls) == 4:
        with contextlib.suppress(FileExistsError):
            os.mkdir({once!r})
            {statement}
    return block
BlockMaker.make = meddling
"""


def meddle(cluster, statement):
    once = str(cluster.folder / uuid.uuid4().hex)
    cluster.client.run(exec, MEDDLE.format(once=once, statement=statement), {})


@posix_only
def test_ctrl_c_waits_for_writers_and_leaves_nothing(tmp_path, cluster):
    # The block is held until the client has asked to end the stage, and is written only then.
    held = cluster.folder / "held"
    meddle(
        cluster,
        f"ended = len(worker._ended); pathlib.Path({str(held)!r}).touch(); "
        "any(time.sleep(0.01) or len(worker._ended) > ended for _ in range(9000))",
    )
    arguments = [*POOL, *CHUNKS, "--scheduler", cluster.address, "in.npy", "out.zarr"]
    with subprocess.Popen(
        [*EXECUTABLE, *map(str, arguments)],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_until(held.exists)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=90)[1].strip() == b"Interrupted."
        finally:
            process.kill()
    assert process.returncode == 130
    wait_until(
        lambda: not any(cluster.client.run(lambda dask_worker: len(dask_worker.state.executing)).values())
    )
    assert os.listdir(tmp_path) == ["in.npy"]


def test_a_failed_run_resumes(tmp_path, cluster):
    arguments = [*POOL, *CHUNKS, "in.npy"]
    meddle(cluster, "raise RuntimeError('a bad disk')")
    resuming = [*arguments, "out.zarr", "--resume", "--threads", 1, "--scheduler"]
    assert "a bad disk" in " ".join(invoke(*resuming, cluster.address, status=1).stderr.split())
    assert "\n0 0 " in (tmp_path / ".out.zarr.poolcli-resume/journal.log").read_text()
    invoke(*resuming, cluster.file)
    assert_as_local(tmp_path, arguments, "out.zarr")


def test_another_version_is_refused(cluster, monkeypatch):
    monkeypatch.setattr(client_side, "__version__", "0.0.0")
    assert "and this is 0.0.0. Install the same" in failure(cluster.address)
    monkeypatch.setattr(client_side, "_VERSION_PROBE", "__import__('poolcli_is_missing')")
    assert "has no poolcli" in failure(cluster.address)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a path that differs between processes")
def test_paths_that_workers_cannot_see_are_refused(cluster, submitted):
    assert "does not see /proc/self/cwd/in.npy" in failure(cluster.address, source="/proc/self/cwd/in.npy")
    assert "does not see /proc/self/cwd as" in failure(cluster.address, output="/proc/self/cwd/out.zarr")
    assert not submitted


def test_a_corrupt_input_is_reported_as_it_is_locally(cluster):
    skip_if_tensorstore_cannot_raise()
    zarr.create_array("in.zarr", data=VALUES, chunks=(8, 16, 16))
    os.truncate("in.zarr/c/3/2/1", 100)
    message = failure(cluster.address, "in.zarr", "out.npy")
    assert "in.zarr: a chunk is damaged or cut short" in message
    assert "scheduler" not in message


def test_a_worker_is_killed_midway(tmp_path, cluster):
    meddle(cluster, "os._exit(9)")
    arguments = ["pyramid", "--levels", 2, *POOL[1:], *CHUNKS, "in.npy"]
    invoke(*arguments, "out.zarr", "--scheduler", cluster.address)
    wait_until(lambda: 9 in [process.poll() for process in cluster.processes])
    assert_as_local(tmp_path, arguments, "out.zarr")


def test_no_workers_and_a_scheduler_that_dies(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(client_side, "_FIRST_WORKER_SECONDS", 0.1)
    with Loopback(tmp_path_factory.mktemp("idle")) as idle:
        assert "it has no workers" in failure(idle.address)
        monkeypatch.setattr(client_side.Cluster, "check_workers", lambda self: None)
        with monkeypatch.context() as patch:
            patch.setattr(client_side, "_NO_WORKER_SECONDS", 0)
            assert "workers have left" in failure(idle.address)
        dying = (
            "import os; from poolcli.__main__ import main; from poolcli.run.cluster import *; "
            "Cluster.check_workers = lambda self: None; result = ClusterSupplier._result; "
            f"ClusterSupplier._result = lambda *both: os.kill({idle.scheduler.pid}, 9) or result(*both); main()"
        )
        idle.client.close()
        arguments = [*POOL[:3], "--scheduler", idle.address, "in.npy", "out.zarr"]
        ended = subprocess.run(
            [sys.executable, "-c", dying, *map(str, arguments)], capture_output=True, timeout=90
        )
    (message,) = ended.stderr.decode().splitlines()
    assert "connection was lost" in message
    assert (ended.returncode, os.listdir()) == (1, ["in.npy"])


def test_an_unreachable_scheduler(monkeypatch):
    monkeypatch.setattr(client_side, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # The port is ours, and nothing listens on it.
        assert "cannot be reached" in failure(f"tcp://127.0.0.1:{closed.getsockname()[1]}")


@pytest.mark.parametrize("name", ["in.npy", "missing.json"])
def test_a_file_that_names_no_scheduler(name):
    assert "neither a scheduler file nor an address" in failure(name)


def test_the_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "pip install '.[cluster]'" in failure("scheduler.json")


def test_a_slow_transfer_is_made_once(tmp_path, cluster, monkeypatch):
    gather, calls = distributed.Client._gather_remote, []

    async def slowly(self, *arguments):
        calls.append(self)
        await asyncio.sleep(0.05)
        return await gather(self, *arguments)

    monkeypatch.setattr(client_side, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(distributed.Client, "_gather_remote", slowly)
    invoke(*POOL[:3], "--threads", 1, "--memory", "2M", "in.npy", "out.npy", "--scheduler", cluster.address)
    assert 1 <= len(calls) <= 2
    assert_as_local(tmp_path, [*POOL, "in.npy"], "out.npy")


@pytest.mark.parametrize("first_on_cluster", [True, False])
def test_a_run_may_move_on_or_off_a_cluster(tmp_path, cluster, monkeypatch, first_on_cluster):
    labels = (VALUES > 0).astype("u1")
    labels[1, 1, 1] = labels[-2, -1, -1] = 9
    nibabel.save(nibabel.Nifti1Image(labels.T, np.eye(4)), "in.nii.gz")
    arguments = ["mode", "--factor", 2, "--memory", "100K", "--chunks", "x=45,y=38,z=2", "in.nii.gz"]
    first, second = [["--scheduler", cluster.address], []][:: 1 if first_on_cluster else -1]
    record = Journal.record

    def failing(self, stage, block, made):
        if made.values and self.done(stage) == 2:
            raise OSError(28, os.strerror(28))
        record(self, stage, block, made)

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "record", failing)
        invoke(*arguments, "out.zarr", "--resume", *first, status=1)
    done = report(*arguments, "out.zarr", "--resume", *second)
    assert done["blocks_reused"] >= 2 and done["labels_lost"] == [9]
    assert_as_local(tmp_path, arguments, "out.zarr")
