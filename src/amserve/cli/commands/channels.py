"""The commands that create, inspect, save and drop channels."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from amserve import CorruptData, InvalidArgument, NotFound
from amserve.api.limits import MAX_TABLE_COLUMNS
from amserve.cli.assignments import kind_options
from amserve.cli.datafiles.columns import ColumnSpec
from amserve.cli.datafiles.tabular import has_missing_cells
from amserve.cli.flags import confirm_removal, yes_option
from amserve.cli.output import (
    json_option,
    print_fields,
    print_json,
    print_result,
    print_table,
)
from amserve.cli.row_input import RowReader, get_entry_roles, reader_options
from amserve.cli.target import Target, target_options

_LIST_COLUMNS = ("name", "kind", "key_dim", "value_dim", "entries", "labels", "bytes")

_channel_argument = click.argument("channel")


@click.command()
@_channel_argument
@click.option("--kind", help="Kind of memory. Omit it and --preset to list the choices.")
@click.option("--preset", help="A named combination of kind and options.")
@click.option("--key-dim", type=int, metavar="N", help="Dimension of the keys.")
@click.option(
    "--value-dim", type=int, metavar="N", help="Dimension of the values, if there are any."
)
@kind_options("capacity=2000", "name", "kind", "preset", "exist_ok")
@click.option("--exist-ok", is_flag=True, help="Succeed if it exists with the same options.")
@click.option(
    "--like",
    metavar="FILE",
    help="Take the dimensions and column names from this file. Later files "
    "may have those columns in any order.",
)
@click.option(
    "--missing",
    type=click.Choice(["error", "impute"]),
    help="What a missing number in a key does.  [default: impute if --like has one, else error]",
)
@reader_options("key", "value", "label", "id", "payload", "metadata", "categorical")
@json_option
@target_options
def create(
    channel: str,
    key_dim: int | None,
    value_dim: int | None,
    options: dict[str, Any],
    like: str | None,
    missing: str | None,
    reader: RowReader,
    as_json: bool,
    target: Target,
    kind: str | None,
    preset: str | None,
    exist_ok: bool,
) -> None:
    """Create a channel."""
    flags = {"key_dim": key_dim, "value_dim": value_dim, "missing": missing}
    options |= {name: value for name, value in flags.items() if value is not None}
    if like is not None:
        options = _infer_options(like, kind, reader, options) | options
    elif reader.selectors:
        raise click.UsageError(
            f"--{next(iter(reader.selectors))} names columns of the file in --like"
        )
    with target.open(create=True) as db:
        fields = db.create(channel, kind, preset=preset, exist_ok=exist_ok, **options).info()
    value_text = f", value_dim {fields['value_dim']}" if fields["value_dim"] else ""
    description = f"{fields['kind']}, key_dim {fields['key_dim']}{value_text}"
    print_result(f"The channel {channel!r} is ready: {description}.", as_json, fields)


def _infer_options(
    path: str, kind: str | None, reader: RowReader, options: Mapping[str, Any]
) -> dict[str, Any]:
    is_learner = kind not in (None, "sparse")
    spec = ColumnSpec(
        ("key", "value", "label", *get_entry_roles(kind)),
        reader.selectors,
        key_dim=options.get("key_dim"),
        value_dim=options.get("value_dim"),
        any_order=True,
        infers_categories=is_learner,
    )
    for _, table, selection in reader.open_tables([path], spec):
        inferred, columns = selection.get_channel_options(), selection.columns["key"]
        if categorical := selection.categorical:
            reader.print_note(f"{table.describe_columns(categorical)} will be categorical")
            names = inferred.get("key_names", range(len(columns)))
            inferred["categorical"] = [names[columns.index(column)] for column in categorical]
        numeric = [column for column in columns if column not in categorical]
        is_table = len(columns) == inferred["key_dim"] and len(numeric) <= MAX_TABLE_COLUMNS
        may_impute = is_learner and is_table and "missing" not in options
        if may_impute and has_missing_cells(table, numeric):
            reader.print_note("missing numbers will be imputed")
            inferred["missing"] = "impute"
        return inferred
    raise InvalidArgument("--like needs a file with rows")


@click.command("list")
@json_option
@target_options
def list_channels(as_json: bool, target: Target) -> None:
    """List the channels."""
    infos = []
    with target.open() as db:
        for name in db.channels():
            try:
                infos.append(db[name].info())
            except NotFound:
                continue  # dropped since it was listed
            except CorruptData as error:
                infos.append({"name": name, "kind": "(damaged)", "error": str(error)})
    if as_json:
        print_json(infos)
    else:
        print_table(
            _LIST_COLUMNS, ([fields.get(name) for name in _LIST_COLUMNS] for fields in infos)
        )


@click.command()
@_channel_argument
@json_option
@target_options
def info(channel: str, as_json: bool, target: Target) -> None:
    """Show a channel's kind, options, size and threshold."""
    with target.open() as db:
        fields = db[channel].info()
    if as_json:
        print_json(fields)
    else:
        print_fields(dict(_flatten_fields(fields, "")))


def _flatten_fields(fields: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, Mapping):
            yield from _flatten_fields(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


@click.command()
@_channel_argument
@yes_option
@json_option
@target_options
def drop(channel: str, yes: bool, as_json: bool, target: Target) -> None:
    """Remove a channel and all its data."""
    confirm_removal(f"Drop {channel!r} and all its data?", yes)
    with target.open() as db:
        db.drop(channel)
    print_result(f"Dropped {channel!r}.", as_json, {"channel": channel})


@click.command()
@_channel_argument
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--include-training-rows",
    is_flag=True,
    help="Include the training rows that a learner holds, so that training resumes exactly.",
)
@json_option
@target_options
def snapshot(
    channel: str, file: Path, include_training_rows: bool, as_json: bool, target: Target
) -> None:
    """Save a channel to a local file."""
    with target.open() as db:
        db[channel].snapshot(file, include_training_rows)
    byte_count = file.stat().st_size
    fields = {"channel": channel, "file": str(file), "bytes": byte_count}
    print_result(f"Saved {channel!r} to {file} ({byte_count:,} bytes).", as_json, fields)


@click.command()
@_channel_argument
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--replace", is_flag=True, help="Replace a channel of this name.")
@json_option
@target_options
def restore(channel: str, file: Path, replace: bool, as_json: bool, target: Target) -> None:
    """Create a channel from a local snapshot file."""
    if not file.exists():
        raise NotFound(f"{file}: no such file")  # before the data directory is created
    with target.open(create=True) as db:
        fields = db.restore(channel, file, replace).info()
    print_result(f"Restored {channel!r} from {file}.", as_json, fields)


@click.command()
@_channel_argument
@json_option
@target_options
def checkpoint(channel: str, as_json: bool, target: Target) -> None:
    """Save a channel and truncate its log, which removes deleted data from disk."""
    with target.open() as db:
        db[channel].checkpoint()
    print_result(f"Checkpointed {channel!r}.", as_json, {"channel": channel})
