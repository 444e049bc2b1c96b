"""Decodes one frame. Every codec is that of imagecodecs, whose licences, unlike some of pydicom's, are permissive."""

from __future__ import annotations

import math
import threading
from typing import BinaryIO, NamedTuple

import numpy as np
from pydicom import encaps, uid
from pydicom.pixels import convert_color_space

from poolcli.errors import InputError
from poolcli.formats.dicom.headers import FLOAT_PIXELS, Header, parse
from poolcli.model.volume import Shape

_NATIVE = (*uid.UncompressedTransferSyntaxes,)
_CODECS = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, "jpeg"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls"),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "jpeg2k"),
    uid.RLELossless: "dicomrle",
}
_GREYS = ("MONOCHROME1", "MONOCHROME2", "PALETTE COLOR")
_COLOURS = ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_RCT", "YBR_ICT")


class Coding(NamedTuple):
    """How a file's frames are stored."""

    shape: Shape
    dtype: np.dtype
    bits: int
    """How many of them hold the value. The others may hold an overlay."""
    high_bit: int
    photometric: str
    planar: bool
    frame_count: int

    @classmethod
    def of(cls, header: Header) -> Coding:
        def whole(keyword: str, default: int) -> int:
            value = header.fields.get(keyword, (0,))[0]
            return int(value) if value > 0 else default

        width, samples = whole("BitsAllocated", 0), whole("SamplesPerPixel", 1)
        kind = "f" if header.pixel_tag in FLOAT_PIXELS else "i" if whole("PixelRepresentation", 0) else "u"
        is_usable = width in ((32, 64) if kind == "f" else (8, 16, 32))
        bits = width if kind == "f" else min(whole("BitsStored", width), width)
        high_bit = whole("HighBit", 0)
        return cls(
            (whole("Rows", 0), whole("Columns", 0), *[samples] * (samples > 1)),
            np.dtype(f"{kind}{width // 8}" if is_usable else "bool"),
            bits,
            high_bit if bits <= high_bit < width else bits - 1,
            header.fields.get("PhotometricInterpretation", ("MONOCHROME2",))[0],
            bool(whole("PlanarConfiguration", 0)),
            whole("NumberOfFrames", 1),
        )

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def check_pixels(header: Header, coding: Coding) -> None:
    """Refuse a file that cannot be read in full."""
    member, syntax, is_native = header.member, header.syntax, header.syntax in _NATIVE
    problem = None
    if not is_native and syntax not in _CODECS:
        problem = f"is compressed as {syntax.name if syntax.keyword else 'only its maker knows'}"
    elif coding.dtype.kind == "b" or (syntax == uid.ExplicitVRBigEndian and coding.dtype.itemsize != 2):
        problem = "packs its pixels in an unusual way"
    elif (coding.shape[2:], coding.photometric in _GREYS, coding.photometric in _COLOURS) not in (
        ((), True, False),
        ((3,), False, True),
    ) or (is_native and coding.photometric == "YBR_FULL_422"):
        problem = "has an unusual colour model"
    if problem:
        raise InputError(
            member.given, f"{member} {problem}, which poolcli cannot read. Convert it with dcm2niix."
        )
    if is_native:
        is_whole = header.length >= coding.frame_count * coding.frame_bytes
    else:
        is_whole = len(header.fragments) >= coding.frame_count
    if not is_whole:
        raise member.damaged("it ends inside its pixels")
    if is_native and header.length >= (coding.frame_count + 1) * coding.frame_bytes > 1:
        raise member.damaged("it holds more pixels than its header describes")


class Decoder:
    """Any number of threads may use it at once."""

    def __init__(self) -> None:
        self._inflating = threading.Lock()
        self._inflated: tuple[Header | None, bytes] = (None, b"")

    def frame(self, header: Header, coding: Coding, index: int) -> np.ndarray:
        """The stored values, with colours as RGB."""
        codec = _CODECS.get(header.syntax)
        with header.member.opened("its pixels do not decode") as file:
            if codec:
                one_each = len(header.fragments) == coding.frame_count
                file.seek(header.fragments[index] if one_each else header.offset)
                content = (
                    next(encaps.generate_fragments(file))
                    if one_each
                    else encaps.get_frame(file, index, number_of_frames=coding.frame_count)
                )
                values = _decompressed(codec, content, coding)
            elif header.syntax == uid.DeflatedExplicitVRLittleEndian:
                pixels = self._shared(header, file) if coding.frame_count > 1 else parse(file)[1].read()
                stored = np.frombuffer(pixels, "u1", coding.frame_bytes, index * coding.frame_bytes)
                values = _interleaved(stored.view(coding.dtype), coding, coding.planar)
            else:
                file.seek(header.offset + index * coding.frame_bytes)
                dtype = coding.dtype.newbyteorder("<" if header.syntax.is_little_endian else ">")
                values = _interleaved(
                    np.frombuffer(file.read(coding.frame_bytes), dtype), coding, coding.planar
                )
        if values.shape != coding.shape or values.itemsize > coding.dtype.itemsize:
            raise header.member.damaged("its pixels are not as its header describes them")
        # JPEG 2000 has signed values of its own, and its lossy ones may overshoot.
        is_exact = codec == "jpeg2k" and values.dtype.kind == coding.dtype.kind
        values = values.astype(coding.dtype, copy=False)
        if (spare := 8 * values.itemsize - coding.bits) and not is_exact:
            values = values << (spare if codec else 8 * values.itemsize - 1 - coding.high_bit)
            values >>= spare
        if coding.photometric.startswith("YBR_FULL") and values.dtype == np.uint8:
            return convert_color_space(values, "YBR_FULL", "RGB")
        return values

    def _shared(self, header: Header, file: BinaryIO) -> bytes:
        """The pixels of a deflated file of many frames, which is inflated once for them all."""
        with self._inflating:
            if self._inflated[0] is not header:
                self._inflated = header, parse(file)[1].read()
            return self._inflated[1]


def _decompressed(codec: str, content: bytes, coding: Coding) -> np.ndarray:
    import imagecodecs

    if codec == "dicomrle":
        planes = imagecodecs.dicomrle_decode(content, coding.dtype)
        return _interleaved(np.frombuffer(planes, coding.dtype), coding, planar=True)
    if codec == "jpeg":
        # The decoder would fill out a stream that is cut short.
        if b"\xff\xd9" not in content[-64:] and not content.rstrip(b"\0").endswith(b"\xff\xd9"):
            raise EOFError
        # The header says what the samples are, so the decoder must not convert them by a guess of its own.
        space = None if len(coding.shape) == 2 else "RGB" if coding.photometric == "RGB" else "YCbCr"
        return imagecodecs.jpeg_decode(content, colorspace=space, outcolorspace=space)
    values = getattr(imagecodecs, f"{codec}_decode")(content)
    return values if values.shape == coding.shape or values.ndim == 2 else np.moveaxis(values, 0, -1)


def _interleaved(values: np.ndarray, coding: Coding, planar: bool) -> np.ndarray:
    if planar and len(coding.shape) == 3:
        return np.moveaxis(values.reshape(-1, *coding.shape[:2]), 0, -1)
    return values.reshape(coding.shape)
