"""Finds a volume's sidecars: those with its stem, and those that it inherits in a BIDS dataset."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator

from poolcli.run.sidecars import SUFFIXES


class SidecarFinder:
    """It lists each folder once."""

    def __init__(self) -> None:
        self._by_stem = functools.cache(_by_stem)
        self._by_kind = functools.cache(self._group_by_kind)

    def find(self, folder: str, stem: str) -> tuple[str, ...]:
        """For a volume in a folder that is given by its absolute path. The most specific come last."""
        inherited = self._inherited(folder, stem) if stem.startswith("sub-") else ()
        return (*inherited, *self._by_stem(folder).get(stem, ()))

    def _inherited(self, folder: str, stem: str) -> Iterator[str]:
        """Those from the dataset's root down that end as the stem does, and have none but its entities."""
        *entities, kind = stem.split("_")
        root, subject, rest = (folder + os.sep).rpartition(os.sep + "".join(entities[:1]) + os.sep)
        if not (entities and subject):
            return
        levels = [root or os.sep]
        for name in (entities[0], *rest.split(os.sep)[:-1]):
            levels.append(os.path.join(levels[-1], name))
        for level in levels:
            for other in self._by_kind(level).get(kind, ()):
                if set(other.split("_")) <= {*entities, kind} and (level, other) != (folder, stem):
                    yield from self._by_stem(level)[other]

    def _group_by_kind(self, folder: str) -> dict[str, list[str]]:
        stems: dict[str, list[str]] = {}
        for stem in sorted(self._by_stem(folder), key=lambda stem: (stem.count("_"), stem)):
            stems.setdefault(stem.rpartition("_")[2], []).append(stem)
        return stems


def _by_stem(folder: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    # An input in a folder that cannot be listed fails in its own turn, if it must.
    with contextlib.suppress(OSError, ValueError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.lower().endswith(SUFFIXES) and (entry.is_symlink() or entry.is_file()):
                found.setdefault(entry.name.rpartition(".")[0], []).append(entry.path)
    return found
