"""Kernels as machine code, kept on disk so that a warm run never imports Numba.

The cache is only ever a short cut: whatever goes wrong with it, the kernel is compiled the ordinary way.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import importlib.util
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from poolcli.kernels.specs import Spec

Kernel = Callable[..., int]

_DIGEST_BYTES = 32
_PATIENCE_SECONDS = 15
_lock = threading.Lock()
_kernels: dict[Spec, Kernel] = {}
_code_owners: list[object] = []


def kernel_for(spec: Spec) -> Kernel:
    """The kernel as a C function of addresses. Calling it releases the GIL."""
    if spec not in _kernels:
        with _lock:
            if spec not in _kernels:
                _kernels[spec] = _load(spec) or _load_or_compile_alone(spec)
    return _kernels[spec]


def _load_or_compile_alone(spec: Spec) -> Kernel:
    """Of processes that start together, one compiles and the others wait for it, though not for long."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(Exception):
            marker = _entry(spec).with_suffix(".lock")
            marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = stack.enter_context(marker.open("ab"))
            stack.callback(_remove, marker)
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while not _try_lock(lock.fileno()) and time.monotonic() < deadline:
                time.sleep(0.02)
        return _load(spec) or _compile(spec)


def _try_lock(descriptor: int) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def cache_folder() -> Path:
    if chosen := os.environ.get("POOLCLI_CACHE_DIR"):
        return Path(chosen)
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or usual).expanduser() / "poolcli"


@functools.cache
def host_cpu() -> tuple[str, str, str]:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@functools.cache
def _toolchain_digest() -> bytes:
    """All that shapes the machine code, apart from the spec and the CPU."""
    import llvmlite

    numba = importlib.util.find_spec("numba")
    assert numba and numba.origin
    here = Path(__file__).parent
    sources = [Path(numba.origin).with_name("_version.py"), here / "specs.py", *sorted(here.glob("jit/*.py"))]
    return hashlib.sha256(b"".join([llvmlite.__version__.encode(), *map(Path.read_bytes, sources)])).digest()


def _entry(spec: Spec) -> Path:
    key = hashlib.sha256(_toolchain_digest() + repr((spec, host_cpu())).encode())
    return cache_folder() / f"{key.hexdigest()[:40]}.kernel"


def _checksum(entry: Path, content: bytes) -> bytes:
    # With the name in it, an entry is worthless under another kernel's name.
    return hashlib.sha256(entry.name.encode() + content).digest()


def target_machine() -> Any:
    from llvmlite import binding as llvm

    triple, cpu, features = host_cpu()
    target = llvm.Target.from_triple(triple)
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(
        cpu, features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )


def _callable(address: int, arguments: int, owner: object) -> Kernel:
    _code_owners.append(owner)
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * arguments)(address)


def _load(spec: Spec) -> Kernel | None:
    with contextlib.suppress(Exception):
        entry = _entry(spec)
        with entry.open("rb") as file:
            if os.fstat(file.fileno()).st_uid not in (os.geteuid(), 0):
                return None  # This is code, so it is trusted only from its user or the administrator.
            checksum, content = file.read(_DIGEST_BYTES), file.read()
        if checksum == _checksum(entry, content):
            arguments, symbol, code = content.split(b"\n", 2)
            return _link(code, symbol.decode(), int(arguments))
    return None


def _link(code: bytes, symbol: str, arguments: int) -> Kernel | None:
    from llvmlite import binding as llvm

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address(symbol)
    return _callable(address, arguments, engine) if address else None


def _compile(spec: Spec) -> Kernel:
    from poolcli.kernels.jit import compiler

    with contextlib.suppress(Exception):
        machine = target_machine()
        module, symbol, arguments = compiler.compile_standalone(spec, machine)
        code = machine.emit_object(module)
        if kernel := _link(code, symbol, arguments):
            with contextlib.suppress(Exception):
                _store(_entry(spec), f"{arguments}\n{symbol}\n".encode() + code)
            return kernel
    function, _, arguments = compiler.compile_ordinarily(spec)
    return _callable(function.address, arguments, function)


def _store(entry: Path, content: bytes) -> None:
    unfinished = entry.with_suffix(f".{os.urandom(8).hex()}")
    try:
        unfinished.write_bytes(_checksum(entry, content) + content)
        unfinished.replace(entry)
    finally:
        _remove(unfinished)
