"""Key columns with categories and missing cells: how they are detected and converted."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from amserve.api.categories import encode_category
from amserve.api.limits import MAX_MAGNITUDE
from amserve.arrays import Doubles
from amserve.cli.datafiles import cells
from amserve.cli.datafiles.table import Block, Table

# How pandas, R, SQL and spreadsheets write a missing value. Case is ignored.
MISSING_TEXTS = ["", "NA", "N/A", "#N/A", "<NA>", "NaN", "NULL", "null", "\\N"]
_LOWER_MISSING_TEXTS = set(map(str.lower, MISSING_TEXTS))
_MAX_INSPECTED_ROWS = 100_000


def is_missing_cell(cell: Any) -> bool:
    """Return whether `cell` spells a missing number."""
    if isinstance(cell, str):
        return cell.strip().lower() in _LOWER_MISSING_TEXTS
    return cell is None or cell != cell


def is_categorical(column_cells: Sequence[Any], decimal: str) -> bool:
    """Return whether most present cells are text rather than numbers or vectors."""
    present = [cell for cell in column_cells if not is_missing_cell(cell)]
    texts = [c for c in present if isinstance(c, str) and not cells.count_numbers(c, decimal, True)]
    return 2 * len(texts) > len(present)


def has_repeated_values(column_cells: Sequence[Any]) -> bool:
    """Return whether a value occurs twice on average, unlike names, times and sentences."""
    present = [str(cell) for cell in column_cells if not is_missing_cell(cell)]
    return 2 * len(set(present)) <= len(present)


def has_missing_cells(table: Table, columns: Sequence[int]) -> bool:
    """Return whether the first rows of `table`, which this consumes, lack a cell in `columns`."""
    row_count = 0
    for block in table.read_blocks():
        assert isinstance(block, Block)
        numbers = block.get_matrix(columns, len(columns)) if columns else None
        is_complete = numbers is not None and not np.isnan(numbers).any()
        if not is_complete and any(any(map(is_missing_cell, block.get_cells(c))) for c in columns):
            return True
        row_count += len(block.positions)
        if row_count >= _MAX_INSPECTED_ROWS or table.source.is_pipe:
            break
    return False


def convert_cell(cell: Any, is_category: bool, allows_missing: bool, decimal: str) -> float:
    """Return the number or the category code in `cell`, or NaN if it is missing."""
    if is_category:
        return encode_category(cell.strip() if isinstance(cell, str) else cell)
    if allows_missing and is_missing_cell(cell):
        return math.nan
    return cells.parse_number(cell, decimal)


def _read_categories(
    table: Table, block: Block, column: int, convert: Callable[[Any], float]
) -> list[float]:
    items = block.get_cells(column)
    with suppress(TypeError):  # an unhashable cell
        texts = (item.strip() for item in dict.fromkeys(items) if isinstance(item, str))
        # The case of a boolean does not change its code.
        texts = (text for text in texts if text.lower() not in ("true", "false"))
        if warning := table.category_checkers[column].check_items(texts, "categories"):
            table.warnings[column] = warning
    return block.convert_cells(column, convert, items)


def read_tabular_keys(
    table: Table,
    block: Block,
    columns: Sequence[int],
    dim: int,
    categorical: Collection[int],
    allows_missing: bool,
) -> Doubles:
    """Return shape (rows, dim), from `dim` columns or from one column of lists."""
    keys = np.zeros((len(block.positions), dim))
    converters = [
        partial(
            convert_cell,
            is_category=index in categorical,
            allows_missing=allows_missing,
            decimal=table.decimal if len(columns) == dim else ".",
        )
        for index in range(dim)
    ]
    if len(columns) == dim:
        for index, (column, convert) in enumerate(zip(columns, converters, strict=True)):
            if index in categorical:
                keys[:, index] = _read_categories(table, block, column, convert)
            elif (numbers := block.get_matrix([column], 1)) is not None and (
                (abs(numbers) <= MAX_MAGNITUDE) | (allows_missing & np.isnan(numbers))
            ).all():
                keys[:, index] = numbers[:, 0]
            else:
                keys[:, index] = block.convert_cells(column, convert)
        return keys

    def convert_list(cell: Any) -> list[float]:
        if len(items := cells.split_vector(cell) or [cell]) != dim or len(columns) > 1:
            raise ValueError(f"expected {dim} columns, or one list of {dim} items")
        items = [None if is_missing_cell(item) else item for item in items]
        return [convert(item) for convert, item in zip(converters, items, strict=True)]

    for row, key in enumerate(block.convert_cells(columns[0], convert_list)):
        keys[row] = key
    return keys
