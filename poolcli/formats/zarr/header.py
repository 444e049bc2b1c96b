"""What a Zarr input hands on to a Zarr output."""

from __future__ import annotations

from dataclasses import dataclass

from poolcli.formats.zarr.codecs import Codec
from poolcli.formats.zarr.nodes import Json
from poolcli.model.volume import Shape


@dataclass(frozen=True)
class ZarrHeader:
    """Per-axis values are in the input's shown order."""

    shape: Shape
    dtype: str
    letters: str
    chunks: Shape
    shards: Shape | None
    codec: Codec | None
    attributes: Json
    """Those of the image's group, with the `ome` ones unnested, or those of a plain array."""
    axes: tuple[Json, ...] = ()
    name: str | None = None
    has_label_images: bool = False
