"""Whole processes on files in the page cache: poolcli's command beside a peer's read, shrink and write."""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import h5py
import nibabel
import niimath
import numpy as np
import tensorstore
import tifffile

import poolcli
from benchmarks import peer_job, volumes
from benchmarks.grids import assert_close, dense
from benchmarks.timing import OURS, Table, Usage, mebibytes, milliseconds, race, run, seconds_of, tool

GIB, QUARTER_GIB, SMALL_SCAN = (512, 1024, 1024), (512, 512, 512), (96, 128, 128)
HEADER = ["Job", OURS, "Fastest peer", "Speed-up", "Other peers"]
FLOOR = "floor"  # A contender that is no peer, and whose output means nothing.
Command = Callable[[Path], Sequence[object]]


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def _load(path: Path) -> np.ndarray:
    if ".nii" in path.name:
        return np.asarray(nibabel.load(path).dataobj)
    if path.suffix == ".npy":
        return np.load(path)
    if path.suffix == ".tif":
        return tifffile.imread(path)
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            return file["data"][()]
    if path.suffix == ".zarr":
        level = max((each.parent for each in path.rglob("zarr.json") if each.parent != path), key=str)
        return tensorstore.open({"driver": "zarr3", "kvstore": f"file://{level}"}).result().read().result()
    return np.stack([_load(each) for each in sorted(path.iterdir())[::40]])


def _all_agree(outputs: Mapping[str, Path]) -> None:
    ours = _load(outputs[OURS]).astype("i4")
    for path in outputs.values():
        # Peers round their own ways, and in a pyramid, at every level.
        assert np.abs(_load(path) - ours).max() <= (2 if path.suffix == ".zarr" else 1), (
            f"{path.name} differs"
        )


def _all_equal(outputs: Mapping[str, Path]) -> None:
    np.testing.assert_array_equal(*map(_load, outputs.values()))


def _contest(
    folder: Path,
    suffix: str,
    commands: Mapping[str, Command],
    rounds: int = 7,
    check: Callable[[Mapping[str, Path]], None] = _all_agree,
) -> dict[str, Usage]:
    """Each contender's best time and its peak memory. Outputs stay as `folder / NAME + suffix`."""
    outputs = {name: folder / f"{name.replace(' ', '')}{suffix}" for name in commands}
    peaks = {}

    def timer(name: str) -> float:
        _remove(outputs[name])
        os.sync()  # Or one contender would pay for writing back another's output.
        seconds, peaks[name] = run(commands[name](outputs[name]))
        return seconds

    timer(OURS)  # Compiles the kernel.
    peers = [name for name in list(commands)[1:] if name != FLOOR]
    times = race({name: lambda name=name: timer(name) for name in commands}, rounds, peers)
    check({name: path for name, path in outputs.items() if name != FLOOR})
    return {name: Usage(times[name], peaks[name]) for name in commands}


def _row(label: str, usages: Mapping[str, Usage]) -> list[str]:
    ours = usages[OURS]
    (fastest, peer), *rest = sorted(
        ((name, each) for name, each in usages.items() if name != OURS), key=lambda pair: pair[1]
    )
    gain = peer.seconds / ours.seconds
    return [
        label,
        f"{ours.seconds:.2f} s, {mebibytes(ours.peak_bytes)}",
        f"{peer.seconds:.2f} s, {mebibytes(peer.peak_bytes)}, {fastest}",
        f"{gain:.1f}x",
        "; ".join(f"{name} {usage.seconds:.2f} s" for name, usage in rest),
    ]


def _ours(source: Path, *arguments: object) -> Command:
    return lambda output: [tool(OURS), *(arguments or ("avg", "--factor", 2)), "-q", source, output]


def _peer(name: str, source: Path, *extra: str) -> Command:
    return lambda output: [sys.executable, "-P", peer_job.__file__, name, source, output, *extra]


def _niimath(source: Path, gzipped: bool) -> Command:
    return lambda output: [niimath.bin, source, "-gz", int(gzipped), "-subsamp2offc", output, "-odt", "input"]


