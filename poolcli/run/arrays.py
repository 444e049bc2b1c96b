"""Runs a plan on arrays in memory. Blocks are views; only a strided input is copied, a tile at a time."""

from __future__ import annotations

import functools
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
from poolcli.model.volume import Shape, Volume, whole
from poolcli.model.window import input_region
from poolcli.options import Options
from poolcli.plan.plan import Input, Level
from poolcli.run.calls import MOST_PREPARED, Call, Outcome
from poolcli.run.labels import with_values
from poolcli.run.planning import Form, plan_call, settled, volume_of
from poolcli.run.threads import choose_threads, run_together


class Job:
    """A level that is ready to run, on any arrays of its volumes' shapes and types."""

    def __init__(self, level: Level, options: Options) -> None:
        self.level, self.options = level, options
        self.step = step = make_step(level.operation, options.device)
        self.types = [result.dtype for result in step.results]
        self.shown = tuple(np.argsort(level.order).tolist())
        """The step's axis behind each of a result's."""
        self._cut = (*(level.crop or [...]), *[None] * (level.output.ndim - level.input.ndim))
        self._whole, self._is_small = whole(step.shape), step.share(threads=2) == step.shape

    def moved(self, arrays: Sequence[Any]) -> list[Any]:
        """The arrays with the step's axes."""
        first, *others = [array.transpose(self.level.input.order) for array in arrays]
        return [first[self._cut], *others]

    def run(self, arrays: Sequence[np.ndarray], threads: int | None = None) -> Outcome:
        """The results are in the memory order of the first volume. `threads` is a default for the option."""
        step, inputs = self.step, self.moved(arrays)
        if self._is_small:
            outs = _allocate(step.shape, self.types)
            step.fill([*itertools.compress(inputs, step.reaches)], outs, self._whole)
            scratch.trim(TILE_BYTES)
        else:
            outs = run_step(step, inputs, self.options.threads or threads)
        return Outcome([out.transpose(self.shown) for out in outs], self.level.warnings)


def _allocate(shape: Shape, types: Sequence[np.dtype]) -> list[np.ndarray]:
    try:
        return [np.empty(shape, dtype) for dtype in types]
    except ValueError:
        raise DataError(f"An output of the shape {shape} is too large for any array.") from None


def run_step(step: Step, arrays: Sequence[np.ndarray], threads: int | None) -> list[np.ndarray]:
    """Its outputs, from its whole inputs. All are in storage order."""
    needed = [(array, reaches) for array, reaches in zip(arrays, step.reaches, strict=True) if reaches]
    outs = _allocate(step.shape, [result.dtype for result in step.results])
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


def is_on_gpu(array: Any) -> bool:
    # A tensor's interface is slow to build, and raises if the tensor requires a gradient.
    return getattr(array, "is_cuda", None) is True or hasattr(array, "__cuda_array_interface__")


def as_array(given: Any) -> np.ndarray:
    if hasattr(given, "filled") and np.any(getattr(given, "mask", False)):
        raise DataError(
            "A mask is not honoured. Fill the array with NaN or a value, and use nan='omit' or ignore=."
        )
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"This {type(given).__name__} is no array: {one_line(str(error))}") from error
    if array.ndim == 0 and not isinstance(given, np.ndarray):
        raise DataError(f"An array is needed, not a {type(given).__name__}. For a file, use pool_file.")
    return array


def host_array(given: Any) -> tuple[np.ndarray, Volume]:
    array = as_array(given)
    return array, volume_of(array.shape, array.dtype, array.strides)


def plan_job(call: Call, volumes: Sequence[Volume], x: np.ndarray | None = None) -> Job:
    """`x` is needed if the call finds labels."""
    options = with_values(call.options, Input(volumes[0]), x)
    return Job(plan_call(call, volumes, options), options)


@functools.lru_cache(MOST_PREPARED)
def prepare(call: Call, *forms: Form) -> Job:
    """For arrays of these shapes, types and strides."""
    return plan_job(call, [volume_of(*form) for form in forms])


def run_on_arrays(call: Call, given: Sequence[Any], threads: int | None = None) -> Outcome:
    arrays = [*map(as_array, given)]
    forms = [(array.shape, array.dtype, array.strides) for array in arrays]
    if call.task == "unpool":
        call = settled(call, forms, lambda: arrays[0])
    job = plan_job(call, [volume_of(*forms[0])], arrays[0]) if call.finds_labels else prepare(call, *forms)
    return job.run(arrays, threads)
