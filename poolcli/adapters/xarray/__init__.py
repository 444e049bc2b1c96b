"""xarray's DataArray. Dimension names choose the axes, and coordinates move with the windows."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray

from poolcli.adapters.xarray import metadata
from poolcli.adapters.xarray.names import in_letters
from poolcli.errors import DataError
from poolcli.model.arguments import parse_shape
from poolcli.plan.grids import as_number
from poolcli.plan.unpooling import counted_axes, find_candidates
from poolcli.report import lacking
from poolcli.run.arrays import Job, host_array, plan_job
from poolcli.run.calls import UNPOOL_KEYWORDS, Call, Outcome, Task
from poolcli.run.planning import volume_of

POOLED_DIMS = "pooled_dims"
"""The attribute of indices that lists the dimensions over which they count, from the slowest to the fastest."""


def run(task: Task, given: Sequence[Any], method: str | None, keywords: dict[str, Any]) -> Outcome:
    lead = given[0]
    letters, keywords = in_letters(lead, keywords)
    job, ((values, *indices), warnings) = _computed(Call(task, method, keywords), lead, letters, given)
    level, dims = job.level, lead.dims
    coords = metadata.moved_coordinates(lead, level)
    attrs = metadata.true_attributes(lead.attrs, level.output)
    applied = {"scale_factor", "add_offset"} if level.input.scaling else set()
    if lost := (lead.coords.keys() - coords.keys()) | (lead.attrs.keys() - attrs.keys() - applied):
        warnings = (*warnings, lacking(sorted(map(str, lost))))
    if labels := job.options.values:
        dims = (*dims, "label" + "_" * ("label" in (*dims, *coords)))
        coords[dims[-1]] = np.array([*map(as_number, labels.values)])
    counted = {POOLED_DIMS: [dims[axis] for axis in level.pooled]}
    results = [_labelled(values, coords, dims, lead.name, attrs)]
    return Outcome(
        results + [_labelled(each, coords, dims, lead.name, counted) for each in indices], warnings
    )


def unpool(y: Any, indices: Any, shape: Any, keywords: dict[str, Any]) -> Outcome:
    """It works with the dimensions in the order in which they were pooled, and gives them back in y's."""
    original = shape if isinstance(shape, xarray.DataArray) else None
    order = pooled = _pooled_dims(indices, y)
    if not (pooled or keywords.get("axes")):
        order = [dim for dim in getattr(original, "dims", getattr(indices, "dims", ())) if dim in y.dims]
    pending = iter(order)
    turned = y.transpose(*(next(pending) if dim in order else dim for dim in y.dims))
    if pooled:
        choosing = set(UNPOOL_KEYWORDS) - {"threads"}
        keywords = {name: value for name, value in keywords.items() if name not in choosing}
        keywords["kernel"] = dict.fromkeys(pooled, 1)
    letters, keywords = in_letters(turned, keywords)
    lengths = _lengths(shape if original is None else original.sizes, y, turned)
    if not isinstance(indices, xarray.DataArray) and turned.dims != y.dims:
        indices = xarray.DataArray(indices, dims=y.dims)
    call = Call("unpool", "max", keywords, lengths)
    job, ((values,), warnings) = _computed(call, turned, letters, [indices, turned])
    unknown = {turned.dims[axis] for axis in job.level.pooled} if original is None else set()
    coords = {
        name: each.variable
        for name, each in (y if original is None else original).coords.items()
        if not unknown & set(each.dims)
    }
    result = _labelled(values, coords, turned.dims, y.name, metadata.off_the_grid(y.attrs, job.level.output))
    return Outcome([result.transpose(*y.dims)], warnings)


def _pooled_dims(indices: Any, y: Any) -> list[Hashable]:
    named = getattr(indices, "attrs", {}).get(POOLED_DIMS, [])
    pooled = [named] if isinstance(named, str) else [*named]  # netCDF stores a list of one as its item.
    if not set(pooled) <= set(y.dims):
        raise DataError(
            f"The indices count over {pooled}, but y has the dimensions {y.dims}. "
            f"If they were renamed, put the new names in indices.attrs[{POOLED_DIMS!r}]."
        )
    return pooled


def _lengths(shape: Any, y: Any, turned: Any) -> tuple[int, ...]:
    """In the order of `turned`."""
    if isinstance(shape, Mapping):
        if unknown := [dim for dim in shape if dim not in y.dims]:
            raise DataError(f"The shape names {unknown[0]!r}, but y has the dimensions {y.dims}.")
        return parse_shape([shape.get(dim, length) for dim, length in turned.sizes.items()], "shape")
    lengths = parse_shape(shape, "shape")
    moved = [axis for axis, dim in enumerate(y.dims) if dim != turned.dims[axis]]
    if moved and len({lengths[axis] for axis in moved} if len(lengths) == y.ndim else set(lengths)) > 1:
        raise DataError(
            f"y was transposed, so it is not clear in which order the shape {lengths} is. "
            "In its place, give the DataArray that was pooled, or its sizes."
        )
    return lengths


def _labelled(
    values: Any, coords: dict[Hashable, Any], dims: Sequence[Hashable], name: Hashable, attrs: Any
) -> Any:
    if chunks := dict(zip(dims, getattr(values, "chunks", ()), strict=False)):
        coords = coords | {
            name: each.chunk({dim: chunks[dim] for dim in each.dims})
            for name, each in coords.items()
            if getattr(each, "chunks", None)
        }
    result = xarray.DataArray(values, coords, dims)
    result.name, result.attrs = name, attrs
    return result


def _data(given: Any, lead: Any) -> Any:
    if not isinstance(given, xarray.DataArray):
        return given
    if set(given.dims) != set(lead.dims):
        raise DataError(
            f"One array has the dimensions {lead.dims}, and the other {given.dims}. Rename them alike."
        )
    return given.variable.transpose(*lead.dims).data


def _computed(call: Call, lead: Any, letters: str, given: Sequence[Any]) -> tuple[Job, Outcome]:
    arrays: Sequence[Any] = [_data(each, lead) for each in given]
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
    if call.task == "unpool":
        candidates = find_candidates(call.options, *volumes, has_window=call.has_window)
        call = call.over(counted_axes(candidates, arrays[0]))
    job = plan_job(call, volumes, arrays[0])
    return job, job.run(arrays)
