"""Fields of vectors, whose components lie along the axes of a world frame."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from poolcli.errors import OutputError
from poolcli.formats.base import Sink, Target
from poolcli.model.volume import Region, Volume


def may_be_vectors(volume: Volume) -> bool:
    """Whether the `c` axis has a signed component for each axis of space. ITK calls all channels vectors."""
    channel = volume.axis("c")
    if channel is None or volume.colour or not (volume.dtype.kind in "if" or volume.scaling):
        return False
    is_plane = sum(volume.shape[axis] > 1 for axis in volume.spatial_axes) < 3
    return volume.shape[channel] == 3 or (volume.shape[channel] == 2 and is_plane)


def with_room_to_negate(volume: Volume, target: Target) -> Volume:
    """The volume in a type that holds the negative of each of its values."""
    dtype = volume.dtype
    if dtype.kind not in "biu":
        return volume
    if dtype.itemsize == 8:
        raise OutputError(
            target.path,
            f"its vectors must turn between RAS and LPS, which could overflow {dtype.name}. "
            "Give --dtype float64.",
        )
    return replace(volume, dtype=np.dtype(f"i{2 * dtype.itemsize}"))


class TurnedSink(Sink):
    """Turns vectors between RAS and LPS on their way to `sink`. It needs one more copy of each block."""

    def __init__(self, sink: Sink, volume: Volume) -> None:
        self._sink = sink
        self._axis = volume.order.index(volume.axes.index("c"))

    def encode(self, region: Region, block: np.ndarray) -> object:
        block = block.copy()
        x_and_y = np.moveaxis(block, self._axis, 0)[: max(2 - region[self._axis].start, 0)]
        np.subtract(0, x_and_y, out=x_and_y)  # Negation would turn 0.0 into -0.0.
        return self._sink.encode(region, block)

    def store(self, encoded: Any) -> None:
        self._sink.store(encoded)

    def finish(self) -> None:
        self._sink.finish()

    def close(self) -> None:
        self._sink.close()
