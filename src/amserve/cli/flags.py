"""Helpers that declare click options."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import msgspec

type Command = Callable[..., Any]
type Decorator = Callable[[Command], Command]

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def create_option(name: str, help_text: str, **attributes: Any) -> Decorator:
    """Return an option whose help shows its default."""
    return click.option(name, help=help_text, show_default=True, **attributes)


def create_env_option(name: str, help_text: str, **attributes: Any) -> Decorator:
    """Return an option that the environment variable AMSERVE_<NAME> also sets."""
    variable = "AMSERVE_" + name.removeprefix("--").replace("-", "_").upper()
    return create_option(name, help_text, envvar=variable, show_envvar=True, **attributes)


def apply_options(command: Command, options: Sequence[Decorator]) -> Command:
    """Apply click decorators so that --help lists them in the order of `options`."""
    for option in reversed(options):
        command = option(command)
    return command


def parse_json_object(text: str) -> dict[str, Any]:
    """Parse the value of an option that takes a JSON object."""
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise ValueError(f'expected a JSON object such as {{"year": 2024}}: {error}') from None


def confirm_removal(question: str, is_confirmed: bool) -> None:
    """On a terminal, ask `question` unless `is_confirmed`, and abort if the answer is no."""
    if not is_confirmed and sys.stdin.isatty():
        click.confirm(question, abort=True, err=True)


yes_option = click.option("-y", "--yes", is_flag=True, help="Do not prompt for confirmation.")
where_option = click.option(
    "--where",
    type=parse_json_object,
    metavar="JSON",
    help="""A filter on metadata, such as '{"year": {"$gte": 2020}}'.""",
)
