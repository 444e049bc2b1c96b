"""TIFF in its plain, ImageJ, OME and vendor forms. tifffile is imported only when a file is read."""

from __future__ import annotations

from pathlib import Path

from poolcli.formats.base import ArrayEntry, Source
from poolcli.formats.tiff.layout import plan_output
from poolcli.formats.tiff.sink import create_sink

__all__ = ["create_sink", "list_arrays", "open_source", "plan_output"]


def open_source(path: Path, pick: str | None) -> Source:
    from poolcli.formats.tiff import source

    return source.open_file(path, pick)


def list_arrays(path: Path) -> list[ArrayEntry]:
    from poolcli.formats.tiff import source

    return source.list_series(path)
