"""The commands and their help. Their options come from the table, and nothing here imports NumPy."""

from __future__ import annotations

import functools
from typing import Any

import click

from poolcli._version import __version__
from poolcli.cli.parsing import ListCommand, SectionOption, SuggestingGroup
from poolcli.model.methods import METHODS, Method
from poolcli.options import TABLE, Command, Option, flag_of, methods_of

_PATHS = "INPUT OUTPUT | INPUT... --out-dir DIR"
_BY_THE_DATA = "mode for declared labels, avg for what looks like an image"
_PATH_METAVARS = ("DIR", "FILE", "FILE.png")


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


poolcli = SuggestingGroup(
    "poolcli",
    help="Pool and downsample volumes of any size: exact values, right geometry, bounded memory.\n\n"
    "It reads and writes NIfTI, TIFF, HDF5, NumPy, OME-Zarr, MRC, NRRD, MetaImage, MGH and MATLAB files, "
    "and reads DICOM, Imaris and folders of PNG or JPEG slices.",
    epilog=_examples(
        "poolcli avg --voxel-size 2 t1.nii.gz t1_2mm.nii.gz",
        "poolcli mode --like t1_2mm.nii.gz atlas.nii.gz atlas_2mm.nii.gz",
        "poolcli avg --kernel 3 2 2 --stride 2 in.nii out.nii",
        "poolcli mode --factor z=1,y=2,x=2 labels.tif small.tif",
        "poolcli max --factor 2 scans/*.nii.gz --out-dir half",
        "poolcli pyramid stack.tif stack.ome.zarr",
    )
    + '\n\n\b\nShell completion (or zsh_source, fish_source):\n  eval "$(_POOLCLI_COMPLETE=bash_source poolcli)"',
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
click.version_option(__version__, prog_name="poolcli", message="%(prog)s %(version)s")(poolcli)


def _flag(name: str, option: Option) -> click.Option:
    """One that is not given is None, so that defaults live in the table alone."""
    negations = [f"/{alias}" for alias in option.aliases if alias.startswith("--no-")]
    aliases = [alias for alias in option.aliases if not alias.startswith("--no-")]
    kind: click.ParamType | None = None
    if option.choices:
        kind = click.Choice(option.choices, case_sensitive=False)
    elif option.metavar in _PATH_METAVARS:
        kind = click.Path(readable=False, allow_dash=True)
    return SectionOption(
        ["".join([flag_of(name), *negations]), *aliases, name],
        option.section,
        help=option.help,
        metavar=option.metavar,
        type=kind,
        default=None,
        is_flag=option.is_switch or None,
        multiple=option.repeats,
    )


def _act(command: Command, paths: tuple[str, ...], method: str | None = None, **given: Any) -> None:
    from poolcli.cli import actions

    actions.act(
        command, method, paths, {name: value for name, value in given.items() if value not in (None, ())}
    )


def _add(
    name: str,
    summary: str,
    command: Command,
    paths: str,
    *examples: str,
    method: Method | None = None,
    default_method: str | None = None,
) -> None:
    """A command is for one `method`, or takes --method, whose default the help then gives."""
    options = {
        keyword: option
        for keyword, option in TABLE.items()
        if command in option.commands and (method is None or option.serves is None or option.serves(method))
    }
    if default_method:
        choices = tuple(methods_of(command))
        options = {"method": Option("Method", f"Default: {default_method}.", choices=choices)} | options
    argument = click.Argument(["paths"], nargs=-1, metavar=paths, type=click.Path(readable=False))
    poolcli.add_command(
        ListCommand(
            name,
            lambda: [*(_flag(*each) for each in options.items()), argument],
            callback=functools.partial(_act, command, method=method.name if method else None),
            help=summary,
            short_help=summary,
            epilog=_examples(*(f"poolcli {name} {example}" for example in examples)),
        )
    )


for _method in METHODS.values():
    _own = {"power": "--power 3 ", "percent": "--percent 90 ", None: ""}[_method.parameter]
    _add(
        _method.name,
        _method.summary,
        "pool",
        _PATHS,
        f"{_own}--factor 2 in.nii.gz out.nii.gz",
        f"{_own}--voxel-size 2mm in.nii.gz out.nii.gz",
        f"{_own}--kernel 3 2 2 --stride 2 --padding same in.h5:/raw out.h5",
        f"{_own}--factor z=1,y=4,x=4 stacks/*.tif --out-dir small",
        f"{_own}--kernel 3 2 2 --stride 2 1 2 --explain --shape 20 50 44 31 16",
        method=_method,
    )
_add(
    "pool",
    "Any of the methods, chosen with --method.",
    "pool",
    _PATHS,
    "--method avg --kernel 3 2 2 --stride 2 in.nii out.nii",
    "--preset matconvnet --kernel 3 --stride 2 --pad 0 1 0 1 x.mat y.mat",
    default_method="max",
)
_add(
    "resample",
    "Bring images and masks to a new grid: mode for declared labels, avg for images.",
    "resample",
    _PATHS,
    "--voxel-size 2mm t1.nii.gz t1_2mm.nii.gz",
    "--voxel-size 2mm --size 96 scans/*.nii.gz --out-dir train",
    "--voxel-size 2 --recursive study --out-dir study_2mm --preview check.png",
    default_method=_BY_THE_DATA,
)
_add(
    "fractions",
    "Each label's share of each output voxel, as channels.",
    "fractions",
    _PATHS,
    "--like bold.nii.gz --values 1,2,3 tissue_dseg.nii.gz tissue_probseg.nii.gz",
)
_add(
    "convert",
    "Change only the format, type, compression or region.",
    "convert",
    _PATHS,
    "stack.ome.tif stack.ome.zarr",
    "--region z=100:200,c=0 --compress zstd scan.h5:/raw part.tif",
)
_add(
    "backward",
    "The gradient of a pooling: from its input X and DZDY, write DZDX.",
    "backward",
    "X DZDY DZDX",
    "--method max --preset torch --kernel 2 x.npy dzdy.npy dzdx.npy",
    default_method="max",
)
_add(
    "pyramid",
    "Write a multiscale OME-Zarr or OME-TIFF, or add levels to a store.",
    "pyramid",
    _PATHS,
    "stack.tif stack.ome.zarr",
    "--method mode --levels 4 --chunks 64 --resume labels.h5 labels.ome.zarr",
    "--labels cells=mask.tif stack.tif s3://lab/stack.ome.zarr",
    "--in-place plate.ome.zarr",
    "slide.tif slide.ome.tif",
    "--explain stack.tif",
    default_method=_BY_THE_DATA,
)
_add(
    "info",
    "What a file holds, and its datasets or series.",
    "info",
    "INPUT...",
    "scan.nii.gz",
    "--json data.h5 data.h5:/labels",
)
