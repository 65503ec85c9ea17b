"""Conversion of callers' numbers to the float32 arrays that the kernels and codecs take."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from amserve.api.containers import as_numbers
from amserve.api.errors import InvalidArgument
from amserve.arrays import Floats

type Buffer = bytes | bytearray | memoryview

FLOAT32 = np.dtype(np.float32)
# float32 represents every integer up to this magnitude.
_MAX_EXACT_INTEGER = 1 << 24
# Covers Unix time in milliseconds. Above it, a measured float64 is too often integral by chance.
_MAX_INTEGRAL_FLOAT = 1 << 42
_PRECISION_HINT = "subtract an offset, or convert it to float32 to accept the rounding"


def as_byte_view(array: NDArray[Any]) -> memoryview:
    """Return the bytes of `array` in C order, copied only if it is not contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def as_floats(data: Any, name: str) -> Floats:
    """Return `data` as an aligned, C-contiguous float32 array, copied only if necessary.

    Args:
        data: Real numbers of any shape, in any container that `as_numbers` takes. Values beyond
            the float32 range become infinite.
        name: Name of the argument, for error messages.

    Raises:
        InvalidArgument: `data` is ragged, masked or not numeric.
    """
    if type(data) is np.ndarray and data.dtype is FLOAT32:
        flags = data.flags
        if flags.c_contiguous and flags.aligned:
            return data
    array = as_numbers(data, name)
    with np.errstate(over="ignore"):
        return np.require(array, FLOAT32, ("C", "A", "E"))


def check_integers_preserved(original: NDArray[Any], rounded: Floats, name: str) -> None:
    """Raise InvalidArgument if rounding to float32 changed an integer, such as an id or a time.

    A float counts as an integer if its whole column is integral and it has more significant digits
    than float32 keeps, so 123456789.0 is rejected and 1e12 is not.

    Args:
        original: Shape (rows, dim), as the caller gave it.
        rounded: `original` as float32.
        name: Name of the argument, for error messages.
    """
    if not np.abs(rounded).max(initial=0) >= _MAX_EXACT_INTEGER:
        return
    is_changed = rounded != original
    if is_float := original.dtype.kind == "f":
        is_changed &= (original == np.rint(original)).all(axis=0)
        is_changed &= np.abs(original) <= _MAX_INTEGRAL_FLOAT
    for row, column in np.argwhere(is_changed):
        value, result = original[row, column], rounded[row, column]
        if not is_float or float(str(result)) != value:
            detail = (
                f"contains the integer {value:.0f} at index {column}, which float32 would change "
                f"to {result:.0f}; {_PRECISION_HINT}"
            )
            raise InvalidArgument(detail, argument=name, row=row, limit=_MAX_EXACT_INTEGER)


def check_rows_distinguishable(original: NDArray[Any], rounded: Floats, name: str) -> None:
    """Raise InvalidArgument if rounding to float32 made two different rows equal.

    The arguments are those of `check_integers_preserved`.
    """
    # Only rows with equal checksums need comparing. The shift discards the sign of zero.
    checksums = rounded.view(np.uint32).sum(axis=1, dtype=np.uint32) << 1
    _, groups, group_sizes = np.unique(checksums, return_inverse=True, return_counts=True)
    first_rows: dict[bytes, int] = {}
    for row in np.flatnonzero(group_sizes[groups] > 1).tolist():
        first_row = first_rows.setdefault((rounded[row] + 0).tobytes(), row)
        is_merged = first_row != row and (original[first_row] != original[row]).any()
        if is_merged and np.isfinite(rounded[row]).all():  # range errors are reported later
            detail = f"differ, but are equal in float32; {_PRECISION_HINT}"
            raise InvalidArgument(detail, argument=name, row=first_row, other_row=row)
