"""Options' values as people type them, such as `3 2 2`, `3x2x2` or `z=1,y=2,x=2`.

Each parser takes the value and the flag, for its messages.
"""

from __future__ import annotations

import math
import numbers
import operator
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar

from poolcli.errors import ArgumentError, UsageError
from poolcli.model.units import LENGTH_UNITS, length_unit

if TYPE_CHECKING:
    import numpy as np

T = TypeVar("T")

_TYPE_NAMES = (
    *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
PADDING_WORDS = ("valid", "same", "same-lower")
_ALIASES = str.maketrans("whd", "xyz")
_LARGEST = 2**40  # Beyond any volume, and far enough below 2**63 for the kernels' index arithmetic.


@dataclass(frozen=True)
class PerAxis(Generic[T]):
    option: str
    values: tuple[T, ...]
    letters: str = ""
    """The axis that each value is for, in the named form."""

    @property
    def is_single(self) -> bool:
        return len(self.values) == 1 and not self.letters

    def __str__(self) -> str:
        names = [f"{letter}=" for letter in self.letters] or [""] * len(self.values)
        texts = (
            "{}:{}".format(*each) if isinstance(each, tuple) and type(each) is tuple else str(each)
            for each in self.values
        )
        return ",".join(name + text for name, text in zip(names, texts, strict=True))


def parse_letters(text: str, option: str) -> str:
    letters = str(text).lower().translate(_ALIASES)
    if not letters or set(letters) - set("xyztcn"):
        raise UsageError(f"{option} takes the axis letters x y z (or w h d), t, c and n, not {text!r}.")
    for letter in "xyztc":
        if letters.count(letter) > 1:
            raise UsageError(f"{option} names the axis {letter} twice; only n may repeat.")
    return letters


def _parse(given: Any, option: str, convert: Callable[[Any, str], T]) -> PerAxis[T]:
    if isinstance(given, str):
        text = re.sub(r"\s*=\s*", "=", given.strip())
        if "=" not in text:
            return _listed(re.split(r"\s*[,xX\s]\s*", text), option, convert)
        named = [item.partition("=")[::2] for item in re.split(r"\s*[,\s]\s*", text)]
    elif isinstance(given, Mapping):
        named = list(given.items())
    else:
        items = list(given) if isinstance(given, Iterable) and getattr(given, "ndim", None) != 0 else [given]
        if not items:
            raise UsageError(f"{option} needs at least one value.")
        return _listed(items, option, convert)
    if any(len(str(name)) != 1 for name, _ in named):
        raise UsageError(f"{option} names each axis by one letter, as in z=1,y=2,x=2, not {given!r}.")
    letters = parse_letters("".join(str(name) for name, _ in named), option)
    if letters.count("n") > 1:
        raise UsageError(f"{option} names the axis n twice.")
    return PerAxis(option, tuple(convert(value, f"{option} (axis {name})") for name, value in named), letters)


def _listed(items: list[Any], option: str, convert: Callable[[Any, str], T]) -> PerAxis[T]:
    count = len(items)
    names = [f"{option} (value {place + 1} of {count})" if count > 1 else option for place in range(count)]
    return PerAxis(option, tuple(map(convert, items, names)))


def whole_number(given: Any, option: str, least: int = 1) -> int:
    try:
        number = int(given) if isinstance(given, str) else operator.index(given)
    except (TypeError, ValueError):
        raise UsageError(f"{option} takes whole numbers, not {given!r}.") from None
    if number < least:
        raise UsageError(f"{option} takes numbers of {least} or more, not {number}.")
    if number > _LARGEST:
        raise UsageError(f"{option} takes numbers up to {_LARGEST}, not {number}.")
    return number


def positive_number(given: Any, option: str) -> float:
    try:
        number = float(given)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 < number < math.inf:
        raise UsageError(f"{option} takes finite numbers over 0, not {given!r}.")
    return number


def parse_counts(given: Any, option: str) -> PerAxis[int]:
    return _parse(given, option, whole_number)


def parse_shape(given: Any, option: str) -> tuple[int, ...]:
    if getattr(given, "ndim", 1) > 1:
        raise UsageError(f"{option} takes lengths, not an array. Give the array's .shape.")
    parsed = parse_counts(given, option)
    if parsed.letters:
        raise UsageError(f"{option} takes plain lengths. Name the axes with --axes.")
    return parsed.values


def parse_lengths(given: Any, option: str) -> PerAxis[float]:
    return _parse(given, option, positive_number)


def _factor(given: Any, option: str) -> int | Fraction:
    try:
        factor = Fraction(
            given
            if isinstance(given, numbers.Rational)
            else str(float(given) if "/" not in str(given) else given)
        )
    except (TypeError, ValueError, ArithmeticError):
        factor = Fraction(0)
    if not 0 < factor <= _LARGEST:
        raise UsageError(f"{option} takes numbers over 0, up to {_LARGEST}, not {given!r}.")
    return int(factor) if factor.denominator == 1 else factor


def parse_factors(given: Any, option: str) -> PerAxis[int | Fraction]:
    return _parse(given, option, _factor)


class Length(NamedTuple):
    value: float
    unit: str | None = None

    def __str__(self) -> str:
        return f"{self.value:.12g}{self.unit or ''}"


def _length(given: Any, option: str) -> Length:
    number, unit = (
        re.split(r"(?<=[\d.])(?=[^\W\d_]+$)|$", given, maxsplit=1) if isinstance(given, str) else (given, "")
    )
    return Length(positive_number(number, option), parse_unit(unit, option) if unit else None)


def parse_voxel_sizes(given: Any, option: str) -> PerAxis[Length]:
    """Numbers with or without a unit. One after the last serves the others too, as in 1x1x3mm."""
    joined = re.sub(r"(?<=[\d.]) +(?=[^\W\d_]+$)", "", given.strip()) if isinstance(given, str) else given
    sizes = _parse(joined, option, _length)
    unit = None if sizes.letters else sizes.values[-1].unit
    return replace(sizes, values=tuple(size._replace(unit=size.unit or unit) for size in sizes.values))


class Span(NamedTuple):
    """A slice without a step, or with `is_index` the one index `start`."""

    start: int | None
    stop: int | None
    is_index: bool = False

    def __str__(self) -> str:
        return (
            str(self.start)
            if self.is_index
            else ":".join("" if end is None else str(end) for end in self[:2])
        )


def _span(given: Any, option: str) -> Span:
    if isinstance(given, slice):
        ends = [given.start, given.stop, *[given.step] * (given.step not in (None, 1))]
    else:
        ends = (
            given.split(":")
            if isinstance(given, str)
            else list(given)
            if isinstance(given, tuple | list)
            else [given]
        )
    if len(ends) == 1:
        return Span(whole_number(ends[0], option, -_LARGEST), None, is_index=True)
    if len(ends) != 2:
        raise UsageError(f"{option} takes an index, or start:stop without a step, not {given!r}.")
    start, stop = (None if end in ("", None) else whole_number(end, option, -_LARGEST) for end in ends)
    return Span(start, stop)


def parse_region(given: Any, option: str) -> PerAxis[Span]:
    return _parse(given, option, _span)


def parse_labels(given: Any, option: str) -> PerAxis[Fraction | float]:
    labels = _parse(given, option, exact_number)
    if labels.letters or len(set(labels.values)) < len(labels.values) or float in map(type, labels.values):
        raise UsageError(f"{option} takes distinct, finite numbers, as in 1,2,5, not {given!r}.")
    return labels


def _sides(given: Any, option: str) -> int | tuple[int, int]:
    if isinstance(given, str) and ":" in given:
        given = given.split(":")
    if isinstance(given, str) or not isinstance(given, Iterable) or not getattr(given, "ndim", 1):
        return whole_number(given, option, least=0)
    sides = [whole_number(side, option, least=0) for side in given]
    if len(sides) != 2:
        raise UsageError(f"{option} takes a low and a high value for an axis, not {len(sides)} values.")
    return sides[0], sides[1]


def parse_padding(given: Any, option: str) -> str | PerAxis[int | tuple[int, int]]:
    """One of PADDING_WORDS, or numbers and (low, high) pairs."""
    if isinstance(given, str) and not re.search(r"\d", given):
        word = given.strip().lower().replace("_", "-").replace("same-upper", "same")
        if word not in PADDING_WORDS:
            raise UsageError(f"{option} takes {', '.join(PADDING_WORDS)} or numbers, not {given!r}.")
        return word
    return _parse(given, option, _sides)


def choice(given: Any, choices: Collection[str], option: str) -> str:
    word = str(given).lower()
    if word not in choices:
        raise UsageError(f"{option} takes one of {', '.join(choices)}, not {given!r}.")
    return word


def parse_unit(given: Any, option: str) -> str:
    return choice(length_unit(str(given)) or given, LENGTH_UNITS, option)


def parse_channel_axis(given: Any, option: str) -> int | Literal["none"]:
    return "none" if str(given).lower() == "none" else whole_number(given, option, least=-_LARGEST)


def parse_dims(given: Any, option: str) -> int:
    return int(choice(given, ("1", "2", "3"), option))


def parse_dtype(given: Any, option: str) -> np.dtype:
    import numpy as np  # The command's help needs this module, and must not wait for NumPy.

    try:
        name = np.dtype(given).name
    except (TypeError, ValueError, SyntaxError):
        name = given
    return np.dtype(choice(name, _TYPE_NAMES, option))


def exact_number(given: Any, option: str) -> Fraction | float:
    """The number as written, so that 0.1 is a tenth and a 64-bit id keeps every digit. A float is not finite."""
    if isinstance(given, numbers.Rational):
        return Fraction(int(given.numerator), int(given.denominator))
    try:
        number = float(given)
        if not math.isfinite(number) or number == 0:
            return number if number else Fraction(0)
        return Fraction(str(given))
    except (TypeError, ValueError):
        raise UsageError(f"{option} takes a number, not {given!r}.") from None


def parse_percent(given: Any, option: str) -> Fraction:
    percent = exact_number(given, option)
    if isinstance(percent, float) or not 0 <= percent <= 100:
        raise UsageError(f"{option} takes a number from 0 to 100, not {given!r}.")
    return percent


def parse_bytes(given: Any, option: str) -> int:
    """Bytes from 512M, 1.5G, 64MiB or a plain number. Every prefix is a power of 1024."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])i?)?b?", str(given).strip().lower())
    count = int(Fraction(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else 0
    if count < 1:
        raise UsageError(f"{option} takes a size such as 512M or 2G, not {given!r}.")
    return count


def parse_path(given: Any, option: str) -> str:
    if not isinstance(given, str | os.PathLike):
        raise ArgumentError(f"{option} takes a path, not a {type(given).__name__}.")
    return os.fspath(given)


def parse_named_paths(given: Any, option: str) -> tuple[tuple[str, str], ...] | None:
    """From NAME=FILE, several of them, or a mapping. A name becomes that of a folder, on any system."""
    if isinstance(given, Mapping):
        pairs = [(str(name), parse_path(path, option)) for name, path in given.items()]
    else:
        texts = [parse_path(each, option) for each in (given if isinstance(given, list | tuple) else [given])]
        pairs = [text.partition("=")[::2] for text in texts]
    for name, path in pairs:
        if not path:
            raise UsageError(f"{option} takes a name and a file, as in cells=mask.tif.")
        if not re.fullmatch(r"(?!__|zarr\.json$)\w[\w .+()-]*(?<![. ])", name):
            raise UsageError(
                f"{name!r} cannot name a label image. Give {option} a name of letters, digits, _ and -."
            )
    if len({name.casefold() for name, _ in pairs}) < len(pairs):
        raise UsageError(f"{option} has one name twice. Give each label image its own.")
    return tuple(pairs) or None


def parse_picture_path(given: Any, option: str) -> str:
    if not (path := parse_path(given, option)).lower().endswith(".png"):
        raise UsageError(f"{option} writes a PNG, so its name must end in .png, not {path!r}.")
    if "://" in path:
        raise UsageError(f"{option} writes to this machine, so give it the name of a file.")
    return path
