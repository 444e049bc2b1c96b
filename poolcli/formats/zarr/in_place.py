"""Puts new levels and label images into a store, in steps after each of which every image in it opens whole."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from poolcli.errors import OutputError
from poolcli.formats.base import Layout, Place
from poolcli.formats.zarr.store import (
    METADATA_FILES,
    Json,
    Node,
    as_object,
    groups_above,
    member_names,
    read_node,
    write_json,
)
from poolcli.formats.zarr.writing import group_files, version_of
from poolcli.storage.amendment import Add, Change, Remove, Rewrite

Placed = Sequence[tuple[Place, Layout]]
"""Each image's place, and the layout of its last level. A label image comes after its image."""

_MEANWHILE = ".poolcli-new"
"""Ends the name of a new level while an old one has its own."""
_COPIES = "consolidated_metadata"


def check_amendable(images: Placed, store: Path) -> None:
    """Raise if the store has something else under a name that is needed."""
    for place, layout in images:
        folder = store / place.inside
        if place.existing is None:
            needed, old = [folder], []
        elif place.keeps_levels:
            continue
        else:
            old = _old_folders(place.existing)
            needed = [folder / top for top in _new_folders(place.existing, _multiscale(layout), old)]
        for path in needed:
            if os.path.lexists(path) and path not in old:
                raise OutputError(
                    path,
                    "it is needed for new data, but holds something else. Remove it yourself, or move it.",
                )


def amendments(images: Placed, store: Path, pending: Path) -> list[Change]:
    """`pending` has the new arrays and label images, at the paths that they are to have in `store`."""
    check_amendable(images, store)
    steps = _Steps(store, pending)
    for place, layout in reversed(images):
        if place.existing is None:
            steps.add_label(place, layout)
        elif not place.keeps_levels:
            if read_node(place.existing.path) != place.existing:
                raise OutputError(place.existing.path, "its metadata changed meanwhile. Run again.")
            steps.replace_levels(place.existing, layout)
    return steps.finished()


def _multiscale(layout: Layout) -> Json:
    return layout.details.image.ome["multiscales"][0]


