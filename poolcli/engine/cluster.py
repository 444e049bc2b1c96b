"""Runs a stage's blocks on a Dask cluster. The plan, the blocks and the loop are those of a local run."""

from __future__ import annotations

import collections
import contextlib
import itertools
import logging
import os
import pickle
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from poolcli._version import __version__
from poolcli.engine import worker
from poolcli.engine.blockwork import Buffers
from poolcli.engine.endpoints import InputFile
from poolcli.engine.pipeline import Claim
from poolcli.engine.stages import Stage
from poolcli.engine.threads import check_interrupt
from poolcli.errors import PoolError, ResourceError, missing_extra

_CONNECT_SECONDS = 5
_FIRST_WORKER_SECONDS = 5
_NO_WORKER_SECONDS = 300
_POLL_SECONDS = 0.25

# Sent as text, so that it runs on a worker that has no poolcli or another version of it.
_VERSION_PROBE = "__import__('poolcli').__version__"


class Cluster:
    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ModuleNotFoundError as error:
            raise missing_extra("--scheduler", "cluster") from error
        self.address = address
        where = {"scheduler_file" if os.path.isfile(address) else "address": address}
        if "address" in where and ":" not in address:
            raise self.error("it is neither a scheduler file nor an address such as tcp://host:8786.")
        logging.getLogger("distributed").setLevel(logging.CRITICAL)  # Failures are reported as errors here.
        try:
            self.client = distributed.Client(**where, set_as_default=False, timeout=_CONNECT_SECONDS)
        except Exception as error:
            raise self.error(
                f"it cannot be reached ({error}). Check that `dask scheduler` runs there."
            ) from error

    def error(self, problem: str) -> ResourceError:
        return ResourceError(f"scheduler {self.address}: {problem}")

    def check_workers(self) -> None:
        try:
            self.client.wait_for_workers(1, timeout=_FIRST_WORKER_SECONDS)
        except TimeoutError:
            raise self.error(
                "it has no workers. Start some with `dask worker`, or wait for their jobs."
            ) from None
        for name, version in self.client.run(eval, _VERSION_PROBE, {}, on_error="return").items():
            if version != __version__ and not isinstance(version, OSError):
                has = f"poolcli {version}" if isinstance(version, str) else "no poolcli"
                raise self.error(
                    f"worker {name} has {has}, and this is {__version__}. Install the same on all."
                )

    def check_paths(self, stage: Stage, workspace: Path) -> None:
        paths = [source.absolute if isinstance(source, InputFile) else workspace for source in stage.sources]
        paths += [workspace] * stage.sink.is_shared
        expected = {str(path): worker.signature(str(path)) for path in paths}
        for name, unseen in self.client.run(worker.first_unseen, expected, on_error="ignore").items():
            if unseen:
                raise self.error(
                    f"worker {name} does not see {unseen}. Use a file system that all workers share."
                )

    def supplier(
        self, stage: Stage, workspace: Path, numbers: Iterator[int], memory: int
    ) -> contextlib.closing[ClusterSupplier]:
        self.check_paths(stage, workspace)
        return contextlib.closing(ClusterSupplier(self, stage, workspace, numbers, memory))

    def threads(self) -> int:
        return sum(self.client.nthreads().values())

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self.client.close(timeout=_CONNECT_SECONDS)


class ClusterSupplier:
    """Keeps a bounded window of blocks submitted, and hands them out in order."""

    def __init__(
        self, cluster: Cluster, stage: Stage, workspace: Path, numbers: Iterator[int], memory: int
    ) -> None:
        self._cluster = cluster
        self._numbers = numbers
        self._token = uuid.uuid4().hex
        self._parcel = pickle.dumps((stage, workspace))
        self._submitted: collections.deque[tuple[int, Any]] = collections.deque()
        self._stopped = threading.Event()
        # Blocks that come back wait in the workers' memory until they are fetched.
        block_bytes = stage.sink_port.block_bytes(stage.schedule.grid.block)
        self._most = 2**20 if stage.sink.is_shared else max(memory // (2 * block_bytes), 1)
        self._window = 1
        self._counted_at = self._staffed_at = -np.inf
        self._count_workers()

    def _count_workers(self) -> None:
        """Workers come and go, as batch jobs start and end."""
        now = time.monotonic()
        if now - self._counted_at > 2:
            threads = self._cluster.threads()
            self._counted_at, self._window = now, max(min(2 * threads, self._most), 1)
            self._staffed_at = now if threads or self._staffed_at < 0 else self._staffed_at
            if now - self._staffed_at > _NO_WORKER_SECONDS:
                raise self._cluster.error(
                    "all its workers have left. Start more, and run again with --resume."
                )

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except PoolError:
            raise
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt | SystemExit):
                raise
            cause = " ".join(f"{type(error).__name__} {error}".split())[:300]
            raise self._cluster.error(f"the run failed there ({cause}). See the workers' logs.") from error

    def claim(self, buffers: Buffers) -> Claim | None:
        with self._reporting():
            self._count_workers()
            for number in itertools.islice(self._numbers, max(self._window - len(self._submitted), 0)):
                arguments = (__version__, self._token, self._parcel, number)
                key = f"poolcli-{self._token}-{number}"
                future = self._cluster.client.submit(worker.run_block, *arguments, key=key, priority=-number)
                self._submitted.append((number, future))
        if not self._submitted:
            return None
        number, future = self._submitted.popleft()
        return number, lambda: self._result(future)

    def _result(self, future: Any) -> np.ndarray | None:
        try:
            with self._reporting():
                while not self._stopped.is_set():
                    try:
                        return future.result(timeout=_POLL_SECONDS)
                    except TimeoutError:
                        if future.status == "error":
                            raise
                        check_interrupt()
                        self._count_workers()
            raise self._cluster.error("the run was stopped.")
        finally:
            future.release()

    def stop(self) -> None:
        self._stopped.set()

    def close(self) -> None:
        """Return only when no worker is writing, since the output is about to be finished or removed."""
        client = self._cluster.client
        with contextlib.suppress(Exception):
            client.cancel([future for _, future in self._submitted])
            if client.status == "running":
                client.run(worker.end_stage, self._token, on_error="ignore", callback_timeout=60)
