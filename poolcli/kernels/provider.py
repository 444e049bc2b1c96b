"""The CPU's step for an operation."""

from __future__ import annotations

import functools
from collections.abc import Callable

from poolcli.kernels.forward import ComplexStep, PoolingStep
from poolcli.model.operation import Operation
from poolcli.model.step import Step


@functools.lru_cache(maxsize=32)
def make_step(operation: Operation) -> Step:
    if operation.upstream is None:
        return ComplexStep(operation) if operation.encoding.dtype.kind == "c" else PoolingStep(operation)
    from poolcli.kernels import gradients

    steps: dict[str, Callable[[Operation], Step]]
    steps = {"spread": gradients.SpreadStep, "winner": gradients.WinnerStep, "norm": gradients.NormStep}
    return steps[str(operation.method.gradient)](operation)
