"""Runs a plan on arrays that are already on the GPU. The result stays there."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from poolcli.errors import UsageError
from poolcli.kernels.cuda.gpu import Gpu, open_gpu
from poolcli.kernels.cuda.libraries import Layout, library_of
from poolcli.kernels.cuda.program import Buffer, View
from poolcli.kernels.cuda.steps import ResidentRun
from poolcli.kernels.tiling import dense_pitches
from poolcli.model.operation import Operation, Unpooling
from poolcli.run.calls import MOST_PREPARED, Call, Outcome, volume_of


class _Prepared(NamedTuple):
    gpu: Gpu
    run: ResidentRun
    results: Sequence[Layout]
    workspace: Layout | None
    warnings: tuple[str, ...]


_prepared: dict[Hashable, _Prepared] = {}


def run_on_device_arrays(call: Call, given: Sequence[Any]) -> Outcome:
    """The results are in the library, memory order and stream of the first array."""
    if call.task == "fractions":
        raise UsageError("fractions takes no array on the GPU. Copy it to the host, for the CPU or for cuda.")
    if str(call.keywords.get("device")).lower() == "cpu":
        raise UsageError(
            "The array is on the GPU, but device='cpu'. Copy it to the host, or leave device out."
        )
    x, dzdy = given[0], given[-1]
    library = library_of(type(x))
    form, x_address, stream = described = library.describe(x)
    dzdy_form, dzdy_address, dzdy_stream = described if dzdy is x else library_of(type(dzdy)).describe(dzdy)
    key = call, form, dzdy_form
    if (prepared := _prepared.get(key)) is None:
        layouts = [library_of(type(array)).layout(array) for array in given]
        prepared = _prepare(call, layouts)
        if len(_prepared) >= MOST_PREPARED:
            _prepared.clear()
        _prepared[key] = prepared
    gpu, run, result_layouts, workspace_layout, warnings = prepared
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


def _prepare(call: Call, layouts: Sequence[Layout]) -> _Prepared:
    ordinal = layouts[0].ordinal
    if layouts[-1].ordinal != ordinal:
        raise UsageError("The two arrays are on different GPUs. Move one of them.")
    gpu, volumes = open_gpu(ordinal), [volume_of(each.shape, each.dtype, each.pitches) for each in layouts]
    level = call.plan(volumes)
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
