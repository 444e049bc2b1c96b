"""What the commands do: parse the options, run them on the paths, and set the exit status."""

from __future__ import annotations

import gc
import sys
from collections.abc import Sequence
from typing import Any

import click

from poolcli.cli import mistaken_output
from poolcli.cli.output import Printer, start_logging
from poolcli.cli.progress import progress_bar
from poolcli.errors import INTERRUPTED_STATUS, InputError, PoolError, UsageError
from poolcli.formats import registry
from poolcli.formats.choice import SeveralArrays
from poolcli.options import Command, Options, parse_options
from poolcli.report import describe_volume, failure_message, failure_report
from poolcli.run.guards import OutputExists
from poolcli.run.inputs import OpenInput
from poolcli.run.run import explain_shape, run


def act(command: Command, method: str | None, paths: Sequence[str], given: dict[str, Any]) -> None:
    if not gc.isenabled():  # It was off for the imports, which make many objects and no garbage.
        gc.freeze()
        gc.enable()
    printer = Printer(as_json=bool(given.get("json")), quiet=bool(given.get("quiet")))
    start_logging(bool(given.get("verbose")))
    # Said at once, since so little memory can make a run look hung. Slurm's bare numbers are megabytes.
    if (memory := given.get("memory", "")).isdecimal() and 0 < int(memory) < 2**20:
        printer.warn(None, [f"--memory {memory} is in bytes. For mebibytes, give {memory}M."])
    try:
        options = parse_options(
            command, method or ("max" if command in ("pool", "backward") else None), given, "shell"
        )
        _dispatch(options, paths, printer)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED_STATUS)
    except UsageError as error:
        raise click.UsageError(printer.printable(str(error))) from error
    except PoolError as error:
        if given.get("debug"):
            raise
        printer.error(str(error))
    if printer.has_failed:
        sys.exit(1)


def _dispatch(options: Options, paths: Sequence[str], printer: Printer) -> None:
    is_batch = options.out_dir is not None or options.from_list is not None or options.recursive
    is_batch |= options.in_place and len(paths) != 1
    inputs, output = (["X", "DZDY"], "DZDX") if options.command == "backward" else (["INPUT"], "OUTPUT")
    if options.out_name is not None and options.out_dir is None:
        raise UsageError("--out-name needs --out-dir.")
    if options.command == "info":
        _describe(options, paths, printer)
    elif options.shape is not None:
        if not options.explain or len(paths) > 1 or is_batch:
            raise UsageError("--shape stands in for an input under --explain. Give --explain, and no file.")
        _one(options, [], paths, printer)
    elif is_batch:
        from poolcli.cli.batches import run_batch

        run_batch(options, paths, printer)
    elif len(paths) - len(inputs) in ((0, 1) if options.explain or options.in_place else (1,)):
        _one(options, paths[: len(inputs)], paths[len(inputs) :], printer)
    else:
        advice = " For many inputs, give --out-dir." if len(paths) > 2 > len(inputs) else ""
        count = f"{len(paths)} path{'s' * (len(paths) != 1)}"
        raise UsageError(f"Expected {' '.join(inputs)} {output}, but got {count}.{advice}")


def _one(options: Options, inputs: Sequence[str], outputs: Sequence[str], printer: Printer) -> None:
    source, output = next(iter(inputs), None), next(iter(outputs), None)
    may_be_mistaken = len(inputs) == len(outputs) == 1
    if may_be_mistaken:
        mistaken_output.refuse_bare_folder(outputs[0])
    try:
        if options.shape is not None:
            report = explain_shape(options, options.shape, output)
        else:
            with progress_bar(printer, 1, shown=not options.explain) as bar:
                report = run(options, inputs, output, bar.advance)
    except Exception as error:
        if options.debug or isinstance(error, UsageError):
            raise
        if may_be_mistaken and isinstance(error, OutputExists):
            error = mistaken_output.explained(error, options, inputs[0], outputs[0])
        report = failure_report(options, source, output, error)
    printer.report(report)


def _describe(options: Options, paths: Sequence[str], printer: Printer) -> None:
    if not paths:
        raise UsageError("Expected at least one INPUT.")
    for spelled in paths:
        try:
            printer.description(*_description(spelled, options))
        except Exception as error:
            if options.debug or isinstance(error, UsageError):
                raise
            printer.undescribed(spelled, failure_message(spelled, error))


def _description(spelled: str, options: Options) -> tuple[dict[str, Any], Sequence[str]]:
    """The report's `input` object with `arrays`, and any warnings. A choice of arrays is no error here."""
    location = registry.locate(spelled, options.pick)
    arrays = [entry._asdict() | {"shape": list(entry.shape)} for entry in registry.list_arrays(location.path)]
    try:
        with OpenInput(location, follow_links=options.follow_links) as opened:
            volume, warnings = opened.input.volume, opened.input.warnings
    except InputError as error:
        if location.pick or not (len(arrays) > 1 or isinstance(error, SeveralArrays)):
            raise
        volume, warnings = None, (error.problem,)
    return describe_volume(volume, spelled, registry.input_format(location.path).name) | {
        "arrays": arrays
    }, warnings
