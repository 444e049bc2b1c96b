"""The hidden folder beside an output in which it grows, and from which it appears whole.

A run holds a lock on its workspace, so a later run can tell one left by a kill from one in use. Workspaces
have a few fixed names, which spares a batch from listing a large folder once for every file.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path

from poolcli.engine import disk
from poolcli.engine.endpoints import PENDING
from poolcli.errors import OutputError

_SLOTS = [*map(str, range(16)), "resume"]
_LOCK = "lock"
_REPLACED = "replaced"
_LONGEST_STEM = 200


class Workspace:
    def __init__(self, output: Path, names: Sequence[str], *, resumable: bool = False) -> None:
        """`names` are the output's files, in the order to reveal them."""
        self._output = output
        self._parent = output.parent.absolute()
        self._names = names
        self._resumable = resumable
        self._lock: int | None = None
        self._committed = False
        self.folder = self._slot(_SLOTS[-1])

    def _slot(self, slot: str) -> Path:
        stem = os.fsencode(self._names[-1])
        if len(stem) > _LONGEST_STEM:
            stem = b"%08x" % zlib.crc32(stem)
        return self._parent / f".{os.fsdecode(stem)}.poolcli-{slot}"

    def open(self) -> None:
        for slot in _SLOTS[: -1 if self._resumable else None]:
            self._sweep(self._slot(slot))
        for slot in _SLOTS[-1:] if self._resumable else _SLOTS[:-1]:
            self.folder = self._slot(slot)
            if self._take():
                self._restore(self.folder)
                (self.folder / PENDING).mkdir(exist_ok=True)
                return
        raise OutputError(self._output, "other runs are writing it. Wait for them, or choose another name.")

    def _take(self) -> bool:
        try:
            self.folder.mkdir()
        except FileExistsError:
            if not self._resumable:
                return False
        self._lock, _ = _acquire(self.folder)
        return self._lock is not None

    def _sweep(self, folder: Path) -> None:
        if folder.is_dir() and not folder.is_symlink():
            with contextlib.suppress(OSError):
                lock, is_certain = _acquire(folder)
                if lock is not None:
                    self._release(folder, lock, remove=is_certain)

    def _restore(self, folder: Path) -> None:
        """Put back an earlier output that was set aside by a commit which never finished."""
        aside = folder / _REPLACED
        if aside.is_dir() and os.path.lexists(folder / PENDING / self._names[-1]):
            is_untouched = not os.path.lexists(self._parent / self._names[-1])
            for name in self._names:
                if is_untouched and os.path.lexists(aside / name):
                    os.replace(aside / name, self._parent / name)

    def _release(self, folder: Path, lock: int, *, remove: bool) -> None:
        try:
            if remove:
                self._restore(folder)
                # The lock goes last, or another run could move in while this one is still deleting.
                for entry in folder.iterdir():
                    if entry.name != _LOCK:
                        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
                (folder / _LOCK).unlink()
        finally:
            os.close(lock)
        if remove:
            folder.rmdir()

    def close(self, *, keep: bool = False) -> None:
        """With `keep`, what is unfinished stays for a later run."""
        lock, self._lock = self._lock, None
        with contextlib.suppress(OSError):
            if lock is not None:
                self._release(self.folder, lock, remove=self._committed or not keep)
            else:
                self.folder.rmdir()  # Made but not yet locked. One that is in use is never empty.

    def commit(self, *, replace: bool) -> None:
        """Reveal the output. Without `replace`, raises FileExistsError if its name has been taken."""
        moves = [(self.folder / PENDING / name, self._parent / name) for name in self._names]
        replacing = replace and any(os.path.lexists(final) for _, final in moves)
        if replacing:
            for pending, _ in moves:
                disk.flush_tree(pending)
        with disk.folder_lock(self._parent) if len(moves) > 1 else contextlib.nullcontext():
            if replace:
                self._replace(moves)
            else:
                _reveal(moves)
        self._committed = True
        if replacing:
            with contextlib.suppress(OSError):
                disk.flush(self._parent)

    def _replace(self, moves: list[tuple[Path, Path]]) -> None:
        pending, final = moves[0]
        if len(moves) == 1 and not pending.is_dir():
            os.replace(pending, final)
        elif len(moves) > 1 or not (os.path.lexists(final) and disk.exchange(pending, final)):
            # The old header goes first, so that it never describes the new data.
            (self.folder / _REPLACED).mkdir(exist_ok=True)
            for _, final in reversed(moves):
                if os.path.lexists(final):
                    final.rename(self.folder / _REPLACED / final.name)
            _reveal(moves)


def _reveal(moves: list[tuple[Path, Path]]) -> None:
    if any(os.path.lexists(final) for _, final in moves):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
    try:
        for pending, final in moves:
            disk.move_unless_taken(pending, final)
    except BaseException:
        if os.path.lexists(moves[-1][0]):
            for pending, final in moves[:-1]:
                if not os.path.lexists(pending):
                    final.rename(pending)
        raise


def _acquire(folder: Path) -> tuple[int | None, bool]:
    """The descriptor that holds a workspace's lock, unless it is in use; and whether locks work here."""
    try:
        lock = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    except FileNotFoundError:
        return None, True
    taken = disk.try_lock(lock)
    with contextlib.suppress(FileNotFoundError):
        # Whoever held it before may have removed it since it was opened.
        if taken is not False and os.path.samestat(os.fstat(lock), (folder / _LOCK).stat()):
            return lock, taken is True
    os.close(lock)
    return None, True
