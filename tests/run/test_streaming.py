"""The same bits for every --memory and --threads, and for every way that two formats can meet."""

import itertools
import math
import tracemalloc

import h5py
import nibabel
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

import poolcli
from poolcli.errors import TooLittleMemory
from poolcli.formats import registry
from poolcli.model.transposed import Surroundings
from poolcli.model.volume import Volume
from poolcli.plan.levels import plan_pooling
from tests.command import invoke, report
from tests.formats.harness import as_laid_out, describe, read, write
from tests.kernels.guarded import assert_same_bits
from tests.planning import parsed, planned
from tests.strategies import cases, voxels

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::poolcli.PoolWarning")]

ENDS = [
    ("v.npy", {}),
    ("v.nii", {}),
    ("v.nii.gz", {}),
    ("v.h5", {}),
    ("v.h5", {"compress": "gzip", "chunks": 4}),
    ("v.tif", {}),
    ("v.tif", {"compress": "gzip"}),
    ("v.zarr", {"chunks": 5}),
]


def save(folder, end, x, axes):
    name, options = end
    folder.mkdir()
    chunks = (options["chunks"],) * x.ndim if "chunks" in options else None
    write(folder, name, x, describe(x, axes), compress=options.get("compress"), chunks=chunks)
    return folder / name


def by_letter(options, axes):
    """The same window options in the named form, which holds wherever a format moves the axes."""
    letters = [letter for letter in axes if letter in "xyz"]
    lists = {name: values for name, values in options.items() if isinstance(values, list)}
    return {
        **options,
        **{name: dict(zip(letters, values, strict=True)) for name, values in lists.items()},
        "axes": None,
    }


@settings(max_examples=settings().max_examples * 3)
@given(
    case=cases(dtypes=["f4"], most_work=60_000),
    method=st.sampled_from(["avg", "max", "median", "nearest"]),
    ends=st.tuples(st.sampled_from(ENDS), st.sampled_from(ENDS)),
    share=st.sampled_from([0.001, 0.1, 0.3, 0.6]),
    threads=st.integers(1, 4),
)
def test_any_memory_and_threads_give_the_same_bits(tmp_path_factory, case, method, ends, share, threads):
    folder = tmp_path_factory.mktemp("stream")
    source = save(folder / "in", ends[0], case.x, case.options["axes"])
    opened, x = read(source)
    target, options = folder / ends[1][0], by_letter(case.options, case.options["axes"])
    options["axes"] = opened.volume.axes or case.options["axes"]
    expected = poolcli.pool(x, method, **options)
    options |= ends[1][1] | {"threads": threads, "memory": math.ceil(share * (x.nbytes + expected.nbytes))}
    while True:
        try:
            done = poolcli.pool_file(source, target, method, **options)
            break
        except TooLittleMemory:
            options["memory"] *= 2
    assert done["memory_bytes"] <= options["memory"]
    layout = planned(source, target, method, **options).outputs[0].layout
    np.testing.assert_array_equal(read(target)[1].reshape(layout.volume.shape), as_laid_out(expected, layout))
    assert sorted(path.name for path in folder.iterdir()) == sorted(["in", target.name])


@pytest.mark.parametrize("method", ["avg", "max", "nearest", "lp"])
@pytest.mark.parametrize("names", [("x.nii.gz", "dy.npy", "dx.nii.gz"), ("x.npy", "dy.nii.gz", "dx.h5")])
@pytest.mark.parametrize("window", [{"kernel": "3,4,5", "stride": "2,3,1", "padding": 1}, {"size": "7,20,5"}])
def test_gradients_stream_across_block_edges(tmp_path, method, names, window):
    x = voxels((15, 14, 23), "f4", 1, "ties")
    dzdy = voxels(poolcli.pool(x, method, **window).shape, "f4", 2, "tame")
    for name, array in zip(names, (x, dzdy), strict=False):
        if name.endswith(".npy"):
            np.save(tmp_path / name, array)
        else:
            nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), tmp_path / name)
    expected = poolcli.pool_backward(read(tmp_path / names[0])[1], dzdy, method, **window)
    flags = [text for name, value in window.items() for text in (f"--{name}", value)]
    for memory, threads in (("5K", 1), ("30K", 3), ("1G", 2)):
        paths = [tmp_path / name for name in names]
        invoke("backward", "--method", method, *flags, "--memory", memory, "--threads", threads, "-f", *paths)
        assert_same_bits(read(paths[2])[1], expected)


