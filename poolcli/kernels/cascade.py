"""The step that makes several levels of a pyramid from one block, on whichever device pools them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from poolcli.kernels.totals import Extremes, Sums
from poolcli.model.cascade import Cascade
from poolcli.model.operation import Copy, Operation
from poolcli.model.step import Result, Step
from poolcli.model.volume import Region, Shape
from poolcli.model.window import input_region


class CascadeStep(Step):
    """Its shape is that of its coarsest result, so a block is made of whole windows at every level."""

    def __init__(self, cascade: Cascade, make_step: Callable[[Operation | Copy], Step]) -> None:
        self._cascade, self._start = cascade, max(cascade.first, cascade.first_totals)
        last = min(cascade.stop, cascade.levels - 1)
        self._windows = [cascade.windows(level, last) for level in range(last + 1)]
        self._totals = (Sums if cascade.poolings[0].method.divides else Extremes)(cascade, make_step)
        self._copy = make_step(cascade.copy) if cascade.copy else None
        self._direct = make_step(cascade.poolings[0]) if self._start == 2 and cascade.first < 2 else None
        self.shape, self.dtype = cascade.shape(last), cascade.poolings[-1].result_type
        self.reaches = (self._windows[0],)
        if cascade.reads_totals:
            self.reaches = (self._windows[cascade.first],) * len(self._totals.types)
        self.whole_axes = max(self._totals.whole_axes, self._direct.whole_axes if self._direct else 0)

    @property
    def results(self) -> tuple[Result, ...]:
        cascade = self._cascade
        results = [self._copy.results[0]._replace(reaches=self._windows[0])] if self._copy else []
        for level in range(max(cascade.first, 1), cascade.stop):
            results.append(Result(cascade.poolings[level - 1].result_type, self._windows[level]))
        if cascade.stop < cascade.levels:
            results += [Result(dtype, self._windows[cascade.stop]) for dtype in self._totals.types]
        return tuple(results)

    def compute(self, inputs: Sequence[np.ndarray], out: np.ndarray, region: Region) -> None:
        assert len(self.results) == 1, "several results need fill"
        self.fill(inputs, [out], region)

    def fill(self, inputs: Sequence[np.ndarray], outs: Sequence[np.ndarray], region: Region) -> None:
        cascade, unfilled = self._cascade, iter(outs)
        regions = [input_region(windows, region) for windows in self._windows]
        if self._copy:
            if (base := next(unfilled)) is not inputs[0]:
                self._copy.compute(inputs, base, regions[0])
            inputs = [base]
        if self._direct:
            self._direct.compute(inputs, next(unfilled), regions[1])
        totals = inputs
        for level in range(self._start, len(regions)):
            if level > self._start:
                totals = self._totals.merged(totals, level, regions[level])
            elif not cascade.reads_totals:
                totals = self._totals.of(inputs[0], regions[level])
            if level < cascade.stop:
                self._totals.finish(totals, level, regions[level], next(unfilled))
        for out, total in zip(unfilled, totals, strict=False):
            out[...] = total

    def scratch_bytes(self, block: Shape) -> int:
        blocks = [
            tuple(each.span(size) for each, size in zip(level, block, strict=True)) for level in self._windows
        ]
        needed = self._copy.scratch_bytes(blocks[0]) if self._copy else 0
        needed += self._direct.scratch_bytes(blocks[1]) if self._direct else 0
        if self._start < len(blocks):
            needed += math.prod(blocks[self._start]) * self._totals.working_bytes
            needed += 0 if self._cascade.reads_totals else self._totals.scratch_bytes(blocks[self._start])
        return needed
