"""A GPU, through NVIDIA's driver bindings. A launch through Numba costs more than most kernels take."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import importlib.util
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from poolcli.errors import ResourceError, missing_extra, one_line
from poolcli.kernels.cache import cached
from poolcli.kernels.cuda.program import Launch
from poolcli.kernels.cuda.specs import THREADS_PER_BLOCK, KernelSpec

try:
    from cuda.bindings import driver
except ImportError:  # open_gpu says what is missing.
    driver = None

Launcher = Callable[[Sequence[int], int], None]
"""Queues a kernel, given each Buffer's address and a stream."""

_LEAST_DRIVER = 13000


def _checked(returned: tuple[Any, ...]) -> Any:
    if not (status := returned[0]):
        return returned[-1]
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise ResourceError("The GPU is out of memory. Free some of it, or use --device cpu.")
    raise ResourceError(f"The GPU failed with {status.name}. Check it with nvidia-smi, or use --device cpu.")


def _start_driver() -> None:
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError):
        raise ResourceError(
            "--device cuda needs an NVIDIA driver, and none is installed. Install one, or use --device cpu."
        ) from None
    if status:
        raise ResourceError(
            f"--device cuda found no usable GPU ({status.name}). "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    if _checked(driver.cuDriverGetVersion()) < _LEAST_DRIVER:
        raise ResourceError("--device cuda needs NVIDIA driver 580 or later. Update it, or use --device cpu.")


def _words(value: Any) -> Iterator[int]:
    """Nested tuples as the 64-bit parameters into which Numba flattens them."""
    if isinstance(value, tuple):
        for item in value:
            yield from _words(item)
    else:
        yield struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else value


def machine_code(spec: KernelSpec, capability: tuple[int, int]) -> list[bytes]:
    """The kernel's name, and the cubin that holds it."""

    def build() -> bytes:
        try:
            from poolcli.kernels.cuda.jit import compiler
        except (ImportError, AttributeError) as error:  # As with a NumPy that is too new for numba-cuda.
            raise ResourceError(
                f"The CUDA compiler cannot start ({one_line(str(error))}). "
                "Reinstall the 'cuda' extra, or use --device cpu."
            ) from error
        return compiler.compile_kernel(spec, capability)

    return cached("cuda", (spec, capability, importlib.metadata.version("numba-cuda")), build).split(b"\n", 1)


class Gpu:
    """Addresses and streams are the driver's own, as integers. Enter it before any call, on any thread."""

    def __init__(self, ordinal: int) -> None:
        _start_driver()
        device, attributes = _checked(driver.cuDeviceGet(ordinal)), driver.CUdevice_attribute
        major, minor = (
            _checked(driver.cuDeviceGetAttribute(attribute, device))
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        if (major, minor) < (7, 5):
            raise ResourceError(
                f"--device cuda needs compute capability 7.5, and this GPU has {major}.{minor}. Use --device cpu."
            )
        self._capability = (major, minor)
        # The primary context is the one that PyTorch, CuPy and Numba use.
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(device))
        self._functions: dict[KernelSpec, Any] = {}
        self._loading = threading.Lock()

    def __enter__(self) -> None:
        _checked(driver.cuCtxPushCurrent(self._context))

    def __exit__(self, *error: object) -> None:
        driver.cuCtxPopCurrent()

    def free_bytes(self) -> int:
        return _checked(driver.cuMemGetInfo()[:2])

    def allocate(self, size: int) -> int:
        return int(_checked(driver.cuMemAlloc(size)))

    def release(self, address: int) -> None:
        _checked(driver.cuMemFree(address))

    def pinned(self, size: int) -> np.ndarray:
        """Page-locked host bytes, released with the last view of them."""
        status, address = driver.cuMemHostAlloc(size, 0)
        if status:
            raise ResourceError(f"{size} bytes of host memory cannot be pinned. Use --device cpu.")
        memory = (ctypes.c_uint8 * size).from_address(int(address))
        weakref.finalize(memory, driver.cuMemFreeHost, address).atexit = False
        return np.ctypeslib.as_array(memory)

    def new_stream(self) -> int:
        return int(_checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)))

    def upload(self, address: int, host: np.ndarray, stream: int) -> None:
        _checked(driver.cuMemcpyHtoDAsync(address, host.ctypes.data, len(host), stream))

    def download(self, host: np.ndarray, address: int, stream: int) -> None:
        _checked(driver.cuMemcpyDtoHAsync(host.ctypes.data, address, len(host), stream))

    def clear(self, address: int, size: int, stream: int) -> None:
        _checked(driver.cuMemsetD8Async(address, 0, size, stream))

    def synchronize(self, stream: int) -> None:
        _checked(driver.cuStreamSynchronize(stream))

    def follow(self, stream: int, leader: int) -> None:
        """Later work on `stream` waits for what is now queued on `leader`."""
        event = _checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))
        try:
            _checked(driver.cuEventRecord(event, leader))
            _checked(driver.cuStreamWaitEvent(stream, event, 0))
        finally:
            driver.cuEventDestroy(event)

    def ordinal_of(self, address: int) -> int:
        """The number of the GPU that holds this memory."""
        attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return int(_checked(driver.cuPointerGetAttribute(attribute, address)))

    def _function(self, spec: KernelSpec) -> Any:
        with self._loading:
            if spec not in self._functions:
                name, code = machine_code(spec, self._capability)
                module = _checked(driver.cuModuleLoadData(code))
                self._functions[spec] = _checked(driver.cuModuleGetFunction(module, name))
            return self._functions[spec]

    def launcher(self, launch: Launch) -> Launcher:
        """Compiles the kernel, unless that is already done."""
        function, pointers = self._function(launch.spec), launch.pointers
        blocks, count = -(-launch.arguments.threads // THREADS_PER_BLOCK), len(pointers)
        words = [*[0] * count, *_words(launch.arguments)]
        values = (ctypes.c_int64 * len(words))(*words)
        first = ctypes.addressof(values)
        table = (ctypes.c_void_p * len(words))(*range(first, first + 8 * len(words), 8))
        set_pointers = struct.Struct(f"{count}q").pack_into
        lock = threading.Lock()  # The driver has copied the values by the time it returns.

        def queue(addresses: Sequence[int], stream: int) -> None:
            with lock:
                set_pointers(values, 0, *[addresses[buffer] + start for buffer, start in pointers])
                returned = driver.cuLaunchKernel(
                    function, blocks, 1, 1, THREADS_PER_BLOCK, 1, 1, 0, stream, ctypes.addressof(table), 0
                )
            if returned[0]:
                _checked(returned)

        return queue


def open_gpu(ordinal: int = 0) -> Gpu:
    return _opened(ordinal)


@functools.cache
def _opened(ordinal: int) -> Gpu:
    if driver is None or importlib.util.find_spec("numba_cuda") is None:
        raise missing_extra("--device cuda", "cuda")
    return Gpu(ordinal)
