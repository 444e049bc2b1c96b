"""What the back end asks of a GPU, and the choice between a real one and Numba's simulator."""

from __future__ import annotations

import functools
import importlib.util
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import numpy as np

from poolcli.errors import missing_extra

if TYPE_CHECKING:
    from poolcli.kernels.cuda.program import Launch

Launcher = Callable[[Sequence[int], int], None]
"""Queues a kernel, given each Buffer's address and a stream."""


class Gpu(AbstractContextManager[None], ABC):
    """Addresses and streams are the driver's own, as integers. Enter it before any call, on any thread."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, size: int) -> int: ...

    @abstractmethod
    def release(self, address: int) -> None: ...

    @abstractmethod
    def pinned(self, size: int) -> np.ndarray:
        """Page-locked host bytes, released with the last view of them."""

    @abstractmethod
    def new_stream(self) -> int: ...

    @abstractmethod
    def upload(self, address: int, host: np.ndarray, stream: int) -> None: ...

    @abstractmethod
    def download(self, host: np.ndarray, address: int, stream: int) -> None: ...

    @abstractmethod
    def clear(self, address: int, size: int, stream: int) -> None: ...

    @abstractmethod
    def synchronize(self, stream: int) -> None: ...

    @abstractmethod
    def follow(self, stream: int, leader: int) -> None:
        """Later work on `stream` waits for what is now queued on `leader`."""

    @abstractmethod
    def ordinal_of(self, address: int) -> int:
        """The number of the GPU that holds this memory."""

    @abstractmethod
    def launcher(self, launch: Launch) -> Launcher:
        """Compiles the kernel, unless that is already done."""


def is_simulated() -> bool:
    return os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0")


def open_gpu(ordinal: int = 0) -> Gpu:
    return _opened(ordinal)


@functools.cache
def _opened(ordinal: int) -> Gpu:
    if importlib.util.find_spec("numba_cuda") is None:
        raise missing_extra("--device cuda", "cuda")
    if is_simulated():
        from poolcli.kernels.cuda.simulator import SimulatedGpu

        return SimulatedGpu()
    try:
        from poolcli.kernels.cuda.driver import RealGpu
    except ImportError:
        raise missing_extra("--device cuda", "cuda") from None
    return RealGpu(ordinal)
