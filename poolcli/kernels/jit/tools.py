"""The decorator and the few machine operations that every kernel is written with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.compiler import Compiler
from numba.extending import intrinsic

Pointer = Any
Helper = Callable[..., Any]
Built = tuple[Callable[..., int], list[Any]]
"""A kernel's Python function, and the type that each of its arguments points to."""


class _Unaliased(Compiler):
    """Promises LLVM that a function writes through no pointer that overlaps another of its arguments."""

    def define_pipelines(self) -> Any:
        self.state.flags.noalias = True
        return super().define_pipelines()


def helper(function: Helper) -> Helper:
    return numba.njit(
        function,
        error_model="numpy",
        forceinline=True,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
        _nrt=False,
        pipeline_class=_Unaliased,
    )


def scalar(dtype: str | np.dtype) -> Any:
    return numba.from_dtype(np.dtype(dtype))


def record(fields: Any, member: Any = types.int64) -> Any:
    return types.NamedUniTuple(member, len(fields._fields), fields)


@intrinsic
def shifted(context: Any, pointer: Any, elements: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]], inbounds=True)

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
