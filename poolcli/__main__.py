"""The `poolcli` command's process: signals, closed pipes and the exit status."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import signal
import sys
from types import FrameType
from typing import NoReturn

from poolcli.errors import INTERRUPTED_STATUS, interrupted, is_command
from poolcli.storage.local import expand_wildcards, stop_signals


def main() -> None:
    # poolcli multiplies no large matrices, and BLAS's idle threads only slow NumPy's import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    is_command.set()
    gc.disable()  # Until the command has imported what it needs.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    status = INTERRUPTED_STATUS
    try:
        for number in stop_signals():
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                signal.signal(number, _on_signal)
        from poolcli.cli.commands import poolcli

        poolcli.main(expand_wildcards(sys.argv[1:]), prog_name="poolcli")
    except SystemExit as ending:
        status = int(ending.code or 0)
    except KeyboardInterrupt:
        pass
    _leave(status)


def _on_signal(number: int, frame: FrameType | None) -> None:
    # Only the first one raises, so that a second cannot cut the tidying-up short.
    if not interrupted.is_set():
        interrupted.set()
        raise KeyboardInterrupt


def _leave(status: int) -> NoReturn:
    """Every file is closed by now, and unloading the libraries would take longer than a small job."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    if interrupted.is_set():
        with contextlib.suppress(OSError):
            os.write(2, b"Interrupted.\n")
    os._exit(INTERRUPTED_STATUS if interrupted.is_set() else status)


if __name__ == "__main__":
    main()
