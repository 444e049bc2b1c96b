"""What differs between a GPU and Numba's simulator, and a way to unroll loops.

Device functions cast after nearly every operation. Numba widens integers to 64 bits, and the cast is what
lets the compiler narrow them again; in the simulator it makes NumPy wrap as the GPU does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from poolcli.kernels.cuda.gpu import is_simulated

Helper = Callable[..., Any]
helper: Callable[[Helper], Helper]
from_half: Helper
to_half: Helper
either: Helper
"""(condition, a, b) -> one of two numbers of the same type, with no branch."""
rounded: Helper
product: Helper
"""A float64 product that is never fused with a later addition, so that it rounds as on the CPU."""


class Context(NamedTuple):
    source: Any
    beside: Any
    own: Any
    target: Any
    trouble: Any
    numbers: Any
    own_numbers: Any
    slab_ranks: Any
    slots: Any
    """The thread's own array, for sorting."""


class Job(NamedTuple):
    """What a kernel does with each window."""

    begin: Helper
    """(context, spot) -> state"""
    visit: Helper
    """(state, context, offset, offset beside, whether the voxel is in the window) -> state"""
    finish: Helper
    """(state, context, spot)"""
    source: str
    target: str
    beside: str = "uint8"
    own: str = "uint8"
    trouble: str = "int64"
    slots: int = 1
    slot_type: str = "int32"


def scalar(dtype: str | np.dtype) -> Any:
    return np.dtype(dtype).type


if is_simulated():
    # The simulator runs device functions as plain Python, so they need no wrapper.
    def helper(function: Helper) -> Helper:
        return function

    def from_half(bits: Any) -> Any:
        return np.float32(np.uint16(bits).view(np.float16))

    def to_half(value: Any) -> Any:
        return np.float16(value).view(np.uint16)

    def either(condition: bool, chosen: Any, other: Any) -> Any:
        return chosen if condition else other

    rounded, product = np.rint, np.multiply

else:
    from llvmlite import ir
    from numba import cuda
    from numba.cuda import libdevice, types
    from numba.cuda.extending import intrinsic

    def _instruction(text: str, constraints: str, result: Any, argument: Any) -> Helper:
        @intrinsic
        def instruction(typing_context: Any, value: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
                form = ir.FunctionType(context.get_value_type(result), [context.get_value_type(argument)])
                return builder.call(ir.InlineAsm(form, text, constraints), arguments)

            return result(argument), generate

        return instruction

    @intrinsic
    def _select(typing_context: Any, condition: Any, chosen: Any, other: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.select(*arguments)

        return chosen(types.boolean, chosen, chosen), generate

    either = _select
    helper = cuda.jit(device=True, forceinline=True)
    # Numba's own float16 has to be linked with a C++ header, which is slow to compile.
    from_half = _instruction("cvt.f32.f16 $0, $1;", "=f,h", types.float32, types.uint16)
    to_half = _instruction("cvt.rn.f16.f64 $0, $1;", "=h,d", types.uint16, types.float64)
    rounded, product = libdevice.rint, libdevice.dmul_rn


def unrolled(step: Helper, times: int) -> Helper:
    """(state, fixed, first) -> the state after step(state, fixed, n) for `times` values of n from `first` on.

    The compiler declines to unroll long loops, and only unrolled ones keep many loads in flight.
    """
    if times == 1:
        return step
    half, is_odd = times // 2, times % 2 == 1
    halves = unrolled(step, half)

    @helper
    def steps(state: Any, fixed: Any, first: int) -> Any:
        state = halves(halves(state, fixed, first), fixed, first + half)
        if is_odd:
            return step(state, fixed, first + 2 * half)
        return state

    return steps
