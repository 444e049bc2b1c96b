"""Runs one function on several threads, which share out the work among themselves."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from poolcli.errors import interrupted
from poolcli.storage.local import usable_cpus

log = logging.getLogger(__name__)

_MOST_THREADS = 256


def check_interrupt() -> None:
    if interrupted.is_set():
        raise KeyboardInterrupt


def choose_threads(given: int | None) -> int:
    return min(given or usable_cpus(), _MOST_THREADS)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Its threads stay for the sake of their warm scratch buffers. A forked child needs its own."""
    return ThreadPoolExecutor(_MOST_THREADS, "poolcli")


def run_together(work: Callable[[], None], threads: int, stop: Callable[[], None]) -> None:
    """Run `work` here and on `threads - 1` others. The first failure calls `stop`, and is raised at the end.

    `work` returns only when nothing is left to take, so a thread that has not started by then is not needed.
    """
    failures: list[BaseException] = []

    def guarded() -> None:
        try:
            work()
        except BaseException as error:
            failures.append(error)
            stop()

    others: list[Future[None]] = []
    try:
        try:
            others.extend(_pool(os.getpid()).submit(guarded) for _ in range(threads - 1))
        except RuntimeError as error:  # The main thread has ended, or the system has no more threads.
            log.info("Going on with %d threads: %s.", len(others) + 1, error)
        guarded()
        _wait_for(others)
    except BaseException:  # An interrupt while waiting. Nobody may touch a file or buffer after we return.
        stop()
        _wait_for(others)
        raise
    if failures:
        raise next((error for error in failures if not isinstance(error, Exception)), failures[0])


def _wait_for(others: list[Future[None]]) -> None:
    if started := [future for future in others if not future.cancel()]:
        wait(started)
