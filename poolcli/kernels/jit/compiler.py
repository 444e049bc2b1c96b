"""Compiles a spec with Numba: into a module that runs without Numba, or the ordinary way."""

from __future__ import annotations

import importlib
from typing import Any, NamedTuple

import numba
from llvmlite import binding as llvm
from numba import types

from poolcli.errors import ResourceError
from poolcli.kernels.jit.lowering import Lowering
from poolcli.kernels.specs import FAMILIES, Spec

# What an object may need from the process that loads it. Numba's own runtime is not there on a warm run.
_C_LIBRARY = {"pow", "sqrt", "memcpy", "memmove", "memset"}


class Compiled(NamedTuple):
    code: Any
    symbol: str
    arguments: int


def compile_ordinarily(spec: Spec, **options: Any) -> Compiled:
    """Its code is a numba.cfunc."""
    if numba.config.DISABLE_JIT:
        raise ResourceError(
            "A kernel must be compiled, and NUMBA_DISABLE_JIT forbids that. Unset it for one run."
        )
    function, pointees = importlib.import_module(f"{__package__}.{FAMILIES[type(spec)]}").build(spec)
    signature = types.int64(*(types.CPointer(pointee) for pointee in pointees))
    compiled = numba.cfunc(signature, error_model="numpy", _nrt=False, **options)(function)
    return Compiled(compiled, compiled.native_name, len(pointees))


def compile_standalone(spec: Spec, machine: Any) -> Compiled:
    """Its code is an LLVM module for `machine` to emit."""
    lowered = compile_ordinarily(spec, pipeline_class=Lowering)
    module = llvm.parse_assembly(lowered.code.inspect_llvm())
    # Once the rest is internal, LLVM sees that a kernel never fails, and drops the code that reports it.
    for function in module.functions:
        if not function.is_declaration and function.name != lowered.symbol:
            function.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization, tuning.slp_vectorization = True, False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    needed = {function.name for function in module.functions if function.is_declaration}
    if missing := [name for name in needed - _C_LIBRARY if not name.startswith("llvm.")]:
        raise NotImplementedError(f"{spec} needs {missing} from Numba")
    return lowered._replace(code=module)
