"""Plans one multiscale image: its version, axes, chunks and codec, and all its metadata."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from poolcli.errors import OutputError
from poolcli.formats.attributes import attributes_for, grid_attributes
from poolcli.formats.base import Layout, Target
from poolcli.formats.fitting import RGB, MovedFrom, arrange_by_letter, choose_compression, move_axes
from poolcli.formats.zarr import arrays
from poolcli.formats.zarr.arrays import Codec
from poolcli.formats.zarr.chunking import Chunking, choose_chunking
from poolcli.formats.zarr.chunks import ChunkFiles
from poolcli.formats.zarr.display import image_label_for, omero_for
from poolcli.formats.zarr.geometry import describe_grid
from poolcli.formats.zarr.multiscales import on_image, with_levels
from poolcli.formats.zarr.reading import ZarrHeader
from poolcli.formats.zarr.store import OWN_KEY, Json, as_object
from poolcli.model.metadata import Fact
from poolcli.model.volume import Regridded, Shape, Volume

_ZARR_FORMATS = {"0.4": 2, "0.5": 3}
# Several times as fast as zstd both ways. Blosc has no checksum of its own.
_DEFAULT_CODEC = Codec("blosc", level=5, crc=True)
# A user's attribute of such a name would be taken for OME-Zarr's or poolcli's own.
_IMAGE_KEYS = {"ome", "multiscales", "omero", "image-label", OWN_KEY}
_RESERVED = {"0.4": {*_IMAGE_KEYS, "plate", "well", "labels"}, "0.5": _IMAGE_KEYS}


@dataclass(frozen=True)
class ImagePlan:
    """The metadata of the image's group."""

    version: str
    ome: Json
    attributes: Json
    finest: Layout | None
    """The first level, unless it is the only one."""
    exists: bool = False
    """The group is there, and is amended once its levels are."""


@dataclass(frozen=True)
class LevelPlan:
    name: str
    chunking: Chunking
    files: dict[str, Json]
    """The metadata files in the level's folder. The array's own is last."""
    image: ImagePlan | None = None
    """Only the last level has it, so that an unfinished store is no image."""

    @property
    def metadata(self) -> Json:
        return list(self.files.values())[-1]


def plan_output(volume: Volume, target: Target) -> Layout:
    return plan_levels([volume], target, "")[0]


def plan_levels(volumes: Sequence[Volume], target: Target, method: str) -> list[Layout]:
    """One layout per level of an image, finest first. `method` names how each came from the one before."""
    if problem := arrays.path_problem(target.path.parent.resolve() / target.path.name):
        raise OutputError(target.path, f"{problem}. Choose another name or folder.")
    version, warnings = _choose_version(volumes[0], target)
    target = replace(target, ngff=version)
    zarr_format, given = _ZARR_FORMATS[version], volumes[0]
    native = given.native
    header = native if isinstance(native, ZarrHeader) and len(native.chunking.chunks) == given.ndim else None
    letters, moved_from = _arrangement(given, target, header)
    levels = [_as_stored(volume, letters, moved_from, target) for volume in volumes]
    chunking = choose_chunking(levels[0], moved_from, target, header.chunking if header else None)
    codec = _choose_codec(target, header.codec if header else None)

    old_axes = (
        [{} if axis is None else header.axes[axis] for axis in moved_from] if header and header.axes else []
    )
    grid, notes, kept = describe_grid(levels, old_axes)
    place = target.place
    multiscale, notes = _multiscale(levels, grid, notes, target, header.name if header else "", method)
    ome: Json = {"multiscales": [multiscale]}
    if Fact.ORIENTATION not in kept:
        levels = [replace(level, geometry=level.geometry.aligned(level.xyz)[0]) for level in levels]
    omero, names = omero_for(levels[0], header.omero if header else {})
    ome |= {"omero": omero} if omero else {}
    kept |= names
    if levels[0].labels:
        label, names = image_label_for(levels[0], header.label if header else {})
        source = {"source": {"image": "../" * (place.label.name.count("/") + 2)}} if place.label else {}
        ome["image-label"] = {"version": version, **label, **source}
        kept |= names
    free, free_names = attributes_for(levels[0], base64_fill=zarr_format == 3)
    free.pop("_FillValue", None)
    reserved = _IMAGE_KEYS if header and header.version == version else _RESERVED[version]
    attributes = {key: value for key, value in free.items() if key not in reserved}
    kept |= free_names - reserved
    if levels[0].colour and "c" in letters:
        notes = notes | {"rgb": True}
        kept.add(RGB)
    attributes |= {OWN_KEY: notes} if notes else {}

    layouts: list[Layout] = []
    for number, level in enumerate(levels):
        clipped = chunking.clipped(level.shape)
        dimension_names = [axis["name"] for axis in multiscale["axes"]]
        # xarray and funlib look for these on the array.
        fill = attributes_for(level, base64_fill=zarr_format == 3)[0].get("_FillValue")
        own = ({} if fill is None else {"_FillValue": fill}) | grid_attributes(level)
        files = arrays.new_metadata(zarr_format, level, clipped, codec, dimension_names, own)
        if chunk_files := ChunkFiles.of(target.path, [*files.values()][-1]):
            access = chunk_files.access(level.shape)
        else:
            access = arrays.coding_access(clipped.per_file, clipped, level.dtype.itemsize, target.path)
        image = ImagePlan(version, ome, attributes, layouts[0] if layouts else None, bool(place.existing))
        path = multiscale["datasets"][number]["path"]
        layouts.append(
            Layout(
                level,
                moved_from,
                files=(target.path.name,),
                access=access,
                compressed=codec is not None,
                warnings=warnings,
                details=LevelPlan(path, clipped, files, image if level is levels[-1] else None),
                kept=frozenset(kept),
            )
        )
    return layouts


