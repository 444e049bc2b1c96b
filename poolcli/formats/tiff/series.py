"""The images that a file holds, and which of them is meant."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element

from poolcli.errors import InputError
from poolcli.formats.tiff.directories import Directories
from poolcli.formats.tiff.library import Codings
from poolcli.formats.tiff.pages import Page, locate
from poolcli.model.volume import Shape

_MAX_LISTED = 12


@dataclass
class Series:
    kind: str
    shape: Shape
    axes: str
    """In tifffile's letters."""
    type_name: str
    pages: Callable[[], Iterable[Page]]
    """Finds and checks every page. Only the series that is picked pays for that."""
    key: int
    """The offset of the directory, in the opened file, whose tags describe the series."""
    title: str = ""
    minor: bool = False
    """A thumbnail, label or mask, which is read only when it is asked for."""
    interrupted: bool = False
    """Other pages lie among its own, so it may be a stack with some slices missing."""
    ome_image: Element | None = None
    companions: tuple[Path, ...] = ()


def pages_at(file: Directories, offsets: Iterable[int], codings: Codings) -> Iterator[Page]:
    return (locate(file, offset, codings) for offset in offsets)


def choose(path: Path, found: Sequence[Series], pick: str | None) -> int:
    """The number of the series that `pick` names, or else of the only one that can be meant."""
    if pick is None:
        major = [number for number, series in enumerate(found) if not series.minor] or range(len(found))
        most = max(len(found[number].shape) for number in major)
        matches = [number for number in major if len(found[number].shape) == most]
        if len(matches) == 1 and not found[matches[0]].interrupted:
            return matches[0]
        problem = f"it holds {len(found)} series"
    else:
        if pick.isdecimal() and int(pick) < len(found):
            return int(pick)
        matches = [number for number, series in enumerate(found) if series.title == pick]
        if len(matches) == 1:
            return matches[0]
        problem = f"it has {'more than one' if matches else 'no'} series {pick!r}"
    listed = [
        f"{number}{f' {series.title!r}' if series.title else ''} {series.shape} {series.type_name}"
        for number, series in enumerate(found[:_MAX_LISTED])
    ]
    more = f"; and {len(found) - _MAX_LISTED} more (see poolcli info)" if len(found) > _MAX_LISTED else ""
    raise InputError(path, f"{problem}. Choose one with --series: {'; '.join(listed)}{more}.")
