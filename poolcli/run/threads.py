"""Runs one function on several threads, which share out the work among themselves."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path

from poolcli.plan.values import whole_number

_MOST_THREADS = 256

interrupted = threading.Event()
"""Set by the command's signal handler, since only the main thread feels a KeyboardInterrupt."""


def check_interrupt() -> None:
    if interrupted.is_set():
        raise KeyboardInterrupt


def choose_threads(given: int | None) -> int:
    return _usable_cpus() if given is None else min(whole_number(given, "--threads"), _MOST_THREADS)


def _usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cpus, _container_quota() or cpus, _MOST_THREADS)


@functools.cache
def _container_quota() -> int | None:
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    return None


# Threads are kept between calls for the sake of their warm scratch buffers. The pool grows on demand, so
# calls may nest. It is not a ThreadPoolExecutor, whose fixed size could leave an inner call waiting forever.
_idle: list[queue.SimpleQueue[tuple[Callable[[], None], threading.Event]]] = []
os.register_at_fork(after_in_child=_idle.clear)


def _serve(inbox: queue.SimpleQueue[tuple[Callable[[], None], threading.Event]]) -> None:
    while True:
        task, done = inbox.get()
        task()
        del task  # It refers to the caller's arrays.
        _idle.append(inbox)
        done.set()


def _start(task: Callable[[], None]) -> threading.Event:
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="poolcli", daemon=True).start()
    done = threading.Event()
    inbox.put((task, done))
    return done


def run_together(work: Callable[[], None], threads: int, stop: Callable[[], None]) -> None:
    """Run `work` here and on `threads - 1` others. The first failure calls `stop`, and is raised at the end."""
    failures: list[BaseException] = []

    def guarded() -> None:
        try:
            work()
        except BaseException as error:
            failures.append(error)
            stop()

    others: list[threading.Event] = []
    try:
        others.extend(_start(guarded) for _ in range(threads - 1))
        guarded()
        for done in others:
            done.wait()
    except BaseException:  # An interrupt while waiting. Nobody may touch a file or buffer after we return.
        stop()
        for done in others:
            done.wait()
        raise
    if failures:
        raise next((error for error in failures if not isinstance(error, Exception)), failures[0])
