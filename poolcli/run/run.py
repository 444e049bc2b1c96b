"""One run on files, from their names to its report."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from poolcli.errors import DataError, TooLittleMemory, UsageError, without_secrets
from poolcli.formats.base import codec_threads
from poolcli.model.volume import Volume
from poolcli.options import Options
from poolcli.plan.axes import resolve_axes
from poolcli.plan.blocks import Budget
from poolcli.plan.plan import Destination, Input, Plan
from poolcli.plan.planner import make_plan
from poolcli.report import Report, bare_report, make_report
from poolcli.run import guards, labels
from poolcli.run.inputs import OpenInput
from poolcli.run.journal import DiskJournal, open_journal, read_saved
from poolcli.run.remote_journal import RemoteJournal
from poolcli.run.sidecars import SidecarFiles, Sidecars
from poolcli.run.stages import Progress, run_stages
from poolcli.run.threads import choose_threads
from poolcli.storage import disk
from poolcli.storage.remote import Url
from poolcli.storage.transaction import Transaction
from poolcli.storage.upload import AnyTransaction, RemoteTransaction

if TYPE_CHECKING:
    from poolcli.run.cluster import Cluster

log = logging.getLogger(__name__)


def run(
    options: Options,
    sources: Sequence[str],
    output: str | None,
    progress: Progress = lambda share, size: None,
    budget: Budget | None = None,
    sidecar_files: SidecarFiles | None = None,
    draw: Callable[[Plan], None] | None = None,
) -> Report:
    """Open, plan, begin a transaction, run the blocks, commit, report. `sources` is one name, or X and DZDY.

    A batch gives the input's sidecars, and `draw`, which is called in place of drawing a preview.
    """
    destination = None if output is None else Destination.parse(output, options)
    if destination and guards.is_done(destination, sources, options):
        return bare_report(options, sources[0], output, "skipped")
    budget = budget or make_budget(options)
    codec_threads.set(budget.threads)
    with contextlib.ExitStack() as stack, _naming(" and ".join(sources)):
        opened = [stack.enter_context(each) for each in OpenInput.each(sources, options)]
        inputs = [each.input for each in opened[: len(sources)]]
        _watch(opened, len(sources), options)
        options = _completed(options, inputs[0], opened[-1].input)

        saved = None if options.explain else read_saved(destination, options, opened)
        options = saved.options if saved else options
        plan = make_plan(
            options, inputs, destination, saved.budget if saved else _with_disk(budget, destination)
        )
        plan = saved.carried_on(plan, budget) if saved else plan
        sidecars = Sidecars(sidecar_files or SidecarFiles(), plan)
        plan = sidecars.noted_in(plan)
        if options.explain or destination is None:
            refusal = guards.foreseen_refusal(plan, opened) or sidecars.refusal
            return make_report(plan, "planned", refusal=refusal)

        try:
            guards.check(plan, opened)
            sidecars.check()
            with _cluster(options) as cluster, _transaction(plan, sidecars.names) as transaction:
                kind = RemoteJournal if isinstance(transaction, RemoteTransaction) else DiskJournal
                with open_journal(transaction, plan, opened, saved, kind) as journal:
                    progress = guards.while_held(transaction, progress)
                    run_stages(plan, opened, transaction.workspace, journal, cluster, budget, progress)
                    labels.count_cropped(plan, census := journal.census)
                    replaces = guards.check_again(plan, opened)
                    journal.finish(replaces)
                guards.commit(transaction, plan, sidecars.write(transaction) or replaces)
        except guards.OutputExists:
            if not guards.is_done(destination, sources, options):
                raise
            return make_report(plan, "skipped")

        (draw or _draw_preview)(plan)
        return make_report(plan, "written", journal.blocks_reused, census.lost(plan))


def explain_shape(options: Options, shape: Sequence[int], output: str | None) -> Report:
    """The dry run for a float32 array of this shape."""
    given = Input(Volume.plain(shape, np.dtype("float32")))
    if options.like:
        raise UsageError("A bare shape lies nowhere, so --like needs an input file. Give one, or use --size.")
    if given.volume.defect:
        raise UsageError(f"That shape is no use: {given.volume.defect}")
    destination = None if output is None else Destination.parse(output, options)
    with _naming(f"shape {' x '.join(map(str, shape))}"):
        plan = make_plan(_completed(options, given, given), [given], destination, make_budget(options))
    return make_report(plan, "planned")


def _watch(opened: Sequence[OpenInput], named: int, options: Options) -> None:
    """Only a journal needs to know of a dry run's inputs, or of the file of --like."""
    if options.resume or not options.explain:
        first, *others = opened[: None if options.resume else named]
        first.watch(resolve_axes(first.input.volume, options).region if options.region else None)
        for each in others:
            each.watch()


def _completed(options: Options, given: Input, last: Input) -> Options:
    """With what the options leave to the files: the grid of --like, the method, and the labels."""
    if options.like is not None:
        options = replace(options, like_volume=last.volume)
    return labels.with_values(labels.with_method(options, given), given)


def make_budget(options: Options) -> Budget:
    return Budget(options.memory, choose_threads(options.threads), on_cluster=options.scheduler is not None)


def _with_disk(budget: Budget, destination: Destination | None) -> Budget:
    if destination is None:
        return budget
    # A third to two thirds of the free disk. As a power of two, it lets a batch reuse its plans.
    return replace(
        budget, spool_room=2 ** (disk.free_bytes(guards.local_folder(destination.path)) // 3).bit_length()
    )


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    """Planning and kernels know of no file, so their errors get its name here."""
    try:
        yield
    except (DataError, TooLittleMemory) as error:
        error.args = (f"{without_secrets(path)}: {error}",)
        raise


def _cluster(options: Options) -> contextlib.AbstractContextManager[Cluster | None]:
    if options.scheduler is None:
        return contextlib.nullcontext()
    from poolcli.run.cluster import Cluster

    return contextlib.closing(Cluster(options.scheduler))


def _transaction(plan: Plan, sidecars: Sequence[str]) -> AnyTransaction:
    output, options = plan.outputs[-1], plan.options
    if isinstance(output.path, Url):
        return RemoteTransaction(
            output.path,
            output.format.markers,
            resumable=options.resume,
            force=options.force,
            memory=options.memory,
        )
    return Transaction(output.path, (*sidecars, *output.layout.files), resumable=plan.options.resume)


def _draw_preview(plan: Plan) -> None:
    if plan.options.preview:
        from poolcli.preview import draw_row, write_sheet

        write_sheet([draw_row(plan, 1)], Path(plan.options.preview), replace=plan.options.force)
