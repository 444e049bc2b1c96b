"""What the reader and the writer share: a TIFF input's Volume.native, and the words of its descriptions."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tifffile import PHOTOMETRIC

from poolcli.model.volume import Scaling

CODECS = {"lzw": 5, "gzip": 8, "packbits": 32773, "lzma": 34925, "zstd": 50000}
GDAL_NODATA = 42113
OME_NOTES = "poolcli/notes"
"""The namespace of the annotation that holds what OME has no field for: labels and display ranges."""
IMAGEJ_CURVE = ("cf", "c0", "c1", "c2", "c3", "c4", "zeroclip")


@dataclass(frozen=True, eq=False)
class TiffHeader:
    kind: str = "plain"
    """plain, shaped, imagej, ome, mmstack or a vendor's name, as tifffile calls them."""
    axes: str = ""
    """tifffile's letter for each axis."""
    sample_axis: int | None = None
    """The axis that runs over the samples of a pixel, where there are several."""
    dtype: str = ""
    photometric: int = PHOTOMETRIC.MINISBLACK
    extra_samples: tuple[int, ...] = ()
    colormap: np.ndarray | None = None
    predictor: bool = False
    tile: tuple[int, int] | None = None
    tags: dict[str, tuple[int, int, bytes]] = field(default_factory=dict)
    """By name, the code, type and value of each tag that holds on any grid."""
    notes: dict[str, Any] = field(default_factory=dict)
    """The fields of an ImageJ or JSON description."""
    title: str = ""
    channels: tuple[dict[str, str], ...] = ()
    """The attributes of each OME channel."""


def axis_letters(tiff_axes: str) -> tuple[str, bool]:
    """poolcli's letters for tifffile's, and whether any is a guess.

    Samples take `c`, since they alone can be colour; channels beside them become `n`.
    """
    known = {"X": "x", "Y": "y", "Z": "z", "T": "t", "S" if "S" in tiff_axes else "C": "c"}
    letters = [known.pop(code, "n") for code in tiff_axes]
    unlabelled = [axis for axis, code in enumerate(tiff_axes) if code in "QI"]
    stacked = [axis for axis in unlabelled if axis < tiff_axes.find("Y")]
    if stacked and "z" not in letters:
        letters[stacked[-1]] = "z"
    return "".join(letters), bool(unlabelled)


def imagej_line(dtype: np.dtype, scaling: Scaling | None) -> Scaling:
    """From ImageJ's raw values to calibrated ones. It holds int16 as unsigned, 32768 higher."""
    slope, intercept = scaling or (1.0, 0.0)
    return Scaling(slope, intercept - slope * 32768 * (dtype.name == "int16"))


def as_list(value: Any) -> list[Any]:
    """tifffile gives an ImageJ list of one item as that item."""
    return value if isinstance(value, list) else [] if value is None else [value]
