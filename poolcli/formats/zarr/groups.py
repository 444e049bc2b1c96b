"""The groups round images: plates, wells, bioformats2raw's collections, and `labels`."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from pathlib import PurePosixPath

import numpy as np

from poolcli.formats.attributes import attribute_entry
from poolcli.formats.base import Contents, Group, Layout, StoredImage
from poolcli.formats.zarr.layouts import group_files, version_of
from poolcli.formats.zarr.reading import picked_node, sole_node
from poolcli.formats.zarr.store import (
    Json,
    Node,
    as_object,
    find_level,
    label_images,
    listed_name,
    member_names,
    prefetch_nodes,
    read_file,
    read_node,
    walk,
    write_json,
)
from poolcli.model.volume import Volume
from poolcli.storage.remote import AnyPath

_LAYOUT = "bioformats2raw.layout"
_OME_KEYS = ("plate", "well", "labels", "series", _LAYOUT)
_OME_XML = "METADATA.ome.xml"


def contents(path: AnyPath, pick: str | None) -> Contents:
    """A level's own folder is only that array, and has no labels."""
    root, node = picked_node(path, pick)
    is_placed = any(as_object(node.attributes.get(kind)) for kind in ("plate", "well"))
    found = (
        [each for each in walk(node) if each.multiscales] if is_placed or _LAYOUT in node.attributes else []
    )
    is_collection = len(found) > (not is_placed) and not node.multiscales
    groups: dict[str, Group] = {}
    unused: list[str] = []

    def add_groups(top: AnyPath, name: str, images: list[Node]) -> None:
        ends = {image.path for image in images}
        folders = {folder for end in ends for folder in end.parents if folder.is_relative_to(top)}
        used = ends | folders
        for folder in sorted(folders, key=str):
            inside = PurePosixPath(name, folder.relative_to(top).as_posix())
            group, lost = _group(folder, used)
            groups[_spelled(inside)] = group
            unused.extend(_spelled(inside / each) + "/" * each.endswith("/") for each in lost)

    if is_collection:
        add_groups(node.path, "", found)
        if "OME/" in unused:
            groups["OME"], lost = _group(node.path / "OME", ())
            unused = [*(each for each in unused if each != "OME/"), *(f"OME/{each}" for each in lost)]
    images = []
    for each in found if is_collection else [sole_node(root, node)]:
        name = each.path.relative_to(node.path).as_posix() if is_collection else ""
        level = find_level(each) if each.array and pick is not None else None
        owner = level.image if level else each
        if labels := _listed_labels(owner) if owner.multiscales else []:
            add_groups(owner.path / "labels", _spelled(PurePosixPath(name, "labels")), labels)
        carried = (_label(label, owner, each if level and level.number else None) for label in labels)
        images.append(_image(name, each)._replace(labels=tuple(carried)))
    return Contents(tuple(images), groups, tuple(unused), is_collection)


def _spelled(path: PurePosixPath) -> str:
    return "/".join(path.parts)


def _image(name: str, node: Node) -> StoredImage:
    count = len(node.multiscales[0]["datasets"]) if node.multiscales else 0
    return StoredImage(name, node.path, tuple(node.level_paths[:count]), node)


def _listed_labels(image: Node) -> list[Node]:
    """In the order in which their group lists them."""
    group = read_node(image.path / "labels")
    listed = group and group.attributes.get("labels")
    order = [image.path / "labels" / str(name) for name in listed] if isinstance(listed, list) else []
    found = [label for label in label_images(image) if label.path != image.path / "labels"]
    return sorted(found, key=lambda label: order.index(label.path) if label.path in order else len(order))


def _label(label: Node, image: Node, level: Node | None) -> StoredImage:
    """For a coarser `level` of the image: the label image's own level of that size, if it has one."""
    stored = _image(label.path.relative_to(image.path / "labels").as_posix(), label)
    prefetch_nodes(stored.levels if level else ())
    for path in stored.levels if level else ():
        if level and (own := read_node(path)) and own.array and own.shape[-2:] == level.shape[-2:]:
            return stored._replace(path=path)
    return stored


def _group(folder: AnyPath, used: Collection[AnyPath]) -> tuple[Group, list[str]]:
    """What an output keeps of a group, and the names of the rest."""
    node = read_node(folder)
    stated = {key: value for key, value in (node.attributes if node else {}).items() if key != "_creator"}
    attributes = {
        key: value for key, value in stated.items() if key in _OME_KEYS or _is_always_true(key, value)
    }
    others = [folder / name for name in member_names(folder) if folder / name not in used]
    described = {path.name: path for path in others if folder.name == "OME" and path.name == _OME_XML}
    lost = [listed_name(path, folder) for path in others if path.name not in described]
    return Group(attributes, described), [*(key for key in stated if key not in attributes), *lost]


def _is_always_true(name: str, value: object) -> bool:
    entry = attribute_entry(Volume.plain((1,), np.dtype("u1")), name, value)
    return entry.attribute is not None and not (entry.axes or entry.of_quantity)


def write_groups(groups: Mapping[str, Group], images: Collection[str], layout: Layout, path: AnyPath) -> None:
    version = version_of(layout)
    bare = {name: Group({}, {}) for image in images for name in _parents(image) if name not in images}
    for name, group in reversed((bare | dict(groups)).items()):
        (folder := path / name).mkdir(parents=True, exist_ok=True)
        for file, source in group.descriptions.items():
            (folder / file).write_bytes(read_file(source) or b"")
        ome = {
            key: _in_version(value, version) for key, value in group.attributes.items() if key in _OME_KEYS
        }
        free = {key: value for key, value in group.attributes.items() if key not in _OME_KEYS}
        write_json(folder, group_files(version, ome, free))


def _parents(inside: str) -> Iterator[str]:
    return map(_spelled, reversed(PurePosixPath(inside).parents))


def _in_version(value: object, version: str) -> object:
    """A plate or a well states version 0.4 itself. Later ones are stated outside it."""
    if not isinstance(value, dict):
        return value
    rest: Json = {key: each for key, each in value.items() if key != "version"}
    return rest | {"version": version} if version == "0.4" else rest
