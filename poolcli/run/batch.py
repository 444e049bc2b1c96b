"""Many files in one process: their output names, and running small ones side by side."""

from __future__ import annotations

import contextlib
import itertools
import logging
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
from poolcli.options import Options
from poolcli.plan.blocks import Budget
from poolcli.plan.plan import Destination
from poolcli.plan.windows import PaddingError
from poolcli.report import Report, failure_report
from poolcli.run.inputs import OpenInput
from poolcli.run.run import make_budget, run
from poolcli.run.stages import Progress
from poolcli.run.threads import check_interrupt, run_together
from poolcli.storage.local import decode_names
from poolcli.storage.location import canonical, folders_above, identity

log = logging.getLogger(__name__)

_NAME_FIELDS = ("stem", "suffix", "parent")
# A file this small has too few blocks to keep several threads busy, and too little for them to share.
_SMALL_FILE_BYTES = 32 * 2**20


class Task(NamedTuple):
    input: str
    output: str | None


def parse_path_list(content: bytes) -> list[str]:
    """One path a line, or as from `find -print0`. Bytes that are not UTF-8 pass through, as in file names."""
    is_utf16 = content.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = content.decode("utf-16", "replace") if is_utf16 else decode_names(content)
    lines: list[str] = []
    for record in text.split("\0"):
        # Between NULs, a line break is part of the name if there is such a file.
        lines += [record] if "\0" in text and os.path.lexists(record) else re.split("[\r\n]", record)
    return [_as_meant(path) for line in lines if (path := line.removeprefix("\ufeff")).strip()]


def _as_meant(line: str) -> str:
    """Spaces and quotes round a path are part of it only if such a file exists."""
    if os.path.lexists(line):
        return line
    bare = line.strip()
    return bare[1:-1] if len(bare) > 2 and bare[0] == bare[-1] == '"' else bare


def name_outputs(inputs: Sequence[str], folder: str, options: Options) -> list[Task]:
    template = options.out_name or "{stem}" + (
        registry.PYRAMID_SUFFIX if options.command == "pyramid" else "{suffix}"
    )
    try:
        fields = {each[1:] for each in string.Formatter().parse(template) if each[1] is not None}
    except ValueError:
        fields = {("", "", None)}
    if fields - {(name, "", None) for name in _NAME_FIELDS}:
        raise UsageError(f"--out-name may hold {{stem}}, {{suffix}} and {{parent}}, not {template!r}.")
    example = template.format(stem="a", suffix=registry.PYRAMID_SUFFIX, parent="b")
    if ("suffix", "", None) not in fields:
        Destination.parse(example, options)
    else:  # Each input brings its own format, so only the form of the name can be checked.
        Destination.split(example)
    tasks = [Task(spelled, os.path.join(folder, _output_name(template, spelled))) for spelled in inputs]
    _refuse_clashes(tasks)
    _refuse_inputs(tasks, options)
    return tasks


def _output_name(template: str, spelled: str) -> str:
    path = Path(os.path.abspath(_file(spelled)))
    stem, suffix = registry.split_name(path)
    return template.format(stem=stem, suffix=suffix, parent=path.parent.name).lstrip("/" + os.sep)


def _file(spelled: str | None) -> Path:
    return registry.locate(str(spelled)).path


def _refuse_clashes(tasks: Sequence[Task]) -> None:
    claimed: dict[str, str] = {}
    for task in tasks:
        name = canonical(registry.last_file(_file(task.output)))  # A pair's two names are one output.
        if claimed.get(name) == task.input:
            raise UsageError(
                f"{task.input} is given twice, and would be written twice to {task.output}. Give it once."
            )
        if name in claimed:
            remedy = (
                "Give each array of a file its own run."
                if _file(claimed[name]) == _file(task.input)
                else "Tell them apart with --out-name, as in '{parent}_{stem}{suffix}'."
            )
            raise UsageError(
                f"{claimed[name]} and {task.input} would both be written to {task.output}. {remedy}"
            )
        claimed[name] = task.input


