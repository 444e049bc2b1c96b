"""Times poolcli on GPU arrays beside PyTorch and a device-to-device copy. Run it with `make bench-cuda`.

A time is that of one call among many queued back to back, so it includes whichever is slower: the kernels, or
the Python that launches them. Every result is checked against PyTorch's first.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from poolcli import pool, pool_backward

try:
    import torch
    from torch.nn import functional
except ImportError:
    sys.exit(
        "This benchmark needs PyTorch. Name an interpreter that has it: make bench-cuda CUDA_PYTHON=python3"
    )

VOLUME, SMALLER, IMAGES = (1, 1, 256, 512, 512), (1, 1, 128, 256, 256), (128, 64, 112, 112)


class Case(NamedTuple):
    method: str
    shape: tuple[int, ...]
    kernel: Any = None
    stride: Any = None
    padding: int = 0
    size: Any = None
    dtype: str = "float32"
    channels_last: bool = False
    backward: bool = False

    def __str__(self) -> str:
        def joined(values: Any) -> str:
            return "x".join(map(str, np.atleast_1d(values)))

        window = f"to {joined(self.size)}" if self.size else joined(self.kernel)
        extras = [f"stride {joined(self.stride)}"] * bool(self.stride) + [f"pad {self.padding}"] * bool(
            self.padding
        )
        shape = (
            joined([length for length in self.shape if length > 1]) + " channels last" * self.channels_last
        )
        return ", ".join([f"{self.dtype} {self.method} {window}", *extras, shape])


CASES = [
    Case("avg", VOLUME, 2, 2, backward=True),
    Case("avg", VOLUME, 2, 2, dtype="float16"),
    Case("avg", VOLUME, 2, 2, dtype="float64"),
    Case("avg", VOLUME, 2, 2, dtype="uint16"),
    Case("avg", VOLUME, (1, 2, 2), (1, 2, 2), dtype="uint8"),
    Case("avg", VOLUME, 4, 4, dtype="uint16"),
    Case("avg", VOLUME, (3, 2, 2), 2, backward=True),
    Case("max", VOLUME, 2, 2, backward=True),
    Case("max", VOLUME, 2, 2, dtype="uint16"),
    Case("max", VOLUME, 3, 2, 1, backward=True),
    Case("lp", VOLUME, 2, 2, backward=True),
    Case("avg", VOLUME, size=(100, 200, 200), backward=True),
    Case("avg", SMALLER, 3, 1, 1, backward=True),
    Case("avg", SMALLER, 7, 1, backward=True),
    Case("max", SMALLER, 7, 1, backward=True),
    Case("avg", (20, 16, 50, 44, 31), (3, 2, 2), (2, 1, 2), channels_last=True),
    Case("avg", IMAGES, 2, 2, backward=True),
    Case("max", IMAGES, 3, 2, 1, backward=True),
    Case("max", IMAGES, 3, 2, 1, channels_last=True, backward=True),
    Case("max", (2, 16, 96, 96, 96), 3, 2, backward=True),
    Case("avg", IMAGES, size=1),
    Case("avg", (1, 1, 32, 32, 32), 2, 2),
    Case("mode", VOLUME, 2, 2, dtype="uint32"),
    Case("median", SMALLER, 3, 1, 1),
]


def microseconds(call: Callable[[], Any]) -> float:
    def timed(repeats: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    repeats = min(max(int(0.03 / timed(3)), 3), 200)
    return 1e6 * statistics.median(timed(repeats) for _ in range(5))


def torch_pooling(case: Case) -> Callable[[Any], Any] | None:
    dims = len(case.shape) - 2
    if case.method in ("mode", "median"):
        return None
    if case.size:
        return lambda x: getattr(functional, f"adaptive_{case.method}_pool{dims}d")(x, case.size)
    theirs = getattr(functional, f"{case.method}_pool{dims}d")
    if case.method == "lp":
        return lambda x: theirs(x, 2, case.kernel, case.stride)
    return lambda x: theirs(x, case.kernel, case.stride, case.padding)


def random_input(case: Case) -> tuple[Any, Any]:
    """poolcli's input, and PyTorch's: it pools no integers, so it gets them as float32, converted untimed."""
    dtype = getattr(torch, case.dtype)
    x = torch.randn(case.shape, device="cuda")
    if case.channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    if dtype.is_floating_point:
        return (x.to(dtype),) * 2
    x = (x.abs() * 30).round().clamp(max=255)
    return x.to(dtype), x


def print_row(name: str, ours: float, moved: int, copy_rate: float, *theirs: float) -> None:
    compared = "".join(f" {each:.0f} | {each / ours:.2f} |" for each in theirs) or " | |"
    print(f"| {name} | {ours:.0f} | {moved / ours / copy_rate:.0%} |{compared}", flush=True)


def options_of(case: Case) -> dict[str, Any]:
    options = {"method": case.method, "axes": "nc" + "zyx"[5 - len(case.shape) :], "count_pad": True}
    if case.size:
        return options | {"size": case.size, "weights": "equal"}
    return options | {"kernel": case.kernel, "stride": case.stride, "padding": case.padding}


def time_forward(case: Case, copy_rate: float) -> None:
    (x, their_x), options, theirs = random_input(case), options_of(case), torch_pooling(case)
    y = pool(x, **options)
    if theirs:
        tolerance = 2e-3 if y.is_floating_point() else 0.5
        torch.testing.assert_close(y.to(their_x.dtype), theirs(their_x), atol=tolerance, rtol=1e-3)
    ours = microseconds(lambda: pool(x, **options))
    their_times = [microseconds(lambda: theirs(their_x))] if theirs else []
    print_row(str(case), ours, x.nbytes + y.nbytes, copy_rate, *their_times)


def time_backward(case: Case, copy_rate: float) -> None:
    """From X and DZDY, PyTorch needs a forward pass for max and lp. In training it has saved what that gives."""
    (x, _), options, theirs = random_input(case), options_of(case), torch_pooling(case)
    assert theirs
    leaf = x.detach().requires_grad_()
    y = theirs(leaf)
    dzdy = torch.randn_like(y)

    def saved() -> Any:
        return torch.autograd.grad(y, leaf, dzdy, retain_graph=True)[0]

    def afresh() -> Any:
        return torch.autograd.grad(theirs(leaf), leaf, dzdy)[0]

    torch.testing.assert_close(pool_backward(x, dzdy, **options), saved(), atol=1e-3, rtol=1e-3)
    ours, needs_x = microseconds(lambda: pool_backward(x, dzdy, **options)), case.method != "avg"
    moved = x.nbytes * (1 + needs_x) + dzdy.nbytes
    print_row(
        str(case), ours, moved, copy_rate, microseconds(afresh if needs_x else saved), microseconds(saved)
    )


def time_training(case: Case) -> None:
    """Both passes through autograd, each library saving what it likes."""
    x, options, theirs = random_input(case)[0].requires_grad_(), options_of(case), torch_pooling(case)
    assert theirs
    dzdy = torch.randn_like(theirs(x))
    steps = [
        lambda pooling=pooling: torch.autograd.grad(pooling(x), x, dzdy)[0]
        for pooling in (lambda x: pool(x, **options), theirs)
    ]
    torch.testing.assert_close(*(step() for step in steps), atol=1e-3, rtol=1e-3)
    ours, their_time = map(microseconds, steps)
    print(f"| {case} | {ours:.0f} | {their_time:.0f} | {their_time / ours:.2f} |", flush=True)


def time_host_arrays() -> None:
    x = np.random.default_rng(0).random(VOLUME[2:], np.float32)
    print("\n| NumPy in and out, 256x512x512 float32 | cuda, ms | cpu, ms |\n| --- | --- | --- |")
    for method, kernel, stride in (("avg", 2, 2), ("max", 7, 1), ("median", 3, 1)):
        options = {"method": method, "kernel": kernel, "stride": stride}
        times = [
            microseconds(lambda: pool(x, device=device, **options)) / 1000  # noqa: B023
            for device in ("cuda", "cpu")
        ]
        print(f"| {method} {kernel}, stride {stride} | {times[0]:.0f} | {times[1]:.0f} |", flush=True)


def command_seconds(*arguments: Any) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "poolcli", *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def time_files(folder: Path) -> None:
    """The best of three runs, since the first may compile. Both devices must write the same bytes."""
    np.save(folder / "in.npy", np.random.default_rng(0).integers(0, 2**16, (512, 1024, 1024), np.uint16))
    print("\n| The command, .npy to .npy, 512x1024x1024 uint16 | cuda, s | cpu, s |\n| --- | --- | --- |")
    for words in ("avg --factor 2", "median --kernel 3"):
        outputs, times = {device: folder / f"{device}.npy" for device in ("cuda", "cpu")}, []
        for device, output in outputs.items():
            arguments = [*words.split(), "--force", "--device", device, folder / "in.npy", output]
            times.append(min(command_seconds(*arguments) for _ in range(3)))
        assert outputs["cuda"].read_bytes() == outputs["cpu"].read_bytes()
        print(f"| `{words}` | {times[0]:.1f} | {times[1]:.1f} |", flush=True)


def main() -> None:
    source = torch.randn(VOLUME, device="cuda")
    target = torch.empty_like(source)
    copy_rate = 2 * source.nbytes / microseconds(lambda: target.copy_(source))
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; a copy moves {copy_rate / 1e3:.0f} GB/s"
    )
    print(
        "\n| Forward | poolcli, µs | Of a copy's bandwidth | PyTorch, µs | Speed-up |\n" + "| --- " * 5 + "|"
    )
    for case in CASES:
        time_forward(case, copy_rate)
    print(
        "\n| Backward | poolcli, µs | Of a copy's bandwidth | PyTorch from X, µs | Speed-up "
        "| PyTorch with saved state, µs | Speed-up |\n" + "| --- " * 7 + "|"
    )
    for case in CASES:
        if case.backward:
            time_backward(case, copy_rate)
    print("\n| Training step | poolcli, µs | PyTorch, µs | Speed-up |\n" + "| --- " * 4 + "|")
    for case in CASES:
        if case.backward:
            time_training(case)
    time_host_arrays()
    with tempfile.TemporaryDirectory() as folder:
        time_files(Path(folder))


if __name__ == "__main__":
    main()
