"""Reading TIFF files, checked against tifffile."""

import json
import logging
import os
import re
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile

import poolcli
from poolcli.errors import InputError
from poolcli.formats import registry
from poolcli.formats.raw import RawSource
from poolcli.formats.tiff import pages
from poolcli.model.units import length_unit
from tests.command import invoke
from tests.formats.harness import read

GREY = {"photometric": "minisblack"}
STACK = (5, 37, 45)


def noise(shape, dtype="u2"):
    return np.random.default_rng(3).integers(0, 2 if dtype == "?" else 120, shape).astype(dtype)


def spacings(volume):
    return [placement.spacing for placement in volume.geometry.placements]


def patch(path, page, tag, value):
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[page].tags[tag].overwrite(value, dtype=4 if isinstance(value, int) else None)


KINDS = {
    "shaped": (STACK, "u2", "zyx", GREY),
    "plain": (STACK, "i2", "zyx", {**GREY, "metadata": None, "rowsperstrip": 4}),
    "big-endian BigTIFF": (STACK, "f4", "zyx", {**GREY, "byteorder": ">", "bigtiff": True}),
    "no directories": (STACK, "u1", "zyx", {**GREY, "truncate": True}),
    "five axes": ((2, 3, 2, 9, 8), "u1", "nnzyx", GREY),
    "trailing 1": ((6, 5, 1), "u1", "yxn", GREY),
    "one axis": ((11,), "u1", "x", {}),
    "named": ((4, 9, 8, 2), "u1", "zyxc", {**GREY, "metadata": {"axes": "ZYXC"}, "compression": "zlib"}),
    "imagej": ((2, 3, 2, 9, 8), "u2", "tzcyx", {"imagej": True, "metadata": {"axes": "TZCYX"}}),
    "imagej one IFD": (STACK, "u2", "zyx", {"imagej": True, "truncate": True, "metadata": {"axes": "ZYX"}}),
    "imagej deflate": (STACK, "u2", "tyx", {"imagej": True, "compression": 8, "metadata": {"axes": "TYX"}}),
    "C with S": ((2, 9, 8, 3), "u1", "nyxc", {"imagej": True, "metadata": {"axes": "CYXS"}}),
    "ome": ((2, 3, 4, 9, 8), "i4", "ctzyx", {**GREY, "ome": True, "metadata": {"axes": "CTZYX"}}),
    "ome planar": (
        (2, 3, 9, 8),
        "u1",
        "zcyx",
        {"ome": True, "photometric": "rgb", "planarconfig": "separate", "metadata": {"axes": "ZSYX"}},
    ),
    "ome angles": ((2, 5, 9, 8), "u1", "nzyx", {**GREY, "ome": True, "metadata": {"axes": "AZYX"}}),
    "bits": (STACK, "?", "zyx", {"rowsperstrip": 5}),
    "bits deflate": (STACK, "?", "zyx", {"compression": "zlib", "tile": (16, 16)}),
    "12 bits": (STACK, "u2", "zyx", {**GREY, "bitspersample": 12}),
    "raw tiles": (STACK, "u2", "zyx", {**GREY, "tile": (16, 32), "byteorder": ">"}),
    "deep tiles": (STACK, "u2", "zyx", {**GREY, "tile": (2, 16, 16), "volumetric": True, "compression": 8}),
    "planar tiles": (
        (2, 3, 37, 45),
        "u1",
        "zcyx",
        {"photometric": "rgb", "planarconfig": "separate", "tile": (16, 16), "compression": "lzw"},
    ),
    "lzw": (STACK, "u2", "zyx", {**GREY, "compression": "lzw", "predictor": 2, "byteorder": ">"}),
    "float predictor": (STACK, "f4", "zyx", {**GREY, "compression": "zstd", "predictor": 3}),
    "swapped floats": (STACK, "f8", "zyx", {**GREY, "compression": 8, "predictor": 3, "byteorder": ">"}),
    "swapped tiles": (STACK, "i4", "zyx", {**GREY, "compression": 8, "tile": (16, 32), "byteorder": ">"}),
    "complex": (STACK, "c8", "zyx", {**GREY, "compression": "zlib", "rowsperstrip": 7}),
    **{
        codec: (
            (2, 37, 45, 3),
            "u1",
            "zyxc",
            {"photometric": "rgb", "compression": codec, "rowsperstrip": 16},
        )
        for codec in ("packbits", "lzma", "jpeg", "png", "webp", "jpeg2000", "jpegxl", "lerc")
    },
}


