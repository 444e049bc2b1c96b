"""Vectors of float64 that stay in registers, for loops that LLVM would not vectorise as well by itself.

Each lane is computed as a lone number would be, so a result does not depend on the width that computed it.
"""

from __future__ import annotations

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

_DOUBLE, _INDEX = ir.DoubleType(), ir.IntType(32)


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector({lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(_DOUBLE, kind.lanes))


def _shuffled(builder: Any, one: Any, other: Any, places: Any) -> Any:
    return builder.shuffle_vector(one, other, ir.VectorType(_INDEX, len(places))(list(places)))


def _repeated(builder: Any, value: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, _INDEX(0))
    return _shuffled(builder, one, one, [0] * lanes)


def _call(builder: Any, name: str, vector: Any) -> Any:
    kind = vector.type
    element = "f64" if kind.element == _DOUBLE else str(kind.element)
    name = f"llvm.{name}.v{kind.count}{element}"
    function = builder.module.globals.get(name) or ir.Function(
        builder.module, ir.FunctionType(kind, [kind]), name
    )
    return builder.call(function, [vector])


def _load(builder: Any, pointer: Any, lanes: int) -> Any:
    kind = ir.VectorType(pointer.type.pointee, lanes)
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def _store(builder: Any, vector: Any, pointer: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


@functools.cache
def loader(lanes: int, swapped: bool = False) -> Any:
    """`load(pointer)`: so many numbers of the pointer's type."""

    @intrinsic
    def load(context: Any, pointer: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            stored, doubles = _load(builder, arguments[0], lanes), ir.VectorType(_DOUBLE, lanes)
            if swapped:
                bits = builder.bitcast(stored, ir.VectorType(ir.IntType(pointer.dtype.bitwidth), lanes))
                stored = builder.bitcast(_call(builder, "bswap", bits), stored.type)
            if isinstance(pointer.dtype, types.Integer):
                return (builder.sitofp if pointer.dtype.signed else builder.uitofp)(stored, doubles)
            return stored if pointer.dtype == types.float64 else builder.fpext(stored, doubles)

        return Vector(lanes)(pointer), generate

    return load


@functools.cache
def repeater(lanes: int) -> Any:
    """`repeat(number)`: it in every lane."""

    @intrinsic
    def repeat(context: Any, number: Any) -> Any:
        return Vector(lanes)(types.float64), lambda _, builder, __, given: _repeated(builder, given[0], lanes)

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
            halves = (_shuffled(builder, one, other, [at + shift for at in left]) for shift in (0, step))
            return builder.fadd(*halves)

        a, b, c, d = arguments
        if first.lanes == 2:
            return added(
                _shuffled(builder, a, c, range(4)), _shuffled(builder, b, d, range(4)), [0, 4, 2, 6], 1
            )
        return added(added(a, b, [0, 4, 2, 6], 1), added(c, d, [0, 4, 2, 6], 1), [0, 1, 4, 5], 2)

    return Vector(4)(first, second, third, fourth), generate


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
        _store(builder, values, address)
        return context.get_dummy_value()

    return types.none(pointer, vector), generate


@intrinsic
def keep(context: Any, pointer: Any, vector: Any) -> Any:
    """As it is, among float64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _store(builder, arguments[1], arguments[0])
        return context.get_dummy_value()

    return types.none(pointer, vector), generate
