"""Stores that the commands write, as yaozarrs, ngff-zarr and ome-zarr-py see them."""

import warnings

import ngff_zarr
import nibabel
import numpy as np
import pytest
import tifffile
import yaozarrs
import zarr
from ome_zarr import format as ome_format
from ome_zarr import writer
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader

from tests import oracle
from tests.command import invoke, report

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning:ome_zarr")]

RNG = np.random.default_rng(21)
IMAGE = RNG.integers(100, 4000, (2, 4, 24, 32), "u2")
CELLS = RNG.integers(0, 4, (1, 6, 8), "u1").repeat(4, 0).repeat(4, 1).repeat(4, 2)
AXES = [
    {"name": "c", "type": "channel"},
    *({"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"),
]
SCALE = [1, 0.5, 0.5, 0.5]
CHANNELS = [
    {"label": "DAPI", "color": "0000FF", "window": {"min": 0, "max": 4095, "start": 150, "end": 3000}},
    {"label": "GFP", "color": "00FF00", "window": {"min": 0, "max": 4095, "start": 200, "end": 900}},
]
PYRAMID = ["pyramid", "--method", "avg", "--levels", 3]


@pytest.fixture(params=["0.4", "0.5"])
def version(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return request.param


def means(values):
    """Three levels, each from the finest."""
    grids = (oracle.by_factor(values.shape, (1,) * (values.ndim - 3) + (factor,) * 3) for factor in (1, 2, 4))
    return [oracle.fast_pool(values, grid, "avg").astype(values.dtype) for grid in grids]


CELL_LEVELS = [CELLS[::step, ::step, ::step] for step in (1, 2, 4)]


def new_store(path, version):
    """A group for ome-zarr-py's writer, and the format to give that."""
    form = ome_format.FormatV04() if version == "0.4" else ome_format.FormatV05()
    return zarr.create_group(path, zarr_format=form.zarr_format), form


def write_image(group, form, values=IMAGE, with_labels=True):
    def placed(ndim):
        scale = [[{"type": "scale", "scale": SCALE[-ndim:]}]]
        return {"fmt": form, "axes": AXES[-ndim:], "coordinate_transformations": scale}

    writer.write_multiscale([values], group, **placed(4))
    writer.add_metadata(group, {"omero": {"channels": CHANNELS}}, form)
    if with_labels:
        label = {
            "colors": [{"label-value": 1, "rgba": [255, 0, 0, 255]}],
            "properties": [{"label-value": 1, "class": "neuron"}],
        }
        writer.write_multiscale_labels([CELLS], group, "cells", label_metadata=label, **placed(3))


def validate(path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yaozarrs.validate_zarr_store(path)


def read(path, version, levels):
    """ome-zarr-py's nodes, the image first, once both readers have found these levels in it."""
    location = parse_url(path)
    assert location.version == version
    nodes = list(Reader(location)())
    images = ngff_zarr.from_ngff_zarr(path).images
    for lazy, image, expected in zip(nodes[0].data, images, levels, strict=True):
        np.testing.assert_array_equal(lazy.compute(), expected, strict=True)
        np.testing.assert_array_equal(image.data.compute(), expected, strict=True)
    return nodes


def assert_channels(node):
    assert node.metadata["channel_names"] == ["DAPI", "GFP"]
    assert [end for _, end in node.metadata["colormap"]] == [[0, 0, 1], [0, 1, 0]]
    assert node.metadata["contrast_limits"] == [[150, 3000], [200, 900]]


def found_labels(path, nodes, levels, name="cells"):
    """The node of a label image, which has these levels and lies on the image at each of them."""
    (node,) = (each for each in nodes if each.data and each.metadata["name"] == name)
    assert "color" in node.metadata  # It is taken for labels.
    for lazy, expected in zip(node.data, levels, strict=True):
        np.testing.assert_array_equal(lazy.compute().reshape(expected.shape), expected)
    images, labels = (ngff_zarr.from_ngff_zarr(each).images for each in (path, f"{path}/labels/{name}"))
    for image, label in zip(images, labels, strict=True):
        for axis in "zyx":
            assert (label.scale[axis], label.translation[axis]) == (
                image.scale[axis],
                image.translation[axis],
            )
    return node


def assert_whole(path, version, levels, label_levels):
    """That the image of `write_image` has all that it had."""
    nodes = read(path, version, levels)
    assert_channels(nodes[0])
    cells = found_labels(path, nodes, label_levels)
    assert cells.metadata["color"] == {1: [1, 0, 0, 1]}
    assert cells.metadata["properties"] == {1: {"class": "neuron"}}


def save_imagej(path):
    ramps = [np.outer(colour, range(256)).astype("u1") for colour in ([0, 0, 1], [0, 1, 0])]
    fields = {
        "axes": "ZCYX",
        "mode": "composite",
        "unit": "um",
        "spacing": 0.5,
        "Labels": ["DAPI", "GFP"] * 4,
    }
    fields |= {"LUTs": ramps, "Ranges": (150, 3000, 200, 900)}
    tifffile.imwrite(path, IMAGE.swapaxes(0, 1), imagej=True, resolution=(2, 2), metadata=fields)


def test_a_pyramid_of_an_imagej_file(version):
    save_imagej("in.tif")
    invoke(*PYRAMID, "--ngff", version, "in.tif", "out.zarr")
    validate("out.zarr")
    (node,) = read("out.zarr", version, means(IMAGE))
    assert_channels(node)
    coarsest = ngff_zarr.from_ngff_zarr("out.zarr").images[-1]
    assert (coarsest.scale["x"], coarsest.translation["x"], coarsest.axes_units["x"]) == (
        2,
        0.75,
        "micrometer",
    )


def test_one_channel_keeps_its_colour(version):
    save_imagej("in.tif")
    invoke("convert", "--region", "c=1", "--ngff", version, "in.tif", "out.zarr")
    validate("out.zarr")
    (node,) = read("out.zarr", version, [IMAGE[1:]])
    assert node.metadata["colormap"] == [[[0, 0, 0], [0, 1, 0]]]


def test_a_scan_opens_in_grey_at_its_own_range(version):
    nibabel.save(nibabel.Nifti1Image(IMAGE[0].T, np.diag([-2, 2, 2, 1])), "in.nii")
    invoke(*PYRAMID, "--ngff", version, "in.nii", "out.zarr")
    validate("out.zarr")
    (node,) = read("out.zarr", version, means(IMAGE[0]))
    assert node.metadata["colormap"] == [[[0, 0, 0], [1, 1, 1]]]
    assert node.metadata["contrast_limits"] == [[IMAGE[0].min(), IMAGE[0].max()]]


def test_rgb_opens_in_its_own_colours(version):
    values = RNG.integers(20, 200, (24, 32, 3), "u1")
    tifffile.imwrite("in.tif", values, photometric="rgb")
    invoke("convert", "--ngff", version, "in.tif", "out.zarr")
    validate("out.zarr")
    (node,) = read("out.zarr", version, [np.moveaxis(values, -1, 0)])
    assert [end for _, end in node.metadata["colormap"]] == np.eye(3).tolist()
    assert node.metadata["contrast_limits"] == [[0, 255]] * 3


def test_labels_from_files(version):
    save_imagej("in.tif")
    np.save("cells.npy", CELLS)
    tifffile.imwrite("nuclei.tif", CELLS // 2, photometric="minisblack")
    labels = ["--labels", "cells=cells.npy", "--labels", "nuclei=nuclei.tif"]
    invoke(*PYRAMID, *labels, "--ngff", version, "in.tif", "out.zarr")
    validate("out.zarr")
    nodes = read("out.zarr", version, means(IMAGE))
    assert_channels(nodes[0])
    found_labels("out.zarr", nodes, CELL_LEVELS)
    found_labels("out.zarr", nodes, [each // 2 for each in CELL_LEVELS], "nuclei")


@pytest.mark.parametrize(
    ("command", "levels"),
    [(PYRAMID, slice(3)), (["avg", "--factor", 2], slice(1, 2)), (["convert"], slice(1))],
)
def test_labels_go_along(version, command, levels):
    write_image(*new_store("in.zarr", version))
    assert report(*command, "in.zarr", "out.zarr")["warnings"] == []
    validate("out.zarr")
    assert_whole("out.zarr", version, means(IMAGE)[levels], CELL_LEVELS[levels])


def test_labels_change_version_with_their_image(version):
    write_image(*new_store("in.zarr", "0.4" if version == "0.5" else "0.5"))
    invoke(*PYRAMID, "--ngff", version, "in.zarr", "out.zarr")
    validate("out.zarr")
    assert_whole("out.zarr", version, means(IMAGE), CELL_LEVELS)


def test_levels_added_in_place(version):
    write_image(*new_store("in.zarr", version))
    invoke(*PYRAMID, "--in-place", "in.zarr")
    validate("in.zarr")
    assert_whole("in.zarr", version, means(IMAGE), CELL_LEVELS)
    invoke("pyramid", "--method", "avg", "--levels", 2, "--in-place", "--force", "in.zarr")
    validate("in.zarr")
    assert_whole("in.zarr", version, means(IMAGE)[:2], CELL_LEVELS[:2])


@pytest.mark.parametrize("in_place", [False, True])
def test_a_plate(version, in_place):
    root, form = new_store("in.zarr", version)
    wells = {"A/1": IMAGE, "A/2": IMAGE // 2}
    writer.write_plate_metadata(root, ["A"], ["1", "2"], list(wells), form, name="screen")
    for name, values in wells.items():
        writer.write_well_metadata(well := root.require_group(name), ["0"], form)
        write_image(well.create_group("0"), form, values)
    path = "in.zarr" if in_place else "out.zarr"
    invoke(*PYRAMID, *(["--in-place"] if in_place else ["in.zarr"]), path)
    validate(path)
    for name, values in wells.items():
        assert_whole(f"{path}/{name}/0", version, means(values), CELL_LEVELS)
    plate = next(iter(Reader(parse_url(path))()))
    assert_channels(plate)
    for lazy, *parts in zip(plate.data, *map(means, wells.values()), strict=True):
        np.testing.assert_array_equal(lazy.compute(), np.concatenate(parts, -1))
    assert [well.path for well in ngff_zarr.from_hcs_zarr(path).metadata.wells] == list(wells)
