"""The options that control how data files are read, and the reader that applies them."""

import codecs
import functools
import pickle
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import click

from amserve.api.categories import get_categorical_indices
from amserve.api.errors import InvalidArgument, Unavailable
from amserve.api.messages import Identifier
from amserve.cli.datafiles.batches import BATCH_BYTES, Batch, read_batches
from amserve.cli.datafiles.columns import ColumnSelection, ColumnSpec, select_columns
from amserve.cli.datafiles.formats import FORMATS, STANDARD_INPUT, get_format, is_pipe, open_table
from amserve.cli.datafiles.spellings import SpellingChecker
from amserve.cli.datafiles.table import BadRowError, ReadOptions, Table
from amserve.cli.flags import Command, Decorator, apply_options
from amserve.cli.identifiers import get_scope_type
from amserve.cli.output import format_count, print_note
from amserve.cli.progress import Progress, quiet_option
from amserve.memories import KINDS, get_memory_type

_ROLE_HELP = {
    "key": "Key columns, such as a,b,c or 2:385 or 'x*'.  [default: the column named key, "
    "vector or embedding; else all columns without another role]",
    "value": "Value columns.  [default: value]",
    "label": "Label column.  [default: label]",
    "id": "Id column.  [default: id]",
    "payload": "Payload column.  [default: payload]",
    "metadata": "Columns to store as metadata fields.  [default: JSON objects in metadata]",
    "categorical": "Key columns that hold categories.  [default: those with repeated text]",
    "weight": "Sample weight column.",
    "ignore": "Columns to exclude.",
}


@dataclass
class RowReader:
    """Reads the input files of one command."""

    options: ReadOptions
    selectors: dict[str, str]  # the column selector of each role that has one
    identifier_types: dict[str, str]  # the values of --id-type, --label-type and --scope-type
    quiet: bool
    skipped_count: int = 0

    def create_spec(
        self,
        roles: Collection[str],
        required_roles: Collection[str],
        info: Mapping[str, Any],
        scope: Identifier | None = None,
    ) -> ColumnSpec:
        """Return the columns to read for the channel whose `info()` is `info`."""
        if "value" in self.selectors and "value" in roles and info["value_dim"] is None:
            raise InvalidArgument("this channel has no value_dim, so it takes no --value")
        entry_roles = get_entry_roles(info["kind"])
        if "metadata" in self.selectors and "metadata" not in entry_roles:
            raise InvalidArgument(f"a {info['kind']} channel takes no --metadata")
        if "payload" not in roles:  # only `store` reads metadata
            entry_roles = [role for role in entry_roles if role != "metadata"]
        roles, dims = [*roles, *entry_roles], (info["key_dim"], info["value_dim"])
        names = info["options"]["key_names"], info["options"]["value_names"]
        types = self.identifier_types
        spec = ColumnSpec(roles, self.selectors, types, required_roles, *dims, *names, scope)
        return replace(
            spec,
            categorical=get_categorical_indices(info["options"]),
            allows_missing=info["options"]["missing"] == "impute",
        )

    def open_tables(
        self, paths: Sequence[str], spec: ColumnSpec
    ) -> Iterator[tuple[int, Table, ColumnSelection]]:
        """Yield the index, table and columns of each file with rows.

        With `spec.any_order`, the first file fixes the dimensions and names for the others.
        """
        if len(paths) > 1 and "npy" in map(get_format, self.selectors.values()):
            raise click.UsageError("a column from a .npy file requires a single data file")
        for index, path in enumerate(paths):
            with open_table(path, self.options, spec) as table:
                name = table.source.name
                if table.peek_block():
                    selection = select_columns(table, spec)
                    if selection.unused:
                        self.print_note(
                            f"{name}: not using {table.describe_columns(selection.unused)}"
                        )
                    if spec.any_order:
                        spec = replace(spec, any_order=False, **selection.get_channel_options())
                    yield index, table, selection
                    for column, warning in table.warnings.items():
                        self.print_note(f"{name}, {table.describe_columns([column])}: {warning}")
                elif not table.first_error:
                    if not table.columns and not table.source.is_pipe:
                        raise table.create_error("the file is empty")
                    self.print_note(f"{name} has no rows")
                if table.first_error:
                    if table.skipped_count == table.row_count:
                        raise InvalidArgument(f"every row is bad; the first is {table.first_error}")
                    self.skipped_count += table.skipped_count
                    # Printed even with --quiet, because these rows are lost.
                    rows = format_count(table.skipped_count, "bad row")
                    print_note(f"Skipped {rows}; the first is {table.first_error}.")

    def stream_batches(
        self, paths: Sequence[str], spec: ColumnSpec, progress: Progress, step: str
    ) -> Iterator[Batch]:
        """Yield the rows of all files as they are read. Row indices continue across files."""
        row_offset, label_checker = 0, SpellingChecker()
        for index, table, selection in self.open_tables(paths, spec):
            for batch in read_batches(table, spec, selection):
                if warning := label_checker.check_items(batch.fields.get("labels", ()), "labels"):
                    self.print_note(warning)
                batch.fields["row_indices"] += row_offset
                yield batch
                fraction = (
                    None
                    if table.fraction_read is None
                    else (index + table.fraction_read) / len(paths)
                )
                progress.update(step, row_offset + table.row_count, fraction)
            row_offset += table.row_count

    def read_validated_batches(
        self, paths: Sequence[str], spec: ColumnSpec, progress: Progress, step: str
    ) -> Iterator[Batch]:
        """Validate all files before yielding a row, so that a bad row changes nothing.

        A pipe may never end, so its rows are yielded as they arrive.
        """
        if any(map(is_pipe, paths)):
            return self.stream_batches(paths, spec, progress, step)
        batches = self.stream_batches(paths, spec, progress, "checking")
        if self.options.skip_bad_rows or {*map(get_format, paths)} - {"npy", "npz"}:
            return _spool_batches(batches, progress, step)
        for _ in batches:  # arrays are cheaper to read twice than to spool
            pass
        return replace(self, quiet=True).stream_batches(paths, spec, progress, step)

    def print_note(self, text: str) -> None:
        if not self.quiet:
            print_note(f"Note: {text}.")


