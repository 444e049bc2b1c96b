"""One run on files, from their names to its report."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from poolcli.errors import UsageError, naming
from poolcli.formats.base import codec_threads
from poolcli.model.volume import Volume
from poolcli.options import Options
from poolcli.plan.blocks import Budget
from poolcli.plan.plan import Destination, Input, Plan
from poolcli.plan.planner import make_plan
from poolcli.report import Report, bare_report, make_report
from poolcli.run import guards, labels, stores, transactions
from poolcli.run.images import OpenImages
from poolcli.run.journal import read_saved
from poolcli.run.sidecars import SidecarFiles, plan_sidecars
from poolcli.run.stages import Progress, log_stage, run_stages
from poolcli.run.threads import choose_threads
from poolcli.storage import disk
from poolcli.storage.location import local_folder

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
    if options.in_place:
        destination, output, sidecar_files = Destination.in_place(sources[0], options), sources[0], None
    if destination and guards.is_done(destination, sources, options):
        return bare_report(options, sources[0], output, "skipped")
    budget = budget or make_budget(options)
    codec_threads.set(budget.threads)
    with naming(" and ".join(sources)), OpenImages(sources, options, destination) as images:
        options, opened = images.options, images.opened
        saved = None if options.explain else read_saved(destination, options, opened)
        options = saved.options if saved else options
        plan = images.plan(options, saved.budget if saved else _with_disk(budget, destination))
        plan = saved.carried_on(plan, budget) if saved else plan
        sidecars = plan_sidecars(sidecar_files, plan)
        plan = sidecars.noted_in(plan)
        if stores.has_nothing_to_add(plan):
            return bare_report(options, sources[0], output, "skipped")
        if options.explain or destination is None:
            for index, stage in enumerate(plan.stages):
                log_stage(index, stage)
            refusal = images.refusal or guards.foreseen_refusal(plan, opened) or sidecars.refusal
            return make_report(plan, "planned", refusal=refusal)

        try:
            guards.check(plan, opened)
            sidecars.check()
            with _cluster(options) as cluster, transactions.begin(plan, sidecars) as transaction:
                with transactions.journal(transaction, plan, opened, saved) as journal:
                    progress = transactions.while_held(transaction, progress)
                    run_stages(plan, opened, transaction.workspace, journal, cluster, budget, progress)
                    stores.write_groups(plan, transaction.workspace)
                    labels.count_cropped(plan, census := journal.census)
                    replaces = guards.check_again(plan, opened)
                    journal.finish(replaces)
                transactions.commit(transaction, plan, sidecars.write(transaction, plan) or replaces)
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
    if options.labels or options.in_place:
        raise UsageError("--labels and --in-place need an input, not a bare shape.")
    if given.volume.defect:
        raise UsageError(f"That shape is no use: {given.volume.defect}")
    destination = None if output is None else Destination.parse(output, options)
    with naming(f"shape {' x '.join(map(str, shape))}"):
        options = labels.with_values(labels.with_method(options, given), given)
        return make_report(make_plan(options, [given], destination, make_budget(options)), "planned")


def make_budget(options: Options) -> Budget:
    return Budget(options.memory, choose_threads(options.threads), on_cluster=options.scheduler is not None)


def _with_disk(budget: Budget, destination: Destination | None) -> Budget:
    if destination is None:
        return budget
    # A third to two thirds of the free disk. As a power of two, it lets a batch reuse its plans.
    return replace(
        budget, spool_room=2 ** (disk.free_bytes(local_folder(destination.path)) // 3).bit_length()
    )


def _cluster(options: Options) -> contextlib.AbstractContextManager[Cluster | None]:
    if options.scheduler is None:
        return contextlib.nullcontext()
    from poolcli.run.cluster import Cluster

    return contextlib.closing(Cluster(options.scheduler))


def _draw_preview(plan: Plan) -> None:
    if plan.options.preview:
        from poolcli.preview import draw_row, write_sheet

        write_sheet([draw_row(plan, 1)], Path(plan.options.preview), replace=plan.options.force)
