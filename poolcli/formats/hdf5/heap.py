"""Reading variable-length strings safely.

Nothing guards their lengths or the heaps that they live in, and one changed byte there makes the library
allocate gigabytes or loop for ever. So they are read through a second handle, on a Python file that sees
what the library reads.
"""

from __future__ import annotations

import io
import os
import re
import struct
from pathlib import Path
from typing import Any

import h5py

from poolcli.errors import InputError
from poolcli.formats.base import MAX_METADATA_BYTES

_SIGNATURE = b"GCOL\x01"
_MESSAGE_OVERLAP = 256


def read_strings(holder: Path, item: h5py.HLObject, names: list[str]) -> dict[str, Any]:
    """The named attributes of `item`, which lies in the file `holder`."""
    sizes = h5py.h5i.get_file_id(item.id).get_create_plist().get_sizes()
    with _CheckedFile(holder, *sizes) as stream, h5py.File(stream, "r") as file:
        twin = file[item.ref]
        for name in names:
            stream.check_lengths(name, item.attrs.get_id(name).get_space().get_simple_extent_npoints())
        return {name: twin.attrs[name] for name in names}


class _CheckedFile(io.FileIO):
    def __init__(self, path: Path, address_bytes: int, length_bytes: int) -> None:
        super().__init__(path)
        self._damaged = InputError(path, "the text of its attributes is damaged. Copy or export it again.")
        self._longest = min(path.stat().st_size, MAX_METADATA_BYTES)
        self._address_bytes = address_bytes
        self._length_bytes = length_bytes
        self._reads: list[tuple[int, int]] = []

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        count = super().readinto(buffer) or 0
        self._reads.append((start, count))
        if bytes(buffer[: len(_SIGNATURE)]) == _SIGNATURE and not self._is_sound(start):
            raise self._damaged
        return count

    def check_lengths(self, name: str, count: int) -> None:
        """Look at the messages of an attribute of this name that has the oldest form, without a checksum."""
        stored = name.encode() + b"\0"
        # The message's size and flags, its version, the sizes of its fields, the name, and the type's class.
        pattern = b"\x0c\0(..)....%b(....)%b\x19" % (
            re.escape(struct.pack("<HH", 1, len(stored))),
            re.escape(stored.ljust(_padded(len(stored)), b"\0")),
        )
        pitch = 8 + self._address_bytes
        for start, length in self._reads:
            window = os.pread(self.fileno(), length + _MESSAGE_OVERLAP, start)
            for match in re.finditer(pattern, window, re.DOTALL):
                message = os.pread(
                    self.fileno(), int.from_bytes(match[1], "little"), start + match.start() + 8
                )
                values = message[8 + sum(map(_padded, (len(stored), *struct.unpack("<HH", match[2])))) :]
                starts = range(0, min(count, len(values) // pitch) * pitch, pitch)
                if any(int.from_bytes(values[at : at + 4], "little") > self._longest for at in starts):
                    raise self._damaged

    def _is_sound(self, start: int) -> bool:
        """Whether the heap's objects follow one another up to its end."""
        size = self._length_at(start)
        header_bytes = _padded(8 + self._length_bytes)
        position = header_bytes
        while position + header_bytes <= size <= MAX_METADATA_BYTES:
            is_free_space = os.pread(self.fileno(), 2, start + position) == b"\0\0"
            length = self._length_at(start + position)
            step = length if is_free_space else header_bytes + _padded(length)
            if step < header_bytes:
                return False
            position += step
        return position <= size <= MAX_METADATA_BYTES

    def _length_at(self, header: int) -> int:
        return int.from_bytes(os.pread(self.fileno(), self._length_bytes, header + 8), "little")


def _padded(length: int) -> int:
    return length + -length % 8
