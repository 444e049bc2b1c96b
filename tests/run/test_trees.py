"""--recursive: which files of a tree are volumes, and where their outputs go."""

import json
import os
import shutil
from pathlib import Path

import h5py
import nibabel
import nrrd
import pydicom
import pydicom.examples
import pytest
import tifffile
from PIL import Image

import poolcli
from poolcli.formats import registry
from poolcli.formats.table import FORMATS
from tests.command import invoke, needs_symlinks, report
from tests.formats.harness import ramp
from tests.formats.slice_files import item, write_enhanced
from tests.readers import snapshot
from tests.run.test_batch import HALVE, assert_halved, run, scans, statuses


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*names, text="x"):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())


def routes(*arguments, **settings):
    """Each input's output."""
    return {
        Path(each["input"]["path"]).as_posix(): Path(each["output"]["path"]).as_posix()
        for each in run("-r", *arguments, **settings)
    }


def dicom_series(folder, prefix="IM", number=1):
    os.makedirs(folder, exist_ok=True)
    image = pydicom.dcmread(pydicom.examples.get_path("ct"))
    image.SeriesNumber, image.SeriesInstanceUID = number, f"1.2.3.{number}"
    for z, plane in enumerate(ramp(4, 6, 8)):
        image.set_pixel_data(plane, "MONOCHROME2", 16)
        image.InstanceNumber, image.ImagePositionPatient = z + 1, [0, 0, 2 * z]
        image.save_as(f"{folder}/{prefix}{z}")


def test_volumes_keep_their_paths_in_the_order_of_their_names():
    names = ["b.nii", "s1/anat/t1.nii.gz", "s1/func/t1.nii.gz", "s2/ü x.nii"]
    scans(*(f"study/{name}" for name in reversed(names)), "loose/c.nii")
    found = routes("study", "loose/c.nii", "--out-dir", "out")
    assert [*found.items()] == [*((f"study/{n}", f"out/{n}") for n in names), ("loose/c.nii", "out/c.nii")]
    for source, output in found.items():
        assert_halved(source, output)


@pytest.mark.parametrize("out_dir", ["study/half", "study/s1/../half/", "./study/derivatives/half"])
def test_an_output_tree_inside_the_input_is_never_read(out_dir):
    scans("study/a.nii", "study/s1/b.nii")
    for option, status in (("-q", "written"), ("--skip-existing", "skipped"), ("--force", "written")):
        assert statuses(run("-r", "study", "--out-dir", out_dir, option)) == [status] * 2
    assert files(out_dir) == ["a.nii", "s1/b.nii"]


def test_the_output_tree_may_be_among_the_inputs_but_not_the_only_one():
    scans("s1/a.nii", "half/old.nii")
    assert routes("half", "s1", "--out-dir", "half") == {"s1/a.nii": "half/a.nii"}
    assert "a folder of its own" in invoke(*HALVE, "-r", "s1", "--out-dir", "s1/", "-f", status=2).stderr


def test_no_output_replaces_an_input_of_the_tree():
    scans("raw/a.nii", "raw/raw/a.nii")
    before = snapshot(Path())
    assert "the input" in invoke(*HALVE, "-r", "raw", "--out-dir", ".", "-f", status=1).stderr
    assert snapshot(Path()) == before


@needs_symlinks
def test_links_into_the_output_tree_are_not_followed():
    scans("study/a.nii")
    os.symlink("../out", "study/results")
    os.symlink("../out/a.nii", "study/latest.nii")
    for _ in range(2):
        assert routes("study", "--out-dir", "out", "-f") == {"study/a.nii": "out/a.nii"}


@needs_symlinks
def test_links_are_followed_under_their_own_names():
    scans("study/.git/annex/MD5-1.nii.gz", "elsewhere/b.nii")
    write("study/.git/annex/MD5-2.json", text='{"EchoTime": 1}')
    os.symlink(".git/annex/MD5-1.nii.gz", "study/a.nii.gz")
    os.symlink(".git/annex/MD5-2.json", "study/a.json")
    os.symlink(".git/annex/MD5-3.nii.gz", "study/absent.nii.gz")
    os.symlink("../elsewhere", "study/s2")
    reports = run("-r", "study", "--out-dir", "out", status=1)
    assert statuses(reports) == ["written", "failed", "written"]
    assert "datalad get" in reports[1]["error"]
    assert files("out") == ["a.json", "a.nii.gz", "s2/b.nii"]
    assert not Path("out/a.json").is_symlink()
    assert_halved("study/a.nii.gz", "out/a.nii.gz")


@needs_symlinks
def test_circles_of_links_end():
    scans("study/a/1.nii", "study/b/2.nii", "outside.nii")
    links = {"a/to_b": "../b", "b/to_a": "../a", "a/here": ".", "a/top": "../..", "self": "self"}
    for name, target in links.items():
        os.symlink(target, f"study/{name}")
    run("-r", "study", "--out-dir", "out")
    assert files("out") == ["a/1.nii", "a/to_b/2.nii", "b/2.nii", "b/to_a/1.nii"]


