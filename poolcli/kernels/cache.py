"""Kernels as machine code, kept on disk so that a warm run never imports Numba.

The cache is only ever a short cut: whatever goes wrong with it is logged, and the kernel is compiled.
"""

from __future__ import annotations

import functools
import hashlib
import logging
import os
import stat
from collections.abc import Callable
from pathlib import Path

from poolcli.storage.local import cache_folder, is_private, taking_turns

log = logging.getLogger(__name__)

_DIGEST_BYTES = 32
_PATIENCE_SECONDS = 15


def cached(device: str, key: object, build: Callable[[], bytes]) -> bytes:
    """What `build` gives. The repr of `key` holds all that shapes it, apart from the device's sources."""
    name = hashlib.sha256(_source_digest(device) + repr(key).encode()).hexdigest()[:40]
    if (folder := _private_folder()) is None:
        return build()
    entry = folder / f"{name}.kernel"
    if content := _load(entry):
        return content
    # Of processes that start together, one compiles and the others wait for it, though not for long.
    with taking_turns(entry.with_suffix(".lock"), _PATIENCE_SECONDS):
        if not (content := _load(entry)):
            log.info("Compiling a kernel into %s.", entry)
            _store(entry, content := build())
    return content


@functools.cache
def _source_digest(device: str) -> bytes:
    here = Path(__file__).parent
    patterns = ("specs.py", "arithmetic.py", f"{device}/specs.py", f"{device}/jit/*.py")
    sources = [path for pattern in patterns for path in sorted(here.glob(pattern))]
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).digest()


def _private_folder() -> Path | None:
    """The cache holds code, so it is used only where no other user can put any."""
    try:
        folder = Path(os.path.realpath(cache_folder()))
        for each in (*reversed(folder.parents), folder):
            if not each.exists():
                each.mkdir(
                    mode=0o700, exist_ok=True
                )  # One by one, or the umask would decide for the parents.
            status = each.stat()
            # Only where everyone may rename it does a folder above matter: an entry's own owner is checked too.
            is_sheltered = not status.st_mode & stat.S_IWOTH or status.st_mode & stat.S_ISVTX
            if not (is_private(status) or (each != folder and is_sheltered)):
                log.info("The kernel cache is not used, since other users can write %s.", each)
                return None
    except (OSError, RuntimeError) as error:  # The latter: there is no home folder.
        log.info("The kernel cache is not used: %s.", error)
        return None
    return folder


def _checksum(entry: Path, content: bytes) -> bytes:
    # With the name in it, an entry is worthless under another kernel's name.
    return hashlib.sha256(entry.name.encode() + content).digest()


def _load(entry: Path) -> bytes | None:
    try:
        with entry.open("rb") as file:
            if not is_private(os.fstat(file.fileno())):
                log.info("%s is not loaded, since another user can write it.", entry)
                return None
            checksum, content = file.read(_DIGEST_BYTES), file.read()
        if checksum == _checksum(entry, content):
            return content
        log.info("%s is not loaded, since it is damaged.", entry)
    except FileNotFoundError:
        pass
    except OSError as error:
        log.info("%s is not loaded: %s.", entry, error.strerror)
    return None


def _store(entry: Path, content: bytes) -> None:
    unfinished = entry.with_suffix(f".{os.urandom(8).hex()}")
    try:
        unfinished.touch(0o644, exist_ok=False)
        try:
            unfinished.write_bytes(_checksum(entry, content) + content)
            unfinished.replace(entry)
        finally:
            unfinished.unlink(missing_ok=True)
    except OSError as error:
        log.info("%s is not saved: %s.", entry, error.strerror)
