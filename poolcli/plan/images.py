"""Joins the plans of an output's images: those of a plate or collection, and the label images of each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from poolcli.errors import DataError, naming
from poolcli.formats.base import Group, Place
from poolcli.model.operation import Copy
from poolcli.model.volume import Volume
from poolcli.options import Options
from poolcli.plan.blocks import Budget
from poolcli.plan.label_images import fit_added, fit_carried, following
from poolcli.plan.plan import Destination, Input, Plan
from poolcli.plan.planner import Role, make_plan
from poolcli.plan.pyramid import Shrinking, shrinkings


class Image(NamedTuple):
    """An image or a label image, and what is asked of it."""

    name: str
    """Its path in the output or, for a label image, in its image's labels."""
    inputs: tuple[Input, ...]
    options: Options
    labels: tuple[Image, ...] = ()
    is_added: bool = False
    """It comes from --labels."""
    existing: object = None
    """In place: what its format knows of it."""
    kept: tuple[Volume, ...] = ()
    """In place: the levels that it has, if they are to stay."""


def plan_images(
    images: Sequence[Image], groups: Mapping[str, Group], destination: Destination | None, budget: Budget
) -> Plan:
    """The first image's plan, with the others as its members. `groups` are the input's, to be kept."""
    plans: list[Plan] = []
    groups = dict(groups)
    for image in images:
        first = plans[0].outputs[-1].layout if plans and destination else None
        place = Place(image.name, first, existing=image.existing, keeps_levels=bool(image.kept))
        steps = (shrinkings(image.kept) or []) if image.kept else None
        with naming(image.inputs[0].path if image.name else None):
            plan = make_plan(
                image.options, image.inputs, destination, budget, Role(len(plans), place, steps=steps)
            )
        labels: list[Plan] = []
        folder = f"{image.name}/labels".lstrip("/")
        for label in image.labels:
            with naming(label.inputs[0].path):
                role = Role(len(plans) + 1 + len(labels), Place(f"{folder}/{label.name}"))
                planned = _plan_label(label, image, plan, role, destination, budget)
            labels += [planned] if planned else []
            if not planned:
                cause = "it has another shape than the image, and does not say where it lies"
                plan = _dropping(
                    plan, [f"labels/{label.name}/"], f"labels/{label.name} is left out: {cause}."
                )
        if labels:
            own = groups.get(folder, Group({}, {}))
            names = [each.place.label for each in labels]
            groups[folder] = own._replace(attributes=own.attributes | {"labels": names})
        else:
            groups = {name: each for name, each in groups.items() if not f"{name}/".startswith(f"{folder}/")}
        plans += [plan, *labels]
    if not all(_is_verbatim(plan) for plan in plans if not plan.place.label):
        files = [f"{name}/{file}" for name, each in groups.items() for file in each.descriptions]
        plans[0] = _dropping(plans[0], files)
        groups = {name: each._replace(descriptions={}) for name, each in groups.items()}
    stages = tuple(stage for plan in plans for stage in plan.stages)
    members = tuple(replace(plan, stages=()) for plan in plans[1:])
    return replace(plans[0], stages=stages, members=members, groups=groups)


def _plan_label(
    label: Image, image: Image, plan: Plan, role: Role, destination: Destination | None, budget: Budget
) -> Plan | None:
    given = label.inputs[0]
    fitted = fit_added(given.volume, plan) if label.is_added else fit_carried(given.volume, plan)
    if fitted is None:
        return None
    options, windows = following(fitted, plan, label.options)
    steps = None
    if options.command == "pyramid":
        steps = (shrinkings(label.kept) or []) if label.kept else _image_steps(image, plan)
    place = role.place._replace(
        beside=plan.outputs[-1].layout if destination else None,
        label=label.name,
        has_its_grid=not fitted.maps or options.command == "pool",
        takes_its_axes=label.is_added,
        existing=label.existing,
        keeps_levels=bool(label.kept),
    )
    role = role._replace(place=place, windows=windows, steps=steps)
    return make_plan(options, [replace(given, volume=fitted.volume)], destination, budget, role)


def _image_steps(image: Image, plan: Plan) -> list[Shrinking]:
    steps = shrinkings(image.kept or [level.output for level in plan.levels])
    if steps is None:
        raise DataError(
            "its image has levels that are not whole fractions of each other, so it cannot get the same. "
            "Give --force to make all levels anew."
        )
    return steps


def _is_verbatim(plan: Plan) -> bool:
    given, level = plan.inputs[0].volume, plan.levels[0]
    return isinstance(level.operation, Copy) and all(
        getattr(given, name) == getattr(level.output, name) for name in ("shape", "dtype", "axes", "geometry")
    )


def _dropping(plan: Plan, names: Sequence[str], *warnings: str) -> Plan:
    """The plan, with these as metadata of its input that no output keeps."""
    given, *others = plan.inputs
    return replace(plan, inputs=(given.with_unused(names, *warnings), *others))
