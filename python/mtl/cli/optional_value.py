"""Parsing of an option with an optional value, which Typer does not support."""

import re
from typing import Any, override

from typer.core import TyperCommand

CALENDAR_FLAG = "--calendar"
# The pattern has no dot, slash or wildcard, so `--calendar scada.csv` does not consume the path.
_COUNTRY_PATTERN = re.compile(r"[A-Za-z]\w*(-\w+)?")


class OptionalValueCommand(TyperCommand):
    """A command in which `--calendar` gets an empty value unless a country code follows it."""

    @override
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # The file system is not consulted, so parsing does not depend on the working directory.
        next_arguments = [*args[1:], ""]
        options_end = args.index("--") if "--" in args else len(args)
        explicit_arguments = [
            f"{argument}="
            if argument == CALENDAR_FLAG and not _COUNTRY_PATTERN.fullmatch(next_argument)
            else argument
            for argument, next_argument in zip(args[:options_end], next_arguments, strict=False)
        ]
        return super().parse_args(ctx, explicit_arguments + args[options_end:])
