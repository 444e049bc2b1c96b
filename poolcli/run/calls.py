"""What a Python function asks of arrays, whichever library or device holds them."""

from __future__ import annotations

import difflib
import functools
import os
import pickle
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from poolcli.errors import ArgumentError
from poolcli.model.volume import Shape
from poolcli.options import KEYWORD_ALIASES, TABLE, Command, Options, parse_options

Task = Literal["pool", "fractions", "backward", "indices", "saved backward", "unpool"]
"""The steps of the last two read the indices and then the values, and their calls have X's shape."""

MOST_PREPARED = 256
"""Planning takes longer than pooling a patch, so it is kept for so many kinds of call."""

_COMMANDS: dict[Task, Command] = {
    "fractions": "fractions",
    "backward": "backward",
    "saved backward": "backward",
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
    """A task and its arguments, as a key for caches. Calls are equal only if they are sure to be parsed alike."""

    def __init__(
        self,
        task: Task,
        method: str | None,
        keywords: Mapping[str, Any],
        shape: Shape | None = None,
        pooled: tuple[int, ...] | None = None,
    ) -> None:
        self.task, self.method, self.keywords, self.shape, self.pooled = task, method, keywords, shape, pooled
        # Unlike ==, a pickle tells 1 from True and 1.0, and holds a list as it is now. It is never loaded.
        try:
            device = os.environ.get("POOLCLI_DEVICE")
            self._key: Hashable = pickle.dumps((task, method, keywords, shape, pooled, device))
        except (pickle.PicklingError, TypeError, AttributeError):
            self._key = object()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self._key == other._key

    def over(self, pooled: tuple[int, ...]) -> Call:
        """The same unpooling, of indices that are known to count over these axes."""
        return Call(self.task, self.method, self.keywords, self.shape, pooled)

    @property
    def finds_labels(self) -> bool:
        """The plan then depends on the voxels."""
        return self.task == "fractions" and self.keywords.get("values") is None

    @property
    def has_window(self) -> bool:
        return any(self.keywords.get(name) is not None for name in _SIZES)

    @functools.cached_property
    def options(self) -> Options:
        return parse_call(self)


def parse_call(call: Call, **for_files: Any) -> Options:
    """`for_files` are further keywords, which a plain array does not take."""
    known = UNPOOL_KEYWORDS if call.task == "unpool" else _ARRAY_KEYWORDS
    if unknown := [name for name in call.keywords if name not in known]:
        alike = difflib.get_close_matches(unknown[0], known, 1)
        advice = f"Did you mean {alike[0]}?" if alike else "See its help() for those it has."
        raise ArgumentError(f"This call has no keyword {unknown[0]}. {advice}")
    given = {**call.keywords, **for_files}
    if call.task == "unpool" and not call.has_window:
        given["kernel"] = 1
    options = parse_options(_COMMANDS.get(call.task, "pool"), call.method, given, "files")
    return replace(options, shape=call.shape)
