"""The progress bar. It appears only on a terminal, and only once a run has taken long enough to need one."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from poolcli.cli.output import Printer
from poolcli.model.units import format_bytes

_DELAY_SECONDS = 0.25


class Bar:
    def __init__(self, files: int, *, shown: bool) -> None:
        self._files = files
        self._shown = shown
        self._started = time.monotonic()
        self._lock = threading.Lock()
        self._finished_files = 0
        self._shares = self._bytes = 0.0
        self._display: Any = None

    def advance(self, share: float, input_bytes: int) -> None:
        if self._shown:
            with self._lock:
                self._shares += share
                self._bytes += share * input_bytes
                self._draw()

    def file_finished(self) -> None:
        with self._lock:
            self._finished_files += 1
            self._shares = max(self._shares, self._finished_files)  # A skipped or failed file counts whole.

    def _draw(self) -> None:
        elapsed = time.monotonic() - self._started
        if elapsed < _DELAY_SECONDS:
            return
        label = f"{self._finished_files}/{self._files} files" if self._files > 1 else "Pooling"
        rate = f"{format_bytes(self._bytes / elapsed)}/s"
        if self._display is None:
            self._display = _display()
            self._display.add_task(label, total=self._files, completed=self._shares, rate=rate)
            self._display.start()
        self._display.update(self._display.task_ids[0], description=label, completed=self._shares, rate=rate)

    def close(self) -> None:
        if self._display:
            self._display.stop()


def _display() -> Any:
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[rate]}"),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )


@contextlib.contextmanager
def progress_bar(printer: Printer, files: int, *, shown: bool) -> Iterator[Bar]:
    on_terminal = bool(sys.stderr) and sys.stderr.isatty()
    with contextlib.closing(Bar(files, shown=shown and on_terminal and not printer.quiet)) as bar:
        yield bar
