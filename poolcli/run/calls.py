"""What a Python function asks of arrays, whichever library or device holds them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import pickle
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from poolcli.errors import ArgumentError, DataError, FileError, PoolError, PoolWarning
from poolcli.model.arguments import parse_shape
from poolcli.model.volume import Shape, Volume
from poolcli.options import KEYWORD_ALIASES, TABLE, Command, Options, as_keywords, parse_options
from poolcli.plan.indices import plan_indices, plan_saved_gradient, plan_unpooling
from poolcli.plan.plan import Input, Level
from poolcli.plan.planner import make_plan

Task = Literal["pool", "fractions", "backward", "indices", "saved backward", "unpool"]
"""The last two take the indices and then the values, and have the keyword `shape`, which is X's."""

MOST_PREPARED = 256
"""Planning takes longer than pooling a patch, so it is kept for so many kinds of call."""

_COMMANDS: dict[Task, Command] = {
    "fractions": "fractions",
    "backward": "backward",
    "saved backward": "backward",
}
_PLANNERS: dict[Task, Callable[..., Level]] = {
    "indices": plan_indices,
    "saved backward": plan_saved_gradient,
    "unpool": plan_unpooling,
}
_ARRAY_KEYWORDS = (
    *KEYWORD_ALIASES,
    *(name for name, option in TABLE.items() if option.last_caller == "arrays"),
)
_SIZES = ("kernel", "factor", "size")
UNPOOL_KEYWORDS = (
    *(*_SIZES, "stride", "padding", "dilation", "ceil"),
    *("axes", "channel_axis", "dims", "preset", "threads"),
)


class Outcome(NamedTuple):
    results: Sequence[Any]
    warnings: Sequence[str]


class Call:
    """Calls are equal only if they are sure to be parsed alike."""

    def __init__(self, task: Task, method: str | None, keywords: Mapping[str, Any]) -> None:
        self.task, self.method, self.keywords = task, method, keywords
        # Unlike ==, a pickle tells 1 from True and 1.0, and holds a list as it is now. It is never loaded.
        try:
            self._key: Hashable = pickle.dumps((task, method, keywords, os.environ.get("POOLCLI_DEVICE")))
        except (pickle.PicklingError, TypeError, AttributeError):
            self._key = object()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self._key == other._key

    @property
    def finds_labels(self) -> bool:
        """The plan then depends on the voxels."""
        return self.task == "fractions" and self.keywords.get("values") is None

    @functools.cached_property
    def options(self) -> Options:
        return self.parse()

    def parse(self, **for_files: Any) -> Options:
        """`for_files` replace keywords that a plain array does not take."""
        given = {name: value for name, value in self.keywords.items() if name not in for_files}
        shape = (
            parse_shape(given.pop("shape"), "shape") if self.task in ("saved backward", "unpool") else None
        )
        for keyword in given.keys() - (UNPOOL_KEYWORDS if self.task == "unpool" else _ARRAY_KEYWORDS):
            raise ArgumentError(f"This call has no keyword {keyword}. See its help() for those it has.")
        if self.task == "unpool" and all(given.get(name) is None for name in _SIZES):
            given["kernel"] = 1
        options = parse_options(_COMMANDS.get(self.task, "pool"), self.method, given | for_files, "files")
        return replace(options, shape=shape)

    def plan(self, volumes: Sequence[Volume], options: Options | None = None) -> Level:
        """`options` are the call's own, with what the voxels have added."""
        options = options or self.options
        if planner := _PLANNERS.get(self.task):
            return planner(options, *volumes)
        return make_plan(options, [*map(Input, volumes)]).levels[0]


def volume_of(shape: Shape, dtype: np.dtype, strides: Shape | None = None) -> Volume:
    """Without strides, it is in C order."""
    volume = Volume.plain(shape, dtype) if strides is None else Volume.strided(shape, dtype, strides)
    if volume.defect:
        raise DataError(f"The array cannot be pooled: {volume.defect}")
    return volume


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
