"""A GPU made of Numba's CUDA simulator and host memory, for testing without one. It checks every access."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from poolcli.kernels.cuda.gpu import Gpu, Launcher
from poolcli.kernels.cuda.jit.compiler import build
from poolcli.kernels.cuda.program import Launch

_MEMORY = 2**32
_POISON = 0xA5
_built = functools.cache(build)


class _Pointer:
    def __init__(self, memory: np.ndarray, start: int, dtype: np.dtype) -> None:
        self._elements = memory[: len(memory) // dtype.itemsize * dtype.itemsize].view(dtype)
        self._start = start // dtype.itemsize

    def _checked(self, offset: int) -> int:
        if (at := self._start + int(offset)) < 0:
            raise IndexError(f"element {at} lies before its allocation")
        return at

    def __getitem__(self, offset: int) -> Any:
        return self._elements[self._checked(offset)]

    def __setitem__(self, offset: int, value: Any) -> None:
        self._elements[self._checked(offset)] = value


def _as_numpy(value: Any) -> Any:
    """NumPy treats Python's numbers as having no width, whereas a kernel's arguments have 64 bits."""
    if not isinstance(value, tuple):
        return np.float64(value) if isinstance(value, float) else np.int64(value)
    return getattr(value, "_make", tuple)(map(_as_numpy, value))


class SimulatedGpu(Gpu):
    def __init__(self) -> None:
        self._allocations: dict[int, np.ndarray] = {}
        self._lock = threading.RLock()  # The simulator runs one kernel at a time.

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def _find(self, address: int) -> tuple[np.ndarray, int]:
        for start, memory in self._allocations.items():
            if start <= address < start + len(memory):
                return memory, address - start
        return np.empty(0, np.uint8), 0

    def _bytes(self, address: int, size: int) -> np.ndarray:
        memory, start = self._find(address)
        return memory[start : start + size]

    def free_bytes(self) -> int:
        return _MEMORY - sum(map(len, self._allocations.values()))

    def allocate(self, size: int) -> int:
        memory = self.pinned(size)
        self._allocations[memory.ctypes.data] = memory
        return memory.ctypes.data

    def release(self, address: int) -> None:
        del self._allocations[address]

    def pinned(self, size: int) -> np.ndarray:
        return np.full(size, _POISON, np.uint8)

    def new_stream(self) -> int:
        return 0

    def upload(self, address: int, host: np.ndarray, stream: int) -> None:
        self._bytes(address, len(host))[:] = host

    def download(self, host: np.ndarray, address: int, stream: int) -> None:
        host[:] = self._bytes(address, len(host))

    def clear(self, address: int, size: int, stream: int) -> None:
        self._bytes(address, size)[:] = 0

    def synchronize(self, stream: int) -> None:
        """All work is done by the time it is queued."""

    def follow(self, stream: int, leader: int) -> None:
        """All work is done by the time it is queued."""

    def ordinal_of(self, address: int) -> int:
        return 0

    def launcher(self, launch: Launch) -> Launcher:
        from numba import cuda

        function, pointer_types = _built(launch.spec)
        kernel, arguments = cuda.jit(function), _as_numpy(launch.arguments)

        def queue(addresses: Sequence[int], stream: int) -> None:
            pointers = (
                _Pointer(*self._find(addresses[buffer] + start), dtype)
                for (buffer, start), dtype in zip(launch.pointers, pointer_types, strict=True)
            )
            kernel[1, 1](*pointers, arguments)

        return queue
