"""OME-Zarr through the command, and pyramids."""

import json
import shutil
import tracemalloc
import warnings

import ngff_zarr
import nibabel
import numpy as np
import pytest
import tensorstore
import tifffile
import yaozarrs
import zarr

import poolcli
from poolcli.formats.zarr.writing import ZarrSink
from tests import oracle
from tests.command import invoke, report

VALUES = np.random.default_rng(5).integers(0, 60000, (9, 21, 26), "u2")


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("in.npy", VALUES)


def metadata(path):
    attributes = zarr.open_group(path, mode="r").attrs.asdict()
    return attributes.get("ome", attributes)


def levels(path="out.zarr"):
    """Each level as ngff-zarr sees it, once the validator has passed the store and three readers agree."""
    with warnings.catch_warnings(action="error", category=UserWarning):
        yaozarrs.validate_zarr_store(path)
    group, images = zarr.open_group(path, mode="r"), ngff_zarr.from_ngff_zarr(path).images
    driver = "zarr3" if group.metadata.zarr_format == 3 else "zarr"
    for index, image in enumerate(images):
        image.data = np.asarray(image.data)
        opened = tensorstore.open(
            {"driver": driver, "kvstore": {"driver": "file", "path": f"{path}/{index}/"}}
        )
        for other in (group[str(index)][...], opened.result().read().result()):
            np.testing.assert_array_equal(other, image.data, strict=True)
    return images


def pooled(values, factors, method="avg"):
    return oracle.fast_pool(values, oracle.by_factor(values.shape, factors), method).astype(values.dtype)


def assert_pyramid(base, factors, count):
    images = levels()
    assert len(images) == count
    np.testing.assert_array_equal(images[0].data, base, strict=True)
    for number, image in enumerate(images):
        expected = pooled(base, [factor**number for factor in factors])
        np.testing.assert_allclose(image.data, expected, rtol=1e-6, strict=True)


