"""The CPU's step for an operation."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from poolcli.kernels.cpu.folding import Fold
from poolcli.kernels.cpu.selecting import LaneSelector, SortingSelector, selector
from poolcli.kernels.tiling import TiledStep
from poolcli.model.operation import Encoding, Gradient, Indices, Operation, SavedGradient, part_type
from poolcli.model.step import Step
from poolcli.model.volume import Region, Shape


class PoolingStep(TiledStep):
    def __init__(self, operation: Operation) -> None:
        super().__init__(operation)
        self.runner: Fold | LaneSelector | SortingSelector
        if operation.method.family == "select":
            self.runner = selector(operation, self.kernel_type)
        else:
            self.runner = Fold(
                operation.windows,
                operation.encoding,
                operation.fold_kind,
                self.kernel_type,
                largest_divisor=operation.largest_divisor,
                count_pad=operation.count_pad,
                power=operation.power,
                narrows=operation.narrows,
            )
        self.whole_axes = self.runner.whole_axes
        self.dense_from = self.runner.dense_from

    def compute_tile(self, inputs: Sequence[np.ndarray], target: np.ndarray, region: Region) -> None:
        self.runner.run(inputs[0], target, region)

    def working_bytes(self, tile: Shape) -> int:
        return self.runner.scratch_bytes(tile)

    def table_bytes(self, tile: Shape) -> int:
        return self.runner.table_bytes(tile)


def _as_pairs(array: np.ndarray) -> np.ndarray:
    return array[..., None].view(part_type(array.dtype))


class ComplexStep(Step):
    """Pools complex voxels as two channels of floats."""

    def __init__(self, operation: Operation) -> None:
        self._voxels = voxels = operation.encoding
        self._prepares = bool(voxels.scaling) or voxels.omit_nan
        prepared = Encoding(voxels.value_type if self._prepares else voxels.dtype, None, voxels.omit_nan)
        self._pairs = make_step(replace(operation, encoding=prepared).as_pairs())
        self.shape = operation.pooled_shape
        self.dtype = operation.result_type
        self.reaches = (operation.windows,)
        self.whole_axes = max(self._pairs.whole_axes - 1, 0)
        self._windows = operation.windows

    def compute(self, inputs: Sequence[np.ndarray], out: np.ndarray, region: Region) -> None:
        values = inputs[0]
        if self._prepares:
            values = values.astype(self._voxels.value_type, order="C")
            if scaling := self._voxels.scaling:
                _as_pairs(values)[...] *= scaling.slope
                values += scaling.intercept
            if self._voxels.omit_nan:
                values[np.isnan(values)] = complex(np.nan, np.nan)
        self._pairs.compute([_as_pairs(values)], _as_pairs(out), (*region, slice(0, 2)))

    def share(self, threads: int) -> Shape:
        return self._pairs.share(threads)[:-1]

    def scratch_bytes(self, block: Shape) -> int:
        voxels = math.prod(window.span(size) for window, size in zip(self._windows, block, strict=True))
        prepared = voxels * (self._voxels.value_type.itemsize + 1) if self._prepares else 0
        return prepared + self._pairs.scratch_bytes((*block, 2))


@functools.lru_cache(maxsize=32)
def make_step(operation: Operation) -> Step:
    """The CPU supports every operation."""
    if isinstance(operation, SavedGradient):
        from poolcli.kernels.cpu.scatter import SavedGradientStep

        return SavedGradientStep(operation)
    if isinstance(operation, Indices):
        from poolcli.kernels.cpu.indices import IndicesStep

        return IndicesStep(operation)
    if operation.encoding.dtype.kind == "c":
        return ComplexStep(operation)
    if operation.is_weighted and operation.method.votes:
        from poolcli.kernels.cpu.weighted_mode import WeightedModeStep

        return WeightedModeStep(operation)
    if operation.is_weighted:
        from poolcli.kernels.cpu import weighing

        if isinstance(operation, Gradient):
            return weighing.WeightedSpreadStep(operation)
        return weighing.WeightedStep(operation)
    if not isinstance(operation, Gradient):
        return PoolingStep(operation)
    from poolcli.kernels.cpu import gradients

    steps: dict[str, Callable[[Gradient], Step]]
    steps = {"spread": gradients.SpreadStep, "winner": gradients.WinnerStep, "norm": gradients.NormStep}
    return steps[str(operation.method.gradient)](operation)
