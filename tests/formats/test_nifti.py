import gzip
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import scipy.io
import SimpleITK as sitk

from poolcli.errors import InputError
from poolcli.model.geometry import Geometry, Placement
from tests.command import report
from tests.formats.harness import (
    HALVING,
    OBLIQUE,
    SHEARED,
    assert_checksum_is_checked,
    assert_itk_overlays,
    assert_survives_mutation,
    corpus_entries,
    describe,
    halve,
    patch,
    ramp,
    read,
    save_nifti,
    write,
)

pytestmark = pytest.mark.filterwarnings("error")


def stored_values(image):
    values = np.asarray(image.dataobj.get_unscaled())
    return np.stack([values[name] for name in values.dtype.names], -1) if values.dtype.names else values


@pytest.mark.slow
def test_public_files_are_read_as_nibabel_reads_them_and_keep_their_headers(corpus, tmp_path):
    entries = corpus_entries(corpus, "nifti")
    assert entries
    for entry in entries:
        path = corpus / entry["path"]
        if entry["expect"] == "refuse":
            with pytest.raises(InputError, match="CIFTI"):
                read(path)
            continue
        source, values = read(path)
        volume, before = source.volume, nib.load(path)
        np.testing.assert_array_equal(values, stored_values(before))
        assert not source.warnings
        assert (volume.scaling or (1, 0)) == (entry["slope"], entry["intercept"])
        assert volume.labels == (entry["intent"] == "label")
        assert (volume.geometry.unit or "unknown") == entry["unit"]
        assert [volume.placement(letter).spacing for letter in "xyz"] == entry["voxel_size"]
        assert volume.geometry.oriented == bool(entry["qform_code"] or entry["sform_code"])
        if volume.geometry.oriented:
            np.testing.assert_allclose(volume.geometry.affine(volume.xyz), entry["affine"], atol=1e-5)

        output = tmp_path / "out.nii"
        halved, _ = halve(path, output)
        after = nib.load(output, mmap=False)
        np.testing.assert_array_equal(stored_values(after), halved)
        assert (after.dataobj.slope, after.dataobj.inter) == (entry["slope"], entry["intercept"])
        for name in (
            "sizeof_hdr",
            "qform_code",
            "sform_code",
            "xyzt_units",
            "intent_code",
            "descrip",
            "datatype",
        ):
            assert after.header[name] == before.header[name]
        assert after.header.extensions == [each for each in before.header.extensions if each.get_code() == 6]
        for form in ("qform", "sform"):
            if entry[f"{form}_code"]:
                moved, original = (getattr(image, f"get_{form}")() for image in (after, before))
                np.testing.assert_allclose(moved, original @ HALVING, atol=1e-4)
        if volume.geometry.oriented and entry["image_class"] != "Nifti2Image":
            assert_itk_overlays(path, output)


@pytest.mark.parametrize("qform", [OBLIQUE, None])
@pytest.mark.parametrize("sform", [SHEARED, None])
def test_each_form_moves_on_its_own(tmp_path, qform, sform):
    path = save_nifti(tmp_path / "in.nii", ramp(4, 6, 8), qform, sform)
    halve(path, tmp_path / "out.nii")
    before, after = nib.load(path).header, nib.load(tmp_path / "out.nii").header
    assert after.get_zooms() == tuple(2 * size for size in before.get_zooms())
    for (found, code), given, given_code in (
        (after.get_qform(True), qform, 1),
        (after.get_sform(True), sform, 4),
    ):
        assert code == (0 if given is None else given_code)
        if given is not None:
            np.testing.assert_allclose(found, given @ HALVING, atol=1e-5)


@pytest.mark.parametrize(("axes", "timed", "step", "start"), [((0, 1), 1, 2, 10), ((2, 3), 0, 4, 11)])
def test_timing_follows_the_pooled_axes(tmp_path, axes, timed, step, start):
    timing = {"dim_info": 3 << 4, "slice_code": 1, "slice_end": 3, "slice_duration": 0.5, "toffset": 10}
    path = save_nifti(tmp_path / "in.nii", ramp(4, 4, 4, 6), pixdim=[-1, 1, 2, 3, 2, 1, 1, 1], **timing)
    halve(path, tmp_path / "out.nii", axes)
    header = nib.load(tmp_path / "out.nii").header
    assert (header["slice_code"], header["slice_end"], header["slice_duration"]) == (
        timed,
        3 * timed,
        timed / 2,
    )
    assert (header["pixdim"][4], header["toffset"], header["dim_info"]) == (step, start, 3 << 4)


