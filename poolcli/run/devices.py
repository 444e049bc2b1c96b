"""Chooses the kernel provider."""

from __future__ import annotations

import os

from poolcli.model.operation import Operation
from poolcli.model.step import Step
from poolcli.plan.request import choice

DEVICES = ("cpu", "cuda")


def choose_device(given: str | None) -> str:
    if given is None:
        return choice(os.environ.get("POOLCLI_DEVICE") or "cpu", DEVICES, "POOLCLI_DEVICE")
    return choice(given, DEVICES, "--device")


def make_step(operation: Operation, device: str) -> Step:
    if device == "cuda":
        from poolcli.kernels.cuda.provider import make_step
    else:
        from poolcli.kernels.provider import make_step
    return make_step(operation)
