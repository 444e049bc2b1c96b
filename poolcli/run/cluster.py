"""Runs a stage's blocks on a Dask cluster. The plan, the blocks and the loop are those of a local run."""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import logging
import math
import os
import pickle
import threading
import time
import uuid
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from poolcli._version import __version__
from poolcli.errors import PoolError, ResourceError, SchedulerError, missing_extra, one_line
from poolcli.plan.blocks import Budget
from poolcli.plan.plan import Input, Spool, Stage
from poolcli.run import worker
from poolcli.run.blocks import Buffers, Claim, Made
from poolcli.run.threads import check_interrupt
from poolcli.storage.remote import Url
from poolcli.storage.transaction import Workspace

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 5
_FIRST_WORKER_SECONDS = 5
_NO_WORKER_SECONDS = 300
_POLL_SECONDS = 0.25
_MOST_WORKER_THREADS = 1024
_SMALL_PARCEL_BYTES = 2**16

# Sent as text, so that it runs on a worker that has no poolcli or another version of it.
_VERSION_PROBE = "__import__('poolcli').__version__"


def _cause(error: BaseException) -> str:
    return one_line(f"{type(error).__name__}: {error}")


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Failures are reported as errors here. Dask gives its client's logger a level of its own."""
    loggers = map(logging.getLogger, ("distributed", "distributed.client", "tornado.application", "asyncio"))
    with contextlib.ExitStack() as stack:
        for logger in loggers:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL + 1)
        yield


