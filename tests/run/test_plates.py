"""Plates, wells and bioformats2raw's collections stay what they are, with every image done."""

import shutil

import numpy as np
import pytest
import yaozarrs

from poolcli.formats.zarr import store as zarr_store
from tests.command import invoke, report
from tests.readers import snapshot
from tests.stores import (
    assert_pooled,
    attributes,
    noise,
    read_levels,
    segments,
    write_group,
    write_image,
    write_plate,
)

XML = '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"><Image Name="Zürich"/></OME>'


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_halved(store, images, level=0):
    for name, values in images.items():
        method = "mode" if "labels" in name else "avg"
        assert_pooled(read_levels(store, name)[level].values, values, (1, 2, 2), method)


@pytest.mark.parametrize(
    ("version", "ngff"), [("0.4", "0.4"), ("0.5", "0.5"), ("0.4", "0.5"), ("0.5", "0.4")]
)
def test_a_plate_stays_a_plate(tmp_path, version, ngff):
    from ome_zarr.io import parse_url
    from ome_zarr.reader import Reader

    images = write_plate(tmp_path / "in.zarr", version)
    made = report("pyramid", "--levels", 2, "--ngff", ngff, "in.zarr", "out.zarr")
    yaozarrs.validate_zarr_store("out.zarr")
    assert_halved("out.zarr", images, 1)
    assert sorted(each["name"] for each in made["images"]) == sorted(images)
    assert made["metadata_dropped"] == []
    root = attributes("out.zarr")
    assert (root["operator"], root["plate"]["name"]) == ("Zoë", "Plätzchen")
    assert root["plate"].get("version") == ("0.4" if ngff == "0.4" else None)
    assert [each.shape for each in next(Reader(parse_url("out.zarr"))()).data] == [(2, 24, 40), (2, 12, 20)]


def test_a_well_stays_a_well_and_one_image_can_be_picked(tmp_path):
    images = write_plate(tmp_path / "in.zarr")
    invoke("avg", "--factor", 2, "--dataset", "B/2", "in.zarr", "well.zarr")
    yaozarrs.validate_zarr_store("well.zarr")
    assert_halved("well.zarr", {name[4:]: each for name, each in images.items() if name.startswith("B/2")})
    invoke("avg", "--factor", 2, "in.zarr:A/1/0", "field.zarr")
    assert_halved("field.zarr", {"": images["A/1/0"], "labels/cells": images["A/1/0/labels/cells"]})
    assert "A/1/1" in invoke("avg", "--factor", 2, "in.zarr", "out.tif", status=1).stderr


def test_what_else_a_plate_holds_is_reported(tmp_path):
    write_plate(plate := tmp_path / "in.zarr")
    write_group(plate, "0.5", {"resolution": [1, 1]}, plate=attributes(plate)["plate"])
    write_group(plate / "tables", "0.5")
    (plate / "A/1/notes.txt").write_text("dirty")
    dropped = report("avg", "--factor", 2, plate, "out.zarr")["metadata_dropped"]
    assert dropped == ["A/1/notes.txt", "resolution", "tables/"]


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_a_collection_keeps_its_xml_while_that_is_true(tmp_path, version):
    write_group(store := tmp_path / "in.zarr", version, **{"bioformats2raw.layout": 3})
    write_group(store / "OME", version, series=["0", "1"])
    (store / "OME/METADATA.ome.xml").write_text(XML, "utf-8")
    images = {"0": noise((3, 9, 8)), "1": segments((1, 6, 14))}
    write_image(store / "0", images["0"], "cyx", version)
    write_image(store / "1", images["1"], "cyx", version, **{"image-label": {}})
    made = report("pyramid", "--levels", 2, store, "levels.zarr")
    assert [each["method"] for each in made["images"]] == ["avg", "mode"]
    assert (tmp_path / "levels.zarr/OME/METADATA.ome.xml").read_text("utf-8") == XML
    assert attributes("levels.zarr")["bioformats2raw.layout"] == 3
    assert attributes("levels.zarr/OME")["series"] == ["0", "1"]
    assert report("max", "--factor", 2, store, "half.zarr")["metadata_dropped"] == ["OME/METADATA.ome.xml"]
    assert not (tmp_path / "half.zarr/OME/METADATA.ome.xml").exists()
    for name, values in images.items():
        assert_pooled(read_levels("half.zarr", name)[0].values, values, (1, 2, 2), "max")


def test_one_bad_image_is_named_and_nothing_appears(tmp_path):
    write_plate(tmp_path / "in.zarr")
    (tmp_path / "in.zarr/B/2/1/0/c/0/0/0").write_bytes(b"torn")
    assert "B/2/1" in invoke("avg", "--factor", 2, "in.zarr", "out.zarr", status=1).stderr
    shutil.rmtree(tmp_path / "in.zarr/B/2/1")
    write_image(tmp_path / "in.zarr/B/2/1", noise((2, 2, 2)), "cyx")
    error = invoke("avg", "--kernel", 3, "in.zarr", "out.zarr", status=1).stderr
    assert error.replace("\\", "/").startswith("Error: in.zarr/B/2/1: axis 1")
    assert [path.name for path in tmp_path.iterdir()] == ["in.zarr"]


def test_a_resumed_plate_redoes_only_the_image_that_lost_chunks(tmp_path, monkeypatch):
    write_plate(tmp_path / "in.zarr")
    command = ["pyramid", "--levels", 3, "--resume", "in.zarr"]
    invoke(*command, "whole.zarr")
    with monkeypatch.context() as patch:
        patch.setattr("poolcli.run.stores.write_groups", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        invoke(*command, "out.zarr", status=130)
        shutil.copytree(".out.zarr.poolcli-resume", "saved")
    everything = report(*command, "out.zarr")["blocks_reused"]
    shutil.rmtree("out.zarr")
    shutil.move("saved", ".out.zarr.poolcli-resume")
    shutil.rmtree(".out.zarr.poolcli-resume/new/out.zarr/A/1/1/0/c")
    assert everything - 2 <= report(*command, "out.zarr")["blocks_reused"] < everything
    assert snapshot(tmp_path / "out.zarr") == snapshot(tmp_path / "whole.zarr")


def test_fractions_and_labels_need_one_answer_for_a_whole_plate(tmp_path):
    write_plate(tmp_path / "in.zarr")
    np.save("cells.npy", segments((12, 20)))
    assert "--values" in invoke("fractions", "--factor", 2, "in.zarr", "out.zarr", status=1).stderr
    assert (
        "--dataset A/1/0"
        in invoke("pyramid", "--labels", "a=cells.npy", "in.zarr", "out.zarr", status=2).stderr
    )


@pytest.mark.parametrize("target", [["out.zarr"], ["--in-place"]], ids=str)
def test_a_plates_metadata_is_not_read_for_each_image(tmp_path, monkeypatch, target):
    read, read_file, counts = [], zarr_store.read_file, []
    monkeypatch.setattr(zarr_store, "read_file", lambda path: read.append(path.resolve()) or read_file(path))
    for name, more in (("few", ""), ("many", "234")):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        write_plate(plate := tmp_path / name / "in.zarr")
        for field in more:
            shutil.copytree(plate / "A/1/0", plate / "A/1" / field)
        made = report("pyramid", "--levels", 2, "in.zarr", *target)
        assert len(made["images"]) == 6 + 2 * len(more)
        counts.append(read.count(plate.resolve() / "zarr.json"))
    assert 0 < counts[0] == counts[1]
