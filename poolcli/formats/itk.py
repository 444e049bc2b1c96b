"""What NRRD and MetaImage share: a text header, whose custom keys ITK and 3D Slicer fill and copy."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from poolcli.errors import damaged
from poolcli.formats.attributes import attribute_entry
from poolcli.formats.base import MAX_METADATA_BYTES
from poolcli.model.metadata import Entry
from poolcli.model.volume import Volume

MAX_LINES = 2**18

# Neither format has a field that marks labels, so NIfTI's is used, as ITK carries it over.
_LABEL_KEY, _LABEL_VALUES = "intent_code", ("1002", "1003")
_SEGMENTATION_KEY = re.compile(r"Segment(\d+|ation)_")
_PER_VOLUME_KEY = re.compile(r"DWMRI_|MultiVolume\.|axis \d+ index ")
# ITK copies the header of the file that it read. These keys repeat what the format's own fields say.
_REPEATED_KEY = re.compile(
    r"ITK_(InputFilterName|sform_corrected|original_\w+)|NRRD_.*|(pix)?dim\[\d\]|bitpix|datatype|nifti_type|qfac"
    r"|[qs]form_code(_name)?|qoffset_.|quatern_.|srow_.|qto_xyz|scl_(slope|inter)|vox_offset|xyzt_units"
)
_NIFTI_KEY = re.compile(r"ITK_FileNotes|aux_file|cal_m..|descrip|dim_info|intent_\w+|slice_\w+|toffset")
# NIfTI's timing, DICOM's sizes and positions, and the time and place of each frame in a tracked sequence.
_GRID_KEY = re.compile(
    r"slice_(code|duration|start|end)|toffset|0018\|00(50|88)|0020\|(0032|1041)|0028\|00(08|10|11|30)"
    r"|Seq_Frame\d+_.*"
)
_FAMILY = re.compile(r"Segment(ation_|(?=\d+_))|DWMRI_(gradient|B-matrix|NEX)_|MultiVolume\.|Seq_Frame")
_REFERENCE_GEOMETRY = re.compile(r"(?<=Reference image geometry\|)[^|&]+")


def read_line(file: BinaryIO, path: Path) -> bytes:
    """In pieces, so that a file which is not text is refused before much of it is in memory."""
    line = bytearray()
    while not line.endswith(b"\n") and (piece := file.readline(2**16)):
        if b"\0" in piece or file.tell() > MAX_METADATA_BYTES:
            raise damaged(path, "its header is not text, or is over 256 MiB long")
        line += piece
    return bytes(line)


def _entry_name(key: str) -> str:
    """The name under which a custom key is reported: its own, or that of its family."""
    family = _FAMILY.match(key)
    return f"{family[0]}*" if family else key


def readable(text: str) -> str:
    return text.encode(errors="surrogateescape").decode(errors="replace")


def declares_labels(pairs: Mapping[str, str]) -> bool:
    return pairs.get(_LABEL_KEY) in _LABEL_VALUES or any(map(_SEGMENTATION_KEY.match, pairs))


def label_pairs(pairs: Mapping[str, str], volume: Volume) -> dict[str, str]:
    """What must be added to `pairs` to declare the volume's labels."""
    is_needed = volume.labels and not any(map(_SEGMENTATION_KEY.match, pairs))
    return {_LABEL_KEY: _LABEL_VALUES[0]} if is_needed else {}


def custom_entries(pairs: Mapping[str, str], volume: Volume) -> tuple[Entry, ...]:
    every_axis = tuple(range(volume.ndim))
    series_axes = tuple(axis for axis in every_axis if volume.axes and axis not in volume.spatial_axes)
    entries = {}
    for key, value in pairs.items():
        name = readable(_entry_name(key))
        is_unset = _NIFTI_KEY.fullmatch(key) and value in ("", "0")
        is_understood = key == _LABEL_KEY and value in (*_LABEL_VALUES, "1007")
        if _REPEATED_KEY.fullmatch(key) or is_unset or is_understood:
            continue
        if _SEGMENTATION_KEY.match(key):
            entries[name] = Entry(name, of_labels=True)
        elif _PER_VOLUME_KEY.match(key) or (key, value) == ("modality", "DWMRI"):
            entries[name] = Entry(name, series_axes)
        elif _GRID_KEY.fullmatch(key):
            entries[name] = Entry(name, every_axis)
        elif key.startswith(("cal_m", "intent_")):
            entries[name] = Entry(name, of_quantity=True)
        else:
            entries[name] = attribute_entry(volume, name, readable(value))
    return tuple(entries.values())


def true_pairs(pairs: Mapping[str, str], volume: Volume, regridded: bool) -> dict[str, str]:
    """The custom fields that pooling left true, with 3D Slicer's account of the grid brought up to date."""
    names = {entry.name for entry in volume.entries}
    kept = {key: value for key, value in pairs.items() if readable(_entry_name(key)) in names}
    extent = [limit for axis in volume.spatial_axes for limit in (0, volume.shape[axis] - 1)]
    for key in filter(_SEGMENTATION_KEY.match, kept) if regridded or volume.geometry.restated else ():
        if key.endswith("_Extent"):
            kept[key] = " ".join(map(str, extent))
        elif key.endswith("_ReferenceImageExtentOffset"):
            kept[key] = "0 0 0"
        elif key.endswith("_ConversionParameters"):
            numbers = [*volume.geometry.ras_affine(volume.xyz).ravel().tolist(), *extent]
            kept[key] = _REFERENCE_GEOMETRY.sub("".join(f"{number};" for number in numbers), kept[key])
    return kept
