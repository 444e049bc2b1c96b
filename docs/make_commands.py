"""Write docs/commands.md from the commands themselves: python docs/make_commands.py"""

import itertools
from pathlib import Path

import click

from poolcli.cli.commands import poolcli
from poolcli.model.methods import METHODS

PAGE = Path(__file__).with_name("commands.md")
INTRODUCTION = """\
# Commands

`python docs/make_commands.py` writes this page from the commands' own help, which `poolcli COMMAND --help` prints.
[Pooling](pooling.md) says what the options mean, and [Reports](reports.md) what is printed.
"""


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def describe(name, command):
    examples = [line.strip() for line in command.epilog.splitlines() if line.startswith("  ")]
    usage = f"poolcli {name} [OPTIONS] {command.params[-1].metavar}"
    return f"### {name}\n\n{command.help}\n\n`{usage}`\n\n```text\n" + "\n".join(examples) + "\n```\n"


def takers(names):
    """The commands that take an option, with the methods' own as one."""
    if len(names) == len(poolcli.commands):
        return "all"
    if set(METHODS) <= set(names):
        names = ["each method", *(name for name in names if name not in METHODS)]
    return ", ".join(names)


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
        yield f"### {title}\n\n" + table(["Option", "Meaning", "Commands"], rows)


def render():
    commands = itertools.starmap(describe, poolcli.commands.items())
    return "\n".join([INTRODUCTION, "## Usage\n", *commands, "## Options\n", *option_tables()])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