def test_other_files_are_passed_over_and_counted():
    scans("study/a.nii", "study/pair.hdr")
    write("study/a.json", text="{}")
    others = ["README", "b.json", "._a.nii", "s/a_xfm.h5", "s/flirt.mat", "s/a.dtseries.nii", "s/plot.png"]
    write(*(f"study/{name}" for name in others), "study/.git/config")
    result = invoke(*HALVE, "-r", "study", "--out-dir", "out")
    assert result.stdout.splitlines()[-1] == f"2 files: 2 written. Passed over {len(others)} other files."
    assert files("out") == ["a.json", "a.nii", "pair.hdr", "pair.img"]


def test_a_bad_file_is_reported_and_skip_existing_finishes_the_job():
    scans("study/a/1.nii", "study/b/2.nii.gz", "study/c/3.nii")
    write("study/b/2.json", text="{}")
    whole = (bad := Path("study/b/2.nii.gz")).read_bytes()
    bad.write_bytes(whole[:-20])
    reports = run("-r", "study", "--out-dir", "out", status=1)
    assert statuses(reports) == ["written", "failed", "written"]
    assert "2.nii.gz" in reports[1]["error"]
    assert files("out") == ["a/1.nii", "c/3.nii"]
    bad.write_bytes(whole)
    again = run("-r", "study", "--out-dir", "out", "--skip-existing")
    assert statuses(again) == ["skipped", "written", "skipped"]
    assert files("out/b") == ["2.json", "2.nii.gz"]


def test_a_folder_that_cannot_be_listed_fails_alone(monkeypatch):
    scans("study/a/1.nii", "study/b/2.nii")
    scandir = os.scandir

    def refusing(path):
        if Path(str(path)).name == "a":
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    reports = run("-r", "study", "--out-dir", "out", status=1)
    assert statuses(reports) == ["failed", "written"]
    assert "Permission denied" in reports[0]["error"]


