"""Prints reports, warnings and errors. rich draws on a terminal; a pipe gets the same words as plain text."""

from __future__ import annotations

import collections
import json
import logging
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, TextIO

from poolcli.errors import without_secrets
from poolcli.model.units import format_bytes
from poolcli.report import Report, Seconds, describe_volume
from poolcli.storage.local import is_closed_pipe

Rows = Sequence[Sequence[str]]

_MOST_CHANNELS = 8
_MOST_IMAGES = 12
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class _LogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return without_secrets(super().format(record))


def start_logging(verbose: bool) -> None:
    if verbose:
        handler = logging.StreamHandler()
        handler.setFormatter(_LogFormatter("%(name)s: %(message)s"))
        logging.basicConfig(handlers=[handler])
        logging.getLogger("poolcli").setLevel(logging.INFO)


def _shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def _voxel_size(sizes: Sequence[float | None], axes: str, unit: str | None) -> str:
    spatial = [size for size, letter in zip(sizes, axes, strict=True) if letter in "xyz"]
    if not any(spatial):
        return "unknown"
    return " x ".join("?" if size is None else f"{size:.6g}" for size in spatial) + (
        f" {unit}" if unit else ""
    )


def _orientation(volume: dict[str, Any]) -> str | None:
    letters = "".join(letter for letter in volume["axes"] if letter in "xyz")
    in_order = "".join(sorted(letters))
    return volume["orientation"] and volume["orientation"] + f" ({in_order})" * (letters != in_order)


def _stated(volume: dict[str, Any]) -> dict[str, str | None]:
    """The rows that only some files have."""
    step, names = volume["time_step"], volume["channels"]
    return {
        "orientation": _orientation(volume),
        "time step": step and f"{step:.6g} {'s' if isinstance(step, Seconds) else '(unit unknown)'}",
        "channels": names
        and ", ".join(name or "?" for name in names[:_MOST_CHANNELS])
        + ", ..." * (len(names) > _MOST_CHANNELS),
        "labels": "declared" if volume["labels"] else None,
    }


def _affine_rows(affine: Sequence[Sequence[float]]) -> Rows:
    largest = max(abs(value) for row in affine[:3] for value in row[:3])
    # Rounding errors would show as numbers such as 1.2e-17.
    cells = [[f"{value if abs(value) > largest * 1e-7 else 0:.6g}" for value in row] for row in affine[:3]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.rjust, row, widths)) for row in cells)
    return [*zip(("affine", "", ""), lines, strict=True)]


def _volume_rows(volumes: Sequence[dict[str, Any]]) -> Rows:
    stated = [*map(_stated, volumes)]
    return [
        ["file", *(volume["path"] or "-" for volume in volumes)],
        ["format", *(volume["format"] or "-" for volume in volumes)],
        ["shape", *(_shape(volume["shape"]) for volume in volumes)],
        ["type", *(volume["dtype"] for volume in volumes)],
        ["axes", *(volume["axes"] + " (assumed)" * volume["axes_assumed"] for volume in volumes)],
        [
            "voxel size",
            *(_voxel_size(volume["voxel_size"], volume["axes"], volume["unit"]) for volume in volumes),
        ],
        *(
            [name, *(each[name] or "-" for each in stated)]
            for name in stated[0]
            if any(each[name] for each in stated)
        ),
        ["bytes", *(format_bytes(volume["bytes"]) for volume in volumes)],
    ]


