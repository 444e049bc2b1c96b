"""FreeSurfer's MGH and MGZ: a header, big-endian voxels, then a footer of scan parameters and tags."""

from __future__ import annotations

import io
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from nibabel.freesurfer.mghformat import DATA_OFFSET, MGHHeader, data_type_codes, header_dtype

from poolcli.errors import InputError, OutputError
from poolcli.formats.base import MAX_METADATA_BYTES, Layout, Sink, Source, Target
from poolcli.formats.fitting import (
    arrange_by_letter,
    gzip_by_suffix,
    move_axes,
    unchunked_warnings,
    widen_type,
)
from poolcli.formats.raw import RawSink, RawSource, truncated
from poolcli.formats.streams import GZIP_WRITING, GzipSink, Stream, StreamSource, codec_of, open_content
from poolcli.model.access import Access
from poolcli.model.geometry import Geometry, Placement
from poolcli.model.units import convert_time
from poolcli.model.volume import Shape, Volume

_TYPES = ("uint8", "int16", "uint16", "int32", "float32")
_LABEL_INTENT = 1
_PARAMETERS = struct.Struct(">5f")  # TR in ms, flip angle, TE, TI, field of view.
_MAX_TAGS = 2**16
_COLOUR_TABLE_TAG, _OLD_TRANSFORM_TAG = 1, 30
_BARE_TAGS = (2, 20)
_FRAME_TAG = 42
_GRID_TAGS = (10, 11, 12, 13, 14, 44)  # A warp's grids, and the original RAS-to-voxel matrix.


@dataclass
class _Native:
    """The footer lies behind the voxels, so it is fetched only when needed, or in passing."""

    path: Path
    shape: Shape
    dof: int
    footer_offset: int
    known_footer: bytes | None = None

    def footer(self) -> bytes:
        if self.known_footer is None:
            with open_content(self.path) as file:
                file.seek(self.footer_offset)
                self.take_footer(file)
        return self.known_footer or b""

    def take_footer(self, file: BinaryIO | Stream) -> None:
        footer = bytearray()
        while piece := file.read(2**16):
            footer += piece
            if len(footer) > MAX_METADATA_BYTES:
                raise InputError(self.path, "over 256 MiB follow its voxels. Copy or export it again.")
        self.known_footer = bytes(footer)


class _MgzSource(StreamSource):
    def verify(self) -> None:
        native = self.volume.native
        assert isinstance(native, _Native)
        if native.known_footer is None:  # Otherwise the checksum behind it has been compared already.
            self.stream.seek(native.footer_offset)
            native.take_footer(self.stream)
            super().verify()


def open_source(path: Path, pick: str | None) -> Source:
    with open_content(path) as file:
        start = file.read(DATA_OFFSET)
    if len(start) < DATA_OFFSET:
        raise truncated(path, "it ends inside the header")
    header = MGHHeader(start[: header_dtype.itemsize], check=False)
    # FreeSurfer 7.4 and later keep an intent in the version's upper bytes.
    intent, version = divmod(int(header["version"]), 256)
    shape = tuple(int(length) for length in header.get_data_shape())
    if version != 1 or min(shape) < 1 or int(header["type"]) not in data_type_codes.value_set():
        raise InputError(
            path,
            f"its MGH header is damaged or unsupported (version {version}, type {header['type']}, "
            f"shape {shape}). Copy or export it again.",
        )
    volume = Volume.plain(shape, header.get_data_dtype(), fortran=True)
    native = _Native(path, shape, int(header["dof"]), DATA_OFFSET + volume.nbytes)
    volume = replace(
        volume,
        axes="xyzt"[: len(shape)],
        geometry=_geometry(header, shape, path),
        labels=intent == _LABEL_INTENT,
        native=native,
    )
    codec = codec_of(path)
    source = _MgzSource(path, DATA_OFFSET, volume, codec) if codec else RawSource(path, DATA_OFFSET, volume)
    try:
        # A series' time step is the one fact that cannot wait for the voxels to pass.
        if volume.ndim == 4 and 0 < (step := _parameters(native.footer())[0]) < math.inf:
            timed = replace(volume.geometry.with_placement(3, Placement(step)), time_unit="ms")
            source.volume = replace(volume, geometry=timed)
    except BaseException:
        source.close()
        raise
    return source


def _geometry(header: MGHHeader, shape: Shape, path: Path) -> Geometry:
    with np.errstate(all="ignore"):
        sizes = header["delta"].astype(float)
        affine = np.eye(4)
        affine[:3, :3] = header["Mdc"].T * sizes
        affine[:3, 3] = header["Pxyz_c"] - affine[:3, :3] @ shape[:3] / 2
    if not np.isfinite(affine).all():
        raise InputError(
            path, "its MGH header is damaged: its geometry is not finite. Copy or export it again."
        )
    if not affine[:3, :3].any(axis=0).all():
        return replace(Geometry.unknown(len(shape)), unit="mm")
    geometry = Geometry.from_affine(affine, (0, 1, 2), len(shape), "mm")
    for axis, size in enumerate(sizes.tolist()):
        geometry = geometry.with_placement(axis, replace(geometry.placements[axis], spacing=abs(size)))
    return geometry


def _parameters(footer: bytes) -> tuple[float, ...]:
    return _PARAMETERS.unpack_from(footer[: _PARAMETERS.size].ljust(_PARAMETERS.size, b"\0"))


