"""The contract between the engine and a file format.

A format is a module, listed in `registry.py`, with the three functions of `FormatModule`. One that can
only be read has just the first.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import numpy as np

from poolcli.model.access import Access
from poolcli.model.volume import Region, Shape, Volume
from poolcli.storage.remote import AnyPath

if TYPE_CHECKING:
    from poolcli.storage.amendment import Change

MAX_METADATA_BYTES = 256 * 2**20

codec_threads: ContextVar[int | None] = ContextVar("codec_threads", default=None)
"""The most threads that a library may code with, for all the files that are opened under this setting."""


class ArrayEntry(NamedTuple):
    """One dataset or series of a file that can hold several. `name` is what selects it."""

    name: str
    shape: Shape
    dtype: str


class Source(ABC):
    """An open input. Opening reads headers only, and refuses one that promises more than the file holds."""

    volume: Volume
    access: Access = Access()
    files: tuple[AnyPath, ...] = ()
    """Every file or folder that voxels or metadata come from, with links unresolved, as the input names it.

    None is ever overwritten, and a file outside the input's folder is refused without --follow-links.
    """
    name: str | None = None
    """The dataset or series that was picked, where the format has them."""
    compression: str | None = None
    """The lossless codec, as the same format's `plan_output` understands it."""
    read_otherwise_in_version_1 = False
    """A journal of version 1 was made from other voxels, so its work is no use."""
    warnings: tuple[str, ...] = ()
    """Doubts about how the file was read. Metadata that was seen and not used goes in `Volume.entries`."""

    def watched_files(self, region: Region = ()) -> Iterator[AnyPath | str]:
        """Each file whose change would change what is read: of the region, if one is given."""
        return (path for path in self.files if not path.is_dir())

    def stored_regions(self) -> Iterator[Region] | None:
        """For a format that leaves out empty chunks: where it has any, in no order."""
        return None

    @abstractmethod
    def read(self, region: Region, out: np.ndarray) -> None:
        """Fill `out`, a C-contiguous array of the region's shape and `volume.dtype`. See Access."""

    def verify(self) -> None:  # noqa: B027
        """After the last read: raise if the rest of the file, such as a checksum, shows damage."""

    def close(self) -> None:  # noqa: B027
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class StoredImage(NamedTuple):
    """An image, or a label image, in a store."""

    name: str
    """Its path in its collection, or among its image's labels."""
    path: AnyPath
    levels: tuple[AnyPath, ...] = ()
    """Empty for a bare array."""
    native: object = None
    labels: tuple[StoredImage, ...] = ()


class Group(NamedTuple):
    """What an output keeps of a group that holds images."""

    attributes: dict[str, Any]
    descriptions: dict[str, AnyPath]
    """Files that are true only while the images' finest levels are as they were."""


class Contents(NamedTuple):
    images: tuple[StoredImage, ...]
    groups: dict[str, Group]
    """By their paths in the output."""
    unused: tuple[str, ...]
    """The ledger's names for all else in those groups."""
    is_collection: bool
    """It is a plate or the like, and not one image."""


class Existing(NamedTuple):
    """An image that is amended in place."""

    native: Any
    """That of its StoredImage."""
    kept: tuple[Volume, ...] = ()
    """Its levels, if they stay as they are."""


class LabelOn(NamedTuple):
    """How a label image lies on its image."""

    name: str
    image: Layout | None
    """The image's last level."""
    has_its_grid: bool
    takes_its_axes: bool


class Place(NamedTuple):
    """Where an image goes in an output that holds several."""

    inside: str = ""
    earlier: Layout | None = None
    """A level of an image that comes before it in the output."""
    label: LabelOn | None = None
    existing: Existing | None = None

    @property
    def is_kept(self) -> bool:
        return bool(self.existing and self.existing.kept)


@dataclass(frozen=True)
class Target:
    """What is asked of an output."""

    path: AnyPath
    suffix: str
    """The format's suffix in lower case, such as `.nii.gz`; `/` for a folder of slices."""
    name: str | None = None
    """The dataset's name: the one given with the output, else the input's if that was a dataset."""
    same_format: bool = False
    """The input has this format, so its axis order is kept."""
    compress: str | None = None
    """The user's choice of none, gzip, zstd or lzw. A format refuses one that it cannot honour."""
    inherited_compression: str | None = None
    """The input's `Source.compression` if it has this format. It applies when `compress` is None."""
    chunks: tuple[int | None, ...] | None = None
    """The user's chunk length for each shown axis of the volume given to `plan_output`; None: free."""
    shards: tuple[int | None, ...] | None = None
    ngff: str | None = None
    place: Place = Place()


