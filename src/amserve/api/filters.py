"""The `where` language, and the metadata that it filters. Requests carry both as JSON text."""

import math
from collections.abc import Iterator, KeysView, Mapping, Sequence
from datetime import date
from functools import lru_cache
from typing import Any, NamedTuple
from uuid import UUID

import msgspec
import numpy as np

from amserve.api import limits
from amserve.api.containers import as_frame, as_list, is_missing
from amserve.api.errors import InvalidArgument

type Scalar = str | int | float | bool
type Metadata = dict[str, Scalar | list[str]]
type Filter = Condition | Junction

RANGE_OPERATORS = ("$gt", "$gte", "$lt", "$lte")
_OPERATORS = ("$eq", "$ne", *RANGE_OPERATORS, "$in", "$nin", "$exists")
_SCALAR_TYPES = frozenset((str, int, float, bool))
_INTEGER_RANGE = range(-(1 << 63), 1 << 64)
_CACHED_FILTERS = 128

decode_metadata = msgspec.json.Decoder(dict).decode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


class Condition(NamedTuple):
    """A test of one field. A list passes if any item does.

    `$ne` and `$nin` are the complements of `$eq` and `$in`, so an entry without the field passes.
    The operand is a tuple for `$in` and `$nin`, a bool for `$exists`, and a number for a range.
    """

    field: str
    operator: str
    operand: Any


class Junction(NamedTuple):
    """`$and` or `$or` of `children`. Only the empty filter, which passes everything, has none."""

    operator: str
    children: tuple[Filter, ...]


def encode_filter(where: Any) -> str:
    """Return the argument `where` as JSON text, which is equal for equal filters."""
    if not isinstance(where, Mapping):
        raise _build_filter_error(f"must be a dict, got {type(where).__name__}")
    try:
        return _encode_sorted(_to_builtins(where, 2 * limits.MAX_FILTER_DEPTH + 2)).decode()
    except (TypeError, ValueError) as error:
        raise _build_filter_error(str(error)) from None
    except RecursionError:
        raise _build_depth_error() from None


def encode_metadata(data: Any, row_count: int) -> list[str | None]:
    """Return the JSON text of each row's metadata, or None for a row without any.

    Args:
        data: A dict or None for each row, a data frame, or one dict for all `row_count` rows.
            A field whose value is missing is omitted.
        row_count: The number of rows in the request.
    """
    if isinstance(data, Mapping):
        return [_encode_row(data, 0)] * row_count
    frame = as_frame(data, "metadata")
    rows = as_list(data, "metadata") if frame is None else frame.rows(named=True)
    if isinstance(rows, str | bytes) or not isinstance(rows, Sequence | Iterator):
        message = f"metadata must be a dict or a list of dicts, got {type(data).__name__}"
        raise InvalidArgument(message, argument="metadata")
    return [_encode_row(item, row) for row, item in enumerate(rows)]


def check_metadata(texts: Sequence[str | None]) -> int:
    """Validate the JSON text of each row's metadata, and return the total length."""
    previous_text, total_length = None, 0
    for row, text in enumerate(texts):
        if text is not None:
            total_length += len(text)
            if text is not previous_text:
                _check_row(previous_text := text, row)
    return total_length


def is_valid_field(name: Any, value: Any) -> bool:
    """Return whether metadata may have the field `name` with `value`, exactly as they are."""
    if type(name) is not str or name[:1] in "$":
        return False
    return set(map(type, value)) <= {str} if type(value) is list else _is_scalar(value)


@lru_cache(_CACHED_FILTERS)
def parse_filter(text: str) -> Filter:
    """Return the filter in the JSON `text`, or raise InvalidArgument."""
    if len(text) > (limit := limits.MAX_FILTER_LENGTH):
        raise _build_filter_error(f"is over {limit:,} characters of JSON", limit)
    try:
        document = msgspec.json.decode(text)
    except ValueError as error:
        raise _build_filter_error(f"is not valid JSON: {error}") from None
    except RecursionError:
        raise _build_depth_error() from None
    tree = Junction("$and", ()) if document == {} else _parse_object(document, 1)
    if _count_conditions(tree) > (limit := limits.MAX_FILTER_CONDITIONS):
        raise _build_filter_error(f"has over {limit} conditions; use $in for many values", limit)
    return tree


