"""Gives each input of a batch its output, and refuses a batch whose outputs would lose a file."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import string
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from poolcli.errors import PoolError, UsageError
from poolcli.formats import listing, registry
from poolcli.formats.table import FOLDER
from poolcli.options import Options
from poolcli.plan.plan import Destination
from poolcli.run.batch.sidecars import SidecarFinder
from poolcli.run.batch.trees import Found
from poolcli.run.inputs import OpenInput
from poolcli.run.overwrites import InputGuard
from poolcli.run.sidecars import GRADIENTS, beside
from poolcli.storage.location import canonical, folded, identity
from poolcli.storage.remote import AnyPath, is_url

_NAME_FIELDS = ("stem", "suffix", "parent")


class Task(NamedTuple):
    input: str
    output: str | None
    series: str | None = None
    sidecars: tuple[str, ...] = ()
    shares_stem: bool = False
    """An earlier output has sidecars of the same names."""
    spares_gradients: bool = False
    """Several outputs have its stem, and one of them has gradients."""


def make_tasks(inputs: Iterable[Found], options: Options) -> list[Task]:
    tasks = list(_named(list(inputs), _template(options), options.out_dir))
    _unnest(tasks)
    _compare_outputs(tasks)
    _refuse_inputs(tasks, options)
    return tasks


def file_of(spelled: str) -> AnyPath:
    """Without the name of any array."""
    return registry.locate(spelled).path if ":" in spelled else Path(spelled)


def _split(spelled: str) -> tuple[str, str]:
    """Folder and name. Paths are slow to make, and this runs for every file before any worker starts."""
    is_plain = ":" not in spelled and not spelled.endswith(("/", os.sep))
    return os.path.split(spelled if is_plain else str(file_of(spelled)))


def _template(options: Options) -> str:
    template = options.out_name or "{stem}" + (
        registry.PYRAMID_SUFFIX if options.command == "pyramid" else "{suffix}"
    )
    try:
        fields = {each[1:] for each in string.Formatter().parse(template) if each[1] is not None}
    except ValueError:
        fields = {("", "", None)}
    if fields - {(name, "", None) for name in _NAME_FIELDS}:
        raise UsageError(f"--out-name may hold {{stem}}, {{suffix}} and {{parent}}, not {template!r}.")
    example = template.format(stem="a", suffix=registry.PYRAMID_SUFFIX, parent="b")
    if ("suffix", "", None) not in fields:
        Destination.parse(example, options)
    else:  # Each input brings its own format, so only the form of the name can be checked.
        Destination.split(example)
    return template


class _Name(NamedTuple):
    """The parts of an input's name."""

    folder: str
    name: str
    stem: str
    suffix: str
    """That of its output."""


def _named(inputs: Sequence[Found], template: str, out_dir: str | None) -> Iterator[Task]:
    finder, absolute = SidecarFinder(), functools.cache(os.path.abspath)
    names = [_name_of(found, absolute) for found in inputs]
    stems = Counter((each.folder, folded(each.stem)) for each in names)
    for (spelled, out_folder, series), (folder, name, stem, suffix) in zip(inputs, names, strict=True):
        sidecars = finder.find(folder, stem)
        # Those beside DICOM are dcm2niix's: they describe another grid, and can name the patient.
        if sidecars and (entry := listing.format_of(Path(folder, name))) and entry.self_placing:
            sidecars = ()
        if out_dir is None or out_folder is None:
            yield Task(spelled, None, series, sidecars)
            continue
        if stems[folder, folded(stem)] > 1:
            stem += _kind(Path(folder, name))
        if is_url(out_dir) and suffix not in registry.REMOTE.suffixes:
            suffix = registry.PYRAMID_SUFFIX
        output = template.format(stem=stem, suffix=suffix, parent=os.path.basename(folder))
        yield Task(spelled, os.path.join(out_dir, out_folder, output.lstrip("/" + os.sep)), series, sidecars)


def _name_of(found: Found, absolute: Callable[[str], str]) -> _Name:
    head, name = _split(found.spelled)
    if name in ("", ".", ".."):
        head, name = os.path.split(os.path.abspath(os.path.join(head, name)))
    folder = absolute(head)
    path = Path(name) if registry.known_suffix(name) else Path(folder, name)
    stem, suffix = registry.split_name(file_of(found.spelled) if is_url(found.spelled) else path)
    if found.series:
        stem += "_" + re.sub(r"[^\w.-]+", "_", found.series)
    return _Name(folder, name, stem, suffix)


def _kind(path: Path) -> str:
    """An ending for the stem of an input that changes its suffix, since its conversion may lie beside it."""
    entry, suffix = listing.format_of(path), registry.known_suffix(path.name)
    if entry and suffix in dict(entry.read_only):
        return suffix.replace(".", "_")
    return "_" + entry.name.removesuffix("-slices") if entry and entry.written_as else ""


