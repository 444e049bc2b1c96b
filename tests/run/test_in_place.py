"""pyramid --in-place: level 0 is never touched, and the store is whole at every moment."""

import functools
import itertools
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import yaozarrs
import zarr

import poolcli
from poolcli.storage import disk, local
from tests.command import invoke, report
from tests.readers import snapshot
from tests.stores import (
    assert_overlay,
    assert_pooled,
    attributes,
    noise,
    read_levels,
    segments,
    write_group,
    write_image,
    write_label,
    write_plate,
)

pytestmark = pytest.mark.filterwarnings("ignore::poolcli.PoolWarning", "ignore:Consolidated metadata")
IMAGE, CELLS = noise((2, 21, 34)), segments((21, 34))
IN_PLACE = ("pyramid", "--in-place", "--levels", 3)
VERSIONS = pytest.mark.parametrize("version", ["0.4", "0.5"])


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_store(folder, version="0.5", count=1, **settings):
    """Any coarser levels are strided, so that they differ from poolcli's."""
    strided = [(..., slice(None, None, 2**at), slice(None, None, 2**at)) for at in range(count)]
    placed = {"scale": [1, 0.3, 0.3], "shift": [0, 5, -7], "others": {"operator": "Zoë"}}
    store = write_image(
        folder / "a.zarr", [IMAGE[each] for each in strided], "cyx", version, **placed, **settings
    )
    write_label(
        store, "cells", [CELLS[each] for each in strided], "yx", version, scale=[0.3, 0.3], shift=[5, -7]
    )
    return store


def level_0(store):
    files = (
        path for folder in (store / "0", store / "labels/cells/0") for path in (folder, *folder.rglob("*"))
    )
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in files}


def assert_new(store, inside="", **opening):
    levels = [level.values for level in read_levels(store, inside, **opening)]
    assert len(levels) == 3
    if "labels" in inside:
        np.testing.assert_array_equal(levels[0].squeeze(), CELLS)
        for finer, coarser in itertools.pairwise(levels):
            assert_pooled(coarser.squeeze(), finer.squeeze(), (2, 2), "mode")
    else:
        for number, level in enumerate(levels):
            assert_pooled(level, IMAGE, (1, 2**number, 2**number), "avg")


@VERSIONS
def test_levels_are_added_to_an_image_and_its_labels(tmp_path, version):
    store = make_store(tmp_path, version, **({"order": "F"} if version == "0.4" else {}))
    before, stated = level_0(store), attributes(store)
    made = poolcli.pyramid(store, in_place=True, levels=3)
    assert (made["status"], made["metadata_dropped"], len(made["levels"])) == ("written", [], 3)
    assert level_0(store) == before
    assert [path.name for path in tmp_path.iterdir()] == ["a.zarr"]
    yaozarrs.validate_zarr_store(str(store))
    assert_new(store)
    assert_new(store, "labels/cells")
    assert_overlay(store, store / "labels/cells")
    coarsest = read_levels(store)[2]
    assert coarsest.scale == {"c": 1, "y": 1.2, "x": 1.2}
    assert coarsest.shift == pytest.approx({"c": 0, "y": 5.45, "x": -6.55})
    now = attributes(store)
    assert now["multiscales"][0]["datasets"][0] == stated["multiscales"][0]["datasets"][0]
    assert now | {"multiscales": None} == stated | {"multiscales": None}


def test_levels_that_are_there_need_force(tmp_path):
    store = make_store(tmp_path, count=4)
    before = snapshot(tmp_path)
    assert "has 4 levels already. Give --force" in invoke(*IN_PLACE, store, status=1).stderr
    assert "would be refused" in report(*IN_PLACE, "--explain", store)["warnings"][-1]
    assert report(*IN_PLACE, "--skip-existing", store)["status"] == "skipped"
    assert snapshot(tmp_path) == before
    invoke(*IN_PLACE, "--force", store)
    assert_new(store)
    assert sorted(path.name for path in store.iterdir()) == ["0", "1", "2", "labels", "zarr.json"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (["s0", "s1"], ["s0", "s1", "s2"]),
        (["scale0/image", "scale1/image"], ["scale0/image", "scale1/image", "scale2/image"]),
        (["full", "half"], ["full", "1", "2"]),
        (["1", "2"], ["1", "s1", "s2"]),
    ],
)
def test_new_levels_are_named_like_level_0(tmp_path, old, new):
    store = write_image(tmp_path / "a.zarr", [IMAGE, IMAGE[:, ::2, ::2]], "cyx", names=old)
    invoke(*IN_PLACE, "--force", store)
    assert [level.name for level in read_levels(store)] == new
    assert_new(store)
    assert sorted(dict(zarr.open_group(store, mode="r").members())) == sorted(
        name.split("/")[0] for name in new
    )


