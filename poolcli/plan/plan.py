"""The plan: all that a run will read, compute and write. It is picklable, so any process can do a part."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from poolcli.errors import InputError, UsageError, reading
from poolcli.formats import registry
from poolcli.formats.base import Group, Layout, Place, Sink, Source
from poolcli.formats.raw import RawSink, RawSource
from poolcli.formats.selection import Selection, access_within
from poolcli.formats.table import FORMATS, Format
from poolcli.kernels.devices import make_step
from poolcli.model.access import Access
from poolcli.model.cascade import Cascade
from poolcli.model.metadata import Entry
from poolcli.model.operation import Copy, Operation, Unpooling
from poolcli.model.step import Step
from poolcli.model.volume import Region, Volume, region_shape
from poolcli.model.window import PoolingWindow
from poolcli.options import Options
from poolcli.plan.blocks import BlockPlanner, Budget, Schedule
from poolcli.plan.grids import AxisGrid
from poolcli.plan.ports import Port
from poolcli.storage.location import Location
from poolcli.storage.remote import AnyPath, Url
from poolcli.storage.transaction import Workspace

_BEST_RATIO = 20


@dataclass(frozen=True, eq=False)
class Input:
    """What opening an input showed. An array in memory, or a --shape, has only a volume."""

    volume: Volume
    location: Location | None = None
    format: Format | None = None
    access: Access = Access()
    name: str | None = None
    compression: str | None = None
    warnings: tuple[str, ...] = ()
    read_otherwise_in_version_1: bool = False
    absolute: AnyPath = Path()
    region: Region | None = None
    """If `volume` is only a part of what the file holds."""

    @classmethod
    def of(cls, location: Location, entry: Format, source: Source) -> Input:
        seen = (
            source.access,
            source.name,
            source.compression,
            source.warnings,
            source.read_otherwise_in_version_1,
        )
        return cls(source.volume, location, entry, *seen, location.path.absolute())

    @property
    def path(self) -> AnyPath:
        return self.location.path if self.location else Path()

    def open(self, workspace: Workspace | None = None) -> Source:
        """Open it once more. Its links were judged the first time."""
        assert self.location
        return self.cut(registry.open_input(self.absolute, self.location.pick, follow_links=True)[1])

    def within(self, region: Region | None) -> Input:
        if region is None:
            return self
        shape = tuple(region_shape(region)[self.volume.order.index(axis)] for axis in range(len(region)))
        return replace(
            self,
            volume=replace(self.volume, shape=shape),
            access=access_within(self.access, region),
            region=region,
        )

    def with_unused(self, names: Iterable[str], *warnings: str) -> Input:
        """With further metadata, which no output keeps."""
        volume = replace(self.volume, entries=(*self.volume.entries, *map(Entry, names)))
        return replace(self, volume=volume, warnings=(*self.warnings, *warnings))

    def cut(self, whole: Source) -> Source:
        return whole if self.region is None else Selection(whole, self.region, self.volume)


class Destination(NamedTuple):
    """Where the output is to go."""

    location: Location
    format: Format
    suffix: str

    @classmethod
    def split(cls, spelled: str) -> Destination:
        location = registry.locate(spelled)
        if isinstance(url := location.path, Url):
            suffix = registry.known_suffix(url.name)
            if not (url.server.is_bucket and suffix in registry.REMOTE.suffixes):
                raise UsageError(
                    f"{spelled}: a remote output must be named like s3://BUCKET/NAME{registry.PYRAMID_SUFFIX}."
                )
            return cls(location, registry.REMOTE, suffix)
        name = str(location.path) if location.pick else spelled.rstrip(":")
        return cls(location, *registry.output_format(name))

    @classmethod
    def parse(cls, spelled: str, options: Options) -> Destination:
        """Also refuses a name that does not suit the options."""
        location, entry, suffix = destination = cls.split(spelled)
        if location.pick and not entry.names_output:
            raise UsageError(f"{spelled}: an output in the {entry.name} format takes no dataset name.")
        if location.path.name in ("", ".."):
            raise UsageError(f"{spelled}: give the output a name of its own.")
        if options.resume and not entry.shares_writing:
            raise UsageError(
                f"--resume needs an output whose name ends in {registry.PYRAMID_SUFFIX}, not {spelled!r}."
            )
        if options.labels and not entry.shares_writing:
            raise UsageError(
                f"--labels needs an output whose name ends in {registry.PYRAMID_SUFFIX}, not {spelled!r}."
            )
        if options.command == "pyramid" and suffix not in entry.pyramid_suffixes:
            formats = [entry] if entry.pyramid_suffixes else reversed(FORMATS)
            endings = " or ".join(each.pyramid_suffixes[0] for each in formats if each.pyramid_suffixes)
            raise UsageError(f"pyramid needs an output whose name ends in {endings}, not {spelled!r}.")
        return destination

    @classmethod
    def in_place(cls, spelled: str, options: Options) -> Destination:
        """The input itself, by its real path, since the work lies beside that."""
        location = registry.locate(spelled, options.pick)
        if isinstance(location.path, Url):
            raise UsageError(f"{spelled}: --in-place needs a store on a disk. Write a new one without it.")
        with reading(location.path):
            entry = registry.input_format(location.path)
        if not entry.shares_writing:
            raise InputError(
                location.path,
                f"it is no OME-Zarr. In place of --in-place, give an output that ends in {registry.PYRAMID_SUFFIX}.",
            )
        return cls(location._replace(path=location.path.resolve()), entry, entry.suffixes[0])

    @property
    def path(self) -> AnyPath:
        return self.location.path


@dataclass(frozen=True, eq=False)
class Output:
    """The output, or one level of it, in a transaction's folder. Only a shared one is joined."""

    path: AnyPath
    format: Format
    layout: Layout
    inside: str = ""
    """Its image's path in the output."""
    is_scratch: bool = False
    """It is an array in the output's format that a later stage reads, and no part of the output."""

    @property
    def volume(self) -> Volume:
        return self.layout.volume

    @property
    def is_shared(self) -> bool:
        return self.format.shares_writing

    def pending(self, workspace: Workspace) -> AnyPath:
        return workspace.shared if self.is_scratch else workspace.pending / self.inside

    def open(self, workspace: Workspace) -> Source:
        return self.format.pyramid.open_level(self.layout, self.pending(workspace))

    def create(self, workspace: Workspace) -> Sink:
        """A shared output keeps the chunks that it has."""
        return self.format.module.create_sink(self.layout, self.pending(workspace))

    def join(self, workspace: Workspace) -> Sink:
        return self.format.store.join_sink(self.layout, self.pending(workspace))

    def stored_bytes(self, workspace: Workspace, region: Region) -> int:
        return self.format.store.stored_bytes(self.layout, self.pending(workspace), region)


