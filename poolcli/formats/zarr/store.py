"""The groups, arrays and files of a Zarr store, and the images among them."""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, cast

from poolcli.errors import InputError, OutputError, damaged
from poolcli.formats.base import MAX_METADATA_BYTES, Layout
from poolcli.model.volume import Shape
from poolcli.storage.remote import WORK, AnyPath, Url, write_all
from poolcli.storage.server import Refused

log = logging.getLogger(__name__)

Json = dict[str, Any]

OWN_KEY = "poolcli"
"""The image's attribute for what OME-Zarr has no field for: the world of its translations, and RGB."""
TEMPORARY_SUFFIX = ".__lock"
METADATA_FILES = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")
_FILE_BROWSER_FILES = (".DS_Store", "Thumbs.db")
_MAX_DEPTH = 4
_USUAL_IN_IMAGE = ("labels", "tables")
_SERIES_AT_ONCE = 16


@dataclass(frozen=True)
class Node:
    """A group or an array."""

    path: AnyPath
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
    def level_paths(self) -> list[AnyPath]:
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

    def member_path(self, name: Any) -> AnyPath:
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


def read_file(path: AnyPath) -> bytes | None:
    """A metadata file's content, or None if there is no such file."""
    if isinstance(path, Url):
        return _read_remote(path)
    if not path.is_file():
        if os.path.lexists(path):
            raise InputError(path, "it is a broken link or not a regular file. Copy the store again.")
        return None
    if path.stat().st_size > MAX_METADATA_BYTES:
        raise InputError(path, f"it holds over {MAX_METADATA_BYTES >> 20} MiB of metadata. Export it again.")
    return path.read_bytes()


def _read_remote(path: Url) -> bytes | None:
    try:
        return path.read()
    except Refused as refusal:
        # A bucket that may not be listed refuses the names that it lacks, such as this one.
        try:
            (path.start / WORK).read()
        except Refused:
            return None
        raise refusal


def read_json(path: AnyPath) -> Json | None:
    """The object in a metadata file, or None if there is no such file."""
    if (text := read_file(path)) is None:
        return None
    try:
        # Python writes a bare NaN, which is not JSON. Zarr spells it as a string.
        content = json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise InputError(path, "it is not a JSON object. Copy or export the store again.")
    return content


def write_json(folder: AnyPath, files: dict[str, Json]) -> None:
    """Write each file whole or not at all. On a disk they appear in the order given."""
    strict = json.loads(json.dumps(files), parse_constant=str)
    texts = {name: json.dumps(content, indent=2) + "\n" for name, content in strict.items()}
    if isinstance(folder, Url):
        write_all((folder / name, text.encode()) for name, text in texts.items())
        return
    for name, text in texts.items():
        temporary = folder / (name + TEMPORARY_SUFFIX)
        temporary.write_text(text, encoding="utf-8")
        temporary.replace(folder / name)


def prefetch_nodes(paths: Iterable[AnyPath]) -> None:
    """Ask at once for the remote nodes that are about to be read, so that they take one round trip."""
    for path in paths:
        for name in METADATA_FILES[:-1] if isinstance(path, Url) else ():
            cast(Url, path / name).prefetch()


def prefetch_around(node: Node) -> None:
    """The other nodes that opening this one reads."""
    inside = (
        [node.level_paths[0], *(node.path / name for name in _USUAL_IN_IMAGE)] if node.multiscales else []
    )
    prefetch_nodes([*inside, *node.path.parents[:_MAX_DEPTH]])


def read_node(path: AnyPath) -> Node | None:
    prefetch_nodes([path])
    if (content := read_json(path / "zarr.json")) is not None:
        if content.get("node_type") not in ("array", "group"):
            raise InputError(path, "its zarr.json describes no array or group. Copy or export it again.")
        array = content if content["node_type"] == "array" else {}
        return Node(path, 3, _unnested(as_object(content.get("attributes"))), array)
    attributes, metadata = read_json(path / ".zattrs"), read_json(path / ".zarray")
    if attributes is None and metadata is None and read_file(path / ".zgroup") is None:
        return None
    return Node(path, 2, _unnested(attributes or {}), metadata or {})


def _unnested(attributes: Json) -> Json:
    if not isinstance(attributes.get("ome"), dict):
        return attributes
    nested = {key: value for key, value in attributes["ome"].items() if key != "version"}
    return {key: value for key, value in attributes.items() if key != "ome"} | nested


def member_names(folder: AnyPath) -> list[str]:
    """What a group holds besides its own metadata. For a remote one, what the metadata tells of."""
    if isinstance(folder, Url) and not folder.is_listed:
        names = {name.split("/")[0] for name in _stated_members(folder) if is_inner_path(name)} - {"", "."}
    else:
        names = {path.name for path in folder.iterdir()}.difference(METADATA_FILES, _FILE_BROWSER_FILES)
    return sorted(names, key=lambda name: (len(name) if name.isdigit() else 0, name))


