"""OME-Zarr and plain Zarr stores. tensorstore moves the voxels; the JSON around them is handled here."""

from poolcli.formats.zarr.groups import contents, write_groups
from poolcli.formats.zarr.in_place import amendments, check_amendable
from poolcli.formats.zarr.layouts import plan_levels, plan_output, plan_scratch
from poolcli.formats.zarr.reading import list_arrays, open_source
from poolcli.formats.zarr.store import check_replaceable
from poolcli.formats.zarr.writing import create_sink, join_sink, open_level, stored_bytes

__all__ = [
    "amendments",
    "check_amendable",
    "check_replaceable",
    "contents",
    "create_sink",
    "join_sink",
    "list_arrays",
    "open_level",
    "open_source",
    "plan_levels",
    "plan_output",
    "plan_scratch",
    "stored_bytes",
    "write_groups",
]
