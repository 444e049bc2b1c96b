"""The promises about memory, and about headers that lie."""

from __future__ import annotations

import json
import os
import shutil
import struct
import tempfile
from pathlib import Path

import h5py
import nibabel
import numpy as np
import tifffile

from benchmarks import volumes
from benchmarks.timing import OURS, Table, Usage, mebibytes, run, tool

SHAPES = {"400 MiB": (200, 1024, 1024), "4 GiB": (2048, 1024, 1024)}
HALVE = ("avg", "--factor", 2)
# Each job: its input, the command, and its output.
JOBS = {
    "`.nii`": ("in.nii", HALVE, "out.nii"),
    "`.nii.gz`": ("in.nii.gz", HALVE, "out.nii.gz"),
    "`.tif`": ("in.tif", HALVE, "out.tif"),
    "gzip `.tif`": ("gzip.tif", HALVE, "out.tif"),
    "`.h5`": ("in.h5", HALVE, "out.h5"),
    "gzip `.h5`": ("gzip.h5", HALVE, "out.h5"),
    "`.npy`": ("in.npy", HALVE, "out.npy"),
    "Zarr": ("in.zarr", HALVE, "out.zarr"),
}
PYRAMIDS = {
    "pyramid of a `.tif`": ("in.tif", ("pyramid",), "out.zarr"),
    "pyramid of Zarr": ("in.zarr", ("pyramid",), "out.zarr"),
    "pyramid to `.ome.tif`": ("in.tif", ("pyramid",), "out.ome.tif"),
}


def _poolcli(*arguments: object, **settings: object) -> Usage:
    return run([tool(OURS), *arguments, "-q"], **settings)


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def _bounded(folder: Path, *arguments: object) -> tuple[float, int, int]:
    """The time and peak with --memory 64M, and the peak if the kernel must first be compiled."""
    cache, runs = {"POOLCLI_CACHE_DIR": tempfile.mkdtemp(dir=folder)}, []
    for _ in range(3):
        os.sync()
        runs.append(_poolcli(*arguments, "--memory", "64M", environment=cache))
        _remove(Path(str(arguments[-1])))
    return (
        min(usage.seconds for usage in runs[1:]),
        max(usage.peak_bytes for usage in runs[1:]),
        runs[0].peak_bytes,
    )


def _at_both_sizes(folder: Path, jobs: dict[str, tuple]) -> Table:
    found: dict[str, list[tuple[float, int, int]]] = {label: [] for label in jobs}
    for shape in SHAPES.values():
        original = volumes.write(folder / "original.npy", shape, "uint16")
        for label, (name, command, output) in jobs.items():
            # The usual libraries would take minutes to compress these, so poolcli converts them.
            _poolcli(
                "max",
                "--factor",
                1,
                *("--compress", "gzip") * name.startswith("gzip"),
                original,
                folder / name,
            )
            found[label].append(_bounded(folder, *command, folder / name, folder / output))
            _remove(folder / name)
    growth = SHAPES["4 GiB"][0] / SHAPES["400 MiB"][0]
    table = Table(["Job", *SHAPES, "Peak with an empty cache", f"Time for {growth:.1f}x the size"], [])
    for label, (small, large) in found.items():
        cold, ratio = max(small[2], large[2]), large[0] / small[0]
        cells = [f"{seconds:.2f} s, {mebibytes(peak)}" for seconds, peak, _ in (small, large)]
        table.rows.append([label, *cells, mebibytes(cold), f"{ratio:.1f}x"])
    return table


def pyramids(folder: Path) -> dict[str, Table]:
    return {"pyramids": _at_both_sizes(folder, PYRAMIDS)}


def memory(folder: Path) -> dict[str, Table]:
    table = _at_both_sizes(folder, JOBS)
    x = volumes.write(folder / "x.npy", (256, 1024, 1024), "float32")
    window = ("--kernel", 3, "--stride", 2)
    _poolcli("avg", *window, x, dzdy := folder / "dzdy.npy")
    for method in ("max", "avg"):
        seconds, peak, cold = _bounded(
            folder, "backward", "--method", method, *window, x, dzdy, folder / "dzdx.npy"
        )
        row = [
            f"backward {method} 3, stride 2, 1 GiB",
            f"{seconds:.2f} s, {mebibytes(peak)}",
            "",
            mebibytes(cold),
            "",
        ]
        table.rows.append(row)
    return {"memory": table}


def _liars(folder: Path) -> list[Path]:
    """Small files whose headers claim terabytes."""
    side, small = 30_000, volumes.write(folder / "small.npy", (4, 32, 32), "uint16")
    header = nibabel.Nifti1Header()
    header.set_data_shape((side,) * 3)
    for name in ("liar.nii", "liar.nii.gz"):
        with nibabel.openers.ImageOpener(folder / name, "wb") as file:
            header.write_to(file)
            file.write(bytes(4096))
    with (folder / "liar.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<u2", "fortran_order": False, "shape": (side,) * 3}
        )
    tifffile.imwrite(folder / "liar.tif", np.zeros((32, 32), "u2"), metadata=None)
    with tifffile.TiffFile(folder / "liar.tif", mode="r+") as file:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            file.pages[0].tags[tag].overwrite(2**21)
    for name, old, new in (
        ("liar.mrc", struct.pack("<3i", 32, 32, 4), struct.pack("<3i", side, side, side)),
        ("liar.mgh", struct.pack(">3i", 32, 32, 4), struct.pack(">3i", side, side, side)),
        ("liar.mat", struct.pack("<3i", 4, 32, 32), struct.pack("<3i", side, side, side)),
        ("liar.nrrd", b"sizes: 32 32 4", b"sizes: 30000 30000 30000"),
    ):
        _poolcli("max", "--factor", 1, small, folder / name)
        content = (folder / name).read_bytes()
        assert old in content, name
        (folder / name).write_bytes(content.replace(old, new, 1))
    with h5py.File(folder / "liar.h5", "w", libver="earliest") as file:
        file["data"] = np.load(small)
    content = (folder / "liar.h5").read_bytes()
    (folder / "liar.h5").write_bytes(
        content.replace(struct.pack("<3q", 4, 32, 32), struct.pack("<3q", side, side, side))
    )
    return sorted(folder.glob("liar.*"))


def faults(folder: Path) -> dict[str, Table]:
    table = Table(["Job", "Time", "Peak"], [])
    refusals = {path.name: _poolcli(*HALVE, path, folder / "out.npy", status=1) for path in _liars(folder)}
    seconds, peak = (max(column) for column in zip(*refusals.values(), strict=True))
    label = (
        f"Refusing a header that claims terabytes; the worst of {', '.join(name[4:] for name in refusals)}"
    )
    table.rows.append(
        [
            label,
            f"{seconds:.2f} s",
            mebibytes(peak),
        ]
    )

    _poolcli("max", "--factor", 1, "--chunks", 4, folder / "small.npy", store := folder / "huge.zarr")
    metadata = json.loads((store / "0" / "zarr.json").read_text())
    metadata["shape"] = [20_000, 50_000, 50_000]
    metadata["chunk_grid"]["configuration"]["chunk_shape"] = [128] * 3
    (store / "0" / "zarr.json").write_text(json.dumps(metadata))
    shutil.rmtree(store / "0" / "c")
    seconds, peak = _poolcli("pyramid", "--explain", store, folder / "out.zarr")
    table.rows.append(
        [
            "`pyramid --explain` on a 100 TB store",
            f"{seconds:.2f} s",
            mebibytes(peak),
        ]
    )
    return {"faults": table}
