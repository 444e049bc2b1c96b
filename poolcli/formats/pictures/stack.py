"""Reads pictures as slices. Each is told by its content, since programs save one kind under another's name."""

from __future__ import annotations

import io
import struct
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, PngImagePlugin

from poolcli.errors import InputError, damaged_on, reading
from poolcli.formats.slices import DecodedStack, check_numbering, list_slices, odd_slice
from poolcli.model.metadata import Entry
from poolcli.model.volume import Shape, Volume

_PNG_MAGIC = b"\x89PNG\r\n\x1a\n"
_PNG_DEPTH_AT, _PNG_TYPE_AT = 24, 25
_PNG_SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_PARSE_ERRORS = (OSError, SyntaxError, ValueError, EOFError, IndexError, RuntimeError, struct.error)
_DEFAULT_DPI = (0, 1, 72, 96)
# These say how a file is coded or shown, and nothing of the specimen.
_CODING_KEYS = ("jfif", "adobe", "progress", "interlace", "gamma", "srgb", "chromaticity", "aspect", "dpi")
# By EXIF's Orientation, the stored axes that run backwards. From 5 on, rows and columns are then swapped.
_FLIPS = {2: (1,), 3: (0, 1), 4: (0,), 6: (0,), 7: (0, 1), 8: (1,)}


class _Picture(NamedTuple):
    path: Path
    size: Shape
    """Rows and columns, once it is upright."""
    samples: int
    bits: int
    palette: bytes
    orientation: int
    notes: tuple[str, ...]

    @property
    def kind(self) -> str:
        """Equal for pictures that can be stacked. Optimisers store a slice of few values in fewer bits."""
        return f"{self.size} {max(self.bits, 8)}-bit {_MODES[self.samples]}"


def is_stack(folder: Path, names: Sequence[str]) -> bool:
    first, second = (_describe(folder / name) for name in names[len(names) // 2 - 1 :][:2])
    # Screenshots and plots are saved with an alpha channel.
    return first.size == second.size and first.samples != 4


class PictureStack(DecodedStack):
    def __init__(self, folder: Path, suffixes: tuple[str, ...]) -> None:
        names = list_slices(folder, suffixes)
        axis, warnings = check_numbering(folder, names)
        self._pictures = pictures = [_describe(folder / name) for name in names]
        self._keeps_indices = _share_palette(pictures)
        first = pictures[0]
        for other in pictures:
            if other.size != first.size or (other.kind != first.kind and not self._keeps_indices):
                raise odd_slice(other.path, f"it is {other.kind}, but the first slice is {first.kind}")
        samples = 1 if self._keeps_indices else first.samples
        if samples > 1 and axis == "c":
            raise InputError(folder, "its files are channels, but each has colours too. Export them in grey.")
        is_binary = all(each.bits == 1 and not each.palette for each in pictures)
        dtype = np.dtype("bool" if is_binary else "uint16" if first.bits == 16 else "uint8")
        notes = (*first.notes, *["palette"] * self._keeps_indices)
        volume = replace(
            Volume.plain((len(pictures), *first.size, *[samples] * (samples > 1)), dtype),
            axes=(axis or "z") + "yx" + "c" * (samples > 1),
            axes_assumed=axis is None,
            colour=samples > 2,
            labels=self._keeps_indices and not _is_ramp(max((each.palette for each in pictures), key=len)),
            entries=tuple(map(Entry, notes)),
        )
        super().__init__(volume)
        self.files, self.warnings = (folder, *(each.path for each in pictures)), tuple(warnings)

    def decode(self, number: int) -> np.ndarray:
        picture = self._pictures[number]
        with reading(picture.path):
            content = picture.path.read_bytes()
        with damaged_on(picture.path, *_PARSE_ERRORS):
            values = self._decoded(picture, content)
        values = np.flip(values, _FLIPS.get(picture.orientation, ()))
        values = values.swapaxes(0, 1) if _is_turned(picture.orientation) else values
        if values.shape != self.volume.shape[1:]:
            raise odd_slice(picture.path, f"it decodes to {values.shape}, unlike its header")
        return values

    def _decoded(self, picture: _Picture, content: bytes) -> np.ndarray:
        is_png = content.startswith(_PNG_MAGIC)
        if is_png:
            # Decoding alone checks no checksum, nor that the file is whole.
            PngImagePlugin.PngImageFile(io.BytesIO(content)).verify()
        if picture.bits == 16 and picture.samples > 1:
            import imagecodecs  # Pillow keeps only the high byte.

            return imagecodecs.png_decode(content)[..., : picture.samples]
        image: Image.Image = _open(io.BytesIO(content), is_png)
        image.info.pop("transparency", None)
        if picture.bits != 16 and not self._keeps_indices and image.mode != _MODES[picture.samples]:
            image = image.convert(_MODES[picture.samples])
        return np.asarray(image)


def _open(file: BinaryIO, is_png: bool) -> ImageFile.ImageFile:
    """Image.open refuses large slices, which --memory already bounds."""
    return PngImagePlugin.PngImageFile(file) if is_png else JpegImagePlugin.JpegImageFile(file)


def _describe(path: Path) -> _Picture:
    with path.open("rb") as file, damaged_on(path, *_PARSE_ERRORS):
        start = file.read(_PNG_TYPE_AT + 1)
        file.seek(0)
        image = _open(file, is_png := start.startswith(_PNG_MAGIC))
        exif = Image.Exif()
        exif.load(image.info.get("exif", b""))
        orientation = exif.get(ExifTags.Base.Orientation, 1)
    if image.mode == "CMYK" or getattr(image, "n_frames", 1) > 1:
        kind = "CMYK" if image.mode == "CMYK" else "an animation"
        raise InputError(path, f"it is {kind}. Export each slice as one grey or RGB picture.")
    samples = _PNG_SAMPLES[start[_PNG_TYPE_AT]] if is_png else len(image.getbands())
    palette = bytes(image.palette.palette) if image.mode == "P" and image.palette else b""
    if not palette[0::3] == palette[1::3] == palette[2::3]:
        samples = 3
    size = image.size if _is_turned(orientation) else image.size[::-1]
    notes = [str(key) for key in image.info if not str(key).startswith(_CODING_KEYS)]
    if round(image.info.get("dpi", (0,))[0]) not in _DEFAULT_DPI:
        notes.append("print resolution")
    return _Picture(
        path, size, samples, start[_PNG_DEPTH_AT] if is_png else 8, palette, orientation, (*notes,)
    )


def _is_turned(orientation: int) -> bool:
    return orientation in (5, 6, 7, 8)


def _share_palette(pictures: Sequence[_Picture]) -> bool:
    """Whether an index means one colour in every slice. If not, the colours or greys are the values."""
    longest = max(pictures, key=lambda each: len(each.palette))
    return longest.samples == 3 and all(
        each.palette and longest.palette.startswith(each.palette) for each in pictures
    )


def _is_ramp(palette: bytes) -> bool:
    """Whether a palette only shades intensities, from black to one colour."""
    table = np.frombuffer(palette, np.uint8)[: len(palette) // 3 * 3].reshape(-1, 3)
    return len(table) == 256 and bool(np.abs(table - np.linspace(0, table[-1], 256)).max() <= 1.5)
