"""An operator on fake tensors: the shape, type and strides of its results. Lengths may be symbolic."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from poolcli.adapters.torch.keywords import is_empty_batch, request, with_a_sample
from poolcli.errors import DataError
from poolcli.model.volume import Shape
from poolcli.model.window import Sliding
from poolcli.options import Options
from poolcli.plan.plan import Level
from poolcli.plan.windows import counted
from poolcli.run.calls import Call, Task
from poolcli.run.messages import in_keywords
from poolcli.run.planning import Form, candidates_of, plan_call, volume_of

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_ANY_LENGTH = 2**20


@functools.cache
def numpy_type(dtype: Any) -> np.dtype:
    """That in which the kernels read such a tensor."""
    name = str(dtype).removeprefix("torch.").replace("bfloat16", "float32")
    if not hasattr(np, name):
        raise DataError(f"The tensor cannot be pooled: its type is {name}. Convert it to float32 first.")
    return np.dtype(name)


def strides_like(shape: Sequence[Any], like: Any) -> tuple[Any, ...]:
    """Those of a tensor with no gaps, in the memory order of `like`. Any further axis is the fastest."""
    order = [*range(like.ndim)]
    if not like.is_contiguous():
        is_last = like.ndim in _CHANNELS_LAST and like.is_contiguous(memory_format=_CHANNELS_LAST[like.ndim])
        order = [0, *order[2:], 1] if is_last else sorted(order, key=lambda axis: -like.stride(axis))
    strides, size = [1] * len(shape), 1
    for axis in reversed([*order, *range(like.ndim, len(shape))]):
        strides[axis], size = size, size * shape[axis]
    return tuple(strides)


def example(lengths: Sequence[Any]) -> Shape:
    """The values at which symbolic lengths were first seen."""
    return tuple(each if isinstance(each, int) else each.node.hint or _ANY_LENGTH for each in lengths)


def forms_of(tensors: Sequence[Any]) -> list[Form]:
    shapes = [example(each.shape) for each in tensors]
    if all(map(is_empty_batch, shapes)):
        shapes = [*map(with_a_sample, shapes)]
    return [
        (shape, numpy_type(each.dtype), example(each.stride()))
        for shape, each in zip(shapes, tensors, strict=True)
    ]


def plan(call: Call, tensors: Sequence[Any]) -> Level:
    forms = forms_of(tensors)
    if (
        call.task == "unpool"
    ):  # There are no indices to settle a doubt, but the result's shape is the same anyway.
        call = call.over(candidates_of(call, *forms).axes)
    return plan_call(call, [volume_of(*form) for form in forms])


def fake(task: Task, first: Any, second: Any, shape: Sequence[Any], method: str | None, text: str) -> Any:
    tensors = [first] if second is None else [first, second]
    with in_keywords():
        call, to_bfloat16, _ = request(task, tensors, example(shape), method, text)
        level = plan(
            Call(task, method, {**call.keywords, "values": 1}) if call.finds_labels else call, tensors
        )
    lengths, is_empty = [*level.output.shape], is_empty_batch(first.shape)
    if is_empty and (0 in level.pooled or call.finds_labels):
        raise DataError(f"The tensor cannot be pooled: its shape {tuple(first.shape)} has no voxels.")
    if shape and len(shape) == first.ndim:
        lengths = [*shape]
    elif task == "backward":
        lengths = [*first.shape]
    elif task == "unpool":
        pooled = dict(zip(level.pooled, shape or [lengths[axis] for axis in level.pooled], strict=True))
        lengths = [pooled.get(axis, length) for axis, length in enumerate(first.shape)]
    else:
        lengths[: first.ndim] = [
            _pooled_length(level, call.options, *each) for each in enumerate(first.shape)
        ]
    if is_empty:
        lengths[0] = 0
    if call.finds_labels:
        lengths[-1] = torch.library.get_ctx().new_dynamic_size(min=1)
    dtype = torch.bfloat16 if to_bfloat16 else getattr(torch, level.output.dtype.name)
    values = first.new_empty_strided(lengths, strides_like(lengths, first), dtype=dtype)
    if task == "indices":
        return values, first.new_empty_strided(lengths, values.stride(), dtype=torch.int64)
    return values


def _pooled_length(level: Level, options: Options, axis: int, length: Any) -> Any:
    """It stays symbolic where it can, so that other shapes need no new compilation."""
    window = level.windows[axis]
    if axis not in level.pooled and not options.region:
        return length
    if isinstance(window, Sliding) and not (options.region or level.grids):
        return counted(replace(window, length=length), options).count
    if not (options.size and axis in level.pooled):
        operator.index(length)  # The compiled code now holds for this length only.
    return level.output.shape[axis]
