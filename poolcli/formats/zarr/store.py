"""The groups, arrays and files of a Zarr store, and the images among them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from poolcli.errors import InputError, OutputError, damaged
from poolcli.formats.base import MAX_METADATA_BYTES, Layout
from poolcli.model.volume import Shape

Json = dict[str, Any]

OWN_KEY = "poolcli"
"""The image's attribute for what OME-Zarr has no field for: the world of its translations, and RGB."""
TEMPORARY_SUFFIX = ".__lock"
METADATA_FILES = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")
_FILE_BROWSER_FILES = (".DS_Store", "Thumbs.db")
_MAX_DEPTH = 4


@dataclass(frozen=True)
class Node:
    """A group or an array."""

    path: Path
    zarr_format: int
    attributes: Json
    """OME-Zarr 0.5's keys are here too, though it nests them under `ome`."""
    array: Json
    """The array's metadata; empty for a group."""

    @property
    def multiscales(self) -> list[Json]:
        """Each has at least one dataset. Only an image has any."""
        found = [] if self.array else self.attributes.get("multiscales") or []
        if objects(found) != found or not all(objects(each.get("datasets")) for each in found):
            raise damaged(self.path, "its multiscales list no datasets")
        return [each | {"datasets": objects(each["datasets"])} for each in found]

    @property
    def level_paths(self) -> list[Path]:
        return [
            self.member_path(level.get("path")) for each in self.multiscales for level in each["datasets"]
        ]

    @property
    def shape(self) -> Shape:
        """For an image, that of its finest level."""
        shape = (self.finest_level() if self.multiscales else self).array.get("shape")
        if not isinstance(shape, list):
            raise damaged(self.path, "its metadata has no shape")
        return tuple(shape)

    @property
    def dimension_names(self) -> list[str]:
        names = self.array.get("dimension_names") or self.attributes.get("_ARRAY_DIMENSIONS")
        return list(map(str, names)) if isinstance(names, list) else []

    def member_path(self, name: Any) -> Path:
        """The folder that a name in the metadata stands for. It is never outside this group."""
        if not is_inner_path(name):
            raise InputError(
                self.path,
                f"its metadata points to {name!r}, which is not a path inside the store. "
                "Export it again with its arrays inside.",
            )
        return self.path.joinpath(name)

    def finest_level(self) -> Node:
        name = self.multiscales[0]["datasets"][0].get("path")
        array = read_node(self.member_path(name))
        if array is None or not array.array:
            raise InputError(self.path, f"its level {name!r} is missing. Copy or export the store again.")
        return array


class Level(NamedTuple):
    """An array's place in an image."""

    image: Node
    multiscale: Json
    number: int


def objects(value: object) -> list[Json]:
    """The JSON objects in a list; empty for anything else."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def is_inner_path(name: object) -> bool:
    if not isinstance(name, str) or re.search("://|[\0\ud800-\udfff]", name):
        return False
    return not Path(name).anchor and ".." not in Path(name).parts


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


def write_json(folder: Path, files: dict[str, Json]) -> None:
    """Write each file whole or not at all, in the order given."""
    for name, content in files.items():
        strict = json.loads(json.dumps(content), parse_constant=str)
        temporary = folder / (name + TEMPORARY_SUFFIX)
        temporary.write_text(json.dumps(strict, indent=2) + "\n", encoding="utf-8")
        temporary.replace(folder / name)


def read_node(path: Path) -> Node | None:
    if (content := read_json(path / "zarr.json")) is not None:
        if content.get("node_type") not in ("array", "group"):
            raise InputError(path, "its zarr.json describes no array or group. Copy or export it again.")
        array = content if content["node_type"] == "array" else {}
        return Node(path, 3, _unnested(as_object(content.get("attributes"))), array)
    attributes, metadata = read_json(path / ".zattrs"), read_json(path / ".zarray")
    if attributes is None and metadata is None and not (path / ".zgroup").is_file():
        return None
    return Node(path, 2, _unnested(attributes or {}), metadata or {})


def _unnested(attributes: Json) -> Json:
    if not isinstance(attributes.get("ome"), dict):
        return attributes
    nested = {key: value for key, value in attributes["ome"].items() if key != "version"}
    return {key: value for key, value in attributes.items() if key != "ome"} | nested


def member_names(folder: Path) -> list[str]:
    """What a group holds besides its own metadata."""
    names = {path.name for path in folder.iterdir()}.difference(METADATA_FILES, _FILE_BROWSER_FILES)
    return sorted(names, key=lambda name: (len(name) if name.isdigit() else 0, name))


def walk(node: Node, seen: set[Path] | None = None) -> Iterator[Node]:
    """The images and the arrays outside any image, at or below `node`. An image's labels are left out."""
    seen = set() if seen is None else seen
    if (real := node.path.resolve()) in seen:
        return
    seen.add(real)
    if node.array or node.multiscales:
        yield node
        return
    # Not every writer makes a plate's rows into groups.
    wells = objects(as_object(node.attributes.get("plate")).get("wells"))
    paths = [node.path / name for name in member_names(node.path)]
    for path in paths + [node.member_path(well.get("path")) for well in wells]:
        if member := read_node(path):
            yield from walk(member, seen)


