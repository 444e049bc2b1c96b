"""HDF5 storage: every layout and filter, in and out, whole and damaged."""

import subprocess
import sys
import textwrap
import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest

from poolcli.errors import InputError, OutputError
from poolcli.formats import hdf5, registry
from poolcli.formats.base import Target
from tests.command import posix_only
from tests.conftest import ROOT
from tests.formats.harness import describe, read, write

VALUES = np.random.default_rng(1).integers(0, 900, (11, 21, 37)).astype("u2")
CHUNKS = (4, 8, 16)
FILTERS = {
    "none": {},
    "gzip": {"compression": "gzip"},
    "shuffle": {"shuffle": True},
    "checksum": {"fletcher32": True},
    "all three": {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "zstd": {**hdf5plugin.Zstd(), "shuffle": True},
    "lzf": {"compression": "lzf"},
    "blosc": hdf5plugin.Blosc("zstd"),
    "bitshuffle": hdf5plugin.Bitshuffle(),
    "lz4": hdf5plugin.LZ4(),
    "bzip2": hdf5plugin.BZip2(),
}


def save(path, values=VALUES, name="data", **options):
    with h5py.File(path, "a") as file:
        file.create_dataset(name, data=values, **options)
    return path


def filter_ids(dataset):
    properties = dataset.id.get_create_plist()
    return [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]


def python(script, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=ROOT)


@pytest.mark.parametrize("dtype", ["u2", ">i2", "f4", ">f8"])
@pytest.mark.parametrize("filters", FILTERS)
def test_filters_are_read_and_inherited(tmp_path, filters, dtype):
    source, values = read(save(tmp_path / "in.h5", VALUES.astype(dtype), chunks=CHUNKS, **FILTERS[filters]))
    np.testing.assert_array_equal(values, VALUES)
    assert source.access.chunks == CHUNKS
    volume = describe(values[:3], "zyx", native=source.volume.native)
    write(tmp_path, "out.h5", values[:3], volume, inherited_compression=source.compression)
    with h5py.File(tmp_path / "in.h5") as old, h5py.File(tmp_path / "out.h5") as new:
        np.testing.assert_array_equal(new["data"], VALUES[:3])
        assert new["data"].chunks == (3, 8, 16)
        assert filter_ids(new["data"]) == ([] if filters == "shuffle" else filter_ids(old["data"]))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chunks": (1, 1, 3), "compression": "gzip"},
        {"chunks": CHUNKS, "scaleoffset": 0},
        {"chunks": (16, 32, 64), "maxshape": (None, None, None), "compression": "gzip"},
        {"chunks": CHUNKS, "maxshape": (11, None, 37), "compression": "gzip"},
    ],
)
@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_layouts_behind_a_user_block(tmp_path, options, libver):
    with h5py.File(tmp_path / "in.h5", "w", libver=libver, userblock_size=1024) as file:
        file.create_dataset("data", data=VALUES, **options)
    np.testing.assert_array_equal(read(tmp_path / "in.h5")[1], VALUES)


def test_one_whole_chunk_is_read_in_place(tmp_path):
    for name, options in FILTERS.items():
        out = np.zeros(CHUNKS, "u2")
        with hdf5.open_source(save(tmp_path / f"{name}.h5", chunks=CHUNKS, **options), None) as source:
            source.read((slice(4, 8), slice(8, 16), slice(0, 16)), out)
        np.testing.assert_array_equal(out, VALUES[4:8, 8:16, :16])


@pytest.mark.parametrize("layout", ["compact", "checksum first", "packed"])
def test_storage_made_through_the_low_level_interface(tmp_path, layout):
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    kind = h5py.h5t.STD_U64LE.copy()
    if layout == "compact":
        properties.set_layout(h5py.h5d.COMPACT)
    elif layout == "packed":
        kind = h5py.h5t.STD_U16LE.copy()
        kind.set_precision(12)
        kind.set_offset(3)
    else:
        properties.set_chunk(CHUNKS)
        properties.set_fletcher32()
        properties.set_shuffle()
        properties.set_deflate(1)
    with h5py.File(tmp_path / "in.h5", "w") as file:
        space = h5py.h5s.create_simple(VALUES[:5].shape)
        h5py.Dataset(h5py.h5d.create(file.id, b"data", kind, space, properties))[...] = VALUES[:5]
    np.testing.assert_array_equal(read(tmp_path / "in.h5")[1], VALUES[:5])


