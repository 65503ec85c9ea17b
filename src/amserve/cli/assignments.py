"""The `-o NAME=VALUE` option, which passes kind-specific options through generic commands."""

from collections.abc import Iterable
from typing import Any

import click
import msgspec

from amserve.cli.flags import Decorator


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse NAME=VALUE strings. A value is JSON if valid, else text; "a.b=1" is {"a": {"b": 1}}."""
    options: dict[str, Any] = {}
    for assignment in assignments:
        name, separator, value = map(str.strip, assignment.partition("="))
        if not (name and separator):
            raise click.BadParameter(f"{assignment!r} is not NAME=VALUE")
        *parent_names, leaf_name = name.replace("-", "_").split(".")
        parent = options
        for parent_name in parent_names:
            parent = parent.setdefault(parent_name, {})
            if not isinstance(parent, dict):
                raise click.BadParameter(f"{parent_name} is given twice")
        if leaf_name in parent:
            raise click.BadParameter(f"{name} is given twice")
        parent[leaf_name] = _parse_value(value)
    return options


def kind_options(example: str, *reserved_names: str) -> Decorator:
    """Add -o, passed to the command as `options`. `reserved_names` have flags of their own."""

    def parse_options(_context: click.Context, _option: click.Parameter, values: Any) -> Any:
        options = parse_assignments(values)
        for name in options.keys() & {"self", *reserved_names}:
            raise click.BadParameter(f"{name} cannot be set with -o; see --help")
        return options

    return click.option(
        "-o",
        "--option",
        "options",
        multiple=True,
        metavar="NAME=VALUE",
        callback=parse_options,
        help=f"A kind-specific option, such as {example}. Repeatable.",
    )


def _parse_value(text: str) -> Any:
    try:
        return msgspec.json.decode(text.lower() if text in ("True", "False") else text)
    except msgspec.DecodeError:
        try:
            return float(text)  # such as .5, which is not JSON
        except ValueError:
            return text
