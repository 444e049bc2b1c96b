"""From dimension names to the axis letters that the planner knows."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

from poolcli.errors import DataError
from poolcli.formats.attributes import axis_letters
from poolcli.model.arguments import parse_letters
from poolcli.model.volume import SPATIAL
from poolcli.options import flag_of

_CHOOSING = ("kernel", "factor", "size", "voxel_size", "stride")
_PER_AXIS = (*_CHOOSING, "dilation", "padding", "pad", "spacing", "region")
_NO_NAME = re.compile(r"(phony_)?dim_\d+")
_NOT_SPACE = re.compile(
    r"(n|time|channel|batch|band|sample|member|rgba?|colou?r|label|feature|component|wavelength)s?",
    re.IGNORECASE,
)


def in_letters(array: Any, keywords: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """A letter for each dimension, or none if they have no names; and the keywords with letters for names."""
    dims, keywords = array.dims, dict(keywords)
    stated = keywords.get("axes")
    letters = parse_letters(stated, "--axes") if stated else _usual_letters(array)
    if stated and len(letters) != len(dims):
        raise DataError(f"--axes {letters} does not fit the dimensions {dims}. Give one letter for each.")
    named = {
        name: {_axis(key, dims, letters, name): value for key, value in items}
        for name in _PER_AXIS
        if (items := _items(keywords.get(name)))
    }
    if spans := named.pop("region", None):
        keywords["region"] = [spans.get(axis, slice(None)) for axis in range(len(dims))]
    if chosen := {axis for name in _CHOOSING for axis in named.get(name, ())}:
        letters = _with_own_letters(letters or "n" * len(dims), chosen)
    elif letters and not set(letters) & set(SPATIAL) and not keywords.keys() & {"preset", "channel_axis"}:
        raise DataError(
            f"It is not clear which of {dims} to pool. Name them, as in factor={{{dims[-1]!r}: 2}}."
        )
    for name, values in named.items():
        if others := [dims[axis] for axis in values if not letters or letters[axis] == "n"]:
            raise DataError(f"{flag_of(name)} names {others[0]!r}, so name the dimensions to pool as well.")
        keywords[name] = {letters[axis]: value for axis, value in values.items()}
    return letters, keywords | ({"axes": letters} if stated else {})


def _usual_letters(array: Any) -> str:
    """Without an x or y, dimensions with unknown names are space, if there are few enough to leave no choice."""
    if all(_NO_NAME.fullmatch(str(dim)) for dim in array.dims):
        return ""
    letters = list(axis_letters(array.dims))
    unknown = [
        axis
        for axis, dim in enumerate(array.dims)
        if letters[axis] == "n" and not _NOT_SPACE.fullmatch(str(dim)) and array[dim].dtype.kind in "iuf"
    ]
    free = [letter for letter in SPATIAL if letter not in letters]
    if free[:2] == ["x", "y"] and len(unknown) <= len(free):
        for axis, letter in zip(reversed(unknown), free, strict=False):
            letters[axis] = letter
    return "".join(letters)


def _items(given: Any) -> list[tuple[Hashable, Any]]:
    if isinstance(given, str) and "=" in given:
        return [
            item.partition("=")[::2] for item in re.split(r"[,\s]+", re.sub(r"\s*=\s*", "=", given.strip()))
        ]
    return list(given.items()) if isinstance(given, Mapping) else []


def _axis(key: Hashable, dims: Sequence[Hashable], letters: str, keyword: str) -> int:
    if key in dims:
        return dims.index(key)
    if key != "n" and key in list(letters):
        return letters.index(str(key))
    raise DataError(f"{flag_of(keyword)} names {key!r}, but the dimensions are {dims}.")


def _with_own_letters(usual: str, chosen: Collection[int]) -> str:
    """Each chosen axis gets a letter that no other has, which it may take from one that is not chosen."""
    letters = list(usual)
    for axis in sorted(chosen, reverse=True):
        if letters[axis] == "n":
            spare = [each for each in "xyztc" if each not in letters or letters.index(each) not in chosen]
            if not spare:
                raise DataError(
                    "At most five dimensions can be pooled at once. Pool the others in a second call."
                )
            letter = min(spare, key=letters.count)
            letters = ["n" if each == letter else each for each in letters]
            letters[axis] = letter
    return "".join(letters)
