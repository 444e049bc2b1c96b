"""NumPy's .npz: a zip archive of .npy files, stored or deflated. zipfile streams them and checks their CRC."""

from __future__ import annotations

import contextlib
import io
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from poolcli.errors import InputError, OutputError, damaged, damaged_on
from poolcli.formats import npy
from poolcli.formats.base import ArrayEntry, Layout, Sink, Source, Target
from poolcli.formats.choice import no_such_array, sole_array
from poolcli.formats.fitting import choose_compression
from poolcli.formats.raw import byte_view
from poolcli.formats.streams import StreamSource, refuse_compressed
from poolcli.model.access import Access
from poolcli.model.metadata import Entry
from poolcli.model.volume import Region, Volume

_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, OverflowError)
_PIECE_BYTES = 2**18
_ENCRYPTED = 1


def list_arrays(path: Path) -> list[ArrayEntry]:
    with _open_archive(path) as archive:
        return _numeric_arrays(archive, path)


def open_source(path: Path, pick: str | None) -> Source:
    with _open_archive(path) as archive:
        members = _members(archive)
        name = sole_array(path, _numeric_arrays(archive, path)).name if pick is None else pick
        name = name if name in members else stored_name(name)
        if name not in members:
            raise no_such_array(path, str(pick), _numeric_arrays(archive, path))
        member = members[name]
        volume, offset = _read_header(archive, member, path)
        npy.refuse_objects(volume, path)
        if member.file_size != offset + volume.nbytes:
            raise damaged(path, f"the array {name} does not have the size that its header describes")
        if pick is None:  # The others may say what the volume means, as a spacing does.
            volume = replace(volume, entries=tuple(Entry(other) for other in members if other != name))
        source = StreamSource(path, offset, volume, "zlib", exact=True, stream=_Member(archive, member, path))
    source.name = name
    source.compression = None if member.compress_type == zipfile.ZIP_STORED else "gzip"
    return source


def _open_archive(path: Path) -> zipfile.ZipFile:
    refuse_compressed(path, "an .npz file")
    with damaged_on(path, *_ZIP_ERRORS):
        return zipfile.ZipFile(path)


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """The arrays by name. macOS adds files of its own to an archive."""
    arrays = (each for each in archive.infolist() if each.filename.endswith(".npy"))
    return {each.filename[:-4]: each for each in arrays if not each.filename.startswith("__MACOSX/")}


def _numeric_arrays(archive: zipfile.ZipFile, path: Path) -> list[ArrayEntry]:
    volumes = {name: _read_header(archive, each, path)[0] for name, each in _members(archive).items()}
    return [
        ArrayEntry(name, each.shape, each.dtype.name) for name, each in volumes.items() if not each.defect
    ]


def _read_header(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> tuple[Volume, int]:
    with io.BufferedReader(_Member(archive, member, path)) as file:
        return npy.read_header(file, path)


class _Member(io.RawIOBase):
    """One array's file, which stays open when the archive is closed."""

    def __init__(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> None:
        # zipfile would decode a piece of bzip2 or LZMA whole, however large it came out.
        if member.flag_bits & _ENCRYPTED or member.compress_type not in (
            zipfile.ZIP_STORED,
            zipfile.ZIP_DEFLATED,
        ):
            raise InputError(
                path, f"{member.filename} in it is encrypted, or not packed as NumPy does it. Unzip it first."
            )
        if member.header_offset < 0:
            raise damaged(path, f"{member.filename} lies outside it")
        self._path = path
        with damaged_on(path, *_ZIP_ERRORS):
            self._file = archive.open(member)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self._read(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Skip forward by reading, since zipfile's own seek gives up the CRC."""
        target = (offset, self._file.tell() + offset, 2**63)[whence]
        while self._file.tell() < target and self._read(target - self._file.tell()):
            pass
        return self._file.tell()

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()

    def _read(self, most: int) -> bytes:
        with damaged_on(self._path, *_ZIP_ERRORS):
            return self._file.read(min(most, _PIECE_BYTES))


def stored_name(asked: str) -> str:
    return asked.strip("/") or "data"


def plan_output(volume: Volume, target: Target) -> Layout:
    deflated = choose_compression(target, ("gzip",)) is not None
    return replace(
        npy.plan_output(volume, replace(target, compress=None)),
        access=Access(ordered=True, block_copies=1.1 * deflated),
        compressed=deflated,
        details=stored_name(target.name or ""),
    )


def create_sink(layout: Layout, path: Path) -> Sink:
    return _ArchiveSink(layout, path)


class _ArchiveSink(Sink):
    def __init__(self, layout: Layout, path: Path) -> None:
        codec = zipfile.ZIP_DEFLATED if layout.compressed else zipfile.ZIP_STORED
        self._archive = zipfile.ZipFile(path, "w", codec, compresslevel=1)
        self._member = self._archive.open(f"{layout.details}.npy", "w", force_zip64=True)
        self._member.write(npy.header_bytes(layout.volume))

    def encode(self, region: Region, block: np.ndarray) -> memoryview:
        return byte_view(block)

    def store(self, encoded: memoryview) -> None:
        self._member.write(encoded)

    def finish(self) -> None:
        self._member.close()
        self._archive.close()

    def close(self) -> None:
        for each in (self._member, self._archive):
            with contextlib.suppress(OSError):
                each.close()


def check_replaceable(path: Path, layout: Layout) -> None:
    advice = "Choose another name, or remove it yourself."
    if not path.is_file():
        raise OutputError(path, f"it exists, and is not a file. {advice}")
    if not zipfile.is_zipfile(path):
        return
    try:
        with _open_archive(path) as archive:
            others = [
                name.removesuffix(".npy") for name in archive.namelist() if name != f"{layout.details}.npy"
            ]
    except InputError as error:
        raise OutputError(path, f"it is damaged, and may hold other arrays. {advice}") from error
    if others:
        listing = ", ".join(others[:5]) + (f" and {len(others) - 5} more" if len(others) > 5 else "")
        raise OutputError(path, f"it holds other arrays ({listing}). {advice}")
