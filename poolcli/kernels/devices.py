"""The step for an operation on a device. A device's package is imported only when it is used."""

from __future__ import annotations

from poolcli.model.operation import Operation
from poolcli.model.step import Step


def make_step(operation: Operation, device: str) -> Step:
    """Raises a DataError if the device does not support the operation."""
    if device == "cuda":
        from poolcli.kernels.cuda.steps import make_step as make
    else:
        from poolcli.kernels.cpu.steps import make_step as make
    return make(operation)
