import bz2
import io
import struct

import mrcfile
import nibabel as nib
import nrrd
import numpy as np
import pytest
from mrcfile.dtypes import get_ext_header_dtype

from poolcli.errors import InputError
from poolcli.model.geometry import IndexMap
from tests.command import invoke, report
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
    assert not layout.kept & {"space group", "symmetry records"}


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
    assert (valid_header(tmp_path / "out.mrc").nsymbt > 0) == kept == ("FEI1 extended header" in layout.kept)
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


@pytest.mark.slow
def test_changed_header_bytes(tmp_path):
    path = save(tmp_path / "in.mrc", ramp(4, 5, 6), np.frombuffer(b"X,Y,Z".ljust(80), "V1"), nxstart=3)
    assert_survives_mutation(path, 230, "out.mrc")


def pool(source, name="out.mrc", *options, method="avg", factor=2):
    """The output's path, and the report."""
    output = source.with_name(name)
    return output, report(method, "--factor", factor, *options, source, output)


def as_imod_sees(path):
    """The first voxel's position, and whether the rows are turned over."""
    block = path.read_bytes()
    (row_axis,), (version,) = struct.unpack_from("i", block, 68), struct.unpack_from("i", block, 108)
    stamped = block[152:156] == b"IMOD"
    origin = struct.unpack_from("3f", block, 196)
    if block[208:211] != b"MAP":
        origin = np.roll(struct.unpack_from("3f", block, 208), -1)
    sign = 1 if version >= 20140 or (stamped and block[156] & 4) else -1
    turned = not stamped and (row_axis == -2 or (block[104:107] == b"FEI" and version == 20140))
    return sign * np.array(origin), turned


@pytest.mark.parametrize("ispg", [0, 1])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    ("exttyp", "nint", "nreal"), [(b"SERI", 2, 1), (b"", 2, 1), (b"AGAR", 1, 2), (b"", 128, 32)]
)
def test_a_tilt_series_keeps_its_sections_and_angles(tmp_path, ispg, order, exttyp, nint, nreal):
    angles, column = np.linspace(-60, 60, 41), nint % 128
    if nreal == 1:
        records, column, angles = np.zeros((41, 1), f"{order}i2"), 0, angles * 100
    else:
        records = np.zeros((41, column + nreal), f"{order}f4")
    records[:, column] = angles
    path = save(tmp_path / "in.mrc", ramp(41, 8, 8, dtype=f"{order}i2"), records, ispg=ispg, exttyp=exttyp)
    patch(path, 128, f"{order}2h", nint, nreal)
    output, said = pool(path, factor=4)
    assert not said["warnings"]
    valid_header(output)
    with mrcfile.open(output) as mrc:
        assert mrc.data.shape == (41, 2, 2)
        assert mrc.is_image_stack()
        assert mrc.voxel_size.item() == (4, 8, 3)
        found = np.frombuffer(mrc.extended_header.tobytes(), records.dtype.name).reshape(41, -1)
    np.testing.assert_array_equal(found[:, column], angles)

    name = "SERI extended header" if nreal == 1 else "AGAR extended header"
    assert set(pool(path, "out.npy")[1]["metadata_dropped"]) == {"voxel size", name}
    output, said = pool(path, "across.mrc", "--axes", "zyx")
    assert said["metadata_dropped"] == [name]
    assert read(output)[0].volume.axes == "zyx"
    assert (valid_header(output).nsymbt, world(output, [0, 0, 1])[2]) == (0, 7.5)


@pytest.mark.parametrize(
    ("version", "lowest", "highest", "expected"),
    [(0, 126, 130, 128), (20140, 126, 130, 128), (0, -126, 126, 0), (20140, 0, -1, 0)],
)
def test_bytes_are_signed_or_not_by_their_stated_range(tmp_path, version, lowest, highest, expected):
    values = np.resize(np.array([126, 130], "u1"), (2, 2, 2)).view("i1")
    output, said = pool(save(tmp_path / "in.mrc", values, nversion=version, dmin=lowest, dmax=highest))
    assert (mrcfile.read(output).item(), said["warnings"]) == (expected, [])


@pytest.mark.parametrize(
    ("version", "flags", "exttyp", "exact"),
    [
        (0, 0, b"", True),
        (0, 4, b"", True),
        (20140, 0, b"", True),
        (0, None, b"", False),
        (20140, None, b"FEI1", True),
    ],
)
def test_the_output_overlays_in_imod(tmp_path, version, flags, exttyp, exact):
    path = save(tmp_path / "in.mrc", ramp(4, 4, 4), nversion=version, origin=(100, 200, 300), exttyp=exttyp)
    if flags is not None:
        patch(path, 152, "4si", b"IMOD", flags)
    output, _ = pool(path)
    (before, was_turned), (after, turned) = as_imod_sees(path), as_imod_sees(output)
    assert turned == was_turned
    if exact:
        valid_header(output)
    # Where IMOD and ChimeraX disagree on the sign of another writer's origin, ChimeraX gets the exact one.
    np.testing.assert_allclose(after, before + np.array([0.5, 1, 1.5]) * (1 if exact else -1))
    if flags is None:
        np.testing.assert_allclose(world(output, [0, 0, 0]), world(path, [0.5] * 3))


