"""xarray's DataArray. Dimension names choose the axes, and coordinates move with the windows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray

from poolcli.adapters.xarray import metadata
from poolcli.adapters.xarray.names import POOLED_DIMS, in_letters
from poolcli.errors import DataError
from poolcli.plan.grids import as_number
from poolcli.report import lacking
from poolcli.run.arrays import Job, host_array, plan_job
from poolcli.run.calls import Call, Outcome, Task, volume_of


def run(task: Task, given: Sequence[Any], method: str | None, keywords: dict[str, Any]) -> Outcome:
    lead = original = given[-1 if task == "unpool" else 0]
    if task == "unpool" and isinstance(keywords["shape"], xarray.DataArray):
        original = keywords["shape"]
        keywords["shape"] = original.sizes
    letters, keywords = in_letters(lead, keywords, getattr(given[0], "attrs", {}) if task == "unpool" else {})
    call = Call(task, method, keywords)
    job, ((values, *indices), warnings) = _computed(
        call, lead, letters, [_data(each, lead) for each in given]
    )
    level, dims = job.level, lead.dims

    if task == "unpool":
        unknown = {dims[axis] for axis in level.pooled} if original is lead else set()
        coords = {
            name: each.variable for name, each in original.coords.items() if not unknown & set(each.dims)
        }
        attrs = metadata.off_the_grid(lead.attrs, level.output)
    else:
        coords = metadata.moved_coordinates(lead, level)
        attrs = metadata.true_attributes(lead.attrs, level.output)
        applied = {"scale_factor", "add_offset"} if level.input.scaling else set()
        if lost := (lead.coords.keys() - coords.keys()) | (lead.attrs.keys() - attrs.keys() - applied):
            warnings = (*warnings, lacking(sorted(map(str, lost))))
    if labels := job.options.values:
        dims = (*dims, "label" + "_" * ("label" in (*dims, *coords)))
        coords[dims[-1]] = np.array([*map(as_number, labels.values)])
    if chunks := dict(zip(dims, getattr(values, "chunks", ()), strict=False)):
        coords |= {
            name: each.chunk({dim: chunks[dim] for dim in each.dims})
            for name, each in coords.items()
            if getattr(each, "chunks", None)
        }
    results = [xarray.DataArray(each, coords, dims) for each in (values, *indices)]
    for result, own in zip(
        results, (attrs, {POOLED_DIMS: [dims[axis] for axis in level.pooled]}), strict=False
    ):
        result.name, result.attrs = lead.name, own
    return Outcome(results, warnings)


def _data(given: Any, lead: Any) -> Any:
    if not isinstance(given, xarray.DataArray):
        return given
    if set(given.dims) != set(lead.dims):
        raise DataError(
            f"One array has the dimensions {lead.dims}, and the other {given.dims}. Rename them alike."
        )
    return given.variable.transpose(*lead.dims).data


def _computed(call: Call, lead: Any, letters: str, arrays: Sequence[Any]) -> tuple[Job, Outcome]:
    if is_lazy := any(hasattr(array, "dask") for array in arrays):
        from poolcli.adapters import dask

        arrays = [*map(dask.as_lazy, arrays)]
        first, *others = (volume_of(array.shape, array.dtype) for array in arrays)
    else:
        arrays, (first, *others) = zip(*map(host_array, arrays), strict=True)
    volumes = [metadata.described(lead, replace(first, axes=letters)), *others]
    if is_lazy:
        job = dask.plan_lazily(call, volumes)
        return job, dask.build(job, call, arrays)
    job = plan_job(call, volumes, arrays[0])
    return job, job.run(arrays)
