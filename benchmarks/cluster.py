"""What a block costs the client of a Dask cluster, and whether the client's memory grows with the volume.

It starts a scheduler and two workers on 127.0.0.1. The inputs are stores with no chunks, and blocks are small,
so nearly all the time goes to handing blocks out. Costs are differences between two sizes, free of start-up.
"""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path

import zarr

from benchmarks.timing import Table
from tests.run.loopback import Loopback

PLANES = {"small": 128, "large": 1024}
OPTIONS = {"factor": 2, "memory": "4M", "chunks": "16,32,32", "threads": 1, "force": True}

# The client has a process of its own. VmHWM is used since ru_maxrss starts from the parent's.
_CLIENT = """
import json, re, sys, time
import poolcli
from poolcli.run.journal import Journal

blocks = 0
def count(self, stage, block, made):
    global blocks
    blocks += 1
Journal.record = count

wall, cpu = time.perf_counter(), time.process_time()
poolcli.pool_file(sys.argv[1], sys.argv[2], "avg", **json.loads(sys.argv[3]))
wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
print(json.dumps({"blocks": blocks, "wall": wall, "cpu": cpu, "peak": peak}))
"""


def _scheduler_seconds(cluster: Loopback) -> float:
    return cluster.client.run_on_scheduler(eval, "__import__('time').process_time()", {})


def _run(cluster: Loopback, planes: int) -> dict[str, float]:
    source, output = cluster.folder / "in.zarr", cluster.folder / "out.zarr"
    zarr.create_array(source, shape=(planes, 512, 512), dtype="u2", chunks=(32, 64, 64), overwrite=True)
    options = json.dumps(OPTIONS | {"scheduler": cluster.address})
    before = _scheduler_seconds(cluster)
    printed = subprocess.check_output([sys.executable, "-c", _CLIENT, source, output, options])
    return json.loads(printed) | {"scheduler": _scheduler_seconds(cluster) - before}


def cluster(folder: Path) -> dict[str, Table]:
    with Loopback(folder) as loopback:
        loopback.staff(2)
        _run(loopback, PLANES["small"])  # The workers load or compile their kernel.
        small, large = (_run(loopback, planes) for planes in PLANES.values())
    client, scheduler = (
        (large[key] - small[key]) / (large["blocks"] - small["blocks"]) for key in ("cpu", "scheduler")
    )
    peaks = " and ".join(f"{run['peak']:.0f} MiB" for run in (small, large))
    rows = [
        ["The client's CPU time for a block", f"{client * 1000:.1f} ms"],
        ["The scheduler's CPU time for a block", f"{scheduler * 1000:.1f} ms"],
        [
            f"The client's peak memory, for {small['blocks']:,} and {large['blocks']:,} blocks",
            peaks,
        ],
        [
            "Estimate, not measured: blocks in progress that one client can feed, if each takes a second",
            f"about {float(f'{1 / max(client, scheduler):.1g}'):.0f}",
        ],
    ]
    return {"cluster": Table(["Quantity", "Figure"], rows)}
