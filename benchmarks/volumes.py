"""Seeded volumes that compress and repeat about as real ones do, and files of them."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import h5py
import nibabel
import numpy as np
import tifffile

_DISTINCT_PLANES = 37


def planes(shape: tuple[int, int, int], dtype: str) -> Iterator[np.ndarray]:
    """Smooth structure with noise inside an ellipse, and a quiet background, as in a scan."""
    rng = np.random.default_rng(0)
    y, x = np.meshgrid(
        *(np.linspace(-1, 1, size, dtype="f4") for size in shape[1:]), indexing="ij", sparse=True
    )
    inside = x * x + y * y < 0.8
    scale = 0.2 if np.dtype(dtype).itemsize == 1 else 1
    distinct = []
    for number in range(min(shape[0], _DISTINCT_PLANES)):
        tissue = (600 + 300 * np.sin(9 * x + number / 5) * np.cos(7 * y)) * inside
        noise = np.abs(rng.standard_normal(shape[1:], "f4")) * np.where(inside, 20, 3)
        distinct.append(((tissue + noise) * scale).astype(dtype))
    return (distinct[number % len(distinct)] for number in range(shape[0]))


def scan(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    if len(shape) != 3:
        return np.random.default_rng(0).random(shape, "f4").astype(dtype)
    volume = np.empty(shape, dtype)
    for number, plane in enumerate(planes(shape, dtype)):
        volume[number] = plane
    return volume


def labels(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Dense segments about 20 voxels across, with wavy borders that follow no window."""
    z, y, x = np.meshgrid(*(np.arange(size, dtype="f4") for size in shape), indexing="ij", sparse=True)
    cells = [
        ((own + 4 * np.sin(other / 7)) // 21 + 1).astype("u4") for own, other in ((z, y), (y, x), (x, z))
    ]
    return ((cells[0] * 7919 + cells[1]) * 104729 + cells[2]).astype(dtype)


def write(
    path: Path, shape: tuple[int, int, int], dtype: str, spacing: tuple[float, ...] = (1, 1, 1)
) -> Path:
    """A z,y,x volume, plane by plane, with its format's usual library. HDF5 is gzipped if so named."""
    stream = planes(shape, dtype)
    if ".nii" in path.name:
        header = nibabel.Nifti1Header()
        header.set_data_dtype(dtype)
        header.set_data_shape(shape[::-1])
        header.set_qform(affine := np.diag([*spacing[::-1], 1]), 1)
        header.set_sform(affine, 1)
        header.set_xyzt_units("mm")
        with nibabel.openers.ImageOpener(path, "wb") as file:
            header.write_to(file)
            for plane in stream:
                file.write(plane.tobytes())
    elif path.suffix == ".tif":
        size = np.prod(shape) * np.dtype(dtype).itemsize
        tifffile.imwrite(
            path, stream, shape=shape, dtype=dtype, photometric="minisblack", bigtiff=size > 2**31
        )
    elif path.suffix == ".h5":
        layout = (
            {"chunks": (64, 64, 64), "compression": "gzip", "compression_opts": 1}
            if "gzip" in path.name
            else {}
        )
        with h5py.File(path, "w") as file:
            dataset = file.create_dataset("data", shape, dtype, **layout)
            for start in range(0, shape[0], 64):
                dataset[start : start + 64] = np.stack(
                    [next(stream) for _ in range(min(64, shape[0] - start))]
                )
    else:
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(
                file, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
            )
            file.writelines(plane.tobytes() for plane in stream)
    return path
