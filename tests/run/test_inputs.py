"""An input is read whole as it was, and only from its own folder."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest

from poolcli.run.journal import Journal
from tests.command import invoke, needs_symlinks, report

VALUES = np.arange(8 * 16 * 16, dtype="u2").reshape(8, 16, 16)
HALVE = ("max", "--factor", 2)


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("in.npy", VALUES)


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("a.nii", "a.nii"),
        ("a.hdr", "a.img"),
        ("a.nhdr", "a.raw"),
        ("s/", "s/slice_0007.tif"),
        ("a.zarr", "a.zarr/0/c/0/0/0"),
    ],
)
@pytest.mark.parametrize("change", ["rewritten", "cut short"])
def test_an_input_that_changes_is_an_error(monkeypatch, name, part, change):
    invoke("max", "--factor", 1, "in.npy", name)
    before, record = sorted(os.listdir()), Journal.record

    def meddling(*arguments):
        content = Path(part).read_bytes()
        Path(part).write_bytes(content if change == "rewritten" else content[:-200])
        os.utime(part, (9, 9))
        record(*arguments)

    monkeypatch.setattr(Journal, "record", meddling)
    memory = "16K" if name == "a.zarr" else "2K"
    assert (
        "it changed while"
        in invoke(*HALVE, "--threads", 1, "--memory", memory, name, "o.npy", status=1).stderr
    )
    assert sorted(os.listdir()) == before


def detached(kind, target):
    """A file in public/ whose voxels are in `target`, as named from there."""
    if kind == "nrrd":
        header = "NRRD0004\ntype: uint16\ndimension: 3\nsizes: 16 16 8\nendian: little\nencoding: raw\n"
        Path("public/a.nhdr").write_text(f"{header}data file: {target}.raw\n", newline="")
        return "public/a.nhdr"
    with h5py.File("public/a.h5", "w") as file:
        if kind == "storage":
            file.create_dataset("data", VALUES.shape, "u2", external=[(f"{target}.raw", 0, VALUES.nbytes)])
        elif kind == "link":
            file["data"] = h5py.ExternalLink(f"{target}.h5", "/data")
        else:
            layout = h5py.VirtualLayout(VALUES.shape, "u2")
            layout[:] = h5py.VirtualSource(f"{target}.h5", "data", VALUES.shape)
            file.create_virtual_dataset("data", layout)
    return "public/a.h5"


@pytest.fixture
def _private():
    os.makedirs("public/sub")
    os.mkdir("private")
    VALUES.tofile("private/notes.raw")
    with h5py.File("private/notes.h5", "w") as file:
        file["data"] = VALUES


@pytest.mark.usefixtures("_private")
@pytest.mark.parametrize("kind", ["nrrd", "storage", "link", "virtual"])
@pytest.mark.parametrize("target", ["../private/notes", "sub/../../private/notes", "absolute"])
def test_a_file_outside_the_folder_is_refused_by_name(kind, target):
    name = detached(kind, os.path.abspath("private/notes") if target == "absolute" else target)
    for command in (["info", name], [*HALVE, name, "o.npy"]):
        message = invoke(*command, status=1).stderr
        assert "notes." in message and "--follow-links" in message
        invoke(*command, "--follow-links")
    assert np.load("o.npy").max() == VALUES.max()


@needs_symlinks
@pytest.mark.usefixtures("_private")
@pytest.mark.parametrize("kind", ["nrrd", "storage", "link", "virtual"])
def test_symbolic_links_still_serve(kind):
    for suffix in ("raw", "h5"):
        os.symlink(f"../../private/notes.{suffix}", f"public/sub/linked.{suffix}")
    assert report(*HALVE, detached(kind, "sub/linked"), "o.npy")["status"] == "written"


@pytest.mark.parametrize(("name", "held", "absent"), [("o.h5", "/raw", "/s1"), ("o.mat", "my scan", "s1")])
def test_skip_existing_looks_for_the_named_array(name, held, absent):
    invoke(*HALVE, "in.npy", f"{name}:{held}")
    assert report(*HALVE, "in.npy", f"{name}:{held}", "--skip-existing")["status"] == "skipped"
    assert absent in invoke(*HALVE, "in.npy", f"{name}:{absent}", "--skip-existing", status=1).stderr


@pytest.mark.parametrize("method", ["avg", "max", "median"])
def test_a_fill_value_is_skipped_beside_ignore(method):
    with h5py.File("in.h5", "w") as file:
        values = [[100, 0, -9999, -9999, -9999, 0], [100, -9999, -9999, -9999, 0, 0]]
        file.create_dataset("data", data=np.int16(values)).attrs.update(
            _FillValue=np.int16(-9999), scale_factor=0.01
        )
    invoke(method, "--factor", 2, "--ignore", 0, "in.h5", "both.npy")
    assert np.load("both.npy").tolist() == [[1, 0, 0]]
    invoke(method, "--factor", "y=2,x=2", "in.h5", "fill.npy")
    np.testing.assert_array_equal(np.load("fill.npy")[0, 1:], [np.nan, 0])
