"""The groups and arrays of a store, and the images among them. Only metadata is read; no chunk is listed."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from poolcli.errors import InputError
from poolcli.formats.base import MAX_METADATA_BYTES

Json = dict[str, Any]

_MAX_LEVEL_DEPTH = 4


@dataclass(frozen=True)
class Node:
    """A group or an array."""

    path: Path
    zarr_format: int
    attributes: Json
    array: Json
    """The array's metadata; empty for a group."""

    @property
    def ome(self) -> Json:
        """Version 0.5 nests its keys under `ome`, though some writers leave a few outside."""
        nested = self.attributes.get("ome")
        return self.attributes | nested if isinstance(nested, dict) else self.attributes

    @property
    def multiscales(self) -> list[Json]:
        return [] if self.array else self.ome.get("multiscales") or []

    def member_path(self, name: str) -> Path:
        """The folder that a name in the metadata stands for. It is never outside this group."""
        if not is_inner_path(name):
            raise InputError(
                self.path,
                f"its metadata points to {name!r}, which is not a path inside the store. "
                "Export it again with its arrays inside.",
            )
        return self.path / name

    def level(self, dataset: Json) -> Node:
        array = read_node(self.member_path(dataset["path"]))
        if array is None or not array.array:
            raise InputError(
                self.path, f"its level {dataset['path']!r} is missing. Copy or export the store again."
            )
        return array


class Level(NamedTuple):
    """An array's place in an image: the group, and its entries in that group's metadata."""

    image: Node
    multiscale: Json
    dataset: Json


def is_inner_path(name: object) -> bool:
    return isinstance(name, str) and not ("://" in name or name.startswith("/") or ".." in name.split("/"))


def read_json(path: Path) -> Json | None:
    """The object in a metadata file, or None if there is no such file."""
    if not path.is_file():
        if os.path.lexists(path):
            raise InputError(path, "it is a broken link or not a regular file. Copy the store again.")
        return None
    if path.stat().st_size > MAX_METADATA_BYTES:
        raise InputError(path, f"it holds over {MAX_METADATA_BYTES >> 20} MiB of metadata. Export it again.")
    try:
        # Python writes a bare NaN, which is not JSON. Zarr spells it as a string.
        content = json.loads(path.read_bytes(), parse_constant=str)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise InputError(path, "it is not a JSON object. Copy or export the store again.")
    return content


def read_node(path: Path) -> Node | None:
    if (content := read_json(path / "zarr.json")) is not None:
        if content.get("node_type") not in ("array", "group"):
            raise InputError(path, "its zarr.json describes no array or group. Copy or export it again.")
        array = content if content["node_type"] == "array" else {}
        return Node(path, 3, content.get("attributes") or {}, array)
    attributes, metadata = read_json(path / ".zattrs"), read_json(path / ".zarray")
    if attributes is None and metadata is None and not (path / ".zgroup").is_file():
        return None
    return Node(path, 2, attributes or {}, metadata or {})


def walk(node: Node, seen: set[Path] | None = None) -> Iterator[Node]:
    """The images and the arrays outside any image, at or below `node`. An image's labels are left out."""
    seen = set() if seen is None else seen
    if (real := node.path.resolve()) in seen:
        return
    seen.add(real)
    if node.array or node.multiscales:
        yield node
        return
    with os.scandir(node.path) as entries:
        names = [entry.name for entry in entries if entry.is_dir()]
    # Not every writer makes a plate's rows into groups.
    names += [well["path"] for well in node.ome.get("plate", {}).get("wells", ())]
    for name in sorted(names, key=lambda name: (len(name), name) if name.isdigit() else (0, name)):
        if member := read_node(node.member_path(name)):
            yield from walk(member, seen)


def label_images(image: Node) -> list[Node]:
    group = read_node(image.path / "labels")
    return [node for node in walk(group) if node.multiscales] if group else []


def is_label_image(image: Node) -> bool:
    if "image-label" in image.ome:
        return True
    # The key is only recommended; being listed by a labels group says the same.
    return any(
        image.path.resolve() == (group.path / name).resolve()
        for group in _groups_above(image.path)
        if isinstance(names := group.ome.get("labels"), list)
        for name in names
        if is_inner_path(name)
    )


def find_level(array: Node) -> Level | None:
    """The image that has this array as a level, if a group above it is one."""
    real = array.path.resolve()
    for group in _groups_above(array.path):
        for multiscale in group.multiscales:
            for dataset in multiscale["datasets"]:
                if group.member_path(dataset["path"]).resolve() == real:
                    return Level(group, multiscale, dataset)
    return None


def _groups_above(path: Path) -> Iterator[Node]:
    # A link may lead into an image, or out of one.
    for spelling in dict.fromkeys((Path(os.path.abspath(path)), path.resolve())):
        for parent in spelling.parents[:_MAX_LEVEL_DEPTH]:
            if group := read_node(parent):
                yield group
