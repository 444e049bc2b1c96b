"""A folder of TIFF files, one for each slice of a stack."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from poolcli.errors import OutputError
from poolcli.formats.base import Layout, Sink, Source, Target
from poolcli.formats.fitting import move_axes
from poolcli.formats.raw import byte_view, runs
from poolcli.formats.tiff import layout as tiff_layout
from poolcli.formats.tiff.descriptions import calibration_notes
from poolcli.formats.tiff.sink import Coded, SegmentTable
from poolcli.formats.tiff.storage import START_BYTES, Storage
from poolcli.model.volume import Region, Volume
from poolcli.storage.local import write_at

_MIN_DIGITS = 4


def open_source(path: Path, pick: str | None) -> Source:
    from poolcli.formats.tiff.slice_source import open_folder

    return open_folder(path)


@dataclass(frozen=True)
class _Slices:
    """What all the files of a folder share."""

    volume: Volume
    """One slice."""
    axes: str
    storage: Storage
    convention: str
    calibration: dict[str, Any]

    def storage_of(self, number: int) -> Storage:
        """Each slice records its own place, so any run of them still lies where it did."""
        calibration = dict(self.calibration)
        if "spacing" in calibration or "zorigin" in calibration:
            calibration["zorigin"] = calibration.get("zorigin", 0.0) - number
        header = tiff_layout.header_of(self.volume)
        # An ImageJ stack's Info and LUTs describe the whole, and can be larger than a slice.
        header = replace(header, notes={}) if header.kind != "shaped" else header
        return tiff_layout.described(
            self.storage, self.volume, self.axes, header, self.convention, calibration
        )


def plan_output(volume: Volume, target: Target) -> Layout:
    warnings: list[str] = []
    volume = tiff_layout.straightened(volume, warnings)
    header = tiff_layout.header_of(volume)
    samples = volume.colour or (header.sample_axis is not None and header.sample_axis == volume.axis("c"))
    page = "yxc" if samples else "yx"
    if target.same_format and samples and volume.axes.endswith("cyx"):
        page = "cyx"
    others = [axis for axis, letter in enumerate(volume.axes) if letter not in page]
    stacked = [axis for axis in others if volume.shape[axis] > 1]
    if len(stacked) > 1:
        lengths = " and ".join(f"{volume.axes[axis]} ({volume.shape[axis]})" for axis in stacked)
        raise OutputError(
            target.path,
            f"a folder of slices has one axis besides y, x and colour, so it cannot hold {lengths}. "
            "Write .tif or .ome.tif.",
        )
    across = stacked[0] if stacked else volume.axis("z")
    letter = "z" if across is None else volume.axes[across]
    moved_from = (across, *(volume.axis(slot) for slot in page))
    volume = move_axes(volume, moved_from, letter + page, fortran=False)
    if volume.channel_names and letter == "c":
        warnings.append("A folder of slices cannot hold the channels' names. Write .tif to keep them.")

    one = move_axes(volume, tuple(range(1, volume.ndim)), page, fortran=False)
    one = replace(one, channels=() if letter == "c" else one.channels)
    axes = page.upper().replace("C", "S")
    calibration = calibration_notes(volume)
    imagej = bool(calibration or one.placement("x").spacing) and tiff_layout.fits_imagej(one, axes)
    imagej = imagej and ("unit" not in calibration or one.placement("x").spacing is not None)
    if not volume.axes_assumed or letter != "z":
        calibration["stackaxis"] = letter
    storage = tiff_layout.plan_storage(one, axes, moved_from[1:], target, header, warnings)
    access = tiff_layout.access_to(storage)
    if access.chunks is not None:
        # At worst every slice is begun before any is finished.
        held = volume.shape[0] * (access.held_bytes + 1024) if storage.segment_count > 1 else 0
        access = replace(access, chunks=(1, *access.chunks), held_bytes=held)
    slices = _Slices(one, axes, storage, "imagej" if imagej else "json", calibration)
    compressed = storage.codec is not None
    return Layout(volume, moved_from, (target.path.name,), access, compressed, tuple(warnings), slices)


def create_sink(layout: Layout, path: Path) -> Sink:
    path.mkdir()
    return _SliceSink(path, layout.volume.shape[0], layout.details)


class _SliceSink(Sink):
    """A file is open only while it is written to, so a folder may have any number."""

    def __init__(self, folder: Path, count: int, slices: _Slices) -> None:
        self._folder = folder
        self._digits = max(_MIN_DIGITS, len(str(count - 1)))
        self._slices = slices
        self._unfinished: dict[int, SegmentTable] = {}

    def encode(self, region: Region, block: np.ndarray) -> list[tuple[int, Coded]] | None:
        storage = self._slices.storage
        planes = zip(itertools.count(region[0].start), block)
        if not storage.verbatim:
            return [(number, list(storage.encode(region[1:], plane))) for number, plane in planes]
        for number, plane in planes:
            self._write_verbatim(number, region[1:], plane)
        return None

    def store(self, encoded: list[tuple[int, Coded]]) -> None:
        for number, coded in encoded:
            table = self._unfinished.pop(number, None) or SegmentTable(self._slices.storage)
            with self._opened(number) as descriptor:
                table.write(descriptor, coded)
                if table.missing:
                    self._unfinished[number] = table
                else:
                    table.finish(descriptor, self._slices.storage_of(number))

    def _write_verbatim(self, number: int, region: Region, plane: np.ndarray) -> None:
        starts, length = runs(self._slices.volume.shape, region, plane.itemsize)
        view = byte_view(plane)
        with self._opened(number) as descriptor:
            for position, start in zip(range(0, len(view), length), starts, strict=True):
                write_at(descriptor, view[position : position + length], START_BYTES + start)
            # Exactly one block holds a slice's first voxel.
            if not any(part.start for part in region):
                SegmentTable(self._slices.storage).finish(descriptor, self._slices.storage_of(number))

    @contextlib.contextmanager
    def _opened(self, number: int) -> Iterator[int]:
        path = self._folder / f"slice_{number:0{self._digits}d}.tif"
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
