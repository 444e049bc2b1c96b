"""DICOM series, made by pydicom and judged by SimpleITK."""

import gzip
import shutil
import sys

import nibabel
import numpy as np
import pydicom
import pydicom.data
import pytest
import SimpleITK
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid
from scipy.spatial.transform import Rotation

from poolcli.errors import InputError, ResourceError
from poolcli.formats import registry
from tests.command import invoke, needs_symlinks, report, spawn
from tests.formats.harness import read
from tests.formats.slice_files import (
    ORIGIN,
    SECRETS,
    dataset,
    decimals,
    item,
    save,
    write_enhanced,
    write_series,
)

SYNTAXES = [
    *(uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian, uid.DeflatedExplicitVRLittleEndian),
    *(uid.RLELossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless),
]
TO_RAS = np.diag([-1, -1, 1, 1])


def noise(*shape, dtype="i2", bits=12):
    low = -(2 ** (bits - 1)) if np.dtype(dtype).kind == "i" else 0
    return np.random.default_rng(3).integers(low, low + 2**bits, shape or (5, 6, 7)).astype(dtype)


def calibrated(path, pick=None):
    """The values, and the matrix from x, y and z to RAS."""
    source, values = read(path, pick)
    slope, intercept = source.volume.scaling or (1, 0)
    return values * np.float64(slope) + intercept, source.volume.geometry.affine(source.volume.xyz)


def by_itk(path):
    files = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else path
    image = SimpleITK.ReadImage(files)
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    affine[:3, 3] = image.GetOrigin()
    return SimpleITK.GetArrayFromImage(image), TO_RAS @ affine


def assert_as_itk(path):
    for ours, theirs in zip(calibrated(path), by_itk(path), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.tuples(*[st.sampled_from([0, 90, 180, 17, -52])] * 3), st.sampled_from([0.6, -3]))
def test_any_orientation(tmp_path_factory, angles, distance):
    row, column, normal = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
    folder = tmp_path_factory.mktemp("series")
    write_series(folder, noise(), (*row, *column), distance * normal, RescaleSlope=2, RescaleIntercept=-1024)
    assert_as_itk(folder)


@pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.keyword)
@pytest.mark.parametrize(("dtype", "bits"), [("i2", 12), ("i2", 16), ("u2", 12), ("u2", 16)])
def test_every_codec(tmp_path, syntax, dtype, bits):
    array = noise(3, 34, 37, dtype=dtype, bits=bits)
    write_series(tmp_path / "series", array, syntax=syntax, bits=bits, pieces=2)
    np.testing.assert_array_equal(read(tmp_path / "series")[1], array, strict=True)
    for pieces in (1, 3):
        path = write_enhanced(tmp_path / "all.dcm", array, range(3), syntax=syntax, bits=bits, pieces=pieces)
        np.testing.assert_array_equal(read(path)[1], array, strict=True)


@pytest.mark.parametrize(
    "name",
    ["CT_small", "693_J2KI", "J2K_pixelrep_mismatch", "MR_small_RLE", "MR_small_jpeg_ls_lossless"],
)
def test_files_of_other_writers(name):
    path = pydicom.data.get_testdata_file(f"{name}.dcm", download=False)
    ours, theirs = calibrated(registry.locate(path).path), by_itk(registry.locate(path).path)
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-6)
    np.testing.assert_allclose(ours[1][:, [0, 1, 3]], theirs[1][:, [0, 1, 3]], atol=1e-3)


def test_a_dose_grid_is_in_grays():
    path = registry.locate(pydicom.data.get_testdata_file("rtdose.dcm", download=False)).path
    (values, affine), dose = calibrated(path), pydicom.dcmread(path)
    np.testing.assert_allclose(values, dose.pixel_array * dose.DoseGridScaling)
    np.testing.assert_allclose(affine, by_itk(path)[1], atol=1e-4)


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.RLELossless, uid.JPEG2000Lossless])
def test_colour(tmp_path, syntax):
    array = noise(3, 34, 37, 3, dtype="u1", bits=8)
    write_series(tmp_path, array, syntax=syntax, colour=True)
    source, values = read(tmp_path)
    np.testing.assert_array_equal(values, array)
    assert (source.volume.axes, source.volume.colour) == ("zyxc", True)


