"""Windows for any grid: boxes at a step that need not be whole, and the weights of the voxels in them.

Positions are integers, in parts of a voxel, so a window has the same weights in whichever block it lies.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Literal

import numpy as np

from poolcli.model.window import PoolingWindow, Taps, Weights

Weighing = Literal["equal", "overlap", "gaussian", "lanczos", "unsigned lanczos"]
Footprint = Literal["touch", "centre", "area", "interpolation", "gaussian", "lanczos"]
"""What an output voxel sees: the voxels that it touches, the one under its centre, its own area, at least
one voxel's area, or a filter's support."""

FORGIVEN = Fraction(1, 10_000)
"""Headers hold float32, so this much of a voxel is taken for a rounding error."""
_FINEST_BITS = 40
_LANCZOS_LOBES = 3


@dataclass(frozen=True)
class Boxes(PoolingWindow):
    """Box `i` starts at `start + i * step`, held between `least` and `most`, and is `width` long.

    All five count in `1 / unit` of a voxel. Every box touches a voxel.
    """

    length: int
    count: int
    start: int
    step: int
    width: int
    unit: int
    least: int
    most: int
    weighing: Weighing = "equal"
    dilation: int = 1

    @classmethod
    def over(
        cls,
        length: int,
        count: int,
        start: Fraction,
        step: Fraction,
        footprint: Footprint,
        *,
        forgives: bool = False,
    ) -> Boxes:
        """For outputs that cover `start + i * step` to the next. With `forgives`, a sliver is not touched."""
        finest = 2 ** min(_FINEST_BITS, 58 - math.ceil(length + abs(start) + 8 * step).bit_length())
        step = step.limit_denominator(max(finest // 2, count))
        unit = 2 * math.lcm(step.denominator, (2 * start).denominator)
        if unit > finest:
            unit = 2 * step.denominator * max(finest // (2 * step.denominator), 1)
        pace = int(step * unit)
        centre, reach = round(start * unit) + pace // 2, max(pace, unit)
        sliver = int(FORGIVEN * min(unit, pace)) * forgives
        # A filter's box is drawn in by half a voxel, so that it touches the voxels whose centres count.
        before, width = {
            "touch": (pace // 2 - sliver, pace - 2 * sliver),
            "centre": (1 + sliver, 1),
            "area": (pace // 2, pace),
            "interpolation": (reach // 2, reach),
            "gaussian": ((3 * reach - unit) // 2 + 1, 3 * reach - unit + 2),
            "lanczos": (_LANCZOS_LOBES * reach - unit // 2, 2 * _LANCZOS_LOBES * reach - unit),
        }[footprint]
        first, last = centre, centre + (count - 1) * pace
        if footprint in (
            "centre",
            "gaussian",
            "lanczos",
        ):  # A centre beyond the outermost voxel's is taken there.
            first, last = (min(max(each, unit // 2), length * unit - unit // 2) for each in (first, last))
        weighing: Weighing = "overlap" if footprint in ("area", "interpolation") else "equal"
        if footprint == "gaussian" or footprint == "lanczos":
            weighing = footprint
        least, most = (min(max(each - before, 1 - width), length * unit - 1) for each in (first, last))
        return cls(length, count, centre - before, pace, width, unit, least, most, weighing)

    def trimmed(self) -> tuple[Boxes, int]:
        """Without the inputs before and after all boxes, unless they are no more than a gap; and the first kept."""
        first, stop = self._first(0), self._stop(self.count - 1)
        if self.count > 1 and max(first, self.length - stop) <= self.gap:
            return self, 0
        origin = first * self.unit
        return replace(
            self,
            length=stop - first,
            start=self.start - origin,
            least=self.least - origin,
            most=self.most - origin,
        ), first

    @property
    def pace(self) -> float:
        return self.step / self.unit

    @property
    def is_weighted(self) -> bool:
        return self.weighing != "equal"

    @property
    def overshoots(self) -> bool:
        return self.weighing == "lanczos"

    @property
    def most_taps(self) -> int:
        # Boxes that are not held start on multiples of this, which spares a tap where the step is simple.
        grain = math.gcd(self.step, self.unit, self.start, self.least, self.most)
        return min(self.length, -(-(self.width + self.unit - grain) // self.unit))

    @property
    def shares_voxels(self) -> bool:
        return (
            self.width > 1 or self.step < self.unit or self.most - self.least < (self.count - 1) * self.step
        )

    @property
    def gap(self) -> int:
        return math.ceil(self.pace) * (self.width < self.step)

    def holder_span(self, inputs: int) -> int:
        held = (self.least - self.start) + (self.start + (self.count - 1) * self.step - self.most)
        return min(self.count, (inputs * self.unit + self.width + max(held, 0)) // self.step + 2)

    def _box(self, output: int) -> int:
        return min(max(self.start + output * self.step, self.least), self.most)

    def _first(self, output: int) -> int:
        return max(self._box(output) // self.unit, 0)

    def _stop(self, output: int) -> int:
        return min(-(-(self._box(output) + self.width) // self.unit), self.length)

    def inputs(self, outputs: slice) -> slice:
        if outputs.stop - outputs.start == self.count:
            return slice(0, self.length)
        return slice(self._first(outputs.start), self._stop(outputs.stop - 1))

    def span(self, outputs: int) -> int:
        if outputs >= self.count:
            return self.length
        return min(self.length, ((outputs - 1) * self.step + self.width - 1) // self.unit + 2)

    def part(self, outputs: slice) -> Boxes:
        inputs = self.inputs(outputs)
        origin = inputs.start * self.unit
        return replace(
            self,
            length=inputs.stop - inputs.start,
            count=outputs.stop - outputs.start,
            start=self.start + outputs.start * self.step - origin,
            least=self._box(outputs.start) - origin,
            most=self._box(outputs.stop - 1) - origin,
        )

    def _boxes(self) -> np.ndarray:
        return np.clip(np.arange(self.count, dtype=np.int64) * self.step + self.start, self.least, self.most)

    def taps(self) -> Taps:
        boxes = self._boxes()
        first = np.maximum(boxes // self.unit, 0)
        real = np.minimum(-(-(boxes + self.width) // self.unit), self.length) - first
        return Taps(first, real, real)

    def weights(self) -> Weights:
        if not self.is_weighted:
            return super().weights()
        first, real, _ = self.taps()
        tap = np.arange(real.max())
        edges = (first[:, None] + tap) * self.unit - self._boxes()[:, None]
        if self.weighing == "overlap":
            values = (np.minimum(edges + self.unit, self.width) - np.maximum(edges, 0)).astype(float)
        else:
            distances = (edges + (self.unit - self.width) // 2) / max(self.step, self.unit)
            values = np.exp(-2 * distances**2) if self.weighing == "gaussian" else _lanczos(distances)
            values = abs(values) if self.weighing == "unsigned lanczos" else values
        return Weights(first, real, np.where(tap < real[:, None], values, 0.0), self.unit)

    def touching(self, first: int, last: int) -> tuple[int, int]:
        outputs = range(self.count)
        return bisect.bisect(outputs, first, key=self._stop), bisect.bisect(
            outputs, last, key=self._first
        ) - 1

    def holders(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts, real, _ = self.taps()
        first = (starts + real).searchsorted(inputs, "right")
        return first, np.maximum(starts.searchsorted(inputs, "right") - first, 0)


def unsigned(windows: Sequence[PoolingWindow]) -> tuple[PoolingWindow, ...]:
    """The same windows with the sizes of their weights, which cannot cancel."""
    return tuple(
        replace(each, weighing="unsigned lanczos") if isinstance(each, Boxes) and each.overshoots else each
        for each in windows
    )


def _lanczos(distances: np.ndarray) -> np.ndarray:
    is_zero = (distances % 1 == 0) & (distances != 0)  # Which the sine misses by a rounding error.
    return np.where(is_zero, 0, np.sinc(distances) * np.sinc(distances / _LANCZOS_LOBES))
