"""A damaged input is an error that names it: never zeros, a shorter volume or a traceback."""

import gzip
import os
import re
import struct
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from click.testing import CliRunner

from poolcli.cli.commands import poolcli
from tests.command import invoke
from tests.formats.harness import patch

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error")]

VALUES = np.random.default_rng(4).integers(0, 300, (6, 20, 30)).astype("i2")
PLAIN = [
    "v.nii",
    "v.hdr",
    "v.tif",
    "v.ome.tif",
    "v/",
    "v.h5",
    "v.npy",
    "v.mrc",
    "v.nrrd",
    "v.nhdr",
    "v.mha",
    "v.mhd",
    "v.mgh",
    "v.mat",
]
CHECKSUMMED = [
    *[
        (name, "gzip")
        for name in ("v.nii.gz", "v.img.gz", "v.npy.gz", "v.map.gz", "v.mgz", "v.nrrd", "v.nhdr")
    ],
    *[(name, "gzip") for name in ("v.tif", "v/", "v.h5", "v.mat", "v.zarr")],
    *[(name, "gzip") for name in ("v.mha", "v.mhd", "v.npz")],
    ("v.npz", "none"),
]
VARIANTS = [*((name, "none") for name in PLAIN), *CHECKSUMMED]
WINDOW = ("avg", "--factor", "2")


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("out")


def sample(name, compress="none"):
    """Write a sample, and return its files from the smallest to the largest."""
    np.save("seed.npy", VALUES)
    os.mkdir("in")
    invoke(
        "avg", "--factor", 1, "--spacing", 2, "--unit", "mm", "--compress", compress, "seed.npy", f"in/{name}"
    )
    return sorted(filter(Path.is_file, Path("in").rglob("*")), key=lambda path: (path.stat().st_size, path))


def attempt(source, output="o.npy"):
    """The output's bytes; or None after a refusal, which must name the input and leave nothing behind."""
    result = CliRunner().invoke(poolcli, [*WINDOW, source, f"out/{output}", "-q"], catch_exceptions=False)
    if result.exit_code == 0:
        content = Path("out", output).read_bytes()
        os.remove(f"out/{output}")
        return content
    assert result.exit_code == 1
    assert re.fullmatch(r"Error: \S*(in/v|out/o)\S*: .+\n", result.stderr), result.stderr
    assert "unexpectedly" not in result.stderr, result.stderr
    assert not os.listdir("out")
    return None


def assert_refused(source, cause):
    assert attempt(source) is None
    assert cause in invoke(*WINDOW, source, "out/o.npy", status=1).stderr


@pytest.mark.parametrize(
    ("name", "compress"), [*VARIANTS, ("v.tif", "lzw"), ("v.tif", "zstd"), ("v.h5", "zstd")]
)
def test_a_file_cut_short_is_refused(name, compress):
    victim = sample(name, compress)[-1]
    content, whole = victim.read_bytes(), attempt(f"in/{name}")
    for length in [0, 3, 100, *(len(content) * np.linspace(0.1, 0.9, 6)).astype(int)]:
        victim.write_bytes(content[:length])
        assert attempt(f"in/{name}") is None, length
    victim.write_bytes(content[:-1])  # Some formats end in padding or an optional footer.
    assert whole and attempt(f"in/{name}") in (None, whole)


@pytest.mark.parametrize(("name", "compress"), CHECKSUMMED)
def test_damaged_compressed_data_is_refused(name, compress):
    victim = sample(name, compress)[-1]
    content, whole = victim.read_bytes(), attempt(f"in/{name}")
    results = []
    for position in (len(content) * np.linspace(0.45, 0.95, 8)).astype(int):
        victim.write_bytes(content[:position] + bytes([content[position] ^ 0x10]) + content[position + 1 :])
        results.append(attempt(f"in/{name}"))
    assert set(results) <= {None, whole} and results.count(None) >= 3


def test_a_checksum_is_checked_though_no_window_reaches_the_end():
    (victim,) = sample("v.nii.gz", "gzip")
    patch(victim, victim.stat().st_size - 8, "I", 0)
    assert "damaged" in invoke("avg", "-k", 4, "-s", 4, victim, "out/o.nii", status=1).stderr
    assert not os.listdir("out")