class Printer:
    def __init__(self, *, as_json: bool, quiet: bool) -> None:
        self.as_json = as_json
        self.quiet = quiet
        self.has_failed = False
        self._statuses: collections.Counter[str] = collections.Counter()
        self._last_failure = ""

    @staticmethod
    def printable(text: str) -> str:
        """File names and metadata may hold anything, and must not steer the terminal."""
        return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)

    def _write(self, stream: TextIO, text: str) -> None:
        try:
            stream.write(text + "\n")
            stream.flush()
        except (OSError, AttributeError) as error:
            # Nobody is reading any more, as after `| head`. That is no reason to abandon the files.
            if stream:
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            if isinstance(error, OSError) and not is_closed_pipe(error):
                self.error(f"the report cannot be written: {error.strerror}. The pooling is not affected.")

    def _say(self, text: str = "") -> None:
        self._write(sys.stdout, self.printable(text))

    def error(self, message: str) -> None:
        self.has_failed = True
        self._write(sys.stderr, f"Error: {self.printable(message)}")

    def warn(self, path: str | None, messages: Sequence[str]) -> None:
        for message in messages:
            self._write(
                sys.stderr, self.printable(f"Warning: {path}: {message}" if path else f"Warning: {message}")
            )

    def _table(self, header: Sequence[str] | None, rows: Rows) -> None:
        cells = [[self.printable(cell) for cell in row] for row in rows]
        if sys.stdout and sys.stdout.isatty():
            _draw_table(header, cells)
            return
        lines = [*([header] if header else []), *cells]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        self._write(sys.stdout, "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))

    def report(self, report: Report, *, brief: bool = False) -> None:
        status, source, output = report["status"], report["input"], report["output"]
        self._statuses[status] += 1
        self.warn(source["path"], report.cautions)
        # One cause may fail every file, as a scheduler that cannot be reached does.
        if status == "failed" and report["error"] != self._last_failure:
            self._last_failure = report["error"]
            self.error(report["error"])
        if self.as_json:
            self._write(sys.stdout, json.dumps(report))
        elif self.quiet or status == "failed":
            return
        elif status == "skipped":
            cause = "it has its levels" if output["path"] == source["path"] else f"{output['path']} exists"
            self._say(f"{source['path']}: skipped, since {cause}")
        elif brief:
            self._say(
                f"{source['path']} ({_shape(source['shape'])}) -> {output['path']} ({_shape(output['shape'])})"
            )
        else:
            self._in_full(report)

    def _in_full(self, report: Report) -> None:
        output = report["output"]
        self._table(["", "input", "output"], _volume_rows([report["input"], output]))
        self._say()
        if "levels" in report:
            rows = [
                [
                    str(number),
                    _shape(level["shape"]),
                    _voxel_size(level["voxel_size"], output["axes"], output["unit"]),
                    format_bytes(level["bytes"]),
                ]
                for number, level in enumerate(report["levels"])
            ]
            self._table(["level", "shape", "voxel size", "bytes"], rows)
            self._say()
        elif report.formulas:
            rows = [[axis.letter, axis.formula, _dropped(axis.dropped)] for axis in report.formulas]
            self._table(["axis", "pooled length", "at the edge"], rows)
            self._say()
        if images := report.get("images"):
            rows = [
                [each["name"] or ".", _shape(each["shape"]), each["dtype"], _work(each)]
                for each in images[:_MOST_IMAGES]
            ]
            more = [[f"and {len(images) - len(rows):,} more", "", "", ""]] * (len(images) > len(rows))
            self._table(["image", "shape", "type", "made by"], rows + more)
            self._say()
        if report["region"]:
            spans = zip(report["input"]["axes"], report["region"], strict=True)
            self._say(f"Region: {', '.join(f'{letter}={start}:{stop}' for letter, (start, stop) in spans)}")
        if "values" in report:
            self._say(f"Channels: the labels {', '.join(map(str, report['values']))}")
        work = report["method"] or "a copy"
        outcome = "Dry run, nothing written" if report["status"] == "planned" else "Written"
        self._say(
            f"{outcome}: {work} on {report['device']}, {format_bytes(report['memory_bytes'])} of memory."
        )
        if report["blocks_reused"]:
            self._say(f"Resumed: {report['blocks_reused']:,} finished blocks were reused.")
        for remark in report.remarks:
            self._say(f"Note: {remark}")

    def summary(self, passed_over: int) -> None:
        total = self._statuses.total()
        counts = ", ".join(
            f"{self._statuses[status]} {status}"
            for status in ("written", "planned", "skipped", "failed")
            if self._statuses[status]
        )
        others = f" Passed over {passed_over} other file{'s' * (passed_over != 1)}." * (passed_over > 0)
        if not self.quiet:
            # With --json, standard output holds nothing but its lines.
            self._write(
                sys.stderr if self.as_json else sys.stdout,
                f"{total} file{'s' * (total != 1)}: {counts or 'nothing to do'}.{others}",
            )

    def description(self, volume: dict[str, Any], warnings: Sequence[str]) -> None:
        self.warn(volume["path"], warnings)
        if self.as_json:
            self._write(sys.stdout, json.dumps(volume))
            return
        if self._statuses.total():
            self._say()
        self._statuses["described"] += 1
        named = [["file", volume["path"]], ["format", volume["format"]]]
        rows = _volume_rows([volume]) if volume["shape"] else named
        self._table(None, [*rows, *(_affine_rows(volume["affine"]) if volume["affine"] else ())])
        if volume["arrays"]:
            self._say()
            self._table(
                ["array", "shape", "type"],
                [[each["name"], _shape(each["shape"]), each["dtype"]] for each in volume["arrays"]],
            )

    def undescribed(self, path: str, message: str) -> None:
        self.error(message)
        if self.as_json:
            failure = {"arrays": [], "status": "failed", "error": message}
            self._write(sys.stdout, json.dumps(describe_volume(None, path) | failure))


def _work(image: dict[str, Any]) -> str:
    if "levels" not in image:
        return image["method"] or "a copy"
    count = len(image["levels"])
    return f"{image['method']}, {count} level{'s' * (count != 1)}" if image["method"] else "kept as it is"


def _dropped(voxels: int) -> str:
    return f"{voxels} voxel{'s' * (voxels != 1)} dropped" if voxels else "-"


def _draw_table(header: Sequence[str] | None, rows: Rows) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=header is not None, pad_edge=False, header_style="bold")
    for number, title in enumerate(header or [""] * len(rows[0])):
        table.add_column(title, style="cyan" if number == 0 else "", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    Console(highlight=False).print(table)
