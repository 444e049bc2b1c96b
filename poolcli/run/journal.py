"""The record of finished blocks that --resume carries on from. docs/pyramids.md describes its format."""

from __future__ import annotations

import contextlib
import errno
import itertools
import json
import operator
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from poolcli.errors import OutputError
from poolcli.plan.blocks import Budget
from poolcli.run import disk
from poolcli.run.endpoints import PENDING

VERSION = 1
_HEAD, _LOG = "journal.json", "journal.log"
_FLUSH_SECONDS = 30
_LINE = re.compile(rb"(\d{1,20} (\d{1,20}|end|again)|flushed|boot [^\0\n]+|reveal \d{1,40})\n")
_PLANNED_FOR = {"threads": 1, "spool_room": 0, "allowance": 0}
"""The parts of the budget that depend on the machine, each with its least value."""
_ZARR_METADATA = ("zarr.json", ".zarray", ".zattrs")


class _Progress:
    """A set of block numbers that is small while blocks finish roughly in order."""

    def __init__(self) -> None:
        self.below = 0
        self.beyond: set[int] = set()
        self.is_closed = False

    def add(self, number: int) -> None:
        if number >= self.below:
            self.beyond.add(number)
        while self.below in self.beyond:
            self.beyond.remove(self.below)
            self.below += 1


class NoJournal:
    """Every run without --resume starts from nothing."""

    def pending(self, stage: int, blocks: int) -> Iterator[int]:
        return iter(range(blocks))

    def done(self, stage: int) -> int:
        return 0

    def is_closed(self, stage: int) -> bool:
        return False

    def record(self, stage: int, block: int | None) -> None:
        """A block is finished; or, with None, the whole stage."""

    def forget(self, stage: int) -> None:
        """The stage must run again from its first block."""

    def record_reveal(self, store: Path) -> None:
        """The finished `store` is about to be moved to the output's name."""

    def close(self, *, flush: bool) -> None:
        pass


def _boot() -> str:
    """Names this machine's page cache: what was written under one name may be lost under another."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{os.uname().nodename}-{round((time.time() - time.monotonic()) / 60)}"


def make_head(
    options: dict[str, str], files: Sequence[Path], grids: list[Any], budget: Budget
) -> dict[str, Any]:
    return {
        "version": VERSION,
        "options": options,
        "inputs": _describe_inputs(files),
        "grids": grids,
        "planned_for": {name: getattr(budget, name) for name in _PLANNED_FOR},
    }


def _describe_inputs(files: Sequence[Path]) -> list[list[Any]]:
    statuses = {path.resolve(): path.stat() for path in files}
    return [
        [str(path), *([] if path.is_dir() else [status.st_size, status.st_mtime_ns])]
        for path, status in statuses.items()
    ]


def refusal(output: Path, cause: str, remedy: str = "Run") -> OutputError:
    return OutputError(output, f"{cause}, so it cannot be resumed. {remedy} without --resume to start again.")


def read_head(
    folder: Path, output: Path, options: dict[str, str], files: Sequence[Path]
) -> dict[str, Any] | None:
    """The head of the journal in `folder`, if it has one. It must be for these options and inputs."""
    if not (folder / _HEAD).exists():
        return None
    try:
        head = json.loads((folder / _HEAD).read_bytes())
        if head["version"] != VERSION:
            raise refusal(
                output, f"its journal has version {head['version']}, which this poolcli does not know"
            )
        names = {**head["options"], **options}
        changed = [name for name in names if options.get(name) != head["options"].get(name)]
        inputs, planned_for = head["inputs"], head["planned_for"]
        if "grids" not in head or planned_for.keys() != _PLANNED_FOR.keys():
            raise ValueError
        if any(operator.index(planned_for[name]) < least for name, least in _PLANNED_FOR.items()):
            raise ValueError
    except (ValueError, KeyError, TypeError, AttributeError):
        raise refusal(output, "its journal is damaged") from None
    if changed:
        before = ", ".join(f"{name} {head['options'].get(name, 'not given')}" for name in changed)
        raise refusal(output, f"it was begun with other options ({before})", "Give those again, or run")
    begun = (folder / _HEAD).stat().st_mtime_ns
    if inputs != _describe_inputs(files):
        raise refusal(output, "the input has changed since it was begun")
    # Only the change time shows a file that was replaced by `cp -p` or rsync.
    if touched := next((part for part in _parts(files) if os.stat(part).st_ctime_ns > begun), None):
        raise refusal(output, f"the input has changed since it was begun ({touched}, or its permissions)")
    return head


def _parts(files: Sequence[Path]) -> Iterator[str | Path]:
    """A store's size and time say nothing of its chunks, so give each; only a resumed run pays for it."""
    holders = {parent for path in files for parent in path.parents}
    for path in dict.fromkeys(files):
        if not path.is_dir():
            yield path
        elif path in holders:
            yield from (path / name for name in _ZARR_METADATA if (path / name).exists())
        else:
            for folder, _, names in os.walk(path):
                yield from (os.path.join(folder, name) for name in (".", *names))


