"""TIFF in its plain, ImageJ, OME and vendor forms. tifffile is imported only when a file is read."""

from __future__ import annotations

from pathlib import Path

from poolcli.formats.base import ArrayEntry, Source
from poolcli.formats.tiff.layout import plan_output
from poolcli.formats.tiff.pyramid import open_level, plan_levels
from poolcli.formats.tiff.sink import create_sink

__all__ = ["create_sink", "list_arrays", "open_level", "open_source", "plan_levels", "plan_output"]


def open_source(path: Path, pick: str | None) -> Source:
    from poolcli.formats.tiff.metadata import describe
    from poolcli.formats.tiff.pages import Directories, open_pages
    from poolcli.formats.tiff.series import Contents

    with Directories(path) as file:
        contents = Contents(file, {})
        series = contents.choose(pick)
        pages = series.checked_pages(path)
        volume = describe(contents, series, pages[0].coding)
    source = open_pages(pages, volume, (path, *series.companions))
    source.name = series.name if series.name and len(contents.series) > 1 else None
    source.warnings = tuple(contents.warnings)
    source.read_otherwise_in_version_1 |= pick not in (None, "0")
    return source


def list_arrays(path: Path) -> list[ArrayEntry]:
    from poolcli.formats.tiff.pages import Directories
    from poolcli.formats.tiff.series import Contents

    with Directories(path) as file:
        contents = Contents(file, {})
    # Planes that were written one by one are one image, and can be too many to list.
    return [] if len(contents.stacks) == 1 else [series.entry for series in contents.series]