def _refuse_inputs(tasks: Sequence[Task], options: Options) -> None:
    """A run guards its own input. This guards each from the other runs, whose turn may come first."""
    outputs = {found: path for task in tasks for path in _halves(task.output) if (found := identity(path))}
    holders = {identity(path.parent): path for path in outputs.values() if os.path.isfile(path)}
    has_folders = any(map(os.path.isdir, outputs.values()))
    for task in tasks if outputs else ():
        drawn_on = _files_of(task.input, options) if options.force else ()
        named = _halves(task.input)
        for source in {*named, *drawn_on}:
            if (found := identity(source)) is None:
                continue
            above = folders_above(source) if has_folders else ()
            relations = [("is", outputs.get(found)), *(("holds", outputs.get(each)) for each in above)]
            if (inside := holders.get(found)) and registry.could_be_slice(inside):
                relations.append(("is a slice of", inside))
            part = "" if source in named else "part of "
            for relation, output in relations:
                if output:
                    raise OutputError(
                        output,
                        f"it {relation} {part}the input {task.input}, which is never overwritten. "
                        "Choose another --out-dir.",
                    )


def _files_of(spelled: str, options: Options) -> tuple[Path, ...]:
    """With linked files, data files and slices. An input that cannot be opened fails in its own turn."""
    with (
        contextlib.suppress(PoolError),
        OpenInput(registry.locate(spelled, options.pick), follow_links=True) as opened,
    ):
        return opened.source.files
    return ()


def _halves(spelled: str | None) -> set[Path]:
    path = _file(spelled)
    return {path, registry.last_file(path)}


class Batch:
    def __init__(self, options: Options, finished: Callable[[Report], None], progress: Progress) -> None:
        """`finished` gets one report a task, one at a time. With --debug, the first failure is raised."""
        self._options = options
        self._budget = make_budget(options)
        self._finished = finished
        self._progress = progress

    def run(self, tasks: Sequence[Task]) -> None:
        can_share = self._budget.threads > 1 and not (self._options.scheduler or self._options.resume)
        for is_small, group in itertools.groupby(tasks, key=lambda task: can_share and _is_small(task.input)):
            neighbours = list(group)
            for task in self._side_by_side(neighbours) if is_small and len(neighbours) > 1 else neighbours:
                self._finished(self._attempt(task, self._budget))

    def _attempt(self, task: Task, budget: Budget) -> Report:
        check_interrupt()
        try:
            if task.output and not self._options.explain:
                with writing(parent := _file(task.output).parent):
                    parent.mkdir(parents=True, exist_ok=True)
            return run(self._options, [task.input], task.output, self._progress, budget)
        except Exception as error:
            needs_whole_memory = isinstance(error, TooLittleMemory) and budget is not self._budget
            if self._options.debug or needs_whole_memory or isinstance(error, PaddingError):
                raise
            return failure_report(self._options, task.input, task.output, error)

    def _side_by_side(self, tasks: list[Task]) -> list[Task]:
        """Run a file a thread, each in its share of the memory. Returns those that need more than a share."""
        budget = self._budget
        threads = min(budget.threads, len(tasks))
        share = replace(
            budget, threads=1, memory=budget.memory // threads, allowance=budget.allowance // threads
        )
        numbers, stopped, reporting = itertools.count(), threading.Event(), threading.Lock()
        waiting: dict[int, Report | None] = {}
        too_large: list[Task] = []
        reported = 0

        def work() -> None:
            nonlocal reported
            while (number := next(numbers)) < len(tasks) and not stopped.is_set():
                try:
                    waiting[number] = self._attempt(tasks[number], share)
                except TooLittleMemory:
                    log.info(
                        "%s needs more than a share of the memory, so it runs alone.", tasks[number].input
                    )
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
