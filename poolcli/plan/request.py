"""What the user asked to compute, checked as far as it can be without seeing any data."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from poolcli.errors import UsageError
from poolcli.model import units
from poolcli.model.methods import METHODS, Method
from poolcli.model.volume import MAX_AXES
from poolcli.plan.values import (
    ArgumentError,
    PerAxis,
    parse_counts,
    parse_lengths,
    parse_letters,
    parse_padding,
    positive_number,
    whole_number,
)

PRESETS = ("brainstate", "matconvnet", "torch", "onnx")
TYPE_NAMES = (
    *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)


class Unset:
    """The default of `channel_axis`, for which None means that there is no channel axis."""

    def __repr__(self) -> str:
        return "unset"


UNSET = Unset()


@dataclass(frozen=True)
class Request:
    method: Method
    form: Literal["kernel", "factor", "size"]
    sizes: PerAxis[int]
    stride: PerAxis[int] | None
    stride_is_kernel: bool
    """The default for axes that `stride` does not cover; otherwise it is 1."""
    dilation: PerAxis[int] | None
    padding: str | PerAxis[int | tuple[int, int]]
    ceil: bool
    count_pad: bool
    axes: str | None
    channel_axis: int | Literal["none"] | None
    dims: int | None
    """How many axes to pool, if --dims or the length of a list says."""
    spacing: PerAxis[float] | None
    unit: str | None
    dtype: np.dtype | None
    omit_nan: bool
    ignore: Fraction | float | None
    """Exact, unless it is infinite."""
    power: float
    percent: Fraction
    fortran_ties: bool
    ties: str
    preset: str | None


def make_request(
    method: str = "max",
    *,
    kernel: Any = None,
    stride: Any = None,
    padding: Any = None,
    pad: Any = None,
    dilation: Any = None,
    ceil: bool | None = None,
    count_pad: bool | None = None,
    factor: Any = None,
    size: Any = None,
    axes: str | None = None,
    channel_axis: int | str | Unset | None = UNSET,
    dims: int | None = None,
    spacing: Any = None,
    unit: str | None = None,
    dtype: Any = None,
    nan: str | None = None,
    ignore: Any = None,
    power: Any = None,
    percent: Any = None,
    tie_order: str | None = None,
    ties: str | None = None,
    preset: str | None = None,
    **unknown: Any,
) -> Request:
    if unknown:
        raise ArgumentError(
            f"This call has no keyword {', '.join(unknown)}. See its help() for those it has."
        )
    record = METHODS[choice(method, METHODS, "--method")]
    preset = None if preset is None else choice(preset, PRESETS, "--preset")
    if padding is not None and pad is not None:
        raise UsageError("--pad is another name for --padding; give one of them.")
    sides = parse_padding(next(given for given in (padding, pad, "valid") if given is not None))
    form, sizes = _window_form(kernel, factor, size)
    if form != "kernel" and (stride is not None or dilation is not None or sides != "valid"):
        raise UsageError(f"--{form} takes no --stride, --padding or --dilation. Use --kernel with those.")
    if axes is not None and channel_axis is not UNSET:
        raise UsageError("--axes and --channel-axis both say which axes to pool; give one of them.")
    for option, given in (("power", power), ("percent", percent)):
        if given is not None and record.parameter != option:
            raise UsageError(f"--{option} does not apply to {record.name}.")
    if record.parameter == "percent" and percent is None:
        raise UsageError("percentile needs --percent, from 0 to 100.")

    strides = None if stride is None else parse_counts(stride, "--stride")
    dilations = None if dilation is None else parse_counts(dilation, "--dilation")
    matconvnet = preset == "matconvnet"
    nan_rule = nan or ("omit" if matconvnet and record.name == "max" else "propagate")
    ignored = None if ignore is None else _exact(ignore, "--ignore")
    ignores_nan = isinstance(ignored, float) and math.isnan(ignored)
    stride_is_kernel = preset == "torch" or (preset == "brainstate" and not record.divides)
    count = _dims(dims, [given for given in (sizes, strides, dilations) if given])
    named = sizes.letters or (strides.letters if strides and sizes.is_single else "")
    _check_padding_count(sides, len(named) or count)
    return Request(
        method=record,
        form=form,
        sizes=sizes,
        stride=strides,
        stride_is_kernel=form == "factor" or stride_is_kernel,
        dilation=dilations,
        padding=sides,
        ceil=form == "factor" if ceil is None else bool(ceil),
        count_pad=record.divides and (preset == "torch" if count_pad is None else bool(count_pad)),
        axes=None if axes is None else parse_letters(axes, "--axes"),
        channel_axis=_channel_axis(channel_axis),
        dims=count,
        spacing=None if spacing is None else parse_lengths(spacing, "--spacing"),
        unit=None if unit is None else choice(units.length_unit(unit) or unit, units.LENGTH_UNITS, "--unit"),
        dtype=None if dtype is None else _dtype(dtype),
        omit_nan=choice(nan_rule, ("propagate", "omit"), "--nan") == "omit" or ignores_nan,
        ignore=None if ignores_nan else ignored,
        power=2.0 if power is None else positive_number(power, "--power"),
        percent=_percent(50 if percent is None else percent),
        fortran_ties=choice(tie_order or ("f" if matconvnet else "c"), ("c", "f"), "--tie-order") == "f",
        preset=preset,
        ties=choice(ties or "first", ("first", "smallest"), "--ties"),
    )


def choice(given: Any, choices: Collection[str], option: str) -> str:
    word = str(given).lower()
    if word not in choices:
        raise UsageError(f"{option} takes one of {', '.join(choices)}, not {given!r}.")
    return word


def _window_form(kernel: Any, factor: Any, size: Any) -> tuple[Any, PerAxis[int]]:
    forms = {"kernel": kernel, "factor": factor, "size": size}
    given = [form for form, sizes in forms.items() if sizes is not None]
    if len(given) != 1:
        raise UsageError(
            "Give exactly one of --kernel, --factor and --size. To halve a volume, use --factor 2."
        )
    return given[0], parse_counts(forms[given[0]], f"--{given[0]}")


def _channel_axis(given: int | str | Unset | None) -> int | Literal["none"] | None:
    if given is UNSET:
        return None
    if given is None or str(given).lower() == "none":
        return "none"
    return whole_number(given, "--channel-axis", least=-MAX_AXES)


def _dims(dims: int | None, lists: list[PerAxis[int]]) -> int | None:
    counts = {given.option: len(given.values) for given in lists if not given.is_single and not given.letters}
    if lists[0].letters:
        if counts:
            counts[lists[0].option] = len(lists[0].values)
    elif max(counts.values(), default=0) > 3:
        raise UsageError(
            f"{max(counts, key=counts.__getitem__)} takes 1 to 3 values, one per spatial axis. "
            "To pool other axes, name them, as in t=2,z=2,y=2,x=2."
        )
    if dims is not None:
        counts["--dims"] = int(choice(dims, ("1", "2", "3"), "--dims"))
    if len(set(counts.values())) > 1:
        said = ", ".join(f"{option} gives {count}" for option, count in counts.items())
        raise UsageError(f"The options disagree on how many axes to pool: {said}.")
    # Names choose the axes, so a plain list beside them says nothing about an unlabelled array.
    return None if lists[0].letters and dims is None else next(iter(counts.values()), None)


def _check_padding_count(padding: str | PerAxis[int | tuple[int, int]], pooled: int | None) -> None:
    if isinstance(padding, str) or padding.letters:
        return
    count = len(padding.values)
    if not any(count in (1, axes, 2 * axes) for axes in ([pooled] if pooled else (1, 2, 3))):
        raise UsageError(
            f"--padding has {count} values for {pooled or 'at most 3'} pooled axes. "
            "Give one, one per axis, or a low and a high per axis."
        )


def _dtype(given: Any) -> np.dtype:
    try:
        name = np.dtype(given).name
    except (TypeError, ValueError, SyntaxError):
        name = given
    return np.dtype(choice(name, TYPE_NAMES, "--dtype"))


def _exact(given: Any, option: str) -> Fraction | float:
    """The number as written, so that 0.1 is a tenth and a 64-bit id keeps every digit."""
    if isinstance(given, numbers.Rational):
        return Fraction(int(given.numerator), int(given.denominator))
    try:
        number = float(given)
        if not math.isfinite(number) or number == 0:
            return number if number else Fraction(0)
        return Fraction(str(given))
    except (TypeError, ValueError):
        raise UsageError(f"{option} takes a number, not {given!r}.") from None


def _percent(given: Any) -> Fraction:
    percent = _exact(given, "--percent")
    if isinstance(percent, float) or not 0 <= percent <= 100:
        raise UsageError(f"--percent takes a number from 0 to 100, not {given!r}.")
    return percent
