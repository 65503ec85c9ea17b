"""Converters of one cell. Each raises ValueError with the cause if the cell is invalid."""

import base64
import math
import re
import reprlib
from datetime import datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec

from amserve.api import limits
from amserve.api.messages import Identifier

# Only text that str(int(text)) reproduces, so that 007 and +7 stay text.
_CANONICAL_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,75}")
_INTEGER_AS_FLOAT = re.compile(r"-?[0-9]+\.0+|-?[0-9]\.[0-9]+[eE]\+[0-9]{2}")
_DECIMAL_NUMBER = re.compile(r"[+-]?[0-9]{1,76}(\.[0-9]*)?([eE]\+?[0-9]{1,2})?")
_GROUPED_NUMBER = re.compile(r"[+-]?(\d{1,3}([\s,.]\d{3})+([.,]\d+)?|\d+,\d+([eE][+-]?\d+)?)")
_SWAP_DECIMAL_MARKS = str.maketrans(",.", ".,")
# What repr() adds: array([...], dtype=float32), tensor([...]), DenseVector([...]), np.float32(1).
_CONSTRUCTOR = re.compile(r"[\w.]+\((\[.*\])[^][]*\)|c(\(.*\))", re.DOTALL)
_NUMPY_SCALAR = re.compile(r"(?:np|numpy)\.\w+\(([^()]*)\)")


def split_vector(cell: Any) -> list[Any] | None:
    """Return the items of a list, or of text that may spell one, else None."""
    if isinstance(cell, list):
        return cell[0] if len(cell) == 1 and isinstance(cell[0], list) else cell
    if not isinstance(cell, str):
        return None
    text = _NUMPY_SCALAR.sub(r"\1", cell.strip()) if "(" in cell else cell.strip()
    if match := text.endswith(")") and _CONSTRUCTOR.fullmatch(text):
        text = match[1] or match[2]
    if text[:2] + text[-2:] == "[[]]":
        text = text[1:-1]
    body = text[1:-1] if text[:1] + text[-1:] in ("[]", "{}", "()") else text
    items = body.split("," if "," in body else ";" if ";" in body else None)
    if body is not text and text[0] == "[":
        return items
    # (1,500) and (5) are negative numbers in accounting, not vectors.
    return None if len(items) < 2 or is_grouped_number(text.strip("()")) else items


def is_grouped_number(text: str) -> bool:
    """Return whether `text` is a number with thousands separators or a decimal comma."""
    return bool(_GROUPED_NUMBER.fullmatch(text))


def count_numbers(cell: Any, decimal: str = ".", any_notation: bool = False) -> int:
    """Return 1 for a number, the length of a [list], or 0. `any_notation` adds {1,2}, 1 2 etc."""
    if isinstance(cell, list) or (isinstance(cell, str) and cell.lstrip().startswith("[")):
        is_closed = isinstance(cell, list) or cell.rstrip().endswith("]")
        return len(split_vector(cell) or ()) if is_closed else 0
    try:
        parse_float(cell, decimal)
    except ValueError, TypeError, OverflowError:
        items = (any_notation and split_vector(cell)) or []
        return len(items) if all(map(count_numbers, items)) else 0
    return 1


def parse_numbers(cell: Any, decimal: str = ".") -> list[float]:
    """Convert a cell that holds one number or a vector."""
    items = split_vector(cell)
    if items is None or not any(map(count_numbers, items)):
        return [parse_number(cell, decimal)]
    numbers: list[float] = []
    try:
        numbers.extend(parse_number(item, ".") for item in items)
    except ValueError as error:
        cause = "the vector was truncated when printed" if "..." in str(cell) else error
        raise ValueError(f"item {len(numbers) + 1} of the list: {cause}") from None
    return numbers


