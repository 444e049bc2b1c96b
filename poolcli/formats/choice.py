"""Chooses the array in a file that holds several, when the user has named none."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from poolcli.errors import InputError
from poolcli.formats.base import ArrayEntry
from poolcli.storage.remote import AnyPath

_MOST_LISTED = 12


class SeveralArrays(InputError):
    """The user has to pick one."""


def sole_array(path: AnyPath, candidates: Sequence[ArrayEntry], option: str = "--dataset") -> ArrayEntry:
    """The only candidate with the most axes."""
    if not candidates:
        raise InputError(path, "it holds no numeric array. Save the volume as one.")
    most = max(len(entry.shape) for entry in candidates)
    best = [entry for entry in candidates if len(entry.shape) == most]
    if len(best) > 1:
        raise several_arrays(path, best, option)
    return best[0]


def several_arrays(path: AnyPath, held: Sequence[ArrayEntry], option: str) -> SeveralArrays:
    return SeveralArrays(path, f"it holds {len(held)} arrays: {_listing(held)}. {_advice(held, option)}")


def no_such_array(
    path: AnyPath, pick: str, held: Sequence[ArrayEntry], option: str = "--dataset"
) -> InputError:
    advice = f"It holds {_listing(held)}. {_advice(held, option)}" if held else f"Leave {option} out."
    return InputError(path, f"it has no array {pick!r}. {advice}")


def _listing(entries: Sequence[ArrayEntry]) -> str:
    more = len(entries) - _MOST_LISTED
    listed = ", ".join(f"{entry.name} {entry.shape}" for entry in entries[:_MOST_LISTED])
    return listed + (f" and {more} more (see poolcli info)" if more > 0 else "")


def _advice(entries: Sequence[ArrayEntry], option: str) -> str:
    return f"Pick one, as with {option} {shlex.quote(entries[0].name)}."
