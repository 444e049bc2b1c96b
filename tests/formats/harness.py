"""Drives sources and sinks as their Access allows, with no engine involved."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from poolcli.formats import registry
from poolcli.formats.base import Target
from poolcli.planning.geometry import Geometry, Placement
from poolcli.planning.volume import Volume, region_shape


def describe(array, axes, spacing=None, unit=None, **fields):
    placements = tuple(Placement(spacing=size) for size in spacing or [None] * array.ndim)
    plain = Volume.plain(array.shape, array.dtype)
    return replace(plain, **{"axes": axes, "geometry": Geometry(placements, unit), **fields})


def regions(shape, access, writing):
    """Many small regions that cover `shape`, as awkward as `access` permits."""
    unit = access.chunks if writing and access.chunks else (1,) * len(shape)
    if access.ordered:
        split = next((axis for axis, length in enumerate(shape) if length > 1), 0)
        block = (*unit[:split], 2 * unit[split], *shape[split + 1 :])
    else:
        block = tuple(math.ceil(length / 3 / step) * step for length, step in zip(shape, unit, strict=True))
    parts = [
        [slice(start, min(start + step, length)) for start in range(0, length, step)]
        for length, step in zip(shape, block, strict=True)
    ]
    found = list(itertools.product(*parts))
    return found if access.ordered else found[::-1]


def read(path, pick=None):
    """The closed source, and its voxels in shown order."""
    _, source = registry.open_input(path, pick)
    with source, registry.reading(path):
        volume = source.volume
        stored = np.empty(volume.storage_shape, volume.dtype)

        def read_one(region):
            block = np.full(region_shape(region), 99, volume.dtype)
            source.read(region, block)
            stored[region] = block

        with ThreadPoolExecutor(1 if source.access.ordered else 3) as pool:
            list(pool.map(read_one, regions(stored.shape, source.access, writing=False)))
        source.verify()
    return source, stored.transpose(np.argsort(volume.order))


def as_laid_out(array, layout):
    """`array` with the shown axes that the layout gives it."""
    kept = [axis for axis in layout.moved_from if axis is not None]
    dropped = [axis for axis in range(array.ndim) if axis not in kept]
    return array.transpose(kept + dropped).reshape(layout.volume.shape)


def write(folder, name, array, volume, **target_fields):
    """Write `array`, which `volume` describes, and return the layout."""
    entry, suffix = registry.output_format(name)
    path = folder / name
    layout = entry.module.plan_output(volume, Target(path, suffix, **target_fields))
    stored = as_laid_out(array, layout).transpose(layout.volume.order)
    sink = entry.module.create_sink(layout, path)
    try:

        def encode(region):
            return sink.encode(region, np.ascontiguousarray(stored[region], layout.volume.dtype))

        with ThreadPoolExecutor(3) as pool:
            for encoded in pool.map(encode, regions(stored.shape, layout.access, writing=True)):
                if encoded is not None:
                    sink.store(encoded)
        sink.finish()
    finally:
        sink.close()
    return layout
