"""The Python interface. Keywords are the command's long options, with underscores."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from poolcli.errors import PoolWarning
from poolcli.model.units import parse_bytes
from poolcli.plan.plan import plan_gradient, plan_pooling
from poolcli.plan.request import make_request
from poolcli.plan.values import ArgumentError, parse_shape
from poolcli.run.arrays import host_array, run_on_arrays
from poolcli.run.devices import choose_device
from poolcli.run.files import Order, explain_shape, run_files
from poolcli.run.report import Report
from poolcli.run.threads import choose_threads

if TYPE_CHECKING:
    from poolcli.keywords import ArrayOptions, FileOptions, PathLike, PyramidOptions

__all__ = ["Report", "explain", "pool", "pool_backward", "pool_file", "pyramid"]


def pool(x: Any, method: str = "max", **options: Unpack[ArrayOptions]) -> Any:
    """Pool an array, and return a new one in the same memory order.

    >>> pool(volume, "avg", kernel=(3, 2, 2), stride=2, axes="zyx")

    Give one of `kernel`, `factor` and `size`. The other options are `stride`, `padding`, `dilation`, `ceil`,
    `count_pad`, `axes`, `channel_axis`, `dims`, `dtype`, `nan`, `ignore`, `power`, `percent`, `preset`,
    `threads` and `device`. An array on the GPU is pooled there and stays there.
    """
    return _on_arrays([x], method, {**options})


def pool_backward(x: Any, dzdy: Any, method: str = "max", **options: Unpack[ArrayOptions]) -> Any:
    """The gradient with respect to `x`, given `dzdy` of the shape that `pool` gives with these options.

    It also takes `tie_order`: "c" or "f", the order in which the first of equal extremes is found.
    """
    return _on_arrays([x, dzdy], method, {**options})


def pool_file(
    input: PathLike,
    output: PathLike,
    method: str = "max",
    *,
    explain: bool = False,
    **options: Unpack[FileOptions],
) -> Report:
    """Pool one file into another in bounded memory, and return the report that --json prints.

    Besides `pool`'s options it takes `memory`, `force`, `skip_existing`, `dataset`, `series`, `spacing`,
    `unit`, `compress`, `chunks`, `shards`, `ngff`, `resume`, `scheduler`, `preview` and `explain`.
    """
    return _on_files(input, output, Order.to_pool(method, {**options}, explain=explain))


def pyramid(
    input: PathLike,
    output: PathLike,
    method: str | None = None,
    *,
    explain: bool = False,
    **options: Unpack[PyramidOptions],
) -> Report:
    """Write a multiscale OME-Zarr. The method defaults to avg, or to mode if the file says it holds labels.

    It takes `levels`, `factor`, `explain`, and the options of `pool_file` that do not shape a window.
    """
    return _on_files(input, output, Order.for_pyramid(method, {**options}, explain=explain))


def explain(
    input: PathLike | Sequence[int],
    method: str = "max",
    *,
    output: PathLike | None = None,
    **options: Unpack[FileOptions],
) -> Report:
    """The report that `pool_file` would give, from a file's header or from a shape (taken to be float32)."""
    order, target = (
        Order.to_pool(method, {**options}, explain=True),
        None if output is None else os.fspath(output),
    )
    if isinstance(input, str | os.PathLike):
        return run_files([os.fspath(input)], target, order)
    return explain_shape(parse_shape(input, "shape"), target, order)


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, PoolWarning, stacklevel=4)


def _on_files(source: PathLike, output: PathLike, order: Order) -> Report:
    for path in (source, output):
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"A path is needed, not a {type(path).__name__}. For an array, use pool.")
    report = run_files([os.fspath(source)], os.fspath(output), order)
    _warn(report.cautions)
    return report


@functools.cache
def _gpu_runner() -> Callable[..., tuple[Any, tuple[str, ...]]]:
    """Imported on first use, so that a CPU run loads nothing of CUDA, and only once, since calls are short."""
    from poolcli.run.device_arrays import run_on_device_arrays

    return run_on_device_arrays


def _on_arrays(given: list[Any], method: str, options: dict[str, Any]) -> Any:
    threads, device = options.pop("threads", None), options.pop("device", None)
    if (memory := options.pop("memory", None)) is not None:
        parse_bytes(memory)  # Accepted so that one set of options serves files too. Arrays need only scratch.
    for array in given:
        # A tensor's interface is slow to build, and raises if the tensor requires a gradient.
        if getattr(array, "is_cuda", None) is True or hasattr(array, "__cuda_array_interface__"):
            result, doubts = _gpu_runner()(given, method, options, device)
            _warn(doubts)
            return result
    request = make_request(method, **options)
    arrays, volumes = zip(*map(host_array, given), strict=True)
    plan = (
        plan_gradient(volumes[0], volumes[1], request) if volumes[1:] else plan_pooling(volumes[0], request)
    )
    _warn(plan.warnings)
    return run_on_arrays(plan, arrays, choose_device(device), choose_threads(threads))
