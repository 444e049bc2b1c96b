"""Reads files through each format's usual library, as a check on poolcli's own readers and writers."""

from typing import NamedTuple

import h5py
import hdf5plugin  # noqa: F401
import mrcfile
import nibabel as nib
import nrrd
import numpy as np
import scipy.io
import tifffile

from poolcli.formats.registry import known_suffix


class Loaded(NamedTuple):
    values: np.ndarray
    """As the library shows them, and scaled."""
    axes: str | None = None
    affine: np.ndarray | None = None
    """From x, y, z indices to the world, in the file's unit. Oriented formats give RAS."""


def _diagonal(steps, starts):
    affine = np.diag([*steps, 1.0])
    affine[:3, 3] = starts
    return affine


def _nibabel(path, _):
    image = nib.load(path)
    values = np.ascontiguousarray(image.dataobj)  # The oracle is slow on any other order.
    axes = "xyztc"[: values.ndim]
    if values.dtype.names:
        values, axes = np.stack([values[name] for name in values.dtype.names], -1), axes + "c"
    return Loaded(values, axes, image.affine)


def _tiff(path, pick):
    with tifffile.TiffFile(path) as file:
        series = file.series[int(pick or 0)]
        values, axes = series.asarray(), series.axes.translate(str.maketrans("SIQ", "CZZ")).lower()
        notes = file.imagej_metadata or (file.shaped_metadata or [{}])[0]
        if file.is_ome:
            images = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
            pixels = _listed(images)[int(pick or 0)]["Pixels"]
            plane = _listed(pixels.get("Plane", {}))[0]
            steps = [pixels.get(f"PhysicalSize{letter}", 1) for letter in "XYZ"]
            return Loaded(values, axes, _diagonal(steps, [plane.get(f"Position{each}", 0) for each in "XYZ"]))
        if "unit" not in notes:
            return Loaded(values, axes)
        steps = [*(1 / count for count in file.pages[0].resolution), notes.get("spacing", 1)]
        starts = [-notes.get(f"{letter}origin", 0) * step for letter, step in zip("xyz", steps, strict=True)]
        return Loaded(values, axes, _diagonal(steps, starts))


def _listed(value):
    return value if isinstance(value, list) else [value]


def _slices(path, _):
    slices = [_tiff(each, None) for each in sorted(path.glob("*.tif"))]
    return Loaded(np.stack([each.values for each in slices]), "z" + slices[0].axes, slices[0].affine)


def _hdf5(path, pick):
    with h5py.File(path) as file:
        dataset = file[pick or "data"]
        axes = "".join(dimension.label for dimension in dataset.dims) or None
        affine = dataset.attrs.get("affine")
        if affine is not None:
            affine = affine[:, [*map(dataset.attrs["affine_axes"].index, "xyz"), 3]]
        return Loaded(dataset[...], axes, affine)


def _mat(path, pick):
    if h5py.is_hdf5(path):
        return Loaded(_hdf5(path, pick).values.T)
    return Loaded(scipy.io.loadmat(path, mat_dtype=True)[pick or "data"])


def _mrc(path, _):
    with mrcfile.open(path) as file:
        header, values = file.header, file.data.copy()
        order = [int(header[name]) - 1 for name in ("mapc", "mapr", "maps")]
        indices = np.zeros(3)
        indices[order] = header.nxstart, header.nystart, header.nzstart
        alpha, beta, gamma = np.radians(header.cellb.item())
        tilt = (np.cos(alpha) - np.cos(beta) * np.cos(gamma)) / np.sin(gamma)
        edges = [
            [1, 0, 0],
            [np.cos(gamma), np.sin(gamma), 0],
            [np.cos(beta), tilt, np.sqrt(np.sin(beta) ** 2 - tilt**2)],
        ]
        affine = np.eye(4)
        affine[:3, :3] = np.transpose(edges) * file.voxel_size.item()
        affine[:3, 3] = header.origin.item() if any(header.origin.item()) else affine[:3, :3] @ indices
    return Loaded(values, "".join("xyz"[axis] for axis in order[::-1])[-values.ndim :], affine)


def _nrrd(path, _):
    values, header = nrrd.read(str(path))
    if "space directions" not in header:
        return Loaded(values, "xyztc"[: values.ndim])
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = header["space directions"][:3].T, header.get("space origin", 0)
    if header.get("space") == "left-posterior-superior":
        affine[:2] *= -1
    return Loaded(values, "xyztc"[: values.ndim], affine)


_READERS = {
    (".nii", ".hdr", ".img", ".mg"): _nibabel,
    (".tif", ".ome.tif"): _tiff,
    (".h5", ".hdf5", ".nxs", ".ims"): _hdf5,
    (".mat",): _mat,
    (".mrc", ".map"): _mrc,
    (".nrrd", ".nhdr"): _nrrd,
    (".npy",): lambda path, _: Loaded(np.load(path)),
}


def load(path, pick=None):
    if path.is_dir():
        return _slices(path, pick)
    suffix = known_suffix(path.name)
    return next(reader for starts, reader in _READERS.items() if suffix.startswith(starts))(path, pick)


def index_map(steps, shifts):
    """The matrix from an output's x, y, z indices to its input's."""
    return _diagonal(steps, shifts)


def snapshot(folder):
    """Everything under a folder, hidden or not: each file's bytes, and None for each folder."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }
