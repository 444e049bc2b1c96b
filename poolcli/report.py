"""What a run reads and writes, for people and for scripts. A dry run's report is a real run's."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from poolcli.errors import PoolError, one_line, without_secrets
from poolcli.formats import registry
from poolcli.model.geometry import axis_codes
from poolcli.model.metadata import Fact
from poolcli.model.units import convert_time
from poolcli.model.volume import SPATIAL, Volume
from poolcli.model.window import Sliding
from poolcli.options import Options
from poolcli.plan.axes import assume_letters
from poolcli.plan.grids import AxisGrid, as_number
from poolcli.plan.plan import Destination, Input, Level, Plan

NO_STRIDE_NOTE = "--kernel with no --stride moves one voxel at a time and does not downsample; --factor does."
_KEYS = (
    *(
        "method",
        "kernel",
        "stride",
        "dilation",
        "padding",
        "step",
        "start",
        "pooled_axes",
        "dropped",
        "region",
        "input",
        "output",
    ),
    *("memory_bytes", "device", "metadata_dropped", "labels_lost", "blocks_reused", "warnings", "status"),
)
_VOLUME_KEYS = (
    *("shape", "dtype", "axes", "axes_assumed", "voxel_size", "unit", "bytes"),
    *("affine", "orientation", "time_step", "channels", "labels"),
)
_ALL = frozenset(Fact)
_MOST_NAMED = 10

Lost = list[list[Any] | None]
"""For each level of an image: the input's values that it lacks, or None if they were not counted."""


class AxisFormula(NamedTuple):
    letter: str
    formula: str
    dropped: int


class Seconds(float):
    """A time step whose unit is known, which only the command's display tells apart."""


class Report(dict[str, Any]):
    """The object that --json prints. Its attributes serve the command's display, and are not public."""

    formulas: Sequence[AxisFormula] = ()
    remarks: Sequence[str] = ()

    @property
    def cautions(self) -> list[str]:
        """The warnings, less those that are only remarks."""
        return [text for text in self["warnings"] if text not in self.remarks]


def describe_volume(
    volume: Volume | None, path: object = None, format_name: str | None = None, kept: Container[str] = _ALL
) -> dict[str, Any]:
    """`kept` has the facts that the file holds, for an output."""
    known = {"path": None if path is None else without_secrets(str(path)), "format": format_name}
    if volume is None:
        return known | dict.fromkeys(_VOLUME_KEYS)
    if not volume.axes:
        volume = assume_letters(volume)
    affine, orientation = _place_in_body(volume) if Fact.ORIENTATION in kept else (None, None)
    names = volume.channel_names if Fact.CHANNEL_NAMES in kept else ()
    pairs = zip(volume.axes, volume.geometry.placements, strict=True)
    return known | {
        "shape": list(volume.shape),
        "dtype": volume.dtype.name,
        "axes": volume.axes,
        "axes_assumed": volume.axes_assumed,
        "voxel_size": [placement.spacing if letter in SPATIAL else None for letter, placement in pairs],
        "unit": volume.geometry.unit,
        "bytes": volume.nbytes,
        "affine": affine,
        "orientation": orientation,
        "time_step": _time_step(volume) if Fact.TIME_STEP in kept else None,
        "channels": [name or None for name in names] or None,
        "labels": volume.labels and Fact.LABELS in kept,
    }


def _place_in_body(volume: Volume) -> tuple[list[list[float]] | None, str | None]:
    geometry, xyz = volume.geometry, volume.xyz
    if not (geometry.oriented and geometry.anatomical):
        return None, None
    affine = geometry.affine(xyz) + 0.0  # Not -0.0.
    if not (np.isfinite(affine).all() and affine[:3, :3].any(axis=0).all()):
        return None, None
    codes = (code for code, axis in zip(axis_codes(affine), xyz, strict=True) if axis is not None)
    return affine.tolist(), "".join(codes)


def _time_step(volume: Volume) -> float | None:
    """NIfTI puts a time axis of length 1 before its vectors, and states a step for it."""
    if (axis := volume.axis("t")) is None or volume.shape[axis] == 1:
        return None
    step, unit = volume.placement("t").spacing, volume.geometry.time_unit
    return Seconds(convert_time(step, unit, "s")) if step and unit else step


