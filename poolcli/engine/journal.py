"""The record of finished blocks that --resume carries on from. docs/pyramids.md describes its format."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from poolcli.engine import disk
from poolcli.engine.endpoints import PENDING
from poolcli.errors import OutputError

VERSION = 1
_HEAD, _LOG = "journal.json", "journal.log"
_FLUSH_SECONDS = 30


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

    def close(self, *, flush: bool) -> None:
        pass


def _boot() -> str:
    """Names this machine's page cache: what was written under one name may be lost under another."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{os.uname().nodename}-{round((time.time() - time.monotonic()) / 60)}"


def describe_inputs(files: Sequence[Path]) -> list[list[Any]]:
    statuses = [(path.resolve(), path.stat()) for path in files]
    return [
        [str(path), *([] if path.is_dir() else [status.st_size, status.st_mtime_ns])]
        for path, status in statuses
    ]


def refusal(output: Path, cause: str) -> OutputError:
    return OutputError(output, f"{cause}, so it cannot be resumed. Run without --resume to start again.")


def read_head(
    folder: Path, output: Path, options: dict[str, Any], files: Sequence[Path]
) -> dict[str, Any] | None:
    """The head of the journal in `folder`, if it has one. It must be for these options and inputs."""

    try:
        head = json.loads((folder / _HEAD).read_text())
        if head["version"] != VERSION:
            raise refusal(
                output, f"its journal has version {head['version']}, which this poolcli does not know"
            )
        changed = [name for name, value in head["options"].items() if options.get(name) != value]
        same_files = head["inputs"] == describe_inputs(files)
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise refusal(output, "its journal is damaged") from None
    if not same_files or _changed_since(files, (folder / _HEAD).stat().st_mtime_ns):
        raise refusal(output, "the input has changed since it was begun")
    if changed:
        raise refusal(output, f"it was begun with other options ({', '.join(changed)})")
    return head


def _changed_since(files: Sequence[Path], moment: int) -> bool:
    """A store's size and time say nothing of its chunks, so look at each; only a resumed run pays for it."""
    stores = [path for path in files if path.is_dir() and not any(other.parent == path for other in files)]
    return any(
        os.stat(os.path.join(folder, name)).st_ctime_ns > moment
        for store in stores
        for folder, _, names in os.walk(store)
        for name in (".", *names)
    )


class Journal(NoJournal):
    def __init__(self, folder: Path, new_head: dict[str, Any] | None) -> None:
        """Carry on the journal in `folder`, or begin one with `new_head`."""
        self._folder = folder
        self._stages: dict[int, _Progress] = {}
        if new_head is not None:
            shutil.rmtree(folder / PENDING)
            (folder / PENDING).mkdir()
            (folder / _LOG).write_bytes(b"")
            (folder / "head.tmp").write_text(json.dumps({"version": VERSION, **new_head}, indent=1))
            disk.flush(folder / "head.tmp")
            (folder / "head.tmp").replace(folder / _HEAD)
        (folder / _LOG).touch()
        self._replay(self._trusted_length())
        self._log = (folder / _LOG).open("ab", buffering=0)
        self._log.write(f"boot {_boot()}\n".encode())
        self._flushed = time.monotonic()

    def _trusted_length(self) -> int:
        """The whole lines; but after a reboot or on another machine, only up to the last flush."""
        whole = flushed = 0
        same_boot, this_boot = True, f"boot {_boot()}\n".encode()
        with (self._folder / _LOG).open("rb") as log:
            for line in log:
                if not line.endswith(b"\n") or b"\0" in line:
                    break
                whole += len(line)
                flushed = whole if line == b"flushed\n" else flushed
                same_boot = line == this_boot if line.startswith(b"boot ") else same_boot
        return whole if same_boot else flushed

    def _replay(self, length: int) -> None:
        os.truncate(self._folder / _LOG, length)
        with (self._folder / _LOG).open("rb") as log:
            for line in log:
                stage, _, block = line.strip().partition(b" ")
                if stage.isdigit() and block.isdigit():
                    self._progress(int(stage)).add(int(block))
                elif stage.isdigit() and block == b"end":
                    self._progress(int(stage)).is_closed = True

    def _progress(self, stage: int) -> _Progress:
        return self._stages.setdefault(stage, _Progress())

    def pending(self, stage: int, blocks: int) -> Iterator[int]:
        progress = self._progress(stage)
        return (number for number in range(progress.below, blocks) if number not in progress.beyond)

    def done(self, stage: int) -> int:
        return self._progress(stage).below + len(self._progress(stage).beyond)

    def is_closed(self, stage: int) -> bool:
        return self._progress(stage).is_closed

    def record(self, stage: int, block: int | None) -> None:
        self._log.write(f"{stage} {'end' if block is None else block}\n".encode())
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self._flush()

    def _flush(self) -> None:
        disk.flush_tree(self._folder)
        self._log.write(b"flushed\n")
        self._flushed = time.monotonic()

    def close(self, *, flush: bool) -> None:
        with contextlib.suppress(OSError), self._log:
            if flush:
                self._flush()
