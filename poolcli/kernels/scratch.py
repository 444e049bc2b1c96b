"""Working memory that each thread reuses, so that no tile waits for fresh pages."""

from __future__ import annotations

import math
import threading

import numpy as np

from poolcli.model.volume import Shape

_ALIGNMENT = 64


def address_of(array: np.ndarray) -> int:
    return array.ctypes.data


def aligned_bytes(count: int) -> np.ndarray:
    """Uninitialised bytes that start on a cache line."""
    loose = np.empty(count + _ALIGNMENT, np.uint8)
    start = -address_of(loose) % _ALIGNMENT
    return loose[start : start + count]


class Scratch(threading.local):
    """Buffers by name. Taking a name again gives up what it held."""

    def __init__(self) -> None:
        self._buffers: dict[str, tuple[np.ndarray, int]] = {}

    def _take(self, name: str, count: int) -> tuple[np.ndarray, int]:
        if name not in self._buffers or len(self._buffers[name][0]) < count:
            self._buffers.pop(name, None)
            buffer = aligned_bytes(count)
            self._buffers[name] = buffer, address_of(buffer)
        return self._buffers[name]

    def address(self, name: str, count: int) -> int:
        return self._take(name, count)[1]

    def array(self, name: str, shape: Shape, dtype: np.dtype) -> np.ndarray:
        return np.ndarray(shape, dtype, self._take(name, math.prod(shape) * dtype.itemsize)[0])

    def copy(self, name: str, array: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
        """A contiguous copy."""
        copy = self.array(name, array.shape, dtype or array.dtype)
        np.copyto(copy, array)
        return copy

    def trim(self, most: int) -> None:
        """Let go of this thread's buffers that are larger than `most` bytes."""
        self._buffers = {name: held for name, held in self._buffers.items() if len(held[0]) <= most}


scratch = Scratch()
