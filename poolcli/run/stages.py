"""Runs a plan's stages in turn. In each, every thread takes the next block, makes it, encodes it and stores it."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from poolcli.errors import InputError, naming, reading, writing
from poolcli.formats.base import Sink, Source
from poolcli.kernels.scratch import scratch
from poolcli.plan.blocks import Budget
from poolcli.plan.plan import Input, Plan, Spool, Stage
from poolcli.run import guards
from poolcli.run.blocks import BlockMaker, Buffers, Claim, Cores, Made, Supplier
from poolcli.run.inputs import OpenInput
from poolcli.run.journal import Journal
from poolcli.run.threads import check_interrupt, run_together
from poolcli.storage.transaction import Workspace

if TYPE_CHECKING:
    from poolcli.run.cluster import Cluster

log = logging.getLogger(__name__)

Progress = Callable[[float, int], None]
"""Told each further share of a run that is done, and the bytes of its input. The shares add up to 1."""
OpenSources = dict[int, Source]
"""By the identity of their location."""


def run_stages(
    plan: Plan,
    opened: Sequence[OpenInput],
    workspace: Workspace,
    journal: Journal,
    cluster: Cluster | None,
    budget: Budget,
    progress: Progress,
) -> None:
    if cluster:
        cluster.check_paths(plan.stages, workspace)
    if not journal.blocks_reused:
        guards.check_room(plan)
    weights = [sum(port.nbytes for port in (*stage.source_ports, *stage.sink_ports)) for stage in plan.stages]
    images, total, read = plan.images, sum(weights), _read_by(*plan.stages)
    size = sum(image.inputs[0].volume.nbytes for image in images)
    sources = {id(each.input.location): each.source for each in opened}
    cores = Cores(budget.threads)
    for index, stage in enumerate(plan.stages):
        grid = stage.schedule.grid
        share = weights[index] / total / grid.count
        progress(share * journal.done(index), size)
        # A finished spool may have been read and removed.
        ends = [end for end in stage.sinks if not (journal.is_closed(index) and isinstance(end, Spool))]
        log_stage(index, stage)

        def finished(number: int, made: Made, index: int = index, share: float = share) -> None:
            journal.record(index, number, made)
            progress(share, size)

        with contextlib.ExitStack() as stack, _blaming_changes(opened), naming(_name_of(images[stage.image])):
            with writing(stage.path):
                sinks = [stack.enter_context(contextlib.closing(end.create(workspace))) for end in ends]
            if not journal.is_closed(index):
                numbers = journal.pending(index)
                if cluster and stage.suits_cluster:
                    supplier: Supplier = stack.enter_context(
                        cluster.supplier(stage, workspace, numbers, budget)
                    )
                else:
                    own = [*_sources(stage, sources, workspace, stack)]
                    supplier = BlockMaker(stage, own, numbers, journal.census.has_room, cores)
                Pipeline(stage, supplier, sinks, finished, cores).run()
                _verify(images[stage.image], stage, read, sources)
            with writing(stage.path):
                for sink in sinks:
                    sink.finish()
                journal.close_stage(index)
        for source in stage.sources:
            if isinstance(source, Spool):
                (workspace.private / source.name).unlink(missing_ok=True)
    check_interrupt()


def _name_of(image: Plan) -> object:
    """That of an image which the user did not name."""
    return image.inputs[0].path if image.place.inside else None


def log_stage(index: int, stage: Stage) -> None:
    work = "a copy through a raw temporary file" if stage.level is None else f"level {stage.level}"
    grid, at_once = stage.schedule.grid, stage.schedule.in_flight
    log.info("Stage %d is %s: %d blocks of %s, %d at once.", index, work, grid.count, grid.block, at_once)


def _sources(
    stage: Stage, sources: OpenSources, workspace: Workspace, stack: contextlib.ExitStack
) -> Iterator[Source]:
    for file in stage.sources:
        with reading(file.path):
            if isinstance(file, Input):
                yield file.cut(sources[id(file.location)])
            else:
                yield stack.enter_context(file.open(workspace))


def _read_by(*stages: Stage) -> set[int]:
    return {id(file.location) for stage in stages for file in stage.sources if isinstance(file, Input)}


def _verify(image: Plan, stage: Stage, read: set[int], sources: OpenSources) -> None:
    """Check the inputs that this stage read; and those that are not `read` at all, with the main stage."""
    for each in image.inputs:
        if (key := id(each.location)) in _read_by(stage) or (stage.level is not None and key not in read):
            with reading(each.path):
                sources[key].verify()


@contextlib.contextmanager
def _blaming_changes(opened: Sequence[OpenInput]) -> Iterator[None]:
    """An input that is being rewritten looks damaged, but is not."""
    try:
        yield
    except InputError:
        for each in opened:
            each.check_unchanged()
        raise


class Pipeline:
    """The threads of one stage. Only claiming a block and storing it take turns."""

    def __init__(
        self,
        stage: Stage,
        supplier: Supplier,
        sinks: Sequence[Sink],
        finished: Callable[[int, Made], None],
        cores: Cores,
    ) -> None:
        self._cores = cores
        self._stage = stage
        self._supplier = supplier
        self._sinks = sinks
        self._is_ordered = any(port.access.ordered for port in stage.sink_ports)
        self._finished = finished
        self._claiming = threading.Lock()
        self._storing = threading.Condition()
        self._claimed = self._stored = 0
        self._stopped = False

    def run(self) -> None:
        run_together(self._work, self._stage.schedule.in_flight, self._stop)

    def _stop(self) -> None:
        self._supplier.stop()
        with self._storing:
            self._stopped = True
            self._storing.notify_all()

    def _claim(self, buffers: Buffers) -> tuple[int, Claim] | None:
        with self._claiming:
            check_interrupt()
            try:
                claim = None if self._stopped else self._supplier.claim(buffers)
            except BaseException:
                self._stopped = True  # Nobody else may read on from a stream that has failed.
                raise
            self._claimed += 1
            return claim and (self._claimed - 1, claim)

    def _work(self) -> None:
        buffers = Buffers()
        while self._take_block(buffers):
            pass
        scratch.trim(2**20)

    def _take_block(self, buffers: Buffers) -> bool:
        """False if there was none left, or the stage has stopped."""
        if not (claimed := self._claim(buffers)):
            return False
        turn, (number, produce) = claimed
        made, regions = produce(), self._stage.sink_regions(number)
        with writing(self._stage.path):
            encoded = []
            for sink, port, region, block in zip(
                self._sinks, self._stage.sink_ports, regions, made.blocks, strict=True
            ):
                with self._cores.using(port):
                    if block is not None and (coded := sink.encode(region, block)) is not None:
                        encoded.append((sink, coded))
            with self._storing:
                while self._is_ordered and self._stored != turn and not self._stopped:
                    self._storing.wait()
                if self._stopped and (self._is_ordered or encoded):
                    return False
                for sink, coded in encoded:
                    sink.store(coded)
                self._stored += 1
                self._storing.notify_all()
                self._finished(number, made)
        return True
