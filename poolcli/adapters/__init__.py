"""Gives back what was given: a tensor, a lazy array, a labelled array or an image.

An adapter is imported only when an object of its library is given, so that library is loaded already.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from poolcli.errors import DataError
from poolcli.model.arguments import parse_shape
from poolcli.run.arrays import is_on_gpu, run_on_arrays
from poolcli.run.calls import Call, Outcome, Task


def _is_a(given: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(given, getattr(sys.modules[module], name, ()))


def run(task: Task, arrays: Sequence[Any], method: str | None, keywords: dict[str, Any]) -> Outcome:
    """torch.compile traces this as far as a tensor's operator, so all before that is plain Python."""
    if type(arrays[0]) is type(arrays[-1]) is np.ndarray:  # On a small patch, the checks below would show.
        return run_on_arrays(Call(task, method, keywords), arrays)
    if (adapter := _adapter_of(arrays[0])) is not None:
        return adapter.run(task, arrays, method, keywords)
    return _run_plain(Call(task, method, keywords), arrays)


def unpool(y: Any, indices: Any, shape: Any, keywords: dict[str, Any]) -> Outcome:
    if (adapter := _adapter_of(y)) is not None:
        return adapter.unpool(y, indices, shape, keywords)
    return _run_plain(Call("unpool", "max", keywords, parse_shape(shape, "shape")), [indices, y])


def _adapter_of(array: Any) -> ModuleType | None:
    """For an array that has its own idea of its axes."""
    if _is_a(array, "torch", "Tensor"):
        from poolcli.adapters import torch

        return torch
    if _is_a(array, "xarray", "DataArray"):
        from poolcli.adapters import xarray

        return xarray
    if _is_a(array, "xarray", "Dataset"):
        raise DataError(
            "A Dataset holds many arrays. Pool each, as with dataset.map(poolcli.pool, factor=2)."
        )
    if _is_a(array, "nibabel.filebasedimages", "FileBasedImage"):
        from poolcli.adapters import nibabel

        return nibabel
    return None


def _run_plain(call: Call, arrays: Sequence[Any]) -> Outcome:
    if _is_a(arrays[0], "dask.array", "Array") or _is_a(arrays[-1], "dask.array", "Array"):
        from poolcli.adapters import dask

        return dask.run(call, arrays)
    if any(map(is_on_gpu, arrays)):
        from poolcli.run import device_arrays

        return device_arrays.run_on_device_arrays(call, arrays)
    return run_on_arrays(call, arrays)