def make(folder, kind):
    shape, dtype, _, options = KINDS[kind]
    tifffile.imwrite(folder / "v.tif", noise(shape, dtype), **options)
    return folder / "v.tif"


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_reads_as_in_tifffile(tmp_path, kind):
    path = make(tmp_path, kind)
    source, values = read(path)
    np.testing.assert_array_equal(values, tifffile.imread(path))
    assert (values.shape, source.volume.axes) == (KINDS[kind][0], KINDS[kind][2])
    assert not any(spacings(source.volume))


@pytest.mark.parametrize("kind", ["shaped", "plain", "imagej", "imagej one IFD", "ome"])
def test_unbroken_voxels_are_read_in_place(tmp_path, kind):
    assert isinstance(read(make(tmp_path, kind))[0], RawSource)


def test_every_corpus_file(corpus):
    entries = [
        each for each in json.loads((corpus / "manifest.json").read_text()) if each["format"] == "tiff"
    ]
    assert entries
    for entry in entries:
        path = corpus / entry["path"]
        source, values = read(path, "0" if entry["series"] > 1 or "R" in entry["axes"] else None)
        volume = source.volume
        usual = tifffile.imread(sorted(path.glob("*.tif"))) if path.is_dir() else tifffile.imread(path)
        if (position := entry["axes"].find("R")) >= 0:
            usual, entry["axes"] = usual.take(0, position), entry["axes"].replace("R", "")
            del entry["shape"][position]
        np.testing.assert_array_equal(values, usual, path.name)
        assert list(volume.shape) == entry["shape"]
        assert volume.axes == entry["axes"].translate(str.maketrans("IS", "ZC")).lower()
        assert volume.axes_assumed == ("I" in entry["axes"])
        assert spacings(volume)[-2:] == pytest.approx(
            [entry.get("voxel_size", {}).get(a) for a in entry["axes"][-2:]]
        )
        if "Z" in entry["axes"]:
            assert volume.placement("z").spacing == entry.get("voxel_size", {}).get("Z")
        assert volume.geometry.unit == length_unit(entry.get("unit"))
        assert volume.labels == (entry["photometric"] == "PALETTE")
        assert volume.colour == (entry["photometric"] == "RGB")
        assert not source.warnings


def test_only_the_tiles_touched_are_read(tmp_path, monkeypatch):
    array = noise((3, 64, 64))
    tifffile.imwrite(tmp_path / "v.tif", array, tile=(16, 16), compression="zlib", **GREY)
    with tifffile.TiffFile(tmp_path / "v.tif") as tiff:
        tiles = {offset for page in tiff.pages for offset in page.dataoffsets}
    with registry.open_input(tmp_path / "v.tif")[1] as source:
        seen, read_at = [], pages.read_at
        monkeypatch.setattr(pages, "read_at", lambda *call: seen.append(call[2]) or read_at(*call))
        out = np.empty((1, 4, 20), "u2")
        source.read(np.s_[1:2, 20:24, 10:30], out)
    np.testing.assert_array_equal(out, array[1:2, 20:24, 10:30])
    assert source.access.chunks == (1, 16, 16)
    assert len(tiles.intersection(seen)) == 2


@pytest.mark.parametrize("metadata", [{}, None])
def test_one_series_per_plane_is_one_stack_whatever_the_codecs(tmp_path, metadata):
    array = noise(STACK)
    with tifffile.TiffWriter(tmp_path / "v.tif", byteorder=">") as writer:
        for plane, codec in zip(array, (None, "zlib", None, "lzw", None), strict=True):
            writer.write(plane, compression=codec, metadata=metadata)
    source, values = read(tmp_path / "v.tif")
    np.testing.assert_array_equal(values, array)
    assert (source.volume.axes, source.volume.axes_assumed) == ("zyx", True)


def test_strips_out_of_order(tmp_path):
    array = noise((8, 6))
    tifffile.imwrite(tmp_path / "v.tif", array, rowsperstrip=4)
    with tifffile.TiffFile(tmp_path / "v.tif") as tiff:
        offsets = tiff.pages[0].dataoffsets
    patch(tmp_path / "v.tif", 0, "StripOffsets", offsets[::-1])
    np.testing.assert_array_equal(read(tmp_path / "v.tif")[1], np.roll(array, 4, axis=0))


def test_an_imagej_stack_that_states_only_its_images(tmp_path):
    array = noise(STACK)
    description = "ImageJ=1.53\nimages=5\n"
    tifffile.imwrite(tmp_path / "v.tif", array, description=description, metadata=None, **GREY)
    np.testing.assert_array_equal(read(tmp_path / "v.tif")[1], array)


