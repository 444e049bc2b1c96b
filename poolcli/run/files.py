"""One job on files, from its names to its report: open, plan, check, run."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from poolcli.errors import (
    DataError,
    InputError,
    OutputError,
    PoolError,
    TooLittleMemory,
    UsageError,
    one_line,
    writing,
)
from poolcli.formats import registry
from poolcli.plan.pyramid import PYRAMID_METHODS
from poolcli.plan.request import Request, choice, make_request
from poolcli.plan.values import whole_number
from poolcli.run import disk, guards, workspace
from poolcli.run.jobs import Destination, Input, Job, Pyramid, plan_job
from poolcli.run.report import Report, bare_report, describe_volume, make_report
from poolcli.run.settings import Settings, take_settings

Progress = Callable[[float, int], None]
"""Told each further share of a job that is done, and the bytes of the job's input."""


@dataclass(frozen=True)
class Order:
    """All that is asked, apart from the names of the files."""

    request: Request
    settings: Settings
    pyramid: Pyramid | None = None
    explain: bool = False

    @classmethod
    def to_pool(cls, method: str, options: dict[str, Any], *, explain: bool = False) -> Order:
        options = dict(options)
        settings = take_settings(options)
        return cls(make_request(method, **options), settings, explain=explain)

    @classmethod
    def for_pyramid(cls, method: str | None, options: dict[str, Any], *, explain: bool = False) -> Order:
        options = dict(options)
        levels, factor = options.pop("levels", None), options.pop("factor", None)
        options["factor"] = 2 if factor is None else factor
        order = cls.to_pool(choice(method or "avg", PYRAMID_METHODS, "--method"), options, explain=explain)
        count = None if levels is None else whole_number(levels, "--levels")
        return replace(order, pyramid=Pyramid(count, factor is None, method is None))

    def destination(self, spelled: str | None) -> Destination | None:
        if spelled is None:
            return None
        destination = Destination.parse(spelled)
        for option, given in (("pyramid", self.pyramid), ("--resume", self.settings.resume)):
            if given and not destination.format.is_store:
                raise UsageError(
                    f"{option} writes OME-Zarr, so the output's name must end in .zarr, not {spelled!r}."
                )
        return destination

    def bare_report(self, source: str | None, output: str | None, status: str) -> Report:
        return bare_report(self.request.method.name, self.settings.device, source, output, status)

    def failure(self, source: str | None, output: str | None, error: Exception) -> Report:
        report = self.bare_report(source, output, "failed")
        report["error"] = str(error)
        if isinstance(error, MemoryError):
            report["error"] = f"{source}: the machine ran out of memory. Give a smaller --memory."
        elif not isinstance(error, PoolError):
            cause = one_line(f"{type(error).__name__}: {error}")
            report["error"] = (
                f"{source}: poolcli failed unexpectedly ({cause}). Please report what --debug prints."
            )
        return report


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    """Planning and kernels know of no file, so their errors get its name here."""
    try:
        yield
    except (DataError, TooLittleMemory) as error:
        error.args = (f"{path}: {error}",)
        raise


def explain_shape(shape: Sequence[int], output: str | None, order: Order) -> Report:
    with _naming(f"shape {' x '.join(map(str, shape))}"):
        job = plan_job(
            [Input.imagined(shape)], order.destination(output), order.request, order.settings, order.pyramid
        )
    return make_report(job, "planned")


def run_files(
    inputs: Sequence[str], output: str | None, order: Order, progress: Progress | None = None
) -> Report:
    """`inputs` is one file, or X and DZDY for a gradient."""
    settings, destination = order.settings, order.destination(output)
    if destination:
        _prepare(destination, [Path(registry.split_dataset(name)[0]) for name in inputs], order)
        if settings.skip_existing and guards.is_finished(destination.path):
            return order.bare_report(inputs[0], output, "skipped")
    with contextlib.ExitStack() as stack, _naming(" and ".join(inputs)):
        opened: list[Input] = []
        for spelled in inputs:
            # --dataset is for X. DZDY names its own array, if it needs to.
            opened.append(Input.open(spelled, None if opened else settings.pick))
            stack.enter_context(opened[-1].source)  # type: ignore[arg-type]
        if destination:
            # A third to two thirds of the free disk. As a power of two, it lets a batch reuse its plans.
            room = 2 ** (disk.free_bytes(destination.path.parent) // 3).bit_length()
            settings = replace(settings, budget=replace(settings.budget, spool_room=room))
        job = plan_job(opened, destination, order.request, settings, order.pyramid)
        if order.explain:
            return _explained(job)
        try:
            _run(job, progress)
        except guards.OutputExists:
            if not (settings.skip_existing and destination and guards.is_finished(destination.path)):
                raise
            return make_report(job, "skipped")
        return make_report(job, "written")


def _prepare(destination: Destination, inputs: list[Path], order: Order) -> None:
    """What needs only names, and so also happens for a run that is skipped or refused."""
    last = guards.last_revealed(destination.path)
    if "\0" in str(last):
        raise OutputError(last, "a file name cannot hold a NUL character. Choose another.")
    guards.refuse_inputs({destination.path, last}, {*inputs, *map(guards.last_revealed, inputs)})
    if not order.explain:
        workspace.sweep(last)


def _check(job: Job) -> None:
    output = job.outputs[-1]
    guards.refuse_inputs(guards.output_paths(output), job.input_files)
    if not os.path.isdir(output.path.parent):
        raise OutputError(output.path, f"the folder {output.path.parent} does not exist. Create it first.")
    with writing(output.path):
        guards.check_vacant(output, force=job.settings.force)
    if job.settings.preview:
        guards.check_preview(Path(job.settings.preview), job.input_files, force=job.settings.force)


def _explained(job: Job) -> Report:
    report = make_report(job, "planned")
    if job.outputs:
        guards.refuse_inputs(guards.output_paths(job.outputs[-1]), job.input_files)
        try:
            with writing(job.outputs[-1].path):
                guards.check_vacant(job.outputs[-1], force=job.settings.force)
            guards.check_room(job.outputs[-1].path, job.disk_bytes)
        except OutputError as error:
            report["warnings"].append(f"The run would be refused. {error}")
    return report


def _run(job: Job, progress: Progress | None) -> None:
    from poolcli.run.execution import execute

    _check(job)
    size = job.inputs[0].volume.nbytes
    execute(job, lambda share: progress(share, size) if progress else None)
    if job.settings.preview:
        from poolcli.run.preview import write_preview

        write_preview(job, Path(job.settings.preview))


def describe_file(spelled: str, pick: str | None) -> tuple[dict[str, Any], list[str]]:
    """The report's `input` object with `arrays`, and any warnings. A choice of arrays is no error here."""
    name, inline = registry.split_dataset(spelled)
    arrays = registry.list_arrays(Path(name))
    listed = {
        "arrays": [{"name": each.name, "shape": list(each.shape), "dtype": each.dtype} for each in arrays]
    }
    try:
        opened = Input.open(spelled, pick)
    except InputError as error:
        if len(arrays) < 2 or inline or pick:
            raise
        return describe_volume(None, spelled, registry.input_format(Path(name)).name) | listed, [
            error.problem
        ]
    assert opened.source and opened.format
    with opened.source as source:
        return describe_volume(source.volume, spelled, opened.format.name) | listed, list(source.warnings)
