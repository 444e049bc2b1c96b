"""Walking the tables that say which input rows each output row is made from."""

from __future__ import annotations

from typing import Any

from numba import types

from poolcli.kernels.jit.tools import Helper, Pointer, either, helper, record, shifted
from poolcli.kernels.jit.voxels import NUMBERS, Reading
from poolcli.kernels.specs import IGNORED_SEEN, NAN_SEEN, PLANE_FIELDS, Entry, Header, Line, Reader

TALLY = types.int32


def leading_arguments(source: Any, target: Any, read: Reading) -> list[Any]:
    """What every row kernel starts with: source, target, numbers, ignored, header, planes, rows, columns."""
    return [source, target, NUMBERS, read.stored, record(Header), types.int64, record(Entry), record(Entry)]


@helper
def list_rows(
    offsets: Pointer, head: Any, planes: Pointer, plane: int, row: Any
) -> tuple[int, int, int, int]:
    """List the input rows of one output row. Returns their count, the target, the real voxels and weight."""
    fields = shifted(planes, plane * head.plane_size)
    count = 0
    for outer in range(fields[3]):
        offset = fields[PLANE_FIELDS + outer] + row.first
        for _ in range(row.taps):
            offsets[count] = offset
            offset += head.row_pitch
            count += 1
    return count, fields[0] + row.output * head.target_pitch, fields[1] * row.real, fields[2] * row.weight


def tap_loader(reader: Reader, read: Reading, line: Line, filler: Any, *, keeps_nan: bool) -> Helper:
    """A function that loads one tap of many neighbouring windows, a window a lane, and tallies them.

    A lane gets `filler` where its tap is padding, is skipped, or is a NaN that is not to be kept.
    """
    value, ignored = read.value, read.ignored
    listed, stride, channels = line.kernel == 0, line.stride, line.channels
    sets_nan_aside = reader.value_type.kind == "f" and not keeps_nan

    @helper
    def load_one(values: Pointer, tallies: Pointer, lane: int, raw: Any, settings: Any) -> None:
        voxel = value(raw, settings)
        is_nan = sets_nan_aside and voxel != voxel
        is_ignored = ignored(raw, settings)
        values[lane] = either(is_nan | is_ignored, filler, voxel)
        tallies[lane] += either(is_nan, TALLY(NAN_SEEN), either(is_ignored, TALLY(IGNORED_SEEN), TALLY(1)))

    @helper
    def load_listed(
        values: Pointer, tallies: Pointer, row: Pointer, head: Any, columns: Pointer,
        tap: int, first: int, count: int, settings: Any,
    ) -> None:  # fmt: skip
        for output in range(count):
            column = columns[first + output]
            voxel = (column.first + tap * head.dilation) * channels
            for channel in range(channels):
                lane = output * channels + channel
                values[lane] = filler
                if tap < column.taps:
                    load_one(values, tallies, lane, row[voxel + channel], settings)

    @helper
    def load_regular(
        values: Pointer, tallies: Pointer, row: Pointer, head: Any, columns: Pointer,
        tap: int, first: int, count: int, settings: Any,
    ) -> None:  # fmt: skip
        start = first * stride + tap * head.dilation - head.low
        begin = min(max(-(start // stride), 0), count)
        end = min(max(-((start - head.length) // stride), begin), count)
        for lane in range(begin * channels):
            values[lane] = filler
        for output in range(begin, end):
            for channel in range(channels):
                raw = row[(start + output * stride) * channels + channel]
                load_one(values, tallies, output * channels + channel, raw, settings)
        for lane in range(end * channels, count * channels):
            values[lane] = filler

    return load_listed if listed else load_regular
