"""Lays rows out on a sheet, which is written a band at a time and so is never whole in memory."""

from __future__ import annotations

import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from poolcli.errors import writing
from poolcli.storage.transaction import Transaction

PAPER = (48, 48, 48)
_RULE = (96, 96, 96)
_TALLEST = 8000  # Pixels. Some viewers open nothing much taller, so a longer list is set in columns.


class Row(NamedTuple):
    """The picture of one file. Its RGB pixels are compressed, since a batch holds a row for every file."""

    width: int
    height: int
    packed: bytes

    @classmethod
    def of(cls, picture: Image.Image) -> Row:
        return cls(*picture.size, zlib.compress(picture.tobytes(), 1))

    def pixels(self) -> np.ndarray:
        return np.frombuffer(zlib.decompress(self.packed), np.uint8).reshape(self.height, self.width, 3)


def write_sheet(rows: Sequence[Row], path: Path, *, replace: bool = False) -> None:
    """Write one or more rows as a PNG. Where they need several columns, they run across and then down."""
    cell, length = max(row.width for row in rows), sum(row.height for row in rows)
    columns = math.ceil(length / max(_TALLEST, math.sqrt(cell * length)))
    bands = [rows[first : first + columns] for first in range(0, len(rows), columns)]
    height = sum(max(row.height for row in band) for band in bands)
    pixels = (_band(band, cell, columns, ruled=len(rows) > 1) for band in bands)
    with writing(path), Transaction(path, [path.name]) as transaction:
        with transaction.pending.open("wb") as file:
            file.writelines(_png(cell * columns, height, pixels))
        transaction.commit(replace=replace)


def _band(rows: Sequence[Row], cell: int, columns: int, *, ruled: bool) -> np.ndarray:
    band = np.full((max(row.height for row in rows), cell * columns, 3), PAPER, np.uint8)
    for column, row in enumerate(rows):
        pixels, place = row.pixels(), band[:, column * cell : column * cell + row.width]
        place[: row.height], place[row.height :] = pixels, pixels[-1]  # A short row's paper fills its cell.
    if ruled:
        band[-1] = band[:, cell::cell] = _RULE
    return band


def _png(width: int, height: int, bands: Iterator[np.ndarray]) -> Iterator[bytes]:
    """Pillow saves only whole images, and the sheet of a cohort would take hundreds of megabytes."""
    yield b"\x89PNG\r\n\x1a\n"
    yield _chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))  # 8-bit RGB.
    compressor = zlib.compressobj(4)
    for band in bands:
        lines = np.pad(band.reshape(len(band), -1), ((0, 0), (1, 0)))  # Each begins with its filter: none.
        yield _chunk(b"IDAT", compressor.compress(lines.data))
    yield _chunk(b"IDAT", compressor.flush())
    yield _chunk(b"IEND", b"")


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