def test_jpeg_in_colour_becomes_rgb(tmp_path):
    array = np.broadcast_to(np.uint8([200, 40, 90]), (3, 16, 16, 3)).copy()
    write_series(tmp_path, array, syntax=uid.JPEGBaseline8Bit, PhotometricInterpretation="YBR_FULL")
    np.testing.assert_allclose(read(tmp_path)[1], array, atol=2)


def test_bits_that_hold_no_value_are_cleared(tmp_path):
    array = noise()
    for path in write_series(tmp_path, array, bits=12):
        image = pydicom.dcmread(path)
        image.PixelData = (np.frombuffer(image.PixelData, "u2") & 0x0FFF | 0x4000).tobytes()
        image.save_as(path)
    np.testing.assert_array_equal(read(tmp_path)[1], array)


def test_files_without_a_preamble_or_a_usual_name(tmp_path):
    for letter, path in zip("abcde", write_series(tmp_path, noise()), strict=True):
        image = pydicom.dcmread(path)
        image.preamble, image.file_meta = None, pydicom.FileMetaDataset()
        pydicom.dcmwrite(
            path.rename(tmp_path / letter), image, implicit_vr=True, force_encoding=True, little_endian=True
        )
    np.testing.assert_array_equal(read(tmp_path)[1], noise())


def test_each_slice_has_its_own_rescaling(tmp_path):
    slopes, intercepts = np.array([0.25, 3, 1, 0.001, 7.5]), np.array([0, -1024, 5, 0, 0.5])
    write_series(
        tmp_path, noise(), each=lambda z: {"RescaleSlope": slopes[z], "RescaleIntercept": intercepts[z]}
    )
    expected = (noise().T * slopes + intercepts).T.astype("f4")
    np.testing.assert_array_equal(read(tmp_path)[1], expected, strict=True)


@pytest.mark.slow
def test_a_tilted_gantry_is_a_shear(tmp_path):
    paths = write_series(tmp_path / "ct", noise(4, 6, 8), (1, 0, 0, 0, 0.96, -0.28), RescaleIntercept=-1000)
    invoke("avg", "--factor", 2, tmp_path / "ct", tmp_path / "half.nii")
    half = nibabel.load(tmp_path / "half.nii")
    means = noise(4, 6, 8).reshape(2, 2, 3, 2, 4, 2).mean((1, 3, 5)) - 1000
    np.testing.assert_array_equal(half.get_fdata().T, means)
    slices = [SimpleITK.ReadImage(path) for path in paths[2:]]
    centre = np.mean([each.TransformContinuousIndexToPhysicalPoint((6.5, 4.5, 0)) for each in slices], 0)
    np.testing.assert_allclose(TO_RAS @ half.affine @ (3, 2, 1, 1), (*centre, 1), atol=1e-4)


@pytest.mark.parametrize("suffix", ["nii", "nrrd", "mgh", "h5", "zarr", "ome.tif", "mrc"])
def test_an_output_keeps_a_shear_or_names_its_loss(tmp_path, suffix):
    write_series(tmp_path / "ct", noise(), (1, 0, 0, 0, 0.96, -0.28))
    done = report("convert", tmp_path / "ct", output := tmp_path / f"ct.{suffix}")
    assert "sheared by 16.3 degrees" in done["warnings"][0]
    if suffix in ("zarr", "ome.tif", "mrc"):
        assert {"orientation", "position"} <= set(done["metadata_dropped"])
    else:
        placed = by_itk(output) if suffix == "nrrd" else calibrated(output)
        expected = np.column_stack([(0.5, 0, 0, 0), (0, 0.768, -0.224, 0), (0, 0, 2.5, 0), (*ORIGIN, 1)])
        np.testing.assert_allclose(TO_RAS @ placed[1], expected, atol=1e-4)


def test_positions_rounded_to_two_decimals(tmp_path):
    write_series(
        tmp_path, noise(9, 2, 2), each=lambda z: {"ImagePositionPatient": [0, 0, round(z * 0.3125, 2)]}
    )
    assert read(tmp_path)[0].volume.placement("z").spacing == 0.3125


