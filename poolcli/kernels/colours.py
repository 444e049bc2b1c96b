"""`mode` on whole colours: each pixel becomes one number, in the colours' own order, for a device to vote on."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from poolcli.kernels.scratch import scratch
from poolcli.kernels.tiling import TiledStep
from poolcli.model.operation import Encoding, Operation
from poolcli.model.step import Step
from poolcli.model.volume import Region, Shape, region_shape
from poolcli.model.window import Sliding

_IGNORED = -1


class ColourStep(TiledStep):
    """Integer samples that fit 64 bits together are packed. Other colours are numbered, afresh in each tile."""

    def __init__(self, operation: Operation, make_step: Callable[[Operation], Step]) -> None:
        super().__init__(operation)
        assert operation.colour_axis is not None
        self._axis = axis = operation.colour_axis
        self._voxels = voxels = operation.encoding
        self._samples = samples = operation.windows[axis].length
        self._stored = stored = voxels.dtype.newbyteorder("=")
        self._is_packed = stored.kind in "iu" and samples * stored.itemsize <= 8
        if self._is_packed:
            self._code_type = np.min_scalar_type(256 ** (samples * stored.itemsize) - 1)
            ignored = (
                None if voxels.ignore is None else self._packed(np.full((samples, 1), voxels.ignore, stored))
            )
            codes = Encoding(self._code_type, ignore=None if ignored is None else ignored.item())
        else:
            self._code_type = np.dtype("float64")
            codes = Encoding(
                self._code_type, None, voxels.omit_nan, None if voxels.ignore is None else _IGNORED
            )
        self._codes = codes
        self._vote = make_step(
            replace(
                operation,
                windows=self._without_colour(operation.windows),
                encoding=codes,
                result_type=codes.dtype,
                must_fit=False,
                descending=voxels.scaling.slope < 0 if voxels.scaling else operation.descending,
                tie_order=tuple(each - (each > axis) for each in operation.tie_order if each != axis),
                colour_axis=None,
            )
        )
        # A block may end inside a colour, so each sample reaches all the others.
        everywhere = Sliding(samples, samples, 2 * samples - 1, low=samples - 1, high=samples - 1)
        self.reaches = ((*operation.windows[:axis], everywhere, *operation.windows[axis + 1 :]),)
        self.whole_axes = self._vote.whole_axes + (axis >= len(self.shape) - 1 - self._vote.whole_axes)
        self.dense_from = len(self.shape)

    def _without_colour(self, items: tuple[Any, ...]) -> tuple[Any, ...]:
        return items[: self._axis] + items[self._axis + 1 :]

    def working_bytes(self, tile: Shape) -> int:
        pixel_bytes = 2 * self._code_type.itemsize
        if not self._is_packed:
            pixel_bytes += 16 + 4 * self._samples * self._stored.itemsize
        own = self._without_colour(tile)
        results = math.prod(own) * (16 + 9 * self._samples)
        return (
            self._input_voxels(tile) // self._samples * pixel_bytes + results + self._vote.scratch_bytes(own)
        )

    def table_bytes(self, tile: Shape) -> int:
        return 0

    def compute_tile(self, inputs: Sequence[np.ndarray], target: np.ndarray, region: Region) -> None:
        samples, own = np.moveaxis(inputs[0], self._axis, 0), self._without_colour(region)
        codes, palette = (self._packed(samples), None) if self._is_packed else self._numbered(samples)
        winners = scratch.array("winning colours", region_shape(own), self._code_type)
        self._vote.compute([codes], winners, own)
        colours = self._unpacked(winners) if palette is None else self._looked_up(winners, palette)
        if scaling := self._voxels.scaling:
            colours = colours.astype(np.float64) * scaling.slope + scaling.intercept
            if self._codes.ignore is not None:
                colours[:, winners == self._codes.ignore] = self._voxels.fill
        np.moveaxis(target, self._axis, 0)[...] = colours[region[self._axis]]

    @property
    def _sign_bits(self) -> int:
        """Flipping these makes packed signed samples sort as their values do."""
        sign = b"\x80" if self._stored.kind == "i" else b"\0"
        return int.from_bytes(sign.ljust(self._stored.itemsize, b"\0") * self._samples)

    def _packed(self, samples: np.ndarray) -> np.ndarray:
        bits = samples.view(samples.dtype.str.replace("i", "u"))
        codes = scratch.copy("colours", bits[0], self._code_type)
        for sample in bits[1:]:
            codes <<= 8 * samples.itemsize
            codes |= sample
        if self._sign_bits:
            codes ^= self._sign_bits
        return codes

    def _unpacked(self, codes: np.ndarray) -> np.ndarray:
        codes, size = codes ^ self._sign_bits, self._stored.itemsize
        shifts = range(8 * size * (self._samples - 1), -1, -8 * size)
        return np.stack([(codes >> shift).astype(f"u{size}") for shift in shifts]).view(self._stored)

    def _numbered(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each pixel's place among the sorted colours, or NaN if a sample is; and those colours."""
        pixels = samples.astype(self._stored, order="C").reshape(self._samples, -1)
        pixels[pixels == 0] = 0  # Or the tile would decide between 0.0 and -0.0.
        order = np.lexsort(pixels[::-1])
        ordered, is_new = pixels[:, order], np.ones(len(order), bool)
        is_new[1:] = (ordered[:, 1:] != ordered[:, :-1]).any(axis=0)
        codes = scratch.array("colours", order.shape, self._code_type)
        codes[order] = np.cumsum(is_new) - 1
        codes[(pixels != pixels).any(axis=0)] = np.nan
        if self._voxels.ignore is not None:
            codes[(pixels == self._stored.type(self._voxels.ignore)).all(axis=0)] = _IGNORED
        return codes.reshape(samples.shape[1:]), ordered[:, is_new]

    def _looked_up(self, codes: np.ndarray, palette: np.ndarray) -> np.ndarray:
        colours = palette[:, np.fmax(codes, 0).astype(np.intp)]
        if self._voxels.ignore is not None:
            colours[:, codes == _IGNORED] = self._voxels.ignore
        if colours.dtype.kind == "f":
            colours[:, np.isnan(codes)] = np.nan
        return colours
