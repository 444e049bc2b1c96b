"""Grids that reach past the input, cover only part of it, or run the other way."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from poolcli.model.window import Reach


@dataclass(frozen=True)
class Part:
    """Where the `count` voxels that a window knows of lie along an axis of `length`."""

    start: int
    count: int
    length: int
    flipped: bool = False
    """The axis runs the other way; `start` counts before it is turned."""

    @property
    def is_whole(self) -> bool:
        return self == Part(0, self.length, self.length, False)

    def inner(self, outer: slice) -> slice:
        """Those of the part's voxels that lie in a range of the axis. It may be empty."""
        outer = self._turned(outer)
        return slice(*(min(max(end - self.start, 0), self.count) for end in (outer.start, outer.stop)))

    def outer(self, inner: slice) -> slice:
        return self._turned(slice(inner.start + self.start, inner.stop + self.start))

    def _turned(self, span: slice) -> slice:
        return slice(self.length - span.stop, self.length - span.start) if self.flipped else span


class Placing(NamedTuple):
    """For each storage axis, the part of the input that is pooled and the part of the output that this fills."""

    inputs: tuple[Part, ...]
    outputs: tuple[Part, ...]
    fill: int | float = 0
    """The stored value of the rest of the output."""


@dataclass(frozen=True)
class PlacedReach(Reach):
    """`reach`, from the part `target` of a step's output to the part `source` of its input."""

    reach: Reach
    source: Part
    target: Part
    length: int
    count: int

    @classmethod
    def of(cls, reach: Reach, source: Part, target: Part) -> Reach:
        return (
            reach
            if source.is_whole and target.is_whole
            else cls(reach, source, target, source.length, target.length)
        )

    @property
    def pace(self) -> float:
        return self.reach.pace

    @property
    def runs_backwards(self) -> bool:
        return self.source.flipped != self.target.flipped

    @property
    def is_single(self) -> bool:
        return self.reach.is_single and self.target.count == self.count

    def inputs(self, outputs: slice) -> slice:
        if outputs.stop - outputs.start == self.count:
            return slice(0, self.length)
        # Outputs that lie outside still get the nearest inputs, so that no region is ever empty.
        inner = self.target.inner(outputs)
        start = min(inner.start, self.target.count - 1)
        return self.source.outer(self.reach.inputs(slice(start, max(inner.stop, start + 1))))

    def span(self, outputs: int) -> int:
        return self.length if outputs >= self.count else self.reach.span(outputs)