def test_an_oblique_series_with_positions_in_tenths_stays_square(tmp_path):
    row, column, normal = Rotation.from_euler("x", 8, degrees=True).as_matrix()
    positions = np.outer(range(12), 3 * normal).round(1) + 0.0063
    write_series(
        tmp_path / "mr",
        noise(12, 4, 4),
        (*row, *column),
        each=lambda z: {"ImagePositionPatient": decimals(positions[z])},
    )
    assert not read(tmp_path / "mr")[0].warnings
    invoke("convert", tmp_path / "mr", tmp_path / "mr.nii")
    placed = (TO_RAS @ by_itk(tmp_path / "mr.nii")[1])[:3] @ np.array([(0, 0, z, 1) for z in range(12)]).T
    np.testing.assert_allclose(placed.T, positions, atol=0.1)


def test_an_enhanced_file(tmp_path):
    assert_as_itk(write_enhanced(tmp_path / "sorted.dcm", noise(), range(5)))
    places = [3, 0, 4, 1, 2]

    def each(frame):
        return {"PixelValueTransformationSequence": item(RescaleSlope=places[frame] + 1, RescaleIntercept=2)}

    values, affine = calibrated(write_enhanced(tmp_path / "IM1", noise()[places], places, each))
    np.testing.assert_array_equal(values, (noise().T * np.arange(1, 6) + 2).T)
    np.testing.assert_array_equal(affine, by_itk(tmp_path / "sorted.dcm")[1])


@pytest.mark.parametrize(
    "counting",
    [
        lambda t, z: {"InstanceNumber": 4 * t + z},
        lambda t, z: {"InstanceNumber": 3 * z + t},
        lambda t, z: {"InstanceNumber": (7 * t + 5 * z) % 12, "TemporalPositionIdentifier": t},
    ],
)
def test_repeated_positions_are_time_points(tmp_path, counting):
    array = noise(3, 4, 6, 7)
    for t in range(3):
        write_series(tmp_path, array[t], each=lambda z, t=t: counting(t, z), name=f"{9 - t}.{{}}")
    source, values = read(tmp_path)
    np.testing.assert_array_equal(values, array)
    assert source.volume.axes == "tzyx"
    (tmp_path / "8.1").unlink()
    with pytest.raises(InputError, match="has a missing slice"):
        read(tmp_path)


def clutter(folder):
    """What an export has beside a series."""
    plane = noise(9, 9)
    write_series(
        folder, [plane] * 2, series=1, name="SCOUT{}", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]
    )
    for way, orientation in enumerate([(1, 0, 0, 0, 1, 0), (0, 1, 0, 0, 0, -1), (1, 0, 0, 0, 0, -1)]):
        write_series(folder, [plane] * 3, orientation, (5, 5, 5), series=2, name=f"LOC{way}{{}}")
    write_series(folder, [plane], (0, 1, 0, 0, 0, -1), name="REF{}")
    write_series(
        folder, [plane] * 2, step=(0, 0, 0), series=501, name="DOSE{}", kind=uid.SecondaryCaptureImageStorage
    )
    save(folder / "SC1", dataset(uid.SecondaryCaptureImageStorage, 99), plane)
    save(folder / "SR1.dcm", dataset(uid.BasicTextSRStorage, 100))
    shutil.copy(pydicom.data.get_testdata_file("DICOMDIR", download=False), folder)
    for name in ("README", "notes.txt", "._IM1", "viewer.exe"):
        (folder / name).write_text("no image")


def test_what_lies_beside_a_series_is_passed_over(tmp_path):
    paths = write_series(tmp_path, noise())
    clutter(tmp_path)
    shutil.copy(paths[1], tmp_path / "IM1 (copy)")
    source, values = read(tmp_path)
    np.testing.assert_array_equal(values, noise())
    assert len(source.files) == 6
    assert "also holds series 1, 2-1, 2-2, 2-3, 3-2, 99, 501, passed over" in "".join(source.warnings)
    assert read(tmp_path, "3-2")[1].shape == (1, 9, 9)
    assert registry.list_arrays(tmp_path) == [("3", (5, 6, 7), "int16")]
    assert read(tmp_path, "1")[1].shape == (2, 9, 9)
    with pytest.raises(InputError, match="screenshot"):
        read(tmp_path, "501")


