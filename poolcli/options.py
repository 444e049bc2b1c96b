"""Every option, declared once.

The flags, the Python keywords and their types, the reference page and what --resume compares all follow from
the fields of `Options`. Nothing here imports NumPy.
"""

from __future__ import annotations

import dataclasses
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from poolcli.errors import ArgumentError, UsageError, without_secrets
from poolcli.model import arguments
from poolcli.model.arguments import Length, PerAxis, Span
from poolcli.model.methods import FRACTIONS, METHODS, Method
from poolcli.model.units import LENGTH_UNITS

if TYPE_CHECKING:
    import numpy as np

    from poolcli.model.volume import Volume

Command = Literal["pool", "resample", "fractions", "convert", "backward", "pyramid", "info"]
Caller = Literal["shell", "files", "arrays"]
"""The command line, a Python function on files, or one on arrays. Each takes fewer options than the last."""

_CALLERS = ("shell", "files", "arrays")
_WINDOWED: tuple[Command, ...] = ("pool", "backward")
_GRIDDED: tuple[Command, ...] = (*_WINDOWED, "resample", "fractions")
_POOLING: tuple[Command, ...] = (*_GRIDDED, "pyramid")
_BATCHED: tuple[Command, ...] = ("pool", "resample", "fractions", "convert", "pyramid")
_WRITING: tuple[Command, ...] = (*_BATCHED, "backward")
_ALL: tuple[Command, ...] = (*_WRITING, "info")
_DEVICES = ("cpu", "cuda")
_COUNTS = "int | str | Sequence[int] | Mapping[str, int]"
_NUMBERS = "float | Fraction | str | Sequence[float | Fraction] | Mapping[str, float | Fraction]"
_PATH = "str | os.PathLike[str]"


class Preset(NamedTuple):
    """A framework's axis order and defaults."""

    axes: Literal["channel last", "channel first", "channel first or absent", "yxcn"]
    defaults: Callable[[Method], dict[str, Any]] = lambda method: {}
    stride_is_kernel: Callable[[Method], bool] = lambda method: False


PRESETS = {
    "brainstate": Preset("channel last", stride_is_kernel=lambda method: not method.divides),
    "matconvnet": Preset(
        "yxcn", lambda method: {"tie_order": "f", "nan": "omit" if method is METHODS["max"] else "propagate"}
    ),
    "torch": Preset("channel first or absent", lambda method: {"count_pad": True}, lambda method: True),
    "onnx": Preset("channel first"),
}


class Option(NamedTuple):
    """What is declared of an option besides its name, parsed type and default."""

    section: str
    help: str
    parse: Callable[[Any, str], Any] | None = None
    """From the value as given and the flag. An option with neither this nor `choices` is on or off."""
    choices: tuple[str, ...] = ()
    metavar: str | None = None
    """One that ends in ... takes a list, which may be separated by spaces."""
    keyword_type: str = "str"
    aliases: tuple[str, ...] = ()
    """Further flags; one that starts with --no- turns it off."""
    commands: tuple[Command, ...] = _WRITING
    serves: Callable[[Method], bool] | None = None
    """The methods that it applies to, if not all."""
    last_caller: Caller = "arrays"
    shapes_output: bool = True
    """A run can be resumed only with the same value."""
    repeats: bool = False
    """The flag may be given many times."""

    @property
    def is_switch(self) -> bool:
        return not (self.parse or self.choices)

    def is_for(self, command: Command, caller: Caller) -> bool:
        return command in self.commands and _CALLERS.index(caller) <= _CALLERS.index(self.last_caller)


def _option(section: str, help: str, parse: Any = None, *, default: Any = None, **declared: Any) -> Any:
    option = Option(section, help, parse, **declared)
    return dataclasses.field(default=False if option.is_switch else default, metadata={"option": option})


def _counts(section: str, help: str, **declared: Any) -> Any:
    return _option(section, help, arguments.parse_counts, metavar="N...", keyword_type=_COUNTS, **declared)


def _setting(
    section: str, help: str, parse: Any = None, last_caller: Caller = "files", **declared: Any
) -> Any:
    """An option that says how to run, and changes nothing in the output."""
    return _option(section, help, parse, last_caller=last_caller, shapes_output=False, **declared)


def _text(given: Any, flag: str) -> str:
    return str(given)


