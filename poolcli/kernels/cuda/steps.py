"""Runs an operation on the GPU: on host arrays, in pieces through pinned buffers, or on arrays already there."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import queue
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from poolcli.errors import ResourceError
from poolcli.kernels.cuda.gpu import Gpu, Launcher, open_gpu
from poolcli.kernels.cuda.program import TROUBLE_BYTES, Along, Buffer, Operands, Program, View, aligned
from poolcli.kernels.cuda.recipes import (
    Recipe,
    dense_program,
    halved,
    largest_piece,
    transfer_bytes,
    workspace_bytes,
)
from poolcli.kernels.cuda.specs import FillJob, Numbers
from poolcli.kernels.cuda.unpooling import unpooling_program
from poolcli.kernels.tiling import dense_pitches, tile_inputs
from poolcli.model.grid import relative, tiles
from poolcli.model.numbering import NO_INDEX
from poolcli.model.operation import Gradient, Operation, SavedGradient, Unpooling
from poolcli.model.step import Result, Step
from poolcli.model.volume import Region, Shape, region_shape
from poolcli.model.window import input_region

PAIRS = 4
"""So many threads may use the GPU at once, which is enough to fill the bus."""
# Pinning takes longer than copying, so buffers up to this size are kept between calls.
_MOST_KEPT_BYTES = 256 * 2**20
_OUTPUTS = Buffer.OUT, Buffer.INDICES


class _InFlight(NamedTuple):
    program: Program
    results: Sequence[np.ndarray]
    trouble: np.ndarray
    outs: Sequence[np.ndarray]


class Channel:
    """Both buffers hold the inputs, the outputs and the workspace, of which the host has just the start."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._stream: int | None = None
        self._host = np.empty(0, np.uint8)
        self._address = self._device_bytes = 0
        self._in_flight: _InFlight | None = None

    def send(
        self,
        program: Program,
        launchers: Sequence[Launcher],
        inputs: dict[Buffer, np.ndarray],
        outs: Sequence[np.ndarray],
    ) -> None:
        """Queue the work. `outs` are filled by `collect`, or by the next `send`."""
        self.collect()
        starts, end = dict.fromkeys(Buffer, 0), 0
        outputs = dict(zip(_OUTPUTS, outs, strict=False))
        for buffer, array in (inputs | outputs).items():
            starts[buffer], end = end, end + aligned(array.nbytes)
        starts[Buffer.WORKSPACE] = end
        self._reserve(end + TROUBLE_BYTES, end + max(program.workspace_bytes, TROUBLE_BYTES))
        if self._stream is None:
            self._stream = self._gpu.new_stream()
        gpu, host, stream = self._gpu, self._host, self._stream
        addresses = [self._address + starts[buffer] for buffer in Buffer]
        for buffer, array in inputs.items():
            np.copyto(self._staged(starts[buffer], array), array)  # This settles the byte order too.
        gpu.upload(self._address, host[: starts[Buffer.OUT]], stream)
        gpu.clear(addresses[Buffer.WORKSPACE], TROUBLE_BYTES, stream)
        for launch in launchers:
            launch(addresses, stream)
        gpu.download(host[starts[Buffer.OUT] : end + TROUBLE_BYTES], addresses[Buffer.OUT], stream)
        results = [self._staged(starts[buffer], out) for buffer, out in outputs.items()]
        self._in_flight = _InFlight(program, results, host[end : end + TROUBLE_BYTES], outs)

    def collect(self) -> None:
        if self._in_flight and self._stream is not None:
            (program, results, trouble, outs), self._in_flight = self._in_flight, None
            self._gpu.synchronize(self._stream)
            program.raise_trouble(trouble)
            for out, result in zip(outs, results, strict=True):
                np.copyto(out, result)

    def rest(self) -> None:
        """Drop what a failure left in flight, and buffers that are too large to keep."""
        self._in_flight = None
        if self._stream is not None:
            self._gpu.synchronize(self._stream)
        if self._device_bytes > _MOST_KEPT_BYTES:
            self._host = np.empty(0, np.uint8)
            self._release()

    def _staged(self, start: int, like: np.ndarray) -> np.ndarray:
        return self._host[start : start + like.nbytes].view(like.dtype.newbyteorder("=")).reshape(like.shape)

    def _release(self) -> None:
        address, self._address, self._device_bytes = self._address, 0, 0
        if address:
            self._gpu.release(address)

    def _reserve(self, host_bytes: int, device_bytes: int) -> None:
        if device_bytes > self._device_bytes:
            self._release()
            self._address, self._device_bytes = self._gpu.allocate(device_bytes), device_bytes
        if host_bytes > len(self._host):
            self._host = np.empty(0, np.uint8)  # So that the old and the new are never held together.
            self._host = self._gpu.pinned(host_bytes)


