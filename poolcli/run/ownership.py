"""Which run a workspace belongs to: by a lock or, on a file system without locks, by a signature."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import BinaryIO

from poolcli.run import disk

LOCK = "lock"


class Ownership:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self._is_signed = False

    @classmethod
    def take(cls, folder: Path, *, if_unsure: bool = False) -> Ownership | None:
        """None if the folder is in use or gone. `if_unsure` takes one whose use cannot be told."""
        try:
            file = open(folder / LOCK, "r+b", buffering=0, opener=_create)  # noqa: SIM115
        except FileNotFoundError:
            return None
        own = cls(folder / LOCK, file)
        with contextlib.ExitStack() as unless_taken:
            unless_taken.enter_context(file)
            is_free = disk.try_lock(file.fileno())
            if is_free is None:
                has_ended = _has_ended(file.read(1024))
                if is_free := (if_unsure if has_ended is None else has_ended):
                    own._sign()
            # Whoever held it before may have removed it since it was opened.
            if not (is_free and own.holds()):
                return None
            unless_taken.pop_all()
        return own

    def _sign(self) -> None:
        self._file.truncate(0)
        os.pwrite(self._file.fileno(), b"%d %s" % (os.getpid(), _machine()), 0)
        self._is_signed = True

    def holds(self) -> bool:
        try:
            return not self._file.closed and os.path.samestat(
                os.fstat(self._file.fileno()), self._path.stat()
            )
        except FileNotFoundError:
            return False

    def release(self) -> None:
        with contextlib.suppress(OSError, ValueError), self._file:
            if self._is_signed:
                os.pwrite(self._file.fileno(), b"-", 0)


def _create(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o666)


def _machine() -> bytes:
    """Within which a process id has its meaning. Containers may share a host's name."""
    namespace = ""
    with contextlib.suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return os.fsencode(f"{os.uname().nodename} {namespace}")


def _has_ended(signature: bytes) -> bool | None:
    """Whether the signer has let go or died. None if there is none, or it ran on another machine."""
    if signature.startswith(b"-"):
        return True
    process, _, machine = signature.partition(b" ")
    if not process.isdigit() or machine != _machine():
        return None
    try:
        os.kill(int(process), 0)
    except (OSError, OverflowError) as error:
        return not isinstance(error, PermissionError)
    return False
