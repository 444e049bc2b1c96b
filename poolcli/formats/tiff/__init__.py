"""TIFF in its plain, ImageJ, OME and vendor forms."""

from __future__ import annotations

from pathlib import Path

from poolcli.formats.base import ArrayEntry, Source
from poolcli.formats.tiff.layout import plan_output
from poolcli.formats.tiff.metadata import describe
from poolcli.formats.tiff.pages import Directories, open_pages
from poolcli.formats.tiff.series import Contents
from poolcli.formats.tiff.sink import create_sink

__all__ = ["create_sink", "list_arrays", "open_source", "plan_output"]


def open_source(path: Path, pick: str | None) -> Source:
    with Directories(path) as file:
        contents = Contents(file, {})
        name, series = contents.choose(pick)
        pages = series.checked_pages(path)
        volume = describe(contents, series, pages[0].coding)
    source = open_pages(pages, volume, (path, *series.companions))
    source.name, source.warnings = name, tuple(contents.warnings)
    return source


def list_arrays(path: Path) -> list[ArrayEntry]:
    with Directories(path) as file:
        contents = Contents(file, {})
    # Planes that were written one by one are one image, and can be too many to list.
    return [] if len(contents.stacks) == 1 else contents.listing()
