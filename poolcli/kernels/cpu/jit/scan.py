"""The scan kernel: overlapping windows along one outer axis, at a cost that ignores their length.

The axis is cut into segments as long as the window, so each window is the end of one segment merged with
the start of the next (van Herk, and Gil and Werman). Segments are anchored to the volume and nothing is
ever subtracted, so results do not depend on where a block starts, and a NaN stays in its own windows.
"""

from __future__ import annotations

from typing import Any

from numba import types

from poolcli.kernels.cpu.jit.monoids import monoid, unchanged
from poolcli.kernels.cpu.jit.tools import Built, Pointer, helper, record, restrict, shifted
from poolcli.kernels.cpu.jit.voxels import NUMBERS, reading
from poolcli.kernels.cpu.specs import Entry, ScanHeader, ScanSpec


def build(spec: ScanSpec) -> Built:
    read = reading(spec.reduction.reader)
    rule = monoid(spec.reduction, read)
    decode, merge, identity = read.decode, rule.merge, rule.identity
    lift = unchanged if spec.takes_states else rule.lift

    @helper
    def clear(states: Pointer, width: int) -> None:
        for at in range(width):
            states[at] = identity

    @helper
    def prepend(longer: Pointer, voxels: Pointer, shorter: Pointer, width: int, settings: Any) -> None:
        restrict()
        for at in range(width):
            longer[at] = merge(lift(voxels[at], settings), shorter[at])

    @helper
    def append(states: Pointer, voxels: Pointer, width: int, settings: Any) -> None:
        restrict()
        for at in range(width):
            states[at] = merge(states[at], lift(voxels[at], settings))

    @helper
    def join(out: Pointer, ending: Pointer, start: Pointer, width: int) -> None:
        restrict()
        for at in range(width):
            out[at] = merge(ending[at], start[at])

    def scan(
        source: Pointer, target: Pointer, numbers: Pointer, ignored: Pointer,
        header: Pointer, slabs: Pointer, windows: Pointer, endings: Pointer, start: Pointer,
    ) -> int:  # fmt: skip
        head, settings = header[0], (numbers[0], decode(ignored[0]))
        clear(endings, head.strip)  # Row n holds the last n voxels of the current segment.
        for slab in range(head.slabs):
            for strip in range(-(-head.width // head.strip)):
                left = strip * head.strip
                width = min(head.strip, head.width - left)
                voxels, out = (
                    shifted(source, slabs[2 * slab] + left),
                    shifted(target, slabs[2 * slab + 1] + left),
                )
                anchor = middle = reached = -1
                for output in range(head.outputs):
                    first = windows[output].first
                    stop = first + windows[output].taps
                    if first > anchor:
                        anchor = first + (-first - head.phase) % head.kernel
                        middle = reached = min(anchor, stop)
                        for size in range(1, middle - first + 1):
                            longer = shifted(endings, size * head.strip)
                            row = shifted(voxels, (middle - size) * head.source_pitch)
                            prepend(longer, row, shifted(longer, -head.strip), width, settings)
                        clear(start, width)
                    while reached < stop:
                        append(start, shifted(voxels, reached * head.source_pitch), width, settings)
                        reached += 1
                    ending = shifted(endings, (middle - first) * head.strip)
                    join(shifted(out, output * head.target_pitch), ending, start, width)
        return 0

    source_type = rule.state if spec.takes_states else read.stored
    tables = [record(ScanHeader), types.int64, record(Entry)]
    return scan, [source_type, rule.state, NUMBERS, read.stored, *tables, rule.state, rule.state]
