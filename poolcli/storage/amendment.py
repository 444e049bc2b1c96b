"""Changes a folder that stays in use, by renames of which each leaves it sound, and takes back what is half done."""

from __future__ import annotations

import json
import logging
import os
import shutil
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from poolcli.storage import disk, local
from poolcli.storage.remote import PENDING
from poolcli.storage.transaction import LOCK, Transaction

log = logging.getLogger(__name__)

_STEPS = "amending"
"""Lists the steps. Each has one end in the work folder, which shows whether it was taken."""
_ASIDE = "aside"


class Add(NamedTuple):
    """Move a file or folder from the work folder to a name that is free; or, if `is_linked`, a twin of it."""

    source: Path
    target: Path
    is_linked: bool = False


class Remove(NamedTuple):
    target: Path


class Rewrite(NamedTuple):
    target: Path
    content: bytes


Change = Add | Remove | Rewrite


class _Step(NamedTuple):
    kind: str
    own: str
    """Its end in the work folder."""
    target: str
    """From the folder that holds the work folder."""
    before: int | None = None
    after: int | None = None
    """Checksums of the target, unless it is to be absent."""


class Amendment(Transaction):
    """Only one run amends a folder at a time, so all of them work where a resumable one does."""

    def __init__(
        self, amended: Path, changes: Callable[[Path], Sequence[Change]], *, keeps_work: bool
    ) -> None:
        """`changes` gives the commit's steps, from the folder in which the new files have grown."""
        super().__init__(amended, [amended.name], resumable=True)
        self._changes, self.keeps_work = changes, keeps_work

    def _begin(self) -> None:
        super()._begin()
        _take_back(self.folder)
        for entry in () if self.keeps_work else self.folder.iterdir():
            if entry.name != LOCK:
                local.patiently(shutil.rmtree if entry.is_dir() else os.unlink, entry)
        (self.folder / PENDING).mkdir(exist_ok=True)

    def _undo(self) -> None:
        _take_back(self.folder)

    def commit(self, *, replace: bool) -> None:
        folder = self.folder
        disk.flush_tree(folder)  # It may take long, so it comes before the metadata is read.
        changes = self._changes(self.pending)
        shutil.rmtree(folder / _ASIDE, ignore_errors=True)
        (folder / _ASIDE).mkdir()
        contents: dict[Path, bytes] = {}
        steps = [self._prepared(change, f"{_ASIDE}/{at}", contents) for at, change in enumerate(changes)]
        (folder / _STEPS).write_text(json.dumps(steps), "ascii")
        disk.flush_tree(folder)
        self._check_held()
        for step in steps:
            own, target = folder / step.own, folder.parent / step.target
            if step.kind == "add":
                disk.move_unless_taken(own, target)
            else:
                local.patiently(os.replace, *((target, own) if step.kind == "remove" else (own, target)))
        self._committed = True
        disk.flush_tree(folder)

    def _prepared(self, change: Change, own: str, contents: dict[Path, bytes]) -> _Step:
        """`contents` has the files that earlier steps rewrite."""
        path, target = self.folder / own, os.path.relpath(change.target, self.folder.parent)
        if isinstance(change, Remove):
            return _Step("remove", own, target)
        if isinstance(change, Add):
            if not change.is_linked:
                return _Step(
                    "add", os.path.relpath(change.source, self.folder), target, None, _checksum(change.source)
                )
            shutil.copytree(change.source, path, copy_function=_link_or_copy)
            return _Step("add", own, target, None, _checksum(path))
        before = contents.get(change.target) or change.target.read_bytes()
        for file, content in ((path, change.content), (_backup(path), before)):
            file.write_bytes(content)
            shutil.copymode(change.target, file)
        contents[change.target] = change.content
        return _Step("rewrite", own, target, zlib.crc32(before), zlib.crc32(change.content))


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)


def _checksum(path: Path) -> int | None:
    """Of a file's content, or the names in a folder."""
    if path.is_dir():
        return zlib.crc32(os.fsencode("/".join(sorted(os.listdir(path)))))
    return zlib.crc32(path.read_bytes()) if path.is_file() else None


def _backup(own: Path) -> Path:
    return own.with_suffix(".old")


def _is_taken(step: _Step, folder: Path) -> bool:
    own = folder / step.own
    if step.kind == "remove":
        return os.path.lexists(own)
    return not own.exists() and (step.kind == "add" or _backup(own).exists())


def _take_back(folder: Path) -> None:
    """Undo an amendment that stopped before its last step, unless its files have been edited since."""
    try:
        steps = [_Step(*each) for each in json.loads((folder / _STEPS).read_bytes())]
    except (FileNotFoundError, ValueError):  # Nothing moves before the list is whole.
        return
    taken = [step for step in steps if _is_taken(step, folder)]
    expected = {step.target: step.before for step in reversed(steps) if step.kind == "rewrite"}
    expected |= {step.target: step.after for step in taken}
    if taken != steps and all(_checksum(folder.parent / name) == each for name, each in expected.items()):
        log.info("Taking back %d steps of an unfinished change.", len(taken))
        for step in reversed(taken):
            own, target = folder / step.own, folder.parent / step.target
            if step.kind != "add":
                local.patiently(os.replace, _backup(own) if step.kind == "rewrite" else own, target)
            else:
                local.patiently(os.rename, target, own)
    (folder / _STEPS).unlink()
