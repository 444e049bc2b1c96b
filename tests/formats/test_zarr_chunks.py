"""Chunks that poolcli codes itself, against zarr-python and tensorstore."""

import json
import shutil
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import tensorstore
import zarr
from hypothesis import given
from hypothesis import strategies as st
from zarr import codecs

from poolcli.formats.zarr import arrays
from poolcli.formats.zarr.chunks import ChunkFiles
from tests.command import invoke, skip_if_tensorstore_cannot_raise

CHUNKS = (16, 64, 64)
VALUES = np.random.default_rng(5).integers(1, 120, (20, 70, 130), "u2")
BLOSC, ZSTD = codecs.BloscCodec(cname="lz4"), codecs.ZstdCodec(level=-2, checksum=True)
LAYOUTS = {
    "plain": {"compressors": None},
    "checked": {"compressors": codecs.Crc32cCodec()},
    "blosc": {"compressors": BLOSC},
    "checked blosc": {"compressors": [BLOSC, codecs.Crc32cCodec()]},
    "zstd": {"compressors": ZSTD, "chunk_key_encoding": {"name": "default", "separator": "."}},
    "gzip": {"compressors": codecs.GzipCodec(level=0), "chunk_key_encoding": {"name": "v2"}},
    "v2 blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc("zstd", 1, numcodecs.Blosc.BITSHUFFLE)},
    "v2 zstd": {"zarr_format": 2, "compressors": numcodecs.Zstd(1)},
    "v2 gzip": {"zarr_format": 2, "compressors": numcodecs.GZip(1)},
}
OTHERS = {
    "big-endian": {"serializer": codecs.BytesCodec(endian="big")},
    "transposed": {"filters": [codecs.TransposeCodec(order=(0, 2, 1))]},
    "sharded": {"shards": CHUNKS},
    "two codecs": {"compressors": [ZSTD, codecs.GzipCodec()]},
    "checksum first": {"compressors": [codecs.Crc32cCodec(), ZSTD]},
    "v2 Fortran": {"zarr_format": 2, "order": "F"},
    "v2 big-endian": {"zarr_format": 2, "dtype": ">u2"},
    "v2 zlib": {"zarr_format": 2, "compressors": numcodecs.Zlib()},
}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def unaided(monkeypatch):
    """tensorstore codes no chunk."""
    monkeypatch.setattr(arrays, "batches", None)


def save(values, **layout):
    layout = {"dtype": values.dtype, **layout}
    zarr.create_array("in.zarr", shape=values.shape, chunks=CHUNKS, **layout)[...] = values


def by_tensorstore(folder):
    driver = "zarr3" if Path(folder, "zarr.json").exists() else "zarr"
    array = tensorstore.open({"driver": driver, "kvstore": {"driver": "file", "path": folder}}).result()
    return array.read().result()


def assert_converted(values, *options):
    invoke("convert", "--axes", "zyx", *options, "in.zarr", "out.zarr")
    for found in (zarr.open_array("out.zarr/0")[...], by_tensorstore("out.zarr/0")):
        assert (found.dtype, found.tobytes()) == (values.dtype, values.tobytes())


@pytest.mark.usefixtures("unaided")
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_codec_is_read_and_written(name):
    save(VALUES, **LAYOUTS[name])
    assert_converted(VALUES, *("--ngff", "0.4") * name.startswith("v2"))


@pytest.mark.parametrize("name", OTHERS)
def test_other_layouts_are_not_mistaken_for_these(name):
    save(VALUES, **OTHERS[name])
    assert_converted(VALUES)


@pytest.mark.usefixtures("unaided")
@pytest.mark.parametrize(
    ("dtype", "fill"), [("u1", 7), ("i8", -(2**62) - 1), ("f2", np.nan), ("f4", -0.0), ("c16", 1 + 2j)]
)
def test_an_absent_chunk_holds_the_fill_value(dtype, fill):
    save(values := VALUES.astype(dtype), fill_value=fill, compressors=BLOSC)
    shutil.rmtree("in.zarr/c/0/1")
    values[:16, 64:] = fill
    assert_converted(values)


def test_a_chunk_of_zeros_is_not_stored_and_one_voxel_is():
    values = np.zeros_like(VALUES)
    values[3, 5, 70] = 256
    save(values)
    assert_converted(values)
    assert [path.as_posix() for path in Path("out.zarr/0/c").glob("*/*/*")] == ["out.zarr/0/c/0/0/1"]
    files = ChunkFiles.of(Path("out.zarr/0"), json.loads(Path("out.zarr/0/zarr.json").read_text()))
    files.write(tuple(map(slice, (0, 0, 0), values.shape)), 0 * values)
    assert not list(Path("out.zarr/0/c").glob("*/*/*"))


def test_zstd_carries_its_checksum():
    save(VALUES, compressors=None)
    assert_converted(VALUES, "--compress", "zstd")
    assert Path("out.zarr/0/c/0/0/0").read_bytes()[4] & 4


@pytest.mark.usefixtures("unaided")
def test_any_region():
    save(VALUES, compressors=BLOSC)
    files = ChunkFiles.of(Path("in.zarr"), json.loads(Path("in.zarr/zarr.json").read_text()))
    ends = (st.lists(st.integers(0, length), min_size=2, max_size=2, unique=True) for length in VALUES.shape)

    @given(st.tuples(*ends), st.sampled_from("CF"))
    def check(ends, order):
        region = tuple(slice(*sorted(pair)) for pair in ends)
        files.read(region, out := np.zeros_like(VALUES[region], order=order), 0)
        np.testing.assert_array_equal(out, VALUES[region])

    check()


def flipped(content):
    return content[:999] + bytes([content[999] ^ 1]) + content[1000:]


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        *((name, lambda content: content[:-9]) for name in list(LAYOUTS)[:6]),
        *((name, lambda content: b"") for name in list(LAYOUTS)[:6]),
        *((name, flipped) for name in ("checked", "checked blosc", "zstd", "gzip")),
        ("plain", lambda content: content + b"\0\0"),
        ("zstd", lambda content: numcodecs.Zstd().encode(bytes(500))),
        ("zstd", lambda content: numcodecs.Zstd().encode(bytes(2**20))),
        ("blosc", lambda content: numcodecs.Blosc().encode(bytes(500))),
        ("gzip", lambda content: numcodecs.GZip().encode(bytes(2**20))),
    ],
)
def test_a_damaged_chunk_is_an_error(name, spoil):
    skip_if_tensorstore_cannot_raise()
    save(VALUES, **LAYOUTS[name])
    chunk = min(path for path in Path("in.zarr").rglob("*") if path.is_file())
    chunk.write_bytes(spoil(chunk.read_bytes()))
    result = invoke("convert", "--axes", "zyx", "in.zarr", "out.npy", status=1)
    assert "a chunk is damaged or cut short" in " ".join(result.stderr.split())
    assert not Path("out.npy").exists()
