"""Bytes that follow the voxels: padding and stray bytes are harmless, but further voxels mean a wrong header."""

from __future__ import annotations

import io
from pathlib import Path
from typing import BinaryIO

from poolcli.formats.base import Source
from poolcli.formats.raw import RawSource, too_long
from poolcli.formats.streams import StreamSource, codec_of
from poolcli.model.volume import Volume

MOST_PADDING = 2**14


def check_rest(file: BinaryIO | io.RawIOBase, path: Path, volume: Volume) -> int:
    """Refuse a rest that is whole rows, columns or planes. Return its length, or 0 if it is only padding."""
    spare, blank = 0, True
    while piece := file.read(2**16):
        spare, blank = spare + len(piece), blank and not piece.strip(b"\0")
    if blank and spare <= MOST_PADDING:
        return 0
    if volume.nbytes and any(spare * length % volume.nbytes == 0 for length in volume.shape):
        raise too_long(path, spare, volume)
    return spare


class _CheckedStream(StreamSource):
    def verify(self) -> None:
        end = self._offset + self.volume.nbytes
        if self.stream.tell() <= end:
            self.stream.seek(end)
            check_rest(self.stream, self._path, self.volume)
        super().verify()


def open_last_voxels(path: Path, offset: int, volume: Volume) -> Source:
    """Like `streams.open_voxels`, for a format in which nothing is meant to follow them."""
    if codec := codec_of(path):
        return _CheckedStream(path, offset, volume, codec)
    return open_last_raw(path, offset, volume)


def open_last_raw(path: Path, offset: int, volume: Volume) -> Source:
    with path.open("rb") as file:
        file.seek(min(offset + volume.nbytes, path.stat().st_size))
        spare = check_rest(file, path, volume)
    source = RawSource(path, offset, volume)
    if spare:
        source.warnings = (f"The file is {spare:,} bytes longer than its header says.",)
    return source
