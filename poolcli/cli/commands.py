"""The commands: their help, and which options each takes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import click

from poolcli._version import __version__
from poolcli.cli import actions, options
from poolcli.cli.parsing import Command, Group
from poolcli.model.methods import METHODS, Method
from poolcli.plan.pyramid import PYRAMID_METHODS

_SHARED = [*options.AXES, *options.VALUES, *options.PICK, *options.OUTPUT]
_POOLING = [*options.WINDOW, *_SHARED, *options.BATCH, *options.RESOURCES, options.SHAPE, *options.REPORTS]
_PATHS = "INPUT OUTPUT | INPUT... --out-dir DIR"


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


poolcli = Group(
    "poolcli",
    help="Pool and downsample volumes of any size: exact values, right geometry, bounded memory.\n\n"
    "It reads and writes NIfTI, TIFF, HDF5, .npy, OME-Zarr, MRC, NRRD, MGH and MATLAB files.",
    epilog=_examples(
        "poolcli avg --factor 2 in.nii.gz half.nii.gz",
        "poolcli avg --kernel 3 2 2 --stride 2 in.nii out.nii",
        "poolcli mode --factor z=1,y=2,x=2 labels.tif small.tif",
        "poolcli max --factor 2 scans/*.nii.gz --out-dir half",
        "poolcli pyramid stack.tif stack.ome.zarr",
    )
    + '\n\n\b\nShell completion (or zsh_source, fish_source):\n  eval "$(_POOLCLI_COMPLETE=bash_source poolcli)"',
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
click.version_option(__version__, prog_name="poolcli", message="%(prog)s %(version)s")(poolcli)


def _add(
    name: str,
    summary: str,
    action: Callable[..., None],
    params: Sequence[click.Option],
    paths: str,
    *examples: str,
) -> None:
    argument = click.Argument(["paths"], nargs=-1, metavar=paths, type=click.Path(readable=False))
    epilog = _examples(*(f"poolcli {name} {example}" for example in examples))
    poolcli.add_command(
        Command(
            name, callback=action, params=[*params, argument], help=summary, short_help=summary, epilog=epilog
        )
    )


def _add_method(method: Method) -> None:
    own: dict[Any, tuple[list[click.Option], str]] = {
        "power": ([options.POWER], "--power 3 "),
        "percent": ([options.PERCENT], "--percent 90 "),
    }
    params, flag = own.get(method.parameter, ([], ""))
    _add(
        method.name,
        method.summary,
        functools.partial(actions.pool, method=method.name),
        [*params, options.PRESET, *_POOLING],
        _PATHS,
        f"{flag}--factor 2 in.nii.gz out.nii.gz",
        f"{flag}--kernel 3 2 2 --stride 2 --padding same in.h5:/raw out.h5",
        f"{flag}--factor z=1,y=4,x=4 stacks/*.tif --out-dir small",
        f"{flag}--kernel 3 2 2 --stride 2 1 2 --explain --shape 20 50 44 31 16",
    )


for _method in METHODS.values():
    _add_method(_method)

_add(
    "pool",
    "Any of the methods, chosen with --method.",
    actions.pool,
    [options.method_option(list(METHODS), "max"), options.POWER, options.PERCENT, options.PRESET, *_POOLING],
    _PATHS,
    "--method avg --kernel 3 2 2 --stride 2 in.nii out.nii",
    "--preset matconvnet --kernel 3 --stride 2 --pad 0 1 0 1 x.mat y.mat",
)
_add(
    "backward",
    "The gradient of a pooling: from its input X and DZDY, write DZDX.",
    actions.backward,
    [
        options.method_option([name for name, method in METHODS.items() if method.gradient], "max"),
        *(options.POWER, options.TIE_ORDER, options.PRESET),
        *(*options.WINDOW, *_SHARED, *options.RESOURCES, *options.REPORTS),
    ],
    "X DZDY DZDX",
    "--method max --preset torch --kernel 2 x.npy dzdy.npy dzdx.npy",
)
_add(
    "pyramid",
    "Write a multiscale OME-Zarr; each level is --factor on the one before.",
    actions.pyramid,
    [
        options.method_option(PYRAMID_METHODS, "avg, or mode if the file says it holds labels"),
        *(*options.LEVELS, *_SHARED, *options.BATCH, *options.RESOURCES, options.SHAPE, *options.REPORTS),
    ],
    _PATHS,
    "stack.tif stack.ome.zarr",
    "--method mode --levels 4 --chunks 64 --resume labels.h5 labels.ome.zarr",
    "--explain stack.tif",
)
_add(
    "info",
    "What a file holds, and its datasets or series.",
    actions.info,
    [*options.PICK, options.JSON, options.DEBUG],
    "INPUT...",
    "scan.nii.gz",
    "--json data.h5 data.h5:/labels",
)