def _nifti_contenders(source: Path) -> dict[str, Command]:
    return {
        OURS: _ours(source),
        "SimpleITK": _peer("simpleitk", source),
        "nibabel + tinybrain": _peer("nibabel_tinybrain", source),
        "niimath": _niimath(source, source.suffix == ".gz"),
    }


def files(folder: Path) -> dict[str, Table]:
    table = Table(HEADER, [])
    source = volumes.write(folder / "in.nii", GIB, "int16")
    usages = _contest(folder, ".nii", _nifti_contenders(source))
    table.rows.append(_row("1 GiB int16 `.nii`", usages))
    ready_made = {name: usage for name, usage in usages.items() if "tinybrain" not in name}
    table.rows.append(_row("The same `.nii`, beside ready-made tools only", ready_made))
    source.unlink()

    source = volumes.write(folder / "in.tif", GIB, "uint16")
    contenders = {
        OURS: _ours(source),
        "tifffile + tinybrain": _peer("tifffile_tinybrain", source),
        "SimpleITK": _peer("simpleitk", source),
    }
    table.rows.append(_row("1 GiB uint16 `.tif`", _contest(folder, ".tif", contenders)))
    source.unlink()

    source = volumes.write(folder / "in.nii.gz", QUARTER_GIB, "int16")
    usages = _contest(folder, ".nii.gz", _nifti_contenders(source))
    nibabel.save(nibabel.load(ours := folder / f"{OURS}.nii.gz"), theirs := folder / "nibabel.nii.gz")
    growth = ours.stat().st_size / theirs.stat().st_size - 1
    label = f"256 MiB as `.nii.gz`; our file is {growth:+.0%} on nibabel's"
    table.rows.append(_row(label, usages))

    source = volumes.write(folder / "gzip.h5", QUARTER_GIB, "uint16")
    contenders = {OURS: _ours(source), "h5py + tinybrain": _peer("h5py_tinybrain", source)}
    table.rows.append(_row("256 MiB as gzip-chunked HDF5", _contest(folder, ".h5", contenders)))
    return {"files": table}


def scans(folder: Path) -> dict[str, Table]:
    table, shape, spacing = Table(HEADER[:-1], []), (300, 512, 512), (1.25, 0.7, 0.7)
    x, steps = volumes.scan(shape, "int16"), [2 / float(np.float32(each)) for each in spacing]
    size = np.ceil(np.divide(shape, steps)).astype(int)
    area, linear = (dense(x, size, kind, steps) for kind in ("area", "linear"))

    def check(outputs: Mapping[str, Path]) -> None:
        ours, theirs = (nibabel.load(path) for path in outputs.values())
        np.testing.assert_allclose(ours.affine, theirs.affine, atol=1e-4)
        assert_close(OURS, _load(outputs[OURS]).T, area, 0.6)
        inner = np.s_[:-1, :-1, :-1]  # SimpleITK leaves a voxel empty if its centre is outside.
        assert_close("SimpleITK", _load(outputs["SimpleITK"]).T[inner], linear[inner], 1)

    for suffix in (".nii", ".nii.gz"):
        source = volumes.write(folder / f"in{suffix}", shape, "int16", spacing)
        contenders = {
            OURS: _ours(source, "avg", "--voxel-size", 2),
            "SimpleITK": _peer("simpleitk_resample", source, "2"),
        }
        usages = _contest(folder, suffix, contenders, check=check)
        table.rows.append(_row(f"A 512x512x300 CT to 2 mm, `{suffix}`", usages)[:-1])
    return {"scans": table}


