"""What every format must do."""

import pickle
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest

from poolcli.errors import InputError, OutputError
from poolcli.formats import registry
from poolcli.formats.table import FORMATS
from poolcli.model.geometry import IndexMap
from poolcli.model.metadata import Fact
from poolcli.model.units import convert_length
from tests.command import skip_if_tensorstore_cannot_raise
from tests.formats.harness import as_laid_out, describe, read, write
from tests.formats.slice_files import write_pictures, write_series

pytestmark = pytest.mark.slow

VARIANTS = [
    *[(name, None) for name in ("v.npy", "v.npy.gz", "v.nii", "v.nii.gz", "v.hdr", "V.NII.GZ")],
    *[(name, None) for name in ("v.mrc", "v.map.gz", "v.mgh", "v.mgz", "v.nhdr")],
    *[("v.tif", codec) for codec in (None, "gzip", "zstd", "lzw")],
    *[(name, codec) for name in ("v.ome.tif", "slices/", "v.nrrd", "v.mat") for codec in (None, "gzip")],
    *[(name, codec) for name in ("v.mha", "v.mhd", "v.npz") for codec in (None, "gzip")],
    *[(name, codec) for name in ("v.h5", "v.zarr") for codec in (None, "gzip", "zstd")],
]
TYPES = ["?", "u1", "i1", "u2", ">i2", "u4", "i4", "u8", "i8", "f2", "f4", ">f8", "c8", "c16"]
every_variant = pytest.mark.parametrize(("name", "compress"), VARIANTS)


def noise(shape, dtype="u2"):
    dtype = np.dtype(dtype)
    rng = np.random.default_rng(5)
    if dtype.kind in "iu":
        native = dtype.newbyteorder("=")
        limits = np.iinfo(native)
        return rng.integers(limits.min, limits.max, shape, native, endpoint=True).astype(dtype)
    values = rng.normal(size=shape)
    return (values > 0 if dtype.kind == "b" else values * (1 + 2j if dtype.kind == "c" else 1)).astype(dtype)


def test_every_format_is_covered():
    assert {registry.output_format(name)[0] for name, _ in VARIANTS} == {
        entry for entry in FORMATS if not entry.written_as
    }


@every_variant
@pytest.mark.parametrize("dtype", TYPES)
def test_values_come_back_exactly_or_are_refused(tmp_path, name, compress, dtype):
    array = noise((5, 7, 9), dtype)
    try:
        layout = write(tmp_path, name, array, describe(array, "zyx"), compress=compress)
    except OutputError as error:
        assert np.dtype(dtype).name in str(error)
        assert np.dtype(dtype).name not in ("bool", "uint8", "int8", "uint16", "int16", "float32")
        return
    source, values = read(tmp_path / name)
    assert source.volume.shape == layout.volume.shape
    assert source.volume.dtype.name == layout.volume.dtype.name
    assert values.tolist() == as_laid_out(array, layout).tolist()
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(layout.files)
    assert pickle.loads(pickle.dumps(layout)).volume == layout.volume


@every_variant
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((6, 5), "yx"),
        ((6, 5, 3), "zyx"),
        ((3, 5, 1), "zyx"),
        ((6, 5, 4), "xyz"),
        ((2, 4, 5, 6), "tzyx"),
        ((4, 5, 6, 2), "zyxc"),
        ((2, 4, 5, 6, 3), "nzyxc"),
        ((11,), "x"),
    ],
)
def test_axes_are_kept_or_refused(tmp_path, name, compress, shape, axes):
    array = noise(shape, "i2")
    try:
        layout = write(tmp_path, name, array, describe(array, axes), compress=compress)
    except OutputError:
        assert len(shape) > 3
        return
    _, values = read(tmp_path / name)
    np.testing.assert_array_equal(values.squeeze(), as_laid_out(array, layout).squeeze())
    for letter, length in zip(axes, shape, strict=True):
        if letter in "xyz" and length > 1:
            assert layout.volume.shape[layout.volume.axes.index(letter)] == length


