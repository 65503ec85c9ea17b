"""Reads each row's metadata, from a column of JSON objects or from one column per field."""

import re
import reprlib
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any

import msgspec

from amserve.api.errors import InvalidArgument
from amserve.api.filters import check_metadata, encode_metadata
from amserve.cli.datafiles import cells
from amserve.cli.datafiles.names import get_default_role, normalize_name
from amserve.cli.datafiles.table import Block, Table
from amserve.cli.datafiles.tabular import is_missing_cell

# Codes such as 007, +4930 and 12e3 would lose characters as numbers, so they stay text.
_INTEGER = re.compile(r"[-−]?(0|[1-9][0-9]{0,18})")
_FRACTION = re.compile(r"[-−+]?((0|[1-9][0-9]*)?[.,][0-9]+(e[-+]?[0-9]+)?|[1-9]e[-+][0-9]+)", re.I)


def read_metadata(table: Table, block: Block, columns: list[int], selector: str) -> list[Any]:
    """Return a dict or None for each row. A field is spelt as in `selector`, if that names it."""
    if len(columns) == 1 and get_default_role(table.columns[columns[0]]) == "metadata":
        rows = block.convert_cells(columns[0], _parse_object)
    elif not all(names := [table.columns[column] for column in columns]):
        raise table.create_error("--metadata needs columns with names")
    else:
        items = [item.strip() for item in selector.split(",")]
        spellings = {normalize_name(item): item for item in items}
        names = [n if n in items else spellings.get(normalize_name(n), n) for n in names]
        values = [_read_field(table, block, column) for column in columns]
        rows = [dict(zip(names, row, strict=True)) for row in zip(*values, strict=True)]
    if _find_error(rows):  # so that a bad row is found before any is stored
        for row, fields in enumerate(rows):
            if error := _find_error([fields]):
                block.reject_row(row, columns, f"the metadata {error.detail}")
    return rows


def _find_error(rows: list[Any]) -> InvalidArgument | None:
    try:
        check_metadata(encode_metadata(rows, len(rows)))
    except InvalidArgument as error:
        return error
    return None


def _read_field(table: Table, block: Block, column: int) -> list[Any]:
    if table.is_typed:
        return [float(c) if isinstance(c, Decimal) else c for c in block.get_cells(column)]
    values = block.convert_cells(column, partial(_parse_value, decimal=table.decimal))
    if not {int, float} & set(map(type, values)):
        return values
    # A range filter would silently skip a number that is stored as text.
    for row, value in enumerate(values):
        if not isinstance(value, str):
            continue
        if is_missing_cell(value):
            values[row] = None
        elif cells.is_grouped_number(value):
            block.reject_row(row, [column], f"{value!r} has a thousands or other decimal separator")
        elif column not in table.warnings:
            table.warnings[column] = f"{reprlib.repr(value)} is text, and other cells are numbers"
    return values


def _parse_object(cell: Any) -> dict[str, Any] | None:
    if cells.is_empty(cell):
        return None
    try:
        return dict(msgspec.json.decode(cell, type=dict) if isinstance(cell, str) else cell)
    except ValueError, TypeError, RecursionError:
        hint = "name plain columns with --metadata, or exclude this one with --ignore"
        raise ValueError(f"{reprlib.repr(cell)} is not a JSON object; {hint}") from None


def _parse_value(text: str, decimal: str) -> Any:
    """Convert an untyped cell to a number, a boolean, a JSON list of strings, or else text."""
    if (text := text.strip()).lower() in ("true", "false"):
        return text.lower() == "true"
    if _INTEGER.fullmatch(text) and (integer := int(text.replace("−", "-"))).bit_length() < 64:
        return integer
    with suppress(ValueError, RecursionError):
        if text.startswith("["):
            return msgspec.json.decode(text, type=list[str])
        if _FRACTION.fullmatch(text):
            return cells.parse_float(text, decimal)
    return text or None
