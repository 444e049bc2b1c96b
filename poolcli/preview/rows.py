"""Draws a file's row: large if it has the sheet to itself, and smaller the more rows there are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from PIL import Image

from poolcli.model.volume import Volume
from poolcli.plan.plan import Plan
from poolcli.preview.colours import Legend, Painted, paint
from poolcli.preview.sheet import PAPER, Row
from poolcli.preview.slices import Side, View, choose_sides, choose_views, read_slices
from poolcli.preview.text import INK, wrap, write

_FAINT, _ALARM = (170, 170, 170), (255, 140, 140)
_FAILED_PAPER = (80, 32, 32)
_MOST_MESSAGE_LINES = 5
_GAP = 2


class _Sizes(NamedTuple):
    """In pixels."""

    panel: int
    """The longest side of any slice."""
    font: int
    margin: int
    gutter: int
    """Between the input and the output."""
    across: int = 3
    """Slices side by side, for the input and again for the output."""

    @property
    def line(self) -> int:
        return self.font * 4 // 3

    @property
    def half(self) -> int:
        return self.across * (self.panel + _GAP) - _GAP

    @property
    def width(self) -> int:
        return 2 * (self.half + self.margin) + self.gutter

    def left(self, side: int) -> int:
        return self.margin + side * (self.half + self.gutter)


# By the most rows. They keep a sheet of up to 2,500 files under the size at which Pillow suspects a bomb.
_SIZES = {
    1: _Sizes(420, 15, 16, 16, across=1),
    30: _Sizes(180, 15, 10, 32),
    150: _Sizes(120, 13, 8, 22),
    600: _Sizes(80, 12, 6, 14),
    1200: _Sizes(64, 11, 6, 12),
}
_SMALLEST = _Sizes(48, 10, 4, 8)


def _sizes(rows: int) -> _Sizes:
    return next((sizes for most, sizes in _SIZES.items() if rows <= most), _SMALLEST)


def draw_row(plan: Plan, rows: int) -> Row:
    """A finished run's input and output, for a sheet of so many rows. Both are read again."""
    sizes, sides = _sizes(rows), choose_sides(plan)
    views = choose_views(sides[0].volume)
    painted = paint(sides, read_slices(plan, sides, views, sizes.panel))
    if painted[0].legend == painted[1].legend:
        painted[1].legend.clear()
    if rows == 1:
        return Row.of(_page(_titles(plan), sides, views, painted, sizes))
    assert plan.inputs[0].location
    return Row.of(_strip(plan.inputs[0].location.spelled, _work(plan), sides, painted, sizes))


def report_row(report: Mapping[str, Any], rows: int) -> Row:
    """For a file that failed or was skipped: its name, and why there is no picture."""
    sizes, name, has_failed = _sizes(rows), report["input"]["path"], report["status"] == "failed"
    room = sizes.width - 2 * sizes.margin
    reason = f"skipped, since {report['output']['path']} exists"
    if has_failed:
        reason = f"failed: {report['error'].removeprefix(f'{name}: ')}"
    lines = wrap(reason, sizes.font, room)
    lines[_MOST_MESSAGE_LINES - 1 :] = filter(None, [" ".join(lines[_MOST_MESSAGE_LINES - 1 :])])
    size = (sizes.width, (1 + len(lines)) * sizes.line + 2 * sizes.margin)
    picture = Image.new("RGB", size, _FAILED_PAPER if has_failed else PAPER)
    for number, line in enumerate([name, *lines]):
        colour = INK if number == 0 else _ALARM if has_failed else _FAINT
        write(picture, (sizes.margin, sizes.margin + number * sizes.line), line, sizes.font, room, colour)
    return Row.of(picture)


def _work(plan: Plan) -> str:
    method = plan.options.method.name if plan.options.method else "output"
    return method + f", level {len(plan.levels) - 1}" * (plan.options.command == "pyramid")


def _titles(plan: Plan) -> tuple[str, str]:
    return f"input: {plan.inputs[0].path.name}", f"{_work(plan)}: {plan.outputs[-1].path.name}"


