"""Compiles a spec with Numba, into a function that is ready to call and, if it can, an object file."""

from __future__ import annotations

import importlib
from typing import Any, NamedTuple

import numba
from llvmlite import binding as llvm
from numba import types

from poolcli.kernels.specs import FAMILIES, Spec

# What an object may need from the process that loads it. Numba's own runtime is not there on a warm run.
_C_LIBRARY = {"pow", "sqrt", "memcpy", "memmove", "memset"}


class Compiled(NamedTuple):
    function: Any
    """The numba.cfunc, which owns the machine code."""
    arguments: int


def compile_kernel(spec: Spec) -> Compiled:
    function, pointees = importlib.import_module(f"{__package__}.{FAMILIES[type(spec)]}").build(spec)
    signature = types.int64(*(types.CPointer(pointee) for pointee in pointees))
    return Compiled(numba.cfunc(signature, error_model="numpy", _nrt=False)(function), len(pointees))


def standalone_module(compiled: Compiled) -> Any:
    """The kernel's LLVM module with nothing but the kernel in it, or None if it depends on Numba."""
    module = llvm.parse_assembly(compiled.function.inspect_llvm())
    for function in module.functions:
        if function.is_declaration:
            if not function.name.startswith("llvm.") and function.name not in _C_LIBRARY:
                return None
        elif function.name != compiled.function.native_name:
            function.linkage = "internal"
    return module
