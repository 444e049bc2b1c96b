"""What a command does with --out-dir, --from-list or --recursive."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from poolcli.cli.output import Printer, start_logging
from poolcli.cli.progress import progress_bar
from poolcli.errors import OutputError, UsageError, reading, writing
from poolcli.options import Options
from poolcli.run.batch.lists import parse_path_list
from poolcli.run.batch.names import Task, make_tasks
from poolcli.run.batch.running import Batch, Outcome
from poolcli.run.batch.trees import Found, Trees
from poolcli.run.sidecars import SUFFIXES

if TYPE_CHECKING:
    from poolcli.preview import Row

log = logging.getLogger(__name__)


def run_batch(options: Options, paths: Sequence[str], printer: Printer) -> None:
    tasks, passed_over = _tasks(options, _inputs(options, paths))
    sheet = _Sheet(options, len(tasks), printer)
    prepare = functools.partial(start_logging, options.verbose)
    with progress_bar(printer, len(tasks), shown=not options.explain) as bar:
        outcomes = Batch(options, bar.advance, prepare, draws=sheet.is_drawn).run(tasks)
        with contextlib.closing(outcomes):
            for outcome in outcomes:
                bar.file_finished()
                printer.report(outcome.report, brief=not options.explain)
                sheet.add(outcome)
    printer.summary(passed_over)
    sheet.write()


def _inputs(options: Options, paths: Sequence[str]) -> list[str]:
    if options.out_dir is None and not (options.explain or options.in_place):
        raise UsageError(f"{'--recursive' if options.recursive else '--from-list'} needs --out-dir.")
    if (listing := options.from_list) is None:
        if not paths:
            raise UsageError("A batch needs at least one INPUT, or --from-list.")
        return list(paths)
    with reading(listing):
        content = sys.stdin.buffer.read() if listing == "-" else Path(listing).read_bytes()
    return [*paths, *parse_path_list(content)]


def _tasks(options: Options, inputs: Sequence[str]) -> tuple[list[Task], int]:
    """With the number of files in the trees that are neither volumes nor their sidecars."""
    if not options.recursive:
        return make_tasks(map(Found, inputs), options), 0
    trees = Trees(options)
    tasks = make_tasks(trees.volumes(inputs), options)
    sidecars = {path for task in tasks for path in task.sidecars}
    others = [
        path
        for path in trees.others
        if not (path.lower().endswith(SUFFIXES) and os.path.abspath(path) in sidecars)
    ]
    for path in others:
        log.info("%s is passed over.", path)
    return tasks, len(others)


class _Sheet:
    """The picture of --preview. Its name is checked before any work."""

    def __init__(self, options: Options, count: int, printer: Printer) -> None:
        self._options, self._count = options, count
        self._path = path = Path(options.preview or "")
        self._rows: list[Row] = []
        self._shows_a_volume = False
        self.is_drawn = bool(options.preview and not options.explain)
        if not self.is_drawn:
            return
        is_among_outputs = Path(os.path.abspath(path)).is_relative_to(os.path.abspath(options.out_dir or ""))
        if os.path.isdir(path) or not (os.path.isdir(path.parent) or is_among_outputs):
            raise OutputError(path, "it is a folder, or its folder does not exist. Choose another --preview.")
        if os.path.lexists(path) and options.skip_existing:
            printer.warn(str(path), ["It exists, so it is kept. To see this run, choose another --preview."])
            self.is_drawn = False
        elif os.path.lexists(path) and not options.force:
            raise OutputError(path, "it exists. Give --force to replace it, or choose another --preview.")

    def add(self, outcome: Outcome) -> None:
        if self.is_drawn:
            from poolcli.preview import report_row

            self._rows.append(outcome.row or report_row(outcome.report, self._count))
            self._shows_a_volume |= outcome.row is not None

    def write(self) -> None:
        if self._shows_a_volume:
            from poolcli.preview import write_sheet

            with writing(self._path):
                self._path.parent.mkdir(parents=True, exist_ok=True)
            write_sheet(self._rows, self._path, replace=self._options.force)