def _unnest(tasks: list[Task]) -> None:
    """A folder of slices that would also hold other outputs, and so not appear whole, becomes one file."""
    if not any(task.output and task.output.endswith(FOLDER) for task in tasks):
        return
    folders = {os.path.dirname(task.output.rstrip(FOLDER)) for task in tasks if task.output}
    holders = {above for folder in map(Path, folders) for above in (folder, *folder.parents)}
    for number, task in enumerate(tasks):
        if task.output and task.output.endswith(FOLDER) and Path(task.output) in holders:
            suffix = registry.output_format(task.output)[0].slice_suffixes[:1]
            tasks[number] = task._replace(output=task.output.rstrip(FOLDER) + "".join(suffix))


def _compare_outputs(tasks: list[Task]) -> None:
    """Refuse two inputs with one output, and mark those whose outputs differ only in their suffix."""
    real_folder = functools.cache(lambda folder: canonical(Path(folder)))
    claimed: dict[tuple[str, str], Task] = {}
    namesakes: dict[tuple[str, str], list[int]] = {}
    firsts: dict[tuple[str, str], int] = {}
    for number, task in enumerate(tasks):
        if task.output is None:
            continue
        # A pair's two names are one output.
        head, name = _split(task.output)
        folder, name = real_folder(head), folded(registry.last_file(Path(name)).name)
        if (earlier := claimed.setdefault((folder, name), task)) is not task:
            raise _clash(earlier, task)
        stem = folder, registry.stem_of(name)
        if (first := firsts.setdefault(stem, number)) != number:
            namesakes.setdefault(stem, [first]).append(number)
    for numbers in namesakes.values():
        _mark_namesakes(tasks, numbers)


def _mark_namesakes(tasks: list[Task], numbers: Sequence[int]) -> None:
    owners = [number for number in numbers if tasks[number].sidecars]
    has_gradients = any(path.lower().endswith(GRADIENTS) for each in owners for path in tasks[each].sidecars)
    for number in numbers:
        tasks[number] = tasks[number]._replace(
            shares_stem=number in owners[1:], spares_gradients=has_gradients
        )


def _clash(earlier: Task, task: Task) -> UsageError:
    if earlier.input == task.input and earlier.series == task.series:
        return UsageError(
            f"{task.input} is given twice, and would be written twice to {task.output}. Give it once."
        )
    first, second = file_of(earlier.input), file_of(task.input)
    if first == second:
        remedy = "Give each array of a file its own run."
    elif first.parent.name == second.parent.name:
        remedy = "Rename one, or give each a run with its own --out-dir."
    else:
        remedy = "Tell them apart with --out-name, as in '{parent}_{stem}{suffix}'."
    return UsageError(f"{earlier.input} and {task.input} would both be written to {task.output}. {remedy}")


def _refuse_inputs(tasks: Sequence[Task], options: Options) -> None:
    """A run guards its own input. This guards each from the other runs, whose turn may come first."""
    is_folder = functools.cache(os.path.isdir)
    at_risk = [
        task
        for task in tasks
        if task.output and (is_url(task.output) or is_folder(_split(task.output)[0] or os.curdir))
    ]
    pictures = [Path(options.preview)] if options.preview and os.path.lexists(options.preview) else []
    if not (at_risk or pictures):
        return
    outputs = [*pictures, *(path for task in at_risk for path in _written_by(task, options))]
    guard = InputGuard(outputs, "Choose another --out-dir.")
    replaces = options.force and any(map(os.path.lexists, outputs))
    for task in tasks:
        for path in _halves(task.input):
            guard.protect(path, f"the input {task.input}")
        for path in (*map(Path, task.sidecars), *(_files_of(task, options) if replaces else ())):
            guard.protect(path, f"part of the input {task.input}")


def _written_by(task: Task, options: Options) -> Iterator[AnyPath]:
    """A run itself spares its own sidecars, which an output with the input's stem and folder shares."""
    assert task.output
    yield from _halves(task.output)
    for suffix in {os.path.splitext(each)[1].lower() for each in task.sidecars} | {
        *GRADIENTS * options.force
    }:
        found = identity(path := beside(file_of(task.output), suffix))
        if found and found not in (identity(Path(each)) for each in task.sidecars):
            yield path


def _files_of(task: Task, options: Options) -> tuple[AnyPath, ...]:
    """With linked files, data files and slices. An input that cannot be opened fails in its own turn."""
    if listing.stands_alone(task.input):
        return ()
    with (
        contextlib.suppress(PoolError),
        OpenInput(registry.locate(task.input, task.series or options.pick), follow_links=True) as opened,
    ):
        return opened.source.files
    return ()


def _halves(spelled: str) -> set[AnyPath]:
    path = file_of(spelled)
    return {path, registry.last_file(path)}
