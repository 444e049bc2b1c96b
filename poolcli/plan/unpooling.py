"""Plans unpooling, which must first find out over which axes the indices count."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from poolcli.errors import DataError
from poolcli.model.numbering import NO_INDEX
from poolcli.model.operation import Unpooling
from poolcli.model.volume import Shape, Volume
from poolcli.options import Options
from poolcli.plan.axes import resolve_axes
from poolcli.plan.indices import check_indices, numbering_of
from poolcli.plan.plan import Level


class Candidates(NamedTuple):
    """The axes that may have been pooled."""

    x: Volume
    axes: tuple[int, ...]
    doubtful: tuple[int, ...]
    """Those of them that kept their length, and so may have been left out."""


def plan_unpooling(candidates: Candidates, pooled: tuple[int, ...], indices: Volume, y: Volume) -> Level:
    y = replace(indices, dtype=y.dtype.newbyteorder("="))
    x = replace(y, shape=candidates.x.shape)
    operation = Unpooling(y.storage_shape, indices.dtype, y.dtype, numbering_of(x, pooled, (0,) * y.ndim))
    return Level(y, x, pooled, (), operation)


def find_candidates(options: Options, indices: Volume, y: Volume, *, has_window: bool) -> Candidates:
    """`options.shape` is that of the array which was pooled, or of its pooled axes alone."""
    assert options.shape
    check_indices(indices, y, "y")
    shape, doubtful = options.shape, tuple[int, ...]()
    if len(shape) > y.ndim:
        raise DataError(f"The shape {shape} has more axes than y, which has the shape {y.shape}.")
    if len(shape) == y.ndim:
        x, pooled, *_ = resolve_axes(replace(indices, shape=shape), options)
        if not (has_window or options.dims):
            doubtful = tuple(axis for axis in pooled if shape[axis] == y.shape[axis] > 1)
            if (time := x.axes.find("t")) >= 0 and shape[time] != y.shape[time]:
                pooled = tuple(sorted({time, *pooled}))
    else:
        x, pooled, *_ = resolve_axes(indices, replace(options, dims=options.dims or len(shape)))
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
                f"and {shape[axis]} in the shape {shape}. Check the shape, or give the pooling's own --axes and "
                "its kernel, factor or size."
            )
    return Candidates(replace(x, shape=shape), pooled, doubtful if len(pooled) > 1 else ())


def counted_axes(candidates: Candidates, indices: np.ndarray | None) -> tuple[int, ...]:
    """The only axes that can have given these indices. With None, because they cannot be read, doubt is refused."""
    x, axes, doubtful = candidates
    if not doubtful:
        return axes
    if indices is not None:
        highest = int(indices.max())
        choices = [
            choice
            for count in range(len(doubtful) + 1)
            for left_out in itertools.combinations(doubtful, count)
            if (choice := tuple(axis for axis in axes if axis not in left_out))
            and highest < math.prod(x.shape[axis] for axis in choice)
        ]
        if len(choices) <= 1 or highest <= NO_INDEX:
            return axes
        choices = [each for each in choices if _could_be_winners(indices, x.shape, each)]
        if len(choices) == 1:
            return choices[0]
    letters = " and ".join(x.axes[axis] for axis in doubtful)
    raise DataError(
        f"y has the shape's own length along {letters}, so it is not clear which axes the indices count over. "
        f"Give the pooling's own kernel, factor or size, such as --kernel 1 if all of "
        f"{''.join(x.axes[axis] for axis in axes)} were pooled."
    )


def _could_be_winners(indices: np.ndarray, shape: Shape, pooled: tuple[int, ...]) -> bool:
    """Two windows that differ along one axis only, and whose winners lie level along it, have the same winner."""
    for axis in pooled:
        along = np.moveaxis(indices, axis, 0).astype(np.int64, copy=False)
        place = along // math.prod(shape[later] for later in pooled if later > axis) % shape[axis]
        differ = (along[1:] != along[:-1]) & (np.minimum(along[1:], along[:-1]) != NO_INDEX)
        if (differ & (place[1:] == place[:-1])).any():
            return False
    return True
