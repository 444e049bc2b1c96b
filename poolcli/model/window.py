"""Which input voxels each output voxel sees, along one axis.

Windows are small hashable values. `part` cuts one down to a range of outputs, and equal parts compare
equal, so the tables that kernels need are built once for all the inner blocks of a volume.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from poolcli.model.geometry import IndexMap
from poolcli.model.volume import Region


class Taps(NamedTuple):
    """Per output: its real voxels are `first + t * dilation` for `t` in `range(real)`."""

    first: np.ndarray
    real: np.ndarray
    padded: np.ndarray
    """The real voxels plus the padding, but not a --ceil window's overhang."""


class Weights(NamedTuple):
    """Per output: its first voxel, how many it has, and a row of their weights, which zeros fill up."""

    first: np.ndarray
    real: np.ndarray
    values: np.ndarray
    unit: int
    """The weight of a whole voxel."""


class Reach(ABC):
    """The inputs that a range of outputs needs."""

    length: int
    """Inputs along the axis."""
    count: int
    """Outputs along the axis."""

    @abstractmethod
    def inputs(self, outputs: slice) -> slice:
        """Both ends move forward as `outputs` does, unless it `runs_backwards`. All outputs take the whole axis."""

    @abstractmethod
    def span(self, outputs: int) -> int:
        """The most inputs that so many neighbouring outputs need."""

    @property
    def pace(self) -> float:
        """Inputs from one output to the next."""
        return self.length / self.count

    @property
    def runs_backwards(self) -> bool:
        """Later outputs need earlier inputs, so a stream cannot serve them a part at a time."""
        return False

    @property
    def is_single(self) -> bool:
        """Each output has one input of its own."""
        return self.span(1) == 1 <= self.pace


class Window(Reach):
    dilation: int

    @property
    @abstractmethod
    def most_taps(self) -> int:
        """No output has more real voxels than this."""

    @abstractmethod
    def taps(self) -> Taps: ...

    @abstractmethod
    def part(self, outputs: slice) -> Window:
        """The same windows for `outputs` alone, counted from the start of `inputs(outputs)`."""

    @property
    def is_identity(self) -> bool:
        return False

    @property
    def is_weighted(self) -> bool:
        return False

    @property
    def overshoots(self) -> bool:
        """Some weights are negative, so a mean may lie outside its values' range."""
        return False

    def weights(self) -> Weights:
        first, real, _ = self.taps()
        return Weights(first, real, (np.arange(real.max()) < real[:, None]).astype(float), 1)

    @property
    def overlap(self) -> float:
        """About how many windows hold each voxel."""
        return self.most_taps / self.pace


