"""nibabel's images. They are planned as files are, so values and geometry are those of the command."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from poolcli.errors import UsageError
from poolcli.formats import images
from poolcli.options import Options
from poolcli.plan.indices import with_indices
from poolcli.plan.plan import Destination, Input, Level
from poolcli.plan.planner import make_plan
from poolcli.report import plan_warnings
from poolcli.run.arrays import Job, as_array, host_array, run_on_arrays
from poolcli.run.calls import Call, Outcome, Task, parse_call
from poolcli.run.inputs import OpenInput
from poolcli.run.labels import with_values


def run(task: Task, given: Sequence[Any], method: str | None, keywords: dict[str, Any]) -> Outcome:
    """Indices are a plain array: they place nothing in the world."""
    like = keywords.pop("like", None)
    call, destination = Call(task, method, keywords), Destination.split(images.STAND_IN)
    options = _with_like(call, like)
    if task == "indices" and like is not None:
        raise UsageError("--like may turn the axes, so it gives no indices. Use --voxel-size or --size.")
    arrays, inputs = zip(
        *(_opened(each, destination, scaled=task == "indices") for each in given), strict=True
    )
    options = with_values(options, inputs[0], arrays[0])
    plan = make_plan(options, inputs, destination)
    (level,), layout = plan.levels, plan.outputs[0].layout
    if task == "indices":
        level = with_indices(level, options, inputs[0].volume)
    if level.dzdy_axes:
        arrays = arrays[0], arrays[1].transpose(np.argsort(level.dzdy_axes))
    values, *indices = Job(level, options).run(arrays).results
    image = images.make_image(given[0], layout, _arranged(values, level, layout.moved_from))
    return Outcome([image, *indices], plan_warnings(plan))


def unpool(y: Any, indices: Any, original: Any, keywords: dict[str, Any]) -> Outcome:
    if not images.is_image(original):
        raise UsageError(
            "A shape does not say where an image lay. In its place, give the image that was pooled."
        )
    if not keywords.keys() & {"axes", "preset", "channel_axis"}:
        keywords["axes"] = images.describe(original).volume.axes
    call = Call("unpool", "max", keywords, tuple(map(int, original.shape)))
    (values,), warnings = run_on_arrays(call, [indices, images.scaled_voxels(y)])
    return Outcome([images.on_grid_of(original, values)], warnings)


def _opened(given: Any, destination: Destination, *, scaled: bool) -> tuple[np.ndarray, Input]:
    if not images.is_image(given):
        array, volume = host_array(given)
        return array, Input(volume)
    volume, warnings = images.describe(given)
    if scaled and volume.scaling:
        array = images.scaled_voxels(given)
        volume = replace(volume, dtype=array.dtype, scaling=None)
    else:
        array = images.stored_voxels(given)
    return as_array(array), Input(volume, format=destination.format, warnings=warnings)


def _with_like(call: Call, like: Any) -> Options:
    """Of the options for files, an image takes only this one, which may be another image."""
    is_image = images.is_image(like)
    options = parse_call(call, like="an image" if is_image else like)
    if like is None:
        return options
    if is_image:
        return replace(options, like_volume=images.describe(like).volume)
    with OpenInput.like(str(options.like), options) as opened:
        return replace(options, like_volume=opened.input.volume)


def _arranged(values: np.ndarray, level: Level, moved_from: Sequence[int | None]) -> np.ndarray:
    axes = level.input_axes(moved_from)
    kept = [axis for axis in axes if axis is not None]
    moved = np.moveaxis(values, kept, range(len(kept)))
    return moved.reshape([1 if axis is None else values.shape[axis] for axis in axes])
