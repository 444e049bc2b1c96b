"""What a TIFF input hands on to a TIFF output, as Volume.native."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from poolcli.formats.tiff import tags


@dataclass(frozen=True, eq=False)
class TiffHeader:
    kind: str = "plain"
    """plain, shaped, imagej, ome, mmstack or a vendor's name, as tifffile calls them."""
    axes: str = ""
    """tifffile's letter for each axis."""
    sample_axis: int | None = None
    """The axis that runs over the samples of a pixel, where there are several."""
    dtype: str = ""
    photometric: int = tags.BLACK_IS_ZERO
    extra_samples: tuple[int, ...] = ()
    colormap: np.ndarray | None = None
    predictor: bool = False
    tile: tuple[int, int] | None = None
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
