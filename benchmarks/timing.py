"""Times contenders in turn, so that a slow spell of the machine hits them all."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
OURS = "poolcli"
MIB = 2**20

# A contender this far behind the best peer after two runs cannot become the fastest, so it is not repeated.
_HOPELESS = 3

# A child inherits the peak memory of whoever starts it, so a small process does that, and keeps the time.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
_, status, usage = os.wait4(child, 0)
peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(time.perf_counter() - start, peak, os.waitstatus_to_exitcode(status))
"""


class Table(NamedTuple):
    header: Sequence[str]
    rows: list[Sequence[str]]


class Usage(NamedTuple):
    seconds: float
    peak_bytes: int


def seconds_of(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    result = call()  # Held, so that freeing it is not timed.
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def race(
    timers: Mapping[str, Callable[[], float]], rounds: int, peers: Sequence[str] = ()
) -> dict[str, float]:
    """Each contender's best time. A timer runs its contender once and returns the seconds."""
    best: dict[str, float] = {}
    for done in range(rounds):
        pace = min((best[name] for name in peers if name in best), default=0)
        for name, timer in timers.items():
            if name not in peers or done < 2 or best[name] <= _HOPELESS * pace:
                best[name] = min(timer(), best.get(name, float("inf")))
    return best


def race_calls(
    calls: Mapping[str, Callable[[], Any]], rounds: int, peers: Sequence[str] = ()
) -> dict[str, float]:
    return race({name: lambda call=call: seconds_of(call) for name, call in calls.items()}, rounds, peers)


def tool(name: str) -> str:
    return str(Path(sys.executable).with_name(name))


def run(command: Sequence[object], *, status: int = 0, environment: Mapping[str, str] | None = None) -> Usage:
    result = subprocess.run(
        [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)],
        capture_output=True,
        text=True,
        check=True,
        env=os.environ | dict(environment or {}),
    )
    seconds, peak, actual = result.stdout.split()
    if int(actual) != status:
        raise RuntimeError(f"{command} gave status {actual}: {result.stderr[-2000:]}")
    return Usage(float(seconds), int(peak))


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.{1 if seconds < 0.1 else 0}f} ms"


def mebibytes(count: float) -> str:
    return f"{count / MIB:.0f} MiB"
