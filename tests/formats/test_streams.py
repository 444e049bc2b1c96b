"""Compressed streams, whatever format they hold."""

import bz2
import gzip
import io

import numpy as np
import pytest

import poolcli
from poolcli.errors import InputError
from poolcli.formats.streams import StreamSource, open_content
from poolcli.model.volume import Volume
from tests.formats.harness import assert_survives_mutation

VALUES = np.random.default_rng(0).integers(0, 999, (6, 200, 150)).astype("<u2")
PACKERS = {"gzip": gzip.compress, "bzip2": bz2.compress}
each_codec = pytest.mark.parametrize("codec", PACKERS)


def read_planes(path, codec, first=0, count=6, **options):
    out = np.empty((count - first, 200, 150), "<u2")
    with StreamSource(path, 0, Volume.plain((count, 200, 150), out.dtype), codec, **options) as source:
        source.read((slice(first, count), slice(0, 200), slice(0, 150)), out)
        source.verify()
    return out


@each_codec
@pytest.mark.parametrize("tail", [b"", b"\n", bytes(100_000), b"\x1f", b"a note"], ids=len)
def test_members_are_joined_and_other_bytes_after_them_ignored(tmp_path, codec, tail):
    data = VALUES.tobytes()
    pieces = (data[:7], b"", data[7:200_001], data[200_001:])
    (tmp_path / "a").write_bytes(b"".join(map(PACKERS[codec], pieces)) + tail)
    np.testing.assert_array_equal(read_planes(tmp_path / "a", codec, first=2, exact=True), VALUES[2:])


def test_a_member_may_start_anywhere_in_a_read(tmp_path):
    data = VALUES.tobytes()
    for cut in range(2**16 - 60, 2**16 - 10):
        second = io.BytesIO()
        with gzip.GzipFile("a long name.bin", "wb", 1, second) as member:
            member.write(data[cut:])
        (tmp_path / "a").write_bytes(gzip.compress(data[:cut], 0) + second.getvalue())
        np.testing.assert_array_equal(read_planes(tmp_path / "a", "gzip"), VALUES)


@each_codec
@pytest.mark.parametrize("back", [2, 5, 7])
def test_a_wrong_or_missing_checksum_is_refused(tmp_path, codec, back):
    coded = bytearray(PACKERS[codec](VALUES.tobytes()))
    (tmp_path / "cut").write_bytes(coded[:-back])
    coded[-back] ^= 0x55
    (tmp_path / "wrong").write_bytes(coded + b"\n")
    for name, cause in (("cut", "truncated"), ("wrong", "damaged")):
        with pytest.raises(InputError, match=cause):
            read_planes(tmp_path / name, codec, count=1)


@each_codec
def test_exact_refuses_a_longer_stream(tmp_path, codec):
    (tmp_path / "a").write_bytes(PACKERS[codec](VALUES.tobytes()))
    np.testing.assert_array_equal(read_planes(tmp_path / "a", codec, count=4), VALUES[:4])
    with pytest.raises(InputError, match="holds 360,000 bytes of voxels, but its header describes 240,000"):
        read_planes(tmp_path / "a", codec, count=4, exact=True)


@each_codec
def test_content_is_seen_through_compression(tmp_path, codec):
    saved = io.BytesIO()
    np.save(saved, VALUES)
    (tmp_path / "a").write_bytes(PACKERS[codec](saved.getvalue()))
    with open_content(tmp_path / "a") as file:
        assert file.read(6) == b"\x93NUMPY"
        file.seek(300_000)
        assert file.read() == saved.getvalue()[300_000:]
    poolcli.pool_file(tmp_path / "a", tmp_path / "b.npy", "max", factor=1, axes="zyx")
    np.testing.assert_array_equal(np.load(tmp_path / "b.npy"), VALUES)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_npy_with_more_data_than_its_header_says_is_refused(tmp_path, pack):
    saved = io.BytesIO()
    np.save(saved, VALUES)
    (tmp_path / "a.npy").write_bytes(pack(saved.getvalue().replace(b"150)", b"149)", 1)))
    with pytest.raises(InputError, match="its header describes 357,600"):
        poolcli.pool_file(tmp_path / "a.npy", tmp_path / "b.npy", "max", factor=2)


def test_changed_npy_header_bytes(tmp_path):
    np.save(tmp_path / "in.npy", VALUES[:2, :4, :4])
    assert_survives_mutation(tmp_path / "in.npy", 128, "out.npy", rounds=400)
