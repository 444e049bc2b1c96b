"""Puts new levels and label images into a store, in steps after each of which every image in it opens whole."""

from __future__ import annotations

import json
import operator
import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from poolcli.errors import OutputError
from poolcli.formats.base import Layout, Place
from poolcli.formats.zarr.layouts import group_files, version_of
from poolcli.formats.zarr.store import (
    METADATA_FILES,
    Json,
    Node,
    array_files,
    as_object,
    member_names,
    read_node,
    ways_up,
    write_json,
)
from poolcli.storage.amendment import Add, Change, Remove, Rewrite
from poolcli.storage.remote import AnyPath

Placed = Sequence[tuple[Place, Layout]]
"""Each image's place, and the layout of its last level. A label image comes after its image."""

_MEANWHILE = ".poolcli-new"
"""Ends the name of a new level while an old one has its own."""
_CONSOLIDATED = "consolidated_metadata"


def check_amendable(images: Placed, store: Path) -> None:
    """Raise if anything but a coarser level would have to go."""
    for place, layout in images:
        folder = store / place.inside
        needed, old = [] if place.existing else [folder], []
        if place.existing and not place.is_kept:
            image = place.existing.native
            _check_old_levels(image)
            old = _old_folders(image)
            needed = [folder / top for top in _new_folders(image, _multiscale(layout), old)]
        for path in needed:
            if os.path.lexists(path) and path not in old:
                problem = (
                    "it is needed for new data, but holds something else. Remove it yourself, or move it."
                )
                raise OutputError(path, problem)


def _check_old_levels(image: Node) -> None:
    finest = image.shape
    for level in _old_levels(image):
        if len(level.shape) != len(finest) or any(map(operator.gt, level.shape, finest)):
            problem = (
                "it is listed as a coarser level, but is larger than the first. List the finest level first."
            )
            raise OutputError(level.path, problem)
        for path, indices in array_files(level.path, len(finest)):
            if indices is None:
                raise OutputError(
                    path, "it lies in a level that is to be replaced, and is no chunk. Move it."
                )


def amendments(images: Placed, store: Path, pending: Path) -> list[Change]:
    """`pending` has the new arrays and label images, at the paths that they are to have in `store`."""
    check_amendable(images, store)
    steps = _Steps(store, pending)
    for place, layout in reversed(images):
        if place.existing is None:
            steps.add_label(place, layout)
        elif not place.is_kept:
            if read_node((image := place.existing.native).path) != image:
                raise OutputError(image.path, "its metadata changed meanwhile. Run again.")
            steps.replace_levels(image, layout)
    return steps.finished()


def _multiscale(layout: Layout) -> Json:
    return layout.details.image.ome["multiscales"][0]


def _old_levels(image: Node) -> Iterator[Node]:
    """The coarser ones that are there, and have nothing to do with level 0 or another multiscale."""
    count, paths = len(image.multiscales[0]["datasets"]), image.level_paths
    kept = [path.resolve() for path in (paths[0], *paths[count:])]
    for level in filter(None, map(read_node, dict.fromkeys(paths[1:count]))):
        real = level.path.resolve()
        if level.array and not any(real.is_relative_to(each) or each.is_relative_to(real) for each in kept):
            yield level


def _old_folders(image: Node) -> list[Path]:
    """For each of those, the outermost folder that holds nothing else."""
    folders = []
    for path in (Path(level.path) for level in _old_levels(image)):
        while path.parent != image.path and member_names(path.parent) == [path.name]:
            path = path.parent
        folders.append(path)
    return folders


def _attributes_file(group: Node) -> Path:
    return Path(group.path, "zarr.json" if group.zarr_format == 3 else ".zattrs")


def _new_folders(image: Node, multiscale: Json, old: Sequence[Path]) -> list[str]:
    """For each coarser level, the first folder on its path that is its own."""
    tops = []
    for dataset in multiscale["datasets"][1:]:
        path = PurePosixPath(dataset["path"])
        way = [each.as_posix() for each in (*reversed(path.parents[:-1]), path)]
        tops.append(
            next(
                (each for each in way if image.path / each in old or not os.path.lexists(image.path / each)),
                way[-1],
            )
        )
    return tops


