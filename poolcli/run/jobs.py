"""Plans a whole job, from open inputs to stages. A dry run stops here; a real one runs what this gives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from poolcli.errors import DataError, UsageError, writing
from poolcli.formats import registry
from poolcli.formats.base import Source, Target
from poolcli.kernels.devices import make_step
from poolcli.model.access import Access
from poolcli.model.methods import METHODS
from poolcli.model.step import Copy
from poolcli.model.volume import Volume
from poolcli.model.window import Sliding
from poolcli.plan.axes import values_by_axis
from poolcli.plan.plan import Plan, plan_gradient, plan_pooling
from poolcli.plan.ports import Port
from poolcli.plan.pyramid import plan_base, plan_levels
from poolcli.plan.request import Request
from poolcli.plan.upstream import match_axes
from poolcli.plan.values import PerAxis
from poolcli.run.endpoints import InputFile, OutputFile, Readable, Spool, Writable
from poolcli.run.settings import Settings
from poolcli.run.stages import Stage, plan_stages


class Input(NamedTuple):
    """An open input. For --explain --shape it has a volume and nothing else."""

    file: InputFile
    volume: Volume
    format: registry.Format | None = None
    source: Source | None = None
    spelled: str | None = None

    @classmethod
    def open(cls, spelled: str, pick: str | None) -> Input:
        name, inline = registry.split_dataset(spelled)
        if inline and pick:
            raise UsageError(f"{spelled} names its array already, so leave out --dataset and --series.")
        path = Path(name)
        entry, source = registry.open_input(path, inline or pick)
        return cls(InputFile(path, inline or pick, path.absolute()), source.volume, entry, source, spelled)

    @classmethod
    def imagined(cls, shape: Sequence[int]) -> Input:
        volume = Volume.plain(shape, np.dtype("float32"))
        if volume.defect:
            raise UsageError(f"--shape is no use: {volume.defect}")
        return cls(InputFile(Path(), None, Path()), volume)


class Destination(NamedTuple):
    path: Path
    format: registry.Format
    suffix: str
    dataset: str | None
    spelled: str

    @classmethod
    def parse(cls, spelled: str) -> Destination:
        name, dataset = registry.split_dataset(spelled)
        entry, suffix = registry.output_format(name)
        if dataset and not entry.names_output:
            raise UsageError(f"{spelled}: only HDF5 and .mat outputs take a dataset name.")
        if Path(name).name in ("", ".."):
            raise UsageError(f"{spelled}: give the output a name of its own, or use --out-dir.")
        return cls(Path(name), entry, suffix, dataset, spelled)


@dataclass(frozen=True)
class Pyramid:
    levels: int | None
    automatic_factor: bool
    automatic_method: bool


@dataclass
class Job:
    inputs: Sequence[Input]
    destination: Destination | None
    settings: Settings
    request: Request
    pyramid: Pyramid | None
    plans: list[Plan] = field(default_factory=list)
    """One; or for a pyramid, one a level."""
    outputs: list[OutputFile] = field(default_factory=list)
    """One for each plan, if there is a destination."""
    stages: list[Stage] = field(default_factory=list)

    @property
    def warnings(self) -> list[str]:
        found = [text for each in self.inputs if each.source for text in each.source.warnings]
        found += [text for plan in self.plans for text in plan.warnings]
        if self.destination and self.destination.format.needs_every_size:
            found += _invented_sizes(self.plans[0].output)
        if self.metadata_dropped:
            found.append(f"The output lacks this metadata of the input: {', '.join(self.metadata_dropped)}.")
        return list(
            dict.fromkeys(found + [text for output in self.outputs for text in output.layout.warnings])
        )

    @property
    def metadata_dropped(self) -> list[str]:
        kept = set(self.plans[0].output.metadata)
        if self.outputs:
            kept &= self.outputs[0].layout.kept
        seen = (*self.inputs[0].volume.metadata, *self.plans[0].input.metadata)
        return [name for name in dict.fromkeys(seen) if name not in kept]

    @property
    def input_files(self) -> list[Path]:
        return [path for each in self.inputs if each.source for path in (each.file.path, *each.source.files)]

    @property
    def disk_bytes(self) -> int:
        """The room that the run is sure to need."""
        sinks = [stage.sink for stage in self.stages]
        return sum(
            sink.volume.nbytes for sink in sinks if isinstance(sink, Spool) or not sink.layout.compressed
        )

    def stored(self, level: int) -> Volume:
        return self.outputs[level].volume if self.outputs else self.plans[level].output


def _invented_sizes(volume: Volume) -> list[str]:
    sizes = {
        volume.axes[axis]: volume.geometry.placements[axis].spacing
        for axis in volume.spatial_axes
        if volume.shape[axis] > 1
    }
    unknown = [letter for letter, size in sizes.items() if size is None]
    if not volume.geometry.unit or len(unknown) in (0, len(sizes)):
        return []
    return [
        f"The voxel size along {' and '.join(unknown)} is unknown, and the output must state one, so it is made up. "
        f"Give it with --spacing {unknown[0]}=SIZE --unit um."
    ]


class _End(NamedTuple):
    """Something to read, and for each of its shown axes the step's."""

    readable: Readable
    volume: Volume
    access: Access
    moved_from: Sequence[int | None] | None = None

    @classmethod
    def of(cls, given: Input, moved_from: Sequence[int] | None = None) -> _End:
        return cls(given.file, given.volume, given.source.access if given.source else Access(), moved_from)