def parse_identifier(text: str, role: str, type_name: str | None = None) -> Identifier | None:
    """Convert an untyped id, label or scope. `type_name` is "text", "integer" or None to infer."""
    if type_name is None and _INTEGER_AS_FLOAT.fullmatch(text):
        hint = f"; pass --{role}-type text or --{role}-type integer"
        raise ValueError(f"{text!r} may be text, or an integer saved as a float{hint}")
    return to_identifier(text if type_name else infer_identifier(text), role, type_name)


def infer_identifier(text: str) -> Identifier:
    return int(text) if _CANONICAL_INTEGER.fullmatch(text) else text


def to_identifier(cell: Any, role: str, type_name: str | None = None) -> Identifier | None:
    """Convert a typed id, label or scope. Return None for an empty cell."""
    if isinstance(cell, bytes | UUID):
        cell = cell.decode() if isinstance(cell, bytes) else str(cell)
    if cell is None or cell == "":
        return None
    if isinstance(cell, str) and type_name != "integer":
        if len(cell) > limits.MAX_IDENTIFIER_LENGTH:
            raise ValueError(f"the {role} exceeds {limits.MAX_IDENTIFIER_LENGTH} characters")
        return cell
    if isinstance(cell, str):
        if not _DECIMAL_NUMBER.fullmatch(cell) or Decimal(cell) != int(Decimal(cell)):
            raise ValueError(f"{reprlib.repr(cell)} is not an integer")
        return int(Decimal(cell))
    is_exact = isinstance(cell, int | Decimal) or (isinstance(cell, float) and abs(cell) < 2**53)
    if is_exact and cell == int(cell):
        return str(int(cell)) if type_name == "text" else int(cell)
    text = "NaN" if cell != cell else reprlib.repr(cell)
    raise ValueError(f"the {role} must be text or an integer, got {text}")


def to_payload(cell: Any) -> bytes | None:
    """Encode text as UTF-8 and any other value except bytes as JSON."""
    if cell is None or cell == "":
        return None
    if cell != cell:
        raise ValueError("the payload is NaN; write null for a missing payload")
    payload = cell.encode() if isinstance(cell, str) else cell
    if not isinstance(payload, bytes):
        payload = msgspec.json.encode(cell)
    if len(payload) > limits.MAX_PAYLOAD_BYTES:
        raise ValueError(f"the payload exceeds {limits.MAX_PAYLOAD_BYTES:,} bytes")
    return payload


def decode_base64(cell: Any) -> bytes | None:
    return to_payload(base64.b64decode(cell, validate=True)) if cell else None


def to_seconds(cell: Any, decimal: str) -> float:
    """Convert a ttl or a Unix time. An empty cell means no expiry."""
    if is_empty(cell) or cell == math.inf:
        return math.inf
    if isinstance(cell, datetime) and cell.tzinfo:
        cell = cell.timestamp()
    if (seconds := parse_number(cell, decimal)) <= 0:
        raise ValueError(f"{cell} is not a positive number of seconds")
    return seconds


def is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def parse_float(cell: Any, decimal: str) -> float:
    """Convert a cell that holds one number, whose decimal mark is `decimal`."""
    if isinstance(cell, str):
        cell = cell.replace("−", "-")
        return float(cell if decimal == "." else cell.translate(_SWAP_DECIMAL_MARKS))
    return float(cell)


def parse_number(cell: Any, decimal: str) -> float:
    """Convert a cell that holds one finite number."""
    try:
        number = parse_float(cell, decimal)
    except ValueError, TypeError, OverflowError:
        if is_empty(cell):
            raise ValueError("the number is missing") from None
        other_mark = "," if decimal == "." else "."
        hint = f"; if {other_mark!r} is the decimal mark, pass --decimal {other_mark}"
        hint *= isinstance(cell, str) and count_numbers(cell, other_mark) == 1
        raise ValueError(f"{reprlib.repr(cell)} is not a number{hint}") from None
    if not abs(number) <= limits.MAX_MAGNITUDE:
        text = "NaN" if math.isnan(number) else cell
        raise ValueError(f"{text} is not a finite number within ±{limits.MAX_MAGNITUDE:g}")
    return number
