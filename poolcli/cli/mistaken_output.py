"""Tells an OUTPUT that was meant as a folder for outputs, or as a second input, from an earlier output."""

from __future__ import annotations

import filecmp
import math
import os
import shlex
from dataclasses import replace
from typing import Any

from poolcli.errors import OutputError, PoolError, UsageError
from poolcli.formats import registry
from poolcli.options import Options
from poolcli.report import describe_volume
from poolcli.run.inputs import OpenInput
from poolcli.run.run import run

Described = dict[str, Any]
"""A volume object of a report."""


def refuse_bare_folder(output: str) -> None:
    """With a last / it asks for slices, and with a format's suffix for a store."""
    if os.path.isdir(output) and not (output.endswith(("/", os.sep)) or registry.known_suffix(output)):
        raise UsageError(f"{output} is a folder. {_into(output)}")


def explained(error: OutputError, options: Options, source: str, output: str) -> OutputError:
    """The refusal of an OUTPUT that exists, or a better one where --force would lose the user's data."""
    location = registry.locate(output)
    is_folder = os.path.isdir(location.path) and not registry.known_suffix(location.path.name)
    try:
        planned = run(replace(options, explain=True, resume=False), [source], output)
        with OpenInput(location, follow_links=False) as opened:
            assert opened.input.format
            existing = describe_volume(opened.input.volume, output, opened.input.format.name)
        is_like_input = _is_like(existing, planned["input"]) and not _has_stem_of(source, output)
        if _could_be_made(existing, planned["input"], planned["output"]) and not is_like_input:
            return error
        is_a_copy = filecmp.cmp(registry.locate(source).path, location.path, shallow=False)
        is_an_input = existing["format"] == planned["input"]["format"] and not is_a_copy
    except (PoolError, OSError):
        is_an_input = False
    if is_an_input:
        problem = "it exists, and looks like another input. To do both, add --out-dir FOLDER."
        return OutputError(error.path, f"{problem} To replace it, remove it yourself.")
    if is_folder:
        problem = error.problem if options.force else "it is a folder with files in it."
        return OutputError(error.path, f"{problem} {_into(output)}")
    return error


def _into(folder: str) -> str:
    return f"To write into it, give --out-dir {shlex.quote(folder)} in place of OUTPUT."


def _is_like(existing: Described, given: Described) -> bool:
    """Where a run keeps the shape and the type, nothing tells its output from a second scan."""
    return all(existing[key] == given[key] for key in ("shape", "dtype"))


def _has_stem_of(source: str, output: str) -> bool:
    """As a.nii.gz has that of a.nii, from which it is made."""
    first, second = (registry.locate(each).path for each in (source, output))
    return first.parent == second.parent and registry.stem_of(first.name) == registry.stem_of(second.name)


def _could_be_made(existing: Described, given: Described, planned: Described) -> bool:
    """Whether it has the planned shape, or is the input at another resolution."""
    if _long_axes(existing) == _long_axes(planned):
        return True
    if existing["shape"] == given["shape"] or len(existing["shape"]) != len(given["shape"]):
        return False
    axes = zip(given["shape"], given["voxel_size"], existing["shape"], existing["voxel_size"], strict=True)
    for length, size, count, new_size in axes:
        step = new_size / size if size and new_size else max(round(length / count), 1)
        if not math.floor(length / step) <= count <= math.ceil(length / step):
            return False
    return True


def _long_axes(volume: Described) -> list[int]:
    return [length for length in volume["shape"] if length > 1]