def test_a_vendors_file_is_read_through_tifffile(tmp_path):
    array = noise((64, 96, 3), "u1")
    options = {"photometric": "rgb", "metadata": None, "description": "Aperio Image Library|MPP = 0.5"}
    with tifffile.TiffWriter(tmp_path / "v.tif") as writer:
        writer.write(array, tile=(32, 32), compression="lzw", **options)
        writer.write(array[:10, :10], **options)
    source, values = read(tmp_path / "v.tif")
    assert source.volume.native.kind == "svs"
    np.testing.assert_array_equal(values, array)


@pytest.mark.parametrize("options", [{"ome": True}, {"shaped": True}, {"shaped": False}])
@pytest.mark.parametrize("nested", [True, False])
def test_a_pyramid_gives_its_finest_level(tmp_path, options, nested):
    array = noise((2, 64, 48))
    with tifffile.TiffWriter(tmp_path / "v.tif", **options) as writer:
        writer.write(array, subifds=1 if nested else None, tile=(16, 16), **GREY)
        if nested or "ome" not in options:
            writer.write(array[:, ::2, ::2], subfiletype=1, tile=(16, 16), **GREY)
    np.testing.assert_array_equal(read(tmp_path / "v.tif")[1], array)
    assert len(registry.list_arrays(tmp_path / "v.tif")) == 1


@pytest.mark.parametrize("ome", [True, False])
def test_several_series_are_listed_and_picked(tmp_path, ome):
    path, arrays = tmp_path / "v.tif", [noise((2, 9, 8)), noise((5, 6, 7), "f4")]
    with tifffile.TiffWriter(path, ome=ome) as writer:
        for name, array in zip(("cells", "nuclei"), arrays, strict=True):
            writer.write(array, metadata={"Name" if ome else "name": name}, **GREY)
    assert registry.list_arrays(path) == [("0", (2, 9, 8), "uint16"), ("1", (5, 6, 7), "float32")]
    for pick in (None, "2", "other"):
        with pytest.raises(InputError, match=r"\(2, 9, 8\).*\(5, 6, 7\).*--series 0\..*'cells'"):
            read(path, pick)
    for pick in ("1", "nuclei"):
        np.testing.assert_array_equal(read(path, pick)[1], arrays[1])


def test_an_odd_page_inside_a_stack_is_not_passed_over(tmp_path):
    with tifffile.TiffWriter(tmp_path / "v.tif") as writer:
        for height in (9, 9, 7, 9):
            writer.write(noise((height, 8)))
    with pytest.raises(InputError, match="4 series"):
        read(tmp_path / "v.tif")


def ome_set(folder, array, companion):
    """One file for each slice, described in each or in a companion file."""
    head = '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"'
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0"><UUID FileName="z{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(len(array))
    )
    image = (
        f'<Image ID="Image:0"><Pixels DimensionOrder="XYZCT" Type="uint16" SizeX="45"'
        f' SizeY="37" SizeZ="{len(array)}" SizeC="1" SizeT="1" PhysicalSizeZ="2">{planes}</Pixels></Image>'
    )
    (folder / "set.companion.ome").write_text(f"{head}>{image}</OME>")
    for z, plane in enumerate(array):
        body = '<BinaryOnly MetadataFile="set.companion.ome"/>' if companion else image
        xml = f'{head} UUID="urn:uuid:{z}">{body}</OME>'
        tifffile.imwrite(folder / f"z{z}.ome.tif", plane, description=xml, metadata=None, ome=False)


@pytest.mark.parametrize("companion", [True, False])
def test_an_ome_image_in_several_files(tmp_path, companion):
    array = noise(STACK)
    ome_set(tmp_path, array, companion)
    for path in (tmp_path / "z2.ome.tif", tmp_path):
        source, values = read(path)
        np.testing.assert_array_equal(values, array)
        assert source.volume.placement("z").spacing == 2
        assert set(tmp_path.glob("*.tif")) <= set(source.files)
        assert (tmp_path / "set.companion.ome" in source.files) == companion
    (tmp_path / "z3.ome.tif").unlink()
    with pytest.raises(InputError, match=r"z3\.ome\.tif is missing"):
        read(tmp_path / "z2.ome.tif")


