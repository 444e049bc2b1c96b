"""The ledger of metadata: what a reader saw, what pooling left true, and what a writer kept.

Whatever the input has and the output's layout does not name as kept is reported as dropped. So a writer
that has never heard of something loses it aloud.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Fact(StrEnum):
    """The metadata that `Volume` has fields for, as the report names it."""

    AXIS_NAMES = "axis names"
    VOXEL_SIZE = "voxel size"
    POSITION = "position"
    ORIENTATION = "orientation"
    TIME_STEP = "time step"
    FILL_VALUE = "fill value"
    LABELS = "label declaration"
    VECTOR_FRAME = "vector frame"
    CHANNEL_NAMES = "channel names"
    CHANNEL_COLOURS = "channel colours"
    DISPLAY_RANGE = "display range"
    DESCRIPTION = "description"


@dataclass(frozen=True)
class Entry:
    """Any other metadata: a tag, a header extension, an attribute or a table beside the image.

    Pooling removes an entry from the volume once it is false. One that a writer brings up to date
    depends on nothing.
    """

    name: str
    """As the report lists it, in the file's own words: `DeltaT`, `DWMRI_gradient_*`."""
    axes: tuple[int, ...] = ()
    """It is false once one of these shown axes is pooled or given another spacing. A statistic names all."""
    of_quantity: bool = False
    """It is false once the values are another quantity, such as a sum or a gradient."""
    of_labels: bool = False
    """It is false once the values are no longer labels."""
    attribute: Any = field(default=None, compare=False)
    """For a user's attribute called `name`: its value as JSON, which any format with attributes can keep."""
