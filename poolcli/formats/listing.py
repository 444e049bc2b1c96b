"""Which of a folder's files are volumes, which are parts of one, and which only have a volume's suffix."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from poolcli.errors import PoolError
from poolcli.formats import registry

_HEADERS = (".hdr", ".hdr.gz", ".nhdr", ".mhd")
_PARTS = (".img", ".img.gz", ".raw", ".raw.gz", ".zraw")
_CIFTI_KINDS = ("dconn", "dlabel", "dscalar", "dtseries", "pconn", "plabel", "pscalar", "ptseries")
_LOOKALIKES = ("_xfm.h5", "_xfm.mat", "_photo.tif", *(f".{kind}.nii" for kind in _CIFTI_KINDS))
"""BIDS transforms and photographs, and CIFTI's matrices."""
_MATRIX_SIDE = 4


def sort_files(folder: str, names: Sequence[str]) -> tuple[list[str], list[str]]:
    """The volumes among these files, a pair by its header; and those that are no part of any."""
    headers = [name.lower() for name in names if name.lower().endswith(_HEADERS)]
    parts = {registry.stem_of(header) + suffix for header in headers for suffix in _PARTS}
    parts |= {header.removesuffix(".hdr") + ".mat" for header in headers}  # SPM's position of a pair.
    volumes: list[str] = []
    others: list[str] = []
    for name in names:
        if name.lower() not in parts:
            (volumes if _is_volume(folder, name) else others).append(name)
    return volumes, others


def _is_volume(folder: str, name: str) -> bool:
    if name.startswith(".") or name.lower().endswith(_LOOKALIKES):
        return False
    path = Path(folder, name)
    return registry.is_volume_file(path) and not (name.lower().endswith(".mat") and _is_no_image(path))


def _is_no_image(path: Path) -> bool:
    """FSL, ANTs and SPM keep matrices and models in .mat files. A damaged one is left to be reported."""
    try:
        with path.open("rb") as file:
            if file.read(6) != b"MATLAB":
                return True
        shapes = [entry.shape for entry in registry.list_arrays(path)]
    except (OSError, PoolError):
        return False
    return not any(sum(length > _MATRIX_SIDE for length in shape) > 1 or len(shape) > 2 for shape in shapes)


def stands_alone(name: str) -> bool:
    """Whether a file of this name never draws on another, so that there is no need to open it and see."""
    return name.lower().endswith((".nii", ".nii.gz", ".npy", ".mgz", ".mrc")) and os.path.isfile(name)
