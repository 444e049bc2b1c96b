"""Multiscales that follow another: an image's own with new levels, and a label image's on those of its image."""

from __future__ import annotations

import re
from collections.abc import Sequence

from poolcli.formats.zarr.geometry import composed
from poolcli.formats.zarr.store import Json, Node, objects
from poolcli.model.volume import Volume

_TRANSFORMS = "coordinateTransformations"


def with_levels(image: Node, levels: Sequence[Volume], method: str) -> Json:
    """The image's first multiscale with these levels. The finest keeps its entry, and places the others."""
    old = image.multiscales[0]
    finest = old["datasets"][0]
    scales, starts = composed(image, [finest], levels[0].ndim)
    datasets = [finest]
    for number, level in enumerate(levels[1:], 1):
        pairs = zip(level.geometry.placements, levels[0].geometry.placements, strict=True)
        factors = [round(own.step / first.step) for own, first in pairs]
        steps = [
            {"type": "scale", "scale": (scales * factors).tolist()},
            {"type": "translation", "translation": (starts + (scales * factors - scales) / 2 + 0.0).tolist()},
        ]
        datasets.append({"path": _level_name(finest["path"], number), _TRANSFORMS: steps})
    if len(datasets) == len(old["datasets"]) == 1:
        return old
    # `metadata` tells how the old levels were made.
    return {key: value for key, value in old.items() if key != "metadata"} | {
        "datasets": datasets,
        "type": method,
    }


def _level_name(finest: str, number: int) -> str:
    """After 0, s0 or scale0/image come 1, s1 or scale1/image."""
    found = re.fullmatch(r"(\D*?)(0+)(\D.*|)", finest.strip("/"))
    if found:
        return f"{found[1]}{number:0{len(found[2])}}{found[3]}"
    return f"s{number}" if finest.strip("/").split("/")[0].isdigit() else str(number)


def on_image(image: Json, axes: Sequence[int], count: int) -> Json:
    """The axes and first `count` levels of an image's multiscale, for a label image that has these `axes` of it."""

    def transforms(owner: Json) -> Json:
        steps = [
            step
            | {kind: [step[kind][axis] for axis in axes] for kind in ("scale", "translation") if kind in step}
            for step in objects(owner.get(_TRANSFORMS))
        ]
        return {_TRANSFORMS: steps} if steps else {}

    datasets = [{"path": str(at), **transforms(level)} for at, level in enumerate(image["datasets"][:count])]
    return {"axes": [image["axes"][axis] for axis in axes], "datasets": datasets, **transforms(image)}
