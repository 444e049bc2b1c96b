"""The steps that put values at indices: unpooling, and the gradient from saved indices.

A block of the output takes the values whose indices lie in it, in C order, so any blocks give the same bits.
"""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from poolcli.kernels.cpu.launch import Launcher
from poolcli.kernels.cpu.specs import ScatterHeader, ScatterSumSpec, UnpoolSpec
from poolcli.kernels.scratch import address_of, scratch
from poolcli.kernels.tiling import contiguous, is_dense_from
from poolcli.model.conversion import convert_into, kernel_result_type
from poolcli.model.numbering import INDEX_TYPE, NO_INDEX
from poolcli.model.operation import Encoding, SavedGradient, Unpooling
from poolcli.model.step import Step
from poolcli.model.transposed import transposed
from poolcli.model.volume import Region, Shape
from poolcli.model.window import PoolingWindow

_BLOCK_VOXELS = 2**23  # Large, since each block clears a ring and reads the windows that it shares.
_LEAST_SHARED_VOXELS = 2**18
_LEAST_SLAB = 512  # Outputs, so that the work for each slab is little beside theirs.


class _Tables(NamedTuple):
    source_shape: Shape
    target_shape: Shape
    arrays: tuple[np.ndarray, ...]

    @property
    def addresses(self) -> tuple[int, ...]:
        return tuple(map(address_of, self.arrays))


