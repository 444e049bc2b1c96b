"""Steps that work through a block in tiles, so that their working memory is small whatever the block."""

from __future__ import annotations

import contextlib
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from poolcli.kernels.scratch import scratch
from poolcli.model.conversion import convert_into, kernel_result_type
from poolcli.model.grid import relative, tiles
from poolcli.model.operation import Operation
from poolcli.model.step import Step
from poolcli.model.volume import Region, Shape, region_shape
from poolcli.model.window import input_region

TILE_BYTES = 8 * 2**20
_MOST_TABLE_BYTES = 2**17
_LONG_ROW = 2048
_SHARES_PER_THREAD = 4
_LEAST_SHARED_VOXELS = 2**18


def is_dense_from(array: np.ndarray, axis: int) -> bool:
    """Whether a kernel can walk the axes from `axis` on as one run, and reach the others by whole elements."""
    size = array.itemsize
    if array.flags.c_contiguous:
        return array.flags.aligned
    if not array.flags.aligned or any(stride % size for stride in array.strides):
        return False
    for length, stride in zip(array.shape[axis:][::-1], array.strides[axis:][::-1], strict=True):
        if length > 1 and stride != size:
            return False
        size *= length
    return True


@contextlib.contextmanager
def contiguous(out: np.ndarray, dtype: np.dtype, name: str) -> Iterator[np.ndarray]:
    """`out` as one run of this type: itself if it is one, else scratch memory that is copied to it afterwards."""
    if out.dtype == dtype and is_dense_from(out, 0):
        yield out
        return
    yield (target := scratch.array(name, out.shape, dtype))
    if out.dtype == dtype:
        out[...] = target
    else:
        convert_into(out, target)


def dense_pitches(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def halved(tile: Shape, reach: Callable[[int, int], int], penalties: Sequence[float]) -> Shape | None:
    """`tile` cut in two where that repeats the least input; None if it cannot be.

    `reach` gives the inputs for an axis and its outputs. Only the first axes, which have a penalty, are cut.
    """

    def waste(axis: int) -> float:
        half = -(-tile[axis] // 2)
        return max(reach(axis, half) / half / (reach(axis, tile[axis]) / tile[axis]), 1) + penalties[axis]

    axis = min((axis for axis in range(len(penalties)) if tile[axis] > 1), key=waste, default=None)
    return None if axis is None else (*tile[:axis], -(-tile[axis] // 2), *tile[axis + 1 :])


def tile_inputs(step: Step, inputs: Sequence[np.ndarray], region: Region, tile: Region) -> list[np.ndarray]:
    """Of the inputs for `region`, the parts that a tile of it needs."""
    return [
        array[relative(input_region(reaches, tile), input_region(reaches, region))]
        for array, reaches in zip(inputs, filter(None, step.reaches), strict=True)
    ]


class TiledStep(Step):
    dense_from: int = 0
    """`compute_tile` needs its target to be one run from this axis on."""
    tile_bytes: int = TILE_BYTES

    def __init__(self, operation: Operation) -> None:
        self.dtype = operation.result_type
        self.kernel_type = kernel_result_type(operation)
        self.shape = operation.shape
        self.reaches = operation.reaches
        self._tiles: dict[tuple[Shape, int], Shape] = {}

    @abstractmethod
    def compute_tile(self, inputs: Sequence[np.ndarray], target: np.ndarray, region: Region) -> None: ...

    @abstractmethod
    def working_bytes(self, tile: Shape) -> int: ...

    @abstractmethod
    def table_bytes(self, tile: Shape) -> int: ...

    def _tile_cost(self, tile: Shape) -> int:
        converted = 0 if self.kernel_type == self.dtype else 3 * self.kernel_type.itemsize
        relaid = 0 if self.dense_from else self.kernel_type.itemsize
        return self.working_bytes(tile) + math.prod(tile) * max(converted, relaid)

    def _reach(self, axis: int, outputs: int) -> int:
        return max(reaches[axis].span(outputs) for reaches in self.reaches if reaches)

    def _input_voxels(self, tile: Shape) -> int:
        return math.prod(self._reach(axis, size) for axis, size in enumerate(tile))

    def halved(self, tile: Shape) -> Shape | None:
        penalties = [axis / 1000 for axis in range(len(tile) - self.whole_axes)]
        if penalties and math.prod(tile[len(penalties) - 1 :]) // 2 < _LONG_ROW:
            penalties[-1] += 0.5
        return halved(tile, self._reach, penalties)

    def tile_for(self, block: Shape, copied_bytes: int = 0) -> Shape:
        """`copied_bytes`: those of an input voxel, if kernels cannot walk the input where it lies."""

        def cost(tile: Shape) -> int:
            return self._tile_cost(tile) + copied_bytes * self._input_voxels(tile)

        if (block, copied_bytes) not in self._tiles:
            tile = block
            while cost(tile) > self.tile_bytes or self.table_bytes(tile) > _MOST_TABLE_BYTES:
                if (smaller := self.halved(tile)) is None:
                    break
                tile = smaller
            self._tiles[block, copied_bytes] = tile
        return self._tiles[block, copied_bytes]

    def share(self, threads: int) -> Shape:
        tile, whole = self.tile_for(self.shape), math.prod(self.shape)
        while threads > 1 and math.prod(tile) * threads * _SHARES_PER_THREAD > whole:
            voxels = self._input_voxels(tile)
            if (
                max(voxels, math.prod(tile)) < 2 * _LEAST_SHARED_VOXELS
                or (smaller := self.halved(tile)) is None
            ):
                break
            tile = smaller
        return tile

    def scratch_bytes(self, block: Shape) -> int:
        # Without searching for the tile: it costs no more than the limit, unless even the least one does.
        least = (*[1] * (len(block) - self.whole_axes), *block[len(block) - self.whole_axes :])
        return min(self._tile_cost(block), max(self.tile_bytes, self._tile_cost(least)))

    def compute(self, inputs: Sequence[np.ndarray], out: np.ndarray, region: Region) -> None:
        block = region_shape(region)
        is_walkable = is_dense_from(inputs[0], self.dense_from)
        tile = self.tile_for(block, 0 if is_walkable else inputs[0].itemsize)
        if tile == block:
            self._fill(inputs, out, region)
            return
        for piece in tiles(region, tile):
            self._fill(tile_inputs(self, inputs, region, piece), out[relative(piece, region)], piece)

    def _fill(self, inputs: Sequence[np.ndarray], out: np.ndarray, region: Region) -> None:
        if self.kernel_type == self.dtype and is_dense_from(out, self.dense_from):
            self.compute_tile(inputs, out, region)
            return
        target = scratch.array("result", out.shape, self.kernel_type)
        self.compute_tile(inputs, target, region)
        if self.kernel_type == self.dtype:
            out[...] = target
        else:
            convert_into(out, target)
