import json
import subprocess
import sys
import zlib
from dataclasses import replace

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse

from poolcli.errors import InputError, OutputError
from poolcli.formats import mat, registry
from poolcli.formats.base import Target
from poolcli.formats.mat.variables import V73, Header
from tests.command import report
from tests.conftest import ROOT
from tests.formats.harness import assert_survives_mutation, describe, read, write

VALUES = np.random.default_rng(2).integers(0, 120, (5, 7, 9))
TYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8", "c8", "c16"]
both_codings = pytest.mark.parametrize("compressed", [False, True])


def typed(dtype):
    kind = np.dtype(dtype).kind
    return (VALUES > 60 if kind == "b" else VALUES + 1j * VALUES[::-1] if kind == "c" else VALUES).astype(
        dtype
    )


@pytest.mark.parametrize(
    ("name", "pick"),
    [
        ("mat/IR_demo.mat", None),
        ("mat/test3dmatrix_6.1_SOL2.mat", None),
        ("hdf5/array.mat", None),
        ("hdf5/partial.mat", "/var1"),
    ],
)
def test_public_files(corpus, name, pick):
    entry = next(each for each in json.loads((corpus / "manifest.json").read_text()) if each["path"] == name)
    source, values = read(corpus / name, pick)
    assert source.name == entry["dataset"].strip("/")
    assert values.dtype.name == np.dtype(entry["matlab_class"]).name
    if name.startswith("mat"):
        np.testing.assert_array_equal(values, scipy.io.loadmat(corpus / name)[source.name])
    else:
        with h5py.File(corpus / name) as file:
            np.testing.assert_array_equal(values, file[source.name][()].T)


def test_public_variables_that_are_refused(corpus):
    with pytest.raises(InputError, match=r"var1 \(128, 128\), var2"):
        read(corpus / "hdf5/partial.mat")
    for pick, message in [("empty", "is empty"), ("string", "class char")]:
        with pytest.raises(InputError, match=message):
            read(corpus / "hdf5/array.mat", pick)
    assert ("a1x2", (1, 2), "float64") in registry.list_arrays(corpus / "hdf5/array.mat")


@both_codings
@pytest.mark.parametrize("dtype", TYPES)
def test_version_5_both_ways_with_scipy(tmp_path, dtype, compressed):
    expected = typed(dtype)
    scipy.io.savemat(tmp_path / "in.mat", {"v": expected}, do_compression=compressed)
    source, values = read(tmp_path / "in.mat")
    np.testing.assert_array_equal(values, expected, strict=True)
    write(
        tmp_path,
        "out.mat",
        values,
        replace(source.volume, axes="xyz"),
        inherited_compression=source.compression,
    )
    loaded = scipy.io.loadmat(tmp_path / "out.mat", mat_dtype=dtype == "?")
    np.testing.assert_array_equal(loaded["data"], expected, strict=True)
    if compressed:
        write(tmp_path, "plain.mat", values, describe(values, "xyz"))
        content = (tmp_path / "out.mat").read_bytes()
        assert zlib.decompress(content[136:]) == (tmp_path / "plain.mat").read_bytes()[128:]


@both_codings
@pytest.mark.parametrize("dtype", ["?", "i2", "f4", "c16"])
def test_version_73_stays_so(tmp_path, dtype, compressed):
    expected = typed(dtype)
    volume = describe(expected, "xyz", native=Header(V73))
    write(tmp_path, "a.mat", expected, volume, compress="gzip" if compressed else None)
    source, values = read(tmp_path / "a.mat")
    np.testing.assert_array_equal(values, expected, strict=True)
    write(
        tmp_path,
        "b.mat",
        values,
        replace(source.volume, axes="xyz"),
        inherited_compression=source.compression,
    )
    assert scipy.io.matlab.matfile_version(tmp_path / "b.mat") == (2, 0)
    with h5py.File(tmp_path / "b.mat") as file:
        stored = file["data"][()].T
        assert (file.userblock_size, file["data"].compression) == (512, "gzip" if compressed else None)
        classes = {"?": b"logical", "i2": b"int16", "f4": b"single", "c16": b"double"}
        assert file["data"].attrs["MATLAB_class"] == classes[dtype]
    np.testing.assert_array_equal(
        stored["real"] + 1j * stored["imag"] if dtype == "c16" else stored, expected
    )


def test_2_gib_needs_version_73(tmp_path):
    for length, is_5 in [(1023, True), (1024, False)]:
        volume = describe(np.broadcast_to(np.uint16(0), (1024, 1024, length)), "xyz")
        sink = mat.create_sink(mat.plan_output(volume, Target(tmp_path, ".mat")), tmp_path / "out.mat")
        sink.finish()
        assert scipy.io.matlab.matfile_version(tmp_path / "out.mat") == ((1, 0) if is_5 else (2, 0))
        (tmp_path / "out.mat").unlink()