@dataclass(frozen=True)
class Options:
    """What is asked, checked as far as it can be without seeing any data. `parse_options` makes it."""

    command: Command
    method: Method | None
    """None leaves the choice to the data. A conversion has none."""
    like_volume: Volume | None = None
    """What the file of --like holds, once that is open."""

    power: float = _option(
        "Method",
        "For lp: the exponent, over 0. Default: 2.",
        arguments.positive_number,
        default=2.0,
        metavar="P",
        keyword_type="float",
        commands=_WINDOWED,
        serves=lambda method: method.parameter == "power",
    )
    percent: Fraction | None = _option(
        "Method",
        "For percentile: from 0 to 100.",
        arguments.parse_percent,
        metavar="Q",
        keyword_type="float | Fraction | str",
        commands=("pool",),
        serves=lambda method: method.parameter == "percent",
    )
    ties: str = _option(
        "Method",
        "For mode: of tied values, take the first in the window (default) or the smallest.",
        choices=("first", "smallest"),
        default="first",
        commands=("pool", "resample", "pyramid"),
        serves=lambda method: method.votes,
    )
    tie_order: str = _option(
        "Method",
        "For mode and gradients: the first of equals is that in C (default) or Fortran order.",
        choices=("c", "f"),
        default="c",
        commands=(*_WINDOWED, "resample", "pyramid"),
    )
    weights: str = _option(
        "Method",
        "Where a window holds part of a voxel: weigh it by that overlap (default), or as a whole one, as PyTorch does.",
        choices=("overlap", "equal"),
        default="overlap",
        commands=_GRIDDED,
    )
    filter: Literal["gaussian", "lanczos"] | None = _option(
        "Method",
        "For avg: a filter in place of the box, against aliasing.",
        choices=("gaussian", "lanczos"),
        commands=(*_WINDOWED, "resample", "pyramid"),
        serves=lambda method: method.filters,
    )
    values: PerAxis[Fraction | float] | None = _option(
        "Method",
        "The labels, one for each channel. Default: all but 0, ascending, up to 256.",
        arguments.parse_labels,
        metavar="V...",
        keyword_type="float | str | Sequence[float]",
        commands=("fractions",),
    )
    preset: str | None = _option(
        "Method", "Take a framework's axes and defaults.", choices=tuple(PRESETS), commands=_WINDOWED
    )

    factor: PerAxis[int | Fraction] | None = _option(
        "Window",
        "Downsample by this much, which may be any number over 0. A whole one is --kernel F --stride F --ceil. "
        "A pyramid's is whole, and by default halves the finest spatial axes at each level.",
        arguments.parse_factors,
        metavar="F...",
        keyword_type=_NUMBERS,
        commands=_POOLING,
    )
    voxel_size: PerAxis[Length] | None = _option(
        "Window",
        "The output's voxel size, in the file's unit or with one, as in 2mm. "
        "With --size, it crops or pads round the middle.",
        arguments.parse_voxel_sizes,
        metavar="SIZE...",
        keyword_type="float | str | Sequence[float | str] | Mapping[str, float | str]",
        commands=_GRIDDED,
    )
    size: PerAxis[int] | None = _counts("Window", "The output's size, in voxels.", commands=_GRIDDED)
    like: str | None = _option(
        "Window",
        "Take this file's grid: its spatial shape, axis order and geometry.",
        arguments.parse_path,
        metavar="FILE",
        keyword_type=_PATH,
        commands=_GRIDDED,
        last_caller="files",
    )
    fill: Fraction | float = _option(
        "Window",
        "The value of output voxels that touch no input. Default: 0.",
        arguments.exact_number,
        default=Fraction(0),
        metavar="V",
        keyword_type="float | Fraction | str",
        commands=_GRIDDED,
    )
    kernel: PerAxis[int] | None = _counts(
        "Window",
        "Window size. Per-axis values are 3 2 2, 3,2,2, 3x2x2 or z=3,y=2,x=2.",
        aliases=("-k",),
        commands=_WINDOWED,
    )
    stride: PerAxis[int] | None = _counts(
        "Window", "Step between windows. Default: 1.", aliases=("-s",), commands=_WINDOWED
    )
    padding: str | PerAxis[int | tuple[int, int]] = _option(
        "Window",
        "valid (default), same, same-lower, or numbers: one, one per axis, or a low and a high per axis.",
        arguments.parse_padding,
        default="valid",
        metavar="WORD|N...",
        keyword_type="int | str | Sequence[int | Sequence[int]] | Mapping[str, int | Sequence[int]]",
        aliases=("-p", "--pad"),
        commands=_WINDOWED,
    )
    dilation: PerAxis[int] | None = _counts(
        "Window", "Step between a window's elements. Default: 1.", commands=_WINDOWED
    )
    ceil: bool = _option("Window", "Keep a last, partial window.", aliases=("--no-ceil",), commands=_GRIDDED)
    count_pad: bool = _option(
        "Window", "For avg: count padding as zeros.", aliases=("--no-count-pad",), commands=_WINDOWED
    )
    levels: int | None = _option(
        "Window",
        "How many levels, with level 0. Default: until no axis exceeds 256.",
        arguments.whole_number,
        metavar="N",
        keyword_type="int",
        commands=("pyramid",),
    )

    labels: tuple[tuple[str, str], ...] | None = _option(
        "Files",
        "Add this label image, on the image's levels. It may be given many times.",
        arguments.parse_named_paths,
        metavar="NAME=FILE",
        keyword_type=f"str | Sequence[str] | Mapping[str, {_PATH}]",
        commands=("pyramid",),
        last_caller="files",
        repeats=True,
    )
    in_place: bool = _option(
        "Files",
        "Add the levels to the OME-Zarr itself, and leave its level 0 as it is.",
        commands=("pyramid",),
        last_caller="files",
    )

    axes: str | None = _option(
        "Axes",
        "Name the axes: x y z, t time, c channel, n batch.",
        arguments.parse_letters,
        metavar="LETTERS",
    )
    channel_axis: int | Literal["none"] | None = _option(
        "Axes",
        "Set this axis aside, and pool the last of the rest.",
        arguments.parse_channel_axis,
        metavar="I|none",
        keyword_type="int | str",
    )
    dims: int | None = _option(
        "Axes",
        "Make one value count as this many.",
        arguments.parse_dims,
        metavar="1|2|3",
        keyword_type="int",
    )
    """Also set by the length of a list."""
    spacing: PerAxis[float] | None = _option(
        "Axes",
        "State or correct the input's voxel size. To change it, use --voxel-size.",
        arguments.parse_lengths,
        metavar="SIZE...",
        keyword_type="float | str | Sequence[float] | Mapping[str, float]",
    )
    region: PerAxis[Span] | None = _option(
        "Axes",
        "Take this part of the input first, as in z=10:50,c=0: indices, or slices without a step.",
        arguments.parse_region,
        metavar="SLICE...",
        keyword_type="str | Sequence[int | slice] | Mapping[str, int | slice | str]",
    )
    unit: str | None = _option(
        "Axes", f"Of the voxel size: {', '.join(LENGTH_UNITS)}.", arguments.parse_unit, metavar="UNIT"
    )

    dtype: np.dtype | None = _option(
        "Values",
        "Convert the result, as to float32. A value that does not fit is an error.",
        arguments.parse_dtype,
        metavar="TYPE",
        keyword_type="DTypeLike | _TensorType",
    )
    nan: str = _option(
        "Values",
        "Let a NaN win its window (default), or skip it.",
        choices=("propagate", "omit"),
        default="propagate",
        commands=_POOLING,
    )
    ignore: Fraction | float | None = _option(
        "Values",
        "Skip this background value.",
        arguments.exact_number,
        metavar="V",
        keyword_type="float | Fraction | str",
        commands=_POOLING,
    )

    dataset: str | None = _setting(
        "Files",
        "The array in an HDF5, .mat, .npz or Zarr input; or write FILE:NAME.",
        _text,
        metavar="NAME",
        commands=_ALL,
    )
    series: str | None = _setting(
        "Files",
        "The series in a TIFF or DICOM input.",
        _text,
        metavar="N",
        keyword_type="int | str",
        commands=_ALL,
    )
    follow_links: bool = _setting("Files", "Let an input draw on files outside its folder.", commands=_ALL)
    force: bool = _setting("Files", "Replace an existing output.", aliases=("-f",))
    skip_existing: bool = _setting("Files", "Leave an existing output, and count it as done.")
    compress: str | None = _option(
        "Files",
        "Default: as the input, if it has the same format.",
        choices=("none", "gzip", "zstd", "lzw"),
        last_caller="files",
    )
    chunks: PerAxis[int] | None = _counts(
        "Files", "Chunk or tile shape of an HDF5, Zarr or TIFF output.", last_caller="files"
    )
    shards: PerAxis[int] | None = _counts("Files", "Shard shape of a Zarr output.", last_caller="files")
    ngff: str | None = _option(
        "Files",
        "OME-Zarr version. Default: the input's, else 0.5.",
        choices=("0.5", "0.4"),
        last_caller="files",
    )

    out_dir: str | None = _setting(
        "Batches",
        "Take every path as an input, and write here.",
        _text,
        "shell",
        metavar="DIR",
        commands=_BATCHED,
    )
    recursive: bool = _setting(
        "Batches",
        "Take each folder as a tree, whose volumes go to the same paths under --out-dir.",
        None,
        "shell",
        aliases=("-r",),
        commands=_BATCHED,
    )
    out_name: str | None = _setting(
        "Batches",
        "From {stem}, {suffix} and {parent}. Default: {stem}{suffix}.",
        _text,
        "shell",
        metavar="PATTERN",
        commands=_BATCHED,
    )
    from_list: str | None = _setting(
        "Batches",
        "Read inputs, one a line; - is standard input.",
        _text,
        "shell",
        metavar="FILE",
        commands=_BATCHED,
    )

    memory: int = _setting(
        "Resources",
        "Bound on the buffers. Default: 512M.",
        arguments.parse_bytes,
        "arrays",
        default=512 * 2**20,
        metavar="SIZE",
        keyword_type="int | str",
    )
    threads: int | None = _setting(
        "Resources",
        "Default: the CPUs that the process may use.",
        arguments.whole_number,
        "arrays",
        metavar="N",
        keyword_type="int",
    )
    device: str = _option(
        "Resources", "Where kernels run. Default: POOLCLI_DEVICE, else cpu.", choices=_DEVICES, default="cpu"
    )
    scheduler: str | None = _setting(
        "Resources",
        "Run on a Dask cluster; an address or a scheduler file.",
        arguments.parse_path,
        metavar="ADDRESS",
        keyword_type=_PATH,
    )
    resume: bool = _setting("Resources", "Keep a Zarr output's finished blocks, and carry on from them.")

    shape: tuple[int, ...] | None = _setting(
        "Reports",
        "With --explain: a float32 array of this shape, in place of a file.",
        arguments.parse_shape,
        "shell",
        metavar="N...",
        commands=_BATCHED,
    )
    explain: bool = _setting("Reports", "Dry run: write nothing, and report.")
    preview: str | None = _setting(
        "Reports",
        "Draw the middle slices of input and output.",
        arguments.parse_picture_path,
        metavar="FILE.png",
        keyword_type=_PATH,
    )
    json: bool = _setting("Reports", "Print one JSON object per input.", None, "shell", commands=_ALL)
    quiet: bool = _setting(
        "Reports", "Print only warnings, errors and --json.", None, "shell", aliases=("-q",)
    )
    verbose: bool = _setting(
        "Reports", "Log the plan and every fallback.", None, "shell", aliases=("-v",), commands=_ALL
    )
    debug: bool = _setting("Reports", "Show a traceback on failure.", None, "shell", commands=_ALL)

    @property
    def sizes(self) -> PerAxis[Any]:
        """The option that says which axes are pooled. With none, they are those that --factor 2 pools."""
        return (
            self.kernel
            or self.voxel_size
            or self.size
            or self.factor
            or PerAxis("--like" if self.like else "--factor", (2,))
        )

    @property
    def slides(self) -> bool:
        """Whether the windows are a kernel at a stride, as they also are for a whole factor."""
        return bool(
            self.kernel
            or (self.factor and not self.filter and all(each % 1 == 0 for each in self.factor.values))
        )

    @property
    def stride_is_kernel(self) -> bool:
        """The default for axes that `stride` does not cover; otherwise it is 1."""
        if self.kernel is None:
            return True
        return bool(self.preset and self.method and PRESETS[self.preset].stride_is_kernel(self.method))

    @property
    def pick(self) -> str | None:
        return self.series if self.dataset is None else self.dataset

    @property
    def fingerprint(self) -> dict[str, str]:
        """All that shapes the output and is not at its default, as text by flag."""
        values = {name: getattr(self, name) for name, option in TABLE.items() if option.shapes_output}
        return {"--method": self.method.name if self.method else ""} | {
            flag_of(name): "on" if value is True else without_secrets(str(value))
            for name, value in values.items()
            if value is not None and str(value) != str(getattr(Options, name))
        }


