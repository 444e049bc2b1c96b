"""Output grids at any step: from --factor, --voxel-size, --size or --like, and the windows that fill them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from poolcli.errors import DataError
from poolcli.model.arguments import Length
from poolcli.model.boxes import FORGIVEN, Boxes, Footprint
from poolcli.model.geometry import IndexMap, Placement
from poolcli.model.placing import Part
from poolcli.model.units import convert_length
from poolcli.model.volume import SPATIAL, Channel, Regridded, Volume
from poolcli.model.window import PoolingWindow, Sliding
from poolcli.options import Options
from poolcli.plan.axes import values_by_axis

_NEARLY = Fraction(1, 10**6)
_LONGEST = 2**40
# The cosines in a header are good to about the first, and the second is a drift across the grid, in voxels.
_ROUNDING_RADIANS, _ROUNDING_DRIFT = 1e-4, 0.01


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
    def dropped(self) -> int:
        """The voxels that no output touches."""
        before, after = self.start, self.length - self.start - self.count * self.step
        return min(sum(max(math.floor(end + FORGIVEN), 0) for end in (before, after)), self.length)

    @property
    def index_map(self) -> IndexMap:
        first = self.start + self.step * (self.count - 1) * self.flipped
        return IndexMap(float(-self.step if self.flipped else self.step), float(first + (self.step - 1) / 2))


def _snapped(number: Fraction, tolerance: Fraction) -> Fraction:
    return Fraction(round(number)) if abs(number - round(number)) <= tolerance else number


def _whole_if_nearly(step: Fraction) -> Fraction:
    return _snapped(step, step * _NEARLY)


def make_grids(volume: Volume, pooled: tuple[int, ...], options: Options) -> dict[int, AxisGrid]:
    """For each axis that the options resample."""
    if options.like_volume:
        return {axis: grid for axis, (_, grid) in match_like(volume, options.like_volume).items()}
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
            step = Fraction(1) if is_lone else _whole_if_nearly(_step_to(voxel_sizes[axis], volume, axis))
        elif size:
            step = Fraction(length, size)
        else:
            step = Fraction(1) if is_lone else _whole_if_nearly(Fraction(factors[axis]))
        if size:
            count, start = size, _snapped((length - size * step) / 2, FORGIVEN)
        else:
            ratio = _snapped(length / step, FORGIVEN * (step.denominator > 1))
            count, start = max(math.ceil(ratio), 1) if options.ceil else math.floor(ratio), Fraction(0)
        if not 0 < count <= _LONGEST or step * count > _LONGEST**1.2:
            outcome = "no voxel" if count == 0 else "a grid too large for any file"
            raise DataError(
                f"along {volume.axes[axis]}, a step of {float(step):g} over {length} voxels gives {outcome}. "
                f"Check {options.sizes.option}."
            )
        grids[axis] = AxisGrid(length, count, start, step, from_header=bool(options.voxel_size))
    return grids


def _step_to(wanted: Length, volume: Volume, axis: int) -> Fraction:
    return Fraction(in_own_unit(wanted, volume, axis)) / Fraction(_spacing(volume, axis, "it"))


def in_own_unit(length: Length, volume: Volume, axis: int) -> float:
    if length.unit is None:
        return length.value
    if volume.axes[axis] not in SPATIAL:
        raise DataError(
            f"{volume.axes[axis]} is not a spatial axis, so it has no size in {length.unit}. Give a bare number."
        )
    _spacing(volume, axis, "it")
    if volume.geometry.unit is None:
        raise DataError(
            f"its voxel size has no unit, so it cannot be brought to {length}. "
            f"State its unit, as with --unit {length.unit}."
        )
    return convert_length(length.value, length.unit, volume.geometry.unit)


def _spacing(volume: Volume, axis: int, subject: str) -> float:
    spacing = volume.geometry.placements[axis].spacing
    if not (spacing and 0 < spacing < math.inf):
        advice = (
            "State the input's with --spacing and --unit" if subject == "it" else "Give the shape with --size"
        )
        raise DataError(f"{subject} has no voxel size along {volume.axes[axis]}. {advice}.")
    return spacing


def match_like(volume: Volume, like: Volume) -> dict[int, tuple[int, AxisGrid]]:
    """For each axis of `volume` that one of `like` runs along: that axis, and its grid."""
    if not like.spatial_axes:
        raise DataError("the file of --like has no voxel size. Give the shape with --size.")
    for each, subject in ((volume, "it"), (like, "the file of --like")):
        for axis in each.spatial_axes:
            if each.shape[axis] > 1:
                _spacing(each, axis, subject)
    like = like.in_unit(volume.geometry.unit) if volume.geometry.unit else like
    own, wanted = (
        each.geometry.ras_affine(each.xyz)
        if volume.geometry.oriented or like.geometry.oriented
        else each.geometry.affine(each.xyz)
        for each in (volume, like)
    )
    directions = own[:3, :3] / np.linalg.norm(own[:3, :3], axis=0)
    if not abs(np.linalg.det(directions)) > 1e-9:
        raise DataError("its axes lie in one plane, so it has no grid to match. Correct its header.")
    mapping, matched = np.linalg.solve(own, wanted), {}
    for column, other in enumerate(like.xyz):
        if other is None:
            continue
        direction = wanted[:3, column] / np.linalg.norm(wanted[:3, column])
        row, count = int(abs(direction @ directions).argmax()), like.shape[other]
        angle = math.asin(min(float(np.linalg.norm(np.cross(directions[:, row], direction))), 1.0))
        if (
            angle > _ROUNDING_RADIANS
            and abs(np.delete(mapping[:3, column], row)).max() * count > _ROUNDING_DRIFT
        ):
            raise DataError(
                f"the grid of --like is turned by {math.degrees(angle):.3g} degrees against its own, and poolcli does "
                "not rotate. Use --voxel-size, or a tool such as antsApplyTransforms or mrtransform."
            )
        if (along := volume.xyz[row]) is None:
            if count > 1:
                raise DataError(
                    f"the file of --like has an axis {like.axes[other]}, which this one lacks. Use --size."
                )
            continue
        step, flipped = _whole_if_nearly(Fraction(abs(mapping[row, column]))), bool(mapping[row, column] < 0)
        centre = Fraction(mapping[row, 3]) + Fraction(1, 2)
        start = _snapped(centre + step / 2 - step * count if flipped else centre - step / 2, FORGIVEN)
        matched[along] = other, AxisGrid(volume.shape[along], count, start, step, True, flipped)
    return matched


def fill_grid(grid: AxisGrid, options: Options) -> tuple[PoolingWindow, Part, Part]:
    """The windows of the outputs that touch the input, and the parts of the input and output that they cover."""
    length, step = grid.length, grid.step
    slack = FORGIVEN * min(step, Fraction(1)) * grid.from_header
    before, count = 0, grid.count
    if not options.kernel:  # Whose windows all hold a voxel, wherever their centres lie.
        before = max(math.floor((slack - grid.start) / step), 0)
        count = min(math.ceil((length - slack - grid.start) / step), grid.count) - before
    if count < 1:  # A window is still needed, and its one output lies past the end.
        return Sliding.identity(1), Part(0, 1, length), Part(grid.count, 1, grid.count)
    start, outputs = grid.start + before * step, Part(before, count, grid.count, grid.flipped)
    footprint = _footprint(step, options)
    is_whole = step.denominator == start.denominator == 1 and -step < start <= length - 1 - (count - 1) * step
    if is_whole and (step == 1 or footprint in ("touch", "area", "interpolation")):
        first, stop = max(int(start), 0), min(int(start + count * step), length)
        window = Sliding(stop - first, count, int(step), int(step), low=first - int(start))
        return window, Part(first, stop - first, length), outputs
    boxes, first = Boxes.over(length, count, start, step, footprint, forgives=grid.from_header).trimmed()
    return boxes, Part(first, boxes.length, length), outputs


def _footprint(step: Fraction, options: Options) -> Footprint:
    assert options.method
    footprint = options.method.footprint
    if options.filter and options.method.filters:
        return options.filter
    if footprint != "centre" and options.weights == "equal":
        return "touch"
    return "centre" if options.method.votes and step <= 1 else footprint


def as_asked(
    output: Volume, volume: Volume, pooled: tuple[int, ...], options: Options
) -> tuple[Volume, tuple[int, ...] | None]:
    """The resampled `volume` with the very sizes, axis order or added axis that the options ask for.

    Also gives the input's axis behind each of the output's, if their order has changed.
    """
    axes = None
    if options.voxel_size:
        for axis, size in values_by_axis(options.voxel_size, volume, pooled).items():
            if (placement := output.geometry.placements[axis]).spacing:
                exact = replace(placement, spacing=in_own_unit(size, volume, axis))
                output = replace(output, geometry=output.geometry.with_placement(axis, exact))
    if options.like_volume:
        output, axes = _on_grid_of(options.like_volume, output, match_like(volume, options.like_volume))
    if options.values:
        output = _with_label_axis(output, options.values.values)
        axes = axes and (*axes, len(axes))
    return output, axes


def _on_grid_of(
    like: Volume, output: Volume, matched: dict[int, tuple[int, AxisGrid]]
) -> tuple[Volume, tuple[int, ...] | None]:
    own, wanted = output.geometry, like.geometry
    slots, by_like = sorted(matched), sorted(matched, key=lambda axis: matched[axis][0])
    is_alike = (own.oriented, own.frame, own.unit or wanted.unit) == (
        wanted.oriented,
        wanted.frame,
        wanted.unit or own.unit,
    )
    if (
        is_alike
        and slots == by_like
        and all(
            like.axes[other] == output.axes[axis] and not grid.flipped
            for axis, (other, grid) in matched.items()
        )
    ):
        return output, None  # The input's own header can be moved there, and so keeps all else.
    behind = dict(zip(slots, by_like, strict=True))
    axes = tuple(behind.get(axis, axis) for axis in range(output.ndim))
    letters, placements = list(output.axes), [own.placements[axis] for axis in axes]
    for slot, axis in behind.items():
        other = wanted.placements[matched[axis][0]]
        letters[slot] = like.axes[matched[axis][0]]
        placements[slot] = replace(
            other,
            origin=None if wanted.oriented else other.start,
            index_map=placements[slot].index_map,
            pooled=True,
        )
    spare = (letter for letter in SPATIAL if letter not in [letters[slot] for slot in slots])
    letters = [
        next(spare) if letter in SPATIAL and axis not in behind else letter
        for axis, letter in enumerate(letters)
    ]
    by_storage = iter(sorted(slots, key=lambda slot: like.order.index(matched[behind[slot]][0])))
    arranged = replace(
        output.without_entries_on(slots),
        shape=tuple(output.shape[axis] for axis in axes),
        order=tuple(next(by_storage) if axis in behind else axis for axis in output.order),
        axes="".join(letters),
        geometry=replace(
            wanted, placements=tuple(placements), unit=wanted.unit or own.unit, time_unit=own.time_unit
        ),
        native=Regridded(output.native),
    )
    return arranged, axes


def _with_label_axis(output: Volume, labels: Sequence[Fraction | float]) -> Volume:
    if (channel := output.axis("c")) is not None and output.shape[channel] > 1:
        raise DataError(
            "it has channels already, and the labels' shares are to be channels. Pick one, as with --region c=0."
        )
    return replace(
        output.without_channels(),
        shape=(*output.shape, len(labels)),
        order=(*output.order, output.ndim),
        axes=output.axes.replace("c", "n") + "c",
        geometry=replace(output.geometry, placements=(*output.geometry.placements, Placement())),
        channels=tuple(Channel(str(as_number(label))) for label in labels),
        native=output.native if isinstance(output.native, Regridded) else Regridded(output.native),
    )


def as_number(value: Fraction | float) -> int | float:
    return int(value) if value % 1 == 0 else float(value)