@pytest.mark.parametrize(
    ("intent", "axes", "fields", "expected"),
    [
        (1002, None, {}, (1002, 9)),
        (1002, None, {"labels": False}, (0, 9)),
        (1007, None, {"dtype": np.dtype("i4")}, (1007, 0)),
        (1007, (4,), {}, (0, 9)),
    ],
)
def test_intent_and_display_range_are_kept_while_true(tmp_path, intent, axes, fields, expected):
    path = save_nifti(tmp_path / "in.nii", ramp(4, 4, 4, 1, 3), intent_code=intent, cal_max=9)
    halve(path, tmp_path / "out.nii", axes, lambda volume: replace(volume, **fields))
    header = nib.load(tmp_path / "out.nii").header
    assert (header["intent_code"], header["cal_max"]) == expected


@pytest.mark.parametrize(
    ("slope", "intercept", "expected"),
    [(0, 5, None), (np.nan, np.nan, None), (1, 0, None), (-2, 3, (-2, 3)), (1, 3, (1, 3))],
)
def test_scaling(tmp_path, slope, intercept, expected):
    path = save_nifti(tmp_path / "in.nii", ramp(2, 3, 4))
    patch(path, 112, "ff", slope, intercept)
    assert read(path)[0].volume.scaling == expected


def test_a_restated_voxel_size_overrules_the_header(tmp_path):
    def restate(volume):
        placements = tuple(Placement(spacing=size) for size in (500, 2, 3))
        return replace(volume, geometry=Geometry(placements, "nm", restated=True))

    halve(save_nifti(tmp_path / "in.nii", ramp(4, 6, 8), sform=OBLIQUE), tmp_path / "out.nii", change=restate)
    header = nib.load(tmp_path / "out.nii").header
    expected = np.diag([1e-3, 1e-3, 1e-3, 1]) @ OBLIQUE @ np.diag([500, 1, 1, 1]) @ HALVING
    assert header.get_xyzt_units()[0] == "micron"
    np.testing.assert_allclose(header.get_qform(), expected, atol=1e-6)
    np.testing.assert_allclose(header.get_sform(), expected, atol=1e-6)


@pytest.mark.parametrize(
    "names", [("a.hdr", "a.img"), ("A.HDR", "A.IMG"), ("a.Hdr", "a.IMG.gz"), ("a.hdr.gz", "a.img")]
)
def test_a_pair_opens_by_either_half(tmp_path, names):
    array = ramp(3, 4, 5) + np.int16(-29921)  # The voxels start with gzip's signature.
    save_nifti(tmp_path / "made.hdr", array, kind=nib.Nifti1Pair)
    for made, name in zip(("made.hdr", "made.img"), names, strict=True):
        content = (tmp_path / made).read_bytes()
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    for name in names:
        source, values = read(tmp_path / name)
        np.testing.assert_array_equal(values, array)
        assert tuple(path.name for path in source.files) == names
    (tmp_path / names[1]).unlink()
    with pytest.raises(InputError, match="missing"):
        read(tmp_path / names[0])


@pytest.mark.parametrize("name", ["v.img", "V.HDR", "v.hdr.gz"])
def test_nibabel_reads_our_pairs(tmp_path, name):
    array = ramp(3, 4, 5)
    layout = write(tmp_path, name, array, describe(array, "xyz"))
    assert "hdr" in layout.files[-1].lower()
    np.testing.assert_array_equal(nib.load(tmp_path / name).get_fdata(), array)


def test_content_decides_gzip(tmp_path):
    array = ramp(3, 4, 5)
    save_nifti(tmp_path / "a.nii.gz", array).rename(tmp_path / "packed.nii")
    save_nifti(tmp_path / "a.nii", array).rename(tmp_path / "plain.nii.gz")
    for name in ("packed.nii", "plain.nii.gz"):
        np.testing.assert_array_equal(read(tmp_path / name)[1], array)
    assert_checksum_is_checked(tmp_path / "packed.nii")


@pytest.mark.parametrize("origin", [0, 2])
def test_analyze(tmp_path, origin):
    header = nib.Spm2AnalyzeHeader(endianness=">")
    header.set_data_dtype("i2")
    header.set_data_shape((4, 6, 8))
    header.set_zooms((1, 2, 3))
    header["scl_slope"], header["origin"][:3] = 0.5, origin
    (tmp_path / "in.hdr").write_bytes(header.binaryblock)
    (tmp_path / "in.img").write_bytes(ramp(4, 6, 8, dtype=">i2").tobytes("F"))
    (tmp_path / "in.mat").write_text("1 0 0 0\n0 1 0 0\n0 0 1 0\n0 0 0 1\n", encoding="ascii")  # FSL's kind.
    halve(tmp_path / "in.img", tmp_path / "out.nii")
    (tmp_path / "in.mat").unlink()
    before, after = nib.load(tmp_path / "in.hdr"), nib.load(tmp_path / "out.nii")
    np.testing.assert_array_equal(after.get_fdata(), before.get_fdata()[::2, ::2, ::2])
    np.testing.assert_allclose(after.affine, before.affine @ HALVING)


