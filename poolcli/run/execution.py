"""Runs a planned job's stages in a workspace, and reveals the output."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from poolcli.errors import reading, writing
from poolcli.formats.base import Sink, Source
from poolcli.plan.values import PerAxis
from poolcli.run import guards
from poolcli.run.endpoints import PENDING, InputFile, Readable, Spool
from poolcli.run.jobs import Job, plan_job
from poolcli.run.journal import Journal, NoJournal, make_head, read_head, refusal
from poolcli.run.pipeline import LocalSupplier, Pipeline, Supplier
from poolcli.run.stages import Stage
from poolcli.run.threads import check_interrupt
from poolcli.run.workspace import Workspace

if TYPE_CHECKING:
    from poolcli.run.cluster import Cluster

ShareDone = Callable[[float], None]
"""Told each further share of the job that is done; the shares add up to 1."""


def execute(job: Job, progress: ShareDone) -> None:
    output, settings = job.outputs[-1], job.settings
    workspace = Workspace(output.path, output.layout.files, resumable=settings.resume)
    with contextlib.ExitStack() as stack:
        cluster = None
        if settings.scheduler:
            from poolcli.run.cluster import Cluster

            cluster = stack.enter_context(contextlib.closing(Cluster(settings.scheduler)))
            cluster.check_workers()
        keeps_work = settings.resume
        stack.callback(lambda: workspace.close(keep=keeps_work))
        with writing(output.path):
            workspace.open()
            journal = NoJournal()
            if settings.resume:
                job, journal = _resumed(job, workspace.folder)
        try:
            if cluster:
                cluster.check_paths(job.stages, workspace.folder)
            if not journal.done(0):
                guards.check_room(output.path, job.disk_bytes)
            _Run(job, workspace.folder, journal, cluster, progress).run()
            check_interrupt()
            with writing(output.path):
                replaces = guards.check_vacant(output, force=settings.force)
                if replaces:
                    journal.record_reveal(workspace.folder / PENDING / output.path.name)
        except BaseException:
            # An empty journal would only refuse the corrected command.
            keeps_work = any(map(journal.done, range(len(job.stages))))
            journal.close(flush=keeps_work)
            raise
        journal.close(flush=False)
        with writing(output.path):
            try:
                workspace.commit(replace=replaces)
            except FileExistsError:
                raise guards.OutputExists(output.path) from None


def _options(job: Job) -> dict[str, str]:
    """All that shapes the output or its blocks, by its flag. The journal holds it, so its text must not change."""
    request, settings, pyramid = job.request, job.settings, job.pyramid
    by_flag = ("stride", "dilation", "ceil", "count_pad", "axes", "channel_axis", "dims", "spacing", "unit")
    options = {
        name.replace("_", "-"): getattr(request, name) for name in (*by_flag, "dtype", "ignore", "preset")
    }
    options |= {name: getattr(settings, name) for name in ("device", "compress", "chunks", "shards", "ngff")}
    options |= {
        "method": request.method.name,
        request.form: "automatic" if pyramid and pyramid.automatic_factor else request.sizes,
        "padding": request.padding,
        "power": request.power if request.method.name == "lp" else None,
        "percent": request.percent if request.method.name == "percentile" else None,
        "nan": request.omit_nan and "omit",
        "tie-order": request.fortran_ties and "f",
        "dataset": ",".join(each.file.pick or "" for each in job.inputs).rstrip(",") or None,
        "levels": pyramid and (pyramid.levels or "automatic"),
        "memory": settings.budget.memory,
        "scheduler": settings.budget.on_cluster,
    }
    return {
        f"--{name}": _text(value)
        for name, value in options.items()
        if value is not None and value is not False
    }


def _text(value: object) -> str:
    if not isinstance(value, PerAxis):
        return "on" if value is True else str(value)
    names = [f"{letter}=" for letter in value.letters] if value.letters else [""] * len(value.values)
    return ",".join(f"{name}{each}" for name, each in zip(names, value.values, strict=True))


def _grids(job: Job) -> list[list[list[int]]]:
    grids = [stage.schedule.grid for stage in job.stages]
    return [[list(grid.shape), list(grid.block), list(grid.order)] for grid in grids]


def _resumed(job: Job, folder: Path) -> tuple[Job, Journal]:
    path = job.outputs[-1].path
    if head := read_head(folder, path, _options(job), job.input_files):
        begun = _as_first_planned(job, head)
        journal, store = Journal(folder, None), folder / PENDING / path.name
        has_written = any(journal.done(at) for at, stage in enumerate(begun.stages) if stage.sink.is_shared)
        if not (journal.has_left(store) or (has_written and not store.exists())):
            _forget_lost_spools(begun.stages, journal, folder)
            return begun, journal
        journal.close(flush=False)
    return job, Journal(folder, make_head(_options(job), job.input_files, _grids(job), job.settings.budget))


def _as_first_planned(job: Job, head: dict[str, Any]) -> Job:
    """Another machine's threads or free disk would give other blocks."""
    budget = job.settings.budget
    settings = replace(job.settings, budget=replace(budget, **head["planned_for"]))
    job = plan_job(job.inputs, job.destination, job.request, settings, job.pyramid)
    if _grids(job) != head["grids"]:
        raise refusal(job.outputs[-1].path, "it was begun with other blocks, by another version of poolcli")
    job.stages = [
        replace(
            stage, schedule=stage.schedule._replace(in_flight=min(stage.schedule.in_flight, budget.threads))
        )
        for stage in job.stages
    ]
    return job


def _forget_lost_spools(stages: list[Stage], journal: Journal, folder: Path) -> None:
    """A spool is removed once it has been read, and a reboot can lose the lines which say that it was."""
    needed: list[Readable] = []
    for index, stage in reversed(list(enumerate(stages))):
        spool = stage.sink
        if (
            spool in needed
            and isinstance(spool, Spool)
            and journal.done(index)
            and not (folder / spool.name).exists()
        ):
            journal.forget(index)
        if not journal.is_closed(index):
            needed += stage.sources


@dataclass
class _Run:
    job: Job
    folder: Path
    journal: NoJournal
    cluster: Cluster | None
    progress: ShareDone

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
            with self.cluster.supplier(stage, self.folder, numbers, self.job.settings.budget) as supplier:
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
