"""Names of remote files and folders, with as much of Path's interface as a store needs."""

from __future__ import annotations

import enum
import itertools
import os
import posixpath
import re
import urllib.parse
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, Self, TypeVar

from poolcli.errors import RemoteError, UsageError
from poolcli.storage.server import AT_ONCE, Refused, Server

WORK = ".poolcli"
"""The folder in a remote output that holds an unfinished run's own files."""
PENDING = "new"
"""The folder among a run's own files, here or on a disk, for what waits for the commit."""

Parts = tuple[str, ...]
T = TypeVar("T")


class _Seen(enum.Enum):
    """What the listings tell of a name that is no folder in them."""

    FILE = enum.auto()
    ABSENT = enum.auto()
    UNLISTED = enum.auto()


Tree = dict[str, "Tree | _Seen"]
"""A folder's content by name."""


def is_url(spelled: str) -> bool:
    return bool(re.match("[a-z][a-z0-9+]+://", spelled, re.IGNORECASE))


@dataclass
class _Known:
    """What the server has said of the names that derive from `start`. Each process asks for itself."""

    start: Parts
    reads: dict[str, Any] = field(default_factory=dict)
    listings: dict[Parts, Tree] = field(default_factory=dict)
    results: dict[object, Any] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Known, (self.start,)


