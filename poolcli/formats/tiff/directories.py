"""Image file directories (IFDs), read without tifffile.

tifffile keeps an object for each page and ends a broken chain of pages quietly. This reader keeps eight
bytes a page, takes no lock, and makes a broken chain an error.
"""

from __future__ import annotations

import os
import struct
from array import array
from pathlib import Path
from typing import Self

import numpy as np

from poolcli.errors import InputError
from poolcli.formats.base import MAX_METADATA_BYTES
from poolcli.formats.raw import truncated
from poolcli.formats.tiff import tags

Entry = tuple[int, int, int, bytes]
"""A tag's code, type and count, and its value or that value's offset."""
Entries = dict[int, Entry]

_MAX_TAGS = 4096
_USUAL_IFD_BYTES = 512
_BYTES_PER_PARSED_NUMBER = 40
_FIRST_PRIVATE_TAG = 32768
_NEEDED_PRIVATE_TAGS = (tags.UIC_PLANES, tags.LSM_INFO, tags.IMAGEJ_BYTE_COUNTS, tags.IMAGEJ_METADATA)
_CODING_TAGS = (
    *(tags.SUBFILE_TYPE, tags.WIDTH, tags.HEIGHT, tags.DEPTH, tags.BITS_PER_SAMPLE, tags.SAMPLE_FORMAT),
    *(tags.SAMPLES_PER_PIXEL, tags.EXTRA_SAMPLES, tags.PLANAR_CONFIGURATION, tags.PHOTOMETRIC),
    *(tags.COMPRESSION, tags.PREDICTOR, tags.FILL_ORDER, tags.T4_OPTIONS, tags.ROWS_PER_STRIP),
    *(tags.TILE_WIDTH, tags.TILE_HEIGHT, tags.TILE_DEPTH),
)


def damaged(path: Path, detail: str) -> InputError:
    return InputError(path, f"the file is damaged: {detail}. Copy or export it again.")


class Directories:
    """One open TIFF file, which any number of threads may read at once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb", buffering=0) as file:
            start = file.read(16)
            if len(start) < 16 or start[:4] not in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
                raise InputError(path, "it does not start as a TIFF file does. Copy or export it again.")
            self.size = os.fstat(file.fileno()).st_size
            self.descriptor = os.dup(file.fileno())
        self.byteorder = "<" if start[:2] == b"II" else ">"
        self.big = b"+" in start[2:4]
        self._count = struct.Struct(self.byteorder + ("Q" if self.big else "H"))
        self._entry = struct.Struct(self.byteorder + ("HHQ8s" if self.big else "HHI4s"))
        self._offset = struct.Struct(self.byteorder + ("Q" if self.big else "I"))
        self.first: int = self._offset.unpack_from(start, self._offset.size)[0]

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def read(self, offset: int, length: int, what: str) -> bytes:
        data = os.pread(self.descriptor, length, offset) if offset + length <= self.size else b""
        if len(data) < length:
            raise truncated(self.path, f"it ends before {what}")
        return data

    def chain(self) -> array[int]:
        """The offset of every page's directory."""
        offsets = array("q")
        offset, landmark = self.first, 0
        while offset:
            if offset == landmark:
                raise damaged(self.path, "its pages form a loop")
            following = self._directory(offset)[1]
            offsets.append(offset)
            # Brent's test for a cycle, which needs no set of the pages seen.
            if len(offsets).bit_count() == 1:
                landmark = offset
            offset = following
        if not offsets:
            raise InputError(self.path, "it has no pages, so its writing never finished. Export it again.")
        for offset in {offsets[0], offsets[-1]}:
            self.check_values(self.entries(offset))
        return offsets

    def entries(self, offset: int) -> Entries:
        # Of a repeated tag the first counts.
        listed = list(self._entry.iter_unpack(self._directory(offset)[0]))
        return {entry[0]: entry for entry in reversed(listed)}

    def check_values(self, entries: Entries) -> None:
        """Refuse what tifffile would skip without raising, or load at any cost."""
        total = 0
        for code, kind, count, field in entries.values():
            width = tags.TYPE_BYTES.get(kind, 0)
            if count * width <= len(field):
                continue
            if self._offset.unpack(field)[0] + count * width <= self.size:
                total += count * (1 if width == 1 else _BYTES_PER_PARSED_NUMBER)
            elif code < _FIRST_PRIVATE_TAG or code in _NEEDED_PRIVATE_TAGS:
                raise truncated(self.path, f"it ends before the value of tag {code}")
        if total > MAX_METADATA_BYTES:
            raise InputError(self.path, "its tags need over 256 MiB. Export it with less metadata.")

    def content(self, entry: Entry, start: int = 0, stop: int | None = None) -> bytes:
        """The bytes of a tag's values, or of a range of them."""
        code, kind, count, field = entry
        width = tags.TYPE_BYTES.get(kind, 0)
        stop = count if stop is None else min(stop, count)
        if count * width <= len(field):
            return field[start * width : stop * width]
        length = (stop - start) * width
        if length > MAX_METADATA_BYTES:
            raise damaged(self.path, f"tag {code} claims over 256 MiB")
        return self.read(self._offset.unpack(field)[0] + start * width, length, "the value of a tag")

    def integers(self, entry: Entry, start: int, stop: int) -> np.ndarray:
        width = tags.TYPE_BYTES.get(entry[1])
        if width is None:
            raise damaged(self.path, f"tag {entry[0]} has an unknown type")
        return np.frombuffer(self.content(entry, start, stop), f"{self.byteorder}u{width}").astype(np.int64)

    def signature(self, entries: Entries) -> tuple[object, ...]:
        """Equal for two pages only if they are decoded alike."""
        present = [entries[code] for code in _CODING_TAGS if code in entries]
        return (self.byteorder, *[(entry[0], entry[1], self.content(entry)) for entry in present])

    def _directory(self, offset: int) -> tuple[bytes, int]:
        """A directory's entries and the offset of the next."""
        data = os.pread(self.descriptor, _USUAL_IFD_BYTES, offset) if offset < self.size else b""
        if len(data) < self._count.size:
            raise truncated(self.path, "it ends before its last page")
        (count,) = self._count.unpack_from(data)
        if count > _MAX_TAGS or offset < 8:
            raise damaged(self.path, f"there is no page at byte {offset:,}")
        end = self._count.size + count * self._entry.size
        if len(data) < end + self._offset.size:
            data = self.read(offset, end + self._offset.size, "its last page")
        return data[self._count.size : end], self._offset.unpack_from(data, end)[0]