def _describe_file(
    volume: Volume, file: Input | Destination | None, kept: Container[str] = _ALL
) -> dict[str, Any]:
    if file and file.location and file.format:
        return describe_volume(volume, file.location.spelled, file.format.name, kept)
    return describe_volume(volume)


def _describe_output(plan: Plan) -> dict[str, Any]:
    if not plan.outputs:
        return describe_volume(plan.stored(0))
    described = _describe_file(plan.stored(0), plan.destination, plan.outputs[0].layout.kept)
    described["labels"] |= registry.is_named_as_labels(plan.outputs[0].path)
    return described


def bare_report(options: Options, source: str | None, output: str | None, status: str) -> Report:
    """For a file that was skipped or failed, of which only the names are known."""
    report = Report(dict.fromkeys(_KEYS))
    report.update(input=describe_volume(None, source), output=describe_volume(None, output))
    report.update(
        method=options.method and options.method.name, device=options.device, warnings=[], status=status
    )
    return report


def failure_report(options: Options, source: str | None, output: str | None, error: Exception) -> Report:
    report = bare_report(options, source, output, "failed")
    report["error"] = failure_message(source, error)
    return report


def failure_message(source: str | None, error: Exception) -> str:
    if isinstance(error, PoolError):
        return str(error)
    source = source and without_secrets(source)
    if isinstance(error, MemoryError):
        return f"{source}: the machine ran out of memory. Give a smaller --memory."
    cause = one_line(without_secrets(f"{type(error).__name__}: {error}"))
    return f"{source}: internal error ({cause}). This is a bug in poolcli. Please report what --debug prints."


def make_report(
    plan: Plan,
    status: str,
    blocks_reused: int | None = None,
    lost: Sequence[Lost] = (),
    refusal: PoolError | None = None,
) -> Report:
    """`lost` has an entry for each image. `refusal` is why a dry run's real run would not begin."""
    options, first = plan.options, plan.levels[0]
    images = plan.images
    lost = lost or [[None] * len(image.levels) for image in images]
    labels_lost = lost[0]
    report = bare_report(next(each for each in images if not each.place.is_kept).options, None, None, status)
    report["input"] = _describe_file(first.input, plan.inputs[0])
    report["output"] = _describe_output(plan)
    report["memory_bytes"] = max((stage.schedule.memory for stage in plan.stages), default=0)
    report["metadata_dropped"] = _all_dropped(images)
    if plan.members or plan.place.inside:
        report["images"] = [_image_fields(*each) for each in zip(images, lost, strict=True)]
    report["blocks_reused"] = blocks_reused if options.resume else None
    if options.command == "backward":
        report["dzdy"] = _describe_file(plan.inputs[1].volume, plan.inputs[1])
    if first.region:
        spans = (first.region[first.input.order.index(axis)] for axis in range(first.input.ndim))
        report["region"] = [[span.start, span.stop] for span in spans]
    if options.values:
        report["values"] = [*map(as_number, options.values.values)]
    if options.command == "pyramid":
        report["levels"] = _levels(plan, labels_lost)
    elif options.command != "convert":
        report.update(_window_fields(first, options), labels_lost=labels_lost[0])
        report.formulas = [
            AxisFormula(first.input.axes[axis], _formula(first, axis, options), dropped)
            for axis, dropped in zip(first.pooled, report["dropped"], strict=True)
        ]
    if options.command == "pool" and options.stride is None and not options.stride_is_kernel:
        report.remarks = [NO_STRIDE_NOTE]
    report.remarks = [*report.remarks, *_overridden_sizes(plan)]
    warnings = _warnings(images, report["metadata_dropped"], lost, refusal)
    report["warnings"] = [*dict.fromkeys(warnings), *report.remarks]
    return report


