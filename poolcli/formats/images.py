"""nibabel's images in memory. Each is described as a NIfTI file is, and its result gets the same header."""

from __future__ import annotations

import io
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import nibabel
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.spatialimages import HeaderDataError, SpatialImage

from poolcli.errors import DataError, damaged_on, reading
from poolcli.formats import nifti, registry
from poolcli.formats.base import Layout
from poolcli.formats.nifti.header import Extension, Native, drop_broken_forms
from poolcli.model.volume import Volume

STAND_IN = "image.nii"
"""The file as which a result is planned. It is never written."""

_WIDER_TYPES = ("uint8", "int16", "int32", "float32", "float64", "complex64", "complex128")


class Described(NamedTuple):
    volume: Volume
    warnings: tuple[str, ...]


def is_image(given: Any) -> bool:
    return isinstance(given, nibabel.filebasedimages.FileBasedImage)


def describe(image: Any) -> Described:
    """Reads no voxel."""
    header, warnings = _nifti_header(image), list[str]()
    proxy, dtype = image.dataobj, image.dataobj.dtype
    is_colour = dtype.names is not None
    header.set_data_dtype(dtype if is_colour else "uint8")
    header["scl_slope"], header["scl_inter"] = getattr(proxy, "slope", 1), getattr(proxy, "inter", 0)
    with np.errstate(all="ignore"):
        drop_broken_forms(header, warnings)
        extensions = tuple(Extension(each.get_code(), each.content) for each in header.extensions)
        volume = nifti.describe(Native(header, extensions), path := _path(image))
    labels = volume.labels or registry.is_named_as_labels(path)
    volume = replace(volume, dtype=volume.dtype if is_colour else dtype, labels=labels)
    if volume.defect:
        raise DataError(f"The image cannot be pooled: {volume.defect}")
    return Described(volume, tuple(warnings))


def stored_voxels(image: Any) -> np.ndarray:
    """Unscaled, with a colour's samples on a last axis."""
    proxy = image.dataobj
    with reading(_path(image)), damaged_on(_path(image), OSError, EOFError):
        voxels = proxy.get_unscaled() if isinstance(proxy, ArrayProxy) else np.asanyarray(proxy)
    return voxels[..., None].view("u1") if voxels.dtype.names else voxels


def scaled_voxels(image: Any) -> np.ndarray:
    with reading(_path(image)), damaged_on(_path(image), OSError, EOFError):
        return np.asanyarray(image.dataobj)


def on_grid_of(image: Any, voxels: np.ndarray) -> Any:
    header = image.header.copy()
    voxels = voxels.astype(_set_type(header, voxels.dtype), copy=False)
    return type(image)(voxels, image.affine, header, extra=image.extra)


def make_image(source: Any, layout: Layout, voxels: np.ndarray) -> Any:
    """An image of the class of `source`. `voxels` are in the layout's shown order."""
    is_second = nibabel.Nifti2Header.may_contain_header(layout.details.ljust(540))
    kind = nibabel.Nifti2Image if is_second else nibabel.Nifti1Image
    header = kind.header_class.from_fileobj(io.BytesIO(layout.details), check=False)
    data: Any = voxels.astype(layout.volume.dtype, copy=False)
    if (colour := header.get_data_dtype()).names:
        data = np.ascontiguousarray(data).view(colour)[..., 0]
    elif scaling := layout.volume.scaling:  # nibabel scales only what it reads through a proxy.
        # It would also save them with a scaling of its own, and so round them, if the type were whole.
        header.set_data_dtype(np.promote_types(data.dtype, "float32"))
        data = ArrayProxy(io.BytesIO(data.tobytes("F")), (data.shape, data.dtype, 0, *scaling), mmap=False)
    if not isinstance(source, nibabel.Nifti1Pair):
        return _of_other_class(source, data, header)
    if is_second == isinstance(source.header, nibabel.Nifti2Header):
        kind = type(source)
    affine = None if source.affine is None else header.get_best_affine()
    return kind(data, affine, header, extra=source.extra)


def _path(image: Any) -> Path:
    return Path(image.get_filename() or "the image")


def _nifti_header(image: Any) -> Any:
    """A copy that agrees with the image's shape and affine, either of which may have been changed."""
    if isinstance(image, nibabel.Nifti1Pair):
        header = type(image)(image.dataobj, image.affine, image.header).header
        if image.affine is not None and header["sform_code"] == header["qform_code"] == 0:
            header.set_sform(image.affine, "aligned")  # Or nibabel would centre the result afresh.
        return header
    if not isinstance(image, nibabel.AnalyzeImage | nibabel.MGHImage) and type(image) is not SpatialImage:
        raise DataError(
            f"nibabel cannot make a new {type(image).__name__} of voxels. "
            "If it is a volume, convert it with nibabel.Nifti1Image.from_image."
        )
    header = nibabel.Nifti2Image(image.dataobj, image.affine, dtype="uint8").header
    zooms = image.header.get_zooms()
    header["pixdim"][4 : len(zooms) + 1] = zooms[3:]
    if image.affine is None:
        header["pixdim"][1:4][: len(zooms)] = zooms[:3]
    header.set_xyzt_units("mm")
    return header


def _of_other_class(source: Any, data: Any, moved: Any) -> Any:
    """The source's own header, with the grid of a NIfTI one."""
    header, affine = source.header.copy(), None if source.affine is None else moved.get_best_affine()
    dtype = _set_type(header, moved.get_data_dtype().newbyteorder("="))
    data = data.astype(dtype, copy=False) if isinstance(data, np.ndarray) else data
    header.set_data_shape(data.shape)
    header.set_zooms(moved.get_zooms()[: len(header.get_zooms())])
    if isinstance(source, nibabel.MGHImage):
        header["fov"] = max(np.multiply(header["dims"][:3], header["delta"]))
    elif isinstance(source, nibabel.AnalyzeImage):
        header["glmin"] = header["glmax"] = header["cal_min"] = header["cal_max"] = 0
    if isinstance(source, nibabel.Spm99AnalyzeImage) and affine is not None:
        header["origin"][:3] = np.rint(np.linalg.inv(affine)[:3, 3]) + 1
    return type(source)(data, affine, header, extra=source.extra)


def _set_type(header: Any, dtype: np.dtype) -> np.dtype:
    """Give the header this type, or the first wider one that it holds."""
    for candidate in (dtype, *(np.dtype(name) for name in _WIDER_TYPES if np.can_cast(dtype, name))):
        try:
            header.set_data_dtype(candidate)
        except (HeaderDataError, nibabel.freesurfer.mghformat.MGHError):
            continue
        return candidate
    raise DataError(
        f"This kind of image cannot hold {dtype.name} values. Give --dtype float32 to round them."
    )
