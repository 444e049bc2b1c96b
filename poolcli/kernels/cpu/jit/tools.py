"""The decorator and the few machine operations that every kernel is written with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from poolcli.kernels.cpu.jit.lowering import HelperLowering

Pointer = Any
Helper = Callable[..., Any]
Built = tuple[Callable[..., int], list[Any]]
"""A kernel's Python function, and the type that each of its arguments points to."""


def helper(function: Helper) -> Helper:
    return numba.njit(
        function,
        error_model="numpy",
        forceinline=True,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
        _nrt=False,
        pipeline_class=HelperLowering,
    )


def scalar(dtype: str | np.dtype) -> Any:
    return numba.from_dtype(np.dtype(dtype))


def record(fields: Any, member: Any = types.int64) -> Any:
    return types.NamedUniTuple(member, len(fields._fields), fields)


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


@intrinsic
def prefetch(context: Any, pointer: Any) -> Any:
    """Ask for a cache line. The address need not be valid."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, number = builder.bitcast(arguments[0], cgutils.voidptr_t), cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, number, number, number])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(
            function, [address, number(0), number(3), number(1)]
        )  # To read, into all levels, as data.
        return context.get_dummy_value()

    return types.none(pointer), generate


@intrinsic
def copy(context: Any, target: Any, source: Any, elements: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        size = context.get_abi_sizeof(context.get_data_type(target.dtype))
        cgutils.raw_memcpy(builder, arguments[0], arguments[1], arguments[2], size)
        return context.get_dummy_value()

    return types.none(target, source, types.int64), generate