def _image_fields(image: Plan, lost: Lost) -> dict[str, Any]:
    method, described = image.options.method, describe_volume(image.stored(0), kept=())
    return {
        "name": image.place.inside,
        "method": method and method.name,
        **{key: described[key] for key in ("shape", "dtype", "axes", "voxel_size", "unit")},
        **(
            {"levels": _levels(image, lost)}
            if image.options.command == "pyramid"
            else {"labels_lost": lost[0]}
        ),
    }


def _levels(image: Plan, lost: Lost) -> list[dict[str, Any]]:
    return [_level_fields(image, at) | {"labels_lost": each} for at, each in enumerate(lost)]


def _all_dropped(images: Sequence[Plan]) -> list[str]:
    """A label image's losses are named as its own, unless they are its image's too. In place there are none."""
    lost = [(each.place.label, _metadata_dropped(each)) for each in images if not each.options.in_place]
    shared = {name for label, names in lost for name in names if not label}
    own = {f"{name} of labels/{label.name}" for label, names in lost if label for name in set(names) - shared}
    return sorted(shared | own)


def _metadata_dropped(plan: Plan) -> list[str]:
    """What the input has, less what is still true after pooling and is held by the output."""
    level = plan.levels[0]
    kept, geometry = set(level.output.metadata), level.output.geometry
    if geometry.oriented or any(each.origin is not None for each in geometry.placements):
        kept.add(Fact.POSITION)  # It may have moved to zero.
    if plan.outputs:
        by_name = {Fact.LABELS} if registry.is_named_as_labels(plan.outputs[0].path) else set()
        kept &= plan.outputs[0].layout.kept | by_name
    if level.output.fill is not None and math.isnan(level.output.fill):
        kept.add(Fact.FILL_VALUE)  # NaN needs no declaring.
    if plan.options.values:
        kept.add(Fact.LABELS)  # They are the channels.
    if level.region:  # One channel or time point has no need of them.
        kept |= {Fact.AXIS_NAMES, Fact.TIME_STEP} - set(level.output.metadata)
    own, restated = set(plan.inputs[0].volume.metadata), set(level.input.metadata)
    # Names from --axes are not the file's to lose, and they overrule its own.
    return sorted((own | restated) - kept - ({Fact.AXIS_NAMES} - (own & restated)))


def _warnings(
    images: Sequence[Plan], dropped: list[str], lost: Sequence[Lost], refusal: PoolError | None
) -> Iterator[str]:
    for image in images:
        for parts in (image.inputs, image.levels, [output.layout for output in image.outputs]):
            yield from (warning for part in parts for warning in part.warnings)
        if image.destination and image.destination.format.needs_every_size and not image.options.in_place:
            yield from _invented_sizes(image.levels[0].output)
    if dropped:
        yield lacking(dropped)
    lossy = [(image, each) for image, each in zip(images, lost, strict=True) if any(each)]
    yield from (_labels_lost(*each) for each in lossy[:_MOST_NAMED])
    if len(lossy) > _MOST_NAMED:
        yield f"{len(lossy) - _MOST_NAMED} more images have lost labels; --json lists them."
    if refusal:
        yield f"The run would be refused. {refusal}"


def plan_warnings(plan: Plan) -> list[str]:
    """Those that need no voxel."""
    return [*_warnings([plan], _metadata_dropped(plan), [[]], None)]


def lacking(names: Sequence[str]) -> str:
    return f"The output lacks this metadata of the input: {_some(names)}."


def _labels_lost(image: Plan, levels: Lost) -> str:
    lossy, name = [at for at, lost in enumerate(levels) if lost], image.place.inside
    lost = levels[lossy[-1]] or []
    where = f"Level {lossy[-1]}" + f" of {name}" * bool(name) if len(levels) > 1 else name or "The output"
    since = f" The first are lost at level {lossy[0]}." * (len(lossy) > 1)
    return f"{where} has lost {len(lost)} of the input's labels: {_some(lost)}.{since}"


def _some(items: Sequence[object]) -> str:
    more = len(items) - _MOST_NAMED
    return ", ".join(map(str, items[:_MOST_NAMED])) + (f" and {more} more" if more > 0 else "")