def plan_job(
    inputs: Sequence[Input],
    destination: Destination | None,
    request: Request,
    settings: Settings,
    levels: Pyramid | None = None,
) -> Job:
    """With two inputs, X and DZDY, the job is a gradient."""
    job = Job(inputs, destination, settings, request, levels)
    first, ends = inputs[0], [_End.of(inputs[0])]
    if levels:
        _plan_pyramid(job, levels)
        return job
    if len(inputs) == 2:
        plan, moved_from = _plan_gradient(first, inputs[1], request)
        ends.append(_End.of(inputs[1], moved_from))
    else:
        keeps = bool(first.format and first.format.keeps_scaling) and (
            not destination or destination.format is first.format
        )
        plan = plan_pooling(first.volume, request, keep_scaling=keeps)
        if destination and plan.output.scaling:
            tried = destination.format.module.plan_output(plan.output, _target(job, destination, plan.output))
            plan = plan if tried.volume.scaling else plan_pooling(first.volume, request)
    job.plans.append(plan)
    if destination:
        with writing(destination.path):
            layout = destination.format.module.plan_output(
                plan.output, _target(job, destination, plan.output)
            )
        job.outputs.append(OutputFile(destination.path, destination.format.name, layout))
    _add_stages(job, 0, ends)
    return job


def _plan_gradient(x: Input, dzdy: Input, request: Request) -> tuple[Plan, list[int]]:
    forward = plan_pooling(x.volume, request)
    # Some formats name axes by their place, and so name those of both files alike whatever --axes says.
    is_alike = x.format is dzdy.format and x.volume.axes == dzdy.volume.axes
    letters = x.volume.axes if is_alike else forward.input.axes
    is_named = bool(request.axes or (x.volume.axes and not x.volume.axes_assumed))
    moved_from, doubts = match_axes(dzdy.volume, letters, forward.output.shape, letters_assumed=not is_named)
    shape = tuple(dzdy.volume.shape[moved_from.index(axis)] for axis in range(len(moved_from)))
    plan = plan_gradient(x.volume, replace(dzdy.volume, shape=shape), request)
    return replace(plan, warnings=plan.warnings + doubts), moved_from


