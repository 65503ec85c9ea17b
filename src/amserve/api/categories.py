"""Encoding of keys with categorical columns and missing cells as numbers."""

import math
import re
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amserve.api.containers import as_frame, as_list, as_numbers, is_missing
from amserve.api.errors import InvalidArgument

CODE_LIMIT = 1 << 24  # float32 represents every integer below it
_INTEGER_TEXT = re.compile(r"(0|-?[1-9][0-9]*)(\.0+)?")
_NUMBER_TYPES = (float, int, np.number, np.bool_)
_BOOLEAN_CODES = {"false": 0.0, "true": 1.0}


@dataclass(frozen=True, slots=True)
class EncodedKeys:
    """Numeric keys with their column names, which are empty if the input had none."""

    array: NDArray[Any]
    names: list[str]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.array, dtype, copy=copy)


def encode_category(value: Any) -> float:
    """Return the code of a category, or NaN if it is missing or empty.

    An integer below 2**24 in magnitude is its own code, and a boolean is 0 or 1, also as text. Any
    other category has the CRC-32 of its UTF-8 text, modulo 2**24.
    """
    if type(value) is not str:
        if is_missing(value):
            return math.nan
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        is_integer = isinstance(value, Integral | np.bool_) or (
            isinstance(value, Real) and float(value).is_integer()
        )
        value = str(int(value) if is_integer else value)
    if not value:
        return math.nan
    if match := _INTEGER_TEXT.fullmatch(value):
        if abs(number := float(value := match[1])) < CODE_LIMIT:
            return number
    elif (code := _BOOLEAN_CODES.get(value.lower())) is not None:
        return code
    return float(zlib.crc32(value.encode(errors="surrogatepass")) % CODE_LIMIT)


def get_categorical_indices(options: Mapping[str, Any]) -> list[int]:
    """Return the indices of the categorical key columns, from a channel's `options`."""
    columns, names = options["categorical"] or (), options["key_names"]
    return [names.index(column) if isinstance(column, str) else column for column in columns]


def find_text_columns(table: Any) -> list[int]:
    """Return the indices of the columns of a frame or of a 2-D `table` that hold categories."""
    if (frame := as_frame(table, "X")) is not None:
        import narwhals

        text_types = narwhals.String, narwhals.Categorical, narwhals.Enum
        return [
            index
            for index, column in enumerate(frame.iter_columns())
            if column.dtype in text_types
            or (column.dtype == narwhals.Object and str in map(type, column.to_list()))
        ]
    if not may_have_categories(table) or (cells := np.asarray(table, object)).ndim != 2:
        return []
    return [index for index, column in enumerate(cells.T) if str in map(type, column)]


def may_have_categories(data: Any) -> bool:
    """Return whether the array or list `data` has text or missing cells in its first row."""
    if isinstance(data, np.ndarray):
        return data.dtype.kind in "OUT"
    if not isinstance(data, list | tuple) or not data:
        return False
    if isinstance(data[0], list | tuple | np.ndarray):
        # NaN may stand for a missing category.
        return may_have_categories(row := data[0]) or (
            not isinstance(row, np.ndarray) and any(type(c) is float and c != c for c in row)
        )
    return not all(issubclass(item_type, _NUMBER_TYPES) for item_type in set(map(type, data)))


def encode_keys(data: Any, categorical: Collection[int], names: list[str]) -> EncodedKeys:
    """Return one key or a batch, with category codes and with NaN for missing cells.

    Args:
        data: A data frame, a dict, a structured array, a row or a sequence of rows.
        categorical: Indices of the categorical columns.
        names: The column names of `data`, or an empty list.
    """
    arrays = []
    for index, column in enumerate(_split_columns(data)):
        try:
            if index not in categorical:
                arrays.append(as_numbers(column, "keys"))
            elif isinstance(cells := as_list(column, "keys"), list | tuple):
                codes = {cell: encode_category(cell) for cell in set(cells)}
                arrays.append(np.array([codes[cell] for cell in cells]))
            else:
                arrays.append(np.array(encode_category(cells)))
        except (InvalidArgument, TypeError) as error:
            name = names[index] if names else index
            raise InvalidArgument(f"column {name!r}: {error}", argument="keys") from None
    if len({array.shape[:1] for array in arrays}) > 1:
        raise InvalidArgument("keys has columns of different lengths", argument="keys")
    is_batch = any(array.ndim for array in arrays)
    return EncodedKeys(np.column_stack(arrays) if is_batch else np.array(arrays), names)


def _split_columns(data: Any) -> list[Any]:
    """Return the columns of a batch, or the cells of one row."""
    if (frame := as_frame(data, "keys")) is not None:
        return [column.to_native() for column in frame.iter_columns()]
    if isinstance(data, Mapping):
        return list(data.values())
    if fields := getattr(getattr(data, "dtype", None), "names", None):
        return [data[field] for field in fields]
    if not isinstance(rows := as_list(data, "keys"), list | tuple):
        raise InvalidArgument("keys must be one row or a batch of rows", argument="keys")
    if getattr(data, "ndim", 1) == 2 and data.shape[1] == 1:
        return [rows]
    if not rows or isinstance(rows[0], str) or not hasattr(rows[0], "__len__"):
        return list(rows)
    cells = [_split_columns(row) for row in rows]
    for index, row in enumerate(cells):
        if len(row) != len(cells[0]):
            detail = f"has {len(row)} elements, but the first row has {len(cells[0])}"
            raise InvalidArgument(detail, argument="keys", row=index)
    return list(map(list, zip(*cells, strict=True)))
