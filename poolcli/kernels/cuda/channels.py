"""The way to the GPU and back: a stream, with a pinned buffer and a device buffer of its own."""

from __future__ import annotations

import contextlib
import functools
import queue
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from poolcli.kernels.cuda.gpu import Gpu, Launcher
from poolcli.kernels.cuda.program import TROUBLE_BYTES, Buffer, Program, aligned

PAIRS = 4
"""So many threads may use the GPU at once, which is enough to fill the bus."""
# Pinning takes longer than copying, so buffers up to this size are kept between calls.
_MOST_KEPT_BYTES = 256 * 2**20


class _InFlight(NamedTuple):
    program: Program
    result: np.ndarray
    trouble: np.ndarray
    out: np.ndarray


class Channel:
    """Both buffers hold the inputs, the output and the workspace, of which the host has just the start."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._stream: int | None = None
        self._host = np.empty(0, np.uint8)
        self._address = self._device_bytes = 0
        self._in_flight: _InFlight | None = None

    def send(
        self,
        program: Program,
        launchers: Sequence[Launcher],
        inputs: dict[Buffer, np.ndarray],
        out: np.ndarray,
    ) -> None:
        """Queue the work. `out` is filled by `collect`, or by the next `send`."""
        self.collect()
        starts, end = dict.fromkeys(Buffer, 0), 0
        for buffer, array in (*inputs.items(), (Buffer.OUT, out)):
            starts[buffer], end = end, end + aligned(array.nbytes)
        starts[Buffer.WORKSPACE] = end
        self._reserve(end + TROUBLE_BYTES, end + max(program.workspace_bytes, TROUBLE_BYTES))
        if self._stream is None:
            self._stream = self._gpu.new_stream()
        gpu, host, stream = self._gpu, self._host, self._stream
        addresses = [self._address + starts[buffer] for buffer in Buffer]
        for buffer, array in inputs.items():
            np.copyto(self._staged(starts[buffer], array), array)  # This settles the byte order too.
        gpu.upload(self._address, host[: starts[Buffer.OUT]], stream)
        gpu.clear(addresses[Buffer.WORKSPACE], TROUBLE_BYTES, stream)
        for launch in launchers:
            launch(addresses, stream)
        gpu.download(host[starts[Buffer.OUT] : end + TROUBLE_BYTES], addresses[Buffer.OUT], stream)
        result = self._staged(starts[Buffer.OUT], out)
        self._in_flight = _InFlight(program, result, host[end : end + TROUBLE_BYTES], out)

    def collect(self) -> None:
        if self._in_flight and self._stream is not None:
            (program, result, trouble, out), self._in_flight = self._in_flight, None
            self._gpu.synchronize(self._stream)
            program.raise_trouble(trouble)
            np.copyto(out, result)

    def rest(self) -> None:
        """Drop what a failure left in flight, and buffers that are too large to keep."""
        self._in_flight = None
        if self._stream is not None:
            self._gpu.synchronize(self._stream)
        if self._device_bytes > _MOST_KEPT_BYTES:
            self._host = np.empty(0, np.uint8)
            self._release()

    def _staged(self, start: int, like: np.ndarray) -> np.ndarray:
        return self._host[start : start + like.nbytes].view(like.dtype.newbyteorder("=")).reshape(like.shape)

    def _release(self) -> None:
        address, self._address, self._device_bytes = self._address, 0, 0
        if address:
            self._gpu.release(address)

    def _reserve(self, host_bytes: int, device_bytes: int) -> None:
        if device_bytes > self._device_bytes:
            self._release()
            self._address, self._device_bytes = self._gpu.allocate(device_bytes), device_bytes
        if host_bytes > len(self._host):
            self._host = np.empty(0, np.uint8)  # So that the old and the new are never held together.
            self._host = self._gpu.pinned(host_bytes)


@functools.cache
def idle_pairs(gpu: Gpu) -> queue.LifoQueue[tuple[Channel, Channel]]:
    pairs: queue.LifoQueue[tuple[Channel, Channel]] = queue.LifoQueue()
    for _ in range(PAIRS):
        pairs.put((Channel(gpu), Channel(gpu)))
    return pairs


@contextlib.contextmanager
def two_channels(gpu: Gpu) -> Iterator[tuple[Channel, Channel]]:
    """While the host fills one, the other copies and computes. All results are in place at the end."""
    pairs = idle_pairs(gpu)
    pair = pairs.get()
    try:
        with gpu:
            try:
                yield pair
                for channel in pair:
                    channel.collect()
            finally:
                for channel in pair:
                    channel.rest()
    finally:
        pairs.put(pair)
