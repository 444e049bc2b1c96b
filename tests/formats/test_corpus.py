"""Public files as labs have them, through the command, checked with each format's usual library."""

import json

import h5py
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from poolcli.formats.registry import known_suffix
from tests import oracle
from tests.command import invoke, report
from tests.conftest import TEST_DATA
from tests.readers import index_map, load

pytestmark = pytest.mark.slow

_MANIFEST = TEST_DATA / "corpus" / "manifest.json"
ENTRIES = json.loads(_MANIFEST.read_text()) if _MANIFEST.exists() else []
UNITS = {"micron": "um", "microns": "um", "µm": "um", "unknown": None}
COMMENT = 6
REFUSALS = {"nifti": "CIFTI", "hdf5": "compound"}


def each_entry(wanted):
    return pytest.mark.parametrize("entry", list(filter(wanted, ENTRIES)), ids=lambda entry: entry["path"])


def assert_mean(path, pick, expected):
    found, rounding = load(path, pick).values, 0
    assert found.shape == expected.shape
    if expected.dtype.kind in "iu":
        np.testing.assert_array_equal(found, expected)
        return
    if ".nii" in path.name and (image := nib.load(path)).get_data_dtype().kind in "iu":
        rounding = abs(image.dataobj.slope) * 0.5001
    typical = np.nanmedian(np.abs(expected))
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=rounding + 1e-5 * typical)


def assert_forms_moved(source, output, to_input):
    before, after = nib.load(source).header, nib.load(output).header
    for form in ("qform", "sform"):
        assert after[f"{form}_code"] == before[f"{form}_code"]
        if before[f"{form}_code"]:
            expected = getattr(before, f"get_{form}")() @ to_input
            np.testing.assert_allclose(getattr(after, f"get_{form}")(), expected, atol=1e-4)
    np.testing.assert_allclose(after.get_zooms()[:3], before.get_zooms()[:3] * np.diag(to_input)[:3])
    assert after.get_zooms()[3:] == before.get_zooms()[3:]
    assert (after.get_xyzt_units(), after["descrip"]) == (before.get_xyzt_units(), before["descrip"])
    assert after.extensions == [each for each in before.extensions if each.get_code() == COMMENT]


def assert_itk_overlays(source, output, to_input):
    before, after = sitk.ImageFileReader(), sitk.ImageFileReader()
    affines = []
    for reader, path in ((before, source), (after, output)):
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
        affine, count = np.eye(4), reader.GetDimension()
        affine[:3, :3] = (np.reshape(reader.GetDirection(), (count, count)) * reader.GetSpacing())[:3, :3]
        affine[:3, 3] = reader.GetOrigin()[:3]
        affines.append(affine)
    np.testing.assert_allclose(affines[1], affines[0] @ to_input, atol=2e-3)


def stated_sizes(entry, axes):
    """The manifest's voxel size for each spatial letter."""
    sizes = entry.get("voxel_size", {})
    if isinstance(sizes, dict):
        return {letter.lower(): size for letter, size in sizes.items() if letter.lower() in axes}
    return dict(zip([letter for letter in axes if letter in "xyz"], sizes, strict=False))


def assert_placed(entry, source, output, pick, axes, to_input):
    after = load(output, entry.get("dataset")).affine
    if entry["format"] == "nifti":
        assert_forms_moved(source, output, to_input)
    elif entry["format"] == "hdf5" and "voxel_size" in entry:
        with h5py.File(output) as file:
            assert file[pick].attrs["element_size_um"] == pytest.approx(np.multiply(entry["voxel_size"], 2))
        first_centre = 0.5 if source.suffix == ".ims" else 0  # Imaris states the edges of the volume.
        assert after[:3, 3] == pytest.approx(np.multiply(entry["voxel_size"][::-1], first_centre + 0.5))
    elif "voxel_size" in entry:
        kept = [*(column for column, letter in enumerate("xyz") if letter in axes), 3]
        expected = load(source, pick).affine @ to_input
        np.testing.assert_allclose(after[np.ix_(kept, kept)], expected[np.ix_(kept, kept)], 1e-5, 1e-4)
    is_placed = entry["format"] == "nrrd" or entry.get("qform_code") or entry.get("sform_code")
    if is_placed and entry.get("image_class") != "Nifti2Image":  # ITK does not read NIfTI-2.
        assert_itk_overlays(source, output, to_input)


