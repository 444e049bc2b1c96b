"""Runs a plan on arrays that are already on the GPU. The result stays there."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from poolcli.errors import UsageError
from poolcli.kernels.cuda.gpu import Gpu, open_gpu
from poolcli.kernels.cuda.libraries import Layout, Library, library_of
from poolcli.kernels.cuda.program import Buffer, View
from poolcli.kernels.cuda.steps import ResidentRun
from poolcli.kernels.tiling import dense_pitches
from poolcli.model.operation import Operation, Unpooling
from poolcli.run.calls import MOST_PREPARED, Call, Outcome
from poolcli.run.planning import plan_call, volume_of


class _Prepared(NamedTuple):
    gpu: Gpu
    run: ResidentRun
    results: Sequence[Layout]
    workspace: Layout | None
    warnings: tuple[str, ...]


def run_on_device_arrays(call: Call, given: Sequence[Any]) -> Outcome:
    """The results are in the library, memory order and stream of the first array."""
    if call.task == "fractions":
        raise UsageError("fractions takes no array on the GPU. Copy it to the host, for the CPU or for cuda.")
    if str(call.keywords.get("device")).lower() == "cpu":
        raise UsageError(
            "The array is on the GPU, but device='cpu'. Copy it to the host, or leave device out."
        )
    x, dzdy = given[0], given[-1]
    library, dzdy_library = library_of(type(x)), library_of(type(dzdy))
    form, x_address, stream = described = library.describe(x)
    dzdy_form, dzdy_address, dzdy_stream = described if dzdy is x else dzdy_library.describe(dzdy)
    forms = ((library, form), (dzdy_library, dzdy_form))[: len(given)]
    gpu, run, result_layouts, workspace_layout, warnings = _prepare(call, forms)
    results, addresses = zip(*[library.empty(layout, x, stream) for layout in result_layouts], strict=True)
    workspace, workspace_address = (
        library.empty(workspace_layout, x, stream) if workspace_layout else (None, 0)
    )
    with gpu:
        if dzdy_stream != stream:
            gpu.follow(stream, dzdy_stream)
        run.queue((x_address, dzdy_address, addresses[0], addresses[-1], workspace_address), stream)
        if dzdy_stream != stream:
            gpu.follow(dzdy_stream, stream)  # Or later work there could overwrite DZDY too soon.
        if not library.frees_in_stream_order:
            gpu.synchronize(stream)
    del workspace
    return Outcome(results, warnings)


@functools.lru_cache(MOST_PREPARED)
def _prepare(call: Call, forms: tuple[tuple[Library, Hashable], ...]) -> _Prepared:
    layouts = [library.layout(form) for library, form in forms]
    ordinal = layouts[0].ordinal
    if layouts[-1].ordinal != ordinal:
        raise UsageError("The two arrays are on different GPUs. Move one of them.")
    gpu, volumes = open_gpu(ordinal), [volume_of(each.shape, each.dtype, each.pitches) for each in layouts]
    level = plan_call(call, volumes)
    assert isinstance(level.operation, Operation | Unpooling)
    views = [View(level.input.to_storage(layout.pitches), Buffer(at)) for at, layout in enumerate(layouts)]
    if level.crop:
        views[0] = views[0].moved([part.start for part in level.crop], layouts[0].dtype.itemsize)
    run = ResidentRun(gpu, level.operation, views)
    stored_pitches = dense_pitches(run.shape)
    pitches = tuple(stored_pitches[level.input.order.index(axis)] for axis in range(len(run.shape)))
    results = [Layout(level.output.shape, pitches, dtype, ordinal) for dtype in run.types]
    workspace = Layout((run.workspace_bytes,), (1,), np.dtype("uint8"), ordinal)
    return _Prepared(gpu, run, results, workspace if run.workspace_bytes else None, level.warnings)
