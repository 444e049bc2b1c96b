"""poolcli.pool and pool_backward beside the peers, in memory."""

from __future__ import annotations

import statistics
from functools import partial
from pathlib import Path

import numpy as np
import torch

import poolcli
from benchmarks import array_peers, volumes
from benchmarks.array_peers import Case
from benchmarks.timing import CORES, OURS, Table, milliseconds, race_calls, seconds_of

TWO, ONE, SMALL = (2, 2, 2), (1, 1, 1), (128, 256, 256)
CASES = [
    Case("float32", "avg", TWO, TWO),
    Case("uint16", "avg", TWO, TWO),
    Case("uint8", "avg", (1, 2, 2), (1, 2, 2)),
    Case("uint8", "avg", (1, 2, 2), (1, 2, 2), shape=(300, 460, 500)),
    Case("uint16", "avg", (4, 4, 4), (4, 4, 4)),
    Case("float32", "avg", (3, 2, 2), TWO),
    Case("float32", "max", (3, 3, 3), TWO, 1),
    Case("uint16", "max", TWO, TWO),
    Case("uint32", "mode", TWO, TWO),
    Case("float32", "avg", (7, 7, 7), ONE, shape=SMALL),
    Case("float32", "max", (7, 7, 7), ONE, shape=SMALL),
    Case("float32", "avg", (3, 2, 2), (2, 1, 2), shape=(20, 50, 44, 31, 16)),
]
MEDIANS = [Case("uint16", "median", TWO, TWO), Case("float32", "median", (4, 4, 4), (4, 4, 4))]
LIMIT = "limit"
ROUNDS = 15


def _check(case: Case, name: str, theirs: np.ndarray, ours: np.ndarray) -> None:
    if case.method == "mode" and name.startswith("tinybrain"):
        assert np.mean(theirs == ours) > 0.9, f"{name}: {case}"  # It breaks ties its own way.
    elif case.method == "avg" and ours.dtype.kind != "f":
        assert np.abs(theirs.astype("f4") - ours).max() <= 1, f"{name}: {case}"  # They round their own ways.
    else:
        np.testing.assert_allclose(
            theirs, ours, rtol=1e-5 * (case.method == "avg"), err_msg=f"{name}: {case}"
        )


def _race(case: Case) -> tuple[float, float, dict[str, float]]:
    """Our time, the physical limit, and each peer's time at its best."""
    x = (volumes.labels if case.method == "mode" else volumes.scan)(case.shape, case.dtype)
    calls = {OURS: lambda: poolcli.pool(x, case.method, **case.options)}
    ours, entries = calls[OURS](), array_peers.entries(case, x)
    expected = poolcli.pool(x, "mode", ties="smallest", **case.options) if case.method == "mode" else ours
    for entry in entries:
        _check(case, entry.name, entry.to_array(entry.call()), expected)
    # Each follows a peer, since whoever follows the other finds part of the input in the cache.
    calls |= {entry.name: entry.call for entry in entries}
    flush = np.ones(2**27, "u1")
    calls |= {"flush": flush.max, LIMIT: array_peers.physical_limit(x, ours.nbytes), "flush again": flush.max}
    times = race_calls(calls, ROUNDS, [entry.name for entry in entries])
    peers: dict[str, float] = {}
    for entry in entries:
        name = entry.name.removesuffix(" on threads").removesuffix(" in slabs").removesuffix(" channels last")
        peers[name] = min(times[entry.name], peers.get(name, np.inf))
    return times[OURS], times[LIMIT], peers


def cases(folder: Path) -> dict[str, Table]:
    names = ["tinybrain", "OpenCV", "SimpleITK", "ONNX Runtime", "tensorstore", "PyTorch", "scikit-image"]
    summary = Table(["Case", OURS, "Fastest peer", "Speed-up", "Physical limit", "Over the limit"], [])
    everyone, gains = Table(["Case (ms)", OURS, *names], []), []
    for case in CASES:
        ours, limit, peers = _race(case)
        fastest = min(peers, key=peers.__getitem__)
        gains.append(gain := peers[fastest] / ours)
        summary.rows.append(
            [
                *(
                    str(case),
                    milliseconds(ours),
                    f"{milliseconds(peers[fastest])}, {fastest}",
                    f"{gain:.1f}x",
                ),
                *(milliseconds(limit), f"{ours / limit:.2f}x"),
            ]
        )
        times = [ours, *map(peers.get, names)]
        everyone.rows.append([str(case), *(f"{each * 1000:.1f}" if each else "" for each in times)])
    mean = statistics.geometric_mean(gains)
    summary.rows.append(["Geometric mean", "", "", f"{mean:.1f}x", "", ""])
    return {"arrays": summary, "peers": everyone}


