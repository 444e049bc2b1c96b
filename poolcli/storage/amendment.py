"""Changes a folder that stays in use, by renames of which each leaves it sound, and takes back what is half done."""

from __future__ import annotations

import json
import logging
import os
import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from poolcli.storage import disk, local
from poolcli.storage.transaction import LOCK, PENDING, Transaction

log = logging.getLogger(__name__)

_STEPS = "amending"
"""Lists the steps. Each has one end in the work folder, which shows whether it was taken."""
_ASIDE = "aside"


class Add(NamedTuple):
    """Move a file or folder from the work folder to a name that is free."""

    source: Path
    target: Path
    is_copied: bool = False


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
    before: int = 0
    after: int = 0
    """For a rewrite: checksums of the file."""


class Amendment(Transaction):
    """Only one run amends a folder at a time, so all of them work where a resumable one does."""

    def __init__(self, amended: Path, *, keeps_work: bool) -> None:
        super().__init__(amended, [amended.name], resumable=True)
        self.keeps_work = keeps_work

    def _begin(self) -> None:
        super()._begin()
        _take_back(self.folder)
        for entry in () if self.keeps_work else self.folder.iterdir():
            if entry.name != LOCK:
                local.patiently(shutil.rmtree if entry.is_dir() else os.unlink, entry)
        (self.folder / PENDING).mkdir(exist_ok=True)

    def _undo(self) -> None:
        _take_back(self.folder)

    def amend(self, changes: Sequence[Change]) -> None:
        folder = self.folder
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
        path, target = self.folder / own, change.target.relative_to(self.folder.parent).as_posix()
        if isinstance(change, Remove):
            return _Step("remove", own, target)
        if isinstance(change, Add):
            if not change.is_copied:
                return _Step("add", change.source.relative_to(self.folder).as_posix(), target)
            shutil.copytree(change.source, path, copy_function=_link_or_copy)
            return _Step("add", own, target)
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
    expected |= {step.target: step.after for step in taken if step.kind == "rewrite"}
    files = {folder.parent / target: checksum for target, checksum in expected.items()}
    if taken != steps and all(
        path.is_file() and zlib.crc32(path.read_bytes()) == checksum for path, checksum in files.items()
    ):
        log.info("Taking back %d steps of an unfinished change.", len(taken))
        for step in reversed(taken):
            own, target = folder / step.own, folder.parent / step.target
            if step.kind != "add":
                local.patiently(os.replace, _backup(own) if step.kind == "rewrite" else own, target)
            elif os.path.lexists(target):
                local.patiently(os.rename, target, own)
    (folder / _STEPS).unlink()
