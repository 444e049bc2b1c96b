"""Choosing an array in a store, and opening it with all that the store says of it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from poolcli.errors import InputError
from poolcli.formats.attributes import axis_letters, with_attributes, with_axis_names
from poolcli.formats.base import ArrayEntry, Source
from poolcli.formats.choice import no_such_array, sole_array
from poolcli.formats.zarr.arrays import NUMERIC_TYPES, Codec, ZarrSource, open_stored, type_name
from poolcli.formats.zarr.chunking import Chunking
from poolcli.formats.zarr.display import as_rgb, label_entries, with_omero
from poolcli.formats.zarr.geometry import image_axes, with_image_geometry
from poolcli.formats.zarr.store import (
    OWN_KEY,
    Json,
    Level,
    Node,
    as_object,
    find_level,
    is_inner_path,
    is_label_image,
    label_images,
    listed_name,
    member_names,
    prefetch_around,
    prefetch_nodes,
    read_file,
    read_node,
    walk,
)
from poolcli.model.metadata import Entry
from poolcli.model.volume import Volume
from poolcli.storage.remote import AnyPath, Url

_NOT_FREE = (
    "multiscales",
    "omero",
    "image-label",
    "bioformats2raw.layout",
    "_creator",
    "_ARRAY_DIMENSIONS",
    OWN_KEY,
)
_NO_NAME = re.compile(r"(phony_)?dim_?\d+|n|batch|None|")
_MULTISCALE_KEYS = (
    "axes",
    "datasets",
    "coordinateTransformations",
    "name",
    "version",
    "type",
    "metadata",
    "@type",
)


@dataclass(frozen=True)
class ZarrHeader:
    """What a Zarr input hands on to a Zarr output. Values for each axis are in the input's shown order."""

    chunking: Chunking
    codec: Codec | None
    letters: str
    axes: tuple[Json, ...]
    """Empty unless it is an OME-Zarr image, as are the rest."""
    name: str
    omero: Json
    label: Json
    version: str = ""


def open_source(path: AnyPath, pick: str | None) -> Source:
    root, picked = picked_node(path, pick)
    node = sole_node(root, picked)
    prefetch_around(node)
    level = Level(node, node.multiscales[0], 0) if node.multiscales else find_level(node)
    owner = level.image if level else node
    node = node.finest_level() if node.multiscales else node
    groups = _enclosing_groups(root, owner)

    array, chunking, codec = open_stored(node)
    volume = Volume.plain(array.shape, np.dtype(type_name(node)))
    volume = replace(volume, order=tuple(array.chunk_layout.inner_order or volume.order))
    axes = image_axes(level, volume.ndim) if level else ()
    if level and axes:
        volume = with_image_geometry(volume, level, axes)
    elif len(names := node.dimension_names) == volume.ndim:
        volume = with_axis_names(volume, names)
        if any(axis_letters([name]) == "n" and not _NO_NAME.fullmatch(name) for name in names):
            volume = replace(volume, entries=(Entry("dimension_names"),))
    volume = _with_free_attributes(volume, [*groups, owner, node], level)
    omero, label = (as_object(owner.attributes.get(key)) for key in ("omero", "image-label"))
    volume = with_omero(volume, omero)
    if as_object(owner.attributes.get(OWN_KEY)).get("rgb") is True:
        volume = as_rgb(volume)
    unused = [
        *(_unused_in_image(level) if level else ()),
        *_beside(groups, owner, is_picked=pick is not None),
    ]
    name = level.multiscale.get("name") if level else None
    volume = replace(
        volume,
        labels=is_label_image(owner) if level else "image-label" in owner.attributes,
        entries=(*volume.entries, *label_entries(volume, label), *map(Entry, unused)),
        native=ZarrHeader(
            chunking,
            codec,
            volume.axes,
            axes,
            name if isinstance(name, str) else "",
            omero,
            label,
            _version(level) if level and axes else "",
        ),
    )

    source = ZarrSource(node.path, array, volume, chunking)
    source.metadata_folders = list(dict.fromkeys(each.path for each in (*groups, owner, node)))
    # A level's folder names no file outside it, though its image may lie some folders above.
    above = [path.parent] if owner.path == path.parent else []
    source.files = tuple(dict.fromkeys([path, *above, node.path]))
    source.name = None if node.path == path else _entry(root, node).name
    source.compression = codec.name if codec else None
    if level and not axes:
        source.warnings = (
            "The image lists no axes as OME-Zarr 0.4 and 0.5 do, so its voxel size is unknown.",
        )
    return source


def _version(level: Level) -> str:
    """Version 0.4 need not state itself, and later ones do so outside the multiscale."""
    return str(level.multiscale.get("version", "0.4" if level.image.zarr_format == 2 else "0.5"))


def list_arrays(path: AnyPath) -> list[ArrayEntry]:
    root = _root(path)
    if root.array:
        return []
    arrays: list[Node | None] = []
    for node in walk(root):
        prefetch_nodes(node.level_paths)
        images = [node, *label_images(node)] if node.multiscales else []
        prefetch_nodes(levels := [level for image in images for level in image.level_paths])
        arrays += [node, *map(read_node, levels)]
    return list({node.path: _entry(root, node) for node in arrays if node and node.array}.values())


def _entry(root: Node, node: Node) -> ArrayEntry:
    array = node.finest_level() if node.multiscales else node
    return ArrayEntry(node.path.relative_to(root.path).as_posix(), array.shape, type_name(array))