def _multiscale(
    levels: Sequence[Volume], grid: Json, notes: Json, target: Target, name: str, method: str
) -> tuple[Json, Json]:
    """The image's multiscale and the notes on its world. `grid` and `notes` serve if it follows no other."""
    place, letters = target.place, levels[0].axes
    if place.existing:
        node = place.existing.native
        own = node.multiscales[0] if place.is_kept else with_levels(node, levels, method)
        return own, as_object(node.attributes.get(OWN_KEY))
    if (
        (label := place.label)
        and label.has_its_grid
        and label.image
        and set(letters) <= set(label.image.volume.axes)
    ):
        image: ImagePlan = label.image.details.image
        axes = [*map(label.image.volume.axes.index, letters)]
        grid = on_image(image.ome["multiscales"][0], axes, len(levels))
        notes = {key: value for key, value in image.attributes.get(OWN_KEY, {}).items() if key != "rgb"}
    name = name or (label.name if label else place.inside) or target.path.name[: -len(target.suffix)]
    return {"name": name or "image", **grid, **({"type": method} if method else {})}, notes


def _choose_version(volume: Volume, target: Target) -> tuple[str, tuple[str, ...]]:
    """The store's version, else the user's, else the input's, else the latest; and any warning about it."""
    header = volume.native.native if isinstance(volume.native, Regridded) else volume.native
    if existing := target.place.existing:
        version = header.version if isinstance(header, ZarrHeader) else ""
        if _ZARR_FORMATS.get(version) != existing.native.zarr_format:
            problem = "only OME-Zarr 0.4 and 0.5 can take levels. Write a new store without --in-place."
            raise OutputError(existing.native.path, problem)
        return version, ()
    if target.place.earlier:
        return version_of(target.place.earlier), ()
    if target.ngff:
        return target.ngff, ()
    if not (isinstance(header, ZarrHeader) and header.version == "0.4"):
        return "0.5", ()
    if target.shards is not None:
        return "0.5", ("The input is OME-Zarr 0.4, which has no shards, so the output is 0.5.",)
    return "0.4", ()


def plan_scratch(volume: Volume, chunks: Shape, name: str) -> Layout:
    chunking, axes = Chunking(chunks, None), tuple(range(volume.ndim))
    files = arrays.new_metadata(3, volume, chunking, _DEFAULT_CODEC, [*map(str, axes)], {})
    access = arrays.coding_access(chunks, chunking, volume.dtype.itemsize)
    return Layout(volume, axes, (), access, compressed=True, details=LevelPlan(name, chunking, files))


def version_of(layout: Layout) -> str:
    return "0.4" if layout.details.metadata["zarr_format"] == 2 else "0.5"


def group_files(version: str, ome: Json, others: Json) -> dict[str, Json]:
    """A group's metadata files, from its attributes of OME-Zarr and its others."""
    if version == "0.4":
        return {".zgroup": {"zarr_format": 2}} | ({".zattrs": others | ome} if others or ome else {})
    attributes = others | ({"ome": {"version": version, **ome}} if ome else {})
    return {"zarr.json": {"zarr_format": 3, "node_type": "group", "attributes": attributes}}


def _arrangement(volume: Volume, target: Target, header: ZarrHeader | None) -> tuple[str, MovedFrom]:
    """The output's letters, and where each axis comes from."""
    # Between time and space there is room for one axis: a channel, or an input's own custom axis.
    middle = "[cn]" if header and header.axes and header.letters == volume.axes else "c"
    place, slots, required = target.place, "tczyx", "yx"
    if place.label and place.label.takes_its_axes and place.label.image:
        slots = required = place.label.image.volume.axes
    elif place.existing or (target.same_format and re.fullmatch(f"t?{middle}?[xyz]{{2,3}}", volume.axes)):
        return volume.axes, tuple(range(volume.ndim))
    arranged, moved_from = arrange_by_letter(volume, target, slots, fortran=False, required=required)
    return arranged.axes, moved_from


def _as_stored(volume: Volume, letters: str, moved_from: MovedFrom, target: Target) -> Volume:
    # A label image must hold integers, and no OME-Zarr reader applies a scaling.
    is_widened = volume.labels and volume.dtype.kind == "b" and not target.place.existing
    dtype = np.dtype("u1") if is_widened else volume.dtype.newbyteorder("=")
    volume = replace(volume, dtype=dtype, scaling=None, labels=volume.labels and dtype.kind in "iu")
    return move_axes(volume, moved_from, letters, fortran=False)


def _choose_codec(target: Target, inherited: Codec | None) -> Codec | None:
    name = choose_compression(target, ("gzip", "zstd"))
    if name is None:
        return None if target.compress or target.same_format else _DEFAULT_CODEC
    if target.compress is None and inherited and inherited.name == name:
        return inherited
    return _DEFAULT_CODEC if name == "blosc" else Codec(name)
