"""Every error that poolcli raises on purpose. A message gives the cause and what to do."""

from __future__ import annotations

import os


class PoolError(Exception):
    """The base of all poolcli errors."""


class UsageError(PoolError, ValueError):
    """The options are wrong whatever the data holds."""


class DataError(PoolError, ValueError):
    """The options do not suit this data: an impossible window, say, or a value that does not fit."""


class ResourceError(PoolError):
    """Something the run needs is missing: memory, an optional package, a GPU or a cluster."""


class TooLittleMemory(ResourceError):
    """Even the smallest step needs more than --memory allows."""


class FileError(PoolError):
    """A file cannot be used. The message starts with its name."""

    def __init__(self, path: str | os.PathLike[str], problem: str) -> None:
        super().__init__(os.fspath(path), problem)
        self.path = os.fspath(path)
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.path}: {self.problem}"


class InputError(FileError):
    """An input is missing, damaged or not a volume."""


class OutputError(FileError):
    """An output cannot be written, or must not be replaced."""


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
