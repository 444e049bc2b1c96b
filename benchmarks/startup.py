"""What a small job costs in a shell loop, with and without a compiled kernel."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from benchmarks import volumes
from benchmarks.timing import OURS, Table, milliseconds, race, run, tool

IMPORTS = "import numpy, click, nibabel"
TRIVIAL_LOOP = """
import numba, numpy

@numba.njit
def total(x):
    s = 0.0
    for v in x:
        s += v
    return s

total(numpy.ones(9))
"""


def startup(folder: Path) -> dict[str, Table]:
    source = volumes.write(folder / "small.nii", (96, 128, 128), "int16")

    def ours(cache: Path | str) -> float:
        (output := folder / "out.nii").unlink(missing_ok=True)
        return run(
            [tool(OURS), "avg", "--factor", 2, source, output], environment={"POOLCLI_CACHE_DIR": str(cache)}
        ).seconds

    def python(code: str) -> float:
        return run([sys.executable, "-c", code]).seconds

    warm = race({OURS: lambda: ours(folder / "cache"), "yardstick": lambda: python(IMPORTS)}, 25)
    cold = race(
        {OURS: lambda: ours(tempfile.mkdtemp(dir=folder)), "yardstick": lambda: python(TRIVIAL_LOOP)}, 5
    )
    table = Table(["A 3 MiB `.nii`", OURS, "Yardstick", "Ratio"], [])
    for label, times, yardstick in (
        ("kernel in the cache", warm, f"`{IMPORTS}`"),
        ("empty cache", cold, "compiling one trivial Numba loop"),
    ):
        ratio = times[OURS] / times["yardstick"]
        row = [
            label,
            milliseconds(times[OURS]),
            f"{milliseconds(times['yardstick'])}, {yardstick}",
            f"{ratio:.2f}",
        ]
        table.rows.append(row)
    return {"startup": table}