@both_codings
def test_only_full_numeric_arrays_are_volumes(tmp_path, compressed):
    others = {
        "char": "words",
        "cell": np.array([[1, "a"]], object),
        "struct": {"field": VALUES},
        "sparse": scipy.sparse.eye(3, dtype=bool).tocsc(),
        "empty": np.zeros((0, 3, 3)),
    }
    contents = {**others, "one": np.uint8(3), "row": np.arange(4.0), "image": VALUES[0]}
    scipy.io.savemat(tmp_path / "in.mat", contents, do_compression=compressed)
    np.testing.assert_array_equal(read(tmp_path / "in.mat")[1], VALUES[0])
    assert read(tmp_path / "in.mat", "one")[1].tolist() == [[3]]
    assert [entry.name for entry in registry.list_arrays(tmp_path / "in.mat")] == ["one", "row", "image"]
    for name in others:
        with pytest.raises(InputError, match=f"{name} is .*{name}, so"):
            read(tmp_path / "in.mat", name)
    with pytest.raises(InputError, match=r"no array .absent.*--dataset image"):
        read(tmp_path / "in.mat", "absent")


def test_version_4_is_refused_with_advice(tmp_path):
    scipy.io.savemat(tmp_path / "in.mat", {"v": VALUES[0]}, format="4")
    with pytest.raises(InputError, match="save -v7"):
        read(tmp_path / "in.mat")


@pytest.mark.parametrize(
    ("asked", "name"),
    [("/raw", "raw"), ("/a/b c", "b_c"), ("0", "x0"), ("end", "xend"), ("é", "x_"), ("v" * 70, "v" * 63)],
)
def test_names_are_made_valid(tmp_path, asked, name):
    layout = mat.plan_output(describe(VALUES, "xyz"), Target(tmp_path, ".mat", asked))
    sink = mat.create_sink(layout, tmp_path / "out.mat")
    sink.finish()
    assert scipy.io.whosmat(tmp_path / "out.mat") == [(name, VALUES.shape, "int64")]
    assert bool(layout.warnings) == (asked != "/raw")


def test_an_output_is_found_again_under_its_valid_name(tmp_path):
    scipy.io.savemat(tmp_path / "in.mat", {"v": VALUES})
    command = ("max", "--factor", 2, "--skip-existing", tmp_path / "in.mat", f"{tmp_path}/out.mat:my scan")
    assert [report(*command)["status"] for _ in range(2)] == ["written", "skipped"]


def test_only_a_file_with_nothing_else_may_be_replaced(tmp_path):
    layout = write(tmp_path, "out.mat", VALUES, describe(VALUES, "xyz"))
    mat.check_replaceable(tmp_path / "out.mat", layout)
    write(tmp_path, "out.mat", VALUES, describe(VALUES, "xyz", native=Header(V73)))
    mat.check_replaceable(tmp_path / "out.mat", layout)
    for version in ("5", "4"):
        scipy.io.savemat(tmp_path / "out.mat", {"data": VALUES[0], "notes": "precious"}, format=version)
        with pytest.raises(OutputError, match="other arrays"):
            mat.check_replaceable(tmp_path / "out.mat", layout)


@both_codings
@pytest.mark.parametrize("dtype", ["i2", "c8"])
def test_changed_bytes_give_an_error_or_the_same_values(tmp_path, dtype, compressed):
    path = tmp_path / "in.mat"
    scipy.io.savemat(path, {"volume": typed(dtype)}, do_compression=compressed)
    content = path.read_bytes()
    rng = np.random.default_rng(3)
    refused = 0
    for _ in range(200):
        changed = bytearray(content)
        changed[rng.integers(120, len(content) if compressed else 200)] ^= rng.integers(1, 256)
        path.write_bytes(changed)
        try:
            _, values = read(path)
        except InputError:
            refused += 1
        else:
            # Nothing in the format guards the flag that makes an array logical.
            np.testing.assert_array_equal(values, typed(dtype).astype(values.dtype))
    assert refused > 80


@pytest.mark.slow
def test_version_5_needs_neither_scipy_nor_h5py(tmp_path):
    scipy.io.savemat(tmp_path / "in.mat", {"v": VALUES})
    script = (
        "import sys, pathlib, numpy; from poolcli.formats import registry;"
        "from poolcli.model.volume import whole; _, source = registry.open_input(pathlib.Path(sys.argv[1]));"
        "shape = source.volume.storage_shape; source.read(whole(shape), numpy.empty(shape, source.volume.dtype));"
        "print({'scipy', 'h5py'} & set(sys.modules))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "in.mat"], capture_output=True, text=True, cwd=ROOT
    )
    assert result.stdout == "set()\n"


@pytest.mark.parametrize("compress", ["none", "gzip"])
@pytest.mark.slow
def test_changed_bytes_of_version_73_are_never_an_internal_error(tmp_path, compress):
    write(tmp_path, "in.mat", VALUES, describe(VALUES, "xyz", native=Header(V73)), compress=compress)
    assert_survives_mutation(tmp_path / "in.mat", (tmp_path / "in.mat").stat().st_size, "out.npy")


def test_other_variables_are_not_lost_metadata(tmp_path):
    scipy.io.savemat(tmp_path / "in.mat", {"volume": VALUES, "notes": "a scan", "step": 2.0})
    assert report("max", "--factor", 2, tmp_path / "in.mat", tmp_path / "out.mat")["metadata_dropped"] == []
