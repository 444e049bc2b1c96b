"""NeXus and Data Exchange, the layouts of neutron and X-ray facilities."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from poolcli.formats.hdf5 import tree
from poolcli.formats.hdf5.axes import Calibration, split_names
from poolcli.model.geometry import Placement

_MAX_DEPTH = 4
_MAX_COORDINATES = 2**20


def signals(path: Path, file: h5py.File) -> list[str]:
    """The datasets that the file offers as its main one."""
    found = list(_signals_under(path, file, ""))
    if not found and tree.trail(path, file, "/exchange/data"):
        return ["/exchange/data"]
    return found


def _signals_under(path: Path, file: h5py.File, name: str) -> Iterator[str]:
    group = (tree.trail(path, file, name) or [None])[-1]
    if not isinstance(group, h5py.Group) or name.count("/") > _MAX_DEPTH:
        return
    attributes = tree.read_attributes(path, group)
    kind = tree.text(attributes.get("NX_class"))
    signal, default = (tree.text(attributes.get(key)) for key in ("signal", "default"))
    if signal and signal in group:
        yield f"{name}/{signal}"
    elif kind == "NXdata":
        # Before 2014 the dataset itself was marked.
        yield from (f"{name}/{key}" for key in group if _is_marked(path, group.get(key)))
    elif default and default in group:
        yield from _signals_under(path, file, f"{name}/{default}")
    elif not name or kind in ("NXentry", "NXsubentry"):
        for key in group:
            child = group.get(key)
            if isinstance(child, h5py.Group) and tree.text(
                tree.read_attributes(path, child).get("NX_class")
            ) in ("NXentry", "NXsubentry", "NXdata"):
                yield from _signals_under(path, file, f"{name}/{key}")


def _is_marked(path: Path, item: h5py.HLObject | None) -> bool:
    mark = tree.read_attributes(path, item).get("signal") if isinstance(item, h5py.Dataset) else None
    return tree.text(mark) == "1" or tree.numbers(mark).tolist() == [1]


def group_axis_names(group_attributes: tree.Attributes, leaf: str, ndim: int) -> tuple[str, ...]:
    """The names in an NXdata group's `axes`, if they describe its dataset `leaf`."""
    described = [
        tree.text(group_attributes.get("signal")),
        *tree.texts(group_attributes.get("auxiliary_signals")),
    ]
    stated = group_attributes.get("axes")
    if leaf not in described and described != [""]:
        return ()
    if names := split_names(stated, ndim):
        return names
    # Some writers list only the axes that have coordinates.
    placed = ["."] * ndim
    for name in tree.texts(stated):
        indices = tree.numbers(group_attributes.get(f"{name}_indices")).tolist()
        if len(indices) == 1 and indices[0] in range(ndim):
            placed[int(indices[0])] = name
    return split_names(placed, ndim)


def coordinates(
    path: Path, group: h5py.Group, names: tuple[str, ...], shape: tuple[int, ...]
) -> dict[int, Calibration]:
    """The calibration of each axis whose name is also a dataset of evenly spaced centres or edges."""
    found = {}
    for axis, (name, length) in enumerate(zip(names, shape, strict=False)):
        item = group.get(name) if name else None
        if not isinstance(item, h5py.Dataset) or not 1 < length < _MAX_COORDINATES:
            continue
        if item.shape not in ((length,), (length + 1,)) or tree.dtype_of(item).kind not in "iuf":
            continue
        with np.errstate(all="ignore"):
            values = item[()].astype(float)
            step = float(values[-1] - values[0]) / (values.size - 1)
            even = bool(np.abs(np.diff(values) - step).max() < 0.01 * abs(step))
        if even:
            first = float(values[0]) + step / 2 * (values.size - length)
            placement = Placement(abs(step), first if step > 0 else None)
            found[axis] = (placement, tree.text(tree.read_attributes(path, item).get("units")))
    return found
