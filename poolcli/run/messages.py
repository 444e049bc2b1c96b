"""Errors and warnings as a Python caller gets them."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Iterable, Iterator

from poolcli.errors import FileError, PoolError, PoolWarning
from poolcli.options import as_keywords


@contextlib.contextmanager
def in_keywords() -> Iterator[None]:
    """Messages are written with flags, which a Python caller knows as keywords."""
    try:
        yield
    except FileError as error:
        error.problem = as_keywords(error.problem)
        error.args = error.path, error.problem
        raise
    except PoolError as error:
        error.args = (as_keywords(str(error)),)
        raise


def warn(messages: Iterable[str]) -> None:
    """At the caller's own line, however many of our frames and PyTorch's lie between."""
    for message in messages:
        level, frame = 1, inspect.currentframe()
        while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("poolcli", "torch"):
            level, frame = level + 1, frame.f_back
        warnings.warn(as_keywords(message), PoolWarning, stacklevel=level)
