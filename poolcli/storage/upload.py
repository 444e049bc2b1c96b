"""An output in a bucket, which has no renames. A store opens once its root has its files, so these come last.

A new store is written directly. One that replaces another is written whole into the work folder first, and
copied from there, so that at each moment the bucket holds all of the old store or all of the new.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Self

from poolcli.errors import OutputError, RemoteError, writing
from poolcli.storage.lease import Lease
from poolcli.storage.remote import PENDING, WORK, Url, versions, write_all
from poolcli.storage.server import AT_ONCE
from poolcli.storage.transaction import RESUMABLE_SLOT, Transaction, Workspace

log = logging.getLogger(__name__)

LOCK, _SCRATCH = "lock", "scratch"
# The lock's notes: how the output is being written.
_DIRECT, _ASIDE = "direct", "aside"
# The new store is whole in the work folder, and the old one is losing its markers, or has lost them.
_UNMARKING, _COPYING = "unmarking", "copying"
_REPLACING = (_UNMARKING, _COPYING)


class RemoteTransaction:
    """Like Transaction, for a store that any of the files `markers` marks as whole.

    Files that are written beside `pending` appear beside the store.
    """

    def __init__(
        self, output: Url, markers: Sequence[str], *, resumable: bool = False, memory: int = 0
    ) -> None:
        self._output = output.afresh()
        self._work = self._output / WORK
        self._saved = self._work / RESUMABLE_SLOT
        self._markers = markers
        self._resumable = resumable
        self._memory = memory
        self._committed = False
        self._stack = contextlib.ExitStack()
        self.keeps_work = resumable

    def __enter__(self) -> Self:
        import tempfile

        with contextlib.ExitStack() as stack, writing(self._output):
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="poolcli-")))
            (self.folder / PENDING).mkdir()
            self._lease = Lease(self._work / LOCK)
            stack.callback(self._leave)
            self._begin()
            self._stack = stack.pop_all()
        return self

    def _begin(self) -> None:
        lease, keeps_work = self._lease, self.keeps_work
        if not (lease.is_free() and lease.note not in _REPLACING):
            raise _busy(self._output)
        earlier, exists = lease.note, is_whole(self._output, self._markers)
        way = _ASIDE if exists or (self._resumable and earlier == _ASIDE) else _DIRECT
        self.keeps_work = True  # Nothing is this run's to remove until it has begun.
        if not lease.take(way):
            raise _busy(self._output)
        if way == _DIRECT and not earlier and is_whole(self._output, self._markers):
            self._renew(_ASIDE)  # Another run has finished just now.
        if earlier and self._resumable and earlier == way:
            for name in self._saved.files():
                (self.folder / Path(name).name).write_bytes((self._saved / name).read_bytes())
        elif earlier:
            log.info("Removing what a killed run left in %s.", self._output)
            self._remove(self._work if exists or earlier == _ASIDE else self._output)
        self.keeps_work = keeps_work

    @property
    def pending(self) -> Path:
        return self.folder / PENDING / self._output.name

    @property
    def workspace(self) -> Workspace:
        direct = replace(self._output.afresh(), unfinished=self._output.parts)
        work = self._work.afresh()
        return Workspace(
            self.folder, work / _SCRATCH, direct if self._lease.note == _DIRECT else work / PENDING
        )

    def check_held(self) -> None:
        if not self._lease.is_held:
            raise OutputError(
                self._output, "another run took it over while this one was silent. Wait for that run."
            )

    def _renew(self, note: str | None = None) -> None:
        self._lease.renew(note)
        self.check_held()

    def save(self, file: Path) -> None:
        """Put a file of the private folder where a later run finds it again, on any machine."""
        self.check_held()
        (self._saved / file.name).write_bytes(file.read_bytes())

    def clear(self) -> None:
        """Remove what has been written of the output, and all that was saved."""
        self._renew()
        self._remove(self._own())

    def _own(self) -> Url:
        is_ours = self._lease.note == _DIRECT and not is_whole(self._output, self._markers)
        return self._output if is_ours else self._work

    def _remove(self, folder: Url) -> None:
        """All but the lock. What was saved goes first, so that a journal never outlives its chunks."""
        self._saved.remove_tree()
        if folder == self._output:
            self._output.remove_tree(sparing=f"{WORK}/")
        self._work.remove_tree(sparing=LOCK)

    def commit(self, *, replace: bool) -> None:
        """Reveal the output. Raises FileExistsError if its name has been taken, unless that was foreseen."""
        if (self._lease.note == _ASIDE) != replace and is_whole(self._output, self._markers):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
        beside = self.pending.parent.iterdir()
        write_all((self._output.with_name(path.name), path.read_bytes()) for path in beside)
        self._renew(_UNMARKING if self._lease.note == _ASIDE else None)
        try:
            self._reveal()
        except RemoteError as error:
            if self._lease.note != _COPYING:
                raise
            raise OutputError(
                self._output,
                f"{error.problem} The new store is whole in {self._work / PENDING}, "
                "and the next run for this output puts it in place.",
            ) from None

    def _reveal(self) -> None:
        keys = sorted((self._work / PENDING).files())
        last = sorted((key for key in keys if "/" not in key), key=self._markers.__contains__)
        if self._lease.note in _REPLACING:
            if not set(last) & set(self._markers):
                raise OutputError(self._output, f"{self._work} has lost files. Remove it, and run again.")
            write_all((self._output / name, None) for name in self._markers)
            self._renew(_COPYING)
            self._output.remove_tree(sparing=f"{WORK}/")
            self._copy([key for key in keys if "/" in key])
        for key in last:
            self._copy_file(key)
        if self._lease.note == _COPYING:
            self._renew(_DIRECT)
        self._committed = True

    def _copy(self, keys: Sequence[str]) -> None:
        """Listings give no sizes, so the number of copies at once follows the largest file so far."""
        done, largest, count = 0, 1, 1
        with ThreadPoolExecutor(AT_ONCE) as pool:
            while group := keys[done : done + count]:
                self.check_held()
                largest = max(largest, *pool.map(self._copy_file, group))
                done += count
                count = max(min(2 * count, AT_ONCE, self._memory // (2 * largest)), 1)

    def _copy_file(self, key: str) -> int:
        content = (self._work.afresh() / PENDING / key).read_bytes()
        (self._output / key).write_bytes(content)
        return len(content)

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def _leave(self) -> None:
        lease = self._lease
        stays = not self._committed and (self.keeps_work or lease.note in _REPLACING)
        try:
            if lease.is_held and not stays and (self._committed or lease.renew()):
                self._remove(self._work if self._committed else self._own())
            lease.release(keep_note=stays)
        except RemoteError as error:
            log.info("%s stays until the next run: %s", self._work, error)
        finally:
            lease.stop()

    def sweep(self) -> None:
        """Finish for a run that stopped during its commit or after it. Other leftovers wait for a new run."""
        self._lease = lease = Lease(self._work / LOCK)
        is_due = lease.note in _REPLACING or (lease.note == _DIRECT and is_whole(self._output, self._markers))
        if not (is_due and lease.is_free() and lease.exists and lease.take(lease.note)):
            return
        log.info("Completing what a stopped run left in %s.", self._output)
        try:
            self._complete()
        finally:
            self._leave()

    def _complete(self) -> None:
        """A store that opens is never removed here: it may have been put back since the run stopped."""
        note = self._lease.note
        if note in _REPLACING and not is_whole(self._output, self._markers):
            self._reveal()
        elif note == _UNMARKING:
            self.keeps_work = True
            self._renew(_ASIDE)  # As if it had stopped before its commit.
        elif note == _COPYING and not self._has_pending_root():
            raise OutputError(
                self._output,
                f"a run stopped while replacing it, and another store has been put there since. "
                f"To keep that store, remove {self._work}/. Some of the run's chunks may lie in it.",
            )
        else:
            self._renew(_DIRECT)  # What it was compared with is about to go.
            self._committed = True

    def _has_pending_root(self) -> bool:
        output, pending = self._output.afresh(), self._work.afresh() / PENDING
        names = {*self._markers, *(key for key in pending.files() if "/" not in key)}
        return all((output / name).read() == (pending / name).read() for name in names)


AnyTransaction = Transaction | RemoteTransaction


def is_whole(store: Url, markers: Sequence[str]) -> bool:
    return any(version is not None for version in versions(store / name for name in markers))


def is_begun(store: Url) -> bool:
    """Whether a run has claimed the name, so that what lies there is no stranger's."""
    return Lease(store / WORK / LOCK).note in (_DIRECT, *_REPLACING)


def _busy(output: Url) -> OutputError:
    return OutputError(output, "another run is writing it. Wait for that run, or choose another name.")
