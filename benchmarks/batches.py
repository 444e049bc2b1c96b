"""Many small files in one command: beside niimath, on one core and on two, and as a large tree."""

from __future__ import annotations

import filecmp
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import nibabel
import niimath
import numpy as np

from benchmarks import volumes
from benchmarks.commands import HEADER, SMALL_SCAN, Command, _contest, _row
from benchmarks.timing import CORES, OURS, Table, mebibytes, race, run, tool

TINY_SCAN = (20, 30, 40)
HALVE = ("avg", "--factor", 2)
_SCANS_OF_A_SUBJECT = {
    "anat/{}_T1w": (".json",),
    "anat/{}_T2w": (".json",),
    "anat/{}_FLAIR": (),
    "dwi/{}_dwi": (".bval", ".bvec"),
    "func/{}_task-rest_bold": (".tsv",),
}
# The command. At its end it writes its own share of the processor time into the file that is named first.
_MEASURED = """
import os, sys, poolcli.__main__ as command
path, leave = sys.argv.pop(1), command._leave
def measured(status):
    times = os.times()
    with open(path, "w") as file:
        print(sum(times[:2]) / sum(times[:4]), file=file)
    leave(status)
command._leave = measured
command.main()
"""


def _scans(folder: Path, shape: tuple[int, int, int], count: int) -> Path:
    """No two headers are alike, so that nothing that is worked out from one serves the next."""
    folder.mkdir()
    values, affine = volumes.scan(shape, "int16").T, np.eye(4)
    for number in range(count):
        affine[:3, 3] = -number / 8
        image = nibabel.Nifti1Image(values, affine)
        image.set_qform(affine, 1)
        nibabel.save(image, folder / f"{number:04}.nii.gz")
    return folder


def _ours(scans: Path) -> Command:
    return lambda output: [tool(OURS), *HALVE, "-q", "--recursive", scans, "--out-dir", output]


def batches(folder: Path) -> dict[str, Table]:
    few = _scans(folder / "few", SMALL_SCAN, 200)
    script = (
        'mkdir "$2" && cd "$1" && ls | OMP_NUM_THREADS=1 '
        f'xargs -P {CORES} -I NAME "$0" NAME -gz 1 -subsamp2offc "$2/NAME" -odt input'
    )
    contenders: dict[str, Command] = {
        OURS: _ours(few),
        "niimath under xargs -P": lambda output: ["sh", "-c", script, niimath.bin, few, output],
    }
    rows = [_row("200 `.nii.gz` scans of 3 MiB", _contest(folder, "", contenders, rounds=4))[:-1]]
    for copy in range(10):
        shutil.copytree(few, folder / "many" / str(copy), copy_function=os.link)
    large = run(_ours(folder / "many")(folder / "large"))
    rows.append(["2,000 of them", f"{large.seconds:.2f} s, {mebibytes(large.peak_bytes)}", "", ""])
    return {"batches": Table(HEADER[:-1], [*rows])}


def cores(folder: Path) -> dict[str, Table]:
    scans, share = _scans(folder / "scans", TINY_SCAN, 2000), folder / "share"

    def timer(threads: int) -> float:
        shutil.rmtree(output := folder / f"out{threads}", ignore_errors=True)
        os.sync()
        arguments = (*HALVE, "--recursive", scans, "--out-dir", output, "--threads", threads)
        return run([sys.executable, "-c", _MEASURED, share, *arguments]).seconds

    run([tool(OURS), *HALVE, scans / "0000.nii.gz", folder / "warm.nii.gz"])  # Compiles the kernel.
    one, two = race({"one": partial(timer, 1), "two": partial(timer, 2)}, 3).values()
    names = os.listdir(scans)
    assert filecmp.cmpfiles(folder / "out1", folder / "out2", names, shallow=False)[0] == names
    row = ["2,000 scans of 40x30x20", f"{one:.2f} s", f"{two:.2f} s", f"{one / two:.2f}x"]
    header = ["Job", "One core", "Two cores", "Speed-up", "Parent's share"]
    return {"cores": Table(header, [[*row, f"{float(share.read_text()):.1%}"]])}


def _tree(root: Path, scan: Path, files: int) -> Path:
    for number in range(files // sum(1 + len(each) for each in _SCANS_OF_A_SUBJECT.values())):
        subject = f"sub-{number:05}"
        for pattern, suffixes in _SCANS_OF_A_SUBJECT.items():
            stem = root / subject / pattern.format(subject)
            stem.parent.mkdir(parents=True, exist_ok=True)
            stem.with_suffix(".nii.gz").symlink_to(scan)  # As in a DataLad dataset.
            for suffix in suffixes:
                stem.with_suffix(suffix).write_text('{"EchoTime": 0.003}')
    return root


def trees(folder: Path) -> dict[str, Table]:
    scan = volumes.write(folder / "scan.nii.gz", TINY_SCAN, "int16")
    table = Table(["`--recursive --explain` on", "Time", "For each file", "Peak memory"], [])
    for files in (10_000, 100_000):
        usage = run([*_ours(_tree(folder / str(files), scan, files))(folder / "out"), "--explain"])
        each = f"{usage.seconds / files * 1000:.2f} ms"
        table.rows.append([f"{files:,} files", f"{usage.seconds:.1f} s", each, mebibytes(usage.peak_bytes)])
    return {"trees": table}