def test_seg_nrrd_is_one_suffix():
    os.mkdir("study")
    nrrd.write("study/liver.seg.nrrd", ramp(4, 4, 4, dtype="u1") // 32)
    invoke("mode", "--factor", 2, "-r", "study", "--out-dir", "out", "--out-name", "{stem}_half{suffix}")
    assert files("out") == ["liver_half.seg.nrrd"]


def test_a_store_a_series_and_a_folder_of_slices_are_each_one_volume():
    scans("seed.nii")
    dicom_series("study/s/ct")
    for name in ("study/s/a.ome.zarr", "study/s/tiffs/"):
        invoke("convert", "seed.nii", name)
    os.mkdir("study/s/pngs")
    for z, plane in enumerate(ramp(8, 6, 4, dtype="u1")):
        Image.fromarray(plane).save(f"study/s/pngs/z{z}.png")
    assert routes("study", "--out-dir", "out") == {
        "study/s/a.ome.zarr": "out/s/a.ome.zarr",
        "study/s/ct": "out/s/ct.nii.gz",
        "study/s/pngs": "out/s/pngs.tif",
        "study/s/tiffs": "out/s/tiffs",
    }
    assert nibabel.load("out/s/ct.nii.gz").shape == (4, 3, 2)
    assert tifffile.imread("out/s/pngs.tif").shape == (4, 3, 2)
    assert len(os.listdir("out/s/tiffs")) == 4


def test_each_series_in_a_folder_gets_an_output():
    dicom_series("study/ct", "A", 1)
    dicom_series("study/ct", "B", 2)
    assert statuses(run("-r", "study", "--out-dir", "out")) == ["written"] * 2
    assert [nibabel.load(path).shape for path in Path("out").glob("ct_*.nii.gz")] == [(4, 3, 2)] * 2


def test_numbered_stacks_are_no_slices():
    os.mkdir("study")
    for number in range(8):
        tifffile.imwrite(f"study/cell{number}.tif", ramp(6, 6, 8), photometric="minisblack")
    run("-r", "study", "--out-dir", "out")
    assert files("out") == files("study")


def test_slices_with_a_volume_below_them_become_one_file():
    scans("seed.nii", "study/stack/masks/a.nii")
    for z, plane in enumerate(ramp(8, 6, 4)):
        tifffile.imwrite(f"study/stack/z{z}.tif", plane)
    run("-r", "study", "--out-dir", "out")
    assert files("out") == ["stack.tif", "stack/masks/a.nii"]


def test_a_dry_run_needs_no_out_dir_and_writes_nothing():
    scans("study/s/a.nii")
    write("study/s/a.json", text="{}")
    for more in ((), ("--out-dir", "out")):
        assert statuses(run("-r", "study", "--explain", *more)) == ["planned"]
    assert os.listdir() == ["study"]
    assert "needs --out-dir" in invoke(*HALVE, "-r", "study", "out", status=2).stderr


def test_a_tree_given_as_a_volume_points_to_recursive():
    scans("study/s/a.nii")
    assert "--recursive" in invoke(*HALVE, "study", "--out-dir", "out", status=1).stderr


def test_a_bids_study_with_its_masks_and_a_sheet():
    scans("bids/sub-01/anat/sub-01_T1w.nii.gz", "bids/sub-01/anat/sub-01_dseg.nii.gz")
    write("bids/dataset_description.json", *(f"bids/stimuli/face{n}.png" for n in range(9)))
    command = "resample --factor 2 -r bids --out-dir bids/derivatives/half --preview check.png --json"
    result = invoke(*command.split())
    assert [json.loads(line)["method"] for line in result.stdout.splitlines()] == ["avg", "mode"]
    assert "Passed over 10 other files" in result.stderr
    Image.open("check.png").verify()


@pytest.mark.parametrize(("output", "status"), [("results", 2), ("results/", 1), ("b.nii", 1)])
def test_a_folder_or_a_second_scan_as_output_points_to_out_dir(output, status):
    scans("a.nii", "b.nii", "results/c.nii")
    before = snapshot(Path())
    error = invoke(*HALVE, "a.nii", output, status=status).stderr.partition("Error")[2]
    assert "--out-dir" in error
    assert "--force" not in error
    assert snapshot(Path()) == before


@pytest.mark.parametrize("factor", [2, 3])
def test_an_earlier_output_still_points_to_force(factor):
    invoke("avg", "--factor", factor, *scans("a.nii"), "half.nii")
    assert "--force" in invoke(*HALVE, "a.nii", "half.nii", status=1).stderr


def test_python_does_one_file_and_no_sidecars():
    scans("study/a.nii")
    write("study/a.json", text="{}")
    with pytest.raises(TypeError, match="no keyword recursive"):
        poolcli.pool_file("study", "out.nii", factor=2, recursive=True)
    poolcli.pool_file("study/a.nii", "a.nii", "avg", factor=2)
    assert sorted(os.listdir()) == ["a.nii", "study"]
    assert_halved("study/a.nii", "a.nii")


@pytest.mark.parametrize("command", ["convert", "max --kernel 3 --padding same"])
def test_a_second_scan_points_to_out_dir_if_the_run_keeps_the_shape(command):
    scans("a.nii")
    nibabel.save(nibabel.load("a.nii").slicer[::-1], "b.nii")
    error = invoke(*command.split(), "a.nii", "b.nii", status=1).stderr.partition("Error")[2]
    assert "--out-dir" in error
    assert "--force" not in error
    invoke("convert", "a.nii", "a.nii.gz")
    assert "--force" in invoke(*command.split(), "a.nii", "a.nii.gz", status=1).stderr


def test_a_series_beside_its_conversion_gets_another_stem():
    dicom_series("study/T1")
    scans("study/T1.nii.gz")
    found = routes("study", "--out-dir", "out")
    assert found == {"study/T1.nii.gz": "out/T1.nii.gz", "study/T1": "out/T1_dicom.nii.gz"}


def test_each_echo_of_an_enhanced_file_gets_an_output():
    def echo(frame):
        return {"MREchoSequence": item(EffectiveEchoTime=5.0 + frame // 3)}

    os.mkdir("study")
    write_enhanced(Path("study/me.dcm"), planes := ramp(6, 4, 4), [0, 1, 2] * 2, echo)
    invoke("convert", "-r", "study", "--out-dir", "out")
    for name, expected in (("3-1", planes[:3]), ("3-2", planes[3:])):
        assert sorted(nibabel.load(f"out/me_{name}.nii.gz").get_fdata().flat) == sorted(expected.flat)


def test_an_imaris_file_with_linked_parts_is_one_volume():
    os.mkdir("study")
    with h5py.File("study/part.h5", "w") as part, h5py.File("study/cell.ims", "w") as file:
        part["channel/Data"] = values = ramp(4, 6, 8, dtype="u2")
        file["DataSet/ResolutionLevel 0/TimePoint 0/Channel 0"] = h5py.ExternalLink("part.h5", "channel")
        file.attrs["ImarisDataSet"] = "ImarisDataSet"
        image = file.create_group("DataSetInfo/Image")
        for axis, (letter, length) in enumerate(zip("XYZ", "864", strict=True)):
            image.attrs.update({letter: length, f"ExtMin{axis}": "0", f"ExtMax{axis}": length})
    shutil.copy("study/part.h5", "study/other.h5")
    invoke("convert", "-r", "study", "--out-dir", "out")
    assert files("out") == ["cell.ome.tif", "other.h5"]
    assert (tifffile.imread("out/cell.ome.tif") == values).all()


@pytest.mark.parametrize(
    "suffix", [suffix for entry in FORMATS for suffix in entry.suffixes if suffix != "/"]
)
def test_every_default_output_name_can_be_written(suffix):
    output = "".join(registry.split_name(Path("out" + suffix)))
    planned = report("convert", *scans("a.nii"), output, "--explain")
    assert planned["status"] == "planned"
