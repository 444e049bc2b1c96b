"""An output grows in a hidden folder beside it, and appears from there whole or not at all.

A run holds a lock on that folder, so a later run can tell one left by a kill from one in use. The folders
have a few fixed names, which spares a batch from listing a large folder once for every file.
"""

from __future__ import annotations

import contextlib
import errno
import io
import json
import logging
import os
import shutil
import stat
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from poolcli.errors import OutputError, writing
from poolcli.storage import disk, local
from poolcli.storage.remote import PENDING, WORK, AnyPath, Url

log = logging.getLogger(__name__)

LOCK = "lock"
_SLOTS = tuple(map(str, range(16)))
RESUMABLE_SLOT = "resume"
_REPLACED = "replaced"
_INTENT = "revealing"
"""Lists the files of a commit that takes several steps, so that any run can undo it."""
_LONGEST_STEM = 32 if sys.platform == "win32" else 200  # A whole path may be limited to 260 characters there.
_LONGEST_TURN_SECONDS = 5.0


class Workspace(NamedTuple):
    """Where a run may write until its commit."""

    private: Path
    """On this machine, for spools and the journal."""
    shared: AnyPath
    """For scratch arrays, which every worker reaches."""
    pending: AnyPath
    """The output."""


class Transaction:
    """Creates or replaces the files `names` beside `output`, revealing them in that order.

    The files `removed` beside it go with the same commit, which must be one that replaces.
    """

    def __init__(
        self, output: Path, names: Sequence[str], *, removed: Sequence[str] = (), resumable: bool = False
    ) -> None:
        self._output = output
        self._parent = output.parent.absolute()
        self._names = names
        self._removed = removed
        self._prefix = _prefix(self._parent / names[-1])
        self._resumable = resumable
        self._lock: io.FileIO | None = None
        self._committed = False
        self.folder = Path(self._prefix + RESUMABLE_SLOT)
        self.keeps_work = resumable
        """Whether the folder stays, for a later run, if there is no commit."""

    @property
    def pending(self) -> Path:
        """Where to write the output."""
        return self.folder / PENDING / self._output.name

    @property
    def workspace(self) -> Workspace:
        return Workspace(self.folder, self.folder, self.pending)

    def __enter__(self) -> Self:
        try:
            with writing(self._output):
                self._begin()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _begin(self) -> None:
        _sweep(self._prefix)
        for slot in (RESUMABLE_SLOT,) if self._resumable else _SLOTS:
            self.folder = Path(self._prefix + slot)
            try:
                self.folder.mkdir()
            except FileExistsError:
                if not self._resumable or self.folder.is_symlink():
                    continue
            with contextlib.suppress(FileNotFoundError):  # Another run took it for a leftover.
                self._lock = local.take_lock(self.folder / LOCK, if_unsure=self._resumable)
            if self._lock:
                _undo_commit(self.folder, self._prefix)
                (self.folder / PENDING).mkdir(exist_ok=True)
                return
        raise OutputError(
            self._output, f"other runs are writing it. Wait for them or, if none is, remove {self._prefix}*."
        )

    def __exit__(self, *error: object) -> None:
        try:
            self._tidy()
        except KeyboardInterrupt:
            self._tidy()
            raise
        finally:
            if self._lock:
                self._lock.close()
            # One that is in use is never empty. On NFS, neither is one whose removed lock is still open.
            with contextlib.suppress(OSError):
                self.folder.rmdir()

    def _tidy(self) -> None:
        try:
            if self._lock is None:  # An interrupt may have come between making the lock and holding it.
                _sweep(self._prefix)
            elif local.is_still_at(self._lock, self.folder / LOCK):
                if not self._committed:
                    self._undo()
                if self._committed or not self.keeps_work:
                    _empty(self.folder, self._lock)
        except OSError as error:
            log.info("%s stays until the next run: %s.", self.folder, error)

    def _undo(self) -> None:
        _undo_commit(self.folder, self._prefix)

    def _check_held(self) -> None:
        if not (self._lock and local.is_still_at(self._lock, self.folder / LOCK)):
            # Where locks do not reach other machines, a run there takes a live folder for a leftover.
            raise OutputError(self._output, "its temporary folder was removed meanwhile. Run it again.")

    def commit(self, *, replace: bool) -> None:
        """Reveal the output. Without `replace`, raises FileExistsError if its name has been taken."""
        moves = [(self.folder / PENDING / name, self._parent / name) for name in self._names]
        for pending, final in moves if replace else ():
            with contextlib.suppress(OSError):  # What was private stays so.
                if pending.is_dir() == final.is_dir() and not final.is_symlink():
                    pending.chmod(stat.S_IMODE(final.stat().st_mode) | stat.S_IRUSR | stat.S_IWUSR)
        # A resumable store gives up its journal here, and would read lost chunks as zeros.
        if replace or self._resumable:
            for pending, _ in moves:
                disk.flush_tree(pending)
        self._check_held()
        try:
            if len(moves) > 1 or self._removed or not _move_at_once(*moves[0], replace=replace):
                self._move_in_steps(moves, replace=replace)
        except OSError as error:
            if not (replace and local.may_be_in_use(error)):
                raise
            raise OutputError(
                self._output, "it is open in another program, or read-only. Close it, or choose another name."
            ) from error
        self._committed = True
        if replace:
            with contextlib.suppress(OSError):
                disk.flush(self._parent)

    def _move_in_steps(self, moves: list[tuple[Path, Path]], *, replace: bool) -> None:
        (self.folder / _REPLACED).mkdir(exist_ok=True)
        intent = dict.fromkeys(self._removed) | {pending.name: _stamp(pending) for pending, _ in moves}
        (self.folder / _INTENT).write_text(json.dumps(intent), "ascii")
        if replace:
            disk.flush(self.folder / _INTENT)
        with _turn(self._prefix):
            # The old header goes first, so that it never describes the new data.
            for final in (self._parent / name for name in reversed(intent)):
                if os.path.lexists(final):
                    if not replace:
                        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
                    local.patiently(final.rename, self.folder / _REPLACED / final.name)
            for pending, final in moves:
                disk.move_unless_taken(pending, final)


