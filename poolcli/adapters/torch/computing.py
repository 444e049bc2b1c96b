"""An operator on real tensors. The kernels read and write their memory where it lies."""

from __future__ import annotations

from typing import Any

import torch

from poolcli.adapters.torch.keywords import is_empty_batch, request
from poolcli.adapters.torch.shapes import fake, forms_of, numpy_type, strides_like
from poolcli.errors import DataError
from poolcli.model.volume import Shape
from poolcli.run.arrays import run_on_arrays
from poolcli.run.calls import Task
from poolcli.run.messages import in_keywords, warn
from poolcli.run.planning import settled

_DROPPED_BITS = 2**41 - 1
"""The low bits of a float64 that `_rounded` folds into one. The 12 that stay fit a float32, and exceed bfloat16's 8."""


def compute(task: Task, first: Any, second: Any, shape: Shape, method: str | None, text: str) -> Any:
    if is_empty_batch(first.shape):
        return fake(task, first, second, shape, method, text)
    tensors = [first] if second is None else [first, second]
    with in_keywords():
        call, to_bfloat16, must_fit = request(task, tensors, shape, method, text)
        arrays = [*map(_as_array, tensors)]
        if any(each.is_cuda for each in tensors):
            from poolcli.run.device_arrays import run_on_device_arrays

            if task == "unpool":
                call = settled(call, forms_of(tensors), lambda: first.cpu().numpy())
            (values, *indices), warnings = run_on_device_arrays(call, arrays)
        else:
            results, warnings = run_on_arrays(call, arrays, torch.get_num_threads())
            values, *indices = map(torch.from_numpy, results)
        values = _laid_out(_rounded(values, must_fit) if to_bfloat16 else values, first)
    warn(warnings)
    return (values, _laid_out(indices[0], first)) if indices else values


def _as_array(tensor: Any) -> Any:
    if not (tensor.is_cpu or tensor.is_cuda):
        raise DataError(f"poolcli does not run on {tensor.device.type}. Move the tensor to the CPU.")
    if tensor.layout != torch.strided:
        raise DataError("The tensor is sparse. Call to_dense() on it first.")
    numpy_type(tensor.dtype)
    tensor = tensor.detach().float() if tensor.dtype == torch.bfloat16 else tensor.detach()
    return tensor if tensor.is_cuda else tensor.numpy()


def _rounded(exact: Any, must_fit: bool) -> Any:
    """To bfloat16. PyTorch goes by way of float32, and so rounds twice unless the last digit is made sticky."""
    if exact.dtype == torch.float64:
        bits = exact.view(torch.int64)
        bits |= (bits & _DROPPED_BITS).add_(_DROPPED_BITS)
        bits &= ~_DROPPED_BITS
    result = exact.to(torch.bfloat16)
    if must_fit and (result.isinf() & exact.isfinite()).any():
        raise DataError("a result does not fit bfloat16. Choose another --dtype.")
    return result


def _laid_out(result: Any, like: Any) -> Any:
    """With the very strides that a fake result has. Only an axis of length 1 leaves room for others."""
    strides = strides_like(result.shape, like)
    if strides == result.stride():
        return result
    if any(
        own != wanted and length > 1
        for length, own, wanted in zip(result.shape, result.stride(), strides, strict=True)
    ):
        return result.new_empty_strided(result.shape, strides).copy_(result)
    return result.as_strided_(result.shape, strides)
