"""Kernels as machine code, kept on disk so that a warm run never imports Numba. It is only ever a short cut."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import re
from pathlib import Path

from poolcli.errors import ResourceError
from poolcli.kernels.cache import cache_folder
from poolcli.kernels.cuda.specs import KernelSpec

_DIGEST_BYTES = 32


def machine_code(spec: KernelSpec, capability: tuple[int, int]) -> tuple[bytes, bytes]:
    """The kernel's name, and the cubin that holds it."""
    name, code = (_load(spec, capability) or _compile(spec, capability)).split(b"\n", 1)
    return name, code


@functools.cache
def _toolchain_digest() -> bytes:
    here = Path(__file__).parent
    sources = map(Path.read_bytes, [here / "specs.py", *sorted(here.glob("jit/*.py"))])
    return hashlib.sha256(b"".join([importlib.metadata.version("numba-cuda").encode(), *sources])).digest()


def _entry(spec: KernelSpec, capability: tuple[int, int]) -> Path:
    key = hashlib.sha256(_toolchain_digest() + repr((spec, capability)).encode())
    return cache_folder() / f"{key.hexdigest()[:40]}.cubin"


def _checksum(entry: Path, content: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + content).digest()


def _load(spec: KernelSpec, capability: tuple[int, int]) -> bytes | None:
    with contextlib.suppress(Exception):
        entry = _entry(spec, capability)
        with entry.open("rb") as file:
            is_trusted = os.fstat(file.fileno()).st_uid in (os.geteuid(), 0)
            checksum, content = file.read(_DIGEST_BYTES), file.read()
        if is_trusted and checksum == _checksum(entry, content):
            return content
    return None


def _compile(spec: KernelSpec, capability: tuple[int, int]) -> bytes:
    try:
        from poolcli.kernels.cuda.jit import compiler

        ptx = compiler.compile_ptx(spec, capability)
        code = compiler.assemble(ptx, capability)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ResourceError(
            f"The CUDA compiler failed ({type(error).__name__}: {cause}). "
            "Reinstall the 'cuda' extra, or use --device cpu."
        ) from error
    content = re.findall(r"\.entry\s+([\w$]+)", ptx)[0].encode() + b"\n" + code
    with contextlib.suppress(Exception):
        _store(_entry(spec, capability), content)
    return content


def _store(entry: Path, content: bytes) -> None:
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    unfinished = entry.with_suffix(f".{os.urandom(8).hex()}")
    try:
        unfinished.write_bytes(_checksum(entry, content) + content)
        unfinished.replace(entry)
    finally:
        unfinished.unlink(missing_ok=True)
