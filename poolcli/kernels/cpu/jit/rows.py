"""Walking the tables that say which input rows each output row is made from."""

from __future__ import annotations

from typing import Any

from numba import types

from poolcli.kernels.cpu.jit.tools import Helper, Pointer, helper, prefetch, record, shifted
from poolcli.kernels.cpu.jit.voxels import NUMBERS, Reading
from poolcli.kernels.cpu.specs import PLANE_FIELDS, Entry, Header, Line

CACHE_LINE = 64


def leading_arguments(source: Any, target: Any, read: Reading) -> list[Any]:
    """What every row kernel starts with: source, target, numbers, ignored, header, planes, rows, columns."""
    return [source, target, NUMBERS, read.stored, record(Header), types.int64, record(Entry), record(Entry)]


@helper
def list_rows(
    offsets: Pointer, head: Any, planes: Pointer, plane: int, rows: Pointer, row: int
) -> tuple[int, int, int, int]:
    """List one output row's input rows, relative to `rows[row].first`.

    Call it for each row in turn. Returns the count of input rows, the target, the real voxels and the weight.
    """
    fields, entry = shifted(planes, plane * head.plane_size), rows[row]
    count = fields[3] * entry.taps
    if row == 0 or entry.taps != rows[row - 1].taps:
        for number in range(count):
            offsets[number] = (
                fields[PLANE_FIELDS + number // entry.taps] + number % entry.taps * head.row_pitch
            )
    return (
        count,
        fields[0] + entry.output * head.target_pitch,
        fields[1] * entry.real,
        fields[2] * entry.weight,
    )


@helper
def list_slots(
    slots: Pointer, count: int, head: Any, planes: Pointer, plane: int, rows: Pointer, row: int
) -> None:
    """Beside list_rows: list the slot of each input row's first voxel."""
    own, taps = shifted(planes, plane * head.plane_size + head.plane_slots), rows[row].taps
    if row == 0 or taps != rows[row - 1].taps:
        for number in range(count):
            slots[number] = own[number // taps] + number % taps * head.row_slots


@helper
def list_prefetches(
    offsets: Pointer, count: int, head: Any, rows: Pointer, row: int, group: int, chunk: int
) -> int:
    """After the `count` listed rows, list what to prefetch with each: the row that is `group` further on.

    Memory serves a run best in address order, so rows that adjoin take turns at its chunks. Returns how many do.
    """
    taps = rows[row].taps
    if row == 0 or taps != rows[row - 1].taps:
        for number in range(count):
            later = (number + group) % count
            turn = later % taps * (chunk - head.row_pitch) * head.rows_adjoin
            offsets[count + number] = offsets[later] + turn + head.lookahead * (number + group >= count)
    return 1 + (taps - 1) * head.rows_adjoin


def outputs_per_prefetch(line: Line) -> int:
    """For kernels with a window in each lane. A whole row's prefetches at once would overrun the queue.

    Unless windows tile the line, LLVM ends each loop over them in scalar steps, so there are few such loops.
    """
    return -(-(64 if line.stride in (1, line.kernel) else 512) // line.channels)


def prefetcher(element_bytes: int) -> Helper:
    """Processors guess poorly at rows that are read side by side, so kernels ask for the next ones themselves."""
    per_line = max(CACHE_LINE // element_bytes, 1)

    @helper
    def prefetch_run(voxels: Pointer, count: int) -> None:
        for line in range((count + per_line - 1) // per_line):
            prefetch(shifted(voxels, line * per_line))

    return prefetch_run


def line_walker(line: Line) -> tuple[Helper, Helper]:
    """Two functions for `count` windows along the line, from number `first` on.

    The first gives the range of those that are regular and lie wholly inside it, and so can be taken in
    vectors. The second gives the real taps of any one: where the first lies, and how many there are.
    """
    kernel, stride, dilation, _ = line
    listed, extent = kernel == 0, line.extent

    @helper
    def inner_range(head: Any, first: int, count: int) -> tuple[int, int]:
        if listed:
            return 0, 0
        begin = min(max(-(-head.low // stride) - first, 0), count)
        return begin, min(max((head.length + head.low - extent) // stride + 1 - first, begin), count)

    @helper
    def real_taps(head: Any, columns: Pointer, output: int) -> tuple[int, int]:
        if listed:
            return columns[output].first, columns[output].taps
        start = output * stride - head.low
        skipped = max(-(start // dilation), 0)
        return start + skipped * dilation, min(-((start - head.length) // dilation), kernel) - skipped

    return inner_range, real_taps
