"""Names of files, and what the file system says of them."""

from __future__ import annotations

import os
import sys
import unicodedata
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from poolcli.storage.local import change_time
from poolcli.storage.remote import AnyPath, Url, versions

Identity = tuple[int, int]


class Location(NamedTuple):
    """A file or folder, and perhaps one of the arrays in it."""

    spelled: str
    """As the user gave it, less any secret."""
    path: AnyPath
    pick: str | None = None
    """The dataset or series."""


def identity(path: AnyPath) -> Identity | None:
    """The same for every link to a file and every spelling of its name. None if it is on no disk."""
    if isinstance(path, Url):
        return None
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    # Some of Windows' network and cloud drives give every file the number 0.
    return status.st_dev, status.st_ino or hash(canonical(path))


def canonical(path: AnyPath) -> str:
    """The same for every spelling of a name that need not exist yet."""
    return str(path) if isinstance(path, Url) else folded(os.path.realpath(path))


def folded(name: str) -> str:
    """The same for names that this system does not tell apart."""
    name = os.path.normcase(name)
    # The usual file systems of macOS ignore case, and how an accent is coded.
    return unicodedata.normalize("NFD", name).casefold() if sys.platform == "darwin" else name


def folders_above(path: Path) -> set[Identity]:
    """Those that hold the name, and those that hold what it links to."""
    parent = Path(os.path.realpath(path.parent))
    folders = {parent, *parent.parents, *Path(os.path.realpath(path)).parents}
    return {found for folder in folders if (found := identity(folder))}


def lies_within(path: Path, folder: Path) -> bool:
    """Whether the path, as written, leads to somewhere at or below the folder."""
    written = Path(os.path.abspath(path))
    return written.is_relative_to(os.path.abspath(folder)) or written.is_relative_to(os.path.realpath(folder))


def is_empty_folder(path: AnyPath) -> bool:
    if isinstance(path, Url) or path.is_symlink() or not path.is_dir():
        return False
    with os.scandir(path) as entries:
        return next(entries, None) is None


def local_folder(output: AnyPath) -> Path:
    """Where a run's own files go on this machine."""
    if not isinstance(output, Url):
        return output.parent
    import tempfile

    return Path(tempfile.gettempdir())


def stamp(files: Iterable[AnyPath | str]) -> int:
    """A number that changes when one of the files is written, replaced, added or removed, in whatever order."""
    total, remote = 0, []
    for path in files:
        if isinstance(path, Url):
            remote.append(path)
            continue
        try:
            status = os.stat(path)
        except FileNotFoundError:
            continue
        # Only the change time shows a file that was replaced by `cp -p` or rsync.
        state = b"%d %d %d" % (status.st_size, status.st_mtime_ns, change_time(path, status))
        total += zlib.crc32(state) + 2**32
    return total + sum(zlib.crc32(version) + 2**32 for version in versions(remote) if version is not None)
