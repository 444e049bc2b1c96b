"""What differs between Linux, macOS and Windows: reading in place, locks, trust and the machine's size."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import logging
import math
import os
import signal
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_SECONDS = (0.001, 0.01, 0.05, 0.1, 0.2, 0.4, 0.8) if sys.platform == "win32" else ()

if sys.platform == "win32":
    import ctypes
    import msvcrt

    # Windows has one position for each descriptor, and no call that reads or writes beside it.
    _position_locks = [threading.Lock() for _ in range(64)]

    @contextlib.contextmanager
    def _at(descriptor: int, offset: int, mode: str) -> Iterator[io.FileIO]:
        with _position_locks[descriptor % 64], io.FileIO(descriptor, mode, closefd=False) as file:
            position = file.tell()  # A buffered file on this descriptor counts on it.
            file.seek(offset)
            try:
                yield file
            finally:
                file.seek(position)

    def _read_some(descriptor: int, view: memoryview, offset: int) -> int:
        with _at(descriptor, offset, "r") as file:
            return file.readinto(view)

    def _write_some(descriptor: int, view: memoryview, offset: int) -> int:
        with _at(descriptor, offset, "w") as file:
            return file.write(view)

    def _lock(descriptor: int) -> None:
        # Locked bytes cannot be read, so it is one far past the content.
        with _at(descriptor, 2**30, "w"):
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

    def is_private(status: os.stat_result) -> bool:
        """Windows shows no owner or mode here. A user's own cache folder is private by default."""
        return True

    _kernel32 = ctypes.WinDLL("kernel32")
    _kernel32.CreateFileW.restype = ctypes.c_ssize_t
    _READ_ATTRIBUTES, _SHARE_ALL, _OPEN_EXISTING, _FOLDERS_TOO, _BASIC_INFO = 0x80, 7, 3, 0x2000000, 0
    _TICKS_BEFORE_1970 = 116_444_736 * 10**9

    def change_time(path: Path | str, status: os.stat_result) -> int:
        """When a file or its attributes last changed, in nanoseconds. Here, st_ctime is when it was made."""
        opened = _kernel32.CreateFileW(
            str(path), _READ_ATTRIBUTES, _SHARE_ALL, None, _OPEN_EXISTING, _FOLDERS_TOO, None
        )
        info = (
            ctypes.c_int64 * 5
        )()  # The times of creation, access, writing and change, and the attributes.
        if opened != -1:
            handle = ctypes.c_void_p(opened)
            _kernel32.GetFileInformationByHandleEx(handle, _BASIC_INFO, info, ctypes.sizeof(info))
            _kernel32.CloseHandle(handle)
        return (info[3] - _TICKS_BEFORE_1970) * 100 if info[3] else status.st_mtime_ns  # FAT keeps none.

else:
    import fcntl

    _MOST_BYTES = 2**30  # macOS refuses a call of 2 GiB or more.

    def _read_some(descriptor: int, view: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(descriptor, [view[:_MOST_BYTES]], offset)
        # A Python that was built for macOS 10 lacks it. Small pieces keep the copy within the memory limit.
        data = os.pread(descriptor, min(len(view), 2**18), offset)
        view[: len(data)] = data
        return len(data)

    def _write_some(descriptor: int, view: memoryview, offset: int) -> int:
        return os.pwrite(descriptor, view[:_MOST_BYTES], offset)

    def _lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def is_private(status: os.stat_result) -> bool:
        """Whether only this user and the administrator can write a file or folder."""
        return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)

    def change_time(path: Path | str, status: os.stat_result) -> int:
        """When a file or its attributes last changed, in nanoseconds."""
        return status.st_ctime_ns


def read_into(descriptor: int, view: memoryview, offset: int) -> int:
    """Fill `view` from `offset` on, from any thread. Returns the bytes read: fewer only at the file's end."""
    done = 0
    while done < len(view) and (count := _read_some(descriptor, view[done:], offset + done)):
        done += count
    return done


def read_at(descriptor: int, length: int, offset: int) -> bytearray:
    content = bytearray(length)
    del content[read_into(descriptor, memoryview(content), offset) :]
    return content


def write_at(descriptor: int, data: bytes | bytearray | memoryview, offset: int) -> None:
    view, done = memoryview(data), 0
    while done < len(view):
        done += _write_some(descriptor, view[done:], offset + done)


def patiently(call: Callable[..., T], *arguments: object) -> T:
    """Windows refuses to move or remove an open file, and virus scanners open each new one for a moment."""
    for seconds in _RETRY_SECONDS:
        try:
            return call(*arguments)
        except PermissionError as error:
            log.info("Trying again: %s.", error)
            time.sleep(seconds)
    return call(*arguments)


