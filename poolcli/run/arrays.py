"""Runs a plan on arrays in memory. Blocks are views; only a strided input is copied, a tile at a time."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from poolcli.errors import DataError, one_line
from poolcli.kernels.devices import make_step
from poolcli.kernels.scratch import scratch
from poolcli.kernels.tiling import TILE_BYTES
from poolcli.model.grid import Grid
from poolcli.model.step import Step
from poolcli.model.volume import Volume
from poolcli.model.window import input_region
from poolcli.options import Options
from poolcli.plan.plan import Input, Plan
from poolcli.plan.planner import make_plan
from poolcli.run.labels import with_values
from poolcli.run.threads import choose_threads, run_together


def is_on_gpu(array: Any) -> bool:
    # A tensor's interface is slow to build, and raises if the tensor requires a gradient.
    return getattr(array, "is_cuda", None) is True or hasattr(array, "__cuda_array_interface__")


def host_array(given: Any) -> tuple[np.ndarray, Volume]:
    if hasattr(given, "filled") and np.any(getattr(given, "mask", False)):
        raise DataError(
            "A mask is not honoured. Fill the array with NaN or a value, and use nan='omit' or ignore=."
        )
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"This {type(given).__name__} is no array: {one_line(str(error))}") from error
    if array.ndim == 0 and not isinstance(given, np.ndarray):
        raise DataError(
            f"An array is needed, not a {type(given).__name__}. For a file use pool_file; "
            "for a nibabel image, np.asarray(image.dataobj)."
        )
    volume = Volume.strided(array.shape, array.dtype, array.strides)
    if volume.defect:
        raise DataError(f"The array cannot be pooled: {volume.defect}")
    return array, volume


def run_on_arrays(options: Options, given: Sequence[Any]) -> tuple[np.ndarray, tuple[str, ...]]:
    """The output, in the memory order of the first input; and any warnings."""
    arrays, volumes = zip(*map(host_array, given), strict=True)
    inputs = [*map(Input, volumes)]
    plan = make_plan(with_values(options, inputs[0], arrays[0]), inputs)
    return compute(plan, arrays), plan.levels[0].warnings


def compute(plan: Plan, arrays: Sequence[np.ndarray]) -> np.ndarray:
    (level,) = plan.levels
    step, order = make_step(level.operation, plan.options.device), level.order
    x, *others = (array.transpose(level.input.order) for array in arrays)
    x = x[(*(level.crop or [...]), *[None] * (len(order) - x.ndim))]
    return run_step(step, [x, *others], plan.options.threads)[0].transpose(np.argsort(order))


def run_step(step: Step, arrays: Sequence[np.ndarray], threads: int | None) -> list[np.ndarray]:
    """Its outputs, from its whole inputs. All are in storage order."""
    needed = [(array, reaches) for array, reaches in zip(arrays, step.reaches, strict=True) if reaches]
    try:
        outs = [np.empty(step.shape, result.dtype) for result in step.results]
    except ValueError:
        raise DataError(f"An output of the shape {step.shape} is too large for any array.") from None
    threads = choose_threads(threads)
    grid = Grid(step.shape, step.share(threads), tuple(range(len(step.shape))))
    numbers, total, stopped = itertools.count(), grid.count, threading.Event()

    def work() -> None:
        while (number := next(numbers)) < total and not stopped.is_set():
            region = grid.region(number)
            inputs = [array[input_region(reaches, region)] for array, reaches in needed]
            step.fill(inputs, [out[region] for out in outs], region)
        scratch.trim(TILE_BYTES)

    run_together(work, min(threads, total), stopped.set)
    return outs
