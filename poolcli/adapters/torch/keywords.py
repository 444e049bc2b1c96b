"""An operator takes no dict, so a call's keywords reach it as text."""

from __future__ import annotations

import ast
import functools
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch

from poolcli.model.arguments import parse_shape
from poolcli.model.volume import Shape
from poolcli.options import Options
from poolcli.run.calls import MOST_PREPARED, Call, Task

_TAGGED: dict[str, Callable[..., Any]] = {"float": float, "slice": slice, "fraction": Fraction}


class Request(NamedTuple):
    call: Call
    to_bfloat16: bool
    """NumPy has no such type, so the call asks for one that holds the exact result."""
    must_fit: bool


def as_text(value: Any) -> str:
    """A Python literal, whose tuples stand for the values of _TAGGED. torch.compile traces this."""
    if value is None or isinstance(value, bool):
        return f"{value}"
    if isinstance(value, int):
        return f"{operator.index(value)}"  # This makes a symbolic one a constant.
    if isinstance(value, float):
        return f"('float', '{float(value)}')"
    if isinstance(value, (torch.dtype, np.dtype, type)):
        return repr(value.__name__ if isinstance(value, type) else str(value).removeprefix("torch."))
    if isinstance(value, slice):
        return f"('slice', {as_text(value.start)}, {as_text(value.stop)}, {as_text(value.step)})"
    if isinstance(value, Fraction):
        return f"('fraction', {value.numerator}, {value.denominator})"
    if isinstance(value, Mapping):
        return "{" + ", ".join([f"{as_text(key)}: {as_text(each)}" for key, each in value.items()]) + "}"
    if isinstance(value, (np.ndarray, np.generic, torch.Tensor)):
        return as_text(value.tolist())
    if isinstance(value, Iterable) and not isinstance(value, str):
        return "[" + ", ".join([as_text(each) for each in value]) + "]"
    return repr(str(value))


def from_text(text: str) -> dict[str, Any]:
    def restored(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: restored(each) for key, each in value.items()}
        if isinstance(value, tuple):
            return _TAGGED[value[0]](*map(restored, value[1:]))
        return [*map(restored, value)] if isinstance(value, list) else value

    return restored(ast.literal_eval(text))


def is_empty_batch(shape: Sequence[Any]) -> bool:
    return len(shape) > 1 and isinstance(shape[0], int) and shape[0] == 0


def with_a_sample(shape: Sequence[int]) -> Shape:
    """No empty array has a plan, so an empty batch is planned as a batch of one."""
    return (1, *shape[1:]) if is_empty_batch(shape) else tuple(shape)


def request(
    task: Task, tensors: Sequence[Any], shape: Sequence[int], method: str | None, text: str
) -> Request:
    types, device = tuple(each.dtype for each in tensors), os.environ.get("POOLCLI_DEVICE")
    if len(shape) == tensors[0].ndim and is_empty_batch(tensors[0].shape):
        shape = with_a_sample(shape)
    return _request(task, types, tensors[0].ndim, tuple(shape), method, text, device)


@functools.lru_cache(MOST_PREPARED)
def _request(
    task: Task,
    types: tuple[Any, ...],
    ndim: int,
    shape: Shape,
    method: str | None,
    text: str,
    device: str | None,
) -> Request:
    keywords, lengths = from_text(text), parse_shape(shape, "shape") if shape else None
    to_bfloat16 = must_fit = keywords.get("dtype") == "bfloat16"
    if to_bfloat16:
        keywords["dtype"] = "float64"
    options = Call(task, method, keywords, lengths).options
    assert options.method
    if types[-1] == torch.bfloat16 and options.dtype is None and task != "fractions":
        is_gradient = options.command == "backward"
        to_bfloat16 = is_gradient or not options.method.grows
        if to_bfloat16 and (is_gradient or options.method.mixes_values):
            keywords["dtype"] = "float64"
    if types[0] == torch.bfloat16 and options.ignore is not None:
        keywords["ignore"] = torch.tensor(float(options.ignore), dtype=torch.bfloat16).item()
    if ndim >= 4 and not (options.axes or options.preset) and options.channel_axis is None:
        keywords["axes"] = _letters(ndim, options)
    return Request(Call(task, method, keywords, lengths), to_bfloat16, must_fit)


def _letters(ndim: int, options: Options) -> str:
    """N, C and then space. As in PyTorch, four axes lack the N if three are to be pooled."""
    if ndim > 4:
        return "nc".ljust(ndim - 3, "n") + "zyx"
    has_depth = 3 in (options.dims, len(options.shape or ())) or "z" in options.sizes.letters
    return "czyx" if has_depth else "ncyx"