@pytest.mark.parametrize(("folder", "is_inside"), [("planes", True), ("../planes", False)])
def test_an_ome_image_with_files_in_another_folder(tmp_path, folder, is_inside):
    array, home = noise(STACK), tmp_path / "set"
    home.mkdir()
    ome_set(home, array, companion=True)
    (home / folder).mkdir()
    (home / "z3.ome.tif").rename(home / folder / "z3.ome.tif")
    xml = home / "set.companion.ome"
    xml.write_text(xml.read_text().replace('"z3', f'"{folder}/z3'))
    call = ["max", "--factor", 2, home / "z0.ome.tif", tmp_path / "out.npy"]
    if not is_inside:
        assert "--follow-links" in invoke(*call, status=1).stderr
        call.append("--follow-links")
    invoke(*call)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), poolcli.pool(array, "max", factor=2))


@pytest.mark.parametrize("slices", [5, 10**12])
def test_missing_ome_planes(tmp_path, slices):
    path = make(tmp_path, "ome")
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace('SizeZ="4"', f'SizeZ="{slices}"'))
    with pytest.raises(InputError, match=r"planes .* are missing"):
        read(path)


@pytest.mark.parametrize(
    ("resolution", "unit", "expected"),
    [
        (72, "inch", (None, None)),
        (299.9994, "inch", (None, None)),
        (1016, "inch", (None, None)),
        (28.35, "centimeter", (None, None)),
        (4, "none", (None, None)),
        (20000, "centimeter", (5e-5, "cm")),
        (50800, "inch", (5e-4, "mm")),
    ],
)
def test_resolution_tags(tmp_path, resolution, unit, expected):
    tifffile.imwrite(tmp_path / "v.tif", noise((9, 8)), resolution=(resolution,) * 2, resolutionunit=unit)
    volume = read(tmp_path / "v.tif")[0].volume
    assert (volume.placement("x").spacing, volume.geometry.unit) == pytest.approx(expected)


def test_imagej_calibration(tmp_path):
    metadata = {"axes": "TZYX", "unit": "um", "zunit": "nm", "spacing": 300, "xorigin": 4, "finterval": 2.5}
    tifffile.imwrite(
        tmp_path / "v.tif", noise((2, 3, 9, 8)), imagej=True, resolution=(2, 4), metadata=metadata
    )
    volume = read(tmp_path / "v.tif")[0].volume
    assert spacings(volume) == [2.5, 0.3, 0.25, 0.5]
    assert (volume.geometry.unit, volume.geometry.time_unit, volume.placement("x").origin) == ("um", "s", -2)


@pytest.mark.parametrize(
    "kind", ["shaped", "plain", "imagej", "imagej one IFD", "imagej deflate", "ome", "lzw"]
)
def test_a_file_cut_short(tmp_path, kind):
    path = make(tmp_path, kind)
    content, whole = path.read_bytes(), tifffile.imread(path)
    for length in np.linspace(1, len(content) - 1, 30, dtype=int):
        path.write_bytes(content[:length])
        try:
            values = read(path)[1]
        except InputError:
            continue
        assert length > len(content) - 40
        np.testing.assert_array_equal(values, whole)


@pytest.mark.parametrize("kind", ["shaped", "imagej deflate", "ome"])
def test_a_chain_of_pages_that_ends_early_or_loops(tmp_path, kind):
    path = make(tmp_path, kind)
    with tifffile.TiffFile(path) as tiff:
        second, third = tiff.pages[1].offset, tiff.pages[2].aspage()
    for following in (0, second):
        content = bytearray(path.read_bytes())
        struct.pack_into("<I", content, third.offset + 2 + 12 * len(third.tags), following)
        path.write_bytes(content)
        with pytest.raises(InputError):
            read(path)


@pytest.mark.parametrize("kind", ["imagej deflate", "lzma"])
def test_damaged_compressed_data(tmp_path, kind):
    path = make(tmp_path, kind)
    with tifffile.TiffFile(path) as tiff:
        middle = tiff.pages[1].dataoffsets[0] + tiff.pages[1].databytecounts[0] // 2
    content = bytearray(path.read_bytes())
    content[middle : middle + 16] = bytes(16)
    path.write_bytes(content)
    with pytest.raises(InputError, match="does not decode"):
        read(path)


@pytest.mark.parametrize("compression", ["zlib", "lzw", "packbits"])
def test_a_short_strip_is_an_error_even_with_the_logger_off(tmp_path, monkeypatch, compression):
    tifffile.imwrite(tmp_path / "v.tif", noise((8, 16)), compression=compression, metadata=None)
    for tag in ("ImageLength", "RowsPerStrip"):
        patch(tmp_path / "v.tif", 0, tag, 9)
    monkeypatch.setattr(logging.getLogger("tifffile"), "disabled", True)
    with pytest.raises(InputError, match="too short"):
        read(tmp_path / "v.tif")


