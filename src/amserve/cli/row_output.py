"""Row output: a table, JSON Lines or CSV on standard output, or a data file."""

import base64
import functools
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np

from amserve.api.paths import resolve_user_path
from amserve.cli.datafiles.formats import get_format, is_pipe
from amserve.cli.datafiles.source import COMPRESSORS
from amserve.cli.datafiles.writers import WRITERS, Columns, WriteBatch
from amserve.cli.flags import Command, apply_options
from amserve.cli.output import escape_unprintable, format_table
from amserve.runtime.files import replace_atomically

_SUFFIXES = ".csv or .jsonl (optionally compressed, as in .csv.gz), .parquet, .arrow or .npy"


@dataclass(frozen=True)
class Output:
    """The destination of a command's rows. A `path` of None is standard output."""

    format: str  # "table", or a key of WRITERS
    path: str | None
    as_json: bool  # whether the summary is JSON

    @property
    def is_terminal(self) -> bool:
        """Whether rows go to a terminal, where a progress bar would garble them."""
        return self.path is None and sys.stdout.isatty()

    @contextmanager
    def open_writer(self) -> Iterator[WriteBatch]:
        """Yield a batch writer. A file is replaced atomically; standard output is unbuffered."""
        with ExitStack() as stack:
            if self.format == "table":
                yield _TablePrinter().write_batch
                return
            file: Any = _StdoutStream(self.format == "jsonl")
            if self.path is not None:
                path = Path(self.path)
                codec = COMPRESSORS.get(path.suffix.lower())
                if not is_pipe(self.path):
                    path = stack.enter_context(resolve_user_path(path))
                    path = stack.enter_context(replace_atomically(path))
                file = stack.enter_context(path.open("wb"))
                file = stack.enter_context(codec.open(file, "wb")) if codec else file
            yield stack.enter_context(WRITERS[self.format](file))


def output_options(command: Command) -> Command:
    """Add --json, --csv and --output, passed to the command as `output`."""

    @functools.wraps(command)
    def invoke_command(as_json: bool, as_csv: bool, output: str | None, **params: Any) -> Any:
        if as_json and as_csv:
            raise click.UsageError("give --json or --csv, not both")
        path = None if output == "-" else output
        output_format = "jsonl" if as_json else "csv" if as_csv else "table"
        if path is not None:
            output_format, suffixes = get_format(path) or output_format, Path(path.lower()).suffixes
            is_compressed = COMPRESSORS.keys() & suffixes[-1:]
            if (
                output_format not in (("csv", "jsonl") if is_compressed else WRITERS)
                or ".tsv" in suffixes
            ):
                raise click.UsageError(f"--output must end in {_SUFFIXES}")
        return command(output=Output(output_format, path, as_json), **params)

    options = [
        click.option("--json", "as_json", is_flag=True, help="Print JSON Lines."),
        click.option("--csv", "as_csv", is_flag=True, help="Print CSV."),
        click.option("--output", metavar="FILE", help=f"Write the rows to a file: {_SUFFIXES}."),
    ]
    return apply_options(invoke_command, options)


def build_payload_columns(payloads: Sequence[bytes | None]) -> Columns:
    """Return the column `payload` for valid UTF-8, and `payload_base64` for other bytes."""
    texts: list[str | None] = [None] * len(payloads)
    encoded = texts.copy()
    for index, payload in enumerate(payloads):
        if payload is not None:
            try:
                texts[index] = payload.decode()
            except UnicodeError:
                encoded[index] = base64.b64encode(payload).decode()
    return {"payload": texts, "payload_base64": encoded}


@dataclass
class _StdoutStream:
    """Flushes each write of complete lines, and escapes control characters on a terminal."""

    is_json: bool

    def write(self, data: bytes) -> None:
        if sys.stdout.isatty():
            lines = data.decode().replace("\r\n", "\n").split("\n")
            data = "\n".join(escape_unprintable(line, self.is_json) for line in lines).encode()
        click.echo(data, nl=False)


class _TablePrinter:
    """Omits the columns that have been empty so far, and reprints the header when they change."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._widths: list[int] = []

    def write_batch(self, columns: Columns) -> None:
        names = [name for name in columns if name in self._names or not _is_empty(columns[name])]
        if not names:
            return
        if is_header_changed := names != self._names:
            self._names, self._widths = names, [0] * len(names)
        rows = zip(*(columns[name] for name in names), strict=True)
        lines = format_table(names, rows, self._widths)
        click.echo("\n".join(lines if is_header_changed else lines[1:]))


def _is_empty(column: Any) -> bool:
    if isinstance(column, np.ndarray):
        return bool(np.isnan(column).all())
    return all(item is None for item in column)
