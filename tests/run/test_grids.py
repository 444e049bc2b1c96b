"""Any grid, on files: where the voxels lie, --like, regions, and the commands that build on them."""

import contextlib
import itertools
import json
import os
from pathlib import Path

import h5py
import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
import zarr
from PIL import Image
from scipy.spatial.transform import Rotation

import poolcli
from poolcli.formats import registry
from poolcli.formats.zarr.arrays import ZarrSource
from tests.command import invoke, report

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::poolcli.PoolWarning")]

RANDOM = np.random.default_rng(12)
SHAPE = (23, 30, 14)
VALUES = RANDOM.integers(-900, 3000, SHAPE).astype("i2")
TURN = Rotation.from_euler("xyz", (10, -20, 35), degrees=True).as_matrix()
SLOPE = np.array([3.0, -5.0, 7.0])


def affine_of(directions, sizes=(0.9, 1.1, 2.5), origin=(-20, 13.5, 7)):
    return nibabel.affines.from_matvec(np.asarray(directions) * sizes, origin)


AFFINES = {
    "plain": affine_of(np.eye(3)),
    "flipped": affine_of(np.diag([-1, -1, 1])),
    "sagittal": affine_of([[0, 0, -1], [1, 0, 0], [0, 1, 0]]),
    "oblique": affine_of(TURN),
}


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, values=VALUES, affine=AFFINES["plain"], *, code=1, unit="mm", intent=None):
    image = nibabel.Nifti1Image(values, affine, dtype=values.dtype)
    image.set_qform(affine, code)
    image.set_sform(affine, code)
    image.header.set_xyzt_units(unit, "sec")
    if intent:
        image.header.set_intent(intent)
    nibabel.save(image, name)


def load(name):
    return np.asanyarray(nibabel.load(name).dataobj)


def ramp(shape, affine):
    """A volume whose values are linear in world coordinates."""
    return nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1)) @ SLOPE


def itk_affine(name):
    image = sitk.ReadImage(name)
    lps = nibabel.affines.from_matvec(
        np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing(), image.GetOrigin()
    )
    return np.diag([-1, -1, 1, 1]) @ lps, sitk.GetArrayFromImage(image).T


def refusal(*arguments, status=1):
    return " ".join(invoke(*arguments, status=status).stderr.split())


@pytest.mark.parametrize("affine", AFFINES.values(), ids=AFFINES)
@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd"])
@pytest.mark.parametrize(
    "flags",
    [
        "--voxel-size 2",
        "--voxel-size 0.7mm",
        "--factor 1.5 2 0.5",
        "--size 9 11 20",
        "--voxel-size 1.3 --size 10",
        "--voxel-size 2 --region x=3:,y=:-4",
    ],
)
def test_a_volume_of_its_own_coordinates_still_is_one(affine, suffix, flags):
    save("in.nii", ramp(SHAPE, affine), affine)
    invoke("avg", *flags.split(), "in.nii", f"out{suffix}")
    placed, values = itk_affine(f"out{suffix}")
    inner = (slice(2, -3),) * 3
    # An area mean of a staircase is within an eighth of a voxel, over the step, of the ramp.
    np.testing.assert_allclose(values[inner], ramp(values.shape, placed)[inner], atol=1.0)
    assert abs((values - ramp(values.shape, placed))[inner].mean()) < 0.25


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("flips", [(1, 1, 1), (-1, 1, 1), (1, -1, -1)])
@pytest.mark.parametrize("name", ["in.nii", "in.nii.gz"])
def test_like_follows_flips_and_swaps(order, flips, name):
    save(name, VALUES, AFFINES["oblique"])
    invoke("avg", "--voxel-size", 2, name, "plain.nii")
    wanted = nibabel.load("plain.nii").as_reoriented(np.column_stack([order, flips]))
    wanted.set_sform(wanted.affine, "mni")
    nibabel.save(wanted, "like.nii")
    invoke("avg", "--like", "like.nii", "--memory", "150K", name, "out.nii")
    np.testing.assert_allclose(nibabel.load("out.nii").affine, wanted.affine, atol=1e-4)
    np.testing.assert_allclose(load("out.nii"), load("like.nii"), atol=1)
    assert nibabel.load("out.nii").header["sform_code"] > 0


