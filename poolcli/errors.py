"""Every error that poolcli raises on purpose. A message gives the cause and what to do."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from collections.abc import Iterator

INTERRUPTED_STATUS = 130
interrupted = threading.Event()
"""Set by the command's signal handler, since only the main thread feels a KeyboardInterrupt."""
is_command = threading.Event()
"""Set if the process is the command's own, and not that of a caller in Python."""

_LOGIN = re.compile(r"(?<=://)(?:[^/\s]*|[^/\s:]*:(?!\d+/)\S*)@")
_QUERY = re.compile(r"""(://[^?\n]*)\?\S*?(?=[:.,'")]*(?:\s|$))""")


def without_secrets(text: str) -> str:
    """The text, less the password and the query of any address in it."""
    if "://" not in text:
        return text
    return _LOGIN.sub("", _QUERY.sub(r"\1", text))


class PoolError(Exception):
    """The base of all poolcli errors."""

    is_named = False

    def __init__(self, *texts: str) -> None:
        super().__init__(*map(without_secrets, texts))


class UsageError(PoolError, ValueError):
    """The options are wrong whatever the data holds."""


class ArgumentError(UsageError, TypeError):
    """A Python caller gave an unknown keyword, or an argument of the wrong type."""


class DataError(PoolError, ValueError):
    """The options do not suit this data: an impossible window, say, or a value that does not fit."""


class ResourceError(PoolError):
    """Something the run needs is missing: memory, an optional package, a GPU or a cluster."""


class TooLittleMemory(ResourceError):
    """Even the smallest step needs more than --memory allows."""


class SchedulerError(ResourceError):
    """The scheduler cannot be reached, or has no workers, so no other run could use it either."""


class FileError(PoolError):
    """A file cannot be used. The message starts with its name."""

    def __init__(self, path: object, problem: str) -> None:
        super().__init__(os.fspath(path) if isinstance(path, os.PathLike) else str(path), problem)
        self.path: str = self.args[0]
        self.problem: str = self.args[1]

    def __str__(self) -> str:
        return f"{self.path}: {self.problem}"


class InputError(FileError):
    """An input is missing, damaged or not a volume."""


class OutputError(FileError):
    """An output cannot be written, or must not be replaced."""


class RemoteError(FileError):
    """A request to a server failed. `reading` and `writing` tell whether it was for an input or an output."""


class PoolWarning(UserWarning):
    """The result is as asked, but may not be what was meant."""


def missing_extra(feature: str, extra: str) -> ResourceError:
    return ResourceError(
        f"{feature} needs the '{extra}' extra. Install it from poolcli's source folder with: "
        f"pip install '.[{extra}]'"
    )


def one_line(text: str) -> str:
    """A library's message, cut to fit in one of ours."""
    return " ".join(text.split())[:300]


def damaged(path: object, cause: str) -> InputError:
    return InputError(path, f"it is damaged or unsupported ({cause}). Copy or export it again.")


@contextlib.contextmanager
def damaged_on(path: object, *kinds: type[Exception]) -> Iterator[None]:
    """Round a library's call: the errors by which it rejects a file. Any other error is a bug of ours."""
    try:
        yield
    except kinds as error:
        if isinstance(error, PoolError) or (isinstance(error, OSError) and error.errno):
            raise
        raise damaged(path, one_line(str(error)) or type(error).__name__) from error


@contextlib.contextmanager
def naming(path: object) -> Iterator[None]:
    """Planning and kernels know of no file, so their errors get its name here, unless they have one."""
    try:
        yield
    except (DataError, TooLittleMemory) as error:
        if path is not None and not error.is_named:
            error.args, error.is_named = (f"{without_secrets(str(path))}: {error}",), True
        raise


@contextlib.contextmanager
def reading(path: object) -> Iterator[None]:
    """Turn the system's refusal to read into an InputError."""
    try:
        yield
    except RemoteError as error:
        raise InputError(error.path, error.problem) from None
    except OSError as error:
        if not error.errno:
            raise
        raise InputError(error.filename or path, f"cannot read it: {os.strerror(error.errno)}.") from error


@contextlib.contextmanager
def writing(path: object) -> Iterator[None]:
    """Turn a failed write into an OutputError that names the output, not its temporary file."""
    try:
        yield
    except RemoteError as error:
        raise OutputError(path, error.problem) from None
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else one_line(str(error))
        raise OutputError(
            path, f"cannot write it: {cause}. Check the folder's free space and permissions."
        ) from error
