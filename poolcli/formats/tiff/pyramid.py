"""Pyramidal OME-TIFF: each plane of level 0 is a page, whose SubIFDs are that plane's coarser levels.

All directories come first, at places that the plan fixes, and the tiles follow. So the levels can be written
together or one by one, and their sinks need know nothing of each other.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from poolcli.formats.base import Layout, Source, Target
from poolcli.formats.tiff.header import LONG, LONG8, Tag
from poolcli.formats.tiff.layout import plan_output
from poolcli.formats.tiff.storage import (
    CLASSIC_LIMIT,
    FIRST_DIRECTORY,
    SegmentWriter,
    Storage,
    file_header,
    for_every_page,
)
from poolcli.model.volume import Volume

_REDUCED = Tag.of(254, LONG, 1)
_SUBIFDS = 330
# Bio-Formats reads these too. It has read gzip the longest, which is several times as fast as LZW.
_INHERITED_CODECS = ("lzw", "zstd")


@dataclass(frozen=True)
class LevelPlan:
    storage: Storage
    number: int
    places: Sequence[Sequence[int]]
    """For each level, the offset of each page's directory."""
    start: int
    """Where this level's tiles begin if they are uncompressed, and else where those of all levels do."""
    big: bool


def plan_levels(volumes: Sequence[Volume], target: Target, method: str) -> list[Layout]:
    inherited = target.inherited_compression
    target = replace(
        target,
        chunks=target.chunks or (None,) * volumes[0].ndim,
        inherited_compression=inherited if inherited in _INHERITED_CODECS else "gzip",
    )
    layouts = [plan_output(volume, target) for volume in volumes]
    # Bio-Formats has long refused the predictor for floats, and undone the other in 32 bits.
    finest, *coarser = (replace(layout.details, predictor=False) for layout in layouts)
    storages = [finest, *(replace(each, tags=(_REDUCED, *for_every_page(each.tags))) for each in coarser)]

    places, start = _directory_places(storages)
    sizes = [storage.plain_bytes for storage in storages]
    starts = itertools.accumulate((0 if finest.codec else size for size in sizes), initial=start)
    big = finest.always_big or start + sum(sizes) * finest.worst_ratio > CLASSIC_LIMIT
    return [
        replace(layout, warnings=layouts[0].warnings, details=LevelPlan(storage, number, places, start, big))
        for number, (layout, storage, start) in enumerate(zip(layouts, storages, starts, strict=False))
    ]


def _directory_places(storages: Sequence[Storage]) -> tuple[list[Sequence[int]], int]:
    """The offsets of each level's directories, and where they end."""
    places: list[Sequence[int]] = []
    at, subifds = FIRST_DIRECTORY, Tag.of(_SUBIFDS, LONG8, [0] * len(storages))
    for storage in storages:
        first, later = (storage.directory_bytes([*storage.page_tags(page), subifds]) for page in (0, 1))
        end = at + first + later * (math.prod(storage.stack) - 1)
        places.append([at, *range(at + first, end, later)])
        at = end
    return places, at


class LevelWriter(SegmentWriter):
    def __init__(self, path: Path, plan: LevelPlan) -> None:
        super().__init__(path, plan.storage, plan.start)
        self._plan = plan
        path.touch()

    def write_directories(self) -> None:
        plan = self._plan
        places = plan.places[plan.number]
        with self._path.open("r+b") as file:
            file.write(file_header(plan.big))
            for page, (at, following) in enumerate(itertools.pairwise([*places, 0])):
                tags = plan.storage.page_tags(page)
                if plan.number:
                    following = 0
                elif subifds := [level[page] for level in plan.places[1:]]:
                    tags = [*tags, Tag.of(_SUBIFDS, LONG8 if plan.big else LONG, subifds)]
                file.seek(at)
                file.write(self._directory(page, tags, at, following, plan.big))


def open_level(layout: Layout, path: Path) -> Source:
    from poolcli.formats.tiff.pages import open_written

    plan: LevelPlan = layout.details
    return open_written(path, layout.volume, plan.places[plan.number])