def test_a_tile_that_was_never_written(tmp_path):
    tiles = iter([noise((16, 16)), None])
    tifffile.imwrite(tmp_path / "v.tif", tiles, shape=(16, 32), dtype="u2", tile=(16, 16), compression="zlib")
    with pytest.raises(InputError, match="never written"):
        read(tmp_path / "v.tif")


@pytest.mark.parametrize("compression", [None, "zlib", "zstd", "jpeg"])
def test_a_header_that_claims_terabytes(tmp_path, compression):
    tifffile.imwrite(tmp_path / "v.tif", noise((16, 16), "u1"), compression=compression, metadata=None)
    for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
        patch(tmp_path / "v.tif", 0, tag, 2**21)
    with pytest.raises(InputError):
        registry.open_input(tmp_path / "v.tif")


@pytest.mark.parametrize("kind", ["plain", "imagej", "ome", "lzw", "planar tiles", "bits", "jpeg"])
def test_changed_header_bytes_give_an_error_or_a_volume(tmp_path, kind, caplog):
    path = make(tmp_path, kind)
    content = path.read_bytes()
    header = np.ones(len(content), bool)
    with tifffile.TiffFile(path) as tiff:
        for page in tiff.pages:
            for offset, size in zip(page.dataoffsets, page.databytecounts, strict=True):
                header[offset : offset + size] = False
    rng, refused = np.random.default_rng(8), 0
    for _ in range(int(os.environ.get("POOLCLI_MUTATIONS", 40))):
        changed = np.frombuffer(content, np.uint8).copy()
        changed[rng.choice(np.flatnonzero(header)[: rng.choice([250, 10**6])], 2)] = rng.integers(0, 256, 2)
        path.write_bytes(changed)
        try:
            assert read(path)[1].nbytes < 2**26
        except InputError as error:
            refused += 1
            assert re.match(r".*v\.tif: ", str(error))
    assert refused
    assert not caplog.records


def test_tifffiles_log_is_diverted_for_this_thread_only(tmp_path, caplog):
    warn = logging.getLogger("tifffile").warning
    with pages.parsing(tmp_path) as complaints, ThreadPoolExecutor(1) as pool:
        warn("ours")
        pool.submit(warn, "theirs").result()
    assert [record.msg for record in complaints] == ["ours"]
    assert caplog.messages == ["theirs"]


def test_an_open_stack_holds_little_for_each_page(tmp_path):
    tifffile.imwrite(tmp_path / "v.tif", noise((1500, 2, 8)), compression="zlib", metadata=None, **GREY)
    registry.open_input(tmp_path / "v.tif")[1].close()  # Imports must not count.
    tracemalloc.start()
    registry.open_input(tmp_path / "v.tif")[1].close()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1500 * 200


def micromanager_file(path, array, planned_frames):
    """A Micro-Manager stack: its summary and index map follow the TIFF header."""
    summary = {"MicroManagerVersion": "2.0", "Frames": planned_frames, "PixelSize_um": 0.5, "Interval_ms": 20}
    text = json.dumps(summary).encode().ljust(200)
    index_at = 40 + len(text)
    with path.open("wb") as file, tifffile.TiffWriter(file) as writer:
        file.write(struct.pack("<8I", 54773648, index_at, 0, 0, 0, 0, 2355492, len(text)) + text)
        file.write(bytes(8 + 20 * len(array)))
        for plane in array:
            writer.write(plane, metadata=None, extratags=[(51123, "s", 0, json.dumps(summary), False)])
    with tifffile.TiffFile(path, is_mmstack=False) as tiff:
        index = [(0, 0, frame, 0, page.offset) for frame, page in enumerate(tiff.pages)]
    with path.open("r+b") as file:
        file.seek(index_at)
        file.write(struct.pack("<2I", 3453623, len(index)) + np.array(index, "<u4").tobytes())


def test_micromanager_calibration_and_missing_frames(tmp_path):
    path, array = tmp_path / "a_MMStack.tif", noise(STACK)
    micromanager_file(path, array, planned_frames=5)
    source, values = read(path)
    np.testing.assert_array_equal(values, array)
    assert (source.volume.axes, spacings(source.volume)) == ("tyx", [20, 0.5, 0.5])
    micromanager_file(path, array, planned_frames=6)
    with pytest.raises(InputError, match="missing"):
        read(path)
