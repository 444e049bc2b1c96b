"""A folder of JPEG slices."""

from __future__ import annotations

from pathlib import Path

from poolcli.formats.base import Source
from poolcli.formats.pictures.stack import PictureStack, is_stack

__all__ = ["is_stack", "open_source"]


def open_source(path: Path, pick: str | None) -> Source:
    return PictureStack(path, (".jpg", ".jpeg"))
