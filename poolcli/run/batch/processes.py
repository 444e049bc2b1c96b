"""Worker processes that call one function on many items.

The standard pools give up all their work when one worker dies, and their workers outlive a killed parent.
Here each worker has a pipe of its own, whose closing, on purpose or by death, ends it.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import logging
import multiprocessing
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any, Generic, NamedTuple, TypeVar

from poolcli.errors import interrupted, is_command
from poolcli.storage.local import can_fork, shielding_children, stop_signals

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

_MOST_QUEUED = 64
_MOST_AHEAD = 4096  # Results that wait in memory for an earlier one.
_NAP_SECONDS = 0.02
_TIDYING_SECONDS = 1


class Died(NamedTuple):
    """In place of the result that a worker was making."""

    exit_code: int


class _Worker(NamedTuple):
    process: Any
    pending: collections.deque[int]
    """The numbers of the items that it has been sent, in the order of its answers."""


class Workers(Generic[T, R]):
    def __init__(self, count: int, work: Callable[[T], R], prepare: Callable[[], None]) -> None:
        """Each worker calls `prepare` first. Both functions, the items and the results must pickle."""
        self._functions = work, prepare
        self._items: Sequence[T] = ()
        self._workers: dict[Any, _Worker] = {}
        """By the parent's end of its pipe."""
        for _ in range(count):
            self._start()

    def _start(self) -> None:
        method = "fork" if can_fork() else "spawn"
        context: Any = multiprocessing.get_context(method)
        try:
            ours, theirs = context.Pipe()
            inherited = [ours, *self._workers] if method == "fork" else []
            process = context.Process(target=_serve, args=(theirs, inherited, *self._functions), daemon=True)
            with theirs, shielding_children(method):
                process.start()
                self._workers[ours] = _Worker(process, collections.deque())
        except OSError as error:
            log.info("Going on with %d worker processes: %s.", len(self._workers), error)
        else:
            log.info("Worker process %d is started, by %s.", process.pid, method)

    def map(self, items: Sequence[T]) -> Iterator[R | Died]:
        """The results, in order. If no worker can be started, they are made here."""
        self._items = items
        todo = collections.deque(range(len(items)))
        results: dict[int, R | Died] = {}
        for number, item in enumerate(items):
            while number not in results and self._workers:
                self._hand_out(todo, number + _MOST_AHEAD)
                self._collect(todo, results)
            yield results.pop(number) if number in results else self._functions[0](item)

    def _hand_out(self, todo: collections.deque[int], limit: int) -> None:
        """Many at a time, which costs the parent less; but fewer towards the end, so that all finish together."""
        depth = min(len(todo) // (4 * len(self._workers)) + 1, _MOST_QUEUED)
        for pipe, worker in self._workers.items():
            if todo and todo[0] < limit and len(worker.pending) <= depth // 2:
                numbers = [todo.popleft() for _ in range(min(depth - len(worker.pending), len(todo)))]
                try:
                    pipe.send([self._items[number] for number in numbers])
                except OSError:  # It has died, which reading will show.
                    _put_back(todo, numbers)
                else:
                    worker.pending.extend(numbers)

    def _ready(self, timeout: float | None) -> list[Any]:
        return wait(list(self._workers), timeout)

    def _collect(self, todo: collections.deque[int], results: dict[int, R | Died]) -> None:
        ready = self._ready(0)
        if not ready and all(len(each.pending) > _MOST_QUEUED // 3 for each in self._workers.values()):
            time.sleep(_NAP_SECONDS)  # To wake for every result would take a core from a worker each time.
        for pipe in ready or self._ready(None):
            process, pending = self._workers[pipe]
            try:
                result = pipe.recv()
            except (EOFError, OSError):
                pipe.close()
                process.join()
                del self._workers[pipe]
                if pending:
                    results[pending.popleft()] = Died(process.exitcode)
                    _put_back(todo, pending)
                self._start()
            else:
                results[pending.popleft()] = result

    @property
    def unanswered(self) -> list[T]:
        """The items that workers hold. One that was ended in the middle of its work has not tidied up."""
        return [self._items[number] for worker in self._workers.values() for number in worker.pending]

    def close(self) -> None:
        """Returns once every worker has gone."""
        for pipe in self._workers:
            pipe.close()
        for worker in self._workers.values():
            worker.process.join()


def _put_back(todo: collections.deque[int], numbers: Iterable[int]) -> None:
    """In order, or a late item could stand before the one that is waited for, and none be handed out."""
    for number in numbers:
        bisect.insort(todo, number)


def _serve(pipe: Any, inherited: Sequence[Any], work: Callable[[T], R], prepare: Callable[[], None]) -> None:
    for number in stop_signals():
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda *_: interrupted.set())
    is_command.set()
    for each in inherited:
        each.close()
    prepare()
    inbox: queue.SimpleQueue[T] = queue.SimpleQueue()
    busy = threading.Lock()
    threading.Thread(target=_listen, args=(pipe, inbox, busy), daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt, ConnectionError):
        while True:
            item = inbox.get()
            with busy:
                result = work(item)
            pipe.send(result)
    os._exit(1)


def _listen(pipe: Any, inbox: queue.SimpleQueue[Any], busy: threading.Lock) -> None:
    """On a thread of its own, so that the parent never waits to send, and its end is noticed at once."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            for item in pipe.recv():
                inbox.put(item)
    interrupted.set()
    busy.acquire(timeout=_TIDYING_SECONDS)
    os._exit(0)
