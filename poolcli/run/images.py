"""Opens all that a run reads: an image or a plate of them, their label images, and the file of --like."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from poolcli.errors import DataError, InputError, UsageError, naming, reading
from poolcli.formats import registry
from poolcli.formats.base import Contents, Existing, StoredImage
from poolcli.options import Options
from poolcli.plan.axes import resolve_axes
from poolcli.plan.blocks import Budget
from poolcli.plan.images import Image, plan_images
from poolcli.plan.plan import Destination, Input, Plan
from poolcli.run import labels
from poolcli.run.guards import OutputExists
from poolcli.run.inputs import OpenInput
from poolcli.storage.location import Location
from poolcli.storage.remote import AnyPath

_NOTHING = Contents((), {}, (), False)


class OpenImages(contextlib.ExitStack):
    def __init__(self, sources: Sequence[str], options: Options, destination: Destination | None) -> None:
        super().__init__()
        self._sources, self._destination = sources, destination
        self.options = options
        """Once open, with what they left to the first image: the grid of --like, the method, and the labels."""
        self.refusal: OutputExists | None = None
        """Why the run may not begin."""
        self.opened: list[OpenInput] = []
        """The first image, any DZDY, any file of --like, and then the rest."""

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as unless_open:
            unless_open.callback(self.close)
            self._open_all()
            unless_open.pop_all()
        return self

    def plan(self, options: Options, budget: Budget) -> Plan:
        images = [self._images[0]._replace(options=options), *self._images[1:]]
        return plan_images(images, self._contents.groups, self._destination, budget)

    def _open_all(self) -> None:
        options, destination = self.options, self._destination
        given = destination.location if destination and options.in_place else None
        self._given = given = given or registry.locate(self._sources[0], options.pick)
        self._contents = contents = self._look_inside(given)
        stored = contents.images or (StoredImage("", given.path),)
        is_own = contents.is_collection or options.in_place
        inputs = [self._open(given._replace(path=stored[0].path, pick=None) if is_own else given, options)]
        inputs += [self._open(registry.locate(spelled), options, whole=True) for spelled in self._sources[1:]]
        if options.like is not None:
            self.opened.append(like := self.enter_context(OpenInput.like(options.like, options)))
            options = replace(options, like_volume=like.input.volume)
            if options.resume:  # Only a journal needs to know of it.
                like.watch()
        images = [inputs[0], *(self._open(self._inner(each.path), options) for each in stored[1:])]
        if contents.images:
            pairs = zip(images, stored, strict=True)
            images = [_with_labels_carried(image) if each.labels else image for image, each in pairs]
            images[0] = images[0].with_unused(contents.unused)
        existing = [self._existing(each) for each in stored]
        carried = [[self._carried(label) for label in each.labels] for each in stored]
        if self.refusal and not options.explain:
            raise self.refusal
        completed = _completed(options, images, existing)
        self._images = [
            Image(
                self._name(each),
                (images[at], *inputs[1:]),
                completed[at],
                (*carried[at], *self._added(each)),
                existing=existing[at],
            )
            for at, each in enumerate(stored)
        ]
        self.options = completed[0]

    def _look_inside(self, given: Location) -> Contents:
        """From store to store, all its images go along. Otherwise the input is one image."""
        options, destination = self.options, self._destination
        if destination and not destination.format.shares_writing:
            return _NOTHING
        with reading(given.path):
            entry = registry.input_format(given.path)
            if not (entry.shares_writing and (destination is None or destination.format is entry)):
                return _NOTHING
            contents = entry.store.contents(given.path, given.pick)
        if contents.is_collection and options.command == "backward":
            return _NOTHING
        if contents.is_collection and options.labels:
            raise UsageError(
                f"--labels is for one image, and {given.spelled} holds {len(contents.images)}. "
                f"With --in-place or without, name one, as with --dataset {contents.images[0].name}."
            )
        if options.in_place and not contents.images[0].levels:
            raise InputError(
                given.path,
                "it is an array, and only an OME-Zarr image can take levels. "
                "Give the image's own folder, or write a new store without --in-place.",
            )
        return contents

    def _name(self, image: StoredImage) -> str:
        return (
            "/".join(image.path.relative_to(self._given.path).parts) if self.options.in_place else image.name
        )

    def _inner(self, path: AnyPath) -> Location:
        return Location(
            f"{self._given.spelled.rstrip('/')}/{path.relative_to(self._given.path).as_posix()}", path
        )

    def _open(self, location: Location, options: Options, *, whole: bool = False) -> Input:
        self.opened.append(
            opened := self.enter_context(OpenInput(location, follow_links=options.follow_links))
        )
        if options.resume or not options.explain:
            region = (
                resolve_axes(opened.input.volume, options).region if options.region and not whole else None
            )
            opened.watch(region, is_amended=options.in_place)
        return opened.input

    def _existing(self, image: StoredImage) -> Existing | None:
        options = self.options
        if not options.in_place:
            return None
        has_levels, kept = len(image.levels) > 1 and not options.force, []
        if has_levels and not (options.skip_existing or options.labels):
            self.refusal = self.refusal or OutputExists(
                image.path,
                f"it has {len(image.levels)} levels already. "
                "Give --force to replace them, or --skip-existing to keep them.",
            )
        elif has_levels:
            for path in image.levels:
                with registry.open_input(path)[1] as source:
                    kept.append(source.volume)
        return Existing(image.native, tuple(kept))

    def _carried(self, label: StoredImage) -> Image:
        given = self._open(self._inner(label.path), self.options, whole=True)
        return Image(label.name, (given,), replace(self.options, dtype=None), existing=self._existing(label))

    def _added(self, image: StoredImage) -> list[Image]:
        added, options = [], replace(self.options, in_place=False)
        for name, spelled in options.labels or ():
            if name.casefold() in (label.name.casefold() for label in image.labels):
                if self.options.in_place and options.skip_existing:
                    continue
                raise InputError(
                    image.path, f"it has a label image {name} already. Give --labels another name."
                )
            given = self._open(registry.locate(spelled), options, whole=True)
            with naming(given.path):
                own = replace(options, dtype=labels.whole_type(given, options.memory))
            added.append(Image(name, (given,), own, is_added=True))
        return added


def _with_labels_carried(image: Input) -> Input:
    entries = tuple(each for each in image.volume.entries if each.name != "labels/")
    return replace(image, volume=replace(image.volume, entries=entries))


def _completed(
    options: Options, images: Sequence[Input], existing: Sequence[Existing | None]
) -> list[Options]:
    """The options for each image. The first that does not declare labels decides the method for all such."""
    if len(images) > 1 and options.command == "fractions" and not options.values:
        raise DataError("its images must all get the same channels. Name the labels, as with --values 1,2.")
    usual, completed = None, []
    for image, there in zip(images, existing, strict=True):
        with naming(image.path if len(images) > 1 else None):
            if there and there.kept:
                own = replace(options, method=None)
            elif image.volume.labels:
                own = labels.with_method(options, image)
            else:
                own = usual = usual or labels.with_method(options, image)
            completed.append(labels.with_values(own, image))
    return completed