@VERSIONS
@pytest.mark.parametrize("floors", [False, True])
def test_labels_are_added_on_the_levels_that_are_there(tmp_path, version, floors):
    half = IMAGE[:, 1::2, 1::2] if floors else IMAGE[:, ::2, ::2]
    store = write_image(tmp_path / "a.zarr", [IMAGE, half], "cyx", version, scale=[1, 2, 3])
    np.save("cells.npy", CELLS)
    before = snapshot(store)
    for name in ("cells", "more"):
        invoke("pyramid", "--in-place", "--labels", f"{name}=cells.npy", store)
        assert_overlay(store, store / "labels" / name)
        level = read_levels(store / "labels" / name)[1].values[0]
        assert_pooled(level, CELLS[: 2 * half.shape[1]], (2, 2), "mode")
    assert snapshot(store).items() >= before.items()
    assert attributes(store / "labels")["labels"] == ["cells", "more"]
    yaozarrs.validate_zarr_store(str(store))
    assert (
        "already"
        in invoke("pyramid", "--in-place", "-f", "--labels", "more=cells.npy", store, status=1).stderr
    )


def test_skip_existing_gives_levels_to_what_lacks_them(tmp_path):
    store = write_image(tmp_path / "a.zarr", [IMAGE[:, :: 2**at, :: 2**at] for at in range(3)], "cyx")
    write_label(store, "cells", CELLS, "yx")
    made = report("pyramid", "--in-place", "--skip-existing", store)
    assert [each["method"] for each in made["images"]] == [None, "mode"]
    np.testing.assert_array_equal(read_levels(store)[1].values, IMAGE[:, ::2, ::2])
    assert_new(store, "labels/cells")


def test_several_stores_a_plate_and_a_wrapped_image(tmp_path):
    images = write_plate(tmp_path / "plate.zarr", "0.4")
    write_group(tmp_path / "one.zarr", "0.4", **{"bioformats2raw.layout": 3})
    write_image(tmp_path / "one.zarr/0", IMAGE, "cyx", "0.4")
    invoke(*IN_PLACE, "plate.zarr", "one.zarr")
    assert_new("one.zarr", "0")
    yaozarrs.validate_zarr_store("plate.zarr")
    for name, values in images.items():
        assert_pooled(
            read_levels("plate.zarr", name)[1].values,
            values,
            (1, 2, 2),
            "mode" if "labels" in name else "avg",
        )


def test_what_cannot_be_amended_is_refused_and_left(tmp_path):
    store = make_store(tmp_path)
    (store / "1").mkdir()
    (store / "1/notes.txt").write_text("mine")
    write_image(tmp_path / "scaled.zarr", IMAGE, "cyx", others={"scale_factor": 2.0})
    old = write_image(tmp_path / "old.zarr", IMAGE, "cyx", "0.4") / ".zattrs"
    old.write_text(
        json.dumps({"multiscales": [attributes(old.parent)["multiscales"][0] | {"version": "0.3"}]})
    )
    np.save("a.npy", IMAGE)
    before = snapshot(tmp_path)
    for path, cause in {
        "a.zarr": "holds something else",
        "a.zarr/0": "it is an array",
        "scaled.zarr": "scaled values",
        "old.zarr": "only OME-Zarr 0.4 and 0.5",
        "a.npy": "no OME-Zarr",
    }.items():
        assert cause in invoke(*IN_PLACE, "--force", path, status=1).stderr
    assert "takes no --dtype" in invoke(*IN_PLACE, "--dtype", "float32", store, status=2).stderr
    assert snapshot(tmp_path) == before


def test_force_removes_nothing_but_coarser_levels(tmp_path):
    (make_store(tmp_path, count=2) / "1/notes.txt").write_text("mine")
    write_image(tmp_path / "upside_down.zarr", [IMAGE[:, ::2, ::2], IMAGE], "cyx", names=["0", "full"])
    write_label(write_image(tmp_path / "b.zarr", IMAGE, "cyx"), "cells", [CELLS, CELLS[::2, ::2]], "yx")
    before = snapshot(tmp_path)
    assert "notes.txt: it lies in a level" in invoke(*IN_PLACE, "--force", "a.zarr", status=1).stderr
    assert "larger than the first" in invoke(*IN_PLACE, "--force", "upside_down.zarr", status=1).stderr
    assert "cells: it has 2 levels already" in invoke(*IN_PLACE, "b.zarr", status=1).stderr
    assert snapshot(tmp_path) == before


@VERSIONS
def test_one_image_of_a_consolidated_plate(tmp_path, version):
    write_plate(tmp_path / "a.zarr", version)
    zarr.consolidate_metadata("a.zarr")
    invoke(*IN_PLACE, "a.zarr/B/2/1")
    invoke(*IN_PLACE, "--dataset", "A/1", "a.zarr")
    counts = [len(read_levels("a.zarr", name, use_consolidated=True)) for name in ("A/1/0", "B/2/0", "B/2/1")]
    assert counts == [3, 1, 3]


