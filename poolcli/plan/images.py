"""Joins the plans of an output's images: those of a plate or collection, and the label images of each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from poolcli.errors import DataError, naming
from poolcli.formats.base import Existing, Group, LabelOn, Place
from poolcli.model.operation import Copy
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
    existing: Existing | None = None


def plan_images(
    images: Sequence[Image], groups: Mapping[str, Group], destination: Destination | None, budget: Budget
) -> Plan:
    """The first image's plan, with the others as its members. `groups` are the input's, to be kept."""
    plans: list[Plan] = []
    groups = dict(groups)
    for image in images:
        first = plans[0].outputs[-1].layout if plans and destination else None
        with naming(image.inputs[0].path if image.name else None):
            role = Role(len(plans), Place(image.name, first, existing=image.existing))
            plan = make_plan(image.options, image.inputs, destination, budget, role)
        labels: dict[str, Plan] = {}
        folder = f"{image.name}/labels".lstrip("/")
        for label in image.labels:
            with naming(label.inputs[0].path):
                planned = _plan_label(label, f"{folder}/{label.name}", plan, len(plans) + 1 + len(labels))
            if planned:
                labels[label.name] = planned
            else:
                name, cause = f"labels/{label.name}", "it has another shape, and does not say where it lies"
                plan = _dropping(plan, [f"{name}/"], f"{name} is left out: {cause}.")
        if labels:
            own = groups.get(folder, Group({}, {}))
            groups[folder] = own._replace(attributes=own.attributes | {"labels": list(labels)})
        elif folder in groups:
            groups = {name: each for name, each in groups.items() if not f"{name}/".startswith(f"{folder}/")}
        plans += [plan, *labels.values()]
    if not all(_is_verbatim(plan) for plan in plans if not plan.place.label):
        files = [f"{name}/{file}" for name, each in groups.items() for file in each.descriptions]
        plans[0] = _dropping(plans[0], files)
        groups = {name: each._replace(descriptions={}) for name, each in groups.items()}
    stages = tuple(stage for plan in plans for stage in plan.stages)
    members = tuple(replace(plan, stages=()) for plan in plans[1:])
    return replace(plans[0], stages=stages, members=members, groups=groups)


def _plan_label(label: Image, inside: str, image: Plan, number: int) -> Plan | None:
    given = label.inputs[0]
    fitted = fit_added(given.volume, image) if label.is_added else fit_carried(given.volume, image)
    if fitted is None:
        return None
    options, windows = following(fitted, image, label.options)
    layout = image.outputs[-1].layout if image.outputs else None
    on_image = LabelOn(label.name, layout, not fitted.maps or options.command == "pool", label.is_added)
    place = Place(inside, layout, on_image, label.existing)
    steps = _steps_of(image) if options.command == "pyramid" and not place.is_kept else None
    options = replace(options, method=None) if place.is_kept else options
    inputs = [replace(given, volume=fitted.volume)]
    return make_plan(options, inputs, image.destination, image.budget, Role(number, place, windows, steps))


def _steps_of(image: Plan) -> list[Shrinking]:
    steps = shrinkings([level.output for level in image.levels])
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
