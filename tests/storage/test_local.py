"""Reading and writing in place, locks, and what tells one file from another."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from poolcli.storage import local, location

CONTENT = bytes(range(256)) * 4096
HOLDER = """
import pathlib, sys
from poolcli.storage.local import take_lock
lock = take_lock(pathlib.Path(sys.argv[1]), if_unsure=False)
print(lock is not None, flush=True)
sys.stdin.read()
"""


def test_threads_share_a_descriptor(tmp_path):
    starts = range(len(CONTENT) - 1024, -1, -1024)
    with (tmp_path / "file").open("w+b", buffering=0) as file, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda at: local.write_at(file.fileno(), CONTENT[at : at + 1024], at), starts))
        read = list(pool.map(lambda at: local.read_at(file.fileno(), 1500, at + 1), starts))
    assert read == [CONTENT[at + 1 : at + 1501] for at in starts]
    assert (tmp_path / "file").read_bytes() == CONTENT


@pytest.mark.parametrize("has_preadv", [True, False])
def test_reading_in_place_leaves_a_buffered_file_where_it_was(tmp_path, monkeypatch, has_preadv):
    if not has_preadv:
        monkeypatch.delattr(os, "preadv", raising=False)
    (tmp_path / "file").write_bytes(CONTENT)
    with (tmp_path / "file").open("rb") as file:
        assert file.read(3) == CONTENT[:3]
        assert local.read_at(file.fileno(), len(CONTENT), 77) == CONTENT[77:]
        assert file.read() == CONTENT[3:]


def test_a_lock_keeps_others_out_until_its_holder_is_killed(tmp_path):
    path = tmp_path / "lock"
    command = [sys.executable, "-c", HOLDER, str(path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "True\n"
        assert local.take_lock(path, if_unsure=True) is None
        holder.kill()
    with local.taking_turns(path, 30):
        assert local.take_lock(path, if_unsure=True) is None
    assert not path.exists()


def test_files_without_numbers_are_told_apart_by_name(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Path, "stat", lambda _: SimpleNamespace(st_dev=1, st_ino=0))
        first, same, other = (location.identity(tmp_path / name) for name in ("a", "sub/../a", "b"))
    assert first == same != other


def test_macos_has_one_name_for_each_case_and_coding_of_accents(monkeypatch):
    monkeypatch.setattr(location, "sys", SimpleNamespace(platform="darwin"))
    assert location.canonical(Path("Caf\u00e9.nii")) == location.canonical(Path("cafe\u0301.NII"))
