"""The files that stages read and write, as picklable descriptions that any process can open."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from poolcli.formats import registry
from poolcli.formats.base import Layout, Sink, Source
from poolcli.formats.raw import RawSink, RawSource
from poolcli.model.volume import Volume

PENDING = "new"
"""The folder in a workspace where the output grows under its own name."""


@dataclass(frozen=True, eq=False)
class InputFile:
    path: Path
    pick: str | None
    absolute: Path

    def open(self, workspace: Path) -> Source:
        return registry.open_input(self.absolute, self.pick)[1]


@dataclass(frozen=True, eq=False)
class Spool:
    """A raw temporary file in the workspace."""

    path: Path
    """The output that it serves, for messages."""
    name: str
    volume: Volume
    is_shared = False

    def open(self, workspace: Path) -> Source:
        return RawSource(workspace / self.name, 0, self.volume)

    def create(self, workspace: Path) -> Sink:
        return RawSink(workspace / self.name, self.volume)

    def join(self, workspace: Path) -> Sink:
        return RawSink(workspace / self.name, self.volume, offset=0)


@dataclass(frozen=True, eq=False)
class OutputFile:
    """The output, or one level of it. Only a shared one can be joined or read back."""

    path: Path
    format_name: str
    layout: Layout

    @property
    def format(self) -> registry.Format:
        return registry.BY_NAME[self.format_name]

    @property
    def volume(self) -> Volume:
        return self.layout.volume

    @property
    def is_shared(self) -> bool:
        return self.format.is_store

    def open(self, workspace: Path) -> Source:
        return self.format.store.open_level(self.layout, workspace / PENDING / self.path.name)

    def create(self, workspace: Path) -> Sink:
        return self.format.module.create_sink(self.layout, workspace / PENDING / self.path.name)

    def join(self, workspace: Path) -> Sink:
        return self.format.store.join_sink(self.layout, workspace / PENDING / self.path.name)


Readable = InputFile | Spool | OutputFile
Writable = Spool | OutputFile