TABLE: dict[str, Option] = {
    field.name: field.metadata["option"] for field in dataclasses.fields(Options) if field.metadata
}
KEYWORD_ALIASES = {
    alias[2:]: name
    for name, option in TABLE.items()
    for alias in option.aliases
    if re.match("--(?!no-)", alias)
}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def methods_of(command: Command) -> list[str]:
    if command == "backward":
        return [name for name, method in METHODS.items() if method.gradient]
    if command == "resample":
        return [name for name, method in METHODS.items() if method.footprint != "touch" and not method.grows]
    if command == "pyramid":
        return [
            name for name, method in METHODS.items() if not (method.grows or method.parameter == "percent")
        ]
    return list(METHODS)


def parse_options(command: Command, method: str | None, given: Mapping[str, Any], caller: Caller) -> Options:
    """A value of None is the default, except that it says there is no channel axis."""
    record = FRACTIONS if command == "fractions" else None
    if method is not None or command in _WINDOWED:
        offered = METHODS if command in _WINDOWED else methods_of(command)
        record = METHODS[arguments.choice(method, offered, "--method")]
    values: dict[str, Any] = {}
    for keyword, value in given.items():
        name = KEYWORD_ALIASES.get(keyword, keyword)
        option, flag = TABLE.get(name), flag_of(name)
        if not (option and option.is_for(command, caller)):
            raise ArgumentError(f"This call has no keyword {keyword}. See its help() for those it has.")
        if value is None and name != "channel_axis":
            continue
        if name in values:
            raise UsageError(f"{flag} is given under both its names; give one of them.")
        if record and option.serves and not option.serves(record):
            raise UsageError(f"{flag} does not apply to {record.name}.")
        values[name] = _parsed(option, value, flag)
    if command != "info":
        values = _with_defaults(command, record, values)
    options = Options(command, record, **values)
    _check(options)
    return options


