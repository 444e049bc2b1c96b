"""Batches on worker processes, which are real here, and started in both ways."""

import collections
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from poolcli.run import cluster
from poolcli.run.batch import processes, running
from tests.command import invoke, posix_only, spawn
from tests.run.loopback import wait_until
from tests.run.test_batch import HALVE, assert_halved, run, scans, statuses

pytestmark = pytest.mark.slow

METHODS = ["fork", "spawn"] if sys.platform == "linux" else ["spawn"]
# The command, with mishaps just before the commit of files that are named for them. A spawned worker imports it too.
SCRIPT = """
import os, pathlib, signal, time
os.environ["OPENBLAS_NUM_THREADS"] = "1"
from poolcli.__main__ import main
from poolcli.run import transactions
from poolcli.run.batch import processes, running

running._FILES_WORTH_A_FORK = running._FILES_WORTH_A_SPAWN = 2
if os.environ["METHOD"] == "spawn":
    processes.can_fork = lambda: False

def commit(transaction, plan, replaces, commit=transactions.commit):
    name = plan.outputs[0].path.name
    if name.startswith("dies"):
        os.kill(os.getpid(), 9)
    if name.startswith("hangs"):
        pathlib.Path("hanging").touch()
        time.sleep(600)
    commit(transaction, plan, replaces)

transactions.commit = commit
if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs inherit none.
    main()
"""


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start(method, *arguments):
    Path("script.py").write_text(SCRIPT)
    return subprocess.Popen(
        [sys.executable, "script.py", *HALVE, "--out-dir", "out", "--json", "--threads", "2", *arguments],
        env=os.environ | {"METHOD": method},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def parsed(stdout):
    return [json.loads(line) for line in stdout.splitlines()]


def test_processes_give_the_reports_and_files_of_one_thread():
    count = running._FILES_WORTH_A_FORK if "fork" in METHODS else running._FILES_WORTH_A_SPAWN
    names = scans(*(f"in/{number}.nii.gz" for number in range(count, 0, -1)))
    Path(names[7]).write_text("no volume")
    Path("in/9.json").write_text('{"SliceTiming": [0], "EchoTime": 1}')
    result = spawn(*HALVE, *names, "--out-dir", "out", "--json", "--threads", 3, "--verbose", status=1)
    assert result.stderr.count("Worker process") == 3
    os.rename("out", "spread")
    assert parsed(result.stdout) == run(*names, "--out-dir", "out", "--threads", 1, status=1)
    spread, alone = (
        {path.name: path.read_bytes() for path in Path(each).iterdir()} for each in ("spread", "out")
    )
    assert spread == alone


@pytest.mark.parametrize("method", METHODS)
def test_a_worker_that_dies_fails_only_its_file(method):
    names = scans(*(f"{'dies' if number in (1, 20) else 'scan'}{number}.nii" for number in range(24)))
    process = start(method, *names, "--verbose", "--preview", "sheet.png")
    stdout, stderr = process.communicate(timeout=120)
    assert process.returncode == 1
    assert set(re.findall(r"is started, by (\w+)", stderr)) == {method}
    assert "Traceback" not in stderr
    for name, each in zip(names, parsed(stdout), strict=True):
        assert each["input"]["path"] == name
        if name.startswith("dies"):
            assert each["error"].startswith(f"{name}: its worker process")
        else:
            assert_halved(name, f"out/{name}")
    assert len(os.listdir("out")) == 22
    assert os.path.getsize("sheet.png")
    assert statuses(run(*names, "--out-dir", "out", "--skip-existing")).count("written") == 2


@posix_only
@pytest.mark.parametrize("method", METHODS)
def test_ctrl_c_leaves_whole_files_and_no_worker(method):
    names = scans("a.nii", "hangs.nii", *(f"z{number}.nii" for number in range(20)))
    process = start(method, *names)
    wait_until(lambda: os.path.exists("hanging"))
    os.killpg(process.pid, signal.SIGINT)  # As a terminal sends it.
    _, stderr = process.communicate(timeout=60)  # The pipes close only once the workers are gone too.
    assert (process.returncode, stderr) == (130, "Interrupted.\n")
    assert set(os.listdir("out")) <= set(names) - {"hangs.nii"}
    for name in os.listdir("out"):
        assert_halved(name, f"out/{name}")


def test_workers_end_with_a_killed_parent():
    names = scans("hangs.nii", "b.nii")
    process = start(METHODS[0], *names)
    wait_until(lambda: os.path.exists("hanging"))
    process.kill()
    process.communicate(timeout=60)
    run(*names, "--out-dir", "out", "--skip-existing")
    assert sorted(os.listdir("out")) == sorted(names)


@pytest.mark.parametrize(("memory", "count", "share"), [(16, 4, 4), (128, 7, 32 / 7), (512, 16, 8)])
def test_workers_and_their_shares_fit_the_memory(monkeypatch, memory, count, share):
    seen, init = [], processes.Workers.__init__

    def without_processes(self, wanted, work, prepare):
        seen.append((wanted, work.__self__.budget.memory))
        init(self, 0, work, prepare)

    monkeypatch.setattr(processes.Workers, "__init__", without_processes)
    monkeypatch.setattr(running, "_FILES_WORTH_A_SPAWN", 2)
    names = scans(*(f"{number}.nii" for number in range(32)))
    assert (
        statuses(run(*names, "--out-dir", "out", "--threads", 32, "--memory", f"{memory}M"))
        == ["written"] * 32
    )
    assert seen == [(count, int(share * 2**20))]


def test_a_dead_scheduler_is_found_once(monkeypatch):
    names, attempts, connect = scans("a.nii", "b.nii", "c.nii"), [], cluster.Cluster.__init__
    run("c.nii", "--out-dir", "out")
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.2)
    monkeypatch.setattr(cluster.Cluster, "__init__", lambda *given: attempts.append(1) or connect(*given))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # The port is ours, and nothing listens on it.
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        command = (*names, "--out-dir", "out", "--skip-existing", "--json", "--scheduler", address)
        result = invoke(*HALVE, *command, status=1)
    assert statuses(parsed(result.stdout)) == ["failed", "failed", "skipped"]
    assert len(attempts) == result.stderr.count("cannot be reached") == 1


def test_items_of_dead_workers_are_handed_out_again_in_order():
    todo = collections.deque([9, 10])
    for pending in ([1, 2], [6, 7]):
        processes._put_back(todo, pending)
    assert [*todo] == [1, 2, 6, 7, 9, 10]
