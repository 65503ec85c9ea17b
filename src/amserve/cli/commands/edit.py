"""The commands that change a live channel: its entries' fields, scopes, labels and threshold."""

import os
from collections.abc import Sequence
from typing import Any

import click

from amserve import InvalidArgument
from amserve.api.messages import DEFAULT_MAX_ERROR, Identifier
from amserve.cli.assignments import parse_assignments
from amserve.cli.datafiles.batches import Batch, concatenate_batches
from amserve.cli.flags import confirm_removal, parse_json_object, yes_option
from amserve.cli.id_input import change_entries, id_options, parse_argument, print_changes, read_ids
from amserve.cli.identifiers import (
    create_scope_checker,
    create_scope_options,
    parse_scope,
    scope_type_option,
)
from amserve.cli.output import format_count, json_option, print_result
from amserve.cli.progress import Progress
from amserve.cli.progress_counter import locate_errors
from amserve.cli.row_input import RowReader, get_entry_roles, get_input_paths, reader_options
from amserve.cli.target import Target, target_options

_channel_argument = click.argument("channel")
_label_type_option = click.option(
    "--label-type", type=click.Choice(["text", "integer"]), help="[default: 7 is an integer]"
)


@click.command()
@id_options
@click.option("--label", help="The new label, or with --from its column.")
@_label_type_option
@click.option("--payload", help="The new payload, or with --from its column.")
@click.option("--metadata", help="The new metadata as JSON, or with --from its columns.")
@click.option("--ttl", type=float, metavar="SECONDS", help="The new time to live; inf is none.")
@json_option
@target_options
def update(
    channel: str,
    ids: Sequence[str],
    path: str | None,
    scope: Identifier | None,
    reader: RowReader,
    label_type: str | None,
    ttl: float | None,
    as_json: bool,
    target: Target,
    **field_options: str | None,
) -> None:
    """Replace fields of entries, and keep their keys. An unknown id is not an error.

    The file in --from has the columns that `store` reads. An empty cell clears its field.
    """
    texts = {role: text for role, text in field_options.items() if text is not None}
    constants = {} if path else _parse_fields(texts, label_type)
    reader.selectors |= texts if path else {}
    reader.identifier_types |= {"label": label_type} if label_type else {}

    def update_batch(batch: Batch, batch_scope: Identifier | None) -> int:
        fields = batch.fields | {name: [value] * len(batch) for name, value in constants.items()}
        columns = {name: fields.get(name) for name in ("labels", "payloads", "metadata")}
        return memory.update(
            fields["ids"], **columns, ttl=batch.compute_ttl(ttl), scope=batch_scope
        )

    with target.open() as db, Progress(reader.quiet) as progress:
        memory = db[channel]
        entry_roles = get_entry_roles(memory.info()["kind"])
        roles = ["label", "payload", "payload_base64", *texts, *entry_roles]
        batches = read_ids(ids, path, scope, reader, progress, "updating", roles)
        fields = change_entries(memory, batches, scope, reader, "updated", update_batch)
    print_changes("updated", as_json, fields)


def _parse_fields(texts: dict[str, str], label_type: str | None) -> dict[str, Any]:
    """Return the value of each option in `texts`, under its name in `Batch.fields`."""
    fields: dict[str, Any] = {}
    if "label" in texts:
        fields["labels"] = (
            parse_argument(texts["label"], "label", label_type) if texts["label"] else None
        )
    if "payload" in texts:
        fields["payloads"] = os.fsencode(texts["payload"]) or None
    if "metadata" in texts:
        try:
            fields["metadata"] = parse_json_object(texts["metadata"])
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="'--metadata'") from None
    return fields


@click.command("drop-scope")
@_channel_argument
@click.argument("name", metavar="SCOPE")
@scope_type_option
@yes_option
@json_option
@target_options
def drop_scope(channel: str, name: str, yes: bool, as_json: bool, target: Target) -> None:
    """Delete the entries and the settings of a scope, atomically."""
    scope = parse_scope(name)
    confirm_removal(f"Delete every entry in the scope {scope!r}?", yes)
    with target.open() as db:
        create_scope_checker(memory := db[channel])(scope)
        deleted_count = memory.drop_scope(scope)
    text = f"Deleted {format_count(deleted_count, 'entry', 'entries')} in the scope {scope!r}."
    print_result(text, as_json, {"channel": channel, "scope": scope, "deleted": deleted_count})


