"""A real Dask scheduler and workers, each a process that listens on 127.0.0.1 only."""

import json
import subprocess
import sys
import time

import distributed

_DASK = [sys.executable, "-m", "dask"]
_PRIVATE = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} never held")
        time.sleep(0.02)
    return result


class Loopback:
    def __init__(self, folder):
        self.folder = folder
        self.file = folder / "scheduler.json"
        self.processes = []
        self.client = None

    def __enter__(self):
        try:
            self.scheduler = self._start("scheduler", "--port", "0")
            self.address = wait_until(self._announced)
            self.client = distributed.Client(self.address, set_as_default=False)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        if self.client:
            self.client.close()
        for process in reversed(self.processes):
            process.kill()
            process.wait()

    def _start(self, *arguments):
        command = [*_DASK, *arguments, *_PRIVATE, "--scheduler-file", str(self.file)]
        with (self.folder / "dask.log").open("ab") as log:
            self.processes.append(subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log))
        return self.processes[-1]

    def _announced(self):
        try:
            return json.loads(self.file.read_text())["address"]
        except (FileNotFoundError, ValueError):
            return None

    def staff(self, count):
        """Start single-threaded workers until `count` of them run."""
        running = [process for process in self.processes[1:] if process.poll() is None]
        for _ in range(count - len(running)):
            self._start("worker", "--no-nanny", "--nthreads", "1", "--local-directory", str(self.folder))
        wait_until(lambda: len(self.client.nthreads()) == count)
        return self
