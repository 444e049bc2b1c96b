"""What the commands do: turn paths and options into an order, run it, and set the exit status."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from poolcli.cli.output import Printer
from poolcli.cli.progress import progress_bar
from poolcli.errors import PoolError, UsageError, reading
from poolcli.plan.values import parse_shape
from poolcli.run import batch
from poolcli.run.files import Order, describe_file, explain_shape, run_files
from poolcli.run.report import Report
from poolcli.run.settings import choose_pick

INTERRUPTED = 130


@contextlib.contextmanager
def _exit_status(printer: Printer, debug: bool) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except UsageError as error:
        raise click.UsageError(printer.printable(str(error))) from error
    except PoolError as error:
        if debug:
            raise
        printer.error(str(error))
    if printer.has_failed:
        sys.exit(1)


class _Invocation:
    """Holds the options that are the command line's own. The rest mean what they do in Python."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.options = {name: value for name, value in given.items() if value is not None}
        take = self.options.pop
        self.paths: Sequence[str] = take("paths")
        self.explain, self.debug = take("explain"), take("debug")
        self.printer = Printer(as_json=take("as_json"), quiet=take("quiet"))
        self.shape, self.from_list = take("shape", None), take("from_list", None)
        self.out_dir, self.out_name = take("out_dir", None), take("out_name", None)
        # Said at once, since so little memory can make a run look hung. Slurm's bare numbers are megabytes.
        if (memory := str(self.options.get("memory", ""))).isdecimal() and 0 < int(memory) < 2**20:
            self.printer.warn(None, [f"--memory {memory} is in bytes. For mebibytes, give {memory}M."])

    def run(self, order: Order) -> None:
        if self.out_name is not None and self.out_dir is None:
            raise UsageError("--out-name needs --out-dir.")
        if self.shape is not None:
            if not self.explain or len(self.paths) > 1 or self.out_dir or self.from_list:
                raise UsageError(
                    "--shape stands in for an input under --explain. Give --explain, and no input."
                )
            self._one(order, [], self.paths)
        elif self.out_dir is not None or self.from_list is not None:
            self._many(order)
        else:
            self.run_single(order, ("INPUT",), "OUTPUT")

    def run_single(self, order: Order, inputs: tuple[str, ...], output: str) -> None:
        if len(self.paths) - len(inputs) not in ((0, 1) if self.explain else (1,)):
            advice = " For many inputs, give --out-dir." if len(self.paths) > 2 > len(inputs) else ""
            count = f"{len(self.paths)} path{'s' * (len(self.paths) != 1)}"
            raise UsageError(f"Expected {' '.join(inputs)} {output}, but got {count}.{advice}")
        self._one(order, self.paths[: len(inputs)], self.paths[len(inputs) :])

    def _one(self, order: Order, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        source, output = next(iter(inputs), None), next(iter(outputs), None)
        try:
            if source is None:
                report = explain_shape(parse_shape(self.shape, "--shape"), output, order)
            else:
                with progress_bar(self.printer, 1, shown=not self.explain) as bar:
                    report = run_files(inputs, output, order, bar.advance)
        except Exception as error:
            if self.debug or isinstance(error, UsageError):
                raise
            report = order.failure(source, output, error)
        self.printer.report(report)

    def _many(self, order: Order) -> None:
        if self.out_dir is None and not self.explain:
            raise UsageError("--from-list needs --out-dir.")
        if not self.paths and self.from_list is None:
            raise UsageError("--out-dir needs at least one INPUT, or --from-list.")
        inputs = [*self.paths, *self._listed()]
        if order.settings.preview and len(inputs) > 1:
            raise UsageError("--preview draws one file, so it takes one input.")
        tasks = [batch.Task(spelled, None) for spelled in inputs]
        if self.out_dir is not None:
            default = "{stem}.ome.zarr" if order.pyramid else batch.DEFAULT_NAME
            tasks = batch.name_outputs(inputs, self.out_dir, self.out_name or default, order)
        with progress_bar(self.printer, len(tasks), shown=not self.explain) as bar:

            def finished(report: Report) -> None:
                bar.file_finished()
                self.printer.report(report, brief=not self.explain)

            batch.Batch(order, finished, bar.advance, debug=self.debug).run(tasks)
        self.printer.summary()

    def _listed(self) -> list[str]:
        if self.from_list is None:
            return []
        with reading(Path(self.from_list)):
            content = sys.stdin.buffer.read() if self.from_list == "-" else Path(self.from_list).read_bytes()
        return batch.parse_path_list(content)


def pool(method: str | None, **given: Any) -> None:
    call = _Invocation(given)
    with _exit_status(call.printer, call.debug):
        call.run(Order.to_pool(method or "max", call.options, explain=call.explain))


def backward(method: str | None, **given: Any) -> None:
    call = _Invocation(given)
    with _exit_status(call.printer, call.debug):
        call.run_single(
            Order.to_pool(method or "max", call.options, explain=call.explain), ("X", "DZDY"), "DZDX"
        )


def pyramid(method: str | None, **given: Any) -> None:
    call = _Invocation(given)
    with _exit_status(call.printer, call.debug):
        call.run(Order.for_pyramid(method, call.options, explain=call.explain))


def info(paths: Sequence[str], dataset: str | None, series: str | None, as_json: bool, debug: bool) -> None:
    printer = Printer(as_json=as_json, quiet=False)
    with _exit_status(printer, debug):
        if not paths:
            raise UsageError("Expected at least one INPUT.")
        pick = choose_pick(dataset, series)
        for spelled in paths:
            try:
                printer.description(*describe_file(spelled, pick))
            except PoolError as error:
                if debug or isinstance(error, UsageError):
                    raise
                printer.undescribed(spelled, str(error))
