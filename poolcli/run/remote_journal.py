"""The journal of an output in a bucket. It is kept there too, so that any machine can carry on."""

from __future__ import annotations

import collections
import itertools
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from poolcli.errors import writing
from poolcli.plan.plan import Plan, Stage
from poolcli.run.journal import FILES, DiskJournal, Saved
from poolcli.storage.server import AT_ONCE
from poolcli.storage.upload import RemoteTransaction

_HEAD, _LOG = FILES
_LEAST_FLUSH_SECONDS = 1.0
_FLUSH_SHARE = 0.05
"""Of the run's time. Each flush sends the whole log, so they grow rarer as that grows."""
_MOST_WAITING = 4 * AT_ONCE


class RemoteJournal(DiskJournal):
    """Counting a block's chunks takes a round trip, so many blocks are counted at once, beside the work."""

    def __init__(
        self, transaction: RemoteTransaction, plan: Plan, head: dict[str, Any], saved: Saved | None
    ) -> None:
        self._transaction = transaction
        self._counters = ThreadPoolExecutor(AT_ONCE)
        self._unlogged: collections.deque[tuple[int, int, Future[int]]] = collections.deque()
        self._counted_ahead: dict[tuple[int, int], Future[int]] = {}
        self._flush_due = time.monotonic() + _LEAST_FLUSH_SECONDS
        super().__init__(transaction, plan, head, saved)
        transaction.save(self._folder / _HEAD)

    def _is_ours(self, plan: Plan, saved: Saved) -> bool:
        return (self._folder / _HEAD).exists()

    def _clear(self) -> None:
        (self._folder / _LOG).write_bytes(b"")
        self._transaction.clear()

    def _count(self, stage: int, block: int) -> Future[int]:
        return self._counters.submit(super()._stored_bytes, self._stages[stage], block)

    def _lines(self) -> Iterator[list[bytes]]:
        lines = super()._lines()
        while group := list(itertools.islice(lines, _MOST_WAITING)):
            blocks = {(int(words[0]), int(words[1])) for words in group if all(map(bytes.isdigit, words))}
            self._counted_ahead = {
                (id(self._stages[stage]), block): self._count(stage, block)
                for stage, block in blocks
                if stage < len(self._stages) and block < self._stages[stage].schedule.grid.count
            }
            yield from group

    def _stored_bytes(self, stage: Stage, block: int) -> int:
        return self._counted_ahead[id(stage), block].result()

    def _record_block(self, stage: int, block: int) -> None:
        self._unlogged.append((stage, block, self._count(stage, block)))
        self._log_counted(_MOST_WAITING)
        if time.monotonic() > self._flush_due:
            self._save()

    def _log_counted(self, most_waiting: int) -> None:
        while self._unlogged and (len(self._unlogged) > most_waiting or self._unlogged[0][2].done()):
            stage, block, count = self._unlogged.popleft()
            self._write(f"{stage} {block} {count.result()}")

    def close_stage(self, stage: int) -> None:
        self._log_counted(0)
        super().close_stage(stage)

    def finish(self, replaces: bool) -> None:
        super().finish(replaces=False)  # The transaction itself records that it has begun to replace.
        with writing(self._output):
            self._save()

    def flush(self) -> None:
        try:
            self._log_counted(0)
        finally:
            self._save()

    def _save(self) -> None:
        began = time.monotonic()
        self._write("flushed")
        self._transaction.save(self._folder / _LOG)
        self._flush_due = began + max((time.monotonic() - began) / _FLUSH_SHARE, _LEAST_FLUSH_SECONDS)

    def close(self) -> None:
        self._counters.shutdown(wait=False, cancel_futures=True)
        super().close()
