"""Plans what has to do with winners' indices: finding them, the gradient from them, and unpooling."""

from __future__ import annotations

from dataclasses import replace

from poolcli.errors import DataError, UsageError
from poolcli.model.methods import METHODS
from poolcli.model.numbering import INDEX_TYPE, Numbering
from poolcli.model.operation import Indices, Operation, SavedGradient, Unpooling
from poolcli.model.volume import Shape, Volume
from poolcli.options import Options
from poolcli.plan.axes import check_names, resolve_axes
from poolcli.plan.gradient import plan_gradient
from poolcli.plan.levels import plan_pooling, tie_order
from poolcli.plan.plan import Level


def plan_indices(options: Options, x: Volume) -> Level:
    _check_method(options)
    check_names(x, options)
    level = plan_pooling(x, options)
    assert isinstance(level.operation, Operation)
    if x.scaling or level.operation.encoding.also_ignore is not None:
        raise DataError("Indices need decoded values. Apply the scaling and the fill value first.")
    starts = tuple(part.start for part in level.crop) if level.crop else (0,) * x.ndim
    operation = Indices.of(
        level.operation, tie_order=tie_order(x, options), numbering=_numbering(x, level.pooled, starts)
    )
    return replace(level, operation=operation)


def plan_saved_gradient(options: Options, indices: Volume, dzdy: Volume) -> Level:
    """X has `options.shape`, and the memory order of the indices."""
    assert options.shape
    _check_method(options)
    _check_indices(indices, dzdy, "DZDY")
    if indices.dtype != INDEX_TYPE:
        raise _type_refusal(indices)
    x = replace(indices, shape=options.shape)
    level = plan_gradient(x, dzdy, replace(options, ignore=None))
    assert isinstance(level.operation, Operation)
    placing = level.operation.placing
    starts = tuple(part.start for part in placing.inputs) if placing else (0,) * x.ndim
    operation = SavedGradient.of(level.operation, numbering=_numbering(x, level.pooled, starts))
    return replace(level, operation=operation)


def plan_unpooling(options: Options, indices: Volume, y: Volume) -> Level:
    """`options.shape` is that of the array which was pooled, or of its pooled axes alone."""
    assert options.shape
    _check_indices(indices, y, "y")
    shape, y = options.shape, replace(indices, dtype=y.dtype.newbyteorder("="))
    if len(shape) > y.ndim:
        raise DataError(f"The shape {shape} has more axes than y, which has the shape {y.shape}.")
    if len(shape) == y.ndim:
        pooled = resolve_axes(replace(y, shape=shape), options).pooled
    else:
        pooled = resolve_axes(y, replace(options, dims=options.dims or len(shape))).pooled
        if len(shape) != len(pooled):
            raise DataError(
                f"The shape {shape} needs {y.ndim} lengths, or {len(pooled)} for the pooled axes."
            )
        lengths = dict(zip(pooled, shape, strict=True))
        shape = tuple(lengths.get(axis, length) for axis, length in enumerate(y.shape))
    for axis in range(y.ndim):
        if axis not in pooled and shape[axis] != y.shape[axis]:
            raise DataError(
                f"Axis {axis} is not among the pooled axes {pooled}, but it has the length {y.shape[axis]} in y "
                f"and {shape[axis]} in the shape {shape}. Check the shape, or name the axes with --axes."
            )
    x = replace(y, shape=shape)
    operation = Unpooling(y.storage_shape, indices.dtype, y.dtype, _numbering(x, pooled, (0,) * y.ndim))
    return Level(y, x, pooled, (), operation)


def _numbering(x: Volume, pooled: tuple[int, ...], starts: Shape) -> Numbering:
    return Numbering(tuple(map(x.order.index, pooled)), x.storage_shape, starts)


def _check_method(options: Options) -> None:
    assert options.method
    if options.method.gradient != "winner":
        offered = " and ".join(name for name, method in METHODS.items() if method.gradient == "winner")
        raise UsageError(f"Only {offered} have indices, and {options.method.name} has none.")


def _type_refusal(indices: Volume) -> DataError:
    return DataError(f"The indices are {indices.dtype.name}. Give them as int64, as pool does.")


def _check_indices(indices: Volume, values: Volume, name: str) -> None:
    if indices.dtype.kind not in "iu" or indices.dtype.name == "uint64":
        raise _type_refusal(indices)
    if indices.shape != values.shape:
        raise DataError(
            f"The indices have the shape {indices.shape}, and {name} has {values.shape}. Give one for each value."
        )