def may_be_in_use(error: OSError) -> bool:
    """Whether a file may have been refused only because another program has it open."""
    return sys.platform == "win32" and isinstance(error, PermissionError)


def is_closed_pipe(error: OSError) -> bool:
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and error.errno == errno.EINVAL)


# Every run takes a lock, and importing filelock would add 30 ms to each.
def take_lock(path: Path, *, if_unsure: bool) -> io.FileIO | None:
    """The lock's file, open and held until it is closed or the process ends. None if another holds it.

    On a file system without locks it is taken if this call made the file, or `if_unsure`.
    """
    flags = os.O_RDWR | getattr(os, "O_NOFOLLOW", 0)
    with contextlib.ExitStack() as unless_taken:
        try:
            descriptor, is_new = patiently(os.open, path, flags | os.O_CREAT | os.O_EXCL, 0o666), True
        except FileExistsError:
            try:
                descriptor, is_new = patiently(os.open, path, flags), False
            except FileNotFoundError:  # Its holder has just let go.
                return None
        file = unless_taken.enter_context(io.FileIO(descriptor, "r+"))
        try:
            _lock(descriptor)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                return None
            log.info("%s cannot be locked (%s), so its presence stands for the lock.", path, error.strerror)
            if not (is_new or if_unsure):
                return None
        if not is_still_at(file, path):
            return None
        unless_taken.pop_all()
        return file


@contextlib.contextmanager
def taking_turns(marker: Path, patience: float) -> Iterator[None]:
    """Keep out other processes that use `marker`, but wait for them no longer than `patience` seconds."""
    deadline = time.monotonic() + patience
    file = None
    try:
        while not (file := take_lock(marker, if_unsure=False)):
            if time.monotonic() > deadline:
                raise TimeoutError(errno.ETIMEDOUT, "another process holds it")
            time.sleep(0.005)
    except OSError as error:
        log.info("Going on without the lock %s: %s.", marker, error.strerror)
    try:
        yield
    finally:
        if file:
            release(file, marker)


def is_still_at(file: io.FileIO, path: Path) -> bool:
    """Whoever held a lock before may have removed its file since it was opened."""
    try:
        return not file.closed and os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def release(file: io.FileIO, path: Path) -> None:
    """Close a locked file and remove it. Windows removes only a closed file, and none that another has open."""
    with contextlib.closing(file), contextlib.suppress(OSError):
        if sys.platform == "win32":
            file.close()
        path.unlink()


def expand_wildcards(words: Sequence[str]) -> list[str]:
    """The command line as a Unix shell would pass it. On Windows that is left to the program."""
    if sys.platform != "win32":
        return list(words)
    import glob

    expanded = []
    for word in words:
        if word.startswith(("~/", "~\\")):
            word = os.path.expanduser(word)
        if word.endswith('"') and word.count('"') == 1:  # So "my slices\" arrives, and no name holds a quote.
            word = word[:-1] + os.sep
        # A name there cannot hold * or ?, but may well hold brackets.
        matches = glob.glob(word.replace("[", "[[]")) if "*" in word or "?" in word else []
        expanded += sorted(matches) or [word]
    return expanded


def decode_names(content: bytes) -> str:
    """The text of a list of file names, as this system's tools write one."""
    try:
        return os.fsdecode(content)
    except UnicodeDecodeError:
        # Only on Windows, where `dir /b` writes the console's code page and other programs the system's.
        readings = [content.decode(code_page, "replace") for code_page in ("oem", "mbcs")]
        return max(
            readings, key=lambda text: sum(os.path.lexists(line.strip(' "')) for line in text.splitlines())
        )


def stop_signals() -> list[signal.Signals]:
    """Those by which this system asks a process to stop."""
    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


def can_fork() -> bool:
    """Whether a copy of this process would work: on Linux, while it has one thread, counting those of libraries."""
    with contextlib.suppress(OSError):
        return sys.platform == "linux" and len(os.listdir("/proc/self/task")) == 1
    return False


@contextlib.contextmanager
def shielding_children(start_method: str) -> Iterator[None]:
    """Processes that are started meanwhile never feel Ctrl-C, which would show a traceback while they load."""
    if sys.platform == "win32":
        yield
        return
    if start_method == "spawn":
        from multiprocessing import resource_tracker

        resource_tracker.ensure_running()  # Its own start would lift the mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def cache_folder() -> Path:
    if chosen := os.environ.get("POOLCLI_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("poolcli", appauthor=False)


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cpus, _container_quota() or cpus)


@functools.cache
def _container_quota() -> int | None:
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    return None
