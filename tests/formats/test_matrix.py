"""Every format to every other, with both ends written and read by the formats' usual libraries.

Each input is zero but for one 2x2x2 block. Halving makes that one voxel, whose value and world position are checked.
"""

import gzip
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import h5py
import mrcfile
import nibabel as nib
import nrrd
import numpy as np
import pytest
import scipy.io
import SimpleITK as sitk
import tifffile
import zarr

from tests.command import report
from tests.formats.harness import OBLIQUE

pytestmark = pytest.mark.slow

MILLIMETRES = {
    **dict.fromkeys(("mm", "millimeter"), 1),
    **dict.fromkeys(("um", "µm", "micron", "micrometer", "\\u00B5m"), 1e-3),
    **dict.fromkeys(("nm", "nanometer"), 1e-6),
    **dict.fromkeys(("angstrom", "Å", "\\u00C5"), 1e-7),
    "pixel": None,
    None: None,
}
SECONDS = {"s": 1, "sec": 1, "second": 1, "ms": 1e-3, "msec": 1e-3, "millisecond": 1e-3, "unknown": np.nan}
LPS = np.diag([-1.0, -1, 1, 1])
"""Turns LPS into RAS, and back."""
TOWARDS = {
    "right-to-left": (1, 0, 0),
    "left-to-right": (-1, 0, 0),
    "anterior-to-posterior": (0, 1, 0),
    "posterior-to-anterior": (0, -1, 0),
    "inferior-to-superior": (0, 0, 1),
    "superior-to-inferior": (0, 0, -1),
}
"""NGFF's anatomical orientations, in LPS."""
STRAIGHT = nib.affines.from_matvec(np.diag([0.5, 0.75, 2]), [10, -20, 30])
AT_ZERO = np.diag([0.5, 0.75, 2, 1])
PLANE = nib.affines.from_matvec(np.diag([0.5, 0.75, 1]), [10, 20, 0])
TURNED_PLANE = nib.affines.from_matvec(np.array([[0.6, -1.6, 0], [0.8, 1.2, 0], [0, 0, 1]]), [10, 20, 0])
MIRRORED = STRAIGHT @ np.diag([-1, 1, 1, 1])
LENGTHS = {"x": 8, "y": 10, "z": 6, "t": 2, "c": 3}
MARK = {"x": slice(2, 4), "y": slice(6, 8), "z": slice(4, 6), "t": 1, "c": slice(None)}
VECTOR = np.array([1, 2, 3])


@dataclass(frozen=True)
class Scene:
    """An input, and what is true of it."""

    suffix: str
    save: object
    affine: np.ndarray | None = field(default_factory=lambda: STRAIGHT)
    """In `unit`: to RAS if it is `oriented`, else to the file's own x, y and z."""
    unit: str | None = "mm"
    axes: str = "xyz"
    oriented: bool = False
    frame: str = "RAS"
    """The world that the usual reader counts in."""
    vectors: str | None = None

    def values(self, order):
        values = np.zeros([LENGTHS[letter] for letter in self.axes], "f4")
        values[tuple(MARK[letter] for letter in self.axes)] = VECTOR if "c" in self.axes else 80
        return values.transpose([self.axes.index(letter) for letter in order if letter in self.axes])

    @property
    def sizes(self):
        return nib.affines.voxel_sizes(self.affine)

    @property
    def centre(self):
        """The mark's, as an index."""
        return np.array([MARK[letter].start + 0.5 if letter in self.axes else 0 for letter in "xyz"])


def save_nifti(path, scene):
    values = scene.values("xyztc")
    image = nib.Nifti1Image(values[:, :, :, None] if scene.vectors else values, scene.affine)
    image.set_sform(scene.affine, "scanner")
    image.header.set_xyzt_units({"um": "micron", "mm": "mm"}[scene.unit], "sec")
    image.header["intent_code"] = {"RAS": 1006, "LPS": 1007, None: 0}[scene.vectors]
    image.header["pixdim"][4] = 1.5
    nib.save(image, path)


