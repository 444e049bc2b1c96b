"""The options that say how to read, write and run, as opposed to what to compute."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from poolcli.errors import UsageError
from poolcli.model.units import parse_bytes
from poolcli.plan.blocks import Budget
from poolcli.plan.request import choice
from poolcli.plan.values import PerAxis, parse_counts
from poolcli.run.devices import choose_device
from poolcli.run.threads import choose_threads

CODECS = ("none", "gzip", "zstd", "lzw")
NGFF_VERSIONS = ("0.5", "0.4")
DEFAULT_MEMORY = "512M"


@dataclass(frozen=True)
class Settings:
    budget: Budget
    device: str
    pick: str | None
    compress: str | None
    chunks: PerAxis[int] | None
    shards: PerAxis[int] | None
    ngff: str
    force: bool
    skip_existing: bool
    resume: bool
    scheduler: str | None
    preview: str | None


def choose_pick(dataset: object, series: object) -> str | None:
    if dataset is not None and series is not None:
        raise UsageError("--dataset and --series both pick the array; give one of them.")
    return next((str(pick) for pick in (dataset, series) if pick is not None), None)


def take_settings(options: dict[str, Any]) -> Settings:
    """Remove these options from `options`. One that is None has its default."""

    def take(name: str, parse: Any = None) -> Any:
        given = options.pop(name, None)
        return parse(given, f"--{name}") if parse and given is not None else given

    pick = choose_pick(take("dataset"), take("series"))
    force, skip_existing = bool(take("force")), bool(take("skip_existing"))
    if force and skip_existing:
        raise UsageError("--force and --skip-existing contradict each other; give one of them.")
    scheduler, preview, memory = take("scheduler"), take("preview"), take("memory")
    if preview is not None and not os.fspath(preview).lower().endswith(".png"):
        raise UsageError(f"--preview writes a PNG, so its name must end in .png, not {os.fspath(preview)!r}.")
    return Settings(
        budget=Budget(
            parse_bytes(DEFAULT_MEMORY if memory is None else memory),
            choose_threads(take("threads")),
            on_cluster=scheduler is not None,
        ),
        device=choose_device(take("device")),
        pick=pick,
        compress=take("compress", lambda given, option: choice(given, CODECS, option)),
        chunks=take("chunks", parse_counts),
        shards=take("shards", parse_counts),
        ngff=choice(take("ngff") or NGFF_VERSIONS[0], NGFF_VERSIONS, "--ngff"),
        force=force,
        skip_existing=skip_existing,
        resume=bool(take("resume")),
        scheduler=None if scheduler is None else os.fspath(scheduler),
        preview=None if preview is None else os.fspath(preview),
    )
