"""brainstate's pooling layers and MatConvNet's vl_nnpool, with their own defaults and argument forms."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from poolcli import api
from poolcli.errors import ArgumentError, DataError, UsageError
from poolcli.model.arguments import choice, parse_shape, whole_number
from poolcli.model.volume import Volume
from poolcli.options import parse_options
from poolcli.plan.levels import plan_pooling
from poolcli.run.arrays import as_array

__all__ = ["AvgPool1d", "AvgPool2d", "AvgPool3d", "MaxPool1d", "MaxPool2d", "MaxPool3d", "vl_nnpool"]

Size = int | Sequence[int]
Padding = str | int | Sequence[int] | Sequence[Sequence[int]]

_PROBE_BATCH = 128  # brainstate finds out_size by putting this many in front of in_size.


def _described(array: Any) -> tuple[Any, tuple[int, ...], np.dtype | None]:
    """The array, its shape, and its type if that is bool or an integer. Another library's is left untouched."""
    if hasattr(array, "is_floating_point"):  # A tensor's type may have no match in NumPy.
        is_whole = not (array.is_floating_point() or array.is_complex())
        return array, array.shape, np.dtype(str(array.dtype).removeprefix("torch.")) if is_whole else None
    if interface := getattr(array, "__cuda_array_interface__", None):
        shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    else:
        array = array if hasattr(array, "__dask_graph__") else as_array(array)  # A DataArray has it too.
        shape, dtype = array.shape, array.dtype
    return array, shape, dtype if dtype.kind in "biu" else None


def _per_axis(given: Any, name: str, count: int, least: int = 1) -> tuple[int, ...]:
    if isinstance(given, numbers.Integral):
        given = (given,) * count
    if not isinstance(given, tuple | list) or not all(isinstance(each, numbers.Integral) for each in given):
        raise ArgumentError(f"{name} takes an int or a tuple of {count} ints, not {given!r}.")
    if len(given) != count:
        raise UsageError(f"{name} takes {count} int{'s' * (count > 1)}, not {len(given)}.")
    return tuple(whole_number(each, name, least) for each in given)


def _layer_padding(given: Any, count: int) -> str | tuple[tuple[int, ...], ...]:
    if isinstance(given, str):
        if given not in ("SAME", "VALID"):
            raise UsageError(f"padding takes the word 'SAME' or 'VALID', not {given!r}.")
        return given
    if not isinstance(given, tuple | list) or not all(isinstance(each, tuple | list) for each in given):
        return tuple((each, each) for each in _per_axis(given, "padding", count, least=0))
    if len(given) not in (1, count):
        raise UsageError(f"padding takes one (low, high) pair or {count}, not {len(given)}.")
    return tuple(_per_axis(pair, "A padding pair", 2, least=0) for pair in given) * (count // len(given))


class _Layer:
    """Pools the last `pool_dim` axes other than the channel axis. Any axes before them are batch axes.

    Parameters
    ----------
    kernel_size : int or sequence of int
        The window's size, for all pooled axes or for each.
    stride : int or sequence of int, optional
        The step between windows. None is the kernel's size.
    padding : str, int or sequence
        "VALID", "SAME", an int, an int per axis, a (low, high) pair per axis, or a list of one pair.
    channel_axis : int or None
        The axis that is set aside.
    name : str, optional
        Kept as an attribute.
    in_size : sequence of int, optional
        The input's shape without its batch axis. It sets `out_size`.
    """

    pool_dim: ClassVar[int]
    _method: ClassVar[str]

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Padding = "VALID",
        channel_axis: int | None = -1,
        name: str | None = None,
        in_size: Sequence[int] | None = None,
    ) -> None:
        self.kernel_size = _per_axis(kernel_size, "kernel_size", self.pool_dim)
        self.stride = self.kernel_size if stride is None else _per_axis(stride, "stride", self.pool_dim)
        self.padding = _layer_padding(padding, self.pool_dim)
        if not isinstance(channel_axis, int | np.integer | None):
            raise ArgumentError(f"channel_axis takes an int or None, not {channel_axis!r}.")
        self.channel_axis = channel_axis
        self.name = name
        self.in_size: tuple[int, ...] | None = None
        self.out_size: tuple[int, ...] | None = None
        if in_size is not None:
            self.in_size = parse_shape(in_size, "in_size")
            batch = Volume.plain((_PROBE_BATCH, *self.in_size), np.dtype("float32"))
            options = parse_options("pool", self._method, self._options(batch.ndim), "arrays")
            self.out_size = plan_pooling(batch, options).output.shape[1:]

    def _options(self, ndim: int) -> dict[str, Any]:
        least = self.pool_dim + (self.channel_axis is not None)
        if ndim < least:
            raise DataError(f"{type(self).__name__} needs an input with {least} axes or more, not {ndim}.")
        if not -ndim <= (self.channel_axis or 0) < ndim:
            raise DataError(f"channel_axis {self.channel_axis} is out of range for {ndim} axes.")
        axes = "n" * (ndim - least) + "zyx"[-self.pool_dim :]
        if self.channel_axis is not None:
            channel = self.channel_axis % ndim
            axes = f"{axes[:channel]}c{axes[channel:]}"
        return {"kernel": self.kernel_size, "stride": self.stride, "padding": self.padding, "axes": axes}

    def update(self, x: Any) -> Any:
        x, shape, dtype = _described(x)
        # brainstate divides, so a mean of integers is not rounded.
        result_type = None
        if self._method == "avg" and dtype is not None and dtype.kind in "iu":
            result_type = np.promote_types(dtype, "float32")
        return api.pool(x, self._method, dtype=result_type, **self._options(len(shape)))

    def __call__(self, x: Any) -> Any:
        return self.update(x)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(kernel_size={self.kernel_size}, stride={self.stride}, "
            f"padding={self.padding!r}, channel_axis={self.channel_axis})"
        )


