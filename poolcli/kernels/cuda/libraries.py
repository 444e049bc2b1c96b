"""The libraries that own GPU arrays. Memory comes from their allocators, so they can reuse and account for it."""

from __future__ import annotations

import functools
import sys
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from poolcli.errors import DataError, ResourceError
from poolcli.kernels.cuda.gpu import open_gpu
from poolcli.kernels.cuda.program import dense_pitches
from poolcli.planning.volume import Shape

_DEFAULT_STREAM = 1


class Layout(NamedTuple):
    shape: Shape
    pitches: tuple[int, ...]
    dtype: np.dtype
    ordinal: int


class Described(NamedTuple):
    layout: Layout
    address: int
    stream: int


class Library(ABC):
    frees_in_stream_order: bool = True
    """Memory may be dropped while queued kernels still use it."""

    def describe(self, array: Any) -> Described:
        interface = array.__cuda_array_interface__
        shape, dtype, address = (
            tuple(interface["shape"]),
            np.dtype(interface["typestr"]),
            interface["data"][0],
        )
        if interface.get("mask") is not None:
            raise DataError("A mask is not honoured. Fill the array, and use nan='omit' or ignore=.")
        strides = interface.get("strides")
        if not dtype.isnative or any(each % dtype.itemsize for each in (address, *(strides or ()))):
            raise DataError("An array on the GPU must be aligned and in native byte order. Copy it first.")
        pitches = tuple(each // dtype.itemsize for each in strides) if strides else dense_pitches(shape)
        layout = Layout(shape, pitches, dtype, self.ordinal(array, address))
        return Described(layout, address, interface.get("stream") or _DEFAULT_STREAM)

    def ordinal(self, array: Any, address: int) -> int:
        gpu = open_gpu()
        with gpu:
            return gpu.ordinal_of(address) if address else 0

    @abstractmethod
    def empty(self, layout: Layout, like: Any, stream: int) -> tuple[Any, int]:
        """A new array with no gaps, for use on `stream`, and its address."""


def _out_of_memory(layout: Layout) -> ResourceError:
    return ResourceError(
        f"The GPU has no room for a {layout.dtype} array of {layout.shape}. Free some memory."
    )


def _byte_strides(layout: Layout) -> tuple[int, ...]:
    return tuple(pitch * layout.dtype.itemsize for pitch in layout.pitches)


class _Torch(Library):
    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self._numpy_type = functools.cache(self._to_numpy)
        self._torch_type = functools.cache(lambda dtype: getattr(self._torch, dtype.name))

    @staticmethod
    def _to_numpy(dtype: Any) -> np.dtype:
        name = str(dtype).removeprefix("torch.")
        if not hasattr(np, name):
            raise DataError(f"The array cannot be pooled: its type is {name}. Convert it to float32 first.")
        return np.dtype(name)

    def describe(self, array: Any) -> Described:
        # PyTorch's interface names no stream, and is slow to build.
        if array.is_conj() or array.is_neg():
            raise DataError("The tensor is a lazy view. Call resolve_conj() and resolve_neg() on it first.")
        ordinal = array.get_device()
        layout = Layout(tuple(array.shape), array.stride(), self._numpy_type(array.dtype), ordinal)
        stream = self._torch.cuda.current_stream(ordinal).cuda_stream
        return Described(layout, array.data_ptr(), stream or _DEFAULT_STREAM)

    def empty(self, layout: Layout, like: Any, stream: int) -> tuple[Any, int]:
        try:
            array = like.new_empty_strided(layout.shape, layout.pitches, dtype=self._torch_type(layout.dtype))
        except self._torch.cuda.OutOfMemoryError:
            raise _out_of_memory(layout) from None
        return array, array.data_ptr()


class _CuPy(Library):
    def ordinal(self, array: Any, address: int) -> int:
        return array.device.id

    def empty(self, layout: Layout, like: Any, stream: int) -> tuple[Any, int]:
        cupy = sys.modules["cupy"]
        try:
            with like.device:
                memory = cupy.empty(layout.shape, layout.dtype).data
                return cupy.ndarray(layout.shape, layout.dtype, memory, _byte_strides(layout)), memory.ptr
        except MemoryError:
            raise _out_of_memory(layout) from None


class _Numba(Library):
    """Also for arrays of any other library, each of which can take a Numba array without a copy."""

    frees_in_stream_order = False

    def empty(self, layout: Layout, like: Any, stream: int) -> tuple[Any, int]:
        from numba import cuda

        with cuda.gpus[layout.ordinal]:
            own_stream = 0 if stream == _DEFAULT_STREAM else cuda.external_stream(stream)
            array = cuda.device_array(layout.shape, layout.dtype, _byte_strides(layout), stream=own_stream)
        return array, array.__cuda_array_interface__["data"][0]


def library_of(array: Any) -> Library:
    kind: Any = type(array)
    return _library_of_type(kind)


@functools.cache
def _library_of_type(kind: type) -> Library:
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    return _Torch() if "torch" in packages else _CuPy() if "cupy" in packages else _Numba()