def _parsed(option: Option, value: Any, flag: str) -> Any:
    if option.parse:
        return option.parse(value, flag)
    return arguments.choice(value, option.choices, flag) if option.choices else bool(value)


def _with_defaults(command: Command, method: Method | None, values: dict[str, Any]) -> dict[str, Any]:
    """Add the defaults that depend on other options."""
    forms = values.keys() & {"kernel", "factor", "voxel_size", "size", "like"}
    if command in _GRIDDED and len(forms) != 1 and forms != {"voxel_size", "size"}:
        advice = "To halve a volume, use --factor 2."
        if "spacing" in values and not forms:
            advice = "--spacing only states the input's voxel size; to change it, use --voxel-size."
        offered = "--kernel, " * (command in _WINDOWED) + "--factor, --voxel-size, --size and --like"
        raise UsageError(f"Give exactly one of {offered}; only --voxel-size and --size go together. {advice}")
    defaults: dict[str, Any] = {"ceil": not forms & {"kernel", "size", "like"}}
    if method and "preset" in values:
        defaults |= {"weights": "overlap" if "filter" in values else "equal"} | PRESETS[
            values["preset"]
        ].defaults(method)
    if "device" not in values and (device := os.environ.get("POOLCLI_DEVICE")):
        defaults["device"] = arguments.choice(device, _DEVICES, "POOLCLI_DEVICE")
    values = defaults | values
    if not (method and method.divides):
        values["count_pad"] = False
    if isinstance(ignore := values.get("ignore"), float) and math.isnan(ignore):
        values |= {"ignore": None, "nan": "omit"}
    lists = [
        values[name]
        for name in ("kernel", "factor", "voxel_size", "size", "stride", "dilation")
        if name in values
    ]
    return values | {"dims": _dims(values.get("dims"), lists)} if lists else values


