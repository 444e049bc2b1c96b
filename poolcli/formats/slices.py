"""Stacks of slices in any format: which files of a folder they are, in what order, and reading them as one."""

from __future__ import annotations

import itertools
import math
import os
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from poolcli.errors import InputError
from poolcli.formats.base import Source
from poolcli.model.access import Access
from poolcli.model.volume import Region, Shape, Volume

_NUMBER = re.compile(r"([0-9]+)")
_MARK = re.compile(
    r"(?<![a-z])(?:(?P<c>c|ch|chan|channel)|(?P<t>t|tp|time|timepoint)|(?P<stage>pos|position))[ _=-]?$"
)
# Light-sheet software names slices by stage position. Wide, even steps are that, and not lost files.
_MIN_POSITION_STEP = 5
_MIN_POSITIONS = 4
_COUNTS_OTHER_THINGS = re.compile(
    r"(?<![a-z])(pos|position|sub|subj|subject|patient|case|fig|figure|plot|screenshot)[ _=-]?$"
)
_MIN_STACK, _MIN_STACK_BESIDE_VOLUMES = 3, 10
_DECODED_COPIES = 4  # The file's bytes, the decoder's own image, the array, and a converted copy.


class StackSource(Source):
    """A volume whose leading axes count slices, each of which is read by itself."""

    stack: Shape
    """The lengths of those axes."""

    @abstractmethod
    def read_slice(self, number: int, region: Region, out: np.ndarray) -> None:
        """Fill `out` with one slice's share of the volume's `region`."""

    def read(self, region: Region, out: np.ndarray) -> None:
        parts = out.reshape(-1, *out.shape[len(self.stack) :] or (1,))
        for number, part in zip(slice_numbers(self.stack, region), parts, strict=True):
            self.read_slice(number, region, part)


class DecodedStack(StackSource):
    """A stack whose slices can only be decoded whole. A slice is `y x`, or `y x c` in colour."""

    def __init__(self, volume: Volume) -> None:
        self.volume = volume
        self.stack = volume.shape[: volume.axes.index("y")]
        plane = volume.shape[len(self.stack) :]
        call_bytes = _DECODED_COPIES * math.prod(plane) * volume.dtype.itemsize
        self.access = Access(chunks=(*[1] * len(self.stack), *plane), call_bytes=call_bytes)

    @abstractmethod
    def decode(self, number: int) -> np.ndarray:
        """One whole slice."""

    def read_slice(self, number: int, region: Region, out: np.ndarray) -> None:
        out[...] = self.decode(number)[region[len(self.stack) :]]


def odd_slice(path: Path, problem: str) -> InputError:
    return InputError(path, f"{problem}. Move it out of the folder, or export it like the others.")


def slice_numbers(stack: Shape, region: Region) -> Iterator[int]:
    """The slices that a region touches, where `stack` is the shape of the axes in front of a slice's."""
    pitches = [math.prod(stack[axis + 1 :]) for axis in range(len(stack))]
    steps = [
        range(part.start * pitch, part.stop * pitch, pitch)
        for part, pitch in zip(region, pitches, strict=False)
    ]
    return map(sum, itertools.product(*steps))


def list_slices(folder: Path, suffixes: tuple[str, ...]) -> list[str]:
    """The names that end in one of `suffixes`, in natural order: 2 before 10."""
    with os.scandir(folder) as entries:
        names = [
            entry.name
            for entry in entries
            if entry.name.lower().endswith(suffixes) and not entry.name.startswith(".") and not entry.is_dir()
        ]
    return sorted(names, key=lambda name: (_parts(name), name))


def is_numbered_stack(names: Sequence[str], beside_volumes: bool) -> bool:
    """Whether most names count slices, if with gaps. A few numbered images beside volumes are figures."""
    parts = [_parts(name) for name in names]
    words, count = Counter(tuple(each[::2]) for each in parts).most_common(1)[0]
    if count < (_MIN_STACK_BESIDE_VOLUMES if beside_volumes else _MIN_STACK) or 2 * count <= len(names):
        return False
    fields = zip(*(each[1::2] for each in parts if tuple(each[::2]) == words), strict=True)
    counters = [
        (str(word), sorted(set(map(int, field))))
        for word, field in zip(words, fields, strict=False)
        if len(set(field)) > 1
    ]
    if not counters or any(_COUNTS_OTHER_THINGS.search(word) for word, _ in counters):
        return False
    numbers = max((numbers for _, numbers in counters), key=len)
    steps = Counter(later - earlier for earlier, later in itertools.pairwise(numbers))
    return 2 * steps[1] >= steps.total() or 2 * max(steps.values()) > steps.total() > 1


def refuse_mixed(folder: Path, names: Sequence[str], others: Sequence[str]) -> None:
    """A file of another kind that is named as a further slice is no preview, and the stack would lack it."""
    own = {tuple(_parts(name)): name for name in sorted(names)} if others else {}
    by_words = {parts[::2]: name for parts, name in own.items()}
    for other in sorted(others):
        if (parts := tuple(_parts(other))) not in own and (name := by_words.get(parts[::2])):
            raise InputError(
                folder,
                f"{name} and {other} are named as slices of one stack, but differ in format. "
                "Export them all alike, or move one kind out.",
            )


def check_numbering(folder: Path, names: list[str]) -> tuple[str | None, list[str]]:
    """Refuse names that do not count up one by one. Returns the axis that they name, if any, and warnings."""
    numbers = [[int(digits) for digits in _NUMBER.findall(_stem(name))] for name in names]
    if len(names) == 1 or not any(numbers):
        return None, []
    shared = min(map(len, numbers))
    fields = [[row[place] for row in numbers] for place in range(-shared, shared)]
    steps = [{later - earlier for earlier, later in itertools.pairwise(field)} for field in fields]
    if {1} in steps:
        counters = [place - shared for place, step in enumerate(steps) if step == {1}]
        return next(filter(None, (_marked_axis(folder, names[0], place) for place in counters)), None), []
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
        warning = f"The slices in {folder} are numbered in steps of {step}, and are taken to be neighbours."
        return _marked_axis(folder, names[0], counter - shared), [warning]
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


def _marked_axis(folder: Path, name: str, counter: int) -> str | None:
    """The axis that the word before a name's counting number stands for, as in `_t000` or `ch1`."""
    mark = _MARK.search(_NUMBER.split(_stem(name).casefold())[:-1:2][counter])
    if mark and mark["stage"]:
        raise InputError(
            folder, "its files are stage positions, not slices. Name the files themselves, with --out-dir."
        )
    return mark.lastgroup if mark else None


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _parts(name: str) -> list[str | int]:
    """Text and numbers by turns, so that any two names compare like with like."""
    pieces = _NUMBER.split(_stem(name).casefold())
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)]
