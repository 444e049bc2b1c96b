"""Which keys of a JSON sidecar a run makes false. The names are those of BIDS, dcm2niix and dcmstack."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from poolcli.plan.plan import Plan


class Change(enum.Flag):
    """What a run does to one axis."""

    NONE = 0
    STEP = enum.auto()
    MERGED = enum.auto()
    COUNT = enum.auto()
    SHIFT = enum.auto()
    EXTENT = enum.auto()
    """It is cropped or padded by a voxel or more."""
    FLIP = enum.auto()
    PLACE = enum.auto()
    """It is no longer the first, second or third."""
    WIDTH = STEP | MERGED
    TURN = FLIP | PLACE
    ANY = WIDTH | COUNT | SHIFT | EXTENT | TURN


# Keys, by the axes that they describe and what must happen to one of those to make them false.
_FALSE_AFTER = {
    ("slice", Change.ANY): "SliceTiming MosaicRefAcqTimes",
    ("slice", Change.WIDTH): "SliceThickness",
    ("slice", Change.STEP): "SpacingBetweenSlices",
    ("slice", Change.TURN): "SliceEncodingDirection",
    ("phase", Change.COUNT): "ReconMatrixPE",
    # Distortion is the field times the first in voxels, and times the second in fields of view.
    ("phase", Change.STEP): "TotalReadoutTime EstimatedTotalReadoutTime BandwidthPerPixelPhaseEncode",
    ("phase", Change.EXTENT): "EffectiveEchoSpacing EstimatedEffectiveEchoSpacing",
    ("phase", Change.TURN): "PhaseEncodingDirection PhaseEncodingAxis InPlanePhaseEncodingDirectionDICOM",
    ("listed", Change.STEP | Change.PLACE): "PixelSize PixelSpacing VoxelSize ImageVoxelSize Resolution",
    ("listed", Change.COUNT | Change.PLACE): "ReconMatrixSize",
    ("space", Change.TURN): "ImageOrientationPatient ImageOrientationPatientDICOM dcmmeta_slice_dim",
    ("space", Change.ANY): "AnatomicalLandmarkCoordinates ImagePositionPatient "
    "ChunkTransformationMatrix ChunkTransformationMatrixAxis",
    ("time", Change.STEP): "RepetitionTime",
    ("time", Change.WIDTH): "DelayTime AcquisitionDuration FrameAcquisitionDuration FrameDuration",
    ("time", Change.SHIFT): "StartTime NumberOfVolumesDiscardedByUser",
    ("all", Change.ANY): "dcmmeta_shape dcmmeta_affine dcmmeta_reorient_transform global time",
}
_RULES = {key: rule for rule, keys in _FALSE_AFTER.items() for key in keys.split()}
_LISTED_BY_VOLUME = {
    *("VolumeTiming", "FrameTimesStart", "FrameDuration", "FrameReferenceTime", "DecayCorrectionFactor"),
    *("ScaleFactor", "ScatterFraction", "PromptRate", "RandomRate", "SinglesRate", "EchoTime", "FlipAngle"),
    *("InversionTime", "RepetitionTimePreparation", "PostLabelingDelay", "LabelingDuration"),
    "VascularCrushingVENC",
}


class Changes:
    """What a plan does to each axis. A sidecar's i, j and k are the spatial axes, fastest on disk first."""

    def __init__(self, plan: Plan) -> None:
        given = plan.levels[0].input
        self._changes = dict(_changes(plan))
        self._space = [axis for axis in reversed(given.order) if axis in given.spatial_axes]
        self._volumes = [axis for axis in range(given.ndim) if axis not in self._space]
        self._time = [axis for axis in self._volumes if given.axes[axis] == "t"] or self._volumes
        self._same_quantity = plan.levels[0].output.same_quantity
        before = [axis for axis in self._space if given.shape[axis] > 1]
        after = [axis for axis in _fastest_first(plan) if axis in before]
        for old, new in zip([axis for axis in before if axis in after], after, strict=True):
            if old != new:
                self._changes[old] |= Change.PLACE

    @property
    def keep_gradients(self) -> bool:
        return not (self._have(self._volumes, Change.ANY) or self._have(self._space, Change.TURN))

    def false_keys(self, fields: Mapping[str, Any]) -> list[str]:
        false = [key for key in fields if self._is_false(key, fields)]
        return false + [f"{key}Units" for key in false if f"{key}Units" in fields]

    def _is_false(self, key: str, fields: Mapping[str, Any]) -> bool:
        value = fields[key]
        if key in _LISTED_BY_VOLUME and isinstance(value, list) and self._have(self._volumes, Change.ANY):
            return True
        if key not in _RULES:
            return key == "Units" and not self._same_quantity
        role, change = _RULES[key]
        phase = fields.get("PhaseEncodingDirection", fields.get("PhaseEncodingAxis"))
        axes = {
            "slice": self._named(fields.get("SliceEncodingDirection")) or self._space[2:],
            "phase": self._named(phase) or self._space[:2],
            "listed": self._space[: len(value)] if isinstance(value, list) else self._space,
            "space": self._space,
            "time": self._time,
            "all": self._space + self._volumes,
        }
        return self._have(axes[role], change)

    def _named(self, direction: object) -> list[int]:
        return [
            axis for letter, axis in zip("ijk", self._space, strict=False) if str(direction)[:1] == letter
        ]

    def _have(self, axes: Sequence[int], change: Change) -> bool:
        return any(self._changes[axis] & change for axis in axes)


def _changes(plan: Plan) -> Iterator[tuple[int, Change]]:
    level = plan.levels[0]
    for place, axis in enumerate(level.input_axes(range(level.input.ndim))):
        assert axis is not None
        old, new = level.input.geometry.placements[axis], level.output.geometry.placements[place]
        length, count = level.input.shape[axis], level.output.shape[place]
        step = new.index_map.step / old.index_map.step
        happened = {
            Change.STEP: not math.isclose(abs(step), 1),
            Change.MERGED: not level.windows[axis].is_identity,
            Change.COUNT: count != length,
            Change.SHIFT: new.index_map.shift != old.index_map.shift,
            Change.EXTENT: abs(count * abs(step) - length) >= abs(step),
            Change.FLIP: step < 0,
        }
        yield axis, Change(sum(change.value for change, did in happened.items() if did))


def _fastest_first(plan: Plan) -> list[int | None]:
    """The input's axes, in the order in which the output stores them."""
    stored = plan.stored(0)
    moved_from = plan.outputs[0].layout.moved_from if plan.outputs else range(stored.ndim)
    return plan.levels[0].input_axes([moved_from[axis] for axis in reversed(stored.order)])
