"""Plans one pooling: from a volume and the options to the output volume and the operation that fills it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from poolcli.errors import DataError
from poolcli.model.conversion import integer_range, natural_type
from poolcli.model.geometry import Placement
from poolcli.model.operation import Copy, Encoding, Operation, nominal_voxels
from poolcli.model.placing import Part, Placing
from poolcli.model.volume import Channel, Regridded, Scaling, Volume
from poolcli.model.window import Sliding
from poolcli.options import Options
from poolcli.plan.axes import resolve_axes, values_by_axis
from poolcli.plan.grids import as_number, in_own_unit
from poolcli.plan.like import arranged_like
from poolcli.plan.plan import Level
from poolcli.plan.windows import Given, make_windows

# A scaled value matches --ignore within the precision of the float32 slope and intercept in a header.
_SCALED_TOLERANCE = 1e-6


def plan_pooling(
    given: Volume, options: Options, *, keep_scaling: bool = False, follows: Given | None = None
) -> Level:
    """With `keep_scaling`, the output can hold the input's stored type, slope and intercept."""
    method = options.method
    assert method
    check_values(given, options)
    whole, pooled, warnings, volume, region = resolve_axes(given, options)
    windows, index_maps, inputs, outputs, grids = make_windows(volume, pooled, options, follows)
    is_padded = any(part.count < part.length or part.start for part in outputs)
    count_pad = options.count_pad and options.slides
    converts = method.grows or count_pad or options.dtype is not None or bool(options.values)
    converts |= is_padded and _stored_value(options.fill, volume.dtype, volume.scaling) is None
    kept_scaling = volume.scaling if keep_scaling and not converts else None
    encoding, unmatched = _encoding(volume, options, scaled=not kept_scaling)
    weighted = any(window.is_weighted for window in windows)
    natural = natural_type(method, volume.dtype.newbyteorder("="), nominal_voxels(windows), weighted=weighted)
    natural = scaled_type(volume) if encoding.scaling or options.values else natural
    result_type = natural if options.dtype is None else options.dtype
    if options.ignore is None:
        encoding = with_fill(encoding, volume, result_type)
    starts = (
        [region[whole.order.index(axis)].start for axis in range(whole.ndim)] if region else [0] * whole.ndim
    )
    inputs = tuple(
        Part(start + part.start, part.count, length)
        for start, part, length in zip(starts, inputs, whole.shape, strict=True)
    )
    crop = placing = None
    # A gradient fills its part of X. A pooling is only ever shown its part.
    if options.command != "backward" and not all(part.is_whole for part in inputs):
        crop = whole.to_storage([slice(part.start, part.start + part.count) for part in inputs])
        inputs = tuple(Part(0, part.count, part.count) for part in inputs)
    if not all(part.is_whole for part in (*inputs, *outputs)):
        fill = _padding_value(options, result_type, kept_scaling) if is_padded else 0
        placing = Placing(volume.to_storage(inputs), volume.to_storage(outputs), fill)
    channel = volume.axis("c")
    is_colour = volume.colour and channel is not None and windows[channel].is_identity
    labels = options.values.values if options.values else ()
    operation = Operation(
        method,
        volume.to_storage(windows),
        encoding,
        result_type,
        must_fit=result_type != natural,
        descending=kept_scaling is not None and kept_scaling.slope < 0,
        count_pad=count_pad,
        power=options.power,
        percent=Fraction(50) if options.percent is None else options.percent,
        tie_order=tie_order(volume, options) if method.votes and options.ties == "first" else (),
        colour_axis=volume.order.index(channel) if method.votes and is_colour else None,
        placing=placing,
        labels=tuple(_stored_value(label, volume.dtype, volume.scaling) for label in labels),
    )
    merged = [axis for axis, window in enumerate(windows) if not window.is_identity]
    output = _holding_results(
        volume.resampled(tuple(part.length for part in outputs), index_maps, merged), operation
    )
    output, output_axes = _as_asked(replace(output, scaling=kept_scaling), volume, pooled, options)
    if (
        method.type_rule == "sum"
        and not options.slides
        and not weighted
        and any(each.shares_voxels for each in windows)
    ):
        warnings += ("With --weights equal these windows overlap, so sum counts some voxels twice.",)
    if any(part.start == part.length for part in outputs):
        warnings += ("The output's grid does not touch the input, so it holds nothing but --fill.",)
    pooled = tuple(sorted(grids)) if options.like_volume else pooled
    return Level(
        whole,
        output,
        pooled,
        windows,
        operation,
        warnings + unmatched,
        None,
        region,
        crop,
        grids,
        output_axes,
    )