def image_store(path, shape, dtype="u2", chunks=(4, 8, 8), data=None, scale=None, **more):
    """An OME-Zarr 0.5 image, as zarr-python writes it."""
    names = list("tczyx"[-len(shape) :])
    kinds = {"t": {"type": "time", "unit": "second"}, "c": {"type": "channel"}}
    axes = [{"name": name, **kinds.get(name, {"type": "space", "unit": "micrometer"})} for name in names]
    transforms = [{"type": "scale", "scale": scale or [1.0] * len(shape)}]
    multiscale = {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": transforms}]}
    group = zarr.create_group(
        path, attributes={"ome": {"version": "0.5", "multiscales": [multiscale], **more}}
    )
    array = group.create_array("0", shape=shape, dtype=dtype, chunks=chunks, dimension_names=names)
    if data is not None:
        array[...] = data


def test_the_corpus(corpus):
    entries = [
        each for each in json.loads((corpus / "manifest.json").read_text()) if each["format"] == "ome-zarr"
    ]
    assert entries
    for entry in entries:
        path, axes = corpus / entry["path"], entry["axes"]
        values = zarr.open_array(path / entry["dataset"], mode="r")[...]
        factors = [
            2 if letter in "xyz" and length > 1 else 1
            for letter, length in zip(axes, values.shape, strict=True)
        ]
        invoke("avg", "--factor", 2, path, "out.zarr")
        (image,) = levels()
        np.testing.assert_allclose(image.data, pooled(values, factors), rtol=1e-6, strict=True)
        starts = entry.get("translation") or [0] * len(axes)
        for letter, factor, size, start in zip(axes, factors, entry["voxel_size"], starts, strict=True):
            assert image.scale[letter] == pytest.approx(size * factor)
            assert image.translation[letter] == pytest.approx(start + size * (factor - 1) / 2)
        shutil.rmtree("out.zarr")
        invoke("pyramid", "--method", "avg", "--factor", 2, "--levels", 3, path, "out.zarr")
        assert_pyramid(values, factors, 3)
        shutil.rmtree("out.zarr")


@pytest.mark.parametrize(
    "options",
    [["--ngff", "0.4"], ["--factor", 3, 2, 1, "--chunks", 4, "--shards", 8]],
    ids=["automatic", "given"],
)
def test_voxels_hold_their_own_position_at_every_level(options):
    affine = np.array([[0.5, 0, 0, -7], [0, 0.75, 0, 11], [0, 0, 2, 3.5], [0, 0, 0, 1]])
    # Whole windows only, since a partial one's mean is off its centre. Time point i holds coordinate i.
    world = nibabel.affines.apply_affine(affine, np.moveaxis(np.indices((216, 16, 8)), 0, -1))
    image = nibabel.Nifti1Image(world.astype("f4"), affine)
    image.header.set_xyzt_units("mm", "sec")
    nibabel.save(image, "in.nii")
    invoke("pyramid", "--method", "avg", "--levels", 4, *options, "in.nii", "out.zarr")
    images = levels()
    assert len({image.data.shape for image in images}) == 4
    for image in images:
        assert image.axes_units["x"] == "millimeter"
        for time, letter in enumerate("xyz"):
            index = np.indices(image.data.shape)[list(image.dims).index(letter), time]
            np.testing.assert_allclose(
                image.data[time], image.translation[letter] + image.scale[letter] * index
            )


@pytest.mark.parametrize("affine", [None, np.diag([-2.0, 2, 2, 1])], ids=["unknown", "flipped"])
def test_levels_overlay_each_other_whatever_the_world_position(affine):
    name = "in.npy"
    if affine is not None:
        nibabel.save(nibabel.Nifti1Image(VALUES, affine), name := "in.nii")
    assert report("pyramid", "--levels", 3, name, "out.zarr")["metadata_dropped"] == []
    first, *others = levels()
    for factor, image in zip((2, 4), others, strict=True):
        for letter, size in first.scale.items():
            assert image.scale[letter] == size * factor
            assert image.translation[letter] == first.translation[letter] + size * (factor - 1) / 2


@pytest.mark.parametrize("method", ["max", "min", "median", "mode"])
def test_each_level_is_what_factor_gives_on_the_one_before(method):
    np.save("in.npy", VALUES % 5)
    options = ["--method", method, "--factor", "z=1,y=2,x=3"]
    invoke("pyramid", *options, "--levels", 3, "in.npy", "out.zarr")
    images = levels()
    np.testing.assert_array_equal(images[0].data, VALUES % 5)
    oracle.assert_matches(
        images[1].data, oracle.pool(VALUES % 5, oracle.by_factor(VALUES.shape, (1, 2, 3)), method)
    )
    invoke("pool", *options, "--dataset", 1, "out.zarr", "next.zarr")
    (expected,) = levels("next.zarr")
    np.testing.assert_array_equal(images[2].data, expected.data, strict=True)
    assert (images[2].scale, images[2].translation) == (expected.scale, expected.translation)


@pytest.mark.parametrize(
    ("shape", "options", "shapes"),
    [
        ((256, 256, 256), [], []),
        ((3, 257, 100), [], [(2, 129, 50)]),
        ((1, 600, 600), [], [(1, 300, 300), (1, 150, 150)]),
        ((100, 2000, 2000), ["--spacing", 2, 0.5, 0.5], [(100, 1000, 1000), (100, 500, 500), (50, 250, 250)]),
        ((100, 600, 600), ["--spacing", 0.19, 0.1, 0.1], [(50, 300, 300), (25, 150, 150)]),
        ((1, 300, 300), ["--spacing", 0.1, 1, 1], [(1, 150, 150)]),
        ((2, 300, 300), ["--spacing", 0.1, 1, 1], [(1, 300, 300), (1, 150, 150)]),
        ((900, 300, 300), ["--factor", "y=2,x=2"], [(900, 150, 150)]),
        ((900, 300, 300), ["--axes", "tyx"], [(900, 150, 150)]),
        ((900, 900, 900), ["--factor", 3], [(300, 300, 300), (100, 100, 100)]),
        ((900, 900, 900), ["--levels", 1], []),
        ((4, 2, 8), ["--levels", 4], [(2, 1, 4), (1, 1, 2), (1, 1, 1)]),
    ],
)
def test_factors_and_the_number_of_levels(shape, options, shapes):
    zarr.create_array("in.zarr", shape=shape, dtype="u2", chunks=(8, 64, 64))
    planned = report("pyramid", "--explain", *options, "in.zarr", "out.zarr")["levels"]
    assert [tuple(level["shape"]) for level in planned] == [shape, *shapes]
    assert [level["bytes"] for level in planned] == [2 * np.prod(each) for each in (shape, *shapes)]


def test_explain_lists_the_levels_that_the_run_writes():
    arguments = ["pyramid", "--levels", 3, "--spacing", 2, 0.5, 0.5, "--unit", "um", "in.npy", "out.zarr"]
    shown = invoke(*arguments, "--explain").stdout
    assert all(text in shown for text in ("9 x 11 x 13", "2 x 1 x 1 um", "9 x 6 x 7", "756 B"))
    assert report(*arguments, "--explain") | {"status": "written"} == report(*arguments)


@pytest.mark.parametrize(
    ("arguments", "status", "advice"),
    [
        (["--levels", 7, "in.npy", "out.zarr"], 1, "--levels 6 or fewer"),
        (["--levels", 0, "in.npy", "out.zarr"], 2, "--levels"),
        (["--method", "sum", "in.npy", "out.zarr"], 2, "mode"),
        (["in.npy", "out.nii"], 2, ".zarr"),
    ],
)
def test_refusals(tmp_path, arguments, status, advice):
    assert advice in " ".join(invoke("pyramid", *arguments, status=status).stderr.split())
    assert [path.name for path in tmp_path.iterdir()] == ["in.npy"]


@pytest.mark.parametrize("ngff", ["0.4", "0.5"])
def test_declared_labels_give_a_label_image_by_mode(ngff):
    ids = VALUES % 3 * 100
    colours = {"colors": [{"label-value": 100, "rgba": [255, 0, 0, 255]}]}
    image_store("in.zarr", ids.shape, data=ids, **{"image-label": colours})
    assert report("pyramid", "--levels", 2, "--ngff", ngff, "in.zarr", "out.zarr")["method"] == "mode"
    oracle.assert_matches(levels()[1].data, oracle.pool(ids, oracle.by_factor(ids.shape, (2, 2, 2)), "mode"))
    assert metadata("out.zarr")["image-label"] == {"version": ngff, **colours}
    mixing = ["pyramid", "--method", "avg", "--levels", 2, "in.zarr", "mixed.zarr"]
    assert "Use mode" in invoke(*mixing, status=1).stderr
    invoke(*mixing, "--dtype", "float32")
    assert "image-label" not in metadata("mixed.zarr")


def test_channel_names_and_units_carry_over():
    values = np.stack([np.stack([VALUES, VALUES // 2], 1)] * 2)
    sizes = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 2.0, "TimeIncrement": 3.0}
    described = {"axes": "TZCYX", "Channel": {"Name": ["DAPI", "GFP"]}, **sizes}
    tifffile.imwrite("in.ome.tif", values, metadata=described, photometric="minisblack")
    assert len(poolcli.pyramid("in.ome.tif", "out.zarr", levels=3)["levels"]) == 3
    assert_pyramid(values.swapaxes(1, 2), (1, 1, 1, 2, 2), 3)
    top = levels()[2]
    assert top.scale == {"t": 3, "c": 1, "z": 2, "y": 2, "x": 2}
    assert [top.axes_units[letter] for letter in "tzyx"] == ["second", *["micrometer"] * 3]
    assert [channel["label"] for channel in metadata("out.zarr")["omero"]["channels"]] == ["DAPI", "GFP"]


@pytest.mark.parametrize(("command", "end"), [("pyramid", 900), ("avg", 900), ("sum", 1)])
def test_a_display_range_holds_only_for_the_same_quantity(command, end):
    channel = {"color": "FFFFFF", "window": {"min": 0, "max": 1000, "start": 5, "end": 900}}
    image_store("in.zarr", VALUES.shape, "f4", omero={"channels": [channel]})
    invoke(command, "--factor", 2, "in.zarr", "out.zarr")
    assert metadata("out.zarr")["omero"]["channels"][0]["window"]["end"] == end


def test_a_scaled_nifti_becomes_float32():
    image = nibabel.Nifti1Image((VALUES // 2).astype("i2").T, np.eye(4))
    image.header.set_slope_inter(-0.5, 20000)
    nibabel.save(image, "in.nii.gz")
    invoke("pyramid", "--levels", 3, "in.nii.gz", "out.zarr")
    assert_pyramid(nibabel.load("in.nii.gz").get_fdata(dtype="f4").T, (2, 2, 2), 3)


def test_bool_stays_unless_it_is_averaged():
    np.save("in.npy", mask := VALUES > 50000)
    invoke("pyramid", "--method", "avg", "--levels", 2, "in.npy", "out.zarr")
    assert_pyramid(mask.astype("f4"), (2, 2, 2), 2)
    invoke("pyramid", "--method", "max", "--levels", 2, "-f", "in.npy", "out.zarr")
    np.testing.assert_array_equal(levels()[1].data, pooled(mask, (2, 2, 2), "max"), strict=True)


def test_rgb_becomes_three_channels():
    tifffile.imwrite("in.tif", np.moveaxis(VALUES[:3], 0, -1), photometric="rgb")
    invoke("pyramid", "--levels", 3, "in.tif", "out.zarr")
    assert_pyramid(VALUES[:3], (1, 2, 2), 3)
    assert [each["color"] for each in metadata("out.zarr")["omero"]["channels"]] == [
        "FF0000",
        "00FF00",
        "0000FF",
    ]


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (VALUES[0], VALUES[0]),
        (VALUES[0, 0], VALUES[0, :1]),
        (np.asfortranarray(VALUES).astype(">u2"), VALUES.T),
        (np.stack([VALUES, VALUES // 3], -1), np.stack([VALUES, VALUES // 3])),
    ],
    ids=["2-D", "1-D", "Fortran order, big-endian", "channel last"],
)
def test_other_shapes_and_orders(given, stored):
    np.save("in.npy", given)
    invoke("pyramid", "--levels", 3, "in.npy", "out.zarr")
    assert_pyramid(stored, (1, 2, 2, 2)[-stored.ndim :], 3)


def test_a_gzip_plane_larger_than_the_memory():
    values = np.random.default_rng(0).integers(0, 60000, (5, 130, 150), "u2")
    nibabel.save(nibabel.Nifti1Image(values.T, np.eye(4)), "in.nii.gz")
    written = report("pyramid", "--levels", 3, "--memory", "32K", "--chunks", 16, "in.nii.gz", "out.zarr")
    assert written["memory_bytes"] <= 32 * 1024
    assert_pyramid(values, (2, 2, 2), 3)


def test_backward_from_zarr_to_zarr():
    x = VALUES.astype("f4")
    image_store("x.zarr", x.shape, "f4", data=x, scale=[2.0, 0.5, 0.25])
    invoke("avg", "--factor", 2, "x.zarr", "y.zarr")
    invoke("backward", "--method", "avg", "--factor", 2, "x.zarr", "y.zarr", "out.zarr")
    (gradient,) = levels()
    expected = oracle.backward(x, levels("y.zarr")[0].data, oracle.by_factor(x.shape, (2, 2, 2)), "avg")
    np.testing.assert_allclose(gradient.data, expected, rtol=1e-6)
    assert (list(gradient.scale.values()), list(gradient.translation.values())) == ([2, 0.5, 0.25], [0, 0, 0])


@pytest.mark.parametrize("command", [["pyramid"], ["avg", "--factor", 1, "--resume"]])
def test_100_terabytes_are_planned_and_begun_without_listing_blocks(monkeypatch, command):
    image_store("in.zarr", (20_000, 50_000, 50_000), chunks=(64, 64, 64))
    arguments = [*command, "--threads", 1, "in.zarr", "out.zarr"]
    assert report(*arguments, "--explain")["input"]["bytes"] == 10**14

    def stop(self, region, block):
        raise OSError(f"reached the block at {[part.start for part in region]}")

    monkeypatch.setattr(ZarrSink, "encode", stop)
    assert "reached the block at [0, 0, 0]" in " ".join(invoke(*arguments, status=1).stderr.split())
    tracemalloc.start()  # Only now, when nothing is left to import or compile.
    try:
        invoke(*arguments, "--memory", "8M", status=1)
        assert tracemalloc.get_traced_memory()[1] < 16 * 2**20  # Over 10**7 blocks would take far more.
    finally:
        tracemalloc.stop()
