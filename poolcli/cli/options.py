"""Every option, declared once. One that is not given is None, so that defaults live in one place."""

from __future__ import annotations

from collections.abc import Sequence

import click

from poolcli.cli.parsing import option
from poolcli.model.units import LENGTH_UNITS
from poolcli.plan.request import PRESETS
from poolcli.run.devices import DEVICES
from poolcli.run.settings import CODECS, DEFAULT_MEMORY, NGFF_VERSIONS


def _choice(words: Sequence[str]) -> click.Choice[str]:
    return click.Choice(words, case_sensitive=False)


def _list(section: str, *names: str, help: str) -> click.Option:
    return option(section, *names, is_list=True, metavar="N...", help=help)


def method_option(names: Sequence[str], default: str) -> click.Option:
    return option("Method", "--method", type=_choice(names), help=f"Default: {default}.")


POWER = option("Method", "--power", metavar="P", help="For lp: the exponent, over 0. Default: 2.")
PERCENT = option("Method", "--percent", metavar="Q", help="For percentile: from 0 to 100.")
TIE_ORDER = option(
    "Method",
    "--tie-order",
    type=_choice("cf"),
    help="Of equal extremes, credit the first in C (default) or Fortran order.",
)
PRESET = option("Method", "--preset", type=_choice(PRESETS), help="Take a framework's axes and defaults.")

WINDOW = [
    _list("Window", "--factor", help="Downsample by this much: short for --kernel F --stride F --ceil."),
    _list(
        "Window",
        "-k",
        "--kernel",
        help="Window size. Per-axis values are 3 2 2, 3,2,2, 3x2x2 or z=3,y=2,x=2.",
    ),
    _list("Window", "--size", help="Output size; the windows adapt to it."),
    _list("Window", "-s", "--stride", help="Step between windows. Default: 1."),
    option(
        "Window",
        "-p",
        "--padding",
        "--pad",
        is_list=True,
        metavar="WORD|N...",
        help="valid (default), same, same-lower, or numbers: one, one per axis, or a low and a high per axis.",
    ),
    _list("Window", "--dilation", help="Step between a window's elements. Default: 1."),
    option("Window", "--ceil/--no-ceil", default=None, help="Keep a last, partial window."),
    option("Window", "--count-pad/--no-count-pad", default=None, help="For avg: count padding as zeros."),
]
LEVELS = [
    _list("Levels", "--factor", help="From each level to the next. Default: halve the finest spatial axes."),
    option(
        "Levels", "--levels", metavar="N", help="How many, with level 0. Default: until no axis exceeds 256."
    ),
]
AXES = [
    option("Axes", "--axes", metavar="LETTERS", help="Name the axes: x y z, t time, c channel, n batch."),
    option(
        "Axes", "--channel-axis", metavar="I|none", help="Set this axis aside, and pool the last of the rest."
    ),
    option("Axes", "--dims", metavar="1|2|3", help="Make one value count as this many."),
    option(
        "Axes", "--spacing", is_list=True, metavar="SIZE...", help="State or correct the input's voxel size."
    ),
    option("Axes", "--unit", metavar="UNIT", help=f"Of the voxel size: {', '.join(LENGTH_UNITS)}."),
]
VALUES = [
    option(
        "Values",
        "--dtype",
        metavar="TYPE",
        help="Convert the result, as to float32. A value that does not fit is an error.",
    ),
    option(
        "Values",
        "--nan",
        type=_choice(("propagate", "omit")),
        help="Let a NaN win its window (default), or skip it.",
    ),
    option("Values", "--ignore", metavar="V", help="Skip this background value."),
]
PICK = [
    option(
        "Files",
        "--dataset",
        metavar="NAME",
        help="The array in an HDF5, .mat or Zarr input; or write FILE:NAME.",
    ),
    option("Files", "--series", metavar="N", help="The series in a TIFF input."),
]
OUTPUT = [
    option("Files", "-f", "--force", is_flag=True, help="Replace an existing output."),
    option("Files", "--skip-existing", is_flag=True, help="Leave an existing output, and count it as done."),
    option(
        "Files", "--compress", type=_choice(CODECS), help="Default: as the input, if it has the same format."
    ),
    _list("Files", "--chunks", help="Chunk or tile shape of an HDF5, Zarr or TIFF output."),
    _list("Files", "--shards", help="Shard shape of a Zarr output."),
    option("Files", "--ngff", type=_choice(NGFF_VERSIONS), help="OME-Zarr version. Default: 0.5."),
]
BATCH = [
    option(
        "Batches",
        "--out-dir",
        type=click.Path(readable=False),
        metavar="DIR",
        help="Take every path as an input, and write here.",
    ),
    option(
        "Batches",
        "--out-name",
        metavar="PATTERN",
        help="From {stem}, {suffix} and {parent}. Default: {stem}{suffix}.",
    ),
    option(
        "Batches",
        "--from-list",
        type=click.Path(readable=False, allow_dash=True),
        metavar="FILE",
        help="Read inputs, one a line; - is standard input.",
    ),
]
RESOURCES = [
    option("Resources", "--memory", metavar="SIZE", help=f"Bound on the buffers. Default: {DEFAULT_MEMORY}."),
    option("Resources", "--threads", metavar="N", help="Default: the CPUs that the process may use."),
    option(
        "Resources",
        "--device",
        type=_choice(DEVICES),
        help="Where kernels run. Default: POOLCLI_DEVICE, else cpu.",
    ),
    option(
        "Resources",
        "--scheduler",
        metavar="ADDRESS",
        help="Run on a Dask cluster; an address or a scheduler file.",
    ),
    option(
        "Resources",
        "--resume",
        is_flag=True,
        help="Keep a Zarr output's finished blocks, and carry on from them.",
    ),
]
JSON = option("Reports", "--json", "as_json", is_flag=True, help="Print one JSON object per input.")
DEBUG = option("Reports", "--debug", is_flag=True, help="Show a traceback on failure.")
SHAPE = _list("Reports", "--shape", help="With --explain: a float32 array of this shape, in place of a file.")
REPORTS = [
    option("Reports", "--explain", is_flag=True, help="Dry run: read headers only, and report."),
    option(
        "Reports",
        "--preview",
        type=click.Path(readable=False),
        metavar="FILE.png",
        help="Draw the middle slices of input and output.",
    ),
    JSON,
    option("Reports", "-q", "--quiet", is_flag=True, help="Print only warnings, errors and --json."),
    DEBUG,
]
