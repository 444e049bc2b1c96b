"""Plans a gradient, and finds which axis of X each axis of DZDY stands for."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from poolcli.errors import DataError
from poolcli.model.operation import Encoding, Gradient, Operation
from poolcli.model.volume import SPATIAL, Shape, Volume
from poolcli.options import Options, methods_of
from poolcli.plan.levels import plan_pooling, tie_order
from poolcli.plan.plan import Level


def plan_gradient(x: Volume, dzdy: Volume, options: Options, *, same_format: bool = True) -> Level:
    assert options.method
    if options.method.gradient is None:
        raise DataError(
            f"{options.method.name} has no gradient. Use one of {', '.join(methods_of('backward'))}."
        )
    if "c" in (x.dtype.kind, dzdy.dtype.kind):
        raise DataError("gradients are for real values, and X or DZDY is complex. Give each part on its own.")
    forward = plan_pooling(x, options)
    # Some formats name axes by their place, and so name those of both files alike whatever --axes says.
    letters = (
        x.axes if same_format and x.axes == dzdy.axes and not forward.output_axes else forward.output.axes
    )
    is_named = bool(options.axes or (x.axes and not x.axes_assumed))
    dzdy_axes, warnings = _match_axes(dzdy, letters, forward.output.shape, letters_assumed=not is_named)
    shape = tuple(dzdy.shape[dzdy_axes.index(axis)] for axis in range(dzdy.ndim))
    if shape != forward.output.shape:
        raise DataError(
            f"DZDY has the shape {shape}, but pooling {x.shape} with these options gives "
            f"{forward.output.shape}. Use the options of the forward pass."
        )
    natural = dzdy.dtype.newbyteorder("=") if dzdy.dtype.kind == "f" else np.dtype("float32")
    result_type = natural if options.dtype is None else options.dtype
    assert isinstance(forward.operation, Operation)
    return replace(
        forward,
        output=replace(forward.input.as_other_quantity(), dtype=result_type, scaling=None, fill=None),
        operation=Gradient.of(
            forward.operation,
            result_type=result_type,
            must_fit=result_type != natural,
            tie_order=tie_order(x, options),
            placing=forward.operation.placing and forward.operation.placing._replace(fill=0),
            upstream=Encoding(dzdy.dtype, dzdy.scaling),
        ),
        warnings=forward.warnings + warnings,
        dzdy_axes=tuple((forward.output_axes or range(x.ndim))[axis] for axis in dzdy_axes),
        output_axes=None,
    )


def _by_letter(upstream: str, letters: str) -> list[int] | None:
    """As in an output, a `t` or `c` that X lacks is one of its `n` axes."""
    batch_axes = (axis for axis, letter in enumerate(letters) if letter == "n")
    found = [
        letters.find(letter)
        if letter in SPATIAL or (letter != "n" and letter in letters)
        else next(batch_axes, -1)
        for letter in upstream
    ]
    return found if sorted(found) == list(range(len(letters))) else None


def _match_axes(
    upstream: Volume, letters: str, expected: Shape, *, letters_assumed: bool
) -> tuple[list[int], tuple[str, ...]]:
    """For each axis of DZDY, that of X, which has `letters` and pools to `expected`; and any warning."""
    by_place, by_letter = list(range(upstream.ndim)), _by_letter(upstream.axes, letters)
    if not by_letter or by_letter == by_place:
        return by_place, ()
    if not (upstream.axes_assumed or letters_assumed):
        return by_letter, ()
    fits_by_letter = upstream.shape == tuple(expected[axis] for axis in by_letter)
    if not (fits_by_letter and upstream.shape == expected):
        return by_letter if fits_by_letter else by_place, ()
    if upstream.axes_assumed:
        advice = (
            f"by place, though its own may be {upstream.axes}. Save it with names for its axes to be sure."
        )
    else:
        advice = f"by letter; its own are {upstream.axes}. Give --axes to be sure."
    warning = f"X is taken to have the axes {letters}, and DZDY is matched to them {advice}"
    return by_place if upstream.axes_assumed else by_letter, (warning,)
