"""Draws a line of text in any script that this machine has a font for."""

from __future__ import annotations

import contextlib
import functools
import itertools
import unicodedata
from collections.abc import Iterator

import font_source_sans_pro
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, ...]

INK = (230, 230, 230)
_FONTS = (
    font_source_sans_pro.font_files_ttf["SourceSansPro"],  # Latin, Greek and Cyrillic.
    # Pillow looks for these among the system's fonts: those of Linux, macOS and Windows.
    *("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "DroidSansFallbackFull.ttf"),
    "Arial Unicode.ttf",
    *("segoeui.ttf", "msyh.ttc", "malgun.ttf", "Nirmala.ttf"),
)
_NO_LETTER = "\uffff"


def write(
    picture: Image.Image, place: tuple[float, int], text: str, size: int, width: float, colour: Colour = INK
) -> float:
    """Draw from `place`, the top left, and return the length. A text over `width` loses its middle."""
    pen, (left, top) = ImageDraw.Draw(picture), place
    for font, run in _runs(_shortened(_drawable(text, size), size, width), size):
        pen.text((left, top + size), run, colour, font, anchor="ls")
        left += font.getlength(run)
    return left - place[0]


def wrap(text: str, size: int, width: int) -> list[str]:
    lines: list[str] = []
    for word in _drawable(text, size).split():
        if lines and _length(f"{lines[-1]} {word}", size) <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def _drawable(text: str, size: int) -> str:
    """A letter that no font has is spelled by its code, so that names still differ."""
    composed = unicodedata.normalize("NFC", text)  # macOS stores an accent apart from its letter.
    return "".join(letter if _font_for(letter, size) else ascii(letter)[1:-1] for letter in composed)


def _shortened(text: str, size: int, width: float) -> str:
    """File names differ at both ends."""
    short, kept = text, len(text)
    while kept and (length := _length(short, size)) > width:
        kept = max(min(kept - 1, int(kept * width / length)), 0)
        short = f"{text[: kept // 3]}…{text[len(text) - kept + kept // 3 :]}"
    return short


def _length(text: str, size: int) -> float:
    return sum(font.getlength(run) for font, run in _runs(text, size))


def _runs(text: str, size: int) -> Iterator[tuple[ImageFont.FreeTypeFont, str]]:
    for font, letters in itertools.groupby(text, lambda letter: _font_for(letter, size)):
        assert font
        yield font, "".join(letters)


@functools.cache
def _font_for(letter: str, size: int) -> ImageFont.FreeTypeFont | None:
    fonts = filter(None, (_font(name, size) for name in _FONTS if letter.isprintable()))
    return next((font for font in fonts if _glyph(font, letter) != _glyph(font, _NO_LETTER)), None)


def _glyph(font: ImageFont.FreeTypeFont, letter: str) -> tuple[float, bytes]:
    return font.getlength(letter), bytes(font.getmask(letter))


@functools.cache
def _font(name: str, size: int) -> ImageFont.FreeTypeFont | None:
    with contextlib.suppress(OSError):
        return ImageFont.truetype(name, size)
    return None
