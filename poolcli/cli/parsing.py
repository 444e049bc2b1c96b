"""Lets an option take a list separated by spaces, as in `--kernel 3 2 2`, which click alone cannot."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import click

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_CONTINUATION = re.compile(rf"([a-z]=)?({_NUMBER.pattern}|(-?\d+)?:(-?\d+)?),?", re.IGNORECASE)
_LENGTH = re.compile(
    rf"([a-z]=)?{_NUMBER.pattern}([cmnu\u00b5\u03bc]?m|angstrom),?|[cmnu\u00b5\u03bc]m", re.IGNORECASE
)


class SectionOption(click.Option):
    """An option under a heading of the help. A list's value is its whole text, as a Python caller may give it."""

    def __init__(self, names: list[str], section: str, **settings: Any) -> None:
        super().__init__(names, **settings)
        self.section = section


class SuggestingGroup(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] in ("mean", "average") and not ctx.resilient_parsing:  # click would suggest median.
            ctx.fail(f"No such command {args[0]!r}. The mean is 'avg'.")
        return super().resolve_command(ctx, args)


class ListCommand(click.Command):
    """Its parameters are made when they are needed: those of all commands would slow every start."""

    def __init__(self, name: str, make_params: Callable[[], list[click.Parameter]], **settings: Any) -> None:
        super().__init__(name, **settings)
        self._make_params = make_params
        del self.params

    @functools.cached_property
    def params(self) -> list[click.Parameter]:  # type: ignore[override]
        return self._make_params()

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [
            param for param in self.get_params(ctx) if isinstance(param, click.Option) and not param.is_flag
        ]
        by_name = {name: option for option in options for name in option.opts}
        joined: list[str] = []
        rest = args[::-1]
        while rest:
            joined.append(token := rest.pop())
            if token == "--":
                joined += reversed(rest)
                break
            option, has_value = _option_in(token, by_name)
            if option and rest and not has_value:
                joined.append(rest.pop())
            # A list with commas is whole, so a file whose name is a number may follow it.
            while (
                option
                and (option.metavar or "").endswith("...")
                and rest
                and _goes_on(joined[-1])
                and (
                    _CONTINUATION.fullmatch(rest[-1])
                    or (option.name == "voxel_size" and _LENGTH.fullmatch(rest[-1]))
                )
            ):
                joined[-1] += f" {rest.pop()}"
        return super().parse_args(ctx, joined)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                sections.setdefault(getattr(param, "section", "Reports"), []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def _option_in(token: str, by_name: dict[str, click.Option]) -> tuple[click.Option | None, bool]:
    """The option that takes a value, if any, and whether its first is attached: --kernel=3, -k3 or -fk3."""
    if token.startswith("--"):
        return by_name.get(token.partition("=")[0]), "=" in token
    for place in range(1, len(token) if token.startswith("-") else 0):
        if option := by_name.get(f"-{token[place]}"):
            return option, place + 1 < len(token)
    return None, False


def _goes_on(text: str) -> bool:
    return text.endswith(",") or "," not in text.rpartition(" ")[2]
