"""What a kernel is specialised for. A spec is the key of the compile cache, so it holds no long axis' length."""

from __future__ import annotations

import functools
import logging
from typing import Literal, NamedTuple

import numpy as np

from poolcli.kernels.specs import Pick, Reader
from poolcli.model.operation import FoldKind

SPLIT_TAPS = 5
LONGEST_DIRECT_WINDOW = 8
"""A sliding window longer than this is folded as windows of SPLIT_TAPS, then as a window of those."""

_WIDEST_SHUFFLE = 8  # The longest stride, in elements, that LLVM loads by shuffles.
_SPARSE_STRIDE = 32  # From here on, folding where no window starts wastes more than vectors gain.


@functools.cache
def host_cpu() -> tuple[str, str, str]:
    """The triple, the name and the features of the processor, for which every kernel is compiled."""
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        logging.getLogger(__name__).info(
            "LLVM cannot list this processor's features, so its name stands for them."
        )
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


class Reduction(NamedTuple):
    """How a fold merges values, and what it keeps meanwhile: its state."""

    reader: Reader
    kind: FoldKind
    lane: str
    """The type of each number in the state."""
    paired: bool = False
    """A sum is two numbers: the halves of 64-bit integers, or a float and its rounding error."""
    quotient: str = "float64"
    """The narrowest type in which dividing an integer sum, then rounding, is exact."""
    power: int = 0
    """A norm's exponent if it is a small whole number, which needs no call to pow."""
    narrows: bool = False
    """A float result of a large integer sum is to be rounded again, to fewer digits."""

    @property
    def state_bytes(self) -> int:
        return np.dtype(self.lane).itemsize * (1 + self.paired + self.reader.skips)

    def source_bytes(self, takes_states: bool) -> int:
        return self.state_bytes if takes_states else np.dtype(self.reader.dtype).itemsize


class Line(NamedTuple):
    """The window along the axis that is vectorised."""

    kernel: int
    """0 if windows are irregular, and so are listed one by one in the columns table."""
    stride: int
    dilation: int
    channels: int

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def form(self) -> Literal["direct", "cells", "everywhere"]:
        """How a regular window is folded; see jit/fold.py."""
        if self.stride > 1 and self.dilation == 1 and self.stride * self.channels <= _WIDEST_SHUFFLE:
            return "direct" if self.kernel == self.stride else "cells"
        is_sparse = self.stride >= _SPARSE_STRIDE and self.kernel <= LONGEST_DIRECT_WINDOW * self.stride
        return "direct" if is_sparse else "everywhere"


class FoldSpec(NamedTuple):
    reduction: Reduction
    takes_states: bool
    result: str | None
    """None: it leaves states for a later pass."""
    line: Line
    group: int
    """Rows merged in one sweep."""
    shift: int
    """If over 0, a full window holds 2**shift voxels, and its mean needs no division."""
    source_step: int = 1
    target_step: int = 1
    """Elements from one voxel of the line to the next. Over 1 only where the last axis is too short."""


class ScanSpec(NamedTuple):
    reduction: Reduction
    takes_states: bool


class SelectSpec(NamedTuple):
    reader: Reader
    result: str
    line: Line
    lanes: int
    unrolled: int
    """The number of slots, if a lane's fit in registers; else 0, and a sorting network is read from a table."""
    pick: Pick
    tap_slots: int
    """Slots from one tap of a regular line to the next."""
    is_tuned: bool
    """If not, it is the kernel for all small volumes, and has as little to compile as can be."""

    @property
    def pitch(self) -> int:
        """Elements from slot to slot. A power of two would put them all in the same cache sets."""
        return self.lanes + 64 // self.reader.value_type.itemsize


def sorting_network(size: int) -> list[tuple[int, int]]:
    """The compare-and-swaps of Batcher's merge exchange, which sorts any number of values."""
    swaps = []
    top = bit = 2 ** max((size - 1).bit_length() - 1, 0)
    while bit:
        limit, match, distance = top, 0, bit
        while distance:
            swaps += [(slot, slot + distance) for slot in range(size - distance) if slot & bit == match]
            limit, match, distance = limit // 2, bit, limit - bit
        bit //= 2
    return swaps


class WinnerSpec(NamedTuple):
    reader: Reader
    line: Line
    largest: bool
    gradient: str
    total: str
    index_type: str


class IndicesSpec(NamedTuple):
    reader: Reader
    """Of voxels that need no decoding."""
    line: Line
    largest: bool
    rank: str
    lanes: int
    """The elements of a row that are merged at once. A row has that many or more."""
    outputs: int
    """The same for the windows along the line."""
    in_order: bool
    """A window's rows come in tie order and none of their voxels is skipped, so a later one has to be better."""