def _to_builtins(value: Any, remaining_depth: int, field: str = "") -> Any:
    """Return `value` in JSON's types. msgspec alone would turn dates into text and NaN into null.

    Raises:
        TypeError: The message is a predicate that names the enclosing `field`.
    """
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, float | np.floating):
        if not math.isfinite(value):
            raise TypeError(f"has {value} in field {field!r:.60}, which is not a finite number")
        return float(value)
    if not remaining_depth:
        raise RecursionError
    if isinstance(value, Mapping):
        fields = {}
        for name, item in value.items():
            if not isinstance(name, str):
                raise TypeError(f"has the field name {name!r:.60}, which is not a string")
            name = name.encode().decode()
            parent = field if name.startswith("$") and field else name
            fields[name] = _to_builtins(item, remaining_depth - 1, parent)
        return fields
    if isinstance(value, str | UUID):
        return (value if isinstance(value, str) else str(value)).encode().decode()
    if isinstance(value, int):
        return int(value)
    # `tolist` turns NumPy's nanoseconds into plain integers.
    is_time = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "mM"
    if not is_time and (converted := as_list(value, "where or metadata")) is not value:
        return _to_builtins(converted, remaining_depth - 1, field)
    if isinstance(value, list | tuple | set | frozenset | KeysView):
        return [_to_builtins(item, remaining_depth - 1, field) for item in value]
    hint = "; pass a time as a number, such as Unix time" * (is_time or isinstance(value, date))
    raise TypeError(
        f"has a value of type {type(value).__name__} in field {field!r:.60}, "
        f"which is not a string, number or boolean{hint}"
    )


def _encode_row(item: Any, row: int) -> str | None:
    if is_missing(item):
        return None
    try:
        if not isinstance(item, Mapping):
            raise TypeError(f"must be a dict, got {type(item).__name__}")
        fields = {name: value for name, value in item.items() if not is_missing(value)}
        return _encode_sorted(_to_builtins(fields, 4)).decode() if fields else None
    except (TypeError, ValueError, RecursionError) as error:
        detail = str(error) or "has a nested value"
        raise InvalidArgument(detail, argument="metadata", row=row) from None


def _check_row(text: str, row: int) -> None:
    def build_error(detail: str, limit: int | None = None) -> InvalidArgument:
        return InvalidArgument(detail, argument="metadata", row=row, limit=limit)

    if len(text) > (limit := limits.MAX_METADATA_LENGTH):
        raise build_error(f"is over {limit:,} characters of JSON", limit)
    try:
        fields = decode_metadata(text)
    except (ValueError, RecursionError) as error:
        raise build_error(f"is not a JSON object: {error}") from None
    if len(fields) > (limit := limits.MAX_METADATA_FIELDS):
        raise build_error(f"has over {limit} fields", limit)
    for name, value in fields.items():
        if not is_valid_field(name, value):
            raise build_error(
                f"has the value {value!r:.60} in field {name!r:.60}; a value must be a string, a "
                "finite 64-bit number, a boolean or a list of strings, and a name must not be "
                "empty or start with $"
            )


def _is_scalar(value: Any) -> bool:
    if type(value) is int:
        return value in _INTEGER_RANGE
    return type(value) in _SCALAR_TYPES and (type(value) is not float or math.isfinite(value))


def _parse_object(document: Any, depth: int) -> Filter:
    if depth > limits.MAX_FILTER_DEPTH:
        raise _build_depth_error()
    if type(document) is not dict or not document:
        raise _build_filter_error(f"has {document!r:.60} where a non-empty dict is expected")
    children: list[Filter] = []
    for name, value in document.items():
        if name in ("$and", "$or"):
            if type(value) is not list or not value:
                raise _build_filter_error(f"needs a non-empty list for {name}, got {value!r:.60}")
            children.append(Junction(name, tuple(_parse_object(item, depth + 1) for item in value)))
        elif name.startswith("$"):
            raise _build_filter_error(f"has {name!r:.60} where a field, $and or $or is expected")
        else:
            tests = value if type(value) is dict and value else {"$eq": value}
            children += (_parse_condition(name, *test) for test in tests.items())
    return children[0] if len(children) == 1 else Junction("$and", tuple(children))


def _parse_condition(field: str, operator: str, operand: Any) -> Condition:
    if operator in ("$in", "$nin"):
        expected = "a list of strings, numbers or booleans"
        if is_valid := type(operand) is list and all(map(_is_scalar, operand)):
            operand = tuple(operand)
    elif operator in RANGE_OPERATORS:
        expected, is_valid = "a number", type(operand) in (int, float) and _is_scalar(operand)
    elif operator == "$exists":
        expected, is_valid = "a boolean", type(operand) is bool
    elif operator in _OPERATORS:
        expected = "a string, number or boolean" + (" (or use $in)" * (type(operand) is list))
        is_valid = _is_scalar(operand)
    else:
        known = ", ".join(_OPERATORS)
        raise _build_filter_error(f"has the unknown operator {operator!r:.60}; use one of {known}")
    if not is_valid:
        raise _build_filter_error(
            f"needs {expected} for {operator} on field {field!r:.60}, got {operand!r:.60}"
        )
    return Condition(field, operator, operand)


def _count_conditions(tree: Filter) -> int:
    return 1 if isinstance(tree, Condition) else sum(map(_count_conditions, tree.children))


def _build_filter_error(predicate: str, limit: int | None = None) -> InvalidArgument:
    return InvalidArgument(f"where {predicate}", argument="where", limit=limit)


def _build_depth_error() -> InvalidArgument:
    limit = limits.MAX_FILTER_DEPTH
    return _build_filter_error(f"is nested more than {limit} levels deep", limit)