@pytest.mark.parametrize("options", [{}, {"chunks": CHUNKS}, {"chunks": CHUNKS, "compression": "gzip"}])
@pytest.mark.parametrize("fill_time", ["ifset", "never"])
def test_what_was_never_written_is_the_fill_value(tmp_path, options, fill_time):
    expected = np.full(VALUES.shape, 7, ">i2")
    with h5py.File(tmp_path / "in.h5", "w", userblock_size=512) as file:
        dataset = file.create_dataset(
            "data", VALUES.shape, ">i2", fillvalue=7, fill_time=fill_time, **options
        )
        if options:
            dataset[4:8, :8, :16] = expected[4:8, :8, :16] = VALUES[4:8, :8, :16]
    np.testing.assert_array_equal(read(tmp_path / "in.h5")[1], expected)


def test_the_filter_mask_is_honoured(tmp_path):
    path = save(tmp_path / "in.h5", chunks=CHUNKS, compression="gzip", shuffle=True)
    with h5py.File(path, "a") as file:
        file["data"].id.write_direct_chunk((0, 0, 0), VALUES[:4, :8, :16].tobytes(), filter_mask=3)
        file["data"].id.write_direct_chunk((4, 0, 0), zlib.compress(VALUES[4:8, :8, :16].tobytes()), 1)
    np.testing.assert_array_equal(read(path)[1], VALUES)


