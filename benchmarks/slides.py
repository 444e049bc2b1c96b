"""A large plane to a pyramidal OME-TIFF, beside libvips with the same tiles and codec."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tifffile

from benchmarks import volumes
from benchmarks.commands import HEADER, _contest, _ours, _peer, _row
from benchmarks.timing import OURS, Table

SIDE = 16384


def _first_levels_agree(outputs: Mapping[str, Path]) -> None:
    for level in (0, 1):
        ours, theirs = (tifffile.imread(path, level=level) for path in outputs.values())
        assert np.abs(ours.astype("i4") - theirs).max() <= level  # libvips rounds halves up.


def slides(folder: Path) -> dict[str, Table]:
    source = folder / "in.tif"
    (part,) = volumes.planes((1, SIDE // 4, SIDE // 4), "uint16")
    tifffile.imwrite(source, np.tile(part, (4, 4)), tile=(256, 256), metadata=None)
    contenders = {
        OURS: _ours(source, "pyramid", "--method", "avg"),
        "libvips": _peer("libvips_pyramid", source),
    }
    usages = _contest(folder, ".ome.tif", contenders, rounds=3, check=_first_levels_agree)
    sizes = " and ".join(f"{(folder / f'{name}.ome.tif').stat().st_size / 2**20:.0f}" for name in contenders)
    label = f"A tiled uint16 plane of {SIDE} x {SIDE} to gzipped pyramids, of {sizes} MiB"
    return {"slides": Table(HEADER, [_row(label, usages)])}
