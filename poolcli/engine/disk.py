"""The file-system calls that make an output appear whole, and survive a crash."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

_CURRENT_FOLDER = -100
_NO_REPLACE, _EXCHANGE = 1, 2
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM)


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
    """Rename, or raise FileExistsError."""
    if _rename(source, target, _NO_REPLACE):
        return
    try:
        os.link(source, target)
    except OSError:  # It exists, it is a folder, or the file system has no links.
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from None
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
def folder_lock(folder: Path) -> Iterator[None]:
    """Wait for other runs' turn at a folder, where the file system allows."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            fcntl.flock(stack.enter_context(opened(folder)), fcntl.LOCK_EX)
        yield


def free_bytes(folder: Path) -> int:
    existing = next(parent for parent in (folder.absolute(), *folder.absolute().parents) if parent.exists())
    usage = os.statvfs(existing)
    # Some network and user-space file systems report no size at all.
    return usage.f_bavail * usage.f_frsize if usage.f_blocks else 2**63
