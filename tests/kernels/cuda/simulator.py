"""A GPU made of host memory, which runs kernels as plain Python, a thread at a time. It checks every access.

`python -m tests.kernels.cuda.simulator ARGUMENTS` is the command on such a GPU.
"""

import functools
import sys
import threading
from types import SimpleNamespace

import numpy as np

from poolcli.kernels.cuda import gpu

_MEMORY = 2**32
_POISON = 0xA5
_thread = SimpleNamespace(number=0)


def install():
    """Stand in for the GPU, and for what kernels take from Numba."""
    sys.modules["poolcli.kernels.cuda.jit.machine"] = SimpleNamespace(
        helper=lambda function: function,
        cuda=SimpleNamespace(local=SimpleNamespace(array=np.empty)),
        rounded=np.rint,
        product=np.multiply,
        from_half=lambda bits: np.float32(np.uint16(bits).view(np.float16)),
        to_half=lambda value: np.float16(value).view(np.uint16),
        either=lambda condition, chosen, other: chosen if condition else other,
        raise_to=lambda pointer, at, value: pointer.__setitem__(at, max(pointer[at], value)),
        thread_number=lambda: np.int64(_thread.number),
    )
    gpu._opened = functools.cache(lambda ordinal: SimulatedGpu())


@functools.cache
def _built(spec):
    from poolcli.kernels.cuda.jit.compiler import build

    return build(spec)


class _Pointer:
    def __init__(self, memory, start, dtype):
        self._elements = memory[: len(memory) // dtype.itemsize * dtype.itemsize].view(dtype)
        self._start = start // dtype.itemsize

    def _checked(self, offset):
        if (at := self._start + int(offset)) < 0:
            raise IndexError(f"element {at} lies before its allocation")
        return at

    def __getitem__(self, offset):
        return self._elements[self._checked(offset)]

    def __setitem__(self, offset, value):
        self._elements[self._checked(offset)] = value


def _as_numpy(value):
    """NumPy treats Python's numbers as having no width, whereas a kernel's arguments have 64 bits."""
    if not isinstance(value, tuple):
        return np.float64(value) if isinstance(value, float) else np.int64(value)
    return getattr(value, "_make", tuple)(map(_as_numpy, value))


class SimulatedGpu:
    def __init__(self):
        self._allocations: dict[int, np.ndarray] = {}
        self._lock = threading.RLock()  # The simulator runs one kernel at a time.

    def __enter__(self):
        self._lock.acquire()

    def __exit__(self, *error):
        self._lock.release()

    def _find(self, address):
        for start, memory in self._allocations.items():
            if start <= address < start + len(memory):
                return memory, address - start
        return np.empty(0, np.uint8), 0

    def _bytes(self, address, size):
        memory, start = self._find(address)
        return memory[start : start + size]

    def free_bytes(self):
        return _MEMORY - sum(map(len, self._allocations.values()))

    def allocate(self, size):
        memory = self.pinned(size)
        self._allocations[memory.ctypes.data] = memory
        return memory.ctypes.data

    def release(self, address):
        del self._allocations[address]

    def pinned(self, size):
        return np.full(size, _POISON, np.uint8)

    def new_stream(self):
        return 0

    def upload(self, address, host, stream):
        self._bytes(address, len(host))[:] = host

    def download(self, host, address, stream):
        host[:] = self._bytes(address, len(host))

    def clear(self, address, size, stream):
        self._bytes(address, size)[:] = 0

    def synchronize(self, stream):
        """All work is done by the time it is queued."""

    def follow(self, stream, leader):
        """All work is done by the time it is queued."""

    def ordinal_of(self, address):
        return 0

    def launcher(self, launch):
        function, pointer_types = _built(launch.spec)
        arguments = _as_numpy(launch.arguments)

        def queue(addresses, stream):
            pointers = [
                _Pointer(*self._find(addresses[buffer] + start), dtype)
                for (buffer, start), dtype in zip(launch.pointers, pointer_types, strict=True)
            ]
            with np.errstate(all="ignore"):
                for _thread.number in range(
                    launch.arguments.threads + 1
                ):  # The last block has threads to spare.
                    function(*pointers, arguments)

        return queue


if __name__ == "__main__":
    from poolcli.__main__ import main

    install()
    main()
