"""Runs the benchmarks, or those named, and puts their tables and the chart into docs/performance.md."""

from __future__ import annotations

import argparse
import compileall
import importlib
import tempfile
from pathlib import Path

import psutil

from benchmarks import page

SECTIONS = {
    "cases": "arrays",
    "others": "arrays",
    "scaling": "arrays",
    "training": "training",
    "sweep": "sweep",
    "means": "grids",
    "filters": "grids",
    "scans": "commands",
    "dicom": "dicom",
    "regions": "commands",
    "files": "commands",
    "zarr": "commands",
    "slides": "slides",
    "labels": "commands",
    "batches": "batches",
    "cores": "batches",
    "trees": "batches",
    "startup": "startup",
    "memory": "limits",
    "pyramids": "limits",
    "faults": "limits",
    "cluster": "cluster",
    "remote": "remote",
}


def _processor_times() -> tuple[float, float]:
    """The seconds that all cores have worked, and those that they have waited for their host."""
    times = psutil.cpu_times()
    return times.user + times.system, getattr(times, "steal", 0.0)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--print-only", action="store_true", help="leave the page as it is")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    compileall.compile_dir(Path(__file__).parent.parent / "poolcli", quiet=1)  # As an installation does.
    for name in options.sections or SECTIONS:
        measure = getattr(importlib.import_module(f"benchmarks.{SECTIONS[name]}"), name)
        before = _processor_times()
        with tempfile.TemporaryDirectory(prefix="poolcli-bench-") as folder:
            tables = measure(Path(folder))
        worked, stolen = (now - then for now, then in zip(_processor_times(), before, strict=True))
        for table in tables.values():
            print(page.markdown(table), end="\n\n", flush=True)
        if not options.print_only:
            page.update(name, tables, stolen / (stolen + worked))


if __name__ == "__main__":
    main()
