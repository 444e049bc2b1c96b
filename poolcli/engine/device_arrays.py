"""Runs a request on arrays that are already on the GPU. The result stays there."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from poolcli.engine.devices import choose_device
from poolcli.errors import DataError, UsageError
from poolcli.kernels.cuda.gpu import Gpu, open_gpu
from poolcli.kernels.cuda.libraries import Described, Layout, library_of
from poolcli.kernels.cuda.program import dense_pitches
from poolcli.kernels.cuda.resident import ResidentRun
from poolcli.planning.plan import plan_gradient, plan_pooling
from poolcli.planning.request import Request
from poolcli.planning.volume import Volume


class _Prepared(NamedTuple):
    gpu: Gpu
    run: ResidentRun
    result: Layout
    workspace: Layout | None
    warnings: tuple[str, ...]


def run_on_device_arrays(
    given: Sequence[Any], request: Request, device: str | None
) -> tuple[Any, tuple[str, ...]]:
    """The output, in the library, memory order and stream of the first array; and the plan's warnings."""
    if device is not None and choose_device(device) != "cuda":
        raise UsageError(
            "The array is on the GPU, but device='cpu'. Copy it to the host, or leave device out."
        )
    first, library = given[0], library_of(given[0])
    arrays = [_describe(array) for array in given]
    gpu, run, result_layout, workspace_layout, warnings = _prepare(request, *[each.layout for each in arrays])
    stream, other_stream = arrays[0].stream, arrays[-1].stream
    result, address = library.empty(result_layout, first, stream)
    workspace, workspace_address = (
        library.empty(workspace_layout, first, stream) if workspace_layout else (None, 0)
    )
    with gpu:
        if other_stream != stream:
            gpu.follow(stream, other_stream)
        run.queue((arrays[0].address, arrays[-1].address, address, workspace_address), stream)
        if other_stream != stream:
            gpu.follow(other_stream, stream)  # Or later work there could overwrite DZDY too soon.
        if not library.frees_in_stream_order:
            gpu.synchronize(stream)
    del workspace
    return result, warnings


def _describe(array: Any) -> Described:
    # PyTorch has a quicker answer than building its interface.
    is_on_gpu = getattr(array, "is_cuda", None) or hasattr(array, "__cuda_array_interface__")
    if not is_on_gpu:
        raise UsageError("One of X and DZDY is on the GPU and the other is not. Move one of them.")
    return library_of(array).describe(array)


@functools.lru_cache(maxsize=256)
def _prepare(request: Request, *layouts: Layout) -> _Prepared:
    """Planning takes longer than most kernels, so it is done once for each request and layout."""
    ordinal = layouts[0].ordinal
    if layouts[-1].ordinal != ordinal:
        raise UsageError("X and DZDY are on different GPUs. Move one of them.")
    gpu, volumes = open_gpu(ordinal), [_volume(layout) for layout in layouts]
    plan = (
        plan_gradient(volumes[0], volumes[1], request) if volumes[1:] else plan_pooling(volumes[0], request)
    )
    run = ResidentRun(gpu, plan.operation, [plan.input.to_storage(layout.pitches) for layout in layouts])
    stored_pitches = dense_pitches(run.shape)
    pitches = tuple(stored_pitches[plan.input.order.index(axis)] for axis in range(len(run.shape)))
    result = Layout(plan.output.shape, pitches, plan.operation.result_type, ordinal)
    workspace = Layout((run.workspace_bytes,), (1,), np.dtype("uint8"), ordinal)
    return _Prepared(gpu, run, result, workspace if run.workspace_bytes else None, plan.warnings)


def _volume(layout: Layout) -> Volume:
    volume = Volume.strided(layout.shape, layout.dtype, layout.pitches)
    if volume.defect:
        raise DataError(f"The array cannot be pooled: {volume.defect}")
    return volume
