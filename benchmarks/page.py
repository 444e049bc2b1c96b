"""Keeps docs/performance.md true: its tables, its lines on the machines, and its chart."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

import psutil

from benchmarks.timing import CORES, Table

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
CHART = PAGE.with_suffix(".png")
PACKAGES = (
    "numba",
    "numpy",
    "tinybrain",
    "opencv-python-headless",
    "SimpleITK",
    "onnxruntime",
    "tensorstore",
    "torch",
    "scikit-image",
    "niimath",
    "ngff-zarr",
    "acquire-zarr",
)


def markdown(table: Table) -> str:
    lines = [table.header, ["---"] * len(table.header), *table.rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _machine() -> str:
    from poolcli.kernels.cpu.specs import host_cpu

    _, cpu, features = host_cpu()
    vectors = next(
        (
            name
            for flag, name in (("+avx512f", "AVX-512"), ("+avx2", "AVX2"), ("+neon", "NEON"))
            if flag in features
        ),
        "",
    )
    gibibytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES)
    mounts = [
        each
        for each in psutil.disk_partitions(True)
        if Path(tempfile.gettempdir()).is_relative_to(each.mountpoint)
    ]
    files = max(mounts, key=lambda each: len(each.mountpoint)).fstype
    return (
        f"{CORES} cores of an {platform.machine()} CPU ({cpu}, {vectors}), {gibibytes:.0f} GiB of memory, "
        f"{platform.system()}, {files}, Python {platform.python_version()}; {versions}."
    )


def _between_markers(name: str) -> re.Pattern[str]:
    return re.compile(rf"(<!-- {name} -->\n)(.*?)(<!-- /{name} -->)", re.DOTALL)


def _machines(text: str, section: str, stolen: float) -> str:
    """A line for each machine that a section was last measured on. A whole run leaves one."""
    match = _between_markers("machine").search(text)
    lines = re.findall(r"^- (`.*?): (.*)", match[2] if match else "", re.MULTILINE)
    sections = {
        machine: [each for each in names.split(", ") if not each.startswith(f"`{section}`")]
        for names, machine in lines
    }
    sections.setdefault(_machine(), []).append(f"`{section}`" + f" ({stolen:.0%})" * (stolen >= 0.05))
    return "\n".join(
        f"- {', '.join(sorted(names))}: {machine}" for machine, names in sections.items() if names
    )


def update(section: str, tables: Mapping[str, Table], stolen: float) -> None:
    """`stolen` is the share of the processor's time that a virtual machine's host withheld meanwhile."""
    text = PAGE.read_text()
    for name, content in {
        "machine": _machines(text, section, stolen),
        **{name: markdown(table) for name, table in tables.items()},
    }.items():
        text, found = _between_markers(name).subn(
            lambda match, content=content: f"{match[1]}{content}\n{match[3]}", text
        )
        assert found == 1, f"{PAGE.name} has no place for {name}"
    PAGE.write_text(text)
    _draw(text)


def _speed_ups(text: str, name: str) -> list[tuple[str, float]]:
    match = _between_markers(name).search(text)
    rows = [line.strip("| ").split(" | ") for line in match[2].splitlines()[2:]] if match else []
    timed = [row for row in rows if row[1] and len(row) > 3 and row[3]]
    return [
        (f"{row[0].split(';')[0].replace('`', '')}  [{row[2].rpartition(', ')[2]}]", float(row[3][:-1]))
        for row in timed
    ]


def _draw(text: str) -> None:
    from matplotlib.figure import Figure

    groups = {
        "In memory": _speed_ups(text, "arrays"),
        "In memory, any grid": _speed_ups(text, "means"),
        "Whole command": [
            pair for name in ("scans", "files", "zarr", "batches") for pair in _speed_ups(text, name)
        ],
    }
    figure = Figure(figsize=(10, 9), layout="constrained")
    axes = figure.subplots()
    for title, pairs in groups.items():
        axes.bar_label(
            axes.barh([label for label, _ in pairs], [gain for _, gain in pairs], label=title),
            fmt="%.1fx",
            padding=3,
        )
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.01)
    axes.set_xlabel("poolcli's speed over that of the fastest peer [named]")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(CHART, dpi=100, metadata={"Software": None})
