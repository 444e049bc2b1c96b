"""The Python interface. Keywords are the command's long options, with underscores."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, Unpack, overload

from poolcli import adapters
from poolcli.errors import ArgumentError
from poolcli.model.arguments import parse_shape
from poolcli.options import Command, as_keywords, parse_options
from poolcli.report import Report
from poolcli.run.calls import Outcome, Task
from poolcli.run.messages import in_keywords, warn
from poolcli.run.run import explain_shape, run

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

    from poolcli.keywords import (
        ArrayFractionsOptions,
        ArrayOptions,
        BackwardOptions,
        ConvertOptions,
        FileOptions,
        FractionsOptions,
        PyramidOptions,
        ResampleOptions,
        UnpoolOptions,
    )

PathLike = str | os.PathLike[str]


# Type checkers know these by one trait each, since their libraries need not be installed.
class _Tensor(Protocol):
    def is_floating_point(self) -> bool: ...


class _Lazy(Protocol):
    """A Dask array or a DataArray."""

    def __dask_graph__(self) -> Any: ...


class _OnGpu(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...


class _Image(Protocol):
    """Even the class that nibabel.load declares has this."""

    def to_file_map(self) -> Any: ...


Array = TypeVar("Array", bound=_Tensor | _Lazy | _OnGpu)
Image = TypeVar("Image", bound=_Image)


@overload
def pool(
    x: Array, method: str = ..., *, return_indices: Literal[False] = ..., **options: Unpack[ArrayOptions]
) -> Array: ...
@overload
def pool(
    x: Array, method: str = ..., *, return_indices: Literal[True], **options: Unpack[ArrayOptions]
) -> tuple[Array, Array]: ...
@overload
def pool(
    x: Image,
    method: str = ...,
    *,
    like: PathLike | _Image | None = ...,
    return_indices: Literal[False] = ...,
    **options: Unpack[ArrayOptions],
) -> Image: ...
@overload
def pool(
    x: Image, method: str = ..., *, return_indices: Literal[True], **options: Unpack[ArrayOptions]
) -> tuple[Image, NDArray[Any]]: ...
@overload
def pool(
    x: ArrayLike, method: str = ..., *, return_indices: Literal[False] = ..., **options: Unpack[ArrayOptions]
) -> NDArray[Any]: ...
@overload
def pool(
    x: ArrayLike, method: str = ..., *, return_indices: Literal[True], **options: Unpack[ArrayOptions]
) -> tuple[NDArray[Any], NDArray[Any]]: ...
@overload
def pool(x: Any, method: str = ..., *, return_indices: bool, **options: Unpack[ArrayOptions]) -> Any: ...
def pool(x: Any, method: str = "max", *, return_indices: bool = False, **options: Any) -> Any:
    """Pool an array.

    Parameters
    ----------
    x : array_like, tensor, Dask array, DataArray or nibabel image
        The volume. One that is on the GPU is pooled there. A tensor of four or more axes is N, C and then space.
    method : str
        "avg", "max", "min", "sum", "median", "mode", "nearest", "percentile" or "lp".
    return_indices : bool
        For "max" and "min": also give each winner's flat index over the pooled axes of `x`, in C order, as int64.
        A window with no voxel that counts gives -1.
    **options
        One of `kernel`, `factor`, `size` and `voxel_size`, and any others of `poolcli.keywords.ArrayOptions`, such
        as `stride`, `padding`, `axes`, `dtype`, `ignore`, `threads` and `device`. An image also takes `like`.

    Returns
    -------
    ndarray, or the kind of `x`
        It is new, and has the memory order of `x`. A tensor has a gradient, a Dask array is lazy, and a DataArray's
        coordinates and an image's affine are moved.

    Examples
    --------
    >>> pool(np.ones((9, 8, 8)), "avg", kernel=(3, 2, 2), stride=2, axes="zyx").shape
    (4, 4, 4)
    """
    return _on_arrays("indices" if return_indices else "pool", [x], method, {**options})


@overload
def unpool(
    y: Array, indices: Any, shape: Sequence[int] | Mapping[Any, int] | _Lazy, **options: Unpack[UnpoolOptions]
) -> Array: ...
@overload
def unpool(y: Image, indices: Any, shape: _Image, **options: Unpack[UnpoolOptions]) -> Image: ...
@overload
def unpool(
    y: ArrayLike, indices: Any, shape: Sequence[int], **options: Unpack[UnpoolOptions]
) -> NDArray[Any]: ...
def unpool(y: Any, indices: Any, shape: Any, **options: Any) -> Any:
    """Put pooled values back where they came from, among zeros.

    Parameters
    ----------
    y, indices : array_like
        As from `pool` with `return_indices`. An index of -1 is passed over. Of equal indices, the last counts.
    shape : sequence of int
        That of the array which was pooled, or of its pooled axes alone.
        For an image, the image that was pooled; for a DataArray, also that DataArray, whose coordinates return.
    **options
        `axes`, `channel_axis`, `dims`, `preset` and the window's options say which axes were pooled, as they do
        for `pool`. The window may be needed if an axis kept its length. Also `threads`.

    Returns
    -------
    ndarray, or the kind of `y`
        It is new, and has the type of `y`.
    """
    with in_keywords():
        return _given_back(adapters.unpool(y, indices, shape, {**options}))


@overload
def pool_backward(x: Array, dzdy: Any, method: str = ..., **options: Unpack[BackwardOptions]) -> Array: ...
@overload
def pool_backward(
    x: Image,
    dzdy: Any,
    method: str = ...,
    *,
    like: PathLike | _Image | None = ...,
    **options: Unpack[BackwardOptions],
) -> Image: ...
@overload
def pool_backward(
    x: ArrayLike, dzdy: Any, method: str = ..., **options: Unpack[BackwardOptions]
) -> NDArray[Any]: ...
def pool_backward(x: Any, dzdy: Any, method: str = "max", **options: Any) -> Any:
    """The gradient of a pooling with respect to its input.

    Parameters
    ----------
    x : array_like
        The pooling's input.
    dzdy : array_like
        The gradient at its output, of the shape that `pool` gives with these options.
    method : str
        "avg", "max", "min", "sum", "nearest" or "lp".
    **options
        Those of the forward pass. `tie_order`, "c" or "f", says which of equal extremes comes first.

    Returns
    -------
    ndarray, or the kind of `x`
        The gradient, of the shape of `x` and the float type of `dzdy`.
    """
    return _on_arrays("backward", [x, dzdy], method, {**options})


def pool_file(
    input: PathLike, output: PathLike, method: str = "max", **options: Unpack[FileOptions]
) -> Report:
    """Pool one file into another, in bounded memory.

    Parameters
    ----------
    input, output : str or path
        The output's suffix gives its format. Either may name an array, as in "scan.h5:/raw".
    method : str
        As for `pool`.
    **options
        Those of `pool`, and the others of `poolcli.keywords.FileOptions`, such as `memory`, `force`,
        `compress`, `chunks`, `resume` and `explain`.

    Returns
    -------
    Report
        The dict that the command prints with --json.
    """
    return _on_files("pool", input, output, method, {**options})


def pyramid(
    input: PathLike,
    output: PathLike | None = None,
    method: str | None = None,
    **options: Unpack[PyramidOptions],
) -> Report:
    """Write a multiscale OME-Zarr or OME-TIFF, or add levels to a store.

    Parameters
    ----------
    input, output : str or path
        The output's name ends in .zarr or .ome.tif. With `in_place=True` there is no output.
    method : str, optional
        "avg", "max", "min", "median" or "mode". By default it is "mode" for a file that declares labels, and
        "avg" unless the data look like a segmentation, which is an error.
    **options
        `levels`, `factor`, `labels`, and the others of `poolcli.keywords.PyramidOptions`.

    Returns
    -------
    Report
        The dict that the command prints with --json. Its "levels" describes each level.
    """
    return _on_files("pyramid", input, output, method, {**options})


def resample(
    input: PathLike, output: PathLike, method: str | None = None, **options: Unpack[ResampleOptions]
) -> Report:
    """Bring an image or a mask to a new grid.

    Parameters
    ----------
    input, output : str or path
        As for `pool_file`.
    method : str, optional
        "avg", "mode" or "nearest". By default it is chosen as `pyramid` chooses.
    **options
        One of `voxel_size`, `factor`, `size` and `like`, and the others of `poolcli.keywords.ResampleOptions`.

    Returns
    -------
    Report
        The dict that the command prints with --json.
    """
    return _on_files("resample", input, output, method, {**options})


@overload
def fractions(input: PathLike, output: PathLike, **options: Unpack[FractionsOptions]) -> Report: ...
@overload
def fractions(input: Array, **options: Unpack[ArrayFractionsOptions]) -> Array: ...
@overload
def fractions(
    input: Image, *, like: PathLike | _Image | None = ..., **options: Unpack[ArrayFractionsOptions]
) -> Image: ...
@overload
def fractions(input: ArrayLike, **options: Unpack[ArrayFractionsOptions]) -> NDArray[Any]: ...
def fractions(input: Any, output: PathLike | None = None, **options: Any) -> Any:
    """Each label's share of each output voxel, as float32 channels on a last axis.

    Parameters
    ----------
    input : str, path or array_like
        A file of labels, or any array that `pool` takes.
    output : str or path, optional
        Needed for a file.
    **options
        A grid as for `resample`, `values` for the labels (by default all but 0, ascending), and the others of
        `poolcli.keywords.FractionsOptions`.

    Returns
    -------
    Report, ndarray, or the kind of `input`
        For a file, the dict that the command prints with --json, whose "values" lists the labels.
    """
    if output is None and not isinstance(input, str | os.PathLike):
        return _on_arrays("fractions", [input], None, {**options})
    if output is None:
        raise ArgumentError("The fractions of a file need an output. Give its name after the input's.")
    return _on_files("fractions", input, output, None, {**options})


def convert(input: PathLike, output: PathLike, **options: Unpack[ConvertOptions]) -> Report:
    """Change only a file's format, type, compression or region.

    Parameters
    ----------
    input, output : str or path
        As for `pool_file`.
    **options
        `region`, `dtype`, `compress`, and the others of `poolcli.keywords.ConvertOptions`.

    Returns
    -------
    Report
        The dict that the command prints with --json.
    """
    return _on_files("convert", input, output, None, {**options})


def explain(
    input: PathLike | Sequence[int],
    method: str = "max",
    *,
    output: PathLike | None = None,
    **options: Unpack[FileOptions],
) -> Report:
    """Say what `pool_file` would do, without reading a voxel or issuing a warning.

    Parameters
    ----------
    input : str, path or sequence of int
        A file, or the shape of a float32 array.
    method : str
        As for `pool`.
    output : str or path, optional
        Without it, the report leaves out what depends on the output's format.
    **options
        As for `pool_file`.

    Returns
    -------
    Report
        The dict that the command prints with --explain --json.
    """
    with in_keywords():
        parsed = parse_options("pool", method, {**options, "explain": True}, "files")
        target = None if output is None else os.fspath(output)
        if isinstance(input, str | os.PathLike):
            return _reworded(run(parsed, [os.fspath(input)], target))
        return _reworded(explain_shape(parsed, parse_shape(input, "shape"), target))


def _reworded(report: Report) -> Report:
    report["warnings"], report.remarks = (
        [*map(as_keywords, each)] for each in (report["warnings"], report.remarks)
    )
    return report


def _on_files(
    command: Command, source: PathLike, output: PathLike | None, method: str | None, given: dict[str, Any]
) -> Report:
    if given.get("in_place") and output is not None:
        raise ArgumentError("With in_place=True the input is also the output, so give no other.")
    for path in (source,) if given.get("in_place") else (source, output):
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"A path is needed, not a {type(path).__name__}. For an array, use pool.")
    with in_keywords():
        options = parse_options(command, method, given, "files")
        report = _reworded(run(options, [os.fspath(source)], None if output is None else os.fspath(output)))
    warn(report.cautions)
    return report


def _on_arrays(task: Task, arrays: list[Any], method: str | None, given: dict[str, Any]) -> Any:
    with in_keywords():
        return _given_back(adapters.run(task, arrays, method, given))


def _given_back(outcome: Outcome) -> Any:
    results, messages = outcome
    warn(messages)
    return results[0] if len(results) == 1 else tuple(results)