@pytest.mark.parametrize(
    ("shape", "axes"), [((4, 5, 3), "yxc"), ((4, 2, 5, 6), "czyx"), ((2, 3, 4, 5, 3), "tzyxc")]
)
def test_colour_is_packed_into_voxels(tmp_path, shape, axes):
    array = ramp(*shape, dtype="u1")
    write(tmp_path, "v.nii", array, describe(array, axes, colour=True))
    expected = array.transpose([axes.index(letter) for letter in "xyztc" if letter in axes])
    np.testing.assert_array_equal(stored_values(nib.load(tmp_path / "v.nii")), expected)

    summed, _ = halve(
        tmp_path / "v.nii", tmp_path / "w.nii", change=lambda old: replace(old, dtype=np.dtype("u2"))
    )
    widened = stored_values(nib.load(tmp_path / "w.nii"))
    assert widened.shape[4] == expected.shape[-1]
    np.testing.assert_array_equal(widened.squeeze(), summed.squeeze())


def test_a_long_axis_needs_the_second_version(tmp_path):
    array = ramp(40000, 2)
    write(tmp_path, "v.nii", array, describe(array, "xy"))
    image = nib.load(tmp_path / "v.nii")
    assert isinstance(image, nib.Nifti2Image)
    np.testing.assert_array_equal(image.get_fdata(), array)


@pytest.mark.parametrize(("affine", "qform_code"), [(OBLIQUE, 1), (SHEARED, 0)])
def test_another_format_gets_both_forms_and_nifti_units(tmp_path, affine, qform_code):
    array = ramp(2, 3, 4, 5)
    geometry = Geometry.from_affine(affine, (3, 2, 1), 4, "cm").with_placement(0, Placement(2, 1))
    write(tmp_path, "v.nii", array, describe(array, "tzyx", geometry=replace(geometry, time_unit="min")))
    image = nib.load(tmp_path / "v.nii")
    np.testing.assert_array_equal(image.get_fdata(), array.T)
    np.testing.assert_allclose(image.get_sform()[:3], affine[:3] * 10, atol=1e-5)
    assert image.header["qform_code"] == qform_code
    if qform_code:
        np.testing.assert_allclose(image.get_qform(), image.get_sform(), atol=1e-4)
    assert image.header.get_xyzt_units() == ("mm", "sec")
    assert (image.header["pixdim"][4], image.header["toffset"]) == (120, 60)


@pytest.mark.parametrize("name", ["in.nii", "in.nii.gz"])
def test_a_header_that_claims_terabytes_is_refused(tmp_path, name):
    path = save_nifti(tmp_path / "made.nii", ramp(2, 3, 4))
    patch(path, 42, "hhh", 30000, 30000, 30000)
    (tmp_path / name).write_bytes(gzip.compress(path.read_bytes()) if "gz" in name else path.read_bytes())
    with pytest.raises(InputError, match="promises"):
        read(tmp_path / name)


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.slow
def test_changed_header_bytes(tmp_path, capfd, kind):
    image = kind(ramp(3, 4, 5, 2), OBLIQUE)
    image.set_qform(OBLIQUE, 1)
    image.header.extensions.append(nib.nifti1.Nifti1Extension(6, b"a comment"))
    nib.save(image, tmp_path / "in.nii")
    assert_survives_mutation(tmp_path / "in.nii", int(image.header["sizeof_hdr"]) + 12, "out.nii")
    assert capfd.readouterr().err == ""


def halved(path, name, *options, method="avg"):
    """The output's path and the report."""
    output = path.with_name(name)
    return output, report(method, path, output, *(options or ("--factor", "2")))


@pytest.mark.parametrize(
    ("code", "content", "factor", "dropped"),
    [
        (4, b'<AFNI_attributes NIfTI_nums="4,4,4,6,1,4"/>', "t=2", ["afni extension"]),
        (0, b'{"dcmmeta_shape": [4, 4, 4, 6]}', "2", ["extension 0"]),
        (2, b"\x28\0\x10\0US\2\0\4\1", "2", ["dicom extension"]),
        (34, b"0 1 2 3 4 5", "t=2", ["variable_frame_timing extension"]),
        (34, b"0 1 2 3 4 5", "2", []),
        (999, b"scanned on a Tuesday", "2", []),
    ],
)
def test_extensions_that_describe_the_old_grid_are_dropped(tmp_path, code, content, factor, dropped):
    image = nib.Nifti1Image(ramp(4, 4, 4, 6), OBLIQUE)
    image.header.extensions += [
        nib.nifti1.Nifti1Extension(*each) for each in [(6, b"a size"), (code, content)]
    ]
    nib.save(image, tmp_path / "in.nii")
    output, found = halved(tmp_path / "in.nii", "out.nii", "--factor", factor)
    assert nib.load(output).header.extensions.get_codes() == ([6] if dropped else [6, code])
    assert (found["metadata_dropped"], len(found["warnings"])) == (dropped, len(dropped))


