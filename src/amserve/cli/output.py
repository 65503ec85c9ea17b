"""Table and JSON output. Control characters in user data are escaped."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from operator import add
from typing import Any

import click
import numpy as np

_MAX_VECTOR_ITEMS = 6
_NUMERIC_TYPES = (Number, type(None))
_BOOL_TYPES, _FLOAT_TYPES = (bool, np.bool_), (float, np.floating)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def escape_unprintable(text: str, as_json: bool = False) -> str:
    """Replace each unprintable character with its Python or JSON escape sequence."""
    if text.isprintable():
        return text
    quote = json.dumps if as_json else ascii
    return "".join(char if char.isprintable() else quote(char)[1:-1] for char in text)


def format_cell(value: object) -> str:
    """Return the text of one table cell. A vector is abbreviated."""
    if isinstance(value, str):
        return escape_unprintable(value)
    if value is None:
        return "-"
    if isinstance(value, _BOOL_TYPES):
        return "yes" if value else "no"
    if isinstance(value, _FLOAT_TYPES):
        return _format_float(float(value))
    if isinstance(value, np.ndarray):
        items = value[:_MAX_VECTOR_ITEMS].tolist()
        suffix = f" ... ({len(value)})" if len(value) > _MAX_VECTOR_ITEMS else ""
        return "-" if np.isnan(value).all() else " ".join(map(_format_float, items)) + suffix
    return escape_unprintable(str(value))


def _format_float(value: float) -> str:
    if 1e4 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return "-" if math.isnan(value) else f"{value:.4g}"


def format_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], widths: list[int]
) -> list[str]:
    """Return the lines of the header and the rows. Increases `widths` in place to fit them."""
    columns = []
    for index, values in enumerate(zip(header, *rows, strict=True)):
        is_numeric = all(issubclass(cls, _NUMERIC_TYPES) for cls in set(map(type, values[1:])))
        texts = list(map(format_cell, values))
        lengths = [len(text) if text.isascii() else _count_cells(text) for text in texts]
        widths[index] = width = max(widths[index], *lengths)
        padding = [" " * (width - length) for length in lengths]
        left, right = (padding, texts) if is_numeric else (texts, padding)
        columns.append(map(add, left, right, strict=True))
    header_line, *lines = ("  ".join(line).rstrip() for line in zip(*columns, strict=True))
    return [click.style(header_line, bold=True), *lines]


def _count_cells(text: str) -> int:
    from rich.cells import cell_len  # slow to import

    return cell_len(text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Print a table whose numeric columns are right-aligned."""
    if title:
        click.echo(escape_unprintable(title))
    click.echo("\n".join(format_table(header, rows, [0] * len(header))))


def print_fields(fields: Mapping[str, object]) -> None:
    """Print one name and value per line."""
    width = max(map(len, fields))
    for name, value in fields.items():
        click.echo(f"{escape_unprintable(name):{width}}  {format_cell(value)}")


def print_json(value: object) -> None:
    """Print `value` as one line of JSON. NumPy values are supported, and NaN becomes null."""
    from amserve.cli.datafiles.writers import json_encoder

    click.echo(escape_unprintable(json_encoder.encode(value).decode(), as_json=True))


def print_note(text: str) -> None:
    """Print one line to standard error."""
    click.echo(escape_unprintable(text), err=True)


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Return text such as "1 row" or "1,000 rows"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def print_result(text: str, as_json: bool, fields: Mapping[str, Any]) -> None:
    """Print a command's outcome: `fields` as JSON if `as_json`, and otherwise `text`."""
    if as_json:
        print_json(fields)
    else:
        click.echo(escape_unprintable(text))
