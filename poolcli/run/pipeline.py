"""The loop that every stage runs. Each thread takes the next block, makes it, encodes it and stores it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np

from poolcli.errors import writing
from poolcli.formats.base import Sink, Source
from poolcli.kernels.scratch import scratch
from poolcli.run.blockwork import BlockMaker, Buffers
from poolcli.run.stages import Stage
from poolcli.run.threads import check_interrupt, run_together

Claim = tuple[int, Callable[[], np.ndarray | None]]
"""A block's number, and a function that gives the block, or None if it has been written already."""


class Supplier(Protocol):
    def claim(self, buffers: Buffers) -> Claim | None:
        """The next block. It is called by one thread at a time."""

    def stop(self) -> None:
        """Make calls that are waiting for a block give up."""


class LocalSupplier:
    def __init__(self, stage: Stage, sources: Sequence[Source], numbers: Iterator[int]) -> None:
        self._grid = stage.schedule.grid
        self._maker = BlockMaker(stage, sources)
        self._numbers = numbers

    def claim(self, buffers: Buffers) -> Claim | None:
        number = next(self._numbers, None)
        if number is None:
            return None
        region = self._grid.region(number)
        begun = self._maker.begin(region, buffers)
        return number, lambda: self._maker.make(region, begun, buffers)

    def stop(self) -> None:
        pass


class Pipeline:
    def __init__(self, stage: Stage, supplier: Supplier, sink: Sink, finished: Callable[[int], None]) -> None:
        self._stage = stage
        self._supplier = supplier
        self._sink = sink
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
        stage, buffers = self._stage, Buffers()
        port = stage.sink_port
        while claimed := self._claim(buffers):
            turn, (number, produce) = claimed
            block = produce()
            with writing(stage.sink.path):
                encoded = None
                if block is not None:
                    encoded = self._sink.encode(port.region(stage.schedule.grid.region(number)), block)
                with self._storing:
                    while port.access.ordered and self._stored != turn and not self._stopped:
                        self._storing.wait()
                    if self._stopped and (port.access.ordered or encoded is not None):
                        return
                    if encoded is not None:
                        self._sink.store(encoded)
                    self._stored += 1
                    self._storing.notify_all()
                    self._finished(number)
            del block, encoded, produce, claimed
        scratch.trim(2**20)
