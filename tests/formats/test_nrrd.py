import bz2
import gzip
from dataclasses import replace

import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk

from poolcli.errors import InputError
from poolcli.formats.nrrd import open_source
from poolcli.model.geometry import Geometry, Placement
from tests.command import invoke, report
from tests.formats.harness import (
    HALVING,
    OBLIQUE,
    assert_checksum_is_checked,
    assert_itk_overlays,
    assert_survives_mutation,
    corpus_entries,
    describe,
    halve,
    ramp,
    read,
    save_nifti,
    write,
)

pytestmark = pytest.mark.filterwarnings("error")

ARRAY = ramp(4, 6, 8, dtype="<i2")
BYTES = ARRAY.tobytes("F")
DIRECTIONS = "space directions: (0.6, 0.8, 0) (-1.6,1.2,0) (0,0,-3)"
ORIGIN = "space origin: (10,-20,30)"


def save(path, *lines, data=BYTES, sizes="4 6 8", encoding="raw"):
    start = [
        "NRRD0005",
        "type: short",
        f"dimension: {len(sizes.split())}",
        f"sizes: {sizes}",
        "endian: little",
    ]
    path.write_bytes("\n".join([*start, f"encoding: {encoding}", *lines, "", ""]).encode() + data)
    return path


def test_public_files_are_read_as_pynrrd_reads_them_and_overlay(corpus, tmp_path):
    entries = corpus_entries(corpus, "nrrd")
    assert entries
    for entry in entries:
        path = corpus / entry["path"]
        source, values = read(path)
        volume = source.volume
        np.testing.assert_array_equal(values, nrrd.read(str(path))[0])
        assert (volume.axes, volume.geometry.unit) == ("xyz", entry["unit"] and "um")
        assert [volume.placement(letter).spacing for letter in "xyz"] == pytest.approx(entry["voxel_size"])
        assert len(source.files) == 1 + len(entry.get("companions", []))
        halved, _ = halve(path, tmp_path / "out.nhdr")
        np.testing.assert_array_equal(nrrd.read(str(tmp_path / "out.nhdr"))[0], halved)
        assert_itk_overlays(path, tmp_path / "out.nhdr")


@pytest.mark.parametrize("space", ["RAS", "left-anterior-superior", "left-posterior-superior", None])
@pytest.mark.parametrize("name", ["out.nrrd", "out.nii"])
def test_itk_places_outputs_where_it_places_the_input(tmp_path, space, name):
    path = save(
        tmp_path / "in.nrrd", f"space: {space}" if space else "space dimension: 3", DIRECTIONS, ORIGIN
    )
    halve(path, tmp_path / name)
    assert_itk_overlays(path, tmp_path / name)


@pytest.mark.parametrize("shape", [(4, 6, 8), (4, 6, 8, 3)])
def test_from_nifti(tmp_path, shape):
    path = save_nifti(tmp_path / "in.nii", ramp(*shape), sform=OBLIQUE, xyzt_units=10, toffset=7)
    halved, _ = halve(path, tmp_path / "out.nrrd")
    np.testing.assert_array_equal(nrrd.read(str(tmp_path / "out.nrrd"))[0], halved)
    assert_itk_overlays(path, tmp_path / "out.nrrd")
    volume = read(tmp_path / "out.nrrd")[0].volume
    assert (volume.axes, volume.geometry.unit) == ("xyzt"[: len(shape)], "mm")
    if len(shape) == 4:
        assert (volume.placement("t"), volume.geometry.time_unit) == (Placement(1, 7), "s")


@pytest.mark.parametrize(
    "lines",
    [
        ["spacings: 1 2 3"],
        ["spacings: 1 -2 3"],
        ["spacings: 1 2 3", "axis mins: 5 6 7"],
        ["spacings: 1 2 3", "axismins: 5 6 7", "axismaxs: 8 16 28", "centers: node node node"],
    ],
)
def test_a_file_with_spacings_only_overlays(tmp_path, lines):
    path = save(tmp_path / "in.nrrd", *lines, 'units: "µm" "µm" "mm"')
    geometry = read(path)[0].volume.geometry
    assert (geometry.unit, [placement.spacing for placement in geometry.placements]) == ("um", [1, 2, 3000])
    halve(path, tmp_path / "out.nrrd")
    assert_itk_overlays(path, tmp_path / "out.nrrd")