@every_variant
def test_voxel_size_and_origin_are_kept_or_not_claimed(tmp_path, name, compress):
    array = noise((4, 6, 8))
    volume = describe(array, "zyx", (1.5, 0.25, 0.125), "um").resampled(array.shape, [IndexMap(2, 0.5)] * 3)
    layout = write(tmp_path, name, array, volume, compress=compress)
    stored = read(tmp_path / name)[0].volume
    assert (Fact.VOXEL_SIZE in layout.kept) == (stored.geometry.unit is not None)
    if stored.geometry.unit is None:
        return
    to_um = convert_length(1, stored.geometry.unit, "um")
    assert [stored.placement(letter).spacing * to_um for letter in "zyx"] == pytest.approx([3, 0.5, 0.25])
    assert stored.geometry.affine(stored.xyz)[:3, 3] * to_um == pytest.approx([0.0625, 0.125, 0.75], rel=1e-4)


@every_variant
def test_an_oblique_affine_is_kept_or_not_claimed(tmp_path, name, compress):
    array = noise((4, 6, 8))
    affine = np.array([[0.6, -1.6, 0, 10], [0.8, 1.2, 0, -20], [0, 0, 3, 30], [0, 0, 0, 1]])
    volume = describe(array, "xyz")
    volume = replace(volume, geometry=volume.geometry.from_affine(affine, (0, 1, 2), 3, "mm"))
    layout = write(tmp_path, name, array, volume, compress=compress)
    stored = read(tmp_path / name)[0].volume
    if Fact.ORIENTATION in layout.kept:
        np.testing.assert_allclose(stored.in_unit("mm").geometry.affine(stored.xyz), affine, atol=1e-4)
    else:
        assert not stored.geometry.oriented and Fact.POSITION not in layout.kept


@every_variant
def test_a_file_cut_short_is_an_error_or_loses_nothing(tmp_path, name, compress):
    if name.endswith(".zarr"):
        skip_if_tensorstore_cannot_raise()
    array = noise((6, 20, 30))
    layout = write(tmp_path, name, array, describe(array, "zyx"), compress=compress)
    victim = max(
        (path for path in tmp_path.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size
    )
    content = victim.read_bytes()
    refused = 0
    for length in np.linspace(1, len(content) - 1, 25, dtype=int):
        victim.write_bytes(content[:length])
        try:
            _, values = read(tmp_path / name)
        except InputError:
            refused += 1
        else:
            np.testing.assert_array_equal(values, as_laid_out(array, layout))
    assert refused >= 20


READ_ONLY = {
    "png-slices": (write_pictures, ["?", "u1", "u2"]),
    "jpeg-slices": (lambda folder, array: write_pictures(folder, array, ".jpg"), ["u1"]),
    "dicom": (write_series, ["u1", "i1", "u2", "i2"]),
}


def test_every_format_that_is_only_read_is_covered():
    assert set(READ_ONLY) == {entry.name for entry in FORMATS if entry.written_as}


def stored_values(folder, name, array):
    """Write a format that is only read. JPEG's values are those that a second decoder finds."""
    READ_ONLY[name][0](folder, array)
    if name != "jpeg-slices":
        return array
    return np.array([imagecodecs.imread(folder / f"slice_{8 + z}.jpg") for z in range(len(array))])


@pytest.mark.parametrize(
    ("name", "dtype"), [(name, dtype) for name in READ_ONLY for dtype in READ_ONLY[name][1]]
)
@pytest.mark.parametrize("shape", [(5, 7, 9), (6, 5, 3), (3, 5, 1), (1, 6, 4)])
def test_a_stack_that_is_only_read_comes_back_exactly(tmp_path, name, dtype, shape):
    expected = stored_values(tmp_path, name, noise(shape, dtype))
    source, values = read(tmp_path)
    np.testing.assert_array_equal(values, expected, strict=True)
    assert (registry.input_format(tmp_path).name, source.volume.axes) == (name, "zyx")
    assert set(source.files) == {tmp_path, *tmp_path.iterdir()}
    assert pickle.loads(pickle.dumps(source.volume)) == source.volume


@pytest.mark.filterwarnings("ignore:::pydicom")
@pytest.mark.parametrize("name", READ_ONLY)
def test_a_slice_cut_short_is_an_error(tmp_path, name):
    stored_values(tmp_path, name, noise((3, 20, 30), "u1"))
    content = (victim := max(tmp_path.iterdir())).read_bytes()
    for length in np.linspace(0, len(content) - 8, 25, dtype=int):
        victim.write_bytes(content[:length])
        with pytest.raises(InputError):
            read(tmp_path)
