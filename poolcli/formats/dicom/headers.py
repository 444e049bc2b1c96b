"""What DICOM files say of their images. Names, dates and descriptions are never read.

pydicom finds the elements. Their values are converted here, which is quicker and, unlike its checks, never
quotes a value in a warning.
"""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import math
import os
import re
import struct
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from pydicom import encaps, uid
from pydicom.datadict import dictionary_VR, tag_for_keyword
from pydicom.dataset import Dataset
from pydicom.errors import BytesLengthException, InvalidDicomError
from pydicom.filereader import read_partial

from poolcli.errors import InputError

Fields = dict[str, tuple[Any, ...]]
"""By keyword, the values of the elements that are there and not empty."""

_KEYWORDS = """
    SOPClassUID SOPInstanceUID SeriesInstanceUID SeriesNumber InstanceNumber ImageType FrameType
    Rows Columns NumberOfFrames SamplesPerPixel PhotometricInterpretation PlanarConfiguration
    BitsAllocated BitsStored HighBit PixelRepresentation BurnedInAnnotation
    ImagePositionPatient ImageOrientationPatient PixelSpacing SliceThickness SpacingBetweenSlices
    GridFrameOffsetVector RescaleSlope RescaleIntercept DoseGridScaling
    EchoTime EffectiveEchoTime ComplexImageComponent StackID
    TemporalPositionIndex TemporalPositionIdentifier AcquisitionNumber TriggerTime DimensionIndexValues
    ModalityLUTSequence RealWorldValueMappingSequence MRDiffusionSequence
    PlanePositionSequence PlaneOrientationSequence PixelMeasuresSequence PixelValueTransformationSequence
    FrameContentSequence MREchoSequence MRImageFrameTypeSequence CTImageFrameTypeSequence
    SharedFunctionalGroupsSequence
"""
_TAGS = {tag: (name, dictionary_VR(tag)) for name in _KEYWORDS.split() if (tag := tag_for_keyword(name))}
_FRAME_COUNT, _PER_FRAME = 0x00280008, 0x52009230
FLOAT_PIXELS = (0x7FE00008, 0x7FE00009)
_PIXELS = (*FLOAT_PIXELS, 0x7FE00010)
_BINARY_FORMS = {"US": "H", "UL": "L", "FD": "d"}
_UNDEFINED_LENGTH = 0xFFFFFFFF
_SEQUENCE_END = b"\xfe\xff\xdd\xe0"
_USUAL_HEADER_BYTES = 2**17
_PARSE_ERRORS = (
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError, EOFError, RuntimeError, OSError),
    *(InvalidDicomError, BytesLengthException, struct.error, zlib.error),
)
# Other names can hold a patient's name, a date or a UID.
_COUNTING_NAME = re.compile(
    r"(i|im|img|image|ct|mr|pt|slice|file|z)?[-_.]?0*\d{1,5}(-\d{1,4})?(\.dcm)?", re.I
)

# pydicom's complaints quote headers and file names. What matters among them is found by the checks here.
warnings.filterwarnings("ignore", module=r"pydicom\.(misc|filereader|charset|valuerep)")
logging.getLogger("pydicom").propagate = False


@dataclass(frozen=True)
class Member:
    """One file of an input, as a message may name it."""

    given: Path
    """The input: this file or its folder."""
    path: Path
    number: int = 1

    def __str__(self) -> str:
        if self.path == self.given:
            return "it"
        if _COUNTING_NAME.fullmatch(self.path.name):
            return self.path.name
        return f"its file number {self.number} in order of name"

    def damaged(self, cause: str) -> InputError:
        return InputError(self.given, f"{self} is damaged or unsupported ({cause}). Copy or export it again.")

    @contextlib.contextmanager
    def opened(self, cause: str) -> Iterator[BinaryIO]:
        """Round the parsing of the file. A library's own message is left out, since it can quote a header."""
        try:
            with self.path.open("rb") as file:
                yield file
        except _PARSE_ERRORS as error:
            if isinstance(error, OSError) and error.errno:
                raise InputError(self.given, f"cannot read {self}: {os.strerror(error.errno)}.") from None
            raise self.damaged(cause) from None


@dataclass(frozen=True, eq=False)
class Header:
    """A file that has pixels."""

    member: Member
    fields: Fields
    frames: tuple[Fields, ...]
    """For an enhanced file, what each frame says of itself."""
    syntax: uid.UID
    pixel_tag: int
    offset: int
    """Where the pixels start; in a deflated file, once it is inflated."""
    length: int
    """How many bytes of uncompressed pixels there are."""
    fragments: tuple[int, ...]
    """Where each piece of compressed pixels starts. There are none if the last is cut short."""


