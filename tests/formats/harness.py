"""Drives sources and sinks as their Access allows, with no engine involved; and checks that formats share."""

import itertools
import json
import math
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

from poolcli.errors import InputError, reading
from poolcli.formats import registry
from poolcli.formats.base import Target
from poolcli.model.geometry import Geometry, IndexMap, Placement
from poolcli.model.volume import Channel, Volume, region_shape

OBLIQUE = np.array([[0.6, -1.6, 0, 10], [0.8, 1.2, 0, -20], [0, 0, -3, 30], [0, 0, 0, 1]])
SHEARED = np.array([[1, 0.5, 0, -4], [0, 2, 0.7, 5], [0, 0, 3, 6], [0, 0, 0, 1]])
HALVING = np.array([[2, 0, 0, 0.5], [0, 2, 0, 0.5], [0, 0, 2, 0.5], [0, 0, 0, 1]])


def describe(array, axes, spacing=None, unit=None, channel_names=(), **fields):
    placements = tuple(Placement(spacing=size) for size in spacing or [None] * array.ndim)
    plain = replace(Volume.plain(array.shape, array.dtype), channels=tuple(map(Channel, channel_names)))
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
    with source, reading(path):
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


def ramp(*shape, dtype="i2"):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


def corpus_entries(corpus, format_name):
    return [
        entry
        for entry in json.loads((corpus / "manifest.json").read_text())
        if entry["format"] == format_name
    ]


def halve(source_path, output_path, axes=None, change=lambda volume: volume):
    """Write every other voxel, placed as a 2-voxel window would be, and return the values and layout."""
    source, values = read(source_path)
    volume = change(source.volume)
    axes = volume.spatial_axes if axes is None else axes
    values = values[tuple(slice(None, None, 2 if axis in axes else 1) for axis in range(volume.ndim))]
    maps = [IndexMap(2, 0.5) if axis in axes else IndexMap() for axis in range(volume.ndim)]
    same = source_path.name.split(".")[1][:2] == output_path.name.split(".")[1][:2]
    volume = volume.resampled(values.shape, maps)
    return values, write(output_path.parent, output_path.name, values, volume, same_format=same)


def assert_itk_overlays(source_path, output_path):
    import SimpleITK as sitk  # It is slow to import, and few tests need it.

    before, after = sitk.ReadImage(source_path), sitk.ReadImage(output_path)
    for index in np.vstack([np.zeros(3), np.eye(3)]):
        rest = [0.0] * (before.GetDimension() - 3), [0.0] * (after.GetDimension() - 3)
        expected = before.TransformContinuousIndexToPhysicalPoint([*(2 * index + 0.5), *rest[0]])
        found = after.TransformContinuousIndexToPhysicalPoint([*index, *rest[1]])
        np.testing.assert_allclose(found[:3], expected[:3], atol=2e-3)


def assert_survives_mutation(path, header_bytes, output_name, rounds=150):
    """A file with changed header bytes is refused, or can be read and written again."""
    content = path.read_bytes()
    rng = np.random.default_rng(11)
    refused = 0
    for _ in range(rounds):
        changed = bytearray(content)
        for position in rng.integers(0, header_bytes, rng.integers(1, 6)):
            changed[position] = rng.choice([0, 0x7F, 0x80, 0xFF, rng.integers(256), rng.integers(48, 58)])
        path.write_bytes(changed)
        try:
            read(path)
        except InputError as error:
            assert "Warning" not in repr(error.__cause__)
            refused += 1
        else:
            halve(path, path.with_name(output_name))
    assert 0 < refused < rounds


def assert_checksum_is_checked(path):
    content = bytearray(path.read_bytes())
    content[-6] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        read(path)


def save_nifti(path, array, qform=OBLIQUE, sform=SHEARED, kind=nib.Nifti1Image, **fields):
    image = kind(array, None)
    image.set_qform(qform, 0 if qform is None else 1)
    image.set_sform(sform, 0 if sform is None else 4)
    for name, value in fields.items():
        image.header[name] = value
    nib.save(image, path)
    return path


def patch(path, offset, form, *values):
    content = bytearray(path.read_bytes())
    struct.pack_into(form, content, offset, *values)
    path.write_bytes(content)
