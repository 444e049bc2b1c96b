"""Windows seen from the input's side, which is how a gradient is computed block by block."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from poolcli.model.window import PoolingWindow, Reach, Sliding, Taps, Window


@dataclass(frozen=True)
class Spread(Window):
    """The transpose of `window`: output `j` sees the windows that hold voxel `skipped + j`."""

    window: PoolingWindow
    skipped: int
    length: int
    count: int
    dilation: int

    @classmethod
    def of(cls, window: PoolingWindow, skipped: int = 0, count: int | None = None) -> Spread:
        voxels = window.length if count is None else count
        return cls(window, skipped, window.count, voxels, window.holder_step)

    @property
    def is_identity(self) -> bool:
        return self.window.is_identity

    @property
    def pace(self) -> float:
        return 1 / self.window.pace

    @property
    def most_taps(self) -> int:
        return (self.span(1) - 1) // self.dilation + 1

    def inputs(self, outputs: slice) -> slice:
        if outputs.stop - outputs.start == self.count:
            return slice(0, self.length)
        first, last = self.window.touching(self.skipped + outputs.start, self.skipped + outputs.stop - 1)
        # Voxels that no window holds still get one, so that no region is ever empty.
        last = min(max(last, 0), self.length - 1)
        return slice(min(max(first, 0), last), last + 1)

    def span(self, outputs: int) -> int:
        return self.length if outputs >= self.count else self.window.holder_span(outputs)

    def part(self, outputs: slice) -> Spread:
        windows = self.inputs(outputs)
        part = self.window.part(windows)
        assert isinstance(part, PoolingWindow)
        skipped = self.skipped + outputs.start - self.window.inputs(windows).start
        return Spread.of(part, skipped, outputs.stop - outputs.start)

    def taps(self) -> Taps:
        first, real = self.window.holders(np.arange(self.count, dtype=np.int64) + self.skipped)
        return Taps(np.where(real > 0, first, 0), real, real)


def transposed(window: PoolingWindow) -> Window:
    """Like Spread.of, but as a sliding window where it is one, for the sake of the faster kernels."""
    if isinstance(window, Sliding) and window.stride == 1:
        low, high = (window.extent - 1 - padding for padding in (window.low, window.high))
        return Sliding(window.count, window.length, window.kernel, 1, window.dilation, low, high)
    return Spread.of(window)


class Surroundings(Reach):
    """A range of voxels, with every voxel that shares a window with one of them."""

    def __init__(self, window: PoolingWindow) -> None:
        self.length = self.count = window.length
        self._window = window
        self._holders = transposed(window)

    def inputs(self, outputs: slice) -> slice:
        windows = self._holders.inputs(outputs)
        held = self._window.inputs(windows)
        # All the windows take the dropped voxels too, and the end must never move back from there.
        stop = self.length if windows.stop == self._window.count else max(held.stop, outputs.stop)
        return slice(min(held.start, outputs.start), stop)

    def span(self, outputs: int) -> int:
        return min(self.length, self._window.span(self._holders.span(outputs)) + 2 * self._window.gap)
