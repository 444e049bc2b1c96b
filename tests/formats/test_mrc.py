import io
import struct

import mrcfile
import numpy as np
import pytest
from mrcfile.dtypes import get_ext_header_dtype

from poolcli.errors import InputError
from poolcli.model.geometry import IndexMap
from tests.formats.harness import (
    assert_checksum_is_checked,
    assert_survives_mutation,
    corpus_entries,
    describe,
    halve,
    patch,
    ramp,
    read,
    write,
)

# mrcfile's own reader, which only the tests use, does something that NumPy 2.5 deprecates.
pytestmark = pytest.mark.filterwarnings(
    "error", "ignore:Setting the dtype on a NumPy array:DeprecationWarning"
)


def save(path, array, extended=None, **fields):
    with mrcfile.new(path, array, compression="gzip" if path.suffix == ".gz" else None) as mrc:
        mrc.voxel_size = (1, 2, 3)
        if extended is not None:
            mrc.set_extended_header(extended)
        for name, value in fields.items():
            mrc.header[name] = value
    return path


def valid_header(path):
    report = io.StringIO()
    assert mrcfile.validate(path, report), report.getvalue()
    with mrcfile.open(path) as mrc:
        return mrc.header


def world(path, index):
    """Where ChimeraX puts a (column, row, section) index: by the origin, or failing that the starts."""
    with mrcfile.open(path) as mrc:
        header, sizes = mrc.header, np.array(mrc.voxel_size.item())
    cosines = np.cos(np.radians(header.cellb.item()))
    edges = np.linalg.cholesky(
        [[1, cosines[2], cosines[1]], [cosines[2], 1, cosines[0]], [*cosines[1::-1], 1]]
    ).T
    origin = np.array(header.origin.item())
    if not origin.any():
        index = np.add(index, [header.nxstart, header.nystart, header.nzstart])
    along = np.zeros(3)
    along[[header.mapc - 1, header.mapr - 1, header.maps - 1]] = index
    return origin + edges @ (along * sizes)


def test_public_files_are_read_as_mrcfile_reads_them_and_overlay(corpus, tmp_path):
    entries = corpus_entries(corpus, "mrc")
    assert entries
    for entry in entries:
        path, output = corpus / entry["path"], tmp_path / ("out" + entry["path"][-4:])
        source, values = read(path)
        volume = source.volume
        np.testing.assert_array_equal(values, mrcfile.read(path))
        assert (volume.axes, volume.geometry.unit) == (entry["axes"].lower(), "angstrom")
        for letter in volume.axes:
            assert volume.placement(letter).spacing == pytest.approx(entry["voxel_size"][letter.upper()])
        np.testing.assert_allclose(
            volume.geometry.affine(volume.xyz)[:3, 3], world(path, [0, 0, 0]), atol=1e-4
        )

        halved, layout = halve(path, output)
        header = valid_header(output)
        np.testing.assert_array_equal(mrcfile.read(output), halved)
        assert not layout.warnings
        assert (header.ispg, header.nsymbt) == (entry["ispg"], entry["extended_header_bytes"])
        assert header.label[0].decode() == entry["label"]
        pooled = np.arange(3) < volume.ndim
        for index in np.vstack([np.zeros(3), np.eye(3)]):
            np.testing.assert_allclose(
                world(output, index), world(path, index + pooled * (index + 0.5)), atol=1e-3
            )


@pytest.mark.parametrize("name", ["in.mrc", "in.mrc.gz"])
@pytest.mark.parametrize("dtype", ["i1", "i2", ">i2", "u2", "f2", "f4", ">f4", "c8"])
def test_every_mode(tmp_path, name, dtype):
    array = ramp(3, 4, 6, dtype=dtype)
    path, output = save(tmp_path / name, array), tmp_path / name.replace("in", "out")
    np.testing.assert_array_equal(read(path)[1], array)
    halved, _ = halve(path, output)
    valid_header(output)
    assert mrcfile.read(output).dtype.name == array.dtype.name
    np.testing.assert_array_equal(mrcfile.read(output), halved)


def test_statistics_are_true(tmp_path):
    array = np.random.default_rng(2).normal(50, 3, (9, 100, 200)).astype("f4")
    write(tmp_path, "v.mrc", array, describe(array, "zyx"))
    header, exact = valid_header(tmp_path / "v.mrc"), array.astype(float)
    expected = [exact.min(), exact.max(), exact.mean(), exact.std()]
    assert [header.dmin, header.dmax, header.dmean, header.rms] == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1000.1, 3e38])
def test_statistics_that_cannot_be_checked_are_undetermined(tmp_path, value):
    array = np.full((20, 30, 40), value, "f4")
    write(tmp_path, "v.mrc", array, describe(array, "zyx"))
    assert valid_header(tmp_path / "v.mrc").rms < 0


