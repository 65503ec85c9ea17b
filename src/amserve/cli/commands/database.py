"""The commands for aliases, and for backups of a whole database."""

from pathlib import Path

import click

from amserve import NotFound
from amserve.cli.output import format_count, json_option, print_json, print_result, print_table
from amserve.cli.target import Target, target_options

_directory_argument = click.argument("directory", type=click.Path(path_type=Path))


@click.command("set-alias")
@click.argument("alias")
@click.argument("channel")
@json_option
@target_options
def set_alias(alias: str, channel: str, as_json: bool, target: Target) -> None:
    """Make ALIAS stand for CHANNEL. An existing alias is switched atomically."""
    with target.open() as db:
        db.set_alias(alias, channel)
    print_result(
        f"{alias!r} stands for {channel!r}.", as_json, {"alias": alias, "channel": channel}
    )


@click.command("drop-alias")
@click.argument("alias")
@json_option
@target_options
def drop_alias(alias: str, as_json: bool, target: Target) -> None:
    """Remove an alias. Its channel stays."""
    with target.open() as db:
        db.drop_alias(alias)
    print_result(f"Dropped the alias {alias!r}.", as_json, {"alias": alias})


@click.command("aliases")
@json_option
@target_options
def list_aliases(as_json: bool, target: Target) -> None:
    """List the aliases."""
    with target.open() as db:
        aliases = db.list_aliases()
    if as_json:
        print_json([{"alias": alias, "channel": name} for alias, name in aliases.items()])
    else:
        print_table(("alias", "channel"), aliases.items())


@click.command()
@_directory_argument
@json_option
@target_options
def backup(directory: Path, as_json: bool, target: Target) -> None:
    """Save every channel and alias to a local directory, replacing an earlier backup there."""
    with target.open() as db:
        names = db.backup(directory)
    text = f"Saved {format_count(len(names), 'channel')} to {directory}."
    print_result(text, as_json, {"directory": str(directory), "channels": names})


@click.command("restore-backup")
@_directory_argument
@click.option("--replace", is_flag=True, help="Replace channels and aliases of the same names.")
@json_option
@target_options
def restore_backup(directory: Path, replace: bool, as_json: bool, target: Target) -> None:
    """Create the channels and aliases of a backup in a local directory."""
    if not directory.is_dir():
        raise NotFound(f"{directory}: no such directory")  # before the data directory is created
    with target.open(create=True) as db:
        names = db.restore_backup(directory, replace)
    text = f"Restored {format_count(len(names), 'channel')} from {directory}."
    print_result(text, as_json, {"directory": str(directory), "channels": names})
