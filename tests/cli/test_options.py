"""How the command line is read: per-axis values, axes, presets and refusals."""

from pathlib import Path

import numpy as np
import pytest

import poolcli
from tests.command import invoke, report

SAMPLES = Path(__file__).parents[2] / "sample_data"


def explained(flags, shape="12 14 16", method="avg"):
    return report(method, *flags.split(), "--explain", "--shape", *shape.split())


def refusal(flags, shape="12 14 16", status=1):
    return invoke(*flags.split(), "--explain", "--shape", *shape.split(), status=status).stderr


@pytest.mark.parametrize(
    "flags",
    [
        *("-k 3 2 4", "-k 3,2,4", "-k 3x2x4", "-k z=3,y=2,x=4", "-k x=4,z=3,y=2", "-k D=3 H=2 W=4"),
        *("--kernel=3 2 4", "-k3 2 4", "-fk 3 2 4", "-k 3, 2, 4"),
    ],
)
def test_every_way_to_type_values(flags):
    assert explained(flags)["kernel"] == [3, 2, 4]


@pytest.mark.parametrize(
    "flags", ["-k 1,1 2 y.npy", "-k 1 1 -- 2 y.npy", "-k 1 1 ./2 y.npy", "2 y.npy -k 1 1"]
)
def test_a_file_may_be_named_by_a_number(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open("2", "wb") as file:
        np.save(file, np.zeros((3, 5)))
    assert "3 x 5" in invoke("max", "--explain", *flags.split()).stdout


@pytest.mark.parametrize(
    ("flags", "shape", "padding", "output"),
    [
        ("-k 3", "9 10", [[0, 0], [0, 0]], [7, 8]),
        ("-k 3 -p 1", "9 10", [[1, 1], [1, 1]], [9, 10]),
        ("-k 1 3 --pad 1", "9 10", [[0, 0], [1, 1]], [9, 10]),
        ("-k 3 -p 1 2", "9 10", [[1, 1], [2, 2]], [9, 12]),
        ("-k 3 -p 0 1 2 0", "9 10", [[0, 1], [2, 0]], [8, 10]),
        ("-k 3 -p x=1:2", "9 10", [[0, 0], [1, 2]], [7, 11]),
        ("-k 4 -s 2 -p SAME", "9 10", [[1, 2], [1, 1]], [5, 5]),
        ("-k 4 -s 2 -p Same-Lower", "9 10", [[2, 1], [1, 1]], [5, 5]),
        ("-k 2 -s 5 -p same", "9 10", [[0, 0], [0, 0]], [2, 2]),
        ("-k 3 --dilation 2 4", "9 10", [[0, 0], [0, 0]], [5, 2]),
        ("-k 2 -s 2 --ceil", "9 10", [[0, 0], [0, 0]], [5, 5]),
        ("-k 2 -s 2 -p 1 --ceil", "9 10", [[1, 1], [1, 1]], [5, 6]),
        ("--factor 2 --no-ceil", "9 10", [[0, 0], [0, 0]], [4, 5]),
        ("--factor 20", "9 10", [[0, 0], [0, 0]], [1, 1]),
        ("--size 4 25", "9 10", None, [4, 25]),
        ("--factor 2.5 0.5", "9 10", None, [4, 20]),
        ("--factor 2.5 --no-ceil", "9 10", None, [3, 4]),
        ("--voxel-size 2mm --spacing 500 3000 --unit um", "9 10", None, [3, 15]),
        ("--voxel-size 2 --size 4 25 --spacing 1", "9 10", None, [4, 25]),
    ],
)
def test_padding_and_output_size(flags, shape, padding, output):
    planned = explained(flags, shape)
    assert (planned["padding"], planned["output"]["shape"]) == (padding, output)


def test_one_factor_leaves_axes_of_length_1_alone():
    planned = explained("--factor 2 --spacing 3 1 1", "1 8 8")
    assert planned["output"]["voxel_size"] == [3, 2, 2]


@pytest.mark.parametrize(
    ("ndim", "one", "two", "three"),
    [
        (1, "x", None, None),
        (2, "yx", "yx", None),
        (3, "zyx", None, "zyx"),
        (4, "zyxc", "nyxc", "zyxc"),
        (5, "nzyxc", "nnyxc", "nzyxc"),
        (6, "nnzyxc", "nnnyxc", "nnzyxc"),
    ],
)
def test_axes_of_an_unlabelled_array(ndim, one, two, three):
    for values, letters in (("2", one), ("2 2", two), ("2 2 2", three)):
        for flags in (f"--factor {values}", *[f"--factor 2 --dims {len(values.split())}"] * (values != "2")):
            if letters is None:
                assert "axes" in refusal(f"avg {flags}", "8 " * ndim)
                continue
            planned = explained(flags, "8 " * ndim)
            assert (planned["input"]["axes"], planned["input"]["axes_assumed"]) == (letters, True)
            assert planned["output"]["shape"] == [4 if letter in "xyz" else 8 for letter in letters]


def test_x_is_the_fastest_axis_on_disk(tmp_path):
    np.save(tmp_path / "f.npy", np.zeros((6, 8, 10), order="F"))
    planned = report("avg", "--factor", 2, 1, 1, "--explain", tmp_path / "f.npy")
    assert (planned["input"]["axes"], planned["output"]["shape"]) == ("xyz", [3, 8, 10])


@pytest.mark.parametrize(
    ("flags", "ndim", "pooled"),
    [
        ("--factor 2 --axes NCDHW", 5, [2, 3, 4]),
        ("--factor 2 --axes hwcn", 4, [0, 1]),
        ("--factor 2 2 --axes tzyx", 4, [2, 3]),
        ("--factor t=2,x=2 --axes tzyx", 4, [0, 3]),
        ("--factor c=2", 4, [3]),
        ("-k t=2,z=2,y=2,x=2 -s 1 2 2 2 --axes tzyx", 4, [0, 1, 2, 3]),
        ("-k y=2,x=2 -s 2 2", 3, [1, 2]),
        ("-k 2 -s y=2,x=2", 3, [1, 2]),
        ("--factor 2 --channel-axis 1", 5, [2, 3, 4]),
        ("--factor 2 2 --channel-axis -1", 3, [0, 1]),
        ("--factor 2 2 --channel-axis none", 3, [1, 2]),
        ("--factor 2 --channel-axis none", 4, [1, 2, 3]),
        ("--factor 2 --channel-axis 0 --dims 1", 3, [2]),
        ("-k 2 --preset brainstate", 3, [0, 1]),
        ("-k 2 --preset matconvnet", 3, [0, 1]),
        ("-k 2 --preset torch", 4, [2, 3]),
        ("-k 2 2 2 --preset torch", 4, [1, 2, 3]),
        ("-k 2 --preset onnx", 3, [2]),
        ("-k 2 --preset torch --axes nyxc", 4, [1, 2]),
    ],
)
def test_which_axes_are_pooled(flags, ndim, pooled):
    assert explained(flags, "8 " * ndim)["pooled_axes"] == pooled


def test_two_values_pool_x_and_y_in_the_files_own_order():
    for name, shape in (("head.nii", [49, 31, 57]), ("stack.tif", [24, 80, 48])):
        assert report("avg", "--factor", 2, 4, "--explain", SAMPLES / name)["output"]["shape"] == shape


@pytest.mark.parametrize(
    ("preset", "avg", "others"), [("brainstate", 1, 3), ("matconvnet", 1, 1), ("torch", 3, 3), ("onnx", 1, 1)]
)
def test_a_presets_stride(preset, avg, others):
    for method, flag, stride in (("avg", "", avg), ("max", "", others), ("max", "-s 2", 2)):
        assert explained(f"--preset {preset} -k 3 3 {flag}", "8 8 8 8", method)["stride"] == [stride] * 2


@pytest.mark.parametrize("preset", ["torch", "onnx", "brainstate", "matconvnet"])
def test_a_preset_weighs_voxels_equally(preset):
    x, options = np.float32([[10, 20, 30, 40, 50]]), {"size": (1, 2), "axes": "yx", "preset": preset}
    assert poolcli.pool(x, "avg", **options).tolist() == [[20, 40]]
    assert poolcli.pool(x, "avg", weights="overlap", **options).tolist() == [[18, 42]]


def test_spacing_and_unit_correct_the_file():
    planned = report(
        *["avg", "--factor", 2, "--spacing", "z=500", "--unit", "nm"], "--explain", SAMPLES / "stack.tif"
    )
    assert (planned["output"]["voxel_size"], planned["output"]["unit"]) == ([1000, 500, 500], "nm")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("avg", "exactly one of"),
        ("avg -k 2 --factor 2", "exactly one of"),
        ("avg --factor 2 --size 2", "only --voxel-size and --size go together"),
        ("avg --spacing 2", "use --voxel-size"),
        ("resample", "exactly one of --factor"),
        ("fractions", "exactly one of --factor"),
        ("avg --factor 0", "over 0"),
        ("avg --voxel-size -2", "over 0"),
        ("avg -k 2 --filter gaussian", "neither --kernel"),
        ("pool --factor 2 --filter gaussian", "does not apply to max"),
        ("pyramid --factor 2.5", "whole numbers"),
        ("avg --factor 2 -s 2", "takes no --stride"),
        ("avg --size 2 -p same", "takes no --stride"),
        ("avg -k 3 0 2", "(value 2 of 3) takes numbers of 1 or more, not 0"),
        ("avg -k 2 -s y=-1", "(axis y) takes numbers of 1 or more, not -1"),
        ("avg -k 2.5", "whole numbers"),
        ("avg -k 2 -p -1", "0 or more, not -1"),
        ("avg -k 2 -p full", "valid, same, same-lower"),
        ("avg -k 3 2 3 -p 2", "Along axis 1 (y), padding of 2"),
        ("avg -k 3 3 3 -p 1 1", "--padding has 2 values for 3"),
        ("avg -k 3 -p 1 1 1 1 1", "--padding has 5 values"),
        ("avg -k 2 2 2 -s 2 2", "disagree"),
        ("avg -k 2 2 2 2", "1 to 3 values"),
        ("avg -k q=2", "axis letters"),
        ("avg -k x=2,w=2", "x twice"),
        ("avg -k 2 --axes zxx", "x twice"),
        ("avg -k 2 --axes zyx --channel-axis 0", "give one of them"),
        ("avg -k 2 --dims 4", "--dims"),
        ("avg -k 2 --spacing 0", "over 0"),
        ("avg -k 2 --unit furlong", "--unit"),
        ("avg -k 2 --dtype text", "--dtype"),
        ("avg -k 2 --ignore none", "--ignore"),
        ("avg -k 2 --memory lots", "--memory"),
        ("avg -k 2 --threads 0", "--threads"),
        ("avg -k 2 --preview a.jpg", ".png"),
        ("avg -k 2 -f --skip-existing", "contradict"),
        ("lp -k 2 --power inf", "finite"),
        ("pool -k 2 --power 3", "does not apply to max"),
        ("percentile -k 2", "needs --percent"),
        ("percentile -k 2 --percent 101", "0 to 100"),
    ],
)
def test_a_line_that_is_wrong_for_any_file_exits_2(flags, said):
    assert said in refusal(flags, status=2)


@pytest.mark.parametrize(
    ("flags", "shape", "said"),
    [
        ("avg -k 15", "16 14 16", ["axis 1 (y) has 14 voxels", "window of 15", "size 0"]),
        ("avg -k 2 --dilation 3 -p 1", "2", ["axis 0 (x) has 2 voxels", "only padding"]),
        ("avg -k 2 2", "8 8 8", ["--axes nyx", "--axes yxc"]),
        ("avg -k 2 --axes yx", "8 8 8", ["names 2 axes", "has 3"]),
        ("avg -k t=2", "8 8 8", ["names t", "zyx"]),
        ("avg -k 2 --axes tc", "8 8", ["0 are spatial"]),
        ("avg -k 2 --channel-axis 3", "8 8 8", ["out of range"]),
        ("avg -k 2 --preset onnx", "8 8", ["does not fit"]),
        ("nearest --voxel-size 2", "8 8", ["no voxel size", "--spacing"]),
        ("convert --region x=8", "8 8", ["8 voxels", "leaves none"]),
        ("fractions --factor 2", "8 8", ["--values"]),
    ],
)
def test_a_line_that_does_not_suit_the_array_exits_1(flags, shape, said):
    message = refusal(flags, shape)
    assert all(words in message for words in said), message