@dataclass(frozen=True)
class Layout:
    """A format's answer to "can you hold this?": how the output will be written. It is picklable."""

    volume: Volume
    """The output as it will be stored: axes moved, type widened, unit converted.

    A format that cannot hold the volume's scaling leaves it out here, and is asked again with scaled values.
    """
    moved_from: tuple[int | None, ...]
    """For each shown axis of `volume`, the axis that it was given as; None for an added one of length 1.

    Axes of length 1 may be left out.
    """
    files: tuple[str, ...]
    """The names that will appear beside the output, in the order to reveal them: a header comes last."""
    access: Access = Access()
    compressed: bool = False
    warnings: tuple[str, ...] = ()
    """For what the user should know besides lost metadata, such as a value that had to be made up."""
    details: Any = None
    """Whatever the format's `create_sink` needs."""
    kept: frozenset[str] = frozenset()
    """The facts and entries that the output holds. The rest of `Volume.metadata` is reported as dropped."""


class Sink(ABC):
    """An output being written. Making it appear whole, and tidying up after failure, is the engine's job."""

    @abstractmethod
    def encode(self, region: Region, block: np.ndarray) -> object:
        """Do the part of a write that can run on many threads at once, in any order.

        `block` is C-contiguous, of `Layout.volume.dtype`, and is reused once the matching `store` returns.
        A sink that can write in parallel does so here and returns None.
        """

    def store(self, encoded: Any) -> None:  # noqa: B027
        """Take each result of `encode` that is not None, one at a time, and in order if Access says so."""

    def finish(self) -> None:  # noqa: B027
        """Complete the output after the last block. Every failed write must have raised by now."""

    def close(self) -> None:  # noqa: B027
        """Release handles and threads. It is always called, also after a failure, and never raises."""


class FormatModule(Protocol):
    """A format that holds several arrays also has `list_arrays(path) -> list[ArrayEntry]`.

    One whose existing output may hold more than a volume also has `check_replaceable(path, layout)`, which
    raises OutputError unless what is there may be removed. Without it, only files are replaced. Its message
    is also that for a run without --force, so it does not name that flag.

    One that changes the name which is asked for an array has `stored_name(name) -> str`.
    """

    def open_source(self, path: AnyPath, pick: str | None) -> Source:
        """Open `path`, or raise InputError. `pick` is the dataset or series that the user named."""

    def plan_output(self, volume: Volume, target: Target) -> Layout:
        """Decide how to hold `volume`, which has axis letters, or raise OutputError. It touches no file."""

    def create_sink(self, layout: Layout, path: AnyPath) -> Sink:
        """Start the output at `path`: the final name, but in a private folder that it may fill."""


class StackModule(FormatModule, Protocol):
    """A format that is a folder of slices."""

    def is_stack(self, folder: Path, names: Sequence[str]) -> bool:
        """Whether these files are slices, and not each a volume or a figure, going by a few headers."""


class PyramidModule(FormatModule, Protocol):
    """A format that holds levels.

    The sinks of several levels may be open at once. Their `store` calls take turns, they are finished from
    the finest to the coarsest, and the last `finish` completes the output.
    """

    def plan_levels(self, volumes: Sequence[Volume], target: Target, method: str) -> list[Layout]:
        """Like `plan_output`, for each level of a pyramid, finest first."""

    def open_level(self, layout: Layout, path: AnyPath) -> Source:
        """Read a finished level back, whether or not the later ones are."""


class StoreModule(PyramidModule, Protocol):
    """A format of separate chunks. Many processes may write it, and a later run may carry on."""

    def plan_scratch(self, volume: Volume, chunks: Shape, name: str) -> Layout:
        """A bare array, which is written and read like a level."""

    def join_sink(self, layout: Layout, path: AnyPath) -> Sink:
        """A further writer to what `create_sink` made."""

    def stored_bytes(self, layout: Layout, path: AnyPath, region: Region) -> int:
        """The size of the chunks that hold `region`, by which a resumed run tells that some are gone."""

    def contents(self, path: AnyPath, pick: str | None) -> Contents:
        """The images that the user means by this name, and the groups round them."""

    def write_groups(
        self, groups: Mapping[str, Group], images: Collection[str], layout: Layout, path: AnyPath
    ) -> None:
        """Write the groups round the `images` of the output at `path`. `layout` is of any of their levels."""

    def check_amendable(self, images: Sequence[tuple[Place, Layout]], store: Path) -> None:
        """Raise unless a store can take these images' levels. Each comes with its last level's layout."""

    def amendments(self, images: Sequence[tuple[Place, Layout]], store: Path, pending: Path) -> list[Change]:
        """The steps that bring them there from `pending`. After each, every image of the store is whole."""
