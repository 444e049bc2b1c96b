"""The Python interface. Keywords are the command's long options, with underscores."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from poolcli.errors import ArgumentError, FileError, PoolError, PoolWarning
from poolcli.model.arguments import parse_shape
from poolcli.options import Command, as_keywords, parse_options
from poolcli.report import Report
from poolcli.run.arrays import is_on_gpu, run_on_arrays
from poolcli.run.calls import Call, Task
from poolcli.run.run import explain_shape, run

if TYPE_CHECKING:
    from poolcli.keywords import (
        ArrayOptions,
        BackwardOptions,
        ConvertOptions,
        FileOptions,
        FractionsOptions,
        PyramidOptions,
        ResampleOptions,
    )

__all__ = [
    "Report",
    "convert",
    "explain",
    "fractions",
    "pool",
    "pool_backward",
    "pool_file",
    "pyramid",
    "resample",
    "unpool",
]

PathLike = str | os.PathLike[str]


def pool(
    x: Any, method: str = "max", *, return_indices: bool = False, **options: Unpack[ArrayOptions]
) -> Any:
    """Pool an array.

    Parameters
    ----------
    x : array_like
        The volume. One that is on the GPU is pooled there.
    method : str
        "avg", "max", "min", "sum", "median", "mode", "nearest", "percentile" or "lp".
    return_indices : bool
        For "max" and "min": also give each winner's flat index over the pooled axes of `x`, in C order, as int64.
        A window with no voxel that counts gives -1.
    **options
        One of `kernel`, `factor`, `size` and `voxel_size`, and any others of `poolcli.keywords.ArrayOptions`, such
        as `stride`, `padding`, `axes`, `dtype`, `ignore`, `threads` and `device`.

    Returns
    -------
    ndarray
        A new array in the memory order of `x`. For an array on the GPU, one of the same library.

    Examples
    --------
    >>> pool(np.ones((9, 8, 8)), "avg", kernel=(3, 2, 2), stride=2, axes="zyx").shape
    (4, 4, 4)
    """
    return _on_arrays("indices" if return_indices else "pool", [x], method, {**options})


def unpool(y: Any, indices: Any, shape: Sequence[int], **options: Any) -> Any:
    """Put pooled values back where they came from, among zeros.

    Parameters
    ----------
    y, indices : array_like
        As from `pool` with `return_indices`. An index of -1 is passed over. Of equal indices, the last counts.
    shape : sequence of int
        That of the array which was pooled, or of its pooled axes alone.
    **options
        `axes`, `channel_axis`, `dims`, `preset` and the window's options say which axes were pooled, as they do
        for `pool`. Also `threads`.

    Returns
    -------
    ndarray
        A new array of the type of `y`.
    """
    return _on_arrays("unpool", [indices, y], "max", {**options, "shape": shape})


def pool_backward(x: Any, dzdy: Any, method: str = "max", **options: Unpack[BackwardOptions]) -> Any:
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
    ndarray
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
    input: PathLike, output: PathLike, method: str | None = None, **options: Unpack[PyramidOptions]
) -> Report:
    """Write a multiscale OME-Zarr.

    Parameters
    ----------
    input, output : str or path
        The output's name ends in .zarr.
    method : str, optional
        "avg", "max", "min", "median" or "mode". By default it is "mode" for a file that declares labels, and
        "avg" unless the data look like a segmentation, which is an error.
    **options
        `levels`, `factor`, and the others of `poolcli.keywords.PyramidOptions`.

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


def fractions(input: Any, output: PathLike | None = None, **options: Unpack[FractionsOptions]) -> Any:
    """Each label's share of each output voxel, as float32 channels on a last axis.

    Parameters
    ----------
    input : str, path or array_like
        A file or an array of labels.
    output : str or path, optional
        Needed for a file.
    **options
        A grid as for `resample`, `values` for the labels (by default all but 0, ascending), and the others of
        `poolcli.keywords.FractionsOptions`.

    Returns
    -------
    Report or ndarray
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
    with _in_keywords():
        parsed = parse_options("pool", method, {**options, "explain": True}, "files")
        target = None if output is None else os.fspath(output)
        if isinstance(input, str | os.PathLike):
            return _reworded(run(parsed, [os.fspath(input)], target))
        return _reworded(explain_shape(parsed, parse_shape(input, "shape"), target))


@contextlib.contextmanager
def _in_keywords() -> Iterator[None]:
    """Messages are written with flags, which a Python caller knows as keywords."""
    try:
        yield
    except FileError as error:
        error.problem = as_keywords(error.problem)
        error.args = error.path, error.problem
        raise
    except PoolError as error:
        error.args = (as_keywords(str(error)),)
        raise


def _reworded(report: Report) -> Report:
    report["warnings"], report.remarks = (
        [*map(as_keywords, each)] for each in (report["warnings"], report.remarks)
    )
    return report


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, PoolWarning, stacklevel=4)


def _on_files(
    command: Command, source: PathLike, output: PathLike, method: str | None, given: dict[str, Any]
) -> Report:
    for path in (source, output):
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"A path is needed, not a {type(path).__name__}. For an array, use pool.")
    with _in_keywords():
        options = parse_options(command, method, given, "files")
        report = _reworded(run(options, [os.fspath(source)], os.fspath(output)))
    _warn(report.cautions)
    return report


def _on_arrays(task: Task, arrays: list[Any], method: str | None, given: dict[str, Any]) -> Any:
    with _in_keywords():
        call = Call(task, method, given)
        if any(map(is_on_gpu, arrays)):
            from poolcli.run import device_arrays

            results, messages = device_arrays.run_on_device_arrays(call, arrays)
        else:
            results, messages = run_on_arrays(call, arrays)
    _warn(map(as_keywords, messages))
    return results[0] if len(results) == 1 else tuple(results)