def _root(path: AnyPath) -> Node:
    root = read_node(path) if path.is_dir() else None
    if root is None and isinstance(path, Url):
        (path / "zarr.json").read()  # A refusal of every name has passed for their absence.
        path.check_reachable()
        raise InputError(
            path,
            "no Zarr store is there, or its writing has not finished. "
            "Check the address. A file of another format must be downloaded first.",
        )
    if root is None:
        raise InputError(
            path,
            "it is not a Zarr store: a folder with zarr.json, .zgroup or .zarray in it. "
            "Unpack it if it is an archive, or export it again.",
        )
    return root


def picked_node(path: AnyPath, pick: str | None) -> tuple[Node, Node]:
    """The store's root, and the group or array that the user names in it."""
    root = _root(path)
    return root, root if pick is None else _picked(root, pick)


def _picked(root: Node, pick: str) -> Node:
    name = pick.strip("/")
    if is_inner_path(name) and (not root.array or not name):
        if node := read_node(root.path / name):
            return node
        # A store that wraps one image, as bioformats2raw's do, also takes that image's own names.
        found = list(itertools.islice(walk(root), 2))
        if len(found) == 1 and found[0].multiscales and (node := read_node(found[0].path / name)):
            return node
    raise no_such_array(root.path, pick, list_arrays(root.path))


def sole_node(root: Node, group: Node) -> Node:
    """The one image at or below `group`, else its one numeric array with the most axes."""
    found = list(walk(group))
    if not found and isinstance(group.path, Url) and not group.path.server.is_bucket:
        raise InputError(
            group.path,
            "its metadata names no array, and a web server lists none. Add one's name to the address.",
        )
    images = [node for node in found if node.multiscales]
    candidates = images or [node for node in found if type_name(node) in NUMERIC_TYPES] or found
    if len(candidates) == 1:
        return candidates[0]
    entries = [_entry(root, node) for node in candidates]
    if images:
        # No image is preferred for having more axes.
        ndim = max(len(entry.shape) for entry in entries)
        entries = [each._replace(shape=(1,) * (ndim - len(each.shape)) + each.shape) for each in entries]
    return candidates[entries.index(sole_array(root.path, entries))]


def _enclosing_groups(root: Node, owner: Node) -> list[Node]:
    """The groups from the root down to an image or plain array; empty for one inside another image."""
    above: Sequence[AnyPath] = owner.path.parents
    folders = (folder for folder in reversed(above) if folder.is_relative_to(root.path))
    groups = [group for folder in folders if (group := read_node(folder))]
    return [] if any(group.multiscales for group in groups) else groups


def _with_free_attributes(volume: Volume, nodes: Sequence[Node], level: Level | None) -> Volume:
    """Apply the attributes of the groups and the array, outermost first. An inner one overrules."""
    array = nodes[-1]
    free = {
        # A plate or well describes other images, so no output can keep it.
        key: None if key in ("plate", "well") and isinstance(value, dict) else value
        for node in nodes
        for key, value in node.attributes.items()
        if key not in _NOT_FREE and (key != "labels" or node.array or node.multiscales)
    }
    if not level and _is_xarray_fill(array):
        free.setdefault("_FillValue", array.array["fill_value"])
    volume = with_attributes(volume, free)
    if not (level and level.number):
        return volume
    # What an image's attributes say of the grid, they say of its finest level.
    stale = free.keys() - array.attributes.keys()
    entries = (
        Entry(each.name) if each.name in stale and (each.axes or each.attribute is None) else each
        for each in volume.entries
    )
    return replace(volume, entries=tuple(entries))


def _is_xarray_fill(array: Node) -> bool:
    """xarray stores `_FillValue` as version 2's `fill_value`, where other writers put 0 and mean nothing."""
    fill = array.array.get("fill_value")
    if array.zarr_format != 2 or "_ARRAY_DIMENSIONS" not in array.attributes or fill is None:
        return False
    consolidated = array.path.parent / ".zmetadata"
    return fill != 0 or "scale_factor" in array.attributes or read_file(consolidated) is not None


def _unused_in_image(level: Level) -> Iterator[str]:
    image = level.image
    yield from (f"multiscales.{key}" for key in level.multiscale if key not in _MULTISCALE_KEYS)
    if len(image.multiscales) > 1:
        yield "other multiscales"
    if image.path not in image.level_paths:
        yield from _other_members(image, image.level_paths, image.path)


def _beside(groups: Sequence[Node], owner: Node, *, is_picked: bool) -> Iterator[str]:
    """What else the enclosing groups hold. Arrays and images that the user passed over are no loss."""
    for group in groups:
        for name in _other_members(group, [owner.path], groups[0].path):
            path = groups[0].path / name
            if path.name == "OME" and path.is_dir():
                yield from (listed_name(path / each, groups[0].path) for each in member_names(path))
            elif not (is_picked and path.is_dir()) or path.name == "tables" or _is_coordinate(path):
                yield name


def _other_members(group: Node, used: Sequence[AnyPath], root: AnyPath) -> Iterator[str]:
    members = (group.path / name for name in member_names(group.path))
    return (
        listed_name(path, root) for path in members if not any(each.is_relative_to(path) for each in used)
    )


def _is_coordinate(path: AnyPath) -> bool:
    """xarray keeps the positions along an axis in an array of that axis' name."""
    node = read_node(path)
    return node is not None and node.dimension_names == [path.name]