def _stated_members(folder: Url) -> Iterator[Any]:
    """A web server has no listings, and a bucket's would name every chunk."""
    if folder != folder.start and (above := read_node(folder.parent)):
        row = f"{folder.name}/"
        yield from (
            path.removeprefix(row) for path in _paths(above, "plate", "wells") if path.startswith(row)
        )
        if folder.name == "OME" and read_file(folder / "METADATA.ome.xml") is not None:
            yield "METADATA.ome.xml"
    if folder.is_relative_to(folder.start):
        yield from folder.start.once(_consolidated_members).get(folder.relative_to(folder.start).parts, ())
    if (node := read_node(folder)) is None:
        return
    yield from (level.get("path") for each in node.multiscales for level in each["datasets"])
    yield from (*_paths(node, "plate", "wells"), *_paths(node, "well", "images"))
    if node.multiscales:
        prefetch_nodes(usual := [folder / name for name in _USUAL_IN_IMAGE])
        yield from (path.name for path in usual if read_node(path))
    elif isinstance(labels := node.attributes.get("labels"), list):
        yield from labels
    if "bioformats2raw.layout" in node.attributes:
        yield from _series(folder, is_plate="plate" in node.attributes)


def _paths(node: Node, kind: str, members: str) -> list[str]:
    return [str(each.get("path")) for each in objects(as_object(node.attributes.get(kind)).get(members))]


def _series(root: Url, *, is_plate: bool) -> Iterator[Any]:
    """A bioformats2raw collection lists its images, or else numbers them from 0."""
    prefetch_nodes([root / "OME"])
    ome = read_node(root / "OME")
    if ome or read_file(root / "OME" / "METADATA.ome.xml") is not None:
        yield "OME"
    if ome and isinstance(series := ome.attributes.get("series"), list):
        yield from series
        return
    for number in () if is_plate else itertools.count():
        if not number % _SERIES_AT_ONCE:
            prefetch_nodes(root / str(number + ahead) for ahead in range(_SERIES_AT_ONCE))
        if not read_node(root / str(number)):
            return
        yield str(number)


def _consolidated_members(store: Url) -> dict[tuple[str, ...], set[str]]:
    """By the way to each folder. xarray and zarr-python can copy all of a store's metadata into its root."""
    root = read_node(store)
    if root is None or root.multiscales or root.array:
        return {}
    if root.zarr_format == 3:
        copied = as_object(read_json(store / "zarr.json")).get("consolidated_metadata")
    else:
        copied = read_json(store / ".zmetadata")
    members: dict[tuple[str, ...], set[str]] = {}
    for parts in (PurePosixPath(key).parts for key in as_object(as_object(copied).get("metadata"))):
        for depth, name in enumerate(parts):
            if name not in METADATA_FILES:
                members.setdefault(parts[:depth], set()).add(name)
    return members


def walk(node: Node, seen: set[AnyPath] | None = None) -> Iterator[Node]:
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
    names = member_names(node.path)
    if not names and isinstance(node.path, Url) and node.path.server.is_bucket:
        names = member_names(node.path.listed())
    paths = [node.path / name for name in names] + [node.member_path(well.get("path")) for well in wells]
    prefetch_nodes(paths)
    for path in paths:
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


def ways_up(path: AnyPath) -> list[Sequence[AnyPath]]:
    """The nearest folders above it, first as it is written. A link may lead into an image, or out of one."""
    if isinstance(path, Url):
        return [path.parents[:_MAX_DEPTH]]
    spellings = (path, Path(os.path.abspath(path)), path.resolve())
    return [each.parents[:_MAX_DEPTH] for each in dict.fromkeys(spellings)]


def _groups_above(path: AnyPath) -> Iterator[Node]:
    """Up to any well. A plate's metadata grows with its images, so it is not read for each of them."""
    for folders in ways_up(path):
        prefetch_nodes(folders)
        for folder in folders:
            if group := _remote_group(folder) if isinstance(folder, Url) else read_node(folder):
                yield group
                if as_object(group.attributes.get("well")):
                    break


def _remote_group(folder: Url) -> Node | None:
    """Outside the store that the user named, access may end, or every name may give a web page."""
    try:
        return read_node(folder)
    except (Refused, InputError) as error:
        if folder.is_relative_to(folder.start):
            raise
        log.info("%s is taken for no group: %s", folder, error.problem)
        return None


def array_files(
    folder: AnyPath | str, ndim: int, within: Sequence[range] = (), key: str = ""
) -> Iterator[tuple[Any, Shape | None]]:
    """Everything in an array's folder but its metadata, each chunk with its indices. `key` is the way so far.

    Chunks whose indices are not `within` are left out. Local names are text, since a Path costs more than its stat.
    """
    with (
        contextlib.nullcontext(folder.iterdir()) if isinstance(folder, Url) else os.scandir(folder) as entries
    ):
        for entry in entries:
            name, path = entry.name, entry if isinstance(entry, Url) else entry.path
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
                yield from array_files(path, ndim, within, f"{key}{name}/")
            elif is_key and len(indices) == ndim and not entry.is_dir():
                yield path, tuple(map(int, indices))
            elif not name.endswith(TEMPORARY_SUFFIX):
                yield path, None


def check_replaceable(path: AnyPath, layout: Layout) -> None:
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
            strays = (path for path, indices in array_files(folder, len(node.shape)) if indices is None)
            others = (Path(path) if isinstance(path, str) else path for path in strays)
        else:
            attributes = node.attributes if node else {}
            yield from (f"a {kind}" for kind in ("plate", "well") if as_object(attributes.get(kind)))
            members = [folder / name for name in member_names(folder)]
            folders += [path for path in members if path in on_the_way and path.is_dir()]
            others = (path for path in members if path not in folders)
        yield from (listed_name(path, root.path) for path in others)


def listed_name(path: AnyPath, root: Any) -> str:
    """A path as messages and the ledger give it: from the store's root, with a slash after a folder."""
    return path.relative_to(root).as_posix() + "/" * path.is_dir()