def regions(folder: Path) -> dict[str, Table]:
    table = Table(["`avg --factor 2` on", "Whole file", "A region of 1%", "Share of the time"], [])
    plain = volumes.write(folder / "in.npy", GIB, "uint16")
    part = {"z": slice(200, 310), "y": slice(400, 620), "x": slice(400, 622)}
    region = ",".join(f"{axis}={span.start}:{span.stop}" for axis, span in part.items())
    for label, name, compress in (
        ("1 GiB of Zarr", "in.zarr", None),
        ("1 GiB of gzip HDF5", "in.h5", "gzip"),
    ):
        poolcli.convert(plain, source := folder / name, chunks=peer_job.CHUNK, compress=compress)

        def timer(output: Path, source: Path = source, **options: str) -> float:
            output.unlink(missing_ok=True)
            os.sync()
            return seconds_of(partial(poolcli.pool_file, source, output, "avg", factor=2, **options))

        whole, piece = folder / "whole.nii", folder / "piece.nii"
        times = race({"whole": partial(timer, whole), "region": partial(timer, piece, region=region)}, 4)
        halved = tuple(slice(span.start // 2, span.stop // 2) for span in part.values())
        np.testing.assert_array_equal(_load(piece).T, _load(whole).T[halved])
        table.rows.append(
            [label, *map(milliseconds, times.values()), f"{times['region'] / times['whole']:.1%}"]
        )
    return {"regions": table}


def zarr(folder: Path) -> dict[str, Table]:
    table, floors = Table(HEADER, []), Table(["Job", OURS, "Its floor", "Ratio"], [])

    def add(label: str, contenders: Mapping[str, Command], rounds: int) -> None:
        usages = _contest(folder, ".zarr", contenders, rounds)
        ours, floor = usages[OURS].seconds, usages.pop(FLOOR).seconds
        table.rows.append(_row(label, usages))
        floors.rows.append([label, f"{ours:.2f} s", f"{floor:.2f} s", f"{ours / floor:.2f}"])

    source, store = volumes.write(folder / "in.tif", GIB, "uint16"), folder / "in.zarr"
    for label, codec in (("blosc-lz4, the default", ()), ("zstd", ("--compress", "zstd"))):
        layout = ("--chunks", peer_job.CHUNK, *codec)
        run(_ours(source, "pyramid", "--levels", 1, "--force", *layout)(store))
        compressor = json.dumps(json.loads((store / "0" / "zarr.json").read_text())["codecs"][1])
        contenders = {
            OURS: _ours(source, "pyramid", "--levels", peer_job.PYRAMID_LEVELS, *layout),
            FLOOR: _peer("floor", source, compressor),
            "acquire-zarr": _peer("acquire_zarr", source, compressor, "chunks"),
            "acquire-zarr in shards": _peer("acquire_zarr", source, compressor, "shards"),
            "ngff-zarr": _peer("ngff_zarr", source, "DASK_BIN_SHRINK", compressor),
        }
        add(f"Pyramid of a 1 GiB `.tif`, {label}", contenders, 4)
        contenders = {
            OURS: _ours(store),
            FLOOR: _peer("floor", store, compressor),
            "tensorstore": _peer("tensorstore_driver", store),
        }
        add(f"1 GiB Zarr to Zarr, {label}", contenders, 7)
    return {"zarr": table, "floors": floors}


# The command, with the counting of labels switched off.
_UNCOUNTED = (
    "from poolcli.run.labels import Census; Census.has_room = lambda _: False; "
    "Census.lost = lambda *_: (); from poolcli.__main__ import main; main()"
)
_COUNTED = "import poolcli.run.labels; from poolcli.__main__ import main; main()"


def labels(folder: Path) -> dict[str, Table]:
    table = Table(["`mode --factor 2` on", "With `labels_lost`", "Without", "Ratio"], [])
    source = folder / "in.npy"
    for label, volume in (
        (
            "1 GiB of dense uint32 segments",
            lambda: np.tile(volumes.labels((256, 512, 512), "uint32"), (4, 1, 1)),
        ),
        (
            "512 MiB of dense uint8 segments",
            lambda: np.tile(volumes.labels((256, 512, 512), "uint8"), (8, 1, 1)),
        ),
        ("256 MiB of uint16 noise", lambda: volumes.scan(QUARTER_GIB, "uint16")),
    ):
        np.save(source, volume())
        commands: dict[str, Command] = {
            name: lambda output, code=code: [
                sys.executable,
                "-c",
                code,
                "mode",
                "--factor",
                2,
                "-q",
                source,
                output,
            ]
            for name, code in ((OURS, _COUNTED), ("uncounted", _UNCOUNTED))
        }
        usages = _contest(folder, ".npy", commands, check=_all_equal)
        counted, uncounted = (usage.seconds for usage in usages.values())
        table.rows.append([label, f"{counted:.2f} s", f"{uncounted:.2f} s", f"{counted / uncounted:.2f}"])
    return {"labels": table}
