"""An output appears whole or not at all, whichever step fails and whatever the file system lacks."""

import errno
import itertools
import os
import sys
import threading
from pathlib import Path

import pytest

from poolcli.errors import OutputError
from poolcli.storage import disk, local, transaction
from poolcli.storage.remote import PENDING
from poolcli.storage.transaction import Transaction
from tests.command import posix_only, windows_only
from tests.readers import snapshot
from tests.storage.support import unsupported, visible

NAMES = ["o.npy", "o.hdr", "o.zarr"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(transaction, "_LONGEST_TURN_SECONDS", 0.05)
    return tmp_path


def files_of(name):
    return ["o.img", "o.hdr"] if name == "o.hdr" else [name]


def write(output, content, *, replace=False):
    """A file, a pair or a store, as its name says."""
    with Transaction(output, files_of(output.name)) as begun:
        for name in files_of(output.name):
            path = begun.folder / PENDING / name
            if path.suffix == ".zarr":
                path.mkdir()
            (path / "chunk" if path.is_dir() else path).write_text(content)
        begun.commit(replace=replace)


def contents(folder):
    return {content for content in snapshot(folder).values() if content is not None}


def test_a_replacement_reaches_the_disk_first_and_its_header_comes_last(here, monkeypatch):
    write(here / "o.hdr", "old")
    events = []
    monkeypatch.setattr(disk, "flush", lambda path: events.append(("flush", path.name)))
    move = disk.move_unless_taken
    monkeypatch.setattr(
        disk, "move_unless_taken", lambda *paths: events.append(paths[1].name) or move(*paths)
    )
    write(here / "o.hdr", "new", replace=True)
    expected = [("flush", "o.img"), ("flush", "o.hdr"), "o.img", "o.hdr"]
    assert [event for event in events if event in expected] == expected


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "failure", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()], ids=["full", "ctrl-c"]
)
def test_a_failure_at_any_step_leaves_the_old_output_or_the_new(here, file_system, name, earlier, failure):
    def failing(real, calls, nth):
        def call(*arguments, **keywords):
            if next(calls) == nth:
                raise failure
            return real(*arguments, **keywords)

        return call

    for nth in itertools.count():
        (folder := here / str(nth)).mkdir()
        if earlier:
            write(folder / name, "old")
        before, calls = snapshot(folder), itertools.count()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(disk, "flush_tree", lambda _: None)
            steps = [(os, each) for each in ("mkdir", "rename", "replace", "link", "open")]
            for owner, step in [*steps, (disk, "_rename"), (disk, "flush_tree"), (Path, "write_text")]:
                patch.setattr(owner, step, failing(getattr(owner, step), calls, nth))
            try:
                write(folder / name, "new", replace=earlier)
                failed = False
            except (type(failure), OutputError):
                failed = True
        after = snapshot(folder)
        shown = [content for content in visible(after).values() if content]
        assert shown == [b"new"] * len(files_of(name)) or (failed and after == before), nth
        if next(calls) <= nth:
            assert after == visible(after) and nth > 3
            break


def test_a_live_run_s_folder_is_spared_and_a_dead_one_s_is_not(here):
    with Transaction(here / "o.npy", ["o.npy"]) as live, Transaction(here / "o.npy", ["o.npy"]) as dead:
        dead._lock.close()
        write(here / "o.npy", "new")
        assert list(here.glob(".*")) == [live.folder]


def test_without_locks_no_folder_is_taken_for_a_leftover(here, monkeypatch):
    monkeypatch.setattr(local, "_lock", unsupported)
    with Transaction(here / "o.npy", ["o.npy"]) as live:
        write(here / "o.npy", "new")
        assert list(here.glob(".*")) == [live.folder]


@posix_only
def test_a_run_whose_folder_was_taken_over_reveals_nothing(here, monkeypatch):
    monkeypatch.setattr(local, "_lock", lambda _: None)  # As locks that do not reach other machines.
    first = Transaction(here / "o.npy", ["o.npy"]).__enter__()
    with Transaction(here / "o.npy", ["o.npy"]) as second:
        second.pending.write_text("half")
        with pytest.raises(OutputError, match="removed meanwhile"):
            first.commit(replace=False)
        first.__exit__()
        assert not Path("o.npy").exists() and second.pending.exists()


@pytest.mark.parametrize("name", NAMES)
def test_a_name_that_was_taken_meanwhile_is_kept(here, file_system, name):
    write(here / name, "old")
    with pytest.raises(FileExistsError):
        write(here / name, "new")
    assert contents(here) == {b"old"}


@windows_only
@pytest.mark.parametrize("name", NAMES)
def test_an_output_that_is_open_elsewhere_stays_whole(here, monkeypatch, name):
    monkeypatch.setattr(local, "_RETRY_SECONDS", (0,))
    write(here / name, "old")
    before = snapshot(here)
    held = here / ("o.zarr/chunk" if name == "o.zarr" else files_of(name)[0])
    with held.open("rb"):
        try:
            write(here / name, "new", replace=True)
        except OutputError as error:
            assert "open in another program" in str(error)
            assert snapshot(here) == before
        else:  # Unlike Windows, Wine renames a folder that has an open file in it.
            assert (here / "o.zarr/chunk").read_text() == "new"
    write(here / name, "newer", replace=True)
    assert contents(here) == {b"newer"}


def test_a_file_that_is_open_for_a_moment_is_waited_for(here):
    write(here / "o.npy", "old")
    scanner = threading.Timer(0.1, (here / "o.npy").open("rb").close)
    scanner.start()
    write(here / "o.npy", "new", replace=True)
    scanner.join()
    assert snapshot(here) == {"o.npy": b"new"}


def test_a_long_name_is_not_repeated_in_full_on_the_way(here):
    name = "x" * (90 if sys.platform == "win32" else 251) + ".npy"
    with Transaction(here / name, [name]) as begun:
        assert len(begun.folder.name) < 50
        begun.pending.write_text("new")
        begun.commit(replace=False)
    assert snapshot(here) == {name: b"new"}