def save_with_itk(path, scene):
    image = sitk.GetImageFromArray(scene.values("zyxc"), isVector=bool(scene.vectors))
    count, affine = image.GetDimension(), LPS @ scene.affine if scene.oriented else scene.affine
    image.SetSpacing(scene.sizes[:count].tolist())
    image.SetOrigin(affine[:count, 3].tolist())
    image.SetDirection((affine[:3, :3] / scene.sizes)[:count, :count].ravel().tolist())
    sitk.WriteImage(image, path)


def save_mgz(path, scene):
    image = nib.MGHImage(scene.values("xyzt"), scene.affine)
    image.header["tr"] = 1500 * ("t" in scene.axes)
    nib.save(image, path)


def save_hdf5(path, scene):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("data", data=scene.values("xyz" if scene.oriented else "zyx"))
        if scene.oriented:
            dataset.attrs["affine"], dataset.attrs["axes"] = scene.affine, "xyz"
        else:
            dataset.attrs["element_size_um"] = scene.sizes[::-1]


def save_imagej(path, scene, values=None):
    values = scene.values("tzyx") if values is None else values
    notes = {"axes": "TZYX"[-values.ndim :], "unit": scene.unit, "spacing": scene.sizes[2]}
    notes |= {"finterval": 1.5} if "t" in scene.axes else {}
    tifffile.imwrite(path, values, imagej=True, resolution=tuple(1 / scene.sizes[:2]), metadata=notes)


def save_slices(path, scene):
    path.mkdir()
    for index, plane in enumerate(scene.values("zyx")):
        save_imagej(path / f"slice{index}.tif", scene, plane)


def save_ome(path, scene):
    values, (x, y, z) = scene.values("tzyx"), scene.affine[:3, 3]
    heights = (z + scene.sizes[2] * np.arange(LENGTHS["z"])).tolist() * (
        len(values) if values.ndim == 4 else 1
    )
    planes = {"PositionX": [x] * len(heights), "PositionY": [y] * len(heights), "PositionZ": heights}
    planes |= {f"{name}Unit": ["µm"] * len(heights) for name in planes}
    notes = {f"PhysicalSize{letter}": size for letter, size in zip("XYZ", scene.sizes, strict=True)}
    notes |= {"TimeIncrement": 1.5} if "t" in scene.axes else {}
    tifffile.imwrite(path, values, metadata={"axes": "TZYX"[-values.ndim :], "Plane": planes, **notes})


def save_mrc(path, scene):
    with mrcfile.new(path, np.ascontiguousarray(scene.values("zyx"))) as file:
        file.voxel_size, file.header.origin = tuple(scene.sizes), tuple(scene.affine[:3, 3])


