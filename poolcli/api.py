"""The Python interface."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

from poolcli.engine.arrays import host_array, run_on_arrays
from poolcli.engine.devices import choose_device
from poolcli.engine.threads import choose_threads
from poolcli.errors import PoolWarning
from poolcli.planning.plan import plan_gradient, plan_pooling
from poolcli.planning.request import make_request


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, PoolWarning, stacklevel=4)


def _on_arrays(given: list[Any], method: str, threads: int | None, device: str | None, options: Any) -> Any:
    request = make_request(method, **options)
    if any(hasattr(array, "__cuda_array_interface__") for array in given):
        from poolcli.engine.device_arrays import run_on_device_arrays

        result, doubts = run_on_device_arrays(given, request, device)
        _warn(doubts)
        return result
    arrays, volumes = zip(*map(host_array, given), strict=True)
    plan = (
        plan_gradient(volumes[0], volumes[1], request) if volumes[1:] else plan_pooling(volumes[0], request)
    )
    _warn(plan.warnings)
    return run_on_arrays(plan, arrays, choose_device(device), choose_threads(threads))


def pool(
    x: Any, method: str = "max", *, threads: int | None = None, device: str | None = None, **options: Any
) -> Any:
    return _on_arrays([x], method, threads, device, options)


def pool_backward(
    x: Any,
    dzdy: Any,
    method: str = "max",
    *,
    threads: int | None = None,
    device: str | None = None,
    **options: Any,
) -> Any:
    return _on_arrays([x, dzdy], method, threads, device, options)
