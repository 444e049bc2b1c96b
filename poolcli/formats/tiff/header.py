"""What the reader and the writer share: tags, a TIFF input's Volume.native, and the words of descriptions."""

from __future__ import annotations

import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from poolcli.model.volume import Scaling

MIN_IS_WHITE, MIN_IS_BLACK, RGB, PALETTE, CMYK, YCBCR, ICC_LAB = 0, 1, 2, 3, 5, 6, 9
BYTE, ASCII, SHORT, LONG, RATIONAL, UNDEFINED, LONG8 = 1, 2, 3, 4, 5, 7, 16
_NUMBER_TYPES = {SHORT: "<u2", LONG: "<u4", RATIONAL: "<u4", LONG8: "<u8"}
DIRECTORY_FORMS = {
    (order, big): [struct.Struct(order + form) for form in forms]
    for order in "<>"
    for big, forms in ((False, ("H", "HHI4s", "I")), (True, ("Q", "HHQ8s", "Q")))
}
"""By byte order and whether it is BigTIFF: a directory's count of tags, one tag, and an offset."""
CODECS = {"lzw": 5, "gzip": 8, "packbits": 32773, "lzma": 34925, "zstd": 50000}
GDAL_NODATA = 42113
ITK = "InsightToolkit"
OME_NOTES = "poolcli/notes"
"""The namespace of the annotation that holds what OME has no field for: labels, display ranges and the world."""
MEASURED_RANGES = "measured_ranges"
"""The ImageJ field which says that the display ranges only came from the data, and so are nothing to keep."""
SOFTWARE = "poolcli"
PRINT_RESOLUTION = "print resolution"
IMAGEJ_CURVE = ("cf", "c0", "c1", "c2", "c3", "c4", "zeroclip")


class Tag(NamedTuple):
    """A tag to be written, with its value in little-endian bytes."""

    code: int
    kind: int
    length: int
    content: bytes

    @classmethod
    def of(cls, code: int, kind: int, value: Any) -> Tag:
        """From bytes, text, a number or an array of them. A rational is a pair."""
        if kind in _NUMBER_TYPES:
            numbers = np.asarray(value, _NUMBER_TYPES[kind])
            return cls(code, kind, numbers.size // (2 if kind == RATIONAL else 1), numbers.tobytes())
        content = (value.encode() if isinstance(value, str) else value) + b"\0" * (kind == ASCII)
        return cls(code, kind, len(content), content)


@dataclass(frozen=True, eq=False)
class TiffHeader:
    kind: str = "plain"
    """plain, shaped, imagej, ome, mmstack or a vendor's name, as tifffile calls them."""
    axes: str = ""
    """tifffile's letter for each axis."""
    sample_axis: int | None = None
    """The axis that runs over the samples of a pixel, where there are several."""
    dtype: str = ""
    photometric: int = MIN_IS_BLACK
    extra_samples: tuple[int, ...] = ()
    colormap: np.ndarray | None = None
    by_itk: bool = False
    dpi: tuple[float, float] | None = None
    """Across and down, if the resolution is a printer's and not a default."""
    predictor: bool = False
    tile: tuple[int, int] | None = None
    tags: dict[str, Tag] = field(default_factory=dict)
    """By name, those that hold on any grid."""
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


def imagej_entry(key: str) -> str:
    """The ledger's name for one of ImageJ's fields, which alone would say little: `Labels` are captions."""
    return f"ImageJ {key}"


def imagej_line(dtype: np.dtype, scaling: Scaling | None) -> Scaling:
    """From ImageJ's raw values to calibrated ones. It holds int16 as unsigned, 32768 higher."""
    slope, intercept = scaling or (1.0, 0.0)
    return Scaling(slope, intercept - slope * 32768 * (dtype.name == "int16"))


def number(value: Any) -> float | None:
    try:
        parsed = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return parsed if abs(parsed) < 1e100 else None


def as_list(value: Any) -> list[Any]:
    """tifffile gives an ImageJ list of one item as that item."""
    return value if isinstance(value, list) else [] if value is None else [value]
