"""MAT-files of version 7.3: HDF5 behind MATLAB's header, with each array's axes reversed."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from poolcli.errors import InputError
from poolcli.formats.base import Source, Target
from poolcli.formats.hdf5 import filters, tree
from poolcli.formats.hdf5.sink import DatasetPlan, choose_chunks
from poolcli.formats.hdf5.source import DatasetSource
from poolcli.formats.mat.variables import CLASS_TYPES, V73, Header, Variable, choose, class_of, file_header
from poolcli.model.volume import Region, Shape, Volume

_USER_BLOCK_BYTES = 512
_COMPLEX_FIELDS = ("real", "imag")


def scan(path: Path) -> list[Variable]:
    with tree.parsing(path), tree.open_file(path) as file:
        return _variables(path, file)


def _variables(path: Path, file: h5py.File) -> list[Variable]:
    # The groups #refs# and #subsystem# hold the contents of cells and objects.
    names = [name for name in file if isinstance(name, str) and not name.startswith("#")]
    return [_variable(path, name, file[name]) for name in names]


def _variable(path: Path, name: str, item: h5py.HLObject) -> Variable:
    attributes = tree.read_attributes(path, item)
    matlab_class = tree.text(attributes.get("MATLAB_class"))
    if not isinstance(item, h5py.Dataset):
        return Variable(name, "sparse" if "MATLAB_sparse" in attributes else "struct")
    if tree.numbers(attributes.get("MATLAB_empty")).any():
        return Variable(name, matlab_class)
    stored = tree.dtype_of(item)
    is_complex = stored.names == _COMPLEX_FIELDS
    real = stored["real"] if is_complex else stored
    if matlab_class in CLASS_TYPES and not (
        real.kind in "biu" if matlab_class == "logical" else np.can_cast(real, CLASS_TYPES[matlab_class])
    ):
        raise InputError(path, f"{name} is of class {matlab_class} but holds {real}. Export it again.")
    return Variable(name, matlab_class or "unknown", (item.shape or ())[::-1], is_complex)


def open_source(path: Path, pick: str | None) -> Source:
    with tree.parsing(path), contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(tree.open_file(path))
        variable = choose(path, _variables(path, file), pick)
        dataset = file[variable.name]
        volume = Volume.plain(variable.shape, variable.dtype, fortran=True)
        volume = replace(volume, native=Header(V73, dataset.chunks))
        source: Source
        if volume.dtype != bool and dataset.dtype == _stored_type(volume.dtype):
            source = DatasetSource(path, file, variable.name, dataset, volume)
        else:
            stored = DatasetSource(path, file, variable.name, dataset, replace(volume, dtype=dataset.dtype))
            source = _Converted(stored, volume)
        source.compression = source.compression and "gzip"  # The only codec that MATLAB always has.
        on_failure.pop_all()
    return source


class _Converted(Source):
    """A variable whose class is not the type that it is stored in."""

    def __init__(self, stored: Source, volume: Volume) -> None:
        self.volume = volume
        self.name, self.files, self.compression = stored.name, stored.files, stored.compression
        self.access = replace(
            stored.access, block_copies=stored.volume.dtype.itemsize / volume.dtype.itemsize
        )
        self._stored = stored

    def read(self, region: Region, out: np.ndarray) -> None:
        values = np.empty(out.shape, self._stored.volume.dtype)
        self._stored.read(region, values)
        if values.dtype.names:
            out.real, out.imag = values["real"], values["imag"]
        else:
            out[...] = values

    def verify(self) -> None:
        self._stored.verify()

    def close(self) -> None:
        self._stored.close()


def _stored_type(dtype: np.dtype) -> np.dtype:
    if dtype.kind == "c":
        return np.dtype([(field, f"f{dtype.itemsize // 2}") for field in _COMPLEX_FIELDS])
    return np.dtype("u1") if dtype.kind == "b" else dtype


def plan_dataset(
    name: str, volume: Volume, target: Target, chunks: Shape | None, codec: str | None
) -> DatasetPlan:
    attributes: tree.Attributes = {"MATLAB_class": np.bytes_(class_of(volume.dtype))}
    if volume.dtype == bool:
        attributes["MATLAB_int_decode"] = np.int32(1)
    return DatasetPlan(
        name,
        volume.storage_shape,
        _stored_type(volume.dtype),
        choose_chunks(volume, target, chunks, needed=codec is not None),
        filters.output_pipeline(codec, (), volume.dtype.itemsize, shuffle=False),
        attributes,
        user_block=file_header(V73).ljust(_USER_BLOCK_BYTES, b"\0"),
        oldest_library="earliest",
    )
