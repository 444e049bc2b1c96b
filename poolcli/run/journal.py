"""The record of finished blocks that --resume carries on from. docs/architecture.md describes its format."""

from __future__ import annotations

import contextlib
import errno
import itertools
import json
import logging
import math
import operator
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from poolcli.errors import FileError, OutputError, TooLittleMemory, writing
from poolcli.model.cascade import Cascade
from poolcli.model.grid import chunk_batches
from poolcli.model.operation import Operation
from poolcli.model.volume import Region
from poolcli.options import Options
from poolcli.plan.blocks import Budget
from poolcli.plan.plan import Destination, Output, Plan, Spool, Stage
from poolcli.run.blocks import Made
from poolcli.run.inputs import OpenInput
from poolcli.run.labels import Census
from poolcli.storage import disk
from poolcli.storage.local import change_time
from poolcli.storage.remote import PENDING, AnyPath
from poolcli.storage.transaction import resumable_folder
from poolcli.storage.upload import AnyTransaction

log = logging.getLogger(__name__)

VERSION = 2
FILES = _HEAD, _LOG = "journal.json", "journal.log"
_FLUSH_SECONDS = 30
_LINE = re.compile(
    rb"(\d{1,20} (\d{1,20}( \d{1,20})?|end|again|(in|out) (many|[<>|][biufV]\d{1,2} ([0-9a-f]{2})++))"
    rb"|flushed|boot [^\0\n]+|reveal \d{1,40})\n"
)
_VERSION_1_DEFAULTS = {"--padding": "valid", "--power": "2.0", "--device": "cpu"}
_BUDGET_LEAST = {"memory": 1, "threads": 1, "allowance": 0, "on_cluster": 0, "spool_room": 0, "reads_back": 0}