class _AvgPool(_Layer):
    _method = "avg"

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = 1,
        padding: Padding = "VALID",
        channel_axis: int | None = -1,
        name: str | None = None,
        in_size: Sequence[int] | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, channel_axis, name, in_size)


class _MaxPool(_Layer):
    """With `return_indices`, it also gives each winner's flat index in the whole input, in C order."""

    _method = "max"

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Padding = "VALID",
        channel_axis: int | None = -1,
        name: str | None = None,
        in_size: Sequence[int] | None = None,
        *,
        return_indices: bool = False,
    ) -> None:
        if isinstance(name, bool):  # brainstate has return_indices in this place.
            raise ArgumentError(f"name takes text. For indices, give return_indices={name} by its keyword.")
        super().__init__(kernel_size, stride, padding, channel_axis, name, in_size)
        self.return_indices = return_indices

    def update(self, x: Any) -> Any:
        if not self.return_indices:
            return super().update(x)
        x, shape, _ = _described(x)
        is_tensor = hasattr(x, "new_tensor")
        if not is_tensor and hasattr(x, "__cuda_array_interface__"):
            raise UsageError("On the GPU, a layer gives indices only for a tensor. Use poolcli.pool.")
        options = self._options(ndim := len(shape))
        y, indices = api.pool(x, self._method, return_indices=True, **options)
        flat = indices * 0
        for axis in reversed(range(ndim)):
            if options["axes"][axis] in "zyx":
                indices, place = indices // shape[axis], indices % shape[axis]
            else:
                place = np.arange(shape[axis]).reshape([-1] + [1] * (ndim - 1 - axis))
                place = indices.new_tensor(place) if is_tensor else place
            flat = flat + place * math.prod(shape[axis + 1 :])
        if hasattr(flat, "attrs"):  # They say that it counts over the pooled axes only.
            flat.attrs = {}
        return y, flat if is_tensor or math.prod(shape) > 2**31 else flat.astype(np.int32)


class AvgPool1d(_AvgPool):
    """The mean over (..., L, C). The stride defaults to 1, and padding is never counted."""

    pool_dim = 1


class AvgPool2d(_AvgPool):
    """The mean over (..., H, W, C). The stride defaults to 1, and padding is never counted."""

    pool_dim = 2


class AvgPool3d(_AvgPool):
    """The mean over (..., D, H, W, C). The stride defaults to 1, and padding is never counted."""

    pool_dim = 3


class MaxPool1d(_MaxPool):
    """The maximum over (..., L, C). The stride defaults to the kernel."""

    pool_dim = 1


class MaxPool2d(_MaxPool):
    """The maximum over (..., H, W, C). The stride defaults to the kernel."""

    pool_dim = 2


class MaxPool3d(_MaxPool):
    """The maximum over (..., D, H, W, C). The stride defaults to the kernel."""

    pool_dim = 3


def _matlab_vector(given: Any, name: str, count: int, least: int = 1) -> list[int]:
    """One number or `count` of them. MATLAB's numbers are doubles, so 2.0 is as good as 2."""
    values = np.asarray(given, object).ravel().tolist()
    if len(values) not in (1, count):
        raise UsageError(f"{name} takes 1 or {count} numbers, not {len(values)}.")
    values = [
        int(each) if isinstance(each, float | np.floating) and each % 1 == 0 else each for each in values
    ]
    return [whole_number(each, name, least) for each in values] * (count // len(values))


def _with_axes(array: np.ndarray, ndim: int) -> np.ndarray:
    """To MATLAB, trailing axes of length 1 are no axes."""
    if any(length != 1 for length in array.shape[ndim:]):
        return array
    return array.reshape((array.shape + (1,) * ndim)[:ndim])


def vl_nnpool(
    x: Any,
    pool: Size,
    dzdy: Any = None,
    *,
    stride: Size = 1,
    pad: Size = 0,
    method: str = "max",
    device: str | None = None,
) -> Any:
    """MatConvNet's pooling, or its gradient.

    Parameters
    ----------
    x : array_like
        An H x W x D x N array; D and N may be absent. Integers are taken for doubles, as MATLAB reads them.
    pool, stride : int or sequence of int
        A number, or [height, width].
    dzdy : array_like, optional
        The gradient at the output.
    pad : int or sequence of int
        A number, or [top, bottom, left, right].
    method : str
        "max" or "avg".
    device : str, optional
        "cpu" or "cuda".

    Returns
    -------
    ndarray
        Y, or DZDX if `dzdy` is given.
    """
    method = choice(method, ("max", "avg"), "method")
    top, bottom, left, right = _matlab_vector(pad, "pad", 4, least=0)
    x, shape, dtype = _described(x)
    if not 2 <= len(shape) <= 4:
        raise DataError(f"vl_nnpool takes an H x W x D x N array with 2 to 4 axes, not the shape {shape}.")
    options: dict[str, Any] = {
        "preset": "matconvnet",
        "kernel": _matlab_vector(pool, "pool", 2),
        "stride": _matlab_vector(stride, "stride", 2),
        "padding": ((top, bottom), (left, right)),
        "device": device,
    }
    if dzdy is not None:
        dzdy, _, dtype = _described(dzdy)
        dzdy = _with_axes(dzdy, len(shape)) if isinstance(dzdy, np.ndarray) else dzdy
    options["dtype"] = None if dtype is None else "float64"
    return api.pool(x, method, **options) if dzdy is None else api.pool_backward(x, dzdy, method, **options)
