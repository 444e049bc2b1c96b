"""What runs on a Dask worker. It opens a stage's files once, and then makes blocks by number."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import os
import pickle
import threading
from collections.abc import Iterator

from poolcli._version import __version__
from poolcli.errors import RemoteError, ResourceError, writing
from poolcli.formats import registry
from poolcli.run.blocks import BlockMaker, Buffers, Made
from poolcli.storage.remote import AnyPath, Url, versions
from poolcli.storage.upload import LOCK


class _OpenStage:
    def __init__(self, parcel: bytes) -> None:
        self._stage, workspace = pickle.loads(parcel)
        with contextlib.ExitStack() as files:
            sources = [files.enter_context(source.open(workspace)) for source in self._stage.sources]
            self._maker = BlockMaker(self._stage, sources)
            with writing(self._stage.path):
                self._sinks = [
                    files.enter_context(contextlib.closing(end.join(workspace))) if end.is_shared else None
                    for end in self._stage.sinks
                ]
            self._files = files.pop_all()
        # However many threads the worker has, only as many blocks run as --memory allows.
        self._free = [Buffers() for _ in range(self._stage.schedule.in_flight)]
        self._changed = threading.Condition()
        self._is_closed = False

    @contextlib.contextmanager
    def _buffers(self) -> Iterator[Buffers]:
        with self._changed:
            self._changed.wait_for(lambda: self._free or self._is_closed)
            if self._is_closed:
                raise ResourceError("The run has ended.")
            buffers = self._free.pop()
        try:
            yield buffers
        finally:
            with self._changed:
                self._free.append(buffers)
                self._changed.notify_all()

    def run(self, number: int) -> Made:
        region = self._stage.schedule.grid.region(number)
        with self._buffers() as buffers:
            blocks, values = self._maker.make(region, {}, buffers)
            returned = []
            for sink, part, block in zip(self._sinks, self._stage.sink_regions(number), blocks, strict=True):
                assert block is not None
                returned.append(None if sink else block.copy())
                if sink:
                    with writing(self._stage.path):
                        sink.encode(part, block)
            return Made(returned, values)

    def drop_idle_buffers(self) -> None:
        with self._changed:
            self._free = [Buffers() for _ in self._free]

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: len(self._free) == self._stage.schedule.in_flight)
        self._files.close()


# A client that is killed never ends its stage, so its buffers go when another opens, and in time its files.
_MOST_OPEN = 4
_lock = threading.Lock()
_open: collections.OrderedDict[str, _OpenStage] = collections.OrderedDict()
_ended: collections.deque[str] = collections.deque(maxlen=1024)


def run_block(version: str, token: str, parcel: bytes, number: int) -> Made:
    """Make a block, and write it if workers share the output."""
    if version != __version__:
        raise ResourceError(f"A worker has poolcli {__version__}, not {version}. Install the same on all.")
    with _lock:
        if token in _ended:
            raise ResourceError("The run has ended.")
        if token not in _open:
            for other in _open.values():
                other.drop_idle_buffers()
            _open[token] = _OpenStage(parcel)
        _open.move_to_end(token)
        stage = _open[token]
        if len(_open) > _MOST_OPEN:
            _open.popitem(last=False)  # Its files close when its last running block lets go of it.
    return stage.run(number)


def _end_stage(token: str) -> None:
    with _lock:
        _ended.append(token)
        stage = _open.pop(token, None)
    if stage:
        stage.close()


async def end_stage(token: str) -> None:
    # Dask calls this on the worker's event loop, which must not wait for a block.
    await asyncio.to_thread(_end_stage, token)


def signature(path: AnyPath) -> int | None:
    """Enough to tell a shared file from another of the same name: its size. None if it is not there."""
    if isinstance(path, Url):
        with contextlib.suppress(RemoteError):
            known = versions(map(path.joinpath, (*registry.REMOTE.markers, LOCK)), unless_refused=True)
            return 0 if any(version is not None for version in known) else None
        return None
    return None if not os.path.exists(path) else 0 if os.path.isdir(path) else os.path.getsize(path)


async def first_unseen(expected: list[tuple[AnyPath, int | None]]) -> AnyPath | None:
    unseen = (path for path, size in expected if signature(path) != size)
    return await asyncio.to_thread(next, unseen, None)