def test_like_keeps_what_the_input_s_header_says_of_its_values_and_world():
    image = nibabel.Nifti1Image(np.stack([VALUES] * 2, -1), AFFINES["plain"])
    image.set_sform(image.affine, "mni")
    image.header.set_slope_inter(0.5, 10)
    image.header.set_intent("t test", (12,))
    image.header.set_xyzt_units("mm", "sec")
    image.header.set_zooms((0.9, 1.1, 2.5, 3))
    nibabel.save(image, "in.nii")
    nibabel.save(image.slicer[..., 0].as_reoriented([[1, -1], [0, 1], [2, 1]]), "like.nii")
    made = report("nearest", "--like", "like.nii", "in.nii", "out.nii")
    out = nibabel.load("out.nii")
    np.testing.assert_array_equal(out.get_fdata()[..., 1], VALUES[::-1].transpose(1, 0, 2) * 0.5 + 10)
    assert (out.header["sform_code"], out.header.get_intent()[:2]) == (4, ("t test", (12,)))
    assert (out.get_data_dtype(), out.header.get_zooms()[3], made["metadata_dropped"]) == ("i2", 3, [])


@pytest.mark.parametrize("like", ["like.nrrd", "like.mgz", "like.h5", "like.zarr", "microns.nii"])
def test_like_in_another_format_or_unit(like):
    save("in.nii", VALUES, AFFINES["flipped"])
    invoke("mode", "--voxel-size", 3, "in.nii", "plain.nii")
    if like == "microns.nii":
        save(
            like,
            load("plain.nii"),
            np.diag([1e3, 1e3, 1e3, 1]) @ nibabel.load("plain.nii").affine,
            unit="micron",
        )
    else:
        invoke("convert", "plain.nii", like)
    invoke("mode", "--like", like, "in.nii", "out.nii")
    np.testing.assert_allclose(itk_affine("out.nii")[0], nibabel.load("plain.nii").affine, atol=1e-3)
    assert (load("out.nii") == load("plain.nii")).mean() > 0.98  # Rounding in the header may turn a tie.


def test_like_crops_and_fills():
    save("in.nii")
    shifted = AFFINES["plain"] @ nibabel.affines.from_matvec(np.eye(3), (-2, 25, 0))
    save("like.nii", np.zeros((6, 8, 14), "u1"), shifted)
    invoke("avg", "--like", "like.nii", "--fill", -1024, "in.nii", "out.nii")
    wanted = np.full((6, 8, 14), -1024)
    wanted[2:, :5] = VALUES[:4, 25:]
    np.testing.assert_array_equal(load("out.nii"), wanted)


def test_like_is_refused_when_turned_and_is_never_overwritten():
    save("in.nii")
    save("like.nii", VALUES, affine_of(Rotation.from_euler("z", 7, degrees=True).as_matrix()))
    assert "7 degrees" in refusal("avg", "--like", "like.nii", "in.nii", "out.nii")
    save("like.nii")
    assert "never overwritten" in refusal("avg", "--like", "like.nii", "--force", "in.nii", "like.nii")


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        ("--voxel-size 0", 2, "--voxel-size"),
        ("--voxel-size=-1", 2, "--voxel-size"),
        ("--voxel-size nan", 2, "--voxel-size"),
        ("--voxel-size 2", 1, "no voxel size"),
        ("--voxel-size 2mm --spacing 1", 1, "--unit mm"),
        ("--spacing 2", 2, "--voxel-size"),
        ("--factor 0.0001", 1, "disk"),
        ("--factor 1e-30", 1, "too large"),
        ("--factor 2 --region z=50:60", 1, "--region"),
    ],
)
@pytest.mark.parametrize("output", ["out.npy", "out.zarr"])
def test_refusals_are_quick_and_leave_nothing(tmp_path, flags, status, said, output):
    np.save("in.npy", VALUES)
    assert said in refusal("avg", *flags.split(), "in.npy", output, status=status)
    assert [path.name for path in tmp_path.iterdir()] == ["in.npy"]


