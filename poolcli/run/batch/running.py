"""Runs a batch's tasks: small files side by side, and large ones in turn on every thread."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import stat
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from poolcli.errors import ResourceError, SchedulerError, TooLittleMemory, writing
from poolcli.formats import registry
from poolcli.options import Options
from poolcli.plan.blocks import Budget
from poolcli.plan.plan import Destination, Plan
from poolcli.plan.windows import PaddingError
from poolcli.report import Report, failure_report
from poolcli.run import guards
from poolcli.run.batch.names import Task, file_of
from poolcli.run.run import make_budget, run
from poolcli.run.sidecars import SidecarFiles
from poolcli.run.stages import Progress
from poolcli.run.threads import check_interrupt
from poolcli.storage.local import can_fork
from poolcli.storage.remote import is_url
from poolcli.storage.transaction import sweep

if TYPE_CHECKING:
    from poolcli.preview import Row
    from poolcli.run.batch.processes import Workers

log = logging.getLogger(__name__)

# A file this small has too few blocks to keep several threads busy, and too little for them to share.
_SMALL_FILE_BYTES = 32 * 2**20
# With fewer small files, threads are done before processes have made up for their start.
_FILES_WORTH_A_FORK, _FILES_WORTH_A_SPAWN = 32, 200
_MOST_PROCESSES = 60  # Windows cannot wait for more.
# What a worker takes for itself. A few fit in the fixed 250 MiB, and the others come out of --memory.
_PROCESS_BYTES, _FREE_PROCESSES = 32 * 2**20, 4
_MOST_SUBMITTED = 1024


class Outcome(NamedTuple):
    report: Report
    row: Row | None = None
    """For --preview."""


@dataclass(frozen=True)
class _Runner:
    """Runs one task within a budget, in whichever process."""

    options: Options
    budget: Budget
    rows: int
    """Those of the sheet; 0 if none is drawn."""

    def run(self, task: Task, progress: Progress) -> Outcome:
        check_interrupt()
        options = replace(self.options, series=task.series) if task.series else self.options
        if task.output and not options.explain and not os.path.isdir(parent := file_of(task.output).parent):
            with writing(parent):
                parent.mkdir(parents=True, exist_ok=True)
        rows: list[Row] = []

        def draw(plan: Plan) -> None:
            if self.rows:
                from poolcli.preview import draw_row

                rows.append(draw_row(plan, self.rows))

        sidecars = SidecarFiles(task.sidecars, task.shares_stem, task.spares_gradients)
        return Outcome(run(options, [task.input], task.output, progress, self.budget, sidecars, draw), *rows)

    def shared(self, count: int, reserved: int = 0) -> _Runner:
        """One of `count`, which share what `reserved` leaves of the memory."""
        memory, allowance = (self.budget.memory - reserved) // count, self.budget.allowance // count
        return replace(self, budget=replace(self.budget, threads=1, memory=memory, allowance=allowance))

    def in_share(self, task: Task) -> Outcome | None:
        """None if the task is to run alone: it needs more memory, or its error ends the batch."""
        try:
            return self.run(task, lambda share, size: None)
        except TooLittleMemory:
            log.info("%s needs more than a share of the memory, so it runs alone.", task.input)
        except PaddingError:
            pass
        except Exception as error:
            if self.options.debug:
                raise
            return self.failed(task, error)
        return None

    def sweep(self, task: Task) -> None:
        """Clear up after a worker that could not."""
        last = task.output and registry.last_file(file_of(task.output))
        if isinstance(last, Path) and not self.options.explain:
            sweep(last)

    def failed(self, task: Task, error: Exception) -> Outcome:
        return Outcome(failure_report(self.options, task.input, task.output, error))


class Batch:
    def __init__(
        self, options: Options, progress: Progress, prepare: Callable[[], None], *, draws: bool
    ) -> None:
        """`prepare` is called in each worker process. With --debug, the first failure is raised."""
        self._options = replace(options, preview=None)
        self._draws = draws
        self._progress = progress
        self._prepare = prepare
        self._dead_scheduler: SchedulerError | None = None

    def run(self, tasks: Sequence[Task]) -> Generator[Outcome, None, None]:
        """One outcome a task. Close it to stop the work."""
        options, budget = self._options, make_budget(self._options)
        alone = _Runner(options, budget, len(tasks) * self._draws)
        can_share = budget.threads > 1 and not (options.scheduler or options.resume)
        groups = [
            (is_small, list(group))
            for is_small, group in itertools.groupby(tasks, lambda task: can_share and _can_share(task))
        ]
        sizes = [len(group) for is_small, group in groups if is_small and len(group) > 1]
        with self._side_by_side(alone, min(budget.threads, max(sizes, default=1)), sum(sizes)) as spread:
            for is_small, group in groups:
                left = group
                if is_small and len(group) > 1:
                    left = []
                    for task, outcome in zip(group, spread(group), strict=True):
                        if outcome is None:
                            left.append(task)
                        else:
                            self._progress(1, outcome.report["input"]["bytes"] or 0)
                            yield outcome
                yield from (self._alone(alone, task) for task in left)

    def _alone(self, runner: _Runner, task: Task) -> Outcome:
        try:
            if self._dead_scheduler and not self._is_done(task):
                return runner.failed(task, self._dead_scheduler)
            return runner.run(task, self._progress)
        except Exception as error:
            if self._options.debug or isinstance(error, PaddingError):
                raise
            if isinstance(error, SchedulerError):
                self._dead_scheduler = error
            return runner.failed(task, error)

    def _is_done(self, task: Task) -> bool:
        destination = task.output and Destination.parse(task.output, self._options)
        return not destination or guards.is_done(destination, [task.input], self._options)

    @contextlib.contextmanager
    def _side_by_side(
        self, alone: _Runner, count: int, files: int
    ) -> Iterator[Callable[[Sequence[Task]], Iterator[Outcome | None]]]:
        """A function that runs tasks up to `count` at a time, and gives their outcomes in order."""
        is_worth = files >= (_FILES_WORTH_A_FORK if can_fork() else _FILES_WORTH_A_SPAWN)
        # A traceback belongs to its process, and so does the memory of a GPU.
        if is_worth and self._options.device == "cpu" and not self._options.debug:
            from poolcli.run.batch.processes import Workers

            affordable = _FREE_PROCESSES + alone.budget.memory * 3 // 4 // _PROCESS_BYTES
            count = min(count, affordable, _MOST_PROCESSES)
            runner = alone.shared(count, reserved=max(count - _FREE_PROCESSES, 0) * _PROCESS_BYTES)
            workers = Workers(count, runner.in_share, self._prepare)
            try:
                yield functools.partial(_on_processes, workers, runner)
            finally:
                workers.close()
                for task in workers.unanswered:
                    runner.sweep(task)
        else:
            threads = ThreadPoolExecutor(count)
            try:
                yield functools.partial(_on_threads, threads, alone.shared(count))
            finally:
                threads.shutdown(cancel_futures=True)


def _on_threads(
    threads: ThreadPoolExecutor, runner: _Runner, tasks: Sequence[Task]
) -> Iterator[Outcome | None]:
    for start in range(0, len(tasks), _MOST_SUBMITTED):
        yield from threads.map(runner.in_share, tasks[start : start + _MOST_SUBMITTED])


def _on_processes(
    workers: Workers[Task, Outcome | None], runner: _Runner, tasks: Sequence[Task]
) -> Iterator[Outcome | None]:
    for task, result in zip(tasks, workers.map(tasks), strict=True):
        if result is None or isinstance(result, Outcome):
            yield result
            continue
        runner.sweep(task)
        code = result.exit_code
        cause = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
        advice = "If memory ran out, give fewer --threads; --skip-existing finishes the job."
        yield runner.failed(task, ResourceError(f"{task.input}: its worker process {cause}. {advice}"))


def _can_share(task: Task) -> bool:
    """Whether it is a small file, or a small folder of slices, that need not wait for another's sidecars."""
    if task.shares_stem or is_url(task.input):  # A remote store's size is not known before it is opened.
        return False
    path = file_of(task.input) if ":" in task.input else task.input
    try:
        status = os.stat(path)
        if not stat.S_ISDIR(status.st_mode):
            return status.st_size <= _SMALL_FILE_BYTES
        with os.scandir(path) as entries:
            sizes = (_SMALL_FILE_BYTES + 1 if each.is_dir() else each.stat().st_size for each in entries)
            return all(total <= _SMALL_FILE_BYTES for total in itertools.accumulate(sizes))
    except (OSError, ValueError):
        return True
