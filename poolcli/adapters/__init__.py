"""Gives back what was given: a tensor, a lazy array, a labelled array or an image.

An adapter is imported only when an object of its library is given, so that library is loaded already.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from poolcli.errors import DataError
from poolcli.run.arrays import is_on_gpu, run_on_arrays
from poolcli.run.calls import Call, Outcome, Task


def _is_a(given: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(given, getattr(sys.modules[module], name, ()))


def run(task: Task, arrays: Sequence[Any], method: str | None, keywords: dict[str, Any]) -> Outcome:
    """torch.compile traces this as far as a tensor's operator, so all before that is plain Python."""
    lead = arrays[-1 if task == "unpool" else 0]
    if _is_a(lead, "torch", "Tensor"):
        from poolcli.adapters import torch

        return torch.run(task, arrays, method, keywords)
    if _is_a(lead, "xarray", "DataArray"):
        from poolcli.adapters import xarray

        return xarray.run(task, arrays, method, keywords)
    if _is_a(lead, "xarray", "Dataset"):
        raise DataError(
            "A Dataset holds many arrays. Pool each, as with dataset.map(poolcli.pool, factor=2)."
        )
    if _is_a(lead, "nibabel.filebasedimages", "FileBasedImage"):
        from poolcli.adapters import nibabel

        return nibabel.run(task, arrays, method, keywords)
    call = Call(task, method, keywords)
    if _is_a(arrays[0], "dask.array", "Array") or _is_a(arrays[-1], "dask.array", "Array"):
        from poolcli.adapters import dask

        return dask.run(call, arrays)
    if any(map(is_on_gpu, arrays)):
        from poolcli.run import device_arrays

        return device_arrays.run_on_device_arrays(call, arrays)
    return run_on_arrays(call, arrays)