def _dims(dims: int | None, lists: list[PerAxis[Any]]) -> int | None:
    counts = {given.option: len(given.values) for given in lists if not given.is_single and not given.letters}
    if lists[0].letters:
        if counts:
            counts[lists[0].option] = len(lists[0].values)
    elif max(counts.values(), default=0) > 3:
        raise UsageError(
            f"{max(counts, key=counts.__getitem__)} takes 1 to 3 values, one per spatial axis. "
            "To pool other axes, name them, as in t=2,z=2,y=2,x=2."
        )
    if dims is not None:
        counts["--dims"] = dims
    if len(set(counts.values())) > 1:
        said = ", ".join(f"{option} gives {count}" for option, count in counts.items())
        raise UsageError(f"The options disagree on how many axes to pool: {said}.")
    # Names choose the axes, so a plain list beside them says nothing about an unlabelled array.
    return None if lists[0].letters and dims is None else next(iter(counts.values()), None)


def _check(options: Options) -> None:
    if not options.kernel and (options.stride or options.dilation or options.padding != "valid"):
        raise UsageError(
            f"{options.sizes.option} takes no --stride, --padding or --dilation. Use --kernel with those."
        )
    if options.filter and (options.kernel or options.weights == "equal"):
        raise UsageError(
            "--filter has its own weights and width, so it goes with neither --kernel nor --weights equal."
        )
    if options.command == "pyramid" and options.factor and any(each % 1 for each in options.factor.values):
        raise UsageError("A pyramid's --factor takes whole numbers. For another step, use resample first.")
    for name in ("dtype", "region", "spacing", "unit", "ngff", "out_dir") if options.in_place else ():
        if getattr(options, name) is not None:
            raise UsageError(f"--in-place leaves level 0 as it is, so it takes no {flag_of(name)}.")
    if options.axes and options.channel_axis is not None:
        raise UsageError("--axes and --channel-axis both say which axes to pool; give one of them.")
    if options.dataset is not None and options.series is not None:
        raise UsageError("--dataset and --series both pick the array; give one of them.")
    if options.force and options.skip_existing:
        raise UsageError("--force and --skip-existing contradict each other; give one of them.")
    if options.method and options.method.parameter == "percent" and options.percent is None:
        raise UsageError(f"{options.method.name} needs --percent, from 0 to 100.")
    if not isinstance(options.padding, str) and not options.padding.letters:
        sizes, count = options.sizes, len(options.padding.values)
        named = sizes.letters or (options.stride.letters if options.stride and sizes.is_single else "")
        pooled = len(named) or options.dims
        if not any(count in (1, axes, 2 * axes) for axes in ([pooled] if pooled else (1, 2, 3))):
            raise UsageError(
                f"--padding has {count} values for {pooled or 'at most 3'} pooled axes. "
                "Give one, one per axis, or a low and a high per axis."
            )


