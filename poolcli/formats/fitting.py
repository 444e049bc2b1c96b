"""Steps that formats share when they fit a volume to what they can hold."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from poolcli.errors import OutputError
from poolcli.formats.base import Target
from poolcli.model.geometry import Placement
from poolcli.model.metadata import Fact
from poolcli.model.volume import Volume

MovedFrom = tuple[int | None, ...]
RGB = "RGB colour"
"""The ledger's name for `Volume.colour`."""


def move_axes(volume: Volume, moved_from: MovedFrom, letters: str, *, fortran: bool) -> Volume:
    """The volume with new shown axes, stored in C or Fortran order. See Layout.moved_from."""
    old = volume.geometry.placements
    placements = tuple(Placement() if axis is None else old[axis] for axis in moved_from)
    shown = range(len(moved_from))
    return replace(
        volume,
        shape=tuple(1 if axis is None else volume.shape[axis] for axis in moved_from),
        axes=letters,
        order=tuple(reversed(shown) if fortran else shown),
        geometry=replace(volume.geometry, placements=placements),
    )


def arrange_by_letter(
    volume: Volume, target: Target, slots: str, *, fortran: bool, required: str = "", positional: bool = False
) -> tuple[Volume, MovedFrom]:
    """Move axes into a format's `slots`, such as "xyztc". An `n` takes a free `t` or `c`.

    A slot that no axis fills is left out, unless it is `required`, or the format is `positional` (it tells
    axes by their place) and a later slot is filled. Axes of length 1 that find no slot are dropped.
    """
    filled = {letter: axis for axis, letter in enumerate(volume.axes) if letter in slots}
    homeless = [axis for axis, letter in enumerate(volume.axes) if letter not in slots]
    for axis in sorted(homeless, key=lambda axis: volume.shape[axis] == 1):
        candidates = [slot for slot in "tc" if slot in slots and volume.axes[axis] == "n"]
        free = [slot for slot in candidates if slot not in filled]
        if volume.shape[axis] > 1:
            free += [slot for slot in candidates if slot in filled and volume.shape[filled[slot]] == 1]
        if free:
            filled[free[0]] = axis
        elif volume.shape[axis] > 1:
            raise OutputError(
                target.path,
                f"this format has the axes {slots}, so there is no place for axis {axis} "
                f"(length {volume.shape[axis]}) of the shape {volume.shape}. "
                "Write .npy or .h5, or name the axes with --axes.",
            )
    kept = [slot for slot in slots if slot in filled or slot in required]
    letters = slots[: slots.index(kept[-1]) + 1] if positional and kept else "".join(kept)
    moved_from = tuple(filled.get(slot) for slot in letters)
    return move_axes(volume, moved_from, letters, fortran=fortran), moved_from


def without_orientation(volume: Volume) -> tuple[Volume, frozenset[str]]:
    """The volume for a format that names no world, and the facts that survive that.

    Even a grid along RAS loses its orientation there, since no reader can tell it from one along LPS.
    """
    old = volume.geometry
    geometry, kept = old.aligned(volume.xyz)
    if Fact.POSITION not in kept:
        geometry = replace(geometry, frame="RAS")  # It counts from the input's first voxel, in no world.
    is_in_a_world = (old.anatomical and not old.nominal) or old.frame != "RAS"
    return replace(volume, geometry=geometry), kept - {Fact.ORIENTATION} if is_in_a_world else kept


def widen_type(volume: Volume, target: Target, held: Sequence[str]) -> Volume:
    """The volume in the first of the `held` types that loses nothing, in native byte order."""
    dtype = volume.dtype.newbyteorder("=")
    candidates = [np.dtype(name) for name in held]
    if dtype in candidates:
        return replace(volume, dtype=dtype)
    for candidate in candidates:
        # NumPy calls int64 to float64 safe, though it rounds.
        rounds = dtype.kind in "iu" and dtype.itemsize == 8 and candidate.kind in "fc"
        if np.can_cast(dtype, candidate, "safe") and not rounds:
            return replace(volume, dtype=candidate)
    for candidate in candidates if volume.value_range else ():
        if _holds(candidate, *volume.value_range or ()):
            return replace(volume, dtype=candidate)
    nearest = max(
        (each for each in candidates if each.kind == "f"), key=lambda each: each.itemsize, default=None
    )
    rounded = f", or give --dtype {nearest} to round them" if nearest and dtype.kind != "c" else ""
    raise OutputError(
        target.path,
        f"this format holds {', '.join(held)}, but not {dtype.name} values. Write .npy or .h5{rounded}.",
    )


def _holds(dtype: np.dtype, lowest: int, highest: int) -> bool:
    """Whether every integer in the range is a value of this type."""
    if dtype.kind == "f":
        return max(-lowest, highest) <= 2 ** (np.finfo(dtype).nmant + 1)
    return dtype.kind in "iu" and np.iinfo(dtype).min <= lowest and highest <= np.iinfo(dtype).max


def choose_compression(target: Target, offered: Collection[str]) -> str | None:
    """The codec to write with: the user's, which must be one of `offered`, else the input's."""
    if target.compress is None:
        return target.inherited_compression
    if target.compress == "none":
        return None
    if target.compress not in offered:
        raise OutputError(
            target.path,
            f"this format cannot be compressed with {target.compress}. "
            f"Give --compress {' or --compress '.join(offered or ['none'])}.",
        )
    return target.compress


def gzip_by_suffix(target: Target, gzipped: bool) -> bool:
    """For formats whose name says whether they are gzipped: refuse a --compress that says otherwise."""
    if target.compress not in (None, "gzip" if gzipped else "none"):
        state, codec = ("always gzipped", "gzip") if gzipped else ("never compressed", "none")
        raise OutputError(
            target.path, f"a {target.suffix} file is {state}. Change the name, or give --compress {codec}."
        )
    return gzipped


def unchunked_warnings(target: Target) -> tuple[str, ...]:
    if target.chunks is None and target.shards is None:
        return ()
    return (f"A {target.suffix} file has no chunks, so --chunks and --shards have no effect.",)
