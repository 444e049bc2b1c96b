"""The GPU's step for an operation on host arrays."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from poolcli.errors import ResourceError
from poolcli.kernels.cuda.channels import PAIRS, two_channels
from poolcli.kernels.cuda.gpu import Gpu, open_gpu
from poolcli.kernels.cuda.pieces import dense_program, largest_piece, transfer_bytes, workspace_bytes
from poolcli.kernels.cuda.program import TROUBLE_BYTES, Buffer
from poolcli.kernels.cuda.recipes import Recipe
from poolcli.planning.grid import relative, tiles
from poolcli.planning.operation import Operation
from poolcli.planning.step import Step
from poolcli.planning.volume import Region, Shape, region_shape
from poolcli.planning.window import input_region

PIECE_BYTES = 16 * 2**20
# A piece holds at least so many times one window, or large windows would be sent once for each output.
_LEAST_WINDOWS = 8


def make_step(operation: Operation) -> Step:
    return CudaStep(open_gpu(), Recipe(operation))


class CudaStep(Step):
    def __init__(self, gpu: Gpu, recipe: Recipe) -> None:
        self.shape, self.dtype, self.reaches = recipe.shape, recipe.dtype, recipe.reaches
        self._gpu, self._recipe = gpu, recipe
        self._least = (1,) * len(self.shape)
        self._most_transfer = max(PIECE_BYTES, _LEAST_WINDOWS * transfer_bytes(recipe, self._least))
        self._pieces: dict[Shape, Shape] = {}

    def scratch_bytes(self, block: Shape) -> int:
        return 2 * (min(transfer_bytes(self._recipe, block), self._most_transfer) + TROUBLE_BYTES)

    def share(self, threads: int) -> Shape:
        """Filling the pinned buffers is the slowest part, so several threads do it."""
        part = transfer_bytes(self._recipe, self.shape) / min(threads, PAIRS)
        most = max(1.25 * part, 2 * self._most_transfer)
        return largest_piece(
            self._recipe, self.shape, lambda block: transfer_bytes(self._recipe, block) <= most
        )

    def _device_bytes(self, piece: Shape) -> int:
        return transfer_bytes(self._recipe, piece) + workspace_bytes(self._recipe, piece)

    @functools.cached_property
    def _most_device_bytes(self) -> int:
        """One channel's part of the free memory, with one part to spare."""
        free, needed = self._gpu.free_bytes(), self._device_bytes(self._least)
        if needed > free:
            raise ResourceError(
                f"One window needs {math.ceil(needed / 2**20)} MiB on the GPU, which has {free // 2**20} MiB "
                "free. Use --device cpu."
            )
        return free // (2 * PAIRS + 1)

    def _fits(self, most_device_bytes: int, piece: Shape) -> bool:
        is_small = transfer_bytes(self._recipe, piece) <= self._most_transfer
        return is_small and self._device_bytes(piece) <= most_device_bytes

    def compute(self, inputs: Sequence[np.ndarray], out: np.ndarray, region: Region) -> None:
        needed = [(Buffer(number), reaches) for number, reaches in enumerate(self.reaches) if reaches]
        block = region_shape(region)
        with two_channels(self._gpu) as channels:
            if block not in self._pieces:
                fits = functools.partial(self._fits, self._most_device_bytes)
                self._pieces[block] = largest_piece(self._recipe, block, fits)
            for piece, channel in zip(tiles(region, self._pieces[block]), itertools.cycle(channels)):
                views = {
                    buffer: array[relative(input_region(reaches, piece), input_region(reaches, region))]
                    for array, (buffer, reaches) in zip(inputs, needed, strict=True)
                }
                program = dense_program(self._recipe, piece)
                launchers = [self._gpu.launcher(launch) for launch in program.launches]
                channel.send(program, launchers, views, out[relative(piece, region)])
