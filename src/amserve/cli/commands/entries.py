"""`amserve get`, `scan`, `count`, `scopes` and `delete`."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import batched, islice
from typing import Any

import click
import numpy as np

from amserve import Entry, NotFound
from amserve.api.messages import Identifier
from amserve.cli.datafiles.batches import BATCH_BYTES, Batch
from amserve.cli.datafiles.writers import Columns
from amserve.cli.flags import where_option
from amserve.cli.id_input import change_entries, id_options, print_changes, read_ids
from amserve.cli.identifiers import create_scope_checker, scope_options
from amserve.cli.output import format_count, json_option, print_json, print_result, print_table
from amserve.cli.progress import Progress, quiet_option
from amserve.cli.row_input import RowReader, get_entry_roles
from amserve.cli.row_output import Output, build_payload_columns, output_options
from amserve.cli.target import Target, target_options

_MAX_PAGE_ROWS = 1000


def _get_page_rows(info: Mapping[str, Any]) -> int:
    row_bytes: int = 4 * (info["key_dim"] + (info["value_dim"] or 0))
    return min(_MAX_PAGE_ROWS, BATCH_BYTES // row_bytes)


def _build_export_columns(entries: Sequence[Entry], info: Mapping[str, Any]) -> Columns:
    """Return the columns that `store` reads back."""

    def stack_vectors(vectors: Iterable[Any], dim: int) -> Any:
        rows = [np.full(dim, np.nan) if vector is None else vector for vector in vectors]
        return np.array(rows, np.float32).reshape(-1, dim)

    columns = {
        "id": [entry.id for entry in entries],
        "label": [entry.label for entry in entries],
        **build_payload_columns([entry.payload for entry in entries]),
        "expires_at": np.array([entry.expires_at for entry in entries], np.float64),
        "key": stack_vectors((entry.key for entry in entries), info["key_dim"]),
    }
    if info["value_dim"]:
        columns["value"] = stack_vectors((entry.value for entry in entries), info["value_dim"])
    columns["scope"] = [entry.scope for entry in entries]
    if "metadata" in get_entry_roles(info["kind"]):
        columns["metadata"] = [entry.metadata for entry in entries]
    return columns


@click.command()
@id_options
@output_options
@target_options
def get(
    channel: str,
    ids: Sequence[str],
    path: str | None,
    scope: Identifier | None,
    reader: RowReader,
    output: Output,
    target: Target,
) -> None:
    """Print entries by id. Exits with 3 if an id is not found."""
    missing_count, first_missing_id = 0, None
    with (
        target.open() as db,
        output.open_writer() as write_batch,
        Progress(reader.quiet or output.is_terminal) as progress,
    ):
        memory = db[channel]
        info, check_scope = memory.info(), create_scope_checker(memory, reader.print_note)
        write_batch(_build_export_columns([], info))
        batches = read_ids(ids, path, scope, reader, progress, "reading")
        for page in (page for b in batches for page in b.split_rows(_get_page_rows(info))):
            entries_by_position: dict[int, Entry | None] = {}
            for group_scope, group in page.group_by_scope(scope):
                check_scope(group_scope)
                entries = memory.get(group.fields["ids"], scope=group_scope)
                entries_by_position.update(zip(group.fields["positions"], entries, strict=True))
            entries = [entries_by_position[position] for position in page.fields["positions"]]
            if None in entries and not missing_count:
                first_missing_id = page.fields["ids"][entries.index(None)]
            missing_count += entries.count(None)
            write_batch(_build_export_columns(list(filter(None, entries)), info))
    if missing_count:
        others = f", nor {format_count(missing_count - 1, 'other')}" * (missing_count > 1)
        hint = "; if it is text, pass --id-type text" * isinstance(first_missing_id, int)
        raise NotFound(f"no entry has the id {first_missing_id!r}{others}{hint}")


@click.command()
@click.argument("channel")
@click.option("--limit", type=click.IntRange(0), metavar="N", help="Stop after N entries.")
@scope_options
@where_option
@quiet_option
@output_options
@target_options
def scan(
    channel: str,
    limit: int | None,
    scope: Identifier | None,
    where: dict[str, Any] | None,
    quiet: bool,
    output: Output,
    target: Target,
) -> None:
    """Print or export the entries of every scope, or of --scope, in a form that `store` reads."""
    with (
        target.open() as db,
        output.open_writer() as write_batch,
        Progress(quiet or output.is_terminal) as progress,
    ):
        memory = db[channel]
        create_scope_checker(memory)(scope)
        info, row_count = memory.info(), 0
        total_rows = memory.count(scope=scope, where=where, all_scopes=scope is None)
        entries = islice(memory.scan(scope=scope, where=where, all_scopes=scope is None), limit)
        write_batch(_build_export_columns([], info))
        for page in batched(entries, _get_page_rows(info), strict=False):
            write_batch(_build_export_columns(page, info))
            row_count += len(page)
            progress.update("scanning", row_count, row_count / max(total_rows, row_count))


@click.command()
@click.argument("channel")
@scope_options
@where_option
@target_options
def count(
    channel: str, scope: Identifier | None, where: dict[str, Any] | None, target: Target
) -> None:
    """Print the number of entries in every scope, or in --scope."""
    with target.open() as db:
        create_scope_checker(memory := db[channel])(scope)
        click.echo(memory.count(scope=scope, where=where, all_scopes=scope is None))


@click.command()
@click.argument("channel")
@json_option
@target_options
def scopes(channel: str, as_json: bool, target: Target) -> None:
    """List the scopes that have entries."""
    with target.open() as db:
        counts = db[channel].list_scopes()
    if as_json:
        print_json([{"scope": scope, "entries": size} for scope, size in counts.items()])
    else:
        print_table(("scope", "entries"), counts.items())


@click.command()
@id_options
@where_option
@click.option("--all-scopes", is_flag=True, help="Apply --where to every scope.")
@json_option
@target_options
def delete(
    channel: str,
    ids: Sequence[str],
    path: str | None,
    scope: Identifier | None,
    reader: RowReader,
    where: dict[str, Any] | None,
    all_scopes: bool,
    as_json: bool,
    target: Target,
) -> None:
    """Delete entries by id or by filter. An unknown id is not an error."""
    if where is not None or all_scopes:
        if ids or path or where is None:
            raise click.UsageError("give ids, --from or --where; --all-scopes needs --where")
        with target.open() as db:
            memory = db[channel]
            create_scope_checker(memory, None if all_scopes else reader.print_note)(scope)
            deleted_count = memory.delete(scope=scope, where=where, all_scopes=all_scopes)
        text = f"Deleted {format_count(deleted_count, 'entry', 'entries')}."
        print_result(text, as_json, {"channel": channel, "deleted": deleted_count})
        return

    def delete_batch(batch: Batch, batch_scope: Identifier | None) -> int:
        return memory.delete(batch.fields["ids"], scope=batch_scope)

    with target.open() as db, Progress(reader.quiet) as progress:
        memory = db[channel]
        batches = read_ids(ids, path, scope, reader, progress, "deleting")
        fields = change_entries(memory, batches, scope, reader, "deleted", delete_batch)
    print_changes("deleted", as_json, fields)
