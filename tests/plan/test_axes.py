"""Axes are assumed only where the shape leaves no doubt."""

import numpy as np
import pytest
import tifffile

import poolcli
from tests.command import invoke, report


@pytest.mark.parametrize(
    ("shape", "factor", "readings"),
    [
        ((4, 240, 240, 155), 2, ("czyx", "zyxc")),
        ((2, 1, 32, 32, 32), 2, ("nczyx", "nzyxc")),
        ((64, 3, 32, 32), (2, 2), ("ncyx", "nyxc")),
        ((200, 200, 3), 2, ("yxc", "zyx")),
        ((17, 17, 4), 2, ("yxc", "zyx")),
    ],
)
def test_a_doubtful_shape_is_refused_with_both_readings(shape, factor, readings):
    with pytest.raises(poolcli.DataError) as caught:
        poolcli.explain(shape, "avg", factor=factor)
    for axes in readings:
        assert f'axes="{axes}"' in str(caught.value)
        halved = [
            -(-length // 2) if letter in "xyz" else length for letter, length in zip(axes, shape, strict=True)
        ]
        assert poolcli.explain(shape, "avg", factor=factor, axes=axes)["output"]["shape"] == halved
    for settled in ({"channel_axis": -1}, {"preset": "torch"}):
        if len(shape) > 3:
            assert poolcli.explain(shape, "avg", factor=factor, **settled)["status"] == "planned"


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((240, 240, 155, 4), "zyxc"),
        ((8, 9, 9, 8), "zyxc"),
        ((1, 32, 8, 8, 32), "nzyxc"),
        ((16, 200, 3), "zyx"),
    ],
)
def test_a_plain_shape_draws_no_word(shape, axes):
    planned = poolcli.explain(shape, "avg", factor=2)
    assert (planned["input"]["axes"], planned["warnings"]) == (axes, [])


def test_info_describes_what_pooling_refuses(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((2, 8, 8, 8)))
    assert report("info", tmp_path / "a.npy")["axes_assumed"]


@pytest.mark.parametrize(
    "named",
    [
        {"factor": {"x": 2, "y": 2, "z": 1}},
        {"kernel": 2, "stride": "x=2"},
        {"factor": "x=2", "channel_axis": 1},
    ],
)
def test_names_need_axes_unless_the_array_is_in_c_order(tmp_path, named):
    x = np.zeros((8, 8, 6), order="F")
    np.save(tmp_path / "f.npy", x)
    for call in (lambda: poolcli.pool(x, **named), lambda: poolcli.explain(tmp_path / "f.npy", **named)):
        with pytest.raises(poolcli.DataError, match=r'axes="x\w+" or axes="\w+x"'):
            call()
    assert poolcli.pool(x.copy(), **named).shape[-1] == 3
    assert poolcli.pool(x, factor={"x": 2, "y": 2, "z": 1}, axes="xyz").shape == (4, 4, 6)


@pytest.mark.parametrize(
    "flags", [["--preset", "torch", "--dims", 3], ["--channel-axis", -1], ["--preset", "matconvnet"]]
)
@pytest.mark.parametrize("axes", ["ZCYX", "TZYX"])
def test_no_choice_by_place_pools_time_or_channels(tmp_path, flags, axes):
    tifffile.imwrite(
        path := tmp_path / "a.tif", np.zeros((4, 2, 8, 8), "u1"), imagej=True, metadata={"axes": axes}
    )
    call = ["max", "--factor", 2, *flags, "--explain", path]
    if (flags[1], axes) == ("torch", "TZYX"):
        assert report(*call)["output"]["shape"] == [4, 1, 4, 4]
    else:
        assert f"--axes {axes.lower()}" in invoke(*call, status=1).stderr
