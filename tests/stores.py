"""OME-Zarr stores made and read with zarr-python, for tests of labels, plates and amending in place."""

from typing import NamedTuple

import numpy as np
import zarr

from tests import oracle

TYPES = {"t": "time", "c": "channel"}
COLOURS = [{"label-value": 1, "rgba": [255, 0, 0, 255]}, {"label-value": 2, "rgba": [0, 255, 0, 255]}]
PROPERTIES = [{"label-value": 1, "class": "nucleus"}]


def noise(shape, dtype="u2", seed=0):
    return np.random.default_rng(seed).integers(0, 250, shape).astype(dtype)


def segments(shape, dtype="u1", seed=1):
    return np.random.default_rng(seed).integers(0, 4, shape).astype(dtype)


def write_group(path, version, others=None, **ome):
    group = zarr.open_group(path, mode="a", zarr_format=2 if version == "0.4" else 3)
    group.attrs.update((others or {}) | (ome if version == "0.4" else {"ome": {"version": version, **ome}}))
    return group


def write_image(
    path, levels, axes, version="0.5", *, names=None, scale=None, shift=None, unit="micrometer", **more
):
    """`levels` is an array or several. Each halves y and x."""
    levels = [levels] if isinstance(levels, np.ndarray) else levels
    names, own = (
        names or [str(at) for at in range(len(levels))],
        {"version": version} if version == "0.4" else {},
    )
    scale, shift = np.array(scale or [1.0] * len(axes)), np.array(shift or [0.0] * len(axes))
    datasets = []
    for at, name in enumerate(names):
        size = scale * [2**at if letter in "yx" else 1 for letter in axes]
        steps = [
            {"type": "scale", "scale": size.tolist()},
            {"type": "translation", "translation": (shift + (size - scale) / 2).tolist()},
        ]
        datasets.append({"path": name, "coordinateTransformations": steps})
    described = [
        {"name": letter, "type": TYPES.get(letter, "space")}
        | ({"unit": unit} if unit and letter in "zyx" else {})
        for letter in axes
    ]
    order = more.pop("order", "C")
    group = write_group(path, version, multiscales=[{**own, "axes": described, "datasets": datasets}], **more)
    for name, level in zip(names, levels, strict=True):
        settings = {"order": order} if version == "0.4" else {"dimension_names": list(axes)}
        group.create_array(name, data=level, chunks=tuple(min(16, each) for each in level.shape), **settings)
    return path


def write_label(image, name, levels, axes, version="0.5", **settings):
    listed = attributes(image / "labels")["labels"] if (image / "labels").exists() else []
    write_group(image / "labels", version, labels=[*listed, name])
    described = {"colors": COLOURS, "properties": PROPERTIES, "source": {"image": "../../"}}
    return write_image(
        image / "labels" / name, levels, axes, version, **settings, **{"image-label": described}
    )


def write_plate(path, version="0.5", shape=(2, 12, 20)):
    """Gives each image's voxels by its path. The first of each well has a label image."""
    wells, own, images = ["A/1", "B/2"], {"version": version} if version == "0.4" else {}, {}
    plate = {
        "name": "Plätzchen",
        "rows": [{"name": "A"}, {"name": "B"}],
        "columns": [{"name": "1"}, {"name": "2"}],
        "wells": [{"path": well, "rowIndex": at, "columnIndex": at} for at, well in enumerate(wells)],
    }
    write_group(path, version, {"operator": "Zoë"}, plate=plate | own)
    for well in wells:
        zarr.open_group(path / well[0], mode="a", zarr_format=2 if version == "0.4" else 3)
        write_group(path / well, version, well={"images": [{"path": "0"}, {"path": "1"}], **own})
        for field in "01":
            images[f"{well}/{field}"] = values = noise(shape, seed=len(images))
            write_image(path / well / field, values, "cyx", version)
        images[f"{well}/0/labels/cells"] = values = segments((1, *shape[1:]), seed=len(images))
        write_label(path / well / "0", "cells", values, "cyx", version)
    return images


def attributes(path, **opening):
    stated = dict(zarr.open_group(path, mode="r", **opening).attrs)
    return stated | stated.pop("ome", {})


class Level(NamedTuple):
    name: str
    values: np.ndarray
    scale: dict
    shift: dict


def read_levels(path, inside="", **opening):
    group = zarr.open_group(path, mode="r", **opening)
    group = group[inside] if inside else group
    (multiscale,) = group.attrs.get("ome", group.attrs)["multiscales"]
    letters = [axis["name"] for axis in multiscale["axes"]]
    levels = []
    for dataset in multiscale["datasets"]:
        steps = {step["type"]: step[step["type"]] for step in dataset["coordinateTransformations"]}
        scale, shift = (dict(zip(letters, steps[kind], strict=True)) for kind in ("scale", "translation"))
        levels.append(Level(dataset["path"], group[dataset["path"]][...], scale, shift))
    return levels


def assert_pooled(result, values, factors, method):
    oracle.assert_matches(result, oracle.pool(values, oracle.by_factor(values.shape, factors), method))


def assert_overlay(image, label):
    for ours, theirs in zip(read_levels(label), read_levels(image), strict=True):
        for letter in ours.scale.keys() & set("zyx"):
            assert (ours.scale[letter], ours.shift[letter]) == (theirs.scale[letter], theirs.shift[letter])
