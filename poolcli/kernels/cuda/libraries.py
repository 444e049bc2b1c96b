"""The libraries that own GPU arrays. Memory comes from their allocators, so they can reuse and account for it."""

from __future__ import annotations

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from poolcli.errors import DataError, ResourceError, UsageError
from poolcli.kernels.cuda.gpu import open_gpu
from poolcli.kernels.tiling import dense_pitches
from poolcli.model.volume import Shape

_DEFAULT_STREAM = 1


class Layout(NamedTuple):
    shape: Shape
    pitches: tuple[int, ...]
    dtype: np.dtype
    ordinal: int


Described = tuple[Hashable, int, int]
"""Something that is equal only for equal layouts, the array's address, and its stream."""


class Library(ABC):
    frees_in_stream_order: bool = True
    """Memory may be dropped while queued kernels still use it."""

    def layout(self, form: Any) -> Layout:
        """From the first of what `describe` gives."""
        return form

    def describe(self, array: Any) -> Described:
        if (interface := getattr(array, "__cuda_array_interface__", None)) is None:
            raise _on_the_host()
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
        return layout, address, interface.get("stream") or _DEFAULT_STREAM

    def ordinal(self, array: Any, address: int) -> int:
        gpu = open_gpu()
        with gpu:
            return gpu.ordinal_of(address) if address else 0

    @abstractmethod
    def empty(self, layout: Layout, like: Any, stream: int) -> tuple[Any, int]:
        """A new array with no gaps, for use on `stream`, and its address."""


def _on_the_host() -> UsageError:
    return UsageError("One of the two arrays is on the GPU and the other is not. Move one of them.")


def _out_of_memory(layout: Layout) -> ResourceError:
    return ResourceError(
        f"The GPU has no room for a {layout.dtype} array of {layout.shape}. Free some memory."
    )


def _byte_strides(layout: Layout) -> tuple[int, ...]:
    return tuple(pitch * layout.dtype.itemsize for pitch in layout.pitches)


class _Torch(Library):
    """PyTorch's interface names no stream, and is slow to build, so the tensor itself is asked."""

    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        self._torch_type = functools.cache(lambda dtype: getattr(torch, dtype.name))
        # PyTorch's own compiler uses the first, because the public way takes longer than a launch.
        self._current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None) or (
            lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream
        )

    def describe(self, array: Any) -> Described:
        if not array.is_cuda:
            raise _on_the_host()
        if array.is_conj() or array.is_neg():
            raise DataError("The tensor is a lazy view. Call resolve_conj() and resolve_neg() on it first.")
        ordinal = array.get_device()
        form = ordinal, array.shape, array.stride(), array.dtype
        return form, array.data_ptr(), self._current_stream(ordinal) or _DEFAULT_STREAM

    def layout(self, form: Any) -> Layout:
        ordinal, shape, pitches, dtype = form
        name = str(dtype).removeprefix("torch.")
        if not hasattr(np, name):
            raise DataError(f"The array cannot be pooled: its type is {name}. Convert it to float32 first.")
        return Layout(tuple(shape), pitches, np.dtype(name), ordinal)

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


def _new_library(kind: type) -> Library:
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    return _Torch() if "torch" in packages else _CuPy() if "cupy" in packages else _Numba()


library_of: Callable[[type], Library] = functools.cache(_new_library)
