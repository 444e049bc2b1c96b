"""What a distant server costs: pyramids from and to S3, with and without a delay on each request.

The S3 server is moto, behind a proxy that adds the delay. Both run on 127.0.0.1 and share the cores with the command.
"""

from __future__ import annotations

import functools
import itertools
import zlib
from pathlib import Path

import zarr
from zarr.buffer.cpu import Buffer
from zarr.storage import MemoryStore

from benchmarks import volumes
from benchmarks.timing import Table, race, run, tool
from tests import servers

SHAPE, DELAY = (256, 1024, 1024), 0.05
PYRAMID = (tool("poolcli"), "pyramid", "--method", "avg", "--chunks", "64,128,128", "--quiet")


def _checksums(store: Path | MemoryStore) -> dict[str, int]:
    """Of each level's voxels, since equal chunks may be compressed to different bytes."""
    return {name: zlib.crc32(array[...]) for name, array in zarr.open_group(store, mode="r").arrays()}


def _downloaded(s3: servers.S3, url: str) -> MemoryStore:
    return MemoryStore({key: Buffer.from_bytes(content) for key, content in s3.contents(url).items()})


def remote(folder: Path) -> dict[str, Table]:
    store, turns = folder / "in.zarr", itertools.count()
    run([*PYRAMID, "--levels", 1, volumes.write(folder / "in.npy", SHAPE, "u2"), store])
    on_disk = run([*PYRAMID, store, folder / "out.zarr"]).seconds
    expected = _checksums(folder / "out.zarr")
    with servers.S3() as s3, servers.Proxy(s3.port) as proxy:
        s3.client.create_bucket(Bucket="bench")
        s3.upload(store, "s3://bench/in.zarr")

        def timed(source: object, target: object, delay: float) -> float:
            proxy.delay, output = delay, f"{target}/{next(turns)}/out.zarr"
            if target == folder:
                Path(output).parent.mkdir()
            seconds = run([*PYRAMID, source, output], environment=servers.environment(proxy.url)).seconds
            assert _checksums(Path(output) if target == folder else _downloaded(s3, output)) == expected
            return seconds

        rows = []
        for name, ends in {
            "S3 to disk": ("s3://bench/in.zarr", folder),
            "Disk to S3": (store, "s3://bench"),
        }.items():
            timers = {str(delay): functools.partial(timed, *ends, delay) for delay in (0, DELAY)}
            near, far = race(timers, rounds=2).values()
            rows.append([name, f"{near:.2f} s", f"{far:.2f} s", f"{far / near:.2f}"])
    rows.append(["Disk to disk", f"{on_disk:.2f} s", "", ""])
    header = ["Pyramid of 512 MiB", "No delay", f"{DELAY * 1000:.0f} ms a request", "Ratio"]
    return {"remote": Table(header, rows)}