def test_a_stream_whose_planes_exceed_the_memory_is_spooled(tmp_path):
    x = voxels((60, 50, 6), "i2", 0)
    nibabel.save(nibabel.Nifti1Image(x, np.eye(4)), source := tmp_path / "in.nii.gz")
    job = planned(source, tmp_path / "out.nii.gz", "avg", factor=2, memory="1K")
    assert [stage.level is not None for stage in job.stages] == [False, True]
    assert (
        report("avg", "--factor", 2, "--memory", "1K", source, tmp_path / "out.nii.gz")["memory_bytes"]
        <= 1024
    )
    assert_same_bits(
        np.asarray(nibabel.load(tmp_path / "out.nii.gz").dataobj), poolcli.pool(x, "avg", factor=2)
    )


def test_a_window_larger_than_the_memory_says_what_it_needs(tmp_path):
    np.save(source := tmp_path / "in.npy", np.zeros((128, 128, 96), "u2"))
    message = invoke("avg", "--size", 1, "--memory", "1M", source, tmp_path / "out.npy", status=1).stderr
    assert "in.npy" in message and "3.0 MiB" in message and "--memory 4M" in message
    assert report("avg", "--size", 1, "--memory", "4M", "--explain", source)["status"] == "planned"


def test_overlapping_windows_inflate_a_stream_once(tmp_path, monkeypatch):
    x = voxels((20, 20, 60), "i2", 0)
    nibabel.save(nibabel.Nifti1Image(x, np.eye(4)), source := tmp_path / "in.nii.gz")
    with registry.open_input(source)[1] as opened:
        kind, sizes = type(opened), []
    plain_read = kind.read
    monkeypatch.setattr(
        kind, "read", lambda self, at, out: (sizes.append(out.size), plain_read(self, at, out))
    )
    poolcli.pool_file(
        source, tmp_path / "out.nii", "max", kernel=5, stride=2, padding=2, memory="12K", threads=2
    )
    assert len(sizes) > 5 and sum(sizes) == x.size


@pytest.mark.parametrize("output", ["out.h5", "out.tif", "out.nii.gz"])
def test_blocks_of_a_large_chunked_volume_decode_each_chunk_about_once(tmp_path, output):
    with h5py.File(source := tmp_path / "in.h5", "w") as file:
        file.create_dataset("data", (1024, 2048, 2048), "u2", chunks=(64, 64, 64), compression="gzip")
    job = planned(source, tmp_path / output, "avg", factor=2, memory="64M", threads=2)
    first = job.stages[0]
    assert all(extent % 64 == 0 for extent in first.source_ports[0].extents(first.schedule.grid.block))
    assert all(stage.schedule.memory <= 64 * 2**20 and stage.schedule.in_flight == 2 for stage in job.stages)


def test_a_page_larger_than_the_memory_is_split(tmp_path):
    x = voxels((1200, 1600), "u1", 0)
    tifffile.imwrite(source := tmp_path / "in.tif", x, compression="zlib", tile=(32, 32))
    assert (
        report("max", "--factor", 2, "--memory", "1M", source, tmp_path / "out.tif")["memory_bytes"] <= 2**20
    )
    assert_same_bits(tifffile.imread(tmp_path / "out.tif"), x.reshape(600, 2, 800, 2).max((1, 3)))


@settings(max_examples=300)
@given(case=cases(dtypes=["f4"]), block=st.integers(1, 9))
def test_what_a_gradient_s_blocks_need_only_moves_forward(case, block):
    volume = Volume.plain(case.x.shape, case.x.dtype)
    for window in plan_pooling(volume, parsed(**case.options)).windows:
        reach, length = Surroundings(window), window.length
        needs = [reach.inputs(slice(start, min(start + block, length))) for start in range(0, length, block)]
        assert all(
            one.start <= other.start and one.stop <= other.stop for one, other in itertools.pairwise(needs)
        )
        assert max(need.stop - need.start for need in needs) <= reach.span(block)


@pytest.mark.parametrize("method", ["max", "median"])
def test_a_strided_array_is_copied_only_a_tile_at_a_time(method):
    x = np.zeros((256, 512, 512, 2), "u2")[..., 0]
    poolcli.pool(x[:8], method, factor=2, threads=1)
    tracemalloc.start()
    result = poolcli.pool(x, method, factor=2, threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - result.nbytes < x.nbytes / 8