@pytest.mark.parametrize("source", [".nii.gz", ".ome.tif", ".h5", ".zarr", ".mrc", ".nrrd"])
@pytest.mark.parametrize("command", ["avg --filter lanczos", "mode", "sum"])
def test_the_bits_depend_on_neither_format_nor_memory(source, command):
    save("in.nii", RANDOM.integers(0, 4, (60, 70, 40)).astype("f4"), affine_of(np.eye(3), (1, 1.25, 2.5)))
    invoke("convert", "in.nii", f"copy{source}")
    flags = [*command.split(), "--voxel-size", "1.7mm", "--size", "x=30,y=60,z=64", "--ties", "smallest"]
    flags = flags if command == "mode" else flags[:-2]
    invoke(*flags, f"copy{source}", "whole.nii")
    invoke(*flags, "--memory", "1M", "--threads", 3, f"copy{source}", f"out{source}")
    invoke("convert", f"out{source}", "out.nii")
    np.testing.assert_array_equal(load("out.nii"), load("whole.nii"))
    assert load("out.nii").shape == (30, 60, 64)


def test_whole_steps_from_a_header_are_those_of_a_kernel():
    save("in.nii", RANDOM.random(SHAPE, "f4"), affine_of(np.eye(3), (0.1, 0.1, 0.3)))
    invoke("avg", "--voxel-size", 0.3, "in.nii", "a.nii")
    invoke("avg", "--factor", 3, 3, 1, "in.nii", "b.nii")
    assert load("a.nii").tobytes() == load("b.nii").tobytes()


@pytest.mark.parametrize("name", ["in.nii", "in.nii.gz", "in.nrrd", "in.zarr", "in.h5", "in.ome.tif"])
def test_a_region_is_a_slice_in_its_place(name):
    save("whole.nii")
    invoke("convert", "whole.nii", name)
    invoke("convert", "--region", "x=-7:,y=4,z=2:9", name, "out.nii")
    wanted = nibabel.load("whole.nii").slicer[-7:, 4:5, 2:9]
    np.testing.assert_array_equal(load("out.nii"), wanted.dataobj)
    np.testing.assert_allclose(itk_affine("out.nii")[0], wanted.affine, atol=1e-4)


def test_a_region_takes_its_channel_s_name():
    stack = RANDOM.integers(0, 999, (9, 3, 12, 10), "u2")
    tifffile.imwrite("in.ome.tif", stack, metadata={"axes": "ZCYX", "Channel": {"Name": ["a", "GFP", "c"]}})
    assert (
        report("max", "--region", "c=1,z=2:7", "--size", "z=1", "in.ome.tif", "out.ome.tif")["warnings"] == []
    )
    with tifffile.TiffFile("out.ome.tif") as file:
        np.testing.assert_array_equal(file.asarray().squeeze(), stack[2:7, 1].max(0))
        assert 'Name="GFP"' in file.ome_metadata


