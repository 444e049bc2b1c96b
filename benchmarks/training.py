"""What a training loop asks: a call on a small patch, and a pooling's two passes on tensors."""

from __future__ import annotations

import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import poolcli
from benchmarks import volumes
from benchmarks.timing import OURS, Table, milliseconds, race, race_calls

BATCH = (2, 16, 96, 96, 96)
LAYOUTS = {"": torch.contiguous_format, ", channels last": torch.channels_last_3d}
POOLINGS = {
    OURS: partial(poolcli.pool, method="max", kernel=3, stride=2),
    "PyTorch": partial(torch.nn.functional.max_pool3d, kernel_size=3, stride=2),
}
_CALLS = 300


def _row(label: str, times: dict[str, float], shown: Callable[[float], str] = milliseconds) -> list[str]:
    ours = times.pop(OURS)
    ((name, theirs),) = times.items()
    return [label, shown(ours), f"{shown(theirs)}, {name}", f"{theirs / ours:.1f}x"]


def _patch() -> list[str]:
    x = volumes.scan((16, 16, 16), "float32")
    calls = {
        OURS: lambda: poolcli.pool(x, "avg", factor=2),
        "NumPy's reshape and mean": lambda: x.reshape(8, 2, 8, 2, 8, 2).mean(axis=(1, 3, 5)),
    }
    np.testing.assert_allclose(*(call() for call in calls.values()), rtol=1e-6)
    times = race({name: partial(timeit.timeit, call, number=_CALLS) for name, call in calls.items()}, 15)
    return _row("avg 2 on a 16x16x16 array", times, lambda seconds: f"{seconds / _CALLS * 1e6:.0f} µs")


def _passes(suffix: str, layout: Any) -> list[list[str]]:
    x = torch.from_numpy(volumes.scan(BATCH, "float32")).contiguous(memory_format=layout).requires_grad_()
    pooled = {name: pooling(x) for name, pooling in POOLINGS.items()}
    dzdy = torch.rand_like(pooled["PyTorch"])

    def backward(y: Any) -> Any:
        return torch.autograd.grad(y, x, dzdy, retain_graph=True)[0]

    assert torch.equal(*pooled.values())
    torch.testing.assert_close(*map(backward, pooled.values()))
    both = {name: lambda pooling=pooling: backward(pooling(x)) for name, pooling in POOLINGS.items()}
    alone = {name: partial(backward, y) for name, y in pooled.items()}
    return [
        _row(f"forward and backward{suffix}", race_calls(both, 5)),
        _row(f"backward alone{suffix}", race_calls(alone, 7)),
    ]


def training(folder: Path) -> dict[str, Table]:
    rows = [_patch(), *(row for layout in LAYOUTS.items() for row in _passes(*layout))]
    return {"training": Table(["Case", OURS, "Peer", "Speed-up"], rows)}
