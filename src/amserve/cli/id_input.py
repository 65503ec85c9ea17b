"""Commands that name entries by id, on the command line or in a file."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import click

from amserve import Channel, InvalidArgument
from amserve.api.messages import Identifier
from amserve.cli.datafiles.batches import Batch
from amserve.cli.datafiles.cells import parse_identifier
from amserve.cli.datafiles.columns import ColumnSpec
from amserve.cli.flags import Command, Decorator, apply_options
from amserve.cli.identifiers import check_inferred_ids, create_scope_checker, scope_options
from amserve.cli.output import format_count, print_result
from amserve.cli.progress import Progress
from amserve.cli.progress_counter import ProgressCounter
from amserve.cli.row_input import RowReader, reader_options


def id_options(command: Command) -> Command:
    """Add the arguments `channel` and `ids`, and --from, --scope and the read options."""
    options: list[Decorator] = [
        click.argument("channel"),
        click.argument("ids", nargs=-1, metavar="[ID]..."),
        click.option("--from", "path", metavar="FILE", help="Read ids from a file's id column."),
        scope_options,
        reader_options("id"),
    ]
    return apply_options(command, options)


def read_ids(
    arguments: Sequence[str],
    path: str | None,
    scope: Identifier | None,
    reader: RowReader,
    progress: Progress,
    step: str,
    other_roles: Sequence[str] = (),
) -> Iterable[Batch]:
    """Return batches of ids, from `arguments` or from the file `path`."""
    if bool(arguments) == (path is not None):
        raise click.UsageError("give ids, or --from FILE")
    if path is not None:
        selectors = {"id": "id"} | reader.selectors
        roles = ["id", "scope", *other_roles]
        spec = ColumnSpec(roles, selectors, reader.identifier_types, ["id"], scope=scope)
        spec = replace(spec, requires_fields=bool(other_roles))  # else an omission would clear one
        return reader.read_validated_batches([path], spec, progress, step)
    ids = [parse_argument(text, "id", reader.identifier_types.get("id")) for text in arguments]
    return [Batch("the command line", "id", {"positions": range(1, len(ids) + 1), "ids": ids})]


def change_entries(
    channel: Channel,
    batches: Iterable[Batch],
    scope: Identifier | None,
    reader: RowReader,
    participle: str,
    write_batch: Callable[[Batch, Identifier | None], int],
) -> dict[str, Any]:
    """Call `write_batch` with each scope's ids, and return the command's JSON result.

    `write_batch` returns the number of entries that it changed, and `participle` names the change.
    """
    changed_count, check_scope = 0, create_scope_checker(channel, reader.print_note)
    with ProgressCounter(participle, None) as counter:
        for batch_scope, batch in (group for b in batches for group in b.group_by_scope(scope)):
            check_scope(batch_scope)
            if "id" not in reader.identifier_types:
                check_inferred_ids(channel, batch.fields["ids"], batch_scope)
            with counter.track_write(batch):
                changed_count += write_batch(batch, batch_scope)
    return {"channel": channel.name, "ids": counter.applied_count, participle: changed_count}


def print_changes(participle: str, as_json: bool, fields: dict[str, Any]) -> None:
    """Print the `fields` that `change_entries` returned."""
    entries = format_count(fields[participle], "entry", "entries")
    print_result(f"{participle.title()} {entries} of {fields['ids']:,} named.", as_json, fields)


def parse_argument(text: str, role: str, type_name: str | None) -> Any:
    """Return the id or the label that a command-line argument names."""
    try:
        return text and parse_identifier(text, role, type_name)
    except ValueError as error:
        raise InvalidArgument(str(error)) from None