class Journal(NoJournal):
    def __init__(self, folder: Path, new_head: dict[str, Any] | None) -> None:
        """Carry on the journal in `folder`, or begin one with `new_head`."""
        self._folder = folder
        self._stages: dict[int, _Progress] = {}
        self._revealed_inode: int | None = None
        if new_head is not None:
            self._begin(new_head)
        (folder / _LOG).touch()
        self._replay(self._trusted_length())
        self._log = (folder / _LOG).open("ab", buffering=0)
        self._write(f"boot {_boot()}")
        self._flushed = time.monotonic()

    def _begin(self, head: dict[str, Any]) -> None:
        (self._folder / _LOG).write_bytes(b"")
        disk.flush(self._folder / _LOG)
        shutil.rmtree(self._folder / PENDING)
        (self._folder / PENDING).mkdir()
        temporary = self._folder / "head.tmp"
        temporary.write_text(json.dumps(head, indent=1))
        disk.flush(temporary)
        temporary.replace(self._folder / _HEAD)

    def _trusted_length(self) -> int:
        """Up to the first damaged line; but after a reboot or on another machine, only to the last flush."""
        sound = flushed = 0
        same_boot, this_boot = False, f"boot {_boot()}\n".encode()
        with (self._folder / _LOG).open("rb") as log:
            for line in itertools.takewhile(_LINE.fullmatch, log):
                sound += len(line)
                flushed = sound if line == b"flushed\n" else flushed
                same_boot = line == this_boot if line.startswith(b"boot ") else same_boot
        return sound if same_boot else flushed

    def _replay(self, length: int) -> None:
        os.truncate(self._folder / _LOG, length)
        with (self._folder / _LOG).open("rb") as log:
            for line in log:
                self._apply(line)

    def _apply(self, line: bytes) -> None:
        first, _, second = line.strip().partition(b" ")
        if first == b"reveal":
            self._revealed_inode = int(second)
        elif first.isdigit() and second == b"again":
            self._stages.pop(int(first), None)
        elif first.isdigit() and second == b"end":
            self._progress(int(first)).is_closed = True
        elif first.isdigit():
            self._progress(int(first)).add(int(second))

    def _write(self, text: str) -> None:
        line = f"{text}\n".encode()
        if (written := self._log.write(line)) < len(line):
            # Joined to the next line, this part could name a block that was never written.
            self._log.truncate(self._log.tell() - written)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._apply(line)

    def has_left(self, store: Path) -> bool:
        """Whether a run moved `store` out and was killed before it tidied up. What it replaced may lie there."""
        inode = self._revealed_inode
        return inode is not None and not (store.exists() and store.stat().st_ino == inode)

    def _progress(self, stage: int) -> _Progress:
        return self._stages.setdefault(stage, _Progress())

    def pending(self, stage: int, blocks: int) -> Iterator[int]:
        progress = self._progress(stage)
        finished = frozenset(progress.beyond)
        return (number for number in range(progress.below, blocks) if number not in finished)

    def done(self, stage: int) -> int:
        return self._progress(stage).below + len(self._progress(stage).beyond)

    def is_closed(self, stage: int) -> bool:
        return self._progress(stage).is_closed

    def record(self, stage: int, block: int | None) -> None:
        self._write(f"{stage} {'end' if block is None else block}")
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self._flush()

    def forget(self, stage: int) -> None:
        self._write(f"{stage} again")
        self._flush()
        disk.flush(self._folder / _LOG)

    def record_reveal(self, store: Path) -> None:
        self._write(f"reveal {store.stat().st_ino}")
        # It must outlast a reboot, or the store that was replaced could be taken for the new one.
        self._flush()
        disk.flush(self._folder / _LOG)

    def _flush(self) -> None:
        disk.flush_tree(self._folder)
        self._write("flushed")
        self._flushed = time.monotonic()

    def close(self, *, flush: bool) -> None:
        with contextlib.suppress(OSError), self._log:
            if flush:
                self._flush()