def test_several_series_are_listed(tmp_path):
    folder, arrays = tmp_path / "study", {"3": noise(), "12-1": noise(2, 4, 4), "12-2": noise(2, 4, 4) + 1}
    write_series(folder, arrays["3"])
    write_series(folder, arrays["12-1"], series=12, name="B{}", EchoTime=5)
    write_series(folder, arrays["12-2"], series=12, name="A{}", EchoTime=30)
    assert [each["name"] for each in report("info", folder)["arrays"]] == list(arrays)
    assert "--series 3" in invoke("convert", folder, tmp_path / "v.npy", status=1).stderr
    assert "12-1 (2, 4, 4)" in invoke("convert", "--series", 4, folder, tmp_path / "v.npy", status=1).stderr
    invoke("convert", "--recursive", folder, "--out-dir", tmp_path / "out")
    for name, array in arrays.items():
        np.testing.assert_array_equal(nibabel.load(tmp_path / f"out/study_{name}.nii.gz").dataobj, array.T)
    planned = report("avg", "--like", f"{folder}:12-1", "--series", 3, "--explain", folder)
    assert planned["output"]["shape"] == [2, 4, 4]


def at(*heights):
    return lambda z: {"ImagePositionPatient": [0, 0, heights[z]]}


def only(odd, **elements):
    return lambda z: elements if z == odd else {}


@pytest.mark.parametrize(
    ("each", "message"),
    [
        (at(0, 2, 6, 8, 10), "missing a slice: there are 4 mm between image 4 and image 3, not 2"),
        (at(0, 2, 4, 6, 8.5), "uneven slice spacing"),
        (at(0, 2, 4, 6, 8.2), "uneven slice spacing"),
        (at(0, 2, 4, 8, 12), "uneven slice spacing"),
        (at(0, 2, 2, 4, 6), "repeated slice"),
        (only(2, ImagePositionPatient=[0, 0, ORIGIN[2] + 5]), "shifted sideways"),
        (only(0, ImagePositionPatient=None), "no position or orientation for image 5"),
        (only(4, PixelSpacing=[1, 1]), "image 1 differs in pixel spacing"),
        (only(4, ImageOrientationPatient=[1, 0, 0, 0, 0.96, 0.28]), "image 1 differs in orientation"),
        (only(4, SeriesInstanceUID="1.2.3"), "image 1 differs in series UID"),
        (lambda z: {"ImagePositionPatient": None}, "no position"),
        (lambda z: {"PixelSpacing": None}, "no pixel spacing"),
        (lambda z: {"ImageOrientationPatient": [1, 0, 0, 1, 0, 0]}, "right angles"),
        (lambda z: {"ImageType": ["ORIGINAL", "PRIMARY", "M", "MOSAIC"]}, "mosaic"),
        (lambda z: {"BurnedInAnnotation": "YES"}, "burned-in"),
        (lambda z: {"ImagePositionPatient": [0, 0, 0], "InstanceNumber": 1}, "in no clear order"),
    ],
)
def test_what_cannot_be_placed_is_refused(tmp_path, each, message):
    write_series(tmp_path, noise(), each=each)
    with pytest.raises(InputError, match=f"series 3 .*{message}.*dcm2niix"):
        read(tmp_path)


@needs_symlinks
def test_a_slice_that_was_never_fetched(tmp_path):
    (last := write_series(tmp_path, noise())[-1]).unlink()
    last.symlink_to(tmp_path / "annex")
    with pytest.raises(InputError, match=f"{last.name} links to a file that is not there"):
        read(tmp_path)


def test_a_single_slice_points_to_its_folder(tmp_path):
    path = write_series(tmp_path, noise(), SliceThickness=2)[0]
    assert_as_itk(write_series(tmp_path / "thin", noise())[0])
    source, values = read(path)
    assert (values.shape, source.volume.placement("z").spacing) == ((1, 6, 7), 2)
    assert "give its folder" in source.warnings[0]
    (packed := tmp_path / "IM9.gz").write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(InputError, match="Unpack it"):
        read(packed)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::pydicom")
