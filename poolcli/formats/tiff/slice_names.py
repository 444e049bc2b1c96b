"""Which files of a folder are its slices, and in what order."""

from __future__ import annotations

import itertools
import os
import re
from pathlib import Path

from poolcli.errors import InputError

_SUFFIXES = (".tif", ".tiff", ".btf", ".tf8")
_NUMBER = re.compile(r"([0-9]+)")
_OTHER_AXIS = re.compile(r"(?<![a-z])(c|ch|channel|t|tp|time)[_-]?$")
# Light-sheet software names slices by stage position. Wide, even steps are that, and not lost files.
_MIN_POSITION_STEP = 5
_MIN_POSITIONS = 4


def list_slices(folder: Path) -> list[str]:
    """The TIFF files' names in natural order, 2 before 10."""
    with os.scandir(folder) as entries:
        names = [
            entry.name
            for entry in entries
            if entry.name.lower().endswith(_SUFFIXES)
            and not entry.name.startswith(".")
            and not entry.is_dir()
        ]
    if not names:
        raise InputError(
            folder, "the folder holds no TIFF slices and is not a Zarr store. Name a file in it."
        )
    return sorted(names, key=lambda name: (_parts(name), name))


def check_numbering(folder: Path, names: list[str], *, axis_known: bool) -> list[str]:
    """Refuse names that do not count up one by one. Returns warnings."""
    numbers = [[int(digits) for digits in _NUMBER.findall(_stem(name))] for name in names]
    if len(names) == 1 or not any(numbers):
        return []
    shared = min(map(len, numbers))
    fields = [[row[place] for row in numbers] for place in range(-shared, shared)]
    steps = [{later - earlier for earlier, later in itertools.pairwise(field)} for field in fields]
    if {1} in steps:
        return [] if axis_known else _other_axis(folder, names[0], steps.index({1}) - shared)
    for earlier, later in itertools.pairwise(names):
        if _parts(earlier)[::2] != _parts(later)[::2]:
            raise InputError(
                folder, f"{earlier} and {later} are not named as slices of one stack. Move the odd files out."
            )
    varying = [place for place in range(shared) if steps[place] != {0}]
    counter = max(varying, key=lambda place: len(set(fields[place])), default=0)
    step = min(steps[counter])
    if (
        len(varying) == len(steps[counter]) == 1
        and step >= _MIN_POSITION_STEP
        and len(names) >= _MIN_POSITIONS
    ):
        return [f"The slices in {folder} are numbered in steps of {step}, and are taken to be neighbours."]
    counted = itertools.pairwise(zip(names, fields[counter], strict=True))
    (earlier, low), (later, high) = next(pair for pair in counted if pair[1][1] != pair[0][1] + 1)
    if high <= low:
        raise InputError(
            folder,
            f"{later} does not count on from {earlier}. Give each stack or channel a folder of its own.",
        )
    missing = f"slice {low + 1} is" if high == low + 2 else f"slices {low + 1} to {high - 1} are"
    pieces = _NUMBER.split(earlier)
    pieces[2 * counter + 1] = str(low + 1).zfill(len(pieces[2 * counter + 1]))
    raise InputError(
        folder,
        f"{missing} missing between {earlier} and {later}. Restore {''.join(pieces)}, or renumber the files.",
    )


def _other_axis(folder: Path, name: str, counter: int) -> list[str]:
    """A warning if the number that counts up is marked as a channel or a time point."""
    before = _NUMBER.split(_stem(name).casefold())[:-1:2][counter]
    if not (mark := _OTHER_AXIS.search(before)):
        return []
    return [
        f"The files in {folder} are numbered by {mark[1]}, and are taken for slices along z. "
        f"If they are not, give --axes {'t' if mark[1][0] == 't' else 'c'}yx."
    ]


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _parts(name: str) -> list[str | int]:
    """Text and numbers by turns, so that any two names compare like with like."""
    pieces = _NUMBER.split(_stem(name).casefold())
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)]
