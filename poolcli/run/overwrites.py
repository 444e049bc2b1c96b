"""Keeps outputs off inputs, for one run or a whole batch."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from pathlib import Path

from poolcli.errors import OutputError, writing
from poolcli.formats import folders, registry
from poolcli.storage.location import Identity, folders_above, identity
from poolcli.storage.remote import AnyPath, Url
from poolcli.storage.upload import is_whole


class InputGuard:
    """Knows the outputs by their identity, so that checking an input takes no longer if they are many."""

    def __init__(self, outputs: Iterable[AnyPath], remedy: str = "Choose another name.") -> None:
        self._remedy = remedy
        self._existing: dict[Identity, Path] = {}
        self._by_folder: dict[Path, list[Path]] = {}
        self._remote: set[Url] = set()
        self._remote_below: dict[Url, Url] = {}
        for output in outputs:
            if isinstance(output, Url):
                self._remote.add(output)
                self._remote_below |= dict.fromkeys(output.parents, output)
                continue
            self._by_folder.setdefault(output.parent, []).append(output)
            if found := identity(output):
                self._existing[found] = output
        self._has_folders = any(map(os.path.isdir, self._existing.values()))

    @functools.cached_property
    def _within(self) -> dict[Identity | None, list[Path]]:
        return {identity(folder): outputs for folder, outputs in self._by_folder.items()}

    @functools.cached_property
    def _one_below(self) -> dict[Identity, Path]:
        return {above: first for first, *_ in self._by_folder.values() for above in folders_above(first)}

    def protect(self, source: AnyPath, described: str = "") -> None:
        """Raise if an output would replace or change the file or folder."""
        described = described or f"the input {source}"
        if isinstance(source, Url):
            self._protect_remote(source, described)
            return
        if (found := identity(source)) is None:
            return
        for each in (found, *(folders_above(source) if self._has_folders else ())):
            if output := self._existing.get(each):
                raise self._refusal(output, "is" if each == found else "holds", described)
        if not os.path.isdir(source):
            return
        if output := next(filter(folders.could_be_slice, self._within.get(found, ())), None):
            relation = "is" if os.path.exists(output) else "would become"
            raise OutputError(output, f"it {relation} a slice of {described}. Write it to another folder.")
        if folders.store_format(source) and found in self._one_below:
            raise OutputError(self._one_below[found], f"it lies inside {described}. Write it somewhere else.")

    def _protect_remote(self, given: Url, described: str) -> None:
        if not (self._remote and (source := given.in_bucket())):
            return
        if output := next((each for each in (source, *source.parents) if each in self._remote), None):
            relation = "is" if output == source else "holds"
        elif output := self._remote_below.get(source):
            relation = "lies inside"
        else:
            return
        with writing(output):
            # A web server may merely have the same names as the bucket.
            if source is given or is_whole(source, registry.REMOTE.markers):
                raise self._refusal(output, relation, described)

    def _refusal(self, output: AnyPath, relation: str, described: str) -> OutputError:
        return OutputError(output, f"it {relation} {described}, which is never overwritten. {self._remedy}")


def refuse_inputs(outputs: Iterable[AnyPath], inputs: Iterable[AnyPath]) -> None:
    guard = InputGuard(outputs)
    for source in inputs:
        guard.protect(source)
