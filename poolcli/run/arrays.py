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
from poolcli.model.volume import Volume
from poolcli.model.window import input_region
from poolcli.plan.plan import Plan
from poolcli.run.threads import run_together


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


def run_on_arrays(plan: Plan, arrays: Sequence[np.ndarray], device: str, threads: int) -> np.ndarray:
    """The output, in the memory order of the first input."""
    step, order = make_step(plan.operation, device), plan.input.order
    needed = [
        (array.transpose(order), reaches)
        for array, reaches in zip(arrays, step.reaches, strict=True)
        if reaches
    ]
    out = np.empty(step.shape, step.dtype)
    grid = Grid(step.shape, step.share(threads), tuple(range(out.ndim)))
    numbers, total, stopped = itertools.count(), grid.count, threading.Event()

    def work() -> None:
        while (number := next(numbers)) < total and not stopped.is_set():
            region = grid.region(number)
            step.compute(
                [array[input_region(reaches, region)] for array, reaches in needed], out[region], region
            )
        scratch.trim(TILE_BYTES)

    run_together(work, min(threads, total), stopped.set)
    return out.transpose(np.argsort(order))