def _page(
    titles: Sequence[str],
    sides: Sequence[Side],
    views: Sequence[View],
    painted: Sequence[Painted],
    sizes: _Sizes,
) -> Image.Image:
    """The input's slices down the left, and the output's down the right, each with a caption."""
    line, margin = sizes.line, sizes.margin
    pairs = zip(*(each.panels for each in painted), strict=True)
    heights = [line + max(panel.height for panel in pair) + margin for pair in pairs]
    legend_lines = max(len(each.legend) for each in painted)
    picture = Image.new("RGB", (sizes.width, (2 + legend_lines) * line + 3 * margin + sum(heights)), PAPER)
    for number, (title, side, (panels, legend)) in enumerate(zip(titles, sides, painted, strict=True)):
        left, top = sizes.left(number), 2 * margin + 2 * line
        write(picture, (left, margin), title, sizes.font, sizes.half)
        write(picture, (left, margin + line), _summary(side.volume), sizes.font, sizes.half)
        for view, panel, height in zip(views, panels, heights, strict=True):
            write(picture, (left, top), _caption(side, view), sizes.font, sizes.half)
            picture.paste(panel, (left, top + line))
            top += height
        for count, (text, colour) in enumerate(legend):
            write(picture, (left, top + count * line), text, sizes.font, sizes.half, colour)
    return picture


def _strip(
    name: str, work: str, sides: Sequence[Side], painted: Sequence[Painted], sizes: _Sizes
) -> Image.Image:
    """The name, then the input's slices and the output's in a line, then the scale."""
    line, margin = sizes.line, sizes.margin
    top = margin + 2 * line + 2
    bottom = top + max(panel.height for each in painted for panel in each.panels)
    picture = Image.new("RGB", (sizes.width, bottom + line + margin), PAPER)
    write(picture, (margin, margin), name, sizes.font, sizes.width - 2 * margin)
    for number, (prefix, side, each) in enumerate(zip(("", f"{work}: "), sides, painted, strict=True)):
        left, summary = sizes.left(number), prefix + _summary(side.volume, brief=True)
        write(picture, (left, margin + line), summary, sizes.font, sizes.half, _FAINT)
        room = sizes.half if painted[1].legend else sizes.width - 2 * margin
        _write_legend(picture, (left, bottom), each.legend, sizes, room)
        for panel in each.panels:
            picture.paste(panel, (left, top))
            left += panel.width + _GAP
    return picture


def _write_legend(
    picture: Image.Image, place: tuple[int, int], legend: Legend, sizes: _Sizes, room: int
) -> None:
    left: float = place[0]
    for text, colour in legend:
        share = room / len(legend) - sizes.margin
        shade = _FAINT if colour == INK else colour
        left += write(picture, (left, place[1]), text, sizes.font, share, shade) + sizes.margin


def _caption(side: Side, view: View) -> str:
    volume = side.volume
    shown = [axis for axis in (view.across, view.down) if axis is not None]
    at = [
        f"{letter} = {side.middle[axis]}"
        for axis, (letter, length) in enumerate(zip(volume.axes, volume.shape, strict=True))
        if axis not in (*shown, side.channel_axis) and (length > 1 or axis == view.through)
    ]
    if side.channel_axis is not None and not volume.colour:
        at += [f"c = {side.channels.start}:{side.channels.stop}"] * (
            len(side.channels) < volume.shape[side.channel_axis]
        )
    plane = " by ".join(volume.axes[axis] for axis in shown)
    return f"{plane} at {', '.join(at)}" if at else plane


def _summary(volume: Volume, *, brief: bool = False) -> str:
    times = "\N{MULTIPLICATION SIGN}" if brief else " x "
    shape = times.join(map(str, volume.shape)) + f" ({volume.axes})" * (not brief)
    sizes = [volume.geometry.placements[axis].spacing for axis in volume.spatial_axes]
    if not any(sizes):
        return shape
    voxel = times.join(f"{float(f'{size:.3g}'):g}" if size else "?" for size in sizes)
    return f"{shape}, {'' if brief else 'voxel '}{voxel} {volume.geometry.unit or ''}"
