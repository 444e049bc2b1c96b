"""Steps round another step, on whichever device that runs: to place its grid, or to run it once for each label."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from poolcli.kernels.scratch import scratch
from poolcli.kernels.tiling import TiledStep
from poolcli.model.grid import relative
from poolcli.model.numbering import NO_INDEX
from poolcli.model.operation import Encoding, Gradient, Operation, SavedGradient
from poolcli.model.placing import Part, PlacedReach
from poolcli.model.step import Result, Step
from poolcli.model.volume import Region, Shape, region_shape
from poolcli.model.window import Sliding, input_region

_SKIPPED = 2


class PlacedStep(Step):
    def __init__(self, step: Step, operation: Operation) -> None:
        assert operation.placing
        inputs, outputs, self._fill = operation.placing
        more = tuple(Part(0, length, length) for length in step.shape[len(outputs) :])
        self._step = step
        is_gradient = isinstance(operation, Gradient)
        self._target = inputs if is_gradient else outputs + more
        if is_gradient and any(part.start == part.length for part in outputs):
            # The grid misses the input, so no gradient reaches it. What is read must still exist.
            self._target = tuple(replace(part, start=part.length) for part in inputs)
            outputs = tuple(replace(part, start=0) for part in outputs)
        sources = (inputs + (Part(0, 1, 1),) * len(more), outputs)
        if isinstance(operation, SavedGradient):
            sources = (outputs, outputs)
        self._inputs = [
            (reaches, own) for reaches, own in zip(step.reaches, sources, strict=False) if reaches
        ]
        self.shape, self.dtype = tuple(part.length for part in self._target), step.dtype
        self.reaches = tuple(
            reaches and tuple(map(PlacedReach.of, reaches, own, self._target))
            for reaches, own in zip(step.reaches, sources, strict=False)
        )
        self.whole_axes = step.whole_axes

    @property
    def results(self) -> tuple[Result, ...]:
        (whole,) = super().results
        return tuple(whole._replace(dtype=result.dtype) for result in self._step.results)

    def compute(self, inputs: Sequence[np.ndarray], out: np.ndarray, region: Region) -> None:
        self.fill(inputs, [out], region)

    def fill(self, inputs: Sequence[np.ndarray], outs: Sequence[np.ndarray], region: Region) -> None:
        inner = tuple(part.inner(span) for part, span in zip(self._target, region, strict=True))
        if region_shape(inner) != region_shape(region):
            for out, fill in zip(outs, (self._fill, NO_INDEX), strict=False):
                out[...] = fill
        if all(region_shape(inner)):
            views = [
                _view(array, input_region(outer, region), source, input_region(reaches, inner))
                for array, outer, (reaches, source) in zip(
                    inputs, filter(None, self.reaches), self._inputs, strict=True
                )
            ]
            self._step.fill(views, [_view(out, region, self._target, inner) for out in outs], inner)

    def scratch_bytes(self, block: Shape) -> int:
        return self._step.scratch_bytes(tuple(map(min, block, self._step.shape)))

    def share(self, threads: int) -> Shape:
        inner = self._step.share(threads)
        return tuple(
            outer if size == own else size
            for size, own, outer in zip(inner, self._step.shape, self.shape, strict=True)
        )


def _view(array: np.ndarray, held: Region, placed: Sequence[Part], inner: Region) -> np.ndarray:
    """Of an array that holds the region `held` of its axes, the voxels `inner` of their parts."""
    outer = tuple(part.outer(span) for part, span in zip(placed, inner, strict=True))
    return np.flip(
        array[relative(outer, held)], tuple(axis for axis, part in enumerate(placed) if part.flipped)
    )


class FractionsStep(TiledStep):
    """The mean of each label's mask, along a further axis."""

    def __init__(self, operation: Operation, make_step: Callable[[Operation], Step]) -> None:
        super().__init__(operation)
        self._encoding, self._labels = operation.encoding, operation.labels
        masks = Encoding(np.dtype("uint8"), ignore=_SKIPPED if operation.encoding.skips else None)
        self._mean = make_step(replace(operation, encoding=masks, labels=()))
        count = len(self._labels)
        self.kernel_type, self.shape = self.dtype, (*self.shape, count)
        self.reaches = ((*operation.windows, Sliding(1, count, count, low=count - 1)),)
        self.whole_axes, self.dense_from = self._mean.whole_axes + 1, len(self.shape)

    def working_bytes(self, tile: Shape) -> int:
        return 4 * self._input_voxels(tile) + 8 * math.prod(tile[:-1]) + self._mean.scratch_bytes(tile[:-1])

    def table_bytes(self, tile: Shape) -> int:
        return 0

    def compute_tile(self, inputs: Sequence[np.ndarray], target: np.ndarray, region: Region) -> None:
        stored, encoding = inputs[0][..., 0], self._encoding
        skipped = (stored != stored) & encoding.omit_nan if encoding.skips else None
        if skipped is not None and encoding.ignore is not None:
            skipped |= stored == encoding.ignore
        mask = scratch.array("label mask", stored.shape, np.dtype("uint8"))
        shares = scratch.array("label shares", target.shape[:-1], self.dtype)
        target[...] = 0
        for channel, label in enumerate(self._labels):
            if label is not None and np.equal(stored, stored.dtype.type(label), out=mask.view(bool)).any():
                if skipped is not None:
                    mask[skipped] = _SKIPPED
                self._mean.compute([mask], shares, region[:-1])
                np.copyto(target[..., channel], shares, where=shares != _SKIPPED)