def _plan_pyramid(job: Job, levels: Pyramid) -> None:
    if levels.automatic_method and job.inputs[0].volume.labels:
        job.request = replace(job.request, method=METHODS["mode"])
    base = plan_base(job.inputs[0].volume, job.request)
    stored = base.output
    if job.destination:
        module = job.destination.format.store
        target = _target(job, job.destination, base.output)
        # Later levels are read back from the store, so they are planned in its order and type.
        layout = module.plan_output(base.output, target)
        kept = [axis for axis in layout.volume.to_storage(layout.moved_from) if axis is not None]
        order = (*(axis for axis in range(stored.ndim) if axis not in kept), *kept)
        stored = replace(stored, order=order, dtype=layout.volume.dtype)
    later = plan_levels(stored, job.request, levels.levels, automatic=levels.automatic_factor)
    job.plans += [base, *later]
    if job.destination:
        first = replace(base.output, labels=job.plans[-1].output.labels)
        layouts = module.plan_levels(
            [first, *(plan.output for plan in later)], target, job.request.method.name
        )
        job.outputs += [
            OutputFile(job.destination.path, job.destination.format.name, each) for each in layouts
        ]
    _add_stages(job, 0, [_End.of(job.inputs[0])])
    for level in range(1, len(job.plans)):
        below = job.stages[-1].sink
        if isinstance(below, OutputFile):
            _add_stages(job, level, [_End(below, below.volume, below.layout.access, below.layout.moved_from)])
        else:
            _add_stages(job, level, [_End(below, job.plans[level].input, Access())])


def _target(job: Job, destination: Destination, volume: Volume) -> Target:
    first, settings = job.inputs[0], job.settings
    same_format = first.format is destination.format
    inherited_name = (
        first.source.name if first.source and first.format and first.format.names_output else None
    )
    return Target(
        destination.path,
        destination.suffix,
        name=destination.dataset or inherited_name,
        same_format=same_format,
        compress=settings.compress,
        inherited_compression=first.source.compression if first.source and same_format else None,
        chunks=_chunk_lengths(settings.chunks, volume),
        shards=_chunk_lengths(settings.shards, volume),
        ngff=settings.ngff,
    )


def _chunk_lengths(given: PerAxis[int] | None, volume: Volume) -> tuple[int | None, ...] | None:
    """From one value, one for each spatial axis, one for every axis, or named ones."""
    if given is None:
        return None
    everywhere = bool(given.letters) or (len(given.values) == volume.ndim > 1)
    planar = tuple(sorted(axis for axis in volume.xyz[:2] if axis is not None))
    axes = (
        tuple(range(volume.ndim)) if everywhere else planar if len(given.values) == 2 else volume.spatial_axes
    )
    lengths = values_by_axis(given, volume, axes)
    return tuple(lengths.get(axis) for axis in range(volume.ndim))


def _add_stages(job: Job, level: int, ends: Sequence[_End]) -> None:
    plan, settings = job.plans[level], job.settings
    operation, order = plan.operation, plan.input.order
    is_copy = (
        bool(job.pyramid)
        and level == 0
        and operation.result_type == plan.input.dtype
        and not plan.input.scaling
    )
    step = (
        Copy(operation.input_shape, operation.result_type)
        if is_copy
        else make_step(operation, settings.device)
    )
    sources = [
        (end.readable, Port.of(end.volume, end.access, reaches, order, end.moved_from), end.volume.dtype)
        for end, reaches in zip(ends, step.reaches, strict=True)
        if reaches
    ]
    whole = [Sliding.identity(length) for length in step.shape]
    sink: Writable
    if job.outputs:
        sink = job.outputs[level]
        port = Port.of(sink.volume, sink.layout.access, whole, order, sink.layout.moved_from)
        port = replace(port, converts=sink.volume.dtype != step.dtype)
    else:
        sink, port = Spool(Path(), "", plan.output), Port.of(plan.output, Access(), whole, order)
    if math.prod(step.shape) >= 2**63:
        raise DataError(f"an output of the shape {plan.output.shape} is too large for any file.")
    computed = None if is_copy else operation
    job.stages += plan_stages(
        step, computed, settings.device, sources, (sink, port), settings.budget, str(level)
    )