@dataclass(frozen=True)
class Url:
    """As text it shows no password and no query. To `os.path` it is a name that does not exist.

    A file is read once for all the Urls that derive from one. `afresh` gives a Url that asks again.
    """

    server: Server
    parts: Parts
    _known: _Known = field(compare=False, repr=False)
    unfinished: Parts | None = field(default=None, compare=False)
    """The root of a store that is being written directly. The files directly in it wait for the commit."""

    @classmethod
    def parse(cls, spelled: str) -> Url:
        scheme, rest = spelled.split("://", 1)
        address, _, query = rest.partition("?")
        authority, _, path = address.partition("/")
        login, at, host = authority.rpartition("@")
        if (scheme := scheme.lower()) not in ("s3", "http", "https"):
            raise UsageError(f"{spelled}: a remote name must begin with s3://, https:// or http://.")
        if scheme == "s3" and (query or at or ":" in host):
            raise UsageError(f"{spelled}: write s3://BUCKET/NAME, and put credentials in the environment.")
        if not host or re.search("[\0-\x1f\ud800-\udfff]", rest):
            raise UsageError(f"{spelled}: that is no valid address.")
        if scheme == "s3":
            server, path = Server.bucket(host), path.replace(os.sep, "/")  # As a batch joins it on Windows.
        else:
            server = Server(scheme, host, login=login + at, query=query.partition("#")[0])
            path = urllib.parse.unquote(path.partition("#")[0])
        parts = tuple(filter(None, posixpath.normpath(f"/{path}").split("/")))
        return cls(server, parts, _Known(parts))

    def __str__(self) -> str:
        return "/".join((str(self.server), *self.parts))

    __fspath__ = __str__

    def __truediv__(self, name: str) -> Url:
        return replace(self, parts=self.parts + PurePosixPath(name).parts)

    def joinpath(self, *names: str) -> Url:
        return self / "/".join(names)

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else ""

    def with_name(self, name: str) -> Url:
        return self.parent / name

    @property
    def parent(self) -> Url:
        return replace(self, parts=self.parts[:-1])

    @property
    def parents(self) -> list[Url]:
        return [replace(self, parts=self.parts[:length]) for length in reversed(range(len(self.parts)))]

    @property
    def start(self) -> Url:
        """The name that the user gave."""
        return replace(self, parts=self._known.start)

    def resolve(self) -> Self:
        return self

    absolute = resolve

    def is_relative_to(self, other: object) -> bool:
        return other == self or other in self.parents

    def relative_to(self, other: Any) -> PurePosixPath:
        assert self.is_relative_to(other)
        return PurePosixPath(*self.parts[len(other.parts) :])

    def in_bucket(self) -> Url | None:
        """Its s3:// name, if it has one, or looks like the web address of a bucket."""
        if self.server.is_bucket:
            return self
        virtual = re.match(r"(.+?)\.s3[.-]", self.server.name)
        parts = (virtual[1], *self.parts) if virtual else self.parts
        return Url(Server.bucket(parts[0]), parts[1:], _Known(parts[1:])) if parts else None

    def afresh(self) -> Url:
        return replace(self, _known=_Known(self._known.start))

    def once(self, function: Callable[[Url], T]) -> T:
        """The function's result for it, which is kept for as long as what was read."""
        if (function, self.parts) not in self._known.results:
            self._known.results[function, self.parts] = function(self)
        return self._known.results[function, self.parts]

    @property
    def key(self) -> str:
        """Where the server keeps it, if it is a file."""
        waits = self.parts[:-1] == self.unfinished
        return "/".join((*self.parts[:-1], WORK, PENDING, self.name) if waits else self.parts)

    def store(self) -> Any:
        """It as a folder, for tensorstore."""
        return self.server.store() + "".join(f"{part}/" for part in self.parts)

    def prefetch(self) -> None:
        """Begin to read it, so that several files take one round trip."""
        if self.key not in self._known.reads and self._entry() is not _Seen.ABSENT:
            self._known.reads[self.key] = self.server.store().read(self.key)

    def read(self) -> bytes | None:
        """The file's content, or None if there is none."""
        self.prefetch()
        if (request := self._known.reads.get(self.key)) is None:
            return None
        with self.server.asking(self):
            reply = request.result()
        return reply.value if reply.state == "value" else None

    def read_bytes(self) -> bytes:
        if (content := self.read()) is None:
            raise RemoteError(self, "it is gone. Run again.")
        return content

    def is_file(self) -> bool:
        return self._entry() is _Seen.FILE or self.read() is not None

    def check_reachable(self) -> None:
        """Raise if its bucket is missing, which a read does not tell from a missing file."""
        if self.server.is_bucket:
            with self.server.asking(self):
                (self / WORK / PENDING / WORK).store().list().result()  # Nothing has that name.

    def write_bytes(self, content: bytes) -> None:
        write_all([(self, content)])

    def unlink(self, missing_ok: bool = True) -> None:
        write_all([(self, None)])

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        """A bucket has no folders to make."""

    def files(self) -> list[str]:
        """All the files below it. That takes a request for each thousand, and a bucket."""
        with self.server.asking(self):
            return [key.decode() for key in self.store().list().result()]

    def remove_tree(self, sparing: str = "") -> None:
        """Remove the files below it, except any whose path from here begins with `sparing`."""
        bounds = [("", sparing), (sparing[:-1] + chr(ord(sparing[-1]) + 1), "")] if sparing else [("", "")]
        with self.server.asking(self):
            store = self.store()
            for first, end in bounds:
                store.delete_range(store.KeyRange(first, end)).result()

    def listed(self) -> Self:
        """Ask for all the names below it, which `iterdir` and `is_dir` then go by."""
        if not self.is_listed:
            tree: Tree = {}
            for *folders, name in (key.split("/") for key in self.files()):
                folder = tree
                for each in folders:
                    if not isinstance(inner := folder.get(each), dict):
                        folder[each] = inner = {}
                    folder = inner
                if name:  # Some tools store an empty object for each folder.
                    folder.setdefault(name, _Seen.FILE)
            tree.pop(WORK, None)
            self._known.listings[self.parts] = tree
        return self

    @property
    def is_listed(self) -> bool:
        return self._entry() is not _Seen.UNLISTED

    def _entry(self) -> Tree | _Seen:
        for root, tree in self._known.listings.items():
            if self.parts[: len(root)] == root:
                entry: Tree | _Seen = tree
                for name in self.parts[len(root) :]:
                    entry = entry.get(name, _Seen.ABSENT) if isinstance(entry, dict) else _Seen.ABSENT
                return entry
        return _Seen.UNLISTED

    def is_dir(self) -> bool:
        """Without a listing, any name that has not been read as a file may be a folder."""
        if self._entry() in (_Seen.FILE, _Seen.ABSENT):
            return False
        return not (self.key in self._known.reads and self.is_file())

    def iterdir(self) -> Iterator[Url]:
        entry = self.listed()._entry()
        return (
            replace(self, parts=(*self.parts, name)) for name in (entry if isinstance(entry, dict) else ())
        )


AnyPath = Path | Url


def _in_groups(items: Iterable[Any]) -> Iterator[list[Any]]:
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, 4 * AT_ONCE)), [])


def write_all(files: Iterable[tuple[Url, bytes | None]]) -> None:
    """Write files side by side, and remove those without content. None is under way after a failure."""
    for group in _in_groups(files):
        requests = [url.server.store().write(url.key, content) for url, content in group]
        for (url, _), request in zip(group, requests, strict=True):
            url._known.reads.pop(url.key, None)
            request.exception()
        for (url, _), request in zip(group, requests, strict=True):
            with url.server.asking(url):
                request.result()


def versions(urls: Iterable[Url], *, unless_refused: bool = False) -> Iterator[bytes | None]:
    """For each file, what changes with its content, if the server tells; None if there is no such file."""
    for group in _in_groups(urls):
        requests = [url.server.store().read(url.key, byte_range=slice(0, 0)) for url in group]
        for url, request in zip(group, requests, strict=True):
            try:
                with url.server.asking(url):
                    reply = request.result()
            except Refused:
                if not unless_refused:
                    raise
                yield None
            else:
                yield reply.stamp.generation if reply.state == "value" else None
