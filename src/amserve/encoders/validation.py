"""Validation of scalar and vector arguments."""

from numbers import Real
from typing import Any, NoReturn

import numpy as np

from amserve.api.errors import InvalidArgument
from amserve.api.limits import MAX_MAGNITUDE
from amserve.arrays import Floats
from amserve.kernels.rows import find_row_out_of_range

MAX_SEED = (1 << 32) - 1
MIN_MAGNITUDE = 1 / MAX_MAGNITUDE
_INTEGERS = (int, np.integer)
_MAX_PRINTED_BITS = 256


def check_integer(name: str, value: object, low: int, high: int) -> int:
    """Return the argument `name` as an int, or raise InvalidArgument if not in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, _INTEGERS) or not low <= int(value) <= high:
        _reject_value(name, value, f"an integer from {low} to {high}", low, high)
    return int(value)


def check_real(name: str, value: object, low: float, high: float) -> float:
    """Return the argument `name` as a float, or raise InvalidArgument if not in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, Real) or not _is_within(value, low, high):
        _reject_value(name, value, f"a number from {low:g} to {high:g}", low, high)
    return float(value)


def _is_within(value: Real, low: float, high: float) -> bool:
    try:
        return low <= float(value) <= high
    except OverflowError:  # an integer or fraction beyond float64
        return False


def _reject_value(name: str, value: Any, expected: str, low: float, high: float) -> NoReturn:
    is_numeric = isinstance(value, Real)
    limit = (low if value < low else high) if is_numeric and not low <= value <= high else None
    # `repr` raises ValueError for an integer of thousands of digits.
    is_huge = isinstance(value, int) and value.bit_length() > _MAX_PRINTED_BITS
    actual = f"an integer of {value.bit_length():,} bits" if is_huge else repr(value)
    raise InvalidArgument(f"{name} must be {expected}, got {actual}", argument=name, limit=limit)


def check_vectors(
    vectors: Floats, dim: int, name: str, directional: bool = False, allow_nan: bool = False
) -> None:
    """Validate the dimension and the value range of a batch of vectors.

    Args:
        vectors: C-contiguous float32 array of shape (row_count, any).
        dim: Expected number of columns. An empty batch may have any number.
        name: Argument name to report in the error.
        directional: Whether to reject zero vectors, whose cosine similarity is undefined.
        allow_nan: Whether NaN may stand for a missing cell.

    Raises:
        InvalidArgument: The dimension is wrong, or a row is out of range. `row` is the first one.
    """
    if vectors.shape[1] != dim and len(vectors):
        message = f"{name}: expected {dim}, got {vectors.shape[1]} elements per row"
        raise InvalidArgument(message, argument=name)
    row = find_row_out_of_range(vectors, MIN_MAGNITUDE if directional else 0, MAX_MAGNITUDE)
    if row < 0:
        return
    if allow_nan:
        check_vectors(np.where(np.isnan(vectors), 0, vectors), dim, name, directional)
        return
    max_abs, limit = np.abs(vectors[row]).max(), None
    if not np.isfinite(max_abs):
        detail = "contains NaN, infinity or a number beyond float32"
    elif max_abs > 1:
        detail, limit = f"contains {max_abs:g}; the limit is {MAX_MAGNITUDE:g}", MAX_MAGNITUDE
    else:
        detail = "is all zero, or nearly, and this channel compares keys by direction"
    raise InvalidArgument(detail, argument=name, row=row, limit=limit)
