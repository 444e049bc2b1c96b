"""Runs a planned job's stages in a workspace, and reveals the output."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from poolcli.engine import guards
from poolcli.engine.endpoints import InputFile, Readable, Spool
from poolcli.engine.jobs import Job, plan_job
from poolcli.engine.journal import Journal, NoJournal, describe_inputs, read_head, refusal
from poolcli.engine.pipeline import LocalSupplier, Pipeline, Supplier
from poolcli.engine.stages import Stage
from poolcli.engine.threads import check_interrupt
from poolcli.engine.workspace import Workspace
from poolcli.formats.base import Sink, Source
from poolcli.formats.registry import reading, writing

if TYPE_CHECKING:
    from poolcli.engine.cluster import Cluster

Progress = Callable[[float], None]
"""Told each further share of the job that is done; the shares add up to 1."""


def execute(job: Job, progress: Progress) -> None:
    output, settings = job.outputs[-1], job.settings
    workspace = Workspace(output.path, output.layout.files, resumable=settings.resume)
    with contextlib.ExitStack() as stack:
        cluster = None
        if settings.scheduler:
            from poolcli.engine.cluster import Cluster

            cluster = stack.enter_context(contextlib.closing(Cluster(settings.scheduler)))
            cluster.check_workers()
        stack.callback(workspace.close, keep=settings.resume)
        with writing(output.path):
            workspace.open()
            journal = NoJournal()
            if settings.resume:
                job, journal = _resumed(job, workspace.folder)
        try:
            if not journal.done(0):
                guards.check_room(output.path, job.disk_bytes)
            _Run(job, workspace.folder, journal, cluster, progress).run()
        except BaseException:
            journal.close(flush=True)
            raise
        journal.close(flush=False)
        check_interrupt()
        with writing(output.path):
            try:
                workspace.commit(replace=guards.check_vacant(output, force=settings.force))
            except FileExistsError:
                raise guards.OutputExists(output.path) from None


def _options(job: Job) -> dict[str, Any]:
    """All that shapes the output or its blocks, as text."""
    request, settings = job.request, job.settings
    options = {field.name: getattr(request, field.name) for field in dataclasses.fields(request)}
    options |= {name: getattr(settings, name) for name in ("device", "compress", "chunks", "shards", "ngff")}
    options |= {
        "method": request.method.name,
        "sizes": (request.form, request.sizes.letters, request.sizes.values),
        "dataset": [each.file.pick for each in job.inputs],
        "levels": job.pyramid,
        "memory": settings.budget.memory,
        "scheduler": settings.budget.on_cluster,
    }
    return {name: str(value) for name, value in options.items()}


def _grids(job: Job) -> list[list[list[int]]]:
    grids = [stage.schedule.grid for stage in job.stages]
    return [[list(grid.shape), list(grid.block), list(grid.order)] for grid in grids]


def _resumed(job: Job, folder: Path) -> tuple[Job, Journal]:
    """The job as it was first planned, since another machine's threads or free disk would give other blocks."""
    path, budget = job.outputs[-1].path, job.settings.budget
    head = read_head(folder, path, _options(job), job.input_files)
    if head is None:
        planned_for = {
            "threads": budget.threads,
            "spool_room": budget.spool_room,
            "allowance": budget.allowance,
        }
        head = {"options": _options(job), "inputs": describe_inputs(job.input_files), "grids": _grids(job)}
        return job, Journal(folder, head | {"planned_for": planned_for})
    settings = replace(job.settings, budget=replace(budget, **head["planned_for"]))
    job = plan_job(job.inputs, job.destination, job.request, settings, job.pyramid)
    if _grids(job) != head["grids"]:
        raise refusal(path, "it was begun with other blocks, by another version of poolcli")
    job.stages = [
        replace(
            stage, schedule=stage.schedule._replace(in_flight=min(stage.schedule.in_flight, budget.threads))
        )
        for stage in job.stages
    ]
    return job, Journal(folder, None)


@dataclass
class _Run:
    job: Job
    folder: Path
    journal: NoJournal
    cluster: Cluster | None
    progress: Progress

    def run(self) -> None:
        stages = self.job.stages
        weights = [sum(port.nbytes for port in (*stage.source_ports, stage.sink_port)) for stage in stages]
        for index, (stage, weight) in enumerate(zip(stages, weights, strict=True)):
            share = weight / sum(weights) / stage.schedule.grid.count
            self.progress(share * self.journal.done(index))
            if not self.journal.is_closed(index):
                self._run_stage(index, stage, share)
            for source in stage.sources:
                if isinstance(source, Spool):
                    (self.folder / source.name).unlink(missing_ok=True)

    def _source(self, readable: Readable, stack: contextlib.ExitStack) -> Source:
        if isinstance(readable, InputFile):
            return next(each.source for each in self.job.inputs if each.file is readable and each.source)
        with reading(readable.path):
            return stack.enter_context(readable.open(self.folder))

    @contextlib.contextmanager
    def _supplier(self, index: int, stage: Stage, sources: list[Source]) -> Iterator[Supplier]:
        numbers = self.journal.pending(index, stage.schedule.grid.count)
        if self.cluster and stage.may_leave:
            with self.cluster.supplier(
                stage, self.folder, numbers, self.job.settings.budget.memory
            ) as supplier:
                yield supplier
        else:
            yield LocalSupplier(stage, sources, numbers)

    def _run_stage(self, index: int, stage: Stage, share: float) -> None:
        def finished(number: int) -> None:
            self.journal.record(index, number)
            self.progress(share)

        with contextlib.ExitStack() as stack:
            sources = [self._source(readable, stack) for readable in stage.sources]
            with writing(stage.sink.path):
                sink: Sink = (stage.sink.join if self.journal.done(index) else stage.sink.create)(self.folder)
            stack.callback(sink.close)
            with self._supplier(index, stage, sources) as supplier:
                Pipeline(stage, supplier, sink, finished).run()
            self._verify(stage)
            with writing(stage.sink.path):
                sink.finish()
                self.journal.record(index, None)

    def _verify(self, stage: Stage) -> None:
        """Check the inputs that this stage read; and those whose voxels nothing needs, with the main stage."""
        read_by_any = [source for each in self.job.stages for source in each.sources]
        for given in self.job.inputs:
            if given.source and (
                given.file in stage.sources or (stage.may_leave and given.file not in read_by_any)
            ):
                with reading(given.file.path):
                    given.source.verify()
