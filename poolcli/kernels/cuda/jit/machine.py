"""All that kernels take from Numba CUDA. The tests' simulator stands in for this one module."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import cuda
from numba.cuda import libdevice, types
from numba.cuda.extending import intrinsic

helper = cuda.jit(device=True, forceinline=True)
rounded = libdevice.rint
product = libdevice.dmul_rn
"""A float64 product that is never fused with a later addition, so that it rounds as on the CPU."""


def _instruction(text: str, constraints: str, result: Any, argument: Any) -> Any:
    @intrinsic
    def instruction(typing_context: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            form = ir.FunctionType(context.get_value_type(result), [context.get_value_type(argument)])
            return builder.call(ir.InlineAsm(form, text, constraints), arguments)

        return result(argument), generate

    return instruction


# Numba's own float16 has to be linked with a C++ header, which is slow to compile.
from_half = _instruction("cvt.f32.f16 $0, $1;", "=f,h", types.float32, types.uint16)
to_half = _instruction("cvt.rn.f16.f64 $0, $1;", "=h,d", types.uint16, types.float64)


@intrinsic
def either(typing_context: Any, condition: Any, chosen: Any, other: Any) -> Any:
    """One of two numbers of the same type, with no branch."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(*arguments)

    return chosen(types.boolean, chosen, chosen), generate


@intrinsic
def raise_to(typing_context: Any, pointer: Any, at: Any, value: Any) -> Any:
    """An atomic maximum of signed integers, whose result does not depend on the order of the threads."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.atomic_rmw("max", builder.gep(arguments[0], [arguments[1]]), arguments[2], "monotonic")
        return context.get_dummy_value()

    return types.none(pointer, types.int64, pointer.dtype), generate


@helper
def thread_number() -> int:
    return types.int64(cuda.blockIdx.x) * cuda.blockDim.x + cuda.threadIdx.x
