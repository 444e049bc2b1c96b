"""Output grids at any step, and those that --factor, --voxel-size and --size ask for."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

from poolcli.errors import DataError
from poolcli.model.arguments import Length
from poolcli.model.boxes import FORGIVEN
from poolcli.model.geometry import IndexMap
from poolcli.model.units import convert_length
from poolcli.model.volume import SPATIAL, Volume
from poolcli.options import Options
from poolcli.plan.axes import values_by_axis

_NEARLY = Fraction(1, 10**6)
_LONGEST, _FARTHEST = 2**40, 2**48


@dataclass(frozen=True)
class AxisGrid:
    """Along an axis of `length` voxels, output `i` covers `start + i * step` to the next."""

    length: int
    count: int
    start: Fraction
    step: Fraction
    from_header: bool = False
    """Its numbers carry the rounding errors of a header."""
    flipped: bool = False
    """The outputs are then taken in reverse."""

    @property
    def defect(self) -> str | None:
        if 0 < self.count <= _LONGEST and abs(self.start) + self.step * self.count <= _FARTHEST:
            return None
        outcome = "a grid too large for any file" if self.count else "no voxel"
        return f"a step of {float(self.step):g} over {self.length} voxels gives {outcome}"

    @property
    def dropped(self) -> int:
        """The voxels that no output touches."""
        before, after = self.start, self.length - self.start - self.count * self.step
        return min(sum(max(math.floor(end + FORGIVEN), 0) for end in (before, after)), self.length)

    @property
    def index_map(self) -> IndexMap:
        first = self.start + self.step * (self.count - 1) * self.flipped
        return IndexMap(float(-self.step if self.flipped else self.step), float(first + (self.step - 1) / 2))


def snapped(number: Fraction, tolerance: Fraction) -> Fraction:
    return Fraction(round(number)) if abs(number - round(number)) <= tolerance else number


def whole_if_nearly(step: Fraction) -> Fraction:
    return snapped(step, step * _NEARLY)


def make_grids(volume: Volume, pooled: tuple[int, ...], options: Options) -> dict[int, AxisGrid]:
    """For each axis that the options resample."""
    sizes, factors = (
        values_by_axis(options.size, volume, pooled),
        values_by_axis(options.factor, volume, pooled),
    )
    voxel_sizes = values_by_axis(options.voxel_size, volume, pooled)
    grids = {}
    for axis in pooled:
        length, size = volume.shape[axis], sizes.get(axis)
        is_lone = length == 1 and options.sizes.is_single
        if options.voxel_size:
            is_lone &= volume.geometry.placements[axis].spacing is None
            step = Fraction(1) if is_lone else whole_if_nearly(_step_to(voxel_sizes[axis], volume, axis))
        elif size:
            step = Fraction(length, size)
        else:
            step = Fraction(1) if is_lone else whole_if_nearly(Fraction(factors[axis]))
        if size:
            count, start = size, snapped((length - size * step) / 2, FORGIVEN)
        else:
            ratio = snapped(length / step, FORGIVEN * (step.denominator > 1))
            count, start = max(math.ceil(ratio), 1) if options.ceil else math.floor(ratio), Fraction(0)
        grids[axis] = AxisGrid(length, count, start, step, from_header=bool(options.voxel_size))
    return grids


def _step_to(wanted: Length, volume: Volume, axis: int) -> Fraction:
    return Fraction(in_own_unit(wanted, volume, axis)) / Fraction(known_spacing(volume, axis))


def in_own_unit(length: Length, volume: Volume, axis: int) -> float:
    if length.unit is None:
        return length.value
    if volume.axes[axis] not in SPATIAL:
        raise DataError(
            f"{volume.axes[axis]} is not a spatial axis, so it has no size in {length.unit}. Give a bare number."
        )
    known_spacing(volume, axis)
    if volume.geometry.unit is None:
        raise DataError(
            f"its voxel size has no unit, so it cannot be brought to {length}. "
            f"State its unit, as with --unit {length.unit}."
        )
    return convert_length(length.value, length.unit, volume.geometry.unit)


def known_spacing(volume: Volume, axis: int) -> float:
    spacing = volume.geometry.placements[axis].spacing
    if not (spacing and 0 < spacing < math.inf):
        raise DataError(
            f"it has no voxel size along {volume.axes[axis]}. State the input's with --spacing and --unit."
        )
    return spacing


def as_number(value: Fraction | float) -> int | float:
    return int(value) if value % 1 == 0 else float(value)
