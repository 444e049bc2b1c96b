"""Cuts an output into pieces that fit a memory limit."""

from __future__ import annotations

import math
from collections.abc import Callable

from poolcli.kernels.cuda.program import Buffer, Program, View, aligned, dense_pitches
from poolcli.kernels.cuda.recipes import Recipe
from poolcli.model.volume import Region, Shape, region_shape
from poolcli.model.window import input_region

_SHORT_ROW = 256


def transfer_bytes(recipe: Recipe, piece: Shape) -> int:
    """The most that the inputs and the output of such a piece take."""
    inputs = (
        math.prod(reach.span(size) for reach, size in zip(reaches, piece, strict=True)) * dtype.itemsize
        for reaches, dtype in zip(recipe.reaches, recipe.input_types, strict=True)
        if reaches
    )
    return sum(map(aligned, inputs)) + aligned(math.prod(piece) * recipe.dtype.itemsize)


def dense_program(recipe: Recipe, region: Region) -> Program:
    """For inputs and an output that hold just this region, with no gaps."""
    inputs = [
        View(
            dense_pitches(region_shape(input_region(reaches, region) if reaches else region)), Buffer(number)
        )
        for number, reaches in enumerate(recipe.reaches)
    ]
    return recipe.program(region, inputs, View(dense_pitches(region_shape(region)), Buffer.OUT))


def workspace_bytes(recipe: Recipe, piece: Shape) -> int:
    """That of a piece in the middle, where windows reach furthest."""
    starts = [(length - size) // 2 for length, size in zip(recipe.shape, piece, strict=True)]
    region = tuple(slice(start, start + size) for start, size in zip(starts, piece, strict=True))
    return dense_program(recipe, region).workspace_bytes


def largest_piece(recipe: Recipe, block: Shape, fits: Callable[[Shape], bool]) -> Shape:
    """`block`, halved until it fits or is one voxel."""
    while max(block) > 1 and not fits(block):
        block = halved(recipe, block)
    return block


def halved(recipe: Recipe, piece: Shape) -> Shape:
    """Cut where that repeats the least input and keeps rows long."""

    def inputs_per_output(axis: int, outputs: int) -> float:
        return max(reaches[axis].span(outputs) for reaches in recipe.reaches if reaches) / outputs

    def waste(axis: int) -> float:
        repeated = inputs_per_output(axis, -(-piece[axis] // 2)) / inputs_per_output(axis, piece[axis])
        return max(repeated, 1) + (math.prod(piece[axis:]) < 2 * _SHORT_ROW) / 2 + axis / 20

    axis = min((axis for axis, size in enumerate(piece) if size > 1), key=waste)
    return (*piece[:axis], -(-piece[axis] // 2), *piece[axis + 1 :])
