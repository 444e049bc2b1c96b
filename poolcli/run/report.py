"""What a job reads and writes, for people and for scripts. A dry run's report is a real run's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from poolcli.model.volume import SPATIAL, Volume
from poolcli.model.window import PoolingWindow, Sliding
from poolcli.plan.axes import assume_letters
from poolcli.plan.plan import Plan
from poolcli.run.jobs import Job

NO_STRIDE_NOTE = "--kernel with no --stride moves one voxel at a time and does not downsample; --factor does."
_KEYS = (
    *("method", "kernel", "stride", "dilation", "padding", "pooled_axes", "dropped"),
    *("input", "output", "memory_bytes", "device", "metadata_dropped", "warnings", "status"),
)


class AxisFormula(NamedTuple):
    letter: str
    formula: str
    dropped: int


class Report(dict[str, Any]):
    """The object that --json prints. Its attributes serve the command's display, and are not public."""

    formulas: Sequence[AxisFormula] = ()
    remarks: Sequence[str] = ()

    @property
    def cautions(self) -> list[str]:
        """The warnings, less those that are only remarks."""
        return [text for text in self["warnings"] if text not in self.remarks]


def describe_volume(
    volume: Volume | None, path: object = None, format_name: str | None = None
) -> dict[str, Any]:
    known = {"path": None if path is None else str(path), "format": format_name}
    if volume is None:
        return known | dict.fromkeys(
            ("shape", "dtype", "axes", "axes_assumed", "voxel_size", "unit", "bytes")
        )
    if not volume.axes:
        volume = assume_letters(volume)
    pairs = zip(volume.axes, volume.geometry.placements, strict=True)
    return known | {
        "shape": list(volume.shape),
        "dtype": volume.dtype.name,
        "axes": volume.axes,
        "axes_assumed": volume.axes_assumed,
        "voxel_size": [placement.spacing if letter in SPATIAL else None for letter, placement in pairs],
        "unit": volume.geometry.unit,
        "bytes": volume.nbytes,
    }


def bare_report(method: str, device: str, source: str | None, output: str | None, status: str) -> Report:
    """For a file that was skipped or failed, of which only the names are known."""
    report = Report.fromkeys(_KEYS)
    report.update(method=method, input=describe_volume(None, source), output=describe_volume(None, output))
    report.update(device=device, warnings=[], status=status)
    return Report(report)


def make_report(job: Job, status: str) -> Report:
    first, destination = job.inputs[0], job.destination
    plan = job.plans[0]
    report = bare_report(job.request.method.name, job.settings.device, None, None, status)
    source = first.format and (first.spelled, first.format.name)
    target = destination and (destination.spelled, destination.format.name)
    report["input"] = describe_volume(job.plans[0].input, *source or ())
    report["output"] = describe_volume(job.stored(0), *target or ())
    for dzdy in job.inputs[1:]:
        report["dzdy"] = describe_volume(dzdy.volume, dzdy.spelled, dzdy.format.name if dzdy.format else None)
    report["memory_bytes"] = max(stage.schedule.memory for stage in job.stages)
    report["warnings"], report["metadata_dropped"] = job.warnings, job.metadata_dropped
    if job.pyramid:
        levels = [describe_volume(job.stored(level)) for level in range(len(job.plans))]
        report["levels"] = [{key: level[key] for key in ("shape", "voxel_size", "bytes")} for level in levels]
        for number, (level, step) in enumerate(zip(report["levels"], job.plans, strict=True)):
            factors = [window.stride if isinstance(window, Sliding) else 1 for window in step.windows]
            moved_from = job.outputs[number].layout.moved_from if job.outputs else range(len(factors))
            level["factor"] = [1 if axis is None else factors[axis] for axis in moved_from]
    else:
        report.update(_window_fields(plan))
        report.formulas = [
            AxisFormula(plan.input.axes[axis], _formula(plan, plan.windows[axis]), dropped)
            for axis, dropped in zip(plan.pooled, report["dropped"], strict=True)
        ]
    request = job.request
    if (
        request.form == "kernel"
        and request.stride is None
        and not request.stride_is_kernel
        and len(job.inputs) == 1
    ):
        report.remarks = [NO_STRIDE_NOTE]
        report["warnings"] += report.remarks
    return report


def _window_fields(plan: Plan) -> dict[str, Any]:
    windows = [window for axis in plan.pooled if isinstance(window := plan.windows[axis], Sliding)]
    if plan.request.form == "size":
        return {"pooled_axes": list(plan.pooled), "dropped": [0] * len(plan.pooled)}
    return {
        "kernel": [window.kernel for window in windows],
        "stride": [window.stride for window in windows],
        "dilation": [window.dilation for window in windows],
        "padding": [[window.low, window.high] for window in windows],
        "pooled_axes": list(plan.pooled),
        "dropped": [window.dropped for window in windows],
    }


def _formula(plan: Plan, window: PoolingWindow) -> str:
    length, count = window.length, window.count
    if plan.request.form == "size" or not isinstance(window, Sliding):
        return f"window i spans floor(i * {length} / {count}) to ceil((i + 1) * {length} / {count}), giving {count}"
    if plan.request.padding in ("same", "same-lower"):
        return f"ceil({length} / {window.stride}) = {count}, with padding {window.low} and {window.high}"
    extent = f"({window.dilation} * ({window.kernel} - 1) + 1)" if window.dilation > 1 else window.kernel
    rounding = "ceil" if plan.request.ceil else "floor"
    formula = f"{rounding}(({length} + {window.low} + {window.high} - {extent}) / {window.stride}) + 1"
    if (
        plan.request.ceil
        and -((window.extent - length - window.low - window.high) // window.stride) + 1 > count
    ):
        return f"{formula} = {count + 1}, less a last window with no voxel in it = {count}"
    return f"{formula} = {count}"