@pytest.mark.parametrize(
    ("name", "missing"), [("v/", "v/slice_0002.tif"), ("v.hdr", "v.img"), ("v.nhdr", "v.raw")]
)
def test_a_missing_part_is_refused(name, missing):
    sample(name)
    os.remove(f"in/{missing}")
    assert_refused(f"in/{name}", "slice_000" if name == "v/" else missing)


def test_a_missing_ome_plane_is_refused():
    os.mkdir("in")
    tifffile.imwrite("in/v.ome.tif", VALUES, metadata={"axes": "ZYX"})
    tifffile.tiffcomment(
        "in/v.ome.tif", tifffile.tiffcomment("in/v.ome.tif").replace('SizeZ="6"', 'SizeZ="7"')
    )
    assert_refused("in/v.ome.tif", "plane")


@pytest.mark.parametrize("kind", ["external", "soft", "virtual"])
def test_hdf5_data_that_lies_elsewhere_and_is_missing_is_refused(kind):
    os.mkdir("in")
    with h5py.File("in/v.h5", "w") as file:
        if kind == "virtual":
            layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
            layout[:] = h5py.VirtualSource("gone.h5", "data", VALUES.shape)
            file.create_virtual_dataset("data", layout)
        else:
            file["data"] = h5py.SoftLink("/gone") if kind == "soft" else h5py.ExternalLink("gone.h5", "/data")
    assert_refused("in/v.h5", "gone")
    assert_refused("in/v.h5:/data", "gone")


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize(
    ("name", "offset", "form"), [("v.nii", 42, "<3h"), ("v.mrc", 0, "<3i"), ("v.mgh", 4, ">3i")]
)
def test_a_header_that_claims_terabytes_is_refused_unread(name, offset, form, gzipped):
    (victim,) = sample(name)
    patch(victim, offset, form, 30000, 30000, 30000)
    if gzipped:
        victim.write_bytes(gzip.compress(victim.read_bytes()))
    assert "truncated" in invoke(*WINDOW, "--explain", victim, status=1).stderr


def test_a_header_over_the_limit_is_refused_unread():
    (victim,) = sample("v.nii")
    size = 300 * 2**20
    patch(victim, 108, "<f", size)
    with victim.open("r+b") as file:
        file.seek(348)
        file.write(struct.pack("<3i", 1, size - 352, 6))
        file.truncate(size + VALUES.nbytes)
    assert_refused("in/v.nii", "256 MiB")


@pytest.mark.parametrize(("name", "compress"), [*((name, "none") for name in PLAIN), ("v.h5", "gzip")])
def test_changed_header_bytes_give_an_output_or_a_plain_error(name, compress):
    victim = sample(name, compress)[0]
    content, random = victim.read_bytes(), np.random.default_rng(9)
    start = content.find(VALUES[0, 0].tobytes()) % (len(content) + 1)
    end = content.rfind(VALUES[-1, -1].tobytes())
    positions = [
        *range(min(start, 284 if name == "v.mgh" else 2000)),
        *range(end + 60, len(content) * (end > 0)),
    ]
    if name == "v.mat":
        positions = positions[116:]  # Free text comes first.
    results = []
    for _ in range(int(os.environ.get("POOLCLI_TEST_MUTATIONS", 20))):
        changed = bytearray(content)
        for position in random.choice(
            positions[: random.choice([40, len(positions)])], random.integers(1, 5)
        ):
            changed[position] = random.choice([0, 0x7F, 0x80, 0xFF, random.integers(256)])
        victim.write_bytes(changed)
        results.append(
            attempt(
                f"in/{name}",
                "o" + {"v/": ".tif", "v.hdr": ".nii", "v.nhdr": ".nrrd", "v.mhd": ".mha"}.get(name, name[1:]),
            )
        )
    assert None in results


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "zlib"},
        {"compression": "zstd", "bigtiff": True},
        {"tile": (16, 16), "compression": "zlib", "metadata": None},
    ],
)
def test_a_stack_with_a_zeroed_tail_is_never_a_shorter_volume(tmp_path, options):
    path = tmp_path / "stack.tif"
    tifffile.imwrite(path, np.random.default_rng(0).integers(0, 999, (9, 37, 45), "u2"), **options)
    whole = path.read_bytes()
    for kept in range(300, len(whole) - 100, 997):
        path.write_bytes(whole[:kept].ljust(len(whole), b"\0"))
        assert "stack.tif" in invoke("max", "--factor", 2, path, tmp_path / "out.npy", status=1).stderr
