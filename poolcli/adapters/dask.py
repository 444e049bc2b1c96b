"""Dask arrays. The whole array is planned once, and each task computes one region of that plan's step."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Sequence
from operator import getitem
from typing import Any

import dask.array
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from poolcli.errors import DataError, UsageError
from poolcli.kernels.devices import make_step
from poolcli.kernels.scratch import scratch
from poolcli.kernels.tiling import TILE_BYTES
from poolcli.model.grid import relative
from poolcli.model.step import Step
from poolcli.model.volume import Region, Shape, Volume, region_shape
from poolcli.model.window import Reach, input_region
from poolcli.run.arrays import Job, as_array, plan_job
from poolcli.run.calls import Call, Outcome
from poolcli.run.planning import volume_of


def run(call: Call, given: Sequence[Any]) -> Outcome:
    arrays = [*map(as_lazy, given)]
    return build(plan_lazily(call, [volume_of(array.shape, array.dtype) for array in arrays]), call, arrays)


def as_lazy(given: Any) -> Any:
    if not dask.is_dask_collection(given):
        return dask.array.from_array(as_array(given))
    array = dask.array.asarray(given)
    if any(map(math.isnan, array.shape)):
        raise DataError(
            "The Dask array's chunks are of unknown size. Call compute_chunk_sizes() on it first."
        )
    return array


def plan_lazily(call: Call, volumes: Sequence[Volume]) -> Job:
    if call.finds_labels:
        raise UsageError("A lazy array's labels are not known yet. Name them, as with --values 1,2.")
    return plan_job(call, volumes)


def build(job: Job, call: Call, arrays: Sequence[Any]) -> Outcome:
    """Lazy results, with a chunk for each chunk of the first array in which some window starts."""
    step, moved = job.step, job.moved(arrays)
    spans = _output_spans(step, moved[0].chunks, like_first=call.task == "backward")
    needed = [(array, reaches) for array, reaches in zip(moved, step.reaches, strict=True) if reaches]
    work = job.level.operation, job.options.device, [array.dtype for array, _ in needed]
    name = f"poolcli-{tokenize(work, spans, [array.name for array, _ in needed])}"
    touched = [
        [_touched(*along) for along in zip(array.chunks, reaches, spans, strict=True)]
        for array, reaches in needed
    ]
    tasks = {}
    for place in itertools.product(*(range(len(along)) for along in spans)):
        found = [[*map(getitem, axes, place)] for axes in touched]
        held = [[[*along.values()] for along in axes] for axes in found]
        compute = functools.partial(_compute, *work, tuple(map(getitem, spans, place)), held)
        keys = (
            key
            for (array, _), axes in zip(needed, found, strict=True)
            for key in itertools.product([array.name], *axes)
        )
        tasks[name, *place] = Task((name, *place), compute, *map(TaskRef, keys))
    graph = HighLevelGraph.from_collections(name, tasks, [array for array, _ in needed])
    chunks = [region_shape(along) for along in spans]
    metas = [np.empty((0,) * len(spans), dtype) for dtype in job.types]
    computed = dask.array.Array(graph, name, chunks, meta=metas[0])
    results = [computed]
    if len(metas) > 1:
        results = [computed.map_blocks(_nth, at, meta=meta) for at, meta in enumerate(metas)]
    return Outcome([result.transpose(job.shown) for result in results], job.level.warnings)


def _edges(sizes: Shape) -> list[int]:
    return [0, *itertools.accumulate(sizes)]


def _output_spans(step: Step, chunks: Sequence[Shape], *, like_first: bool) -> list[tuple[slice, ...]]:
    spans = []
    for axis, length in enumerate(step.shape):
        cuts = _edges(chunks[axis])[:-1]
        if axis >= len(step.shape) - step.whole_axes:
            cuts = []
        elif not like_first and (reaches := step.reaches[0]):
            cuts = [_first_from(reaches[axis], cut) for cut in cuts]
        spans.append(tuple(itertools.starmap(slice, itertools.pairwise(sorted({0, *cuts, length})))))
    return spans


def _first_from(reach: Reach, start: int) -> int:
    """The first output that needs no input before `start`."""
    return bisect.bisect_left(range(reach.count), start, key=lambda at: reach.inputs(slice(at, at + 1)).start)


def _touched(sizes: Shape, reach: Reach, spans: Sequence[slice]) -> list[dict[int, slice]]:
    """Along one axis, for each span of outputs: the number of each chunk that it needs, and what that holds."""
    edges = _edges(sizes)
    return [
        {
            at: slice(*edges[at : at + 2])
            for at in range(bisect.bisect_right(edges, part.start) - 1, bisect.bisect_left(edges, part.stop))
        }
        for part in map(reach.inputs, spans)
    ]


def _compute(
    operation: Any,
    device: str,
    types: Sequence[np.dtype],
    region: Region,
    held: Sequence[Sequence[Sequence[slice]]],
    *chunks: Any,
) -> np.ndarray | list[np.ndarray]:
    """`held` has, for each needed input and each axis, the spans of its `chunks`."""
    step, remaining = make_step(operation, device), map(as_array, chunks)
    # A chunk need not have the type that its array claims.
    inputs = [
        _joined(
            [(part, np.asarray(next(remaining), dtype)) for part in itertools.product(*axes)],
            input_region(reaches, region),
        )
        for dtype, axes, reaches in zip(types, held, filter(None, step.reaches), strict=True)
    ]
    outs = [np.empty(region_shape(region), result.dtype) for result in step.results]
    step.fill(inputs, outs, region)
    scratch.trim(TILE_BYTES)
    return outs[0] if len(outs) == 1 else outs


def _joined(chunks: Sequence[tuple[Region, np.ndarray]], region: Region) -> np.ndarray:
    held, first = chunks[0]
    if len(chunks) == 1:
        return first[relative(region, held)]
    joined = np.empty(region_shape(region), first.dtype)
    for held, chunk in chunks:
        shared = tuple(
            slice(max(one.start, other.start), min(one.stop, other.stop))
            for one, other in zip(held, region, strict=True)
        )
        joined[relative(shared, region)] = chunk[relative(shared, held)]
    return joined


def _nth(outs: Sequence[np.ndarray], at: int) -> np.ndarray:
    return outs[at]