class _ScatterStep(Step):
    """Its inputs are the indices and the values. Kernels see them as batches x pooled axes x channels."""

    _kernel_type: np.dtype

    def __init__(self, operation: SavedGradient | Unpooling) -> None:
        self.shape, self.dtype, self.reaches = operation.shape, operation.result_type, operation.reaches
        self._numbering = numbering = operation.numbering
        self._batch_axes = [axis for axis in range(max(numbering.axes)) if axis not in numbering.axes]
        self._channel_axes = range(max(numbering.axes) + 1, len(self.shape))
        self._order = (*self._batch_axes, *numbering.axes, *self._channel_axes)

    @abstractmethod
    def _scatter(
        self,
        header: ScatterHeader,
        values: np.ndarray,
        indices: np.ndarray,
        target: np.ndarray,
        planes: slice,
    ) -> bool:
        """Fill `target`, which holds these planes of the first pooled axis. True if an index is bad."""

    def _most_cuts(self, threads: int) -> int:
        """The most blocks along the first pooled axis."""
        return self.shape[self._numbering.axes[0]]

    def share(self, threads: int) -> Shape:
        block, first = list(self.shape), self._numbering.axes[0]
        most = min(max(math.prod(block) // threads, _LEAST_SHARED_VOXELS), _BLOCK_VOXELS)
        for axis in (*self._batch_axes, first):
            # An axis is cut only once those before it are down to 1, so that a block is dense and needs no copy.
            cuts = -(-block[axis] // max(most * block[axis] // math.prod(block), 1))
            block[axis] = -(-block[axis] // (min(cuts, self._most_cuts(threads)) if axis == first else cuts))
        return tuple(block)

    def compute(self, inputs: Sequence[np.ndarray], out: np.ndarray, region: Region) -> None:
        numbering, (first, *others) = self._numbering, self._numbering.axes
        indices, values = (array.transpose(self._order) for array in inputs)
        if indices.dtype != INDEX_TYPE or not is_dense_from(indices, 0):
            indices = scratch.copy("indices", indices, INDEX_TYPE)
        if not (values.dtype.isnative and is_dense_from(values, 0)):
            values = scratch.copy("values", values, values.dtype.newbyteorder("="))
        batches, channels = (
            math.prod(out.shape[axis] for axis in axes) for axes in (self._batch_axes, self._channel_axes)
        )
        start, stop = (
            (numbering.starts[first] + end) * numbering.pitches[first]
            for end in (region[first].start, region[first].stop)
        )
        outputs = values.size // (batches * channels)
        header = ScatterHeader(batches, outputs, channels, start, stop, numbering.voxels)
        whole = tuple(numbering.lengths[axis] if axis in others else out.shape[axis] for axis in self._order)
        out = out.transpose(self._order)
        if whole == out.shape:
            with contiguous(out, self._kernel_type, "scattered") as target:
                is_bad = self._scatter(header, values, indices, target, region[first])
        else:
            target = scratch.array("scattered", whole, self._kernel_type)
            is_bad = self._scatter(header, values, indices, target, region[first])
            corner = [
                numbering.starts[axis] + region[axis].start if axis in others else 0 for axis in self._order
            ]
            kept = tuple(slice(at, at + size) for at, size in zip(corner, out.shape, strict=True))
            if not is_bad:
                convert_into(out, target[kept])
        if is_bad:
            raise numbering.refusal(indices.min() if indices.min() < NO_INDEX else indices.max())


class UnpoolStep(_ScatterStep):
    def __init__(self, operation: Unpooling) -> None:
        super().__init__(operation)
        self._kernel_type = self.dtype
        self._bits = np.dtype(f"u{self.dtype.itemsize}" if self.dtype.itemsize <= 8 else "complex128")
        self._launch = Launcher(Encoding(self._bits))

    def _most_cuts(self, threads: int) -> int:
        """Each block reads all the indices of its batch, so it is cut only for idle threads."""
        batches = math.prod(self.shape[axis] for axis in self._batch_axes)
        return min(-(-threads // batches), super()._most_cuts(threads))

    def _scatter(
        self,
        header: ScatterHeader,
        values: np.ndarray,
        indices: np.ndarray,
        target: np.ndarray,
        planes: slice,
    ) -> bool:
        return self._launch(
            UnpoolSpec(self._bits.name, header.channels == 1),
            _Tables(indices.shape, target.shape, (np.array(header, np.int64),)),
            values,
            target,
            item_bytes=(self._bits.itemsize,) * 2,
            dense_from=0,
            extras=(indices,),
        )


class SavedGradientStep(_ScatterStep):
    """Shares are added in float64 and rounded once, in a ring of a few planes that stays in the cache."""

    def __init__(self, operation: SavedGradient) -> None:
        super().__init__(operation)
        self._kernel_type = kernel_result_type(operation)
        self._launch = Launcher(Encoding(operation.upstream.value_type))
        self._window = operation.windows[self._numbering.axes[0]]

    def _scatter(
        self,
        header: ScatterHeader,
        values: np.ndarray,
        indices: np.ndarray,
        target: np.ndarray,
        planes: slice,
    ) -> bool:
        pitch = self._numbering.pitches[self._numbering.axes[0]]
        slabs, ring = _slabs(self._window, (planes.start, planes.stop), header.outputs, header.start, pitch)
        header = header._replace(slabs=len(slabs), ring=ring)
        return self._launch(
            ScatterSumSpec(self._launch.reader, self._kernel_type.name, header.channels == 1),
            _Tables(indices.shape, target.shape, (np.array(header, np.int64), slabs)),
            values,
            target,
            item_bytes=(np.dtype(self._launch.reader.dtype).itemsize, self._kernel_type.itemsize),
            dense_from=0,
            extras=(indices,),
            buffers=(8 * ring * header.channels,),
        )


@functools.lru_cache(maxsize=64)
def _slabs(
    window: PoolingWindow, planes: tuple[int, int], outputs: int, start: int, pitch: int
) -> tuple[np.ndarray, int]:
    """The windows that meet some planes, as a table of Slab; and the voxels of a ring that holds any slab's."""
    held = transposed(window).inputs(slice(*planes))
    first, taps, _ = window.part(held).taps()
    first = first + window.inputs(held).start - planes[0]
    per_plane, length = outputs // len(first), planes[1] - planes[0]
    edges = np.arange(0, len(first), -(-_LEAST_SLAB // per_plane))
    # With dilation, a later window may start before an earlier one.
    lowest = np.minimum.accumulate(first[::-1])[::-1][edges].clip(0, length)
    highest = np.maximum.reduceat(first + (taps - 1) * window.dilation + 1, edges).clip(0, length)
    ring = 1 << (max(int((highest - lowest).max()) * pitch, 1) - 1).bit_length()
    table = [np.append(edges, len(first)) * per_plane, start + np.append(lowest, length) * pitch]
    return np.stack(table, axis=1).astype(np.int64), ring
