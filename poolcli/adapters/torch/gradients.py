"""The operators' gradients. They are made of operators too, and so have gradients of their own."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from poolcli.adapters.torch.keywords import as_text, from_text, request
from poolcli.adapters.torch.shapes import plan
from poolcli.errors import DataError
from poolcli.options import methods_of
from poolcli.run.calls import MOST_PREPARED, Task

_operators = torch.ops.poolcli


def save(task: Task, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    first, _, ctx.shape, ctx.method, ctx.text = inputs
    ctx.set_materialize_grads(False)  # Or the indices would get a gradient of zeros.
    if task == "indices":
        first, ctx.shape = output[1], first.shape
    ctx.save_for_backward(first)


def differentiate(task: Task, ctx: Any, upstream: Any, *_: Any) -> tuple[Any, ...]:
    """One gradient for each of the operator's arguments."""
    gradients = [None] * 5
    if upstream is not None:
        at = 0 if task in ("pool", "indices", "fractions") else 1
        gradients[at] = _gradient(task, upstream, ctx.saved_tensors[0], ctx.shape, ctx.method, ctx.text)
    return tuple(gradients)


def _gradient(task: Task, upstream: Any, saved: Any, shape: Sequence[Any], method: str, text: str) -> Any:
    if task == "unpool":
        return _of_unpooling(upstream, saved, shape, text)
    if method not in (offered := methods_of("backward")):
        raise DataError(
            f"{method or task} has no gradient. Detach the tensor, or use one of {', '.join(offered)}."
        )
    text = _for_gradient(text)
    if task == "pool":
        return _operators.pool_backward(saved, upstream, [], method, text)
    if task == "indices":
        return _operators.backward_from_indices(saved, upstream, shape, method, text)

    # A gradient is linear in DZDY, so its own gradient is the pooling with the same weights.
    call = request("pool", [upstream], (), method, text).call
    options = call.options
    assert options.method
    if options.method.gradient == "winner":
        indices = (
            _operators.pool_with_indices(saved, None, [], method, text)[1] if task == "backward" else saved
        )
        return _gathered(upstream, indices, plan(call, [upstream]).pooled)
    if options.method.gradient == "norm" or options.ignore is not None or options.nan == "omit":
        raise DataError("There is no second derivative of lp, or of a pooling that skips voxels.")
    return _operators.pool(upstream, None, [], method, text)


@functools.lru_cache(MOST_PREPARED)
def _for_gradient(text: str) -> str:
    return as_text(from_text(text) | {"dtype": None, "fill": None})


def _of_unpooling(upstream: Any, indices: Any, shape: Sequence[Any], text: str) -> Any:
    """Of values with the same index, only the one that was kept has a gradient."""
    places = torch.arange(1, indices.numel() + 1, device=indices.device).view(indices.shape)
    kept = _operators.unpool(indices, places, shape, "max", text)  # 0 where no value went
    gradient = upstream.new_zeros(indices.numel() + 1).scatter(0, kept.flatten(), upstream.flatten())
    return gradient[1:].view(indices.shape)


def _gathered(values: Any, indices: Any, pooled: tuple[int, ...]) -> Any:
    last = tuple(range(-len(pooled), 0))
    moved = indices.movedim(pooled, last)
    taken = (
        values.movedim(pooled, last).flatten(last[0]).gather(-1, moved.flatten(last[0]).long().clamp(min=0))
    )
    return taken.view(moved.shape).where(moved >= 0, 0).movedim(last, pooled)
