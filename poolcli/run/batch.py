"""Many files in one process: their output names, and running small ones side by side."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import string
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from poolcli.errors import OutputError, PoolError, TooLittleMemory, UsageError, writing
from poolcli.formats import registry
from poolcli.plan.sizing import PaddingError
from poolcli.run import guards
from poolcli.run.files import Order, Progress, run_files
from poolcli.run.jobs import Input
from poolcli.run.report import Report
from poolcli.run.threads import check_interrupt, run_together

DEFAULT_NAME = "{stem}{suffix}"
_NAME_FIELDS = ("stem", "suffix", "parent")
# A file this small has too few blocks to keep several threads busy, and too little for them to share.
_SMALL_FILE_BYTES = 32 * 2**20


class Task(NamedTuple):
    input: str
    output: str | None


def parse_path_list(content: bytes) -> list[str]:
    """One path a line, or as from `find -print0`. Bytes that are not UTF-8 pass through, as in file names."""
    is_utf16 = content.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = content.decode("utf-16", "replace") if is_utf16 else os.fsdecode(content)
    lines = (line.removeprefix("\ufeff") for line in re.split("[\r\n\0]", text))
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
    if not length and os.path.isdir(path):
        stem, suffix = path.name, registry.FOLDER
        with contextlib.suppress(OSError):  # A folder that cannot be read fails in its own turn.
            suffix = ".zarr" if registry.is_zarr_store(path) else suffix
    else:
        split = len(path.name) - (length or len(path.suffix))
        stem, suffix = path.name[:split], path.name[split:]
    return template.format(stem=stem, suffix=suffix, parent=path.parent.name)


def name_outputs(inputs: Sequence[str], folder: str, template: str, order: Order) -> list[Task]:
    try:
        fields = {field for _, field, _, _ in string.Formatter().parse(template) if field is not None}
        if fields - set(_NAME_FIELDS):
            raise ValueError("unknown field")
        example = template.format(stem="a", suffix=".nii", parent="b")
    except (ValueError, KeyError, IndexError):
        raise UsageError(
            f"--out-name may hold {{stem}}, {{suffix}} and {{parent}}, not {template!r}."
        ) from None
    if "suffix" not in fields:
        order.destination(example)
    else:  # Each input brings its own format, so only the form of the name can be checked.
        registry.output_format(registry.split_dataset(example)[0])
    tasks = [
        Task(spelled, os.path.join(folder, _output_name(template, spelled).lstrip("/"))) for spelled in inputs
    ]
    _refuse_clashes(tasks)
    _refuse_inputs(tasks, order)
    return tasks


def _file(spelled: str | None) -> Path:
    return Path(registry.split_dataset(str(spelled))[0])


def _claimed_name(output: Path) -> str:
    """The same for outputs that would share a file, such as a pair's .hdr and .img."""
    return os.path.realpath(guards.last_revealed(output))


def _refuse_clashes(tasks: Sequence[Task]) -> None:
    claimed: dict[str, str] = {}
    for task in tasks:
        name = _claimed_name(_file(task.output))
        if claimed.get(name) == task.input:
            raise UsageError(
                f"{task.input} is given twice, and would be written twice to {task.output}. Give it once."
            )
        if name in claimed:
            raise UsageError(
                f"{claimed[name]} and {task.input} would both be written to {task.output}. "
                "Tell them apart with --out-name, as in '{parent}_{stem}{suffix}'."
            )
        claimed[name] = task.input


def _refuse_inputs(tasks: Sequence[Task], order: Order) -> None:
    """A job guards its own input. This guards each from the other jobs, whose turn may come first."""
    outputs = {
        found: path for task in tasks for path in _halves(task.output) if (found := guards.identity(path))
    }
    holders = {guards.identity(path.parent): path for path in outputs.values() if os.path.isfile(path)}
    has_folders = any(map(os.path.isdir, outputs.values()))
    for task in tasks if outputs else ():
        drawn_on = _files_of(task.input, order.settings.pick) if order.settings.force else ()
        named = _halves(task.input)
        for source in {*named, *drawn_on}:
            if (found := guards.identity(source)) is None:
                continue
            above = guards.folders_above(source) if has_folders else ()
            relations = [("is", outputs.get(found)), *(("holds", outputs.get(each)) for each in above)]
            if (inside := holders.get(found)) and guards.could_be_slice(inside):
                relations.append(("is a slice of", inside))
            part = "" if source in named else "part of "
            for relation, output in relations:
                if output:
                    raise OutputError(
                        output,
                        f"it {relation} {part}the input {task.input}, which is never overwritten. "
                        "Choose another --out-dir.",
                    )


def _files_of(spelled: str, pick: str | None) -> tuple[Path, ...]:
    """With linked files, data files and slices. An input that cannot be opened fails in its own turn."""
    with contextlib.suppress(PoolError):
        if source := Input.open(spelled, pick).source:
            with source:
                return source.files
    return ()


def _halves(spelled: str | None) -> set[Path]:
    path = _file(spelled)
    return {path, guards.last_revealed(path)}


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
                parent = _file(task.output).parent
                with writing(parent):
                    parent.mkdir(parents=True, exist_ok=True)
            return run_files([task.input], task.output, order, self._progress)
        except Exception as error:
            needs_whole_memory = isinstance(error, TooLittleMemory) and order is not self._order
            if self._debug or needs_whole_memory or isinstance(error, PaddingError):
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
    path = _file(spelled)
    try:
        return path.is_file() and path.stat().st_size <= _SMALL_FILE_BYTES
    except OSError:
        return True