def test_a_skewed_cell_claims_no_anatomy(tmp_path):
    path = save(tmp_path / "in.map", ramp(4, 4, 4), cellb=(90, 100, 90), origin=(10, 20, 30))
    assert nib.load(pool(path, "out.nii")[0]).header["sform_code"] == 2
    header = nrrd.read_header(str(pool(path, "out.nrrd")[0]))
    assert "space" not in header
    np.testing.assert_allclose(header["space origin"] * 1e7, world(path, [0.5] * 3), rtol=1e-6)
    assert nib.load(pool(tmp_path / "out.nrrd", "again.nii")[0]).header["sform_code"] == 2


def test_the_origin_of_a_header_from_before_the_signature(tmp_path):
    patch(path := save(tmp_path / "in.mrc", ramp(4, 4, 4), nversion=0), 208, "3f", 30, 10, 20)
    np.testing.assert_allclose(as_imod_sees(pool(path)[0])[0], [-9.5, -19, -28.5])


def test_rows_from_the_top_down_stay_so(tmp_path):
    path = save(tmp_path / "in.mrc", ramp(4, 6, 4), mapr=-2, origin=(10, 20, 30))
    output, said = pool(path)
    position, turned = as_imod_sees(output)
    assert (position.tolist(), turned, said["warnings"]) == ([10.5, 21, 31.5], True, [])
    np.testing.assert_allclose(nib.load(pool(path, "out.nii")[0]).affine[1] * 1e4, [0, -4, 0, 29], rtol=1e-6)


@pytest.mark.parametrize(("factor", "starts"), [(2, (-50, 3, 0)), (4, (-25, 2, 0))])
def test_start_indices_are_the_nearest_whole_ones(tmp_path, factor, starts):
    path = save(tmp_path / "in.map", ramp(8, 8, 8), nxstart=-100, nystart=6, nversion=0)
    output, _ = pool(path, "out.map", factor=factor)
    header = valid_header(output)
    assert (header.nxstart, header.nystart, header.nzstart) == starts
    np.testing.assert_allclose(world(output, [0, 0, 0]), world(path, [(factor - 1) / 2] * 3))


def test_a_missing_voxel_size_counts_as_one(tmp_path):
    mrcfile.write(path := tmp_path / "in.mrc", ramp(4, 4, 4))
    output, said = pool(path)
    assert world(output, [1, 0, 0]).tolist() == [2.5, 0.5, 0.5]
    assert not said["warnings"] + pool(path, "out.npy")[1]["warnings"]


def test_sums_of_int16_are_exact_floats(tmp_path):
    output, _ = pool(save(tmp_path / "in.mrc", np.full((2, 2, 2), 32767, "i2")), method="sum")
    assert mrcfile.read(output).tolist() == [[[8 * 32767]]]
    assert valid_header(output).mode == 2


def test_bzip2(tmp_path):
    array, path = ramp(4, 6, 8), tmp_path / "in.map.bz2"
    path.write_bytes(bz2.compress(save(tmp_path / "in.map", array).read_bytes()))
    output, _ = pool(path, "out.map.bz2", method="min")
    assert output.read_bytes().startswith(b"BZh")
    np.testing.assert_array_equal(mrcfile.read(output), array[::2, ::2, ::2])


@pytest.mark.parametrize("pack", [bytes, bz2.compress])
def test_a_header_that_understates_the_data_is_refused(tmp_path, pack):
    content = save(path := tmp_path / "in.mrc", ramp(4, 6, 8)).read_bytes()
    path.write_bytes(pack(struct.pack("i", 7) + content[4:]))
    said = invoke("avg", "--factor", 2, path, tmp_path / "out.mrc", status=1).stderr
    assert "its header describes 336" in said
    path.write_bytes(pack(content + b"\n"))
    assert mrcfile.read(pool(path)[0]).shape == (2, 3, 4)


def test_what_is_not_kept_is_listed(tmp_path):
    labels = [b"a map", b"of a ribosome"] + [b""] * 8
    path = save(tmp_path / "in.mrc", ramp(4, 4, 4), np.ones(3, "f4"), label=labels, nlabl=2, ispg=19)
    patch(path, 184, "f", 90)
    assert pool(path)[1]["metadata_dropped"] == ["extended header"]
    lost = {"header labels", "space group", "extra header fields", "extended header"}
    assert set(pool(path, "out.npy")[1]["metadata_dropped"]) == lost | {"description", "voxel size"}