def test_a_region_reads_only_its_chunks(monkeypatch):
    values = RANDOM.integers(1, 99, (32, 32, 32), "u1")
    zarr.create_array("in.zarr", data=values, chunks=(8, 8, 8), dimension_names=list("zyx"))
    read, seen = ZarrSource.read, np.zeros(values.shape, bool)

    def noting(self, region, out):
        seen[region] = True
        read(self, region, out)

    monkeypatch.setattr(ZarrSource, "read", noting)
    invoke("convert", "--region", "z=9:15,x=20:", "in.zarr", "out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), values[9:15, :, 20:])
    seen[8:16, :, 16:] = False
    assert not seen.any()
    with contextlib.closing(registry.open_input(Path("in.zarr"))[1]) as source:
        watched = {Path(each).as_posix() for each in source.watched_files(np.s_[9:15, 0:32, 20:32])}
    assert watched == {"in.zarr/zarr.json", *(f"in.zarr/c/1/{y}/{x}" for y in range(4) for x in (2, 3))}


def test_convert_changes_nothing_that_it_is_not_asked_to():
    save("in.nii", VALUES.astype("u1") % 5, AFFINES["oblique"], code=4, intent="label")
    assert report("convert", "in.nii", "out.nii.gz")["warnings"] == []
    assert nibabel.load("out.nii.gz").header == nibabel.load("in.nii").header
    invoke("convert", "--dtype", "int32", "in.nii", "out.nrrd")
    np.testing.assert_array_equal(nrrd.read("out.nrrd")[0], load("in.nii").astype("i4"), strict=True)
    save("wide.nii")
    assert "uint8" in refusal("convert", "--dtype", "uint8", "wide.nii", "narrow.nii")


def test_resample_chooses_for_each_file_of_a_batch(tmp_path):
    mask = np.kron(RANDOM.integers(0, 3, (4, 5, 3)), np.ones((6, 6, 5))).astype("u1")
    save("scan.nii")
    save("scan_dseg.nii", mask)
    save("doubtful.nii", mask)
    (tmp_path / "train").mkdir()
    names = ["scan.nii", "scan_dseg.nii", "doubtful.nii"]
    result = invoke(
        "resample", "--voxel-size", "2mm", "--size", 12, *names, "--out-dir", "train", "--json", status=1
    )
    reports = [json.loads(line) for line in result.stdout.splitlines()]
    by_name = {each["input"]["path"]: each for each in reports}
    assert [by_name[name].get("method") for name in names[:2]] == ["avg", "mode"]
    assert "--method mode" in by_name["doubtful.nii"]["error"]
    invoke("mode", "--voxel-size", 2, "--size", 12, "doubtful.nii", "wanted.nii")
    np.testing.assert_array_equal(load("train/scan_dseg.nii"), load("wanted.nii"))


@pytest.mark.parametrize("output", ["out.nii.gz", "out.nrrd", "out.npy"])
def test_fractions_are_channels_that_keep_each_label_s_volume(output):
    labels = RANDOM.choice([0, 2, 5, 300], (24, 30, 12)).astype("u2")
    save("in.nii", labels, AFFINES["oblique"], code=4, intent="label")
    made = report("fractions", "--size", 7, 9, 5, "in.nii", output)
    shares = {"z": load, "d": lambda name: nrrd.read(name)[0], "y": np.load}[output[-1]](output)
    assert made["values"] == [2, 5, 300]
    assert (shares.shape, shares.dtype) == ((7, 9, 5, 3), "f4")
    np.testing.assert_allclose(
        shares.mean((0, 1, 2)), [(labels == each).mean() for each in (2, 5, 300)], 1e-5
    )
    if output == "out.nii.gz":
        header = nibabel.load(output).header
        assert (header["sform_code"], header["intent_code"]) == (4, 0)


@pytest.mark.parametrize(
    "flags", ["--voxel-size 1.7", "--like like.nii", "--voxel-size 2 --size 15 --filter gaussian"]
)
@pytest.mark.parametrize("method", ["avg", "sum"])
def test_backward_is_the_transpose(method, flags):
    x = RANDOM.normal(size=SHAPE)
    save("x.nii", x)
    save(
        "like.nii",
        np.zeros((9, 20, 12), "u1"),
        affine_of([[0, 0, -1], [0, 1, 0], [1, 0, 0]], (3, 1.5, 2), (0, 10, 9)),
    )
    flags = flags.split()[: 4 if method == "sum" else None]
    invoke(method, *flags, "x.nii", "z.nii")
    save("dzdy.nii", dzdy := RANDOM.normal(size=load("z.nii").shape), nibabel.load("z.nii").affine)
    invoke("backward", "--method", method, *flags, "--memory", "300K", "x.nii", "dzdy.nii", "dzdx.nii")
    assert np.vdot(load("dzdx.nii"), x) == pytest.approx(np.vdot(dzdy, load("z.nii")), 1e-11)


def test_a_dry_run_gives_each_axis_its_formula():
    save("in.nii")
    told = invoke("avg", "--voxel-size", 2, "--explain", "in.nii", "out.nii").stdout
    assert "ceil(23 / 2.22222) = 11" in told
    assert report("avg", "--voxel-size", 2, "--explain", "in.nii")["step"] == pytest.approx(
        [2 / 0.9, 2 / 1.1, 0.8]
    )


@pytest.mark.parametrize(
    "command", ["avg --like like.nii", "fractions --values 1 --factor 2.5", "convert --region z=3"]
)
def test_previews(command):
    save("in.nii", VALUES % 2)
    nibabel.save(nibabel.load("in.nii").as_reoriented([[2, -1], [0, 1], [1, 1]]), "like.nii")
    invoke(*command.split(), "--preview", "look.png", "in.nii", "out.nii")
    picture = np.asarray(Image.open("look.png").convert("L"))
    assert len(np.unique(picture[92:200, 452:560])) > 1
    if "like" in command:  # The same voxels, however they are stored, look the same.
        np.testing.assert_array_equal(picture[92:400, 16:436], picture[92:400, 452:872])


def test_python_does_what_the_commands_do():
    save("in.nii")
    invoke("avg", "--voxel-size", 2, "in.nii", "a.nii")
    poolcli.pool_file("in.nii", "b.nii", "avg", like="a.nii")
    np.testing.assert_allclose(load("b.nii"), load("a.nii"), atol=1)
    in_memory = poolcli.pool(
        VALUES, "avg", voxel_size=2, spacing=nibabel.load("in.nii").header.get_zooms(), axes="xyz"
    )
    np.testing.assert_allclose(in_memory, load("a.nii"), atol=1)


@pytest.mark.parametrize("name", ["in.nii", "in.nii.gz"])
def test_labels_that_are_cropped_away_are_lost_but_not_those_outside_a_region(name):
    labels = np.ones((40, 40, 40), "u1")
    labels[0, 0, 0], labels[20, 20, 20], labels[10:14, 10:14, 10:14] = 7, 8, 9
    save(name, labels, np.eye(4))
    flags = ("--memory", "200K", "-f", name, "out.nii")
    assert report("mode", "--voxel-size", 2.5, "--size", 10, *flags)["labels_lost"] == [7, 8]
    assert report("mode", "--voxel-size", 2.5, "--region", "x=5:", *flags)["labels_lost"] == [8]


def test_a_grid_that_misses_the_input_is_all_fill_and_has_no_gradient():
    save("in.nii")
    save("like.nii", np.ones((4, 5, 6), "f4"), affine_of(np.eye(3), origin=(500, 0, 0)))
    assert (
        "does not touch"
        in report("avg", "--like", "like.nii", "--fill", 3, "in.nii", "out.nii")["warnings"][0]
    )
    np.testing.assert_array_equal(load("out.nii"), np.full((4, 5, 6), 3))
    invoke("backward", "--method", "avg", "--like", "like.nii", "in.nii", "like.nii", "dzdx.nii")
    np.testing.assert_array_equal(load("dzdx.nii"), np.zeros(SHAPE))


@pytest.mark.parametrize("command", ["avg --voxel-size 1 --spacing 1 --size 1", "nearest --size 1"])
def test_one_voxel_of_a_huge_volume_needs_little(command):
    assert report(*command.split(), "--shape", 2000, 2000, 2000, "--explain")["memory_bytes"] < 2**20


def test_the_gradient_of_a_region_is_zero_outside_it():
    np.save("x.npy", VALUES)
    np.save("dzdy.npy", np.ones((2, 15, 7), "f4"))
    invoke("backward", "--method", "sum", "--factor", 2, "--region", "z=5:9", "x.npy", "dzdy.npy", "dzdx.npy")
    wanted = np.zeros(SHAPE)
    wanted[5:9] = 1
    np.testing.assert_array_equal(np.load("dzdx.npy"), wanted)


def test_absurd_grids_are_refused():
    save("in.nii")
    save("like.nii", VALUES, np.diag([1e18, 1e18, 1e18, 1]))
    assert "Check --like" in refusal("avg", "--like", "like.nii", "in.nii", "out.nii")
    with pytest.raises(poolcli.PoolError, match="too large"):
        poolcli.pool(VALUES, "avg", factor=1e-6)


def test_only_a_voxel_size_takes_a_word_with_a_unit():
    os.mkdir("1mm")
    tifffile.imwrite("1mm/a0.tif", np.ones((8, 8), "u1"))
    assert report("avg", "--factor", 2, "1mm", "out.npy")["input"]["path"] == "1mm"
    save("in.nii")
    assert report("avg", "--voxel-size", "2mm", "2mm", "3mm", "in.nii", "out.nii")["output"][
        "voxel_size"
    ] == [2, 2, 3]


def test_like_breaks_ties_as_the_voxel_size_does():
    save("in.nii", VALUES % 3, affine_of(TURN, (1.75, 1.75, 3)))
    invoke("mode", "--voxel-size", 2, "in.nii", "a.nii")
    invoke("mode", "--like", "a.nii", "in.nii", "b.nii")
    np.testing.assert_array_equal(load("b.nii"), load("a.nii"))


def test_a_dry_run_of_a_batch_knows_that_its_folder_would_be_made():
    save("in.nii")
    assert report("avg", "--voxel-size", 2, "in.nii", "--out-dir", "new", "--explain")["warnings"] == []


def test_lanczos_stays_near_the_data_at_the_edge_of_a_mask():
    ball = ((np.indices((24, 24, 24)) - 11.3) ** 2).sum(0) < 60
    x, options = (
        np.where(ball, RANDOM.uniform(100, 150, ball.shape), 0),
        {"factor": 1.5, "filter": "lanczos", "ignore": 0},
    )
    z = poolcli.pool(x, "avg", **options)
    assert 50 < z[z != 0].min() < z.max() < 200
    dzdy = RANDOM.normal(size=z.shape)
    assert np.vdot(poolcli.pool_backward(x, dzdy, "avg", **options), x) == pytest.approx(
        np.vdot(dzdy, z), 1e-10
    )


def test_files_with_no_position_share_a_corner():
    save("in.nii", code=0)
    invoke("nearest", "--factor", 2.3, "in.nii", "a.nii")
    assert report("nearest", "--like", "a.nii", "in.nii", "b.nii")["start"] == [0, 0, 0]
    np.testing.assert_array_equal(load("b.nii"), load("a.nii"))


def test_like_says_what_is_wrong_with_its_file():
    save("in.nii", VALUES, AFFINES["sagittal"])
    invoke("convert", "in.nii", "flat.tif")
    assert "no orientation" in refusal("avg", "--like", "flat.tif", "in.nii", "out.nii")
    save("in.nii")
    save("like.nii", VALUES, affine_of(Rotation.from_euler("xz", (30, 1), degrees=True).as_matrix()))
    assert "by 30 degrees" in refusal("avg", "--like", "like.nii", "in.nii", "out.nii")
    with h5py.File("two.h5", "w") as file:
        for name in "ab":
            file.create_dataset(name, data=VALUES).attrs["element_size_um"] = [2000, 2000, 2000]
    assert "--like two.h5:/a" in refusal("avg", "--like", "two.h5", "in.nii", "out.nii")
    invoke("avg", "--like", "two.h5:/a", "in.nii", "out.nii")


def test_a_position_that_moves_to_zero_is_not_lost(tmp_path):
    affine = np.eye(4)
    affine[:3, 3] = -0.5
    nibabel.save(nibabel.Nifti1Image(np.ones((4, 4, 4), "f4"), affine), tmp_path / "in.nii")
    made = poolcli.pool_file(tmp_path / "in.nii", tmp_path / "out.nii", "avg", factor=2)
    assert (made["metadata_dropped"], nibabel.load(tmp_path / "out.nii").affine[:3, 3].tolist()) == (
        [],
        [0, 0, 0],
    )
