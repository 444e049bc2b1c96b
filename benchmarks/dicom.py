"""A CT series as a scanner exports it, to 2 mm NIfTI, beside a SimpleITK script."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pydicom.examples

from benchmarks import volumes
from benchmarks.commands import HEADER, _contest, _load, _ours, _peer, _row
from benchmarks.grids import assert_close, dense
from benchmarks.timing import OURS, Table

SHAPE, SPACING, INTERCEPT = (300, 512, 512), (1.25, 0.7, 0.7), -1024


def write_series(folder: Path, volume: np.ndarray, bits: int) -> Path:
    """Slices with the whole header of a real one, under names that are out of order."""
    folder.mkdir()
    image = pydicom.dcmread(pydicom.examples.get_path("ct"))
    image.RescaleIntercept, image.PixelSpacing = INTERCEPT, list(SPACING[1:])
    del image.PixelPaddingValue
    for z, name in enumerate(np.random.default_rng(0).permutation(len(volume))):
        image.set_pixel_data(volume[z], "MONOCHROME2", bits)
        image.InstanceNumber, image.ImagePositionPatient = z + 1, [-180, -180, z * SPACING[0]]
        image.save_as(folder / f"IM{name:04}")
    return folder


def dicom(folder: Path) -> dict[str, Table]:
    stored, steps = volumes.scan(SHAPE, "uint16"), [2 / each for each in SPACING]
    size = np.ceil(np.divide(SHAPE, steps)).astype(int)
    area, linear = (dense(stored, size, kind, steps) + INTERCEPT for kind in ("area", "linear"))

    def check(outputs: Mapping[str, Path]) -> None:
        ours, theirs = (nibabel.load(path) for path in outputs.values())
        np.testing.assert_allclose(ours.affine, theirs.affine, atol=1e-4)
        assert_close(OURS, _load(outputs[OURS]).T, area)
        inner = np.s_[:-1, :-1, :-1]  # SimpleITK leaves a voxel empty if its centre is outside.
        assert_close("SimpleITK", _load(outputs["SimpleITK"]).T[inner], linear[inner], 1)

    table = Table([*HEADER[:-1], "Share of its memory"], [])
    for dtype, bits in (("uint16", 12), ("int16", 16)):  # SimpleITK widens the second to int32.
        source = write_series(folder / dtype, stored.astype(dtype), bits)
        contenders = {
            OURS: _ours(source, "avg", "--voxel-size", 2),
            "SimpleITK": _peer("simpleitk_resample", source, "2"),
        }
        usages = _contest(folder, ".nii", contenders, rounds=5, check=check)
        share = usages[OURS].peak_bytes / usages["SimpleITK"].peak_bytes
        table.rows.append([*_row(f"300 slices of 512x512, {bits} bits", usages)[:-1], f"{share:.0%}"])
    return {"dicom": table}
