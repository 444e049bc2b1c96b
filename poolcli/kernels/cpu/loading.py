"""From a spec to a function that can be called: its object code comes from the cache, and llvmlite links it."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from poolcli.kernels.cache import cached
from poolcli.kernels.cpu.specs import Spec, host_cpu

log = logging.getLogger(__name__)

Kernel = Callable[..., int]

_lock = threading.Lock()
_kernels: dict[Spec, Kernel] = {}
_code_owners: list[object] = []

if hasattr(
    os, "register_at_fork"
):  # A child could never finish another thread's loading, so a fork waits for it.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def kernel_for(spec: Spec) -> Kernel:
    """The kernel as a C function of addresses. Calling it releases the GIL."""
    if spec not in _kernels:
        with _lock:
            if spec not in _kernels:
                _kernels[spec] = _load(spec)
    return _kernels[spec]


def target_machine() -> Any:
    """With the code model "jitdefault", llvmlite makes ELF objects on Windows too, which MCJIT links best."""
    from llvmlite import binding as llvm

    triple, cpu, features = host_cpu()
    target = llvm.Target.from_triple(triple)
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(
        cpu, features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )


@functools.cache
def _toolchain() -> tuple[str, bytes]:
    """The versions of llvmlite and Numba. Asking importlib.metadata would slow every start."""
    import llvmlite

    numba = importlib.util.find_spec("numba")
    assert numba and numba.origin
    version = Path(numba.origin).with_name("_version.py")
    if not version.exists():
        return llvmlite.__version__, importlib.import_module("importlib.metadata").version("numba").encode()
    return llvmlite.__version__, version.read_bytes()


def _compile(spec: Spec) -> bytes:
    from poolcli.kernels.cpu.jit import compiler

    machine = target_machine()
    module, symbol, arguments = compiler.compile_standalone(spec, machine)
    needed = " ".join(each.name for each in module.functions if each.is_declaration)
    return f"{arguments} {symbol} {needed}\n".encode() + machine.emit_object(module)


def _link(code: bytes, symbol: str, needed: list[str]) -> tuple[int, object]:
    from llvmlite import binding as llvm

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    # LLVM would end the process over a symbol that it cannot find.
    if missing := [name for name in needed if not (name.startswith("llvm.") or llvm.address_of_symbol(name))]:
        raise RuntimeError(f"it needs {missing}")
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    if not (address := engine.get_function_address(symbol)):
        raise RuntimeError("its entry point was not found")
    return address, engine


def _load(spec: Spec) -> Kernel:
    head, code = cached("cpu", (spec, host_cpu(), _toolchain()), lambda: _compile(spec)).split(b"\n", 1)
    arguments, symbol, *needed = head.decode().split()
    try:
        address, owner = _link(code, symbol, needed)
    except RuntimeError as error:
        log.info("A kernel cannot be linked, so Numba runs it, more slowly: %s.", error)
        from poolcli.kernels.cpu.jit import compiler

        function = compiler.compile_ordinarily(spec).code
        address, owner = function.address, function
    _code_owners.append(owner)
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * int(arguments))(address)
