"""Choosing an array in a store and opening it as a source."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from poolcli.errors import InputError
from poolcli.formats.base import MAX_METADATA_BYTES, ArrayEntry, Source
from poolcli.formats.zarr.arrays import ZarrSource, cause_of, index_bytes, open_array, raise_os_error
from poolcli.formats.zarr.axes import image_axes, image_geometry, image_letters, plain_letters
from poolcli.formats.zarr.codecs import READABLE, codec_of, unreadable_codecs
from poolcli.formats.zarr.header import ZarrHeader
from poolcli.formats.zarr.kept import omero_channels
from poolcli.formats.zarr.nodes import (
    Json,
    Level,
    Node,
    find_level,
    is_inner_path,
    is_label_image,
    label_images,
    read_node,
    walk,
)
from poolcli.model.units import format_bytes
from poolcli.model.volume import Channel, Shape, Volume

_NUMERIC_TYPES = {np.dtype(code).name for code in "?bBhHiIqQefdFD"}
_V2_KEYS = ("zarr_format", "shape", "chunks", "dtype", "compressor", "fill_value", "order")
_MAX_CHUNK_BYTES = 16 * 2**30
_MAX_LISTED = 12
_PEEKED_ENTRIES = 16


def open_source(path: Path, pick: str | None) -> Source:
    root = _root(path)
    node = _sole(root, root if pick is None else _picked(root, pick))
    level: Level | None
    if node.multiscales:
        multiscale = node.multiscales[0]
        level = Level(node, multiscale, multiscale["datasets"][0])
        node = node.level(level.dataset)
    else:
        level = find_level(node)

    array = _open_checked(node)
    chunks, shards = _grid(node, array)
    plain = Volume.plain(array.shape, np.dtype(_type_name(node)))
    volume = replace(plain, order=tuple(array.chunk_layout.inner_order or plain.order))
    header = ZarrHeader(volume.shape, volume.dtype.name, "", chunks, shards, codec_of(node), node.attributes)
    warnings: tuple[str, ...] = ()
    if level and (axes := image_axes(level, volume.ndim)):
        volume, warnings = _as_level(volume, header, level, axes)
    else:
        letters = plain_letters(node, volume.ndim)
        volume = replace(volume, axes=letters, native=replace(header, letters=letters))
        if level:
            warnings = ("The image lists no axes as OME-Zarr 0.4 and 0.5 do, so its voxel size is unknown.",)
    description = (level.image if level else node).attributes.get("description")
    if isinstance(description, str):
        volume = replace(volume, description=description)

    source = ZarrSource(node.path, array, volume, chunks, shards)
    source.files = tuple(dict.fromkeys([path, *([level.image.path] if level else []), node.path]))
    source.name = None if node.path == path else _name(root, node)
    source.compression = header.codec.name if header.codec else None
    source.warnings = warnings
    return source


def list_arrays(path: Path) -> list[ArrayEntry]:
    root = _root(path)
    if root.array:
        return []
    arrays: dict[Path, Node] = {}
    for node in walk(root):
        for owner in [node, *label_images(node)] if node.multiscales else []:
            datasets = [dataset for multiscale in owner.multiscales for dataset in multiscale["datasets"]]
            levels = (read_node(owner.member_path(dataset["path"])) for dataset in datasets)
            arrays |= {level.path: level for level in levels if level and level.array}
        if node.array:
            arrays[node.path] = node
    return [ArrayEntry(_name(root, node), _shape(node), _type_name(node)) for node in arrays.values()]


def _root(path: Path) -> Node:
    root = read_node(path) if path.is_dir() else None
    if root is None:
        raise InputError(
            path,
            "it is not a Zarr store: a folder with zarr.json, .zgroup or .zarray in it. "
            "Unpack it if it is an archive, or export it again.",
        )
    return root


def _picked(root: Node, pick: str) -> Node:
    name = pick.strip("/")
    if is_inner_path(name) and (not root.array or not name):
        if node := read_node(root.path / name):
            return node
        # A store that wraps one image, as bioformats2raw's do, also takes that image's own names.
        found = list(itertools.islice(walk(root), 2))
        if len(found) == 1 and found[0].multiscales and (node := read_node(found[0].path / name)):
            return node
    held = [f"{entry.name} {entry.shape}" for entry in list_arrays(root.path)]
    advice = f"Give --dataset one of: {_listing(held)}." if held else "Leave --dataset out."
    raise InputError(root.path, f"it has no array or image {pick!r}. {advice}")


def _sole(root: Node, group: Node) -> Node:
    """The one image at or below `group`, else its one numeric array with the most axes."""
    found = list(walk(group))
    kind, candidates = "images", [node for node in found if node.multiscales]
    if not candidates:
        numeric = [node for node in found if _type_name(node) in _NUMERIC_TYPES] or found
        most = max((len(_shape(node)) for node in numeric), default=0)
        kind, candidates = "arrays", [node for node in numeric if len(_shape(node)) == most]
    if not candidates:
        raise InputError(group.path, "it holds no image or array. Copy or export the store again.")
    if len(candidates) > 1:
        held = [f"{_name(root, node)} {_shape(node)}" for node in candidates[:_MAX_LISTED]]
        raise InputError(
            root.path,
            f"it holds {len(candidates)} {kind}: {_listing(held, len(candidates))}. Pick one with --dataset.",
        )
    return candidates[0]


def _listing(items: Sequence[str], total: int | None = None) -> str:
    more = (total or len(items)) - _MAX_LISTED
    return ", ".join(items[:_MAX_LISTED]) + (f" and {more} more (see poolcli info)" if more > 0 else "")


def _name(root: Node, node: Node) -> str:
    return node.path.relative_to(root.path).as_posix()


def _shape(node: Node) -> Shape:
    array = node.level(node.multiscales[0]["datasets"][0]) if node.multiscales else node
    return tuple(array.array["shape"])


def _type_name(node: Node) -> str:
    spelled = node.array["data_type" if node.zarr_format == 3 else "dtype"]
    if not isinstance(spelled, str):
        return str(spelled.get("name")) if isinstance(spelled, dict) else "structured"
    try:
        return spelled if node.zarr_format == 3 else np.dtype(spelled).name
    except TypeError:
        return spelled


def _open_checked(node: Node) -> Any:
    if (name := _type_name(node)) not in _NUMERIC_TYPES:
        raise InputError(
            node.path, f"its type is {name}. Save it as bool, integers, float16 to float64 or complex."
        )
    if unreadable := unreadable_codecs(node):
        raise InputError(
            node.path,
            f"its chunks are coded with {' and '.join(map(str, unreadable))}, which poolcli cannot read. "
            f"Save it with one of {', '.join(READABLE)} and no filter.",
        )
    try:
        return open_array(node.path, node.zarr_format, metadata=_v2_metadata(node))
    except ValueError as error:
        raise_os_error(error, node.path)
        raise InputError(
            node.path, f"its metadata is damaged or unsupported ({cause_of(error)}). Copy or export it again."
        ) from error


def _v2_metadata(node: Node) -> Json | None:
    """A v2 array's metadata in the strict form that tensorstore takes."""
    if node.zarr_format != 2:
        return None
    if missing := [key for key in _V2_KEYS if key not in node.array]:
        raise ValueError(f".zarray has no {missing[0]}")
    metadata = {key: node.array[key] for key in _V2_KEYS}
    if metadata["compressor"]:
        # The frames themselves say whether they have a checksum, and what their item size is.
        settings = metadata["compressor"].items()
        metadata["compressor"] = {
            key: value for key, value in settings if key not in ("checksum", "typesize")
        }
    separator = node.array.get("dimension_separator") or _separator_in_use(node.path)
    return {**metadata, "filters": None, "dimension_separator": separator}