def _invented_sizes(volume: Volume) -> Iterator[str]:
    long_axes = [axis for axis in volume.spatial_axes if volume.shape[axis] > 1]
    unknown = [volume.axes[axis] for axis in long_axes if volume.geometry.placements[axis].spacing is None]
    if volume.geometry.unit and 0 < len(unknown) < len(long_axes):
        yield (
            f"The voxel size along {' and '.join(unknown)} is unknown, and the output must state one, so it is "
            f"made up. Give it with --spacing {unknown[0]}=SIZE --unit {volume.geometry.unit}."
        )


def _overridden_sizes(plan: Plan) -> Iterator[str]:
    given, stated = plan.inputs[0].volume, plan.levels[0].input
    own = (
        given.geometry.in_unit(stated.geometry.unit or "", stated.spatial_axes)
        if stated.geometry.unit
        else given.geometry
    )
    changed = [
        f"{stated.axes[axis]}={given.geometry.placements[axis].spacing:.6g}"
        for axis in stated.spatial_axes
        if (old := own.placements[axis].spacing)
        and not math.isclose(old, stated.geometry.placements[axis].step, rel_tol=1e-6)
    ]
    if plan.options.spacing and changed:
        sizes = " ".join(filter(None, [", ".join(changed), given.geometry.unit]))
        yield f"--spacing overrides the file's own voxel size, {sizes}. To resample to a size, use --voxel-size."


def _level_fields(plan: Plan, number: int) -> dict[str, Any]:
    described = describe_volume(plan.stored(number), kept=())
    factors = [int(window.pace) for window in plan.levels[number].windows]
    moved_from = plan.outputs[number].layout.moved_from if plan.outputs else range(len(factors))
    fields = {key: described[key] for key in ("shape", "voxel_size", "bytes")}
    return fields | {"factor": [1 if axis is None else factors[axis] for axis in moved_from]}


def _window_fields(level: Level, options: Options) -> dict[str, Any]:
    if level.grids:
        grids = [level.grids[axis] for axis in level.pooled]
        return {
            "step": [float(-grid.step if grid.flipped else grid.step) for grid in grids],
            "start": [float(grid.start + grid.step * grid.count * grid.flipped) for grid in grids],
            "pooled_axes": list(level.pooled),
            "dropped": [grid.dropped for grid in grids],
        }
    windows = [window for axis in level.pooled if isinstance(window := level.windows[axis], Sliding)]
    return {
        "kernel": [window.kernel for window in windows],
        "stride": [window.stride for window in windows],
        "dilation": [window.dilation for window in windows],
        "padding": [[window.low, window.high] for window in windows],
        "pooled_axes": list(level.pooled),
        "dropped": [window.dropped for window in windows],
    }


def _formula(level: Level, axis: int, options: Options) -> str:
    window = level.windows[axis]
    if axis in level.grids or not isinstance(window, Sliding):
        return _grid_formula(level.grids[axis], options)
    length, count = window.length, window.count
    if options.padding in ("same", "same-lower"):
        return f"ceil({length} / {window.stride}) = {count}, with padding {window.low} and {window.high}"
    extent = f"({window.dilation} * ({window.kernel} - 1) + 1)" if window.dilation > 1 else window.kernel
    rounding = "ceil" if options.ceil else "floor"
    formula = f"{rounding}(({length} + {window.low} + {window.high} - {extent}) / {window.stride}) + 1"
    if options.ceil and -((window.extent - length - window.low - window.high) // window.stride) + 1 > count:
        return f"{formula} = {count + 1}, less a last window with no voxel in it = {count}"
    return f"{formula} = {count}"


def _grid_formula(grid: AxisGrid, options: Options) -> str:
    step, start = f"{float(grid.step):.6g}", f"{float(grid.start):.6g}"
    if options.like or options.kernel:
        return f"{grid.count} steps of {step} from {start}" + ", reversed" * grid.flipped
    if not options.size:
        return f"{'ceil' if options.ceil else 'floor'}({grid.length} / {step}) = {grid.count}"
    if options.voxel_size:
        return f"{grid.count} steps of {step} from ({grid.length} - {grid.count} * {step}) / 2 = {start}"
    return f"{grid.count} steps of {grid.length} / {grid.count} = {step}"
