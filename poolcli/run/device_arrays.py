"""Runs a plan on arrays that are already on the GPU. The result stays there."""

from __future__ import annotations

import pickle
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from poolcli.errors import DataError, UsageError
from poolcli.kernels.cuda.gpu import Gpu, open_gpu
from poolcli.kernels.cuda.libraries import Layout, library_of
from poolcli.kernels.cuda.program import Buffer, View
from poolcli.kernels.cuda.steps import ResidentRun
from poolcli.kernels.tiling import dense_pitches
from poolcli.model.operation import Operation
from poolcli.model.volume import Volume
from poolcli.options import Command, Options, parse_options
from poolcli.plan.plan import Input
from poolcli.plan.planner import make_plan

_MOST_PREPARED = 256


class _Prepared(NamedTuple):
    gpu: Gpu
    run: ResidentRun
    result: Layout
    workspace: Layout | None
    warnings: tuple[str, ...]


_prepared: dict[Hashable, _Prepared] = {}
"""Parsing and planning take longer than most kernels, so they are done once for each kind of call."""


def run_on_device_arrays(
    command: Command, given: Sequence[Any], method: str | None, options: dict[str, Any]
) -> tuple[Any, tuple[str, ...]]:
    """The output, in the library, memory order and stream of the first array; and the plan's warnings."""
    if command == "fractions":
        raise UsageError("fractions takes no array on the GPU. Copy it to the host, for the CPU or for cuda.")
    if str(options.get("device")).lower() == "cpu":
        raise UsageError(
            "The array is on the GPU, but device='cpu'. Copy it to the host, or leave device out."
        )
    x, dzdy = given[0], given[-1]
    library = library_of(type(x))
    form, x_address, stream = described = library.describe(x)
    dzdy_form, dzdy_address, dzdy_stream = described if dzdy is x else library_of(type(dzdy)).describe(dzdy)
    key = _snapshot(method, options), len(given), form, dzdy_form
    if (prepared := _prepared.get(key)) is None:
        layouts = [library_of(type(array)).layout(array) for array in given]
        prepared = _prepare(parse_options(command, method, options, "arrays"), layouts)
        if len(_prepared) >= _MOST_PREPARED:
            _prepared.clear()
        _prepared[key] = prepared
    gpu, run, result_layout, workspace_layout, warnings = prepared
    result, address = library.empty(result_layout, x, stream)
    workspace, workspace_address = (
        library.empty(workspace_layout, x, stream) if workspace_layout else (None, 0)
    )
    with gpu:
        if dzdy_stream != stream:
            gpu.follow(stream, dzdy_stream)
        run.queue((x_address, dzdy_address, address, workspace_address), stream)
        if dzdy_stream != stream:
            gpu.follow(dzdy_stream, stream)  # Or later work there could overwrite DZDY too soon.
        if not library.frees_in_stream_order:
            gpu.synchronize(stream)
    del workspace
    return result, warnings


def _snapshot(method: str | None, options: dict[str, Any]) -> Hashable:
    """Unlike ==, a pickle tells 1 from True and 1.0, and holds a list as it is now. It is never loaded."""
    try:
        return pickle.dumps((method, options))
    except Exception:
        return object()  # Equal to no other, so such a call is planned afresh.


def _prepare(options: Options, layouts: Sequence[Layout]) -> _Prepared:
    ordinal = layouts[0].ordinal
    if layouts[-1].ordinal != ordinal:
        raise UsageError("X and DZDY are on different GPUs. Move one of them.")
    gpu, volumes = open_gpu(ordinal), [_volume(layout) for layout in layouts]
    (level,) = make_plan(options, [*map(Input, volumes)]).levels
    assert isinstance(level.operation, Operation)
    views = [View(level.input.to_storage(layout.pitches), Buffer(at)) for at, layout in enumerate(layouts)]
    if level.crop:
        views[0] = views[0].moved([part.start for part in level.crop], layouts[0].dtype.itemsize)
    run = ResidentRun(gpu, level.operation, views)
    stored_pitches = dense_pitches(run.shape)
    pitches = tuple(stored_pitches[level.input.order.index(axis)] for axis in range(len(run.shape)))
    result = Layout(level.output.shape, pitches, level.operation.result_type, ordinal)
    workspace = Layout((run.workspace_bytes,), (1,), np.dtype("uint8"), ordinal)
    return _Prepared(gpu, run, result, workspace if run.workspace_bytes else None, level.warnings)


def _volume(layout: Layout) -> Volume:
    volume = Volume.strided(layout.shape, layout.dtype, layout.pitches)
    if volume.defect:
        raise DataError(f"The array cannot be pooled: {volume.defect}")
    return volume