@pytest.mark.parametrize("filters", ["gzip", "checksum", "all three"])
def test_a_changed_byte_in_a_chunk_is_an_error(tmp_path, filters):
    path = save(tmp_path / "in.h5", chunks=CHUNKS, **FILTERS[filters])
    with h5py.File(path) as file:
        chunk = file["data"].id.get_chunk_info(3)
    content = path.read_bytes()
    for at in (chunk.byte_offset, chunk.byte_offset + chunk.size // 2, chunk.byte_offset + chunk.size - 1):
        path.write_bytes(content[:at] + bytes([content[at] ^ 0x10]) + content[at + 1 :])
        with pytest.raises(InputError, match=r"in\.h5.*chunk.*damaged"):
            read(path)


@pytest.mark.parametrize("length", [0, 100, 1026, 10**6])
def test_a_chunk_of_the_wrong_length_is_an_error(tmp_path, length):
    path = save(tmp_path / "in.h5", chunks=CHUNKS, compression="gzip")
    with h5py.File(path, "a") as file:
        file["data"].id.write_direct_chunk((0, 0, 0), zlib.compress(bytes(length)))
    with pytest.raises(InputError, match="damaged"):
        read(path)


def test_an_unknown_filter_is_named(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("data", (8, 8), "u1", compression=60123, allow_unknown_filter=True)
    with pytest.raises(InputError, match="filter 60123"):
        read(tmp_path / "in.h5")


def test_terabytes_in_a_tiny_file_are_described_but_not_read(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("data", (20000,) * 3, "u1", chunks=(64, 64, 64))
    with hdf5.open_source(tmp_path / "in.h5", None) as source, pytest.raises(InputError, match="TiB"):
        source.read((slice(0, 1),) * 3, np.empty((1, 1, 1), "u1"))


def test_links_are_followed_and_broken_ones_refused(tmp_path):
    (tmp_path / "parts").mkdir()
    held = save(tmp_path / "parts/held.h5")
    with h5py.File(tmp_path / "in.h5", "w") as file, h5py.File(held, "a") as other:
        file["far"] = h5py.ExternalLink("parts/held.h5", "/")
        file["near"] = h5py.SoftLink("/far/data")
        file["loop"] = h5py.SoftLink("/")
        other["back"] = h5py.ExternalLink("../in.h5", "/")
    source, values = read(tmp_path / "in.h5")
    np.testing.assert_array_equal(values, VALUES)
    assert held in source.files
    assert len(registry.list_arrays(tmp_path / "in.h5")) == 1
    held.unlink()
    save(tmp_path / "in.h5", VALUES[0], "small")
    for pick in (None, "far/data", "near"):
        with pytest.raises(InputError, match=r"is a link to .* missing"):
            read(tmp_path / "in.h5", pick)
    np.testing.assert_array_equal(read(tmp_path / "in.h5", "small")[1], VALUES[0])
    assert [entry.name for entry in registry.list_arrays(tmp_path / "in.h5")] == ["/small"]


def test_every_file_in_a_chain_of_links_is_listed_as_written(tmp_path):
    (tmp_path / "own").mkdir()
    save(tmp_path / "own/held.h5")
    with h5py.File(tmp_path / "own/in.h5", "w") as file, h5py.File(tmp_path / "relay.h5", "w") as relay:
        file["data"] = h5py.SoftLink("far")
        file["far"] = h5py.ExternalLink("../relay.h5", "/on")
        relay["on"] = h5py.ExternalLink("own/held.h5", "/data")
    with pytest.raises(InputError, match=r"relay\.h5.*--follow-links"):
        read(tmp_path / "own/in.h5", "data")
    with hdf5.open_source(tmp_path / "own/in.h5", "data") as source:
        assert source.volume.shape == VALUES.shape
    assert set(source.files) == {
        tmp_path / "own" / name for name in ("in.h5", "../relay.h5", "../own/held.h5")
    }


def test_a_bug_of_ours_is_not_called_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5.filters, "codec_name", lambda pipeline: {}["bug"])
    with pytest.raises(KeyError, match="bug"):
        read(save(tmp_path / "in.h5"))


@pytest.mark.parametrize("loss", ["file", "dataset", "planes"])
@pytest.mark.parametrize("part", ["a.h5", "b.h5"])
def test_a_virtual_dataset_needs_all_its_sources(tmp_path, loss, part):
    layout = h5py.VirtualLayout(VALUES.shape, "u2")
    save(tmp_path / "a.h5", VALUES[:5], chunks=CHUNKS, **hdf5plugin.Zstd())
    save(tmp_path / "b.h5", VALUES)
    layout[:5] = h5py.VirtualSource("a.h5", "data", VALUES[:5].shape)
    layout[5:] = h5py.VirtualSource("b.h5", "data", VALUES.shape)[5:]
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_virtual_dataset("data", layout).attrs["axes"] = "zyx"
    source, values = read(tmp_path / "in.h5")
    np.testing.assert_array_equal(values, VALUES)
    assert {path.name for path in source.files} == {"in.h5", "a.h5", "b.h5"}
    (tmp_path / part).unlink()
    if loss != "file":
        save(tmp_path / part, VALUES[:4], "other" if loss == "dataset" else "data")
    with pytest.raises(InputError, match=f"{part}, which is missing"):
        read(tmp_path / "in.h5")


def test_external_storage_must_be_whole(tmp_path):
    content = VALUES.tobytes()
    (tmp_path / "a.raw").write_bytes(b"skip" + content[:5001])
    (tmp_path / "b.raw").write_bytes(content[5001:])
    with h5py.File(tmp_path / "in.h5", "w") as file:
        external = [("a.raw", 4, 5001), ("b.raw", 0, h5py.h5f.UNLIMITED)]
        file.create_dataset("data", VALUES.shape, "u2", external=external)
    np.testing.assert_array_equal(read(tmp_path / "in.h5")[1], VALUES)
    (tmp_path / "b.raw").write_bytes(content[5002:])
    with pytest.raises(InputError, match=r"b\.raw.*truncated"):
        read(tmp_path / "in.h5")
    (tmp_path / "a.raw").unlink()
    with pytest.raises(InputError, match=r"a\.raw, which is missing"):
        read(tmp_path / "in.h5")


@pytest.mark.parametrize("compress", [None, "gzip", "zstd"])
@pytest.mark.parametrize("dtype", ["?", "f2", ">i4", "c8"])
def test_h5py_reads_the_output(tmp_path, compress, dtype):
    values = (VALUES % 5).astype(dtype)
    write(tmp_path, "out.h5", values, describe(values, "zyx"), compress=compress)
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["data"].dtype == values.dtype.newbyteorder("=")
        assert (file["data"].chunks is None) == (compress is None)
        np.testing.assert_array_equal(file["data"], values)


def test_chunks_follow_the_user_else_stay_small(tmp_path):
    write(tmp_path, "out.h5", VALUES, describe(VALUES, "zyx"), chunks=(2, None, 99))
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["data"].chunks == (2, 21, 37)
        np.testing.assert_array_equal(file["data"], VALUES)
    large = describe(np.broadcast_to(np.uint16(0), (9, 900, 2000, 2000)), "tzyx")
    assert hdf5.plan_output(large, Target(tmp_path, ".h5", compress="gzip")).access.chunks == (1, 8, 128, 256)
    with pytest.raises(OutputError, match="lzw"):
        hdf5.plan_output(large, Target(tmp_path, ".h5", compress="lzw"))


def test_only_a_file_with_nothing_else_may_be_replaced(tmp_path):
    path = tmp_path / "out.h5"
    layout = write(tmp_path, "out.h5", VALUES, describe(VALUES, "zyx"))
    hdf5.check_replaceable(path, layout)
    save(path, [1, 2], "group/precious")
    with pytest.raises(OutputError, match="/group/precious"):
        hdf5.check_replaceable(path, layout)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(OutputError, match="damaged or in use"):
        hdf5.check_replaceable(path, layout)
    path.write_text("no HDF5")
    hdf5.check_replaceable(path, layout)


@pytest.mark.slow
def test_changed_header_bytes_neither_hang_nor_crash(tmp_path):
    path = tmp_path / "in.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=VALUES[:4, :8], chunks=CHUNKS, compression="gzip")
        file["data"].attrs.update(DIMENSION_LABELS=list("zyx"), element_size_um=[1.0, 2, 3], note="text")
    script = """
        import sys
        from pathlib import Path
        import numpy as np
        from poolcli.errors import InputError
        from tests.formats.harness import read
        path = Path(sys.argv[1])
        content, expected = path.read_bytes(), read(path)[1]
        rng = np.random.default_rng(4)
        used = np.flatnonzero(np.frombuffer(content[:1600], "u1"))
        heap = content.index(b"GCOL")
        for at in [*range(heap, heap + 128, 4), *rng.choice(used, 150)]:
            changed = bytearray(content)
            changed[at] ^= int(rng.integers(1, 256))
            path.write_bytes(changed)
            try:
                print("same" if np.array_equal(read(path)[1], expected) else "different")
            except InputError:
                print("refused")
    """
    result = python(script, path)
    assert (result.returncode, result.stderr) == (0, "")
    outcomes = result.stdout.split()
    assert outcomes.count("refused") > 60
    # These headers have no checksum, so a few changes, such as a smaller shape, make another valid file.
    assert outcomes.count("different") <= 3


@posix_only
def test_a_failed_write_raises_and_the_process_ends_cleanly(tmp_path):
    script = """
        import resource, sys
        from pathlib import Path
        import numpy as np
        from tests.formats.harness import describe, write
        values = np.random.default_rng(0).integers(0, 2**16, (16, 64, 64), "u2")
        for options in ({}, {"compress": "gzip", "chunks": (2, 8, 8)}, {"inherited_compression": "lzf"}):
            def attempt():
                write(Path(sys.argv[1]), "out.h5", values, describe(values, "zyx"), **options)
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**30, 2**30))
            attempt()
            for limit in (10, 1500, 60000, Path(sys.argv[1], "out.h5").stat().st_size - 1):
                resource.setrlimit(resource.RLIMIT_FSIZE, (limit, 2**30))
                try:
                    attempt()
                except OSError as error:
                    print(error.strerror)
        print("hdf5plugin" in sys.modules)
    """
    result = python(script, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines() == ["File too large"] * 12 + ["False"]