@dataclass(frozen=True, eq=False)
class Spool:
    """A raw temporary file in a transaction's folder."""

    path: AnyPath
    """The output that it serves, for messages."""
    name: str
    volume: Volume
    is_shared = False

    def open(self, workspace: Workspace) -> Source:
        return RawSource(workspace.private / self.name, 0, self.volume)

    def create(self, workspace: Workspace) -> Sink:
        """It keeps the blocks that it has."""
        (workspace.private / self.name).touch()
        return RawSink(workspace.private / self.name, self.volume, offset=0)


@dataclass(frozen=True)
class Level:
    """One operation and the volumes on either side of it. Only a pyramid has more than one."""

    input: Volume
    """With axis letters, and with --spacing and --unit applied."""
    output: Volume
    pooled: tuple[int, ...]
    windows: tuple[PoolingWindow, ...]
    """One for each shown axis."""
    operation: Operation | Copy | Unpooling
    warnings: tuple[str, ...] = ()
    dzdy_axes: tuple[int, ...] | None = None
    """For a gradient: the axis of X that each axis of DZDY stands for."""
    region: Region | None = None
    """That of --region, in storage order."""
    crop: Region | None = None
    """The part of the input that the operation is given: the region, less what the output's grid leaves out."""
    grids: Mapping[int, AxisGrid] = field(default_factory=dict)
    """By shown axis, where the windows are not a kernel at a stride."""
    output_axes: tuple[int, ...] | None = None
    """The input's axis behind each of the output's, if they have another order."""

    @property
    def order(self) -> tuple[int, ...]:
        """The operation's axes: the input's in storage order, and any that the output adds."""
        return *self.input.order, *range(self.input.ndim, self.output.ndim)

    def input_axes(self, moved_from: Sequence[int | None]) -> list[int | None]:
        """The input's axes behind these of the output."""
        return [
            axis if axis is None or self.output_axes is None else self.output_axes[axis]
            for axis in moved_from
        ]