def save_zarr(path, scene):
    letters = [letter for letter in "tzyx" if letter in scene.axes]
    unit = {"nm": "nanometer", "um": "micrometer"}[scene.unit]
    axes = [{"name": letter, "type": "space", "unit": unit} for letter in letters]
    if "t" in letters:
        axes[0] |= {"type": "time", "unit": "second"}
    steps = dict(zip("xyzt", [*scene.sizes, 1.5], strict=True))
    starts = dict(zip("xyzt", [*scene.affine[:3, 3], 0], strict=True))
    moves = [
        {"type": "scale", "scale": [steps[letter] for letter in letters]},
        {"type": "translation", "translation": [starts[letter] for letter in letters]},
    ]
    image = {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": moves}]}
    group = zarr.create_group(path, attributes={"ome": {"version": "0.5", "multiscales": [image]}})
    group.create_array("0", data=np.ascontiguousarray(scene.values("tzyx")), dimension_names=letters)


def save_npy(path, scene):
    np.save(path, np.ascontiguousarray(scene.values("zyx")))


def save_mat(path, scene):
    scipy.io.savemat(path, {"data": scene.values("xyz")})


nifti_scene = partial(Scene, ".nii", save_nifti, oriented=True)
nrrd_scene = partial(Scene, ".nrrd", save_with_itk, unit=None, oriented=True, frame="LPS")
mha_scene = partial(Scene, ".mha", save_with_itk, oriented=True, frame="LPS")
SCENES = {
    "nifti": nifti_scene(),
    "nifti-mirrored": nifti_scene(MIRRORED),
    "nifti-oblique-um": nifti_scene(OBLIQUE, "um"),
    "nifti-plane": nifti_scene(PLANE, axes="xy"),
    "nifti-time": nifti_scene(axes="xyzt"),
    "nifti-displacements": nifti_scene(OBLIQUE, axes="xyzc", vectors="RAS"),
    "nifti-vectors": nifti_scene(axes="xyzc", vectors="LPS"),
    "nrrd": nrrd_scene(LPS @ STRAIGHT),
    "nrrd-along-ras": nrrd_scene(),
    "nrrd-oblique": nrrd_scene(OBLIQUE),
    "nrrd-plane": nrrd_scene(PLANE, axes="xy", oriented=False),
    "nrrd-turned-plane": nrrd_scene(TURNED_PLANE, axes="xy"),
    "nrrd-vectors": nrrd_scene(OBLIQUE, axes="xyzc", vectors="LPS"),
    "mha": mha_scene(LPS @ STRAIGHT),
    "mha-oblique": mha_scene(OBLIQUE),
    "mha-turned-plane": mha_scene(TURNED_PLANE, axes="xy"),
    "mha-vectors": mha_scene(OBLIQUE, axes="xyzc", vectors="LPS"),
    "mgz-coronal": Scene(".mgz", save_mgz, MIRRORED[:, [0, 2, 1, 3]], oriented=True),
    "mgz-time": Scene(".mgz", save_mgz, axes="xyzt", oriented=True),
    "hdf5": Scene(".h5", save_hdf5, AT_ZERO, "um"),
    "hdf5-oblique": Scene(".h5", save_hdf5, OBLIQUE, None, oriented=True),
    "imagej": Scene(".tif", save_imagej, AT_ZERO, "um"),
    "imagej-plane": Scene(".tif", save_imagej, AT_ZERO, "mm", "xy"),
    "imagej-time": Scene(".tif", save_imagej, AT_ZERO, "nm", "xyzt"),
    "slices": Scene("", save_slices, AT_ZERO, "um"),
    "ome": Scene(".ome.tif", save_ome, unit="um"),
    "ome-time": Scene(".ome.tif", save_ome, unit="um", axes="xyzt"),
    "mrc": Scene(".mrc", save_mrc, unit="angstrom"),
    "zarr": Scene(".zarr", save_zarr, unit="nm"),
    "zarr-plane": Scene(".zarr", save_zarr, PLANE, "um", "xy"),
    "zarr-time": Scene(".zarr", save_zarr, unit="um", axes="xyzt"),
    "npy": Scene(".npy", save_npy, np.eye(4), None),
    "mat": Scene(".mat", save_mat, np.eye(4), None),
}


class Seen(NamedTuple):
    """An output, as its usual library shows it."""

    values: np.ndarray
    axes: str | None = None
    affine: np.ndarray | None = None
    """From x, y, z indices to the file's world."""
    unit: str | None = None
    frame: str | None = None
    """That world's name, if the file claims an orientation."""
    time_step: float | None = None
    """In seconds."""


def straight(steps, starts):
    return nib.affines.from_matvec(np.diag(steps), starts)


def see_nifti(path):
    image = nib.load(path, mmap=False)
    unit, values = image.header.get_xyzt_units()[0], image.get_fdata()
    unit = None if unit == "unknown" else unit
    # ITK must agree with nibabel.
    in_itk, affine = (
        itk_affine(sitk.ReadImage(path)),
        np.diag([MILLIMETRES[unit] or 1] * 3 + [1]) @ image.affine,
    )
    np.testing.assert_allclose((LPS @ in_itk)[:2, [0, 1, 3]], affine[:2, [0, 1, 3]], rtol=1e-4, atol=1e-12)
    step = image.header["pixdim"][4] * SECONDS[image.header.get_xyzt_units()[1]]
    return Seen(values, "xyztc"[: values.ndim], image.affine, unit, "RAS", step)


def itk_affine(image):
    count, affine = image.GetDimension(), np.eye(4)
    steps = np.reshape(image.GetDirection(), (count, count)) * image.GetSpacing()
    count = min(count, 3)
    affine[:count, :count], affine[:count, 3] = steps[:count, :count], image.GetOrigin()[:count]
    return affine


def see_nrrd(path):
    image, header = sitk.ReadImage(path), nrrd.read_header(str(path))
    values = sitk.GetArrayFromImage(image)
    axes = "zyx"[-image.GetDimension() :] + ("t" if "t" in header.get("labels", ()) else "c")
    step = header["spacings"][-1] * SECONDS[header["units"][-1]] if "t" in axes else None
    unit = "mm" if "space units" in header else None  # ITK takes any unit for mm.
    return Seen(
        values, axes[: values.ndim], itk_affine(image), unit, "LPS" if "space" in header else None, step
    )


def see_mha(path):
    image = sitk.ReadImage(path)
    values, count = sitk.GetArrayFromImage(image), image.GetDimension()
    axes = ("tzyx"[-count:] + "c")[: values.ndim]
    return Seen(values, axes, itk_affine(image), "mm", "LPS", image.GetSpacing()[-1] if count == 4 else None)


def see_mgz(path):
    image = nib.MGHImage.from_bytes(gzip.decompress(path.read_bytes()))
    values = image.get_fdata()
    return Seen(values, "xyzt"[: values.ndim], image.affine, "mm", "RAS", image.header["tr"] / 1000)


def see_hdf5(path):
    with h5py.File(path) as file:
        dataset = file["data"]
        notes, axes = dataset.attrs, "".join(dimension.label for dimension in dataset.dims) or None
        if "affine" not in notes:
            return Seen(dataset[...], axes)
        letters = notes["affine_axes"]
        affine = np.eye(4)
        for column, letter in enumerate(letters):
            affine[:, "xyz".index(letter)] = notes["affine"][:, column]
        affine[:, 3] = notes["affine"][:, 3]
        step = None
        if "t" in axes and "time_unit" in notes:
            step = notes["axis_spacing"][axes.index("t")] * SECONDS[notes["time_unit"]]
        frame = "RAS" if notes["affine_space"] == "RAS" else None
        return Seen(dataset[...], axes, affine, notes.get("affine_unit"), frame, step)


def see_tiff(path):
    with tifffile.TiffFile(path) as file:
        series = file.series[0]
        values, axes = series.asarray(), series.axes.translate(str.maketrans("SIQ", "CZZ")).lower()
        if file.is_ome:
            pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
            if "PhysicalSizeX" not in pixels:
                return Seen(values, axes)
            plane = np.ravel(pixels.get("Plane", {}))[0]
            steps = [pixels.get(f"PhysicalSize{letter}", 1) for letter in "XYZ"]
            affine = straight(steps, [plane.get(f"Position{letter}", 0) for letter in "XYZ"])
            unit = pixels.get("PhysicalSizeXUnit", "µm")
            step = pixels.get("TimeIncrement", 0) * SECONDS[pixels.get("TimeIncrementUnit", "s")]
            return Seen(values, axes, affine, unit, None, step)
        notes = file.imagej_metadata or (file.shaped_metadata or [{}])[0]
        steps = [*(1 / count for count in file.pages[0].resolution), notes.get("spacing", 1)]
        if steps == [1, 1, 1]:
            return Seen(values, axes)
        starts = [-notes.get(f"{letter}origin", 0) * step for letter, step in zip("xyz", steps, strict=True)]
        step = notes.get("finterval", 0) * SECONDS[notes.get("tunit", "s")]
        unit = notes.get("unit")
        return Seen(values, axes, straight(steps, starts), unit, None, step)


def see_slices(path):
    slices = [see_tiff(each) for each in sorted(path.iterdir())]
    return slices[0]._replace(values=np.stack([each.values for each in slices]), axes="z" + slices[0].axes)


def see_mrc(path):
    with mrcfile.open(path) as file:
        affine = straight(file.voxel_size.item(), file.header.origin.item())
        return Seen(file.data.copy(), "nzyx"[-file.data.ndim :], affine if affine[0, 0] else None, "angstrom")


def see_zarr(path):
    group = zarr.open_group(path, mode="r")
    (image,) = group.attrs["ome"]["multiscales"]
    (dataset,) = image["datasets"]
    axes = {axis["name"]: axis for axis in image["axes"]}
    moves = {
        move["type"]: dict(zip(axes, move[move["type"]], strict=True))
        for move in dataset["coordinateTransformations"]
    }
    steps, starts = moves["scale"], moves.get("translation", {})
    affine = straight([steps.get(letter, 1) for letter in "xyz"], [starts.get(letter, 0) for letter in "xyz"])
    step = steps.get("t", 0) * SECONDS[axes.get("t", {}).get("unit", "unknown")]
    frame = "LPS" if "orientation" in axes["x"] else None
    for column, letter in enumerate("xyz"):
        if frame and letter in axes:
            affine[:3, column] = np.multiply(TOWARDS[axes[letter]["orientation"]["value"]], steps[letter])
    return Seen(group[dataset["path"]][...], "".join(axes), affine, axes["x"].get("unit"), frame, step)


READERS = {
    ".nii": see_nifti,
    ".nrrd": see_nrrd,
    ".mha": see_mha,
    ".mgz": see_mgz,
    ".h5": see_hdf5,
    ".tif": see_tiff,
    ".ome.tif": see_tiff,
    "/": see_slices,
    ".mrc": see_mrc,
    ".zarr": see_zarr,
    ".npy": lambda path: Seen(np.load(path)),
    ".mat": lambda path: Seen(scipy.io.loadmat(path)["data"]),
}
IN_LPS = (".nrrd", ".mha")
ORIENTING = (".nii", *IN_LPS, ".mgz", ".h5")
BARE = (".npy", ".mat")


def runs_along_axes(affine):
    return np.array_equal(np.sign(affine[:3, :3]), np.eye(3))


def expected_affine(scene, suffix):
    """From the input's indices to the output's world, and the facts that this loses."""
    affine = scene.affine
    if not scene.oriented:
        return LPS @ affine if scene.frame == "LPS" and suffix in (".nii", ".mgz") else affine, set()
    if suffix in ORIENTING:
        return LPS @ affine if suffix in IN_LPS else affine, set()
    if runs_along_axes(affine):
        return affine, set() if suffix == ".zarr" else {"orientation"}
    if suffix == ".zarr" and np.count_nonzero(affine[:3, :3]) == 3:
        return LPS @ affine, set()
    if scene.frame == "LPS" and runs_along_axes(LPS @ affine):
        return LPS @ affine, {"orientation"}
    return np.diag([*scene.sizes, 1]), {"position", "orientation"}


def expected_losses(scene, suffix):
    facts = {
        "voxel size": not np.array_equal(scene.affine, np.eye(4)),
        "position": scene.affine[:3, 3].any(),
        "orientation": scene.oriented,
        "axis names": len(scene.axes) > 3,
        "time step": "t" in scene.axes,
        "vector frame": scene.vectors,
    }
    lost = set(facts) if suffix in BARE else expected_affine(scene, suffix)[1]
    if suffix not in (".nii", *IN_LPS, ".h5"):
        lost.add("vector frame")
    if suffix == ".mrc":
        lost |= {"axis names", "time step"}
    if suffix == ".mgz" and "c" in scene.axes:
        lost.add("axis names")
    return {name for name in lost if facts[name]}


def assert_placed_as_reported(scene, found, reread):
    given, output = found["input"], found["output"]
    assert given["time_step"] == (1.5 if "t" in scene.axes else None)
    if scene.oriented and scene.suffix + scene.axes != ".nrrdxy":  # A plane in NRRD names no space.
        columns = [*range(3 if "z" in scene.axes else 2), 3]
        np.testing.assert_allclose(np.array(given["affine"])[:, columns], scene.affine[:, columns], atol=1e-5)
        assert given["orientation"] == "".join(nib.aff2axcodes(scene.affine))[: len(columns) - 1]
    else:
        assert given["affine"] is given["orientation"] is None
    assert output["time_step"] == reread["time_step"]
    if (output["format"], output["axes"]) == ("nrrd", "xy"):
        return
    if output["affine"]:
        np.testing.assert_allclose(np.array(output["affine"]), reread["affine"], atol=1e-4)
    if given["affine"]:
        assert output["orientation"] == reread["orientation"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for name, scene in SCENES.items():
        scene.save(folder / f"{name}{scene.suffix}", scene)
    return folder


@pytest.mark.parametrize(
    ("name", "suffix"),
    [
        (name, suffix)
        for name, scene in SCENES.items()
        for suffix in READERS
        if suffix != "/" or scene.axes == "xyz"
    ],
)
def test_the_marked_voxel_keeps_its_value_and_place(inputs, tmp_path, name, suffix):
    scene = SCENES[name]
    found = report("avg", "--factor", 2, inputs / f"{name}{scene.suffix}", f"{tmp_path}/out{suffix}")
    seen = READERS[suffix](tmp_path / f"out{suffix}")
    axes = seen.axes or found["output"]["axes"]
    assert_placed_as_reported(scene, found, report("info", f"{tmp_path}/out{suffix}"))

    marked = np.argwhere(seen.values)
    place = dict(zip(axes, marked[0], strict=True))
    expected = VECTOR if scene.vectors else [80]
    if scene.vectors == "RAS" and suffix in IN_LPS:
        expected = VECTOR * [-1, -1, 1]
    assert seen.values[tuple(marked.T)].tolist() == list(expected)
    if scene.vectors and suffix in (".nii", *IN_LPS):
        image = sitk.ReadImage(tmp_path / f"out{suffix}")
        assert image[1, 3, 2] == sitk.ReadImage(inputs / f"{name}{scene.suffix}")[2, 6, 4]
    if "t" in scene.axes:
        assert place.get("t", place.get("n")) == 1

    losses = expected_losses(scene, suffix)
    assert set(found["metadata_dropped"]) == losses
    index = [place.get(letter, 0) for letter in "xyz"]
    if seen.affine is None:
        assert index == (scene.centre // 2).tolist()
        assert "voxel size" in losses or name in ("npy", "mat")
        return
    if "t" in scene.axes and "time step" not in losses:
        assert seen.time_step == pytest.approx(1.5)
    if suffix in (".nrrd", ".h5", ".zarr") and "z" in scene.axes:
        is_plain = suffix == ".zarr" and runs_along_axes(scene.affine)
        assert bool(seen.frame) == (scene.oriented and "orientation" not in losses and not is_plain)
    # A length with no unit keeps its number.
    ratio = MILLIMETRES[seen.unit] / MILLIMETRES[scene.unit] if scene.unit else 1
    count = 3 if "z" in scene.axes else 2
    position = nib.affines.apply_affine(seen.affine, index) * ratio
    wanted = nib.affines.apply_affine(expected_affine(scene, suffix)[0], scene.centre)
    np.testing.assert_allclose(position[:count], wanted[:count], atol=1e-4)
