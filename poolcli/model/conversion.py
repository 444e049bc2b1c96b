"""Result types: what a kernel may write directly, and the checked conversion for the rest."""

from __future__ import annotations

import numpy as np

from poolcli.errors import DataError
from poolcli.model.methods import Method
from poolcli.model.operation import Gradient, Operation

_FLOAT64 = np.dtype("float64")


def integer_range(dtype: np.dtype) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def natural_type(method: Method, dtype: np.dtype, voxels: int, *, weighted: bool = False) -> np.dtype:
    """The type of a method's results, from the input's and the most voxels in a window."""
    if method.type_rule == "norm":
        return dtype if dtype == np.float64 else np.dtype("float32")
    if method.type_rule != "sum":
        return np.dtype("float32") if method.type_rule == "mean" and dtype.kind == "b" else dtype
    if dtype.kind in "fc" or weighted:
        return np.promote_types(dtype, "float32")
    lowest, highest = integer_range(dtype)
    for size in (1, 2, 4, 8):
        candidate = np.dtype(f"{'i' if lowest else 'u'}{size}")
        least, most = integer_range(candidate)
        if least <= lowest * voxels and highest * voxels <= most:
            break
    return candidate


def kernel_result_type(operation: Operation) -> np.dtype:
    """The operation's result type if every result is sure to fit it; else one that holds the exact result."""
    wanted, values, method = operation.result_type, operation.encoding.value_type, operation.method
    if not operation.must_fit:
        return wanted
    if isinstance(operation, Gradient):
        return _FLOAT64
    if not method.mixes_values:
        return values
    if values.kind == "f" or wanted.kind in "fc" or method.parameter == "power":
        return _FLOAT64
    if method.divides:
        return np.dtype("uint8") if values.kind == "b" else values
    return np.dtype("int64" if values.kind == "i" else "uint64")


def convert_into(out: np.ndarray, exact: np.ndarray) -> None:
    """Round once, half to even, and refuse what does not fit."""
    if out.dtype.kind in "fc":
        with np.errstate(over="ignore"):
            out[...] = exact
        if (overflowed := np.isinf(out) & np.isfinite(exact)).any():
            raise _unfit(exact[overflowed][0], out.dtype)
        return
    whole = np.rint(exact) if exact.dtype.kind == "f" else exact
    lowest, highest = integer_range(out.dtype)
    # As Python numbers, floats and integers compare exactly, and NaN fails both tests.
    for extreme in (whole.min().item(), whole.max().item()):
        if not lowest <= extreme <= highest:
            raise _unfit(extreme, out.dtype)
    out[...] = whole


def _unfit(value: object, dtype: np.dtype) -> DataError:
    return DataError(f"the result {value} does not fit {dtype.name}. Choose another --dtype.")


def sum_overflow() -> DataError:
    return DataError("a sum overflows 64 bits. Use --dtype float64, or avg.")
