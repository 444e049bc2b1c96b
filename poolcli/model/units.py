"""Units of length, time and memory, as files and people spell them."""

from __future__ import annotations

from fractions import Fraction

_LENGTH_EXPONENTS = {"m": 0, "cm": -2, "mm": -3, "um": -6, "nm": -9, "angstrom": -10}
_TIME_IN_SECONDS = {
    "h": Fraction(3600),
    "min": Fraction(60),
    "s": Fraction(1),
    "ms": Fraction(1, 10**3),
    "us": Fraction(1, 10**6),
    "ns": Fraction(1, 10**9),
}
LENGTH_UNITS = tuple(_LENGTH_EXPONENTS)

_LENGTH_SPELLINGS = {
    "meter": "m",
    "centimeter": "cm",
    "millimeter": "mm",
    "micrometer": "um",
    "micron": "um",
    "nanometer": "nm",
    "a": "angstrom",
    "å": "angstrom",
    "ångström": "angstrom",
}
_TIME_SPELLINGS = {
    "hour": "h",
    "hr": "h",
    "minute": "min",
    "sec": "s",
    "second": "s",
    "msec": "ms",
    "millisecond": "ms",
    "usec": "us",
    "microsecond": "us",
    "nanosecond": "ns",
}


def _plain(text: str | None) -> str:
    word = (text or "").strip().strip('"').lower().replace("metre", "meter")
    for micro in ("\\u00b5", "\u00b5", "\u03bc"):
        word = word.replace(micro, "u")
    return word.replace("\\u00c5", "å").replace("\\u212b", "å")


def length_unit(text: str | None) -> str | None:
    """One of LENGTH_UNITS for any usual spelling; None for "pixel", "" and whatever else is no length."""
    word = _plain(text).removesuffix("s")
    return word if word in _LENGTH_EXPONENTS else _LENGTH_SPELLINGS.get(word)


def time_unit(text: str | None) -> str | None:
    """One of h, min, s, ms, us and ns for any usual spelling, else None."""
    word = _plain(text)
    return word if word in _TIME_IN_SECONDS else _TIME_SPELLINGS.get(word.removesuffix("s"))


def convert_length(value: float, unit: str, to: str) -> float:
    shift = _LENGTH_EXPONENTS[unit] - _LENGTH_EXPONENTS[to]
    return float(value * 10**shift if shift >= 0 else value / 10**-shift)


def convert_time(value: float, unit: str, to: str) -> float:
    ratio = _TIME_IN_SECONDS[unit] / _TIME_IN_SECONDS[to]
    return value * ratio.numerator / ratio.denominator


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} PiB"
