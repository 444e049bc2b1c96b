"""What a run does for a store as a whole: the groups round its images, and amending one in place."""

from __future__ import annotations

import functools
import os
from pathlib import Path

from poolcli.errors import writing
from poolcli.formats.base import Layout, Place
from poolcli.plan.plan import Destination, Plan
from poolcli.run.journal import has_saved_work
from poolcli.storage.amendment import Amendment
from poolcli.storage.transaction import Workspace, resumable_folder


def write_groups(plan: Plan, workspace: Workspace) -> None:
    output = plan.outputs[-1]
    if plan.groups and not plan.options.in_place:
        with writing(output.path):
            images = {image.place.inside for image in plan.images}
            output.format.store.write_groups(plan.groups, images, output.layout, workspace.pending)


def recover(store: Destination) -> None:
    """Take back what a killed run left half done, before the store is read."""
    if os.path.lexists(resumable_folder(store.path)):
        with Amendment(Path(store.path), lambda pending: (), keeps_work=has_saved_work(store.path)):
            pass


def has_nothing_to_add(plan: Plan) -> bool:
    """In place: whether it has levels that are kept, and no others are to be made."""
    return not plan.stages and any(image.place.is_kept for image in plan.images)


def check_amendable(plan: Plan) -> None:
    output = plan.outputs[-1]
    with writing(output.path):
        output.format.store.check_amendable(_placed(plan), Path(output.path))


def amendment(plan: Plan) -> Amendment:
    output = plan.outputs[-1]
    changes = functools.partial(output.format.store.amendments, _placed(plan), Path(output.path))
    return Amendment(Path(output.path), changes, keeps_work=plan.options.resume)


def _placed(plan: Plan) -> list[tuple[Place, Layout]]:
    return [(image.place, image.outputs[-1].layout) for image in plan.images]