def test_whole_start_indices_stay_start_indices(tmp_path):
    source, values = read(save(tmp_path / "in.map", ramp(6, 6, 6), nxstart=-4, nystart=2, nzstart=5))
    write(
        tmp_path,
        "out.map",
        values[1::3, 1::3, 1::3],
        source.volume.resampled((2, 2, 2), [IndexMap(3, 1)] * 3),
    )
    header = valid_header(tmp_path / "out.map")
    assert (header.nxstart, header.nystart, header.nzstart, header.origin.item()) == (-1, 1, 2, (0, 0, 0))


def test_symmetry_goes_when_the_cell_changes(tmp_path):
    records = np.frombuffer(b"X,Y,Z".ljust(80), "V1")
    _, layout = halve(save(tmp_path / "in.map", ramp(5, 4, 4), records, ispg=4), tmp_path / "out.map")
    header = valid_header(tmp_path / "out.map")
    assert (header.ispg, header.nsymbt) == (1, 0)
    assert "P1" in layout.warnings[0]


@pytest.mark.parametrize(
    ("name", "shape", "fields", "axes"),
    [
        ("in.mrc", (3, 4, 6), {"ispg": 0, "mz": 1}, "nyx"),
        ("in.mrcs", (3, 4, 6), {"ispg": 0}, "nyx"),
        ("in.rec", (3, 4, 6), {"ispg": 0}, "zyx"),
        ("in.mrc", (2, 4, 4, 6), {}, "nzyx"),
    ],
)
def test_stacks(tmp_path, name, shape, fields, axes):
    path, output = save(tmp_path / name, ramp(*shape), **fields), tmp_path / "out.mrc"
    halved, _ = halve(path, output)
    valid_header(output)
    np.testing.assert_array_equal(mrcfile.read(output), halved)
    assert read(path)[0].volume.axes == read(output)[0].volume.axes == axes


@pytest.mark.parametrize(("axes", "kept"), [((1, 2), True), ((0,), False)])
def test_section_records_last_as_long_as_the_sections(tmp_path, axes, kept):
    records = np.zeros(3, get_ext_header_dtype(b"FEI1"))
    records["Metadata size"], records["Pixel size X"], records["Alpha tilt"] = records.itemsize, 2, [-3, 0, 3]
    _, layout = halve(
        save(tmp_path / "in.mrc", ramp(3, 4, 6), records, exttyp=b"FEI1"), tmp_path / "out.mrc", axes
    )
    assert (valid_header(tmp_path / "out.mrc").nsymbt > 0) == kept == (not layout.warnings)
    if kept:
        with mrcfile.open(tmp_path / "out.mrc") as mrc:
            assert mrc.indexed_extended_header[["Pixel size X", "Alpha tilt"]].tolist() == [
                (4, -3),
                (4, 0),
                (4, 3),
            ]


def test_imod_bytes_are_unsigned_unless_flagged(tmp_path):
    path = save(tmp_path / "in.mrc", np.full((2, 2, 2), -56, "i1"))
    for flags, expected in ((0, 200), (1, -56)):
        patch(path, 152, "4si", b"IMOD", flags)
        halve(path, tmp_path / "out.mrc")
        assert mrcfile.read(tmp_path / "out.mrc").item() == read(tmp_path / "out.mrc")[1].item() == expected


def test_a_big_endian_file_with_no_signature_or_stamp(tmp_path):
    array = ramp(3, 4, 6, dtype=">i2")
    patch(path := save(tmp_path / "in.mrc", array), 208, "8x")
    np.testing.assert_array_equal(read(path)[1], array)


def test_another_format_is_stored_in_angstroms(tmp_path):
    array = ramp(6, 4, 3, 2, dtype="u1")
    write(tmp_path, "v.mrc", array, describe(array, "xyzt", (1, 2, 3, None), "nm", description="a map"))
    assert valid_header(tmp_path / "v.mrc").label[0] == b"a map"
    with mrcfile.open(tmp_path / "v.mrc") as mrc:
        np.testing.assert_array_equal(mrc.data, array.T)
        assert mrc.voxel_size.item() == (10, 20, 30)


def test_damage_is_refused(tmp_path):
    assert_checksum_is_checked(save(tmp_path / "in.mrc.gz", ramp(4, 5, 6)))
    path = save(tmp_path / "in.mrc", ramp(4, 5, 6))
    content = path.read_bytes()
    for start, problem in (
        (struct.pack("3i", *[30000] * 3), "promises"),
        (struct.pack("4i", 6, 5, 4, 101), "mode"),
    ):
        path.write_bytes(start + content[len(start) :])
        with pytest.raises(InputError, match=problem):
            read(path)


def test_changed_header_bytes(tmp_path):
    path = save(tmp_path / "in.mrc", ramp(4, 5, 6), np.frombuffer(b"X,Y,Z".ljust(80), "V1"), nxstart=3)
    assert_survives_mutation(path, 230, "out.mrc")