def at_each_rename(patch, action):
    def step(original, *arguments):
        if arguments[0] in (os.replace, os.rename) or not callable(arguments[0]):
            action()
        return original(*arguments)

    for module, name in ((local, "patiently"), (disk, "move_unless_taken")):
        patch.setattr(module, name, functools.partial(step, getattr(module, name)))


def moments(folder, monkeypatch, *command):
    """Copies of the folder as a kill before each rename would leave it."""
    copies = []

    def copy():
        copies.append(shutil.copytree(folder, folder.with_name(f"{folder.name}-{len(copies)}")))

    with monkeypatch.context() as patch:
        at_each_rename(patch, copy)
        invoke(*command, folder / "a.zarr")
    return copies


def assert_old_or_new(store, count):
    for inside, values in (("", IMAGE), ("labels/cells", CELLS)):
        for opening in ({}, {"use_consolidated": False}):
            levels = [level.values for level in read_levels(store, inside, **opening)]
            if len(levels) == count and np.array_equal(
                levels[-1], values[..., :: 2 ** (count - 1), :: 2 ** (count - 1)]
            ):
                continue
            assert_new(store, inside, **opening)


@pytest.mark.slow
@VERSIONS
@pytest.mark.parametrize("count", [1, 4])
def test_a_kill_at_any_step_leaves_a_whole_store_that_the_next_run_finishes(
    tmp_path, monkeypatch, version, count
):
    zarr.consolidate_metadata(make_store(tmp_path / "run", version, count))
    np.save("more.npy", CELLS)
    command = (*IN_PLACE, "--labels", "more=more.npy", *["--force"] * (count > 1))
    killed = moments(tmp_path / "run", monkeypatch, *command)
    for inside in ("", "labels/cells", "labels/more"):
        assert_new(tmp_path / "run/a.zarr", inside, use_consolidated=True)
    assert len(killed) >= 10
    # The run that takes those steps back may be killed too.
    killed += moments(shutil.copytree(killed[-1], tmp_path / "again"), monkeypatch, *command)[: len(killed)]
    for folder in killed:
        assert_old_or_new(folder / "a.zarr", count)
    for folder in killed[::2]:
        invoke(*command, folder / "a.zarr")
        assert snapshot(folder) == snapshot(tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("resumes", [False, True])
def test_a_failure_at_any_step_leaves_the_store_as_it_was(tmp_path, monkeypatch, resumes):
    store = make_store(tmp_path, count=2)
    before, untouched, command = (
        snapshot(store),
        level_0(store),
        (*IN_PLACE, "-f", *["--resume"] * resumes, store),
    )
    for failing in range(13):
        steps = itertools.count()

        def fail(steps=steps, failing=failing):
            if next(steps) == failing:
                raise OSError(28, "No space left on device")

        with monkeypatch.context() as patch:
            at_each_rename(patch, fail)
            assert "No space left" in invoke(*command, status=1).stderr
        assert snapshot(store) == before
    assert bool(report(*command)["blocks_reused"]) == resumes
    assert_new(store)
    assert level_0(store) == untouched


def test_a_store_that_was_edited_after_a_kill_is_not_taken_back(tmp_path, monkeypatch):
    make_store(tmp_path / "run")
    store = moments(tmp_path / "run", monkeypatch, *IN_PLACE)[-1] / "a.zarr"
    write_group(
        store / "labels/cells",
        "0.5",
        {"checked": True},
        multiscales=attributes(store / "labels/cells")["multiscales"],
    )
    before = snapshot(store)
    invoke(*IN_PLACE, store, status=1)
    assert snapshot(store) == before


def test_labels_that_were_added_after_a_kill_stay(tmp_path, monkeypatch):
    write_image(tmp_path / "run/a.zarr", IMAGE, "cyx")
    np.save("cells.npy", CELLS)
    store = moments(tmp_path / "run", monkeypatch, *IN_PLACE, "--labels", "cells=cells.npy")[1] / "a.zarr"
    write_label(store, "mine", CELLS, "yx")
    invoke(*IN_PLACE, "--skip-existing", store)
    for inside in ("", "labels/cells", "labels/mine"):
        assert_new(store, inside)


@pytest.mark.slow
def test_a_real_kill_between_two_renames(tmp_path):
    store = make_store(tmp_path)
    script = """
import os, sys
from poolcli.storage import disk
from poolcli.cli.commands import poolcli
move = disk.move_unless_taken
disk.move_unless_taken = lambda source, target: (move(source, target), "labels" in target.parts or os._exit(9))
poolcli(sys.argv[1:])
"""
    assert (
        subprocess.run([sys.executable, "-c", script, *map(str, IN_PLACE), store], check=False).returncode
        == 9
    )
    assert_old_or_new(store, 1)
    invoke(*IN_PLACE, store)
    assert_new(store)
    assert [path.name for path in tmp_path.iterdir()] == ["a.zarr"]
