"""The file-system calls that make an output appear whole, and survive a crash."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import itertools
import logging
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from poolcli.storage.local import patiently
from poolcli.storage.location import is_empty_folder

log = logging.getLogger(__name__)

_CURRENT_FOLDER = -100
_NO_REPLACE = 4 if sys.platform == "darwin" else 1
_EXCHANGE = 2
_F_BARRIERFSYNC = 85
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM)
_UNLIMITED = 2**63
_CLOCK_SLACK_SECONDS = 60


@functools.cache
def _system_call(platform: str, name: str) -> Any:
    return getattr(ctypes.CDLL(None, use_errno=True), name, None) if sys.platform == platform else None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    if sys.platform == "win32":
        # It flushes only what is open for writing, and opening that as text would cut off a last byte of 26.
        descriptor = os.open(path, os.O_RDWR | os.O_BINARY)
    else:
        descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def flush(path: Path) -> None:
    """Put a file, or a folder's list of names, on the disk."""
    patiently(_fsync, path)
    if sys.platform == "darwin":
        import fcntl

        # Its fsync lets the drive reorder writes. A barrier forbids that, and is far quicker than F_FULLFSYNC.
        with _opened(path) as descriptor:
            try:
                fcntl.fcntl(descriptor, _F_BARRIERFSYNC)
            except OSError as error:
                log.info("%s gets no write barrier: %s.", path, error.strerror)


def _fsync(path: Path) -> None:
    if sys.platform == "win32" and path.is_dir():
        return  # A folder cannot be opened there, and NTFS journals names by itself.
    with _opened(path) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            log.info("%s cannot be flushed: %s.", path, error.strerror)


def flush_tree(path: Path, since: float = 0) -> None:
    """Put all that was written under `path` on the disk. What is older than `since` is there already."""
    if not path.is_dir():
        flush(path)
    elif syncfs := _system_call("linux", "syncfs"):  # One call for the file system beats one a chunk.
        with _opened(path) as descriptor:
            if syncfs(descriptor):
                raise OSError(ctypes.get_errno(), "syncfs")
    else:
        for folder, _, names in os.walk(path):
            for part in (*(Path(folder, name) for name in names), Path(folder)):
                # A file that is gone or busy is a chunk in flight, which is not yet counted as written.
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    if part.stat().st_mtime >= since - _CLOCK_SLACK_SECONDS:
                        _fsync(part)
        flush(path)


def _rename(source: Path, target: Path, flags: int) -> bool:
    """A rename that swaps, or that never replaces. False where the system or the file system lacks it."""
    if rename := _system_call("linux", "renameat2"):
        failed = rename(_CURRENT_FOLDER, bytes(source), _CURRENT_FOLDER, bytes(target), flags)
    elif rename := _system_call("darwin", "renamex_np"):
        failed = rename(bytes(source), bytes(target), flags)
    if rename and not failed:
        return True
    if rename and (number := ctypes.get_errno()) not in _UNSUPPORTED:
        raise OSError(number, os.strerror(number))
    log.info("%s is revealed by plain renames, since there are no others here.", target)
    return False


def exchange(source: Path, target: Path) -> bool:
    """Swap two names in one step, if the system can."""
    return _rename(source, target, _EXCHANGE)


def move_unless_taken(source: Path, target: Path) -> None:
    """Rename, or raise FileExistsError. A folder may take the place of an empty one."""
    taken = FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
    if sys.platform == "win32":  # Its rename never replaces anything.
        if source.is_dir() and is_empty_folder(target):
            target.rmdir()
        patiently(source.rename, target)
    elif source.is_dir():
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


def free_bytes(folder: Path) -> int:
    folder = folder.absolute()
    for existing in itertools.chain([folder], folder.parents):
        with contextlib.suppress(OSError, ValueError):
            usage = shutil.disk_usage(existing)
            # Some network and user-space file systems report no size at all.
            return usage.free if usage.total else _UNLIMITED
    return _UNLIMITED


def boot_name() -> str:
    """Names this machine's page cache: what was written under one name may be lost under another."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return Path("/proc/sys/kernel/random/boot_id").read_text("ascii").strip()
    import socket

    return f"{socket.gethostname()}-{round((time.time() - time.monotonic()) / 60)}"
