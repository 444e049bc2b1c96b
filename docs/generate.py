"""Write docs/commands.md and poolcli/keywords.py from the table of options: python docs/generate.py"""

from pathlib import Path

import click

from poolcli.cli.commands import poolcli
from poolcli.model.methods import METHODS
from poolcli.options import KEYWORD_ALIASES, TABLE
from poolcli.run.calls import UNPOOL_KEYWORDS

ROOT = Path(__file__).parent.parent
KEYWORDS = """\
\"\"\"The keywords of the Python functions, for type checkers. docs/generate.py writes this from options.py.\"\"\"

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Protocol, TypedDict

from numpy.typing import DTypeLike


class _TensorType(Protocol):
    def to_real(self) -> object: ...
"""
CALLS = {
    "Array": ("pool", "arrays"),
    "ArrayFractions": ("fractions", "arrays"),
    "Backward": ("backward", "arrays"),
    "File": ("pool", "files"),
    **{command.title(): (command, "files") for command in ("pyramid", "resample", "fractions", "convert")},
}
INTRODUCTION = """\
# Commands

`python docs/generate.py` writes this page from what `poolcli COMMAND --help` prints. An option is for
every command but `info`, unless its row says otherwise.
"""


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def usage():
    """A row for each command, and the examples. The methods share theirs, so only the first one's are shown."""
    commands = poolcli.commands
    rows = [[f"`{name}`", command.help] for name, command in commands.items()]
    usual = commands["pool"].params[-1].metavar
    forms = [f"poolcli COMMAND [OPTIONS] {usual}"] + [
        f"poolcli {name} [OPTIONS] {paths}"
        for name, command in commands.items()
        if (paths := command.params[-1].metavar) != usual
    ]
    epilogs = [command.epilog for name, command in commands.items() if name not in list(METHODS)[1:]]
    examples = [line.strip() for epilog in epilogs for line in epilog.splitlines() if line.startswith("  ")]
    return [fenced(forms), table(["Command", "Meaning"], rows), fenced(examples)]


def fenced(lines):
    return "\n".join(["```text", *lines, "```\n"])


def listed(names):
    if set(METHODS) <= set(names):
        names = ["each method", *(name for name in names if name not in METHODS)]
    return ", ".join(names)


def takers(names):
    """The commands that take an option, or those that do not if that is shorter."""
    others = [name for name in poolcli.commands if name not in names]
    if others in ([], ["info"]):
        return "" if others else "also info"
    rest = [name for name in others if name != "info"]
    return min(listed(names), f"not {listed(rest)}", key=len)


def option_tables():
    commands_by_option = {}
    for name, command in poolcli.commands.items():
        for param in command.params:
            if isinstance(param, click.Option) and (record := param.get_help_record(click.Context(command))):
                commands_by_option.setdefault((param.section, *record), []).append(name)
    sections = dict.fromkeys(section for section, _, _ in commands_by_option)
    for title in sections:
        rows = [
            [f"`{flags}`", meaning, takers(names)]
            for (section, flags, meaning), names in commands_by_option.items()
            if section == title
        ]
        columns = 3 if any(row[2] for row in rows) else 2
        header, *rows = (row[:columns] for row in [["Option", "Meaning", "Commands"], *rows])
        yield f"### {title}\n\n" + table(header, rows)


def reference_page():
    return "\n".join([INTRODUCTION, "## Usage\n", *usage(), "## Options\n", *option_tables()])


def keywords_module():
    """A class for the keywords that each set of functions shares, and one for each function."""
    groups = {}
    for name, option in (TABLE | {alias: TABLE[name] for alias, name in KEYWORD_ALIASES.items()}).items():
        if takers := tuple(call for call, place in CALLS.items() if option.is_for(*place)):
            groups.setdefault(takers, {})[name] = "bool" if option.is_switch else option.keyword_type
    names = {takers: f"_{next(iter(fields)).title().replace('_', '')}" for takers, fields in groups.items()}
    classes = [
        f"class {names[takers]}(TypedDict, total=False):\n"
        + "".join(f"    {name}: {kind} | None\n" for name, kind in fields.items())
        for takers, fields in groups.items()
    ]
    for call in CALLS:
        bases = ", ".join(name for takers, name in names.items() if call in takers)
        classes.append(f"class {call}Options({bases}):\n    pass\n")
    unpooling = "".join(f"    {name}: {TABLE[name].keyword_type} | None\n" for name in UNPOOL_KEYWORDS)
    classes.append(f"class UnpoolOptions(TypedDict, total=False):\n{unpooling}")
    return "\n\n".join([KEYWORDS, *classes])


FILES = {ROOT / "docs" / "commands.md": reference_page, ROOT / "poolcli" / "keywords.py": keywords_module}

if __name__ == "__main__":
    for path, render in FILES.items():
        path.write_text(render(), encoding="utf-8", newline="\n")
