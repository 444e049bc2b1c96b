"""The names of a .hdr/.img pair."""

from __future__ import annotations

import os
import re
from pathlib import Path

_HALF = re.compile(r"(.*)\.(hdr|img)(\.gz)?", re.IGNORECASE | re.DOTALL)


def half_named(name: str) -> str | None:
    """Which half of a pair a file name is: "hdr", "img" or neither."""
    match = _HALF.fullmatch(name)
    return match[2].lower() if match else None


def half_name(name: str, half: str) -> str:
    """The name of one half, spelled like `name`, which is either."""
    match = _HALF.fullmatch(name)
    if match is None or match[2].lower() == half:
        return name
    return f"{match[1]}.{half.upper() if match[2].isupper() else half}{match[3] or ''}"


def find_half(path: Path, half: str) -> Path | None:
    """The existing half beside `path`. Its letter case, and whether it is gzipped, may differ."""
    alike = path.with_name(half_name(path.name, half))
    if alike.is_file():
        return alike
    stem = _HALF.sub(r"\1", path.name)
    names = sorted(name for name in os.listdir(path.parent) if name.startswith(stem))
    found = (
        path.with_name(name) for name in names if name[len(stem) :].lower() in (f".{half}", f".{half}.gz")
    )
    return next((other for other in found if other.is_file()), None)
