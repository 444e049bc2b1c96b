"""Windows as kernels see them, and their division into passes.

Patterns come from the whole operation's windows and extents from a piece's. Passes follow the patterns
alone, so every piece adds in the same order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from poolcli.kernels.cuda.specs import MOST_UNROLLED_TAPS, Extent, Pattern
from poolcli.model.window import Adaptive, PoolingWindow, Sliding

# Up to here, reading voxels again from the cache is cheaper than a trip through memory between passes.
_MOST_OVERLAPPING_TAPS = 32
_LITTLE_OVERLAP = 2.5
# Along the last axis, neighbouring threads are a window's lanes. Along others, many lanes only add traffic.
_TAPS_PER_LANE, _TAPS_PER_OUTER_LANE = 16, 64
_MOST_WINDOWS_PER_VOXEL = 9


class Along(NamedTuple):
    """One axis of one pass."""

    length: int
    outputs: int
    pattern: Pattern = Pattern()
    extent: Extent = Extent()
    overlap: float = 1.0

    @classmethod
    def identity(cls, length: int) -> Along:
        return cls(length, length)

    @property
    def is_identity(self) -> bool:
        return self.pattern.kind == "identity"

    @property
    def reach(self) -> int:
        """No coordinate that a kernel works out is larger."""
        pattern, extent = self.pattern, self.extent
        if pattern.kind != "sliding":
            return max(self.length, self.outputs) + pattern.lanes
        margins = abs(extent.low) + extent.high + pattern.dilation * (pattern.kernel + pattern.lanes)
        return self.length + self.outputs + margins + 2 * pattern.stride


def pooling(whole: PoolingWindow, part: PoolingWindow) -> Along:
    if whole.is_identity:
        return Along.identity(part.length)
    if isinstance(part, Adaptive):
        pattern = Pattern("adaptive", whole.most_taps, full=False)
        extent = Extent(part.length, part.skipped * part.voxels % part.outputs, 0, part.voxels, part.outputs)
    else:
        assert isinstance(whole, Sliding) and isinstance(part, Sliding)
        full = whole.low == 0 and _last_end(whole) <= whole.length
        pattern = Pattern("sliding", whole.most_taps, whole.kernel, whole.stride, whole.dilation, full)
        extent = Extent(part.length, part.low, part.high)
    return Along(part.length, part.count, pattern, extent, whole.overlap if whole.count > 1 else 1.0)


def holding(whole: PoolingWindow, part: PoolingWindow, skipped: int, count: int) -> Along:
    """The windows of `part` that hold each of `count` voxels, from its voxel number `skipped` on."""
    if whole.is_identity:
        return Along.identity(count)
    _, _, pattern, extent, _ = pooling(whole, part)
    if isinstance(whole, Sliding):
        taps = -(-whole.extent // (whole.stride * whole.holder_step))
        full = whole.kernel == whole.stride and whole.dilation == 1 and not whole.dropped
        low = extent.low + skipped
    else:
        taps, full = math.ceil(1 / whole.pace) + 1, False
        low = extent.low - skipped * extent.outputs
    pattern = pattern._replace(taps=min(taps, whole.count), full=full, transposed=True)
    return Along(part.count, count, pattern, extent._replace(length=part.count, low=low), math.inf)


def paired(holders: Along) -> Along:
    """Two neighbouring voxels look at their windows together, if that takes no more taps than one needs."""
    pattern = holders.pattern
    gains = pattern.kind == "sliding" and pattern.dilation == 1 and pattern.kernel % pattern.stride
    return holders._replace(pattern=pattern._replace(paired=True)) if gains and pattern.taps > 1 else holders


def gather_at_once(holders: Sequence[Along]) -> bool:
    """Whether a voxel finds the windows that it won sooner in one pass than in several."""
    patterns = [paired(along).pattern for along in holders]
    taps, voxels = math.prod(each.taps for each in patterns), 2 ** sum(each.paired for each in patterns)
    is_few = taps <= min(_MOST_WINDOWS_PER_VOXEL * voxels, _MOST_OVERLAPPING_TAPS)
    return is_few or taps == max(each.taps for each in patterns)


def fixed_weight(whole: PoolingWindow, count_pad: bool) -> int | None:
    """What each window adds to a mean's divisor, if that is the same for all."""
    if not isinstance(whole, Sliding):
        return None
    low, high = (whole.low, whole.high) if count_pad else (0, 0)
    return whole.kernel if whole.low == low and _last_end(whole) <= whole.length + high else None


def _last_end(window: Sliding) -> int:
    return (window.count - 1) * window.stride - window.low + window.extent


def passes(axes: Sequence[Along]) -> list[list[Along]]:
    """Each pass folds some axes and leaves the rest. Outer axes go first, since their reads coalesce best."""
    pooled = [axis for axis, along in enumerate(axes) if not along.is_identity]
    steps = [
        (axis, step)
        for axis in pooled
        for step in _split(axes[axis], _TAPS_PER_LANE if axis == pooled[-1] else _TAPS_PER_OUTER_LANE)
    ]
    # An axis with one tap only drops voxels or, transposed, repeats them: best done first, or last.
    steps.sort(key=lambda pair: 0 if pair[1].pattern.taps > 1 else 1 if pair[1].pattern.transposed else -1)
    groups: list[dict[int, Along]] = [{}]
    for axis, step in steps:
        if axis in groups[-1] or not _fit_one_pass([*groups[-1].values(), step]):
            groups.append({})
        groups[-1][axis] = step
    found, lengths = [], [along.length for along in axes]
    for group in groups:
        found.append([group.get(axis) or Along.identity(length) for axis, length in enumerate(lengths)])
        lengths = [along.outputs for along in found[-1]]
    return found


def _fit_one_pass(steps: Sequence[Along]) -> bool:
    taps = math.prod(step.pattern.taps for step in steps)
    if taps <= _MOST_OVERLAPPING_TAPS or taps == max(step.pattern.taps for step in steps):
        return True
    return taps <= MOST_UNROLLED_TAPS and math.prod(step.overlap for step in steps) <= _LITTLE_OVERLAP


def _split(along: Along, taps_per_lane: int) -> list[Along]:
    """Long windows are few, so each is shared among many threads, and their results are folded in turn."""
    pattern = along.pattern
    if pattern.taps <= max(MOST_UNROLLED_TAPS, taps_per_lane) or along.overlap > _LITTLE_OVERLAP:
        return [along]
    lanes = -(-pattern.taps // taps_per_lane)
    shared = pattern._replace(taps=-(-pattern.taps // lanes), full=False, lanes=lanes)
    gathering = Sliding(along.outputs * lanes, along.outputs, lanes, lanes)
    return [
        along._replace(outputs=gathering.length, pattern=shared),
        *_split(pooling(gathering, gathering), taps_per_lane),
    ]
