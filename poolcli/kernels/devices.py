"""The step for an operation on a device. A device's package is imported only when it is used."""

from __future__ import annotations

import functools
from dataclasses import replace

from poolcli.kernels.converting import CopyStep, ReplacingStep
from poolcli.kernels.wrapping import FractionsStep, PlacedStep
from poolcli.model.cascade import Cascade
from poolcli.model.operation import Copy, Operation, Unpooling
from poolcli.model.step import Step

_copy_step = functools.lru_cache(maxsize=32)(CopyStep)


@functools.lru_cache(maxsize=32)
def _cascade_step(cascade: Cascade, device: str) -> Step:
    from poolcli.kernels.cascade import CascadeStep

    return CascadeStep(cascade, lambda part: make_step(part, device))


def make_step(operation: Operation | Copy | Cascade | Unpooling, device: str) -> Step:
    """Raises a DataError if the device does not support the operation."""
    if isinstance(operation, Copy):
        return _copy_step(operation)
    if isinstance(operation, Cascade):
        return _cascade_step(operation, device)
    if isinstance(operation, Unpooling):  # Arrays on the host are unpooled there.
        from poolcli.kernels.cpu.scatter import UnpoolStep

        return UnpoolStep(operation)
    if operation.placing:
        return PlacedStep(make_step(replace(operation, placing=None), device), operation)
    encoding = operation.encoding
    if encoding.ignore is not None and encoding.also_ignore is not None:
        step = make_step(replace(operation, encoding=replace(encoding, also_ignore=None)), device)
        return ReplacingStep(step, encoding.also_ignore, encoding.ignore)
    if operation.labels:
        return FractionsStep(operation, lambda mean: make_step(mean, device))
    if device == "cuda":
        from poolcli.kernels.cuda.steps import make_step as make
    else:
        from poolcli.kernels.cpu.steps import make_step as make
    if operation.colour_axis is None:
        return make(operation)
    from poolcli.kernels.colours import ColourStep

    return ColourStep(operation, make)
