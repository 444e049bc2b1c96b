"""The .json, .bval and .bvec files that go along with a volume in a batch."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from poolcli.storage import disk
from tests.command import invoke, report
from tests.formats.harness import ramp, save_nifti
from tests.readers import snapshot
from tests.run.test_batch import HALVE, assert_halved, run, scans, statuses
from tests.run.test_trees import dicom_series, files, write

FIELDS = {
    "SliceTiming": [0, 0.5] * 4,
    "SliceThickness": 3,
    "PhaseEncodingDirection": "j-",
    "TotalReadoutTime": 0.05,
    "EffectiveEchoSpacing": 0.0005,
    "ReconMatrixPE": 6,
    "RepetitionTime": 2,
    "PostLabelingDelay": [1, 1, 2, 2],
    "EchoTime": 0.03,
    "Units": "Hz",
    "InstitutionName": "Zürich",
}
IN_PLANE = "TotalReadoutTime ReconMatrixPE"
GRADIENTS = {"dwi.bval": b"0 1000 1000 1000\r\n", "dwi.bvec": b"0 1 0 0\n0 0 1 0\n0 0 0 1\n"}


@pytest.fixture(autouse=True)
def _diffusion_scan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_nifti("dwi.nii", ramp(4, 6, 8, 4), np.diag([1, 2, 3, 1]), np.diag([1, 2, 3, 1]))
    Path("dwi.json").write_text(json.dumps(FIELDS))
    for name, content in GRADIENTS.items():
        Path(name).write_bytes(content)


def fields(name):
    return json.loads(Path(name).read_bytes())


def like(name, affine, shape):
    save_nifti(name, ramp(*shape), np.array(affine, float), np.array(affine, float))


@pytest.mark.parametrize(
    ("command", "false", "keeps_gradients"),
    [
        ("convert", "", True),
        ("avg --factor 2", f"SliceTiming SliceThickness {IN_PLANE}", True),
        ("avg --factor x=2", "", True),
        ("avg --factor y=2", IN_PLANE, True),
        ("avg --factor z=2", "SliceTiming SliceThickness", True),
        ("sum --factor x=2", "Units", True),
        ("convert --region z=2:6", "SliceTiming", True),
        ("convert --region y=0:4", "EffectiveEchoSpacing ReconMatrixPE", True),
        ("avg --factor t=2", "RepetitionTime PostLabelingDelay", False),
        ("avg --kernel t=3 --padding same", "PostLabelingDelay", False),
        ("convert --region t=1:4", "PostLabelingDelay", False),
        ("convert --region t=0:2", "PostLabelingDelay", False),
        ("nearest --like flipped.nii", "PhaseEncodingDirection", False),
        ("nearest --like turned.nii", "PhaseEncodingDirection", False),
    ],
)
def test_what_a_run_makes_false_is_left_out_and_named(command, false, keeps_gradients):
    like("flipped.nii", [[1, 0, 0, 0], [0, -2, 0, 10], [0, 0, 3, 0], [0, 0, 0, 1]], (4, 6, 8))
    like("turned.nii", [[0, 1, 0, 0], [2, 0, 0, 0], [0, 0, 3, 0], [0, 0, 0, 1]], (6, 4, 8))
    dropped = report(*command.split(), "dwi.nii", "--out-dir", "out")["metadata_dropped"]
    assert fields("out/dwi.json") == {key: value for key, value in FIELDS.items() if key not in false.split()}
    assert {*dropped} & {*FIELDS, *GRADIENTS} == {*false.split(), *(() if keeps_gradients else GRADIENTS)}
    copied = {path.name: path.read_bytes() for path in Path("out").glob("*.bv*")}
    assert copied == (GRADIENTS if keeps_gradients else {})


def test_the_slice_axis_is_the_one_that_the_sidecar_names():
    write("dwi.json", text='{"SliceEncodingDirection": "i", "SliceTiming": [0, 1, 2, 3]}')
    for axis, stays in (("z", True), ("x", False)):
        invoke("avg", "--factor", f"{axis}=2", "dwi.nii", "--out-dir", axis)
        assert ("SliceTiming" in fields(f"{axis}/dwi.json")) == stays


def test_sidecars_take_the_outputs_stem_and_an_unchanged_one_its_bytes():
    invoke("convert", "dwi.nii", "--out-dir", "out", "--out-name", "{stem}_b.nii.gz")
    assert files("out") == ["dwi_b.bval", "dwi_b.bvec", "dwi_b.json", "dwi_b.nii.gz"]
    assert Path("out/dwi_b.json").read_bytes() == Path("dwi.json").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_writes_it(encoding):
    Path("dwi.json").write_text(json.dumps(FIELDS, ensure_ascii=False), encoding)
    run("dwi.nii", "--out-dir", "out")
    assert json.loads(Path("out/dwi.json").read_text("utf-8"))["InstitutionName"] == "Zürich"


def test_what_is_not_json_is_left_out_aloud():
    write("dwi.json", text='{"SliceTiming": [0, 1],}')
    (done,) = run("dwi.nii", "--out-dir", "out")
    assert any("dwi.json is not JSON" in warning for warning in done["warnings"])
    assert files("out") == ["dwi.bval", "dwi.bvec", "dwi.nii"]


def test_what_a_bids_scan_inherits_is_merged_into_its_own():
    stem = "sub-01/func/sub-01_task-a_bold"
    scans(f"bids/{stem}.nii")
    write("bids/task-a_bold.json", text='{"TaskName": "a", "EchoTime": 1, "SliceTiming": [0]}')
    write("bids/task-b_bold.json", text='{"Other": 1}')
    write(f"bids/{stem}.json", text='{"EchoTime": 2}')
    assert "Passed over 1 other file." in invoke(*HALVE, "-r", "bids", "--out-dir", "out").stdout
    assert files("out") == [f"{stem}.json", f"{stem}.nii"]
    assert fields(f"out/{stem}.json") == {"TaskName": "a", "EchoTime": 2}


def test_a_file_in_a_sidecars_place_needs_force():
    write("out/dwi.json", text="mine")
    assert "--force" in run("dwi.nii", "--out-dir", "out", status=1)[0]["error"]
    assert files("out") == ["dwi.json"]
    run("dwi.nii", "--out-dir", "out", "--skip-existing")
    assert Path("out/dwi.json").read_text() == "mine"
    run("dwi.nii", "--out-dir", "out", "--force")
    assert fields("out/dwi.json")["EchoTime"] == 0.03


def test_force_removes_gradients_that_no_longer_suit_the_output():
    run("dwi.nii", "--out-dir", "out")
    invoke("avg", "--factor", "t=2", "dwi.nii", "--out-dir", "out", "--force")
    assert files("out") == ["dwi.json", "dwi.nii"]


def test_an_inputs_sidecars_are_never_changed():
    before = {name: Path(name).read_bytes() for name in os.listdir()}
    invoke("avg", "--factor", "z=2,t=2", "dwi.nii", "--out-dir", ".", "--out-name", "{stem}.nii.gz", "-f")
    assert {name: Path(name).read_bytes() for name in before} == before


def test_nor_are_those_of_another_input():
    scans("dwi2.nii.gz")
    write("dwi2.json", text="{}")
    before = snapshot(Path())
    command = ("dwi.nii", "dwi2.nii.gz", "--out-dir", ".", "--out-name", "{stem}2.nii", "-f")
    assert "part of the input dwi2.nii.gz" in invoke(*HALVE, *command, status=1).stderr
    assert snapshot(Path()) == before


def test_outputs_with_one_stem_share_sidecars_only_if_they_agree():
    invoke("convert", "dwi.nii", "dwi.nii.gz")
    assert statuses(run("dwi.nii", "dwi.nii.gz", "--out-dir", "same")) == ["written"] * 2
    scans("other/dwi.nii.gz")
    write("other/dwi.json", text="{}")
    reports = run("dwi.nii", "other/dwi.nii.gz", "--out-dir", "out", "-f", status=1)
    assert statuses(reports) == ["written", "failed"]
    assert fields("out/dwi.json")["EchoTime"] == 0.03


def test_a_failed_run_leaves_the_earlier_sidecars(monkeypatch):
    run("dwi.nii", "--out-dir", "out")
    before = snapshot(Path("out"))

    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(disk, "move_unless_taken", full_disk)
    invoke("avg", "--factor", "t=2", "dwi.nii", "--out-dir", "out", "--force", status=1)
    assert snapshot(Path("out")) == before


def test_a_single_run_takes_none_along():
    invoke(*HALVE, "dwi.nii", "half.nii")
    assert [path.name for path in Path().glob("half*")] == ["half.nii"]


def test_dicom_does_not_adopt_what_dcm2niix_left_beside_it():
    dicom_series("dwi")
    run("dwi", "--out-dir", "alone")
    assert files("alone") == ["dwi.nii.gz"]
    run("dwi", "dwi.nii", "--out-dir", "both")
    assert files("both") == ["dwi.bval", "dwi.bvec", "dwi.json", "dwi.nii", "dwi_dicom.nii.gz"]


def test_force_removes_earlier_gradients_if_the_new_scan_has_none():
    run("dwi.nii", "--out-dir", "out")
    run(*scans("b/dwi.nii"), "--out-dir", "out", "--force")
    assert [*Path("out").glob("*.bv*")] == []
    assert_halved("b/dwi.nii", "out/dwi.nii")


def test_gradients_of_another_volume_are_spared():
    scans("b/dwi.nii.gz")
    for inputs in (["dwi.nii", "b/dwi.nii.gz"], ["b/dwi.nii.gz", "dwi.nii"], ["b/dwi.nii.gz"]):
        reports = run(*inputs, "--out-dir", "out", "--force")
        assert {path.name: path.read_bytes() for path in Path("out").glob("*.bv*")} == GRADIENTS
    assert "belongs to dwi.nii" in reports[0]["warnings"][0]


def test_gradients_of_no_earlier_output_are_not_removed():
    write("out/a.bvec")
    assert "Remove it yourself" in run(*scans("a.nii"), "--out-dir", "out", "-f", status=1)[0]["error"]
    assert files("out") == ["a.bvec"]


def test_inherited_gradients_of_another_input_are_not_removed():
    scan, other = scans("sub-01/dwi/sub-01_dwi.nii", "b/dwi.nii")
    before = snapshot(Path())
    assert "part of the input" in invoke(*HALVE, scan, other, "--out-dir", ".", "-f", status=1).stderr
    assert snapshot(Path()) == before


def test_skip_existing_writes_no_volume_beside_other_gradients():
    write("out/dwi.bvec")
    assert "not suit" in run("dwi.nii", "--out-dir", "out", "--skip-existing", status=1)[0]["error"]
    assert files("out") == ["dwi.bvec"]
