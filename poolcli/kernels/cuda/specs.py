"""What a kernel is compiled for, and the records that it takes at run time.

Every kernel has one form: a thread finds its output's window, visits the window's voxels in a fixed order,
and writes one result. A spec is the key of the compile cache, so it holds no length, pitch or offset.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from poolcli.kernels.specs import Pick, Reader

THREADS_PER_BLOCK = 256
MOST_UNROLLED_TAPS = 64


class Reduction(NamedTuple):
    """How a fold merges values, and what it keeps meanwhile: its state, a few numbers of one type."""

    kind: Literal["extreme", "winner", "count", "integer sum", "wide sum", "float sum", "scaled norm"]
    reader: Reader
    number: str
    largest: bool = True
    power: float | None = None
    """The sum is of magnitudes to this power, and the result is its root."""
    compensated: bool = False
    """A float sum keeps its rounding error."""
    headroom: bool = False
    """A float sum keeps a scaled-down twin, for when it overflows on the way."""
    narrows: bool = False
    """A float result of an integer sum is to be rounded again, to fewer digits."""
    weighted: bool = False
    """A float sum or a count takes each voxel times its weight."""
    bounded: bool = False
    """A float sum keeps its least and largest value, and holds its mean between them, so constants stay."""
    halved: bool = False
    """A float sum is two, of 64-bit integers' upper halves and of their lower ones."""

    @property
    def tallies(self) -> bool:
        """The state ends with a count of the voxels that were not skipped.

        A weighted one ends with their weight, and then that of the ignored ones.
        """
        return self.reader.skips and self.kind not in ("winner", "count")

    @property
    def sum_width(self) -> int:
        return (1 + self.compensated) * (1 + self.headroom)

    @property
    def width(self) -> int:
        fixed = {"winner": 2, "wide sum": 2, "scaled norm": 3}
        floats = (self.sum_width + 2 * self.bounded) * (1 + self.halved)
        return fixed.get(self.kind, floats) + self.tallies * (1 + self.weighted)


class FoldJob(NamedTuple):
    reduction: Reduction
    ending: Literal["states", "value", "mean", "rank", "indices", "mean share", "norm share", "gradient"]
    result: str
    takes_states: bool = False
    own: Reader | None = None
    """What lies at the output's own place: DZDY for a share, X for a gradient."""
    power: float | None = None
    """For a gradient: that of the norm."""


class SelectJob(NamedTuple):
    reader: Reader
    result: str
    pick: Pick
    ranks: tuple[int, ...]
    """The sorted place of the result among 1, 2, ... values, up to the most in a window."""
    slots: tuple[int, ...]
    """For each voxel of a window as it is visited, its place in tie order."""
    weighted: bool = False


class WinningsJob(NamedTuple):
    """Adds up DZDY over the windows that a voxel won."""

    upstream: Reader
    rank: str
    result: str
    paired_axes: int = 0


class SlabWinningsJob(NamedTuple):
    """The same along just one axis, the first in tie order: a slab adds up the windows won within it.

    Its constant is the number of ranks in a slab.
    """

    upstream: Reader
    rank: str


class ClaimJob(NamedTuple):
    """Raises the number at each index to the place of that index's value."""

    index_type: str
    place: str


class UnpoolJob(NamedTuple):
    """Copies the bits of the value whose place a voxel holds."""

    word: str
    words: int
    place: str


class NormGradientJob(NamedTuple):
    """Adds up a voxel's shares of windows whose norms were scaled, each by its own largest magnitude."""

    own: Reader
    power: float
    result: str


class ConvertJob(NamedTuple):
    dtype: str
    result: str
    to_complex: bool


class FillJob(NamedTuple):
    """Writes `ignored_integer` everywhere."""

    dtype: str


JobSpec = (
    FoldJob
    | SelectJob
    | WinningsJob
    | SlabWinningsJob
    | ClaimJob
    | UnpoolJob
    | NormGradientJob
    | ConvertJob
    | FillJob
)


class Pattern(NamedTuple):
    """The windows along one axis."""

    kind: Literal["identity", "sliding", "boxes"] = "identity"
    taps: int = 1
    """The most voxels that one output visits."""
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    full: bool = True
    """Every output visits exactly `taps`."""
    transposed: bool = False
    """An output is a voxel, and visits the windows that hold it."""
    lanes: int = 1
    """So many outputs share one long window, taking its voxels in turn."""
    paired: bool = False
    """An output and the next one are computed together, from the windows that hold either."""
    weighted: bool = False
    """A voxel weighs as much as it overlaps the box."""


class AxisSpec(NamedTuple):
    walked: Pattern
    weighed: Pattern
    """The windows that give a mean's divisor, which an earlier pass may have walked."""
    dense: bool
    """Neighbours along it are neighbours in the source and in the target."""
    run: int
    """Outputs along it that one thread computes, to share the index arithmetic."""


class KernelSpec(NamedTuple):
    job: JobSpec
    axes: tuple[AxisSpec, ...]
    count_pad: bool
    index_type: Literal["int32", "int64"]
    constants: int
    """How many the job takes."""


class Axis(NamedTuple):
    outputs: int
    threads: int
    multiplier: int
    shift: int
    """n // threads == n * multiplier >> shift, for any n under 2**31."""
    source: int
    """Like the next three, a pitch in elements."""
    beside: int
    """A second array, or a voxel's rank in a tie, is walked in step with the source."""
    own: int
    target: int


class Extent(NamedTuple):
    length: int = 0
    low: int = 0
    """How far the first window starts before the first voxel; for boxes, in 1 / `unit` of a voxel."""
    high: int = 0
    step: int = 0
    """Like the next four, as in Boxes."""
    width: int = 0
    unit: int = 0
    least: int = 0
    most: int = 0
    scale: float = 1.0
    """The weight of an overlap of 1."""


class Numbers(NamedTuple):
    slope: float = 1.0
    intercept: float = 0.0
    fill: float = 0.0
    ignored_float: float = 0.0
    ignored_integer: int = 0


class Arguments(NamedTuple):
    """What follows a kernel's pointers: source, beside, own, target and trouble."""

    threads: int
    own_origin: int
    constants: tuple[int, ...]
    numbers: Numbers
    own_numbers: Numbers
    axes: tuple[Axis, ...]
    walked: tuple[Extent, ...]
    weighed: tuple[Extent, ...]
