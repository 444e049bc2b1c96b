"""The kernel that lists a run's values, bar those that it knows to be listed already.

Vectors rule out a voxel that equals an earlier neighbour or lies in a known range. The few that remain are
looked up in a table of recent values, so a value may be listed again, but is never missed.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from poolcli.kernels.cpu.jit.tools import Built, Pointer, helper, prefetch, scalar, shifted
from poolcli.kernels.cpu.specs import SEEN_SLOTS, DistinctSpec

_LANES = 64
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_HASH_SHIFT = np.uint64(65 - SEEN_SLOTS.bit_length())
_BYTES_AHEAD = 2048


@intrinsic
def _unknown(context: Any, voxels: Any, row: Any, low: Any, width: Any) -> Any:
    """A bit for each of 64 voxels that differs from those before and above it, and lies outside the range."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, row, low, width = arguments
        vector, index = ir.VectorType(low.type, _LANES), row.type

        def load(back: Any) -> Any:
            start = builder.gep(pointer, [builder.neg(back)])
            return builder.load(builder.bitcast(start, vector.as_pointer()), align=1)

        def repeated(value: Any) -> Any:
            one = builder.insert_element(vector(ir.Undefined), value, index(0))
            return builder.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), _LANES)(None))

        own = load(index(0))
        unknown = builder.icmp_unsigned(">", builder.sub(own, repeated(low)), repeated(width))
        for back in (index(1), row, builder.sub(row, index(1))):
            unknown = builder.and_(unknown, builder.icmp_unsigned("!=", own, load(back)))
        return builder.bitcast(unknown, index)

    return types.int64(voxels, types.int64, voxels.dtype, voxels.dtype), generate


@intrinsic
def _lowest_bit(context: Any, mask: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return mask(mask), generate


def build(spec: DistinctSpec) -> Built:
    bits, size = scalar(spec.bits), np.dtype(spec.bits).itemsize
    is_own_slot = 256**size <= SEEN_SLOTS

    @helper
    def note(value: Any, seen: Pointer, fresh: Pointer, count: int) -> int:
        slot = np.uint64(value) if is_own_slot else (np.uint64(value) * _GOLDEN) >> _HASH_SHIFT
        if seen[slot] == value:
            return count
        seen[slot] = fresh[count] = value
        return count + 1

    def list_fresh(voxels: Pointer, sweep: Pointer, seen: Pointer, fresh: Pointer) -> int:
        """Stops early if `fresh` is full. Returns its count, and leaves the next voxel's place in `sweep`."""
        at, stop, row, low, width = sweep[0], sweep[1], sweep[2], bits(sweep[3]), bits(sweep[4])
        count = 0
        while at < stop and count + _LANES <= SEEN_SLOTS:
            if at < row or stop - at < _LANES:
                count = note(voxels[at], seen, fresh, count)
                at += 1
                continue
            for line in range(size):
                prefetch(shifted(voxels, at + (_BYTES_AHEAD + 64 * line) // size))
            mask = _unknown(shifted(voxels, at), row, low, width)
            while mask:
                count = note(voxels[at + _lowest_bit(mask)], seen, fresh, count)
                mask &= ~(np.int64(1) << _lowest_bit(mask))
            at += _LANES
        sweep[0] = at
        return count

    return list_fresh, [bits, types.int64, bits, bits]
