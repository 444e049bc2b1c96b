"""Free attributes: conventions fill the model, and the rest is judged by its whole name."""

import math
from dataclasses import replace

import numpy as np
import pytest

from poolcli.formats.attributes import attributes_for, grid_attributes, with_attributes
from poolcli.model.geometry import Geometry, IndexMap, Placement
from poolcli.model.volume import Volume


def read(attributes, shape=(4, 8, 8), dtype="i2"):
    return with_attributes(Volume.plain(shape, np.dtype(dtype)), attributes)


def halved(volume, factors=(2, 2, 2)):
    volume = replace(volume, axes=volume.axes or "zyx")
    shape = tuple(length // factor for length, factor in zip(volume.shape, factors, strict=True))
    return volume.resampled(shape, [IndexMap(factor, (factor - 1) / 2) for factor in factors])


def test_attributes_are_judged_by_their_whole_name():
    own = {"max_laser_power_mW": 5, "camera_offset": 100, "mineralization_stage": "late", "laser_max": 1}
    stale = {"min": 0, "Max": 9, "shape": [4, 8, 8], "origin": [1, 2, 3], "bounding_box": [0, 8], "md5": "f"}
    quantity = {"units": "K", "contrast_limits": [0, 9], "valid_range": [0, 9]}
    volume = read(own | stale | quantity)
    assert set(volume.metadata) == {*own, *stale, *quantity}
    written, kept = attributes_for(halved(volume))
    assert written == own | quantity
    assert kept & set(volume.metadata) == set(written)
    assert attributes_for(halved(volume).as_other_quantity())[0] == own


def test_cf_scaling_and_fill():
    stated = {"scale_factor": 0.01, "add_offset": 5.0, "_FillValue": -9999, "valid_range": [0, 500]}
    volume = read(stated | {"missing_value": [-9999]})
    assert (volume.scaling, volume.fill) == ((0.01, 5), -9999)
    assert attributes_for(halved(volume))[0] == stated
    written, kept = attributes_for(replace(volume, scaling=None, fill=None))
    assert written == {}
    assert "valid_range" not in kept


def test_fill_values_as_xarray_spells_them():
    volume = read({"_FillValue": "AAAAAICHw8A="}, dtype="f4")
    assert volume.fill == -9999
    assert attributes_for(volume, base64_fill=True)[0] == {"_FillValue": "AAAAAICHw8A="}
    assert math.isnan(read({"_FillValue": "NaN"}, dtype="f4").fill)
    assert read({"_FillValue": math.nan, "missing_value": 1e20}, dtype="f4").fill == float(np.float32(1e20))
    assert read({"_FillValue": -1}, dtype="u1").fill is None


COSEM = {"axes": ["z", "y", "x"], "units": ["nm"] * 3}


@pytest.mark.parametrize(
    ("stated", "unit", "centres", "restated"),
    [
        ({"resolution": [40, 4, 2], "offset": [80, 8, 0]}, "nm", [100, 10, 1], {"resolution": [40, 8, 4]}),
        ({"resolution": [40, 4, 2]}, "nm", [20, 2, 1], {"resolution": [40, 8, 4]}),
        ({"voxel_size": [40, 4, 2], "units": ["um"] * 3}, "um", [None] * 3, {"voxel_size": [40, 8, 4]}),
        ({"element_size_um": [40, 4, 2]}, "um", [None] * 3, {"element_size_um": [40, 8, 4]}),
        (
            {"pixelResolution": {"dimensions": [2, 4, 40], "unit": "nm"}},
            "nm",
            [None] * 3,
            {"pixelResolution": {"dimensions": [4, 8, 40], "unit": "nm"}},
        ),
        (
            {"transform": COSEM | {"scale": [40, 4, 2], "translate": [1, 2, 3]}},
            "nm",
            [1, 2, 3],
            {"transform": COSEM | {"scale": [40, 8, 4], "translate": [1, 4, 4]}},
        ),
    ],
)
def test_grid_conventions_are_used_and_brought_up_to_date(stated, unit, centres, restated):
    volume = read(stated)
    assert [each.spacing for each in volume.geometry.placements] == [40, 4, 2]
    assert [each.origin for each in volume.geometry.placements] == centres
    assert volume.geometry.unit == unit
    assert set(volume.metadata) <= {"voxel size", "position"}
    assert grid_attributes(halved(volume, (1, 2, 2))) == stated | restated


def test_a_grid_that_no_longer_starts_at_zero_gets_an_offset():
    cropped = read({"resolution": [40, 4, 4]}).resampled((2, 8, 8), [IndexMap(1, 2), IndexMap(), IndexMap()])
    assert grid_attributes(cropped) == {"resolution": [40, 4, 4], "offset": [80, 0, 0]}


@pytest.mark.parametrize(
    ("stated", "shape", "axes"),
    [
        ({"resolution": [40, 4, 4]}, (3, 4, 8, 8), "czyx"),
        ({"resolution": [40, 4, 4]}, (30, 40, 40, 6), "zyxc"),
        ({"voxel_size": [3, 3, 3]}, (64, 64, 30, 200), ""),
        ({"voxel_size": [40, 4, 4], "offset": [0, 0, 0]}, (96, 32, 32, 32), "czyx"),
        ({"voxel_size": [40, 4, 4], "offset": [0, 0, 0]}, (32, 32, 32, 3), "zyxc"),
        ({"resolution": [4, 4]}, (100, 64, 64), ""),
        ({"resolution": [4, 4]}, (10, 64, 64), ""),
        ({"resolution": [4, 4], "offset": [0, 0]}, (10, 64, 64), "cyx"),
    ],
)
def test_channels_are_assumed_only_where_the_convention_has_them(stated, shape, axes):
    assert read(stated, shape).axes == axes


def test_a_size_of_zero_is_unknown():
    assert [each.spacing for each in read({"element_size_um": [0, 2, 2]}).geometry.placements] == [None, 2, 2]


def test_the_resolution_belongs_to_the_spatial_axes():
    named = read({"voxel_size": [4, 4, 40], "axis_names": ["c^", "x", "y", "z"]}, (3, 8, 8, 2))
    assert (named.axes, named.axes_assumed, named.placement("z").spacing) == ("cxyz", False, 40)


def test_known_geometry_is_not_overruled():
    known = Geometry((Placement(1.0, 0.0),) * 3, "mm")
    volume = replace(Volume.plain((4, 8, 8), np.dtype("u1")), axes="zyx", geometry=known)
    volume = with_attributes(volume, {"resolution": [40, 4, 4], "offset": [1, 1, 1]})
    assert volume.geometry == known
    assert attributes_for(halved(volume))[0] == {"resolution": [80, 8, 8]}
    assert attributes_for(halved(volume, (1, 2, 2)))[0] == {}


def test_an_attribute_is_not_taken_for_the_fact_of_its_name():
    volume = read({"orientation": "sagittal"})
    written, kept = attributes_for(volume)
    assert (volume.metadata, written) == (("orientation (attribute)",), {"orientation": "sagittal"})
    assert kept >= set(volume.metadata)


def test_a_printers_resolution_is_no_voxel_size():
    volume = read({"resolution": [300, 300], "resolution_unit": "dpi"}, (8, 8))
    assert volume.geometry == Geometry.unknown(2)


def test_an_n5_level_lies_within_its_full_resolution():
    volume = read({"pixelResolution": [4, 4, 40], "downsamplingFactors": [2, 2, 1]})
    assert volume.geometry.placements == (Placement(40, 0), Placement(8, 2), Placement(8, 2))


def test_funlib_counts_time_among_its_sizes():
    stated = {"voxel_size": [5, 4, 4], "offset": [10, 8, 8], "axis_names": ["t", "y", "x"]}
    stated["types"] = ["time", "space", "space"]
    assert grid_attributes(halved(read(stated), (1, 2, 2))) == stated | {"voxel_size": [5, 8, 8]}