class UnpoolSpec(NamedTuple):
    bits: str
    """A type of the values' size."""
    is_single: bool
    """No channels follow the pooled axes."""


class ScatterSumSpec(NamedTuple):
    reader: Reader
    result: str
    is_single: bool


class WindowSpec(NamedTuple):
    """A job that visits one window at a time."""

    reader: Reader
    job: Literal["gather", "redo mean", "redo sum", "redo norm", "norm gradient"] | Pick
    result: str


class DistinctSpec(NamedTuple):
    bits: str
    """The unsigned type of the voxels' size."""


class WeighSpec(NamedTuple):
    source: str
    swapped: bool
    result: str
    has_planes: bool
    """Planes are weighed, into a ring of rows. If not, rows are weighed straight from the source."""
    gathers: bool
    """The line is weighed too, and not only planes and rows."""
    gather_lanes: int
    """The taps that the gather takes at once; 0 for one output at a time."""
    gather_groups: int
    """1 if those are all its taps; 0 for any number."""
    divides: bool
    scaled: bool
    keeps_constants: bool
    """Each axis gives means at once, and equal values give that value, to the last bit."""
    compensates: bool


class WeightedModeSpec(NamedTuple):
    reader: Reader
    result: str
    pick: Pick
    is_short: bool
    """Windows have up to four taps along the line."""


Spec = (
    FoldSpec
    | ScanSpec
    | SelectSpec
    | WinnerSpec
    | IndicesSpec
    | UnpoolSpec
    | ScatterSumSpec
    | WindowSpec
    | DistinctSpec
    | WeighSpec
    | WeightedModeSpec
)


# The records below are what kernels find behind their table pointers. All are int64 but Numbers.


class Header(NamedTuple):
    planes: int
    plane_size: int
    """Entries in one plane's record: its target, real voxels, weight and row count, then the rows' offsets."""
    rows: int
    row_pitch: int
    """Elements between the rows of one window."""
    lookahead: int
    """Elements from a voxel to the one to prefetch."""
    rows_adjoin: int
    """1 if a window's rows in one plane are a single short run, which is prefetched from end to end."""
    target_pitch: int
    length: int
    outputs: int
    low: int
    line_voxels: int
    """The real voxels, and the weight, along the line of an output that the columns table does not list."""
    line_taps: int
    dilation: int
    channels: int
    columns: int
    strip: int
    """Outputs along the line that are worked on at once, so that the buffers stay in the first-level cache."""
    plane_slots: int
    """Where in a plane's record its rows' slots start. A slot is a voxel's number in its window, in tie order."""
    row_slots: int
    tap_slots: int


class Entry(NamedTuple):
    """One output along one axis, as a row of the rows or columns table."""

    output: int
    first: int
    taps: int
    real: int
    """The real voxels that it stands for: more than `taps` if an earlier pass folded this axis."""
    weight: int
    """What it adds to a mean's divisor."""


class ScanHeader(NamedTuple):
    slabs: int
    outputs: int
    kernel: int
    phase: int
    source_pitch: int
    target_pitch: int
    width: int
    strip: int


class WeighedHeader(NamedTuple):
    """For weighted windows. A table's pitch is its room for each output's weights."""

    planes: int
    plane_pitch: int
    rows: int
    row_pitch: int
    source_pitch: int
    target_pitch: int
    length: int
    outputs: int
    column_pitch: int
    ring: int
    ring_mask: int
    ring_pitch: int
    share_pitch: int = 0
    row_slots: int = 0
    column_slots: int = 0
    hash_shift: int = 0
    hash_mask: int = 0


class ScatterHeader(NamedTuple):
    batches: int
    outputs: int
    channels: int
    start: int
    stop: int
    """The target holds the indices from `start` up to this."""
    voxels: int
    """Every index is less."""
    slabs: int = 0
    ring: int = 0
    """A power of two."""


class Slab(NamedTuple):
    """Once so many outputs are added in, the voxels before the index `finished` get no more."""

    outputs: int
    finished: int


class Sweep(NamedTuple):
    """The voxels in which to look for values, the length of their rows, and a range of values to pass over."""

    start: int
    stop: int
    row: int
    low: int
    width: int


class Numbers(NamedTuple):
    slope: float
    intercept: float
    fill: float
    power: float


PLANE_FIELDS = 4
WEIGHED_LANES = 16
SEEN_SLOTS = 2**16

NAN_SEEN = 2**8
IGNORED_SEEN = 2**16
"""A tally adds 1 for each value, and these for what is no value. Windows so tallied hold under 256 voxels."""