@pytest.mark.parametrize(
    "syntax", [uid.ExplicitVRLittleEndian, *SYNTAXES[2:5]], ids=lambda each: each.keyword
)
def test_a_damaged_last_slice_is_never_passed_over(tmp_path, syntax):
    victim = write_series(tmp_path, noise(3, 4, 4), syntax=syntax)[-1]
    content, rng = victim.read_bytes(), np.random.default_rng(0)
    for length in range(0, len(content) - 4, 7):
        victim.write_bytes(content[:length])
        with pytest.raises(InputError, match=f"{victim.name} is damaged"):
            read(tmp_path)
    refused = 0
    for place in rng.integers(128, len(content), 100):
        victim.write_bytes(content[:place] + rng.bytes(1) + content[place + 1 :])
        try:
            read(tmp_path)
        except InputError:
            refused += 1
    assert 0 < refused < 100


@pytest.mark.slow
def test_nothing_identifies_the_patient(tmp_path):
    folder, out = tmp_path / "series", tmp_path / "out"
    paths = write_series(folder, noise(), name="QUIXOTE.CT.20190823.{}.IMA")
    write_series(folder, noise(), series=4, name="1.2.826.0.1.7741205.{}")
    out.mkdir()
    told = [invoke("info", folder).output, invoke("convert", folder, out / "v.nii", status=1).output]
    for name in ("v.nii", "v.nrrd", "v.ome.tif", "v.h5", "v.zarr", "v.mgh"):
        told.append(invoke("convert", "--series", 3, "--json", "--verbose", folder, out / name).output)
    told += [path.read_bytes().decode("latin-1") for path in out.rglob("*") if path.is_file()]
    paths[1].write_bytes(paths[1].read_bytes()[:500])
    told.append(spawn("convert", "--series", 3, "--verbose", folder, out / "w.nii", status=1).stderr)
    assert "in order of name is damaged" in told[-1]
    for secret in (
        "quixote",
        "dulcinea",
        "toboso",
        "7741205",
        SECRETS["StudyDate"],
        SECRETS["PatientBirthDate"],
    ):
        assert secret not in "".join(told).lower()


def test_dicom_is_only_read(tmp_path):
    write_series(tmp_path / "ct.1", noise())
    write_enhanced(tmp_path / "1.2.3", noise(), range(5))
    write_enhanced(tmp_path / "mr.DCM", noise(), range(5))
    assert "only be read" in invoke("convert", tmp_path / "ct.1", tmp_path / "v.dcm", status=2).stderr
    invoke("convert", *sorted(tmp_path.iterdir()), "--out-dir", tmp_path / "out", "--threads", 1)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "ct.1.nii.gz",
        "1.2.3.nii.gz",
        "mr.nii.gz",
    }


def test_without_pydicom_the_extra_is_named(tmp_path, monkeypatch):
    write_series(tmp_path, noise())
    for name in [name for name in sys.modules if name.startswith("poolcli.formats.dicom")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(ResourceError, match="'dicom' extra"):
        read(tmp_path)


@pytest.mark.slow
def test_a_nifti_job_does_not_import_pydicom(tmp_path, monkeypatch):
    nibabel.save(nibabel.Nifti1Image(noise(), np.eye(4)), tmp_path / "v.nii")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    imported = spawn("info", tmp_path / "v.nii").stderr
    assert "nibabel.nifti1" in imported and "pydicom." not in imported


@pytest.mark.parametrize(("lost", "content"), [("FADEBEEF", b""), ("0C3F9AB1", bytes(900)), ("X7QK2", b"")])
def test_a_lost_end_slice_with_an_irregular_name(tmp_path, lost, content):
    for path, name in zip(
        write_series(tmp_path, noise()), ["1A2B", "C3D4", "55EF", "A0A0", lost], strict=True
    ):
        path.rename(tmp_path / name)
    (tmp_path / "LOCKFILE").touch()
    assert read(tmp_path)[1].shape == (5, 6, 7)
    (tmp_path / lost).write_bytes(content)
    with pytest.raises(InputError, match="is damaged"):
        read(tmp_path)