def label_images(image: Node) -> list[Node]:
    group = read_node(image.path / "labels")
    return [node for node in walk(group) if node.multiscales] if group else []


def is_label_image(image: Node) -> bool:
    # The key is only recommended; being listed by a labels group says the same.
    return "image-label" in image.attributes or any(
        image.path.resolve() == (group.path / name).resolve()
        for group in _groups_above(image.path)
        if isinstance(names := group.attributes.get("labels"), list)
        for name in names
        if is_inner_path(name)
    )


def find_level(array: Node) -> Level | None:
    """The image that has this array as a level, if a group above it is one."""
    real = array.path.resolve()
    for group in _groups_above(array.path):
        for multiscale in group.multiscales:
            for number, dataset in enumerate(multiscale["datasets"]):
                if group.member_path(dataset.get("path")).resolve() == real:
                    return Level(group, multiscale, number)
    return None


def _groups_above(path: Path) -> Iterator[Node]:
    # The path as written comes first. A link may lead into an image, or out of one.
    for spelling in dict.fromkeys((path, Path(os.path.abspath(path)), path.resolve())):
        for parent in spelling.parents[:_MAX_DEPTH]:
            if group := read_node(parent):
                yield group


def array_files(
    folder: Path | str, ndim: int, within: Sequence[range] = (), key: str = ""
) -> Iterator[tuple[str, Shape | None]]:
    """Everything in an array's folder but its metadata, each chunk with its indices. `key` is the way so far.

    Chunks whose indices are not `within` are left out. Names are text, since a Path costs more than its stat.
    """
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            if name in _FILE_BROWSER_FILES or (not key and name in METADATA_FILES):
                continue
            indices = (key + name).replace(".", "/").split("/")
            if indices[0] == "c":
                del indices[0]
            is_key = all(map(str.isdecimal, indices))
            if (
                is_key
                and within
                and any(int(at) not in span for at, span in zip(indices, within, strict=False))
            ):
                continue
            if is_key and len(indices) < ndim and entry.is_dir():
                yield from array_files(entry.path, ndim, within, f"{key}{name}/")
            elif is_key and len(indices) == ndim and not entry.is_dir():
                yield entry.path, tuple(map(int, indices))
            elif not name.endswith(TEMPORARY_SUFFIX):
                yield entry.path, None


def check_replaceable(path: Path, layout: Layout) -> None:
    """Raise unless the store holds one image, or one plain array, and nothing else."""
    advice = "Remove it yourself, or choose another name."
    try:
        root = read_node(path) if path.is_dir() else None
        obstacle = root and next(_obstacles(root), None)
    except InputError as error:
        raise OutputError(path, f"it exists, and its metadata cannot be read. {advice}") from error
    if root is None:
        raise OutputError(path, f"it exists, and is not a Zarr store. {advice}")
    if obstacle:
        raise OutputError(path, f"it exists, and holds {obstacle}, not just one image. {advice}")


def _obstacles(root: Node) -> Iterator[str]:
    """All that is no part of the store's first image or array."""
    first = next(walk(root), root)
    count = len(first.multiscales[0]["datasets"]) if first.multiscales else 0
    arrays = set(first.level_paths[:count] if count else [first.path] if first.array else [])
    on_the_way = {folder for array in arrays for folder in (array, *array.parents)}
    folders = [root.path]
    for folder in folders:
        node = read_node(folder)
        if node and node.array and folder in arrays:
            others = (Path(path) for path, indices in array_files(folder, len(node.shape)) if indices is None)
        else:
            attributes = node.attributes if node else {}
            yield from (f"a {kind}" for kind in ("plate", "well") if as_object(attributes.get(kind)))
            members = [folder / name for name in member_names(folder)]
            folders += [path for path in members if path in on_the_way and path.is_dir()]
            others = (path for path in members if path not in folders)
        yield from (listed_name(path, root.path) for path in others)


def listed_name(path: Path, root: Path) -> str:
    """A path as messages and the ledger give it: from the store's root, with a slash after a folder."""
    return path.relative_to(root).as_posix() + "/" * path.is_dir()