@dataclass(frozen=True)
class Saved:
    """The head of a journal that suits this run."""

    version: int
    budget: Budget
    """What the first run planned for. Another's threads or free disk would give other stages."""
    grids: list[Any]
    options: Options

    def shared_grids(self, plan: Plan) -> list[Any]:
        """Those of the plan's first stages. Version 1 knew one image, and made a pyramid a level at a time."""
        cascades = (isinstance(stage.operation, Cascade) for stage in plan.stages if not stage.image)
        if self.version < VERSION and any(cascades):
            return [grid for grid in self.grids if math.prod(grid[0]) == math.prod(self.grids[0][0])]
        return self.grids

    def shared_stages(self, plan: Plan) -> list[Stage]:
        """The plan's stages that the saved work may be for."""
        return [
            *itertools.takewhile(
                lambda stage: (
                    self.version == VERSION or not (stage.image or isinstance(stage.operation, Cascade))
                ),
                plan.stages,
            )
        ]

    def carried_on(self, plan: Plan, budget: Budget) -> Plan:
        """The plan with the first run's blocks, and as many of them at once as `budget` allows."""
        grids = self.shared_grids(plan)
        if [grid[0] for grid in grids] != [grid[0] for grid in _grids(self.shared_stages(plan))]:
            return plan
        stages = []
        for stage, grid in itertools.zip_longest(plan.stages, grids):
            planner = stage.planner(budget)
            block = tuple(grid[1]) if grid and planner.allows(tuple(grid[1])) else stage.schedule.grid.block
            schedule = planner.schedule(block)
            if (
                schedule is None
                and budget.memory >= self.budget.memory
                and block == stage.schedule.grid.block
            ):
                schedule = stage.within(budget).schedule  # As the first run had it.
            if schedule is None:
                needed = -(-planner.memory(block, 1) // 2**20)
                raise TooLittleMemory(f"its saved work has larger blocks. Give --memory {needed}M or more.")
            stages.append(replace(stage, schedule=schedule))
        return replace(plan, stages=tuple(stages))


def _has_head(folder: AnyPath) -> bool:
    return os.path.exists(folder / _HEAD) if isinstance(folder, Path) else (folder / _HEAD).is_file()


def has_saved_work(output: AnyPath) -> bool:
    return _has_head(resumable_folder(output))


def refuse_saved_work(output: AnyPath) -> None:
    if has_saved_work(output):
        folder = resumable_folder(output)
        raise OutputError(
            output, f"an unfinished run has saved work for it. Give --resume to carry on, or remove {folder}."
        )


def read_saved(
    destination: Destination | None, options: Options, opened: Sequence[OpenInput]
) -> Saved | None:
    """The journal that this run is to carry on, if there is one. It must be for these options and inputs."""
    if not (destination and options.resume):
        return None
    folder = resumable_folder(destination.path)

    def refusal(cause: str, remedy: str = "Remove") -> OutputError:
        return OutputError(
            destination.path, f"{cause}, so it cannot be resumed. {remedy} {folder} to start again."
        )

    with writing(destination.path):
        if not _has_head(folder):
            return None
        text = (folder / _HEAD).read_bytes()
        written_ns = os.stat(folder / _HEAD).st_mtime_ns if isinstance(folder, Path) else 0
    try:
        head = json.loads(text)
        version = head["version"]
        if version not in (1, VERSION):
            raise refusal(f"its journal has version {version}, which this poolcli does not know")
        head = _from_version_1(head, written_ns, options, opened) if version == 1 else head
        before, inputs, budget = dict(head["options"]), head["inputs"], Budget(**head["planned_for"])
        grids = [[[operator.index(number) for number in part] for part in grid] for grid in head["grids"]]
        if {*map(len, grids)} != {3} or any(
            operator.index(getattr(budget, name)) < least for name, least in _BUDGET_LEAST.items()
        ):
            raise ValueError
    except (ValueError, LookupError, TypeError, AttributeError):
        raise refusal("its journal is damaged") from None
    if options.ngff is None and before.get("--ngff") == "0.5":
        options = replace(options, ngff="0.5")  # Version 1's default, whatever the input's version.
    now = _fingerprint(options, opened)
    if changed := [flag for flag in before | now if before.get(flag) != now.get(flag)]:
        given = ", ".join(
            f"{flag} {before[flag]}".removesuffix(" on") if flag in before else f"no {flag}"
            for flag in changed
        )
        raise refusal(f"it was begun with other options ({given})", "Give those again, or remove")
    if inputs != _inputs(opened):
        raise refusal("the input has changed or moved since it was begun, or has other permissions")
    return Saved(version, budget, grids, options)


def _fingerprint(options: Options, opened: Sequence[OpenInput]) -> dict[str, str]:
    picks = ",".join(each.input.location.pick or "" for each in opened if each.input.location).rstrip(",")
    return options.fingerprint | ({"--dataset": picks} if picks else {})


def _inputs(opened: Sequence[OpenInput]) -> list[list[Any]]:
    return [[str(each.input.path.resolve()), each.stamp] for each in opened]


def _grids(stages: Sequence[Stage]) -> list[list[list[int]]]:
    grids = [stage.schedule.grid for stage in stages]
    return [[list(grid.shape), list(grid.block), list(grid.order)] for grid in grids]


def _from_version_1(
    head: dict[str, Any], written_ns: int, options: Options, opened: Sequence[OpenInput]
) -> dict[str, Any]:
    """Version 1 lists defaults and the budget among its options, and each input file with its size and time."""
    given = dict(head["options"])
    budget = {"memory": int(given.pop("--memory")), "on_cluster": bool(given.pop("--scheduler", None))}
    budget["reads_back"] = True
    given = {
        flag: re.sub(r"\((\d+), (\d+)\)", r"\1:\2", text)
        for flag, text in given.items()
        if text not in ("automatic", _VERSION_1_DEFAULTS.get(flag))
    }
    if options.ties == "smallest":  # It was the only rule.
        given["--ties"] = options.ties
    if options.weights == "equal":  # So were these.
        given["--weights"] = options.weights
    listed = {path: status for path, *status in head["inputs"]}
    watched = (path for each in opened for path in each.source.watched_files())
    stores = [folder for each in opened for folder in each.source.files[-1:] if folder.is_dir()]
    is_same = (
        all(str(each.input.path.resolve()) in listed for each in opened)
        and all(
            os.path.exists(path) and status in ([], _size_and_time(path)) for path, status in listed.items()
        )
        # A chunk that was removed shows only in its folder's time.
        and all(
            change_time(os.fspath(path), os.stat(path)) <= written_ns
            for path in itertools.chain(
                watched, (Path(each) for store in stores for each, _, _ in os.walk(store))
            )
        )
    )
    return head | {
        "options": given,
        "planned_for": head["planned_for"] | budget,
        "inputs": is_same and _inputs(opened),
    }


def _outdated_in_version_1(plan: Plan, stage: Stage) -> bool:
    """Whether the stage's blocks may now come out otherwise, or lack their count of labels."""
    given, operation = plan.inputs[0], stage.operation
    return (
        given.read_otherwise_in_version_1
        or (plan.options.dtype is not None and isinstance(operation, Operation) and operation.narrows)
        or (plan.options.size is not None and plan.options.weights != "equal")
        or stage.counts_output
    )


def _outputs(stage: Stage, block: int) -> list[tuple[Output, Region]]:
    pairs = zip(stage.sinks, stage.sink_regions(block), strict=True)
    return [(sink, region) for sink, region in pairs if isinstance(sink, Output)]


def _size_and_time(path: str) -> list[int]:
    status = os.stat(path)
    return [status.st_size, status.st_mtime_ns]


class _Blocks:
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

    def __contains__(self, number: int) -> bool:
        return number < self.below or number in self.beyond


class Journal:
    """What a run has finished. This one is only in memory, so the run starts from nothing."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages = stages
        self._blocks = [_Blocks() for _ in stages]
        self.census = Census()
        self.blocks_reused = 0

    def pending(self, stage: int) -> Iterator[int]:
        blocks = self._blocks[stage]
        finished = frozenset(blocks.beyond)
        numbers = range(blocks.below, self._stages[stage].schedule.grid.count)
        return (number for number in numbers if number not in finished)

    def done(self, stage: int) -> int:
        return self._blocks[stage].below + len(self._blocks[stage].beyond)

    def is_closed(self, stage: int) -> bool:
        return self._blocks[stage].is_closed

    def record(self, stage: int, block: int, made: Made) -> None:
        for side, values in made.values.items():
            self._record_values(stage, side, self.census.add(stage, side, values))
        self._record_block(stage, block)
        self._blocks[stage].add(block)

    def _record_values(self, stage: int, side: str, new: np.ndarray | None) -> None:
        pass

    def _record_block(self, stage: int, block: int) -> None:
        pass

    def close_stage(self, stage: int) -> None:
        self._blocks[stage].is_closed = True

    def finish(self, replaces: bool) -> None:
        """The output is about to be revealed."""


@contextlib.contextmanager
def open_journal(
    transaction: AnyTransaction,
    plan: Plan,
    opened: Sequence[OpenInput],
    saved: Saved | None,
    kind: type[DiskJournal],
) -> Iterator[Journal]:
    if not plan.options.resume:
        yield Journal(plan.stages)
        return
    assert plan.budget
    head = {
        "version": VERSION,
        "options": _fingerprint(plan.options, opened),
        "inputs": _inputs(opened),
        "grids": _grids(plan.stages),
        "planned_for": {name: getattr(plan.budget, name) for name in _BUDGET_LEAST},
    }
    with writing(plan.outputs[-1].path):
        journal = kind(transaction, plan, head, saved)
    try:
        yield journal
    except BaseException:
        # An empty journal would only refuse the corrected command.
        transaction.keeps_work = any(map(journal.done, range(len(plan.stages))))
        with contextlib.suppress(OSError, FileError):
            journal.flush()
        raise
    finally:
        journal.close()


class DiskJournal(Journal):
    """Begins a journal in the transaction's folder, or carries on the `saved` one."""

    def __init__(
        self, transaction: AnyTransaction, plan: Plan, head: dict[str, Any], saved: Saved | None
    ) -> None:
        super().__init__(plan.stages)
        self._folder, self._store, self._output = (
            transaction.folder,
            transaction.pending,
            plan.outputs[-1].path,
        )
        self._workspace = transaction.workspace
        self._flushed_at, self._flushed_since = time.monotonic(), 0.0
        path = self._folder / _LOG
        path.touch()
        os.truncate(path, self._trusted_length())
        fits = saved and saved.shared_grids(plan) == _grids(saved.shared_stages(plan))
        if not (saved and fits and self._is_ours(plan, saved)):
            if saved:
                log.warning("The saved work for %s does not fit this run, and is done again.", self._output)
            self._clear()
        self._log = path.open("ab", buffering=0)
        self._write(f"boot {disk.boot_name()}")
        self._recall(plan, saved)
        self.blocks_reused = sum(map(self.done, range(len(plan.stages))))
        temporary = self._folder / "head.tmp"
        temporary.write_text(json.dumps(head, indent=1), "ascii")
        disk.flush(temporary)
        temporary.replace(self._folder / _HEAD)

    def _lines(self) -> Iterator[list[bytes]]:
        with (self._folder / _LOG).open("rb") as file:
            yield from map(bytes.split, file)

    def _trusted_length(self) -> int:
        """Up to the first damaged line; but after a reboot or on another machine, only to the last flush."""
        sound = flushed = 0
        same_boot, this_boot = False, f"boot {disk.boot_name()}\n".encode()
        with (self._folder / _LOG).open("rb") as file:
            for line in itertools.takewhile(_LINE.fullmatch, file):
                sound += len(line)
                flushed = sound if line == b"flushed\n" else flushed
                same_boot = line == this_boot if line.startswith(b"boot ") else same_boot
        return sound if same_boot else flushed

    def _is_ours(self, plan: Plan, saved: Saved) -> bool:
        """Whether the store in the folder is the one that the log speaks of, with the arrays of this plan."""
        # A run that was killed just after its commit leaves the store that it replaced.
        inodes = [int(words[1]) for words in self._lines() if words[0] == b"reveal"]
        if inodes and not (self._store.exists() and self._store.stat().st_ino == inodes[-1]):
            return False
        if saved.version < VERSION and any(line[0].isdigit() for line in self._lines()):
            # The first level shows whether the input is still read as the same type and shape.
            try:
                if self._store.exists():
                    plan.outputs[0].join(self._workspace).close()
            except OutputError:
                return False
        return True

    def _clear(self) -> None:
        (self._folder / _LOG).write_bytes(b"")
        disk.flush(self._folder / _LOG)
        shutil.rmtree(self._folder / PENDING)
        (self._folder / PENDING).mkdir()

    def _recall(self, plan: Plan, saved: Saved | None) -> None:
        """Take in the log, less the blocks that are gone and all that may have been made from them."""
        lost = self._replay()
        first_lost = {self._stages[at].image: at for at in sorted(lost, reverse=True)}
        void = {at for at, stage in enumerate(self._stages) if at > first_lost.get(stage.image, at)}
        if saved and saved.version < VERSION:
            void |= {at for at, stage in enumerate(self._stages) if _outdated_in_version_1(plan, stage)}
            void |= set(range(min([*void, len(saved.shared_stages(plan))]), len(self._stages)))
        needed: list[object] = []
        for index, stage in reversed(list(enumerate(self._stages))):
            # A spool is removed once it has been read, but a block that is done again needs it.
            spools = [sink for sink in stage.sinks if isinstance(sink, Spool) and sink in needed]
            if not all((self._folder / spool.name).exists() for spool in spools):
                void.add(index)
            if index in void:
                if saved and (self.done(index) or saved.version < VERSION):
                    self._write(f"{index} again")
                self._forget(index)
            if not self.is_closed(index):
                needed += stage.sources
        if void:
            self.flush()
            disk.flush(self._folder / _LOG)

    def _replay(self) -> set[int]:
        """Returns the stages of which a finished block is gone."""
        self._blocks, self.census = [_Blocks() for _ in self._stages], Census()
        gone: list[set[int]] = [set() for _ in self._stages]
        for first, *words in self._lines():
            if not first.isdigit() or (stage := int(first)) >= len(self._stages):
                continue
            if words[0] == b"again":
                self._forget(stage)
                gone[stage].clear()
            elif words[0] == b"end":
                self._blocks[stage].is_closed = True
            elif words[0] in (b"in", b"out"):
                values = (
                    None
                    if words[1] == b"many"
                    else np.frombuffer(bytes.fromhex(words[2].decode()), words[1].decode())
                )
                self.census.add(stage, words[0].decode(), values)
            elif (block := int(words[0])) < self._stages[stage].schedule.grid.count:
                if self._is_stored(self._stages[stage], block, int(words[1]) if words[1:] else None):
                    self._blocks[stage].add(block)
                else:
                    gone[stage].add(block)
        lost = {
            stage
            for stage, blocks in enumerate(gone)
            if any(each not in self._blocks[stage] for each in blocks)
        }
        for stage in lost:
            log.info("Some finished blocks of stage %d are gone.", stage)
            self._blocks[stage].is_closed = False
        return lost

    def _forget(self, stage: int) -> None:
        self._blocks[stage] = _Blocks()
        self.census.forget(stage)

    def _is_stored(self, stage: Stage, block: int, size: int | None) -> bool:
        """Version 1 has no size, so a chunk that was left out for its zeros cannot be told from a lost one."""
        if size is not None:
            return self._stored_bytes(stage, block) == size
        return all(
            sink.stored_bytes(self._workspace, chunk)
            for sink, region in _outputs(stage, block)
            for chunk, _ in chunk_batches(region, sink.layout.access.chunks or sink.volume.storage_shape, 1)
        )

    def _stored_bytes(self, stage: Stage, block: int) -> int:
        return sum(sink.stored_bytes(self._workspace, region) for sink, region in _outputs(stage, block))

    def _write(self, text: str) -> None:
        line = f"{text}\n".encode()
        if (written := self._log.write(line)) < len(line):
            # Joined to the next line, this part could name a block that was never written.
            self._log.truncate(self._log.tell() - written)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _record_values(self, stage: int, side: str, new: np.ndarray | None) -> None:
        if new is None or new.size:
            self._write(
                f"{stage} {side} " + ("many" if new is None else f"{new.dtype.str} {new.tobytes().hex()}")
            )

    def _record_block(self, stage: int, block: int) -> None:
        self._write(f"{stage} {block} {self._stored_bytes(self._stages[stage], block)}")
        if time.monotonic() - self._flushed_at > _FLUSH_SECONDS:
            self.flush()

    def close_stage(self, stage: int) -> None:
        if not self.is_closed(stage):
            self._write(f"{stage} end")
        super().close_stage(stage)

    def finish(self, replaces: bool) -> None:
        with writing(self._output):
            if self._replay():  # It reads the log afresh, and checks each block's chunks.
                raise OutputError(
                    self._output,
                    "some of its finished chunks were removed meanwhile. Run again to redo them.",
                )
            if replaces:
                self._write(f"reveal {self._store.stat().st_ino}")
                # It must outlast a reboot, or the store that was replaced could be taken for the new one.
                self.flush()
                disk.flush(self._folder / _LOG)

    def flush(self) -> None:
        began = time.time()
        disk.flush_tree(self._folder, self._flushed_since)
        self._write("flushed")
        self._flushed_at, self._flushed_since = time.monotonic(), began

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._log.close()
