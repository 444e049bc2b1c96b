import gzip
import struct
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

from poolcli.errors import InputError, OutputError
from poolcli.model.geometry import Geometry, Placement
from tests.command import report
from tests.formats.harness import (
    HALVING,
    OBLIQUE,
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

pytestmark = pytest.mark.filterwarnings("error")


def tag(code, content):
    return struct.pack(">iq", code, len(content)) + content


COMMAND, FRAMES, OLD_GRID = tag(3, b"mri_convert\0"), tag(42, b"frame notes"), tag(44, b"matrix")
COLOURS = struct.pack(">4i4s3i5s4i", 1, -2, 9, 4, b"lut\0", 1, 8, 5, b"left\0", 1, 2, 3, 0)


def save(path, array, tags=b""):
    image = nib.MGHImage(array, OBLIQUE)
    image.header["tr"], image.header["te"] = 2000, 30
    content = image.to_bytes() + tags
    path.write_bytes(gzip.compress(content) if path.suffix == ".mgz" else content)
    return path


def load(path):
    content = path.read_bytes()
    return nib.MGHImage.from_bytes(gzip.decompress(content) if path.suffix == ".mgz" else content)


def test_public_files_are_read_as_nibabel_reads_them_and_overlay(corpus, tmp_path):
    entries = corpus_entries(corpus, "mgh")
    assert entries
    for entry in entries:
        path = corpus / entry["path"]
        source, values = read(path)
        volume, before = source.volume, load(path)
        np.testing.assert_array_equal(values, np.asarray(before.dataobj))
        np.testing.assert_allclose(volume.geometry.affine(volume.xyz), entry["affine"], atol=1e-4)
        assert [volume.placement(letter).spacing for letter in "xyz"] == entry["voxel_size"]
        for name in ("out.mgz", "out.nii"):
            halved, _ = halve(path, tmp_path / name)
            after = (load if name == "out.mgz" else nib.load)(tmp_path / name)
            np.testing.assert_array_equal(np.asarray(after.dataobj), halved)
            np.testing.assert_allclose(after.affine, before.affine @ HALVING, atol=1e-4)


@pytest.mark.parametrize("suffix", [".mgh", ".mgz"])
@pytest.mark.parametrize(
    ("axes", "repetition", "kept"),
    [((0, 1, 2), 2000, FRAMES + COLOURS + COMMAND), ((3,), 4000, OLD_GRID + COLOURS + COMMAND)],
    ids=["space", "time"],
)
def test_the_footer_keeps_what_is_true(tmp_path, suffix, axes, repetition, kept):
    path = save(tmp_path / f"in{suffix}", ramp(4, 6, 8, 4), OLD_GRID + FRAMES + COLOURS + COMMAND)
    values, _ = halve(path, tmp_path / "out.mgh", axes)
    header = load(tmp_path / "out.mgh").header
    assert (header["tr"], header["te"], header["fov"]) == (repetition, 30, 24)
    assert (tmp_path / "out.mgh").read_bytes()[284 + values.nbytes + 20 :] == kept


def test_a_colour_table_declares_labels_and_the_footer_is_reported(tmp_path):
    path = save(tmp_path / "in.mgz", ramp(4, 4, 4), COLOURS + COMMAND + tag(41, b"UNKNOWN\0") + tag(77, b"?"))
    assert report("mode", path, tmp_path / "out.mgz", "--factor", "2")["metadata_dropped"] == []
    found = report("mode", path, tmp_path / "out.nii", "--factor", "2")
    assert found["metadata_dropped"] == ["TE", "TR", "colour table", "command history", "tag 77"]
    assert nib.load(tmp_path / "out.nii").header["intent_code"] == 1002


@pytest.mark.parametrize("flag", [0, -1])
def test_a_file_without_good_ras_states_no_geometry(tmp_path, flag):
    path = save(tmp_path / "in.mgh", ramp(4, 6, 8))
    patch(path, 28, ">h", flag)
    assert not read(path)[0].volume.geometry.oriented
    halve(path, tmp_path / "out.mgh")
    coronal = np.array([[-1, 0, 0, 2], [0, 0, 1, -4], [0, -1, 0, 3], [0, 0, 0, 1]])
    np.testing.assert_allclose(load(tmp_path / "out.mgh").affine, coronal @ HALVING)


def test_another_format_is_stored_in_millimetres(tmp_path):
    array = ramp(2, 3, 4, 5)
    geometry = Geometry.from_affine(OBLIQUE, (3, 2, 1), 4, "cm").with_placement(0, Placement(1.5))
    write(tmp_path, "v.mgz", array, describe(array, "tzyx", geometry=replace(geometry, time_unit="s")))
    image = load(tmp_path / "v.mgz")
    np.testing.assert_array_equal(image.get_fdata(), array.T)
    np.testing.assert_allclose(image.affine[:3], OBLIQUE[:3] * 10, atol=1e-4)
    assert image.header["tr"] == 1500


def test_there_is_one_axis_for_time_or_channels(tmp_path):
    array = ramp(2, 3, 4, 5)
    assert "axis names" not in write(tmp_path, "v.mgh", array, describe(array, "cxyz")).kept
    np.testing.assert_array_equal(load(tmp_path / "v.mgh").get_fdata(), np.moveaxis(array, 0, -1))
    with pytest.raises(OutputError, match="no place"):
        write(tmp_path, "v.mgh", array, describe(array, "tcyx"))


def test_the_label_intent_is_read(tmp_path):
    path = save(tmp_path / "in.mgh", ramp(2, 3, 4))
    path.write_bytes(struct.pack(">i", 257) + path.read_bytes()[4:])
    assert read(path)[0].volume.labels


def test_damage_is_refused(tmp_path):
    assert_checksum_is_checked(save(tmp_path / "in.mgz", ramp(4, 5, 6)))
    content = save(tmp_path / "in.mgh", ramp(4, 5, 6, 2)).read_bytes()
    (tmp_path / "in.mgz").write_bytes(gzip.compress(struct.pack(">4i", 1, *[30000] * 3) + content[16:]))
    with pytest.raises(InputError, match="promises"):
        read(tmp_path / "in.mgz")


@pytest.mark.slow
def test_changed_header_and_footer_bytes(tmp_path):
    path = save(tmp_path / "in.mgh", ramp(2, 2, 2, 2), FRAMES + COLOURS + COMMAND)
    assert_survives_mutation(path, path.stat().st_size, "out.mgh")


@pytest.mark.parametrize(
    ("rest", "dropped"),
    [(bytes(384), []), (bytes(100_001), []), (b"a remark " * 31, ["unreadable tags"])],
    ids=len,
)
def test_padding_and_stray_bytes_are_passed_over(tmp_path, rest, dropped):
    path = save(tmp_path / "in.mgz", ramp(4, 6, 8), rest)
    assert report("max", path, tmp_path / "out.mgz", "--factor", "2")["metadata_dropped"] == dropped


@pytest.mark.parametrize(("length", "tags"), [(8, b""), (2000, COMMAND)], ids=["bare", "tagged"])
def test_a_shape_that_leaves_voxels_over_is_refused(tmp_path, length, tags):
    path = save(tmp_path / "in.mgh", ramp(4, 6, length), tags)
    patch(path, 4, ">i", 3)
    with pytest.raises(InputError, match="describes"):
        read(path)