@pytest.mark.parametrize("detached", [False, True])
@pytest.mark.parametrize(
    ("encoding", "lines", "data"),
    [
        ("raw", ["line skip: 2", "byte skip: 3"], b"a\nb\nxyz" + BYTES),
        ("raw", ["byteskip: -1"], b"anything" + BYTES),
        ("gzip", ["line skip: 1", "byte skip: 3"], b"a\n" + gzip.compress(b"xyz" + BYTES)),
        ("gz", ["byte skip: -1"], gzip.compress(b"xyz" + BYTES)),
        ("bzip2", ["byte skip: 3"], bz2.compress(b"xyz" + BYTES)),
        ("ascii", [], b"".join(b"%700d\n" % value for value in ARRAY.ravel("F"))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_encodings_and_skips(tmp_path, detached, encoding, lines, data):
    def saved(content):
        (tmp_path / "my data").write_bytes(content)
        extra = ["data file: my data"] * detached
        return save(
            tmp_path / "in.nhdr", *lines, *extra, data=b"" if detached else content, encoding=encoding
        )

    np.testing.assert_array_equal(read(saved(data))[1], ARRAY)
    with pytest.raises(InputError):
        read(saved(data[: len(data) // 2]))


def test_text_is_exact_across_read_boundaries(tmp_path):
    array = np.random.default_rng(3).integers(2**62, 2**63, (100, 120), "u8")
    path = save(
        tmp_path / "in.nrrd", data=b" ".join(b"%d" % value for value in array.ravel("F")), sizes="100 120"
    )
    path.write_bytes(path.read_bytes().replace(b"short", b"uint64").replace(b"raw", b"txt"))
    np.testing.assert_array_equal(read(path)[1], array)


@pytest.mark.parametrize(
    ("lines", "axes"),
    [
        (["kinds: RGB-color domain domain domain"], "cxyz"),
        (["kinds: space space space time"], "xyzt"),
        (["kinds: domain domain list domain"], "xynz"),
        (["spacings: nan 1 1 2"], "cxyz"),
        (["space: RAST", "space directions: (1,0,0,0) (0,1,0,0) (0,0,1,0) (0,0,0,2)"], "xyzt"),
        ([], ""),
    ],
)
def test_axes(tmp_path, lines, axes):
    volume = read(save(tmp_path / "in.nrrd", *lines, sizes="3 4 4 4"))[0].volume
    assert (volume.axes, volume.colour) == (axes, "RGB" in "".join(lines))


def test_colour_opens_in_itk(tmp_path):
    array = ramp(4, 5, 3, dtype="u1")
    write(tmp_path, "v.nrrd", array, describe(array, "yxc", (2, 3, None), colour=True), compress="gzip")
    image = sitk.ReadImage(tmp_path / "v.nrrd")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(image), array)
    assert (image.GetSpacing(), image.GetNumberOfComponentsPerPixel()) == ((3, 2), 3)


@pytest.mark.parametrize("labels", [True, False])
def test_custom_fields_are_kept_while_true(tmp_path, labels):
    pairs = ["Segment0_Name:=liver: left", "Segment0_Extent:=1 3 0 5 2 7", "type:=Größe", "min: 0"]
    path = save(tmp_path / "in.nrrd", "space: LPS", DIRECTIONS, *pairs)
    assert read(path)[0].volume.labels
    halve(path, tmp_path / "out.nrrd", change=lambda volume: volume if labels else volume.without_labels())
    lines = (tmp_path / "out.nrrd").read_bytes().split(b"\n\n")[0].decode().splitlines()
    segment = ["Segment0_Name:=liver: left", "Segment0_Extent:=0 1 0 2 0 3"] if labels else []
    assert [line for line in lines if ":=" in line or "min" in line] == [*segment, "type:=Größe"]


@pytest.mark.parametrize("lines", [[], ["space: RAS", DIRECTIONS]])
def test_a_restated_voxel_size_overrules_the_header(tmp_path, lines):
    geometry = Geometry(tuple(Placement(size) for size in (5, 6, 7)), "nm", restated=True)
    path = save(tmp_path / "in.nrrd", *lines)
    halve(path, tmp_path / "out.nrrd", change=lambda volume: replace(volume, geometry=geometry))
    assert sitk.ReadImage(tmp_path / "out.nrrd").GetSpacing() == pytest.approx((10, 12, 14))
    assert read(tmp_path / "out.nrrd")[0].volume.geometry.unit == "nm"


@pytest.mark.parametrize(
    ("lines", "options", "problem"),
    [
        ([], {"encoding": "hex"}, "not supported"),
        (["data file: slice%03d.raw 1 8 1"], {}, "several files"),
        (["data file: LIST", "a.raw"], {}, "several files"),
        (["data file: gone.raw"], {}, "missing"),
        (["byte skop: 4"], {}, "not a NRRD field"),
        *[
            ([], {"sizes": "90000 90000 90000", "encoding": name}, "promises")
            for name in ("raw", "gz", "bz2", "txt")
        ],
    ],
)
def test_refusals(tmp_path, lines, options, problem):
    with pytest.raises(InputError, match=problem):
        read(save(tmp_path / "in.nrrd", *lines, **options))


def test_damaged_compressed_data(tmp_path):
    assert_checksum_is_checked(save(tmp_path / "in.nrrd", data=gzip.compress(BYTES), encoding="gzip"))
    content = bytearray(bz2.compress(BYTES))
    content[-3] ^= 1
    with pytest.raises(InputError, match="damaged"):
        read(save(tmp_path / "in.nrrd", data=content, encoding="bzip2"))


@pytest.mark.slow
def test_changed_header_bytes(tmp_path):
    path = save(
        tmp_path / "in.nrrd",
        "space: RAS",
        DIRECTIONS,
        ORIGIN,
        "kinds: space space space",
        "note:=a long remark",
    )
    assert_survives_mutation(path, path.stat().st_size - len(BYTES), "out.nrrd", rounds=400)


def halved(path, name, *options, method="avg"):
    """The output's path and the report."""
    output = path.with_name(name)
    return output, report(method, path, output, *(options or ("--factor", "2")))


@pytest.mark.parametrize("name", ["out.nrrd", "out.nii"])
@pytest.mark.parametrize(
    "lines",
    [
        [],
        ["kinds: domain domain domain"],
        ["kinds: domain domain domain", "spacings: 1 2 nan"],
        ["spacings: 1 2 3"],
        ["spacings: 1 -2 3", "axis mins: 5 6 7"],
        ["space: RAS", ORIGIN],
        ["space dimension: 3", "space directions: (1,0,0) (0,2,0) (0,0,3)", ORIGIN],
    ],
    ids=" ".join,
)
def test_a_file_without_a_full_geometry_overlays_in_itk(tmp_path, lines, name):
    path = save(tmp_path / "in.nrrd", *lines)
    output, found = halved(path, name)
    assert_itk_overlays(path, output)
    assert not found["warnings"]


def test_other_units_become_millimetres(tmp_path):
    path = save_nifti(tmp_path / "in.nii", ramp(4, 6, 8), sform=OBLIQUE, xyzt_units=3)
    output, _ = halved(path, "out.nrrd")
    assert sitk.ReadImage(output).GetSpacing() == pytest.approx((0.002, 0.004, 0.006))


@pytest.mark.parametrize("options", [[], ["--compress", "gzip"]])
@pytest.mark.parametrize(("dtype", "x"), [("f4", 1), ("i1", -128), ("u2", 65535)])
def test_displacements_turn_to_lps(tmp_path, dtype, x, options):
    field = np.broadcast_to(np.array([x, 2, 3], dtype), (4, 4, 4, 1, 3))
    path = save_nifti(tmp_path / "in.nii", field, sform=OBLIQUE, intent_code=1006)
    output, _ = halved(path, "out.nrrd", "--factor", "2", *options, method="max")
    found = sitk.GetArrayFromImage(sitk.ReadImage(output))
    np.testing.assert_array_equal(found, np.broadcast_to([-x, -2, 3], (2, 2, 2, 3)), strict=False)
    assert found.ndim == 4


def test_displacements_that_could_overflow_need_another_type(tmp_path):
    image = nib.Nifti1Image(np.ones((2, 2, 2, 1, 3), "i8"), OBLIQUE, dtype="i8")
    image.header["intent_code"] = 1006
    nib.save(image, tmp_path / "in.nii")
    command = ("max", tmp_path / "in.nii", tmp_path / "out.nrrd", "--factor", "2")
    assert "--dtype float64" in invoke(*command, status=1).stderr
    invoke(*command, "--dtype", "float64")
    assert sitk.ReadImage(tmp_path / "out.nrrd")[0, 0, 0] == (-1, -1, 1)


@pytest.mark.parametrize(
    ("space", "frame", "intent", "dropped"),
    [
        ("LPS", None, 1007, []),
        ("RAS", None, 1007, []),
        ("RAS", "(1,0,0) (0,1,0) (0,0,1)", 1006, []),
        ("LPS", "(-1,0,0) (0,-1,0) (0,0,1)", 1006, []),
        ("LPS", "(0,1,0) (1,0,0) (0,0,1)", 1007, ["measurement frame"]),
    ],
)
def test_the_measurement_frame_decides_the_intent(tmp_path, space, frame, intent, dropped):
    lines = [f"space: {space}", DIRECTIONS.replace(": ", ": none "), "kinds: vector space space space"]
    path = save(tmp_path / "in.nrrd", *lines, *[f"measurement frame: {frame}"] * bool(frame), sizes="3 4 4 4")
    output, found = halved(path, "out.nii")
    assert (nib.load(output).header["intent_code"], found["metadata_dropped"]) == (intent, dropped)


@pytest.mark.parametrize(
    ("encoding", "data"),
    [
        ("raw", BYTES),
        ("gzip", gzip.compress(BYTES)),
        ("bzip2", bz2.compress(BYTES)),
        ("text", b" ".join(b"%d" % value for value in ARRAY.ravel("F"))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_sizes_must_cover_the_data(tmp_path, encoding, data):
    path = save(tmp_path / "in.nrrd", data=data + b"\n", encoding=encoding)
    np.testing.assert_array_equal(read(path)[1], ARRAY)
    save(path, data=data, encoding=encoding, sizes="3 6 8")
    assert "describes" in invoke("avg", path, tmp_path / "out.nii", "--factor", "2", status=1).stderr
    assert not (tmp_path / "out.nii").exists()


def test_a_data_file_is_listed_as_written(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "data").write_bytes(BYTES)
    path = save(tmp_path / "inner" / "in.nhdr", "data file: ../data", data=b"")
    with open_source(path, None) as source:
        assert source.files == (path, tmp_path / "inner" / ".." / "data")


def test_diffusion_fields_are_kept_or_reported(tmp_path):
    pairs = ["modality:=DWMRI", "DWMRI_b-value:=1000", *(f"DWMRI_gradient_000{n}:=1 0 0" for n in range(4))]
    lines = ["space: LPS", f"{DIRECTIONS} none", "kinds: space space space list", "# A remark", *pairs]
    path = save(tmp_path / "in.nrrd", *lines, sizes="3 4 4 4")
    output, found = halved(path, "same.nrrd")
    assert not found["warnings"]
    assert set(lines[-7:]) <= set(output.read_text("latin-1").splitlines())
    names = ["DWMRI_b-value", "DWMRI_gradient_*", "modality"]
    assert halved(path, "out.nii")[1]["metadata_dropped"] == sorted(["comments", *names])
    output, found = halved(path, "mixed.nrrd", "--factor", "n=2")
    assert found["metadata_dropped"] == names
    assert b"DWMRI" not in output.read_bytes()


def test_the_reference_geometry_of_a_segmentation_follows_the_grid(tmp_path):
    key, old = "Segmentation_ConversionParameters", "1;0;0;0;0;1;0;0;0;0;1;0;0;0;0;1;0;9;0;9;0;9;"
    pair = f"{key}:=Reference image geometry|{old}|A note.&Smoothing factor|0.5|Another.&"
    path = save(tmp_path / "in.seg.nrrd", "space: RAS", DIRECTIONS, ORIGIN, pair)
    _, numbers, rest = nrrd.read_header(str(halved(path, "out.nrrd", method="mode")[0]))[key].split("|", 2)
    expected = [*(OBLIQUE @ HALVING).ravel(), 0, 1, 0, 2, 0, 3]
    assert list(map(float, numbers.split(";")[:-1])) == pytest.approx(expected)
    assert rest == "A note.&Smoothing factor|0.5|Another.&"


def test_labels_stay_declared(tmp_path):
    path = save(tmp_path / "in.seg.nrrd", "space: LPS", DIRECTIONS, "Segment0_Name:=liver")
    nifti, found = halved(path, "out.nii", method="mode")
    assert (nib.load(nifti).header["intent_code"], found["metadata_dropped"]) == (1002, ["Segment*"])
    output, found = halved(nifti, "out.nrrd", method="mode")
    assert (sitk.ReadImage(output).GetMetaData("intent_code"), found["metadata_dropped"]) == ("1002", [])
    assert read(output)[0].volume.labels


def test_the_nifti_header_that_itk_copies_is_not_passed_on(tmp_path):
    sitk.WriteImage(
        sitk.ReadImage(save_nifti(tmp_path / "a.nii", ARRAY, sform=OBLIQUE)), tmp_path / "in.nrrd"
    )
    assert "srow_x" in nrrd.read_header(str(tmp_path / "in.nrrd"))
    output, found = halved(tmp_path / "in.nrrd", "out.nrrd")
    assert b":=" not in output.read_bytes()
    assert not found["warnings"]
