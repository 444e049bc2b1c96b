"""Chooses the kernel provider."""

from __future__ import annotations

import os

from poolcli.plan.request import choice

DEVICES = ("cpu", "cuda")


def choose_device(given: str | None) -> str:
    if given is None:
        return choice(os.environ.get("POOLCLI_DEVICE") or "cpu", DEVICES, "POOLCLI_DEVICE")
    return choice(given, DEVICES, "--device")