class _Steps:
    def __init__(self, store: Path, pending: Path) -> None:
        self._store, self._pending = store, pending
        self._changes: list[Change] = []
        self._documents: dict[Path, Json] = {}
        """The metadata files that are rewritten, as the steps so far leave them."""
        self._withdrawn: dict[Path, Json | None] = {}
        """By a group's file: its consolidated metadata, which is withdrawn until the last steps."""
        self._added: list[Path] = []
        self._removed: set[Path] = set()
        self._searched: set[AnyPath] = set()
        """The folders in which consolidated metadata has been looked for."""

    def _staged(self, path: Path) -> Path:
        return self._pending / path.relative_to(self._store)

    def _document(self, file: Path) -> Json:
        return self._documents[file] if file in self._documents else _load(file)

    def _rewrite(self, file: Path, document: Json) -> None:
        if document != self._document(file):
            self._documents[file] = document
            self._changes.append(Rewrite(file, _dumped(document)))

    def _set(self, group: Node, key: str, value: Any) -> None:
        """Set one of OME-Zarr's keys, wherever the group has those."""
        document = self._document(file := _attributes_file(group))
        attributes = as_object(document.get("attributes")) if group.zarr_format == 3 else document
        if isinstance(attributes.get("ome"), dict):
            attributes = attributes | {"ome": attributes["ome"] | {key: value}}
        elif group.zarr_format == 3 and key not in attributes:
            attributes = attributes | {"ome": {"version": "0.5", key: value}}
        else:
            attributes = attributes | {key: value}
        self._rewrite(file, document | {"attributes": attributes} if group.zarr_format == 3 else attributes)

    def _withdraw_consolidated(self, changed: Node) -> None:
        """A reader that finds none reads each array's own metadata."""
        above = (folder for way in ways_up(changed.path) for folder in way)
        folders = [each for each in dict.fromkeys((changed.path, *above)) if each not in self._searched]
        self._searched.update(folders)
        for group in filter(None, map(read_node, folders)):
            file = Path(group.path, "zarr.json" if group.zarr_format == 3 else ".zmetadata")
            if not file.is_file():
                continue
            document = self._document(file)
            self._withdrawn[file] = document.get(_CONSOLIDATED) if group.zarr_format == 3 else document
            if group.zarr_format == 2:
                self._changes.append(Remove(file))
            elif self._withdrawn[file]:
                self._rewrite(file, document | {_CONSOLIDATED: None})

    def _add(self, path: Path) -> None:
        self._changes.append(Add(self._staged(path), path))
        self._added.append(path)

    def add_label(self, place: Place, layout: Layout) -> None:
        folder, version = self._store / place.inside, version_of(layout)
        image = read_node(folder.parent.parent)
        assert image
        self._withdraw_consolidated(group := read_node(folder.parent) or image)
        if not (os.path.lexists(folder.parent) or folder.parent in self._added):
            names = sorted(member_names(self._staged(folder.parent)))
            write_json(self._staged(folder.parent), group_files(version, {"labels": names}, {}))
            self._add(folder.parent)
        elif folder.parent not in self._added:
            if group is image or not _attributes_file(group).is_file():
                raise OutputError(
                    folder.parent, "it is no group of label images. Remove it yourself, or move it."
                )
            self._add(folder)
            listed = _listed_labels(self._document(_attributes_file(group)))
            self._set(group, "labels", [*(name for name in listed if name != folder.name), folder.name])

    def replace_levels(self, image: Node, layout: Layout) -> None:
        multiscale, old = _multiscale(layout), _old_folders(image)
        if multiscale == image.multiscales[0] and not old:
            return
        self._withdraw_consolidated(image)
        others = image.attributes["multiscales"][1:]
        tops = [Path(image.path, top) for top in _new_folders(image, multiscale, old)]
        for top, dataset in zip(tops, multiscale["datasets"][1:], strict=True):
            for group in Path(image.path, dataset["path"]).parents:
                if group.is_relative_to(top):
                    write_json(self._staged(group), group_files(version_of(layout), {}, {}))
        meanwhile = {top: top.with_name(top.name + _MEANWHILE) for top in tops if top in old}
        for top in tops:
            if top in meanwhile:
                self._changes.append(Add(self._staged(top), meanwhile[top], is_linked=True))
            else:
                self._add(top)
        datasets = [multiscale["datasets"][0]]
        for top, dataset in zip(tops, multiscale["datasets"][1:], strict=True):
            path = meanwhile.get(top, top) / Path(image.path, dataset["path"]).relative_to(top)
            datasets.append(dataset | {"path": path.relative_to(image.path).as_posix()})
        self._set(image, "multiscales", [multiscale | {"datasets": datasets}, *others])
        self._changes += map(Remove, old)
        self._removed.update(old)
        for top in meanwhile:
            self._add(top)
        self._set(image, "multiscales", [multiscale, *others])
        self._changes += map(Remove, meanwhile.values())

    def finished(self) -> list[Change]:
        """All the steps. The last bring consolidated metadata up to date, from the innermost group outwards."""
        for number, file in enumerate(sorted(self._withdrawn, key=lambda file: -len(file.parts))):
            if not (listing := self._withdrawn[file]):
                continue
            listing = listing | {"metadata": self._refreshed(file, as_object(listing.get("metadata")))}
            if file.name == "zarr.json":
                self._rewrite(file, self._document(file) | {_CONSOLIDATED: listing})
            else:
                (staged := self._pending.with_name(f"consolidated{number}")).write_bytes(_dumped(listing))
                self._changes.append(Add(staged, file))
        return self._changes

    def _refreshed(self, file: Path, old: Json) -> Json:
        """Version 2 lists metadata files by their paths, and version 3 by those of their folders."""
        root, is_v3 = file.parent, file.name == "zarr.json"
        new = {
            key: each
            for key, each in old.items()
            if self._removed.isdisjoint((root / key, *(root / key).parents))
        }
        rewritten = [each for each in self._documents.items() if _lies_in(each[0], root)]
        for path, document in (*rewritten, *self._added_documents(root)):
            if path != file:
                key = (path.parent if is_v3 else path).relative_to(root).as_posix()
                if is_v3 and document.get("node_type") == "group":
                    document = document | {
                        _CONSOLIDATED: {"kind": "inline", "must_understand": False, "metadata": {}}
                    }
                new[key] = document
        # zarr-python needs the members of a group to follow one another.
        return dict(sorted(new.items(), key=lambda item: (item[0].count("/"), item[0].split("/"))))

    def _added_documents(self, root: Path) -> Iterator[tuple[Path, Json]]:
        folders = [folder for folder in self._added if _lies_in(folder, root)]
        for folder in folders:
            staged = self._staged(folder)
            yield from (
                (folder / name, _load(staged / name)) for name in METADATA_FILES if (staged / name).is_file()
            )
            if (node := read_node(staged)) and not node.array:
                folders += [folder / name for name in member_names(staged)]


def _lies_in(path: Path, folder: Path) -> bool:
    """Many times faster than `is_relative_to`, which counts where each image has consolidated metadata."""
    return path.parts[: len(folder.parts)] == folder.parts


def _listed_labels(document: Json) -> list[Any]:
    attributes = as_object(document.get("attributes", document))
    listed = (attributes | as_object(attributes.get("ome"))).get("labels")
    return listed if isinstance(listed, list) else []


def _load(file: Path) -> Json:
    return as_object(json.loads(file.read_bytes()))


def _dumped(document: Json) -> bytes:
    return (json.dumps(document, indent=2, ensure_ascii=False) + "\n").encode("utf-8", "backslashreplace")
