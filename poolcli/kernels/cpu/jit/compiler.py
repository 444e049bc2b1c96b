"""Compiles a spec with Numba: into a module that runs without Numba, or the ordinary way."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from llvmlite import binding as llvm
from numba import types

from poolcli.errors import ResourceError
from poolcli.kernels.cpu.jit import (
    distinct,
    fold,
    indices,
    scan,
    scatter,
    selecting,
    weighing,
    windowwise,
    winner,
)
from poolcli.kernels.cpu.jit.tools import Built
from poolcli.kernels.cpu.specs import (
    DistinctSpec,
    FoldSpec,
    IndicesSpec,
    ScanSpec,
    ScatterSumSpec,
    SelectSpec,
    Spec,
    UnpoolSpec,
    WeighSpec,
    WeightedModeSpec,
    WindowSpec,
    WinnerSpec,
)

_BUILDERS: dict[type, Callable[[Any], Built]] = {
    FoldSpec: fold.build,
    ScanSpec: scan.build,
    SelectSpec: selecting.build,
    WinnerSpec: winner.build,
    IndicesSpec: indices.build,
    UnpoolSpec: scatter.build_unpool,
    ScatterSumSpec: scatter.build_sum,
    WindowSpec: windowwise.build,
    DistinctSpec: distinct.build,
    WeighSpec: weighing.build,
    WeightedModeSpec: weighing.build_mode,
}


class Compiled(NamedTuple):
    code: Any
    symbol: str
    arguments: int


def compile_ordinarily(spec: Spec) -> Compiled:
    """Its code is a numba.cfunc, whose inner loops are not yet optimised."""
    if numba.config.DISABLE_JIT:
        raise ResourceError(
            "A kernel must be compiled, and NUMBA_DISABLE_JIT forbids that. Unset it for one run."
        )
    function, pointees = _BUILDERS[type(spec)](spec)
    signature = types.int64(*(types.CPointer(pointee) for pointee in pointees))
    compiled = numba.cfunc(signature, error_model="numpy")(function)
    return Compiled(compiled, compiled.native_name, len(pointees))


def compile_standalone(spec: Spec, machine: Any) -> Compiled:
    """Its code is an LLVM module for `machine` to emit."""
    lowered = compile_ordinarily(spec)
    held_back = r"(?m)^(attributes #.*)\bnoinline (.*)\boptnone "  # By tools.restrict.
    module = llvm.parse_assembly(re.sub(held_back, r"\1alwaysinline \2", lowered.code.inspect_llvm()))
    # Once the rest is internal, LLVM sees that a kernel never fails, and drops the code that reports it.
    for function in module.functions:
        if not function.is_declaration and function.name != lowered.symbol:
            function.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization, tuning.slp_vectorization = True, False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return lowered._replace(code=module)
