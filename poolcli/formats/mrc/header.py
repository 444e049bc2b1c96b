"""What the fields of an MRC header mean. Triples are in x, y, z order unless they say otherwise."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
from mrcfile.dtypes import HEADER_DTYPE

from poolcli.model.volume import Shape

ByteOrder = Literal["<", ">"]

HEADER_BYTES = HEADER_DTYPE.itemsize
IMAGE_STACK, SINGLE_VOLUME, VOLUME_STACK = 0, 1, 401
"""Space groups that say what the sections are."""

LENGTH_FIELDS = ("nx", "ny", "nz")  # These three run over columns, rows and sections.
START_FIELDS = ("nxstart", "nystart", "nzstart")
AXIS_FIELDS = ("mapc", "mapr", "maps")
SAMPLING_FIELDS = ("mx", "my", "mz")

IMOD_SIGNED_BYTES = 1
_IMOD_STAMP = 1146047817
_IMOD_FIELDS = np.dtype(
    {
        "names": ["nint", "nreal", "stamp", "flags"],
        "formats": ["i2", "i2", "i4", "i4"],
        "offsets": [128, 130, 152, 156],
        "itemsize": HEADER_BYTES,
    }
)


@dataclass(frozen=True)
class Native:
    """What an MRC input leaves in Volume.native."""

    header: np.ndarray
    """In this machine's byte order, with a valid axis order and valid cell angles."""
    extended: bytes
    swapped: bool
    """The extended header is in the other byte order."""
    shape: Shape
    xyz: tuple[int | None, ...]
    """The shown axes that run along the cell's edges."""


def parse(block: bytes, byte_order: ByteOrder) -> np.ndarray:
    """A writable header in this machine's byte order."""
    header = np.frombuffer(block, HEADER_DTYPE.newbyteorder(byte_order)).reshape(()).astype(HEADER_DTYPE)
    stated = np.frombuffer(block, _IMOD_FIELDS.newbyteorder(byte_order))[0]
    for name in ("nint", "nreal", "stamp", "flags"):
        imod_fields(header)[name] = stated[name]
    return header


def imod_fields(header: np.ndarray) -> np.ndarray:
    """A view of the fields that IMOD and SerialEM keep in the header's spare bytes."""
    return header.view(_IMOD_FIELDS)


def from_imod(header: np.ndarray) -> bool:
    return bool(imod_fields(header)["stamp"] == _IMOD_STAMP)


def integers(header: np.ndarray, names: tuple[str, ...]) -> list[int]:
    return [int(header[name]) for name in names]


def set_fields(header: np.ndarray, names: tuple[str, ...], values: list[int]) -> None:
    for name, value in zip(names, values, strict=True):
        header[name] = value


def is_volume_stack(header: np.ndarray) -> bool:
    return VOLUME_STACK <= int(header["ispg"]) <= 630


def voxel_sizes(header: np.ndarray) -> list[float | None]:
    pairs = zip(header["cella"].item(), integers(header, SAMPLING_FIELDS), strict=True)
    return [length / count if 0 < length < np.inf and count > 0 else None for length, count in pairs]


def cell_edges(header: np.ndarray) -> np.ndarray:
    """The cell's unit edge vectors as columns: the first along x, the second in the xy plane."""
    angles = header["cellb"].item()
    if angles == (90, 90, 90):
        return np.eye(3)
    cos_alpha, cos_beta, cos_gamma = np.cos(np.radians(angles))
    sin_gamma = np.sin(np.radians(angles[2]))
    lean = (cos_alpha - cos_beta * cos_gamma) / sin_gamma
    return np.array(
        [[1, cos_gamma, cos_beta], [0, sin_gamma, lean], [0, 0, np.sqrt(1 - cos_beta**2 - lean**2)]]
    )


def stated_origin(header: np.ndarray) -> np.ndarray | None:
    """The origin field, if it is in use. As in ChimeraX, it then overrules the start indices."""
    origin = np.array(header["origin"].item())
    return (
        origin
        if header["map"].item().startswith(b"MAP") and origin.any() and np.isfinite(origin).all()
        else None
    )


def start_indices(header: np.ndarray) -> np.ndarray:
    return np.array(integers(header, START_FIELDS))[np.argsort(integers(header, AXIS_FIELDS))]


def first_voxel(header: np.ndarray) -> np.ndarray:
    """Where the first voxel's centre lies, in angstroms."""
    origin = stated_origin(header)
    sizes = [size or 1.0 for size in voxel_sizes(header)]
    return cell_edges(header) @ (start_indices(header) * sizes) if origin is None else origin


def labels(header: np.ndarray) -> list[bytes]:
    used = header["label"][: max(int(header["nlabl"]), 0)].tolist()
    return [text for label in used if (text := label.split(b"\0")[0].rstrip())]
