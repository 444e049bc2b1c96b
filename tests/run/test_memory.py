"""A real process stays within --memory plus 250 MiB, on a volume that is larger than that."""

import itertools
import subprocess
import sys

import nibabel
import numpy as np
import pytest

from tests.command import EXECUTABLE, posix_only

pytestmark = [pytest.mark.slow, posix_only]

MIB = 2**20
# A child's peak starts from its parent's, so a small process stands between.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def peak(*arguments):
    command = [sys.executable, "-c", MEASURE, *EXECUTABLE, *map(str, arguments), "-q", "--memory", "16M"]
    return int(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=300).stdout)


def test_the_peak_resident_memory(tmp_path):
    plane = np.random.default_rng(0).integers(0, 50, (1024, 1024), "u2")
    volume = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "u2", (160, 1024, 1024))
    volume[:] = plane
    del volume
    chain = ["a.npy", "b.nii.gz", "c.tif", "d.h5", "e.zarr"]
    for source, output in itertools.pairwise(chain):
        assert peak("max", "--factor", 1, tmp_path / source, tmp_path / output) < (16 + 250) * MIB, output
        (tmp_path / source).unlink()
    for command in (["mode", "--factor", 2], ["pyramid"]):
        assert peak(*command, "-f", tmp_path / chain[-1], tmp_path / "f.zarr") < (16 + 250) * MIB, command
    # Flipped and swapped against a stream that cannot go back.
    assert peak("convert", tmp_path / chain[-1], tmp_path / "g.nii.gz") < (16 + 250) * MIB
    like = nibabel.Nifti1Image(np.zeros((70, 500, 500), "u1"), None)
    like.set_sform([[0, 0, -2.05, 1023], [0, 2.05, 0, 0], [-2.3, 0, 0, 159], [0, 0, 0, 1]], 2)
    nibabel.save(like, tmp_path / "like.nii.gz")
    paths = (tmp_path / name for name in ("like.nii.gz", "g.nii.gz", "h.nii.gz"))
    assert peak("avg", "--like", *paths) < (16 + 250) * MIB
