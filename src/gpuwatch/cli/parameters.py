"""Kinds of parameter and command that click does not have."""

from collections.abc import Callable
from typing import Any

import click


class Parsed(click.ParamType):  # type: ignore[type-arg]
    """A flag's value, parsed by the same rules as the config file's."""

    def __init__(self, name: str, parse: Callable[[object], object]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except ValueError as error:
            self.fail(f"{value!r}: {error}", param, ctx)


class WithCommand(click.Command):
    """A command whose arguments after `--` are a command line, passed as `command`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:split])
        if split == len(args) - 1:
            raise click.UsageError("give a command after --", ctx)
        ctx.params["command"] = tuple(args[split + 1 :])
        return rest
