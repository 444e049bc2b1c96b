"""Inputs that are open, and watched for changes."""

from __future__ import annotations

import re
import shlex
from typing import Self

from poolcli.errors import InputError, reading
from poolcli.formats import registry
from poolcli.formats.choice import SeveralArrays
from poolcli.model.volume import Region
from poolcli.options import Options
from poolcli.plan.plan import Input
from poolcli.storage.location import Location, stamp
from poolcli.storage.remote import AnyPath


class OpenInput:
    def __init__(self, location: Location, *, follow_links: bool) -> None:
        entry, self.source = registry.open_input(location.path, location.pick, follow_links=follow_links)
        self.input = Input.of(location, entry, self.source)
        self._watched: Region | None = None
        self._is_amended = False
        self.stamp = 0

    def watch(self, region: Region | None = None, *, is_amended: bool = False) -> None:
        """Note the state of the files that hold the region. For a store that takes a stat a chunk.

        An image that `is_amended` is watched without its own metadata, which a run may rewrite and put back.
        """
        self._watched, self._is_amended = region or (), is_amended
        self.stamp = self._stamp()

    @classmethod
    def like(cls, spelled: str, options: Options) -> Self:
        try:
            return cls(registry.locate(spelled), follow_links=options.follow_links)
        except SeveralArrays as error:
            problem = re.sub(
                r"--(dataset|series) ", lambda _: f"--like {shlex.quote(spelled)}:", error.problem
            )
            raise InputError(error.path, problem) from None

    @property
    def files(self) -> tuple[AnyPath, ...]:
        return self.input.path, *self.source.files

    def _stamp(self) -> int:
        with reading(self.input.path):
            files = self.source.watched_files(self._watched or ())
            if self._is_amended:
                files = (file for file in files if isinstance(file, str) or file.parent != self.input.path)
            return stamp(files)

    def check_unchanged(self) -> None:
        if self._watched is not None and self._stamp() != self.stamp:
            raise InputError(
                self.input.path, "it changed while it was being read. Run again once nothing writes to it."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.source.close()
