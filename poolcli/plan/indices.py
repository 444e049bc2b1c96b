"""Plans what has to do with winners' indices: finding them, and the gradient from them."""

from __future__ import annotations

from dataclasses import replace

from poolcli.errors import DataError, UsageError
from poolcli.model.methods import METHODS
from poolcli.model.numbering import INDEX_TYPE, Numbering
from poolcli.model.operation import Indices, Operation, SavedGradient
from poolcli.model.volume import Shape, Volume
from poolcli.options import Options
from poolcli.plan.axes import check_names
from poolcli.plan.gradient import plan_gradient
from poolcli.plan.levels import plan_pooling, tie_order
from poolcli.plan.plan import Level


def plan_indices(options: Options, x: Volume) -> Level:
    _check_method(options)
    check_names(x, options)
    return with_indices(plan_pooling(x, options), options, x)


def with_indices(level: Level, options: Options, x: Volume) -> Level:
    """A planned pooling of `x` that also finds its winners."""
    _check_method(options)
    assert isinstance(level.operation, Operation)
    if x.scaling or level.operation.encoding.also_ignore is not None:
        raise DataError("Indices need decoded values. Apply the scaling and the fill value first.")
    starts = tuple(part.start for part in level.crop) if level.crop else (0,) * x.ndim
    operation = Indices.of(
        level.operation, tie_order=tie_order(x, options), numbering=numbering_of(x, level.pooled, starts)
    )
    return replace(level, operation=operation)


def plan_saved_gradient(options: Options, indices: Volume, dzdy: Volume) -> Level:
    """X has `options.shape`, and the memory order of the indices."""
    assert options.shape
    _check_method(options)
    check_indices(indices, dzdy, "DZDY")
    if indices.dtype != INDEX_TYPE:
        raise _type_refusal(indices)
    x = replace(indices, shape=options.shape)
    level = plan_gradient(x, dzdy, replace(options, ignore=None))
    assert isinstance(level.operation, Operation)
    placing = level.operation.placing
    starts = tuple(part.start for part in placing.inputs) if placing else (0,) * x.ndim
    operation = SavedGradient.of(level.operation, numbering=numbering_of(x, level.pooled, starts))
    return replace(level, operation=operation)


def numbering_of(x: Volume, pooled: tuple[int, ...], starts: Shape) -> Numbering:
    return Numbering(tuple(map(x.order.index, pooled)), x.storage_shape, starts)


def _check_method(options: Options) -> None:
    assert options.method
    if options.method.gradient != "winner":
        offered = " and ".join(name for name, method in METHODS.items() if method.gradient == "winner")
        raise UsageError(f"Only {offered} have indices, and {options.method.name} has none.")


def _type_refusal(indices: Volume) -> DataError:
    return DataError(f"The indices are {indices.dtype.name}. Give them as int64, as pool does.")


def check_indices(indices: Volume, values: Volume, name: str) -> None:
    if indices.dtype.kind not in "iu" or indices.dtype.name == "uint64":
        raise _type_refusal(indices)
    if indices.shape != values.shape:
        raise DataError(
            f"The indices have the shape {indices.shape}, and {name} has {values.shape}. Give one for each value."
        )