def read_header(member: Member) -> Header | None:
    """None for a report, a plan, a DICOMDIR or any other object without pixels."""
    with member.opened("its header cannot be parsed") as file:
        dataset, stream, (pixel_tag, length) = _parse_start(file) or parse(file)
        offset = stream.tell()
        fields, meta = _fields(dataset), dataset.file_meta
        frames = tuple(map(_fields, dataset[_PER_FRAME].value)) if _PER_FRAME in dataset else ()
        syntax = meta.get("TransferSyntaxUID") or _implied_syntax(dataset)
        if not pixel_tag:
            kind = uid.UID(meta.get("MediaStorageSOPClassUID") or fields.get("SOPClassUID", ("",))[0])
            if "Image Storage" in kind.name or not (fields or kind == uid.MediaStorageDirectoryStorage):
                raise member.damaged("it ends before its pixels")
            return None
        fragments = _fragments(stream) if length == _UNDEFINED_LENGTH else ()
        length = 0 if length == _UNDEFINED_LENGTH else min(length, stream.seek(0, os.SEEK_END) - offset)
    return Header(member, fields, frames, uid.UID(str(syntax)), pixel_tag, offset, length, fragments)


def is_multi_frame(member: Member) -> bool:
    """It stops short of the descriptions of the frames, which are most of such a header."""
    with member.opened("its header cannot be parsed") as file:
        dataset = read_partial(file, lambda tag, vr, length: int(tag) > _FRAME_COUNT, force=True)
        return _fields(dataset).get("NumberOfFrames", (1,))[0] > 1


def _parse_start(file: BinaryIO) -> tuple[Any, BinaryIO, tuple[int, int]] | None:
    """Like `parse`, if the header is short. On a file, pydicom makes two system calls for each element."""
    start = io.BytesIO(file.read(_USUAL_HEADER_BYTES))
    with contextlib.suppress(*_PARSE_ERRORS):
        dataset, stream, pixels = parse(start)
        if pixels[0] and stream is start:
            file.seek(start.tell())
            return dataset, file, pixels
    file.seek(0)
    return None


def parse(file: BinaryIO) -> tuple[Any, BinaryIO, tuple[int, int]]:
    """The header, a stream that stands at the first pixel, and the pixels' tag and length (0 if none)."""
    found, skip = (0, 0), 0

    def at_pixels(tag: int, vr: str | None, length: int) -> bool:
        nonlocal found, skip
        # pydicom's tags compare slowly, and this is called for every element.
        if is_there := int(tag) in _PIXELS:
            found, skip = (int(tag), length), 12 if vr else 8
        return is_there

    dataset = read_partial(file, at_pixels, force=True, specific_tags=[*_TAGS, _PER_FRAME])
    stream: Any = dataset.buffer or file
    stream.seek(stream.tell() + skip)
    return dataset, stream, found


def _implied_syntax(dataset: Dataset) -> uid.UID:
    """For a file from before there were preambles."""
    return uid.ExplicitVRLittleEndian if dataset.original_encoding[1] else uid.ExplicitVRBigEndian


def _fragments(stream: BinaryIO) -> tuple[int, ...]:
    encaps.parse_basic_offsets(stream)
    starts = encaps.parse_fragments(stream)[1]
    stream.seek(starts[-1] + 4)
    stream.seek(int.from_bytes(stream.read(4), "little"), os.SEEK_CUR)
    return tuple(starts) if stream.read(4) == _SEQUENCE_END else ()


def _fields(dataset: Dataset) -> Fields:
    """With those of the functional groups, which overrule the file's own."""
    found: Fields = {}
    nested: Fields = {}
    for element in list(dataset.values()):
        name, vr = _TAGS.get(int(element.tag), ("", ""))
        if not (name and element.value):
            continue
        if vr == "SQ":
            found[name] = (True,)
            for item in dataset[element.tag].value[:1]:
                nested |= _fields(item)
        elif values := _values(bytes(element.value), vr, bool(dataset.original_encoding[1])):
            found[name] = values
    return found | nested


@functools.lru_cache(maxsize=1024)
def _values(content: bytes, vr: str, is_little_endian: bool) -> tuple[Any, ...]:
    """Most are the same in every slice, so that those of a series share their memory."""
    if form := _BINARY_FORMS.get(vr):
        return tuple(value for (value,) in struct.iter_unpack("><"[is_little_endian] + form, content))
    text = content.decode("latin-1").strip(" \0")
    parts = [part.strip() for part in text.split("\\")] if text else []
    return tuple(map(_number, parts) if vr in ("DS", "IS") else parts)


def _number(text: str) -> float:
    """NaN for what is no number. Some writers use their locale's decimal comma."""
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        return math.nan
    return value if math.isfinite(value) else math.nan
