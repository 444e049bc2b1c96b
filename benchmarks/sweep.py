"""Looks for cliffs: cases that cost far more per input byte than their neighbours."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import poolcli
from benchmarks.timing import Table, race_calls

INPUT_BYTES = 2**27
PLANE = (512, 512)
HALVE = {"factor": 2}
BOTH = ("avg", "max")
Trial = tuple[str, np.ndarray, dict]


def _volume(dtype: str, rest: tuple[int, ...] = PLANE, before: tuple[int, ...] = ()) -> np.ndarray:
    """INPUT_BYTES of noise, in the shape `before`, then as long as that allows, then `rest`."""
    itemsize = np.dtype(dtype).itemsize
    shape = (*before, INPUT_BYTES // itemsize // int(np.prod(before + rest)), *rest)
    noise = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 100, 2**20 + 7, "u1").astype(dtype)
    return np.resize(noise, shape).astype(dtype, copy=False)


def _types() -> Iterator[Trial]:
    for dtype in (
        "uint16",
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "uint32",
        "int64",
        "uint64",
        "float16",
        "float32",
        "float64",
    ):
        yield dtype, _volume(dtype), HALVE


def _layouts(dtype: str) -> Iterator[Trial]:
    x = _volume(dtype)
    yield "C order", x, HALVE
    yield "Fortran order", x.T, HALVE
    yield "big-endian", x.astype(x.dtype.newbyteorder(">")), HALVE
    yield "odd sizes", _volume(dtype, (511, 509)), HALVE
    for channels in (1, 3, 16):
        yield f"{channels} channels", _volume(dtype, (128, 256, channels)), HALVE | {"axes": "zyxc"}
    if x.dtype.kind == "f":
        x.reshape(-1)[::7] = np.nan
        yield "nan omit", x, HALVE | {"nan": "omit"}
    yield "ignore", x, HALVE | {"ignore": 0}


def _shapes(dtype: str) -> Iterator[Trial]:
    for width in (512, 128, 48, 16, 5, 2):
        yield f"{width} wide", _volume(dtype, (1024, width)), HALVE
    yield "2 deep", _volume(dtype, (4096,), (2,)), HALVE
    yield "4x4 long rows", _volume(dtype, (), (4, 4)), HALVE


def _windows(dtype: str) -> Iterator[Trial]:
    x = _volume(dtype)
    for factor in (*range(2, 17), (1, 2, 2), (2, 3, 5), (1, 4, 4), (4, 1, 1), (1, 1, 4)):
        yield f"factor {factor}".replace(", ", "x").replace("(", "").replace(")", ""), x, {"factor": factor}
    yield "2, padded", x, {"kernel": 2, "stride": 2, "padding": 1}
    yield "3 by 2, same", x, {"kernel": 3, "stride": 2, "padding": "same"}


def _groups() -> Iterator[tuple[str, Iterator[Trial]]]:
    yield "types", _types()
    for make, title in ((_layouts, "layouts"), (_shapes, "shapes"), (_windows, "windows")):
        for dtype in ("uint16", "float32")[: 1 if make is _windows else 2]:
            yield f"{title}, {dtype}", make(dtype)


def costs(trials: Iterator[Trial]) -> dict[str, dict[str, float]]:
    """Milliseconds per GiB of input, by method and trial."""
    found: dict[str, dict[str, float]] = {method: {} for method in BOTH}
    for label, x, options in trials:
        with warnings.catch_warnings(action="ignore"):
            calls = {
                method: lambda x=x, method=method, options=options: poolcli.pool(x, method, **options)
                for method in BOTH
            }
            for method, seconds in race_calls(calls, 6).items():
                found[method][label] = seconds * 1000 * 2**30 / x.nbytes
    return found


def sweep(folder: Path) -> dict[str, Table]:
    table = Table(
        ["Sweep", "Method", "Cases", "Plain case, ms per GiB", "Dearest, over the plain case"],
        [],
    )
    for title, trials in _groups():
        for method, by_label in costs(trials).items():
            plain = next(iter(by_label.values()))  # Each sweep starts with factor 2 on 512x512 planes.
            ranked = sorted(by_label, key=by_label.__getitem__, reverse=True)
            shown = [label for label in ranked if by_label[label] > 3 * plain] or ranked[:1]
            dearest = "; ".join(f"{label}: {by_label[label] / plain:.1f}x" for label in shown)
            table.rows.append(
                [
                    title,
                    method,
                    str(len(ranked)),
                    f"{plain:.1f}",
                    dearest,
                ]
            )
    return {"sweep": table}
