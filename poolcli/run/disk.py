"""The file-system calls that make an output appear whole, and survive a crash."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

_CURRENT_FOLDER = -100
_NO_REPLACE, _EXCHANGE = 1, 2
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM)
_UNLIMITED = 2**63

LONGEST_TURN_SECONDS = 5.0
"""A turn that lasts longer is that of a run which was killed."""


@contextlib.contextmanager
def opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def flush(path: Path) -> None:
    """Put a file, or a folder's list of names, on the disk."""
    with opened(path) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise


def flush_tree(path: Path) -> None:
    """Put all that was written under `path` on the disk. One call for the file system beats one a chunk."""
    library = ctypes.CDLL(None, use_errno=True)
    if not path.is_dir():
        flush(path)
    elif hasattr(library, "syncfs"):
        with opened(path) as descriptor:
            if library.syncfs(descriptor):
                raise OSError(ctypes.get_errno(), "syncfs")
    else:
        os.sync()


def _rename(source: Path, target: Path, flags: int) -> bool:
    """Linux's renameat2. False where the system or the file system lacks it."""
    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if rename and rename(_CURRENT_FOLDER, bytes(source), _CURRENT_FOLDER, bytes(target), flags) == 0:
        return True
    if rename and (number := ctypes.get_errno()) not in _UNSUPPORTED:
        raise OSError(number, os.strerror(number))
    return False


def exchange(source: Path, target: Path) -> bool:
    """Swap two names in one step, if the system can."""
    return _rename(source, target, _EXCHANGE)


def move_unless_taken(source: Path, target: Path) -> None:
    """Rename, or raise FileExistsError. A folder may take the place of an empty one."""
    taken = FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
    if source.is_dir():
        try:
            source.rename(target)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.ENOTDIR):
                raise taken from None
            raise
    elif not _rename(source, target, _NO_REPLACE):
        try:
            os.link(source, target)
        except OSError:  # It exists, or the file system has no links.
            if os.path.lexists(target):
                raise taken from None
            source.rename(target)


def try_lock(descriptor: int) -> bool | None:
    """Take a lock that ends with the process. False if another holds it, None where there are no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


@contextlib.contextmanager
def turn(marker: Path) -> Iterator[None]:
    """Keep other runs out for a few renames. Making a folder is atomic on every file system, unlike a lock."""
    deadline = time.monotonic() + LONGEST_TURN_SECONDS
    while time.monotonic() < deadline:
        try:
            marker.mkdir()
        except FileExistsError:
            time.sleep(0.005)
            continue
        except OSError:
            pass  # A full disk must not keep an earlier output from being put back.
        break
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            marker.rmdir()


def free_bytes(folder: Path) -> int:
    for existing in (folder.absolute(), *folder.absolute().parents):
        with contextlib.suppress(OSError, ValueError):
            usage = os.statvfs(existing)
            # Some network and user-space file systems report no size at all.
            return usage.f_bavail * usage.f_frsize if usage.f_blocks else _UNLIMITED
    return _UNLIMITED