def test_fields_that_only_nifti_holds_are_reported(tmp_path):
    fields = {"intent_code": 3, "intent_p1": 12, "slice_code": 1, "cal_max": 5, "aux_file": b"hot.lut"}
    path = save_nifti(tmp_path / "in.nii", ramp(4, 4, 4), **fields)
    assert halved(path, "out.nii")[1]["metadata_dropped"] == ["slice timing"]
    expected = {"display range", "intent_code", "slice timing", "aux_file", "sform_code", "qform"}
    assert set(halved(path, "out.nrrd")[1]["metadata_dropped"]) == expected


@pytest.mark.parametrize("offset", [0, 348])
def test_an_offset_inside_the_header_means_its_end(tmp_path, offset):
    path = save_nifti(tmp_path / "in.nii", ramp(2, 3, 4))
    patch(path, 108, "f", offset)
    np.testing.assert_array_equal(read(path)[1], ramp(2, 3, 4))


@pytest.mark.parametrize("names", [["M"], ["mat"], ["M", "mat"]])
@pytest.mark.parametrize("settings", [{"format": "4"}, {}, {"do_compression": True}])
def test_analyze_is_placed_by_the_mat_file(tmp_path, names, settings):
    image = nib.Spm2AnalyzeImage(ramp(4, 6, 8), np.eye(4))
    image.header["origin"][:3] = 2
    nib.save(image, tmp_path / "in.img")
    matrices = {"note": np.ones(3), **dict(zip(names, [OBLIQUE, SHEARED], strict=False))}
    scipy.io.savemat(tmp_path / "in.mat", matrices, **settings)
    output, found = halved(tmp_path / "in.hdr", "out.nii")
    np.testing.assert_allclose(
        nib.load(output).affine, nib.load(tmp_path / "in.hdr").affine @ HALVING, atol=1e-5
    )
    assert not found["warnings"]
    assert read(tmp_path / "in.hdr")[0].files[-1].name == "in.mat"

    (tmp_path / "in.mat").write_bytes((tmp_path / "in.mat").read_bytes()[:-9])
    with pytest.raises(InputError, match=r"in\.mat"):
        read(tmp_path / "in.hdr")


def test_the_sform_overrules_a_pixdim_that_disagrees(tmp_path):
    path = save_nifti(tmp_path / "in.nii", ramp(4, 4, 4), None, OBLIQUE, sform_code=2, pixdim=np.ones(8))
    source, _ = read(path)
    assert [source.volume.placement(letter).spacing for letter in "xyz"] == pytest.approx([1, 2, 3])
    assert "--spacing" in source.warnings[0]
    output, _ = halved(path, "out.nii", "--factor", "2", "--spacing", "1")
    np.testing.assert_allclose(nib.affines.voxel_sizes(nib.load(output).affine), 2, rtol=1e-6)


def test_a_file_with_no_form_claims_no_space(tmp_path):
    path = save_nifti(tmp_path / "in.nii", ramp(4, 4, 4))
    patch(path, 252, "hh", 0, 0)
    output, found = halved(path, "out.nrrd")
    assert b"space:" not in output.read_bytes()
    assert not found["warnings"]
    assert_itk_overlays(path, output)


@pytest.mark.parametrize("intent", [1006, 1007])
def test_summed_vectors_keep_their_frame(tmp_path, intent):
    path = save_nifti(tmp_path / "in.nii", np.ones((4, 4, 4, 1, 3), "f4"), sform=OBLIQUE, intent_code=intent)
    output, _ = halved(path, "out.nii", method="sum")
    assert sitk.ReadImage(output)[0, 0, 0] == tuple(8 * part for part in sitk.ReadImage(path)[0, 0, 0])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("rest", [bytes(384), bytes(100_001), b"\n", b"a remark " * 31], ids=len)
def test_padding_and_stray_bytes_are_passed_over(tmp_path, pack, rest):
    path = save_nifti(tmp_path / "in.nii", ramp(4, 6, 8))
    path.write_bytes(pack(path.read_bytes() + rest))
    np.testing.assert_array_equal(read(path)[1], ramp(4, 6, 8))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_shape_that_leaves_voxels_over_is_refused(tmp_path, pack):
    path = save_nifti(tmp_path / "in.nii", ramp(4, 6, 8))
    patch(path, 42, "h", 3)
    path.write_bytes(pack(path.read_bytes()))
    with pytest.raises(InputError, match="describes"):
        read(path)
