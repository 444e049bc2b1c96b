"""Compare tensorstore with zarr-python on what poolcli asks of a Zarr library.

That is a quick import, and reading and writing chunk-aligned blocks from Python threads.
Run it with: python benchmarks/zarr_libraries.py [--depth 256] [--threads 2] [--repeats 3]
"""

from __future__ import annotations

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import tensorstore
import zarr

BLOCK = (64, 128, 256)
ZSTD = zarr.codecs.ZstdCodec(level=1)
BLOSC = zarr.codecs.BloscCodec(cname="lz4", clevel=5, shuffle="shuffle")
LAYOUTS: dict[str, dict[str, Any]] = {
    "64^3, none": {"chunks": (64,) * 3, "compressors": None},
    "64^3, blosc-lz4": {"chunks": (64,) * 3, "compressors": BLOSC},
    "64^3, zstd": {"chunks": (64,) * 3, "compressors": ZSTD},
    "32^3 in shards, zstd": {"chunks": (32,) * 3, "shards": BLOCK, "compressors": ZSTD},
}

Region = tuple[slice, ...]


class Tensorstore:
    module = "tensorstore"

    def __init__(self, path: str) -> None:
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": path}}
        self.array = tensorstore.open(spec, context=tensorstore.Context({"file_io_sync": False})).result()

    def write(self, region: Region, block: np.ndarray) -> None:
        self.array[region].write(block, can_reference_source_data_indefinitely=True).result()

    def read(self, region: Region) -> np.ndarray:
        return self.array[region].read().result()


class ZarrPython:
    module = "zarr"

    def __init__(self, path: str) -> None:
        self.array = zarr.open_array(path, mode="r+")

    def write(self, region: Region, block: np.ndarray) -> None:
        self.array[region] = block

    def read(self, region: Region) -> np.ndarray:
        return self.array[region]


LIBRARIES = (Tensorstore, ZarrPython)


def import_seconds(module: str) -> float:
    """The time on top of NumPy's import, in a new process."""
    code = f"import numpy, time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def seconds_for_all(step: Callable[[Region], object], regions: list[Region], threads: int) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        for _ in pool.map(step, regions):
            pass
    return time.perf_counter() - start


def measure(library: Any, layout: dict[str, Any], shape: tuple[int, ...], threads: int) -> tuple[float, ...]:
    """Seconds to write a new array, and to read it."""
    block = np.random.default_rng(0).poisson(200, BLOCK).astype("u2")
    parts = [
        [slice(start, start + step) for start in range(0, length, step)]
        for length, step in zip(shape, BLOCK, strict=True)
    ]
    regions = list(itertools.product(*parts))
    with tempfile.TemporaryDirectory() as path:
        zarr.create_array(path, shape=shape, dtype=block.dtype, **layout)
        array = library(path)
        writing = seconds_for_all(partial(array.write, block=block), regions, threads)
        reading = seconds_for_all(array.read, regions, threads)
        np.testing.assert_array_equal(array.read(regions[-1]), block)
    return writing, reading


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=256, help="planes of 512 x 512, a multiple of 64")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3, help="the best one counts")
    options = parser.parse_args()
    shape, repeats = (options.depth, 512, 512), range(options.repeats)
    megabytes = np.prod(shape) * 2 / 1e6

    print("| | " + " | ".join(library.module for library in LIBRARIES) + " |\n| --- | --- | --- |")
    imports = [min(import_seconds(library.module) for _ in repeats) for library in LIBRARIES]
    print("| import | " + " | ".join(f"{seconds * 1000:.0f} ms" for seconds in imports) + " |")
    for name, layout in LAYOUTS.items():
        best = [
            np.min([measure(library, layout, shape, options.threads) for _ in repeats], axis=0)
            for library in LIBRARIES
        ]
        for column, step in enumerate(("write", "read")):
            speeds = " | ".join(f"{megabytes / seconds[column]:.0f} MB/s" for seconds in best)
            print(f"| {step} {name} | {speeds} |")


if __name__ == "__main__":
    main()
