"""The voxels behind a NRRD header, in each encoding."""

from __future__ import annotations

import io
from pathlib import Path

from poolcli.errors import InputError
from poolcli.formats.base import Source
from poolcli.formats.raw import RawSource
from poolcli.formats.streams import Codec, Stream, StreamSource
from poolcli.model.volume import Volume

TEXT_ENCODINGS = ("ascii", "text", "txt")
_CODECS: dict[str, Codec] = {"gzip": "gzip", "gz": "gzip", "bzip2": "bzip2", "bz2": "bzip2"}


def open_encoded(path: Path, start: int, byte_skip: int, encoding: str, volume: Volume) -> Source:
    """The data begins at `start`. A `byte_skip` counts decompressed bytes; -1 puts the voxels last."""
    if encoding == "raw":
        last = max(path.stat().st_size - volume.nbytes, start)
        return RawSource(path, last if byte_skip < 0 else start + byte_skip, volume)
    if codec := _CODECS.get(encoding):
        if byte_skip < 0:
            with Stream(path, codec, start) as stream:
                byte_skip = max(stream.seek(0, io.SEEK_END) - volume.nbytes, 0)
        return StreamSource(path, byte_skip, volume, codec, start=start, exact=True)
    if byte_skip >= 0 and encoding in TEXT_ENCODINGS:
        return StreamSource(path, 0, volume, "text", start=start + byte_skip, exact=True)
    form = f"{encoding!r}" + (" with a byte skip of -1" if byte_skip < 0 else "")
    raise InputError(path, f"the NRRD encoding {form} is not supported. Save it as raw or gzip.")
