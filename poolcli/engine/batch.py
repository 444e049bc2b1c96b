"""Many files in one process: their output names, and running small ones side by side."""

from __future__ import annotations

import itertools
import os
import string
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from poolcli.engine import guards
from poolcli.engine.files import Order, Progress, run_files
from poolcli.engine.report import Report
from poolcli.engine.threads import check_interrupt, run_together
from poolcli.errors import OutputError, TooLittleMemory, UsageError
from poolcli.formats import registry

DEFAULT_NAME = "{stem}{suffix}"
_NAME_FIELDS = ("stem", "suffix", "parent")
# A file this small has too few blocks to keep several threads busy, and too little for them to share.
_SMALL_FILE_BYTES = 32 * 2**20


class Task(NamedTuple):
    input: str
    output: str | None


def parse_path_list(content: bytes) -> list[str]:
    """One path a line. Bytes that are not UTF-8 pass through, since file names need not be."""
    is_utf16 = content.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = content.decode("utf-16", "replace") if is_utf16 else os.fsdecode(content)
    lines = (line.removeprefix("\ufeff") for line in text.replace("\r", "\n").split("\n"))
    return [_as_meant(line) for line in lines if line.strip()]


def _as_meant(line: str) -> str:
    """Spaces and quotes round a path are part of it only if such a file exists."""
    if os.path.lexists(line):
        return line
    bare = line.strip()
    return bare[1:-1] if len(bare) > 2 and bare[0] == bare[-1] == '"' else bare


def _output_name(template: str, spelled: str) -> str:
    path = Path(os.path.abspath(registry.split_dataset(spelled)[0]))
    length = len(registry.known_suffix(path.name))
    if not length and path.is_dir():
        stem, suffix = path.name, ".zarr" if registry.is_zarr_store(path) else registry.FOLDER
    else:
        split = len(path.name) - (length or len(path.suffix))
        stem, suffix = path.name[:split], path.name[split:]
    return template.format(stem=stem, suffix=suffix, parent=path.parent.name)


def name_outputs(inputs: Sequence[str], folder: str, template: str) -> list[Task]:
    try:
        fields = {field for _, field, _, _ in string.Formatter().parse(template) if field is not None}
        if fields - set(_NAME_FIELDS):
            raise ValueError("unknown field")
        example = template.format(stem="a", suffix=".nii", parent="b")
    except (ValueError, KeyError, IndexError):
        raise UsageError(
            f"--out-name may hold {{stem}}, {{suffix}} and {{parent}}, not {template!r}."
        ) from None
    registry.output_format(registry.split_dataset(example)[0])
    tasks = [
        Task(spelled, os.path.join(folder, _output_name(template, spelled).lstrip("/"))) for spelled in inputs
    ]
    _refuse_clashes(tasks)
    return tasks


def _claimed_name(output: str) -> str:
    """The same for outputs that would share a file, such as a pair's .hdr and .img."""
    path = os.path.realpath(registry.split_dataset(output)[0])
    suffix = registry.known_suffix(path)
    return (
        path[: -len(suffix)] + suffix.replace(".img", ".hdr") if suffix.startswith((".img", ".hdr")) else path
    )


def _refuse_clashes(tasks: Sequence[Task]) -> None:
    claimed: dict[str, str] = {}
    for task in tasks:
        name = _claimed_name(str(task.output))
        if name in claimed:
            raise UsageError(
                f"{claimed[name]} and {task.input} would both be written to {task.output}. "
                "Tell them apart with --out-name, as in '{parent}_{stem}{suffix}'."
            )
        claimed[name] = task.input
    inputs = {
        guards.identity(Path(name)): task.input
        for task in tasks
        for name in (registry.split_dataset(task.input)[0], _claimed_name(task.input))
    }
    for name in claimed:
        if (found := guards.identity(Path(name))) and found in inputs:
            raise OutputError(
                name,
                f"it is the input {inputs[found]}, which is never overwritten. Choose another --out-dir.",
            )


class Batch:
    def __init__(
        self, order: Order, finished: Callable[[Report], None], progress: Progress, *, debug: bool = False
    ) -> None:
        """`finished` gets one report a task, one at a time. With `debug`, the first failure is raised."""
        self._order = order
        self._finished = finished
        self._progress = progress
        self._debug = debug

    def run(self, tasks: Sequence[Task]) -> None:
        settings = self._order.settings
        can_share = settings.budget.threads > 1 and not (settings.scheduler or settings.resume)
        for is_small, group in itertools.groupby(tasks, key=lambda task: can_share and _is_small(task.input)):
            neighbours = list(group)
            for task in self._side_by_side(neighbours) if is_small and len(neighbours) > 1 else neighbours:
                self._finished(self._attempt(task, self._order))

    def _attempt(self, task: Task, order: Order) -> Report:
        check_interrupt()
        try:
            if task.output and not order.explain:
                parent = Path(registry.split_dataset(task.output)[0]).parent
                with registry.writing(parent):
                    parent.mkdir(parents=True, exist_ok=True)
            return run_files([task.input], task.output, order, self._progress)
        except Exception as error:
            if self._debug or (isinstance(error, TooLittleMemory) and order is not self._order):
                raise
            return order.failure(task.input, task.output, error)

    def _side_by_side(self, tasks: list[Task]) -> list[Task]:
        """Run a file a thread, each in its share of the memory. Returns those that need more than a share."""
        budget = self._order.settings.budget
        threads = min(budget.threads, len(tasks))
        share = replace(
            budget, threads=1, memory=budget.memory // threads, allowance=budget.allowance // threads
        )
        order = replace(self._order, settings=replace(self._order.settings, budget=share))
        numbers, stopped, reporting = itertools.count(), threading.Event(), threading.Lock()
        waiting: dict[int, Report | None] = {}
        too_large: list[Task] = []
        reported = 0

        def work() -> None:
            nonlocal reported
            while (number := next(numbers)) < len(tasks) and not stopped.is_set():
                try:
                    waiting[number] = self._attempt(tasks[number], order)
                except TooLittleMemory:
                    waiting[number] = None
                with reporting:
                    while reported in waiting:
                        if report := waiting.pop(reported):
                            self._finished(report)
                        else:
                            too_large.append(tasks[reported])
                        reported += 1

        run_together(work, threads, stopped.set)
        return too_large


def _is_small(spelled: str) -> bool:
    path = Path(registry.split_dataset(spelled)[0])
    try:
        return path.is_file() and path.stat().st_size <= _SMALL_FILE_BYTES
    except OSError:
        return True
