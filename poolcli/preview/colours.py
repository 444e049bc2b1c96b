"""Turns the values of slices into colours: greys, a colour for each label, or channels added together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from poolcli.model.volume import Channel
from poolcli.preview.slices import Side, Slice
from poolcli.preview.text import INK, Colour

_NAN = (150, 30, 60)
_RGB = ("FF0000", "00FF00", "0000FF")
_PAIR = ("00FF00", "FF00FF")  # Unlike red and green, these differ to every eye.
_MANY = (*_RGB, "00FFFF", "FF00FF", "FFFF00", "FF8000", "8000FF")
_CLIPPED_PERCENT = 0.05  # So that a few hot voxels do not turn the rest black.
_NO_VALUE = float(np.finfo(np.float32).max)  # Registration tools mark what lies outside an image with it.
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # Its fraction, in 64 bits.

Legend = list[tuple[str, Colour]]
Range = tuple[float, float]


class Painted(NamedTuple):
    panels: list[Image.Image]
    legend: Legend


def paint(sides: Sequence[Side], columns: Sequence[Sequence[Slice]]) -> list[Painted]:
    """The slices of each side. Sides that show the same quantities share their scales."""
    are_labels = [side.labels and _are_whole(column) for side, column in zip(sides, columns, strict=True)]
    painted = []
    for side, column, is_labels in zip(sides, columns, are_labels, strict=True):
        if is_labels:
            colours = [_label_colours(each.values) for each in column]
            legend: Legend = [("a colour for each label, black 0", INK)]
        else:
            alike = [
                number
                for number, other in enumerate(sides)
                if (len(other.channels), other.own_scale) == (len(side.channels), side.own_scale)
                and not are_labels[number]
            ]
            samples = np.concatenate([_flat(each.values) for number in alike for each in columns[number]])
            colours, legend = _scaled_colours(sides[alike[0]], column, samples.astype(np.float64))
        panels = [Image.fromarray(rgb[each.pixels]) for rgb, each in zip(colours, column, strict=True)]
        painted.append(Painted(panels, legend))
    return painted


def _flat(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, values.shape[-1])


def _are_whole(slices: Sequence[Slice]) -> bool:
    """Many label images are stored as floats."""
    floats = (each.values for each in slices if each.values.dtype.kind == "f")
    return all(((values == np.rint(values)) & (abs(values) < 2**63)).all() for values in floats)


def _label_colours(values: np.ndarray) -> np.ndarray:
    """A label has the same colour in every picture, far from those of the labels next to it in number.

    Channels are layers, each with colours of its own, of which the last is on top.
    """
    hsv = np.zeros((*values.shape[:2], 3), np.uint8)
    for layer in range(values.shape[2]):
        labels = values[..., layer].astype(np.int64).view(np.uint64)
        keys = labels + np.uint64(7 * layer)
        bands = [keys * _GOLDEN_RATIO >> np.uint64(56), 200 - keys % 3 * 40, 245 - keys // 8 % 2 * 60]
        hsv[labels != 0] = np.stack(bands, axis=-1)[labels != 0]
    return np.asarray(Image.frombytes("HSV", (hsv.shape[1], hsv.shape[0]), hsv.tobytes()).convert("RGB"))


def _scaled_colours(
    side: Side, slices: Sequence[Slice], samples: np.ndarray
) -> tuple[list[np.ndarray], Legend]:
    count, is_rgb = len(side.channels), side.volume.colour and len(side.channels) == 3
    known = [side.volume.channels[at] if side.volume.channels else Channel() for at in side.channels]
    tints = np.array([[*bytes.fromhex(code)] for code in (_RGB if is_rgb else _tints(known))])
    ranges = [_range(samples)] * count if is_rgb else [*map(_range, samples.T)]
    light = [_shares(each.values, ranges) @ tints for each in slices]
    # Where many channels overlap, their sum would be plain white.
    dimming = 255 / max(np.percentile(np.concatenate([each.ravel() for each in light]), 99), 255)
    colours = [np.rint(each * dimming).clip(0, 255).astype(np.uint8) for each in light]
    for rgb, each in zip(colours, slices, strict=True):
        rgb[np.isnan(each.values).any(axis=2)] = _NAN

    legend: Legend = [("black {}, white {}".format(*_ends(*ranges[0])), INK)]
    if count > 1 and not is_rgb:
        legend = [
            (f"{channel.name or f'c={at}'}: {' to '.join(_ends(*ends))}", tuple(tint // 2 + 127))
            for at, channel, ends, tint in zip(side.channels, known, ranges, tints, strict=True)
        ]
    return colours, legend + [("red NaN", INK)] * bool(np.isnan(samples).any())


def _ends(low: float, high: float) -> list[str]:
    """In few digits, but enough to tell them apart and to spare a 16-bit value its exponent."""
    digits = next((count for count in range(4, 17) if f"{low:.{count}g}" != f"{high:.{count}g}"), 4)
    return [f"{float(f'{end:.{digits}g}') if end % 1 else end:.{max(digits, 6)}g}" for end in (low, high)]


def _tints(channels: Sequence[Channel]) -> Sequence[str]:
    """The file's colours, if they tell the channels apart."""
    if len(channels) == 1:
        return ["FFFFFF"]
    own = [channel.colour for channel in channels if channel.colour and channel.colour != "000000"]
    if len(own) == len(channels) and len(set(own)) > 1:
        return own
    return _PAIR if len(channels) == 2 else _MANY[: len(channels)]


def _range(samples: np.ndarray) -> Range:
    finite = samples[np.isfinite(samples) & (abs(samples) != _NO_VALUE)]
    if not finite.size:
        return 0.0, 1.0
    low, high = np.percentile(finite, (_CLIPPED_PERCENT, 100 - _CLIPPED_PERCENT), method="nearest")
    return (float(low), float(high)) if low < high else (float(finite.min()), float(finite.max()))


def _shares(values: np.ndarray, ranges: Sequence[Range]) -> np.ndarray:
    low, high = np.transpose(ranges) / 2  # Halved, so that the range of float64 cannot overflow.
    with np.errstate(all="ignore"):
        return np.nan_to_num((values / 2 - low) / np.where(high > low, high - low, 1)).clip(0, 1)
