"""The planes of OME-TIFF images, found from the OME-XML.

tifffile fills missing planes with zeros, ignores companion files and allocates for any size that the XML
claims, so its series are not used. Shapes and axes are the same as its own.
"""

from __future__ import annotations

import itertools
import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from poolcli.errors import InputError
from poolcli.formats.base import MAX_METADATA_BYTES
from poolcli.formats.tiff import tags
from poolcli.formats.tiff.directories import Directories, damaged
from poolcli.formats.tiff.library import Coding, Codings
from poolcli.formats.tiff.pages import Page, locate
from poolcli.formats.tiff.series import Series

MAX_PLANES = 2**23
_MODULO_LETTERS = {"angle": "A", "phase": "P", "tile": "R", "lifetime": "H", "lambda": "E"}

Place = tuple[Path, int]
"""A file and the offset of a directory in it."""


def parse(path: Path, xml: str | bytes) -> Element:
    try:
        return ElementTree.fromstring(xml)
    except ElementTree.ParseError as error:
        raise damaged(path, f"its OME-XML does not parse ({error})") from error


def find_series(file: Directories, chain: array[int], codings: Codings, xml: str) -> list[Series]:
    """Empty if the XML describes other pages than these, as when an editor has copied it unchanged."""
    root = parse(file.path, xml)
    own_uuid = root.get("UUID")
    described_in = file.path
    if (pointer := root.find("{*}BinaryOnly")) is not None:
        described_in = _companion(file.path, pointer.get("MetadataFile", ""))
        root = parse(described_in, _read_xml(described_in))
    dataset = _Dataset(file, chain, codings, root, own_uuid, described_in)
    images = [image for image in root.iterfind("{*}Image") if image.find("{*}Pixels/{*}TiffData") is not None]
    found = [dataset.series(image) for image in images]
    return [series for series in found if series] if all(found) else []


def scattered_pages(places: Iterable[Place], codings: Codings) -> Iterator[Page]:
    """Pages from any number of files, with one of them open at a time."""
    for path, run in itertools.groupby(places, key=lambda place: place[0]):
        with Directories(path) as file:
            yield from (locate(file, offset, codings) for _, offset in run)


def _companion(path: Path, name: str) -> Path:
    # Only the name counts, so that a file cannot have poolcli read from another folder.
    companion = path.parent / PureWindowsPath(name).name
    if not companion.is_file():
        raise InputError(path, f"its companion file {name} is missing. Put all its files in one folder.")
    return companion


def _read_xml(path: Path) -> bytes:
    if path.suffix.lower() in (".ome", ".xml"):
        if path.stat().st_size > MAX_METADATA_BYTES:
            raise InputError(path, "it holds over 256 MiB of metadata. Export it with less.")
        return path.read_bytes()
    with Directories(path) as file:
        description = file.entries(file.first).get(tags.DESCRIPTION)
        return file.content(description).rstrip(b"\0") if description else b""


