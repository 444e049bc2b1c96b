"""The kernels that put values at indices. Each checks an index before it uses it, and returns 1 for a bad one.

The source and its indices are batches x outputs x channels, and the target batches x voxels x channels.
"""

from __future__ import annotations

from numba import types

from poolcli.kernels.cpu.jit.tools import Built, Pointer, helper, record, restrict, scalar, shifted
from poolcli.kernels.cpu.jit.voxels import NUMBERS, encoder, reading, storage
from poolcli.kernels.cpu.specs import ScatterHeader, ScatterSumSpec, Slab, UnpoolSpec
from poolcli.model.numbering import NO_INDEX


@helper
def _is_within(index: int, start: int, stop: int) -> bool:
    return types.uint64(index - start) < types.uint64(stop - start)


def build_unpool(spec: UnpoolSpec) -> Built:
    bits, is_single = scalar(spec.bits), spec.is_single

    def unpool(
        source: Pointer,
        target: Pointer,
        numbers: Pointer,
        ignored: Pointer,
        header: Pointer,
        indices: Pointer,
    ) -> int:
        head = header[0]
        channels = 1 if is_single else head.channels
        outputs, voxels = head.outputs * channels, (head.stop - head.start) * channels
        for batch in range(head.batches):
            own = shifted(target, batch * voxels)
            for at in range(voxels):
                own[at] = 0
            for output in range(head.outputs):
                for channel in range(channels):
                    at = batch * outputs + output * channels + channel
                    index = indices[at]
                    if _is_within(index, head.start, head.stop):
                        own[(index - head.start) * channels + channel] = source[at]
                    elif not _is_within(index, NO_INDEX, head.voxels):
                        return 1
        return 0

    return unpool, [bits, bits, NUMBERS, bits, record(ScatterHeader), types.int64]


def build_sum(spec: ScatterSumSpec) -> Built:
    read, encode, is_single = reading(spec.reader), encoder(spec.result), spec.is_single
    decode = read.decode

    @helper
    def hand_over(target: Pointer, totals: Pointer, count: int) -> None:
        restrict()
        for at in range(count):
            target[at], totals[at] = encode(totals[at]), 0

    def add_up(
        source: Pointer, target: Pointer, numbers: Pointer, ignored: Pointer,
        header: Pointer, slabs: Pointer, indices: Pointer, totals: Pointer,
    ) -> int:  # fmt: skip
        """`totals` is a ring that holds the voxels which the windows of one slab can win."""
        head = header[0]
        channels, mask = 1 if is_single else head.channels, head.ring - 1
        for at in range(head.ring * channels):
            totals[at] = 0
        for batch in range(head.batches):
            own = shifted(target, batch * (head.stop - head.start) * channels)
            first, done = batch * head.outputs, head.start
            for slab in range(head.slabs):
                last, reach = batch * head.outputs + slabs[slab].outputs, min(done + head.ring, head.stop)
                for output in range(first, last):
                    for channel in range(channels):
                        at = output * channels + channel
                        index = indices[at]
                        if _is_within(index, done, reach):
                            totals[(index & mask) * channels + channel] += decode(source[at])
                        elif not _is_within(index, NO_INDEX, head.voxels):
                            return 1
                first = last
                while done < slabs[slab].finished:
                    run = min(slabs[slab].finished - done, head.ring - (done & mask))
                    hand_over(
                        shifted(own, (done - head.start) * channels),
                        shifted(totals, (done & mask) * channels),
                        run * channels,
                    )
                    done += run
        return 0

    return add_up, [
        *(read.stored, storage(spec.result), NUMBERS, read.stored),
        *(record(ScatterHeader), record(Slab), types.int64, types.float64),
    ]