def _separator_in_use(folder: Path) -> str:
    """Early OME-Zarr nests its chunks without saying so. Read as flat, they would all seem absent."""
    with os.scandir(folder) as entries:
        first = itertools.islice(entries, _PEEKED_ENTRIES)
        return "/" if any(entry.name.isdigit() and entry.is_dir() for entry in first) else "."


def _grid(node: Node, array: Any) -> tuple[Shape, Shape | None]:
    """The shapes of the array's chunks and shards."""
    layout = array.chunk_layout
    chunks, outer = tuple(layout.read_chunk.shape or ()), tuple(layout.write_chunk.shape or ())
    shards = None if outer == chunks else outer
    size = math.prod(chunks) * array.dtype.numpy_dtype.itemsize
    if size > _MAX_CHUNK_BYTES:
        raise InputError(
            node.path, f"each of its chunks takes {format_bytes(size)}. Save it with smaller chunks."
        )
    if (size := index_bytes(chunks, shards)) > MAX_METADATA_BYTES:
        raise InputError(
            node.path, f"each shard's index takes {format_bytes(size)}. Save it with smaller shards."
        )
    return chunks, shards


def _as_level(
    volume: Volume, header: ZarrHeader, level: Level, axes: tuple[Json, ...]
) -> tuple[Volume, tuple[str, ...]]:
    """The volume with what its image says of it, and warnings."""
    image = level.image
    letters = image_letters(axes)
    geometry, warnings = image_geometry(level, axes, letters)
    names = tuple(str(channel.get("label") or "") for channel in omero_channels(image.ome))
    named = any(names) and "c" in letters and len(names) == volume.shape[letters.index("c")]
    header = replace(
        header,
        letters=letters,
        attributes=image.ome,
        axes=axes,
        name=name if isinstance(name := level.multiscale.get("name"), str) else None,
        has_label_images=(image.path / "labels").is_dir(),
    )
    volume = replace(
        volume,
        axes=letters,
        geometry=geometry,
        labels=is_label_image(image),
        channels=tuple(map(Channel, names)) if named else (),
        native=header,
    )
    return volume, warnings