_FLAG = re.compile(r"""(?<![^\s(])--([a-z]+(?:-[a-z]+)*)(?![\w/-]|\.\w)(?: ('[^']*'|[^\s()]*[^\s.,;:()]))?""")


def as_keywords(message: str) -> str:
    """A message for a Python caller: `--axes zyx` becomes `axes="zyx"`, and `--force` becomes `force=True`."""

    def keyword(match: re.Match[str]) -> str:
        name, word = match[1].replace("-", "_"), match[2]
        option = Option("", "", choices=tuple(METHODS)) if name == "method" else TABLE.get(name)
        if option is None or option.last_caller == "shell":
            return match[0]
        if word and _is_value(option, word, is_last=message[match.end() :] in ("", ".")):
            return f"{name}={word}" if re.fullmatch(r"-?\d+|'.*'", word) else f'{name}="{word}"'
        return f"{name}={'True' * option.is_switch}" + (f" {_FLAG.sub(keyword, word)}" if word else "")

    return _FLAG.sub(keyword, message)


def _is_value(option: Option, word: str, is_last: bool) -> bool:
    """Whether the word after a flag is its value, and not the rest of the sentence."""
    if option.is_switch or word.startswith("--"):
        return False
    if option.parse in (_text, arguments.parse_path):
        return word.startswith(("/", "'")) or word.isdigit() or is_last
    if "=" in word:
        return True
    try:
        _parsed(option, word, "")
    except UsageError:
        return False
    return word != "a"  # Also a spelling of the angstrom.
