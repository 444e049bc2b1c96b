"""The manual's examples run on the samples, and what is generated is up to date."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import nibabel
import numpy as np
import pytest

from tests.command import EXECUTABLE, invoke, posix_only

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
PAGES = [f"docs/{name}.md" for name in ("pooling", "resampling", "reports", "frameworks")]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.MULTILINE | re.DOTALL
    )


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [line for line in lines if line.startswith("poolcli ")]


@pytest.fixture(autouse=True)
def _checkout(tmp_path, monkeypatch):
    """A folder with the samples in it, and poolcli on the path."""
    shutil.copytree(ROOT / "sample_data", tmp_path / "sample_data")
    launcher = tmp_path / ".bin" / "poolcli"
    launcher.parent.mkdir()
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(EXECUTABLE)} "$@"\n')
    launcher.chmod(0o755)
    monkeypatch.setenv("PATH", str(launcher.parent), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)


def run_script(script):
    result = subprocess.run(
        ["bash", "-euxo", "pipefail", "-c", script], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    return result


@posix_only
def test_the_readmes_commands():
    [script] = blocks("README.md", "sh")
    assert "Warning" not in run_script(re.sub(r"(?m)^(pip|make) .*", "", script)).stderr
    images = nibabel.load("study_2mm/head.nii"), nibabel.load("study_2mm/labels.nii.gz")
    assert [image.shape for image in images] == [(85, 106, 86)] * 2
    np.testing.assert_allclose([image.header.get_zooms() for image in images], 2, rtol=1e-6)
    np.testing.assert_allclose(images[0].affine, images[1].affine, atol=1e-5)
    shown = re.findall(r'<img src="docs/(.*?)"', (ROOT / "README.md").read_text("utf-8"))
    assert shown and all((ROOT / "docs" / name).is_file() and Path(name).is_file() for name in shown)
    assert nibabel.load("pooled.nii").shape == (48, 60, 28)
    assert sorted(os.listdir("stack.ome.zarr")) == ["0", "1", "2", "zarr.json"]


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], (
                    page.name
                )


RECIPE_OUTPUTS = [
    ["train/head.nii", "train/labels.nii.gz"],
    ["coarse.png", "labels_coarse.nii.gz", "pores_4um.h5"],
    ["isotropic.tif", "projection.tif"],
    ["bids/derivatives/2mm/sub-01/anat/sub-01_T1w.json", "check.png", "half/sub-01_T1w_half.nii.gz"],
    ["pooled/head.nii", "pooled-0.jsonl"],
]


@posix_only
@pytest.mark.parametrize(
    ("script", "outputs"),
    list(zip(blocks("docs/recipes.md", "sh"), RECIPE_OUTPUTS, strict=True)),
    ids=["cubes", "labels", "stack", "bids", "slurm"],
)
def test_a_recipe(script, outputs):
    assert "Warning" not in run_script(script).stderr
    assert all(os.path.getsize(name) for name in outputs)


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_commands(page):
    results = [invoke(*shlex.split(line)[1:]) for line in commands(page)]
    assert results
    assert not any(result.stderr for result in results)
    for shown in blocks(page, "text"):
        assert any(shown in result.stdout for result in results)


def test_the_python_examples():
    exec("".join(blocks("docs/python.md", "python")), {})
    assert nibabel.load("half.nii").shape == (49, 61, 29)


def test_what_is_generated_is_not_stale():
    script = runpy.run_path(ROOT / "docs" / "generate.py")
    for path, render in script["FILES"].items():
        assert path.read_text("utf-8") == render(), "Run: python docs/generate.py"


def test_the_script_makes_the_samples(tmp_path):
    made = tmp_path / "made"
    made.mkdir()
    runpy.run_path(ROOT / "sample_data" / "make_samples.py")["main"](made)
    assert set(os.listdir(made)) == {"head.nii", "labels.nii.gz", "stack.tif", "foam.h5", "activations.npy"}
    for name in os.listdir(made):
        fresh, kept = (
            invoke("info", "--json", f"{folder}/{name}").stdout for folder in ("made", "sample_data")
        )
        assert fresh.replace("made/", "sample_data/") == kept
    # NumPy may change its random streams, so only the voxels that have no noise are compared.
    fresh, kept = (nibabel.load(f"{folder}/labels.nii.gz") for folder in ("made", "sample_data"))
    np.testing.assert_array_equal(fresh.dataobj, kept.dataobj)
    np.testing.assert_allclose(fresh.affine, kept.affine, atol=1e-5)
