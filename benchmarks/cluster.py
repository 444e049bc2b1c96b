"""What a block costs the client of a Dask cluster, and whether the client's memory grows with the volume.

    python -m benchmarks.cluster

It starts a scheduler and two workers on 127.0.0.1. The inputs are stores with no chunks, and blocks are small,
so nearly all the time goes to handing blocks out. Costs are differences between two sizes, free of start-up.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import zarr

from tests.loopback import Loopback

PLANES = {"small": 128, "large": 1024}
OPTIONS = {"factor": 2, "memory": "4M", "chunks": "16,32,32", "threads": 1, "force": True}

# The client has a process of its own. VmHWM is used since ru_maxrss starts from the parent's.
_CLIENT = """
import json, re, sys, time
import poolcli
from poolcli.engine.journal import NoJournal

blocks = 0
def count(self, stage, block):
    global blocks
    blocks += block is not None
NoJournal.record = count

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


def measure(folder: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=folder) as scratch, Loopback(Path(scratch).absolute()) as cluster:
        cluster.staff(2)
        _run(cluster, PLANES["small"])  # The workers load or compile their kernel.
        runs = {name: _run(cluster, planes) for name, planes in PLANES.items()}
    small, large = runs.values()
    added = large["blocks"] - small["blocks"]
    costs = {"client_cpu": "cpu", "scheduler_cpu": "scheduler", "wall": "wall"}
    figures = {
        f"{name}_ms_per_block": 1000 * (large[key] - small[key]) / added for name, key in costs.items()
    }
    for name, run in runs.items():
        figures[f"{name}_input_mib"] = PLANES[name] / 2
        figures[f"{name}_blocks"] = run["blocks"]
        figures[f"{name}_client_peak_mib"] = run["peak"]
    return figures


if __name__ == "__main__":
    for label, figure in measure(Path(tempfile.gettempdir())).items():
        print(f"{label:28}{figure:10.2f}")
