"""How a file can be read or written: all that the block planner knows of a format."""

from __future__ import annotations

from dataclasses import dataclass

from poolcli.model.volume import Shape


@dataclass(frozen=True)
class Access:
    """With the defaults, any region can be read or written at any time, from any thread."""

    chunks: Shape | None = None
    """The unit that is coded as a whole, in storage order.

    A source serves any region, but pays for each chunk that it touches. A sink is given only regions that
    start on a chunk edge and end on one, or at the volume's edge, and each chunk exactly once.
    """
    origin: Shape | None = None
    """For a selection from a source: where its first voxel lies among the chunks."""
    ordered: bool = False
    """Regions come in storage order, and each is one unbroken run of the flattened volume.

    A source is read by one thread at a time and never asked for a voxel twice; it may be asked to skip some.
    """
    call_bytes: int = 0
    """Memory that one `read` or `encode` needs besides its block, whatever the block's size."""
    block_copies: float = 0.0
    """Memory that it needs in proportion to its block, as a multiple of the block's bytes."""
    held_bytes: int = 0
    """Memory held for as long as the file is open, if that grows with the volume."""
    is_remote: bool = False
    """Each call waits for a server, so more of them should be under way than there are threads."""
