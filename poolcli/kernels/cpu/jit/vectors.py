"""Vectors of float64 that stay in registers, for loops that LLVM would not vectorise as well by itself.

Each lane is computed as a lone number would be, so a result does not depend on the width that computed it.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from poolcli.kernels.cpu.jit.tools import emit_prefetch

_DOUBLE, _INDEX = ir.DoubleType(), ir.IntType(32)


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector({lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(_DOUBLE, kind.lanes))


def emit_shuffle(builder: Any, one: Any, other: Any, places: Any) -> Any:
    return builder.shuffle_vector(one, other, ir.VectorType(_INDEX, len(places))(list(places)))


def emit_repeat(builder: Any, value: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, _INDEX(0))
    return emit_shuffle(builder, one, one, [0] * lanes)


def _call(builder: Any, name: str, vector: Any) -> Any:
    kind = vector.type
    element = "f64" if kind.element == _DOUBLE else str(kind.element)
    name = f"llvm.{name}.v{kind.count}{element}"
    function = builder.module.globals.get(name) or ir.Function(
        builder.module, ir.FunctionType(kind, [kind]), name
    )
    return builder.call(function, [vector])


def emit_load(builder: Any, pointer: Any, lanes: int) -> Any:
    kind = ir.VectorType(pointer.type.pointee, lanes)
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def emit_store(builder: Any, vector: Any, pointer: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


def _load_doubles(builder: Any, pointer: Any, kind: Any, lanes: int, swapped: bool) -> Any:
    stored, doubles = emit_load(builder, pointer, lanes), ir.VectorType(_DOUBLE, lanes)
    if swapped:
        bits = builder.bitcast(stored, ir.VectorType(ir.IntType(kind.bitwidth), lanes))
        stored = builder.bitcast(_call(builder, "bswap", bits), stored.type)
    if isinstance(kind, types.Integer):
        return (builder.sitofp if kind.signed else builder.uitofp)(stored, doubles)
    return stored if kind == types.float64 else builder.fpext(stored, doubles)


@functools.cache
def loader(lanes: int, swapped: bool = False) -> Any:
    """`load(pointer)`: so many numbers of the pointer's type."""

    @intrinsic
    def load(context: Any, pointer: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return _load_doubles(builder, arguments[0], pointer.dtype, lanes, swapped)

        return Vector(lanes)(pointer), generate

    return load


@functools.cache
def sweeper(lanes: int, taps: int, swapped: bool, prefetches: range, *, adds: bool = False) -> Any:
    """`sweep(line, source, offsets, weights, length, later, later_offsets)`, for a line of `lanes` or more.

    It weighs so many rows of `source` into the line, or adds them to it. With each vector it asks for the
    elements `prefetches` of as many rows of `later`. As instructions, it compiles in a fraction of Numba's time.
    """

    @intrinsic
    def sweep(
        context: Any, line: Any, source: Any, offsets: Any, weights: Any, length: Any, later: Any, places: Any
    ) -> Any:
        kind, signature = source.dtype, types.none(line, source, offsets, weights, types.int64, later, places)

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            line, source, offsets, weights, length, later, later_offsets = arguments
            number = length.type

            def listed(pointer: Any) -> list[Any]:
                return [builder.load(builder.gep(pointer, [number(tap)])) for tap in range(taps)]

            rows = [builder.gep(source, [offset]) for offset in listed(offsets)]
            later_rows = [builder.gep(later, [offset]) for offset in listed(later_offsets)]
            factors = [emit_repeat(builder, weight, lanes) for weight in listed(weights)]

            def start(at: Any) -> Any:
                return emit_load(builder, builder.gep(line, [at]), lanes) if adds else factors[0].type(None)

            def weigh(at: Any, sums: Any) -> None:
                for row, step in itertools.product(later_rows, prefetches):
                    emit_prefetch(builder, builder.gep(row, [builder.add(at, number(step))]))
                for row, factor in zip(rows, factors, strict=True):
                    values = _load_doubles(builder, builder.gep(row, [at]), kind, lanes, swapped)
                    sums = builder.fadd(sums, builder.fmul(values, factor))
                emit_store(builder, sums, builder.gep(line, [at]))

            last = builder.sub(length, number(lanes))
            end = start(last)  # Now, since the last vector overlaps the one before it.
            with cgutils.for_range_slice(builder, number(0), last, number(lanes)) as (at, _):
                weigh(at, start(at))
            weigh(last, end)
            return context.get_dummy_value()

        return signature, generate

    return sweep


def _equal_lanes(builder: Any, pointer: Any, value: Any) -> Any:
    stored, wanted = emit_load(builder, pointer, 4), emit_repeat(builder, value, 4)
    compare = builder.icmp_unsigned if isinstance(value.type, ir.IntType) else builder.fcmp_ordered
    return compare("==", stored, wanted)


@intrinsic
def where_equal(context: Any, pointer: Any, value: Any, vector: Any) -> Any:
    """The lanes of a vector of four where the pointer has that value, and 0 in the others."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(_equal_lanes(builder, *arguments[:2]), arguments[2], arguments[2].type(None))

    return vector(pointer, pointer.dtype, vector), generate


@intrinsic
def unequal_bits(context: Any, pointer: Any, value: Any) -> Any:
    """A bit for each of four elements, set if it differs from the value."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(builder.not_(_equal_lanes(builder, *arguments)), ir.IntType(4))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(pointer, pointer.dtype), generate


@functools.cache
def repeater(lanes: int) -> Any:
    """`repeat(number)`: it in every lane."""

    @intrinsic
    def repeat(context: Any, number: Any) -> Any:
        return Vector(lanes)(types.float64), lambda _, builder, __, given: emit_repeat(
            builder, given[0], lanes
        )

    return repeat


def _arithmetic(instruction: str) -> Any:
    @intrinsic
    def apply(context: Any, one: Any, other: Any) -> Any:
        return one(one, other), lambda _, builder, __, given: getattr(builder, instruction)(*given)

    return apply


add, subtract, multiply, divide = map(_arithmetic, ("fadd", "fsub", "fmul", "fdiv"))


@intrinsic
def if_equal(context: Any, one: Any, other: Any, chosen: Any, otherwise: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("==", *arguments[:2]), *arguments[2:])

    return chosen(one, other, chosen, otherwise), generate


@intrinsic
def totals(context: Any, first: Any, second: Any, third: Any, fourth: Any) -> Any:
    """The sums of four vectors of two or four lanes, as one of four."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def added(one: Any, other: Any, left: list[int], step: int) -> Any:
            halves = (emit_shuffle(builder, one, other, [at + shift for at in left]) for shift in (0, step))
            return builder.fadd(*halves)

        a, b, c, d = arguments
        if first.lanes == 2:
            return added(
                emit_shuffle(builder, a, c, range(4)), emit_shuffle(builder, b, d, range(4)), [0, 4, 2, 6], 1
            )
        return added(added(a, b, [0, 4, 2, 6], 1), added(c, d, [0, 4, 2, 6], 1), [0, 1, 4, 5], 2)

    return Vector(4)(first, second, third, fourth), generate


@intrinsic
def lane_sum(context: Any, vector: Any) -> Any:
    """Of four lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        a, b, c, d = (builder.extract_element(arguments[0], _INDEX(lane)) for lane in range(4))
        return builder.fadd(builder.fadd(a, c), builder.fadd(b, d))

    return types.float64(vector), generate


@intrinsic
def store(context: Any, pointer: Any, vector: Any) -> Any:
    """As the pointer's type. An integer is rounded half to even and held to its range; every NaN is the same."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (address, values), kind, lanes = arguments, pointer.dtype, vector.lanes
        stored = ir.VectorType(address.type.pointee, lanes)

        def constant(number: float) -> Any:
            return values.type([float(number)] * lanes)

        if isinstance(kind, types.Integer):
            for comparison, limit in ((">", constant(kind.minval)), ("<", constant(kind.maxval))):
                values = builder.select(builder.fcmp_ordered(comparison, values, limit), values, limit)
            wide = ir.VectorType(ir.IntType(64 if kind == types.uint32 else 32), lanes)
            values = builder.trunc(builder.fptosi(_call(builder, "rint", values), wide), stored)
        else:
            values = builder.fptrunc(values, stored)
            nan = stored([float("nan")] * lanes)
            values = builder.select(builder.fcmp_unordered("uno", values, values), nan, values)
        emit_store(builder, values, address)
        return context.get_dummy_value()

    return types.none(pointer, vector), generate


@intrinsic
def keep(context: Any, pointer: Any, vector: Any) -> Any:
    """As it is, among float64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emit_store(builder, arguments[1], arguments[0])
        return context.get_dummy_value()

    return types.none(pointer, vector), generate
