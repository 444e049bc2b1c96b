"""The process round the commands: signals, closed pipes and the exit status."""

from __future__ import annotations

import contextlib
import io
import os
import signal
import sys
from types import FrameType
from typing import NoReturn

from poolcli.cli.actions import INTERRUPTED
from poolcli.cli.commands import poolcli
from poolcli.run.threads import interrupted


def _on_signal(number: int, frame: FrameType | None) -> None:
    # Only the first one raises, so that a second cannot cut the tidying-up short.
    if not interrupted.is_set():
        interrupted.set()
        raise KeyboardInterrupt


def run() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _on_signal)
    status = INTERRUPTED
    try:
        poolcli.main(prog_name="poolcli")
    except SystemExit as ending:
        status = int(ending.code or 0)
    except KeyboardInterrupt:
        pass
    _leave(status)


def _leave(status: int) -> NoReturn:
    """Every file is closed by now, and unloading the libraries would take longer than a small job."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    if interrupted.is_set():
        with contextlib.suppress(OSError):
            os.write(2, b"Interrupted.\n")
    os._exit(INTERRUPTED if interrupted.is_set() else status)