class _Dataset:
    """The files that one OME-XML document describes."""

    def __init__(
        self,
        file: Directories,
        chain: array[int],
        codings: Codings,
        root: Element,
        own_uuid: str | None,
        described_in: Path,
    ) -> None:
        self._file = file
        self._codings = codings
        self._own_uuid = own_uuid
        self._described_in = described_in
        self._chains = {file.path: chain}
        self._paths: dict[str, Path] = {file.path.name: file.path}
        names = {uuid.get("FileName", "") for uuid in root.iterfind(".//{*}TiffData/{*}UUID")}
        if len(names) == 1 and described_in == file.path:
            # The only file named is this one, whatever it has been renamed to.
            self._paths[names.pop()] = file.path
        self._annotations = {note.get("ID"): note for note in root.iterfind("{*}StructuredAnnotations/*")}

    def series(self, image: Element) -> Series | None:
        pixels = image.find("{*}Pixels")
        assert pixels is not None
        order = pixels.get("DimensionOrder", "")[:1:-1]
        sizes = {letter: int(pixels.get(f"Size{letter}", 0)) for letter in "XYZCT"}
        if sorted(order) != ["C", "T", "Z"] or min(sizes.values()) < 1:
            raise damaged(self._file.path, "its OME-XML gives an image no size or no order of axes")
        key, coding = self._first_page(pixels)
        page_shape, page_axes = (sizes["Y"], sizes["X"]), "YX"
        if coding is not None and coding.extent[1:4] != (1, *page_shape):
            return None
        if coding is not None:
            sizes["C"] = max(1, sizes["C"] // math.prod(coding.extent[::4]))
        stack = {letter: sizes[letter] for letter in order}
        shown = [(letter, length) for letter, length in self._with_modulo(image, stack) if length > 1]
        return Series(
            "ome",
            tuple(length for _, length in shown) + (coding.shape if coding else page_shape),
            "".join(letter for letter, _ in shown) + (coding.axes if coding else page_axes),
            coding.type_name if coding else pixels.get("Type", ""),
            partial(self._pages, pixels, stack),
            key,
            title=image.get("Name", ""),
            ome_image=image,
            companions=(self._described_in,),
        )

    def _first_page(self, pixels: Element) -> tuple[int, Coding | None]:
        """The Series.key and the coding. A missing page is reported only if its series is picked."""
        try:
            path, offsets = self._run(next(pixels.iterfind("{*}TiffData")))
        except InputError:
            return self._file.first, None
        if not offsets:
            return self._file.first, None
        with Directories(path) as file:
            key = offsets[0] if path == self._file.path else self._file.first
            return key, self._codings.find(file, offsets[0])

    def _run(self, data: Element) -> tuple[Path, Sequence[int]]:
        """The file and directories that one TiffData element points to."""
        path = self._file.path
        uuid = data.find("{*}UUID")
        if uuid is not None and (self._own_uuid is None or (uuid.text or "").strip() != self._own_uuid):
            name = uuid.get("FileName", "")
            if name not in self._paths:
                self._paths[name] = _companion(self._file.path, name)
            path = self._paths[name]
        if path not in self._chains:
            with Directories(path) as file:
                self._chains[path] = file.chain()
        first = max(0, int(data.get("IFD", 0)))
        count = int(data.get("PlaneCount", data.get("NumPlanes", 1 if "IFD" in data.attrib else 0)))
        return path, self._chains[path][first : first + count if count > 0 else None]

    def _pages(self, pixels: Element, stack: dict[str, int]) -> Iterator[Page]:
        planes = math.prod(stack.values())
        runs = []
        for data in pixels.iterfind("{*}TiffData"):
            plane, inside = 0, True
            for letter, length in stack.items():
                index = int(data.get(f"First{letter}", 0))
                plane, inside = plane * length + index, inside and 0 <= index < length
            if inside:
                runs.append((plane, *self._run(data)))
        runs.sort(key=lambda run: run[0])
        stops = [*(run[0] for run in runs[1:]), planes]
        kept = [
            (path, offsets[: stop - start]) for (start, path, offsets), stop in zip(runs, stops, strict=False)
        ]
        if (present := sum(len(offsets) for _, offsets in kept)) < planes:
            raise InputError(
                self._file.path,
                f"{planes - present:,} of the {planes:,} planes in its OME metadata are missing. "
                "Copy or export it again.",
            )
        return scattered_pages(
            ((path, offset) for path, offsets in kept for offset in offsets), self._codings
        )

    def _with_modulo(self, image: Element, stack: dict[str, int]) -> Iterator[tuple[str, int]]:
        """The stack's axes, with those that OME folds into Z, C or T (angles, say) taken out again."""
        folded = {}
        for reference in image.iterfind("{*}AnnotationRef"):
            note = self._annotations.get(reference.get("ID"))
            for along in () if note is None else note.iterfind(".//{*}Modulo/*"):
                length = len(along.findall("{*}Label"))
                if "Start" in along.attrib:
                    span = float(along.get("End", 0)) - float(along.attrib["Start"])
                    length = round(span / float(along.get("Step", 1))) + 1
                folded[along.tag[-1]] = (_MODULO_LETTERS.get(along.get("Type", ""), "N"), length)
        for letter, length in stack.items():
            inner_letter, inner = folded.get(letter, ("", 1))
            if inner > 1 and length % inner == 0:
                yield from ((letter, length // inner), (inner_letter, inner))
            else:
                yield letter, length