@click.command("drop-label")
@_channel_argument
@click.argument("label")
@_label_type_option
@yes_option
@json_option
@target_options
def drop_label(
    channel: str, label: Any, label_type: str | None, yes: bool, as_json: bool, target: Target
) -> None:
    """Forget a label, and delete the entries that have it."""
    label = parse_argument(label, "label", label_type)
    confirm_removal(f"Forget the label {label!r} and delete its entries?", yes)
    with target.open() as db:
        deleted_count = db[channel].drop_label(label)
    text = f"Dropped the label {label!r} and {format_count(deleted_count, 'entry', 'entries')}."
    print_result(text, as_json, {"channel": channel, "label": label, "deleted": deleted_count})


@click.command("rename-label")
@_channel_argument
@click.argument("old")
@click.argument("new")
@_label_type_option
@json_option
@target_options
def rename_label(
    channel: str, old: Any, new: Any, label_type: str | None, as_json: bool, target: Target
) -> None:
    """Rename a label, in the model and in the entries."""
    old, new = (parse_argument(text, "label", label_type) for text in (old, new))
    with target.open() as db:
        db[channel].rename_label(old, new)
    fields = {"channel": channel, "old": old, "new": new}
    print_result(f"Renamed the label {old!r} to {new!r}.", as_json, fields)


@click.command()
@_channel_argument
@click.argument("assignments", nargs=-1, required=True, metavar="NAME=VALUE...")
@create_scope_options("Change only this scope.")
@json_option
@target_options
def configure(
    channel: str,
    assignments: Sequence[str],
    scope: Identifier | None,
    as_json: bool,
    target: Target,
) -> None:
    """Change min_score or a limit, such as max_entries=100000. The value null resets an option."""
    options = parse_assignments(assignments)
    for name in options.keys() & {"self", "scope"}:
        raise click.UsageError(f"{name} is not an option of a channel; see --help")
    with target.open() as db:
        create_scope_checker(memory := db[channel])(scope)
        memory.configure(scope=scope, **options)
    fields = {"channel": channel, "scope": scope, "options": options}
    print_result(f"Configured {channel!r}.", as_json, fields)


@click.command()
@_channel_argument
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.option(
    "--max-error",
    type=float,
    default=DEFAULT_MAX_ERROR,
    show_default=True,
    help="Bound on the share of wrong hits among hits.",
)
@create_scope_options("Scope to search, and whose threshold is set.")
@reader_options("key", "label", "id")
@json_option
@target_options
def calibrate(
    channel: str,
    files: Sequence[str],
    max_error: float,
    scope: Identifier | None,
    reader: RowReader,
    as_json: bool,
    target: Target,
) -> None:
    """Set the lowest threshold that bounds the error, with 95% confidence.

    Each row has a cue and its expected label, or with --id or no label column its expected id. An
    empty cell means that the cue should miss.
    """
    with target.open() as db, Progress(reader.quiet) as progress:
        create_scope_checker(memory := db[channel], reader.print_note)(scope)
        spec = reader.create_spec(("key", "label", "id"), [], memory.info(), scope)
        batches = list(reader.stream_batches(get_input_paths(files), spec, progress, "reading"))
        if not batches or any(b.fields.keys() != batches[0].fields.keys() for b in batches):
            raise InvalidArgument("calibrate needs rows, with the same columns in every file")
        batch = concatenate_batches(batches)
        if any(item is not None for item in batch.fields.get("scopes", ())):
            raise InvalidArgument("calibrate takes one scope; name it with --scope")
        name = "labels" if "labels" in batch.fields and "id" not in reader.selectors else "ids"
        if name not in batch.fields:
            raise InvalidArgument("name the column of expected answers with --label or --id")
        expected: dict[str, Any] = {name: batch.fields[name]}
        with locate_errors(batch):
            min_score = memory.calibrate(
                batch.fields["keys"], **expected, max_error=max_error, scope=scope
            )
    fields = {"channel": channel, "scope": scope, "rows": len(batch), "min_score": min_score}
    print_result(f"Set min_score to {min_score:.4f}.", as_json, fields)
