"""The hidden folder beside an output in which it grows, and from which it appears whole.

A run holds a lock on its workspace, so a later run can tell one left by a kill from one in use. Workspaces
have a few fixed names, which spares a batch from listing a large folder once for every file.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import stat
import time
import zlib
from collections.abc import Sequence
from pathlib import Path

from poolcli.errors import OutputError
from poolcli.run import disk
from poolcli.run.endpoints import PENDING
from poolcli.run.ownership import LOCK, Ownership

_SLOTS = tuple(map(str, range(16)))
_RESUMABLE_SLOT = "resume"
_TURN = "turn"
_REPLACED = "replaced"
_INTENT = "revealing"
"""Lists the files of a commit that takes several steps, so that any run can undo it."""
_LONGEST_STEM = 200
_QUIET_SECONDS, _WRITERS_SECONDS = 0.2, 5


class Workspace:
    def __init__(self, output: Path, names: Sequence[str], *, resumable: bool = False) -> None:
        """`names` are the output's files, in the order to reveal them."""
        self._output = output
        self._parent = output.parent.absolute()
        self._names = names
        self._prefix = _prefix(self._parent / names[-1])
        self._resumable = resumable
        self._ownership: Ownership | None = None
        self._is_unclaimed = self._committed = False
        self.folder = Path(self._prefix + _RESUMABLE_SLOT)

    def open(self) -> None:
        _sweep(self._prefix, _SLOTS if self._resumable else (*_SLOTS, _RESUMABLE_SLOT))
        for slot in (_RESUMABLE_SLOT,) if self._resumable else _SLOTS:
            self.folder = Path(self._prefix + slot)
            if self._take():
                _undo_commit(self.folder, self._prefix)
                (self.folder / PENDING).mkdir(exist_ok=True)
                return
        raise OutputError(
            self._output, f"other runs are writing it. Wait for them or, if none is, remove {self._prefix}*."
        )

    def _take(self) -> bool:
        try:
            self.folder.mkdir()
            self._is_unclaimed = True
        except FileExistsError:
            if not self._resumable or self.folder.is_symlink():
                return False
        self._ownership = Ownership.take(self.folder, if_unsure=True)
        self._is_unclaimed = False
        return self._ownership is not None

    def close(self, *, keep: bool = False) -> None:
        """With `keep`, what is unfinished stays for a later run."""
        try:
            self._tidy(keep)
        except KeyboardInterrupt:
            self._tidy(keep)
            raise
        finally:
            if self._ownership:
                self._ownership.release()
            # One that is in use is never empty. On NFS, neither is one whose removed lock is still open.
            with contextlib.suppress(OSError):
                self.folder.rmdir()

    def _tidy(self, keep: bool) -> None:
        with contextlib.suppress(OSError):
            # An interrupt may have come between making the folder and holding its lock.
            if not (self._ownership or keep or self.folder.is_symlink()):
                self._ownership = Ownership.take(self.folder, if_unsure=self._is_unclaimed)
            if self._ownership and self._ownership.holds():
                if not self._committed:
                    _undo_commit(self.folder, self._prefix)
                    if not (keep or self._resumable):
                        _outlast_writers(self.folder / PENDING)
                if self._committed or not keep:
                    _empty(self.folder)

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
        if not (self._ownership and self._ownership.holds()):
            # Where locks do not reach other machines, a run there takes a live workspace for a leftover.
            raise OutputError(self._output, "its temporary folder was removed meanwhile. Run it again.")
        if len(moves) > 1 or not _move_at_once(*moves[0], replace=replace):
            self._move_in_steps(moves, replace=replace)
        self._committed = True
        if replace:
            with contextlib.suppress(OSError):
                disk.flush(self._parent)

    def _move_in_steps(self, moves: list[tuple[Path, Path]], *, replace: bool) -> None:
        (self.folder / _REPLACED).mkdir(exist_ok=True)
        intent = {pending.name: _stamp(pending) for pending, _ in moves}
        (self.folder / _INTENT).write_text(json.dumps(intent))
        if replace:
            disk.flush(self.folder / _INTENT)
        with disk.turn(Path(self._prefix + _TURN)):
            # The old header goes first, so that it never describes the new data.
            for _, final in reversed(moves):
                if os.path.lexists(final):
                    if not replace:
                        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
                    final.rename(self.folder / _REPLACED / final.name)
            for pending, final in moves:
                disk.move_unless_taken(pending, final)


def sweep(last_file: Path) -> None:
    """Clear up after killed runs, given an output's last file. What --resume can use stays."""
    _sweep(_prefix(last_file), _SLOTS)


def _prefix(last_file: Path) -> str:
    stem = os.fsencode(last_file.name)
    if len(stem) > _LONGEST_STEM:
        stem = b"%08x" % zlib.crc32(stem)
    return os.path.join(last_file.parent, f".{os.fsdecode(stem)}.poolcli-")


def _sweep(prefix: str, slots: Sequence[str]) -> None:
    for name in (prefix + slot for slot in slots):
        if os.path.isdir(name) and not os.path.islink(name):
            with contextlib.suppress(OSError):
                if ownership := Ownership.take(folder := Path(name)):
                    try:
                        _undo_commit(folder, prefix)
                        _empty(folder)
                    finally:
                        ownership.release()
                    folder.rmdir()


def _outlast_writers(pending: Path) -> None:
    """When one chunk's write fails, others are still under way, and would make their folders again."""
    deadline = time.monotonic() + _WRITERS_SECONDS
    while (stores := list(filter(Path.is_dir, pending.glob("*")))) and time.monotonic() < deadline:
        for store in stores:
            shutil.rmtree(store, ignore_errors=True)
        time.sleep(_QUIET_SECONDS)


def _empty(folder: Path) -> None:
    # The lock goes last, or another run could move in while this one is still deleting.
    # Files go first, so that a journal never outlives the chunks that it lists.
    for entry in sorted(folder.iterdir(), key=Path.is_dir):
        if entry.name != LOCK:
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    (folder / LOCK).unlink()


def _move_at_once(pending: Path, final: Path, *, replace: bool) -> bool:
    """False if it takes several steps."""
    if not (replace and os.path.lexists(final)):
        disk.move_unless_taken(pending, final)
    elif pending.is_dir():
        return disk.exchange(pending, final)
    else:
        os.replace(pending, final)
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
    with disk.turn(Path(prefix + _TURN)):
        if os.path.lexists(folder / PENDING / names[-1]) and not os.path.lexists(folder.parent / names[-1]):
            for name, stamp in zip(names, intent.values(), strict=True):
                final = folder.parent / name
                if _stamp(final) == stamp:
                    final.unlink()
                if os.path.lexists(folder / _REPLACED / name):
                    os.replace(folder / _REPLACED / name, final)
    (folder / _INTENT).unlink()