def plan_copy(given: Volume, options: Options, *, keep_scaling: bool = False) -> Level:
    """The input's values as they are, in another type if one is asked for."""
    whole, pooled, warnings, volume, region = resolve_axes(given, options)
    if volume.dtype.kind == "c" and options.dtype is not None and options.dtype.kind != "c":
        raise _complex_refusal(options.dtype)
    applied = None if keep_scaling and options.dtype is None else volume.scaling
    natural = scaled_type(volume) if applied else volume.dtype.newbyteorder("=")
    dtype = natural if options.dtype is None else options.dtype
    encoding = with_fill(Encoding(volume.dtype, applied), volume, dtype)
    output = replace(
        volume,
        dtype=dtype,
        scaling=None if applied else volume.scaling,
        fill=output_fill(volume, encoding, dtype),
    )
    windows = tuple(map(Sliding.identity, volume.shape))
    return Level(
        whole,
        output,
        pooled,
        windows,
        Copy(volume.storage_shape, encoding, dtype),
        warnings,
        None,
        region,
        region,
    )


def _as_asked(
    output: Volume, volume: Volume, pooled: tuple[int, ...], options: Options
) -> tuple[Volume, tuple[int, ...] | None]:
    """The resampled `volume` with the very sizes, axis order or added axis that the options ask for.

    Also gives the input's axis behind each of the output's, if their order has changed.
    """
    axes = None
    if options.voxel_size:
        for axis, size in values_by_axis(options.voxel_size, volume, pooled).items():
            if (placement := output.geometry.placements[axis]).spacing:
                exact = replace(placement, spacing=in_own_unit(size, volume, axis))
                output = replace(output, geometry=output.geometry.with_placement(axis, exact))
    if options.like_volume:
        output, axes = arranged_like(options.like_volume, volume, output)
    if options.values:
        output = _with_label_axis(output, options.values.values)
        axes = axes and (*axes, len(axes))
    return output, axes


def _with_label_axis(output: Volume, labels: Sequence[Fraction | float]) -> Volume:
    if (channel := output.axis("c")) is not None and output.shape[channel] > 1:
        raise DataError(
            "it has channels already, and the labels' shares are to be channels. Pick one, as with --region c=0."
        )
    return replace(
        output.without_channels(),
        shape=(*output.shape, len(labels)),
        order=(*output.order, output.ndim),
        axes=output.axes.replace("c", "n") + "c",
        geometry=replace(output.geometry, placements=(*output.geometry.placements, Placement())),
        channels=tuple(Channel(str(as_number(label))) for label in labels),
        native=output.native if isinstance(output.native, Regridded) else Regridded(output.native),
    )


def _complex_refusal(dtype: np.dtype) -> DataError:
    return DataError(f"its values are complex, and {dtype} would drop a part. Leave --dtype out.")


def _holding_results(volume: Volume, operation: Operation) -> Volume:
    """The volume with what its values mean after the operation."""
    method, dtype, value_range = operation.method, operation.result_type, None
    if method.grows and dtype.kind in "iu" and not operation.must_fit and not operation.placing:
        lowest, highest = integer_range(volume.dtype)
        value_range = lowest * operation.most_voxels, highest * operation.most_voxels
    fill = None if operation.labels else output_fill(volume, operation.encoding, dtype)
    if method.mixes_values:
        volume = volume.as_other_quantity() if method.grows or operation.labels else volume.without_labels()
    return replace(volume, dtype=dtype, fill=fill, value_range=value_range)


def _padding_value(options: Options, dtype: np.dtype, scaling: Scaling | None) -> int | float:
    if isinstance(options.fill, float) and dtype.kind in "fc":
        return options.fill
    stored = _stored_value(options.fill, dtype, scaling)
    if stored is None:
        raise DataError(
            f"the output is {dtype.name}, which cannot hold {float(options.fill):g}. "
            "Choose another fill, or give --dtype float64."
        )
    return stored


def check_values(volume: Volume, options: Options) -> None:
    """Refuse a method or type that does not suit what the values are."""
    method, dtype = options.method, options.dtype
    assert method
    if volume.dtype.kind == "c":
        if not method.takes_complex:
            raise DataError(f"complex values have no order or norm here, so use avg, not {method.name}.")
        if dtype is not None and dtype.kind != "c":
            raise _complex_refusal(dtype)
        if options.ignore is not None:
            raise DataError("its values are complex, and only real ones can be ignored. Leave --ignore out.")
    gives_fractions = dtype is not None and dtype.kind in "fc"
    if options.command == "fractions":
        if dtype is not None and dtype.kind != "f":
            raise DataError(f"shares lie between 0 and 1, which {dtype} cannot hold. Leave --dtype out.")
        return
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
    if dtype.kind in "fc":
        with np.errstate(over="ignore"):
            nearest = float(dtype.type(float(wanted)).real)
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
