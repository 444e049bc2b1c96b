"""From a request and a volume to the output volume and the operation that fills it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from poolcli.errors import DataError
from poolcli.model.methods import integer_range
from poolcli.model.operation import Encoding, Operation, nominal_voxels
from poolcli.model.volume import Scaling, Volume
from poolcli.model.window import PoolingWindow
from poolcli.plan.axes import resolve_axes
from poolcli.plan.request import Request
from poolcli.plan.sizing import make_windows

# A scaled value matches --ignore within the precision of the float32 slope and intercept in a header.
_SCALED_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Plan:
    request: Request
    input: Volume
    output: Volume
    pooled: tuple[int, ...]
    windows: tuple[PoolingWindow, ...]
    """One per shown axis."""
    operation: Operation
    warnings: tuple[str, ...]


def plan_pooling(volume: Volume, request: Request, *, keep_scaling: bool = False) -> Plan:
    """With `keep_scaling`, the output can hold the input's stored type, slope and intercept."""
    volume, pooled, warnings = resolve_axes(volume, request)
    windows = make_windows(volume, pooled, request)
    method = request.method
    stored = volume.dtype.newbyteorder("=")
    if stored.kind == "c" and not method.takes_complex:
        raise DataError(f"complex values have no order or norm here, so use avg or sum, not {method.name}.")
    if stored.kind == "c" and request.dtype is not None and request.dtype.kind != "c":
        raise DataError(f"its values are complex, and {request.dtype} would drop the imaginary part.")

    converts = method.grows or request.count_pad or request.dtype is not None
    kept_scaling = volume.scaling if keep_scaling and not converts else None
    if volume.scaling and not kept_scaling:
        natural = np.dtype("complex64" if stored.kind == "c" else "float32")
    else:
        natural = method.result_type(stored, nominal_voxels(windows))
    result_type = natural if request.dtype is None else request.dtype
    if request.ignore is None and volume.fill is not None:
        slope, intercept = volume.scaling or (1, 0)
        request = (
            replace(request, omit_nan=True)
            if math.isnan(volume.fill)
            else replace(request, ignore=Fraction(volume.fill) * Fraction(slope) + Fraction(intercept))
        )
    voxels, unmatched = _voxels(volume, request, scaled=not kept_scaling)
    operation = Operation(
        method,
        volume.to_storage(windows),
        voxels,
        result_type,
        must_fit=result_type != natural,
        descending=kept_scaling is not None and kept_scaling.slope < 0,
        count_pad=request.count_pad,
        power=request.power,
        percent=request.percent,
        tie_order=_tie_order(volume, request) if method.name == "mode" and request.ties == "first" else (),
        colour_axis=volume.order.index(volume.axes.index("c"))
        if method.name == "mode" and volume.colour and volume.axis("c") not in pooled
        else None,
    )
    output = volume.resampled(
        tuple(window.count for window in windows),
        [window.index_map for window in windows],
        [axis for axis, window in enumerate(windows) if not window.is_identity],
    )
    if method.mixes_values:
        output = output.as_other_quantity() if method.grows else output.without_labels()
    output = replace(output, dtype=result_type, scaling=kept_scaling)
    if method.grows and result_type.kind in "iu" and request.dtype is None:
        lowest, highest = (extreme * operation.most_voxels for extreme in integer_range(stored))
        output = replace(output, value_range=(lowest, highest))
    if volume.fill is not None and voxels.scaling:
        output = replace(output, fill=math.nan)
        operation = replace(operation, encoding=replace(voxels, fill=math.nan))
    warnings += unmatched + _doubts(volume, request, windows)
    return Plan(request, volume, output, pooled, windows, operation, warnings)


def plan_gradient(volume: Volume, upstream: Volume, request: Request) -> Plan:
    """The plan for DZDX. `upstream` is DZDY, with its axes in the input's order."""
    if request.method.gradient is None:
        raise DataError(f"{request.method.name} has no gradient. Use avg, sum, max, min or lp.")
    if "c" in (volume.dtype.kind, upstream.dtype.kind):
        raise DataError("gradients are for real values, and X or DZDY is complex.")
    forward = plan_pooling(volume, request)
    if upstream.shape != forward.output.shape:
        raise DataError(
            f"DZDY has the shape {upstream.shape}, but pooling {volume.shape} with these options gives "
            f"{forward.output.shape}. Use the options of the forward pass."
        )
    is_float = upstream.dtype.kind == "f"
    natural = upstream.dtype.newbyteorder("=") if is_float else np.dtype("float32")
    result_type = natural if request.dtype is None else request.dtype
    operation = replace(
        forward.operation,
        result_type=result_type,
        must_fit=result_type != natural,
        tie_order=_tie_order(volume, request),
        upstream=Encoding(upstream.dtype, upstream.scaling),
    )
    output = replace(forward.input.as_other_quantity(), dtype=result_type, scaling=None, fill=None)
    return replace(forward, output=output, operation=operation)


def _tie_order(volume: Volume, request: Request) -> tuple[int, ...]:
    return tuple(
        volume.order.index(axis) for axis in range(volume.ndim)[:: -1 if request.fortran_ties else 1]
    )


def _voxels(volume: Volume, request: Request, *, scaled: bool) -> tuple[Encoding, tuple[str, ...]]:
    omit_nan = request.omit_nan and volume.dtype.kind in "fc"
    voxels = Encoding(volume.dtype, volume.scaling if scaled else None, omit_nan)
    if request.ignore is None:
        return voxels, ()
    if volume.dtype.kind == "c":
        raise DataError("--ignore is for real values, and these are complex. Use --nan omit.")
    stored = _stored_value(request.ignore, volume.dtype, volume.scaling)
    if stored is None:
        kind = f"scaled {volume.dtype.name}" if volume.scaling else volume.dtype.name
        return voxels, (f"No {kind} voxel can equal {float(request.ignore):g}, so --ignore skips nothing.",)
    return replace(voxels, ignore=stored, fill=float(request.ignore)), ()


def _stored_value(value: Fraction | float, dtype: np.dtype, scaling: Scaling | None) -> int | float | None:
    """The stored value that stands for `value`, if there is one."""
    wanted = (value - scaling.intercept) / scaling.slope if scaling else value
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            nearest = float(dtype.type(float(wanted)))
        return nearest if math.isfinite(nearest) == math.isfinite(wanted) else None
    if not math.isfinite(wanted):
        return None
    slack = 0.0
    if scaling:
        slack = _SCALED_TOLERANCE * max(abs(float(value)), abs(scaling.intercept)) / abs(scaling.slope)
    lowest, highest = integer_range(dtype)
    return (
        round(wanted) if abs(round(wanted) - wanted) <= slack and lowest <= round(wanted) <= highest else None
    )


def _doubts(volume: Volume, request: Request, windows: tuple[PoolingWindow, ...]) -> tuple[str, ...]:
    name = request.method.name
    doubts = []
    if volume.labels and request.method.mixes_values:
        doubts.append(f"The file holds labels or palette indices, and {name} makes up new ones. Use mode.")
    if name == "sum" and request.form == "size" and any(window.shares_voxels for window in windows):
        doubts.append(
            "--size does not divide the input, so windows overlap and sum counts some voxels twice."
        )
    return tuple(doubts)