class PoolingWindow(Window):
    """A window that a user can ask for. It has a gradient."""

    @property
    @abstractmethod
    def gap(self) -> int:
        """The most voxels in a row that no window holds, or more."""

    @abstractmethod
    def holder_span(self, inputs: int) -> int:
        """The most windows that meet so many neighbouring inputs."""

    @property
    @abstractmethod
    def shares_voxels(self) -> bool:
        """Some voxel may lie in two windows."""

    @abstractmethod
    def touching(self, first: int, last: int) -> tuple[int, int]:
        """The first and last window whose extent meets inputs `first` to `last`; not clipped to `count`."""

    @abstractmethod
    def holders(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Per input: the first window that holds it, and how many do, `holder_step` apart."""

    @property
    def holder_step(self) -> int:
        return 1


@dataclass(frozen=True)
class Sliding(PoolingWindow):
    length: int
    count: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    low: int = 0
    high: int = 0

    @classmethod
    def identity(cls, length: int) -> Sliding:
        return cls(length, length)

    @property
    def is_identity(self) -> bool:
        return self.kernel == 1 and self.stride == 1

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def pace(self) -> float:
        return self.stride

    @property
    def most_taps(self) -> int:
        return min(self.kernel, -(-self.length // self.dilation))

    @property
    def dropped(self) -> int:
        """The voxels past the last window."""
        return max(0, self.length - self._end(self.count - 1))

    @property
    def index_map(self) -> IndexMap:
        return IndexMap(self.stride, (self.extent - 1) / 2 - self.low)

    @property
    def shares_voxels(self) -> bool:
        return self.extent > self.stride and self.count > 1

    @property
    def gap(self) -> int:
        return self.stride + self.dropped if self.dropped or self.extent < self.stride else 0

    def holder_span(self, inputs: int) -> int:
        return min(self.count, -(-(inputs + self.extent - 1) // self.stride))

    @property
    def holder_step(self) -> int:
        return self.dilation // math.gcd(self.stride, self.dilation)

    def _end(self, output: int) -> int:
        return output * self.stride - self.low + self.extent

    def inputs(self, outputs: slice) -> slice:
        if outputs.stop - outputs.start == self.count:
            return slice(0, self.length)
        start = max(0, outputs.start * self.stride - self.low)
        return slice(start, min(self.length, self._end(outputs.stop - 1)))

    def span(self, outputs: int) -> int:
        if outputs >= self.count:
            return self.length
        return min(self.length, (outputs - 1) * self.stride + self.extent)

    def part(self, outputs: slice) -> Sliding:
        count = outputs.stop - outputs.start
        if count == self.count:
            return self
        inputs = self.inputs(outputs)
        low = inputs.start - (outputs.start * self.stride - self.low)
        high = min(self.high, max(0, self._end(outputs.stop - 1) - self.length))
        return Sliding(inputs.stop - inputs.start, count, self.kernel, self.stride, self.dilation, low, high)

    def taps(self) -> Taps:
        starts = np.arange(self.count, dtype=np.int64) * self.stride - self.low

        def taps_before(limit: int) -> np.ndarray:
            return np.clip(-((starts - limit) // self.dilation), 0, self.kernel)

        skipped = taps_before(0)
        real = taps_before(self.length) - skipped
        return Taps(starts + skipped * self.dilation, real, taps_before(self.length + self.high))

    def touching(self, first: int, last: int) -> tuple[int, int]:
        return (first + self.low - self.extent) // self.stride + 1, (last + self.low) // self.stride

    def holders(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        padded = inputs + self.low
        first = np.maximum((padded - self.extent) // self.stride + 1, 0)
        last = np.minimum(padded // self.stride, self.count - 1)
        # Window i holds the voxel where i * stride = padded (mod dilation).
        common, step = math.gcd(self.stride, self.dilation), self.holder_step
        first += (padded // common % step * pow(self.stride // common, -1, step) - first) % step
        return first, np.where(padded % common == 0, np.maximum((last - first) // step + 1, 0), 0)


@dataclass(frozen=True)
class Covering(Reach):
    """Sliding windows with the voxels between and after them, so that their blocks leave none out."""

    window: Sliding
    length: int
    count: int

    @classmethod
    def of(cls, reach: Reach) -> Reach:
        if isinstance(reach, Sliding) and (reach.dropped or reach.extent < reach.stride):
            return cls(reach, reach.length, reach.count)
        return reach

    @property
    def pace(self) -> float:
        return self.window.stride

    def inputs(self, outputs: slice) -> slice:
        held = self.window.inputs(outputs)
        following = outputs.stop * self.window.stride - self.window.low
        return slice(held.start, self.length if outputs.stop == self.count else max(held.stop, following))

    def span(self, outputs: int) -> int:
        gap = max(self.window.stride - self.window.extent, self.window.dropped)
        return min(self.length, self.window.span(outputs) + gap)


@dataclass(frozen=True)
class WholeAxis(Reach):
    """Any output may need any input."""

    length: int
    count: int

    def inputs(self, outputs: slice) -> slice:
        return slice(0, self.length)

    def span(self, outputs: int) -> int:
        return self.length


def input_region(reaches: Sequence[Reach], region: Region) -> Region:
    return tuple(reach.inputs(part) for reach, part in zip(reaches, region, strict=True))


def parts(windows: Sequence[Window], region: Region) -> tuple[Window, ...]:
    return tuple(window.part(part) for window, part in zip(windows, region, strict=True))
