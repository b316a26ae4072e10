"""Help pages that list a command's options under headings."""

from collections import defaultdict
from typing import Any

import click


class Option(click.Option):
    """An option that knows its heading."""

    def __init__(self, *arguments: Any, heading: str, **details: Any) -> None:
        super().__init__(*arguments, **details)
        self.heading = heading


class CommandWithHeadings(click.Command):
    """Headings come in the order of their first options. Options that have none come last."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        headed = defaultdict(list)
        others = []
        for parameter in self.get_params(ctx):
            if not isinstance(parameter, click.Option) or not (record := parameter.get_help_record(ctx)):
                continue
            if isinstance(parameter, Option):
                headed[parameter.heading].append(record)
            else:
                others.append(record)
        for heading, records in [*headed.items(), ("Other options", others)]:
            with formatter.section(heading):
                formatter.write_dl(records)