@each_entry(lambda entry: entry["format"] != "ome-zarr")
def test_every_file_is_halved_in_place_or_refused_with_its_cause(corpus, tmp_path, entry):
    source = corpus / entry["path"]
    output = tmp_path / f"out{known_suffix(source.name).replace('.ims', '.h5')}"
    holds_labels = entry.get("intent") == "label" or "palette" in source.name
    method = "max" if holds_labels else "avg"
    command = [method, "--factor", 2, source, f"{output}{'/' * source.is_dir()}"]
    if entry["expect"] == "refuse":
        error = invoke(*command, status=1).stderr
        assert source.name in error and REFUSALS[entry["format"]] in error
        assert not any(tmp_path.iterdir())
        return
    pick = entry.get("dataset", entry["series"] - 1 if entry.get("series", 1) > 1 else None)
    has_positions = "R" in entry.get("axes", "")  # They are series, where tifffile shows an axis.
    if has_positions:
        command += ["--series", 0]
    elif pick is not None:
        command += ["--dataset" if "dataset" in entry else "--series", pick]
    result = report(*command)

    axes, values = result["input"]["axes"], load(source, pick).values
    if has_positions:
        values = values.take(0, entry["axes"].index("R"))
    assert list(values.shape) == result["input"]["shape"]
    if entry["format"] in ("tiff", "mrc"):
        assert axes == entry["axes"].translate(str.maketrans("SI", "CZ", "R")).lower()
    sizes = stated_sizes(entry, axes)
    if sizes:
        assert result["input"]["voxel_size"] == pytest.approx([sizes.get(letter) for letter in axes])
        assert result["input"]["unit"] == UNITS.get(entry["unit"], entry["unit"])
    elif entry["format"] == "tiff":
        assert result["input"]["unit"] is None
    factors = [
        2 if letter in "xyz" and size > 1 else 1 for letter, size in zip(axes, values.shape, strict=True)
    ]
    assert_mean(
        output,
        entry.get("dataset"),
        oracle.fast_pool(values, oracle.by_factor(values.shape, factors), method),
    )
    steps = np.array([factors[axes.index(letter)] if letter in axes else 1 for letter in "xyz"])
    assert_placed(entry, source, output, pick, axes, index_map(steps, (steps - 1) / 2))


@each_entry(lambda entry: entry["format"] == "nifti" and entry["expect"] == "read")
def test_an_overlapping_window_on_every_scan(corpus, tmp_path, entry):
    source, output = corpus / entry["path"], tmp_path / "out.nii"
    method = "max" if entry.get("intent") == "label" else "avg"
    invoke(method, "--kernel", 3, 2, 2, "--stride", 2, source, output)
    values = load(source).values
    shapes = zip(values.shape, [(3, 2), (2, 2), (2, 2), (1, 1), (1, 1)], strict=False)
    windows = [oracle.sliding(length, *window) for length, window in shapes]
    assert_mean(output, None, oracle.fast_pool(values, windows, method))
    assert_placed(entry, source, output, None, "xyz", index_map([2, 2, 2], [1, 0.5, 0.5]))


@each_entry(lambda entry: entry.get("intent") == "label")
def test_the_mode_of_an_atlas_invents_no_label(corpus, tmp_path, entry):
    source, output = corpus / entry["path"], tmp_path / "out.nii.gz"
    lost = report("mode", "--factor", 2, source, output)["labels_lost"]
    labels, found = load(source).values, load(output).values
    assert np.union1d(found, lost).tolist() == np.unique(labels).tolist() and not np.isin(lost, found).any()
    windows = np.array([labels[x::2, y::2, z::2] for x, y, z in np.ndindex(2, 2, 2)])
    counts = np.stack([(windows == each).sum(0, dtype="u1") for each in windows])
    np.testing.assert_array_equal(found, np.take_along_axis(windows, counts.argmax(0)[None], 0)[0])
    assert nib.load(output).header.get_intent()[0] == "label"
