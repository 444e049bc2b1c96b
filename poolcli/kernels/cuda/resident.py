"""Runs an operation on arrays that are already on the GPU."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from poolcli.kernels.cuda.gpu import Gpu
from poolcli.kernels.cuda.program import TROUBLE_BYTES, Buffer, View
from poolcli.kernels.cuda.recipes import Recipe, largest_piece, workspace_bytes
from poolcli.kernels.tiling import dense_pitches
from poolcli.model.grid import tiles
from poolcli.model.operation import Operation
from poolcli.model.volume import Region
from poolcli.model.window import input_region

WORKSPACE_BYTES = 2**30
_LEAST_WINDOWS = 8


def _view_of(region: Region, whole: View, dtype: np.dtype) -> View:
    return whole.moved([part.start for part in region], dtype.itemsize)


class ResidentRun:
    """All that does not depend on the arrays' addresses, worked out once. The output is dense."""

    def __init__(self, gpu: Gpu, operation: Operation, pitches: Sequence[tuple[int, ...]]) -> None:
        recipe = Recipe(operation)
        most = max(WORKSPACE_BYTES, _LEAST_WINDOWS * workspace_bytes(recipe, (1,) * len(recipe.shape)))
        piece = largest_piece(recipe, recipe.shape, lambda piece: workspace_bytes(recipe, piece) <= most)
        out, programs = View(dense_pitches(recipe.shape), Buffer.OUT), []
        for region in tiles(tuple(slice(0, length) for length in recipe.shape), piece):
            inputs = [
                _view_of(input_region(reaches, region) if reaches else region, View(own, Buffer(at)), dtype)
                for at, (reaches, own, dtype) in enumerate(
                    zip(recipe.reaches, pitches, recipe.input_types, strict=True)
                )
            ]
            programs.append(recipe.program(region, inputs, _view_of(region, out, recipe.dtype)))
        self.shape = recipe.shape
        self.workspace_bytes = max(program.workspace_bytes for program in programs)
        self._gpu = gpu
        self._fallible = programs[0] if programs[0].can_fail else None
        with gpu:
            self._launchers = [gpu.launcher(launch) for program in programs for launch in program.launches]

    def queue(self, addresses: Sequence[int], stream: int) -> None:
        """Waits for the result only if it may have to be refused. The GPU must be entered."""
        if self._fallible:
            self._gpu.clear(addresses[Buffer.WORKSPACE], TROUBLE_BYTES, stream)
        for launch in self._launchers:
            launch(addresses, stream)
        if self._fallible:
            trouble = np.empty(TROUBLE_BYTES, np.uint8)
            self._gpu.download(trouble, addresses[Buffer.WORKSPACE], stream)
            self._gpu.synchronize(stream)
            self._fallible.raise_trouble(trouble)
