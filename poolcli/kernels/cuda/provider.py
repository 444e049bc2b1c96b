"""The GPU's step for an operation on host arrays."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Sequence

import numpy as np

from poolcli.errors import ResourceError
from poolcli.kernels.cuda.channels import PAIRS, two_channels
from poolcli.kernels.cuda.gpu import Gpu, Launcher, open_gpu
from poolcli.kernels.cuda.pieces import dense_program, halved, largest_piece, transfer_bytes, workspace_bytes
from poolcli.kernels.cuda.program import TROUBLE_BYTES, Buffer, Program
from poolcli.kernels.cuda.recipes import Recipe
from poolcli.model.grid import relative, tiles
from poolcli.model.operation import Operation
from poolcli.model.step import Step
from poolcli.model.volume import Region, Shape, region_shape
from poolcli.model.window import input_region

PIECE_BYTES = 16 * 2**20
# Below this, planning a second piece takes longer than the overlap saves.
_LEAST_HALVED_BYTES = 2**20
# A piece holds at least so many times one window, or large windows would be sent once for each output.
_LEAST_WINDOWS = 8
_MOST_KEPT_PROGRAMS = 64


def make_step(operation: Operation) -> Step:
    return CudaStep(open_gpu(), Recipe(operation))


class CudaStep(Step):
    def __init__(self, gpu: Gpu, recipe: Recipe) -> None:
        self.shape, self.dtype, self.reaches = recipe.shape, recipe.dtype, recipe.reaches
        self._gpu, self._recipe = gpu, recipe
        self._least = (1,) * len(self.shape)
        self._most_transfer = max(PIECE_BYTES, _LEAST_WINDOWS * transfer_bytes(recipe, self._least))
        self._pieces: dict[Shape, Shape] = {}
        self._programs: dict[Hashable, tuple[Program, list[Launcher]]] = {}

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

    def _piece(self, block: Shape) -> Shape:
        """A block that would fit whole, as a file's does, is still halved, so that both streams have work."""
        piece = largest_piece(self._recipe, block, functools.partial(self._fits, self._most_device_bytes))
        if piece == block and max(block) > 1 and transfer_bytes(self._recipe, block) >= _LEAST_HALVED_BYTES:
            return halved(self._recipe, block)
        return piece

    def _program(self, piece: Region) -> tuple[Program, list[Launcher]]:
        """Most pieces are alike, and writing a program takes longer than the GPU needs to run it."""
        geometry = self._recipe.geometry(piece)
        if (found := self._programs.get(geometry)) is None:
            program = dense_program(self._recipe, piece)
            found = program, [self._gpu.launcher(launch) for launch in program.launches]
            if len(self._programs) < _MOST_KEPT_PROGRAMS:
                self._programs[geometry] = found
        return found

    def compute(self, inputs: Sequence[np.ndarray], out: np.ndarray, region: Region) -> None:
        needed = [(Buffer(number), reaches) for number, reaches in enumerate(self.reaches) if reaches]
        block = region_shape(region)
        with two_channels(self._gpu) as channels:
            if block not in self._pieces:
                self._pieces[block] = self._piece(block)
            for piece, channel in zip(tiles(region, self._pieces[block]), itertools.cycle(channels)):
                views = {
                    buffer: array[relative(input_region(reaches, piece), input_region(reaches, region))]
                    for array, (buffer, reaches) in zip(inputs, needed, strict=True)
                }
                channel.send(*self._program(piece), views, out[relative(piece, region)])
