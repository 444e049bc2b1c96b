"""Steps that only recode voxels. NumPy does them on the host, whatever the device."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from poolcli.model.conversion import convert_into
from poolcli.model.grid import chunk_batches
from poolcli.model.operation import Copy
from poolcli.model.step import Result, Step
from poolcli.model.volume import Region, Shape, whole
from poolcli.model.window import Sliding

_TILE_VOXELS = 2**15


class CopyStep(Step):
    def __init__(self, copy: Copy) -> None:
        self._encoding = encoding = copy.encoding
        self.shape, self.dtype = copy.shape, copy.result_type
        self.reaches = (tuple(map(Sliding.identity, copy.shape)),)
        self._converts = bool(encoding.scaling) or encoding.dtype != copy.result_type

    @property
    def results(self) -> tuple[Result, ...]:
        return (super().results[0]._replace(is_input=not self._converts),)

    def compute(self, inputs: Sequence[np.ndarray], out: np.ndarray, region: Region) -> None:
        encoding = self._encoding
        for tile, _ in chunk_batches(whole(out.shape), (1,) * out.ndim, _TILE_VOXELS):
            values = stored = inputs[0][tile]
            if scaling := encoding.scaling:
                values = stored.astype(encoding.value_type) * scaling.slope + scaling.intercept
                if encoding.ignore is not None:
                    values[stored == encoding.ignore] = encoding.fill
            if np.can_cast(values.dtype, self.dtype):
                out[tile] = values
            else:
                convert_into(out[tile], values)

    def scratch_bytes(self, block: Shape) -> int:
        return 4 * 16 * _TILE_VOXELS * self._converts


class ReplacingStep(Step):
    """Another step, whose first input has one value put in place of another."""

    def __init__(self, step: Step, old: float, new: float) -> None:
        self._step, self._old, self._new = step, old, new
        self.shape, self.dtype, self.reaches = step.shape, step.dtype, step.reaches
        self.whole_axes = step.whole_axes

    def compute(self, inputs: Sequence[np.ndarray], out: np.ndarray, region: Region) -> None:
        replaced = inputs[0].copy()
        replaced[replaced == self._old] = self._new
        self._step.compute([replaced, *inputs[1:]], out, region)

    def scratch_bytes(self, block: Shape) -> int:
        voxels = math.prod(reach.span(size) for reach, size in zip(self.reaches[0] or (), block, strict=True))
        return self._step.scratch_bytes(block) + 9 * voxels
