"""Pool and downsample volumes of any size: exact values, right geometry, bounded memory."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from poolcli._version import __version__
from poolcli.errors import (
    DataError,
    FileError,
    InputError,
    OutputError,
    PoolError,
    PoolWarning,
    ResourceError,
    UsageError,
)

if TYPE_CHECKING:
    from poolcli import compat
    from poolcli.api import (
        convert,
        explain,
        fractions,
        pool,
        pool_backward,
        pool_file,
        pyramid,
        resample,
        unpool,
    )
    from poolcli.report import Report

__all__ = [
    "DataError",
    "FileError",
    "InputError",
    "OutputError",
    "PoolError",
    "PoolWarning",
    "Report",
    "ResourceError",
    "UsageError",
    "__version__",
    "compat",
    "convert",
    "explain",
    "fractions",
    "pool",
    "pool_backward",
    "pool_file",
    "pyramid",
    "resample",
    "unpool",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command can configure NumPy before it loads.
    if name == "compat":
        return importlib.import_module("poolcli.compat")
    if name in __all__:
        return globals().setdefault(name, getattr(importlib.import_module("poolcli.api"), name))
    raise AttributeError(f"module 'poolcli' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