@dataclass(frozen=True)
class Stage:
    """One pass over a grid of blocks: read, compute, write."""

    operation: Operation | Copy | Cascade
    sources: tuple[Input | Spool | Output, ...]
    source_ports: tuple[Port, ...]
    sinks: tuple[Spool | Output, ...]
    """One for each of the step's results."""
    sink_ports: tuple[Port, ...]
    schedule: Schedule
    device: str = "cpu"
    level: int | None = None
    """The first level that it computes; None if it only moves voxels into or out of a spool."""
    image: int = 0
    """The number of its image in the output."""
    counts_input: bool = False
    """It collects the distinct values that it reads, for the report of lost labels."""
    counts_output: bool = False

    @property
    def step(self) -> Step:
        return make_step(self.operation, self.device)

    @property
    def suits_cluster(self) -> bool:
        return self.level is not None and not any(port.access.ordered for port in self.source_ports)

    @property
    def path(self) -> AnyPath:
        """The output that it serves, for messages."""
        return self.sinks[0].path

    def sink_regions(self, block: int) -> list[Region]:
        return [port.region(self.schedule.grid.region(block)) for port in self.sink_ports]

    def planner(self, budget: Budget) -> BlockPlanner:
        return BlockPlanner(self.step, self.source_ports, self.sink_ports, budget)

    def within(self, budget: Budget) -> Stage:
        """The same blocks, as many at once as another budget allows, and one at least."""
        schedule = self.planner(budget).schedule(self.schedule.grid.block)
        return replace(self, schedule=schedule or self.schedule._replace(in_flight=1))


@dataclass(frozen=True)
class Plan:
    options: Options
    inputs: tuple[Input, ...]
    """One, or X and DZDY."""
    levels: tuple[Level, ...]
    destination: Destination | None = None
    outputs: tuple[Output, ...] = ()
    """One for each level, if there is a destination."""
    stages: tuple[Stage, ...] = ()
    """None for arrays, whose blocks are views."""
    budget: Budget | None = None
    """What the stages' blocks were chosen for."""
    place: Place = Place()
    members: tuple[Plan, ...] = ()
    """The output's further images. Their stages are among this plan's."""
    groups: Mapping[str, Group] = field(default_factory=dict)
    """Those round the images, by their paths in the output."""

    @property
    def images(self) -> tuple[Plan, ...]:
        """By `Stage.image`."""
        return self, *self.members

    def stored(self, level: int) -> Volume:
        return self.outputs[level].volume if self.outputs else self.levels[level].output

    @property
    def disk_bytes(self) -> int:
        """The least room that the run needs."""
        sinks = [sink for stage in self.stages for sink in stage.sinks]
        plain = sum(
            sink.volume.nbytes for sink in sinks if isinstance(sink, Spool) or not sink.layout.compressed
        )
        # A codec may shrink an input to almost nothing, but a grid far finer than the input's is a slip.
        return max(plain, (self.levels[0].output.nbytes - 8 * self.inputs[0].volume.nbytes) // _BEST_RATIO)