def _old_folders(image: Node) -> list[Any]:
    """Those that hold nothing but a coarser level which no other multiscale lists."""
    count = len(image.multiscales[0]["datasets"])
    paths = image.level_paths
    kept = [path.resolve() for path in (paths[0], *paths[count:])]
    folders = []
    for path in paths[1:count]:
        node, real = read_node(path), path.resolve()
        if (
            node
            and node.array
            and not any(real.is_relative_to(each) or each.is_relative_to(real) for each in kept)
        ):
            while path.parent != image.path and member_names(path.parent) == [path.name]:
                path = path.parent
            folders.append(path)
    return list(dict.fromkeys(folders))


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
        self._copies: dict[Path, Json | None] = {}
        """By a group's file: its consolidated metadata, which is withdrawn until the last steps."""
        self._added: list[Path] = []
        self._removed: list[Path] = []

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
        file = Path(group.path, "zarr.json" if group.zarr_format == 3 else ".zattrs")
        document = self._document(file)
        attributes = as_object(document.get("attributes")) if group.zarr_format == 3 else document
        if isinstance(attributes.get("ome"), dict):
            attributes = attributes | {"ome": attributes["ome"] | {key: value}}
        elif group.zarr_format == 3 and key not in attributes:
            attributes = attributes | {"ome": {"version": "0.5", key: value}}
        else:
            attributes = attributes | {key: value}
        self._rewrite(file, document | {"attributes": attributes} if group.zarr_format == 3 else attributes)

    def _withdraw_copies(self, changed: Node) -> None:
        """A reader that finds none reads each array's own metadata."""
        for group in (changed, *groups_above(changed.path)):
            file = Path(group.path, "zarr.json" if group.zarr_format == 3 else ".zmetadata")
            if file in self._copies or not file.is_file():
                continue
            document = self._document(file)
            self._copies[file] = document.get(_COPIES) if group.zarr_format == 3 else document
            if group.zarr_format == 2:
                self._changes.append(Remove(file))
            elif self._copies[file]:
                self._rewrite(file, document | {_COPIES: None})

    def _add(self, path: Path) -> None:
        self._changes.append(Add(self._staged(path), path))
        self._added.append(path)

    def add_label(self, place: Place, layout: Layout) -> None:
        folder, version = self._store / place.inside, version_of(layout)
        image = read_node(folder.parent.parent)
        assert image
        self._withdraw_copies(group := read_node(folder.parent) or image)
        if not (os.path.lexists(folder.parent) or folder.parent in self._added):
            names = sorted(member_names(self._staged(folder.parent)))
            write_json(self._staged(folder.parent), group_files(version, {"labels": names}, {}))
            self._add(folder.parent)
        elif folder.parent not in self._added:
            if group is image or not (group.zarr_format == 3 or (folder.parent / ".zattrs").is_file()):
                raise OutputError(
                    folder.parent, "it is no group of label images. Remove it yourself, or move it."
                )
            self._add(folder)
            file = folder.parent / ("zarr.json" if group.zarr_format == 3 else ".zattrs")
            listed = _listed_labels(self._document(file))
            self._set(group, "labels", [*(name for name in listed if name != folder.name), folder.name])

    def replace_levels(self, image: Node, layout: Layout) -> None:
        multiscale, old = _multiscale(layout), _old_folders(image)
        if multiscale == image.multiscales[0] and not old:
            return
        self._withdraw_copies(image)
        others = image.attributes["multiscales"][1:]
        tops = [Path(image.path, top) for top in _new_folders(image, multiscale, old)]
        for top, dataset in zip(tops, multiscale["datasets"][1:], strict=True):
            for group in Path(image.path, dataset["path"]).parents:
                if group.is_relative_to(top):
                    write_json(self._staged(group), group_files(version_of(layout), {}, {}))
        meanwhile = {top: top.with_name(top.name + _MEANWHILE) for top in tops if top in old}
        for top in tops:
            if top in meanwhile:
                self._changes.append(Add(self._staged(top), meanwhile[top], is_copied=True))
            else:
                self._add(top)
        datasets = [multiscale["datasets"][0]]
        for top, dataset in zip(tops, multiscale["datasets"][1:], strict=True):
            path = meanwhile.get(top, top) / Path(image.path, dataset["path"]).relative_to(top)
            datasets.append(dataset | {"path": path.relative_to(image.path).as_posix()})
        self._set(image, "multiscales", [multiscale | {"datasets": datasets}, *others])
        self._changes += map(Remove, old)
        self._removed += old
        for top in meanwhile:
            self._add(top)
        self._set(image, "multiscales", [multiscale, *others])
        self._changes += map(Remove, meanwhile.values())

    def finished(self) -> list[Change]:
        """All the steps. The last bring consolidated metadata up to date, from the innermost group outwards."""
        for number, file in enumerate(sorted(self._copies, key=lambda file: -len(file.parts))):
            if not (copies := self._copies[file]):
                continue
            copies = copies | {"metadata": self._consolidated(file, as_object(copies.get("metadata")))}
            if file.name == "zarr.json":
                self._rewrite(file, self._document(file) | {_COPIES: copies})
            else:
                (staged := self._pending.with_name(f"consolidated{number}")).write_bytes(_dumped(copies))
                self._changes.append(Add(staged, file))
        return self._changes

    def _consolidated(self, file: Path, old: Json) -> Json:
        """Version 2 lists metadata files by their paths, and version 3 by those of their folders."""
        root, is_v3 = file.parent, file.name == "zarr.json"
        new = {
            key: each for key, each in old.items() if not any(map((root / key).is_relative_to, self._removed))
        }
        for path, document in (*self._documents.items(), *self._added_documents()):
            if path.is_relative_to(root) and path != file:
                key = (path.parent if is_v3 else path).relative_to(root).as_posix()
                if is_v3 and document.get("node_type") == "group":
                    document = document | {
                        _COPIES: {"kind": "inline", "must_understand": False, "metadata": {}}
                    }
                new[key] = document
        return new

    def _added_documents(self) -> Iterator[tuple[Path, Json]]:
        folders = list(self._added)
        for folder in folders:
            staged = self._staged(folder)
            yield from (
                (folder / name, _load(staged / name)) for name in METADATA_FILES if (staged / name).is_file()
            )
            if (node := read_node(staged)) and not node.array:
                folders += [folder / name for name in member_names(staged)]


def _listed_labels(document: Json) -> list[Any]:
    attributes = as_object(document.get("attributes", document))
    listed = (attributes | as_object(attributes.get("ome"))).get("labels")
    return listed if isinstance(listed, list) else []


def _load(file: Path) -> Json:
    return as_object(json.loads(file.read_bytes()))


def _dumped(document: Json) -> bytes:
    return (json.dumps(document, indent=2, ensure_ascii=False) + "\n").encode("utf-8", "backslashreplace")