def _spool_batches(batches: Iterator[Batch], progress: Progress, step: str) -> Iterator[Batch]:
    """Write all batches to a private temporary file, then yield them."""
    total_rows = row_count = 0
    with tempfile.SpooledTemporaryFile(BATCH_BYTES) as spool:
        for batch in batches:
            try:
                pickle.dump(batch, spool, pickle.HIGHEST_PROTOCOL)
            except OSError as error:
                raise Unavailable(
                    f"cannot spool the validated rows in {tempfile.gettempdir()}: "
                    f"{error.strerror}. Set TMPDIR, or send the rows through a pipe"
                ) from None
            total_rows += len(batch)
        spool.seek(0)
        while row_count < total_rows:
            yield (batch := pickle.load(spool))
            row_count += len(batch)
            progress.update(step, row_count, row_count / total_rows)


def get_entry_roles(kind: str | None) -> list[str]:
    """Return the scope, expiry and metadata roles that entries of `kind` support."""
    if kind not in KINDS:
        return []
    memory_type = get_memory_type(kind)
    ttl_roles = ["ttl", "expires_at"] * memory_type.supports_ttl
    return (
        ["scope"] * memory_type.supports_scopes
        + ttl_roles
        + ["metadata"] * memory_type.supports_metadata
    )


def get_input_paths(files: Sequence[str]) -> Sequence[str]:
    """Return `files`, or standard input if there are none and it is not a terminal."""
    if not files and sys.stdin.isatty():
        raise click.UsageError("name a file, pipe rows in, or pass - to read from the terminal")
    return files or [STANDARD_INPUT]


def _parse_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not a text encoding") from None
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name


def _parse_delimiter(text: str) -> str:
    text = {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)
    if len(text) != 1 or text in '"\r\n':
        raise ValueError("give one character, or the word tab or space")
    return text


_READ_OPTIONS = [
    click.option("--format", type=click.Choice(FORMATS), help="[default: by suffix or content]"),
    click.option("--header/--no-header", default=None, help="Whether CSV has a header row."),
    click.option("--delimiter", type=_parse_delimiter, metavar="CHAR", help="CSV delimiter."),
    click.option("--decimal", type=click.Choice([".", ","]), help="CSV decimal mark."),
    click.option("--skip-lines", type=click.IntRange(0), default=0, help="Leading lines to skip."),
    click.option("--skip-bad-rows", is_flag=True, help="Skip and count unreadable rows."),
    click.option(
        "--encoding", type=_parse_encoding, default="utf-8", metavar="NAME", help="[default: utf-8]"
    ),
    quiet_option,
]


def reader_options(*roles: str) -> Decorator:
    """Add a column option for each of `roles` and the read options, passed as `reader`."""
    roles = (*roles, "ignore")
    typed_roles = [role for role in roles if role in ("id", "label")]

    def decorate_command(command: Command) -> Command:
        @functools.wraps(command)
        def invoke_command(**params: Any) -> Any:
            options = ReadOptions(*(params.pop(field.name) for field in fields(ReadOptions)))
            selectors = {role: text for role in roles if (text := params.pop(role)) is not None}
            types = {role: name for role in typed_roles if (name := params.pop(f"{role}_type"))}
            if scope_type := get_scope_type():
                types["scope"] = scope_type
            reader = RowReader(options, selectors, types, params.pop("quiet"))
            try:
                return command(reader=reader, **params)
            except BadRowError as error:
                error.add_note("To skip and count such rows, add --skip-bad-rows.")
                raise

        options = []
        for role in roles:
            metavar = (
                "COLUMNS"
                if role in ("key", "value", "metadata", "categorical", "ignore")
                else "COLUMN"
            )
            options.append(click.option(f"--{role}", metavar=metavar, help=_ROLE_HELP[role]))
        for role in typed_roles:
            text = f'Type of {role}s.  [default: 7 is an integer; 007 and JSON\'s "7" are text]'
            choice = click.Choice(["text", "integer"])
            options.append(click.option(f"--{role}-type", type=choice, help=text))
        return apply_options(invoke_command, [*options, *_READ_OPTIONS])

    return decorate_command