def resumable_folder(last_file: AnyPath) -> AnyPath:
    """Where a resumable transaction keeps its work, given the output's last file."""
    if isinstance(last_file, Url):
        return last_file.afresh() / WORK / RESUMABLE_SLOT
    return Path(_prefix(last_file) + RESUMABLE_SLOT)


def sweep(last_file: Path) -> None:
    """Clear up after killed runs, given an output's last file. What --resume can use stays."""
    _sweep(_prefix(last_file))


def _prefix(last_file: Path) -> str:
    stem = os.fsencode(last_file.name)
    if len(stem) > _LONGEST_STEM:
        stem = b"%08x" % zlib.crc32(stem)
    return os.path.join(last_file.parent, f".{os.fsdecode(stem)}.poolcli-")


def _turn(prefix: str) -> contextlib.AbstractContextManager[None]:
    """Keeps other runs for this output away during a few renames."""
    return local.taking_turns(Path(prefix + "revealing"), _LONGEST_TURN_SECONDS)


def _sweep(prefix: str) -> None:
    for name in (prefix + slot for slot in _SLOTS):
        if os.path.isdir(name) and not os.path.islink(name):
            folder = Path(name)
            try:
                if lock := local.take_lock(folder / LOCK, if_unsure=False):
                    log.info("Removing %s, which a killed run left.", folder)
                    with lock:
                        _undo_commit(folder, prefix)
                        _empty(folder, lock)
                    folder.rmdir()
            except OSError as error:
                log.info("%s cannot be removed: %s.", folder, error)


def _empty(folder: Path, lock: io.FileIO) -> None:
    # The lock goes last, or another run could move in while this one is still deleting.
    # Files go first, so that a journal never outlives the chunks that it lists.
    for entry in sorted(folder.iterdir(), key=Path.is_dir):
        if entry.name != LOCK:
            local.patiently(shutil.rmtree if entry.is_dir() else os.unlink, entry)
    local.release(lock, folder / LOCK)


def _move_at_once(pending: Path, final: Path, *, replace: bool) -> bool:
    """False if it takes several steps."""
    if not (replace and os.path.lexists(final)):
        disk.move_unless_taken(pending, final)
    elif pending.is_dir():
        return disk.exchange(pending, final)
    else:
        local.patiently(os.replace, pending, final)
    return True


def _stamp(path: Path) -> list[int] | None:
    """What tells a file from another of its name, and survives a rename."""
    try:
        status = path.lstat()
    except FileNotFoundError:
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def _undo_commit(folder: Path, prefix: str) -> None:
    """If a commit stopped before its last file, withdraw the others and put back what it set aside."""
    try:
        intent = json.loads((folder / _INTENT).read_bytes())
    except (FileNotFoundError, ValueError):  # Nothing moves before it is whole.
        return
    names = [os.path.basename(name) for name in intent]
    with _turn(prefix):
        if os.path.lexists(folder / PENDING / names[-1]) and not os.path.lexists(folder.parent / names[-1]):
            for name, stamp in zip(names, intent.values(), strict=True):
                final = folder.parent / name
                if stamp and _stamp(final) == stamp:
                    final.unlink()
                if os.path.lexists(folder / _REPLACED / name):
                    local.patiently(os.replace, folder / _REPLACED / name, final)
    (folder / _INTENT).unlink()