def plan_output(volume: Volume, target: Target) -> Layout:
    gzipped = gzip_by_suffix(target, target.suffix != ".mgh")
    given = widen_type(volume, target, _TYPES).in_unit("mm")
    warnings = unchunked_warnings(target)
    if isinstance(volume.native, _Native):
        stored = given
        moved_from: tuple[int | None, ...] = tuple(range(volume.ndim))
    else:
        frames = replace(given, axes=given.axes.replace("c", "n"))  # MGH has one axis for time and channels.
        stored, moved_from = arrange_by_letter(frames, target, "xyzt", fortran=True, required="xyz")
        warnings += tuple(_losses(volume))
    if stored.shape[3:] == (1,):
        moved_from = moved_from[:3]
    if max(stored.shape) >= 2**31:
        raise OutputError(target.path, "an MGH axis holds under 2^31 voxels. Write .nii or .h5.")
    stored = move_axes(given, moved_from, stored.axes[: len(moved_from)], fortran=True)
    return Layout(
        replace(stored, dtype=stored.dtype.newbyteorder(">"), geometry=replace(stored.geometry, unit="mm")),
        moved_from,
        files=(target.path.name,),
        access=GZIP_WRITING if gzipped else Access(),
        compressed=gzipped,
        warnings=warnings,
    )


def _losses(volume: Volume) -> Iterator[str]:
    if volume.geometry.unit is None and any(volume.placement(letter).spacing for letter in "xyz"):
        yield "The voxel size has no unit, so MGH takes it as millimetres; --unit states another."
    if (channel := volume.axis("c")) is not None and volume.shape[channel] > 1:
        yield "MGH has no channels, so they are written as frames, without names."


def create_sink(layout: Layout, path: Path) -> Sink:
    volume = layout.volume
    if layout.compressed:
        return _MgzSink(path, volume)
    return _MghSink(path, volume)


class _MgzSink(GzipSink):
    def __init__(self, path: Path, volume: Volume) -> None:
        super().__init__(path, _header(volume))
        self._volume = volume

    def finish(self) -> None:
        self._footer = _footer(self._volume)
        super().finish()


class _MghSink(RawSink):
    def __init__(self, path: Path, volume: Volume) -> None:
        super().__init__(path, volume, _header(volume))
        self._volume = volume

    def finish(self) -> None:
        self._edges = (self._edges[0], (_footer(self._volume), DATA_OFFSET + self._volume.nbytes))
        super().finish()


def _header(volume: Volume) -> bytes:
    affine = volume.geometry.affine((0, 1, 2))
    header = MGHHeader()
    header.set_data_dtype(volume.dtype)
    header.set_data_shape(volume.shape)
    sizes = np.linalg.norm(affine[:3, :3], axis=0)
    if isinstance(volume.native, _Native):
        header["dof"] = volume.native.dof
        sizes = np.array([placement.step for placement in volume.geometry.placements[:3]])
    with np.errstate(all="ignore"):
        header["delta"] = sizes
        header["Mdc"] = (affine[:3, :3] / sizes).T
        header["Pxyz_c"] = affine[:3, 3] + affine[:3, :3] @ volume.shape[:3] / 2
    return header.binaryblock[: header_dtype.itemsize].ljust(DATA_OFFSET, b"\0")


def _footer(volume: Volume) -> bytes:
    native = volume.native if isinstance(volume.native, _Native) else None
    old = native.footer() if native else b""
    repetition, flip_angle, echo, inversion, _ = _parameters(old)
    placements = volume.geometry.placements
    if volume.ndim == 4 and placements[3].spacing and volume.geometry.time_unit:
        repetition = convert_time(placements[3].spacing, volume.geometry.time_unit, "ms")
    extent = max(
        length * placement.step for length, placement in zip(volume.shape[:3], placements, strict=False)
    )
    with np.errstate(all="ignore"):
        parameters = np.array([repetition, flip_angle, echo, inversion, extent]).astype(">f4").tobytes()
    if native is None:
        return parameters

    def pooled(axis: int) -> bool:
        resized = volume.shape[axis : axis + 1] != native.shape[axis : axis + 1]
        return resized or (axis < volume.ndim and placements[axis].pooled)

    stale = [*(_GRID_TAGS if any(map(pooled, range(3))) else ()), *([_FRAME_TAG] if pooled(3) else ())]
    if not volume.same_quantity:
        stale.append(_COLOUR_TABLE_TAG)
    return b"".join([parameters, *(content for tag, content in _tags(old) if tag not in stale)])


def _tags(footer: bytes) -> Iterator[tuple[int, bytes]]:
    """Each whole tag with its bytes, up to the first that makes no sense."""
    file = io.BytesIO(footer)
    file.seek(_PARAMETERS.size)
    for _ in range(_MAX_TAGS):
        start = file.tell()
        try:
            tag = _number(file)
            if tag == _COLOUR_TABLE_TAG:
                _skip_colour_table(file)
            elif tag == _OLD_TRANSFORM_TAG:
                file.seek(_number(file) - 1, io.SEEK_CUR)  # Its length counts a NUL that is never written.
            elif tag not in _BARE_TAGS:
                file.seek(_number(file, 8), io.SEEK_CUR)
        except (EOFError, OverflowError):
            return
        if tag == 0 or file.tell() > len(footer):
            return
        yield tag, footer[start : file.tell()]


def _number(file: BinaryIO, size: int = 4) -> int:
    if len(content := file.read(size)) < size:
        raise EOFError
    return int.from_bytes(content, "big")


def _skip_colour_table(file: BinaryIO) -> None:
    """This tag states no length. It starts with a count of entries, or a negated version if they have ids."""
    count = _number(file)
    with_ids = count >= 2**31
    if with_ids:
        _number(file)
    file.seek(_number(file), io.SEEK_CUR)  # The table's file name.
    for _ in range(_number(file) if with_ids else count):
        file.seek(4 * with_ids, io.SEEK_CUR)
        file.seek(_number(file) + 16, io.SEEK_CUR)  # A name and four colour components.
