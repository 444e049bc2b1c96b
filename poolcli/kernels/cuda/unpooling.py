"""The program that unpools. Each value claims its voxel, and each voxel then takes the last value that claimed it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from poolcli.kernels.cuda.program import Along, Buffer, Operands, Program, View, digits
from poolcli.kernels.cuda.specs import ClaimJob, FillJob, Numbers, UnpoolJob
from poolcli.kernels.tiling import dense_pitches
from poolcli.model.operation import Unpooling


def unpooling_program(operation: Unpooling, indices: View, values: View) -> Program:
    program, numbering, shape = Program(False), operation.numbering, operation.shape
    program.numbering = numbering
    places = numbering._replace(lengths=operation.pooled_shape)
    place = "int32" if places.voxels < 2**31 else "int64"
    claims = program.temporary(shape, place)
    program.add(
        FillJob(place),
        [Along.identity(math.prod(shape))],
        Operands(None, claims._replace(pitches=(1,)), Numbers(ignored_integer=-1)),
    )

    def unpooled(view: View) -> View:
        """Only the axes that are not pooled move it."""
        kept = (0 if axis in numbering.axes else pitch for axis, pitch in enumerate(view.pitches))
        return view._replace(pitches=tuple(kept))

    program.add(
        ClaimJob(operation.index_type.name, place),
        [*map(Along.identity, operation.pooled_shape)],
        Operands(
            indices,
            unpooled(claims),
            beside=View(places.pitches),
            constants=(numbering.voxels, *digits(numbering, claims.pitches)),
        ),
    )
    word = np.dtype(f"u{min(operation.result_type.itemsize, 8)}")
    words = operation.result_type.itemsize // word.itemsize

    def in_words(pitches: Sequence[int]) -> tuple[int, ...]:
        return tuple(words * pitch for pitch in pitches)

    values = values._replace(pitches=in_words(values.pitches))
    program.add(
        UnpoolJob(word.name, words, place),
        [*map(Along.identity, shape)],
        Operands(
            unpooled(values),
            View(in_words(dense_pitches(shape)), Buffer.OUT),
            beside=claims,
            constants=(0, *digits(places, values.pitches)),
        ),
    )
    return program
