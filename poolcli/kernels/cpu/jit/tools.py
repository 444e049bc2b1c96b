"""The decorator and the few machine operations that every kernel is written with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

Pointer = Any
Helper = Callable[..., Any]
Built = tuple[Callable[..., int], list[Any]]
"""A kernel's Python function, and the type that each of its arguments points to."""


def helper(function: Helper) -> Helper:
    return numba.njit(
        function, error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True
    )


def scalar(dtype: str | np.dtype) -> Any:
    return numba.from_dtype(np.dtype(dtype))


def record(fields: Any, member: Any = types.int64) -> Any:
    return types.NamedUniTuple(member, len(fields._fields), fields)


@intrinsic
def restrict(context: Any) -> Any:
    """As in C: what the calling helper writes through one argument, it reaches through no other.

    Without this promise, LLVM would not vectorise the helper's loops. Numba is told to leave them as they
    are, since they come out better, and sooner, when compile_standalone optimises them in their caller.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        for argument in builder.function.args:
            if isinstance(argument.type, ir.PointerType):
                argument.add_attribute("noalias")
        builder.function.attributes.discard("alwaysinline")
        builder.function.attributes.add("noinline")
        builder.function.attributes.add("optnone")
        return context.get_dummy_value()

    return types.none(), generate


@intrinsic
def shifted(context: Any, pointer: Any, elements: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]])

    return pointer(pointer, types.int64), generate


@intrinsic
def byte_swapped(context: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bswap(arguments[0])

    return bits(bits), generate


@intrinsic
def byte_pair(context: Any, pointer: Any) -> Any:
    """Two neighbouring bytes, in either order. Loaded as one word, vectors part them with no shuffle."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = builder.load(builder.bitcast(arguments[0], ir.IntType(16).as_pointer()), align=1)
        halves = [builder.trunc(each, ir.IntType(8)) for each in (word, builder.lshr(word, word.type(8)))]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(pointer.dtype, 2)(pointer), generate


@intrinsic
def lowest_bit(context: Any, bits: Any) -> Any:
    """The place of the lowest bit that is set."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return bits(bits), generate


@intrinsic
def reinterpreted(context: Any, value: Any, kind: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

    return kind.instance_type(value, kind), generate


@intrinsic
def rounded(context: Any, value: Any) -> Any:
    """The nearest whole number, half to even, in the same float type."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.call(builder.module.declare_intrinsic("llvm.rint", [arguments[0].type]), arguments)

    return value(value), generate


@intrinsic
def either(context: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen if condition else otherwise` with no branch, and with no widening of the type."""
    if chosen != otherwise:
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(*arguments)

    return chosen(types.boolean, chosen, otherwise), generate


def emit_prefetch(builder: Any, pointer: Any) -> None:
    byte_pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [byte_pointer, number, number, number])
    function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
    # To read, into all levels, as data.
    builder.call(function, [builder.bitcast(pointer, byte_pointer), number(0), number(3), number(1)])


@intrinsic
def prefetch(context: Any, pointer: Any) -> Any:
    """Ask for a cache line. The address need not be valid."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emit_prefetch(builder, arguments[0])
        return context.get_dummy_value()

    return types.none(pointer), generate


@intrinsic
def copy(context: Any, target: Any, source: Any, elements: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        size = builder.mul(
            arguments[2], arguments[2].type(context.get_abi_sizeof(context.get_data_type(target.dtype)))
        )
        given = [*(builder.bitcast(each, ir.IntType(8).as_pointer()) for each in arguments[:2]), size]
        memcpy = builder.module.declare_intrinsic("llvm.memcpy", [each.type for each in given])
        builder.call(memcpy, [*given, ir.IntType(1)(0)])
        return context.get_dummy_value()

    return types.none(target, source, types.int64), generate