@functools.cache
def idle_pairs(gpu: Gpu) -> queue.LifoQueue[tuple[Channel, Channel]]:
    pairs: queue.LifoQueue[tuple[Channel, Channel]] = queue.LifoQueue()
    for _ in range(PAIRS):
        pairs.put((Channel(gpu), Channel(gpu)))
    return pairs


@contextlib.contextmanager
def two_channels(gpu: Gpu) -> Iterator[tuple[Channel, Channel]]:
    """While the host fills one, the other copies and computes. All results are in place at the end."""
    pairs = idle_pairs(gpu)
    pair = pairs.get()
    try:
        with gpu:
            try:
                yield pair
                for channel in pair:
                    channel.collect()
            finally:
                for channel in pair:
                    channel.rest()
    finally:
        pairs.put(pair)


PIECE_BYTES = 16 * 2**20
WORKSPACE_BYTES = 2**30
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

    @property
    def results(self) -> tuple[Result, ...]:
        (whole,) = super().results
        return tuple(whole._replace(dtype=dtype) for dtype in self._recipe.output_types)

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
        self.fill(inputs, [out], region)

    def fill(self, inputs: Sequence[np.ndarray], outs: Sequence[np.ndarray], region: Region) -> None:
        needed = [Buffer(number) for number, reaches in enumerate(self.reaches) if reaches]
        block = region_shape(region)
        with two_channels(self._gpu) as channels:
            if block not in self._pieces:
                self._pieces[block] = self._piece(block)
            for piece, channel in zip(tiles(region, self._pieces[block]), itertools.cycle(channels)):
                views = dict(zip(needed, tile_inputs(self, inputs, region, piece), strict=True))
                channel.send(*self._program(piece), views, [out[relative(piece, region)] for out in outs])


def _view_of(region: Region, whole: View, dtype: np.dtype) -> View:
    return whole.moved([part.start for part in region], dtype.itemsize)


def _filling(voxels: int, value: np.ndarray, buffer: Buffer = Buffer.OUT) -> Program:
    """It writes the value's bits, so that one kernel serves all types of a size."""
    program, words = Program(False), value.view(f"i{min(value.itemsize, 8)}")
    for at, word in enumerate(words.tolist()):
        operands = Operands(None, View((len(words),), buffer, 8 * at), Numbers(ignored_integer=word))
        program.add(FillJob(words.dtype.name), [Along.identity(voxels)], operands)
    return program


class ResidentRun:
    """All that does not depend on the arrays' addresses, worked out once. The outputs are dense."""

    def __init__(self, gpu: Gpu, operation: Operation | Unpooling, views: Sequence[View]) -> None:
        """There is a view for each input."""
        self.shape, self.types = operation.shape, [operation.result_type]
        if isinstance(operation, Unpooling):
            programs = [unpooling_program(operation, *views)]
        else:
            programs = [*self._programs(operation, views)]
        self.workspace_bytes = max(program.workspace_bytes for program in programs)
        self._gpu = gpu
        self._fallible = programs[-1] if programs[-1].can_fail else None
        with gpu:
            self._launchers = [gpu.launcher(launch) for program in programs for launch in program.launches]

    def _programs(self, operation: Operation, views: Sequence[View]) -> Iterator[Program]:
        recipe = Recipe(operation)
        self.types, out = recipe.output_types, View(dense_pitches(self.shape), Buffer.OUT)
        if operation.placing:
            read, written, fill = operation.placing
            assert not any(part.flipped for part in written)  # Only --like flips, and arrays do not take it.
            sources = (written if isinstance(operation, SavedGradient) else read, written)
            views = [
                view.moved([part.start for part in placed], dtype.itemsize)
                for view, placed, dtype in zip(views, sources, recipe.input_types, strict=False)
            ]
            target = read if isinstance(operation, Gradient) else written
            self.shape = tuple(part.length for part in target)
            out = View(dense_pitches(self.shape), Buffer.OUT)
            out = out.moved([part.start for part in target], recipe.dtype.itemsize)
            if self.shape != recipe.shape:
                for dtype, value, buffer in zip(self.types, (fill, NO_INDEX), _OUTPUTS, strict=False):
                    yield _filling(math.prod(self.shape), np.array([value], dtype), buffer)
        most = max(WORKSPACE_BYTES, _LEAST_WINDOWS * workspace_bytes(recipe, (1,) * len(recipe.shape)))
        piece = largest_piece(recipe, recipe.shape, lambda piece: workspace_bytes(recipe, piece) <= most)
        for region in tiles(tuple(slice(0, length) for length in recipe.shape), piece):
            inputs = [
                _view_of(input_region(reaches, region) if reaches else region, view, dtype)
                for reaches, view, dtype in zip(recipe.reaches, views, recipe.input_types, strict=True)
            ]
            yield recipe.program(region, inputs, _view_of(region, out, recipe.dtype))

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
