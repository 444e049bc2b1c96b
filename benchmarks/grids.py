"""Any grid in memory: weighted means, the weighted mode and the filters, beside SimpleITK and OpenCV."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import SimpleITK

import poolcli
from benchmarks import array_peers, volumes
from benchmarks.timing import OURS, Table, milliseconds, race_calls

SHAPE = (256, 512, 512)
ROUNDS = 9


class Grid(NamedTuple):
    dtype: str
    steps: tuple[float, float, float]
    shape: tuple[int, int, int] = SHAPE

    @property
    def size(self) -> tuple[int, ...]:
        """OpenCV fits a whole number of voxels to each axis, so every contender does."""
        return tuple(round(length / step) for length, step in zip(self.shape, self.steps, strict=True))

    def __str__(self) -> str:
        steps = "x".join(map(str, self.steps[: 1 if len(set(self.steps)) == 1 else 3]))
        return f"step {steps}" + f" ({'x'.join(map(str, self.shape))})" * (self.shape != SHAPE)


MEANS = [
    Grid("float32", (2.27,) * 3),
    Grid("int16", (1.6, 2.86, 2.86)),
    Grid("float32", (1.25,) * 3),
    Grid("int16", (0.4, 2.86, 2.86), (64, 512, 512)),
]
# A voxel's weight, from its distance to an output's centre and the output's width, both in input voxels.
WEIGHTS: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "area": lambda distance, width: np.clip((width + 1) / 2 - distance, 0, 1),
    "linear": lambda distance, width: np.clip(1 - distance, 0, 1),
    "gaussian": lambda distance, width: np.exp(-2 * (distance / width) ** 2) * (distance <= 1.5 * width),
    "lanczos": lambda distance, width: (
        np.sinc(distance / width) * np.sinc(distance / width / 3) * (distance < 3 * width)
    ),
}


def _matrix(length: int, count: int, step: float, kind: str) -> np.ndarray:
    centres = (np.arange(count)[:, None] + 0.5) * step - 0.5
    distances = np.abs(np.arange(length) - (centres if kind == "area" else centres.clip(0, length - 1)))
    weights = WEIGHTS[kind](distances, max(step, 1))
    return weights / weights.sum(axis=1, keepdims=True)


def dense(x: np.ndarray, size: Sequence[int], kind: str, steps: Sequence[float] = ()) -> np.ndarray:
    """The result by a dense matrix for each axis, in float64."""
    for count, step in zip(size, steps or np.divide(x.shape, size), strict=True):
        x = np.tensordot(x, _matrix(len(x), count, step, kind), (0, 1))
    return x


def assert_close(name: str, result: np.ndarray, expected: np.ndarray, whole_error: float = 0.5) -> None:
    """`whole_error` is what rounding may add to an integer result."""
    error = 1e-3 + whole_error * (result.dtype.kind != "f")
    np.testing.assert_allclose(
        result, expected, rtol=1e-6 if name == OURS else 1e-4, atol=error, err_msg=name
    )


def _resampler(grid: Grid, interpolator: int) -> Callable[[SimpleITK.Image], SimpleITK.Image]:
    steps = np.divide(grid.shape, grid.size)[::-1]
    resampler = SimpleITK.ResampleImageFilter()
    resampler.SetInterpolator(interpolator)
    resampler.SetSize(grid.size[::-1])
    resampler.SetOutputSpacing(steps.tolist())
    resampler.SetOutputOrigin(((steps - 1) / 2).tolist())
    return resampler.Execute


def _row(label: str, ours: float, peers: Mapping[str, float], note: str) -> list[str]:
    fastest = min(peers, key=peers.__getitem__)
    peer = f"{milliseconds(peers[fastest])}, {fastest}"
    return [label, milliseconds(ours), peer, f"{peers[fastest] / ours:.1f}x", note]


def _race_mean(grid: Grid) -> tuple[float, dict[str, float]]:
    x = volumes.scan(grid.shape, grid.dtype)
    image, linear = SimpleITK.GetImageFromArray(x), _resampler(grid, SimpleITK.sitkLinear)
    calls: dict[str, Callable[[], Any]] = {
        OURS: lambda: poolcli.pool(x, "avg", size=grid.size),
        "SimpleITK": lambda: linear(image),
    }
    expected, entries = dense(x, grid.size, "area"), list(array_peers.resized_by_opencv(x, grid.size))
    assert_close(OURS, calls[OURS](), expected)
    assert_close("SimpleITK", SimpleITK.GetArrayFromImage(linear(image)), dense(x, grid.size, "linear"), 1)
    for entry in entries:
        assert_close(entry.name, entry.to_array(entry.call()), expected, 1)
    calls |= {entry.name: entry.call for entry in entries}
    times = race_calls(calls, ROUNDS, list(calls)[1:])
    return times[OURS], {"SimpleITK": times["SimpleITK"], "OpenCV": min(times[each.name] for each in entries)}


def means(folder: Path) -> dict[str, Table]:
    table, gains = Table(["Case", OURS, "Fastest peer", "Speed-up", "Other peer"], []), []
    for grid in MEANS:
        ours, peers = _race_mean(grid)
        gains.append(min(peers.values()) / ours)
        slower = max(peers, key=peers.__getitem__)
        table.rows.append(
            _row(f"{grid.dtype} avg, {grid}", ours, peers, f"{milliseconds(peers[slower])}, {slower}")
        )
    table.rows.append(["Geometric mean", "", "", f"{statistics.geometric_mean(gains):.1f}x", ""])
    return {"means": table}


def _check_mode(x: np.ndarray, ours: np.ndarray) -> None:
    """Each of a sample of results is a heaviest label of its window."""
    matrices = [_matrix(*pair, pair[0] / pair[1], "area") for pair in zip(x.shape, ours.shape, strict=True)]
    for output in np.random.default_rng(0).integers(ours.shape, size=(5000, 3)):
        rows = [matrix[at] for matrix, at in zip(matrices, output, strict=True)]
        window = x[np.ix_(*map(np.flatnonzero, rows))]
        weights = np.einsum("i,j,k", *(row[row != 0] for row in rows))
        heaviest = max(weights[window == label].sum() for label in np.unique(window))
        assert weights[window == ours[tuple(output)]].sum() > heaviest - 1e-9, output


def _race_mode(grid: Grid) -> list[str]:
    x = volumes.labels(grid.shape, grid.dtype)
    image, nearest = SimpleITK.GetImageFromArray(x), _resampler(grid, SimpleITK.sitkNearestNeighbor)
    calls = {OURS: lambda: poolcli.pool(x, "mode", size=grid.size), "SimpleITK": lambda: nearest(image)}
    _check_mode(x, ours := calls[OURS]())
    assert np.mean(SimpleITK.GetArrayFromImage(nearest(image)) == ours) > 0.95
    times = race_calls(calls, ROUNDS)
    return _row(f"{grid.dtype} mode, {grid}", times[OURS], {"SimpleITK nearest": times["SimpleITK"]}, "")


def filters(folder: Path) -> dict[str, Table]:
    grid = MEANS[0]
    table = Table(["Case", OURS, "Peer", "Speed-up", "Over our weighted mean"], [])
    table.rows.append(_race_mode(grid._replace(dtype="uint32")))
    x = volumes.scan(grid.shape, grid.dtype)
    image, linear = SimpleITK.GetImageFromArray(x), _resampler(grid, SimpleITK.sitkLinear)
    sigmas = (np.divide(grid.shape, grid.size)[::-1] / 2).tolist()

    def smoothed() -> SimpleITK.Image:
        return linear(SimpleITK.SmoothingRecursiveGaussian(image, sigmas))

    calls = {
        name: lambda name=name: poolcli.pool(x, "avg", size=grid.size, filter=name)
        for name in ("gaussian", "lanczos", None)
    }
    for name, call in calls.items():
        assert_close(OURS, call(), dense(x, grid.size, name or "area"))
    # Its Gaussian is an approximation, and interpolating smooths a little more.
    assert np.abs(SimpleITK.GetArrayFromImage(smoothed()) - calls["gaussian"]()).mean() < 0.01 * x.mean()
    times = race_calls(calls | {"SimpleITK": smoothed}, 5)
    for name in ("gaussian", "lanczos"):
        peer, ratio = {"SimpleITK Gaussian": times["SimpleITK"]}, f"{times[name] / times[None]:.1f}x"
        table.rows.append(_row(f"{grid.dtype} {name.title()}, {grid}", times[name], peer, ratio))
    return {"filters": table}