class Cluster:
    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ModuleNotFoundError as error:
            raise missing_extra("--scheduler", "cluster") from error
        self.address = address
        target = self._address_in_file() if os.path.isfile(address) else address
        if ":" not in target:
            raise self.unusable("it is neither a scheduler file nor an address such as tcp://host:8786.")
        with contextlib.ExitStack() as stack:
            stack.enter_context(_silenced())
            try:
                with warnings.catch_warnings(action="ignore"):
                    self.client = distributed.Client(target, set_as_default=False, timeout=_CONNECT_SECONDS)
            except Exception as error:
                raise self.unusable(
                    f"it cannot be reached ({_cause(error)}). Check that `dask scheduler` runs there."
                ) from error
            stack.callback(self._disconnect)
            self.check_workers()
            self._connection = stack.pop_all()

    def _address_in_file(self) -> str:
        """Given a file that is not its own, Dask waits, or starts a cluster on this machine."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError), open(self.address, "rb") as file:
            return str(json.loads(file.read(2**24))["address"])
        return ""

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Turn Dask's failures into ours. Its CancelledError is no Exception."""
        try:
            yield
        except (PoolError, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:
            if self.client.status != "running":
                raise self.unusable(
                    "the connection was lost. Check that `dask scheduler` still runs."
                ) from error
            raise self.error(f"the run failed there ({_cause(error)}). See the workers' logs.") from error

    def error(self, problem: str) -> ResourceError:
        return ResourceError(f"scheduler {self.address}: {problem}")

    def unusable(self, problem: str) -> SchedulerError:
        return SchedulerError(f"scheduler {self.address}: {problem}")

    def check_workers(self) -> None:
        with self.reporting():
            try:
                self.client.wait_for_workers(1, timeout=_FIRST_WORKER_SECONDS)
            except TimeoutError:
                raise self.unusable(
                    "it has no workers. Start some with `dask worker`, or wait for their jobs."
                ) from None
            versions = self.client.run(eval, _VERSION_PROBE, {}, on_error="return")
        for name, version in versions.items():
            # An OSError is from a worker that has just left.
            if version != __version__ and not isinstance(version, OSError):
                has = f"poolcli {version}" if isinstance(version, str) else "no poolcli"
                raise self.error(
                    f"worker {name} has {has}, and this is {__version__}. Install the same on all."
                )

    def check_paths(self, stages: Sequence[Stage], workspace: Workspace) -> None:
        folder = workspace.private
        remote = [stage for stage in stages if stage.suits_cluster]
        ends = [end for stage in remote for end in stage.sources]
        ends += [sink for stage in remote for sink in stage.sinks if sink.is_shared]
        work = workspace.shared.parent if isinstance(workspace.shared, Url) else folder
        paths = {
            end.absolute if isinstance(end, Input) else folder if isinstance(end, Spool) else work
            for end in ends
        }
        # A plate's images are many, and each look at a server takes a round trip.
        paths = {path.start if isinstance(path, Url) and path != work else path for path in paths}
        expected = [(path, worker.signature(path)) for path in paths]
        with self.reporting():
            answers = self.client.run(worker.first_unseen, expected, on_error="ignore")
        for name, unseen in answers.items():
            if unseen:
                shown = unseen.parent if unseen in (folder, work) else unseen
                if isinstance(unseen, Url):
                    advice = "Give every worker the credentials for it, and a way to its server."
                elif unseen == folder != work:
                    advice = "Give more --memory, or set TMPDIR to a folder that all workers share."
                else:
                    advice = "Use a file system that all workers share."
                raise self.error(f"worker {name} does not see {shown} as this machine does. {advice}")

    def supplier(
        self, stage: Stage, workspace: Workspace, numbers: Iterator[int], budget: Budget
    ) -> contextlib.closing[ClusterSupplier]:
        with self.reporting():
            return contextlib.closing(ClusterSupplier(self, stage, workspace, numbers, budget))

    def threads(self) -> int:
        return sum(self.client.nthreads().values())

    def close(self) -> None:
        self._connection.close()

    def _disconnect(self) -> None:
        with _logging_failure("Closing the connection"):
            self.client.close(timeout=_CONNECT_SECONDS)


@contextlib.contextmanager
def _logging_failure(what: str) -> Iterator[None]:
    """For tidying up, which fails in many ways once the scheduler has gone."""
    try:
        yield
    except Exception as error:
        log.info("%s failed (%s).", what, _cause(error))


def _returned_bytes(stage: Stage) -> int:
    """Of one block, for the sinks that only the client writes."""
    pairs = zip(stage.sinks, stage.sink_ports, strict=True)
    return sum(port.block_bytes(stage.schedule.grid.block) for sink, port in pairs if not sink.is_shared)


def _for_workers(stage: Stage, budget: Budget) -> Stage:
    """A worker runs as many blocks at once as its own threads and the memory allow, whatever the client has."""
    memory = budget.memory // 2 if _returned_bytes(stage) else budget.memory
    return stage.within(replace(budget, memory=memory, threads=_MOST_WORKER_THREADS))


def _is_done(future: Any) -> bool:
    with contextlib.suppress(TimeoutError):
        future.exception(timeout=_POLL_SECONDS)  # It waits for the task, and fetches no result.
    return future.status in ("finished", "error", "cancelled")


class ClusterSupplier:
    """Keeps a bounded window of blocks submitted, and hands them out in order."""

    def __init__(
        self, cluster: Cluster, stage: Stage, workspace: Workspace, numbers: Iterator[int], budget: Budget
    ) -> None:
        self._cluster = cluster
        self._numbers = numbers
        self._token = uuid.uuid4().hex
        self._parcel = pickle.dumps((_for_workers(stage, budget), workspace))
        if len(self._parcel) > _SMALL_PARCEL_BYTES:
            # A large header travels once to each worker. Unlike scattered data, a task outlives its worker.
            with warnings.catch_warnings(action="ignore"):
                self._parcel = cluster.client.submit(bytes, self._parcel, key=f"poolcli-{self._token}")
        self._submitted: collections.deque[tuple[int, Any]] = collections.deque()
        self._stopped = threading.Event()
        # Blocks that come back wait in the workers' memory until they are fetched, and get half of it.
        returned = _returned_bytes(stage)
        self._most = max(budget.memory // (2 * returned), 1) if returned else 2**20
        self._window = 1
        self._counted_at = self._staffed_at = -math.inf
        self._count_workers()

    def _count_workers(self) -> None:
        """Workers come and go, as batch jobs start and end."""
        now = time.monotonic()
        if now - self._counted_at > 2:
            threads = self._cluster.threads()
            self._counted_at, self._window = now, max(min(2 * threads, self._most), 1)
            self._staffed_at = now if threads or self._staffed_at < 0 else self._staffed_at
            if now - self._staffed_at > _NO_WORKER_SECONDS:
                raise self._cluster.unusable("all its workers have left. Start more, and run again.")

    def claim(self, buffers: Buffers) -> Claim | None:
        with self._cluster.reporting():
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

    def _result(self, future: Any) -> Made:
        try:
            with self._cluster.reporting():
                while not self._stopped.is_set():
                    if _is_done(future):
                        return future.result()  # With a timeout, a slow transfer would start over and over.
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
        with _logging_failure("Ending the stage on the workers"):
            client.cancel([future for _, future in self._submitted])
            if client.status == "running":
                client.run(worker.end_stage, self._token, on_error="ignore", callback_timeout=60)
