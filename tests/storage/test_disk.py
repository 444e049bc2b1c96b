"""Flushing and renaming, on this system and on a mock of macOS."""

import ctypes
import errno
from types import SimpleNamespace

import pytest

from poolcli.storage import disk
from tests.command import posix_only


@pytest.fixture(autouse=True)
def _no_remembered_calls(monkeypatch):
    """Some tests pretend to be on another system."""
    monkeypatch.setattr(disk, "_system_call", disk._system_call.__wrapped__)


def test_flushing_changes_no_byte(tmp_path):
    content = b"\r\n\n\x1a"  # Windows takes the last for the end of a text.
    (tmp_path / "chunk").write_bytes(content)
    disk.flush(tmp_path / "chunk")
    disk.flush_tree(tmp_path)
    assert (tmp_path / "chunk").read_bytes() == content


def test_a_folder_takes_the_place_only_of_an_empty_one(tmp_path, file_system):
    for name in ("new/chunk", "full/mine", "empty"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "file").touch()
    for name in ("full", "file"):
        with pytest.raises(FileExistsError):
            disk.move_unless_taken(tmp_path / "new", tmp_path / name)
    disk.move_unless_taken(tmp_path / "new", tmp_path / "empty")
    assert (tmp_path / "empty/chunk").exists() and (tmp_path / "full/mine").exists()


def test_the_free_space_is_that_of_the_nearest_folder(tmp_path):
    assert 0 < disk.free_bytes(tmp_path / "not" / "yet") < 2**63


@posix_only
def test_macos_flushes_each_file_and_then_sets_one_barrier(tmp_path, monkeypatch):
    events = []
    monkeypatch.setattr(disk, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr("os.fsync", lambda _: events.append("fsync"))
    monkeypatch.setattr("fcntl.fcntl", lambda *_: events.append("barrier"))
    for name in "abc":
        (tmp_path / name).touch()
    disk.flush_tree(tmp_path)
    assert events.count("fsync") > 3 and events.index("barrier") == len(events) - 1


@pytest.mark.parametrize("number", [0, errno.ENOTSUP])
def test_macos_swaps_where_its_file_system_can(tmp_path, monkeypatch, number):
    calls = []

    def renamex_np(*arguments):
        calls.append(arguments)
        ctypes.set_errno(number)
        return -1 if number else 0

    monkeypatch.setattr(disk, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(ctypes, "CDLL", lambda *_, **__: SimpleNamespace(renamex_np=renamex_np))
    assert disk.exchange(tmp_path / "a", tmp_path / "b") == (number == 0)
    assert calls == [(bytes(tmp_path / "a"), bytes(tmp_path / "b"), 2)]
