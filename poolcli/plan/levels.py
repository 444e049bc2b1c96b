"""Plans one pooling: from a volume and the options to the output volume and the operation that fills it."""

from __future__ import annotations

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np

from poolcli.errors import DataError
from poolcli.model.conversion import integer_range, natural_type
from poolcli.model.operation import Encoding, Operation, nominal_voxels
from poolcli.model.volume import Scaling, Volume
from poolcli.options import Options
from poolcli.plan.axes import resolve_axes
from poolcli.plan.plan import Level
from poolcli.plan.windows import make_windows

# A scaled value matches --ignore within the precision of the float32 slope and intercept in a header.
_SCALED_TOLERANCE = 1e-6


def plan_pooling(volume: Volume, options: Options, *, keep_scaling: bool = False) -> Level:
    """With `keep_scaling`, the output can hold the input's stored type, slope and intercept."""
    method = options.method
    assert method
    check_values(volume, options)
    volume, pooled, warnings = resolve_axes(volume, options)
    windows = make_windows(volume, pooled, options)
    converts = method.grows or options.count_pad or options.dtype is not None
    kept_scaling = volume.scaling if keep_scaling and not converts else None
    encoding, unmatched = _encoding(volume, options, scaled=not kept_scaling)
    natural = (
        scaled_type(volume)
        if encoding.scaling
        else natural_type(method, volume.dtype.newbyteorder("="), nominal_voxels(windows))
    )
    result_type = natural if options.dtype is None else options.dtype
    votes, channel = method.votes, volume.axis("c")
    is_colour = volume.colour and channel is not None and windows[channel].is_identity
    if options.ignore is None:
        encoding = with_fill(encoding, volume, result_type)
    operation = Operation(
        method,
        volume.to_storage(windows),
        encoding,
        result_type,
        must_fit=result_type != natural,
        descending=kept_scaling is not None and kept_scaling.slope < 0,
        count_pad=options.count_pad,
        power=options.power,
        percent=Fraction(50) if options.percent is None else options.percent,
        tie_order=tie_order(volume, options) if votes and options.ties == "first" else (),
        colour_axis=volume.order.index(channel) if votes and is_colour else None,
    )
    output = volume.resampled(
        tuple(window.count for window in windows),
        [window.index_map for window in windows],
        [axis for axis, window in enumerate(windows) if not window.is_identity],
    )
    if method.mixes_values:
        output = output.as_other_quantity() if method.grows else output.without_labels()
    output = replace(
        output, dtype=result_type, scaling=kept_scaling, fill=output_fill(volume, encoding, result_type)
    )
    if method.grows and result_type.kind in "iu" and options.dtype is None:
        lowest, highest = (extreme * operation.most_voxels for extreme in integer_range(volume.dtype))
        output = replace(output, value_range=(lowest, highest))
    if method.type_rule == "sum" and options.size and any(window.shares_voxels for window in windows):
        warnings += (
            "--size does not divide the input, so windows overlap and sum counts some voxels twice.",
        )
    return Level(volume, output, pooled, windows, operation, warnings + unmatched)


def check_values(volume: Volume, options: Options) -> None:
    """Refuse a method or type that does not suit what the values are."""
    method, dtype = options.method, options.dtype
    assert method
    if volume.dtype.kind == "c":
        if not method.takes_complex:
            raise DataError(f"complex values have no order or norm here, so use avg, not {method.name}.")
        if dtype is not None and dtype.kind != "c":
            raise DataError(f"its values are complex, and {dtype} would drop a part. Leave --dtype out.")
        if options.ignore is not None:
            raise DataError("its values are complex, and only real ones can be ignored. Leave --ignore out.")
    gives_fractions = dtype is not None and dtype.kind in "fc"
    if volume.labels and method.mixes_values and not gives_fractions and options.command != "backward":
        raise DataError(
            f"it holds labels, by its header or a name that ends in _dseg or _mask, and {method.name} would "
            "make up new ones. Use mode, or give --dtype float32 for a mask's fractions."
        )


def tie_order(volume: Volume, options: Options) -> tuple[int, ...]:
    shown = range(volume.ndim)[:: -1 if options.tie_order == "f" else 1]
    return tuple(volume.order.index(axis) for axis in shown)


def scaled_type(volume: Volume) -> np.dtype:
    return np.dtype("complex64" if volume.dtype.kind == "c" else "float32")


def with_fill(encoding: Encoding, volume: Volume, result_type: np.dtype) -> Encoding:
    """Skip the file's fill value. Once scaled it would pass for data, so floats get NaN in its place."""
    if volume.fill is None or math.isnan(volume.fill):
        return encoding
    fill = volume.fill
    if scaling := encoding.scaling:
        fill = math.nan if result_type.kind in "fc" else fill * scaling.slope + scaling.intercept
    return replace(encoding, ignore=volume.fill, fill=float(fill))


def output_fill(volume: Volume, encoding: Encoding, result_type: np.dtype) -> int | float | None:
    """What marks a voxel of the output that had nothing under it, if the input marks such voxels."""
    if volume.fill is None:
        return None
    fill = volume.fill if encoding.ignore is None else encoding.fill if encoding.scaling else encoding.ignore
    if result_type.kind in "fc":
        with np.errstate(over="ignore"):
            return float(result_type.type(fill).real)
    lowest, highest = integer_range(result_type)
    return round(fill) if math.isfinite(fill) and lowest <= round(fill) <= highest else None


def _encoding(volume: Volume, options: Options, *, scaled: bool) -> tuple[Encoding, tuple[str, ...]]:
    fills_with_nan = volume.fill is not None and math.isnan(volume.fill)
    omit_nan = (options.nan == "omit" or fills_with_nan) and volume.dtype.kind in "fc"
    encoding = Encoding(volume.dtype, volume.scaling if scaled else None, omit_nan)
    if options.ignore is None:
        return encoding, ()
    stored = _stored_value(options.ignore, volume.dtype, volume.scaling)
    if stored is None:
        kind = f"scaled {volume.dtype.name}" if volume.scaling else volume.dtype.name
        warning = f"No {kind} voxel can equal {float(options.ignore):g}, so --ignore skips nothing."
        return with_fill(encoding, volume, options.dtype or scaled_type(volume)), (warning,)
    also = None if fills_with_nan or volume.fill == stored else volume.fill
    return replace(encoding, ignore=stored, fill=float(options.ignore), also_ignore=also), ()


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