def _torch_backward(method: str, x: np.ndarray, dzdy: np.ndarray, window: dict) -> dict:
    """For max, PyTorch's backward pass needs the indices that a forward pass saves."""
    slabs = CORES if window["kernel"] == window["stride"] else 1
    leaf = torch.from_numpy(x).reshape(1, slabs, -1, *x.shape[1:]).requires_grad_()
    function = torch.nn.functional.max_pool3d if method == "max" else torch.nn.functional.avg_pool3d
    pooled = function(leaf, window["kernel"], window["stride"])
    upstream = torch.from_numpy(dzdy).reshape(pooled.shape)

    def backward(result: torch.Tensor) -> np.ndarray:
        return torch.autograd.grad(result, leaf, upstream, retain_graph=True)[0].numpy().reshape(x.shape)

    if method == "avg":
        return {"PyTorch": lambda: backward(pooled)}
    return {
        "PyTorch from X": lambda: backward(function(leaf, window["kernel"], window["stride"])),
        "PyTorch with saved indices": lambda: backward(pooled),
    }


def others(folder: Path) -> dict[str, Table]:
    table = Table(["Case", OURS, "Peer", "Speed-up"], [])

    def add(label: str, ours: float, name: str, theirs: float) -> None:
        table.rows.append(
            [
                label,
                milliseconds(ours),
                f"{milliseconds(theirs)}, {name}",
                f"{theirs / ours:.1f}x",
            ]
        )

    x = volumes.scan((256, 512, 512), "float32")
    for method in ("max", "avg"):
        for window in ({"kernel": 2, "stride": 2}, {"kernel": 3, "stride": 2}):
            dzdy = poolcli.pool(x, "avg", **window)
            calls = {
                OURS: lambda dzdy=dzdy, method=method, window=window: poolcli.pool_backward(
                    x, dzdy, method, **window
                )
            }
            peers = _torch_backward(method, x, dzdy, window)
            for call in peers.values():
                np.testing.assert_allclose(calls[OURS](), call(), rtol=1e-5)
            times = race_calls(calls | peers, 7)
            for name in peers:
                add(
                    f"float32 {method} {window['kernel']}, stride 2, backward", times[OURS], name, times[name]
                )
    for case in MEDIANS:
        ours, _, peers = _race(case)
        add(str(case), ours, "tensorstore", peers["tensorstore"])
    return {"others": table}


def scaling(folder: Path) -> dict[str, Table]:
    table = Table(["Comparison", "Times", "Ratio"], [])
    x = volumes.scan(SMALL, "float32")

    def compare(label: str, method: str, first: dict, second: dict) -> None:
        # The best time of two threads needs both cores undisturbed at once, so medians are fairer here.
        pairs = [
            [seconds_of(partial(poolcli.pool, x, method, **options)) for options in (first, second)]
            for _ in range(60)
        ]
        one, other = np.median(pairs, axis=0)
        times = f"{milliseconds(one)} and {milliseconds(other)}"
        table.rows.append([label, times, f"{one / other:.2f}"])

    for method in ("avg", "max"):
        for padding in ("valid", "same"):
            label = f"{method}, stride 1, {padding}: window 31 against 7"
            long, short = ({"kernel": kernel, "padding": padding} for kernel in (31, 7))
            compare(label, method, long, short)
    for method in ("avg", "max"):
        label = f"{method} 7, stride 1: one thread against two"
        compare(label, method, {"kernel": 7, "threads": 1}, {"kernel": 7, "threads": 2})
    return {"scaling": table}
