"""The scan kernel: overlapping windows along one outer axis, at a cost that ignores their length.

The axis is cut into segments as long as the window, so each window is the end of one segment merged with
the start of the next (van Herk, and Gil and Werman). Segments are anchored to the volume and nothing is
ever subtracted, so results do not depend on where a block starts, and a NaN stays in its own windows.
"""

from __future__ import annotations

from typing import Any

from numba import types

from poolcli.kernels.cpu.jit.monoids import monoid, unchanged
from poolcli.kernels.cpu.jit.rows import prefetcher
from poolcli.kernels.cpu.jit.tools import Built, Pointer, helper, record, restrict, shifted
from poolcli.kernels.cpu.jit.voxels import NUMBERS, reading
from poolcli.kernels.cpu.specs import Entry, ScanHeader, ScanSpec

_CHUNK = 128


def build(spec: ScanSpec) -> Built:
    read = reading(spec.reduction.reader)
    rule = monoid(spec.reduction, read)
    decode, merge, identity = read.decode, rule.merge, rule.identity
    lift = unchanged if spec.takes_states else rule.lift
    prefetch_voxels = prefetcher(spec.reduction.source_bytes(spec.takes_states))
    prefetch_states = prefetcher(spec.reduction.state_bytes)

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

    @helper
    def append_and_join(
        out: Pointer, ending: Pointer, start: Pointer, voxels: Pointer, head: Any, width: int, settings: Any
    ) -> None:
        """Both in one sweep, which asks for the next rows. They lie too far off for a processor to guess."""
        restrict()
        for first in range(0, width, _CHUNK):
            prefetch_voxels(shifted(voxels, first + head.source_pitch), _CHUNK)
            prefetch_states(shifted(out, first + head.target_pitch), _CHUNK)
            outs, endings = shifted(out, first), shifted(ending, first)
            starts, row = shifted(start, first), shifted(voxels, first)
            for at in range(min(_CHUNK, width - first)):
                starts[at] = state = merge(starts[at], lift(row[at], settings))
                outs[at] = merge(endings[at], state)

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
                    while reached < stop - 1:
                        append(start, shifted(voxels, reached * head.source_pitch), width, settings)
                        reached += 1
                    ending = shifted(endings, (middle - first) * head.strip)
                    own = shifted(out, output * head.target_pitch)
                    if reached < stop:
                        row = shifted(voxels, reached * head.source_pitch)
                        append_and_join(own, ending, start, row, head, width, settings)
                        reached += 1
                    else:
                        join(own, ending, start, width)
        return 0

    source_type = rule.state if spec.takes_states else read.stored
    tables = [record(ScanHeader), types.int64, record(Entry)]
    return scan, [source_type, rule.state, NUMBERS, read.stored, *tables, rule.state, rule.state]
